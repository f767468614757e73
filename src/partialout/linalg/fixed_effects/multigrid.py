"""Algebraic multigrid, for graphs that are too weakly connected for a Jacobi preconditioner.

An intercept term's block of S is the Laplacian of a graph whose nodes are the term's groups. Each
level coarsens that graph. If many nodes have a low degree, they are eliminated exactly, which
removes leaves and chains. Otherwise nodes are aggregated with their strongest neighbors. Conjugate
gradients then need a few dozen iterations, whatever the graph's structure.

A graph is a symmetric `CSRMatrix` of edge weights. Each node with an edge also has a diagonal
entry, whose value is not read.
"""

from dataclasses import replace

import numpy as np

from partialout.execution.blocks import BoolArray, FloatArray, IntArray
from partialout.execution.reducers import count_by_group
from partialout.execution.simd import LANE_COUNT
from partialout.linalg.fixed_effects.conjugate_gradients import (
    LinearOperator,
    make_jacobi_preconditioner,
)
from partialout.linalg.fixed_effects.frontal_cholesky import compute_inverse_cholesky
from partialout.linalg.fixed_effects.schur_complement import compute_safe_reciprocal
from partialout.linalg.fixed_effects.sparse import CSRMatrix
from partialout.records import record

_MAX_COARSEST_NODES = 100
_MIN_RELATIVE_PIVOT = 1e-13  # Relative to a node's weight. Smaller pivots are clamped.
_MAX_ELIMINATION_DEGREE = 3  # Eliminating such a node adds no more edges than it removes.
# The next four were tuned on rings, grids, random geometric graphs and synthetic labor markets.
_MIN_ELIMINATION_FRACTION = 0.2
_STRONG_EDGE_THRESHOLD = 0.5  # An edge's weight relative to its node's heaviest edge.
_JACOBI_DAMPING = 0.7
# Aggregates are piecewise constant, so they overstate the energy of the smooth error.
_OVERCORRECTION_FACTOR = 1.7


@record()
class MultigridLevel:
    """One level's Jacobi smoother, and its transfer to and from the next coarser graph."""

    smoother: LinearOperator
    prolongation: CSRMatrix
    """The interpolation from the coarser graph, shape (nodes, coarse nodes)."""
    overcorrection_factor: float
    """The multiplier of the coarser graph's solution."""


@record()
class AlgebraicMultigrid:
    """An approximate inverse of a graph's Laplacian, symmetric and positive semidefinite."""

    levels: list[MultigridLevel]
    coarsest_inverse: FloatArray
    """A generalized inverse of the coarsest graph's Laplacian, as a dense matrix."""

    @classmethod
    def from_graph(cls, graph: CSRMatrix, node_weights: FloatArray) -> AlgebraicMultigrid:
        """Build the levels for `graph`, given the total row weight of each node in `node_weights`.

        The diagonal entries of `graph` are overwritten if it has over `_MAX_COARSEST_NODES` nodes.
        """
        min_pivots = _MIN_RELATIVE_PIVOT * node_weights
        levels, rng = [], np.random.default_rng(0)
        while graph.row_count > _MAX_COARSEST_NODES:
            graph.values[graph.row_indices == graph.column_indices] = 0.0
            degrees = count_by_group(graph.row_indices, graph.row_count, graph.values)
            is_low_degree = (graph.row_lengths <= _MAX_ELIMINATION_DEGREE + 1) | (degrees == 0)
            random_keys = rng.random(graph.row_count)
            if is_low_degree.mean() > _MIN_ELIMINATION_FRACTION:
                is_coarse, prolongation, coarse_graph = _eliminate_low_degree_nodes(
                    graph, degrees, is_low_degree, random_keys
                )
                is_smoothed, overcorrection = ~is_coarse, 1.0
            else:
                prolongation, coarse_graph = _aggregate_nodes(graph, degrees, random_keys)
                is_smoothed, overcorrection = np.ones_like(is_low_degree), _OVERCORRECTION_FACTOR
            pivots = np.where(is_smoothed & (degrees > 0), np.maximum(degrees, min_pivots), 0.0)
            levels.append(
                MultigridLevel(make_jacobi_preconditioner(pivots), prolongation, overcorrection)
            )
            inherited_pivots = min_pivots.take(prolongation.row_indices) * prolongation.values
            graph = coarse_graph
            min_pivots = count_by_group(
                prolongation.column_indices, graph.row_count, inherited_pivots
            )
        return cls(levels, _invert_laplacian(graph, min_pivots))

    def __call__(self, residual: FloatArray, depth: int = 0) -> FloatArray:
        """Apply the approximate inverse at level `depth` to `residual`, shape (nodes, lanes)."""
        if depth == len(self.levels):
            return self.coarsest_inverse @ residual
        level = self.levels[depth]
        coarse_residual = np.zeros((level.prolongation.column_count, LANE_COUNT))
        level.prolongation.accumulate_product(residual, coarse_residual, transposed=True)
        coarse_residual *= level.overcorrection_factor
        return level.prolongation.accumulate_product(
            self(coarse_residual, depth + 1), level.smoother(residual)
        )


def _invert_laplacian(graph: CSRMatrix, min_pivots: FloatArray) -> FloatArray:
    """Return a generalized inverse of the Laplacian of `graph`, as a dense matrix.

    In each connected component, the node with the largest entry of `min_pivots` is fixed at zero,
    which removes the singularity. For the other nodes, `min_pivots` is a lower bound on the squared
    Cholesky pivot.
    """
    permutation = min_pivots.argsort().argsort()
    laplacian = np.zeros((graph.row_count, graph.row_count))
    laplacian[permutation[graph.row_indices], permutation[graph.column_indices]] = -graph.values
    np.fill_diagonal(laplacian, 0.0)
    np.fill_diagonal(laplacian, -laplacian.sum(axis=1))
    reachability = (laplacian != 0).astype(np.float64)
    for _ in range(graph.row_count.bit_length()):  # Squaring doubles the length of the paths.
        reachability = np.minimum(reachability @ reachability, 1.0)
    is_grounded = ~np.triu(reachability, 1).any(axis=1)
    inverse_factor = compute_inverse_cholesky(
        laplacian, np.where(is_grounded, np.inf, np.sort(min_pivots)), drop_small_pivots=False
    )
    inverse_factor = inverse_factor[:, permutation]
    return np.asarray(inverse_factor.T @ inverse_factor)


def _eliminate_low_degree_nodes(
    graph: CSRMatrix, degrees: FloatArray, is_low_degree: BoolArray, random_keys: FloatArray
) -> tuple[BoolArray, CSRMatrix, CSRMatrix]:
    """Coarsen `graph` by exactly eliminating non-adjacent nodes in the mask `is_low_degree`.

    `degrees` has each node's total edge weight; a node with none is removed too. `random_keys`
    breaks ties between neighbors. Return the mask of the remaining nodes, the prolongation matrix,
    shape (nodes, remaining nodes), and the coarse graph.
    """
    rows, columns = graph.row_indices.astype(np.intp), graph.column_indices.astype(np.intp)
    is_diagonal = rows == columns
    is_coarse = ~_select_independent_set(
        rows, columns, is_low_degree, random_keys - graph.row_lengths
    ) & (degrees > 0)
    is_coarse_row, coarse_count = is_coarse.take(rows), int(np.count_nonzero(is_coarse))
    # A coarse node keeps its value; an eliminated node takes its neighbors' weighted mean.
    interpolation = graph.filter_entries(
        (is_coarse_row == is_diagonal) & is_coarse.take(columns)
    ).scale_rows(compute_safe_reciprocal(degrees))
    interpolation.values[interpolation.row_offsets[:-1][is_coarse]] = 1.0
    coarse_indices = (is_coarse.cumsum() - 1).astype(np.uint32)
    prolongation = CSRMatrix(
        interpolation.row_offsets,
        coarse_indices.take(interpolation.column_indices),
        interpolation.values,
        coarse_count,
    )
    coarse_rows = graph.filter_entries(is_coarse_row)
    return (
        is_coarse,
        prolongation,
        replace(coarse_rows, row_offsets=coarse_rows.row_offsets[np.append(is_coarse, True)])
        @ prolongation,
    )


def _aggregate_nodes(
    graph: CSRMatrix, degrees: FloatArray, random_keys: FloatArray
) -> tuple[CSRMatrix, CSRMatrix]:
    """Coarsen `graph` by merging nodes that are joined by heavy edges into aggregates.

    Return the smoothed prolongation matrix, shape (nodes, aggregates), and the coarse graph.
    `degrees` has each node's total edge weight, and `random_keys` perturbs the choice of the
    aggregates' root nodes. The diagonal entries of `graph` must be 0, and are overwritten.
    """
    max_edge_weights = np.zeros(graph.row_count)
    np.maximum.at(max_edge_weights, graph.row_indices, graph.values)
    strong_edges = np.flatnonzero(
        graph.values > _STRONG_EDGE_THRESHOLD * max_edge_weights.repeat(graph.row_lengths)
    )
    rows, columns = (
        endpoints.take(strong_edges).astype(np.intp)
        for endpoints in (graph.row_indices, graph.column_indices)
    )
    is_coarse = _select_independent_set(
        rows, columns, degrees > 0, degrees * (1 + 0.2 * random_keys)
    )
    joining_edges = np.flatnonzero(is_coarse.take(columns) & ~is_coarse.take(rows))
    rows = rows[joining_edges]
    columns = columns[joining_edges]
    edge_weights = graph.values[strong_edges[joining_edges]]
    max_edge_weights[:] = 0.0
    np.maximum.at(max_edge_weights, rows, edge_weights)
    is_strongest = edge_weights == max_edge_weights[rows]
    # An isolated node adds nothing to its aggregate.
    aggregate_labels = np.maximum(is_coarse.cumsum() - 1, 0)
    aggregate_labels[rows[is_strongest]] = aggregate_labels[columns[is_strongest]]
    aggregation = CSRMatrix.from_one_hot(aggregate_labels, int(np.count_nonzero(is_coarse)))
    # With this diagonal, the prolongation is the aggregation followed by one damped Jacobi step.
    diagonal_entries = np.flatnonzero(graph.row_indices == graph.column_indices)
    graph.values[diagonal_entries] = degrees[graph.row_indices[diagonal_entries]] * (
        1 / _JACOBI_DAMPING - 1
    )
    smoothed_aggregation = graph @ aggregation
    prolongation = smoothed_aggregation.scale_rows(
        _JACOBI_DAMPING * compute_safe_reciprocal(degrees)
    )
    return prolongation, aggregation.to_transpose() @ smoothed_aggregation


def _select_independent_set(
    rows: IntArray, columns: IntArray, is_candidate: BoolArray, priorities: FloatArray
) -> BoolArray:
    """Return the mask of a maximal independent set of the nodes in the mask `is_candidate`.

    This is Luby's algorithm. The edges are (`rows`, `columns`). Of two neighbors, the one with the
    higher entry in `priorities` is preferred.
    """
    is_selected, is_undecided = np.zeros_like(is_candidate), is_candidate.copy()
    while is_undecided.any():
        active_edges = np.flatnonzero(is_undecided.take(rows) & is_undecided.take(columns))
        rows, columns = rows.take(active_edges), columns.take(active_edges)
        is_local_maximum = is_undecided.copy()
        is_local_maximum[rows.compress(priorities.take(columns) > priorities.take(rows))] = False
        is_selected |= is_local_maximum
        is_undecided &= ~is_local_maximum
        is_undecided[rows.compress(is_local_maximum.take(columns))] = False
    return is_selected
