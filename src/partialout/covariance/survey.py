"""The linearization variance for a stratified sample of units drawn with replacement.

With t the total score of a sampling unit, and n units in its stratum, the variance is the sum over
the strata of n/(n − 1) · Σ (t − the stratum's mean t)². A unit outside the estimation sample has
t = 0. In a stratum with one unit, t is centered on the mean of all units, which is 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from partialout.covariance.base import CovarianceEstimator, compute_sums_of_squares
from partialout.covariance.clustered import CR1
from partialout.covariance.linear_estimates import CovarianceResult, LinearEstimates, WaldTest
from partialout.execution.blocks import Block, BlockSource, FloatArray, SurveyDesign
from partialout.execution.reducers import GroupSums
from partialout.text_formatting import format_count

_CANCELLATION_TOLERANCE = 1e-12
"""The share of the uncentered variance below which the centered variance is rounding error."""


class SurveyEstimator(CR1):
    """The design-based sandwich, whose sampling units are the clusters or else the observations."""

    name = "survey"
    assumption_label = "The survey design"
    cluster_dimensions = (0, 1)
    needs_strata = True
    uses_hotelling_test = True

    @property
    def _design(self) -> SurveyDesign:
        assert self.structure.survey_design is not None
        return self.structure.survey_design

    @property
    def label(self) -> str:
        design = self._design
        stratum_text = (
            "1 stratum" if design.stratum_count == 1 else f"{design.stratum_count:,} strata"
        )
        return (
            f"design-based, from {format_count(design.unit_count, 'sampling unit')} in "
            f"{stratum_text} of {design.strata_column} ({design.df:,} df)"
        )

    @property
    def independent_unit_count(self) -> int:
        return self._design.df + 1

    def compute_correction(self, rank: int) -> float:
        return 1.0

    def compute_df(self, rank: int) -> float:
        return self._design.df

    def compute_meat(self, block: Block, scores: FloatArray, joint: bool) -> tuple[Any, ...]:
        """Return the sums of `scores` by cluster, as a 1-tuple.

        Without clusters, return the sums of `scores` by stratum, and the observations' sums of
        squares (or if `joint` their cross-products) with each stratum's factor n/(n − 1).
        """
        if block.cluster_codes:
            return super().compute_meat(block, scores, joint)
        assert block.stratum_codes is not None
        unit_counts = self._design.unit_counts
        scaled_scores = scores * _compute_score_scales(unit_counts[block.stratum_codes])
        return (
            GroupSums.from_codes(block.stratum_codes, len(unit_counts), scores),
            CovarianceEstimator.compute_meat(self, block, scaled_scores, joint),
        )

    def finalize_meat(self, meat: Sequence[Any], joint: bool) -> FloatArray:
        return self._center_within_strata(meat[0].table.T, meat[-1], joint)

    def _center_within_strata(self, totals: FloatArray, products: Any, joint: bool) -> FloatArray:
        """Return the variances, or the covariance matrix if `joint`, from the parts of the meat.

        `totals` has shape (estimates, clusters), or without clusters (estimates, strata). Only in
        that case is `products`, the second result of `compute_meat`, read.
        """
        unit_counts, stratum_by_cluster = self._design.unit_counts, self._design.stratum_by_cluster
        if stratum_by_cluster is not None:
            scales = _compute_score_scales(unit_counts[stratum_by_cluster])
            products = compute_sums_of_squares(totals * scales, joint)
            totals = GroupSums.from_codes(stratum_by_cluster, len(unit_counts), totals).table.T
        mean_scales = (unit_counts > 1) / np.sqrt(np.maximum(unit_counts - 1, 1))
        variances = products - compute_sums_of_squares(totals * mean_scales, joint)
        return np.where(abs(variances) > _CANCELLATION_TOLERANCE * abs(products), variances, 0.0)

    def compute_covariances(
        self, rows: BlockSource, estimate_sets: Sequence[LinearEstimates]
    ) -> list[CovarianceResult]:
        if not self.structure.cluster_variables:  # There is no `ClusterConcentration` to compute.
            estimate_sets = [replace(estimates, is_primary=False) for estimates in estimate_sets]
        results = super().compute_covariances(rows, estimate_sets)
        if self._design.df:
            return results
        return [
            replace(result, undefined_se_reasons=["no_design_df"] * len(result.se))
            for result in results
        ]

    def compute_equality_test(
        self, values: FloatArray, subpopulations: Sequence[tuple[BlockSource, LinearEstimates]]
    ) -> WaldTest:
        """Return the test that `values`, one estimate from each of `subpopulations`, are equal.

        A subpopulation is a pair of its rows and its estimate. They share the design, but no row.
        """

        def compute_group_meat(rows: BlockSource, estimate: LinearEstimates) -> tuple[Any, ...]:
            return rows.reduce_blocks(
                lambda block: self.compute_meat(block, self.compute_scores(block, estimate), False),
                "comparing",
            )

        meats = [compute_group_meat(*subpopulation) for subpopulation in subpopulations]
        totals = np.vstack([meat[0].table.T for meat in meats])
        has_clusters = bool(self.structure.cluster_variables)
        products = None if has_clusters else np.diag([meat[1][0] for meat in meats])
        contrasts = np.diff(np.eye(len(values)), axis=0)
        covariance = contrasts @ self._center_within_strata(totals, products, True) @ contrasts.T
        variances = covariance.diagonal()
        return CovarianceResult(
            np.sqrt(np.maximum(variances, 0)),
            [None if variance > 0 else "cancelled" for variance in variances],
            [self._design.df],
            covariance,
            self.uses_hotelling_test,
        ).compute_wald_test(contrasts @ values)


def _compute_score_scales(unit_counts: FloatArray) -> FloatArray:
    """Return √(n/(n − 1)) for each n in `unit_counts`, or 1 where n is 1."""
    return np.sqrt(unit_counts / np.maximum(unit_counts - 1, 1))
