"""Compare a refit with the external model's results, and explain each difference."""

from collections.abc import Iterator
from math import isinf, isnan, sqrt

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.interop.external_model import Coefficient, ExternalModel
from partialout.notes import Note
from partialout.rendering.numbers import format_number

_EQUALITY_TOLERANCE = 1e-7
"""The relative difference within which two slopes come from the same specification."""
_REPORTING_TOLERANCE = 1e-6
"""The relative difference above which a result needs an explanation."""
_SOLVER_TOLERANCE = 1e-2
"""The largest relative difference that is attributed to an iterative fixed-effects solver."""


def _get_tolerance_scale(coefficient: Coefficient) -> float:
    """Return the larger of `coefficient`'s absolute estimate and its standard error.

    The relative tolerances on a slope are multiplied by this value. A NaN standard error is
    ignored.
    """
    return max(abs(coefficient.estimate), 0.0 if isnan(coefficient.se) else coefficient.se)


def are_slopes_equal(first_slope: float, second_slope: float, coefficient: Coefficient) -> bool:
    """Return whether two slopes are equal to within rounding, at the scale of `coefficient`."""
    return abs(first_slope - second_slope) <= _EQUALITY_TOLERANCE * _get_tolerance_scale(
        coefficient
    )


def explain_differences(model: ExternalModel, regressor: str, refit: FittedModel) -> Iterator[Note]:
    """Yield notes on how `refit` differs from `model` for the coefficient of `regressor`.

    The slope, the standard error and the degrees of freedom are compared, and each difference
    beyond its tolerance gets a note.

    Raises:
        PartialOutError: If the slopes differ by more than solver error can explain, or if the known
            conventions of the library do not account for a difference in the standard errors.
    """
    external_coefficient = model.coefficients[regressor]
    library = model.library
    refit_slope = refit.adjusted_slope
    tolerance_scale = _get_tolerance_scale(external_coefficient)
    slope_error = abs(refit_slope.slope - external_coefficient.estimate)
    only_solver_differs = model.fixed_effects and not model.has_recomputed_columns
    slope_tolerance = _SOLVER_TOLERANCE if only_solver_differs else _REPORTING_TOLERANCE
    if not slope_error <= slope_tolerance * tolerance_scale:
        raise _make_mismatch_error(
            "coefficient", refit_slope.slope, external_coefficient.estimate, library
        )
    if slope_error > _REPORTING_TOLERANCE * tolerance_scale:
        yield Note(
            "external_slope_differs",
            library=library,
            estimate=external_coefficient.estimate,
            difference=slope_error,
        )
    se_tolerance = max(
        _REPORTING_TOLERANCE * external_coefficient.se, 1e-9 * tolerance_scale, 10 * slope_error
    )
    if abs(refit_slope.se - external_coefficient.se) > se_tolerance:
        if not (se_conventions := _list_se_conventions(model, refit)):
            raise _make_mismatch_error(
                "standard error", refit_slope.se, external_coefficient.se, library
            )
        predicted_se = _predict_external_se(model, refit)
        if predicted_se is not None and abs(predicted_se - external_coefficient.se) > se_tolerance:
            raise _make_mismatch_error(
                "standard error", predicted_se, external_coefficient.se, library
            )
        yield Note(
            "external_se_differs",
            library=library,
            external_se=external_coefficient.se,
            se=refit_slope.se,
            conventions=tuple(se_conventions),
            is_verified=predicted_se is not None,
        )
    # With many rows, a difference of a few degrees of freedom changes no printed digit.
    external_df = model.inference_df
    external_slope = Slope(
        external_coefficient.estimate, external_coefficient.se, external_df, refit_slope.level
    )
    if not isnan(refit_slope.se) and (
        isinf(external_df) or abs(external_slope.critical_value - refit_slope.critical_value) > 1e-3
    ):
        yield Note(
            "external_df_differs",
            library=library,
            external_ci=external_slope.ci,
            external_df=external_df,
            df=refit_slope.df,
        )


def _predict_external_se(model: ExternalModel, refit: FittedModel) -> float | None:
    """Return the refit's standard error under the external library's small-sample correction.

    Return None if the two estimators differ by more than a scalar factor. Also return None if the
    refit has a HAC estimator and dropped rows, because dropping all rows of a period changes the
    lags.
    """
    estimator, rank = refit.covariance_estimator, refit.rank
    if model.variance_correction is None or (
        estimator.needs_time and refit.sample.dropped_by_reason
    ):
        return None
    if estimator.is_classical:
        correction = 1 / (estimator.structure.observation_count - rank)
    else:
        correction = estimator.compute_correction(rank)
    return refit.adjusted_slope.se * sqrt(model.variance_correction / correction)


def _list_se_conventions(model: ExternalModel, refit: FittedModel) -> list[Note]:
    """Return the known reasons for which the two standard errors can differ."""
    se_conventions = list(model.se_conventions)
    if dropped_count := len(model.data) - refit.sample.row_count:
        drop_reasons = tuple(refit.sample.dropped_by_reason)
        se_conventions.append(
            Note("dropped_rows_counted", row_count=dropped_count, reasons=drop_reasons)
        )
    if model.parameter_count != refit.rank and not refit.covariance_estimator.needs_hat_matrix:
        se_conventions.append(
            Note("parameter_count_differs", external_count=model.parameter_count, count=refit.rank)
        )
    return se_conventions


def _make_mismatch_error(
    statistic: str, refit_value: float, external_value: float, library: str
) -> PartialOutError:
    """Return the error for a `statistic` that the refit does not reproduce."""
    return PartialOutError(
        f"The model's {statistic} could not be reproduced: {library} reports "
        f"{format_number(external_value, 8)}, and its data gives {format_number(refit_value, 8)}. "
        "Its regressors may be collinear, or its data changed after it was fitted. Call "
        "partialout.fit on the data.",
        code="model_not_reproduced",
    )
