"""The OLS fits related to an IV fit: first stage, reduced form and uninstrumented model."""

from dataclasses import replace

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.fitting import build_fitted_model
from partialout.estimation.settings import InferenceSettings
from partialout.sample import DesignTerm


def fit_first_stage(fit: FittedModel) -> FittedModel:
    """Return the first stage of the IV model `fit`: the OLS fit of x on an instrument.

    That instrument is the first one that is not redundant. The controls are the covariates of `fit`
    and the instruments that follow it.
    """
    return _fit_stage(fit, fit.x_term, fit.x_unit)


def fit_reduced_form(fit: FittedModel) -> FittedModel:
    """Return the reduced form of the IV model `fit`: the OLS fit of y on an instrument.

    That instrument is the first one that is not redundant. The controls are the covariates of `fit`
    and the instruments that follow it.
    """
    return _fit_stage(fit, fit.y_term, fit.y_unit)


def fit_without_instruments(fit: FittedModel) -> FittedModel:
    """Fit the model of `fit` by OLS on the same rows, ignoring its instruments."""
    return build_fitted_model(
        fit.estimator.solve_ols(fit), _build_stage_settings(fit), fit.base_covariates
    )


def _build_stage_settings(fit: FittedModel) -> InferenceSettings:
    """Return the settings of `fit`, with the covariance estimator fixed to the one that it used."""
    return replace(
        fit.settings,
        covariance_type=type(fit.covariance_estimator),
        lags=fit.covariance_estimator.lags,
    )


def _fit_stage(fit: FittedModel, outcome: DesignTerm, outcome_unit: str | None) -> FittedModel:
    """Fit `outcome`, measured in `outcome_unit`, on an instrument and the covariates of `fit`."""
    settings = replace(_build_stage_settings(fit), x_unit=None, y_unit=outcome_unit)
    stage_solution = fit.estimator.solve_stage(fit, outcome)
    assert stage_solution is not None
    return build_fitted_model(stage_solution, settings, fit.base_covariates)
