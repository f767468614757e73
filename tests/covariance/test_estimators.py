"""CR2, CR3, the HAC estimators and the wild bootstrap, against dense algebra and refits."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error
from references import REFERENCE_DIRECTORY, build_dummies, drop_singletons, make_panel

import partialout as po
from partialout.covariance import CovarianceResult, cluster_blocks, registry


def build_dense_model(data, effect_names, weights):
    """Return the design matrix and y, with each row scaled by the square root of its weight.

    The design's columns are x, z, the intercept and the dummies of `effect_names`. `weights` is the
    name of a column of `data`, or None for unit weights.
    """
    root_weights = np.sqrt(data[weights].to_numpy()) if weights else np.ones(len(data))
    effect_dummies = [build_dummies(data[name]) for name in effect_names]
    design = np.column_stack([data.x, data.z, np.ones(len(data)), *effect_dummies])
    return design * root_weights[:, None], data.y.to_numpy() * root_weights


def compute_dense_cr2(design, y, clusters):
    """Return the CR2 standard error and degrees of freedom of the first coefficient."""
    pseudoinverse = np.linalg.pinv(design, rcond=1e-11)
    annihilator = np.eye(len(y)) - design @ pseudoinverse
    adjusted_directions = np.zeros((len(set(clusters)), len(y)))
    for adjusted_direction, cluster in zip(adjusted_directions, set(clusters), strict=True):
        cluster_rows = np.flatnonzero(clusters == cluster)
        eigenvalues, eigenvectors = np.linalg.eigh(annihilator[np.ix_(cluster_rows, cluster_rows)])
        inverse_roots = np.where(eigenvalues > 1e-9, np.abs(eigenvalues), np.inf) ** -0.5
        adjusted_direction[cluster_rows] = (
            (eigenvectors * inverse_roots) @ eigenvectors.T @ pseudoinverse[0, cluster_rows]
        )
    gram = adjusted_directions @ annihilator @ adjusted_directions.T
    return np.linalg.norm(adjusted_directions @ annihilator @ y), np.trace(gram) ** 2 / (
        gram**2
    ).sum()


def compute_dense_hc4(design, y):
    """Return the HC4 standard error of the first coefficient, ignoring rows of leverage 1."""
    pseudoinverse = np.linalg.pinv(design, rcond=1e-11)
    h, scores = np.diag(design @ pseudoinverse), pseudoinverse[0] * (y - design @ pseudoinverse @ y)
    one_minus_leverage = np.where(h < 1 - 1e-9, 1 - h, np.inf)
    return np.sqrt(np.sum(scores**2 / one_minus_leverage ** np.minimum(4, h / h.mean())))


def compute_slope(design, y):
    return np.linalg.lstsq(design, y, rcond=1e-11)[0][0]


def make_formula(effect_names):
    return "y ~ x + z" + " | " * bool(effect_names) + " + ".join(effect_names)


EFFECT_CLUSTER_CASES = [
    ("", "k"), ("a", "a"), ("a", "k"), ("ab", "a"), ("ab", "b"), ("abc", "k"), ("c", "m"),
    ("bc", "c"), ("", None), ("a", None), ("abc", None),
]  # fmt: skip


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("effect_names", "cluster"), EFFECT_CLUSTER_CASES)
def test_cr2_and_cr3_match_dense_algebra_and_refits(effect_names, cluster, weights):
    data = drop_singletons(make_panel(3), "abc")
    design, y = build_dense_model(data, effect_names, weights)
    clusters = data[cluster].to_numpy() if cluster else np.arange(len(data))
    fit = po.fit(make_formula(effect_names), data, weights=weights, cluster=cluster, vcov="CR2")
    assert (fit.se, fit.df) == pytest.approx(compute_dense_cr2(design, y, clusters), rel=1e-8)
    assert (fit.raw.se, fit.raw.df) == pytest.approx(
        compute_dense_cr2(design[:, [0, 2]], y, clusters)
    )
    if cluster:
        slope_changes = [
            compute_slope(design[clusters != omitted_cluster], y[clusters != omitted_cluster])
            - fit.slope
            for omitted_cluster in set(clusters)
        ]
        fit = po.fit(make_formula(effect_names), data, weights=weights, cluster=cluster, vcov="CR3")
        assert fit.se**2 == pytest.approx(
            np.sum(np.square(slope_changes)) * (1 - 1 / len(slope_changes))
        )
        assert fit.df == len(slope_changes) - 1


def test_cr2_with_group_slopes_matches_dense_algebra():
    data = drop_singletons(make_panel(4), "abc")
    design, y = build_dense_model(data, "bc", None)
    design = np.hstack([design, build_dummies(data.c) * (data.s.to_numpy()[:, None] - 2000)])
    fit = po.fit("y ~ x + z | b + c[s]", data, cluster="k", vcov="CR2")
    assert (fit.se, fit.df) == pytest.approx(compute_dense_cr2(design, y, data.k.to_numpy()))


@pytest.mark.parametrize(
    "options",
    [
        {"vcov": "CR2"}, {"vcov": "HC1"}, {"vcov": "HC3"}, {"vcov": "CR2", "cluster": "k"},
        {"vcov": "CR3", "cluster": "k"}, {"vcov": "DK", "time": "k", "lags": 2}, {},
    ],
    ids=str,
)  # fmt: skip
def test_errors_are_invariant_to_streaming_counts_scale_and_row_order(options):
    data = make_panel(5, n=900, group_counts=(6, 3)).assign(n=lambda frame: 1 + frame.m % 3)
    expanded_data = data.loc[data.index.repeat(data.n)]
    fit = po.fit("y ~ x + z | a + b", expanded_data, **options)
    equivalent_fits = [
        po.fit("y ~ x + z | a + b", data, counts="n", **options),
        po.fit("y ~ x + z | a + b", pl.from_pandas(expanded_data).lazy(), **options),
        po.fit(
            "y ~ x + z | b + a",
            expanded_data[::-1].assign(z=lambda frame: 1e9 * frame.z),
            **options,
        ),
    ]
    for equivalent_fit in equivalent_fits:
        assert (equivalent_fit.se, equivalent_fit.df, equivalent_fit.raw.se) == pytest.approx(
            (fit.se, fit.df, fit.raw.se)
        )


def test_cr2_degrees_of_freedom_are_computed_per_coefficient():
    data = make_panel(6)
    table = po.fit("y ~ x + z", data, cluster="k", vcov="CR2").summary().table.set_index("term")
    design, y = build_dense_model(data, "", None)
    for term, column_order in {"z": [1, 0, 2], "Intercept": [2, 0, 1]}.items():
        assert table.se[term] == pytest.approx(
            compute_dense_cr2(design[:, column_order], y, data.k.to_numpy())[0]
        )
    assert table.p["z"] == pytest.approx(po.fit("y ~ z + x", data, cluster="k", vcov="CR2").p)


@pytest.mark.parametrize("outlier", [999_999, 99_999_999])
@pytest.mark.parametrize("effect_names", ["", "c"])
def test_control_outlier_is_not_treated_as_leverage_one(outlier, effect_names):
    data = make_panel(7, n=200)
    data.loc[17, "z"] = outlier

    def compute_jackknife_changes(groups):
        full_slope = po.fit(make_formula(effect_names), data, vcov="iid").slope
        subsets = (data[groups != group] for group in set(groups))
        return np.array(
            [
                po.fit(make_formula(effect_names), subset, vcov="iid").slope - full_slope
                for subset in subsets
            ]
        )

    row_changes = compute_jackknife_changes(data.index)
    cluster_changes = compute_jackknife_changes(data.k)
    fit = po.fit(make_formula(effect_names), data, vcov="HC3")
    assert fit.se == pytest.approx(np.linalg.norm(row_changes), rel=1e-5)
    fit = po.fit(make_formula(effect_names), data, vcov="CR3", cluster="k")
    assert fit.se == pytest.approx(np.linalg.norm(cluster_changes) * (11 / 12) ** 0.5, rel=1e-5)


def test_cr2_over_the_limit_raises_and_the_default_uses_cr1(monkeypatch):
    monkeypatch.setattr(cluster_blocks, "MAX_STORED_VALUES", 100)
    with raises_error("cluster_leverage_limit", "CR1"):
        po.fit("y ~ x + z | a", make_panel(1), cluster="c", vcov="CR2")
    assert po.fit("y ~ x + z | a", make_panel(1), cluster="c").vcov == "CR1"


@pytest.mark.parametrize(
    ("effect_names", "cluster"), [("", "a"), ("ab", "a"), ("b", "a"), ("b", None)]
)
def test_power_series_for_small_leverages_matches_eigendecomposition(
    effect_names, cluster, monkeypatch
):
    monkeypatch.setattr(cluster_blocks, "_SMALL_LEVERAGE", 0.3)
    data = drop_singletons(make_panel(4, group_counts=(40, 3)), "ab")
    clusters = data[cluster].to_numpy() if cluster else np.arange(len(data))
    fit = po.fit(make_formula(effect_names), data, weights="w", cluster=cluster, vcov="CR2")
    expected_se_and_df = compute_dense_cr2(*build_dense_model(data, effect_names, "w"), clusters)
    assert (fit.se, fit.df) == pytest.approx(expected_se_and_df, rel=1e-10)


@pytest.mark.parametrize("effect_names", ["", "bc"])
def test_wild_bootstrap_matches_refits_of_every_sign_pattern(effect_names):
    data = drop_singletons(make_panel(8), "abc").assign(
        g=lambda frame: frame.k % 7, y=lambda frame: frame.y - 1.8 * frame.x
    )
    design, y = build_dense_model(data, effect_names, "w")
    pseudoinverse = np.linalg.pinv(design)
    restricted_hat = design[:, 1:] @ np.linalg.pinv(design[:, 1:])

    def compute_absolute_t(outcome):
        scores = np.bincount(
            data.g, pseudoinverse[0] * (outcome - design @ (pseudoinverse @ outcome))
        )
        return abs(pseudoinverse[0] @ outcome) / np.linalg.norm(scores)

    def compute_p_value(slope):
        null_outcome = y - slope * design[:, 0]
        residual = null_outcome - restricted_hat @ null_outcome
        sign_patterns = (np.array(signs)[data.g] for signs in product([-1, 1], repeat=7))
        return np.mean(
            [
                compute_absolute_t(residual * signs)
                >= compute_absolute_t(null_outcome) * (1 - 1e-9)
                for signs in sign_patterns
            ]
        )

    table = po.fit(make_formula(effect_names), data, weights="w", cluster="g").uncertainty().table
    bootstrap_row = table[(table.method == "wild") & (table.cluster == "g")].iloc[0]
    assert bootstrap_row.p == compute_p_value(0)
    assert (
        compute_p_value(bootstrap_row.low + 1e-6)
        >= 0.05
        > compute_p_value(bootstrap_row.low - 1e-6)
    )
    assert (
        compute_p_value(bootstrap_row.high - 1e-6)
        >= 0.05
        > compute_p_value(bootstrap_row.high + 1e-6)
    )


def test_each_uncertainty_row_matches_a_fit_with_that_vcov():
    rng = np.random.default_rng(1)
    unit, year = np.divmod(np.arange(180), 12)
    data = pd.DataFrame(rng.normal(size=(180, 2)), columns=["x", "y"]).assign(unit=unit, year=year)
    arguments = {"formula": "y ~ x | unit + year", "data": data, "time": "year", "panel": "unit"}
    table = po.fit(**arguments, cluster="unit").uncertainty(draws=199).table
    assert {"iid", "HC1", "HC3", "CR1", "CR2", "CR3", "NW", "DK", "wild"} <= set(table.method)
    assert not {"HC0", "HC2", "EWC"} & set(table.method)
    for row in table[table.method != "wild"].itertuples():
        fit = po.fit(
            **arguments, vcov=row.method, cluster=None if pd.isna(row.cluster) else row.cluster
        )
        assert (row.se, row.df, row.p, row.low) == pytest.approx((fit.se, fit.df, fit.p, fit.ci[0]))


# From fixest 0.14.2, on an unbalanced panel with a gap in time: NW(2), DK(2), and both defaults.
FIXEST_STANDARD_ERRORS = {
    "y ~ x + z": (0.0959362665264, 0.084842231585, 0.0938533044324, 0.0867380727262),
    "y ~ x + z | u": (0.0982172675162, 0.0849608774668, 0.0975868545448, 0.0928143093999),
    "y ~ x + z | u + t": (0.134674561479, 0.159103184143, 0.1310481294, 0.148594097281),
    "y ~ z | u + t | x ~ q": (0.206596428929, 0.246752519218, 0.201781397117, 0.22784087783),
}


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("formula", FIXEST_STANDARD_ERRORS)
def test_hac_errors_match_fixest(formula, is_streamed):
    data = pl.read_csv(REFERENCE_DIRECTORY / "timed.csv").sample(fraction=1, shuffle=True, seed=1)
    data = data.lazy() if is_streamed else data
    fits = [
        po.fit(formula, data, weights="w", time="t", panel="u", vcov=vcov, lags=lags)
        for lags, vcov in product([2, None], ["NW", "DK"])
    ]
    assert [fit.se for fit in fits] == pytest.approx(FIXEST_STANDARD_ERRORS[formula], rel=1e-9)
    assert {fit.df for fit in fits} == {13}


def test_nw_and_ewc_on_a_single_series_match_references():
    data = pd.read_csv(REFERENCE_DIRECTORY / "timed.csv").query("u == 1")
    fit = po.fit("y ~ x + z", data, time="t", vcov="NW", lags=2)
    assert (fit.se, fit.df) == pytest.approx((0.289770172795, 10))  # From fixest.
    design, y = build_dense_model(data, "", None)
    pseudoinverse, period_count = np.linalg.pinv(design), len(y)
    scores = pseudoinverse[0] * (y - design @ pseudoinverse @ y)
    cosine = np.cos(np.pi * (np.arange(period_count) + 0.5) / period_count) @ scores
    fit = po.fit("y ~ x + z", data[::-1], time="t", vcov="EWC")
    assert (fit.se**2, fit.df) == pytest.approx(
        (2 * cosine**2 * period_count / (period_count - 3), 1)
    )


@pytest.mark.parametrize("effect_names", ["", "ab"])
def test_example_estimators_in_contributing_match_dense_algebra(effect_names, monkeypatch):
    guide = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text("utf-8")
    section, namespace = guide.split("## Adding a covariance estimator")[1], {}
    exec(section.split("```python")[1].split("```")[0], namespace)
    example_loaders = {name: lambda name=name: namespace[name] for name in ("HC4", "CR0", "Flat")}
    monkeypatch.setattr(registry, "_LOADERS", registry._LOADERS | example_loaders)
    data = drop_singletons(make_panel(3), "abc")
    design, y = build_dense_model(data, effect_names, "w")
    fit = po.fit(make_formula(effect_names), data, weights="w", vcov="HC4")
    assert fit.se == pytest.approx(compute_dense_hc4(design, y))
    pseudoinverse = np.linalg.pinv(design, rcond=1e-11)
    scores = pseudoinverse[0] * (y - design @ pseudoinverse @ y)
    clustered_fit = po.fit(make_formula(effect_names), data, weights="w", vcov="CR0", cluster="k")
    assert clustered_fit.se == pytest.approx(np.linalg.norm(scores @ build_dummies(data.k)))

    flat_fit = po.fit(make_formula(effect_names), data, weights="w", vcov="Flat", time="k", lags=2)
    is_within_lags = abs(data.k.values[:, None] - data.k.values) <= 2
    n = len(y)
    rank = np.linalg.matrix_rank(design)
    period_count = data.k.nunique()
    correction = period_count / (period_count - 1) * (n - 1) / (n - rank)
    assert flat_fit.se**2 == pytest.approx(scores @ is_within_lags @ scores * correction)

    # A row with a separate dummy has leverage 1: it contributes nothing, and the dummy's
    # coefficient has no standard error.
    for row_index in range(12):
        data_with_dummy = data.assign(row_dummy=np.arange(len(data)) == row_index)
        expected_se = compute_dense_hc4(np.column_stack([design, data_with_dummy.row_dummy]), y)
        fit = po.fit(
            make_formula(effect_names).replace("z", "z + row_dummy"),
            data_with_dummy,
            weights="w",
            vcov="HC4",
        )
        assert fit.se == pytest.approx(expected_se)
    assert np.isnan(po.fit("y ~ row_dummy + z", data_with_dummy, vcov="HC4").se)


def test_significance_is_undefined_if_one_cluster_determines_the_slope():
    data = make_panel(3).assign(half=lambda rows: np.arange(len(rows)) % 2)
    fit = po.fit("y ~ half + z", data, cluster="half")
    assert any("wild bootstrap by half: one cluster" in note for note in fit.uncertainty().notes)
    sentence = fit.specifications().sentence
    assert "significance cannot be judged" in sentence and "significantly" not in sentence


def test_wild_bootstrap_is_invariant_to_row_order():
    data = make_panel(2).assign(g=lambda frame: "g" + frame.a.astype(str))
    tables = [
        po.fit("y ~ x", rows, cluster="g").uncertainty(199).table.query("method == 'wild'")
        for rows in (data, data[::-1])
    ]
    assert tables[0].low.item() == pytest.approx(tables[1].low.item())


def test_wald_test_is_undefined_if_estimates_and_errors_are_zero():
    result = CovarianceResult(np.zeros(2), [None, None], [9, 9], np.zeros((2, 2)))
    assert np.isnan(result.compute_wald_test(np.zeros(2)).p)
    assert result.compute_wald_test(np.array([0.0, 1.0])).p == 0


@pytest.mark.parametrize("cluster", [None, "k"])
def test_group_slope_leverages_raise_under_extreme_weights(cluster):
    data = make_panel(4).assign(w=lambda frame: np.where(frame.m < 4, 1e6, 1e-6))
    arguments = {
        "formula": "y ~ x + z | b + c[s]",
        "data": data,
        "weights": "w",
        "cluster": cluster,
    }
    with raises_error("weight_ratio_limit", "CR1" if cluster else "HC1"):
        po.fit(**arguments, vcov="CR2" if cluster else "HC2")
    suggested_fit = po.fit(**arguments, vcov="CR1" if cluster else "HC1")
    assert suggested_fit.se > 0
    assert po.fit(**arguments).slope == suggested_fit.slope
