"""Grow each dimension of a job alone over three orders of magnitude, and flag superlinear costs.

`python benchmarks/scaling.py [DIMENSION...] [STEP...]` runs a part of the `scaling` group. Each
step's CPU time is measured on one thread, after untimed calls that do its imports. A step that
exceeds `TIMEOUT_SECONDS` or `MAX_BYTES` is interrupted, and skipped at the larger sizes.
"""

import os
import resource
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from timing import format_duration
from workloads import make_dense_data

import partialout as po

ROW_COUNT = 20_000
TIMEOUT_SECONDS = float(os.environ.get("TIMEOUT_SECONDS", "10"))
MAX_BYTES = 4 * 2**30
MAX_EXCESS_GROWTH = 3.0
"""The factor by which the time may grow faster than the work, from one size to the next."""
MIN_FLAGGED_SECONDS = 0.3


def make_frame(row_count=ROW_COUNT, control_count=3, **group_counts):
    """Return `make_dense_data`, with a column for each of `group_counts` whose groups affect y."""
    rng = np.random.default_rng(5)
    data = make_dense_data(row_count, control_count, seed=6)
    for name, group_count in {"region": 4, **group_counts}.items():
        data[name] = rng.integers(group_count, size=row_count)
        data["y"] += 0.3 * rng.standard_normal(group_count)[data[name]]
    return pd.DataFrame(data)


def make_model(frame, **options):
    """Return the keywords of `po.fit` for y on x, with the z columns of `frame` as controls."""
    controls = [name for name in frame if name.startswith("z")]
    return {"data": frame, "y": "y", "x": "x", "controls": controls} | options


def make_level_model(level_count):
    frame = make_frame(group=level_count)
    return make_model(frame.assign(group="g" + frame.group.astype(str)), x="group")


def make_group_model(group_count):
    frame = make_frame(region=group_count)
    return make_model(frame.assign(region="r" + frame.region.astype(str)))


def make_instrument_model(instrument_count):
    frame = make_frame()
    instruments = np.random.default_rng(7).standard_normal((ROW_COUNT, instrument_count))
    frame["x"] += instruments.sum(axis=1) / instrument_count**0.5
    names = [f"q{j}" for j in range(instrument_count)]
    return make_model(frame.join(pd.DataFrame(instruments, columns=names)), instruments=names)


def make_period_model(period_count):
    unit, period = np.divmod(np.arange(ROW_COUNT), period_count)
    frame = make_frame().assign(unit=unit, period=period)
    return make_model(frame, time="period", panel="unit", absorb=["unit", "period"])


def make_outcome_model(outcome_count):
    outcomes = np.random.default_rng(8).standard_normal((ROW_COUNT, outcome_count))
    return make_model(make_frame(), y=outcomes)


def run_step(name, model, fit, directory):
    """Run the step `name` on the keywords `model` or on their `fit`, and format its result."""
    match name:
        case "fit":
            result = po.fit(**model)
        case "fit_slopes":
            result = po.fit_slopes(**model)
        case "residualize":
            result = po.residualize(model["y"], controls=model["data"][model["controls"]])
        case "report" | "aggregate_report":
            result = fit.report(directory / "report.html", aggregates_only=name != "report")
        case "plot":
            result = fit.save_plot(directory / "plot.svg")
        case "pairs":
            result = fit.levels().pairs
        case "by":
            result = fit.by("region")
        case _:
            result = getattr(fit, name)()
    return str(result)


FIT_STEPS = (
    "fit", "summary", "residuals", "steps", "plot", "sensitivity", "shape", "decompose",
    "influence", "levels", "by", "balance", "uncertainty", "specifications", "flexible", "report",
    "aggregate_report", "pairs",
)  # fmt: skip


@dataclass(frozen=True)
class Dimension:
    """One dimension of a job, with the function that builds the job's model for a size."""

    sizes: tuple[int, ...]
    make_model: Callable[[int], dict]
    work_exponent: float = 1.0
    """The power of the size to which the work is proportional."""
    steps: tuple[str, ...] = FIT_STEPS


DIMENSIONS = {
    "rows": Dimension((1_000, 10_000, 100_000, 1_000_000), lambda n: make_model(make_frame(n))),
    "controls": Dimension(
        (1, 10, 30, 100, 300, 1_000), lambda k: make_model(make_frame(control_count=k)), 2.0
    ),
    "x_levels": Dimension((2, 20, 60, 200, 600, 1_990), make_level_model, 2.0),
    "clusters": Dimension(
        (5, 20, 50, 500, 5_000), lambda g: make_model(make_frame(firm=g), cluster="firm")
    ),
    "groups": Dimension((2, 20, 100, 500), make_group_model, steps=("by",)),
    "outcomes": Dimension(
        (1, 10, 100, 1_000), make_outcome_model, steps=("residualize", "fit_slopes")
    ),
    "instruments": Dimension((1, 10, 30, 100, 300, 1_000), make_instrument_model, 2.0),
    "periods": Dimension((5, 50, 500, 5_000), make_period_model),
}


def raise_timeout(*_):
    raise TimeoutError


def measure_step(*arguments):
    """Return (the CPU seconds of `run_step`, its table cell); the seconds are None if it raises.

    Past `TIMEOUT_SECONDS` or `MAX_BYTES`, the step is interrupted and the seconds are infinite.
    """
    memory_limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, memory_limits[1]))
    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
    start = time.thread_time()  # With this timer set, `process_time` advances in ticks.
    try:
        run_step(*arguments)
    except po.PartialOutError as error:
        return None, error.code
    except TimeoutError:
        return np.inf, f"over {TIMEOUT_SECONDS:g} s"
    except MemoryError:
        return np.inf, f"over {MAX_BYTES / 2**30:g} GB"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, memory_limits)
    seconds = time.thread_time() - start
    return seconds, format_duration(seconds)


def is_interrupted(results_by_size):
    return any(seconds == np.inf for seconds, _ in results_by_size.values())


def iter_flags(seconds_by_size, work_exponent):
    """Yield a description of each interruption, and of each time that outgrew the work."""
    timings = [(size, seconds) for size, seconds in seconds_by_size.items() if seconds is not None]
    for (size, seconds), (next_size, next_seconds) in pairwise(timings):
        excess_growth = next_seconds / seconds / (next_size / size) ** work_exponent
        if next_seconds == np.inf:
            yield f"interrupted at {next_size:,}"
        elif excess_growth > MAX_EXCESS_GROWTH and next_seconds > MIN_FLAGGED_SECONDS:
            yield f"{excess_growth:.0f}x the work's growth at {next_size:,}"


def print_dimension(name, steps, directory):
    """Print a table row for each of `steps`, with its time at each size of the dimension `name`."""
    dimension = DIMENSIONS[name]
    results = {step: {} for step in steps}
    for size in (*dimension.sizes[:2], *dimension.sizes):  # A repeat replaces the imports' time.
        if is_interrupted(results.get("fit", {})):
            break
        model = dimension.make_model(size)
        for step, results_by_size in results.items():
            if is_interrupted(results_by_size):
                continue
            # A new fit for each step has no results cached by an earlier step.
            fit = po.fit(**model) if step in FIT_STEPS[1:] else None
            results_by_size[size] = measure_step(step, model, fit, directory)
            if step == "fit" and is_interrupted(results_by_size):
                break  # The other steps need that fit.
    for step, results_by_size in results.items():
        seconds_by_size = {size: seconds for size, (seconds, _) in results_by_size.items()}
        if any(seconds_by_size.values()):
            cells = "; ".join(f"{size:,}: {cell}" for size, (_, cell) in results_by_size.items())
            flags = ", ".join(iter_flags(seconds_by_size, dimension.work_exponent))
            print(f"| {name}, {step} | {cells} | | {flags} |", flush=True)


def benchmark_scaling(directory, selected_names=frozenset()):
    """Time the dimensions and steps in `selected_names`, or all of a kind if it names none."""
    environment = {"PARTIALOUT_THREADS": "1", "PARTIALOUT_COMPILE": "never"}
    with patch.dict(os.environ, environment), threadpool_limits(1):
        selected_steps = selected_names - DIMENSIONS.keys()
        for name in [name for name in DIMENSIONS if name in selected_names] or DIMENSIONS:
            steps = [
                step
                for step in DIMENSIONS[name].steps
                if step in selected_steps or not selected_steps
            ]
            with warnings.catch_warnings(action="ignore"):
                print_dimension(name, steps, directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_scaling(Path(temporary_directory), set(sys.argv[1:]))
