"""The headline of a fit: its sentence, with the statistics that need another pass over the rows."""

from math import isnan

from partialout.estimation.average_fit import (
    find_average_fit,
    has_only_group_moderators,
    select_lead_fit,
)
from partialout.estimation.event_timing import get_event_timing
from partialout.estimation.fitted_model import FittedModel, cache_per_fit
from partialout.exceptions import PartialOutError
from partialout.interpretation.adjustment import (
    format_adjustment_sentences,
    is_adjustment_notable,
    needs_change_test,
)
from partialout.interpretation.conclusions import (
    format_finding,
    format_main_sentence,
    get_display_slopes,
)
from partialout.interpretation.labels import get_slope_noun
from partialout.rendering.numbers import format_number
from partialout.text_formatting import join_sentences
lazy from partialout.diagnostics.decomposition.compute import compute_contributions
lazy from partialout.diagnostics.decomposition.groups import resolve_groups
lazy from partialout.diagnostics.event_study.compute import compute_event_study
lazy from partialout.diagnostics.event_study.formatting import (
    format_event_finding,
    format_event_study_sentence,
)
lazy from partialout.diagnostics.levels.formatting import (
    MAX_QUOTED_LEVELS,
    format_gaps_finding,
    format_joint_test,
)


def format_lead_sentence(fit: FittedModel) -> str:
    """Return the headline of `fit` or, if its coefficient is outside the data, of its average.

    If the data has changed since the fit, the text has only what the stored results show.
    """
    lead_fit = select_lead_fit(fit)
    try:
        sentence = format_headline(lead_fit)
    except PartialOutError:
        sentence = join_sentences(
            format_main_sentence(lead_fit, format_finding(lead_fit)),
            format_adjustment_sentences(lead_fit, None),
        )
    if lead_fit is fit:
        return sentence
    return (
        f"{sentence} The coefficient, {format_number(get_display_slopes(fit)[1])}, is the "
        f"{get_slope_noun(fit)} at a point outside the data."
    )


def format_finding_sentence(fit: FittedModel) -> str:
    """Return the finding of `format_lead_sentence` as one sentence, for a slide's title."""
    fit = select_lead_fit(fit)
    if timing := get_event_timing(fit):
        caveat = "; adoption is staggered, so this gap can mislead" * timing.is_staggered
        return format_main_sentence(fit, format_event_finding(fit) + caveat)
    covers_levels = len(fit.x_term.levels) > 2 and fit.sample.spec.contrast is None
    return format_main_sentence(
        fit, (format_gaps_finding if covers_levels else format_finding)(fit)
    )


@cache_per_fit
def format_headline(fit: FittedModel) -> str:
    """Return the result of `fit` as text that covers every level of x.

    Raise `PartialOutError` if it needs the rows and the data has changed since the fit.
    """
    if len(fit.x_term.levels) <= 2:
        return format_slope_sentence(fit)
    with fit.sample.verify_and_open_job():
        if study := compute_event_study(fit):
            return format_event_study_sentence(fit, study)
        if fit.sample.spec.contrast is None:
            sentence = format_levels_sentence(fit)
            if len(fit.x_term.levels) - 1 > MAX_QUOTED_LEVELS:  # The fit's pair may be unquoted.
                return sentence
            is_change_significant = _test_change(fit)
            if not is_adjustment_notable(fit, is_change_significant):
                return sentence
            return join_sentences(sentence, format_adjustment_sentences(fit, is_change_significant))
        # The contrast that the user chose comes first.
        other_gaps = format_gaps_finding(fit, include_focal=False)
        return join_sentences(
            format_slope_sentence(fit),
            other_gaps
            and f"As for the other {'adjusted ' * fit.has_adjustment}gaps: {other_gaps}.",
            format_joint_test(fit),
        )


def format_levels_sentence(fit: FittedModel) -> str:
    """Return the gap of each level of a multilevel x, or the extremes, and their joint test."""
    if study := compute_event_study(fit):
        return format_event_study_sentence(fit, study)
    return f"{format_main_sentence(fit, format_gaps_finding(fit))} {format_joint_test(fit)}"


@cache_per_fit
def format_slope_sentence(fit: FittedModel) -> str:
    """Return the one slope of `fit` as text: the finding, the raw slope and what adjusting did."""
    average_fit = find_average_fit(fit)
    if average_fit is not None and not has_only_group_moderators(fit):
        average_fit = None
    return join_sentences(
        format_main_sentence(fit, format_finding(fit)),
        format_adjustment_sentences(fit, _test_change(fit), average_fit),
    )


def _test_change(fit: FittedModel) -> bool | None:
    """Return whether the raw and the adjusted slope differ significantly, or None if not tested.

    The test is that of the total in `Fit.decompose`. No rows are read if the two intervals are
    disjoint, since the standard error of a difference is at most the sum of the two.
    """
    raw_low, raw_high = fit.raw_slope.ci
    adjusted_low, adjusted_high = fit.adjusted_slope.ci
    if raw_high < adjusted_low or adjusted_high < raw_low:
        return True
    if not (fit.estimator.is_least_squares and needs_change_test(fit)):
        return None
    covariates = [member for group in resolve_groups(fit, None) for member in group.members]
    with fit.sample.verify_and_open_job():
        change = compute_contributions(fit, [covariates])[-1]
    return None if isnan(change.se) else change.is_significant
