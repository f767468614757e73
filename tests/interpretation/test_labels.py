"""Display names, row filters and units, in each output that a reader sees."""

import html
import re

import numpy as np
import openpyxl
import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po
from partialout.cli.entry_point import _ROOT_COMMAND
from partialout.rendering.charts import render_inline_svg
from partialout.rendering.documents.text import render_tsv
from partialout.toolkit.pages import serialize_headline

MODEL = "log(pay_usd) ~ sex_cd + age_yrs + site_cd"
LABELS = {
    "pay_usd": "Salary",
    "sex_cd": "Gender",
    "age_yrs": "Age",
    "site_cd": "Office",
    "firm_id": "Employer",
    "w_raw": "Survey weight",
    "fem_0": "Women",
    "sex_cd[mal_1]": "Men",
    **{f"s_{index}": name for index, name in enumerate(["Leeds", "York", "Bath"])},
}
DATA_NAME_PATTERN = re.compile(r"pay_usd|sex_cd|age_yrs|site_cd|firm_id|w_raw|fem_0|mal_1|\bs_\d")
SALES_FILTER, SALES_ROWS = 'Department == "Sales"', "the rows where Department is Sales"
DIAGNOSTICS = [
    "summary",
    "levels",
    "decompose",
    "influence",
    "balance",
    "uncertainty",
    "specifications",
    "flexible",
    "sensitivity",
]


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 360
    is_male, age = rng.random(row_count) < 0.5, rng.uniform(20, 60, row_count)
    return pl.DataFrame(
        {
            "sex_cd": np.where(is_male, "mal_1", "fem_0"),
            "age_yrs": age,
            "site_cd": rng.choice(["s_0", "s_1", "s_2"], row_count),
            "Department": rng.choice(["Sales", "Legal"], row_count),
            "firm_id": rng.integers(0, 60, row_count),
            "w_raw": rng.uniform(1, 2, row_count),
            "member": rng.integers(0, 2, row_count),
            "pay_usd": np.exp(10 + 0.01 * age + 0.09 * is_male + rng.normal(0, 0.1, row_count)),
        }
    )


def get_chart_text(chart):
    """Return the visible text of `chart`, with its title and caption."""
    svg_texts = re.findall(r">([^<>]+)<", render_inline_svg(chart, None))
    return html.unescape(" ".join([chart.title, *svg_texts, chart.caption]))


def get_table_text(result):
    """Return the text of the tables of `result`: their headers, cells and notes."""
    return str([(table.header, table.body, table.note) for table in result.build_document().tables])


def read_workbook(result, tmp_path):
    """Return the rows of each sheet of the workbook of `result`, by sheet name."""
    result.to_excel(path := tmp_path / "result.xlsx")
    return {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path)}


def read_report(fit, tmp_path, **options):
    return html.unescape(fit.report(tmp_path / "report.html", **options).read_text("utf-8"))


def list_results(fit):
    return [fit, fit.by("site_cd"), *(getattr(fit, name)() for name in DIAGNOSTICS)]


def test_labels_reach_every_sentence_table_and_plot(data):
    fit = po.fit(MODEL, data, cluster="firm_id", weights="w_raw", labels=LABELS)
    assert re.search(
        r"Age and Office, Salary is [\d.]+% higher for Men than for Women", fit.sentence
    )
    charts = [fit.build_chart(kind, color="site_cd") for kind in ("overlay", "marginal", "grid")]
    texts = list(map(get_chart_text, charts))
    for result in [*list_results(fit), fit.influence(by="site_cd"), fit.specifications("all")]:
        texts += [getattr(result, "sentence", ""), getattr(result, "reason", "")]
        texts += [get_table_text(result), get_chart_text(result.build_chart())]
    assert re.findall(rf".{{0,40}}(?:{DATA_NAME_PATTERN.pattern})", "\n".join(texts)) == []


def test_labels_change_no_number_and_no_machine_readable_name(data):
    plain_results, labeled_results = (
        list_results(po.fit(MODEL, data, labels=labels)) for labels in (None, LABELS)
    )
    for plain_result, labeled_result in zip(plain_results, labeled_results, strict=True):
        assert plain_result.to_dict().get("table") == labeled_result.to_dict().get("table")
    assert labeled_results[0].to_dict()["x"] == "sex_cd"
    assert labeled_results[1]["s_1"].slope == labeled_results[1]["York"].slope


def test_a_label_keeps_the_scale_of_a_logged_column_and_gives_a_unit(data):
    data = data.with_columns(lwage=pl.col("pay_usd").log())
    fit = po.fit(
        "lwage ~ age_yrs", data, y_unit="%", labels={"lwage": "Wage", "age_yrs": "Age (years)"}
    )
    assert re.search(r"Wage is [\d.]+% higher per year of Age", fit.sentence)


def test_a_bare_level_of_x_does_not_rename_other_columns_levels(data):
    labels = {"member": "Union", 1: "members", 0: "others"}
    fit = po.fit("pay_usd ~ member", data.with_columns(late=pl.col("firm_id") // 30), labels=labels)
    assert "for members than for others" in fit.sentence
    assert "Where late is 0" in fit.by("late").sentence


def test_labels_name_terms_and_the_levels_of_interactions(data):
    labels = {"I(age_yrs^2)": "Age squared", "site_cd": {"s_1": "York"}, "mal_1": "Men"}
    fit = po.fit("pay_usd ~ age_yrs + I(age_yrs^2) + sex_cd * site_cd", data, labels=labels)
    assert {"Age squared", "sex_cd × site_cd: Men, York"} <= set(fit.summary().names)


@pytest.mark.parametrize(
    ("labels", "code"),
    [
        ({"pay_us": "Salary"}, "unknown_column"),
        ({"fem_0": "Staff", "mal_1": "Staff"}, "duplicate_level_label"),
        (["Salary"], "invalid_parameter"),
        ({"pay_usd": None}, "invalid_parameter"),
    ],
)
def test_invalid_labels_raise(data, labels, code):
    with raises_error(code):
        po.fit(MODEL, data, labels=labels)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_lower_shows_the_column_and_the_commonest_spellings(data, is_streamed):
    spellings = np.tile(["SALES ", "R&D", "Sales", "r&d", "Sales", "R&D"], len(data) // 6)
    data = data.with_columns(Department=spellings)
    data = data.lazy() if is_streamed else data
    fit = po.fit("pay_usd ~ lower(Department) + age_yrs", data)
    assert "for Sales than for R&D" in fit.sentence
    assert "lower(" not in get_chart_text(fit.build_chart()) + fit.build_document().title
    assert fit.levels().table["level"].to_list() == ["r&d", "sales"]
    fit = po.fit("pay_usd ~ age_yrs", data)
    assert fit.by("lower(Department)").sentence.startswith("Where Department is R&D,")
    assert fit.by("exact(Department)").build_document().title.endswith("by Department?")


def test_every_output_names_the_filter(data, tmp_path):
    fit = po.fit(MODEL, data, where=SALES_FILTER)
    for result in [*list_results(fit), fit.steps()]:
        assert SALES_ROWS in result.build_chart().title
        assert SALES_ROWS in result.build_chart().caption
        assert SALES_ROWS in get_table_text(result) or SALES_ROWS in result.to_markdown()
    for result in (fit, fit.by("site_cd"), fit.specifications()):
        assert result.sentence.startswith(f"Among {SALES_ROWS}, ")
        assert "Sales" in result.to_latex(table_only=True)
        assert SALES_ROWS in render_tsv(result.build_document().tables[0])
        assert SALES_ROWS in str(read_workbook(result, tmp_path)["Table 1"])
    assert SALES_ROWS in fit.build_chart("overlay", caption=False).title
    assert SALES_ROWS in fit.build_chart("overlay", title="Pay").caption
    assert SALES_ROWS in re.search("<h1.*?</h1>", read_report(fit, tmp_path))[0]


@pytest.mark.parametrize(
    ("where", "expected_text"),
    [
        ('site_cd == "s_0" | site_cd == "s_1"', "Office is Leeds or York"),
        (
            'age_yrs > 30 & (site_cd == "s_0" | member == 1)',
            "Age is above 30 and (Office is Leeds or member is 1)",
        ),
    ],
)
def test_filter_is_worded_with_labels_and_precedence(data, where, expected_text):
    fit = po.fit(MODEL, data, where=where, labels=LABELS)
    assert fit.sentence.startswith(f"Among the rows where {expected_text}, adjusted")


def test_the_fit_of_one_group_names_its_rows(data):
    group_fit = po.fit(MODEL, data, where=SALES_FILTER).by("member")[1]
    assert group_fit.sentence.startswith(f"Among {SALES_ROWS} and member is 1, ")


def test_aggregate_page_says_only_that_it_is_a_subset(data, tmp_path):
    fits = [
        po.fit(MODEL, data, where=SALES_FILTER, labels={"Department[Sales]": "Sales team"}),
        po.fit("pay_usd ~ age_yrs + member", data).by("Department")["Sales"],
    ]
    for fit in fits:
        page = read_report(fit, tmp_path, aggregates_only=True)
        assert "Among a subset of the rows" in page
        assert "Sales" not in page and "Department" not in page
        assert "Sales" in fit.sentence
    fit = po.fit(MODEL, data, labels={"name[Ada]": "The director"})
    assert "Ada" not in read_report(fit, tmp_path, aggregates_only=True)


def test_reader_tables_give_the_sentences_units_and_the_coefficient(data, tmp_path):
    fit = po.fit(MODEL, data)
    result = fit.by("Department")
    for printed_result, row_index, column, coefficient in (
        (fit, 1, "gap", fit.slope),
        (result, 0, "adjusted", result["Legal"].slope),
    ):
        table = printed_result.build_document().tables[0]
        cells = dict(zip(table.header, table.cell_rows[row_index], strict=True))
        assert float(cells[column].removesuffix("%")) == pytest.approx(
            100 * np.expm1(coefficient), abs=0.051
        )
        assert float(cells["coefficient"]) == pytest.approx(coefficient, rel=1e-3)
        assert table.note == "Each gap is in pay_usd (%), mal_1 against fem_0."
    header, first_row, *_ = read_workbook(result, tmp_path)["Values"]
    values = dict(zip(header, first_row, strict=True))
    assert values["adjusted gap (%)"] == pytest.approx(100 * np.expm1(result["Legal"].slope))
    assert values["coefficient"] == pytest.approx(result["Legal"].slope)
    assert not any("_" in heading for heading in header) and "iid" not in first_row


@pytest.mark.parametrize("formula", ["pay_usd ~ log(age_yrs) + member", MODEL])
def test_a_rescaled_value_and_the_coefficient_have_different_names(data, tmp_path, formula):
    fit = po.fit(formula, data)
    card_name = serialize_headline(fit)["cards"][-1]["name"]
    page = read_report(fit, tmp_path, aggregates_only=True)
    line_names = re.findall(r'"slope": ?"(Adjusted \w+)', page)
    assert line_names == ["Adjusted slope"]
    assert card_name in ("Adjusted difference", "Adjusted gap")


@pytest.mark.parametrize("row_count", [2, 3])
def test_a_group_too_small_for_an_interval_says_so(data, row_count):
    tiny_group = data[:row_count].with_columns(
        Department=pl.lit("Board"),
        sex_cd=pl.Series(["fem_0", "mal_1", "fem_0"][:row_count]),
        pay_usd=pl.Series([1e4, 3e5, 1.3e4][:row_count]),
    )
    result = po.fit("log(pay_usd) ~ sex_cd", pl.concat([data, tiny_group])).by("Department")
    for text in (get_table_text(result), get_chart_text(result.build_chart())):
        assert "too few rows" in text
        assert not re.search(r"\d,\d{3}(\.\d+)?%", text)
    assert "Board" not in result.sentence
    assert result.table["slope"][0] > 3


def test_rows_have_one_numbering(data, tmp_path):
    data[:8].write_csv(path := tmp_path / "pay.csv")
    fit = po.fit("pay_usd ~ age_yrs", path)
    table = next(table for table in fit.steps().build_document().tables if table.header[0] == "row")
    assert [row[0] for row in table.rows] == list(map(str, range(2, 10)))
    row_number = re.search(r"row (\d+)", fit.influence().sentence)[1]
    assert f" {row_number} " in get_chart_text(fit.build_chart("residual", top=1))


def test_compare_gives_each_unit_its_own_axis_and_decimals(data):
    fits = {
        "dollars": po.fit("pay_usd ~ sex_cd", data),
        "logs": po.fit("log(pay_usd) ~ sex_cd", data),
        "sales": po.fit("pay_usd ~ sex_cd", data, where=SALES_FILTER),
    }
    result = po.compare(fits)
    chart = result.build_chart()
    assert ["log" in panel.x_label for panel in chart.panels] == [False, True]
    assert "Department is Sales" in get_chart_text(chart) and not chart.title
    _, *cells = result.build_document().tables[0].cell_rows[1]
    assert cells[0] == f"{fits['dollars'].slope:,.0f}"
    assert float(cells[1]) == pytest.approx(fits["logs"].slope, rel=0.01)
    grams, kilograms = (po.fit("pay_usd ~ sex_cd", data, y_unit=unit) for unit in ("g", "kg"))
    assert len(po.compare({"a": grams, "b": kilograms}).build_chart().panels) == 2
    assert len(po.compare({"a": grams, "b": fits["dollars"]}).build_chart().panels) == 1


def test_warnings_use_labels(data):
    fit = po.fit("pay_usd ~ age_yrs", data, cluster="site_cd", labels=LABELS)
    assert "clusters of Office" in " ".join(serialize_headline(fit)["cautions"])


def test_command_option_gives_the_labels(data, tmp_path, capsys):
    data.write_csv(path := tmp_path / "pay.csv")
    pairs = ["pay_usd=Salary", "sex_cd[fem_0]=Women (n = 9)", "I(member == 1)=Union"]
    arguments = [argument for pair in pairs for argument in ("--labels", pair)]
    formula = "pay_usd ~ sex_cd + I(member == 1)"
    _ROOT_COMMAND(["fit", str(path), formula, *arguments], standalone_mode=False)
    printout = " ".join(capsys.readouterr().out.split())
    assert re.search(
        r"for Union, Salary is \S+ higher for mal_1 than for Women \(n = 9\)", printout
    )
