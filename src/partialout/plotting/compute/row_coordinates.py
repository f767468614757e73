"""The mapping from rows to plot coordinates, with optional colors and row names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_binary_column
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.reducers import MinMax
from partialout.plotting.compute.algebra import BlockFunction
from partialout.plotting.compute.color_encoding import ColorEncoding, compute_color_encoding
from partialout.plotting.compute.views import AxisVariable, make_coordinate_function
from partialout.plotting.options import PlotOptions
from partialout.sample import Sample

type Bounds = tuple[float, float]


@dataclass(frozen=True)
class AxisStatistics:
    """The range and discreteness of the values on every axis, from one pass."""

    axis_ranges: list[Bounds]
    is_integer_valued: list[bool]
    """For each axis, whether all values are integers."""
    has_few_distinct_values: bool
    """Whether each block's first 512 rows have at most 256 distinct values on every axis."""


@dataclass(frozen=True)
class RowCoordinates:
    """A sample, with the function that maps its rows to plot coordinates and their color encoding.

    `compute_coordinates` maps a block to an array of shape (axes, rows). An axis is identified by
    its index in that array.
    """

    sample: Sample
    compute_coordinates: BlockFunction
    is_trimmable: Sequence[bool]
    """For each axis, whether outliers may be excluded from its range."""
    options: PlotOptions
    color_encoding: ColorEncoding | None = None

    @classmethod
    def from_fit(
        cls, fit: FittedModel, axes: Sequence[AxisVariable], options: PlotOptions
    ) -> RowCoordinates:
        """Return a `RowCoordinates` that maps the rows of `fit` to `axes`.

        The color encoding comes from `options.color`. An axis is trimmable if `options.trim` is
        True and its column is not binary.
        """
        sample, color_encoding = compute_color_encoding(
            fit.sample, options.color, require_categorical=options.within
        )
        # A binary variable's rare level identifies the slope, so it is never trimmed.
        is_trimmable = [options.trim and not is_binary_column(fit, axis.column) for axis in axes]
        return cls(
            sample, make_coordinate_function(fit, axes), is_trimmable, options, color_encoding
        )

    def read_row_names(self, row_indices: IntArray) -> list[str]:
        """Return the display names of the input rows at `row_indices`, using the `label` option."""
        label_column = self.options.label
        return self.sample.format_short_row_names(
            row_indices, None if label_column is None else str(label_column)
        )

    @cached_property
    def axis_statistics(self) -> AxisStatistics:
        """The statistics of every axis, computed in one pass on first access."""
        compute_coordinates = self.compute_coordinates

        def reduce_block(block: Block) -> tuple[MinMax, IntArray, int]:
            block_coordinates = compute_coordinates(block)
            fractional_block_counts = np.array(
                [
                    _has_fractional_values(axis_values[:8]) or _has_fractional_values(axis_values)
                    for axis_values in block_coordinates
                ],
                int,
            )
            has_high_cardinality = any(
                len(np.unique(axis_values[:512].astype(np.float32))) > 256
                for axis_values in block_coordinates
            )
            return (
                MinMax.from_values(block_coordinates),
                fractional_block_counts,
                int(has_high_cardinality),
            )

        extremes, fractional_block_counts, high_cardinality_count = self.sample.reduce_blocks(
            reduce_block, "plot: ranges"
        )
        axis_ranges = list(zip(extremes.minimum.tolist(), extremes.maximum.tolist(), strict=True))
        return AxisStatistics(
            axis_ranges, (fractional_block_counts == 0).tolist(), not high_cardinality_count
        )


def _has_fractional_values(values: FloatArray) -> bool:
    """Return whether any of `values` differs from an integer by more than 1e-6."""
    return bool(np.abs(values - np.rint(values)).max() > 1e-6)
