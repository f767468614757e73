"""Tests of the text that `print(fit)` shows."""

import subprocess
import sys

import numpy as np
import pytest

import partialout as po
from partialout.interpretation.notes import format_notes


def format_single_line(result):
    """Return `str(result)` with each run of whitespace collapsed to one space."""
    return " ".join(str(result).split())


def test_penguins_overview_has_key_values_within_24_lines():
    fit = po.fit("bill_depth_mm ~ bill_length_mm + species", po.example("penguins"))
    assert len(str(fit).splitlines()) <= 24
    for fragment in (
        "Raw -0.08502",
        "Adjusted 0.1999 0.01749 [0.1655, 0.2343]",
        "342 used, 2 dropped",
        "classical",
        "29.2% of the variance",
        "Note: Dropped 2 rows",
    ):
        assert fragment in format_single_line(fit)
    assert "0.1999" in fit._repr_html_()


@pytest.mark.parametrize(
    ("simulation_arguments", "expected_phrase"),
    [
        ((2, -2, 0.8), "strengthened the association"),
        ((-2, 2, 0.8), "strengthened the association"),
        ((2, 2, 0.8), "weakened the association"),
        ((1, -3, 0.8), "reversed the association"),
        ((2, 2, 0), "about the same"),
    ],
)
def test_conclusion_describes_change_in_association(simulation_arguments, expected_phrase):
    assert expected_phrase in format_single_line(
        po.fit("y ~ x + z", po.simulate(*simulation_arguments, n=500))
    )


def test_raw_slope_within_rounding_error_is_reported_as_zero():
    for slope in (2, -2):
        text = format_single_line(
            po.fit("y ~ x + z", po.simulate(slope, -slope / 0.8, 0.8, noise=0))
        )
        assert "it is no higher or lower. Adjusting revealed" in text


def test_sentence_names_units_and_binary_levels():
    fit = po.fit("y ~ x + z", po.example("students"), x_unit="hour", y_unit="points")
    assert "2 points higher per hour of x" in format_single_line(fit)
    assert "Neither slope is clearly different from zero" in format_single_line(fit)
    fit = po.fit("body_mass_g ~ sex + species", po.example("penguins"))
    assert "667.6 higher for male than for female" in format_single_line(fit)
    fit = po.fit('body_mass_g ~ I(species == "Gentoo") + sex', po.example("penguins"))
    assert "higher where species is Gentoo than elsewhere" in format_single_line(fit)


@pytest.mark.parametrize(("extra_gap", "relation"), [(0, "matches"), (4, "is not")])
def test_overall_gap_is_called_different_only_if_it_is(extra_gap, relation):
    x, group, noise = np.indices((2, 2, 10)).reshape(3, -1)
    data = {"y": (3 + extra_gap * group) * x + noise, "x": x == 1, "g": np.array(["a", "b"])[group]}
    assert f"That {relation} the overall gap" in po.fit("y ~ x * g", data).sentence


def test_interacted_x_has_no_overall_conclusion(weighted_panel):
    text = format_single_line(po.fit("y ~ x * z", weighted_panel))
    assert "not an overall slope" in text and "Average" in text
    assert "the association" not in text


def test_control_characters_and_html_in_names_are_escaped():
    column_name = "<b>\x1b[31m"
    data = dict(zip(["y", column_name], np.random.default_rng(0).normal(size=(2, 9)), strict=True))
    fit = po.fit(data=data, y="y", x=column_name)
    for result in (fit, fit.summary(), fit.steps(questions=True)):
        assert "\x1b" not in str(result)
        assert "<b>" not in result._repr_html_()


def test_fixed_effects_are_named_after_many_controls():
    formula = "bill_depth_mm ~ bill_length_mm + sex + body_mass_g + island | species + year"
    fit = po.fit(formula, po.example("penguins"))
    assert "for sex, body_mass_g and island, plus species and year effects," in format_single_line(
        fit
    )


def test_base_terms_replace_raw_label(weighted_panel):
    text = format_single_line(po.fit("y ~ x + z + I(z**2)", weighted_panel, base="I(z**2)"))
    assert "Given z² " in text and "Adjusted for z² alone, it is" in text and "Raw" not in text


def test_covariance_selection_and_warning_notes_are_printed_once():
    rng = np.random.default_rng(0)
    firm = np.arange(600) % 12
    x, y = rng.normal(size=(2, 12))[:, firm] + 0.1 * rng.normal(size=(2, 600))
    fit = po.fit("y ~ x", {"y": y, "x": x, "firm": np.minimum(firm, 4)}, cluster="firm")
    fitted_model = fit._fitted_model
    assert fitted_model.warning_notes and fitted_model.selection_note
    for note_text in format_notes((*fitted_model.warning_notes, fitted_model.selection_note)):
        assert format_single_line(fit).count(note_text) == 1
    assert format_single_line(fit).index(
        format_notes(fitted_model.warning_notes)[0]
    ) < format_single_line(fit).index("Rows ")


@pytest.mark.parametrize(("strength", "vcov"), [(1, "auto"), (0, "auto"), (0, "HC1")])
def test_instrumented_overview_reports_first_stage_and_weak_instrument(strength, vcov):
    instrument, z, u, v = np.random.default_rng(2).normal(size=(4, 300))
    x = strength * instrument + z + u
    fit = po.fit(
        "y ~ z | x ~ near", {"y": x + u + v, "x": x, "z": z, "near": instrument}, vcov=vcov
    )
    text = format_single_line(fit)
    assert f"least squares {fit.least_squares.slope:.4g}" in text
    assert f"F = {fit.first_stage_f:.3g}" in text
    assert "near is related to y through x alone" in text
    assert ("Anderson-Rubin" in text) == ("∞" in text) == (not strength)
    assert ("may mislead" in text) == (vcov == "HC1")
    assert len(str(fit).splitlines()) <= 32


def test_overview_and_summary_contain_no_formula_syntax():
    formula = 'log(body_mass_g) ~ C(sex, ref="male") + I(bill_depth_mm**2) | species^year'
    fit = po.fit(formula, po.example("penguins"))
    for text in (str(fit), str(fit.summary())):
        assert not any(syntax in text for syntax in ("C(", "I(", "log(", "^", "[female]"))
    assert fit.summary().table["term"][0] == 'C(sex, ref="male")[female]'


def test_log_unit_column_is_presented_like_log_call():
    rng = np.random.default_rng(0)
    data = {"wage": rng.uniform(10, 30, 50), "union": np.arange(50) % 2}
    log_call_fit = po.fit("log(wage) ~ union", data)
    log_unit_fit = po.fit("l_wage ~ union", {**data, "l_wage": np.log(data["wage"])}, y_unit="log")
    assert log_unit_fit.levels().sentence == log_call_fit.levels().sentence
    (actual_axes,), (expected_axes,) = (fit.plot().axes for fit in (log_unit_fit, log_call_fit))
    assert actual_axes.get_ylabel() == expected_axes.get_ylabel() == "wage, geometric mean"
    assert actual_axes.get_ylim() == pytest.approx(expected_axes.get_ylim())


def test_instrumented_raw_slope_is_labeled_as_instrumented():
    instrument, z, u = np.random.default_rng(2).normal(size=(3, 300))
    fit = po.fit(
        "y ~ z | x ~ near",
        {"y": instrument + u, "x": instrument + z - u, "z": z, "near": instrument},
    )
    assert "Instrumented but unadjusted, it is" in format_single_line(fit)


def test_printing_fit_does_not_import_charts():
    script = """
import sys
import partialout as po
data = {"y": [1.0, 3, 2, 5, 4, 7], "x": [1.0, 2, 3, 4, 5, 6], "z": [1.0, 0, 2, 1, 3, 0]}
assert "Adjusted" in str(po.fit("y ~ x + z", data))
assert "partialout.rendering.charts" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
