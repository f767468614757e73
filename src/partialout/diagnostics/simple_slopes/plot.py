"""The plot of simple slopes: a curve with its band above a histogram, or one interval per level."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partialout.diagnostics.plot_helpers import convert_slopes_to_units
from partialout.diagnostics.simple_slopes.compute import SimpleSlopes
from partialout.estimation.fitted_model import FittedModel
from partialout.formula.parser import make_column_node
from partialout.interpretation.labels import capitalize_label, format_axis_label
from partialout.interpretation.units import build_unit_formatter, format_confidence_level
from partialout.rendering.charts import (
    Band,
    Chart,
    EstimateSeries,
    Line,
    Mark,
    Panel,
    Points,
    ReferenceLine,
    build_forest_panel,
    palette,
)


def build_simple_slopes_chart(
    fit: FittedModel, estimates: SimpleSlopes, value_names: Sequence[str], title: str
) -> Chart:
    """Return the chart of `estimates`, whose values have the display names `value_names`."""
    units, curve = build_unit_formatter(fit), estimates.curve
    slope_label = units.format_axis_label(f"{capitalize_label(units.value_name)} in")
    slope_label = slope_label.replace("Slope in", "Slope of", 1)
    moderator_label = format_axis_label(fit, make_column_node(estimates.column))
    level_text = format_confidence_level(fit)
    table_values = convert_slopes_to_units(units, estimates.slopes)
    if curve is None:
        if estimates.row_counts is not None:
            pairs = zip(value_names, estimates.row_counts, strict=True)
            value_names = [f"{name} (n = {count:,.0f})" for name, count in pairs]
        panel = build_forest_panel(value_names, [EstimateSeries(*table_values)], slope_label)
        panel = replace(panel, y_label=moderator_label)
        caption = f"Bars are {level_text} intervals. {units.format_table_note()}"
        return Chart([panel], title=title, caption=caption)
    middle, low, high = convert_slopes_to_units(units, curve.slopes)
    is_defined = np.isfinite(low + high)
    grid, low, high = curve.grid[is_defined], low[is_defined], high[is_defined]
    marks: list[Mark] = [
        ReferenceLine("y", 0),
        Band(grid, low, high, color=palette.GRAY, label=f"{level_text} interval", gid="band"),
    ]
    for index, (start, end, _) in enumerate(curve.significant_ranges):
        x = np.r_[start, grid[(grid > start) & (grid < end)], end]
        label = None if index else "Interval excludes zero"
        marks.append(Band(x, np.interp(x, grid, low), np.interp(x, grid, high), label=label))
    marks += [
        Line(curve.grid, middle, color=palette.ADJUSTED_COLOR, gid="slope"),
        Points(estimates.values, table_values[0], size=5.5, gid="values"),
    ]
    steps, heights = np.repeat(curve.bin_edges, 2)[1:-1], np.repeat(curve.bin_counts, 2)
    is_date_axis = (fit.sample.source.get_column_kind(estimates.column) == "date", False)
    panels = [
        Panel(marks, "", slope_label, is_date_axis=is_date_axis, height=210),
        Panel(
            [Band(steps, 0 * heights, heights, color=palette.GRAY, is_opaque=True, gid="rows")],
            moderator_label,
            "Rows",
            y_range=(0, 1.05 * float(heights.max())),
            is_date_axis=is_date_axis,
            height=55,
        ),
    ]
    caption = (
        f"{units.format_table_note()} The band is pointwise, and dots mark the table's values."
    )
    return Chart(panels, title=title, caption=caption, is_stacked=True)
