"""Access to the sheets and cells of an Excel or OpenDocument workbook."""

import io
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from itertools import compress
from typing import Any

import numpy as np
from python_calamine import CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from partialout.column_names import normalize_name
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import IntArray
from partialout.execution.threads import map_parallel
from partialout.io.file_content import FileContent
from partialout.io.spreadsheet_columns import (
    CellValue,
    DurationDays,
    Percentage,
    SheetColumn,
    format_cell,
)
from partialout.io.spreadsheet_formats import SheetFormats, WorkbookFormatReader
from partialout.io.table_layout import MAX_TITLE_ROWS
from partialout.text_formatting import format_list

_FORMAT_DESCRIPTION = "a spreadsheet"
_MAX_DURATION_DAYS = 10_000
"""The largest duration in days. A larger time-formatted value is a datetime after 1927."""
_ENCRYPTION_MARKER = "EncryptedPackage".encode("utf-16-le")


class _CellGrid:
    """The cell values in a sheet's used range, addressed by 1-based row number.

    `origin` is the 0-based row and column index of the first cell. The constructor applies
    `formats` to `rows` in place: it converts percentages and times, clears uncomputed formulas, and
    copies each merged range's value down its first column.
    """

    def __init__(
        self, rows: list[list[Any]], origin: tuple[int, int], formats: SheetFormats
    ) -> None:
        self._rows, self.formats = rows, formats
        self.first_row, self.first_column = origin[0] + 1, origin[1]
        for (column, display_format), row_indices in formats.rows_by_display_format.items():
            column_offset = column - self.first_column
            for row_index, cells in self._select_rows(column, row_indices):
                value = cells[column_offset]
                if display_format == "percent" and type(value) in (int, float):
                    cells[column_offset] = Percentage(f"{value * 100:.15g}")
                elif (days := formats.time_serials.get((column, row_index))) is not None:
                    is_date = isinstance(value, date) and days > _MAX_DURATION_DAYS
                    # The library returns an OpenDocument duration of over a day as "PT36H".
                    is_text = isinstance(value, str) and not value.startswith(("PT", "-PT"))
                    cells[column_offset] = (
                        value if value is None or is_date or is_text else DurationDays(days)
                    )
        for column, row_index, _ in formats.uncomputed_formulas:
            for _, cells in self._select_rows(column, [row_index]):
                cells[column - self.first_column] = None
        for column, merged_rows in formats.merged_cells:
            column_offset = column - self.first_column
            for _, top_cells in self._select_rows(column, merged_rows[:1]):
                for _, cells in self._select_rows(column, merged_rows[: len(rows)]):
                    cells[column_offset] = top_cells[column_offset]

    def _select_rows(
        self, column: int, row_indices: Sequence[int]
    ) -> Iterator[tuple[int, list[Any]]]:
        """Yield the index and cells of each row whose cell in `column` is in the used range.

        `column` and `row_indices` are 0-based and relative to cell A1.
        """
        offset, rows = self.first_row - 1, self._rows
        if rows and 0 <= column - self.first_column < len(rows[0]):
            yield from ((i, rows[i - offset]) for i in row_indices if 0 <= i - offset < len(rows))

    def format_rows(self, start: int, stop: int) -> list[list[str]]:
        """Return the rows numbered from `start` up to `stop` as text, for layout detection."""
        rows = self._rows[start - self.first_row : stop - self.first_row]
        return [list(map(format_cell, row)) for row in rows]

    def find_filled_rows(self, start: int) -> IntArray:
        """Return the numbers of the non-blank rows from `start` on."""
        rows = self._rows[start - self.first_row :]
        is_filled = (any(map(_is_filled_cell, row)) for row in rows)
        return np.fromiter(compress(range(start, start + len(rows)), is_filled), np.int64)

    def read_column(
        self, column_index: int, row_numbers: IntArray, na: Sequence[str] | None
    ) -> SheetColumn:
        """Return the cells at `row_numbers` of column `column_index` of the used range."""
        cells = [self._rows[i][column_index] for i in (row_numbers - self.first_row).tolist()]
        if not {time, timedelta}.isdisjoint(map(type, cells)) or "" in cells:
            cells = list(map(_normalize_cell, cells))
        return SheetColumn(cells, na, row_numbers.item)


def _is_filled_cell(value: object) -> bool:
    """Return whether `value` is neither None nor a blank string."""
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _normalize_cell(value: CellValue | time | timedelta) -> CellValue:
    """Convert a time or a timedelta `value` to `DurationDays`, and an empty string to None."""
    if isinstance(value, time):
        value = datetime.combine(date.min, value) - datetime.min
    if isinstance(value, timedelta):
        return DurationDays(value / timedelta(days=1))
    return None if value == "" else value


class Workbook:
    """An open workbook, with readers for the values and the formatting of its sheets."""

    def __init__(self, content: FileContent) -> None:
        self._content = content
        self._sheet_cache: dict[str, CalamineSheet] = {}
        with content.translate_library_errors(_FORMAT_DESCRIPTION), content.open_stream() as stream:
            workbook_bytes = stream.read()
            _reject_non_workbook(workbook_bytes, content.name)
            self._format_reader = WorkbookFormatReader(workbook_bytes, content.name)
            self._value_reader = CalamineWorkbook.from_filelike(io.BytesIO(workbook_bytes))
            self._sheet_names = self._value_reader.sheet_names
            sheets = self._value_reader.sheets_metadata
        visible_names = [
            sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible
        ]
        self.visible_sheet_names = tuple(visible_names or self._sheet_names)
        if not self.visible_sheet_names:
            raise PartialOutError(
                f"{content.name} has no sheets. Save it again.", code="empty_file"
            )

    def resolve_sheet_name(self, sheet: str | int) -> str:
        """Return the name of `sheet`, which is a name or a visible sheet's 1-based number.

        A name matches regardless of case and extra whitespace. Raise if no sheet matches.
        """
        if sheet in self._sheet_names:
            return str(sheet)
        names_by_number = {
            str(sheet_number): name
            for sheet_number, name in enumerate(self.visible_sheet_names, start=1)
        }
        matching_names = (
            name
            for name in self._sheet_names
            if isinstance(sheet, str) and normalize_name(name) == normalize_name(sheet)
        )
        if resolved_name := next(matching_names, names_by_number.get(str(sheet))):
            return resolved_name
        sheet_list = format_list(
            (f"{name!r} ({sheet_number})" for sheet_number, name in names_by_number.items()),
            max_items=12,
        )
        raise PartialOutError(
            f"{self._content.name} has no sheet {sheet!r}. "
            f"Give the name or the number of one of {sheet_list}.",
            code="unknown_sheet",
        )

    def find_sheet_with_columns(self, requested_names: Collection[str]) -> str:
        """Return the name of the visible sheet whose top rows best match `requested_names`.

        A sheet's score is the largest number of the names in any one of those rows. The search
        stops at the first sheet that has all the names in one row or, if no names are requested, at
        the first that contains a table. Ties prefer a sheet that contains a table, and then the
        earlier sheet.
        """
        normalized_names = {normalize_name(name) for name in requested_names}
        best_sheet, best_score = self.visible_sheet_names[0], (-1, 0)
        for name in self.visible_sheet_names if len(self.visible_sheet_names) > 1 else ():
            rows, _ = self._read_rows(name, MAX_TITLE_ROWS + 1)
            row_texts = [
                {normalize_name(text) for text in map(format_cell, row) if text} for row in rows
            ]
            # On a tie, prefer a sheet that contains a table to a cover sheet.
            is_table = sum(len(cell_texts) > 1 for cell_texts in row_texts) > 2
            score = max(
                ((len(normalized_names & cell_texts), is_table) for cell_texts in row_texts),
                default=(-1, 0),
            )
            if score > best_score:
                best_sheet, best_score = name, score
            if score[0] == len(normalized_names) and (normalized_names or is_table):
                break
        return best_sheet

    def read_grid(self, name: str) -> _CellGrid:
        """Read the values and the formats of sheet `name`, in parallel."""
        read_functions: list[Callable[[str], Any]] = [self._read_rows, self._read_formats]
        (rows, origin), formats = map_parallel(lambda read_sheet: read_sheet(name), read_functions)
        return _CellGrid(rows, origin, formats)

    def _read_formats(self, name: str) -> SheetFormats:
        with self._content.translate_library_errors(_FORMAT_DESCRIPTION):
            return self._format_reader.read_sheet_formats(name)

    def _read_rows(
        self, name: str, max_rows: int | None = None
    ) -> tuple[list[list[Any]], tuple[int, int]]:
        """Return the first `max_rows` (or all) rows of a sheet's used range, and its origin.

        The origin is the 0-based row and column index of the first cell.
        """
        with self._content.translate_library_errors(_FORMAT_DESCRIPTION):
            if name not in self._sheet_cache:  # Only the last is cached: a workbook may have many.
                self._sheet_cache = {
                    name: self._value_reader.get_sheet_by_name(name, load_merged_cells=False)
                }
            sheet = self._sheet_cache[name]
            return sheet.to_python(nrows=max_rows, empty_as_none=True), sheet.start or (0, 0)


def _reject_non_workbook(content: bytes, file_name: str) -> None:
    """Raise if `content` is an encrypted workbook, or a zip archive that is not a workbook."""
    if not content.startswith(b"PK"):
        if _ENCRYPTION_MARKER in content:
            raise PartialOutError(
                f"{file_name} is password-protected. Save a copy without a password.",
                code="encrypted_file",
            )
    elif b"xl/" not in content and b"content.xml" not in content:
        raise PartialOutError(
            f"{file_name} is a zip archive. Extract it, and give the path of the data file.",
            code="unsupported_file_format",
        )
