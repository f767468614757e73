"""Read a pyfixest `feols` result into an `ExternalModel`.

Only public attributes are read, except in `_get_estimation_sample`.
"""

from dataclasses import asdict
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from formulaic.errors import FormulaicError
lazy from pyfixest.estimation.formula import FORMULAIC_TRANSFORMS

from partialout.exceptions import PartialOutError
from partialout.interop.external_model import (
    Coefficient,
    ExternalCovariance,
    ExternalModel,
    FixedEffect,
    add_column,
    make_no_intercept_error,
    make_unsupported_error,
)
from partialout.notes import Note

_VCOV_NAMES = frozendict({
    "iid": "iid", "hetero": "HC1", "HC1": "HC1", "HC2": "HC2", "HC3": "HC3", "CRV1": "CR1",
    "CRV3": "CR3", "NW": "NW", "DK": "DK",
})  # fmt: skip
_VCOV_CONVENTIONS = frozendict(
    HC2=Note("hc_scaled", vcov="HC2"),
    HC3=Note("hc_scaled", vcov="HC3"),
    CR3=Note("jackknife_scaled"),
)
_EQUIVALENT_SSC = frozendict({"k_adj": True, "k_fixef": "nonnested", "G_adj": True, "G_df": "min"})
"""The arguments of `pyfixest.ssc` that give partialout's small-sample correction."""


def read_pyfixest(result: Any) -> ExternalModel:
    """Return the description of `result`, a fitted `feols` model.

    Raises:
        PartialOutError: If partialout cannot fit the model, or `result` did not retain its data.
    """
    if hasattr(result, "fetch_model"):
        raise PartialOutError(
            "model holds several models. Pass one of them, such as model.fetch_model(0).",
            code="multiple_models",
        )
    model_description, options = result.model, result.options
    if model_description.method != "feols":
        raise make_unsupported_error(
            f"A pyfixest {model_description.method} model (a GLM or the like)"
        )
    if options.lean or not options.store_data:
        raise PartialOutError(
            "The model did not retain its data. Refit it with lean=False and store_data=True.",
            code="model_data_missing",
        )
    model_matrix, data = result.model_matrix, _get_estimation_sample(result)
    input_columns = set(data.columns)
    fixed_effects = _read_fixed_effects(result, data)
    if not fixed_effects and "Intercept" not in model_matrix.independent:
        raise make_no_intercept_error()
    regressors = [name for name in result.collinearity.coefnames if name != "Intercept"]
    if not regressors:
        raise PartialOutError(
            "The model has no regressor, and so no slope.", code="model_without_regressor"
        )

    covariance = result.variance_covariance
    fit_options, se_conventions, variance_correction = _read_covariance(result, data)
    if options.has_weights:
        weights_keyword = "counts" if options.weights_type == "fweights" else "weights"
        fit_options[weights_keyword] = add_column(
            data, options.weights, model_matrix.weights.iloc[:, 0]
        )
    design_frames, instruments = [model_matrix.dependent, model_matrix.independent[regressors]], []
    if model_description.is_iv:
        instruments = list(result.first_stage.instruments)
        design_frames.append(model_matrix.instruments[instruments])
    estimates, standard_errors = result.coef(), result.se()
    return ExternalModel(
        library="pyfixest",
        data=data,
        formula=model_description.formula.replace(" ~ 1 + ", " ~ ", 1),
        design=pd.concat(design_frames, axis=1),
        coefficients={
            name: Coefficient(float(estimates[name]), float(standard_errors[name]))
            for name in regressors
        },
        fit_options=fit_options,
        parameter_count=int(covariance.df_k),
        inference_df=float(covariance.df_t),
        se_conventions=se_conventions,
        variance_correction=variance_correction,
        fixed_effects=fixed_effects,
        has_recomputed_columns=any(
            name not in input_columns for effect in fixed_effects for name in effect.slope_columns
        ),
        endogenous=model_matrix.endogenous.columns[0] if model_description.is_iv else None,
        instruments=instruments,
    )


def _get_estimation_sample(result: Any) -> Any:
    """Return a copy of the input frame's rows that `result` used.

    pyfixest has no public accessor for them, and the cluster and time columns are nowhere else.

    Raises:
        PartialOutError: If this version of pyfixest does not store them in `result._data`.
    """
    data = getattr(result, "_data", None)
    if not isinstance(data, pd.DataFrame) or len(data) != result.sample_info.n_rows:
        raise PartialOutError(
            "This version of pyfixest does not store the estimation sample where version 0.70 "
            "does. Install pyfixest 0.70, or call partialout.fit on the data.",
            code="unsupported_library_version",
        )
    return data.copy()


def _read_fixed_effects(result: Any, data: Any) -> list[FixedEffect]:
    """Return the fixed effects of `result`, adding to `data` the columns that it lacks.

    The added columns are the group codes of a combined effect such as `a:b`, and transformed
    varying slopes.

    Raises:
        PartialOutError: If a varying slope has no group intercepts, or cannot be evaluated.
    """
    model_matrix, fixed_effects = result.model_matrix, []
    for index, specification in enumerate(model_matrix.fixed_effect_specifications):
        group_column = "^".join(factor.expr for factor in specification.levels.factors)
        if not specification.intercept:
            raise PartialOutError(
                f"The effect {specification.name} has varying slopes without group intercepts, "
                "which is not supported. Refit the model with single brackets, as in g[z], or "
                "with the slopes as regressors, as in C(g):z.",
                code="slopes_without_intercepts",
            )
        if len(specification.levels.factors) > 1 or group_column not in data:
            group_column = add_column(data, group_column, model_matrix.fixed_effects.iloc[:, index])
        slope_columns = tuple(
            add_column(data, str(term), _evaluate_slope(result, term, data))
            for term in specification.slopes
        )
        fixed_effects.append(FixedEffect(group_column, slope_columns))
    return fixed_effects


def _evaluate_slope(result: Any, term: Any, data: Any) -> Any:
    """Evaluate a varying slope's `term` on `data`, since pyfixest does not expose its values.

    Raises:
        PartialOutError: If the evaluation fails or gives a missing value.
    """
    spec = result.model.model_spec["fe_slopes"].subset([term])
    context = {**FORMULAIC_TRANSFORMS, **result.options.context}
    try:
        return spec.update(na_action="raise").get_model_matrix(data, context=context).iloc[:, 0]
    except (FormulaicError, ValueError) as error:
        raise PartialOutError(
            f"The varying slope {term} cannot be evaluated on the rows that the model retained. "
            "Add it to the data as a column, and refit the model.",
            code="unsupported_model_feature",
        ) from error


def _read_covariance(result: Any, data: Any) -> ExternalCovariance:
    """Return the `fit` options, the convention notes and the variance correction of `result`.

    `data` is its estimation sample. The correction is None if pyfixest's estimator differs from
    partialout's by more than a scalar factor.

    Raises:
        PartialOutError: If the estimator is not supported, or has more than two cluster columns.
    """
    spec, ssc = result.variance_covariance.spec, result.options.ssc
    if (vcov := _VCOV_NAMES.get(spec.vcov_type_detail)) is None:
        raise make_unsupported_error(f"vcov={spec.vcov_type_detail!r}")
    cluster_columns = list(spec.clustervar)
    if len(cluster_columns) > 2:
        two_way_vcov = {spec.vcov_type_detail: "+".join(cluster_columns[:2])}
        raise PartialOutError(
            f"The model is clustered by {len(cluster_columns)} columns "
            f"({', '.join(cluster_columns)}), and partialout supports at most 2. Choose two "
            f"first, as in model.vcov({two_way_vcov}).",
            code="unsupported_model_feature",
        )
    fit_options: dict[str, Any] = {"vcov": vcov, "cluster": cluster_columns or None}
    ssc_arguments = [
        f"{name}={value!r}" for name, value in asdict(ssc).items() if value != _EQUIVALENT_SSC[name]
    ]
    conventions = [Note("custom_ssc", arguments=tuple(ssc_arguments))] if ssc_arguments else []
    if vcov in _VCOV_CONVENTIONS:
        conventions.append(_VCOV_CONVENTIONS[vcov])
    corrections = np.unique(result.variance_covariance.ssc)  # Two-way terms may each have one.
    correction = float(corrections[0]) if len(corrections) == 1 else None
    if vcov == "iid":  # pyfixest corrects the residual sum of squares divided by N − 1.
        correction = float(corrections[0]) / (result.sample_info.n_obs - 1)
    if vcov in ("NW", "DK"):
        periods = data[spec.time_id].rank(method="dense")
        lags = int(periods.max() ** 0.25) if spec.lag is None else spec.lag
        fit_options |= {"time": spec.time_id, "panel": spec.panel_id, "lags": lags}
        if vcov == "NW" and spec.panel_id is not None:
            unit_periods = periods.groupby(data[spec.panel_id], observed=True)
            if np.any(unit_periods.max() - unit_periods.min() >= unit_periods.size()):
                conventions.append(Note("lags_count_rows"))
                correction = None
    return fit_options, conventions, correction
