"""The base class of results that can be printed and exported."""

import os
import pickle
import sys
from abc import ABC, abstractmethod
from typing import Any, ClassVar

lazy from partialout.execution.serialization import serialize_object
lazy from partialout.rendering.documents import excel, html, latex, markdown, serialization, text
lazy from partialout.rendering.documents.model import Document, Table
lazy from partialout.rendering.pages import build_document_page, read_document_css


class Printable(ABC):
    """A result that prints in a terminal and a notebook, and can be exported to other formats."""

    # A subclass that is a dataclass must set repr=False, to keep the inherited __repr__.

    _json_keys: ClassVar[tuple[str, ...]] = ()
    """The attributes that `to_dict` exports, in order. They are public: never rename one."""

    @abstractmethod
    def build_document(self) -> Document:
        """Return the format-independent description of the result's text and tables."""

    def __str__(self) -> str:
        return text.render_terminal_text(
            self.build_document(), encoding=getattr(sys.stdout, "encoding", None)
        )

    def __repr__(self) -> str:
        return str(self)

    def __getstate__(self) -> bytes:
        return serialize_object(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def _repr_html_(self) -> str:
        document_html = html.render_html(self.build_document(), heading_level=3)
        return f"<style>{read_document_css()}</style>\n{document_html}"

    def to_markdown(self) -> str:
        """Return the result as Markdown, with pipe tables and mathematics between dollar signs."""
        return markdown.render_markdown(self.build_document())

    def to_latex(self, *, standalone: bool = False, table_only: bool = False) -> str:
        """Return LaTeX that needs amsmath and booktabs; a complete source file if `standalone`.

        With `table_only`, return only the primary table, as a tabular to `\\input` in a float, and
        raise `PartialOutError` if the result has no table.
        """
        if not table_only:
            return latex.render_latex(self.build_document(), standalone=standalone)
        return latex.add_latex_preamble(
            latex.render_tabular(self._get_export_tables(self.build_document())[0]),
            standalone=standalone,
        )

    def to_html(self) -> str:
        """Return the result as a complete web page, which works offline and has no script."""
        document = self.build_document()
        return build_document_page(document.title, html.render_html(document, heading_level=1))

    def to_dict(self) -> dict[str, Any]:
        """Return a dict of the result's exported attributes, such as its sentence and estimates.

        If the result has a nonempty `table`, the key "table" holds its rows as a list of dicts. The
        values are valid in strict JSON: NaN is None, and infinity is "Infinity" or "-Infinity".
        """
        return serialization.serialize_result(self, self._json_keys)

    def to_excel(self, path: str | os.PathLike[str]) -> None:
        """Write the title, the sentence, each printed table and `table` to the workbook `path`.

        Raise `PartialOutError` if `path` does not end in .xlsx, or if the result has no table or
        one that exceeds Excel's row limit.
        """
        document = self.build_document()
        heading_lines = [line for line in (document.title, getattr(self, "sentence", "")) if line]
        excel.write_workbook(
            heading_lines,
            self._get_export_tables(document),
            self._build_workbook_rows(),
            path,
        )

    def _build_workbook_rows(self) -> list[dict[str, Any]]:
        """Return the unrounded rows for a workbook's last sheet: by default, those of `table`."""
        return serialization.serialize_table_rows(self)

    def _get_export_tables(self, document: Document) -> list[Table]:
        """Return the tables of `document`, with the primary table first.

        If `document` has none, return a list with the result's `table` attribute, formatted as a
        `Table`. Raise `PartialOutError` if that is absent too.
        """
        return document.tables or [serialization.format_result_table(self)]
