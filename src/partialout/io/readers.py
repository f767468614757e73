"""The table of readable file formats, and `open_table`, which detects a format and opens it."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from partialout.column_names import ColumnUse
from partialout.datasets import EXAMPLE_PREFIX, get_example_path
from partialout.exceptions import PartialOutError
from partialout.io.file_content import FileContent
from partialout.io.file_options import FileOptions
from partialout.io.table import TableFile
lazy from partialout.io.arrow import ArrowFile
lazy from partialout.io.delimited import DelimitedFile
lazy from partialout.io.spreadsheets import SheetFile
lazy from partialout.io.statistical_packages import StatisticalFile

type ReaderFactory = Callable[[FileContent, Collection[str], FileOptions], TableFile]
"""A function of the file, the names of the model's columns and the file keywords."""


@dataclass(frozen=True)
class FileFormat:
    """A file format's signatures and suffix, and the function that opens it."""

    open_file: ReaderFactory
    signatures: tuple[bytes, ...] = ()
    """The magic byte strings, one of which starts a file in this format."""
    suffix: str | None = None
    """The file extension that selects this format if no format's signature matches."""
    has_sheets: bool = False


def _open_delimited_file(
    content: FileContent, names: Collection[str], options: FileOptions
) -> TableFile:
    return DelimitedFile(content, names, options)


def _open_workbook(content: FileContent, names: Collection[str], options: FileOptions) -> TableFile:
    return SheetFile(content, names, options)


def _make_arrow_reader(variant: str) -> ReaderFactory:
    return lambda content, _, options: ArrowFile(content, variant, options)


def _make_statistical_reader(variant: str) -> ReaderFactory:
    return lambda content, _, options: StatisticalFile(content, variant, options)


_DELIMITED_FORMAT = FileFormat(_open_delimited_file)
FILE_FORMATS = (
    FileFormat(_open_workbook, (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"), has_sheets=True),
    FileFormat(_make_arrow_reader("parquet"), (b"PAR1\x15",), ".parquet"),
    FileFormat(_make_arrow_reader("arrow"), (b"ARROW1\0",)),
    FileFormat(_make_arrow_reader("arrow stream"), (b"\xff\xff\xff\xff",)),
    FileFormat(_make_statistical_reader("dta"), (b"<stata_dta>",), ".dta"),
    FileFormat(_make_statistical_reader("sav"), (b"$FL2", b"$FL3")),
    FileFormat(_make_statistical_reader("por"), (), ".por"),
    FileFormat(_make_statistical_reader("xport"), (b"HEADER RECORD*******",)),
    FileFormat(
        _make_statistical_reader("sas7bdat"), (bytes(12) + b"\xc2\xea\x81\x60",), ".sas7bdat"
    ),
)
"""Every format except delimited text, which is the default. A new format is one entry here."""
_UNSUPPORTED_SIGNATURES = frozendict(
    {
        b"FEA1": ("in version 1 of Feather", "Save it in version 2, or as Parquet"),
        b"\xfd7zXZ\0": ("compressed with xz", "Decompress it, or use gzip"),
        b"\x28\xb5\x2f\xfd": ("compressed with zstd", "Decompress it, or use gzip"),
        b"BZh91AY": ("compressed with bzip2", "Decompress it, or use gzip"),
    }
)


def open_table(
    path: str | os.PathLike[str],
    column_uses: Mapping[str, ColumnUse],
    options: FileOptions = FileOptions(),  # noqa: B008 (immutable)
) -> TableFile:
    """Open `path`, which is a data file, `example:NAME`, or "-" for standard input.

    The names in `column_uses` identify the sheet and the header row. Raise if `options` has a
    sheet and the file is not a workbook.
    """
    path_text = os.fspath(path)
    content = FileContent.from_path(
        get_example_path(path_text.removeprefix(EXAMPLE_PREFIX))
        if path_text.startswith(EXAMPLE_PREFIX)
        else path
    )
    content.encoding = options.encoding
    file_format = _detect_format(content)
    if (sheet := options.sheet) is not None and not file_format.has_sheets:
        raise PartialOutError(
            f"{content.name} is not a spreadsheet, so it has no sheet {sheet!r}. Omit sheet.",
            code="sheet_not_applicable",
        )
    return file_format.open_file(content, column_uses, options)


def _detect_format(content: FileContent) -> FileFormat:
    """Detect the format of `content` by signature, then by suffix, with delimited text as default.

    An empty file is text. Raise for a signature in `_UNSUPPORTED_SIGNATURES`.
    """
    with content.translate_read_errors(), content.open_stream() as stream:
        leading_bytes = stream.read(64)
    for signature, (description, advice) in _UNSUPPORTED_SIGNATURES.items():
        if leading_bytes.startswith(signature):
            raise PartialOutError(
                f"{content.name} is {description}, which cannot be read. {advice}.",
                code="unsupported_file_format",
            )
    suffix = PurePath(content.name).suffix.lower()
    suffix_format = next(
        (
            file_format
            for file_format in FILE_FORMATS
            if leading_bytes and file_format.suffix == suffix
        ),
        _DELIMITED_FORMAT,
    )
    return next(
        (
            file_format
            for file_format in FILE_FORMATS
            if leading_bytes.startswith(file_format.signatures)
        ),
        suffix_format,
    )
