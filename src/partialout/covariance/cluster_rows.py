"""Collection of a model's rows in cluster order, either unchanged or merged into fewer rows.

A cluster's block of the hat matrix depends only on cross-products within the cluster, so rows that
share their cluster and all their absorbed groups (a cell) can be merged.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from partialout.execution.blocks import Block, BlockSource, CodeArray, FloatArray, IntArray
from partialout.execution.reducers import GroupSums
from partialout.linalg.fixed_effects.layout import get_group_sum_table
from partialout.linalg.projection import FLOAT64_EPSILON
from partialout.records import record

MAX_MATMUL_CLUSTERS = 200
"""The maximum cluster count for which rows are merged by one matrix product per cluster."""
_MAX_GROUP_SUM_COLUMNS = 4  # Up to this width, group sums are used for any cluster count.


@record()
class ClusterGrouping:
    """A function that returns a block's cluster codes, and the number of those codes."""

    get_codes: Callable[[Block], CodeArray]
    cluster_count: int


def collect_cluster_rows(
    rows: BlockSource,
    evaluate_columns: Callable[[Block], FloatArray],
    grouping: ClusterGrouping | None,
    terms: list[int],
) -> tuple[IntArray, Block, FloatArray]:
    """Collect `evaluate_columns(block)` for all `rows` in one pass, sorted by cluster.

    Return each row's cluster ID, one block with all the rows, and each row's repeat count. The
    block has the evaluated columns times the square roots of the weights, and the fixed effects
    whose keys are in `terms`.

    If `grouping` is None, each row is a cluster, and its repeat count is its frequency weight.
    Otherwise every repeat count is 1.
    """

    def collect_block(block: Block) -> list[list[Any]]:
        ones = np.ones(len(block))
        repeat_counts = (
            ones if grouping or block.frequency_weights is None else block.frequency_weights
        )
        weights, values = ones, evaluate_columns(block)
        if block.weights is not None:
            weights = block.weights / repeat_counts
            values *= np.sqrt(weights)
        cluster_ids = grouping.get_codes(block).astype(np.intp) if grouping else block.row_indices
        effects = [array for term in terms for array in block.fixed_effects[term]]
        return [[cluster_ids, repeat_counts, weights, values, *effects]]

    arrays_by_field = list(
        zip(*rows.reduce_blocks(collect_block, "clusters' leverages"), strict=True)
    )
    fields = [
        None if arrays[0] is None else np.concatenate(arrays, axis=-1) for arrays in arrays_by_field
    ]
    if grouping:  # Otherwise the rows are already in order.
        order = np.argsort(np.asarray(fields[0]), kind="stable")
        fields = [None if field is None else field.take(order, axis=-1) for field in fields]
    cluster_ids, repeat_counts, weights, scaled_values, *effects = fields
    assert cluster_ids is not None and repeat_counts is not None and scaled_values is not None
    fixed_effects: Any = {term: effects[2 * i : 2 * i + 2] for i, term in enumerate(terms)}
    return cluster_ids, Block(scaled_values, weights, fixed_effects, (), {}, 0, None), repeat_counts


def merge_cluster_rows(
    rows: BlockSource,
    evaluate_columns: Callable[[Block], FloatArray],
    grouping: ClusterGrouping,
    group_counts: dict[int, int],
) -> tuple[IntArray, Block, FloatArray]:
    """Collect `evaluate_columns(block)` in one pass over `rows`, merging the rows of each cell.

    Return each merged row's cluster ID, one block with the merged rows, and repeat counts of 1. A
    cluster gets one row for each cell's mean, and one more row for each column. Those extra rows
    reproduce the cross-products about the cell means, and have zero weight in every group.
    `group_counts` has the number of groups of each absorbed term.
    """
    cell_grid_shape = (grouping.cluster_count, *group_counts.values())

    def compute_block_sums(block: Block) -> tuple[Any, ...]:
        columns, clusters = evaluate_columns(block), grouping.get_codes(block)
        cells = clusters
        for term, group_count in group_counts.items():
            cells = cells * np.uint32(group_count) + block.fixed_effects[term][0]
        stacked_columns, weights = np.vstack([np.ones(len(block)), columns]), block.weights
        if grouping.cluster_count > MAX_MATMUL_CLUSTERS or len(columns) <= _MAX_GROUP_SUM_COLUMNS:
            return GroupSums.from_codes(cells, prod(cell_grid_shape), stacked_columns, weights), *(
                GroupSums.from_codes(
                    clusters, grouping.cluster_count, columns[: i + 1], block.apply_weights(row)
                )
                for i, row in enumerate(columns)
            )
        order = np.argsort(clusters.astype(np.uint8), kind="stable")
        stacked_columns = stacked_columns.take(order, axis=1, mode="wrap")
        weights = None if weights is None else weights.take(order)
        scaled_columns = (
            stacked_columns[1:] if weights is None else stacked_columns[1:] * np.sqrt(weights)
        )
        offsets = clusters.take(order).searchsorted(
            np.arange(grouping.cluster_count + 1, dtype=np.uint32)
        )
        cluster_columns = (
            scaled_columns[:, start:stop] for start, stop in pairwise(offsets.tolist())
        )
        products = np.array([np.dot(values, values.T) for values in cluster_columns])
        return GroupSums.from_codes(
            cells.take(order), prod(cell_grid_shape), stacked_columns, weights
        ), products

    cell_sums, *cluster_products = map(
        get_group_sum_table, rows.reduce_blocks(compute_block_sums, "clusters' leverages")
    )
    if cluster_products[0].ndim == 3:
        cluster_products = [
            cluster_products[0][:, i, : i + 1] for i in range(cluster_products[0].shape[1])
        ]
    column_count = len(cluster_products)
    weights = cell_sums[:, 0].reshape(grouping.cluster_count, -1)  # Shape (clusters, cells).
    scaled_cell_means = cell_sums[:, 1:].reshape(*weights.shape, column_count)
    scaled_cell_means = scaled_cell_means / np.sqrt(np.where(weights > 0, weights, 1.0))[..., None]
    within_products = -(scaled_cell_means.mT @ scaled_cell_means)
    for i, products in enumerate(cluster_products):
        within_products[:, i, : i + 1] += products
    within_roots = _compute_matrix_roots(
        within_products, np.column_stack([products[:, -1] for products in cluster_products])
    )
    is_present = weights.any(axis=1, keepdims=True)
    cluster_ids, positions = np.nonzero(
        np.hstack([weights > 0, np.repeat(is_present, column_count, axis=1)])
    )
    is_cell = positions < weights.shape[1]
    groups = np.unravel_index(positions * is_cell, cell_grid_shape[1:]) if group_counts else ()
    effects = {
        term: (codes.astype(np.uint32), None)
        for term, codes in zip(group_counts, groups, strict=True)
    }
    scaled_values = np.concatenate([scaled_cell_means, within_roots], axis=1)[
        cluster_ids, positions
    ].T
    block = Block(
        scaled_values, weights[cluster_ids, positions * is_cell] * is_cell, effects, (), {}, 0, None
    )
    return cluster_ids, block, np.ones(len(cluster_ids))


def _compute_matrix_roots(cross_products: FloatArray, scales: FloatArray) -> FloatArray:
    """Return a square root R, with R'R ≈ M, of each symmetric matrix M in `cross_products`.

    The argument and the result have shape (clusters, columns, columns), and only the lower
    triangles are read. The matrices may be singular. Their rounding error is assumed to be
    proportional to `scales`, shape (clusters, columns).
    """
    # Cholesky is much faster, but fails if rounding error exceeds the ridge.
    with suppress(np.linalg.LinAlgError):
        ridge = (8 * FLOAT64_EPSILON * scales + 1e-200)[:, None] * np.eye(scales.shape[1])
        return np.asarray(np.linalg.cholesky(cross_products + ridge).mT, np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(cross_products, UPLO="L")
    return np.asarray((eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))[:, None]).mT)
