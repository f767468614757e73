"""A paper's first table: each variable's counts, means, deviations and missing values by x."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.reducers import GroupSums
from partialout.sample.column_overrides import (
    is_dummy_coded,
)
from partialout.sample.slope_gradient import iter_current_columns
from partialout.sources.base import Chunk

_MAX_CATEGORIES = 30


@dataclass(frozen=True)
class VariableSummary:
    """The statistics of one column, or of one of its categories, in the rows of the fit.

    Each array has an item for each level of x, with the reference first, and then one for all rows.
    """

    column: str
    category: str | None
    kind: Literal["number", "share", "date"]
    counts: FloatArray
    """The number of observations: for a share, those that are 1 or in `category`."""
    means: FloatArray
    sds: FloatArray
    missing_counts: FloatArray
    """The number of observations that the fit omits and in which `column` is missing."""


@dataclass(frozen=True)
class GroupDescriptives:
    """The summaries of the controls' input columns, and then of the outcome's."""

    row_counts: FloatArray
    """The number of observations in each level of x and in total, shape (levels + 1,)."""
    summaries: list[VariableSummary]


def compute_group_descriptives(fit: FittedModel) -> GroupDescriptives:
    """Summarize the columns of `fit` by the level of its categorical x, under the fit's weights.

    A categorical column with more than `_MAX_CATEGORIES` categories is omitted.
    """
    sample, level_count = fit.sample, len(fit.x_term.columns) + 1
    source, probe_chunk = sample.source, sample.sample_counts.probe_chunk
    factors = (factor for term in (*fit.controls, fit.y_term) for factor in term.term.factors)
    codes_by_name: dict[str, IntArray | None] = {}
    for name in dict.fromkeys(name for factor in factors for name in iter_current_columns(factor)):
        if name in fit.x_term.source_columns:
            continue
        if name in probe_chunk.numeric_columns and not is_dummy_coded(sample, name):
            codes_by_name[name] = None
        elif (name,) in probe_chunk.group_codes:
            levels = source.get_levels((name,))
            codes = np.flatnonzero(sample.count_groups((name,))[: levels.level_count])
            if len(codes) <= _MAX_CATEGORIES:
                codes_by_name[name] = levels.sort_codes(codes)
    shifts = {
        name: float(np.nan_to_num(probe_chunk.numeric_columns[name][0], posinf=0, neginf=0))
        for name, codes in codes_by_name.items()
        if codes is None
    }
    decode_levels = sample.make_level_decoder(fit.x_term.columns)

    def iter_summands(block: Block) -> Iterator[FloatArray]:
        """Yield the counts and weights, and then those of each category or a column's moments."""
        chunk = block.source_chunk
        totals = np.array([block.frequencies, block.apply_weights(np.ones(len(block)))])
        yield totals
        for name, codes in codes_by_name.items():
            if codes is not None:
                yield from (totals * (chunk.group_codes[name,] == code) for code in codes)
                continue
            values = chunk.numeric_columns[name]
            is_finite = np.isfinite(values)
            deviations = np.where(is_finite, values - shifts[name], 0)
            counts, weights = totals * is_finite
            moments = weights * deviations, weights * deviations**2
            yield np.array(
                [counts, weights, *moments, counts * (values == 0), counts * (values == 1)]
            )

    def sum_block(block: Block) -> tuple[GroupSums, ...]:
        levels = decode_levels(block)
        return tuple(
            GroupSums.from_codes(levels, level_count, rows) for rows in iter_summands(block)
        )

    tables = (_append_total(sums) for sums in sample.reduce_blocks(sum_block, "describing"))
    row_counts, total_weights = next(tables)
    summaries = []
    missing_counts = _count_missing_values(fit, list(codes_by_name))
    with np.errstate(all="ignore"):
        for (name, categories), missing in zip(codes_by_name.items(), missing_counts, strict=True):
            if categories is not None:
                for category in source.get_levels((name,)).format_labels(categories):
                    counts, weights = next(tables)
                    shares = weights / total_weights
                    sds = np.sqrt(shares * (1 - shares) * row_counts / (row_counts - 1))
                    summaries.append(
                        VariableSummary(name, category, "share", counts, shares, sds, missing)
                    )
                continue
            counts, weights, sums, squares, zero_counts, one_counts = next(tables)
            variances = np.maximum(squares / weights - (sums / weights) ** 2, 0)
            sds = np.sqrt(variances * counts / np.where(counts > 1, counts - 1, np.nan))
            summary = VariableSummary(
                name, None, "number", counts, shifts[name] + sums / weights, sds, missing
            )
            if source.get_column_kind(name) == "date":
                summary = replace(summary, kind="date")
            elif zero_counts[-1] + one_counts[-1] == counts[-1]:
                summary = replace(summary, kind="share", counts=one_counts)
            summaries.append(summary)
    return GroupDescriptives(row_counts, summaries)


def _append_total(sums: GroupSums) -> FloatArray:
    """Return `sums` with the total over the groups, shape (variables, groups + 1)."""
    return np.vstack([sums.table, sums.table.sum(axis=0)]).T


def _count_missing_values(fit: FittedModel, names: list[str]) -> FloatArray:
    """Return the omitted observations that miss each of `names`, shape (names, levels + 1).

    Only the selected rows that have one of the levels of x are counted.
    """
    sample, x_term, level_count = fit.sample, fit.x_term, len(fit.x_term.columns) + 1
    if not names or "missing" not in sample.dropped_by_reason:
        return np.zeros((len(names), level_count + 1))
    design, row_filter = sample.block_builder.design, sample.block_builder.row_filter
    x_filter = replace(
        row_filter,
        numeric_expressions=tuple(
            node
            for node in row_filter.numeric_expressions
            if set(iter_current_columns(node)) <= {*x_term.source_columns, sample.spec.count_column}
        ),
        missing_codes={
            key: code
            for key, code in row_filter.missing_codes.items()
            if set(key) <= x_term.source_columns
        },
        weight_column=None,
        singleton_masks={},
    )
    missing_codes = {
        name: sample.source.get_levels((name,)).level_count
        for name in names
        if name not in sample.request.numeric_columns
    }
    level_codes = [item.level_codes for item in design.get_encodings(x_term) if item.level_codes]

    def count_chunk(chunk: Chunk) -> Any:
        rows = np.arange(chunk.row_count)
        is_counted = np.zeros(chunk.row_count, np.bool_)
        for selection, is_selected in ((x_filter, True), (row_filter, False)):
            kept_rows = selection.find_kept_rows(chunk)
            is_counted[rows if kept_rows is None else kept_rows] = is_selected
        for key, codes in level_codes:
            is_counted &= np.isin(chunk.group_codes[key], codes)
        if not is_counted.any():
            return GroupSums(level_count, np.zeros((len(names), 0)), [])
        chunk = chunk.take_rows(rows[is_counted])
        if design.get_encodings(x_term):
            dummies = design.compute_term_values(x_term, chunk) > 0.5
        else:  # The design copies a plain numeric column, which has no encoding.
            dummies = chunk.numeric_columns[min(x_term.source_columns)][None] > 0.5
        is_missing = [
            chunk.group_codes[name,] == missing_codes[name]
            if name in missing_codes
            else np.isnan(chunk.numeric_columns[name])
            for name in names
        ]
        levels = np.arange(1, level_count, dtype=np.uint32) @ dummies
        return GroupSums.from_codes(
            levels, level_count, np.array(is_missing, np.float64), row_filter.compute_counts(chunk)
        )

    sums = sample.source.reduce_chunks(count_chunk, sample.request, "describing")
    assert sums is not None  # The fit has rows.
    return _append_total(sums)
