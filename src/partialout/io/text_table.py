"""`TextTable`, which identifies the data rows of delimited text and maps functions over them."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import chain

import numpy as np
import polars as pl

from partialout.execution.blocks import IntArray
from partialout.execution.thread_limit import get_thread_count
from partialout.io import table_layout
from partialout.io.exclusions import (
    HEAD_ROW_COUNT,
    MAX_SHORT_TABLE_ROWS,
    ExcludedRows,
    TableTail,
    make_no_data_error,
)
from partialout.io.field_validation import FieldCountValidator
from partialout.io.file_content import FileContent
from partialout.io.file_options import FileOptions
from partialout.io.record_splitting import RecordBlock, split_records
from partialout.io.summary_rows.screening import Screen
from partialout.io.text_blocks import TextBlock
from partialout.notes import Note

BLOCK_BYTES = 16 << 20
"""The size of a large file's blocks. A smaller file's are down to a quarter of that."""
_COLUMNS_PER_BLOCK = 2000
MAX_SAMPLE_ROWS = MAX_SHORT_TABLE_ROWS
_SAMPLE_BYTES = 1 << 20
_MAX_TAIL_CELLS = 500_000
_MAX_HEADER_SEARCH_BYTES = 4 << 20


class TextTable:
    """The header and data rows of a delimited file, with 1-based row numbers."""

    def __init__(
        self, content: FileContent, requested_names: Collection[str], options: FileOptions
    ) -> None:
        self._content = content
        self.header = table_layout.find_delimited_header(
            self._read_leading_text(), requested_names, content.name
        )
        self.column_names = self.header.names
        first_records = self._first_records = next(
            records
            for records in self._iter_records(_SAMPLE_BYTES)
            if len(records) or records.is_last
        )
        head_rows = first_records.split_filled_rows(0, HEAD_ROW_COUNT)
        rows = list(head_rows.values())
        first_line = (
            first_records.decode_line(min(head_rows) - first_records.first_row) if rows else ""
        )
        if table_layout.has_row_names(self.header, rows, first_line, content.name):
            self.column_names = ("", *self.column_names)
        self._field_validator = FieldCountValidator(content.name, len(self.column_names), rows)
        has_decimal_comma = (
            options.decimal == "," if options.decimal else self.header.separator == ";"
        )
        self._excluded_rows = ExcludedRows(head_rows, self.column_names, options, has_decimal_comma)
        self.screen: Screen | None = None
        """The screen for summary rows, during the first pass over a long table."""
        self._tail = self._find_tail(first_records) if first_records.is_last else None
        self.is_short = first_records.is_last and len(first_records) <= MAX_SAMPLE_ROWS
        """Whether `sample` is the whole table."""

    @property
    def notes(self) -> list[Note]:
        """The notes on excluded rows, available after `run_without_summary_rows`."""
        assert self._tail is not None
        return self._excluded_rows.get_notes(self._tail)

    @cached_property
    def sample(self) -> TextBlock:
        """The first block of at most `MAX_SAMPLE_ROWS` data rows. Raises if the table has none."""
        for records in chain([self._first_records], self._iter_records(_SAMPLE_BYTES)):
            if len((block := self._make_data_block(records, MAX_SAMPLE_ROWS)).row_numbers):
                return block
        raise make_no_data_error(self._content.name, self.header.row_number)

    def run_without_summary_rows[T](self, run_pass: Callable[[], T]) -> T:
        """Call `run_pass`, which reads the table, and return its result with summary rows excluded.

        In a long table, `run_pass` must add each block to `screen`. It is called a second
        time if that leads to summary rows.
        """
        if self.is_short:
            self._exclude_summary_rows()
        self.screen = self._excluded_rows.create_screen()
        result = run_pass()
        return run_pass() if self._exclude_summary_rows() else result

    def resolve_excluded_rows(self) -> None:
        """Find the summary rows and footnotes, unless an earlier pass has found them."""
        self.screen = None
        if not self._tail:
            list(self.map_blocks(lambda _: None))
        self._exclude_summary_rows()

    def map_blocks[T](self, function: Callable[[TextBlock], T]) -> Iterator[T]:
        """Yield the result of `function` on each block of data rows, in file order.

        If the table has several blocks, they are processed in a thread pool.
        """
        if self.is_short:
            yield function(self.sample)
            return
        # Each column of a block has a fixed cost, but a few blocks let splitting overlap parsing.
        block_bytes = min(max(self._content.byte_count // 5, BLOCK_BYTES // 4), BLOCK_BYTES)
        block_bytes *= 1 + len(self.column_names) // _COLUMNS_PER_BLOCK
        is_in_memory = self._first_records.is_last and len(self._first_records.text) <= block_bytes
        record_blocks = (
            iter([self._first_records]) if is_in_memory else self._iter_records(block_bytes)
        )
        if (first_records := next(record_blocks)).is_last:
            yield function(self._make_data_block(first_records))
            return
        thread_count = get_thread_count()
        pending_futures: deque[Future[T]] = deque()
        pool = ThreadPoolExecutor(thread_count)
        try:
            for records in chain([first_records], record_blocks):
                pending_futures.append(
                    pool.submit(
                        lambda block_records: function(self._make_data_block(block_records)),
                        records,
                    )
                )
                if len(pending_futures) > thread_count:
                    yield pending_futures.popleft().result()
            while pending_futures:
                yield pending_futures.popleft().result()
        finally:
            # The garbage collector may close this generator in a worker, which cannot join itself.
            pool.shutdown(wait=False, cancel_futures=True)

    def get_row_numbers(self, row_indices: IntArray) -> IntArray:
        """Map the 0-based `row_indices` of data rows to 1-based row numbers in the file."""
        run_starts, run_offsets = self._row_offsets
        row_numbers: IntArray = (
            row_indices + run_offsets[np.searchsorted(run_starts, row_indices, "right") - 1]
        )
        return row_numbers

    @cached_property
    def _row_offsets(self) -> tuple[IntArray, IntArray]:
        """Two arrays with one entry for each run of data rows that are consecutive in the file.

        The first has the 0-based data row index at which the run starts. The second has the offset
        to add to an index in that run to obtain its 1-based row number in the file.
        """
        self.resolve_excluded_rows()
        run_starts = []
        run_offsets = []
        block_start = 0
        for row_numbers in self.map_blocks(lambda block: block.row_numbers):
            block_offsets = row_numbers - np.arange(block_start, block_start + len(row_numbers))
            change_indices = np.flatnonzero(np.diff(block_offsets, prepend=-1))
            run_starts.append(block_start + change_indices)
            run_offsets.append(block_offsets[change_indices])
            block_start += len(row_numbers)
        return np.concatenate(run_starts), np.concatenate(run_offsets)

    def _read_leading_text(self) -> str:
        """Return the start of the file's text, in which to search for the header.

        Reading stops after `_MAX_HEADER_SEARCH_BYTES` bytes or about `5 * MAX_TITLE_ROWS` lines.
        """
        leading_bytes = b""
        for chunk in self._content.iter_utf8_chunks(_SAMPLE_BYTES // 16):
            leading_bytes += chunk
            if (
                len(leading_bytes) >= _MAX_HEADER_SEARCH_BYTES
                or leading_bytes.count(b"\n") > 5 * table_layout.MAX_TITLE_ROWS
            ):
                break
        return leading_bytes.decode(errors="ignore")

    def _iter_records(self, chunk_size: int) -> Iterator[RecordBlock]:
        """Yield the rows below the header, in blocks of about `chunk_size` bytes."""
        header = self.header
        return split_records(
            self._iter_body_chunks(chunk_size),
            header.separator,
            header.row_number + 1,
            self._content.name,
        )

    def _iter_body_chunks(self, chunk_size: int) -> Iterator[bytes]:
        """Yield the UTF-8 text after the header, in chunks of about `chunk_size` bytes."""
        bytes_to_skip = self.header.end_offset
        # Reading the header as a chunk of its own saves a copy of a large first chunk.
        first_chunk_size = bytes_to_skip - 1 if chunk_size > _SAMPLE_BYTES else 0
        for chunk in self._content.iter_utf8_chunks(chunk_size, first_chunk_size):
            if bytes_to_skip < len(chunk):
                yield chunk[bytes_to_skip:]
            bytes_to_skip = max(bytes_to_skip - len(chunk), 0)

    def _make_data_block(self, records: RecordBlock, max_rows: int | None = None) -> TextBlock:
        """Return a block of the data rows among the first `max_rows` (or all) of `records`.

        Blank rows, footnotes and rows already excluded are omitted. Raise if a data row has an
        invalid field count. For the file's last block, also store its `TableTail` in `_tail`.
        """
        is_data, first_row = records.is_filled.copy(), records.first_row
        if records.is_last:
            cached_tail = self._tail if records is self._first_records else None
            tail = self._tail = cached_tail or self._find_tail(records)
            is_data[tail.stop_row - first_row :] = False
        is_data[max_rows or len(records) :] = False
        excluded_rows = self._excluded_rows.row_numbers
        start, stop = excluded_rows.searchsorted([first_row, first_row + len(records)])
        is_data[excluded_rows[start:stop] - first_row] = False
        self._field_validator.validate_records(records, is_data)
        return TextBlock(records, is_data, len(self.column_names))

    def _find_tail(self, records: RecordBlock) -> TableTail:
        """Return the `TableTail` of `records`, which is the file's last block."""
        stop_index = int(np.flatnonzero(records.is_filled).max(initial=-1)) + 1
        # Splitting is slow, so the tail of a very wide table has fewer rows.
        row_count = min(table_layout.TAIL_ROW_COUNT, _MAX_TAIL_CELLS // len(self.column_names))
        start_index = max(stop_index - row_count, 0)
        return TableTail.from_rows(
            records.split_rows(start_index, stop_index),
            records.first_row + start_index,
            len(self.column_names),
        )

    def _exclude_summary_rows(self) -> bool:
        """Exclude the summary rows, and return whether this call found any."""
        assert self._tail is not None
        screen, self.screen = self.screen, None
        has_new_rows = self._excluded_rows.add_summary_rows(self._tail, self._iter_columns, screen)
        if has_new_rows:
            vars(self).pop("sample", None)
        return has_new_rows

    def _iter_columns(self, column_indices: range) -> Iterator[tuple[IntArray, list[pl.Series]]]:
        """Yield the row numbers and the columns at `column_indices` of each block of data rows."""
        return self.map_blocks(
            lambda block: (block.row_numbers, list(block.read_cells(column_indices).values()))
        )
