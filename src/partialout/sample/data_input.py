"""Creation of a `DataSource` from the user's `data` argument."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from partialout.column_names import ColumnUse, resolve_stored_columns
from partialout.exceptions import PartialOutError
from partialout.execution.fork_guard import validate_polars_usable
from partialout.formula.expressions import iter_nodes
from partialout.formula.model_spec import ModelSpec
from partialout.formula.parser import make_column_node
from partialout.io.file_options import FileOptions
from partialout.sources.base import DataSource
from partialout.sources.columns import is_pandas_instance
from partialout.sources.frames import create_frame_source
from partialout.text_formatting import format_list
lazy from partialout.io.readers import open_table
lazy from partialout.io.table import ColumnarFile, SequentialFile, TableFile
lazy from partialout.sources.dask import DaskSource
lazy from partialout.sources.file import FileSource
lazy from partialout.sources.local_streams import LazyFrameSource, TextFileSource
lazy from partialout.sources.parquet import ParquetSource

MAX_VALUES_IN_MEMORY = 30_000_000
"""A Parquet file is streamed if the model's columns hold more values than this."""
MAX_TEXT_BYTES_IN_MEMORY = 1_500_000_000
"""A delimited file is streamed if it has more bytes than this."""
_GZIP_RATIO = 4

# A dataclass evaluates its annotations, which would resolve the lazy import and load polars.
type _DeferredTableFile = TableFile


@dataclass(frozen=True, kw_only=True)
class OpenedFile:
    """A file that stays open, so that successive fits do not read it again."""

    path: str
    """The path of the file."""
    _options: FileOptions
    """The file keywords that it was opened with, and the name of the sheet that was read."""
    _file: _DeferredTableFile = field(repr=False, compare=False)


def resolve_file_options(data: Any, arguments: Mapping[str, Any]) -> FileOptions:
    """Return the file keywords among `arguments`, with an `OpenedFile`'s own as the defaults."""
    defaults = data._options if isinstance(data, OpenedFile) else FileOptions()
    return defaults.with_arguments(arguments)


def open_source(
    data: Any, column_uses: Mapping[str, ColumnUse], options: FileOptions
) -> DataSource:
    """Open a source for `data`: a frame, a dict, an `OpenedFile`, a path or `example:NAME`.

    `column_uses` maps each of the model's columns to its use. Raise for any other type of `data`,
    or if a file keyword is given for data that is not a file.
    """
    if not (is_pandas_instance(data, "DataFrame") or isinstance(data, Mapping)):
        validate_polars_usable()
    if isinstance(data, OpenedFile):
        if options == data._options:
            return FileSource(data._file, column_uses, data.path)
        data = data.path
    if isinstance(data, str | os.PathLike):
        return _open_path(os.fspath(data), column_uses, options)
    if keywords := options.to_keywords():
        raise PartialOutError(
            f"The data is already a frame, so omit {format_list(keywords)}: file keywords apply "
            "only to files.",
            code="conflicting_parameters",
        )
    if (source := create_frame_source(data, column_uses)) is not None:
        return source
    library = type(data).__module__.partition(".")[0]
    if library == "polars" and hasattr(data, "collect_schema"):
        return LazyFrameSource(data, column_uses)
    if library == "dask" and hasattr(data, "columns"):
        return DaskSource(data, column_uses)
    problem = "No data was given" if data is None else f"The data is a {type(data).__name__}"
    raise PartialOutError(
        f"{problem}. Give a pandas, polars, pyarrow or Dask frame, a dict of columns, or a path.",
        code="unsupported_data_type",
    )


def open_model_source(spec: ModelSpec, data: Any, options: FileOptions) -> DataSource:
    """Open a source for the columns of `spec`.

    If an unknown column in `where` may be an unquoted string, the error suggests quoting it.
    """
    # A file that is already open is read again only if `where` may select its summary rows.
    selected_cells = _list_selected_cells(spec)
    selecting_options = replace(options, selected_cells=selected_cells or None)
    try:
        if isinstance(data, str | os.PathLike):
            return open_source(data, spec.column_uses, selecting_options)
        source = open_source(data, spec.column_uses, options)
        if selected_cells and source.summary_row_count:
            return open_source(data, spec.column_uses, selecting_options)
        return source
    except PartialOutError as error:
        for node in () if spec.where_condition is None else iter_nodes(spec.where_condition):
            if node.kind in ("==", "!=") and node.children[1] == make_column_node(
                error.column or ""
            ):
                left, right = node.children
                raise PartialOutError(
                    f"{error} If {right.label} is text, put it in quotes: "
                    f'{left.label} {node.kind} "{right.value}".',
                    column=error.column,
                    code="unknown_column",
                ) from None
        raise


def _list_selected_cells(spec: ModelSpec) -> tuple[tuple[str, str | float], ...]:
    """Return the pairs of a column and a literal that `where` compares with `==` or `in`."""
    return tuple(
        (column.value, literal.value if literal.kind == "text" else float(literal.value))
        for node in (() if spec.where_condition is None else iter_nodes(spec.where_condition))
        if node.kind == "=="
        for column in node.children
        if column.kind == "name"
        for literal in iter_nodes(node)
        if literal.kind in ("text", "number")
    )


def is_directory_or_glob(path: str) -> bool:
    """Return whether `path` is a directory or a glob. An existing file `d[1].csv` is neither."""
    expanded_path = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises on odd names)
    is_glob = not os.path.lexists(expanded_path) and any(wildcard in path for wildcard in "*?[")
    return is_glob or os.path.isdir(expanded_path)  # noqa: PTH112


def read_column_names(path: str, keywords: Mapping[str, Any]) -> list[str]:
    """Return the stripped, non-blank column names in the detected header of the file at `path`.

    `keywords` may have the file keywords of `fit`. Return an empty list if `path` is a directory
    or a glob pattern.
    """
    column_names = (
        ()
        if is_directory_or_glob(path)
        else open_table(path, {}, resolve_file_options(path, keywords)).column_names
    )
    return [name.strip() for name in column_names if name.strip()]


def _open_path(path: str, column_uses: Mapping[str, ColumnUse], options: FileOptions) -> DataSource:
    """Open `path` as an in-memory source, or as a stream if it is large or names several files."""
    if is_directory_or_glob(path):
        return ParquetSource.from_path_pattern(path, column_uses, options)
    # The names help to find the header, in which `month(date)` would appear as `date`.
    table_file = open_table(path, resolve_stored_columns(column_uses, ()), options)
    if (
        isinstance(table_file, ColumnarFile)
        and table_file.row_count * len(column_uses) > MAX_VALUES_IN_MEMORY
    ):
        return ParquetSource(path, column_uses, [table_file])
    compression_ratio = _GZIP_RATIO if path.lower().endswith(".gz") else 1
    if (
        isinstance(table_file, SequentialFile)
        and table_file.content.byte_count * compression_ratio > MAX_TEXT_BYTES_IN_MEMORY
    ):
        return TextFileSource(path, column_uses, table_file)
    return FileSource(table_file, column_uses, path)
