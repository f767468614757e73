"""`RowBatch`, the parsed rows that are searched."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from partialout.execution.blocks import FloatArray, IntArray
from partialout.io.summary_rows.digits import compute_resolutions
from partialout.io.summary_rows.labels import encode_names
from partialout.io.value_parsers import parse_values

MAX_KEY_COUNT = 8
_FORMATTED_PATTERN = re.compile(
    r"^(?!-?[\d.]+$)[^\w\n]*\d[\d.,'’ \xa0\u202f]*[^\w\n]*$", re.MULTILINE
)


def _parse_column(cells: pl.Series, decimal_comma: bool) -> FloatArray:
    """Parse `cells` with the decimal mark that fits more of them; `decimal_comma` breaks a tie."""
    numbers = cells.cast(pl.Float64, strict=False)
    if cells.dtype == pl.String and (decimal_comma or numbers.null_count() > cells.null_count()):
        sample = (
            cells.to_list()
            if len(cells) < 2000
            else cells.gather_every(len(cells) // 999).to_list()
        )
        if decimal_comma or _FORMATTED_PATTERN.search("\n".join(filter(None, sample))):
            text = cells.str.strip_chars()
            parses = [parse_values(text, "point"), parse_values(text, "comma")]
            numbers = max(parses[::-1] if decimal_comma else parses, key=pl.Series.count)
    return numbers.to_numpy()


@dataclass(frozen=True)
class RowBatch:
    """n rows of a table with c columns. A row may stand for several, which are summed in it."""

    row_numbers: IntArray
    """The 1-based row numbers in the file, with 0 for a row that stands for several."""
    sizes: IntArray
    """The number of the file's rows that each row stands for."""
    cells: pl.DataFrame
    """The cells, in String or Float64 columns."""
    values: FloatArray
    """The cells as numbers, shape (n, c), with NaN for any other cell."""

    @classmethod
    def parse(cls, rows: IntArray, columns: Sequence[pl.Series], decimal_comma: bool) -> Self:
        """Parse the `columns` of the rows whose numbers are `rows`."""
        values = np.array([_parse_column(column, decimal_comma) for column in columns]).T
        values[np.abs(values) > 1e100] = np.nan
        cells = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
        return cls(rows, np.ones_like(rows), cells, values)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        fields = zip(*((b.row_numbers, b.sizes, b.values) for b in batches), strict=True)
        row_numbers, sizes, values = map(np.concatenate, fields)
        return cls(row_numbers, sizes, pl.concat(batch.cells for batch in batches), values)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def select_rows(self, indices: IntArray) -> Self:
        return type(self)(
            self.row_numbers[indices],
            self.sizes[indices],
            self.cells[indices],
            self.values.T[:, indices].T,
        )

    @cached_property
    def numbers(self) -> FloatArray:
        """The columns of `values` that have three numbers or more, shape (n, k)."""
        return self.values[:, np.isfinite(self.values).sum(axis=0) > 2]

    @cached_property
    def resolutions(self) -> FloatArray:
        """The power of ten to which each column of `numbers` is rounded, shape (k,)."""
        sample = self.numbers[np.flatnonzero(self.row_numbers)[:: len(self) // 50 + 1]]
        return compute_resolutions(sample)

    @cached_property
    def names(self) -> IntArray:
        """The index in `NAMES` of each row's label, shape (n,).

        A column that is mostly empty, except the first, is a side calculation and has no labels.
        A name that fills most of a column distinguishes no row.
        """
        names = np.zeros(len(self), np.int64)
        for index, number_count in enumerate(np.isfinite(self.values).sum(axis=0)):
            column = self.cells.to_series(index)
            is_filled = index == 0 or 2 * column.count() > len(self)
            if is_filled and column.dtype == pl.String and number_count < column.count():
                codes = encode_names(column)
                names = np.maximum(names, codes * (2 * np.bincount(codes) <= len(self))[codes])
        return names

    @cached_property
    def keys(self) -> list[IntArray]:
        """The group codes of each of the first columns whose cells repeat, shape (n,) each."""
        keys: list[IntArray] = []
        head = np.sort(self.values[:20_000], axis=0)
        for index in np.flatnonzero(10 * (head[1:] > head[:-1]).sum(axis=0) < 9 * len(head)):
            values = self.values[:, index]
            if np.isnan(head[len(head) // 2, index]) or not self.row_numbers.all():
                values = self.cells.to_series(int(index)).hash().to_numpy()
            distinct_values = np.unique(values)
            if 1 < len(distinct_values) <= len(self) // 2:
                keys.append(distinct_values.searchsorted(values))
                if len(keys) == MAX_KEY_COUNT:
                    break
        return keys
