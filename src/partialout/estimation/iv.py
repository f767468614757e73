"""Two-stage least squares, with the strength of the instruments."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import nan

import numpy as np

from partialout.covariance import CovarianceEstimator, CovarianceResult, LinearEstimates
from partialout.estimation import collinearity
from partialout.estimation.covariates import Covariate
from partialout.estimation.estimator import SlopeEstimator, StageResiduals
from partialout.estimation.inference import SlopeInference, build_slope, build_slope_estimates
from partialout.estimation.instrument_strength import InstrumentStrength
from partialout.estimation.ols import OLSEstimator
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.linalg.least_squares import (
    OrthonormalBasis,
    Regression,
    RoundingTolerance,
    orthogonalize_columns,
)
from partialout.linalg.projection import Projection
from partialout.linalg.two_stage_least_squares import solve_two_stage_least_squares
from partialout.records import record
from partialout.sample import DesignTerm, Sample


@record()
class IVSlopeInference(SlopeInference):
    """The inference for an instrumented slope, which depends on the instruments' strength."""

    instrument_strength: InstrumentStrength

    @property
    def instrument_count(self) -> int:
        return self.instrument_strength.instrument_count

    @property
    def has_reliable_residual(self) -> bool:
        return self.instrument_strength.is_strong

    def compute_se_ratio(self, other: SlopeInference) -> float:
        if (
            not self.instrument_strength.is_strong
            and other.instrument_strength
            and other.instrument_strength.first_stage_f > 0
        ):
            return self.instrument_strength.compute_max_se_ratio(other.instrument_strength)
        return super().compute_se_ratio(other)

    def select_reported_slope(self, is_weak_iv_robust: bool) -> Slope:
        if is_weak_iv_robust and not self.undefined_se_reason:
            slope = self.instrument_strength.apply_robust_test(self.slope)
            return replace(slope, estimator=self.covariance_estimator)
        return self.slope


class IVEstimator(SlopeEstimator):
    """Two-stage least squares, for one endogenous column and any number of instruments."""

    has_leverages = False
    is_least_squares = False
    has_first_stage = True
    has_wald_interval = False

    def validate_x_term(self, term: DesignTerm) -> None:
        if len(term.columns) > 1:
            raise PartialOutError(
                f"{term.label} makes {len(term.columns)} columns, and only one can be "
                "instrumented. Select two of its levels with where, or for several instrumented "
                "columns use pyfixest.",
                code="multiple_endogenous_terms",
            )

    def solve(
        self, sample: Sample, projection: Projection, tolerance: RoundingTolerance
    ) -> Regression:
        ols_regression = OLSEstimator().solve(sample, projection, tolerance)
        columns = [
            *ols_regression.control_basis.independent_columns,
            *(column for term in sample.roles.instruments for column in term.columns),
        ]
        basis = orthogonalize_columns(projection.r_factor, columns, tolerance)
        y_index = sample.roles.outcomes[0].columns[0]
        if (
            regression := solve_two_stage_least_squares(
                projection.r_factor, ols_regression, basis, y_index, tolerance
            )
        ) is None:
            raise collinearity.make_collinear_instrument_error(
                sample, projection, basis.redundant_combinations
            )
        return regression

    def infer_slopes(
        self,
        solutions: Sequence[ModelSolution],
        covariance_estimator: CovarianceEstimator,
        level: float,
    ) -> list[SlopeInference]:
        estimates = build_slope_estimates(solutions, covariance_estimator)
        stages = [_build_stage_estimates(solution, covariance_estimator) for solution in solutions]
        estimates += [estimate for stage_estimates, _ in stages for estimate in stage_estimates]
        covariance_results = covariance_estimator.compute_covariances(
            solutions[0].sample, estimates
        )
        stage_covariances = iter(covariance_results[len(solutions) :])
        return [
            IVSlopeInference(
                solution,
                covariance_estimator,
                build_slope(solution, slope_covariance, level),
                slope_covariance,
                InstrumentStrength(
                    solution.slope,
                    coefficients,
                    _allow_exact_first_stage(next(stage_covariances)),
                    level,
                    covariance_estimator.is_classical,
                    next(stage_covariances) if len(stage_estimates) > 1 else None,
                ),
            )
            for solution, slope_covariance, (stage_estimates, coefficients) in zip(
                solutions, covariance_results, stages, strict=False
            )
        ]

    def solve_stage(self, solution: ModelSolution, outcome: DesignTerm) -> ModelSolution:
        """Regress `outcome` on one instrument, with the later instruments as additional controls.

        That instrument is the first that is not collinear with the covariates and the later
        instruments.
        """

        def solve_on_instrument(
            focal_instrument: DesignTerm, other_instruments: list[DesignTerm]
        ) -> ModelSolution:
            covariates = [
                *solution.covariates,
                *(Covariate(term.label, (term,)) for term in other_instruments),
            ]
            return solution.solve_submodel(
                covariates, outcome=outcome, focal=focal_instrument, instruments=()
            )

        instrument, *other_instruments = solution.instruments
        while other_instruments:
            with suppress(PartialOutError):
                return solve_on_instrument(instrument, other_instruments)
            instrument, *other_instruments = other_instruments
        return solve_on_instrument(instrument, [])

    def solve_ols(self, solution: ModelSolution) -> ModelSolution:
        return solution.solve_submodel(instruments=())

    def compute_stage_residuals(self, solution: ModelSolution) -> StageResiduals:
        regression, r_factor = solution.regression, solution.projection.r_factor
        control_basis, basis = regression.control_basis, _get_first_stage_basis(solution)
        residuals_after_controls = np.array(
            [control_basis.compute_residual(r_factor, solution.x_index)[0], regression.residual]
        )
        residuals_after_instruments = (
            residuals_after_controls
            - residuals_after_controls @ r_factor.T @ basis.vectors.T @ basis.combinations
        )
        regressor_counts = [len(control_basis.independent_columns), len(basis.independent_columns)]
        return StageResiduals(
            basis.combinations,
            regressor_counts,
            np.vstack([residuals_after_controls, residuals_after_instruments]),
        )

    def compute_slope_denominator(self, solution: ModelSolution) -> float:
        if sum(len(term.columns) for term in solution.instruments) > 1:
            return nan
        instrument = solution.instruments[0]
        first_stage = solution.solve_submodel(
            outcome=solution.x_term, focal=instrument, instruments=()
        )
        return first_stage.slope * first_stage.regression.x_residual_ss


def _allow_exact_first_stage(result: CovarianceResult) -> CovarianceResult:
    """Return the stages' covariance `result`, with a standard error of 0 where x's has cancelled.

    That happens if an instrument determines x in its rows, as at a site with full compliance.
    """
    if "cancelled" not in (reasons := result.undefined_se_reasons):
        return result
    is_exact = [
        i >= len(reasons) // 2 and reason == "cancelled" for i, reason in enumerate(reasons)
    ]
    return replace(
        result,
        se=np.where(is_exact, 0.0, result.se),
        undefined_se_reasons=[None if is_exact[i] else reason for i, reason in enumerate(reasons)],
    )


def _get_first_stage_basis(solution: ModelSolution) -> OrthonormalBasis:
    basis = solution.regression.first_stage_basis
    assert basis is not None
    return basis


def _build_stage_estimates(
    solution: ModelSolution, covariance_estimator: CovarianceEstimator
) -> tuple[list[LinearEstimates], FloatArray]:
    """Regress the structural residual and x on the orthonormalized instruments of `solution`.

    For any hypothesized slope β, the coefficients of y − βx on the instruments are a linear
    combination of these two sets of coefficients, as the Anderson-Rubin test requires.

    Returns:
        The coefficients as `LinearEstimates` for `covariance_estimator`, and their values, shape
        (2 × instruments,). The coefficients of the structural residual come first. With several
        instruments, a second `LinearEstimates` gives `InstrumentStrength.moment_covariance`.
    """
    r_factor = solution.projection.r_factor
    regression = solution.regression
    x_index = solution.x_index
    basis = _get_first_stage_basis(solution)
    control_count = len(regression.control_basis.independent_columns)
    directions, vectors = basis.combinations[control_count:], basis.vectors[control_count:]
    instrument_count = len(directions)
    x_residual = regression.basis.combinations[-1] / regression.basis.combinations[-1, x_index]
    outcomes = np.array([regression.residual, x_residual])
    coefficients = outcomes @ r_factor.T @ vectors.T
    residuals = outcomes - coefficients @ directions
    residual_vectors = residuals @ r_factor.T
    evaluate_distinct_rows = solution.partial_out_effects(*directions, *residuals)
    stage_indices, instrument_indices = np.divmod(np.arange(2 * instrument_count), instrument_count)
    row_indices = np.concatenate([instrument_indices, instrument_count + stage_indices])
    estimates = LinearEstimates(
        lambda block: evaluate_distinct_rows(block)[row_indices],
        np.tile(np.eye(instrument_count), (2, 2)),
        (residual_vectors @ residual_vectors.T)
        .repeat(instrument_count, axis=0)
        .repeat(instrument_count, axis=1),
        solution.rank - 1 + instrument_count,
        solution.build_required_hat_matrix(covariance_estimator, basis.combinations),
    )
    if instrument_count == 1:
        return [estimates], coefficients.ravel()
    moment_estimates = LinearEstimates(
        solution.partial_out_effects(*directions, regression.residual),
        np.eye(instrument_count),
        regression.residual_ss,
        # The test counts only the absorbed effects, without the intercept.
        max(solution.rank - len(regression.basis.independent_columns) - 1, 0),
        estimates.hat_matrix,
    )
    return [estimates, moment_estimates], coefficients.ravel()
