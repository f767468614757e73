"""Sentences on what adjusting did to a slope: its change, the share explained, and precision."""

from math import floor, isnan, log10, nan
from typing import Literal

from partialout.covariance import WaldTest
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope
from partialout.estimation.slope import Slope
from partialout.interpretation.conclusions import (
    format_inference_caveat,
    format_interval_remark,
    format_scope_qualifier,
    get_display_slopes,
    has_unfixed_sign,
)
from partialout.interpretation.labels import (
    format_covariate_list,
    get_slope_noun,
)
from partialout.interpretation.units import build_unit_formatter
from partialout.rendering.numbers import format_number, format_percent
from partialout.text_formatting import join_sentences, lowercase_first_letter

type AdjustmentConclusion = Literal[
    "strengthened",
    "weakened",
    "reversed",
    "same",
    "removed",
    "revealed",
    "blurred",
    "unclear",
    "chance",
    "untested",
]

# A slope is classified as "same" if it changed by at most this fraction of the raw slope, or of the
# smaller standard error.
_SLOPE_CHANGE_TOLERANCE = 0.1
_SE_CHANGE_TOLERANCE = 0.25
_MIN_VARIANCE_REDUCTION = 0.1  # A smaller gain in precision is not mentioned.
_MAX_X_ADJUSTED_R2 = 0.1  # Unequal treatment shares in the blocks of an experiment stay below this.

_CONCLUSION_TEMPLATES: frozendict[AdjustmentConclusion, str] = frozendict(
    {
        "strengthened": "Adjusting strengthened the association.",
        "weakened": "Adjusting weakened the association.",
        "reversed": "Adjusting reversed the association.",
        "same": "Adjusting left the association about the same.",
        "removed": "Adjusting removed the association, or left too little to tell from zero.",
        "revealed": "Adjusting revealed an association that was not clear before.",
        "blurred": "The adjusted {slope} is too uncertain to say what adjusting did.",
        "unclear": "Neither {slope} is clearly different from zero.",
        "chance": "Adjusting moved the {slope} no more than chance would.",
        "untested": "",
    }
)


def classify_slope_change(
    earlier_slope: Slope, later_slope: Slope, estimates: tuple[float, float] | None = None
) -> AdjustmentConclusion:
    """Return the `AdjustmentConclusion` for the change from `earlier_slope` to `later_slope`.

    The result is "unclear" if neither slope is significant, and otherwise "same" if the change is
    small. If only the earlier slope is significant, it is "blurred" if the later confidence set
    contains the earlier estimate, and "removed" if not. If only the later slope is significant, it
    is "revealed". If both are, it is "reversed", "strengthened" or "weakened".

    A nonzero slope without a p value counts as significant. `estimates` overrides the two point
    estimates, so that a value within rounding error of 0 can be passed as 0.
    """
    earlier_estimate, later_estimate = estimates or (earlier_slope.slope, later_slope.slope)
    was_significant = earlier_estimate != 0 and (
        isnan(earlier_slope.p) or earlier_slope.is_significant
    )
    is_significant = later_estimate != 0 and (isnan(later_slope.p) or later_slope.is_significant)
    if not was_significant and not is_significant:
        return "unclear"
    min_se = min(
        (slope.se for slope in (earlier_slope, later_slope) if not isnan(slope.se)), default=0.0
    )
    if abs(later_estimate - earlier_estimate) <= max(
        _SLOPE_CHANGE_TOLERANCE * abs(earlier_estimate), _SE_CHANGE_TOLERANCE * min_se
    ):
        return "same"
    if not is_significant:
        return (
            "blurred"
            if any(low <= earlier_estimate <= high for low, high in later_slope.intervals)
            else "removed"
        )
    if not was_significant:
        return "revealed"
    if min(earlier_estimate, later_estimate) < 0 < max(earlier_estimate, later_estimate):
        return "reversed"
    return "strengthened" if abs(later_estimate) > abs(earlier_estimate) else "weakened"


def classify_adjustment(
    fit: FittedModel, is_change_significant: bool | None
) -> AdjustmentConclusion:
    """Classify the change from the raw slope of `fit` to its adjusted slope.

    "strengthened" and "weakened" require `is_change_significant`, the outcome of the test of the
    change. They become "chance" if it is False, and "untested" if it is None.
    """
    conclusion = classify_slope_change(fit.raw_slope, fit.adjusted_slope, get_display_slopes(fit))
    if conclusion not in ("strengthened", "weakened") or is_change_significant:
        return conclusion
    return "untested" if is_change_significant is None else "chance"


def needs_change_test(fit: FittedModel) -> bool:
    """Return whether the text of `format_adjustment_sentences` depends on the change's test."""
    return _has_conclusion(fit) and (
        classify_adjustment(fit, None) == "untested" or _has_precision_gain(fit)
    )


def compute_explained_share(fit: FittedModel) -> float:
    """Return 1 − adjusted slope / raw slope, or NaN if the raw slope is 0."""
    raw_estimate, adjusted_estimate = get_display_slopes(fit)
    return 1 - adjusted_estimate / raw_estimate if raw_estimate else nan


def format_explained_share(fit: FittedModel) -> str:
    """Return the sentence on the share of the raw slope that the controls account for.

    Return "" unless the share is in (0, 1], and the two slopes answer the same question.
    """
    share = compute_explained_share(fit)
    if not (_has_conclusion(fit) and 0 < share <= 1):
        return ""
    return (
        f"The {'further ' * bool(fit.base_covariates)}controls account for "
        f"{format_percent(share, 2)} of the {'base' if fit.base_covariates else 'raw'} "
        f"{get_slope_noun(fit)}{_format_scale_qualifier(fit)}."
    )


def format_adjustment_sentences(
    fit: FittedModel, is_change_significant: bool | None, average_fit: FittedModel | None = None
) -> str:
    """Return the sentences that follow a finding: the raw slope, and what adjusting did to it.

    `is_change_significant` is None if the change was not tested. If x has more than two levels,
    the text is about the contrast of `fit`, and names it. `average_fit` has the average of a slope
    that varies, which is then given as well.
    """
    slope, is_multilevel = fit.adjusted_slope, len(fit.x_term.levels) > 2
    sentences = [format_inference_caveat(fit)]
    if average_fit is not None and not is_multilevel:
        sentences.append(_format_average(fit, average_fit))
        return join_sentences(*sentences, _format_raw_slope(fit))
    sentences += [_format_raw_slope(fit)] if fit.has_adjustment else []
    if has_unfixed_sign(slope):  # No comparison with the raw slope can be made.
        return join_sentences(*sentences)
    if not find_slope_scope(fit).is_overall_slope:
        sentences.append(
            "The first is not an overall slope, so the two answer different questions."
        )
    conclusion = classify_adjustment(fit, is_change_significant) if _has_conclusion(fit) else None
    if conclusion is not None:
        sentence = _CONCLUSION_TEMPLATES[conclusion].format(slope=get_slope_noun(fit))
        precision_text = _format_precision_gain(fit) if is_change_significant is False else ""
        if is_multilevel and sentence:
            sentence = sentence.replace("Neither gap", "Neither the raw nor the adjusted gap")
            sentence = f"For that pair, {lowercase_first_letter(sentence)}"
        sentences += [sentence, precision_text]
        if conclusion in ("weakened", "removed") and not (precision_text or isnan(slope.se)):
            sentences.append(format_explained_share(fit))
    # The other conclusions already state whether the slope is significant.
    if slope.p >= 1 - slope.level and conclusion in (None, "same") and not is_multilevel:
        sentences.append("The interval includes zero, so the sign is uncertain.")
    return join_sentences(*sentences)


def is_adjustment_notable(fit: FittedModel, is_change_significant: bool | None) -> bool:
    """Return whether adjusting changed the slope of `fit`, its meaning or its precision."""
    if not _has_conclusion(fit):
        return fit.has_adjustment
    conclusion = classify_adjustment(fit, is_change_significant)
    return conclusion not in ("same", "unclear", "chance") or (
        is_change_significant is False and _has_precision_gain(fit)
    )


def _format_average(fit: FittedModel, average_fit: FittedModel) -> str:
    """Return the sentence that follows the slope of `fit` at one point, and gives its average."""
    point_change, change = (
        build_unit_formatter(item).format_change(get_display_slopes(item)[1])
        for item in (fit, average_fit)
    )
    relation = "matches" if change == point_change else "is not"
    return (
        f"That {relation} the overall {get_slope_noun(average_fit)}"
        f":{format_scope_qualifier(average_fit).removeprefix(',')}, it is {change}"
        f"{format_interval_remark(average_fit, average_fit.adjusted_slope)}."
    )


def _has_conclusion(fit: FittedModel) -> bool:
    """Return whether `fit` adjusts for more than its baseline, and has an overall slope."""
    return fit.has_adjustment and find_slope_scope(fit).is_overall_slope


def _has_precision_gain(fit: FittedModel) -> bool:
    """Return whether adjusting lowered the slope's variance, and moved it as in an experiment.

    If x is randomized, the variance of the change is the fall in variance (Hausman, 1978), and the
    controls do not predict x. Otherwise they may remove a bias that the data are too few to show.
    """
    raw, adjusted = fit.raw_slope, fit.adjusted_slope
    variance_reduction = raw.se**2 - adjusted.se**2
    return (
        adjusted.se > 0
        and variance_reduction >= _MIN_VARIANCE_REDUCTION * raw.se**2
        and abs(adjusted.slope - raw.slope) <= adjusted.critical_value * variance_reduction**0.5
        and not _is_x_predictable(fit)
    )


def _is_x_predictable(fit: FittedModel) -> bool:
    """Return whether the controls explain a share of x that is both significant and material."""
    residual_df, added_df = fit.residual_df + 1, fit.baseline.residual_df - fit.residual_df
    share = fit.x_residual_share
    if added_df <= 0 or 1 - share * (1 + added_df / residual_df) <= _MAX_X_ADJUSTED_R2:
        return False
    f = (1 - share) / added_df / (share / residual_df)
    return WaldTest(f, (added_df, residual_df)).p < 1 - fit.adjusted_slope.level


def _format_scale_qualifier(fit: FittedModel) -> str:
    """Return ", in logs" if the sentence shows percentages, whose ratio is not the slopes'."""
    return ", in logs" * build_unit_formatter(fit).is_relative


def _format_raw_slope(fit: FittedModel) -> str:
    """Return the sentence that gives the raw slope: "Unadjusted, it is 3 higher"."""
    baseline_text = (
        f"adjusted for {format_covariate_list(fit, fit.base_covariates)} alone"
        if fit.base_covariates
        else "unadjusted"
    )
    baseline_text = "instrumented but " * bool(fit.instruments) + baseline_text
    units = build_unit_formatter(fit)
    comparison = f" {units.comparison}" * (len(fit.x_term.levels) > 2)
    return (
        f"{baseline_text[0].upper()}{baseline_text[1:]}, it is "
        f"{units.format_change(get_display_slopes(fit)[0])}{comparison}."
    )


def _format_precision_gain(fit: FittedModel) -> str:
    """Return the sentence on the fall in the slope's variance, or "" if it is small.

    The equivalent sample is the one in which the raw slope would have the adjusted slope's
    variance. Its size has two significant digits.
    """
    if not _has_precision_gain(fit):
        return ""
    variance_ratio = (fit.adjusted_slope.se / fit.raw_slope.se) ** 2
    row_count = fit.sample.observation_count / variance_ratio
    return (
        f"The controls mainly add precision: they cut the {get_slope_noun(fit)}’s variance by "
        f"{format_percent(1 - variance_ratio, 2)}, which is worth a sample "
        f"{format_number(1 / variance_ratio, 2)} times as large (about "
        f"{round(row_count, 1 - floor(log10(row_count))):,.0f} rows)."
    )
