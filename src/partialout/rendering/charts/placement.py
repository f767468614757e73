"""Layout within one panel: axis ranges, space for corner boxes, and label positions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from partialout.execution.blocks import FloatArray
from partialout.rendering.charts import text
from partialout.rendering.charts.description import (
    AxisRange,
    Band,
    Contour,
    Density,
    Intervals,
    Line,
    Mark,
    Panel,
    PointLabels,
    Points,
    ReferenceLine,
)
from partialout.rendering.charts.styling import compute_marker_diameters
from partialout.rendering.charts.text import TextMark

type Size = tuple[float, float]
ANNOTATION_INSET = 6.0  # From an annotation to the panel's edge, in points.
_OCCUPANCY_CELL_SIZE = 2.0  # The side of a cell of the occupancy grid, in points.
# Resizing a chart lays out the same marks several times.
_OUTLINE_CACHE: WeakKeyDictionary[Mark, list[FloatArray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Viewport:
    """A panel's data ranges and its size in points. With row labels, `y_range` is descending."""

    x_range: AxisRange
    y_range: AxisRange
    size: Size

    def to_points(self, x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Convert data coordinates to points from the panel's bottom left corner."""
        return (
            (x - self.x_range[0]) / (self.x_range[1] - self.x_range[0]) * self.size[0],
            (y - self.y_range[0]) / (self.y_range[1] - self.y_range[0]) * self.size[1],
        )


@dataclass(frozen=True)
class Corner:
    """One of the four corners of a panel."""

    is_right: bool
    is_top: bool


def to_float_arrays(*values: object) -> list[FloatArray]:
    """Convert each of `values` to a float array."""
    return [np.asarray(value, dtype=float) for value in values]


def _interpolate_path(coordinates: object) -> FloatArray:
    """Return the vertex `coordinates` of a path on one axis, plus values along each segment.

    The values are not in path order. They let the layout treat the segments, and not only the
    vertices, as occupied.
    """
    (vertices,) = to_float_arrays(coordinates)
    interpolated_values = np.linspace(vertices[:-1], vertices[1:], 240 // max(len(vertices), 1) + 2)
    return np.append(vertices[:1], interpolated_values)


def _compute_mark_outline(mark: Mark) -> list[FloatArray]:
    """Return [x, y] of points that outline `mark`, in data coordinates; empty for an annotation.

    A coordinate is NaN if the mark has no data position on that axis.
    """
    match mark:
        case Points() | PointLabels():
            return to_float_arrays(mark.x, mark.y)
        case TextMark():
            return to_float_arrays([np.nan if mark.is_axes_fraction[0] else mark.x], [mark.y])
        case Line():
            return [_interpolate_path(mark.x), _interpolate_path(mark.y)]
        case Band():
            return [
                np.tile(_interpolate_path(mark.x), 2),
                np.r_[_interpolate_path(mark.low), _interpolate_path(mark.high)],
            ]
        case Intervals():
            positions, low, high = to_float_arrays(mark.positions, mark.low, mark.high)
            # A half-infinite interval contributes only its finite bound.
            low, high = (np.where(np.isinf(bounds), np.nan, bounds) for bounds in (low, high))
            interval_samples = np.linspace(np.fmin(low, high), np.fmax(low, high), 9)
            coordinates = [np.tile(positions, 9), interval_samples.ravel()]
            return coordinates[::-1] if mark.horizontal else coordinates
        case Density():
            i, j = np.nonzero(mark.counts)
            x = np.linspace(*mark.x_range, 2 * mark.counts.shape[0] + 1)[2 * i + 1]
            return [x, np.linspace(*mark.y_range, 2 * mark.counts.shape[1] + 1)[2 * j + 1]]
        case Contour():
            return to_float_arrays(np.take(mark.x, [0, -1]), np.take(mark.y, [0, -1]))
        case ReferenceLine():
            coordinates = to_float_arrays([mark.value], [np.nan])
            return coordinates if mark.axis == "x" else coordinates[::-1]
    return to_float_arrays([], [])


def compute_panel_outline(panel: Panel) -> tuple[FloatArray, FloatArray]:
    """Return the x and y data coordinates of points that outline all marks of `panel`."""
    for mark in panel.marks:
        if mark not in _OUTLINE_CACHE:
            _OUTLINE_CACHE[mark] = _compute_mark_outline(mark)
    x, y = zip(to_float_arrays([], []), *map(_OUTLINE_CACHE.__getitem__, panel.marks), strict=True)
    return np.concatenate(x), np.concatenate(y)


def _compute_padded_range(values: FloatArray, padding_fraction: float) -> AxisRange:
    """Return the range of the finite `values`, padded by `padding_fraction` of its length per end.

    If no value is finite, the range before padding is (0, 1). If all values are equal, the padding
    is 10% of their magnitude, or 1 if they are 0.
    """
    finite_values = values[np.isfinite(values)]
    low, high = (
        (float(finite_values.min()), float(finite_values.max()))
        if len(finite_values)
        else (0.0, 1.0)
    )
    is_constant = high - low <= 1e-14 * abs(high)
    padding = (abs(high) * 0.1 or 1.0) if is_constant else (high - low) * padding_fraction
    return low - padding, high + padding


def _compute_max_marker_radius(panel: Panel) -> float:
    """Return the radius in points of the largest marker in `panel`, or 0 if it has none."""
    return max(
        (compute_marker_diameters(layer).max(initial=0) / 2 for layer in panel.get_marks(Points)),
        default=0.0,
    )


def _expand_range_for_text(
    limits: AxisRange, panel: Panel, axis_index: int, axis_length: float
) -> AxisRange:
    """Return `limits` widened so that the panel's text marks fit in `axis_length` points.

    `axis_index` is 0 for x and 1 for y.
    """
    low, high = limits
    # Widening one end compresses the text at the other, so each mark is fitted twice.
    for mark in panel.get_marks(TextMark) * 2:
        position, half_extent = (mark.x, mark.y)[axis_index], mark.padded_size[axis_index] / 2
        center_offset = 0 if axis_index else mark.direction * half_extent + mark.offset[0]
        if np.isfinite(position) and not mark.is_axes_fraction[0]:
            high = max(
                high,
                low
                + (position - low) / max(1 - (half_extent + center_offset + 3) / axis_length, 0.3),
            )
            low = min(
                low,
                high
                - (high - position) / max(1 - (half_extent - center_offset + 3) / axis_length, 0.3),
            )
    return float(low), float(high)


def compute_viewport(panel: Panel, size: Size) -> Viewport:
    """Return a viewport of `size` points whose data ranges contain the marks of `panel`.

    A range that `panel` sets explicitly is used unchanged. If the panel has row labels, the default
    y range spans its rows, with the first row at the top.
    """
    x, y = compute_panel_outline(panel)
    padding_fractions = [
        max(0.04, 1.2 * (_compute_max_marker_radius(panel) + 2) / axis_length)
        for axis_length in size
    ]
    x_range = _compute_padded_range(x, padding_fractions[0])
    y_range = _compute_padded_range(y, padding_fractions[1])
    if panel.x_ticks:
        tick_positions = [position for position, _ in panel.x_ticks]
        x_range = _compute_padded_range(
            np.r_[x, tick_positions], min(0.15, 0.5 / len(tick_positions))
        )
    x_range = _expand_range_for_text(x_range, panel, 0, size[0])
    y_range = _expand_range_for_text(y_range, panel, 1, size[1])
    if panel.row_labels:
        y_range = (len(panel.row_labels) - 0.4, -0.6)
    return Viewport(panel.x_range or x_range, panel.y_range or y_range, size)


def equalize_viewports(viewports: Sequence[Viewport]) -> list[Viewport]:
    """Return `viewports` with x ranges of equal length and y ranges of equal length."""
    x_ranges = _equalize_ranges([viewport.x_range for viewport in viewports])
    y_ranges = _equalize_ranges([viewport.y_range for viewport in viewports])
    return [
        Viewport(x_range, y_range, viewport.size)
        for x_range, y_range, viewport in zip(x_ranges, y_ranges, viewports, strict=True)
    ]


def _equalize_ranges(ranges: Sequence[AxisRange]) -> list[AxisRange]:
    """Return `ranges` extended to equal length.

    If their union is at most 15% longer than the longest range, each becomes that union, padded.
    """
    max_length = max(high - low for low, high in ranges)
    union_range = (min(low for low, _ in ranges), max(high for _, high in ranges))
    if union_range[1] - union_range[0] <= 1.15 * max_length:
        # A short range's padding is too small at the common scale.
        margin = 0.02 * max_length
        return [(union_range[0] - margin, union_range[1] + margin)] * len(ranges)
    # Center each range, but do not extend that of a positive quantity far below zero.
    range_starts = [(low + high - max_length) / 2 for low, high in ranges]
    lower_bounds = [min(low, 0) if low > -0.1 * high else -np.inf for low, high in ranges]
    return [
        (start, start + max_length) for start in map(max, range_starts, lower_bounds, strict=False)
    ]


def reserve_corner_space(
    panel: Panel, viewport: Viewport, box_requests: Sequence[tuple[Size, Sequence[Corner]]]
) -> tuple[Viewport, list[tuple[Corner, Size]]]:
    """Return `viewport` with its y range extended to clear the marks from the requested boxes.

    Each of `box_requests` is (box size, allowed corners), and each box uses the allowed corner that
    needs the smallest extension. The result is (new viewport, each box's (corner, size)). The
    extension is limited, so a very tall box may still cover marks.
    """
    corner_boxes = [(allowed_corners[0], box_size) for box_size, allowed_corners in box_requests]
    width, height = viewport.size
    # Making space for one box moves the marks toward the other, so two boxes are fitted twice.
    for index, (box_size, allowed_corners) in [*enumerate(box_requests)] * len(box_requests):
        if not box_size[1]:
            continue
        x_points, y_points = viewport.to_points(*compute_panel_outline(panel))
        clearance = 4 + _compute_max_marker_radius(panel)
        is_visible = (y_points >= 0) & (y_points <= height) & (x_points >= 0) & (x_points <= width)
        free_height = max(height - box_size[1] - ANNOTATION_INSET - clearance, 0.3 * height)
        stretch_factors = {}
        for corner in allowed_corners:
            is_in_box_column = (width - x_points if corner.is_right else x_points) < box_size[
                0
            ] + ANNOTATION_INSET + clearance
            distances = (y_points if corner.is_top else height - y_points)[
                is_visible & is_in_box_column
            ]
            stretch_factors[corner] = max(float(distances.max(initial=0)) / free_height, 1.0)
        corner = min(allowed_corners, key=stretch_factors.__getitem__)
        low, high = viewport.y_range
        y_span = (high - low) * stretch_factors[corner]
        viewport = replace(
            viewport, y_range=(low, low + y_span) if corner.is_top else (high - y_span, high)
        )
        corner_boxes[index] = corner, box_size
    return viewport, corner_boxes


def _compute_window_sums(grid: FloatArray, width: int, height: int) -> FloatArray:
    """Return the sum of each `width` by `height` window of `grid`, indexed by its first cell."""
    cumulative_sums = np.pad(grid, ((1, 0), (1, 0))).cumsum(axis=0).cumsum(axis=1)
    window_sums = (
        cumulative_sums[width:, height:]
        - cumulative_sums[:-width, height:]
        - cumulative_sums[width:, :-height]
        + cumulative_sums[:-width, :-height]
    )
    return np.asarray(window_sums)


def position_point_labels(
    panel: Panel, viewport: Viewport, corner_boxes: Sequence[tuple[Corner, Size]]
) -> list[TextMark]:
    """Return a text mark for each point label of `panel`, positioned greedily in order.

    Each label gets the nearest free position, with a penalty for covering marks. `corner_boxes` are
    avoided. A label with no free position is omitted.
    """
    labeled_points = [
        (float(x), float(y), label)
        for point_labels in panel.get_marks(PointLabels)
        for x, y, label in zip(point_labels.x, point_labels.y, point_labels.texts, strict=True)
    ]
    if not labeled_points:
        return []
    grid_shape = (
        int(viewport.size[0] / _OCCUPANCY_CELL_SIZE),
        int(viewport.size[1] / _OCCUPANCY_CELL_SIZE),
    )
    grid_extent = [
        (0, grid_shape[0] * _OCCUPANCY_CELL_SIZE),
        (0, grid_shape[1] * _OCCUPANCY_CELL_SIZE),
    ]

    def rasterize_points(x_points: FloatArray, y_points: FloatArray, radius: int) -> FloatArray:
        """Return a grid that is 1 within `radius` cells of any point, and 0 elsewhere."""
        is_finite = np.isfinite(x_points + y_points)
        point_counts = np.histogram2d(
            x_points[is_finite], y_points[is_finite], grid_shape, grid_extent
        )[0]
        return np.minimum(
            _compute_window_sums(np.pad(point_counts, radius), 2 * radius + 1, 2 * radius + 1), 1
        )

    mark_cells = rasterize_points(*viewport.to_points(*compute_panel_outline(panel)), radius=1)
    anchor_coordinates = viewport.to_points(
        *to_float_arrays(
            [point[0] for point in labeled_points], [point[1] for point in labeled_points]
        )
    )
    blocked_cells = rasterize_points(*anchor_coordinates, radius=2)
    for corner, box_size in corner_boxes:
        box_column_count, box_row_count = (
            int((side_length + ANNOTATION_INSET) / _OCCUPANCY_CELL_SIZE) + 2
            for side_length in box_size
        )
        column_slice = (
            slice(-box_column_count, None) if corner.is_right else slice(box_column_count)
        )
        blocked_cells[
            column_slice, slice(-box_row_count, None) if corner.is_top else slice(box_row_count)
        ] = 1

    text_marks = []
    label_cells = np.zeros(grid_shape)
    for (x, y, label), x_points, y_points in zip(labeled_points, *anchor_coordinates, strict=True):
        label = text.wrap_chart_text(
            label, text.SMALL_FONT_SIZE, min(110, viewport.size[0] / 2), max_lines=3
        )
        box_column_count = min(
            int(text.measure_text_width(label, text.SMALL_FONT_SIZE) / _OCCUPANCY_CELL_SIZE) + 3,
            grid_shape[0],
        )
        box_row_count = min(
            int(text.measure_text_height(label, text.SMALL_FONT_SIZE) / _OCCUPANCY_CELL_SIZE) + 2,
            grid_shape[1],
        )
        dx = (
            np.arange(grid_shape[0] - box_column_count + 1)[:, None] + box_column_count / 2
        ) * _OCCUPANCY_CELL_SIZE - x_points
        dy = (
            np.arange(grid_shape[1] - box_row_count + 1)[None, :] + box_row_count / 2
        ) * _OCCUPANCY_CELL_SIZE - y_points
        distances = np.hypot(
            np.maximum(abs(dx) - box_column_count * _OCCUPANCY_CELL_SIZE / 2, 0),
            np.maximum(abs(dy) - box_row_count * _OCCUPANCY_CELL_SIZE / 2, 0),
        )
        covered_fractions = _compute_window_sums(mark_cells, box_column_count, box_row_count) / (
            box_column_count * box_row_count
        )
        costs = distances + 0.15 * np.minimum(abs(dx), abs(dy)) + 90 * np.sqrt(covered_fractions)
        costs += 1e4 * _compute_window_sums(blocked_cells, box_column_count, box_row_count)
        # Among the cheapest positions, prefer one whose leader line crosses no other label.
        candidate_indices = np.argsort(costs, axis=None)[:1500:5]
        i, j = np.unravel_index(candidate_indices, costs.shape)
        path_fractions = np.linspace(0, 1, 60)[:, None]
        path_x, path_y = x_points + path_fractions * dx[i, 0], y_points + path_fractions * dy[0, j]
        crosses_label = label_cells[
            np.clip(path_x / _OCCUPANCY_CELL_SIZE, 0, grid_shape[0] - 1).astype(int),
            np.clip(path_y / _OCCUPANCY_CELL_SIZE, 0, grid_shape[1] - 1).astype(int),
        ].any(axis=0)
        best_candidate = int(np.argmin(costs[i, j] + 200 * crosses_label))
        left, bottom = i[best_candidate], j[best_candidate]
        if blocked_cells[left : left + box_column_count, bottom : bottom + box_row_count].any():
            continue  # No free position: overlapping labels would be illegible.
        blocked_cells[left : left + box_column_count, bottom : bottom + box_row_count] = 1
        label_cells[left : left + box_column_count, bottom : bottom + box_row_count] = 1
        blocked_cells += rasterize_points(
            path_x[:, best_candidate], path_y[:, best_candidate], radius=0
        )
        offset = (float(dx[left, 0]), float(dy[0, bottom]))
        needs_leader_line = bool(distances[left, bottom] > 7)
        text_marks.append(
            TextMark(
                label,
                x,
                y,
                offset,
                font_size=text.SMALL_FONT_SIZE,
                has_leader_line=needs_leader_line,
                gid="label",
            )
        )
    return text_marks
