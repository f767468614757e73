"""The text of a fit's plots: axis labels, tick labels, slope annotations and captions."""

from math import floor, isnan, log10

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_column_term, is_binary_column
from partialout.estimation.slope import InvertedTestSlope, Slope
from partialout.interpretation.estimator_labels import format_estimator_alternatives
from partialout.interpretation.labels import (
    format_axis_label,
    format_display_name,
    format_level_names,
)
from partialout.interpretation.units import format_confidence_level, format_confidence_set
from partialout.plotting.compute.views import AxisVariable
from partialout.rendering.numbers import append_unit, format_number, typeset_minus_signs
from partialout.text_formatting import format_count


def format_slope_with_error(slope: Slope) -> str:
    """Format `slope` and its standard error, as in "0.200 (SE 0.0175)".

    A NaN standard error is written "no standard error". An `InvertedTestSlope`, which results from
    a weak instrument, is followed by its confidence set instead.
    """
    se_text = (
        "no standard error"
        if isnan(slope.se)
        else f"SE {format_number(slope.se, 3, trim_zeros=False)}"
    )
    digit_count = 3
    # Round at the standard error's second significant digit.
    if slope.slope and slope.se > 0:
        digit_count = min(max(floor(log10(abs(slope.slope))) - floor(log10(slope.se)) + 2, 3), 6)
    slope_text = format_number(slope.slope, digit_count, trim_zeros=False)
    if isinstance(slope, InvertedTestSlope):
        return typeset_minus_signs(f"{slope_text} {format_confidence_set(slope, 2)}")
    return typeset_minus_signs(f"{slope_text} ({se_text})")


def format_plot_axis_label(
    fit: FittedModel, axis: AxisVariable, *, omit_transform: bool = False
) -> str:
    """Return the label of `axis`: the variable's name and unit, then a transformation suffix.

    If `omit_transform` is True, a residual or predicted variable is labeled like the unchanged
    data, and an instrumented variable keeps its suffix. An axis that shows category levels is
    labeled with the term's name alone.
    """
    variable_label = format_axis_label(fit, axis.column)
    term = find_column_term(fit, axis.column)
    if axis.transform == "level" or (
        not fit.instruments
        and term is fit.x_term
        and len(term.levels) == 2
        and (omit_transform or axis.transform == "data")
        and axis.includes_mean
    ):
        return format_axis_label(fit, term)  # Its ticks name the levels.
    if term.kind == "date":
        variable_label = format_display_name(fit, axis.column)
        variable_label = (
            variable_label if is_date_axis(fit, axis) else append_unit(variable_label, "days")
        )
    if axis.transform == "instrumented":
        return f"{variable_label}, instrumented"
    if omit_transform or axis.transform == "data":
        return variable_label if axis.includes_mean else f"{variable_label}, centred"
    if axis.transform == "predicted":
        return f"{variable_label}, as the controls predict it"
    return f"{variable_label}, residual{' + mean' if axis.includes_mean else ''}"


def is_date_axis(fit: FittedModel, axis: AxisVariable) -> bool:
    """Return whether `axis` shows dates. A centered date column shows numbers of days instead."""
    return find_column_term(fit, axis.column).kind == "date" and axis.includes_mean


def build_level_ticks(fit: FittedModel, axis: AxisVariable) -> list[tuple[float, str]] | None:
    """Return (position, label) for each level that `axis` shows, or None if it shows no levels.

    An axis shows levels if its transform is "level", or if it shows a binary column that is neither
    transformed nor centered.
    """
    term = find_column_term(fit, axis.column)
    if axis.transform == "level":
        return [
            (float(index), name)
            for index, name in enumerate(format_level_names(fit, term, term.levels))
        ]
    if axis.transform != "data" or not axis.includes_mean or not is_binary_column(fit, axis.column):
        return None
    levels = term.levels or (("False", "True") if term.kind == "boolean" else ("0", "1"))
    level_names = format_level_names(fit, term, levels)
    return [
        (0.0, level_names[0] if len(levels) == 2 else "other"),
        (1.0, level_names[axis.column - term.columns.stop]),
    ]


def format_band_caption(
    fit: FittedModel, slopes: list[Slope], *, height_error_flags: set[bool]
) -> str:
    """Return the caption sentence that explains the bands of `slopes`, and their estimators.

    `height_error_flags` contains True if some band includes the uncertainty of its line's height,
    and False if some band shows only the uncertainty of its slope.
    """
    subject = "Each band" if len(slopes) > 1 else "The band"
    confidence_level = format_confidence_level(fit)
    predicate = f"is its line’s {confidence_level} interval"
    if height_error_flags == {False}:
        predicate = f"spans the slope’s {confidence_level} interval"
    elif False in height_error_flags:
        predicate += " or, where it pinches, its slope’s"
    return f"{subject} {predicate}; errors are {format_estimator_alternatives(fit, slopes)}."


def format_marker_area_caption(fit: FittedModel) -> str:
    """Return the caption sentence that says whether marker area shows weight or row count."""
    weight_column = fit.sample.spec.weight_column
    if weight_column is None:
        return "Marker area shows the number of rows."
    return f"Marker area shows the weight, {format_display_name(fit, weight_column)}."


def format_trimmed_row_count(row_count: int, is_upper_bound: bool = False) -> str:
    """Return a clause, without a period, that reports `row_count` rows outside the axis ranges.

    If `is_upper_bound` is True, the clause starts with "Up to".
    """
    verb = "lies" if row_count == 1 else "lie"
    return (
        f"{'Up to ' if is_upper_bound else ''}{format_count(row_count, 'row')} {verb} beyond the "
        "frame"
    )
