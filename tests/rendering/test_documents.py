"""Tests of text escaping in each document renderer, and of number formatting."""

import html
import math
import re
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from partialout.rendering import numbers
from partialout.rendering.documents import (
    Code,
    Document,
    Equation,
    Heading,
    ItemList,
    NoteBlock,
    Paragraph,
    Printable,
    Strong,
    Table,
    text,
)

MARKUP_NAMES = [
    "</script><b>bold</b> &amp;",
    "cost_$ and $2 {50%} #1 ^~\\input{x}",
    "[link](x) *star* _under_ `tick` a|b",
    "1. first",
    "- dash--dash",
    "[0, 5)",
    'Zoë’s "größe" ą ≥ β µ',
    "身長",
]


class ExampleResult(Printable):
    """A result whose document contains each of `names` in every kind of element."""

    def __init__(self, *names):
        self.names = names

    def build_document(self):
        blocks = []
        for name in self.names:
            blocks += [
                Heading(name),
                Paragraph(name),
                Paragraph("See ", Strong(name), " and ", Code(name), " here."),
                Equation("ŷ = -1.5e-8 × [Σr_x²] / [2e-9]"),
                Table([name, "n"], [[name, "-1,200"], [name, "<0.001"]], footer=[[name, "5%"]]),
                ItemList([name]),
                NoteBlock(name),
            ]
        return Document("Title", blocks)


EXPECTED_OCCURRENCE_COUNT = 10


def extract_visible_text(page):
    return html.unescape(re.sub(r"<[^>]*>", "", page))


@pytest.mark.parametrize("name", MARKUP_NAMES)
def test_markup_in_names_is_rendered_literally(name):
    result: Printable = ExampleResult(name)
    assert (
        text.render_terminal_text(result.build_document(), width=300).count(name)
        == EXPECTED_OCCURRENCE_COUNT
    )
    assert (
        extract_visible_text(result.to_html().partition("<body>")[2]).count(name)
        == EXPECTED_OCCURRENCE_COUNT
    )
    markdown_html = MarkdownIt("commonmark").enable("table").render(result.to_markdown())
    assert extract_visible_text(markdown_html).count(name) == EXPECTED_OCCURRENCE_COUNT


def test_html_has_no_script_and_no_url():
    for page in (
        ExampleResult(*MARKUP_NAMES).to_html(),
        ExampleResult(*MARKUP_NAMES)._repr_html_(),
    ):
        assert "<script" not in page
        assert "http:" not in page and "https:" not in page


def test_control_characters_are_escaped():
    result = ExampleResult("a\x1b[2Jb\x07\x9b\u202e\r\nc")
    for output in (str(result), result.to_markdown(), result.to_latex(), result.to_html()):
        assert not set(output) & set("\x1b\x07\x9b\u202e\r")
    assert r"a\x1b[2Jb\x07\x9b\u202e c" in str(result)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_compiles(tmp_path):
    source = ExampleResult(*MARKUP_NAMES, "(Intercept)", "*", "£5 €6 «x» ñ ř ő").to_latex(
        standalone=True
    )
    (tmp_path / "a.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout[-1500:]


def test_text_wraps_and_wide_tables_repeat_their_first_column():
    table = Table(["row", *(f"column {i}" for i in range(12))], [["A", *["1.5"] * 12]])
    equation = Equation("y = 1" + " + 2.5z" * 30)
    lines = text.render_terminal_text(
        Document("", [Paragraph("word " * 50), equation, table]), 50
    ).splitlines()
    assert max(map(len, lines)) <= 50
    assert sum(line.startswith("  A ") for line in lines) == 3
    assert not any(line.endswith("+") for line in lines)


def test_columns_align_with_combining_and_wide_characters():
    table = Table(["a", "b"], [["x̂", "1"], ["身長", "2"]])
    assert text.render_terminal_text(Document("", [table])).splitlines()[2:] == [
        "  x̂     1",
        "  身長  2",
    ]


def test_plain_text_fraction_parenthesizes_operands():
    assert text.render_plain_math("[a + b] / [n - 2]") == "(a + b) / (n - 2)"
    assert text.render_plain_math("[Σ(a + b)] / [n]") == "Σ(a + b) / n"


def test_documents_import_loads_no_rendering_library():
    code = (
        "import sys, partialout.rendering.documents;"
        "assert not {'jinja2', 'rich', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(2.0, "2"), (0.199894, "0.1999"), (-12345.6, "-12,346"), (9.99996, "10"), (1.5e-8, "1.5e-8"),
     (1.23456e15, "1.235e15"), (-0.0, "0"), (math.nan, "n/a"), (-math.inf, "-∞")],
)  # fmt: skip
def test_format_number_matches_expected_text(value, expected):
    assert numbers.format_number(value) == expected


@pytest.mark.parametrize("exponent", range(-8, 16))
def test_format_number_keeps_four_digits_at_every_scale(exponent):
    value = -1.23456 * 10.0**exponent
    assert float(numbers.format_number(value).replace(",", "")) == pytest.approx(value, rel=5e-4)


def test_rounding_preserves_thresholds_and_distinct_bounds():
    assert numbers.format_p_value(0.04999) == "0.0499"
    assert numbers.format_p_value(1e-30, with_prefix=True) == "p < 0.001"
    assert [numbers.format_percent(share) for share in (1, 0.99999, 0.2943, 1e-7, 0)] == [
        "100%", ">99.9%", "29.4%", "<0.01%", "0%",
    ]  # fmt: skip
    assert numbers.format_interval(1.00001, 1.00002) == "[1.00001, 1.00002]"
    assert numbers.format_number_column([5, 2.5, -1e-17]) == ["5.0", "2.5", "0.0"]
