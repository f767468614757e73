"""The wild cluster bootstrap, with the null imposed (Cameron, Gelbach and Miller, 2008).

Each draw multiplies each cluster's restricted residuals by a random sign, refits, and computes the
CR1 t statistic. That statistic is a ratio of polynomials in the hypothesized slope whose
coefficients are sums over clusters (Roodman and others, 2019), so no draw reads the rows and the
test is cheap to invert.
"""

from collections.abc import Callable, Iterator
from math import inf, nan
from typing import Any

import numpy as np

from partialout.covariance.bell_mccaffrey import CR2
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.estimation.slope import InvertedTestSlope
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import FloatArray

MAX_BOOTSTRAP_CLUSTERS = 2_000
MAX_BOOTSTRAP_DRAWS = 1_000_000

_MAX_BATCH_VALUES = 1_000_000
_TIE_TOLERANCE = 1e-9


def run_wild_bootstrap(
    fit: ModelSolution, estimator: CR2, confidence_level: float, draw_count: int, seed: int
) -> InvertedTestSlope:
    """Return the slope of `fit` with its bootstrap p value and interval at `confidence_level`.

    `estimator` supplies the clusters of `fit.sample`. The p value and the interval are NaN if one
    cluster determines the slope. Raise `ComputeLimitError` above `MAX_BOOTSTRAP_CLUSTERS` clusters.
    """
    if estimator.independent_unit_count > MAX_BOOTSTRAP_CLUSTERS:
        raise ComputeLimitError(
            f"The wild bootstrap supports at most {MAX_BOOTSTRAP_CLUSTERS:,} clusters; "
            f"got {estimator.independent_unit_count:,}.",
            code="bootstrap_cluster_limit",
        )
    cluster_blocks = estimator.collect_blocks(fit.sample, fit.build_linear_estimates(estimator))
    if cluster_blocks.adjust_directions(0.0)[1].any():
        return InvertedTestSlope(fit.slope, nan, nan, confidence_level, nan, ((nan, nan),))
    # Both vectors have unit length. The restricted residual is `residual` + delta × `direction`.
    direction, residual = cluster_blocks.directions[0], cluster_blocks.residuals[0]
    direction_loadings = cluster_blocks.compute_loadings(direction)
    cluster_scores = [
        cluster_blocks.sum_by_cluster(direction * vector) for vector in (residual, direction)
    ]
    correction_functions = [
        _build_score_correction(cluster_blocks.compute_loadings(vector), direction_loadings)
        for vector in (residual, direction)
    ]

    # Signs are assigned in the order of the clusters' scores, so the result is independent of the
    # row order.
    score_ranks = np.abs(cluster_scores[0]).argsort().argsort()

    def compute_polynomials(signs: FloatArray) -> FloatArray:
        """Return each draw's t statistic as polynomial coefficients, shape (5, draws).

        `signs` has shape (draws, clusters), and the variable is `delta`, the scaled distance of the
        null slope from the estimate. The first two rows define the linear numerator, and the last
        three the quadratic variance.
        """
        signs = signs[:, score_ranks]
        score_intercepts, score_slopes = (
            signs * scores - compute_correction(signs)
            for scores, compute_correction in zip(cluster_scores, correction_functions, strict=True)
        )
        return np.array(
            [
                *np.dot(cluster_scores, signs.T),
                np.vecdot(score_intercepts, score_intercepts),
                np.vecdot(score_intercepts, score_slopes),
                np.vecdot(score_slopes, score_slopes),
            ]
        )

    sign_batches = _iter_rademacher_batches(len(cluster_blocks.cluster_ids), draw_count, seed)
    polynomial_coefficients = np.hstack([*map(compute_polynomials, sign_batches)])
    constant_terms, linear_terms = polynomial_coefficients[:2]
    variance_constant, variance_linear, variance_quadratic = polynomial_coefficients[2:]
    score_norm = float(np.linalg.norm(cluster_scores[0]))

    def compute_p_value(delta: float) -> float:
        """Return the p value for the null slope `fit.slope - delta * slope_scale`."""
        variances = variance_constant + delta * (2 * variance_linear + delta * variance_quadratic)
        observed_t_squared = (delta / score_norm) ** 2 * (1 - _TIE_TOLERANCE)
        return float(
            np.mean((constant_terms + delta * linear_terms) ** 2 >= observed_t_squared * variances)
        )

    def find_confidence_limit(sign: float) -> float:
        """Return the `delta` with this `sign` at which the test begins to reject.

        Return `sign` × inf if the test rejects nothing within the search range.
        """
        accepted_delta, rejected_delta = 0.0, sign * score_norm
        while compute_p_value(rejected_delta) >= 1 - confidence_level:
            if abs(rejected_delta) > 1e3 * score_norm:
                return sign * inf
            accepted_delta, rejected_delta = rejected_delta, 1.5 * rejected_delta
        for _ in range(40):
            midpoint = (accepted_delta + rejected_delta) / 2
            accepted_delta, rejected_delta = (
                (midpoint, rejected_delta)
                if compute_p_value(midpoint) >= 1 - confidence_level
                else (accepted_delta, midpoint)
            )
        return accepted_delta

    slope_scale = float(cluster_blocks.score_scales[0])
    interval = (
        fit.slope - find_confidence_limit(1.0) * slope_scale,
        fit.slope - find_confidence_limit(-1.0) * slope_scale,
    )
    return InvertedTestSlope(
        fit.slope, nan, nan, confidence_level, compute_p_value(fit.slope / slope_scale), (interval,)
    )


def _build_score_correction(
    vector_loadings: tuple[Any, FloatArray], direction_loadings: tuple[Any, FloatArray]
) -> Callable[[FloatArray], FloatArray]:
    """Return a function that computes the amount by which a refit reduces each cluster's score.

    The function maps signs to corrections, both of shape (draws, clusters). `vector_loadings` and
    `direction_loadings` are results of `ClusterHatData.compute_loadings`.
    """
    main_loadings, dense_loadings = vector_loadings
    main_direction, dense_direction = direction_loadings
    if isinstance(main_loadings, np.ndarray) and 2 * (
        main_loadings.shape[1] + dense_loadings.shape[1]
    ) < len(dense_loadings):
        # Two low-rank products are faster than one square product.
        left_factor, right_factor = np.hstack(vector_loadings), np.hstack(direction_loadings)
        return lambda signs: signs @ left_factor @ right_factor.T
    correction_matrix = main_loadings @ main_direction.T + dense_loadings @ dense_direction.T
    return lambda signs: signs @ correction_matrix


def _iter_rademacher_batches(
    cluster_count: int, draw_count: int, seed: int
) -> Iterator[FloatArray]:
    """Yield `draw_count` rows of random ±1 weights in batches, shape (rows, `cluster_count`).

    If there are at most `draw_count` sign patterns, yield every pattern once instead.
    """
    if 2**cluster_count <= draw_count:
        yield 1.0 - 2 * (np.arange(2**cluster_count)[:, None] >> np.arange(cluster_count) & 1)
        return
    rng, batch_size = np.random.default_rng(seed), max(_MAX_BATCH_VALUES // cluster_count, 1)
    for start in range(0, draw_count, batch_size):
        yield 1.0 - 2 * rng.integers(
            0, 2, (min(batch_size, draw_count - start), cluster_count), np.int8
        )
