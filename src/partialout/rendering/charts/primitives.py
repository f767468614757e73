"""Reduction of marks to the primitives that every back end draws."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
lazy from contourpy import contour_generator

from partialout.execution.blocks import FloatArray
from partialout.rendering.charts import palette, placement, text
from partialout.rendering.charts.description import (
    Band,
    Contour,
    Density,
    Intervals,
    Line,
    Panel,
    Points,
    ReferenceLine,
    build_segments,
)
from partialout.rendering.charts.placement import Corner, Viewport, to_float_arrays
from partialout.rendering.charts.text import TextMark

type Primitive = Points | Density | Line | ReferenceLine | Band | TextMark
_TEXT_GAP = 6.0  # From a text mark to its anchor, in points.


def wrap_text_marks(panel: Panel, panel_width: float) -> Panel:
    """Return `panel` with each text mark wrapped and offset from its anchor point."""

    def wrap_mark(mark: TextMark) -> TextMark:
        max_width = (
            90
            if mark.has_border
            else 170
            if mark.is_axes_fraction[0]
            else max(0.28 * panel_width, 82)
        )
        wrapped_text = text.wrap_chart_text(mark.text, text.TICK_FONT_SIZE, max_width, 8)
        return replace(mark, text=wrapped_text, offset=(mark.direction * _TEXT_GAP, 0))

    return replace(
        panel,
        marks=[wrap_mark(mark) if isinstance(mark, TextMark) else mark for mark in panel.marks],
    )


def iter_mark_primitives(
    panel: Panel, viewport: Viewport, label_marks: Sequence[TextMark]
) -> Iterator[Primitive]:
    """Yield the drawing primitives of the marks of `panel`, except annotations and point labels.

    Contour labels are positioned away from `label_marks`.
    """
    for mark in panel.marks:
        match mark:
            case Intervals():
                yield from _iter_interval_primitives(mark, viewport)
            case Line(arrows=True):
                yield _clip_arrows_at_boxes(mark, panel, viewport)
            case Contour():
                yield from _iter_contour_primitives(mark, viewport, label_marks)
            case TextMark() if is_text_visible(mark, panel):
                yield mark
            case Points() | Density() | Line() | ReferenceLine() | Band():
                yield mark


def is_text_visible(mark: TextMark, panel: Panel) -> bool:
    """Return whether `mark` has text and a finite position, in a visible row if there are rows."""
    if not (mark.text and np.isfinite(mark.x + mark.y)):
        return False
    return not panel.row_labels or round(mark.y) in panel.visible_rows


def iter_annotation_primitives(
    lines: Sequence[tuple[str, str]], corner: Corner
) -> Iterator[TextMark]:
    """Yield a text mark in `corner` of the panel for each (text, color) of `lines`."""
    line_height, direction = text.TICK_FONT_SIZE * text.LINE_HEIGHT, -1 if corner.is_right else 1
    top_offset = (
        -placement.ANNOTATION_INSET
        if corner.is_top
        else placement.ANNOTATION_INSET + line_height * len(lines)
    )
    for line_index, (line, color) in enumerate(lines):
        offset = (
            direction * placement.ANNOTATION_INSET,
            top_offset - line_height * (line_index + 0.5),
        )
        mark = TextMark(
            line, float(corner.is_right), float(corner.is_top), offset, direction=direction
        )
        yield replace(mark, is_axes_fraction=(True, True), color=color, gid="note")


def _iter_interval_primitives(mark: Intervals, viewport: Viewport) -> Iterator[Line]:
    """Yield the intervals of `mark` clipped to `viewport`, and an arrow at each clipped bound."""
    positions, low, high = to_float_arrays(mark.positions, mark.low, mark.high)
    axis_min, axis_max = sorted(viewport.x_range if mark.horizontal else viewport.y_range)
    start, end = np.clip([low, high], axis_min, axis_max)

    def build_strokes(positions: FloatArray, start: FloatArray, end: FloatArray) -> Line:
        coordinates = (
            (start, positions, end, positions)
            if mark.horizontal
            else (positions, start, positions, end)
        )
        return build_segments(*coordinates, color=mark.color, width=mark.width)

    yield replace(build_strokes(positions, start, end), label=mark.label, gid=mark.gid)
    for is_clipped, axis_limit, inward_sign in (
        (low < axis_min, axis_min, 1),
        (high > axis_max, axis_max, -1),
    ):
        if clipped_count := int((is_clipped := is_clipped & ~np.isnan(start + end)).sum()):
            tips = np.full(clipped_count, axis_limit)
            tails = tips + inward_sign * 0.02 * (axis_max - axis_min)
            yield replace(build_strokes(positions[is_clipped], tails, tips), arrows=True)


def _clip_arrows_at_boxes(arrows: Line, panel: Panel, viewport: Viewport) -> Line:
    """Return `arrows` shortened so that they end outside the panel's bordered text marks."""
    half_sizes_by_anchor = {
        (box.x, box.y): np.divide(box.padded_size, 2) + 2
        for box in panel.get_marks(TextMark)
        if box.has_border
    }
    vertices = np.c_[arrows.x, arrows.y]
    for tail, tip, _ in vertices.reshape(-1, 3, 2):
        displacement = tip - tail
        extent_points = np.maximum(
            abs(np.subtract(viewport.to_points(*tip), viewport.to_points(*tail))), 1e-9
        )
        tail += displacement * np.min(half_sizes_by_anchor.get(tuple(tail), 0) / extent_points)
        tip -= displacement * np.min(half_sizes_by_anchor.get(tuple(tip), 0) / extent_points)
    return replace(arrows, x=vertices[:, 0], y=vertices[:, 1])


def _iter_contour_primitives(
    contour: Contour, viewport: Viewport, label_marks: Sequence[TextMark]
) -> Iterator[Line | TextMark]:
    """Yield each line of `contour`, and a label for every level but the highlighted one."""
    contour_tracer = contour_generator(contour.x, contour.y, contour.z.T, line_type="Separate")
    levels = [float(level) for level in contour.levels if level != contour.highlighted_level]
    for level, level_label in zip(levels, text.format_tick_labels(levels), strict=True):
        for x, y in map(np.transpose, to_float_arrays(*contour_tracer.lines(level))):
            yield Line(x, y, color=palette.GRAY, width=0.8)
            label_position = _select_contour_label_position(x, y, viewport, label_marks)
            yield TextMark(
                level_label,
                *label_position,
                font_size=text.SMALL_FONT_SIZE,
                color=palette.MUTED_TEXT_COLOR,
                padding=text.INLINE_LABEL_PADDING,
            )
    for x, y in map(
        np.transpose, to_float_arrays(*contour_tracer.lines(contour.highlighted_level))
    ):
        line = Line(x, y, color=contour.color, dash=contour.dash, width=contour.width)
        yield replace(line, label=contour.label, gid=contour.gid)


def _select_contour_label_position(
    x: FloatArray, y: FloatArray, viewport: Viewport, labels: Sequence[TextMark]
) -> tuple[float, float]:
    """Return the vertex of the curve (`x`, `y`) farthest from the panel's edges and `labels`."""
    x_points, y_points = viewport.to_points(x, y)
    clearances = 2 * np.min(
        [x_points, y_points, viewport.size[0] - x_points, viewport.size[1] - y_points], axis=0
    )
    for label in labels:
        label_center = np.add(viewport.to_points(*to_float_arrays(label.x, label.y)), label.offset)
        clearances = np.minimum(
            clearances, np.hypot(x_points - label_center[0], y_points - label_center[1])
        )
    return float(x[clearances.argmax()]), float(y[clearances.argmax()])
