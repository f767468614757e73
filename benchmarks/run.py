"""Run benchmark groups: `python benchmarks/run.py [GROUP...]`, by default all of them.

The group `name` is the function `benchmark_name(directory)` in any file here, where `directory` is
temporary. The groups need `pip install ".[bench]"`, and `streaming` needs 40 GB of disk.

Some peers run in a Python 3.14 subprocess, through `timing.Peer` or `timing.ProcessRun`: fereg has
no 3.15 build, nor has the duckdb 1.x that duckreg needs, and hdfe-stream needs pyfixest 0.60.
Create their environment outside the repository. Frames reach it as pickles, so its pandas and
polars must have the same versions as this environment's:

    python3.14 -m venv ../peers
    ../peers/bin/pip install "fereg[formulaic]" "hdfe-stream[formula]" duckreg "duckdb<2" polars
    export PEER_PYTHON="$PWD/../peers/bin/python"
"""

import os
import platform
import re
import sys
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from timing import Peer


def find_groups():
    """Return a dict from each benchmark group's name to the name of the module that defines it.

    The files are searched as text and not imported, because the libraries that they import may not
    be installed.
    """
    return {
        group: file.stem
        for file in sorted(Path(__file__).parent.glob("*.py"))
        for group in re.findall(r"^def benchmark_(\w+)", file.read_text("utf-8"), re.MULTILINE)
    }


if __name__ == "__main__":
    module_by_group = find_groups()
    selected_groups = sys.argv[1:] or list(module_by_group)
    if unknown_groups := set(selected_groups) - set(module_by_group):
        sys.exit(
            f"There is no group {min(unknown_groups)}. Choose from: {', '.join(module_by_group)}."
        )
    libraries = ("numpy", "numba", "polars", "pandas", "pyfixest", "statsmodels")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(", ".join(f"{name} {version(name)}" for name in libraries))
    if "PEER_PYTHON" in os.environ:
        with (
            Peer("platform:python_version") as get_python_version,
            Peer("importlib.metadata:version", "fereg") as get_fereg_version,
        ):
            print(f"fereg {get_fereg_version()} on Python {get_python_version()}")
    for group in selected_groups:
        print(f"\n## {group}\n\n| Job | partialout | Peers | Ratio |\n{'| --- ' * 4}|")
        with tempfile.TemporaryDirectory() as directory:
            getattr(import_module(module_by_group[group]), f"benchmark_{group}")(Path(directory))
