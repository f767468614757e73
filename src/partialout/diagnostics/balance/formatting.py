"""The labels and formatted values that the balance result and its plot share."""

import numpy as np

from partialout.diagnostics.balance.compute import ImpliedWeights, get_removed_center
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_column_term, is_binary_column
from partialout.formula.expressions import iter_nodes
from partialout.interpretation.labels import (
    format_display_name,
    format_level_names,
    get_contrast_names,
    get_term_condition,
)
from partialout.interpretation.units import format_level_phrases, has_generic_level
from partialout.rendering.numbers import format_number
from partialout.sample import DesignTerm


def format_control_names(fit: FittedModel, implied_weights: ImpliedWeights) -> list[str]:
    """Return the display name of each control in `implied_weights.columns`.

    An entry that is a categorical term is named after its reference level, as in "job: clerk". A
    term that is computed from a centered column, such as its square, is marked "(centred)".
    """

    def format_suffix(column: int | DesignTerm) -> str:
        if not isinstance(column, int):
            return f": {format_level_names(fit, column, column.levels)[0]}"
        factors = find_column_term(fit, column).term.factors
        is_centered = any(
            node.is_call_to("center") for factor in factors for node in iter_nodes(factor)
        )
        return " (centred)" * (is_centered and get_removed_center(fit, column) is None)

    return [
        format_display_name(fit, column) + format_suffix(column)
        for column in implied_weights.columns
    ]


def format_control_mean(
    fit: FittedModel, implied_weights: ImpliedWeights, control_index: int, mean: float
) -> str:
    """Format `mean` for the control at `control_index`: as a percentage, a date or a number."""
    column = implied_weights.columns[control_index]
    if not isinstance(column, int) or is_binary_column(fit, column):
        return f"{mean:z.1%}"
    if find_column_term(fit, column).kind == "date":
        return str(np.datetime64(round(mean), "D"))
    standard_deviation = implied_weights.standard_deviations[control_index]
    # Enough digits to show a tenth of the standard deviation, as for a year.
    digit_count = int(np.log10(max(abs(mean) / standard_deviation, 1))) + 3
    return format_number(mean * (abs(mean) > 1e-9 * standard_deviation), digit_count)


def format_effective_size(effective_size: float) -> str:
    """Format `effective_size` with at least two significant digits."""
    return format_number(effective_size, 2)


def format_side_condition(fit: FittedModel, side_index: int) -> str:
    """Return the phrase that identifies a side's rows, such as "for Female" or "where treat is 0".

    `side_index` is 0 for the focal level of x, and 1 for the reference level.
    """
    if (condition := get_term_condition(fit.x_term)) is not None:
        return "elsewhere" if side_index else f"where {format_display_name(fit, condition)}"
    level_names = get_contrast_names(fit)
    return format_level_phrases(fit, level_names[:: -1 if side_index else 1])[0]


def format_side_names(fit: FittedModel) -> list[str]:
    """Return the display names of the focal level and the reference level of x.

    A level that is only a code is qualified, as in "treat = 1". If x is a condition, the names are
    the condition and "elsewhere".
    """
    x_name = format_display_name(fit, fit.x_term)
    if get_term_condition(fit.x_term) is not None:
        return [x_name, "elsewhere"]
    level_names = get_contrast_names(fit)
    return [
        f"{x_name} = {name}" if has_generic_level(level_names) else name for name in level_names
    ]
