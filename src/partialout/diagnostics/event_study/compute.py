"""The joint test of an event study's pre-event gaps, and its average post-event gap."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan, nan

import numpy as np

from partialout.diagnostics.levels.compute import compute_level_contrasts
from partialout.estimation.event_timing import get_event_timing
from partialout.estimation.fitted_model import FittedModel, cache_per_fit
from partialout.estimation.slope import Slope


@dataclass(frozen=True)
class EventStudy:
    """The summary of the gaps from the reference time. Each index is into x's levels."""

    tested_indices: Sequence[int]
    """The pre-event times that have a standard error, in ascending order."""
    pre_event_p: float
    """The p value of the test that the gaps at `tested_indices` are all zero, or NaN."""
    is_bonferroni: bool
    """Whether `pre_event_p` is Bonferroni's bound, because the Wald test is undefined."""
    averaged_indices: Sequence[int]
    """The post-event times in `average_gap`, in ascending order."""
    average_gap: Slope
    """The mean of the gaps at `averaged_indices`, each weighted by its rows' total weight."""
    is_staggered: bool

    @property
    def has_pre_event_gap(self) -> bool:
        """Whether `pre_event_p` is significant at the fit's level."""
        return self.pre_event_p < 1 - self.average_gap.level


@cache_per_fit
def compute_event_study(fit: FittedModel) -> EventStudy | None:
    """Return the summary of `fit`, or None if it is not an event study.

    A time without a standard error is omitted from the test, and from the average unless no
    post-event time has one. Both are NaN unless the reference is a pre-event time.
    """
    if (timing := get_event_timing(fit)) is None:
        return None
    if fit.x_term.levels[0] not in timing.pre_levels:
        return EventStudy([], nan, False, [], _average_gaps(fit, []), timing.is_staggered)
    gaps = compute_level_contrasts(fit).adjusted
    index_by_level = {level: index for index, level in enumerate(fit.x_term.levels)}
    pre_indices, post_indices = (
        [i for i in map(index_by_level.get, levels) if i and not isnan(gaps[i].slope)]
        for levels in (timing.pre_levels, timing.post_levels)
    )
    tested_indices = [i for i in pre_indices if gaps[i].se >= 0]
    averaged_indices = [i for i in post_indices if gaps[i].se >= 0] or post_indices
    p = _test_gaps(fit, tested_indices) if tested_indices[1:] else nan
    is_bonferroni = isnan(p) and len(tested_indices) > 1
    if isnan(p) and tested_indices:
        p = min(min(gaps[i].p for i in tested_indices) * len(tested_indices), 1.0)
    average_gap = (
        gaps[averaged_indices[0]]
        if len(averaged_indices) == 1
        else _average_gaps(fit, averaged_indices)
    )
    return EventStudy(
        tested_indices, p, is_bonferroni, averaged_indices, average_gap, timing.is_staggered
    )


def _test_gaps(fit: FittedModel, level_indices: Sequence[int]) -> float:
    """Return the p value of the Wald test that the gaps at `level_indices` are all zero."""
    columns = [fit.x_term.columns[index - 1] for index in level_indices]
    estimates = fit.build_estimates(fit.compute_coefficient_directions(columns), joint=True)
    covariance = fit.compute_joint_covariance(estimates)
    return covariance.compute_wald_test(fit.regression.coefficients[columns]).p


def _average_gaps(fit: FittedModel, level_indices: Sequence[int]) -> Slope:
    """Return the row-weighted mean of the gaps at `level_indices`, or NaN if there are none."""
    if not level_indices:
        return Slope(nan, nan, nan, fit.adjusted_slope.level)
    columns = [fit.x_term.columns[index - 1] for index in level_indices]
    shares = fit.column_means[columns] / fit.column_means[columns].sum()
    direction = shares @ fit.compute_coefficient_directions(columns)
    [covariance] = fit.compute_covariances(fit.build_estimates(np.array([direction])))
    return fit.build_slopes([float(shares @ fit.regression.coefficients[columns])], covariance)[0]
