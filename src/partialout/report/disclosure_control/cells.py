"""The disclosure rules for cells: the levels of a term, the groups of a fixed effect, or bins."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from partialout.diagnostics.linearity.compute import BinEstimates
from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import Block, BoolArray, CodeArray, FloatArray
from partialout.execution.reducers import GroupSums, MinMax, count_by_group
from partialout.report.disclosure_control.groupings import (
    Grouping,
    get_named_units,
    group_by_effect,
    group_by_level,
)
from partialout.report.disclosure_control.loadings import Loadings
from partialout.report.disclosure_control.rules import (
    MIN_CONTRIBUTORS,
    ZERO_TOLERANCE,
    Contributions,
    Rule,
    Violation,
)
from partialout.sample import AbsorbedEffect, DesignTerm


class _SparseSums:
    """A reducer that sums `values`, shape (measures, rows), over rows with equal integer keys.

    Only the keys that occur are stored. `+` merges another instance into this one in place, and
    `merge_keys` returns the sums.
    """

    def __init__(self, keys: NDArray[np.int64], values: FloatArray) -> None:
        self._parts = [(keys, values)]
        self.merge_keys()

    def merge_keys(self) -> tuple[NDArray[np.int64], FloatArray]:
        """Add up the stored values that have equal keys, in place, and return the result.

        The result is the sorted distinct keys, shape (keys,), and their sums, shape (measures,
        keys).
        """
        keys, values = (
            np.concatenate(array_chunks, axis=-1) for array_chunks in zip(*self._parts, strict=True)
        )
        keys, key_indices = np.unique(keys, return_inverse=True)
        self._parts = [
            (
                keys,
                np.array([np.bincount(key_indices, measure_values) for measure_values in values]),
            )
        ]
        return self._parts[0]

    def __add__(self, other: Self) -> Self:
        self._parts += other._parts
        if sum(len(keys) for keys, _ in self._parts) > 2 * len(self._parts[0][0]):
            self.merge_keys()
        return self


def check_cells(
    fit: FittedModel,
    groupings: Sequence[Grouping],
    column: int,
    loadings: Loadings | None = None,
) -> list[list[Violation | None]]:
    """Apply the threshold, homogeneity and dominance rules to `column` in each cell of `groupings`.

    This reads the rows twice. The dominance rule is applied to the absolute values, to their
    distances from the cell's minimum and maximum (an offset that all rows share, such as a base
    salary, protects nobody) and, if `column` is the outcome, to the squared deviations from the
    cell's mean. A row contributes in proportion to its weight or, if the `loadings` of one
    statistic are given, to its absolute loading.

    Returns:
        One list for each of `groupings`, indexed by cell code. An entry is the cell's first
        violation, in the order threshold, homogeneity, dominance, or None if it has none.
    """
    sample, unit_groupings = get_named_units(fit)
    column_shift = sample.shift[column]
    measure_count = 4 if column == fit.y_index else 3

    def get_weights(block: Block) -> FloatArray:
        if loadings is None:
            return block.apply_weights(np.ones(len(block)))
        return np.asarray(np.abs(loadings(block)[0]) * block.frequencies)

    def reduce_moments(block: Block) -> tuple[Any, ...]:
        column_values, row_weights = block.get_column(column), get_weights(block)
        addends = np.array([block.frequencies, row_weights, row_weights * column_values])
        return tuple(
            (
                MinMax.from_groups(cell_codes, grouping.code_count, column_values),
                GroupSums.from_codes(cell_codes, grouping.code_count, addends),
            )
            for grouping in groupings
            for cell_codes in [grouping.get_codes(block)]
        )

    moments = sample.reduce_blocks(reduce_moments, "cell counts")
    value_ranges = [value_range for value_range, _ in moments]
    moment_tables = [group_sums.table.T for _, group_sums in moments]
    cell_mean_arrays = [
        weighted_sums / np.where(weight_sums > 0, weight_sums, 1)
        for _, weight_sums, weighted_sums in moment_tables
    ]

    def reduce_cells(
        block: Block, grouping: Grouping, value_range: MinMax, cell_means: FloatArray
    ) -> Any:
        cell_codes, column_values = grouping.get_codes(block), block.get_column(column)
        measures = [
            np.abs(column_values + column_shift),
            column_values - value_range.minimum[cell_codes],
            value_range.maximum[cell_codes] - column_values,
            np.square(column_values - cell_means[cell_codes]),
        ]
        weighted_measures = np.array(measures[:measure_count]) * get_weights(block)
        row_contributions = Contributions.from_cells(
            block.divide_by_frequency(weighted_measures),
            cell_codes,
            grouping.code_count,
            block.frequency_weights,
        )
        keys = (
            cell_codes.astype(np.int64) * unit_grouping.code_count + unit_grouping.get_codes(block)
            for unit_grouping in unit_groupings
        )
        return row_contributions, tuple(
            _SparseSums(unit_keys, weighted_measures) for unit_keys in keys
        )

    def reduce_contributions(block: Block) -> tuple[Any, ...]:
        return tuple(
            reduce_cells(block, *arguments)
            for arguments in zip(groupings, value_ranges, cell_mean_arrays, strict=True)
        )

    cell_contributions = sample.reduce_blocks(reduce_contributions, "cell contributions")
    violations = []
    for value_range, moment_table, (row_contributions, unit_sums) in zip(
        value_ranges, moment_tables, cell_contributions, strict=True
    ):
        cell_count = len(moment_table[0])
        threshold_masks = {Violation(Rule.THRESHOLD): moment_table[0] < MIN_CONTRIBUTORS}
        dominance_masks = {Violation(Rule.DOMINANCE): row_contributions.is_dominated.any(axis=1)}
        for unit_grouping, group_sums in zip(unit_groupings, unit_sums, strict=True):
            keys, unit_totals = group_sums.merge_keys()
            cell_codes = (keys // unit_grouping.code_count).astype(np.uint32)
            unit_counts = count_by_group(cell_codes, cell_count)
            is_dominated = Contributions.from_cells(
                unit_totals, cell_codes, cell_count
            ).is_dominated
            threshold_masks[Violation(Rule.THRESHOLD, unit_grouping.name)] = (
                unit_counts < MIN_CONTRIBUTORS
            )
            dominance_masks[Violation(Rule.DOMINANCE, unit_grouping.name)] = is_dominated.any(
                axis=1
            )
        homogeneity_masks = {
            Violation(Rule.HOMOGENEITY): value_range.minimum == value_range.maximum
        }
        violations.append(
            _select_first_violations(threshold_masks | homogeneity_masks | dominance_masks)
        )
    return violations


def _select_first_violations(
    mask_by_violation: dict[Violation, BoolArray],
) -> list[Violation | None]:
    """Return, for each cell, the first violation whose mask is True there, or None.

    Every mask in `mask_by_violation` has shape (cells,).
    """
    violations, mask_matrix = list(mask_by_violation), np.array(list(mask_by_violation.values()))
    return [
        violations[cell_flags.argmax()] if cell_flags.any() else None
        for cell_flags in mask_matrix.T
    ]


def check_terms(fit: FittedModel, terms: Sequence[DesignTerm]) -> list[list[Violation | None]]:
    """Apply the disclosure rules of `check_cells` to the outcome, in the cells of each of `terms`.

    The cells of a categorical term are its levels, with the reference level first. Any other term
    has two cells for each of its columns: the rows above the column's minimum, and the rows below
    its maximum. For a dummy, these are the rows with each of its two values. For a constant column,
    both cells contain all rows.

    Returns:
        One list for each term, with each cell's violation, or None for a cell without one.
    """
    sample = fit.sample
    column_ranges = sample.reduce_blocks(
        lambda block: MinMax.from_values(block.values), "column ranges"
    )

    def group_by_bound(column: int, bound: float) -> Grouping:
        is_constant = column_ranges.minimum[column] == column_ranges.maximum[column]
        return Grouping(
            sample.column_names[column],
            lambda block: ((block.get_column(column) != bound) | is_constant).astype(np.uint32),
            2,
        )

    groupings_by_term = [
        [group_by_level(sample, term)]
        if term.kind == "category"
        else [
            group_by_bound(column, bounds[column])
            for column in term.columns
            for bounds in (column_ranges.minimum, column_ranges.maximum)
        ]
        for term in terms
    ]
    all_groupings = [
        grouping for term_groupings in groupings_by_term for grouping in term_groupings
    ]
    violation_iterator = iter(check_cells(fit, all_groupings, fit.y_index))
    return [
        next(violation_iterator)
        if term.kind == "category"
        else [next(violation_iterator)[1] for _ in term_groupings]
        for term, term_groupings in zip(terms, groupings_by_term, strict=True)
    ]


def count_unsafe_groups(fit: FittedModel, effect: AbsorbedEffect) -> int:
    """Return the number of groups of the absorbed `effect` whose outcomes violate a rule."""
    (violations,) = check_cells(fit, [group_by_effect(fit, effect)], fit.y_index)
    return effect.group_count - violations.count(None)


def check_compared_cells(fit: FittedModel, slope_loadings: Loadings) -> list[Violation | None]:
    """Check the outcome in the two sets of rows that the slope of a categorical x compares.

    The sets are the rows with a negative and with a positive x residual. With interactions or
    absorbed effects, they can be far smaller than the levels of x. Each row is weighted by the
    absolute value of its loading in `slope_loadings`. Return the two sets' violations in that
    order, with None for a safe set.
    """
    compute_residual = fit.partial_out_effects(fit.regression.x_residual)
    tolerance = np.sqrt(ZERO_TOLERANCE * fit.regression.x_residual_ss / fit.total_weight)

    def get_codes(block: Block) -> CodeArray:
        return np.asarray(
            np.digitize(compute_residual(block)[0], [-tolerance, tolerance]), np.uint32
        )

    grouping = Grouping(fit.x_term.label, get_codes, 3)
    return check_cells(fit, [grouping], fit.y_index, slope_loadings)[0][::2]


def check_bins(fit: FittedModel, bin_estimates: BinEstimates) -> list[Violation]:
    """Apply the cell rules to y and to x in each bin of `bin_estimates`, and return the violations.

    The list is empty if all bins are safe. The homogeneity rule is ignored for x, because x defines
    the bins and may be constant within one.
    """
    sample, x_index = fit.sample, fit.x_index
    x_values = sample.make_value_stream(lambda block: block.get_column(x_index))
    upper_bounds = x_values.compute_order_statistics(
        sample.observation_count, np.cumsum(bin_estimates.row_counts) - 1
    )
    grouping = Grouping(
        fit.x_term.label,
        lambda block: np.searchsorted(upper_bounds[:-1], block.get_column(x_index)).astype(
            np.uint32
        ),
        len(upper_bounds),
    )
    (y_violations,), (x_violations,) = (
        check_cells(fit, [grouping], column) for column in (fit.y_index, x_index)
    )
    return [
        *filter(None, y_violations),
        *(
            violation
            for violation in x_violations
            if violation and violation.rule is not Rule.HOMOGENEITY
        ),
    ]
