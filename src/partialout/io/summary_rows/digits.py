"""The measure of evidence: a match of d digits has a probability of about 10^-d by chance."""

import numpy as np

from partialout.execution.blocks import FloatArray

_POWERS = 10.0 ** np.arange(6, -16, -1)


def compute_resolutions(values: FloatArray) -> FloatArray:
    """Return the largest power of ten that divides 80% of the nonzero `values` in each column."""
    scaled = np.abs(np.where(np.isnan(values), 0, values)) / _POWERS[:, None, None]
    # The tolerance admits decimals that were once stored in single precision.
    is_remainder = np.abs(scaled - scaled.round()) > 1e-4 * np.minimum(scaled, 1)
    is_divisor = 5 * is_remainder.sum(axis=1) <= (scaled[0] > 0).sum(axis=0)
    is_divisor[-1] = True
    return np.asarray(_POWERS[is_divisor.argmax(axis=0)])


def match_sums(
    values: FloatArray, sums: FloatArray, term_counts: int, steps: FloatArray
) -> FloatArray:
    """Return the digits in which `values` equal `sums` of terms rounded to `steps`, or 0."""
    errors, sizes = np.abs(sums - values), np.abs(values)
    is_match = errors <= steps * np.sqrt(term_counts + 1) + 1e-9 * sizes
    return np.asarray(np.log10(np.maximum(is_match * sizes / (2 * errors + steps), 1)))


def combine_digits(digits: FloatArray) -> FloatArray:
    """Add the best of `digits` along the last axis. The best j of k cost C(k, j) trials."""
    if not (digits > 0).any():
        return np.zeros(digits.shape[:-1])
    counts, ordered = np.arange(1, digits.shape[-1] + 1), -np.sort(-digits)
    totals = (ordered - np.log10(counts[::-1] / counts)).cumsum(axis=-1)
    return np.asarray(totals.max(axis=-1, where=ordered > 0, initial=0))
