"""Collection of rows as points, and aggregation of the points that coincide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.plotting.compute.row_coordinates import Bounds, RowCoordinates

MAX_AGGREGATED_POINTS = 500
# Each axis range is quantized to this many steps to detect coincident rows.
_QUANTIZATION_STEP_COUNT = 1 << 20


@dataclass(frozen=True)
class AggregatedPoints:
    """Points that each represent one or more rows. Every array's last axis indexes the points."""

    axis_ranges: Sequence[Bounds]
    """The minimum and maximum on each axis."""
    coordinates: FloatArray
    """The coordinates of the points, shape (axes, points)."""
    first_row_indices: IntArray
    """The input index of each point's first row."""
    row_counts: FloatArray
    weight_sums: FloatArray
    color_values: NDArray[Any]
    """The values from the color encoding's `encode_block`, or zeros without a color."""

    def __len__(self) -> int:
        return len(self.row_counts)

    def __getitem__(self, indices: IntArray | slice) -> AggregatedPoints:
        axis_ranges, *arrays = vars(self).values()
        return AggregatedPoints(axis_ranges, *(array[..., indices] for array in arrays))

    def __add__(self, other: AggregatedPoints) -> AggregatedPoints:
        """Combine `self` and `other`, merging the points that have the same position and color.

        The result is truncated to `MAX_AGGREGATED_POINTS + 1` points, so a result of that length
        signals that the limit was exceeded.
        """
        _, *array_pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        combined_points = AggregatedPoints(
            self.axis_ranges, *(np.concatenate(array_pair, axis=-1) for array_pair in array_pairs)
        )
        return combined_points.merge_duplicates(by_color=True)[: MAX_AGGREGATED_POINTS + 1]

    def select_axes(self, axis_indices: Sequence[int]) -> AggregatedPoints:
        """Return a copy that has only the coordinates and ranges of the axes at `axis_indices`."""
        return replace(
            self,
            coordinates=self.coordinates[list(axis_indices)],
            axis_ranges=[self.axis_ranges[i] for i in axis_indices],
        )

    def merge_duplicates(self, *, by_color: bool) -> AggregatedPoints:
        """Return one point per distinct position, or per position and color if `by_color`.

        The row counts and weights of merged points are summed. If `by_color` is False, a merged
        point has the weighted mean of continuous color values, or the first point's categorical
        color.
        """
        _, first_indices, group_indices = np.unique(
            self._compute_hash_keys(by_color), return_index=True, return_inverse=True
        )
        row_counts, weight_sums = (
            np.bincount(group_indices, point_totals).astype(float)
            for point_totals in (self.row_counts, self.weight_sums)
        )
        color_values = self.color_values[first_indices]
        if not by_color and color_values.dtype.kind == "f":
            valid_weights = self.weight_sums * np.isfinite(self.color_values)
            with np.errstate(invalid="ignore"):
                color_values = np.bincount(
                    group_indices, valid_weights * np.nan_to_num(self.color_values)
                )
                color_values = color_values / np.bincount(group_indices, valid_weights)
        return replace(
            self[first_indices],
            row_counts=row_counts,
            weight_sums=weight_sums,
            color_values=color_values,
        )

    def to_concentric_discs(self) -> AggregatedPoints:
        """Return one point per position and color, to be drawn as concentric opaque discs.

        Each point's weight is its own plus that of the preceding colors at its position, and the
        points are sorted by decreasing weight. Drawn in that order, the discs at one position form
        rings whose areas are proportional to each color's weight.
        """
        merged_points = self.merge_duplicates(by_color=True)
        position_keys = merged_points._compute_hash_keys(by_color=False)
        sort_order = np.lexsort((merged_points.color_values, position_keys))
        cumulative_weights = np.r_[0.0, merged_points.weight_sums[sort_order].cumsum()]
        disc_weights = (
            cumulative_weights[1:]
            - cumulative_weights[
                np.searchsorted(position_keys[sort_order], position_keys[sort_order])
            ]
        )
        draw_order = np.argsort(-disc_weights, kind="stable")
        return replace(merged_points[sort_order[draw_order]], weight_sums=disc_weights[draw_order])

    def _compute_hash_keys(self, by_color: bool) -> NDArray[np.uint64]:
        """Return a hash of each point's quantized position and, if `by_color`, its color value."""
        hash_keys = self.color_values.astype(np.float64).view(np.uint64) * np.uint64(by_color)
        for axis_values, (low, high) in zip(self.coordinates, self.axis_ranges, strict=True):
            quantized_values = np.rint(
                (axis_values - low) * (_QUANTIZATION_STEP_COUNT / (high - low or 1.0))
            ).astype(np.int64)
            hash_keys = (hash_keys ^ (hash_keys >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
            hash_keys += quantized_values.view(np.uint64)
        return hash_keys


def _make_point_reader(coordinates: RowCoordinates) -> Callable[[Block], list[NDArray[Any]]]:
    """Return a function from a block to the array fields of `AggregatedPoints`, in order."""
    compute_coordinates = coordinates.compute_coordinates
    color_encoding = coordinates.color_encoding

    def read_block(block: Block) -> list[NDArray[Any]]:
        ones = np.ones(len(block))
        row_counts = ones if block.frequency_weights is None else block.frequency_weights
        color_values = (
            color_encoding.encode_block(block) if color_encoding else np.zeros(len(block), np.intp)
        )
        return [
            compute_coordinates(block),
            block.row_indices,
            row_counts,
            block.apply_weights(ones),
            color_values,
        ]

    return read_block


def collect_row_points(coordinates: RowCoordinates) -> tuple[AggregatedPoints, list[str] | None]:
    """Return (points, row names), with one point for each row of the sample.

    The row names are None unless the `label` option is set.
    """
    point_coordinates, *other_arrays = coordinates.sample.collect_arrays(
        _make_point_reader(coordinates), "plot: points"
    )
    axis_ranges = list(
        zip(
            point_coordinates.min(axis=1).tolist(),
            point_coordinates.max(axis=1).tolist(),
            strict=True,
        )
    )
    points = AggregatedPoints(axis_ranges, point_coordinates, *other_arrays)
    return points, None if coordinates.options.label is None else coordinates.read_row_names(
        points.first_row_indices
    )


def collect_distinct_points(coordinates: RowCoordinates) -> AggregatedPoints | None:
    """Return the sample's rows, merged into one point per distinct position and color.

    Return None if there are more than `MAX_AGGREGATED_POINTS` such points.
    """
    read_block = _make_point_reader(coordinates)
    axis_ranges = coordinates.axis_statistics.axis_ranges
    points = coordinates.sample.reduce_blocks(
        lambda block: AggregatedPoints(axis_ranges, *read_block(block)).merge_duplicates(
            by_color=True
        )[: MAX_AGGREGATED_POINTS + 1],
        "plot: points",
    )
    return points if len(points) <= MAX_AGGREGATED_POINTS else None
