"""The raw and partial correlations of all pairs of columns."""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np
lazy from scipy.special import ndtri, stdtr, stdtrit
lazy from scipy.stats import rankdata

from partialout.estimation.control_basis import ColumnBatch, ControlBasis
from partialout.estimation.factored_controls import replace_design
from partialout.estimation.residualization import build_control_basis
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray
from partialout.execution.reducers import GroupSums
from partialout.formula.model_spec import ModelSpec
from partialout.notes import Note
from partialout.sample import Sample
from partialout.sample.column_matrix import (
    ColumnMatrix,
    iter_missingness_patterns,
    read_column_matrix,
)
from partialout.sample.design_matrix import FactorEncoding
from partialout.sources.base import DataSource
from partialout.text_formatting import format_list

MAX_CORRELATED_COLUMNS = 2_000
_MIN_EIGENVALUE = 1e-11
"""An eigenvalue of a correlation matrix below which its columns count as collinear."""


@dataclass(frozen=True)
class PairStatistics:
    """The statistics of each pair, in the order of the upper triangle's rows, shape (pairs,)."""

    n: IntArray
    raw_r: FloatArray
    r: FloatArray
    low: FloatArray
    high: FloatArray
    p: FloatArray


def correlate_columns(
    source: DataSource, spec: ModelSpec, *, uses_ranks: bool, adjusts_for_others: bool, level: float
) -> tuple[PairStatistics, list[Note]]:
    """Return the statistics of all pairs of the outcomes of `spec`, and the notes on the data.

    Each pair uses the rows on which it and its controls are complete. With `adjusts_for_others`,
    the other outcomes are among those controls.
    """
    names = [outcome.value for outcome in spec.outcomes]
    columns = read_column_matrix(source, names)
    basis = build_control_basis(source, spec if adjusts_for_others else replace(spec, outcomes=()))
    patterns = (
        [(np.arange(len(names)), basis.row_mask)]
        if adjusts_for_others
        else list(iter_missingness_patterns(columns.values))
    )
    # For each pair: n, the raw r, r, its degrees of freedom, a clustered se of z, and that se's df.
    statistics = np.full((6, len(names), len(names)), np.nan)
    statistics[0] = 0
    progress.begin_pass("correlations", len(patterns) * (len(patterns) + 1) // 2, "sets of rows")
    for (left, left_rows), (right, right_rows) in combinations_with_replacement(patterns, 2):
        progress.add_completed_rows(1)
        if left is right and len(left) == 1:
            continue
        row_mask = left_rows & right_rows
        pair_basis = (
            basis.refactor_controls(row_mask, _rank_controls)
            if uses_ranks
            else basis.select_rows(row_mask)
        )
        if pair_basis is None:
            continue
        block = pair_basis.block
        left_raw, left_residuals = _standardize_columns(pair_basis, columns, left, uses_ranks)
        df = len(block) - pair_basis.rank - 1
        if adjusts_for_others:
            df -= int(np.count_nonzero(~np.isnan(left_residuals[:, 0]))) - 2
            left_residuals = _partial_out_other_columns(block, left_residuals, names)
        right_raw, right_residuals = (
            (left_raw, left_residuals)
            if left is right
            else _standardize_columns(pair_basis, columns, right, uses_ranks)
        )
        r = np.clip(block.apply_weights(left_residuals) @ right_residuals.T, -1, 1)
        pair_statistics = np.broadcast_arrays(
            len(block),
            np.clip(block.apply_weights(left_raw) @ right_raw.T, -1, 1),
            -r if adjusts_for_others else r,
            df,
            *_compute_clustered_errors(block, left_residuals, right_residuals, r),
        )
        statistics[:, left[:, None], right] = statistics[:, right, left[:, None]] = pair_statistics
    n, raw_r, r, df, se, se_df = statistics[:, *np.triu_indices(len(names), 1)]
    r[~(df > 0)] = np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        z = np.arctanh(r)
        if spec.cluster_columns:
            t, df, margin = z / se, se_df, stdtrit(se_df, (1 + level) / 2) * se
        else:
            t = r * np.sqrt(df / (1 - r**2))
            # Spearman's z varies more than Pearson's, by Bonett and Wright's factor.
            variance = (1 + uses_ranks * r**2 / 2) / np.where(df > 1, df - 1, np.nan)
            margin = ndtri((1 + level) / 2) * np.sqrt(variance)
        low, high, p = np.tanh(z - margin), np.tanh(z + margin), 2 * stdtr(df, -np.abs(t))
    notes = list(dict.fromkeys([*basis.controls.iter_notes(), *columns.notes]))
    return PairStatistics(n.astype(np.intp), raw_r, r, low, high, p), notes


def _rank_controls(sample: Sample) -> Sample:
    """Return `sample` with each design column replaced by its ranks, which recodes no dummy."""
    rows, values = sample.collect_arrays(lambda block: (block.row_indices, block.values), "ranks")
    if not len(values):
        return sample
    ranks = np.empty((len(values), sample.source.row_count))
    ranks[:, rows] = rankdata(values, axis=1) - len(rows) / 2
    return replace_design(
        sample,
        FactorEncoding("number", sample.column_names, lambda chunk: ranks[:, chunk.row_indices]),
    )


def _standardize_columns(
    basis: ControlBasis, columns: ColumnMatrix, indices: IntArray, uses_ranks: bool
) -> tuple[FloatArray, FloatArray]:
    """Return the columns `indices` centered, and their residuals, shape (columns, sample rows).

    Each has a weighted norm of 1, or is NaN if it does not vary.
    """
    values, rows, block = columns.values[indices], basis.block.row_indices, basis.block
    if uses_ranks:
        values[:, rows] = rankdata(values[:, rows], axis=1)
    fit = basis.fit_columns(values, columns.is_float32[indices] & (not uses_ranks))
    centered = values[:, rows] - values[:, rows[:1]]
    centered -= block.apply_weights(centered).sum(axis=1, keepdims=True) / basis.solver.total_weight
    residuals = ColumnBatch(indices, values, basis, fit).compute_residuals()
    return _normalize_rows(block, centered), _normalize_rows(block, residuals)


def _normalize_rows(block: Block, values: FloatArray) -> FloatArray:
    """Scale each row of `values` in place to a weighted norm of 1, or to NaN if it is zero."""
    norms = np.sqrt(np.vecdot(block.apply_weights(values), values))
    values /= np.where(norms > 0, norms, np.nan)[:, None]
    return values


def _partial_out_other_columns(block: Block, values: FloatArray, names: list[str]) -> FloatArray:
    """Return each normalized row of `values` residualized on all the others, and normalized.

    Two results have the negative of the pair's partial correlation. Raise for collinear columns.
    """
    is_defined: BoolArray = ~np.isnan(values[:, 0])
    defined_values = values[is_defined]
    eigenvalues, eigenvectors = np.linalg.eigh(
        block.apply_weights(defined_values) @ defined_values.T
    )
    if (is_null := eigenvalues < _MIN_EIGENVALUE).any():
        is_involved = np.abs(eigenvectors[:, is_null]).max(axis=1) > 1e-4
        involved_names = format_list(np.array(names)[is_defined][is_involved].tolist())
        raise PartialOutError(
            f"{involved_names} are collinear in the {len(block):,} complete rows, so a pair cannot "
            "be adjusted for all the other columns. Select fewer columns, or name the controls.",
            code="collinear_columns",
        )
    values[is_defined] = (eigenvectors / eigenvalues) @ eigenvectors.T @ defined_values
    return _normalize_rows(block, values)


def _compute_clustered_errors(
    block: Block, left: FloatArray, right: FloatArray, r: FloatArray
) -> tuple[FloatArray | float, float]:
    """Return the jackknife se of each atanh(`r`) over the clusters of `block`, and its df.

    `left` and `right` are the normalized residuals, which are held fixed. Without at least three
    clusters, both results are NaN.
    """
    if not block.cluster_codes:
        return np.nan, np.nan
    cluster_labels, codes = np.unique(block.cluster_codes[0], return_inverse=True)
    if (cluster_count := len(cluster_labels)) < 3:
        return np.nan, np.nan

    def sum_by_cluster(values: FloatArray) -> FloatArray:
        return GroupSums.from_codes(
            codes.astype(np.uint32), cluster_count, values, block.weights
        ).table

    left_ss, right_ss = 1 - sum_by_cluster(left**2), 1 - sum_by_cluster(right**2)
    se = np.empty_like(r)
    with np.errstate(divide="ignore", invalid="ignore"):
        for index, values in enumerate(left):
            products = r[index] - sum_by_cluster(values * right)
            z = np.arctanh(products / np.sqrt(left_ss[:, index, None] * right_ss))
            se[index] = np.sqrt((cluster_count - 1) * z.var(axis=0))
    return se, cluster_count - 1
