"""Time reading validated, typed columns from a CSV file, against polars' `read_csv`."""

from functools import partial
from itertools import product

import numpy as np
import polars as pl
from timing import PARTIALOUT, compare_timings, format_row_count

import partialout as po
from partialout.io.readers import open_table

COLUMN_USES = {"y": "number", "x": "number", "firm": "label"}


def _make_table(row_count):
    rng = np.random.default_rng(1)
    columns = {name: rng.normal(50, 10, row_count).round(4) for name in ("y", "x", "a", "b")}
    firms = rng.choice(["North", "South", "East", "West"], row_count)
    return pl.DataFrame({"firm": firms, "year": rng.integers(1990, 2020, row_count), **columns})


def _read_columns(path):
    open_table(path, COLUMN_USES).read_columns(COLUMN_USES)


def benchmark_wide_reading(directory):
    """Time `residualize` on a wide file, against polars' reader followed by `residualize`."""
    names = [f"g{index}" for index in range(20_000)]
    values = np.random.default_rng(1).standard_normal((500, len(names) + 2)).round(4)
    frame = pl.DataFrame(values, schema=["a", "b", *names])
    frame.write_csv(directory / "wide.csv")
    frame.write_parquet(directory / "wide.parquet")

    def residualize(data, read=lambda path: path):
        po.residualize(read(data), names, controls=["a", "b"])

    for name, read in ("wide.csv", pl.read_csv), ("wide.parquet", pl.read_parquet):
        implementations = {
            PARTIALOUT: partial(residualize, directory / name),
            "read by polars": partial(residualize, directory / name, read),
        }
        compare_timings(f"residualize, {name}, 500 x 20,000", implementations)


def benchmark_reading(directory):
    path = directory / "table.csv"
    for row_count in (100, 10_000, 3_000_000):
        _make_table(row_count).write_csv(path)
        polars_implementation = {
            "read_csv": lambda: pl.read_csv(path, columns=list(COLUMN_USES)) is None
        }
        compare_timings(
            f"CSV, {format_row_count(row_count)} rows",
            {PARTIALOUT: lambda: _read_columns(path), **polars_implementation},
        )


def benchmark_fit_from_csv(directory):
    """Time a fit from a CSV file, against polars' `read_csv` followed by the same fit."""
    path, formula = directory / "table.csv", "y ~ x + year"

    def fit_frame():
        return po.fit(formula, pl.read_csv(path, columns=["y", "x", "year"])).slope

    implementations = {PARTIALOUT: lambda: po.fit(formula, path).slope, "read_csv": fit_frame}
    for row_count, column_count, quote_style in product(
        (100, 1000, 10_000, 200_000, 1_000_000), (6, 40), ("necessary", "non_numeric")
    ):
        table = _make_table(row_count)
        padding = {f"c{i}": table.to_series(i % 6) for i in range(column_count - table.width)}
        table.with_columns(**padding).write_csv(path, quote_style=quote_style)
        quoting = "unquoted" if quote_style == "necessary" else "quoted"
        job_name = f"CSV, {format_row_count(row_count)} x {column_count}, {quoting}"
        compare_timings(job_name, implementations)
