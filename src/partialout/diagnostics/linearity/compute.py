"""The binscatter of Cattaneo, Crump, Farrell and Feng (2024), with a linear fit in each bin.

y is regressed jointly on the piecewise linear terms, the controls and the fixed effects. With
piecewise constant terms, the covariates would absorb the within-bin slope and make a linear
relation look curved. Values of x have the sample's shift subtracted, as in a block, except in
`BinEstimates`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isnan
from typing import Literal

import numpy as np

from partialout.diagnostics.linearity.piecewise_basis import (
    PiecewiseLinearFit,
    SegmentCrossProducts,
    Segments,
)
from partialout.diagnostics.linearity.spline_test import SplineTest, compute_spline_test
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.recentering import get_recentering
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray
from partialout.execution.reducers import BoundedDistinctValues, GroupSums

type BinCountReason = Literal["requested", "values", "balanced", "maximum", "minimum"]
"""The rule that determined the number of bins."""

_QUANTILE_COUNT = 60
_CANDIDATE_BIN_COUNTS = (2, 3, 4, 5, 6, 10, 12, 15, 20)
"""The candidate default bin counts. Each divides `_QUANTILE_COUNT`, so x is ranked only once."""
_MAX_BINS_WITH_FIXED_EFFECTS = 10  # With two or more effects, each bin costs two solves.
_MIN_DEFAULT_BINS = 5  # Fewer bins cannot show curvature, even if their squared error is lower.
_MIN_ROWS_PER_BIN = 10
_MIN_ROWS_PER_VALUE = 3
_NONLINEARITY_ALPHA = 0.05
# With more clusters, the check for single-cluster bins is skipped.
_MAX_CHECKED_CLUSTERS = 5_000


@dataclass(frozen=True)
class BinEstimates:
    """The points of a binscatter: each bin's mean of x, estimate of y and row count.

    The estimate is the predicted y at the bin's mean of x, with the covariates at their means.
    Empty bins are omitted.
    """

    x: FloatArray
    y_estimates: list[Slope]
    row_counts: IntArray
    directions: Callable[[Block], FloatArray]
    """A function of a block: each bin's direction and then the residual, shape (bins + 1, rows)."""


@dataclass(frozen=True)
class Binscatter:
    """The bin estimates of a fit, with the linear model and the test of linearity."""

    linear_model: ModelSolution
    """The linear model that the bin estimates are compared with."""
    bin_estimates: BinEstimates
    bin_count_reason: BinCountReason
    spline_test: SplineTest | None
    """The test of linearity, or None if x is categorical or has only two values."""


def compute_binscatter(fit: FittedModel, bins: int | FloatArray | None) -> Binscatter:
    """Return the binscatter of `fit`, with a test of linearity if x is numeric and not binary.

    `bins` is a bin count, an array of cut points in x's units, or None to select the bins from the
    data. It is ignored for a categorical x. Raise `PartialOutError` if the cut points put every row
    in one bin, or if the bins are collinear with the covariates.
    """
    if fit.contrast:
        return Binscatter(fit, _estimate_level_bins(fit), "values", None)
    x_index = fit.x_index
    supported_value_count = fit.sample.observation_count // _MIN_ROWS_PER_VALUE
    default_max_values = max(min(_CANDIDATE_BIN_COUNTS[-1], supported_value_count), 2)
    max_distinct_values = bins if isinstance(bins, int) else default_max_values
    distinct_values = fit.sample.reduce_blocks(
        lambda block: BoundedDistinctValues(block.get_column(x_index), max_distinct_values),
        "values of x",
    ).values
    linear_model: ModelSolution = fit
    spline_test, quantile_edges = None, distinct_values
    if distinct_values is None or len(distinct_values) > 2:
        # A term such as x² cannot stay at its mean while x varies, so the bins replace it.
        # A recentered product stays, since it has no slope in x where `at` evaluates the model.
        recentering = get_recentering(fit)
        products = [
            gradient.term
            for gradient in (recentering.gradient.terms if recentering else ())
            if fit.x_term.source_columns.isdisjoint(gradient.moderator_columns)
        ]
        retained_covariates = [
            covariate
            for covariate in fit.covariates
            if covariate.fixed_effects
            or covariate.terms[0] in products
            or not fit.x_term.source_columns <= covariate.source_columns
        ]
        linear_model = (
            fit
            if len(retained_covariates) == len(fit.covariates)
            else fit.solve_submodel(retained_covariates)
        )
        quantile_edges = _compute_quantile_edges(fit, _QUANTILE_COUNT)
        spline_test = compute_spline_test(fit, linear_model, quantile_edges)
    assert quantile_edges is not None

    def build_binscatter(cut_points: FloatArray, reason: BinCountReason) -> Binscatter:
        bin_estimates = _estimate_bins(
            fit, linear_model, Segments(lambda block: block.get_column(x_index), cut_points)
        )
        return Binscatter(linear_model, bin_estimates, reason, spline_test)

    reason: BinCountReason = "values" if bins is None else "requested"
    if isinstance(bins, np.ndarray):
        cut_points = bins - fit.sample.shift[x_index]
        if not len(
            cut_points := cut_points[
                (cut_points >= quantile_edges[0]) & (cut_points < quantile_edges[-1])
            ]
        ):
            raise PartialOutError(
                "The cut points in bins= put every row in one bin. Use cut points within the range "
                f"of {fit.x_term.label}, or specify the number of bins.",
                code="single_bin",
            )
    elif distinct_values is not None:
        cut_points = distinct_values[:-1]
    elif bins is not None:
        quantile_edges = (
            _compute_quantile_edges(fit, bins)
            if _QUANTILE_COUNT % bins
            else quantile_edges[:: _QUANTILE_COUNT // bins]
        )
        cut_points = (
            interior_edges
            if len(interior_edges := np.unique(quantile_edges)[1:-1])
            else _isolate_mass_points(quantile_edges)
        )
    else:
        assert spline_test is not None
        bin_count, reason = _select_bin_count(fit, quantile_edges, spline_test)
        while bin_count > 2:
            with suppress(PartialOutError):
                return build_binscatter(
                    _isolate_mass_points(quantile_edges[:: _QUANTILE_COUNT // bin_count]), reason
                )
            bin_count = max(
                candidate_count
                for candidate_count in _CANDIDATE_BIN_COUNTS
                if candidate_count <= max(bin_count // 2, 2)
            )
            reason = "maximum"
        cut_points = _isolate_mass_points(quantile_edges[:: _QUANTILE_COUNT // 2])
    return build_binscatter(cut_points, reason)


def predict_straight_line(fit: FittedModel, binscatter: Binscatter, x: FloatArray) -> FloatArray:
    """Return the y that the linear model of `binscatter` predicts at each value of `x`.

    `x` is in the data's units, and the covariates are held at their means in `fit`.
    """
    return np.asarray(
        fit.column_means[fit.y_index]
        + binscatter.linear_model.slope * (x - fit.column_means[fit.x_index])
    )


def _compute_quantile_edges(fit: FittedModel, bin_count: int) -> FloatArray:
    """Return the `bin_count` + 1 edges of equal-frequency bins of x, from minimum to maximum."""
    x_index = fit.x_index
    ranks = -(-np.arange(bin_count + 1) * fit.sample.observation_count // bin_count) - 1
    value_stream = fit.sample.make_value_stream(lambda block: block.get_column(x_index))
    return value_stream.compute_order_statistics(fit.sample.observation_count, np.maximum(ranks, 0))


def _isolate_mass_points(quantile_edges: FloatArray) -> FloatArray:
    """Return cut points from `quantile_edges` that put each mass point in a separate bin.

    A mass point is a value that occurs more than once in `quantile_edges`, such as 0 in
    zero-inflated data.
    """
    mass_points = quantile_edges[1:][quantile_edges[1:] == quantile_edges[:-1]]
    cut_points = np.unique(
        np.concatenate([quantile_edges[1:-1], np.nextafter(mass_points, -np.inf)])
    )
    return np.asarray(
        cut_points[(cut_points >= quantile_edges[0]) & (cut_points < quantile_edges[-1])]
    )


def _select_bin_count(
    fit: FittedModel, quantile_edges: FloatArray, spline_test: SplineTest
) -> tuple[int, BinCountReason]:
    """Return the default bin count, and the rule that determined it.

    The count minimizes the integrated squared error, within an upper limit set by the rows,
    clusters and fixed effects. It is at least `_MIN_DEFAULT_BINS` if that limit allows.
    `quantile_edges` are the quantiles of x, and `spline_test` supplies the pilot estimate of the
    curve.
    """
    max_bins_by_clustering = [
        max(variable.cluster_count // 2, _MIN_DEFAULT_BINS)
        for variable in fit.covariance_estimator.structure.cluster_variables
    ]
    max_bins = (
        _CANDIDATE_BIN_COUNTS[-1]
        if fit.fixed_effects.schur_solver is None
        else _MAX_BINS_WITH_FIXED_EFFECTS
    )
    max_bins = max(
        min(max_bins, fit.sample.observation_count // _MIN_ROWS_PER_BIN, *max_bins_by_clustering), 2
    )
    candidate_counts = [bin_count for bin_count in _CANDIDATE_BIN_COUNTS if bin_count <= max_bins]
    # Evaluate the pilot curve at each quantile. Use the spline only if it is significant, since
    # otherwise its noise would count as curvature.
    x_grid = np.minimum(quantile_edges[1:], quantile_edges[-2])
    spline_slopes = spline_test.segment_slopes[
        np.searchsorted(spline_test.spline_fit.segments.cuts, x_grid)
    ]
    pilot_slopes = (
        spline_slopes
        if spline_test.p < _NONLINEARITY_ALPHA
        else spline_test.spline_fit.linear_model.slope
    )
    fitted_values = np.cumsum(pilot_slopes * np.diff(x_grid, prepend=x_grid[0]))
    # Each bin adds about as much variance as the slope contributes to the linear fit.
    variance_per_bin = (
        0.0
        if isnan(fit.adjusted_slope.se)
        else (fit.adjusted_slope.se * fit.column_sds[fit.x_index]) ** 2
    )
    best_count = min(
        candidate_counts,
        key=lambda bin_count: (
            fitted_values.reshape(bin_count, -1).var(1).mean() + bin_count * variance_per_bin
        ),
    )
    if best_count == candidate_counts[-1] or candidate_counts[-1] < _MIN_DEFAULT_BINS:
        return candidate_counts[-1], "maximum"
    return (
        (best_count, "balanced")
        if best_count >= _MIN_DEFAULT_BINS
        else (_MIN_DEFAULT_BINS, "minimum")
    )


def _estimate_level_bins(fit: FittedModel) -> BinEstimates:
    """Return the bin estimates of the two contrasted levels of the categorical x of `fit`.

    The reference level has the x coordinate 0, and the level contrasted with it has 1.
    """
    level_columns = [column for column in fit.x_term.columns if column != fit.x_index] + [
        fit.x_index
    ]
    decode_levels = fit.sample.make_level_decoder(level_columns)
    segments = Segments(
        lambda block: decode_levels(block).astype(float), np.arange(float(len(level_columns)))
    )
    return replace(
        _estimate_bins(fit, fit, segments, np.array([0, len(level_columns)])),
        x=np.array([0.0, 1.0]),
    )


def _estimate_bins(
    fit: FittedModel,
    linear_model: ModelSolution,
    segments: Segments,
    bin_indices: IntArray | None = None,
) -> BinEstimates:
    """Fit a line within each of `segments`, and return the predicted y at each bin's mean of x.

    `bin_indices` selects the bins to return; None selects all nonempty bins. Unless errors are
    classical, a bin that is fitted exactly or lies in one cluster has a NaN standard error. Raise
    `PartialOutError` if the bins are collinear with the covariates of `linear_model`.
    """
    cross_products = SegmentCrossProducts.from_model(linear_model, segments)
    segment_count = len(segments)
    nonempty_bins = np.flatnonzero(cross_products.row_counts)
    bin_indices = nonempty_bins if bin_indices is None else bin_indices
    bin_weight_sums, sums_of_squares = cross_products.gram_matrix.diagonal().reshape(2, -1)
    mean_offsets = cross_products.gram_matrix.diagonal(segment_count) / np.where(
        bin_weight_sums > 0, bin_weight_sums, 1
    )
    has_slope = sums_of_squares - bin_weight_sums * mean_offsets**2 > 1e-10 * sums_of_squares
    # The fixed effects include an intercept, so the bin with the largest weight needs none. Each
    # bin's slope term is centered at the bin's mean.
    identity_matrix = np.eye(segment_count)
    intercept_functions = np.eye(segment_count, 2 * segment_count)[
        np.delete(nonempty_bins, bin_weight_sums[nonempty_bins].argmax())
    ]
    piecewise_functions = np.vstack(
        [
            intercept_functions,
            np.hstack([-identity_matrix * mean_offsets, identity_matrix])[has_slope],
        ]
    )
    basis = linear_model.regression.basis
    control_basis = basis.take_leading_vectors(
        len(set(basis.independent_columns).difference(fit.x_term.columns))
    )
    piecewise_fit = PiecewiseLinearFit.from_cross_products(
        linear_model, fit.covariance_estimator, control_basis, cross_products, piecewise_functions
    )

    # The fit passes through the means, so a bin estimate is the mean of y plus the bin's deviation
    # from the mean fitted value.
    bin_mean_points = np.hstack([identity_matrix, identity_matrix * mean_offsets])
    contrasts = bin_mean_points[bin_indices] - bin_weight_sums @ bin_mean_points / fit.total_weight
    if not piecewise_fit.can_identify(contrasts):
        raise PartialOutError(
            f"The bins of {fit.x_term.label} are collinear with the controls or fixed effects, as "
            "when no group has rows on both sides of a cut point. Call shape() with fewer bins or "
            "different cut points.",
            code="collinear_bins",
        )
    q_weights = contrasts @ piecewise_fit.basis_functions.T
    estimates = piecewise_fit.build_linear_estimates(q_weights, mean_weight=1.0)
    covariance = fit.compute_covariances(estimates)[0]
    if estimates.hat_matrix and all(covariance.undefined_se_reasons):
        # The mean fitted value depends on every row, including rows with leverage 1. In that case,
        # only a bin's deviation from the mean determines whether it has an interval.
        covariance, deviation_covariance = fit.compute_covariances(
            replace(estimates, allows_exact_fit=True),
            piecewise_fit.build_linear_estimates(q_weights),
        )
        covariance.se[np.isnan(deviation_covariance.se)] = np.nan
    if not fit.covariance_estimator.is_classical:
        # A bin's intercept and slope can fit its rows exactly, leaving no residual variation.
        is_saturated = cross_products.row_counts <= 1 + has_slope
        lacks_se = is_saturated | _find_single_cluster_bins(fit, segments)
        covariance.se[lacks_se[bin_indices]] = np.nan
    return BinEstimates(
        (segments.origins + mean_offsets)[bin_indices] + fit.sample.shift[fit.x_index],
        fit.build_slopes(
            fit.column_means[fit.y_index] + q_weights @ piecewise_fit.coefficients, covariance
        ),
        cross_products.row_counts[bin_indices].astype(np.intp),
        estimates.evaluate_rows,
    )


def _find_single_cluster_bins(fit: FittedModel, segments: Segments) -> BoolArray:
    """Return a mask of the `segments` whose rows all belong to one cluster.

    Each of the first two cluster dimensions is checked, unless it has more than
    `_MAX_CHECKED_CLUSTERS` clusters.
    """
    segment_count, is_single_cluster = len(segments), np.zeros(len(segments), np.bool_)
    for dimension, code_count in enumerate(fit.sample.structure.cluster_code_counts[:2]):

        def summarize_block(
            block: Block, dimension: int = dimension, code_count: int = code_count
        ) -> GroupSums:
            cell_codes = (
                block.cluster_codes[dimension] * np.uint32(segment_count)
                + segments.locate_rows(block)[0]
            )
            return GroupSums.from_codes(
                cell_codes, code_count * segment_count, np.ones((1, len(block)))
            )

        if code_count <= _MAX_CHECKED_CLUSTERS:
            cell_row_counts = fit.sample.reduce_blocks(
                summarize_block, "clusters in each bin"
            ).table
            is_single_cluster |= (
                np.count_nonzero(cell_row_counts.reshape(-1, segment_count), axis=0) == 1
            )
    return is_single_cluster
