"""Tests that rows beyond the sample affect type inference, in whole and in batched reads."""

import csv
import gzip
import io
import random

import polars as pl
import pytest
from error_assertions import raises_error
from polars.testing import assert_frame_equal

from partialout.io.readers import open_table
from partialout.io.record_splitting import split_records
from partialout.io.text_column import TextColumn
from partialout.io.type_inference import collect_type_evidence

COLUMN_USES = {"y": "number", "x": "auto", "g": "label"}


def make_table_text(late_row, row_count=1000, line_end="\n"):
    """Return CSV text with columns y, x, g and z, `row_count` generated rows and one extra line.

    The extra line, `late_row`, is inserted before the last 300 rows.
    """
    lines = [f"{i}.5,{i % 7},{i % 9 + 1},a" for i in range(row_count)]
    lines.insert(row_count - 300, late_row)
    return line_end.join(["y,x,g,z", *lines, ""])


def test_first_decimal_in_row_100_000_is_not_truncated(read_table):
    text = "y,x\n" + "1,2\n" * 99_998 + "1,2.6\n"
    assert read_table(text, {"x": "auto"}).frame["x"].tail(2).to_list() == [2, 2.6]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("late_row", "expected"),
    [
        ("1,2,3,a", (1, 2, 3)),
        ("1,2.6,03,a", (1, 2.6, "03")),
        ("NA,.,,", (None, None, None)),
        ("nan,2,3,a", (None, 2, 3)),
        ('"1,234.5", 2 ,café,a', (1234.5, 2, "café")),
        ('1,2,3,"' + "long\n" * 900 + '"', (1, 2, 3)),
        ('1,2,3,5" wide', (1, 2, 3)),
        ("\n , , , \n1,2,3,a", (1, 2, 3)),
        (" , , , \n1,2,3,a", (1, 2, 3)),
        ("1,2,3", (1, 2, 3)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_irregular_row_beyond_the_sample_is_parsed(late_row, expected, line_end, write_file):
    path = write_file(make_table_text(late_row, line_end=line_end).encode("cp1252"))
    frame = open_table(path, COLUMN_USES).read_columns(COLUMN_USES).frame
    assert (frame.height, frame.row(700), frame["y"][-1]) == (1001, expected, 999.5)
    file = open_table(path, COLUMN_USES)
    batches = list(file.iter_batches(COLUMN_USES))
    assert len(batches) > 2
    assert_frame_equal(pl.concat(batches), frame)
    batch_sizes = [len(batch) for batch in batches]
    assert [len(batch) for batch in file.iter_batches(COLUMN_USES)] == batch_sizes
    assert [len(batch) for batch in file.iter_original_batches()] == batch_sizes


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("late_row", "code", "message_fragments"),
    [
        ("oops,2,3,a", "text_in_numeric_column", ["'oops'"]),
        ("1,oops,3,a", "text_in_numeric_column", ["'oops'"]),
        ("1,02,3,a", "leading_zeros", ["'02'"]),
        ("5%,2,3,a", "mixed_units", ["'5%'"]),
        ('"1,5",2,3,a', "mixed_decimal_marks", ["'1,5'"]),
        ("1,5,2,3,a", "wrong_field_count", ["5 fields"]),
        ("1,5,2,3,a\n1,2,3", "wrong_field_count", ["5 fields"]),
        ('1,2,3,"a', "unclosed_quote", []),
    ],
)
def test_invalid_row_beyond_the_sample_raises(late_row, code, message_fragments, write_file):
    path = write_file(make_table_text(late_row))
    with raises_error(code, " 702", *message_fragments):
        open_table(path, COLUMN_USES).read_columns(COLUMN_USES)
    with raises_error(code, " 702", *message_fragments):
        next(open_table(path, COLUMN_USES).iter_batches(COLUMN_USES))


@pytest.mark.usefixtures("small_blocks")
def test_last_row_resolves_the_format_of_earlier_rows(read_table):
    text = "y;day\n" + "1.129;03/04/2020\n" * 500 + "2,5;12/25/2020\n"
    y, day = read_table(text, {"y": "number", "day": "auto"}).frame.row(0)
    assert (y, day.month) == (1129, 3)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "encode_text", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))]
)
def test_title_and_total_are_excluded_from_a_large_table(encode_text, write_file):
    text = make_table_text("1,2,3,a")
    sums = [sum(float(line.split(",")[i]) for line in text.splitlines()[1:]) for i in (1, 2)]
    file = open_table(
        write_file(encode_text("Titel ü\n\n" + text + "Total,{},{},a\n".format(*sums))),
        COLUMN_USES,
    )
    assert (
        file.read_columns(COLUMN_USES).frame.height
        == sum(map(len, file.iter_batches(COLUMN_USES)))
        == 1001
    )
    assert file.collect_notes(COLUMN_USES)[0].values["rows"] == (1005,)


@pytest.mark.usefixtures("small_blocks")
def test_utf8_with_crlf_is_read_across_blocks(read_table):
    assert read_table(make_table_text("1,2,3,é", line_end="\r\n"), COLUMN_USES).frame.height == 1001


@pytest.mark.parametrize("extra_separator_count", [256, 65_536])
def test_field_counts_do_not_overflow(extra_separator_count):
    text = (
        b'a,"' + b"," * extra_separator_count + b'"\na,b' + b"," * extra_separator_count + b"\n\n"
    )
    (records,) = split_records([text], ",", 1, "data.csv")
    assert records.count_fields().tolist() == [2, 2 + extra_separator_count, 1]


@pytest.mark.usefixtures("small_blocks")
def test_file_modified_during_a_pass_raises(write_file):
    file = open_table(write_file(make_table_text("1,2,3,a")), COLUMN_USES)
    batches = file.iter_batches(COLUMN_USES)
    next(batches)
    write_file(make_table_text("1,2,3,bb"))
    with raises_error("file_changed"):
        list(batches)


def test_low_cardinality_labels_are_stripped_and_validated(read_table):
    text = "y,g\n" + "1,ZA\n2, BW\n" * 2000
    assert set(read_table(text, {"g": "auto"}).frame["g"]) == {"ZA", "BW"}
    with raises_error("ambiguous_missing_marker", "'NA'", "row 4,002"):
        read_table(text + "3,NA\n", {"g": "label"})


@pytest.mark.parametrize("na_markers", [[], ["NA"], [" NA", ".", None]])
@pytest.mark.parametrize("texts", [["a", "b"], [" a", "1,5", "2020-01-01", "true"], ["1,5", "2"]])
def test_distinct_texts_give_the_counts_of_all_rows(texts, na_markers):
    cells = pl.Series([*texts, *na_markers, texts[0], texts[-1], texts[-1]])
    short_column, long_column = (
        TextColumn(pl.concat([cells] * repeat_count), None) for repeat_count in (1, 1000)
    )
    assert short_column.distinct_texts is None and long_column.distinct_texts is not None
    assert long_column.text.to_list() == short_column.text.to_list() * 1000
    short_evidence = collect_type_evidence(short_column, "auto")
    long_evidence = collect_type_evidence(long_column, "auto")
    assert (long_evidence.filled_count, long_evidence.number_count) == (
        1000 * short_evidence.filled_count,
        1000 * short_evidence.number_count,
    )
    assert (long_evidence.date_count, long_evidence.boolean_count) == (
        1000 * short_evidence.date_count,
        1000 * short_evidence.boolean_count,
    )


@pytest.mark.parametrize("seed", range(4))
def test_splitting_agrees_with_the_csv_module(seed):
    rng = random.Random(seed)
    cells = ["", " ", "1", "abcdefghijk" * 7, '"a,b"', '"a\r,\nb"', '"a\r\n"']
    for _ in range(100):
        line_ends = rng.sample(["\n", "\r\n", "\r"], rng.randint(1, 2))
        rows = [",".join(rng.choices(cells, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 9))]
        text = "".join(row + rng.choice(line_ends) for row in rows)
        expected_rows = list(csv.reader(io.StringIO(text, newline="")))
        (records,) = split_records([text.encode()], ",", 1, "data.csv")
        assert records.count_fields().tolist() == [max(len(row), 1) for row in expected_rows]
        assert records.is_filled.tolist() == [any(map(str.strip, row)) for row in expected_rows]
