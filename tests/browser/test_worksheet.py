"""Browser tests of the worksheet's page and of its PDF."""

import io

import pypdf
import pytest
from teaching.worksheets import assert_questions_are_unbroken, build_worked_examples

PAGE_MARGINS = dict.fromkeys(["top", "right", "bottom", "left"], "1cm")


@pytest.fixture(scope="module")
def worksheet_paths(tmp_path_factory):
    """A (worksheet path, answer key path) pair for each worked example."""
    directory, path_pairs = tmp_path_factory.mktemp("worksheets"), []
    for index, example in enumerate(build_worked_examples()):
        paths = directory / f"worksheet_{index}.html", directory / f"key_{index}.html"
        for path, result in zip(paths, (example.worksheet(), example.answer_key()), strict=True):
            path.write_text(result.to_html(), encoding="utf-8")
        path_pairs.append(paths)
    return path_pairs


def test_pdf_has_no_empty_page_and_no_broken_question(open_page, worksheet_paths):
    for worksheet_path, _ in worksheet_paths:
        page = open_page(worksheet_path)
        page.add_style_tag(content=".po-answer-line:last-child::after { content: 'Last'; }")
        for paper in ("A4", "Letter"):
            pages = pypdf.PdfReader(io.BytesIO(page.pdf(format=paper, margin=PAGE_MARGINS))).pages
            assert_questions_are_unbroken([pdf_page.extract_text() for pdf_page in pages], "Last")


def test_blanks_are_wider_than_their_answers(open_page_in_each_browser, worksheet_paths):
    def measure_cells(path):
        """Return the width of each table cell's content, and whether that content is a blank."""
        page = open_page_in_each_browser(path, viewport={"width": 390, "height": 844})
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.set_viewport_size({"width": 794, "height": 1123})  # A4 in CSS pixels.
        return page.eval_on_selector_all(
            "td",
            """cells => cells.map(cell => {
                const range = new Range();
                range.selectNodeContents(cell);
                return [range.getBoundingClientRect().width, cell.matches(":has(.po-blank)")];
            })""",
        )

    cell_pairs = zip(*map(measure_cells, worksheet_paths[1]), strict=True)
    width_ratios = [
        blank_width / answer_width
        for (blank_width, is_blank), (answer_width, _) in cell_pairs
        if is_blank
    ]
    assert len(width_ratios) == 60 and min(width_ratios) > 1.3
