"""The coefficients of the full regression, its residual quantiles and its goodness of fit."""

from dataclasses import dataclass, replace
from math import nan, sqrt

import numpy as np

from partialout.covariance import LinearEstimates, UndefinedSEReason, WaldTest
from partialout.estimation.equations import compute_outcome_equation
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.execution.blocks import Block, FloatArray
from partialout.linalg.projection import LinearCombination


@dataclass(frozen=True)
class CoefficientEstimates:
    """The coefficient estimates of the full regression, and their joint test.

    The intercept is first, unless fixed effects absorb it. The design columns follow in input
    order, without those dropped as collinear.
    """

    columns: list[int | None]
    """The design column index of each estimate, or None for the intercept."""
    estimates: list[Slope]
    undefined_se_reasons: list[UndefinedSEReason | None]
    joint_test: WaldTest
    """The Wald test that every coefficient except the intercept is zero."""


def estimate_coefficients(fit: FittedModel) -> CoefficientEstimates:
    """Return every coefficient of `fit`, with its standard error.

    Collinear columns are omitted. The joint F is NaN if y does not vary net of the fixed effects.
    """
    regression = fit.regression
    columns, coefficients, linear_estimates = _build_ordered_coefficients(fit)
    # The joint test is invariant to the basis, and an orthonormal basis is numerically stable.
    joint_covariance = fit.compute_joint_covariance(
        fit.build_estimates(regression.orthonormal_regressors, joint=True)
    )
    [marginal_covariance] = fit.compute_covariances(linear_estimates)
    y_coordinates = fit.projection.r_factor[:, fit.y_index]
    joint_test = joint_covariance.compute_wald_test(regression.basis.vectors @ y_coordinates)
    if not _exceeds_rounding_error(fit, float(y_coordinates @ y_coordinates)):
        joint_test = replace(joint_test, f=nan)
    slopes = fit.build_slopes(coefficients, marginal_covariance)
    slopes[columns.index(fit.x_index)] = fit.adjusted_slope
    return CoefficientEstimates(
        columns, slopes, marginal_covariance.undefined_se_reasons, joint_test
    )


def _build_ordered_coefficients(
    fit: FittedModel,
) -> tuple[list[int | None], FloatArray, LinearEstimates]:
    """Return the column indices, coefficients and linear estimates of `fit`, in input order.

    The intercept comes first, with index None, unless fixed effects absorb it.
    """
    columns = [
        column
        for term in fit.terms_in_input_order
        for column in term.columns
        if fit.has_kept_column([column])
    ]
    directions = fit.compute_coefficient_directions(columns)
    equation = compute_outcome_equation(fit)
    if fit.sample.absorbed_effects:
        return [*columns], equation.coefficients[columns], fit.build_estimates(directions)

    # The intercept is mean(y) − Σ mean(column) × coefficient. Its direction therefore includes a
    # constant, which no combination of centered columns contains, so it is added via the effect
    # table.
    linear_estimates = fit.build_estimates(
        np.vstack([-fit.column_means[columns] @ directions, directions])
    )
    assert isinstance(linear_estimates.evaluate_rows, LinearCombination)
    effect_table = linear_estimates.evaluate_rows.effect_table.copy()
    bread = linear_estimates.bread.copy()
    effect_table[0, 0] -= 1 / fit.total_weight
    bread[0] += 1 / fit.total_weight
    linear_estimates = replace(
        linear_estimates,
        evaluate_rows=replace(linear_estimates.evaluate_rows, effect_table=effect_table),
        bread=bread,
    )
    return (
        [None, *columns],
        np.append(equation.intercept, equation.coefficients[columns]),
        linear_estimates,
    )


@dataclass(frozen=True)
class GoodnessOfFit:
    """Goodness-of-fit statistics. With instruments, an R² can be negative."""

    residual_se: float
    r2: float
    adjusted_r2: float
    within_r2: float
    """The R² after removing the fixed effects; equal to `r2` if there are none."""


def compute_goodness_of_fit(fit: FittedModel) -> GoodnessOfFit:
    """Return the residual standard error and the R² statistics of `fit`; NaN where undefined."""
    residual_ss, df = fit.regression.residual_ss, fit.residual_df or nan

    def compute_r2(total_ss: float) -> float:
        explained_share = (
            1 - residual_ss / total_ss if _exceeds_rounding_error(fit, total_ss) else nan
        )
        return (
            0.0 if explained_share < 1e-14 and fit.estimator.is_least_squares else explained_share
        )

    y_coordinates = fit.projection.r_factor[:, fit.y_index]
    r2 = compute_r2(float(fit.moments.centered_cross_products[fit.y_index, fit.y_index]))
    adjusted_r2 = 1 - (1 - r2) * (fit.sample.observation_count - 1) / df
    return GoodnessOfFit(
        sqrt(residual_ss / df), r2, adjusted_r2, compute_r2(float(y_coordinates @ y_coordinates))
    )


def compute_residual_quantiles(fit: FittedModel) -> tuple[float, ...]:
    """Return the minimum, the three quartiles and the maximum of the residuals of `fit`.

    In a weighted fit, each residual is first multiplied by the square root of its analytic weight.
    """
    evaluate_residuals = fit.partial_out_effects(fit.regression.residual)

    def compute_weighted_residuals(block: Block) -> FloatArray:
        residuals: FloatArray = evaluate_residuals(block)[0]
        if block.weights is None:
            return residuals
        return residuals * np.sqrt(block.divide_by_frequency(block.weights))

    quantiles = fit.sample.compute_quantiles(compute_weighted_residuals, [0, 0.25, 0.5, 0.75, 1])
    quantiles[np.abs(quantiles) < 1e-13 * np.abs(quantiles).max()] = 0.0
    return tuple(quantiles.tolist())


def _exceeds_rounding_error(fit: FittedModel, sum_of_squares: float) -> bool:
    """Return whether `sum_of_squares`, in y's squared units, exceeds the rounding tolerance."""
    return bool(sum_of_squares > fit.rounding_tolerance.float64_tolerances[fit.y_index] ** 2)
