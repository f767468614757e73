"""The fixed effects' contribution to each row's leverage, from the inverse Schur complement."""

from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.linalg import lapack

from partialout.execution.blocks import CodeArray, FloatArray, IntArray
from partialout.execution.jit import JitKernel
from partialout.execution.reducers import count_by_group
from partialout.linalg.fixed_effects.assembly import AssembledSchur
from partialout.linalg.fixed_effects.schur_complement import compute_safe_reciprocal
from partialout.linalg.fixed_effects.sparse import (
    CSRMatrix,
    build_dense_or_sparse,
    concatenate_ranges,
)
from partialout.records import record

MAX_LEVERAGE_GROUPS = 6_000
"""The maximum number of groups outside the main effect for which S is inverted densely."""

_PRODUCTS_PER_BATCH = 250_000
# Up to this many columns, an eigendecomposition is much faster than importing scipy.
_MAX_EIGENDECOMPOSITION_SIZE = 200
_RANK_TOLERANCE = 1e-12


@record()
class SchurInverse:
    """A generalized inverse of the Schur complement, and the group means that leverages need.

    The methods evaluate rows of D2, the dummies outside the main effect. They take each row's group
    of the main effect in `groups`, shape (rows,), and the indices and values of its nonzero entries
    in `columns` and `values`, shape (rows, terms).
    """

    matrix: FloatArray
    """The generalized inverse, shape (columns, columns)."""
    means: CSRMatrix
    """Each group's weighted mean row of D2, shape (groups, columns)."""

    @cached_property
    def mean_quadratic_forms(self) -> FloatArray:
        """The quadratic form of each row of `means` in `matrix`, shape (groups,)."""
        means = self.means
        products = _compute_row_dots(self.matrix, means.column_indices, means, means.row_indices)
        return count_by_group(means.row_indices, means.row_count, products * means.values)

    def get_worker_state(self) -> dict[str, object]:
        """Return the attributes for workers, including the cached `mean_quadratic_forms`."""
        return {
            "matrix": self.matrix,
            "means": self.means,
            "mean_quadratic_forms": self.mean_quadratic_forms,
        }

    @cached_property
    def _matrix_square_root(self) -> FloatArray:
        """A matrix R with R R' = `matrix`, shape (columns, columns)."""
        eigenvalues, eigenvectors = np.linalg.eigh(
            self.matrix / self._diagonal_scales / self._diagonal_scales[:, None]
        )
        return np.asarray(
            eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0)) * self._diagonal_scales[:, None]
        )

    @cached_property
    def _diagonal_scales(self) -> FloatArray:
        return np.sqrt(np.where(self.matrix.diagonal() > 0, self.matrix.diagonal(), 1e-300))

    @cached_property
    def _group_mean_matrix(self) -> Any:
        means = self.means
        return build_dense_or_sparse(
            means.row_indices,
            means.column_indices,
            means.values,
            (means.row_count, means.column_count),
        )

    def compute_orthonormal_rows(
        self, groups: CodeArray, columns: CodeArray, values: FloatArray
    ) -> FloatArray:
        """Return the given rows of an orthonormal basis, shape (rows, columns).

        The basis spans the dummies outside the main effect, after they are demeaned within the main
        effect's `groups`. It is orthonormal under the weights.
        """
        distinct_groups, group_indices = np.unique(groups, return_inverse=True)
        rows: FloatArray = (
            self._group_mean_matrix[distinct_groups] @ -self._matrix_square_root
        ).take(group_indices, axis=0)
        for term_columns, term_values in zip(columns.T, values.T, strict=True):
            entries = self._matrix_square_root.take(term_columns, axis=0)
            rows += entries if (term_values == 1).all() else entries * term_values[:, None]
        return rows

    def compute_quadratic_forms(
        self, groups: CodeArray, columns: CodeArray, values: FloatArray
    ) -> FloatArray:
        """Return d' `matrix` d for each given row d of the other terms' dummies, shape (rows,).

        Each d is first centered on the mean row of its main-effect group. The result is those
        dummies' contribution to the row's leverage, per unit of weight.
        """
        quadratic_forms = self.mean_quadratic_forms.take(groups)
        for term_columns, term_values in zip(
            np.ascontiguousarray(columns.T), values.T, strict=True
        ):
            products = -2.0 * _compute_row_dots(self.matrix, term_columns, self.means, groups)
            flat_offsets = term_columns.astype(np.intp) * len(self.matrix)
            for other_columns, other_values in zip(columns.T, values.T, strict=True):
                products += self.matrix.take(flat_offsets + other_columns) * other_values
            quadratic_forms += term_values * products
        return quadratic_forms


def invert_schur_complement(assembly: AssembledSchur) -> SchurInverse:
    """Return a dense generalized inverse of the Schur complement in `assembly`.

    The result also holds the weighted mean of the other terms' dummies in each group of the main
    effect.
    """
    schur = assembly.schur
    column_count, scales = schur.column_count, np.sqrt(compute_safe_reciprocal(schur.gram_diagonal))
    scaled_schur = np.zeros((column_count, column_count))
    rows, columns, values = assembly.extract_lower_triangle(
        np.arange(column_count, dtype=np.uint32)
    )
    scaled_schur[rows, columns] = values
    scaled_schur *= scales
    scaled_schur *= scales[:, None]
    inverse_matrix = _compute_generalized_inverse(scaled_schur)
    inverse_matrix *= scales
    inverse_matrix *= scales[:, None]
    return SchurInverse(
        inverse_matrix,
        schur.build_coupling_matrix(slice(None))
        .sum_duplicates()
        .scale_rows(schur.inverse_group_weights),
    )


def _compute_generalized_inverse(system: FloatArray) -> FloatArray:
    """Return a generalized inverse of the symmetric `system`, whose diagonal is at most 1.

    Only the lower triangle is read, and `system` may be overwritten.
    """
    if system.diagonal().max() <= _RANK_TOLERANCE:
        return np.zeros_like(system)
    if len(system) <= _MAX_EIGENDECOMPOSITION_SIZE:
        eigenvalues, eigenvectors = np.linalg.eigh(system)
        is_nonzero = eigenvalues > _RANK_TOLERANCE
        return np.asarray(
            (eigenvectors[:, is_nonzero] / eigenvalues[is_nonzero]) @ eigenvectors[:, is_nonzero].T
        )
    cholesky_factor, pivots, rank, _ = lapack.dpstrf(
        system.T, tol=_RANK_TOLERANCE, overwrite_a=True
    )
    upper_triangle = np.triu(lapack.dpotri(cholesky_factor[:rank, :rank], overwrite_c=True)[0])
    inverse_matrix, independent_columns = np.zeros_like(system), pivots[:rank] - 1
    inverse_matrix[np.ix_(independent_columns, independent_columns)] = (
        upper_triangle + np.triu(upper_triangle, 1).T
    )
    return inverse_matrix


def _compute_row_dots(
    matrix: FloatArray, rows: CodeArray, sparse_matrix: CSRMatrix, sparse_rows: CodeArray
) -> FloatArray:
    """Return `matrix[rows[i]] @ sparse_matrix[sparse_rows[i]]` for each i, shape (rows,)."""
    row_lengths = sparse_matrix.row_lengths.take(sparse_rows)
    dot_products, product_count = np.empty(len(rows)), int(row_lengths.sum())
    if kernel := _compute_row_dots_kernel.select_compiled(2 * product_count):
        kernel(
            matrix,
            rows,
            sparse_matrix.row_offsets,
            sparse_matrix.column_indices,
            sparse_matrix.values,
            sparse_rows,
            dot_products,
        )
        return dot_products
    batch_size = 1 + _PRODUCTS_PER_BATCH * len(rows) // product_count
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        entry_indices = concatenate_ranges(
            sparse_matrix.row_offsets.take(sparse_rows[batch]), row_lengths[batch]
        )
        flat_offsets = (rows[batch].astype(np.intp) * len(matrix)).repeat(row_lengths[batch])
        entry_products = matrix.take(
            flat_offsets + sparse_matrix.column_indices.take(entry_indices)
        ) * sparse_matrix.values.take(entry_indices)
        dot_products[batch] = np.add.reduceat(
            entry_products, row_lengths[batch].cumsum() - row_lengths[batch]
        )
    return dot_products


@JitKernel
def _compute_row_dots_kernel(
    matrix: FloatArray,
    rows: CodeArray,
    row_offsets: IntArray,
    column_indices: CodeArray,
    values: FloatArray,
    sparse_rows: CodeArray,
    dot_products: FloatArray,
) -> None:
    for i in range(len(rows)):
        row, dot_product = matrix[rows[i]], 0.0
        for j in range(
            np.uint64(row_offsets[sparse_rows[i]]), np.uint64(row_offsets[sparse_rows[i] + 1])
        ):
            dot_product += row[column_indices[j]] * values[j]
        dot_products[i] = dot_product
