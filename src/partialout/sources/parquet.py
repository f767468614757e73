"""A streamed source for Parquet files, with the columns that Hive-style directories name."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from partialout.column_names import ColumnUse, find_column_index, has_column
from partialout.exceptions import PartialOutError
from partialout.execution.threads import split_across_threads
from partialout.io.file_options import FileOptions
from partialout.io.readers import open_table
from partialout.io.table import ColumnarFile
from partialout.sources import local_streams
from partialout.sources.level_encoding import make_natural_sort_key
from partialout.sources.streaming import ColumnUses

_MIN_PARTITION_ROWS = 1_000_000


class ParquetSource(local_streams.LocalStreamSource):
    """A source for one or more Parquet files. A directory named `key=value` adds that column."""

    can_detect_changes = True

    def __init__(
        self,
        input_path: str,
        column_uses: ColumnUses,
        files: Sequence[ColumnarFile],
        hive_keys: pl.DataFrame | None = None,
    ) -> None:
        self.display_name = self.input_path = input_path
        self._files, self._hive_keys = files, pl.DataFrame() if hive_keys is None else hive_keys
        # The threads share the files; a large file is also split into row ranges.
        self._partitions = [
            (file_index, row_range)
            for file_index, file in enumerate(files)
            for row_range in split_across_threads(file.row_count, _MIN_PARTITION_ROWS)
        ]
        self._partition_row_counts = [len(row_range) for _, row_range in self._partitions]
        self._nonempty_files = [file for file in files if file.row_count] or files[:1]
        self._stored_column_names = stored_names = self._nonempty_files[0].column_names
        self.variable_labels = self._nonempty_files[0].variable_labels
        super().__init__(
            [
                *stored_names,
                *(key for key in self._hive_keys.columns if not has_column(key, stored_names)),
            ],
            column_uses,
        )
        if 0 < self.row_count * len(column_uses) <= local_streams.MAX_CACHED_VALUES:
            self._enable_column_cache(self.row_count)

    @classmethod
    def from_path_pattern(
        cls, pattern: str, column_uses: ColumnUses, options: FileOptions
    ) -> ParquetSource:
        """Open the Parquet files under the directory `pattern`, or matching the glob `pattern`.

        Raise if there is no such file, or if a matching file is not Parquet.
        """
        expanded_pattern = os.path.expanduser(pattern)  # noqa: PTH111 (a glob is not a path)
        if Path(expanded_pattern).is_dir():
            root_directory = Path(expanded_pattern)
            paths = [
                path
                for path in root_directory.rglob("*")
                if _is_parquet_data_file(path.relative_to(root_directory))
            ]
        else:
            paths = [Path(path) for path in glob.glob(expanded_pattern, recursive=True)]  # noqa: PTH207
            literal_depth = len(
                Path(
                    expanded_pattern[: min(map(f"{expanded_pattern}*?[".index, "*?["))] + "x"
                ).parts
            )
            root_directory = Path(*Path(expanded_pattern).parts[: literal_depth - 1])
        paths = sorted((path for path in paths if path.is_file()), key=_make_path_sort_key)
        if not paths:
            raise PartialOutError(
                f"There is no file named {pattern}, and no Parquet file in or matching it. "
                "Check its spelling and its directory.",
                code="file_not_found",
            )
        files = []
        for path in paths:
            with path.open("rb") as stream:
                is_other_format = stream.read(4) != b"PAR1" and path.suffix.lower() != ".parquet"
            if is_other_format or not isinstance(
                file := open_table(path, {}, options), ColumnarFile
            ):
                raise PartialOutError(
                    f"{path} is not a Parquet file, and only Parquet files can be read together. "
                    "Name one file, or narrow the pattern to *.parquet.",
                    code="non_parquet_input",
                )
            files.append(file)
        return cls(
            pattern,
            column_uses,
            files,
            _parse_hive_keys([path.relative_to(root_directory) for path in paths]),
        )

    def _split_hive_columns(
        self, requested_uses: ColumnUses
    ) -> tuple[dict[str, ColumnUse], dict[str, pl.Series]]:
        """Split `requested_uses` into columns stored in the files and hive partition keys.

        Return the use of each stored column, and for each key a series with one value per file.
        """
        stored_names, column_names = self._stored_column_names, self.column_names
        column_indices = {name: find_column_index(name, column_names) for name in requested_uses}
        file_uses = {
            name: use
            for name, use in requested_uses.items()
            if column_indices[name] < len(stored_names)
        }
        return file_uses, {
            name: self._hive_keys[column_names[column_indices[name]]]
            for name in requested_uses.keys() - file_uses
        }

    def _read_schema(self, requested_uses: ColumnUses) -> Mapping[str, pl.DataType]:
        file_uses, hive_keys = self._split_hive_columns(requested_uses)
        first_file, *other_files = self._nonempty_files
        schema = first_file.read_schema(file_uses)
        for file in other_files:
            try:
                file_schema = file.read_schema(file_uses)
            except PartialOutError as error:
                raise PartialOutError(
                    f"{file.content.name} has another schema. {error}", code="schema_mismatch"
                ) from error
            for name, dtype in file_schema.items():
                if schema[name] == pl.Null:
                    schema[name] = dtype
                elif dtype != schema[name] and all(
                    isinstance(candidate, pl.Enum | pl.Categorical)
                    for candidate in (dtype, schema[name])
                ):
                    schema[name] = pl.Categorical()  # The files do not agree on the levels' order.
                elif dtype not in (schema[name], pl.Null):
                    raise PartialOutError(
                        f"{file.content.name} has another schema: {name!r} is {dtype} there, but "
                        f"{schema[name]} in the files before it. Write them all with one type.",
                        code="schema_mismatch",
                    )
        return {**schema, **{name: column.dtype for name, column in hive_keys.items()}}

    def _read_batches(
        self, partition_index: int | None, requested_uses: ColumnUses
    ) -> Iterator[pl.DataFrame]:
        file_uses, hive_keys = self._split_hive_columns(requested_uses)
        for file_index, row_range in (
            self._partitions if partition_index is None else [self._partitions[partition_index]]
        ):
            file = self._files[file_index]
            # A frame needs a column to have a length.
            for frame in file.iter_batches(file_uses or {file.column_names[0]: "label"}, row_range):
                key_columns = (
                    key_values.new_from_index(file_index, frame.height).alias(name)
                    for name, key_values in hive_keys.items()
                )
                yield frame.hstack(list(key_columns))

    def scan_all_columns(self) -> pl.LazyFrame:
        """Return a lazy frame of all columns with their stored types, including the hive keys."""
        file_scans = [
            file.to_lazy_frame().with_columns(
                pl.lit(key_values[file_index], key_values.dtype).alias(key_values.name)
                for key_values in self._hive_keys
                if key_values.name not in file.column_names
            )
            for file_index, file in enumerate(self._files)
            if file in self._nonempty_files
        ]
        return pl.concat(file_scans, how="diagonal_relaxed", parallel=False)

    def validate_unchanged(self) -> None:
        super().validate_unchanged()
        for file in self._files:
            file.content.validate_unchanged()


def _is_parquet_data_file(path: Path) -> bool:
    """Return whether `path` has a Parquet suffix or no suffix, and is not hidden.

    A path is hidden if a component starts with "_" or "." and is not of the form `key=value`.
    """
    is_hidden = any(part.startswith(("_", ".")) and "=" not in part for part in path.parts)
    return not is_hidden and path.suffix.lower() in (".parquet", ".parq", ".pq", "")


def _make_path_sort_key(path: Path) -> list[Any]:
    return [make_natural_sort_key(part) for part in path.parts]


def _parse_hive_keys(paths: Sequence[Path]) -> pl.DataFrame:
    """Parse the `key=value` directory names in `paths` into a frame with one row per path.

    Each key is a column, typed by `cast_hive_key`, and is null for a path that lacks it.
    """
    key_values_by_path = [
        {
            unquote(key): unquote(value)
            for key, value in (directory.split("=", 1) for directory in directories)
        }
        for directories in ([part for part in path.parent.parts if "=" in part] for path in paths)
    ]
    keys = dict.fromkeys(key for value_by_key in key_values_by_path for key in value_by_key)
    text_columns = (
        pl.Series(key, [value_by_key.get(key) for value_by_key in key_values_by_path], pl.String)
        for key in keys
    )
    return pl.DataFrame(list(map(cast_hive_key, text_columns)))


def cast_hive_key(text: pl.Series) -> pl.Series:
    """Cast the string values `text` of a hive partition key to integers, floats or dates.

    Use the first of these types for which every value converts back to the same string, and keep
    the strings if there is none. `__HIVE_DEFAULT_PARTITION__` becomes null.
    """
    text = text.replace("__HIVE_DEFAULT_PARTITION__", None)
    numeric_casts = (text.cast(dtype, strict=False) for dtype in (pl.Int64, pl.Float64))
    candidate_casts = (*numeric_casts, text.str.to_date("%Y-%m-%d", strict=False), text)
    return next(
        candidate_cast
        for candidate_cast in candidate_casts
        if candidate_cast.cast(pl.String).equals(text)
    )
