"""The LaTeX renderer for documents. Its output needs only pdflatex, amsmath and booktabs."""

import itertools
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from partialout.rendering.documents import model
from partialout.rendering.documents.text import to_plain_text
from partialout.rendering.symbols import (
    escape_control_characters,
    is_numeric_cell,
    iter_math_tokens,
)

_PREAMBLE = r"""\documentclass[11pt]{article}
\usepackage{amsmath,booktabs}
\addtolength{\textwidth}{3cm}\addtolength{\oddsidemargin}{-1.5cm}
\addtolength{\textheight}{3cm}\addtolength{\topmargin}{-1.5cm}
\setlength{\parindent}{0pt}\setlength{\parskip}{1ex}
\begin{document}\sloppy"""
_ELEMENT_TEMPLATES: frozendict[type, str] = frozendict(
    {
        model.Heading: r"\subsection*{%s}",
        model.Paragraph: "%s",
        model.NoteBlock: "\\begin{quote}\n\\small\\textbf{Note.} %s\n\\end{quote}",
        model.Strong: r"\textbf{%s}",
        model.Code: r"\texttt{%s}",
    }
)
_NESTED_MATH_TEMPLATES = frozendict(
    {"subscript": "_{%s}", "numerator": r"\frac{%s}", "denominator": "{%s}"}
)
_MAX_ROWS_PER_PAGE = 36  # A tabular cannot break across pages, so long tables are split.

_TEXT_ESCAPES = frozendict(
    {
        **{sign: f"\\{sign}" for sign in "#$%&{}"},
        # These glyphs come from fonts that every installation has as outlines.
        **{sign: rf"\texttt{{\char{ord(sign)}}}" for sign in '"`'},
        "$": r"{\upshape\char36}",
        "_": r"\_",
        "\\": r"\textbackslash{}",
        "^": r"\^{}",
        "~": r"\ensuremath{\sim}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # Without braces, these would be parsed as arguments of a preceding line break.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "\N{NO-BREAK SPACE}": "~",
        "²": r"\textsuperscript{2}",
        "³": r"\textsuperscript{3}",
        **{f"{chr(0x2080 + digit)}": rf"\textsubscript{{{digit}}}" for digit in range(10)},
    }
)
_SYMBOL_COMMAND_NAMES = r"\times \cdot \pm \approx \neq \leq \geq \infty \to \surd \mu \dots \vdots"
_SYMBOL_COMMANDS = frozendict(
    {
        **dict(zip("×·±≈≠≤≥∞→√µ…⋮", _SYMBOL_COMMAND_NAMES.split(), strict=True)),
        "−": "-",
        "✓": r"\surd",
        "′": "{}'",
        "°": r"{}^\circ",
        **{
            letter: "\\" + unicodedata.name(letter).split()[-1].lower()
            for letter in "αβγδεζηθικμνξπρστυφχψω"
        },
        **{letter: "\\" + unicodedata.name(letter).split()[-1].title() for letter in "ΓΔΘΞΠΣΦΨΩ"},
        "λ": r"\lambda",
        "Λ": r"\Lambda",
    }
)
_MATH_ESCAPES = frozendict(
    {**_SYMBOL_COMMANDS, "Σ": r"\sum", "²": "^{2}", "³": "^{3}", "|": r"\vert", "%": r"\%"}
)
_MATH_ACCENT_COMMANDS = frozendict({"\u0302": r"\hat", "\u0304": r"\bar", "\u0303": r"\tilde"})
_TEXT_ACCENT_COMMANDS = frozendict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
_DEFAULT_FONT_CHARACTERS = "ßæÆœŒøØłŁı–—‘’“”¡¿£€¥§©"
_T1_FONT_CHARACTERS = "ąĄęĘįĮųŲðÐþÞđĐ«»„"


def render_latex(document: model.Document, *, standalone: bool = False) -> str:
    """Render `document` as a LaTeX fragment or, if `standalone`, as a complete source file."""
    title_fragments = [rf"\section*{{{escape_latex(document.title)}}}"] if document.title else []
    body = "\n\n".join(
        fragment
        for fragment in (*title_fragments, *map(_render_element, document.blocks))
        if fragment
    )
    return add_latex_preamble(body, standalone=standalone)


def add_latex_preamble(body: str, *, standalone: bool) -> str:
    """Return `body` as a complete source file if `standalone`.

    Otherwise return it with a leading comment that names the required packages.
    """
    if standalone:
        return f"{_PREAMBLE}\n\n{body}\n\n\\end{{document}}\n"
    return f"% Needs the packages amsmath and booktabs.\n{body}\n"


def escape_latex(text: str) -> str:
    """Escape `text` so that LaTeX prints it literally.

    Characters that pdflatex cannot typeset are wrapped in a conditional: XeLaTeX and LuaLaTeX print
    them, and pdflatex prints their code points instead.
    """
    fragments = []
    normalized_text = unicodedata.normalize("NFC", escape_control_characters(text))
    for is_supported, character_run in itertools.groupby(
        normalized_text, lambda character: _escape_character(character) is not None
    ):
        if is_supported:
            fragments += [_escape_character(character) or "" for character in character_run]
        else:
            # pdflatex would fail on these characters; XeLaTeX and LuaLaTeX support them.
            unsupported_text = "".join(character_run)
            code_points = " ".join(f"U+{ord(character):04X}" for character in unsupported_text)
            fragments.append(
                rf"\ifdefined\Umathchar {unsupported_text}\else{{[{code_points}]}}\fi{{}}"
            )
    return "".join(fragments).replace("--", "-{}-").replace("--", "-{}-")


def _escape_character(character: str) -> str | None:
    """Return the LaTeX source of `character`, or None if pdflatex cannot typeset it."""
    if character in _TEXT_ESCAPES:
        return _TEXT_ESCAPES[character]
    if character.isascii() or character in _DEFAULT_FONT_CHARACTERS:
        return character
    if character in _T1_FONT_CHARACTERS:
        return rf"{{\fontencoding{{T1}}\selectfont {character}}}"
    if character in _SYMBOL_COMMANDS:
        return rf"\ensuremath{{{_SYMBOL_COMMANDS[character]}}}"
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if not (
        letter.isascii()
        and letter.isalpha()
        and all(accent in _TEXT_ACCENT_COMMANDS for accent in accents)
    ):
        return None
    for accent in accents:
        letter = f"\\{_TEXT_ACCENT_COMMANDS[accent]}{{{letter}}}"
    return letter


def render_latex_math(text: str) -> str:
    """Convert `text` from the notation of `Math` to LaTeX, without enclosing dollar signs."""
    return "".join(itertools.starmap(_render_math_token, iter_math_tokens(text)))


def _render_math_token(kind: str, text: str) -> str:
    """Render one (`kind`, `text`) token of `iter_math_tokens` as LaTeX."""
    if kind in _NESTED_MATH_TEMPLATES:
        return _NESTED_MATH_TEMPLATES[kind] % render_latex_math(text)
    if kind == "number":
        mantissa, _, exponent = text.replace(",", "{,}").replace("−", "-").partition("e")
        return rf"{mantissa}{{\times}}10^{{{exponent}}}" if exponent else mantissa
    if kind == "word":
        return rf"\operatorname{{{text}}}"
    if kind == "letter" and text[1:] in _MATH_ACCENT_COMMANDS:
        return f"{_MATH_ACCENT_COMMANDS[text[1:]]}{{{text[0]}}}"
    if text in _MATH_ESCAPES:
        return _MATH_ESCAPES[text] + (" " if _MATH_ESCAPES[text][-1].isalpha() else "")
    if text in "<>":
        return f"{text} "  # The space stops Markdown from parsing an HTML tag.
    return (
        text if text.isascii() and text not in "\\{}$&#^_~`" else rf"\text{{{escape_latex(text)}}}"
    )


def _render_element(element: model.Element | model.Text) -> str:
    """Render a block or inline `element` as LaTeX."""
    match element:
        case str():
            return escape_latex(element)
        case tuple():
            return "".join(map(_render_element, element))
        case model.Math():
            return f"${render_latex_math(element.text)}$"
        case model.Equation():
            # Inline math is used because display math cannot break across lines.
            return _render_environment(
                "center", rf"$\displaystyle {render_latex_math(element.text)}$"
            )
        case model.ItemList():
            item_lines = [rf"\item {_render_element(item)}" for item in element.items]
            return _render_environment(
                "enumerate" if element.numbered else "itemize", *item_lines
            ) * bool(item_lines)
        case model.Blank():  # The strut makes the line tall enough for handwriting.
            return rf"\rule{{0pt}}{{1.5em}}\rule[-2pt]{{{element.width_em}em}}{{0.4pt}}"
        case model.AnswerLines():
            return "\n\n".join([r"\noindent\rule{0pt}{1.5em}\hrulefill"] * element.line_count)
        case model.Group():
            body = "\n\n".join(map(_render_element, element.blocks))
            options = r"[t]{\linewidth}\setlength{\parskip}{1ex}"
            return f"\\medskip\\noindent\\begin{{minipage}}{options}\n{body}\n\\end{{minipage}}"
        case model.Table():
            return _render_table(element)
    return _ELEMENT_TEMPLATES[type(element)] % _render_element(element.text)


def _render_environment(name: str, *lines: str) -> str:
    return "\n".join([rf"\begin{{{name}}}", *lines, rf"\end{{{name}}}"])


def _render_table(table: model.Table) -> str:
    """Render `table` with its caption, split into tabulars of at most `_MAX_ROWS_PER_PAGE` rows."""
    fragments = [_render_element(table.caption)] if table.caption else []
    for first_row_index in range(0, max(len(table.rows), 1), _MAX_ROWS_PER_PAGE):
        page_table = replace(
            table, rows=table.rows[first_row_index : first_row_index + _MAX_ROWS_PER_PAGE]
        )
        if first_row_index + _MAX_ROWS_PER_PAGE < len(table.rows):
            page_table = replace(page_table, footer=(), note="")
        fragments.append(_render_environment("center", rf"\small{render_tabular(page_table)}"))
    return "\n\n".join(fragments)


def render_tabular(table: model.Table) -> str:
    """Render `table` as one booktabs tabular that includes the note but not the caption."""

    def render_row(cells: Sequence[model.Text]) -> str:
        rendered_cells = (
            _render_numeric_cell(str(cell))
            if alignment != "l" and is_numeric_cell(cell)
            else _render_element(cell)
            for cell, alignment in zip(cells, table.align, strict=True)
        )
        # The braces stop a leading parenthesis from being parsed as the preceding rule's argument.
        line = " & ".join(rendered_cells)
        return ("{}" if line.startswith("(") else "") + line + r" \\"

    def render_spanning_row(content: str) -> str:
        return rf"\multicolumn{{{len(table.header)}}}{{l}}{{{content}}} \\"

    lines = [r"\toprule", *([render_row(table.header), r"\midrule"] if any(table.header) else [])]
    for row in table.body:
        if not isinstance(row, model.TableSection):
            lines.append(render_row(row))
            continue
        lines += [] if lines[-1].endswith("rule") else [r"\midrule"]
        lines += [render_spanning_row(rf"\emph{{{escape_latex(row.title)}}}")] if row.title else []
    # A paragraph column needs the table's width, so the note is wrapped by character count.
    columns = zip(table.header, *table.cell_rows, strict=True)
    table_width = sum(max(len(to_plain_text(cell)) for cell in column) + 2 for column in columns)
    note_lines = textwrap.wrap(table.note, max(table_width, 45), break_on_hyphens=False)
    lines += [
        r"\bottomrule",
        *(render_spanning_row(rf"\footnotesize {escape_latex(line)}") for line in note_lines),
    ]
    return "\n".join([rf"\begin{{tabular}}{{{table.align}}}", *lines, r"\end{tabular}"])


def _render_numeric_cell(cell: str) -> str:
    """Render `cell` in math mode, with zero-width significance stars to keep digits aligned."""
    number_text = cell.rstrip("*")
    stars = cell[len(number_text) :]
    return f"${render_latex_math(number_text)}$" + (rf"\rlap{{$^{{{stars}}}$}}" if stars else "")
