"""Byte-level access to a file or standard input, with encoding and change detection."""

import codecs
import csv
import gzip
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import BinaryIO

lazy import chardet
lazy import numpy as np

from partialout.exceptions import PartialOutError

_CANDIDATE_ENCODINGS = (
    *("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
    *("mac-roman", "euc-jp", "gb18030", "big5"),
)
# Digits, spaces and most punctuation precede "@", and are never part of a two-byte character.
_SEPARATORS_TO_SPACES = bytes.maketrans(bytes(range(ord("@"))), b" " * ord("@"))


@dataclass(frozen=True)
class NamedPath:
    """A file's `path`, with the `name` that errors and notes show, such as an upload's name."""

    path: str
    name: str

    def __fspath__(self) -> str:
        return self.path


class FileContent:
    """A file on disk, or the buffered bytes of a stream that can be read only once."""

    def __init__(self, name: str, path_or_bytes: Path | bytes) -> None:
        self.name, self.path_or_bytes = name, path_or_bytes
        self._fingerprint = _read_fingerprint(path_or_bytes)
        self.byte_count = self._fingerprint[0]
        self.encoding: str | None = None
        """The text encoding: the one given, or else None until a non-ASCII byte has been read."""
        self.detected_encoding: str | None = None
        """`encoding` if it was detected and is not a Unicode encoding, so that it may be wrong."""
        self.has_undecodable_bytes = False
        """Whether any bytes were invalid in `encoding` and were replaced with U+FFFD."""

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> FileContent:
        """Return the content of `path`, or of standard input if `path` is "-".

        Standard input and pipes are read into memory, and a regular file is read later, on demand.
        Raise `PartialOutError` if `path` does not exist, cannot be accessed or is a directory.
        """
        name = path.name if isinstance(path, NamedPath) else os.fspath(path)
        if os.fspath(path) == "-":
            return cls("standard input", sys.stdin.buffer.read())
        try:
            absolute_path = Path(path).expanduser().absolute()
            if not absolute_path.is_dir():
                return cls(
                    name, absolute_path if absolute_path.is_file() else absolute_path.read_bytes()
                )
        except FileNotFoundError as error:
            raise PartialOutError(
                f"There is no file named {name}. Check its spelling and its directory.",
                code="file_not_found",
            ) from error
        except (OSError, ValueError, RuntimeError) as error:
            raise PartialOutError(
                f"Cannot open {name}: {error}. Check its name.", code="file_unreadable"
            ) from error
        raise PartialOutError(
            f"{name} is a directory. Give the path of a data file.", code="path_is_directory"
        )

    def open_stream(self) -> BinaryIO:
        """Open a new binary stream at the start of the content."""
        return (
            io.BytesIO(self.path_or_bytes)
            if isinstance(self.path_or_bytes, bytes)
            else self.path_or_bytes.open("rb")
        )

    def validate_unchanged(self) -> None:
        """Raise if the file has been removed or modified since it was opened."""
        try:
            has_changed = _read_fingerprint(self.path_or_bytes) != self._fingerprint
        except FileNotFoundError, NotADirectoryError:
            raise PartialOutError(
                f"{self.name} has been moved or deleted since it was opened. Restore it, and fit "
                "again.",
                code="file_changed",
            ) from None
        if has_changed:
            raise PartialOutError(
                f"{self.name} has changed since it was opened. Fit again.", code="file_changed"
            )

    @contextmanager
    def translate_read_errors(self) -> Iterator[None]:
        """Convert permission and CSV errors in the `with` block to `PartialOutError`.

        Also checks before and after the block that the file is unchanged.
        """
        self.validate_unchanged()
        try:
            yield
        except PermissionError as error:
            raise PartialOutError(
                f"Cannot read {self.name}: permission denied. Close it if it is open in another "
                "program, or read a copy.",
                code="file_unreadable",
            ) from error
        except csv.Error as error:
            raise PartialOutError(
                f"{self.name} has a cell that cannot be read ({error}). Shorten it, or save only "
                "the columns that you need.",
                code="unreadable_cell",
            ) from error
        except Exception:
            self.validate_unchanged()
            raise
        self.validate_unchanged()

    @contextmanager
    def suggest_encoding(self) -> Iterator[None]:
        """Add `detected_encoding`, as a likely cause, to a column's error in the `with` block."""
        try:
            yield
        except PartialOutError as error:
            encoding = self.detected_encoding
            if encoding and error.column is not None and error.code != "invalid_encoding":
                example = "cp1250" if encoding == "cp1252" else "cp1252"
                cause = (
                    f"The file is not UTF-8, and its encoding was guessed as {encoding}. A wrong "
                    "guess changes letters and currency signs, so it is a likely cause: give the "
                    f'encoding, such as encoding="{example}" (--encoding {example}).'
                )
                if cause not in error.cause:  # The blocks can be nested.
                    error.cause += f" {cause}"
                    error.args = (f"{error.cause} {error.advice}".rstrip(),)
            raise

    @contextmanager
    def translate_library_errors(self, format_description: str) -> Iterator[None]:
        """Convert a library's exceptions and panics in the `with` block to `PartialOutError`.

        `format_description`, such as "a Parquet file", goes in the message. Wrap only library
        calls, or a bug in this package would be reported as a corrupt file.
        """
        with self.translate_read_errors():
            try:
                yield
            except PartialOutError, PermissionError, MemoryError:
                raise
            except BaseException as error:
                # Each Rust library has a panic class of its own, which is not an Exception.
                if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                    raise
                raise self._make_decode_error(format_description, error) from error

    def _make_decode_error(self, format_description: str, error: BaseException) -> PartialOutError:
        """Build the invalid-encoding or corrupt-file error that reports a library's `error`."""
        reason = str(error).strip().partition("\n")[0][:120] or type(error).__name__
        if isinstance(error, UnicodeError) or "encoding" in reason or "character set" in reason:
            return PartialOutError(
                f"Cannot read {self.name} as {format_description}: some of its text is not in the "
                f"encoding that the file declares ({reason}). Give its encoding, such as "
                'encoding="cp1252" (--encoding cp1252), or save it again in UTF-8.',
                code="invalid_encoding",
            )
        return PartialOutError(
            f"Cannot read {self.name} as {format_description}: it is truncated, corrupt or in "
            f"another format ({reason}). Save or download it again.",
            code="corrupt_file",
        )

    def iter_utf8_chunks(self, chunk_size: int, first_chunk_size: int = 0) -> Iterator[bytes]:
        """Yield the text as UTF-8, in chunks of about `chunk_size` bytes. Raise if it is binary.

        A nonzero `first_chunk_size` applies to the first chunk. The first non-ASCII chunk sets
        `encoding` if it is None. Invalid bytes become U+FFFD and set `has_undecodable_bytes`.
        """
        decoder: codecs.IncrementalDecoder | None = None
        sizes = chain([first_chunk_size or chunk_size], repeat(chunk_size))
        for chunk in self._iter_raw_chunks(sizes):
            chunk = chunk if decoder else chunk.removeprefix(codecs.BOM_UTF8)
            # ASCII is valid UTF-8, and gives no evidence of the encoding of later chunks.
            if decoder or np.frombuffer(chunk, np.int8).min(initial=1) <= 0:  # Or has a NUL.
                if self.encoding is None:
                    self.encoding = detect_encoding(chunk)
                    if self.encoding is None:
                        raise self._make_binary_file_error()
                    if not self.encoding.startswith("utf"):
                        self.detected_encoding = self.encoding
                decoder = decoder or codecs.getincrementaldecoder(self.encoding)("replace")
                text = decoder.decode(chunk)
                if "\ufffd" in text and "\ufffd".encode() not in chunk:
                    self.has_undecodable_bytes = True
                chunk = text.removeprefix("\ufeff").encode()
            yield chunk

    def _iter_raw_chunks(self, sizes: Iterator[int]) -> Iterator[bytes]:
        """Yield undecoded chunks of about `sizes` bytes, decompressing gzip."""
        with self.open_stream() as file:
            is_gzipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            if is_gzipped:
                with self.translate_library_errors("gzipped text"), gzip.open(file) as gzip_file:
                    yield from iter(lambda: gzip_file.read(next(sizes)), b"")
            else:
                yield from iter(lambda: _read_to_line_end(file, next(sizes)), b"")

    def _make_binary_file_error(self) -> PartialOutError:
        return PartialOutError(
            f"{self.name} is binary: it is not text, nor an Excel, Stata, SPSS, SAS, Parquet or "
            "Arrow file. Save it as CSV.",
            code="binary_file",
        )


def detect_encoding(text: bytes) -> str | None:
    """Return the encoding that chardet detects in `text`, or None if `text` is binary data.

    chardet sees only the distinct non-ASCII words, because numbers and repeats outweigh the few
    letters that identify an encoding. Text with NUL bytes, such as UTF-16, is passed whole.
    """
    if b"\0" not in text:
        lines = b"\n".join(line for line in text.splitlines() if not line.isascii())
        words = lines.translate(_SEPARATORS_TO_SPACES).split()
        text = b"\n".join(dict.fromkeys(word for word in words if not word.isascii()))
    return chardet.detect(
        text, max_bytes=len(text), compat_names=False, include_encodings=_CANDIDATE_ENCODINGS
    )["encoding"]


def _read_to_line_end(file: BinaryIO, chunk_size: int) -> bytes:
    """Read `chunk_size` bytes of `file`, then at most as many again to reach the end of the line.

    A chunk that ends at a line break saves a copy in row splitting.
    """
    start = file.tell()
    file.seek(start + chunk_size)
    chunk_size += len(file.readline(chunk_size))
    file.seek(start)
    return file.read(chunk_size)


def _read_fingerprint(path_or_bytes: Path | bytes) -> tuple[int, ...]:
    """Return `(size, mtime_ns, inode)` for a path or `(size,)` for bytes, to detect changes."""
    if isinstance(path_or_bytes, bytes):
        return (len(path_or_bytes),)
    file_status = path_or_bytes.stat()
    return file_status.st_size, file_status.st_mtime_ns, file_status.st_ino
