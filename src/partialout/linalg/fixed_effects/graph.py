"""Graph algorithms on the fixed effects' groups: connected components and bandwidth reduction."""

from collections.abc import Iterator

import numpy as np

from partialout.execution.blocks import BoolArray, CodeArray, IntArray
from partialout.execution.jit import JitKernel
from partialout.linalg.fixed_effects.schur_complement import SchurComplement
from partialout.linalg.fixed_effects.sparse import CSRMatrix

_INITIAL_CELLS_PER_COLUMN = 16  # Determines the size of the first batch of cells.
_MAX_CELLS_PER_BATCH = 2_000_000
_HUB_DEGREE_RATIO = 10  # A hub is a column with this many times the mean degree.


def find_connected_components(
    schur: SchurComplement, terms: list[int], *, require_other_terms_equal: bool = False
) -> IntArray:
    """Return the label of each column's connected component, shape (columns,).

    Each of `terms` is labeled separately. Two columns of a term are connected if a group of the
    main effect has cells in both. With `require_other_terms_equal`, those cells must also be
    adjacent and have the same column in every other term.

    The label is the component's lowest column index, or -1 for a column that is empty or outside
    `terms`. A component's dummies sum to dummies of the main effect, so it has one redundant
    column.
    """
    roots, is_included = np.arange(schur.column_count), np.zeros(schur.column_count, np.bool_)
    # Whether each cell is in the same group of the main effect as the previous cell.
    continues_group = np.ones(len(schur.cell_columns) + 1, np.bool_)
    continues_group[schur.group_offsets] = False
    for term in terms:
        is_nonempty = _find_nonempty_columns(schur, term)
        is_included |= is_nonempty
        for batch in _iter_cell_batches(len(schur.cell_columns), is_nonempty):
            if batch.start and not np.ptp(roots[is_nonempty]):
                break
            cells = schur.cell_columns[batch.start : batch.stop + 1]
            is_same_group = continues_group[batch.start + 1 :][: len(cells) - 1]
            is_edge = (cells[1:, term] != cells[:-1, term]) & is_same_group
            for other_term in range(cells.shape[1]) if require_other_terms_equal else ():
                if other_term != term:
                    is_edge &= cells[1:, other_term] == cells[:-1, other_term]
            edge_indices = np.flatnonzero(is_edge)
            roots = _merge_components(
                roots, cells[edge_indices, term], cells[edge_indices + 1, term]
            )
    return np.where(is_included, roots, -1)


def find_bipartite_components(schur: SchurComplement, term: int, other_term: int) -> IntArray:
    """Label the columns of `term` and `other_term` by their connected component.

    Each cell connects its two columns; firms and industry-years form one component per industry.
    In a component, the dummies of both terms have the same sum. The labels have shape (columns,):
    the component's lowest column index, or -1 for an empty column or one of another term.
    """
    roots = np.arange(schur.column_count)
    is_nonempty = _find_nonempty_columns(schur, term) | _find_nonempty_columns(schur, other_term)
    for batch in _iter_cell_batches(len(schur.cell_columns), is_nonempty):
        if batch.start and not np.ptp(roots[is_nonempty]):
            break
        roots = _merge_components(
            roots, schur.cell_columns[batch, term], schur.cell_columns[batch, other_term]
        )
    return np.where(is_nonempty, roots, -1)


def _find_nonempty_columns(schur: SchurComplement, term: int) -> BoolArray:
    """Return the mask of the columns of `term` that have a positive weight, shape (columns,)."""
    is_nonempty = np.zeros(schur.column_count, np.bool_)
    is_nonempty[schur.get_term_slice(term)] = schur.gram_diagonal[schur.get_term_slice(term)] > 0
    return is_nonempty


def _iter_cell_batches(cell_count: int, is_nonempty: BoolArray) -> Iterator[slice]:
    """Yield consecutive slices of increasing length that cover `cell_count` cells.

    The first slice often connects the whole graph, so that the caller can stop early. Its length
    grows with the number of columns in the mask `is_nonempty`. No slice is longer than
    `_MAX_CELLS_PER_BATCH`.
    """
    start, initial_size = 0, _INITIAL_CELLS_PER_COLUMN * (int(np.count_nonzero(is_nonempty)) + 16)
    while start < cell_count:
        stop = start + min(max(3 * start, initial_size), _MAX_CELLS_PER_BATCH)
        yield slice(start, stop)
        start = stop


def _merge_components(roots: IntArray, left_nodes: CodeArray, right_nodes: CodeArray) -> IntArray:
    """Add edges to a graph, and return the lowest node index in each node's component.

    Edge i joins `left_nodes[i]` and `right_nodes[i]`. `roots` has the same kind of labels as the
    result, for the graph without those edges, and may be modified. This is a vectorized union-find
    with pointer jumping.
    """
    left_roots, right_roots = roots.take(left_nodes), roots.take(right_nodes)
    while len(unmerged_edges := np.flatnonzero(left_roots != right_roots)):
        left_roots, right_roots = left_roots.take(unmerged_edges), right_roots.take(unmerged_edges)
        np.minimum.at(
            roots, np.maximum(left_roots, right_roots), np.minimum(left_roots, right_roots)
        )
        while (roots != (grandparents := roots.take(roots))).any():
            roots = grandparents
        left_roots, right_roots = roots.take(left_roots), roots.take(right_roots)
    return roots


def compute_reverse_bfs_order(matrix: CSRMatrix, column_count: int) -> IntArray:
    """Return the indices of the first `column_count` columns of `matrix`, in reverse BFS order.

    `matrix` is symmetric. Hubs, the columns with over `_HUB_DEGREE_RATIO` times the mean degree,
    are excluded from the search and appended at the end. Traversing one would put most of the graph
    in a single level of the search.
    """
    degrees = matrix.row_lengths[:column_count]
    is_hub = degrees > _HUB_DEGREE_RATIO * degrees.mean()
    compute_bfs_order = _compute_bfs_order.select_implementation(len(matrix.column_indices))
    return np.concatenate(
        [
            compute_bfs_order(matrix.row_offsets, matrix.column_indices, is_hub.copy())[::-1],
            is_hub.nonzero()[0],
        ]
    )


@JitKernel
def _compute_bfs_order(
    row_offsets: IntArray, column_indices: CodeArray, is_visited: BoolArray
) -> IntArray:
    """Return the unvisited nodes of a CSR graph in breadth-first order, updating `is_visited`."""
    order = np.empty(len(is_visited), np.intp)
    queue_end = queue_start = 0
    for origin in range(len(is_visited)):
        if not is_visited[origin]:
            is_visited[origin], order[queue_end] = True, origin
            queue_end += 1
        while queue_start < queue_end:
            for column in column_indices[
                row_offsets[order[queue_start]] : row_offsets[order[queue_start] + 1]
            ]:
                if not is_visited[column]:
                    is_visited[column], order[queue_end] = True, column
                    queue_end += 1
            queue_start += 1
    return order[:queue_end]
