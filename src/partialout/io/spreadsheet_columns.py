"""A sheet's column, whose cells each have a type. Only text cells go through type inference."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time
from functools import reduce
from typing import Any

import polars as pl

from partialout.column_names import ColumnUse
from partialout.io.column_formats import (
    ColumnFormat,
    FormatHints,
    convert_if_lossless,
    convert_text_column,
)
from partialout.io.text_column import Cell, RowNumberLookup, TextColumn, resolve_na_markers
from partialout.io.type_inference import MAX_EXACT_INTEGER, TypeEvidence, collect_type_evidence


class Percentage(float):
    """A number that is formatted as a percentage, in percentage points."""


class DurationDays(float):
    """A duration or a time of day, in days."""


type CellValue = str | float | bool | date | None

_DTYPE_BY_CELL_TYPE = frozendict[type, pl.DataType](
    {
        str: pl.String(),
        bool: pl.Boolean(),
        int: pl.Float64(),
        float: pl.Float64(),
        Percentage: pl.Float64(),
        DurationDays: pl.Float64(),
        date: pl.Datetime("us"),
        datetime: pl.Datetime("us"),
    }
)


def format_cell(value: CellValue, with_time: bool = False) -> str:
    """Format the cell `value` as text for a header, a label, a message or a comparison with `na`.

    None becomes "". A date at midnight has no time of day, unless `with_time` is true.
    """
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float():
            digits = str(int(value)) if value.is_integer() else repr(value)
            return f"{digits}%" if isinstance(value, Percentage) else digits
        case date():
            text = str(value) if isinstance(value, datetime) else f"{value} 00:00:00"
            return text if with_time else text.removesuffix(" 00:00:00")
    return str(value)


class SheetColumn:
    """The data cells of one column. Cells that match `na` are missing, whatever their type."""

    def __init__(
        self, cells: Sequence[CellValue], na: Sequence[str] | None, get_row_number: RowNumberLookup
    ) -> None:
        if na:
            na_markers = set(resolve_na_markers(na))
            na_markers |= {marker.removesuffix(" 00:00:00") for marker in na_markers}
            cells = [
                cell if type(cell) is str or format_cell(cell) not in na_markers else None
                for cell in cells
            ]
        self._cells, self._get_row_number = cells, get_row_number
        self.cell_types: set[type] = set(map(type, cells)) - {type(None)}
        types_by_dtype = defaultdict(set)
        for cell_type in self.cell_types:
            types_by_dtype[_DTYPE_BY_CELL_TYPE[cell_type]].add(cell_type)
        self._series_by_dtype = {
            dtype: self._select_cells(types, dtype) for dtype, types in types_by_dtype.items()
        }
        """For each dtype that occurs except String, its cells, with null in the other rows."""
        text = self._series_by_dtype.pop(pl.String(), None)
        self._text_column = None if text is None else TextColumn(text, na, get_row_number)

    def _select_cells(self, types: set[type], dtype: pl.DataType) -> pl.Series:
        """Return the cells whose type is in `types` as a series of `dtype`, with null elsewhere."""
        cells: Sequence[Any] = self._cells
        if types != self.cell_types:
            cells = [cell if type(cell) in types else None for cell in cells]
        if types == {date}:
            return pl.Series(cells, dtype=pl.Date).cast(dtype)
        if date in types:
            cells = [
                datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells
            ]
        return pl.Series(cells, dtype=dtype)

    def collect_evidence(self, use: ColumnUse) -> TypeEvidence:
        """Return the merged type evidence of the column's text and non-text cells.

        For each key of `first_cells`, the merged evidence keeps the cell with the lowest row
        number.
        """
        partial_evidences = [
            self._collect_typed_evidence(typed_values)
            for typed_values in self._series_by_dtype.values()
        ]
        partial_evidences += (
            [collect_type_evidence(self._text_column, use)] if self._text_column else []
        )
        merged_evidence = sum(partial_evidences, TypeEvidence())
        first_cells = {
            key: min(
                evidence.first_cells[key]
                for evidence in partial_evidences
                if key in evidence.first_cells
            )
            for key in merged_evidence.first_cells
        }
        return replace(merged_evidence, first_cells=first_cells)

    def _collect_typed_evidence(self, values: pl.Series) -> TypeEvidence:
        """Return the type evidence of `values`, the column's numeric, boolean or datetime cells.

        These cells are already typed, so they do not constrain the decimal mark or the date order.
        """
        filled_count, is_filled = values.count(), values.is_not_null()
        distinct_values = frozenset(values.drop_nulls().head(500).to_list())
        if values.dtype != pl.Float64:
            masks = dict.fromkeys(("not code", "not integer", "not number"), is_filled)
            evidence = TypeEvidence(
                filled_count, example_words=frozenset(map(format_cell, distinct_values))
            )
            if values.dtype == pl.Boolean:
                first_cells = self._find_first_cells(masks | {"not date": is_filled})
                return replace(evidence, boolean_count=filled_count, first_cells=first_cells)
            masks |= {"not boolean": is_filled, "time": values != values.dt.truncate("1d")}
            return replace(
                evidence, date_count=filled_count, first_cells=self._find_first_cells(masks)
            )
        is_fraction, unit_masks = values != values.floor(), {"": values != 0}
        if Percentage in self.cell_types:
            is_percentage = pl.Series([type(cell) is Percentage for cell in self._cells])
            is_fraction |= is_percentage
            unit_masks = {"": unit_masks[""] & ~is_percentage, "%": unit_masks[""] & is_percentage}
        masks = {
            "not code": is_filled,
            "number": is_filled,
            "fraction": is_fraction,
            "not integer": is_fraction | (values.abs() > MAX_EXACT_INTEGER),
        }
        first_cells, unit_cells = self._find_first_cells(masks), self._find_first_cells(unit_masks)
        return TypeEvidence(
            filled_count,
            filled_count,
            first_cells=first_cells,
            first_cell_by_unit=unit_cells,
            example_numbers=distinct_values,
        )

    def _find_first_cells(self, masks: dict[str, pl.Series]) -> dict[str, Cell]:
        """Return the first cell that each mask selects, omitting masks that select none."""
        first_index_by_key = {key: mask.arg_max() or 0 for key, mask in masks.items() if mask.any()}
        return {
            key: Cell(self._get_row_number(i), format_cell(self._cells[i]))
            for key, i in first_index_by_key.items()
        }

    def convert_cells(self, column_format: ColumnFormat) -> pl.Series:
        """Return all cells as one series in `column_format`, with null for missing cells.

        `column_format` must have been inferred from the result of `collect_evidence`. In the "text"
        format, a column that has only numeric cells without percentages, or only dates without
        times, keeps that type.
        """
        if column_format.value_format == "text":
            if self._text_column and not self._series_by_dtype:
                return self._text_column.text
            uniform_values = None if self._has_text else self._get_uniform_values()
            if uniform_values is not None and uniform_values.dtype not in (pl.Boolean, pl.Datetime):
                return uniform_values
            text = self.format_cells()
            if self._text_column is None:
                return text
            return self._text_column.text.zip_with(self._text_column.raw_text.is_not_null(), text)
        typed_series_list = list(self._series_by_dtype.values())
        if self._text_column and (self._has_text or not typed_series_list):
            typed_series_list.append(convert_text_column(self._text_column, column_format))
        if column_format.value_format == "integer":
            # Coalescing in Float64 would round a long identifier that is stored as text.
            typed_series_list = [series.cast(pl.Int64) for series in typed_series_list]
        if not typed_series_list:
            return pl.repeat(None, len(self._cells), dtype=pl.Float64, eager=True)
        return _cast_to_date_if_lossless(reduce(pl.Series.fill_null, typed_series_list))

    def to_series(self, hints: FormatHints) -> pl.Series:
        """Return the cells as numbers, dates or booleans if that is lossless, else as text.

        Text cells are parsed where possible, and `hints` resolve an ambiguous decimal mark or date
        order.
        """
        parsed_text = (
            convert_if_lossless(self._text_column.raw_text, (), hints)
            if self._text_column
            else None
        )
        if parsed_text is not None and not self._series_by_dtype:
            return parsed_text
        uniform_values = self._get_uniform_values()
        if uniform_values is None or parsed_text is None:
            return self.format_cells() if uniform_values is None else uniform_values
        for dtypes in ((pl.Int64, pl.Float64), (pl.Date, pl.Datetime), (pl.Boolean,)):
            if uniform_values.dtype in dtypes and parsed_text.dtype in dtypes:
                return uniform_values.fill_null(parsed_text)
        return self.format_cells()

    def to_numbers_or_text(self) -> pl.Series:
        """Return Float64 values if all non-empty cells are numeric, and text otherwise."""
        if self._text_column is None and self._series_by_dtype.keys() == {pl.Float64()}:
            return self._series_by_dtype[pl.Float64()]
        return self.format_cells()

    def format_cells(self) -> pl.Series:
        """Return the cells as text. If any date has a time of day, all are written with one."""
        dates = self._series_by_dtype.get(pl.Datetime("us"))
        with_time = dates is not None and _cast_to_date_if_lossless(dates).dtype == pl.Datetime
        return pl.Series(
            [format_cell(cell, with_time) or None for cell in self._cells], dtype=pl.String
        )

    @property
    def _has_text(self) -> bool:
        return self._text_column is not None and self._text_column.text.count() > 0

    def _get_uniform_values(self) -> pl.Series | None:
        """Return the non-text cells as one series, with null in the other rows.

        Numbers become Int64 if all are exact integers, and datetimes become Date if all are at
        midnight. Return None if there are no non-text cells, if their dtypes differ, or if any is a
        percentage.
        """
        if len(self._series_by_dtype) != 1 or Percentage in self.cell_types:
            return None
        (values,) = self._series_by_dtype.values()
        if values.dtype != pl.Float64:
            return _cast_to_date_if_lossless(values)
        is_integer = ((values == values.floor()) & (values.abs() <= MAX_EXACT_INTEGER)).all()
        return values.cast(pl.Int64) if is_integer else values


def _cast_to_date_if_lossless(values: pl.Series) -> pl.Series:
    """Cast `values` to Date if all are datetimes at midnight; else return them unchanged."""
    is_date = values.dtype == pl.Datetime and (values == values.dt.truncate("1d")).all()
    return values.cast(pl.Date) if is_date else values
