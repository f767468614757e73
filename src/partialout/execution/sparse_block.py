"""A block that stores the dummies of large categorical terms as one column index per row.

A product with such a term then costs O(rows) instead of O(rows × levels).
"""

from collections.abc import Sequence

import numpy as np

from partialout.execution.blocks import Block, CodeArray, FloatArray, IntArray
from partialout.execution.reducers import GroupSums, ScatterSpec
from partialout.records import record


@record()
class SparseValues:
    """The values of a block, shape (`column_count`, rows), as dense columns and sets of dummies."""

    column_count: int
    dense_columns: IntArray
    """The design index of each row of `dense_values`."""
    dense_values: FloatArray
    dummy_indices: Sequence[CodeArray]
    """For each term, the design index of each row's nonzero dummy, or `column_count` if none."""

    def to_dense(self) -> FloatArray:
        """Return the values as a new array of shape (columns, rows)."""
        row_count = self.dense_values.shape[1]
        values = np.zeros((self.column_count + 1, row_count))
        values[self.dense_columns] = self.dense_values
        for indices in self.dummy_indices:
            values[indices, np.arange(row_count)] = 1.0
        return values[:-1]

    def split_coefficients(self, matrix: FloatArray) -> tuple[FloatArray, list[FloatArray]]:
        """Split `matrix`, whose columns are the coefficients of the design's trailing columns.

        Return the coefficients of `dense_values`, and each categorical term's contribution to the
        combinations, shape (combinations, rows).
        """
        padded_matrix = np.zeros((len(matrix), self.column_count + 1))
        padded_matrix[:, -1 - matrix.shape[1] : -1] = matrix
        return padded_matrix.take(self.dense_columns, axis=1), [
            padded_matrix.take(indices, axis=1, mode="clip") for indices in self.dummy_indices
        ]

    def sum_dummies(self, group_count: int, scatters: Sequence[ScatterSpec]) -> GroupSums:
        """Return the dummies' sums by group, flattened from shape (groups, `column_count` + 1)."""
        width = self.column_count + 1
        flat_scatters = [
            (codes * np.uint32(width) + indices, offset * width, multipliers)
            for codes, offset, multipliers in scatters
            for indices in self.dummy_indices
        ]
        ones = np.ones((1, self.dense_values.shape[1]))
        return GroupSums(group_count * width, ones, flat_scatters)


class SparseBlock(Block):
    """A block whose `values` are expanded from `sparse_values` only if they are accessed.

    `values` is writable, so accessing or assigning it sets `sparse_values` to None.
    """

    sparse_values: SparseValues | None

    @property
    def values(self) -> FloatArray:
        if self.sparse_values is not None:
            self.values = self.sparse_values.to_dense()
        return self._dense_values

    @values.setter
    def values(self, values: FloatArray) -> None:
        self._dense_values, self.sparse_values = values, None

    def __len__(self) -> int:
        return int(self._dense_values.shape[1])

    def get_column(self, column: int) -> FloatArray:
        if (sparse := self.sparse_values) is None:
            return super().get_column(column)
        if len(positions := np.flatnonzero(sparse.dense_columns == column)):
            return np.asarray(sparse.dense_values[positions[0]])
        return np.sum([indices == column for indices in sparse.dummy_indices], 0, np.float64)

    def combine_columns(self, matrix: FloatArray) -> FloatArray:
        if (sparse := self.sparse_values) is None:
            return super().combine_columns(matrix)
        dense_matrix, contributions = sparse.split_coefficients(matrix)
        values = dense_matrix @ sparse.dense_values
        for contribution in contributions:
            values += contribution
        return values


def get_sparse_values(block: Block) -> SparseValues | None:
    """Return the values of `block` in sparse form, or None if they are dense."""
    return block.sparse_values if isinstance(block, SparseBlock) else None
