"""The interface of a slope estimator: everything that differs between OLS and IV."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from partialout.covariance import CovarianceEstimator
from partialout.execution.blocks import FloatArray
from partialout.formula.model_spec import ModelSpec
from partialout.linalg.least_squares import Regression, RoundingTolerance
from partialout.linalg.projection import Projection
from partialout.sample import DesignTerm, Sample, TermRoles

# Lazy, because these modules import this one.
lazy from partialout.estimation.inference import SlopeInference
lazy from partialout.estimation.iv import IVEstimator
lazy from partialout.estimation.ols import OLSEstimator
lazy from partialout.estimation.solution import ModelSolution


class StageResiduals(NamedTuple):
    """The regressors and residuals of each stage of an estimator, used to compute deletion effects.

    OLS has one stage, whose regressors are the controls. IV has a second stage, which adds the
    instruments.
    """

    basis: FloatArray
    """The orthonormal combinations, shape (regressors, columns). Each stage uses a prefix."""
    regressor_counts: list[int]
    """For each stage, the number of leading rows of `basis` that it uses as regressors."""
    residuals: FloatArray
    """Each stage's residuals of x and of the model's residual, shape (2 × stages, columns)."""


class SlopeEstimator(ABC):
    """The abstract base class of the slope estimators, OLS and two-stage least squares.

    Instances are stateless. Each `ModelSolution` stores the one that solved it as `estimator`.
    """

    has_leverages: ClassVar[bool]
    """Whether the hat matrix of the regressors gives exact leave-one-out residuals."""
    is_least_squares: ClassVar[bool]
    """Whether the residual is orthogonal to x and to every control, as in least squares."""
    has_first_stage: ClassVar[bool]
    """Whether `Regression.x_residual` is that of x's fitted values, instead of x itself."""
    has_wald_interval: ClassVar[bool]
    """Whether the reported interval is always the slope ± a multiple of its standard error."""

    def supports_covariance(self, covariance_type: type[CovarianceEstimator]) -> bool:
        """Return whether a user may request `covariance_type` for a slope of this estimator."""
        return self.has_leverages or not covariance_type.needs_hat_matrix

    @abstractmethod
    def validate_x_term(self, term: DesignTerm) -> None:
        """Raise if `term` has columns for which this estimator cannot estimate one slope."""

    @abstractmethod
    def solve(
        self, sample: Sample, projection: Projection, tolerance: RoundingTolerance
    ) -> Regression:
        """Return the regression of `sample`'s outcome, or raise if the slope is not identified."""

    @abstractmethod
    def infer_slopes(
        self,
        solutions: Sequence[ModelSolution],
        covariance_estimator: CovarianceEstimator,
        level: float,
    ) -> list[SlopeInference]:
        """Return the inference for the slope of each of `solutions`, which share their rows.

        The standard errors come from `covariance_estimator`, and the intervals have the confidence
        level `level`. The first solution is marked as the primary estimate; see
        `LinearEstimates.is_primary`.
        """

    @abstractmethod
    def solve_stage(self, solution: ModelSolution, outcome: DesignTerm) -> ModelSolution | None:
        """Return the OLS regression of `outcome` on an instrument and `solution`'s covariates.

        That is the first stage for x and the reduced form for y.
        An estimator without stages returns None.
        """

    @abstractmethod
    def solve_ols(self, solution: ModelSolution) -> ModelSolution:
        """Return the OLS solution with the same outcome, x, covariates and rows as `solution`."""

    @abstractmethod
    def compute_stage_residuals(self, solution: ModelSolution) -> StageResiduals:
        """Return the residuals from which the slope is recomputed after deleting rows."""

    @abstractmethod
    def compute_slope_denominator(self, solution: ModelSolution) -> float:
        """Return the denominator of the slope: the weighted sum of x times a residualized column.

        That column is x itself for OLS and the instrument for IV, residualized on the covariates.
        The result is NaN if the instruments have more than one column.
        """


def select_estimator(spec: ModelSpec | TermRoles) -> SlopeEstimator:
    """Return the IV estimator if `spec` has instruments, and otherwise the OLS estimator."""
    return IVEstimator() if spec.instruments else OLSEstimator()
