"""Conversion of computed scatter data to marks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partialout.plotting.color_mapping import build_cell_color_scale, build_point_color_scale
from partialout.plotting.compute.color_encoding import ColorEncoding
from partialout.plotting.compute.point_aggregation import MAX_AGGREGATED_POINTS, AggregatedPoints
from partialout.plotting.compute.scatter_data import (
    GridDensity,
    MergedPoints,
    RowPoints,
    ScatterData,
)
from partialout.rendering.charts import Density, Mark, PointLabels, Points, TextMark, palette
from partialout.rendering.charts.description import AxisRange
from partialout.text_formatting import format_count

_MAX_LABELED_MARKERS = 30
_MAX_LARGE_MARKERS = 8
_EDGE_SEGMENT_COUNT = 20


@dataclass(frozen=True)
class ScatterLayer:
    """The marks and axis ranges of one view's rows. `build_marks` applies a color and a label.

    `main_mark` shows the rows as points or as a density, and is None if the rows are not drawn.
    """

    main_mark: Points | Density | None
    x_range: AxisRange
    y_range: AxisRange
    trimmed_row_count: int = 0
    """The number of rows outside `x_range` or `y_range`."""
    trimmed_row_markers: Points | None = None
    """The positions of the trimmed rows, clipped to `x_range` and `y_range`."""
    rare_level_markers: Points | None = None
    """The rows of a rare level, which would be invisible in a density."""
    is_aggregated: bool = False
    """Whether one marker represents all the rows at its position."""
    count_labels: Sequence[Mark] = ()
    """The row count of each marker, if there are few markers."""

    def build_marks(self, color: str, *, faint: bool, gid: str, label: str | None) -> list[Mark]:
        """Return the layer's marks in `color`, or an empty list if it has no main mark.

        A `faint` layer omits its count labels.
        """
        if self.main_mark is None:
            return []
        marks: list[Mark] = [
            replace(self.main_mark, color=color, faint=faint, gid=gid, label=label)
        ]
        marks += (
            [replace(self.trimmed_row_markers, color=color)] if self.trimmed_row_markers else []
        )
        marks += (
            [replace(self.rare_level_markers, color=palette.darken_color(color))]
            if self.rare_level_markers
            else []
        )
        return marks if faint else [*marks, *self.count_labels]


def build_scatter_layer(
    scatter: ScatterData, encoding: ColorEncoding | None = None
) -> ScatterLayer:
    """Return a `ScatterLayer` that draws `scatter` as row points, merged points or a density.

    The marks are colored by `encoding` if it is given. If `scatter.content` is None, the layer has
    axis ranges but no marks.
    """
    layer = ScatterLayer(None, scatter.x_range, scatter.y_range)
    match scatter.content:
        case RowPoints() as row_points:
            markers = build_markers(
                row_points.points, encoding, row_points.is_weighted, hover=row_points.row_names
            )
            return replace(layer, main_mark=markers)
        case MergedPoints() as merged_points:
            markers = _build_merged_markers(merged_points, encoding)
            count_labels = _build_count_labels(merged_points.positions)
            return replace(layer, main_mark=markers, is_aggregated=True, count_labels=count_labels)
        case GridDensity() as density:
            return _add_density_marks(layer, density, encoding)
    return layer


def build_markers(
    points: AggregatedPoints, encoding: ColorEncoding | None, is_weighted: bool, **style: Any
) -> Points:
    """Return markers on the first two axes of `points`, sized by weight if `is_weighted`."""
    color_scale = build_point_color_scale(encoding, points.color_values)
    weights = points.weight_sums if is_weighted else None
    return Points(*points.coordinates[:2], weights=weights, color_scale=color_scale, **style)


def _build_merged_markers(merged_points: MergedPoints, encoding: ColorEncoding | None) -> Points:
    """Return markers whose areas are proportional to the weight of their rows."""
    position_count = len(merged_points.positions)
    # An explicit size makes the markers opaque, which concentric discs require.
    marker_size = (
        27
        if position_count <= _MAX_LARGE_MARKERS
        else 11
        if position_count <= _MAX_LABELED_MARKERS
        else 6
    )
    is_opaque = position_count <= (MAX_AGGREGATED_POINTS if encoding else _MAX_LABELED_MARKERS)
    hover_texts = [
        format_count(round(row_count), "row")
        for row_count in merged_points.markers.row_counts.tolist()
    ]
    return build_markers(
        merged_points.markers,
        encoding,
        True,
        size=marker_size if is_opaque else None,
        hover=hover_texts,
    )


def _build_count_labels(points: AggregatedPoints) -> Sequence[Mark]:
    """Return marks that show the row count of each of `points`.

    The result is empty if there are more than `_MAX_LABELED_MARKERS` points.
    """
    x, y = points.coordinates
    count_texts = [f"{row_count:,.0f}" for row_count in points.row_counts.tolist()]
    if len(points) > _MAX_LARGE_MARKERS:
        return [PointLabels(x, y, count_texts)] if len(points) <= _MAX_LABELED_MARKERS else []
    y_offsets = np.ptp(y) * (0.08 + 0.21 * np.sqrt(points.weight_sums / points.weight_sums.max()))
    label_y = y + np.where(y < (y.min() + y.max()) / 2, -y_offsets, y_offsets)
    return list(map(TextMark, count_texts, x, label_y, strict=True))


def _add_density_marks(
    layer: ScatterLayer, density: GridDensity, encoding: ColorEncoding | None
) -> ScatterLayer:
    """Return a copy of `layer` whose main mark is a 2-D histogram of `density`.

    The copy also has crosses at the edges if rows were trimmed, and point markers if `density`
    includes the rows of a rare level of x.
    """
    cells = density.cells
    x_axis, y_axis = cells.grid_axes
    color_scale = (
        build_cell_color_scale(encoding, cells.color_sums[cells.interior_slices])
        if encoding
        else None
    )
    density_mark = Density(
        cells.weight_sums[cells.interior_slices],
        x_axis.edge_range,
        y_axis.edge_range,
        color_scale=color_scale,
    )
    overflow_counts = cells.row_counts.copy()
    overflow_counts[cells.interior_slices] = 0
    i, j = np.nonzero(overflow_counts)
    # One cross for each segment of the edge, or a heavy tail would be drawn as a solid bar.
    edge_segment_indices = (
        np.c_[i, j] * _EDGE_SEGMENT_COUNT // [x_axis.cell_count + 1, y_axis.cell_count + 1]
    )
    first_indices = np.unique(edge_segment_indices, axis=0, return_index=True)[1]
    x, y = x_axis.cell_centers[i[first_indices]], y_axis.cell_centers[j[first_indices]]
    cross_markers = Points(x, y, marker="cross", size=3.6) if len(x) else None
    layer = replace(
        layer,
        main_mark=density_mark,
        trimmed_row_count=cells.trimmed_row_count,
        trimmed_row_markers=cross_markers,
    )
    if density.rare_row_coordinates is None:
        return layer
    x = density.rare_row_coordinates[0].clip(*x_axis.center_range)
    y = density.rare_row_coordinates[1].clip(*y_axis.center_range)
    return replace(layer, rare_level_markers=Points(x, y, size=4, gid="rare"))
