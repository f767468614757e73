"""Tests of `Fit.influence`, against explicit refits without each row or group."""

import numpy as np
import pandas as pd
import pytest
from error_assertions import raises_error
from references import build_dummies, drop_singletons, fit_explicit_design, make_panel

import partialout as po


@pytest.fixture
def disabled_refits(monkeypatch):
    """Disable group refits, so that a test exercises only the downdating formula."""
    monkeypatch.setattr(
        "partialout.diagnostics.influence.compute._compute_max_refits", lambda fit: 0
    )


def compute_reference_slope(frame, effect_columns):
    """Return the weighted slope of y on x, given z and dummies for `effect_columns`."""
    controls = [frame.z, *(build_dummies(frame[name]) for name in effect_columns)]
    return fit_explicit_design(frame.y, frame.x, controls, frame.w)[0]


@pytest.mark.parametrize("effect_columns", ["", "a", "ab", "abc"])
def test_row_slopes_match_refits(effect_columns):
    frame = make_panel(1, n=120, group_counts=(25, 8, 3), component_count=2)
    frame = drop_singletons(frame, effect_columns) if effect_columns else frame
    frame.index = [f"r{i}" for i in frame.index]
    fit = po.fit("y ~ x + z", frame, absorb=list(effect_columns), weights="w")
    result = fit.influence()
    table, weighted_squares = result.table, frame.w * fit.residuals().x ** 2
    assert list(table.label) == list(frame.index)
    assert list(table.share) == pytest.approx(
        list(weighted_squares / weighted_squares.sum()), abs=1e-12
    )
    expected = [compute_reference_slope(frame.drop(label), effect_columns) for label in frame.index]
    assert list(table.slope_without) == pytest.approx(expected, rel=1e-9)
    assert table.exact.all()
    assert result.effective == pytest.approx(1 / (table.share**2).sum())


@pytest.mark.usefixtures("disabled_refits")
@pytest.mark.parametrize("effect_columns", ["", "a", "ab", "abc"])
@pytest.mark.parametrize("by", ["a", "b", "c", "k"])
def test_group_slopes_match_refits(effect_columns, by):
    frame = drop_singletons(make_panel(2), "abc")
    fit = po.fit("y ~ x + z", frame, absorb=list(effect_columns), weights="w", vcov="iid")
    table = fit.influence(by).table
    assert list(table.label) == sorted(set(frame[by]))
    expected = [
        compute_reference_slope(frame[frame[by] != level], effect_columns) for level in table.label
    ]
    assert list(table.slope_without) == pytest.approx(expected, rel=1e-9)
    assert table.exact.all()
    assert table.share.sum() == pytest.approx(1)


@pytest.mark.usefixtures("disabled_refits")
def test_group_slopes_match_refits_with_varying_slopes_and_missing_level():
    frame = drop_singletons(make_panel(2), "ab")
    frame["k"] = frame.k.where(frame.k > 0)
    table = po.fit("y ~ x + z | a + b[s]", frame).influence("k").table
    subsets = [frame[frame.k != level] for level in table.label[:-1]] + [frame.dropna()]
    expected = [po.fit("y ~ x + z | a + b[s]", subset).slope for subset in subsets]
    assert list(table.slope_without) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("by", [None, "k"])
def test_top_units_are_exact_and_flagged_above_leverage_limit(by, monkeypatch):
    fit = po.fit(
        "y ~ x + z | a + b", make_panel(3, n=900, group_counts=(90, 80)), weights="w", vcov="HC1"
    )
    exact_table = fit.influence(by).table
    monkeypatch.setattr("partialout.diagnostics.influence.compute.MAX_EXACT_LEVERAGE_GROUPS", 0)
    monkeypatch.setattr("partialout.diagnostics.influence.compute._MAX_REFITTED_ROWS", 0)
    result = fit.influence(by)
    table = result.table
    assert 0 < table.exact.sum() < len(table)
    assert table.exact[(exact_table.slope_without - fit.slope).abs().idxmax()]
    assert list(table.slope_without[table.exact]) == pytest.approx(
        list(exact_table.slope_without[table.exact]), rel=1e-9
    )
    assert np.corrcoef(table.slope_without, exact_table.slope_without)[0, 1] > 0.9
    assert "first-order" in str(result)


@pytest.mark.parametrize("options", [{"label": "state"}, {"by": "state"}])
def test_district_of_columbia_is_most_influential_in_statecrime(options):
    fit = po.fit("murder ~ hs_grad + urban + poverty + single", po.example("statecrime"))
    result = fit.influence(**options)
    row = result.table.filter(label="District of Columbia")
    assert (fit.slope, row["slope_without"][0]) == pytest.approx((0.305927, -0.016352), abs=5e-7)
    assert "District of Columbia" in result.sentence
    assert result.build_chart().panels[1].row_labels[0] == "District of Columbia"
    assert list(result.sign_flip.rows) == [8]


@pytest.mark.parametrize(("slope", "is_significant"), [(0.0, False), (0.09, True)])
def test_influential_sets_match_refits(slope, is_significant):
    x, z, noise = np.random.default_rng(0).normal(size=(3, 400))
    frame = pd.DataFrame({"y": slope * x + z + noise, "x": x, "z": z})
    fit = po.fit("y ~ x + z", frame, vcov="HC1")
    result = fit.influence()
    significance_refit, sign_refit = (
        po.fit("y ~ x + z", frame.drop(influential_set.rows), vcov="HC1")
        for influential_set in (result.significance_flip, result.sign_flip)
    )
    assert (fit.p < 0.05, significance_refit.p < 0.05) == (is_significant, not is_significant)
    assert result.significance_flip.refit.ci == pytest.approx(significance_refit.ci)
    assert sign_refit.slope * fit.slope < 0
    assert result.sign_flip.refit.slope == pytest.approx(sign_refit.slope)


def test_strong_slope_has_no_influential_set():
    result = po.fit("y ~ x + z", make_panel(0)).influence()
    assert result.sign_flip is result.significance_flip is None
    assert "found no set" in str(result)


def test_slope_is_nan_without_the_only_row_where_x_varies():
    frame = make_panel(0, n=30).assign(x=np.arange(30) == 4)
    result = po.fit("y ~ x + z", frame).influence()
    assert list(result.table.slope_without.isna()) == list(frame.x)
    assert "no slope" in result.sentence


def test_chart_legend_shows_full_sample_slope():
    fit = po.fit("y ~ x + z", po.simulate(2, -2, 0.8))
    slope_axes, share_axes = fit.influence().plot().axes
    assert slope_axes.get_legend().get_texts()[0].get_text().endswith(f", {fit.slope:.3f}")
    assert share_axes.get_xlabel() == "% of the variation left in x"


@pytest.mark.parametrize("outlier_value", [999_999, 99_999_999])
@pytest.mark.parametrize("effect_terms", ["", " | a + b"])
def test_extreme_outlier_in_control_is_detected(outlier_value, effect_terms, monkeypatch):
    z, x_noise, y_noise = np.random.default_rng(0).normal(size=(3, 200))
    row_indices = np.arange(200)
    frame = pd.DataFrame(
        {
            "y": x_noise + 4 * z + y_noise,
            "x": z + x_noise,
            "z": z,
            "a": row_indices % 9,
            "b": row_indices % 7,
        }
    )
    frame = frame.assign(g=row_indices // 10, z=np.where(row_indices == 17, outlier_value, z))
    formula = f"y ~ x + z{effect_terms}"
    fit = po.fit(formula, frame)
    result = fit.influence()
    assert result.table.slope_without[17] == pytest.approx(po.fit(formula, frame.drop(17)).slope)
    assert result.table.exact.all()
    assert result.worry
    assert "row 17" in result.sentence
    monkeypatch.setattr("partialout.diagnostics.influence.compute._MAX_REFITTED_ROWS", 0)
    expected = [po.fit(formula, frame[frame.g != group], vcov="iid").slope for group in range(20)]
    assert list(fit.influence("g").table.slope_without) == pytest.approx(expected)


def test_high_leverage_rows_of_skewed_polynomial_match_refits():
    rng = np.random.default_rng(3)
    z = rng.lognormal(0, 2, 120)
    x_noise, y_noise = rng.normal(size=(2, 120))
    frame = pd.DataFrame({"y": x_noise + 2 * np.log(z) + y_noise, "x": x_noise + np.log(z), "z": z})
    table = po.fit("y ~ x + poly(z, 4)", frame).influence().table
    for row_index in np.argsort(-z)[:4]:
        refit = po.fit("y ~ x + poly(z, 4)", frame.drop(row_index), vcov="iid")
        assert table.slope_without[row_index] == pytest.approx(refit.slope, rel=1e-7)


def test_significant_sign_reversal_is_not_a_significance_flip():
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    frame = pd.DataFrame({"x": np.append(x, 40), "y": np.append(0.5 * x + noise, -60)})
    result = po.fit("y ~ x", frame, vcov="iid").influence()
    assert list(result.sign_flip.rows) == [200]
    assert result.sign_flip.refit.p < 0.001
    assert result.significance_flip is None
    assert "no longer significant at 5%: a refit" not in " ".join(str(result).split())


def test_tied_groups_are_ranked_by_variation_share(wooldridge):
    result = po.fit("re78 ~ train + age + educ", wooldridge("jtrain3")).influence(by="train")
    assert result.table.slope_without.isna().all()
    assert result.table.share[1] > 0.85
    assert "is train 1, with" in result.sentence


def test_group_intervals_and_influential_sets_match_refits(fatalities):
    formula, options = "rate ~ beertax | state + year", {"cluster": "state", "vcov": "CR1"}
    result = po.fit(formula, fatalities, **options).influence(by="state")
    for row in result.table.iloc[::12].itertuples():
        refit = po.fit(formula, fatalities[fatalities.state != row.label], **options)
        assert (row.slope_without, row.low, row.high) == pytest.approx((refit.slope, *refit.ci))
    result = po.fit(formula, fatalities, cluster="state", vcov="CR2").influence(by="state")
    removed_rows = fatalities.iloc[result.significance_flip.rows]
    assert set(removed_rows.groupby("state").size()) == {7}
    assert (
        po.fit(formula, fatalities.drop(removed_rows.index), cluster="state", vcov="CR2").p < 0.05
    )
    assert "state group" in str(result).split("Removing")[1]


def make_instrumented_panel(seed=5):
    """Return a singleton-free panel with instruments `i` and `j` for x."""
    frame = drop_singletons(make_panel(seed, n=130, group_counts=(12, 6, 3)), "abc").reset_index(
        drop=True
    )
    first_instrument, second_instrument = np.random.default_rng(seed).normal(size=(2, len(frame)))
    return frame.assign(
        i=first_instrument,
        j=second_instrument,
        x=frame.x + 1.5 * first_instrument + second_instrument,
        y=frame.y + 0.3 * first_instrument,
    )


def compute_reference_iv_slope(frame, controls, effect_columns, instruments):
    """Return the weighted two-stage least squares slope of y on x, using explicit dummies."""
    sqrt_weights = np.sqrt(frame.w.to_numpy())[:, None]
    exogenous_design = np.column_stack(
        [
            sqrt_weights[:, 0] ** 0,
            frame[controls],
            *(build_dummies(frame[effect]) for effect in effect_columns),
        ]
    )
    first_stage_design = np.hstack([exogenous_design, frame[instruments]]) * sqrt_weights
    fitted_x = (
        first_stage_design @ np.linalg.lstsq(first_stage_design, frame.x * sqrt_weights[:, 0])[0]
    )
    return np.linalg.lstsq(
        np.column_stack([fitted_x, exogenous_design * sqrt_weights]), frame.y * sqrt_weights[:, 0]
    )[0][0]


@pytest.mark.parametrize(
    ("controls", "effect_columns", "instruments"),
    [([], "", ["i"]), (["z"], "a", ["i", "j"]), (["z"], "ab", ["i", "j"])],
)
@pytest.mark.parametrize("by", [None, "a", "k"])
@pytest.mark.usefixtures("disabled_refits")
def test_iv_slopes_match_refits(controls, effect_columns, instruments, by):
    frame = make_instrumented_panel()
    table = po.fit(
        data=frame, y="y", x="x", controls=controls, absorb=list(effect_columns),
        instruments=instruments, weights="w",
    ).influence(by).table  # fmt: skip
    unit_labels = frame.index if by is None else frame[by]
    expected = [
        compute_reference_iv_slope(
            frame[unit_labels != label], controls, effect_columns, instruments
        )
        for label in table.label
    ]
    assert list(table.slope_without) == pytest.approx(expected, rel=1e-8)
    assert table.exact.all()
    assert table.share.sum() == pytest.approx(1)


def test_iv_significance_flip_matches_refit(wooldridge):
    data = wooldridge("card")
    formula = "lwage ~ exper + expersq + black + south + smsa | educ ~ nearc4"
    result = po.fit(formula, data, vcov="HC1").influence()
    influential_set = result.significance_flip
    refit = po.fit(formula, data.drop(influential_set.rows), vcov="HC1")
    assert refit.p >= 0.05
    assert influential_set.refit.ci == pytest.approx(refit.ci)


def test_rows_are_labeled_by_fixed_effects_or_label_columns():
    fit = po.fit("lifeExp ~ log(gdpPercap) | country + year", "example:gapminder", vcov="iid")
    assert "Oman 1962" in str(fit.influence())
    labeled_result = fit.influence(label=["continent", "country", "year"])
    assert labeled_result.table["label"][0] == "Asia Afghanistan 1952"


def test_list_of_grouping_columns_raises(singleton_free_panel):
    with raises_error("invalid_parameter", "firm^year", parameter="by"):
        po.fit("y ~ x + p", singleton_free_panel).influence(by=["a", "b"])


@pytest.mark.parametrize(("outlier_x", "is_masked"), [(0.5, True), (3.0, False)])
def test_reason_names_the_standard_error_that_the_move_exceeds(outlier_x, is_masked):
    rng = np.random.default_rng(0)
    x = np.r_[outlier_x, rng.normal(size=199)]
    y = 10 * x + np.r_[80, rng.normal(size=199)]
    fit = po.fit("y ~ x", {"x": x, "y": y}, vcov="iid")
    refit = po.fit("y ~ x", {"x": x[1:], "y": y[1:]}, vcov="iid")
    change = abs(refit.slope - fit.slope)
    assert change > refit.se and (change < fit.se) == is_masked
    reason = fit.influence().reason
    assert "by more than a standard error" in reason
    assert ("the smaller standard error that remains" in reason) == is_masked
