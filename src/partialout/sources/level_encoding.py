"""Encoding of a column, or a combination of columns, as integer group codes."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from datetime import datetime, time
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray, CodeArray, FloatArray, IntArray
from partialout.execution.jit import JitKernel
from partialout.execution.reducers import count_by_group
from partialout.records import record

_ACCENT_PATTERN = re.compile("[\u0300-\u036f]")
_BASE_LETTERS = str.maketrans(
    dict(zip("ØøŁłĐđĦħı", "OoLlDdHhi", strict=True))
    | {"Æ": "Ae", "æ": "ae", "Œ": "Oe", "œ": "oe", "ß": "ss"}
)
"""The base letters of the Latin letters that Unicode does not decompose."""

type LevelLookup = Callable[[IntArray], Sequence[Any]]


@record()
class Levels:
    """The levels of a grouping, indexed by code. The code `level_count` marks a missing value."""

    row_counts: FloatArray
    """The number of input rows with each code."""
    missing_count: int
    get_values: LevelLookup
    """The function that maps codes to their values."""
    is_ordered: bool
    """Whether code order is also the display order."""
    value_labels: Mapping[float, str] = field(default_factory=dict)

    @property
    def level_count(self) -> int:
        return len(self.row_counts)

    def format_labels(self, codes: IntArray) -> list[str]:
        """Return each code's label from `value_labels` if it has one, else its formatted value."""
        values = self.get_values(codes)
        return [self.value_labels.get(value) or format_level(value) for value in values]

    def sort_codes(self, codes: IntArray) -> IntArray:
        """Return `codes` sorted in display order.

        If `is_ordered`, this is ascending code order. Otherwise it is the natural sort order of the
        labels, in which "a2" precedes "a10".
        """
        if self.is_ordered:
            return np.sort(codes)
        labels = self.format_labels(codes)
        return codes[sorted(range(len(codes)), key=lambda i: make_natural_sort_key(labels[i]))]


type EncodedColumn = tuple[CodeArray, Levels]


def format_level(value: object) -> str:
    """Return `value` as a level label, without a zero fraction (3.0) or a time of midnight."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value)


def make_natural_sort_key(name: str) -> tuple[float, list[Any], str]:
    """Return a sort key for `name` that compares embedded numbers by value.

    An accented letter sorts with its base letter.
    """
    if re.fullmatch(r"-?[0-9]{1,300}(\.[0-9]*)?", name):
        return float(name), [], name
    base_letters = name
    if not name.isascii():
        base_letters = _ACCENT_PATTERN.sub("", normalize("NFKD", name)).translate(_BASE_LETTERS)
    tokens = re.split(r"([0-9]{1,300})", base_letters)
    return np.inf, [int(token) if i % 2 else token for i, token in enumerate(tokens)], name


def encode_from_codes(
    codes: NDArray[Any], level_count: int, get_values: LevelLookup, *, is_ordered: bool
) -> EncodedColumn:
    """Return `codes` as uint32, with a `Levels` that holds the row count of each code.

    `get_values` maps codes to their values. A code that is negative or at least `level_count` marks
    a missing value and becomes `level_count`.
    """
    unsigned_codes = np.minimum(codes.astype(np.uint32), np.uint32(level_count))
    row_counts = count_by_group(unsigned_codes, level_count + 1)
    return unsigned_codes, Levels(
        row_counts[:level_count], int(row_counts[level_count]), get_values, is_ordered
    )


def encode_integers(values: NDArray[Any], missing_mask: BoolArray | None = None) -> EncodedColumn:
    """Return the group codes and levels of the integer `values`, coded in ascending order.

    If the values fill at least half of a small enough range, a code is the value minus the minimum,
    so some levels may have no rows. Rows in `missing_mask` get the code `level_count`.
    """
    if missing_mask is not None and missing_mask.any():
        present_codes, levels = encode_integers(values[~missing_mask])
        codes = np.full(len(values), levels.level_count, np.uint32)
        codes[~missing_mask] = present_codes
        return codes, replace(levels, missing_count=len(values) - len(present_codes))
    min_value, max_value = (int(values.min()), int(values.max())) if len(values) else (0, -1)
    if max_value - min_value >= max(4 * len(values), 1024):
        return _encode_sparse_integers(values)
    codes = values.astype(np.uint32)  # Wraps around, which the subtraction undoes.
    if min_value:
        codes -= np.uint32(min_value % 2**32)
    row_counts = count_by_group(codes, max_value - min_value + 1)
    if 2 * np.count_nonzero(row_counts) >= len(row_counts):
        return codes, Levels(
            row_counts,
            0,
            lambda level_codes: [min_value + offset for offset in level_codes.tolist()],
            True,
        )
    used_codes = np.flatnonzero(row_counts)
    compact_codes = np.zeros(len(row_counts), np.uint32)
    compact_codes[used_codes] = np.arange(len(used_codes))
    levels = Levels(
        row_counts[used_codes],
        0,
        lambda level_codes: [min_value + offset for offset in used_codes[level_codes].tolist()],
        True,
    )
    return compact_codes.take(codes), levels


def _encode_sparse_integers(values: NDArray[Any]) -> EncodedColumn:
    """Return the ascending group codes and the levels of integer `values` with a wide range.

    If the compiled hash kernel is selected, only the distinct values are sorted. Otherwise all
    `values` are sorted.
    """
    kernel = _factorize_by_hash.select_compiled(10 * len(values))
    if kernel is None:
        return encode_sortable_values(values)
    keys = np.ascontiguousarray(values, np.uint64 if values.dtype.kind == "u" else np.int64)
    first_seen_codes, distinct_values = kernel(keys.view(np.uint64))
    codes, levels = encode_sortable_values(distinct_values.view(keys.dtype))
    codes = codes.take(first_seen_codes)
    return codes, replace(levels, row_counts=count_by_group(codes, levels.level_count))


@JitKernel
def _factorize_by_hash(keys: NDArray[np.uint64]) -> tuple[CodeArray, NDArray[np.uint64]]:
    """Return the code of each of `keys` by first appearance, and the distinct keys in that order.

    The hash table uses open addressing. A slot holds a key and its code plus 1, and the table
    is rebuilt larger whenever it is half full.
    """
    codes, distinct_keys = np.empty(len(keys), np.uint32), np.empty(len(keys), np.uint64)
    slot_bit_count = 10
    distinct_count = 0
    row = 0
    while row < len(keys):
        slot_bit_count += 2
        hash_table = np.zeros((1 << slot_bit_count, 2), np.uint64)
        shift, slot_mask = np.uint64(64 - slot_bit_count), np.uint64((1 << slot_bit_count) - 1)
        rehash_count, rehashed_count = distinct_count, 0
        while rehashed_count < rehash_count or (
            row < len(keys) and 2 * distinct_count < len(hash_table)
        ):
            key = distinct_keys[rehashed_count] if rehashed_count < rehash_count else keys[row]
            slot = ((key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)) >> shift
            while hash_table[slot, 1] and hash_table[slot, 0] != key:
                slot = (slot + np.uint64(1)) & slot_mask
            if rehashed_count < rehash_count:
                rehashed_count += 1
                hash_table[slot, 0], hash_table[slot, 1] = key, rehashed_count
                continue
            if not hash_table[slot, 1]:
                distinct_keys[distinct_count] = key
                distinct_count += 1
                hash_table[slot, 0], hash_table[slot, 1] = key, distinct_count
            codes[row] = hash_table[slot, 1] - np.uint64(1)
            row += 1
    return codes, distinct_keys[:distinct_count].copy()


def encode_sortable_values(values: NDArray[Any]) -> EncodedColumn:
    """Encode sortable `values` in ascending order. NaN and NaT are missing."""
    distinct_values, codes = np.unique(values, return_inverse=True)
    level_count = int(np.count_nonzero(distinct_values == distinct_values))
    if distinct_values.dtype.kind in "mM":
        distinct_values = distinct_values.astype(f"{distinct_values.dtype.kind}8[us]")
    return encode_from_codes(
        codes,
        level_count,
        lambda level_codes: distinct_values[level_codes].tolist(),
        is_ordered=True,
    )


def encode_floats(name: str, values: NDArray[np.floating[Any]]) -> EncodedColumn:
    """Return the ascending group codes and the levels of the float `values` of column `name`.

    NaN and infinities are missing. Raise `PartialOutError` if a value is so large that distinct
    integer identifiers may have been rounded to the same float.
    """
    is_finite = np.isfinite(values)
    finite_values = np.where(is_finite, values, 0)
    reject_imprecise_ids(name, finite_values)
    integers = finite_values.astype(np.int64)
    if np.array_equal(integers, finite_values):
        return encode_integers(integers, ~is_finite)
    return encode_sortable_values(np.where(is_finite, values, np.nan))


def reject_imprecise_ids(name: str, values: NDArray[np.floating[Any]]) -> None:
    """Raise if `values` exceed the range in which their float type represents every integer."""
    mantissa_bit_count = np.finfo(values.dtype).nmant + 1
    if len(values) and max(values.max(), -values.min()) >= 2.0**mantissa_bit_count:
        raise PartialOutError(
            f"{name!r} holds ids of 2^{mantissa_bit_count} or more as floating-point numbers, "
            "which have already lost their last digits, so distinct groups may have merged. Read "
            "the column as text or as integers (in pandas, dtype='string' or 'Int64').",
            code="imprecise_ids",
        )


def compute_pair_keys(
    left_codes: CodeArray, right_codes: CodeArray, right_level_count: int
) -> NDArray[np.int64]:
    """Return one integer for each pair of codes: `left_codes * right_level_count + right_codes`."""
    pair_keys = left_codes.astype(np.int64)
    pair_keys *= right_level_count
    pair_keys += right_codes
    return pair_keys


def encode_level_pairs(left_column: EncodedColumn, right_column: EncodedColumn) -> EncodedColumn:
    """Encode the level combinations of `left_column` and `right_column` that occur.

    A row is missing if it is missing in either column.
    """
    (left_codes, left_levels), (right_codes, right_levels) = left_column, right_column
    missing_mask = None
    if left_levels.missing_count or right_levels.missing_count:
        missing_mask = (left_codes == left_levels.level_count) | (
            right_codes == right_levels.level_count
        )
    codes, levels = encode_integers(
        compute_pair_keys(left_codes, right_codes, right_levels.level_count), missing_mask
    )
    return codes, replace(levels, get_values=make_pair_lookup(levels, left_levels, right_levels))


def make_pair_lookup(pair_levels: Levels, left_levels: Levels, right_levels: Levels) -> LevelLookup:
    """Create a function that maps codes of `pair_levels` to labels such as "Ohio, 1999".

    The values of `pair_levels` come from `compute_pair_keys` on the codes of `left_levels` and
    `right_levels`.
    """

    def get_labels(level_codes: IntArray) -> list[str]:
        left_codes, right_codes = np.divmod(
            np.array(pair_levels.get_values(level_codes), np.intp), right_levels.level_count
        )
        return list(
            map(
                ", ".join,
                zip(
                    left_levels.format_labels(left_codes),
                    right_levels.format_labels(right_codes),
                    strict=True,
                ),
            )
        )

    return get_labels
