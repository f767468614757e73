"""The limit on BLAS threads covers every loaded library, and is lifted afterwards."""

import subprocess
import sys

_SCRIPT = """
from threadpoolctl import threadpool_info, threadpool_limits
from partialout.execution.threads import enter_job, limit_blas_threads

def get_thread_counts():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}

threadpool_limits(3)
with enter_job():
    with limit_blas_threads():
        assert get_thread_counts() == {1}
    numpy_paths = {info["filepath"] for info in threadpool_info()}
    import scipy.linalg
    with limit_blas_threads():
        assert get_thread_counts() == {1}
assert {i["num_threads"] for i in threadpool_info() if i["filepath"] in numpy_paths} == {3}
threadpool_limits(3)
with limit_blas_threads():
    assert get_thread_counts() == {1}
assert get_thread_counts() == {3}
"""


def test_limit_covers_scipy_when_it_is_imported_later():
    subprocess.run([sys.executable, "-c", f"import numpy\n{_SCRIPT}"], check=True)
