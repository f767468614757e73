"""Tests that every column and frame type gives the same fit, and that inputs are not modified."""

import json
import subprocess
import sys
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from error_assertions import raises_error
from references import build_dummies, fit_explicit_design

import partialout as po

RNG = np.random.default_rng(0)
ROW_COUNT = 48
BASE_COLUMNS = dict(zip("yxz", RNG.normal(size=(3, ROW_COUNT)), strict=True))
# Up to 120, so that squares and sums overflow the narrow integers.
INTEGER_VALUES = RNG.permutation(np.resize([1, 2, 3, 10, 100, 120], ROW_COUNT))
MISSING_ROW = 5
DATES = np.datetime64("1970-01-01") + INTEGER_VALUES
INTEGER_DTYPES = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]


def make_values_with_missing(convert_value=int, missing_value=None):
    """Return a list of `INTEGER_VALUES`, each converted by `convert_value`.

    The element at index `MISSING_ROW` is replaced by `missing_value`.
    """
    return [
        missing_value if row == MISSING_ROW else convert_value(int(value))
        for row, value in enumerate(INTEGER_VALUES)
    ]


def to_date(day_count):
    return date(1970, 1, 1) + timedelta(day_count)


def to_datetime(day_count):
    return datetime(1970, 1, 1) + timedelta(day_count)


def to_chunked_array(array):
    return pa.chunked_array([array[:0], array[:7], array[7:]])


TIMESTAMPS = pd.Series(make_values_with_missing(to_datetime), dtype="datetime64[s]")
COMPLETE_COLUMNS = {
    **{name.lower(): INTEGER_VALUES.astype(name.lower()) for name in INTEGER_DTYPES},
    **{
        name: INTEGER_VALUES.astype(name)
        for name in ("float16", "float32", "longdouble", ">f8", "m8[D]")
    },
    "dates": DATES,
    "strided": np.repeat(INTEGER_VALUES * 1.0, 2)[::2],
    "tuple": tuple(INTEGER_VALUES.tolist()),
    "index": pd.Index(INTEGER_VALUES),
    **{f"arrow {name}": pa.array(INTEGER_VALUES.astype(name)) for name in ("u1", "i8", "f2", "f8")},
    "arrow slice": pa.array([None, *INTEGER_VALUES.tolist()])[1:],
    "arrow complete chunks": to_chunked_array(pa.array(INTEGER_VALUES)),
    "pandas complete arrow": pd.Series(INTEGER_VALUES, dtype="int64[pyarrow]"),
}
NUMERIC_COLUMNS = {
    **{
        f"pandas {dtype}": pd.Series(make_values_with_missing()).astype(dtype)
        for dtype in (*INTEGER_DTYPES, "Float32", "Float64", "float32", "object", "Sparse[float]")
    },
    **{
        f"pandas {dtype}": pd.Series(make_values_with_missing(), dtype=f"{dtype}[pyarrow]")
        for dtype in ("int8", "double")
    },
    "pandas dates": TIMESTAMPS,
    "pandas zoned": TIMESTAMPS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "pandas periods": TIMESTAMPS.dt.to_period("D"),
    "pandas durations": TIMESTAMPS - pd.Timestamp(0),
    **{
        f"polars {dtype}": pl.Series(make_values_with_missing()).cast(dtype)
        for dtype in (
            *(getattr(pl, name) for name in (*INTEGER_DTYPES, "Int128", "Float32")),
            pl.Date,
        )
    },
    "polars decimals": pl.Series(make_values_with_missing()).cast(pl.Decimal(10, 2)),
    "polars NaN": pl.Series(make_values_with_missing(float, np.nan)),
    "polars zoned": pl.Series(make_values_with_missing(to_datetime)).dt.convert_time_zone(
        "Asia/Tokyo"
    ),
    "polars chunks": pl.concat(
        [pl.Series(make_values_with_missing()[:9]), pl.Series(make_values_with_missing()[9:])],
        rechunk=False,
    ),
    "arrow chunks": to_chunked_array(pa.array(make_values_with_missing())),
    "arrow float32": pa.array(make_values_with_missing(), pa.float32()),
    "arrow decimals": pa.array(make_values_with_missing(Decimal), pa.decimal128(10, 2)),
    "arrow wide decimals": pa.array(make_values_with_missing(Decimal), pa.decimal256(50, 2)),
    "arrow dates": pa.array(make_values_with_missing(to_date)),
    "arrow offset zone": pa.array(
        make_values_with_missing(lambda value: value * 86_400), pa.timestamp("s", "+05:30")
    ),
    "masked": np.ma.array(INTEGER_VALUES, mask=np.arange(ROW_COUNT) == MISSING_ROW),
}
OBJECT_LISTS = {
    "ints": make_values_with_missing(),
    "NA": make_values_with_missing(float, pd.NA),
    "NaT": make_values_with_missing(to_datetime, pd.NaT),
    "decimals": make_values_with_missing(Decimal, Decimal("nan")),
    "fractions": make_values_with_missing(Fraction),
    "mixed numbers": make_values_with_missing(
        lambda value: Decimal(value) if value > 2 else float(value)
    ),
    "mixed dates": make_values_with_missing(
        lambda value: to_date(value) if value > 2 else to_datetime(value)
    ),
    "durations": make_values_with_missing(timedelta),
    "periods": make_values_with_missing(lambda value: pd.Period(to_date(value), "D")),
    "numpy scalars": make_values_with_missing(np.int16, np.nan),
}
NUMERIC_COLUMNS |= {f"list of {name}": values for name, values in OBJECT_LISTS.items()}
NUMERIC_COLUMNS |= {
    f"objects {name}": pd.Series(values, dtype=object) for name, values in OBJECT_LISTS.items()
}
TEXT_VALUES = make_values_with_missing("g{}".format)
LABEL_COLUMNS = {
    **{
        f"pandas {dtype}": pd.Series(TEXT_VALUES, dtype=dtype)
        for dtype in ("str", "object", "string[python]", "string[pyarrow]", "category")
    },
    "pandas arrow": pd.Series(TEXT_VALUES, dtype=pd.ArrowDtype(pa.string())),
    "pandas coded": pd.Series(
        pd.Categorical(make_values_with_missing(), [120, 7, 100, 10, 3, 2, 1])
    ),
    "pandas tuples": pd.Series(make_values_with_missing(lambda value: (value, "a"))),
    "pandas bytes": pd.Series(make_values_with_missing(lambda value: b"\xff" * value)),
    "polars text": pl.Series(TEXT_VALUES),
    "polars categorical": pl.Series(TEXT_VALUES, dtype=pl.Categorical),
    "polars enum": pl.Series(
        TEXT_VALUES, dtype=pl.Enum(["unused", *sorted(set(TEXT_VALUES) - {None})])
    ),
    "arrow text": to_chunked_array(pa.array(TEXT_VALUES, pa.large_string())),
    "arrow dictionary": to_chunked_array(pa.array(TEXT_VALUES).dictionary_encode()),
    "arrow coded": pa.array(make_values_with_missing()).dictionary_encode(),
    "arrow ordered": to_chunked_array(pa.array(pd.Categorical(TEXT_VALUES, ordered=True))),
    "list": make_values_with_missing("g{}".format, pd.NA),
}


def build_frame(column):
    """Return a frame of `BASE_COLUMNS` plus `column`, named "c", in the library of `column`.

    Return a dict if `column` is not a pandas, polars or pyarrow column.
    """
    columns = {**BASE_COLUMNS, "c": column}
    if isinstance(column, pd.Series | pl.Series):
        return (pd if isinstance(column, pd.Series) else pl).DataFrame(columns)
    return pa.table(columns) if isinstance(column, pa.Array | pa.ChunkedArray) else columns


def assert_fit_matches(data, formula, expected_estimates, **options):
    fit = po.fit(formula, data, vcov="CR1" if "cluster" in options else "iid", **options)
    assert [fit.slope, fit.se] == pytest.approx(expected_estimates[:2], rel=1e-10)
    json.dumps(fit.to_dict(), allow_nan=False)


def get_sample_columns(is_complete=False):
    """Return an iterator over the arrays y, x, z and `INTEGER_VALUES` (as floats).

    The row at index `MISSING_ROW` is omitted unless `is_complete` is true.
    """
    row_mask = np.full(ROW_COUNT, True) if is_complete else np.arange(ROW_COUNT) != MISSING_ROW
    return (values[row_mask] for values in (*BASE_COLUMNS.values(), INTEGER_VALUES * 1.0))


@pytest.mark.parametrize("name", [*COMPLETE_COLUMNS, *NUMERIC_COLUMNS])
def test_numeric_column_works_in_every_role(name):
    data = build_frame((COMPLETE_COLUMNS | NUMERIC_COLUMNS)[name])
    (y, x, z, tested_values) = get_sample_columns(name in COMPLETE_COLUMNS)
    assert_fit_matches(
        data, "y ~ x + c + I(c**2)", fit_explicit_design(y, x, [tested_values, tested_values**2])
    )
    assert_fit_matches(data, "y ~ c + z", fit_explicit_design(y, tested_values, [z]))
    assert_fit_matches(data, "c ~ x + z", fit_explicit_design(tested_values, x, [z]))
    assert_fit_matches(data, "y ~ x", fit_explicit_design(y, x, [], tested_values), weights="c")
    assert_fit_matches(data, "y ~ x | c", fit_explicit_design(y, x, [build_dummies(tested_values)]))
    assert_fit_matches(
        data, "y ~ x + C(c)", fit_explicit_design(y, x, [build_dummies(tested_values)])
    )
    assert_fit_matches(
        data, "y ~ x", fit_explicit_design(y, x, [], clusters=[tested_values]), cluster="c"
    )


@pytest.mark.parametrize("name", LABEL_COLUMNS)
def test_label_column_works_as_group_but_not_as_number(name):
    data, (y, x, _, tested_values) = build_frame(LABEL_COLUMNS[name]), get_sample_columns()
    assert_fit_matches(data, "y ~ x + c", fit_explicit_design(y, x, [build_dummies(tested_values)]))
    assert_fit_matches(data, "y ~ x | c", fit_explicit_design(y, x, [build_dummies(tested_values)]))
    assert_fit_matches(
        data, "y ~ x", fit_explicit_design(y, x, [], clusters=[tested_values]), cluster="c"
    )
    assert po.fit("y ~ x + c", data).dropped == {"missing": 1}
    for formula, options in [("c ~ x", {}), ("y ~ x", {"weights": "c"})]:
        with raises_error("non_numeric_column", "'c'"):
            po.fit(formula, data, **options)


@pytest.mark.parametrize(
    "make_column",
    [list, pl.Series, pa.array, pd.Series, lambda values: pd.Series(values, dtype="boolean")],
)
def test_boolean_column_works_in_every_role(make_column):
    data = build_frame(make_column(make_values_with_missing(lambda value: value > 3)))
    (y, x, z, tested_values) = get_sample_columns()
    assert_fit_matches(data, "y ~ c + z", fit_explicit_design(y, tested_values > 3, [z]))
    assert_fit_matches(data, "c ~ x", fit_explicit_design(tested_values > 3, x, []))
    assert_fit_matches(data, "y ~ x | c", fit_explicit_design(y, x, [tested_values > 3]))
    assert "1 for True" in po.fit("y ~ c", data).notes[-1]


@pytest.mark.parametrize(
    "make_column",
    [
        pd.Series,
        pa.array,
        lambda categorical: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(categorical))),
        lambda categorical: pl.Series(
            list(categorical), dtype=pl.Enum(list(categorical.categories))
        ),
    ],
)
def test_categorical_keeps_level_order(make_column):
    ordered_categorical = pd.Categorical(
        np.where(INTEGER_VALUES > 3, "high", "low"), ["low", "high"], ordered=True
    )
    assert_fit_matches(
        build_frame(make_column(ordered_categorical)),
        "y ~ c",
        fit_explicit_design(BASE_COLUMNS["y"], INTEGER_VALUES > 3, []),
    )


@pytest.mark.parametrize("make_column", [pd.Series, pl.from_pandas, pa.array, list])
def test_date_literal_uses_column_time_zone(make_column):
    local_times = pd.Series(DATES).dt.tz_localize("Asia/Tokyo")
    expected_estimates = fit_explicit_design(BASE_COLUMNS["y"], INTEGER_VALUES >= 10, [])
    assert_fit_matches(
        build_frame(make_column(local_times)), "y ~ I(c >= '1970-01-11')", expected_estimates
    )


@pytest.mark.parametrize("make_column", [list, lambda values: pd.Series(values, dtype=object)])
def test_long_object_ids_stay_distinct_unless_float(make_column):
    y, x, _, tested_values = get_sample_columns()
    for convert_value in (lambda value: 10**400 + value, lambda value: Decimal(10**19 + value)):
        assert_fit_matches(
            build_frame(make_column(make_values_with_missing(convert_value))),
            "y ~ x | c",
            fit_explicit_design(y, x, [build_dummies(tested_values)]),
        )
    with raises_error("imprecise_ids", "'c'"):
        po.fit(
            "y ~ x | c",
            build_frame(make_column(make_values_with_missing(lambda value: 1e17 + value))),
        )


@pytest.mark.parametrize(
    ("column", "code"),
    [
        (INTEGER_VALUES + 1j, "unsupported_column_type"),
        (pd.Series([[1]] * ROW_COUNT), "unsupported_column_type"),
        (pl.Series([[1]] * ROW_COUNT), "unsupported_column_type"),
        (INTEGER_VALUES[:-1], "column_length_mismatch"),
        (make_values_with_missing(missing_value="."), "text_in_numeric_column"),
        *(
            (value, "not_a_column")
            for value in (3, "text", INTEGER_VALUES[:, None], iter(INTEGER_VALUES), pl.col("x"))
        ),
        *(
            (value, "not_a_column")
            for value in (set(range(ROW_COUNT)), dict(enumerate(INTEGER_VALUES)), pa.scalar(1))
        ),
    ],
)
def test_invalid_column_raises_only_when_used(column, code):
    with raises_error(code, "'c'"):
        po.fit("y ~ x + c", {**BASE_COLUMNS, "c": column})
    assert po.fit("y ~ x", {**BASE_COLUMNS, "c": column}).n == ROW_COUNT


def test_series_with_different_indexes_raise():
    frame = pd.DataFrame(BASE_COLUMNS)
    assert_fit_matches(dict(frame), "y ~ x", fit_explicit_design(frame.y, frame.x, []))
    with raises_error("index_mismatch", "'y'", "'x'"):
        po.fit("y ~ x", {"y": frame.y, "x": frame.x.sort_values()})


PANDAS_INDEXES = {
    "duplicate": pd.Index(INTEGER_VALUES),
    "text": pd.Index(TEXT_VALUES),
    "levels": pd.MultiIndex.from_arrays([INTEGER_VALUES, DATES], names=["unit", "day"]),
}


@pytest.mark.parametrize("index", PANDAS_INDEXES)
def test_residuals_keep_pandas_index(index):
    frame = pd.DataFrame({**BASE_COLUMNS, "c": make_values_with_missing(float, np.nan)}).set_axis(
        PANDAS_INDEXES[index]
    )
    _, x, _, tested_values = get_sample_columns()
    expected_residuals = x - np.polyval(np.polyfit(tested_values, x, 1), tested_values)
    for residuals in (
        po.fit("y ~ x + c", frame).residuals(),
        po.residualize(frame, "x", controls="c"),
    ):
        pd.testing.assert_index_equal(residuals.index, frame.index)
        assert np.isnan(residuals.x.iloc[MISSING_ROW])
        assert residuals.x.dropna().to_numpy() == pytest.approx(expected_residuals)


def test_index_levels_and_non_string_names_work_as_columns():
    y, x, z, tested_values = get_sample_columns(is_complete=True)
    frame = pd.DataFrame(BASE_COLUMNS, PANDAS_INDEXES["levels"])
    assert_fit_matches(
        frame, "y ~ x | unit", fit_explicit_design(y, x, [build_dummies(tested_values)])
    )
    for column_labels in (
        [0, 1, 2],
        [("a", 1), ("a", 2), ("b", 1)],
        list(pd.date_range("2020", periods=3)),
    ):
        renamed_frame = frame.set_axis(pd.Index(column_labels), axis=1)
        options = {"y": column_labels[0], "x": column_labels[1], "controls": column_labels[2:]}
        assert_fit_matches(renamed_frame, None, fit_explicit_design(y, x, [z]), **options)
    with raises_error("ambiguous_column", "'x'"):
        po.fit("y ~ x", frame.set_axis(["y", "x", "x"], axis=1))


@pytest.mark.parametrize(
    ("make_frame", "expected_type"),
    [(pd.DataFrame,) * 2, (pl.DataFrame,) * 2, (pa.table, pa.Table), (dict, pl.DataFrame)],
)
def test_results_use_input_frame_library(make_frame, expected_type):
    data = make_frame({**BASE_COLUMNS, "c": np.array(make_values_with_missing(float, np.nan))})
    fit = po.fit("y ~ x + c", data)
    for residuals in (fit.residuals(), po.residualize(data, ["y", "x"], controls="c")):
        assert type(residuals) is expected_type
        assert pa.table(residuals)["x"].null_count == 1
    for diagnostic_result in (fit.summary(), fit.decompose(), fit.influence(), fit.sensitivity()):
        assert type(diagnostic_result.table) is expected_type


def make_mutable_columns(row_count, has_missing):
    rng = np.random.default_rng(1)
    columns = dict(zip(["y", "x", "z", "other"], rng.normal(size=(4, row_count)), strict=True))
    columns["z"][3] = np.nan if has_missing else 0.0
    columns |= {
        "w": rng.random(row_count),
        "g": rng.integers(0, 5, row_count),
        "f": rng.integers(0, 4, row_count) * 1.0,
    }
    return columns | {
        "k": rng.integers(0, 3, row_count) * 1.0,
        "s": rng.integers(0, 3, (row_count, 2)) * 1.0,
    }


def swap_two_values(data, name):
    """Swap two different values of column `name` in place, which leaves its sum unchanged."""
    first_row, second_row = 0, int(np.argmax(np.asarray(data[name]) != data[name][0]))
    swapped_values = [data[name][second_row], data[name][first_row]]
    if isinstance(data, pd.DataFrame):
        data.loc[[first_row, second_row], name] = swapped_values
    elif isinstance(data, pl.DataFrame):
        data[[first_row, second_row], name] = swapped_values
    else:
        data[name][[first_row, second_row]] = swapped_values


@pytest.mark.parametrize("row_count", [200, 100_001])
@pytest.mark.parametrize("make_frame", [dict, pd.DataFrame, pl.DataFrame])
def test_fit_neither_mutates_input_nor_sees_later_edits(make_frame, row_count):
    def fit_data(data):
        return po.fit("y ~ x + z + k + s | g", data, weights="w", cluster="f")

    def collect_results(fit):
        row_labels = fit._fitted_model.sample.get_row_labels(
            np.arange(20), name if name in "gfks" else "g"
        )
        return np.asarray(fit.residuals()["x"])[:20].tolist()[4:], fit.slope, row_labels

    def make_data():
        columns = make_mutable_columns(row_count, has_missing=make_frame is dict)
        return make_frame(columns | {"s": columns["s"][:, 0]})

    for name in ("x", "z", "w", "g", "f", "k", "s"):
        data, original_data = make_data(), make_data()
        fit = fit_data(data)
        for column in make_mutable_columns(4, False):
            np.testing.assert_array_equal(data[column], original_data[column])
        swap_two_values(data, name)
        # A dict has no copy-on-write, so its long float columns are borrowed and fingerprinted.
        if row_count > 100_000 and make_frame is dict and name in "xzwk":
            for method in (fit.residuals, fit.summary, fit.plot, fit.influence):
                with raises_error("data_changed", repr(name)):
                    method()
            assert str(fit) == str(fit_data(original_data))
        else:
            np.testing.assert_equal(collect_results(fit), collect_results(fit_data(original_data)))


def test_read_only_arrays_are_accepted():
    columns = make_mutable_columns(200, has_missing=True)
    for values in columns.values():
        values.setflags(write=False)
    fit = po.fit("y ~ x + z + other | g + f", columns, weights="w", vcov="HC3")
    assert fit.residuals()["x"].null_count() == 1


def test_numbers_with_unit_raise_unless_declared_categorical():
    rng = np.random.default_rng(0)
    masses, (x, y) = rng.integers(30, 60, 200), rng.normal(size=(2, 200))
    data = {
        "y": y,
        "x": x,
        "mass": [f"{mass} kg" for mass in masses],
        "dose": [f"{mass % 3} mg" for mass in masses],
    }
    with raises_error("numbers_with_unit", "'kg'"):
        po.fit("y ~ x + mass", data)
    assert po.fit("y ~ x + C(mass)", data).df == 200 - 31
    assert po.fit("y ~ x + dose", data).df == 200 - 4


def test_pandas_fit_does_not_require_the_private_column_accessor():
    class PublicFrame(pd.DataFrame):
        @property
        def _constructor(self):
            return PublicFrame

        @property
        def _get_column_array(self):
            raise AttributeError

    y, x, z, tested_values = get_sample_columns(is_complete=True)
    frame = PublicFrame({**BASE_COLUMNS, "c": INTEGER_VALUES})
    assert_fit_matches(
        frame, "y ~ x + z | c", fit_explicit_design(y, x, [z, build_dummies(tested_values)])
    )


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_half_precision_is_recognized_in_every_library(make_frame):
    data = make_frame({**BASE_COLUMNS, "c": INTEGER_VALUES.astype(np.float16)})
    source = po.fit("y ~ x + c", data)._fitted_model.sample.source
    assert source.get_column("c").is_float32
    assert not source.get_column("x").is_float32


def test_numeric_arrow_table_imports_no_other_frame_library(tmp_path):
    path, table = str(tmp_path / "data.arrow"), pa.table({**BASE_COLUMNS, "c": INTEGER_VALUES})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)
    script = (
        "import sys, pyarrow as pa, partialout as po\n"
        "fit = po.fit('y ~ x + c', pa.ipc.open_file(sys.argv[1]).read_all())\n"
        "print(fit.slope, *{'pandas', 'polars'} & set(sys.modules))"
    )
    slope, *imported_libraries = subprocess.check_output(
        [sys.executable, "-c", script, path]
    ).split()
    y, x, _, tested_values = get_sample_columns(is_complete=True)
    assert float(slope) == pytest.approx(fit_explicit_design(y, x, [tested_values])[0])
    assert imported_libraries == []


def test_shared_text_objects_are_encoded_by_value():
    rng = np.random.default_rng(0)
    # Each text is two distinct objects, and there are two kinds of missing value.
    objects = np.array([*(f"g{index % 5}" for index in range(10)), None, np.nan], object)
    indices = rng.integers(12, size=60_000)
    frame = pd.DataFrame({"x": rng.random(60_000), "y": rng.random(60_000) + indices % 5})
    fit = po.fit("y ~ x | g", frame.assign(g=pd.Series(objects[indices], dtype=object)), vcov="iid")
    expected = po.fit("y ~ x | g", frame.assign(g=indices % 5)[indices < 10], vcov="iid")
    assert (fit.slope, fit.se) == pytest.approx((expected.slope, expected.se), rel=1e-10)
