"""The scale and the label of the outcome's means, which tables and plots share."""

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_binary_column
from partialout.interpretation.labels import LOG_BASES, format_axis_label, unwrap_expression
from partialout.interpretation.units import build_unit_formatter, format_outcome_condition
from partialout.rendering.numbers import append_unit


def has_geometric_means(fit: FittedModel) -> bool:
    """Return whether the outcome's means are displayed as geometric means.

    That is the case if y is a logarithm, unless it is centered or computed with `log1p`.
    """
    y_factor = fit.y_term.term.factors[0]
    return build_unit_formatter(fit).is_relative and not (
        y_factor.is_call_to("center") or unwrap_expression(y_factor).is_call_to("log1p")
    )


def format_mean_axis_label(fit: FittedModel) -> str:
    """Return the label of an axis of the outcome's shares, means or geometric means."""
    if is_binary_column(fit, fit.y_index):
        return append_unit(f"Share with {format_outcome_condition(fit)}", "%")
    if not has_geometric_means(fit):
        return f"{format_axis_label(fit, fit.y_term)}, mean"
    y_factor = unwrap_expression(fit.y_term.term.factors[0])
    quantity_label = (
        format_axis_label(fit, y_factor.children[0])
        if y_factor.is_call_to(*LOG_BASES)
        else build_unit_formatter(fit).subject
    )
    return f"{quantity_label}, geometric mean"
