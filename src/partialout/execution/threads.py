"""Parallel execution of tasks on a thread pool, with cancellation and a limit on BLAS threads."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

lazy from threadpoolctl import ThreadpoolController

from partialout.execution import progress
from partialout.execution.thread_limit import get_thread_count

_MIN_SORTED_VALUES_PER_THREAD = 200_000

_thread_state = threading.local()
_blas_lock = threading.Lock()
_blas_limit_ref_count = 0
_limiter_by_controller: dict[Any, Any] = {}


class _TaskCancelled(Exception):
    """Raised in a task when another task of its `map_parallel` call failed or was interrupted."""


def split_across_threads(length: int, min_length: int) -> list[range]:
    """Split `range(length)` into at most one range per thread.

    Each range has at least `min_length` items, unless the result is a single range.
    """
    range_count = min(get_thread_count(), length // min_length) if length >= 2 * min_length else 1
    return [
        range(start, stop)
        for start, stop in pairwise(length * i // range_count for i in range(range_count + 1))
    ]


def raise_if_cancelled() -> None:
    """Raise `_TaskCancelled` if this thread's `map_parallel` call has been cancelled.

    Passes call this between blocks, so that their tasks end promptly.
    """
    stop_event = getattr(_thread_state, "stop", None)
    if stop_event is not None and stop_event.is_set():
        raise _TaskCancelled


def run_cancellable[Result](
    task: Callable[[], Result], stop_event: threading.Event
) -> Result | None:
    """Return `task()`, computed on this thread alone, or None once `stop_event` is set.

    The task is cancelled at the next block of a pass. BLAS is limited to one thread, since numpy
    holds the interpreter lock in a product with a small result, and on a busy machine such a
    product can wait seconds for its other threads.
    """
    _thread_state.stop = stop_event
    try:
        raise_if_cancelled()
        with limit_blas_threads():
            return task()
    except _TaskCancelled:
        return None
    finally:
        del _thread_state.stop


def map_parallel[Item, Result](
    task: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `task(item)` for each of `items`, in order, computed on multiple threads.

    A nested call runs sequentially. An exception in one task cancels the others and propagates.
    """
    if len(items) < 2 or hasattr(_thread_state, "stop"):
        return [task(item) for item in items]
    stop_event = threading.Event()
    pending_items = deque(enumerate(items))  # `popleft` is atomic without the GIL; `next` is not.
    results_by_index: dict[int, Result] = {}

    def run_pending_tasks() -> None:
        _thread_state.stop = stop_event
        try:
            while True:
                try:
                    index, item = pending_items.popleft()
                except IndexError:
                    return
                raise_if_cancelled()
                results_by_index[index] = task(item)
        except _TaskCancelled:
            pass
        except BaseException:
            stop_event.set()
            raise
        finally:
            del _thread_state.stop

    with limit_blas_threads():
        futures = [
            _get_thread_pool().submit(run_pending_tasks)
            for _ in range(min(len(items), get_thread_count()) - 1)
        ]
        try:
            run_pending_tasks()
            for future in futures:
                future.result()
        finally:
            stop_event.set()
            wait(futures)
    return [results_by_index[index] for index in range(len(items))]


def sort_in_parallel(values: Any) -> None:
    """Sort the one-dimensional array `values` in place, on two threads if it is long."""
    parts = [values]
    if len(split_across_threads(len(values), _MIN_SORTED_VALUES_PER_THREAD)) > 1:
        values.partition(middle := len(values) // 2)
        parts = [values[:middle], values[middle:]]
    map_parallel(lambda part: part.sort(), parts)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since its idle threads spin on the cores that the pool needs.

    The limit lasts until the enclosing `enter_job` block ends, or without one until this block
    ends. scipy has its own BLAS, which the first call after its import also limits.
    """
    global _blas_limit_ref_count
    with _blas_lock:
        controller = _get_blas_controller("scipy.linalg.blas" in sys.modules)
        if controller not in _limiter_by_controller:
            _limiter_by_controller[controller] = controller.limit(limits=1)
        _blas_limit_ref_count += 1
    with ExitStack() as local_stack:
        # Within a job the limit lasts until the job ends: one multithreaded call between two passes
        # would leave BLAS's threads spinning during the second.
        (getattr(_thread_state, "job", None) or local_stack).callback(_release_blas_limit)
        yield


def _release_blas_limit() -> None:
    global _blas_limit_ref_count
    with _blas_lock:
        _blas_limit_ref_count -= 1
        while _blas_limit_ref_count == 0 and _limiter_by_controller:
            _limiter_by_controller.popitem()[1].restore_original_limits()  # The latest first.


@contextmanager
def enter_job() -> Iterator[None]:
    """Mark the `with` block as one job, which is one call of the public API.

    The job's progress is displayed if it runs long. A BLAS thread limit that is set within the
    block stays in force until the outermost job on this thread exits.
    """
    outer_job = getattr(_thread_state, "job", None)
    with ExitStack() as stack, progress.show_progress():
        _thread_state.job = outer_job or stack
        try:
            yield
        finally:
            _thread_state.job = outer_job


@cache
def _get_blas_controller(is_scipy_blas_loaded: bool) -> Any:
    """Return a controller of the BLAS libraries that are loaded. The argument is the cache key."""
    return ThreadpoolController().select(user_api="blas")


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(64, thread_name_prefix="partialout")


def _reset_pool_after_fork() -> None:
    """Discard the thread pool and the BLAS lock, whose threads do not exist in a forked child."""
    global _blas_lock
    _get_thread_pool.cache_clear()
    _blas_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool_after_fork)
