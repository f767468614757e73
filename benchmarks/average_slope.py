"""Time `at="average"` against the plain fit of the same formula, and simulate its coverage.

`python benchmarks/average_slope.py [DRAWS]` runs the simulation.
"""

import sys
from functools import partial

import numpy as np
import polars as pl
from timing import PARTIALOUT, compare_timings, format_row_count

import partialout as po

FORMULAS = ("y ~ d * (z + v) + u", "y ~ x + I(x**2) + z", "y ~ d * (z + g)", "y ~ x * z | firm")


def make_data(row_count, rng):
    """Return columns in which the slopes of `d` and `x` vary, and both average 1."""
    data = {name: rng.normal(size=row_count) for name in ("x", "z", "v", "u")}
    data["d"] = rng.integers(0, 2, row_count).astype(float)
    data["g"] = rng.choice(["a", "b", "c", "d"], row_count)
    data["firm"] = rng.integers(0, min(row_count // 5, 1000), row_count)
    data["y"] = (data["d"] + data["x"]) * (1 + 2 * data["z"]) + rng.normal(size=row_count)
    return data


def iter_jobs(directory):
    """Yield (job name, function that fits with the given keywords)."""
    for row_count in (100, 2_000_000):
        frame = pl.DataFrame(make_data(row_count, np.random.default_rng(1)))
        frame.write_parquet(path := directory / f"{row_count}.parquet")
        for source_name, source in (("in memory", frame), ("streamed", pl.scan_parquet(path))):
            for formula in FORMULAS:
                name = f"{format_row_count(row_count)} rows, {source_name}: {formula}"
                yield name.replace("|", "\\|"), partial(po.fit, formula, source)


def benchmark_average(directory):
    """Time each job with and without `at`. The ratio should be at most 1.5."""
    for name, fit in iter_jobs(directory):
        compare_timings(
            name,
            {PARTIALOUT: lambda fit=fit: fit(at="average").n, "no at": lambda fit=fit: fit().n},
        )


def draw_sample(design, rng):
    """Return the formula, data and keywords of one draw from `design`. The true average is 1."""
    row_count = 60 if design == "Experiment, 60 rows" else 400
    z, noise = rng.normal(size=(2, row_count))
    data, options = {"d": rng.integers(0, 2, row_count)}, {}
    if design == "Curve":
        return "y ~ x + I(x**2)", {"x": z, "y": z + z**2 + noise}, {}
    if design == "Skewed moderator":
        z = rng.exponential(size=row_count) - 1
    elif design == "Survey weights":
        data["w"], options = rng.lognormal(0, 0.7, row_count), {"weights": "w"}
    elif design == "20 sites, moderator by site":
        data["site"], options = np.arange(row_count) % 20, {"cluster": "site"}
        z, noise = z[data["site"]], noise + data["d"] * rng.normal(size=20)[data["site"]] / 2
    return "y ~ d * z", {**data, "z": z, "y": data["d"] * (1 + 2 * z) + noise}, options


def print_coverage(draw_count):
    designs = ("Experiment, 60 rows", "Experiment, 400 rows", "Skewed moderator", "Survey weights")
    print("| Design | Default | Means taken as fixed |\n| --- | --- | --- |")
    for design in (*designs, "20 sites, moderator by site", "Curve"):
        rng, covered_counts = np.random.default_rng(0), np.zeros(2)
        for _ in range(draw_count):
            formula, data, options = draw_sample(design, rng)
            fixed_vcov = "CR2" if "cluster" in options else "HC2"
            for index, vcov in enumerate(("auto", fixed_vcov)):
                low, high = po.fit(formula, data, at="average", vcov=vcov, **options).ci
                covered_counts[index] += low <= 1 <= high
        cells = " | ".join(f"{count / draw_count:.1%}" for count in covered_counts)
        print(f"| {design} | {cells} |", flush=True)


if __name__ == "__main__":
    print_coverage(int(sys.argv[1]) if sys.argv[1:] else 1000)
