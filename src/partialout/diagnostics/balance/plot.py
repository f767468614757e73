"""The balance charts: standardized control means, effective sample sizes, or panel weights."""

from dataclasses import replace
from functools import partial

import numpy as np

from partialout.diagnostics.balance.compute import ImpliedWeights
from partialout.diagnostics.balance.formatting import (
    format_control_mean,
    format_control_names,
    format_effective_size,
    format_side_condition,
    format_side_names,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.panel_weights import PanelWeights
from partialout.interpretation.labels import (
    format_axis_label,
    format_display_name,
    format_level_names,
    format_panel_rows,
)
from partialout.rendering import charts
from partialout.rendering.charts import Chart, EstimateSeries, Panel, palette
from partialout.rendering.numbers import format_percent, typeset_minus_signs

_MAX_PLOTTED_CONTROLS = 20
_MIN_AXIS_LIMIT = 0.25  # In standard deviations, so that small differences are not magnified.


def build_balance_chart(
    fit: FittedModel, implied_weights: ImpliedWeights, panel_weights: PanelWeights | None
) -> Chart:
    """Return the chart of the implied regression weights of `fit`.

    The chart is a heat map of `panel_weights` if they are given. Otherwise it shows the control
    means or, without controls, the effective sample sizes.
    """
    if panel_weights is not None:
        return _build_weight_heat_map(
            fit, panel_weights, implied_weights.contrast_sides[0].negative_weight_sum
        )
    if implied_weights.columns:
        return _build_control_means_chart(fit, implied_weights)
    return _build_effective_size_chart(fit, implied_weights)


def _build_control_means_chart(fit: FittedModel, implied_weights: ImpliedWeights) -> Chart:
    """Return a Love plot of the standardized means of the most imbalanced controls."""
    control_indices = implied_weights.select_imbalanced_controls(_MAX_PLOTTED_CONTROLS)
    format_mean = partial(format_control_mean, fit, implied_weights)
    value_labels = [
        typeset_minus_signs(
            f"{format_mean(index, implied_weights.represented_means[index])} "
            f"({format_mean(index, implied_weights.means[index])})"
        )
        for index in control_indices
    ]
    all_series = [
        EstimateSeries(
            implied_weights.standardized_shifts[control_indices],
            value_labels=value_labels,
            gid="represented",
        )
    ]
    caption = (
        "Dots are the controls’ means with each row weighted as it is in the slope. The "
        "numbers are those means, with the whole sample’s in brackets."
    )
    if implied_weights.contrast_sides:
        all_series = _build_side_series(fit, implied_weights, control_indices, all_series[0])
        pronoun, possessive = ("both", "those") if len(all_series) == 3 else ("them", "its")
        caption = (
            "Rings are each side’s means before weighting. The regression’s weights bring "
            f"{pronoun} to the dots: the kind of row that the gap represents. The numbers are "
            f"{possessive} means, with the whole sample’s in brackets."
        )
    if len(control_indices) < len(implied_weights.columns):
        caption += (
            f" These are the {len(control_indices)} of {len(implied_weights.columns):,} that "
            "differ most."
        )
    control_names = format_control_names(fit, implied_weights)
    x_label = "Mean less the whole sample’s, in standard deviations"
    panel = _build_dumbbell_panel(
        [control_names[index] for index in control_indices], all_series, x_label
    )
    if max(np.abs(series.values).max() for series in all_series) < 0.9 * _MIN_AXIS_LIMIT:
        panel = replace(panel, x_range=(-_MIN_AXIS_LIMIT, _MIN_AXIS_LIMIT))
    return Chart([panel], caption=caption)


def _build_side_series(
    fit: FittedModel,
    implied_weights: ImpliedWeights,
    control_indices: list[int],
    represented_series: EstimateSeries,
) -> list[EstimateSeries]:
    """Return plot series of the control means in x's focal and reference level.

    The two unweighted series come first, then the weighted ones, all restricted to
    `control_indices`. `represented_series` holds the focal level's weighted means. It stands for
    both levels if their weighted means all differ by less than 0.005 standard deviations.
    """
    side_names, colors = format_side_names(fit), (palette.RAW_COLOR, palette.TEXT_COLOR)
    unweighted_series = [
        EstimateSeries(
            implied_weights.standardize_means(side.means)[control_indices],
            color=color,
            hollow=True,
            label=name,
            gid=gid,
        )
        for side, name, color, gid in zip(
            implied_weights.contrast_sides, side_names, colors, ("level", "reference"), strict=True
        )
    ]
    if np.abs(implied_weights.standardized_differences[1]).max() < 0.005:
        return [*unweighted_series, replace(represented_series, label="Both, weighted")]
    reference_means = implied_weights.standardize_means(
        implied_weights.contrast_sides[1].weighted_means
    )[control_indices]
    reference_series = EstimateSeries(
        reference_means, color=palette.SKY, label=f"{side_names[1]}, weighted"
    )
    return [
        *unweighted_series,
        reference_series,
        replace(represented_series, label=f"{side_names[0]}, weighted"),
    ]


def _build_effective_size_chart(fit: FittedModel, implied_weights: ImpliedWeights) -> Chart:
    """Return a chart of the row counts against the effective sample sizes."""
    row_counts = [side.row_count for side in implied_weights.contrast_sides] or [
        fit.sample.observation_count
    ]
    value_labels = [
        f"{format_effective_size(effective_size)} of {row_count:,}"
        for effective_size, row_count in zip(
            implied_weights.effective_sizes, row_counts, strict=True
        )
    ]
    all_series = [
        EstimateSeries(row_counts, color=palette.RAW_COLOR, hollow=True, label="Rows"),
        EstimateSeries(
            implied_weights.effective_sizes,
            value_labels=value_labels,
            label="Effective rows",
            gid="effective",
        ),
    ]
    row_labels = format_side_names(fit) if implied_weights.contrast_sides else ["All rows"]
    caption = "Effective rows are the number of equally weighted rows that would do as well."
    return Chart([_build_dumbbell_panel(row_labels, all_series, "Rows")], caption=caption)


def _build_weight_heat_map(
    fit: FittedModel, panel_weights: PanelWeights, negative_weight_sum: float
) -> Chart:
    """Return a heat map of the treated rows' weights, by unit and period."""
    condition_phrase = format_side_condition(fit, 0)
    unit_name = format_display_name(fit, panel_weights.unit_column)
    period_name = format_display_name(fit, panel_weights.period_column)
    y_label, row_description = {
        "": (format_axis_label(fit, panel_weights.unit_column), unit_name),
        "start": (
            f"First {period_name} {condition_phrase}",
            f"group of units ({unit_name}) with the same start",
        ),
        "share": (f"Share of a unit’s rows {condition_phrase}", f"group of units ({unit_name})"),
    }[panel_weights.pooling_rule]
    heat_map = charts.build_heat_map_panel(
        100 * panel_weights.weights,
        format_panel_rows(fit, panel_weights),
        format_level_names(fit, panel_weights.period_column, panel_weights.period_labels),
        format_axis_label(fit, panel_weights.period_column),
        y_label,
        "Weight (%)",
    )
    caption = (
        f"Tiles show the weight in the gap of the rows {condition_phrase}, for each {period_name} "
        f"and each {row_description}. They add up to 100%, and a blank has no such row. "
    )
    if negative_weight_sum:
        caption += (
            f"Row by row, the negative weights add up to −{format_percent(-negative_weight_sum)}."
        )
    else:
        caption += "No weight is negative."
    return Chart([heat_map], caption=caption)


def _build_dumbbell_panel(
    row_labels: list[str], all_series: list[EstimateSeries], x_label: str
) -> Panel:
    """Return a forest plot with a segment from each series' point to the last series' point.

    If `all_series` has only one series, the segments start at 0.
    """
    row_positions, end_values = np.arange(len(row_labels)), all_series[-1].values
    marks: list[charts.Mark] = [charts.ReferenceLine("x", 0)]
    marks += [
        charts.build_segments(
            series.values, row_positions, end_values, row_positions, color=series.color, width=1
        )
        for series in all_series[:-1]
        or [EstimateSeries(np.zeros(len(row_labels)), color=palette.SKY)]
    ]
    for series in all_series:
        for mark in charts.build_forest_panel(
            row_labels, [series], x_label, show_zero_line=False
        ).marks:
            # A hollow marker is larger, so that it stays visible around a coincident point.
            if series.hollow and isinstance(mark, charts.Points):
                marks.append(replace(mark, size=10))
            else:
                marks.append(mark)
    return Panel(marks, x_label, row_labels=row_labels)
