"""Templates of the notes on the terms of a fitted model and on what its slope means."""

from collections.abc import Callable, Sequence
from functools import partial

from partialout.column_names import quote_column_name
from partialout.estimation.collinearity import CollinearTerm, format_collinear_terms
from partialout.estimation.focal_term import ModeratorOrigin
from partialout.rendering.numbers import format_number, format_percent
from partialout.text_formatting import format_count, format_list

_AVERAGE_ADVICE = "For its average over the rows, pass at='average'."
_AVERAGE_LEADS = (
    "The coefficient of {x} is its slope at a point outside the data, so the average slope is "
    "shown in its place"
)
_ORIGIN_TEXT = frozendict(
    mean="at its mean",
    unweighted_mean="at its unweighted mean",
    reference_level="at its reference level",
    zero_basis="where its terms are all 0",
    zero="0",
    false="False",
    epoch="1970-01-01",
)


def format_origin(origin: ModeratorOrigin) -> str:
    """Return the text that completes "z is ..." for a moderator z at `origin`."""
    return repr(origin.level) if origin.kind == "level" else _ORIGIN_TEXT[origin.kind]


def _format_interaction(
    x: str,
    origins: Sequence[tuple[str, ModeratorOrigin]],
    is_average: bool,
    advice: str = _AVERAGE_ADVICE,
) -> str:
    """Return the note that the slope of `x` varies with its moderators.

    `origins` pairs each moderator's name with the value at which the reported slope applies. The
    note adds that this is the average slope if `is_average`, or else ends with `advice`.
    """
    moderators_text = format_list(moderator for moderator, _ in origins)
    conditions_text = format_list(
        f"{moderator} is {format_origin(origin)}" for moderator, origin in origins
    )
    text = (
        f"The slope of {x} varies with {moderators_text}. This is its value where {conditions_text}"
    )
    if is_average:
        return f"{text}, which is its average over the rows."
    return f"{text}. {advice}".rstrip()


def _format_recentering(
    x: str, terms: Sequence[str], is_average: bool, includes_mean_variance: bool
) -> str:
    """Return the note that `terms` are recentered, and whether the moderators count as random."""
    text = (
        f"The slope of {x} varies through {format_list(terms)}. "
        f"{'Those terms are' if terms[1:] else 'That term is'} recentred, by subtracting a "
        f"multiple of {x}, so that the coefficient of {x} is "
        f"{'the average slope' if is_average else 'the slope at the given values'}."
    )
    if not is_average:
        return text
    if includes_mean_variance:
        return f"{text} Its standard error allows for averaging over a sample of rows."
    return f"{text} Since vcov is given, its standard error takes the rows averaged over as fixed."


def _format_recentering_without_syntax(
    x: str, terms: Sequence[str], is_average: bool, includes_mean_variance: bool
) -> str:
    scope = "average over the rows" if is_average else "value at the given point"
    return f"The slope of {x} is allowed to vary. The answer is its {scope}."


def _format_product(column: str, factors: Sequence[str]) -> str:
    """Return the note that x, the design column `column`, is the product of `factors`."""
    return (
        f"The slope is that of the product {column}: how {factors[0]}'s slope changes with "
        f"{format_list(factors[1:])}."
    )


def _format_shared_column(x: str, columns: Sequence[str], term: str, has_average: bool) -> str:
    """Return the note that the control `term` uses the source `columns` of `x`.

    If `has_average`, the note recommends `at`.
    """
    relation = "is also a control" if term in columns else f"also appears in {term}"
    return (
        f"{format_list(columns)} {relation}, so the slope is only the coefficient of {x} "
        "with that term held fixed (in a polynomial, the slope at 0), and not the overall slope."
    ) + f" {_AVERAGE_ADVICE}" * has_average


def _format_possible_codes(columns: Sequence[str], has_formula: bool, fix: str = "") -> str:
    """Return the note that the numeric `columns` may be group codes, with a suggested fix.

    `fix` is the text of the suggestion. If it is empty, the note suggests `C()` if `has_formula`,
    and the `categorical` argument otherwise.
    """
    pronoun = "them" if columns[1:] else "it"
    if not fix and has_formula:
        calls_text = " + ".join(f"C({quote_column_name(column)})" for column in columns[:3])
        fix = f"write {calls_text}, or absorb {pronoun}"
    elif not fix:
        fix = f"list {pronoun} in categorical= (--categorical), or absorb {pronoun}"
    return (
        f"{format_list(columns, 3)} entered as {'numbers' if columns[1:] else 'a number'}, along a "
        f"straight line. If the values name groups, {fix}."
    )


def _format_possible_codes_without_syntax(columns: Sequence[str], has_formula: bool) -> str:
    return _format_possible_codes(columns, has_formula, "treat them as groups")


def _format_redundancy(collinear_terms: Sequence[CollinearTerm]) -> str:
    """Return why a column is redundant: it is constant, or collinear with `collinear_terms`."""
    if not collinear_terms:
        return "constant in the rows used"
    return (
        f"explained entirely by {format_list(format_collinear_terms(collinear_terms, 'the rest'))}"
    )


def _format_redundant_control(term: str, collinear_terms: Sequence[CollinearTerm]) -> str:
    cause = _format_redundancy(collinear_terms)
    return f"The control {term} was dropped as redundant: it is {cause}."


def _format_redundant_columns(
    columns: Sequence[str], collinear_terms: Sequence[CollinearTerm]
) -> str:
    return (
        f"Dropped as redundant: {format_list(columns, 4)}, {_format_redundancy(collinear_terms)}."
    )


def _format_redundant_instruments(terms: Sequence[str], dropped_count: int, kept_count: int) -> str:
    return (
        f"Of the instruments ({format_list(terms)}), {format_count(dropped_count, 'column')} "
        "added nothing to the controls, the effects and the other instruments, which leaves "
        f"{kept_count:,}."
    )


def _format_negative_weights(
    x: str, level: str, row_share: float, negative_weight_sum: float
) -> str:
    """Return the warning that `row_share` of the rows where `x` is `level` have negative weight.

    `negative_weight_sum` is the sum of those weights, which is below 0.
    """
    return (
        f"The slope need not be an average of effects: {format_percent(row_share, 2)} of the rows "
        f"where {x} is {level} have negative weight in it "
        f"({format_number(negative_weight_sum, 2)} in all, against "
        f"{format_number(1 - negative_weight_sum, 3)} for the rest). If the effect differs "
        "between those rows, as when it grows after staggered starts, the slope can be far from "
        "their average, or of the other sign. balance() shows the weights."
    )


TEMPLATES: frozendict[str, str | Callable[..., str]] = frozendict(
    binary_x="{x} is 1 for {level!r} and 0 for {reference!r}: the slope is the gap between them.",
    x_is_product=_format_product,
    x_interacted=_format_interaction,
    x_recentered=_format_recentering,
    average_leads=_AVERAGE_LEADS + ", as with at='average'.",
    x_in_other_term=_format_shared_column,
    possible_codes=_format_possible_codes,
    redundant_control=_format_redundant_control,
    redundant_columns=_format_redundant_columns,
    redundant_instruments=_format_redundant_instruments,
    negative_weights=_format_negative_weights,
)
TEMPLATES_WITHOUT_SYNTAX: frozendict[str, str | Callable[..., str]] = frozendict(
    possible_codes=_format_possible_codes_without_syntax,
    x_interacted=partial(_format_interaction, advice=""),
    x_recentered=_format_recentering_without_syntax,
    x_in_other_term=lambda has_average, **values: _format_shared_column(
        **values, has_average=False
    ),
    average_leads=_AVERAGE_LEADS + ".",
)
