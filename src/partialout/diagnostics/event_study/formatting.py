"""The sentences that report an event study."""

from collections.abc import Sequence
from math import isnan

from partialout.diagnostics.event_study.compute import EventStudy
from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.conclusions import (
    format_inference_caveat,
    format_interval_remark,
    format_main_sentence,
    format_scope_qualifier,
    get_display_slopes,
)
from partialout.interpretation.labels import format_x_levels, get_contrast_names
from partialout.interpretation.units import build_unit_formatter
from partialout.rendering.numbers import format_p_value
from partialout.text_formatting import format_list, join_sentences

STAGGERED_ADOPTION_WARNING = (
    "Adoption is staggered, so these gaps can mislead: each mixes in other times’ effects if the "
    "effect differs between early and late adopters."
)


def format_event_finding(fit: FittedModel) -> str:
    """Return the gap between the two times that `fit` contrasts as a clause, with its interval."""
    units, (time, reference_time) = build_unit_formatter(fit), get_contrast_names(fit)
    return (
        f"{units.subject} is {units.format_change(get_display_slopes(fit)[1])} at time {time} than "
        f"at time {reference_time}{format_scope_qualifier(fit)}"
        f"{format_interval_remark(fit, fit.adjusted_slope)}"
    )


def format_event_study_sentence(fit: FittedModel, study: EventStudy) -> str:
    """Return the fit's gap, the average post-event gap, the pre-event test and any warning."""
    units, focal_index = build_unit_formatter(fit), fit.sample.roles.contrast_index + 1
    average_text = ""
    if study.averaged_indices not in ([], [focal_index]):
        average_text = (
            f"After the event, {'on average over' if study.averaged_indices[1:] else 'at'} "
            f"{_format_times(fit, study.averaged_indices)}, it is "
            f"{units.format_change(study.average_gap.slope)}"
            f"{format_interval_remark(fit, study.average_gap)}."
        )
    return join_sentences(
        format_main_sentence(fit, format_event_finding(fit)),
        format_inference_caveat(fit),
        average_text,
        STAGGERED_ADOPTION_WARNING * study.is_staggered,
        _format_pre_event_test(fit, study),
    )


def _format_pre_event_test(fit: FittedModel, study: EventStudy) -> str:
    """Return the sentence on the test that all gaps before the event are zero."""
    if isnan(study.pre_event_p):
        return f"Against time {get_contrast_names(fit)[1]}, no gap before the event can be tested."
    method = "Bonferroni’s test, " if study.is_bonferroni else "joint test, "
    evidence = (
        f"({_format_times(fit, study.tested_indices)}; {method * bool(study.tested_indices[1:])}"
        f"{format_p_value(study.pre_event_p, with_prefix=True)})"
    )
    if study.has_pre_event_gap:
        return (
            f"There is already a clear gap before the event {evidence}, so the later gaps may not "
            "be its effect."
        )
    return f"There is no clear gap before the event {evidence}."


def _format_times(fit: FittedModel, level_indices: Sequence[int]) -> str:
    """Return the ascending times `level_indices` as "time 0", "times 0 and 1" or "times 0 to 5"."""
    level_names = format_x_levels(fit)
    names = [level_names[index] for index in level_indices]
    if len(names) > 2:
        return f"times {names[0]} to {names[-1]}"
    return f"{'times' if names[1:] else 'time'} {format_list(names)}"
