"""The moments of a `SparseBlock` that involve its dummies, from counts and group sums."""

from dataclasses import replace

import numpy as np

from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.reducers import GroupSums, merge_partial_results
from partialout.execution.sparse_block import SparseValues
from partialout.linalg.fixed_effects.layout import FixedEffectLayout
from partialout.records import record


@record()
class DummyProducts:
    """The weighted products of the sparse dummies with all columns, as a mergeable result.

    A dummy is indexed by its design column. One further index collects the rows without a dummy.
    """

    dense_columns: IntArray
    level_sums: FloatArray
    """The products with the dense columns and then with 1, shape (columns + 1, dense + 1)."""
    pair_sums: GroupSums | None
    """The products with the dummies, or None if they all belong to one term."""
    effect_sums: GroupSums | None
    """The products with the fixed effects' dummies, or None if there are no fixed effects."""

    @classmethod
    def from_block(
        cls, block: Block, values: SparseValues, layout: FixedEffectLayout
    ) -> DummyProducts:
        """Compute the products on `block`, whose values are `values`."""
        index_count = values.column_count + 1
        scatters = [(indices, 0, block.weights) for indices in values.dummy_indices]
        summands = np.vstack([values.dense_values, np.ones(len(block))])
        effect_scatters = layout.build_weighted_entries(block)
        return cls(
            values.dense_columns,
            # A table for each block accumulates less rounding error than one running sum.
            GroupSums(index_count, summands, scatters).table,
            values.sum_dummies(index_count, scatters) if len(scatters) > 1 else None,
            values.sum_dummies(layout.dummy_count, effect_scatters) if effect_scatters else None,
        )

    def __add__(self, other: DummyProducts) -> DummyProducts:
        return replace(
            self,
            level_sums=self.level_sums + other.level_sums,
            pair_sums=merge_partial_results(self.pair_sums, other.pair_sums),
            effect_sums=merge_partial_results(self.effect_sums, other.effect_sums),
        )

    def insert_dense_moments(
        self, dense_sums: FloatArray, dense_products: FloatArray, dense_group_sums: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return all columns' sums, cross-products and group sums, given the dense columns'."""
        dense, width = self.dense_columns, len(self.level_sums)
        column_sums = self.level_sums[:-1, -1].copy()
        cross_products = np.zeros((width - 1, width - 1))
        if self.pair_sums is not None:
            cross_products[:] = self.pair_sums.table.reshape(width, width)[:-1, :-1]
        np.fill_diagonal(cross_products, column_sums)
        cross_products[:, dense] = self.level_sums[:-1, :-1]
        cross_products[dense] = self.level_sums[:-1, :-1].T
        cross_products[np.ix_(dense, dense)] = dense_products
        column_sums[dense] = dense_sums
        if self.effect_sums is None:
            return column_sums, cross_products, column_sums[None]
        group_sums = np.ascontiguousarray(self.effect_sums.table.reshape(-1, width)[:, :-1])
        group_sums[:, dense] = dense_group_sums
        return column_sums, cross_products, group_sums
