"""The Newey-West and Driscoll-Kraay estimators for serial correlation, with Bartlett weights."""

import numpy as np

from partialout.covariance.base import HACEstimator, compute_sums_of_squares
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.execution.blocks import Block, FloatArray
from partialout.execution.reducers import GroupSums
from partialout.text_formatting import format_count

MAX_SCORE_CELLS = 200_000_000
"""The limit on units × periods × estimates, the number of sums that `NeweyWest` stores."""


class DriscollKraay(HACEstimator):
    """The Driscoll-Kraay estimator, which allows for serial and cross-sectional correlation.

    It sums the scores of all rows in each period, and applies a Bartlett kernel to the
    autocovariances of those sums.
    """

    name = "DK"
    accepts_lags = True

    @property
    def label(self) -> str:
        return (
            f"Driscoll-Kraay, over {format_count(self.max_lag, 'lag')} of "
            f"{self.structure.time_column}"
        )

    @property
    def is_listed(self) -> bool:
        # For a single series it equals Newey-West.
        return not self.structure.is_single_series

    @property
    def max_lag(self) -> int:
        """The number of lags: `lags`, or by default the floor of the period count's fourth root."""
        return int(self.structure.period_count**0.25) if self.lags is None else self.lags

    def compute_correction(self, rank: int) -> float:
        n, period_count = self.structure.observation_count, self.structure.period_count
        return period_count / (period_count - 1) * (n - 1) / (n - rank)

    def compute_kernel_weight(self, distance: float) -> float:
        """Return the Bartlett weight 1 − `distance`, for `distance` = lag / (`max_lag` + 1)."""
        return 1 - distance

    def finalize_meat(self, meat: GroupSums, joint: bool) -> FloatArray:
        """Return the kernel-weighted sum of the autocovariances of the scores in `meat`.

        `meat.table` has one row per period, or one per period and unit in period-major order.
        """
        scores, period_count = np.ascontiguousarray(meat.table.T), self.structure.period_count
        rows_per_period = scores.shape[1] // period_count
        long_run_variance = compute_sums_of_squares(scores, joint)
        for lag in range(1, min(self.max_lag, period_count - 1) + 1):
            later_scores = scores[:, lag * rows_per_period :]
            earlier_scores = scores[:, : -lag * rows_per_period]
            autocovariance = (
                later_scores @ earlier_scores.T
                if joint
                else np.vecdot(later_scores, earlier_scores)
            )
            long_run_variance += self.compute_kernel_weight(lag / (self.max_lag + 1)) * (
                autocovariance + autocovariance.T
            )
        return long_run_variance


class NeweyWest(DriscollKraay):
    """The estimator that treats each panel unit as a separate, independent time series.

    Without a panel column, it sums each period's rows, as `DriscollKraay` does.
    """

    name = "NW"

    @property
    def label(self) -> str:
        if self.structure.panel_column is None and not self.structure.is_single_series:
            return super().label  # Without units, each period's rows are summed together.
        panel_suffix = (
            f" within {self.structure.panel_column}" if self.structure.panel_column else ""
        )
        return (
            f"Newey-West, over {format_count(self.max_lag, 'lag')} of "
            f"{self.structure.time_column}{panel_suffix}"
        )

    @property
    def is_listed(self) -> bool:
        return self.structure.is_single_series or self.structure.panel_column is not None

    @property
    def max_lag(self) -> int:
        if self.lags is None and self.structure.is_single_series:
            return int(4 * (self.structure.period_count / 100) ** (2 / 9))
        return super().max_lag

    def compute_meat(self, block: Block, scores: FloatArray, joint: bool) -> GroupSums:
        if block.unit_codes is None or block.period_codes is None:
            return super().compute_meat(block, scores, joint)
        unit_count, period_count = self.structure.unit_count, self.structure.period_count
        if unit_count * period_count * len(scores) > MAX_SCORE_CELLS:
            raise ComputeLimitError(
                f"NW stores a sum for each unit, period and estimate, and {unit_count:,} units by "
                f"{period_count:,} periods exceeds its limit of {MAX_SCORE_CELLS:,}. Cluster by "
                f"{self.structure.panel_column} instead, which allows for every lag.",
                code="newey_west_limit",
            )
        return GroupSums.from_codes(
            block.period_codes * np.uint32(unit_count) + block.unit_codes,
            unit_count * period_count,
            scores,
        )
