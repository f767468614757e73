"""The base classes of the covariance estimators, which implement the sandwich formula."""

from collections.abc import Sequence
from math import nan
from typing import Any, ClassVar

import numpy as np

from partialout.covariance.linear_estimates import (
    CovarianceResult,
    LinearEstimates,
    UndefinedSEReason,
)
from partialout.execution.blocks import Block, BlockSource, FloatArray, SampleStructure
from partialout.execution.reducers import GroupSums
from partialout.records import record
from partialout.text_formatting import format_list


@record()
class CovarianceEstimator:
    """A covariance estimator for one sample; by default, the sandwich for independent rows.

    A subclass must define `name`. It may override `compute_correction`, and the summation of the
    scores: `compute_meat` for a block and `finalize_meat` for the merged result. An estimator that
    is not a sandwich overrides `compute_covariances`.

    To use leverages, subclass `LeverageAdjustedEstimator`: dividing the scores by 1 − h is silently
    inaccurate where h is 1 or near 1. To sum the scores by period, subclass `HACEstimator`.
    """

    structure: SampleStructure
    lags: int | None = None
    """The user's `lags` argument if the estimator `accepts_lags`; None selects the default."""
    budget_fraction: float = 1.0
    """The fraction of its time and memory limits that the estimator may use, if it has any."""

    name: ClassVar[str]
    """The value of `vcov` that selects the estimator."""
    aliases: ClassVar[tuple[str, ...]] = ()
    assumption_label: ClassVar[str] = "Independent rows"
    """The estimator's heading in the table of `uncertainty()`, if it has no cluster variable."""
    cluster_dimensions: ClassVar[tuple[int, ...]] = (0,)
    """The numbers of cluster variables that the estimator supports."""
    needs_time: ClassVar[bool] = False
    """Whether the estimator reads `Block.period_codes`, and so requires `time`."""
    needs_strata: ClassVar[bool] = False
    """Whether the estimator follows `SampleStructure.survey_design`, and so requires `strata`."""
    accepts_lags: ClassVar[bool] = False
    """Whether the estimator accepts the `lags` argument."""
    needs_hat_matrix: ClassVar[bool] = False
    """Whether the estimator reads `LinearEstimates.hat_matrix`.

    If so, users cannot request it for a model with instruments.
    """
    uses_effect_leverages: ClassVar[bool] = True
    """Whether the hat matrix includes the absorbed effects. Omitting them is an approximation."""
    uses_hotelling_test: ClassVar[bool] = False
    """Whether a joint test loses a degree of freedom for each estimate after the first."""
    is_classical: ClassVar[bool] = False
    """Whether the estimator assumes independent errors of equal variance."""

    @property
    def label(self) -> str:
        """The phrase that completes the sentence "Standard errors are ..." in printed results."""
        if self.structure.cluster_variables:
            return f"clustered by {format_list(self.structure.cluster_variables)}, {self.name}"
        return f"robust to unequal variances ({self.name})"

    @property
    def is_listed(self) -> bool:
        """Whether `uncertainty()` includes the estimator by default.

        False if it is unsuitable for this sample, or equivalent to another listed estimator.
        """
        return True

    @property
    def independent_unit_count(self) -> int:
        """The number of observations, clusters or periods that are assumed to be independent."""
        return min(
            [variable.cluster_count for variable in self.structure.cluster_variables]
            or [self.structure.observation_count]
        )

    def compute_correction(self, rank: int) -> float:
        """Return the small-sample factor that multiplies the variances, which is 1 by default.

        `rank` is the model's number of parameters, and is less than the observation count.
        """
        return 1.0

    def compute_df(self, rank: int) -> float:
        """Return the t distribution's degrees of freedom for a model with `rank` parameters."""
        is_grouped = self.needs_time or self.structure.cluster_variables
        return (
            self.independent_unit_count - 1
            if is_grouped
            else self.structure.observation_count - rank
        )

    def compute_meat(self, block: Block, scores: FloatArray, joint: bool) -> Any:
        """Return the mergeable contribution of `block` to the sandwich's meat.

        `scores` has shape (estimates, rows). By default the result is each estimate's sum of
        squared scores over the observations. If `joint`, it is the matrix of the scores'
        cross-products.
        """
        return compute_sums_of_squares(
            scores
            if block.frequency_weights is None
            else scores / np.sqrt(block.frequency_weights),
            joint,
        )

    def finalize_meat(self, meat: Any, joint: bool) -> FloatArray:
        """Return the uncorrected variances from the merged `meat`, shape (estimates,).

        If `joint`, return the covariance matrix, shape (estimates, estimates).
        """
        return np.asarray(meat)

    def compute_covariances(
        self, rows: BlockSource, estimate_sets: Sequence[LinearEstimates]
    ) -> list[CovarianceResult]:
        """Return a result for each of `estimate_sets`, computed in one pass over `rows`."""

        def compute_block_meats(block: Block) -> tuple[Any, ...]:
            return tuple(
                self.compute_meat(block, self.compute_scores(block, estimates), estimates.is_joint)
                for estimates in estimate_sets
            )

        return list(
            map(
                self.build_result_from_meat,
                estimate_sets,
                rows.reduce_blocks(compute_block_meats, "standard errors"),
                strict=False,
            )
        )

    def build_result_from_meat(self, estimates: LinearEstimates, meat: Any) -> CovarianceResult:
        """Return the result for `estimates` from the `meat` merged over all blocks."""
        return self.build_result(estimates, self.finalize_meat(meat, estimates.is_joint))

    def compute_scores(self, block: Block, estimates: LinearEstimates) -> FloatArray:
        """Return the scores, weight × direction × residual, on `block`, shape (estimates, rows).

        If `estimates` has an `extra_component`, its scores are added. They are rescaled so that
        they receive their own model's small-sample correction.
        """
        directions, residuals = estimates.evaluate_block(block)
        directions *= block.apply_weights(residuals)
        if estimates.extra_component is not None:
            extra_correction = self._compute_correction_or_one(estimates.extra_component)
            correction_ratio = extra_correction / self._compute_correction_or_one(estimates)
            directions += correction_ratio**0.5 * self.compute_scores(
                block, estimates.extra_component
            )
        return directions

    def build_result(
        self,
        estimates: LinearEstimates,
        variances: FloatArray,
        undefined_reasons: Sequence[UndefinedSEReason | None] | None = None,
        df: Sequence[float] | None = None,
    ) -> CovarianceResult:
        """Apply the small-sample correction to `variances`, and return the result for `estimates`.

        A standard error is NaN if there are too few observations or clusters, if its variance is
        negative or cancels to zero, or if it has an entry in `undefined_reasons`. Those entries are
        ignored if `estimates.allows_exact_fit`. `df` overrides `compute_df` for each estimate.
        """
        variances = variances * self._compute_correction_or_one(estimates)
        n = self.structure.observation_count
        estimate_variances = variances
        classical_variances = self.compute_classical_variances(estimates)
        if estimates.is_joint:
            estimate_variances = estimate_variances.diagonal()
            classical_variances = classical_variances.diagonal()
        common_reason: UndefinedSEReason | None = (
            "one_cluster" if self.independent_unit_count < 2 else None
        )
        if any(component.rank >= n for component in estimates.components):
            common_reason = "no_df"
        reasons: list[UndefinedSEReason | None] = [common_reason] * len(estimate_variances)
        if undefined_reasons and not (common_reason or estimates.allows_exact_fit):
            reasons = list(undefined_reasons)
        tolerances = 1e-20 * classical_variances
        for i in (estimate_variances < tolerances).nonzero()[0].tolist():
            is_cancelled = estimate_variances[i] > -tolerances[i]
            reasons[i] = reasons[i] or ("cancelled" if is_cancelled else "negative")
        standard_errors = np.sqrt(np.abs(estimate_variances))
        if any(reasons):
            standard_errors[list(map(bool, reasons))] = nan
        dfs = (
            [max(self.compute_df(estimates.rank), 0)] * len(standard_errors)
            if df is None
            else list(df)
        )
        covariance = variances if estimates.is_joint else None
        return CovarianceResult(standard_errors, reasons, dfs, covariance, self.uses_hotelling_test)

    def compute_classical_variances(self, estimates: LinearEstimates) -> FloatArray:
        """Return the variances under i.i.d. errors, with the shape of `estimates.bread`."""
        residual_df = max(self.structure.observation_count - estimates.rank, 1)
        variances = estimates.bread * (estimates.residual_squares / residual_df)
        return (
            variances
            if estimates.extra_component is None
            else variances + self.compute_classical_variances(estimates.extra_component)
        )

    def _compute_correction_or_one(self, estimates: LinearEstimates) -> float:
        """Return the small-sample factor for `estimates`, or 1 if it is undefined."""
        is_defined = (
            estimates.rank < self.structure.observation_count and self.independent_unit_count > 1
        )
        return self.compute_correction(estimates.rank) if is_defined else 1.0


class HACEstimator(CovarianceEstimator):
    """The base class of the estimators that allow for heteroskedasticity and autocorrelation.

    It sums the scores by period. A subclass must override `finalize_meat` to compute the variances
    from those sums.
    """

    assumption_label = "Errors that persist"
    needs_time = True

    @property
    def label(self) -> str:
        return f"robust to errors that persist over {self.structure.time_column} ({self.name})"

    @property
    def independent_unit_count(self) -> int:
        return self.structure.period_count

    def compute_meat(self, block: Block, scores: FloatArray, joint: bool) -> GroupSums:
        """Return the sums of `scores` by period; their `table` has shape (periods, estimates)."""
        assert block.period_codes is not None
        return GroupSums.from_codes(block.period_codes, self.structure.period_count, scores)


def compute_sums_of_squares(scores: FloatArray, joint: bool) -> FloatArray:
    """Return the sum of squares of each row of `scores`; if `joint`, all their cross-products."""
    return np.asarray(np.dot(scores, scores.T) if joint else np.vecdot(scores, scores))
