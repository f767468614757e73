"""The number of threads that parallel passes use.

If `PARTIALOUT_THREADS` is set, importing this module also sets `POLARS_MAX_THREADS`, unless that is
already set. polars reads that variable when it is imported.
"""

import os

# Passes are bound by memory bandwidth, and each thread allocates separate group sums.
_MAX_DEFAULT_THREADS = 8


def get_thread_count() -> int:
    """Return `PARTIALOUT_THREADS` if it is a positive integer, or else the usable core count.

    Only the core count is capped at `_MAX_DEFAULT_THREADS`.
    """
    requested_count = os.environ.get("PARTIALOUT_THREADS", "")
    if requested_count.isdecimal() and int(requested_count) > 0:
        return int(requested_count)
    return min(os.process_cpu_count() or 1, _MAX_DEFAULT_THREADS)


if "PARTIALOUT_THREADS" in os.environ:
    os.environ.setdefault("POLARS_MAX_THREADS", str(get_thread_count()))
