"""The search of a table for summary rows, in bounded memory."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from partialout.execution.blocks import BoolArray
from partialout.io.summary_rows.batch import RowBatch
from partialout.io.summary_rows.labels import NAMES, TOTAL
from partialout.io.summary_rows.statistics import find_statistics
from partialout.io.summary_rows.sums import TotalSearch

MAX_SEARCHED_COLUMNS = 60
MAX_BATCH_CELLS = 10_000_000
"""The cell count above which the rows read so far are searched, and then condensed."""


@dataclass
class SummaryRows:
    """The result of a search, as lists of batches in no particular order."""

    excluded: list[RowBatch] = field(default_factory=list)
    unproved: list[RowBatch] = field(default_factory=list)
    """The rows that are data, although their label is "Total" or the like."""


def find_summary_rows(
    batches: Iterable[RowBatch], selected_cells: Collection[tuple[int, str | float]] = ()
) -> SummaryRows:
    """Search the consecutive `batches` of a table.

    `selected_cells` has pairs of a column index and a value. If mostly summary rows have such a
    cell, they are data, except those that summarize others of them.
    """
    result, pending = SummaryRows(), list[RowBatch]()
    for batch in batches:
        if sum(earlier.values.size for earlier in pending) > MAX_BATCH_CELLS:
            data = _remove_summaries(RowBatch.concatenate(pending), selected_cells, result)
            pending = [_condense(data)]
        pending.append(batch)
    data = _remove_summaries(RowBatch.concatenate(pending), selected_cells, result)
    is_unproved = data.names == TOTAL
    for name in NAMES.index("mean"), NAMES.index("median"):
        is_unproved |= (data.names == name) & (np.count_nonzero(data.names == name) == 1)
    if is_unproved.any():
        result.unproved.append(data.select_rows(np.flatnonzero(is_unproved)))
    return result


def _remove_summaries(
    batch: RowBatch, selected_cells: Collection[tuple[int, str | float]], result: SummaryRows
) -> RowBatch:
    """Add the summary rows of `batch` to `result`, and return its other rows."""
    is_summary, data = _mark_summaries(batch)
    is_selected = np.zeros(len(batch), np.bool_)
    for index, value in selected_cells:
        if isinstance(value, str):
            cells = batch.cells.to_series(index).cast(pl.String).str.strip_chars()
            has_value = cells.eq_missing(value).to_numpy()
        else:
            has_value = batch.values[:, index] == value
        is_selected |= has_value & (2 * is_summary[has_value].sum() > has_value.sum())
    if len(rows := np.flatnonzero(is_selected & is_summary)):
        is_summary[rows] = _mark_summaries(batch.select_rows(rows))[0]
    if is_summary.any():
        result.excluded.append(batch.select_rows(np.flatnonzero(is_summary)))
    return data


def _mark_summaries(batch: RowBatch) -> tuple[BoolArray, RowBatch]:
    """Apply both rules until neither finds a row. Return the mask of those found, and the rest."""
    is_summary = np.zeros(len(batch), np.bool_)
    while len(batch) > 2 and batch.numbers.size:
        is_found = TotalSearch(batch).find_totals()
        if not is_found.any() and not (is_found := find_statistics(batch)).any():
            break
        is_summary[~is_summary] = is_found
        batch = batch.select_rows(np.flatnonzero(~is_found))
    return is_summary, batch


def _condense(batch: RowBatch) -> RowBatch:
    """Sum the rows between those that may still be totals, separately for each group.

    The largest rows, labeled rows and the last rows stay, so the sums of runs and groups are known.
    """
    edge_count = len(batch) // 100 + 1
    sizes = np.nan_to_num(np.abs(batch.numbers)) * (batch.row_numbers > 0)[:, None]
    is_kept = (batch.names == TOTAL) & (np.cumsum(batch.names == TOTAL) <= edge_count)
    is_kept[np.argsort(-sizes, axis=0)[: edge_count // 10 + 5]] = is_kept[-edge_count:] = True
    codes = 2 * np.cumsum(is_kept) - is_kept
    for key in sorted(batch.keys, key=np.max):
        finer_codes = np.unique(codes * (key.max() + 1) + key, return_inverse=True)[1]
        codes = finer_codes if finer_codes.max() < len(batch) // 3 else codes
    _, first_rows, codes = np.unique(codes, return_index=True, return_inverse=True)
    condensed, is_single = batch.select_rows(first_rows), is_kept[first_rows]
    sums = np.column_stack([np.bincount(codes, column) for column in np.nan_to_num(batch.values).T])
    is_summed = ~is_single[:, None] & np.isfinite(batch.values).any(axis=0)
    return replace(
        condensed,
        row_numbers=condensed.row_numbers * is_single,
        sizes=np.bincount(codes, batch.sizes).astype(np.int64),
        values=np.where(is_summed, sums, condensed.values),
    )
