"""Templates of the notes on how a file was read."""

from collections.abc import Callable, Sequence
from functools import partial

from partialout.text_formatting import format_count, format_list, format_row_numbers


def _format_excluded_rows(description: str, rows: Sequence[int], label: str) -> str:
    """Return the note that the file's rows with the numbers `rows` were excluded.

    `description` states their kind, such as "of notes under the table". `label` is the label of the
    first of those rows, or "" to show none.
    """
    return (
        f"Left out {format_count(len(rows), 'row')} {description}: "
        f"{format_row_numbers(rows, label)}."
    )


def _format_retained_rows(rows: Sequence[int], label: str) -> str:
    """Return the note that `rows` were read as data, although `label` suggests a summary row."""
    return (
        f"Read {format_row_numbers(rows, label)} as data, since the numbers do not prove a summary "
        "of other rows. To leave out an aggregate, use where."
    )


def _format_hidden_rows(rows: Sequence[int]) -> str:
    row_numbers_text = format_list(f"{row_number:,}" for row_number in rows)
    return (
        f"Used {format_count(len(rows), 'row')} that the sheet hides or filters out: "
        f"{row_numbers_text}."
    )


def _format_sheet_selection(sheet: str, other_sheets: Sequence[str]) -> str:
    return f"Read sheet {sheet!r}. The file also has {format_list(map(repr, other_sheets))}."


TEMPLATES: frozendict[str, str | Callable[..., str]] = frozendict(
    unit_rows_excluded=partial(_format_excluded_rows, "of units or questions under the header"),
    summary_rows_excluded=partial(_format_excluded_rows, "of totals or other summaries"),
    footnote_rows_excluded=partial(_format_excluded_rows, "of notes under the table"),
    summary_label_used_as_data=_format_retained_rows,
    hidden_rows_used=_format_hidden_rows,
    sheet_selected=_format_sheet_selection,
    long_integers_as_labels=(
        "Column {column!r} has more digits than a number can hold ({cell}), so it was read as "
        "labels."
    ),
    long_integers_rounded=(
        "Column {column!r} has more digits than a number can hold ({cell}), so it was rounded to "
        "16 digits."
    ),
    encoding_detected="The file's encoding was detected as {encoding}. If letters or currency "
    "signs look wrong, give its encoding, or save it as UTF-8.",
    percentage_points="Column {column!r} was read in percentage points: 12% is 12.",
    times_as_days="Column {column!r} holds times, which were read in days: 6:00 is 0.25.",
    period_as_first_day=(
        "Column {column!r} was read as the first day of each {period}, so a slope on it is per day."
    ),
)
