"""Builders of the panel types that several diagnostics share.

Each builder returns an ordinary `Panel`, which `dataclasses.replace` can adjust.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.rendering.charts import palette
from partialout.rendering.charts.description import (
    Band,
    Density,
    GradientColorScale,
    Intervals,
    Mark,
    NumericArrayLike,
    Panel,
    Points,
    ReferenceLine,
    build_segments,
)
from partialout.rendering.charts.text import INLINE_LABEL_PADDING, TextMark


@dataclass(frozen=True, eq=False)
class EstimateSeries:
    """One series of a forest plot or a plot of means: an estimate and interval per category.

    A NaN in `values` omits that marker, and a NaN in `low` or `high` omits that interval.
    `value_labels` are drawn beside the rows of a forest plot, or beside the markers of a plot of
    means. The markers have the id `gid`, and the intervals have that id plus "-intervals".
    """

    values: NumericArrayLike
    low: NumericArrayLike | None = None
    high: NumericArrayLike | None = None
    _: KW_ONLY
    color: str = palette.ADJUSTED_COLOR
    hollow: bool = False
    value_labels: Sequence[str] | None = None
    label: str | None = None
    gid: str | None = None


def _compute_dodged_positions(
    category_count: int, series: Sequence[EstimateSeries], step: float
) -> NDArray[np.float64]:
    """Return each series' position on the category axis, shape (series, categories).

    Within category i, the series are spaced `step` apart and centered on position i.
    """
    offsets: NDArray[np.float64] = step * (np.arange(len(series)) - (len(series) - 1) / 2)
    return offsets[:, None] + np.arange(category_count)


def _build_estimate_marks(
    estimates: EstimateSeries, positions: NumericArrayLike, *, horizontal: bool
) -> list[Mark]:
    """Return the intervals, if any, and the markers of `estimates` at category `positions`."""
    x, y = (estimates.values, positions) if horizontal else (positions, estimates.values)
    marker_style: dict[str, Any] = {
        "color": estimates.color,
        "marker": "ring" if estimates.hollow else "circle",
    }
    markers = Points(x, y, size=6.5, label=estimates.label, gid=estimates.gid, **marker_style)
    if estimates.low is None or estimates.high is None:
        return [markers]
    intervals_gid = estimates.gid and f"{estimates.gid}-intervals"
    return [
        Intervals(
            positions,
            estimates.low,
            estimates.high,
            horizontal=horizontal,
            color=estimates.color,
            gid=intervals_gid,
        ),
        markers,
    ]


def build_forest_panel(
    names: Sequence[str],
    series: Sequence[EstimateSeries],
    x_label: str,
    *,
    show_zero_line: bool = True,
) -> Panel:
    """Return a forest plot: one row per name, with a marker and an interval per series."""
    marks: list[Mark] = [ReferenceLine("x", 0)] if show_zero_line else []
    for estimates, positions in zip(
        series, _compute_dodged_positions(len(names), series, 0.72 / len(series)), strict=True
    ):
        marks += _build_estimate_marks(estimates, positions, horizontal=True)
        color = palette.darken_color(estimates.color) if len(series) > 1 else palette.TEXT_COLOR
        # The value labels form a column to the right of the panel.
        for row_position, label in zip(positions, estimates.value_labels or (), strict=False):
            marks.append(
                TextMark(
                    label, 1, row_position, direction=1, is_axes_fraction=(True, False), color=color
                )
            )
    has_several_labeled_series = sum(estimates.value_labels is not None for estimates in series) > 1
    height = max(16.0 * len(series) * len(names), 90) if has_several_labeled_series else None
    return Panel(marks, x_label, row_labels=names, height=height)


def build_means_panel(
    names: Sequence[str],
    series: Sequence[EstimateSeries],
    x_label: str,
    y_label: str,
    *,
    contrast: tuple[int, int, str] | None = None,
) -> Panel:
    """Return a plot of means: one x position per name, with a marker and interval per series.

    `contrast` is (index, index, label). It adds a labeled bracket between the last series'
    estimates for those two names.
    """
    marks: list[Mark] = []
    dodged_positions = _compute_dodged_positions(len(names), series, 0.2)
    for estimates, positions in zip(series, dodged_positions, strict=True):
        marks += _build_estimate_marks(estimates, positions, horizontal=False)
        direction = -1 if len(series) > 1 and estimates is series[0] else 1
        color = palette.darken_color(estimates.color)
        for label, x, y in zip(
            estimates.value_labels or (), positions, estimates.values, strict=False
        ):
            marks.append(
                TextMark(
                    label, x, y, direction=direction, color=color, padding=INLINE_LABEL_PADDING
                )
            )
    if contrast is not None:
        contrast_indices = list(contrast[:2])
        contrast_values = np.asarray(series[-1].values)[contrast_indices]
        # Avoid the last value label, whose width in data units grows with the category count.
        bracket_x = len(names) - 0.9 + max(0.4, 0.16 * len(names) * bool(series[-1].value_labels))
        marks[:0] = _build_contrast_bracket(
            dodged_positions[-1, contrast_indices],
            contrast_values,
            bracket_x,
            contrast[2],
            series[-1].color,
        )
    ticks = [(float(index), name) for index, name in enumerate(names)]
    # The empty text marks pad each end of the x axis.
    marks += [TextMark("", x, np.nan) for x in (-0.4, len(names) - 0.6)]
    return Panel(marks, x_label, y_label, x_ticks=ticks)


def _build_contrast_bracket(
    x: NumericArrayLike, y: NumericArrayLike, bracket_x: float, label: str, color: str
) -> list[Mark]:
    """Return marks for a labeled bracket at `bracket_x` that spans the two values of `y`."""
    return [
        build_segments(x, y, [bracket_x, bracket_x], y, color=palette.GRAY, dash="dotted"),
        build_segments([bracket_x], [y[0]], [bracket_x], [y[1]], color=color, width=2, gid="gap"),
        TextMark(label, bracket_x, (y[0] + y[1]) / 2, direction=1, gid="gap-text"),
    ]


def build_bar_panel(
    names: Sequence[str],
    start: NumericArrayLike,
    end: NumericArrayLike,
    x_label: str,
    *,
    colors: Sequence[str],
    value_labels: Sequence[str],
    margins: NumericArrayLike | None = None,
    show_zero_line: bool = False,
    gid: str | None = None,
) -> Panel:
    """Return a bar chart: one row per name, with a labeled bar from `start` to `end`.

    With `margins` it is a waterfall chart: each bar has the interval `end` ± `margins`, and a
    connector to the next bar.
    """
    marks: list[Mark] = [ReferenceLine("x", 0)] if show_zero_line else []
    row_indices, label_positions = np.arange(len(names)), np.fmax(start, end)
    for row_index, color, *bar_ends in zip(row_indices, colors, start, end, strict=True):
        marks.append(
            Band(
                bar_ends,
                [row_index - 0.3] * 2,
                [row_index + 0.3] * 2,
                is_opaque=True,
                color=color,
                gid=gid,
            )
        )
    if margins is not None:
        low, high = np.subtract(end, margins), np.add(end, margins)
        marks.append(
            build_segments(end[:-1], row_indices[:-1] + 0.3, end[:-1], row_indices[1:] - 0.3)
        )
        marks.append(Intervals(row_indices, low, high, horizontal=True, color=palette.TEXT_COLOR))
        label_positions = np.fmax(label_positions, high)
    marks += [
        TextMark(label, label_positions[row_index], row_index, direction=1)
        for row_index, label in enumerate(value_labels)
    ]
    return Panel(marks, x_label, row_labels=names)


def build_indicator_panel(
    names: Sequence[str], indicators: NDArray[np.bool_], x_label: str = ""
) -> Panel:
    """Return a panel that shows the boolean matrix `indicators`, with one row per name.

    Each true entry `indicators[i, j]` is drawn as a short vertical stroke in row i at x = j + 1.
    """
    row_indices, column_indices = np.nonzero(indicators)
    stroke_width = float(np.clip(280 / indicators.shape[1], 0.5, 6))
    x = column_indices + 1
    marks = [
        build_segments(
            x,
            row_indices - 0.3,
            x,
            row_indices + 0.3,
            color=palette.TEXT_COLOR,
            width=stroke_width,
            gid="ticked",
        )
    ]
    return Panel(marks, x_label, row_labels=names, height=14.0 * max(len(names), 1))


def build_heat_map_panel(
    values: NDArray[np.float64],
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    x_label: str,
    y_label: str,
    color_key_title: str,
    limit: float = 0.0,
) -> Panel:
    """Return a heat map of `values`, shape (rows, columns): blue above 0 and vermilion below.

    NaN cells are blank. If there are more than 25 rows, at most 25 evenly spaced rows are labeled.
    The color scale extends to at least ±`limit`.
    """
    max_magnitude = float(np.nanmax(np.abs(values), initial=limit)) or 1.0
    color_scale = GradientColorScale(
        color_key_title, values.T, (-max_magnitude, max_magnitude), is_diverging=True
    )
    x_range, y_range = (-0.5, len(column_labels) - 0.5), (-0.5, len(row_labels) - 0.5)
    label_step = -(-len(row_labels) // 25)
    return Panel(
        [Density(np.isfinite(values.T), x_range, y_range, color_scale=color_scale, gid="tiles")],
        x_label,
        y_label,
        x_range=x_range,
        y_range=y_range[::-1],
        x_ticks=[(float(index), name) for index, name in enumerate(column_labels)],
        row_labels=["" if index % label_step else name for index, name in enumerate(row_labels)],
        height=float(np.clip(22 * len(row_labels), 120, 330)),
    )
