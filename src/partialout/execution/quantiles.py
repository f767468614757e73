"""Sums and exact quantiles of values that need not fit in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partialout.execution.blocks import FloatArray, IntArray
from partialout.execution.reducers import DistinctValues, GroupSums
from partialout.execution.threads import sort_in_parallel
from partialout.records import record

MAX_VALUES_IN_MEMORY = 2_000_000
"""The maximum number of values that are collected from a source that is not in memory."""
_RADIX_BITS = 16
_SIGN_BIT = np.uint64(1 << 63)


@record()
class SampleValues:
    """One variable's values in the sample, accessed through passes over its chunks."""

    reduce_chunks: Callable[[Callable[[FloatArray, FloatArray | None], Any]], Any]
    """Runs one pass, and merges the results of `function(values, frequency_weights)`."""
    has_frequency_weights: bool
    """Whether the rows have frequency weights."""
    is_in_memory: bool = False
    """Whether the values are in memory, so that all of them may be collected."""

    def reduce_values(self, summarize_chunk: Callable[[FloatArray], Any]) -> Any:
        """Merge `summarize_chunk(values)` over the chunks, ignoring the frequency weights."""
        return self.reduce_chunks(lambda values, _: summarize_chunk(values))

    def compute_sums(
        self, compute_summands: Callable[[FloatArray], list[FloatArray]]
    ) -> FloatArray:
        """Return the frequency-weighted sum of each array in `compute_summands(values)`.

        The sums are 0 if the sample is empty.
        """

        def sum_chunk(values: FloatArray, frequencies: FloatArray | None) -> FloatArray:
            with np.errstate(over="ignore", invalid="ignore"):
                return np.array(
                    [
                        summand.sum() if frequencies is None else summand @ frequencies
                        for summand in compute_summands(values)
                    ]
                )

        sums = self.reduce_chunks(sum_chunk)
        return np.zeros(len(compute_summands(np.empty(0)))) if sums is None else sums

    def compute_order_statistics(self, observation_count: int, ranks: IntArray) -> FloatArray:
        """Return the values at the zero-based `ranks` among `observation_count` observations.

        A row counts as many times as its frequency weight.
        """
        if not self.has_frequency_weights:
            return _select_by_radix(self, observation_count, ranks)
        distinct_values, counts = self.count_distinct_values()
        return np.asarray(distinct_values[counts.cumsum().searchsorted(ranks, "right")])

    def count_distinct_values(self) -> tuple[FloatArray, FloatArray]:
        """Return the sorted distinct values, and the number of observations that have each."""
        if (merged_values := self.reduce_values(DistinctValues)) is None:
            return np.empty(0), np.empty(0)
        distinct_values = merged_values.values

        def count_occurrences(values: FloatArray, frequencies: FloatArray | None) -> GroupSums:
            value_indices = distinct_values.searchsorted(values).astype(np.uint32)
            return GroupSums.from_codes(
                value_indices, len(distinct_values), np.ones((1, len(values))), frequencies
            )

        return distinct_values, self.reduce_chunks(count_occurrences).table[:, 0]

    def compute_quantiles(self, observation_count: int, probabilities: ArrayLike) -> FloatArray:
        """Return the quantiles at `probabilities`, interpolated as numpy and R do by default."""
        positions = np.asarray(probabilities, np.float64) * (observation_count - 1)
        lower_ranks = positions.astype(np.intp)
        ranks = np.concatenate([lower_ranks, np.minimum(lower_ranks + 1, observation_count - 1)])
        lower_values, upper_values = self.compute_order_statistics(
            observation_count, ranks
        ).reshape(2, -1)
        return np.asarray(lower_values + (positions - lower_ranks) * (upper_values - lower_values))


def _select_by_radix(variable: SampleValues, value_count: int, ranks: IntArray) -> FloatArray:
    """Return the values at the zero-based `ranks` among the `value_count` values of `variable`.

    Values that are in memory, or at most `MAX_VALUES_IN_MEMORY` in number, are collected and
    sorted. Otherwise each counting pass determines 16 more leading bits of every requested value.
    The passes end when all 64 bits are known, or when the values with those prefixes are few enough
    to collect.
    """
    prefixes = np.zeros(len(ranks), np.uint64)
    prefix_bits = 0
    candidate_count = value_count
    bucket_ranks, reduce_values = ranks.copy(), variable.reduce_values
    while not variable.is_in_memory and candidate_count > MAX_VALUES_IN_MEMORY and prefix_bits < 64:
        target_prefixes, prefix_indices = np.unique(prefixes, return_inverse=True)
        digit_counts = (
            reduce_values(_make_digit_counter(target_prefixes, prefix_bits))
            .table.reshape(len(target_prefixes), -1)
            .astype(np.intp)
        )
        cumulative_counts = digit_counts.cumsum(axis=1)
        digits = (cumulative_counts[prefix_indices] <= bucket_ranks[:, None]).sum(axis=1)
        bucket_ranks -= (
            cumulative_counts[prefix_indices, digits] - digit_counts[prefix_indices, digits]
        )
        prefixes = (prefixes << np.uint64(_RADIX_BITS)) | digits.astype(np.uint64)
        prefix_bits += _RADIX_BITS
        candidate_count = digit_counts[prefix_indices, digits][
            np.unique(prefixes, return_index=True)[1]
        ].sum()
    if prefix_bits == 64:
        return _decode_sort_keys(prefixes)
    if prefix_bits == 0:
        return _concatenate_and_sort(reduce_values(lambda values: [values]))[ranks]
    target_prefixes = np.unique(prefixes)
    candidate_values = _concatenate_and_sort(
        reduce_values(
            lambda values: [
                values[
                    _find_prefix_indices(_encode_sort_keys(values), target_prefixes, prefix_bits)
                    >= 0
                ]
            ]
        )
    )
    bucket_starts = np.searchsorted(
        _encode_sort_keys(candidate_values), prefixes << np.uint64(64 - prefix_bits)
    )
    return np.asarray(candidate_values[bucket_starts + bucket_ranks])


def _concatenate_and_sort(chunks: list[FloatArray]) -> FloatArray:
    # Adding zero turns -0.0 into 0.0, as `_encode_sort_keys` does.
    values = np.concatenate(chunks)
    values += 0.0
    sort_in_parallel(values)
    return values


def _make_digit_counter(
    target_prefixes: NDArray[np.uint64], prefix_bits: int
) -> Callable[[FloatArray], GroupSums]:
    """Return a function that counts values by their prefix and their next radix digit.

    `target_prefixes` are sorted, and have `prefix_bits` bits. A value with any other prefix is not
    counted.
    """

    def count_digits(values: FloatArray) -> GroupSums:
        keys = _encode_sort_keys(values)
        prefix_indices = _find_prefix_indices(keys, target_prefixes, prefix_bits)
        digits = (keys << np.uint64(prefix_bits) >> np.uint64(64 - _RADIX_BITS)).astype(np.intp)
        bucket_indices = ((prefix_indices << _RADIX_BITS) + digits)[prefix_indices >= 0].astype(
            np.uint32
        )
        return GroupSums.from_codes(
            bucket_indices, len(target_prefixes) << _RADIX_BITS, np.ones((1, len(bucket_indices)))
        )

    return count_digits


def _find_prefix_indices(
    keys: NDArray[np.uint64], target_prefixes: NDArray[np.uint64], prefix_bits: int
) -> IntArray:
    """Return the index in `target_prefixes` of each key's first `prefix_bits` bits, or -1."""
    if prefix_bits == 0:
        return np.zeros(len(keys), np.intp)
    prefixes = keys >> np.uint64(64 - prefix_bits)
    prefix_indices = np.minimum(
        np.searchsorted(target_prefixes, prefixes), len(target_prefixes) - 1
    )
    return np.where(target_prefixes[prefix_indices] == prefixes, prefix_indices, -1)


def _encode_sort_keys(values: FloatArray) -> NDArray[np.uint64]:
    """Map the floats `values` to unsigned integers that have the same order."""
    bits = (values + 0.0).view(np.uint64)
    return np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)


def _decode_sort_keys(keys: NDArray[np.uint64]) -> FloatArray:
    """Return the floats that `_encode_sort_keys` maps to `keys`."""
    return np.where(keys & _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(np.float64)
