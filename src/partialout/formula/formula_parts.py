"""Splitting of a formula into its outcome, terms, focal term, fixed effects and instruments."""

from collections.abc import Sequence
from functools import lru_cache

from partialout.column_names import normalize_name
from partialout.exceptions import PartialOutError
from partialout.formula import parser
from partialout.formula.computed_columns import bind_computed_columns
from partialout.formula.expressions import iter_column_uses
from partialout.formula.parser import FormulaNode
from partialout.formula.terms import FixedEffectSpec, Term, expand_terms, parse_fixed_effects
from partialout.text_formatting import format_list


@lru_cache(maxsize=32)  # A simulation fits one formula many times.
def parse_formula_parts(
    formula: str, x: str | None
) -> tuple[FormulaNode, Sequence[Term], int, Sequence[FixedEffectSpec], Sequence[Term]]:
    """Return the outcome, terms, focal term index, fixed effects and instruments of `formula`.

    `x` is the label of the focal term. If `x` is None, the focal term is the first one; an
    instrumented term always comes first. Raise `PartialOutError` if `formula` or `x` is invalid.
    """
    outcome, terms_node, *optional_nodes = parser.parse_formula(formula)
    outcome, terms_node = bind_computed_columns(outcome), bind_computed_columns(terms_node)
    effects_node, endogenous_node, instruments_node = (
        node and bind_computed_columns(node) for node in optional_nodes
    )
    if outcome.kind == "sum" and len(outcome.children) > 1:
        raise PartialOutError(
            f"The formula must have exactly one outcome. For arithmetic write I({outcome.label}); "
            "a column with a hyphen in its name goes in backticks.",
            code="multiple_outcomes",
        )
    if not any(iter_column_uses(outcome)):
        raise PartialOutError(
            f"The outcome {outcome.label} is a constant. A column with such a name goes in "
            "backticks.",
            code="constant_outcome",
        )
    terms = expand_terms(terms_node)
    if effects_node is not None:
        _reject_terms_also_absorbed(terms, effects_node, endogenous_node is not None)
    instruments = [] if instruments_node is None else expand_terms(instruments_node)
    if endogenous_node is not None:
        terms.insert(
            0, _validate_endogenous_term(expand_terms(endogenous_node), terms, instruments)
        )
    if not terms:
        raise PartialOutError(
            "The formula has no x. Put it first after the ~.", code="formula_without_x"
        )
    focal_index = 0 if x is None else _find_focal_index(x, terms)
    if focal_index and endogenous_node is not None:
        raise PartialOutError(
            f"x must be the instrumented term {terms[0].label}; got {x!r}. Omit x.",
            code="conflicting_parameters",
        )
    return (
        outcome,
        terms,
        focal_index,
        [] if effects_node is None else parse_fixed_effects(effects_node),
        instruments,
    )


def _reject_terms_also_absorbed(
    terms: list[Term], effects_node: FormulaNode, is_instrumented: bool
) -> None:
    """Raise if one of `terms` is also a fixed effect in `effects_node`.

    R's ivreg syntax `y ~ x + z | w + z` would otherwise be fitted with w and z absorbed.
    """
    effect_nodes = effects_node.children if effects_node.kind == "sum" else (effects_node,)
    for term in terms:
        if len(term.factors) == 1 and term.factors[0] in effect_nodes:
            ivreg_hint = (
                " In R's ivreg the | introduces instruments, so that y ~ x + z | w + z instruments "
                "x by w. Here that is y ~ z | x ~ w."
            )
            raise PartialOutError(
                f"{term.label} is on both sides of the |.{'' if is_instrumented else ivreg_hint} "
                f"After the | come absorbed effects: if {term.label} is one, remove it before the "
                "|.",
                code="term_in_two_roles",
            )


def _validate_endogenous_term(
    endogenous_terms: list[Term], controls: list[Term], instruments: list[Term]
) -> Term:
    """Return the only element of `endogenous_terms`.

    Raises:
        PartialOutError: If there is not exactly one such term, if it is among `controls`, or if
            `instruments` is empty.
    """
    if len(endogenous_terms) > 1:
        raise PartialOutError(
            f"Only one term can be instrumented, and the formula has {len(endogenous_terms)}: "
            f"{format_list(term.label for term in endogenous_terms)}. For several, use pyfixest.",
            code="multiple_endogenous_terms",
        )
    if not endogenous_terms or not instruments:
        raise PartialOutError(
            "The formula must name both x and its instruments, as in y ~ controls | x ~ z.",
            code="incomplete_instrument_part",
        )
    if endogenous_terms[0] in controls:
        raise PartialOutError(
            f"{endogenous_terms[0].label} is instrumented, so it cannot also be a control. Remove "
            "it from the controls; with none, write y ~ [x ~ z] or y ~ 1 | x ~ z.",
            code="term_in_two_roles",
        )
    return endogenous_terms[0]


def _find_focal_index(name: str, terms: list[Term]) -> int:
    """Return the index in `terms` of the term whose label is `name`.

    Without an exact match, normalized labels are compared, ignoring spaces and backticks. Raise
    `PartialOutError` unless exactly one term matches.
    """
    labels = [term.label for term in terms]
    for normalize_label in (
        str,
        lambda text: "".join(normalize_name(text).replace("`", "").split()),
    ):
        matching_indices = [
            i for i, label in enumerate(labels) if normalize_label(label) == normalize_label(name)
        ]
        if len(matching_indices) == 1:
            return matching_indices[0]
    raise PartialOutError(
        f"x must be a term of the formula; got {name!r}. "
        f"Choose {format_list(map(repr, labels), conjunction='or')}.",
        code="unknown_term",
    )
