"""The selection of many columns, by name or by regular expression."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence

from partialout.column_names import normalize_name
from partialout.exceptions import PartialOutError
from partialout.formula.arguments import parse_column_name, parse_column_names
from partialout.text_formatting import format_list

type ColumnSelection = str | int | re.Pattern[str] | Iterable[Hashable] | None
"""One column name or compiled regular expression, or several."""


def select_columns(
    selection: ColumnSelection,
    parameter: str,
    get_data_columns: Callable[[], Sequence[str]],
    excluded_names: Iterable[str],
) -> list[str]:
    """Return the distinct column names in `selection`, the value of the keyword `parameter`.

    A pattern stands for the columns in whose name it is found, in the data's order, except
    `excluded_names`. `get_data_columns` is called only if there is a pattern. Raise
    `PartialOutError` if a pattern matches no column.
    """
    is_collection = isinstance(selection, Iterable) and not isinstance(selection, str)
    if not (is_collection or isinstance(selection, re.Pattern)):
        return parse_column_names(selection, parameter)
    items = list(selection) if is_collection else [selection]  # type: ignore[arg-type]
    data_columns = get_data_columns() if any(isinstance(i, re.Pattern) for i in items) else ()
    excluded_keys = set(map(normalize_name, excluded_names))
    names = []
    for item in items:
        if not isinstance(item, re.Pattern):
            names.append(parse_column_name(item, parameter))
        elif matches := [
            name
            for name in data_columns
            if name.strip() and item.search(name) and normalize_name(name) not in excluded_keys
        ]:
            names += matches
        else:
            raise PartialOutError(
                f"A pattern in {parameter} matches no column outside the controls. The columns "
                f"are {format_list(map(repr, data_columns), max_items=12)}.",
                code="unknown_column",
            )
    return list(dict.fromkeys(names))
