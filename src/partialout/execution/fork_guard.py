"""A check that raises an error instead of deadlocking when polars is used after a fork."""

import os
import sys
import threading
from functools import cache

lazy import polars as pl

from partialout.exceptions import PartialOutError

_PROBE_TIMEOUT_SECONDS = 2.0
"""The timeout for the trivial query that tests polars' thread pool."""

_IMPORTING_PID = os.getpid()


def validate_polars_usable() -> None:
    """Raise `PartialOutError` if this is a child process in which polars does not respond.

    That happens when the process was forked after polars started its threads.
    """
    if "polars" not in sys.modules:
        return
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = os.getpid() != _IMPORTING_PID or (
        multiprocessing and multiprocessing.parent_process()
    )
    if is_child and not _is_polars_responsive(os.getpid()):
        raise PartialOutError(
            "polars, which reads the files and builds the tables, cannot run in this process, "
            "because it was forked after polars had started. Create the process pool with "
            'joblib or multiprocessing.get_context("spawn").',
            code="polars_after_fork",
        )


@cache
def _is_polars_responsive(pid: int) -> bool:
    """Return whether a trivial polars query finishes within `_PROBE_TIMEOUT_SECONDS`.

    The query runs on a daemon thread. The result is cached by `pid`, so each process runs it once.
    """
    probe_thread = threading.Thread(
        target=lambda: pl.LazyFrame({"a": [1, 2]}).sum().collect(), daemon=True
    )
    probe_thread.start()
    probe_thread.join(_PROBE_TIMEOUT_SECONDS)
    return not probe_thread.is_alive()
