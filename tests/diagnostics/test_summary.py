"""Tests of `Fit.summary`, against reference values from R and against statsmodels."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import partialout as po

SIMULATION_PATH = Path(__file__).parents[1] / "reference" / "simulation.csv"


def test_simulated_data_matches_r_output():
    summary = po.fit("y ~ x + z", SIMULATION_PATH).summary()
    assert isinstance(summary.table, pl.DataFrame)
    assert summary.table.columns == ["term", "estimate", "se", "t", "p", "vcov"]
    assert summary.table["term"].to_list() == ["Intercept", "x", "z"]
    assert_allclose(summary.table["estimate"], [0.02967, 2.05647, -2.00232], atol=5e-6)
    assert_allclose(summary.table["se"], [0.10434, 0.17478, 0.17478], atol=5e-6)
    expected_quantiles = [-2.94359, -0.43645, 0.00202, 0.63692, 2.63941]
    assert_allclose(summary.residual_quantiles, expected_quantiles, atol=5e-6)
    text = str(summary)
    for expected_text in ("1.043 on 97 df", "0.6074, adjusted 0.5993", "75.02 on 2 and 97 df"):
        assert expected_text in text
    for expected_text in ("0.02967", "0.10434", "2.05647", "-2.00232", "-2.94359", "0.00202"):
        assert expected_text in text


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("vcov", ["iid", "HC0", "HC1", "HC2", "HC3", "CR1"])
def test_summary_matches_statsmodels(weighted_panel, vcov, weights):
    cluster = "firm" if vcov == "CR1" else None
    fit = po.fit(
        "y ~ z + x + kind", weighted_panel, x="x", weights=weights, vcov=vcov, cluster=cluster
    )
    summary, complete_rows = fit.summary(), weighted_panel.dropna()
    options = {"cov_type": "nonrobust" if vcov == "iid" else vcov}
    if cluster:
        options = {"cov_type": "cluster", "cov_kwds": {"groups": complete_rows.firm}}
    model = smf.wls("y ~ z + x + kind", complete_rows, weights=complete_rows.w if weights else 1.0)
    expected = model.fit(use_t=True, **options)

    table, statsmodels_terms = summary.table, ["Intercept", "z", "x", "kind[T.b]", "kind[T.c]"]
    assert isinstance(table, pd.DataFrame)
    assert list(table.term) == ["Intercept", "z", "x", "kind[b]", "kind[c]"]
    attribute_by_column = {"estimate": "params", "se": "bse", "t": "tvalues", "p": "pvalues"}
    for column_name, attribute in attribute_by_column.items():
        assert_allclose(
            table[column_name], getattr(expected, attribute)[statsmodels_terms], rtol=1e-8
        )
    assert_allclose(
        [summary.r2, summary.adjusted_r2, summary.residual_se**2, summary.f, summary.f_p],
        [
            expected.rsquared,
            expected.rsquared_adj,
            expected.scale,
            expected.fvalue,
            expected.f_pvalue,
        ],
        rtol=1e-8,
    )
    assert_allclose(summary.residual_quantiles, np.quantile(expected.wresid, np.arange(5) / 4))


@pytest.mark.parametrize("vcov", ["iid", "HC3"])
def test_absorbed_effects_match_explicit_dummies(weighted_panel, vcov):
    summary = po.fit("y ~ x + z | firm + year", weighted_panel, weights="w", vcov=vcov).summary()
    complete_rows = weighted_panel.dropna()
    options = {"cov_type": "nonrobust" if vcov == "iid" else vcov}
    expected = smf.wls("y ~ x + z + C(firm) + C(year)", complete_rows, weights=complete_rows.w).fit(
        **options
    )
    effects_only_fit = smf.wls(
        "y ~ C(firm) + C(year)", complete_rows, weights=complete_rows.w
    ).fit()
    assert list(summary.table.term) == ["x", "z"]
    assert_allclose(summary.table.se, expected.bse[["x", "z"]], rtol=1e-8)
    assert_allclose(
        [summary.r2, summary.adjusted_r2, summary.within_r2, summary.f],
        [
            expected.rsquared,
            expected.rsquared_adj,
            1 - expected.ssr / effects_only_fit.ssr,
            expected.f_test("x = 0, z = 0").fvalue,
        ],
        rtol=1e-8,
    )


def test_statistics_are_invariant_to_units_and_row_order(weighted_panel):
    original_summary = po.fit("y ~ x + z", weighted_panel, cluster=["firm", "year"]).summary()
    transformed_panel = weighted_panel.assign(
        x=weighted_panel.x * 1e-8, z=weighted_panel.z * 1e15, y=weighted_panel.y * 1e5
    ).iloc[::-1]
    transformed_summary = po.fit("y ~ x + z", transformed_panel, cluster=["firm", "year"]).summary()
    assert_allclose(transformed_summary.table.t, original_summary.table.t, rtol=1e-9)
    assert_allclose(
        [transformed_summary.f, transformed_summary.r2],
        [original_summary.f, original_summary.r2],
        rtol=1e-9,
    )


def test_f_test_is_undefined_with_fewer_clusters_than_coefficients(weighted_panel):
    summary = po.fit("y ~ x + z + w + year", weighted_panel, cluster="kind", vcov="CR1").summary()
    assert np.isnan(summary.f)
    assert "There is no F test" in str(summary)


def test_exact_fit_coefficients_have_no_rounding_error(weighted_panel):
    summary = po.fit("y ~ x + z", weighted_panel.assign(y=0.3 * weighted_panel.x)).summary()
    assert list(summary.table.estimate) == [0, pytest.approx(0.3), 0]
    assert (summary.r2, summary.f) == (1, np.inf)
