"""Rearrangement of a chart for a given width or for a slide, at a legible text size."""

import math
from collections.abc import Iterator
from dataclasses import replace

from partialout.rendering.charts.description import Annotation, Chart, Density, Panel
from partialout.rendering.charts.layout import (
    compute_chart_layout,
    select_column_count,
)
from partialout.rendering.charts.text import TextMark

# All lengths are in points.
SLIDE_CHART_SIZE = (912.0, 400.0)  # The area below a typical heading and above its caption.
_MIN_PANEL_WIDTH = 80.0
_MIN_PREFERRED_PANEL_WIDTH = 135.0
_MIN_PREFERRED_SLIDE_SCALE = 1.2  # At this magnification, tick labels are 10 points high.
_MAX_SLIDE_SCALE = 1.7
_MIN_WIDTH_FOR_TEXT_BLOCKS = 340.0
_SLIDE_PANEL_WIDTH_SUM = 210.0  # The minimum for one row of panels.


def resize_to_width(chart: Chart, width: float) -> Chart:
    """Return `chart` rearranged to be `width` points wide, or wider if it cannot fit.

    While the panels would be too narrow, the number of columns is reduced. If one column is still
    too narrow, the side labels move into the row labels. In a narrow chart, blocks of text move to
    a corner.
    """
    if width < _MIN_WIDTH_FOR_TEXT_BLOCKS:
        chart = replace(chart, panels=list(map(_move_text_blocks_to_corner, chart.panels)))
    chart = replace(chart, row_label_width=min(0.3 * width, 150))
    for column_count in range(select_column_count(chart), 0, -1):
        resized_chart = _fit_panel_width(replace(chart, column_count=column_count), width)
        if (resized_chart.panel_width or 0) >= _MIN_PREFERRED_PANEL_WIDTH:
            return resized_chart
    if not any(map(_get_side_labels, chart.panels)):
        return resized_chart
    panels = list(map(_merge_side_labels, chart.panels))
    return _fit_panel_width(
        replace(resized_chart, panels=panels, row_label_width=0.4 * width), width
    )


def _fit_panel_width(chart: Chart, width: float, min_width: float = _MIN_PANEL_WIDTH) -> Chart:
    """Return `chart` with the panel width, at least `min_width`, that totals `width`."""
    column_count = select_column_count(chart)
    panel_width = max(width / column_count - 50, min_width)
    for _ in range(3):  # The margins depend on the panel width, through ticks and wrapped text.
        chart_width = compute_chart_layout(replace(chart, panel_width=panel_width)).size[0]
        previous_width = panel_width
        panel_width = max(panel_width + (width - chart_width) / column_count, min_width)
        if abs(panel_width - previous_width) < 0.3 * previous_width:  # The margins barely change.
            break
    return replace(chart, panel_width=panel_width)


def _move_text_blocks_to_corner(panel: Panel) -> Panel:
    """Return `panel` with an annotation in place of each multiline text mark beside a point."""
    marks = [
        Annotation(mark.text.splitlines())
        if isinstance(mark, TextMark)
        and "\n" in mark.text
        and mark.direction
        and not mark.is_side_label
        else mark
        for mark in panel.marks
    ]
    return replace(panel, marks=marks)


def _get_side_labels(panel: Panel) -> list[TextMark]:
    """Return the text marks in the column to the right of the rows of `panel`."""
    return [mark for mark in panel.get_marks(TextMark) if mark.is_side_label]


def _remove_side_labels(panel: Panel) -> Panel:
    side_labels = _get_side_labels(panel)
    return replace(panel, marks=[mark for mark in panel.marks if mark not in side_labels])


def _merge_side_labels(panel: Panel) -> Panel:
    """Return `panel` with each side label as a further line of its row's label."""
    row_labels = list(panel.row_labels)
    for mark in _get_side_labels(panel):
        row_labels[round(mark.y)] += f"\n{mark.text}"
    return replace(_remove_side_labels(panel), row_labels=row_labels)


def resize_for_slide(chart: Chart) -> Chart:
    """Return `chart` rearranged to fill an area with the aspect ratio of `SLIDE_CHART_SIZE`.

    The first arrangement that can be magnified by `_MIN_PREFERRED_SLIDE_SCALE` is used or, if there
    is none, the one that can be magnified most.
    """
    slide_width, slide_height = SLIDE_CHART_SIZE
    best_chart, best_scale = chart, 0.0
    for arrangement in _iter_slide_arrangements(chart):
        chart_layout = compute_chart_layout(arrangement)
        panels = [
            replace(panel, height=panel_layout.viewport.size[1])
            for panel, panel_layout in zip(arrangement.panels, chart_layout.panels, strict=True)
        ]
        scale = min(slide_height / chart_layout.size[1], _MAX_SLIDE_SCALE)
        arrangement = _fit_panel_width(
            replace(arrangement, panels=panels),
            slide_width / scale,
            _SLIDE_PANEL_WIDTH_SUM / chart_layout.column_count,
        )
        scale = min(scale, slide_width / compute_chart_layout(arrangement).size[0])
        if scale >= _MIN_PREFERRED_SLIDE_SCALE:
            return arrangement
        if scale > 1.1 * best_scale:  # Later arrangements are harder to read, so must gain 10%.
            best_chart, best_scale = arrangement, scale
    return best_chart


def _iter_slide_arrangements(chart: Chart) -> Iterator[Chart]:
    """Yield arrangements of `chart` for a slide, from the least changed to the most.

    Panels without row labels get less height. Row labels get wider lines, and a single panel's rows
    then continue in a second and a third column, at last without their side labels.
    """
    if not any(panel.row_labels for panel in chart.panels) and not chart.is_stacked:
        row_count = math.ceil(len(chart.panels) / 4)
        column_count = math.ceil(len(chart.panels) / row_count)
        panels = [replace(panel, height=max(210 / row_count, 105)) for panel in chart.panels]
        yield replace(chart, panels=panels, column_count=column_count)
        return
    chart = replace(chart, row_label_width=260)
    yield chart
    panel, *other_panels = chart.panels
    if chart.is_stacked:
        yield replace(chart, panels=[replace(panel, height=120), *other_panels])
    if len(chart.panels) > 1 or panel.get_marks(Density):
        return
    for source_panel in (panel, _remove_side_labels(panel)):
        for column_count in (1, 2, 3):
            yield replace(
                chart,
                panels=_split_rows(source_panel, column_count),
                column_count=column_count,
                row_label_width=260 / column_count**0.6,
            )


def _split_rows(panel: Panel, panel_count: int) -> list[Panel]:
    """Return up to `panel_count` compact panels that show consecutive rows of `panel`.

    Each keeps all the marks, so that they have the same x range.
    """
    total_row_count = len(panel.row_labels)
    row_count = math.ceil(total_row_count / panel_count)
    return [
        replace(
            panel,
            y_range=(start + row_count - 0.5, start - 0.5),
            y_label="" if start else panel.y_label,
            height=max(13.0 * row_count, 230),
        )
        for start in range(0, total_row_count, row_count)
    ]
