"""The worked example's sections on the slope, its proof, the full model and the standard error."""

from collections.abc import Iterator
from math import isclose, isnan

import numpy as np

from partialout.diagnostics.headline import format_slope_sentence
from partialout.estimation.slope import InvertedTestSlope
from partialout.interpretation.labels import format_covariance_label
from partialout.interpretation.units import format_confidence_level, format_confidence_set
from partialout.rendering.documents import Code, Equation, Math, Paragraph, Strong, Table, Text
from partialout.rendering.numbers import format_percent
from partialout.teaching.worked_example.compute import CombinedInstrument
from partialout.teaching.worked_example.notation import (
    COMBINING_BAR,
    COMBINING_HAT,
    MAX_EQUATION_CONTROLS,
    Notation,
    SectionElement,
    TableColumn,
    build_number_column,
    escape_dollar_signs,
    format_operand,
    format_signed_term,
)
from partialout.teaching.worked_example.rounding import format_rounded_column, format_value
from partialout.text_formatting import format_count


def _build_slope_columns(notation: Notation) -> list[TableColumn]:
    """Return the table columns of r_x, r_y and the summands of the slope, with their exact sums."""
    calculation, fit = notation.calculation, notation.fit
    totals = calculation.slope_numerator, calculation.slope_denominator
    return [
        *map(notation.build_residual_column, (fit.x_index, fit.y_index)),
        *notation.build_ratio_columns([format_value(total, 5) for total in totals]),
    ]


def iter_slope_section(notation: Notation) -> Iterator[SectionElement]:
    """Yield the section that computes the slope by regressing y's residuals on x's residuals."""
    calculation, sums = (
        notation.calculation,
        (notation.calculation.slope_numerator, notation.fit.regression.x_residual_ss),
    )
    yield (
        f"Both residuals have a {'weighted ' * notation.is_weighted}mean of zero, so the line of "
        "$r_y$ on $r_x$ passes through the origin, and its slope $b$ is a ratio of two sums."
    )
    yield from notation.build_row_table(*_build_slope_columns(notation), show_weights=True)
    yield Equation(
        "b = "
        f"{notation.format_sum_ratio(notation.numerator_term, notation.denominator_term, sums)} = "
        f"{format_value(calculation.slope)}"
    )
    yield Paragraph(Strong(format_slope_sentence(notation.fit)))
    degenerate_case = "$x$ is constant. Then there is nothing to compare"
    if notation.has_covariates:
        degenerate_case = (
            "the controls predict $x$ perfectly. Then $x$ never varies apart from them"
        )
    yield (
        "The denominator must be positive. It is a sum of squares, so it is zero only if every "
        f"$r_x$ is zero: that is, if {degenerate_case}, and every slope fits equally well."
    )


def iter_fwl_proof_section(notation: Notation) -> Iterator[SectionElement]:
    """Yield the proof that the slope minimizes the full model's sum of squared errors."""
    calculation, regression = notation.calculation, notation.fit.regression
    other_coefficients = "the other coefficients" if notation.has_covariates else "the intercept"
    yield (
        "The full regression chooses all its coefficients to make the sum of squared errors "
        "smallest. Try any value $c$ as the coefficient of $x$. The best choice of "
        f"{other_coefficients} then comes from regressing $y - c x$ on "
        f"{'the controls' if notation.has_covariates else 'a constant'}, which leaves $r_y - c "
        "r_x$. So the squared error depends on $c$ alone:"
    )
    yield Equation(
        f"S(c) = {notation.sum_prefix}(r_y - c r_x)² = {notation.sum_prefix}r_y² - 2c "
        f"{notation.sum_prefix}r_x r_y + c² {notation.sum_prefix}r_x²"
    )
    quadratic_coefficient = format_signed_term(regression.x_residual_ss, 5)
    linear_coefficient = format_signed_term(-2 * calculation.slope_numerator, 5)
    yield Equation(
        f"S(c) = {format_value(regression.y_residual_ss, 5)}{linear_coefficient} "
        f"c{quadratic_coefficient} c² = "
        f"{format_value(regression.residual_ss, 5)}{quadratic_coefficient} "
        f"(c{format_signed_term(-calculation.slope)})²"
    )
    yield (
        "The last term is never negative, and is zero only at $c = "
        f"{format_value(calculation.slope)}$. So $b$ is the full regression's coefficient of "
        "$x$. This is the Frisch–Waugh–Lovell theorem."
    )


def iter_combined_instrument_section(
    notation: Notation, instrument: CombinedInstrument
) -> Iterator[SectionElement]:
    """Yield the section that combines several instruments by their first-stage coefficients."""
    expression = ""
    for column_index, coefficient in list(instrument.coefficients.items())[:MAX_EQUATION_CONTROLS]:
        expression += (
            f"{format_signed_term(coefficient) if expression else format_value(coefficient)} × "
            f"{notation.format_symbol(column_index)}"
        )
    yield (
        "Regress $x$ on the instruments and the controls together. The instruments' part of that "
        "equation is one combined instrument:"
    )
    yield Equation(
        f"v = {expression}{' + …' * (len(instrument.coefficients) > MAX_EQUATION_CONTROLS)}"
    )
    yield (
        "Remove the controls from $v$ as from $x$ and $y$, and call what is left $r_v$. Since $v$ "
        "is in the units of $x$, its first stage has a slope of 1."
    )


def iter_iv_ratio_section(
    notation: Notation, instrument: CombinedInstrument
) -> Iterator[SectionElement]:
    """Yield the section that divides the reduced-form slope by the first-stage slope."""
    calculation, reduced_form = notation.calculation, notation.calculation.reduced_form_slope
    yield from notation.build_row_table(
        TableColumn("r_v", format_rounded_column(notation.instrument_residuals)),
        *_build_slope_columns(notation),
        notation.build_product_column("r_v²", instrument.residuals**2, instrument.residual_squares),
        show_weights=True,
    )
    for name, symbol, variable, product_sum, slope in (
        ("first stage", "p", "x", calculation.slope_denominator, instrument.first_stage_slope),
        ("reduced form", "q", "y", calculation.slope_numerator, reduced_form),
    ):
        yield f"The {name} says how far ${variable}$ moves with one unit of $v$:"
        ratio_text = notation.format_sum_ratio(
            f"r_v r_{variable}", "r_v²", (product_sum, instrument.residual_squares)
        )
        yield Equation(f"{symbol} = {ratio_text} = {format_value(slope)}")
    yield (
        "If $v$ moves $y$ only by moving $x$, the slope for one unit of $x$ is the second over "
        "the first:"
    )
    slope_ratio_text = (
        f"[{format_value(reduced_form)}] / [{format_operand(instrument.first_stage_slope)}]"
    )
    yield Equation(f"b = [q] / [p] = {slope_ratio_text} = {format_value(calculation.slope)}")
    yield Paragraph(Strong(format_slope_sentence(notation.fit)))


def iter_full_model_section(notation: Notation) -> Iterator[SectionElement]:
    """Yield the full model's equation, its residuals and the check of their orthogonality."""
    calculation, fit, fitted_symbol = notation.calculation, notation.fit, f"y{COMBINING_HAT}_full"
    yield "Put the two fitted equations and the slope together:"
    decimals = notation.rounded.count_residual_decimals(fit.y_index, calculation.full_regression)
    equation_text = notation.format_fitted_line(
        fit.y_index,
        notation.rounded.round_equation(calculation.full_regression.fitted_line, decimals),
        [fit.x_index, *notation.control_indices],
    )
    yield Equation(
        f"{fitted_symbol} = y{COMBINING_HAT} + b (x - x{COMBINING_HAT}) = {equation_text}"
    )
    if len(notation.control_indices) > MAX_EQUATION_CONTROLS:
        yield Paragraph(Code("summary()"), " lists every coefficient.")
    yield (
        f"Its residuals $e = y - {fitted_symbol}$ differ from $r_y$, which still holds the part "
        "that goes with $x$. Taking that out gives $e = r_y - b r_x$."
    )
    residual_ss = fit.regression.residual_ss
    values_by_symbol = {
        "y": calculation.values[fit.y_index],
        fitted_symbol: calculation.full_fitted_values,
        "r_y": calculation.y_residuals,
        "b r_x": calculation.slope * calculation.x_residuals,
        "e": calculation.full_regression.residuals,
    }
    yield from notation.build_row_table(
        *(build_number_column(*item, decimals=decimals) for item in values_by_symbol.items()),
        notation.build_product_column("e²", calculation.full_regression.residuals**2, residual_ss),
        show_weights=True,
    )
    orthogonality_text = (
        "least squares leaves residuals that are orthogonal to the intercept and to every predictor"
        if calculation.instrument is None
        else "the residuals are orthogonal to the intercept, the controls and the instrument, "
        "though not to x"
    )
    yield f"Check: {orthogonality_text}, so each of these sums should be zero."
    rows: list[list[Text]] = [
        [name, Math(notation.sum_prefix + term), format_value(total)]
        for name, term, total in _iter_orthogonality_checks(notation)
    ]
    yield Table(["", "sum", "value"], rows, "llr")


def _iter_orthogonality_checks(notation: Notation) -> Iterator[tuple[str, str, float]]:
    """Yield (label, summand expression, value) for each sum of errors that should be zero.

    The sums are those of the full model's errors, alone and multiplied by each regressor that they
    are orthogonal to. Controls beyond `MAX_EQUATION_CONTROLS` share one entry with their largest
    absolute sum, and so do the fixed-effect groups.
    """
    calculation, fit = notation.calculation, notation.fit
    yield "Intercept", "e", calculation.full_regression.residual_sum
    # Of several instruments, only their combination is orthogonal to the errors.
    focal_indices = (
        [fit.x_index]
        if calculation.instrument is None
        else sorted(set(calculation.control_regressions) - {fit.x_index, fit.y_index})
    )
    for column_index in (*focal_indices, *notation.control_indices[:MAX_EQUATION_CONTROLS]):
        yield (
            notation.format_name(column_index),
            f"{notation.format_symbol(column_index)} e",
            calculation.error_cross_products[column_index],
        )
    if remaining_indices := notation.control_indices[MAX_EQUATION_CONTROLS:]:
        max_product = np.abs(calculation.error_cross_products[remaining_indices]).max()
        yield f"Largest of {format_count(len(remaining_indices), 'other')}", "z e", max_product
    if notation.has_fixed_effects:
        yield "Largest within a group", "e", calculation.max_group_error_sum


def iter_standard_error_section(notation: Notation) -> Iterator[SectionElement]:
    """Yield the section that derives the classical standard error and gives the fit's interval.

    If the fit uses another covariance estimator, its standard error is stated too. The derivation
    is omitted without residual degrees of freedom. If the fit has no standard error, a sentence
    that says so replaces the interval.
    """
    fit = notation.fit
    if not isnan(notation.calculation.classical_se):
        yield from _iter_classical_se_steps(notation)
    if isnan(fit.adjusted_slope.se):
        yield "The fit reports no standard error. The note at the top says why."
        return
    if not fit.covariance_estimator.is_classical:
        yield (
            "That formula takes the rows to be independent, with errors of one variance. The fit "
            f"does not assume this, and reports ${format_value(fit.adjusted_slope.se)}$ instead: "
            f"{escape_dollar_signs(format_covariance_label(fit))}."
        )
    text = (
        f"The fit's {format_confidence_level(fit)} interval is "
        f"{format_confidence_set(fit.adjusted_slope)}."
    )
    if isinstance(fit.adjusted_slope, InvertedTestSlope):
        text += f" It comes from the {fit.adjusted_slope.test_name} test, not the standard error."
    yield text


def _iter_classical_se_steps(notation: Notation) -> Iterator[SectionElement]:
    """Yield the degrees of freedom and the calculation of the classical standard error."""
    calculation, fit = notation.calculation, notation.fit
    se, df, n = calculation.classical_se, fit.residual_df, fit.sample.observation_count
    residual_ss, x_residual_ss = fit.regression.residual_ss, fit.regression.x_residual_ss
    yield (
        f"The full model estimates {fit.full_rank:,} coefficients from {n:,} "
        f"{'rows' if n == fit.sample.row_count else 'counted rows'}, which leaves "
        f"{format_count(df, 'degree')} of freedom (df)."
    )
    denominator_term = (
        f"{notation.sum_prefix}r_x²"
        if calculation.instrument is None
        else f"p² {notation.sum_prefix}r_v²"
    )
    yield Equation(
        f"SE² = [{notation.sum_prefix}e²] / [df × {denominator_term}] = "
        f"[{format_value(residual_ss, 5)}] / [{df:,} × {format_value(x_residual_ss, 5)}] = "
        f"{format_value(se**2)}"
    )
    text, naive_se = (
        f"So the classical standard error is ${format_value(se)}$.",
        calculation.naive_se,
    )
    if format_value(naive_se) != format_value(se) and calculation.instrument is None:
        text += (
            f" A program given only $r_y$ and $r_x$, and no intercept, would count {n - 1:,} "
            f"degrees of freedom and report ${format_value(naive_se)}$, which is too small."
        )
    yield text


def iter_y_only_adjustment_section(notation: Notation) -> Iterator[SectionElement]:
    """Yield the section on the mistake of partialling the controls out of y but not x."""
    calculation, deviation_symbol, residual_share = (
        notation.calculation,
        f"(x - x{COMBINING_BAR})",
        notation.calculation.x_residual_share,
    )
    yield (
        "It is tempting to remove the controls from $y$ only, and regress $r_y$ on the "
        "original $x$:"
    )
    sums = calculation.slope_numerator, calculation.x_total_squares
    ratio_text = notation.format_sum_ratio(f"{deviation_symbol} r_y", f"{deviation_symbol}²", sums)
    yield Equation(f"{ratio_text} = {format_value(calculation.y_only_adjusted_slope)}")
    if isclose(residual_share, 1, abs_tol=1e-12):
        yield (
            "Here that happens to be right, but only because the controls predict none of $x$. "
            "Where they predict some of it, the denominator is too large."
        )
    elif calculation.slope == 0:
        yield (
            "Here that happens to be right, but only because the numerator is zero. The "
            "denominator is too large, and would shrink any other slope towards zero."
        )
    else:
        yield (
            f"That is not the adjusted slope, ${format_value(calculation.slope)}$. The numerator "
            "is right, but the denominator counts all the variation in $x$, when only "
            f"{format_percent(residual_share)} of it is free of the controls. So the slope "
            f"shrinks towards zero: ${format_value(residual_share)} × "
            f"{format_operand(calculation.slope)} = "
            f"{format_value(calculation.y_only_adjusted_slope)}$."
        )
