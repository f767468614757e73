"""The Schur complement S of D'WD after exact elimination of the main effect.

Write D = [D1 D2], where D1 has the dummies of the main effect, the one with the most groups. Its
groups are disjoint, so T = D1'WD1 is diagonal. With B = D1'WD2, the other effects u solve S u = b,
where S = D2'WD2 - B'T⁻¹B. A cell is one row, or several merged rows with the same groups. One sweep
over the cells, sorted by their group of D1, multiplies by S without forming it.

In shapes, `groups` counts the columns of D1, `columns` those of D2, and `terms` the terms in D2.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from operator import iadd

import numpy as np

from partialout.execution.blocks import CodeArray, FloatArray, IntArray
from partialout.execution.jit import JitKernel
from partialout.execution.reducers import count_by_group
from partialout.execution.simd import (
    LANE_COUNT,
    ComplexArray,
    add_lanes,
    allocate_aligned_zeros,
    load_lanes,
    pack_lanes,
    split_lane_pairs,
)
from partialout.execution.threads import map_parallel, split_across_threads
from partialout.linalg.fixed_effects.sorting import MIN_ENTRIES_PER_THREAD, sort_by_group
from partialout.linalg.fixed_effects.sparse import CSRMatrix, split_rows_by_entries
from partialout.records import record

_CELLS_PER_BATCH = 30_000  # Keeps the arrays of an uncompiled sweep in the CPU cache.
# Passed instead of None, for which numba would compile another specialization.
_EMPTY_LANE_TABLE = np.empty((0, LANE_COUNT))


@record()
class SchurComplement:
    """The implicit matrix S, stored as the cells sorted by their group of the main effect."""

    group_offsets: IntArray
    """The index of each group's first cell, then the cell count, shape (groups + 1,)."""
    cell_columns: CodeArray
    """Each cell's column of D2 in each term, shape (cells, terms)."""
    cell_values: FloatArray | None
    """The entries of D2 at `cell_columns`, shape (cells, terms); None if all are 1."""
    cell_weights: FloatArray | None
    """The weight of each cell, shape (cells,); None if all are 1."""
    inverse_group_weights: FloatArray
    """The diagonal of T⁻¹, with 0 for an empty group, shape (groups,)."""
    gram_diagonal: FloatArray
    """The diagonal of D2'WD2, shape (columns,)."""
    term_offsets: tuple[int, ...]
    """The index of each term's first column."""

    @classmethod
    def from_cells(
        cls,
        groups: CodeArray,
        group_weights: FloatArray,
        terms: Sequence[tuple[CodeArray, FloatArray | None, FloatArray]],
        weights: FloatArray | None,
    ) -> SchurComplement:
        """Build the Schur complement by sorting the cells by their group of the main effect.

        `groups` has each cell's group of the main effect, and `group_weights` has each group's
        total weight. Each item of `terms` describes one other term: the cells' group codes, their
        values (None if all are 1), and the weighted sum of squares of each of the term's dummies.
        `weights` has the cells' weights, or is None if all are 1.
        """
        codes, values, term_diagonals = zip(*terms, strict=True)
        term_offsets = tuple(int(start) for start in np.cumsum([0, *map(len, term_diagonals[:-1])]))
        has_no_slopes = all(term_values is None for term_values in values)
        group_offsets, columns, order = sort_by_group(
            groups,
            len(group_weights),
            codes,
            term_offsets,
            return_order=not has_no_slopes or weights is not None,
        )
        cell_values = None
        if not has_no_slopes:
            ones = np.ones(len(groups))
            cell_values = np.column_stack(
                [ones if term_values is None else term_values.take(order) for term_values in values]
            )
        weights = None if weights is None else weights.take(order)
        gram_diagonal = np.concatenate(term_diagonals)
        return cls(
            group_offsets,
            columns,
            cell_values,
            weights,
            compute_safe_reciprocal(group_weights),
            gram_diagonal,
            term_offsets,
        )

    @property
    def column_count(self) -> int:
        return len(self.gram_diagonal)

    @property
    def is_sweep_compiled(self) -> bool:
        return _sweep_cells_kernel.select_compiled(0) is not None

    def get_term_slice(self, term: int) -> slice:
        """Return the slice of the columns of D2 that belong to `term`."""
        return slice(*(*self.term_offsets, self.column_count)[term : term + 2])

    def with_unit_weights(self) -> SchurComplement:
        """Return a copy in which every cell has weight 1.

        The copy has the same rank, and rounding error cannot hide a connection of very low weight
        in it.
        """
        squared_values = None if self.cell_values is None else self.cell_values.ravel() ** 2
        return replace(
            self,
            cell_weights=None,
            inverse_group_weights=compute_safe_reciprocal(
                np.diff(self.group_offsets).astype(np.float64)
            ),
            gram_diagonal=count_by_group(
                self.cell_columns.ravel(), self.column_count, squared_values
            ),
        )

    def slice_groups(self, group_range: tuple[int, int]) -> SchurComplement:
        """Return a view of the cells whose main-effect group is in the half-open `group_range`.

        Its `gram_diagonal` is unchanged, and so still describes all the cells.
        """
        group_offsets = self.group_offsets[group_range[0] : group_range[1] + 1]
        cells = slice(group_offsets[0], group_offsets[-1])
        return replace(
            self,
            group_offsets=group_offsets - group_offsets[0],
            cell_columns=self.cell_columns[cells],
            cell_values=None if self.cell_values is None else self.cell_values[cells],
            cell_weights=None if self.cell_weights is None else self.cell_weights[cells],
            inverse_group_weights=self.inverse_group_weights[group_range[0] : group_range[1]],
        )

    def build_coupling_matrix(self, terms: slice) -> CSRMatrix:
        """Return the coupling matrix B = D1'WD2, shape (groups, columns).

        Only the columns of the terms in the slice `terms` have entries. The result may have
        duplicate entries.
        """
        term_indices = range(len(self.term_offsets))[terms]
        group_offsets, columns, values = self._merge_cell_runs(
            terms, [self.compute_weighted_values(term) for term in term_indices]
        )
        return CSRMatrix(
            group_offsets * len(term_indices), columns.ravel(), values.ravel(), self.column_count
        )

    def build_gram_block(self, first_term: int, second_term: int) -> CSRMatrix:
        """Return the weighted cross-products between the dummies of two terms.

        The result has shape (columns, columns), and no entries outside that block. `first_term`
        must be less than `second_term`.
        """
        term_pair = slice(first_term, second_term + 1, second_term - first_term)
        _, columns, values = self._merge_cell_runs(
            term_pair, [self.compute_weighted_values(first_term, second_term)]
        )
        return CSRMatrix.from_triplets(
            columns[:, 0].copy(),
            columns[:, 1],
            values[:, 0],
            (self.column_count, self.column_count),
        )

    def compute_weighted_values(self, *terms: int) -> FloatArray | None:
        """Return each cell's weight times its values in `terms`, or None if all products are 1."""
        values = self.cell_weights
        if self.cell_values is not None:
            for term in terms:
                values = (
                    self.cell_values[:, term]
                    if values is None
                    else values * self.cell_values[:, term]
                )
        return values

    def _merge_cell_runs(
        self, terms: slice, value_arrays: list[FloatArray | None]
    ) -> tuple[IntArray, CodeArray, FloatArray]:
        """Merge each run of cells that have the same main-effect group and columns in `terms`.

        Return each group's start offset, the merged cells' columns, shape (cells, terms), and their
        sums of `value_arrays`, shape (cells, arrays). None in `value_arrays` stands for an array of
        ones. The cells are returned unmerged unless merging more than halves their number.
        """
        columns = self.cell_columns[:, terms]
        is_run_start = np.zeros(len(columns) + 1, np.bool_)
        is_run_start[self.group_offsets] = True
        for column in columns.T:
            is_run_start[1:-1] |= column[1:] != column[:-1]
        if 2 * np.count_nonzero(is_run_start) >= len(columns):
            filled_values = [
                np.ones(len(columns)) if array is None else array for array in value_arrays
            ]
            return self.group_offsets, columns, np.column_stack(filled_values)
        run_starts = np.flatnonzero(is_run_start)
        run_lengths = np.diff(run_starts).astype(np.float64)
        run_sums = [
            run_lengths if array is None else np.add.reduceat(array, run_starts[:-1])
            for array in value_arrays
        ]
        return (
            run_starts.searchsorted(self.group_offsets),
            columns[run_starts[:-1]],
            np.column_stack(run_sums),
        )

    def multiply_vectors(self, u: FloatArray) -> FloatArray:
        """Return S u, for `u` of shape (columns, LANE_COUNT)."""
        return self._sweep_cells(u, _EMPTY_LANE_TABLE, _EMPTY_LANE_TABLE, (0,) * LANE_COUNT)

    def compute_rhs_correction(
        self, group_sums: FloatArray, lane_columns: tuple[int, ...]
    ) -> FloatArray:
        """Return B'T⁻¹ times `group_sums`, the main effect's correction to the right-hand side.

        `group_sums` starts with one row for each group of the main effect. Only its columns with
        the indices `lane_columns` are read, so the result has shape (columns, LANE_COUNT).
        """
        return self._sweep_cells(_EMPTY_LANE_TABLE, group_sums, _EMPTY_LANE_TABLE, lane_columns)

    def back_substitute(
        self, u: FloatArray, group_sums: FloatArray, lane_columns: tuple[int, ...], out: FloatArray
    ) -> None:
        """Compute the main effect's coefficients from `u`, the solution for the other terms.

        The coefficients are T⁻¹(`group_sums` - B `u`). They are written to the leading rows of
        `out`, one row for each group. Only the columns `lane_columns` of `group_sums` and `out` are
        used.
        """
        self._sweep_cells(u, group_sums, out, lane_columns)

    @cached_property
    def _thread_group_ranges(self) -> list[tuple[int, int]]:
        return split_rows_by_entries(
            self.group_offsets,
            len(split_across_threads(len(self.cell_columns), MIN_ENTRIES_PER_THREAD)),
        )

    def _sweep_cells(
        self, u: FloatArray, group_sums: FloatArray, out: FloatArray, lane_columns: tuple[int, ...]
    ) -> FloatArray:
        """Run one parallel sweep over the cells, given the coefficients `u` of the terms in D2.

        The sweep computes the main effect's coefficients a = T⁻¹(`group_sums` - B `u`). If `out` is
        empty, return D2'W(D1 a + D2 u), shape (columns, LANE_COUNT). Otherwise write a to `out` and
        return an empty array.

        An empty `u` or `group_sums` stands for zeros. `lane_columns` has the indices of the columns
        of `group_sums` and `out` to use.
        """
        kernel = _sweep_cells_kernel.select_compiled(4 * self.cell_columns.size)
        u = np.add(u, 0.0, out=allocate_aligned_zeros(len(u))) if len(u) else u

        def sweep_range(group_range: tuple[int, int]) -> FloatArray:
            result = allocate_aligned_zeros(0 if len(out) else self.column_count)
            if kernel:
                kernel(
                    group_range, self.group_offsets, self.cell_columns, self.cell_values,
                    self.cell_weights, self.inverse_group_weights, self.term_offsets, lane_columns,
                    u, group_sums, out, result,
                )  # fmt: skip
                return result
            batch_size = 1 + _CELLS_PER_BATCH * len(self.inverse_group_weights) // len(
                self.cell_columns
            )
            u_pairs, result_pairs = split_lane_pairs(u), split_lane_pairs(result)
            for start in range(*group_range, batch_size):
                stop = min(start + batch_size, group_range[1])
                effects = (
                    group_sums[start:stop].take(lane_columns, axis=1)
                    if len(group_sums)
                    else np.zeros((stop - start, LANE_COUNT))
                )
                self._sweep_batch((start, stop), u_pairs, effects, result_pairs)
                if len(out):
                    out[start:stop, lane_columns] = effects
            return np.ascontiguousarray(result_pairs.T).view(np.float64)

        first_result, *other_results = map_parallel(sweep_range, self._thread_group_ranges)
        return sum(other_results, start=first_result)

    def _sweep_batch(
        self,
        group_range: tuple[int, int],
        u_pairs: ComplexArray,
        effects: FloatArray,
        result_pairs: ComplexArray,
    ) -> None:
        """Replace the group sums in `effects` by a = T⁻¹(`effects` - B u), for `group_range`.

        Unless `result_pairs` is empty, also add D2'W(D1 a + D2 u) to it. An empty `u_pairs` stands
        for zeros. This is the numpy form of `_sweep_cells_kernel`: `repeat` and `take` multiply by
        D1 and D2, and `reduceat` and `add.at` by their transposes.
        """
        batch = self.slice_groups(group_range)
        group_sizes = np.diff(batch.group_offsets)
        nonempty_groups = group_sizes.nonzero()[0]
        group_starts = batch.group_offsets[nonempty_groups]
        columns = batch.cell_columns.T.astype(np.intp, order="C")
        cell_values = [None] * len(columns) if batch.cell_values is None else batch.cell_values.T
        terms = list(zip(columns, cell_values, strict=True))
        for u, pair_effects, result in zip(
            u_pairs, effects.view(complex).T, result_pairs, strict=True
        ):
            if len(u):
                fitted_values = reduce(iadd, (_scale(u.take(i), values) for i, values in terms))
                pair_effects[nonempty_groups] -= np.add.reduceat(
                    _scale(fitted_values, batch.cell_weights), group_starts
                )
            pair_effects *= batch.inverse_group_weights
            if len(result):
                total_fitted_values = pair_effects.repeat(group_sizes)
                if len(u):
                    total_fitted_values += fitted_values
                addends = _scale(total_fitted_values, batch.cell_weights)
                for term_columns, values in terms:
                    np.add.at(result, term_columns, _scale(addends, values))


def _scale(values: ComplexArray, scales: FloatArray | None) -> ComplexArray:
    return values if scales is None else values * scales


def compute_safe_reciprocal(values: FloatArray) -> FloatArray:
    """Return `1 / values`, with 0 where a value is 0."""
    with np.errstate(divide="ignore"):
        reciprocals = 1.0 / values
    reciprocals[values == 0] = 0.0
    return reciprocals


@JitKernel
def _sweep_cells_kernel(
    group_range: tuple[int, int],
    group_offsets: IntArray,
    columns: CodeArray,
    values: FloatArray | None,
    weights: FloatArray | None,
    inverse_weights: FloatArray,
    term_offsets: tuple[int, ...],
    lane_columns: tuple[int, ...],
    u: FloatArray,
    group_sums: FloatArray,
    effects: FloatArray,
    result: FloatArray,
) -> None:
    """Compute the main effect's coefficients a = T⁻¹(`group_sums` - B `u`) for `group_range`.

    Write a to the `lane_columns` of `effects`, and add D2'W(D1 a + D2 u) to `result`. Either output
    is skipped if its array is empty. An empty `u` or `group_sums` stands for zeros.
    """
    for group in range(group_range[0], group_range[1]):
        start, stop = np.uint64(group_offsets[group]), np.uint64(group_offsets[group + 1])
        main_effect = pack_lanes(0.0, 0.0, 0.0, 0.0)
        if len(u):
            for i in range(start, stop):
                fitted_value = load_lanes(u, columns[i, 0]) * (
                    1.0 if values is None else values[i, 0]
                )
                for j in range(1, len(term_offsets)):
                    value = 1.0 if values is None else values[i, j]
                    fitted_value = fitted_value + load_lanes(u, columns[i, j]) * value
                main_effect = main_effect + fitted_value * (
                    -1.0 if weights is None else -weights[i]
                )
        if len(group_sums):
            group_sum_row = group_sums[group]
            main_effect = main_effect + pack_lanes(
                group_sum_row[lane_columns[0]],
                group_sum_row[lane_columns[1]],
                group_sum_row[lane_columns[2]],
                group_sum_row[lane_columns[3]],
            )
        main_effect = main_effect * inverse_weights[group]
        if len(effects):
            for lane_index in range(LANE_COUNT):
                effects[group, lane_columns[lane_index]] = main_effect[lane_index]
        if len(result):
            for i in range(start, stop):
                fitted_value = main_effect
                for j in range(len(term_offsets) if len(u) else 0):
                    value = 1.0 if values is None else values[i, j]
                    fitted_value = fitted_value + load_lanes(u, columns[i, j]) * value
                fitted_value = fitted_value * (1.0 if weights is None else weights[i])
                for j in range(len(term_offsets)):
                    value = 1.0 if values is None else values[i, j]
                    add_lanes(result, columns[i, j], fitted_value * value)
