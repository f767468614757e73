"""Conversion of input chunks to sample blocks, and the absorbed effects' indices in a block."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from functools import cached_property

import numpy as np

from partialout.execution.blocks import Block, CodeArray, FloatArray, IntArray
from partialout.execution.sparse_block import SparseBlock
from partialout.formula.expressions import evaluate_expression
from partialout.formula.terms import FixedEffectSpec
from partialout.records import record
from partialout.sample.cells import is_nested_in_clusters
from partialout.sample.counting import SampleCounts
from partialout.sample.design_matrix import DesignMatrix
from partialout.sample.messages import MAX_MAGNITUDE, MIN_MAGNITUDE, make_magnitude_error
from partialout.sample.row_filter import RowFilter
from partialout.sample.sparse_design import SparseDesign
from partialout.sources.base import Chunk, GroupKey

_PRECHECK_ROW_COUNT = 1000


@record()
class AbsorbedEffect:
    """An absorbed fixed effect, with its group count and nesting in the sample."""

    effect: FixedEffectSpec
    term_indices: range
    """The effect's keys in `Block.fixed_effects`: first the intercepts, then each varying slope."""
    group_count: int
    is_nested: bool
    """Whether, for some cluster variable, each group of the effect lies within one cluster."""

    @property
    def label(self) -> str:
        return self.effect.label


@record()
class BlockBuilder:
    """A callable that filters a chunk's rows and converts them to a block.

    It holds no reference to the data source, so it can be pickled and sent to workers.
    """

    row_filter: RowFilter
    design: DesignMatrix
    shift: FloatArray
    effects: Sequence[FixedEffectSpec]
    cluster_keys: tuple[GroupKey, ...]
    kept_rows_by_chunk: Mapping[int, IntArray | None] | None
    extra_columns: Mapping[str, GroupKey | None] = field(default_factory=dict)
    """For each extra column, its group key if codes are requested, or None for its numbers."""
    period_lookup: tuple[GroupKey, CodeArray] | None = None
    """The time column's group key, and the period index of each of its codes."""
    unit_key: GroupKey | None = None
    stratum_key: GroupKey | None = None

    @cached_property
    def sparse_design(self) -> SparseDesign | None:
        return SparseDesign.from_design(self.design, self.shift)

    def __call__(self, chunk: Chunk) -> Block | None:
        """Build the block of the rows of `chunk` that pass the filter, or None if no row does."""
        row_filter, cached_rows = self.row_filter, self.kept_rows_by_chunk
        kept_rows = (
            row_filter.find_kept_rows(chunk)
            if cached_rows is None
            else cached_rows.get(chunk.start_row)
        )
        if kept_rows is not None:
            if not len(kept_rows):
                return None
            chunk = chunk.take_rows(kept_rows)
        group_codes, numeric_columns = chunk.group_codes, chunk.numeric_columns
        effect_terms = (
            (
                group_codes[effect.group_columns],
                None
                if slope is None
                else evaluate_expression(slope, chunk, row_filter.fitted_transforms),
            )
            for effect in self.effects
            for slope in (None, *effect.varying_slopes)
        )
        sparse_values = self.sparse_design.compute_values(chunk) if self.sparse_design else None
        block = (SparseBlock if sparse_values else Block)(
            sparse_values.dense_values
            if sparse_values
            else self.design.compute_values(chunk, self.shift),
            row_filter.compute_weights(chunk),
            dict(enumerate(effect_terms)),
            tuple(group_codes[key] for key in self.cluster_keys),
            {
                name: numeric_columns[name] if key is None else group_codes[key]
                for name, key in self.extra_columns.items()
            },
            chunk.start_row,
            kept_rows,
            row_filter.compute_counts(chunk),
            None
            if self.period_lookup is None
            else self.period_lookup[1].take(group_codes[self.period_lookup[0]]),
            None if self.unit_key is None else group_codes[self.unit_key],
            None if self.stratum_key is None else group_codes[self.stratum_key],
            chunk,
        )
        if isinstance(block, SparseBlock):
            block.sparse_values = sparse_values
        return block


def iter_absorbed_effects(
    effects: Sequence[FixedEffectSpec],
    sample_counts: SampleCounts,
    cluster_keys: Sequence[GroupKey],
) -> Iterator[AbsorbedEffect]:
    """Yield an `AbsorbedEffect` for each of `effects`, with its group count in `sample_counts`.

    An effect is marked as nested if `is_effect_nested` is true for any of `cluster_keys`. Raise
    `PartialOutError` if the values of a varying slope are too large or too small to square.
    """
    for variable, slope_values in sample_counts.cell_slopes.items():
        for checked_values in (
            slope_values[:_PRECHECK_ROW_COUNT],
            slope_values,
        ):  # The first rows usually suffice.
            if MIN_MAGNITUDE < (magnitude := np.abs(checked_values).max()) < MAX_MAGNITUDE:
                break
        else:
            if magnitude:
                raise make_magnitude_error(variable.label)
    term_indices = range(0)
    for effect in effects:
        term_indices = range(term_indices.stop, term_indices.stop + 1 + len(effect.varying_slopes))
        is_nested = any(
            is_effect_nested(effect, cluster, sample_counts) for cluster in cluster_keys
        )
        yield AbsorbedEffect(
            effect,
            term_indices,
            int(np.count_nonzero(sample_counts.group_counts[effect.group_columns])),
            is_nested,
        )


def is_effect_nested(
    effect: FixedEffectSpec, cluster: GroupKey, sample_counts: SampleCounts
) -> bool | None:
    """Return whether each group of `effect` lies within one group of `cluster`.

    An absorbed control never counts as nested. Return None if the answer needs the cell codes of
    `cluster` and `sample_counts` lacks them.
    """
    effect_key, cell_codes, group_counts = (
        effect.group_columns,
        sample_counts.cell_codes,
        sample_counts.group_counts,
    )
    if effect.is_absorbed_control or set(cluster) <= set(effect_key):
        return not effect.is_absorbed_control
    if np.count_nonzero(group_counts[effect_key]) < np.count_nonzero(group_counts[cluster]):
        return False
    return (
        is_nested_in_clusters(
            cell_codes[effect_key], len(group_counts[effect_key]), cell_codes[cluster]
        )
        if cluster in cell_codes
        else None
    )
