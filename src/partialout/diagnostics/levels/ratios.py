"""Each level's adjusted mean as a ratio to the reference level's, with a confidence interval.

The error of the ratio r = m / m₀ is that of the linear estimate m − r·m₀, which has its own
covariance estimator. Unlike a gap, a ratio depends on the controls' sample means, so its interval
includes their sampling error.
"""

from collections.abc import Callable
from math import inf, nan

import numpy as np

from partialout.covariance import CovarianceEstimator, LinearEstimates
from partialout.diagnostics.levels.compute import compute_adjusted_means
from partialout.diagnostics.levels.pairs import group_by_estimator
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope, is_binary_column
from partialout.estimation.predictions import build_prediction_estimates
from partialout.estimation.recentering import (
    compute_level_feature_weights,
    compute_mean_variances,
    get_recentering,
)
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.sample import Sample
from partialout.sample.slope_gradient import RowSelector


def compute_level_ratios(fit: FittedModel) -> FloatArray:
    """Return the ratios and their lower and upper bounds, shape (3, levels).

    The reference level is first, with the ratio 1 and NaN bounds. A binary y has the delta-method
    interval of the log ratio. Any other y has Fieller's interval, which is unbounded if the
    reference mean may be 0.
    """
    means, directions = compute_adjusted_means(fit)
    means[np.abs(means) < 1e-12 * fit.column_sds[fit.y_index]] = 0.0
    result = np.full((3, len(means)), nan)
    is_risk = is_binary_column(fit, fit.y_index)
    if means[0] == 0 or (is_risk and means[0] < 0):
        return result
    result[0] = ratios = means / means[0]

    def build_estimates(levels: IntArray, multiples: FloatArray) -> LinearEstimates:
        """Return the estimates m − `multiples`·m₀ for the level indices `levels`."""
        combined_directions = directions[levels] - np.outer(multiples, directions[0])
        return build_prediction_estimates(
            fit, fit, combined_directions, mean_multiples=1 - multiples
        )

    all_levels = np.flatnonzero(~np.isnan(ratios))[1:]
    [covariance] = fit.compute_covariances(build_estimates(all_levels, ratios[all_levels]))
    slopes = fit.build_slopes(ratios[all_levels], covariance)
    for estimator, sample, indices in group_by_estimator(fit, slopes):
        levels = all_levels[indices]
        ratio, t = ratios[levels], np.array([slopes[index].critical_value for index in indices])
        variance = covariance.se[indices] ** 2 + _compute_control_variances(
            fit, estimator, sample, means, levels, ratio
        )
        # The variances of m₀ and of (m − r·m₀) + m₀ give the covariance of those two terms.
        sum_levels, sum_multiples = np.r_[0, levels], np.r_[0.0, ratio - 1]
        [sum_covariance] = fit.apply_estimator(
            estimator, [build_estimates(sum_levels, sum_multiples)]
        )
        sum_variances = sum_covariance.se**2 + _compute_control_variances(
            fit, estimator, sample, means, sum_levels, sum_multiples
        )
        reference_variance = sum_variances[0]
        max_covariance = np.sqrt(variance * reference_variance)
        cross_term = t**2 * np.clip(
            (sum_variances[1:] - variance - reference_variance) / 2, -max_covariance, max_covariance
        )
        curvature, signs = means[0] ** 2 - t**2 * reference_variance, np.array([[-1.0], [1.0]])
        with np.errstate(all="ignore"):
            root = np.sqrt(cross_term**2 + curvature * t**2 * variance)
            bounds = np.where(
                curvature <= 0, signs * inf, ratio + (signs * root - cross_term) / curvature
            )
            if is_risk:
                log_bounds = ratio * np.exp(signs * t * np.sqrt(variance) / means[levels])
                bounds = np.where(ratio > 0, log_bounds, np.maximum(bounds, np.minimum(ratio, 0)))
        result[1:, levels] = bounds
    return result


def _compute_control_variances(
    fit: FittedModel,
    estimator: CovarianceEstimator,
    sample: Sample,
    means: FloatArray,
    levels: IntArray,
    multiples: FloatArray,
) -> FloatArray:
    """Return the variance of each m − `multiples`·m₀ that comes from sampling the controls.

    `means` has the adjusted mean of every level, and `sample` is the one that `estimator` reads.
    """
    if not fit.covariates or find_slope_scope(fit).moderator_origins:
        return np.zeros(len(levels))
    predict_rows, recentering = _build_prediction_function(fit), get_recentering(fit)

    def compute_deviations(block: Block) -> FloatArray:
        reference_predictions, gap_deviations = predict_rows(block)
        deviations = np.outer(1 - multiples, reference_predictions - means[0])
        return deviations if gap_deviations is None else deviations + gap_deviations[levels]

    return compute_mean_variances(
        sample,
        estimator,
        recentering.select_rows if recentering else RowSelector.from_sample(sample, "average"),
        recentering.total_weight if recentering else fit.total_weight,
        compute_deviations,
        len(levels),
    )


def _build_prediction_function(
    fit: FittedModel,
) -> Callable[[Block], tuple[FloatArray, FloatArray | None]]:
    """Return a function that maps a block to its predictions at the reference level, shape (rows,).

    The function also returns each level's gap in each row minus its average gap, shape (levels,
    rows), or None if the gaps are constant.
    """
    sample, coefficients, x_columns = fit.sample, fit.regression.coefficients, fit.x_term.columns
    # Where the means' errors already include the group effects, so does this residual.
    estimates = build_prediction_estimates(fit, fit, fit.slope_direction[None]).components[-1]
    gaps, y_index = np.r_[0.0, coefficients[x_columns]], fit.y_index
    decode_levels, recentering = sample.make_level_decoder(x_columns), get_recentering(fit)
    design, shift = sample.block_builder.design, sample.shift
    feature_weights = compute_level_feature_weights(fit, range(len(gaps))) if recentering else 0

    def predict_rows(block: Block) -> tuple[FloatArray, FloatArray | None]:
        codes, chunk = decode_levels(block), block.source_chunk
        fitted_values = (
            block.get_column(y_index) + shift[y_index] - estimates.evaluate_rows(block)[-1]
        )
        predictions = fitted_values - gaps[codes]
        if recentering is None:
            return predictions, None
        gradient = recentering.gradient
        if recentering.point.fixed_values:
            fixed_values = design.compute_values(gradient.overrides(chunk), shift)
            predictions += coefficients @ (fixed_values - block.values)
        features = gradient.compute_features(chunk) - recentering.feature_means[:, None]
        gap_deviations = feature_weights @ features
        return predictions - gap_deviations[codes, np.arange(len(block))], gap_deviations

    return predict_rows
