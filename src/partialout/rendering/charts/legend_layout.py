"""Measurement and layout of a chart's legend and color key, in points."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partialout.rendering.charts import styling, text
from partialout.rendering.charts.description import (
    CategoricalColorScale,
    ColorScale,
)
from partialout.rendering.charts.placement import Size
from partialout.rendering.charts.styling import LegendEntry

COLOR_KEY_GAP = 14.0  # From the panels to the color key.
MAX_COLOR_KEY_TEXT_WIDTH = 100.0
LEGEND_HANDLE_WIDTH = 3.0 * text.TICK_FONT_SIZE  # A legend's symbol and the space after it.
LEGEND_COLUMN_GAP = 1.8 * text.TICK_FONT_SIZE  # Between a legend's columns.


def wrap_color_key_text(label: str) -> str:
    """Wrap `label`, a title or a category name, to the width of the color key."""
    return text.wrap_chart_text(label, text.TICK_FONT_SIZE, MAX_COLOR_KEY_TEXT_WIDTH, max_lines=3)


def build_color_key_entries(color_scale: CategoricalColorScale) -> list[LegendEntry]:
    """Return a legend entry with a wrapped label for each category of `color_scale`."""
    return [
        replace(entry, label=wrap_color_key_text(str(entry.label)))
        for entry in styling.build_category_entries(color_scale)
    ]


def measure_color_key(color_scale: ColorScale | None) -> Size:
    """Return the width and minimum height of the color key for `color_scale`; (0, 0) for None."""
    if color_scale is None:
        return 0.0, 0.0
    if isinstance(color_scale, CategoricalColorScale):
        width, height = measure_legend(build_color_key_entries(color_scale), 1)
        width = width - text.TICK_FONT_SIZE
        height = (
            height
            + text.measure_text_height(wrap_color_key_text(color_scale.title), text.TICK_FONT_SIZE)
            + 12
        )
    else:
        tick_labels = [
            label
            for _, label in text.compute_labeled_ticks(color_scale.limits, 6, color_scale.is_date)
        ]
        width = 18 + max(
            (text.measure_text_width(label, text.TICK_FONT_SIZE) for label in tick_labels),
            default=0,
        )
        height = 0
    return COLOR_KEY_GAP + max(
        width, text.measure_text_width(wrap_color_key_text(color_scale.title), text.TICK_FONT_SIZE)
    ), height


def compute_legend_boxes(entries: Sequence[LegendEntry], column_count: int) -> list[list[float]]:
    """Return [left, top, right, bottom] of each legend entry, filling columns from the left."""
    entry_boxes: list[list[float]] = []
    for entry_indices in np.array_split(range(len(entries)), column_count):
        left, top = max((box[2] + LEGEND_COLUMN_GAP for box in entry_boxes), default=0), 0.0
        for label in (str(entries[index].label) for index in entry_indices):
            bottom = top + text.measure_text_height(label, text.TICK_FONT_SIZE) + 3
            entry_boxes.append(
                [
                    left,
                    top,
                    left
                    + LEGEND_HANDLE_WIDTH
                    + text.measure_text_width(label, text.TICK_FONT_SIZE),
                    bottom,
                ]
            )
            top = bottom
    return entry_boxes


def measure_legend(entries: Sequence[LegendEntry], column_count: int) -> Size:
    """Return the width and height of a legend of `entries` in `column_count` columns."""
    entry_boxes = compute_legend_boxes(entries, column_count)
    return max((box[2] for box in entry_boxes), default=0), max(
        (box[3] for box in entry_boxes), default=0
    )


def wrap_legend_entries(entries: Sequence[LegendEntry], max_width: float) -> list[LegendEntry]:
    """Return `entries` with labels wrapped so that each entry fits in `max_width` points."""
    return [
        replace(
            entry,
            label=text.wrap_chart_text(
                str(entry.label), text.TICK_FONT_SIZE, max_width - LEGEND_HANDLE_WIDTH, 4
            ),
        )
        for entry in entries
    ]
