"""Export of tables to an Excel workbook, with numeric cells stored as numbers."""

import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xlsxwriter

from partialout.exceptions import PartialOutError
from partialout.io.atomic_write import write_atomically
from partialout.rendering.documents.model import Table, TableSection
from partialout.rendering.documents.text import to_plain_text

_MAX_SHEET_ROWS = 1_048_575  # Excel's row limit, minus the header row.
_HEADING_COLUMN_COUNT = 8
_CELL_ALIGNMENTS = frozendict({"l": "left", "c": "center", "r": "right"})
# Matches one formatted number: "1,234.5", "(0.21)", "0.43**", "12%".
_FORMATTED_NUMBER_PATTERN = re.compile(r"(\(?)([-+]?\d[\d,]*(?:\.(\d+))?(e-?\d+)?)(%?)(\)?\**)")


def write_workbook(
    heading: Sequence[str],
    tables: Sequence[Table],
    records: Sequence[dict[str, Any]],
    path: str | os.PathLike[str],
) -> None:
    """Write a workbook to `path`: one sheet per table, then one of the unrounded `records`, if any.

    `heading` holds the title and any sentences, which are written above the first table. Raise
    `PartialOutError` if `path` does not end in .xlsx, or if `records` exceeds Excel's row limit.
    """
    if Path(path).suffix.lower() != ".xlsx":
        raise PartialOutError(
            f"A workbook's path must end in .xlsx; got {path}.",
            code="wrong_output_extension",
        )
    if len(records) > _MAX_SHEET_ROWS:
        raise PartialOutError(
            f"The table has {len(records):,} rows, and Excel's limit is {_MAX_SHEET_ROWS:,}. "
            "Write the frame in .table as CSV or Parquet.",
            code="output_table_too_large",
        )
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        for table_number, table in enumerate(tables, 1):
            sheet = workbook.add_worksheet(f"Table {table_number}")
            sheet.fit_to_pages(1, 0)  # One printed page wide, and any number of pages long.
            _write_formatted_table(
                workbook,
                sheet,
                table,
                _write_sheet_heading(workbook, sheet, heading) if table_number == 1 else 0,
            )
        if records:
            sheet = workbook.add_worksheet("Values")
            for row_index, row in enumerate([list(records[0]), *(row.values() for row in records)]):
                for column_index, value in enumerate(row):
                    write_cell = sheet.write_string if isinstance(value, str) else sheet.write
                    write_cell(row_index, column_index, value)
            sheet.autofit()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def _write_sheet_heading(workbook: Any, sheet: Any, heading: Sequence[str]) -> int:
    """Write each text of `heading` in its own row of merged cells, at the top of `sheet`.

    Return the index of the row at which the table starts: after one blank row, or 0 if `heading` is
    empty.
    """
    for row_index, text in enumerate(heading):
        _write_paragraph(workbook, sheet, row_index, text, is_bold=row_index == 0)
    return len(heading) + bool(heading)


def _write_paragraph(
    workbook: Any, sheet: Any, row_index: int, text: str, *, is_bold: bool = False
) -> None:
    """Write `text`, wrapped, to merged cells in row `row_index` of `sheet`."""
    style = workbook.add_format({"bold": is_bold, "text_wrap": True, "valign": "top"})
    sheet.merge_range(row_index, 0, row_index, _HEADING_COLUMN_COUNT - 1, "", style)
    sheet.write_string(row_index, 0, text, style)
    # Excel does not fit a row's height to merged cells.
    sheet.set_row(row_index, 15 * (1 + len(text) // (9 * _HEADING_COLUMN_COUNT)))


def _write_formatted_table(workbook: Any, sheet: Any, table: Table, header_row_index: int) -> None:
    """Write `table`, its caption and its note to `sheet`, starting at row `header_row_index`.

    In a column that is not left-aligned, a cell that holds one formatted number is stored as a
    number, with an Excel format that reproduces its text.
    """
    row_index, has_top_border = header_row_index, True
    for row in (table.header, TableSection(), *table.body):
        if isinstance(row, TableSection):
            has_top_border = True
            if not row.title:
                continue
            row = [row.title, *[""] * (len(table.header) - 1)]
        for column_index, (cell, alignment) in enumerate(zip(row, table.align, strict=True)):
            cell_style = {
                "align": _CELL_ALIGNMENTS[alignment],
                "top": int(has_top_border),
                "bold": row_index == header_row_index,
            }
            if (
                row_index > header_row_index
                and alignment != "l"
                and (number_match := _FORMATTED_NUMBER_PATTERN.fullmatch(to_plain_text(cell)))
            ):
                value, cell_style["num_format"] = _parse_formatted_number(number_match)
                sheet.write_number(row_index, column_index, value, workbook.add_format(cell_style))
            else:
                sheet.write_string(
                    row_index, column_index, to_plain_text(cell), workbook.add_format(cell_style)
                )
        row_index, has_top_border = row_index + 1, False
    for column_index, cells in enumerate(zip(table.header, *table.cell_rows, strict=True)):
        sheet.set_column(
            column_index, column_index, min(max(len(to_plain_text(cell)) for cell in cells) + 3, 60)
        )
        sheet.write_blank(row_index, column_index, None, workbook.add_format({"top": 1}))
    for row_offset, text in enumerate(filter(None, (to_plain_text(table.caption), table.note)), 1):
        _write_paragraph(workbook, sheet, row_index + row_offset, text)


def _parse_formatted_number(number_match: re.Match[str]) -> tuple[float, str]:
    """Return the value of `number_match`, and the Excel number format that reproduces its text."""
    prefix, number_text, decimal_digits, exponent, percent_sign, suffix = number_match.groups("")
    number_format = ("#,##0" if "," in number_text else "0") + (
        f".{'0' * len(decimal_digits)}" if decimal_digits else ""
    )
    number_format += ("E+0" if exponent else "") + percent_sign
    prefix, suffix = (f'"{affix}"' if affix else "" for affix in (prefix, suffix))
    value = float(number_text.replace(",", "")) / (100 if percent_sign else 1)
    return value, f"{prefix}{number_format}{suffix};{prefix}-{number_format}{suffix}"
