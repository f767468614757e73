"""Assembly of the Schur complement S as an explicit matrix.

If few groups of the main effect span several groups of the other effects, the explicit matrix is
far smaller than the cells that define it.

A term with few columns, such as the year, is coupled to nearly every other column. Such terms come
last in D2, and their part of S is stored as a dense border. The other part is sparse. See
`schur_complement` for the notation.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations
from operator import iadd

import numpy as np

from partialout.execution import progress
from partialout.execution.blocks import CodeArray, FloatArray
from partialout.execution.reducers import count_by_group, merge_partial_results
from partialout.execution.simd import LANE_COUNT
from partialout.execution.threads import map_parallel, split_across_threads
from partialout.linalg.fixed_effects.schur_complement import (
    SchurComplement,
    compute_safe_reciprocal,
)
from partialout.linalg.fixed_effects.sparse import CSRMatrix, split_rows_by_entries, sum_matrices

_MAX_BORDER_WIDTH = 128
_MIN_BORDER_WIDTH_LIMIT = 32
_MAX_SWEPT_BORDER_WIDTH = 24  # Up to here, compiled sweeps of unit vectors beat direct assembly.
_CELLS_PER_BATCH = 260_000
_BATCH_CELLS_PER_COLUMN = 20
_MAX_CONCURRENT_BATCHES = 8
_SAMPLED_GROUP_COUNT = 200
_MAX_SHORT_ROW_LENGTH = 20
_PIVOT_TOLERANCE = 1e-9
_MAX_DENSE_ENTRIES_PER_CELL = 4
_ENTRIES_PER_DENSE_BATCH = 130_000


@dataclass
class AssembledSchur:
    """The Schur complement S in explicit form, as a sparse block and a dense border.

    The border holds the last columns of S, which belong to the terms with few groups. Each part is
    computed from `schur` on first use.
    """

    schur: SchurComplement

    @cached_property
    def sparse_term_count(self) -> int:
        """The number of terms of D2 that precede the border."""
        schur = self.schur
        # The border costs one sweep per `LANE_COUNT` columns. The sparse block costs about as many
        # sweeps as a group has cells.
        break_even_width = LANE_COUNT * len(schur.cell_columns) // len(schur.inverse_group_weights)
        max_width = min(max(break_even_width, _MIN_BORDER_WIDTH_LIMIT), _MAX_BORDER_WIDTH)
        return sum(schur.column_count - offset > max_width for offset in schur.term_offsets)

    @property
    def border_start(self) -> int:
        """The index of the border's first column."""
        return (*self.schur.term_offsets, self.schur.column_count)[self.sparse_term_count]

    @cached_property
    def _group_batches(self) -> list[tuple[SchurComplement, CSRMatrix]]:
        """Consecutive ranges of groups, each with its rows of B without the border columns.

        A batch is small enough to need little memory, but large relative to its contribution to S.
        """
        if not self.border_start:
            return []
        schur, terms = self.schur, slice(self.sparse_term_count)
        batch_count = 1 + len(schur.cell_columns) // max(
            _CELLS_PER_BATCH, _BATCH_CELLS_PER_COLUMN * schur.column_count
        )
        batches = [
            schur.slice_groups(group_range)
            for group_range in split_rows_by_entries(schur.group_offsets, batch_count)
        ]

        def attach_coupling(batch: SchurComplement) -> tuple[SchurComplement, CSRMatrix]:
            coupling = batch.build_coupling_matrix(terms)
            return batch, coupling.sum_duplicates() if has_duplicates else coupling

        # Summing a row's duplicate entries only affects speed, so a sample of groups decides.
        has_duplicates = batch_count == 1 or len(schur.cell_columns) > _MAX_SHORT_ROW_LENGTH * len(
            schur.inverse_group_weights
        )
        if not has_duplicates:
            sampled_rows = schur.slice_groups((0, _SAMPLED_GROUP_COUNT)).build_coupling_matrix(
                terms
            )
            has_duplicates = len(sampled_rows.sum_duplicates().values) < 0.9 * len(
                sampled_rows.values
            )
        return map_parallel(attach_coupling, batches)

    @cached_property
    def multiplication_count(self) -> float:
        """The number of multiplications needed to compute `sparse_block`."""
        return sum(
            float(np.square(coupling.row_lengths, dtype=float).sum())
            for _, coupling in self._group_batches
        )

    @property
    def estimated_cost(self) -> int:
        """The cost of computing `sparse_block` and `dense_border`, in sweeps over the cells."""
        return int(
            self.multiplication_count / self.schur.cell_columns.size
            + (self.schur.column_count - self.border_start) / LANE_COUNT
        )

    @cached_property
    def sparse_block(self) -> CSRMatrix:
        """The Schur complement without the border's entries, shape (columns, columns)."""
        progress.show_status("Preparing to solve for the effects")
        column_count, term_count = self.schur.column_count, self.sparse_term_count
        identity = CSRMatrix.from_one_hot(np.arange(column_count), column_count).filter_entries(
            np.arange(column_count) < self.border_start
        )
        if not term_count:
            return identity  # It has no entries: every column is in the border.

        def assemble_batch(
            batch_with_coupling: tuple[SchurComplement, CSRMatrix],
        ) -> tuple[list[CSRMatrix], FloatArray]:
            batch, coupling = batch_with_coupling
            half_gram, diagonal = coupling.compute_half_gram(-batch.inverse_group_weights)
            return [
                half_gram,
                *(
                    batch.build_gram_block(*term_pair)
                    for term_pair in combinations(range(term_count), 2)
                ),
            ], diagonal

        # Within one term, D2'WD2 is diagonal.
        accumulated_sums: tuple[list[CSRMatrix], FloatArray] = ([], self.schur.gram_diagonal)
        batches = self._group_batches
        # The batches can be as large as the cells, so each is freed after use.
        del self._group_batches
        while batches:
            half_grams, diagonal = reduce(
                merge_partial_results,
                map_parallel(assemble_batch, batches[:_MAX_CONCURRENT_BATCHES]),
                accumulated_sums,
            )
            accumulated_sums = [half_gram := sum_matrices(half_grams)], diagonal
            del batches[:_MAX_CONCURRENT_BATCHES]
        return sum_matrices([identity.scale_rows(diagonal), half_gram, half_gram.to_transpose()])

    @cached_property
    def dense_border(self) -> FloatArray:
        """The columns of S from `border_start` on, shape (columns, columns - `border_start`)."""
        schur, border_start = self.schur, self.border_start
        width = schur.column_count - border_start
        if not (border_start and 0 < width <= _MAX_SWEPT_BORDER_WIDTH and schur.is_sweep_compiled):
            return _assemble_border(schur, self.sparse_term_count)
        products = [
            schur.multiply_vectors(np.eye(schur.column_count, LANE_COUNT, -start))
            for start in range(border_start, schur.column_count, LANE_COUNT)
        ]
        return np.ascontiguousarray(np.hstack(products)[:, :width])

    def compute_diagonal(self, start_column: int = 0) -> FloatArray:
        """Return the Schur complement's diagonal entries from index `start_column` on.

        If the main effect explains a column entirely, its diagonal entry is only rounding error.
        The column's entry of `schur.gram_diagonal` is returned instead.
        """
        schur = self.schur
        if start_column >= self.border_start:
            diagonal = self.dense_border[self.border_start :].diagonal()[
                start_column - self.border_start :
            ]
        else:
            coupling = schur.build_coupling_matrix(slice(None)).sum_duplicates()
            explained_squares = (
                coupling.scale_rows(schur.inverse_group_weights).values * coupling.values
            )
            diagonal = (
                schur.gram_diagonal
                - count_by_group(coupling.column_indices, schur.column_count, explained_squares)
            )[start_column:]
        column_weights = schur.gram_diagonal[start_column:]
        return np.where(diagonal > _PIVOT_TOLERANCE * column_weights, diagonal, column_weights)

    @cached_property
    def inverse_blocks(self) -> list[tuple[slice, FloatArray]]:
        """The columns of each term with few groups, and a generalized inverse of its block of S."""
        schur, inverse_blocks = self.schur, []
        for term, offset in enumerate(schur.term_offsets):
            columns = schur.get_term_slice(term)
            if columns.stop - offset > _MAX_BORDER_WIDTH:
                continue
            weights = schur.gram_diagonal[columns]
            term_schur = replace(
                schur,
                cell_columns=schur.cell_columns[:, term, None] - np.uint32(offset),
                cell_values=None if schur.cell_values is None else schur.cell_values[:, term, None],
                gram_diagonal=weights,
                term_offsets=(0,),
            )
            if _has_dense_coupling(term_schur):
                block = _assemble_border(term_schur, 0)
                scales = np.sqrt(compute_safe_reciprocal(weights))[:, None]
                eigenvalues, vectors = np.linalg.eigh(scales * block * scales.T)
                # A null direction keeps the Jacobi scale, which does not amplify rounding error.
                eigenvalues[eigenvalues < _PIVOT_TOLERANCE] = 1.0
                vectors *= scales
                inverse_blocks.append((columns, vectors / eigenvalues @ vectors.T))
        return inverse_blocks

    def multiply_vectors(self, u: FloatArray) -> FloatArray:
        """Return S u, for `u` of shape (columns, LANE_COUNT)."""
        border_start = self.border_start
        if border_start < len(u):
            product = self.dense_border @ u[border_start:]
            product[border_start:] += self.dense_border[:border_start].T @ u[:border_start]
        else:
            product = np.zeros_like(u)
        # S is symmetric. Transposed, successive entries update different rows, which avoids a
        # dependency between additions.
        return self.sparse_block.accumulate_product(u, product, transposed=True)

    def extract_lower_triangle(
        self, permutation: CodeArray
    ) -> tuple[CodeArray, CodeArray, FloatArray]:
        """Return the row indices, column indices and values of the permuted S's lower triangle.

        `permutation` gives each column's new index. It must keep the border last and in order.
        """
        column_count, border_start = self.schur.column_count, self.border_start
        rows = np.tile(permutation[border_start:], column_count)
        columns = permutation.repeat(column_count - border_start)
        values = self.dense_border.ravel()
        if border_start:
            rows = np.concatenate([rows, permutation.take(self.sparse_block.row_indices)])
            columns = np.concatenate([columns, permutation.take(self.sparse_block.column_indices)])
            values = np.concatenate([values, self.sparse_block.values])
        lower_indices = np.flatnonzero(rows >= columns)
        return rows.take(lower_indices), columns.take(lower_indices), values.take(lower_indices)


def _has_dense_coupling(schur: SchurComplement) -> bool:
    """Return whether the coupling matrix, shape (groups, columns), has few entries per cell."""
    entry_count = len(schur.inverse_group_weights) * schur.column_count
    return entry_count <= _MAX_DENSE_ENTRIES_PER_CELL * len(schur.cell_columns)


def _assemble_border(schur: SchurComplement, first_term: int) -> FloatArray:
    """Return the columns of `schur` that belong to the terms from `first_term` on, as an array.

    Those columns of the coupling matrix B are formed densely, for a batch of groups at a time.
    """
    column_count, term_count = schur.column_count, len(schur.term_offsets)
    border_start = (*schur.term_offsets, column_count)[first_term]
    if not (width := column_count - border_start):
        return np.empty((column_count, 0))

    def assemble_batch(group_range: tuple[int, int]) -> FloatArray:
        batch = schur.slice_groups(group_range)
        batch_size = len(batch.inverse_group_weights)
        row_offsets = np.arange(0, batch_size * width, width, dtype=np.uint32)
        row_offsets = row_offsets.repeat(np.diff(batch.group_offsets))
        coupling, border = np.zeros((batch_size, width)), np.zeros((column_count, width))
        for term in range(first_term, term_count):
            border_columns = batch.cell_columns[:, term] - border_start
            _add_entries(
                coupling, row_offsets + border_columns, batch.compute_weighted_values(term)
            )
            for other_term in range(term):
                flat_indices = batch.cell_columns[:, other_term] * width + border_columns
                _add_entries(border, flat_indices, batch.compute_weighted_values(term, other_term))
        group_effects = coupling * -batch.inverse_group_weights[:, None]
        border[border_start:] += border[border_start:].T + coupling.T @ group_effects
        if first_term:
            sparse_coupling = batch.build_coupling_matrix(slice(first_term))
            for start in range(0, width, LANE_COUNT):
                lanes = np.arange(start, start + LANE_COUNT).clip(max=width - 1)
                border[:, start : start + LANE_COUNT] += sparse_coupling.accumulate_product(
                    group_effects.take(lanes, axis=1),
                    np.zeros((column_count, LANE_COUNT)),
                    transposed=True,
                )[:, : width - start]
        return border

    def assemble_batches(indices: range) -> FloatArray:
        return reduce(iadd, map(assemble_batch, group_ranges[indices.start : indices.stop]))

    entry_count = max(len(schur.cell_columns), len(schur.inverse_group_weights) * width)
    batch_count = 1 + entry_count // max(_ENTRIES_PER_DENSE_BATCH, 4 * column_count * width)
    group_ranges = split_rows_by_entries(schur.group_offsets, batch_count)
    border = reduce(iadd, map_parallel(assemble_batches, split_across_threads(batch_count, 1)))
    border[border_start:] += np.diag(schur.gram_diagonal[border_start:])
    return border


def _add_entries(matrix: FloatArray, flat_indices: CodeArray, values: FloatArray | None) -> None:
    """Add `values`, or ones if that is None, to `matrix` at `flat_indices`."""
    matrix += count_by_group(flat_indices, matrix.size, values).reshape(matrix.shape)
