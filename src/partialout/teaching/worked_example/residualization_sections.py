"""The worked example's sections that partial the controls out of y, x and the instrument."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from partialout.diagnostics.base import build_table_from_columns
from partialout.estimation.equations import FittedEquation
from partialout.interpretation.labels import format_level_names
from partialout.rendering.documents import Equation, Math
from partialout.rendering.numbers import format_number, format_percent
from partialout.teaching.worked_example.compute import RowGroups
from partialout.teaching.worked_example.notation import (
    COMBINING_HAT,
    MAX_EQUATION_CONTROLS,
    MAX_TABULATED_CONTROLS,
    Notation,
    SectionElement,
    TableColumn,
    build_number_column,
    escape_dollar_signs,
    format_operand,
)
from partialout.teaching.worked_example.rounding import (
    FLOAT_DIGITS,
    format_rounded,
    format_rounded_column,
    format_value,
    round_values,
)
from partialout.text_formatting import format_count, format_list


def iter_fixed_effects_section(notation: Notation) -> Iterator[SectionElement]:
    """Yield the section that subtracts the group means or fitted fixed effects from y and x."""
    calculation, fit = notation.calculation, notation.fit
    if calculation.row_groups is None:
        effect_list, varying_slope_clause = (
            escape_dollar_signs(
                format_list(map(notation.format_name, fit.sample.absorbed_effects))
            ),
            "",
        )
        if any(
            absorbed_effect.effect.varying_slopes for absorbed_effect in fit.sample.absorbed_effects
        ):
            varying_slope_clause = (
                " (and that column times each variable on which a group has its own slope)"
            )
        yield (
            f"Absorbing {effect_list} is the same as controlling for a 0/1 column for each "
            f"group{varying_slope_clause}. Write ${notation.format_mean_symbol(fit.y_index)}$ for "
            "a row's fitted value when $y$ is regressed on those columns alone, and likewise for "
            "every other variable. These are solved for together, since subtracting one set of "
            "group means after another would in general leave some of the effects in."
        )
    else:
        absorbed_effect = fit.sample.absorbed_effects[0]
        yield (
            f"Giving each of the {format_count(absorbed_effect.group_count, 'group')} of "
            f"{escape_dollar_signs(notation.format_name(absorbed_effect))} its own intercept is "
            f"the same as subtracting the group's {'weighted ' * notation.is_weighted}mean from "
            "every variable. Rows are then compared only with rows of the same group."
        )
        yield from _iter_group_mean_table(notation, calculation.row_groups)
    columns = (
        [] if calculation.row_groups is None else [TableColumn("g", calculation.row_groups.names)]
    )
    for column_index in (fit.y_index, fit.x_index):
        mean_column = build_number_column(
            notation.format_mean_symbol(column_index),
            calculation.subtracted_means[column_index],
            decimals=notation.rounded.decimals[column_index],
        )
        columns += [
            notation.build_value_column(column_index),
            mean_column,
            notation.build_deviation_column(column_index),
        ]
    yield from notation.build_row_table(*columns)


def _iter_group_mean_table(notation: Notation, groups: RowGroups) -> Iterator[SectionElement]:
    """Yield a table with the size and the column means of each group in `groups`.

    The means are those of y, x and up to `MAX_TABULATED_CONTROLS` controls. Yield nothing if no
    rows are displayed.
    """
    calculation, fit = notation.calculation, notation.fit
    first_rows = groups.first_rows
    if not len(first_rows):
        return
    means = calculation.subtracted_means[:, first_rows]
    column_indices = [fit.y_index, fit.x_index, *notation.control_indices[:MAX_TABULATED_CONTROLS]]
    yield build_table_from_columns(
        (Math("g"), (groups.names[row] for row in first_rows)),
        ("rows", map(format_number, groups.sizes[first_rows])),
        *(
            (
                Math(notation.format_mean_symbol(column_index)),
                format_rounded_column(
                    round_values(means[column_index], notation.rounded.decimals[column_index])
                ),
            )
            for column_index in column_indices
        ),
        caption="The means of the groups in the rows shown:",
    )


def iter_residualization_section(notation: Notation, target_index: int) -> Iterator[SectionElement]:
    """Yield the section that regresses the column `target_index` on the controls.

    The column is y, x or the instrument. The section gives the fitted equation and a table of
    residuals, and interprets the largest displayed residual if it is nonzero. For x in a least
    squares fit with covariates, it also states the share of the variance that remains.
    """
    calculation, fit = notation.calculation, notation.fit
    regression, residual_symbol = (
        calculation.control_regressions[target_index],
        notation.format_residual_symbol(target_index),
    )
    rounded = notation.rounded
    equation, residuals = rounded.equations[target_index], rounded.residuals[target_index]
    symbol, fitted_symbol = (
        notation.format_symbol(target_index),
        notation.format_symbol(target_index, COMBINING_HAT),
    )
    yield from _iter_regression_introduction(notation, target_index, equation)
    yield Equation(
        f"{fitted_symbol} = "
        f"{notation.format_fitted_line(target_index, equation, notation.control_indices)}"
    )
    yield from _iter_level_means(notation, target_index)
    residual_description = (
        "that this does not predict" if notation.has_covariates else "above or below its mean"
    )
    yield (
        f"The residual ${residual_symbol} = {symbol} - {fitted_symbol}$ is the part of ${symbol}$ "
        f"{residual_description}."
    )
    # It is the weighted residuals that sum to zero.
    residual_total = "" if notation.is_weighted else format_value(regression.residual_sum)
    yield from notation.build_row_table(
        *notation.control_columns,
        notation.build_value_column(target_index),
        notation.build_fitted_column(target_index),
        replace(notation.build_residual_column(target_index), total=residual_total),
    )
    if residuals.any():
        row = int(np.abs(residuals).argmax())
        value, residual = rounded.values[target_index][row], residuals[row]
        fitted_value = rounded.fitted_values[target_index][row]
        predictor_text = (
            f"from {escape_dollar_signs(format_list(notation.covariate_names, 3))}"
            if notation.has_covariates
            else "by the mean"
        )
        yield (
            f"Row {escape_dollar_signs(calculation.row_labels[row])} has ${symbol} = "
            f"{format_rounded(value)}$, where ${format_rounded(fitted_value)}$ "
            f"is predicted {predictor_text}. Its residual, ${format_rounded(residual)}$, says that "
            f"its {notation.format_column_reference(target_index)} is "
            f"{notation.format_residual_magnitude(target_index, residual)} "
            f"{'higher' if residual > 0 else 'lower'} than expected."
        )
    if target_index == fit.x_index and notation.has_covariates and calculation.instrument is None:
        yield (
            f"The residuals keep {format_percent(calculation.x_residual_share)} of the variance "
            "of $x$. The adjusted slope rests on that part alone."
        )


def format_residualization_heading(notation: Notation, target_index: int) -> str:
    """Return the heading of the section that residualizes the column `target_index`."""
    return (
        f"Remove the {'controls' if notation.has_covariates else 'mean'} from "
        f"${notation.format_symbol(target_index)}$"
    )


def _iter_regression_introduction(
    notation: Notation, target_index: int, equation: FittedEquation
) -> Iterator[SectionElement]:
    """Yield the text that introduces `equation`, with its derivation if there is one control."""
    symbol, weight_adjective = (
        notation.format_symbol(target_index),
        "weighted " * notation.is_weighted,
    )
    if len(notation.control_indices) == 1:
        yield from _iter_simple_regression_steps(notation, target_index, equation)
    elif notation.control_indices:
        yield (
            f"Regress ${symbol}$ on the {len(notation.control_indices):,} control columns at "
            f"once, by {weight_adjective}least squares, leaving "
            f"${'x' if target_index == notation.fit.y_index else 'y'}$ out:"
        )
    elif notation.has_fixed_effects:
        yield f"With no other control, the groups alone predict ${symbol}$:"
    else:
        yield f"With no controls, the best prediction of ${symbol}$ is its {weight_adjective}mean:"


def _iter_simple_regression_steps(
    notation: Notation, target_index: int, equation: FittedEquation
) -> Iterator[SectionElement]:
    """Yield the derivation of `equation`, a regression on one control, from sums of deviations."""
    calculation, (z_index,) = notation.calculation, notation.control_indices
    symbol, control_symbol = notation.format_symbol(target_index), notation.format_symbol(z_index)
    cross_product, z_squares = (
        calculation.cross_products[z_index, target_index],
        calculation.cross_products[z_index, z_index],
    )
    means = {
        index: round(float(calculation.means[index]), notation.rounded.decimals[index])
        for index in (z_index, target_index)
    }
    if notation.has_fixed_effects:
        yield f"Regress what is left of ${symbol}$ on what is left of ${control_symbol}$."
    else:
        mean_texts = (
            f"${notation.format_mean_symbol(index)} = {format_rounded(mean)}$"
            for index, mean in means.items()
        )
        yield (
            f"Regress ${symbol}$ on ${control_symbol}$. Start from the deviations from the "
            f"{'weighted ' * notation.is_weighted}means, {' and '.join(mean_texts)}."
        )
    product_term, square_term = (
        notation.format_deviation_symbol(z_index) + notation.format_deviation_symbol(target_index),
        f"{notation.format_deviation_symbol(z_index)}²",
    )
    yield from notation.build_row_table(
        *(
            []
            if notation.has_fixed_effects
            else [notation.build_value_column(z_index), notation.build_value_column(target_index)]
        ),
        notation.build_deviation_column(z_index),
        notation.build_deviation_column(target_index),
        notation.build_product_column(
            product_term,
            calculation.deviations[z_index] * calculation.deviations[target_index],
            cross_product,
        ),
        notation.build_product_column(square_term, calculation.deviations[z_index] ** 2, z_squares),
        show_weights=True,
    )
    slope = equation.coefficients[z_index]
    digits = max(len(np.format_float_scientific(abs(slope)).partition("e")[0]) - 1, 4)
    ratio_text = notation.format_sum_ratio(
        product_term, square_term, (cross_product, z_squares), digits
    )
    yield Equation(f"slope = {ratio_text} = {format_rounded(slope)}")
    if not notation.has_fixed_effects:
        yield Equation(
            f"intercept = {notation.format_mean_symbol(target_index)} - slope × "
            f"{notation.format_mean_symbol(z_index)} = "
            f"{format_rounded(means[target_index])} - {format_operand(slope, FLOAT_DIGITS)} × "
            f"{format_operand(means[z_index], FLOAT_DIGITS)} = {format_rounded(equation.intercept)}"
        )


def _iter_level_means(notation: Notation, target_index: int) -> Iterator[SectionElement]:
    """Yield a sentence and a table of the mean of column `target_index` at each control level.

    This applies only if the fitted values equal those means: the single control is categorical, and
    neither fixed effects nor other levels of x are partialled out. Otherwise yield nothing, as also
    when the control has a redundant dummy or more than `MAX_EQUATION_CONTROLS` dummies.
    """
    if notation.has_fixed_effects or [term.kind for term in notation.fit.controls] != ["category"]:
        return
    (term,) = notation.fit.controls
    if (
        notation.other_level_phrases
        or not 0 < len(term.levels) - 1 == len(notation.control_indices) <= MAX_EQUATION_CONTROLS
    ):
        return
    means = notation.calculation.compute_level_means(target_index)
    cells = format_rounded_column(round_values(means, notation.rounded.decimals[target_index]))
    yield (
        f"With {escape_dollar_signs(notation.format_name(term))} as the only control, the fitted "
        f"value is simply the {'weighted ' * notation.is_weighted}mean of "
        f"${notation.format_symbol(target_index)}$ in the row's own category:"
    )
    yield build_table_from_columns(
        (notation.format_name(term), format_level_names(notation.fit, term, term.levels)),
        (Math(notation.format_symbol(target_index, COMBINING_HAT)), cells),
    )
