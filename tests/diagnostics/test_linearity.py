"""Tests of `Fit.shape`: the binscatter against binsreg and dummies, and the test's size."""

import re
import subprocess
import sys
import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from error_assertions import raises_error

import partialout as po

FORMULA = "y ~ x + z | firm + year"
CUT_POINTS = [-1.0, -0.2, 0.5, 1.4]


def make_panel(row_count=600, seed=1, firm_count=30, curvature=0.3):
    """Return a firm-year panel in which y has a term `curvature` × x², with weights `w`."""
    rng = np.random.default_rng(seed)
    firm, year = rng.integers(firm_count, size=row_count), rng.integers(12, size=row_count)
    z = rng.standard_normal(row_count)
    x = 0.6 * z + np.sin(firm) + rng.standard_normal(row_count)
    y = x + curvature * x**2 + z + np.cos(firm) + 0.1 * year + rng.standard_normal(row_count)
    weights = rng.uniform(0.3, 3, row_count)
    return pd.DataFrame({"y": y, "x": x, "z": z, "firm": firm, "year": year, "w": weights})


@pytest.fixture(scope="module")
def panel():
    return make_panel()


def test_bin_estimates_and_intervals_match_binsreg(panel):
    from binsreg import binsreg

    data = panel
    dummies = pd.get_dummies(data[["firm", "year"]].astype(str), drop_first=True, dtype=float)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = binsreg(
            data.y, data.x, np.column_stack([data.z, dummies]), nbins=8, noplot=True,
            masspoints="off", vce="HC1", dots=(1, 0), ci=(1, 0),
        ).data_plot[0]  # fmt: skip
    fit = po.fit(FORMULA, data, vcov="HC1")
    actual = fit.shape(8).table
    assert list(actual.x) == pytest.approx(list(expected.dots.x), abs=1e-9)
    assert list(actual.y) == pytest.approx(list(expected.dots.fit), abs=1e-8)
    # binsreg uses the normal critical value, and partialout the t critical value.
    width_ratios = (actual.high - actual.low).to_numpy() / (
        expected.ci.ci_r - expected.ci.ci_l
    ).to_numpy()
    assert width_ratios == pytest.approx((fit.ci[1] - fit.slope) / fit.se / 1.959964, rel=1e-4)


@pytest.mark.parametrize("vcov", ["iid", "HC0", "HC2", "HC3", "CR1"])
@pytest.mark.parametrize("has_fixed_effects", [True, False])
def test_intervals_match_statsmodels_for_each_vcov(panel, vcov, has_fixed_effects):
    data = panel.assign(bin=np.searchsorted(CUT_POINTS, panel.x), city=np.arange(len(panel)) % 40)
    bin_x_means = (data.w * data.x).groupby(data.bin).sum() / data.w.groupby(data.bin).sum()
    data["u"] = data.x - bin_x_means[data.bin].to_numpy()
    effect_terms = " + C(firm) + C(year)" if has_fixed_effects else ""
    model = smf.wls(f"y ~ 0 + C(bin) + C(bin):u + z{effect_terms}", data, weights=data.w)
    cov_type = {"iid": "nonrobust", "CR1": "cluster"}.get(vcov, vcov)
    cov_options = {"cov_kwds": {"groups": data.city}} if vcov == "CR1" else {}
    design_points = np.tile(np.average(model.exog, axis=0, weights=data.w), (5, 1))
    design_points[:, :5] = np.eye(5)
    expected = model.fit(cov_type=cov_type, use_t=True, **cov_options).t_test(design_points)
    fit = po.fit(
        FORMULA if has_fixed_effects else "y ~ x + z", data, weights="w", vcov=vcov,
        cluster="city" if vcov == "CR1" else None,
    )  # fmt: skip
    actual = fit.shape(CUT_POINTS).table
    assert list(actual.y) == pytest.approx(list(expected.effect), abs=1e-9)
    assert actual[["low", "high"]].to_numpy() == pytest.approx(expected.conf_int(), abs=1e-8)
    assert list(actual.n) == list(np.bincount(data.bin))


def test_multi_block_fit_with_iterative_solver_matches_explicit_bin_dummies():
    data = make_panel(70_000, firm_count=900).assign(
        year=np.random.default_rng(0).integers(300, size=70_000)
    )
    actual = po.fit(FORMULA, data, cluster="firm").shape(CUT_POINTS).table
    data["bin"] = np.searchsorted(CUT_POINTS, data.x)
    data["u"] = data.x - data.groupby("bin").x.transform("mean")
    dummy_fit = po.fit("y ~ z + C(bin) + C(bin):u | firm + year", data, vcov="iid")
    bin_coefficients = dummy_fit.summary().table.estimate[1:5]
    assert list(actual.y[1:] - actual.y[0]) == pytest.approx(list(bin_coefficients), abs=1e-8)


def test_classical_test_matches_spline_f_test(panel):
    data = make_panel(curvature=0.05)
    result = po.fit(FORMULA, data, weights="w", vcov="iid").shape()
    hinge_terms = "".join(
        f" + np.maximum(x - {knot:.17g}, 0)" for knot in result._binscatter.spline_test.knots
    )
    linear_fit, spline_fit = (
        smf.wls(f"y ~ C(firm) + C(year) + z + x{extra_terms}", data, weights=data.w).fit()
        for extra_terms in ("", hinge_terms)
    )
    assert result.p == pytest.approx(spline_fit.compare_f_test(linear_fit)[1], rel=1e-7)
    assert result._binscatter.spline_test.segment_slopes == pytest.approx(
        spline_fit.params.to_numpy()[-6:].cumsum()
    )


@pytest.mark.parametrize("options", [{}, {"vcov": "HC1"}, {"cluster": "g"}])
def test_linearity_test_has_nominal_size_for_steep_linear_relation(options):
    rng = np.random.default_rng(5)
    row_count = 240
    rejection_count = 0
    cluster_ids = np.arange(row_count) % 12
    for _ in range(300):
        z = rng.standard_normal(row_count)
        x = np.exp(
            0.5 * (z + rng.standard_normal(row_count) + rng.standard_normal(12)[cluster_ids])
        )
        noise = rng.standard_normal(row_count) * (np.sqrt(x) if options else 1)
        noise += rng.standard_normal(12)[cluster_ids] if "cluster" in options else 0
        data = {"y": 20 * x + z + noise, "x": x, "z": z, "g": cluster_ids}
        rejection_count += po.fit("y ~ x + z", data, **options).shape(2).p < 0.05
    assert 3 <= rejection_count <= 25  # The expected count is 15, with standard deviation 4.


@pytest.mark.parametrize("options", [{}, {"cluster": "firm"}, {"cluster": ["firm", "year"]}])
def test_quadratic_relation_is_detected(panel, options):
    result = po.fit(FORMULA, panel, **options).shape()
    assert result.p < 0.01
    assert "depart from a straight line" in result.sentence


def test_bin_count_increases_with_signal_to_noise_ratio():
    data = make_panel(3000, curvature=0)
    noise = np.random.default_rng(9).standard_normal(3000)
    fits = [
        po.fit("y ~ x + z | firm", data.assign(y=data.y + noise_scale * noise))
        for noise_scale in (200, 4, 0)
    ]
    bin_counts = [fit.shape().bins for fit in fits]
    assert 5 == bin_counts[0] < bin_counts[1] < bin_counts[2] == 20


def test_result_is_invariant_to_units_and_row_order(panel):
    transformed_panel = panel.assign(x=1e-5 * panel.x + 3, y=1e7 * panel.y).sample(
        frac=1, random_state=0
    )
    original_result, transformed_result = (
        po.fit(FORMULA, data, cluster="firm").shape() for data in (panel, transformed_panel)
    )
    assert transformed_result.p == pytest.approx(original_result.p)
    assert list(transformed_result.table.high) == pytest.approx(
        list(1e7 * original_result.table.high)
    )


def test_binary_x_gives_two_bins_that_differ_by_the_slope(panel):
    fit = po.fit(FORMULA, panel.assign(x=np.where(panel.x > 1, "treated", "control")))
    result = fit.shape()
    assert np.diff(result.table.y) == pytest.approx([fit.slope])
    assert np.isnan(result.p)
    assert [label.get_text() for label in result.plot().axes[0].get_xticklabels()] == [
        "control",
        "treated",
    ]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("threshold", [0.5, 2.8])
def test_mass_point_at_zero_gets_separate_bin(panel, sign, threshold):
    x = sign * np.maximum(panel.x - threshold, 0)
    data = panel.assign(x=x)
    result = po.fit(FORMULA, data).shape()
    assert result.table.n[result.table.x.abs() < 1e-12].tolist() == [(x == 0).sum()]
    assert 0 <= result.p <= 1


def test_bins_replace_terms_derived_from_x(panel):
    quadratic_result = po.fit("y ~ x + I(x**2) + x:z + z | firm + year", panel, vcov="HC1").shape(6)
    linear_fit = po.fit(FORMULA, panel, vcov="HC1")
    pd.testing.assert_frame_equal(quadratic_result.table, linear_fit.shape(6).table)
    assert quadratic_result.slope == pytest.approx(linear_fit.slope)
    assert "leave out x² and x × z" in str(quadratic_result)


def test_single_cluster_bin_has_no_robust_interval(panel):
    data = panel.assign(x=np.where(panel.firm == 0, 5, panel.firm % 3))
    table = po.fit("y ~ x + z", data, cluster="firm").shape().table
    assert table.low.isna().tolist() == [False, False, False, True]


def test_bins_collinear_with_fixed_effects_raise(panel):
    fit = po.fit("y ~ x | firm", panel.assign(x=panel.x + 100 * (panel.firm > 14)))
    with raises_error("collinear_bins"):
        fit.shape([50])


@pytest.mark.parametrize("bins", [1, 101, 2.5, "ten", [], [np.nan]])
def test_invalid_bins_raise(panel, bins):
    with raises_error("invalid_parameter", parameter="bins"):
        po.fit(FORMULA, panel).shape(bins)


def test_cuts_outside_the_range_of_x_raise(panel):
    with raises_error("single_bin"):
        po.fit(FORMULA, panel).shape([1e9])


def test_bin_estimates_equal_bin_means_without_controls(panel):
    table = po.fit("y ~ x", panel).shape(CUT_POINTS).table
    expected_means = panel.groupby(np.searchsorted(CUT_POINTS, panel.x))[["x", "y"]].mean()
    assert table[["x", "y"]].to_numpy() == pytest.approx(expected_means.to_numpy())


def test_bin_estimates_recover_linear_relation(fatalities):
    noise = 1e-7 * np.random.default_rng(0).standard_normal(len(fatalities))
    data = fatalities.assign(y=-0.64 * fatalities.beertax + noise)
    table = po.fit("y ~ beertax | state + year", data).shape().table
    assert list(table.y) == pytest.approx(list(-0.64 * table.x), abs=1e-5)


def test_bin_estimates_recover_curve_with_low_within_group_variation(fatalities):
    data = fatalities.assign(y=np.sqrt(fatalities.beertax))
    table = po.fit("y ~ beertax | state + year", data).shape(10).table
    expected_means = data.y.groupby(pd.qcut(data.beertax, 10), observed=True).mean()
    assert list(table.y) == pytest.approx(list(expected_means), abs=0.02)


def test_knots_are_quantiles_and_sentence_omits_imprecise_segments(wooldridge):
    data = wooldridge("card")
    result = po.fit("lwage ~ educ + exper + expersq + black + south + smsa", data).shape()
    assert not re.search(r"-0\.|lower", result.sentence)
    sextiles = data.educ.quantile(np.arange(1, 6) / 6)
    assert list(result._binscatter.spline_test.knots) == pytest.approx(sorted(set(sextiles)))


def test_sentence_names_segments_with_lowest_and_highest_slope(panel):
    noise = np.random.default_rng(0).standard_normal(len(panel))
    result = po.fit("y ~ x", panel.assign(y=abs(panel.x) + 0.01 * noise)).shape()
    assert re.search(
        r"lower per unit of x where x is (below|from) -.* higher where", result.sentence
    )
    assert result.worry


def test_result_is_independent_of_earlier_large_fit():
    """Compare a small fit before and after a large one, in a subprocess with fresh state."""
    script = """
import numpy as np, partialout as po
rng = np.random.default_rng(0)
# Each cluster's residuals sum to zero in each bin, so the clustered standard error is undefined.
g, x = np.arange(300) // 30, np.arange(300) // 2 % 3
small_data = {"y": x**2 + np.outer(rng.normal(size=150), [1, -1]).ravel(), "x": x, "g": g}
def compute_table():
    fit = po.fit("y ~ x", small_data, cluster="g", vcov="CR1")
    return fit.shape().table.to_numpy().astype(float)
table_before = compute_table()
large_data = {"y": rng.normal(size=300_000), "x": rng.normal(size=300_000)}
po.fit("y ~ x | g", {**large_data, "g": rng.integers(999, size=300_000)}, cluster="g").shape()
assert np.isnan(table_before[:, 2:4]).all()
np.testing.assert_allclose(compute_table(), table_before, rtol=1e-9)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_multilevel_contrast_with_binary_string_outcome(panel):
    data = panel.assign(arm=np.array(list("pqr"))[np.digitize(panel.x, [-1, 1])])
    data["answer"] = np.where(data.y > 1, "yes", "no")
    fit = po.fit("answer ~ arm + z | year", data, contrast=("p", "q"), vcov="HC1")
    result = fit.shape()
    assert np.diff(result.table.y) == pytest.approx([fit.slope])
    assert list(result.table.n) == [(data.arm == level).sum() for level in "qp"]
    assert [label.get_text() for label in result.plot().axes[0].get_xticklabels()] == ["q", "p"]
    unadjusted_table = po.fit("answer ~ arm", data, contrast=("p", "q")).shape().table
    assert list(unadjusted_table.y) == pytest.approx(
        [(data.y[data.arm == arm] > 1).mean() for arm in "qp"]
    )


@pytest.mark.parametrize("vcov", ["CR2", "CR3", "NW", "DK"])
def test_segment_intervals_match_explicit_spline_fit(vcov):
    data = make_panel(480).assign(firm=np.arange(480) % 24, year=np.arange(480) // 24)
    options = {"cluster": "firm"} if "CR" in vcov else {"time": "year", "panel": "firm"}
    spline_test = po.fit(FORMULA, data, vcov=vcov, **options).shape()._binscatter.spline_test
    segment_edges = [-np.inf, *spline_test.knots, np.inf]
    spline_columns = {
        f"x{j}": data.x.clip(*segment_bounds)
        for j, segment_bounds in enumerate(pairwise(segment_edges))
    }
    formula = f"y ~ {' + '.join(spline_columns)} + z | firm + year"
    for column_name, segment_estimate in zip(
        spline_columns, spline_test.segment_estimates, strict=True
    ):
        fit = po.fit(formula, data.assign(**spline_columns), x=column_name, vcov=vcov, **options)
        assert segment_estimate.ci == pytest.approx(fit.ci, rel=1e-6)


@pytest.mark.parametrize("options", [{"vcov": "CR2", "cluster": "year"}, {"vcov": "HC3"}])
def test_explicit_dummies_match_absorbed_effects_with_leverage_adjusted_vcov(options):
    data = make_panel(3000)
    absorbed_result = po.fit(FORMULA, data, **options).shape(5)
    assert absorbed_result.table.low.notna().all()
    dummy_result = po.fit("y ~ x + z + C(firm) + C(year)", data, **options).shape(5)
    pd.testing.assert_frame_equal(absorbed_result.table, dummy_result.table)
    data.loc[0, "firm"] = -1
    assert po.fit("y ~ x + z + C(firm)", data, **options).shape(5).table.low.notna().all()


def test_cr2_approximates_cr1_with_fixed_effects_nested_in_clusters():
    data = make_panel(40_000, firm_count=20)
    cr1_table, cr2_table = (
        po.fit(FORMULA, data, weights="w", cluster="year", vcov=vcov).shape(10).table
        for vcov in ("CR1", "CR2")
    )
    assert list(cr2_table.high - cr2_table.low) == pytest.approx(
        list(cr1_table.high - cr1_table.low), rel=0.02
    )


@pytest.mark.parametrize("vcov", ["HC1", "HC3", "CR2"])
def test_only_single_row_bins_lack_intervals(wooldridge, vcov):
    table = po.fit("lwage ~ educ + exper", wooldridge("card"), vcov=vcov).shape().table
    assert list(table.low.isna()) == list(table.n == 1)
