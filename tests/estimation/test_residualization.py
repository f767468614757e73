"""`residualize` on matrices, wide frames and streams, against least squares on explicit dummies."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error
from scipy import sparse, stats
from statsmodels.stats.multitest import multipletests

import partialout as po
from partialout.estimation.multiple_testing import adjust_p_values

ROW_COUNT = 300


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def frame(rng):
    frame = pd.DataFrame(
        {
            "age": rng.normal(50, 9, ROW_COUNT),
            "batch": rng.choice(["a", "b", "c"], ROW_COUNT),
            "site": rng.integers(0, 7, ROW_COUNT),
            "day": rng.integers(0, 5, ROW_COUNT),
            "w": rng.uniform(0.2, 3, ROW_COUNT),
        }
    )
    return frame.assign(group=(frame.batch == "a") + rng.normal(size=ROW_COUNT))


def compute_expected(matrix, frame, effects=(), weights=None, preserve=False, add_mean=False):
    """Regress each column on its own complete rows, with age, batch and explicit dummies."""
    dummies = [pd.get_dummies(frame[name]) for name in ("batch", *effects)]
    design = np.column_stack([frame.age, *dummies, *([frame.group] if preserve else [])])
    design = design.astype(float)
    weights = np.ones(len(frame)) if weights is None else np.asarray(weights)
    expected = np.full(matrix.shape, np.nan)
    for index, column in enumerate(matrix.T):
        rows = np.isfinite(column) & np.isfinite(design).all(axis=1)
        if rows.any():
            x, y, w = design[rows], column[rows], weights[rows]
            coefficients = np.linalg.lstsq(x * w[:, None] ** 0.5, y * w**0.5, rcond=1e-10)[0]
            expected[rows, index] = (
                y
                - x @ coefficients
                + preserve * coefficients[-1] * (x[:, -1] - np.average(x[:, -1], weights=w))
                + add_mean * np.average(y, weights=w)
            )
    return expected


@pytest.mark.parametrize("effects", [[], ["site"], ["site", "day"]])
@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("route", ["C", "F", "frame", "stream"])
def test_columnwise_residuals_equal_separate_regressions(rng, frame, effects, has_options, route):
    matrix = (
        rng.normal(size=(ROW_COUNT, 6 if route == "stream" else 270)) + frame.age.values[:, None]
    )
    matrix[rng.integers(0, ROW_COUNT, 30), rng.integers(0, 2, 30)] = np.nan
    matrix[frame.batch == "b", 2] = np.nan  # This column's rows lack a level.
    matrix[:, 3] = np.nan
    matrix[0, -1] = np.inf
    if has_options:
        frame.loc[5, "age"] = np.nan
    names = {"controls": ["age", "batch"], "absorb": effects}
    names |= {"weights": "w", "preserve": ["group"]} if has_options else {}
    if route in "CF":
        arrays = {keyword: frame[name] for keyword, name in names.items()}
        actual = po.residualize(np.asarray(matrix, order=route), add_mean=has_options, **arrays)
    else:
        data = pl.from_pandas(frame.join(pd.DataFrame(matrix).add_prefix("gene")))
        actual = po.residualize(
            data.lazy() if route == "stream" else data,
            re.compile("^gene"), missing="columnwise", add_mean=has_options, **names,
        ).lazy().collect().to_numpy()  # fmt: skip
    weights = frame.w if has_options else None
    expected = compute_expected(matrix, frame, effects, weights, has_options, has_options)
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("column_count", [3, 2500])
def test_frames_share_one_sample_by_default(rng, frame, column_count):
    matrix = rng.normal(size=(ROW_COUNT, column_count))
    matrix[4, 1] = np.nan
    data = frame.join(pd.DataFrame(matrix))
    actual = po.residualize(data, range(column_count), controls=["age", "batch"]).to_numpy()
    listwise = po.residualize(matrix, controls=frame[["age", "batch"]], missing="listwise")
    np.testing.assert_allclose(listwise, actual, atol=1e-10)
    matrix[4] = np.nan
    np.testing.assert_allclose(actual[:, :3], compute_expected(matrix[:, :3], frame), atol=1e-10)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array, sparse.csc_matrix, np.ma.array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_matrix_types_keep_their_shape_and_precision(rng, frame, convert, dtype):
    counts = rng.poisson(0.3, (ROW_COUNT, 5))
    matrix = convert(counts.astype(dtype))
    actual = po.residualize(matrix, controls=[frame.age, frame.batch])
    assert type(actual) is np.ndarray
    assert actual.dtype == (np.float32 if dtype is np.float32 else np.float64)
    np.testing.assert_allclose(actual, compute_expected(counts, frame), atol=1e-6)
    assert matrix.sum() == counts.sum()


def test_float32_frame_columns_stay_float32(frame):
    residuals = po.residualize(frame.astype({"age": "float32"}), ["age", "w"], controls="batch")
    assert residuals.dtypes.tolist() == [np.float32, np.float64]


def test_vector_without_controls_is_centered():
    assert po.residualize(np.array([1, 2, 6])).tolist() == pytest.approx([-2, -1, 3])


@pytest.mark.parametrize("effects", [[], ["site", "day"]])
def test_units_and_offsets_change_nothing(rng, frame, effects):
    noise = rng.integers(-50, 50, ROW_COUNT).astype(float)
    age = frame.age.round()
    matrix = np.column_stack(
        [noise, noise + 1e15, noise * 1e-100, noise + 1e9 * age, 0.1 * age + 3, 0 * age + 0.1]
    )
    actual = po.residualize(matrix, controls=age + 2000, absorb=frame[effects])
    assert actual[:, 1] == pytest.approx(actual[:, 0], abs=1e-8)
    assert actual[:, 2] * 1e100 == pytest.approx(actual[:, 0], abs=1e-8)
    assert actual[:, 3] == pytest.approx(actual[:, 0], abs=1e-4)
    assert not actual[:, 4:].any()


def test_text_outcome_is_coded_among_many_columns(rng, frame):
    data = frame.join(pd.DataFrame(rng.normal(size=(ROW_COUNT, 40))))
    data["sold"] = np.where(frame.group > 0, "sold", "not sold")
    actual = po.residualize(data, [*range(40), "sold"]).sold
    assert actual.to_numpy() == pytest.approx((frame.group > 0) - (frame.group > 0).mean())


def test_invalid_arguments_are_rejected(frame):
    matrix = frame[["age", "w"]].to_numpy()
    for code, arguments in [
        ("column_length_mismatch", {"data": matrix.T, "controls": frame.batch}),
        ("invalid_parameter", {"data": matrix, "controls": "batch"}),
        ("invalid_parameter", {"data": matrix, "missing": "pairwise"}),
        ("conflicting_parameters", {"data": matrix, "columns": frame}),
        ("unsupported_data_type", {"data": matrix.astype(str)}),
        ("values_out_of_range", {"data": matrix * 1e200}),
        ("unknown_column", {"data": frame, "columns": re.compile("^gene")}),
        (
            "preserved_column_collinear",
            {"data": matrix, "absorb": frame.batch, "preserve": frame.batch == "a"},
        ),
    ]:
        with raises_error(code):
            po.residualize(**arguments)


def test_advice_for_no_complete_rows_gives_residuals():
    data = pd.DataFrame({"a": [1, 3, None, None], "b": [None, None, 2, 6]})
    with raises_error("no_rows_left", "columnwise"):
        po.residualize(data, ["a", "b"])
    assert po.residualize(data, ["a", "b"], missing="columnwise").max().tolist() == pytest.approx(
        [1, 2]
    )


@pytest.mark.parametrize(("correction", "method"), [("holm", "holm"), ("fdr", "fdr_bh")])
def test_corrections_match_statsmodels_and_skip_nan(rng, correction, method):
    p_values = stats.norm.sf(rng.normal(1.5, 1.5, 40)).round(3)
    adjusted = adjust_p_values(np.insert(p_values, 3, np.nan), correction)
    assert np.isnan(adjusted[3])
    assert np.delete(adjusted, 3) == pytest.approx(multipletests(p_values, method=method)[1])
