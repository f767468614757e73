"""Simulated data with an exactly known correlation of x and z, and its plot."""

import math
from typing import Any

import numpy as np
import polars as pl

from partialout.api import fit
from partialout.rendering.numbers import format_number, typeset_minus_signs
from partialout.validation import validate_choice, validate_integer, validate_number

# Three coefficients, plus one degree of freedom for the standard error.
MIN_SIMULATED_ROWS = 4
MAX_SIMULATED_ROWS = 100_000_000


def simulate(
    slope_x: float,
    slope_z: float,
    correlation: float,
    *,
    n: int = 100,
    noise: float = 1.0,
    seed: int = 1,
) -> pl.DataFrame:
    """Return simulated `y`, `x` and `z`, with y = slope_x·x + slope_z·z + normal noise.

    In the sample itself, x and z have mean 0 and variance 1 (dividing by n − 1).

    Args:
        slope_x: The true coefficient of x.
        slope_z: The true coefficient of the confounder z.
        correlation: The exact correlation of x and z in the sample.
        n: The number of rows.
        noise: The standard deviation of the noise.
        seed: The random seed. The same seed gives the same data.
    """
    slope_x, slope_z = validate_number("slope_x", slope_x), validate_number("slope_z", slope_z)
    collinearity_fix = "At -1 or 1, x and z are collinear and their slopes are not identified."
    correlation = validate_number(
        "correlation", correlation, -1, 1, inclusive=False, fix=f"{collinearity_fix} Try 0.8."
    )
    noise = validate_number("noise", noise, 0, fix="It is a standard deviation.")
    n, seed = validate_size_and_seed(n, seed, MIN_SIMULATED_ROWS)
    generator = np.random.default_rng(seed)
    z, x_noise, y_noise = (generator.standard_normal(n) for _ in range(3))
    z = _standardize_values(z)
    # The component of x that is orthogonal to z in the sample.
    x_noise = _standardize_values(x_noise - z * (np.sum(x_noise * z) / (n - 1)))
    x = correlation * z + math.sqrt((1 - correlation) * (1 + correlation)) * x_noise
    return pl.DataFrame({"y": slope_x * x + slope_z * z + noise * y_noise, "x": x, "z": z})


def visualize(
    slope_x: float,
    slope_z: float,
    correlation: float,
    output: str = "2d",
    *,
    n: int = 100,
    noise: float = 1.0,
    seed: int = 1,
) -> Any:
    """Plot the data that `simulate` returns, and return the figure.

    `slope_x`, `slope_z`, `correlation`, `n`, `noise` and `seed` are those of `simulate`.

    Args:
        output: `"2d"` gives a matplotlib figure of the raw and the adjusted scatter plot, each with
            its line. `"3d"` gives a plotly figure of y, x and z with the fitted plane.
    """
    output_kind = validate_choice("output", str(output).lower(), ("2d", "3d"))
    data = simulate(slope_x, slope_z, correlation, n=n, noise=noise, seed=seed)
    simulated_fit = fit(data=data, y="y", x="x", controls=["z"], vcov="iid")
    title = format_simulation_title(slope_x, slope_z, correlation)
    return (
        simulated_fit.plot(title=title)
        if output_kind == "2d"
        else simulated_fit.plot3d(title=title)
    )


def format_simulation_title(slope_x: float, slope_z: float, correlation: float) -> str:
    """Format the model, for example as "y = 2x − 2z + noise, with corr(x, z) = 0.8"."""
    z_term = f"{'−' if slope_z < 0 else '+'} {format_number(abs(slope_z))}z"
    return typeset_minus_signs(
        f"y = {format_number(slope_x)}x {z_term} + noise, with corr(x, z) = "
        f"{format_number(correlation, 8)}"
    )


def _standardize_values(values: np.ndarray) -> np.ndarray:
    """Return `values` centered to mean 0 and scaled to a sample standard deviation of 1."""
    return np.asarray((values - values.mean()) / values.std(ddof=1))


def validate_size_and_seed(n: object, seed: object, min_rows: int) -> tuple[int, int]:
    """Validate the row count `n` and `seed`, and return them as ints.

    A float with an integer value, such as 1e6, is valid. Raise PartialOutError unless `n` is in
    [`min_rows`, `MAX_SIMULATED_ROWS`] and `seed` is non-negative.
    """
    n, seed = (
        int(value) if isinstance(value, float | np.floating) and value.is_integer() else value
        for value in (n, seed)
    )
    return validate_integer("n", n, min_rows, MAX_SIMULATED_ROWS), validate_integer("seed", seed)
