"""Validation of arguments, with one message form: the parameter, its constraint and its value."""

import reprlib
from collections.abc import Collection
from math import inf, isfinite
from numbers import Integral, Real

from partialout.exceptions import ParameterError
from partialout.text_formatting import format_list

_MAX_LISTED_CHOICES = 20
_SHORT_REPR = reprlib.Repr(maxstring=60, maxother=60)


def make_parameter_error(
    parameter: str, constraint: str, value: object, fix: str = ""
) -> ParameterError:
    """Return the error "`parameter` must be `constraint`; got `value`.", followed by `fix`."""
    text = _SHORT_REPR.repr(value)
    if "\n" in text or hasattr(value, "columns"):  # A frame or an array would print its rows.
        text = f"a value of type {type(value).__name__}"
    message = f"{parameter} must be {constraint}; got {text}. {fix}".rstrip()
    error = ParameterError(message, code="invalid_parameter")
    error.parameter = parameter
    return error


def validate_integer(
    parameter: str, value: object, minimum: int = 0, maximum: int | None = None, fix: str = ""
) -> int:
    """Return `value` as an int, or raise if it is a bool or no integer in [minimum, maximum]."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        integer = int(value)
        if minimum <= integer and (maximum is None or integer <= maximum):
            return integer
    bounds = f">= {minimum}" if maximum is None else f"in [{minimum}, {maximum}]"
    raise make_parameter_error(parameter, f"an integer {bounds}", value, fix)


def validate_number(
    parameter: str,
    value: object,
    minimum: float = -inf,
    maximum: float = inf,
    *,
    inclusive: bool = True,
    fix: str = "",
) -> float:
    """Return `value` as a float, or raise unless it is a finite number within the bounds.

    `inclusive` says whether `minimum` and `maximum` themselves are allowed.
    """
    if isinstance(value, Real) and not isinstance(value, bool) and isfinite(number := float(value)):
        on_boundary = number in (minimum, maximum)
        if minimum < number < maximum or (inclusive and on_boundary):
            return number
    if isfinite(maximum):
        opening, closing = "[]" if inclusive else "()"
        constraint = f"a number in {opening}{minimum:g}, {maximum:g}{closing}"
    elif isfinite(minimum):
        constraint = f"a number {'>=' if inclusive else '>'} {minimum:g}"
    else:
        constraint = "a finite number"
    raise make_parameter_error(parameter, constraint, value, fix)


def validate_choice[Choice: str](
    parameter: str, value: object, choices: Collection[Choice], fix: str = ""
) -> Choice:
    """Return the element of `choices` that equals `value`, or raise an error that lists them."""
    for choice in choices:
        if isinstance(value, str) and value == choice:
            return choice
    constraint = format_list(map(repr, choices), _MAX_LISTED_CHOICES, "or")
    raise make_parameter_error(parameter, constraint, value, fix)
