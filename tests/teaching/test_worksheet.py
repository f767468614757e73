"""Tests that redo an answer key from its printed numbers, and that check the worksheet's layout."""

import re
import shutil
import subprocess
from decimal import Decimal

import numpy as np
import pypdf
import pytest
from teaching.worksheets import (
    assert_questions_are_unbroken,
    build_worked_examples,
    build_yearly_data,
)

import partialout as po
from partialout.rendering.documents import Blank, Equation, Group, Paragraph, Table

NUMBER_PATTERN = r"-?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?"


def list_blocks(result):
    """Return the block elements of `result`, with those of its groups in place of the groups."""
    blocks = result.build_document().blocks
    return [
        child
        for block in blocks
        for child in (block.blocks if isinstance(block, Group) else [block])
    ]


def parse_number(text):
    return Decimal(text.replace(",", ""))


def read_columns(table):
    """Return the printed numbers of `table`, as arrays of `Decimal` by column symbol."""
    rows = [row for row in table.rows if row[0] != "…"]
    return {
        symbol.text: np.array([parse_number(row[index]) for row in rows])
        for index, symbol in enumerate(table.header[1:], 1)
    }


def get_last_digit_unit(values):
    return Decimal(10) ** min(value.as_tuple().exponent for value in values)


def assert_rounds_to(exact_values, printed_values):
    tolerance = get_last_digit_unit(printed_values) * Decimal("0.501")
    assert max(abs(exact_values - printed_values)) <= tolerance


def read_equation(blocks):
    """Return the intercept and coefficients of the fitted equation or line in `blocks`."""
    if equations := [block.text for block in blocks if isinstance(block, Equation)]:
        text = re.sub(r"z(_\d)?", "", equations[0].partition("=")[2])
        texts = re.findall(NUMBER_PATTERN, text.replace("- ", "-"))
    else:
        paragraph = next(block for block in blocks if isinstance(block, Paragraph))
        texts = [paragraph.text[index].text for index in (-4, -2)]
    return list(map(parse_number, texts))


def assert_key_is_reproducible(worked_example, exact_slope):
    """Redo each part of the answer key from its printed numbers, and compare with the exact fit."""
    answer_key = worked_example.answer_key()
    parts = [
        block.blocks for block in answer_key.build_document().blocks if isinstance(block, Group)
    ]
    tables = [next(block for block in part if isinstance(block, Table)) for part in parts[:3]]
    residuals = {}
    for symbol, part, table in zip("yx", parts, tables, strict=False):
        columns = read_columns(table)
        intercept, *coefficients = read_equation(part)
        controls = [values for name, values in columns.items() if name.startswith("z")]
        fitted_values = columns[f"{symbol}\u0302"]
        assert_rounds_to(
            intercept + sum(c * z for c, z in zip(coefficients, controls, strict=True)),
            fitted_values,
        )
        residuals[symbol] = columns[f"r_{symbol}"]
        assert list(columns[symbol] - fitted_values) == list(residuals[symbol])
        exact_residuals = np.array(worked_example.table[f"r_{symbol}"])
        np.testing.assert_allclose(
            residuals[symbol].astype(float),
            exact_residuals,
            rtol=0,
            atol=2e-3 * abs(exact_residuals).max(),
        )
    columns = read_columns(tables[2])
    weights = columns.pop("w", 1)
    totals = list(map(parse_number, tables[2].footer[0][-2:]))
    for symbol, products, total in zip("yx", columns.values(), totals, strict=True):
        assert_rounds_to(weights * residuals["x"] * residuals[symbol], products)
        assert tables[2].footer[0][0] == "Sum (all)" or sum(products) == total
    slope = parse_number(re.search(rf"That is \S+ / \S+ = ({NUMBER_PATTERN})", str(answer_key))[1])
    assert_rounds_to(np.array([totals[0] / totals[1]]), np.array([slope]))
    assert float(slope) == pytest.approx(exact_slope, rel=0.01)


@pytest.mark.parametrize("y_scale", [1e-7, 1e-2, 1, 1e4, 1e7])
@pytest.mark.parametrize("z_offset", [0, 2000, 2e7])
def test_answer_key_reproduces_its_tables_at_any_scale(y_scale, z_offset):
    for formula, row_count, weights in [
        ("y ~ x + z", 40, None),
        ("y ~ x + z", 8, None),
        ("y ~ x + z + u", 9, "w"),
    ]:
        fit = po.fit(
            formula, build_yearly_data(row_count, y_scale, z_offset), weights=weights, vcov="iid"
        )
        assert_key_is_reproducible(fit.steps(), fit.slope)


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("y ~ x + z", "students"),
        ("bill_depth_mm ~ bill_length_mm + year", "penguins"),
        ("body_mass_g ~ flipper_length_mm + species", "penguins"),
        ("lifeExp ~ log(gdpPercap) + year + pop", "gapminder"),
        ("pop ~ lifeExp + gdpPercap", "gapminder"),
    ],
)
def test_answer_key_reproduces_its_tables_on_bundled_data(formula, name):
    fit = po.fit(formula, po.example(name), vcov="iid")
    assert_key_is_reproducible(fit.steps(), fit.slope)


def test_years_have_no_thousands_separator():
    for formula in ("y ~ x + z", "y ~ z + x", "y ~ x | z"):
        worked_example = po.fit(formula, build_yearly_data()).steps()
        for result in (worked_example, worked_example.worksheet(), worked_example.answer_key()):
            assert not re.search(r"\b2,0[012]\d\b", str(result))
        assert re.search(r"\b20[012]\d\b", str(worked_example))


def test_worksheet_names_the_subset_and_has_no_notes():
    fit = po.fit("y ~ x + z", build_yearly_data(14), where="z > 2003")
    assert "vcov" in str(fit.steps())
    for result in (fit.steps().worksheet(), fit.steps().answer_key()):
        assert "vcov" not in str(result) and "Based only on the rows where" in str(result)


def test_each_blank_fits_its_answer():
    def list_texts(result):
        for block in list_blocks(result):
            if isinstance(block, Table):
                yield from (cell for row in block.cell_rows for cell in row)
            elif isinstance(block, Paragraph) and re.search("That is|intercept is", str(block)):
                yield from block.text

    for worked_example in build_worked_examples():
        pairs = zip(
            list_texts(worked_example.worksheet()),
            list_texts(worked_example.answer_key()),
            strict=True,
        )
        spare_counts = [
            blank.character_count - len(getattr(answer, "text", answer))
            for blank, answer in pairs
            if isinstance(blank, Blank)
        ]
        assert min(spare_counts) >= 0


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize("paper", ["a4paper", "letterpaper"])
def test_latex_worksheet_fits_its_pages(paper, tmp_path):
    for worked_example in build_worked_examples()[::2]:
        source = worked_example.worksheet().to_latex(standalone=True)
        source = source.replace("[11pt]", f"[11pt,{paper}]")
        source = source.replace("\\hrulefill\n\\end", "\\hrulefill Last\n\\end")
        (tmp_path / "a.tex").write_text(source, encoding="utf-8")
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "a.tex"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
        assert b"Overfull" not in process.stdout
        pages = pypdf.PdfReader(tmp_path / "a.pdf").pages
        assert_questions_are_unbroken([page.extract_text() for page in pages], "Last")
