"""Tests that streamed files, lazy frames and Dask frames match in-memory results."""

import os
import time
from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from distributed import Client, LocalCluster
from error_assertions import raises_error
from references import REFERENCE_CASES, build_case_arguments, make_panel

import partialout as po
from partialout.execution import quantiles
from partialout.sample import data_input
from partialout.sample.subsets import split_by_group
from partialout.sources import local_streams
from partialout.sources.parquet import ParquetSource

FORMULA = "y ~ x + bs(z, df=5) + poly(s, 2) + text + I(text == 't1'):center(z) | a + b^c + m[s]"


@pytest.fixture(autouse=True)
def disabled_column_cache(monkeypatch):
    """Set `MAX_CACHED_VALUES` to 0, so that small streamed tables are read again in each pass."""
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 0)


def make_partition_slices(row_count):
    """Return five uneven row slices that cover `row_count` rows; the second is empty."""
    boundaries = [min(end, row_count) for end in (0, 1, 1, 8, 23, row_count)]
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def write_parquet_files(frame, directory):
    directory.mkdir(exist_ok=True)
    for index, row_slice in enumerate(make_partition_slices(len(frame))):
        frame.iloc[row_slice].to_parquet(
            directory / f"part-{3 * index}.parquet", row_group_size=5, index=False
        )
    return str(directory / "*.parquet")


def to_dask_frame(frame, _=None):
    partitions = [frame.iloc[row_slice] for row_slice in make_partition_slices(len(frame))]
    return dd.from_map(
        lambda partition_index: partitions[partition_index],
        range(len(partitions)),
        meta=frame.iloc[:0],
    )


STREAM_FACTORIES = {
    "files": write_parquet_files,
    "lazy": lambda frame, _: pl.from_pandas(frame).lazy(),
    "dask": to_dask_frame,
}


def get_statistics(fit):
    return [fit.slope, fit.se, fit.raw.slope, fit.raw.se, fit.n, fit.df, fit.variation_left]


def assert_same_fit(fit, expected_fit):
    assert get_statistics(fit) == pytest.approx(get_statistics(expected_fit), rel=1e-9, nan_ok=True)
    assert (fit.dropped, fit.notes) == (expected_fit.dropped, expected_fit.notes)


def make_messy_frame(seed=0):
    """Return a panel with missing values, a zero weight, and a level only in its last rows."""
    frame = make_panel(seed, n=700, group_counts=(150, 6, 3))
    frame["text"] = "t" + (frame.k % 3).astype(str)
    frame.loc[690:, "text"] = "late"
    frame.loc[[0, 50], "z"] = np.nan
    frame.loc[9, "text"] = None
    frame.loc[30, "w"] = 0
    return frame


def load_case(case):
    """Return the data of a reference `case` as a pandas frame, and its other fit arguments."""
    arguments = build_case_arguments(case)
    data = arguments.pop("data")
    if not isinstance(data, pd.DataFrame):
        id_dtypes = dict.fromkeys(case["absorb"], "str")
        data = pd.read_csv(
            data, dtype=id_dtypes, na_values=["", "NA"][: 2 - ("na" in case)], keep_default_na=False
        )
    arguments.pop("na", None)
    return data, arguments


@pytest.mark.parametrize("stream_type", STREAM_FACTORIES)
@pytest.mark.parametrize("case", REFERENCE_CASES, ids=lambda case: case["name"])
def test_streamed_reference_case_matches_in_memory_fit(case, stream_type, tmp_path):
    frame, arguments = load_case(case)
    data = STREAM_FACTORIES[stream_type](frame, tmp_path)
    if "refusal" in case["expect"]:
        with pytest.raises(po.PartialOutError) as expected_error:
            po.fit(data=frame, **arguments)
        with raises_error(expected_error.value.code) as actual_error:
            po.fit(data=data, **arguments)
        assert actual_error.value.column == expected_error.value.column
    else:
        fit = po.fit(data=data, **arguments)
        assert_same_fit(fit, po.fit(data=frame, **arguments))
        assert fit.slope == pytest.approx(case["expect"]["slope"], rel=case.get("rtol", 1e-8))


def collect_diagnostic_values(fit):
    tables = [
        fit.summary().table, fit.decompose().table, fit.influence(label="text").table,
        fit.influence("k").table, fit.sensitivity().table, fit.shape(4).table,
    ]  # fmt: skip
    frames = [table if isinstance(table, pd.DataFrame) else table.to_pandas() for table in tables]
    return np.concatenate(
        [frame.select_dtypes("number").to_numpy(float).ravel() for frame in frames]
    )


@pytest.mark.parametrize("stream_type", STREAM_FACTORIES)
def test_streamed_diagnostics_and_outputs_match_in_memory_fit(stream_type, tmp_path, monkeypatch):
    frame = make_messy_frame()
    expected_fit = po.fit(FORMULA, frame, weights="w", cluster=["k", "b"])
    monkeypatch.setattr(quantiles, "MAX_VALUES_IN_MEMORY", 40)
    fit = po.fit(
        FORMULA, STREAM_FACTORIES[stream_type](frame, tmp_path), weights="w", cluster=["k", "b"]
    )
    assert_same_fit(fit, expected_fit)
    assert collect_diagnostic_values(fit) == pytest.approx(
        collect_diagnostic_values(expected_fit), rel=1e-7, abs=1e-12, nan_ok=True
    )
    assert str(fit.steps()) == str(expected_fit.steps())
    lazy_residuals = fit.residuals()
    residuals = (
        lazy_residuals.compute() if stream_type == "dask" else lazy_residuals.collect().to_pandas()
    )
    pd.testing.assert_frame_equal(residuals, expected_fit.residuals(), atol=1e-9)
    line_by_gid = {line.get_gid(): line for line in fit.plot(bins=5, color="text").axes[0].lines}
    (x0, x1), (y0, y1) = line_by_gid["adjusted"].get_data()
    assert (y1 - y0) / (x1 - x0) == pytest.approx(expected_fit.slope)


@pytest.mark.parametrize("stream_type", STREAM_FACTORIES)
def test_streamed_report_has_every_check(stream_type, tmp_path):
    data = STREAM_FACTORIES[stream_type](make_messy_frame(), tmp_path)
    po.fit("y ~ x + z + text | a", data, weights="w", cluster="k").report(tmp_path / "report.html")
    assert "could not" not in (tmp_path / "report.html").read_text().split("<script")[0]


@pytest.mark.parametrize("stream_type", STREAM_FACTORIES)
def test_date_literal_is_midnight_in_column_time_zone(stream_type, tmp_path):
    frame = make_panel(0).assign(
        c=pd.date_range("2020-01-01", periods=300, freq="5h", tz="Asia/Tokyo")
    )
    formula = "y ~ I(c >= '2020-01-31')"
    assert_same_fit(
        po.fit(formula, STREAM_FACTORIES[stream_type](frame, tmp_path)), po.fit(formula, frame)
    )


@pytest.mark.parametrize(
    "convert_dates",
    [
        lambda days: days.dt.date,
        lambda days: days.dt.to_period("D"),
        lambda days: days.dt.day.astype(object),
        lambda days: days.dt.day.astype(pd.SparseDtype(float)),
    ],
)
def test_dask_supports_object_period_and_sparse_columns(convert_dates):
    frame = make_panel(0)
    frame["c"] = convert_dates(pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.k, "D"))
    with dask.config.set({"dataframe.convert-string": False}):
        assert_same_fit(po.fit("y ~ x + c", to_dask_frame(frame)), po.fit("y ~ x + c", frame))


def test_lazy_residuals_can_be_queried(tmp_path):
    frame = make_messy_frame()
    lazy_residuals = po.residualize(
        write_parquet_files(frame, tmp_path), ["x", "y"], controls=["z"], add_mean=True
    )
    eager_residuals = po.residualize(
        pl.from_pandas(frame), ["x", "y"], controls=["z"], add_mean=True
    )
    query_result = lazy_residuals.head(50).filter(pl.col("x") > 0).select("y").collect()
    assert query_result["y"].to_list() == pytest.approx(
        eager_residuals.head(50).filter(pl.col("x") > 0)["y"].to_list()
    )


def test_large_single_file_is_streamed(tmp_path, monkeypatch):
    frame = make_messy_frame()
    frame.to_parquet(tmp_path / "d.parquet")
    frame.to_csv(tmp_path / "d.csv")
    monkeypatch.setattr(data_input, "MAX_VALUES_IN_MEMORY", 10)
    monkeypatch.setattr(data_input, "MAX_TEXT_BYTES_IN_MEMORY", 10)
    monkeypatch.setattr("partialout.sources.parquet._MIN_PARTITION_ROWS", 100)
    for name in ("d.parquet", "d.csv"):
        fit = po.fit(FORMULA, tmp_path / name, vcov="HC3")
        assert_same_fit(fit, po.fit(FORMULA, frame, vcov="HC3"))
        assert isinstance(fit.residuals(), pl.LazyFrame)


def test_hive_partitioned_directory_matches_in_memory_fit(tmp_path):
    frame = (
        make_messy_frame()
        .dropna()
        .assign(code=lambda complete_rows: complete_rows.c.map({0: "01", 1: "1", 2: "x y"}))
    )
    frame.to_parquet(tmp_path / "sales", partition_cols=["b", "code"])
    (tmp_path / "sales" / "_SUCCESS").touch()
    for data in (tmp_path / "sales", f"{tmp_path}/sales/**/*.parquet"):
        assert_same_fit(po.fit("y ~ x + b | code", data), po.fit("y ~ x + b | code", frame))


def test_errors_name_the_invalid_file(tmp_path):
    frame = make_messy_frame()
    pattern, corrupted_path = write_parquet_files(frame, tmp_path), tmp_path / "part-12.parquet"
    fit, original_bytes = po.fit("y ~ x + z", pattern), corrupted_path.read_bytes()
    for corrupt_file, code in [
        (lambda: corrupted_path.write_bytes(original_bytes[:-40]), "corrupt_file"),
        (lambda: frame.astype({"z": str}).to_parquet(corrupted_path), "schema_mismatch"),
        (lambda: frame.drop(columns="z").to_parquet(corrupted_path), "schema_mismatch"),
    ]:
        corrupt_file()
        with raises_error(code, "part-12.parquet"):
            po.fit("y ~ x + z", pattern)
        with raises_error("file_changed", "part-12.parquet"):
            fit.summary()
    with raises_error("file_not_found", "none*.parquet"):
        po.fit("y ~ x", str(tmp_path / "none*.parquet"))


def test_nondeterministic_lazy_frame_raises():
    rng = np.random.default_rng(0)
    noise = pl.col("x").map_batches(lambda x: x + rng.normal(), pl.Float64)
    with raises_error("data_changed"):
        po.fit("y ~ x", pl.from_pandas(make_panel(0)).lazy().with_columns(noise))


@pytest.mark.parametrize("max_values", [1, 30, 10_000])
def test_quantiles_are_exact_with_bounded_memory(max_values, monkeypatch):
    monkeypatch.setattr(quantiles, "MAX_VALUES_IN_MEMORY", max_values)
    rng = np.random.default_rng(max_values)
    values = np.concatenate([rng.normal(size=500), np.zeros(200), [-0.0], 1e9 + rng.random(300)])
    probabilities = [0, 0.1, 0.3, 0.5, 0.77, 0.9, 1]
    sample_values = quantiles.SampleValues(
        lambda summarize_values: (
            summarize_values(values[:400], None) + summarize_values(values[400:], None)
        ),
        False,
    )
    actual_quantiles = sample_values.compute_quantiles(len(values), probabilities)
    assert actual_quantiles == pytest.approx(np.quantile(values, probabilities), rel=1e-14)


def test_cluster_fit_survives_worker_loss(tmp_path):
    frame, crash_marker = make_messy_frame(), tmp_path / "crash_marker"
    frame.to_parquet(tmp_path / "d.parquet")
    read_log = tmp_path / "reads"

    def read_partition(index):
        with read_log.open("a") as log:
            log.write(".")
        # Stop this worker, once, in the middle of a later pass.
        if read_log.stat().st_size > 14 and index == 2 and not crash_marker.exists():
            crash_marker.touch()
            time.sleep(0.2)
            os._exit(1)
        return pd.read_parquet(tmp_path / "d.parquet").iloc[175 * index : 175 * index + 175]

    cluster_options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(host="127.0.0.1", **cluster_options) as cluster, Client(cluster):
        data = dd.from_map(read_partition, range(4), meta=frame.iloc[:0])
        fit = po.fit(FORMULA, data, weights="w", cluster="k")
        expected_fit = po.fit(FORMULA, frame, weights="w", cluster="k")
        assert crash_marker.exists()
        assert_same_fit(fit, expected_fit)
        pd.testing.assert_frame_equal(
            fit.decompose().table, expected_fit.decompose().table, rtol=1e-7
        )
        for case in REFERENCE_CASES[::3]:
            if "refusal" not in case["expect"]:
                case_data, arguments = load_case(case)
                assert_same_fit(
                    po.fit(data=to_dask_frame(case_data), **arguments),
                    po.fit(data=case_data, **arguments),
                )


def make_unordered_query():
    rows = pl.from_pandas(make_panel(1, n=700, group_counts=(150, 6, 3))).lazy()
    return rows.group_by("a").agg(pl.col("y", "x", "z").max())


def test_small_unordered_query_labels_rows_correctly(monkeypatch):
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 10_000)
    fit = po.fit("y ~ x + z", make_unordered_query())
    expected_fit = po.fit("y ~ x + z", make_unordered_query().collect())
    actual_table, expected_table = (
        result.influence(label="a").table for result in (fit, expected_fit)
    )
    label_column = actual_table.columns[0]
    assert actual_table.sort(label_column)[label_column].equals(
        expected_table.sort(label_column)[label_column]
    )
    float_columns = pl.selectors.float()
    assert actual_table.sort(label_column).select(float_columns).to_numpy() == pytest.approx(
        expected_table.sort(label_column).select(float_columns).to_numpy(), nan_ok=True
    )
    with raises_error("unstable_row_order", "label"):
        fit.residuals()


def test_large_unordered_query_fits_but_cannot_label_rows():
    fit = po.fit("y ~ x + z", make_unordered_query())
    assert fit.slope == pytest.approx(po.fit("y ~ x + z", make_unordered_query().collect()).slope)
    with raises_error("unstable_row_order", "sort"):
        str(fit.influence(label="a"))
    assert str(po.fit("y ~ x + z", make_unordered_query().sort("a")).influence(label="a"))


def test_dask_numeric_hive_key_matches_path_input(tmp_path):
    formula = "lifeExp ~ log(gdpPercap) + year | country"
    frame = po.example("gapminder").to_pandas()
    frame.to_parquet(tmp_path, partition_cols=["year"])
    expected_slope, dask_frame = po.fit(formula, frame).slope, dd.read_parquet(tmp_path)
    assert po.fit(formula, tmp_path).slope == pytest.approx(expected_slope)
    assert po.fit(formula, dask_frame[dask_frame.lifeExp > 0]).slope == pytest.approx(
        expected_slope
    )
    with raises_error("ambiguous_partition_key", "C(year)"):
        po.fit(formula, dask_frame.persist())  # persist() discards the read_parquet node.


def test_small_files_are_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 100_000)
    read_calls, read_original_batches = [], ParquetSource._read_batches
    monkeypatch.setattr(
        ParquetSource,
        "_read_batches",
        lambda *arguments: read_calls.append(arguments) or read_original_batches(*arguments),
    )
    fit = po.fit(FORMULA, write_parquet_files(make_messy_frame(), tmp_path))
    assert_same_fit(fit, po.fit(FORMULA, make_messy_frame()))
    fit.decompose()
    assert fit.residuals().collect().height == 700
    column_reads = [
        (partition_index, name)
        for _, partition_index, requested_uses in read_calls
        for name in requested_uses
    ]
    assert len(column_reads) == len(set(column_reads)) > 0


def test_streamed_text_column_is_typed_by_requested_use(tmp_path, monkeypatch):
    monkeypatch.setattr(data_input, "MAX_TEXT_BYTES_IN_MEMORY", 0)
    frame = make_messy_frame()
    frame["code"] = np.array(["1.1", "1.10", "1.2", "1.20"])[frame.k % 4]
    frame.to_csv(tmp_path / "d.csv", index=False)
    sample = po.fit("y ~ x", tmp_path / "d.csv")._fitted_model.sample
    numeric_sample = sample.with_numeric_column("code")
    grouped_sample, levels = numeric_sample.with_group_column("code")
    assert (levels.level_count, grouped_sample.reduce_blocks(len, "")) == (4, 700)
    assert numeric_sample.collect_arrays(lambda block: [block.extra_columns["code"]], "")[
        0
    ] == pytest.approx(frame.code.astype(float))
    assert sample.format_row_names(np.array([5])) == ["row 7"]


@pytest.mark.parametrize("stream_type", STREAM_FACTORIES)
def test_streamed_where_counts_and_split_match_in_memory_fit(stream_type, tmp_path):
    frame = make_messy_frame()
    frame["n"] = frame.index % 3
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.index, "D")
    formula = "y ~ x + ns(z, df=3) + lower(text) | a + month(day)"
    keywords = {"where": "s > 0 & m != 1", "counts": "n", "cluster": "b^c"}
    fit, expected_fit = (
        po.fit(formula, data, **keywords)
        for data in (STREAM_FACTORIES[stream_type](frame, tmp_path), frame)
    )
    assert_same_fit(fit, expected_fit)
    actual_sample, expected_sample = (
        next(iter(split_by_group(parent_fit._fitted_model.sample, "c").values()))()
        for parent_fit in (fit, expected_fit)
    )
    assert (actual_sample.observation_count, actual_sample.dropped_by_reason) == (
        expected_sample.observation_count,
        expected_sample.dropped_by_reason,
    )


def test_streamed_label_with_padded_duplicate_name_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(data_input, "MAX_TEXT_BYTES_IN_MEMORY", 0)
    frame = make_messy_frame()
    frame.assign(**{"b ": frame.c}).to_csv(tmp_path / "d.csv", index=False)
    with raises_error("ambiguous_column", "'b'", "'b '"):
        po.fit("y ~ x", tmp_path / "d.csv").influence("b")


def test_dask_partitions_do_not_depend_on_selected_columns(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 10)), columns=list("yxzabcdefh"))
    frame = frame.assign(g=rng.integers(20, size=3000), w=rng.integers(1, 4, 3000))
    for index in range(3):
        frame[index * 1000 : (index + 1) * 1000].to_parquet(
            tmp_path / f"{index}.parquet", index=False
        )
    inputs = frame, dd.read_parquet(tmp_path)
    assert np.isclose(*(po.fit("y ~ x + z | g", data, weights="w").se for data in inputs))
    assert np.isclose(*(po.fit("y ~ x", data).by("w").p for data in inputs))


def test_dask_keeps_the_order_of_a_category_in_parquet(tmp_path):
    levels = pd.Categorical(["low", "mid", "high"] * 10, ["low", "mid", "high"], ordered=True)
    frame = pd.DataFrame({"y": np.random.default_rng(0).normal(size=30), "g": levels})
    frame[:0].to_parquet(tmp_path / "0.parquet", index=False)
    frame.to_parquet(tmp_path / "1.parquet", index=False)
    assert str(po.fit("y ~ g", dd.read_parquet(tmp_path))) == str(po.fit("y ~ g", frame))


def make_categorical_frame(*, ordered=False):
    levels = ["low", "mid", "high"]
    return make_panel(0).assign(g=pd.Categorical(np.repeat(levels, 100), levels, ordered=ordered))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("options", [{}, {"filesystem": "arrow"}, {"categories": ["other"]}])
def test_dask_reads_parquet_categories_from_the_partitions(options, ordered, tmp_path):
    frame = make_categorical_frame(ordered=ordered)
    frame["other"] = frame.b.map("b{}".format).astype("category")
    frame[:150].to_parquet(tmp_path / "0.parquet")
    frame[150:].to_parquet(tmp_path / "1.parquet")
    data = dd.read_parquet(tmp_path, **options)
    assert_same_fit(po.fit("y ~ x + g | other", data), po.fit("y ~ x + g | other", frame))
    assert str(po.fit("y ~ g", data)) == str(po.fit("y ~ g", frame))


@pytest.mark.parametrize("options", [{}, {"filesystem": "arrow"}])
def test_dask_types_hive_keys_with_either_filesystem(options, tmp_path):
    frame = make_categorical_frame()
    frame["year"] = np.resize([1, 2, 10], len(frame))
    frame["day"] = np.resize(["2020-01-01"] * 3 + ["2020-01-02"] * 3 + ["2020-03-01"] * 3, 300)
    frame["code"] = frame.b.astype(str).astype("category")  # Stored in the files, so not a key.
    frame.to_parquet(tmp_path, partition_cols=["year", "day"])
    data, frame = dd.read_parquet(tmp_path, **options), frame.astype({"day": "datetime64[s]"})
    for formula in ("y ~ x + year + day + code", "y ~ x | year + month(day)"):
        assert_same_fit(po.fit(formula, data), po.fit(formula, frame))


@pytest.mark.parametrize(
    "declared_categories", [[], ["mid"], ["low", "unused"], ["low", "mid", "high"]]
)
@pytest.mark.parametrize("ordered", [False, True])
def test_dask_does_not_rely_on_declared_categories(declared_categories, ordered):
    frame = make_categorical_frame(ordered=ordered)
    meta = frame[:0].astype({"g": pd.CategoricalDtype(declared_categories, ordered)})

    def get_partition(start):
        partition = frame[start : start + 100]
        return partition.assign(g=partition.g.cat.remove_unused_categories())

    data = dd.from_map(get_partition, [0, 100, 200], meta=meta)
    for formula in ("y ~ x + g", "y ~ x | lower(g)", "y ~ I(g == 'high')"):
        assert_same_fit(po.fit(formula, data, cluster="g^a"), po.fit(formula, frame, cluster="g^a"))
    if ordered or len(declared_categories) == 3:
        assert str(po.fit("y ~ g", data)) == str(po.fit("y ~ g", frame))


def test_dask_merges_integer_and_float_categories():
    frame = make_panel(0)
    partitions = [frame[:150], frame[150:].astype({"b": float})]
    data = dd.from_map(lambda index: partitions[index].astype({"b": "category"}), [0, 1])
    assert_same_fit(po.fit("y ~ x + b", data), po.fit("y ~ x + C(b)", frame))


@pytest.mark.parametrize(
    ("declared_dtype", "actual_dtype"),
    [(float, str), (str, float), ("datetime64[s]", int), (int, "category")],
)
def test_dask_rejects_a_partition_that_contradicts_meta(declared_dtype, actual_dtype):
    frame = make_panel(0)
    data = dd.from_map(
        lambda _: frame.astype({"b": actual_dtype}),
        [0],
        meta=frame[:0].astype({"b": declared_dtype}),
    )
    with raises_error("schema_mismatch", "meta=") as error_info:
        po.fit("y ~ x + b", data)
    assert error_info.value.column == "b"


def test_dask_reports_a_change_in_its_private_parquet_reader(tmp_path, monkeypatch):
    make_categorical_frame().to_parquet(tmp_path / "0.parquet")
    data = dd.read_parquet(tmp_path)
    monkeypatch.delattr("dask.dataframe.dask_expr.io.parquet.ReadParquet")
    with raises_error("unsupported_library_version", "Dask"):
        po.fit("y ~ x + g", data)
