"""Storage of the files that the user gives to the app, which reads no other files."""

import json
import os
import re
import secrets
from functools import lru_cache
from pathlib import Path
from typing import Any

import partialout as po
from partialout import PartialOutError, Preview
from partialout.app.examples import EXAMPLES
from partialout.app.form_state import FormState
from partialout.app.pasted_cells import add_header, is_header_missing
from partialout.toolkit.files import NamedPath

MAX_UPLOAD_BYTES = 200_000_000
MAX_COLUMN_COUNT = 10_000
UPLOAD_TOO_LARGE_MESSAGE = (
    f"The file is larger than {MAX_UPLOAD_BYTES // 10**6} MB, which is the app's limit. Save only "
    "the columns that you need, or use the command `partialout fit`, which has no such limit."
)
_UPLOAD_EXPIRED_MESSAGE = "That file is no longer open. Choose it again."
_MAX_STORED_UPLOADS = 5
_PREVIEW_ROW_COUNT = 50
GENERATED_HEADER_SUFFIX = "-generated-header"
"""The suffix that turns the key of pasted cells into that of their copy with a generated header."""


class FileStore:
    """A registry of the app's data files: examples, uploads and the command line's file.

    Requests refer to a file by its key, never by its path. Uploads are stored in `directory`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._paths_by_key = {
            example.file: NamedPath(example.file, example.file) for example in EXAMPLES
        }
        self._upload_keys: list[str] = []
        self._read_cached_preview = lru_cache(maxsize=2)(_read_preview)
        self._last_fit: tuple[Preview, dict[str, Any], po.Fit] | None = None

    def add_local_file(self, path: str) -> str:
        """Register the file `path` from the command line, and return its key.

        An example's name is its own key. Raise if the file is too large or cannot be read.
        """
        if path in self._paths_by_key:
            return path
        if (file_stat := _stat_file(path)) and file_stat.st_size > MAX_UPLOAD_BYTES:
            raise PartialOutError(UPLOAD_TOO_LARGE_MESSAGE, code="upload_too_large")
        key = secrets.token_hex(8)
        self._paths_by_key[key] = NamedPath(path, path)
        self.read_preview(FormState(key))  # Fail at startup if the file cannot be read.
        return key

    def make_upload_path(self, name: str) -> Path:
        """Return a random storage path with the suffix of `name`, which identifies the format."""
        suffix_match = re.search(r"(\.[A-Za-z0-9]{1,10}){0,2}\Z", name[-22:])
        return self.directory / f"{secrets.token_hex(8)}{suffix_match[0] if suffix_match else ''}"

    def add_upload(self, path: Path, name: str) -> str:
        """Register the upload stored at `path` under the display name `name`, and return its key.

        If there are then more than `_MAX_STORED_UPLOADS` uploads, the oldest is deleted.
        """
        key = secrets.token_hex(8)
        self._paths_by_key[key] = NamedPath(str(path), name)
        self._upload_keys.append(key)
        if len(self._upload_keys) > _MAX_STORED_UPLOADS:
            oldest_key = self._upload_keys.pop(0)
            for expired_key in (oldest_key, oldest_key + GENERATED_HEADER_SUFFIX):
                if expired_path := self._paths_by_key.pop(expired_key, None):
                    Path(expired_path.path).unlink(missing_ok=True)
        return key

    def add_pasted_cells(self, path: Path, name: str) -> str:
        """Register the UTF-8 text at `path` like `add_upload`, and a copy with a generated header.

        Return the key of the copy if the first row is data, and otherwise that of the text.
        """
        text, copy_path = path.read_text("utf-8", "replace"), self.make_upload_path(name)
        copy_path.write_text(add_header(text), "utf-8")
        key = self.add_upload(path, name)
        self._paths_by_key[key + GENERATED_HEADER_SUFFIX] = NamedPath(str(copy_path), name)
        return key + GENERATED_HEADER_SUFFIX * is_header_missing(text)

    def get_other_header_key(self, key: str) -> str | None:
        """Return the key of the pasted cells `key` with the other header, or None for a file."""
        text_key = key.removesuffix(GENERATED_HEADER_SUFFIX)
        other_key = key + GENERATED_HEADER_SUFFIX if text_key == key else text_key
        return other_key if other_key in self._paths_by_key else None

    def get_path(self, key: str) -> NamedPath:
        """Return the path of the file `key`, raising if the key is unknown or expired."""
        if key not in self._paths_by_key:
            raise PartialOutError(_UPLOAD_EXPIRED_MESSAGE, code="upload_expired")
        return self._paths_by_key[key]

    def read_upload_bytes(self, key: str) -> bytes:
        """Return the unmodified content of the upload `key`, raising if there is no such upload."""
        if key.removesuffix(GENERATED_HEADER_SUFFIX) not in self._upload_keys:
            raise PartialOutError(_UPLOAD_EXPIRED_MESSAGE, code="upload_expired")
        return Path(self.get_path(key).path).read_bytes()

    def read_preview(self, form_state: FormState) -> Preview:
        """Return the preview of the file of `form_state`, which is cached until the file changes.

        Raise if the file's key is unknown, or if it has more than `MAX_COLUMN_COUNT` columns.
        """
        named_path = self.get_path(form_state.file)
        file_stat = _stat_file(named_path.path)
        file_version = file_stat and (file_stat.st_mtime_ns, file_stat.st_size)
        preview = self._read_cached_preview(
            named_path, json.dumps(form_state.file_keywords), file_version
        )
        if len(preview.columns) > MAX_COLUMN_COUNT:
            raise PartialOutError(
                f"{named_path.name} has {len(preview.columns):,} columns, and the app lists at "
                f"most {MAX_COLUMN_COUNT:,}. Save only those that you need.",
                code="too_many_columns",
            )
        return preview

    def fit_preview(self, preview: Preview, keywords: dict[str, Any]) -> po.Fit:
        """Return the fit of `preview` with `keywords`, which is the previous one if both match."""
        if self._last_fit is None or not (
            self._last_fit[0] is preview and self._last_fit[1] == keywords
        ):
            self._last_fit = preview, keywords, po.fit(data=preview, **keywords)
        return self._last_fit[2]


def _read_preview(path: NamedPath, keywords_json: str, version: object) -> Preview:
    """Read the preview of `path` with the file keywords in `keywords_json`.

    `version` is unused here. It is part of the cache key, so that a modified file is read again.
    """
    # With a mapping as `na`, each suggested marker applies to its own column.
    keywords = {"na": {}} | json.loads(keywords_json)
    return po.preview(path, rows=_PREVIEW_ROW_COUNT, **keywords)


def _stat_file(path: str) -> os.stat_result | None:
    try:
        return Path(path).expanduser().stat()
    # Reading the file raises a more specific error.
    except OSError, RuntimeError, ValueError:
        return None
