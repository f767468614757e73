"""Browser tests of the report's slides, and of what its charts and copied tables must name."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from chart_corpus import fit_staff_model, make_staff_data
from chart_measurement import FIND_TEXT_FAULTS_JS
from playwright.sync_api import expect

import partialout as po
from partialout.rendering.charts import palette
from partialout.toolkit.slides import build_slide_chart

REDUCED_MOTION = {"reduced_motion": "reduce"}
EXPAND_SECTIONS_JS = "document.querySelectorAll('details').forEach(node => node.open = true)"
# Replace the page's body with the slide that a download button produces.
SHOW_SLIDE_JS = """async selector => {
    const blob = await new Promise(resolve => {
        URL.createObjectURL = blob => (resolve(blob), "");
        HTMLAnchorElement.prototype.click = () => {};
        document.querySelector(`${selector} [data-download=svg]`).click();
    });
    const markup = await blob.text();
    document.body.innerHTML = `<div class="drawing" id="slide">${markup}</div>`;
    document.querySelector("svg").style.width = "960px";
    return markup;
}"""


@pytest.fixture(scope="module")
def gap_report(tmp_path_factory):
    return fit_staff_model("gender").report(tmp_path_factory.mktemp("gap") / "r.html", by="team")


@pytest.fixture(scope="module")
def arms_report(tmp_path_factory):
    fit = po.fit("salary ~ arm + age", make_staff_data(), cluster="store")
    return fit.report(tmp_path_factory.mktemp("arms") / "r.html")


def read_heading(slide_markup):
    lines = ElementTree.fromstring(slide_markup).findall("{*}text[@font-weight='600']")
    return " ".join(line.text for line in lines)


def test_split_slide_leads_with_the_overall_gap(open_page_in_each_browser, gap_report):
    page = open_page_in_each_browser(gap_report, **REDUCED_MOTION)
    headline = page.locator("#answer").text_content()
    markup = page.evaluate(SHOW_SLIDE_JS, "#by")
    finding, _, clause = read_heading(markup).rpartition("; ")
    assert headline.startswith(f"{finding}.") and "F =" not in markup
    assert clause == "the gap does not clearly differ by team."
    assert all(f"operations {index} " in markup for index in range(24))
    assert page.evaluate(FIND_TEXT_FAULTS_JS, 8) == []


def test_fit_slide_has_every_arm_and_no_statistic(open_page_in_each_browser, arms_report):
    page = open_page_in_each_browser(arms_report, **REDUCED_MOTION)
    heading = read_heading(page.evaluate(SHOW_SLIDE_JS, "header"))
    assert all(arm in heading for arm in ("Control", "Mentoring", "Workshop"))
    assert heading.startswith("Adjusted for age") and not re.search(r"F =|\. ", heading)


def test_toolkit_slide_states_whether_the_groups_differ():
    data = make_staff_data()
    data["salary"] *= np.where((data.gender == "Male") & (data.arm == "Control"), 1.3, 1)
    fit = po.fit("log(salary) ~ gender + age", data)
    finding = build_slide_chart(fit).title
    assert fit.sentence.startswith(finding) and finding != fit.sentence
    assert build_slide_chart(fit, fit.by("arm")).title == f"{finding[:-1]}; the gap differs by arm."
    titled_chart = build_slide_chart(fit, title="Pay")
    assert titled_chart.title == "Pay" and titled_chart.caption.startswith(finding)


def test_long_specification_names_fill_the_slide(open_page_in_each_browser, gap_report):
    page = open_page_in_each_browser(gap_report, **REDUCED_MOTION)
    page.evaluate(SHOW_SLIDE_JS, "#specifications")
    chart_width = page.locator("svg svg").evaluate(
        "svg => svg.viewBox.baseVal.width * svg.querySelector('g').getScreenCTM().a"
    )
    assert chart_width > 0.75 * 960
    assert page.evaluate(FIND_TEXT_FAULTS_JS, 9) == []


@pytest.mark.parametrize("width", [390, 700, 1366])
def test_report_text_is_legible_and_separate(open_page_in_each_browser, arms_report, width):
    viewport = {"width": width, "height": 768}
    page = open_page_in_each_browser(arms_report, viewport=viewport, **REDUCED_MOTION)
    page.evaluate(EXPAND_SECTIONS_JS)
    page.wait_for_function(
        """() => {
            const svg = document.getElementById("scene-plot");
            return Math.abs(svg.viewBox.baseVal.width - svg.parentElement.clientWidth) < 1;
        }"""
    )
    assert page.evaluate(FIND_TEXT_FAULTS_JS, 10) == []
    for arm in ("Control", "Mentoring", "Workshop"):
        expect(page.locator("#scene-plot .legend")).to_contain_text(arm)


def test_spreadsheet_text_has_the_group_headings(open_page_in_each_browser, arms_report):
    section = open_page_in_each_browser(arms_report, **REDUCED_MOTION).locator("#uncertainty")
    copied_text = section.locator("[data-copy]").first.get_attribute("data-copy")
    first_cells = section.locator("table").first.locator("tbody tr > :first-child")
    expected_names = list(filter(None, first_cells.all_text_contents()))
    copied_names = [line.split("\t")[0] for line in copied_text.splitlines()[1:]]
    assert copied_names[: len(expected_names)] == expected_names
    assert any("store" in name for name in copied_names[: len(expected_names)])


def test_series_colors_differ_in_the_dark_theme(open_page_in_each_browser, arms_report):
    rgb_values = np.array(
        open_page_in_each_browser(arms_report, **REDUCED_MOTION).evaluate(
            """colors => {
                document.documentElement.dataset.theme = "dark";
                const svg = document.querySelector(".drawing svg");
                return colors.map(color => {
                    svg.insertAdjacentHTML("beforeend", `<circle fill="${color}"/>`);
                    return getComputedStyle(svg.lastChild).fill.match(/\\d+/g).map(Number);
                });
            }""",
            [*palette.CATEGORY_COLORS, palette.TEXT_COLOR, palette.WHITE],
        )
    )
    distances = np.linalg.norm(rgb_values[:, None] - rgb_values, axis=2)
    assert distances[np.triu_indices(len(rgb_values), 1)].min() > 50


def test_report_is_operable_by_keyboard(open_page_in_each_browser, arms_report):
    page = open_page_in_each_browser(arms_report, **REDUCED_MOTION)
    page.locator("#points summary").press("Enter")
    for expected_focus in (page.locator("#play"), toggle := page.get_by_role("switch").first):
        page.keyboard.press("Tab")
        expect(expected_focus).to_be_focused()
    page.keyboard.press("Space")
    expect(toggle).to_have_attribute("aria-checked", "false")
    expect(page.locator("#stage-title")).to_contain_text("Raw")
