"""Leave-one-out slopes, by downdating or, where downdating loses precision, by refitting.

Let a be x's residual on the controls and fixed effects, e the model's residual, and H the hat
matrix of the controls and fixed effects. Omitting the rows g subtracts a_g'(I − H_gg)⁻¹e_g from
Σae = 0, and a_g'(I − H_gg)⁻¹a_g from Σa². These two amounts are the *downdates*. The change in the
slope is the ratio of the two downdated sums.

For two-stage least squares, each sum is a difference between two *stages*. The second stage
partials out the instruments in addition to the controls.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from partialout.covariance import LinearEstimates
from partialout.covariance.cluster_blocks import ClusterHatData
from partialout.covariance.cluster_rows import ClusterGrouping
from partialout.covariance.hat_matrix import (
    HIGH_LEVERAGE_TOLERANCE,
    ComputeLimitError,
    build_dummy_entries,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.fitting import refit_without_rows, solve_sample
from partialout.estimation.recentering import get_recentering
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray
from partialout.execution.reducers import GroupSums, TopK
from partialout.sample import Sample, subsets
from partialout.sample.slope_gradient import Recentering
from partialout.sources.level_encoding import Levels

TOP_UNIT_COUNT = 8
"""The number of most influential rows or groups whose leave-one-out slopes are always exact."""
MAX_EXACT_LEVERAGE_GROUPS = 2_000
"""The limit on levels outside the largest fixed effect for computing every leverage exactly.

Above the limit, only the `TOP_UNIT_COUNT` most influential units get exact leverages.
"""
MAX_STREAMED_ROWS = 100_000
"""The number of most influential rows that are retained for streamed data."""

# The row budget of all refits. At least `TOP_UNIT_COUNT` refits run regardless.
_MAX_REFITTED_ROWS = 2_000_000
_REFIT_OVERHEAD_ROW_COUNT = 5_000  # The fixed cost of one refit, in row equivalents.
# Shares of x's variation below these values are numerical error: from floating-point rounding, and
# from the iterative fixed-effects solver.
_ROUNDING_SHARE_TOLERANCE = 1e-26
_SOLVER_SHARE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class LeaveOneOutEstimates:
    """The slope with each unit omitted in turn, and each unit's share of x's residual variation.

    A unit is either a single row or a group of rows. The arrays are aligned with `unit_ids`.
    """

    unit_ids: IntArray
    """Row indices in the input, or group codes, shape (units,)."""
    variation_shares: FloatArray
    """Each unit's share of the residual sum of squares of x, shape (units,)."""
    slopes_without: FloatArray
    """The slope with each unit omitted, shape (units,). NaN if the slope is then unidentified."""
    is_exact: BoolArray
    """Whether each of `slopes_without` is exact, as opposed to a first-order approximation."""
    effective_count: float
    """The effective number of units: 1 / Σ share², summed over all rows or groups."""
    frequency_weights: FloatArray | None = None
    """Each row's number of copies, or None. A row's share and slope refer to a single copy."""
    intervals: FloatArray | None = None
    """Each slope's confidence limits, shape (2, groups); NaN if not refitted. None for rows."""

    def rank_by_influence(self, slope: float, max_unit_count: int) -> IntArray:
        """Return the indices of up to `max_unit_count` units whose omission changes `slope` most.

        The largest change is first, and an unidentified slope counts as an infinite change. Ties
        are broken by the share of variation.
        """
        slope_changes = np.nan_to_num(np.abs(self.slopes_without - slope), nan=np.inf)
        min_change = (
            np.partition(slope_changes, -max_unit_count)[-max_unit_count]
            if max_unit_count < len(slope_changes)
            else 0.0
        )
        top_indices = np.flatnonzero(slope_changes >= min_change)
        return top_indices[
            np.lexsort((-self.variation_shares[top_indices], -slope_changes[top_indices]))[
                :max_unit_count
            ]
        ]


def _compute_slope_changes(
    fit: FittedModel, downdates: list[FloatArray]
) -> tuple[FloatArray, BoolArray]:
    """Return the slope change from omitting each unit, and a mask of the imprecise changes.

    `downdates` has one array of shape (2, units) for each stage: the reductions in x's residual sum
    of squares and in its cross-product with the model's residual. A change is imprecise if almost
    none of that sum of squares remains; it is then returned as 0.
    """
    square_downdates, product_downdates = (
        downdates[0] if len(downdates) == 1 else downdates[0] - downdates[1]
    )
    remaining_ss = fit.regression.x_residual_ss - square_downdates
    is_imprecise = remaining_ss < HIGH_LEVERAGE_TOLERANCE * fit.regression.x_residual_ss
    return product_downdates / np.where(is_imprecise, -np.inf, -remaining_ss), is_imprecise


def _compute_max_refits(fit: FittedModel) -> int:
    """Return the refit count that the row budget allows for `fit`, at least `TOP_UNIT_COUNT`."""
    return max(
        _MAX_REFITTED_ROWS // (fit.sample.row_count + _REFIT_OVERHEAD_ROW_COUNT), TOP_UNIT_COUNT
    )


def _has_exact_leverage(fit: FittedModel) -> bool:
    """Return whether to compute the exact leverage of every row of `fit`.

    True if the fixed effects are within `MAX_EXACT_LEVERAGE_GROUPS`, or if the covariance estimator
    requires the hat matrix anyway.
    """
    return (
        fit.fixed_effects.schur_column_count <= MAX_EXACT_LEVERAGE_GROUPS
        or fit.covariance_estimator.needs_hat_matrix
    )


def _build_mean_change_function(
    fit: FittedModel,
) -> Callable[[Block, FloatArray | float, FloatArray], FloatArray] | None:
    """Return a function for the slope change due to the moderators' means, or None without `at`.

    Omitting a row also moves the means at which an average slope is evaluated. The function takes a
    block, its weights per observation and 1 − leverage in the full model. It returns the move times
    the interactions' coefficients without that row, shape (rows,), or NaN where that is imprecise.
    """
    if (recentering := get_recentering(fit)) is None:
        return None
    gradient, contrast_index = recentering.gradient, fit.sample.roles.contrast_index
    kept = [index for index, column in enumerate(gradient.columns) if fit.has_kept_column([column])]
    columns = [gradient.columns[index] for index in kept]
    feature_indices = gradient.feature_indices[contrast_index, kept]
    multipliers = gradient.multipliers[contrast_index, kept, None]
    evaluate_rows = fit.partial_out_effects(
        *fit.compute_coefficient_directions(columns), fit.regression.residual
    )

    def compute_mean_changes(
        block: Block, row_weights: FloatArray | float, one_minus_leverage: FloatArray
    ) -> FloatArray:
        marks = recentering.select_rows(block)
        weights = row_weights * (np.ones(len(block)) if marks is None else marks)
        remaining_weights = recentering.total_weight - weights
        is_precise = (one_minus_leverage > HIGH_LEVERAGE_TOLERANCE) & (remaining_weights > 0)
        features = gradient.compute_features(block.source_chunk)
        deviations = multipliers * (features - recentering.feature_means[:, None])[feature_indices]
        values = evaluate_rows(block)
        coefficients = fit.regression.coefficients[columns, None] - values[:-1] * (
            row_weights * values[-1] / np.where(is_precise, one_minus_leverage, np.nan)
        )
        changes = -np.vecdot(deviations.T, coefficients.T) * weights
        return np.asarray(changes / np.where(is_precise, remaining_weights, np.nan))

    return compute_mean_changes


def compute_row_influence(fit: FittedModel) -> LeaveOneOutEstimates:
    """Return the slope of `fit` without each row, and each row's share of x's variation.

    One pass computes the slopes by downdating. Rows whose downdate loses precision are refitted, up
    to `_compute_max_refits(fit)` of them. If `_has_exact_leverage(fit)` is False, the slopes are
    approximate except for the `TOP_UNIT_COUNT` most influential rows and the refitted rows. For
    streamed data, only the `MAX_STREAMED_ROWS` most influential rows are returned.
    """
    basis, basis_sizes, residual_pairs = fit.estimator.compute_stage_residuals(fit)
    has_exact_leverage = _has_exact_leverage(fit)
    evaluate_columns = fit.partial_out_effects(*basis, *residual_pairs)
    layout = fit.fixed_effects.layout
    compute_effect_leverage = (
        fit.fixed_effects.leverage if has_exact_leverage else fit.fixed_effects.main_effect_leverage
    )
    x_residual_ss, is_in_memory = fit.regression.x_residual_ss, fit.sample.source.is_in_memory
    compute_mean_changes = _build_mean_change_function(fit)

    def compute_row_changes(
        column_values: FloatArray, row_weights: FloatArray | float, effect_leverage: FloatArray
    ) -> list[FloatArray]:
        """Return each row's share of x's variation, slope change and refit priority.

        A priority of 0 means that the downdated change is accurate and needs no refit.
        """
        stage_residuals = column_values[len(basis) :].reshape(len(basis_sizes), 2, -1)
        downdates, refit_priorities = [], np.zeros(column_values.shape[1])
        for basis_size, residual_pair in zip(basis_sizes, stage_residuals, strict=True):
            control_leverage = np.einsum(
                "ij,ij->j", column_values[:basis_size], column_values[:basis_size]
            )
            one_minus_leverage = 1 - row_weights * (control_leverage + effect_leverage)
            weighted_x = row_weights * residual_pair[0]
            if (is_high_leverage := one_minus_leverage < HIGH_LEVERAGE_TOLERANCE).any():
                # A row with leverage exactly 1 has a zero x residual, so omitting it changes
                # nothing.
                variation_shares = weighted_x * residual_pair[0] / x_residual_ss
                min_share = np.where(
                    row_weights * effect_leverage > 1 - HIGH_LEVERAGE_TOLERANCE,
                    _SOLVER_SHARE_TOLERANCE,
                    _ROUNDING_SHARE_TOLERANCE,
                )
                refit_priorities = np.maximum(
                    refit_priorities,
                    variation_shares * is_high_leverage * (variation_shares > min_share),
                )
                one_minus_leverage[is_high_leverage] = np.inf
            downdates.append(residual_pair * (weighted_x / one_minus_leverage))
        slope_changes, is_imprecise = _compute_slope_changes(fit, downdates)
        x = (
            stage_residuals[0, 0]
            if len(stage_residuals) == 1
            else stage_residuals[0, 0] - stage_residuals[1, 0]
        )
        return [row_weights * x * x / x_residual_ss, slope_changes, refit_priorities + is_imprecise]

    def summarize_block(block: Block) -> tuple[Any, ...]:
        column_values, frequency_weights = evaluate_columns(block), block.frequency_weights
        row_weights = 1.0 if block.weights is None else block.divide_by_frequency(block.weights)
        effect_leverage = compute_effect_leverage(block)
        variation_shares, slope_changes, refit_priorities = compute_row_changes(
            column_values, row_weights, effect_leverage
        )
        if compute_mean_changes is not None:
            control_values = column_values[: len(basis)]
            leverage = variation_shares + row_weights * (
                np.vecdot(control_values.T, control_values.T) + effect_leverage
            )
            mean_changes = compute_mean_changes(block, row_weights, 1 - leverage)
            slope_changes += np.nan_to_num(mean_changes)
            refit_priorities += np.isnan(mean_changes)
        row_arrays = [
            block.row_indices,
            variation_shares,
            slope_changes,
            refit_priorities,
            *([] if frequency_weights is None else [frequency_weights]),
        ]
        top_rows = None
        if not has_exact_leverage:
            top_indices = TopK(
                TOP_UNIT_COUNT, np.abs(slope_changes), np.arange(len(block))
            ).payloads[0]
            payloads = (
                row_arrays[0][top_indices],
                column_values[:, top_indices],
                (row_weights * np.ones(len(block)))[top_indices],
            )
            dummy_entries = build_dummy_entries(layout, block, top_indices)
            top_rows = TopK(
                TOP_UNIT_COUNT, np.abs(slope_changes[top_indices]), *payloads, *dummy_entries
            )
        retained_rows: Any = [row_arrays]
        if not is_in_memory:
            retained_rows = TopK(
                MAX_STREAMED_ROWS,
                np.where(refit_priorities, np.inf, np.abs(slope_changes)),
                *row_arrays,
            )
        return (
            variation_shares
            @ (
                variation_shares
                if frequency_weights is None
                else variation_shares * frequency_weights
            ),
            retained_rows,
            top_rows,
        )

    sum_squared_shares, retained_rows, top_rows = fit.sample.reduce_blocks(
        summarize_block, "leaving rows out"
    )
    if is_in_memory:
        merged_arrays = [np.concatenate(array) for array in zip(*retained_rows, strict=True)]
    else:
        merged_arrays = [
            array[np.argsort(retained_rows.payloads[0])] for array in retained_rows.payloads
        ]
    row_indices, variation_shares, slope_changes, refit_priorities, *frequency_weights = (
        merged_arrays
    )
    is_exact = np.full(len(row_indices), has_exact_leverage)
    if top_rows is not None:
        top_row_indices, column_values, row_weights, dummy_indices, dummy_values = top_rows.payloads
        top_positions = np.searchsorted(row_indices, top_row_indices)
        exact_row_arrays = compute_row_changes(
            column_values,
            row_weights,
            _compute_fixed_effect_leverage(fit, dummy_indices, dummy_values, row_weights),
        )
        slope_changes[top_positions] = exact_row_arrays[1]
        refit_priorities[top_positions] = exact_row_arrays[2]
        is_exact[top_positions] = True
        if compute_mean_changes is not None:  # Their means' changes need exact leverages too.
            refit_priorities[top_positions] += 1
    slopes_without, refit_indices = fit.slope + slope_changes, np.flatnonzero(refit_priorities)
    is_exact[refit_indices] = False
    for index in refit_indices[
        np.argsort(-refit_priorities[refit_indices])[: _compute_max_refits(fit)]
    ]:
        slopes_without[index], is_exact[index] = np.nan, True
        with suppress(PartialOutError):
            slopes_without[index] = solve_sample(
                subsets.exclude_rows(fit.sample, row_indices[[index]])
            ).slope
    return LeaveOneOutEstimates(
        row_indices,
        variation_shares,
        slopes_without,
        is_exact,
        1 / sum_squared_shares,
        *frequency_weights,
    )


def _compute_fixed_effect_leverage(
    fit: FittedModel, dummy_indices: IntArray, dummy_values: FloatArray, row_weights: FloatArray
) -> FloatArray:
    """Return the fixed effects' leverage per unit of weight for selected rows, shape (rows,).

    The value is d'(D'WD)⁻d, where D is the fixed-effect dummy matrix, d is one of its rows, and W
    is the diagonal weight matrix. `dummy_indices` and `dummy_values`, shape (terms, rows), give the
    selected rows' nonzero entries, and `row_weights` their regression weights.
    """
    row_indices = np.arange(len(row_weights))
    dummy_matrix = np.zeros((fit.fixed_effects.layout.dummy_count, len(row_indices)))
    dummy_matrix[dummy_indices, row_indices] = dummy_values
    # The error of this quadratic form is the square of the solver's error.
    solution = fit.fixed_effects.solve_effects(dummy_matrix, row_weights**-0.5, 1e-7)
    return np.asarray((solution[dummy_indices, row_indices] * dummy_values).sum(axis=0))


def compute_group_influence(
    fit: FittedModel, by: str, *, refits_top_only: bool = False
) -> LeaveOneOutEstimates:
    """Return the slope of `fit` without each group of `by`, and its share of x's variation.

    Rows in which the column `by` is missing form an additional group, with the last code. Up to
    `_compute_max_refits(fit)` of the most influential groups are refitted, and only these have
    confidence intervals. The other slopes come from downdates, which are first-order approximations
    if the exact ones exceed the compute limits. `refits_top_only` refits only `TOP_UNIT_COUNT`.
    """
    basis, basis_sizes, residual_pairs = fit.estimator.compute_stage_residuals(fit)
    sample, levels = fit.sample.with_group_column(by)
    evaluate_columns = fit.partial_out_effects(*residual_pairs)
    grouping = ClusterGrouping(lambda block: block.extra_columns[by], levels.level_count + 1)

    def summarize_block(block: Block) -> GroupSums:
        stage_residuals = evaluate_columns(block).reshape(len(basis_sizes), 2, -1)
        x = (
            stage_residuals[0, 0]
            if len(stage_residuals) == 1
            else stage_residuals[0, 0] - stage_residuals[1, 0]
        )
        summands = [
            np.ones(len(block)),
            x * x,
            *(stage_residuals * stage_residuals[:, :1]).reshape(-1, len(block)),
        ]
        return GroupSums.from_codes(
            block.extra_columns[by], grouping.cluster_count, np.array(summands), block.weights
        )

    group_sums = sample.reduce_blocks(summarize_block, "leaving groups out").table
    group_codes = np.flatnonzero(group_sums[:, 0])
    variation_shares = group_sums[group_codes, 1] / fit.regression.x_residual_ss
    # The first-order downdates set H_gg to zero. They are the fallback if the blocks H_gg exceed
    # the compute limit.
    downdates = list(group_sums[group_codes, 2:].T.reshape(len(basis_sizes), 2, -1))
    has_exact_downdates = False
    if _has_exact_leverage(fit):
        with suppress(ComputeLimitError):
            stage_residuals = zip(
                basis_sizes, np.split(residual_pairs, len(basis_sizes)), strict=True
            )
            downdates = [
                _compute_group_downdates(fit, sample, grouping, basis[:basis_size], residual_pair)
                for basis_size, residual_pair in stage_residuals
            ]
            has_exact_downdates = True
    slope_changes, is_imprecise = _compute_slope_changes(fit, downdates)
    slopes_without = np.where(is_imprecise, np.nan, fit.slope + slope_changes)
    if (recentering := get_recentering(fit)) is not None:
        has_exact_downdates = False
        slopes_without += _compute_group_mean_changes(fit, recentering, sample, grouping)[
            group_codes
        ]
    is_exact = has_exact_downdates & ~is_imprecise
    intervals = np.full((2, len(group_codes)), np.nan)
    estimates = LeaveOneOutEstimates(
        group_codes,
        variation_shares,
        slopes_without,
        is_exact,
        1 / (variation_shares @ variation_shares),
        intervals=intervals,
    )
    refit_indices = estimates.rank_by_influence(
        fit.slope, TOP_UNIT_COUNT if refits_top_only else _compute_max_refits(fit)
    )
    for completed_count, index in enumerate(refit_indices):
        progress.show_status(f"Leaving out group {completed_count + 1:,} of {len(refit_indices):,}")
        slopes_without[index], is_exact[index] = np.nan, True
        with suppress(PartialOutError):
            refit_slope = refit_without_rows(fit, group_codes[[index]], by)
            slopes_without[index], intervals[:, index] = refit_slope.slope, refit_slope.ci
    # In an exact fit, rounding error must not rank the groups.
    if not fit.regression.residual_ss:
        slopes_without[~np.isnan(slopes_without)] = fit.slope
    return estimates


def _compute_group_mean_changes(
    fit: FittedModel, recentering: Recentering, sample: Sample, grouping: ClusterGrouping
) -> FloatArray:
    """Return the first-order slope change due to the moderators' means, for each group's code."""
    gradient = recentering.gradient
    feature_weights = gradient.compute_feature_weights(
        fit.regression.coefficients, fit.sample.roles.contrast_index
    )

    def summarize_block(block: Block) -> GroupSums:
        features = gradient.compute_features(block.source_chunk)
        deviations = feature_weights @ (features - recentering.feature_means[:, None])
        return GroupSums.from_codes(
            grouping.get_codes(block),
            grouping.cluster_count,
            np.array([deviations, np.ones(len(block))]),
            recentering.select_rows.compute_weights(block),
        )

    deviation_sums, weights = sample.reduce_blocks(summarize_block, "leaving groups out").table.T
    remaining_weights = recentering.total_weight - weights
    return np.asarray(-deviation_sums / np.where(remaining_weights > 0, remaining_weights, np.nan))


def _compute_group_downdates(
    fit: FittedModel,
    sample: Sample,
    grouping: ClusterGrouping,
    basis: FloatArray,
    residual_pair: FloatArray,
) -> FloatArray:
    """Return the downdates of one stage for each group of `grouping`, shape (2, groups).

    `residual_pair` holds a, the residual of x, and e, the model's residual. H is the hat matrix of
    `basis` and the fixed effects. For the rows g of a group, the two downdates are a_g'(I −
    H_gg)⁻¹a_g and a_g'(I − H_gg)⁻¹e_g.
    """
    a, e = residual_pair
    basis = basis if len(basis) else 0 * residual_pair[:1]  # A combination needs at least one row.
    hat_matrix = fit.build_hat_matrix(basis)
    sums_of_squares = np.square(residual_pair @ fit.projection.r_factor.T).sum(axis=1)
    estimates = LinearEstimates(
        fit.partial_out_effects(a, a, a, e),
        sums_of_squares[[0, 0]],
        sums_of_squares,
        fit.rank,
        hat_matrix,
    )
    blocks = ClusterHatData.from_rows(sample, sample.row_count, estimates, grouping)
    return blocks.compute_scores(blocks.adjust_directions(1.0)[0])


def read_unit_names(
    fit: FittedModel, unit_ids: IntArray, levels: Levels | None, label_columns: list[str]
) -> list[str]:
    """Return a display name for each of `unit_ids`.

    If `levels` is None, the ids are row indices, and the names come from `label_columns`, if any.
    Otherwise the ids are group codes of `levels`, and the group of missing values is "(missing)".
    """
    if levels is None:
        return fit.sample.format_row_names(unit_ids, label_columns)
    return [
        levels.format_labels(code)[0] if code < levels.level_count else "(missing)"
        for code in unit_ids[:, None]
    ]


def read_unit_labels(
    fit: FittedModel, unit_ids: IntArray, levels: Levels | None, label_columns: list[str]
) -> tuple[Any, IntArray]:
    """Return the label values of `unit_ids` in output order, and each label's index in `unit_ids`.

    If `levels` is None, the units are rows, which keep their order and are labeled by
    `label_columns`. Otherwise they are groups, which are sorted in the order of `levels`; the group
    of missing values is last and has the label None.
    """
    order = np.arange(len(unit_ids))
    if levels is None:
        return fit.sample.get_row_labels(unit_ids, label_columns or None), order
    sorted_codes = levels.sort_codes(unit_ids[unit_ids < levels.level_count])
    order[: len(sorted_codes)] = np.searchsorted(unit_ids, sorted_codes)
    return [*levels.get_values(sorted_codes), None][: len(order)], order
