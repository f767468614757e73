"""Least squares on the columns of a projection's R factor, with detection of redundant columns.

A combination is a vector of coefficients on all the design's columns.
"""

from collections.abc import Sequence
from functools import cached_property
from math import sqrt

import numpy as np

from partialout.execution.blocks import BoolArray, FloatArray
from partialout.linalg.projection import (
    FLOAT64_EPSILON,
    Moments,
    compute_banded_qr,
    invert_triangular,
)
from partialout.records import record

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_RELATIVE_TOLERANCE = 1e-12  # Rounding error of a sum, relative to its terms.


@record()
class RoundingTolerance:
    """The norm of each design column's rounding error, for deciding whether a residual is zero."""

    float64_tolerances: FloatArray
    """The tolerances for double-precision data, shape (columns,)."""
    float32_tolerances: FloatArray
    """`float64_tolerances`, increased for the columns that were stored in single precision."""
    is_float32: BoolArray
    """Whether each column was stored in single precision, shape (columns,).

    Only those columns use `float32_tolerances`: a term computed from one of them is exact.
    """

    @classmethod
    def from_moments(
        cls, moments: Moments, shift: FloatArray, is_float32: BoolArray
    ) -> RoundingTolerance:
        """Compute each column's tolerance from its magnitude and its storage precision.

        `moments` describes the columns after `shift` was subtracted from them. `is_float32` marks
        the columns that were stored in single precision.
        """
        shifted_norms = np.sqrt(moments.cross_products.diagonal())
        return cls.from_norms(shifted_norms, moments.total_weight, shift, is_float32)

    @classmethod
    def from_norms(
        cls,
        shifted_norms: FloatArray,
        total_weight: float,
        shift: FloatArray,
        is_float32: BoolArray,
    ) -> RoundingTolerance:
        """Compute the tolerances from the weighted norms of the columns minus `shift`."""
        norms = shifted_norms + np.abs(shift) * sqrt(total_weight)
        # Text files store about 15 digits. With a huge offset that allowance would exceed real
        # variation, so it is capped; the last bit is always treated as rounding error.
        text_error = np.minimum(32 * FLOAT64_EPSILON * norms, 1e-4 * shifted_norms)
        tolerances = (
            _RELATIVE_TOLERANCE * shifted_norms
            + np.maximum(FLOAT64_EPSILON * norms, text_error)
            + 1e-145
        )
        float32_error = (
            is_float32 * np.minimum(_FLOAT32_EPSILON * norms, 1e-3 * shifted_norms)
            if any(is_float32)
            else 0.0
        )
        return cls(tolerances, tolerances + float32_error, is_float32)

    def is_rounding_error(self, column: int, combination: FloatArray, norm: float) -> bool:
        """Return whether a residual whose norm is `norm` is within rounding error of zero.

        `combination`, shape (columns,), expresses the residual as coefficients on the design's
        columns. `column` is the index of the column that was residualized; its storage precision
        selects the tolerances.
        """
        tolerances = self.float32_tolerances if self.is_float32[column] else self.float64_tolerances
        return bool(norm <= np.abs(combination).dot(tolerances))


@record()
class OrthonormalBasis:
    """The Gram-Schmidt basis of a sequence of design columns."""

    independent_columns: list[int]
    """The indices of the non-redundant columns, one for each basis vector."""
    redundant_combinations: dict[int, FloatArray]
    """For each redundant column, the combination of it and earlier columns that equals zero."""
    combinations: FloatArray
    """Each basis vector as a combination, shape (basis vectors, columns)."""
    vectors: FloatArray
    """The basis vectors `combinations @ r_factor.T`, shape (basis vectors, columns)."""

    def take_leading_vectors(self, vector_count: int) -> OrthonormalBasis:
        """Return the first `vector_count` basis vectors as a basis with no redundant columns."""
        return OrthonormalBasis(
            self.independent_columns[:vector_count],
            {},
            self.combinations[:vector_count],
            self.vectors[:vector_count],
        )

    def compute_residual(self, r_factor: FloatArray, column: int) -> tuple[FloatArray, FloatArray]:
        """Return the residual of `column` on the basis, as a combination and as a vector.

        The vector is `r_factor` times the combination. Both have shape (columns,).
        """
        combination, vector = np.zeros(r_factor.shape[1]), r_factor[:, column]
        combination[column] = 1.0
        # Two Gram-Schmidt passes give orthogonality to working precision.
        for _ in range(2 if self.independent_columns else 0):
            loadings = self.vectors.dot(vector)  # On small arrays, `dot` is faster than `@`.
            vector = vector - loadings.dot(self.vectors)
            combination -= loadings.dot(self.combinations)
        return combination, vector


def orthogonalize_columns(
    r_factor: FloatArray, columns: Sequence[int], tolerance: RoundingTolerance
) -> OrthonormalBasis:
    """Return an orthonormal basis of the `columns` of `r_factor`.

    A column that earlier columns explain within `tolerance` gets no basis vector, and is recorded
    in `redundant_combinations`.
    """
    candidate_count, column_count = len(columns), r_factor.shape[1]
    combinations = np.zeros((candidate_count, column_count))
    if candidate_count > 1:  # Fast path: LAPACK suffices if no column is redundant.
        column_indices: slice | Sequence[int] = slice(candidate_count)
        vectors = np.eye(len(r_factor), candidate_count)
        upper_factor = r_factor[:candidate_count, :candidate_count]
        # The design's leading columns are already triangular, so only the others are factored.
        start = next((i for i, column in enumerate(columns) if i != column), None)
        if start is not None:
            column_indices, selected_factor = columns, r_factor.take(columns, axis=1)
            upper_factor = selected_factor[:candidate_count]
            vectors[start:, start:], upper_factor[start:, start:] = compute_banded_qr(
                selected_factor[start:, start:], max(column - i for i, column in enumerate(columns))
            )
        if all((upper_factor.diagonal() > tolerance.float32_tolerances[column_indices]).tolist()):
            combinations[:, column_indices] = invert_triangular(upper_factor).T
            if max(np.abs(combinations).dot(tolerance.float32_tolerances).tolist()) < 1:
                return OrthonormalBasis(list(columns), {}, combinations, vectors.T)

    independent_columns: list[int] = []
    redundant_combinations = {}
    vectors = np.empty((candidate_count, len(r_factor)))
    for column in columns:
        rank = len(independent_columns)
        partial_basis = OrthonormalBasis(
            independent_columns, {}, combinations[:rank], vectors[:rank]
        )
        combination, vector = partial_basis.compute_residual(r_factor, column)
        norm = sqrt(vector.dot(vector))
        if tolerance.is_rounding_error(column, combination, norm):
            redundant_combinations[column] = combination
        else:
            combinations[rank], vectors[rank] = combination / norm, vector / norm
            independent_columns.append(column)
    return OrthonormalBasis(
        independent_columns,
        redundant_combinations,
        combinations[: len(independent_columns)],
        vectors[: len(independent_columns)],
    )


@record()
class Regression:
    """A regression of y on controls and x. Each residual is a combination, shape (columns,)."""

    basis: OrthonormalBasis
    """The basis of the non-redundant controls, followed by x."""
    x_residual: FloatArray
    """The residual of x on the controls."""
    y_residual: FloatArray
    """The residual of y on the controls."""
    residual: FloatArray
    """The residual of y on the controls and x. All zero for an exact fit."""
    coefficients: FloatArray
    """The coefficient of each column, or 0 if it is not in the model, shape (columns,)."""
    slope: float
    x_residual_ss: float
    y_residual_ss: float
    residual_ss: float
    """The weighted sum of squares of `residual`. The other `_ss` fields are weighted too."""
    endogenous_x_ss: float | None = None
    """With instruments, the sum of squares of x's residual on the controls; otherwise None.

    With instruments, `x_residual` is only the part of that residual that the instruments predict.
    """
    first_stage_basis: OrthonormalBasis | None = None
    """With instruments, the basis of the non-redundant controls, followed by the instruments."""

    @cached_property
    def control_basis(self) -> OrthonormalBasis:
        """The basis of the controls, including the other levels of a categorical x."""
        return self.basis.take_leading_vectors(len(self.basis.independent_columns) - 1)

    @property
    def uninstrumented_x_ss(self) -> float:
        """The sum of squares of x's residual on the controls, ignoring any instruments."""
        return self.endogenous_x_ss or self.x_residual_ss

    @property
    def orthonormal_regressors(self) -> FloatArray:
        """Orthonormal combinations that span the regressors, shape (basis vectors, columns)."""
        if self.endogenous_x_ss is None:
            return self.basis.combinations
        return np.vstack(
            [self.control_basis.combinations, self.x_residual / self.x_residual_ss**0.5]
        )


def regress_on_basis(
    r_factor: FloatArray, basis: OrthonormalBasis, y: int, tolerance: RoundingTolerance
) -> Regression:
    """Return the regression of the column of `r_factor` with index `y` on `basis`.

    The last independent column of `basis` is x, and the others are the controls. A residual within
    `tolerance` is set to zero.
    """
    residual, vector = basis.compute_residual(r_factor, y)
    return build_regression_from_residual(basis, y, residual, float(vector.dot(vector)), tolerance)


def build_regression_from_residual(
    basis: OrthonormalBasis,
    y: int,
    residual: FloatArray,
    residual_ss: float,
    tolerance: RoundingTolerance,
) -> Regression:
    """Build the regression of column `y` on `basis` from its `residual` combination.

    A residual within `tolerance` is set to zero, and so are the negligible coefficients of an
    exact fit. The slope is 0 if the controls alone explain y. `residual_ss` is the residual's
    weighted sum of squares.
    """
    x, x_basis_vector = basis.independent_columns[-1], basis.combinations[-1]
    x_residual, x_norm = x_basis_vector / x_basis_vector[x], 1.0 / float(x_basis_vector[x])
    slope = -float(residual[x])
    y_residual = residual + slope * x_residual
    y_residual_ss = residual_ss + (slope * x_norm) ** 2
    if tolerance.is_rounding_error(y, y_residual, y_residual_ss**0.5):
        slope = 0.0
        y_residual_ss = 0.0
        residual = y_residual
    coefficients = 0.0 - residual
    coefficients[y] = 0.0
    if y_residual_ss == 0 or tolerance.is_rounding_error(y, residual, residual_ss**0.5):
        # With a standard error of 0, a coefficient of 1e-16 would be infinitely significant.
        magnitudes = np.abs(residual) * tolerance.float64_tolerances
        is_negligible = magnitudes <= _RELATIVE_TOLERANCE * magnitudes.sum()
        is_negligible[x] = False
        coefficients[is_negligible] = 0.0
        residual, residual_ss = np.zeros_like(residual), 0.0
    return Regression(
        basis, x_residual, y_residual, residual, coefficients,
        slope, x_norm**2, y_residual_ss, residual_ss,
    )  # fmt: skip
