"""Benchmarks of reports. To compare two versions, run them in turn with `PYTHONPATH`."""

from functools import partial

import pandas as pd
from timing import PARTIALOUT, compare_timings
from workloads import make_dense_data

import partialout as po


def benchmark_reports(directory):
    """Time a fit and its report: small, large, and with a randomization test."""

    def write_report(formula, data):
        return po.fit(formula, data).report(directory / "report.html")

    formula, experiment = "y ~ x + z0 + z1 + z2", pd.DataFrame(make_dense_data(4_000, 3, seed=1))
    jobs = {
        "penguins": ("bill_depth_mm ~ bill_length_mm + species", "example:penguins"),
        "4k rows, binary x": (formula, experiment.assign(x=experiment.x > 0)),
        "1M rows": (formula, pd.DataFrame(make_dense_data(1_000_000, 3, seed=1))),
    }
    for job_name, arguments in jobs.items():
        compare_timings(f"report, {job_name}", {PARTIALOUT: partial(write_report, *arguments)})
