"""The layout of an effect table, and the operations between blocks and such a table.

D is the matrix of the dummies of all absorbed terms, and W the weights. An effect table has shape
(dummies, variables), with one row for each column of D. A block's `values` have shape
(variables, rows).
"""

from collections.abc import Mapping, Sequence

import numpy as np

from partialout.execution.blocks import Block, CodeArray, FloatArray
from partialout.execution.jit import JitKernel, make_unroll_tuple
from partialout.execution.reducers import GroupSums, ScatterSpec, group_scatters_by_multiplier
from partialout.records import record


@record()
class SlopeStandardizer:
    """A transformation that standardizes the variable of a group-specific slope within each group.

    It centers the variable, removes its projection on the effect's earlier slopes, and scales it to
    unit variance. The group's intercept and earlier slopes are absorbed too, so no fitted value
    changes. The solver becomes invariant to the variable's scale and origin, and a year and its
    square are not mistaken for collinear.
    """

    group_means: FloatArray
    """The variable's weighted mean in each group, shape (groups,)."""
    inverse_std_devs: FloatArray
    """The reciprocal of the residual standard deviation, or 0 if that is 0, shape (groups,)."""
    projection_coefficients: tuple[FloatArray, ...] = ()
    """The coefficients on each earlier slope of the same effect, each of shape (groups,)."""

    def __call__(
        self, codes: CodeArray, values: FloatArray, earlier_slopes: Sequence[FloatArray] = ()
    ) -> FloatArray:
        """Return `values` standardized within the groups given by `codes`, shape (rows,).

        `earlier_slopes` has the standardized variables of the same effect's earlier slopes, whose
        projection is removed. The result is 0 in a group that has no remaining variation.
        """
        residuals = values - self.group_means[codes]
        for coefficients, earlier_values in zip(
            self.projection_coefficients, earlier_slopes, strict=True
        ):
            residuals -= coefficients[codes] * earlier_values
        return residuals * self.inverse_std_devs[codes]


@record()
class FixedEffectLayout:
    """The mapping from each absorbed term to its rows of an effect table.

    An effect table has one row for each dummy. A layout with no terms has a single row, for the
    intercept.
    """

    term_slices: Mapping[int, slice]
    """Each term's rows of the table, by its key in `Block.fixed_effects`."""
    standardizers: Mapping[int, SlopeStandardizer]
    """Each group-specific slope's standardizer, by term. A slope without one is used unchanged."""
    dummy_count: int
    """The number of columns of D, which is the number of rows of an effect table."""

    def build_dummy_entries(self, block: Block) -> list[ScatterSpec]:
        """Return each term's dummies on `block` as a tuple (group codes, offset, values).

        A row's dummy has the index code + offset in the effect table. `values` has the standardized
        variable of a group-specific slope, and is None for an intercept term, whose entries are all
        1.
        """
        entries: list[ScatterSpec] = []
        slopes: list[FloatArray] = []
        for term, term_slice in self.term_slices.items():
            codes, values = block.fixed_effects[term]
            if values is not None and (standardizer := self.standardizers.get(term)):
                earlier_slopes = slopes[len(slopes) - len(standardizer.projection_coefficients) :]
                slopes.append(values := standardizer(codes, values, earlier_slopes))
            entries.append((codes, term_slice.start, values))
        return entries

    def compute_group_sums(self, block: Block, values: FloatArray) -> GroupSums | FloatArray:
        """Return the weighted sums of `values` in each term's groups, as a mergeable result.

        For a group-specific slope, the values are also multiplied by its variable. A layout with no
        terms gives an array of the overall sums. `get_group_sum_table` converts either result to an
        array of shape (dummies, variables).
        """
        if not self.term_slices:
            return compute_column_sums(block, values)[None]
        return GroupSums(self.dummy_count, values, self.build_weighted_entries(block))

    def build_weighted_entries(self, block: Block) -> list[ScatterSpec]:
        """Return `build_dummy_entries` with the values multiplied by the weights of `block`."""
        return [
            (
                codes,
                offset,
                block.weights if dummy_values is None else block.apply_weights(dummy_values),
            )
            for codes, offset, dummy_values in self.build_dummy_entries(block)
        ]

    def subtract_effects(self, block: Block, table: FloatArray, values: FloatArray) -> None:
        """Subtract each row's fitted effects from `values`, shape (variables, rows), in place.

        The effects are looked up in `table`, shape (dummies, variables), by the group codes of
        `block`.
        """
        if not self.term_slices:
            values -= table.T
        elif kernel := _subtract_effects_kernel.select_compiled(
            values.size * len(self.term_slices) // 2
        ):
            for codes, offsets, dummy_values in group_scatters_by_multiplier(
                self.build_dummy_entries(block)
            ):
                kernel(table, codes, offsets, values, dummy_values, make_unroll_tuple(len(values)))
        else:
            for group_codes, offset, dummy_values in self.build_dummy_entries(block):
                effects = table[offset:].take(group_codes, axis=0).T
                values -= effects if dummy_values is None else effects * dummy_values


INTERCEPT_LAYOUT = FixedEffectLayout({}, {}, 1)
_UNIT_WEIGHTS = np.ones(1 << 17)


def compute_column_sums(block: Block, values: FloatArray) -> FloatArray:
    """Return the sum of each variable in `values` under `block`'s weights, shape (variables,).

    This uses a BLAS product even without weights, since that is faster than `sum`.
    """
    weights = block.weights
    if weights is None:
        weights = (
            _UNIT_WEIGHTS[: len(block)] if len(block) <= len(_UNIT_WEIGHTS) else np.ones(len(block))
        )
    return np.asarray(np.dot(values, weights))


def get_group_sum_table(group_sums: GroupSums | FloatArray) -> FloatArray:
    """Convert a result of `compute_group_sums` to an array of shape (dummies, variables)."""
    return group_sums.table if isinstance(group_sums, GroupSums) else group_sums


@JitKernel
def _subtract_effects_kernel(
    table: FloatArray,
    codes: tuple[CodeArray, ...],
    offsets: tuple[np.uint32, ...],
    values: FloatArray,
    dummy_values: FloatArray | None,
    unroll_tuple: tuple[int, ...],
) -> None:
    """Subtract each row's effect in every term from `values`, shape (variables, rows), in place.

    The effect is the row of `table` at the term's code plus its offset. It is multiplied by the
    row's entry of `dummy_values`, unless that is None.
    """
    variable_count = len(unroll_tuple) if len(unroll_tuple) < 5 else len(values)
    for i in range(values.shape[1]):
        multiplier = 1.0 if dummy_values is None else dummy_values[i]
        for term in range(len(codes)):
            group = codes[term][i] + offsets[term]
            for j in range(variable_count):
                values[j, i] -= multiplier * table[group, j]
