"""The sampling covariance of the estimates that determine a bound on omitted variable bias."""

from collections.abc import Sequence

import numpy as np

from partialout.covariance import LinearEstimates
from partialout.estimation.compute_budget import make_leverage_free_estimator
from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import Block, FloatArray


def compute_bound_input_covariance(fit: FittedModel, benchmark: Sequence[Covariate]) -> FloatArray:
    """Return the robust covariance of a bound's four inputs, shape (4, 4), from one pass.

    They are the slope, the logarithm of the residual norm ratio, and −log(1 − R²) for the partial
    R² of `benchmark` with x and with y. The covariance is that of their influence functions, under
    the clusters, periods or strata of `fit`. It is scaled up if the fit's own standard error is
    larger, as with a correction for few clusters.
    """
    short_model = fit.solve_submodel([term.exclude_terms(benchmark) for term in fit.covariates])
    evaluate_full, evaluate_short = (
        model.partial_out_effects(
            model.regression.x_residual / model.regression.x_residual_ss**0.5,
            model.regression.residual / model.regression.residual_ss**0.5,
        )
        for model in (fit, short_model)
    )
    norm_ratio = (fit.regression.residual_ss / fit.regression.x_residual_ss) ** 0.5

    def evaluate_influences(block: Block) -> FloatArray:
        x_residual, residual = full_residuals = evaluate_full(block)
        return np.vstack(
            [
                norm_ratio * x_residual * residual,
                (residual**2 - x_residual**2) / 2,
                evaluate_short(block) ** 2 - full_residuals**2,
                np.ones(len(block)),  # The score is then the weight times the influence.
            ]
        )

    [result] = make_leverage_free_estimator(fit.covariance_estimator).compute_covariances(
        fit.sample, [LinearEstimates(evaluate_influences, np.eye(4), 0.0, fit.rank)]
    )
    assert result.covariance is not None
    se_ratio = fit.adjusted_slope.se / result.se[0] if result.se[0] > 0 else 1.0
    return result.covariance * max(se_ratio, 1.0) ** 2
