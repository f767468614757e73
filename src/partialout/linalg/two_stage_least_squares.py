"""Two-stage least squares on the columns of a projection's R factor."""

from dataclasses import replace

import numpy as np

from partialout.execution.blocks import FloatArray
from partialout.linalg.least_squares import OrthonormalBasis, Regression, RoundingTolerance


def solve_two_stage_least_squares(
    r_factor: FloatArray,
    ols: Regression,
    first_stage_basis: OrthonormalBasis,
    y: int,
    tolerance: RoundingTolerance,
) -> Regression | None:
    """Return the 2SLS regression, or None if the instruments predict no part of x.

    Args:
        r_factor: The projection's R factor, shape (columns, columns).
        ols: The least-squares regression with the same controls.
        first_stage_basis: A basis of those controls, followed by the instruments.
        y: The index of the outcome's column.
        tolerance: The rounding tolerance of each column.
    """
    basis = ols.basis
    x, control_count = basis.independent_columns[-1], len(ols.control_basis.independent_columns)
    loadings = first_stage_basis.vectors[control_count:] @ (r_factor @ ols.x_residual)
    predicted_norm = float(np.linalg.norm(loadings))
    if tolerance.is_rounding_error(x, ols.x_residual, predicted_norm):
        return None
    predicted_x = loadings @ first_stage_basis.combinations[control_count:]
    unit_vector = r_factor @ predicted_x / predicted_norm
    slope = (
        float(unit_vector @ (r_factor @ ols.y_residual)) / predicted_norm
        if ols.y_residual_ss
        else 0.0
    )
    residual = ols.y_residual - slope * ols.x_residual
    coefficients = 0.0 - residual
    coefficients[y] = 0.0
    # The OLS residual is orthogonal to x's residual, so the two sums of squares add.
    residual_ss = ols.residual_ss + (slope - ols.slope) ** 2 * ols.x_residual_ss
    if tolerance.is_rounding_error(y, residual, residual_ss**0.5):
        residual, residual_ss = np.zeros_like(residual), 0.0
    second_stage_basis = replace(
        basis,
        combinations=np.vstack([ols.control_basis.combinations, ols.x_residual / predicted_norm]),
        vectors=np.vstack([ols.control_basis.vectors, unit_vector]),
    )
    return Regression(
        second_stage_basis, predicted_x, ols.y_residual, residual, coefficients,
        slope, predicted_norm**2, ols.y_residual_ss, residual_ss, ols.x_residual_ss,
        first_stage_basis,
    )  # fmt: skip
