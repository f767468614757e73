"""Matching of user-supplied names to the data's columns, and quoting of names in formulas."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal
from unicodedata import normalize
lazy from difflib import get_close_matches

from partialout.exceptions import PartialOutError
from partialout.text_formatting import format_list

type ColumnUse = Literal["number", "outcome", "label", "auto"]
"""How the model uses a column.

"number" is for arithmetic, and "label" only distinguishes groups. "auto" follows the column's own
type. "outcome" is numeric, or text with two levels.
"""

DATE_PART_FUNCTIONS = ("year", "quarter", "month", "weekday")
LABEL_FUNCTIONS = ("lower", "exact")
_DERIVED_COLUMN_PATTERN = re.compile(
    rf"({'|'.join(DATE_PART_FUNCTIONS + LABEL_FUNCTIONS)})\((.+)\)", re.DOTALL
)
_MIN_INDEXED_COLUMNS = 200
_index_cache: tuple[Sequence[str], dict[str, int]] = ((), {})
_STATA_OPERATOR_PATTERN = re.compile(r"(i|ib\d+|c|[lf]\d*|d)\.(.+)", re.IGNORECASE)


class ComputedName(str):
    """The name of a grouping that is computed from an expression, such as `cut(age, [30, 50])`."""

    __slots__ = ("expression", "input_uses")

    expression: Any
    """The syntax tree that defines the grouping."""
    input_uses: Mapping[str, ColumnUse]
    """The columns that `expression` reads."""


def parse_derived_name(name: str, columns: Sequence[str]) -> tuple[str, str] | None:
    """Split a `name` such as `month(date)` into its function and column.

    Return None if `name` has another form or is itself one of `columns`.
    """
    match = _DERIVED_COLUMN_PATTERN.fullmatch(name) if name.endswith(")") else None
    return (match[1], match[2]) if match and not has_column(name, columns) else None


def has_column(name: str, columns: Sequence[str]) -> bool:
    """Return whether `name` is in `columns`, ignoring letter case and extra whitespace."""
    return (
        _find_cached_index(name, columns) is not None
        or name in columns
        or normalize_name(name) in map(normalize_name, columns)
    )


def _find_cached_index(name: str, columns: Sequence[str]) -> int | None:
    """Return the index of a unique exact match of `name` in a long `columns`, or else None.

    The last such sequence is indexed, so that finding all of its names takes linear time.
    """
    global _index_cache
    if len(columns) < _MIN_INDEXED_COLUMNS:
        return None
    cached_columns, index_by_name = _index_cache
    if cached_columns is not columns:
        counts = Counter(columns)
        index_by_name = {column: i for i, column in enumerate(columns) if counts[column] == 1}
        _index_cache = columns, index_by_name
    index = index_by_name.get(name)
    return index if index is not None and name in columns[index : index + 1] else None


def resolve_stored_columns(
    uses: Mapping[str, ColumnUse], columns: Sequence[str]
) -> dict[str, ColumnUse]:
    """Map each stored column that must be read for the names in `uses` to its `ColumnUse`.

    A derived name such as `month(date)` requires the column `date`, and a `ComputedName` its
    inputs. A combination `a^b` whose use is "label" requires both `a` and `b`. A name that is
    itself one of `columns` is not decomposed. If a column is required both directly and indirectly,
    its direct use is kept unless that is "label".
    """
    direct_uses: dict[str, ColumnUse] = {}
    implied_uses: dict[str, ColumnUse] = {}
    for name, use in uses.items():
        if isinstance(name, ComputedName) and not has_column(name, columns):
            implied_uses |= resolve_stored_columns(name.input_uses, columns)
        elif use == "label" and len(component_names := split_combined_name(name, columns)) > 1:
            implied_uses = (
                resolve_stored_columns(dict.fromkeys(component_names, use), columns) | implied_uses
            )
        elif function_and_column := parse_derived_name(name, columns):
            implied_uses[function_and_column[1]] = (
                "auto" if function_and_column[0] in DATE_PART_FUNCTIONS else "label"
            )
        else:
            direct_uses[name] = use
    return direct_uses | {
        name: use for name, use in implied_uses.items() if direct_uses.get(name, "label") == "label"
    }


def split_combined_name(name: str, columns: Sequence[str]) -> tuple[str, ...]:
    """Split a combination such as `firm^post` into its distinct column names.

    Return `(name,)` if `name` has no `^` or is itself one of `columns`.
    """
    if "^" not in name or has_column(name, columns):
        return (name,)
    return tuple(dict.fromkeys(component.strip().strip("`") for component in name.split("^")))


def normalize_name(name: str) -> str:
    """Return `name` in NFC form, case-folded and with whitespace collapsed."""
    return " ".join(normalize("NFC", name).split()).casefold()


def find_column_index(name: str, columns: Sequence[str]) -> int:
    """Return the index of the column that matches `name`, or raise if none or several match.

    A unique exact match is preferred. Otherwise names are compared without surrounding whitespace
    and, if none matches, after `normalize_name`. The error for an unknown `name` suggests a fix.
    """
    if (index := _find_cached_index(name, columns)) is not None:
        return index
    if columns.count(name) == 1:
        return columns.index(name)
    matching_indices = [i for i, column in enumerate(columns) if column.strip() == name.strip()]
    matching_indices = matching_indices or [
        i for i, column in enumerate(columns) if normalize_name(column) == normalize_name(name)
    ]
    if len(matching_indices) == 1:
        return matching_indices[0]
    if matching_indices:
        match_list = format_list(f"{columns[i]!r} (column {i + 1})" for i in matching_indices)
        raise PartialOutError(
            f"More than one column matches {name!r}: {match_list}. Rename all but one of them.",
            code="ambiguous_column",
        )
    column_by_normalized_name = {normalize_name(column): column for column in columns}
    suggestions = [
        repr(column_by_normalized_name[close_match])
        for close_match in get_close_matches(normalize_name(name), column_by_normalized_name)
    ]
    component_names = re.split(r"[+^:*,]", name)
    if len(component_names) > 1 and all(
        normalize_name(component) in column_by_normalized_name for component in component_names
    ):
        hint = "Give several columns as a list. A combination, a^b, goes in a formula or cluster."
    elif (stata_match := _STATA_OPERATOR_PATTERN.fullmatch(name)) and normalize_name(
        stata_match[2]
    ) in column_by_normalized_name:
        hint = _format_stata_hint(stata_match[1].lower(), quote_column_name(stata_match[2]))
    elif not columns:
        hint = "The data has no columns."
    elif suggestions:
        hint = f"Did you mean {format_list(suggestions, conjunction='or')}?"
    else:
        hint = f"The columns are {format_list(map(repr, columns), max_items=12)}."
    raise PartialOutError(
        f"There is no column named {name!r}. {hint}", column=name, code="unknown_column"
    )


def _format_stata_hint(operator: str, name: str) -> str:
    """Return a hint that translates a Stata operator, as in `i.g` or `L.x`, to formula syntax."""
    operand = operator.lstrip("iblf")
    match operator[0]:
        case "i":
            return f"For a dummy for each level, write C({name}{operand and f', ref={operand}'})."
        case "c":
            return f"A column of numbers enters as it is: write {name}."
        case "l":
            expression = f"lag({name}{operand and f', {operand}'})"
        case "f":
            expression = f"lag({name}, -{operand or 1})"
        case _:
            expression = f"I({name} - lag({name}))"
    return f"Write {expression}, and name the time and any units with time= and panel=."


def quote_column_name(name: str) -> str:
    """Return the column `name` as it must be written in a formula.

    An identifier is returned unchanged, unless it spells True or False. A name that contains a
    backtick is wrapped in `Q()`, and any other name is enclosed in backticks.
    """
    if "`" in name:
        return f"Q({_quote_string_literal(name)})"
    return name if name.isidentifier() and name.title() not in ("True", "False") else f"`{name}`"


def format_level_indicator(name: str, level: str) -> str:
    """Return the formula term for the indicator that column `name` equals `level`."""
    return f"I({quote_column_name(name)} == {_quote_string_literal(level)})"


def _quote_string_literal(text: str) -> str:
    """Enclose `text` in double quotes, or in single quotes if it contains a double quote."""
    return f"'{text}'" if '"' in text else f'"{text}"'


def read_arrow_variable_labels(schema: Any) -> Mapping[str, str]:
    """Return the variable labels in the `label` metadata of the fields of an Arrow `schema`."""
    encoded_labels = {field.name: (field.metadata or {}).get(b"label") for field in schema}
    return {name: label.decode(errors="replace") for name, label in encoded_labels.items() if label}
