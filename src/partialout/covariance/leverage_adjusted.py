"""MacKinnon and White's HC2 and HC3, which scale each residual by its row's leverage h."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from partialout.covariance.base import CovarianceEstimator
from partialout.covariance.hat_matrix import (
    EXACT_FIT_TOLERANCE,
    HIGH_LEVERAGE_TOLERANCE,
    MAX_RECOMPUTED_LEVERAGES,
    build_dummy_entries,
)
from partialout.covariance.linear_estimates import (
    CovarianceResult,
    LinearEstimates,
    UndefinedSEReason,
)
from partialout.execution.blocks import Block, BlockSource, FloatArray, IntArray
from partialout.execution.reducers import TopK

# A smaller share of a direction's sum of squares is rounding error.
_SHARE_TOLERANCE = 1e-26

type RecomputedLeverages = tuple[IntArray, FloatArray]
"""The sorted input indices of the high-leverage rows, and their accurate values of 1 − h."""


class LeverageAdjustedEstimator(CovarianceEstimator):
    """The base class of the sandwich estimators that adjust each residual for its row's leverage h.

    A subclass must override `compute_divisor`. Where cancellation makes 1 − h inaccurate, an extra
    pass recomputes it. A row with leverage 1 contributes nothing, and an estimate that depends on
    such a row has no standard error unless it `allows_exact_fit`.
    """

    needs_hat_matrix = True

    def compute_divisor(self, one_minus_leverage: FloatArray, rank: int) -> FloatArray:
        """Return the divisor of each residual in a block, shape (rows,).

        `one_minus_leverage` is 1 − h, which is positive. `rank` is the number of parameters.
        """
        raise NotImplementedError

    def compute_covariances(
        self, rows: BlockSource, estimate_sets: Sequence[LinearEstimates]
    ) -> list[CovarianceResult]:
        def compute_partial_result(
            estimates: LinearEstimates,
            recomputed_leverages: Sequence[RecomputedLeverages | None],
            block: Block,
        ) -> tuple[Any, ...]:
            component_results = (
                self._compute_adjusted_scores(block, *component_and_leverages)
                for component_and_leverages in zip(
                    estimates.components, recomputed_leverages, strict=True
                )
            )
            scores, exact_shares, candidate_rows = zip(*component_results, strict=True)
            return (
                self.compute_meat(block, sum(scores[1:], scores[0]), estimates.is_joint),
                sum(exact_shares),
                candidate_rows,
            )

        def summarize_block(block: Block) -> tuple[Any, ...]:
            return tuple(
                compute_partial_result(estimates, [None] * len(estimates.components), block)
                for estimates in estimate_sets
            )

        def finalize_result(
            estimates: LinearEstimates,
            meat: FloatArray,
            exact_shares: FloatArray,
            candidate_rows: Any,
        ) -> CovarianceResult:
            if any(candidate_rows):
                component_candidates = zip(estimates.components, candidate_rows, strict=True)
                recomputed_leverages = [
                    top_rows and _recompute_leverages(rows, component, top_rows)
                    for component, top_rows in component_candidates
                ]
                meat, exact_shares, _ = rows.reduce_blocks(
                    lambda block: compute_partial_result(estimates, recomputed_leverages, block),
                    "standard errors",
                )
            reasons: list[UndefinedSEReason | None] = [
                "leverage_one" if share > 1e-12 else None for share in exact_shares
            ]
            return self.build_result(
                estimates, self.finalize_meat(meat, estimates.is_joint), reasons
            )

        merged_results = rows.reduce_blocks(summarize_block, "standard errors")
        return [
            finalize_result(estimates, *merged_result)
            for estimates, merged_result in zip(estimate_sets, merged_results, strict=True)
        ]

    def _compute_adjusted_scores(
        self,
        block: Block,
        estimates: LinearEstimates,
        recomputed_leverages: RecomputedLeverages | None,
    ) -> tuple[FloatArray, FloatArray, TopK | None]:
        """Return the adjusted scores on `block`, the exact-fit shares, and the rows to recompute.

        The scores have shape (estimates, rows). The shares, shape (estimates,), are each
        direction's fraction of its sum of squares on exactly fitted rows. The last result has the
        rows whose 1 − h is inaccurate. It is None if there are none, or if `recomputed_leverages`
        is given.
        """
        assert estimates.hat_matrix is not None
        directions, residuals = estimates.evaluate_block(block)
        one_minus_leverage = 1 - estimates.hat_matrix.compute_leverages(block)
        exact_shares, candidate_rows = np.zeros(len(directions)), None
        if len(high_leverage_rows := np.flatnonzero(one_minus_leverage < HIGH_LEVERAGE_TOLERANCE)):
            weights = block.apply_weights(np.ones(len(block)))[high_leverage_rows]
            bread = estimates.bread_diagonal
            direction_shares = (
                weights
                * directions[:, high_leverage_rows] ** 2
                / np.where(bread > 0, bread, 1)[:, None]
            )
            # Unless it is recomputed below, 1 − h of 1e-10 or less is rounding error.
            one_minus_leverage[high_leverage_rows] *= one_minus_leverage[high_leverage_rows] > 1e-10
            if recomputed_leverages is None:
                candidate_rows = _select_high_leverage_rows(
                    estimates, block, high_leverage_rows, weights, direction_shares.max(axis=0)
                )
            else:
                matched_rows = high_leverage_rows[
                    np.isin(block.row_indices[high_leverage_rows], recomputed_leverages[0])
                ]
                one_minus_leverage[matched_rows] = recomputed_leverages[1][
                    np.searchsorted(recomputed_leverages[0], block.row_indices[matched_rows])
                ]
            is_exact = one_minus_leverage[high_leverage_rows] < EXACT_FIT_TOLERANCE
            exact_shares = direction_shares[:, is_exact].sum(axis=1)
            one_minus_leverage[high_leverage_rows[is_exact]] = 1.0
            residuals[:, high_leverage_rows[is_exact]] = 0.0
        directions *= block.apply_weights(
            residuals / self.compute_divisor(one_minus_leverage, estimates.rank)
        )
        return directions, exact_shares, candidate_rows


class HC2(LeverageAdjustedEstimator):
    """The sandwich with each residual divided by √(1 − h)."""

    name = "HC2"
    # Unclustered CR2 has the same variance and better degrees of freedom.
    is_listed = False

    def compute_divisor(self, one_minus_leverage: FloatArray, rank: int) -> FloatArray:
        return np.sqrt(one_minus_leverage)


class HC3(LeverageAdjustedEstimator):
    """The sandwich with each residual divided by 1 − h."""

    name = "HC3"

    def compute_divisor(self, one_minus_leverage: FloatArray, rank: int) -> FloatArray:
        return one_minus_leverage


def _select_high_leverage_rows(
    estimates: LinearEstimates,
    block: Block,
    high_leverage_rows: IntArray,
    weights: FloatArray,
    direction_shares: FloatArray,
) -> TopK | None:
    """Return up to `MAX_RECOMPUTED_LEVERAGES` of the `high_leverage_rows` of `block`, as a `TopK`.

    The rows with the largest `direction_shares` are kept. The payloads are their input indices,
    dummy indices, dummy values and basis values; the values are multiplied by the square roots of
    `weights`. Rows with a negligible share are excluded, and the result is None if no row remains.
    """
    hat_matrix = estimates.hat_matrix
    assert hat_matrix is not None and hat_matrix.fixed_effects is not None
    if not (is_relevant := direction_shares > _SHARE_TOLERANCE).any():
        return None
    high_leverage_rows = high_leverage_rows[is_relevant]
    root_weights = np.sqrt(weights[is_relevant])
    dummy_indices, dummy_values = build_dummy_entries(
        hat_matrix.fixed_effects.layout, block, high_leverage_rows
    )
    dummy_values *= root_weights
    columns = hat_matrix.evaluate_basis(block)[:, high_leverage_rows] * root_weights
    return TopK(
        MAX_RECOMPUTED_LEVERAGES,
        direction_shares[is_relevant],
        block.row_indices[high_leverage_rows],
        dummy_indices,
        dummy_values,
        columns,
    )


def _recompute_leverages(
    block_source: BlockSource, estimates: LinearEstimates, candidate_rows: TopK
) -> RecomputedLeverages:
    """Return the sorted input indices of `candidate_rows`, and 1 minus the leverage of each.

    The values are recomputed without cancellation, in one pass over `rows`.
    """
    assert estimates.hat_matrix is not None and estimates.hat_matrix.fixed_effects is not None
    row_indices, dummy_indices, dummy_values, columns = candidate_rows.payloads
    effect_sums = np.zeros(
        (estimates.hat_matrix.fixed_effects.layout.dummy_count, len(row_indices))
    )
    effect_sums[dummy_indices, np.arange(len(row_indices))] = dummy_values
    one_minus_leverage = estimates.hat_matrix.recompute_one_minus_leverage(
        block_source, effect_sums, columns, lambda block: block.row_indices == row_indices[:, None]
    )
    order = np.argsort(row_indices)
    return row_indices[order], one_minus_leverage[order]
