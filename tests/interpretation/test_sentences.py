"""The formatting of slopes, intervals, display names and conclusions."""

from collections import Counter
from math import inf, nan

import numpy as np
import pandas as pd
import pytest

import partialout as po
from partialout.diagnostics.headline import format_headline
from partialout.estimation.slope import InvertedTestSlope, Slope
from partialout.interpretation.adjustment import classify_adjustment, classify_slope_change
from partialout.interpretation.labels import format_axis_label, format_covariate_list
from partialout.interpretation.notes import format_note, format_notes
from partialout.interpretation.units import (
    UnitFormatter,
    build_unit_formatter,
    format_confidence_set,
)
from partialout.text_formatting import format_list


@pytest.fixture(scope="module")
def staff_frame():
    rng = np.random.default_rng(0)
    n = 240
    return pd.DataFrame(
        {
            "Hourly pay ($)": rng.uniform(10, 40, n),
            "Gender": rng.choice(["Female", "Male"], n),
            "Turnout (%)": rng.uniform(30, 70, n),
            "pay (net)": rng.uniform(1, 2, n),
            "y": rng.normal(size=n),
            "lwage": rng.normal(size=n),
            "age": rng.uniform(20, 60, n),
            "z": rng.uniform(1, 3, n),
            "union": rng.integers(0, 2, n),
            "left": rng.random(n) < 0.3,
            "member": rng.choice(["no", "yes"], n),
            "Store": np.arange(n) % 12 + 1,
            "firm": rng.choice(list("abcd"), n),
            "kids": rng.poisson(1.5, n),
            "k": np.arange(n) % 8 + 1,
        }
    )


def fit_classical(formula, data, **options):
    """Return the `FittedModel` of `formula` on `data`, with classical standard errors."""
    return po.fit(formula, data, vcov="iid", **options)._fitted_model


PAY_COLUMN = "`Hourly pay ($)`"
FINDING_CASES = [
    (
        f'log({PAY_COLUMN}) ~ C(Gender, ref="Male")',
        {},
        -0.2198,
        "hourly pay is 19.7% lower for Female than for Male",
    ),
    (f"{PAY_COLUMN} ~ Gender", {}, 2.5, "hourly pay is $2.50 higher for Male than for Female"),
    (
        f"{PAY_COLUMN} ~ age",
        {"x_unit": "years"},
        -1234.5,
        "hourly pay is $1,234 lower per year of age",
    ),
    (f"y ~ {PAY_COLUMN}", {}, 2, "y is 2 higher per $1 of hourly pay"),
    ("y ~ age", {"y_unit": "€"}, 0.0123, "y is €0.0123 higher per unit of age"),
    ("y ~ age", {"y_unit": "$1000s"}, 2, "y is 2 ($1000s) higher per unit of age"),
    ("log(z) ~ age", {"y_unit": "%"}, 0.0459, "z is 4.7% higher per unit of age"),
    ("lwage ~ age", {"y_unit": "%"}, 0.0459, "wage is 4.7% higher per unit of age"),
    ("y ~ age", {"y_unit": "log"}, 0.0459, "y is 4.7% higher per unit of age"),
    ("log10(z) ~ age", {}, 1, "z is 900% higher per unit of age"),
    ("log1p(z) ~ age", {}, np.log(2), "1 + z is 100% higher per unit of age"),
    ("log(z) ~ log(age)", {}, -0.5, "z is 0.496% lower per 1% more age (an elasticity of -0.5)"),
    ("log(z) ~ log2(age)", {}, np.log(2), "z is 1% higher per 1% more age (an elasticity of 1)"),
    ("y ~ log(age)", {}, 100, "y is 9.531 higher per 10% more age"),
    (
        "union ~ age",
        {},
        0.052,
        "the share with union = 1 is 5.2 percentage points higher per unit of age",
    ),
    (
        "left ~ union",
        {},
        -0.1,
        "the share with left = True is 10 percentage points lower "
        "where union is 1 than where it is 0",
    ),
    (
        "I(age > 50) ~ member",
        {},
        0.1,
        "the share with age above 50 is 10 percentage points higher "
        "where member is yes than where it is no",
    ),
    (
        "`Turnout (%)` ~ scale(age)",
        {},
        3,
        "Turnout is 3 percentage points higher per standard deviation of age",
    ),
    ("`pay (net)` ~ center(age)", {}, 0, "pay (net) is no higher or lower per unit of age"),
    ('y ~ I(firm == "b")', {}, 1, "y is 1 higher where firm is b than elsewhere"),
]


@pytest.mark.parametrize(("formula", "options", "slope", "expected"), FINDING_CASES)
def test_finding_is_formatted_in_display_units(staff_frame, formula, options, slope, expected):
    assert (
        build_unit_formatter(fit_classical(formula, staff_frame, **options)).format_finding(slope)
        == expected
    )


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        ("age + I(age**2)", "age"),
        ("I(age**2) + log(z)", "age² and log z"),
        (f"bs({PAY_COLUMN}, 4) + C(Store)", "hourly pay and store"),
        ("I((age - 40) / z) + I(age >= 50):z", "(age - 40) / z and (age is at least 50) × z"),
        ("age | firm^Gender", "age and firm × Gender effects"),
    ],
)
def test_covariate_list_omits_formula_syntax(staff_frame, controls, expected):
    assert format_covariate_list(fit_classical(f"y ~ union + {controls}", staff_frame)) == expected


def test_outcome_condition_preserves_string_literals(staff_frame):
    data = staff_frame.assign(status=np.where(staff_frame.union, "job is new", "job is old"))
    subject = build_unit_formatter(fit_classical('I(status != "job is new") ~ age', data)).subject
    assert subject == "the share with status other than job is new"


def test_sentences_and_axes_use_variable_labels(staff_frame, tmp_path):
    label_by_column = {
        "y": "Weekly earnings ($)",
        "union": "=1 if in a union",
        "age": "Age at entry",
    }
    staff_frame[list(label_by_column)].to_stata(
        tmp_path / "a.dta", variable_labels=label_by_column, write_index=False
    )
    fit = fit_classical("y ~ union + age", tmp_path / "a.dta")
    assert format_headline(fit).startswith("Adjusted for age at entry, weekly earnings is $")
    assert format_axis_label(fit, fit.y_term) == "Weekly earnings ($)"
    assert format_axis_label(fit, fit.x_index) == "in a union"


@pytest.mark.parametrize(
    ("intervals", "expected_phrase", "expected_notation"),
    [
        ([(1, 2)], "1 to 2 kg higher", "[1, 2]"),
        ([(-2, -1)], "1 to 2 kg lower", "[-2, -1]"),
        ([(-1, 2)], "1 lower to 2 kg higher", "[-1, 2]"),
        ([(-inf, inf)], "any value", "(-∞, ∞)"),
        (
            [(-inf, -3), (1, inf)],
            "at least 3 kg lower, or at least 1 kg higher",
            "(-∞, -3] or [1, ∞)",
        ),
        (
            [(-inf, 1), (3, inf)],
            "anything up to 1 kg higher, or at least 3 kg higher",
            "(-∞, 1] or [3, ∞)",
        ),
        ([], "no value", "empty"),
    ],
)
def test_confidence_set_is_formatted_as_phrase_and_notation(
    intervals, expected_phrase, expected_notation
):
    slope = InvertedTestSlope(1.5, 1.0, 50, 0.95, 0.5, tuple(intervals))
    assert UnitFormatter("y", "", unit="kg").format_confidence_set(slope) == expected_phrase
    assert format_confidence_set(slope) == expected_notation


@pytest.mark.parametrize(
    ("earlier_statistics", "later_statistics", "expected"),
    [
        ((1, 0.1), (2, 0.1), "strengthened"),
        ((-2, 0.1), (-1, 0.1), "weakened"),
        ((1, 0.1), (-1, 0.1), "reversed"),
        ((1, 0.1), (1.05, 0.1), "same"),
        ((1, 0.1), (-0.1, 0.1), "removed"),
        ((1, 0.1), (-0.1, 1), "blurred"),
        ((0.1, 0.1), (-1, 0.1), "revealed"),
        ((0.1, 0.1), (-0.1, 0.1), "unclear"),
        ((1, nan), (-1, nan), "reversed"),
    ],
)
def test_slope_change_classification_uses_standard_errors(
    earlier_statistics, later_statistics, expected
):
    assert (
        classify_slope_change(
            Slope(*earlier_statistics, 99, 0.95), Slope(*later_statistics, 99, 0.95)
        )
        == expected
    )


def test_pure_confounding_is_classified_as_removed():
    conclusion_counts = Counter()
    for seed in range(200):
        z, u, v = np.random.default_rng(seed).normal(size=(3, 200))
        conclusion_counts[
            classify_adjustment(fit_classical("y ~ x + z", {"y": z + v, "x": z + u, "z": z}), None)
        ] += 1
    assert conclusion_counts["removed"] >= 180
    assert conclusion_counts["reversed"] <= 10


def test_interacted_slope_sentence_states_moderator_value(staff_frame):
    uncentered_fit, centered_fit = (
        fit_classical(f"y ~ union * {moderator}", staff_frame) for moderator in ("z", "center(z)")
    )
    coefficients = np.linalg.lstsq(
        np.c_[np.ones(240), staff_frame.union, staff_frame.z, staff_frame.union * staff_frame.z],
        staff_frame.y,
    )[0]
    assert centered_fit.slope == pytest.approx(
        np.mean(coefficients[1] + coefficients[3] * staff_frame.z)
    )
    assert "on average over z" in format_headline(centered_fit)
    assert "not an" not in " ".join([format_headline(centered_fit), *po.Fit(centered_fit).notes])
    assert "when z is 0" in format_headline(uncentered_fit)
    assert "at='average'" in format_note(uncentered_fit.notes[-1])
    assert "Adjusting" not in format_headline(uncentered_fit)
    assert "when Gender is 'Female'" in format_headline(
        fit_classical("y ~ age * Gender", staff_frame)
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Grade", "BMI", "Years of service"], "grade, BMI and years of service"),
        (["Grade", "Job Title", "Years of service"], "Grade, Job Title and Years of service"),
        (["Grade", "BMI", "Department"], "Grade, BMI and Department"),
    ],
)
def test_labels_are_lowercased_all_or_none(names, expected):
    columns = np.random.default_rng(0).normal(size=(5, 20))
    data = dict(zip(["y", "x", *names], columns, strict=True))
    assert (
        format_covariate_list(fit_classical(None, data, y="y", x="x", controls=names)) == expected
    )


@pytest.mark.parametrize(
    ("name", "expected"), [("day", "day"), ("Date", "day"), ("hired", "day of hired")]
)
def test_date_unit_does_not_repeat_the_column_name(staff_frame, name, expected):
    data = staff_frame.assign(**{name: pd.date_range("2020-01-01", periods=len(staff_frame))})
    formatter = build_unit_formatter(fit_classical(f"y ~ {name}", data))
    assert formatter.format_finding(1) == f"y is 1 higher per {expected}"


def test_code_like_integer_control_gets_a_note(staff_frame):
    (note,) = format_notes(fit_classical("y ~ z + Store + k + kids + age", staff_frame).notes)
    assert "write C(Store) + C(k), or" in note
    (note,) = format_notes(fit_classical(None, staff_frame, y="y", x="z", controls="Store").notes)
    assert "list it in categorical= (--categorical)" in note and "C(" not in note
    assert not fit_classical(
        None, staff_frame, y="y", x="z", controls="Store", categorical="Store"
    ).notes
    assert not fit_classical("y ~ z + C(Store) + kids + union + age", staff_frame).notes


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (PAY_COLUMN, "Hourly pay (€)"),
        ("I(z / 2)", "z / 2 (€)"),
        (f"log({PAY_COLUMN})", "log hourly pay"),
    ],
)
def test_axis_label_has_y_unit_unless_y_is_a_log(staff_frame, outcome, expected):
    fit = fit_classical(f"{outcome} ~ age", staff_frame, y_unit="€")
    assert format_axis_label(fit, fit.y_term) == expected


def test_items_with_commas_are_separated_by_semicolons():
    assert format_list(["firm 1, year 2", "firm 3, year 4"]) == "firm 1, year 2; and firm 3, year 4"
    assert format_list(["a", "ns(z, df=3)", '"b, c"']) == 'a, ns(z, df=3) and "b, c"'
