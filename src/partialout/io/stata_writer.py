"""The writer for Stata .dta files, with conversion to Stata's variable names and types."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import polars as pl
import pyreadstat

from partialout.exceptions import PartialOutError
from partialout.io.table import TableFile
from partialout.io.type_inference import MAX_EXACT_INTEGER

_RESERVED_NAME_PATTERN = re.compile(
    "_all|_b|byte|_coef|_cons|double|float|if|in|int|long|_n|_N|_pi|_pred|_rc|_se|_skip|using|with"
    r"|strL|str\d+"
)
_STATA_VERSION = 14  # Format 118 opens in all later editions; 119 needs Stata/MP.
_MAX_NAME_LENGTH = 32
_MAX_LABEL_LENGTH = 80
_MAX_STATA_LONG = 2_147_483_620


def write_stata(
    frame: pl.DataFrame, path: Path, source: TableFile | None, new_columns: Collection[str]
) -> None:
    """Write `frame` to `path` as a Stata file, with the labels and formats of `source`, if given.

    `new_columns` inherit no value labels, display formats or missing codes. A name that Stata does
    not allow is sanitized, and the original name becomes the variable label unless `source` has a
    label for it. Raise `PartialOutError` if the format cannot store `frame`.
    """
    stata_names = _sanitize_variable_names(frame.columns)
    variable_labels = {name: name for name, stata_name in stata_names.items() if name != stata_name}
    series_by_name = {column.name: _to_stata_dtype(column.alias("")) for column in frame}
    original_names = [name for name in stata_names if name not in new_columns]
    value_labels: dict[str, Mapping[Any, str]] = {}
    missing_codes, display_formats = {}, {}
    if source:
        variable_labels |= source.variable_labels
        value_labels = {
            name: _select_integer_labels(source.value_labels.get(name, {}))
            for name in original_names
        }
        if stata_columns := source.read_stata_columns():
            # `frame` has lost the missing codes .a to .z and the date formats, so restore them.
            stored_frame, metadata = stata_columns
            for name in original_names:
                display_format = metadata.original_variable_types.get(name)
                if display_format and stored_frame[name].dtype != pl.String:
                    display_formats[name] = display_format
                if name in metadata.missing_user_values:
                    missing_codes[name] = metadata.missing_user_values[name]
                    series_by_name[name] = stored_frame[name]
                    value_labels[name] = metadata.variable_value_labels.get(name, {})
                elif name in display_formats and series_by_name[name].dtype.is_temporal():
                    series_by_name[name] = _to_stata_dtype(stored_frame[name].cast(pl.Float64))

    def rename_keys(values_by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {
            stata_names[name]: value
            for name, value in values_by_name.items()
            if value and name in stata_names
        }

    try:
        pyreadstat.write_dta(
            pl.DataFrame({stata_names[name]: column for name, column in series_by_name.items()}),
            path,
            column_labels=rename_keys(
                {name: text[:_MAX_LABEL_LENGTH] for name, text in variable_labels.items()}
            ),
            variable_value_labels=rename_keys(value_labels),
            missing_user_values=rename_keys(missing_codes),
            variable_format=rename_keys(display_formats),
            version=_STATA_VERSION,
        )
    except (pyreadstat.PyreadstatError, pyreadstat.ReadstatError) as error:
        # If the cause is a full disk, `write_atomically` raises that error instead.
        raise PartialOutError(
            f"Stata's format cannot store this table ({error}). Write a .csv or .parquet file.",
            code="unsupported_output_data",
        ) from error


def _sanitize_variable_names(names: list[str]) -> dict[str, str]:
    """Map each of `names` to a unique, valid Stata variable name of at most 32 characters."""
    stata_names, reserved_names = {}, set(names)
    for name in names:
        stem = re.sub(r"\W+", "_", name)
        stem = stem if stem == name else stem.strip("_")
        if not stem or stem[0].isdigit() or _RESERVED_NAME_PATTERN.fullmatch(stem):
            stem = f"_{stem}"
        candidate_name, suffix_number = stem[:_MAX_NAME_LENGTH], 1
        while candidate_name != name and candidate_name in reserved_names:
            suffix_number += 1
            candidate_name = f"{stem[: _MAX_NAME_LENGTH - 6]}_{suffix_number}"
        reserved_names.add(candidate_name)
        stata_names[name] = candidate_name
    return stata_names


def _select_integer_labels(labels: Mapping[float, str]) -> dict[int, str]:
    """Return the `labels` whose codes Stata allows: integers in the range of its long type."""
    return {
        int(code): text
        for code, text in labels.items()
        if abs(code) <= _MAX_STATA_LONG and code == int(code)
    }


def _to_stata_dtype(column: pl.Series) -> pl.Series:
    """Cast `column` to a dtype that Stata can store.

    Booleans and integers in the range of Stata's long type become Int32. An integer column becomes
    strings if any magnitude is 2**53 or more. Other numbers become Float64, with null for NaN and
    infinity. A null string becomes "", and any other dtype is returned unchanged.
    """
    if column.dtype == pl.String:
        return column.fill_null("")
    if column.dtype == pl.Boolean:
        return column.cast(pl.Int32)
    if not column.dtype.is_numeric():
        return column
    float_values = column.cast(pl.Float64)
    if column.dtype.is_integer():
        if (float_values.abs() >= MAX_EXACT_INTEGER).any():
            return column.cast(pl.String).fill_null("")
        if (float_values.abs() <= _MAX_STATA_LONG).all():
            return column.cast(pl.Int32)
    return float_values.set(~float_values.is_finite(), None)  # Stata has no infinity.
