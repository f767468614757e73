"""Self-contained web pages that share one stylesheet. `builder` assembles them.

A page's source is a package directory with a template, which extends "base.html" and fills its
`body` block, and the page's stylesheets and scripts.
"""

from partialout.rendering.pages.builder import build_document_page, build_page, read_document_css

__all__ = ["build_document_page", "build_page", "read_document_css"]
