"""Sorting of integer keys, and of rows by their group codes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from partialout.execution.blocks import CodeArray, IntArray
from partialout.execution.jit import JitKernel
from partialout.execution.reducers import add_group_counts
from partialout.execution.threads import map_parallel, sort_in_parallel, split_across_threads

MIN_ENTRIES_PER_THREAD = 50_000
"""The minimum number of entries for which an additional thread is worthwhile."""


def sort_keys_with_order(keys: IntArray) -> tuple[IntArray, IntArray]:
    """Return the non-negative `keys` sorted, and the stable permutation that sorts them."""
    order = compute_sort_order(keys)
    return keys.take(order), order


def compute_sort_order(keys: NDArray[np.integer]) -> IntArray:
    """Return the stable permutation that sorts the non-negative `keys`."""
    if (keys[:-1] <= keys[1:]).all():
        return np.arange(len(keys))
    index_bits, key_bits = len(keys).bit_length(), int(keys.max()).bit_length()
    if key_bits + index_bits > 63:
        return keys.argsort(kind="stable")
    if key_bits <= 8 or (key_bits <= 16 and len(keys) < 4 * MIN_ENTRIES_PER_THREAD):
        return keys.astype(np.min_scalar_type(keys.max())).argsort(kind="stable")  # A radix sort.
    # Sorting keys packed with their indices is three times as fast as `argsort`.
    packed_keys: IntArray = np.left_shift(keys, index_bits, dtype=np.int64)
    packed_keys |= np.arange(len(keys), dtype=np.min_scalar_type(-len(keys)))
    sort_in_parallel(packed_keys)
    packed_keys &= (1 << index_bits) - 1
    return packed_keys


def sort_by_group(
    groups: CodeArray,
    group_count: int,
    codes: Sequence[CodeArray],
    offsets: tuple[int, ...],
    *,
    return_order: bool,
) -> tuple[IntArray, CodeArray, CodeArray]:
    """Sort items stably by their entry in `groups`, and return three arrays.

    The first has each group's start offset and then the item count, shape (`group_count` + 1,). The
    second has the sorted items' codes, shape (items, len(codes)): column j is `codes[j]` plus
    `offsets[j]`. The third has each sorted item's original index, and may be empty if
    `return_order` is false.

    The compiled form is a multithreaded counting sort.
    """
    item_count = len(groups)
    thread_slices = [
        slice(item_range.start, item_range.stop)
        for item_range in split_across_threads(item_count, 2 * MIN_ENTRIES_PER_THREAD)
    ]
    group_sizes_by_thread = np.zeros((len(thread_slices), group_count), np.uint32)
    map_parallel(
        lambda thread_index: add_group_counts(
            group_sizes_by_thread[thread_index], groups[thread_slices[thread_index]]
        ),
        range(len(thread_slices)),
    )
    group_offsets = np.zeros(group_count + 1, np.intp)
    np.cumsum(group_sizes_by_thread.sum(axis=0, dtype=np.uint32), out=group_offsets[1:])
    sorted_codes = np.empty((item_count, len(codes)), np.uint32)
    if (kernel := _scatter_sorted_kernel.select_compiled(4 * item_count)) is None:
        sort_order = compute_sort_order(groups)

        def gather_codes(items: slice) -> None:
            for column, code_array, offset in zip(sorted_codes.T, codes, offsets, strict=True):
                np.add(code_array[sort_order[items]], offset, out=column[items])

        map_parallel(gather_codes, thread_slices)
        return (
            group_offsets,
            sorted_codes,
            sort_order[: item_count * return_order].astype(np.uint32),
        )
    order = np.empty(item_count if return_order else 0, np.uint32)

    def sort_thread_slice(thread_index: int) -> None:
        thread_slice, cursors = thread_slices[thread_index], group_offsets[:-1].astype(np.uint32)
        for earlier_group_sizes in group_sizes_by_thread[:thread_index]:
            cursors += earlier_group_sizes
        thread_codes = tuple(np.ascontiguousarray(column[thread_slice]) for column in codes)
        kernel(
            groups[thread_slice],
            thread_codes,
            offsets,
            cursors,
            sorted_codes,
            order,
            thread_slice.start,
        )

    map_parallel(sort_thread_slice, range(len(thread_slices)))
    return group_offsets, sorted_codes, order


@JitKernel
def _scatter_sorted_kernel(
    groups: CodeArray,
    codes: tuple[CodeArray, ...],
    offsets: tuple[int, ...],
    cursors: CodeArray,
    sorted_codes: CodeArray,
    order: CodeArray,
    start_index: int,
) -> None:
    """Write each item to its sorted position, as the last step of a counting sort.

    `cursors` has each group's next free row of `sorted_codes`, and is advanced in place. That row
    receives the item's `codes` plus `offsets`. Unless `order` is empty, it receives the item's
    index plus `start_index`.
    """
    for i in range(len(groups)):
        position = cursors[groups[i]]
        cursors[groups[i]] = position + np.uint32(1)
        for j in range(len(offsets)):
            sorted_codes[position, j] = codes[j][i] + offsets[j]
        if len(order):
            order[position] = start_index + i
