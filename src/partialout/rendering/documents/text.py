"""The plain-text renderer for documents: wrapped, aligned, and free of escape codes."""

import re
import shutil
import unicodedata
from copy import copy
from dataclasses import is_dataclass
from functools import cache
from typing import Any

from partialout.rendering.documents import model
from partialout.rendering.symbols import escape_control_characters, transliterate_for_encoding

MAX_LINE_WIDTH = 88
_COLUMN_SEPARATOR = "  "
# NUL cannot otherwise occur in the text, because `escape_control_characters` replaces it.
_NONBREAKING_SPACE_PLACEHOLDER = "\0"
_MAX_UNBREAKABLE_MATH_LENGTH = 30
# Spaces at which an equation must not wrap.
_UNBREAKABLE_SPACE_PATTERN = re.compile(r" (?![-−+=≈×/] )")


def render_terminal_text(
    document: model.Document, width: int | None = None, encoding: str | None = None
) -> str:
    """Render `document` as plain text wrapped to `width` columns.

    `width` defaults to the terminal's width, limited to between 40 and `MAX_LINE_WIDTH`. Characters
    that `encoding` (such as a Windows pipe's cp1252) cannot represent are transliterated.
    """
    if encoding and not encoding.lower().startswith("utf"):
        document = _transliterate_element(document, encoding)
    width = width or max(min(shutil.get_terminal_size().columns, MAX_LINE_WIDTH), 40)
    fragments = [_render_underlined_heading(document.title, "=", width)] if document.title else []
    fragments += [_render_block(block, width) for block in document.blocks]
    return "\n\n".join(fragment for fragment in fragments if fragment)


def _transliterate_element(element: Any, encoding: str) -> Any:
    """Return a copy of `element` with every nested string transliterated for `encoding`."""
    if isinstance(element, str):
        return transliterate_for_encoding(element, encoding)
    if isinstance(element, tuple | list):
        return tuple(_transliterate_element(child, encoding) for child in element)
    if is_dataclass(element):
        element = copy(element)
        vars(element).update(
            {name: _transliterate_element(child, encoding) for name, child in vars(element).items()}
        )
    return element


def to_plain_text(text: model.Text) -> str:
    """Return the inline `text` as a single line without emphasis."""
    return (
        escape_control_characters(text)
        if isinstance(text, str)
        else _render_inline(text).replace(_NONBREAKING_SPACE_PLACEHOLDER, " ")
    )


def render_tsv(table: model.Table) -> str:
    """Render `table` as tab-separated text for pasting into a spreadsheet.

    A section's title has its own row. Numbers lose their thousands separators, and text that
    would be parsed as a formula is escaped.
    """

    def format_cell(cell: model.Text, alignment: str) -> str:
        cell_text = to_plain_text(cell)
        if alignment != "l" and re.fullmatch(r"[-+]?[\d,.]+(e-?\d+)?%?", cell_text):
            return cell_text.replace(",", "")
        # A spreadsheet would evaluate a formula, and parse a parenthesized standard error as a
        # negative number.
        return f"'{cell_text}" if re.match(r'\s*[-+=@"]|\([\d,.]+\)$', cell_text) else cell_text

    # The note can hold the values' unit and the row filter, without which they would mislead.
    body_rows = [
        [row.title] if isinstance(row, model.TableSection) else row
        for row in table.body
        if row != model.TableSection()
    ]
    rows = (table.header, *body_rows, *[[table.note]] * bool(table.note))
    return "".join(
        "\t".join(map(format_cell, row, table.align, strict=False)) + "\n" for row in rows
    )


def render_plain_math(text: str) -> str:
    """Convert `text` from the notation of `Math` to one line of plain text."""
    return re.sub(
        r"\[(.*?)\]", lambda match: _parenthesize_operand(match[1]), escape_control_characters(text)
    )


def _parenthesize_operand(text: str) -> str:
    """Parenthesize `text`, a numerator or denominator, if it has a top-level binary operator."""
    depth = 0
    for index, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0 and text[index : index + 3] in (" + ", " - ", " − ", " × ", " / "):
            return f"({text})"
    return text


def _render_inline(text: model.Text) -> str:
    """Render the inline `text` as one line of plain text.

    In mathematics of at most `_MAX_UNBREAKABLE_MATH_LENGTH` characters, spaces are replaced by
    `_NONBREAKING_SPACE_PLACEHOLDER`, so that `_wrap_lines` does not break there.
    """
    if isinstance(text, tuple):
        return "".join(map(_render_inline, text))
    if isinstance(text, model.Math):
        line = render_plain_math(text.text)
        return (
            line.replace(" ", _NONBREAKING_SPACE_PLACEHOLDER)
            if len(line) <= _MAX_UNBREAKABLE_MATH_LENGTH
            else line
        )
    return escape_control_characters(text if isinstance(text, str) else text.text)


def _render_block(block: model.Element, width: int) -> str:
    """Render one `block` element as text wrapped to `width` columns."""
    match block:
        case model.Heading():
            return _render_underlined_heading(block.text, "-", width)
        case model.Paragraph():
            return _wrap_lines(_render_inline(block.text), width)
        case model.NoteBlock():
            return _wrap_lines(_render_inline(block.text), width, "Note: ", " " * 6)
        case model.Equation():
            line = _UNBREAKABLE_SPACE_PATTERN.sub(
                _NONBREAKING_SPACE_PLACEHOLDER, render_plain_math(block.text)
            )
            return _wrap_lines(line, width, " " * 4, " " * 8)
        case model.ItemList():
            return "\n".join(
                _wrap_lines(_render_inline(item), width, list_marker, " " * len(list_marker))
                for item_number, item in enumerate(block.items, 1)
                for list_marker in [f"{item_number:>2}. " if block.numbered else "  - "]
            )
        case model.AnswerLines():
            return "\n\n".join(["_" * width] * block.line_count)
        case model.Group():
            return "\n\n".join(_render_block(child, width) for child in block.blocks)
        case model.Table():
            caption_fragments = (
                [_wrap_lines(_render_inline(block.caption), width)] if block.caption else []
            )
            note_fragments = (
                [
                    _wrap_lines(
                        escape_control_characters(block.note),
                        width,
                        _COLUMN_SEPARATOR,
                        _COLUMN_SEPARATOR,
                    )
                ]
                if block.note
                else []
            )
            return "\n\n".join(
                [*caption_fragments, *_render_table_parts(block, width), *note_fragments]
            )


def _measure_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies.

    A combining mark occupies none, a wide East Asian character two, and any other character one.
    """
    return len(text) if text.isascii() else sum(map(_measure_character_width, text))


@cache
def _measure_character_width(character: str) -> int:
    return (
        0
        if unicodedata.combining(character)
        else 2
        if unicodedata.east_asian_width(character) in "WF"
        else 1
    )


def _wrap_lines(
    text: str, width: int, first_prefix: str = "", continuation_prefix: str = ""
) -> str:
    """Wrap `text` at spaces to `width` display columns. A longer word is not broken.

    The first line starts with `first_prefix`, and the others with `continuation_prefix`.
    Nonbreaking space placeholders become spaces.
    """
    first_word, *words = text.split(" ")
    lines = [first_prefix + first_word]
    line_width = _measure_display_width(first_prefix + first_word)
    for word in words:
        if (line_width := line_width + 1 + _measure_display_width(word)) > width:
            lines.append(continuation_prefix + word)
            line_width = _measure_display_width(lines[-1])
        else:
            lines[-1] += f" {word}"
    return "\n".join(line.rstrip() for line in lines).replace(_NONBREAKING_SPACE_PLACEHOLDER, " ")


def _render_underlined_heading(text: model.Text, underline_character: str, width: int) -> str:
    wrapped_text = _wrap_lines(_render_inline(text), width)
    underline_width = max(map(_measure_display_width, wrapped_text.split("\n")))
    return f"{wrapped_text}\n{underline_character * underline_width}"


def _render_table_parts(table: model.Table, width: int) -> list[str]:
    """Render `table`, split by columns into parts that fit in `width` display columns.

    Each part repeats the first column and has at least one other, even if it is then too wide.
    """
    cell_texts_by_row = [
        [to_plain_text(cell) for cell in row] for row in (table.header, *table.cell_rows)
    ]
    column_widths = [
        max(map(_measure_display_width, column)) for column in zip(*cell_texts_by_row, strict=True)
    ]
    column_groups = [[0]]
    for column in range(1, len(column_widths)):
        required_width = sum(
            column_widths[column_index] + len(_COLUMN_SEPARATOR)
            for column_index in (*column_groups[-1], column)
        )
        if required_width > width and len(column_groups[-1]) > 1:
            column_groups.append([0])
        column_groups[-1].append(column)

    padded_rows = [
        list(map(_pad_cell, row, column_widths, table.align, strict=False))
        for row in cell_texts_by_row
    ]

    def render_columns(column_indices: list[int]) -> str:
        rule_line = _COLUMN_SEPARATOR + "-" * (
            sum(
                column_widths[column_index] + len(_COLUMN_SEPARATOR)
                for column_index in column_indices
            )
            - len(_COLUMN_SEPARATOR)
        )
        row_lines = (
            (
                _COLUMN_SEPARATOR
                + _COLUMN_SEPARATOR.join([row[column_index] for column_index in column_indices])
            ).rstrip()
            for row in padded_rows
        )
        header_line = next(row_lines)
        lines = [header_line, rule_line] if header_line else []
        has_footer = any(
            row[column_index]
            for row in table.footer
            for column_index in column_indices[1:] or column_indices
        )
        for row in table.body if has_footer else table.rows:
            if not isinstance(row, model.TableSection):
                lines.append(next(row_lines))
                continue
            lines += [] if lines[-1:] == [rule_line] else [rule_line]
            lines += [_COLUMN_SEPARATOR + escape_control_characters(row.title)] if row.title else []
        return "\n".join(lines)

    return [render_columns(column_indices) for column_indices in column_groups]


def _pad_cell(cell: str, width: int, alignment: str) -> str:
    """Pad `cell` with spaces to `width` display columns. `alignment` is "l", "c" or "r"."""
    padding = " " * (width - _measure_display_width(cell))
    left_padding_width = {"l": 0, "c": len(padding) // 2, "r": len(padding)}[alignment]
    return padding[:left_padding_width] + cell + padding[left_padding_width:]
