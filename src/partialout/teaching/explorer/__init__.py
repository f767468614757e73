"""The explorer: an offline HTML page that animates controlling for z.

`page` builds the page from the template, the scripts and the sliders and presets of `settings`.
"""

from partialout.teaching.explorer.page import build_explorer_page

__all__ = ["build_explorer_page"]
