"""Groups of rows that no single column defines, but whose mean several coefficients determine.

A group is *determined* if its indicator is a linear combination of the intercept and the columns.
The reference group of the dummies `ops` and `sales` is 1 - ops - sales. A cell of two unrelated
dummies is not determined, unless their product is a column too.

The search starts from the rows that share a value of a discrete column, and uses one identity: if
a determined group contains another, their difference is determined. The Gram matrix of the columns
gives the size of every intersection, so the search itself reads no rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import Block, FloatArray
from partialout.execution.reducers import BoundedDistinctValues
from partialout.report.disclosure_control.cells import check_cells
from partialout.report.disclosure_control.groupings import Grouping
from partialout.sample import DesignTerm

_COUNT_TOLERANCE = 0.01  # In rows. A smaller sum of squares is rounding error.


def find_disclosive_terms(fit: FittedModel, terms: Sequence[DesignTerm]) -> list[DesignTerm]:
    """Return those of `terms` whose coefficients jointly reveal an unsafe group's mean outcome.

    The search finds groups whose indicator is a linear combination of the intercept and at least
    two discrete columns of `terms`. If such a group fails `check_cells`, every term with a column
    in that combination is returned.
    """
    values_by_column = _find_discrete_columns(fit, terms)
    discrete_columns = [
        column for column in fit.regression.basis.independent_columns if column in values_by_column
    ]
    # `check_terms` has the groups of a single column, and of a single categorical term.
    if len(discrete_columns) < 2 or any(
        term.kind == "category" and all(column in term.columns for column in discrete_columns)
        for term in terms
    ):
        return []

    def build_discrete_design(block: Block) -> FloatArray:
        return np.vstack([np.ones(len(block)), block.values[discrete_columns]])

    def reduce_block(block: Block) -> tuple[Any, ...]:
        design = build_discrete_design(block)
        sums_by_column = [
            (block.get_column(column) == distinct_values[:, None]) @ design.T
            for column, distinct_values in values_by_column.items()
        ]
        return design @ design.T, np.concatenate(sums_by_column)

    gram_matrix, value_sums = fit.sample.reduce_blocks(reduce_block, "discrete columns")
    # Regress each value's indicator on the columns, scaled to unit norm.
    column_norms = np.sqrt(gram_matrix.diagonal())
    scaled_gram = gram_matrix / np.outer(column_norms, column_norms)
    group_indicators = (
        np.linalg.lstsq(scaled_gram, (value_sums / column_norms).T)[0].T / column_norms
    )
    residual_ss = value_sums[:, 0] - np.vecdot(group_indicators, value_sums)
    group_indicators = _add_differences(
        group_indicators[residual_ss < _COUNT_TOLERANCE], gram_matrix
    )
    uses_column = np.square(group_indicators * column_norms)[:, 1:] > _COUNT_TOLERANCE
    is_joint = uses_column.sum(axis=1) > 1
    if not is_joint.any():
        return []

    def group_by_indicator(combination: FloatArray) -> Grouping:
        return Grouping(
            "",
            lambda block: (combination @ build_discrete_design(block) > 0.5).astype(np.uint32),
            2,
        )

    violations = check_cells(
        fit, list(map(group_by_indicator, group_indicators[is_joint])), fit.y_index
    )
    is_unsafe = np.array([violation is not None for _, violation in violations])
    unsafe_columns = set(
        np.compress(uses_column[is_joint][is_unsafe].any(axis=0), discrete_columns)
    )
    return [term for term in terms if not unsafe_columns.isdisjoint(term.columns)]


def _find_discrete_columns(fit: FittedModel, terms: Sequence[DesignTerm]) -> dict[int, FloatArray]:
    """Return the distinct values of each discrete column of `terms`, by column index.

    A column is discrete if it has at most one more distinct value than `terms` have columns, so
    that the model could fit each value's mean exactly.
    """
    columns = [column for term in terms for column in term.columns]
    distinct_value_sets = fit.sample.reduce_blocks(
        lambda block: tuple(
            BoundedDistinctValues(block.get_column(column), len(columns) + 1) for column in columns
        ),
        "distinct values",
    )
    return {
        column: distinct_value_set.values
        for column, distinct_value_set in zip(columns, distinct_value_sets, strict=True)
        if distinct_value_set.values is not None
    }


def _add_differences(group_indicators: FloatArray, gram_matrix: FloatArray) -> FloatArray:
    """Return the indicators of the distinct nonempty groups, extended by their set differences.

    From each group, disjoint subgroups are subtracted greedily, the largest first. Each remainder
    is added as a new group, and this repeats until no new group appears.

    Args:
        group_indicators: (groups, columns) Each group's indicator, as the coefficients of a linear
            combination of the columns. The result has the same format.
        gram_matrix: (columns, columns) The cross-products of the columns.
    """
    previous_count = 0
    while len(group_indicators):
        overlap_counts = group_indicators @ gram_matrix @ group_indicators.T
        group_sizes = overlap_counts.diagonal()
        is_subgroup = overlap_counts > group_sizes - 0.5  # [i, j]: group i contains group j.
        is_duplicate = np.tril(is_subgroup & is_subgroup.T, -1).any(axis=1)
        group_indices = np.flatnonzero(~is_duplicate & (group_sizes > 0.5))
        if len(group_indices) == previous_count:
            return group_indicators[group_indices]
        previous_count = len(group_indices)
        group_indices = group_indices[
            np.argsort(-group_sizes[group_indices].round(), kind="stable")
        ]
        remainders = group_indicators[group_indices]
        for remainder, group_index in zip(remainders, group_indices, strict=True):
            subgroup_indices = group_indices[
                is_subgroup[group_index, group_indices] & (group_indices != group_index)
            ]
            while len(subgroup_indices):
                remainder -= group_indicators[subgroup_indices[0]]
                subgroup_indices = subgroup_indices[
                    overlap_counts[subgroup_indices[0], subgroup_indices] < 0.5
                ]
        group_indicators = np.concatenate([group_indicators[group_indices], remainders])
    return group_indicators
