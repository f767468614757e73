"""Tests of cell parsing: the expected values, or an error that names the column, row and cell."""

from datetime import date, datetime
from math import inf
from pathlib import Path

import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po
from partialout.io.column_formats import validate_text_column

CASES_DIRECTORY = Path(__file__).parents[1] / "reference" / "cases"
MIXED_TYPE_CODE = "text_in_numeric_column"
EXPECTED_DATES = [date(2021, 4, 9), date(2021, 12, 25)]


def make_column_text(cells, separator="\t", other_cell="1"):
    """Return delimited text with `cells` in column v, and `other_cell` in each row of column w."""
    return f"v{separator}w\n" + "".join(f"{cell}{separator}{other_cell}\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "-2,25", "3"], [1.5, -2.25, 3]),
        (["1,234.5", "12", "1,000"], [1234.5, 12, 1000]),
        (["1.234,5", "12", "1.000"], [1234.5, 12, 1000]),
        (["1,234,567", "1,129"], [1234567, 1129]),
        (["0,129", "1,129"], [0.129, 1.129]),
        (["1.129", "2.250"], [1.129, 2.25]),
        (["1 234,5", "1\xa0000", "2\u202f000"], [1234.5, 1000, 2000]),
        (["1'234.5", "12,34,567"], [1234.5, 1234567]),
        (["$1,200.50", "-$3", "$-4", "($5.25)", "6"], [1200.5, -3, -4, -5.25, 6]),
        (["1.200,50 €", "3 €"], [1200.5, 3]),
        (["12.5%", "-3 %", "0"], [12.5, -3, 0]),
        (["−1.5", "+2", "1e-3", "2.5E+2", ".5", "1e−2"], [-1.5, 2, 0.001, 250, 0.5, 0.01]),
        (["５．０", "－１２"], [5, -12]),
        (["1,5E+03", "2"], [1500, 2]),
        (["inf", "-inf", "1.5"], [inf, -inf, 1.5]),
        (["1", "", "NA", "N/A", "NaN", ".", "#N/A", "NULL", " NA ", ".a"], [1, *[None] * 9]),
        (["1.5", "NA", "NAN", "."], [1.5, None, None, None]),
        (["TRUE", "false", "True", "NA"], [True, False, True, None]),
        (["2021-04-09", "2021-12-25"], EXPECTED_DATES),
        (["2021/4/9", "2021-12-25 00:00:00"], EXPECTED_DATES),
        (["09/04/2021", "25/12/2021"], EXPECTED_DATES),
        (["4/9/21", "12/25/21"], EXPECTED_DATES),
        (["09.04.2021", "25.12.21"], EXPECTED_DATES),
        (["9 April 2021", "25-Dec-21"], EXPECTED_DATES),
        (["Apr 9, 2021", "Saturday, December 25th, 2021"], EXPECTED_DATES),
        (["09apr2021", "25DEC2021"], EXPECTED_DATES),
        (["2021-04", "May 2021"], [date(2021, 4, 1), date(2021, 5, 1)]),
        (
            ["2021-04-09T13:30:15.5", "12/25/2021 12:05 AM", "2021-04-09 01:00:00+02:00"],
            [
                datetime(2021, 4, 9, 13, 30, 15, 500000),
                datetime(2021, 12, 25, 0, 5),
                datetime(2021, 4, 8, 23),
            ],
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("use", ["number", "auto"])
def test_supported_value_formats_are_parsed(cells, expected, use, read_table):
    column = read_table(make_column_text(cells), {"v": use}).frame["v"]
    assert column.to_list() == expected
    assert column.dtype in (pl.Float64, pl.Boolean, pl.Date, pl.Datetime)


@pytest.mark.parametrize(
    ("cell", "separator", "other_cell", "expected"),
    [
        ("1,129", "\t", "2.5", 1129),
        ("1,129", ";", "2,5", 1.129),
        ("£1,129", "\t", "2", 1129),
        ("($1,129)", "\t", "2", -1129),
        ("$1,129", "\t", "2,5", 1.129),
        ("1.129", ";", "2,5", 1129),
        ("1.129", ";", "2.5", 1.129),
        ("03/04/2020", ",", "25/12/2020", date(2020, 4, 3)),
        ("03/04/2020", ",", "12/25/2020", date(2020, 3, 4)),
    ],
)
def test_another_column_resolves_an_ambiguous_format(
    cell, separator, other_cell, expected, read_table
):
    assert read_table(make_column_text([cell], separator, other_cell), {"v": "number"}).frame[
        "v"
    ].to_list() == [expected]


@pytest.mark.parametrize(
    ("cells", "code", "message_fragments"),
    [
        (["1", "2", "n.a.", "?", "3"], MIXED_TYPE_CODE, ["'n.a.'", "row 4", 'na={"v": ["n.a."]}']),
        ([*range(12), *["none"] * 30], MIXED_TYPE_CODE, ["'none'", "row 14", "numbers"]),
        (["1.5", "2.5", "1,2,3"], MIXED_TYPE_CODE, ["'1,2,3'", "row 4"]),
        (["1.5", "2.5", "$"], MIXED_TYPE_CODE, ["'$'", "row 4"]),
        (["12", "1,129"], "ambiguous_decimal_mark", ["'1,129'", "row 3"]),
        (["$12", "$1,129"], "ambiguous_decimal_mark", ["'$1,129'", "row 3"]),
        (["12", "1.129"], "ambiguous_decimal_mark", ["'1.129'", "row 3"]),
        (["1.5", "2,5"], "mixed_decimal_marks", ["'2,5'", "row 3"]),
        (["5%", "0.05"], "mixed_units", ["'5%'", "row 2", "'0.05'", "row 3"]),
        (["$5", "€5"], "mixed_units", ["'$5'", "'€5'"]),
        (["01/01/2020", "03/04/2020"], "ambiguous_date_order", ["'03/04/2020'", "row 3"]),
        (["25/12/2020", "12/25/2020"], "mixed_date_orders", ["'25/12/2020'", "'12/25/2020'"]),
        (
            ["2020-01-01", "2020-01-02", "2020-02-30"],
            MIXED_TYPE_CODE,
            ["'2020-02-30'", "row 4", "date"],
        ),
        (["TRUE", "FALSE", "maybe"], MIXED_TYPE_CODE, ["'maybe'", "row 4", "TRUE"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("use", ["number", "auto"])
def test_ambiguous_or_mixed_cells_raise(cells, code, message_fragments, use, read_table):
    with raises_error(code, "'v'", *message_fragments):
        read_table(make_column_text(cells, ";"), {"v": use})


@pytest.mark.parametrize("separator", ";\t")
def test_suggested_fixes_resolve_an_ambiguous_comma(separator, read_table):
    text = make_column_text(['"52,000"', "950", '"61,125"'], separator)
    with raises_error("ambiguous_decimal_mark", "'52,000'", "decimal=") as caught:
        read_table(text, {"v": "number"})
    assert [
        read_table(text, {"v": "number"}, **fix.changes).frame["v"].to_list()
        for fix in caught.value.mends
    ] == [[52000, 950, 61125], [52, 950, 61.125]]


def test_text_is_categorical_unless_numbers_are_required(read_table):
    text = make_column_text([" north", "south ", "None", "NA", "zone 1", "2"])
    expected = ["north", "south", "None", None, "zone 1", "2"]
    assert read_table(text, {"v": "auto"}).frame["v"].to_list() == expected
    with raises_error("non_numeric_column", "'v'"):
        read_table(text, {"v": "number"})


@pytest.mark.parametrize(
    "ids",
    [
        ["01", "1", "001"],
        ["1", "1.0", "+1"],
        ["0", "-0"],
        ["1152921504606846977", "1152921504606846978"],
        ["99999999999999999998", "99999999999999999999"],
    ],
)
def test_ids_stay_distinct(ids, read_table):
    assert (
        read_table(make_column_text(ids), {"v": "label"}).frame["v"].cast(pl.String).to_list()
        == ids
    )


def test_ids_as_controls_are_never_merged(read_table):
    with raises_error("leading_zeros", "C(v)"):
        read_table(make_column_text(["10", "01", "1"]), {"v": "auto"})
    assert read_table(make_column_text(["10", "01"]), {"v": "number"}).frame["v"].to_list() == [
        10,
        1,
    ]
    long_ids = ["1152921504606846977", "1152921504606846978"]
    table = read_table(make_column_text(long_ids), {"v": "auto"})
    assert table.frame["v"].to_list() == long_ids
    assert table.notes[0].code == "long_integers_as_labels"
    assert (
        read_table(make_column_text(long_ids), {"v": "number"}).notes[0].code
        == "long_integers_rounded"
    )


def test_na_among_two_letter_codes_is_ambiguous(read_table):
    text = make_column_text(["ZA", "NA", "BW"])
    with raises_error("ambiguous_missing_marker", "'NA'", "row 3"):
        read_table(text, {"v": "label"})
    assert read_table(text, {"v": "label"}, na=[""]).frame["v"].to_list() == ["ZA", "NA", "BW"]
    assert read_table(text, {"v": "auto"}, na=["NA"]).frame["v"].to_list() == ["ZA", None, "BW"]
    assert read_table(make_column_text(["10", "NA"]), {"v": "label"}).frame["v"].to_list() == [
        10,
        None,
    ]


def test_na_replaces_the_default_markers(read_table):
    column = read_table(
        make_column_text(["1.5", "-99", "", "?"]), {"v": "number"}, na=["-99", "?"]
    ).frame["v"]
    assert column.to_list() == [1.5, None, None, None]
    with raises_error(MIXED_TYPE_CODE, "'NA'", "row 4"):
        read_table(make_column_text([1, 2, "NA"]), {"v": "number"}, na=["?"])


def test_reference_cases_have_the_expected_types(read_table):
    ids = read_table(CASES_DIRECTORY / "text_ids.csv", {"g": "label"}, na=[""]).frame["g"]
    assert set(ids) == {"NA", "None", "null", "ZA", "01", "1", "001", "1.0"}
    long_ids = read_table(CASES_DIRECTORY / "big_ids.csv", {"g": "label"}).frame["g"]
    assert (long_ids.drop_nulls().n_unique(), long_ids.null_count()) == (8, 1)
    with raises_error(MIXED_TYPE_CODE, "'n.a.'", "row 9"):
        read_table(CASES_DIRECTORY / "text_in_number.csv", {"z": "auto"})
    assert (
        read_table(CASES_DIRECTORY / "booleans.csv", {"y": "number"}).frame["y"].dtype == pl.Boolean
    )
    assert (
        read_table(CASES_DIRECTORY / "date_control.csv", {"day": "auto"}).frame["day"][0]
        == EXPECTED_DATES[0]
    )
    assert (
        read_table(CASES_DIRECTORY / "inf_values.csv", {"y": "number"})
        .frame["y"]
        .is_infinite()
        .sum()
        == 1
    )
    assert read_table(CASES_DIRECTORY / "names_spaces.csv", {"net pay ($)": "number"}).frame.row(
        0
    ) == (5.38,)


@pytest.mark.parametrize("repeat_count", [1, 3000])
def test_validate_text_column_rejects_mostly_numeric_text(repeat_count):
    with raises_error(MIXED_TYPE_CODE, "'z'", "'.'", "row 3"):
        validate_text_column("z", pl.Series(["1.5", "2", ".", None, "3"] * repeat_count))
    for valid_cells in (["a", "b", "3"], [None]):
        assert (
            validate_text_column("z", pl.Series(valid_cells * repeat_count, dtype=pl.String))
            is None
        )
    assert validate_text_column("z", pl.Series(["01", "02"] * repeat_count)) == "numbers"
    assert validate_text_column("z", pl.Series(["2020-01-01"] * repeat_count)) == "dates"


@pytest.mark.parametrize("last_year", [2010, 2016])
def test_school_years_are_labels(last_year, read_table):
    labels = [f"{year}-{(year + 1) % 100:02}" for year in range(2004, last_year + 1)]
    assert read_table(make_column_text(labels), {"v": "auto"}).frame["v"].to_list() == labels


def test_months_that_include_a_school_year_are_dates(read_table):
    text = make_column_text(["2004-05", "2004-06", "2005-06"])
    assert read_table(text, {"v": "auto"}).frame["v"].dt.month().to_list() == [5, 6, 6]


def test_trailing_minus_is_a_sign(read_table):
    text = make_column_text(["0.6-", "1,200.50-", "3"])
    assert read_table(text, {"v": "number"}).frame["v"].to_list() == [-0.6, -1200.5, 3]
    bands = ["15-", "25-", "35-"]
    assert read_table(make_column_text(bands), {"v": "auto"}).frame["v"].to_list() == bands


def test_quoted_comma_among_bare_integers_marks_thousands(read_table):
    text = 'g,v\na,"1,395"\nb,729\nc,"2,004"\n'
    assert read_table(text, {"v": "number"}).frame["v"].to_list() == [1395, 729, 2004]


@pytest.mark.parametrize("late_cell", ["NA", "n/a", "1,200.5", "none", "2,5"])
def test_a_wide_model_reads_a_column_as_a_narrow_one_does(late_cell, read_table):
    rows = [[f"{row + column / 7:.4f}" for column in range(101)] for row in range(1001)]
    rows[-9][50] = f'"{late_cell}"'
    names = [f"v{column}" for column in range(101)]
    text = "".join(",".join(row) + "\n" for row in [names, *rows])

    def read_column(requested_names):
        try:
            return read_table(text, dict.fromkeys(requested_names, "number")).frame["v50"].to_list()
        except po.PartialOutError as error:
            return error.code

    assert read_column(names) == read_column(["v0", "v50"])
