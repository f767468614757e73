"""`partialout app`: a local web page for the user's own files, built on the public API.

The page holds the `form_state`, and sends all of it with each request. `server` authorizes and runs
the requests, and `uploads` stores the files and `pasted_cells`. `fit_keywords` and `analysis` turn
a form state into results, and `transfer` moves it to another table. `responses`, `checks`, `errors`
and `downloads` build what the page receives, and `code_generation` writes the equivalent command
and Python. `examples` lists the bundled data sets. The scripts in `page/` only display.
"""

from partialout.app.server import serve_app

__all__ = ["serve_app"]
