"""Raw and adjusted means of y for each level of a categorical x, and contrasts between levels.

An adjusted mean is the model's average prediction with every row set to that level. If x is
interacted, the moderators are fixed at the values for which the slope is defined, so that two means
always differ by their contrast.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan

import numpy as np

from partialout.covariance import WaldTest
from partialout.diagnostics.levels.pairs import (
    add_gap_mean_variances,
    compute_level_dependencies,
    is_gap_identified,
)
from partialout.estimation.fitted_model import FittedModel, cache_per_fit
from partialout.estimation.focal_term import find_slope_scope
from partialout.estimation.predictions import build_prediction_estimates
from partialout.estimation.recentering import compute_reference_point
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray
from partialout.execution.reducers import count_by_group


@dataclass(frozen=True)
class LevelContrasts:
    """The raw and adjusted difference in y between each level of x and the reference level.

    The entries are in level order, beginning with the reference, whose contrast is 0. A contrast is
    NaN if its level is collinear with the controls, fixed effects and other levels.
    """

    raw: FloatArray
    adjusted: list[Slope]
    joint_test: WaldTest
    """The Wald test that every adjusted contrast is zero."""
    single_cluster_level_indices: list[int]
    """The indices of the levels that have no standard error because one cluster determines them."""


@dataclass(frozen=True)
class LevelMeans:
    """The raw and adjusted mean of y for each level of x, with the reference level first."""

    row_counts: IntArray
    raw: list[Slope]
    adjusted: list[Slope]
    effective_row_counts: FloatArray
    """Each level's effective row count (the lower of its two means'), at most `row_counts`."""


@cache_per_fit
def compute_level_contrasts(fit: FittedModel) -> LevelContrasts:
    """Return the contrast of each level of x with the reference, and the joint test.

    Unless `vcov` was given, each contrast and the test have their own covariance estimator.
    """
    x_columns, is_identified = np.array(fit.x_term.columns), _find_identified_levels(fit)
    directions = fit.compute_coefficient_directions(x_columns[is_identified].tolist())
    coefficients = fit.regression.coefficients[x_columns[is_identified]]
    [covariance] = fit.compute_covariances(fit.build_estimates(directions, joint=True))
    slopes = add_gap_mean_variances(
        fit,
        fit.build_slopes(coefficients, covariance),
        [(0, index + 1) for index in np.flatnonzero(is_identified).tolist()],
    )
    slopes_by_column = dict(zip(x_columns[is_identified].tolist(), slopes, strict=True))
    slopes_by_column[fit.x_index] = fit.adjusted_slope
    confidence_level = fit.adjusted_slope.level
    adjusted_contrasts = [
        slopes_by_column.get(column, Slope(nan, nan, nan, confidence_level))
        for column in x_columns.tolist()
    ]
    raw_contrasts = np.where(
        _find_identified_levels(fit.baseline), fit.baseline.regression.coefficients[x_columns], nan
    )
    level_indices = np.flatnonzero(is_identified) + 1
    is_nonfocal = x_columns[is_identified] != fit.x_index
    is_single_cluster = np.where(
        is_nonfocal,
        np.array(covariance.undefined_se_reasons) == "lone_cluster",
        fit.undefined_se_reason == "lone_cluster",
    )
    return LevelContrasts(
        np.r_[0.0, raw_contrasts],
        [Slope(0.0, nan, nan, confidence_level), *adjusted_contrasts],
        covariance.compute_wald_test(coefficients),
        level_indices[is_single_cluster].tolist(),
    )


def compute_level_means(fit: FittedModel) -> LevelMeans:
    """Return each level's mean under the baseline model and under the full model of `fit`."""
    models = (fit.baseline, fit)
    point_estimates, directions = zip(*map(compute_adjusted_means, models), strict=True)
    linear_estimates = [
        build_prediction_estimates(fit, *model_and_directions)
        for model_and_directions in zip(models, directions, strict=True)
    ]
    covariances = fit.compute_covariances(*linear_estimates)
    means_by_model = list(map(fit.build_slopes, point_estimates, covariances, strict=True))
    row_counts, effective_row_counts = _count_level_rows(fit, directions)
    return LevelMeans(row_counts, means_by_model[0], means_by_model[1], effective_row_counts)


def _find_identified_levels(model: ModelSolution) -> BoolArray:
    """Return a mask of the columns of x that occur in no linear dependency of `model`.

    The focal column, `model.x_index`, is always True.
    """
    x_columns = list(model.x_term.columns)
    is_identified = np.isin(x_columns, model.regression.basis.independent_columns)
    is_identified &= list(map(is_gap_identified, compute_level_dependencies(model)[1:]))
    is_identified[x_columns.index(model.x_index)] = True
    return is_identified


def compute_adjusted_means(model: ModelSolution) -> tuple[FloatArray, FloatArray]:
    """Return each level's adjusted mean of y under `model`, and the directions of those means.

    The mean of an unidentified level is NaN. The directions have shape (levels, columns). Each is
    the combination of design columns whose weighted inner product with y is the level's adjusted
    mean minus the overall mean of y.
    """
    x_columns = model.x_term.columns
    moderators = {factor for factor, _ in find_slope_scope(model).moderator_origins}
    design_points = np.tile(compute_reference_point(model), (len(x_columns) + 1, 1))
    for term in model.controls:
        term_factors = set(term.term.factors)
        if term_factors & moderators and term_factors <= moderators.union(
            model.x_term.term.factors
        ):
            design_points[:, term.columns] = 0.0
    design_points[:, x_columns] = np.eye(len(x_columns) + 1, len(x_columns), -1)
    deviations = design_points - model.column_means
    independent_columns = model.regression.basis.independent_columns
    means = model.column_means[model.y_index] + deviations @ model.regression.coefficients
    means[1:][~_find_identified_levels(model)] = nan
    return means, deviations[:, independent_columns] @ model.compute_coefficient_directions(
        independent_columns
    )


def _count_level_rows(
    fit: FittedModel, directions: Sequence[FloatArray]
) -> tuple[IntArray, FloatArray]:
    """Return each level's row count and its effective row count, both of shape (levels,).

    A mean is a linear combination of the rows' y values with coefficients a, and its effective
    count is (Σa²)² / Σa⁴. Each level gets the lower count of its raw and adjusted mean, capped at
    its row count. `directions` has the directions of the raw and then the adjusted means.
    """
    decode_levels = fit.sample.make_level_decoder(fit.x_term.columns)
    level_count = len(fit.x_term.columns) + 1
    model_direction_pairs = zip((fit.baseline, fit), directions, strict=True)
    loading_functions = [
        model.partial_out_effects(*combinations) for model, combinations in model_direction_pairs
    ]

    def summarize_block(block: Block) -> tuple[FloatArray, FloatArray, FloatArray]:
        frequencies = block.frequencies
        squared_loadings = (
            block.apply_weights(
                np.array([evaluate_loadings(block) for evaluate_loadings in loading_functions])
                + 1 / fit.total_weight
            )
            / frequencies
        ) ** 2
        return (
            count_by_group(decode_levels(block), level_count, frequencies),
            squared_loadings @ frequencies,
            squared_loadings**2 @ frequencies,
        )

    row_counts, sum_squares, sum_fourth_powers = fit.sample.reduce_blocks(
        summarize_block, "counting the levels"
    )
    return row_counts.astype(np.intp), np.minimum(
        row_counts, (sum_squares**2 / sum_fourth_powers).min(axis=0).round(6)
    )
