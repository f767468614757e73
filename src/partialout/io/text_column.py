"""`TextColumn`, a column of text cells that is normalized and parsed on demand."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite

import polars as pl

from partialout.io.file_options import AdditionalMarkers
from partialout.io.value_parsers import (
    BOOLEAN_LITERALS,
    ValueFormat,
    parse_values,
)

COMMON_NA_MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", ".")
# Stata exports its missing codes as .a to .z.
DEFAULT_NA_MARKERS = (
    *COMMON_NA_MARKERS,
    *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"),
)
MAX_SHORT_COLUMN_ROWS = 1000
_WORD_PATTERN = re.compile(r"[^\W\d](?:\D*[^\s\d])?")
_RESERVED_LITERALS = frozenset(
    {*BOOLEAN_LITERALS, "inf", "infinity", *map(str.lower, COMMON_NA_MARKERS)}
)
# With exactly three decimals, the point may be a thousands separator.
UNAMBIGUOUS_DECIMAL_PATTERN = re.compile(r"-?[0-9]*\.([0-9]{1,2}|[0-9]{4,})|-?0\.[0-9]+")

type RowNumberLookup = Callable[[int], int]
"""A function that maps a cell's 0-based index to the row number shown to the user."""


@dataclass(frozen=True, order=True)
class Cell:
    """The row number and text of a cell that a message cites."""

    row_number: int
    text: str

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 40 else f"{self.text[:39]}…"
        return f"{text!r} in row {self.row_number:,}"


class TextColumn:
    """One block of a text column, with its parsed values cached by format.

    If `raw_text` contains only the distinct strings of a column, `repeat_counts` has their
    frequencies.
    """

    def __init__(
        self,
        raw_text: pl.Series,
        na: Sequence[str] | None,
        get_row_number: RowNumberLookup = lambda index: index + 1,
        repeat_counts: pl.Series | None = None,
    ) -> None:
        # The name is removed because polars treats a name such as "^a.*$" as a regex.
        self.raw_text, self.na = raw_text.alias(""), na
        self._get_row_number, self._repeat_counts = get_row_number, repeat_counts
        self._parse_cache: dict[ValueFormat, pl.Series] = {}
        self.text = self.raw_text
        """The cells without surrounding whitespace, and null where missing."""
        self.distinct_texts: TextColumn | None = None
        """The distinct strings of a long, low-cardinality column, which suffice for inference."""
        self.plain_numbers = None if na else _parse_plain_numbers(self.raw_text)
        """The cells as Int64 or Float64 if all are plain numbers (the fast path), else None."""
        self.has_only_words = (
            self.plain_numbers is None and not na and _is_short_word_column(self.raw_text)
        )
        if self.plain_numbers is None and not self.has_only_words:
            if distinct_texts := self._find_distinct_texts():
                self.distinct_texts, self.text = distinct_texts, distinct_texts.normalize_all_rows()
            else:
                stripped_text = self.raw_text.str.strip_chars()
                self.text = stripped_text.set(stripped_text.is_in(resolve_na_markers(na)), None)
            self.plain_numbers = _parse_plain_numbers(self.text)

    def _find_distinct_texts(self) -> _DistinctTexts | None:
        """Return the column's distinct strings, so that type inference can examine each only once.

        Return None if the column has fewer than 2,000 rows, has over 500 distinct strings in its
        first 2,000 rows, or is already deduplicated and has repeat counts.
        """
        raw_text = self.raw_text
        if (
            self._repeat_counts is not None
            or len(raw_text) < 2000
            or raw_text.head(2000).n_unique() > 500
        ):
            return None
        return _DistinctTexts(raw_text, self.na, self._get_row_number)

    def count_parsed_rows(self, values: pl.Series) -> int:
        """Count the rows, including repeats, in which the parsed `values` are non-null."""
        if self._repeat_counts is None:
            return values.count()
        return int(self._repeat_counts.filter(values.is_not_null()).sum())

    def parse_as(self, value_format: ValueFormat) -> pl.Series:
        """Return the cells parsed in `value_format`, with null where parsing fails."""
        if value_format not in self._parse_cache:
            self._parse_cache[value_format] = parse_values(self.text, value_format)
        return self._parse_cache[value_format]

    def find_unparsable_cell(self, value_format: ValueFormat) -> Cell | None:
        """Return the first non-missing cell that does not parse in `value_format`, or None."""
        return self.find_first_cell(self.parse_as(value_format).is_null() & self.text.is_not_null())

    def take_first_rows(self, row_count: int) -> TextColumn:
        return TextColumn(self.raw_text.head(row_count), self.na, self._get_row_number)

    def find_first_cell(self, mask: pl.Series) -> Cell | None:
        """Return the first cell at which `mask` is true, or None."""
        return self.get_cell(mask.arg_max() or 0) if mask.any() else None

    def get_cell(self, index: int) -> Cell:
        return Cell(self._get_row_number(index), self.raw_text[index].strip())


class _DistinctTexts(TextColumn):
    """The distinct strings of `all_rows`, in order of first occurrence."""

    def __init__(
        self, all_rows: pl.Series, na: Sequence[str] | None, get_row_number: RowNumberLookup
    ) -> None:
        self._all_rows, first_indices = all_rows, all_rows.arg_unique()
        super().__init__(
            all_rows.gather(first_indices), na, lambda i: get_row_number(first_indices[i])
        )

    def _find_distinct_texts(self) -> None:
        return None

    def normalize_all_rows(self) -> pl.Series:
        """Return the full column, stripped of whitespace and with null for missing cells.

        Also store its non-null count in `_filled_count`. Stripping and replacement are each skipped
        if they would change none of the distinct strings.
        """
        text, stripped_text = self._all_rows, self.raw_text.str.strip_chars()
        if not stripped_text.equals(self.raw_text):
            text = text.str.strip_chars()
        if na_markers := stripped_text.filter(self.text.is_null()).drop_nulls().to_list():
            text = text.set(
                text == na_markers[0] if len(na_markers) == 1 else text.is_in(na_markers), None
            )
        self._filled_count = text.count()
        return text

    def count_parsed_rows(self, values: pl.Series) -> int:
        """Count the rows of the full column whose string has a non-null entry in `values`.

        `values` has one entry per distinct string. The strings' frequencies are computed and cached
        only if some, but not all, of the non-missing strings were parsed.
        """
        if values.count() == 0:
            return 0
        if values.count() == self.text.count():
            return self._filled_count
        if self._repeat_counts is None:
            self._repeat_counts = self._all_rows.unique_counts()
        return super().count_parsed_rows(values)


def resolve_na_markers(na: Sequence[str] | None) -> list[str]:
    """Return "", the stripped `na` and, unless `na` replaces them, `DEFAULT_NA_MARKERS`."""
    default_markers = DEFAULT_NA_MARKERS if includes_default_markers(na) else ()
    return ["", *default_markers, *(text.strip() for text in na or ())]


def includes_default_markers(na: Sequence[str] | None) -> bool:
    """Return whether `DEFAULT_NA_MARKERS` apply to a column with the markers `na`."""
    return na is None or isinstance(na, AdditionalMarkers)


def _parse_plain_numbers(text: pl.Series) -> pl.Series | None:
    """Cast `text` to numbers, or return None if a non-null cell fails to parse or is not finite.

    The dtype is Float64 if one of the first 50 cells has an unambiguous decimal point, and Int64
    otherwise.
    """
    leading_cells = text.head(50)
    dtype = pl.Int64 if find_first_decimal(text) is None else pl.Float64
    for cells in (leading_cells, text):
        values = cells.cast(dtype, strict=False)
        if values.count() < cells.count():
            return None
    return values if isfinite(values.sum()) else None


def find_first_decimal(text: pl.Series) -> int | None:
    """Return the index of the first cell whose point must be a decimal mark, such as 1.5 or 0.125.

    In 1.129, the point could be a thousands separator. Only the first 50 cells of `text` are
    searched, and the result is None if none matches.
    """
    leading_cells = enumerate(text.head(50).to_list())
    return next(
        (
            i
            for i, cell in leading_cells
            if cell and "." in cell and UNAMBIGUOUS_DECIMAL_PATTERN.fullmatch(cell)
        ),
        None,
    )


def _is_short_word_column(raw_text: pl.Series) -> bool:
    """Return whether `raw_text` is short and has only words, with no number, date or boolean.

    On a short column, this check is faster than starting the polars queries of full type inference.
    """
    return len(raw_text) <= MAX_SHORT_COLUMN_ROWS and all(
        _WORD_PATTERN.fullmatch(text) and text.lower() not in _RESERVED_LITERALS
        for text in set(raw_text.to_list()) - {None}
    )
