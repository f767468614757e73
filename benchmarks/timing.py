"""Time several implementations of one job, and print their best times, peak memory and ratio.

The peers' Python runs this file as the worker of a `Peer`, so it must stay valid Python 3.14.
"""

import contextlib
import ctypes
import gc
import io
import os
import pickle
import pkgutil
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

PARTIALOUT = "partialout"
_TARGET_SECONDS = 1.0
_SLOW_SECONDS = 4.0
_MAX_ROUNDS = int(os.environ.get("MAX_ROUNDS", "10"))


def _read_memory_megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _time_call(function):
    if isinstance(function, Peer):
        return function.measure("_time_call")
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        result = function()
        return time.perf_counter() - start, result


def _measure_time_and_memory(function):
    """Call `function` once, and return (elapsed seconds, its result, peak memory in MB).

    The memory is the increase of the peak resident set size during the call or, if the result is a
    `ProcessRun`, the peak of that process. The memory is NaN on platforms other than Linux.
    """
    if isinstance(function, Peer):
        return function.measure("_measure_time_and_memory")
    if sys.platform != "linux":
        return *_time_call(function), float("nan")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    initial_megabytes = _read_memory_megabytes("VmRSS")
    seconds, result = _time_call(function)
    peak_megabytes = (
        result.megabytes
        if isinstance(result, ProcessRun)
        else _read_memory_megabytes("VmHWM") - initial_megabytes
    )
    return seconds, result, peak_megabytes


def get_peer_python():
    """Return `PEER_PYTHON`, the path of the peers' interpreter, or exit if it is not set."""
    if "PEER_PYTHON" not in os.environ:
        sys.exit("PEER_PYTHON is not set. benchmarks/run.py shows how to create its environment.")
    return os.environ["PEER_PYTHON"]


class Peer:
    """A callable that runs another library's benchmark function in a separate interpreter.

    `function` is given as "module:name", and the interpreter is `PEER_PYTHON`. The worker process
    imports the module and receives the pickled arguments once, before any timing, and it measures
    each call itself. Use the instance as a context manager to stop the worker, as `compare_timings`
    does.
    """

    def __init__(self, function, /, *args, **kwargs):
        self._call = function, args, kwargs
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process is not None:
            self._process.communicate()
            self._process = None

    def __call__(self):
        return _time_call(self)[1]

    def measure(self, timer_name):
        """Measure one call of the function in the worker process, and return the measurement.

        `timer_name` names the function of this module that measures it, such as "_time_call". The
        first call starts the worker. An exception in the measured function is raised here as a
        RuntimeError.
        """
        if self._process is None:
            self._process = subprocess.Popen(
                [get_peer_python(), __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            _send_message(self._call, self._process.stdin)
        _send_message(timer_name, self._process.stdin)
        result = pickle.load(self._process.stdout)
        if isinstance(result, Exception):
            raise result
        return result


def _send_message(message, stream):
    pickle.dump(message, stream)
    stream.flush()


def _serve_peer():
    """Run the worker process of a `Peer`, until standard input closes.

    The first pickled message gives the function and its arguments. Each later message names a
    timer, whose result or exception is pickled to standard output.
    """
    request_stream, response_stream = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Output from native code must not corrupt the responses.
    function_name, args, kwargs = pickle.load(request_stream)
    bound_function = partial(pkgutil.resolve_name(function_name), *args, **kwargs)
    while request_stream.peek(1):
        measure_call = globals()[pickle.load(request_stream)]
        try:
            result = measure_call(bound_function)
        except Exception as error:  # The parent cannot unpickle the peer's exception classes.
            result = RuntimeError(f"{type(error).__name__}: {error}")
        _send_message(result, response_stream)


class ProcessRun:
    """One run of Python with `arguments` in a new process, which the constructor waits for.

    `lines` holds its standard output and `megabytes` its peak memory. Keywords other than `python`
    set environment variables. The constructor raises RuntimeError if the process fails.
    """

    # A small monitor process starts the command, since a child's peak begins at its parent's size.
    _MONITOR_SCRIPT = (
        "import os, sys; _, status, use = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], "
        "os.environ), 0); print(use.ru_maxrss); sys.exit(status != 0)"
    )

    def __init__(self, *arguments, python=sys.executable, **environment):
        process = subprocess.run(
            [sys.executable, "-S", "-c", self._MONITOR_SCRIPT, python, *map(str, arguments)],
            capture_output=True, text=True, env=os.environ | environment, check=False,
        )  # fmt: skip
        if process.returncode:
            raise RuntimeError(process.stderr.strip().splitlines()[-1:])
        *self.lines, peak_kilobytes = process.stdout.splitlines()
        self.megabytes = int(peak_kilobytes) / 1024


def compare_timings(job_name, implementations):
    """Time `implementations`, print a table row, and return the best time in seconds by name.

    `implementations` maps library names to functions without arguments. Fast functions are repeated
    in alternation, while very slow ones are called only once. The row gives each best time and peak
    memory, then the fastest peer's time divided by partialout's. It also flags a peer whose float
    result differs from partialout's. A peer that fails its first call is reported and omitted.
    """
    with contextlib.ExitStack() as stack:
        for function in implementations.values():
            if isinstance(function, Peer):
                stack.enter_context(function)
        return _time_implementations(job_name, implementations)


def _time_implementations(job_name, implementations):
    best_seconds = {}
    megabytes_by_name = {}
    result_by_name = {}
    total_seconds = {}
    for name, function in implementations.items():
        try:
            best_seconds[name], result_by_name[name], megabytes_by_name[name] = (
                _measure_time_and_memory(function)
            )
            # A first process may have compiled the bytecode of everything that it imports.
            has_startup_cost = name == PARTIALOUT or isinstance(result_by_name[name], ProcessRun)
            if best_seconds[name] < _SLOW_SECONDS * (10 if has_startup_cost else 1):
                # Time it again without imports. partialout may load numba in its second call.
                for _ in range(2 if name == PARTIALOUT and best_seconds[name] < 1 else 1):
                    seconds, _, megabytes_by_name[name] = _measure_time_and_memory(function)
                    best_seconds[name], total_seconds[name] = min(seconds, best_seconds[name]), 0.0
        except Exception as error:
            if name == PARTIALOUT:
                raise
            print(f"  ({name} failed: {str(error)[:90]})")
    for round_index in range(_MAX_ROUNDS):
        for name in [
            candidate_name
            for candidate_name in total_seconds
            if (round_index < 2 and best_seconds[candidate_name] < _SLOW_SECONDS)
            or total_seconds[candidate_name] + best_seconds[candidate_name] < _TARGET_SECONDS
        ]:
            time.sleep(0.1)  # Lets the last implementation's threads stop spinning.
            for _ in range(max(1, int(0.05 / best_seconds[name]))):
                seconds = _time_call(implementations[name])[0]
                best_seconds[name] = min(best_seconds[name], seconds)
                total_seconds[name] = total_seconds[name] + seconds

    def format_cell(name):
        partialout_result, peer_result = result_by_name[PARTIALOUT], result_by_name[name]
        relative_error = (
            abs(peer_result / partialout_result - 1)
            if isinstance(partialout_result, float) and isinstance(peer_result, float)
            else 0
        )
        mismatch_text = f", off by {relative_error:.0e}" if relative_error > 1e-9 else ""
        return (
            f"{format_duration(best_seconds[name])}, {max(megabytes_by_name[name], 0):,.0f} "
            f"MB{mismatch_text}"
        )

    peer_names = sorted((name for name in best_seconds if name != PARTIALOUT), key=best_seconds.get)
    ratio_text = (
        f"{best_seconds[peer_names[0]] / best_seconds[PARTIALOUT]:.2f}x" if peer_names else ""
    )
    peer_cells = "; ".join(f"{name} {format_cell(name)}" for name in peer_names)
    print(f"| {job_name} | {format_cell(PARTIALOUT)} | {peer_cells} | {ratio_text} |", flush=True)
    return best_seconds


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def format_row_count(row_count):
    """Abbreviate `row_count`, as in 1M or 100k. A count below 1,000 is returned unchanged."""
    return (
        f"{row_count / 1e6:g}M"
        if row_count >= 1e6
        else f"{row_count / 1e3:g}k"
        if row_count >= 1e3
        else row_count
    )


if __name__ == "__main__":
    _serve_peer()
