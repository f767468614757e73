"""Simulate the coverage, level and power of the default standard errors.

A run takes about 20 minutes of CPU time. To make it resumable, set COVERAGE_RESULTS to a directory:
each design's row is saved there under its name, and a saved row is not simulated again.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import partialout as po

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import calibration
import coverage_designs

DRAW_COUNT = 2_000
CONCENTRATIONS = {"strong": 300, "fairly strong": 100, "middling": 20, "weak": 3, "irrelevant": 0}


def draw_instrumented_rows(rng, concentration, is_heteroskedastic=False, cluster_count=None):
    """Draw 300 rows with an endogenous x, one instrument and a true slope of 0.

    The first-stage F is about 1 + `concentration`. If `is_heteroskedastic`, the error variance
    depends on the instrument. With `cluster_count`, half of each variance is shared in a cluster.
    """
    values, site = rng.normal(size=(4, 300)), np.arange(300) % (cluster_count or 1)
    if cluster_count:
        values = (values + rng.normal(size=(4, cluster_count))[:, site]) / 2**0.5
    q, z, confounder, noise = values
    x = (concentration / 300) ** 0.5 * q + z + confounder
    error = (0.9 * confounder + 0.44 * noise) * (0.5 + np.abs(q) if is_heteroskedastic else 1)
    data = {"y": z + error, "x": x, "z": z, "q": q, "site": site}
    return data, "y ~ z | x ~ q", {"cluster": "site"} if cluster_count else {}


def measure_coverage(draw_sample, rng):
    """Return whether the conventional and default intervals contain 0, and whether they match."""
    data, formula, options = draw_sample(rng)
    conventional_vcov = "CR1" if options.get("cluster") else "iid"
    conventional_fit = po.fit(formula, data, vcov=conventional_vcov, **options)
    default_fit = po.fit(formula, data, **options)
    is_kept = np.allclose(default_fit.ci, conventional_fit.ci, rtol=1e-9)
    return conventional_fit.p > 0.05, default_fit.p > 0.05, is_kept


def measure_rejection(draw_sample, compute_p, rng):
    """Return whether the default test rejects at 5%."""
    data, formula, options = draw_sample(rng)
    return [compute_p(po.fit(formula, data, **options)) < 0.05]


def measure_power(draw_sample, true_slope, alternative_options, rng):
    """Return whether the default interval excludes 0 and has `true_slope`, then another's."""
    data, formula, options = draw_sample(rng)
    fits = po.fit(formula, data, **options), po.fit(formula, data, **options | alternative_options)
    return [flag for fit in fits for flag in (fit.p < 0.05, fit.ci[0] < true_slope < fit.ci[1])]


def build_tables():
    """Return, for each table's header, a dict from a design's name to its function of one draw."""
    instrument_designs = {
        f"{name} instrument{suffix}": partial(
            draw_instrumented_rows, concentration=concentration, **options
        )
        for suffix, options in {
            "": {},
            ", unequal variances": {"is_heteroskedastic": True},
            ", 50 clusters": {"cluster_count": 50},
        }.items()
        for name, concentration in CONCENTRATIONS.items()
    }
    interval_designs = calibration.CONVENTIONAL_DESIGNS | calibration.ROBUST_DESIGNS
    test_designs = (
        coverage_designs.DESIGNS
        | coverage_designs.VALIDATION_DESIGNS
        | coverage_designs.EQUALITY_DESIGNS
        | {
            "8 unequal units, unmarked": (
                coverage_designs.simulate_unmarked_units,
                coverage_designs.get_slope_p,
            ),
            "event study with an effect (power)": (
                partial(coverage_designs.simulate_event_study, effect=1),
                coverage_designs.compute_joint_p,
            ),
        }
    )
    few_treated = partial(coverage_designs.simulate_few_treated, effect=4)
    rare_outcome = partial(coverage_designs.simulate_rare_outcome, effect=0.04)
    clustered = {"cluster": "unit", "vcov": "CR1"}
    return {
        "Conventional | Default | Conventional kept": {
            name: partial(measure_coverage, draw_sample)
            for name, draw_sample in (interval_designs | instrument_designs).items()
        },
        "Rejected at 5%": {
            name: partial(measure_rejection, *design) for name, design in test_designs.items()
        },
        "Default power | Default coverage | Other power | Other coverage": {
            "2 treated units, against CR1": partial(measure_power, few_treated, 4, clustered),
            "2 noisy treated units, against CR1": partial(
                measure_power, partial(few_treated, treated_sd=3), 4, clustered
            ),
            "rare outcome, against iid": partial(
                measure_power, rare_outcome, 0.04, {"cluster": None, "vcov": "iid"}
            ),
        },
    }


def simulate_row(directory, name, measure):
    """Return the table row of the design `name`, from `directory` if it was saved there."""
    path = directory / f"{name}.txt"
    if not path.exists():
        rng = np.random.default_rng(1)
        rates = np.mean([measure(rng) for _ in range(DRAW_COUNT)], axis=0)
        path.write_text(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", "utf-8")
    return path.read_text("utf-8")


def benchmark_coverage(directory):
    """Print each table of `build_tables`, with the mean of each outcome over the draws."""
    directory = Path(os.environ.get("COVERAGE_RESULTS", directory))
    directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as executor:
        rows_by_header = {
            header: executor.map(partial(simulate_row, directory), designs, designs.values())
            for header, designs in build_tables().items()
        }
        for header, rows in rows_by_header.items():
            print(f"\n| Design | {header} |", *rows, sep="\n", flush=True)
