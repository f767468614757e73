"""The reader for Parquet and Arrow files, which preserves the stored dtypes.

polars is faster, but it panics on a fixed-offset time zone such as +05:30 and drops the level order
of an ordered dictionary column. So pyarrow reads the schema and those columns.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl
lazy import pyarrow as pa
lazy from pyarrow import compute, parquet

from partialout.column_names import ColumnUse, read_arrow_variable_labels
from partialout.io.file_content import FileContent
from partialout.io.file_options import FileOptions
from partialout.io.table import ColumnarFile, TypedColumns, replace_na_with_null

_MAX_VALUES_PER_SLICE = 6_000_000


class ArrowFile(ColumnarFile):
    """A Parquet or Arrow file. `variant` is "parquet", "arrow" or "arrow stream"."""

    def __init__(self, content: FileContent, variant: str, options: FileOptions) -> None:
        self.content = content
        self._variant = variant
        self._format_description = "a Parquet file" if variant == "parquet" else "an Arrow file"
        self._enum_dtypes: dict[int, pl.Enum] = {}
        self._ordered_column_indices: set[int] = set()
        self._pyarrow_column_indices: set[int] = set()
        with content.translate_library_errors(self._format_description):
            try:
                column_names = self._read_schema()
            except pa.ArrowNotImplementedError:  # A polars-only dtype, such as Int128.
                column_names = self._scan_with_polars().collect_schema().names()
        super().__init__(content, column_names, options)

    def _read_schema(self) -> list[str]:
        """Read the schema with pyarrow, and return the column names.

        Also store the variable labels, the indices of the ordered dictionary columns, the indices
        of the columns that pyarrow must read instead of polars and, for Parquet, the row count.
        """
        reader = self._open_pyarrow_reader()
        schema = reader.schema_arrow if self._variant == "parquet" else reader.schema
        for column_index, arrow_type in enumerate(schema.types):
            if pa.types.is_dictionary(arrow_type) and arrow_type.ordered:
                self._ordered_column_indices.add(column_index)
            if "tz=+" in str(arrow_type) or "tz=-" in str(arrow_type):
                # polars panics on this column even when it is not selected.
                self._pyarrow_column_indices.update(range(len(schema)))
        if self._variant == "parquet":
            self.row_count = reader.metadata.num_rows
        self._pyarrow_column_indices |= self._ordered_column_indices
        self.variable_labels = read_arrow_variable_labels(schema)
        return list(schema.names)

    def to_lazy_frame(self) -> pl.LazyFrame:
        """Return a lazy frame of all columns, loading the file if any column needs pyarrow."""
        return (
            self.read_original_frame().lazy()
            if self._pyarrow_column_indices
            else self._scan_with_polars()
        )

    @cached_property
    def row_count(self) -> int:
        """The number of rows: read from Parquet metadata, or counted in an Arrow file."""
        with self.content.translate_library_errors(self._format_description):
            if self._pyarrow_column_indices:
                return len(self._read_pyarrow_table([0], None))
            return int(self._scan_with_polars().select(pl.len()).collect().item())

    def read_schema(self, column_uses: Mapping[str, ColumnUse]) -> dict[str, pl.DataType]:
        column_indices = self._find_column_indices(column_uses)
        if self._pyarrow_column_indices.isdisjoint(column_indices.values()):
            return {name: self._polars_dtypes[i] for name, i in column_indices.items()}
        return dict(self._read_frame(column_indices, range(0)).schema)

    def read_columns(self, column_uses: Mapping[str, ColumnUse]) -> TypedColumns:
        return TypedColumns(self._read_frame(self._find_column_indices(column_uses)))

    def iter_batches(
        self, column_uses: Mapping[str, ColumnUse], rows: range
    ) -> Iterator[pl.DataFrame]:
        """Yield `rows` of the columns in `column_uses`, in slices of bounded size."""
        # Read explicit slices, because polars' batch iterator prefetches hundreds of megabytes.
        column_indices = self._find_column_indices(column_uses)
        rows_per_slice = max(_MAX_VALUES_PER_SLICE // max(len(column_uses), 8), 10_000)
        for start in rows[::rows_per_slice]:
            frame = self._read_frame(
                column_indices, range(start, min(start + rows_per_slice, rows.stop))
            )
            # Split at polars' chunk boundaries, so that no column is copied to be contiguous.
            chunk_lengths = frame.to_series().chunk_lengths() if frame.width else []
            if len(chunk_lengths) > 1 and frame.height > 30_000 * len(chunk_lengths):
                yield from map(
                    frame.slice, accumulate([0, *chunk_lengths]), chunk_lengths, strict=False
                )
            else:
                yield frame

    def iter_original_batches(self) -> Iterator[pl.DataFrame]:
        yield self._read_frame(
            {name: i for i, name in enumerate(self.column_names)}, as_stored=True
        )

    def _read_frame(
        self, column_indices: Mapping[str, int], rows: range | None = None, as_stored: bool = False
    ) -> pl.DataFrame:
        """Read `rows` (all if None) of the columns in `column_indices`, a map from name to index.

        Unless `as_stored`, values listed in `na` become null, and a timestamp with a fixed offset
        becomes naive local time, which preserves its calendar date.
        """
        with self.content.translate_library_errors(self._format_description):
            if self._pyarrow_column_indices.isdisjoint(column_indices.values()):
                query = self._scan_with_polars().select(
                    pl.nth(i).alias(name) for name, i in column_indices.items()
                )
                frame = (query if rows is None else query.slice(rows.start, len(rows))).collect()
            else:
                sorted_indices = sorted(set(column_indices.values()))
                arrow_columns = dict(
                    zip(
                        sorted_indices,
                        self._read_pyarrow_table(sorted_indices, rows).columns,
                        strict=True,
                    )
                )
                frame = pl.DataFrame(
                    {
                        name: self._to_polars_series(i, arrow_columns[i], as_stored)
                        for name, i in column_indices.items()
                    }
                )
        if as_stored or not self.options.na:
            return frame
        return pl.DataFrame(
            {
                name: replace_na_with_null(frame[name].alias(""), self.get_na_markers(index))
                for name, index in column_indices.items()
            }
        )

    @cached_property
    def _polars_dtypes(self) -> list[pl.DataType]:
        with self.content.translate_library_errors(self._format_description):
            return self._scan_with_polars().collect_schema().dtypes()

    def _scan_with_polars(self) -> pl.LazyFrame:
        """Return a polars lazy frame of the file. An Arrow stream is loaded eagerly."""
        path_or_bytes = self.content.path_or_bytes
        if self._variant == "parquet":
            return pl.scan_parquet(path_or_bytes, glob=False, hive_partitioning=False)
        if self._variant == "arrow":
            return pl.scan_ipc(path_or_bytes, glob=False, hive_partitioning=False)
        with self.content.open_stream() as stream:
            return pl.read_ipc_stream(stream).lazy()

    def _open_pyarrow_reader(self, column_indices: Sequence[int] = ()) -> Any:
        """Open and return a pyarrow reader of the file.

        For an Arrow file or stream, the reader includes only the columns at `column_indices`, or
        all columns if it is empty. For Parquet, `column_indices` is ignored.
        """
        path_or_bytes = self.content.path_or_bytes
        file = (
            pa.BufferReader(path_or_bytes)
            if isinstance(path_or_bytes, bytes)
            else pa.OSFile(str(path_or_bytes))
        )
        if self._variant == "parquet":
            return parquet.ParquetFile(file, coerce_int96_timestamp_unit="us")
        open_reader = pa.ipc.open_file if self._variant == "arrow" else pa.ipc.open_stream
        return open_reader(
            file, options=pa.ipc.IpcReadOptions(included_fields=list(column_indices))
        )

    def _read_pyarrow_table(self, column_indices: Sequence[int], rows: range | None) -> Any:
        """Return a validated pyarrow table of the columns at the sorted `column_indices`.

        The table has the row indices in `rows`, or all rows if `rows` is None.
        """
        reader, skipped_row_count = self._open_pyarrow_reader(column_indices), 0
        if self._variant != "parquet":
            table = reader.read_all()
        else:
            row_groups = np.arange(reader.num_row_groups)
            if rows is not None:
                group_boundaries = np.cumsum(
                    [
                        0,
                        *(
                            reader.metadata.row_group(row_group).num_rows
                            for row_group in row_groups
                        ),
                    ]
                )
                row_groups = row_groups[
                    (group_boundaries[:-1] < rows.stop) & (group_boundaries[1:] > rows.start)
                ]
                skipped_row_count = group_boundaries[row_groups[0]] if row_groups.size else 0
            names = [self.column_names[i] for i in column_indices]
            table = reader.read_row_groups(row_groups.tolist(), names, use_threads=False)
        table.validate(full=True)
        return table if rows is None else table.slice(rows.start - skipped_row_count, len(rows))

    def _to_polars_series(self, column_index: int, column: Any, as_stored: bool) -> pl.Series:
        """Convert the pyarrow `column`, which is at `column_index` in the file, to a polars series.

        An ordered dictionary becomes an Enum if its values are strings, and is decoded otherwise. A
        fixed-offset timestamp becomes UTC if `as_stored`, and naive local time otherwise.
        """
        arrow_type = column.type
        if pa.types.is_timestamp(arrow_type) and (arrow_type.tz or "").startswith(("+", "-")):
            utc_type = pa.timestamp(arrow_type.unit, "UTC")
            return pl.Series(
                column.cast(utc_type) if as_stored else compute.local_timestamp(column)
            )
        if column_index not in self._ordered_column_indices:
            return pl.Series(column)
        if "string" not in str(arrow_type.value_type):
            return pl.Series(column.cast(arrow_type.value_type))
        if column_index not in self._enum_dtypes:
            chunks = self._read_pyarrow_table([column_index], None).column(0).chunks
            levels = pa.chunked_array([chunk.dictionary for chunk in chunks], arrow_type.value_type)
            self._enum_dtypes[column_index] = pl.Enum(levels.unique().drop_null().to_pylist())
        return pl.Series(column).cast(pl.String).cast(self._enum_dtypes[column_index])
