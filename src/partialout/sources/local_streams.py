"""Streamed sources read in this process: their base class, a large text file, a `LazyFrame`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source
lazy from polars.testing import assert_frame_equal

from partialout.column_names import find_column_index
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import FloatArray, IntArray
from partialout.execution.reducers import reduce_partial_results
from partialout.execution.threads import limit_blas_threads, map_parallel, split_across_threads
from partialout.io.table import SequentialFile
from partialout.sources.streaming import (
    ColumnUses,
    PartitionTask,
    StreamSource,
    make_unstable_order_error,
)

MAX_CACHED_VALUES = 2_000_000
"""The maximum number of values for which streamed data is read once and cached."""


class LocalStreamSource(StreamSource):
    """A streamed source whose partitions are read by this process's threads."""

    _cached_columns: dict[str, pl.Series] | None = None
    """The columns read so far, if the data is small enough to cache as a single partition."""

    @abstractmethod
    def _read_batches(
        self, partition_index: int | None, requested_uses: ColumnUses
    ) -> Iterator[pl.DataFrame]:
        """Yield the frames of partition `partition_index`, or of all partitions if it is None."""

    def _enable_column_cache(self, row_count: int) -> None:
        self._cached_columns = {}
        self._partition_row_counts = [row_count]
        self.can_detect_changes = True

    def _iter_partition_frames(
        self, partition_index: int, requested_uses: ColumnUses
    ) -> Iterator[pl.DataFrame]:
        """Iterate over the frames of one partition, through the column cache if it is enabled."""
        if self._cached_columns is None:
            return self._read_batches(partition_index, requested_uses)
        if uncached_uses := {
            name: use for name, use in requested_uses.items() if name not in self._cached_columns
        }:
            frames = list(self._read_batches(None, uncached_uses))
            for name in uncached_uses:
                batches = (frame[name].alias("").cast(self._schema[name]) for frame in frames)
                self._cached_columns[name] = pl.concat(batches, rechunk=True)
        return iter([pl.DataFrame({name: self._cached_columns[name] for name in requested_uses})])

    def _reduce_partitions(
        self,
        task: PartitionTask[Any],
        requested_uses: ColumnUses,
        partition_index: int | None = None,
    ) -> Any:
        def iter_with_progress(index: int) -> Iterator[pl.DataFrame]:
            for frame in self._iter_partition_frames(index, requested_uses):
                yield frame
                progress.add_completed_rows(frame.height)

        def reduce_range(indices: range) -> Any:
            return reduce_partial_results(
                chain.from_iterable(task(index, iter_with_progress(index)) for index in indices)
            )

        index_ranges = (
            split_across_threads(len(self._partition_row_counts or [0]), min_length=1)
            if partition_index is None
            else [range(partition_index, partition_index + 1)]
        )
        with limit_blas_threads():
            return reduce_partial_results(map_parallel(reduce_range, index_ranges))

    def _build_lazy_frame(
        self,
        task: PartitionTask[FloatArray],
        requested_uses: ColumnUses,
        output_names: Sequence[str],
    ) -> pl.LazyFrame:
        def iter_frames() -> Iterator[pl.DataFrame]:
            for partition_index in range(len(self._partition_row_counts or [0])):
                for output_values in task(
                    partition_index, self._iter_partition_frames(partition_index, requested_uses)
                ):
                    yield pl.DataFrame(
                        dict(zip(output_names, output_values, strict=True)), nan_to_null=True
                    )

        return _make_generated_lazy_frame(iter_frames, dict.fromkeys(output_names, pl.Float64()))


def _make_generated_lazy_frame(
    iter_frames: Callable[[], Iterator[pl.DataFrame]], schema: Mapping[str, pl.DataType]
) -> pl.LazyFrame:
    """Create a lazy frame that calls `iter_frames` for its rows each time that it is collected."""

    def scan_frames(
        columns: list[str] | None, predicate: pl.Expr | None, max_rows: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        for frame in iter_frames():
            if max_rows is not None:
                frame = frame.head(max_rows)
                max_rows -= frame.height
            frame = frame if predicate is None else frame.filter(predicate)
            yield frame if columns is None else frame[columns]
            if max_rows == 0:
                return

    return register_io_source(scan_frames, schema=dict(schema))


class TextFileSource(LocalStreamSource):
    """A source for a delimited file that is too large for memory."""

    can_detect_changes = True

    def __init__(self, input_path: str, column_uses: ColumnUses, file: SequentialFile) -> None:
        self.display_name = self.input_path = input_path
        self.file, self.currencies = file, file.currencies
        with self.explain_errors():
            super().__init__(file.column_names, column_uses)
            self.notes = file.collect_notes(self.column_uses)

    def _get_label_alias(self, name: str) -> str:
        # A pass may need both the inferred type and the labels, so the labels use a padded name.
        name = self.column_names[find_column_index(name, self.column_names)]
        while name in self.column_names:
            name += " "
        return name

    def _read_schema(self, requested_uses: ColumnUses) -> Mapping[str, pl.DataType]:
        return next(self._read_batches(0, requested_uses)).schema

    def _read_batches(
        self, partition_index: int | None, requested_uses: ColumnUses
    ) -> Iterator[pl.DataFrame]:
        # Typing a set of columns costs a pass and parsing fewer saves little, so read the model's.
        return self.file.iter_batches({**self.column_uses, **requested_uses})

    def explain_errors(self) -> AbstractContextManager[None]:
        return self.file.content.suggest_encoding()

    def get_file_row_numbers(self, rows: IntArray) -> IntArray:
        return self.file.get_row_numbers(rows)

    def scan_all_columns(self) -> pl.LazyFrame:
        """Return a lazy frame of all columns, as the file stores them."""
        return _make_generated_lazy_frame(
            self.file.iter_original_batches, next(self.file.iter_original_batches()).schema
        )

    def validate_unchanged(self) -> None:
        super().validate_unchanged()
        self.file.content.validate_unchanged()


class LazyFrameSource(LocalStreamSource):
    """A streamed source for a polars `LazyFrame`.

    The query is executed again for each pass, unless its result has at most `MAX_CACHED_VALUES`
    values, in which case the result is cached.
    """

    display_name = "The lazy frame"

    def __init__(self, query: pl.LazyFrame, column_uses: ColumnUses) -> None:
        self._query = self._frame = query
        with self._translate_query_errors():
            column_names = query.collect_schema().names()
        # Cache all columns of small data together, since another run may reorder the rows.
        max_rows = MAX_CACHED_VALUES // max(len(column_names), 1)
        # The error may be in an unused column.
        with suppress(pl.exceptions.PolarsError, OSError):
            if (
                max_rows
                and 0
                < len(head_frame := query.head(max_rows + 1).collect(engine="streaming"))
                <= max_rows
            ):
                self._frame = head_frame.lazy()
                self._enable_column_cache(len(head_frame))
        super().__init__(column_names, column_uses)

    def _select_columns(self, requested_uses: ColumnUses) -> pl.LazyFrame:
        return self._frame.select(
            pl.nth(find_column_index(name, self.column_names)).alias(name)
            for name in requested_uses
        )

    def _read_schema(self, requested_uses: ColumnUses) -> Mapping[str, pl.DataType]:
        with self._translate_query_errors():
            return self._select_columns(requested_uses).collect_schema()

    def _read_batches(
        self, partition_index: int | None, requested_uses: ColumnUses
    ) -> Iterator[pl.DataFrame]:
        if partition_index is None:
            yield self._select_columns(requested_uses).collect()
            return
        with self._translate_query_errors():
            yield from self._select_columns(requested_uses).collect_batches(
                maintain_order=True, engine="streaming"
            )

    @contextmanager
    def _translate_query_errors(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, OSError) as error:
            raise PartialOutError(
                f"The lazy frame could not be run. Correct its query or its files. {error}",
                code="lazy_query_failed",
            ) from error

    def _validate_row_positions(self) -> None:
        super()._validate_row_positions()
        if self._cached_columns is not None and not self._has_stable_order:
            raise make_unstable_order_error(
                self.display_name, " To name rows, give label a column."
            )

    @cached_property
    def _has_stable_order(self) -> bool:
        """Whether running the query again returns the cached rows in the same order."""
        try:  # Repeat for small data, whose order may match once by chance.
            for _ in range(1 if self.row_count > 20 else 8):
                with self._translate_query_errors():
                    rerun_frame = self._query.collect()
                # Sums by group differ in their last digits from run to run.
                assert_frame_equal(rerun_frame, self._frame.collect(), rel_tol=1e-9, abs_tol=0)
        except AssertionError:
            return False
        return True
