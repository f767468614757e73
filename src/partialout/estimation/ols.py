"""Ordinary least squares, solved in the R factor of the projected design."""

from collections.abc import Sequence

import numpy as np

from partialout.covariance import CovarianceEstimator
from partialout.estimation import collinearity, precision
from partialout.estimation.estimator import SlopeEstimator, StageResiduals
from partialout.estimation.inference import SlopeInference, build_slope, build_slope_estimates
from partialout.estimation.recentering import add_mean_variances
from partialout.estimation.solution import ModelSolution
from partialout.linalg.iterative_refinement import is_refinement_needed, refine_regression
from partialout.linalg.least_squares import (
    Regression,
    RoundingTolerance,
    orthogonalize_columns,
    regress_on_basis,
)
from partialout.linalg.projection import Projection
from partialout.sample import DesignTerm, Sample


class OLSEstimator(SlopeEstimator):
    """Ordinary least squares: x is exogenous, so it serves as its own instrument."""

    has_leverages = True
    is_least_squares = True
    has_first_stage = False
    has_wald_interval = True

    def validate_x_term(self, term: DesignTerm) -> None:
        """Accept every term: the other columns of a categorical x become controls."""

    def solve(
        self, sample: Sample, projection: Projection, tolerance: RoundingTolerance
    ) -> Regression:
        roles = sample.roles
        assert roles.focal is not None
        x_index, y_index = roles.focal.columns[roles.contrast_index], roles.outcomes[0].columns[0]
        control_columns = [
            column
            for term in (*roles.controls, roles.focal)
            for column in term.columns
            if column != x_index
        ]
        basis = orthogonalize_columns(projection.r_factor, [*control_columns, x_index], tolerance)
        if x_index in basis.redundant_combinations:
            raise collinearity.make_collinear_x_error(
                sample, projection, basis.redundant_combinations[x_index]
            )
        regression = regress_on_basis(projection.r_factor, basis, y_index, tolerance)
        if precision.is_x_residual_rounding_error(
            sample, projection.moments, tolerance, regression
        ):
            raise collinearity.make_collinear_x_error(sample, projection, regression.x_residual)
        precision.reject_extreme_slope(sample, regression, y_index)
        categories = sample.block_builder.design.find_large_categories()
        if is_refinement_needed(regression, projection, categories):
            return refine_regression(sample, projection, regression, y_index, tolerance, categories)
        return regression

    def infer_slopes(
        self,
        solutions: Sequence[ModelSolution],
        covariance_estimator: CovarianceEstimator,
        level: float,
    ) -> list[SlopeInference]:
        covariance_results = covariance_estimator.compute_covariances(
            solutions[0].sample, build_slope_estimates(solutions, covariance_estimator)
        )
        slopes = [
            build_slope(solution, covariance_result, level)
            for solution, covariance_result in zip(solutions, covariance_results, strict=True)
        ]
        slopes = add_mean_variances(slopes, solutions, covariance_estimator)
        return [
            SlopeInference(solution, covariance_estimator, slope, result)
            for solution, slope, result in zip(solutions, slopes, covariance_results, strict=True)
        ]

    def solve_stage(self, solution: ModelSolution, outcome: DesignTerm) -> None:
        return None

    def solve_ols(self, solution: ModelSolution) -> ModelSolution:
        return solution

    def compute_stage_residuals(self, solution: ModelSolution) -> StageResiduals:
        regression, control_basis = solution.regression, solution.regression.control_basis
        residuals = np.array([regression.x_residual, regression.residual])
        return StageResiduals(
            control_basis.combinations, [len(control_basis.independent_columns)], residuals
        )

    def compute_slope_denominator(self, solution: ModelSolution) -> float:
        return solution.regression.x_residual_ss
