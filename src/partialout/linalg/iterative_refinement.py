"""Iterative refinement in extended precision, for a slope with severe cancellation.

High-degree polynomials are the typical case: even a backward-stable factorization leaves one
rounding error in each column, and the cancellation magnifies it. A number is represented as a
double-double: a pair of floats (head, tail) whose sum has about 90 correct bits.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any
lazy from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from partialout.execution.blocks import Block, BlockSource, FloatArray
from partialout.execution.sparse_block import get_sparse_values
from partialout.linalg.least_squares import (
    Regression,
    RoundingTolerance,
    build_regression_from_residual,
)
from partialout.linalg.projection import (
    FLOAT64_EPSILON,
    Projection,
    compute_moments,
    project_out_effects,
)

type DoubleDouble = tuple[FloatArray, FloatArray]

_RELATIVE_TOLERANCE = 1e-10
_ILL_CONDITIONED_TOLERANCE = 1e-14
_CONDITION_THRESHOLD = 30  # Magnitude of the cancelling terms over that of their sum.
_SLICE_BITS = 20  # Products of two slices, summed over 4,000 columns, are exact.


def is_refinement_needed(
    regression: Regression, projection: Projection, categories: Sequence[range]
) -> bool:
    """Return whether one rounding error in each column could noticeably change the slope.

    The permitted relative error is `_RELATIVE_TOLERANCE`. It is the stricter
    `_ILL_CONDITIONED_TOLERANCE` if the regressors are nearly collinear and the terms of the fit
    cancel severely. Applied to other fits, that tolerance would only select slopes that happen to
    be near 0. Return False if the controls explain y exactly. `categories` has the columns of each
    large categorical term.
    """
    if not regression.y_residual_ss:
        return False
    column_norms = np.sqrt(projection.moments.cross_products.diagonal())
    x_norm = regression.x_residual_ss**0.5
    y_magnitude = _sum_term_norms(regression.coefficients, column_norms, categories)
    x_magnitude = _sum_term_norms(regression.x_residual, column_norms, categories)
    error_scale = y_magnitude + x_magnitude / x_norm * regression.residual_ss**0.5
    slope_error, slope_magnitude = FLOAT64_EPSILON * error_scale / x_norm, abs(regression.slope)
    is_ill_conditioned = False
    if error_scale > _CONDITION_THRESHOLD * regression.y_residual_ss**0.5:
        residual_norms = np.linalg.norm(projection.r_factor, axis=0)
        magnitudes = _sum_term_norms(regression.basis.combinations, residual_norms, categories)
        is_ill_conditioned = magnitudes.max() > _CONDITION_THRESHOLD
    return bool(
        slope_error
        > (_ILL_CONDITIONED_TOLERANCE if is_ill_conditioned else _RELATIVE_TOLERANCE)
        * slope_magnitude
    )


def _sum_term_norms(
    combinations: FloatArray, column_norms: FloatArray, categories: Sequence[range]
) -> Any:
    """Return the sum of the norms of the terms in each of `combinations`, shape (..., columns).

    The dummies in each of `categories` are nonzero on disjoint rows, so their errors cannot
    accumulate. They count as one term, whose norm is the root of their sum of squares.
    """
    if not categories:
        return np.abs(combinations) @ column_norms
    norms = np.abs(combinations) * column_norms
    for columns in categories:
        dummy_norms = norms[..., columns.start : columns.stop]
        dummy_norms[..., 0] = np.linalg.norm(dummy_norms, axis=-1)
        dummy_norms[..., 1:] = 0.0
    return norms.sum(axis=-1)


def refine_regression(
    rows: BlockSource,
    projection: Projection,
    regression: Regression,
    y: int,
    tolerance: RoundingTolerance,
    categories: Sequence[range],
) -> Regression:
    """Return `regression` of column `y` after one step of iterative refinement.

    The basis and the residual are evaluated on `rows` in extended precision, and the residual is
    regressed on the basis to obtain the correction. The basis vectors of the dummies in
    `categories`, other than x's, are left out. Their errors change the slope only in second order,
    and they would multiply the cost by the number of levels.
    """
    basis, residual = regression.basis, -regression.coefficients
    residual[y] = 1.0
    is_refined = ~np.isin(basis.independent_columns, [*chain.from_iterable(categories)])
    is_refined[-1] = True
    combination_matrix = np.vstack([basis.combinations[is_refined], residual])
    layout = projection.effect_solver.layout
    effect_table = projection.effect_table @ combination_matrix.T

    def evaluate_double_double(block: Block) -> DoubleDouble:
        """Return the basis vectors and then the residual, shape (basis vectors + 1, rows)."""
        if sparse_values := get_sparse_values(block):
            dense_matrix, contributions = sparse_values.split_coefficients(combination_matrix)
            head, tail = _multiply_matrices_extended(dense_matrix, sparse_values.dense_values)
            for contribution in contributions:
                head, rounding_error = _compute_two_sum(head, contribution)
                tail += rounding_error
        else:
            head, tail = _multiply_matrices_extended(combination_matrix, block.values)
        if not layout.term_slices:
            head, rounding_error = _compute_two_sum(head, -effect_table.T)
            tail += rounding_error
        for group_codes, offset, dummy_values in layout.build_dummy_entries(block):
            effects = effect_table[offset:].take(group_codes, axis=0).T
            if dummy_values is not None:
                effects, rounding_error = _compute_two_product(effects, dummy_values)
                tail -= rounding_error
            head, rounding_error = _compute_two_sum(head, -effects)
            tail += rounding_error
        return _compute_two_sum(head, tail)

    def evaluate_columns(block: Block) -> FloatArray:
        return evaluate_double_double(block)[0]

    def compute_residual_products(block: Block) -> NDArray[np.object_]:
        """Return the residual's weighted dot product with each basis vector, as fractions."""
        head, tail = evaluate_double_double(block)
        weighted_head, weighted_tail = head[-1], tail[-1]
        if block.weights is not None:
            weighted_head, rounding_error = _compute_two_product(weighted_head, block.weights)
            weighted_tail = rounding_error + weighted_tail * block.weights
        products, rounding_error = _compute_two_product(head[:-1], weighted_head)
        return _sum_rows_as_fractions(
            products, rounding_error + head[:-1] * weighted_tail + tail[:-1] * weighted_head
        )

    basis_projection = project_out_effects(
        rows,
        projection.effect_solver,
        compute_moments(rows, layout, evaluate_columns),
        evaluate_columns,
    )
    residual_loadings = rows.reduce_blocks(compute_residual_products, "refining").astype(np.float64)
    residual_loadings -= (
        basis_projection.effect_table[:, :-1].T @ basis_projection.moments.group_sums[:, -1]
    )
    orthonormalizer = np.linalg.inv(basis_projection.r_factor[:-1, :-1]).T
    refined_basis = replace(basis, combinations=basis.combinations.copy())
    refined_basis.combinations[is_refined] = orthonormalizer @ combination_matrix[:-1]
    residual -= (orthonormalizer @ residual_loadings) @ refined_basis.combinations[is_refined]
    return build_regression_from_residual(
        refined_basis, y, residual, float(basis_projection.r_factor[-1, -1] ** 2), tolerance
    )


def _compute_two_sum(a: FloatArray, b: FloatArray) -> DoubleDouble:
    """Return the rounded `a + b` and its rounding error (Knuth's two-sum)."""
    rounded_sum = a + b
    virtual_b = rounded_sum - a
    return rounded_sum, (a - (rounded_sum - virtual_b)) + (b - virtual_b)


def _compute_two_product(a: FloatArray, b: FloatArray) -> DoubleDouble:
    """Return the rounded `a * b` and its rounding error (Dekker's two-product)."""
    (a_head, a_tail) = _split_mantissa(a)
    (b_head, b_tail) = _split_mantissa(b)
    product = a * b
    return product, (
        (a_head * b_head - product) + a_head * b_tail + a_tail * b_head
    ) + a_tail * b_tail


def _split_mantissa(values: FloatArray) -> DoubleDouble:
    """Split `values` into a head and a tail of at most 26 significant bits each."""
    scaled_values = values * (2.0**27 + 1)
    head = scaled_values - (scaled_values - values)
    return head, values - head


def _multiply_matrices_extended(matrix: FloatArray, values: FloatArray) -> DoubleDouble:
    """Return `matrix @ values` as a double-double (Ozaki's scheme).

    Both operands are split into slices of so few bits that BLAS multiplies them exactly.
    """
    row_scales = _compute_power_of_two_bound(values)
    matrix, values = matrix * row_scales.T, values / row_scales
    (matrix_high, matrix_middle, matrix_low) = _split_into_bit_slices(matrix)
    (values_high, values_middle, values_low) = _split_into_bit_slices(values)
    head, tail = _compute_two_sum(
        matrix_high @ values_high, matrix_high @ values_middle + matrix_middle @ values_high
    )
    return head, tail + (
        matrix_high @ values_low
        + matrix_middle @ (values_middle + values_low)
        + matrix_low @ values
    )


def _sum_rows_as_fractions(head: FloatArray, tail: FloatArray) -> NDArray[np.object_]:
    """Return the sum of each row of `head + tail` as a `Fraction`, accurate to extended precision.

    The fractions of different blocks can then be added without rounding error.
    """
    high_slice, middle_slice, remainder = _split_into_bit_slices(head)
    slice_sums = zip(
        high_slice.sum(axis=1),
        middle_slice.sum(axis=1),
        (remainder + tail).sum(axis=1),
        strict=True,
    )
    return np.array([sum(map(Fraction, row)) for row in slice_sums])


def _split_into_bit_slices(rows: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return three arrays, each shaped like `rows`, whose sum is exactly `rows`.

    The first has the leading `_SLICE_BITS` bits of each value, the second has the next
    `_SLICE_BITS` bits, and the third has the remainder. Bit positions are relative to the largest
    magnitude in each row.
    """
    quantum = _compute_power_of_two_bound(rows) / 2.0**_SLICE_BITS
    high_slice = np.rint(rows / quantum) * quantum
    quantum /= 2.0**_SLICE_BITS
    middle_slice = np.rint((rows - high_slice) / quantum) * quantum
    return high_slice, middle_slice, rows - high_slice - middle_slice


def _compute_power_of_two_bound(rows: FloatArray) -> FloatArray:
    """Return a power of two above the largest magnitude in each row, shape (rows, 1)."""
    max_magnitudes = np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-200)
    return np.asarray(np.ldexp(1.0, np.frexp(max_magnitudes)[1]))
