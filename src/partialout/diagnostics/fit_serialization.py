"""The JSON form of a fit. Its keys are public: never rename one."""

import re
from collections.abc import Sequence
from typing import Any

from partialout.diagnostics.headline import format_lead_sentence
from partialout.estimation import effect_sizes
from partialout.estimation.average_fit import find_average_fit
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import InvertedTestSlope, Slope
from partialout.interpretation.estimator_labels import list_vcov_names
from partialout.rendering.documents.serialization import to_json_value


def serialize_fit(fit: FittedModel, notes: Sequence[str]) -> dict[str, Any]:
    """Return the JSON-compatible dictionary that `Fit.to_dict` exposes for `fit`.

    It holds the adjusted and raw slopes with their inference, the row counts and the formatted
    `notes`. The key `first_stage_f` is present only for a fit with instruments, and
    `overidentification_p` only with several. `average_slope` needs a varying slope and no `at`.
    """
    values_by_key = {
        "y": fit.y_term.label,
        "x": fit.x_term.label,
        **_get_slope_values(fit.adjusted_slope),
        "sentence": format_lead_sentence(fit),
        "level": fit.adjusted_slope.level,
        "vcov": fit.covariance_estimator.name,
        "raw": _get_slope_values(fit.raw_slope) | {"vcov": list_vcov_names([fit.raw_slope])[0]},
        "n": fit.sample.observation_count,
        "dropped": fit.sample.dropped_by_reason,
        "notes": list(notes),
        "partial_r2": fit.partial_r2,
        "partial_correlation": effect_sizes.compute_partial_correlation(fit),
        "semipartial_correlation": effect_sizes.compute_semipartial_correlation(fit),
        "standardized_slope": effect_sizes.compute_standardized_slope(fit),
        "variation_left": fit.x_residual_share,
    }
    if strength := fit.instrument_strength:
        values_by_key["first_stage_f"] = strength.first_stage_f
        if strength.instrument_count > 1:
            values_by_key["overidentification_p"] = strength.overidentification_p
    if (average_fit := find_average_fit(fit)) is not None:
        values_by_key["average_slope"] = _get_slope_values(average_fit.adjusted_slope)
    return {key: to_json_value(value) for key, value in values_by_key.items()}


def _get_slope_values(slope: Slope) -> dict[str, Any]:
    """Return the estimate, SE, t statistic, p value, interval and df of `slope`, by JSON key.

    An `InvertedTestSlope` also gets its confidence set's intervals, under the name of its test:
    `anderson_rubin` or `conditional_likelihood_ratio`.
    """
    return {
        "slope": slope.slope,
        "se": slope.se,
        "t": slope.t,
        "p": slope.p,
        "ci": slope.ci,
        "df": slope.df,
        # `ci` alone would hide that the confidence set is disconnected.
        **(
            {re.sub(r"\W", "_", slope.test_name.lower()): slope.intervals}
            if isinstance(slope, InvertedTestSlope)
            else {}
        ),
    }
