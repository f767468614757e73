"""Tests of `steps()` against known values for the students data, and explicit regressions."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import statsmodels.formula.api as smf
from error_assertions import raises_error
from numpy.testing import assert_allclose

import partialout as po
from partialout.rendering.numbers import format_number

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"


def render_text(result):
    """Return the printed text of `result`, with whitespace collapsed to single spaces."""
    return " ".join(str(result).split())


def test_students_example_matches_known_values():
    worked_example = po.fit("y ~ x + z", po.example("students")).steps(
        label="student", questions=True
    )
    assert worked_example.table["label"].to_list() == list("ABCDE")
    assert_allclose(worked_example.table["r_y"], [3, -4, -2, 4, -1])
    assert_allclose(worked_example.table["r_x"], [1, -2, 0, 2, -1])
    assert_allclose(worked_example.table["e"], [1, 0, -2, 0, 1])
    for fragment in (
        "= 40 / 10 = 4",
        "y\u0302 = 18 + 4z",
        "x\u0302 = 3.5 + 0.5z",
        "Row B has y = 22, where 26 is predicted from z",
        "= 20 / 10 = 2",
        "denominator must be positive",
        "46 - 40 c + 10 c² = 6 + 10 (c - 2)²",
        "= 11 + 2x + 3z",
        "Intercept Σ e 0 x Σ x e 0 z Σ z e 0",
        "standard error is 0.5477",
        "report 0.3873, which is too small",
        "= 20 / 12.5 = 1.6",
        "Answer key",
        "which here is 6 + 10 × (3 - 2)² = 16",
        "2 + 3 × 0.4 = 3.2",
        "x is the hours that they studied",
        "The same rows.",
        "An intercept.",
        "The same controls on both sides.",
        "An additive form.",
        "An adjusted slope is an association",
        "leaving x as it is gives 1.6, and removing the controls gives 2",
        "This student's y is 4 below what is predicted from z",
        "Does this slope show that x causes y?",
    ):
        assert fragment in render_text(worked_example)


def test_default_story_appears_only_for_students_example():
    data = po.example("students")
    for formula, rows in [("y ~ z + x", data), ("y ~ x + z", data.with_columns(y=data["y"] + 1))]:
        assert "student" not in render_text(po.fit(formula, rows).steps(questions=True))


def test_custom_story_appears_in_every_document(weighted_panel):
    worked_example = po.fit("y ~ x + z", weighted_panel).steps(story="Firms pay y.")
    assert all(
        "Firms pay y." in render_text(document)
        for document in (worked_example, worked_example.worksheet(), worked_example.answer_key())
    )


def test_worksheet_has_blanks_where_answer_key_has_answers():
    worked_example = po.fit("y ~ x + z", po.example("students")).steps(label="student")
    worksheet_text = render_text(worked_example.worksheet())
    answer_key_text = render_text(worked_example.answer_key())
    for answered_text, blank_text in {
        "intercept is 18 and its slope is 4": "intercept is _ and its slope is _",
        "B 2 22 26 -4": "B 2 22 _ _",
        "B 2 2.5 4.5 -2": "B 2 2.5 _ _",
        "Sum 20 10": "Sum _ _",
        "That is 20 / 10 = 2": "That is _ / _ = _",
        "explain it? Not by itself": "explain it? _",
    }.items():
        assert answered_text in answer_key_text and answered_text not in worksheet_text
        assert blank_text in re.sub("__+", "_", worksheet_text)
    assert "__" not in answer_key_text


def test_worksheet_with_partial_rows_gives_sums_and_equations(weighted_panel):
    fit = po.fit("y ~ x + z", weighted_panel)
    worksheet_text = render_text(fit.steps(rows=4).worksheet())
    numerator, denominator = map(
        float, re.search(r"That is (\S+) / (\S+) = _", worksheet_text.replace(",", "")).groups()
    )
    assert numerator / denominator == pytest.approx(fit.slope, rel=1e-4)
    assert "The fitted equation is" in worksheet_text


def test_classical_se_is_shown_with_robust_se(weighted_panel):
    robust_fit, classical_fit = (
        po.fit("y ~ x + z", weighted_panel, vcov=vcov) for vcov in ("HC1", "iid")
    )
    assert f"classical standard error is {format_number(classical_fit.se)}" in render_text(
        robust_fit.steps()
    )
    assert f"reports {format_number(robust_fit.se)} instead" in render_text(robust_fit.steps())
    assert "instead" not in render_text(classical_fit.steps())


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("formula", "controls"),
    [
        ("y ~ x", "1"),
        ("y ~ x + z", "z"),
        ("y ~ x + kind", "kind"),
        ("y ~ x + z + C(firm)", "z + C(firm)"),
        ("y ~ x | firm", "C(firm)"),
        ("y ~ x + z | firm", "z + C(firm)"),
        ("y ~ x + kind | firm + year", "kind + C(firm) + C(year)"),
        ("y ~ x | kind[z]", "kind * z"),
    ],
)
def test_values_match_explicit_regressions(weighted_panel, formula, controls, weights):
    worked_example = po.fit(formula, weighted_panel, weights=weights).steps(questions=True)
    complete_rows = weighted_panel.dropna()

    def fit_reference_model(formula):
        return smf.wls(formula, complete_rows, weights=complete_rows.w if weights else 1.0).fit()

    r_y, r_x = (
        fit_reference_model(f"y ~ {controls}").resid,
        fit_reference_model(f"x ~ {controls}").resid,
    )
    full_fit = fit_reference_model(f"y ~ x + {controls}")
    row_weights = complete_rows.w if weights else 1.0
    assert list(worked_example.table.label) == ["0", "1", *map(str, range(3, 11))]
    assert_allclose(
        worked_example.table[["r_y", "r_x", "e"]].T, [r_y[:10], r_x[:10], full_fit.resid[:10]]
    )

    text = render_text(worked_example)
    ratio_text = (
        f"{format_number((row_weights * r_x * r_y).sum(), 5)} / "
        f"{format_number((row_weights * r_x**2).sum(), 5)}"
    )
    assert f"= {ratio_text} = {format_number(full_fit.params['x'])}" in text
    assert f"standard error is {format_number(full_fit.bse['x'])}" in text
    orthogonality_sums = re.findall(
        r"Σ (?:w )?(?:\S+ )?e (\S+)", text.partition("should be zero")[2]
    )
    assert len(orthogonality_sums) >= 2 and set(orthogonality_sums) == {"0"}
    if controls != "1":
        complete_rows = complete_rows.assign(r_y=r_y)
        unresidualized_x_slope = fit_reference_model("r_y ~ x").params["x"]
        assert f"= {format_number(unresidualized_x_slope)} That is not the adjusted" in text


def test_single_fixed_effect_shows_weighted_group_means(weighted_panel):
    text = render_text(po.fit("y ~ x | kind", weighted_panel, weights="w").steps())
    for name, group in weighted_panel.dropna().groupby("kind"):
        displayed_means = re.search(rf" {name} {len(group)} (\S+) (\S+)", text).groups()
        expected_means = np.average(group[["y", "x"]], weights=group.w, axis=0)
        assert_allclose(np.array(displayed_means, float), expected_means, rtol=1e-3)


def test_large_data_shows_first_rows_and_full_sums():
    data = po.simulate(2, -2, 0.8, n=100_001)
    worked_example = po.fit("y ~ x + z", data).steps(rows=3)
    assert_allclose(worked_example.table["y"], data["y"][:3])
    assert "first 3 of the 100,001 rows" in render_text(worked_example)
    assert "/ 36,000 =" in render_text(worked_example)  # (n - 1)(1 - 0.8²)
    # No rounding error, such as 1e-17 for the mean of x.
    assert not re.search(r"\de-\d\d", render_text(worked_example))


def test_zero_rows_shows_no_row_values(weighted_panel):
    worked_example = po.fit("y ~ x + z | firm", weighted_panel).steps(rows=0, questions=True)
    assert len(worked_example.table) == 0
    assert not re.search(r"[Rr]ow \d|^ +row ", str(worked_example), re.MULTILINE)


@pytest.mark.parametrize("rows", [-1, 2.5, 10**6])
def test_invalid_row_count_raises(weighted_panel, rows):
    with raises_error("invalid_parameter", "[0, 1000]", parameter="rows"):
        po.fit("y ~ x", weighted_panel).steps(rows=rows)


REFERENCE_CASES = json.loads((REFERENCE_DIRECTORY / "cases.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "case",
    [case for case in REFERENCE_CASES if "slope" in case["expect"] and "load" not in case],
    ids=lambda case: case["name"],
)
def test_reference_cases_show_expected_slope(case):
    fit_arguments = {
        name: case[name] for name in ("y", "x", "controls", "absorb", "weights", "cluster", "vcov")
    }
    fit = po.fit(
        data=REFERENCE_DIRECTORY / "cases" / f"{case['name']}.csv",
        na=case.get("na"),
        **fit_arguments,
    )
    worked_example, summary = fit.steps(questions=True), fit.summary()
    steps_text = render_text(worked_example)
    answer_key_text = render_text(worked_example.answer_key())
    assert f"= {format_number(case['expect']['slope'])}. Questions" in answer_key_text
    assert f"= {format_number(case['expect']['slope'])} " in steps_text
    orthogonality_sums = re.findall(
        r"Σ (?:w )?(?:\S+ )?e (\S+)", steps_text.partition("should be zero")[2]
    )
    assert set(orthogonality_sums) == {"0"}
    x_coefficient = summary.coefficients[summary.terms.index(case["x"])]
    assert_allclose([x_coefficient.slope, x_coefficient.se], [fit.slope, fit.se], rtol=1e-9)
    assert not re.search(r"\bnan\b", f"{fit} {steps_text} {answer_key_text} {summary}")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_compiles(weighted_panel, tmp_path):
    fit = po.fit("y ~ x + z + kind | firm", weighted_panel, weights="w", cluster="firm")
    worked_example = po.fit("y ~ x + z", po.example("students")).steps(questions=True)
    body = "".join(
        result.to_latex()
        for result in (fit.summary(), fit.steps(), worked_example, worked_example.worksheet())
    )
    preamble = r"\documentclass{article}\usepackage{amsmath,booktabs}\begin{document}"
    (tmp_path / "a.tex").write_text(f"{preamble}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-1500:]


def test_other_levels_of_x_are_partialled_out_with_controls(weighted_panel):
    complete_rows = weighted_panel.dropna().assign(
        c=lambda frame: 1.0 * (frame.kind == "c"), b=lambda frame: frame.kind == "b"
    )
    for controls in ("", " + z"):
        worked_example = po.fit(f"y ~ kind{controls}", complete_rows, contrast=("c", "a")).steps(
            questions=True
        )
        r_y, r_x = (smf.ols(f"{name} ~ b{controls}", complete_rows).fit().resid for name in "yc")
        assert_allclose(worked_example.table[["r_y", "r_x"]].T, [r_y[:10], r_x[:10]], atol=1e-12)
        text = render_text(worked_example)
        assert "for the other levels of kind" in text and "0 for the rest, 1 for c" in text
        assert (
            "= "
            f"{format_number(smf.ols('r_y ~ c', complete_rows.assign(r_y=r_y)).fit().params['c'])} "
            "That" in text
        )


def test_base_does_not_change_the_calculation(weighted_panel):
    default_text, base_text = (
        render_text(
            po.fit("y ~ x + z + kind", weighted_panel, vcov="iid", base=base).steps(questions=True)
        )
        for base in (None, ["z"])
    )
    assert default_text.partition("Step 4")[2] == base_text.partition("Step 4")[2] != ""
    assert re.search(r"keep \S+ of", default_text)[0] in base_text


def test_counts_give_same_sums_as_repeated_rows(weighted_panel):
    rows = weighted_panel.dropna().head(8).assign(n=[1, 2, 3, 4] * 2)
    counts_text = render_text(po.fit("y ~ x + z", rows, counts="n", vcov="iid").steps())
    repeated_text = render_text(
        po.fit("y ~ x + z", rows.loc[rows.index.repeat(rows.n)], vcov="iid").steps()
    )
    ratio_pattern = re.compile(r"= (\S+ / \S+ (?:× \S+ )?= \S+)")
    assert ratio_pattern.findall(counts_text) == ratio_pattern.findall(repeated_text) != []
    assert "All 8 rows are used. With their counts, they stand for 20." in counts_text


@pytest.mark.parametrize("instruments", ["v", "v + u"])
@pytest.mark.parametrize(
    ("control_terms", "controls"), [("1", "1"), ("z", "z"), ("z | firm", "z + C(firm)")]
)
def test_iv_slope_is_reduced_form_over_first_stage(
    weighted_panel, instruments, control_terms, controls
):
    noise = np.random.default_rng(0).normal(size=(2, len(weighted_panel)))
    data = weighted_panel.assign(
        v=noise[0] - weighted_panel.x, u=noise[1] + weighted_panel.x
    ).dropna()
    fit = po.fit(f"y ~ {control_terms} | x ~ {instruments}", data, weights="w", vcov="iid")
    worked_example = fit.steps(questions=True)

    def fit_reference_model(formula):
        return smf.wls(formula, data, weights=data.w).fit()

    if instruments != "v":
        first_stage_coefficients = fit_reference_model(f"x ~ {instruments} + {controls}").params
        data["v"] = first_stage_coefficients["v"] * data.v + first_stage_coefficients["u"] * data.u
    p, q = (fit_reference_model(f"{name} ~ v + {controls}").params["v"] for name in "xy")
    r_v, r_x, r_y = (fit_reference_model(f"{name} ~ {controls}").resid[:10] for name in "vxy")
    assert_allclose(
        worked_example.table[["r_v", "r_x", "r_y", "e"]].T, [r_v, r_x, r_y, r_y - q / p * r_x]
    )
    text = render_text(worked_example)
    assert re.search(
        rf"b = q / p = {format_number(q)} / \(?{format_number(p)}\)? = {format_number(q / p)}", text
    )
    assert f"classical standard error is {format_number(fit.se)}" in text
    assert set(re.findall(r"Σ w (?:\S+ )?e (\S+)", text.partition("should be zero")[2])) == {"0"}
    assert "usual mistake" not in text
    assert f"= {format_number(q / p)}. Questions" in render_text(worked_example.answer_key())


def test_weak_instrument_interval_is_described_as_independent_of_se(weighted_panel):
    data = weighted_panel.assign(v=np.random.default_rng(0).normal(size=len(weighted_panel)))
    assert "test, not the standard error" in render_text(po.fit("y ~ z | x ~ v", data).steps())


@pytest.mark.parametrize(
    ("outcome", "unit", "residual_pattern"),
    [
        ("`Hourly pay ($)`", None, r"its hourly pay is \$[\d.]+ (higher|lower)"),
        ("log(`Hourly pay ($)`)", "$", r"its log hourly pay is [\d.]+ (higher|lower)"),
        ("left", None, r"its y is [\d.]+ (higher|lower)"),
    ],
)
def test_text_uses_display_names_and_correct_units(outcome, unit, residual_pattern):
    rng = np.random.default_rng(0)
    data = {
        "Hourly pay ($)": rng.uniform(10, 30, 60),
        "left": rng.choice(["yes", "no"], 60),
        "arm": rng.choice(["a", "b", "c"], 60),
        "age": rng.normal(size=60),
        "site": np.arange(60) % 3,
        "year": np.arange(60) % 2,
    }
    formula = f'{outcome} ~ C(arm, ref="b") + I(age**2) | site^year'
    worked_example = po.fit(formula, data, y_unit=unit, vcov="iid").steps(questions=True)
    assert re.search(residual_pattern, render_text(worked_example))
    for document in (worked_example, worked_example.worksheet(), worked_example.answer_key()):
        assert not re.search(r"`|\b(C|I|log)\(|\w\[\w+\]|site\^", render_text(document))


def test_worksheet_includes_values_required_by_exercises():
    worked_example = po.fit("y ~ x + z", po.example("students")).steps()
    assert "Σ e² = 6" in render_text(worked_example.worksheet())
    assert "the full model's coefficient of z is 3" in render_text(worked_example.worksheet())
    assert "Complete" not in render_text(worked_example.answer_key())


@pytest.mark.parametrize("parameter", ["controls", "absorb"])
def test_dollar_signs_in_names_are_not_parsed_as_math(parameter):
    column_name_by_role = {"y": "$y_a$", "x": "$x_b", "g": "g$ and $h"}
    rng = np.random.default_rng(0)
    data = {
        column_name_by_role["y"]: rng.normal(size=12),
        column_name_by_role["x"]: rng.normal(size=12),
    }
    data |= {column_name_by_role["g"]: list("abc") * 4, "who": [f"$r_{i}$" for i in range(12)]}
    fit = po.fit(
        data=data,
        y=column_name_by_role["y"],
        x=column_name_by_role["x"],
        **{parameter: [column_name_by_role["g"]]},
        y_unit="$",
    )
    worked_example = fit.steps(label="who", questions=True)
    for result in (worked_example, worked_example.answer_key()):
        text = " ".join(str(result).split())
        assert column_name_by_role["g"] in text and re.search(r"[Rr]ow \$r_\d+\$", text)
        assert "$" not in re.sub(r"\$r_\d+\$|\$y.a\$|\$x.b|g\$ and \$h|\$[\d.]+|\(\$\)", "", text)
