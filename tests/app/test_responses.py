"""Tests of the app's responses and downloads, and of the command and Python that it generates."""

import html
import io
import json
import shlex
import sys
import threading

import numpy as np
import openpyxl
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from error_assertions import raises_error
from PIL import Image
from serving import write_messy_workbook

import partialout as po
from partialout.app import analysis, code_generation, downloads, responses
from partialout.app.checks import CheckRun
from partialout.app.errors import serialize_error
from partialout.app.examples import EXAMPLES
from partialout.app.form_state import FormState
from partialout.app.pasted_cells import is_header_missing
from partialout.app.uploads import FileStore
from partialout.cli import main
from partialout.toolkit import slides
from partialout.toolkit.checks import run_cancellable

# Maps each column of the reference regression to a name in the file that needs quoting.
FILE_COLUMN_NAMES = {
    "y": "pay ($) ~ `net`", "x": "-x + 1", "z": "log(z)", "g": "it's \"g\"", "code": "True",
    "w": "$HOME & w", "day": "a|b",
}  # fmt: skip


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    n = 240
    x, z = rng.uniform(1, 9, (2, n))
    return pd.DataFrame({
        "y": np.exp(0.1 * x + 0.2 * z + rng.normal(0, 0.3, n)), "x": x, "z": z,
        "g": rng.choice(["O'Hare", 'the "big" one', "a & b"], n), "code": rng.integers(1, 13, n),
        "w": rng.uniform(1, 2, n), "day": pd.date_range("2020-01-01", periods=n),
    })  # fmt: skip


@pytest.fixture
def file_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return FileStore(tmp_path)


def make_form_state(file_store, path, **fields):
    return FormState.from_json({"file": file_store.add_local_file(path), **fields})


def rename_columns(value):
    """Replace the reference column names in `value` with their `FILE_COLUMN_NAMES`, recursively."""
    if isinstance(value, dict):
        return {
            FILE_COLUMN_NAMES.get(key, key)
            if field_value in ("log", "groups")
            else key: rename_columns(field_value)
            for key, field_value in value.items()
        }
    return (
        list(map(rename_columns, value))
        if isinstance(value, list)
        else FILE_COLUMN_NAMES.get(value, value)
    )


def make_filter(column, sign, value):
    return {"column": column, "sign": sign, "value": value}


@pytest.mark.parametrize(
    ("fields", "formula", "term", "query"),
    [
        ({"controls": ["z", "g"]}, "y ~ x + z + g", "x", None),
        (
            {"controls": ["z", "code"], "forms": {"y": "log", "z": "log", "code": "groups"}},
            "np.log(y) ~ x + np.log(z) + C(code)", "x", None,
        ),
        (
            {"x": "g", "controls": ["z"], "contrast": ["a & b", "O'Hare"], "cluster": "code"},
            "y ~ g + z", "g[T.a & b]", None,
        ),
        (
            {"weights": "w", "filters": [
                make_filter("g", "==", "O'Hare"), make_filter("z", ">", -2.5),
                make_filter("day", "<", "2020-07-01"),
                make_filter("g", "==", 'the "big" one'),
            ]},
            "y ~ x", "x", "g != 'a & b' and day < '2020-07-01'",
        ),
    ],
)  # fmt: skip
def test_response_command_and_script_give_same_fit(
    file_store, frame, capsys, monkeypatch, fields, formula, term, query
):
    frame.rename(columns=FILE_COLUMN_NAMES).to_csv("-my data.csv", index=False)
    response = responses.build_fit_response(
        file_store,
        make_form_state(
            file_store, "-my data.csv", **rename_columns({"y": "y", "x": "x"} | fields)
        ),
    )
    selected_rows = frame.query(query) if query else frame
    reference_fit = smf.wls(
        formula, selected_rows, weights=selected_rows.w if "weights" in fields else 1.0
    ).fit()
    namespace = {}
    exec(response["python"], namespace)
    assert namespace["fit"].slope == pytest.approx(reference_fit.params[term])
    assert namespace["fit"].sentence == response["headline"]["sentence"]
    capsys.readouterr()
    monkeypatch.setattr("gc.set_threshold", lambda count: None)
    monkeypatch.setattr(sys, "argv", [*shlex.split(response["command"]), "--json"])
    with pytest.raises(SystemExit):
        main()
    assert json.loads(capsys.readouterr().out) == namespace["fit"].to_dict()


def test_split_is_reproducible_and_split_error_keeps_fit(file_store, capsys, monkeypatch):
    fields = EXAMPLES[1].choices
    response = responses.build_fit_response(
        file_store, FormState.from_json(fields | {"split": "continent"})
    )
    assert "Americas" in response["breakdown"]
    exec(response["python"], {})
    script_output = capsys.readouterr().out
    monkeypatch.setattr("gc.set_threshold", lambda count: None)
    monkeypatch.setattr(sys, "argv", shlex.split(response["command"]))
    with pytest.raises(SystemExit):
        main()
    assert capsys.readouterr().out == script_output
    response = responses.build_fit_response(
        file_store, FormState.from_json(fields | {"split": "pop", "breaks": {"pop": "1,000"}})
    )
    assert response["error"]["role"] == "split"
    assert response["command"].startswith("partialout fit ")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.file)
def test_each_example_returns_adjusted_headline(file_store, example):
    response = responses.build_fit_response(file_store, FormState.from_json(example.choices))
    assert response["headline"]["sentence"].startswith("Adjusted for")


@pytest.mark.parametrize(
    ("changes", "expected_field"),
    [
        (
            {"filters": [make_filter("year", ">", 3000), make_filter("pop", ">", 0)]},
            ("filter", "year"),
        ),
        ({"x": "continent", "controls": ["country", "pop"]}, ("control", "country")),
    ],
)
def test_error_without_column_identifies_form_field(file_store, changes, expected_field):
    error = responses.build_fit_response(
        file_store, FormState.from_json(EXAMPLES[1].choices | changes)
    )["error"]
    assert (error["role"], error["column"]) == expected_field


def test_case_mode_fixes_match_their_labels(file_store, frame):
    frame.assign(g=np.resize(["North", "north", "South"], len(frame))).to_csv("d.csv")
    fields = {"y": "y", "x": "g"}
    with raises_error("inconsistent_labels") as error_info:
        responses.build_fit_response(file_store, make_form_state(file_store, "d.csv", **fields))
    level_counts = {}
    for fix in serialize_error(error_info.value)["fixes"]:
        form_state = make_form_state(file_store, "d.csv", **fields, fixes=[fix["fix"]])
        level_counts[fix["text"]] = len(
            responses.build_fit_response(file_store, form_state)["headline"]["levels"]
        )
    assert level_counts == {"Treat them as one group": 2, "Treat them as different groups": 3}


def test_value_labeled_column_is_categorical_by_default(file_store, frame):
    frame["g"] = pd.Categorical.from_codes(frame.code % 3, ["low", "mid", "high"])
    frame.to_stata("d.dta", write_index=False)
    fields = {"y": "y", "x": "x", "controls": ["g"]}
    columns = responses.build_table_response(file_store, make_form_state(file_store, "d.dta"))[
        "columns"
    ]
    assert columns[3]["levels"] == ("low", "mid", "high")
    assert (
        "--categorical g"
        in responses.build_fit_response(file_store, make_form_state(file_store, "d.dta", **fields))[
            "command"
        ]
    )
    numeric_state = make_form_state(file_store, "d.dta", **fields, forms={"g": "number"})
    assert "--categorical" not in responses.build_fit_response(file_store, numeric_state)["command"]


def test_downloads_contain_residuals_table_and_slide(file_store, frame):
    frame.to_excel("pay.xlsx", index=False)
    form_state = make_form_state(
        file_store, "pay.xlsx", y="y", x="x", controls=["z"], forms={"y": "log"},
        filters=[make_filter("code", ">", 2)], title="Pay",
    )  # fmt: skip
    expected_slope = smf.ols("np.log(y) ~ x + z", frame.query("code > 2")).fit().params["x"]
    file_name, content = downloads.build_download(file_store, form_state, "residuals")
    residuals = pd.read_excel(io.BytesIO(content))
    assert file_name == "pay-residuals.xlsx"
    assert list(residuals) == [*frame, "x residual", "log y residual"]
    assert residuals["x residual"].isna().equals(frame.code <= 2)
    assert np.polyfit(*residuals.dropna().iloc[:, -2:].T.values, 1)[0] == pytest.approx(
        expected_slope
    )
    sheet = openpyxl.load_workbook(
        io.BytesIO(downloads.build_download(file_store, form_state, "table")[1])
    ).active
    assert sheet["B6"].value == pytest.approx(np.expm1(expected_slope), abs=1e-3)
    assert sheet["D6"].value == pytest.approx(expected_slope, rel=1e-3)
    assert "Among the rows where code is above 2" in sheet["A2"].value
    assert Image.open(
        io.BytesIO(downloads.build_download(file_store, form_state, "slide")[1])
    ).size == (
        1920,
        1080,
    )


def test_zero_padded_codes_are_filtered_without_error(file_store, frame):
    frame.assign(**{"zip code": frame.code.map("{:05}".format)}).to_csv("d.csv", index=False)
    form_state = make_form_state(
        file_store, "d.csv", y="y", x="x", filters=[make_filter("zip code", "==", "00003")]
    )
    assert not responses.build_table_response(file_store, form_state)["columns"][-1]["problem"]
    expected_sentence = po.fit("y ~ x", frame.query("code == 3")).sentence
    assert (
        responses.build_fit_response(file_store, form_state)["headline"]["sentence"]
        == f"Among the rows where zip code is 00003, w{expected_sentence[1:]}"
    )


def test_labels_reach_the_answer_and_its_command(file_store, frame):
    frame.to_csv("d.csv", index=False)
    form_state = make_form_state(file_store, "d.csv", y="y", x="x", labels={"y": "Pay", "x": " "})
    response = responses.build_fit_response(file_store, form_state)
    assert "Pay is" in response["headline"]["sentence"] and "Pay" in response["plot"]
    assert response["command"].endswith("--labels y=Pay")


def test_slide_names_the_filter_under_a_custom_title(file_store, frame, monkeypatch):
    frame.to_csv("d.csv", index=False)
    monkeypatch.setattr(slides, "render_slide_png", lambda chart: chart.caption)
    fields = {"y": "y", "x": "x", "filters": [make_filter("code", ">", 2)], "title": "Pay"}
    form_state = make_form_state(file_store, "d.csv", **fields)
    assert "where code is above 2" in downloads.build_download(file_store, form_state, "slide")[1]
    assert (
        "where code is above 2" in responses.build_fit_response(file_store, form_state)["caption"]
    )


@pytest.mark.parametrize(
    ("fields", "error_code", "fragment"),
    [
        ({"controls": ["shop id"]}, None, '"codes": ["shop id"]'),
        ({"controls": ["pack"]}, "numbers_with_unit", '"form": "groups"'),
        ({"controls": ["pack"], "forms": {"pack": "groups"}}, None, "Adjusted for pack"),
        (
            {"x": "code", "controls": ["shop id"], "forms": {"shop id": "codes"}},
            "collinear_x",
            "shop id",
        ),
        ({"filters": [make_filter("x", ">", 99)]}, "no_matching_rows", "x > 99"),
        ({"cluster": "g"}, None, "3 clusters"),
        ({"y": "fanned"}, None, "HC1"),
    ],
)
def test_response_text_contains_no_formula_syntax(file_store, frame, fields, error_code, fragment):
    frame = frame.assign(fanned=(frame.x - frame.x.mean()) ** 3 * (-1) ** frame.index.to_numpy())
    frame.assign(**{"shop id": frame.code, "pack": frame.code.map("{} kg".format)}).to_csv("d.csv")
    try:
        response = responses.build_fit_response(
            file_store, make_form_state(file_store, "d.csv", **{"y": "y", "x": "x"} | fields)
        )
    except po.PartialOutError as error:
        response = {"error": serialize_error(error)}
    assert (response["error"] and response["error"]["code"]) == error_code
    response_text = json.dumps([response.get("headline"), response["error"]])
    assert fragment in response_text
    assert not any(syntax in response_text for syntax in ("C(", "vcov", "absorb"))


def test_slope_cards_show_percentage_for_log_outcome(file_store, frame):
    frame.assign(big=np.where(frame.x > 5, "big", "small")).to_csv("d.csv")
    form_state = make_form_state(
        file_store, "d.csv", y="y", x="big", controls=["z"], forms={"y": "log"}
    )
    raw_card, adjusted_card = responses.build_fit_response(file_store, form_state)["headline"][
        "cards"
    ]
    expected_slope = smf.ols("np.log(y) ~ I(1 * (x <= 5)) + z", frame).fit().params.iloc[1]
    assert (raw_card["name"], adjusted_card["name"]) == ("Raw gap", "Adjusted gap")
    assert adjusted_card["slope"] == f"−{-100 * np.expm1(expected_slope):.3g}%"
    assert adjusted_card["lines"][-1].split()[:2] == ["coefficient", f"−{-expected_slope:.4g},"]


@pytest.mark.parametrize("title", [None, "Bills"])
def test_slide_title_defaults_to_the_finding(file_store, monkeypatch, title):
    monkeypatch.setattr(slides, "render_slide_png", lambda chart: f"{chart.title}|{chart.caption}")
    form_state = FormState.from_json(EXAMPLES[0].choices | {"title": title})
    finding = slides.build_slide_chart(analysis.fit_model(file_store, form_state)[0]).title
    slide_text = downloads.build_download(file_store, form_state, "slide")[1]
    assert slide_text.startswith(f"{title}|{finding}" if title else f"{finding}|")


def test_modified_file_invalidates_cached_preview(file_store, frame):
    frame.to_csv("d.csv")
    form_state = make_form_state(file_store, "d.csv")
    assert responses.build_table_response(file_store, form_state)["n"] == 240
    frame[:100].to_csv("d.csv")
    assert responses.build_table_response(file_store, form_state)["n"] == 100


def test_unquotable_filter_value_raises(file_store):
    fields = EXAMPLES[0].choices | {"filters": [make_filter("sex", "==", "a' | year > 0 | \"")]}
    with raises_error("invalid_comparison", "year > 0"):
        responses.build_fit_response(file_store, FormState.from_json(fields))


def test_windows_quoting_escapes_quotes_and_backslashes():
    arguments = ["plain.csv", "Net sales ($)", 'g == "a"', "ends\\ \\"]
    assert list(map(code_generation._quote_for_windows, arguments)) == [
        "plain.csv", '"Net sales ($)"', '"g == ""a"""', '"ends\\ \\\\"',
    ]  # fmt: skip


def test_decimal_mark_fixes_match_their_labels(file_store, tmp_path):
    (tmp_path / "d.csv").write_text("y;x\n1,100;1\n2,300;2\n3,100;3\n4,500;4\n")
    form_state = make_form_state(file_store, "d.csv")
    column = responses.build_table_response(file_store, form_state)["columns"][0]
    slope_by_label = {}
    for fix in column["problem"]["fixes"]:
        form_state = make_form_state(file_store, "d.csv", y="y", x="x", fixes=[fix["fix"]])
        slope_by_label[fix["text"]] = analysis.fit_model(file_store, form_state)[0].slope
    assert slope_by_label == pytest.approx(
        {"The comma marks thousands": 1100, "The comma marks decimals": 1.1}
    )


def test_missing_value_fix_applies_to_its_own_column(file_store, frame):
    untidy = frame.astype({"y": object}).assign(g=np.resize(["pending", "done"], len(frame)))
    untidy.loc[3, "y"] = "pending"
    untidy.to_csv("d.csv", index=False)
    fields = {"y": "y", "x": "x", "controls": ["g"]}
    table = responses.build_table_response(file_store, make_form_state(file_store, "d.csv"))
    fixes = [offer["fix"] for offer in table["columns"][0]["problem"]["fixes"]]
    form_state = make_form_state(file_store, "d.csv", **fields, fixes=fixes)
    assert analysis.fit_model(file_store, form_state)[0].n == len(frame) - 1
    assert responses.build_fit_response(file_store, form_state)["command"].endswith(
        "--na-in y pending"
    )


def test_default_date_control_removes_the_seasons(file_store):
    rng = np.random.default_rng(1)
    days = pd.date_range("2020-01-01", periods=730)
    is_peak = (days.month == 12) | (days.day_of_week > 4)
    x = is_peak + rng.normal(0, 0.5, 730)
    y = 4 * x + 9 * (days.month == 12) + 6 * (days.day_of_week > 4) + rng.normal(0, 1, 730)
    data = pd.DataFrame({"y": y, "x": x, "day": days})
    data.to_csv("d.csv", index=False)
    form_state = make_form_state(file_store, "d.csv", y="y", x="x", controls=["day"])
    formula = "y ~ x + C(day.dt.year) + C(day.dt.month) + C(day.dt.day_of_week)"
    slope = analysis.fit_model(file_store, form_state)[0].slope
    assert slope == pytest.approx(smf.ols(formula, data).fit().params["x"])
    assert slope == pytest.approx(4, abs=0.2)


def test_checks_match_the_report_and_exclude_a_named_group(file_store, frame):
    frame["y"] += 40 * frame.x * (frame.code == 3)
    frame.to_csv("d.csv", index=False)
    fields = {"y": "y", "x": "x", "controls": ["z"], "cluster": "code"}
    fit = analysis.fit_model(file_store, make_form_state(file_store, "d.csv", **fields))[0]
    check_run = CheckRun(fit)
    while (checks := check_run.serialize())["status"] == "pending":
        check_run.run_next_check()
    report_text = html.unescape(fit.report("report.html").read_text())
    assert checks["tally"] in report_text
    assert all(item["reason"] in report_text for item in checks["items"])
    [fix] = [item["exclusion"]["fix"] for item in checks["items"] if item["exclusion"]]
    form_state = make_form_state(file_store, "d.csv", **fields, fixes=[fix])
    reduced_fit = analysis.fit_model(file_store, form_state)[0]
    assert reduced_fit.slope == pytest.approx(po.fit("y ~ x + z", frame.query("code != 3")).slope)
    assert reduced_fit.sentence.startswith("Among the rows where code is not 3")


def test_cancelled_check_stays_pending(file_store, frame):
    frame.to_csv("d.csv", index=False)
    fit = analysis.fit_model(file_store, make_form_state(file_store, "d.csv", y="y", x="x"))[0]
    check_run, stop_event = CheckRun(fit), threading.Event()
    stop_event.set()
    assert run_cancellable(check_run.run_next_check, stop_event) is None
    assert {item["status"] for item in check_run.serialize()["items"]} == {"pending"}


@pytest.mark.parametrize(
    "fields",
    [
        {"other_outcomes": ["w"], "controls": ["z", "day"], "forms": {"w": "log", "z": "bands"}},
        {"moderator": "z", "controls": ["z"], "forms": {"z": "log"}},
        {"moderator": "code", "forms": {"code": "groups"}},
        {"moderator": "z", "forms": {"z": "bands"}, "breaks": {"z": "3, 6.5"}},
        {"split": "z", "breaks": {"z": "5"}, "fixes": [{"label": "", "excluded": 9}]},
        {"x": "z", "forms": {"z": "bands"}},
        {"controls": ["day"], "date_terms": {"day": ["trend", "weekday"]}},
    ],
)  # fmt: skip
def test_commands_and_script_print_the_same(file_store, frame, capsys, monkeypatch, fields):
    frame.to_csv("d.csv", index=False)
    form_state = make_form_state(file_store, "d.csv", **{"y": "y", "x": "x"} | fields)
    response = responses.build_fit_response(file_store, form_state)
    assert response["error"] is None
    exec(response["python"], {})
    script_output = capsys.readouterr().out
    monkeypatch.setattr("gc.set_threshold", lambda count: None)
    for command in response["command"].split("\n\n"):
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        with pytest.raises(SystemExit):
            main()
    assert capsys.readouterr().out == script_output
    assert downloads.build_download(file_store, form_state, "table")[1].startswith(b"PK")


def test_totals_can_be_used_as_data(file_store, tmp_path):
    write_messy_workbook(tmp_path / "d.xlsx")
    tables = [
        responses.build_table_response(
            file_store, make_form_state(file_store, "d.xlsx", summary_rows=choice)
        )
        for choice in (None, "keep")
    ]
    assert [(table["n"], table["hasSummaryRows"]) for table in tables] == [(60, True), (61, True)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\t2\n3\t4\n5\t7", True),
        ("N\t$1,200\t2020-01-03\nS\tpending\t2020-01-04\nE\t$900\t2020-01-05\nW\t$5\t", True),
        ("a b\n1 2\n3 4", False),
        ("Sales by shop\n\nShop\tSales\nA\t1\nB\t2", False),
        ("Country\t2019\t2020\nChad\t1.5\t2\nMali\t3\t4", False),
        ("name\ttown\nAda\tLeeds", False),
    ],
)  # fmt: skip
def test_missing_header_of_pasted_cells_is_detected(text, expected):
    assert is_header_missing(text) == expected


def test_error_for_a_mistyped_number_says_to_correct_the_file(file_store, frame):
    frame.assign(x=["2O", *frame.x[1:]]).to_csv("d.csv", index=False)
    with raises_error("text_in_numeric_column", "2O") as error_info:
        responses.build_fit_response(file_store, make_form_state(file_store, "d.csv", y="y", x="x"))
    assert "in your file and open it again" in serialize_error(error_info.value)["cause"]
