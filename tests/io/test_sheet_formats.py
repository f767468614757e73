"""Tests of sheet formatting: merged cells, hidden rows, percentages, times and formulas."""

import zipfile
from datetime import datetime

import pytest
import xlsxwriter
import xlwt
from error_assertions import raises_error

from partialout.io.file_options import FileOptions
from partialout.io.readers import open_table
from partialout.notes import Note

COLUMN_USES = {"firm": "label", "share": "number", "took": "number"}
EXPECTED_ROWS = [("A", 12.5, 0.25), ("A", 7, 1.5), ("B", 0.35, 70)]
STORED_VALUES = [(0.125, 0.25), (0.07, 1.5), (0.0035, 70)]


def write_xlsx(path):
    with xlsxwriter.Workbook(path) as workbook:
        hidden_sheet, sheet = workbook.add_worksheet("old"), workbook.add_worksheet("new")
        sheet.activate()
        hidden_sheet.hide()
        hidden_sheet.write_row(0, 0, list(COLUMN_USES))
        sheet.merge_range(0, 2, 0, 4, "A title")
        sheet.write_row(1, 2, list(COLUMN_USES))
        sheet.merge_range(2, 2, 3, 2, "A")
        sheet.write(4, 2, "B")
        for row, (share, duration) in enumerate(STORED_VALUES, start=2):
            sheet.write(row, 3, share, workbook.add_format({"num_format": "0.0%;[Red]-0.0%"}))
            sheet.write(
                row, 4, duration, workbook.add_format({"num_format": "[h]:mm" if row > 2 else 20})
            )
        sheet.set_row(3, options={"hidden": True})


def write_xls(path):
    workbook = xlwt.Workbook()
    hidden_sheet, sheet = workbook.add_sheet("old"), workbook.add_sheet("new")
    hidden_sheet.visibility = 1
    for column_index, name in enumerate(COLUMN_USES, start=2):
        hidden_sheet.write(0, column_index, name)
        sheet.write(1, column_index, name)
    sheet.write_merge(2, 3, 2, 2, "A")
    sheet.write(4, 2, "B")
    for row, (share, duration) in enumerate(STORED_VALUES, start=2):
        sheet.write(row, 3, share, xlwt.easyxf(num_format_str="0.00%"))
        sheet.write(row, 4, duration, xlwt.easyxf(num_format_str="[h]:mm"))
    sheet.row(3).hidden = True
    workbook.save(str(path))


def write_ods(path, quoted_sheet_name='"new"'):
    def make_text_cell(text, attributes=""):
        return (
            "<table:table-cell "
            f'office:value-type="string"{attributes}><text:p>{text}</text:p></table:table-cell>'
        )

    def make_row(cells, attributes=""):
        empty_cells = '<table:table-cell table:number-columns-repeated="2"/>'
        return f"<table:table-row{attributes}>{empty_cells}{cells}</table:table-row>"

    numeric_cells = [
        '<table:table-cell table:formula="of:=IF(2>1;[.Z1])" office:value-type="percentage" '
        f'office:value="{share}"/>'
        f'<table:table-cell office:value-type="time" '
        f'office:time-value="PT{duration * 24:02.0f}H00M00S"/>'
        for share, duration in STORED_VALUES
    ]
    rows = [
        make_row(make_text_cell("A title")),
        make_row("".join(map(make_text_cell, COLUMN_USES))),
        make_row(make_text_cell("A", ' table:number-rows-spanned="2"') + numeric_cells[0]),
        make_row("<table:covered-table-cell/>" + numeric_cells[1], ' table:visibility="collapse"'),
        make_row(make_text_cell("B") + numeric_cells[2]),
    ]
    namespaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"'
        for prefix in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f"<table:table table:name={quoted_sheet_name}>{''.join(rows)}</table:table>"
            "</office:spreadsheet></office:body></office:document-content>",
        )


@pytest.mark.parametrize("write_workbook", [write_xlsx, write_xls, write_ods])
def test_sheet_formatting_is_applied_to_values(write_workbook, tmp_path):
    write_workbook(path := tmp_path / f"book.{write_workbook.__name__.removeprefix('write_')}")
    for sheet in (None, 1):
        file = open_table(path, COLUMN_USES, FileOptions(sheet=sheet))
        table = file.read_columns(COLUMN_USES)
        assert (file.sheet, file.sheet_names, table.frame.rows()) == (
            "new",
            ("new",),
            EXPECTED_ROWS,
        )
    assert table.notes == (
        Note("percentage_points", column="share"),
        Note("times_as_days", column="took"),
        Note("hidden_rows_used", rows=(4,)),
    )


def test_ods_sheet_name_with_xml_entities_is_matched(tmp_path, read_table):
    write_ods(tmp_path / "a.ods", """'R&amp;D "new" &lt;1&gt;'""")
    assert read_table(tmp_path / "a.ods", COLUMN_USES).frame.rows() == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("number_format", "stored_value", "expected"),
    [
        ('0.0"%"', 12.5, 12.5),
        ("0\\%", 12.5, 12.5),
        ('0 "hours"', 12.5, 12.5),
        ("mm:ss.0", 0.001, 0.001),
        ("h:mm", 44000.5, datetime(2020, 6, 18, 12)),
        ("d/m/yy h:mm", 100.5, datetime(1900, 4, 9, 12)),
    ],
)
def test_custom_number_formats_are_classified(
    number_format, stored_value, expected, tmp_path, read_table
):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["v", "w"])
        sheet.write_row(
            1, 0, [stored_value, stored_value], workbook.add_format({"num_format": number_format})
        )
    assert read_table(tmp_path / "a.xlsx", {"v": "auto"}).frame["v"].to_list() == [expected]


@pytest.mark.parametrize("placeholder_result", [0, ""])
def test_uncomputed_formula_raises_unless_it_is_a_column_total(
    placeholder_result, tmp_path, read_table
):
    def write_workbook(cached_result):
        with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
            sheet = workbook.add_worksheet()
            for row, cells in enumerate([["g", "y", "x"], ["a", 1.5, 2], ["b", 4, 7], ["c", 9]]):
                sheet.write_row(row, 1, cells)
            sheet.write_formula("D4", "=C4*2", None, cached_result)
            sheet.write("B5", "Kaikki")
            sheet.write_formula(
                "C5",
                "=SUM(C2:C4)",
                None,
                placeholder_result if cached_result == placeholder_result else 14.5,
            )
        return tmp_path / "a.xlsx"

    assert read_table(write_workbook(placeholder_result), {"y": "number"}).frame[
        "y"
    ].drop_nulls().to_list() == [1.5, 4, 9]
    with raises_error("uncomputed_formula", "'x'", "row 4"):
        read_table(write_workbook(placeholder_result), {"x": "number"})
    assert read_table(write_workbook(18), {"x": "number"}).frame["x"].drop_nulls().to_list() == [
        2,
        7,
        18,
    ]


@pytest.mark.parametrize("feature", ["merged", "hidden"])
def test_xls_without_number_formats_has_merged_and_hidden_rows(feature, tmp_path, read_table):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("a")
    sheet.write(0, 0, "firm")
    if feature == "merged":
        sheet.write_merge(1, 2, 0, 0, "A")
    for row, cell in enumerate(["y", 1.5, 4]):
        sheet.write(row, 1, cell)
    sheet.row(2).hidden = feature == "hidden"
    workbook.save(tmp_path / "a.xls")
    table = read_table(tmp_path / "a.xls", {"firm": "label", "y": "number"})
    if feature == "merged":
        assert table.frame["firm"].count() == 2
    else:
        assert table.notes[0].code == "hidden_rows_used"
