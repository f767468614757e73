"""Tests of the export methods that results inherit from `Printable` and `Plottable`."""

import io
import json
import math
import shutil
import subprocess
from contextlib import redirect_stdout
from dataclasses import dataclass

import openpyxl
import pytest
from rendering import example_charts

import partialout as po
from partialout.rendering.documents import Document, Paragraph, Table, TableSection
from partialout.rendering.plottable import Plottable


@dataclass(frozen=True, repr=False)
class RegressionTableResult(Plottable):
    """A result with a journal-style regression table and a two-panel chart."""

    table: object
    ci: tuple[float, float] = (0.5, math.inf)
    _hidden: int = 1
    _json_keys = ("ci", "sentence")

    @property
    def sentence(self) -> str:
        return "It is [0.5, 2], not [this](that)."

    @property
    def unexported_property(self) -> object:
        raise AssertionError("Exports must not evaluate attributes outside _json_keys.")

    def build_document(self):
        rows = [["=1+1", "-1.50**", "1,200"], ["", "(0.21)", "5%"], TableSection("Controls")]
        primary_table = Table(
            ["", "(1)", "2020"], [*rows, ["007", "✓", ""]], "lcc", note="A & B.", is_primary=True
        )
        return Document("Title", [Table(["a"], [["b"]]), Paragraph(self.sentence), primary_table])

    def build_chart(self):
        return example_charts.make_specification_curve_chart()


@pytest.fixture(params=["pandas", "polars"])
def result(request):
    columns = {"name": ["=A1", "1.10"], "slope": [1 / 3, math.nan], "n": [1, 2]}
    return RegressionTableResult(__import__(request.param).DataFrame(columns))


def test_to_dict_is_strict_json(result):
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == {
        "ci": [0.5, "Infinity"],
        "sentence": result.sentence,
        "table": [{"name": "=A1", "slope": 1 / 3, "n": 1}, {"name": "1.10", "slope": None, "n": 2}],
    }


def test_workbook_preserves_cell_types(result, tmp_path):
    result.to_excel(tmp_path / "a.xlsx")
    primary_sheet, _, values_sheet = openpyxl.load_workbook(tmp_path / "a.xlsx")
    title, sentence, _, *rows = (row[:3] for row in primary_sheet.values)
    assert (title[0], sentence[0]) == ("Title", result.sentence)
    assert [rows[0][1:], rows[1], rows[2][1:]] == [
        ("(1)", "2020"),
        ("=1+1", -1.5, 1200),
        (0.21, 0.05),
    ]
    assert primary_sheet["A8"].value == "007" and primary_sheet["B5"].number_format.startswith(
        '0.00"**"'
    )
    assert primary_sheet["A5"].data_type == values_sheet["A2"].data_type == "s"
    assert values_sheet["B2"].value == pytest.approx(1 / 3, rel=1e-15)


def test_fit_workbook_stores_formula_like_names_as_text(tmp_path):
    data = po.example("students").rename({"y": "=1+1"})
    fit = po.fit(data=data, y="=1+1", x="x", controls="z")
    fit.to_excel(tmp_path / "a.xlsx")
    title, sentence = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"][:2]
    assert (title.value, sentence.value) == ("Slope of =1+1 on x", fit.sentence)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_table_only_latex_compiles_inside_a_float(tmp_path):
    table_latex = RegressionTableResult(None).to_latex(table_only=True)
    assert (
        table_latex.count(r"\begin") == 1 and "{lcc}" in table_latex and "It is" not in table_latex
    )
    (tmp_path / "t.tex").write_text(table_latex, encoding="utf-8")
    (tmp_path / "a.tex").write_text(
        r"\documentclass{article}\usepackage{amsmath,booktabs}"
        r"\begin{document}\begin{table}\input{t}\end{table}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_every_format_has_the_sections_and_the_note():
    result = RegressionTableResult(None)
    for output in (str(result), result.to_markdown(), result.to_latex(), result.to_html()):
        assert output.index("0.21") < output.index("Controls") < output.rindex(" B.")


def test_markdown_does_not_escape_interval_brackets():
    output = RegressionTableResult(None).to_markdown()
    assert "[0.5, 2]" in output and "\\[" not in output and "[this]" not in output


def test_plot_applies_text_overrides():
    figure = RegressionTableResult(None).plot(title="T", x_label="X", y_label="Y", caption="Mine")
    assert [text.get_text() for text in figure.texts] == ["T", "Mine"]
    assert [(ax.get_xlabel(), ax.get_ylabel()) for ax in figure.axes] == [("", "Y"), ("X", "")]


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_printing_transliterates_for_non_unicode_encodings(encoding):
    steps = po.fit("y ~ x + z", po.example("students")).steps()
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as stream:
        print(steps, flush=True)
    printed_text = stream.buffer.getvalue().decode(encoding)
    assert "y_hat" in printed_text and "\\u" not in printed_text


def test_to_dict_is_equal_for_arrow_and_polars_input():
    data = po.example("statecrime")
    polars_fit, arrow_fit = (
        po.fit("murder ~ poverty + urban", frame) for frame in (data, data.to_arrow())
    )
    arrow_rows, expected_rows = (
        fit.decompose().to_dict()["table"] for fit in (arrow_fit, polars_fit)
    )
    assert len(arrow_rows) == len(expected_rows) > 0
    assert all(
        row == pytest.approx(expected_row)
        for row, expected_row in zip(arrow_rows, expected_rows, strict=True)
    )


def test_workbook_prints_one_page_wide_with_a_wrapped_note(tmp_path):
    fit = po.fit("y ~ x + z", po.example("students"), where="x > 0")
    fit.to_excel(tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert sheet.sheet_properties.pageSetUpPr.fitToPage and sheet.page_setup.fitToHeight == 0
    [note] = [cell for cell in sheet["A"] if str(cell.value).startswith("Based only on")]
    assert note.alignment.wrap_text and note.coordinate in sheet.merged_cells
