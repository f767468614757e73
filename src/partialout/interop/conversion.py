"""Convert another library's fitted model to a `Fit`, by refitting it on the same rows."""

import re
from dataclasses import replace
from typing import Any

from partialout.api import fit
from partialout.column_names import quote_column_name
from partialout.exceptions import PartialOutError
from partialout.interop.comparison import are_slopes_equal, explain_differences
from partialout.interop.external_model import ExternalModel
from partialout.interop.pyfixest_reader import read_pyfixest
from partialout.interop.regressors import (
    match_period_interaction,
    parse_regressor_level,
    parse_regressor_term,
    select_regressor,
)
from partialout.interop.statsmodels_reader import read_statsmodels
from partialout.results import Fit

_READERS = frozendict(
    {"statsmodels": (read_statsmodels, "0.15"), "pyfixest": (read_pyfixest, "0.70")}
)
"""For each library, its reader and the version whose attributes the reader expects."""


def from_model(model: Any, x: str | None = None, *, level: float = 0.95) -> Fit:
    """Return the `Fit` of a statsmodels OLS or WLS, or of a pyfixest `feols`, instrumented or not.

    The fit has the model's rows, weights, fixed effects and covariance estimator, and is checked
    against the model's coefficient and standard error. Where a convention differs, `notes` states
    which and by how much.

    Args:
        model: The fitted model.
        x: The regressor or term whose slope is estimated. By default, the instrumented regressor,
            or else the first term of the model's formula.
        level: The confidence level of the intervals.

    Raises:
        PartialOutError: If the model is not supported, or its results cannot be reproduced.
    """
    external_model = _read_model(model)
    external_model = replace(
        external_model, fit_options={**external_model.fit_options, "level": level}
    )
    regressor = select_regressor(external_model, x)
    refit = _refit_model(external_model, regressor)._fitted_model
    notes = (*refit.model_notes, *explain_differences(external_model, regressor, refit))
    return Fit(replace(refit, model_notes=notes))


def _read_model(model: Any) -> ExternalModel:
    """Return `model` as an `ExternalModel`, using the reader of the library that defines its class.

    Raises:
        PartialOutError: If the library, its version or a feature of `model` is not supported.
    """
    library, class_name = type(model).__module__.partition(".")[0], type(model).__name__
    if library not in _READERS:
        raise PartialOutError(
            "model must be a fitted statsmodels OLS or WLS, or a pyfixest feols; got a "
            f"{class_name}. Call partialout.fit on the data.",
            code="unsupported_model_type",
        )
    read_model, version = _READERS[library]
    try:
        return read_model(model)
    except (AttributeError, KeyError) as error:
        raise PartialOutError(
            f"This {class_name} lacks an attribute that a model fitted by {library} {version} has "
            f"({error}). Refit it with that version, or call partialout.fit on the data.",
            code="unsupported_library_version",
        ) from error


def _refit_model(model: ExternalModel, regressor: str) -> Fit:
    """Refit `model` with `regressor` as x, from its formula or else from its design matrix.

    The formula is preferred because it keeps the columns of a category or a spline together as one
    term. The two libraries may evaluate it differently, so its fit is used only if the slope equals
    that of `model` or that of the fit from the design matrix.
    """
    expected_coefficient = model.coefficients[regressor]
    formula_fit = _fit_formula(model, regressor)
    if formula_fit and are_slopes_equal(
        formula_fit.slope, expected_coefficient.estimate, expected_coefficient
    ):
        return formula_fit
    design_fit = _fit_design(model, regressor)
    if formula_fit and are_slopes_equal(formula_fit.slope, design_fit.slope, expected_coefficient):
        return formula_fit
    return design_fit


def _fit_formula(model: ExternalModel, regressor: str) -> Fit | None:
    """Return the fit of `model.formula` with `regressor` as x, or None if that is not possible.

    If `regressor` is a dummy, the fit contrasts its level with the external model's reference
    level. Return None if `model` has no formula, or if fitting it raises `PartialOutError`.
    """
    if model.formula is None:
        return None
    term, level = parse_regressor_term(regressor), parse_regressor_level(regressor)
    # pyfixest names the dummies of i(g) g::level.
    interaction_call = re.search(rf"i\({re.escape(term)}\b[^)]*\)", model.formula)
    x_term_name = interaction_call[0] if interaction_call and "::" in regressor else term
    fit_options = {**model.fit_options, "x": None if model.endogenous else x_term_name}
    try:
        if interaction := match_period_interaction(model, regressor):
            fit_options |= {"x": interaction[0], "contrast": interaction[1:]}
            return fit(model.formula, model.data, **fit_options)
        default_fit = fit(model.formula, model.data, **fit_options)
        default_contrast = default_fit._fitted_model.contrast
        if not (level and default_contrast):
            return default_fit
        # The external model's reference is the level that has no coefficient.
        coded_levels = {
            parse_regressor_level(name)
            for name in model.coefficients
            if parse_regressor_term(name) == term
        }
        uncoded_levels = (
            name for name in default_fit._fitted_model.x_term.levels if name not in coded_levels
        )
        contrast = level, next(uncoded_levels, default_contrast[1])
        if contrast == default_contrast:
            return default_fit
        return fit(model.formula, model.data, contrast=contrast, **fit_options)
    except PartialOutError:  # For example, the formula calls a user-defined function.
        return None


def _fit_design(model: ExternalModel, regressor: str) -> Fit:
    """Fit the columns of `model.design` as separate terms, with `regressor` as x."""
    data = model.data.copy()
    for name, column_values in model.design.items():
        data[name] = column_values.to_numpy()
    outcome, *controls = (
        name for name in model.design.columns if name not in (regressor, *model.instruments)
    )
    fit_options = {
        **model.fit_options,
        "data": data,
        "controls": controls,
        "absorb": [
            effect.group_column for effect in model.fixed_effects if not effect.slope_columns
        ],
        "instruments": model.instruments or None,
    }
    varying_slopes_text = " + ".join(
        f"{quote_column_name(effect.group_column)}"
        f"[{', '.join(map(quote_column_name, effect.slope_columns))}]"
        for effect in model.fixed_effects
        if effect.slope_columns
    )
    if varying_slopes_text:  # Varying slopes have no keyword, so they need a formula.
        fit_options["formula"] = (
            f"{quote_column_name(outcome)} ~ {quote_column_name(regressor)} | {varying_slopes_text}"
        )
    else:
        fit_options |= {"y": outcome, "x": regressor}
    return _fit_with_exact_labels(fit_options)


def _fit_with_exact_labels(fit_options: dict[str, Any]) -> Fit:
    """Return `fit(**fit_options)`, treating labels such as "Aa" and "aa" as distinct levels.

    On an "inconsistent_labels" error, retry with the suggested fix that keeps the labels distinct,
    as the external library does. Any other error propagates.
    """
    try:
        return fit(**fit_options)
    except PartialOutError as error:
        if error.code != "inconsistent_labels":
            raise
        _lower_fix, exact_fix = error.mends
        if not (option_changes := exact_fix.changes):
            raise
    return _fit_with_exact_labels({**fit_options, **option_changes})
