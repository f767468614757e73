"""The SVG back end, whose inline elements inherit the fonts and colors of a web page.

It writes the markup directly, which is much faster than drawing with matplotlib. Coordinates are in
points from the top left.
"""

import base64
import html
import io
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from partialout.execution.blocks import FloatArray
from partialout.rendering.charts import layout, legend_layout, palette, styling, text
from partialout.rendering.charts.description import (
    Band,
    CategoricalColorScale,
    Chart,
    Density,
    GradientColorScale,
    Line,
    Points,
    ReferenceLine,
)
from partialout.rendering.charts.placement import Viewport, to_float_arrays
from partialout.rendering.charts.primitives import Primitive
from partialout.rendering.charts.text import TextMark

_MAX_CIRCLE_ELEMENTS = 500  # Larger scatter layers are drawn as paths.
_POINT_PATH_COUNT = 29  # A prime, to avoid aliasing with the periods of panel data.
# The vertices of the non-circular markers at radius 1. NaN starts a new subpath.
_MARKER_VERTICES: frozendict[str, FloatArray] = frozendict(
    {
        "diamond": np.array([[0, 1, 0, -1, 0], [1, 0, -1, 0, 1]]) * math.sqrt(2),
        "cross": np.array([[-1, 1, np.nan, -1, 1], [-1, 1, np.nan, 1, -1]]),
    }
)


def render_svg_element(chart: Chart) -> str:
    """Render `chart` as an <svg> element. The enclosing page renders the title and caption."""
    chart_layout = layout.compute_chart_layout(chart)
    elements = [
        _render_translated_group(*origin, *_render_panel(panel_layout))
        for panel_layout, origin in zip(
            chart_layout.panels, chart_layout.panel_origins, strict=True
        )
    ]
    (left, top), (width, height) = chart_layout.panel_origins[0], chart_layout.size
    legend_elements = _render_legend(
        chart_layout.legend_entries,
        chart_layout.legend_column_count,
        legend_layout.LEGEND_HANDLE_WIDTH,
    )
    elements.append(_render_translated_group(left, chart_layout.legend_top, *legend_elements))
    if color_scale := styling.find_chart_color_scale(chart):
        elements.append(
            _render_translated_group(
                chart_layout.color_key_left,
                top,
                *_render_color_key(color_scale, chart_layout.color_bar_length),
            )
        )
    view_box = f"0 0 {width:.1f} {height:.1f}"
    return _render_tag("svg", *elements, viewBox=view_box, style=f"--points: {width:.0f}px")


def _render_tag(name: str, /, *children: str, **attributes: Any) -> str:
    """Return an SVG element `name` with `children`. `_` in attribute names becomes a hyphen.

    `attributes` are not escaped, so they must never contain user text.
    """
    start_tag = name
    for key, value in attributes.items():
        value_text = value if isinstance(value, str) else f"{value:.2f}"
        start_tag += f' {key.replace("_", "-")}="{value_text}"'
    return f"<{start_tag}>{''.join(children)}</{name}>"


def _render_translated_group(x: float, y: float, *children: str, rotation: float = 0) -> str:
    """Return a <g> of `children`, rotated by `rotation` degrees and moved to (`x`, `y`)."""
    return _render_tag(
        "g", *children, transform=f"translate({x:.2f} {y:.2f}) rotate({rotation:.0f})"
    )


def _render_text_lines(
    content: str, font_size: float, color: str, direction: int, vertical_anchor: float = 0.5
) -> str:
    """Render the lines of `content` at the origin, aligned by `direction` as in `TextMark`.

    `vertical_anchor` is the fraction of the text's height that lies above the origin.
    """
    first_baseline = font_size - vertical_anchor * text.measure_text_height(content, font_size)
    text_anchor = ("middle", "start", "end")[direction]
    line_elements = (
        _render_tag(
            "text",
            html.escape(line),
            y=first_baseline + line_index * font_size * text.LINE_HEIGHT,
            fill=color,
        )
        for line_index, line in enumerate(content.splitlines())
    )
    return _render_tag("g", *line_elements, font_size=font_size, text_anchor=text_anchor)


def _render_path(coordinates: Iterable[Iterable[float]], **attributes: Any) -> str:
    """Return a <path> through `coordinates`, a pair (x values, y values). NaN starts a subpath."""
    commands, command = [], "M"
    for x, y in zip(*coordinates, strict=True):
        if is_finite := math.isfinite(x + y):
            commands.append(f"{command}{x:.2f} {y:.2f}")
        command = "L" if is_finite else "M"
    return _render_tag("path", d="".join(commands), **attributes)


def _make_stroke_attributes(color: str, width: float, dash: str = "solid") -> dict[str, Any]:
    """Return the SVG attributes of an unfilled stroke."""
    dash_array = (
        " ".join(f"{length * width:.2f}" for length in styling.DASH_PATTERNS[dash]) or "none"
    )
    return {"fill": "none", "stroke": color, "stroke_width": width, "stroke_dasharray": dash_array}


def _to_svg_coordinates(viewport: Viewport, x: object, y: object) -> tuple[FloatArray, FloatArray]:
    """Convert data coordinates to points from the panel's top left corner."""
    x_points, y_points = viewport.to_points(*to_float_arrays(x, y))
    return x_points, viewport.size[1] - y_points


def _render_panel(panel_layout: layout.PanelLayout) -> Iterator[str]:
    """Yield the SVG elements of a panel: its axes, clipped marks, text marks and title."""
    width, height = panel_layout.viewport.size
    if not panel_layout.hides_axes:
        yield from _render_axis(panel_layout.x, panel_layout.viewport, horizontal=True)
        yield from _render_axis(panel_layout.y, panel_layout.viewport, horizontal=False)
    marks_markup = "".join(
        element
        for mark in panel_layout.primitives
        for element in _render_primitive(mark, panel_layout.viewport)
    )
    # Unique among the page's distinct panels.
    clip_id = f"frame-{zlib.crc32(marks_markup.encode()):x}"
    yield _render_tag("clipPath", _render_tag("rect", width=width, height=height), id=clip_id)
    yield _render_tag("g", marks_markup, clip_path=f"url(#{clip_id})")
    yield from (
        _render_text_mark(primitive, panel_layout.viewport)
        for primitive in panel_layout.primitives
        if isinstance(primitive, TextMark)
    )
    yield _render_translated_group(
        0,
        3 - layout.TITLE_PAD,
        _render_text_lines(
            panel_layout.title, text.PANEL_TITLE_FONT_SIZE, palette.TEXT_COLOR, 1, 1
        ),
    )


def _render_axis(axis: layout.AxisLayout, viewport: Viewport, horizontal: bool) -> Iterator[str]:
    """Yield the SVG elements of `axis`: its gridlines, ticks, spine and label."""
    axis_length, panel_depth = viewport.size if horizontal else viewport.size[::-1]

    def to_panel_coordinates(position: float, outward_offset: float) -> tuple[float, float]:
        """Return (x, y) at `position` along the axis and `outward_offset` outside the panel."""
        return (
            (position, panel_depth + outward_offset)
            if horizontal
            else (-outward_offset, axis_length - position)
        )

    def render_line(start: tuple[float, float], end: tuple[float, float], color: str) -> str:
        return _render_path(
            zip(to_panel_coordinates(*start), to_panel_coordinates(*end), strict=True),
            **_make_stroke_attributes(color, 0.7),
        )

    direction, vertical_anchor = (
        (0, 0.0) if horizontal and not axis.has_rotated_labels else (-1, 0.5)
    )
    for tick_value, tick_label in axis.ticks:
        position = (tick_value - axis.limits[0]) / (axis.limits[1] - axis.limits[0]) * axis_length
        if axis.has_gridlines:
            yield render_line((position, 0), (position, -panel_depth), palette.GRIDLINE_COLOR)
        if axis.has_tick_labels:
            yield render_line(
                (position, 0), (position, layout.TICK_LENGTH * axis.has_spine), palette.GRAY
            )
            label_element = _render_text_lines(
                tick_label, text.TICK_FONT_SIZE, axis.tick_label_color, direction, vertical_anchor
            )
            yield _render_translated_group(
                *to_panel_coordinates(position, layout.TICK_PAD),
                label_element,
                rotation=-90 * axis.has_rotated_labels,
            )
    if axis.has_spine:
        yield render_line((0, 0), (axis_length, 0), palette.GRAY)
    outward_offset = layout.TICK_PAD + axis.measure_tick_labels(not horizontal) + layout.LABEL_PAD
    axis_label = _render_text_lines(
        axis.label, text.LABEL_FONT_SIZE, palette.TEXT_COLOR, 0, vertical_anchor=not horizontal
    )
    yield _render_translated_group(
        *to_panel_coordinates(axis_length / 2, outward_offset),
        axis_label,
        rotation=0 if horizontal else -90,
    )


def _render_primitive(mark: Primitive, viewport: Viewport) -> Iterator[str]:
    """Yield the SVG elements of `mark`. A text mark yields nothing: see `_render_text_mark`."""
    match mark:
        case Points():
            yield _render_markers(mark, viewport)
        case Density():
            (left, right), (start_y, end_y) = _to_svg_coordinates(
                viewport, mark.x_range, mark.y_range
            )
            pixels = styling.compute_density_pixels(mark)[:: 1 if start_y < end_y else -1]
            yield _render_translated_group(
                left, min(start_y, end_y), _render_image(pixels, right - left, abs(end_y - start_y))
            )
        case ReferenceLine():
            reference_values = [mark.value] * 2
            endpoints = (
                _to_svg_coordinates(viewport, reference_values, viewport.y_range)
                if mark.axis == "x"
                else _to_svg_coordinates(viewport, viewport.x_range, reference_values)
            )
            yield _render_path(
                endpoints, **_make_stroke_attributes(mark.color, mark.width, mark.dash)
            )
        case Band():
            opacity, edge_width = styling.get_band_style(mark)
            attributes = _make_stroke_attributes(mark.color, edge_width) | {
                "fill": mark.color,
                "fill_opacity": opacity,
            }
            yield _render_path(_to_svg_coordinates(viewport, *mark.outline), **attributes)
        case Line():
            x, y = _to_svg_coordinates(viewport, mark.x, mark.y)
            yield _render_path((x, y), **_make_stroke_attributes(mark.color, mark.width, mark.dash))
            for tip_index in range(1, len(x), 3) if mark.arrows else ():
                angle = math.degrees(
                    math.atan2(y[tip_index] - y[tip_index - 1], x[tip_index] - x[tip_index - 1])
                )
                arrowhead = _render_path(([0.5, -6, -6], [0, -3, 3]), fill=mark.color)
                yield _render_translated_group(
                    x[tip_index], y[tip_index], arrowhead, rotation=angle
                )


def _render_markers(points: Points, viewport: Viewport) -> str:
    """Return a <g> with a marker for each finite point of `points`."""
    radii = styling.compute_marker_diameters(points, viewport.size[0]) / 2
    geometries = np.column_stack(
        [*_to_svg_coordinates(viewport, points.x, points.y), radii]
    ).tolist()
    rgb_values = np.broadcast_to(
        np.rint(255 * styling.compute_rgba_colors(points)[:, :3]), (len(geometries), 3)
    )
    colors = [f"#{bytes(rgb).hex()}" for rgb in rgb_values.astype(int).tolist()]
    finite_markers: list[tuple[Any, ...]] = [
        (*geometry, color)
        for geometry, color in zip(geometries, colors, strict=True)
        if math.isfinite(sum(geometry))
    ]
    if (
        points.marker == "circle"
        and points.size is None
        and len(finite_markers) > _MAX_CIRCLE_ELEMENTS
    ):
        return _render_tag(
            "g",
            *_render_points_as_paths(finite_markers),
            stroke_linecap="round",
            stroke_opacity=styling.compute_marker_opacity(points),
        )
    color_attribute, other_attribute = (
        ("stroke", "fill") if points.is_hollow else ("fill", "stroke")
    )
    marker_elements = (
        _render_path(
            radius * _MARKER_VERTICES[points.marker] + [[x], [y]], **{color_attribute: color}
        )
        if points.marker in _MARKER_VERTICES
        else _render_tag("circle", cx=x, cy=y, r=radius, **{color_attribute: color})
        for x, y, radius, color in finite_markers
    )
    group_attributes = {
        other_attribute: "none" if points.is_hollow else palette.WHITE,
        "stroke_width": styling.get_marker_edge_width(points),
    }
    return _render_tag(
        "g",
        *marker_elements,
        **group_attributes,
        **{f"{color_attribute}_opacity": styling.compute_marker_opacity(points)},
    )


def _render_points_as_paths(markers: Sequence[tuple[Any, ...]]) -> Iterator[str]:
    """Yield paths that draw the (x, y, radius, color) `markers` as zero-length round strokes.

    Browsers render these in half the time of circles. Opacity does not accumulate within one path,
    so the markers are distributed over `_POINT_PATH_COUNT` paths.
    """
    commands_by_path = defaultdict(list)
    for index, (x, y, radius, color) in enumerate(markers):
        commands_by_path[index % _POINT_PATH_COUNT, round(2 * radius, 1), color].append(
            f"M{x:.1f} {y:.1f}h0"
        )
    for (_, stroke_width, color), commands in commands_by_path.items():
        yield _render_tag("path", d="".join(commands), stroke=color, stroke_width=stroke_width)


def _render_image(pixels: NDArray[np.uint8], width: float, height: float) -> str:
    """Return an <image> that embeds the RGBA `pixels` as a PNG, scaled to `width` by `height`."""
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    data_url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    image_attributes = {"preserveAspectRatio": "none", "style": "image-rendering: pixelated"}
    return _render_tag("image", href=data_url, width=width, height=height, **image_attributes)


def _render_text_mark(mark: TextMark, viewport: Viewport) -> str:
    """Return a <g> with the text `mark`, its background and its optional leader line."""
    x, y = map(float, _to_svg_coordinates(viewport, mark.x, mark.y))
    x = mark.x * viewport.size[0] if mark.is_axes_fraction[0] else x
    y = (1 - mark.y) * viewport.size[1] if mark.is_axes_fraction[1] else y
    x_offset, y_offset = mark.offset
    width, height = mark.padded_size
    attributes = _make_stroke_attributes(mark.color, 0.9 * mark.has_border)
    attributes |= {
        "fill": palette.WHITE,
        "fill_opacity": mark.background_opacity,
        "rx": 1 + 4 * mark.has_border,
    }
    left = (mark.direction - 1) * width / 2 - mark.direction * mark.padding
    elements = [
        _render_tag("rect", x=left, y=-height / 2, width=width, height=height, **attributes)
    ]
    if mark.has_leader_line:  # From the text's edge to 3 points from the anchor.
        start_fraction = min(
            width / 2 / (abs(x_offset) or 1e-9), height / 2 / (abs(y_offset) or 1e-9)
        )
        offset_fractions = np.array([start_fraction, 1 - 3 / math.hypot(x_offset, y_offset)])
        elements.append(
            _render_path(
                (-x_offset * offset_fractions, y_offset * offset_fractions),
                **_make_stroke_attributes(palette.MUTED_TEXT_COLOR, 0.6),
            )
        )
    elements.append(_render_text_lines(mark.text, mark.font_size, mark.color, mark.direction))
    return _render_translated_group(x + x_offset, y - y_offset, *elements)


def _render_legend(
    entries: Sequence[styling.LegendEntry], column_count: int, handle_width: float
) -> Iterator[str]:
    """Yield a <g> for each of `entries`. `handle_width` includes the space after the symbol."""
    # Symbols use a corner of a full-width viewport, because markers shrink in a narrow one.
    symbol_viewport = Viewport(
        (0, 400 / (handle_width - 0.7 * text.TICK_FONT_SIZE)), (0, 1), (400, 6)
    )
    entry_boxes = legend_layout.compute_legend_boxes(entries, column_count)
    for entry, (left, top, _, bottom) in zip(entries, entry_boxes, strict=True):
        label_element = _render_translated_group(
            handle_width,
            0,
            _render_text_lines(str(entry.label), text.TICK_FONT_SIZE, palette.TEXT_COLOR, 1),
        )
        yield _render_translated_group(
            left,
            (top + bottom) / 2,
            _render_translated_group(0, -3, *_render_primitive(entry, symbol_viewport)),
            label_element,
        )


def _render_color_key(
    color_scale: CategoricalColorScale | GradientColorScale, bar_length: float
) -> Iterator[str]:
    """Yield the SVG elements of the key for `color_scale`: a title, and a legend or a color bar."""
    title = legend_layout.wrap_color_key_text(color_scale.title)
    yield _render_text_lines(title, text.TICK_FONT_SIZE, palette.TEXT_COLOR, 1, vertical_anchor=0)
    title_height = text.measure_text_height(title, text.TICK_FONT_SIZE)
    if isinstance(color_scale, CategoricalColorScale):
        yield _render_translated_group(
            0,
            title_height + 2,
            *_render_legend(
                legend_layout.build_color_key_entries(color_scale), 1, 1.7 * text.TICK_FONT_SIZE
            ),
        )
        return
    low, high = color_scale.limits
    bar_pixels = styling.build_color_mapper(color_scale).to_rgba(
        np.linspace(high, low, 64)[:, None], bytes=True
    )
    yield _render_translated_group(0, title_height + 7, _render_image(bar_pixels, 9, bar_length))
    for tick_value, label in text.compute_labeled_ticks(color_scale.limits, 6, color_scale.is_date):
        tick_y = title_height + 7 + bar_length * (high - tick_value) / (high - low or 1)
        yield _render_translated_group(
            15, tick_y, _render_text_lines(label, text.TICK_FONT_SIZE, palette.MUTED_TEXT_COLOR, 1)
        )
