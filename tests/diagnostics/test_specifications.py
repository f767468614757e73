"""`Fit.specifications` and `compare`: each row against a separate fit, and the formatted output."""

import re
import shutil
import subprocess

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error
from references import build_dummies, fit_explicit_design

import partialout as po


@pytest.fixture(scope="module")
def data(singleton_free_panel):
    return singleton_free_panel


def fit_specification(specification_name, data, x="x", instruments="", **options):
    """Fit the covariates listed in `specification_name`, absorbing the terms a and b."""
    terms = [
        term for term in specification_name.split(" + ") if term not in ("No controls", "Base")
    ]
    absorbed_terms = [term for term in terms if term in ("a", "b")]
    regressors_text = " + ".join([x, *(term for term in terms if term not in absorbed_terms)])
    formula = f"y ~ {regressors_text}{' | ' * bool(absorbed_terms)}{' + '.join(absorbed_terms)}"
    return po.fit(formula, data, instruments=instruments or None, **options)


def assert_rows_match_separate_fits(table, data, step=1, **options):
    """Assert that every `step`-th row of `table` equals the separate fit of its specification."""
    for row in table.iloc[::step].itertuples():
        fit = fit_specification(row.name, data, **options)
        actual = [row.slope, row.se, row.low, row.high, row.n, row.p]
        expected = [fit.slope, fit.se, *fit.ci, fit.n, fit.p]
        assert actual == pytest.approx(expected, rel=1e-8), row.name


def get_table_cells(result):
    """Return the cell texts of the first table in the document of `result`, row by row."""
    return [list(row) for row in result.build_document().tables[0].cell_rows]


PANEL_OPTIONS = {"time": "period", "panel": "a", "lags": 2}
FIT_OPTIONS = [
    {"vcov": "iid"},
    {"vcov": "HC0"},
    {"vcov": "HC1", "weights": "w"},
    {"vcov": "HC1", "counts": "times"},
    {"vcov": "HC2"},
    {"vcov": "HC3", "counts": "times"},
    {"vcov": "CR1", "cluster": "a"},
    {"vcov": "CR1", "cluster": ["a", "k"], "weights": "w"},
    {"vcov": "CR2", "cluster": "k"},
    {"vcov": "CR3", "cluster": "a"},
    {"vcov": "NW", **PANEL_OPTIONS},
    {"vcov": "DK", **PANEL_OPTIONS},
    {"vcov": "HC1", "instruments": "strong"},
    {"vcov": "CR1", "cluster": "a", "instruments": ["strong", "weak"]},
    {"vcov": "HC1", "x": "arm", "contrast": ("top", "mid")},
]


@pytest.mark.parametrize(
    "options", FIT_OPTIONS, ids=lambda options: "-".join(map(str, options.values()))
)
def test_each_subset_matches_separate_fit(data, options):
    fit = fit_specification("z + s + p + q + r + a + b", data, **options)
    is_slow_estimator = options["vcov"] in ("CR2", "CR3")
    table = fit.specifications("all", most=16 if is_slow_estimator else 128).table
    assert table.name.nunique() == len(table) == (16 if is_slow_estimator else 128)
    assert_rows_match_separate_fits(table, data, step=3 if is_slow_estimator else 15, **options)


def test_subsets_match_explicit_dummies(data):
    fit = po.fit("y ~ x + z + p + q + r | b", data, weights="w", vcov="HC1")
    for row in fit.specifications("all").table.itertuples():
        covariate_names = row.name.split(" + ")
        controls = [data[name] for name in "zpqr" if name in covariate_names] + [
            build_dummies(data.b)
        ] * ("b" in covariate_names)
        expected = fit_explicit_design(data.y, data.x, controls, data.w, "HC1")[:2]
        assert (row.slope, row.se) == pytest.approx(expected, rel=1e-9)


def test_extreme_outlier_does_not_reduce_precision_of_other_subsets(data):
    outlier_data = data.assign(
        z=data.z.mask(np.arange(len(data)) == 7, 1e8), y=data.y + 1e5 * data.p
    )
    table = (
        fit_specification("z + s + p + q + r", outlier_data, vcov="HC1").specifications("all").table
    )
    assert_rows_match_separate_fits(table, outlier_data, vcov="HC1")


def test_interactions_are_encoded_as_in_separate_fits(data):
    table = (
        fit_specification("z + g + g:z + arm + arm:g", data, vcov="HC1").specifications("all").table
    )
    assert_rows_match_separate_fits(table, data, vcov="HC1")


def test_weak_instrument_keeps_anderson_rubin_set(data):
    fit = fit_specification("z + p", data, instruments="weak")
    result = fit.specifications()
    assert fit.ci[1] == np.inf
    assert tuple(result.table.iloc[-1][["low", "high", "p"]]) == pytest.approx((*fit.ci, fit.p))
    assert "∞" in str(result) and result.plot()


def test_streamed_data_matches_in_memory_data(data, tmp_path):
    data.to_parquet(tmp_path / "rows.parquet")
    results = [
        po.fit("y ~ x + z + p + q + r | b", source, vcov="CR1", cluster="a").specifications("all")
        for source in (data, pl.scan_parquet(tmp_path / "rows.parquet"))
    ]
    assert np.allclose(
        *(np.array([result.table["slope"], result.table["se"]]) for result in results)
    )


def test_nested_models_span_base_to_full_model_on_common_rows(data):
    incomplete_data = data.assign(q=data.q.mask(data.k == 0))
    fit = po.fit("y ~ x + z + I(z**2) + p + q | b", incomplete_data, base=["p", "b"], vcov="HC1")
    result = fit.specifications()
    assert list(result.table.name) == ["Base", "+ z", "+ q"]
    intermediate_fit = fit_specification(
        "z + I(z**2) + p + b", incomplete_data.dropna(), vcov="HC1"
    )
    assert list(result.table.slope) == pytest.approx(
        [fit.raw.slope, intermediate_fit.slope, fit.slope]
    )
    assert list(result.table.se) == pytest.approx([fit.raw.se, intermediate_fit.se, fit.se])
    assert set(result.table.n) == {fit.n} and "holds the base" in str(result)


def test_named_sets_can_separate_column_from_its_square(data):
    fit = po.fit("y ~ x + z + I(z**2) | b", data, vcov="HC1")
    named_sets = {"No controls": [], "z": "z", "z + I(z**2) + b": ["z", "I(z**2)", "b"]}
    assert_rows_match_separate_fits(fit.specifications(named_sets).table, data, vcov="HC1")


def test_sentence_reports_sign_counts_and_dominant_covariate(data):
    small_slope_data = data.assign(y=data.y - 2.15 * data.x)
    result = fit_specification("z + s + p + a + b", small_slope_data, vcov="HC1").specifications(
        "all"
    )
    table = result.table
    for sign_name, has_sign in (("positive", table.slope > 0), ("negative", table.slope < 0)):
        match = re.search(rf"(\d+) are {sign_name}, (\w+) significantly", result.sentence)
        significant_count = {"all": has_sign.sum(), "none": 0}.get(match[2], match[2])
        assert (int(match[1]), int(significant_count)) == (
            has_sign.sum(),
            (has_sign & (table.p < 0.05)).sum(),
        )
    inclusion_masks = {
        term: table.name.str.split(" + ", regex=False).map(lambda terms, term=term: term in terms)
        for term in "zspab"
    }
    mean_changes = {
        term: table.slope[mask].mean() - table.slope[~mask].mean()
        for term, mask in inclusion_masks.items()
    }
    dominant_term = max(mean_changes, key=lambda term: abs(mean_changes[term]))
    match = re.search(
        rf"most on adding {dominant_term}(?: effects)? \((up|down) ([\d.]+)\)", result.sentence
    )
    assert float(match[2]) * (1 if match[1] == "up" else -1) == pytest.approx(
        mean_changes[dominant_term], rel=5e-3
    )
    assert len(result.plot().axes) == 2


def test_subset_sample_is_determined_by_seed():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 72))).add_prefix("z")
    fit = po.fit(y="z0", x="z1", controls=frame.columns[2:], data=frame, vcov="iid")
    first_result, same_seed_result, other_seed_result = (
        fit.specifications("all", most=20, seed=seed) for seed in (1, 1, 2)
    )
    assert first_result.table.equals(same_seed_result.table) and not first_result.table.equals(
        other_seed_result.table
    )
    assert list(first_result.table.slope.iloc[[0, -1]]) == pytest.approx([fit.raw.slope, fit.slope])
    assert "a sample of 20" in first_result.sentence and "moves most" not in first_result.sentence
    assert "Average move" not in str(first_result)


def test_compare_reports_different_rows(data):
    def compare_two_fits(first_data, second_data):
        return po.compare(
            {"one": po.fit("y ~ x", first_data), "two": po.fit("y ~ x + z", second_data)}
        )

    assert compare_two_fits(data, data.sample(frac=1, random_state=0)).same_rows
    for result in (compare_two_fits(data, data[1:]), compare_two_fits(data[:-1], data[1:])):
        assert not result.same_rows and "different rows" in result.sentence


def test_compare_separates_different_outcomes_and_term_roles(data):
    fits = {"trend": po.fit("y ~ x + b", data), "effects": po.fit("p ~ z | b", data)}
    result = po.compare(fits)
    assert [row for row in get_table_cells(result) if row[0] == "b"] == [
        ["b", "Yes", ""],
        ["b", "", "Yes"],
    ]
    assert ["Outcome", "y", "p"] in get_table_cells(result) and "do not compare" in result.sentence
    assert list(result.table.se) == [fit.se for fit in fits.values()]


def test_journal_table_exports_to_every_format(data, tmp_path):
    fit = po.fit("y ~ x + z | b", data, cluster="a", vcov="CR1")
    labels = {"x": "R&D_share (%)", "z": "=1+1", "b": "<Year>"}
    result = fit.specifications(stars=True, labels=labels, digits=2)
    assert get_table_cells(result)[:4] == [
        ["R&D_share (%)", *(f"{slope:.2f}***" for slope in result.table.slope)],
        ["", *(f"({se:.2f})" for se in result.table.se)],
        ["=1+1", "", "Yes", "Yes"],
        ["<Year>", "", "", "Yes"],
    ]
    assert ["N", *[str(fit.n)] * 3] in get_table_cells(result) and "*" not in str(
        fit.specifications()
    )
    assert "&lt;Year&gt;" in result.to_html() and f"({fit.se:.2f})" in result.to_markdown()
    result.to_excel(tmp_path / "table.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "table.xlsx").worksheets[0]
    assert [cell.data_type for row in sheet for cell in row if cell.value == "=1+1"] == ["s"]
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    (tmp_path / "t.tex").write_text(result.to_latex(table_only=True, standalone=True))
    command = ["pdflatex", "-halt-on-error", "t.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "parameter", "fragments"),
    [
        ({"which": "every"}, "which", ['"nested"', '"all"']),
        ({"which": ["z"]}, "which", ['"nested"', '"all"']),
        ({"which": {}}, "which", ["{}"]),
        ({"which": "all", "most": 10**9}, "most", ["65536"]),
        ({"digits": -1}, "digits", ["-1"]),
        ({"labels": ["z"]}, "labels", ["['z']"]),
    ],
)
def test_invalid_parameters_are_rejected(data, arguments, parameter, fragments):
    with raises_error("invalid_parameter", *fragments, parameter=parameter):
        po.fit("y ~ x + z", data).specifications(**arguments)


def test_unknown_covariate_raises(data):
    with raises_error("unknown_covariate", "'first'", "'height'"):
        po.fit("y ~ x + z", data).specifications({"first": ["height"]})
