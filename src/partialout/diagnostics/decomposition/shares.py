"""Confidence intervals for the contributions as shares of the raw gap, by Fieller's method.

The interval of c / raw has each share s for which c − s·raw is not significant. The variance of
that estimate is quadratic in s, so its values at −1, 0 and 1 determine it.
"""

import numpy as np

from partialout.diagnostics.decomposition.compute import GelbachDecomposition, compute_contributions
from partialout.diagnostics.levels.pairs import group_by_estimator
from partialout.execution.blocks import FloatArray


def compute_share_intervals(decomposition: GelbachDecomposition) -> FloatArray:
    """Return the bounds of each group's share and then of the total's, shape (groups + 1, 2).

    They are infinite if the raw gap may be 0, and NaN if the contribution has no standard error.
    """
    fit, raw_gap = decomposition.fit, decomposition.fit.raw_slope.slope
    parts = [*decomposition.contributions, decomposition.total_contribution]
    members = [group.members for group in decomposition.groups]
    estimates, variances, t = np.array([(p.slope, p.se**2, p.critical_value) for p in parts]).T
    shifted_variances = np.empty((2, len(parts)))
    for estimator, _, indices in group_by_estimator(fit, parts):
        for row, multiple in zip(shifted_variances, (-1.0, 1.0), strict=True):
            shifted_parts = compute_contributions(fit, members, multiple, estimator)
            row[indices] = [shifted_parts[index].se ** 2 for index in indices]
    sum_variances, difference_variances = shifted_variances
    # The bounds solve a·s² − 2·b·s + c = 0.
    a = raw_gap**2 - t**2 * (shifted_variances.mean(axis=0) - variances)
    b = raw_gap * estimates - t**2 * (sum_variances - difference_variances) / 4
    c = estimates**2 - t**2 * variances
    signs = np.array([[-1.0], [1.0]])
    with np.errstate(all="ignore"):
        bounds = (b + signs * np.sqrt(np.maximum(b**2 - a * c, 0))) / a
    return np.asarray(np.where(a <= 0, signs * np.inf, bounds).T)
