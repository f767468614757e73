"""Kernels that numba compiles once a process has enough work to amortize loading numba.

Loading numba takes half a second, and the first compilation on a machine takes seconds. Until then
the caller uses equivalent numpy operations, or the kernel runs as plain Python. Both forms agree
up to rounding error, so the choice affects only speed.

`PARTIALOUT_COMPILE=always` or `never` overrides the choice.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

lazy import numba

from partialout.execution.simd import register_simd_intrinsics

# A step is one iteration of an inner loop: about a nanosecond as an array operation.
_MIN_EXPECTED_STEPS_TO_COMPILE = 400_000_000  # A job this large amortizes the loading.
# After this many steps or fitted rows, a process is likely to do more work, so it compiles.
_MAX_UNCOMPILED_STEPS = 1_500_000_000
_MAX_UNCOMPILED_ROWS = 900_000
_INTERPRETER_SLOWDOWN = 200

_compile_lock = threading.Lock()
_fitted_row_count = 0
_steps_until_compile = float(_MAX_UNCOMPILED_STEPS)


def record_expected_steps(step_count: int) -> None:
    """Enable kernel compilation now if the coming job is large enough to amortize it.

    `step_count` is the job's expected number of inner-loop iterations. Below
    `_MIN_EXPECTED_STEPS_TO_COMPILE`, the call has no effect.
    """
    global _steps_until_compile
    if step_count >= _MIN_EXPECTED_STEPS_TO_COMPILE:
        _steps_until_compile = 0


def record_fitted_rows(row_count: int, *, is_refit: bool = False) -> None:
    """Add `row_count` to the number of rows that this process has fitted with fixed effects.

    Enable kernel compilation if the earlier fits already total at least `_MAX_UNCOMPILED_ROWS`
    rows. If `is_refit`, the fit that is being repeated does not count toward that.
    """
    global _fitted_row_count, _steps_until_compile
    if _fitted_row_count - is_refit * row_count >= _MAX_UNCOMPILED_ROWS:
        _steps_until_compile = 0
    _fitted_row_count += row_count


def reset_jit_counters() -> None:
    """Reset the work counters, so that only a job that is large by itself enables compilation.

    This suits an interactive program, where worst-case latency matters more than throughput.
    """
    global _fitted_row_count, _steps_until_compile
    _fitted_row_count, _steps_until_compile = 0, float(_MAX_UNCOMPILED_STEPS)


def _should_compile(step_count: float) -> bool:
    """Add `step_count` to the work done, and return whether kernels are to be compiled.

    If `PARTIALOUT_COMPILE` is "always" or "never", that setting decides and no work is counted.
    """
    global _steps_until_compile
    if (mode := os.environ.get("PARTIALOUT_COMPILE")) in ("always", "never"):
        return mode == "always"
    _steps_until_compile -= step_count
    return _steps_until_compile <= 0


class JitKernel[**Arguments, Result]:
    """A decorator for an array function that numba compiles on demand.

    Callers obtain the function from `select_compiled` or `select_implementation`. It must be valid
    both as plain Python and under numba, and must not call another kernel.
    """

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self._python_function = function
        self._compiled_function: Callable[Arguments, Result] | None = None
        self.__module__ = function.__module__

    def __reduce__(self) -> str:
        # Pickled by name, like the function that it wraps.
        return self._python_function.__name__

    def select_compiled(self, step_count: float) -> Callable[Arguments, Result] | None:
        """Return the compiled kernel, or None if the caller should use numpy operations instead.

        `step_count` is the cost of those operations, in inner-loop iterations. It is added to the
        process's total work, which decides whether compilation is worthwhile.
        """
        if not _should_compile(step_count):
            return None
        with _compile_lock:
            self._compiled_function = self._compiled_function or _compile_kernel(
                self._python_function
            )
        return self._compiled_function

    def select_implementation(self, step_count: int) -> Callable[Arguments, Result]:
        """Return the compiled kernel if compiling is worthwhile, or else the Python function.

        This is for a loop that has no numpy equivalent. `step_count` is its number of inner-loop
        iterations.
        """
        return self.select_compiled(step_count * _INTERPRETER_SLOWDOWN) or self._python_function


def _compile_kernel[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Return `function` wrapped by numba, which compiles it on the first call.

    The machine code is cached on disk, unless the cache is not writable or its disk is full. The
    wrapper re-raises a `KeyboardInterrupt` that numba has wrapped in a `SystemError`.
    """
    register_simd_intrinsics()
    numba_options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
    uncached_kernel: Callable[Arguments, Result] = numba.njit(**numba_options)(function)
    compiled_kernel = uncached_kernel
    # Neither the package nor the user cache directory is writable.
    with suppress(RuntimeError):
        compiled_kernel = numba.njit(cache=True, **numba_options)(function)

    def call_kernel(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal compiled_kernel
        try:
            return compiled_kernel(*args, **kwargs)
        except OSError:  # The cache's disk is full. The kernel has not started.
            compiled_kernel = uncached_kernel
            return uncached_kernel(*args, **kwargs)
        except SystemError as error:  # numba wraps a KeyboardInterrupt raised on return.
            cause: BaseException | None = error
            while isinstance(cause, SystemError):
                cause = cause.__cause__
            raise cause if isinstance(cause, KeyboardInterrupt) else error from None

    return call_kernel


def make_unroll_tuple(variable_count: int) -> tuple[int, ...]:
    """Return a tuple of `min(variable_count, 5)` zeros, whose length numba treats as constant.

    A kernel loops over that length, so that the loop is unrolled. A length of 5 means five or more
    variables, and the kernel must then read the count from its arrays. This limits the number of
    compiled specializations.
    """
    return (0,) * min(variable_count, 5)


def _reset_lock_after_fork() -> None:
    global _compile_lock
    # The thread that held the lock at the fork does not exist in the child.
    _compile_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock_after_fork)
