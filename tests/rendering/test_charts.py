"""Tests of chart layout and export, and of agreement between the matplotlib and SVG back ends."""

import io
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from error_assertions import raises_error
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image
from rendering import example_charts

from partialout.rendering import charts
from partialout.rendering.charts import (
    Annotation,
    Band,
    CategoricalColorScale,
    Chart,
    Contour,
    Density,
    GradientColorScale,
    Line,
    Panel,
    PointLabels,
    Points,
    Scene,
    layout,
    palette,
    sizing,
    text,
)
from partialout.rendering.charts.tooltips import iter_tooltips

MARKUP_TEXT = "_pay ($) in $^ <b>é</b> & co"
PLANE = charts.Plane([0, 0, 0], (1, 0), (0, 1), (0, 1))
LONG_TEXT = (
    "average_household_disposable_income_after_taxes_and_transfers per head, in 2019 dollars " * 2
)


def make_scatter_panel(name="x", scale=1.0, offset=0.0, point_count=200, color_scale_kind=None):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, point_count)) * scale + offset
    x_endpoints = np.array([x.min(), x.max()])
    color_scale = {
        None: None,
        "category": CategoricalColorScale(
            name, rng.integers(-1, 2, point_count), [name, "b"], "missing"
        ),
        "number": GradientColorScale(name, x, (x.min(), x.max())),
    }[color_scale_kind]
    marks = [
        Points(x, y, weights=rng.uniform(1, 9, point_count), color_scale=color_scale, gid="points"),
        Band(x_endpoints, x_endpoints - scale / 5, x_endpoints + scale / 5),
        Line(x_endpoints, x_endpoints, label=name, gid="adjusted"),
        PointLabels(x[:8], y[:8], [f"{name[:30]} {i}" for i in range(8)]),
        Annotation(["slope 1.00 (SE 0.10)", "n = 200"]),
    ]
    return Panel(marks, name, name, title=name)


def make_waterfall_chart():
    panel = charts.build_bar_panel(
        ["Raw", MARKUP_TEXT, LONG_TEXT, "Adjusted"],
        [0, 3, 1, 0],
        [3, 1, 1.5, 1.5],
        "slope",
        colors=[palette.RAW_COLOR, palette.GRAY, palette.GRAY, palette.ADJUSTED_COLOR],
        value_labels=["3.00", "−2.00 (0.31)", "+0.50", "1.50"],
        margins=[0.5, 0.1, 0, np.nan],
        show_zero_line=True,
    )
    return Chart([panel], title="Why the slope moved")


def make_contour_chart():
    grid = np.linspace(0, 0.4, 40)
    z = 0.1 - np.sqrt(np.outer(grid / (1 - grid), grid))
    marks = [
        Contour(grid, grid, z, np.arange(-4, 2) * 0.05, highlighted_level=0, label="Slope of zero"),
        Points([0.05], [0.1], marker="diamond", size=6),
        PointLabels([0.05], [0.1], ["1 × female"]),
    ]
    return Chart([Panel(marks, "with x", "with y")])


def make_density_chart():
    cell_counts = np.histogram2d(*np.random.default_rng(0).normal(size=(2, 100_000)), 90)[0]
    marks = [
        Density(cell_counts, (0, 8), (0, 8), color=palette.RAW_COLOR, faint=True, label="raw"),
        Density(cell_counts, (3, 6), (2, 7), label="adjusted"),
        Annotation(["n = 100,000"]),
    ]
    return Chart([Panel(marks, "x", "y")])


CHART_FACTORY_BY_NAME = {
    "markup names": lambda: Chart(
        [make_scatter_panel(MARKUP_TEXT, color_scale_kind="category")],
        title=MARKUP_TEXT,
        caption=MARKUP_TEXT,
    ),
    "long names": lambda: Chart(
        [make_scatter_panel(LONG_TEXT, color_scale_kind="number")] * 2,
        title=LONG_TEXT,
        caption=LONG_TEXT * 2,
    ),
    "extreme scales": lambda: Chart(
        [
            make_scatter_panel(scale=1e-8),
            make_scatter_panel(offset=1.7e9),
            make_scatter_panel(scale=1e15),
        ]
    ),
    "waterfall": make_waterfall_chart,
    "contours": make_contour_chart,
    "densities": make_density_chart,
    "crowded tick labels": lambda: sizing.resize_to_width(
        example_charts.make_six_level_means_chart(), 290
    ),
    **{
        factory.__name__: lambda factory=factory: factory(LONG_TEXT[:70] + MARKUP_TEXT)
        for factory in example_charts.CHART_FACTORIES
    },
}


def collect_drawn_texts(figure):
    """Draw `figure`, and return (artist, bounding box) for each visible, nonempty text."""
    drawn_texts = {}
    with pytest.MonkeyPatch.context() as patch:
        original_draw = Text.draw
        patch.setattr(
            Text,
            "draw",
            lambda artist, renderer: (
                drawn_texts.setdefault(artist),
                original_draw(artist, renderer),
            ),
        )
        figure.canvas.draw()
    return [
        (artist, Text.get_window_extent(artist))
        for artist in drawn_texts
        if artist.get_text() and artist.get_visible()
    ]


@pytest.mark.parametrize("chart_name", CHART_FACTORY_BY_NAME)
def test_no_text_is_clipped_or_overlaps(chart_name):
    figure = charts.to_matplotlib(CHART_FACTORY_BY_NAME[chart_name]())
    drawn_texts = collect_drawn_texts(figure)
    assert len(drawn_texts) >= 3
    for artist, box in drawn_texts:
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), artist
    for (first_text, first_box), (second_text, second_box) in itertools.combinations(
        drawn_texts, 2
    ):
        assert not first_box.overlaps(second_box), (first_text, second_text)


@pytest.mark.parametrize("use_user_axes", [False, True])
def test_annotation_and_legend_cover_no_point(use_user_axes):
    x, y = np.random.default_rng(1).uniform(size=(2, 900))
    marks = [
        Points(x, y, label="rows"),
        Line([0, 1], [0, 1], label="fit"),
        Annotation(["a", "b c d"]),
    ]
    ax = Figure().subplots() if use_user_axes else None
    figure = charts.plot_chart(Chart([Panel(marks)]), ax)
    figure.draw_without_rendering()
    (ax,) = figure.axes
    for artist in [*ax.texts, ax.get_legend()]:
        assert artist.get_window_extent().count_contains(ax.transData.transform(np.c_[x, y])) == 0


def test_markup_in_names_is_rendered_literally():
    chart = CHART_FACTORY_BY_NAME["markup names"]()
    dollar_texts = [
        artist
        for artist, _ in collect_drawn_texts(charts.to_matplotlib(chart))
        if "$" in artist.get_text()
    ]
    assert sum(artist.get_text() == MARKUP_TEXT for artist in dollar_texts) >= 6
    assert not any(artist.get_parse_math() for artist in dollar_texts)
    scene = Scene(
        Points([0, 1], [0, 1], hover=[MARKUP_TEXT] * 2),
        [0, 1],
        PLANE,
        [MARKUP_TEXT] * 3,
        title=MARKUP_TEXT,
    )
    figure_json = json.dumps(charts.to_plotly(scene).to_dict(), ensure_ascii=False)
    assert "_pay (&#36;) in &#36;^ &lt;b&gt;é&lt;/b&gt; &amp; co" in figure_json
    assert "$" not in figure_json and "<b>" not in figure_json


@pytest.mark.parametrize("chart_name", CHART_FACTORY_BY_NAME)
def test_html_contains_the_svg_and_no_plotly(chart_name, tmp_path):
    chart = CHART_FACTORY_BY_NAME[chart_name]()
    charts.save_chart(chart, tmp_path / "chart.html")
    page = (tmp_path / "chart.html").read_text(encoding="utf-8")
    assert charts.render_inline_svg(chart) in page
    assert "plotly" not in page.lower() and "<b>" not in page


def test_tooltips_format_names_numbers_dates_and_categories():
    points = Points([1.7e9 + 0.25, 1.7e9 + 2, np.nan], [365, 365.5, 1], hover=["a\x01", "b", "c"])
    chart = Chart(
        [
            Panel([points], "id", "day", is_date_axis=(False, True)),
            Panel([Points([-1.5, 99], [1.1, 0])], "slope", row_labels=["p", "q"], x_range=(-2, 2)),
        ]
    )
    assert [text for *_, text in iter_tooltips(chart, layout.compute_chart_layout(chart))] == [
        "a\\x01\nid: 1,700,000,000.25\nday: 1971-01-01",
        "b\nid: 1,700,000,002\nday: 1971-01-01 12:00:00",
        "slope: −1.5\nq",
    ]


@pytest.mark.parametrize("chart_name", CHART_FACTORY_BY_NAME)
def test_svg_text_matches_matplotlib_text(chart_name):
    chart = CHART_FACTORY_BY_NAME[chart_name]().with_text_overrides(title="", caption=False)
    svg = ElementTree.fromstring(charts.render_inline_svg(chart))
    expected_texts = [
        artist.get_text() for artist, _ in collect_drawn_texts(charts.to_matplotlib(chart))
    ]
    assert sorted(svg.itertext()) == sorted("\n".join(expected_texts).splitlines())


def test_svg_point_and_cell_positions_match_matplotlib():
    # Only the cell at the minimum x and y is nonzero.
    cell_counts = np.array([[1, 0, 0], [0, 0, 0]])
    points = Points([0, 1, 5], [2, -1, 0.5], color=palette.PINK)
    chart = Chart([Panel([Density(cell_counts, (0, 5), (-1, 2)), points])])
    svg = ElementTree.fromstring(charts.render_inline_svg(chart))
    (ax,) = charts.to_matplotlib(chart).axes
    x, y = (ax.transData.transform(np.c_[points.x, points.y]) - ax.bbox.min).T * 72 / ax.figure.dpi
    circle_centers = [
        [float(circle.get(attribute)) for attribute in ("cx", "cy")]
        for circle in svg.iter("circle")
    ]
    assert circle_centers == pytest.approx(
        np.c_[x, ax.bbox.height * 72 / ax.figure.dpi - y], abs=0.06
    )
    with urlopen(svg.find(".//image").get("href")) as image_file:
        assert np.argwhere(np.array(Image.open(image_file))[..., 3]).tolist() == [[2, 0]]


def test_svg_draws_large_scatter_as_few_paths():
    svg = ElementTree.fromstring(
        charts.render_inline_svg(Chart([Panel([Points(*np.eye(2, 4_000))])]))
    )
    marker_counts = [path.get("d").count("h0") for path in svg.iter("path")]
    assert sum(marker_counts) == 4_000 and 10 < np.count_nonzero(marker_counts) < 100


def test_marker_area_is_proportional_to_weight():
    chart = Chart([Panel([Points([0, 1, 2], [0, 1, 2], weights=[1, 2, 8])])])
    areas = charts.to_matplotlib(chart).axes[0].collections[0].get_sizes()
    assert areas / areas[0] == pytest.approx([1, 2, 8])
    circles = ElementTree.fromstring(charts.render_inline_svg(chart)).iter("circle")
    radii = np.array([float(circle.get("r")) for circle in circles])
    assert (radii / radii[0]) ** 2 == pytest.approx([1, 2, 8], rel=0.01)


def test_equal_scales_give_a_unit_the_same_length():
    chart = Chart(
        [make_scatter_panel(), make_scatter_panel(scale=0.2, offset=50)], equal_scales=True
    )
    first_scale, second_scale = (
        np.diag(ax.transData.get_matrix()) for ax in charts.to_matplotlib(chart).axes
    )
    assert first_scale == pytest.approx(second_scale)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ((1989, 2011), ["1990", "2000", "2010"]),
        ((-0.11, 0.11), ["−0.1", "0.0", "0.1"]),
        ((0, 2.1e-8), ["0", "1e−8", "2e−8"]),
        ((1.7e9, 1.7e9 + 2), ["1,700,000,000", "1,700,000,001", "1,700,000,002"]),
    ],
)
def test_tick_labels_have_no_shared_offset_or_exponent(limits, expected):
    assert text.format_tick_labels(text.compute_round_ticks(limits, 3)) == expected


@pytest.mark.parametrize("ticks", [[0.5, 1.5, 2.5], [0, 0.25, 1], [1952.5, 2007.5], [3, 30, 300]])
def test_user_supplied_ticks_have_exact_labels(ticks):
    (ax,) = charts.to_matplotlib(Chart([Panel([Points([0, 1], [0, 1])])])).axes
    ax.set_xticks(ticks)
    assert [float(label.get_text()) for label in ax.get_xticklabels()] == ticks


def test_saving_preserves_rcparams_and_imports_lazily(tmp_path):
    script = Path(__file__).with_name("check_lazy_imports.py")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


def test_concurrent_saves_preserve_rcparams(tmp_path):
    original_rc_params = dict(dict.items(matplotlib.rcParams))
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda i: charts.save_chart(
                    example_charts.make_diagram_chart(), tmp_path / f"{i}.svg"
                ),
                range(12),
            )
        )
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert original_rc_params == dict(dict.items(matplotlib.rcParams))


@pytest.mark.parametrize("dpi", [72, 80, 90, 100])
def test_caption_fits_figure_at_low_dpi(dpi):
    caption = (
        "Faint: the data as given; still, little of it is left after filling in the list. " * 5
    )
    figure = charts.to_matplotlib(
        Chart([make_scatter_panel()], title=caption[:160], caption=caption)
    )
    figure.set_dpi(dpi)
    assert all(box.x1 < figure.bbox.x1 for _, box in collect_drawn_texts(figure))


def test_svg_is_valid_with_control_characters(tmp_path):
    control_text = "a\x01b\ufffe"
    for chart in (
        Chart(
            [make_scatter_panel(control_text, color_scale_kind="category")],
            title=control_text,
            caption=control_text,
        ),
        example_charts.make_forest_chart(control_text),
    ):
        charts.save_chart(chart, tmp_path / "a.svg")
        assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
        assert ElementTree.fromstring(charts.render_inline_svg(chart)).tag == "svg"


def test_infinite_interval_ends_in_arrow_at_axis_limit():
    (ax,) = charts.to_matplotlib(example_charts.make_forest_chart()).axes
    left, right = ax.get_xlim()
    (interval_line,) = (line for line in ax.lines if line.get_gid() == "adjusted-intervals")
    assert interval_line.get_xdata().reshape(-1, 3)[:, :2].tolist() == [
        [-0.2, 0.9],
        [0.3, right],
        [left, right],
    ]
    assert sorted(artist.xy[0] for artist in ax.texts if artist.arrow_patch) == [left, right, right]


def test_value_label_padding_hides_adjacent_guide_line():
    figure = charts.to_matplotlib(example_charts.make_means_chart())
    (box,) = (
        text_box
        for artist, text_box in collect_drawn_texts(figure)
        if artist.get_text() == "21" and artist.get_bbox_patch()
    )
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1]
    pixel_row_index, padding_pixels = round(box.y0 + box.height / 2), round(2 * figure.dpi / 72)
    assert (
        pixels[
            pixel_row_index - 2 : pixel_row_index + 2,
            round(box.x0) - padding_pixels : round(box.x0),
        ].min()
        == 255
    )


def test_crowded_value_labels_are_moved_and_do_not_overlap():
    series = [
        charts.EstimateSeries([1, 1], value_labels=[f"{series_number},001", f"{series_number},002"])
        for series_number in (1, 2)
    ]
    chart = Chart([charts.build_means_panel(["a", "b"], series, "", "")], panel_width=110)
    drawn_texts = collect_drawn_texts(charts.to_matplotlib(chart))
    boxes = [box for artist, box in drawn_texts if "," in artist.get_text()]
    assert len(boxes) == 4
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_value_label_covers_no_interval():
    series = charts.EstimateSeries([1, 2], [0, -9], [2, 9], value_labels=["1,000,000,000", ""])
    chart = Chart([charts.build_means_panel(["a", "b"], [series], "", "")], panel_width=110)
    figure = charts.to_matplotlib(chart)
    interval_x = figure.axes[0].transData.transform((1, 0))[0]
    for artist, box in collect_drawn_texts(figure):
        assert "," not in artist.get_text() or not box.containsx(interval_x)


def test_user_rcparams_do_not_change_text_color_or_size():
    with matplotlib.rc_context({"text.color": "white", "figure.autolayout": True, "font.size": 30}):
        drawn_texts = collect_drawn_texts(
            charts.to_matplotlib(CHART_FACTORY_BY_NAME["markup names"]())
        )
    assert all(
        artist.get_color() != "white" and artist.get_fontsize() < 12 for artist, _ in drawn_texts
    )


@pytest.mark.parametrize("point_count", [550, 10_000])
def test_svg_file_is_under_one_megabyte(tmp_path, point_count):
    charts.save_chart(
        Chart([make_scatter_panel(point_count=point_count, color_scale_kind="number")]),
        tmp_path / "a.svg",
    )
    assert (tmp_path / "a.svg").stat().st_size < 1_000_000


@pytest.mark.parametrize(
    ("file_name", "expected_prefix"),
    [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.svg", b"<?xml"), ("a.html", b"<")],
)
def test_extension_selects_file_format(tmp_path, file_name, expected_prefix):
    charts.save_chart(make_waterfall_chart(), tmp_path / file_name)
    content = (tmp_path / file_name).read_bytes()
    assert content.startswith(expected_prefix) and b"<script src=" not in content


def test_slide_png_is_1920_by_1080():
    for chart in (
        example_charts.make_means_chart(),
        example_charts.make_specification_curve_chart(),
    ):
        assert Image.open(io.BytesIO(charts.render_slide_png(chart))).size == (1920, 1080)


def test_invalid_arguments_raise_and_write_no_file(tmp_path):
    scene = Scene(Points([0, 1], [0, 1]), [0, 1], PLANE, ("a", "b", "c"))
    with raises_error("wrong_output_extension", "a.png", ".html"):
        charts.save_chart(scene, tmp_path / "a.png")
    with raises_error("wrong_output_extension", "a.docx", ".png", ".svg"):
        charts.save_chart(make_waterfall_chart(), tmp_path / "a.docx")
    with raises_error("invalid_parameter", " 2", parameter="ax"):
        charts.plot_chart(Chart([make_scatter_panel()] * 2), Figure().subplots(3))
    assert not list(tmp_path.iterdir())
