"""A chart as a PNG slide, with a heading and a caption whose size does not depend on the chart."""

import io

from PIL import Image

from partialout.rendering.charts import images, matplotlib_backend, palette, sizing, text
from partialout.rendering.charts.description import Chart

# In points. The report's slides, in `report/export.js`, have the same dimensions.
_WIDTH, _HEIGHT, _MARGIN = 960, 540, 24
_PIXELS_PER_POINT = 2
_HEADING_FONT_SIZES = (21, 18, 15)
_CAPTION_FONT_SIZE = 10.5


def render_slide_png(chart: Chart) -> bytes:
    """Render `chart` as a PNG of 1920 by 1080 pixels, with its title as the slide's heading."""
    content_width = _WIDTH - 2 * _MARGIN
    for heading_size in _HEADING_FONT_SIZES:
        heading = text.wrap_chart_text(chart.title, heading_size, content_width, 5)
        if heading.count("\n") < 2:
            break
    caption = text.wrap_chart_text(chart.caption, _CAPTION_FONT_SIZE, content_width)
    top = _MARGIN + text.measure_text_height(heading, heading_size)
    bottom = _HEIGHT - _MARGIN - text.measure_text_height(caption, _CAPTION_FONT_SIZE)
    frame = matplotlib_backend.create_agg_figure(figsize=(_WIDTH / 72, _HEIGHT / 72))
    frame.set_facecolor("white")
    for content, y, font_size, color in (
        (heading, _MARGIN, heading_size, palette.TEXT_COLOR),
        (caption, bottom + 6, _CAPTION_FONT_SIZE, palette.MUTED_TEXT_COLOR),
    ):
        style = matplotlib_backend.make_text_style(font_size, color)
        frame.text(_MARGIN / _WIDTH, 1 - y / _HEIGHT, content, va="top", **style)
    figure = matplotlib_backend.draw_new_figure(
        sizing.resize_for_slide(chart.with_text_overrides(title="", caption=False))
    )
    chart_dpi = _PIXELS_PER_POINT * min((content_width, bottom - top) / figure.get_size_inches())
    slide, chart_image = (
        Image.open(io.BytesIO(images.encode_figure(source, "png", dpi=dpi))).convert("RGB")
        for source, dpi in ((frame, 72 * _PIXELS_PER_POINT), (figure, chart_dpi))
    )
    chart_top = round((_PIXELS_PER_POINT * (top + bottom) - chart_image.height) / 2)
    slide.paste(chart_image, ((slide.width - chart_image.width) // 2, chart_top))
    slide.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()
