"""Tests of the spreadsheet, Stata, SPSS, SAS, Parquet and Arrow readers."""

import zipfile
from datetime import date, datetime
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
import xlsxwriter
from error_assertions import raises_error
from polars.testing import assert_frame_equal
from pyarrow import parquet

from partialout.io.file_options import FileOptions
from partialout.io.readers import open_table
from partialout.sample.data_input import open_source

NUMERIC_USES = {"y": "number", "x": "number"}


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(**sheets):
        path = tmp_path / "book.xlsx"
        with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as workbook:
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                for row_index, row in enumerate(rows):
                    sheet.write_row(row_index, 1, row)
        return path

    return write_workbook


def test_excel_cell_values_are_exact(write_workbook, read_table):
    rows = [
        (1 / 3, 1.129, "007", date(2020, 4, 3), True, "1,5"),
        (1.234e-12, "2.25", 7, date(2020, 5, 6), False, "2,5"),
        (-1e22, "NA", "1152921504606846977", None, None, "3"),
    ]
    names = ["y", "x", "id", "day", "flag", "typed"]
    path = write_workbook(Data=[[], ["Wages; 2020"], [], names, *rows, [], ["Source: a survey"]])
    column_uses = dict.fromkeys(names, "auto") | {"id": "label"}
    assert read_table(path, column_uses).frame.rows() == [
        (1 / 3, 1.129, "007", date(2020, 4, 3), True, 1.5),
        (1.234e-12, 2.25, "7", date(2020, 5, 6), False, 2.5),
        (-1e22, None, "1152921504606846977", None, None, 3),
    ]
    original_frame = open_table(path, column_uses).read_original_frame()
    assert original_frame.select("y", "id", "day", "flag").row(0) == (
        1 / 3,
        "007",
        rows[0][3],
        True,
    )


@pytest.mark.parametrize(
    ("cells", "use", "expected"),
    [
        ([1.129, "2,5", "NA"], "auto", [1.129, 2.5, None]),
        ([1.5, "1,234", "2.5"], "auto", [1.5, 1234, 2.5]),
        ([1.5, "1,234", "2,5"], "auto", [1.5, 1.234, 2.5]),
        ([True, False, None], "label", ["true", "false", None]),
        (
            [date(2020, 4, 3), datetime(2020, 4, 3, 6)],
            "label",
            ["2020-04-03 00:00:00", "2020-04-03 06:00:00"],
        ),
        ([2.0**60, 1e22, 3], "auto", [2.0**60, 1e22, 3]),
        ([7, "1152921504606846977", 3], "label", [7, 1152921504606846977, 3]),
        ([7, "07", 1.5], "label", ["7", "07", "1.5"]),
        ([2.5, "NA", 1 / 3], "label", [2.5, None, 1 / 3]),
        ([True, "falsch", None], "auto", [True, False, None]),
        ([date(2020, 4, 3), "25/12/2021"], "auto", [date(2020, 4, 3), date(2021, 12, 25)]),
        ([date(2020, 4, 3), "NA"], "label", [date(2020, 4, 3), None]),
        (
            [date(2020, 4, 3), datetime(2020, 4, 3, 6)],
            "auto",
            [datetime(2020, 4, 3), datetime(2020, 4, 3, 6)],
        ),
    ],
)
def test_only_text_cells_are_inferred(cells, use, expected, write_workbook, read_table):
    path = write_workbook(Data=[["y", "v"], *[[0.7 + i, cell] for i, cell in enumerate(cells)]])
    assert read_table(path, {"v": use}).frame["v"].to_list() == expected


@pytest.mark.parametrize("numbers", [(1.5, 2), (1, 2.5)])
def test_a_numeric_cell_is_no_evidence_of_a_decimal_mark(numbers, write_workbook, read_table):
    path = write_workbook(Data=[["y", "x"], numbers, ["1,234", 7], [3, 1]])
    with raises_error("ambiguous_decimal_mark", "'1,234'", "row 3"):
        read_table(path, NUMERIC_USES)


@pytest.mark.parametrize("marker", ["1900-03-01", "1900-03-01 00:00:00"])
def test_na_matches_a_date_with_or_without_its_time(marker, write_workbook, read_table):
    path = write_workbook(Data=[["y", "x"], [1, date(2020, 4, 3)], [2, date(1900, 3, 1)]])
    assert read_table(path, NUMERIC_USES, na=[marker]).frame["x"].to_list() == [
        date(2020, 4, 3),
        None,
    ]


def test_typed_cells_appear_in_errors_match_na_and_are_copied(write_workbook, read_table):
    day = date(2020, 4, 3)
    path = write_workbook(Data=[["y", "x"], [1.129, 4], ["2,5", day], [-99, 7], [8, 1]])
    with raises_error("text_in_numeric_column", "'2020-04-03'", "row 3"):
        read_table(path, NUMERIC_USES)
    frame = read_table(path, NUMERIC_USES, na=["-99", "2020-04-03"]).frame
    assert frame.rows() == [(1.129, 4), (2.5, None), (None, 7), (8, 1)]
    assert open_table(path, NUMERIC_USES).read_original_frame()["y"].to_list() == [
        1.129,
        2.5,
        -99,
        8,
    ]


@pytest.mark.parametrize("row_count", [12, 1200])
def test_a_sheet_and_text_exclude_the_same_rows(row_count, write_workbook, read_table):
    data_rows = [[f"f{i}", (i * 37 % 101) + 0.25, (i * i % 89) + 0.5] for i in range(row_count)]
    total_row = ["Total", sum(row[1] for row in data_rows), sum(row[2] for row in data_rows)]
    rows = [
        ["Wages"],
        ["firm", "y", "x"],
        ["", "kg", "cm"],
        *data_rows,
        total_row,
        [],
        ["Source: a survey"],
    ]
    sheet_table = read_table(write_workbook(Data=rows), NUMERIC_USES)
    text_table = read_table("".join(",".join(map(str, row)) + "\n" for row in rows), NUMERIC_USES)
    assert_frame_equal(sheet_table.frame, text_table.frame)
    assert (sheet_table.frame.height, len(sheet_table.notes), sheet_table.notes) == (
        row_count,
        3,
        text_table.notes,
    )


def test_text_in_the_last_row_of_a_long_sheet_raises(write_workbook, read_table):
    path = write_workbook(Data=[[], ["y", "x"], *[[1, 2]] * 1500, [1, "oops"]])
    with raises_error("text_in_numeric_column", "'oops'", "row 1,503"):
        read_table(path, NUMERIC_USES)


def test_sheet_is_selected_by_columns_name_or_number(write_workbook, read_table):
    path = write_workbook(Blank=[], About=[["y"]], A=[["y", "x"], [1, 2]], B=[["y", "x"], [3, 4]])
    table = read_table(path, NUMERIC_USES)
    assert table.frame.rows() == [(1, 2)]
    assert (table.notes[0].code, table.notes[0].values["sheet"]) == ("sheet_selected", "A")
    for sheet in ("B", "b", 4, "4"):
        assert read_table(path, NUMERIC_USES, sheet=sheet).frame.rows() == [(3, 4)]
    with raises_error("unknown_sheet", "'C'", "'Blank' (1)"):
        read_table(path, NUMERIC_USES, sheet="C")
    with raises_error("empty_file", "'Blank'"):
        read_table(path, NUMERIC_USES, sheet="Blank")


def test_oversized_sheet_raises(tmp_path, read_table):
    with xlsxwriter.Workbook(tmp_path / "far.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["y", "x"])
        sheet.write("XFD1048576", "stray")
    with raises_error("sheet_too_large", "XFD1048576"):
        read_table(tmp_path / "far.xlsx", NUMERIC_USES)


def test_xls_file_is_read(read_table):
    path = Path(__file__).with_name("old_excel.xls")
    assert read_table(path, NUMERIC_USES).frame.rows() == [(1 / 3, 2), (None, 3)]


def test_ods_file_is_read(tmp_path, read_table):
    def make_row_xml(*cells):
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    text_cell = (
        '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    )
    number_cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    rows = make_row_xml(text_cell.format("y"), text_cell.format("x")) + make_row_xml(
        number_cell.format(1.5), number_cell.format(2)
    )
    with zipfile.ZipFile(tmp_path / "book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            "<office:document-content><office:body><office:spreadsheet>"
            f'<table:table table:name="A">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert read_table(tmp_path / "book.ods", NUMERIC_USES).frame.rows() == [(1.5, 2)]


@pytest.mark.parametrize("variant", ["dta", "sav"])
def test_numbers_with_value_labels_stay_numeric(variant, tmp_path, read_table):
    frame = pl.DataFrame(
        {"y": [1.5, None, 3.0], "edu": [1, 2, 2], "t": ["1,5", "", "2"], "s": ["1", "2", "x"]}
    )
    path = tmp_path / f"data.{variant}"
    getattr(pyreadstat, f"write_{variant}")(
        frame,
        path,
        column_labels={"y": "Hourly wage"},
        variable_value_labels={"edu": {1: "School", 2: "College"}},
    )
    table = read_table(path, {"Y": "number", "edu": "auto", "t": "auto"})
    assert table.frame.rows() == [(1.5, 1, 1.5), (None, 2, None), (3, 2, 2)]
    source = open_source(path, {"Y": "number", "EDU": "auto"}, FileOptions())
    assert (source.get_variable_label("Y"), source.get_variable_label("EDU")) == ("Hourly wage", "")
    assert source.get_column("EDU").value_labels == {1: "School", 2: "College"}
    with raises_error("text_in_numeric_column", "'x'", "row 3"):
        read_table(path, {"s": "auto"})


def test_native_missing_codes_are_null(tmp_path, read_table):
    spss_path, stata_path = tmp_path / "a.sav", tmp_path / "a.dta"
    pyreadstat.write_sav(pl.DataFrame({"y": [1.0, -99.0]}), spss_path, missing_ranges={"y": [-99]})
    coded_frame = pl.DataFrame({"y": pl.Series([1.0, "a"], dtype=pl.Object)})
    pyreadstat.write_dta(coded_frame, stata_path, missing_user_values={"y": ["a"]})
    for path in (spss_path, stata_path):
        assert read_table(path, {"y": "number"}).frame["y"].to_list() == [1, None]


@pytest.mark.parametrize(
    ("file_name", "write_function_name", "options"),
    [
        ("a.xpt", "write_xport", {}),
        ("a.por", "write_por", {}),
        ("a.zsav", "write_sav", {"compress": True}),
    ],
)
def test_transport_and_compressed_formats_are_read(
    file_name, write_function_name, options, tmp_path, read_table
):
    frame = pl.DataFrame({"Y": [1.5, None], "X": [2.0, 3.0]})
    getattr(pyreadstat, write_function_name)(frame, tmp_path / file_name, **options)
    assert read_table(tmp_path / file_name, NUMERIC_USES).frame.rows() == [(1.5, 2), (None, 3)]


@pytest.mark.parametrize("write_method_name", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_parquet_and_arrow_preserve_dtypes(write_method_name, tmp_path, read_table):
    frame = pl.DataFrame(
        {"y": pl.Series([1.5, -99], dtype=pl.Float32), "^g.*$": ["01", "NA"], "n": [2**62, 1]}
    )
    path = tmp_path / "data[1]"
    with path.open("wb") as file:
        getattr(frame, write_method_name)(file)
    column_uses = {"y": "number", "^g.*$": "label", "n": "auto"}
    assert read_table(path, column_uses).frame.schema == frame.schema
    assert read_table(path, column_uses).frame.rows() == frame.rows()
    assert_frame_equal(open_table(path, column_uses).read_original_frame(), frame)
    assert read_table(path, column_uses, na=["-99", "NA"]).frame.row(1) == (None, None, 1)


def write_arrow_file(table, path):
    with pa.ipc.new_file(path, table.schema) as ipc_writer:
        ipc_writer.write_table(table, max_chunksize=2)


@pytest.mark.parametrize(
    "write_arrow_table", [partial(parquet.write_table, row_group_size=2), write_arrow_file]
)
@pytest.mark.parametrize("time_zone", ["UTC", "+05:30"])
def test_ordered_categories_and_utc_offsets_are_preserved(
    write_arrow_table, time_zone, tmp_path, capfd
):
    dose = pa.DictionaryArray.from_arrays([2, 2, None, 0, 1], ["low", "mid", "high"], ordered=True)
    timestamps = pa.array([datetime(2020, 1, 1, 20)] * 5, pa.timestamp("us", time_zone))
    write_arrow_table(pa.table({"dose": dose, "at": timestamps, "y": range(5)}), tmp_path / "a")
    column_uses = dict.fromkeys(["y", "dose", "at"], "auto")
    file = open_table(tmp_path / "a", column_uses)
    frame = file.read_columns(column_uses).frame
    assert (
        frame["dose"].dtype
        == pl.Enum(["low", "mid", "high"])
        == file.read_schema(column_uses)["dose"]
    )
    assert frame["dose"].to_list() == ["high", "high", None, "low", "mid"]
    assert frame["at"][0].day == (1 if time_zone == "UTC" else 2)
    assert file.read_original_frame()["at"][0] == timestamps[0].as_py()
    assert_frame_equal(pl.concat(file.iter_batches(column_uses, range(3, 5))), frame[3:])
    assert (file.row_count, capfd.readouterr().err) == (5, "")


def test_int96_timestamps_outside_the_nanosecond_range_are_read(tmp_path, read_table):
    table = pa.table({"at": [datetime(1500, 1, 2), datetime(2500, 3, 4)]})
    parquet.write_table(table, tmp_path / "a", use_deprecated_int96_timestamps=True)
    assert (
        read_table(tmp_path / "a", {"at": "auto"}).frame["at"].to_list() == table["at"].to_pylist()
    )


def test_file_with_a_polars_only_dtype_is_read(tmp_path, read_table):
    pl.DataFrame({"y": [1.5], "id": pl.Series([1], dtype=pl.Int128)}).write_parquet(tmp_path / "a")
    assert read_table(tmp_path / "a", {"y": "number"}).frame.rows() == [(1.5,)]
