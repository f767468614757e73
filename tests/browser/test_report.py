"""Browser tests of the report, and tests of the contents of its file."""

import base64
import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from error_assertions import raises_error
from PIL import Image

import partialout as po
from partialout.rendering.numbers import format_number, typeset_minus_signs

X_NAME, Y_NAME = '</script><script>alert("x")</script>', 'it\'s <b>"y"</b> & $a$ {{ 7 * 7 }}'
Z_NAME = "<!-- z"
GROUP_NAME = "</svg><img src=x onerror=alert(1)>"
FIRM_NAME = "]]> firm"
REDUCED_MOTION = {"reduced_motion": "reduce"}


def make_data(n=200, seed=2):
    rng = np.random.default_rng(seed)
    firm = rng.integers(12, size=n)
    group = rng.integers(3, size=n)
    z = rng.standard_normal(n)
    x = z + group + 0.2 * firm + rng.standard_normal(n)
    y = x - 2 * z - group + np.sin(firm) + rng.standard_normal(n)
    return pd.DataFrame(
        {"y": y, "x": x, "z": z, "group": group, "firm": firm, "w": rng.uniform(1, 3, n)}
    )


def read_page_data(path):
    """Return the JSON data that is embedded in the report at `path`."""
    return json.loads(re.search(r'id="page-data">(.*?)</script>', path.read_text("utf-8"))[1])


def fit_markup_data(data, controls=(Z_NAME, GROUP_NAME), absorb=(FIRM_NAME,)):
    return po.fit(
        data=data,
        y=Y_NAME,
        x=X_NAME,
        controls=controls,
        absorb=absorb,
        weights="w",
        cluster=FIRM_NAME,
    )


@pytest.fixture(scope="module")
def markup_data():
    """Data whose column names, levels and row labels contain HTML and template syntax."""
    data = make_data().rename(
        columns={"x": X_NAME, "y": Y_NAME, "z": Z_NAME, "group": GROUP_NAME, "firm": FIRM_NAME}
    )
    data[GROUP_NAME] = [f'"</script>{code}' for code in data[GROUP_NAME]]
    return data.assign(name=[f"</script><i>'{row}\"" for row in range(len(data))])


@pytest.fixture(scope="module")
def markup_report(markup_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    return fit_markup_data(markup_data).report(path, label="name", title=f"</title>{X_NAME}")


@pytest.fixture(scope="module")
def seven_control_report(tmp_path_factory):
    data = make_data().assign(**{f"n{j}": np.sin(np.arange(200) * (j + 1)) for j in range(6)})
    fit = po.fit("y ~ x + z + n0 + n1 + n2 + n3 + n4 + n5", data)
    return fit.report(tmp_path_factory.mktemp("seven") / "r.html", title="Seven controls")


def expand_sections(page):
    page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
    return page


def test_markup_in_names_and_labels_is_escaped(open_page_in_each_browser, markup_report):
    page = open_page_in_each_browser(markup_report, **REDUCED_MOTION)
    assert page.title() == f"</title>{X_NAME}"
    assert X_NAME in page.inner_text("#answer") and Y_NAME in page.inner_text("#answer")
    assert page.locator("script").count() == 2
    assert page.locator("img, b").count() == 0
    assert page.get_by_role("switch").all_inner_texts() == [
        Z_NAME,
        GROUP_NAME,
        f"{FIRM_NAME} effects",
    ]
    assert "</script><i>'" in page.text_content("#influence .wide svg")
    assert GROUP_NAME in page.text_content("#scene-plot .legend")
    assert "single rows" in page.inner_text("#privacy")


def test_header_fits_viewport_and_checks_start_collapsed(
    open_page_in_each_browser, seven_control_report
):
    page = open_page_in_each_browser(
        seven_control_report, viewport={"width": 1366, "height": 657}, **REDUCED_MOTION
    )
    assert page.evaluate("document.querySelector('header').getBoundingClientRect().bottom") <= 657
    assert page.inner_text("h1") == "Seven controls"
    assert page.text_content("main").count("is an association") == 1
    assert not re.search(r"residual \+ mean", page.text_content("main"))
    assert not page.locator("#shape figure").is_visible()
    page.click("#shape summary")
    assert page.locator("#shape figure").is_visible()


def test_toggled_slope_matches_refit(open_page_in_each_browser, markup_report, markup_data):
    page = open_page_in_each_browser(markup_report, **REDUCED_MOTION)
    toggles = page.get_by_role("switch")
    toggle_cases = [
        (0, [GROUP_NAME], [FIRM_NAME]),
        (2, [GROUP_NAME], []),
        (0, [Z_NAME, GROUP_NAME], []),
        (1, [Z_NAME], []),
    ]
    for toggle_index, controls, absorb in toggle_cases:
        toggles.nth(toggle_index).click()
        expected_slope_text = typeset_minus_signs(
            format_number(fit_markup_data(markup_data, controls, absorb).slope)
        )
        assert page.text_content("#scene-plot .slope").endswith(f" {expected_slope_text}")


def test_every_toggle_changes_the_slope(open_page, seven_control_report):
    page, slope_texts = open_page(seven_control_report, **REDUCED_MOTION), set()
    for index in (3, 0, 5, 1, 6, 2, 4):
        page.get_by_role("switch").nth(index).click()
        slope_texts.add(page.text_content("#scene-plot .slope"))
    assert len(slope_texts) == 7 and page.inner_text("#stage-title").startswith("Raw")


def test_toggling_off_a_main_effect_recodes_its_interaction(tmp_path):
    formula_prefix = "bill_depth_mm ~ bill_length_mm + "
    fit = po.fit(formula_prefix + "species*sex", "example:penguins")
    stage_without_species = read_page_data(fit.report(tmp_path / "r.html"))["stages"][0b110]
    assert stage_without_species["slope"] == "Slope 0.06737"


def test_each_stage_line_is_the_regression_of_its_points(markup_report, markup_data):
    stages = read_page_data(markup_report)["stages"]
    assert len(stages) == 8
    for stage in stages:
        (left, right, bottom, top), (x0, y0, x1, y1) = stage["frame"], stage["line"]
        quantized_slope = np.polyfit(*stage["points"], 1, w=np.sqrt(markup_data.w))[0]
        line_slope = (y1 - y0) / (x1 - x0)
        assert quantized_slope * (top - bottom) / (right - left) == pytest.approx(
            line_slope, abs=2e-3
        )
        # The points span over half of each axis.
        assert all(
            np.ptp(quantized_coordinates) > 0.5 * 2000 for quantized_coordinates in stage["points"]
        )


def fast_forward_animation(page):
    """Speed up the page's clock 20 times, and wait until the transition ends."""
    page.evaluate("""() => {
        const now = performance.now.bind(performance);
        performance.now = () => 20 * now();
    }""")
    page.wait_for_selector("#scene-plot[data-moving=false]")


def test_header_counts_warnings_and_leaves_out_the_sensitivity_check(tmp_path):
    data = make_data().assign(noise=np.sin(np.arange(200.0) ** 2))
    data.loc[0, "noise"] = 900
    fit = po.fit("noise ~ x", data)
    checks_html, _ = fit.report(tmp_path / "r.html").read_text("utf-8").split('<section id="more">')
    assert fit.p > 0.05 and '<details id="sensitivity" class="inconclusive">' in checks_html
    warning_count = checks_html.count('" class="warning">\n  <summary')
    check_count = checks_html.count("<details") - 1
    assert (
        warning_count
        and f"Cause for worry in {warning_count} of {check_count} checks" in checks_html
    )


def test_replay_animates_from_raw_to_adjusted(open_page, markup_report):
    page = open_page(markup_report)
    page.click("#play")
    title, circle = page.locator("#stage-title"), page.locator("#scene-plot .points circle").first
    assert title.inner_text().startswith("Raw")
    initial_y = circle.get_attribute("cy")
    fast_forward_animation(page)
    assert title.inner_text().startswith("Adjusted")
    assert circle.get_attribute("cy") != initial_y


def test_tooltip_shows_row_label_and_values(open_page, markup_report, markup_data):
    page = open_page(markup_report, **REDUCED_MOTION)
    page.locator("#scene-plot .points circle").nth(17).hover(force=True)
    row_label, heading, x_line, _ = page.inner_text("#hover").split("\n")
    assert "before adjusting" in heading
    assert (row_label, x_line) == (markup_data.name[17], f"{X_NAME}: {markup_data[X_NAME][17]:.6g}")


def test_copy_buttons_put_table_on_clipboard(open_page, markup_report, markup_data):
    page = expand_sections(
        open_page(
            markup_report, permissions=["clipboard-read", "clipboard-write"], **REDUCED_MOTION
        )
    )
    summary = fit_markup_data(markup_data).summary()

    def copy_table(button_label):
        page.locator("#regression").get_by_text(button_label).first.click()
        page.wait_for_function("navigator.clipboard.readText().then(text => text !== '')")
        text = page.evaluate("navigator.clipboard.readText()")
        page.evaluate("navigator.clipboard.writeText('')")
        return text.strip()

    assert copy_table("Copy Markdown") in summary.to_markdown()
    assert copy_table("Copy LaTeX").split("booktabs.\n")[-1] in summary.to_latex()
    cells = [line.split("\t") for line in copy_table("Copy for a spreadsheet").splitlines()]
    assert [float(row[1]) for row in cells[1:]] == pytest.approx(summary.table.estimate, rel=1e-3)


def download_figure(page, figure_selector, extension):
    """Click a figure's download button, and return the bytes of the downloaded blob."""
    page.evaluate("""() => {
        const createUrl = URL.createObjectURL;
        URL.createObjectURL = blob => createUrl(window.lastBlob = blob);
        const anchor = HTMLAnchorElement.prototype;
        window.download = new Promise(resolve => anchor.click = () => resolve(lastBlob));
    }""")
    page.locator(f"{figure_selector} [data-download={extension}]").click()
    data_url = page.evaluate("""() => new Promise(async resolve => {
        const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result) });
        reader.readAsDataURL(await download);
    })""")
    return base64.b64decode(data_url.partition(",")[2])


def test_download_during_transition_equals_final_slide(open_page_in_each_browser, markup_report):
    page = expand_sections(open_page_in_each_browser(markup_report))
    page.click("#play")
    slide_bytes = download_figure(page, "#scene", "svg")
    fast_forward_animation(page)
    assert slide_bytes == download_figure(page, "#scene", "svg") and b"var(" not in slide_bytes
    slide = ElementTree.fromstring(slide_bytes)
    slide_text = " ".join(slide.itertext())
    assert "Adjusted for" in slide_text and '"</script>2' in slide_text and "</title>" in slide_text
    assert slide[0].get("fill") == "#ffffff"
    image = Image.open(io.BytesIO(download_figure(page, "#shape", "png")))
    assert image.size == (1920, 1080) and image.convert("RGBA").getpixel((1, 1)) == (255,) * 4
    assert len(image.getcolors(2**24)) > 50


def test_dark_theme_download_uses_light_colors(open_page_in_each_browser, seven_control_report):
    page = open_page_in_each_browser(seven_control_report, **REDUCED_MOTION)
    light_slide = download_figure(page, "#scene", "svg")
    page.evaluate("document.documentElement.dataset.theme = 'dark'")
    assert download_figure(page, "#scene", "svg") == light_slide
    assert b'fill="rgb(27, 32, 41)"' in light_slide and b"light-dark(" not in light_slide


def test_long_names_fit_phone_and_print_layouts(open_page, tmp_path):
    y = "How satisfied are you, all things considered, with your pay?"
    x = "您每周接受培训的总小时数" * 3
    fit = po.fit(
        data=make_data().rename(columns={"y": y, "x": x}), y=y, x=x, controls=["z", "w", "group"]
    )
    phone_options = {"viewport": {"width": 375, "height": 700}, **REDUCED_MOTION}
    page = expand_sections(open_page(fit.report(tmp_path / "r.html"), **phone_options))
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    illegible_text_js = """() => [...document.querySelectorAll("figure svg text")].filter(text => {
        const [box, svgBox] = [text, text.closest("svg")].map(node => node.getBoundingClientRect());
        if (!box.width) return false;
        const { a, b } = text.getScreenCTM();
        const size = parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b);
        return size < 8.5 || box.left < svgBox.left - 1 || box.right > svgBox.right + 1;
    }).map(text => text.textContent)"""
    assert page.evaluate(illegible_text_js) == []
    page.set_viewport_size({"width": 680, "height": 900})
    page.emulate_media(media="print")
    overflowing_tables = (
        "[...document.querySelectorAll('.po-table')].filter(t => t.scrollWidth > t.clientWidth)"
    )
    assert page.evaluate(f"{overflowing_tables}.map(t => t.textContent)") == []
    assert page.locator("button:visible").count() == 0


def test_sections_expand_for_print(open_page, markup_report):
    page = open_page(markup_report, **REDUCED_MOTION)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("#steps table").first.is_visible()


def test_without_javascript_static_chart_is_shown_and_buttons_are_hidden(open_page, markup_report):
    page = open_page(markup_report, java_script_enabled=False)
    assert page.locator("#scene .wide svg").is_visible()
    assert page.locator("button:visible").count() == 0


def test_excess_controls_share_a_toggle_that_lists_them(open_page, tmp_path):
    data, rng = make_data(5_000), np.random.default_rng(0)
    noise_columns = {f"n{j}": rng.standard_normal(len(data)) for j in range(12)}
    fit = po.fit(
        data=data.assign(**noise_columns),
        y="y",
        x="x",
        controls=[*noise_columns, "z"],
        absorb="firm",
    )
    path = fit.report(tmp_path / "wide.html")
    assert path.stat().st_size < 4_000_000
    page = open_page(path, **REDUCED_MOTION)
    assert "random 3,000 rows" in page.inner_text("#scene figcaption")
    toggle_labels = page.get_by_role("switch").all_inner_texts()
    assert len(toggle_labels) == 6 and {"z", "firm effects"} < set(toggle_labels)
    assert sorted(re.findall(r"n\d+", " ".join(toggle_labels))) == sorted(noise_columns)


def test_row_sample_includes_all_rows_of_a_rare_level(tmp_path):
    data = make_data(20_000).assign(x=np.arange(20_000) % 667 == 0)
    x_values = read_page_data(po.fit("y ~ x + z", data).report(tmp_path / "r.html"))["rows"][
        "values"
    ][0]
    assert len(x_values) == 3_000 and x_values.count("True") == 30


def read_section_statuses(path):
    """Return the status of each section of the report at `path`, by section id."""
    return dict(re.findall(r'<details id="(\w+)" class="(\w*)"', path.read_text("utf-8")))


def test_overturned_fit_warns_in_headline_and_sensitivity_check(open_page, tmp_path):
    data = make_data(400).assign(
        x=lambda frame: frame.z**2 + frame.w, y=lambda frame: 2 * frame.z**2 + frame.group
    )
    for aggregates_only in (True, False):
        path = po.fit("y ~ x + z", data).report(
            tmp_path / "r.html", aggregates_only=aggregates_only
        )
        statuses = read_section_statuses(path)
        assert (statuses["flexible"], statuses["sensitivity"]) == ("warning", "inconclusive")
        page = open_page(path, **REDUCED_MOTION)
        assert "does not hold" in page.inner_text("#answer")
        assert "times as strong" not in page.text_content("#sensitivity")


def test_only_applicable_checks_are_included(open_page, tmp_path):
    data, path = make_data().assign(odd=lambda frame: frame.x > 2), tmp_path / "r.html"
    iv_statuses = read_section_statuses(po.fit("y ~ w | x ~ z", data).report(path))
    assert [name for name, status in iv_statuses.items() if status] == [
        "instruments", "uncertainty", "influence",
    ]  # fmt: skip
    assert "decompose" not in iv_statuses
    contrast_statuses = read_section_statuses(
        po.fit("y ~ odd + z + w", data, base="w").report(path, by="group")
    )
    assert {"levels", "balance", "by"} <= set(
        contrast_statuses
    ) and "shape" not in contrast_statuses
    page = open_page(path, **REDUCED_MOTION)
    assert "Given w" in page.text_content("header .wide svg")
    page.click("#points summary")
    assert page.get_by_role("switch").all_inner_texts() == ["z"]


def test_failed_diagnostic_section_shows_its_error(open_page, tmp_path):
    data = make_data().assign(y=lambda frame: frame.x + frame.z)
    page = open_page(po.fit("y ~ x + z", data).report(tmp_path / "exact.html"), **REDUCED_MOTION)
    assert "fits y exactly" in page.inner_text("#sensitivity")
    assert "Inconclusive" in page.inner_text("#sensitivity")


def test_generated_code_omits_directories_and_reproduces_the_report(
    open_page, tmp_path, monkeypatch
):
    make_data().to_csv(tmp_path / "it's.csv", index=False)
    fit = po.fit("y ~ x + z | firm", tmp_path / "it's.csv", weights="w", cluster="firm", level=0.9)
    path = fit.report(tmp_path / "r.html", by="firm", benchmark=["z"])
    original_html = path.read_text("utf-8")
    script = open_page(path, **REDUCED_MOTION).text_content("#call pre")
    assert tmp_path.name not in original_html
    path.unlink()
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    assert path.read_text("utf-8") == original_html


@pytest.mark.parametrize(
    ("file_name", "error_code"),
    [
        ("data.csv", "output_overwrites_input"),
        ("link.html", "output_overwrites_input"),
        ("hard.html", "output_overwrites_input"),
        ("other.csv", "wrong_output_extension"),
    ],
)
def test_input_file_is_never_overwritten(tmp_path, file_name, error_code):
    input_path = tmp_path / "data.csv"
    make_data().to_csv(input_path, index=False)
    (tmp_path / "link.html").symlink_to(input_path)
    (tmp_path / "hard.html").hardlink_to(input_path)
    original_bytes = input_path.read_bytes()
    with raises_error(error_code):
        po.fit("y ~ x + z", input_path).report(tmp_path / file_name)
    assert input_path.read_bytes() == original_bytes


@pytest.mark.parametrize("option", ["label", "by", "benchmark"])
def test_unknown_column_raises_before_writing(tmp_path, option):
    error_code = "unknown_covariate" if option == "benchmark" else "unknown_column"
    with raises_error(error_code, "'nothing'"):
        po.fit("y ~ x + z", make_data()).report(tmp_path / "r.html", **{option: "nothing"})
    assert not list(tmp_path.iterdir())
