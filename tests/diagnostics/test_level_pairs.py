"""Tests of the pairs and ratios of levels(), and of the shares of decompose()."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats
from statsmodels.stats.multitest import multipletests

import partialout as po


def make_trial(seed=0, n=240):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"z": rng.normal(size=n), "w": rng.uniform(1, 3, n)})
    frame["arm"] = rng.choice(list("abcd"), n, p=[0.4, 0.3, 0.2, 0.1])
    frame["site"] = rng.integers(0, 20, n).astype(str)
    frame["z"] += frame.arm == "b"
    errors = rng.normal(size=n) * np.where(frame.arm == "d", 4, 1)
    frame["y"] = 10 + frame.z + (frame.arm == "c") * (2 + 2 * frame.z) + errors
    return frame


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ arm + z", {}),
        ("y ~ arm + z | site", {"cluster": "site", "weights": "w"}),
        ("y ~ arm + z + site", {"vcov": "HC2"}),
        ("y ~ arm * z", {"at": "average"}),
        ("y ~ arm * z | site", {"at": "average", "cluster": "site"}),
    ],
)
def test_each_pair_equals_the_fit_with_that_contrast(formula, options):
    frame = make_trial()
    pairs = po.fit(formula, frame, **options).levels().pairs
    assert len(pairs) == 6
    for pair in pairs.itertuples():
        fit = po.fit(formula, frame, contrast=(pair.level, pair.reference), **options)
        expected = fit.slope, fit.se, *fit.ci, fit.p
        assert (pair.slope, pair.se, pair.low, pair.high, pair.p) == pytest.approx(expected)
    np.testing.assert_allclose(pairs.p_adjusted, multipletests(pairs.p, method="holm")[1])


def test_pairs_are_identified_only_within_connected_levels():
    frame = make_trial()
    frame["site"] += np.where(frame.arm.isin(["a", "b"]), "n", "s")
    pairs = po.fit("y ~ arm + z | site", frame, vcov="iid").levels().pairs.dropna(subset="slope")
    assert list(pairs.level + pairs.reference) == ["ba", "dc"]
    fit = po.fit("y ~ arm + z | site", frame, vcov="iid", contrast=("d", "c"))
    assert (pairs.slope.iloc[1], pairs.se.iloc[1]) == pytest.approx((fit.slope, fit.se))


def test_many_levels_print_and_export_pairs_only_on_request():
    fit = po.fit("y ~ site + z", make_trial(), vcov="iid")
    assert "Holm" not in str(fit.levels()) and "pairs" not in fit.levels().to_dict()
    assert len(fit.levels().pairs) == len(fit.levels(all_pairs=True).to_dict()["pairs"]) == 190


def test_interacted_means_are_averaged_over_the_rows():
    frame = make_trial()
    model = smf.wls("y ~ arm * z", frame, weights=frame.w).fit()
    means = np.array(
        [np.average(model.predict(frame.assign(arm=arm)), weights=frame.w) for arm in "abcd"]
    )
    table = po.fit("y ~ arm * z", frame, weights="w").levels().table
    np.testing.assert_allclose(table["mean"], means)
    np.testing.assert_allclose(table.slope, means - means[0], atol=1e-12)
    np.testing.assert_allclose(table.ratio, means / means[0])


def test_ratio_bounds_are_fiellers_and_katzs():
    frame = make_trial().query("arm < 'c'").assign(passed=lambda data: 1 * (data.y > 10.5))
    t = stats.t.ppf(0.975, len(frame) - 2)
    row = po.fit("y ~ arm", frame, vcov="HC2").levels().table.iloc[1]
    means, variances = frame.groupby("arm").y.mean(), frame.groupby("arm").y.sem() ** 2
    for bound in (row.ratio_low, row.ratio_high):
        statistic = abs(means.b - bound * means.a) / np.sqrt(variances.b + bound**2 * variances.a)
        assert statistic == pytest.approx(t)
    row = po.fit("passed ~ arm", frame, vcov="HC2").levels().table.iloc[1]
    risks = frame.groupby("arm").passed
    margin = t * np.linalg.norm(risks.sem() / risks.mean())
    assert [row.ratio_low, row.ratio_high] == pytest.approx(row.ratio * np.exp([-margin, margin]))


def test_ratio_of_a_log_is_geometric_and_a_zero_reference_has_no_bound():
    frame = make_trial().query("arm < 'c'")
    fit = po.fit("log(y) ~ arm + z", frame)
    row = fit.levels().table.iloc[1]
    assert [row.ratio, row.ratio_low, row.ratio_high] == pytest.approx(np.exp([fit.slope, *fit.ci]))
    result = po.fit("y ~ arm", frame.assign(y=frame.y - 10)).levels()
    assert result.table.ratio_high.iloc[1] == np.inf and "lift" not in str(result)


def simulate_ratio_coverage(design, rng, n=200):
    """Return whether the ratio's interval covers the population's ratio in one sample."""
    arm, z = rng.binomial(1, 0.4, n), rng.normal(size=n)
    formula, expected = "y ~ arm + z", 2.0
    y = 5 + 5 * arm + 4 * z + rng.normal(size=n)
    if design == "risk":
        y = 1 * (rng.random(n) < special.expit(z) * 0.3 * (1 + arm))
    elif design == "interacted":
        formula, y = "y ~ arm * z", y - 3 * arm * z
    frame = {"y": y, "arm": arm, "z": z}
    table = po.fit(formula, pd.DataFrame(frame)).levels().table
    return table.ratio_low[1] <= expected <= table.ratio_high[1]


@pytest.mark.parametrize("design", ["risk", "additive", "interacted"])
def test_ratio_interval_covers_the_population_ratio(design):
    rng = np.random.default_rng(0)
    assert np.mean([simulate_ratio_coverage(design, rng) for _ in range(150)]) >= 0.92


def test_shares_match_the_oaxaca_blinder_decomposition():
    frame = make_trial().query("arm < 'c'")
    reference, treated = (frame[frame.arm == arm] for arm in "ab")
    raw_gap = treated.y.mean() - reference.y.mean()
    unexplained = (treated.y - smf.ols("y ~ z + w", reference).fit().predict(treated)).mean()
    result = po.fit("y ~ arm * (z + w)", frame, at="treated").decompose()
    assert result.unexplained_share == pytest.approx(unexplained / raw_gap)
    assert result.table.share.sum() == pytest.approx(result.explained_share)
    assert f"{1 - unexplained / raw_gap:.1%}" in str(result)
    for formula in ("y ~ arm * z", "y ~ z + w"):
        assert np.isnan(po.fit(formula, frame).decompose().explained_share)


def test_decompose_at_a_moderator_value_with_dropped_rows():
    frame = make_trial().query("arm < 'c'").assign(z=lambda data: data.z.where(data.w > 1.3))
    result = po.fit("y ~ arm * z", frame, at={"z": 1}).decompose()
    used_gap, full_gap = (rows.groupby("arm").y.mean().diff().b for rows in (frame.dropna(), frame))
    assert result.sample_change == pytest.approx(used_gap - full_gap)
