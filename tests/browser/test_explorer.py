"""Browser tests of the explorer's statistics, controls, links and layout."""

import itertools
import re

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect
from teaching.claims import PRESET_CLAIMS, list_covering_slopes, parse_covering_slopes

from partialout.api import fit
from partialout.teaching.causal_models import CAUSAL_MODELS
from partialout.teaching.explorer import build_explorer_page
from partialout.teaching.explorer.settings import PRESETS
from partialout.teaching.scenarios import scenario

VIEWPORT_SIZES = [(1280, 720), (1366, 657), (390, 844), (320, 568)]


@pytest.fixture(scope="module")
def explorer_path(tmp_path_factory):
    explorer_path = tmp_path_factory.mktemp("explorer") / "explorer.html"
    explorer_path.write_text(build_explorer_page(), encoding="utf-8")
    return explorer_path


def wait_for_render(page):
    page.evaluate(
        "new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
    )


def navigate_to_hash(page, fragment):
    page.evaluate(
        "hash => new Promise(resolve => { onhashchange = () => resolve(); location.hash = hash; })",
        fragment,
    )
    wait_for_render(page)


def resize_viewport(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    wait_for_render(page)


def read_statistics(page):
    """Return the unrounded statistics that `page` displays, by their `data-number` key."""
    wait_for_render(page)
    return page.eval_on_selector_all(
        "[data-number]",
        "nodes => Object.fromEntries(nodes.map(e => [e.dataset.number, Number(e.dataset.exact)]))",
    )


def download_points(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save points").click()
    return pl.read_csv(download.value.path())


def read_chart_geometry(page, line_class="fitted"):
    """Return the x and y arrays of the 2-D chart's points, and the slope of one of its lines.

    `line_class` is the line's CSS class. Pixel positions are converted to data units using the axis
    ticks.
    """
    wait_for_render(page)
    tick_labels = page.eval_on_selector_all(
        "#chart-2d text:not(.axis-name)",
        """nodes => nodes.map(e => { const m = e.transform.baseVal[0].matrix;
                return [Number(e.textContent.replace("−", "-")), m.e, m.f]; })""",
    )
    tick_labels = np.array(tick_labels)
    is_x_tick = tick_labels[:, 2] == tick_labels[0, 2]
    pixel_to_x = np.poly1d(np.polyfit(tick_labels[is_x_tick, 1], tick_labels[is_x_tick, 0], 1))
    pixel_to_y = np.poly1d(np.polyfit(tick_labels[~is_x_tick, 2], tick_labels[~is_x_tick, 0], 1))
    x_pixels, y_pixels = np.array(
        page.eval_on_selector_all(
            "#chart-2d .points circle",
            "nodes => nodes.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])",
        )
    ).T
    endpoints = page.get_attribute(f"#chart-2d .{line_class}", "d")[1:].replace("L", ",").split(",")
    x0, y0, x1, y1 = map(float, endpoints)
    return (
        pixel_to_x(x_pixels),
        pixel_to_y(y_pixels),
        (pixel_to_y(y1) - pixel_to_y(y0)) / (pixel_to_x(x1) - pixel_to_x(x0)),
    )


def test_statistics_match_library_fit_on_downloaded_points(
    open_page_in_each_browser, explorer_path
):
    page = open_page_in_each_browser(explorer_path)
    settings = {
        "slope_x": "-1.3",
        "slope_z": "3",
        "correlation": "-0.55",
        "noise": "2.5",
        "n": "70",
    }
    for name, value in settings.items():
        previous_statistics = read_statistics(page)
        page.locator(f"#{name}").fill(value)
        assert read_statistics(page) != previous_statistics
    page.get_by_role("button", name="New sample").click()
    statistics, points = read_statistics(page), download_points(page)
    x_fit, z_fit = fit("y ~ x + z", points, vcov="iid"), fit("y ~ z + x", points)
    points_with_y_residuals = points.with_columns(y=x_fit.residuals()["y"])
    assert statistics == pytest.approx(
        {
            "effect": -1.3,
            "raw": x_fit.raw.slope,
            "rawSe": x_fit.raw.se,
            "adjusted": x_fit.slope,
            "adjustedSe": x_fit.se,
            "zCoefficient": z_fit.slope,
            "zOnX": fit("z ~ x", points).slope,
            "mistake": fit("y ~ x", points_with_y_residuals).slope,
            "variationLeft": x_fit.variation_left,
        },
        rel=1e-10,
    )
    assert statistics["raw"] == pytest.approx(
        statistics["adjusted"] + statistics["zCoefficient"] * statistics["zOnX"]
    )
    expect(page.locator(".slopes .adjusted")).to_have_text(f"{x_fit.slope:.2f}".replace("-", "−"))
    assert points.height == 70
    assert np.cov(points["x"], points["z"]) == pytest.approx(np.array([[1, -0.55], [-0.55, 1]]))


def test_playback_moves_points_from_raw_values_to_residuals(open_page, explorer_path):
    page = open_page(explorer_path)
    points = download_points(page)
    library_fit = fit("y ~ x + z", points)
    x_residuals, shifted_y_residuals = (
        library_fit.residuals()["x"],
        library_fit.residuals()["y"] + points["y"].mean(),
    )

    def assert_chart_geometry(*expected_geometry):
        for actual_values, expected_values in zip(
            read_chart_geometry(page), expected_geometry, strict=True
        ):
            np.testing.assert_allclose(actual_values, expected_values, atol=2e-3)

    assert_chart_geometry(points["x"], points["y"], library_fit.raw.slope)
    page.get_by_role("button", name="Play").click()
    page.wait_for_function("() => stage.value > 0 && stage.value % 1 > 0")
    expect(page.locator("#play")).to_have_text("Replay", timeout=20_000)
    assert_chart_geometry(x_residuals, shifted_y_residuals, library_fit.slope)
    expect(page.locator(".captions .current")).to_contain_text("Remove z from y too")
    page.locator("#stage").fill("1")
    assert_chart_geometry(x_residuals, points["y"], library_fit.slope)
    expect(page.locator(".captions .current")).to_contain_text("Remove z from x")


def test_each_preset_sample_satisfies_its_claim(open_page, explorer_path):
    page = open_page(explorer_path)
    for preset in PRESETS:
        page.get_by_role("button", name=preset.name).click()
        expect(page.locator("#story")).to_have_text(preset.sentence)
        assert PRESET_CLAIMS[preset.name](fit("y ~ x + z", download_points(page), vcov="iid")), (
            preset.name
        )


def test_keyboard_changes_round_trip_through_url_hash(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path)
    plane = page.locator("#chart-3d .plane")
    page.locator("#correlation").press("ArrowLeft")
    page.locator("#resample").press("Enter")
    page.locator("#mistake").press("Space")
    expect(page.locator("#chart-2d .rings circle")).to_have_count(200)
    page.locator("#stage").press("End")
    page.get_by_role("button", name="3-D").press("Enter")
    wait_for_render(page)
    initial_outline = plane.get_attribute("d")
    page.locator("#chart-3d").press("ArrowLeft")
    page.wait_for_function("() => location.hash.includes('yaw=35')")
    assert plane.get_attribute("d") != initial_outline

    restored_page = open_page_in_each_browser(explorer_path, page.url.partition("#")[2])
    assert read_statistics(restored_page) == read_statistics(page)
    assert restored_page.get_attribute("#chart-3d .plane", "d") == plane.get_attribute("d")
    expect(restored_page.locator("#correlation")).to_have_value("0.79")
    expect(restored_page.locator("#mistake-text")).to_be_hidden()  # 3-D has no rings to describe.
    restored_page.get_by_role("button", name="2-D").click()
    expect(restored_page.locator("#mistake-text")).to_be_visible()


def test_pending_hash_write_does_not_discard_navigation(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path)
    # The debounced write runs after the URL has changed, but before the hashchange event.
    page.evaluate(
        """() => {
            const originalSetTimeout = setTimeout;
            let writeHash;
            window.setTimeout = callback => void (writeHash = callback);
            document.getElementById("resample").click();
            window.setTimeout = originalSetTimeout;
            location.hash = "n=30";
            writeHash();
        }"""
    )
    expect(page.locator("#chart-2d .points circle")).to_have_count(30)
    page.wait_for_function("() => location.hash.includes('&n=30&')")


def test_invalid_hash_values_are_clamped_or_defaulted(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(
        explorer_path, "n=1e9&correlation=7&noise=abc&slope_x=&view=x&stage=-4&scenario=no"
    )
    assert np.isfinite(list(read_statistics(page).values())).all()
    expect(page.locator("#chart-2d .points circle")).to_have_count(1000)


def test_reduced_motion_skips_transitions(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path, reduced_motion="reduce")
    page.get_by_role("button", name="Play").click()
    stages = page.evaluate(
        """new Promise(resolve => {
            const values = new Set();
            (function recordStage() {
                values.add(stage.value);
                stage.value === "2" ? resolve([...values]) : requestAnimationFrame(recordStage);
            })();
        })"""
    )
    assert set(stages) - {"0"} == {"1", "2"}


def test_phone_layout_has_no_horizontal_overflow_and_theme_toggles(open_page, explorer_path):
    page = open_page(
        explorer_path, "mistake=1", viewport={"width": 320, "height": 568}, color_scheme="dark"
    )
    for fragment in [
        "slope_x=-4&slope_z=-4&stage=2",
        "view=3d",
        *(f"scenario={name}" for name in CAUSAL_MODELS),
    ]:
        navigate_to_hash(page, fragment)
        assert page.evaluate("document.documentElement.scrollWidth") == 320, fragment
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 27)")
    page.get_by_role("button", name="Light / dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(247, 246, 242)")


def test_theme_persists_after_reload(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path)
    point = page.locator("#chart-2d .points circle").first
    light_fill = point.evaluate("e => getComputedStyle(e).fill")
    page.get_by_role("button", name="Light / dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 27)")
    assert len({light_fill, point.evaluate("e => getComputedStyle(e).fill"), "rgb(0, 0, 0)"}) == 3


def test_dragged_correlation_slider_snaps_to_zero(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path, "n=20")
    slider = page.locator("#correlation")
    for viewport_size in VIEWPORT_SIZES:
        resize_viewport(page, *viewport_size)
        slider.fill("0.8")
        slider.scroll_into_view_if_needed()
        box = slider.bounding_box()
        center_x, y = round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)
        page.mouse.move(round(center_x + 0.38 * box["width"]), y)
        page.mouse.down()
        correlation_signs = []
        for offset in (20, -20, -2, 0, 2):
            page.mouse.move(center_x + offset, y)
            correlation_signs.append(np.sign(float(slider.input_value())))
        page.mouse.up()
        assert correlation_signs == [1, -1, 0, 0, 0], viewport_size
        statistics = read_statistics(page)
        assert statistics["raw"] == pytest.approx(statistics["adjusted"])
    slider.press("ArrowRight")
    expect(slider).to_have_value("0.01")


def test_dragging_rotates_the_plane_edge_on(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path, "stage=2&view=3d&n=20")

    def measure_plane_thickness():
        wait_for_render(page)
        vertices = re.findall(r"[-\d.]+", page.get_attribute("#chart-3d .plane", "d"))
        vertices = np.array(vertices, dtype=float).reshape(-1, 2)
        return np.linalg.svd(vertices - vertices.mean(axis=0))[1][1]

    assert measure_plane_thickness() > 20
    page.mouse.move(400, 400)
    page.mouse.down()
    page.mouse.move(475, 330)
    page.mouse.up()
    assert measure_plane_thickness() < 0.1
    page.get_by_role("button", name="Edge on").click()
    assert measure_plane_thickness() > 20
    page.get_by_role("button", name="Edge on").click()
    assert measure_plane_thickness() < 0.1


def test_3d_labels_are_not_clipped_and_do_not_overlap(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path)
    views = list(itertools.product([0, -5, 30, -70, 90, 135], [0, 5, 70]))
    for viewport_size in VIEWPORT_SIZES[::3]:
        resize_viewport(page, *viewport_size)
        layouts = page.evaluate(
            """async views => {
                const layouts = [], chart = document.getElementById("chart-3d");
                const getBox = node => node.getBoundingClientRect().toJSON();
                for (const [yaw, pitch] of views) {
                    location.hash = `slope_z=4&n=10&stage=2&view=3d&yaw=${yaw}&pitch=${pitch}`;
                    await new Promise(resolve => {
                        onhashchange = () => requestAnimationFrame(resolve);
                    });
                    const texts = [...chart.querySelectorAll("text")];
                    const labels = texts.map(text => [text.textContent, getBox(text)]);
                    layouts.push([getBox(chart), labels]);
                }
                return layouts;
            }""",
            [list(view) for view in views],
        )
        for view, (chart_box, labels) in zip(views, layouts, strict=True):
            axis_titles = {"x with z removed", "y with z removed", "z"}
            hidden_titles = {(0, 0): {"z"}, (90, 0): {"x with z removed"}}.get(view, set())
            assert axis_titles & {text for text, _ in labels} == axis_titles - hidden_titles, (
                viewport_size,
                view,
            )
            for text, box in labels:
                margins = [box[side] - chart_box[side] for side in ("left", "top")]
                margins += [chart_box[side] - box[side] for side in ("right", "bottom")]
                assert min(margins) > -1, (viewport_size, view, text)
            for (text_a, box_a), (text_b, box_b) in itertools.combinations(labels, 2):
                overlap_width = min(box_a["right"], box_b["right"]) - max(
                    box_a["left"], box_b["left"]
                )
                overlap_height = min(box_a["bottom"], box_b["bottom"]) - max(
                    box_a["top"], box_b["top"]
                )
                assert min(overlap_width, overlap_height) < 2, (viewport_size, view, text_a, text_b)


def test_mistake_view_draws_both_lines_and_fits_viewport(open_page, explorer_path):
    page = open_page(explorer_path, viewport={"width": 320, "height": 568})
    page.get_by_role("switch").check()
    statistics = read_statistics(page)
    for line_class in ("mistake", "adjusted"):
        assert read_chart_geometry(page, line_class)[2] == pytest.approx(
            statistics[line_class], abs=2e-3
        )
    chart_box, caption_box = (
        page.locator(selector).bounding_box() for selector in ("#screen", "#mistake-text")
    )
    assert caption_box["y"] + caption_box["height"] - chart_box["y"] < 568


def test_zero_correlation_skips_first_transition_with_caption(open_page, explorer_path):
    page = open_page(explorer_path, "correlation=0")
    page.get_by_role("button", name="Play").click()
    wait_for_render(page)
    assert float(page.input_value("#stage")) >= 1
    expect(page.locator(".captions .current")).to_contain_text("no point moves")


def test_copying_file_url_warns_that_it_is_local(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path)
    page.get_by_role("button", name="Copy link").click()
    expect(page.get_by_role("status")).to_contain_text("a file on this computer")


def test_alt_left_shortcut_is_not_intercepted(open_page, explorer_path):
    page = open_page(explorer_path, "view=3d")
    page.evaluate("addEventListener('keydown', event => (window.lastEvent = event))")
    initial_state = read_statistics(page), page.get_attribute("#chart-3d .plane", "d")
    for selector in ("#chart-3d", "#correlation", "#stage"):
        page.locator(selector).press("Alt+ArrowLeft")
        event_state = page.evaluate("[lastEvent.key, lastEvent.defaultPrevented]")
        assert event_state == ["ArrowLeft", False]
        assert (read_statistics(page), page.get_attribute("#chart-3d .plane", "d")) == initial_state


def test_each_scenario_matches_its_python_model(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path)
    expect(page.get_by_text("does not show that x causes y")).to_be_visible()
    page.get_by_role("button", name="Next lesson").click()
    for name, model in CAUSAL_MODELS.items():
        page.get_by_role("button", name=model.title, exact=True).click()
        wait_for_render(page)
        page.locator("#n").fill("1000")
        page.locator("#strength").fill("1.3")
        page.locator("#reveal").click()
        statistics, points = read_statistics(page), download_points(page)
        page_fit = fit("y ~ x + z", points, vcov="iid")
        large_scenario = scenario(name, n=50_000, strength=1.3)
        assert [
            statistics[key] for key in ("effect", "raw", "rawSe", "adjusted", "adjustedSe")
        ] == (
            pytest.approx(
                [
                    large_scenario.effect,
                    page_fit.raw.slope,
                    page_fit.raw.se,
                    page_fit.slope,
                    page_fit.se,
                ],
                rel=1e-9,
            )
        )
        # The page uses a different random generator, so it matches Python only up to sampling
        # error.
        assert abs(page_fit.slope - large_scenario.fit.slope) < 4 * page_fit.se
        assert abs(page_fit.raw.slope - large_scenario.fit.raw.slope) < 4 * page_fit.raw.se
        np.testing.assert_allclose(points.std(), large_scenario.data.std(), rtol=0.1)
        expect(page.locator("#verdict")).to_contain_text(model.explanation)
        for kind, interval in {"raw": page_fit.raw.ci, "adjusted": page_fit.ci}.items():
            expected_text = "{:z.2f} to {:z.2f}".format(*interval).replace("-", "−")
            expect(page.locator(f"#{kind}-interval")).to_have_text(expected_text)
        expect(page.locator(".diagram:visible line")).to_have_count(len(model.list_arrows()))
    assert page.get_attribute("#chart-2d .within", "d").count("M") == 2
    page.locator("#strength").fill("0")
    expect(page.locator("#verdict")).to_contain_text("both slopes are right")
    page.wait_for_function("() => location.hash.startsWith('#scenario=simpson&strength=0&')")


def test_verdict_is_true_of_the_displayed_sample(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path)
    fragments = [
        f"scenario={name}&reveal=1&seed={seed}"
        f"&strength={[0.1, 0.4, 1][seed % 3]}&n={10 + 30 * (seed % 2)}"
        for name in CAUSAL_MODELS
        for seed in range(6)
    ]
    # The CSV is intercepted, because a real download for each sample is slow.
    results = page.evaluate(
        """async fragments => {
            const results = [];
            let csvUrl;
            HTMLAnchorElement.prototype.click = function () { csvUrl = this.href; };
            for (const fragment of fragments) {
                await new Promise(resolve => {
                    onhashchange = () => requestAnimationFrame(resolve);
                    location.hash = fragment;
                });
                document.getElementById("download").click();
                const effect = document.querySelector("[data-number=effect]").dataset.exact;
                const csv = decodeURIComponent(csvUrl.split(",")[1]);
                results.push([csv, Number(effect), document.getElementById("verdict").textContent]);
            }
            return results;
        }""",
        fragments,
    )
    observed_outcomes = set()
    for fragment, (csv, effect, verdict) in zip(fragments, results, strict=True):
        covering_slopes = list_covering_slopes(pl.read_csv(csv.encode()), effect)
        assert parse_covering_slopes(verdict) == covering_slopes, fragment
        observed_outcomes.add(tuple(covering_slopes))
    assert len(observed_outcomes) == 4


def test_scenario_opens_at_default_strength_with_hidden_effect(
    open_page_in_each_browser, explorer_path
):
    page = open_page_in_each_browser(explorer_path, "scenario=mediator&strength=0&n=10&reveal=1")
    answer_elements = [
        page.locator(selector)
        for selector in ("[data-number=effect]", "#key-effect", "[data-model=collider] figcaption")
    ]
    page.get_by_role("button", name="Collider").press("Enter")
    expect(page.locator("#strength")).to_have_value("1")
    statistics = read_statistics(page)
    assert statistics["effect"] - statistics["adjusted"] > 5 * statistics["adjustedSe"]
    page.locator("#stage").press("End")
    expect(page.locator("#play")).to_have_text("Replay")
    for element in answer_elements:
        expect(element).to_be_hidden()
    expect(page.locator("#verdict")).to_contain_text("Which slope")
    assert page.get_attribute("#chart-2d .effect", "d") == ""

    page.get_by_role("button", name="Reveal the true effect").press("Enter")
    for element in answer_elements:
        expect(element).to_be_visible()
    expect(page.get_by_role("button", name="Hide the true effect")).to_be_focused()
    assert read_chart_geometry(page, "effect")[2] == pytest.approx(1, abs=2e-3)
    page.wait_for_function(
        "() => location.hash.includes('collider') && location.hash.includes('reveal=1')"
    )


def test_mistake_keeps_the_stage_captions(open_page_in_each_browser, explorer_path):
    page = open_page_in_each_browser(explorer_path, "n=20")
    page.get_by_role("switch").press("Space")
    for stage, caption in enumerate(["The raw data", "Remove z from x", "Remove z from y too"]):
        page.locator("#stage").fill(str(stage))
        expect(page.locator(".captions p:visible")).to_contain_text(caption)
        expect(page.locator("#mistake-text")).to_be_visible()


@pytest.mark.parametrize("viewport_size", [(390, 664), (320, 568), (740, 340)], ids=str)
def test_phone_sliders_stay_still_with_the_plot_in_view(
    open_page_in_each_browser, explorer_path, viewport_size
):
    page = open_page_in_each_browser(
        explorer_path, viewport=dict(zip(("width", "height"), viewport_size, strict=True))
    )
    for fragment in ("mistake=1", "scenario=simpson&reveal=1&n=20"):
        navigate_to_hash(page, fragment)
        # Sliders are focused from last to first, so that the page scrolls them towards the plot.
        measurements = page.evaluate(
            """async () => {
                const measurements = [], plot = document.getElementById("screen");
                const sliders = [...document.querySelectorAll("[type=range]")];
                scrollTo(0, document.body.scrollHeight);
                for (const slider of sliders.filter(input => input.checkVisibility()).reverse()) {
                    slider.focus();
                    await new Promise(requestAnimationFrame);
                    const tops = [], initialValue = slider.value;
                    for (const value of [slider.min, slider.max, 0.3, initialValue]) {
                        tops.push(slider.getBoundingClientRect().top);
                        slider.value = value;
                        slider.dispatchEvent(new Event("input"));
                        await new Promise(requestAnimationFrame);
                    }
                    const box = slider.getBoundingClientRect();
                    const plotBox = plot.getBoundingClientRect();
                    const topElement = document.elementFromPoint(box.x + 9, box.y + box.height / 2);
                    measurements.push({
                        id: slider.id,
                        shift: Math.max(...tops.map(top => Math.abs(top - box.top))),
                        isUncovered: topElement === slider,
                        isPlotInView: plotBox.top >= 0 && plotBox.bottom <= innerHeight,
                    });
                }
                return measurements;
            }"""
        )
        assert len(measurements) >= 3
        for measurement in measurements:
            assert measurement["shift"] < 1, measurement
            assert measurement["isUncovered"] and measurement["isPlotInView"], measurement
