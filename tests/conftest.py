"""Fixtures shared by all tests."""

import gc
import sys

import numpy as np
import pandas as pd
import pytest

from partialout.execution.jit import JitKernel


def pytest_collection_finish():
    """Exempt the imported libraries' objects from garbage collection, which rescans them all."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _disable_jit(monkeypatch):
    """Disable JIT compilation, so that no test depends on the work of earlier tests.

    A test that needs compiled kernels uses the `both_forms` fixture.
    """
    monkeypatch.setenv("PARTIALOUT_COMPILE", "never")


@pytest.fixture(autouse=True)
def _close_figures(monkeypatch):
    """Select matplotlib's Agg back end, and close all pyplot figures after the test."""
    monkeypatch.setenv("MPLBACKEND", "agg")
    if matplotlib := sys.modules.get("matplotlib"):
        matplotlib.rcParams["backend"] = "agg"
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(params=["uncompiled", "compiled"])
def both_forms(request, monkeypatch):
    """Run the test without numba, and again with every kernel compiled.

    The test fails if it calls no kernel, since it would then check the same code twice.
    """
    should_compile = request.param == "compiled"
    observed_modes = set()
    select_compiled = JitKernel.select_compiled

    def record_selection(kernel, step_count):
        compiled_loop = select_compiled(kernel, step_count)
        observed_modes.add(compiled_loop is not None)
        return compiled_loop

    monkeypatch.setenv("PARTIALOUT_COMPILE", "always" if should_compile else "never")
    monkeypatch.setattr(JitKernel, "select_compiled", record_selection)
    yield request.param
    assert observed_modes == {should_compile}


@pytest.fixture
def weighted_panel():
    """An unbalanced, weighted, heteroskedastic panel whose third row has a missing y."""
    rng = np.random.default_rng(7)
    row_count = 160
    data = pd.DataFrame({
        "firm": rng.integers(0, 14, row_count),
        "year": rng.integers(0, 9, row_count),
        "kind": rng.choice(["a", "b", "c"], row_count),
        "z": rng.normal(5, 2, row_count),
        "w": rng.uniform(0.2, 3, row_count),
    })  # fmt: skip
    data["x"] = 0.5 * data.z + 0.1 * data.firm + rng.normal(size=row_count)
    data["y"] = 3 + 2 * data.x - data.z + 0.2 * data.year + data.w * rng.normal(size=row_count)
    data.loc[2, "y"] = np.nan
    return data
