"""Tests of the file writers, which preserve the input's columns in each output format."""

import errno
import subprocess
import sys
from datetime import date, datetime

import openpyxl
import polars as pl
import pyreadstat
import pytest
from error_assertions import raises_error

from partialout.io.file_options import FileOptions
from partialout.io.readers import open_table
from partialout.io.writers import validate_output_path, write_table
from partialout.residual_file import residualize_file

CSV_TEXT = (
    "id,net pay ($),n,day,remark,big\n"
    "007,1.50,3,2020-04-03,=1+1,1152921504606846977\n"
    "8,-2,NA,2020-05-06,@home,1152921504606846978\n"
)
RESIDUALS = [1 / 3, None]
LONG_IDS = [1152921504606846977, 1152921504606846978]


def write_with_residuals(path, output_name):
    """Copy the table at `path` with `RESIDUALS` added as column e, and return the copy's path.

    The copy is named `output_name`, and is in the same directory as `path`.
    """
    source = open_table(path, {})
    output_path = path.with_name(output_name)
    write_table(
        source.read_original_frame().with_columns(e=pl.Series(RESIDUALS)),
        output_path,
        source=source,
    )
    return output_path


def test_csv_preserves_text_and_escapes_formulas(write_file):
    assert write_with_residuals(write_file(CSV_TEXT), "out.csv").read_text() == (
        "id,net pay ($),n,day,remark,big,e\n"
        "007,1.50,3,2020-04-03,'=1+1,1152921504606846977,0.3333333333333333\n"
        "8,-2,NA,2020-05-06,'@home,1152921504606846978,\n"
    )


def test_csv_preserves_dialect_and_header(write_file):
    path = write_file(";y;y;ort\n1;1,5;-1.200,5 €;Köln\n2;2;-;Ulm\n".encode("cp1252"))
    assert write_with_residuals(path, "out.csv").read_bytes().decode() == (
        "\ufeff;y;y;ort;e\n1;1,5;-1.200,5 €;Köln;0,3333333333333333\n2;2;-;Ulm;\n"
    )
    assert (
        write_with_residuals(write_file("a,b\n1,2\n3,4\n"), "out.tsv")
        .read_text()
        .startswith("a\tb\te\n")
    )


def test_copying_undecodable_text_raises(write_file):
    path = write_file(("y,note\n" + "1,Île\n" * 40_000).encode() + b"2,caf\xe9\n")
    source = open_table(path, {})
    with raises_error("invalid_encoding"):
        write_table(source.read_original_frame(), path.with_name("out.csv"), source=source)


def test_parquet_output_converts_text_only_if_lossless(write_file):
    assert pl.read_parquet(
        write_with_residuals(write_file(CSV_TEXT), "out[1].parquet"), glob=False
    ).rows() == [
        ("007", 1.5, 3, date(2020, 4, 3), "=1+1", str(LONG_IDS[0]), 1 / 3),
        ("8", -2, None, date(2020, 5, 6), "@home", str(LONG_IDS[1]), None),
    ]


def test_integer_dtype_is_preserved_with_custom_na(write_file, tmp_path):
    source = open_table(write_file("n,m\n" + "1,2\n3,5\n" * 1500), {}, FileOptions(na=["-99"]))
    write_table(source.read_original_frame(), tmp_path / "out.parquet", source=source)
    assert pl.read_parquet(tmp_path / "out.parquet").dtypes == [pl.Int64] * 2


def test_excel_keeps_text_as_text(write_file):
    sheet = openpyxl.load_workbook(write_with_residuals(write_file(CSV_TEXT), "out.xlsx")).active
    assert [cell.value for cell in sheet[2]] == [
        *("007", 1.5, 3, datetime(2020, 4, 3), "=1+1", str(LONG_IDS[0]), 1 / 3)
    ]
    assert sheet["E2"].data_type == "s"


def test_stata_variable_names_are_sanitized(write_file):
    frame, metadata = pyreadstat.read_dta(
        write_with_residuals(write_file(CSV_TEXT), "o.dta"), output_format="polars"
    )
    assert frame.rows() == [
        ("007", 1.5, 3, date(2020, 4, 3), "=1+1", str(LONG_IDS[0]), 1 / 3),
        ("8", -2, None, date(2020, 5, 6), "@home", str(LONG_IDS[1]), None),
    ]
    assert metadata.column_names_to_labels["net_pay"] == "net pay ($)"


def test_stata_keeps_labels_and_missing_codes(tmp_path):
    path = tmp_path / "in.dta"
    pyreadstat.write_dta(
        pl.DataFrame({"edu": [1, 2], "état": pl.Series([1.5, "a"], dtype=pl.Object)}),
        path,
        column_labels={"edu": "Schooling"},
        variable_value_labels={"edu": {1: "School"}},
        missing_user_values={"état": ["a"]},
    )
    frame, metadata = pyreadstat.read_dta(
        write_with_residuals(path, "out.dta"), output_format="dict", user_missing=True
    )
    assert (list(frame["edu"]), list(frame["état"])) == ([1, 2], [1.5, "a"])
    assert metadata.column_names_to_labels["edu"] == "Schooling"
    assert metadata.variable_value_labels == {"edu": {1: "School"}}


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".xlsx", ".dta"])
def test_written_table_round_trips(suffix, tmp_path, read_table):
    frame = pl.DataFrame(
        {
            "y": [0.1, -1e-20, None],
            "g": pl.Series(['a,"b"', "é", None], dtype=pl.Categorical),
            "day": [date(1850, 1, 2), None, date(2020, 1, 1)],
            "at": [datetime(2020, 1, 1, 12, 30), None, datetime(2021, 1, 1)],
            "flag": [True, False, None],
        }
    )
    write_table(frame, tmp_path / f"a{suffix}")
    assert read_table(
        tmp_path / f"a{suffix}", dict.fromkeys(frame.columns, "auto")
    ).frame.rows() == (frame.rows())


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
def test_names_are_never_patterns_or_formulas(suffix, write_file):
    path = write_with_residuals(write_file("^a.*$,*,\n1,b,c\n2,d,e\n"), f"out{suffix}")
    assert open_table(path, {}).column_names[:2] == ("^a.*$", "*")
    assert (
        write_with_residuals(write_file("=a,b\n1,2\n3,4\n"), "out.csv")
        .read_text()
        .startswith("'=a,b")
    )


def test_overwriting_the_input_raises(write_file, tmp_path):
    path = write_file(CSV_TEXT)
    (tmp_path / "soft.csv").symlink_to(path)
    (tmp_path / "hard.csv").hardlink_to(path)
    for name in ("data.csv", "soft.csv", "hard.csv"):
        with raises_error("output_overwrites_input"):
            validate_output_path(tmp_path / name, path)
        with raises_error("output_overwrites_input"):
            write_with_residuals(path, name)
    assert path.read_text() == CSV_TEXT
    with raises_error("wrong_output_extension", ".csv"):
        validate_output_path("out.sav", None)


@pytest.mark.parametrize(
    ("column", "code"),
    [
        ([[1, 2]], "unsupported_output_data"),
        (["a" * 40_000], "unsupported_output_data"),
        (range(1_048_576), "output_table_too_large"),
    ],
)
def test_unsupported_table_leaves_the_existing_file_unchanged(column, code, write_file, tmp_path):
    path = write_file("old", "out.xlsx")
    with raises_error(code, ".parquet"):
        write_table(pl.DataFrame({"a": column}), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_stata_output_is_format_118_and_preserves_display_formats(tmp_path):
    display_formats = {"month": "%tm", "quarter": "%tq", "day": "%tdDD/NN/CCYY", "at": "%tcHH:MM"}
    stored_values = {"month": [720.0, 721, 722], "quarter": [240.0, None, 242], "day": [1.0, 2, 3]}
    stored_values |= {
        "at": [1e12, 2e12, 3e12],
        "stress": [1.0, 4, 2],
        "long_text": ["a" * 3000, "b", ""],
    }
    pyreadstat.write_dta(
        pl.DataFrame(stored_values), tmp_path / "in.dta", variable_format=display_formats
    )
    residualize_file(tmp_path / "in.dta", ["stress"], tmp_path / "out.dta", suffix="_e")
    assert b"<release>118<" in (tmp_path / "out.dta").read_bytes()[:40]
    frame, metadata = pyreadstat.read_dta(
        tmp_path / "out.dta", output_format="polars", disable_datetime_conversion=True
    )
    assert frame.select(*stored_values).to_dict(as_series=False) == stored_values
    assert display_formats.items() <= metadata.original_variable_types.items()
    assert frame["stress_e"].to_list() == pytest.approx([-4 / 3, 5 / 3, -1 / 3])


def test_percentages_stay_percentages_in_a_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["share"], [0.125], [0.07]):
        workbook.active.append(row)
    workbook.active["A2"].number_format = workbook.active["A3"].number_format = "0.0%"
    workbook.save(tmp_path / "in.xlsx")
    cell = openpyxl.load_workbook(write_with_residuals(tmp_path / "in.xlsx", "out.xlsx")).active[
        "A3"
    ]
    assert (cell.value, cell.number_format) == (0.07, "0.00%")


FULL_DISK_SCRIPT = """
import resource, sys, numpy as np, polars as pl
from partialout.io.writers import write_table
from partialout.exceptions import PartialOutError
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for suffix in ("csv", "parquet", "xlsx", "dta"):
    try:
        write_table(pl.DataFrame({"y": np.random.rand(20_000)}), f"{sys.argv[1]}/out.{suffix}")
    except PartialOutError as error:
        print(error.code, error.__cause__.errno)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_full_disk_raises_and_leaves_no_file(tmp_path):
    command = [sys.executable, "-B", "-c", FULL_DISK_SCRIPT, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    messages = process.stdout.splitlines()
    assert (len(messages), process.stderr, list(tmp_path.iterdir())) == (4, "", [])
    assert set(messages) == {f"write_failed {errno.EFBIG}"}


FULL_DISK_WORKBOOK_SCRIPT = """
import gc, resource, sys, polars as pl
from partialout.io.writers import write_table
from partialout.exceptions import PartialOutError
for byte_limit in (0, 1_000, 5_000, 140_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_limit, resource.RLIM_INFINITY))
    for row_count in (100, 2_900, 8_000):
        try:
            write_table(pl.DataFrame({"y": range(row_count)}), f"{sys.argv[1]}/out.xlsx")
        except PartialOutError as error:
            print(error.code, error.__cause__.errno)
        gc.collect()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_a_failed_workbook_leaves_no_open_file(tmp_path):
    """Check that a failed .xlsx write closes its files, by running it under `python -X dev`.

    That mode prints a `ResourceWarning` for each unclosed file, so stderr must be empty.
    """
    command = [sys.executable, "-B", "-X", "dev", "-c", FULL_DISK_WORKBOOK_SCRIPT, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stderr == ""
    assert (
        process.stdout.count(f"write_failed {errno.EFBIG}")
        == len(process.stdout.splitlines())
        >= 10
    )
    assert [path.name for path in tmp_path.iterdir()] == ["out.xlsx"]
