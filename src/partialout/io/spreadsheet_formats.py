"""Readers for sheet formatting: merged cells, hidden rows, number formats and formulas.

calamine, which reads the values, does not expose this formatting. The XML is searched with regular
expressions, because parsing it in Python takes many times as long as reading the values. Row and
column indices are 0-based.
"""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from html import unescape
from itertools import product
from typing import Literal
from xml.etree import ElementTree

lazy import xlrd

from partialout.exceptions import PartialOutError

MAX_SHEET_CELLS = 200_000_000

type DisplayFormat = Literal["percent", "time"]
_BUILT_IN_NUMBER_FORMATS = frozendict(
    {9: "0%", 10: "0%", **dict.fromkeys((18, 19, 20, 21, 45, 46, 47), "h:mm")}
)
_FORMAT_LITERAL_PATTERN = re.compile(
    r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|AM/PM|General', re.IGNORECASE
)
# [$€-407] has a symbol and a locale, and [$-409] only a locale.
_CURRENCY_CODE_PATTERN = re.compile(r"\[\$([^\]-]+)|(?<!\[)([A-Z]{0,2}[$£¥₠-₿])")
_CURRENCY_SAMPLE_BYTES = 100_000
_STYLED_CELL_TEMPLATE = rb' r="([A-Z]+)(\d+)"(?: t="n")? s="(%b)"'
_ODS_TABLE_PATTERN = re.compile(r"""<table:table\s[^>]*?(?<=table:name=)(["'])(.*?)\1""")
_ODS_TAG_PATTERN = re.compile(
    r"""<table:(?:covered-)?table-(row|cell)(?=[\s/>])((?:[^>"']++|"[^"]*+"|'[^']*+')*+)"""
)
_ODS_ATTRIBUTE_PATTERN = re.compile(r'(?:table|office):([\w-]+)="([^"]*)"')
_ODS_DURATION_PATTERN = re.compile(r"(-?)P(?:(\d+)D)?T(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")
_ODS_FORMAT_MARKERS = (b"rows-spanned", b':visibility="', b'-type="percentage"', b":time-value")
_ODS_DISPLAY_FORMATS: frozendict[str, DisplayFormat] = frozendict(
    {"percentage": "percent", "time": "time"}
)


@dataclass
class SheetFormats:
    """The formatting of one sheet that affects how its values are read."""

    merged_cells: list[tuple[int, range]] = field(default_factory=list)
    """The first column index and the row indices of each merged range."""
    hidden_rows: list[int] = field(default_factory=list)
    rows_by_display_format: defaultdict[tuple[int, DisplayFormat], list[int]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """The row indices of the formatted cells, by column index and display format."""
    time_serials: dict[tuple[int, int], float] = field(default_factory=dict)
    """The stored value in days of each time-formatted cell, by column and row index."""
    currencies: dict[int, str] = field(default_factory=dict)
    """The currency symbol of each .xlsx column whose first rows show exactly one, by index."""
    uncomputed_formulas: list[tuple[int, int, bool]] = field(default_factory=list)
    """The `(column, row, is_column_total)` of each formula saved without a cached result."""


class WorkbookFormatReader:
    """A reader of `SheetFormats` from an .xlsx or .ods zip archive, or a binary .xls workbook."""

    def __init__(self, content: bytes, file_name: str) -> None:
        self._content = content
        self._archive = zipfile.ZipFile(io.BytesIO(content)) if content[:2] == b"PK" else None
        self._sheet_paths: dict[str, str] = {}
        """The archive path of each sheet of an .xlsx workbook, by sheet name."""
        if self._archive and "xl/workbook.xml" in self._archive.namelist():
            self._index_sheet_paths(self._archive, file_name)

    def _index_sheet_paths(self, archive: zipfile.ZipFile, file_name: str) -> None:
        """Store the archive path of each .xlsx sheet in `_sheet_paths`, by sheet name.

        Raise if any sheet spans more than `MAX_SHEET_CELLS` cells.
        """
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target_by_id = {
            relationship.get("Id"): relationship.get("Target", "") for relationship in relationships
        }
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("*/{*}sheet"):
            relationship_id = next(
                (value for key, value in sheet.items() if key.endswith("}id")), None
            )
            sheet_name = sheet.get("name", "")
            sheet_path = "xl/" + target_by_id.get(relationship_id, "").removeprefix(
                "/"
            ).removeprefix("xl/")
            if sheet_path in archive.namelist():
                self._sheet_paths[sheet_name] = sheet_path
                _validate_sheet_extent(archive, sheet_path, file_name)

    def read_sheet_formats(self, name: str) -> SheetFormats:
        """Read the formatting of the sheet called `name`."""
        if self._archive is None:
            return _read_xls_formats(self._content, name)
        if "content.xml" in self._archive.namelist():
            return _read_ods_formats(self._archive.read("content.xml"), name)
        sheet_path = self._sheet_paths.get(name)
        return _read_xlsx_formats(self._archive, sheet_path) if sheet_path else SheetFormats()


def _validate_sheet_extent(archive: zipfile.ZipFile, sheet_path: str, file_name: str) -> None:
    """Raise if the sheet at `sheet_path` spans more than `MAX_SHEET_CELLS` cells.

    calamine allocates the whole range, and aborts the process if the allocation fails.
    """
    with archive.open(sheet_path) as sheet:
        xml_prefix = sheet.read(4096)
        if (
            _count_spanned_cells(re.findall(rb'dimension ref="\w+:([A-Z]+)(\d+)"', xml_prefix))
            <= MAX_SHEET_CELLS
        ):
            return
        # The declared dimension includes empty formatted cells, which are not allocated.
        filled_cells = re.findall(rb'<c r="([A-Z]+)(\d+)"[^>/]*>', xml_prefix + sheet.read())
    if _count_spanned_cells(filled_cells) > MAX_SHEET_CELLS:
        farthest_cell = b"".join(
            max(filled_cells, key=lambda cell: _count_spanned_cells([cell]))
        ).decode()
        raise PartialOutError(
            f"A sheet of {file_name} extends to cell {farthest_cell}, which exceeds the limit of "
            f"{MAX_SHEET_CELLS:,} cells. Clear any stray cells, or save the table as CSV.",
            code="sheet_too_large",
        )


def _count_spanned_cells(cells: Sequence[tuple[bytes, bytes]]) -> int:
    """Return the cell count of the smallest range that starts at A1 and covers `cells`.

    Each cell is a pair of column letters and row number. The count is 0 if `cells` is empty.
    """
    column_count = max((_parse_column_letters(letters) + 1 for letters, _ in cells), default=0)
    return column_count * max((int(row) for _, row in cells), default=0)


@cache
def _parse_column_letters(letters: bytes) -> int:
    """Convert column `letters` such as b"AB" to a 0-based column index."""
    return (
        int(sum((letter - 64) * 26**exponent for exponent, letter in enumerate(letters[::-1]))) - 1
    )


@cache
def _classify_number_format(code: str) -> DisplayFormat | None:
    """Classify an Excel number format `code`, such as 0.0% or [h]:mm, as percent, time or None."""
    code = _FORMAT_LITERAL_PATTERN.sub("", code).partition(";")[0].lower()
    if "%" in code:
        return "percent"
    is_time = re.search(r"[hs]|\[m", code) and not re.search("y|d.*m.*h|m.*d", code)
    return "time" if is_time else None


def _read_xlsx_formats(archive: zipfile.ZipFile, sheet_path: str) -> SheetFormats:
    """Read the formatting of the .xlsx sheet at `sheet_path` in `archive`."""
    xml, formats = archive.read(sheet_path), SheetFormats()
    merge_pattern = rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"'
    for letters, first_row_number, last_row_number in re.findall(
        merge_pattern, xml[max(xml.rfind(b"sheetData>"), 0) :]
    ):
        formats.merged_cells.append(
            (_parse_column_letters(letters), range(int(first_row_number) - 1, int(last_row_number)))
        )
    for hidden_match in re.finditer(rb'hidden="(?:1|true)"', xml):
        tag = xml[xml.rfind(b"<", 0, hidden_match.start()) : xml.find(b">", hidden_match.end())]
        if row_match := re.match(rb'<(?:\w+:)?row\b.* r="(\d+)"', tag):
            formats.hidden_rows.append(int(row_match[1]) - 1)
    # Libraries that write formulas store no cached result, or 0 for every formula.
    if b"</f>" in xml and not re.search(rb"(?:</f>|<f [^>]*/>)<v>(?!0?<)", xml):
        needs_recalculation = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        formula_pattern = rb'<c r="([A-Z]+)(\d+)"[^>]*><f>([^<]*)</f>' + (
            b"" if needs_recalculation else rb"(?!<v>0<)"
        )
        for letters, row_number, formula in re.findall(formula_pattern, xml):
            is_column_total = re.search(rb"\b%b\$?\d+:\$?%b\$?\d" % (letters, letters), formula)
            formats.uncomputed_formulas.append(
                (_parse_column_letters(letters), int(row_number) - 1, bool(is_column_total))
            )
    code_by_style = _read_xlsx_styles(archive)
    formats.currencies = _find_xlsx_currencies(xml[:_CURRENCY_SAMPLE_BYTES], code_by_style)
    if display_format_by_style := {
        style: display_format
        for style, code in code_by_style.items()
        if (display_format := _classify_number_format(code))
    }:
        cell_pattern = _STYLED_CELL_TEMPLATE % b"|".join(display_format_by_style)
        value_pattern = (
            rb"(?:[^>/]*>(?:<f\b[^>]*/>|<f\b[^>]*>[^<]*</f>)?<v>(-?[\d.]+(?:[eE][+-]?\d+)?)<)?"
        )
        for letters, row_number, style, time_serial in re.findall(
            cell_pattern + value_pattern, xml
        ):
            column, row_index = _parse_column_letters(letters), int(row_number) - 1
            formats.rows_by_display_format[column, display_format_by_style[style]].append(row_index)
            if time_serial and display_format_by_style[style] == "time":
                formats.time_serials[column, row_index] = float(time_serial)
    return formats


def _find_xlsx_currencies(xml: bytes, code_by_style: Mapping[bytes, str]) -> dict[int, str]:
    """Return the currency symbol of each column whose cells in `xml` show exactly one."""
    symbol_by_style = {
        style: symbol
        for style, code in code_by_style.items()
        if (match := _CURRENCY_CODE_PATTERN.search(code)) and (symbol := match[1] or match[2])
    }
    if not symbol_by_style:
        return {}
    symbols_by_column = defaultdict(set)
    for letters, _, style in re.findall(_STYLED_CELL_TEMPLATE % b"|".join(symbol_by_style), xml):
        symbols_by_column[_parse_column_letters(letters)].add(symbol_by_style[style])
    return {
        index: min(symbols) for index, symbols in symbols_by_column.items() if len(symbols) == 1
    }


def _read_xlsx_styles(archive: zipfile.ZipFile) -> dict[bytes, str]:
    """Return the number format code of each cell style that has one, keyed by its XML index."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles_root = ElementTree.fromstring(archive.read("xl/styles.xml"))
    custom_formats = styles_root.iterfind("{*}numFmts/*")
    format_code_by_id = _BUILT_IN_NUMBER_FORMATS | {
        int(element.get("numFmtId", 0)): element.get("formatCode", "") for element in custom_formats
    }
    style_codes = (
        format_code_by_id.get(int(style_element.get("numFmtId", 0)), "")
        for style_element in styles_root.iterfind("{*}cellXfs/*")
    )
    return {b"%d" % i: code for i, code in enumerate(style_codes) if code}


def _read_xls_formats(content: bytes, sheet_name: str) -> SheetFormats:
    """Read the formatting of the sheet `sheet_name` from the .xls file `content`."""
    workbook = xlrd.open_workbook(
        file_contents=content, formatting_info=True, on_demand=True, logfile=io.StringIO()
    )
    format_code_by_key = {
        key: record.format_str or "" for key, record in workbook.format_map.items()
    }
    display_formats_by_style = [
        not style_record.is_style
        and _classify_number_format(format_code_by_key.get(style_record.format_key, ""))
        for style_record in workbook.xf_list
    ]
    formats = SheetFormats()
    if not any(display_formats_by_style) and not _has_merged_or_hidden_records(bytes(workbook.mem)):
        return formats
    sheet = workbook.sheet_by_name(sheet_name)
    formats.merged_cells = [
        (first_column, range(start_row, stop_row))
        for start_row, stop_row, first_column, _ in sheet.merged_cells
    ]
    formats.hidden_rows = [row for row, record in sheet.rowinfo_map.items() if record.hidden]
    for column, row in product(
        range(sheet.ncols if any(display_formats_by_style) else 0), range(sheet.nrows)
    ):
        if display_format := display_formats_by_style[sheet.cell_xf_index(row, column)]:
            formats.rows_by_display_format[column, display_format].append(row)
            if display_format == "time" and isinstance(
                time_serial := sheet.cell_value(row, column), float
            ):
                formats.time_serials[column, row] = time_serial
    return formats


def _has_merged_or_hidden_records(stream: bytes) -> bool:
    """Return whether the .xls `stream` may have a MERGEDCELLS record or a hidden ROW record.

    This searches for byte patterns without parsing the records, so false positives are possible.
    """
    merge_headers = re.findall(rb"\xe5\0(?=(..)(..))", stream, re.DOTALL)
    size_and_count_pairs = (
        [int.from_bytes(field_bytes, "little") for field_bytes in header]
        for header in merge_headers
    )
    row_flags = re.findall(rb"\x08\x02\x10\0(?=.{12}(.))", stream, re.DOTALL)
    return any(
        record_size == 2 + 8 * range_count for record_size, range_count in size_and_count_pairs
    ) or any(flag[0] & 0x20 for flag in set(row_flags))


def _read_ods_formats(xml: bytes, name: str) -> SheetFormats:
    """Read the formatting of sheet `name` from `xml`, the content.xml of an .ods archive."""
    formats = SheetFormats()
    if not any(marker in xml for marker in _ODS_FORMAT_MARKERS):
        return formats

    # The split gives three items per table: the quote character, the name and the body.
    table_fields = _ODS_TABLE_PATTERN.split(xml.decode())
    table_xml = dict(zip(map(unescape, table_fields[2::3]), table_fields[3::3], strict=True))[name]
    row_indices, column = range(0), 0
    for tag, attribute_text in _ODS_TAG_PATTERN.findall(table_xml):
        is_plain = (
            "number-" not in attribute_text
            and "percentage" not in attribute_text
            and "time" not in attribute_text
        )
        if tag == "cell" and is_plain:
            column += 1
            continue
        attributes = dict(_ODS_ATTRIBUTE_PATTERN.findall(attribute_text))
        if tag == "row":
            row_indices = range(
                row_indices.stop, row_indices.stop + int(attributes.get("number-rows-repeated", 1))
            )
            if attributes.get("visibility", "visible") != "visible":
                formats.hidden_rows += row_indices[:100_000]
            column = 0
            continue
        if (row_span := int(attributes.get("number-rows-spanned", 1))) > 1:
            formats.merged_cells.append(
                (column, range(row_indices.start, row_indices.start + row_span))
            )
        column_indices = range(column, column + int(attributes.get("number-columns-repeated", 1)))
        if display_format := _ODS_DISPLAY_FORMATS.get(attributes.get("value-type", "")):
            for column_index in column_indices:
                formats.rows_by_display_format[column_index, display_format] += row_indices
                if duration_match := _ODS_DURATION_PATTERN.match(attributes.get("time-value", "")):
                    formats.time_serials |= {
                        (column_index, row): _convert_duration_to_days(duration_match)
                        for row in row_indices
                    }
        column = column_indices.stop
    return formats


def _convert_duration_to_days(duration: re.Match[str]) -> float:
    """Convert `duration`, a match of an ISO 8601 duration such as PT36H, to days."""
    days, hours, minutes, seconds = (float(component or 0) for component in duration.groups()[1:])
    return (-1 if duration[1] else 1) * (days + (hours * 3600 + minutes * 60 + seconds) / 86_400)
