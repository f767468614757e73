import pytest

from partialout.io import record_splitting, text_table
from partialout.io.file_options import FileOptions
from partialout.io.readers import open_table


@pytest.fixture
def write_file(tmp_path):
    """Return `write_file(content, name="data.csv")`, which creates a file in `tmp_path`.

    The function writes text (as UTF-8) or bytes without newline translation, and returns the path.
    """

    def write_file(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_table(write_file):
    """Return `read_table(content, column_uses, **options)`, which reads columns as `TypedColumns`.

    `content` is a `Path`, or text or bytes that are first written to a temporary file. `options`
    are the fields of `FileOptions`.
    """

    def read_table(content, column_uses, **options):
        path = write_file(content) if isinstance(content, str | bytes) else content
        return open_table(path, column_uses, FileOptions(**options)).read_columns(column_uses)

    return read_table


@pytest.fixture
def small_blocks(monkeypatch):
    """Patch the text reader's size limits, so that a few kilobytes take the large-file code path.

    Blocks have about 1,500 bytes, the sample has 20 rows, and polars parses every block.
    """
    monkeypatch.setattr(text_table, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(text_table, "MAX_SAMPLE_ROWS", 20)
    monkeypatch.setattr(text_table, "_SAMPLE_BYTES", 1500)
    monkeypatch.setattr(record_splitting, "MAX_CSV_MODULE_BYTES", 0)
