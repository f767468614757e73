"""Show a returned figure exactly once under Jupyter's inline backend.

That backend displays every open pyplot figure when a cell ends. `plot()` returns its Figure, so as
a cell's last expression, or in `display()`, the figure would be displayed a second time.
"""

from functools import partial

import matplotlib
from matplotlib.figure import Figure
lazy from IPython.core.getipython import get_ipython
lazy from IPython.display import display
lazy from matplotlib import pyplot
lazy from matplotlib_inline.config import InlineBackend

_INLINE_BACKENDS = ("inline", "module://matplotlib_inline.backend_inline")


def prevent_duplicate_display(figure: Figure) -> None:
    """Intercept IPython's next display of `figure`, if the inline backend will display it."""
    if _is_pending_display(figure):
        vars(figure)["_ipython_display_"] = partial(_display_once, figure)


def _is_pending_display(figure: Figure) -> bool:
    """Return whether the inline backend will display `figure` at the end of the cell."""
    manager = figure.canvas.manager
    return (
        manager is not None
        and pyplot.fignum_exists(manager.num)
        and pyplot.isinteractive()
        and matplotlib.get_backend() in _INLINE_BACKENDS
    )


def _display_once(figure: Figure) -> None:
    """Handle IPython's request to display `figure`, and remove this hook from the figure.

    If `figure` is the cell's result and the inline backend will display it when the cell ends,
    display nothing. Otherwise display it now, and close it if the backend is configured to close
    figures.
    """
    del vars(figure)["_ipython_display_"]
    # The kernel's display hook holds a message only while it formats the cell's result. Leaving
    # that figure to the backend keeps the cell's figures in the order of their creation.
    shell = get_ipython()
    if shell and getattr(shell.displayhook, "msg", None) and _is_pending_display(figure):
        return
    display(figure)  # type: ignore[no-untyped-call]
    if InlineBackend.instance().close_figures:
        pyplot.close(figure)
