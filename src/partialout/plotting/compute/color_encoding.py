"""Encoding of a column as color values, for single rows and for the cells of a grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.quantiles import SampleValues
from partialout.execution.reducers import GroupSums, MinMax
from partialout.sample import Sample
from partialout.sources.level_encoding import Levels

MAX_COLOR_CATEGORIES = 8  # The number of hues in the categorical palette.


@dataclass(frozen=True)
class CategoricalEncoding:
    """An encoding of a column's categories as indices into the categorical palette."""

    column_name: str
    color_indices: IntArray
    """For each level code, its index in `category_names`, or `len(category_names)` for gray."""
    category_names: list[str]
    pooled_count: int
    """The number of categories that are not in `category_names` and are drawn gray."""
    has_missing: bool

    def encode_block(self, block: Block) -> IntArray:
        """Return the color index of each row of `block`."""
        return self.color_indices.take(block.extra_columns[self.column_name].astype(np.intp))

    def compute_cell_sums(
        self, block: Block, cell_indices: IntArray, cell_count: int
    ) -> FloatArray:
        """Return the total weight per grid cell and color, flattened from (cells, colors)."""
        color_count = len(self.category_names) + 1
        weight_sums = np.bincount(
            cell_indices * color_count + self.encode_block(block),
            block.weights,
            cell_count * color_count,
        )
        return weight_sums.astype(float, copy=False)

    def compute_cell_values(self, color_sums: FloatArray) -> IntArray:
        """Return a color index for each cell, drawn at random with a fixed seed.

        The last axis of `color_sums` holds a cell's total weight for each color, and a color's
        probability is proportional to that weight.
        """
        # Dither: coloring each cell by its modal category would hide an even mixture.
        cumulative_sums = color_sums.cumsum(axis=-1)
        thresholds = (
            np.random.default_rng(0).random(color_sums.shape[:-1]) * cumulative_sums[..., -1]
        )
        return np.asarray((cumulative_sums <= thresholds[..., None]).sum(axis=-1))


@dataclass(frozen=True)
class ContinuousEncoding:
    """An encoding of a numeric or date column on a color gradient that spans `limits`."""

    column_name: str
    is_date: bool
    limits: tuple[float, float]
    is_clipped: bool
    """Whether some values lie beyond the limits."""

    def encode_block(self, block: Block) -> FloatArray:
        """Return the column's value in each row of `block`, with NaN for non-finite values."""
        column_values = np.asarray(block.extra_columns[self.column_name], dtype=float)
        return np.where(np.isfinite(column_values), column_values, np.nan)

    def compute_cell_sums(
        self, block: Block, cell_indices: IntArray, cell_count: int
    ) -> FloatArray:
        """Return two sums for each grid cell, shape (`cell_count`, 2), over the rows of `block`.

        The first is the weighted sum of the finite color values, and the second is the total weight
        of those rows. `cell_indices` gives each row's cell.
        """
        color_values = self.encode_block(block)
        weighted_values = block.apply_weights(
            np.array([np.nan_to_num(color_values), ~np.isnan(color_values)])
        )
        return np.column_stack(
            [np.bincount(cell_indices, row_values, cell_count) for row_values in weighted_values]
        )

    def compute_cell_values(self, color_sums: FloatArray) -> FloatArray:
        """Return each cell's weighted mean from `color_sums`, or NaN for a cell with no value."""
        return np.asarray(
            color_sums[..., 0] / np.where(color_sums[..., 1] > 0, color_sums[..., 1], np.nan)
        )


type ColorEncoding = CategoricalEncoding | ContinuousEncoding


def compute_color_encoding(
    sample: Sample, column: object, *, require_categorical: bool = False
) -> tuple[Sample, ColorEncoding | None]:
    """Return a sample whose blocks include `column`, and the color encoding of that column.

    If `column` is None, return `sample` unchanged and None. With `require_categorical`, a numeric
    column is treated as categorical.

    Raises:
        PartialOutError: A numeric `column` has no finite value or, with `require_categorical`, is
            continuous and has more distinct values than a third of the row count.
    """
    if column is None:
        return sample, None
    column_name = str(column)
    is_numeric = len(
        sample.source.parse_group_key(column_name)
    ) == 1 and not sample.source.is_categorical(column_name)
    continuous_encoding = (
        _compute_continuous_encoding(sample.with_numeric_column(column_name), column_name)
        if is_numeric
        else None
    )
    if continuous_encoding and not require_categorical:
        return sample.with_numeric_column(column_name), continuous_encoding
    grouped_sample, levels = sample.with_group_column(column_name)
    if continuous_encoding and np.count_nonzero(levels.row_counts) > sample.row_count / 3:
        raise PartialOutError(
            f"within=True requires a categorical color column, but {column_name} is continuous.",
            code="categorical_color_required",
        )
    return grouped_sample, _compute_categorical_encoding(grouped_sample, column_name, levels)


def _compute_continuous_encoding(sample: Sample, column_name: str) -> ContinuousEncoding | None:
    """Return the gradient encoding of `column_name`, or None if the column is categorical.

    A column is categorical if it is constant, or has only integers whose range is below
    `MAX_COLOR_CATEGORIES`. Raise `PartialOutError` if it has no finite value.
    """

    def reduce_finite_values(reduce_values: Callable[[FloatArray, None], Any]) -> Any:
        def reduce_block(block: Block) -> Any:
            values = np.asarray(block.extra_columns[column_name], dtype=float)
            values = values[np.isfinite(values)]
            return reduce_values(values, None) if len(values) else None

        return sample.reduce_blocks(reduce_block, "plot: colors")

    finite_values = SampleValues(reduce_finite_values, has_frequency_weights=False)
    value_statistics = finite_values.reduce_values(
        lambda values: (len(values), MinMax.from_values(values), np.count_nonzero(values % 1))
    )
    if value_statistics is None:
        raise PartialOutError(
            f"The color column {column_name!r} is empty in the rows used. Set color to another "
            "column.",
            code="missing_group_values",
        )
    value_count, extremes, non_integer_count = value_statistics
    if extremes.maximum == extremes.minimum or (
        not non_integer_count and extremes.maximum - extremes.minimum < MAX_COLOR_CATEGORIES
    ):
        return None
    # Clip outliers to the end colors, so that they do not compress the scale.
    full_range = limits = (float(extremes.minimum), float(extremes.maximum))
    low, high = finite_values.compute_quantiles(value_count, [0.02, 0.98]).tolist()
    if 0 < high - low < 0.7 * (full_range[1] - full_range[0]):
        limits = (low, high)
    return ContinuousEncoding(
        column_name,
        sample.source.get_column_kind(column_name) == "date",
        limits,
        limits != full_range,
    )


def _compute_categorical_encoding(
    sample: Sample, column_name: str, levels: Levels
) -> CategoricalEncoding:
    """Return an encoding that assigns a palette color to each level of `column_name` that occurs.

    If more than `MAX_COLOR_CATEGORIES` of `levels` occur, only the `MAX_COLOR_CATEGORIES - 1` most
    frequent get a color. The other levels and missing values are gray.
    """
    level_count = levels.level_count

    def count_levels(block: Block) -> GroupSums:
        return GroupSums.from_codes(
            block.extra_columns[column_name].astype(np.uint32),
            level_count + 1,
            np.ones((1, len(block))),
        )

    row_counts = sample.reduce_blocks(count_levels, "plot: colors").table[:, 0]
    observed_codes = np.flatnonzero(row_counts[:level_count])
    colored_codes = (
        observed_codes
        if len(observed_codes) <= MAX_COLOR_CATEGORIES
        else observed_codes[
            np.argsort(-row_counts[observed_codes], kind="stable")[: MAX_COLOR_CATEGORIES - 1]
        ]
    )
    colored_codes = levels.sort_codes(colored_codes)
    color_indices = np.full(level_count + 1, len(colored_codes))
    color_indices[colored_codes] = np.arange(len(colored_codes))
    return CategoricalEncoding(
        column_name,
        color_indices,
        levels.format_labels(colored_codes),
        len(observed_codes) - len(colored_codes),
        bool(row_counts[level_count]),
    )
