"""Tests of dates and labeled codes in Stata, SPSS and SAS files."""

from datetime import date, datetime, timedelta

import polars as pl
import pyreadstat
import pytest
from error_assertions import raises_error

import partialout as po

EXPECTED_DATE, EXPECTED_DATETIME = date(2020, 4, 1), datetime(2020, 4, 1, 12)
DAYS_SINCE_1960 = (EXPECTED_DATE - date(1960, 1, 1)).days
SPSS_SECONDS = (EXPECTED_DATE - date(1582, 10, 14)).days * 86400


@pytest.mark.parametrize(
    ("variant", "format_list_text", "stored_value", "expected"),
    [
        ("dta", "%td %tdMon_CCYY %-tdnn/dd/YY %d", DAYS_SINCE_1960, EXPECTED_DATE),
        (
            "dta",
            "%tc %tcHH:MM %tcDDmonCCYY %tC",
            (DAYS_SINCE_1960 + 0.5) * 86_400_000,
            EXPECTED_DATETIME,
        ),
        ("dta", "%tm %tmMon_CCYY", 60 * 12 + 3, EXPECTED_DATE),
        ("dta", "%tq", 60 * 4 + 1, EXPECTED_DATE),
        ("dta", "%tm", -1, date(1959, 12, 1)),
        ("dta", "%ty %9.0g", 2020, 2020),
        ("sav", "DATE11 ADATE10 MOYR8 QYR8 WKYR10 DATETIME20", SPSS_SECONDS, EXPECTED_DATE),
        ("sav", "DATE11 DATETIME20", SPSS_SECONDS + 43200, EXPECTED_DATETIME),
        ("sav", "TIME8 DTIME11", 30 * 3600, timedelta(hours=30)),
        (
            "xport",
            "DATE9. YYMMDD10. MONYY7. YEAR4. DDMMYYS10. WORDDATE18.",
            DAYS_SINCE_1960,
            EXPECTED_DATE,
        ),
        (
            "xport",
            "DATETIME20. DTDATE9. DATEAMPM22. E8601DN10.",
            (DAYS_SINCE_1960 + 0.5) * 86400,
            EXPECTED_DATETIME,
        ),
        ("xport", "TIME8. HHMM5.", 30 * 3600, timedelta(hours=30)),
        ("xport", "DOLLAR8. BEST12.", 5, 5),
    ],
)
def test_display_format_determines_the_time_unit(
    variant, format_list_text, stored_value, expected, tmp_path, read_table
):
    display_formats = {f"v{i}": text for i, text in enumerate(format_list_text.split())}
    frame = pl.DataFrame({name: [float(stored_value), None] for name in display_formats})
    getattr(pyreadstat, f"write_{variant}")(frame, tmp_path / "a", variable_format=display_formats)
    typed_frame = read_table(tmp_path / "a", dict.fromkeys(display_formats, "auto")).frame
    assert typed_frame.rows() == [
        (expected,) * len(display_formats),
        (None,) * len(display_formats),
    ]


def test_months_compare_with_quoted_dates(tmp_path):
    frame = pl.DataFrame({"t": [718.0, 719, 720, 721], "y": [1.0, 2, 5, 8]})
    pyreadstat.write_dta(frame, tmp_path / "a.dta", variable_format={"t": "%tm"})
    assert po.fit('y ~ I(t >= "2020-01-01")', tmp_path / "a.dta").slope == pytest.approx(5)


def test_non_ascii_xport_text_is_decoded(tmp_path, write_file):
    frame = pl.DataFrame({"g": ["Köln", "Ulm"]})
    pyreadstat.write_xport(frame, tmp_path / "a.xpt", column_labels=["Dose µg"])
    utf8_bytes = (tmp_path / "a.xpt").read_bytes()
    latin1_bytes = utf8_bytes.replace("µg".encode(), b"\xb5g ").replace("öln".encode(), b"\xf6ln ")
    for content in (utf8_bytes, latin1_bytes):
        (column,) = po.preview(write_file(content)).columns
        assert (column.levels, column.title) == (("Köln", "Ulm"), "Dose µg")


@pytest.fixture
def write_labeled_file(tmp_path):
    def write_labeled_file(values, value_labels):
        frame = pl.DataFrame({"x": [*values, *value_labels], "z": 9.0}).cast(pl.Float64)
        pyreadstat.write_sav(frame, tmp_path / "a.sav", variable_value_labels={"x": value_labels})
        return tmp_path / "a.sav"

    return write_labeled_file


@pytest.mark.parametrize(
    ("values", "value_labels"),
    [
        (range(18, 90), {999: "Nevím"}),
        (range(18, 90), {98: "Nevím", 99: "Odmítl"}),
        ([18, 20, 22, 25, 41, 44, 47, 80, 84], {99: "NSP"}),
        (range(40), {-1: "Netýká se"}),
        (range(1, 6), {9: "Nevím"}),
        (range(1, 8), {8: "Don't know"}),
        (range(0, 5000, 70), {999: "Refused"}),
        (range(1, 6), {-9: "-9. Odmítl"}),
    ],
)
def test_sentinel_codes_raise_with_two_working_fixes(
    values, value_labels, write_labeled_file, read_table
):
    path, column_uses = write_labeled_file(values, value_labels), {"x": "auto", "z": "number"}
    with raises_error("labelled_codes_in_numbers", *map(repr, value_labels.values())) as exc_info:
        read_table(path, column_uses)
    assert exc_info.value.column == "x"
    frame_without_codes, frame_with_codes = (
        read_table(path, column_uses, **fix.changes).frame for fix in exc_info.value.mends
    )
    assert frame_without_codes["x"].drop_nulls().to_list() == list(values)
    assert frame_without_codes["z"].null_count() == frame_with_codes["x"].null_count() == 0
    assert read_table(path, {"x": "label"}).frame["x"].null_count() == 0


@pytest.mark.parametrize(
    ("values", "value_labels"),
    [
        (range(18, 89), {89: "Top"}),
        (range(18, 80), {99: "80 or older"}),
        (range(2, 7), {1: "Left", 7: "Right"}),
        (range(30, 70, 5), {0: "Cold", 100: "Warm"}),
        (range(20, 60), {0: "None"}),
        ([], {-2: "Never", -1: "Rarely", 0: "At times", 1: "Often", 2: "Always"}),
        ([], {1: "Yes", 5: "No"}),
    ],
)
def test_top_codes_and_scales_are_numbers(values, value_labels, write_labeled_file, read_table):
    assert read_table(write_labeled_file(values, value_labels), {"x": "auto"}).frame[
        "x"
    ].to_list() == [
        *values,
        *value_labels,
    ]
