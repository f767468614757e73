"""The forest plot of the groups' slopes."""

from dataclasses import replace
from math import isnan, nan

import numpy as np

from partialout.diagnostics.heterogeneity.compute import (
    UNDEFINED_SLOPE,
    Subgroup,
    select_reported_groups,
)
from partialout.diagnostics.heterogeneity.formatting import (
    format_covariance_note,
    format_grouping_names,
    format_size_shortfall,
    with_pooled_group,
)
from partialout.diagnostics.plot_helpers import build_confidence_set_marks, convert_slopes_to_units
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical
from partialout.estimation.slope import Slope
from partialout.interpretation.labels import (
    format_axis_label,
    format_baseline_label,
    format_covariate_list,
    format_display_name,
    format_instrument_names,
    get_contrast_names,
    get_slope_noun,
)
from partialout.interpretation.units import (
    UnitFormatter,
    build_unit_formatter,
    format_confidence_level,
)
from partialout.rendering import charts
from partialout.rendering.charts import (
    Chart,
    EstimateSeries,
    Intervals,
    Panel,
    Points,
    ReferenceLine,
    palette,
)
from partialout.rendering.numbers import format_p_value, typeset_minus_signs
from partialout.text_formatting import format_list, join_sentences

_MAX_LABELED_GROUPS = 60
_MAX_ROWS_WITH_RAW_SLOPES = 25


def build_heterogeneity_chart(
    fit: FittedModel, column: str, groups: list[Subgroup], equality_p: float
) -> Chart:
    """Return a forest plot of the slopes in the `groups` of `column`, in display units.

    Above `_MAX_LABELED_GROUPS` groups, the slopes are sorted and unlabeled. The slope of the pooled
    `fit` is a dashed line. The caption gives `equality_p` unless it is NaN.
    """
    unit_formatter = build_unit_formatter(fit)
    comparison_text = unit_formatter.comparison
    if is_x_categorical(fit):
        x_name = format_display_name(fit, fit.x_term)
        comparison_text = "{}: {} against {}".format(x_name, *get_contrast_names(fit))
    build_panel = _build_ranked_panel if len(groups) > _MAX_LABELED_GROUPS else _build_forest_panel
    panel = build_panel(
        fit,
        column,
        groups,
        f"{unit_formatter.format_axis_label('Difference in')}\n{comparison_text}",
    )
    pooled_line = ReferenceLine(
        "x", unit_formatter.to_display_value(fit.slope), dash="dashed", color=palette.ADJUSTED_COLOR
    )
    description = "A separate fit for each group"
    if fit.instruments:
        description += f", instrumented by {format_instrument_names(fit)}"
    if controls_text := format_covariate_list(fit):
        description += f", adjusted for {controls_text}"
    caption = join_sentences(
        f"{description}.",
        f"Bars are {format_confidence_level(fit)} intervals, and the dashed line is the pooled "
        f"{unit_formatter.value_name}.",
        format_covariance_note(groups),
        ""
        if isnan(equality_p)
        else f"Test of equality: {format_p_value(equality_p, with_prefix=True)}.",
    )
    return Chart([replace(panel, marks=[pooled_line, *panel.marks])], caption=caption)


def _build_forest_panel(
    fit: FittedModel, column: str, groups: list[Subgroup], x_label: str
) -> Panel:
    """Return a panel with a labeled row for each of `groups`, and one for the pooled `fit`."""
    displayed_groups = with_pooled_group(fit, groups)
    slopes = [displayed_group.adjusted_slope for displayed_group in displayed_groups]
    slopes_sorted_by_se = (
        sorted((slope for slope in slopes if slope.se > 0), key=lambda slope: slope.se) or slopes
    )
    unit_formatter = build_unit_formatter(fit).with_slope_precision(
        slopes_sorted_by_se[len(slopes_sorted_by_se) // 2]
    )
    plotted_fits = {fit, *(group.fit for group in select_reported_groups(groups))}
    value_labels = [
        f"{format_size_shortfall(fit)} for an interval"
        if group.fit and group.fit not in plotted_fits
        else _format_slope_label(unit_formatter, group.adjusted_slope)
        for group in displayed_groups
    ]
    row_fits = [
        displayed_group.fit if displayed_group.fit in plotted_fits else None
        for displayed_group in displayed_groups
    ]
    display_slopes, low, high = convert_slopes_to_units(
        unit_formatter,
        [row_fit.adjusted_slope if row_fit else UNDEFINED_SLOPE for row_fit in row_fits],
    )
    # A confidence set of several intervals is drawn by a separate mark.
    disjoint_slope_by_index = {
        index: slope for index, slope in enumerate(slopes) if len(slope.intervals) > 1
    }
    low[list(disjoint_slope_by_index)] = nan
    series = [EstimateSeries(display_slopes, low, high, value_labels=value_labels, gid="adjusted")]
    if (
        fit.has_adjustment
        and len(row_fits) <= _MAX_ROWS_WITH_RAW_SLOPES
        and not disjoint_slope_by_index
    ):
        raw_slope_arrays = convert_slopes_to_units(
            unit_formatter,
            [row_fit.raw_slope if row_fit else UNDEFINED_SLOPE for row_fit in row_fits],
        )
        baseline_label = format_baseline_label(fit)
        raw_series = EstimateSeries(
            *raw_slope_arrays, label=baseline_label, color=palette.RAW_COLOR, hollow=True, gid="raw"
        )
        series = [raw_series, replace(series[0], label="Adjusted")]
    panel = charts.build_forest_panel(
        [
            f"{displayed_group.label} (n = {displayed_group.row_count:,})"
            for displayed_group in displayed_groups
        ],
        series,
        x_label,
    )
    marks = [ReferenceLine("y", len(displayed_groups) - 1.5, dash="dotted"), *panel.marks]
    if disjoint_slope_by_index:
        marks.append(
            build_confidence_set_marks(
                disjoint_slope_by_index.items(), unit_formatter.to_display_value, horizontal=True
            )
        )
    if "^" in column:
        return replace(panel, marks=marks, y_label=format_list(format_grouping_names(fit, column)))
    return replace(panel, marks=marks, y_label=format_axis_label(fit, column))


def _build_ranked_panel(
    fit: FittedModel, column: str, groups: list[Subgroup], x_label: str
) -> Panel:
    """Return a panel of the slopes in ascending order, for `groups` too numerous to label."""
    slopes = [group.adjusted_slope for group in select_reported_groups(groups)]
    slopes.sort(key=lambda slope: slope.slope)
    display_slopes, low, high = convert_slopes_to_units(build_unit_formatter(fit), slopes)
    ranks = np.arange(1.0, len(slopes) + 1)
    marks: list[charts.Mark] = [
        ReferenceLine("x", 0),
        Intervals(ranks, low, high, horizontal=True, color=palette.SKY),
        Points(display_slopes, ranks, size=3, gid="adjusted"),
    ]
    grouping_text = format_list(format_grouping_names(fit, column))
    return Panel(marks, x_label, f"{grouping_text}, in order of {get_slope_noun(fit)}")


def _format_slope_label(unit_formatter: UnitFormatter, slope: Slope) -> str:
    """Return `slope` as a label such as "−19.7% (−22.2% to −17.1%)", in display units.

    The interval is included only if it is a single finite interval of positive width. A NaN
    standard error appends "(no interval)" instead, and a NaN slope returns "not fitted". The only
    unit printed is the percent sign, because the axis label names the others.
    """
    if isnan(slope.slope):
        return "not fitted"
    text = unit_formatter.format_signed(slope.slope)
    if slope.se > 0 and np.isfinite(slope.ci).all() and len(slope.intervals) == 1:
        text += f" ({unit_formatter.format_signed_interval(slope)})"
    elif isnan(slope.se):
        text += " (no interval)"
    return typeset_minus_signs(text).replace("-", "−")
