"""Group codes for streamed columns that are consistent across partitions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from partialout.execution.blocks import CodeArray
from partialout.sources.columns import is_ascii
from partialout.sources.level_encoding import reject_imprecise_ids

_MIN_ROWS_TO_MERGE = 200_000
_MAX_LOOKUP_TABLE_RANGE = 1 << 22


class UnknownLevelError(Exception):
    """A pass found a value that was absent when the group codes were assigned."""


def normalize_group_values(name: str, series: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Convert a batch of column `name` to the canonical form used to count and look up levels.

    `dtype` is the column's type in the schema. Text is normalized to Unicode NFC, and non-finite
    floats become null. Raise `PartialOutError` for floats too large to be exact identifiers, and
    `UnknownLevelError` for fractional values if `dtype` is not a float type.
    """
    if isinstance(dtype, pl.Categorical | pl.Enum | pl.String):
        text = series.cast(pl.String)
        return text if is_ascii(text) else text.str.normalize("NFC")
    if series.dtype.is_float():
        series = series.set(~series.is_finite().fill_null(True), None)
        reject_imprecise_ids(name, series.fill_null(0).to_numpy())
        if not dtype.is_float() and not (series % 1 == 0).all():
            raise UnknownLevelError(name)
    return series.cast(pl.Float64 if dtype.is_float() else dtype)


class ValueCounts:
    """A reducer that counts the rows with each value of a column, including null."""

    def __init__(self, series: pl.Series) -> None:
        self._partial_counts = [series.alias("value").value_counts().cast({"count": pl.Int64})]

    def __add__(self, other: Self) -> Self:
        self._partial_counts += other._partial_counts
        frame_heights = [frame.height for frame in self._partial_counts]
        if (
            sum(frame_heights) > max(_MIN_ROWS_TO_MERGE, 2 * frame_heights[0])
            or len(frame_heights) > 1000
        ):
            self._partial_counts = [self.to_frame()]
        return self

    def to_frame(self) -> pl.DataFrame:
        """Return the merged counts, with the columns "value" and "count"."""
        return pl.concat(self._partial_counts).group_by("value").sum()


@dataclass(frozen=True, eq=False)
class LevelDictionary:
    """A mapping from a grouping's values to codes, in which a code is an index into `values`."""

    values: pl.Series

    def __getstate__(self) -> dict[str, object]:
        return {"values": self.values}

    def encode_series(self, series: pl.Series) -> CodeArray:
        """Return the code of each value of `series`. Null gets the code `len(self.values)`.

        Raise `UnknownLevelError` for a value that is not in the dictionary.
        """
        level_count = len(self.values)
        non_null_values = series.drop_nulls() if series.has_nulls() else series
        non_null_codes = (
            self._look_up_codes(non_null_values)
            if len(non_null_values) and level_count
            else np.full(len(non_null_values), level_count, np.uint32)
        )
        if len(non_null_values) and non_null_codes.max() >= level_count:
            raise UnknownLevelError(series.name)
        if len(non_null_values) == len(series):
            return non_null_codes
        codes = np.full(len(series), level_count, np.uint32)
        codes[series.is_not_null().to_numpy()] = non_null_codes
        return codes

    def _look_up_codes(self, series: pl.Series) -> CodeArray:
        """Return the codes of a non-null `series`; `len(self.values)` for an unknown value."""
        level_count = len(self.values)
        if self._enum_dtype is not None:
            codes = series.cast(pl.String).cast(self._enum_dtype, strict=False).to_physical()
            if codes.has_nulls():
                codes = codes.cast(pl.UInt32).fill_null(level_count)
            return codes.to_numpy().astype(np.uint32)
        values, level_values = series.to_physical().to_numpy(), self._physical_values
        if self._lookup_table is not None:
            indices = np.subtract(values, int(level_values[0]) - 1, dtype=np.int64)
            return np.asarray(self._lookup_table.take(indices, mode="clip"))
        indices = np.searchsorted(level_values, values)
        return np.where(
            level_values.take(indices, mode="clip") == values, indices, level_count
        ).astype(np.uint32)

    @cached_property
    def _enum_dtype(self) -> pl.Enum | None:
        """The enum that encodes text and 128-bit integers, or None for other types."""
        needs_enum = self.values.to_physical().dtype in (pl.String, pl.Int128, pl.UInt128)
        return pl.Enum(self.values.cast(pl.String)) if needs_enum else None

    @cached_property
    def _physical_values(self) -> NDArray[Any]:
        return self.values.to_physical().to_numpy()

    @cached_property
    def _lookup_table(self) -> CodeArray | None:
        """An array that maps `value - smallest_level + 1` to the code of the integer `value`.

        Entries for unknown values, including the first and last, hold the level count. None if the
        levels are not integers, are uint64, or have too large a range or magnitude.
        """
        level_values = self._physical_values
        if (
            level_values.dtype.kind not in "iu"
            or not -(2**62) < int(level_values[0]) <= int(level_values[-1]) < 2**62
        ):
            return None
        min_value, value_range = int(level_values[0]), int(level_values[-1]) - int(level_values[0])
        if (
            value_range > max(_MAX_LOOKUP_TABLE_RANGE, 4 * len(level_values))
            or level_values.dtype == np.uint64
        ):
            return None
        code_by_offset = np.full(value_range + 3, len(level_values), np.uint32)
        code_by_offset[level_values.astype(np.int64) - min_value + 1] = np.arange(len(level_values))
        return code_by_offset
