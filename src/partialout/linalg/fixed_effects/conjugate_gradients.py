"""Preconditioned conjugate gradients for `LANE_COUNT` right-hand sides at once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from partialout.execution import progress
from partialout.execution.blocks import FloatArray
from partialout.execution.jit import JitKernel
from partialout.execution.simd import LANE_COUNT, add_lanes, load_lanes, pack_lanes
from partialout.linalg.fixed_effects.schur_complement import compute_safe_reciprocal

type LinearOperator = Callable[[FloatArray], FloatArray]
"""A symmetric matrix, as a function that multiplies an array of shape (n, LANE_COUNT) by it."""

FAST_CONVERGENCE_ITERATIONS = 25


def make_jacobi_preconditioner(diagonal: FloatArray) -> LinearOperator:
    """Return the operator that divides by `diagonal`, shape (n,). A zero entry gives 0."""
    return partial(
        np.multiply,
        np.repeat(compute_safe_reciprocal(diagonal), LANE_COUNT).reshape(-1, LANE_COUNT),
    )


def solve_conjugate_gradients(
    apply_system: LinearOperator,
    apply_preconditioner: LinearOperator,
    rhs: FloatArray,
    tolerances: FloatArray,
    max_iterations: int | None,
) -> FloatArray | None:
    """Solve `apply_system(u) = rhs`, both of shape (n, LANE_COUNT), and return u.

    `tolerances`, shape (LANE_COUNT,), bounds each residual's preconditioned norm. Return None if a
    search direction has no positive curvature, or after `max_iterations` without convergence. If
    `max_iterations` is None, the limit is twice `FAST_CONVERGENCE_ITERATIONS`, and None is returned
    as soon as convergence is predicted to need over `FAST_CONVERGENCE_ITERATIONS` more iterations.
    """
    u, residual = np.zeros_like(rhs), rhs.copy()
    direction = apply_preconditioner(residual)
    squared_errors = _compute_column_dots(residual, direction)
    for iteration in range(max_iterations or 2 * FAST_CONVERGENCE_ITERATIONS):
        is_active = ~(
            squared_errors <= tolerances**2
        )  # Negated so that a NaN error is not converged.
        if not is_active.any():
            return _apply_galerkin_correction(u, rhs, residual) if iteration else u
        progress.show_status(f"Solving for the effects: iteration {iteration + 1:,}")
        product = apply_system(direction)
        curvatures = _compute_column_dots(direction, product)
        if not np.all(curvatures[is_active] > 0):
            return None
        step_sizes = np.divide(
            squared_errors, curvatures, out=np.zeros(LANE_COUNT), where=is_active
        )
        _add_scaled_columns(u, step_sizes, direction)
        _add_scaled_columns(residual, -step_sizes, product)
        preconditioned_residual = apply_preconditioner(residual)
        previous_squared_errors = squared_errors
        squared_errors = _compute_column_dots(residual, preconditioned_residual)
        error_ratios = np.divide(
            squared_errors, previous_squared_errors, out=np.zeros(LANE_COUNT), where=is_active
        )
        _add_scaled_columns(preconditioned_residual, error_ratios, direction)
        direction = preconditioned_residual
        if max_iterations is None and iteration > 0:
            predicted_squared_errors = (
                squared_errors * np.minimum(error_ratios, 1.0) ** FAST_CONVERGENCE_ITERATIONS
            )
            if np.any(predicted_squared_errors > tolerances**2):
                return None
    return None


def _apply_galerkin_correction(u: FloatArray, rhs: FloatArray, residual: FloatArray) -> FloatArray:
    """Return the solutions `u`, each corrected by a linear combination of all the columns of `u`.

    `residual` is `rhs` minus the system times `u`. The correction makes every residual orthogonal
    to every solution (the Galerkin condition). The error in the fitted columns' cross-products, and
    so in the slope, is then quadratic in the residuals.
    """
    residual_products = u.T @ residual
    energies = u.T @ rhs - residual_products
    scales = np.sqrt(compute_safe_reciprocal(np.abs(energies.diagonal())))[:, None]
    coefficients = np.linalg.lstsq(
        scales * energies * scales.T, scales * residual_products, rcond=1e-8
    )[0]
    return np.asarray(u + u @ (scales * coefficients))


def _compute_column_dots(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the dot product of each column of `left` with the same column of `right`."""
    kernel = _compute_column_dots_kernel.select_compiled(len(left))
    return kernel(left, right) if kernel else (left.T @ right).diagonal()


def _add_scaled_columns(target: FloatArray, scales: FloatArray, values: FloatArray) -> None:
    """Add `values * scales` to `target` in place; `scales` has one entry for each column."""
    if kernel := _add_scaled_columns_kernel.select_compiled(len(target)):
        kernel(target, scales, values)
    else:
        target += values @ np.diag(scales)  # Broadcasting over short rows is slower.


@JitKernel
def _compute_column_dots_kernel(left: FloatArray, right: FloatArray) -> FloatArray:
    dot_products = pack_lanes(0.0, 0.0, 0.0, 0.0)
    for row in range(len(left)):
        dot_products = dot_products + load_lanes(left, row) * load_lanes(right, row)
    return np.array([dot_products[0], dot_products[1], dot_products[2], dot_products[3]])


@JitKernel
def _add_scaled_columns_kernel(target: FloatArray, scales: FloatArray, values: FloatArray) -> None:
    scale_lanes = pack_lanes(scales[0], scales[1], scales[2], scales[3])
    for row in range(len(target)):
        add_lanes(target, row, load_lanes(values, row) * scale_lanes)
