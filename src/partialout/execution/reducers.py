"""Partial results: the small, mergeable values that a pass computes from each block.

Numbers and arrays are added, lists are concatenated in row order, tuples are merged item by item,
and None is the identity. The classes below merge through `__add__`. Threads, streamed files and
Dask partitions all use `merge_partial_results`.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from partialout.execution.blocks import CodeArray, FloatArray
from partialout.execution.jit import JitKernel, make_unroll_tuple
from partialout.execution.threads import raise_if_cancelled
from partialout.records import record

_SAMPLED_ROW_COUNT = 1024
_MIN_MEAN_RUN_LENGTH = 32


def merge_partial_results(earlier_result: Any, later_result: Any) -> Any:
    """Merge the partial results of two consecutive row ranges. Both arguments may be modified."""
    if earlier_result is None or later_result is None:
        return later_result if earlier_result is None else earlier_result
    if isinstance(earlier_result, tuple):
        return tuple(
            merge_partial_results(earlier_item, later_item)
            for earlier_item, later_item in zip(earlier_result, later_result, strict=True)
        )
    return earlier_result + later_result


def reduce_partial_results[Mergeable](
    partial_results: Iterable[Mergeable | None],
) -> Mergeable | None:
    """Merge `partial_results` one at a time, in order. Return None if there are none."""
    merged_result: Mergeable | None = None
    for partial_result in partial_results:
        raise_if_cancelled()
        merged_result = merge_partial_results(merged_result, partial_result)
    return merged_result


type ScatterSpec = tuple[CodeArray, int, FloatArray | None]
"""A scatter-add of rows into a table: (group codes, table row of group 0, multipliers).

The codes and multipliers have shape (rows,). The multipliers are None if all are 1.
"""


class GroupSums:
    """Sums by group of `values`, shape (variables, rows), as a mergeable partial result.

    Summation is deferred until a merge, and adds directly into the left operand's table, so the
    cost of a block depends on its rows and not on the group count. `values` must not be modified
    after construction.
    """

    def __init__(
        self, group_count: int, values: FloatArray, scatters: Sequence[ScatterSpec]
    ) -> None:
        self._shape = (group_count, len(values))
        self._pending: tuple[FloatArray, Sequence[ScatterSpec]] | None = (values, scatters)
        self._table: FloatArray | None = None

    @classmethod
    def from_codes(
        cls,
        codes: CodeArray,
        group_count: int,
        values: FloatArray,
        weights: FloatArray | None = None,
    ) -> Self:
        """Return the sums of `values` times `weights` by `codes`, for `group_count` groups."""
        return cls(group_count, values, [(codes, 0, weights)])

    @property
    def table(self) -> FloatArray:
        """The sums, shape (groups, variables)."""
        if self._table is None:
            self._table = np.zeros(self._shape)
            self._flush_pending(self._table)
        return self._table

    def __add__(self, other: Self) -> Self:
        if other._table is None:
            other._flush_pending(self.table)
        else:
            np.add(self.table, other._table, out=self.table)
        return self

    def __getstate__(self) -> dict[str, object]:
        # Only the sums are pickled, not the pending rows.
        return {"_shape": self._shape, "_table": self.table, "_pending": None}

    def _flush_pending(self, table: FloatArray) -> None:
        """Add the pending values into `table`, and release them."""
        assert self._pending is not None
        (values, scatters), self._pending = self._pending, None
        run_flags = [_has_long_runs(group_codes) for group_codes, _, _ in scatters]
        if not all(run_flags) and (
            kernel := _scatter_add_kernel.select_compiled(values.size * len(run_flags) // 2)
        ):
            contiguous_values = np.ascontiguousarray(values)
            unroll_tuple = make_unroll_tuple(len(values))
            for codes, offsets, multiplier in group_scatters_by_multiplier(scatters):
                kernel(table, codes, offsets, contiguous_values, multiplier, unroll_tuple)
            return
        for (group_codes, offset, multiplier), has_runs in zip(scatters, run_flags, strict=True):
            addends = values if multiplier is None else values * multiplier
            if has_runs:  # `add.at` alone doubles the time of a fit on rows sorted by a few groups.
                run_starts = np.flatnonzero(np.append(True, group_codes[1:] != group_codes[:-1]))
                group_codes = group_codes[run_starts]
                addends = np.add.reduceat(addends, run_starts, axis=1)
            group_indices = group_codes.astype(np.intp)
            if len(table) <= len(group_indices):  # Unlike `add.at`, `bincount` releases the GIL.
                sums = np.array([np.bincount(group_indices, row) for row in addends])
                table[offset : offset + sums.shape[1]] += sums.T
                continue
            for variable_sums, variable_addends in zip(table[offset:].T, addends, strict=True):
                np.add.at(variable_sums, group_indices, variable_addends)


def _has_long_runs(group_codes: CodeArray) -> bool:
    """Estimate from its first rows whether `group_codes` consists of long runs of equal codes.

    Return False for fewer than 4 × `_SAMPLED_ROW_COUNT` rows.
    """
    if len(group_codes) < 4 * _SAMPLED_ROW_COUNT:
        return False
    return bool(
        _MIN_MEAN_RUN_LENGTH
        * np.count_nonzero(
            group_codes[1 : _SAMPLED_ROW_COUNT + 1] != group_codes[:_SAMPLED_ROW_COUNT]
        )
        < _SAMPLED_ROW_COUNT
    )


def group_scatters_by_multiplier(
    scatters: Sequence[ScatterSpec],
) -> Iterator[tuple[tuple[CodeArray, ...], tuple[np.uint32, ...], FloatArray | None]]:
    """Yield (code arrays, offsets, multiplier) for each subset of `scatters` with one multiplier.

    A kernel processes such a subset in one loop, which overlaps the latencies of its memory
    accesses.
    """
    for multiplier in {id(multiplier): multiplier for _, _, multiplier in scatters}.values():
        matching_scatters = [scatter for scatter in scatters if scatter[2] is multiplier]
        yield (
            tuple(spec[0] for spec in matching_scatters),
            tuple(np.uint32(spec[1]) for spec in matching_scatters),
            multiplier,
        )


@JitKernel
def _scatter_add_kernel(
    table: FloatArray,
    codes: tuple[CodeArray, ...],
    offsets: tuple[np.uint32, ...],
    values: FloatArray,
    multipliers: FloatArray | None,
    unroll_tuple: tuple[int, ...],
) -> None:
    """Add each data row's `values` to one row of `table` for every term, in place.

    That row's index is the term's entry in `codes` plus its entry in `offsets`. `values` has shape
    (variables, rows), and is multiplied by `multipliers` unless that is None.
    """
    variable_count = len(unroll_tuple) if len(unroll_tuple) < 5 else len(values)
    for i in range(values.shape[1]):
        multiplier = 1.0 if multipliers is None else multipliers[i]
        for term in range(len(codes)):
            group = codes[term][i] + offsets[term]
            for j in range(variable_count):
                table[group, j] += multiplier * values[j, i]


def count_by_group(
    codes: CodeArray, group_count: int, weights: FloatArray | None = None
) -> FloatArray:
    """Return each group's row count, or its sum of `weights`, shape (`group_count`,)."""
    if weights is not None:
        return GroupSums.from_codes(codes, group_count, weights[None]).table[:, 0]
    group_row_counts = np.zeros(group_count, np.uint32)
    add_group_counts(group_row_counts, codes)
    return group_row_counts.astype(np.float64)


def add_group_counts(group_row_counts: CodeArray, codes: CodeArray) -> None:
    """Add the number of occurrences of each code in `codes` to `group_row_counts`, in place."""
    if kernel := _add_group_counts_kernel.select_compiled(len(codes) // 2):
        kernel(group_row_counts, codes)
    else:
        np.add.at(group_row_counts, codes, np.uint32(1))


@JitKernel
def _add_group_counts_kernel(group_row_counts: CodeArray, codes: CodeArray) -> None:
    for code in codes:
        group_row_counts[code] += np.uint32(1)


@record()
class MinMax:
    """The minimum and maximum along the last axis, as a mergeable partial result."""

    minimum: Any
    maximum: Any

    @classmethod
    def from_values(cls, values: NDArray[Any]) -> Self:
        return cls(values.min(axis=-1), values.max(axis=-1))

    @classmethod
    def from_groups(cls, codes: NDArray[Any], group_count: int, values: NDArray[Any]) -> Self:
        """Return the extremes of `values` by `codes`; an empty group has (inf, -inf)."""
        extremes = cls(np.full(group_count, np.inf), np.full(group_count, -np.inf))
        values = values.astype(float)
        np.minimum.at(extremes.minimum, codes, values)
        np.maximum.at(extremes.maximum, codes, values)
        return extremes

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.minimum(self.minimum, other.minimum), np.maximum(self.maximum, other.maximum)
        )


class TopK:
    """A mergeable partial result that keeps the `max_count` rows with the largest keys.

    `keys` has shape (rows,). Each payload is an array of accompanying data, shape (..., rows). Both
    are returned in descending order of key, with the earlier row first in a tie. Surplus rows are
    discarded in batches.
    """

    def __init__(self, max_count: int, keys: FloatArray, *payloads: NDArray[Any]) -> None:
        self.max_count = max_count
        self._candidate_batches = [(keys, *payloads)]
        if len(keys) <= 1024 or 4 * max_count < len(keys):
            self._prune_candidates()

    @property
    def keys(self) -> FloatArray:
        return self._sorted_arrays[0]

    @property
    def payloads(self) -> tuple[NDArray[Any], ...]:
        return self._sorted_arrays[1:]

    @cached_property
    def _sorted_arrays(self) -> tuple[NDArray[Any], ...]:
        self._prune_candidates()
        order = np.argsort(-self._candidate_batches[0][0], kind="stable")
        return tuple(array[..., order] for array in self._candidate_batches[0])

    def __add__(self, other: Self) -> Self:
        self._candidate_batches += other._candidate_batches
        if sum(len(batch[0]) for batch in self._candidate_batches) > max(8 * self.max_count, 1024):
            self._prune_candidates()
        return self

    def __getstate__(self) -> dict[str, object]:
        self._prune_candidates()
        return vars(self)

    def _prune_candidates(self) -> None:
        """Merge the candidate batches into one with at most `max_count` rows, in row order."""
        arrays = self._candidate_batches[0]
        if len(self._candidate_batches) > 1:
            arrays = tuple(
                np.concatenate(batches, axis=-1)
                for batches in zip(*self._candidate_batches, strict=True)
            )
        keys = arrays[0]
        if len(keys) > self.max_count:
            threshold = (
                np.partition(keys, -self.max_count)[-self.max_count] if self.max_count else np.inf
            )
            selected_indices = np.flatnonzero(keys >= threshold)
            if surplus_count := len(selected_indices) - self.max_count:
                selected_indices = np.delete(
                    selected_indices,
                    np.flatnonzero(keys[selected_indices] == threshold)[-surplus_count:],
                )
            arrays = tuple(array.take(selected_indices, axis=-1) for array in arrays)
        self._candidate_batches = [arrays]


def _sort_distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Return `np.unique(values)`. Requesting counts avoids numpy's slower hash table."""
    return np.unique(values, return_counts=True)[0]


class DistinctValues:
    """The sorted distinct values of an array, as a mergeable partial result."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._sorted_runs = [_sort_distinct(values)]

    @property
    def values(self) -> NDArray[Any]:
        if len(self._sorted_runs) > 1:
            self._sorted_runs = [_sort_distinct(np.concatenate(self._sorted_runs))]
        return self._sorted_runs[0]

    def __add__(self, other: Self) -> Self:
        self._sorted_runs += other._sorted_runs
        # Sorting only when the size has doubled keeps the pass O(n log n).
        if sum(map(len, self._sorted_runs)) > 2 * len(self._sorted_runs[0]):
            self._sorted_runs = [self.values]
        return self


class BoundedDistinctValues:
    """A mergeable partial result that collects up to `max_count` distinct values.

    The attribute `values` is the sorted array of distinct values, or None once there are more than
    `max_count`.
    """

    def __init__(self, values: FloatArray | None, max_count: int) -> None:
        self.values, self.max_count = None, max_count
        # A short prefix usually exceeds the limit, which avoids the sort.
        if values is not None and len(set(values[: 2 * max_count].tolist())) <= max_count:
            distinct_values = _sort_distinct(values)
            self.values = distinct_values if len(distinct_values) <= max_count else None

    def __add__(self, other: Self) -> Self:
        if self.values is None or other.values is None:
            return type(self)(None, self.max_count)
        return type(self)(np.concatenate([self.values, other.values]), self.max_count)
