"""Conversion of encoded color values to the color scales of marks."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.labels import format_axis_label, format_level_names
from partialout.plotting.compute.color_encoding import (
    CategoricalEncoding,
    ColorEncoding,
    ContinuousEncoding,
)
from partialout.rendering.charts import CategoricalColorScale, GradientColorScale


def label_color_encoding[Encoding: ColorEncoding | None](
    fit: FittedModel, encoding: Encoding
) -> Encoding:
    """Return `encoding` with display names, for a legend. The result cannot encode blocks."""
    if encoding is None:
        return encoding
    column = encoding.column_name
    changes: dict[str, Any] = {"column_name": format_axis_label(fit, column)}
    if isinstance(encoding, CategoricalEncoding):
        changes["category_names"] = format_level_names(fit, column, encoding.category_names)
    return replace(encoding, **changes)


def build_categorical_color_scale(
    encoding: CategoricalEncoding, color_indices: NDArray[Any]
) -> CategoricalColorScale:
    """Return a `CategoricalColorScale` that colors each of `color_indices` by its category.

    An index past the end of `encoding.category_names` denotes a pooled category or a missing value,
    and is drawn gray.
    """
    codes = np.where(color_indices < len(encoding.category_names), color_indices, -1)
    gray_labels = [f"{encoding.pooled_count:,} others"] if encoding.pooled_count else []
    gray_labels += ["missing"] if encoding.has_missing else []
    return CategoricalColorScale(
        encoding.column_name, codes, encoding.category_names, " or ".join(gray_labels) or None
    )


def build_point_color_scale(
    encoding: ColorEncoding | None, color_values: NDArray[Any]
) -> CategoricalColorScale | GradientColorScale | None:
    """Return the color scale of points that have `color_values`, or None if `encoding` is None."""
    if isinstance(encoding, ContinuousEncoding):
        return GradientColorScale(
            encoding.column_name, color_values, encoding.limits, encoding.is_date
        )
    return None if encoding is None else build_categorical_color_scale(encoding, color_values)


def build_cell_color_scale(
    encoding: ColorEncoding, color_sums: NDArray[Any]
) -> CategoricalColorScale | GradientColorScale | None:
    """Return a color scale with one color value per grid cell.

    `color_sums` holds the per-cell totals of `encoding.compute_cell_sums`.
    """
    return build_point_color_scale(encoding, encoding.compute_cell_values(color_sums))
