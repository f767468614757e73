"""Cholesky factorization of the Schur complement S by the frontal method.

Columns are eliminated one block at a time. Only the front, the rows coupled to the eliminated
columns, is stored densely, so a graph of small bandwidth is cheap to factor in a good order.
"""

from contextlib import suppress
from functools import cached_property

import numpy as np

from partialout.execution import progress
from partialout.execution.blocks import BoolArray, CodeArray, FloatArray, IntArray
from partialout.linalg.fixed_effects.assembly import AssembledSchur
from partialout.linalg.fixed_effects.graph import compute_reverse_bfs_order
from partialout.linalg.fixed_effects.sorting import sort_keys_with_order
from partialout.records import record

CHOLESKY_BLOCK_SIZE = 64


@record()
class CholeskyColumnBlock:
    """One block of consecutive columns of the Cholesky factor L."""

    column_slice: slice
    inverse_diagonal_block: FloatArray
    """The inverse of L's diagonal block, as `compute_inverse_cholesky` returns it."""
    subdiagonal_row_indices: IntArray
    subdiagonal_block: FloatArray
    """The nonzero rows of L below the diagonal block, shape (rows, block columns)."""


@record()
class FrontalCholeskyFactor:
    """A lower triangular Cholesky factor L of the Schur complement S, stored in blocks of columns.

    L L' equals S after its columns are reordered by `permutation` and the redundant ones are
    dropped.
    """

    permutation: CodeArray
    column_blocks: list[CholeskyColumnBlock]

    @cached_property
    def inverse_pivots(self) -> FloatArray:
        """The reciprocal of L's diagonal for each column of S, or 0 for a redundant column."""
        return np.concatenate(
            [block.inverse_diagonal_block.diagonal() for block in self.column_blocks]
        )[self.permutation]

    def solve_system(self, rhs: FloatArray) -> FloatArray:
        """Return a solution u of S u = `rhs`, both of shape (columns, right-hand sides)."""
        u = np.empty_like(rhs)
        u[self.permutation] = rhs
        for block in self.column_blocks:
            u[block.column_slice] = block.inverse_diagonal_block @ u[block.column_slice]
            u[block.subdiagonal_row_indices] -= block.subdiagonal_block @ u[block.column_slice]
        for block in reversed(self.column_blocks):
            u[block.column_slice] = block.inverse_diagonal_block.T @ (
                u[block.column_slice] - block.subdiagonal_block.T @ u[block.subdiagonal_row_indices]
            )
        return u.take(self.permutation, axis=0)


@record()
class FrontalSystem:
    """The lower triangle of S in coordinate format, permuted to keep the front small."""

    permutation: CodeArray
    """The permuted index of each column of S, shape (columns,)."""
    row_indices: CodeArray
    column_indices: CodeArray
    values: FloatArray

    @classmethod
    def from_assembled_schur(cls, assembly: AssembledSchur) -> FrontalSystem:
        """Build the system from `assembly`, with its sparse columns in reverse breadth-first order.

        If those columns fit in one block, their order is unchanged.
        """
        column_count = assembly.schur.column_count
        permutation = np.arange(column_count, dtype=np.uint32)
        if assembly.border_start > CHOLESKY_BLOCK_SIZE:
            permutation[compute_reverse_bfs_order(assembly.sparse_block, assembly.border_start)] = (
                np.arange(assembly.border_start)
            )
        return cls(permutation, *assembly.extract_lower_triangle(permutation))

    @cached_property
    def front_sizes(self) -> FloatArray:
        """The number of rows in the front when each column is eliminated, shape (columns,).

        Their sum approximates L's entry count, and half their sum of squares its multiplications.
        """
        column_count = len(self.permutation)
        first_columns = np.arange(column_count, dtype=np.uint32)
        np.minimum.at(first_columns, self.row_indices, self.column_indices)
        return np.cumsum(np.bincount(first_columns, minlength=column_count) - 1.0) + 1

    def compute_cholesky(
        self, min_pivots: FloatArray, *, drop_small_pivots: bool
    ) -> FrontalCholeskyFactor:
        """Return the Cholesky factor of the system, eliminating one block of columns at a time.

        `min_pivots` has each column's minimum squared pivot in the original order, shape
        (columns,). A column with a smaller pivot is dropped if `drop_small_pivots` is true, and
        otherwise uses the minimum. A column whose minimum is infinite is always dropped. See
        `compute_inverse_cholesky` for the details.
        """
        column_count = len(self.permutation)
        permuted_min_pivots = np.empty(column_count)
        permuted_min_pivots[self.permutation] = min_pivots
        if column_count <= CHOLESKY_BLOCK_SIZE:  # A single dense block needs no front.
            front = np.zeros((column_count, column_count))
            front[self.row_indices, self.column_indices] = self.values
            inverse_factor = compute_inverse_cholesky(
                front, permuted_min_pivots, drop_small_pivots=drop_small_pivots
            )
            empty_row_indices = np.empty(0, np.intp)
            return FrontalCholeskyFactor(
                self.permutation,
                [
                    CholeskyColumnBlock(
                        slice(column_count), inverse_factor, empty_row_indices, front[:0]
                    )
                ],
            )
        columns, order = sort_keys_with_order(self.column_indices.astype(np.intp))
        rows, values = self.row_indices.take(order).astype(np.intp), self.values.take(order)
        column_blocks = []
        remaining_rows = np.empty(0, np.intp)
        update_matrix = np.empty((0, 0))
        front_indices = np.empty(column_count, np.intp)
        for start in range(0, column_count, CHOLESKY_BLOCK_SIZE):
            progress.show_status(f"Factoring the effects: {start:,} of {column_count:,} groups")
            stop = min(start + CHOLESKY_BLOCK_SIZE, column_count)
            new_entries, block_size = slice(*columns.searchsorted([start, stop])), stop - start
            front_rows = np.sort(
                np.concatenate([np.arange(start, stop), remaining_rows, rows[new_entries]])
            )
            front_rows = front_rows[np.diff(front_rows, prepend=-1) > 0]
            front_indices[front_rows] = np.arange(len(front_rows))
            front = np.zeros((len(front_rows), len(front_rows)))
            front[np.ix_(front_indices[remaining_rows], front_indices[remaining_rows])] = (
                update_matrix
            )
            front[front_indices[rows[new_entries]], columns[new_entries] - start] += values[
                new_entries
            ]
            inverse_factor = compute_inverse_cholesky(
                front[:block_size, :block_size],
                permuted_min_pivots[start:stop],
                drop_small_pivots=drop_small_pivots,
            )
            remaining_rows = front_rows[block_size:]
            subdiagonal_block = front[block_size:, :block_size] @ inverse_factor.T
            update_matrix = (
                front[block_size:, block_size:] - subdiagonal_block @ subdiagonal_block.T
            )
            column_blocks.append(
                CholeskyColumnBlock(
                    slice(start, stop), inverse_factor, remaining_rows, subdiagonal_block
                )
            )
        return FrontalCholeskyFactor(self.permutation, column_blocks)


def compute_inverse_cholesky(
    matrix: FloatArray, min_pivots: FloatArray, *, drop_small_pivots: bool
) -> FloatArray:
    """Return the inverse Cholesky factor of `matrix`, of which only the lower triangle is read.

    A squared pivot below its entry of `min_pivots` is replaced by that entry. If that entry is 0 or
    `drop_small_pivots` is true, the column is dropped instead, and its row of the result is zero. A
    column whose minimum is infinite is always dropped.
    """
    inverse_factor = np.zeros_like(matrix)
    is_included: BoolArray = np.isfinite(min_pivots)
    submatrix_index = np.ix_(is_included, is_included)
    with suppress(np.linalg.LinAlgError):
        lower_factor = np.linalg.cholesky(matrix[submatrix_index])
        if np.all(lower_factor.diagonal() ** 2 > min_pivots[is_included]):
            # Transposed, since an upper triangular matrix is inverted without pivoting.
            inverse_factor[submatrix_index] = np.linalg.inv(lower_factor.T).T
            return inverse_factor
    for j in np.flatnonzero(is_included):
        factor_row = inverse_factor[:j, :j] @ matrix[j, :j]
        pivot = matrix[j, j] - factor_row @ factor_row
        if pivot > min_pivots[j] or (min_pivots[j] > 0 and not drop_small_pivots):
            inverse_factor[j, j] = max(pivot, min_pivots[j]) ** -0.5
            inverse_factor[j, :j] = factor_row @ inverse_factor[:j, :j] * -inverse_factor[j, j]
    return inverse_factor
