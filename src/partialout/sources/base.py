"""The `DataSource` interface, and the column, request and chunk types that it exchanges."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from partialout.column_names import (
    DATE_PART_FUNCTIONS,
    ColumnUse,
    find_column_index,
    has_column,
    parse_derived_name,
    resolve_stored_columns,
    split_combined_name,
)
from partialout.execution.blocks import CodeArray, FloatArray, IntArray
from partialout.execution.fork_guard import validate_polars_usable
from partialout.notes import Note
from partialout.records import record
from partialout.sources.derived import compute_derived_column
from partialout.sources.level_encoding import EncodedColumn, Levels

type ColumnKind = Literal["number", "boolean", "date", "text", "category"]
"""The type of a column's values. A date's numeric value is its days since 1970."""

type GroupKey = tuple[str, ...]
"""The names of the columns whose values jointly identify a group."""

type FrameLibrary = Literal["pandas", "polars", "pyarrow"]


class NonFiniteValueError(Exception):
    """A pass found a missing or infinite value in `ColumnRequest.assumed_finite_columns`."""


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(slots=True)
class InputColumn:
    """An input column's kind and length, with functions that convert it to floats or group codes.

    `to_floats` is None for a text or categorical column. Its result may share memory with the
    user's data.
    """

    kind: ColumnKind
    row_count: int
    to_floats: Callable[[], FloatArray] | None
    encode_levels: Callable[[], EncodedColumn]
    is_float32: bool = False
    """Whether the values are stored in single precision or less."""
    time_zone: tzinfo | None = None
    """The time zone of a date column. None means UTC."""
    value_labels: Mapping[float, str] | None = None
    is_ascii: Callable[[], bool] | None = None
    """A fast test of whether the text is all ASCII, or None if the library has none."""

    def parse_date(self, text: str) -> float:
        """Return the ISO date or time `text` as days since 1970, or raise `ValueError`.

        Without an offset, `text` is in `time_zone`.
        """
        moment = datetime.fromisoformat(text)
        moment = moment.replace(tzinfo=moment.tzinfo or self.time_zone or UTC)
        return (moment - _EPOCH) / timedelta(days=1)

    def to_local_time(self, days: float) -> datetime:
        """Return `days` since 1970 as a naive time in `time_zone`, rounded to seconds."""
        moment = _EPOCH + timedelta(seconds=round(timedelta(days).total_seconds()))
        return moment.astimezone(self.time_zone or UTC).replace(tzinfo=None)


@record()
class ColumnRequest:
    """The columns and groupings that a pass reads, and its chunk size."""

    numeric_columns: tuple[str, ...]
    group_keys: tuple[GroupKey, ...]
    rows_per_chunk: int = 32_768
    assumed_finite_columns: frozenset[str] = frozenset()
    """Unchecked columns in which a non-finite value raises `NonFiniteValueError`."""

    def with_group_keys(self, keys: Sequence[GroupKey]) -> ColumnRequest:
        """Return a copy that also requests the groupings `keys`."""
        return replace(self, group_keys=tuple(dict.fromkeys([*self.group_keys, *keys])))


@dataclass(slots=True)
class Chunk:
    """A batch of input rows, as numeric columns and group codes.

    The rows are consecutive from `start_row`, unless `retained_offsets` selects a subset. The
    arrays may share memory with the user's data and must not be modified.
    """

    start_row: int
    row_count: int
    numeric_columns: dict[str, FloatArray]
    """The values of each numeric column, shape (rows,), with NaN for missing."""
    group_codes: dict[GroupKey, CodeArray]
    """The codes of each grouping, shape (rows,). The code `level_count` marks a missing value."""
    retained_offsets: IntArray | None = None
    """The offsets from `start_row` of the rows present, or None if all are present."""

    @property
    def row_indices(self) -> IntArray:
        """The index of each row in the input."""
        return self.start_row + (
            np.arange(self.row_count) if self.retained_offsets is None else self.retained_offsets
        )

    def slice_rows(self, start: int, stop: int) -> Chunk:
        """Return a view of the rows from offset `start` up to `stop`."""
        stop = min(stop, self.row_count)
        numeric_columns = {
            name: values[start:stop] for name, values in self.numeric_columns.items()
        }
        group_codes = {key: values[start:stop] for key, values in self.group_codes.items()}
        return Chunk(self.start_row + start, stop - start, numeric_columns, group_codes)

    def take_rows(self, row_offsets: IntArray) -> Chunk:
        """Return a copy with only the rows at `row_offsets`."""
        numeric_columns = {
            name: values.take(row_offsets, mode="wrap")
            for name, values in self.numeric_columns.items()
        }
        group_codes = {
            key: values.take(row_offsets, mode="wrap") for key, values in self.group_codes.items()
        }
        return Chunk(self.start_row, len(row_offsets), numeric_columns, group_codes, row_offsets)


@record()
class ComputedColumn:
    """A grouping whose numeric values are computed from other columns, chunk by chunk."""

    request: ColumnRequest
    """The columns that `compute_values` reads."""
    compute_values: Callable[[Chunk], FloatArray]
    value_labels: Mapping[float, str]
    banded_variable: Any = None
    """The syntax tree of the first argument of `cut()` or `qcut()`; None for another expression."""
    has_fitted_breaks: bool = False
    """Whether `value_labels` quote numbers that were computed from the rows."""


class DataSource(ABC):
    """The interface for reading input rows in chunks, from memory, files or a Dask cluster.

    A source caches results, but no result depends on the order of calls. The type of a column that
    the model uses is determined once, from that use. Any other column is read as labels when its
    groups are requested, and its type is inferred from its contents when its kind or numeric values
    are requested.
    """

    frame_library: FrameLibrary = "polars"
    """The library of the frames that are returned to the user."""
    is_in_memory = False
    """Whether the rows are in memory, so that a result may have one value per row."""
    input_path: str | None = None
    """The path or example name that the user gave, or None for a frame."""
    notes: Sequence[Note] = ()
    variable_labels: Mapping[str, str] = frozendict()
    """The variable labels stored in the data, by column name."""
    currencies: Mapping[int, str] = frozendict()
    """The currency symbol that a file's cells show, by column index."""
    computed_columns: Mapping[str, ComputedColumn] = frozendict()
    """The groupings that expressions define, such as `cut(age, [30, 50])`, by name."""

    def __init__(self, column_names: Sequence[str], column_uses: Mapping[str, ColumnUse]) -> None:
        self.column_names = column_names
        """The names of all columns in the data."""
        self.column_uses = resolve_stored_columns(column_uses, column_names)
        """The stored columns that the model reads, each with its use."""
        self._spelling_cache: dict[str, dict[str, str]] = {}

    @property
    def summary_row_count(self) -> int:
        """The number of totals and other summary rows that the file's reader left out."""
        notes = (note for note in self.notes if note.code == "summary_rows_excluded")
        return sum(len(note.values["rows"]) for note in notes)

    def explain_errors(self) -> AbstractContextManager[None]:
        """Return a context that adds to a column's error what this source knows about its cause."""
        return nullcontext()

    def select_columns(self, column_uses: Mapping[str, ColumnUse]) -> Self:
        """Return a view for a model that reads `column_uses`, a subset of this source's columns."""
        view = copy(self)
        view.column_uses = resolve_stored_columns(column_uses, self.column_names)
        return view

    def parse_group_key(self, name: str) -> GroupKey:
        """Return the group key for `name`: a column, or a combination such as `firm^post`."""
        if name in self.computed_columns:
            return (name,)
        if not self.computed_columns.keys().isdisjoint(parts := name.split("^")):
            return tuple(dict.fromkeys(parts))
        return split_combined_name(name, self.column_names)

    def parse_derived_column(self, name: str) -> tuple[str, str] | None:
        """Split a derived column's `name`, such as `month(date)`, into (function, stored column).

        Return None if `name` is not a derived column.
        """
        return None if name in self.column_uses else parse_derived_name(name, self.column_names)

    def get_currency(self, name: str) -> str | None:
        """Return the currency symbol of the cells of column `name`, or None."""
        if not (self.currencies and has_column(name, self.column_names)):
            return None
        return self.currencies.get(find_column_index(name, self.column_names))

    def get_variable_label(self, name: str) -> str:
        """Return the variable label stored for column `name`, or "" if there is none."""
        if not (self.variable_labels and has_column(name, self.column_names)):
            return ""
        stored_name = self.column_names[find_column_index(name, self.column_names)]
        return self.variable_labels.get(stored_name, "")

    def get_common_spellings(self, name: str) -> Mapping[str, str]:
        """Map each level of a column `name` such as `lower(dept)` to its most frequent spelling.

        Ties go to the spelling that sorts first. For any other column, the mapping is empty.
        """
        derivation = self.parse_derived_column(name)
        if derivation is None or derivation[0] != "lower":
            return {}
        if name not in self._spelling_cache:
            levels = self.get_levels((derivation[1],))
            codes = np.flatnonzero(levels.row_counts)
            spellings = pl.Series(levels.format_labels(codes), dtype=pl.String)
            merged_levels = compute_derived_column("lower", spellings)
            ranked_spellings = sorted(
                zip(-levels.row_counts[codes], spellings, merged_levels, strict=True), reverse=True
            )
            self._spelling_cache[name] = {
                level: spelling.strip() for _, spelling, level in ranked_spellings
            }
        return self._spelling_cache[name]

    def get_column_kind(self, name: str) -> ColumnKind:
        if name in self.computed_columns or self.parse_derived_column(name):
            return "category"
        return self.get_column(name).kind

    def is_categorical(self, name: str) -> bool:
        """Return whether the kind of column `name` is "text" or "category"."""
        return self.get_column_kind(name) in ("text", "category")

    def has_numeric_values(self, name: str) -> bool:
        """Return whether column `name` is non-categorical, computed, or a date part."""
        if name in self.computed_columns:
            return True
        derivation = self.parse_derived_column(name)
        return derivation[0] in DATE_PART_FUNCTIONS if derivation else not self.is_categorical(name)

    @abstractmethod
    def get_column(self, name: str) -> InputColumn:
        """Return column `name` as an `InputColumn`.

        A streamed source returns a column with the correct kind but no rows.
        """

    @abstractmethod
    def prefetch_columns(self, request: ColumnRequest) -> None:
        """Compute and cache the levels and conversions that `request` needs.

        Handling the columns together is faster than one at a time. A streamed source may read the
        data to do so.
        """

    @abstractmethod
    def get_levels(self, key: GroupKey) -> Levels: ...

    @abstractmethod
    def is_column_finite(self, name: str) -> bool | None:
        """Return whether all values of column `name` are finite, or None if that needs a pass."""

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of input rows."""

    @abstractmethod
    def reduce_chunks[Mergeable](
        self,
        summarize_chunk: Callable[[Chunk], Mergeable | None],
        request: ColumnRequest,
        title: str,
    ) -> Mergeable | None:
        """Apply `summarize_chunk` to each chunk of `request` in one pass and merge the results.

        `title` labels the progress display. Return None if `summarize_chunk` always returns None.
        """

    @abstractmethod
    def read_first_rows(self, request: ColumnRequest, row_count: int) -> Chunk:
        """Return a chunk of at most `row_count` rows from the start of the input."""

    @abstractmethod
    def map_to_input_rows(
        self,
        compute_columns: Callable[[Chunk], FloatArray],
        request: ColumnRequest,
        column_names: Sequence[str],
    ) -> Any:
        """Return a frame of the results of `compute_columns`, aligned with the input's rows.

        `compute_columns` returns shape (len(column_names), rows). NaN becomes null. The frame is
        lazy if the source is streamed.
        """

    def validate_unchanged(self) -> None:
        """Raise if the data is known to have changed since it was first read."""
        validate_polars_usable()

    def get_full_chunk(self, request: ColumnRequest) -> Chunk | None:
        """Return all rows as one chunk, or None if the source is streamed."""
        return None

    def get_index_labels(self, rows: IntArray) -> Sequence[Any] | NDArray[Any]:
        """Return the pandas index labels of `rows`, or `rows` itself if there is no such index."""
        return rows

    def get_file_row_numbers(self, rows: IntArray) -> IntArray | None:
        """Return the row numbers that a spreadsheet shows for the zero-based indices `rows`.

        Return None if the source has no such numbering, as for a frame.
        """
        return None

    def validate_row_order(self) -> None:  # noqa: B027
        """Raise if the row order has differed between passes, which invalidates row indices."""

    def __getstate__(self) -> dict[str, Any]:
        if self.frame_library != "pandas":
            validate_polars_usable()  # polars pickles frames on its thread pool.
        return vars(self)


def make_frame(library: FrameLibrary, columns: Mapping[str, Any], index: Any = None) -> Any:
    """Create a frame of `columns` in `library`, converting NaN to that library's missing value."""
    if library == "pandas":
        return sys.modules["pandas"].DataFrame(dict(columns), index=index, copy=False)
    validate_polars_usable()
    frame = pl.DataFrame(dict(columns), strict=False, nan_to_null=True)
    frame = frame.with_columns(pl.selectors.float().fill_nan(None))
    return frame.to_arrow() if library == "pyarrow" else frame
