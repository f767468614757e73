"""The classical covariance estimator: the residual variance times the bread."""

from collections.abc import Sequence

from partialout.covariance.base import CovarianceEstimator
from partialout.covariance.linear_estimates import CovarianceResult, LinearEstimates
from partialout.execution.blocks import BlockSource


class ClassicalEstimator(CovarianceEstimator):
    """The estimator for independent errors of equal variance. It needs no pass over the rows."""

    name = "iid"
    aliases = ("classical",)
    is_classical = True

    @property
    def label(self) -> str:
        return "classical"

    def compute_covariances(
        self, rows: BlockSource, estimate_sets: Sequence[LinearEstimates]
    ) -> list[CovarianceResult]:
        return [
            self.build_result(estimates, self.compute_classical_variances(estimates))
            for estimates in estimate_sets
        ]
