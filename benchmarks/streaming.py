"""Time fits on 200M rows by 10 columns of Parquet (13 GB), each in a separate process."""

import os
import sys
from functools import partial

import numpy as np
import polars as pl
from timing import PARTIALOUT, ProcessRun, compare_timings, format_row_count, get_peer_python

ROW_COUNT = int(os.environ.get("BENCHMARK_ROWS", 200_000_000))
ROWS_PER_FILE = min(ROW_COUNT, 5_000_000)
FULL_FORMULA = "y ~ x + z0 + z1 + z2 + z3 + z4 + treated + week"


def write_parquet_files(directory):
    rng = np.random.default_rng(0)
    store_effects = rng.standard_normal(10_000)
    for file_index in range(ROW_COUNT // ROWS_PER_FILE):
        n = ROWS_PER_FILE
        data = {f"z{j}": rng.standard_normal(n) for j in range(5)}
        data |= {"store": rng.integers(0, len(store_effects), n), "week": rng.integers(0, 104, n)}
        data["treated"] = rng.integers(0, 2, n)
        data["x"] = data["z0"] + store_effects[data["store"]] + rng.standard_normal(n)
        data["y"] = data["x"] + data["z0"] + store_effects[data["store"]] + rng.standard_normal(n)
        pl.DataFrame(data).write_parquet(directory / f"{file_index}.parquet")
    return str(directory / "*.parquet")


def _fit_partialout(file_pattern, formula, cluster, vcov="iid"):
    import partialout as po

    return po.fit(
        formula, file_pattern, cluster=cluster or None, vcov="CR1" if cluster else vcov
    ).se


def _scan_columns(file_pattern, formula, *_):
    columns = [name for name in formula.split() if name.isidentifier()]
    return pl.scan_parquet(file_pattern).select(pl.col(columns).sum()).collect(engine="streaming")


def _fit_hdfe_stream(file_pattern, formula, cluster, vcov="iid"):
    from hdfe_stream import feols_stream

    vcov = {"CRV1": cluster} if cluster else vcov
    return feols_stream(
        formula, file_pattern, workdir=f"{file_pattern.rpartition('*')[0]}work", vcov=vcov
    ).se


def _fit_duckreg(file_pattern, formula, *_):
    import duckdb
    from duckreg import DuckRegression

    database_path = f"{file_pattern.rpartition('*')[0]}duck.db"
    with duckdb.connect(database_path) as connection:
        connection.sql(f"create or replace view data as select * from '{file_pattern}'")
    model = DuckRegression(database_path, "data", formula, cluster_col="", seed=0, n_bootstraps=0)
    model.fit()
    model.fit_vcov()
    return model.summary()


def _fit_on_dask(file_pattern, formula, cluster, worker_count):
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=int(worker_count), **options) as dask_cluster, Client(dask_cluster):
        return _fit_partialout(dd.read_parquet(file_pattern), formula, cluster)


IMPLEMENTATIONS = {
    PARTIALOUT: _fit_partialout,
    "bare scan": _scan_columns,
    "hdfe-stream": _fit_hdfe_stream,
    "duckreg": _fit_duckreg,
    "dask": _fit_on_dask,
}


def benchmark_streaming(directory):
    file_pattern, size_label = write_parquet_files(directory), format_row_count(ROW_COUNT)

    def build_implementations(peer_names, *arguments):
        interpreters = dict.fromkeys(("hdfe-stream", "duckreg"), get_peer_python())
        return {
            name: partial(
                ProcessRun,
                __file__,
                name,
                file_pattern,
                *arguments,
                python=interpreters.get(name, sys.executable),
            )
            for name in (PARTIALOUT, *peer_names)
        }

    absorbed_formula, discrete_formula = f"{FULL_FORMULA} | store", "y ~ treated + week"
    compare_timings(
        f"{size_label}, no effects, iid", build_implementations(["bare scan"], FULL_FORMULA, "")
    )
    compare_timings(
        f"{size_label}, no effects, HC1",
        build_implementations(["bare scan"], FULL_FORMULA, "", "HC1"),
    )
    compare_timings(
        f"{size_label}, one effect, clustered",
        build_implementations(["hdfe-stream"], absorbed_formula, "store"),
    )
    compare_timings(
        f"{size_label}, two effects, clustered",
        build_implementations(["hdfe-stream"], "y ~ x + z0 | store + week", "store"),
    )
    compare_timings(
        f"{size_label}, discrete regressors, HC1",
        build_implementations(["duckreg"], discrete_formula, "", "HC1"),
    )
    for worker_count in (1, 2):
        run_on_dask = partial(
            ProcessRun, __file__, "dask", file_pattern, absorbed_formula, "store", worker_count
        )
        compare_timings(
            f"{size_label}, one effect, clustered, {worker_count}-worker Dask",
            {PARTIALOUT: run_on_dask},
        )


if __name__ == "__main__":
    print(IMPLEMENTATIONS[sys.argv[1]](*sys.argv[2:]))
