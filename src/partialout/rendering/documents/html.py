"""The HTML renderer for documents and their mathematics. It needs no script, font or network."""

import html
import re
import unicodedata
from collections.abc import Sequence

from partialout.rendering.documents import model
from partialout.rendering.documents.text import to_plain_text
from partialout.rendering.numbers import typeset_minus_signs
from partialout.rendering.symbols import (
    escape_control_characters,
    is_numeric_cell,
    iter_math_tokens,
)

_ELEMENT_TEMPLATES: frozendict[type, str] = frozendict(
    {
        model.Paragraph: "<p>%s</p>",
        model.NoteBlock: '<p class="po-note">%s</p>',
        model.Strong: "<strong>%s</strong>",
        model.Code: "<code>%s</code>",
    }
)
_NESTED_MATH_TEMPLATES = frozendict(
    {
        "subscript": "<sub>%s</sub>",
        "numerator": '<span class="po-fraction"><span>%s</span>',
        # The hidden slash preserves the meaning for the clipboard and for screen readers.
        "denominator": '<span class="po-slash"> / </span><span>%s</span></span>',
    }
)


def render_html(document: model.Document, *, heading_level: int = 2) -> str:
    """Render `document` as a <div> whose title is a heading of level `heading_level`.

    `pages.read_document_css` returns the stylesheet for that element.
    """
    fragments = [_render_element(block, heading_level + 1) for block in document.blocks]
    if document.title:
        fragments.insert(0, _render_element(model.Heading(document.title), heading_level))
    # The other classes stop a notebook's MathJax from reading "$" in a name as mathematics.
    opening_tag = '<div class="po-document tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening_tag, *fragments, "</div>"])


def escape_html(text: str) -> str:
    """Escape `text` so that a browser or a notebook displays it literally."""
    # JupyterLab treats two dollar signs in one text node as math, regardless of CSS classes.
    return html.escape(escape_control_characters(text)).replace("$", "<span>$</span>")


def _render_math(text: str) -> str:
    return "".join(_render_math_token(*token) for token in iter_math_tokens(text))


def _render_math_token(kind: str, text: str) -> str:
    """Render one (`kind`, `text`) token of `iter_math_tokens` as HTML."""
    if kind in _NESTED_MATH_TEMPLATES:
        return _NESTED_MATH_TEMPLATES[kind] % _render_math(text)
    if kind == "letter":
        accent_class = {"\u0302": "po-hat", "\u0304": "po-bar"}.get(text[1:])
        if accent_class:  # Fonts misalign a combining mark on an italic letter.
            return f'<var class="{accent_class}">{text[0]}</var>'
        return f"<var>{unicodedata.normalize('NFC', text)}</var>"
    if kind == "number" and "e" in text:
        return "{}×10<sup>{}</sup>".format(*text.split("e"))
    return escape_html(text)


def _render_element(element: model.Element | model.Text, heading_level: int = 0) -> str:
    """Render a block or inline `element` as HTML. `heading_level` applies to a heading."""
    match element:
        case str():
            return escape_html(element)
        case tuple():
            return "".join(map(_render_element, element))
        case model.Heading():
            return f"<h{heading_level}>{_render_element(element.text)}</h{heading_level}>"
        case model.Math():
            return f'<span class="po-math">{_render_math(element.text)}</span>'
        case model.Equation():
            return f'<p class="po-equation">{_render_element(model.Math(element.text))}</p>'
        case model.ItemList():
            tag = "ol" if element.numbered else "ul"
            items_html = "".join(f"<li>{_render_element(item)}</li>" for item in element.items)
            return f"<{tag}>{items_html}</{tag}>"
        case model.Blank():
            return (
                '<span class="po-blank" role="img" aria-label="blank" '
                f'style="width: {element.width_em}em"></span>'
            )
        case model.AnswerLines():
            return '<div class="po-answer-line"></div>' * element.line_count
        case model.Group():
            fragments = (_render_element(block, heading_level) for block in element.blocks)
            return f'<div class="po-group">{"\n".join(fragments)}</div>'
        case model.Table():
            return _render_table(element)
    return _ELEMENT_TEMPLATES[type(element)] % _render_element(element.text)


def _render_table(table: model.Table) -> str:
    """Render `table` as a <div> that contains an HTML table and, below it, the table's note.

    The table has its caption, if any, and one <tbody> per section.
    """

    def render_row(cells: Sequence[model.Text], tag: str = "td") -> str:
        cell_elements = []
        for cell, alignment in zip(cells, table.align, strict=True):
            # Only numeric cells are kept on one line; names and headers may wrap.
            is_numeric = alignment != "l" and is_numeric_cell(cell)
            cell_html = _render_element(typeset_minus_signs(str(cell)) if is_numeric else cell)
            extra_class = (
                " po-figure"
                if is_numeric
                else " po-long"
                if re.search(r"\S{17}", to_plain_text(cell))
                else ""
            )
            cell_elements.append(f'<{tag} class="po-{alignment}{extra_class}">{cell_html}</{tag}>')
        return f"<tr>{''.join(cell_elements)}</tr>\n"

    section_fragments = [""]
    for row in table.body:
        if not isinstance(row, model.TableSection):
            section_fragments[-1] += render_row(row)
        elif row.title:
            title_html = (
                f'<th class="po-l" colspan="{len(table.header)}">{escape_html(row.title)}</th>'
            )
            section_fragments.append(f"<tr>{title_html}</tr>\n")
        else:
            section_fragments.append("")
    caption_html = f"<caption>{_render_element(table.caption)}</caption>" if table.caption else ""
    head_html = f"<thead>{render_row(table.header, 'th')}</thead>" if any(table.header) else ""
    body_html = "".join(
        f"<tbody>{section_html}</tbody>" for section_html in section_fragments if section_html
    )
    note_html = f'<p class="po-table-note">{escape_html(table.note)}</p>' if table.note else ""
    return (
        "<div "
        f'class="po-table"><table>{caption_html}{head_html}{body_html}</table>{note_html}</div>'
    )
