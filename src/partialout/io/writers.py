"""Atomic writers for CSV, Parquet, Excel and Stata files, which never overwrite the input."""

import io
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any

import polars as pl
lazy import xlsxwriter

from partialout.exceptions import PartialOutError
from partialout.io.atomic_write import reject_input_overwrite, write_atomically
from partialout.io.table import TableFile, TextDialect, deduplicate_names, map_columns
from partialout.text_formatting import format_list
lazy from partialout.io.stata_writer import write_stata

OUTPUT_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".dta")
_MAX_EXCEL_ROWS = 1_048_575
_MAX_EXCEL_COLUMNS = 16_384
_MAX_EXCEL_TEXT_LENGTH = 32_767
_PERCENT_PATTERN = r"^-?[0-9]+(\.[0-9]+)?(e-?[0-9]+)?%$"
# Text with this prefix is evaluated as a formula, unless it is a signed number or only dashes.
_FORMULA_PREFIX_PATTERN = r"^\s*[=+\-@]"
_SIGNED_LITERAL_PATTERN = (
    r"^\s*[+-]?[\d\s.,'%\p{Sc}]*([eE][+-]?\d+)?$|^\s*[+-](?i:inf|infinity)\s*$|^-+$"
)


def validate_output_path(
    path: str | os.PathLike[str], source_path: str | os.PathLike[str] | None
) -> None:
    """Raise if `path` has an unsupported extension or resolves to the input at `source_path`."""
    reject_input_overwrite(path, source_path)
    if Path(path).suffix.lower() not in OUTPUT_SUFFIXES:
        raise PartialOutError(
            f"Cannot infer an output format from the name {path}. "
            f"Use the extension {format_list(OUTPUT_SUFFIXES, conjunction='or')}.",
            code="wrong_output_extension",
        )


def write_table(
    frame: pl.DataFrame,
    path: str | os.PathLike[str],
    *,
    source: TableFile | None = None,
    new_columns: Collection[str] = (),
) -> None:
    """Write `frame` to `path`, in the format that the extension of `path` selects.

    With a `source`, `frame` is `source.read_original_frame()` with `new_columns` added or replaced,
    and the output keeps the source's dialect, header and labels. Raise if `path` is the source file
    or cannot be written, if the source has undecodable bytes, or if the format cannot store
    `frame`.
    """
    source_path = source.content.path_or_bytes if source else None
    validate_output_path(path, source_path if isinstance(source_path, Path) else None)
    if source and source.content.has_undecodable_bytes:
        raise PartialOutError(
            f"{source.content.name} has bytes that are not in the encoding that it was read in "
            f"({source.content.encoding}), and a copy would lose them. Save it as UTF-8 first.",
            code="invalid_encoding",
        )
    suffix = Path(path).suffix.lower()
    with write_atomically(path) as temporary_path:
        if suffix in (".csv", ".tsv", ".txt"):
            dialect = source.detect_text_dialect() if source else TextDialect()
            _write_delimited(
                _cast_to_basic_dtypes(frame),
                temporary_path,
                suffix,
                _restore_header_names(frame, source),
                dialect,
            )
            return
        if source:
            frame = source.infer_column_types(frame)
        if suffix == ".parquet":
            with temporary_path.open("wb") as file:
                frame.write_parquet(file)
        elif suffix == ".xlsx":
            _write_excel(
                _cast_to_basic_dtypes(frame),
                temporary_path,
                _restore_header_names(frame, source),
                bool(source and source.sheet),
            )
        else:
            write_stata(_cast_to_basic_dtypes(frame), temporary_path, source, new_columns)


def _restore_header_names(frame: pl.DataFrame, source: TableFile | None) -> list[str]:
    """Return the column names of `frame` as they are to be written in the output's header.

    A name that `deduplicate_names` generated for a blank or repeated name in `source` is replaced
    with the original name.
    """
    names = source.column_names if source else ()
    original_names = dict(zip(deduplicate_names(names), names, strict=True))
    return [original_names.get(name, name) for name in frame.columns]


def _cast_to_basic_dtypes(frame: pl.DataFrame) -> pl.DataFrame:
    """Cast `frame` to dtypes that CSV, Excel and Stata support.

    Raise if a column has a nested, binary or object dtype.
    """
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
            raise PartialOutError(
                f"Column {name!r} is of type {dtype}, which only Parquet can store. "
                "Write a .parquet file.",
                code="unsupported_output_data",
            )
    return map_columns(frame, _cast_to_basic_dtype)


def _cast_to_basic_dtype(column: pl.Series) -> pl.Series:
    """Cast a duration, time, zoned datetime, categorical or null `column` to String.

    Any other column is returned unchanged.
    """
    dtype = column.dtype
    if dtype == pl.Duration:
        return column.dt.to_string("iso")
    has_time_zone = isinstance(dtype, pl.Datetime) and dtype.time_zone is not None
    if has_time_zone or dtype in (pl.Categorical, pl.Enum, pl.Time, pl.Null):
        return column.cast(pl.String)
    return column


def _write_delimited(
    frame: pl.DataFrame, path: Path, suffix: str, names: list[str], dialect: TextDialect
) -> None:
    """Write `frame` under the header `names` to `path` as UTF-8 text in `dialect`.

    If `suffix` is .tsv, the separator is always a tab. If it is .csv, a tab separator is replaced
    with a comma, or with a semicolon if the dialect has a decimal comma. Text that a spreadsheet
    would evaluate as a formula is escaped. A file with non-ASCII text starts with a byte order
    mark.
    """
    separator, decimal_comma = dialect.separator, dialect.has_decimal_comma
    if suffix == ".tsv":
        separator = "\t"
    elif suffix == ".csv" and separator == "\t":
        separator = ";" if decimal_comma else ","
    header = _escape_formulas(pl.Series(names, dtype=pl.String))
    body = map_columns(frame, _escape_formulas)
    # Excel decodes a CSV file as UTF-8 only if it starts with a byte order mark.
    text_columns = [header, *(column.alias("") for column in body if column.dtype == pl.String)]
    has_non_ascii = any(column.str.contains(r"[^\x00-\x7f]").any() for column in text_columns)
    header_frame = pl.DataFrame({str(i): [name or None] for i, name in enumerate(header)})
    with path.open("wb") as file:
        header_frame.write_csv(
            file, include_header=False, separator=separator, include_bom=has_non_ascii
        )
        body.write_csv(file, include_header=False, separator=separator, decimal_comma=decimal_comma)


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each cell of `column` that a spreadsheet would run as a formula."""
    if column.dtype != pl.String:
        return column
    is_formula = column.str.contains(_FORMULA_PREFIX_PATTERN)
    if not is_formula.any():
        return column
    is_formula = (is_formula & ~column.str.contains(_SIGNED_LITERAL_PATTERN)).fill_null(False)
    return ("'" + column).zip_with(is_formula, column)


def _write_excel(frame: pl.DataFrame, path: Path, header: list[str], is_from_sheet: bool) -> None:
    """Write `frame` under `header` to the .xlsx file `path`. Raise if it exceeds Excel's limits."""
    if frame.height > _MAX_EXCEL_ROWS or frame.width > _MAX_EXCEL_COLUMNS:
        raise PartialOutError(
            f"An Excel sheet holds at most {_MAX_EXCEL_ROWS:,} rows and {_MAX_EXCEL_COLUMNS:,} "
            f"columns, and this table has {frame.height:,} and {frame.width:,}. Write a .csv or "
            ".parquet file.",
            code="output_table_too_large",
        )
    for column in frame:
        if (
            column.dtype == pl.String
            and (column.alias("").str.len_chars() > _MAX_EXCEL_TEXT_LENGTH).any()
        ):
            raise PartialOutError(
                f"Column {column.name!r} has a cell of more than {_MAX_EXCEL_TEXT_LENGTH:,} "
                "characters, which Excel would truncate. Write a .csv or .parquet file.",
                code="unsupported_output_data",
            )
    columns, format_codes = zip(
        *(_to_excel_column(column.alias(""), is_from_sheet) for column in frame), strict=True
    )
    with _create_workbook(path) as (workbook, sheet):
        header_format = workbook.add_format({"bold": True})
        cell_formats = [
            workbook.add_format({"num_format": code}) if code else None for code in format_codes
        ]
        sheet.freeze_panes(1, 0)
        for column_index, name in enumerate(header):
            sheet.set_column(
                column_index,
                column_index,
                min(max(len(name) + 2, len(format_codes[column_index]), 11), 40),
            )
            sheet.write_string(0, column_index, name, header_format)
        rows = pl.DataFrame({str(i): column for i, column in enumerate(columns)}).iter_rows()
        for row_index, row_values in enumerate(rows, start=1):
            for column_index, value in enumerate(row_values):
                # `write` would convert some strings to formulas or hyperlinks.
                if isinstance(value, str) or value in (float("inf"), float("-inf")):
                    sheet.write_string(row_index, column_index, str(value))
                elif value is not None:
                    sheet.write(row_index, column_index, value, cell_formats[column_index])


class _ArchiveBuffer(io.BytesIO):
    """A buffer that stays open, so that the finalizer of an abandoned `ZipFile` can write to it."""

    def close(self) -> None:
        """Do nothing: the memory is released with the object."""


@contextmanager
def _create_workbook(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield a workbook and its one worksheet, then save it to `path`.

    After a failed write, xlsxwriter leaves its archive and the worksheet's files open, and their
    finalizers would print tracebacks. So the archive is built in memory and the files are closed.
    """
    archive = _ArchiveBuffer()
    with tempfile.TemporaryDirectory(prefix=".partialout-", dir=path.parent) as scratch_directory:
        workbook = xlsxwriter.Workbook(
            archive, {"constant_memory": True, "tmpdir": scratch_directory}
        )
        sheet = workbook.add_worksheet()
        try:
            yield workbook, sheet
            workbook.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # The wrapped OSError, which has the errno.
        except xlsxwriter.exceptions.XlsxFileError as error:
            raise OSError(str(error)) from error
        finally:
            for file in (sheet.row_data_fh, sheet.fh):
                with suppress(OSError):
                    file.close()
    path.write_bytes(archive.getvalue())


def _to_excel_column(column: pl.Series, is_from_sheet: bool) -> tuple[pl.Series, str]:
    """Return the values of `column` to write to Excel, and their number format ("" for default).

    The whole column becomes text if it has an integer of over 15 digits or a date before March
    1900. If `is_from_sheet` is true, a text column of only percentages, such as "12.5%", becomes
    fractions with a percent format. NaN becomes null.
    """
    dtype = column.dtype
    # Percentages read from a sheet are stored as text, to preserve the % sign.
    if is_from_sheet and dtype == pl.String and column.str.contains(_PERCENT_PATTERN).all():
        return (column.str.strip_suffix("%").cast(pl.Float64) / 100).round_sig_figs(15), "0.00%"
    # Excel stores 15 significant digits, and its dates are correct only from March 1900.
    has_too_many_digits = dtype.is_integer() and (column.cast(pl.Float64).abs() >= 1e15).any()
    has_early_dates = dtype.is_temporal() and (column.cast(pl.Date) < date(1900, 3, 1)).any()
    if has_too_many_digits or has_early_dates:
        return column.cast(pl.String), ""
    if dtype.is_temporal():
        return column, "yyyy-mm-dd" if dtype == pl.Date else "yyyy-mm-dd hh:mm:ss"
    return column.fill_nan(None) if dtype.is_float() else column, ""
