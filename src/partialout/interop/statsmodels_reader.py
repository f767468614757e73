"""Read a statsmodels OLS or WLS result into an `ExternalModel`, from public attributes only."""

from math import inf
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy from statsmodels.stats import sandwich_covariance

from partialout.exceptions import PartialOutError
from partialout.interop.external_model import (
    Coefficient,
    ExternalCovariance,
    ExternalModel,
    add_column,
    make_no_intercept_error,
    make_unsupported_error,
)
from partialout.notes import Note

_VCOV_NAMES = frozendict({
    "nonrobust": "iid", "hc0": "HC0", "hc1": "HC1", "hc2": "HC2", "hc3": "HC3", "cluster": "CR1",
    "cluster-crv3": "CR3", "cluster-jk": "CR3", "hac": "NW", "hac-panel": "NW",
    "hac-groupsum": "DK",
})  # fmt: skip
_EQUIVALENT_HAC_CORRECTIONS: frozendict[str, tuple[object, ...]] = frozendict(
    {
        "hac": (True,),
        "hac-panel": (),
        "hac-groupsum": ("c", "cluster"),
    }
)
"""For each `cov_type`, the values of `use_correction` that give partialout's correction."""


def read_statsmodels(result: Any) -> ExternalModel:
    """Return the description of `result`, a fitted OLS or WLS model.

    Raises:
        PartialOutError: If partialout cannot fit the model, or `result` did not retain its data.
    """
    _validate_result(result)
    model, cov_type = result.model, result.cov_type.lower()
    regressor_names = [str(name) for name in model.exog_names]
    regressor_indices = np.flatnonzero(np.ptp(model.exog, axis=0))
    if not len(regressor_indices):
        raise PartialOutError(
            "The model has no regressor, and so no slope.", code="model_without_regressor"
        )
    design = pd.DataFrame(
        model.exog[:, regressor_indices],
        index=model.data.row_labels,
        columns=[regressor_names[index] for index in regressor_indices],
    )
    design.insert(0, str(model.endog_names), model.endog, allow_duplicates=True)
    if not design.columns.is_unique:
        duplicate_name = design.columns[design.columns.duplicated()][0]
        raise PartialOutError(
            f"Two of the model's variables are named {duplicate_name!r}. Rename one.",
            code="duplicate_column",
        )
    data, formula = _get_estimation_sample(model, design)

    vcov = _VCOV_NAMES[cov_type]
    fit_options, se_conventions, variance_correction = _read_covariance(result, data)
    if type(model).__name__ == "WLS":
        fit_options["weights"] = add_column(data, "weights", model.weights * np.ones(len(data)))
    rank = len(data) - int(result.df_resid)
    estimates_and_errors = np.column_stack([result.params, result.bse]).tolist()
    inference_df = getattr(result, "df_resid_inference", None) or result.df_resid
    return ExternalModel(
        library="statsmodels",
        data=data,
        formula=formula,
        design=design,
        coefficients={
            regressor_names[index]: Coefficient(*estimates_and_errors[index])
            for index in regressor_indices
        },
        fit_options={"vcov": vcov, **fit_options},
        parameter_count=len(regressor_names) if vcov in ("CR1", "NW", "DK") else rank,
        inference_df=float(inference_df) if result.use_t else inf,
        se_conventions=se_conventions,
        variance_correction=variance_correction,
    )


def _validate_result(result: Any) -> None:
    """Raise `PartialOutError` unless `result` is a supported fit that retains its data."""
    if not hasattr(result, "params") or not hasattr(result, "model"):
        raise PartialOutError(
            "The model has not been fitted. Pass the result of model.fit().",
            code="model_not_fitted",
        )
    model_class = type(result.model).__name__
    if model_class not in ("OLS", "WLS"):
        raise make_unsupported_error(f"A statsmodels {model_class} model")
    if not hasattr(result, "cov_type"):
        raise make_unsupported_error("A regularized fit")
    if not result.model.k_constant:
        raise make_no_intercept_error()
    if result.model.exog is None:
        raise PartialOutError(
            "The model's data was removed. Refit it without remove_data().",
            code="model_data_missing",
        )
    if result.cov_type.lower() not in _VCOV_NAMES:
        raise make_unsupported_error(f"cov_type={result.cov_type!r}")


def _get_estimation_sample(model: Any, design: Any) -> tuple[Any, str | None]:
    """Return the rows of the input frame that `model` used, and its formula.

    Return a copy of `design` and None if `model` was not fitted from a formula and a frame, or if
    that frame's row count no longer matches `design`.
    """
    data, formula = getattr(model.data, "frame", None), getattr(model, "formula", None)
    if isinstance(data, pl.DataFrame):
        data = data.to_pandas()
    if isinstance(data, pd.DataFrame) and isinstance(formula, str):
        dropped_indices = getattr(model.data, "missing_row_idx", [])
        if len(data) - len(dropped_indices) == len(design):
            return data.take(np.delete(np.arange(len(data)), dropped_indices)), formula
    return design.copy(), None


def _read_covariance(result: Any, data: Any) -> ExternalCovariance:
    """Return the `fit` options, the convention notes and the variance correction of `result`.

    The cluster, period and unit columns that the options name are added to `data` in place.

    Raises:
        PartialOutError: If `result` uses a HAC kernel other than Bartlett's.
    """
    match _VCOV_NAMES[result.cov_type.lower()]:
        case "CR1" | "CR3":
            return _read_clusters(result, data)
        case "NW" | "DK":
            return _read_hac(result, data)
        case "iid":
            return {}, [], 1 / result.df_resid
        case "HC1":
            return {}, [], result.nobs / result.df_resid
    return {}, [], 1.0


def _compute_cluster_correction(result: Any, group_count: int) -> float:
    """Return statsmodels' small-sample factor for clustered standard errors.

    It is G / (G − 1) · (N − 1) / (N − K), where G is `group_count`, and N and K are the row and
    column counts of the design matrix of `result`, including collinear columns.
    """
    row_count, column_count = result.model.exog.shape
    return float(group_count / (group_count - 1) * (row_count - 1) / (row_count - column_count))


def _read_clusters(result: Any, data: Any) -> ExternalCovariance:
    """Return the `fit` options, convention notes and variance correction of a clustered `result`.

    Cluster columns that `data` lacks are added to it in place. The correction is None if the
    estimator differs from partialout's by more than a scalar factor.
    """
    cov_type, cov_kwds = result.cov_type.lower(), result.cov_kwds
    cluster_columns = []
    for label, cluster_labels in pd.DataFrame(cov_kwds["groups"]).items():
        equal_columns = (
            name
            for name in data
            if isinstance(name, str) and np.array_equal(data[name], cluster_labels)
        )
        name = label if isinstance(label, str) else next(equal_columns, "cluster")
        cluster_columns.append(add_column(data, name, cluster_labels))
    conventions = []
    correction: float | None
    cluster_count = data[cluster_columns[0]].nunique()
    if not cov_kwds["use_correction"]:
        conventions.append(Note("correction_disabled"))
        correction = 1.0
    elif len(cluster_columns) == 2:
        conventions.append(Note("two_way_correction"))
        correction = None
    elif cov_type == "cluster":
        correction = _compute_cluster_correction(result, cluster_count)
    else:
        correction = (cluster_count - 1) / cluster_count
    if cov_type == "cluster-jk":
        conventions.append(Note("jackknife_centered_on_mean"))
        correction = None
    return {"cluster": cluster_columns}, conventions, correction


def _read_hac(result: Any, data: Any) -> ExternalCovariance:
    """Return the `fit` options, convention notes and variance correction of a HAC `result`.

    A period column, and for `hac-panel` a unit column, is added to `data` in place. Except in
    `hac-groupsum`, statsmodels takes the periods from the order of the rows. The correction is None
    if a period between the first and the last has no rows.

    Raises:
        PartialOutError: If the kernel is not Bartlett's.
    """
    cov_type, cov_kwds = result.cov_type.lower(), result.cov_kwds
    if cov_kwds["weights_func"] is not sandwich_covariance.weights_bartlett:
        raise make_unsupported_error("A HAC kernel other than Bartlett's")
    fit_options: dict[str, Any] = {}
    conventions = []
    if cov_kwds["use_correction"] not in _EQUIVALENT_HAC_CORRECTIONS[cov_type]:
        conventions.append(Note("hac_correction"))
    periods = np.arange(len(data))
    period_count = group_count = len(data)
    has_empty_periods = False
    if cov_type == "hac-panel":
        if cov_kwds["groups"] is None:
            times = np.asarray(cov_kwds["time"])
            is_unit_start = times[1:] < times[:-1]
        else:
            group_labels = np.asarray(cov_kwds["groups"])
            is_unit_start = group_labels[1:] != group_labels[:-1]
        unit_codes = np.append(0, np.cumsum(is_unit_start))
        fit_options["panel"] = add_column(data, "unit", unit_codes)
        periods, group_count = (
            periods - np.searchsorted(unit_codes, unit_codes),
            int(unit_codes[-1]) + 1,
        )
    elif cov_type == "hac-groupsum":
        periods = np.asarray(cov_kwds["time"])
        row_counts = sandwich_covariance.group_sums(np.ones((len(data), 1)), periods).ravel()
        period_count, group_count = len(row_counts), len(np.unique(periods))
        if has_empty_periods := not np.trim_zeros(row_counts).all():
            conventions.append(Note("lags_count_empty_periods"))
    lags = cov_kwds["maxlags"]
    if lags is None:  # The default of statsmodels, from Newey and West (1994).
        lags = 4 * (period_count / 100) ** (2 / 9)
    fit_options |= {"time": add_column(data, "period", periods), "lags": int(lags)}
    correction = None if has_empty_periods else _compute_hac_correction(result, group_count)
    return fit_options, conventions, correction


def _compute_hac_correction(result: Any, group_count: int) -> float:
    """Return the small-sample factor by which statsmodels multiplies the HAC variance of `result`.

    Depending on the `use_correction` option, it is the row count divided by the row count minus the
    column count, the cluster correction for `group_count` units or periods, or 1.
    """
    use_correction = result.cov_kwds["use_correction"]
    (row_count, column_count) = result.model.exog.shape
    if use_correction == "hac" or (use_correction and result.cov_type.lower() == "hac"):
        return float(row_count / (row_count - column_count))
    if use_correction in ("c", "cluster") or (use_correction, result.cov_type.lower()) == (
        "clu",
        "hac-panel",
    ):
        return _compute_cluster_correction(result, group_count)
    return 1.0
