"""Tests of currency symbols and digit grouping in the cells of text files and sheets."""

import polars as pl
import pytest

import partialout as po

FRAME = pl.DataFrame({"pay": [1200.5, 1900, 2450, 3700.25, 4100], "x": [1.0, 2, 3, 4.5, 5]})


@pytest.mark.parametrize(
    ("symbol", "number_format"),
    [("$", '"$"#,##0.00'), ("€", "#,##0.00 [$€-407]"), ("£", "[$£-809]#,##0"), ("", "[$-409]0.0")],
)
def test_sentence_has_the_currency_of_the_cells(symbol, number_format, tmp_path):
    FRAME.write_excel(tmp_path / "a.xlsx", column_formats={"pay": number_format})
    FRAME.with_columns(pay=symbol + pl.col("pay").cast(str)).write_csv(tmp_path / "a.csv")
    expected = po.fit("pay ~ x", FRAME, y_unit=symbol or None).sentence
    for name in ("a.xlsx", "a.csv"):
        assert po.fit("pay ~ x", tmp_path / name).sentence == expected


def test_decimal_commas_in_a_sheet_make_its_points_thousands(tmp_path, read_table):
    pl.DataFrame({"a": ["1.129", "2.500"], "b": ["1,5", "2,25"]}).write_excel(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx", {"a": "number"}).frame["a"].to_list() == [1129, 2500]
