"""Conversion of a result's attributes and table to built-in types, for JSON and Excel."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.rendering.documents.model import Table
from partialout.rendering.numbers import format_number_column

_JSON_SCALAR_TYPES = (str, int, float, np.number, np.bool_, type(None))


def serialize_result(result: object, keys: Iterable[str]) -> dict[str, Any]:
    """Return a dict of JSON values: the attributes `keys` of `result`, then its table's rows.

    The rows have the key "table", which is absent if `result` has no table or an empty one.
    """
    value_by_key = {key: to_json_value(getattr(result, key)) for key in keys}
    return value_by_key | (
        {"table": table_rows} if (table_rows := serialize_table_rows(result)) else {}
    )


def serialize_table_rows(result: object) -> list[dict[str, Any]]:
    """Return the rows of `result.table` as dicts of JSON values; empty if there is no table."""
    return serialize_frame_rows(getattr(result, "table", None))


def serialize_frame_rows(frame: object) -> list[dict[str, Any]]:
    """Return the rows of `frame` as dicts of JSON values; empty if `frame` is None."""
    values_by_column = _extract_table_columns(frame)
    return [
        dict(zip(values_by_column, map(to_json_value, row), strict=True))
        for row in zip(*values_by_column.values(), strict=True)
    ]


def format_result_table(result: object) -> Table:
    """Return `result.table` as a `Table` of strings, with float columns rounded and right-aligned.

    Raise `PartialOutError` if `result` has no table.
    """
    if not (values_by_column := _extract_table_columns(getattr(result, "table", None))):
        raise PartialOutError(
            "This result has no table. Use to_latex() or to_html() for its text.",
            code="result_has_no_table",
        )
    numeric_flags = [
        all(isinstance(value, float) for value in column_values)
        for column_values in values_by_column.values()
    ]
    formatted_columns = [
        format_number_column(column_values) if is_numeric else list(map(str, column_values))
        for column_values, is_numeric in zip(values_by_column.values(), numeric_flags, strict=True)
    ]
    alignments = "".join("r" if is_numeric else "l" for is_numeric in numeric_flags)
    return Table(list(values_by_column), list(zip(*formatted_columns, strict=True)), alignments)


def _extract_table_columns(table: Any) -> dict[str, list[Any]]:
    """Return the columns of `table` (pandas, polars or Arrow) as lists, keyed by name.

    The dict is empty if `table` is None.
    """
    if hasattr(table, "to_pydict"):  # An Arrow table.
        return dict(table.to_pydict())
    return {} if table is None else {str(name): table[name].to_list() for name in table.columns}


def to_json_value(value: object) -> object:
    """Convert `value` for strict JSON: NaN to None, and infinity to "Infinity" or "-Infinity".

    pandas' NA and NaT also become None. Lists, tuples and dicts are converted recursively, and any
    other type that JSON lacks becomes a string.
    """
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(to_json_value, value))
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
        return None
    return value if isinstance(value, _JSON_SCALAR_TYPES) else str(value)
