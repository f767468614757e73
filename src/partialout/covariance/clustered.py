"""CR1: Liang and Zeger's cluster-robust sandwich, with Stata's small-sample correction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from partialout.covariance.base import CovarianceEstimator, compute_sums_of_squares
from partialout.covariance.linear_estimates import (
    ClusterConcentration,
    CovarianceResult,
    LinearEstimates,
)
from partialout.execution.blocks import Block, FloatArray
from partialout.execution.reducers import GroupSums


class CR1(CovarianceEstimator):
    """The cluster-robust sandwich for one or two cluster variables."""

    name = "CR1"
    cluster_dimensions: ClassVar[tuple[int, ...]] = (1, 2)

    def compute_correction(self, rank: int) -> float:
        n, cluster_count = self.structure.observation_count, self.independent_unit_count
        return cluster_count / (cluster_count - 1) * (n - 1) / (n - rank)

    def compute_meat(self, block: Block, scores: FloatArray, joint: bool) -> tuple[GroupSums, ...]:
        """Return the sums of `scores` by cluster, for each array of `block.cluster_codes`."""
        code_and_count_pairs = zip(
            block.cluster_codes, self.structure.cluster_code_counts, strict=True
        )
        return tuple(
            GroupSums.from_codes(*code_and_count, scores) for code_and_count in code_and_count_pairs
        )

    def finalize_meat(self, meat: Sequence[GroupSums], joint: bool) -> FloatArray:
        """Return the uncorrected variances from `meat`, or the covariance matrix if `joint`.

        Two cluster variables use Cameron, Gelbach and Miller's formula: the sum of the two one-way
        variances, minus the variance for their intersection.
        """
        # A contiguous copy is summed in the same order as the default's screen, bit for bit.
        variances = [compute_sums_of_squares(sums.table.T.copy(), joint) for sums in meat]
        return variances[0] if len(variances) == 1 else variances[0] + variances[1] - variances[2]

    def compute_scores(self, block: Block, estimates: LinearEstimates) -> FloatArray:
        """Return the scores of `estimates` on `block`, shape (estimates, rows).

        For a primary estimate the shape is (2, rows): each row's share of the direction's weighted
        sum of squares, and then the scores. `build_result_from_meat` computes the
        `ClusterConcentration` from those shares.
        """
        if not estimates.is_primary:
            return super().compute_scores(block, estimates)
        shares_and_scores = estimates.evaluate_rows(block)
        weighted_direction = block.apply_weights(shares_and_scores[0])
        shares_and_scores[1] *= weighted_direction
        shares_and_scores[0] *= weighted_direction / estimates.bread[0]
        return shares_and_scores

    def build_result_from_meat(
        self, estimates: LinearEstimates, meat: Sequence[GroupSums]
    ) -> CovarianceResult:
        if not estimates.is_primary:
            return super().build_result_from_meat(estimates, meat)
        concentrations = tuple(
            ClusterConcentration.from_cluster_sums(cluster_sums.table[:, 0])
            for cluster_sums in meat[:2]
        )
        return replace(
            self.build_result(estimates, self.finalize_meat(meat, False)[1:]),
            concentrations=concentrations,
        )
