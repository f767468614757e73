"""Simulate the coverage of the ratios of `levels()`, and the level of the randomization test.

`python benchmarks/experiments.py [DRAWS]` runs both simulations.
"""

import sys

import numpy as np
import polars as pl
from scipy.special import expit
from timing import PARTIALOUT, compare_timings

import partialout as po

RATIO_DESIGNS = ("risk", "rare risk", "lift", "interacted", "fixed moderator", "clusters")
NULL_DESIGNS = ("blocks", "clusters", "one state", "staggered", "before and after")


def benchmark_experiments(directory):
    """Time `levels()` and its pairs for 200 levels, and the randomization test of 4,000 rows."""
    rng = np.random.default_rng(0)
    columns = {"y": rng.normal(5, size=4000), "z": rng.normal(size=4000)}
    frame = pl.DataFrame(columns | {"g": rng.integers(0, 200, 4000), "x": rng.random(4000) < 0.5})
    many_levels, two_levels = po.fit("y ~ C(g) + z", frame), po.fit("y ~ x + z | g", frame)
    for name, function in (
        ("levels(), 200 levels", many_levels.levels),
        ("levels().pairs, 19,900 pairs", lambda: many_levels.levels().pairs),
        ("uncertainty(), two-level x", two_levels.uncertainty),
    ):
        compare_timings(name, {PARTIALOUT: function})


def is_ratio_covered(design, rng, row_count=200):
    """Return whether the interval covers the population's ratio, 2, in one draw from `design`."""
    z, site = rng.normal(size=row_count), np.arange(row_count) % 25
    x = site % 2 if design == "clusters" else rng.binomial(1, 0.4, row_count)
    formula, options = "y ~ x + z", {}
    y = 5 + 5 * x + 4 * z + rng.normal(size=row_count)
    if design.endswith("risk"):
        y = 1 * (
            rng.random(row_count) < expit(z) * (0.6 if design == "risk" else 0.2) * (1 + x) / 2
        )
    elif design == "interacted":
        formula, y = "y ~ x * z", y - 3 * x * z
    elif design == "fixed moderator":
        formula, options, y = "y ~ x * w + z", {"at": {"w": 0}}, y + 3 * x * (site % 2)
    elif design == "clusters":
        options, y = {"cluster": "site"}, y + 2 * rng.normal(size=25)[site]
    frame = pl.DataFrame({"y": y, "x": x, "z": z, "site": site, "w": site % 2})
    table = po.fit(formula, frame, **options).levels().table
    return table["ratio_low"][1] <= 2 <= table["ratio_high"][1]


def is_null_rejected(design, rng, shape=(30, 10)):
    """Return whether the randomization test rejects at 5% in one draw in which x has no effect."""
    state, year = np.indices(shape).reshape(2, -1)
    errors = rng.normal(size=shape).cumsum(axis=1) * rng.uniform(0.5, 2, (shape[0], 1))
    treated_count = 1 if design == "one state" else 10
    is_treated = (rng.permutation(shape[0]) < treated_count)[state]
    starts = rng.integers(2, 9, shape[0])[state] if design == "staggered" else 5
    x, formula, options = is_treated & (year >= starts), "y ~ x + z | state + year", {}
    if design == "blocks":
        x, formula = rng.random(len(state)) < 0.2 + state / 50, "y ~ x + z | state"
    elif design == "clusters":
        x, formula, options = is_treated, "y ~ x + z", {"cluster": "state"}
    elif design == "before and after":
        formula, options = "y ~ x + treated + post + z", {"cluster": "state"}
    z = rng.normal(size=len(state))
    columns = {
        "x": x,
        "z": z,
        "state": state,
        "year": year,
        "treated": is_treated,
        "post": year >= 5,
    }
    frame = pl.DataFrame(columns | {"y": errors.ravel() + z + state + year})
    frame = frame.filter(rng.random(len(state)) < 0.9)
    p_value = po.fit(formula, frame, **options).uncertainty(draws=199).randomization_p
    return np.nan if np.isnan(p_value) else p_value <= 0.05


if __name__ == "__main__":
    draw_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    for title, simulate, designs in (
        ("Coverage of the ratio", is_ratio_covered, RATIO_DESIGNS),
        ("Rejection rate", is_null_rejected, NULL_DESIGNS),
    ):
        for design in designs:
            rng = np.random.default_rng(0)
            rate = np.mean([simulate(design, rng) for _ in range(draw_count)])
            print(f"{title}, {design}: {rate:.1%}", flush=True)
