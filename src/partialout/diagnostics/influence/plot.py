"""The plot of the most influential rows or groups."""

from dataclasses import replace

import numpy as np

from partialout.diagnostics.influence.compute import LeaveOneOutEstimates
from partialout.diagnostics.influence.formatting import (
    format_precise_slope,
    format_slopes_without,
    format_unit_noun,
    format_variation_name,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import IntArray
from partialout.interpretation.units import format_confidence_level
from partialout.rendering.charts import (
    Chart,
    EstimateSeries,
    ReferenceLine,
    build_bar_panel,
    build_forest_panel,
    palette,
)
from partialout.rendering.numbers import format_percent, typeset_minus_signs
from partialout.text_formatting import format_count


def build_influence_chart(
    fit: FittedModel,
    leave_one_out: LeaveOneOutEstimates,
    unit_indices: IntArray,
    unit_names: list[str],
    by: str | None,
    title: str,
) -> Chart:
    """Return a two-panel chart of the slope without each unit and its share of x's variation.

    A unit is a group of the column `by`, or a row if `by` is None. `unit_indices` selects the
    plotted units from `leave_one_out`, the most influential first, and `unit_names` labels them.
    """
    slopes_without, variation_shares = (
        leave_one_out.slopes_without[unit_indices],
        leave_one_out.variation_shares[unit_indices],
    )
    colors = [palette.RAW_COLOR] + [palette.GRAY] * (len(unit_indices) - 1)
    value_labels = list(
        map(typeset_minus_signs, format_slopes_without(fit, leave_one_out, unit_indices))
    )
    x_label, unit_noun = "Slope without it", format_unit_noun(fit, by)
    caption = (
        f"The {format_count(len(unit_indices), unit_noun)} whose removal moves the slope most."
    )
    if leave_one_out.intervals is None:
        bar_starts, bar_ends = (
            np.full(len(unit_indices), fit.slope),
            np.nan_to_num(slopes_without, nan=fit.slope),
        )
        has_zero_line = bool(bar_ends.min() <= 0 <= bar_ends.max() or bar_ends[0] * fit.slope <= 0)
        slope_panel = build_bar_panel(
            unit_names,
            bar_starts,
            bar_ends,
            x_label,
            colors=colors,
            value_labels=value_labels,
            show_zero_line=has_zero_line,
            gid="without",
        )
    else:
        low, high = leave_one_out.intervals[:, unit_indices]
        series = EstimateSeries(
            slopes_without,
            low,
            high,
            color=palette.TEXT_COLOR,
            value_labels=value_labels,
            gid="without",
        )
        slope_panel = build_forest_panel(unit_names, [series], x_label)
        caption += f" Lines are {format_confidence_level(fit)} intervals."
    full_sample_label = (
        "Slope with all rows, "
        f"{typeset_minus_signs(format_precise_slope(fit.slope, fit.slope, slopes_without))}"
    )
    full_sample_line = ReferenceLine(
        "x", fit.slope, color=palette.ADJUSTED_COLOR, width=1.4, label=full_sample_label
    )
    slope_panel = replace(slope_panel, marks=[*slope_panel.marks, full_sample_line])
    value_labels = list(map(format_percent, variation_shares))
    x_label = f"% of the {format_variation_name(fit)}"
    share_panel = build_bar_panel(
        unit_names,
        0 * variation_shares,
        100 * variation_shares,
        x_label,
        colors=colors,
        value_labels=value_labels,
    )
    return Chart([slope_panel, share_panel], title=title, caption=caption)
