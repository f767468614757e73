"""Escaping and quoting of user-supplied names and values, for output and `where` conditions."""

from math import isfinite

from partialout.exceptions import PartialOutError
from partialout.rendering.symbols import escape_control_characters
from partialout.text_formatting import format_list, format_python_call
lazy from partialout.column_names import quote_column_name
lazy from partialout.formula.parser import COMPARISON_OPERATORS
lazy from partialout.validation import validate_choice

__all__ = [
    "escape_control_characters",
    "format_comparison",
    "format_list",
    "format_python_call",
    "quote_column_name",
]


def format_comparison(column: str, sign: str, value: str | float) -> str:
    """Return the `where` condition that compares `column` to `value` with the operator `sign`.

    Raise if `sign` is not a comparison operator, if `value` is a non-finite number, or if either
    operand has too many kinds of quotation mark to be quoted.
    """
    validate_choice("sign", sign, COMPARISON_OPERATORS)
    if isinstance(value, str):
        literal = f"'{value}'" if '"' in value else f'"{value}"'
    elif isfinite(value):
        literal = repr(float(value)).removesuffix(".0")
    else:
        raise PartialOutError(
            f"The value to compare {column!r} with must be finite; got {value}.",
            column=column,
            code="invalid_comparison",
        )
    # The syntax has no escape sequences, so text with every quote character cannot be quoted.
    for text, quote_characters in ((column, "`'\""), (literal[1:-1], "'\"")):
        if all(quote in text for quote in quote_characters):
            raise PartialOutError(
                f"Cannot filter rows by {text!r}, because it contains several kinds of quotation "
                "mark. Change it in the data.",
                column=column,
                code="invalid_comparison",
            )
    return f"{quote_column_name(column)} {sign} {literal}"
