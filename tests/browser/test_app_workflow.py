"""Tests of the app in each browser: checks, fixes, dates, sheets and pastes."""

import base64

import numpy as np
import pandas as pd
import pytest
from chart_measurement import FIND_TEXT_FAULTS_JS
from serving import (
    CAPTURE_DOWNLOAD_SCRIPT,
    DELAY_RESPONSE_SCRIPT,
    DROP_FILE_SCRIPT,
    read_result_sentence,
    run_app,
)

import partialout as po

PASTE_SCRIPT = """(text) => {
    const clipboardData = { getData: () => text, files: [] };
    const event = new Event("paste", { bubbles: true, cancelable: true });
    document.body.dispatchEvent(Object.assign(event, { clipboardData }));
}"""
# A browser keeps a select's type-ahead text as long as the element and its options are unchanged.
WATCH_OUTCOME_SCRIPT = """() => {
    Object.assign(window, { outcomeSelect: document.querySelector("[data-key=y]"), mutations: 0 });
    const options = { subtree: true, childList: true, characterData: true };
    new MutationObserver(() => mutations++).observe(outcomeSelect, options);
    outcomeSelect.focus();
}"""
# The three choices are made in one task, so that the server computes only one answer.
CHOOSE_MODEL_SCRIPT = """() => {
    document.querySelector('[data-key="control Age"]').click();
    for (const [key, value] of [["y", "Base salary"], ["x", "Sex"]]) {
        const select = Object.assign(document.querySelector(`[data-key="${key}"]`), { value });
        select.dispatchEvent(new Event("change"));
    }
}"""
ROW_COUNT = 300


@pytest.fixture(scope="module")
def staff():
    rng = np.random.default_rng(0)
    age, is_male = rng.integers(22, 64, ROW_COUNT), rng.random(ROW_COUNT) < 0.5
    salary = np.round(30_000 + 500 * age + 3000 * is_male + rng.normal(0, 3000, ROW_COUNT))
    return pd.DataFrame({
        "Age": age, "Base salary": salary, "Bonus": np.round(rng.gamma(9, 200, ROW_COUNT)),
        "Sex": np.where(is_male, "M", "F"), "Team": rng.choice(["Sales", "Tech"], ROW_COUNT),
        "Review": rng.choice(["good", "pending", "poor"], ROW_COUNT),
        "Hired": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 730, ROW_COUNT), "D"),
    })  # fmt: skip


@pytest.fixture(scope="module")
def app_url(tmp_path_factory, staff):
    """The URL of an app that opens a workbook whose sheets are variants of `staff`."""
    directory = tmp_path_factory.mktemp("app")
    mistyped, untidy = staff.copy(), staff.astype({"Base salary": object})
    mistyped.loc[18, "Base salary"] *= 100
    untidy.loc[5, "Base salary"] = "pending"
    untidy.loc[untidy.index[untidy.Team == "Sales"][:9], "Team"] = "sales"
    sheets = {
        "Staff": staff, "Mistyped": mistyped, "Untidy": untidy,
        "Ageless": staff.drop(columns="Age"),
        "Lookup": pd.DataFrame({"Grade": ["A", "B", "C"], "Floor": [1, 2, 4]}),
    }  # fmt: skip
    with pd.ExcelWriter(directory / "staff.xlsx") as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False)
    with run_app(directory, directory / "staff.xlsx") as (_, app_url):
        yield app_url


@pytest.fixture
def page(open_page_in_each_browser, app_url):
    """A page that shows the gap in salary by sex, adjusted for age."""
    page = open_page_in_each_browser(app_url)
    page.wait_for_selector(".sheet")
    page.evaluate(CHOOSE_MODEL_SCRIPT)
    read_result_sentence(page)
    return page


def select_option(page, key, label):
    page.select_option(f'[data-key="{key}"]', label=label)


def get_focused_key(page):
    return page.evaluate("() => document.activeElement.dataset.key")


def wait_until_idle(page):
    page.wait_for_selector('#results[aria-busy="false"]')


def fit_gap(data, **keywords):
    return po.fit(data=data, **{"y": "Base salary", "x": "Sex", "controls": ["Age"]} | keywords)


def test_check_excludes_a_mistyped_row_and_report_can_be_confidential(page, staff):
    select_option(page, "sheet", "Mistyped")
    page.wait_for_selector('#tally[data-status="warning"]')
    check = page.locator('#checks li[data-key="influence"]')
    assert "row 20" in check.locator(".reason").inner_text()
    check.locator("summary").click()
    check.locator("svg").wait_for()
    check.get_by_text("Exclude row 20").click()
    expected_sentence = fit_gap(staff.drop(18)).sentence
    assert (
        read_result_sentence(page) == f"Among the rows other than row 20, a{expected_sentence[1:]}"
    )
    page.wait_for_selector('#checks li[data-key="influence"][data-status="pass"] svg')
    assert page.evaluate("() => document.activeElement.tagName") == "SUMMARY"

    page.evaluate(CAPTURE_DOWNLOAD_SCRIPT)
    page.click("[popovertarget]")
    page.click('[data-download="confidential-report"]')
    file_name, content = page.evaluate("() => downloaded")
    assert file_name == "staff-confidential-report.html"
    assert "a subset of the rows" in content
    assert "row 20" not in content and "row_number" not in content


def test_outcomes_date_parts_bands_moderator_and_coefficients(page, staff):
    page.get_by_text("Add an outcome").click()
    select_option(page, "outcome 0", "Bonus")
    assert read_result_sentence(page) == fit_gap(staff).sentence
    expected_slopes = po.fit_slopes(staff, ["Base salary", "Bonus"], "Sex", ["Age"])
    assert expected_slopes.sentence in page.text_content("#overview")
    assert page.evaluate(FIND_TEXT_FAULTS_JS, 10) == []
    page.click(".outcome .remove")

    page.check('[data-key="control Hired"]')
    assert "month of" in read_result_sentence(page)
    page.locator(".dates").get_by_text("Month").click()
    page.locator("#controls").get_by_text("Bands").click()
    page.fill('[aria-label="Cut Age at"]', "35, 50")
    page.get_by_text("Add a filter").click()
    select_option(page, "filter 0", "Hired: month")
    select_option(page, "sign 0", "is not")
    select_option(page, "value 0", "March")
    select_option(page, "split", "Hired: quarter")
    keywords = {
        "controls": ["cut(Age, [35, 50])", "year(Hired)", "weekday(Hired)"],
        "where": 'month(Hired) != "March"',
    }
    expected_fit = fit_gap(staff, **keywords)
    assert read_result_sentence(page) == expected_fit.sentence
    assert expected_fit.by("quarter(Hired)").sentence in page.text_content("#split")
    assert f"Partial correlation {expected_fit.partial_correlation:.3f}" in page.text_content("dl")

    # A render between a click and its queued toggle event must not collapse the section.
    page.evaluate("addEventListener('toggle', e => e.stopPropagation(), {capture: 1, once: 1})")
    page.click("#coefficients summary")
    select_option(page, "split", "None")
    select_option(page, "moderator", "Team")
    page.locator('[data-key="y field"]').get_by_text("Log %").click()
    expected_fit = fit_gap(staff, **keywords, log="Base salary", moderators="Team", at="average")
    assert read_result_sentence(page) == expected_fit.sentence
    assert expected_fit.compute_simple_slopes("Team").sentence in page.text_content("#split")
    assert "in percent" in page.inner_text(".hint")
    assert "Friday" in page.inner_text("#coefficients .detail")


def test_sheets_keep_their_choices_and_back_stays_in_the_app(page):
    sentence = read_result_sentence(page)
    page.fill('[aria-label="Title"]', "Pay gap")
    select_option(page, "sheet", "Lookup")
    page.wait_for_selector("#data-view >> text=3 rows")
    select_option(page, "sheet", "Ageless")
    page.wait_for_selector("#command >> text=Ageless")
    assert page.inner_text("#notice").endswith("Age.")
    assert page.input_value('[aria-label="Title"]') == "Pay gap"
    select_option(page, "sheet", "Staff")
    assert read_result_sentence(page) == sentence

    page.evaluate(DELAY_RESPONSE_SCRIPT)
    select_option(page, "sheet", "Mistyped")
    page.check('[data-key="control Team"]')
    page.wait_for_function(
        "() => getComputedStyle(document.querySelector('#answer-view')).opacity < 0.5"
    )
    page.wait_for_function("() => window.release")
    page.evaluate("() => release()")
    wait_until_idle(page)
    assert "--control Team --sheet Mistyped" in page.text_content("#command")

    page.click('[data-view="data"]')
    page.evaluate("() => history.back()")
    page.wait_for_selector("#sentence")


def test_each_fix_has_its_own_column_and_undo(page, staff):
    page.check('[data-key="control Review"]')
    page.check('[data-key="control Team"]')
    select_option(page, "sheet", "Untidy")
    page.locator("#choices").get_by_text("Treat 'pending' as missing").press("Enter")
    assert get_focused_key(page) == "y"
    page.get_by_text("Add a filter").click()
    select_option(page, "filter 0", "Team")
    select_option(page, "value 0", "sales")
    wait_until_idle(page)
    page.locator("#choices").get_by_text("Treat them as one group").press("Enter")
    assert get_focused_key(page) == "control Team"
    expected_fit = fit_gap(
        staff.drop(5), controls=["Age", "Review", "Team"], where='Team == "Sales"'
    )
    assert read_result_sentence(page) == expected_fit.sentence
    assert page.locator('[data-key="value 0"] option').all_text_contents()[1:] == ["Sales", "Tech"]

    select_option(page, "sheet", "Lookup")
    page.wait_for_selector("#data-view >> text=3 rows")
    select_option(page, "sheet", "Untidy")
    assert read_result_sentence(page) == expected_fit.sentence
    page.locator("#fixes button").first.click()
    page.wait_for_selector('[data-role="y"] .error')
    assert page.locator("#fixes li").all_text_contents() == ["Team: Treat them as one group. Undo"]


def test_keyboard_selection_paste_and_encoding(page):
    sentence = read_result_sentence(page)
    page.focus('[data-key="x"]')
    for key in ["ArrowUp"] * 3 + ["ArrowDown"] * 3:  # Passes over the outcome and the control.
        page.keyboard.press(key)
    assert read_result_sentence(page) == sentence
    select_option(page, "y", "Bonus")
    wait_until_idle(page)
    page.evaluate(WATCH_OUTCOME_SCRIPT)
    page.keyboard.press("B")
    assert read_result_sentence(page) == sentence
    assert page.evaluate("() => [outcomeSelect === document.activeElement, mutations]") == [True, 0]

    page.evaluate(PASTE_SCRIPT, "".join(f"Shop {i}\t{i * i % 7}\t{i + 3}\n" for i in range(12)))
    page.wait_for_selector("#data-view >> text=12 rows and 3 columns")
    page.get_by_label("The first row has the column names").click()
    page.wait_for_selector("#data-view >> text=11 rows and 3 columns")

    rows = "".join(f"{name},{index},{index % 3}\n" for index, name in enumerate(["José", "£"] * 4))
    content = base64.b64encode(f"name,pay,age\n{rows}".encode("cp850")).decode()
    page.evaluate(DROP_FILE_SCRIPT, ["pay.csv", content])
    select_option(page, "encoding", "Western European, DOS")
    page.wait_for_selector(".sheet >> text=José")
