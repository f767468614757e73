"""Parsing of a validated block of delimited text into columns."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import compress, zip_longest

import numpy as np
import polars as pl

from partialout.execution.blocks import BoolArray
from partialout.io import record_splitting
from partialout.io.table_layout import RowCells

_MAX_SEARCHED_BYTES = 200_000

type NumericColumns = Mapping[int, tuple[type[pl.DataType], str]]
"""The dtype and the missing-value marker, by index, of the columns that polars parses directly."""


class TextBlock:
    """The data rows of one block of delimited text, which are parsed into columns on demand.

    The mask `is_data` selects the data rows of `records`. Fields beyond `column_count` are ignored.
    """

    def __init__(
        self, records: record_splitting.RecordBlock, is_data: BoolArray, column_count: int
    ) -> None:
        self._records = records
        self._is_data = is_data
        self.column_count, self.is_last = column_count, records.is_last
        self.row_numbers = np.flatnonzero(is_data)
        """The 1-based row numbers of the data rows in the file."""
        self.row_numbers += records.first_row
        self._text_column_cache: dict[int, pl.Series] = {}

    def has_text(self, text: bytes) -> bool:
        """Return whether `text` occurs near the start of the block."""
        return self._records.text.find(text, 0, _MAX_SEARCHED_BYTES) >= 0

    def split_first_rows(self, row_count: int) -> dict[int, list[str]]:
        """Return the cells of the first `row_count` data rows, by row number."""
        first_row = self._records.first_row
        return {
            row: self._records.split_rows(row - first_row, row - first_row + 1)[0]
            for row in self.row_numbers[:row_count].tolist()
        }

    def read_cells(
        self, column_indices: Collection[int], numeric_columns: NumericColumns | None = None
    ) -> dict[int, pl.Series]:
        """Return the columns at `column_indices` as a map from column index to series.

        The series have dtype String, except that `numeric_columns` have their own dtypes if the
        block is large enough to be parsed with polars and all their non-missing cells fit.
        """
        if numeric_columns:
            with suppress(pl.exceptions.ComputeError):
                return self._parse_columns(column_indices, numeric_columns)
        if uncached_indices := [
            index for index in column_indices if index not in self._text_column_cache
        ]:
            self._text_column_cache |= self._parse_columns(uncached_indices, {})
        return {index: self._text_column_cache[index] for index in column_indices}

    def _parse_columns(
        self, column_indices: Collection[int], numeric_columns: NumericColumns
    ) -> dict[int, pl.Series]:
        """Parse the columns at `column_indices`, and return them by index.

        A small block is parsed with the csv module, into strings only. A larger one is parsed with
        polars, which raises `ComputeError` if a cell of `numeric_columns` does not fit its dtype.
        """
        records = self._records
        if not len(self.row_numbers):
            return transpose_to_columns([], column_indices)
        if len(records.text) <= record_splitting.MAX_CSV_MODULE_BYTES:
            rows = compress(records.split_rows(0, len(records)), self._is_data.tolist())
            return transpose_to_columns(list(rows), column_indices)
        text = records.join_rows(self._is_data)
        # polars mistakes text that starts like "x^" for a zlib stream, so prepend a blank line.
        needs_padding = text.startswith(b"x")
        text = b"\n" + text if needs_padding else text
        lazy_frame = pl.scan_csv(
            text,
            skip_lines=int(needs_padding),
            has_header=False,
            separator=records.separator,
            quote_char='"' if records.has_quotes else None,
            schema={
                str(i): numeric_columns[i][0] if i in numeric_columns else pl.String
                for i in range(self.column_count)
            },
            null_values={str(i): marker for i, (_, marker) in numeric_columns.items() if marker}
            or None,
            missing_columns="insert",
            extra_columns="ignore",
        )
        parsed_columns = dict(
            zip(
                column_indices,
                lazy_frame.select([str(i) for i in column_indices]).collect(),
                strict=True,
            )
        )
        assert all(len(column) == len(self.row_numbers) for column in parsed_columns.values())
        return parsed_columns


def transpose_to_columns(
    rows: Sequence[RowCells], column_indices: Collection[int]
) -> dict[int, pl.Series]:
    """Return `column_indices` of `rows` as String series, with null for an empty or absent cell."""
    cells_by_column, null_cells = dict(enumerate(zip_longest(*rows))), [None] * len(rows)
    return {
        i: pl.Series([cell or None for cell in cells_by_column.get(i, null_cells)], dtype=pl.String)
        for i in column_indices
    }
