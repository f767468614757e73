"""The matplotlib back end for charts. It does not import pyplot or leave rcParams changed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import Formatter, Locator

from partialout.rendering.charts import layout, legend_layout, palette, styling, text
from partialout.rendering.charts.description import (
    Annotation,
    Band,
    CategoricalColorScale,
    Chart,
    Density,
    GradientColorScale,
    Line,
    Points,
    ReferenceLine,
    StrokedMark,
)
from partialout.rendering.charts.images import ChartFigure
from partialout.rendering.charts.text import TextMark
from partialout.validation import make_parameter_error

_SCREEN_DPI = 144
_MAX_VECTOR_POINT_BYTES = 450_000  # Above this estimated size, markers are rasterized.
_TICK_STYLE: frozendict[str, Any] = frozendict(
    {
        "direction": "out",
        "length": layout.TICK_LENGTH,
        "pad": layout.TICK_PAD - layout.TICK_LENGTH,
        "width": 0.7,
        "color": palette.GRAY,
        "labelcolor": palette.MUTED_TEXT_COLOR,
        "labelsize": text.TICK_FONT_SIZE,
    }
)
_MARKER_CODES = frozendict({"circle": "o", "ring": "o", "diamond": "D", "cross": "x"})
_LINE_STYLES: frozendict[str, Any] = frozendict(
    {name: (0, pattern) if pattern else "-" for name, pattern in styling.DASH_PATTERNS.items()}
)
_ARROW_STYLE = frozendict({"arrowstyle": "-|>", "shrinkA": 0, "shrinkB": 0})
_LEADER_LINE_STYLE = frozendict(
    {"arrowstyle": "-", "color": palette.MUTED_TEXT_COLOR, "lw": 0.6, "shrinkA": 0, "shrinkB": 3}
)
_CJK_FONT_FAMILIES = (
    "Noto Sans CJK JP",
    "Hiragino Sans",
    "PingFang SC",
    "Microsoft YaHei",
    "Malgun Gothic",
)


class _RoundTickLocator(Locator):
    """A matplotlib locator that returns about `max_ticks` round values within the view limits.

    The default locator also returns ticks outside the limits, which take time to create.
    """

    def __init__(self, max_ticks: int) -> None:
        self.max_ticks = max_ticks

    def __call__(self) -> Sequence[float]:
        assert self.axis is not None
        low, high = self.axis.get_view_interval()
        return text.compute_round_ticks((low, high), self.max_ticks)


class _TickLabelFormatter(Formatter):
    """A formatter that labels all ticks of an axis with `text.format_tick_labels`."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.6g}"

    def format_ticks(self, values: list[float]) -> list[str]:
        return text.format_tick_labels(values)


@cache
def _find_fallback_fonts() -> list[str]:
    """Return DejaVu Sans and the installed font families of `_CJK_FONT_FAMILIES`."""
    installed_families = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _CJK_FONT_FAMILIES if name in installed_families)]


def make_text_style(font_size: float, color: str = palette.TEXT_COLOR) -> dict[str, Any]:
    """Return text properties that use the user's font and disable mathtext and TeX parsing."""
    return {
        "fontsize": font_size,
        "color": color,
        "fontfamily": [*matplotlib.rcParams["font.family"], *_find_fallback_fonts()],
        "fontweight": "normal",
        "parse_math": False,
        "usetex": False,
    }


def create_agg_figure(**options: Any) -> Figure:
    return FigureCanvasAgg(ChartFigure(**options)).figure


def draw_new_figure(
    chart: Chart, create_figure: Callable[..., Figure] = create_agg_figure
) -> Figure:
    """Return a new figure of `chart`, sized to its contents and created by `create_figure`."""
    chart_layout = layout.compute_chart_layout(chart)
    figure = create_figure(
        figsize=tuple(np.divide(chart_layout.size, 72)), dpi=_SCREEN_DPI, facecolor="white"
    )
    figure.set_layout_engine("none")
    for panel_layout, origin in zip(chart_layout.panels, chart_layout.panel_origins, strict=True):
        ax = figure.add_axes(
            _to_figure_rectangle(chart_layout, *origin, *panel_layout.viewport.size)
        )
        _draw_panel(ax, panel_layout, _should_rasterize_points(chart))
    left = chart_layout.panel_origins[0][0]
    if chart_layout.title:
        x, y = chart_layout.to_figure_fraction(left, layout.PAGE_MARGIN)
        figure.suptitle(
            chart_layout.title,
            x=x,
            y=y,
            ha="left",
            va="top",
            **make_text_style(text.TITLE_FONT_SIZE),
        )
    if chart_layout.caption:
        caption_style = make_text_style(text.SMALL_FONT_SIZE, palette.MUTED_TEXT_COLOR)
        figure.text(
            *chart_layout.to_figure_fraction(left, chart_layout.caption_top),
            chart_layout.caption,
            va="top",
            gid="caption",
            **caption_style,
        )
    if chart_layout.legend_entries:
        position_options = {
            "bbox_to_anchor": chart_layout.to_figure_fraction(left, chart_layout.legend_top),
            "ncols": chart_layout.legend_column_count,
        }
        _draw_legend(
            figure.axes[0],
            chart_layout.legend_entries,
            bbox_transform=figure.transFigure,
            **position_options,
        )
    if color_scale := styling.find_chart_color_scale(chart):
        _draw_color_key(figure, color_scale, chart_layout)
    return figure


def _to_figure_rectangle(
    chart_layout: layout.ChartLayout, left: float, top: float, width: float, height: float
) -> Any:
    """Convert a rectangle in points to (left, bottom, width, height) in figure fractions."""
    return (
        *chart_layout.to_figure_fraction(left, top + height),
        width / chart_layout.size[0],
        height / chart_layout.size[1],
    )


def draw_on_axes(chart: Chart, ax: Any) -> Figure:
    """Draw `chart` on the user's `ax`, and return the Figure.

    `ax` is one Axes per panel, or a single Axes, which is subdivided; any other value raises
    `PartialOutError`. The user controls the margins, so the legend is drawn inside the last panel,
    and `chart.warning` replaces the caption.
    """
    axes = list(getattr(ax, "flat", ax if isinstance(ax, list | tuple) else [ax]))
    panel_count = len(chart.panels)
    if len(axes) not in (1, panel_count) or not all(
        isinstance(panel_axes, Axes) for panel_axes in axes
    ):
        constraint = "one matplotlib Axes" + (
            f" or a list of {panel_count}" if panel_count > 1 else ""
        )
        raise make_parameter_error("ax", constraint, ax, "Omit ax to draw on a new figure.")
    if len(axes) < panel_count:
        axes = _subdivide_axes(axes[0], chart)
    figure: Figure = axes[0].get_figure(root=True)
    color_scale, legend_entries = (
        styling.find_chart_color_scale(chart),
        styling.collect_legend_entries(chart),
    )
    if isinstance(color_scale, CategoricalColorScale):
        category_entries = styling.build_category_entries(color_scale)
        legend_entries += [
            replace(entry, label=f"{color_scale.title}: {entry.label}")
            for entry in category_entries
        ]
    elif color_scale is not None:
        _draw_color_bar(figure, color_scale, ax=axes, fraction=0.04, pad=0.03)

    panel_sizes = [tuple(panel_axes.bbox.size * 72 / figure.dpi) for panel_axes in axes]
    last_panel_size = panel_sizes[-1]
    legend_entries = legend_layout.wrap_legend_entries(legend_entries, last_panel_size[0] - 16)
    column_count = (
        2
        if len(legend_entries) > 3
        and legend_layout.measure_legend(legend_entries, 2)[0] < last_panel_size[0] - 16
        else 1
    )
    panels = list(chart.panels)
    if chart.title:
        panel_title = panels[0].title if panel_count > 1 else ""
        panels[0] = replace(panels[0], title=f"{chart.title}\n{panel_title}".strip())
    if chart.warning:
        warning_annotation = Annotation([chart.warning], [palette.MUTED_TEXT_COLOR])
        panels[0] = replace(panels[0], marks=[*panels[0].marks, warning_annotation])
    legend_size = (
        legend_layout.measure_legend(legend_entries, column_count) if legend_entries else None
    )
    panel_layouts, legend_corner = layout.compute_panel_layouts(
        replace(chart, panels=panels), panel_sizes, legend_size
    )
    for panel_axes, panel_layout in zip(axes, panel_layouts, strict=True):
        _draw_panel(panel_axes, panel_layout, _should_rasterize_points(chart))
    if legend_entries:
        legend_location = "lower right" if legend_corner.is_right else "lower left"
        _draw_legend(
            axes[-1], legend_entries, ncols=column_count, loc=legend_location, borderaxespad=0.7
        )
    return figure


def _subdivide_axes(ax: Axes, chart: Chart) -> list[Axes]:
    """Split the area of `ax` into one Axes per panel of `chart`. `ax` becomes the first."""
    chart_layout, axes_bounds = layout.compute_chart_layout(chart), ax.get_position()
    grid_edges = {
        "left": axes_bounds.x0,
        "right": axes_bounds.x1,
        "bottom": axes_bounds.y0,
        "top": axes_bounds.y1,
    }
    subplot_spec = ax.get_subplotspec() or ax.figure.add_gridspec(1, 1, **grid_edges)[0]
    row_heights = [
        panel_layout.viewport.size[1]
        for panel_layout in chart_layout.panels[:: chart_layout.column_count]
    ]
    spacing_options: dict[str, Any] = {"hspace": 0.15 if chart.is_stacked else 0.5, "wspace": 0.4}
    # Constrained layout would add these to its own spacing.
    if ax.figure.get_constrained_layout():
        spacing_options = {}
    grid = subplot_spec.subgridspec(
        len(row_heights), chart_layout.column_count, height_ratios=row_heights, **spacing_options
    )
    ax.set_subplotspec(grid[0])
    return [ax, *(ax.figure.add_subplot(grid[i]) for i in range(1, len(chart.panels)))]


def _should_rasterize_points(chart: Chart) -> bool:
    """Return whether the markers of `chart` would exceed `_MAX_VECTOR_POINT_BYTES` in SVG."""
    # In SVG, each weighted marker is a full path; equal markers are references to one path.
    scatter_layers = [points for panel in chart.panels for points in panel.get_marks(Points)]
    return (
        sum(len(layer.x) * (200 if layer.weights is None else 800) for layer in scatter_layers)
        > _MAX_VECTOR_POINT_BYTES
    )


def _draw_panel(ax: Axes, panel_layout: layout.PanelLayout, should_rasterize: bool) -> None:
    """Draw the marks, axes and title of `panel_layout` on `ax`."""
    # Set the limits first, which disables autoscaling.
    ax.set(
        xlim=panel_layout.x.limits, ylim=panel_layout.y.limits, facecolor="white", axisbelow=True
    )
    _draw_marks(ax, panel_layout, should_rasterize)
    visible_spines = ("bottom", "left") if panel_layout.y.has_spine else ("bottom",)
    for side, spine in ax.spines.items():
        spine.set(visible=side in visible_spines, color=palette.GRAY, linewidth=0.7)
    _draw_axis(ax.xaxis, panel_layout.x)
    _draw_axis(ax.yaxis, panel_layout.y)
    if panel_layout.hides_axes:
        ax.set_axis_off()
    # An explicit y stops matplotlib from measuring the panel to position the title.
    title_style = make_text_style(text.PANEL_TITLE_FONT_SIZE)
    ax.set_title(
        panel_layout.title, loc="center", x=0, y=1, ha="left", pad=layout.TITLE_PAD, **title_style
    )


def _draw_axis(axis: Axis, axis_layout: layout.AxisLayout) -> None:
    """Apply the ticks, gridlines and label of `axis_layout` to the matplotlib `axis`."""
    tick_length = layout.TICK_LENGTH if axis_layout.has_spine and axis_layout.has_tick_labels else 0
    tick_style: dict[str, Any] = {
        **_TICK_STYLE,
        "length": tick_length,
        "pad": layout.TICK_PAD - tick_length,
    }
    tick_style |= {
        "gridOn": axis_layout.has_gridlines,
        "label1On": axis_layout.has_tick_labels,
        "labelrotation": 90 * axis_layout.has_rotated_labels,
    }
    tick_style |= {
        "grid_color": palette.GRIDLINE_COLOR,
        "grid_linewidth": 0.6,
        "grid_linestyle": "-",
    }
    axis.set_tick_params(tick2On=False, grid_alpha=1, **tick_style)
    axis.minorticks_off()
    if axis_layout.max_auto_ticks:
        axis.set(
            major_locator=_RoundTickLocator(axis_layout.max_auto_ticks),
            major_formatter=_TickLabelFormatter(),
        )
    else:
        tick_positions = [position for position, _ in axis_layout.ticks]
        tick_labels = [label for _, label in axis_layout.ticks]
        axis.set_ticks(
            tick_positions,
            tick_labels,
            **make_text_style(text.TICK_FONT_SIZE, axis_layout.tick_label_color),
        )
    axis.set_label_text(axis_layout.label, **make_text_style(text.LABEL_FONT_SIZE))
    axis.labelpad = layout.LABEL_PAD


def _draw_marks(ax: Axes, panel_layout: layout.PanelLayout, should_rasterize: bool) -> None:
    """Draw a panel's primitives. With `should_rasterize`, vector files embed points as images."""
    for index, mark in enumerate(panel_layout.primitives):
        style: dict[str, Any] = {
            "gid": mark.gid,
            "zorder": 1 + index / len(panel_layout.primitives),
        }
        if isinstance(mark, StrokedMark):
            style |= {
                "color": mark.color,
                "linestyle": _LINE_STYLES[mark.dash],
                "linewidth": mark.width,
            }
        match mark:
            case Points():
                _draw_points(ax, mark, should_rasterize, panel_layout.viewport.size[0], style)
            case Density():
                # Without interpolation, a vector file embeds the grid at its original resolution.
                style |= {"origin": "lower", "aspect": "auto", "interpolation": "none"}
                ax.imshow(
                    styling.compute_density_pixels(mark),
                    extent=(*mark.x_range, *mark.y_range),
                    **style,
                )
            case Line(arrows=True):
                arrow_properties = style | _ARROW_STYLE | {"mutation_scale": 7 + 3 * mark.width}
                for tail, tip, _ in np.c_[mark.x, mark.y].reshape(-1, 3, 2):
                    ax.annotate(
                        "",
                        tip,
                        tail,
                        arrowprops=arrow_properties,
                        annotation_clip=False,
                        gid=mark.gid,
                    )
            case Line():
                ax.plot(mark.x, mark.y, marker="", label=mark.label, solid_capstyle="butt", **style)
            case ReferenceLine():
                draw_reference_line = ax.axvline if mark.axis == "x" else ax.axhline
                draw_reference_line(mark.value, marker="", label=mark.label, **style)
            case Band():
                opacity, edge_width = styling.get_band_style(mark)
                style |= {"color": mark.color, "alpha": opacity, "linewidth": edge_width}
                ax.fill_between(mark.x, mark.low, mark.high, **style)
            case TextMark():
                _draw_text_mark(ax, mark)


def _draw_points(
    ax: Axes, points: Points, should_rasterize: bool, panel_width: float, style: dict[str, Any]
) -> None:
    """Draw `points` on `ax` as one scatter collection, with the artist properties in `style`.

    `panel_width`, in points, scales the markers. If `should_rasterize` is True, a layer of more
    than 100 markers is embedded in vector files as an image.
    """
    colors = styling.compute_rgba_colors(points)
    marker_areas = styling.compute_marker_diameters(points, panel_width) ** 2
    # Without an edge color, matplotlib would draw each point as a separate path.
    color_options: dict[str, Any] = {"facecolors": colors, "edgecolors": "white"}
    if points.marker == "ring":
        color_options = {"facecolors": "none", "edgecolors": colors}
    elif points.marker == "cross":
        color_options = {"facecolors": colors}
    ax.scatter(
        points.x,
        points.y,
        # A single size lets matplotlib reuse one marker path, which is faster and smaller.
        s=marker_areas[:1] if points.weights is None else marker_areas,
        marker=_MARKER_CODES[points.marker],
        alpha=styling.compute_marker_opacity(points),
        linewidths=styling.get_marker_edge_width(points),
        rasterized=should_rasterize and len(marker_areas) > 100,
        **color_options | style,
    )


def _draw_text_mark(ax: Axes, mark: TextMark) -> None:
    """Draw the text `mark` on `ax`, with its background and optional leader line."""
    x_coordinate_system, y_coordinate_system = (
        "axes fraction" if is_fraction else "data" for is_fraction in mark.is_axes_fraction
    )
    background_style = {
        "boxstyle": f"round,pad={mark.padding / mark.font_size or 0.12}",
        "facecolor": "white",
    }
    ax.annotate(
        mark.text,
        (mark.x, mark.y),
        mark.offset,
        xycoords=(x_coordinate_system, y_coordinate_system),
        textcoords="offset points",
        ha=("center", "left", "right")[mark.direction],
        va="center",
        bbox=background_style
        | {
            "alpha": mark.background_opacity,
            "edgecolor": mark.color,
            "lw": 0.9 * mark.has_border,
        },
        arrowprops=dict(_LEADER_LINE_STYLE) if mark.has_leader_line else None,
        gid=mark.gid,
        **make_text_style(mark.font_size, mark.color),
    )


def _make_legend_handle(entry: styling.LegendEntry) -> Artist:
    """Return the proxy artist that represents `entry` in a legend."""
    if isinstance(entry, Band):
        return Patch(facecolor=entry.color, alpha=styling.get_band_style(entry)[0], linewidth=0)
    if isinstance(entry, Line):
        return Line2D(
            [], [], color=entry.color, ls=_LINE_STYLES[entry.dash], lw=entry.width, marker=""
        )
    return Line2D(
        [],
        [],
        linestyle="",
        marker=_MARKER_CODES[entry.marker],
        markersize=entry.size,
        markeredgewidth=styling.get_marker_edge_width(entry) * entry.is_hollow,
        fillstyle="none" if entry.is_hollow else "full",
        color=entry.color,
        alpha=styling.compute_marker_opacity(entry),
    )


def _draw_legend(
    parent: Axes | Figure, entries: Sequence[styling.LegendEntry], **position_options: Any
) -> Legend:
    """Add a legend of `entries` to `parent`. `position_options` override the default style."""
    style: dict[str, Any] = {
        "loc": "upper left",
        "frameon": False,
        "fontsize": text.TICK_FONT_SIZE,
        "borderpad": 0,
        "borderaxespad": 0,
        "handlelength": 2.3,
        "handletextpad": 0.7,
        "columnspacing": legend_layout.LEGEND_COLUMN_GAP / text.TICK_FONT_SIZE,
        "labelspacing": 0.45,
        "alignment": "left",
    }
    # Labels are set afterward, because matplotlib drops those that start with "_".
    legend = parent.legend(
        list(map(_make_legend_handle, entries)), ["-"] * len(entries), **style | position_options
    )
    for label, entry in zip(legend.get_texts(), entries, strict=True):
        label.set(text=entry.label, **make_text_style(text.TICK_FONT_SIZE))
    return legend


def _draw_color_key(
    figure: Figure,
    color_scale: CategoricalColorScale | GradientColorScale,
    chart_layout: layout.ChartLayout,
) -> None:
    """Draw the key for `color_scale` to the right of the panels: a legend or a color bar."""
    left = chart_layout.color_key_left
    top = chart_layout.panel_origins[0][1]
    title = legend_layout.wrap_color_key_text(color_scale.title)
    if isinstance(color_scale, CategoricalColorScale):
        position_options = {
            "bbox_to_anchor": chart_layout.to_figure_fraction(left, top),
            "handlelength": 1,
        }
        legend = _draw_legend(
            figure,
            legend_layout.build_color_key_entries(color_scale),
            title="-",
            **position_options,
        )
        legend.get_title().set(text=title, **make_text_style(text.TICK_FONT_SIZE))
        return
    figure.text(
        *chart_layout.to_figure_fraction(left, top),
        title,
        va="top",
        **make_text_style(text.TICK_FONT_SIZE),
    )
    bar_rectangle = _to_figure_rectangle(
        chart_layout,
        left,
        top + text.measure_text_height(title, text.TICK_FONT_SIZE) + 7,
        9,
        chart_layout.color_bar_length,
    )
    # Use an inset, so that `figure.axes` contains only the panels.
    bar_axes = figure.axes[0].inset_axes(bar_rectangle, transform=figure.transFigure)
    _draw_color_bar(figure, replace(color_scale, title=""), cax=bar_axes)


def _draw_color_bar(
    figure: Figure, color_scale: GradientColorScale, **position_options: Any
) -> None:
    """Add a color bar for `color_scale`. `position_options` are passed to `Figure.colorbar`."""
    color_bar = figure.colorbar(styling.build_color_mapper(color_scale), **position_options)
    label_by_tick = dict(text.compute_labeled_ticks(color_scale.limits, 6, color_scale.is_date))
    color_bar.set_ticks(list(label_by_tick), labels=list(label_by_tick.values()))
    color_bar.set_label(
        legend_layout.wrap_color_key_text(color_scale.title),
        **make_text_style(text.TICK_FONT_SIZE),
    )
    color_bar.outline.set_visible(False)
    color_bar.ax.tick_params(**_TICK_STYLE)
