"""The elements of a document. Outside `Math` and `Equation`, a `str` is never markup."""

from collections.abc import Sequence
from dataclasses import dataclass

from partialout.records import record


@record()
class Math:
    """Inline mathematics: symbols and formatted numbers, never user-supplied text.

    `text` is Unicode, spaced as a terminal displays it: "ŷ = 18 + 4z". Single letters are
    variables, and longer words are upright. "r_x" has a subscript. "[a + b] / [c]" is a fraction;
    fractions cannot be nested.
    """

    text: str


@record()
class Strong:
    """Text in bold."""

    text: str


@record()
class Code:
    """Inline code in a monospace font, such as a formula or a function call."""

    text: str


@record()
class Blank:
    """An underlined space for a handwritten answer of up to `character_count` characters."""

    character_count: int

    @property
    def text(self) -> str:
        """The blank as underscores, for formats without rules."""
        return "_" * round(1.5 * self.character_count)

    @property
    def width_em(self) -> float:
        """The printed width in em, which allows for handwriting being wider than type."""
        return 0.875 * self.character_count


type Inline = str | Strong | Code | Math | Blank
type Text = Inline | tuple[Inline, ...]


@record()
class Heading:
    """A section heading, one level below the document's title."""

    text: Text


@dataclass(frozen=True, init=False)
class Paragraph:
    """A paragraph of inline elements: `Paragraph("The slope is ", Strong("2"), ".")`."""

    text: tuple[Inline, ...]

    def __init__(self, *text: Inline) -> None:
        object.__setattr__(self, "text", text)


@record()
class NoteBlock:
    """A note, rendered as a block that is visually separate from the main text."""

    text: Text


@record()
class Equation:
    """Display mathematics in the notation of `Math`. A long equation wraps."""

    text: str


@record()
class ItemList:
    """A list, bulleted or numbered."""

    items: Sequence[Text]
    numbered: bool = False


@record()
class TableSection:
    """A horizontal rule between table rows, followed by `title` if that is not empty."""

    title: str = ""


type TableRow = Sequence[Text] | TableSection


@record()
class Table:
    """A table of formatted cells, with optional `footer` rows, such as totals, below a rule.

    `align` has an "l", "c" or "r" for each column; by default the first is "l" and the others "r".
    Outside "l" columns, a cell such as "-1.5", "(0.21)" or "0.43**" is typeset as a number.
    `is_primary` marks the table to use when only one table of a document is exported; without it,
    the first table is used. Raise `ValueError` if `align` or a row differs in length from `header`.
    """

    header: Sequence[Text]
    rows: Sequence[TableRow]
    align: str = ""
    footer: Sequence[Sequence[Text]] = ()
    caption: Text = ""
    note: str = ""
    is_primary: bool = False

    def __post_init__(self) -> None:
        if not self.align:
            object.__setattr__(self, "align", "l" + "r" * (len(self.header) - 1))
        if any(len(row) != len(self.header) for row in (self.align, *self.cell_rows)):
            raise ValueError(
                f"align and each row must have the header's length, {len(self.header)}."
            )

    @property
    def body(self) -> list[TableRow]:
        """All rows and sections below the header, with the footer as the last section."""
        return [*self.rows, TableSection(), *self.footer] if self.footer else list(self.rows)

    @property
    def cell_rows(self) -> list[Sequence[Text]]:
        """The rows of `body` without the section separators."""
        return [row for row in self.body if not isinstance(row, TableSection)]


@record()
class AnswerLines:
    """`line_count` ruled lines of full width, for a handwritten answer."""

    line_count: int


@record()
class Group:
    """Block elements that are printed without a page break. They must fit on one page."""

    blocks: Sequence[Element]


type Element = Heading | Paragraph | NoteBlock | Equation | ItemList | Table | AnswerLines | Group


@record()
class Document:
    """A document: a title, which may be empty, and a sequence of block elements."""

    title: str
    blocks: Sequence[Element]

    @property
    def tables(self) -> list[Table]:
        """The document's tables, with the primary table first."""
        tables = [
            element
            for block in self.blocks
            for element in (block.blocks if isinstance(block, Group) else [block])
            if isinstance(element, Table)
        ]
        return sorted(tables, key=lambda table: not table.is_primary)
