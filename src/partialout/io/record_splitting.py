"""Splitting of delimited text into blocks of complete rows, with a field count for each row.

When polars reads a subset of columns it validates neither field counts nor quotes, and an unmatched
quote can silently drop rows. So it receives only blocks that were validated here.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray, IntArray
from partialout.io.byte_bitmap import ByteBitmap

_R_ROW_NUMBER_PATTERN = re.compile(rb'"\d+" ')
MAX_ROW_BYTES = 16 << 20
MAX_CSV_MODULE_BYTES = 24 << 10
"""The text size that the csv module parses in the time that polars needs to start a query."""
_LF, _CR, _QUOTE = b'\n\r"'


@dataclass(frozen=True)
class RecordBlock:
    """A block of complete rows of delimited UTF-8 text, with its row ends and separators.

    The text has standard CSV quoting, so a quote occurs only around a field or doubled inside one.
    """

    text: bytes
    separator: str
    end_offsets: IntArray  # The offset of each row's line feed.
    separator_bitmap: ByteBitmap  # The separators outside quotes.
    has_quotes: bool
    first_row: int  # The 1-based row number in the file.
    is_last: bool = False
    is_unterminated: bool = False  # The file has no final line break.

    def __len__(self) -> int:
        return len(self.end_offsets)

    def get_start_offset(self, index: int) -> int:
        """Return the byte offset in `text` at which row `index` starts."""
        return int(self.end_offsets[index - 1]) + 1 if index else 0

    def join_rows(self, row_mask: BoolArray) -> bytes:
        """Concatenate the text of the rows that `row_mask` selects."""
        if row_mask.all():
            return self.text
        run_bounds = (
            np.flatnonzero(np.diff(row_mask, prepend=False, append=False)).reshape(-1, 2).tolist()
        )
        return b"".join(
            [
                self.text[self.get_start_offset(start) : self.get_start_offset(stop)]
                for start, stop in run_bounds
            ]
        )

    def split_rows(self, start: int, stop: int) -> list[list[str]]:
        """Split the rows in [`start`, `stop`) into cells with the csv module, which is slow."""
        if len(self.text) <= MAX_CSV_MODULE_BYTES:
            return self._all_cells[start:stop]
        return self._split_text(
            self.text[self.get_start_offset(start) : self.get_start_offset(min(stop, len(self)))]
        )

    @cached_property
    def _all_cells(self) -> list[list[str]]:
        return self._split_text(self.text)

    def _split_text(self, text: bytes) -> list[list[str]]:
        return list(csv.reader(io.StringIO(text.decode(), newline=""), delimiter=self.separator))

    def split_filled_rows(self, start: int, stop: int) -> dict[int, list[str]]:
        """Return the cells of the non-blank rows in [`start`, `stop`), keyed by row number."""
        rows = enumerate(self.split_rows(start, stop), self.first_row + start)
        return dict(compress(rows, self.is_filled[start:stop].tolist()))

    def decode_line(self, index: int) -> str:
        """Return the text of row `index`, without trailing whitespace."""
        return self.text[self.get_start_offset(index) : self.end_offsets[index]].decode().rstrip()

    def count_fields(self) -> NDArray[np.int32]:
        """Return the number of fields in each row, ignoring separators inside quotes."""
        cumulative_counts = self.separator_bitmap.count_before(self.end_offsets)
        field_counts = cumulative_counts + 1
        field_counts[1:] -= cumulative_counts[:-1]
        return field_counts

    def has_trailing_separators(
        self, row_indices: IntArray, separator_counts: NDArray[np.int32]
    ) -> BoolArray:
        """Return whether each row in `row_indices` ends in at least `separator_counts` separators.

        `separator_counts` has one positive count for each of the rows.
        """
        row_end_offsets = self.end_offsets[row_indices]
        row_end_offsets -= np.frombuffer(self.text, np.uint8)[row_end_offsets - 1] == _CR
        count_separators_before = self.separator_bitmap.count_before
        has_enough_separators: BoolArray = (
            count_separators_before(row_end_offsets)
            - count_separators_before(row_end_offsets - separator_counts)
            == separator_counts
        )
        return has_enough_separators

    @cached_property
    def is_filled(self) -> BoolArray:
        """The mask of rows that contain anything other than separators, whitespace and quotes."""
        blank_bytes = f'{self.separator} \t"\r\n'.encode()
        byte_values = np.frombuffer(self.text, np.uint8)
        first_bytes = np.append(byte_values[:1], byte_values[1:].take(self.end_offsets[:-1]))[
            : len(self)
        ]
        candidate_rows = np.flatnonzero((first_bytes <= _QUOTE) | (first_bytes == blank_bytes[0]))
        if not len(candidate_rows):
            return np.ones(len(self), np.bool_)
        row_starts = np.where(candidate_rows, self.end_offsets[candidate_rows - 1] + 1, 0)
        row_ends = self.end_offsets[candidate_rows]
        may_be_blank = _build_byte_lookup(blank_bytes)[
            byte_values[np.minimum(row_starts + 1, row_ends)]
        ]
        row_spans = zip(
            row_starts[may_be_blank].tolist(), row_ends[may_be_blank].tolist(), strict=True
        )
        candidate_rows = candidate_rows[may_be_blank]
        is_filled = np.ones(len(self), np.bool_)
        is_filled[candidate_rows] = [
            bool(self.text[start:end].strip(blank_bytes)) for start, end in row_spans
        ]
        return is_filled


def split_records(
    chunks: Iterable[bytes], separator: str, first_row: int, file_name: str
) -> Iterator[RecordBlock]:
    """Yield the UTF-8 `chunks` as blocks of complete rows, numbered from `first_row`.

    Nonstandard quoting is normalized. Raise on an unclosed quote or a row over `MAX_ROW_BYTES`.
    """
    partial_row = b""
    for text, is_last in _iter_line_aligned_chunks(chunks, file_name):
        text = partial_row + text
        is_unterminated = is_last and bool(text) and not text.endswith((b"\n", b"\r"))
        if is_unterminated:
            text += b"\n"
        is_aligned = _is_space_aligned(text, separator)
        delimiters = None if is_aligned else _find_delimiters(text, separator)
        partial_row = b""
        if delimiters is None:
            text, partial_row = _normalize_quoting(text, separator, is_last, first_row, file_name)
            delimiters = _find_delimiters(text, separator)
            assert delimiters is not None
        yield RecordBlock(text, separator, *delimiters, first_row, is_last, is_unterminated)
        first_row += len(delimiters[0])


def _iter_line_aligned_chunks(
    chunks: Iterable[bytes], file_name: str
) -> Iterator[tuple[bytes, bool]]:
    """Yield `(text, is_last)` pairs that realign `chunks` to line breaks.

    A short final chunk is merged into the previous one, because it may contain only footnotes.
    Raise if a line exceeds `MAX_ROW_BYTES`.
    """
    partial_line = b""
    pending_chunks: list[bytes] = []
    for chunk in chunks:
        pending_chunks.append(chunk)
        if len(pending_chunks) == 1 or len(chunk) < len(pending_chunks[0]) // 2:
            continue
        text, pending_chunks = b"".join(pending_chunks[:-1]), [chunk]
        # A final carriage return may be the first byte of a CRLF.
        split_offset = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1
        if split_offset:
            yield partial_line + text[:split_offset], False
            partial_line = b""
        partial_line += text[split_offset:]
        if len(partial_line) > MAX_ROW_BYTES:
            raise PartialOutError(
                f"{file_name} has a row of more than {MAX_ROW_BYTES >> 20} MB, which is the limit. "
                "Check that it is a table, with one row on each line.",
                code="row_too_long",
            )
    yield b"".join(filter(None, (partial_line, *pending_chunks))), True


def _is_space_aligned(text: bytes, separator: str) -> bool:
    """Return whether `separator` is a space and `text` has leading or repeated spaces as padding.

    Return False if `text` starts with a quoted row number, as in the output of R's `write.table`.
    """
    if separator != " " or _R_ROW_NUMBER_PATTERN.match(text):
        return False  # R does not align columns: its extra spaces are empty cells.
    return text.startswith(b" ") or b"  " in text or b"\n " in text


def _build_byte_lookup(members: bytes) -> BoolArray:
    """Return a boolean table of length 256 that is true at each byte value in `members`."""
    is_member = np.zeros(256, np.bool_)
    is_member[list(members)] = True
    return is_member


def _find_delimiters(text: bytes, separator: str) -> tuple[IntArray, ByteBitmap, bool] | None:
    """Return the unquoted line feeds and separators of `text`, and whether it has quotes.

    Return None if `text` has an unpaired quote, a quote that is not at a field boundary, or an
    unquoted carriage return without a line feed. Such text needs `_normalize_quoting`.
    """
    line_feeds, separators, carriage_returns, quotes = ByteBitmap.from_text(
        text, _LF, ord(separator), _CR, _QUOTE
    )
    line_breaks = line_feeds | carriage_returns if carriage_returns else line_feeds
    if has_quotes := bool(quotes):
        quoted, boundaries = quotes.fill_pairs(), line_breaks | separators | quotes
        if (
            len(text) in quoted
            or (quotes & quoted).find_predecessors() - boundaries
            or quotes - quoted - boundaries.find_predecessors()
        ):
            return None
        line_feeds, separators = line_feeds - quoted, separators - quoted
        line_breaks -= quoted
    if line_breaks is not line_feeds and line_breaks - line_feeds - line_feeds.find_predecessors():
        return None
    return line_feeds.find_offsets(), separators, has_quotes


def _normalize_quoting(
    text: bytes, separator: str, is_last: bool, first_row: int, file_name: str
) -> tuple[bytes, bytes]:
    """Rewrite `text` that has unescaped quotes (5"), space padding or CR line ends as standard CSV.

    Returns the complete rows, and the remaining text of a row whose quote is still open. Raise if a
    multi-line row is malformed, or if `is_last` and a quote is still open.
    """
    lines = io.StringIO(text.decode(), newline="").readlines()
    # The sentinel line is consumed as part of a row only if that row's quote is unclosed.
    reader = csv.reader([*lines, "\n"], delimiter=separator, skipinitialspace=True)
    output = io.StringIO()
    writer = csv.writer(output, delimiter=separator)
    consumed_line_count, row_number = 0, first_row
    try:
        for cells in reader:
            if reader.line_num > len(lines):
                break
            if reader.line_num > consumed_line_count + 1:
                # A multi-line row must also parse in strict mode.
                record_lines = lines[consumed_line_count : reader.line_num]
                next(
                    csv.reader(
                        record_lines, delimiter=separator, skipinitialspace=True, strict=True
                    )
                )
            # In space-separated text, trailing spaces do not start a field.
            is_padded = separator == " " and lines[reader.line_num - 1].rstrip("\r\n").endswith(" ")
            writer.writerow(cells[:-1] if is_padded else cells)
            consumed_line_count, row_number = reader.line_num, row_number + 1
    except csv.Error as error:
        raise _make_unclosed_quote_error(
            file_name, row_number, lines[consumed_line_count]
        ) from error
    if is_last and consumed_line_count < len(lines):
        raise _make_unclosed_quote_error(file_name, row_number, lines[consumed_line_count])
    return output.getvalue().encode(), "".join(lines[consumed_line_count:]).encode()


def _make_unclosed_quote_error(file_name: str, row_number: int, line: str) -> PartialOutError:
    return PartialOutError(
        f"Row {row_number:,} of {file_name} opens a quote that is never closed: "
        f"{line.strip()[:60]!r}. Close or remove the quote; if the file was truncated, save or "
        "download it again.",
        code="unclosed_quote",
    )
