"""The slope at given values of one moderator, averaged over the other moderators.

Each such slope is a linear combination of the fit's coefficients, so no model is refitted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import hypot, nan
from typing import Any

import numpy as np
lazy from scipy.interpolate import CubicSpline

from partialout.covariance import WaldTest
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.recentering import compute_mean_variances
from partialout.estimation.slope import Slope
from partialout.execution.blocks import Block, BoolArray, FloatArray
from partialout.formula.moderation import EvaluationPoint, FixedValue
from partialout.sample.column_overrides import (
    ColumnOverrides,
    build_column_overrides,
    is_dummy_coded,
)
from partialout.sample.slope_gradient import (
    RowSelector,
    SlopeGradient,
    find_moderator_column,
    find_term_gradients,
)

_GRID_SIZE = 41
_HISTOGRAM_BIN_COUNT = 30
_DEFAULT_PROBABILITIES = (0.1, 0.25, 0.5, 0.75, 0.9)


@dataclass(frozen=True)
class SlopeCurve:
    """The slope over the range of a numeric moderator, and that moderator's distribution."""

    grid: FloatArray
    slopes: Sequence[Slope]
    """The slope at each value of `grid`."""
    bin_edges: FloatArray
    bin_counts: FloatArray
    """The number of observations between consecutive `bin_edges`."""
    significant_ranges: list[tuple[float, float, int]]
    """The start, end and sign of each range in which the interval excludes 0."""
    significant_shares: list[float]
    """The share of the observations in each of `significant_ranges`."""


@dataclass(frozen=True)
class SimpleSlopes:
    """The slope at some values of the moderator `column`, and the test that it varies with it."""

    column: str
    values: Sequence[Any]
    """Numbers, with a date as its days since 1970, or else level labels."""
    slopes: Sequence[Slope]
    """The slope at each of `values`; NaN where the data do not identify it."""
    test: WaldTest
    point: EvaluationPoint
    """The fit's point without `column`, which applies to the other moderators."""
    averaged_columns: tuple[str, ...]
    row_counts: FloatArray | None = None
    """For a moderator without a `curve`, the number of observations at each of `values`."""
    curve: SlopeCurve | None = None


def list_moderator_columns(fit: FittedModel) -> list[str]:
    """Return the input columns with which the slope of `fit` varies, in formula order."""
    gradients = find_term_gradients(fit.sample)
    return list(dict.fromkeys(name for term in gradients for name in term.moderator_columns))


def compute_simple_slopes(
    fit: FittedModel, column: str, values: Sequence[FixedValue] | None
) -> SimpleSlopes:
    """Return the slope of `fit` at `values` of `column`: by default, its levels or five quantiles.

    Raise `PartialOutError` if `column` is not a moderator, or a value is invalid for it.
    """
    sample = fit.sample
    column = find_moderator_column(sample, column, "column")
    point = sample.spec.at or EvaluationPoint("average", (), fit.settings.covariance_type is None)
    fixed_values = {
        find_moderator_column(sample, name, "at"): value for name, value in point.fixed_values
    }
    fixed_values.pop(column, None)
    point = replace(point, fixed_values=tuple(fixed_values.items()))
    averaged_columns = tuple(
        name for name in list_moderator_columns(fit) if name not in {column, *fixed_values}
    )
    overrides = [
        build_column_overrides(sample, [(column, value)], "values") for value in values or ()
    ]
    grid, bin_edges = np.empty(0), np.empty(0)
    row_counts = None
    if column not in sample.request.numeric_columns or is_dummy_coded(sample, column):
        levels, counts = sample.source.get_levels((column,)), sample.sample_counts.group_counts
        overrides = overrides or [
            build_column_overrides(sample, [(column, label)])
            for label in levels.format_labels(levels.sort_codes(np.flatnonzero(counts[column,])))
        ]
        codes = np.array([override.level_codes[column] for override in overrides])
        table_values: list[Any] = list(levels.format_labels(codes))
        row_counts = counts[column,][codes]
    else:
        low, *quantiles, high = sample.compute_quantiles(
            lambda block: block.source_chunk.numeric_columns[column],
            [0, *_DEFAULT_PROBABILITIES, 1],
        ).tolist()
        end_counts = _count_in_ranges(fit, column, [(low, low), (high, high)])
        is_binary = end_counts.sum() >= sample.observation_count and not overrides
        table_values = [override.numbers[column] for override in overrides] or list(
            dict.fromkeys([low, high] if is_binary else quantiles)
        )
        if is_binary:
            row_counts = end_counts[: len(table_values)]
        elif low < high:
            grid = np.linspace(low, high, _GRID_SIZE)
            bin_edges = np.linspace(low, high, _HISTOGRAM_BIN_COUNT + 1)
            has_integer_range = high - low > 1 and low.is_integer() and high.is_integer()
            if has_integer_range and any(value.is_integer() for value in quantiles):
                # Each bin covers equally many integers, or the histogram would show false peaks.
                width = np.ceil((high - low) / _HISTOGRAM_BIN_COUNT)
                bin_edges = low - 0.5 + width * np.arange((high - low) // width + 2)
        overrides = [ColumnOverrides({column: value}) for value in (*table_values, *grid.tolist())]
    value_count = len(table_values)
    slopes, test = _estimate_slopes(fit, column, point, overrides, value_count)
    curve = _build_curve(fit, column, grid, slopes[value_count:], bin_edges) if len(grid) else None
    return SimpleSlopes(
        column, table_values, slopes[:value_count], test, point, averaged_columns, row_counts, curve
    )


def _estimate_slopes(
    fit: FittedModel,
    column: str,
    point: EvaluationPoint,
    overrides: Sequence[ColumnOverrides],
    grid_start: int,
) -> tuple[list[Slope], WaldTest]:
    """Return the slope under each of `overrides`, which set `column`, and the interaction test.

    The overrides from the index `grid_start` lie on a curve. If several estimators are selected
    along it, each point takes the widest of their intervals, so that the band is continuous.
    """
    sample, contrast_index = fit.sample, fit.sample.roles.contrast_index
    terms = find_term_gradients(sample)
    if not any(column in term.moderator_columns for term in terms):
        return [fit.adjusted_slope] * len(overrides), WaldTest(nan, (0, 0))
    # The terms without `column` come first. Their features are the same for all `overrides`.
    shared_terms = tuple(term for term in terms if column not in term.moderator_columns)
    varied_terms = tuple(term for term in terms if column in term.moderator_columns)
    point_overrides = build_column_overrides(sample, point.fixed_values)
    gradient = SlopeGradient(shared_terms + varied_terms)
    shared, varied = SlopeGradient(shared_terms), SlopeGradient(varied_terms)
    shared_count = sum(term.feature_count for term in shared_terms)
    fixed_columns = {column, *dict(point.fixed_values)}
    is_constant = all(fixed_columns.issuperset(term.moderator_columns) for term in varied_terms)
    select_rows = RowSelector.from_sample(sample, point.rows)

    def summarize_features(block: Block, summarize: Any) -> tuple[Any, FloatArray]:
        """Apply `summarize(features, span)` to the shared features and to each value's others."""
        chunk = point_overrides(block.source_chunk)
        varied_chunk = chunk.slice_rows(0, 1) if is_constant else chunk
        return (
            summarize(shared.compute_features(chunk), slice(shared_count)) if shared_terms else 0.0,
            np.array(
                [
                    summarize(varied.compute_features(at(varied_chunk)), slice(shared_count, None))
                    for at in overrides
                ]
            ),
        )

    def sum_features(block: Block) -> tuple[Any, ...]:
        weights = select_rows.compute_weights(block)
        row_weights = np.ones(len(block)) if weights is None else weights
        weight_sum = row_weights.sum(keepdims=True)
        return float(weight_sum[0]), *summarize_features(
            block, lambda values, _: values @ (row_weights if values.shape[1] > 1 else weight_sum)
        )

    total_weight, shared_sums, varied_sums = sample.reduce_blocks(sum_features, "averaging")
    means = np.c_[np.broadcast_to(shared_sums, (len(overrides), shared_count)), varied_sums]
    means /= total_weight
    # Row k holds the weights on the coefficients that give feature k's weight in the slope.
    feature_contrasts = np.zeros((means.shape[1], len(sample.column_names)))
    feature_contrasts[gradient.feature_indices[contrast_index], gradient.columns] = (
        gradient.multipliers[contrast_index]
    )
    is_finite = np.isfinite(means).all(axis=1)
    means[~is_finite] = 0.0
    contrasts = fit.make_unit_vector(fit.x_index) + means @ feature_contrasts
    if (recentering := sample.block_builder.design.recentering) is not None:
        contrasts[:, recentering.column_span] -= recentering.x_multiples[contrast_index]
    tested_contrasts = feature_contrasts[shared_count:]
    tested_contrasts = tested_contrasts[
        _find_estimable(fit, tested_contrasts) & tested_contrasts.any(axis=1)
    ]
    coefficients, kept = fit.regression.coefficients, fit.regression.basis.independent_columns
    directions = fit.compute_coefficient_directions(kept)
    estimate_sets = [fit.build_estimates(contrasts[:, kept] @ directions)]
    if len(tested_contrasts):
        estimate_sets += [fit.build_estimates(tested_contrasts[:, kept] @ directions, joint=True)]
    covariance, *test_covariances = fit.compute_covariances(*estimate_sets)
    slopes = fit.build_slopes(contrasts @ coefficients, covariance)
    estimators = dict.fromkeys(slope.estimator for slope in slopes if slope.estimator)
    for estimator in estimators if slopes[grid_start:] and len(estimators) > 1 else ():
        [covariance] = fit.apply_estimator(estimator, estimate_sets[:1])
        for index, slope in enumerate(fit.build_slopes(contrasts @ coefficients, covariance)):
            if index >= grid_start and slope.ci[1] > slopes[index].ci[1]:
                slopes[index] = replace(slope, estimator=estimator)
    if point.includes_mean_variance and not (is_constant and not shared_terms):
        feature_weights = feature_contrasts @ coefficients

        def compute_deviations(block: Block) -> FloatArray:
            shared_part, varied_parts = summarize_features(
                block, lambda values, span: feature_weights[span] @ values
            )
            deviations = shared_part + (varied_parts - (means @ feature_weights)[:, None])
            return np.asarray(deviations[: 1 if is_constant else None])

        variances = compute_mean_variances(
            sample,
            fit.covariance_estimator,
            select_rows,
            total_weight,
            compute_deviations,
            1 if is_constant else len(overrides),
        )
        slopes = [
            replace(slope, se=hypot(slope.se, variance**0.5))
            for slope, variance in zip(slopes, np.resize(variances, len(slopes)), strict=True)
        ]
    is_defined = is_finite & _find_estimable(fit, contrasts)
    slopes = [
        slope if defined else replace(slope, slope=nan, se=nan)
        for slope, defined in zip(slopes, is_defined, strict=True)
    ]
    if not test_covariances:
        return slopes, WaldTest(nan, (0, 0))
    return slopes, test_covariances[0].compute_wald_test(tested_contrasts @ coefficients)


def _find_estimable(fit: FittedModel, contrasts: FloatArray) -> BoolArray:
    """Return which `contrasts` of the coefficients are the same whichever columns are dropped."""
    is_estimable = np.ones(len(contrasts), np.bool_)
    scales = np.where(fit.column_sds > 0, fit.column_sds, 1.0)
    norms = np.linalg.norm(contrasts / scales, axis=1)
    for combination in fit.regression.basis.redundant_combinations.values():
        tolerances = 1e-7 * norms * np.linalg.norm(combination * scales)
        is_estimable &= np.abs(contrasts @ combination) <= tolerances
    return is_estimable


def _build_curve(
    fit: FittedModel, column: str, grid: FloatArray, slopes: Sequence[Slope], edges: FloatArray
) -> SlopeCurve:
    """Return the curve of `slopes` over `grid`, with Johnson and Neyman's significant ranges."""
    ranges = []
    bounds = np.array([slope.ci for slope in slopes])
    is_defined = np.isfinite(bounds).all(axis=1)
    if is_defined.sum() > 1:
        # The interval excludes 0 where its lower bound, or its negated upper bound, is positive.
        for sign, margins in ((1, bounds[is_defined, 0]), (-1, -bounds[is_defined, 1])):
            spline = CubicSpline(grid[is_defined], margins)
            roots = spline.roots(extrapolate=False)
            cuts = np.unique([*grid[is_defined][[0, -1]], *roots[np.isfinite(roots)]]).tolist()
            ranges += [(a, b, sign) for a, b in pairwise(cuts) if spline((a + b) / 2) > 0]
    ranges.sort()
    bins = [(a, np.nextafter(b, a)) for a, b in pairwise(edges[:-1])] + [(edges[-2], edges[-1])]
    counts = _count_in_ranges(fit, column, [*bins, *((a, b) for a, b, _ in ranges)])
    shares = counts[len(bins) :] / fit.sample.observation_count
    return SlopeCurve(grid, slopes, edges, counts[: len(bins)], ranges, shares.tolist())


def _count_in_ranges(
    fit: FittedModel, column: str, ranges: Sequence[tuple[float, float]]
) -> FloatArray:
    """Return the number of observations whose `column` is in each of the closed `ranges`."""

    def count_block(block: Block) -> FloatArray:
        values, frequencies = block.source_chunk.numeric_columns[column], block.frequencies
        return np.array([frequencies @ ((a <= values) & (values <= b)) for a, b in ranges])

    return fit.sample.reduce_blocks(count_block, "counting")
