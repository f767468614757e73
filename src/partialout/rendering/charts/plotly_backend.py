"""The plotly back end, which converts a 3-D scene to JSON-compatible dicts and lists."""

import html
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from partialout.execution.blocks import FloatArray
from partialout.rendering.charts import camera, legend_layout, palette, styling, text
from partialout.rendering.charts.dates import compute_date_ticks
from partialout.rendering.charts.description import (
    CategoricalColorScale,
    ColorScale,
    Points,
    Scene,
    Tick,
)

type PlotlySpec = dict[str, Any]  # A fragment of a figure in the plotly.js schema.
_PIXELS_PER_POINT = 4 / 3
_FONT_FAMILY = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif"
_MAX_RESIDUAL_SEGMENTS = 500  # More segments would obscure the points.


def _escape_plotly_text(raw_text: str) -> str:
    """Escape `raw_text` so that plotly interprets no HTML tags, TeX or template fields in it."""
    escaped_text = html.escape(raw_text, quote=False).replace("$", "&#36;").replace("%{", "%&#123;")
    return escaped_text.replace("\n", "<br>")


def _to_json_list(values: object, full_precision: bool = True) -> list[Any]:
    """Convert `values` to nested lists of floats, with None for non-finite values.

    If `full_precision` is False, the values are rounded to about 1e-5 of their interquartile range
    (or of their range, if that is 0), which shortens the JSON without a visible change.
    """
    array = np.asarray(values, dtype=float)
    is_finite = np.isfinite(array)
    if not full_precision and is_finite.any() and (spread := np.ptp(array[is_finite])) > 0:
        # Prefer the interquartile range, so that precision survives zooming past an outlier.
        spread = np.subtract(*np.quantile(array[is_finite], [0.75, 0.25])) or spread
        array = array.round(5 - math.floor(math.log10(spread)))
    return list((array if is_finite.all() else np.where(is_finite, array, np.array(None))).tolist())


def _build_color_scale(colors: Sequence[str]) -> list[list[Any]]:
    """Return a plotly color scale with `colors` evenly spaced from 0 to 1."""
    return [[index / (len(colors) - 1), color] for index, color in enumerate(colors)]


def _build_font_spec(font_size: float, color: str = palette.TEXT_COLOR) -> PlotlySpec:
    return {"size": round(font_size * _PIXELS_PER_POINT, 1), "color": color}


def _build_text_annotation(
    content: str, x: float, y: float, font_size: float, color: str = palette.TEXT_COLOR
) -> PlotlySpec:
    """Return an annotation whose top left corner is at (`x`, `y`) in paper coordinates."""
    position_spec = {
        "xref": "paper",
        "yref": "paper",
        "x": x,
        "y": y,
        "xanchor": "left",
        "yanchor": "top",
    }
    return position_spec | {
        "text": _escape_plotly_text(content),
        "font": _build_font_spec(font_size, color),
        "align": "left",
    }


def _build_base_layout(
    width: float, height: float, margins: Sequence[float], annotations: Sequence[PlotlySpec]
) -> PlotlySpec:
    """Return plotly's figure layout, with those `annotations` whose text is not empty.

    `width`, `height` and `margins`, which is (left, top, right, bottom), are in points.
    """
    return {
        # Replaces plotly's default template.
        "template": {"layout": {"hovermode": "closest"}},
        "width": math.ceil(width * _PIXELS_PER_POINT),
        "height": math.ceil(height * _PIXELS_PER_POINT),
        "margin": {
            side: round(margin * _PIXELS_PER_POINT)
            for side, margin in zip("ltrb", margins, strict=True)
        },
        "font": {"family": _FONT_FAMILY, **_build_font_spec(text.TICK_FONT_SIZE)},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "annotations": [
            annotation | {"showarrow": False} for annotation in annotations if annotation["text"]
        ],
        "showlegend": True,
    }


def _build_tick_spec(ticks: Sequence[Tick]) -> PlotlySpec:
    """Return the axis properties that fix the positions and labels of `ticks`."""
    return {
        "tickvals": _to_json_list([position for position, _ in ticks]),
        "ticktext": [_escape_plotly_text(label) for _, label in ticks],
    }


def _convert_color_scale(
    color_scale: ColorScale,
) -> tuple[FloatArray, list[list[Any]], list[float]]:
    """Return the numeric values of `color_scale`, its plotly color stops, and their limits."""
    if isinstance(color_scale, CategoricalColorScale):
        max_code = max(len(color_scale.names), 1) - 1
        colors = [palette.get_category_color(code) for code in range(-1, max_code + 1)]
        return (
            np.maximum(color_scale.codes, -1).astype(float),
            _build_color_scale(colors),
            [-1, max_code],
        )
    return (
        np.asarray(color_scale.values, dtype=float),
        _build_color_scale(color_scale.colors),
        _to_json_list(color_scale.limits),
    )


def _build_marker_trace(points: Points, diameters: FloatArray) -> PlotlySpec:
    """Return a 3-D scatter trace of `points`, without z. `diameters` are in points."""
    pixel_diameters = (diameters * _PIXELS_PER_POINT).round(2)
    marker_style: PlotlySpec = {
        "color": points.color,
        "size": float(pixel_diameters.max(initial=1))
        if points.weights is None
        else _to_json_list(pixel_diameters),
        "opacity": 1,  # Only opaque markers are sorted correctly against the plane.
        "line": {"width": 0},
    }
    if points.color_scale:
        numeric_values, color_stops, (low, high) = _convert_color_scale(points.color_scale)
        # plotly accepts a color string among numeric values, but not null.
        colors = [
            palette.GRAY if value is None else value
            for value in _to_json_list(numeric_values, False)
        ]
        marker_style |= {"color": colors, "colorscale": color_stops, "cmin": low, "cmax": high}
    trace: PlotlySpec = {
        "type": "scatter3d",
        "mode": "markers",
        "marker": marker_style,
        "hoverinfo": "x+y+z",
    }
    if points.hover is not None:
        trace |= {
            "hoverinfo": "text+x+y+z",
            "hovertext": list(map(_escape_plotly_text, points.hover)),
        }
    return trace | {
        "x": _to_json_list(points.x, full_precision=False),
        "y": _to_json_list(points.y, full_precision=False),
    }


def _build_legend_trace(entry: styling.LegendEntry) -> PlotlySpec:
    """Return a trace without data that shows `entry` in the legend."""
    assert isinstance(entry, Points)
    trace = _build_marker_trace(entry, styling.compute_marker_diameters(entry))
    return trace | {
        "x": [None],
        "y": [None],
        "z": [None],
        "name": _escape_plotly_text(str(entry.label)),
    }


def _build_color_key(color_scale: ColorScale | None) -> tuple[list[PlotlySpec], PlotlySpec]:
    """Return (traces, layout properties) that draw a legend or a color bar for `color_scale`.

    Both are empty if `color_scale` is None.
    """
    if color_scale is None:
        return [], {}
    title_spec = {
        "text": _escape_plotly_text(legend_layout.wrap_color_key_text(color_scale.title)),
        "font": _build_font_spec(text.TICK_FONT_SIZE),
    }
    position_spec = {"title": title_spec, "x": 1, "xanchor": "left", "y": 1, "yanchor": "top"}
    if isinstance(color_scale, CategoricalColorScale):
        legend_traces = map(_build_legend_trace, legend_layout.build_color_key_entries(color_scale))
        legend_spec = {"itemclick": False, "itemdoubleclick": False, **position_spec}
        return [legend_trace | {"legend": "legend2"} for legend_trace in legend_traces], {
            "legend2": legend_spec
        }
    color_bar_spec = {
        "thickness": 12,
        "len": 190,
        "lenmode": "pixels",
        "outlinewidth": 0,
        **position_spec,
    }
    if color_scale.is_date:
        color_bar_spec |= _build_tick_spec(compute_date_ticks(color_scale.limits, 6))
    placeholder_trace = _build_legend_trace(
        Points([0], [0], color_scale=replace(color_scale, values=np.zeros(1)))
    )
    placeholder_trace["marker"] |= {"showscale": True, "colorbar": color_bar_spec}
    return [placeholder_trace | {"showlegend": False}], {}


def _build_residual_trace(scene: Scene) -> PlotlySpec:
    """Return a trace of vertical segments from each point to the plane, as a depth cue."""
    x, y, z = map(np.asarray, (scene.points.x, scene.points.y, scene.z))
    trace: PlotlySpec = {"type": "scatter3d", "mode": "lines", "meta": "stems", "hoverinfo": "skip"}
    for axis_name, endpoints in zip(
        "xyz", ((x, x), (y, y), (z, scene.plane.compute_height(x, y))), strict=True
    ):
        trace[axis_name] = _to_json_list(
            np.column_stack([*endpoints, np.full(len(x), np.nan)]).ravel()
        )
    return trace | {"line": {"color": palette.MUTED_TEXT_COLOR, "width": 2}, "showlegend": False}


def to_plotly_dict(scene: Scene) -> PlotlySpec:
    """Convert `scene` to the strict JSON `{"data": ..., "layout": ...}` for `Plotly.newPlot`."""
    points, width = scene.points, 620.0
    # plotly draws 3-D markers larger than 2-D markers of the same nominal size.
    diameters = styling.compute_marker_diameters(points) * (0.55 if points.weights is None else 1.1)
    points_trace = _build_marker_trace(points, diameters) | {"meta": "points"}
    gridline_spec = {
        "show": True,
        "color": palette.MUTED_TEXT_COLOR,
        "width": 1,
        "highlight": False,
    }
    plane_trace = {
        "type": "surface",
        "meta": "plane",
        "x": _to_json_list(scene.plane.x_range),
        "y": _to_json_list(scene.plane.y_range),
        "z": _to_json_list(
            scene.plane.compute_height(*np.meshgrid(scene.plane.x_range, scene.plane.y_range))
        ),
        "colorscale": [[0, palette.GRAY], [1, palette.GRAY]],
        "opacity": 0.3,
        "showscale": False,
        "hoverinfo": "skip",
        "lighting": {"ambient": 1, "diffuse": 0, "specular": 0},
        "contours": {"x": gridline_spec, "y": gridline_spec, "z": {"highlight": False}},
    }
    traces = [
        points_trace | {"z": _to_json_list(scene.z, full_precision=False), "showlegend": False},
        plane_trace,
    ]
    if len(scene.z) <= _MAX_RESIDUAL_SEGMENTS:
        traces.append(_build_residual_trace(scene))
    title = text.wrap_chart_text(scene.title, text.TITLE_FONT_SIZE, width - 30)
    caption = text.wrap_chart_text(scene.caption, text.SMALL_FONT_SIZE, width - 30)
    top_margin = text.measure_text_height(title, text.TITLE_FONT_SIZE) + 20
    bottom_margin = text.measure_text_height(caption, text.SMALL_FONT_SIZE) + 14
    annotations = [
        _build_text_annotation(title, 0, 1, text.TITLE_FONT_SIZE) | {"yanchor": "bottom"},
        _build_text_annotation(caption, 0, 0, text.SMALL_FONT_SIZE, palette.MUTED_TEXT_COLOR),
    ]
    scene_spec: PlotlySpec = {"aspectmode": "cube"}
    coordinates = (points.x, points.y, scene.z)
    for axis_name, axis_values, label, is_date in zip(
        "xyz", coordinates, scene.axis_labels, scene.is_date_axis, strict=True
    ):
        scene_spec[f"{axis_name}axis"] = {
            "title": {
                "text": _escape_plotly_text(label),
                "font": _build_font_spec(text.LABEL_FONT_SIZE),
            },
            "tickfont": _build_font_spec(text.SMALL_FONT_SIZE, palette.MUTED_TEXT_COLOR),
            "gridcolor": "#d9dde1",
            "zeroline": False,
            "showbackground": True,
            "backgroundcolor": "#f5f6f8",
        } | (
            _build_tick_spec(compute_date_ticks((np.min(axis_values), np.max(axis_values)), 5))
            if is_date
            else {}
        )
    # Clip the plane's corners, which would extend the z range and compress the points.
    low, high = float(np.min(scene.z)), float(np.max(scene.z))
    padding = 0.3 * (high - low) or 1.0
    scene_spec["zaxis"]["range"] = [low - padding, high + padding]
    camera_position = dict(
        zip(
            "xyz",
            camera.select_camera_position(scene.plane, (low - padding, high + padding)),
            strict=True,
        )
    )
    scene_spec["camera"] = {"eye": camera_position, "center": {"x": 0, "y": 0, "z": -0.12}}
    key_traces, key_layout = _build_color_key(points.color_scale)
    figure_layout = (
        _build_base_layout(
            width,
            430 + top_margin + bottom_margin,
            (12, top_margin, 12, bottom_margin),
            annotations,
        )
        | {"scene": scene_spec}
        | key_layout
    )
    return {"data": traces + key_traces, "layout": figure_layout}
