"""Plots of many standardized slopes: a forest, raw against adjusted, and a volcano."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from partialout.diagnostics.slopes.compute import PairSlopes
from partialout.execution.blocks import BoolArray, FloatArray, IntArray
from partialout.rendering.charts import (
    Density,
    EstimateSeries,
    Line,
    Mark,
    Panel,
    PointLabels,
    Points,
    ReferenceLine,
    build_forest_panel,
    palette,
)

_MAX_POINTS = 10_000  # More pairs of one color are drawn as a density.
_DENSITY_BINS = 120
_LABEL_COUNT = 3
_CLEAR_LABEL, _UNCLEAR_LABEL = "Clearly different from zero", "Not clearly different from zero"

type NameFormatter = Callable[[IntArray], Sequence[str]]
"""Returns the display name of each pair, from the pairs' flat indices."""


def build_slope_forest(
    slopes: PairSlopes, is_clear: BoolArray, indices: IntArray, format_names: NameFormatter
) -> Panel:
    """Return a forest plot of the pairs at the flat `indices`, with their raw slopes."""
    raw, slope, low, high = (
        (values * slopes.sd_ratio).ravel()[indices]
        for values in (slopes.raw_slope, slopes.slope, slopes.low, slopes.high)
    )
    is_clear = is_clear.ravel()[indices]
    series = [EstimateSeries(raw, color=palette.RAW_COLOR, hollow=True, label="Raw")] + [
        EstimateSeries(*np.where(mask, [slope, low, high], np.nan), color=color, label=label)
        for mask, color, label in (
            (is_clear, palette.ADJUSTED_COLOR, "Adjusted, clear"),
            (~is_clear, palette.GRAY, "Adjusted, not clear"),
        )
        if mask.any()
    ]
    names = format_names(indices)
    # The series share each row, so each is laid out alone.
    panels = [build_forest_panel(names, [item], "Standardized slope") for item in series]
    return replace(
        panels[0],
        marks=[*panels[0].marks, *(mark for panel in panels[1:] for mark in panel.marks[1:])],
        height=max(14.0 * len(names), 90.0),
    )


def build_comparison_panel(
    slopes: PairSlopes, is_clear: BoolArray, format_names: NameFormatter
) -> Panel:
    """Return a plot of the adjusted against the raw slopes, which names the largest changes."""
    raw, adjusted = (slopes.raw_slope * slopes.sd_ratio), (slopes.slope * slopes.sd_ratio)
    limits = [np.nanmin(raw), np.nanmax(raw)]
    marks = [
        ReferenceLine("x", 0),
        ReferenceLine("y", 0),
        *_build_scatter_marks(raw, adjusted, is_clear, np.abs(adjusted - raw), format_names),
        Line(limits, limits, color=palette.MUTED_TEXT_COLOR, width=0.8, dash="dashed"),
    ]
    return Panel(marks, "Raw standardized slope", "Adjusted standardized slope")


def build_volcano_panel(
    slopes: PairSlopes, is_clear: BoolArray, format_names: NameFormatter
) -> Panel:
    """Return a scatter plot of −log₁₀ p against the adjusted slopes; the smallest p are named."""
    heights = -np.log10(np.maximum(slopes.p, 1e-300))
    marks = _build_scatter_marks(
        slopes.slope * slopes.sd_ratio, heights, is_clear, heights, format_names
    )
    return Panel([ReferenceLine("x", 0), *marks], "Adjusted standardized slope", "−log₁₀ p")


def _build_scatter_marks(
    x: FloatArray,
    y: FloatArray,
    is_clear: BoolArray,
    priorities: FloatArray,
    format_names: NameFormatter,
) -> list[Mark]:
    """Return the pairs as points colored by `is_clear`, and labels for the largest `priorities`."""
    x, y, is_clear = x.ravel(), y.ravel(), is_clear.ravel()
    is_drawn = np.isfinite(x) & np.isfinite(y)
    marks: list[Mark] = []
    for mask, color, label in (
        (~is_clear, palette.GRAY, _UNCLEAR_LABEL),
        (is_clear, palette.ADJUSTED_COLOR, _CLEAR_LABEL),
    ):
        indices = np.flatnonzero(mask & is_drawn)
        if len(indices) > _MAX_POINTS:
            counts, x_edges, y_edges = np.histogram2d(x[indices], y[indices], _DENSITY_BINS)
            ranges = (x_edges[0], x_edges[-1]), (y_edges[0], y_edges[-1])
            marks.append(Density(counts, *ranges, color=color, label=label))
        elif len(indices):
            hover = format_names(indices)
            marks.append(Points(x[indices], y[indices], color=color, label=label, hover=hover))
    top = np.argsort(-priorities.ravel(), kind="stable")[: min(_LABEL_COUNT, int(is_drawn.sum()))]
    return [*marks, PointLabels(x[top], y[top], format_names(top))]
