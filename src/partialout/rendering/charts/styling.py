"""Marker sizes, opacities, colors and legend entries, shared by all back ends."""

from dataclasses import replace

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgba_array
from numpy.typing import NDArray

from partialout.execution.blocks import FloatArray
from partialout.rendering.charts import palette
from partialout.rendering.charts.description import (
    Band,
    CategoricalColorScale,
    Chart,
    ColoredMark,
    ColorScale,
    Density,
    GradientColorScale,
    Line,
    Points,
    StrokedMark,
)

type LegendEntry = Line | Band | Points
"""A legend entry: a labeled mark whose coordinates lie in the unit square."""
# The lengths of a dash and of a gap, as multiples of the line width.
DASH_PATTERNS = frozendict({"solid": (), "dashed": (3.6, 1.8), "dotted": (1, 1.8)})
_LEGEND_MARKER_DIAMETER = 5.5  # In points.


def compute_marker_diameters(points: Points, panel_width: float = 400.0) -> FloatArray:
    """Return the diameter of each marker of `points`, in typographic points.

    If `points.weights` is set, marker area is proportional to weight, but no diameter is below 1.2.
    Markers are smaller if `panel_width` is below 400 points. Unless `points.size` is set, they also
    get smaller as their number grows.
    """
    point_count, panel_scale = len(points.x), float(np.clip(panel_width / 400, 0.3, 1)) ** 0.35
    typical_diameter = panel_scale * (
        points.size or float(np.clip(13 * max(point_count, 1) ** -0.18, 2.4, 7))
    )
    if points.weights is None or not point_count:
        return np.full(point_count, typical_diameter)
    weights = np.asarray(points.weights, dtype=float)
    relative_diameters = np.sqrt(weights / weights.mean())
    max_diameter = max(26, 2.4 * (points.size or 0)) * panel_scale
    # The minimum keeps low-weight rows visible; above it, area is proportional to weight.
    diameters: FloatArray = np.maximum(
        relative_diameters * min(typical_diameter * 1.15, max_diameter / relative_diameters.max()),
        1.2,
    )
    return diameters


def compute_marker_opacity(points: Points) -> float:
    """Return the opacity of the markers of `points`.

    It is 1 if `points.size` is set and the layer is not faint. Otherwise it decreases with the
    number of markers, and is lower for a faint layer.
    """
    if points.size is not None and not points.faint:
        return 1.0
    base_opacity = float(np.clip(1.9 * max(len(points.x), 1) ** -0.17, 0.4, 0.9))
    return base_opacity * 0.38 if points.faint else base_opacity


def get_marker_edge_width(points: Points) -> float:
    """Return the width of the marker edges of `points`, in typographic points.

    Filled markers have no edge (width 0) if they are faint or number more than 150.
    """
    return 0.9 if points.is_hollow else 0.4 if len(points.x) <= 150 and not points.faint else 0


def get_band_style(band: Band) -> tuple[float, float]:
    """Return (opacity, edge width in points) for drawing `band`.

    Only an opaque band has an edge, which keeps a bar of zero length visible.
    """
    return (1, 0.6) if band.is_opaque else (0.18, 0)


def compute_cell_opacities(density: Density) -> FloatArray:
    """Return each cell's opacity: 0 if empty, and increasing with the logarithm of its count.

    With a diverging color scale, every nonempty cell has opacity 1.
    """
    cell_counts = np.asarray(density.counts, dtype=float)
    is_nonempty = cell_counts > 0
    if isinstance(density.color_scale, GradientColorScale) and density.color_scale.is_diverging:
        # Lightness encodes the value, so opacity must be constant.
        return is_nonempty.astype(float)
    opacities = np.zeros(cell_counts.shape)
    if is_nonempty.any():
        log_counts = np.log(cell_counts[is_nonempty])
        low_log_count = np.quantile(log_counts, 0.05)
        log_range = log_counts.max() - low_log_count
        intensities = (
            np.maximum(log_counts - low_log_count, 0) / log_range
            if log_range > 0
            else np.ones(len(log_counts))
        )
        # Isolated cells of a sparse grid look like points, and need a higher opacity.
        min_opacity = 0.16 if is_nonempty.mean() > 0.05 else 0.35
        opacities[is_nonempty] = min_opacity + (0.8 - min_opacity) * intensities**1.6
    return opacities * (0.68 if density.faint else 1.0)


def build_color_mapper(color_scale: GradientColorScale) -> ScalarMappable:
    """Return a matplotlib mapper from the values of `color_scale` to colors. NaN maps to gray."""
    colormap = LinearSegmentedColormap.from_list("gradient", color_scale.colors)
    return ScalarMappable(Normalize(*color_scale.limits), colormap.with_extremes(bad=palette.GRAY))


def compute_rgba_colors(mark: Points | Density) -> FloatArray:
    """Return the RGBA color of each value of `mark.color_scale`, with the 4 channels on the last
    axis.

    If `mark` has no color scale, return `mark.color` as an array of shape (1, 4).
    """
    match mark.color_scale:
        case GradientColorScale() as color_scale:
            return (
                build_color_mapper(color_scale)
                .to_rgba(np.ravel(color_scale.values))
                .reshape(*color_scale.values.shape, 4)
            )
        case CategoricalColorScale(codes=codes):
            color_table = to_rgba_array([*palette.CATEGORY_COLORS, palette.GRAY])
            return color_table[np.where(codes < 0, -1, codes % len(palette.CATEGORY_COLORS))]
    return to_rgba_array(mark.color)


def compute_density_pixels(density: Density) -> NDArray[np.uint8]:
    """Return `density` as an RGBA image of shape (y cells, x cells, 4)."""
    image = np.broadcast_to(compute_rgba_colors(density), (*density.counts.shape, 4)).copy()
    image[..., 3] = compute_cell_opacities(density)
    return np.rint(image * 255).astype(np.uint8).transpose(1, 0, 2)


def find_chart_color_scale(chart: Chart) -> ColorScale | None:
    """Return the first color scale among the marks of `chart`, or None if no mark has one.

    A chart has one color key, so all of its marks must use one color scale.
    """
    marks = (mark for panel in chart.panels for mark in panel.marks)
    return next(
        (
            mark.color_scale
            for mark in marks
            if isinstance(mark, Points | Density) and mark.color_scale
        ),
        None,
    )


def collect_legend_entries(chart: Chart) -> list[LegendEntry]:
    """Return one legend entry for each distinct mark label of `chart`, in drawing order."""
    entries_by_label: dict[str, LegendEntry] = {}
    for mark in (mark for panel in chart.panels for mark in panel.marks):
        if isinstance(mark, ColoredMark) and mark.label is not None:
            color = palette.MUTED_TEXT_COLOR if getattr(mark, "color_scale", None) else mark.color
            entries_by_label.setdefault(
                mark.label, replace(_build_legend_symbol(mark), color=color, label=mark.label)
            )
    return list(entries_by_label.values())


def _build_legend_symbol(mark: ColoredMark) -> LegendEntry:
    """Return a mark in the unit square that has the style of `mark`, for use in a legend."""
    match mark:
        case Points():
            return Points(
                [0.5], [0.5], marker=mark.marker, size=_LEGEND_MARKER_DIAMETER, faint=mark.faint
            )
        case Band() | Density():
            return Band(
                [0, 1], [0, 0], [1, 1], is_opaque=isinstance(mark, Density) and not mark.faint
            )
    assert isinstance(mark, StrokedMark)
    return Line([0, 1], [0.5, 0.5], dash=mark.dash, width=mark.width)


def build_category_entries(color_scale: CategoricalColorScale) -> list[LegendEntry]:
    """Return a legend entry for each category of `color_scale`, and for its `other_label` if
    set.
    """
    codes_with_names = [
        *enumerate(color_scale.names),
        *([(-1, color_scale.other_label)] if color_scale.other_label else []),
    ]
    return [
        Points(
            [0.5],
            [0.5],
            size=_LEGEND_MARKER_DIAMETER,
            color=palette.get_category_color(code),
            label=name,
        )
        for code, name in codes_with_names
    ]
