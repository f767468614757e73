"""A block-diagonal preconditioner for S that applies multigrid to each large intercept term."""

from dataclasses import replace

import numpy as np

from partialout.execution.blocks import FloatArray, IntArray
from partialout.linalg.fixed_effects.assembly import AssembledSchur
from partialout.linalg.fixed_effects.multigrid import AlgebraicMultigrid
from partialout.linalg.fixed_effects.schur_complement import (
    SchurComplement,
    compute_safe_reciprocal,
)
from partialout.linalg.fixed_effects.sparse import CSRMatrix
from partialout.records import record


@record()
class BlockPreconditioner:
    """A block-diagonal approximate inverse of the Schur complement, with one block for each term.

    Large intercept terms use algebraic multigrid. Every other column is divided by its diagonal
    entry.
    """

    multigrid: AlgebraicMultigrid
    auxiliary_node_count: int
    """The number of nodes that the multigrid graph has in addition to the columns of S."""
    jacobi_columns: IntArray
    """The indices of the columns that multigrid does not cover."""
    inverse_diagonal: FloatArray
    """The reciprocal of S's diagonal at `jacobi_columns`, shape (Jacobi columns, 1)."""

    @classmethod
    def from_assembled_schur(
        cls, assembly: AssembledSchur, intercept_terms: list[int], *, can_assemble: bool
    ) -> BlockPreconditioner:
        """Build the preconditioner, with multigrid on the `intercept_terms` outside the border.

        If `can_assemble` is false, `assembly.sparse_block` is too large and is not accessed.
        """
        schur = assembly.schur
        terms = [term for term in intercept_terms if term < assembly.sparse_term_count]
        column_terms = np.full(schur.column_count, -1)
        for term in terms:
            column_terms[schur.get_term_slice(term)] = term
        if can_assemble:
            graph = replace(assembly.sparse_block, values=-assembly.sparse_block.values)
            if assembly.sparse_term_count > 1:
                row_terms = column_terms.take(graph.row_indices)
                graph = graph.filter_entries(
                    (row_terms >= 0) & (row_terms == column_terms.take(graph.column_indices))
                )
            node_weights = schur.gram_diagonal
        else:
            graph, node_weights = _build_bipartite_graph(schur, terms)
        jacobi_columns = np.flatnonzero(column_terms < 0)
        start_column = int(jacobi_columns.min(initial=schur.column_count))
        inverse_diagonal = compute_safe_reciprocal(
            assembly.compute_diagonal(start_column)[jacobi_columns - start_column]
        )[:, None]
        return cls(
            AlgebraicMultigrid.from_graph(graph, node_weights),
            len(node_weights) - schur.column_count,
            jacobi_columns,
            inverse_diagonal,
        )

    def __call__(self, residual: FloatArray) -> FloatArray:
        """Apply the approximate inverse to `residual`, shape (columns, LANE_COUNT)."""
        padded_residual = (
            np.pad(residual, [(0, self.auxiliary_node_count), (0, 0)])
            if self.auxiliary_node_count
            else residual
        )
        u = self.multigrid(padded_residual)[: len(residual)]
        u[self.jacobi_columns] += self.inverse_diagonal * residual[self.jacobi_columns]
        return u


def _build_bipartite_graph(
    schur: SchurComplement, terms: list[int]
) -> tuple[CSRMatrix, FloatArray]:
    """Return a bipartite graph for multigrid, and the total row weight of each of its nodes.

    The nodes are the columns of `schur`, followed by a separate copy of the main effect's groups
    for each of `terms`. An edge joins a column of a term to each group with which it shares cells.
    Eliminating a copy's nodes yields that term's block of the Schur complement, so the block need
    not be assembled.
    """
    group_count = len(schur.inverse_group_weights)
    node_weights = np.concatenate(
        [
            schur.gram_diagonal,
            np.tile(compute_safe_reciprocal(schur.inverse_group_weights), len(terms)),
        ]
    )
    nodes = np.arange(len(node_weights), dtype=np.uint32)
    entries = [(nodes, nodes, np.zeros(len(nodes)))]
    for copy_index, term in enumerate(terms):
        edges = schur.build_coupling_matrix(slice(term, term + 1)).sum_duplicates()
        group_nodes = edges.row_indices + np.uint32(schur.column_count + copy_index * group_count)
        entries += [
            (group_nodes, edges.column_indices, edges.values),
            (edges.column_indices, group_nodes, edges.values),
        ]
    rows, columns, edge_weights = map(np.concatenate, zip(*entries, strict=True))
    return CSRMatrix.from_triplets(
        rows, columns, edge_weights, (len(nodes), len(nodes))
    ), node_weights
