"""Tests of event studies under default settings: the reference, and levels in few clusters."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import partialout as po


@pytest.fixture(scope="module")
def panel():
    """A staggered-adoption panel in which only unit 0 is observed 7 years before its event."""
    unit, year = np.divmod(np.arange(600), 10)
    event_year = np.where(unit == 0, 7, 4 + unit % 3)
    event_time = np.where(unit < 40, year - event_year, -1)
    y = unit + year + 2 * (event_time >= 0) + np.random.default_rng(0).normal(size=600)
    return pd.DataFrame({"y": y, "since": event_time, "k": event_time, "unit": unit, "year": year})


@pytest.mark.parametrize(
    ("x", "reference"), [("C(since)", -1), ("C(since, ref=-2)", -2), ("C(k, ref=-1)", -1)]
)
def test_default_contrast_is_time_zero_against_the_reference(panel, x, reference):
    fit = po.fit(f"y ~ {x} | unit + year", panel, vcov="iid")
    term = f"C(k, Treatment({reference}))"
    statsmodels_fit = smf.ols(f"y ~ {term} + C(unit) + C(year)", panel).fit()
    assert fit.slope == pytest.approx(statsmodels_fit.params[f"{term}[T.0]"])
    assert f"at time 0 than at time {reference}" in fit.sentence


def test_single_cluster_period_is_not_flagged_as_pre_trend(panel):
    """Check that a period observed in one cluster gets no interval and does not set `worry`.

    The period's residual is zero, so uncorrected CR1 omits its variance and over-rejects.
    """
    data = panel.assign(y=panel.y + 2 * (panel.since == -7))
    formula, options = "y ~ C(since) | unit + year", {"cluster": "unit", "contrast": (0, -1)}
    assert po.fit(formula, data, **options, vcov="CR1").levels().worry
    fit = po.fit(formula, data, **options)
    result = fit.levels()
    assert "CR1" in str(fit) and not result.worry and np.isnan(result.p)
    assert list(result.table.level[result.table.se.isna()]) == ["-7", "-1"]
    assert "no interval for -7" in " ".join(str(result).split())
    binned_result = po.fit(formula, data.assign(since=data.since.clip(-5, 5)), **options).levels()
    assert binned_result.p < 0.001


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize(("term", "reference"), [("C(since)", -7), ("C(since, Treatment(-1))", -1)])
def test_from_model_preserves_event_study_reference(panel, term, reference, dtype):
    statsmodels_fit = smf.ols(
        f"y ~ {term} + C(unit) + C(year)", panel.astype({"since": dtype})
    ).fit()
    fit = po.from_model(statsmodels_fit)
    assert fit.slope == pytest.approx(statsmodels_fit.params[f"{term}[T.{dtype(0)}]"])
    assert f"since: 0 against {reference}" in str(fit)


@pytest.mark.parametrize("cluster_counts", [(40, 40, 4, 3), (30, 30, 30, 8, 8, 8, 8, 8)])
def test_levels_in_few_clusters_have_nominal_test_size(cluster_counts):
    """Check that the default 5% tests reject a true null in at most 8.5% of simulations.

    For comparison, the joint test with uncorrected CR1 must reject it in more than 13%.
    """
    site = np.repeat(np.arange(sum(cluster_counts)), 4)
    arm = np.repeat(np.arange(len(cluster_counts)), cluster_counts)[site]
    rng = np.random.default_rng(0)
    p_values_by_vcov = {"auto": [], "CR1": []}
    for _ in range(200):
        y = rng.normal(size=sum(cluster_counts))[site] + rng.normal(size=len(site))
        for vcov, p_values in p_values_by_vcov.items():
            data = {"y": y, "arm": arm, "site": site}
            result = po.fit("y ~ C(arm)", data, cluster="site", vcov=vcov).levels()
            p_values.append([result.p, result.table["p"][-1]])
    assert (np.mean(np.less(p_values_by_vcov["auto"], 0.05), axis=0) <= 0.085).all()
    assert np.mean(np.less(p_values_by_vcov["CR1"], 0.05), axis=0)[0] > 0.13


def test_level_in_few_clusters_has_the_cr2_standard_error():
    rng, site = np.random.default_rng(1), np.repeat(np.arange(84), 5)
    arm, y = np.repeat([0, 1, 2], [40, 40, 4])[site], rng.normal(size=84)[site] + rng.random(420)
    data = pd.DataFrame({"y": y, "arm": arm, "site": site})
    auto_fit, cr2_fit = (
        po.fit("y ~ C(arm)", data, cluster="site", vcov=vcov) for vcov in ("auto", "CR2")
    )
    assert list(auto_fit.levels().table.vcov) == ["", "CR1", "CR2"]
    assert auto_fit.levels().table.se[2] == pytest.approx(cr2_fit.levels().table.se[2])
    text = " ".join(str(auto_fit.levels()).split())
    assert "For 2 and the joint test, errors are clustered by site (84 clusters), CR2." in text


def test_corrected_joint_test_is_invariant_to_reference_level():
    formula_template, data = (
        'lifeExp ~ C(continent, ref="{}") + log(gdpPercap)',
        po.example("gapminder"),
    )
    fits = [
        po.fit(formula_template.format(reference_level), data, cluster="country")
        for reference_level in ("Africa", "Americas", "Asia", "Europe")
    ]
    uncorrected_p = (
        po.fit(formula_template.format("Asia"), data, cluster="country", vcov="CR1").levels().p
    )
    assert [fit.levels().p for fit in fits] == pytest.approx([fits[0].levels().p] * 4)
    assert fits[0].levels().p > uncorrected_p


def test_levels_present_in_every_cluster_are_not_widened():
    site, wave = np.divmod(np.arange(120), 5)
    data = {"y": np.random.default_rng(0).normal(size=120), "wave": wave, "site": site}
    auto_fit, cr1_fit = (
        po.fit("y ~ C(wave)", data, cluster="site", vcov=vcov) for vcov in ("auto", "CR1")
    )
    assert auto_fit.vcov == "CR1" and "widened" not in str(auto_fit.levels())
    np.testing.assert_allclose(auto_fit.levels().table["se"][1:], cr1_fit.levels().table["se"][1:])


def test_collinearity_error_names_the_rows_with_a_missing_event_time():
    unit, period = np.divmod(np.arange(12 * 6), 6)
    since = np.where(unit < 8, period - 2 - unit % 2, np.nan)
    data = {"y": np.random.default_rng(0).normal(size=72), "unit": unit, "period": period}
    formula = "y ~ C(since) | unit + period"
    with pytest.raises(po.PartialOutError, match="since is missing in 24 dropped rows"):
        po.fit(formula, data | {"since": since})
    assert po.fit(formula, data | {"since": np.nan_to_num(since, nan=-1)}).n == 72
