"""Tests that the text of each file-reading note includes the note's values."""

import pytest

from partialout.interpretation.notes import format_note
from partialout.io.text_column import Cell
from partialout.notes import Note

ROW_VALUES = {"rows": (10, 1900), "label": "A Total"}
ROW_TEXT = "rows 10 ('A Total') and 1,900"
LONG_INTEGER_VALUES = {"column": "id", "cell": Cell(3, "9" * 20)}


@pytest.mark.parametrize(
    ("note", "expected_fragments"),
    [
        (Note("unit_rows_excluded", rows=(2,), label=""), ["1 row ", "row 2."]),
        (Note("summary_rows_excluded", **ROW_VALUES), ["2 rows", ROW_TEXT]),
        (Note("footnote_rows_excluded", **ROW_VALUES), ["2 rows", ROW_TEXT]),
        (Note("summary_label_used_as_data", **ROW_VALUES), [ROW_TEXT]),
        (Note("hidden_rows_used", rows=(4, 1200)), ["2 rows", "4 and 1,200"]),
        (Note("sheet_selected", sheet="A", other_sheets=("B", "C")), ["'A'", "'B' and 'C'"]),
        (Note("long_integers_as_labels", **LONG_INTEGER_VALUES), ["'id'", "9" * 20, "row 3"]),
        (Note("long_integers_rounded", **LONG_INTEGER_VALUES), ["'id'", "9" * 20, "row 3"]),
        (Note("percentage_points", column="share"), ["'share'"]),
        (Note("times_as_days", column="duration"), ["'duration'"]),
        (Note("period_as_first_day", column="t", period="quarter"), ["'t'", "quarter"]),
    ],
)
def test_note_text_names_its_values(note, expected_fragments):
    text = format_note(note)
    assert [fragment for fragment in expected_fragments if fragment not in text] == []
