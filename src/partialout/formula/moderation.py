"""The keywords `moderators` and `at`: the terms that they add, and where a slope is evaluated."""

from collections.abc import Mapping
from numbers import Real
from typing import Literal

from partialout.column_names import normalize_name
from partialout.exceptions import PartialOutError
from partialout.formula.expressions import BASIS_FUNCTIONS, iter_nodes
from partialout.formula.parser import make_column_node
from partialout.formula.terms import Term
from partialout.records import record
from partialout.sources.level_encoding import format_level
from partialout.validation import make_parameter_error

type FixedValue = bool | int | float | str
type AveragedRows = Literal["average", "treated", "reference"]


@record()
class EvaluationPoint:
    """Where a slope that varies is evaluated: at `fixed_values`, averaged over `rows`."""

    rows: AveragedRows = "average"
    """All rows, those at the contrast's first level, or those at its reference level."""
    fixed_values: tuple[tuple[str, FixedValue], ...] = ()
    """The name and the value of each column that is set to a constant."""
    includes_mean_variance: bool = False
    """Whether the standard error includes the sampling variance of the moderators' means."""


def parse_at_argument(at: object, parameter: str) -> str | dict[str, FixedValue]:
    """Return `at` as one of `AveragedRows` or as a dict of plain values, or raise if invalid."""
    if isinstance(at, str) and at in ("average", "treated", "reference"):
        return at
    if isinstance(at, Mapping) and at:
        return {str(name): parse_fixed_value(value, parameter) for name, value in at.items()}
    raise make_parameter_error(
        parameter,
        "'average', 'treated', 'reference' or a mapping of columns to values, such as {'age': 40}",
        at,
    )


def parse_fixed_value(value: object, parameter: str) -> FixedValue:
    """Return the scalar `value` as a built-in number or a string, or raise if it is no scalar."""
    if isinstance(value, bool | int | str):
        return value
    if value is None or (hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0):
        raise make_parameter_error(
            parameter,
            "a single value for each column",
            value,
            "For the slope at several values, use compute_simple_slopes().",
        )
    return float(value) if isinstance(value, Real) else format_level(value)


def build_evaluation_point(at: str | dict[str, FixedValue], vcov: object) -> EvaluationPoint:
    """Return the point for the parsed argument `at`. An explicit `vcov` treats means as fixed."""
    is_automatic = str(vcov).lower() == "auto"
    if isinstance(at, dict):
        return EvaluationPoint("average", tuple(at.items()), is_automatic)
    return EvaluationPoint(at, (), is_automatic)  # type: ignore[arg-type]


def add_moderator_terms(terms: list[Term], x: Term, moderator_names: list[str]) -> list[Term]:
    """Return `terms`, followed by each moderator and its product with `x` if they are absent.

    A name denotes the term with that label, or else all terms that are computed from that column
    alone, or else the column. Raise `PartialOutError` if it denotes `x`.
    """
    moderators: list[Term] = []
    for name in moderator_names:
        normalized_name = normalize_name(name)
        matches = [term for term in terms if normalize_name(term.label) == normalized_name] or [
            term for term in terms if term != x and _collect_column_names(term) == {normalized_name}
        ]
        if x in matches:
            raise PartialOutError(
                f"moderators must not include x; got {name!r}. For a slope that varies with x "
                f"itself, add a term such as I({x.label}**2) to a formula.",
                code="term_in_two_roles",
            )
        moderators += matches or [Term((make_column_node(name),))]
    products = [Term(tuple(dict.fromkeys(x.factors + term.factors))) for term in moderators]
    terms_by_factors = {frozenset(term.factors): term for term in terms}
    new_terms = {frozenset(term.factors): term for term in (*moderators, *products)}
    return [*terms, *(term for key, term in new_terms.items() if key not in terms_by_factors)]


def _collect_column_names(term: Term) -> set[str]:
    nodes = (node for factor in term.factors for node in iter_nodes(factor))
    return {normalize_name(node.value) for node in nodes if node.kind == "name"}


def insert_basis_variable(terms: list[Term], focal_index: int) -> tuple[list[Term], int]:
    """Return the terms and the index of x, with a focal basis such as `bs(age)` split in two.

    Its variable becomes x, and the basis becomes a control. Any other x is left unchanged.
    """
    factor, *other_factors = terms[focal_index].factors
    if other_factors or not (factor.is_call_to(*BASIS_FUNCTIONS) and factor.children):
        return terms, focal_index
    x = Term(factor.children[:1])
    return [x, *(term for term in terms if term != x)], 0
