"""The rule for other statistics: a row whose label names one, and whose numbers match it."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from partialout.execution.blocks import BoolArray, IntArray
from partialout.io.summary_rows.batch import RowBatch
from partialout.io.summary_rows.digits import compute_resolutions
from partialout.io.summary_rows.labels import NAMES

_MIN_DIGITS = 3
_FUNCTIONS_BY_NAME: frozendict[str, tuple[Callable[..., Any], ...]] = frozendict(
    count=(lambda values, axis: np.isfinite(values).sum(axis),),
    min=(np.nanmin,),
    max=(np.nanmax,),
    sd=(np.nanstd, partial(np.nanstd, ddof=1)),
    variance=(np.nanvar, partial(np.nanvar, ddof=1)),
    median=(np.nanmedian,),
    mean=(np.nanmean,),
    total=(np.nanmean,),
)


def find_statistics(batch: RowBatch) -> BoolArray:
    """Return the mask of the rows that hold the statistic which their label names.

    Most rows with a name must match, or it is an answer, as "Average" is beside "Good".
    The digits of rows with one name add up, and so do those of adjacent rows.
    """
    names, digits = batch.names, np.zeros(len(batch))
    if not names.any():
        return np.zeros(len(batch), np.bool_)
    is_named = np.concatenate([[False], names > 0, [False]])
    is_in_block = is_named[1:-1] & (is_named[:-2] | is_named[2:])
    for name in np.unique(names[names > 0]):
        rows, miss_count = np.flatnonzero(names == name), 0
        masks = [names != name, (names != name) & ~is_in_block][: 1 + is_in_block[rows].any()]
        row_sets = [np.flatnonzero(mask) for mask in masks]
        for index, row in enumerate(rows.tolist()):
            sets = (s for data in row_sets for s in _iter_sets(batch, rows, index, data))
            digits[row] = max((_score(batch, row, s) for s in sets if len(s) > 2), default=0)
            miss_count += digits[row] == 0
            if 2 * miss_count > min(index + 4, len(rows) - 1):
                digits[rows] = 0
                break
        if (digits[rows] > 0).any():
            digits[rows] += (digits[rows] > 0) * (digits[rows] - 1).clip(0).sum() * (len(rows) > 1)
    blocks = np.cumsum(digits == 0)
    return np.asarray((digits > 0) & (np.bincount(blocks, digits)[blocks] >= _MIN_DIGITS))


def _iter_sets(batch: RowBatch, rows: IntArray, index: int, data: IntArray) -> Iterator[IntArray]:
    """Yield the sets of `data` rows that `rows[index]` may describe; `rows` all have its name."""
    bounds = rows[index - 1] if index else -1, rows[index], rows[(index + 1) % len(rows)]
    start, middle, stop = data.searchsorted(bounds)
    yield data[start:middle]
    yield data[middle : stop if index + 1 < len(rows) else None]
    if index in (0, len(rows) - 1) and (start or middle) and middle - start < len(data):
        yield data
    for key in batch.keys[:3] if len(rows) * len(data) < 1e8 else ():
        yield data[key[data] == key[rows[index]]]


def _score(batch: RowBatch, row: int, data_rows: IntArray) -> float:
    """Return the digits in which `row` matches its statistic of `data_rows`.

    The result is 0 unless most of its numbers match, and more closely than data rows often do.
    """
    is_number = np.isfinite(batch.numbers[row])
    cells, values = batch.numbers[row, is_number], batch.numbers[data_rows][:, is_number]
    resolutions = compute_resolutions(cells[None]).clip(max=1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for function in _FUNCTIONS_BY_NAME[NAMES[batch.names[row]]]:
            is_match = np.abs(function(values, axis=0) - cells) <= 0.501 * resolutions
            if 3 * is_match.sum() > 2 * len(cells) - (len(cells) == 3):
                spreads = np.maximum(3 * np.nanstd(values, axis=0), resolutions)
                shares = (np.abs(values - cells) <= resolutions / 2).mean(axis=0)
                chances = np.maximum(resolutions / spreads, shares)
                if (digits := float(-np.log10(chances[is_match]).sum())) > 1.2:
                    return digits
    return 0
