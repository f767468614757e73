"""Simulate the error rate of each correction of `fit_slopes`, at the 5% level.

Run `python benchmarks/slope_corrections.py [REPLICATIONS]`. Of 20 correlated outcomes, 4 depend on
x. A rate is the share of replications with a false finding or, for "fdr", the mean false share.
"""

import sys

import numpy as np

import partialout as po

_ROW_COUNT, _OUTCOME_COUNT, _TRUE_COUNT = 120, 20, 4
_KEYWORDS_BY_DESIGN = {
    "independent rows": {},
    "unequal variances": {},
    "slightly unequal variances": {},
    "clusters": {"cluster": "group"},
    "effects and weights": {"absorb": "group", "weights": "w"},
}


def simulate_errors(design, rng):
    """Return the error of each correction in one sample from `design`."""
    group = np.arange(_ROW_COUNT) // 4
    z, x = rng.normal(size=(2, _ROW_COUNT))
    noise = rng.normal(size=(_ROW_COUNT, _OUTCOME_COUNT)) + rng.normal(size=(_ROW_COUNT, 1))
    if design == "unequal variances":
        noise *= np.sqrt(0.2 + x[:, None] ** 2)
    if design == "slightly unequal variances":
        noise *= np.sqrt(1 + 0.15 * x[:, None] ** 2)
    if _KEYWORDS_BY_DESIGN[design]:
        x += rng.normal(size=_ROW_COUNT)[group]
        noise += rng.normal(size=noise.shape)[group]
    data = {"x": x + z, "z": z, "group": group, "w": rng.uniform(0.5, 2, _ROW_COUNT)}
    y = noise + z[:, None] + x[:, None] * (np.arange(_OUTCOME_COUNT) < _TRUE_COUNT)
    errors = []
    for correction in ("holm", "fdr", "permutation"):
        table = po.fit_slopes(
            data,
            y,
            "x",
            "z",
            correction=correction,
            permutations=200,
            **_KEYWORDS_BY_DESIGN[design],
        ).table
        is_clear = table["p_adjusted"].to_numpy() < 0.05
        count = is_clear[_TRUE_COUNT:].sum()
        errors.append(count / max(is_clear.sum(), 1) if correction == "fdr" else count > 0)
    return errors


if __name__ == "__main__":
    replication_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000
    print("| Design | holm | fdr | permutation |")
    for design in _KEYWORDS_BY_DESIGN:
        rng = np.random.default_rng(0)
        rates = np.mean([simulate_errors(design, rng) for _ in range(replication_count)], axis=0)
        print(f"| {design} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)
