"""`TableFile`, the interface of all file readers, and helpers that the readers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from partialout.column_names import ColumnUse, find_column_index
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import IntArray
from partialout.io.file_content import FileContent
from partialout.io.file_options import ALL_COLUMNS, AdditionalMarkers, FileOptions
from partialout.notes import Note

MAX_COLUMNS = 50_000


@dataclass(frozen=True)
class TypedColumns:
    """A frame of typed columns under the requested names, with notes on exclusions and parsing."""

    frame: pl.DataFrame
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class TextDialect:
    """The separator and the decimal mark of delimited text."""

    separator: str = ","
    has_decimal_comma: bool = False


class TableFile(ABC):
    """The abstract base class of all file readers, which represents one open data file.

    Every method that reads data returns the same data rows in the same order. Reading from disk
    raises `PartialOutError` if the file has changed since it was opened.
    """

    sheet: str | None = None
    """The name of the selected sheet, or None if the file is not a workbook."""
    sheet_names: tuple[str, ...] = ()
    variable_labels: Mapping[str, str] = frozendict()
    """The variable labels stored in the file, by column name."""
    value_labels: Mapping[str, Mapping[float, str]] = frozendict()
    """The label of each numeric code stored in the file, by column name."""
    column_cache: dict[tuple[str, ColumnUse], TypedColumns] | None = None
    """The columns already read, by name and use, if the file is reused across fits; else None."""

    def __init__(
        self, content: FileContent, column_names: Sequence[str], options: FileOptions
    ) -> None:
        validate_column_count(content.name, len(column_names))
        self.content, self.options = content, options
        self.column_names: Sequence[str] = tuple(column_names)
        self.currencies: dict[int, str] = {}
        """The currency symbol of each column that has been read and shows one, by index."""
        na: dict[str, Any] = (
            dict(options.na) if isinstance(options.na, Mapping) else {ALL_COLUMNS: options.na}
        )
        self._common_na: Sequence[str] | None = na.pop(ALL_COLUMNS, None)
        self._na_by_index: dict[int, Sequence[str]] = {
            find_column_index(name, self.column_names): na[name] for name in na
        }

    def get_na_markers(self, column_index: int) -> Sequence[str] | None:
        """Return the markers that `na` lists for a column, or None if only the defaults apply.

        A column's own markers extend those of all columns, unless "" is one of them.
        """
        markers = self._na_by_index.get(column_index)
        if markers is None:
            return self._common_na
        if "" in markers:
            return markers
        if self._common_na is None:
            return AdditionalMarkers(markers)
        return [*self._common_na, *markers]

    @abstractmethod
    def read_columns(self, column_uses: Mapping[str, ColumnUse]) -> TypedColumns:
        """Read the columns named in `column_uses`, each typed for its use in the model."""

    @abstractmethod
    def iter_original_batches(self) -> Iterator[pl.DataFrame]:
        """Yield batches of all columns, with their cells as stored in the file."""

    def read_original_frame(self) -> pl.DataFrame:
        """Return all columns in one frame, with their cells as stored."""
        return pl.concat(self.iter_original_batches())

    def detect_text_dialect(self) -> TextDialect:
        """Return the dialect in which to write a copy of this file as delimited text.

        The default is a comma separator and a decimal point.
        """
        return TextDialect()

    def infer_column_types(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Infer the dtypes of `frame`, this file's original cells, for a typed output format.

        This default returns `frame` unchanged. The reader of delimited text, whose cells are all
        strings, overrides it to convert columns to numbers, booleans or dates.
        """
        return frame

    def read_stata_columns(self) -> tuple[pl.DataFrame, Any] | None:
        """Return a Stata file's stored values and pyreadstat metadata, or None for other formats.

        Unlike in `read_original_frame`, the missing codes .a to .z are kept and dates are numbers.
        """
        return None

    def get_row_numbers(self, row_indices: IntArray) -> IntArray:
        """Map the 0-based `row_indices` of data rows to 1-based row numbers in the file."""
        return np.asarray(row_indices, np.int64) + 1

    def _find_column_indices(self, column_uses: Mapping[str, ColumnUse]) -> dict[str, int]:
        return {name: find_column_index(name, self.column_names) for name in column_uses}


class ColumnarFile(TableFile):
    """A file with a schema and random access to row ranges, which threads can read in parallel."""

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of rows."""

    @abstractmethod
    def read_schema(self, column_uses: Mapping[str, ColumnUse]) -> dict[str, pl.DataType]:
        """Return the dtypes that `read_columns` gives for `column_uses`, without reading rows."""

    @abstractmethod
    def iter_batches(
        self, column_uses: Mapping[str, ColumnUse], rows: range
    ) -> Iterator[pl.DataFrame]:
        """Yield `rows` of the `read_columns` frame, in batches that are the same on every call."""

    @abstractmethod
    def to_lazy_frame(self) -> pl.LazyFrame:
        """Return a lazy frame of all columns."""


class SequentialFile(TableFile):
    """A file that can be streamed from start to end in bounded memory."""

    @abstractmethod
    def iter_batches(self, column_uses: Mapping[str, ColumnUse]) -> Iterator[pl.DataFrame]:
        """Yield the `read_columns` frame, in batches that are the same on every call."""

    @abstractmethod
    def collect_notes(self, column_uses: Mapping[str, ColumnUse]) -> tuple[Note, ...]:
        """Return the notes that `read_columns` would give, for callers of `iter_batches`."""


def map_columns(frame: pl.DataFrame, transform: Callable[[pl.Series], pl.Series]) -> pl.DataFrame:
    """Apply `transform` to each column of `frame`, and return a frame with the same names.

    Each column is passed unnamed, because polars treats a name such as "^a.*$" as a regex.
    """
    return pl.DataFrame({column.name: transform(column.alias("")) for column in frame})


def replace_na_with_null(column: pl.Series, na: Sequence[str] | None) -> pl.Series:
    """Return `column` with null in place of each value listed in `na`, such as "-99".

    A column that is neither numeric nor text is returned unchanged.
    """
    if not na:
        return column
    markers = pl.Series(list(na), dtype=pl.String)
    if column.dtype.is_numeric():
        numeric_markers = markers.cast(pl.Float64, strict=False).drop_nulls()
        is_missing = column.cast(pl.Float64).is_in(numeric_markers.to_list())
    elif column.dtype in (pl.String, pl.Categorical, pl.Enum):
        is_missing = column.cast(pl.String).is_in(markers.to_list())
    else:
        return column
    return pl.select(pl.when(~is_missing).then(column)).to_series()


def validate_column_count(file_name: str, column_count: int) -> None:
    """Raise if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise PartialOutError(
            f"{file_name} has more than {MAX_COLUMNS:,} columns, which is the limit. "
            "Save only the columns that you need.",
            code="too_many_columns",
        )


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` made unique by appending the 1-based column number to blank or repeated ones.

    A blank second name becomes "column_2". Underscores are appended while a new name is taken.
    """
    reserved_names = set(names)
    seen_names = set()
    unique_names = []
    for column_number, name in enumerate(names, start=1):
        if not name.strip() or name in seen_names:
            name = f"{name.strip() or 'column'}_{column_number}"
            while name in reserved_names:
                name += "_"
            reserved_names.add(name)
        seen_names.add(name)
        unique_names.append(name)
    return unique_names
