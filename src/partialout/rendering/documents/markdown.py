"""The Markdown renderer for documents, with pipe tables and LaTeX math in dollar signs."""

import re
from collections.abc import Sequence

from partialout.rendering.documents import latex, model
from partialout.rendering.symbols import escape_control_characters

# An underscore inside a word is not markup, so bill_depth_mm is not escaped. Some parsers treat \[
# as math, so an interval's brackets, which cannot form a link, are not escaped either.
_MARKUP_PATTERN = re.compile(
    r"(?P<interval>\[[-−+\d∞.,e%$ ]+, [-−+\d∞.,e%$]+\](?![(:]))"
    r"|[\\`*\[\]|$#{}&<>~]|(?<![^\W_])_|_(?![^\W_])"
)
_LIST_MARKER_PATTERN = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+](?: |$)|--))")
# Not every dialect supports a backslash before these characters, but all support entities.
_HTML_ENTITIES = frozendict(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "~": "&#126;", "[": "&#91;", "]": "&#93;"}
)
_ALIGNMENT_MARKERS = frozendict({"l": ":--", "c": ":-:", "r": "--:"})


def render_markdown(document: model.Document) -> str:
    """Render `document` as Markdown, with its title as a second-level heading."""
    title_fragments = [f"## {escape_markdown(document.title)}"] if document.title else []
    return (
        "\n\n".join(
            fragment
            for fragment in (*title_fragments, *map(_render_element, document.blocks))
            if fragment
        )
        + "\n"
    )


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown displays it literally."""
    return _MARKUP_PATTERN.sub(_escape_match, escape_control_characters(text))


def _escape_match(match: re.Match[str]) -> str:
    """Return the escaped form of a `match` of `_MARKUP_PATTERN`."""
    if match["interval"]:
        return match[0].replace("$", r"\$")
    return _HTML_ENTITIES.get(match[0], f"\\{match[0]}")


def _render_at_line_start(text: model.Text) -> str:
    """Render `text` so that, at the start of a line, it is not parsed as a list, rule or code."""
    return _LIST_MARKER_PATTERN.sub(r"\1\\", _render_element(text).lstrip())


def _render_element(element: model.Element | model.Text) -> str:
    """Render a block or inline `element` as Markdown."""
    match element:
        case str():
            return escape_markdown(element)
        case tuple():
            return "".join(map(_render_element, element))
        case model.Strong():  # Emphasis markers must not enclose leading or trailing spaces.
            return re.sub(r"\S(.*\S)?", r"**\g<0>**", escape_markdown(element.text))
        case model.Code():
            return (
                escape_markdown(element.text)
                if "`" in element.text
                else f"`{escape_control_characters(element.text)}`"
            )
        case model.Math():
            return f"${latex.render_latex_math(element.text).strip()}$"
        case model.Equation():
            return f"${_render_element(model.Math(element.text))}$"
        case model.Heading():
            return f"### {_render_element(element.text)}"
        case model.Paragraph():
            return _render_at_line_start(element.text)
        case model.NoteBlock():
            return f"> **Note.** {_render_element(element.text)}"
        case model.ItemList():
            return "\n".join(
                f"{f'{item_number}.' if element.numbered else '-'} {_render_at_line_start(item)}"
                for item_number, item in enumerate(element.items, 1)
            )
        case model.Blank():
            return escape_markdown(element.text)
        case model.AnswerLines():
            return "\n\n".join([escape_markdown("_" * 60)] * element.line_count)
        case model.Group():
            return "\n\n".join(map(_render_element, element.blocks))
        case model.Table():
            delimiter_row = (
                f"| {' | '.join(_ALIGNMENT_MARKERS[alignment] for alignment in element.align)} |"
            )
            # A pipe table has no horizontal rules, so only a section's title is rendered.
            empty_cells = [""] * (len(element.header) - 1)
            row_lines = [
                _render_table_row(
                    [model.Strong(row.title), *empty_cells]
                    if isinstance(row, model.TableSection)
                    else row
                )
                for row in element.body
                if row != model.TableSection()
            ]
            pipe_table = "\n".join([_render_table_row(element.header), delimiter_row, *row_lines])
            return "\n\n".join(
                filter(
                    None,
                    (
                        _render_at_line_start(element.caption),
                        pipe_table,
                        _render_at_line_start(element.note),
                    ),
                )
            )


def _render_table_row(cells: Sequence[model.Text]) -> str:
    # An unescaped pipe ends the cell, even in a code span.
    rendered_cells = (re.sub(r"(?<!\\)\|", r"\|", _render_element(cell)) for cell in cells)
    return f"| {' | '.join(rendered_cells)} |"
