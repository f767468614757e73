"""Conversion of charts to figures and files. The back ends are imported on first use."""

import os
from functools import partial
from pathlib import Path
from typing import Any

lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure
lazy from plotly import graph_objects

from partialout.exceptions import PartialOutError
from partialout.io.atomic_write import write_atomically
from partialout.rendering.charts.description import Chart, Scene
lazy from partialout.rendering.charts import (
    images,
    layout,
    matplotlib_backend,
    notebook,
    plotly_backend,
    sizing,
    slides,
    svg_backend,
    tooltips,
)
lazy from partialout.rendering.pages import build_page

PHONE_CHART_WIDTH = 260.0  # In points. On a phone, it makes chart text about 11 pixels high.
_OUTPUT_FORMATS = ("png", "svg", "pdf", "html")


def plot_chart(chart: Chart, ax: Any = None) -> Figure:
    """Draw `chart` on `ax`, or on a new pyplot figure if `ax` is None, and return the Figure.

    In a notebook, the figure is also set up so that it is displayed only once.
    """
    if ax is None:
        figure = matplotlib_backend.draw_new_figure(
            chart, partial(pyplot.figure, FigureClass=images.ChartFigure)
        )
    else:
        figure = matplotlib_backend.draw_on_axes(chart, ax)
    notebook.prevent_duplicate_display(figure)
    return figure


def to_matplotlib(chart: Chart) -> Figure:
    """Draw `chart` on a new figure that pyplot does not manage. This function is thread-safe."""
    return matplotlib_backend.draw_new_figure(chart)


def to_plotly(scene: Scene) -> Any:
    """Convert the 3-D `scene` to an interactive `plotly.graph_objects.Figure`."""
    return graph_objects.Figure(plotly_backend.to_plotly_dict(scene))


def validate_chart_path(path: str | os.PathLike[str]) -> str:
    """Return the file format that the extension of `path` specifies: "png", "svg", "pdf" or "html".

    Raise `PartialOutError` for any other extension. Call this function before an expensive
    computation, so that an invalid path fails early.
    """
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in _OUTPUT_FORMATS:
        raise PartialOutError(
            f"A plot's path must end in .png, .svg, .pdf or .html; got {path}.",
            code="wrong_output_extension",
        )
    return file_format


def save_chart(chart: Chart | Scene, path: str | os.PathLike[str]) -> None:
    """Write `chart` atomically to `path`, in the format that its extension specifies.

    Raise `PartialOutError` if the extension is unsupported. A `Scene` supports only .html.
    """
    file_format = validate_chart_path(path)
    if isinstance(chart, Chart):
        if file_format == "html":
            file_bytes = _build_chart_page(chart).encode()
        else:
            file_bytes = images.encode_figure(to_matplotlib(chart), file_format)
    elif file_format == "html":
        # No logo and no sharing button: the page links to nothing and sends nothing.
        plotly_config = {"displaylogo": False, "modeBarButtonsToRemove": ["sendChartToCloud"]}
        page_html = to_plotly(chart).to_html(
            include_plotlyjs=True, config=plotly_config, div_id="chart"
        )
        file_bytes = page_html.encode()
    else:
        raise PartialOutError(
            f"An interactive plot's path must end in .html; got {path}. "
            "The page has a button that saves the view as an image.",
            code="wrong_output_extension",
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(file_bytes)


def _build_chart_page(chart: Chart) -> str:
    """Return a self-contained web page of `chart` as SVG, with a tooltip for each point.

    The page has a wide layout, and a narrow one for phones.
    """
    untitled_chart = chart.with_text_overrides(title="", caption=False)
    variants = [untitled_chart, sizing.resize_to_width(untitled_chart, PHONE_CHART_WIDTH)]
    layouts = list(map(layout.compute_chart_layout, variants))
    return build_page(
        "partialout.rendering.pages",
        "chart.html",
        title=chart.title or chart.panels[0].title or "partialout",
        styles=["chart.css"],
        scripts=["chart.js"],
        data=list(map(list, map(tooltips.iter_tooltips, variants, layouts, strict=True))),
        heading=chart.title,
        drawings=list(map(svg_backend.render_svg_element, variants)),
        width=round(layouts[0].size[0]),
        caption=chart.caption,
    )


def render_slide_png(chart: Chart) -> bytes:
    """Render `chart` as a PNG of 1920 by 1080 pixels, the size of a slide."""
    return slides.render_slide_png(chart)


def render_inline_svg(chart: Chart, width: float | None = None, *, as_slide: bool = False) -> str:
    """Render `chart` as an <svg> element without title or caption.

    If `width` is given, the chart is rearranged to be about `width` points wide. Otherwise, if
    `as_slide` is True, it is rearranged to fill a slide. The element's CSS property `--points`
    holds its width.
    """
    chart = chart.with_text_overrides(title="", caption=False)
    if width is not None:
        return svg_backend.render_svg_element(sizing.resize_to_width(chart, width))
    return svg_backend.render_svg_element(sizing.resize_for_slide(chart) if as_slide else chart)
