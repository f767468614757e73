"""The waterfall chart of a Gelbach decomposition."""

from math import nan
from typing import NamedTuple

import numpy as np

from partialout.diagnostics.decomposition.compute import GelbachDecomposition
from partialout.diagnostics.decomposition.formatting import DECOMPOSITION_TITLE, format_group_name
from partialout.estimation.slope import Slope
from partialout.interpretation.conclusions import get_display_slopes
from partialout.interpretation.labels import (
    format_baseline_label,
    format_display_name,
    get_contrast_names,
)
from partialout.interpretation.units import build_unit_formatter, format_confidence_level
from partialout.rendering import charts
from partialout.rendering.charts import Chart, palette
from partialout.rendering.numbers import format_number, typeset_minus_signs
from partialout.text_formatting import format_count

_MAX_GROUP_BARS = 12


class _WaterfallBar(NamedTuple):
    """One bar of the waterfall chart.

    `start` is None for a slope, which is drawn from 0 and labeled without a sign.
    """

    name: str
    start: float | None
    end: float
    color: str
    estimate: Slope | None = None
    """The estimate whose margin of error is drawn, or None for a bar without an interval."""


def build_waterfall_chart(decomposition: GelbachDecomposition) -> Chart:
    """Return a waterfall chart from the raw slope to the adjusted slope."""
    fit = decomposition.fit
    bar_names, bar_starts, bar_ends, colors, estimates = zip(
        *_build_waterfall_bars(decomposition), strict=True
    )
    value_labels = [
        typeset_minus_signs(
            format_number(end - (start or 0), 3, trim_zeros=False, signed=start is not None)
        )
        for start, end in zip(bar_starts, bar_ends, strict=True)
    ]
    bar_origins = [start or 0.0 for start in bar_starts]
    error_margins = np.array(
        [nan if slope is None else slope.critical_value * slope.se for slope in estimates]
    )
    y_name = format_display_name(fit, fit.y_index)
    x_label = f"Slope of {y_name} on {format_display_name(fit, fit.x_term)}"
    if fit.contrast:
        prefix = "Slope of" if build_unit_formatter(fit).is_rescaled else "Gap in"
        x_label = f"{prefix} {y_name}: {' minus '.join(get_contrast_names(fit))}"
    caption = (
        "Each grey bar is how far adjusting for that term moves the slope, whatever the order. "
        f"Lines are {format_confidence_level(fit)} intervals for the length of each bar."
    )
    panel = charts.build_bar_panel(
        bar_names,
        bar_origins,
        bar_ends,
        x_label,
        margins=error_margins,
        colors=colors,
        value_labels=value_labels,
        show_zero_line=True,
        gid="steps",
    )
    return Chart([panel], title=DECOMPOSITION_TITLE, caption=caption)


def _build_waterfall_bars(decomposition: GelbachDecomposition) -> list[_WaterfallBar]:
    """Return the waterfall's bars in order: the raw slope, each group, and the adjusted slope.

    If the baseline model can use more rows than the fit, two bars come first: its slope on all
    those rows, and the change from dropping the extra ones. The groups other than the
    `_MAX_GROUP_BARS` largest share one bar.
    """
    fit, bars = decomposition.fit, list[_WaterfallBar]()
    if (baseline := decomposition.unrestricted_baseline) is not None:
        lost_rows_text = format_count(decomposition.lost_row_count, "row")
        bars += [
            _WaterfallBar(
                f"On all {baseline.sample.observation_count:,} rows",
                None,
                baseline.slope,
                palette.ORANGE,
            ),
            _WaterfallBar(
                f"Losing {lost_rows_text}", baseline.slope, fit.raw_slope.slope, palette.ORANGE
            ),
        ]
    raw_slope, adjusted_slope = get_display_slopes(fit)
    raw_name = format_baseline_label(fit) if fit.base_covariates else "Raw slope"
    bars.append(_WaterfallBar(raw_name, None, raw_slope, palette.RAW_COLOR, fit.raw_slope))

    group_indices = sorted(decomposition.rank_groups()[:_MAX_GROUP_BARS])
    named_contributions = [
        (format_group_name(fit, decomposition.groups[index]), decomposition.contributions[index])
        for index in group_indices
    ]
    if omitted_count := len(decomposition.groups) - len(group_indices):
        named_contributions.append(
            (
                format_count(omitted_count, "other term"),
                decomposition.compute_remainder(group_indices),
            )
        )
    for name, contribution in named_contributions:
        start = bars[-1].end
        end = start + decomposition.compute_slope_change(contribution).slope
        bars.append(_WaterfallBar(name, start, end, palette.GRAY, contribution))
    return [
        *bars,
        _WaterfallBar(
            "Adjusted slope", None, adjusted_slope, palette.ADJUSTED_COLOR, fit.adjusted_slope
        ),
    ]
