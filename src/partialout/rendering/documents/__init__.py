"""Documents, described as plain data and rendered in any format.

`model` defines the elements. `text`, `markdown`, `latex`, `html` and `excel` each render one
format, and `serialization` converts results to JSON values. A result supports all formats by
subclassing `printable.Printable`.
"""

from partialout.rendering.documents.printable import Printable
lazy from partialout.rendering.documents.model import (
    AnswerLines,
    Blank,
    Code,
    Document,
    Element,
    Equation,
    Group,
    Heading,
    Inline,
    ItemList,
    Math,
    NoteBlock,
    Paragraph,
    Strong,
    Table,
    TableSection,
    Text,
)
lazy from partialout.rendering.symbols import escape_control_characters

__all__ = [
    "AnswerLines",
    "Blank",
    "Code",
    "Document",
    "Element",
    "Equation",
    "Group",
    "Heading",
    "Inline",
    "ItemList",
    "Math",
    "NoteBlock",
    "Paragraph",
    "Printable",
    "Strong",
    "Table",
    "TableSection",
    "Text",
    "escape_control_characters",
]
