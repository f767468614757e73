"""Excel and OpenDocument sheets, whose numeric, date and boolean cells keep their values.

The header, units, summary rows and footnotes are found by the same code as in delimited text.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np
import polars as pl

from partialout.column_names import ColumnUse, find_column_index, has_column
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import IntArray
from partialout.io.column_formats import (
    MAX_HINT_COLUMNS,
    FormatHints,
    find_unambiguous_format,
    infer_column_format,
)
from partialout.io.exclusions import (
    HEAD_ROW_COUNT,
    MAX_SHORT_TABLE_ROWS,
    ExcludedRows,
    TableTail,
    make_no_data_error,
)
from partialout.io.file_content import FileContent
from partialout.io.file_options import FileOptions
from partialout.io.spreadsheet_columns import (
    DurationDays,
)
from partialout.io.table import TableFile, TypedColumns, deduplicate_names
from partialout.io.table_layout import MAX_TITLE_ROWS, TAIL_ROW_COUNT, find_header_row
from partialout.io.value_parsers import ValueFormat
from partialout.io.workbook import Workbook
from partialout.notes import Note


class SheetFile(TableFile):
    """A reader of one sheet of an Excel or OpenDocument workbook.

    If `options` has no sheet, the visible sheet that best matches `requested_names` is selected.
    `requested_names` also help to locate the header row.
    """

    def __init__(
        self,
        content: FileContent,
        requested_names: Collection[str],
        options: FileOptions,
    ) -> None:
        workbook, sheet = Workbook(content), options.sheet
        self.sheet_names = workbook.visible_sheet_names
        self.sheet = (
            workbook.find_sheet_with_columns(requested_names)
            if sheet is None
            else workbook.resolve_sheet_name(sheet)
        )
        self._selection_notes: list[Note] = []
        if sheet is None and (
            other_sheets := tuple(
                name for name in workbook.visible_sheet_names if name != self.sheet
            )
        ):
            self._selection_notes = [
                Note("sheet_selected", sheet=self.sheet, other_sheets=other_sheets)
            ]
        self._display_name = f"{content.name} (sheet {self.sheet!r})"
        self._grid = grid = workbook.read_grid(self.sheet)
        top_rows = grid.format_rows(grid.first_row, grid.first_row + MAX_TITLE_ROWS + 1)
        header = find_header_row(top_rows, grid.first_row, requested_names, self._display_name)
        super().__init__(content, header.names, options)
        self._header_row = header.row_number
        body_start_row = header.row_number + 1
        column_count = len(header.names)
        self._filled_rows = grid.find_filled_rows(body_start_row)
        head_rows = enumerate(
            grid.format_rows(body_start_row, body_start_row + HEAD_ROW_COUNT), body_start_row
        )
        filled_head_rows = {
            row_number: row for row_number, row in head_rows if any(map(str.strip, row))
        }
        self._excluded_rows = ExcludedRows(filled_head_rows, header.names, options)
        self._requested_names = requested_names
        body_stop_row = int(self._filled_rows.max(initial=header.row_number)) + 1
        tail_start = max(body_stop_row - TAIL_ROW_COUNT, body_start_row)
        self._tail = TableTail.from_rows(
            grid.format_rows(tail_start, body_stop_row), tail_start, column_count
        )
        self._is_short = body_stop_row - body_start_row <= MAX_SHORT_TABLE_ROWS

    def read_columns(self, column_uses: Mapping[str, ColumnUse]) -> TypedColumns:
        """Return the columns in `column_uses`, each typed for its use, together with notes.

        The notes report the sheet selection, excluded rows, column formats, times read as days and
        hidden rows that are used. Raise if a column's cells fit no format, or if it has an
        uncomputed formula other than a column total.
        """
        self.content.validate_unchanged()
        column_indices = self._find_column_indices(column_uses)
        self._reject_uncomputed_formulas(column_indices)
        row_numbers = self._data_rows
        series_by_name = {}
        time_notes = []
        notes = [*self._selection_notes, *self._excluded_rows.get_notes(self._tail)]
        for name, use in column_uses.items():
            index = column_indices[name]
            column = self._grid.read_column(index, row_numbers, self.get_na_markers(index))
            column_format = infer_column_format(
                name, use, column.collect_evidence(use), self._format_hints
            )
            series_by_name[name] = column.convert_cells(column_format)
            formatted_currency = self._grid.formats.currencies.get(index + self._grid.first_column)
            if currency := column_format.currency or formatted_currency:
                self.currencies[index] = currency
            notes += [column_format.note] if column_format.note else []
            if (
                use != "label"
                and DurationDays in column.cell_types
                and series_by_name[name].dtype.is_float()
            ):
                time_notes.append(Note("times_as_days", column=name))
        frame = pl.DataFrame(series_by_name)
        notes += time_notes
        if (
            hidden_rows := np.intersect1d(
                np.array(self._grid.formats.hidden_rows, int) + 1, row_numbers
            )
        ).size:
            notes.append(Note("hidden_rows_used", rows=tuple(hidden_rows.tolist())))
        return TypedColumns(frame, tuple(notes))

    def iter_original_batches(self) -> Iterator[pl.DataFrame]:
        """Yield one frame of all columns, each in a dtype that preserves its cells."""
        self.content.validate_unchanged()
        yield pl.DataFrame(
            {
                name: self._grid.read_column(index, self._data_rows, ()).to_series(
                    self._format_hints
                )
                for index, name in enumerate(deduplicate_names(self.column_names))
            }
        )

    def get_row_numbers(self, row_indices: IntArray) -> IntArray:
        return self._data_rows[row_indices]

    def _reject_uncomputed_formulas(self, column_indices: Mapping[str, int]) -> None:
        """Raise if a requested column has a formula with no cached result, except a column total.

        `column_indices` maps each requested name to its column index in the sheet's used range.
        """
        name_by_column = {
            index + self._grid.first_column: name for name, index in column_indices.items()
        }
        for column, row, is_column_total in self._grid.formats.uncomputed_formulas:
            if column in name_by_column and not is_column_total:
                raise PartialOutError(
                    f"Column {name_by_column[column]!r} has a formula in row {row + 1:,} that has "
                    f"never been computed. Open {self.content.name} in a spreadsheet, recalculate "
                    "it and save it.",
                    column=name_by_column[column],
                    code="uncomputed_formula",
                )

    @cached_property
    def _data_rows(self) -> IntArray:
        """The 1-based row numbers of the data rows. Raises if the sheet has none."""

        def select_rows() -> IntArray:
            row_numbers = self._filled_rows[self._filled_rows < self._tail.stop_row]
            row_numbers = row_numbers[~np.isin(row_numbers, self._excluded_rows.row_numbers)]
            if not len(row_numbers):
                raise make_no_data_error(self._display_name, self._header_row)
            return row_numbers

        def read_columns(column_indices: Iterable[int]) -> list[pl.Series]:
            columns = (self._grid.read_column(index, row_numbers, ()) for index in column_indices)
            return [column.to_numbers_or_text() for column in columns]

        def iter_columns(column_indices: range) -> Iterator[tuple[IntArray, list[pl.Series]]]:
            yield row_numbers, read_columns(column_indices)

        row_numbers = select_rows()
        names = [name for name in self._requested_names if has_column(name, self.column_names)]
        screen = self._excluded_rows.create_screen() if names and not self._is_short else None
        if screen:
            indices = [find_column_index(name, self.column_names) for name in names]
            distinct_indices = {*indices, *screen.key_indices}
            columns = dict(zip(distinct_indices, read_columns(distinct_indices), strict=True))
            keys = [columns[index] for index in screen.key_indices]
            screen.add_block(int(row_numbers[0]), [columns[i] for i in indices], keys, is_last=True)
        self._excluded_rows.add_summary_rows(self._tail, iter_columns, screen)
        return select_rows()

    @property
    def _format_hints(self) -> FormatHints:
        return FormatHints(lambda: self._unambiguous_formats, self.options)

    @cached_property
    def _unambiguous_formats(self) -> frozenset[ValueFormat]:
        """The number and date formats that some column's text cells determine unambiguously."""
        row_numbers = self._data_rows[:MAX_SHORT_TABLE_ROWS]
        value_formats = set[ValueFormat | None]()
        for index in range(min(len(self.column_names), MAX_HINT_COLUMNS)):
            column = self._grid.read_column(index, row_numbers, self.get_na_markers(index))
            value_formats.add(find_unambiguous_format(column.collect_evidence("auto")))
        return frozenset(value_format for value_format in value_formats if value_format)
