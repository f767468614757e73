"""Benchmarks of the time to plot a data frame and save a PNG, against statsmodels.

Both libraries write an image of the same pixel size. statsmodels' row labels are turned off for the
single plot, because drawing them is very slow.
"""

from collections.abc import Callable
from pathlib import Path

import matplotlib
import pandas as pd
from timing import compare_timings
from workloads import make_dense_data

import partialout as po

DPI = 150

Implementation = Callable[[], object]


def build_added_variable_jobs(
    directory: Path, n: int = 1_000_000, control_count: int = 5
) -> dict[str, Implementation]:
    """Return a function that saves one added-variable plot, for each library by name."""
    from statsmodels.graphics.regressionplots import plot_partregress

    frame = pd.DataFrame(make_dense_data(n, control_count))
    control_names = [f"z{j}" for j in range(control_count)]
    return _build_implementations(
        lambda: po.fit(data=frame, y="y", x="x", controls=control_names).plot("residual"),
        lambda: plot_partregress(
            "y", "x", control_names, data=frame, obs_labels=False, result_object=False
        ),
        directory,
    )


def build_grid_jobs(
    directory: Path, n: int = 100_000, regressor_count: int = 12
) -> dict[str, Implementation]:
    """Return a function that saves a grid of added-variable plots, for each library by name."""
    import statsmodels.api as sm

    frame = pd.DataFrame(make_dense_data(n, regressor_count - 1))
    control_names = [f"z{j}" for j in range(regressor_count - 1)]

    def plot_statsmodels():
        model = sm.OLS(frame["y"], sm.add_constant(frame[["x", *control_names]])).fit()
        return sm.graphics.plot_partregress_grid(model, exog_idx=["x", *control_names], grid=(3, 4))

    return _build_implementations(
        lambda: po.fit(data=frame, y="y", x="x", controls=control_names).plot("grid"),
        plot_statsmodels,
        directory,
    )


def _build_implementations(
    plot_partialout, plot_statsmodels, directory: Path
) -> dict[str, Implementation]:
    matplotlib.use("agg")
    from matplotlib import pyplot

    figure_size = plot_partialout().get_size_inches()

    def save_partialout_plot() -> None:
        figure = plot_partialout()
        figure.savefig(directory / "partialout.png", dpi=DPI)
        pyplot.close(figure)

    def save_statsmodels_plot() -> None:
        with matplotlib.rc_context({"figure.figsize": figure_size}):
            figure = plot_statsmodels()
        figure.savefig(directory / "statsmodels.png", dpi=DPI)
        pyplot.close(figure)

    return {
        "partialout": save_partialout_plot,
        "statsmodels": save_statsmodels_plot,
    }


def benchmark_plots(directory):
    compare_timings("One plot, 1M rows by 5 controls", build_added_variable_jobs(directory))
    compare_timings("Grid, 100k rows by 12 regressors", build_grid_jobs(directory))
