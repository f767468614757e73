"""Simulate how often `shape()` rejects a true straight line at 5%. Takes a few minutes."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

import partialout as po

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from calibration import CONVENTIONAL_DESIGNS, ROBUST_DESIGNS

DRAW_COUNT = 1000
ROBUST_OPTIONS, CLUSTERED_OPTIONS = {"vcov": "HC1"}, {"cluster": "g", "vcov": "CR1"}

# Each design has a row count, a group count, the fit's options and the data's traits.
DESIGNS = {
    "Classical, 50 rows": (50, 5, {"vcov": "iid"}, ()),
    "HC1, 50 rows, unequal variances": (50, 5, ROBUST_OPTIONS, ("spread",)),
    "HC1, 500 rows, log-normal x, unequal variances": (500, 5, ROBUST_OPTIONS, ("spread", "skew")),
    "CR1, 6 clusters": (300, 6, CLUSTERED_OPTIONS, ("spread",)),
    "CR1, 30 clusters of very unequal size": (900, 30, CLUSTERED_OPTIONS, ("spread", "unequal")),
    "CR1, 50 absorbed clusters, log-normal x, unequal variances": (
        500, 50, {**CLUSTERED_OPTIONS, "absorb": "g"}, ("spread", "skew"),
    ),
    "CR1, 400 clusters": (2000, 400, CLUSTERED_OPTIONS, ("spread",)),
    "CR1, 20 by 15 clusters": (900, 20, {**CLUSTERED_OPTIONS, "cluster": ["g", "h"]}, ("two-way",)),
}  # fmt: skip


def simulate_design(n, group_count, options, traits, rng):
    draw_normal = rng.standard_normal
    g = np.arange(n) % group_count
    h = rng.integers(15, size=n)
    if "unequal" in traits:
        relative_group_sizes = 1 / np.arange(1, group_count + 1)
        g[group_count:] = rng.choice(
            group_count, n - group_count, p=relative_group_sizes / relative_group_sizes.sum()
        )
    z, is_two_way = draw_normal(n), "two-way" in traits
    x = (
        0.6 * z
        + 0.7 * draw_normal(n)
        + 0.5 * draw_normal(group_count)[g]
        + is_two_way * 0.5 * draw_normal(15)[h]
    )
    x = np.exp(x) if "skew" in traits else x
    error = draw_normal(n) * (0.3 + abs(x) if "spread" in traits else 1)
    error += ("cluster" in options) * draw_normal(group_count)[g] + is_two_way * draw_normal(15)[h]
    data = {"y": 5 * x + z + error, "x": x, "z": z, "g": g, "h": h}
    return data, "y ~ x + z", options


def iter_p_values(draw_sample, draw_count):
    rng = np.random.default_rng(0)
    for _ in range(draw_count):
        data, formula, options = draw_sample(rng)
        yield po.fit(formula, data, **options).shape(2).p


if __name__ == "__main__":
    designs = {
        f"Default, {name}": design
        for name, design in (CONVENTIONAL_DESIGNS | ROBUST_DESIGNS).items()
    }
    designs |= {name: partial(simulate_design, *design) for name, design in DESIGNS.items()}
    for name, design in designs.items():
        if not np.isnan(list(iter_p_values(design, 5))).all():  # A two-valued x has no test.
            p_values = np.array(list(iter_p_values(design, DRAW_COUNT)))
            print(f"| {name} | {np.mean(p_values < 0.05):.1%} |")
