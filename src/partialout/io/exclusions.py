"""Detection of non-data rows below the header: unit rows, summary rows and footnotes.

Delimited text and sheets share these rules. Row numbers are 1-based, as in a spreadsheet.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Self

import numpy as np
import polars as pl

from partialout.column_names import find_column_index, has_column
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import IntArray
from partialout.io import table_layout
from partialout.io.file_options import FileOptions
from partialout.io.summary_rows.batch import MAX_KEY_COUNT, RowBatch
from partialout.io.summary_rows.detection import (
    MAX_SEARCHED_COLUMNS,
    SummaryRows,
    find_summary_rows,
)
from partialout.io.summary_rows.screening import Screen
from partialout.io.text_blocks import transpose_to_columns
from partialout.notes import Note

HEAD_ROW_COUNT = 100
_EDGE_ROW_COUNT = 50
_MAX_KEY_COLUMNS = 4
_FRACTION_PATTERN = re.compile(r"-?\d*[.,]\d+")
MAX_SHORT_TABLE_ROWS = 1000
"""The row count up to which a table is screened for summary rows in all its columns."""

type ColumnReader = Callable[[range], Iterator[tuple[IntArray, list[pl.Series]]]]
"""A generator function of column indices, which yields each block's row numbers and columns."""


@dataclass(frozen=True)
class TableTail:
    """The last non-blank rows of a file by row number, and the row at which its data ends."""

    rows: Mapping[int, table_layout.RowCells]
    stop_row: int
    """The number of the first row below the table, where the footnotes start."""

    @classmethod
    def from_rows(
        cls, rows: Sequence[table_layout.RowCells], first_row: int, column_count: int
    ) -> Self:
        """Build the tail from the consecutive `rows`, which are numbered from `first_row`."""
        filled_rows = {
            row_number: row
            for row_number, row in enumerate(rows, first_row)
            if any(map(str.strip, row))
        }
        return cls(
            filled_rows, first_row + table_layout.count_rows_before_footer(rows, column_count)
        )


class ExcludedRows:
    """The non-data rows of a table, and the notes that report them.

    `head_rows` has the non-blank rows among the first `HEAD_ROW_COUNT` below the header, by row
    number.
    """

    def __init__(
        self,
        head_rows: Mapping[int, table_layout.RowCells],
        column_names: Sequence[str],
        options: FileOptions,
        decimal_comma: bool = False,
    ) -> None:
        self._head_rows, self._decimal_comma = head_rows, decimal_comma
        self._column_indices = range(min(len(column_names), MAX_SEARCHED_COLUMNS))
        self._selected_cells = [
            (index, value)
            for name, value in options.selected_cells or ()
            if has_column(name, column_names)
            and (index := find_column_index(name, column_names)) in self._column_indices
        ]
        unit_rows = list(head_rows)[: table_layout.count_unit_rows(list(head_rows.values()))]
        self._first_rows = list(head_rows)[len(unit_rows) :][:_EDGE_ROW_COUNT]
        self.row_numbers = np.array(unit_rows, np.int64)
        """The sorted unit rows and, after `add_summary_rows`, summary rows."""
        self._notes = _make_exclusion_notes("unit_rows_excluded", unit_rows, head_rows)
        self.is_resolved = options.summary_rows == "keep"
        """Whether no search for summary rows remains to be done."""

    def _select_key_indices(self, max_count: int) -> list[int]:
        """Return the first columns without decimal fractions, which may label or group the rows."""
        columns = zip_longest(*list(self._head_rows.values())[-20:], fillvalue="")
        indices = (
            index
            for index, cells in zip(self._column_indices, columns, strict=False)
            if not any(map(_FRACTION_PATTERN.fullmatch, cells))
        )
        return list(islice(indices, max_count))

    def create_screen(self) -> Screen | None:
        """Return the screen for a long table's blocks, or None if it has no use for one."""
        if self.is_resolved or not self._first_rows:
            return None
        head = self._parse_rows({row: self._head_rows[row] for row in self._first_rows})
        return Screen(head, self._select_key_indices(_MAX_KEY_COLUMNS))

    def get_notes(self, tail: TableTail) -> list[Note]:
        """Return the notes recorded so far, followed by a note on the footnotes in `tail`, if any.

        The recorded notes report excluded unit rows, excluded summary rows, and rows that are kept
        as data despite a label such as "Total".
        """
        footnote_rows = [row for row in tail.rows if row >= tail.stop_row]
        return self._notes + _make_exclusion_notes(
            "footnote_rows_excluded", footnote_rows, tail.rows
        )

    def add_summary_rows(
        self, tail: TableTail, iter_columns: ColumnReader, screen: Screen | None
    ) -> bool:
        """Add any summary rows to `row_numbers` and the notes, and return whether there are any.

        Once `is_resolved`, this does nothing and returns False. A `screen` that has seen every
        block decides whether the rows are read. A short table is read and then screened.
        """
        if self.is_resolved:
            return False
        batches: Iterable[RowBatch] = (
            RowBatch.parse(rows, columns, self._decimal_comma)
            for rows, columns in iter_columns(self._column_indices)
        )
        has_sign = True
        if screen:
            later_rows = [row for row in tail.rows if self._first_rows[-1] < row < tail.stop_row]
            last_rows = {row: tail.rows[row] for row in later_rows[-_EDGE_ROW_COUNT:]}
            has_sign = screen.has_sign(self._parse_rows(last_rows))
        elif tail.stop_row - min(self._head_rows, default=0) <= MAX_SHORT_TABLE_ROWS:
            batch = RowBatch.concatenate(list(batches))
            batches = [batch]
            has_sign = Screen(batch, self._select_key_indices(MAX_KEY_COUNT)).has_sign(None)
        result = find_summary_rows(batches, self._selected_cells) if has_sign else SummaryRows()
        self.is_resolved = True
        if result.unproved:
            rows, label = _describe_rows(result.unproved)
            self._notes.append(Note("summary_label_used_as_data", rows=rows, label=label))
        if result.excluded:
            rows, label = _describe_rows(result.excluded)
            self._notes.append(Note("summary_rows_excluded", rows=rows, label=label))
            self.row_numbers = np.union1d(self.row_numbers, rows)
        return bool(result.excluded)

    def _parse_rows(self, cells_by_row: Mapping[int, table_layout.RowCells]) -> RowBatch:
        columns = transpose_to_columns(list(cells_by_row.values()), self._column_indices)
        row_numbers = np.array(list(cells_by_row), np.int64)
        return RowBatch.parse(row_numbers, list(columns.values()), self._decimal_comma)


def _describe_rows(batches: Sequence[RowBatch]) -> tuple[tuple[int, ...], str]:
    """Return the sorted row numbers in `batches`, and the label of the first of those rows."""
    batch = RowBatch.concatenate(batches)
    cells = batch.cells.row(int(batch.row_numbers.argmin()))
    label = table_layout.extract_row_label([cell for cell in cells if isinstance(cell, str)])
    return tuple(np.sort(batch.row_numbers).tolist()), label


def make_no_data_error(file_name: str, header_row: int) -> PartialOutError:
    """Build the error for a file with a header in `header_row` and no data rows."""
    return PartialOutError(
        f"{file_name} has column names in row {header_row} but no data under "
        "them. Check that it is the right file, and that it was saved in full.",
        code="no_data_rows",
    )


def _make_exclusion_notes(
    code: str, row_numbers: Sequence[int], cells_by_row: Mapping[int, table_layout.RowCells]
) -> list[Note]:
    """Return a list with one note `code` on `row_numbers`, or an empty list if there are none."""
    if not row_numbers:
        return []
    return [
        Note(
            code,
            rows=tuple(row_numbers),
            label=table_layout.extract_row_label(cells_by_row[row_numbers[0]]),
        )
    ]
