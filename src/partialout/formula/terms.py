"""Expansion of the syntax tree of a formula's right-hand side into terms and fixed effects."""

from dataclasses import dataclass, replace
from math import isfinite

from partialout.column_names import quote_column_name
from partialout.exceptions import PartialOutError
from partialout.formula.parser import COMPARISON_OPERATORS, FormulaNode
from partialout.records import record

MAX_TERMS = 2_000
MAX_FIXED_EFFECTS = 500
_MAX_TERM_PRODUCTS = 50_000


@dataclass(frozen=True, slots=True)
class Term:
    """A product of factors, each a column or a function of columns."""

    factors: tuple[FormulaNode, ...]

    @property
    def label(self) -> str:
        """The term in formula notation: the labels of its factors, joined by colons."""
        return ":".join(factor.label for factor in self.factors)


@record()
class FixedEffectSpec:
    """The specification of one absorbed fixed effect.

    Each combination of values of `group_columns` is a group. Every group has its own intercept, and
    its own slope on each of `varying_slopes`.
    """

    group_columns: tuple[str, ...]
    label: str
    varying_slopes: tuple[FormulaNode, ...] = ()
    is_absorbed_control: bool = False
    """Whether the effect is a categorical control, absorbed only because it has many levels."""


type _TermsByFactors = dict[frozenset[FormulaNode], Term]


def expand_terms(node: FormulaNode) -> list[Term]:
    """Return the distinct terms that `node` expands to, in formula order.

    Raise `PartialOutError` for an invalid term, a removed intercept, or more than `MAX_TERMS`
    terms.
    """
    return list(_TermExpander().expand_node(node).values())


class _TermExpander:
    """A recursive expander of the formula operators +, -, :, * and ^ into terms.

    It counts the term products across the whole expansion, and raises `PartialOutError` above
    `_MAX_TERM_PRODUCTS`.
    """

    def __init__(self) -> None:
        self.product_count = 0

    def expand_node(self, node: FormulaNode) -> _TermsByFactors:
        """Return the terms of `node`, keyed by their sets of factors, or raise if it is invalid."""
        match node.kind:
            case "sum":
                return self.expand_sum(node)
            case ":" | "*":
                left_terms, right_terms = map(self.expand_node, node.children)
                interactions = (
                    self.expand_interaction(left_terms, right_terms)
                    if left_terms and right_terms
                    else left_terms or right_terms
                )
                return (
                    interactions
                    if node.kind == ":"
                    else _merge_terms(left_terms, right_terms, interactions)
                )
            case "^":
                return self.expand_power(node)
            case "number" if node.value == "1":
                return {}
            case "number" if node.value == "0":
                raise _make_no_intercept_error()
            case kind if kind in COMPARISON_OPERATORS and any(
                map(_is_term_operator, node.children)
            ):
                raise PartialOutError(
                    f"{node.label} would be one comparison, and not several terms. Wrap the "
                    "comparison in I(), as in x + I(z > 0).",
                    code="invalid_term",
                )
            case kind if kind in ("name", "call", *COMPARISON_OPERATORS):
                return {frozenset([node]): Term((node,))}
            case "index":
                raise PartialOutError(
                    f"Group-specific slopes such as {node.label} must follow a |.",
                    code="invalid_term",
                )
        raise PartialOutError(
            f"{node.label} is not a term. For arithmetic write I({node.label}); "
            "a column with such a name goes in backticks.",
            code="invalid_term",
        )

    def expand_sum(self, node: FormulaNode) -> _TermsByFactors:
        """Return the terms of the sum `node`, in which a minus sign removes earlier terms.

        Raise `PartialOutError` if a number is subtracted, or if a subtraction removes no term.
        """
        terms: _TermsByFactors = {}
        for sign, child in zip(node.value, node.children, strict=True):
            if sign == "+":
                for key, term in self.expand_node(child).items():
                    terms.setdefault(key, term)
            elif child.kind == "number":
                raise _make_no_intercept_error()
            elif removed_keys := [key for key in self.expand_node(child) if key in terms]:
                for key in removed_keys:
                    del terms[key]
            else:
                raise PartialOutError(
                    f"'- {child.label}' removes a term that is not in the formula. To subtract "
                    "write I(a - b); a column with a hyphen in its name goes in backticks.",
                    code="unknown_term",
                )
            _validate_term_count(terms)
        return terms

    def expand_interaction(
        self, left_terms: _TermsByFactors, right_terms: _TermsByFactors
    ) -> _TermsByFactors:
        """Return the product of each of `left_terms` with each of `right_terms`.

        Raise `PartialOutError` for too many products, or if both sides are the same single term.
        """
        self.product_count += len(left_terms) * len(right_terms)
        if self.product_count > _MAX_TERM_PRODUCTS:
            raise _make_too_many_terms_error()
        terms: _TermsByFactors = {}
        for left_term in left_terms.values():
            for right_term in right_terms.values():
                factors = tuple(dict.fromkeys(left_term.factors + right_term.factors))
                terms.setdefault(frozenset(factors), Term(factors))
        if len(left_terms) == len(right_terms) == 1 and left_terms.keys() == right_terms.keys():
            name = next(iter(left_terms.values())).label
            raise PartialOutError(
                f"The interaction of {name} with itself is not its square. Write I({name}**2).",
                code="ambiguous_power",
            )
        return _validate_term_count(terms)

    def expand_power(self, node: FormulaNode) -> _TermsByFactors:
        """Return the terms of `(a + b + c)^k`: all interactions up to order k.

        Raise `PartialOutError` unless the base has several terms and k is a positive integer.
        """
        base_terms, exponent = self.expand_node(node.children[0]), node.children[1]
        order = float(exponent.value) if exponent.kind == "number" else 0.0
        if len(base_terms) < 2 or not isfinite(order) or order < 1 or order % 1:
            raise PartialOutError(
                f"In a formula, {node.label} would mean interactions and not a power. "
                f"For the power write I({node.label}).",
                code="ambiguous_power",
            )
        terms = base_terms
        for _ in range(min(int(order), len(base_terms)) - 1):
            terms = _merge_terms(terms, self.expand_interaction(terms, base_terms))
        return terms


def _is_term_operator(node: FormulaNode) -> bool:
    """Return whether `node` combines several terms with +, -, * or a colon."""
    return node.kind in ("sum", "*", ":") and len(node.children) > 1


def parse_fixed_effects(node: FormulaNode) -> list[FixedEffectSpec]:
    """Return a `FixedEffectSpec` for each summand of `node`, the fixed-effects part of a formula.

    A summand is a column (`firm`), a combination (`firm^year` or `firm:year`), or a group with
    varying slopes (`state[year]`). `state[[year]]` denotes the slopes without the intercepts, and
    is accepted only if another summand supplies them. Raise `PartialOutError` for any other
    summand.
    """
    effects = _parse_effect_summands(node)
    groupings_with_intercepts = {
        frozenset(effect.group_columns) for effect in effects if _has_intercepts(effect)
    }
    for index, effect in enumerate(effects):
        if _has_intercepts(effect):
            continue
        slopes = effect.varying_slopes[0].children
        if frozenset(effect.group_columns) not in groupings_with_intercepts:
            quoted_group_columns = [quote_column_name(name) for name in effect.group_columns]
            slope_labels = ", ".join(slope.label for slope in slopes)
            raise PartialOutError(
                f"{effect.label} specifies group-specific slopes without group intercepts, which "
                f"cannot be absorbed. Write {':'.join(quoted_group_columns)}[{slope_labels}] to "
                "absorb both, or add the slopes as controls: "
                f"{':'.join(f'C({name})' for name in quoted_group_columns)}:{slopes[0].label}.",
                code="slopes_without_intercepts",
            )
        effects[index] = replace(effect, varying_slopes=slopes)
    return effects


def _has_intercepts(effect: FixedEffectSpec) -> bool:
    """Return whether `effect` has intercepts, which it lacks only if written as `g[[z]]`."""
    return [slope.kind for slope in effect.varying_slopes] != ["list"]


def _parse_effect_summands(node: FormulaNode) -> list[FixedEffectSpec]:
    """Return one effect for each summand of `node`."""
    if node.kind == "sum" and "-" not in node.value:
        return [effect for child in node.children for effect in _parse_effect_summands(child)]
    columns, slopes = _parse_groups_and_slopes(node, node)
    return [FixedEffectSpec(tuple(dict.fromkeys(columns)), node.label, tuple(slopes))]


def _parse_groups_and_slopes(
    node: FormulaNode, effect_node: FormulaNode
) -> tuple[list[str], list[FormulaNode]]:
    """Return the group columns and the varying slopes in `node`, a part of `effect_node`.

    Raise `PartialOutError` if `node` is an expression that cannot be absorbed.
    """
    if node.kind == "name":
        return [node.value], []
    if node.is_call_to("C") and len(node.children) == 1:
        return _parse_groups_and_slopes(node.children[0], effect_node)
    if node.kind == "index":
        columns, slopes = _parse_groups_and_slopes(node.children[0], effect_node)
        return columns, [*slopes, *node.children[1:]]
    if node.kind in ("^", ":"):
        (left_columns, left_slopes), (right_columns, slopes) = (
            _parse_groups_and_slopes(child, effect_node) for child in node.children
        )
        return left_columns + right_columns, left_slopes + slopes
    raise PartialOutError(
        f"{effect_node.label} cannot be absorbed. After the | write columns (firm + year), "
        "combinations (firm^year) or group-specific slopes (state[year]).",
        code="invalid_fixed_effect",
    )


def _merge_terms(*term_sets: _TermsByFactors) -> _TermsByFactors:
    """Return the union of `term_sets`, keeping the first occurrence of each term.

    Raise `PartialOutError` if the union has more than `MAX_TERMS` terms.
    """
    terms: _TermsByFactors = {}
    for term_set in term_sets:
        for key, term in term_set.items():
            terms.setdefault(key, term)
    return _validate_term_count(terms)


def _validate_term_count(terms: _TermsByFactors) -> _TermsByFactors:
    """Return `terms`, or raise if there are more than `MAX_TERMS`."""
    if len(terms) > MAX_TERMS:
        raise _make_too_many_terms_error()
    return terms


def _make_too_many_terms_error() -> PartialOutError:
    return PartialOutError(
        f"The formula expands to too many terms: the limit is {MAX_TERMS:,}. "
        "Use fewer interactions, or absorb the categorical ones after a |.",
        code="too_many_terms",
    )


def _make_no_intercept_error() -> PartialOutError:
    return PartialOutError(
        "The model always has an intercept. Remove the '0' or '- 1' from the formula.",
        code="intercept_required",
    )
