"""Columns of Python objects: lists, and pandas or Arrow columns with no native conversion."""

import sys
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from partialout.execution.blocks import FloatArray
from partialout.sources.base import ColumnKind
from partialout.sources.level_encoding import EncodedColumn, encode_from_codes, format_level

_ONE_DAY = timedelta(days=1)
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_KIND_BY_PYTHON_TYPE: tuple[tuple[Any, ColumnKind], ...] = (
    (bool, "boolean"),
    (Real | Decimal, "number"),
    (date, "date"),
    (timedelta, "number"),
    (time, "number"),
)


def convert_to_builtin_types(values: Iterable[Any]) -> list[Any]:
    """Convert numpy and pandas scalars in `values` to built-in types, with None for missing."""
    pandas = sys.modules.get("pandas")
    pandas_na, period_type = (None, ()) if pandas is None else (pandas.NA, pandas.Period)

    def convert_value(value: Any) -> Any:
        if isinstance(value, np.datetime64 | np.timedelta64):
            return value.astype(f"{value.dtype.kind}8[us]").item()
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        if isinstance(value, period_type):
            return value.start_time
        is_nan = isinstance(value, float | Decimal | datetime) and value != value  # NaN and NaT.
        return None if is_nan or value is pandas_na else value

    return [value if type(value) in (str, int) else convert_value(value) for value in values]


def infer_column_kind(builtin_values: list[Any]) -> ColumnKind | None:
    """Return the column kind of `builtin_values`, ignoring None elements.

    The kind is "text" for strings or a mix of kinds, and "number" if there is no value other than
    None. Return None if a value is complex or unhashable.
    """
    value_types = set(map(type, builtin_values)) - {type(None)}
    for base_type, kind in _KIND_BY_PYTHON_TYPE:
        if value_types and all(issubclass(value_type, base_type) for value_type in value_types):
            return kind
    if any(value_type.__hash__ is None or value_type is complex for value_type in value_types):
        return None
    return "text" if value_types else "number"


def convert_to_floats(builtin_values: list[Any]) -> FloatArray:
    """Convert `builtin_values` to a float64 array, with NaN for None.

    Dates become days since 1970, and durations and times of day become days.
    """
    return np.array(
        [value if type(value) is float else _convert_to_float(value) for value in builtin_values],
        np.float64,
    )


def _convert_to_float(value: Any) -> float:
    if value is None:
        return np.nan
    if isinstance(value, time):
        value = datetime.combine(_UNIX_EPOCH, value)
    if isinstance(value, date):
        timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
        value = (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)) - _UNIX_EPOCH
    try:
        return float(value / _ONE_DAY if isinstance(value, timedelta) else value)
    except OverflowError:
        return np.inf


def encode_objects(builtin_values: list[Any], kind: ColumnKind) -> EncodedColumn:
    """Return the group codes and levels of `builtin_values`, in which None is missing.

    If `kind` is "text" or "date", values with the same formatted label share a code. Other values
    are coded in ascending order without conversion to float, so large integers stay distinct.
    """
    distinct_values = [item for item in dict.fromkeys(builtin_values) if item is not None]
    # Items of different types share a group if their labels are equal.
    if kind in ("text", "date"):
        level_keys = list(map(format_level, distinct_values))
        level_values = list(dict.fromkeys(level_keys))
    else:
        level_keys, level_values = distinct_values, sorted(distinct_values)
    code_by_value = {value: code for code, value in enumerate(level_values)}
    code_by_item = {
        item: code_by_value[key] for item, key in zip(distinct_values, level_keys, strict=True)
    } | {None: -1}
    codes = np.fromiter(
        map(code_by_item.__getitem__, builtin_values), np.int64, len(builtin_values)
    )
    is_ordered = kind not in ("text", "date")
    return encode_from_codes(
        codes,
        len(level_values),
        lambda level_codes: [level_values[code] for code in level_codes],
        is_ordered=is_ordered,
    )
