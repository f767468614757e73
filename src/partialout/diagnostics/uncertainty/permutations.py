"""Permutations of labels within blocks: all the distinct ones, or a random sample."""

from collections.abc import Iterator
from itertools import combinations
from math import exp, prod
from typing import Any

import numpy as np
lazy from scipy.special import gammaln

from partialout.execution.blocks import IntArray

_MIN_PARTITION_SIZE = 500


def count_permutations(labels: IntArray, blocks: IntArray) -> int:
    """Return the number of distinct permutations of `labels` within `blocks`, capped near 1e17."""
    label_counts = np.unique_counts(blocks * (labels.max() + 1) + labels).counts
    log_count = gammaln(np.bincount(blocks) + 1).sum() - gammaln(label_counts + 1).sum()
    return round(exp(min(log_count, 40)))


def iter_all_permutations(
    labels: IntArray, blocks: IntArray, batch_size: int
) -> Iterator[IntArray]:
    """Yield each distinct permutation of `labels` within the ascending `blocks`, in batches.

    A batch has shape (permutations, labels).
    """
    starts = np.flatnonzero(np.diff(blocks, prepend=-1))
    table_by_start = {
        start: _list_permutations(block_labels)
        for start, block_labels in zip(starts, np.split(labels, starts[1:]), strict=True)
        if np.ptp(block_labels)
    }
    shape = [len(table) for table in table_by_start.values()]
    for first in range(0, prod(shape), batch_size):
        indices = np.arange(first, min(first + batch_size, prod(shape)))
        batch = np.tile(labels, (len(indices), 1))
        selections = zip(table_by_start.items(), np.unravel_index(indices, shape), strict=True)
        for (start, table), rows in selections:
            batch[:, start : start + table.shape[1]] = table[rows]
        yield batch


def iter_random_permutations(
    labels: IntArray, blocks: IntArray, batch_size: int, draw_count: int, seed: int
) -> Iterator[IntArray]:
    """Yield `draw_count` random permutations of `labels`, as `iter_all_permutations` does.

    `blocks` must also be sorted by size, so that one call permutes all the blocks of one size.
    """
    rng = np.random.default_rng(seed)
    sizes, block_counts = np.unique_counts(np.bincount(blocks))
    stops = np.cumsum(sizes * block_counts)
    for first in range(0, draw_count, batch_size):
        batch = np.tile(labels, (min(batch_size, draw_count - first), 1))
        for size, segment in zip(sizes, np.split(batch, stops[:-1], axis=1), strict=True):
            view = segment.reshape((len(batch), -1, size), copy=False)
            if view.shape[1] == 1 and size >= _MIN_PARTITION_SIZE and np.ptp(view[0]) == 1:
                _shuffle_binary_labels(segment, rng)
            else:
                rng.permuted(view, axis=2, out=view)
        yield batch


def _shuffle_binary_labels(labels: IntArray, rng: np.random.Generator) -> None:
    """Shuffle in place the identical rows of `labels`, which have two consecutive values.

    The positions with the smallest random keys get the higher value, which is three times as fast
    as a permutation. A row whose keys tie at the boundary is permuted instead.
    """
    original_row, low_label = labels[0].copy(), labels[0].min()
    high_count = np.count_nonzero(original_row > low_label)
    words = rng.bit_generator.random_raw((len(labels), (labels.shape[1] + 1) // 2))
    keys = words.view(np.uint32)[:, : labels.shape[1]]
    partitioned_keys = np.partition(keys, high_count, axis=1)
    boundaries = partitioned_keys[:, high_count]
    np.add(keys < boundaries[:, None], low_label, out=labels)
    for row in np.flatnonzero(partitioned_keys[:, :high_count].max(axis=1) == boundaries):
        labels[row] = rng.permutation(original_row)


def _list_permutations(labels: IntArray) -> Any:
    """Return the distinct permutations of `labels`, shape (permutations, labels)."""
    values, counts = np.unique_counts(labels)
    *rare_indices, common_index = np.argsort(counts)
    table = np.full((1, len(labels)), values[common_index], np.min_scalar_type(values[-1]))
    for index in rare_indices:
        free_positions = np.nonzero(table == values[common_index])[1].reshape(len(table), -1)
        choices = np.array(list(combinations(range(free_positions.shape[1]), counts[index])))
        table = table.repeat(len(choices), axis=0)
        positions = free_positions[:, choices].reshape(len(table), -1)
        np.put_along_axis(table, positions, values[index], 1)
    return table
