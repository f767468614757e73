"""The last step of a panel's layout, which ensures that no two text marks overlap."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from partialout.rendering.charts.description import Intervals, Panel
from partialout.rendering.charts.placement import Viewport, to_float_arrays
from partialout.rendering.charts.primitives import Primitive
from partialout.rendering.charts.text import TextMark

type _Box = tuple[float, float, float, float]  # Left, bottom, right and top, in points.
_OVERLAP_TOLERANCE = 0.5  # In points. Consecutive lines of an annotation touch.


def separate_text_marks(
    panel: Panel, primitives: Sequence[Primitive], viewport: Viewport
) -> list[Primitive]:
    """Return `primitives` with text marks moved or omitted, so that none overlaps another.

    Marks are positioned greedily: annotations and side labels first, then marks without padding,
    then padded ones, which are the labels of single values and also avoid the vertical
    intervals of `panel`. A bordered mark is never changed.
    """
    text_marks = [mark for mark in primitives if isinstance(mark, TextMark)]
    text_marks.sort(key=lambda mark: (not mark.is_axes_fraction[0], bool(mark.padding)))
    occupied_boxes: list[_Box] = []
    interval_boxes = list(_iter_interval_boxes(panel, viewport))
    positioned_marks: dict[Primitive, TextMark] = {}
    for mark in text_marks:
        obstacles = occupied_boxes + interval_boxes * bool(mark.padding)
        for candidate in _iter_candidates(mark, viewport):
            box = _compute_box(candidate, viewport)
            if mark.has_border or not any(_has_overlap(box, other) for other in obstacles):
                occupied_boxes.append(box)
                positioned_marks[mark] = candidate
                break
    return [
        positioned_marks.get(mark, mark)
        for mark in primitives
        if not isinstance(mark, TextMark) or mark in positioned_marks
    ]


def _iter_interval_boxes(panel: Panel, viewport: Viewport) -> Iterator[_Box]:
    """Yield a thin box for each vertical interval of `panel`, if it has a padded text mark."""
    if not any(mark.padding for mark in panel.get_marks(TextMark)):
        return
    for mark in panel.get_marks(Intervals):
        x, bounds = viewport.to_points(*to_float_arrays(mark.positions, [mark.low, mark.high]))
        if not mark.horizontal:
            is_drawn = ~np.isnan(bounds).any(axis=0)
            yield from map(tuple, np.c_[x - 1, bounds[0], x + 1, bounds[1]][is_drawn].tolist())


def _iter_candidates(mark: TextMark, viewport: Viewport) -> Iterator[TextMark]:
    """Yield `mark` at each allowed position, in order of preference.

    A mark that is anchored to the data is kept inside the panel. If it is a padded label beside a
    point, it may also move up or down by its height, or to the point's other side.
    """
    if mark.is_axes_fraction[0] or mark.has_border:
        yield mark
        return
    candidates = [mark]
    if mark.padding and mark.direction:
        height = mark.padded_size[1]
        candidates = [
            replace(
                mark,
                direction=side * mark.direction,
                offset=(side * mark.offset[0], shift * height),
            )
            for side in (1, -1)
            for shift in (0, 0.5, -0.5, 1, -1)
        ]
    for candidate in candidates:
        left, bottom, right, top = _compute_box(candidate, viewport)
        x_shift = max(-left, min(viewport.size[0] - right, 0))
        y_shift = max(-bottom, min(viewport.size[1] - top, 0))
        x_offset, y_offset = candidate.offset
        yield replace(candidate, offset=(x_offset + x_shift, y_offset + y_shift))


def _compute_box(mark: TextMark, viewport: Viewport) -> _Box:
    """Return the box of `mark` and its padding, in points from the panel's bottom left corner."""
    x, y = map(float, viewport.to_points(np.asarray(mark.x), np.asarray(mark.y)))
    x = mark.x * viewport.size[0] if mark.is_axes_fraction[0] else x
    y = mark.y * viewport.size[1] if mark.is_axes_fraction[1] else y
    width, height = mark.padded_size
    left = x + mark.offset[0] + (mark.direction - 1) * width / 2 - mark.direction * mark.padding
    bottom = y + mark.offset[1] - height / 2
    return left, bottom, left + width, bottom + height


def _has_overlap(first_box: _Box, second_box: _Box) -> bool:
    """Return whether the boxes intersect by more than `_OVERLAP_TOLERANCE` on both axes."""
    return all(
        min(first_box[axis + 2], second_box[axis + 2]) - max(first_box[axis], second_box[axis])
        > _OVERLAP_TOLERANCE
        for axis in (0, 1)
    )
