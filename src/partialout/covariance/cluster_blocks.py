"""Each cluster's block H_gg of the hat matrix, and powers of I − H_gg applied to directions.

CR2, CR3, the wild bootstrap and the leave-one-group-out estimates use these blocks. If U is an
orthonormal basis of the full design, H_gg = U_g U_g'. `cluster_rows` collects the rows. The main
effect is the absorbed effect with the most groups.
"""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from partialout.covariance.cluster_rows import (
    MAX_MATMUL_CLUSTERS,
    ClusterGrouping,
    collect_cluster_rows,
    merge_cluster_rows,
)
from partialout.covariance.hat_matrix import (
    EXACT_FIT_TOLERANCE,
    MAX_RECOMPUTED_LEVERAGES,
    ComputeLimitError,
    build_dummy_entries,
)
from partialout.covariance.linear_estimates import LinearEstimates
from partialout.execution.blocks import Block, BlockSource, BoolArray, FloatArray, IntArray
from partialout.execution.threads import limit_blas_threads
from partialout.linalg.fixed_effects.sparse import build_dense_or_sparse
from partialout.linalg.projection import FLOAT64_EPSILON
from partialout.records import record

MAX_STORED_VALUES = 100_000_000
"""The limit on rows (after merging) times the columns and groups outside the main effect."""
MAX_OPERATIONS = 1e11

# A smaller eigenvalue of I − H_gg has no reliable digits.
_NULL_EIGENVALUE_TOLERANCE = 1e-9
_SMALL_LEVERAGE = 0.02  # Below this trace of H_gg, a power series is faster than `eigh`.
_MAX_MERGE_COLUMNS = 12  # Up to this width, merging rows is faster than collecting them.
_VALUES_PER_BATCH = 2_000_000


@record()
class ClusterHatData:
    """The data from which each cluster's block of the hat matrix is computed, held in memory.

    It has a model's orthonormal basis, directions and residuals, with the rows sorted by cluster.
    Rows may be merged into fewer rows that have the same cross-products. Each row is multiplied by
    the square root of its weight, and the directions and residuals are normalized to unit length.
    """

    rows: BlockSource
    estimates: LinearEstimates
    grouping: ClusterGrouping | None
    """The assignment of rows to clusters, or None if each row is a cluster."""
    cluster_ids: IntArray
    """Each cluster's code, or without `grouping` its input row index, shape (clusters,)."""
    start_offsets: IntArray
    """The index of each cluster's first row, then the row count, shape (clusters + 1,)."""
    repeat_counts: FloatArray
    """Each cluster's multiplicity: a row's frequency weight without `grouping`, otherwise 1."""
    design_block: Block
    """The rows' absorbed groups and weights, with the hat matrix's basis as `values`."""
    basis: FloatArray
    """U without the main effect's columns, shape (rows, dense columns).

    Its last columns are `design_block.values`.
    """
    directions: FloatArray
    """The normalized direction of each estimate, shape (estimates, rows)."""
    residuals: FloatArray
    """The normalized residuals, shape (1, rows) or (estimates, rows)."""
    score_scales: FloatArray
    """The factors that convert direction × residual to each estimate's units."""
    budget_fraction: float
    """The fraction of `MAX_STORED_VALUES` and `MAX_OPERATIONS` that the computation may use."""

    @classmethod
    def from_rows(
        cls,
        rows: BlockSource,
        row_count: int,
        estimates: LinearEstimates,
        grouping: ClusterGrouping | None,
        budget_fraction: float = 1.0,
    ) -> ClusterHatData:
        """Collect the blocks for `estimates` in one pass over `rows`, which has `row_count` rows.

        Raise `ComputeLimitError` before the pass if it would need more than `budget_fraction` of
        `MAX_STORED_VALUES` or `MAX_OPERATIONS`.
        """
        hat_matrix, estimate_count = estimates.hat_matrix, len(estimates.bread)
        assert hat_matrix is not None
        norms = [
            _compute_norms(sums_of_squares)
            for sums_of_squares in (estimates.bread, estimates.residual_squares)
        ]
        vector_count = estimate_count + len(norms[1])
        column_count = hat_matrix.column_count + vector_count
        schur_inverse = hat_matrix.effects_leverage and hat_matrix.effects_leverage.schur_inverse
        dense_column_count = column_count + (len(schur_inverse.matrix) if schur_inverse else 0)

        def evaluate_columns(block: Block) -> FloatArray:
            stacked_columns = np.vstack(
                [hat_matrix.evaluate_basis(block), *estimates.evaluate_block(block)]
            )
            stacked_columns[-vector_count:] /= np.concatenate(norms)[:, None]
            return stacked_columns

        layout = hat_matrix.effects_leverage and hat_matrix.effects_leverage.layout
        term_slices = layout.term_slices if layout else {}
        group_counts = {
            term: term_slice.stop - term_slice.start for term, term_slice in term_slices.items()
        }
        merged_row_count = row_count
        if grouping and not (layout and layout.standardizers):
            merged_row_count = grouping.cluster_count * (prod(group_counts.values()) + column_count)
        max_values = budget_fraction * MAX_STORED_VALUES
        is_merge_fast = column_count <= _MAX_MERGE_COLUMNS or (
            grouping is not None and grouping.cluster_count <= MAX_MATMUL_CLUSTERS
        )
        if (
            grouping
            and merged_row_count < row_count
            and (is_merge_fast or row_count * dense_column_count > max_values)
        ):
            _validate_compute_budget(
                budget_fraction,
                merged_row_count * dense_column_count,
                10 * row_count * column_count**2 * (not is_merge_fast),
            )
            cluster_ids, design_block, repeat_counts = merge_cluster_rows(
                rows, evaluate_columns, grouping, group_counts
            )
        else:
            _validate_compute_budget(budget_fraction, row_count * dense_column_count, 0)
            cluster_ids, design_block, repeat_counts = collect_cluster_rows(
                rows, evaluate_columns, grouping, list(group_counts)
            )
        start_offsets = np.arange(len(cluster_ids) + 1)
        if grouping:
            start_offsets = np.flatnonzero(np.diff(cluster_ids, prepend=-1, append=-1))
            cluster_ids, repeat_counts = (
                cluster_ids[start_offsets[:-1]],
                repeat_counts[start_offsets[:-1]],
            )
        columns, directions, residuals = np.split(
            design_block.values, [-vector_count, estimate_count - vector_count]
        )
        design_block.values, basis = columns, columns.T
        if hat_matrix.effects_leverage and schur_inverse:
            main_groups = design_block.fixed_effects[hat_matrix.effects_leverage.main_term_index][0]
            effect_basis = schur_inverse.compute_orthonormal_rows(
                main_groups, *hat_matrix.effects_leverage.build_schur_entries(design_block)
            )
            effect_basis *= np.sqrt(design_block.apply_weights(np.ones(len(basis))))[:, None]
            basis = np.hstack([effect_basis, basis])
        return cls(
            rows,
            estimates,
            grouping,
            cluster_ids,
            start_offsets,
            repeat_counts,
            design_block,
            np.ascontiguousarray(basis) if grouping else basis,
            directions,
            residuals,
            norms[0] * norms[1],
            budget_fraction,
        )

    def sum_by_cluster(self, values: FloatArray) -> FloatArray:
        """Return the sum of `values` within each cluster, along the last axis."""
        if self.grouping is None:
            return values
        return np.asarray(np.add.reduceat(values, self.start_offsets[:-1], axis=-1))

    def compute_scores(self, directions: FloatArray) -> FloatArray:
        """Return each cluster's sum of `directions` × residuals, shape (estimates, clusters).

        The sums are multiplied by `score_scales`, which converts them to the estimates' units.
        """
        return self.sum_by_cluster(directions * self.residuals) * self.score_scales[:, None]

    def compute_loadings(self, vector: FloatArray) -> tuple[Any, FloatArray]:
        """Return the dot products of `vector`, shape (rows,), with the basis U within each cluster.

        The first result is for the main effect's columns of U. It has shape (clusters, groups), and
        may be sparse. The second is for the columns of `basis`, and has shape (clusters, dense
        columns).
        """
        pairs = self._cluster_group_pairs
        pair_sums = pairs.basis_entries * vector
        if self.grouping is not None:
            pair_sums = np.bincount(pairs.pair_indices, pair_sums, len(pairs.cluster_indices))
        shape = (len(self.cluster_ids), int(pairs.group_indices.max()) + 1)
        main_loadings = (
            pair_sums[:, None]
            if shape == (len(pair_sums), 1)
            else build_dense_or_sparse(pairs.cluster_indices, pairs.group_indices, pair_sums, shape)
        )
        return main_loadings, self.sum_by_cluster(self.basis.T * vector).T

    def adjust_directions(self, power: float) -> tuple[FloatArray, BoolArray]:
        """Return the leverage-adjusted directions, and a mask of the clusters that are essential.

        Each cluster's part of a direction is multiplied by (I − H_gg)^(−`power`), using the
        pseudo-inverse; the result has shape (estimates, rows). The mask, shape (estimates,
        clusters), is true where omitting the cluster leaves the estimate undefined. Raise
        `ComputeLimitError` if the clusters exceed the compute budget.
        """
        estimate_count = len(self.directions)
        vectors = np.vstack([self._demean_nested_groups(self.directions), self.residuals[:1]])
        if self.grouping is None:  # Each H_gg is a scalar.
            is_exact = (one_minus_leverage := 1 - self._leverages) < _NULL_EIGENVALUE_TOLERANCE
            adjusted_vectors = vectors / np.where(is_exact, np.inf, one_minus_leverage) ** power
            null_components = np.zeros(vectors.shape)
            exact_rows = is_exact.nonzero()[0]
            null_components[:, exact_rows] = vectors[:, exact_rows]
        else:
            adjusted_vectors, null_components = np.empty_like(vectors), np.empty_like(vectors)
            with limit_blas_threads():  # BLAS threads only add overhead on small matrices.
                for rows, is_valid, basis in self._iter_padded_batches():
                    batch_results = _apply_inverse_power(
                        basis, vectors.T[rows] * is_valid[..., None], power
                    )
                    adjusted_vectors.T[rows[is_valid]], null_components.T[rows[is_valid]] = (
                        batch_result[is_valid] for batch_result in batch_results
                    )
        adjusted_vectors = adjusted_vectors[:estimate_count]
        adjusted_vectors += self._restore_near_null_components(null_components, power)
        # A null component in the span of the absorbed effects alone, such as a group mean, does not
        # make an estimate undefined.
        is_essential = np.zeros((estimate_count, len(self.cluster_ids)), np.bool_)
        for i in np.flatnonzero(
            np.vecdot(null_components[:estimate_count], null_components[:estimate_count]) > 1e-12
        ):
            is_essential[i] = (
                np.square(self.sum_by_cluster(self.design_block.values * null_components[i])).sum(
                    axis=0
                )
                > 1e-12
            )
        return adjusted_vectors, is_essential

    @cached_property
    def _cluster_group_pairs(self) -> _ClusterGroupPairs:
        """The pairs of a cluster and a main-effect group that occur in the rows."""
        hat_matrix, row_count = self.estimates.hat_matrix, len(self.design_block)
        assert hat_matrix is not None
        groups, inverse_weights = np.zeros(row_count, np.int64), np.zeros(1)
        if hat_matrix.effects_leverage is not None:
            inverse_weights = hat_matrix.effects_leverage.inverse_group_weights
            if self.design_block.fixed_effects:
                groups += self.design_block.fixed_effects[
                    hat_matrix.effects_leverage.main_term_index
                ][0]
        weights = self.design_block.weights
        assert weights is not None
        basis_entries = np.sqrt(weights * inverse_weights.take(groups))
        if self.grouping is None:
            rows = self.start_offsets[:-1]
            is_shared = np.bincount(groups, self.repeat_counts) > 1
            return _ClusterGroupPairs(rows, rows, groups, basis_entries, is_shared.take(groups))
        clusters = np.repeat(np.arange(len(self.cluster_ids)), np.diff(self.start_offsets))
        pair_keys, pair_indices = np.unique_inverse(clusters * len(inverse_weights) + groups)
        pair_clusters, pair_groups = np.divmod(pair_keys, len(inverse_weights))
        has_weight = np.bincount(pair_indices, weights) > 0
        cluster_counts_by_group = np.bincount(pair_groups, has_weight)
        return _ClusterGroupPairs(
            pair_indices,
            pair_clusters,
            pair_groups,
            basis_entries,
            has_weight & (cluster_counts_by_group[pair_groups] > 1),
        )

    @property
    def _leverages(self) -> FloatArray:
        """Each row's leverage, shape (rows,).

        It omits the contribution of any main-effect group that is nested in one cluster.
        """
        pairs = self._cluster_group_pairs
        return np.asarray(
            np.einsum("ij,ij->i", self.basis, self.basis)
            + pairs.is_shared.take(pairs.pair_indices) * pairs.basis_entries**2
        )

    def _demean_nested_groups(self, vectors: FloatArray) -> FloatArray:
        """Return `vectors` demeaned within the main-effect groups that are nested in a cluster.

        Such a group's mean is always fitted exactly, so the group needs no column in U.
        """
        pairs = self._cluster_group_pairs
        if pairs.is_shared.all():
            return vectors
        nested_entries = pairs.basis_entries * ~pairs.is_shared[pairs.pair_indices]
        return np.array(
            [
                vector
                - nested_entries
                * np.bincount(pairs.pair_indices, nested_entries * vector)[pairs.pair_indices]
                for vector in vectors
            ]
        )

    def _iter_padded_batches(self) -> Iterator[tuple[IntArray, BoolArray, FloatArray]]:
        """Yield batches of clusters of similar size, zero-padded to a common shape.

        A batch is the row indices and the mask of the non-padding rows, each of shape (clusters,
        rows), and U_g, shape (clusters, rows, columns). Raise `ComputeLimitError` before the first
        batch if the clusters exceed the compute budget.
        """
        pairs, cluster_row_counts = self._cluster_group_pairs, np.diff(self.start_offsets)
        shared_group_counts = np.bincount(
            pairs.cluster_indices[pairs.is_shared], minlength=len(cluster_row_counts)
        )
        cluster_widths = shared_group_counts + self.basis.shape[1]
        validate_block_shapes(self.budget_fraction, cluster_row_counts, cluster_widths)
        shared_offsets = shared_group_counts.cumsum() - shared_group_counts
        pair_columns = pairs.is_shared.cumsum() - 1 - shared_offsets[pairs.cluster_indices]
        basis_columns = pair_columns[pairs.pair_indices]
        is_shared = pairs.is_shared[pairs.pair_indices]
        size_classes = np.ceil(2 * np.log2(cluster_row_counts)) * 100 + np.ceil(
            2 * np.log2(cluster_widths)
        )
        size_classes += 0.5 * (self.sum_by_cluster(self._leverages) < _SMALL_LEVERAGE)
        for size_class in np.unique(size_classes):
            clusters = np.flatnonzero(size_classes == size_class)
            padded_row_count = int(cluster_row_counts[clusters].max())
            main_width = int(shared_group_counts[clusters].max())
            value_count = padded_row_count * (
                main_width + self.basis.shape[1] + len(self.directions)
            )
            for batch in np.array_split(
                clusters, min(len(clusters) * value_count // _VALUES_PER_BATCH + 1, len(clusters))
            ):
                is_valid = np.arange(padded_row_count) < cluster_row_counts[batch, None]
                rows = (self.start_offsets[batch, None] + np.arange(padded_row_count)) * is_valid
                basis = np.zeros((len(batch), padded_row_count, main_width + self.basis.shape[1]))
                basis[..., main_width:] = self.basis[rows] * is_valid[..., None]
                shared_indices = np.nonzero(is_valid & is_shared[rows])
                basis[(*shared_indices, basis_columns[rows[shared_indices]])] = pairs.basis_entries[
                    rows[shared_indices]
                ]
                yield rows, is_valid, basis

    def _restore_near_null_components(
        self, null_components: FloatArray, power: float
    ) -> FloatArray | float:
        """Return the adjusted components that the pseudo-inverse wrongly treated as null.

        `null_components`, shape (estimates + 1, rows), has the discarded part of each direction and
        of the residual. Restored components are subtracted from it in place. The result has shape
        (estimates, rows). It is 0.0 if no cluster needs restoring, or if the hat matrix is
        approximate.

        A residual has no component in the true null space of I − H_gg. If it appears to have one,
        as with an extreme outlier in a control, the eigenvalue is tiny but nonzero, and is
        recomputed accurately.
        """
        if not null_components[-1].any():
            return 0.0
        null_norms = np.sqrt(self.sum_by_cluster(null_components[-1] ** 2))
        near_null_clusters = np.argsort(-null_norms)[
            : min(np.count_nonzero(null_norms > 1e-11), MAX_RECOMPUTED_LEVERAGES)
        ]
        hat_matrix = self.estimates.hat_matrix
        design = self.design_block
        grouping = self.grouping
        if not len(near_null_clusters) or hat_matrix is None or hat_matrix.fixed_effects is None:
            return 0.0
        row_slices = [
            slice(self.start_offsets[cluster_index], self.start_offsets[cluster_index + 1])
            for cluster_index in near_null_clusters
        ]
        unit_vectors = [
            null_components[-1, row_slice] / null_norms[cluster_index]
            for row_slice, cluster_index in zip(row_slices, near_null_clusters, strict=True)
        ]
        layout = hat_matrix.fixed_effects.layout
        root_weights = np.sqrt(design.apply_weights(np.ones(len(design))))
        effect_sums = []
        for row_slice, unit_vector in zip(row_slices, unit_vectors, strict=True):
            dummy_indices, dummy_values = build_dummy_entries(layout, design, row_slice)
            effect_sums.append(
                np.bincount(
                    dummy_indices.ravel(),
                    (unit_vector * root_weights[row_slice] * dummy_values).ravel(),
                    layout.dummy_count,
                )
            )
        column_sums = [
            design.values[:, row_slice] @ unit_vector
            for row_slice, unit_vector in zip(row_slices, unit_vectors, strict=True)
        ]
        near_null_ids = self.cluster_ids[near_null_clusters, None]
        eigenvalues = hat_matrix.recompute_one_minus_leverage(
            self.rows,
            np.transpose(effect_sums),
            np.transpose(column_sums),
            lambda block: (
                (grouping.get_codes(block) if grouping else block.row_indices) == near_null_ids
            ),
        )
        restored_components = np.zeros_like(self.directions)
        for row_slice, unit_vector, eigenvalue in zip(
            row_slices, unit_vectors, eigenvalues, strict=True
        ):
            if eigenvalue > EXACT_FIT_TOLERANCE:
                component = np.outer(null_components[:-1, row_slice] @ unit_vector, unit_vector)
                null_components[:-1, row_slice] -= component
                restored_components[:, row_slice] = component / eigenvalue**power
        return restored_components


@record()
class _ClusterGroupPairs:
    """The distinct (cluster, main-effect group) pairs that occur in the rows, and each row's pair.

    A model without absorbed effects has a single group, for the intercept.
    """

    pair_indices: IntArray
    """The index of each row's pair, shape (rows,)."""
    cluster_indices: IntArray
    """The cluster of each pair, shape (pairs,)."""
    group_indices: IntArray
    """The group of each pair, shape (pairs,)."""
    basis_entries: FloatArray
    """Each row's entry in its group's column of U, shape (rows,)."""
    is_shared: BoolArray
    """Whether the pair's group also has rows in other clusters, shape (pairs,)."""


def _compute_norms(sums_of_squares: float | FloatArray) -> FloatArray:
    """Return the square roots of `sums_of_squares` (of its diagonal if 2-D), with 1 for each 0."""
    diagonal = np.atleast_1d(sums_of_squares)
    diagonal = diagonal.diagonal() if diagonal.ndim == 2 else diagonal
    return np.sqrt(np.where(diagonal > 0, diagonal, 1.0))


def _apply_inverse_power(
    basis: FloatArray, vectors: FloatArray, power: float
) -> tuple[FloatArray, FloatArray]:
    """Return (I − UU')^(−`power`) v, and v's component in the null space of I − UU'.

    U is `basis`, shape (clusters, rows, columns). v is `vectors`, shape (clusters, rows, vectors),
    which is also the shape of both results.
    """
    is_wide = basis.shape[1] <= basis.shape[2]
    gram = basis @ basis.mT if is_wide else basis.mT @ basis
    if 0 < (max_trace := np.einsum("gii->g", gram).max()) < _SMALL_LEVERAGE:
        # No eigenvalue exceeds the trace, so the binomial series converges in a few terms.
        series_term = series_sum = power * (gram @ vectors if is_wide else basis.mT @ vectors)
        for k in range(1, int(np.log(FLOAT64_EPSILON) / np.log(max_trace)) + 1):
            series_term = gram @ series_term * ((power + k) / (k + 1))
            series_sum = series_sum + series_term
        return vectors + (series_sum if is_wide else basis @ series_sum), np.zeros_like(vectors)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_null = eigenvalues > 1 - _NULL_EIGENVALUE_TOLERANCE
    if not is_wide:  # The mapped eigenvectors have squared norms `eigenvalues`.
        eigenvectors = basis @ eigenvectors
    squared_norms = 1.0 if is_wide else np.maximum(eigenvalues, 1e-100)
    clipped_eigenvalues = np.clip(eigenvalues, 1e-100, 1 - _NULL_EIGENVALUE_TOLERANCE)
    gains = (
        np.where(is_null, -1.0, np.expm1(-power * np.log1p(-clipped_eigenvalues))) / squared_norms
    )
    loadings = eigenvectors.mT @ vectors
    return vectors + eigenvectors @ (gains[..., None] * loadings), eigenvectors @ (
        (is_null / squared_norms)[..., None] * loadings
    )


def validate_block_shapes(budget_fraction: float, row_counts: IntArray, widths: IntArray) -> None:
    """Raise `ComputeLimitError` if blocks U_g with these shapes exceed the compute budget."""
    sizes = row_counts * widths
    operation_count = 10.0 * sizes @ np.minimum(row_counts, widths).astype(np.float64)
    _validate_compute_budget(budget_fraction, int(sizes.max()), float(operation_count))


def _validate_compute_budget(
    budget_fraction: float, value_count: int, operation_count: float
) -> None:
    """Raise `ComputeLimitError` if either count exceeds `budget_fraction` of its limit."""
    if (
        value_count > budget_fraction * MAX_STORED_VALUES
        or operation_count > budget_fraction * MAX_OPERATIONS
    ):
        raise ComputeLimitError(
            "CR2, CR3 and the wild bootstrap need each cluster's leverages, and this model exceeds "
            f"their limit of {MAX_STORED_VALUES:,} values in memory or {MAX_OPERATIONS:.0e} "
            "operations. Use CR1, or without clusters HC1 or HC3.",
            code="cluster_leverage_limit",
        )
