"""Histograms of rows on regular grids, for samples that are too large to draw as points."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.plotting.compute.row_coordinates import Bounds, RowCoordinates

_TRIM_PROBABILITIES = (0.01, 0.05, 0.95, 0.99)
# An axis is trimmed only if less than this fraction of its range remains.
_MAX_TRIMMED_SPAN_FRACTION = 0.6
type AxisGroups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class GridAxis:
    """Equal-width cells along one axis, plus an overflow cell at each end."""

    center_range: Bounds
    """The centers of the first and the last interior cell."""
    cell_count: int
    cell_width: float

    @classmethod
    def from_range(
        cls, value_range: Bounds, cell_width: float, is_integer_valued: bool
    ) -> GridAxis:
        """Return an axis that covers `value_range` with cells of approximately `cell_width`.

        If `is_integer_valued` is True and the range has several integers, the cells are aligned
        with the integers. A `cell_width` above 1 is then rounded up to an integer, and any other is
        increased up to eightfold, to the reciprocal of an integer.
        """
        low, high = value_range
        if is_integer_valued and high - low > 0.5:
            # Align cells with the integers, to avoid aliasing stripes in the plot.
            low, high = ceil(low - 1e-6), floor(high + 1e-6)
            if cell_width > 1:
                cell_width = ceil(cell_width)
                low += (cell_width - 1) / 2
            else:
                cell_width = 1 / ceil(1 / (8 * cell_width))
            cell_count = max(ceil((high - low) / cell_width - 1e-6), 0) + 1
        else:
            cell_count = ceil((high - low) / cell_width) + 1
            cell_width = (high - low) / (cell_count - 1) if cell_count > 1 else cell_width
        return cls((low, low + (cell_count - 1) * cell_width), cell_count, cell_width)

    @property
    def edge_range(self) -> Bounds:
        """The outer edges of the first and the last interior cell."""
        low, high = self.center_range
        return low - self.cell_width / 2, high + self.cell_width / 2

    @property
    def cell_centers(self) -> FloatArray:
        """The center of every cell, including the two overflow cells."""
        return self.center_range[0] + self.cell_width * np.arange(-1.0, self.cell_count + 1)

    def find_cell_indices(self, values: FloatArray) -> IntArray:
        """Return the cell index of each of `values`; 0 and `cell_count + 1` are overflow cells."""
        cell_positions = values - (self.edge_range[0] - self.cell_width)
        cell_positions *= 1 / self.cell_width
        return np.clip(cell_positions, 0, self.cell_count + 1, out=cell_positions).astype(np.intp)


@dataclass(frozen=True)
class CellCounts:
    """The row counts and weight sums in each cell of a grid, including the overflow cells."""

    grid_axes: list[GridAxis]
    row_counts: FloatArray
    weight_sums: FloatArray
    color_sums: FloatArray
    """The color encoding's sums, with the cells on the leading axes; empty without a color."""

    @property
    def interior_slices(self) -> tuple[slice, ...]:
        """The index that selects all cells except the overflow cells."""
        return (slice(1, -1),) * len(self.grid_axes)

    @property
    def trimmed_row_count(self) -> int:
        """The number of rows in the overflow cells."""
        return int(self.row_counts.sum() - self.row_counts[self.interior_slices].sum())


def compute_cell_counts(
    coordinates: RowCoordinates,
    axis_groups: AxisGroups,
    target_cell_counts: Sequence[int],
    shared_axes: AxisGroups = (),
) -> list[CellCounts]:
    """Return the cell counts of one grid for each of `axis_groups`.

    If outliers dominate the range of a trimmable axis, that axis is trimmed and the rows are
    counted again.

    Args:
        coordinates: The rows and their coordinates.
        axis_groups: The axis indices of each grid.
        target_cell_counts: The approximate number of cells on each axis.
        shared_axes: Groups of overlaid axes, which need the same cell width and trimming.
    """
    compute_coordinates = coordinates.compute_coordinates
    full_ranges = coordinates.axis_statistics.axis_ranges
    is_integer_valued = coordinates.axis_statistics.is_integer_valued

    def count_rows_in_bounds(axis_bounds: list[Bounds]) -> list[CellCounts]:
        grid_axes = []
        for axis, full_range in enumerate(full_ranges):
            shared_group = next(
                (shared_group for shared_group in shared_axes if axis in shared_group), [axis]
            )
            low = min(axis_bounds[i][0] for i in shared_group)
            high = max(axis_bounds[i][1] for i in shared_group)
            cell_width = (high - low) / target_cell_counts[axis] or max(abs(high), 1.0) / 100
            grid_axes.append(
                GridAxis.from_range(
                    (max(low, full_range[0]), min(high, full_range[1])),
                    cell_width,
                    is_integer_valued[axis],
                )
            )
        return _count_rows_in_cells(coordinates, axis_groups, grid_axes)

    untrimmed_grids = count_rows_in_bounds(full_ranges)
    counts_by_axis = {
        axis: (
            grid_counts.grid_axes[i],
            np.moveaxis(grid_counts.row_counts, i, 0).reshape(grid_counts.row_counts.shape[i], -1),
        )
        for axis_group, grid_counts in zip(axis_groups, untrimmed_grids, strict=True)
        for i, axis in enumerate(axis_group)
    }
    axis_bounds = list(full_ranges)
    for axis, (grid_axis, row_counts) in counts_by_axis.items():
        cumulative_counts = row_counts.sum(axis=1).cumsum()
        approximate_quantiles = grid_axis.cell_centers[
            np.searchsorted(
                cumulative_counts, np.multiply(_TRIM_PROBABILITIES, cumulative_counts[-1])
            )
        ]
        if (
            coordinates.is_trimmable[axis]
            and _compute_trimmed_range(approximate_quantiles, full_ranges[axis])
            != full_ranges[axis]
        ):
            exact_quantiles = coordinates.sample.compute_quantiles(
                lambda block, i=axis: compute_coordinates(block)[i],  # type: ignore[misc]
                _TRIM_PROBABILITIES,
            )
            # If nearly all rows are tied, trimming would remove all variation.
            if exact_quantiles[-1] - exact_quantiles[0] > 1e-13 * (
                full_ranges[axis][1] - full_ranges[axis][0]
            ):
                axis_bounds[axis] = _compute_trimmed_range(exact_quantiles, full_ranges[axis])
    return untrimmed_grids if axis_bounds == full_ranges else count_rows_in_bounds(axis_bounds)


def _compute_trimmed_range(quantiles: FloatArray, full_range: Bounds) -> Bounds:
    """Return the part of `full_range` to draw, given the `quantiles` at `_TRIM_PROBABILITIES`.

    The range from the 5th to the 95th percentile is extended at each end by 1.5 times its length,
    and at least to the 1st and 99th percentiles. Return `full_range` unchanged unless that range is
    shorter than `_MAX_TRIMMED_SPAN_FRACTION` of it.
    """
    percentile_1, low, high, percentile_99 = quantiles.tolist()
    margin = 1.5 * (high - low)
    low = max(min(low - margin, percentile_1), full_range[0])
    high = min(max(high + margin, percentile_99), full_range[1])
    return (
        (low, high)
        if high - low < _MAX_TRIMMED_SPAN_FRACTION * (full_range[1] - full_range[0])
        else full_range
    )


def _count_rows_in_cells(
    coordinates: RowCoordinates, axis_groups: AxisGroups, grid_axes: list[GridAxis]
) -> list[CellCounts]:
    """Return a `CellCounts` for each of `axis_groups`, all computed in one pass over the rows.

    Each group lists the indices, into `grid_axes`, of the axes of one grid.
    """
    compute_coordinates = coordinates.compute_coordinates
    color_encoding = coordinates.color_encoding
    grid_shapes = [
        [grid_axes[axis].cell_count + 2 for axis in axis_group] for axis_group in axis_groups
    ]

    def count_block_rows(block: Block) -> tuple[tuple[NDArray[Any], ...], ...]:
        indices_by_axis = [
            grid_axis.find_cell_indices(axis_values)
            for grid_axis, axis_values in zip(grid_axes, compute_coordinates(block), strict=True)
        ]
        sums_by_grid = []
        for axis_group, shape in zip(axis_groups, grid_shapes, strict=True):
            cell_indices, cell_count = indices_by_axis[axis_group[0]], prod(shape)
            for axis, axis_cell_count in zip(axis_group[1:], shape[1:], strict=True):
                cell_indices = cell_indices * axis_cell_count + indices_by_axis[axis]
            weight_sums = (
                None
                if block.weights is None
                else np.bincount(cell_indices, block.weights, cell_count)
            )
            color_sums = (
                None
                if color_encoding is None
                else color_encoding.compute_cell_sums(block, cell_indices, cell_count)
            )
            sums_by_grid.append(
                (
                    np.bincount(cell_indices, block.frequency_weights, cell_count),
                    weight_sums,
                    color_sums,
                )
            )
        return tuple(sums_by_grid)  # type: ignore[arg-type]

    total_sums_by_grid = coordinates.sample.reduce_blocks(count_block_rows, "plot: counts")
    return [
        CellCounts(
            [grid_axes[axis] for axis in axis_group],
            row_counts.reshape(shape).astype(float),
            (row_counts if weight_sums is None else weight_sums).reshape(shape).astype(float),
            np.empty(0) if color_sums is None else color_sums.reshape(*shape, -1),
        )
        for axis_group, shape, (row_counts, weight_sums, color_sums) in zip(
            axis_groups, grid_shapes, total_sums_by_grid, strict=True
        )
    ]
