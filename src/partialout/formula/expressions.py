"""Validation of the arithmetic expressions inside terms, and their evaluation on a chunk."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
lazy from difflib import get_close_matches

import numpy as np

from partialout.column_names import DATE_PART_FUNCTIONS, LABEL_FUNCTIONS, ColumnUse
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray, FloatArray
from partialout.formula.parser import COMPARISON_OPERATORS, CONDITION_OPERATORS, FormulaNode
from partialout.sources.base import Chunk
from partialout.text_formatting import format_list

_ELEMENTWISE_FUNCTIONS: frozendict[str, np.ufunc] = frozendict(
    {
        **{
            name: getattr(np, name)
            for name in (
                *("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "square", "abs", "sign"),
                *("sin", "cos", "tan", "tanh", "arcsinh", "floor", "ceil", "minimum", "maximum"),
                "power",
            )
        },
        "I": np.positive,
        "asinh": np.arcsinh,
        "round": np.rint,
    }
)
_ARITHMETIC_UFUNCS: frozendict[str, np.ufunc] = frozendict(
    {"*": np.multiply, "/": np.divide, "%": np.mod, "^": np.power}
)
_COMPARISON_UFUNCS: frozendict[str, np.ufunc] = frozendict(
    {
        "==": np.equal,
        "!=": np.not_equal,
        "<": np.less,
        "<=": np.less_equal,
        ">": np.greater,
        ">=": np.greater_equal,
    }
)
_SHORT_CIRCUIT_VALUES = frozendict({"&": 0.0, "|": 1.0})
"""By operator, the operand value that determines the result even if the other operand is NaN."""
_DOMAIN_LOWER_BOUNDS = frozendict({"log": 0, "log2": 0, "log10": 0, "sqrt": 0, "log1p": -1})
"""By function, the bound below which the result is NaN. At the bound, a logarithm is infinite."""
MAX_LAG_PERIODS = 10_000
STANDARDIZING_FUNCTIONS = ("center", "scale")
SAMPLE_FUNCTIONS = (*STANDARDIZING_FUNCTIONS, "rank")
"""The functions whose value in a row depends on which rows are in the sample."""
CATEGORICAL_FUNCTIONS = ("C",)
BAND_FUNCTIONS = ("cut", "qcut")
BASIS_FUNCTIONS = ("poly", "bs", "ns", "cr")

type FittedTransforms = Mapping[FormulaNode, Callable[[Chunk], FloatArray]]
"""The function that evaluates each node that depends on the whole sample, such as `center(x)`."""


def iter_nodes(node: FormulaNode) -> Iterator[FormulaNode]:
    """Yield the descendants of `node` in post-order, then `node`. Keyword arguments are skipped."""
    for child in node.children:
        yield from iter_nodes(child)
    yield node


def is_condition(node: FormulaNode) -> bool:
    """Return whether `node`, without any outer `I()`, is true or false in each row."""
    if node.is_call_to("I"):
        return is_condition(node.children[0])
    return node.kind in CONDITION_OPERATORS or node.is_call_to("is_missing")


def has_row_number(node: FormulaNode) -> bool:
    """Return whether the expression `node` calls `row_number()`."""
    return any(child.is_call_to("row_number") for child in iter_nodes(node))


def match_missing_test(node: FormulaNode) -> str | None:
    """Return the column name if `node` is `is_missing()` of a column, and None otherwise."""
    is_match = node.is_call_to("is_missing") and node.children and node.children[0].kind == "name"
    return node.children[0].value if is_match else None


def match_text_comparison(node: FormulaNode) -> tuple[str, str] | None:
    """Return (column name, text) if `node` compares a column on the left with a string literal.

    Return None for any other node.
    """
    child_kinds = [child.kind for child in node.children]
    if node.kind in COMPARISON_OPERATORS and child_kinds == ["name", "text"]:
        return node.children[0].value, node.children[1].value
    return None


def match_column_equality(node: FormulaNode) -> tuple[str, ...]:
    """Return both column names if `node` is `a == b` or `a != b`, or else an empty tuple.

    The columns may be numeric or categorical.
    """
    is_match = node.kind in ("==", "!=") and all(child.kind == "name" for child in node.children)
    return tuple(child.value for child in node.children) if is_match else ()


def iter_column_uses(node: FormulaNode) -> Iterator[tuple[str, ColumnUse]]:
    """Yield the name and the required use of each column that the expression `node` reads.

    Raises:
        PartialOutError: If the expression cannot be evaluated.
    """
    if text_comparison := match_text_comparison(node):
        yield text_comparison[0], "auto"
        return
    if column_pair := match_column_equality(node):
        yield from ((name, "auto") for name in column_pair)
        return
    if node.kind == "call":
        _validate_call(node)
        if (tested_column := match_missing_test(node)) is not None:
            yield tested_column, "auto"
            return
    elif node.kind == "name":
        yield node.value, "number"
    elif node.kind not in (
        "number",
        "sum",
        *_ARITHMETIC_UFUNCS,
        *_COMPARISON_UFUNCS,
        *_SHORT_CIRCUIT_VALUES,
    ):
        raise PartialOutError(
            f"Cannot compute {node.label}. Write column names without quotes, or in backticks; "
            'text can only be compared with a column on its left, as in I(species == "Gentoo").',
            code="invalid_expression",
        )
    for child in node.children:
        yield from iter_column_uses(child)


def iter_required_columns(node: FormulaNode) -> Iterator[str]:
    """Yield the names of the columns in `node` that must be non-missing for a row to be used.

    Columns inside `lag()`, `is_missing()` or a value branch of `ifelse()` are excluded.
    """
    if node.kind == "name":
        yield node.value
    elif not node.is_call_to("lag", "is_missing"):
        for child in node.children[:1] if node.is_call_to("ifelse") else node.children:
            yield from iter_required_columns(child)


def parse_lag_periods(call: FormulaNode) -> int:
    """Return the number of periods in the lag `call`: 2 for `lag(x, 2)`, and 1 by default.

    Raise `PartialOutError` unless `call` has one variable and at most one count, which must be an
    integer of magnitude at most `MAX_LAG_PERIODS`.
    """
    options = [*call.children[1:], *(value for _, value in call.keyword_arguments)]
    has_multiple_periods = len(options) > 1 or any(
        option.kind in (":", "list") for option in options
    )
    if (
        not call.children
        or has_multiple_periods
        or not set(dict(call.keyword_arguments)) <= {"k", "n"}
    ):
        raise PartialOutError(
            f"{call.label} must have one variable and at most one period count. Write each lag as "
            "a term: lag(x) + lag(x, 2).",
            code="invalid_function_argument",
        )
    period_count = evaluate_constant(options[0], call) if options else 1
    if not abs(period_count) <= MAX_LAG_PERIODS or period_count % 1:
        raise PartialOutError(
            f"In {call.label}, the period count must be an integer of magnitude at most "
            f"{MAX_LAG_PERIODS:,}; got {period_count:g}.",
            code="invalid_function_option",
        )
    return int(period_count)


def _validate_call(node: FormulaNode) -> None:
    """Raise unless `node` calls a function that is valid in an expression, with valid arguments."""
    name = node.value
    if name in (*CATEGORICAL_FUNCTIONS, *BASIS_FUNCTIONS):
        level_hint = ' For the level of an outcome that counts as 1, write I(column == "level").'
        raise PartialOutError(
            f"{node.label} is only valid as a separate term on the right of the ~."
            + level_hint * (name in CATEGORICAL_FUNCTIONS),
            code="misplaced_function",
        )
    if name in BAND_FUNCTIONS:
        raise PartialOutError(
            f"{node.label} requires a column as its first argument.",
            code="invalid_function_argument",
        )
    if name == "row_number":
        return
    if name == "lag":
        parse_lag_periods(node)
        return
    if name in ("l", "L", "f", "F", "d", "D", "lead", "diff"):
        raise PartialOutError(
            f"{name}() is not a supported formula function. Write lag(x) or lag(x, 2) for a lag, "
            "lag(x, -1) for a lead, and I(x - lag(x)) for a difference.",
            code="unknown_function",
        )
    if name == "ifelse" and any(child.kind == "text" for child in node.children):
        raise PartialOutError(
            f"The branches of {node.label} must be numbers, such as 1 and 0.",
            code="invalid_function_argument",
        )
    argument_counts = {"ifelse": 3, "is_missing": 1, **dict.fromkeys(SAMPLE_FUNCTIONS, 1)}
    if name not in _ELEMENTWISE_FUNCTIONS and name not in argument_counts:
        known_functions = [
            *_ELEMENTWISE_FUNCTIONS,
            *argument_counts,
            "lag",
            *CATEGORICAL_FUNCTIONS,
            *BAND_FUNCTIONS,
            *BASIS_FUNCTIONS,
            *DATE_PART_FUNCTIONS,
            *LABEL_FUNCTIONS,
        ]
        suggestions = format_list(
            get_close_matches(name, known_functions) or known_functions, len(known_functions), "or"
        )
        raise PartialOutError(
            f"{name}() is not a supported formula function. Use {suggestions}; or, if "
            f"{node.label} is a column's name, put it in backticks.",
            code="unknown_function",
        )
    argument_count = argument_counts.get(name) or _ELEMENTWISE_FUNCTIONS[name].nin
    if len(node.children) != argument_count or node.keyword_arguments:
        expected_arguments = ("one argument", "two arguments", "a condition and two values")[
            argument_count - 1
        ]
        raise PartialOutError(
            f"{node.label} cannot be computed: {name}() takes {expected_arguments}.",
            code="invalid_function_argument",
        )


def evaluate_expression(
    node: FormulaNode, chunk: Chunk, fitted_transforms: FittedTransforms
) -> FloatArray:
    """Return the value of `node` in each row of `chunk`, shape (rows,), with NaN if undefined."""
    if node.kind == "name":
        return chunk.numeric_columns[node.value]
    with np.errstate(all="ignore"):
        values = _evaluate_node(node, chunk, fitted_transforms)
    return np.asarray(values) if np.ndim(values) else np.full(chunk.row_count, values)


def _evaluate_node(node: FormulaNode, chunk: Chunk, fitted_transforms: FittedTransforms) -> Any:
    """Return the value of `node` in `chunk`: an array of shape (rows,), or a scalar if constant."""
    if node.kind == "name":
        return chunk.numeric_columns[node.value]
    if node.kind == "number":
        return np.float64(node.value)
    if node in fitted_transforms:
        return fitted_transforms[node](chunk)
    operands = [_evaluate_node(child, chunk, fitted_transforms) for child in node.children]
    if node.kind == "sum":
        running_sum = operands[0] if node.value[0] == "+" else -operands[0]
        for sign, operand in zip(node.value[1:], operands[1:], strict=True):
            running_sum = running_sum + operand if sign == "+" else running_sum - operand
        return running_sum
    if node.kind in _COMPARISON_UFUNCS:
        return np.where(
            np.isnan(operands[0]) | np.isnan(operands[1]),
            np.nan,
            _COMPARISON_UFUNCS[node.kind](*operands),
        )
    if node.kind in _SHORT_CIRCUIT_VALUES:
        deciding_value = _SHORT_CIRCUIT_VALUES[node.kind]
        left_truth, right_truth = (np.sign(np.abs(operand)) for operand in operands)
        default_values = np.where(np.isnan(left_truth + right_truth), np.nan, 1 - deciding_value)
        return np.where(
            (left_truth == deciding_value) | (right_truth == deciding_value),
            deciding_value,
            default_values,
        )
    if node.is_call_to("is_missing"):
        return np.isnan(operands[0]).astype(np.float64)
    if node.is_call_to("ifelse"):
        return np.where(
            np.isnan(operands[0]), np.nan, np.where(operands[0] != 0, operands[1], operands[2])
        )
    return (
        _ELEMENTWISE_FUNCTIONS[node.value] if node.kind == "call" else _ARITHMETIC_UFUNCS[node.kind]
    )(*operands)


def iter_domain_violations(
    node: FormulaNode, chunk: Chunk, fitted_transforms: FittedTransforms, is_infinite: bool
) -> Iterator[tuple[str, BoolArray]]:
    """Yield a description and a row mask for each logarithm or square root in `node`.

    If `is_infinite`, the mask selects the rows of `chunk` where a logarithm is infinite, and square
    roots are skipped. Otherwise it selects the rows where the argument is outside the function's
    domain. Calls inside `lag()`, `ifelse()` and `is_missing()` are always skipped.
    """
    # Their arguments need not determine the value in this row.
    if node.is_call_to("lag", "ifelse", "is_missing"):
        return
    for child in node.children:
        yield from iter_domain_violations(child, chunk, fitted_transforms, is_infinite)
    if node.is_call_to(*_DOMAIN_LOWER_BOUNDS) and not (is_infinite and node.is_call_to("sqrt")):
        lower_bound = _DOMAIN_LOWER_BOUNDS[node.value]
        argument_values = evaluate_expression(node.children[0], chunk, fitted_transforms)
        condition_text = (
            lower_bound if is_infinite else f"below {lower_bound}" if lower_bound else "negative"
        )
        row_mask = argument_values == lower_bound if is_infinite else argument_values < lower_bound
        yield f"{node.label} where {node.children[0].label} is {condition_text}", row_mask


def evaluate_constant(node: FormulaNode, call: FormulaNode) -> float:
    """Return the numeric value of `node`, an option of the function call `call`.

    Raise `PartialOutError` if `node` is text, a list, or an expression that depends on the data.
    """
    depends_on_data = any(
        child.is_call_to(*SAMPLE_FUNCTIONS, "row_number") for child in iter_nodes(node)
    )
    if depends_on_data or node.kind in ("text", "list") or any(iter_column_uses(node)):
        raise PartialOutError(
            f"In {call.label}, {node.label} must be a constant, such as 3 or True.",
            code="invalid_function_option",
        )
    with np.errstate(all="ignore"):
        return float(_evaluate_node(node, Chunk(0, 1, {}, {}), {}))


def make_overflow_error(call: FormulaNode) -> PartialOutError:
    """Return the error for a first argument of `call` that is large enough to overflow."""
    return PartialOutError(
        f"{call.children[0].label} is too large for {call.label}. Rescale it.",
        code="values_out_of_range",
    )


def evaluate_comparison(node: FormulaNode, values: FloatArray, threshold: float) -> FloatArray:
    """Apply the comparison operator of `node` to `values` and `threshold`.

    The result is 1 or 0, and NaN where `values` is NaN.
    """
    return np.where(np.isnan(values), np.nan, _COMPARISON_UFUNCS[node.kind](values, threshold))
