"""CR2: Bell and McCaffrey's (2002) bias-reduced cluster variance, and their degrees of freedom."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from partialout.covariance.base import CovarianceEstimator, compute_sums_of_squares
from partialout.covariance.cluster_blocks import ClusterHatData
from partialout.covariance.cluster_rows import ClusterGrouping
from partialout.covariance.linear_estimates import (
    ClusterConcentration,
    CovarianceResult,
    LinearEstimates,
    UndefinedSEReason,
)
from partialout.execution.blocks import BlockSource, FloatArray

_MAX_POOLED_CLUSTERS = 2_000  # `compute_pooled_df` bounds the terms of any smaller clusters.


class CR2(CovarianceEstimator):
    """Bell and McCaffrey's cluster-robust estimator, which corrects for each cluster's leverage.

    It uses Satterthwaite's degrees of freedom. Without clusters, its variance equals that of HC2.
    """

    name = "CR2"
    cluster_dimensions: ClassVar[tuple[int, ...]] = (0, 1)
    needs_hat_matrix = True
    uses_hotelling_test = True
    adjustment_power: ClassVar[float] = 0.5
    """The exponent p in (I − H_gg)^(−p), which multiplies each cluster's directions."""

    def collect_blocks(self, rows: BlockSource, estimates: LinearEstimates) -> ClusterHatData:
        """Collect the hat matrix's cluster blocks for `estimates` in one pass over `rows`."""
        code_counts = self.structure.cluster_code_counts
        grouping = (
            ClusterGrouping(lambda block: block.cluster_codes[0], code_counts[0])
            if code_counts
            else None
        )
        return ClusterHatData.from_rows(
            rows, self.structure.row_count, estimates, grouping, self.budget_fraction
        )

    def compute_covariances(
        self, rows: BlockSource, estimate_sets: Sequence[LinearEstimates]
    ) -> list[CovarianceResult]:
        return [self._compute_covariance(rows, estimates) for estimates in estimate_sets]

    def _compute_covariance(
        self, rows: BlockSource, estimates: LinearEstimates
    ) -> CovarianceResult:
        """Return the standard errors and degrees of freedom of `estimates`.

        The scores of all `estimates.components` are added, and each estimate gets its smallest
        degrees of freedom among them. For a clustered primary estimate, the result also has the
        `ClusterConcentration`.
        """
        component_scores = []
        undefined_masks = []
        component_dfs = []
        # Reversed so that `blocks` ends as the first component's.
        for component in reversed(estimates.components):
            blocks = self.collect_blocks(rows, component)
            adjusted_directions, is_essential = blocks.adjust_directions(self.adjustment_power)
            component_scores.append(
                blocks.compute_scores(adjusted_directions) * np.sqrt(blocks.repeat_counts)
            )
            undefined_masks.append(is_essential.any(axis=1))
            count = len(adjusted_directions)
            if estimates.has_pooled_df and count > 1:
                dfs = [self.compute_pooled_df(blocks, adjusted_directions)] * count
            elif estimates.has_shared_direction:
                dfs = [self.compute_adjusted_df(blocks, adjusted_directions[0])] * count
            else:
                dfs = [self.compute_adjusted_df(blocks, values) for values in adjusted_directions]
            component_dfs.append(dfs)
        reason: UndefinedSEReason = (
            "lone_cluster" if self.structure.cluster_variables else "leverage_one"
        )
        result = self.build_result(
            estimates,
            compute_sums_of_squares(np.sum(component_scores, axis=0), estimates.is_joint),
            [reason if is_undefined else None for is_undefined in np.any(undefined_masks, axis=0)],
            np.min(component_dfs, axis=0).tolist(),
        )
        if estimates.is_primary and self.structure.cluster_variables:
            cluster_direction_ss = blocks.sum_by_cluster(blocks.directions[0] ** 2)
            return replace(
                result,
                concentrations=(ClusterConcentration.from_cluster_sums(cluster_direction_ss),),
            )
        return result

    def compute_adjusted_df(self, blocks: ClusterHatData, adjusted_direction: FloatArray) -> float:
        """Return Satterthwaite's degrees of freedom for one `adjusted_direction`, shape (rows,).

        They are tr(B)² / tr(B²), where B is the covariance matrix of the clusters' adjusted scores
        under independent errors of equal variance. The result is capped at the number of clusters
        minus 1, and is never below 1.
        """
        squared_norms = blocks.sum_by_cluster(adjusted_direction**2)
        repeat_counts = blocks.repeat_counts
        loadings = blocks.compute_loadings(adjusted_direction)
        fitted_squared_norms = sum(map(_compute_squared_row_norms, loadings))
        main_loadings, dense_loadings = loadings
        if repeat_counts.max() > 1:
            main_loadings, dense_loadings = (
                loading * np.sqrt(repeat_counts)[:, None] for loading in loadings
            )
        squared_gram_norm = _compute_squared_gram_norm(main_loadings) + _compute_squared_gram_norm(
            dense_loadings
        )
        squared_gram_norm += 2 * float(np.square(main_loadings.T @ dense_loadings).sum())
        trace_of_square = (
            float(repeat_counts @ (squared_norms * (squared_norms - 2 * fitted_squared_norms)))
            + squared_gram_norm
        )
        df = (
            float(repeat_counts @ (squared_norms - fitted_squared_norms)) ** 2 / trace_of_square
            if trace_of_square > 1e-24
            else np.inf
        )
        return min(max(df, 1.0), max(self.independent_unit_count - 1, 1))

    def compute_pooled_df(self, blocks: ClusterHatData, adjusted_directions: FloatArray) -> float:
        """Return the df of the covariance matrix of q orthonormal estimates, for Hotelling's test.

        They are those of the Wishart matrix whose entries have the same total variance: q(q + 1) /
        Σ (tr(C)² + ‖C‖²) over clusters, where C has a cluster's products of the directions and the
        `adjusted_directions` (after Tipton and Pustejovsky, 2015). No rotation changes them.
        """
        count, directions = len(adjusted_directions), blocks.directions
        traces = blocks.sum_by_cluster(np.vecdot(adjusted_directions.T, directions.T))
        squared_norms = traces**2  # Exact for a single row, and otherwise an upper bound.
        if blocks.grouping is not None:
            for cluster in np.argsort(-traces)[:_MAX_POOLED_CLUSTERS]:
                rows = slice(*blocks.start_offsets[cluster : cluster + 2])
                products = adjusted_directions[:, rows] @ directions[:, rows].T
                squared_norms[cluster] = np.vdot(products, products)
        total_variance = max(float(blocks.repeat_counts @ (traces**2 + squared_norms)), 1e-24)
        df = count * (count + 1) / total_variance
        return min(max(df, 1.0), max(self.independent_unit_count - 1, 1))


class ApproximateCR2(CR2):
    """CR2 without the absorbed effects' leverage, for models that exceed the leverage limits."""

    uses_effect_leverages = False

    @property
    def label(self) -> str:
        return f"{super().label}, with approximate leverages"


def _compute_squared_row_norms(matrix: Any) -> Any:
    """Return the sum of squares of each row of `matrix`, which is dense or sparse."""
    if isinstance(matrix, np.ndarray):
        return np.einsum("ij,ij->i", matrix, matrix)
    return (matrix**2).sum(axis=1)


def _compute_squared_gram_norm(matrix: Any) -> float:
    """Return the squared Frobenius norm of M'M, which equals that of MM', for `matrix` M."""
    gram = matrix.T @ matrix if matrix.shape[0] > matrix.shape[1] else matrix @ matrix.T
    return float((gram**2).sum())
