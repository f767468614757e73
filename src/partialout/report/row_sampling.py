"""Selection of the rows to plot: all rows of a small sample, or a pseudorandom subset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.reducers import TopK
from partialout.formula.model_spec import iter_factor_columns
from partialout.plotting.color_mapping import build_categorical_color_scale, label_color_encoding
from partialout.plotting.compute.color_encoding import CategoricalEncoding, compute_color_encoding
from partialout.rendering.charts import CategoricalColorScale, palette

MAX_PLOTTED_ROWS = 3_000
# A small level of x gets about this many points, or all its rows if it has fewer.
_MIN_POINTS_PER_LEVEL = 200


@dataclass(frozen=True)
class SampledRows:
    """The selected rows as one block of the sample, with their color categories and labels."""

    block: Block
    color_categories: CategoricalColorScale | None
    row_labels: Sequence[str]
    is_oversampled: bool
    """Whether small levels of x are sampled at a higher rate than the other levels."""


def sample_rows(fit: FittedModel, label: str | None) -> SampledRows:
    """Return a deterministic pseudorandom sample of at most `MAX_PLOTTED_ROWS` rows of `fit`.

    A smaller sample is returned whole. Small levels of a categorical x are oversampled. The
    selection depends only on each row's index and level of x, not on the block boundaries. If
    `label` is given, that column supplies the row labels.
    """
    sample, color_encoding = compute_color_encoding(fit.sample, _select_color_column(fit))
    category_encoding = color_encoding if isinstance(color_encoding, CategoricalEncoding) else None
    # About 1.5 times the required number of rows pass this prefilter, so a shortfall is negligible.
    min_priority = 1 - 1.5 * MAX_PLOTTED_ROWS / sample.row_count
    inverse_rates = _compute_inverse_sampling_rates(fit)
    decode_levels = sample.make_level_decoder(fit.x_term.columns if len(inverse_rates) > 1 else [])

    def reduce_block(block: Block) -> TopK:
        row_indices = block.row_indices
        priorities = (
            1 - (1 - _hash_to_unit_interval(row_indices)) * inverse_rates[decode_levels(block)]
        )
        candidate_indices = np.flatnonzero(priorities >= min_priority)
        color_codes = (
            np.zeros(len(block), np.intp)
            if category_encoding is None
            else category_encoding.encode_block(block)
        )
        optional_arrays = [
            block.weights,
            *(array for term in block.fixed_effects.values() for array in term),
        ]
        payloads = [
            row_indices,
            block.values,
            color_codes,
            *(array for array in optional_arrays if array is not None),
        ]
        return TopK(
            MAX_PLOTTED_ROWS,
            priorities[candidate_indices],
            *(array[..., candidate_indices] for array in payloads),
        )

    payloads = sample.reduce_blocks(reduce_block, "rows to draw").payloads
    row_order = np.argsort(payloads[0])
    row_indices, column_values, color_codes, *optional_payloads = (
        np.ascontiguousarray(array[..., row_order]) for array in payloads
    )
    payload_iterator = iter(optional_payloads)
    row_weights = (
        None
        if sample.spec.weight_column is None and not sample.spec.count_column
        else next(payload_iterator)
    )
    slope_columns = (
        slope for effect in sample.spec.fixed_effects for slope in (None, *effect.varying_slopes)
    )
    fixed_effects = {
        term_index: (
            next(payload_iterator),
            None if slope_column is None else next(payload_iterator),
        )
        for term_index, slope_column in enumerate(slope_columns)
    }
    block = Block(column_values, row_weights, fixed_effects, (), {}, 0, row_indices)
    row_labels = fit.sample.format_row_names(row_indices, label)
    color_scale = (
        None
        if category_encoding is None
        else build_categorical_color_scale(
            label_color_encoding(fit, category_encoding), color_codes
        )
    )
    return SampledRows(block, color_scale, row_labels, is_oversampled=bool(inverse_rates.min() < 1))


def _compute_inverse_sampling_rates(fit: FittedModel) -> FloatArray:
    """Return the reciprocal of the oversampling factor of each level of x, shape (levels,).

    The result is [1] if x is not categorical.
    """
    if not is_x_categorical(fit):
        return np.ones(1)
    level_shares = fit.column_means[fit.x_term.columns]
    level_shares = np.r_[1 - level_shares.sum(), level_shares]
    min_point_count = min(_MIN_POINTS_PER_LEVEL, MAX_PLOTTED_ROWS / 2 / len(level_shares))
    return np.asarray(np.clip(level_shares * MAX_PLOTTED_ROWS / min_point_count, 0, 1))


def _select_color_column(fit: FittedModel) -> str | None:
    """Return the column of the first categorical term whose levels fit the palette, or None.

    The candidates are x, if it has more than two levels, and then the controls.
    """
    for term in [*[fit.x_term] * (len(fit.x_term.levels) > 2), *fit.controls]:
        if term.kind == "category" and 1 < len(term.levels) <= len(palette.CATEGORY_COLORS):
            column_name, role = next(iter_factor_columns(term.term.factors[0]))
            if role != "number":
                return column_name
    return None


def _hash_to_unit_interval(row_indices: IntArray) -> FloatArray:
    """Return a deterministic pseudorandom number in [0, 1) for each of `row_indices`.

    Sampling by this hash, unlike taking every nth row, cannot align with the period of panel data.
    """
    hash_bits = row_indices.astype(np.uint64) + np.uint64(1)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        hash_bits *= np.uint64(multiplier)
        hash_bits ^= hash_bits >> np.uint64(31)
    return (hash_bits >> np.uint64(11)).view(np.int64) / 2.0**53
