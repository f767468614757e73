"""A long fit shows its progress on a terminal, and Ctrl-C stops it between blocks."""

import io
import os
import re
import select
import signal
import subprocess
import sys
import threading

import pytest

from partialout.execution.progress_bar import ProgressBar

pty = pytest.importorskip("pty")
termios = pytest.importorskip("termios")

# Each block sleeps, so that the fit takes long without using the CPU.
SLOW_FIT_SCRIPT = """
import signal, sys, time
import numpy as np
import partialout as po
from partialout.sample import design_matrix, preparation
from partialout.execution import progress

signal.signal(signal.SIGINT, signal.default_int_handler)
rng, blocks, original = np.random.default_rng(0), [], design_matrix.DesignMatrix.compute_values
data = {"y": rng.normal(size=10_000), "x": rng.normal(size=10_000), "g": rng.integers(0, 9, 10_000)}
preparation.compute_rows_per_chunk = lambda *_: int(sys.argv[1])
progress._DELAY_SECONDS = float(sys.argv[2])

def compute_values_slowly(*args):
    time.sleep(0.02)
    blocks.append(None)
    return original(*args)

design_matrix.DesignMatrix.compute_values = compute_values_slowly
try:
    print(po.fit("y ~ x | g", data).n, "tqdm" in sys.modules)
except KeyboardInterrupt:
    block_count = len(blocks)
    time.sleep(0.1)
    print(block_count, len(blocks), po.fit("y ~ x", {"y": [1, 3, 2], "x": [1, 2, 3]}).n)
"""


def start_slow_fit(chunk_row_count, delay_seconds, stderr, thread_count=2):
    command = [sys.executable, "-c", SLOW_FIT_SCRIPT, str(chunk_row_count), str(delay_seconds)]
    environment = {**os.environ, "PARTIALOUT_THREADS": str(thread_count)}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=environment)


def read_terminal(master_fd, timeout):
    return os.read(master_fd, 65_536) if select.select([master_fd], [], [], timeout)[0] else b""


@pytest.fixture
def terminal():
    """Yield a pseudo-terminal's (master, slave) file descriptors, and close them afterwards."""
    descriptors = pty.openpty()
    termios.tcsetwinsize(descriptors[1], (24, 100))
    yield descriptors
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.mark.parametrize("thread_count", [1, 4])
def test_progress_is_shown_and_sigint_stops_all_threads(terminal, thread_count):
    master_fd, stderr = terminal
    with start_slow_fit(5, 0.2, stderr, thread_count) as process:
        terminal_output = read_terminal(master_fd, 60)
        terminal_output += read_terminal(
            master_fd, 60
        )  # The second redraw: the bar is fully constructed.
        process.send_signal(signal.SIGINT)
        try:
            stdout = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    block_count_at_interrupt, final_block_count, n = map(int, stdout.split())
    while chunk := read_terminal(master_fd, 0.1):
        terminal_output += chunk
    assert terminal_output.startswith(b"\rPass ")
    assert b"of 10,000 rows" in terminal_output
    assert re.search(rb"\r +\r+$", terminal_output), "the bar is erased"
    assert block_count_at_interrupt == final_block_count < 2000, (
        "it stopped within the pass, and so did every thread"
    )
    assert n == 3


def test_interrupt_during_a_redraw_does_not_block_other_threads(monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "_lock", threading.RLock())
    bar = ProgressBar(file=io.StringIO())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bar, "display", raise_interrupt)
        bar.refresh()
    worker = threading.Thread(target=bar.refresh, daemon=True)
    worker.start()
    worker.join(10)
    assert not worker.is_alive()
    bar.close()


def test_progress_is_hidden_in_a_pipe_and_for_a_short_fit(terminal):
    master_fd, stderr = terminal
    with (
        start_slow_fit(1000, 0, subprocess.PIPE) as piped_process,
        start_slow_fit(1000, 600, stderr) as short_process,
    ):
        assert piped_process.communicate() == (b"10000 False\n", b"")
        assert short_process.communicate()[0] == b"10000 False\n"
    assert read_terminal(master_fd, 0) == b""


def test_keyboard_interrupt_wrapped_by_numba_is_unwrapped(monkeypatch):
    import numba

    from partialout.execution import jit

    def raise_wrapped_interrupt():
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()

    monkeypatch.setattr(numba, "njit", lambda **_: lambda function: function)
    with pytest.raises(KeyboardInterrupt):
        jit._compile_kernel(raise_wrapped_interrupt)()


NOTEBOOK_CELL = """
import multiprocessing, time
from partialout.execution import progress
progress._DELAY_SECONDS = 0
start_method = multiprocessing.get_start_method(allow_none=True)
with progress.show_progress():
    progress.begin_pass("reading", None)
    progress.add_completed_rows(1200)
    time.sleep(0.15)
    progress.show_status("Solving")
    progress.begin_pass("summing", 2000)
    time.sleep(0.15)
    progress.add_completed_rows(500)
assert multiprocessing.get_start_method(allow_none=True) == start_method
"""


def test_progress_is_shown_in_a_notebook():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK_CELL)])
    nbclient.NotebookClient(notebook, timeout=60).execute()
    text = "".join(output.text for output in notebook.cells[0].outputs)
    bar_redraws = [redraw.strip() for redraw in text.split("\r") if redraw.strip()]
    assert bar_redraws[:2] == ["Pass 1, reading: 1,200 rows", "Solving"]
    assert re.fullmatch(r"Pass 2, summing: +25%.* 500 of 2,000 rows", bar_redraws[2])
