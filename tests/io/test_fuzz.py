"""Fuzz tests: a corrupted file gives a table or a `PartialOutError`, never another exception.

Set PARTIALOUT_FUZZ_ROUNDS for a longer run.
"""

import gzip
import os
import random
from contextlib import suppress

import polars as pl
import pytest
from error_assertions import has_code
from polars.testing import assert_frame_equal

from partialout.exceptions import PartialOutError
from partialout.io import text_table
from partialout.io.file_options import FileOptions
from partialout.io.readers import open_table
from partialout.io.table import ColumnarFile, SequentialFile
from partialout.io.writers import write_table

ROUND_COUNT = int(os.environ.get("PARTIALOUT_FUZZ_ROUNDS", "60"))
VALID_FRAME = pl.DataFrame(
    {"y": [1.5, -2.0, None] * 4, "x": [1, 20, 3] * 4, "g": ["a", "b,c", "01"] * 4}
)
MUTATION_TOKENS = [
    *",;\t|\"'\r\n \0.-+%$€é−()eE019",
    *["NA", "TRUE", "1,129", "03/04/2020", "2020-13-01", "9999-12-31 24:59+99", "inf", "nan"],
    *["Total", "Note:", "\ufeff", "9" * 25, '""', "\n\n", "٣", "1e999", "0000-01-01", "x^"],
]


def check_readers_agree(path, rng):
    """Read `path` with random options, and assert that whole and batched reads agree.

    Returns the `PartialOutError` that reading raised, or None.
    """
    column_uses = {name: rng.choice(["number", "auto", "auto", "label"]) for name in ("y", "x")}
    column_uses["g"] = rng.choice(["auto", "label"])
    try:
        file = open_table(path, column_uses, FileOptions(na=rng.choice([None, None, [""], ["1"]])))
        original_frame = file.read_original_frame()
        if rng.random() < 0.2:
            with suppress(PartialOutError):
                output_path = path.with_name(
                    "out" + rng.choice([".csv", ".xlsx", ".dta", ".parquet"])
                )
                write_table(original_frame, output_path, source=file)
        frame = file.read_columns(column_uses).frame
    except PartialOutError as error:
        return error
    assert frame.height == original_frame.height
    if isinstance(file, ColumnarFile | SequentialFile):
        row_range_arguments = [range(file.row_count)] if isinstance(file, ColumnarFile) else []
        assert_frame_equal(
            pl.concat([frame.clear(), *file.iter_batches(column_uses, *row_range_arguments)]), frame
        )
    return None


@pytest.mark.parametrize("block_bytes", [40, 1 << 20])
def test_mutated_text_parses_or_raises_a_specific_error(block_bytes, write_file, monkeypatch):
    monkeypatch.setattr(text_table, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(text_table, "MAX_SAMPLE_ROWS", 3)
    success_count = 0
    for seed in range(ROUND_COUNT):
        rng = random.Random(seed)
        valid_text = VALID_FRAME.write_csv(separator=rng.choice(",;\t"))
        if rng.random() < 0.3:
            valid_text = "y|x|g\n" + "".join(
                f"1|{rng.choice(MUTATION_TOKENS[24:])}|a\n" for _ in range(2)
            )
        characters = list(valid_text)
        for _ in range(rng.randrange(5)):
            index = rng.randrange(len(characters))
            characters[index : index + rng.randrange(2)] = [rng.choice(MUTATION_TOKENS)]
        content = "".join(characters).encode(rng.choice(["utf-8", "utf-8", "utf-16"]))
        error = check_readers_agree(write_file(content), rng)
        # Every text error has a specific code, so "corrupt_file" would hide a bug.
        assert error is None or not has_code(error, "corrupt_file"), content
        success_count += error is None
    assert success_count >= ROUND_COUNT // 5  # A reader that rejects every file must not pass.


@pytest.mark.parametrize("suffix", [".csv", ".gz", ".parquet", ".arrow", ".xlsx", ".dta", ".sav"])
def test_mutated_bytes_raise_only_partialout_errors(suffix, write_file, tmp_path):
    path = tmp_path / f"valid{suffix}"
    if suffix == ".gz":
        path.write_bytes(gzip.compress(VALID_FRAME.write_csv().encode(), mtime=0))
    elif suffix == ".arrow":
        VALID_FRAME.write_ipc(path)
    elif suffix == ".sav":
        pytest.importorskip("pyreadstat").write_sav(VALID_FRAME, path)
    else:
        write_table(VALID_FRAME, path)
    assert check_readers_agree(path, random.Random(1)) is None
    valid_bytes = path.read_bytes()
    for seed in range(ROUND_COUNT // 2):
        rng = random.Random(seed)
        content = bytearray(valid_bytes)
        for _ in range(rng.randrange(1, 4)):
            content[rng.randrange(len(content))] = rng.randrange(256)
        if rng.random() < 0.2:
            del content[rng.randrange(len(content)) :]
        check_readers_agree(write_file(bytes(content), f"damaged{suffix}"), rng)
