"""Corrections of p values for multiple tests."""

from typing import Literal

import numpy as np

from partialout.execution.blocks import FloatArray

type Correction = Literal["holm", "fdr"]
CORRECTION_NAMES = frozendict(holm="Holm's correction", fdr="the Benjamini-Hochberg correction")
"""The name of each correction in a sentence."""


def adjust_p_values(p_values: FloatArray, correction: Correction | None) -> FloatArray:
    """Return `p_values`, shape (tests,), adjusted by `correction`. A NaN is not counted as a test.

    "holm" controls the family-wise error rate, and "fdr" the false discovery rate.
    """
    adjusted = np.array(p_values, np.float64)
    if correction is not None:
        test_count = np.count_nonzero(~np.isnan(adjusted))
        order, ranks = np.argsort(adjusted)[:test_count], np.arange(1, test_count + 1)
        if correction == "holm":
            bounds = np.maximum.accumulate(adjusted[order] * ranks[::-1])
        else:
            bounds = np.minimum.accumulate((adjusted[order] * test_count / ranks)[::-1])[::-1]
        adjusted[order] = np.minimum(bounds, 1.0)
    return adjusted
