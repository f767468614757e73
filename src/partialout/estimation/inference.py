"""Inference for the adjusted and raw slopes under one covariance estimator."""

from collections.abc import Sequence
from dataclasses import replace

from partialout.covariance import (
    CovarianceEstimator,
    CovarianceResult,
    LinearEstimates,
    UndefinedSEReason,
)
from partialout.estimation.compute_budget import apply_compute_budget
from partialout.estimation.instrument_strength import InstrumentStrength
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.exceptions import PartialOutError
from partialout.records import record


@record()
class SlopeInference:
    """A solution's slope, with its standard error and interval under one covariance estimator.

    This class implements the OLS behavior. `IVSlopeInference` overrides the members that depend on
    the strength of the instruments.
    """

    solution: ModelSolution
    covariance_estimator: CovarianceEstimator
    slope: Slope
    covariance_result: CovarianceResult
    instrument_strength: InstrumentStrength | None = None
    """The strength of the instruments, if the estimator uses any."""

    def __post_init__(self) -> None:
        if self.slope.estimator is None:
            slope = replace(self.slope, estimator=self.covariance_estimator)
            object.__setattr__(self, "slope", slope)

    @property
    def undefined_se_reason(self) -> UndefinedSEReason | None:
        return self.covariance_result.undefined_se_reasons[0]

    @property
    def instrument_count(self) -> int:
        """The number of instrument columns that are not redundant; 0 for OLS."""
        return 0

    @property
    def has_reliable_residual(self) -> bool:
        """Whether the residuals estimate the errors well, as with OLS or strong instruments."""
        return True

    def compute_se_ratio(self, other: SlopeInference) -> float:
        """Return this slope's standard error divided by that of `other`; NaN if either is NaN."""
        return self.slope.se / other.slope.se

    def select_reported_slope(self, is_weak_iv_robust: bool) -> Slope:
        """Return the `Slope` to report to the user.

        This implementation ignores `is_weak_iv_robust` and returns `slope`. In the IV subclass,
        that flag selects the Anderson-Rubin p value and confidence set if the instruments are not
        strong.
        """
        return self.slope


def bind_covariance_estimator(
    solution: ModelSolution, covariance_type: type[CovarianceEstimator], lags: int | None = None
) -> tuple[ModelSolution, CovarianceEstimator]:
    """Instantiate `covariance_type` for `solution`, adding periods if it needs them.

    Returns:
        The solution, with periods if they were added, and the estimator.

    Raises:
        PartialOutError: If `covariance_type` needs a time column and the sample has none.
    """
    if covariance_type.needs_time:
        if solution.sample.time_column is None:
            raise PartialOutError(
                f"vcov {covariance_type.name} requires time. Set time to the column that orders "
                "the rows and, for panel data, set panel to the column of the units.",
                code="time_required",
            )
        solution = solution.with_sample(solution.sample.with_periods())
    return solution, covariance_type(solution.sample.structure, lags)


def infer_slope(
    solution: ModelSolution,
    covariance_type: type[CovarianceEstimator],
    level: float,
    lags: int | None = None,
    *,
    is_requested: bool = True,
) -> SlopeInference:
    """Return the inference for the slope of `solution` under `covariance_type`.

    `level` is the confidence level, and `lags` is the maximum lag of a HAC estimator. If
    `is_requested` is false, the computation is limited by `apply_compute_budget`, and raises
    `ComputeLimitError` if it would exceed that budget.
    """
    solution, estimator = bind_covariance_estimator(solution, covariance_type, lags)
    [inference] = infer_slopes(
        [solution], estimator if is_requested else apply_compute_budget(solution, estimator), level
    )
    return replace(inference, covariance_estimator=estimator)


def infer_slopes(
    solutions: Sequence[ModelSolution], estimator: CovarianceEstimator, level: float
) -> list[SlopeInference]:
    """Return the slope inference for each of `solutions`, which share their rows."""
    return solutions[0].estimator.infer_slopes(solutions, estimator, level)


def build_slope_estimates(
    solutions: Sequence[ModelSolution], estimator: CovarianceEstimator
) -> list[LinearEstimates]:
    """Return each solution's slope as input for `estimator.compute_covariances`.

    The first of `solutions` is marked as the primary estimate.
    """
    primary = solutions[0]
    return [
        solution.build_linear_estimates(estimator, is_primary=solution is primary)
        for solution in solutions
    ]


def build_slope(solution: ModelSolution, covariance: CovarianceResult, level: float) -> Slope:
    """Return `solution`'s slope with the standard error and df of `covariance`."""
    return Slope(solution.slope, float(covariance.se[0]), covariance.df[0], level)
