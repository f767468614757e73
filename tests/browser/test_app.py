"""End-to-end tests of the app in real browsers, against a server started on 127.0.0.1."""

import base64
import json
import shlex
import sys

import pytest
from serving import (
    CAPTURE_DOWNLOAD_SCRIPT,
    DELAY_RESPONSE_SCRIPT,
    DROP_FILE_SCRIPT,
    read_result_sentence,
    run_app,
    write_messy_workbook,
)

import partialout as po
from partialout.cli import main


@pytest.fixture(scope="module")
def app_url(tmp_path_factory):
    with run_app(tmp_path_factory.mktemp("app")) as (_, app_url):
        yield app_url


def test_messy_workbook_gives_consistent_page_command_and_report(
    open_page_in_each_browser, app_url, tmp_path, monkeypatch, capsys
):
    path = write_messy_workbook(tmp_path / "spring.xlsx")
    page = open_page_in_each_browser(app_url)
    page.evaluate(DROP_FILE_SCRIPT, [path.name, base64.b64encode(path.read_bytes()).decode()])
    page.wait_for_selector(".sheet")
    preview_text = page.inner_text("#data-view")
    assert all(
        fragment in preview_text for fragment in ("60 rows", "row 64", "<b>Region</b>", "3 groups")
    )

    page.get_by_label("Outcome").select_option("Net sales ($)")
    page.locator('[data-role="y"]').get_by_role("button", name="Treat 'pending' as missing").click()
    page.get_by_label("Depends on").select_option("Ad spend ($)")
    page.wait_for_selector("#sentence")
    page.get_by_role("checkbox", name="Area").check()
    page.get_by_role("checkbox", name="Region").check()
    sentence_text = read_result_sentence(page)
    assert "<b>Region</b>" in sentence_text
    assert page.locator("b").count() == 0

    page.reload()
    assert read_result_sentence(page) == sentence_text
    assert page.get_by_role("checkbox", name="Area").is_checked()

    command = shlex.split(page.text_content("#command"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.set_threshold", lambda count: None)
    monkeypatch.setattr(sys, "argv", [*command, "--json"])
    with pytest.raises(SystemExit):
        main()
    command_output = json.loads(capsys.readouterr().out)
    assert (command_output["sentence"], command_output["n"]) == (sentence_text, 59)

    page.evaluate(CAPTURE_DOWNLOAD_SCRIPT)
    page.get_by_role("button", name="Report").first.click()
    page.get_by_text("With single rows").click()
    file_name, content = page.evaluate("() => downloaded")
    assert file_name == "spring-report.html"
    (tmp_path / file_name).write_text(content, encoding="utf-8")
    report_page = open_page_in_each_browser(tmp_path / file_name)
    assert report_page.inner_text("#answer") == sentence_text
    slopes = [float(text) for text in report_page.locator(".slope-cards strong").all_inner_texts()]
    assert slopes == pytest.approx(
        [command_output["raw"]["slope"], command_output["slope"]], rel=1e-3
    )
    assert "partialout report spring.xlsx" in report_page.text_content("#call")


def test_typed_label_renames_the_outcome(open_page, app_url):
    page = open_page(app_url)
    page.get_by_text("Are longer bills deeper?").click()
    read_result_sentence(page)
    page.get_by_label("Label for y").fill("Bill depth (mm)")
    page.wait_for_selector("#sentence >> text=Bill depth is")
    assert " mm higher" in read_result_sentence(page)


def test_slow_request_shows_progress_and_stale_response_is_ignored(open_page, app_url):
    page = open_page(app_url)
    page.get_by_text("Are longer bills deeper?").click()
    read_result_sentence(page)
    page.evaluate(DELAY_RESPONSE_SCRIPT)
    page.get_by_role("checkbox", name="island").check()
    page.wait_for_selector("#progress >> text=Working out the answer")
    page.get_by_role("checkbox", name="sex").check()
    latest_sentence = read_result_sentence(page)
    assert "sex" in latest_sentence
    page.wait_for_function("() => window.release")
    page.evaluate("() => release()")
    page.wait_for_selector("#progress", state="hidden")
    assert read_result_sentence(page) == latest_sentence


def test_encodings_filters_and_split_work_on_narrow_viewport(open_page, app_url):
    page = open_page(app_url, viewport={"width": 390, "height": 844})
    page.get_by_text("Are longer bills deeper?").click()
    page.get_by_label("Depends on").select_option("species")
    page.get_by_label("Reference group").select_option("Gentoo")
    page.get_by_role("button", name="Log").click()
    page.get_by_role("checkbox", name="year").check()
    page.locator("#controls").get_by_role("button", name="Groups").click()
    page.get_by_text("Add a filter").click()
    page.get_by_label("Filter by").select_option("body_mass_g")
    page.get_by_label("Value").fill("3300")
    page.get_by_label("Split by").select_option("sex")
    expected_fit = po.fit(
        "log(bill_depth_mm) ~ species + C(year)", "example:penguins",
        contrast=("Chinstrap", "Gentoo"), where="body_mass_g >= 3300",
    )  # fmt: skip
    assert read_result_sentence(page) == expected_fit.sentence
    assert expected_fit.by("sex").sentence in page.inner_text("#split")
    assert page.evaluate("() => document.documentElement.scrollWidth") == 390


def test_id_like_control_defaults_to_categorical(open_page, app_url):
    rows = [f"{i % 7 + i % 12}\t{i * i % 11}\t{i % 12 + 1}" for i in range(120)]
    page = open_page(app_url)
    page.fill("#pasted", "\n".join(["Sales\tPrice\tStore", *rows]))
    page.get_by_text("Use these cells").click()
    page.get_by_label("Outcome").select_option("Sales")
    page.get_by_label("Depends on").select_option("Price")
    page.get_by_role("checkbox", name="Store").check()
    read_result_sentence(page)
    assert "they count as 12 groups" in page.inner_text("#controls")
    assert "--categorical Store" in page.inner_text("#command")
    page.locator("#controls").get_by_role("button", name="Number").click()
    read_result_sentence(page)
    assert "codes" not in page.inner_text("#controls")
    assert "--categorical" not in page.inner_text("#command")
    assert "C(" not in page.inner_text("#answer-view")


def test_form_state_transfers_to_file_with_same_columns(open_page, app_url, tmp_path):
    students = po.example("students")
    students.write_csv(tmp_path / "first.csv")
    students.with_columns(y=students["y"] * 2).write_csv(tmp_path / "next.csv")
    students.drop("x").write_csv(tmp_path / "other.csv")
    page = open_page(app_url)
    page.set_input_files("#picker", tmp_path / "first.csv")
    page.get_by_label("Outcome").select_option("y")
    page.get_by_label("Depends on").select_option("x")
    page.get_by_role("checkbox", name="z").check()
    page.set_input_files("#picker", tmp_path / "next.csv")
    page.wait_for_selector("#command >> text=next.csv")
    assert read_result_sentence(page) == po.fit("y ~ x + z", tmp_path / "next.csv").sentence
    page.set_input_files("#picker", tmp_path / "other.csv")
    page.wait_for_selector("#data-view >> text=3 columns")
    assert page.get_by_label("Outcome").locator("option:checked").inner_text().startswith("Choose")


def test_pasted_data_survives_failed_upload(open_page, app_url, tmp_path):
    pasted_text = po.example("students").write_csv(separator="\t")
    page = open_page(app_url)
    page.fill("#pasted", pasted_text)
    page.get_by_text("Use these cells").click()
    page.get_by_label("Outcome").select_option("y")
    page.get_by_label("Depends on").select_option("x")
    sentence_text = read_result_sentence(page)
    with page.expect_download() as download:
        page.get_by_text("Save the pasted cells").click()
    assert download.value.path().read_text() == pasted_text
    (tmp_path / "empty.csv").touch()
    page.set_input_files("#picker", tmp_path / "empty.csv")
    assert page.inner_text("#start-error >> role=alert").startswith("empty.csv is empty")
    page.get_by_text("Back to it").click()
    assert read_result_sentence(page) == sentence_text
