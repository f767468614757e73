"""The plot of each level's raw and adjusted mean, and the event-study plot."""

import re
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from partialout.diagnostics.event_study.formatting import STAGGERED_ADOPTION_WARNING
from partialout.diagnostics.event_study.plot import build_event_study_panel
from partialout.diagnostics.levels.compute import LevelContrasts, LevelMeans
from partialout.diagnostics.levels.formatting import (
    GEOMETRIC_MEAN_NOTE,
    MAX_QUOTED_LEVELS,
    compute_display_order,
    format_adjustment_note,
    format_few_clusters_note,
    format_unidentified_note,
    to_display_scale,
)
from partialout.estimation.event_timing import get_event_timing, parse_level_number
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope, is_binary_column
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.interpretation.conclusions import format_scope_qualifier, get_display_slopes
from partialout.interpretation.estimator_labels import format_estimator_alternatives
from partialout.interpretation.labels import (
    format_axis_label,
    format_baseline_label,
    format_covariate_list,
    format_x_levels,
    get_level_names,
)
from partialout.interpretation.outcome_means import format_mean_axis_label, has_geometric_means
from partialout.interpretation.units import (
    build_unit_formatter,
    compute_decimal_places,
    format_confidence_level,
)
from partialout.rendering import charts
from partialout.rendering.charts import (
    Chart,
    EstimateSeries,
    Panel,
    palette,
)
from partialout.rendering.charts.text import measure_text_width
from partialout.rendering.numbers import format_number, typeset_minus_signs
from partialout.text_formatting import join_sentences

_MAX_PLOTTED_LEVELS = 120
_MAX_X_AXIS_LEVELS = 6  # More non-numeric levels than this go on the y axis.
_MAX_HEADING_WIDTH_EM = 25  # A wider heading would displace the contrast's values.


def validate_level_count(fit: FittedModel) -> None:
    """Raise `PartialOutError` if x has more than `_MAX_PLOTTED_LEVELS` levels."""
    if (level_count := len(fit.x_term.columns) + 1) > _MAX_PLOTTED_LEVELS:
        raise PartialOutError(
            f"The plot supports at most {_MAX_PLOTTED_LEVELS} levels; {fit.x_term.label} has "
            f"{level_count:,}. Use levels().table, or select levels with where=.",
            code="too_many_levels",
        )


def build_levels_chart(fit: FittedModel, contrasts: LevelContrasts, means: LevelMeans) -> Chart:
    """Return the chart of `means` or, for an event study, of `contrasts`, with their intervals."""
    validate_level_count(fit)
    level_names = get_level_names(fit)
    if timing := get_event_timing(fit):
        panel = build_event_study_panel(fit, timing, contrasts.adjusted)
        controls_text = format_covariate_list(fit)
        description = join_sentences(
            f"Gaps are from time {typeset_minus_signs(level_names[0])}"
            f"{controls_text and f', adjusted for {controls_text}'}.",
            STAGGERED_ADOPTION_WARNING * timing.is_staggered,
        )
    else:
        panel = _build_means_panel(fit, level_names, means)
        description = join_sentences(
            format_adjustment_note(fit),
            GEOMETRIC_MEAN_NOTE * has_geometric_means(fit),
        )
        if fit.y_term.kind == "date":
            panel = replace(panel, is_date_axis=(bool(panel.row_labels), not panel.row_labels))
    plotted_slopes = contrasts.adjusted if timing else [*means.adjusted, *means.raw]
    caption = join_sentences(
        description,
        f"Bars are {format_confidence_level(fit)} intervals; errors are "
        f"{format_estimator_alternatives(fit, plotted_slopes)}.",
        typeset_minus_signs(format_few_clusters_note(fit, contrasts)),
        format_unidentified_note(fit, contrasts),
        f"There are {fit.sample.observation_count:,} rows."
        if len(contrasts.adjusted) > MAX_QUOTED_LEVELS
        else "",
    )
    return Chart([panel], caption=caption)


def _build_means_panel(fit: FittedModel, level_names: list[str], means: LevelMeans) -> Panel:
    """Return the panel of the adjusted `means`, and of the raw means if `fit` has an adjustment.

    `level_names` has the reference level first. With more than `_MAX_X_AXIS_LEVELS` levels that are
    not all numeric, the panel is a forest plot without the contrast annotation.
    """
    display_order, controls_text = compute_display_order(level_names), format_covariate_list(fit)
    series_label = f"Adjusted for {controls_text}" if len(controls_text) < 45 else "Adjusted"
    if not find_slope_scope(fit).is_overall_slope:
        qualifier = format_scope_qualifier(fit)
        series_label = "Adjusted" + qualifier * (len(qualifier) < 45)
    adjusted_means, raw_means = (
        [estimates[i] for i in display_order] for estimates in (means.adjusted, means.raw)
    )
    series = [
        _build_series(
            fit, adjusted_means, label=series_label if fit.has_adjustment else None, gid="adjusted"
        )
    ]
    if fit.has_adjustment:
        series_label = format_baseline_label(fit)
        series.insert(
            0,
            _build_series(
                fit, raw_means, label=series_label, color=palette.RAW_COLOR, hollow=True, gid="raw"
            ),
        )
    x_label, y_label = format_axis_label(fit, fit.x_term), format_mean_axis_label(fit)
    level_labels = format_x_levels(fit)
    tick_labels = [level_labels[i] for i in display_order]
    if len(level_names) > _MAX_X_AXIS_LEVELS and inf in map(parse_level_number, level_names):
        return replace(
            charts.build_forest_panel(tick_labels, series, y_label, show_zero_line=False),
            y_label=x_label,
        )
    if len(level_names) <= MAX_QUOTED_LEVELS:
        tick_labels = [f"{level_labels[i]}\nn = {means.row_counts[i]:,}" for i in display_order]
    focal_index = fit.x_term.columns.index(fit.x_index) + 1
    annotation_text = _format_contrast_annotation(fit, level_labels, focal_index)
    contrast_bracket = display_order.index(0), display_order.index(focal_index), annotation_text
    return charts.build_means_panel(
        tick_labels, series, x_label, y_label, contrast=contrast_bracket
    )


def _format_contrast_annotation(fit: FittedModel, level_names: list[str], focal_index: int) -> str:
    """Return the annotation for the contrast of `level_names[focal_index]` with the reference."""
    unit_formatter = build_unit_formatter(fit).with_slope_precision(fit.adjusted_slope)
    raw_contrast, adjusted_contrast = get_display_slopes(fit)
    lines = [unit_formatter.format_signed_with_unit(adjusted_contrast)]
    if fit.adjusted_slope.se > 0:
        lines.append(f"({unit_formatter.format_signed_interval(fit.adjusted_slope)})")
    # The raw gap is overall, so it is no baseline for the gap at one value of a moderator.
    if not find_slope_scope(fit).is_overall_slope:
        qualifier = format_scope_qualifier(fit).removeprefix(", ")
        lines += [qualifier] * (measure_text_width(qualifier, 1) <= _MAX_HEADING_WIDTH_EM)
    elif fit.has_adjustment:
        lines.append(
            f"{'base' if fit.base_covariates else 'raw'}: "
            f"{unit_formatter.format_signed_with_unit(raw_contrast)}"
        )
    heading = "Adjusted gap" if fit.has_adjustment else "Gap"
    level_pair = f"{level_names[focal_index]} against {level_names[0]}"
    if len(level_names) > 2 and measure_text_width(level_pair, 1) <= _MAX_HEADING_WIDTH_EM:
        heading = level_pair
    return "\n".join([heading, *(re.sub(r"(?<!\w)-", "−", line) for line in lines)])


def _build_series(fit: FittedModel, means: list[Slope], **style: Any) -> EstimateSeries:
    """Return `means` as a series on the display scale, with `style` as its drawing options.

    The series has value labels unless y is a date or there are more than `MAX_QUOTED_LEVELS` means.
    """
    display_means, low, high = to_display_scale(fit, [(mean.slope, *mean.ci) for mean in means]).T
    if len(means) > MAX_QUOTED_LEVELS or fit.y_term.kind == "date":
        return EstimateSeries(display_means, low, high, **style)
    # Use the contrast's decimals, so that the printed means differ by the printed contrast.
    y_mean, margin_of_error = fit.column_means[fit.y_index], np.ptp(fit.adjusted_slope.ci) / 2
    decimal_places = compute_decimal_places(
        float(np.ptp(to_display_scale(fit, [y_mean, y_mean + margin_of_error])))
    )
    suffix = "%" if is_binary_column(fit, fit.y_index) else ""
    mean_texts = [
        format_number(display_mean)
        if decimal_places is None
        else f"{display_mean:z,.{decimal_places}f}"
        for display_mean in display_means
    ]
    return EstimateSeries(
        display_means,
        low,
        high,
        value_labels=[typeset_minus_signs(text + suffix) for text in mean_texts],
        **style,
    )
