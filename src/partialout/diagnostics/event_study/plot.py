"""The plot of an event study's gaps against time."""

from dataclasses import replace
from math import inf, isnan

import numpy as np

from partialout.diagnostics.plot_helpers import convert_slopes_to_units
from partialout.estimation.event_timing import parse_level_number
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.formula.model_spec import EventTiming
from partialout.interpretation.labels import format_axis_label
from partialout.interpretation.units import build_unit_formatter
from partialout.rendering import charts
from partialout.rendering.charts import Line, Panel, Points, ReferenceLine, palette
from partialout.rendering.numbers import typeset_minus_signs

_MAX_INTERVAL_WIDTH_RATIO = 5  # Relative to the median width. A wider interval is clipped.


def build_event_study_panel(fit: FittedModel, timing: EventTiming, contrasts: list[Slope]) -> Panel:
    """Return the panel of `contrasts`, one for each level of x, against the times in `timing`.

    Unidentified contrasts are omitted. The y range clips intervals wider than
    `_MAX_INTERVAL_WIDTH_RATIO` times the median width.
    """
    levels, unit_formatter = fit.x_term.levels, build_unit_formatter(fit)
    times = np.array(list(map(parse_level_number, levels)))
    display_order = [
        i
        for i in np.argsort(times).tolist()
        if levels[i] in (*timing.pre_levels, *timing.post_levels) and not isnan(contrasts[i].slope)
    ]
    display_contrasts, low, high = convert_slopes_to_units(
        unit_formatter, [contrasts[i] for i in display_order]
    )
    times, is_reference = times[display_order], np.array(display_order) == 0
    event_time = (float(timing.pre_levels[-1]) + float(timing.post_levels[0])) / 2
    marks: list[charts.Mark] = [
        ReferenceLine("y", 0),
        ReferenceLine("x", event_time, dash="dashed"),
        Line(times, display_contrasts, color=palette.SKY, width=1),
        charts.Intervals(times, low, high, gid="adjusted-intervals"),
        Points(times[~is_reference], display_contrasts[~is_reference], size=6, gid="adjusted"),
        Points(
            times[is_reference],
            display_contrasts[is_reference],
            size=6,
            marker="ring",
            gid="reference",
        ),
    ]
    tick_step = -(-len(times) // 16)
    ticks = [
        (time, typeset_minus_signs(f"{time:g}"))
        for time in times.tolist()
        if tick_step == 1 or time % tick_step == 0
    ]
    x_label = format_axis_label(fit, fit.x_term)
    panel = Panel(marks, x_label, unit_formatter.format_axis_label("Gap in"), x_ticks=ticks or None)
    # The interval of a time with only two clusters would otherwise dominate the y range.
    interval_widths = high - low
    is_clipped = interval_widths > _MAX_INTERVAL_WIDTH_RATIO * np.median(
        interval_widths[interval_widths > 0].tolist() or inf
    )
    if not is_clipped.any():
        return panel
    endpoints = np.r_[display_contrasts, low[~is_clipped], high[~is_clipped]]
    y_min, y_max = np.nanmin(endpoints), np.nanmax(endpoints)
    y_padding = (y_max - y_min) / 20
    return replace(panel, y_range=(y_min - y_padding, y_max + y_padding))
