"""Tests of the result order of `map_parallel`, and of fits in multiprocessing's default pool."""

import subprocess
import sys
import time

import pytest

import partialout as po
from partialout.execution.threads import map_parallel

POOL_SCRIPT = """
{imports}

data = po.example("students")

def fit_slope(formula):
    return po.fit(formula, data).slope

if __name__ == "__main__":
    with multiprocessing.Pool(1) as pool:
        print(pool.apply_async(fit_slope, ["y ~ x + z"]).get(60))
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import partialout as po, multiprocessing",
        "import multiprocessing, partialout as po",
        "import multiprocessing.forkserver, partialout as po",
    ],
)
def test_default_process_pool_fits_data_loaded_at_module_level(tmp_path, imports):
    (script := tmp_path / "script.py").write_text(POOL_SCRIPT.format(imports=imports))
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert result.stderr == ""
    assert float(result.stdout) == pytest.approx(po.fit("y ~ x + z", "example:students").slope)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork server")
def test_import_defers_multiprocessing_and_keeps_a_later_preload_list():
    script = """
import sys, partialout
assert "multiprocessing" not in sys.modules
import multiprocessing
multiprocessing.set_forkserver_preload(["json"])
assert multiprocessing.forkserver._forkserver._preload_modules == ["json"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_threads_do_not_share_an_iterator(monkeypatch):
    class SlowList(list):
        """Releases the GIL inside `next`, so that threads can overlap there on any build."""

        def __iter__(self):
            for item in super().__iter__():
                time.sleep(0.001)
                yield item

    monkeypatch.setenv("PARTIALOUT_THREADS", "4")
    assert map_parallel(str, SlowList(range(50))) == [str(index) for index in range(50)]
