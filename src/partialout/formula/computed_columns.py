"""Groupings that are defined by an expression: `cut()`, `qcut()`, `i()` and `C()` of one.

Each is replaced by a column node whose name is a `ComputedName`, so it is valid wherever a column
is. `sample.computed_columns` then adds it to the data source.
"""

import re
from dataclasses import replace
from math import inf, isnan
from typing import NamedTuple

from partialout.column_names import ComputedName
from partialout.exceptions import PartialOutError
from partialout.formula.expressions import (
    BAND_FUNCTIONS,
    evaluate_constant,
    iter_column_uses,
)
from partialout.formula.parser import (
    COMPARISON_OPERATORS,
    CONDITION_OPERATORS,
    FormulaNode,
    parse_condition,
)
from partialout.records import record

MAX_BANDS = 500
_NUMBER_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]*)?")


@record()
class BandOptions:
    """The arguments of `cut()` or `qcut()` after the variable."""

    band_count: int | None
    """The number of bands, if the breaks are to be computed from the data."""
    breaks: tuple[float, ...]
    """The finite breaks that were listed, in ascending order."""
    is_right_closed: bool


class PeriodInteraction(NamedTuple):
    """The arguments of `i(period, treated, ref=reference)`, in the order of `ifelse()`."""

    treated: FormulaNode
    period: FormulaNode
    reference: FormulaNode


def bind_computed_columns(node: FormulaNode) -> FormulaNode:
    """Return `node` with a column node in place of each expression that defines a grouping."""
    if not node.children:
        return node
    node = replace(node, children=tuple(map(bind_computed_columns, node.children)))
    variable, *options = node.children
    if node.is_call_to(*BAND_FUNCTIONS):
        parse_band_options(node)
        return _make_computed_node(node, variable)
    if node.is_call_to("C") and options and options[0].kind in ("name", *CONDITION_OPERATORS):
        return _bind_period_interaction(node)
    if not node.is_call_to("C") or variable.kind in ("name", *COMPARISON_OPERATORS):
        return node
    if variable.is_call_to("C"):  # As in relevel(factor(dose), ref="5").
        has_options = options or node.keyword_arguments
        return replace(
            node if has_options else variable,
            children=(variable.children[0], *(options if has_options else variable.children[1:])),
            label=node.label,
        )
    return replace(node, children=(_make_computed_node(variable, variable), *options))


def _bind_period_interaction(call: FormulaNode) -> FormulaNode:
    """Return `i(period, treated, ref=r)` as a category that is r in the untreated rows.

    Its dummies are those of the periods other than r, multiplied by `treated`.
    """
    period, treated, *options = call.children
    options += [value for _, value in call.keyword_arguments]
    has_valid_keywords = all(keyword == "ref" for keyword, _ in call.keyword_arguments)
    if not (
        has_valid_keywords and len(options) == 1 and _NUMBER_PATTERN.fullmatch(options[0].label)
    ):
        raise PartialOutError(
            f"Cannot read {call.label}. For an event study, give a numeric period, a 0/1 column "
            "and the last period before the event: i(year, treated, ref=2005). For a reference "
            'level, write C(group, ref="b"), and for another interaction, C(group):z.',
            code="invalid_function_option",
        )
    label = f"i({period.label}, {treated.label}, {options[0].label})"
    selection = FormulaNode("call", "ifelse", (treated, period, options[0]), label=label)
    column = _make_computed_node(FormulaNode("call", "i", (selection,), label=label), selection)
    return replace(call, children=(column,), keyword_arguments=(("ref", options[0]),))


def get_period_interaction(node: FormulaNode) -> PeriodInteraction | None:
    """Return the arguments of `i(period, treated, ref=r)` if `node` is that call or its column."""
    node = node.value.expression if isinstance(node.value, ComputedName) else node
    return PeriodInteraction(*node.children[0].children) if node.is_call_to("i") else None


def parse_grouping_expression(text: str) -> str:
    """Return the column name for `text`, which is a function call, a condition or a plain name.

    The result is a `ComputedName` unless `text` reduces to one column, as `C(g)` does. Return
    `text` itself if it has another form, such as `firm + year`.
    """
    try:
        node = bind_computed_columns(parse_condition(text))
        node = node.children[0] if node.is_call_to("C") and node.children else node
        if node.kind in ("call", *CONDITION_OPERATORS):
            node = _make_computed_node(node, node)
    except PartialOutError as error:
        if error.code in ("formula_syntax", "unknown_function", "constant_grouping"):
            return text
        raise
    return node.value if node.kind == "name" else text


def parse_band_options(call: FormulaNode) -> BandOptions:
    """Return the options of the `cut()` or `qcut()` expression `call`, or raise if invalid."""
    keywords = dict(call.keyword_arguments)
    right_node = keywords.pop("right", None)
    is_right_closed = right_node is None or bool(evaluate_constant(right_node, call))
    options = [*call.children[1:], *keywords.values()]
    if len(options) == 1 and keywords.keys() <= {"breaks", "bins", "q"}:
        [option] = options
        if option.kind != "list" and not option.is_call_to("c"):
            band_count = evaluate_constant(option, call)
            if 2 <= band_count <= MAX_BANDS and band_count.is_integer():
                return BandOptions(int(band_count), (), is_right_closed)
        elif call.value == "cut":
            breaks = {_evaluate_break(child, call) for child in option.children} - {inf, -inf}
            if 0 < len(breaks) < MAX_BANDS and not any(map(isnan, breaks)):
                return BandOptions(None, tuple(sorted(breaks)), is_right_closed)
    raise PartialOutError(
        f"Cannot read {call.label}. Give cut() a list of breaks, as in cut(age, [30, 50]), or give "
        f"cut() or qcut() a number of bands from 2 to {MAX_BANDS}, as in qcut(age, 4). The only "
        "other option is right=False.",
        code="invalid_function_option",
    )


def _evaluate_break(node: FormulaNode, call: FormulaNode) -> float:
    """Return the value of the constant `node`, or infinity for `Inf` or `np.inf` of either sign."""
    is_infinite = node.label.lower().lstrip("+- ").removeprefix("np.") == "inf"
    return inf if is_infinite else evaluate_constant(node, call)


def _make_computed_node(expression: FormulaNode, variable: FormulaNode) -> FormulaNode:
    """Return the column node for the grouping `expression`, whose inputs are in `variable`."""
    name = ComputedName(expression.label)
    name.expression, name.input_uses = expression, dict(iter_column_uses(variable))
    if not name.input_uses:
        raise PartialOutError(
            f"{expression.label} is a constant, so it has no groups. A column with such a name "
            "goes in backticks.",
            code="constant_grouping",
        )
    return FormulaNode("name", name, label=expression.label)
