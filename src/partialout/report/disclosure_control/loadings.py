"""The loadings of regression statistics on the rows, and their summaries for the rules."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Self

import numpy as np

from partialout.diagnostics.linearity.compute import BinEstimates
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, BoolArray, CodeArray, FloatArray, IntArray
from partialout.execution.reducers import GroupSums, merge_partial_results
from partialout.report.disclosure_control.groupings import get_control_groupings, get_named_units
from partialout.report.disclosure_control.rules import (
    MIN_EFFECTIVE_LEVELS,
    ROUNDING_FACTOR,
    ZERO_TOLERANCE,
    Contributions,
    split_indices,
)

_MAX_GRAM_ENTRIES = 4_000_000
_MIN_BUCKETS, _MAX_BUCKETS = 128, 1_024
_SLICE_ROW_COUNT = 2_048  # The powers of this many rows' loadings fit in the CPU cache.


@dataclass(frozen=True)
class Loadings:
    """A function from a block of rows to the loadings of one or more statistics on those rows.

    The loading aᵢ is row i's coefficient in a linear statistic Σ aᵢyᵢ, or its term's square root in
    a sum of squares Σ aᵢ². Instances that compare equal are checked only once.

    Attributes:
        compute_unweighted: Returns a block's loadings before weighting, shape (statistics, rows).
            Only the first `statistic_count` statistics are used.
        key: Identifies `compute_unweighted`: functions with equal keys return equal loadings.
        statistic_count: The number of statistics.
        is_linear: True for linear statistics, and False for sums of squares such as variances.
        is_weighted: Whether calling the instance applies the regression weights.
    """

    compute_unweighted: Callable[[Block], FloatArray] = field(compare=False)
    key: Hashable
    statistic_count: int
    is_linear: bool = True
    is_weighted: bool = True

    @classmethod
    def _from_combinations(
        cls, solution: ModelSolution, combinations: FloatArray, *, is_linear: bool = True
    ) -> Self:
        """Return loadings that are linear combinations of the columns, net of fixed effects.

        `combinations`, shape (statistics, columns), holds each statistic's coefficients. The fixed
        effects that are partialled out are those of `solution`.
        """
        effects = tuple(
            absorbed_effect.effect for absorbed_effect in solution.sample.absorbed_effects
        )
        return cls(
            solution.projection.build_combination(combinations),
            (effects, combinations.tobytes()),
            len(combinations),
            is_linear,
        )

    @classmethod
    def from_coefficients(cls, solution: ModelSolution, columns: Sequence[int]) -> Self:
        """Return the loadings of the coefficients of the `columns` that are not redundant."""
        independent_columns = [
            column for column in solution.regression.basis.independent_columns if column in columns
        ]
        return cls._from_combinations(
            solution, solution.compute_coefficient_directions(independent_columns)
        )

    @classmethod
    def from_slope(cls, solution: ModelSolution) -> Self:
        """Return the loadings of the slope of `solution`."""
        return cls._from_combinations(solution, np.array([solution.slope_direction]))

    @classmethod
    def from_variances(cls, solution: ModelSolution) -> Self:
        """Return the loadings of two sums of squares: the x residuals and the errors of `solution`.

        If the fit is exact, so that the errors are zero, the y residuals are used in their place.
        """
        regression = solution.regression
        y_residual = regression.residual if regression.residual_ss else regression.y_residual
        return cls._from_combinations(
            solution, np.array([regression.x_residual, y_residual]), is_linear=False
        )

    @classmethod
    def from_bins(cls, bin_estimates: BinEstimates) -> Self:
        """Return the loadings of the adjusted bin means of a binned scatter plot."""
        return cls(bin_estimates.directions, object(), len(bin_estimates.x))

    def __call__(self, block: Block) -> FloatArray:
        """Return the loadings on the rows of `block`, shape (statistics, rows).

        If `is_weighted` is true, they include the regression weights. A row with a frequency count
        gets the loading of a single observation, not the sum over its copies.
        """
        unweighted_loadings = self.compute_unweighted(block)[: self.statistic_count]
        if block.weights is None or not self.is_weighted:
            return unweighted_loadings
        row_weights = block.divide_by_frequency(block.weights)
        return unweighted_loadings * (row_weights if self.is_linear else np.sqrt(row_weights))


@dataclass(frozen=True)
class StatisticSummary:
    """Contributor counts and dominance flags of k new statistics, given m approved linear ones.

    Attributes:
        row_counts: (k, k + m) Effective counts of rows. Entry [i, i] is the count of statistic i.
            Entry [i, j] is the smaller of the counts of the sum and the difference of statistics i
            and j, or infinity if either is a variance.
        unit_counts: For each cluster or panel column, the effective counts of its units, in the
            layout of `row_counts`. They are infinite for a variance.
        plain_unit_counts: For each cluster or panel column, the number of its units on which each
            statistic has a nonzero loading, shape (k,).
        is_dominated: For each kind of contributor, whether each statistic violates the dominance
            rule, shape (k,). The key is None for rows, and otherwise the grouping's name.
    """

    row_counts: FloatArray
    unit_counts: dict[str, FloatArray]
    plain_unit_counts: dict[str, IntArray]
    is_dominated: dict[str | None, BoolArray]


def summarize_statistics(
    fit: FittedModel, loadings: Sequence[Loadings], approved_loadings: Sequence[Loadings] = ()
) -> StatisticSummary:
    """Return the contributor counts and dominance flags of the statistics in `loadings`.

    This reads the rows once. With loadings aᵢ, outcomes yᵢ and residuals eᵢ, the p% rule is applied
    to the terms |aᵢyᵢ| of a linear statistic, to the squared scores (aᵢeᵢ)² in its robust standard
    error, and to the terms aᵢ² of a variance.

    An absorbed effect or a categorical control may identify persons without being named as a unit.
    If it has at least `MIN_CONTRIBUTORS` levels, a linear statistic is also flagged as dominated
    when its effective count of those levels is below `MIN_EFFECTIVE_LEVELS`. The statistics in
    `approved_loadings` are used only to form pairs with the new ones.
    """
    sample, unit_groupings = get_named_units(fit)
    unit_names = {unit_grouping.name for unit_grouping in unit_groupings}
    control_groupings = [
        grouping for grouping in get_control_groupings(fit) if grouping.name not in unit_names
    ]
    is_linear = np.array(
        [
            loading_set.is_linear
            for loading_set in loadings
            for _ in range(loading_set.statistic_count)
        ]
    )
    statistic_count, linear_count = len(is_linear), int(is_linear.sum())
    variance_loadings = [loading_set for loading_set in loadings if not loading_set.is_linear]
    linear_loadings = [
        loading_set for loading_set in (*loadings, *approved_loadings) if loading_set.is_linear
    ]
    paired_count = sum(loading_set.statistic_count for loading_set in linear_loadings)
    variance_count = statistic_count - linear_count
    # A block's arrays list the variances first. This maps them to the order of `loadings`.
    statistic_order = np.argsort(np.argsort(is_linear, kind="stable"))
    y_index, y_shift = fit.y_index, sample.shift[fit.y_index]
    compute_residual = fit.partial_out_effects(fit.regression.residual)
    has_residual = bool(fit.regression.residual_ss)
    # For pairs, units beyond this many share buckets, which can only lower an effective count.
    max_buckets = int(
        np.clip(_MAX_GRAM_ENTRIES // max(paired_count, 1) ** 2, _MIN_BUCKETS, _MAX_BUCKETS)
    )

    def reduce_block(block: Block) -> tuple[Any, ...]:
        loading_values = np.empty((variance_count + paired_count, len(block)))
        start_index = 0
        for loading_set in (*variance_loadings, *linear_loadings):
            loading_values[start_index : start_index + loading_set.statistic_count] = loading_set(
                block
            )
            start_index += loading_set.statistic_count
        paired_values, frequency_weights = loading_values[variance_count:], block.frequency_weights
        # The squared loadings of all statistics, then the terms and scores of the linear ones.
        terms = np.empty((statistic_count + 2 * linear_count, len(block)))
        squared_loadings, magnitudes, scores = np.split(
            terms, [statistic_count, statistic_count + linear_count]
        )
        np.square(loading_values[:statistic_count], out=squared_loadings)
        np.multiply(
            loading_values[variance_count:statistic_count],
            block.get_column(y_index) + y_shift,
            out=magnitudes,
        )
        np.abs(magnitudes, out=magnitudes)
        np.multiply(
            squared_loadings[variance_count:],
            compute_residual(block) ** 2 * has_residual,
            out=scores,
        )
        repeated_terms = terms if frequency_weights is None else terms * frequency_weights
        return (
            np.vecdot(repeated_terms[:statistic_count], squared_loadings),
            _sum_pair_powers(paired_values, linear_count, frequency_weights),
            Contributions.from_rows(terms, frequency_weights),
            tuple(
                (
                    GroupSums.from_codes(
                        unit_grouping.get_codes(block), unit_grouping.code_count, repeated_terms
                    ),
                    _compute_bucket_grams(
                        paired_values
                        if frequency_weights is None
                        else paired_values * np.sqrt(frequency_weights),
                        linear_count,
                        unit_grouping.get_codes(block),
                        min(unit_grouping.code_count, max_buckets),
                    ),
                )
                for unit_grouping in unit_groupings
            ),
            tuple(
                GroupSums.from_codes(
                    control_grouping.get_codes(block),
                    control_grouping.code_count,
                    repeated_terms[variance_count:statistic_count],
                )
                for control_grouping in control_groupings
                if linear_count
            ),
        )

    def check_dominance(contributions: Contributions) -> BoolArray:
        dominance_flags, term_flags, score_flags = np.split(
            contributions.is_dominated, [statistic_count, statistic_count + linear_count]
        )
        dominance_flags[variance_count:] = term_flags | score_flags
        return dominance_flags[statistic_order]

    with np.errstate(all="ignore"):
        fourth_powers, pair_powers, row_contributions, unit_results, control_sums = (
            sample.reduce_blocks(reduce_block, "contributors")
        )
        square_sums, product_sums, fourth_power_sums, squared_product_sums, odd_terms = pair_powers
        is_paired = np.append(is_linear, np.ones(paired_count - linear_count, np.bool_))

        def assemble_counts(
            diagonal_counts: FloatArray, sum_squared_shares: Callable[[int], FloatArray]
        ) -> FloatArray:
            effective_counts = np.full((statistic_count, len(is_paired)), np.inf)
            effective_counts[np.ix_(is_linear, is_paired)] = _count_pair_contributors(
                square_sums, product_sums, sum_squared_shares
            )
            np.fill_diagonal(effective_counts, diagonal_counts)
            return np.where(np.isnan(effective_counts), 0.0, effective_counts)

        even_terms = (
            np.add.outer(fourth_power_sums[:linear_count], fourth_power_sums)
            + 6 * squared_product_sums
        )
        row_counts = assemble_counts(
            (row_contributions.total[:statistic_count] ** 2 / fourth_powers)[statistic_order],
            lambda sign: even_terms + 4 * sign * odd_terms,
        )
        unit_counts, plain_unit_counts = {}, {}
        is_dominated: dict[str | None, BoolArray] = {None: check_dominance(row_contributions)}
        for unit_grouping, (group_sums, grams) in zip(unit_groupings, unit_results, strict=True):
            terms = np.ascontiguousarray(group_sums.table.T)
            squared_loadings = terms[statistic_order]
            is_nonzero = squared_loadings > ZERO_TOLERANCE * squared_loadings.mean(
                axis=1, keepdims=True
            )
            plain_unit_counts[unit_grouping.name] = is_nonzero.sum(axis=1)
            unit_counts[unit_grouping.name] = assemble_counts(
                np.where(is_linear, _count_effective_contributors(squared_loadings), np.inf),
                partial(_sum_bucket_squares, *grams),
            )
            is_dominated[unit_grouping.name] = check_dominance(Contributions.from_rows(terms))
        for control_grouping, group_sums in zip(control_groupings, control_sums, strict=False):
            dominance_flags = is_dominated[control_grouping.name] = np.zeros_like(is_linear)
            dominance_flags[is_linear] = (
                _count_effective_contributors(group_sums.table.T)
                < ROUNDING_FACTOR * MIN_EFFECTIVE_LEVELS
            )
    return StatisticSummary(row_counts, unit_counts, plain_unit_counts, is_dominated)


def _sum_pair_powers(
    loading_values: FloatArray, leading_count: int, frequencies: FloatArray | None
) -> tuple[FloatArray, ...]:
    """Return the sums over rows that are needed to expand Σ(a ± b)² and Σ(a ± b)⁴.

    `loading_values` has shape (k, rows). Let b be the loadings of any of its k statistics, and a
    those of any of the first `leading_count`. The result is (Σb², Σab, Σb⁴, Σa²b², Σ(a³b + ab³)).
    The sums of b alone have shape (k,), and the others (`leading_count`, k). If `frequencies` is
    given, each row is counted that many times.
    """

    def reduce_rows(row_slice: slice) -> tuple[FloatArray, ...]:
        loadings = loading_values[:, row_slice]
        repeated_loadings = loadings if frequencies is None else loadings * frequencies[row_slice]
        squares = np.square(loadings)
        repeated_squares = squares if frequencies is None else repeated_loadings * loadings
        cubes = repeated_squares * loadings
        return (
            repeated_squares.sum(axis=1),
            repeated_loadings[:leading_count] @ loadings.T,
            np.vecdot(cubes, loadings),
            repeated_squares[:leading_count] @ squares.T,
            cubes[:leading_count] @ loadings.T + loadings[:leading_count] @ cubes.T,
        )

    slice_starts = range(0, loading_values.shape[1], _SLICE_ROW_COUNT)
    partial_sums = (reduce_rows(slice(start, start + _SLICE_ROW_COUNT)) for start in slice_starts)
    return reduce(merge_partial_results, partial_sums)


def _compute_bucket_grams(
    loading_values: FloatArray, leading_count: int, unit_codes: CodeArray, bucket_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return each bucket's sums of squares and cross-products of `loading_values`, shape (k, rows).

    A row's bucket is its entry in `unit_codes` modulo `bucket_count`. The sums of squares of the k
    statistics have shape (buckets, k). The cross-products of the first `leading_count` statistics
    with all k have shape (buckets, `leading_count`, k).
    """
    square_sums = np.zeros((bucket_count, len(loading_values)))
    grams = np.zeros((bucket_count, leading_count, len(loading_values)))
    for bucket_index, row_indices in split_indices(unit_codes % bucket_count):
        bucket_values = loading_values.take(row_indices, axis=1)
        square_sums[bucket_index] = np.vecdot(bucket_values, bucket_values)
        grams[bucket_index] = bucket_values[:leading_count] @ bucket_values.T
    return square_sums, grams


def _count_effective_contributors(square_sums: FloatArray) -> FloatArray:
    """Return each statistic's effective contributor count, shape (k,).

    `square_sums`, shape (k, contributors), has each contributor's sum of squared loadings.
    """
    return np.asarray(square_sums.sum(axis=1) ** 2 / np.square(square_sums).sum(axis=1))


def _sum_pair_squares(square_sums: FloatArray, gram: FloatArray, sign: int) -> FloatArray:
    """Return the sum of squares of the loadings of statistic i plus `sign` times those of j.

    `square_sums`, shape (..., k), holds the sum of squared loadings of each of k statistics.
    `gram`, shape (..., m, k), holds the cross-products of the first m statistics' loadings with all
    k. The result has the shape of `gram`, with one entry for each pair (i, j).
    """
    leading_count = gram.shape[-2]
    return np.asarray(
        square_sums[..., :leading_count, None] + square_sums[..., None, :] + 2 * sign * gram
    )


def _sum_bucket_squares(square_sums: FloatArray, grams: FloatArray, sign: int) -> FloatArray:
    """Return the denominator of the effective unit count of each pair's sum or difference.

    For each pair of statistics, the per-bucket results of `_sum_pair_squares` are squared and
    summed over the buckets. `square_sums` and `grams` come from `_compute_bucket_grams`. `sign` is
    1 for the sum and -1 for the difference.
    """
    return np.asarray(np.square(_sum_pair_squares(square_sums, grams, sign)).sum(axis=0))


def _count_pair_contributors(
    square_sums: FloatArray, gram: FloatArray, sum_squared_shares: Callable[[int], FloatArray]
) -> FloatArray:
    """Return the smaller of the effective contributor counts of each pair's sum and difference.

    The result has shape (m, k). A sum or difference whose loadings cancel to zero reveals nothing,
    so its count is infinite.

    Args:
        square_sums: (k,) The sum of squared loadings of each of k statistics.
        gram: (m, k) The cross-products of the first m statistics' loadings with all k.
        sum_squared_shares: A function of the sign, 1 for sums or -1 for differences, that returns
            the counts' denominators, shape (m, k). Each is the sum over contributors of the square
            of the contributor's sum of squared combined loadings.
    """
    tolerance = ZERO_TOLERANCE * _sum_pair_squares(square_sums, gram, 0)
    min_counts = np.full(gram.shape, np.inf)
    for sign in (1, -1):
        pair_square_sums = _sum_pair_squares(square_sums, gram, sign)
        pair_counts = np.where(
            pair_square_sums > tolerance, pair_square_sums**2 / sum_squared_shares(sign), np.inf
        )
        min_counts = np.minimum(min_counts, pair_counts)
    return min_counts
