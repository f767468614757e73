"""The headings of slides, which state the finding in one sentence and have no test statistic."""

from typing import Any

from partialout.diagnostics.headline import format_finding_sentence
from partialout.diagnostics.heterogeneity.formatting import format_grouping_names
from partialout.diagnostics.heterogeneity.result import HeterogeneityResult
from partialout.interpretation.labels import get_slope_noun
from partialout.text_formatting import format_list

# The clause that follows the overall finding, by the cause of the split's verdict.
_SPLIT_CLAUSES = frozendict(
    groups_differ="the {slope} differs by {groups}",
    groups_agree="the {slope} does not clearly differ by {groups}",
    pooled_slope_outside="split by {groups}, no group’s interval includes that {slope}",
)


def format_slide_heading(finding: str, *, is_overturned: bool) -> str:
    """Return the sentence `finding`, with a caveat if a check has overturned the fit."""
    caveat = "this does not hold once the controls may curve or combine"
    return _append_clause(finding, caveat * is_overturned)


def format_split_heading(split: HeterogeneityResult[Any]) -> str:
    """Return the overall finding and then, if it was tested, whether the groups' slopes differ."""
    fit = split._fit
    clause = _SPLIT_CLAUSES.get(split.verdict.cause, "").format(
        slope=get_slope_noun(fit), groups=format_list(format_grouping_names(fit, split.column))
    )
    return _append_clause(format_finding_sentence(fit), clause)


def _append_clause(sentence: str, clause: str) -> str:
    return f"{sentence.removesuffix('.')}; {clause}." if clause else sentence
