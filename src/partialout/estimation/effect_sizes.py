"""Unit-free measures of a fit's slope: its correlations and the standardized slope."""

from dataclasses import replace
from math import atanh, copysign, inf, isnan, nan, sqrt, tanh

import numpy as np

from partialout.estimation.distributions import compute_t_critical_value
from partialout.estimation.fitted_model import FittedModel


def compute_partial_correlation(fit: FittedModel) -> float:
    """Return the correlation of the residuals of x and y; NaN if y's are 0, or with instruments."""
    if not fit.estimator.is_least_squares:
        return nan
    return copysign(sqrt(fit.partial_r2), fit.regression.slope)


def compute_standardized_slope(fit: FittedModel) -> float:
    """Return the slope times sd(x) / sd(y), in the fit's rows and weights; NaN if y is constant."""
    x_sd, y_sd = fit.column_sds[[fit.x_index, fit.y_index]].tolist()
    return fit.regression.slope * x_sd / y_sd if y_sd else nan


def compute_semipartial_correlation(fit: FittedModel) -> float:
    """Return the correlation of x's residual with y itself. Its square is x's increment to R²."""
    y_norm = float(fit.column_sds[fit.y_index]) * sqrt(fit.total_weight)
    explained_norm = fit.regression.slope * sqrt(fit.regression.x_residual_ss)
    is_defined = y_norm and fit.estimator.is_least_squares
    return max(min(explained_norm / y_norm, 1.0), -1.0) if is_defined else nan


def compute_partial_correlation_interval(fit: FittedModel) -> tuple[float, float]:
    """Return the partial correlation's interval, which is symmetric on Fisher's z scale.

    Under classical errors it is Fisher's. Otherwise the fit's covariance estimator is applied to
    the influence function of z, which takes a pass. The bounds are NaN without a standard error.
    """
    r, regression, df = compute_partial_correlation(fit), fit.regression, fit.residual_df
    if isnan(r) or df <= 1 or isnan(fit.adjusted_slope.se):
        return nan, nan
    if abs(r) == 1:
        return r, r
    se, se_df = 1 / sqrt(df), inf
    if not fit.covariance_estimator.is_classical:
        x = regression.x_residual / sqrt(regression.x_residual_ss)
        y = regression.y_residual / sqrt(regression.y_residual_ss)
        # A row's influence on z is the product of the symmetrically orthonormalized x and y.
        sum_axis, difference_axis = (x + y) / sqrt(4 * (1 + r)), (x - y) / sqrt(4 * (1 - r))
        factors = np.array([sum_axis + difference_axis, sum_axis - difference_axis])
        estimates = replace(
            fit.build_estimates(),
            evaluate_rows=fit.projection.build_combination(factors),
            bread=np.ones(1),
            residual_squares=1.0,
        )
        [covariance] = fit.apply_estimator(fit.covariance_estimator, [estimates])
        se, se_df = float(covariance.se[0]), covariance.df[0]
    margin = compute_t_critical_value(fit.settings.level, se_df) * se * sqrt(df / (df - 1))
    return tanh(atanh(r) - margin), tanh(atanh(r) + margin)
