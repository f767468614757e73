"""Time a report on a small table that is split over many Parquet files."""

import numpy as np
import polars as pl
from timing import PARTIALOUT, compare_timings

import partialout as po

ROW_COUNT, FILE_COUNT = 10_000, 200


def benchmark_small_files(directory):
    rng = np.random.default_rng(0)
    data = pl.DataFrame({name: rng.standard_normal(ROW_COUNT) for name in ("y", "x", "a", "b")})
    data = data.with_columns(
        firm=pl.Series(rng.integers(0, 300, ROW_COUNT)),
        g=pl.Series(rng.choice(list("abcd"), ROW_COUNT)),
    )
    for file_index, file_frame in enumerate(data.iter_slices(ROW_COUNT // FILE_COUNT)):
        file_frame.write_parquet(directory / f"{file_index}.parquet")

    def write_report(report_data):
        po.fit("y ~ x + a + b + g | firm", report_data, cluster="firm").report(
            directory / "report.html"
        )

    implementations = {
        PARTIALOUT: lambda: write_report(directory / "*.parquet"),
        "as one frame": lambda: write_report(data),
    }
    compare_timings(
        f"A report on {ROW_COUNT:,} rows in {FILE_COUNT} Parquet files", implementations
    )
