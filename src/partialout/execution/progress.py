"""Progress of long jobs, shown on standard error in a terminal or a notebook."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic

lazy from partialout.execution.progress_bar import ProgressBar

_DELAY_SECONDS = 1.0


class _JobProgress:
    """The pass and row counters of one job, and its progress bar.

    The bar is created by the first update after `_DELAY_SECONDS`. Callers must hold `lock` to
    access the other attributes.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.display_time = monotonic() + _DELAY_SECONDS
        self.bar: ProgressBar | None = None
        self.pass_count = 0
        self.description = ""
        self.unit = "rows"
        self.row_count = 0
        self.expected_row_count: int | None = None

    def update_bar(self, description: str, *, show_rows: bool) -> None:
        """Display `description`, with the row count if `show_rows`. tqdm limits the redraw rate.

        Nothing is displayed before `display_time`. The first call after that creates the bar.
        """
        if monotonic() < self.display_time:
            return
        row_count, expected_row_count = (
            (self.row_count, self.expected_row_count) if show_rows else (0, None)
        )
        bar_format = "{desc}"
        if show_rows:
            bar_format = (
                "{l_bar}{bar}| {n:,} of {total:,} " if expected_row_count else "{desc}: {n:,} "
            ) + self.unit
        if self.bar is None:
            self.bar = ProgressBar(
                desc=description,
                total=expected_row_count,
                initial=row_count,
                bar_format=bar_format,
                leave=False,
                miniters=0,
                smoothing=0,
                dynamic_ncols=True,
            )
        else:
            self.bar.desc = description
            self.bar.total = expected_row_count
            self.bar.bar_format = bar_format
            self.bar.update(row_count - self.bar.n)


_active_job: _JobProgress | None = None


def _is_interactive() -> bool:
    """Return whether standard error is a terminal or a Jupyter kernel's stream."""
    if sys.stderr is None:
        return False
    return sys.stderr.isatty() or type(sys.stderr).__module__ == "ipykernel.iostream"


@contextmanager
def show_progress() -> Iterator[None]:
    """Show progress once the `with` block has run for `_DELAY_SECONDS`, and erase it on exit.

    This has no effect if a job is already active, or if standard error is not interactive.
    """
    global _active_job
    if _active_job is not None or not _is_interactive():
        yield
        return
    job = _active_job = _JobProgress()
    try:
        yield
    finally:
        _active_job = None
        with job.lock:
            job.display_time = float("inf")  # Another thread may still hold a reference.
            if job.bar is not None:
                job.bar.close()


def begin_pass(title: str, expected_row_count: int | None, unit: str = "rows") -> None:
    """Start a pass named `title` in the active job, and reset the count of completed rows.

    `expected_row_count` is the number of rows in the pass, or None if that is unknown. `unit`
    names what a pass counts in place of rows. Do nothing if no job is active.
    """
    if job := _active_job:
        with job.lock:
            job.pass_count += 1
            job.unit = unit
            job.description = f"Pass {job.pass_count}, {title}"
            job.row_count, job.expected_row_count = 0, expected_row_count


def add_completed_rows(row_count: int) -> None:
    """Add `row_count` to the active job's completed rows and update its bar, if there is a job."""
    _add_completed_rows(_active_job, row_count)


def _add_completed_rows(job: _JobProgress | None, row_count: int) -> None:
    if job:
        with job.lock:
            job.row_count += row_count
            job.update_bar(job.description, show_rows=True)


@contextmanager
def track_items(title: str, item_count: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Show one pass over `item_count` items, and hide the passes within the `with` block.

    Yield a function that adds a number of completed items, from any thread.
    """
    global _active_job
    begin_pass(title, item_count, unit)
    job, _active_job = _active_job, None
    try:
        yield partial(_add_completed_rows, job)
    finally:
        _active_job = job


def show_status(text: str) -> None:
    """Display `text` in the progress bar, for work that is not a pass over the rows.

    Nothing is displayed if no job is active, or during the job's first `_DELAY_SECONDS`.
    """
    if job := _active_job:
        with job.lock:
            job.update_bar(text, show_rows=False)
