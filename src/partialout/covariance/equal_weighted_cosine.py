"""The equal-weighted cosine (EWC) long-run variance (Lazarus, Lewis, Stock and Watson, 2018).

Each low-frequency cosine contributes one degree of freedom. Unlike with Newey-West errors, the t
distribution therefore accounts for the sampling error of the long-run variance.
"""

import numpy as np

from partialout.covariance.base import HACEstimator, compute_sums_of_squares
from partialout.execution.blocks import FloatArray
from partialout.execution.reducers import GroupSums


class EqualWeightedCosine(HACEstimator):
    """The EWC covariance estimator, which allows for serial correlation.

    It projects the scores' sums by period on the lowest-frequency cosines, and estimates the
    variance from the mean of the squared projections.
    """

    name = "EWC"
    uses_hotelling_test = True

    @property
    def is_listed(self) -> bool:
        return self.structure.is_single_series

    @property
    def independent_unit_count(self) -> int:
        return self._cosine_count + 1

    @property
    def _cosine_count(self) -> int:
        period_count = self.structure.period_count
        return min(max(int(0.4 * period_count ** (2 / 3)), 1), period_count - 1)

    def compute_correction(self, rank: int) -> float:
        return self.structure.observation_count / (self.structure.observation_count - rank)

    def finalize_meat(self, meat: GroupSums, joint: bool) -> FloatArray:
        period_count = self.structure.period_count
        frequencies = np.arange(1, self._cosine_count + 1)
        spectrum = np.fft.rfft(meat.table.T, 2 * period_count)[:, frequencies]
        cosine_projections = (spectrum * np.exp(-0.5j * np.pi * frequencies / period_count)).real
        return compute_sums_of_squares(cosine_projections, joint) * (2 / max(self._cosine_count, 1))
