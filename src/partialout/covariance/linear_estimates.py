"""The input and result types of the covariance estimators.

An estimate that is linear in y is the sum of w·d·y over the rows, for weights w and a *direction*
d. For the slope, d is the residualized x divided by its sum of squares. With residual e, w·d·e is
the row's *score*.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import inf, nan
from typing import Any, Literal

import numpy as np
lazy from scipy.special import fdtrc

from partialout.covariance.hat_matrix import HatMatrix
from partialout.execution.blocks import Block, FloatArray
from partialout.linalg.projection import LinearCombination
from partialout.records import record

type UndefinedSEReason = Literal[
    "no_df", "no_design_df", "one_cluster", "leverage_one", "lone_cluster", "negative", "cancelled"
]
"""The reason why an estimate has no standard error."""


@record()
class LinearEstimates:
    """Estimates of one model that are linear in y, described by their directions and residuals."""

    evaluate_rows: Callable[[Block], FloatArray]
    """Returns a new array with each estimate's direction on a block, and then the residuals.

    Its shape is (estimates + 1, rows), or (2 × estimates, rows) with one residual per estimate.
    """
    bread: FloatArray
    """The directions' weighted sums of squares, shape (estimates,).

    To request covariances too, their cross-products, shape (estimates, estimates).
    """
    residual_squares: float | FloatArray
    """The residual's weighted sum of squares; with several residuals, shaped like `bread`."""
    rank: int
    """The number of parameters K in the small-sample corrections."""
    hat_matrix: HatMatrix | None = None
    """The model's hat matrix, if the estimator `needs_hat_matrix`."""
    extra_component: LinearEstimates | None = None
    """A second error component of these estimates, from another regression on the same rows."""
    is_primary: bool = False
    """Whether to compute the `ClusterConcentration` too. Valid only for a single estimate."""
    allows_exact_fit: bool = False
    """Whether the contribution of exactly fitted rows or clusters is treated as fixed.

    If False, an estimator that `needs_hat_matrix` gives no standard error for an estimate that
    depends on such rows.
    """
    model: Any = None
    """The `ModelSolution` whose rank and hat matrix apply to the estimates.

    With it, automatic selection gives each estimate its own estimator. Without it, they take the
    estimator of the fit's slope.
    """
    is_slope: bool = False
    """Whether each estimate is the slope of `model`, possibly under another contrast of x."""
    has_pooled_df: bool = False
    """Whether CR2 gives these orthonormal, joint estimates the df of their covariance matrix."""
    has_shared_direction: bool = False
    """Whether all estimates have the same direction, and differ only in their residuals."""

    @property
    def bread_diagonal(self) -> FloatArray:
        """Each direction's weighted sum of squares, shape (estimates,), whether or not joint."""
        return self.bread.diagonal() if self.is_joint else self.bread

    def get_worker_state(self) -> dict[str, object]:
        """Return the state to pickle for a worker, which does not need `model`."""
        return vars(self) | {"model": None}

    def without_covariances(self) -> LinearEstimates:
        """Return the same estimates, requesting only their variances."""
        if not self.is_joint:
            return self
        extra_component = self.extra_component and self.extra_component.without_covariances()
        return replace(self, bread=self.bread.diagonal(), extra_component=extra_component)

    def take(self, indices: Sequence[int]) -> LinearEstimates:
        """Return the estimates at `indices` of a set that is not joint."""
        count, indices, evaluate_rows = len(self.bread), list(indices), self.evaluate_rows
        residual_squares, row_indices = self.residual_squares, [*indices, count]
        if isinstance(residual_squares, np.ndarray):
            residual_squares = residual_squares[indices]
            row_indices = [*indices, *(count + index for index in indices)]
        return replace(
            self,
            evaluate_rows=(
                evaluate_rows.transform(np.eye(len(evaluate_rows.matrix))[row_indices])
                if isinstance(evaluate_rows, LinearCombination)
                else lambda block: evaluate_rows(block)[row_indices]
            ),
            bread=self.bread[indices],
            residual_squares=residual_squares,
            extra_component=self.extra_component and self.extra_component.take(indices),
        )

    def transform(self, matrix: FloatArray) -> LinearEstimates:
        """Return the combinations `matrix` @ estimates of a joint set with a single residual."""
        evaluate_rows = self.evaluate_rows
        row_matrix = np.zeros((len(matrix) + 1, matrix.shape[1] + 1))
        row_matrix[:-1, :-1], row_matrix[-1, -1] = matrix, 1.0
        return replace(
            self,
            evaluate_rows=(
                evaluate_rows.transform(row_matrix)
                if isinstance(evaluate_rows, LinearCombination)
                else lambda block: row_matrix @ evaluate_rows(block)
            ),
            bread=matrix @ self.bread @ matrix.T,
            extra_component=self.extra_component and self.extra_component.transform(matrix),
        )

    @property
    def is_joint(self) -> bool:
        """Whether the covariances are requested in addition to the variances."""
        return self.bread.ndim == 2

    @property
    def components(self) -> list[LinearEstimates]:
        """This object, followed by its chain of `extra_component` objects."""
        return [self] if self.extra_component is None else [self, *self.extra_component.components]

    def evaluate_block(self, block: Block) -> tuple[FloatArray, FloatArray]:
        """Return the directions, shape (estimates, rows), and the residuals on `block`.

        The residuals have shape (1, rows) or (estimates, rows).
        """
        directions_and_residuals = self.evaluate_rows(block)
        return directions_and_residuals[: len(self.bread)], directions_and_residuals[
            len(self.bread) :
        ]


@record()
class ClusterConcentration:
    """How evenly the clusters (or rows) share the variation that determines an estimate."""

    effective_count: float
    """The number of equal clusters with the same concentration: 1 / Σ share²."""
    cluster_count: int
    """The number of clusters with a nonzero share."""

    @classmethod
    def from_cluster_sums(cls, cluster_sums: FloatArray) -> ClusterConcentration:
        """Compute the concentration from each cluster's weighted sum of squared directions."""
        shares = cluster_sums / cluster_sums.sum()
        return cls(1 / float(shares @ shares), int(np.count_nonzero(shares)))


@record()
class WaldTest:
    """An F test that several estimates are all zero. `f` is NaN if the test is undefined."""

    f: float
    df: tuple[int, float]
    estimator: Any = None
    """The `CovarianceEstimator` if it was selected automatically; otherwise None."""

    @property
    def p(self) -> float:
        """The p-value: the upper tail probability of `f` under the F distribution with `df`."""
        return float(fdtrc(*self.df, self.f))


@record()
class CovarianceResult:
    """The standard errors, degrees of freedom and covariances of a `LinearEstimates`."""

    se: FloatArray
    """The standard errors, shape (estimates,); NaN where `undefined_se_reasons` has a reason."""
    undefined_se_reasons: list[UndefinedSEReason | None]
    df: list[float]
    """The degrees of freedom of each estimate's t statistic."""
    covariance: FloatArray | None = None
    """The covariance matrix if `LinearEstimates.is_joint`, otherwise None."""
    uses_hotelling_test: bool = False
    """Whether a joint test loses a degree of freedom for each estimate after the first."""
    concentrations: tuple[ClusterConcentration, ...] = ()
    """Each cluster variable's concentration, for a primary estimate; otherwise empty."""
    estimators: tuple[Any, ...] = ()
    """The `CovarianceEstimator` of each estimate if it was selected automatically; else empty."""
    joint: CovarianceResult | None = None
    """The source of `covariance` and of the Wald test, if each `se` has its own estimator."""
    autocorrelation_scores: tuple[float, ...] = ()
    """Under AR1, each estimate's absolute autocorrelation over its standard error; else empty."""

    def iter_estimates(self) -> Iterator[CovarianceResult]:
        """Yield a separate result for each estimate, without covariances."""
        for i, (reason, df) in enumerate(zip(self.undefined_se_reasons, self.df, strict=True)):
            scores = self.autocorrelation_scores[i : i + 1]
            yield CovarianceResult(
                self.se[i : i + 1], [reason], [df], autocorrelation_scores=scores
            )

    def compute_f_scale_and_df(self, estimate_count: int) -> tuple[float, float]:
        """Return the F statistic's multiplier and denominator degrees of freedom, for a joint test.

        The test covers `estimate_count` estimates. The result is 1 and the smallest entry of `df`,
        unless Hotelling's adjustment applies and reduces both. Return (NaN, 0) if that adjustment
        leaves too few degrees of freedom.
        """
        df = min(self.df)
        if not self.uses_hotelling_test or estimate_count == 1:
            return 1.0, df
        return (
            ((df - estimate_count + 1) / df, df - estimate_count + 1)
            if df > estimate_count
            else (nan, 0)
        )

    def compute_wald_test(self, estimates: FloatArray) -> WaldTest:
        """Return the F test that all `estimates`, shape (estimates,), are zero.

        The statistic is NaN if a standard error is undefined, the covariance matrix is singular, or
        there are too few degrees of freedom. A standard error of 0 makes it infinite, unless all
        estimates and standard errors are 0, which gives NaN.
        """
        if self.joint is not None:
            return self.joint.compute_wald_test(estimates)
        assert self.covariance is not None
        scale, df = self.compute_f_scale_and_df(len(estimates))
        # Standard errors of 0 give an infinite F, unless the estimates are all 0 too.
        f_statistic = (
            nan if any(self.undefined_se_reasons) or not (estimates.any() or self.se.any()) else inf
        )
        if f_statistic == inf and len(estimates) == 1 and self.se[0]:
            f_statistic = float((estimates[0] / self.se[0]) ** 2)
        elif f_statistic == inf and self.se.all():
            eigenvalues, eigenvectors = np.linalg.eigh(self.covariance / self.se / self.se[:, None])
            is_invertible = eigenvalues[0] >= 1e-11 * eigenvalues[-1]
            f_statistic = (
                float(np.mean((estimates / self.se @ eigenvectors) ** 2 / eigenvalues))
                if is_invertible
                else nan
            )
        return WaldTest(f_statistic * scale, (len(estimates), df), *self.estimators[:1])
