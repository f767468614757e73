"""The verdict of a check: a cause and its values, from which the status and the reason derive."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, Literal, NamedTuple

from partialout.interpretation.units import UnitFormatter
from partialout.rendering.numbers import format_number, format_p_value, format_percent
from partialout.text_formatting import format_count, join_sentences, lowercase_first_letter

type CheckStatus = Literal["pass", "warning", "inconclusive"]

STATUSES_BY_SEVERITY: tuple[CheckStatus, ...] = ("pass", "inconclusive", "warning")


class Cause(NamedTuple):
    """The status that a cause implies, and the two parts of its reason.

    Both are templates. `summary` has only the fields `noun` and `unit_kind`, which quote nothing
    from the data, so an aggregates-only report may show it. `evidence` also has the verdict's
    values, with the format specifications of `_EvidenceFormatter`.
    """

    status: CheckStatus
    summary: str
    evidence: str = ""


_SLOPE_WITHOUT = "Without {name}, it goes from {slope:slope_start} to {slope_without:slope}"
_P_WITHOUT = "Without {name}, {p:p} becomes {p_without:p}."
_P_UNDER_METHOD = "The fit has {p:p}, and {method} gives {other_p:p}."
_SLOPE_RANGE = "It runs from {low:slope_start} to {high:slope}"
_AGREEMENT = _SLOPE_RANGE + ", and the conclusion differs in {differing_count:,} of {count:,}."
_FLEXIBLE_SLOPE = "It goes from {slope:slope_start} to {flexible_slope:slope} ({p:p} for the move)."
_NEGATIVE_WEIGHTS = "Negative weights add up to {weight:number} {side}."
_FIRST_STAGE = "It has {statistic} = {f:number}"

CAUSES = frozendict(
    not_computed=Cause("inconclusive", "This could not be computed.", "{message}"),
    # compute_simple_slopes()
    slope_varies=Cause("warning", "The {noun} varies with this moderator.", "The test has {p:p}."),
    no_clear_moderation=Cause(
        "pass", "The {noun} does not clearly vary with this moderator.", "The test has {p:p}."
    ),
    # influence()
    exact_fit=Cause("pass", "The model fits every row exactly."),
    no_decisive_unit=Cause(
        "pass",
        "No single {unit_kind} changes the answer.",
        "The {unit} that moves the {noun} most is {name}, from {slope:slope_start} to "
        "{slope_without:slope}.",
    ),
    unit_identifies_slope=Cause(
        "warning", "One {unit_kind} supplies the whole {noun}.", "Without {name}, there is none."
    ),
    unit_reverses_slope=Cause(
        "warning", "One {unit_kind} decides the sign of the {noun}.", _SLOPE_WITHOUT + "."
    ),
    unit_decides_significance=Cause(
        "warning", "One {unit_kind} decides whether the {noun} is significant.", _P_WITHOUT
    ),
    unit_moves_slope=Cause(
        "warning",
        "One {unit_kind} moves the {noun} by more than a standard error.",
        _SLOPE_WITHOUT + "{se_ratio:masked_move}.",
    ),
    borderline_without_unit=Cause(
        "inconclusive",
        "The result is borderline: an ordinary {unit_kind} can tip it.",
        _P_WITHOUT,
    ),
    few_effective_units=Cause(
        "inconclusive",
        "The {noun} rests on so few {unit_kind}s that chance lets one move it far.",
        _SLOPE_WITHOUT + ".",
    ),
    move_without_se=Cause(
        "inconclusive",
        "The {noun} has no standard error by which to judge a move.",
        _SLOPE_WITHOUT + ".",
    ),
    # uncertainty()
    assumptions_agree=Cause(
        "pass",
        "Every assumption about the errors gives the same conclusion.",
        "The {noun} is significant under {significant_count:share} of the {count}.",
    ),
    design_based_interval=Cause("pass", "The interval follows from the survey’s design."),
    single_assumption=Cause("inconclusive", "Only one kind of interval can be computed."),
    no_interval=Cause("warning", "The fit gives no interval for the {noun}."),
    only_randomization=Cause(
        "warning",
        "The fit gives no interval for the {noun}.",
        "A randomization test, which needs none, gives {p:p}.",
    ),
    sign_not_fixed=Cause(
        "warning",
        "The confidence set does not fix the sign of the {noun}.",
        "It allows {confidence_set}.",
    ),
    assumption_decides_significance=Cause(
        "warning", "An assumption about the errors decides the conclusion.", _P_UNDER_METHOD
    ),
    borderline_under_assumption=Cause(
        "inconclusive",
        "The result is borderline: similar intervals fall on either side of zero.",
        _P_UNDER_METHOD,
    ),
    significant_if_independent=Cause(
        "inconclusive",
        "The conclusion would change only by ignoring that rows are related.",
        _P_UNDER_METHOD,
    ),
    # shape()
    two_x_values=Cause("pass", "A straight line joins any two values."),
    line_not_rejected=Cause("pass", "No curve fits clearly better than the line.", "({p:p})"),
    line_rejected=Cause("warning", "A curve fits better than the straight line.", "({p:p})"),
    line_borderline=Cause(
        "inconclusive", "There is some evidence of a curve, but it is not strong.", "({p:p})"
    ),
    curve_not_tested=Cause(
        "inconclusive",
        "A straight line would not do, but the fit does not assume one.",
        "It has {terms}, and this test does not show whether that is enough.",
    ),
    line_not_testable=Cause("inconclusive", "These data allow no test of the line."),
    # flexible()
    form_changes_nothing=Cause("pass", "No other form of the controls changes the {noun}."),
    form_irrelevant=Cause(
        "pass", "Flexible controls move the {noun} no more than chance would.", _FLEXIBLE_SLOPE
    ),
    form_moves_little=Cause(
        "pass", "Flexible controls leave the {noun} within its interval.", _FLEXIBLE_SLOPE
    ),
    form_moves_slope=Cause(
        "warning", "Flexible controls move the {noun} out of its interval.", _FLEXIBLE_SLOPE
    ),
    form_overturns=Cause("warning", "Flexible controls overturn the answer.", _FLEXIBLE_SLOPE),
    borderline_under_form=Cause(
        "inconclusive",
        "Whether the {noun} is significant depends on the form of the controls.",
        _FLEXIBLE_SLOPE,
    ),
    form_determines_x=Cause(
        "inconclusive", "With flexible controls, no variation would be left to estimate a {noun}."
    ),
    form_not_testable=Cause("inconclusive", "The form of these controls cannot be tested."),
    learner_unreliable=Cause(
        "inconclusive", "The learner moves the {noun}, but predicts no better than the fit."
    ),
    # specifications() and compare()
    specifications_agree=Cause(
        "pass",
        "Every specification gives the same conclusion about the {noun}.",
        _SLOPE_RANGE + ", and is significant in {significant_count:share} of the {count:,}.",
    ),
    specifications_reverse=Cause(
        "warning", "The sign of the {noun} depends on the specification.", _SLOPE_RANGE + "."
    ),
    specifications_contradict=Cause(
        "warning", "Most specifications contradict this model.", _AGREEMENT
    ),
    specifications_differ=Cause(
        "inconclusive",
        "Whether the {noun} is significant depends on the specification.",
        _AGREEMENT,
    ),
    specifications_unbounded=Cause(
        "inconclusive",
        "No specification bounds the {noun} on one side of zero.",
        _SLOPE_RANGE + ".",
    ),
    specifications_not_comparable=Cause(
        "inconclusive", "There are no two {noun}s of the same variables with intervals to compare."
    ),
    # balance()
    little_extrapolation=Cause("pass", "The gap needs little or no extrapolation."),
    differences_subtract=Cause("pass", "The weights are those of a difference in differences."),
    staggered_comparison=Cause(
        "inconclusive", "The gap also uses rows that are already treated as controls."
    ),
    not_an_average=Cause(
        "warning", "The gap need not be an average of effects.", _NEGATIVE_WEIGHTS
    ),
    poor_overlap=Cause(
        "warning", "The groups overlap poorly, so the gap is extrapolated.", _NEGATIVE_WEIGHTS
    ),
    partial_overlap=Cause(
        "inconclusive", "The gap leans in part on the form of the model.", _NEGATIVE_WEIGHTS
    ),
    representative_rows=Cause("pass", "The rows behind the {noun} are not far from typical."),
    unrepresentative_rows=Cause(
        "warning",
        "The rows behind the {noun} are unlike the whole sample.",
        "Their {control} is {shift:number} standard deviations from its mean.",
    ),
    # by()
    groups_agree=Cause("pass", "The groups’ {noun}s do not clearly differ.", "({p:p})"),
    groups_differ=Cause("warning", "One {noun} does not describe every group.", "({p:p})"),
    pooled_slope_outside=Cause("warning", "The pooled {noun} is outside every group’s interval."),
    groups_not_testable=Cause("inconclusive", "These groups allow no test of equal {noun}s."),
    # levels()
    gap_before_event=Cause("warning", "There is a clear gap before the event.", "({p:p})"),
    no_gap_before_event=Cause("pass", "There is no clear gap before the event.", "({p:p})"),
    staggered_adoption=Cause(
        "inconclusive",
        "Adoption is staggered, so the gaps can mislead, although none is clear before the event.",
        "({p:p})",
    ),
    no_event_to_test=Cause("inconclusive", "No gap before an event can be tested."),
    # decompose()
    dropped_rows_move_slope=Cause(
        "warning",
        "Dropping incomplete rows moved the raw slope before any adjustment.",
        "It moved by {change:number}.",
    ),
    dropped_rows_irrelevant=Cause("pass", "No loss of rows moved the raw slope much."),
    # sensitivity()
    omitted_variable=Cause(
        "inconclusive", "The data cannot rule out an omitted variable.", "{required_strength}"
    ),
    omitted_curve=Cause(
        "inconclusive",
        "Something left out already does: the controls’ curves or products. Fit those first, and "
        "then ask how strong any other omission would have to be.",
    ),
    # The strength of the instruments.
    strong_instruments=Cause("pass", "The first stage is strong.", _FIRST_STAGE + "."),
    moderate_instruments=Cause(
        "inconclusive",
        "The first stage is neither weak nor very strong, and the interval allows for that.",
        _FIRST_STAGE + ".",
    ),
    interval_assumes_strength=Cause(
        "warning", "The first stage is not strong enough for this interval."
    ),
    strength_not_testable=Cause("inconclusive", "The first stage has no standard error."),
    weak_instruments=Cause("warning", "The first stage is weak.", _FIRST_STAGE + "."),
    instruments_disagree=Cause("warning", "The instruments disagree with one another."),
)
"""Every cause of a verdict. Each has one status, so a status cannot contradict its reason."""


class _EvidenceFormatter(Formatter):
    """A `str.format` with the specifications "number", "p", "percent", "share" and "slope".

    "share" formats a count that is either zero or the total. "slope" converts to `units`, and so
    does "slope_start", which leaves the unit's name to the end of the range. "masked_move"
    takes a change in standard errors of the fit and, if it is at most 1, cites that of the refit.
    """

    def __init__(self, units: UnitFormatter | None) -> None:
        self._units = units

    def format_field(self, value: Any, format_spec: str) -> Any:
        units = self._units
        match format_spec:
            case "slope" | "slope_start" if units and (units.is_rescaled or units.unit):
                return units.format_signed(value) + units.unit_suffix * (format_spec == "slope")
            case "masked_move":
                return ", a move beyond the smaller standard error that remains" * (value <= 1)
            case "share":
                return "each" if value else "none"
            case "number" | "slope" | "slope_start":
                return format_number(value, 3)
            case "p":
                return format_p_value(value, with_prefix=True)
            case "percent":
                return format_percent(value)
        return super().format_field(value, format_spec)


@dataclass(frozen=True)
class Verdict:
    """The outcome of one check.

    Attributes:
        cause: An identifier such as "line_rejected", which determines `status` and `reason`.
        values: The numbers and names that `reason` quotes.
        rows: The zero-based input indices of the row, or of the group's rows, that `reason` names.
        contrast: The level and the reference level that were checked, if x has more than two.
        units: The units of the fit's sentence, in which `reason` gives slopes. `values` has them
            on the model's scale.
    """

    cause: str
    values: frozendict[str, Any] = frozendict()
    rows: Sequence[int] = field(default=(), repr=False)
    contrast: tuple[str, str] | None = None
    units: UnitFormatter | None = field(default=None, repr=False)

    @property
    def status(self) -> CheckStatus:
        """The outcome: "pass", "warning" or "inconclusive"."""
        return CAUSES[self.cause].status

    @property
    def severity(self) -> int:
        """The rank of `status`: 0 for a pass, 1 if inconclusive, and 2 for a warning."""
        return STATUSES_BY_SEVERITY.index(self.status)

    @property
    def summary(self) -> str:
        """The reason without `values`. It quotes only `contrast` from the data."""
        summary = self._fill_template(CAUSES[self.cause].summary)
        if self.contrast is None:
            return summary
        return "For {} against {}, ".format(*self.contrast) + lowercase_first_letter(summary)

    @property
    def reason(self) -> str:
        """One line that gives the cause of `status`, with its evidence."""
        template = CAUSES[self.cause].evidence
        evidence = self._fill_template(template)
        if template.startswith("("):
            return f"{self.summary.removesuffix('.')} {evidence}."
        return join_sentences(self.summary, evidence)

    def _fill_template(self, template: str) -> str:
        nouns = {
            "noun": self.units.value_name if self.units else "slope",
            "unit_kind": "row" if self.values.get("unit") == "row" else "group",
        }
        return _EvidenceFormatter(self.units).vformat(template, (), {**self.values, **nouns})

    def __str__(self) -> str:
        return f"{self.status.capitalize()}: {self.reason}"


def build_verdict(cause: str, **values: Any) -> Verdict:
    """Return the verdict with `cause` and `values`."""
    return Verdict(cause, frozendict(values))


def summarize_statuses(statuses: Iterable[CheckStatus]) -> tuple[CheckStatus, str]:
    """Return the most severe of `statuses`, and their tally as one line."""
    status_list = list(statuses)
    pass_count, inconclusive_count, warning_count = map(status_list.count, STATUSES_BY_SEVERITY)
    total_text = format_count(len(status_list), "check")
    suffix = f"; {inconclusive_count} inconclusive" * bool(inconclusive_count)
    if warning_count:
        return "warning", f"Cause for worry in {warning_count} of {total_text}{suffix}"
    if inconclusive_count:
        return "inconclusive", f"{pass_count} of {total_text} passed{suffix}"
    return "pass", f"No cause for worry in {total_text}"
