"""Reduction of the rows to an R factor of the design, with the fixed effects removed.

The first pass computes the cross-products and group sums, which give the cross-products of the
residuals on the fixed effects. That squares the condition number. If precision was lost, a second
pass recovers it by repeating the computation on columns that the first made nearly orthonormal.
"""

from collections.abc import Callable
from contextlib import suppress
from math import isfinite
from typing import Any

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, BlockSource, FloatArray
from partialout.execution.sparse_block import get_sparse_values
from partialout.linalg.dummy_products import DummyProducts
from partialout.linalg.fixed_effects.layout import (
    INTERCEPT_LAYOUT,
    FixedEffectLayout,
    compute_column_sums,
    get_group_sum_table,
)
from partialout.linalg.fixed_effects.solver import FixedEffectSolver
from partialout.records import record

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)

# The largest variance inflation factor at which one pass gives ten correct digits. Solving for
# fixed effects loses some precision, so the limit is lower with them.
_MAX_ONE_PASS_VIF = 1e4
_MAX_ONE_PASS_VIF_WITH_EFFECTS = 1e3
_MAX_VECDOT_COLUMNS = 4
_MAX_UNSPLIT_COLUMNS = 64


@record()
class LinearCombination:
    """Linear combinations of a block's columns, with their fixed effects or means removed."""

    matrix: FloatArray
    """The coefficients, shape (combinations, columns - `first_column_index`)."""
    first_column_index: int
    """The index of the first column with a nonzero coefficient, or 0 if there is none."""
    layout: FixedEffectLayout
    effect_table: FloatArray
    """The effects to subtract from each combination, shape (dummies, combinations)."""

    @classmethod
    def from_matrix(
        cls, matrix: FloatArray, layout: FixedEffectLayout, effect_table: FloatArray
    ) -> LinearCombination:
        """Build the combinations in `matrix`, shape (combinations, columns).

        `effect_table` has the effects fitted to each column, shape (dummies, columns).
        """
        first_index = int(matrix.any(axis=0).argmax())
        return cls(
            np.ascontiguousarray(matrix[:, first_index:]),
            first_index,
            layout,
            effect_table @ matrix.T,
        )

    def transform(self, matrix: FloatArray) -> LinearCombination:
        """Return the combinations `matrix` @ these, for `matrix` of shape (new, combinations)."""
        return LinearCombination(
            matrix @ self.matrix, self.first_column_index, self.layout, self.effect_table @ matrix.T
        )

    def __call__(self, block: Block) -> FloatArray:
        """Evaluate the combinations on `block`; return shape (combinations, rows)."""
        values = block.combine_columns(self.matrix)
        self.layout.subtract_effects(block, self.effect_table, values)
        return values


@record()
class Moments:
    """The weighted sums, cross-products and group sums of a set of columns.

    In the fields' descriptions, V is the columns, W the weights and D the fixed-effect dummies.
    """

    total_weight: float
    """The sum of the weights, or the row count if the rows are unweighted."""
    column_sums: FloatArray
    """The weighted sum of each column, shape (columns,)."""
    cross_products: FloatArray
    """V'WV, shape (columns, columns)."""
    group_sums: FloatArray
    """D'WV, shape (dummies, columns)."""

    @property
    def means(self) -> FloatArray:
        return self.column_sums / self.total_weight

    @property
    def centered_cross_products(self) -> FloatArray:
        """The weighted cross-products about the means, shape (columns, columns)."""
        return self.cross_products - self.column_sums[:, None] * self.means

    def build_centered_combination(self, matrix: FloatArray) -> LinearCombination:
        """Return the combinations in the rows of `matrix`, with only their means removed."""
        return LinearCombination.from_matrix(matrix, INTERCEPT_LAYOUT, self.means[None])


@record()
class Projection:
    """The result of regressing every column on the fixed-effect dummies.

    It holds the fitted effects, and a triangular factor of the residuals' cross-products.
    """

    effect_solver: FixedEffectSolver
    moments: Moments
    effect_table: FloatArray
    """The effects fitted to each column, shape (dummies, columns)."""
    r_factor: FloatArray
    """An upper triangular R with R'R equal to the residuals' weighted cross-products.

    Its shape is (columns, columns). A regression on its columns has the same coefficients and
    sums of squares as that regression on the rows.
    """

    def build_combination(self, matrix: FloatArray) -> LinearCombination:
        """Return the combinations in the rows of `matrix`, with the fixed effects removed."""
        return LinearCombination.from_matrix(matrix, self.effect_solver.layout, self.effect_table)


def compute_moments(
    rows: BlockSource,
    layout: FixedEffectLayout,
    evaluate_columns: Callable[[Block], FloatArray] | None = None,
) -> Moments:
    """Return columns' weighted sums, cross-products and group sums, from one pass over `rows`.

    The columns are `evaluate_columns(block)`, or `block.values` if `evaluate_columns` is None.
    `layout` defines the groups. Raise `PartialOutError` if the sums of squares overflow.
    """

    def compute_block_moments(block: Block) -> Any:
        dummy_products = None
        if evaluate_columns is not None:
            values = evaluate_columns(block)
        elif sparse_values := get_sparse_values(block):
            values = sparse_values.dense_values
            dummy_products = DummyProducts.from_block(block, sparse_values, layout)
        else:
            values = block.values
        total_weight = len(block) if block.weights is None else float(block.weights.sum())
        group_sums = layout.compute_group_sums(block, values) if layout.term_slices else None
        with np.errstate(over="ignore", invalid="ignore"):
            return (
                total_weight,
                compute_column_sums(block, values),
                compute_cross_products(block, values),
                group_sums,
                dummy_products,
            )

    total_weight, column_sums, cross_products, group_sums, dummy_products = rows.reduce_blocks(
        compute_block_moments, "cross-products"
    )
    group_sums = column_sums[None] if group_sums is None else get_group_sum_table(group_sums)
    if dummy_products is not None:
        column_sums, cross_products, group_sums = dummy_products.insert_dense_moments(
            column_sums, cross_products, group_sums
        )
    if not isfinite(sum(cross_products.diagonal().tolist())):
        raise PartialOutError(
            "Some values are too large to square: magnitudes must be below about 1e150. "
            "Rescale those columns.",
            code="values_out_of_range",
        )
    return Moments(total_weight, column_sums, cross_products, group_sums)


def compute_cross_products(block: Block, values: FloatArray) -> FloatArray:
    """Return the weighted cross-products of `values`, which has shape (variables, rows)."""
    if len(values) <= _MAX_VECDOT_COLUMNS and len(block) > 1000:
        # With so few variables, packing dominates a BLAS matrix product; dot products avoid it.
        return np.asarray(np.vecdot(block.apply_weights(values)[:, None], values[None]))
    if block.weights is not None:
        values = values * np.sqrt(block.weights)
    return np.asarray(np.dot(values, values.T))  # For a small result, `@` would hold the GIL.


def project_out_effects(
    rows: BlockSource,
    effect_solver: FixedEffectSolver,
    moments: Moments,
    evaluate_columns: Callable[[Block], FloatArray] | None = None,
) -> Projection:
    """Remove the fixed effects from the columns that `moments` describes, and factor the result.

    `evaluate_columns` must be the function that was passed to `compute_moments`. Ill-conditioned
    columns take a second pass over `rows`.
    """
    effect_table, cross_products, column_norms = _remove_fixed_effects(effect_solver, moments)
    max_vif = (
        _MAX_ONE_PASS_VIF if effect_solver.schur_solver is None else _MAX_ONE_PASS_VIF_WITH_EFFECTS
    )
    with suppress(np.linalg.LinAlgError):
        lower_factor = np.linalg.cholesky(cross_products)
        inverse_factor = invert_triangular(lower_factor.T)
        if max(np.vecdot(inverse_factor, inverse_factor).tolist()) < max_vif:
            return Projection(effect_solver, moments, effect_table, lower_factor.T * column_norms)

    singular_values, eigenvectors = _compute_principal_axes(
        cross_products, min_eigenvalue=FLOAT64_EPSILON
    )
    whitening_matrix = eigenvectors.T / column_norms / singular_values[:, None]
    unwhitening_matrix = singular_values[:, None] * eigenvectors.T * column_norms
    layout = effect_solver.layout

    def evaluate_whitened_columns(block: Block) -> FloatArray:
        values = block.values if evaluate_columns is None else evaluate_columns(block)
        layout.subtract_effects(block, effect_table, values)
        return whitening_matrix @ values

    effect_correction, cross_products, column_norms = _remove_fixed_effects(
        effect_solver, compute_moments(rows, layout, evaluate_whitened_columns)
    )
    singular_values, eigenvectors = _compute_principal_axes(cross_products, min_eigenvalue=0.0)
    r_factor = compute_positive_qr(
        (singular_values[:, None] * eigenvectors.T * column_norms) @ unwhitening_matrix
    )[1]
    return Projection(
        effect_solver, moments, effect_table + effect_correction @ unwhitening_matrix, r_factor
    )


def _remove_fixed_effects(
    effect_solver: FixedEffectSolver, moments: Moments
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Fit the fixed effects to each column of `moments`.

    Return the effect table, shape (dummies, columns); the residuals' cross-products after dividing
    each column by its norm, shape (columns, columns); and those norms, shape (columns,).
    """
    column_norms = np.sqrt(moments.cross_products.diagonal())
    column_norms[column_norms == 0] = 1e-150
    effect_table = effect_solver.solve_effects(moments.group_sums, column_norms)
    cross_products = (
        (moments.cross_products - moments.group_sums.T @ effect_table)
        / column_norms
        / column_norms[:, None]
    )
    return effect_table, cross_products, column_norms


def compute_positive_qr(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the QR decomposition of `matrix` in which R has a non-negative diagonal."""
    q_factor, r_factor = np.linalg.qr(matrix)
    signs = np.copysign(1.0, r_factor.diagonal())
    return q_factor * signs, r_factor * signs[:, None]


def compute_banded_qr(matrix: FloatArray, bandwidth: int) -> tuple[FloatArray, FloatArray]:
    """Return `compute_positive_qr(matrix)`, for a `matrix` with only `bandwidth` subdiagonals.

    Each panel of columns then needs a rotation of only a few rows.
    """
    column_count, width = matrix.shape[1], max(_MAX_UNSPLIT_COLUMNS, bandwidth)
    if column_count <= 2 * width:
        return compute_positive_qr(matrix)
    q_transpose, r_factor = np.eye(len(matrix)), matrix.copy()
    for start in range(0, column_count, width):
        rows = slice(start, start + width + bandwidth)
        rotation = np.linalg.qr(r_factor[rows, start : start + width], "complete")[0].T
        r_factor[rows, start:] = rotation @ r_factor[rows, start:]
        q_transpose[rows] = rotation @ q_transpose[rows]
    signs = np.copysign(1.0, r_factor.diagonal())[:, None]
    return (q_transpose[:column_count] * signs).T, np.triu(r_factor[:column_count]) * signs


def invert_triangular(upper_factor: FloatArray) -> FloatArray:
    """Return the inverse of the upper triangular `upper_factor`, by recursion on its halves.

    `np.linalg.inv` ignores the zeros, and importing scipy's routine would slow a first fit.
    """
    if len(upper_factor) <= _MAX_UNSPLIT_COLUMNS:
        return np.asarray(np.linalg.inv(upper_factor))
    half, inverse = len(upper_factor) // 2, np.zeros(upper_factor.shape)
    inverse[:half, :half] = first = invert_triangular(upper_factor[:half, :half])
    inverse[half:, half:] = second = invert_triangular(upper_factor[half:, half:])
    inverse[:half, half:] = -(first @ upper_factor[:half, half:]) @ second
    return inverse


def _compute_principal_axes(
    cross_products: FloatArray, min_eigenvalue: float
) -> tuple[FloatArray, FloatArray]:
    """Return the square roots of the eigenvalues of `cross_products`, and its eigenvectors.

    Eigenvalues below `min_eigenvalue` are replaced by that value.
    """
    eigenvalues, eigenvectors = np.linalg.eigh((cross_products + cross_products.T) / 2)
    return np.sqrt(np.maximum(eigenvalues, min_eigenvalue)), eigenvectors
