"""Conversion of a column of any library to floats or group codes, and dtype classification."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray, IntArray
from partialout.execution.fork_guard import validate_polars_usable
from partialout.sources import objects
from partialout.sources.base import ColumnKind, InputColumn
from partialout.sources.level_encoding import (
    EncodedColumn,
    encode_floats,
    encode_from_codes,
    encode_integers,
    encode_sortable_values,
)

_ONE_DAY = np.timedelta64(1, "D")
_LOOKUP_SAMPLE_ROW_COUNT = 20_000
_SAMPLED_OBJECT_COUNT = 5_000
_KIND_BY_PANDAS_DTYPE: frozendict[str, ColumnKind] = frozendict(
    {
        "floating": "number",
        "integer": "number",
        "boolean": "boolean",
        "categorical": "category",
        "string": "text",
    }
)


def to_input_column(name: str, values: Any) -> InputColumn:
    """Wrap `values`, a list or a pandas, polars, pyarrow or numpy column, as an `InputColumn`.

    Raise an error that names the column `name` if `values` is not one-dimensional or has an
    unsupported type.
    """
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind != "O":
        return _wrap_numpy_column(name, values)
    library = type(values).__module__.partition(".")[0]
    if is_pandas_instance(values, "Series"):
        return _wrap_pandas_column(name, values)
    if library == "pandas" and getattr(values, "ndim", 0) == getattr(values, "nlevels", 1) == 1:
        return _wrap_pandas_column(name, sys.modules["pandas"].Series(values))
    if library == "polars" and hasattr(values, "dtype"):
        return _wrap_polars_column(name, values)
    if library == "pyarrow" and hasattr(values, "null_count"):
        return _wrap_arrow_column(name, values)
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return _wrap_object_column(name, values)
    if getattr(values, "ndim", 0) == 1 and hasattr(values, "__array__"):
        if isinstance(values, np.ma.MaskedArray):
            missing_mask = np.ma.getmaskarray(values)
            return _wrap_object_column(
                name, [None if missing_mask[i] else value for i, value in enumerate(values.data)]
            )
        array = np.asarray(values)
        return (
            _wrap_object_column(name, array)
            if array.dtype.kind == "O"
            else _wrap_numpy_column(name, array)
        )
    shape_text = f" of shape {values.shape}" if hasattr(values, "shape") else ""
    suggested_fix = " From pandas, pass the frame itself." if isinstance(values, Mapping) else ""
    raise PartialOutError(
        f"{name!r} is not a column: it is of type {type(values).__name__}{shape_text}. "
        f"Give a list or a one-dimensional array, with one value for each row.{suggested_fix}",
        code="not_a_column",
    )


def is_pandas_instance(value: object, class_name: str) -> bool:
    """Return whether `value` is of the pandas class `class_name`, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, class_name))


def _wrap_numpy_column(name: str, values: NDArray[Any]) -> InputColumn:
    def to_floats() -> FloatArray:
        return np.ascontiguousarray(values, dtype=np.float64)

    row_count = len(values)
    match values.dtype.kind:
        case "f":
            is_float32 = values.dtype.itemsize < 8
            return InputColumn(
                "number", row_count, to_floats, lambda: encode_floats(name, values), is_float32
            )
        case "i" | "u":
            return InputColumn("number", row_count, to_floats, lambda: encode_integers(values))
        case "b":
            return InputColumn(
                "boolean", row_count, to_floats, lambda: _encode_booleans(to_floats())
            )
        case "M" | "m" as dtype_kind:
            if np.datetime_data(values.dtype)[0] in ("Y", "M", "ps", "fs", "as"):
                # numpy cannot divide these units by a day.
                values = values.astype(f"{dtype_kind}8[us]")
            durations = values - np.datetime64(0, "D") if dtype_kind == "M" else values
            kind: ColumnKind = "date" if dtype_kind == "M" else "number"
            return InputColumn(
                kind,
                row_count,
                lambda: durations / _ONE_DAY,
                lambda: _encode_temporal_values(values),
            )
        case "U" | "S" | "T":
            return _wrap_object_column(name, values.tolist())
    raise _make_unsupported_type_error(name, values.dtype)


def _encode_temporal_values(values: NDArray[Any]) -> EncodedColumn:
    """Return the group codes and levels of the dates or durations `values`; NaT is missing.

    If all values are whole days, they are encoded as integer day counts, which is several times
    faster than sorting them.
    """
    dtype_kind, missing_mask = values.dtype.kind, np.isnat(values)
    days = values.astype(f"{dtype_kind}8[D]")
    if not ((days == values) | missing_mask).all():
        return encode_sortable_values(values)
    codes, levels = encode_integers(days.view(np.int64), missing_mask)
    get_day_offsets = levels.get_values

    def get_values(level_codes: IntArray) -> Any:
        return (
            np.array(get_day_offsets(level_codes), days.dtype).astype(f"{dtype_kind}8[us]").tolist()
        )

    return codes, replace(levels, get_values=get_values)


def _encode_booleans(values: FloatArray) -> EncodedColumn:
    """Encode `values`, which are 0, 1 or NaN, as the levels False and True."""
    codes = np.nan_to_num(values, nan=2.0)
    return encode_from_codes(
        codes, 2, lambda level_codes: level_codes.astype(bool).tolist(), is_ordered=True
    )


def _wrap_object_column(name: str, values: Any) -> InputColumn:
    builtin_values = objects.convert_to_builtin_types(values)
    kind = objects.infer_column_kind(builtin_values)
    if kind is None:
        raise _make_unsupported_type_error(name, "values that are neither numbers nor text")

    def encode_levels() -> EncodedColumn:
        if kind == "number" and float in map(type, builtin_values):
            return encode_floats(name, objects.convert_to_floats(builtin_values))
        return objects.encode_objects(builtin_values, kind)

    to_floats = None if kind == "text" else lambda: objects.convert_to_floats(builtin_values)
    first_value = next((value for value in builtin_values if value is not None), None)
    return InputColumn(
        kind,
        len(builtin_values),
        to_floats,
        encode_levels,
        time_zone=getattr(first_value, "tzinfo", None),
    )


def _wrap_arrow_column(name: str, values: Any) -> InputColumn:
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    is_numeric = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    if is_numeric and len(chunks) == 1 and len(values) and not values.null_count:
        # A view that imports neither polars nor pandas, which `to_numpy` would.
        return _wrap_numpy_column(name, np.from_dlpack(chunks[0]))
    validate_polars_usable()
    is_categorical = pa.types.is_dictionary(values.type)
    if is_categorical and values.type.ordered:  # polars would lose the level order.
        array = values.combine_chunks() if hasattr(values, "chunks") else values
        codes = array.indices.cast("int64").fill_null(-1).to_numpy()
        levels = array.dictionary
        encoded_column = encode_from_codes(
            codes,
            len(levels),
            lambda level_codes: levels.take(level_codes).tolist(),
            is_ordered=True,
        )
        return InputColumn("category", len(values), None, lambda: encoded_column)
    try:
        series = None if pa.types.is_decimal256(values.type) else pl.Series(values)
    except pl.exceptions.PolarsError:  # A type that polars lacks, or a zone such as +05:30.
        series = None
    if series is None:
        return _wrap_object_column(name, values.to_pylist())
    column = _wrap_polars_column(name, series)
    return replace(column, kind="category", to_floats=None) if is_categorical else column


def _classify_polars_dtype(name: str, dtype: pl.DataType) -> ColumnKind:
    """Return the column kind of a polars `dtype`, raising for an unsupported one."""
    if dtype.is_numeric() or dtype in (pl.Null, pl.Duration, pl.Time):
        return "number"
    if dtype.is_temporal():
        return "date"
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return "category"
    if dtype in (pl.Boolean, pl.String):
        return "boolean" if dtype == pl.Boolean else "text"
    raise _make_unsupported_type_error(name, dtype)


def convert_polars_to_floats(series: pl.Series) -> FloatArray:
    """Convert a numeric, boolean or temporal `series` to float64. Temporal values are in days."""
    if series.dtype.is_temporal():
        unit = getattr(series.dtype, "time_unit", "D" if series.dtype == pl.Date else "ns")
        units_per_day = _ONE_DAY / np.timedelta64(1, unit)  # type: ignore[arg-type]
        return np.asarray(series.to_physical().cast(pl.Float64).to_numpy() / units_per_day)
    return (series if series.dtype == pl.Float64 else series.cast(pl.Float64)).to_numpy()


def _wrap_polars_column(name: str, series: pl.Series) -> InputColumn:
    validate_polars_usable()
    kind = _classify_polars_dtype(name, series.dtype)
    to_floats = None if kind in ("text", "category") else lambda: convert_polars_to_floats(series)
    column = InputColumn(kind, len(series), to_floats, lambda: _encode_polars_series(name, series))
    column.is_float32 = series.dtype in (pl.Float16, pl.Float32)
    if zone := getattr(series.dtype, "time_zone", None):
        column.time_zone = ZoneInfo(zone)
    if kind == "text":
        column.is_ascii = lambda: is_ascii(series)
    return column


def is_ascii(text: pl.Series) -> bool:
    return text.str.len_bytes().equals(text.str.len_chars())


def _encode_polars_series(name: str, series: pl.Series) -> EncodedColumn:
    """Return the group codes and levels of a polars `series`."""
    dtype = series.dtype
    if dtype.is_float() or dtype == pl.Null:
        return encode_floats(name, series.to_numpy())
    if dtype == pl.Boolean:
        return _encode_booleans(convert_polars_to_floats(series))
    if dtype == pl.String:
        physical_series = series.cast(pl.Categorical(pl.Categories.random())).to_physical()
    elif (physical_series := series.to_physical()).dtype in (pl.Int128, pl.UInt128):
        physical_series = physical_series.rank("dense")
    missing_mask = physical_series.is_null().to_numpy() if physical_series.has_nulls() else None
    codes, levels = encode_integers(physical_series.fill_null(0).to_numpy(), missing_mask)

    def get_values(level_codes: IntArray) -> list[Any]:
        """Return the value of each of `level_codes`, read from a row of `series` with that code.

        The first `_LOOKUP_SAMPLE_ROW_COUNT` rows are searched before the whole column.
        """
        row_by_code = np.full(levels.level_count + 1, -1)
        for scanned_codes in (codes[:_LOOKUP_SAMPLE_ROW_COUNT], codes):
            row_by_code[scanned_codes] = np.arange(len(scanned_codes))
            if (row_by_code[level_codes] >= 0).all():
                break
        return series.gather(row_by_code[level_codes]).to_list()

    is_ordered = levels.is_ordered and not isinstance(dtype, pl.Categorical | pl.String)
    return codes, replace(levels, get_values=get_values, is_ordered=is_ordered)


def _wrap_pandas_column(name: str, series: Any) -> InputColumn:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _wrap_numpy_column(name, series.to_numpy())
    pd = sys.modules["pandas"]
    if isinstance(dtype, pd.ArrowDtype):
        return _wrap_arrow_column(name, pa.array(series))
    if isinstance(dtype, pd.SparseDtype):
        return _wrap_pandas_column(name, series.sparse.to_dense())
    if isinstance(dtype, pd.PeriodDtype):
        column = _wrap_numpy_column(name, series.dt.to_timestamp().to_numpy())
        return replace(column, encode_levels=lambda: _factorize_pandas_series(series))
    if isinstance(dtype, pd.DatetimeTZDtype):
        column = _wrap_numpy_column(name, series.dt.tz_convert(None).to_numpy())
        return replace(
            column, encode_levels=lambda: _factorize_pandas_series(series), time_zone=dtype.tz
        )
    kind = _KIND_BY_PANDAS_DTYPE.get(pd.api.types.infer_dtype(series, skipna=True))
    if kind is None or (kind == "number" and dtype.kind == "O"):
        return _wrap_object_column(name, series.tolist())
    is_float32 = dtype.kind == "f" and getattr(dtype, "itemsize", 8) < 8

    def to_floats() -> FloatArray:
        return np.asarray(series.to_numpy(dtype=np.float64, na_value=np.nan))

    def encode_levels() -> EncodedColumn:
        if dtype.kind == "f":
            return encode_floats(name, series.to_numpy(dtype.numpy_dtype, na_value=np.nan))
        return _factorize_pandas_series(series, sort=kind != "text")

    is_arrow_text = kind == "text" and getattr(dtype, "storage", None) == "pyarrow"
    return InputColumn(
        kind,
        len(series),
        None if kind in ("text", "category") else to_floats,
        encode_levels,
        is_float32,
        is_ascii=partial(_is_arrow_ascii, series) if is_arrow_text else None,
    )


def _is_arrow_ascii(series: Any) -> bool:
    # At module level, because cloudpickle cannot serialize a closure over a lazy import.
    return bool(pc.all(pc.string_is_ascii(pa.array(series))).as_py())


def _factorize_pandas_series(series: Any, *, sort: bool = True) -> EncodedColumn:
    """Return the group codes and levels of a pandas `series`.

    A categorical series keeps its own codes. Any other series is coded in ascending order if `sort`
    is true, and otherwise in order of appearance. The levels are marked as ordered if `sort` is
    true.
    """
    if series.dtype == "category":
        codes, distinct_values = series.cat.codes.to_numpy(), series.cat.categories
    elif series.dtype == object and (references := _find_shared_objects(series)) is not None:
        object_codes, object_rows = references
        codes, distinct_values = series.iloc[object_rows].factorize(sort=sort)
        codes = codes.take(object_codes)
    else:
        codes, distinct_values = series.factorize(sort=sort)
    return encode_from_codes(
        codes,
        len(distinct_values),
        lambda level_codes: distinct_values[level_codes].tolist(),
        is_ordered=sort,
    )


def _find_shared_objects(series: Any) -> tuple[IntArray, IntArray] | None:
    """Return each row's index among the distinct objects of `series`, and a row of each object.

    File readers create one object for each distinct text. Hashing the objects' addresses is several
    times faster than hashing the texts, and releases the interpreter lock. Return None if `series`
    is short, or if a sample of its rows repeats few objects.
    """
    if len(series) < 10 * _SAMPLED_OBJECT_COUNT:
        return None
    addresses = np.frombuffer(series.to_numpy().tobytes(), np.intp)
    sampled_addresses = addresses[:: len(series) // _SAMPLED_OBJECT_COUNT]
    if len(np.unique(sampled_addresses)) > 0.9 * len(sampled_addresses):
        return None
    object_codes, distinct_addresses = sys.modules["pandas"].factorize(addresses)
    object_rows = np.empty(len(distinct_addresses), np.intp)
    object_rows[object_codes] = np.arange(len(series))
    return object_codes, object_rows


def _make_unsupported_type_error(name: str, dtype: object) -> PartialOutError:
    return PartialOutError(
        f"{name!r} holds {dtype}, which a model cannot use. Convert it to numbers, dates or text.",
        code="unsupported_column_type",
    )
