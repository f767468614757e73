"""Browser tests that the text of every kind of chart is legible, unclipped and free of overlaps."""

import functools

import pytest
from chart_corpus import build_chart_corpus
from chart_measurement import FIND_TEXT_FAULTS_JS

from partialout.rendering.pages.builder import build_document_page
from partialout.toolkit.pages import render_chart_svg

get_chart_corpus = functools.cache(build_chart_corpus)


@functools.cache
def build_corpus_page(width):
    """Return a page with every chart at `width` pixels, or on a slide if `width` is None."""
    elements = [
        f'<div class="drawing" id="{name}" style="width: {width or 912}px">'
        f"{render_chart_svg(chart, width)}</div>"
        for name, chart in get_chart_corpus().items()
    ]
    style = f"<style>svg {{ width: 100%; {'' if width else 'height: 400px'} }}</style>"
    return build_document_page("Charts", style + "".join(elements))


@pytest.mark.parametrize(("width", "min_font_size"), [(330, 9.5), (560, 11), (900, 11), (None, 8)])
def test_chart_text_is_legible_and_separate(
    open_page_in_each_browser, tmp_path, width, min_font_size
):
    path = tmp_path / "charts.html"
    path.write_text(build_corpus_page(width), encoding="utf-8")
    page = open_page_in_each_browser(path)
    assert page.locator(".drawing svg").count() == len(get_chart_corpus())
    assert page.evaluate(FIND_TEXT_FAULTS_JS, min_font_size) == []
