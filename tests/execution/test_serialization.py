"""Copying and pickling of fits, their use in forked processes, and polars' thread count."""

import copy
import os
import pickle
import subprocess
import sys

import dask.dataframe as dd
import joblib
import pytest

import partialout as po
from partialout.sources import local_streams

FORMULA = (
    "lifeExp ~ log(gdpPercap) + ns(pop, df=2) + I(continent == 'Asia'):scale(pop) | country + year"
)


def copy_with_joblib(fit, directory):
    joblib.dump(fit, directory / "fit.joblib")
    return joblib.load(directory / "fit.joblib")


COPY_FUNCTIONS = {
    "deepcopy": lambda fit, _: copy.deepcopy(fit),
    "pickle": lambda fit, _: pickle.loads(pickle.dumps(fit)),
    "joblib": copy_with_joblib,
}


def format_results(fit):
    return [
        str(fit), str(fit.summary()), str(fit.decompose()), str(fit.influence(by="continent")),
        str(fit.sensitivity()),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("source_type", "copy_method"),
    [
        *(("pandas", copy_method) for copy_method in COPY_FUNCTIONS),
        *(
            (source_type, "pickle")
            for source_type in ("polars", "arrow", "csv", "xlsx", "glob", "lazy", "dask")
        ),
        ("csv", "deepcopy"),
    ],
)
def test_copied_fit_gives_the_same_results(source_type, copy_method, tmp_path, monkeypatch):
    frame = po.example("gapminder").head(12 * 12)
    frame.write_csv(tmp_path / "d.csv")
    frame.write_excel(tmp_path / "d.xlsx")
    frame.write_parquet(tmp_path / "d.parquet")
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 10_000 * (source_type == "lazy"))
    data = {
        "pandas": frame.to_pandas(), "polars": frame, "glob": tmp_path / "*.parquet",
        "arrow": frame.to_arrow(),
        "lazy": frame.lazy(), "dask": dd.from_pandas(frame.to_pandas(), npartitions=1),
    }.get(source_type, tmp_path / f"d.{source_type}")  # fmt: skip
    fit = po.fit(FORMULA, data, cluster="country")
    fresh_copy = COPY_FUNCTIONS[copy_method](fit, tmp_path)
    expected_printouts = format_results(fit)
    assert format_results(fresh_copy) == expected_printouts
    # This copy includes the fit's cached results.
    assert str(COPY_FUNCTIONS[copy_method](fit, tmp_path)) == expected_printouts[0]


def run_python(script, **environment):
    command = [sys.executable, "-W", "ignore", "-c", script]
    process = subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )
    return process.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="processes cannot be forked here")
def test_forked_pool_fits_pandas_data_and_raises_if_polars_is_needed():
    output = run_python("""
import multiprocessing, partialout as po
frame = po.example("students").to_pandas()
def fit(data): return po.fit("y ~ log(x) + z", frame if data is None else data)
slope = fit("example:students").slope
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(abs(pool.apply(fit, [None]).slope - slope) < 1e-12)
    try: pool.apply(fit, ["example:students"])
    except po.PartialOutError as error: print(error.code, error)
""")
    assert output.startswith("True\npolars_after_fork ")
    assert 'get_context("spawn")' in output


@pytest.mark.skipif(not hasattr(os, "fork"), reason="processes cannot be forked here")
def test_a_forked_worker_that_returns_a_fit_of_a_file_does_not_hang():
    output = run_python("""
import multiprocessing, partialout as po
fit = po.fit("y ~ x + z", "example:students")
def get_inherited_fit(): return fit
with multiprocessing.get_context("fork").Pool(1) as pool:
    try: print(pool.apply_async(get_inherited_fit).get(30).slope == fit.slope)
    except multiprocessing.pool.MaybeEncodingError as error: print(error)
""")
    assert output.startswith("True") or 'get_context("spawn")' in output


def test_partialout_threads_sets_the_polars_pool_size(monkeypatch):
    monkeypatch.delenv("POLARS_MAX_THREADS", raising=False)
    script = """
import partialout as po
po.residualize_file
import polars
print(polars.thread_pool_size())
"""
    assert run_python(script, PARTIALOUT_THREADS="3").strip() == "3"
