"""The variance under errors that follow a first-order autoregression, fitted by REML."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partialout.covariance.base import HACEstimator, compute_sums_of_squares
from partialout.covariance.hat_matrix import ComputeLimitError, build_dummy_entries
from partialout.covariance.linear_estimates import CovarianceResult, LinearEstimates
from partialout.execution.blocks import Block, BlockSource, FloatArray
from partialout.execution.reducers import GroupSums

MAX_PERIOD_CELLS = 20_000_000
"""The limit on periods × (regressors + estimates), the number of sums that `AR1` stores."""
_MAX_DUMMY_CELLS = 200_000  # Above this many periods × dummies, REML ignores the absorbed effects.
_MIN_RESIDUAL_PERIODS = 4
_GRID_SIZE = 200
# A large error in the estimate raises the fitted autocorrelation, which offsets most of its
# sampling error. With the whole spread in the df, a 5% test rejects about 1% of the time.
_SPREAD_WEIGHT = 0.25


class AR1(HACEstimator):
    """The estimator for errors whose means by period follow a first-order autoregression.

    Deviations from a period's mean are taken to be independent. The degrees of freedom allow for
    the sampling error of the autocorrelation.
    """

    name = "AR1"
    needs_hat_matrix = True
    uses_effect_leverages = False

    @property
    def label(self) -> str:
        return f"for errors that persist over {self.structure.time_column} (AR1)"

    @property
    def is_listed(self) -> bool:
        return self.structure.observation_count == self.structure.period_count

    def compute_covariances(
        self, rows: BlockSource, estimate_sets: Sequence[LinearEstimates]
    ) -> list[CovarianceResult]:
        results = []
        for estimates in estimate_sets:
            variances, dfs, scores = zip(
                *(self._compute_variances(rows, component) for component in estimates.components),
                strict=True,
            )
            df = np.min(dfs, axis=0).tolist()
            result = self.build_result(estimates, np.sum(variances, axis=0), df=df)
            max_scores = np.abs(scores).max(axis=0).tolist()
            results.append(replace(result, autocorrelation_scores=tuple(max_scores)))
        return results

    def _compute_variances(
        self, rows: BlockSource, estimates: LinearEstimates
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the variances, shaped like `estimates.bread`, and each estimate's df and score.

        The score is the autocorrelation over its standard error under independence.
        """
        structure, bread = self.structure, estimates.bread
        directions, residuals, regressors = self._sum_by_period(rows, estimates)
        model = AutoregressiveModel.from_regressors(regressors)
        residual_df = max(structure.observation_count - estimates.rank, 1)
        if model.residual_df < _MIN_RESIDUAL_PERIODS or not np.any(estimates.residual_squares):
            variances = bread * estimates.residual_squares / residual_df
            return variances, np.full(len(bread), residual_df), np.zeros(len(bread))
        rho, variances, df = model.estimate_variances(directions, residuals)
        scores = np.broadcast_to(rho * model.residual_df**0.5, len(bread))
        if estimates.is_joint:
            covariance = model.compute_covariance(directions, float(rho[0]))
            scales = np.sqrt(variances / np.maximum(covariance.diagonal(), 1e-300))
            variances = covariance * scales * scales[:, None]
        if structure.observation_count == structure.period_count:
            return variances, df, scores
        within_squares = estimates.residual_squares - np.vecdot(residuals, residuals)
        within_variances = (bread - compute_sums_of_squares(directions, estimates.is_joint)) * (
            np.maximum(within_squares, 0) / max(residual_df - model.residual_df, 1)
        )
        between, within = (
            np.maximum(part.diagonal() if estimates.is_joint else part, 1e-300)
            for part in (variances, within_variances)
        )
        share = between / (between + within)
        df = 1 / (share**2 / df + (1 - share) ** 2 / residual_df)
        return variances + within_variances, df, scores

    def _sum_by_period(self, rows: BlockSource, estimates: LinearEstimates) -> list[FloatArray]:
        """Return the directions, residuals and regressors, each of shape (variables, periods).

        An entry is a period's weighted sum divided by the square root of its total weight.
        """
        hat_matrix, period_count = estimates.hat_matrix, self.structure.period_count
        assert hat_matrix is not None and hat_matrix.layout is not None
        layout, estimate_count = hat_matrix.layout, len(estimates.bread)
        if period_count * (hat_matrix.column_count + estimate_count) > (
            self.budget_fraction * MAX_PERIOD_CELLS
        ):
            raise ComputeLimitError(
                f"AR1 stores a sum for each period, regressor and estimate, and {period_count:,} "
                f"periods exceed its limit of {MAX_PERIOD_CELLS:,} sums. Use EWC.",
                code="autoregression_limit",
            )
        cell_count = period_count * layout.dummy_count
        has_dummies = layout.dummy_count > 1 and cell_count <= _MAX_DUMMY_CELLS

        def summarize_block(block: Block) -> tuple[Any, ...]:
            assert block.period_codes is not None
            ones, dummy_sums = np.ones(len(block)), None
            columns = np.vstack(
                [estimates.evaluate_rows(block), hat_matrix.evaluate_basis(block), ones]
            )
            if has_dummies:
                indices, values = build_dummy_entries(layout, block, slice(None))
                cells = (indices * period_count + block.period_codes).ravel()
                dummy_sums = np.bincount(cells, block.apply_weights(values).ravel(), cell_count)
            sums = GroupSums.from_codes(block.period_codes, period_count, columns, block.weights)
            return sums, dummy_sums

        sums, dummy_sums = rows.reduce_blocks(summarize_block, "standard errors")
        table, root_weights = sums.table.T, np.sqrt(sums.table[:, -1])
        regressor_start = estimate_count + np.size(estimates.residual_squares)
        table[-1] /= np.linalg.norm(root_weights)
        if has_dummies:
            dummy_sums = dummy_sums.reshape(-1, period_count)
            norms = np.linalg.norm(dummy_sums / root_weights, axis=1, keepdims=True)
            table = np.vstack([table, dummy_sums / np.maximum(norms, 1e-300)])
        return np.split(table / root_weights, [estimate_count, regressor_start])


@dataclass(frozen=True)
class AutoregressiveModel:
    """A regression with AR(1) errors, on a grid of autocorrelations. It does not depend on y."""

    basis: FloatArray
    """An orthonormal basis of the regressors, shape (rank, periods)."""
    rho: FloatArray
    """The autocorrelations, equally spaced in their arcsine (Jeffreys' prior), shape (grid,)."""

    @classmethod
    def from_regressors(cls, regressors: FloatArray) -> AutoregressiveModel:
        """Build the model of `regressors`, shape (columns, periods), whose norms are at most 1."""
        _, singular_values, vectors = np.linalg.svd(regressors, full_matrices=False)
        # The likelihood's width is 1 / √periods, which the grid must resolve.
        grid_size = max(_GRID_SIZE, int(3 * regressors.shape[1] ** 0.5))
        angles = np.pi * ((np.arange(grid_size) + 0.5) / grid_size - 0.5)
        return cls(vectors[singular_values > 1e-6], np.sin(angles))

    @property
    def residual_df(self) -> int:
        return int(self.basis.shape[1] - self.basis.shape[0])

    def estimate_variances(
        self, directions: FloatArray, residuals: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each residual's autocorrelation, and each estimate's variance and df.

        `directions` and `residuals` have shape (estimates, periods), or one row that all estimates
        share. The log variance is averaged over the grid, weighted by the restricted likelihood.
        The df are those of a χ² variable whose log has `_SPREAD_WEIGHT` times that variance.
        """
        basis, rho, df = self.basis, self.rho[:, None], self.residual_df
        scales = np.maximum(np.linalg.norm(residuals, axis=1), 1e-150)
        residuals = residuals / scales[:, None]
        # With unit innovations, the inverse covariance is I − ρ·(lag + lead) + ρ²·(inner rows).
        products = self._apply_precision(basis, basis, np.inner)
        cross_products = self._apply_precision(basis, residuals, np.inner)
        residual_squares = self._apply_precision(residuals, residuals, np.vecdot) - np.vecdot(
            cross_products.mT, np.linalg.solve(products, cross_products).mT
        )
        log_squares = np.log(np.maximum(residual_squares, 1e-30))  # Shape (grid, residuals).
        log_determinants = np.linalg.slogdet(products)[1][:, None] - np.log1p(-(rho**2))
        log_likelihoods = -0.5 * (log_determinants + df * log_squares)
        weights = np.exp(log_likelihoods - log_likelihoods.max(axis=0))
        weights /= weights.sum(axis=0)
        norms = np.maximum(np.linalg.norm(directions, axis=1), 1e-150)
        spectra = np.abs(np.fft.rfft(directions / norms[:, None], 2 * basis.shape[1])) ** 2
        autocovariances = np.fft.irfft(spectra)[:, : basis.shape[1]]
        autocovariances[:, 1:] *= 2
        is_likely = weights.max(axis=1) > 1e-16
        rho, weights = rho[is_likely], weights[is_likely]
        inflations = np.vander(rho[:, 0], basis.shape[1], True) @ autocovariances.T / (1 - rho**2)
        log_variances = log_squares[is_likely] + np.log(np.maximum(inflations, 1e-30))
        mean_logs = (weights * log_variances).sum(axis=0)
        log_spread = (weights * (log_variances - mean_logs) ** 2).sum(axis=0)
        variances = np.exp(mean_logs) / df * (norms * scales) ** 2
        return (
            rho[:, 0] @ weights,
            variances,
            np.maximum(2 / (_SPREAD_WEIGHT * log_spread + 2 / df), 1.0),
        )

    def compute_covariance(self, directions: FloatArray, rho: float) -> FloatArray:
        """Return the covariance of `directions` times unit errors with autocorrelation `rho`."""
        period_count = directions.shape[1]
        lags = np.arange(2 * period_count)
        kernel = np.fft.rfft(rho ** np.minimum(lags, 2 * period_count - lags))
        smoothed = np.fft.irfft(np.fft.rfft(directions, 2 * period_count) * kernel)
        return np.asarray(directions @ smoothed[:, :period_count].T)

    def _apply_precision(self, left: FloatArray, right: FloatArray, multiply: Any) -> FloatArray:
        """Return `multiply(left, right)` under each inverse covariance, with the grid as axis 0."""
        lag_products = multiply(left[:, 1:], right[:, :-1]) + multiply(left[:, :-1], right[:, 1:])
        rho = self.rho.reshape(-1, *[1] * lag_products.ndim)
        inner_products = multiply(left[:, 1:-1], right[:, 1:-1])
        return np.asarray(multiply(left, right) - rho * lag_products + rho**2 * inner_products)
