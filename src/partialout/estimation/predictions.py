"""Standard errors of fitted values: adjusted means, and the confidence band of a line.

A fitted value is y's mean plus a linear combination of coefficients, so its direction is that of
the coefficients plus a constant. The controls are treated as fixed at their sample values, as in
R's `predict` and Stata's `margins`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from partialout.covariance import CovarianceEstimator, LinearEstimates
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, FloatArray


def build_prediction_estimates(
    fit: FittedModel,
    solution: ModelSolution,
    directions: FloatArray,
    *,
    joint: bool = False,
    estimator: CovarianceEstimator | None = None,
    mean_multiples: FloatArray | None = None,
) -> LinearEstimates:
    """Return y's mean plus each estimate of `solution`, as input for `fit.compute_covariances`.

    Args:
        fit: The fit whose covariance estimator is used.
        solution: `fit` itself, or one of its submodels.
        directions: The estimates' directions, shape (estimates, columns).
        joint: Whether to compute the full covariance matrix, instead of only the variances.
        estimator: The estimator that will be applied, if not that of the fit's slope.
        mean_multiples: The multiple of y's mean in each estimate, shape (estimates,); by default 1.
    """
    estimates = fit.build_estimates(directions, joint=joint, model=solution)
    evaluate_rows = estimates.evaluate_rows
    estimate_count = len(directions)
    multiples = np.ones(estimate_count) if mean_multiples is None else mean_multiples
    mean_weights = multiples[:, None] / fit.total_weight
    mean_bread = mean_weights * multiples if joint else mean_weights[:, 0] * multiples
    residual = _compute_residual_with_effects(estimator or fit.covariance_estimator, solution)
    if residual is None:

        def evaluate_prediction_rows(block: Block) -> FloatArray:
            row_values = evaluate_rows(block)
            row_values[:estimate_count] += mean_weights
            return row_values

        return replace(
            estimates, evaluate_rows=evaluate_prediction_rows, bread=estimates.bread + mean_bread
        )

    evaluate_residual = fit.center_combinations(residual)

    def evaluate_mean_rows(block: Block) -> FloatArray:
        return np.concatenate([mean_weights.repeat(len(block), axis=1), evaluate_residual(block)])

    mean_estimates = replace(
        fit.build_estimates(model=solution.solve_submodel([], instruments=())),
        is_slope=False,
        evaluate_rows=evaluate_mean_rows,
        bread=mean_bread,
        residual_squares=float(residual @ fit.moments.centered_cross_products @ residual),
    )
    return replace(estimates, extra_component=mean_estimates)


def _compute_residual_with_effects(
    estimator: CovarianceEstimator, solution: ModelSolution
) -> FloatArray | None:
    """Return the weights on the design columns that give `solution`'s residual plus group effects.

    A sandwich estimator sums the residuals within each cluster or period. If each of those has its
    own effect, the sums are zero, and y's mean would have a standard error of 0. Retaining the
    effects treats the groups as a random sample, whose differences contribute to the mean's error.

    Return None if `estimator` uses neither clusters nor periods. Also return None if
    `solution` has neither an absorbed effect nor a categorical control with at least
    `independent_unit_count` levels.
    """
    if not (estimator.structure.cluster_variables or estimator.needs_time):
        return None
    dummy_terms = [
        term for term in solution.controls if len(term.levels) >= estimator.independent_unit_count
    ]
    if not dummy_terms and not solution.sample.absorbed_effects:
        return None
    residual = solution.make_unit_vector(solution.y_index) - solution.regression.coefficients
    residual[[column for term in dummy_terms for column in term.columns]] = 0.0
    return residual


def build_line_se_functions(
    fit: FittedModel, lines: Sequence[tuple[ModelSolution, FloatArray, CovarianceEstimator]]
) -> list[Callable[[FloatArray], FloatArray] | None]:
    """Return, for each of `lines`, a function that gives the standard errors of its fitted values.

    Each line is a solution, its slope's direction and that slope's estimator. The line's function
    takes distances along x from the line's center. The list has None instead of a function if the
    standard error is undefined. One pass for each estimator computes the covariance of two fitted
    values per line; all other fitted values are linear combinations of those two.
    """
    functions: list[Callable[[FloatArray], FloatArray] | None] = [None] * len(lines)
    for estimator in dict.fromkeys(estimator for *_, estimator in lines):
        estimates, offset_by_index = [], {}
        for index, (solution, direction, line_estimator) in enumerate(lines):
            if line_estimator == estimator:
                norm = float(np.linalg.norm(solution.projection.r_factor @ direction))
                offset_by_index[index] = offset = 1 / (norm * fit.total_weight**0.5)
                directions = np.outer([-offset, offset], direction)
                estimates.append(
                    build_prediction_estimates(
                        fit, solution, directions, joint=True, estimator=estimator
                    )
                )
        results = fit.apply_estimator(estimator, estimates)
        for (index, offset), result in zip(offset_by_index.items(), results, strict=True):
            if result.covariance is not None and not any(result.undefined_se_reasons):
                functions[index] = partial(_compute_line_se, result.covariance, offset)
    return functions


def _compute_line_se(covariance: FloatArray, offset: float, distances: FloatArray) -> FloatArray:
    """Return the standard errors of a line's fitted values at `distances` from its center.

    `covariance`, shape (2, 2), is the covariance of the fitted values at the distances −`offset`
    and +`offset`.
    """
    interpolation_weights = np.array([1 - distances / offset, 1 + distances / offset]) / 2
    return np.asarray(
        np.sqrt(
            np.maximum(
                np.einsum("ip,ij,jp->p", interpolation_weights, covariance, interpolation_weights),
                0,
            )
        )
    )
