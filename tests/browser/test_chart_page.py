"""Browser tests of a 2-D chart saved as .html."""

import numpy as np
import pytest
from chart_measurement import FIND_TEXT_FAULTS_JS
from playwright.sync_api import expect

import partialout as po

MARKUP_TEXT = '</script></svg><img src=x onerror="alert(1)"> {{ 7 * 7 }} & $a$'


@pytest.mark.parametrize("width", [1366, 390])
def test_tooltip_names_the_point_under_the_pointer(open_page_in_each_browser, tmp_path, width):
    x, y = np.random.default_rng(0).normal(size=(2, 12)).round(2)
    point_labels = [f"{MARKUP_TEXT} {index}" for index in range(12)]
    fit = po.fit("y ~ x", {"x": x, "y": y, "name": point_labels})
    path = tmp_path / "chart.html"
    fit.save_plot(
        path, "residual", add_mean=True, label="name", top=1, title=MARKUP_TEXT, caption=MARKUP_TEXT
    )
    page = open_page_in_each_browser(path, viewport={"width": width, "height": 900})
    assert page.title() == MARKUP_TEXT
    expect(page.locator("figcaption")).to_have_text(MARKUP_TEXT)
    assert page.evaluate(FIND_TEXT_FAULTS_JS, 10) == []
    tooltip = page.locator("#hover")
    for index in (x.argmin(), x.argmax()):
        box = page.locator("svg:visible g[clip-path] circle").nth(int(index)).bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(tooltip).to_be_visible()
        tooltip_label, *coordinate_lines = tooltip.text_content().split("\n")
        tooltip_values = [
            float(line.rpartition(": ")[2].replace("−", "-")) for line in coordinate_lines
        ]
        assert tooltip_label == point_labels[index] and tooltip_values == pytest.approx(
            [x[index], y[index]]
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.mouse.move(1, 1)
    expect(tooltip).to_be_hidden()
