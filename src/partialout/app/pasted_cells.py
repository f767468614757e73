"""Detection of a header in pasted cells, and generation of one for cells that lack it."""

import csv
import re
from itertools import islice

_SAMPLE_ROW_COUNT = 50
_VALUE_PATTERN = re.compile(r"[\W_]*\d[\d\W]*(e[+-]?\d+)?", re.IGNORECASE)
_YEAR_PATTERN = re.compile(r"(1[89]|2[01])\d\d")


def _split_first_rows(text: str) -> tuple[str, list[list[str]]]:
    """Return the separator of `text`, and the cells of its first non-blank rows."""
    lines = [
        line[:100_000] for line in islice(filter(str.strip, text.splitlines()), _SAMPLE_ROW_COUNT)
    ]
    separator = next((mark for mark in "\t;,|" if any(mark in line for line in lines)), " ")
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    return separator, rows


def is_header_missing(text: str) -> bool:
    """Return whether the first row of `text` is data.

    It is if at least half of the columns that hold numbers or dates begin with one, unless these
    first cells are several years, which head the columns of a wide table.
    """
    rows = _split_first_rows(text)[1]
    first_cells = []
    for index, first_cell in enumerate(rows[0] if rows else ()):
        cells = [row[index] for row in rows[1:] if index < len(row) and row[index].strip()]
        value_count = sum(bool(_VALUE_PATTERN.fullmatch(cell)) for cell in cells)
        if first_cell.strip() and 2 * value_count > len(cells):
            first_cells.append(first_cell.strip())
    values = list(filter(_VALUE_PATTERN.fullmatch, first_cells))
    are_years = len(values) > 1 and all(map(_YEAR_PATTERN.fullmatch, values))
    return 2 * len(values) >= len(first_cells) > 0 and not are_years


def add_header(text: str) -> str:
    """Return `text` under a row of the names column_1, column_2 and so on."""
    separator, rows = _split_first_rows(text)
    column_count = max(map(len, rows), default=1)
    return separator.join(f"column_{index + 1}" for index in range(column_count)) + f"\n{text}"
