"""The base class of in-memory sources, whose passes run on threads."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from datetime import UTC
from functools import partial, reduce
from typing import Any, Self
from unicodedata import is_normalized, normalize

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from partialout.column_names import DATE_PART_FUNCTIONS, ColumnUse
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import CodeArray, FloatArray, IntArray
from partialout.execution.fork_guard import validate_polars_usable
from partialout.execution.reducers import reduce_partial_results
from partialout.execution.threads import limit_blas_threads, map_parallel, split_across_threads
from partialout.sources.base import (
    Chunk,
    ColumnRequest,
    DataSource,
    GroupKey,
    InputColumn,
    make_frame,
)
from partialout.sources.columns import to_input_column
from partialout.sources.derived import DATE_PART_LABELS, compute_derived_column, validate_derivable
from partialout.sources.level_encoding import (
    EncodedColumn,
    Levels,
    encode_from_codes,
    encode_level_pairs,
)
from partialout.text_formatting import format_list

MAX_SHORT_COLUMN_ROWS = 100_000
"""The maximum row count at which a column is copied and converted on a single thread."""
# On a busy machine, waiting for the BLAS threads takes milliseconds.
_BLAS_THREADING_MIN_ROWS = 10_000
_MAX_CACHED_LEVELS = 2_000
_MICROSECONDS_PER_DAY = 86_400e6


class MemorySource(DataSource):
    """A source whose columns are in memory: those of a frame, or those read from a file."""

    is_in_memory = True
    pandas_index: Any = None
    """The index of a pandas input, or None."""

    def __init__(self, column_names: Sequence[str], column_uses: Mapping[str, ColumnUse]) -> None:
        super().__init__(column_names, column_uses)
        self._float_cache: dict[str, FloatArray] = {}
        self._is_finite_by_column: dict[str, bool] = {}
        self._encoding_cache: dict[GroupKey, EncodedColumn] = {}
        self._column_cache = self._read_columns(self.column_uses)
        self._row_count = _validate_equal_lengths(self._column_cache)

    @abstractmethod
    def _read_columns(self, requested_uses: Mapping[str, ColumnUse]) -> dict[str, InputColumn]:
        """Read the stored columns in `requested_uses`, each typed for its use."""

    def get_column(self, name: str, use: ColumnUse = "auto") -> InputColumn:
        """Return the stored or derived column `name` as an `InputColumn`.

        A column of the model is typed for its use in `column_uses`, and `use` is ignored. Any other
        stored column is typed for `use`; raise `PartialOutError` if its length differs from that of
        the model's columns.
        """
        if name in self.column_uses or (use == "auto" and name in self._column_cache):
            return self._column_cache[name]
        if computed_column := self.computed_columns.get(name):
            values = computed_column.compute_values(self.get_full_chunk(computed_column.request))
            column = replace(
                to_input_column(name, values), value_labels=computed_column.value_labels
            )
        elif derivation := self.parse_derived_column(name):
            column = self._derive_column(name, *derivation)
        else:
            column = self._read_columns({name: use})[name]
            first_name = next(iter(self.column_uses))
            _validate_equal_lengths({first_name: self._column_cache[first_name], name: column})
        if use == "auto":
            self._column_cache[name] = column
        return column

    def with_column(self, name: str, column: InputColumn) -> Self:
        """Return a view in which `column`, which has the same rows, is the stored column `name`."""
        view = copy(self)
        vars(view).update({k: v.copy() for k, v in vars(self).items() if isinstance(v, dict)})
        view.column_names = list(dict.fromkeys([*self.column_names, name]))
        view._column_cache[name] = column
        view._float_cache.pop(name, None)
        return view

    def _derive_column(self, name: str, function_name: str, stored_name: str) -> InputColumn:
        """Compute the derived column `name` by applying `function_name` to column `stored_name`."""
        validate_polars_usable()
        if function_name not in DATE_PART_FUNCTIONS:
            codes, levels = self.get_encoding((stored_name,))
            used_codes = np.flatnonzero(levels.row_counts)
            new_labels = compute_derived_column(
                function_name, pl.Series(levels.format_labels(used_codes), dtype=pl.String)
            ).to_list()
            is_ordered = levels.is_ordered
            return InputColumn(
                "category",
                len(codes),
                None,
                lambda: _relabel_levels(
                    codes, levels.level_count, used_codes, new_labels, is_ordered
                ),
            )
        validate_derivable(function_name, stored_name, self.get_column_kind(stored_name))
        days, zone = self.get_float_values(stored_name), self.get_column(stored_name).time_zone
        microseconds = pl.Series(np.rint(days * _MICROSECONDS_PER_DAY)).cast(pl.Int64, strict=False)
        dates = microseconds.cast(pl.Datetime("us"))
        if zone is not None:  # polars knows zones by name only, and a tzinfo may have none.
            local_times = {
                timestamp: timestamp.replace(tzinfo=UTC).astimezone(zone).replace(tzinfo=None)
                for timestamp in dates.drop_nulls().unique()
            }
            dates = dates.replace(local_times)
        column = to_input_column(name, compute_derived_column(function_name, dates))
        return replace(column, value_labels=DATE_PART_LABELS.get(function_name))

    def prefetch_columns(self, request: ColumnRequest) -> None:
        if self._row_count <= MAX_SHORT_COLUMN_ROWS:
            return
        label_columns = dict.fromkeys(
            name for key in request.group_keys for name in key if name in self.column_uses
        )
        conversion_tasks: list[Callable[[], object]]
        conversion_tasks = [
            partial(self.get_encoding, (name,))
            for name in label_columns
            if (name,) not in self._encoding_cache
        ]
        unconverted_names = [
            name
            for name in request.numeric_columns
            if name in self.column_uses and name not in self._float_cache
        ]
        conversion_tasks += [partial(self.get_float_values, name) for name in unconverted_names]
        composite_keys = [
            key for key in request.group_keys if key not in self._encoding_cache and len(key) > 1
        ]
        with limit_blas_threads():
            map_parallel(lambda task: task(), conversion_tasks)
            map_parallel(self.get_encoding, composite_keys)

    def get_encoding(self, key: GroupKey) -> EncodedColumn:
        """Return the codes, shape (rows,), and levels of the grouping `key`, caching the result."""
        if key not in self._encoding_cache:
            self._encoding_cache[key] = self._encode_group_key(key)
        return self._encoding_cache[key]

    def _encode_group_key(self, key: GroupKey) -> EncodedColumn:
        """Compute the group codes and levels of the grouping `key`.

        Text labels that are equal after Unicode NFC normalization share a code. A multi-column key
        encodes the combinations of its columns' levels.
        """
        if len(key) > 1:
            return reduce(encode_level_pairs, (self.get_encoding((name,)) for name in key))
        column = self.get_column(key[0], "label")
        codes, levels = column.encode_levels()
        if column.value_labels:
            return codes, replace(levels, value_labels=column.value_labels)
        if column.kind not in ("text", "category"):
            return codes, levels
        if (
            levels.level_count > _MAX_CACHED_LEVELS
            and column.is_ascii is not None
            and column.is_ascii()
        ):
            return codes, levels
        used_codes = np.flatnonzero(levels.row_counts)
        level_values = levels.get_values(used_codes)
        if not is_normalized("NFC", "\n".join(map(str, level_values))):
            new_labels = [normalize("NFC", name) for name in levels.format_labels(used_codes)]
            return _relabel_levels(
                codes, levels.level_count, used_codes, new_labels, levels.is_ordered
            )
        if len(used_codes) == levels.level_count <= _MAX_CACHED_LEVELS:
            # A list lookup is faster than querying the frame library again.
            levels = replace(
                levels,
                get_values=lambda level_codes: [
                    level_values[code] for code in level_codes.tolist()
                ],
            )
        return codes, levels

    def get_float_values(self, name: str) -> FloatArray:
        """Return column `name` as float64, shape (rows,), caching the conversion."""
        if name not in self._float_cache:
            to_floats = self.get_column(name).to_floats
            assert to_floats is not None
            self._float_cache[name], self._is_finite_by_column[name] = self._guard_against_mutation(
                name, to_floats()
            )
        return self._float_cache[name]

    def _guard_against_mutation(self, name: str, values: FloatArray) -> tuple[FloatArray, bool]:
        """Return `values` and whether all of them are finite.

        A subclass whose columns are the user's memory overrides this to copy or fingerprint them.
        """
        return values, bool(np.isfinite(values).all())

    def get_levels(self, key: GroupKey) -> Levels:
        return self.get_encoding(key)[1]

    def is_column_finite(self, name: str) -> bool:
        self.get_float_values(name)
        return self._is_finite_by_column[name]

    @property
    def has_private_rows(self) -> bool:
        """Whether the columns that were read are copies, which no edit of the input can change."""
        return self._row_count <= MAX_SHORT_COLUMN_ROWS

    @property
    def row_count(self) -> int:
        return self._row_count

    def get_full_chunk(self, request: ColumnRequest) -> Chunk:
        numeric_columns = {name: self.get_float_values(name) for name in request.numeric_columns}
        return Chunk(
            0,
            self._row_count,
            numeric_columns,
            {key: self.get_encoding(key)[0] for key in request.group_keys},
        )

    def read_first_rows(self, request: ColumnRequest, row_count: int) -> Chunk:
        return self.get_full_chunk(request).slice_rows(0, row_count)

    def reduce_chunks[Mergeable](
        self,
        summarize_chunk: Callable[[Chunk], Mergeable | None],
        request: ColumnRequest,
        title: str,
    ) -> Mergeable | None:
        full_chunk, rows_per_chunk = self.get_full_chunk(request), request.rows_per_chunk
        if full_chunk.row_count <= min(rows_per_chunk, _BLAS_THREADING_MIN_ROWS):
            return summarize_chunk(full_chunk)

        def summarize_chunk_at(chunk_index: int) -> Mergeable | None:
            chunk = full_chunk.slice_rows(
                chunk_index * rows_per_chunk, (chunk_index + 1) * rows_per_chunk
            )
            progress.add_completed_rows(chunk.row_count)
            return summarize_chunk(chunk)

        progress.begin_pass(title, full_chunk.row_count)
        index_ranges = split_across_threads(
            -(-full_chunk.row_count // rows_per_chunk), min_length=1
        )
        with limit_blas_threads():
            return reduce_partial_results(
                map_parallel(
                    lambda indices: reduce_partial_results(map(summarize_chunk_at, indices)),
                    index_ranges,
                )
            )

    def map_to_input_rows(
        self,
        compute_columns: Callable[[Chunk], FloatArray],
        request: ColumnRequest,
        column_names: Sequence[str],
    ) -> Any:
        output_values = np.empty((len(column_names), self.row_count))

        def fill_rows(chunk: Chunk) -> None:
            output_values[:, chunk.start_row : chunk.start_row + chunk.row_count] = compute_columns(
                chunk
            )

        self.reduce_chunks(fill_rows, request, "residuals")
        return make_frame(
            self.frame_library,
            dict(zip(column_names, output_values, strict=True)),
            self.pandas_index,
        )

    def get_index_labels(self, rows: IntArray) -> Sequence[Any] | NDArray[Any]:
        return (
            rows
            if self.pandas_index is None
            else np.asarray(self.pandas_index.take(rows).to_numpy())
        )


def _validate_equal_lengths(columns: Mapping[str, InputColumn]) -> int:
    """Return the common row count of `columns`, raising if their lengths differ."""
    row_counts = {column.row_count for column in columns.values()}
    if len(row_counts) > 1:
        length_summary = format_list(
            f"{name!r} has {column.row_count:,}" for name, column in columns.items()
        )
        raise PartialOutError(
            f"The columns must have the same number of rows, but {length_summary}.",
            code="column_length_mismatch",
        )
    return row_counts.pop()


def _relabel_levels(
    codes: CodeArray, level_count: int, used_codes: IntArray, labels: list[str], is_ordered: bool
) -> EncodedColumn:
    """Return new group codes and levels in which level `used_codes[i]` is named `labels[i]`.

    Levels that receive the same label are merged. A row whose code in `codes` is not in
    `used_codes` is missing.
    """
    code_by_label = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    new_codes, distinct_labels = np.full(level_count + 1, -1), list(code_by_label)
    new_codes[used_codes] = [code_by_label[label] for label in labels]
    return encode_from_codes(
        new_codes.take(codes),
        len(distinct_labels),
        lambda level_codes: [distinct_labels[code] for code in level_codes],
        is_ordered=is_ordered,
    )
