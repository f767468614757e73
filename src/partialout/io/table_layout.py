"""Detection of a table's header, separator, unit rows and footnotes among a file's rows."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import islice, pairwise
from textwrap import shorten

from partialout.column_names import normalize_name
from partialout.exceptions import PartialOutError
from partialout.io.table import validate_column_count
from partialout.io.text_column import DEFAULT_NA_MARKERS

MAX_TITLE_ROWS = 100
TAIL_ROW_COUNT = 100

# In priority order: the characters least likely to occur in a column name come first.
_CANDIDATE_SEPARATORS = "\t;,|"
_ROW_PATTERN = re.compile(r'(?:(?<![^\t;,|\r\n ])"(?:[^"]|"")*+"|[^\r\n])*+(?:\r\n?|\n|$)')
_QUOTED_OR_BRACKETED_PATTERN = re.compile(r'"[^"]*"|\([^()]*\)|\[[^\[\]]*\]|["\'\r\n]')
_SYNTAX_CHARACTER_PATTERN = re.compile(r'[\t;,|"()\[\]]')
NUMBER_LIKE_PATTERN = re.compile(r"[\W_]*\d[\d\W]*(e[+-]?\d+)?", re.IGNORECASE)
_FOOTNOTE_PATTERN = re.compile(r"(foot)?notes?\s*:|(data )?sources?\s*:|[#*©†]+\s", re.IGNORECASE)
_SINGLE_DIGIT_PATTERN = re.compile(r"-?\w([.,]\d*)?")
_INDEX_NAME_PATTERN = re.compile(
    r"\W*|.*(id|no|nr|num|number|index|obs|row|case|run)\W*|[int]|time", re.I
)
_PERIOD_NAME_PATTERN = re.compile(r"(1[89]|2[01])\d\d([-/]\d+){0,2}")
_MAX_UNIT_ROWS = 4

type RowCells = Sequence[str]


@dataclass(frozen=True)
class HeaderRow:
    """The column names of a table, and the 1-based number of the row that contains them."""

    names: tuple[str, ...]
    row_number: int


@dataclass(frozen=True)
class DelimitedHeader(HeaderRow):
    """The header of delimited text."""

    separator: str
    end_offset: int  # In UTF-8 bytes.


def find_delimited_header(
    text: str, requested_names: Collection[str], file_name: str
) -> DelimitedHeader:
    """Find the header row and separator in `text`, preferring a row with all `requested_names`.

    Raise if `text` is blank, or has one column although several are requested.
    """
    normalized_names = {normalize_name(name) for name in requested_names}
    best_header = _select_header(
        _iter_header_candidates(text, requested_names, file_name, split_on_spaces=False),
        normalized_names,
    )
    best_score = (
        _compute_header_score(best_header.names, normalized_names) if best_header else (0, 0)
    )
    has_multiple_columns = best_header is not None and len(best_header.names) > 1
    # Try spaces as the separator last, because any title or column name may contain them.
    if not (has_multiple_columns and (best_score[0] or not normalized_names)):
        adjacent_rows = pairwise(
            _iter_header_candidates(text, requested_names, file_name, split_on_spaces=True)
        )
        header_candidates = (
            row
            for row, next_row in adjacent_rows
            if normalized_names or len(next_row.names) >= len(row.names)
        )
        if spaced_header := _select_header(header_candidates, normalized_names):
            score = _compute_header_score(spaced_header.names, normalized_names)
            is_better = (
                score[0] > best_score[0]
                if has_multiple_columns or best_score[0]
                else score > best_score
            )
            if (
                best_header is None
                or is_better
                or _has_all_requested_names(spaced_header.names, normalized_names)
            ):
                best_header = spaced_header
    return _validate_header(best_header, normalized_names, file_name)


def find_header_row(
    rows: Iterable[RowCells], first_row: int, requested_names: Collection[str], file_name: str
) -> HeaderRow:
    """Find the header among `rows` that are already split into cells and start at `first_row`.

    Raise if all rows are blank, or have one column although several are requested.
    """
    normalized_names = {normalize_name(name) for name in requested_names}
    header_candidates = (
        HeaderRow(tuple(cells), row_number) for row_number, cells in enumerate(rows, first_row)
    )
    return _validate_header(
        _select_header(header_candidates, normalized_names), normalized_names, file_name
    )


def _select_header[H: HeaderRow](candidates: Iterable[H], normalized_names: Set[str]) -> H | None:
    """Return the first of `candidates` with all `normalized_names`, else the highest-scoring one.

    Return None if all candidates are blank.
    """
    best_header, best_score = None, (-1, 0)
    for header in candidates:
        if _has_all_requested_names(header.names, normalized_names):
            return header
        score = _compute_header_score(header.names, normalized_names)
        if score > best_score and any(map(str.strip, header.names)):
            best_header, best_score = header, score
    return best_header


def _has_all_requested_names(names: RowCells, normalized_names: Set[str]) -> bool:
    """Return whether `names` has several non-blank cells and includes all `normalized_names`.

    Return False if `normalized_names` is empty.
    """
    filled_cells = [normalize_name(name) for name in names if normalized_names and name.strip()]
    return len(filled_cells) > 1 and normalized_names <= set(filled_cells)


def _compute_header_score(names: RowCells, normalized_names: Set[str]) -> tuple[int, int]:
    """Return a pair of counts that ranks the row `names` as a header; a greater pair is better.

    The first count is the number of `normalized_names` in the row. The second is the number of
    non-blank cells that are neither number-like nor one of "na", "n/a" and "nan".
    """
    filled_cells = [normalize_name(name) for name in names if name.strip()]
    word_count = sum(
        not NUMBER_LIKE_PATTERN.fullmatch(name) and name not in ("na", "n/a", "nan")
        for name in filled_cells
    )
    return len(normalized_names & set(filled_cells)), word_count


def _validate_header[H: HeaderRow](
    header: H | None, normalized_names: Set[str], file_name: str
) -> H:
    """Return `header`. Raise if it is None, has one column of several requested, or is data."""
    if header is None:
        raise PartialOutError(
            f"{file_name} is empty. It needs a row of column names, and data under it.",
            code="empty_file",
        )
    if len(header.names) == 1 and len(normalized_names) > 1:
        raise PartialOutError(
            f"{file_name} has only one column, {header.names[0][:60]!r}. Save it with commas, "
            "semicolons, tabs, bars or spaces between the columns.",
            code="single_column_file",
        )
    filled_cells = [normalize_name(name) for name in header.names if name.strip()]
    if _compute_header_score(header.names, normalized_names) == (0, 0) and not (
        all(map(_PERIOD_NAME_PATTERN.fullmatch, filled_cells))
        or filled_cells == list(map(str, range(len(filled_cells))))  # The default of pandas.
    ):
        raise PartialOutError(
            f"{file_name} has no column names: row {header.row_number:,} holds only numbers. Add "
            "a row of names above it.",
            code="missing_header",
        )
    return header


def _iter_header_candidates(
    text: str, requested_names: Collection[str], file_name: str, split_on_spaces: bool
) -> Iterator[DelimitedHeader]:
    """Yield each of the first `MAX_TITLE_ROWS + 1` rows of `text`, parsed as a header.

    Raise if a row has more than `MAX_COLUMNS` fields.
    """
    end_offset = 0
    for row_number, match in enumerate(
        islice(_ROW_PATTERN.finditer(text), MAX_TITLE_ROWS + 1), start=1
    ):
        line = match[0]
        end_offset += len(line.encode())
        separator = (
            " "
            if split_on_spaces
            else _detect_separator(line, text[match.end() : match.end() + 5000], requested_names)
        )
        line = line.strip() if split_on_spaces else line
        validate_column_count(file_name, line.count(separator) + 1)
        reader = csv.reader(
            io.StringIO(line, newline=""), delimiter=separator, skipinitialspace=True
        )
        yield DelimitedHeader(tuple(next(reader, ())), row_number, separator, end_offset)


def _detect_separator(line: str, following_text: str, requested_names: Collection[str]) -> str:
    """Return the separator of `line`: a tab, semicolon, comma or bar, or a comma if it has none.

    Separators inside quotes, brackets or `requested_names` are ignored. One that occurs in at least
    half of the first rows of `following_text` is preferred, since the others are likely part of a
    name. Ties are resolved in the order of `_CANDIDATE_SEPARATORS`.
    """
    for name in filter(_SYNTAX_CHARACTER_PATTERN.search, requested_names):
        line = line.replace(name, "_") if name.strip(_CANDIDATE_SEPARATORS) else line
    line = _QUOTED_OR_BRACKETED_PATTERN.sub("", line[:2000])
    candidate_separators = [separator for separator in _CANDIDATE_SEPARATORS if separator in line]
    following_rows = [row for row in following_text.splitlines()[:20] if row.strip()]
    return max(
        candidate_separators,
        key=lambda separator: (
            2 * sum(separator in row for row in following_rows) >= len(following_rows)
        ),
        default=",",
    )


def has_row_names(
    header: DelimitedHeader, rows: Sequence[RowCells], first_line: str, file_name: str
) -> bool:
    """Return whether each of `rows` starts with a row name that has no column in `header`.

    R's `write.table` writes such rows. Each must have one field more than `header`, and the first
    fields must be consecutive numbers from 0 or 1, or be distinct with `first_line`, the first
    row's raw text, starting with a quote. If the last field is always blank, it may instead come
    from a trailing separator; raise if neither the quoting nor the first column name resolves this.
    """
    if not rows or any(len(row) != len(header.names) + 1 for row in rows):
        return False
    first_cells = [row[0] for row in rows]
    is_sequential = any(
        first_cells == [str(i) for i in range(start, start + len(rows))] for start in (0, 1)
    )
    is_quoted = first_line.startswith('"') and len(set(first_cells)) == len(first_cells)
    if not (is_sequential or is_quoted):
        return False
    if any(row[-1].strip() for row in rows):
        return True
    # R quotes its row numbers, and no other number.
    if is_quoted and first_line.count('"') < 2 * len(header.names) and first_cells[0].isdecimal():
        return True
    if _INDEX_NAME_PATTERN.fullmatch(header.names[0]):
        return False
    raise PartialOutError(
        f"The rows of {file_name} have one field more than its header, and the last is blank. So "
        f"{first_cells[0]!r} is either the first value of {header.names[0]!r} or a row name, as R "
        "writes them. Add a name at the end of the header in the first case, and at its start in "
        "the second.",
        code="ambiguous_row_names",
    )


def count_unit_rows(rows: Sequence[RowCells]) -> int:
    """Count the leading `rows` that continue the header, such as units or survey question text.

    A row qualifies if it numbers the columns. It also qualifies if it has text above a mostly
    numeric column, has no numeric cell, and has no cell that recurs in the same column of the first
    data rows. The count is at most `_MAX_UNIT_ROWS`, and never includes the last of `rows`.
    """
    for unit_row_count, row in enumerate(rows[: min(_MAX_UNIT_ROWS, len(rows) - 1)]):
        filled_cells = _enumerate_filled_cells(row)
        if _is_column_number_row(filled_cells, rows[unit_row_count + 1 :]):
            continue
        data_rows = rows[min(_MAX_UNIT_ROWS, max(len(rows) // 2, unit_row_count + 1)) :][:30]
        has_text_above_numbers = False
        for index, text in filled_cells:
            if NUMBER_LIKE_PATTERN.fullmatch(text):
                return unit_row_count
            column_cells = [
                cell
                for other_row in data_rows
                if len(other_row) > index and (cell := other_row[index].strip())
            ]
            if text in column_cells:
                return unit_row_count
            non_numeric_cells = [
                cell
                for cell in column_cells
                if not NUMBER_LIKE_PATTERN.fullmatch(cell) and cell not in DEFAULT_NA_MARKERS
            ]
            has_text_above_numbers |= (
                4 * len(non_numeric_cells) < len(column_cells) and text not in DEFAULT_NA_MARKERS
            )
        if not has_text_above_numbers:
            return unit_row_count
    return max(min(_MAX_UNIT_ROWS, len(rows) - 1), 0)


def _is_column_number_row(
    filled_cells: Sequence[tuple[int, str]], data_rows: Sequence[RowCells]
) -> bool:
    """Return whether a row numbers its columns from 1, as in (1), (2), (3) or A, 1, 2, 3.

    `filled_cells` has the column index and text of each non-blank cell. Two or more bracketed
    numbers suffice. Numbers without brackets could be data, so they require at least three numbers,
    at least five `data_rows`, and two columns in which no data cell has a single-digit integer
    part.
    """
    numbered_cells = [
        (index, text) for index, text in filled_cells if not text.isalpha() or len(text) > 1
    ]
    if [text.strip("()[]") for _, text in numbered_cells] != [
        str(i + 1) for i in range(len(numbered_cells))
    ]:
        return False
    if len(numbered_cells) > 1 and not any(text.isdecimal() for _, text in numbered_cells):
        return True
    single_digit_columns = {
        index
        for row in data_rows
        for index, text in _enumerate_filled_cells(row)
        if _SINGLE_DIGIT_PATTERN.fullmatch(text)
    }
    return (
        len(numbered_cells) > 2
        and len(data_rows) > 4
        and sum(index not in single_digit_columns for index, _ in filled_cells) > 1
    )


def count_rows_before_footer(tail: Sequence[RowCells], column_count: int) -> int:
    """Return the number of rows in `tail` that precede its trailing footnotes and blank rows."""
    row_count = len(tail)
    while row_count and _is_footer_row(tail[row_count - 1], tail[: row_count - 1], column_count):
        row_count -= 1
    return row_count


def _is_footer_row(row: RowCells, preceding_rows: Sequence[RowCells], column_count: int) -> bool:
    """Return whether `row` is blank or a footnote, judged against `preceding_rows`."""
    filled_cells = _enumerate_filled_cells(row)
    if not filled_cells:
        return True
    index, text = filled_cells[0]
    if NUMBER_LIKE_PATTERN.fullmatch(text) or (
        len(row) == column_count > 1 < len(filled_cells) and not _FOOTNOTE_PATTERN.match(text)
    ):
        return False
    column_cells = [
        other_row[index].strip() for other_row in preceding_rows if len(other_row) > index
    ]
    if _FOOTNOTE_PATTERN.match(text):
        # The prefix marks a footnote unless data rows have it too, as in "# 1" and "# 2".
        complete_rows = [
            other_row
            for other_row in preceding_rows
            if len(_enumerate_filled_cells(other_row))
            >= max(len(filled_cells), column_count - 1, 2)
        ]
        return not any(
            len(other_row) > index and _FOOTNOTE_PATTERN.match(other_row[index].strip())
            for other_row in complete_rows
        )
    follows_blank_row = any(
        not _enumerate_filled_cells(other_row) for other_row in preceding_rows[-5:]
    )
    is_sentence = len(text.split()) > 2 or ":" in text
    if len(filled_cells) > 1:
        has_numbers = any(NUMBER_LIKE_PATTERN.fullmatch(cell) for _, cell in filled_cells[1:-1])
        return follows_blank_row and is_sentence and len(row) != column_count and not has_numbers
    # A row with one cell cannot enter a fit, but it may be a label whose values are missing.
    is_below_numbers = 2 * sum(
        bool(NUMBER_LIKE_PATTERN.fullmatch(cell)) for cell in column_cells
    ) > len(column_cells)
    return column_count > 1 and (
        follows_blank_row
        or len(row) < column_count
        or (is_below_numbers and is_sentence)
        or _is_unusually_long(text, column_cells)
    )


def extract_row_label(cells: RowCells) -> str:
    """Join the non-numeric `cells` into a label of at most 50 characters.

    Numeric cells are omitted because they may be confidential.
    """
    text_cells = (cell for cell in cells if not NUMBER_LIKE_PATTERN.fullmatch(cell.strip()))
    return shorten(" ".join(text_cells)[:200], 50, placeholder="…")


def _is_unusually_long(text: str, column: Sequence[str]) -> bool:
    """Return whether `text` has a space and is over 3 times the median cell length of `column`."""
    cell_lengths = sorted(map(len, column))
    return (
        " " in text and bool(cell_lengths) and len(text) > 3 * cell_lengths[len(cell_lengths) // 2]
    )


def _enumerate_filled_cells(row: RowCells) -> list[tuple[int, str]]:
    """Return the column index and stripped text of each non-blank cell of `row`."""
    return [(index, cell.strip()) for index, cell in enumerate(row) if cell.strip()]
