"""Time each function and subcommand from each kind of input, at three sizes.

`ROWS=100,100000` in the environment chooses other sizes, and `JOBS=fit,by` only some functions.
`MAX_ROUNDS=1` gives noisier times, several times sooner.
"""

import os
from functools import partial
from operator import methodcaller
from timeit import repeat

import numpy as np
import pandas as pd
import polars as pl
import pyfixest
import statsmodels.api as sm
from binsreg import binsreg
from matplotlib import pyplot
from matplotlib.figure import Figure
from timing import PARTIALOUT, Peer, ProcessRun, compare_timings, format_duration, format_row_count
from workloads import IRREGULAR_DESIGNS, make_dense_data, make_irregular_data, make_panel_data

import partialout as po

ROW_COUNTS = [int(text) for text in os.environ.get("ROWS", "100,100000,5000000").split(",")]
SELECTED_JOB_NAMES = os.environ["JOBS"].split(",") if "JOBS" in os.environ else None
CONTROLS = ["z0", "z1", "z2"]
FORMULA = "y ~ x + z0 + z1 + z2"
CATEGORICAL_FORMULA = "y ~ g + z0 + z1 + z2"
IV_FORMULA = "y ~ z1 + z2 | x ~ z0"
FEREG_JOBS = {
    "fit": ([FORMULA], "se"),
    "fit-iid": ([FORMULA], "se"),
    "fit-instrumented": ([IV_FORMULA], "se"),
    "residualize": (["y ~ z0 + z1 + z2", "x ~ z0 + z1 + z2"], "resid"),
    "residuals": (["y ~ z0 + z1 + z2", "x ~ z0 + z1 + z2"], "resid"),
    "summary": ([FORMULA], "summary"),
}
"""For each job whose fastest peer is fereg, the formulas to fit and the method to call."""


def _build_jobs(directory):
    def save_figure(figure):
        figure.savefig(directory / "a.png", dpi=100)
        pyplot.close(figure)

    def build_job(use_fit, formula=FORMULA, **options):
        return lambda data: use_fit(po.fit(formula, data, **options))

    return {
        "fit": build_job(lambda fit: fit.se),
        "fit-iid": build_job(lambda fit: fit.se, vcov="iid"),
        "fit-instrumented": build_job(lambda fit: fit.se, IV_FORMULA),
        "residualize": lambda data: po.residualize(data, ["y", "x"], controls=CONTROLS),
        "residuals": build_job(lambda fit: fit.residuals()),
        "summary": build_job(lambda fit: str(fit.summary())),
        "steps": build_job(lambda fit: str(fit.steps())),
        "plot": build_job(lambda fit: save_figure(fit.plot("residual"))),
        "plot3d": build_job(lambda fit: fit.plot3d()),
        "decompose": build_job(lambda fit: fit.decompose().table),
        "influence": build_job(lambda fit: fit.influence().table),
        "sensitivity": build_job(lambda fit: fit.sensitivity("z0").table),
        "shape": build_job(lambda fit: fit.shape().table),
        "uncertainty": build_job(lambda fit: fit.uncertainty().table),
        "specifications": build_job(lambda fit: fit.specifications().table),
        "flexible": build_job(lambda fit: str(fit.flexible())),
        "by": build_job(lambda fit: fit.by("g").table),
        "balance": build_job(lambda fit: fit.balance().table),
        "levels": build_job(lambda fit: fit.levels().table, CATEGORICAL_FORMULA),
        "plot-groups": build_job(lambda fit: save_figure(fit.plot()), CATEGORICAL_FORMULA),
        "report": build_job(lambda fit: fit.report(directory / "a.html")),
    }


def _build_peer_jobs(directory):
    """Return a dict from job name to the (name, function) of the fastest known competing library.

    Each function takes a pandas frame. Jobs for which fereg is fastest are in `FEREG_JOBS` instead.
    """

    def fit_ols(frame):
        return sm.OLS(frame.y, sm.add_constant(frame[["x", *CONTROLS]])).fit()

    def save_partial_regression_plot(frame):
        ax = Figure().subplots()
        sm.graphics.plot_partregress("y", "x", CONTROLS, data=frame, obs_labels=False, ax=ax)
        ax.figure.savefig(directory / "b.png", dpi=100)

    return {
        "plot": ("statsmodels", save_partial_regression_plot),
        "decompose": (
            "pyfixest",
            lambda frame: pyfixest.feols(FORMULA, frame).decompose(decomp_var="x", only_coef=True),
        ),
        "influence": ("statsmodels", lambda frame: fit_ols(frame).get_influence().cooks_distance),
        "shape": (
            "binsreg",
            lambda frame: binsreg(
                "y",
                "x",
                CONTROLS,
                data=frame,
                ci=(0, 0),
                nbins=min(20, len(frame) // 25),
                noplot=True,
            ),
        ),
    }


def _build_inputs(columns, directory):
    """Write `columns` to `directory` as CSV and Parquet, and return the benchmark inputs.

    The result maps "pandas", "polars", "CSV" and "Parquet" to a pair: the frame or path to pass to
    partialout, and a function that loads the same data as a pandas frame.
    """
    frame = pl.DataFrame(columns)
    frame.write_csv(csv_path := directory / "d.csv")
    frame.write_parquet(parquet_path := directory / "d.parquet")
    pandas_frame = frame.to_pandas()
    return {
        "pandas": (pandas_frame, lambda: pandas_frame),
        "polars": (frame, frame.to_pandas),
        "CSV": (csv_path, lambda: pl.read_csv(csv_path).to_pandas()),
        "Parquet": (parquet_path, lambda: pl.read_parquet(parquet_path).to_pandas()),
    }


def benchmark_functions(directory):
    jobs, peer_jobs = _build_jobs(directory), _build_peer_jobs(directory)
    for n in ROW_COUNTS:
        plain_inputs = _build_inputs(make_dense_data(n, 3, seed=3), directory)
        (directory / "grouped").mkdir(exist_ok=True)
        group_labels = np.random.default_rng(3).choice(list("abcd"), n)
        grouped_inputs = _build_inputs(
            {**make_dense_data(n, 3, seed=3), "g": group_labels}, directory / "grouped"
        )
        for input_kind in plain_inputs:
            for job_name in SELECTED_JOB_NAMES or jobs:
                data, load_frame = (
                    grouped_inputs if job_name in ("by", "levels", "plot-groups") else plain_inputs
                )[input_kind]
                implementations = {PARTIALOUT: partial(jobs[job_name], data)}
                if job_name in FEREG_JOBS:
                    formulas, method = FEREG_JOBS[job_name]
                    implementations["fereg"] = Peer(
                        "fereg_peer:load_and_fit", formulas, data, method
                    )
                peer_name, run_peer_job = peer_jobs.get(job_name, ("", None))
                # At this size the slow peers are timed on pandas input only.
                if run_peer_job and (n < 1e6 or input_kind == "pandas"):
                    implementations[peer_name] = (
                        lambda run_peer_job=run_peer_job, load_frame=load_frame: run_peer_job(
                            load_frame()
                        )
                    )
                compare_timings(f"{job_name}, {format_row_count(n)}, {input_kind}", implementations)
        if SELECTED_JOB_NAMES:
            continue
        data = pd.DataFrame(make_dense_data(n, 3))
        model = sm.OLS(data.y, sm.add_constant(data[["x", *CONTROLS]])).fit()
        compare_timings(
            f"from_model, {format_row_count(n)}", {PARTIALOUT: partial(po.from_model, model)}
        )
        compare_timings(
            f"simulate, {format_row_count(n)}", {PARTIALOUT: partial(po.simulate, 2, -2, 0.8, n=n)}
        )
        compare_timings(
            f"visualize, {format_row_count(n)}",
            {PARTIALOUT: partial(po.visualize, 2, -2, 0.8, n=n)},
        )
    compare_timings("example", {PARTIALOUT: partial(po.example, "gapminder")})


def benchmark_commands(directory):
    """Time the CLI subcommands in new processes, and compare `fit` with a statsmodels script."""

    def build_command(*arguments):
        return partial(ProcessRun, "-m", "partialout", *arguments)

    def build_script(path):
        read_code = f"pd.read_{path.suffix[1:]}({str(path)!r})"
        import_code = "import pandas as pd, statsmodels.formula.api as smf"
        return partial(
            ProcessRun,
            "-c",
            f"{import_code}; print(smf.ols({FORMULA!r}, {read_code}).fit().summary())",
        )

    name_arguments = [
        "-y",
        "y",
        "-x",
        "x",
        *(argument for control in CONTROLS for argument in ("--control", control)),
    ]
    simulation_arguments = ["--slope-x", 2, "--slope-z", -2, "--correlation", 0.8]
    compare_timings("--help", {PARTIALOUT: build_command("--help")})
    compare_timings("explore", {PARTIALOUT: build_command("explore", "-o", directory / "e.html")})
    for n in ROW_COUNTS:
        inputs = _build_inputs(make_dense_data(n, 3, seed=3), directory)
        for input_kind in ("CSV", "Parquet"):
            path, label = inputs[input_kind][0], f"{format_row_count(n)}, {input_kind}"
            for syntax, model_arguments in (("names", name_arguments), ("formula", [FORMULA])):
                implementations = {
                    PARTIALOUT: build_command("fit", path, *model_arguments),
                    "statsmodels": build_script(path),
                }
                compare_timings(f"fit by {syntax}, {label}", implementations)
            compare_timings(f"steps, {label}", {PARTIALOUT: build_command("steps", path, FORMULA)})
            compare_timings(
                f"report, {label}",
                {PARTIALOUT: build_command("report", path, FORMULA, "-o", directory / "r.html")},
            )
            output_arguments = ["-o", directory / f"out{path.suffix}"]
            compare_timings(
                f"residualize, {label}",
                {
                    PARTIALOUT: build_command(
                        "residualize", path, "y", *name_arguments[4:], *output_arguments
                    )
                },
            )
        output_arguments = ["-n", n, "-o", directory / "s.parquet"]
        compare_timings(
            f"simulate, {format_row_count(n)}",
            {PARTIALOUT: build_command("simulate", *simulation_arguments, *output_arguments)},
        )


def benchmark_diagnostics(directory):
    """Time each diagnostic as a multiple of one fit, on 1M rows with two effects and clusters."""
    for network in ("random", "local"):
        frame = pd.DataFrame(make_panel_data(1_000_000, network, seed=3, shuffle=True))
        fit_model = partial(po.fit, "y ~ x + z | worker + firm", frame, cluster="firm")
        fit_seconds = compare_timings(f"one fit, {network}", {PARTIALOUT: fit_model})[PARTIALOUT]
        for job_name in ("decompose", "influence", "sensitivity", "shape", "report"):
            # Refit each time, so that no cached result is reused.
            def run_job(job_name=job_name, fit_model=fit_model):
                return (
                    fit_model().report(directory / "r.html")
                    if job_name == "report"
                    else getattr(fit_model(), job_name)().table
                )

            diagnostic_seconds = (
                compare_timings(f"fit and {job_name}, {network}", {PARTIALOUT: run_job})[PARTIALOUT]
                - fit_seconds
            )
            print(
                f"| {job_name} alone | {format_duration(diagnostic_seconds)} | | "
                f"{diagnostic_seconds / fit_seconds:.1f} fits |"
            )


def _get_diagnostic_call(job_name):
    return {"by": methodcaller("by", "g"), "plot": methodcaller("build_chart")}.get(
        job_name, methodcaller(job_name)
    )


def benchmark_designs(directory):
    """Print the times of a fit and of each diagnostic for each design in `IRREGULAR_DESIGNS`.

    The fit is timed with the default covariance estimator and with iid or CR1. A diagnostic's time
    excludes the fit. Each time is the minimum of two calls, in milliseconds.
    """
    job_names = SELECTED_JOB_NAMES or [
        "uncertainty",
        "levels",
        "by",
        "balance",
        "specifications",
        "flexible",
        "plot",
    ]
    print("| Design | Default | iid or CR1 |", *(f"{job_name} |" for job_name in job_names))
    for n in (min(n, 1_000_000) for n in ROW_COUNTS):
        frame = pd.DataFrame(make_irregular_data(n))
        for design_name, (formula, cluster) in IRREGULAR_DESIGNS.items():
            fit_model = partial(po.fit, formula, frame, cluster=cluster)
            timed_functions = [fit_model, partial(fit_model, vcov="CR1" if cluster else "iid")]
            timed_functions += [
                partial(_get_diagnostic_call(job_name), fit_model()) for job_name in job_names
            ]
            print(
                f"| {format_row_count(n)}, {design_name} |",
                *(f"{_format_best_time(function)} |" for function in timed_functions),
            )


def _format_best_time(function):
    """Format the lower of two timings of `function` in ms, or "" if it raises `PartialOutError`."""
    try:
        return f"{min(repeat(function, number=1, repeat=2)) * 1e3:,.1f}"
    except po.PartialOutError:
        return ""


def benchmark_large_csv(directory):
    """Time a fit of a 1 GB CSV file, against the time polars takes just to read its columns."""
    rng = np.random.default_rng(0)
    count_text = 1_000_000
    path = directory / "large.csv"
    frame = pl.DataFrame(make_dense_data(count_text, 2)).with_columns(
        age=rng.integers(18, 80, count_text),
        firm=rng.integers(1, 100_000, count_text),
        year=rng.integers(2000, 2020, count_text),
        state=pl.Series(rng.choice(["Ohio", "Texas", "New York"], count_text)),
    )
    pl.concat([frame] * 10).write_csv(path)
    for formula in ("y ~ x + z0 + z1", "y ~ x + z0 + age + state | firm"):
        columns = [name for name in formula.split() if name.isidentifier()]
        implementations = {
            PARTIALOUT: partial(po.fit, formula, path),
            "read_csv": partial(pl.read_csv, path, columns=columns),
        }
        compare_timings(f"1 GB CSV, `{formula.replace('|', 'within')}`", implementations)
