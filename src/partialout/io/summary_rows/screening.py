"""The test that decides, in one pass over blocks, whether a table is searched for summary rows.

If a table has totals, the extreme of an additive column is the sum of an adjacent run, or a row is
half the sum of its group. One reference row stands for all groups, so nothing is sorted or joined.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from partialout.execution.blocks import BoolArray, FloatArray, IntArray
from partialout.io.summary_rows.batch import RowBatch
from partialout.io.summary_rows.digits import combine_digits, compute_resolutions, match_sums
from partialout.io.summary_rows.labels import TOTAL, find_unambiguous_names
from partialout.io.summary_rows.statistics import find_statistics

_SIGN_DIGITS = 2
_MAX_COLUMNS = 8
_MAX_LEVELS = 3
"""With nested totals, the rows under a total add up to it once for each level."""
_SEGMENT_COUNT = 3
"""The parts of a block, each of which supplies one extreme of each column."""
_MIN_STEPS = 10
"""A smaller multiple of its column's resolution, such as a rating, often sums a run by chance."""
_MAX_STORED_ROWS = 1000
"""The candidates of a larger subset are only its extremes."""


class _Subset(NamedTuple):
    """Rows of one block with k columns, and those of them that may be a total, shape (m, k)."""

    shared_keys: int
    """One bit for each key that the rows share with the reference row, or 0 for the whole block."""
    row_count: int
    sums: FloatArray
    candidates: FloatArray


class _Block(NamedTuple):
    resolutions: FloatArray
    magnitudes: FloatArray
    run_digits: FloatArray
    """The digits of each column's extremes as sums of runs, shape (k, candidates)."""
    subsets: list[_Subset]


class Screen:
    """Collects signs of summary rows. `head` has the table's first rows, with all its columns."""

    def __init__(self, head: RowBatch, key_indices: Sequence[int]) -> None:
        self._head, self.key_indices = head, key_indices
        self.integer_key_indices = [i for i in key_indices if not (head.values[:, i] % 1).any()]
        sizes = np.fmax(np.abs(head.numbers), 0)
        self._reference_row = int((sizes @ (1 / (sizes.sum(axis=0) + 1e-300))).argmax())
        self._blocks: dict[int, _Block] = {}
        self._names = set[int]()

    def add_block(
        self, first_row: int, columns: Iterable[pl.Series], keys: list[pl.Series], is_last: bool
    ) -> None:
        """Record a block's numeric `columns` and its `keys`. Blocks may come in any order."""
        key_values = [_convert_key(key) for key in keys]
        for key, hashes in zip(keys, key_values, strict=True):
            if key.dtype == pl.String:
                self._names.update(find_unambiguous_names(key, hashes))
        numeric_columns = islice((c for c in columns if c.dtype.is_numeric()), _MAX_COLUMNS)
        frame = pl.DataFrame({str(i): column for i, column in enumerate(numeric_columns)})
        values = frame.cast(pl.Float64).to_numpy(writable=True).T
        if values.size and first_row not in self._blocks:
            is_open = first_row > self._head.row_numbers[0], not is_last
            references = map(self._get_reference, self.key_indices, key_values, strict=True)
            shared_keys = _compare_keys(zip(key_values, references, strict=True))
            self._blocks[first_row] = _summarize(values, shared_keys, is_open)

    def has_sign(self, tail: RowBatch | None) -> bool:
        """Return whether to search. `tail` has the last rows, or is None if `head` has them all."""
        head = self._head
        if tail is None:
            keys = (
                _convert_key(head.cells.to_series(index)) if np.isnan(values).any() else values
                for index in self.key_indices
                for values in [head.values[:, index]]
            )
            shared_keys = _compare_keys((key, key[self._reference_row]) for key in keys)
            blocks = [_summarize(head.numbers.T.copy(), shared_keys)] if head.numbers.size else []
            return bool(head.names.any()) or _has_totals(blocks)
        edges = RowBatch.concatenate([head, tail])
        # A name that the edges have too may be an answer, such as "Average".
        return (
            bool(self._names - (set(edges.names.tolist()) - {TOTAL}))
            or _has_totals([self._blocks[row] for row in sorted(self._blocks)])
            or (edges.numbers.size > 0 and _has_summary_near_edge(edges))
        )

    def _get_reference(self, index: int, key: NDArray[Any]) -> Any:
        """Return the reference row's cell in column `index`, converted like `key`."""
        if key.dtype == np.uint64:
            return self._head.cells.to_series(index).hash()[self._reference_row]
        return self._head.values[self._reference_row, index]


def _compare_keys(keys: Iterable[tuple[NDArray[Any], Any]]) -> NDArray[np.uint8]:
    """Return each row's bit mask of the `keys` that equal the reference paired with them."""
    shared_keys = np.zeros(1, np.uint8)
    for key, reference in keys:
        shared_keys = shared_keys + shared_keys + (key == reference)
    return shared_keys


def _convert_key(key: pl.Series) -> NDArray[Any]:
    """Return the numbers of `key`, or the uint64 hashes of its text."""
    return (key if key.dtype.is_numeric() else key.hash()).to_numpy()


def _summarize(
    values: FloatArray, shared_keys: NDArray[np.uint8], is_open: tuple[bool, bool] = (False, False)
) -> _Block:
    """Summarize `values`, shape (k, n). `is_open` tells whether rows precede and follow them."""
    if not np.abs(bounds := np.array([values.min(axis=1), values.max(axis=1)])).max() < 1e100:
        values[~(np.abs(values) < 1e100)] = 0
        return _summarize(values, shared_keys, is_open)
    resolutions = compute_resolutions(values.T[:: values.shape[1] // 30 + 1])
    rows = np.flatnonzero(shared_keys > 0)
    shared_keys, subsets = shared_keys[rows], []
    for bits in 0, *np.flatnonzero(np.bincount(shared_keys)).tolist():
        subset = (
            values.take(rows.compress(shared_keys == bits), axis=1, mode="wrap") if bits else values
        )
        candidates = subset.T
        if len(candidates) > _MAX_STORED_ROWS:
            candidates = np.array([subset.min(axis=1), subset.max(axis=1)]) if bits else bounds
        subsets.append(_Subset(bits, subset.shape[1], subset.sum(axis=1), candidates))
    sizes = values if bounds.min() >= 0 else np.abs(values)
    return _Block(resolutions, *_score_extremes(values, sizes, resolutions, is_open), subsets)


def _score_extremes(
    values: FloatArray, sizes: FloatArray, resolutions: FloatArray, is_open: tuple[bool, bool]
) -> tuple[FloatArray, FloatArray]:
    """Return the largest of each column's absolute `sizes`, and the `run_digits` of `_Block`."""
    column_count, row_count = values.shape
    step, columns = -(-row_count // _SEGMENT_COUNT), np.arange(column_count)[:, None]
    rows = np.array([i + sizes[:, i : i + step].argmax(1) for i in range(0, row_count, step)]).T
    extremes, magnitudes = values[columns, rows], sizes[columns, rows].max(axis=1)
    # A run that sums to an extreme is about as long as the extreme's ratio to the mean.
    ratios = magnitudes * row_count / (sizes.sum(axis=1) + 1e-300)
    max_length = 20 + 10 * ratios.max(where=magnitudes >= _MIN_STEPS * resolutions, initial=0)
    lengths = np.arange(1, min(int(max_length), row_count) + 1)
    # The axes are the column, the segment, the direction and the run's length.
    indices = rows[..., None, None] + np.outer([-1, 1], lengths)
    is_inside: BoolArray = (indices >= 0) & (indices < row_count)
    terms = values.take(indices + row_count * columns[..., None, None], mode="clip") * is_inside
    sums, totals = terms.cumsum(axis=-1), extremes[..., None, None]
    levels, steps = _estimate_levels(totals, sums, lengths), resolutions[:, None, None, None]
    is_close = abs(sums - levels * totals) <= steps * np.sqrt(lengths + 1) + 1e-9 * abs(totals)
    is_close &= is_inside & (lengths > 1) & (abs(totals) >= _MIN_STEPS * steps)
    digits = np.zeros((*rows.shape, 2))
    for column, segment, direction in np.argwhere(is_close.any(axis=-1)).tolist():
        index = column, segment, direction
        row, length = rows[column, segment], lengths[is_close[index].argmax()]
        level, start = levels[index][length - 1], row + 1 if direction else row - length
        run_sums = values[:, start : start + length].sum(axis=1) / level
        column_digits = match_sums(values[:, row], run_sums, length, resolutions)
        digits[index] = max(combine_digits(column_digits), column_digits[column])
        digits[index] -= np.log10(length * level)
    if any(is_open):  # A run that continues in another block cannot be refuted here.
        is_cut = ~is_inside[..., -1] & is_open & (abs(sums[..., -1]) < abs(totals[..., 0]))
        digits[is_cut & (abs(extremes) == magnitudes[:, None])[..., None]] = np.inf
    return magnitudes, digits.reshape(column_count, -1)


def _estimate_levels(totals: FloatArray, sums: FloatArray, counts: IntArray | int) -> FloatArray:
    """Return how many times `sums` of `counts` rows contain `totals`, as nested levels do."""
    ratios = (sums / np.where(totals == 0, np.inf, totals)).round()
    return np.asarray(np.maximum(np.minimum(ratios, np.minimum(counts // 2, _MAX_LEVELS)), 1))


def _has_totals(blocks: Sequence[_Block]) -> bool:
    """Return whether the extremes sum a run, or a row sums a group of the reference row."""
    if not blocks:
        return False
    extreme_blocks = np.array([block.magnitudes for block in blocks]).argmax(axis=0)
    digits = [blocks[index].run_digits[column] for column, index in enumerate(extreme_blocks)]
    if combine_digits(np.concatenate(digits)) >= _SIGN_DIGITS:
        return True
    resolutions = np.array([block.resolutions for block in blocks]).min(axis=0)
    subsets = [subset for block in blocks for subset in block.subsets]
    for bits in {subset.shared_keys for subset in subsets}:
        group = [s for s in subsets if s.shared_keys & (bits or ~0) == bits]
        if (row_count := sum(subset.row_count for subset in group)) < 3:
            continue
        rows = np.concatenate([subset.candidates for subset in group])
        other_sums = sum(subset.sums for subset in group) - rows
        if (abs(other_sums) < (_MAX_LEVELS + 0.5) * abs(rows)).any():
            other_sums /= _estimate_levels(rows, other_sums, row_count - 1)
            row_digits = combine_digits(match_sums(rows, other_sums, row_count, resolutions))
            if row_digits.max() >= _SIGN_DIGITS - 1 + np.log10(len(rows)):
                return True
    return False


def _has_summary_near_edge(edges: RowBatch) -> bool:
    """Return whether a table's first and last rows, with all columns, suggest a summary row."""
    names, values = edges.names, np.where(np.isnan(edges.numbers), 0, edges.numbers)
    sizes, outer_names = np.abs(values), np.append(names[:3], names[-3:])
    digits = _score_extremes(values.T, sizes.T, edges.resolutions, (False, False))[1]
    is_dominant = (sizes[[0, -1]] > 0.8 * sizes.sum(axis=0)) & ((sizes > 0).mean(axis=0) > 0.5)
    return bool(
        (np.bincount(names)[outer_names[outer_names > 0]] < 3).any()
        or is_dominant.any()
        or combine_digits(digits.ravel()) >= _SIGN_DIGITS + 1
        or find_statistics(edges).any()
    )
