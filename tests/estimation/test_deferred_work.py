"""Work that a fit defers or skips must not change its results."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import partialout as po
from partialout.estimation import compute_budget
from partialout.sources.memory import MemorySource


def make_panel(unit_count):
    """Return a balanced ten-year panel whose slope varies by year."""
    rng = np.random.default_rng(1)
    unit, year = np.divmod(np.arange(10 * unit_count), 10)
    x, z, noise = rng.standard_normal((3, len(unit)))
    x += 0.2 * z
    return {"y": x * (1 + year % 3) + year + noise, "x": x, "z": z, "unit": unit, "year": year}


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + z | unit + year", "y ~ 1 | x ~ z"])
@pytest.mark.parametrize("cluster", [None, "year"])
def test_deferred_raw_slope_ignores_later_edits_of_the_data(monkeypatch, formula, cluster):
    data = make_panel(12)
    deferred_fit = po.fit(formula, data, cluster=cluster)
    monkeypatch.setattr(MemorySource, "has_private_rows", False)
    eager_fit = po.fit(formula, data, cluster=cluster)
    for values in data.values():
        values[:] = 0
    for fit in (pickle.loads(pickle.dumps(deferred_fit)), deferred_fit):
        assert (fit.raw.se, *fit.raw.ci) == pytest.approx((eager_fit.raw.se, *eager_fit.raw.ci))
        assert fit.notes == eager_fit.notes


def test_early_budget_error_selects_the_same_estimator(monkeypatch):
    data, formula = make_panel(600), "y ~ x + z | unit + year"
    fit = po.fit(formula, data, cluster="unit")
    monkeypatch.setattr(compute_budget, "_MAX_GRID_ENTRIES_PER_CELL", 0)
    expected_fit = po.fit(formula, data, cluster="unit")
    assert "approximate leverages" in str(fit)
    assert (fit.se, fit.ci) == (expected_fit.se, expected_fit.ci)


def test_note_on_a_replaced_estimator_imports_no_scipy():
    code = (
        "import sys, numpy as np, partialout as po\n"
        "x, noise = np.random.default_rng(0).standard_normal((2, 500))\n"
        "assert po.fit('y ~ x', {'x': x, 'y': x * noise}).notes\n"
        "assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
