"""The implicit weights of treated rows in a panel's slope, and the warning on negative weights.

With unit and period effects and parallel trends, the slope is Σ weight × effect over the treated
rows, whose weights sum to 1 (de Chaisemartin and D'Haultfœuille, 2020). Under staggered adoption,
units that are treated early serve as controls for the others, and some weights are negative.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from partialout.estimation.cluster_candidates import find_groupings, is_time_column
from partialout.estimation.focal_term import find_slope_scope, is_binary_column
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, BoolArray, CodeArray, FloatArray, IntArray
from partialout.execution.reducers import GroupSums, MinMax
from partialout.notes import Note
from partialout.records import record
from partialout.sample.variables import get_category_column

NEGATIVE_WEIGHT_THRESHOLD = 0.01
"""The total negative weight from which a panel gets a warning.

It is low because negative weights fall on the longest-treated rows, whose effects differ most.
"""
POOR_OVERLAP_THRESHOLD = 0.05
"""The total negative weight from which a model that is not a panel gets a warning."""
_MAX_PERIODS = 1_000
_MAX_UNPOOLED_UNITS = 25
_MAX_DISTINCT_SHARES = 12
_RESIDUAL_TOLERANCE = 1e-7
"""The fraction of the root mean square of x's residuals below which a residual counts as 0."""

type ShareRange = tuple[float, float]
"""The bounds on the share of a unit's rows that are treated; equal for an exact share."""


def build_x_residual_function(fit: ModelSolution) -> Callable[[Block], FloatArray]:
    """Return a function that maps a block to the scaled residuals of x, shape (rows,).

    Each residual is divided by x's residual sum of squares. Values within rounding error of 0 are
    set to 0.
    """
    x_residual_ss = fit.regression.x_residual_ss
    evaluate_direction = fit.partial_out_effects(fit.slope_direction)
    tolerance = _RESIDUAL_TOLERANCE / (x_residual_ss * fit.total_weight) ** 0.5

    def compute_residuals(block: Block) -> FloatArray:
        scaled_residuals = evaluate_direction(block)[0]
        scaled_residuals *= np.abs(scaled_residuals) > tolerance
        return np.asarray(scaled_residuals)

    return compute_residuals


def build_treatment_predicate(fit: ModelSolution) -> Callable[[Block], BoolArray]:
    """Return a function that maps a block to the mask of rows whose x dummy is 1, shape (rows,)."""
    column, threshold = fit.x_index, 0.5 - fit.sample.shift[fit.x_index]
    return lambda block: block.get_column(column) > threshold


def _has_panel_design(fit: ModelSolution) -> bool:
    """Return whether `fit` has the form of a panel regression on a binary treatment.

    It must be an OLS fit whose x is a single 0/1 column without interactions. It must also have at
    least two absorbed terms, counting varying slopes, or at least two grouping columns of which one
    is absorbed or is the time, or two are candidate cluster variables.
    """
    if (
        not fit.estimator.is_least_squares
        or len(fit.x_term.columns) > 1
        or not is_binary_column(fit, fit.x_index)
    ):
        return False
    grouping_columns = find_grouping_columns(fit)
    has_time_grouping = len(grouping_columns) > 1 and (
        bool(fit.sample.absorbed_effects)
        or any(is_time_column(fit.sample, name) for name in grouping_columns)
        or sum(grouping.name in grouping_columns for grouping in find_groupings(fit.sample)) > 1
    )
    return (
        has_time_grouping
        or sum(len(absorbed_effect.term_indices) for absorbed_effect in fit.sample.absorbed_effects)
        > 1
    ) and not ((scope := find_slope_scope(fit)).moderator_origins or scope.recentered_terms)


def iter_negative_weight_warnings(fit: ModelSolution) -> Iterator[Note]:
    """Yield a warning if the treated rows of `fit` have substantial negative implicit weights.

    The slope then need not be an average of treatment effects. Yield nothing unless
    `_has_panel_design` is true. The check takes one pass over the rows, and up to two more if the
    sums of the negative weights are inconclusive.
    """
    if not _has_panel_design(fit):
        return
    compute_residuals = build_x_residual_function(fit)
    get_treated_mask = build_treatment_predicate(fit)

    def reduce_block(block: Block) -> FloatArray:
        implicit_weights = block.apply_weights(compute_residuals(block))
        is_treated = get_treated_mask(block)
        # A treated row's weight is negative if its residual is, and an untreated row's if not.
        negative_indices = np.flatnonzero((implicit_weights < 0) == is_treated)
        is_negative_treated = is_treated[negative_indices]
        magnitudes = np.abs(implicit_weights[negative_indices])
        row_counts: list[Any] = [
            np.count_nonzero(is_treated),
            np.count_nonzero(is_negative_treated),
        ]
        if block.frequency_weights is not None:
            row_counts = [
                block.frequency_weights @ is_treated,
                block.frequency_weights[negative_indices] @ is_negative_treated,
            ]
        return np.array(
            [*row_counts, magnitudes @ is_negative_treated, magnitudes @ ~is_negative_treated]
        )

    treated_count, negative_count, treated_weight_sum, untreated_weight_sum = (
        fit.sample.reduce_blocks(reduce_block, "checking the weights")
    )
    if not _has_large_negative_weight(fit, treated_weight_sum, untreated_weight_sum):
        return
    x_term = fit.x_term
    treated_level = (
        x_term.levels[1] if x_term.levels else "True" if x_term.kind == "boolean" else "1"
    )
    yield Note(
        "negative_weights",
        x=x_term.label,
        level=treated_level,
        row_share=negative_count / treated_count,
        negative_weight_sum=-treated_weight_sum,
    )


def _has_large_negative_weight(
    fit: ModelSolution, treated_weight_sum: float, untreated_weight_sum: float
) -> bool:
    """Return whether the negative weights of `fit` are large enough for a warning.

    `treated_weight_sum` and `untreated_weight_sum` are the absolute sums of the negative weights on
    the treated and on the untreated rows.
    """
    if treated_weight_sum < NEGATIVE_WEIGHT_THRESHOLD:
        return False
    if (
        treated_weight_sum >= POOR_OVERLAP_THRESHOLD
        and untreated_weight_sum >= NEGATIVE_WEIGHT_THRESHOLD
    ):
        return True
    if (panel_weights := compute_panel_weights(fit)) is None:
        return treated_weight_sum >= POOR_OVERLAP_THRESHOLD
    # If x decreases over time, 0 is the treatment, so the weights of the rows with x = 0 decide.
    return untreated_weight_sum >= NEGATIVE_WEIGHT_THRESHOLD or bool(
        panel_weights.treated_shares[-1] >= panel_weights.treated_shares[0]
    )


@record()
class PanelWeights:
    """The implicit weights of a panel's treated observations, as a matrix of sums.

    Each matrix column is a period. Each matrix row is a treated unit, or a group of units that
    `pooling_rule` combines.
    """

    unit_column: str
    period_column: str
    row_labels: Sequence[str | ShareRange]
    """The unit or start period of each row, or its range of shares if `pooling_rule` is "share"."""
    period_labels: list[str]
    pooling_rule: str
    """The criterion by which units are pooled: "start" period, treated "share", or "" for none."""
    weights: FloatArray
    """The summed weights, shape (rows, periods); NaN for a cell without treated observations."""
    treated_shares: FloatArray
    """The share of each period's observations that are treated, shape (periods,)."""


def compute_panel_weights(fit: ModelSolution) -> PanelWeights | None:
    """Return the weights of the treated rows of `fit`, by unit and period, in two passes.

    Above `_MAX_UNPOOLED_UNITS` treated units, those with the same start period or treated share are
    pooled. Return None if the model is not a panel, has more than `_MAX_PERIODS` periods, or has
    more observations than unit-period cells without staggered adoption.
    """
    if not _has_panel_design(fit) or (panel_columns := _find_panel_columns(fit)) is None:
        return None
    sample, unit_levels = fit.sample.with_group_column(panel_columns[0])
    sample, period_levels = sample.with_group_column(panel_columns[1])
    sorted_periods = period_levels.sort_codes(np.flatnonzero(period_levels.row_counts))
    period_count, unit_count = len(sorted_periods), unit_levels.level_count
    if period_count > _MAX_PERIODS:
        return None
    period_indices = np.zeros(period_levels.level_count, np.uint32)
    period_indices[sorted_periods] = np.arange(period_count)
    compute_residuals = build_x_residual_function(fit)
    get_treated_mask = build_treatment_predicate(fit)

    def get_unit_and_period(block: Block) -> tuple[CodeArray, CodeArray]:
        return block.extra_columns[panel_columns[0]], period_indices[
            block.extra_columns[panel_columns[1]]
        ]

    def reduce_unit_histories(block: Block) -> tuple[MinMax, GroupSums]:
        (unit_codes, row_periods), is_treated = get_unit_and_period(block), get_treated_mask(block)
        first_treated_periods = np.full(unit_count, period_count, np.int16)
        last_untreated_periods = np.full(unit_count, -1, np.int16)
        np.minimum.at(
            first_treated_periods, unit_codes[is_treated], row_periods[is_treated].astype(np.int16)
        )
        np.maximum.at(
            last_untreated_periods,
            unit_codes[~is_treated],
            row_periods[~is_treated].astype(np.int16),
        )
        observation_counts_by_unit = GroupSums.from_codes(
            unit_codes,
            unit_count,
            np.array([is_treated, np.ones(len(block))]),
            block.frequency_weights,
        )
        return MinMax(first_treated_periods, last_untreated_periods), observation_counts_by_unit

    treatment_bounds, observation_counts_by_unit = sample.reduce_blocks(
        reduce_unit_histories, "following the units"
    )
    treated_units = unit_levels.sort_codes(np.flatnonzero(observation_counts_by_unit.table[:, 0]))
    start_periods = treatment_bounds.minimum[treated_units]
    pool_indices = np.zeros(unit_count, np.uint32)
    period_labels = period_levels.format_labels(sorted_periods)
    is_staggered = (start_periods > treatment_bounds.maximum[treated_units]).all()
    # Rows of one unit and period that differ in x are a cross-section, such as staff in firms.
    if not (
        is_staggered
        or sample.observation_count
        <= period_count * np.count_nonzero(observation_counts_by_unit.table[:, 1])
    ):
        return None
    row_labels: Sequence[str | ShareRange]
    if len(treated_units) <= _MAX_UNPOOLED_UNITS:
        treated_units = treated_units[np.argsort(start_periods, kind="stable")]
        pooling_rule = ""
        row_labels = unit_levels.format_labels(treated_units)
        pool_indices[treated_units] = np.arange(len(treated_units))
    elif is_staggered:
        distinct_starts, pool_indices[treated_units] = np.unique(start_periods, return_inverse=True)
        pooling_rule = "start"
        row_labels = [period_labels[start_period] for start_period in distinct_starts]
    else:
        pooling_rule = "share"
        row_labels, pool_indices[treated_units] = _bin_treated_shares(
            observation_counts_by_unit.table[treated_units, 0]
            / observation_counts_by_unit.table[treated_units, 1]
        )

    def reduce_cell_weights(block: Block) -> GroupSums:
        (unit_codes, row_periods) = get_unit_and_period(block)
        is_treated = get_treated_mask(block)
        frequencies = block.frequencies
        row_values = np.array(
            [
                block.apply_weights(compute_residuals(block)) * is_treated,
                frequencies * is_treated,
                frequencies,
            ]
        )
        return GroupSums.from_codes(
            pool_indices[unit_codes] * np.uint32(period_count) + row_periods,
            len(row_labels) * period_count,
            row_values,
        )

    cell_weight_sums, treated_counts, total_counts = sample.reduce_blocks(
        reduce_cell_weights, "adding up the weights"
    ).table.T.reshape(3, -1, period_count)
    observed_periods = np.flatnonzero(total_counts.any(axis=0))
    return PanelWeights(
        *panel_columns,
        row_labels,
        [period_labels[period_index] for period_index in observed_periods],
        pooling_rule,
        np.where(treated_counts > 0, cell_weight_sums, np.nan)[:, observed_periods],
        treated_counts.sum(axis=0)[observed_periods] / total_counts.sum(axis=0)[observed_periods],
    )


def _bin_treated_shares(shares: FloatArray) -> tuple[list[ShareRange], IntArray]:
    """Bin `shares`, and return the (low, high) range of each bin and the bin index of each share.

    Each distinct share has its own bin, with equal bounds. If there are more than
    `_MAX_DISTINCT_SHARES` distinct shares, the bins are instead the non-empty intervals of width
    0.1.
    """
    distinct_shares, bin_indices = np.unique(shares.round(9), return_inverse=True)
    if len(distinct_shares) <= _MAX_DISTINCT_SHARES:
        return [(share, share) for share in distinct_shares], bin_indices
    tenths, bin_indices = np.unique(np.ceil(shares.round(9) * 10), return_inverse=True)
    return [((tenth - 1) / 10, tenth / 10) for tenth in tenths], bin_indices


def find_grouping_columns(fit: ModelSolution) -> list[str]:
    """Return the names of the absorbed columns, and of the categorical and 0/1 controls."""
    columns: list[str | None] = [
        name
        for absorbed_effect in fit.sample.absorbed_effects
        for name in absorbed_effect.effect.group_columns
    ]
    for term in fit.controls:
        if term.kind == "category":
            columns.append(get_category_column(fit.sample.source, term.term.factors[0]))
        elif term.column_name and is_binary_column(fit, term.columns[0]):
            columns.append(term.column_name)
    return list(dict.fromkeys(filter(None, columns)))


def _find_panel_columns(fit: ModelSolution) -> tuple[str, str] | None:
    """Return the names of the unit and period columns of `fit`, or None if either is not found.

    Both are chosen among the grouping columns of the model, where `panel`, `cluster` and `time`
    take precedence. Otherwise the unit is the non-time grouping with the most levels. The period is
    a time grouping or, if there is none, the grouping with the next most levels.
    """
    sample = fit.sample
    spec = fit.projection_cache.sample.spec
    grouping_columns = find_grouping_columns(fit)
    grouping_columns.sort(
        key=lambda name: -np.count_nonzero(sample.source.get_levels((name,)).row_counts)
    )
    time_columns = [name for name in grouping_columns if is_time_column(sample, name)]
    unit_columns = [
        name
        for name in (spec.panel_column, *spec.cluster_columns[:1], *grouping_columns)
        if name in grouping_columns and name not in time_columns
    ]
    fallback_columns = [name for name in unit_columns[1:] if name != unit_columns[0]]
    period_columns = [
        name
        for name in (spec.time_column, *time_columns, *fallback_columns)
        if name in grouping_columns
    ]
    return (
        (str(unit_columns[0]), str(period_columns[0])) if unit_columns and period_columns else None
    )
