"""Fits compared with stored reference cases, NIST's certified values and the bundled examples."""

import json
import math
from pathlib import Path

import pytest
from error_assertions import raises_error
from references import REFERENCE_CASES, build_case_arguments

import partialout as po
from partialout.notes import Note

NIST_DIRECTORY = Path(__file__).parents[3] / "shared" / "reference"
EXPECTED_ERRORS = frozendict(
    x_has_no_variation_left=("collinear_x",),
    no_rows_left=("no_rows_left",),
    negative_weight=("invalid_row_value", "negative"),
    non_numeric_column=("text_in_numeric_column", "n.a."),
)
UNDEFINED_SE_REASONS = frozendict(
    negative_two_way_variance="negative",
    leverage_one_row_determines_slope="leverage_one",
    one_cluster="one_cluster",
    no_residual_df="no_df",
)


@pytest.mark.parametrize("case", REFERENCE_CASES, ids=lambda case: case["name"])
def test_fit_matches_reference_case(case):
    expected = case["expect"]
    if "refusal" in expected:
        with raises_error(*EXPECTED_ERRORS[expected["refusal"]]):
            po.fit(**build_case_arguments(case))
        return
    fit, rtol = po.fit(**build_case_arguments(case)), case.get("rtol", 1e-8)
    assert fit.slope == pytest.approx(expected["slope"], rel=rtol)
    assert (fit.n, fit.dropped) == (expected["n"], expected["dropped"])
    if "se_withheld" in expected:
        assert math.isnan(fit.se)
        reason = UNDEFINED_SE_REASONS[expected["se_withheld"]]
        assert Note("undefined_se", reason=reason, is_raw=False) in fit._fitted_model.notes
    else:
        assert fit.se == pytest.approx(expected["se"], rel=rtol)
        assert fit.df == expected["df"]
    json.dumps(fit.to_dict(), allow_nan=False)


@pytest.mark.skipif(
    not NIST_DIRECTORY.exists(), reason="the NIST files are kept outside the repository"
)
@pytest.mark.parametrize(
    ("dataset_name", "digit_count"),
    {
        **dict.fromkeys(["norris", "pontius", "wampler1", "wampler2"], 9),
        **dict.fromkeys(["longley", "wampler3", "wampler4", "wampler5"], 13),
        "filip": 7,
    }.items(),
)
def test_fit_matches_nist_certified_values(dataset_name, digit_count):
    case = next(
        nist_case
        for nist_case in json.loads((NIST_DIRECTORY / "nist.json").read_text())
        if nist_case["name"] == dataset_name
    )
    fit = po.fit(case["formula"], NIST_DIRECTORY / "nist" / f"{dataset_name}.csv", vcov="iid")
    assert fit.slope == pytest.approx(case["slope"], rel=10.0**-digit_count, abs=0)
    assert fit.se == pytest.approx(case["se"], rel=1e-7, abs=0)


def test_students_example_has_expected_slopes_and_residuals():
    fit = po.fit("y ~ x + z", po.example("students"))
    assert (fit.slope, fit.se, fit.raw.slope) == pytest.approx((2, 0.3**0.5, 3.2))
    assert fit.residuals()["x"].to_list() == pytest.approx([1, -2, 0, 2, -1], abs=1e-12)
    assert fit.residuals()["y"].to_list() == pytest.approx([3, -4, -2, 4, -1])


def test_penguins_example_has_expected_slopes_and_row_counts():
    fit = po.fit("bill_depth_mm ~ bill_length_mm + species", "example:penguins")
    assert (fit.raw.slope, fit.slope, fit.se) == pytest.approx(
        (-0.08502, 0.19989, 0.01749), abs=5e-6
    )
    assert (fit.n, fit.dropped) == (342, {"missing": 2})


def test_gapminder_example_has_expected_slope_and_clustered_se():
    formula = "lifeExp ~ log(gdpPercap) | country + year"
    fit = po.fit(formula, po.example("gapminder"), weights="pop", cluster="country", vcov="CR1")
    assert (fit.slope, fit.se) == pytest.approx((3.125815, 0.572944), abs=5e-7)
