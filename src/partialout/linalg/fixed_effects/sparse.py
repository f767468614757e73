"""Matrices in compressed sparse row (CSR) format, with the operations that the solver needs.

scipy.sparse has these operations, but nearly every fit with two or more effects would have to
import it, which takes longer than a fit of 100,000 rows. Once imported it is also slower than the
compiled kernels here, by 12% to 38% of a fit of 1M rows. Only `build_dense_or_sparse` uses it, for
large matrices.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from partialout.execution.blocks import BoolArray, CodeArray, FloatArray, IntArray
from partialout.execution.jit import JitKernel
from partialout.execution.reducers import GroupSums
from partialout.execution.simd import add_lanes, load_lanes, split_lane_pairs
from partialout.execution.threads import map_parallel
from partialout.linalg.fixed_effects.sorting import sort_by_group, sort_keys_with_order
from partialout.records import record

_PRODUCTS_PER_BATCH = 150_000
_MAX_DENSE_KEYS_PER_ADDEND = 32
_MAX_ALWAYS_DENSE_ENTRIES, _MAX_DENSE_ENTRIES_PER_NONZERO = 1_000_000, 4


@record()
class CSRMatrix:
    """A sparse matrix in compressed sparse row format.

    A row's entries need not be sorted by column. Several entries with the same row and column
    represent their sum.
    """

    row_offsets: IntArray
    """The index of each row's first entry, then the entry count, shape (rows + 1,)."""
    column_indices: CodeArray
    """The column of each entry, shape (entries,)."""
    values: FloatArray
    """The value of each entry, shape (entries,)."""
    column_count: int

    @classmethod
    def from_triplets(
        cls, rows: CodeArray, columns: CodeArray, values: FloatArray, shape: tuple[int, int]
    ) -> CSRMatrix:
        """Build a matrix of `shape` from unordered entries (`rows`, `columns`, `values`)."""
        row_offsets, sorted_columns, order = sort_by_group(
            rows, shape[0], [columns], (0,), return_order=True
        )
        return cls(row_offsets, sorted_columns[:, 0], values.take(order), shape[1])

    @classmethod
    def from_one_hot(cls, columns: NDArray[np.integer], column_count: int) -> CSRMatrix:
        """Build a matrix of width `column_count` whose row i has a single 1, at `columns[i]`."""
        row_count = len(columns)
        return cls(
            np.arange(row_count + 1), columns.astype(np.uint32), np.ones(row_count), column_count
        )

    @property
    def row_count(self) -> int:
        return len(self.row_offsets) - 1

    @cached_property
    def row_lengths(self) -> IntArray:
        """The number of entries in each row, shape (rows,)."""
        return self.row_offsets[1:] - self.row_offsets[:-1]

    @cached_property
    def row_indices(self) -> CodeArray:
        """The row of each entry, shape (entries,)."""
        return np.arange(self.row_count, dtype=np.uint32).repeat(self.row_lengths)

    def to_transpose(self) -> CSRMatrix:
        return CSRMatrix.from_triplets(
            self.column_indices, self.row_indices, self.values, (self.column_count, self.row_count)
        )

    def scale_rows(self, scales: FloatArray) -> CSRMatrix:
        """Return the matrix with each row multiplied by its entry of `scales`, shape (rows,)."""
        return replace(self, values=self.values * scales.repeat(self.row_lengths))

    def filter_entries(self, mask: BoolArray) -> CSRMatrix:
        """Return the matrix with only the entries where `mask`, shape (entries,), is true."""
        entry_indices = np.flatnonzero(mask)
        row_offsets = np.zeros_like(self.row_offsets)
        np.cumsum(
            np.bincount(self.row_indices.take(entry_indices), minlength=self.row_count),
            out=row_offsets[1:],
        )
        return CSRMatrix(
            row_offsets,
            self.column_indices.take(entry_indices),
            self.values.take(entry_indices),
            self.column_count,
        )

    def sum_duplicates(self) -> CSRMatrix:
        """Return an equal matrix without duplicate entries."""
        return self @ CSRMatrix.from_one_hot(np.arange(self.column_count), self.column_count)

    def accumulate_product(
        self, table: FloatArray, result: FloatArray, *, transposed: bool = False
    ) -> FloatArray:
        """Add this matrix (or its transpose) times `table` to `result`, and return `result`.

        `table` and `result` have `LANE_COUNT` columns.
        """
        rows, columns = (
            (self.column_indices, self.row_indices)
            if transposed
            else (self.row_indices, self.column_indices)
        )
        if kernel := _accumulate_product_kernel.select_compiled(2 * len(rows)):
            kernel(rows, columns, self.values, table, result)
        else:
            rows, columns = rows.astype(np.intp), columns.astype(np.intp)
            for sums, pair in zip(result.view(complex).T, split_lane_pairs(table), strict=True):
                addends = pair.take(columns)
                addends *= self.values
                np.add.at(sums, rows, addends)
        return result

    def __matmul__(self, other: CSRMatrix) -> CSRMatrix:
        """Return the matrix product with `other`, without duplicate entries."""
        other_offsets = other.row_offsets.astype(np.uint32)
        segments = (
            other_offsets.take(self.column_indices),
            other_offsets[1:].take(self.column_indices),
        )
        return other._sum_scaled_segments(self.row_offsets, self.values, *segments)

    def compute_half_gram(self, scales: FloatArray) -> tuple[CSRMatrix, FloatArray]:
        """Return a matrix H and a vector d such that M' diag(`scales`) M = H + H' + diag(d).

        M is this matrix. H pairs each entry only with earlier entries of its row, which halves the
        work.
        """
        row_starts = self.row_offsets[:-1].astype(np.uint32).repeat(self.row_lengths)
        column_offsets, sorted_starts, order = sort_by_group(
            self.column_indices, self.column_count, [row_starts], (0,), return_order=True
        )
        scaled_values = self.scale_rows(scales).values
        half_gram = self._sum_scaled_segments(
            column_offsets, scaled_values.take(order, mode="wrap"), sorted_starts[:, 0], order
        )
        diagonal_sums = GroupSums.from_codes(
            self.column_indices, self.column_count, scaled_values[None], self.values
        )
        return half_gram, diagonal_sums.table[:, 0]

    def _sum_scaled_segments(
        self,
        row_offsets: IntArray,
        multipliers: FloatArray,
        segment_starts: CodeArray,
        segment_stops: CodeArray,
    ) -> CSRMatrix:
        """Return a matrix in which each row is a weighted sum of segments of this matrix's entries.

        Segment i is the entries `segment_starts[i]:segment_stops[i]`, times `multipliers[i]`.
        `row_offsets` has the index of each result row's first segment.
        """

        def compute_rows(row_range: tuple[int, int]) -> CSRMatrix:
            offsets = row_offsets[row_range[0] : row_range[1] + 1]
            batch, offsets = slice(offsets[0], offsets[-1]), offsets - offsets[0]
            segment_lengths = segment_stops[batch] - segment_starts[batch]
            product_count = int(segment_lengths.sum())
            if kernel := _multiply_sparse_kernel.select_compiled(6 * product_count):
                max_entries = min(product_count, (len(offsets) - 1) * self.column_count)
                segments = offsets, multipliers[batch], segment_starts[batch], segment_stops[batch]
                result_offsets, columns, entry_values = kernel(
                    *segments, self.column_indices, self.values, self.column_count, max_entries
                )
                # numba returns a copy of the dtype, with which `ufunc.at` is 20 times slower.
                return CSRMatrix(
                    result_offsets, columns, entry_values.view(np.float64), self.column_count
                )
            entry_indices = concatenate_ranges(
                segment_starts[batch].astype(np.intp),
                signed_lengths := segment_lengths.astype(np.intp),
            )
            row_keys = np.arange(len(offsets)) * self.column_count
            entry_keys = row_keys[:-1].repeat(np.diff(offsets)).repeat(
                signed_lengths
            ) + self.column_indices.take(entry_indices)
            entry_keys, entry_values = _sum_by_key(
                entry_keys,
                multipliers[batch].repeat(signed_lengths) * self.values.take(entry_indices),
                int(row_keys[-1]),
            )
            columns = (entry_keys % self.column_count).astype(np.uint32)
            return CSRMatrix(
                entry_keys.searchsorted(row_keys), columns, entry_values, self.column_count
            )

        stride = 1 + len(segment_starts) // 5000
        batch_count = (
            1
            + stride
            * int((segment_stops[::stride] - segment_starts[::stride]).sum())
            // _PRODUCTS_PER_BATCH
        )
        return stack_matrices(
            map_parallel(compute_rows, split_rows_by_entries(row_offsets, batch_count))
        )


def _sum_by_key(keys: IntArray, addends: FloatArray, key_count: int) -> tuple[IntArray, FloatArray]:
    """Return the sorted distinct `keys`, which are below `key_count`, and each one's sum."""
    if key_count <= _MAX_DENSE_KEYS_PER_ADDEND * len(keys):
        is_present = np.zeros(key_count, np.bool_)
        is_present[keys] = True
        distinct_keys = is_present.nonzero()[0]
        ranks = np.empty(key_count, np.uint32)
        ranks[distinct_keys] = np.arange(len(distinct_keys))
        return distinct_keys, np.bincount(ranks.take(keys), addends)
    keys, order = sort_keys_with_order(keys)
    run_starts = np.flatnonzero(np.diff(keys, prepend=-1) != 0)
    return keys.take(run_starts), np.add.reduceat(addends.take(order), run_starts)


def build_dense_or_sparse(rows: Any, columns: Any, values: Any, shape: tuple[int, int]) -> Any:
    """Return the matrix of `shape` that has `values` at (`rows`, `columns`), summing duplicates.

    The result is a scipy CSR array if the matrix is both large and mostly zeros, and otherwise a
    numpy array.
    """
    if shape[0] * shape[1] > max(
        _MAX_DENSE_ENTRIES_PER_NONZERO * len(values), _MAX_ALWAYS_DENSE_ENTRIES
    ):
        return csr_array((values, (rows, columns)), shape=shape)
    flat_indices = np.asarray(rows, np.intp) * shape[1] + columns
    return np.bincount(flat_indices, values, shape[0] * shape[1]).reshape(shape)


def stack_matrices(matrices: Sequence[CSRMatrix]) -> CSRMatrix:
    """Return the vertical concatenation of `matrices`."""
    if len(matrices) == 1:
        return matrices[0]
    entry_ends = np.cumsum([len(matrix.values) for matrix in matrices])
    row_offsets = [
        matrix.row_offsets[1:] + end for matrix, end in zip(matrices[1:], entry_ends, strict=False)
    ]
    return CSRMatrix(
        np.concatenate([matrices[0].row_offsets, *row_offsets]),
        np.concatenate([matrix.column_indices for matrix in matrices]),
        np.concatenate([matrix.values for matrix in matrices]),
        matrices[0].column_count,
    )


def sum_matrices(matrices: Sequence[CSRMatrix]) -> CSRMatrix:
    """Return the sum of `matrices` of equal shape, without duplicate entries."""
    row_count, matrix_count = matrices[0].row_count, len(matrices)
    stacked_rows = (np.arange(row_count)[:, None] + row_count * np.arange(matrix_count)).ravel()
    summation_matrix = replace(
        CSRMatrix.from_one_hot(stacked_rows, row_count * matrix_count),
        row_offsets=np.arange(row_count + 1) * matrix_count,
    )
    return summation_matrix @ stack_matrices(matrices)


def split_rows_by_entries(row_offsets: IntArray, range_count: int) -> list[tuple[int, int]]:
    """Split the rows into `range_count` ranges (start, stop) with about equal entry counts.

    `row_offsets` has the index of each row's first entry, and then the entry count. A range may be
    empty.
    """
    boundaries = row_offsets.searchsorted(
        [row_offsets[-1] * index // range_count for index in range(1, range_count)]
    )
    return list(pairwise([0, *boundaries.tolist(), len(row_offsets) - 1]))


def concatenate_ranges(starts: IntArray, lengths: IntArray) -> IntArray:
    """Return the concatenation of `range(start, start + length)` over `starts` and `lengths`."""
    indices: IntArray = (starts + lengths - lengths.cumsum()).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


@JitKernel
def _accumulate_product_kernel(
    rows: CodeArray, columns: CodeArray, values: FloatArray, table: FloatArray, result: FloatArray
) -> None:
    for i in range(len(rows)):  # A flat loop avoids branch mispredictions at row ends.
        add_lanes(result, rows[i], load_lanes(table, columns[i]) * values[i])


@JitKernel
def _multiply_sparse_kernel(
    row_offsets: IntArray,
    multipliers: FloatArray,
    segment_starts: CodeArray,
    segment_stops: CodeArray,
    columns: CodeArray,
    values: FloatArray,
    column_count: int,
    max_entries: int,
) -> tuple[IntArray, CodeArray, FloatArray]:
    """Return a sparse product's row offsets, columns and values, by Gustavson's algorithm.

    Each result row is a weighted sum of segments of `columns` and `values`, as
    `CSRMatrix._sum_scaled_segments` describes. `max_entries` must be an upper bound on the result's
    entry count.
    """
    result_offsets = np.zeros(len(row_offsets), np.intp)
    result_columns, result_values = np.empty(max_entries + 1, np.uint32), np.empty(max_entries)
    accumulator, last_row_by_column = np.zeros(column_count), np.zeros(column_count, np.uint32)
    entry_count = np.uint64(0)  # Unsigned indices skip numba's negative-index check.
    for row in range(1, len(row_offsets)):
        row_start = entry_count
        for i in range(np.uint64(row_offsets[row - 1]), np.uint64(row_offsets[row])):
            multiplier = multipliers[i]
            for j in range(segment_starts[i], segment_stops[i]):
                column = columns[j]
                # Branchless: the next iteration overwrites this unless the column is new.
                result_columns[entry_count] = column
                entry_count += np.uint64(last_row_by_column[column] != row)
                last_row_by_column[column] = row
                accumulator[column] += multiplier * values[j]
        for i in range(row_start, entry_count):
            result_values[i], accumulator[result_columns[i]] = accumulator[result_columns[i]], 0.0
        result_offsets[row] = entry_count
    return result_offsets, result_columns[:entry_count].copy(), result_values[:entry_count].copy()
