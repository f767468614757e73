"""The tooltips of a chart that is saved as a web page: one for each plotted point."""

import math
from collections.abc import Iterator

import numpy as np

from partialout.rendering.charts import layout
from partialout.rendering.charts.description import Chart, Points
from partialout.rendering.charts.placement import to_float_arrays
from partialout.rendering.numbers import format_number, typeset_minus_signs
from partialout.rendering.symbols import escape_control_characters

_SECONDS_PER_DAY = 86_400


def iter_tooltips(
    chart: Chart, chart_layout: layout.ChartLayout
) -> Iterator[tuple[float, float, str]]:
    """Yield (left, top, text) for each visible point, in points from the chart's top left.

    The text has one line each for the point's name, if it has one, and its two coordinates.
    """
    for panel, panel_layout, (left, top) in zip(
        chart.panels, chart_layout.panels, chart_layout.panel_origins, strict=True
    ):
        width, height = panel_layout.viewport.size
        x_label = (chart.panels[-1] if chart.is_stacked else panel).x_label or "x"
        axis_descriptions = [
            (x_label, panel_layout.x, panel.is_date_axis[0]),
            (panel.y_label or "y", panel_layout.y, panel.is_date_axis[1]),
        ]
        for points in panel.get_marks(Points):
            x, y = to_float_arrays(points.x, points.y)
            x_points, y_points = panel_layout.viewport.to_points(x, y)
            is_visible = (
                (x_points >= 0) & (x_points <= width) & (y_points >= 0) & (y_points <= height)
            )
            for point_index in np.flatnonzero(is_visible).tolist():
                tooltip_lines = ["" if points.hover is None else points.hover[point_index]]
                tooltip_lines += [
                    _format_coordinate(float(value), *axis_description)
                    for value, axis_description in zip(
                        (x[point_index], y[point_index]), axis_descriptions, strict=True
                    )
                ]
                yield (
                    round(left + float(x_points[point_index]), 1),
                    round(top + height - float(y_points[point_index]), 1),
                    "\n".join(map(escape_control_characters, filter(None, tooltip_lines))),
                )


def _format_coordinate(value: float, label: str, axis: layout.AxisLayout, is_date: bool) -> str:
    """Return the tooltip line "label: value" for a number or a date.

    On a categorical `axis`, return the name of the category at `value`, or "" if there is none.
    """
    if is_date:
        timestamp = np.datetime64(round(value * _SECONDS_PER_DAY), "s")
        return f"{label}: {str(timestamp).removesuffix('T00:00:00').replace('T', ' ')}"
    if axis.is_categorical:
        position, category_name = min(axis.ticks, key=lambda tick: abs(tick[0] - value))
        # A dodged point belongs to the nearest row. On the x axis, a point between two categories
        # may be a residual of either, so only an exact match is named.
        tolerance = 1e-9 if axis.has_spine else 0.5
        return category_name if abs(position - value) < tolerance else ""
    # Enough significant digits to resolve a thousandth of the axis, however far it is from 0.
    offset_ratio = abs(value) / abs(axis.limits[1] - axis.limits[0])
    digit_count = 4 + math.ceil(math.log10(max(offset_ratio, 1)))
    return f"{label}: {typeset_minus_signs(format_number(value, digit_count))}"
