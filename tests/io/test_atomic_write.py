"""Tests of `write_atomically`: no partial output, and errors that name their cause."""

import errno
import subprocess
import sys

import pytest
from error_assertions import raises_error

from partialout.io.atomic_write import write_atomically


def test_write_protected_file_raises_and_is_unchanged(tmp_path):
    (path := tmp_path / "kept.csv").write_text("old")
    path.chmod(0o444)
    with raises_error("output_write_protected"), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "old"


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_full_disk_error_replaces_the_writer_error(tmp_path):
    script = f"""
import resource
from partialout.exceptions import PartialOutError
from partialout.io.atomic_write import {write_atomically.__name__} as write_atomically
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    with write_atomically("kept.dta") as draft:
        try:
            draft.write_bytes(bytes(5000))
        except OSError:
            raise PartialOutError("Stata cannot hold this table.")
except PartialOutError as error:
    print(error.code, error.__cause__.errno)
"""
    (tmp_path / "kept.dta").write_text("old")
    process = subprocess.run([sys.executable, "-Bc", script], cwd=tmp_path, capture_output=True)
    assert process.stdout.split() == [b"write_failed", b"%d" % errno.EFBIG]
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_unrelated_exception_propagates_unchanged(tmp_path):
    error = ValueError()
    with pytest.raises(ValueError) as exc_info, write_atomically(tmp_path / "a"):
        raise error
    assert exc_info.value is error
    assert not list(tmp_path.iterdir())


def test_the_temporary_file_is_in_the_target_directory(tmp_path):
    """The temporary file must inherit the directory's ACL on Windows and not match `*.parquet`."""
    with write_atomically(tmp_path / "out.parquet") as temporary_path:
        assert list(tmp_path.iterdir()) == [temporary_path]
        assert not list(tmp_path.glob("*.parquet"))
        temporary_path.write_text("new")
    (reference_path := tmp_path / "reference").write_text("new")
    assert (tmp_path / "out.parquet").stat().st_mode == reference_path.stat().st_mode


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_file_mode_is_preserved_during_the_write(tmp_path):
    (path := tmp_path / "private.csv").touch(0o600)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.stat().st_mode & 0o777 == 0o600
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_an_interrupt_removes_the_temporary_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "a"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
