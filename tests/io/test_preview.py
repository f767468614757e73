"""Tests of `preview`, and of the suggested fixes in file-reading errors."""

import json
import pickle
from pathlib import Path

import pytest
from error_assertions import has_code, raises_error

import partialout as po
from partialout import preview

INPUTS_DIRECTORY = Path(__file__).parents[1] / "reference" / "inputs"
CSV_TEXT = "Staff\n\nname,dept,pay,zip,day,age,age\n" + "".join(
    f"P{i},{'ab'[i % 2]},{'pending' if i == 3 else 'NA' if i == 4 else i * i % 17 + 0.5},"
    f"0{i % 3},2020-01-{i + 1:02},1,2\n"
    for i in range(30)
)


def test_unreadable_columns_report_errors_without_raising(write_file):
    file_preview = preview(write_file(CSV_TEXT), rows=2)
    assert [
        (column.name, column.kind, column.distinct, column.problem is not None)
        for column in file_preview.columns[:5]
    ] == [
        ("name", "text", 30, False),
        ("dept", "groups", 2, False),
        ("pay", "number", 10, True),
        ("zip", "groups", 3, True),
        ("day", "date", 30, False),
    ]
    assert has_code(file_preview.columns[5].problem, "ambiguous_column")
    assert (file_preview.n, file_preview.row_numbers, file_preview.sheets) == (30, (4, 5), ())
    assert file_preview.rows[1] == ("P1", "b", "1.5", "01", "2020-01-02", "1", "2")


def test_suggested_fix_resolves_the_error(write_file):
    path = write_file(CSV_TEXT)
    with raises_error("text_in_numeric_column") as exc_info:
        po.fit("pay ~ day", path)
    error = pickle.loads(pickle.dumps(exc_info.value))
    (fix,) = error.mends
    assert error.column == "pay" and "'pending'" in fix.label
    assert po.fit("pay ~ day", path, **fix.changes).n == 28
    pay_column = preview(path, **fix.changes).columns[2]
    assert (pay_column.problem, pay_column.missing) == (None, 2)


def test_number_with_a_suffix_is_not_suggested_as_na(read_table):
    with raises_error("text_in_numeric_column", "'9.59 p'") as exc_info:
        read_table("y\n1.5\n2.5\n9.59 p\n", {"y": "number"})
    assert exc_info.value.mends == ()
    assert "na=" not in str(exc_info.value)


def test_non_path_data_raises():
    with raises_error("invalid_parameter", parameter="data"):
        preview({"y": [1]})


def test_workbook_preview_has_sheets_row_numbers_and_notes():
    file_preview = preview(INPUTS_DIRECTORY / "subtotals.xlsx", rows=9)
    assert (file_preview.sheet, file_preview.sheets, file_preview.n) == ("Sheet", ("Sheet",), 48)
    assert file_preview.row_numbers[-2:] == (9, 11)
    assert file_preview.notes[0].count("7 rows") == 1


def test_variable_labels_and_examples_are_previewed():
    assert "Dose µg" in [
        column.title for column in preview(INPUTS_DIRECTORY / "latin_label.xpt").columns
    ]
    assert preview("example:penguins").n == 344


CASE_BY_FILE = {
    case["file"]: case
    for case in json.loads(INPUTS_DIRECTORY.with_suffix(".json").read_text(encoding="utf-8"))
}


@pytest.mark.parametrize("path", sorted(INPUTS_DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_each_reference_input_is_previewed(path):
    if path.name == "latin_label.dta":
        with raises_error("invalid_encoding"):
            preview(path)
        return
    file_preview = preview(path)
    case = CASE_BY_FILE.get(path.name, {"formula": "y"})
    outcome = case["formula"].split()[0]
    assert {column.name: column.kind for column in file_preview.columns}[outcome] == "number"
    if "options" not in case:
        assert file_preview.n == case.get("n", 48)


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("net pay\n1\n2\n", ["net pay"]),
        ("y x\n1 2\n3 5\n", ["y", "x"]),
        ("Pay in the north, 2020\n\nfirm,y,x\nA,1,2\n", ["firm", "y", "x"]),
        ("name,2019,2020\nA,NA,NA\nB,1,2\n", ["name", "2019", "2020"]),
    ],
)
def test_the_header_is_found_without_a_model(text, expected_names, write_file):
    assert [column.name for column in preview(write_file(text)).columns] == expected_names


def test_fit_accepts_a_preview_and_reuses_its_columns(tmp_path):
    path = tmp_path / "d.csv"
    path.write_text("Title\n\ny,x,z\n25,5,1\n22,2.5,2\n28,5,3\n38,7.5,4\n37,5,5\nlater,1,1\n")
    with raises_error("text_in_numeric_column") as exc_info:
        po.fit("y ~ x + z", preview(path))
    fix_arguments = exc_info.value.mends[0].changes
    expected_text = str(po.fit("y ~ x + z", path, **fix_arguments))
    assert str(po.fit("y ~ x + z", preview(path), **fix_arguments)) == expected_text
    cached_preview = preview(path, **fix_arguments)
    assert str(po.fit("y ~ x + z", cached_preview)) == expected_text
    path.unlink()
    assert po.fit("y ~ x + z", cached_preview).slope == pytest.approx(2)
