"""`preview`: the columns, inferred types and first rows of a data file, without a model."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from partialout.exceptions import PartialOutError
from partialout.interpretation.notes import format_notes
from partialout.io.file_options import NAArgument
from partialout.io.readers import open_table
from partialout.io.table import TableFile, TypedColumns
from partialout.io.text_column import TextColumn
from partialout.io.type_inference import collect_type_evidence
from partialout.rendering.documents import Document, NoteBlock, Printable, Table
from partialout.sample.data_input import OpenedFile, resolve_file_options
from partialout.sources.level_encoding import format_level, make_natural_sort_key
from partialout.text_formatting import format_count
from partialout.validation import make_parameter_error

type ColumnKind = Literal["number", "groups", "date", "text"]
_MAX_ALWAYS_CATEGORICAL_LEVELS = 20
_MAX_LISTED_LEVELS = 500
_MAX_PRINTED_COLUMNS = 100
_MAX_PRINTED_CELL_LENGTH = 24


@dataclass(frozen=True)
class ColumnPreview:
    """The inferred type, counts and first cells of one named column of a file."""

    name: str
    """The column's name, as `fit` accepts it."""
    title: str | None
    """The variable label stored in the file, or None."""
    kind: ColumnKind
    """The inferred kind. Mostly unique strings, such as names or comments, are "text"."""
    distinct: int
    """The number of distinct non-missing values."""
    missing: int
    """The number of rows with a missing value."""
    cells: tuple[str, ...]
    """The column's first cells as text, with "" for an empty cell."""
    numeric: bool
    """Whether the values are numeric, which includes numeric codes with value labels."""
    not_positive: int
    """The number of values that are zero or negative, and so have no logarithm."""
    levels: tuple[str, ...]
    """The sorted level names of a "groups" column with at most 500 levels; otherwise empty."""
    problem: PartialOutError | None = None
    """The error that a fit would raise on reading this column, or None."""


@dataclass(frozen=True, repr=False)
class Preview(OpenedFile, Printable):
    """The result of `preview`. Pass it to `fit` as `data` to avoid reading the file again."""

    _json_keys = ("path", "sheet", "n", "notes", "row_numbers", "rows")

    columns: tuple[ColumnPreview, ...]
    """The description of each named column, in the file's order."""
    n: int
    """The number of data rows."""
    row_numbers: tuple[int, ...]
    """The 1-based row numbers in the file of the previewed `rows`."""
    notes: tuple[str, ...]
    """Notes on excluded rows and on how ambiguous columns were parsed."""
    sheets: tuple[str, ...]
    """The names of a workbook's visible sheets; empty for other formats."""
    sheet: str | None
    """The name of the sheet that was read, if the file is a workbook."""

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The first data rows, each a tuple of cells as text."""
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def build_document(self) -> Document:
        """Return a table with a row for each of the first columns, then the notes and errors."""
        columns = self.columns[:_MAX_PRINTED_COLUMNS]
        table = Table(
            ["column", "kind", "distinct", "missing", "first value"],
            [
                [
                    column.name,
                    column.kind,
                    f"{column.distinct:,}",
                    f"{column.missing:,}",
                    _format_first_value(column),
                ]
                for column in columns
            ],
            align="llrrl",
            note=f"Only the first {len(columns)} columns are listed." * (columns != self.columns),
        )
        notes = [*self.notes, *(str(column.problem) for column in columns if column.problem)]
        title = (
            f"{Path(self.path).name}: {format_count(self.n, 'row')} and "
            f"{format_count(len(self.columns), 'column')}"
        )
        return Document(title, [table, *map(NoteBlock, notes)])


def _format_first_value(column: ColumnPreview) -> str:
    """Return the first nonempty cell of `column`, truncated to `_MAX_PRINTED_CELL_LENGTH`."""
    cell = next(filter(None, column.cells), "")
    is_too_long = len(cell) > _MAX_PRINTED_CELL_LENGTH
    return f"{cell[: _MAX_PRINTED_CELL_LENGTH - 1]}…" if is_too_long else cell


def preview(
    data: str | os.PathLike[str],
    *,
    na: NAArgument = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    summary_rows: str = "auto",
    rows: int = 20,
) -> Preview:
    """Describe a file's columns and first rows as `fit` would read them.

    A column that cannot be parsed does not raise: its error is stored in its `problem` attribute.
    Unnamed columns are omitted. The file keywords `na`, `sheet`, `encoding`, `decimal` and
    `summary_rows` are those of `fit`.

    Args:
        data: The path of a file, or `"example:NAME"`.
        rows: The number of rows to show.
    """
    if not isinstance(data, str | os.PathLike):
        raise make_parameter_error("data", "the path of a file", data)
    options = resolve_file_options(data, locals())
    file = open_table(data, {}, options)
    file.column_cache = {}
    column_names = file.column_names
    read_results = _read_columns_or_errors(
        file, list(dict.fromkeys(name for name in column_names if name.strip()))
    )
    batches = file.iter_original_batches()
    first_batch = next(batches)
    row_count = first_batch.height + sum(map(len, batches))
    head_frame = first_batch.head(max(rows, 0))
    columns = tuple(
        _build_column_preview(
            file, name, read_results[name], first_batch.to_series(index), head_frame.height
        )
        for index, name in enumerate(column_names)
        if name.strip()
    )
    notes = (
        note
        for read_result in read_results.values()
        if not isinstance(read_result, Exception)
        for note in read_result.notes
    )
    row_numbers = tuple(file.get_row_numbers(np.arange(head_frame.height)).tolist())
    note_texts = tuple(format_notes(dict.fromkeys(notes)))
    return Preview(
        columns, row_count, row_numbers, note_texts, file.sheet_names, file.sheet,
        path=os.fspath(data), _options=replace(options, sheet=file.sheet), _file=file,
    )  # fmt: skip


def _read_columns_or_errors(
    file: TableFile, names: list[str]
) -> dict[str, TypedColumns | PartialOutError]:
    """Map each of `names` to a `TypedColumns` that contains it, or to its read error.

    The columns are read together, and the failing ones are isolated by bisection.
    """
    try:
        return dict.fromkeys(names, file.read_columns(dict.fromkeys(names, "auto")))
    except PartialOutError as error:
        if len(names) < 2:
            return dict.fromkeys(names, error)
    midpoint = len(names) // 2
    first_half_results = _read_columns_or_errors(file, names[:midpoint])
    return first_half_results | _read_columns_or_errors(file, names[midpoint:])


def _build_column_preview(
    file: TableFile,
    name: str,
    read_result: TypedColumns | PartialOutError,
    original_cells: pl.Series,
    row_count: int,
) -> ColumnPreview:
    """Build the preview of column `name` from its typed values or its error in `read_result`.

    `original_cells` is the column's first batch as stored in `file`. Its first `row_count` cells
    are shown.
    """
    error, value_labels = None, None
    if isinstance(read_result, PartialOutError):
        error, values = read_result, original_cells
        with suppress(PartialOutError):
            values = file.read_columns({name: "label"}).frame[name]
    else:
        values, value_labels = read_result.frame[name], file.value_labels.get(name)
    values = values.alias("")
    non_null_values = (values.fill_nan(None) if values.dtype.is_float() else values).drop_nulls()
    distinct_count = non_null_values.n_unique()
    cells = tuple(_format_preview_cell(cell) for cell in original_cells.head(row_count).to_list())
    kind = _infer_column_kind(
        non_null_values, distinct_count, value_labels, has_error=error is not None
    )
    is_numeric = kind == "number" or values.dtype.is_numeric()
    nonpositive_count = int((non_null_values <= 0).sum()) if values.dtype.is_numeric() else 0
    level_values = (
        non_null_values.unique().sort()
        if kind == "groups" and distinct_count <= _MAX_LISTED_LEVELS
        else ()
    )
    level_names = [(value_labels or {}).get(value) or format_level(value) for value in level_values]
    return ColumnPreview(
        name=name,
        title=file.variable_labels.get(name),
        kind=kind,
        distinct=distinct_count,
        missing=len(values) - len(non_null_values),
        cells=cells,
        numeric=is_numeric,
        not_positive=nonpositive_count,
        levels=tuple(
            level_names if value_labels else sorted(level_names, key=make_natural_sort_key)
        ),
        problem=error,
    )


def _infer_column_kind(
    values: pl.Series,
    distinct_count: int,
    value_labels: Mapping[float, str] | None,
    has_error: bool,
) -> ColumnKind:
    """Classify a column from its non-null `values` as "number", "groups", "date" or "text".

    Numbers are "groups" if all have an entry in `value_labels`. Strings are "groups" if
    `distinct_count` is at most 20 or at most half the number of values, and "text" otherwise. If
    `has_error` is true, the column failed to parse; its strings are then "number" if most are
    numbers and none has leading zeros, or "date" if most are dates.
    """
    dtype = values.dtype
    if dtype in (pl.Date, pl.Datetime):
        return "date"
    if dtype.is_numeric() or dtype.is_temporal() or dtype == pl.Null:
        is_labeled = (
            value_labels
            and distinct_count <= len(value_labels)
            and {*values.unique()} <= value_labels.keys()
        )
        return "groups" if is_labeled else "number"
    if has_error and dtype == pl.String:
        evidence = collect_type_evidence(TextColumn(values, None), "auto")
        if evidence.is_mostly_numbers and "padded" not in evidence.first_cells:
            return "number"
        if 2 * evidence.date_count > evidence.filled_count:
            return "date"
    if dtype.is_nested() or dtype == pl.Binary:
        return "text"
    return (
        "groups"
        if distinct_count <= max(_MAX_ALWAYS_CATEGORICAL_LEVELS, len(values) // 2)
        else "text"
    )


def _format_preview_cell(cell: object) -> str:
    """Format `cell` as text: "" for None, and at most 15 significant digits for a float."""
    return "" if cell is None else f"{cell:.15g}" if isinstance(cell, float) else str(cell)
