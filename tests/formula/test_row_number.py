"""Tests of `row_number()`, which selects a file's rows by the numbers that the checks quote."""

import pytest
from error_assertions import raises_error

import partialout as po
from partialout.sample import data_input

FORMULA = "lifeExp ~ log(gdpPercap)"


@pytest.mark.parametrize("is_streamed", [False, True])
def test_excluded_rows_match_a_file_without_them(tmp_path, monkeypatch, is_streamed):
    frame = po.example("gapminder")
    path = tmp_path / "data.csv"
    path.write_text("A title\n\n" + frame.write_csv())  # The first data row is row 4.
    if is_streamed:
        monkeypatch.setattr(data_input, "MAX_TEXT_BYTES_IN_MEMORY", 0)
    fit = po.fit(FORMULA, path, where="year > 1960 & row_number() not in [10, 859]")
    kept_rows = frame.filter([index + 4 not in (10, 859) for index in range(len(frame))])
    expected_fit = po.fit(FORMULA, kept_rows, where="year > 1960")
    assert (fit.n, fit.slope) == pytest.approx((expected_fit.n, expected_fit.slope))
    assert list(fit.by("continent").table["slope"]) == pytest.approx(
        list(expected_fit.by("continent").table["slope"])
    )
    assert fit.sentence.startswith("Among the rows other than rows 10 and 859 where year is above")


def test_row_number_requires_a_file():
    with raises_error("file_source_required"):
        po.fit(FORMULA, po.example("gapminder"), where="row_number() != 3")
