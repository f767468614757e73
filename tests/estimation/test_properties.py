"""Invariances of a fit, and its handling of rounding error and degenerate data."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error
from references import build_dummies, drop_singletons, fit_explicit_design, make_panel

import partialout as po
from partialout.notes import Note
from partialout.sample import preparation

VCOV_OPTIONS = [{"vcov": kind} for kind in ("iid", "HC0", "HC1", "HC2", "HC3")]
VCOV_OPTIONS += [{"vcov": "CR1", "cluster": names} for names in (["k"], ["k", "m"])]
EFFECT_SETS = [[], ["a"], ["a", "b"], ["a", "b", "c"]]
parametrize_vcov = pytest.mark.parametrize("vcov_options", VCOV_OPTIONS, ids=str)
parametrize_effects = pytest.mark.parametrize("effects", EFFECT_SETS, ids="".join)


def fit_panel(frame, effects, controls=("z", "s"), **options):
    return po.fit(data=frame, y="y", x="x", controls=controls, absorb=effects, **options)


def collect_estimates(fit):
    """Return the adjusted slope, its standard error, the raw slope and its standard error."""
    return np.array([fit.slope, fit.se, fit.raw.slope, fit.raw.se])


def assert_fits_equal(fit, expected, scale=1.0, rel=1e-9):
    """Assert that `fit` matches `expected`, after dividing its slopes and errors by `scale`."""
    np.testing.assert_allclose(
        collect_estimates(fit) / scale, collect_estimates(expected), rtol=rel
    )
    assert (fit.n, fit.dropped) == (expected.n, expected.dropped)
    assert fit.df == pytest.approx(expected.df, rel=rel, nan_ok=True)
    assert fit.partial_r2 == pytest.approx(expected.partial_r2, rel=rel)
    assert fit.variation_left == pytest.approx(expected.variation_left, rel=rel)


def make_panel_with_invalid_rows(seed):
    """Return a panel with missing values, an infinite outcome and zero weights."""
    frame = make_panel(seed)
    frame.loc[:40:3, "z"] = np.nan
    frame.loc[50, "y"] = np.inf
    frame.loc[60:64, "w"] = 0.0
    return frame


@parametrize_vcov
@parametrize_effects
@pytest.mark.parametrize("weights", [None, "w"])
def test_standard_errors_match_explicit_formulas(vcov_options, effects, weights):
    frame = make_panel_with_invalid_rows(3)
    sample = frame[np.isfinite(frame.y + frame.z) & ((frame.w > 0) | (weights is None))]
    sample = drop_singletons(sample, effects) if effects else sample
    control_columns = [
        sample.z,
        sample.s - 2000,
        *(build_dummies(sample[name]) for name in effects),
    ]
    clusters = [sample[name] for name in vcov_options.get("cluster", ())]
    options = (weights and sample.w, vcov_options["vcov"], clusters)
    adjusted_estimates, raw_estimates = (
        fit_explicit_design(sample.y, sample.x, controls, *options)[:2]
        for controls in (control_columns, [])
    )
    fit = fit_panel(frame, effects, weights=weights, **vcov_options)
    np.testing.assert_allclose(
        collect_estimates(fit), [*adjusted_estimates, *raw_estimates], rtol=1e-9
    )
    assert fit.n == len(sample) == len(frame) - sum(fit.dropped.values())


@parametrize_vcov
@parametrize_effects
def test_fit_is_equivariant_to_column_scale(vcov_options, effects):
    frame, rng = make_panel(1), np.random.default_rng(len(effects))
    expected_fit = fit_panel(frame, effects, weights="w", **vcov_options)
    for _ in range(6):
        scale_by_column = dict(
            zip("yxzsw", rng.choice([1e-8, 1e-3, 7.0, 1e9, 1e15], 5), strict=True)
        )
        scaled_frame = frame.assign(
            **{name: frame[name] * scale for name, scale in scale_by_column.items()}
        )
        fit = fit_panel(scaled_frame, effects, weights="w", **vcov_options)
        assert_fits_equal(fit, expected_fit, scale_by_column["y"] / scale_by_column["x"])


@parametrize_effects
@pytest.mark.parametrize("offset", [1e6, -1e9, 1e12])
@pytest.mark.parametrize("shifted_columns", ["y", "x", "z", "yxzs"])
def test_fit_is_invariant_to_column_offsets(effects, offset, shifted_columns):
    frame = make_panel(2)
    # Makes adding the offset exact.
    frame[list("yxzs")] = (frame[list("yxzs")] * 1024).round() / 1024
    shifted_frame = frame.assign(**{name: frame[name] + offset for name in shifted_columns})
    options = {"weights": "w", "vcov": "HC3"}
    assert_fits_equal(
        fit_panel(shifted_frame, effects, **options), fit_panel(frame, effects, **options)
    )


@pytest.mark.parametrize("effects", EFFECT_SETS[:3], ids="".join)
@pytest.mark.parametrize("offset", [2020, 1.7e9])
def test_fit_is_invariant_to_varying_slope_offset(effects, offset):
    frame = make_panel(2).assign(t=lambda frame: frame.m * 1.0)
    formula = f"y ~ x + z | {' + '.join([*effects, 'k[t]'])}"
    assert_fits_equal(po.fit(formula, frame.assign(t=frame.t + offset)), po.fit(formula, frame))


@parametrize_vcov
@parametrize_effects
def test_fit_is_invariant_to_row_and_column_order(vcov_options, effects):
    frame = make_panel_with_invalid_rows(4)
    expected_fit = fit_panel(frame, effects, weights="w", **vcov_options)
    for reordered_frame in (frame.sample(frac=1, random_state=0), frame.sort_values("x")):
        fit = fit_panel(
            reordered_frame.iloc[:, ::-1], effects[::-1], ["s", "z"], weights="w", **vcov_options
        )
        assert_fits_equal(fit, expected_fit)


@parametrize_effects
@pytest.mark.parametrize(("block_row_count", "thread_count"), [(1, 1), (7, 3), (64, 2), (299, 8)])
def test_fit_is_invariant_to_block_size_and_thread_count(
    effects, block_row_count, thread_count, monkeypatch
):
    frame = make_panel_with_invalid_rows(5)
    formula = "y ~ x + bs(z, df=4) + poly(s, 2) + center(z):C(m)"
    keyword_sets = [
        {"absorb": effects, "weights": "w", **vcov_options} for vcov_options in VCOV_OPTIONS[4::2]
    ]
    expected_fits = [po.fit(formula, frame, **keywords) for keywords in keyword_sets]
    monkeypatch.setattr(preparation, "compute_rows_per_chunk", lambda *_: block_row_count)
    monkeypatch.setenv("PARTIALOUT_THREADS", str(thread_count))
    for keywords, expected_fit in list(zip(keyword_sets, expected_fits, strict=True))[
        : 1 if block_row_count == 1 else 2
    ]:
        fit = po.fit(formula, frame, **keywords)
        assert_fits_equal(fit, expected_fit)
        pd.testing.assert_frame_equal(fit.residuals(), expected_fit.residuals(), atol=1e-9)


COLLINEAR_COLUMN_BUILDERS = {
    "multiple": lambda frame: frame.z / 3,
    "sum": lambda frame: 0.1 * frame.z + 0.7 * frame.s,
    "offset": lambda frame: frame.z * 1.8 + 1e9,
    "tiny": lambda frame: (frame.z - frame.s) * 1e-8,
    "saved as text": lambda frame: (frame.z / 7 + frame.s).map("{:.15g}".format).astype(float),
    "float32": lambda frame: (frame.z * 1.1 + 50).astype("float32"),
    "nullable float32": lambda frame: (frame.z * 1.1).astype("Float32"),
}


@parametrize_effects
@pytest.mark.parametrize("case_name", COLLINEAR_COLUMN_BUILDERS)
def test_column_collinear_up_to_rounding_is_redundant(effects, case_name):
    frame = make_panel(6)
    frame["copy"] = COLLINEAR_COLUMN_BUILDERS[case_name](frame)
    fit = fit_panel(frame, effects, ["z", "s", "copy"], weights="w")
    assert_fits_equal(fit, fit_panel(frame, effects, weights="w"))
    assert any(note.startswith("The control copy was dropped") for note in fit.notes)
    with raises_error("collinear_x", "by z"):
        fit_panel(frame.assign(x=frame["copy"]), effects, weights="w")


@parametrize_effects
def test_float32_sum_of_controls_is_collinear(effects):
    frame = make_panel(6).astype({"z": "float32", "s": "float32"})
    with raises_error("collinear_x", "z and s"):
        fit_panel(frame.assign(x=frame.z + frame.s), effects)


@pytest.mark.parametrize(
    "convert_frame", [pd.DataFrame, lambda frame: pl.from_pandas(frame).lazy()]
)
@pytest.mark.parametrize("scale", [1, 1e12])
@pytest.mark.parametrize("float32_columns", ["x", "z", "xz"])
def test_float32_collinearity_is_detected_in_any_column(convert_frame, scale, float32_columns):
    frame = make_panel(6)
    frame.loc[:100, "z"] = 0.0
    frame = frame.assign(x=frame.z * scale * 1.1, z=frame.z * scale)
    with raises_error("collinear_x", "by z") as error_info:
        po.fit(
            "y ~ x + z + s", convert_frame(frame.astype(dict.fromkeys(float32_columns, "float32")))
        )
    assert "s" not in re.findall(r"[\w']+", str(error_info.value))


@parametrize_effects
@pytest.mark.parametrize("float32_columns", ["xs", "ys", "yxs"])
def test_float32_polynomial_matches_float64(effects, float32_columns):
    frame = make_panel(6).astype(dict.fromkeys(float32_columns, "float32"))
    formula = "y ~ x + s + I(s**2) + I(s**3)"
    expected = po.fit(formula, frame.astype(float), absorb=effects)
    assert_fits_equal(po.fit(formula, frame, absorb=effects), expected)
    assert expected.se > 0


def test_float32_integers_are_treated_as_exact():
    frame = make_panel(6).assign(z=lambda frame: 1e7 + 1000 * frame.a)
    frame["x"] = frame.z + (frame.m == 0)
    float32_frame = frame.astype({"x": "float32", "z": "float32"})
    assert_fits_equal(fit_panel(float32_frame, []), fit_panel(frame, []))


@parametrize_vcov
@pytest.mark.parametrize("scale", [1e-130, 1e140])
def test_fit_is_accurate_at_extreme_scales(vcov_options, scale):
    frame = make_panel(6)
    scaled_frame = frame.assign(y=frame.y * scale, x=frame.x * scale)
    assert_fits_equal(
        fit_panel(scaled_frame, ["a"], **vcov_options), fit_panel(frame, ["a"], **vcov_options)
    )


@parametrize_effects
def test_nearly_collinear_x_is_estimated(effects):
    frame = make_panel(7)
    nearly_collinear_frame = frame.assign(x=frame.z + frame.x * 1e-7)
    expected_fit = fit_panel(frame, effects)
    assert fit_panel(nearly_collinear_frame, effects).slope * 1e-7 == pytest.approx(
        expected_fit.slope, rel=1e-7
    )


@parametrize_vcov
@parametrize_effects
def test_exact_fit_has_zero_se_and_constant_x_raises(vcov_options, effects):
    frame = make_panel(8)
    exact_fit = fit_panel(
        frame.assign(y=0.3 * frame.x - frame.z / 7 + 1e3), effects, **vcov_options
    )
    assert (exact_fit.slope, exact_fit.se, exact_fit.p) == (pytest.approx(0.3), 0, 0)
    for y in (0.1, 0.0, frame.z / 3 + frame.s):
        fit = fit_panel(frame.assign(y=y), effects, weights="w", **vcov_options)
        assert (fit.slope, fit.se, fit.to_dict()["t"]) == (0, 0, None)
        assert fit._fitted_model.notes[-1].code == "zero_se"
    with raises_error("constant_x"):
        fit_panel(frame.assign(x=0.1), effects, **vcov_options)


@parametrize_vcov
def test_saturated_model_has_a_slope_but_no_se(vcov_options):
    frame = make_panel(9).head(4)
    fit = fit_panel(frame, [], **vcov_options)
    coefficients = np.linalg.solve(frame[["x", "z", "s"]].assign(one=1), frame.y)
    assert fit.slope == pytest.approx(coefficients[0])
    assert np.isnan([fit.se, fit.p, *fit.ci]).all()
    assert Note("undefined_se", reason="no_df", is_raw=False) in fit._fitted_model.notes


@parametrize_effects
@pytest.mark.parametrize("add_mean", [False, True])
def test_residualize_matches_dense_least_squares(effects, add_mean):
    frame = make_panel_with_invalid_rows(10).assign(twice=lambda frame: 2 * frame.z)
    sample = frame[np.isfinite(frame.y + frame.z) & (frame.w > 0)]
    sample = drop_singletons(sample, effects) if effects else sample
    outcome_names, sqrt_weights = ["y", "x", "twice"], np.sqrt(sample[["w"]].to_numpy())
    design = np.column_stack(
        [sample.z, build_dummies(sample.m, *(sample[name] for name in effects))]
    )
    coefficients = np.linalg.lstsq(
        design * sqrt_weights, sample[outcome_names] * sqrt_weights, rcond=1e-10
    )[0]
    expected_residuals = (
        sample[outcome_names]
        - design @ coefficients
        + add_mean * np.average(sample[outcome_names], 0, sample.w)
    )
    actual_residuals = po.residualize(
        frame.astype({"m": "category"}), outcome_names,
        controls=["z", "m"], absorb=effects, weights="w", add_mean=add_mean,
    )  # fmt: skip
    pd.testing.assert_frame_equal(
        actual_residuals, expected_residuals.reindex(frame.index), atol=1e-9
    )
    assert actual_residuals.twice.nunique() == 1
