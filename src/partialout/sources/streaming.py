"""The base class of streamed sources, which read their rows again for every pass."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from partialout.column_names import DATE_PART_FUNCTIONS, ColumnUse
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import CodeArray, FloatArray, IntArray
from partialout.sources.base import (
    Chunk,
    ColumnRequest,
    ComputedColumn,
    DataSource,
    GroupKey,
    InputColumn,
    NonFiniteValueError,
)
from partialout.sources.columns import convert_polars_to_floats, to_input_column
from partialout.sources.derived import DATE_PART_LABELS, compute_derived_column, validate_derivable
from partialout.sources.dictionaries import (
    LevelDictionary,
    UnknownLevelError,
    ValueCounts,
    normalize_group_values,
)
from partialout.sources.level_encoding import Levels, compute_pair_keys, make_pair_lookup

type ColumnUses = Mapping[str, ColumnUse]
type PartitionTask[Mergeable] = Callable[[int, Iterator[pl.DataFrame]], Iterator[Mergeable]]
"""A function that takes a partition's index and frames, and yields partial results."""

_CHECKSUM_HEAD_ROW_COUNT, _CHECKSUM_ROW_STRIDE = 4096, 64
"""The order checksum covers this many leading rows of a partition, then one row per stride."""


class _StreamColumn(NamedTuple):
    """A streamed column's stored name, use and dtype, and the function that derives it, if any."""

    stored_name: str
    use: ColumnUse
    dtype: pl.DataType
    derivation_function: str | None = None

    @property
    def stored_column_uses(self) -> ColumnUses:
        return {self.stored_name: self.use}

    @property
    def value_labels(self) -> Mapping[float, str]:
        return DATE_PART_LABELS.get(self.derivation_function or "", {})

    def extract_series(self, frame: pl.DataFrame) -> pl.Series:
        """Return the column's values from `frame`, with any derivation function applied."""
        values = frame[self.stored_name].alias("")
        return (
            values
            if self.derivation_function is None
            else compute_derived_column(self.derivation_function, values)
        )


class _ComputedStreamColumn(NamedTuple):
    """A computed column, with the reader of the columns that it is computed from."""

    definition: ComputedColumn
    input_reader: _ChunkReader
    dtype: pl.DataType = pl.Float64()

    @property
    def stored_column_uses(self) -> ColumnUses:
        return self.input_reader.stored_column_uses

    @property
    def value_labels(self) -> Mapping[float, str]:
        return self.definition.value_labels

    def extract_series(self, frame: pl.DataFrame) -> pl.Series:
        """Compute the column's values from `frame`, with null for missing."""
        chunk = self.input_reader.build_chunk(frame, 0, self.definition.request.group_keys)
        return pl.Series(self.definition.compute_values(chunk), nan_to_null=True)


type _AnyStreamColumn = _StreamColumn | _ComputedStreamColumn


@dataclass(frozen=True)
class _ChunkReader:
    """A converter from polars frames to chunks of floats and group codes.

    It is pickled and sent to workers, so it holds no reference to the data source.
    """

    source_name: str
    request: ColumnRequest
    numeric_columns: Mapping[str, _AnyStreamColumn]
    label_columns: Mapping[str, _AnyStreamColumn]
    dictionaries: Mapping[GroupKey, LevelDictionary]
    stored_column_uses: ColumnUses
    """The stored columns that each frame must contain."""
    partition_offsets: Sequence[int]
    """The index of each partition's first row."""

    def make_partition_task[Mergeable](
        self, process_chunk: Callable[[Chunk], Mergeable]
    ) -> PartitionTask[Mergeable]:
        """Create a task that splits a partition into chunks and applies `process_chunk` to each."""

        def process_partition(
            partition_index: int, frames: Iterator[pl.DataFrame]
        ) -> Iterator[Mergeable]:
            # Trailing empty partitions may have no offset.
            start_row = self.partition_offsets[
                min(partition_index, len(self.partition_offsets) - 1)
            ]
            for frame in frames:
                full_chunk = self.build_chunk(frame, start_row, self.request.group_keys)
                chunk_count = -(-full_chunk.row_count // self.request.rows_per_chunk)
                rows_per_chunk = -(-full_chunk.row_count // max(chunk_count, 1))
                for chunk_index in range(chunk_count):
                    yield process_chunk(
                        full_chunk.slice_rows(
                            chunk_index * rows_per_chunk, (chunk_index + 1) * rows_per_chunk
                        )
                    )
                start_row += full_chunk.row_count

        return process_partition

    def build_chunk(
        self, frame: pl.DataFrame, start_row: int, group_keys: Sequence[GroupKey]
    ) -> Chunk:
        """Convert `frame` to a chunk that begins at `start_row` and has the codes of `group_keys`.

        Raise `NonFiniteValueError` if a column in `request.assumed_finite_columns` has a missing or
        infinite value. Raise `PartialOutError` ("data_changed") if a group value is not in
        `dictionaries`.
        """
        numeric_columns = {
            name: convert_polars_to_floats(column.extract_series(frame))
            for name, column in self.numeric_columns.items()
        }
        if not all(
            _are_all_finite(numeric_columns[name]) for name in self.request.assumed_finite_columns
        ):
            raise NonFiniteValueError
        group_codes: dict[GroupKey, CodeArray] = {}
        with self._translate_encoding_errors():
            for key in _expand_composite_keys(group_keys):
                group_codes[key] = self.dictionaries[key].encode_series(
                    self.extract_key_values(frame, key, group_codes)
                )
        return Chunk(start_row, frame.height, numeric_columns, group_codes)

    def extract_key_values(
        self, frame: pl.DataFrame, key: GroupKey, group_codes: Mapping[GroupKey, CodeArray]
    ) -> pl.Series:
        """Return the values in `frame` from which the codes of `key` are looked up.

        For one column, return its normalized values. For a composite key, return the pair keys that
        combine the `group_codes` of `key[:-1]` and `key[-1:]`, with null where either is missing.
        """
        if len(key) == 1:
            with self._translate_encoding_errors():
                column = self.label_columns[key[0]]
                return normalize_group_values(key[0], column.extract_series(frame), column.dtype)
        left_level_count, right_level_count = (
            len(self.dictionaries[subkey].values) for subkey in (key[:-1], key[-1:])
        )
        left_codes, right_codes = group_codes[key[:-1]], group_codes[key[-1:]]
        missing_rows = np.flatnonzero(
            (left_codes == left_level_count) | (right_codes == right_level_count)
        )
        pair_keys = pl.Series(compute_pair_keys(left_codes, right_codes, right_level_count))
        return pair_keys.scatter(missing_rows, None) if len(missing_rows) else pair_keys

    @contextmanager
    def _translate_encoding_errors(self) -> Iterator[None]:
        try:
            yield
        except (UnknownLevelError, pl.exceptions.InvalidOperationError) as error:
            raise _make_data_changed_error(self.source_name) from error


def _expand_composite_keys(group_keys: Sequence[GroupKey]) -> list[GroupKey]:
    """Return `group_keys` with the subkeys needed to encode them, in dependency order.

    For example, the key (a, b, c) expands to (a,), (b,), (a, b), (c,) and (a, b, c). Duplicates are
    removed.
    """
    subkeys = (
        subkey
        for key in group_keys
        for column_index in range(len(key))
        for subkey in (key[column_index : column_index + 1], key[: column_index + 1])
    )
    return list(dict.fromkeys(subkeys))


class StreamSource(DataSource):
    """A source whose rows are in numbered partitions, each read in order one frame at a time."""

    display_name: str
    """The name of the data in error messages."""
    can_detect_changes = False
    """Whether `validate_unchanged` detects modified data. If not, each pass computes checksums."""
    _partition_row_counts: Sequence[int] | None = None
    """The row count of each partition, or None until it is known."""

    def __init__(self, column_names: Sequence[str], column_uses: ColumnUses) -> None:
        super().__init__(column_names, column_uses)
        self._schema = dict(self._read_schema(self.column_uses))
        self._column_cache: dict[tuple[str, ColumnUse], InputColumn] = {}
        self._dictionaries: dict[GroupKey, LevelDictionary] = {}
        self._levels_cache: dict[GroupKey, Levels] = {}
        self._is_finite_by_column: dict[str, bool] = {}
        self._checksums: dict[str, tuple[int, int]] = {}
        self._has_order_changed = False

    @abstractmethod
    def _read_schema(self, requested_uses: ColumnUses) -> Mapping[str, pl.DataType]:
        """Return the dtypes of the requested columns, raising for an unknown name."""

    @abstractmethod
    def _reduce_partitions(
        self,
        task: PartitionTask[Any],
        requested_uses: ColumnUses,
        partition_index: int | None = None,
    ) -> Any:
        """Run `task` on every partition, and return its results merged in partition order.

        If `partition_index` is given, run it on that partition only. `requested_uses` names the
        columns to read.
        """

    @abstractmethod
    def _build_lazy_frame(
        self,
        task: PartitionTask[FloatArray],
        requested_uses: ColumnUses,
        output_names: Sequence[str],
    ) -> Any:
        """Return a lazy frame whose rows are computed by running `task` on each partition.

        `task` yields arrays of shape (len(output_names), rows), in which NaN marks a missing value.
        """

    def _get_label_alias(self, name: str) -> str:
        """Return the name under which the non-model column `name` is read as labels."""
        return name

    def _resolve_column(self, name: str, use: ColumnUse = "auto") -> _AnyStreamColumn:
        """Resolve `name`, which may be computed or derived, to the column that reads it."""
        if definition := self.computed_columns.get(name):
            return _ComputedStreamColumn(definition, self._build_chunk_reader(definition.request))
        return self._resolve_stored_column(name, use)

    def _resolve_stored_column(self, name: str, use: ColumnUse = "auto") -> _StreamColumn:
        """Resolve `name`, which may be derived, to its stored column and dtype."""
        if derivation := self.parse_derived_column(name):
            function_name, stored_name = derivation
            if function_name not in DATE_PART_FUNCTIONS:
                column = self._resolve_stored_column(stored_name, "label")
                if isinstance(column.dtype, pl.Enum):  # The levels keep their order.
                    levels = compute_derived_column(function_name, column.dtype.categories).unique(
                        maintain_order=True
                    )
                    return column._replace(dtype=pl.Enum(levels), derivation_function=function_name)
                return column._replace(dtype=pl.String(), derivation_function=function_name)
            validate_derivable(function_name, stored_name, self.get_column_kind(stored_name))
            return self._resolve_stored_column(stored_name)._replace(
                dtype=pl.Int64(), derivation_function=function_name
            )
        if name in self.column_uses:
            use = self.column_uses[name]
        elif use == "label":
            name = self._get_label_alias(name)
        if name not in self._schema:
            self._schema[name] = self._read_schema({name: use})[name]
        return _StreamColumn(name, use, self._schema[name])

    def get_column(self, name: str, use: ColumnUse = "auto") -> InputColumn:
        if (name, use) not in self._column_cache:
            empty_series = pl.Series(dtype=self._resolve_column(name, use).dtype)
            self._column_cache[name, use] = to_input_column(name, empty_series)
        return self._column_cache[name, use]

    def get_levels(self, key: GroupKey) -> Levels:
        if key not in self._levels_cache:
            self.prefetch_columns(ColumnRequest((), (key,)))
        return self._levels_cache[key]

    def is_column_finite(self, name: str) -> bool | None:
        return self._is_finite_by_column.get(name)

    @property
    def row_count(self) -> int:
        if self._partition_row_counts is None:
            self._run_checked_pass(
                lambda partition_index, frames: (None for _ in frames),
                dict(self.column_uses),
                "counting rows",
            )
        return sum(self._partition_row_counts or ())

    def prefetch_columns(self, request: ColumnRequest) -> None:
        # Numeric columns alone do not justify a pass, unless one is needed to count the rows.
        numeric_columns = request.numeric_columns if self._partition_row_counts is None else ()
        group_keys = _expand_composite_keys(request.group_keys)
        for key_length in range(1, max(map(len, group_keys), default=1) + 1):
            new_keys = [
                key
                for key in group_keys
                if len(key) == key_length and key not in self._levels_cache
            ]
            if new_keys or numeric_columns:
                self._scan_levels(new_keys, numeric_columns)
                numeric_columns = ()

    def _scan_levels(self, group_keys: Sequence[GroupKey], numeric_columns: Sequence[str]) -> None:
        """Assign codes to `group_keys` and check `numeric_columns` for finiteness, in one pass.

        Both results are cached on the source. Raise if the data has no rows.
        """
        reader = self._build_chunk_reader(ColumnRequest(tuple(numeric_columns), tuple(group_keys)))
        for name in reader.label_columns:
            self.get_column(name, "label")  # Raises for an unsupported type.

        def scan_partition(partition_index: int, frames: Iterator[pl.DataFrame]) -> Iterator[Any]:
            for frame in frames:
                subkeys = [
                    subkey for key in group_keys if len(key) > 1 for subkey in (key[:-1], key[-1:])
                ]
                chunk = reader.build_chunk(frame, 0, subkeys)
                value_counts = tuple(
                    ValueCounts(reader.extract_key_values(frame, key, chunk.group_codes))
                    for key in group_keys
                )
                yield (
                    value_counts,
                    np.array(
                        [
                            not _are_all_finite(column_values)
                            for column_values in chunk.numeric_columns.values()
                        ]
                    ),
                )

        scan_result = self._run_checked_pass(
            scan_partition, reader.stored_column_uses, "finding the groups"
        )
        if scan_result is None:
            raise PartialOutError("The data has no rows.", code="no_data_rows")
        self._is_finite_by_column |= {
            name: not has_non_finite
            for name, has_non_finite in zip(numeric_columns, scan_result[1], strict=True)
        }
        for key, key_counts in zip(group_keys, scan_result[0], strict=True):
            self._register_levels(key, key_counts.to_frame())

    def _register_levels(self, key: GroupKey, value_counts: pl.DataFrame) -> None:
        """Cache the dictionary and levels of `key` from its merged `value_counts`."""
        column = self._resolve_column(key[0], "label")
        dtype, sort_key = column.dtype if len(key) == 1 else pl.Int64(), pl.col("value")
        if isinstance(dtype, pl.Enum):
            categories = dtype.categories.str.normalize("NFC").unique(maintain_order=True)
            sort_key = sort_key.cast(pl.Enum(categories))
        non_null_counts = value_counts.drop_nulls().sort(sort_key)
        level_values, row_counts = (
            non_null_counts["value"],
            non_null_counts["count"].to_numpy().astype(np.float64),
        )
        missing_count = int(value_counts["count"].sum()) - int(non_null_counts["count"].sum())
        is_ordered = not isinstance(dtype, pl.String | pl.Categorical)
        levels = Levels(
            row_counts,
            missing_count,
            lambda codes: level_values.gather(codes).to_list(),
            is_ordered,
        )
        if len(key) > 1:
            get_labels = make_pair_lookup(
                levels, self._levels_cache[key[:-1]], self._levels_cache[key[-1:]]
            )
            levels = replace(levels, get_values=get_labels)
        elif column.value_labels:
            levels = replace(levels, value_labels=column.value_labels)
        self._dictionaries[key], self._levels_cache[key] = LevelDictionary(level_values), levels

    def _build_chunk_reader(self, request: ColumnRequest) -> _ChunkReader:
        """Create a `_ChunkReader` for `request`, with the level dictionaries built so far.

        If the source cannot detect changes and `request` has a column outside the model, the reader
        also reads the model's columns, so that their checksums are verified.
        """
        numeric_columns = {name: self._resolve_column(name) for name in request.numeric_columns}
        label_columns = {
            name: self._resolve_column(name, "label") for key in request.group_keys for name in key
        }
        dictionaries = {
            key: self._dictionaries[key]
            for key in _expand_composite_keys(request.group_keys)
            if key in self._levels_cache
        }
        unchecked_columns = request.assumed_finite_columns.intersection(
            name for name in numeric_columns if not self.is_column_finite(name)
        )
        requested_uses = {
            stored_name: use
            for column in (*numeric_columns.values(), *label_columns.values())
            for stored_name, use in column.stored_column_uses.items()
        }
        if not self.can_detect_changes and not requested_uses.keys() <= self.column_uses.keys():
            # Only the model's columns have checksums that can show that the rows are unchanged.
            requested_uses |= self.column_uses
        request = replace(request, assumed_finite_columns=unchecked_columns)
        partition_offsets = [0, *accumulate(self._partition_row_counts or ())]
        return _ChunkReader(
            self.display_name,
            request,
            numeric_columns,
            label_columns,
            dictionaries,
            requested_uses,
            partition_offsets,
        )

    def _run_checked_pass[Mergeable](
        self, task: PartitionTask[Mergeable], requested_uses: ColumnUses, title: str
    ) -> Mergeable | None:
        """Run `task` in one pass and return its merged results, or None if it yields none.

        The partitions' row counts and, unless `can_detect_changes` is set, each column's checksums
        are recorded when first seen. A later pass raises `PartialOutError` if a row count or
        content checksum differs. If an order checksum differs, it sets `_has_order_changed` without
        raising.
        """
        skips_checksums = self.can_detect_changes

        def check_partition(partition_index: int, frames: Iterator[pl.DataFrame]) -> Iterator[Any]:
            row_count, checksums = 0, np.zeros((len(requested_uses), 2), np.uint64)

            def iter_checked_frames() -> Iterator[pl.DataFrame]:
                nonlocal row_count, checksums
                for frame in frames:
                    if frame.height:
                        if not skips_checksums:
                            checksums += _compute_checksums(
                                [frame[name] for name in requested_uses], row_count
                            )
                        row_count += frame.height
                        yield frame

            for partial_result in task(partition_index, iter_checked_frames()):
                yield partial_result, None, None
            yield None, Counter({partition_index: row_count}), checksums

        progress.begin_pass(title, sum(self._partition_row_counts or ()) or None)
        merged_result, row_counts, checksums = self._reduce_partitions(
            check_partition, requested_uses
        )
        if self._partition_row_counts is None:
            self._partition_row_counts = [
                row_counts[index] for index in range(max(row_counts, default=-1) + 1)
            ]
        is_unchanged = +row_counts == +Counter(dict(enumerate(self._partition_row_counts)))
        for name, (content_sum, order_sum) in zip(requested_uses, checksums.tolist(), strict=True):
            expected_content_sum, expected_order_sum = self._checksums.setdefault(
                name, (content_sum, order_sum)
            )
            is_unchanged &= content_sum == expected_content_sum
            self._has_order_changed |= order_sum != expected_order_sum
        if not is_unchanged:
            raise _make_data_changed_error(self.display_name)
        return merged_result  # type: ignore[no-any-return]

    def reduce_chunks[Mergeable](
        self,
        summarize_chunk: Callable[[Chunk], Mergeable | None],
        request: ColumnRequest,
        title: str,
    ) -> Mergeable | None:
        self.prefetch_columns(request)
        reader = self._build_chunk_reader(request)
        merged_result = self._run_checked_pass(
            reader.make_partition_task(summarize_chunk), reader.stored_column_uses, title
        )
        self._is_finite_by_column |= dict.fromkeys(reader.request.assumed_finite_columns, True)
        return merged_result

    def read_first_rows(self, request: ColumnRequest, row_count: int) -> Chunk:
        self.prefetch_columns(request)
        reader = self._build_chunk_reader(request)

        def read_head(partition_index: int, frames: Iterator[pl.DataFrame]) -> Iterator[Chunk]:
            frame = next(frame for frame in frames if frame.height).head(row_count)
            yield reader.build_chunk(frame, 0, request.group_keys).take_rows(
                np.arange(frame.height)
            )

        first_nonempty_index = next(
            partition_index
            for partition_index, partition_row_count in enumerate(self._partition_row_counts or ())
            if partition_row_count
        )
        chunk: Chunk = self._reduce_partitions(
            read_head, reader.stored_column_uses, partition_index=first_nonempty_index
        )
        return chunk

    def map_to_input_rows(
        self,
        compute_columns: Callable[[Chunk], FloatArray],
        request: ColumnRequest,
        column_names: Sequence[str],
    ) -> Any:
        if not self.can_detect_changes:
            self.reduce_chunks(lambda chunk: None, request, "checking the data")
        self._validate_row_positions()
        reader = self._build_chunk_reader(request)
        return self._build_lazy_frame(
            reader.make_partition_task(compute_columns), reader.stored_column_uses, column_names
        )

    def get_index_labels(self, rows: IntArray) -> IntArray:
        self._validate_row_positions()
        return rows

    def validate_row_order(self) -> None:
        if self._has_order_changed:
            raise make_unstable_order_error(self.display_name)

    def _validate_row_positions(self) -> None:
        """Raise `PartialOutError` if the row order is known to vary between reads of the data.

        Row positions would then not identify the same rows in the user's own copy.
        """
        self.validate_row_order()


def _are_all_finite(values: FloatArray) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isfinite(values @ values) or np.isfinite(values).all())


def _compute_checksums(columns: Sequence[pl.Series], start_row: int) -> NDArray[np.uint64]:
    """Return a content checksum and an order checksum for each column, shape (columns, 2).

    The content checksum sums the bit patterns or hashes of all values. The order checksum weights a
    sample of them by row position, counted from `start_row`. Both are sums modulo 2**64, so their
    totals do not depend on how a partition is split into frames.
    """
    checksums = np.zeros((len(columns), 2), np.uint64)
    for column_index, series in enumerate(columns):
        if series.dtype == pl.Float64 and not series.has_nulls():
            value_bits = series.to_numpy().view(np.uint64)
        else:
            hashable_series = (
                series.cast(pl.String) if isinstance(series.dtype, pl.Categorical) else series
            )
            value_bits = hashable_series.hash().to_numpy()
        head_count = min(max(_CHECKSUM_HEAD_ROW_COUNT - start_row, 0), len(value_bits))
        strided_rows = np.arange(
            head_count + -(start_row + head_count) % _CHECKSUM_ROW_STRIDE,
            len(value_bits),
            _CHECKSUM_ROW_STRIDE,
        )
        sampled_rows = np.append(np.arange(head_count), strided_rows)
        mixed_bits = value_bits[sampled_rows] ^ (value_bits[sampled_rows] >> np.uint64(32))
        checksums[column_index] = (
            value_bits.sum(),
            mixed_bits @ (2 * (start_row + sampled_rows) + 1).astype(np.uint64),
        )
    return checksums


def make_unstable_order_error(source_name: str, alternative_fix: str = "") -> PartialOutError:
    """Create the error for the source `source_name`, whose row order differs between runs."""
    return PartialOutError(
        f"{source_name} gives its rows in another order each time, as after group_by or unique, "
        "so a row cannot be found by its position. End the query with a sort, or collect "
        f"it.{alternative_fix}",
        code="unstable_row_order",
    )


def _make_data_changed_error(source_name: str) -> PartialOutError:
    return PartialOutError(
        f"{source_name} changed between two passes, or its partitions do not agree in their "
        "types. It is read several times, so it must give the same rows each time: write it to "
        "Parquet and fit that.",
        code="data_changed",
    )
