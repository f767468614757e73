"""Refits without single rows or groups, and the probability of their slope changes by chance.

Near the significance threshold, some unit changes the conclusion in any sample. A change is
therefore compared with those of a correct model. There, a unit with the share s of x's residual
variation changes the slope by t·√s standard errors of the refit, where t is Student's t.
"""

from contextlib import suppress
from dataclasses import dataclass
from math import inf, isnan, nan

import numpy as np
lazy from scipy.special import stdtr

from partialout.diagnostics.influence.compute import LeaveOneOutEstimates
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.fitting import refit_without_rows
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.execution.reducers import TopK

MIN_LEAVE_OUT_GROUPS = 5
"""With fewer groups, each one always determines much of the slope."""

_MAX_FLIP_PROBABILITY = 0.2  # A unit that also changes the significance needs less evidence.
_MAX_MOVE_PROBABILITY = 0.01
_DOMINANT_SHARE = 2 / 3
_MAX_SUMMED_SHARES = 10_000  # Smaller shares add a negligible amount to the probability.
_MAX_ROWS_FOR_EXTRA_REFITS = 50_000


@dataclass(frozen=True)
class UnitRefit:
    """The slope without the unit at `index` in a `LeaveOneOutEstimates`, and the cause."""

    index: int
    slope: Slope
    cause: str


def find_leave_out_clusters(fit: FittedModel) -> list[str]:
    """Return the cluster columns of the variance of `fit` that have enough groups to omit one."""
    return [
        variable.name
        for variable in fit.covariance_estimator.structure.cluster_variables
        if variable.cluster_count >= MIN_LEAVE_OUT_GROUPS
    ]


def refit_candidate_units(
    fit: FittedModel, leave_one_out: LeaveOneOutEstimates, by: str | None
) -> list[UnitRefit]:
    """Return a refit without each unit that may change the conclusion, the most influential first.

    The candidates change the slope most, change it most toward the significance threshold, or have
    the largest share, on which the standard error depends most.
    """
    is_small = fit.sample.row_count <= _MAX_ROWS_FOR_EXTRA_REFITS
    direction = np.sign(fit.slope) * (-1 if fit.adjusted_slope.is_significant else 1)
    changes = np.nan_to_num(direction * (leave_one_out.slopes_without - fit.slope), nan=-inf)
    indices = [
        *leave_one_out.rank_by_influence(fit.slope, 1),
        *TopK(3 if is_small else 1, changes, np.arange(len(changes))).payloads[0],
        *[leave_one_out.variation_shares.argmax()] * is_small,
    ]
    refits = []
    with fit.sample.verify_and_open_job():
        for index in dict.fromkeys(map(int, indices)):
            slope = Slope(leave_one_out.slopes_without[index], nan, nan, fit.settings.level)
            with suppress(PartialOutError):
                slope = refit_without_rows(fit, leave_one_out.unit_ids[[index]], by)
            cause = _classify_refit(fit, slope, leave_one_out, index)
            refits.append(UnitRefit(index, slope, cause))
    return refits


def has_significance_changed(slope: Slope, refit: Slope) -> bool:
    """Return whether both have a p value, and exactly one of `slope` and `refit` is significant."""
    return not isnan(slope.p + refit.p) and slope.is_significant != refit.is_significant


def _classify_refit(
    fit: FittedModel, refit: Slope, leave_one_out: LeaveOneOutEstimates, index: int
) -> str:
    """Return the cause in `verdicts.CAUSES` that describes the change from `fit` to `refit`."""
    slope = fit.adjusted_slope
    if isnan(refit.slope) or isnan(leave_one_out.slopes_without[index]):
        return "unit_identifies_slope"
    if isnan(slope.se):
        return "move_without_se"
    change = abs(refit.slope - slope.slope)

    def is_beyond_chance(max_probability: float) -> bool:
        scale = refit if refit.se > 0 else slope
        # By row, an outlier lowers the robust degrees of freedom, which must not excuse it.
        is_clustered = bool(fit.covariance_estimator.structure.cluster_variables)
        df = scale.df if is_clustered else max(fit.residual_df - 1, 1)
        return bool(
            refit.se == 0
            or leave_one_out.variation_shares[index] > _DOMINANT_SHARE
            or _compute_change_probability(leave_one_out, change / scale.se, df) < max_probability
        )

    if slope.is_significant and refit.is_significant and slope.slope * refit.slope < 0:
        return "unit_reverses_slope"
    is_flipped = has_significance_changed(slope, refit)
    if is_flipped and is_beyond_chance(_MAX_FLIP_PROBABILITY):
        return "unit_decides_significance"
    # An outlier inflates the fit's standard error as much as it changes the slope, which masks it.
    if change > slope.se or change > refit.se:
        return (
            "unit_moves_slope" if is_beyond_chance(_MAX_MOVE_PROBABILITY) else "few_effective_units"
        )
    return "borderline_without_unit" if is_flipped else "no_decisive_unit"


def _compute_change_probability(
    leave_one_out: LeaveOneOutEstimates, standardized_change: float, df: float
) -> float:
    """Return the probability that some unit of a correct model changes the slope this much.

    `standardized_change` is in standard errors of the refit, which have `df` degrees of freedom.
    """
    shares, counts = leave_one_out.variation_shares, leave_one_out.frequency_weights
    indices = TopK(_MAX_SUMMED_SHARES, shares, np.arange(len(shares))).payloads[0]
    indices = indices[shares[indices] > 0]
    tail_probabilities = 2 * stdtr(df, -standardized_change / np.sqrt(shares[indices]))
    return float(
        1 - np.prod((1 - tail_probabilities) ** (1 if counts is None else counts[indices]))
    )
