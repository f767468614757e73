"""The search for a small set of rows or groups whose removal changes the conclusion.

As in Broderick, Giordano and Meager, units are ranked by their individual effects on the slope. The
ranking only proposes a set; a set is reported once a refit without it confirms the change.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import isnan

import numpy as np

from partialout.diagnostics.influence.compute import LeaveOneOutEstimates
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.fitting import refit_without_rows
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray, IntArray
from partialout.execution.reducers import TopK

_MAX_REMOVED_SHARE = 0.05
_MAX_REMOVED_UNITS = 10_000
_MAX_BISECTION_ROWS = 50_000  # Up to this size, refits are cheap enough for bisection.

type FlipPredicate = Callable[[Slope], bool | None]
"""A test of whether a refit changed the conclusion; None if too many units were removed."""


@dataclass(frozen=True)
class InfluentialSet:
    """A set of rows or groups whose removal changes the slope's sign or its significance.

    `refit` is the slope estimate without the set, which confirms the change.
    """

    unit_ids: IntArray
    """Row indices in the input, or group codes, in descending order of influence."""
    refit: Slope
    """The slope estimate without the units in `unit_ids`."""
    _fit: FittedModel = field(repr=False)
    _group_column: str | None = field(repr=False)

    @property
    def rows(self) -> IntArray:
        """The zero-based input indices of the rows in the set, or of all rows of its groups.

        In a set of rows from a fit with `counts`, an index is repeated for each removed copy.
        """
        if self._group_column is None:
            return self.unit_ids
        by, unit_ids = self._group_column, self.unit_ids
        sample, _ = self._fit.sample.with_group_column(by)
        return sample.collect_arrays(
            lambda block: [block.row_indices[np.isin(block.extra_columns[by], unit_ids)]], "rows"
        )[0]


def compute_max_set_size(unit_count: int) -> int:
    """Return the maximum size of an influential set among `unit_count` rows or groups."""
    return min(
        max(int(_MAX_REMOVED_SHARE * unit_count), min(3, unit_count // 4), 1), _MAX_REMOVED_UNITS
    )


def find_influential_sets(
    fit: FittedModel, leave_one_out: LeaveOneOutEstimates, by: str | None, max_set_size: int
) -> tuple[InfluentialSet | None, InfluentialSet | None]:
    """Search for two sets whose removal changes the slope's sign and significance, respectively.

    Each set has at most `max_set_size` rows, or groups of the column `by`, and is None if the
    search finds none. `leave_one_out` ranks the candidates. Both sets are None if the slope of
    `fit` is 0, and the second is None if its p value is NaN.
    """
    slope, slope_sign = fit.adjusted_slope, np.sign(fit.slope)

    def search_for_set(
        change_sign: float, required_change: float, is_flipped: FlipPredicate
    ) -> InfluentialSet | None:
        slope_changes = change_sign * (leave_one_out.slopes_without - fit.slope)
        return _search_set_size(
            fit,
            by,
            *_select_removal_candidates(
                leave_one_out, slope_changes, max_set_size, required_change
            ),
            is_flipped,
        )

    def has_significance_changed(refit: Slope) -> bool | None:
        is_significant_reversal = refit.is_significant and refit.slope * slope_sign < 0
        return (
            None
            if isnan(refit.p) or is_significant_reversal
            else bool(refit.is_significant != slope.is_significant)
        )

    if not slope_sign:
        return None, None
    with fit.sample.verify_and_open_job():
        sign_flip = search_for_set(
            -slope_sign, abs(fit.slope), lambda refit: bool(refit.slope * slope_sign < 0)
        )
        if isnan(slope.p):
            return sign_flip, None
        distance_to_threshold = abs(abs(fit.slope) - slope.critical_value * slope.se)
        return sign_flip, search_for_set(
            -slope_sign if slope.is_significant else slope_sign,
            distance_to_threshold,
            has_significance_changed,
        )


def _select_removal_candidates(
    leave_one_out: LeaveOneOutEstimates,
    slope_changes: FloatArray,
    max_set_size: int,
    required_change: float,
) -> tuple[IntArray, int]:
    """Return the ids of the units to remove, and the predicted number of removals needed.

    The ids are those of up to `max_set_size` units with the largest positive `slope_changes`. With
    frequency weights, a row's id is repeated for each copy. The number is the length of the prefix
    predicted to change the slope by `required_change`; it exceeds the number of ids if removing all
    of them is predicted to be insufficient.
    """
    positive_indices = np.flatnonzero(slope_changes > 0)
    candidate_indices = TopK(
        max_set_size, slope_changes[positive_indices], positive_indices
    ).payloads[0]
    if leave_one_out.frequency_weights is not None:
        cumulative_counts = np.minimum(
            leave_one_out.frequency_weights[candidate_indices].cumsum(), max_set_size
        )
        candidate_indices = np.repeat(
            candidate_indices, np.diff(cumulative_counts, prepend=0).astype(np.intp)
        )
    # Joint removal also removes more of x's variation, which amplifies each unit's change.
    variation_shares = leave_one_out.variation_shares[candidate_indices]
    cumulative_changes = (
        slope_changes[candidate_indices] * (1 - variation_shares)
    ).cumsum() / np.maximum(1 - variation_shares.cumsum(), 1e-9)
    return leave_one_out.unit_ids[candidate_indices], int(
        np.searchsorted(cumulative_changes, required_change)
    ) + 1


def _search_set_size(
    fit: FittedModel, by: str | None, unit_ids: IntArray, set_size: int, is_flipped: FlipPredicate
) -> InfluentialSet | None:
    """Search for a short prefix of `unit_ids` whose removal makes `is_flipped` true of the refit.

    Return the shortest such prefix found as an `InfluentialSet`, or None. The prefix length starts
    near `set_size`, doubles until the conclusion changes, and is then bisected, in at most 12
    refits. Above `_MAX_BISECTION_ROWS` rows, the search stops at the first success or after two
    refits, and is skipped if `set_size` exceeds the number of ids.
    """
    can_bisect = fit.sample.row_count <= _MAX_BISECTION_ROWS
    if set_size > len(unit_ids) and not can_bisect:
        return None
    lower_bound, upper_bound = 0, None
    smallest_set = None
    set_size = min(set_size if can_bisect else set_size + set_size // 20, len(unit_ids))
    for _ in range(12 if can_bisect else 2):
        if set_size <= lower_bound:
            break
        removed_ids = unit_ids[:set_size]
        try:
            flip_status = is_flipped(refit := refit_without_rows(fit, removed_ids, by))
        except PartialOutError:  # The slope is unidentified without `removed_ids`.
            flip_status = None
        if flip_status:
            smallest_set = InfluentialSet(removed_ids, refit, fit, by)
            if not can_bisect:
                break
        lower_bound, upper_bound = (
            (set_size, upper_bound) if flip_status is False else (lower_bound, set_size)
        )
        set_size = (
            min(2 * set_size, len(unit_ids))
            if upper_bound is None
            else (lower_bound + upper_bound) // 2
        )
    return smallest_set
