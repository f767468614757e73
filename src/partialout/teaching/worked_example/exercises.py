"""Numerical and conceptual exercises on a worked calculation, with their answers.

A numerical answer is computed from its operands as they are displayed.
"""

from collections.abc import Iterator

import numpy as np

from partialout.teaching.worked_example.context_sections import EXCLUSION_RESTRICTION_TEXT
from partialout.teaching.worked_example.notation import (
    Notation,
    escape_dollar_signs,
    format_operand,
    format_signed_term,
)
from partialout.teaching.worked_example.rounding import (
    FLOAT_DIGITS,
    format_rounded,
    format_value,
    round_significant,
)
from partialout.text_formatting import format_list

type Exercise = tuple[str, str]
"""A question and its answer. The question must not reveal the value of a worksheet blank."""

_INSTRUMENT_EXERCISES = frozendict(
    {
        "If every $r_v$ were multiplied by 10, what would the slope become?": (
            "It would not change: the numerator and the denominator both grow 10 times."
        ),
        "Describe data for which this slope would not exist.": (
            "Data in which the first stage's slope is zero: apart from the controls, the "
            "instrument does not move with $x$. Near that, the ratio swings widely from sample to "
            "sample."
        ),
        "Does this slope show that $x$ causes $y$?": f"Only if, {EXCLUSION_RESTRICTION_TEXT}",
    }
)


def _format_row_name(row_noun: str, label: str) -> str:
    """Return the phrase for the row `label`: "row 3", or "the student in row 3"."""
    return f"the {row_noun} in " * (row_noun != "row") + f"row {escape_dollar_signs(label)}"


def build_exercises(notation: Notation, row_noun: str) -> list[Exercise]:
    """Return the exercises for `notation`. `row_noun` is the word for a row, such as "student"."""
    if notation.calculation.instrument is not None:
        return [*_iter_row_exercises(notation, row_noun), *_INSTRUMENT_EXERCISES.items()]
    return [
        *_iter_row_exercises(notation, row_noun),
        *_iter_sum_exercises(notation),
        *_iter_conceptual_exercises(notation, row_noun),
    ]


def _iter_row_exercises(notation: Notation, row_noun: str) -> Iterator[Exercise]:
    """Yield exercises about the displayed row with the largest weighted squared x residual.

    The first asks for the row's residual in the full model. The second, omitted for an instrumented
    fit, asks for its share of the slope's denominator. Yield nothing if no displayed row has a
    nonzero x residual.
    """
    calculation = notation.calculation
    if not calculation.x_residuals.any():
        return
    row = int(calculation.weighted_x_squares.argmax())
    rounded, fit, slope = notation.rounded, notation.fit, round_significant(calculation.slope)
    r_x, r_y = (rounded.residuals[index][row] for index in (fit.x_index, fit.y_index))
    e = round(float(r_y - slope * r_x), rounded.decimals[fit.y_index])
    row_name = _format_row_name(row_noun, calculation.row_labels[row])
    yield (
        f"What is the residual of {row_name} in the full model, $e$?",
        f"$e = r_y - b r_x = {format_rounded(r_y)} - {format_operand(slope)} × "
        f"{format_operand(r_x, FLOAT_DIGITS)} = {format_rounded(e)}$.",
    )
    if calculation.instrument is None:
        term, denominator = notation.ratio_terms[1][row], notation.ratio_totals[1]
        yield (
            f"What share of the denominator of $b$ comes from {row_name}?",
            f"${format_rounded(term)} / {format_rounded(denominator)} = "
            f"{format_value(term / denominator)}$. The "
            f"further $r_x$ is from zero, the more a {row_noun} counts.",
        )


def _iter_sum_exercises(notation: Notation) -> Iterator[Exercise]:
    """Yield the exercises that are solved from the sums of squares and cross-products."""
    calculation, regression = notation.calculation, notation.fit.regression
    slope, x_residual_ss, residual_ss = (
        round_significant(calculation.slope),
        notation.ratio_totals[1],
        round_significant(regression.residual_ss, 5),
    )
    trial_slope = float(f"{1.5 * slope:.2g}") or 1.0
    yield (
        f"The full model leaves ${notation.sum_prefix}e² = {format_value(residual_ss, 5)}$. If "
        f"the coefficient of $x$ were forced to be ${format_value(trial_slope)}$, how small "
        "could the sum of squared errors be made?",
        f"With a coefficient $c$ it is ${notation.sum_prefix}e² + {notation.sum_prefix}r_x² × (c "
        "- b)²$, which here is "
        f"${format_value(residual_ss, 5)}{format_signed_term(x_residual_ss, FLOAT_DIGITS)} × "
        f"({format_value(trial_slope)}{format_signed_term(-slope)})² = "
        f"{format_value(residual_ss + x_residual_ss * (trial_slope - slope) ** 2, 5)}$.",
    )
    yield (
        "If every $x$ were multiplied by 10, what would the slope become?",
        f"${format_value(slope / 10)}$. The numerator grows 10 times and the denominator 100 "
        "times.",
    )
    if notation.has_covariates:
        yield (
            "A classmate removes the controls from $x$ only, and regresses the original $y$ on "
            "$r_x$. What slope do they get?",
            f"${format_value(slope)}$, the right one. $r_x$ is orthogonal to the controls, so "
            f"${notation.sum_prefix}r_x y = {notation.sum_prefix}r_x r_y$. Their residuals and "
            "standard error are not the full model's, though.",
        )
    if len(notation.control_indices) == 1 and not notation.has_fixed_effects:
        yield _build_omitted_variable_exercise(notation)


def _build_omitted_variable_exercise(notation: Notation) -> Exercise:
    """Return the exercise on the omitted-variable formula, for a fit with one control."""
    calculation, (z_index,) = notation.calculation, notation.control_indices
    coefficients = calculation.full_regression.fitted_line.coefficients
    slope, coefficient, z_on_x = map(
        round_significant,
        (calculation.slope, coefficients[z_index], calculation.compute_slope_on_x(z_index)),
    )
    raw_slope = slope + coefficient * z_on_x
    return (
        f"The slope of $z$ on $x$ is ${format_value(z_on_x)}$, and the full model's coefficient "
        f"of $z$ is ${format_value(coefficient)}$. Use them and $b$ to find the slope of $y$ on "
        "$x$ alone.",
        f"${format_value(calculation.slope)} + {format_operand(coefficient)} × "
        f"{format_operand(z_on_x)} = {format_value(raw_slope)}$: the adjusted slope, plus what "
        "$x$ picks up by moving with $z$.",
    )


def _iter_conceptual_exercises(notation: Notation, row_noun: str) -> Iterator[Exercise]:
    """Yield the exercises on the method's interpretation and limits."""
    calculation, fit = notation.calculation, notation.fit
    if notation.has_covariates:
        yield (
            "Why must the controls be removed from $x$ too, and not only from $y$?",
            "Whatever part of $x$ the controls predict can explain none of $r_y$. Left in, it "
            "adds to the denominator and nothing to the numerator, which shrinks the slope "
            "towards zero. Here, leaving $x$ as it is gives "
            f"${format_value(calculation.y_only_adjusted_slope)}$, and removing the controls "
            f"gives ${format_value(calculation.slope)}$.",
        )
    if (y_residuals := notation.rounded.residuals[fit.y_index]).any():
        row = int(np.abs(y_residuals).argmax())
        r_y, covariate_list = (
            y_residuals[row],
            escape_dollar_signs(format_list(notation.covariate_names, 3)),
        )
        prediction_text = (
            f"what is predicted from {covariate_list}" if notation.has_covariates else "the mean"
        )
        yield (
            f"Say in words what $r_y$ means for "
            f"{_format_row_name(row_noun, calculation.row_labels[row])}.",
            f"This {row_noun}'s {notation.format_column_reference(fit.y_index)} is "
            f"{notation.format_residual_magnitude(fit.y_index, r_y)} "
            f"{'above' if r_y > 0 else 'below'} {prediction_text}. The residual does not say why: "
            "it holds whatever goes with $x$, all that was not measured, and chance.",
        )
    degenerate_case = (
        "the controls predict $x$ exactly" if notation.has_covariates else "$x$ is constant"
    )
    yield (
        "Describe data for which this slope would not exist.",
        f"Data in which {degenerate_case}. Every $r_x$ is then zero, and so is the denominator: "
        "nothing is left to compare, and every slope fits equally well.",
    )
    yield (
        "In what ways is the regression of $r_y$ on $r_x$ the same as the full regression, and in "
        "what ways does it differ?",
        "It has the same slope and the same residuals. But its line goes through the origin, it "
        "has no other coefficient, and it predicts $r_y$, not $y$. It also does not know what was "
        "estimated before it, so it counts too many degrees of freedom.",
    )
    yield (
        "Does this slope show that $x$ causes $y$? What else could explain it?",
        "Not by itself: it is an association. Something that was left out, badly measured or "
        "given the wrong shape may drive both, and $y$ may affect $x$. A control that $x$ or $y$ "
        "affects can itself bring in a bias. To rule these out takes knowledge of how the data "
        "arose, such as that $x$ was assigned at random.",
    )
