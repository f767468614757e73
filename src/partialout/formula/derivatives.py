"""Exact derivatives of formula expressions with respect to x, by forward-mode differentiation."""

from collections.abc import Callable
from math import log
from typing import Any

import numpy as np

from partialout.formula.expressions import (
    STANDARDIZING_FUNCTIONS,
    FittedTransforms,
    evaluate_expression,
    iter_nodes,
)
from partialout.formula.parser import FormulaNode
from partialout.sources.base import Chunk

_POWER_PARTIALS = (lambda a, b: b * a ** (b - 1), lambda a, b: a**b * np.log(a))
_PARTIAL_DERIVATIVES: frozendict[str, tuple[Callable[..., Any] | None, ...]] = frozendict(
    {
        "*": (lambda a, b: b, lambda a, b: a),
        "/": (lambda a, b: 1 / b, lambda a, b: -a / b**2),
        "%": (lambda a, b: 1.0, lambda a, b: -np.floor(a / b)),
        "^": _POWER_PARTIALS,
        "power": _POWER_PARTIALS,
        "I": (lambda a: 1.0,),
        "log": (lambda a: 1 / a,),
        "log2": (lambda a: 1 / (a * log(2)),),
        "log10": (lambda a: 1 / (a * log(10)),),
        "log1p": (lambda a: 1 / (1 + a),),
        "exp": (np.exp,),
        "expm1": (np.exp,),
        "sqrt": (lambda a: 0.5 / np.sqrt(a),),
        "square": (lambda a: 2 * a,),
        "abs": (np.sign,),
        "sin": (np.cos,),
        "cos": (lambda a: -np.sin(a),),
        "tan": (lambda a: 1 + np.tan(a) ** 2,),
        "tanh": (lambda a: 1 - np.tanh(a) ** 2,),
        **dict.fromkeys(("asinh", "arcsinh"), (lambda a: 1 / np.hypot(1, a),)),
        "minimum": (lambda a, b: np.heaviside(b - a, 0.5), lambda a, b: np.heaviside(a - b, 0.5)),
        "maximum": (lambda a, b: np.heaviside(a - b, 0.5), lambda a, b: np.heaviside(b - a, 0.5)),
        "ifelse": (None, lambda test, a, b: test != 0, lambda test, a, b: test == 0),
    }
)
"""By operator or function, its partial derivative with respect to each argument.

A kink has the mean of its one-sided derivatives. Any other function is a step function or reads
another row, so its derivative is 0.
"""
_MONOTONE_OPERATIONS = (
    *("I", "log", "log2", "log10", "log1p", "sqrt", "exp", "asinh", "arcsinh", "sum", "*", "/"),
    *STANDARDIZING_FUNCTIONS,
)

type Derivative = Callable[[Chunk], Any]
"""A function that returns a derivative in each row: shape (rows,), or a scalar if constant."""


def build_derivative(
    node: FormulaNode, x: FormulaNode, fitted_transforms: FittedTransforms
) -> Derivative | None:
    """Return the derivative of the expression `node` with respect to the expression `x`.

    Return None if `node` does not depend on `x`, or only through steps or lags. If `x` is a
    monotone function of one expression, as `log(size)` is of `size`, that expression changes too.
    """
    argument = x
    while _get_operation(argument) in _MONOTONE_OPERATIONS and (
        len(variable_children := list(filter(_reads_column, argument.children))) == 1
    ):
        [argument] = variable_children
    numerator = _differentiate(node, argument, fitted_transforms)
    if numerator is None or argument is x:
        return numerator
    denominator = _differentiate(x, argument, fitted_transforms)
    assert denominator is not None
    return lambda chunk: numerator(chunk) / denominator(chunk)


def _reads_column(node: FormulaNode) -> bool:
    return any(descendant.kind == "name" for descendant in iter_nodes(node))


def _get_operation(node: FormulaNode) -> str:
    """Return the name of the function that `node` calls, or else its kind."""
    return node.value if node.kind == "call" else node.kind


def _differentiate(
    node: FormulaNode, variable: FormulaNode, fitted_transforms: FittedTransforms
) -> Derivative | None:
    """Return the derivative of `node` with respect to its subexpression `variable`, or None."""
    if node == variable:
        return lambda chunk: 1.0
    partials: tuple[Callable[..., Any] | None, ...]
    needs_operands = node.kind != "sum" and not node.is_call_to("I", *STANDARDIZING_FUNCTIONS)
    if node.kind == "sum":
        partials = tuple((lambda: 1.0) if sign == "+" else (lambda: -1.0) for sign in node.value)
    elif not needs_operands:
        transform: Any = fitted_transforms.get(node)  # For scale(), a `Standardizer`.
        scale = transform.scale if node.is_call_to("scale") else 1.0
        partials = (lambda: 1 / scale,)
    else:
        partials = _PARTIAL_DERIVATIVES.get(_get_operation(node), ())
    chain_factors = [
        (partial, inner_derivative)
        for partial, child in zip(partials, node.children, strict=False)
        if partial and (inner_derivative := _differentiate(child, variable, fitted_transforms))
    ]
    if not chain_factors:
        return None

    def compute_derivative(chunk: Chunk) -> Any:
        operands = [
            np.float64(child.value)
            if child.kind == "number"
            else evaluate_expression(child, chunk, fitted_transforms)
            for child in node.children * needs_operands
        ]
        derivative: Any = None
        for partial, inner_derivative in chain_factors:
            outer, inner = partial(*operands), inner_derivative(chunk)
            if node.is_call_to("ifelse"):  # The branch that is not taken may be undefined.
                summand = np.where(outer, inner, 0.0)
            else:
                summand = outer if isinstance(inner, float) and inner == 1 else outer * inner
            derivative = summand if derivative is None else derivative + summand
        return derivative

    return compute_derivative
