"""Atomic file writes, and the check that an output path does not overwrite the input."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from partialout.exceptions import PartialOutError


def reject_input_overwrite(
    path: str | os.PathLike[str], input_path: str | os.PathLike[str] | None
) -> None:
    """Raise if writing to `path` would overwrite or add to the input at `input_path`.

    `input_path` is a file (links are resolved), a directory of Parquet files, a glob pattern or
    None.
    """
    if input_path is None:
        return
    output_path = Path(os.path.expanduser(path))  # noqa: PTH111
    expanded_input_path = Path(os.path.expanduser(input_path))  # noqa: PTH111
    with suppress(OSError):
        if output_path.samefile(expanded_input_path):
            raise PartialOutError(
                f"{path} is the input file, which is never overwritten. Choose another name.",
                code="output_overwrites_input",
            )
    if not os.path.isfile(expanded_input_path):  # noqa: PTH113
        resolved_output_path = os.path.realpath(output_path)
        input_pattern = os.path.realpath(expanded_input_path)
        is_in_input_directory = resolved_output_path.endswith(".parquet") and Path(
            resolved_output_path
        ).is_relative_to(input_pattern)
        has_matching_depth = "**" in input_pattern or resolved_output_path.count(
            os.sep
        ) == input_pattern.count(os.sep)
        if is_in_input_directory or (
            has_matching_depth
            and fnmatch(resolved_output_path, input_pattern.replace(f"**{os.sep}", "*"))
        ):
            raise PartialOutError(
                f"{path} would be one of the input files, {input_path}. Write to another "
                "directory.",
                code="output_overwrites_input",
            )


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary file's path. The file replaces `path` if the block raises no error.

    An existing file keeps its mode. Raise `PartialOutError` if `path` is not a writable file in an
    existing directory, or in place of any `OSError`. The temporary file is always removed.
    """
    target_path = Path(os.path.realpath(Path(path).expanduser()))
    try:
        if target_path.exists() and not target_path.is_file():
            raise PartialOutError(
                f"{path} is not a file. Give the name of a file to write.", code="output_not_a_file"
            )
        if not target_path.parent.is_dir():
            raise PartialOutError(
                f"Cannot write {path}: its directory does not exist. Create it, or write "
                "elsewhere.",
                code="output_directory_missing",
            )
        # A rename needs write permission only on the directory, so check the file's here.
        if target_path.exists() and not (
            os.access(target_path, os.W_OK) and target_path.stat().st_mode & 0o222
        ):
            raise PartialOutError(
                f"{path} is write-protected and was not changed. "
                "Make it writable, or choose another name.",
                code="output_write_protected",
            )
        # In the target's directory, so that the rename stays within one file system and the file
        # inherits that directory's ACL. On Windows, `mkdtemp` would give it an owner-only ACL.
        temporary_path = target_path.with_name(f".partialout-{os.urandom(8).hex()}.tmp")
        mode = target_path.stat().st_mode & 0o777 | 0o600 if target_path.exists() else 0o666
        temporary_path.touch(mode, exist_ok=False)
        try:
            yield temporary_path
        except Exception:
            # Libraries report a full disk in different ways, some as an error in the data.
            # If the disk is full, appending 1 MiB raises the operating system's error instead.
            with temporary_path.open("ab") as temporary_file:
                temporary_file.write(bytes(2**20))
            raise
        else:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Free some space" if is_disk_full else "Close it if it is open in another program"
        raise PartialOutError(
            f"Cannot write {path}: {error.strerror or error}. {advice}, or write elsewhere.",
            code="write_failed",
        ) from error
