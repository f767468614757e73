"""Tests of the file keywords `na`, `encoding` and `decimal`."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po
from partialout.cli.options import merge_na_options
from partialout.sample import data_input

NUMERIC_USES = {"a": "number", "b": "number"}


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_markers_of_one_column_do_not_apply_to_another(suffix, tmp_path, read_table):
    path = tmp_path / f"data.{suffix}"
    frame = pl.DataFrame({"a": [1.5, -99, 4, 7], "b": [-99.0, 2.5, 9, 3]})
    getattr(frame, {"xlsx": "write_excel"}.get(suffix, f"write_{suffix}"))(path)
    result = read_table(path, NUMERIC_USES, na={"A": [-99, "-99.0"]}).frame
    assert result.rows() == [(1.5, -99), (None, 2.5), (4, 9), (7, 3)]


def test_markers_of_one_column_extend_the_defaults(read_table):
    text = "a,b\n1,NA\npending,2\nNA,5\n4,7\n3,1\n"
    frame = read_table(text, NUMERIC_USES, na={"a": "pending"}).frame
    assert frame.rows() == [(1, None), (None, 2), (None, 5), (4, 7), (3, 1)]
    with raises_error("unknown_column"):
        read_table(text, NUMERIC_USES, na={"c": ["pending"]})


def test_suggested_fix_keeps_the_markers_of_other_columns(read_table):
    text = "a,b\n1,?\npending,2\n8,5\n4,7\n3,1\n"
    with pytest.raises(po.PartialOutError) as caught:
        read_table(text, NUMERIC_USES, na={"a": ["pending"]})
    assert caught.value.mends[0].changes == {"na": {"a": ["pending"], "b": ["?"]}}


@pytest.mark.parametrize(("decimal", "expected"), [(",", 1.129), (".", 1129)])
def test_decimal_resolves_an_ambiguous_mark(decimal, expected, read_table):
    text = "a;b\n1,129;1\n2,500;2\n7,250;4\n"
    with raises_error("ambiguous_decimal_mark"):
        read_table(text, NUMERIC_USES)
    assert read_table(text, NUMERIC_USES, decimal=decimal).frame["a"][0] == expected


def test_preview_passes_its_encoding_to_the_fit(write_file):
    path = write_file("y,x,g\n1,2,č\n2,5,č\n4,6,č\n3,3,a\n".encode("iso8859-2"))
    preview = po.preview(path, encoding="iso8859-2")
    assert po.fit("y ~ x", preview, where='g == "č"').n == 3


@pytest.mark.parametrize("encoding", ["cp1252", "latin_1"])
def test_encoding_overrides_that_of_a_stata_file(encoding):
    path = Path(__file__).parents[1] / "reference" / "inputs" / "latin_label.dta"
    assert "Dose µg" in [column.title for column in po.preview(path, encoding=encoding).columns]


@pytest.mark.parametrize("keywords", [{"encoding": "utf-9"}, {"encoding": 8}, {"decimal": ";"}])
def test_invalid_file_keyword_is_rejected(keywords):
    with raises_error("invalid_parameter"):
        po.preview("example:students", **keywords)


def test_markers_of_all_columns_combine_with_those_of_one(read_table):
    text = "a,b\n1,-99\n-1,2\n-99,-1\n4,7\n"
    keywords = merge_na_options({"na": ["-99"], "na_in": [("a", "-1")]})
    assert keywords == {"na": {"*": ["-99"], "a": ["-1"]}}
    frame = read_table(text, NUMERIC_USES, **keywords).frame
    assert frame.rows() == [(1, None), (None, 2), (None, -1), (4, 7)]
    with raises_error("text_in_numeric_column", '--na-in "b" "?"', '--na "-99"'):
        read_table(text + "5,?\n", NUMERIC_USES, **keywords)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("run", "code"),
    [
        (lambda data, **options: po.fit("pay ~ x", data, **options), "non_numeric_column"),
        (lambda data, **options: po.fit("y ~ x + pay", data, **options), "identifier_as_category"),
        (
            lambda data, **options: po.fit("y ~ x", data, weights="pay", **options),
            "non_numeric_column",
        ),
        (lambda data, **options: po.fit("y ~ x + `fee £`", data, **options), "invalid_encoding"),
    ],
)
def test_a_column_error_suggests_the_encoding(run, code, is_streamed, write_file, monkeypatch):
    if is_streamed:
        monkeypatch.setattr(data_input, "MAX_TEXT_BYTES_IN_MEMORY", 0)
    rng = np.random.default_rng(0)
    columns = dict(zip(["y", "x", "fee £"], rng.normal(size=(3, 80)).round(2), strict=True))
    frame = pl.DataFrame({"name": ["José", *["Ann"] * 79], **columns})
    pay = rng.integers(20_000, 40_000, 80)
    text = frame.with_columns(pay=pl.Series([f"£{amount:,}" for amount in pay])).write_csv()
    path = write_file(text.encode("cp1252"))
    with raises_error(code, "cp1250", "encoding=") as caught:
        run(path)
    assert str(caught.value).count("--encoding") == 1
    expected_slope = run(frame.with_columns(pay=pay)).slope
    assert run(path, encoding="cp1252").slope == pytest.approx(expected_slope)


@pytest.mark.parametrize(("encoding", "keyword"), [("utf-8", None), ("cp1252", "cp1252")])
def test_a_known_encoding_is_not_suggested(encoding, keyword, write_file):
    path = write_file("y,x,name\n1,2,José\n2,5,Ann\n4,6,Al\n".encode(encoding))
    with raises_error("non_numeric_column") as caught:
        po.fit("y ~ x", path, weights="name", encoding=keyword)
    assert "encoding" not in str(caught.value)
