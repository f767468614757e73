"""Cells (the group combinations that occur in the sample), singleton groups and nesting tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from partialout.execution.blocks import BoolArray, CodeArray, FloatArray
from partialout.execution.reducers import GroupSums

_PRECHECK_ROW_COUNT = 20_000
_MIN_ROWS_TO_MERGE = 1_000_000
_MAX_GRID_CELLS = 8_000_000
# The break-even point for merging in-memory rows into cells before solving.
_MIN_ROWS_PER_CELL = 8


@dataclass
class CellListReducer:
    """A reducer that collects the rows' group codes, varying-slope values and weights as arrays.

    For in-memory data it keeps every row, which is fastest. For streamed data it periodically
    merges rows with equal codes and slope values and sums their weights, so that its size grows
    with the number of distinct cells and not with the number of rows.
    """

    column_batches: list[list[NDArray[Any]]]
    """Batches of columns: those that identify a cell, then the additive weights, if any."""
    merges_duplicates: bool

    def __add__(self, other: Self) -> Self:
        self.column_batches += other.column_batches
        batch_row_counts = (
            [len(batch[0]) for batch in self.column_batches] if self.merges_duplicates else [0]
        )
        if sum(batch_row_counts) > max(_MIN_ROWS_TO_MERGE, 2 * batch_row_counts[0]):
            self.column_batches = [self.to_columns()]
        return self

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "column_batches": [self.to_columns()]}

    def to_columns(self) -> list[NDArray[Any]]:
        """Concatenate the batches, merging duplicate cells if `merges_duplicates` is set."""
        if len(self.column_batches) == 1 and not self.merges_duplicates:
            return self.column_batches[0]
        columns = [
            np.concatenate(column_segments)
            for column_segments in zip(*self.column_batches, strict=True)
        ]
        if not self.merges_duplicates:
            return columns
        frame = pl.DataFrame({str(i): column for i, column in enumerate(columns)})
        merged_frame = frame.group_by(frame.columns[:-1]).sum()
        return [series.to_numpy(writable=True) for series in merged_frame]


@dataclass
class CellGridReducer:
    """A reducer that sums the row weights of every possible group combination in a dense array.

    `shape` holds the level count of each grouping. For a small grid this is faster than merging
    rows with `CellListReducer`.
    """

    shape: Sequence[int]
    weight_sums: GroupSums

    def __add__(self, other: Self) -> Self:
        self.weight_sums += other.weight_sums
        return self

    def to_columns(self) -> list[NDArray[Any]]:
        """Return one code array per grouping, then the weight sums, for cells of nonzero weight."""
        cell_weights = self.weight_sums.table[:, 0]
        cell_indices = np.flatnonzero(cell_weights)
        return [
            *(
                group_codes.astype(np.uint32)
                for group_codes in np.unravel_index(cell_indices, self.shape)
            ),
            cell_weights[cell_indices],
        ]


def can_use_dense_grid(level_counts: Sequence[int], in_memory_row_count: int | None) -> bool:
    """Return whether groupings with `level_counts` have few enough cells for a dense grid.

    `in_memory_row_count` is the input's row count, or None if it is streamed. In-memory data also
    needs at least two groupings and about `_MIN_ROWS_PER_CELL` rows per cell.
    """
    if in_memory_row_count is None:
        return prod(level_counts) <= _MAX_GRID_CELLS
    max_cells = min(
        (in_memory_row_count - _PRECHECK_ROW_COUNT) // _MIN_ROWS_PER_CELL, _MAX_GRID_CELLS
    )
    return len(level_counts) > 1 and prod(level_counts) <= max_cells


def make_cell_reducer(
    group_codes: Sequence[CodeArray],
    level_counts: Sequence[int],
    slope_values: Sequence[FloatArray],
    weights: FloatArray | None,
    in_memory_row_count: int | None,
) -> CellListReducer | CellGridReducer:
    """Create a reducer that collects the cells' group codes, slope values and weights.

    `in_memory_row_count` is the row count of the whole input, or None if the input is streamed. If
    `weights` is None, merged cells have their row counts as weights, and unmerged rows have no
    weight column.
    """
    if not slope_values and can_use_dense_grid(level_counts, in_memory_row_count):
        cell_indices = group_codes[0]
        for next_codes, level_count in zip(group_codes[1:], level_counts[1:], strict=True):
            cell_indices = cell_indices * np.uint32(level_count)
            cell_indices += next_codes
        row_weights = np.ones(len(cell_indices)) if weights is None else weights
        return CellGridReducer(
            level_counts, GroupSums.from_codes(cell_indices, prod(level_counts), row_weights[None])
        )
    is_streamed = in_memory_row_count is None
    if is_streamed and weights is None:
        weights = np.ones(len(group_codes[0]))
    return CellListReducer(
        [[*group_codes, *slope_values, *([] if weights is None else [weights])]], is_streamed
    )


def find_singleton_groups(
    cell_codes: Sequence[CodeArray], group_counts: Sequence[FloatArray]
) -> list[BoolArray] | None:
    """Return, for each effect, a mask of the groups that iterative singleton removal empties.

    A singleton is a group with one observation. Removing that observation can create singletons in
    other effects, so removal repeats until none remains. For each effect, `cell_codes` holds the
    group code of every cell and `group_counts` the observation count of every group. Return None if
    there is no singleton.
    """
    if not any((row_counts == 1).any() for row_counts in group_counts):
        return None
    offsets = tuple(int(start) for start in np.cumsum([0, *map(len, group_counts[:-1])]))
    group_sizes = np.concatenate(group_counts)
    remaining_counts = group_sizes.astype(np.intp)
    cell_index_sums = np.zeros(len(group_sizes), np.intp)
    # Once a group has a single cell, the sum of its cell indices is that cell's index.
    cell_indices = np.arange(len(cell_codes[0]))
    for group_indices, offset in zip(cell_codes, offsets, strict=True):
        np.add.at(cell_index_sums[offset:], group_indices, cell_indices)
    singleton_groups = np.flatnonzero(remaining_counts == 1)
    while len(singleton_groups):
        removed_cells = np.sort(cell_index_sums[singleton_groups])
        removed_cells = removed_cells[np.append(True, removed_cells[1:] != removed_cells[:-1])]
        affected_groups = [
            group_indices[removed_cells] + offset
            for group_indices, offset in zip(cell_codes, offsets, strict=True)
        ]
        for group_indices in affected_groups:
            np.subtract.at(remaining_counts, group_indices, 1)
            np.subtract.at(cell_index_sums, group_indices, removed_cells)
        singleton_groups = np.concatenate(
            [
                group_indices[remaining_counts[group_indices] == 1]
                for group_indices in affected_groups
            ]
        )
    return np.split((remaining_counts == 0) & (group_sizes > 0), offsets[1:])


def is_nested_in_clusters(
    group_codes: CodeArray, group_count: int, cluster_codes: CodeArray
) -> bool:
    """Return whether all rows with equal `group_codes` also have equal `cluster_codes`."""
    cluster_by_group = np.empty(group_count, np.uint32)
    # The first rows usually suffice.
    for row_slice in map(slice, (1000, _PRECHECK_ROW_COUNT, None)):
        cluster_by_group[group_codes[row_slice]] = cluster_codes[row_slice]
        if not np.array_equal(
            cluster_by_group.take(group_codes[row_slice]), cluster_codes[row_slice]
        ):
            return False
    return True
