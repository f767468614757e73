"""The counting pass: kept and dropped rows, group sizes, and the fixed effects' cells."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from partialout.execution.blocks import CodeArray, FloatArray, IntArray
from partialout.execution.reducers import GroupSums
from partialout.formula.expressions import evaluate_expression
from partialout.formula.model_spec import ModelSpec
from partialout.formula.parser import FormulaNode
from partialout.formula.terms import FixedEffectSpec
from partialout.records import record
from partialout.sample.cells import can_use_dense_grid, find_singleton_groups, make_cell_reducer
from partialout.sample.row_filter import DropCounts, RowFilter
from partialout.sources.base import Chunk, ColumnRequest, DataSource, GroupKey

_PROBE_ROW_COUNT = 31


@record()
class SampleCounts:
    """The result of the counting pass over the rows that pass `row_filter`.

    It holds the counts of kept and dropped rows, the group sizes, and the cells (the combinations
    of fixed-effect groups that occur) that the fixed-effects solver needs.
    """

    row_filter: RowFilter
    observation_count: int
    """The number of kept rows, frequency-weighted like `drop_counts` and `group_counts`."""
    row_count: int
    drop_counts: DropCounts
    group_counts: Mapping[GroupKey, FloatArray]
    """For each requested group key, the number of observations in each group."""
    probe_chunk: Chunk
    """The first few kept rows."""
    cell_codes: Mapping[GroupKey, CodeArray]
    cell_slopes: Mapping[FormulaNode, FloatArray]
    cell_weights: FloatArray | None
    kept_rows_by_chunk: Mapping[int, IntArray | None] | None
    """The cached filter result of each chunk, by its start row. None for streamed data."""

    def without_arrays(self) -> Self:
        """Return a copy without the group counts and cell arrays, which grow with the data."""
        return replace(self, group_counts={}, cell_codes={}, cell_slopes={}, cell_weights=None)


class _FirstRowsReducer:
    """A reducer that retains the first few kept rows."""

    def __init__(self, chunk: Chunk, kept_rows: IntArray | None) -> None:
        self.chunk = chunk.take_rows(
            np.arange(chunk.row_count) if kept_rows is None else kept_rows[:_PROBE_ROW_COUNT]
        )

    def __add__(self, other: Self) -> Self:
        return self


def count_rows_without_singletons(
    source: DataSource, request: ColumnRequest, row_filter: RowFilter, spec: ModelSpec
) -> SampleCounts:
    """Count the rows that pass `row_filter` after iteratively dropping singleton groups.

    Singletons (groups with one observation) are searched for in the fixed effects of `spec`, except
    absorbed controls. If there are any, their masks are added to the result's `row_filter` and the
    rows are counted again.
    """
    effects = spec.fixed_effects
    cluster_keys = [source.parse_group_key(name) for name in spec.cluster_columns]
    sample_counts = count_filtered_rows(source, request, row_filter, effects, cluster_keys)
    effect_keys = [effect.group_columns for effect in effects if not effect.is_absorbed_control]
    if sample_counts.observation_count and effect_keys:
        cell_codes = [sample_counts.cell_codes[key] for key in effect_keys]
        if new_masks := find_singleton_groups(
            cell_codes, [sample_counts.group_counts[key] for key in effect_keys]
        ):
            # A refit starts from the singletons of the original fit.
            singleton_masks = dict(row_filter.singleton_masks)
            for key, group_mask in zip(effect_keys, new_masks, strict=True):
                if group_mask.any():
                    singleton_masks[key] = group_mask | singleton_masks.get(key, False)
            del sample_counts, cell_codes
            row_filter = replace(row_filter, singleton_masks=singleton_masks)
            return count_filtered_rows(source, request, row_filter, effects, cluster_keys)
    return sample_counts


def count_filtered_rows(
    source: DataSource,
    request: ColumnRequest,
    row_filter: RowFilter,
    effects: Sequence[FixedEffectSpec],
    cluster_keys: Sequence[GroupKey],
) -> SampleCounts:
    """Count the rows that pass `row_filter`, in total and for each group key of `request`.

    If `effects` is not empty, also collect the cells: the combinations of groups of `effects` and
    `cluster_keys` that occur. The cluster codes are included for `is_effect_nested`. The counting
    pass is skipped if every row is kept and the source already knows the counts.
    """
    cell_keys = (
        list(dict.fromkeys([*(effect.group_columns for effect in effects), *cluster_keys]))
        if effects
        else []
    )
    varying_slopes = list(
        dict.fromkeys(slope for effect in effects for slope in effect.varying_slopes)
    )
    level_counts = {key: source.get_levels(key).level_count for key in request.group_keys}
    full_chunk = source.get_full_chunk(request)
    is_streamed = full_chunk is None
    weight_columns = (row_filter.weight_column, row_filter.count_column)
    grid_shape = [level_counts[key] for key in cell_keys]
    in_memory_row_count = None if full_chunk is None else full_chunk.row_count

    def collect_cells(chunk: Chunk) -> Any:
        if not cell_keys:
            return None
        codes = [chunk.group_codes[key] for key in cell_keys]
        slope_values = [
            evaluate_expression(slope, chunk, row_filter.fitted_transforms)
            for slope in varying_slopes
        ]
        return make_cell_reducer(
            codes, grid_shape, slope_values, row_filter.compute_weights(chunk), in_memory_row_count
        )

    def count_chunk(chunk: Chunk) -> tuple[Any, ...]:
        drop_counts: DropCounts = Counter()
        kept_rows = row_filter.find_kept_rows(chunk, drop_counts)
        filter_result = None if is_streamed else [(chunk.start_row, kept_rows)]
        if kept_rows is not None and not len(kept_rows):
            return 0, 0, drop_counts, filter_result, None, None, None
        first_rows_reducer = _FirstRowsReducer(
            chunk.slice_rows(0, _PROBE_ROW_COUNT) if kept_rows is None else chunk, kept_rows
        )
        if kept_rows is not None:
            numeric_columns = {
                name: values
                for name, values in chunk.numeric_columns.items()
                if varying_slopes or name in weight_columns
            }
            chunk = replace(chunk, numeric_columns=numeric_columns).take_rows(kept_rows)
        frequencies = row_filter.compute_counts(chunk)
        frequencies = np.ones(chunk.row_count) if frequencies is None else frequencies
        # The extra group counts missing values in a column that is read but not filtered.
        group_counts = tuple(
            GroupSums.from_codes(chunk.group_codes[key], level_count + 1, frequencies[None])
            for key, level_count in level_counts.items()
        )
        return (
            frequencies.sum(),
            chunk.row_count,
            drop_counts,
            filter_result,
            group_counts,
            first_rows_reducer,
            collect_cells(chunk),
        )

    drop_counts: DropCounts
    kept_rows: dict[int, IntArray | None] | None
    cell_columns: list[Any] = []
    if row_filter.keeps_all_rows and _can_count_without_pass(
        full_chunk, row_filter, len(cell_keys) + len(varying_slopes)
    ):
        observation_count = row_count = source.row_count
        drop_counts = Counter()
        kept_rows = {}
        group_counts = {key: source.get_levels(key).row_counts for key in request.group_keys}
        probe_chunk = source.read_first_rows(request, _PROBE_ROW_COUNT)
        if full_chunk is not None and cell_keys:
            # Without a dense grid the cells are the rows themselves, which needs no pass.
            uses_dense_grid = can_use_dense_grid(grid_shape, in_memory_row_count)
            cell_reducer = (
                source.reduce_chunks(collect_cells, request, "counting rows")
                if uses_dense_grid
                else collect_cells(full_chunk)
            )
            cell_columns = cell_reducer.to_columns() if cell_reducer else []
        elif cell_keys:
            cell_columns = [
                np.arange(level_counts[cell_keys[0]], dtype=np.uint32),
                group_counts[cell_keys[0]],
            ]
    else:
        # Reading dominates a streamed pass, so omit columns known to have no missing value.
        reads_weights_only = (
            is_streamed
            and not varying_slopes
            and replace(row_filter, singleton_masks={}).keeps_all_rows
        )
        weights_request = replace(
            request,
            numeric_columns=() if row_filter.weight_column is None else (row_filter.weight_column,),
        )
        merged_result = source.reduce_chunks(
            count_chunk, weights_request if reads_weights_only else request, "counting rows"
        )
        assert merged_result is not None
        (
            observation_count,
            row_count,
            drop_counts,
            filter_results,
            group_sums,
            merged_first_rows,
            cell_reducer,
        ) = merged_result
        kept_rows = None if is_streamed else dict(filter_results)
        group_counts = {
            key: key_sums.table[:-1, 0].copy()
            for key, key_sums in zip(level_counts, group_sums or (), strict=False)
        }
        probe_chunk = merged_first_rows.chunk if merged_first_rows else Chunk(0, 0, {}, {})
        probe_chunk = (
            source.read_first_rows(request, _PROBE_ROW_COUNT) if reads_weights_only else probe_chunk
        )
        cell_columns = cell_reducer.to_columns() if cell_reducer else []
    cell_weights = (
        cell_columns[-1] if len(cell_columns) > len(cell_keys) + len(varying_slopes) else None
    )
    return SampleCounts(
        row_filter, int(observation_count), row_count, drop_counts, group_counts, probe_chunk,
        dict(zip(cell_keys, cell_columns, strict=False)),
        dict(zip(varying_slopes, cell_columns[len(cell_keys) :], strict=False)),
        cell_weights, kept_rows,
    )  # fmt: skip


def _can_count_without_pass(
    full_chunk: Chunk | None, row_filter: RowFilter, cell_column_count: int
) -> bool:
    """Return whether the counting pass can be skipped, given that `row_filter.keeps_all_rows`.

    `full_chunk` is None for streamed data. Weighted data must be in memory and have only positive
    weights. Unweighted data must be in memory or have `cell_column_count` of at most 1, in which
    case the cells are the levels of one grouping and are already counted.
    """
    if row_filter.weight_column is None:
        return full_chunk is not None or cell_column_count <= 1
    return full_chunk is not None and bool(
        full_chunk.numeric_columns[row_filter.weight_column].min() > 0
    )
