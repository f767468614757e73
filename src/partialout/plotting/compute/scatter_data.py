"""The data of a scatter layer: individual points for small samples, otherwise grid counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_binary_column
from partialout.execution.blocks import Block, FloatArray
from partialout.plotting.compute import density_grid
from partialout.plotting.compute.algebra import BlockFunction
from partialout.plotting.compute.color_encoding import CategoricalEncoding, ColorEncoding
from partialout.plotting.compute.point_aggregation import (
    AggregatedPoints,
    collect_distinct_points,
    collect_row_points,
)
from partialout.plotting.compute.row_coordinates import Bounds, RowCoordinates
from partialout.plotting.options import PlotOptions
from partialout.sample import Sample

_MAX_POINTS_PER_LAYER = 5_000
_MAX_POINTS_PER_PLOT = 30_000
_MAX_RARE_LEVEL_ROWS = 500
_MAX_DISTINCT_FRACTION = 0.7  # With more distinct positions per row, no rows are merged.


@dataclass(frozen=True)
class RowPoints:
    """One point for each row.

    Attributes:
        points: The rows' coordinates, weights and color values.
        row_names: Each row's value of the `label` option, or None without that option.
        is_weighted: Whether the rows have weights or counts.
    """

    points: AggregatedPoints
    row_names: list[str] | None
    is_weighted: bool


@dataclass(frozen=True)
class MergedPoints:
    """The points of a sample in which many rows have the same coordinates.

    Attributes:
        positions: One point for each distinct position.
        markers: `positions`, or with categorical colors one concentric disc for each color.
    """

    positions: AggregatedPoints
    markers: AggregatedPoints


@dataclass(frozen=True)
class GridDensity:
    """The rows of a large sample, counted in the cells of a grid.

    Attributes:
        cells: The row count, weight sum and color sums of each cell.
        rare_row_coordinates: The rows in a rare level of a binary x, shape (2, rows), or None.
    """

    cells: density_grid.CellCounts
    rare_row_coordinates: FloatArray | None


@dataclass(frozen=True)
class ScatterData:
    """The data of one scatter layer: a representation of the rows, and the x and y ranges.

    `content` is None if the `points` option is False.
    """

    content: RowPoints | MergedPoints | GridDensity | None
    x_range: Bounds
    y_range: Bounds


def compute_xy_scatter(sample: Sample, compute_xy: BlockFunction) -> ScatterData:
    """Return the scatter data of `sample` with the default plot options and no color.

    `compute_xy` maps a block to its x and y values, shape (2, rows).
    """
    coordinates = RowCoordinates(sample, compute_xy, [True, True], PlotOptions())
    return compute_scatters(coordinates, [(0, 1)])[0]


def compute_scatters(
    coordinates: RowCoordinates,
    axis_pairs: density_grid.AxisGroups,
    fit: FittedModel | None = None,
    share_scales: bool = False,
) -> list[ScatterData]:
    """Return a `ScatterData` for each of `axis_pairs`, computed in shared passes over the rows.

    A scatter holds points if there are few rows or few distinct positions, and a grid density
    otherwise. It holds only the axis ranges if the `points` option is False.

    If `fit` is given and its x is binary with a rare level, each density also holds the coordinates
    of that level's rows. If `share_scales` is True, the densities use common cell widths and
    trimming bounds.
    """
    row_count, color_encoding = coordinates.sample.row_count, coordinates.color_encoding
    if not coordinates.options.points:
        axis_ranges = coordinates.axis_statistics.axis_ranges
        return [
            ScatterData(None, axis_ranges[x_axis_index], axis_ranges[y_axis_index])
            for x_axis_index, y_axis_index in axis_pairs
        ]

    points, row_names = None, None
    if row_count <= min(_MAX_POINTS_PER_LAYER, _MAX_POINTS_PER_PLOT // len(axis_pairs)):
        points, row_names = collect_row_points(coordinates)
    elif coordinates.axis_statistics.has_few_distinct_values:
        points = collect_distinct_points(coordinates)
    if points:
        return [
            _compute_point_scatter(
                coordinates.sample, points.select_axes(axis_pair), row_names, color_encoding
            )
            for axis_pair in axis_pairs
        ]

    x_axes, y_axes = (sorted(set(axes)) for axes in zip(*axis_pairs, strict=True))
    # The resolution grows with the row count, and is lower for the small panels of a large grid.
    resolution = np.clip(3.2 * row_count**0.29, 30, 170 / max(len(axis_pairs) / 2, 1) ** 0.5)
    axes: Sequence[int] = range(len(coordinates.is_trimmable))
    target_cell_counts = [round(resolution * (1 if axis in x_axes else 0.72)) for axis in axes]
    shared_axes = [x_axes, y_axes] if share_scales else []
    grids = density_grid.compute_cell_counts(
        coordinates, axis_pairs, target_cell_counts, shared_axes
    )
    rare_row_coordinates = (
        None if fit is None else _collect_rare_level_rows(fit, coordinates.compute_coordinates)
    )
    return [
        ScatterData(
            GridDensity(
                grid_counts,
                None if rare_row_coordinates is None else rare_row_coordinates[list(axis_pair)],
            ),
            grid_counts.grid_axes[0].center_range,
            grid_counts.grid_axes[1].center_range,
        )
        for grid_counts, axis_pair in zip(grids, axis_pairs, strict=True)
    ]


def _compute_point_scatter(
    sample: Sample,
    points: AggregatedPoints,
    row_names: list[str] | None,
    color_encoding: ColorEncoding | None,
) -> ScatterData:
    """Return `ScatterData` that shows `points` individually, or merged if many rows coincide.

    They are merged into one point per position if the number of distinct positions is at most
    `_MAX_DISTINCT_FRACTION` of the observation count.
    """
    x_range, y_range = points.axis_ranges
    distinct_points = points.merge_duplicates(by_color=False)
    if len(distinct_points) > _MAX_DISTINCT_FRACTION * sample.observation_count:
        is_weighted = sample.spec.weight_column is not None or sample.observation_count > len(
            points
        )
        return ScatterData(RowPoints(points, row_names, is_weighted), x_range, y_range)
    markers = (
        points.to_concentric_discs()
        if isinstance(color_encoding, CategoricalEncoding)
        else distinct_points
    )
    return ScatterData(MergedPoints(distinct_points, markers), x_range, y_range)


def _collect_rare_level_rows(
    fit: FittedModel, compute_coordinates: BlockFunction
) -> FloatArray | None:
    """Return the coordinates of the rows in the smaller level of a binary x, shape (axes, rows).

    Return None if x is not binary, or if that level has too many rows to be rare.
    """
    x_mean = float(fit.column_means[fit.x_index])
    if (
        not is_binary_column(fit, fit.x_index)
        or min(x_mean, 1 - x_mean) * fit.sample.row_count > _MAX_RARE_LEVEL_ROWS
    ):
        return None
    column, threshold = fit.x_index, 0.5 - fit.sample.shift[fit.x_index]

    def select_rare_rows(block: Block) -> list[FloatArray]:
        is_rare = (block.get_column(column) > threshold) == (x_mean < 0.5)
        return [compute_coordinates(block)[:, is_rare]]

    (rare_row_coordinates,) = fit.sample.collect_arrays(select_rare_rows, "plot: the smaller group")
    return rare_row_coordinates if rare_row_coordinates.shape[1] <= _MAX_POINTS_PER_LAYER else None
