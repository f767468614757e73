"""Tests of `Fit.by`, against separate fits and against one fully interacted regression."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error
from scipy import stats

import partialout as po
from partialout.linalg.fixed_effects import sparse

REGIONS = ["east", "north", "west"]


def make_panel(unit_count=24, period_count=15, seed=0):
    """Return a panel in which each unit spans the regions and has a unit-specific slope."""
    rng = np.random.default_rng(seed)
    row_count = unit_count * period_count
    unit, year = np.divmod(np.arange(row_count), period_count)
    region = rng.integers(0, 3, row_count)
    z, instrument = rng.normal(size=(2, row_count))
    x = z + instrument + rng.normal(size=row_count) * (1 + region / 2)
    y = (1 + rng.normal(size=unit_count)[unit]) * x + z + rng.normal(size=row_count)
    frame = pd.DataFrame(
        {"y": y, "x": x, "z": z, "instrument": instrument, "unit": unit, "year": year}
    )
    return frame.assign(
        region=np.array(REGIONS)[region],
        arm=rng.choice(["a", "b", "c"], row_count),
        w=rng.uniform(0.5, 3, row_count),
        copies=rng.integers(1, 4, row_count),
    )


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + z", {}),
        ("y ~ x + z | unit + year", {}),
        ("y ~ x + z + region", {"weights": "w", "vcov": "HC3"}),
        ("y ~ x + z | unit", {"counts": "copies"}),
        ("y ~ x + z | year", {"cluster": "unit"}),
        ("y ~ x + z", {"cluster": ["unit", "year"], "vcov": "CR1"}),
        ("y ~ arm + z", {"contrast": ("c", "b"), "vcov": "CR2", "cluster": "unit"}),
        ("y ~ x + z + instrument | year", {"base": ["z", "year"]}),
        ("y ~ z | x ~ instrument", {"vcov": "HC1"}),
        ("y ~ x + bs(z, df=4)", {"where": "year > 2"}),
        ("y ~ x + z", {"vcov": "DK", "time": "year", "panel": "unit", "lags": 2}),
    ],
)
def test_each_group_matches_a_separate_fit(formula, options):
    frame = make_panel()
    result = po.fit(formula, frame, **options).by("region")
    assert list(result) == list(result.table.group) == REGIONS
    for row in result.table.itertuples():
        separate_fit = po.fit(formula, frame[frame.region == row.group], **options)
        expected = (
            separate_fit.n,
            separate_fit.raw.slope,
            separate_fit.slope,
            separate_fit.se,
            *separate_fit.ci,
        )
        assert (row.n, row.raw_slope, row.slope, row.se, row.low, row.high) == pytest.approx(
            expected
        )
        assert row.vcov == separate_fit.vcov == result[row.group].vcov
    assert 0 < result.p < 1
    assert "nan" not in str(result)


def test_string_filter_on_high_cardinality_column_applies_in_each_group():
    frame = make_panel(unit_count=200, period_count=3).assign(
        name=lambda data: "u" + data.unit.astype(str)
    )
    frame["region"] = np.array(REGIONS)[frame.unit % 3]
    options = {"where": 'name != "u7"', "cluster": "name"}
    separate_fit = po.fit("y ~ x | unit", frame[frame.region == "north"], **options)
    north_fit = po.fit("y ~ x | unit", frame, **options).by("region")["north"]
    assert (north_fit.n, north_fit.se) == pytest.approx((separate_fit.n, separate_fit.se))
    assert north_fit.influence(by="unit").sentence == separate_fit.influence(by="unit").sentence


def test_groups_select_vcov_independently_of_automatic_pooled_clusters():
    frame = make_panel()
    frame["y"] = frame.y.where(frame.region != "east", np.random.default_rng(1).normal(size=360))
    fit = po.fit("y ~ x + z | unit", frame)
    result = fit.by("region")
    assert fit.vcov.startswith("CR") and result["east"].vcov == "iid"
    assert "the test uses them wherever it can" in " ".join(str(result).split())


def test_two_independent_groups_match_welch_test():
    frame = make_panel().query("region != 'west'")
    result = po.fit("y ~ x + z", frame, vcov="iid").by("region")
    east_fit, north_fit = result["east"], result["north"]
    df = (east_fit.se**2 + north_fit.se**2) ** 2 / (
        east_fit.se**4 / east_fit.df + north_fit.se**4 / north_fit.df
    )
    assert result.p == pytest.approx(
        2
        * stats.t.sf(
            abs(east_fit.slope - north_fit.slope) / np.hypot(east_fit.se, north_fit.se), df
        )
    )


def compute_stacked_scores(frame):
    """Return the regions' slopes and each row's scores, from one fully interacted regression."""
    dummies = pd.get_dummies(frame.region).to_numpy(float)
    design = np.hstack(
        [dummies * frame[["x"]].to_numpy(), dummies, dummies * frame[["z"]].to_numpy()]
    )
    pseudoinverse = np.linalg.pinv(design)
    beta = pseudoinverse @ frame.y
    return beta[:3], pd.DataFrame((pseudoinverse[:3] * (frame.y.to_numpy() - design @ beta)).T)


@pytest.mark.parametrize("panel_shape", [(24, 15), (400, 1), (1, 400)])
@pytest.mark.parametrize("covariance_case", ["one-way", "sparse", "two-way", "DK", "NW"])
def test_equality_test_matches_stacked_regression_covariance(
    covariance_case, panel_shape, monkeypatch
):
    frame = make_panel(*np.maximum(panel_shape, 5))
    # Each region has under half of the cluster codes, so its fit re-encodes them.
    if panel_shape != (24, 15):
        frame["region"] = np.array(REGIONS)[
            (np.arange(2000) if panel_shape[0] > 1 else frame.year * 5 + frame.unit) // 6 % 3
        ]
    options = {
        "cluster": ["unit", "year"] if covariance_case == "two-way" else "unit",
        "vcov": "CR1",
    }
    slopes, scores = compute_stacked_scores(frame)

    def compute_score_products(*group_columns, lag=0):
        score_sums = scores.groupby([frame[name] for name in group_columns]).sum()
        if group_columns[1:]:
            score_sums = score_sums.unstack(fill_value=0).stack()
        lagged_sums = (
            score_sums.groupby(level=0).shift(lag) if group_columns[1:] else score_sums.shift(lag)
        )
        return score_sums.to_numpy().T @ lagged_sums.fillna(0).to_numpy()

    meat = compute_score_products("unit")
    if covariance_case == "sparse":
        monkeypatch.setattr(sparse, "_MAX_DENSE_ENTRIES_PER_NONZERO", 0)
        monkeypatch.setattr(sparse, "_MAX_ALWAYS_DENSE_ENTRIES", 0)
    elif covariance_case == "two-way":
        meat += compute_score_products("year") - compute_score_products("unit", "year")
    elif covariance_case in ("DK", "NW"):
        options = {"vcov": covariance_case, "time": "year", "panel": "unit", "lags": 1}
        group_columns = ["year"] if covariance_case == "DK" else ["unit", "year"]
        meat = (
            compute_score_products(*group_columns)
            + (
                compute_score_products(*group_columns, lag=1)
                + compute_score_products(*group_columns, lag=1).T
            )
            / 2
        )
    result = po.fit("y ~ x + z", frame, **options).by("region")
    se_ratios = result.table.se.to_numpy() / np.sqrt(meat.diagonal())
    contrasts = np.array([[1, -1, 0], [0, 1, -1]])
    differences, covariance = (
        contrasts @ slopes,
        contrasts * se_ratios @ meat @ (contrasts * se_ratios).T,
    )
    wald_test = result._equality_test.wald_test
    hotelling_factor = wald_test.df[1] / (wald_test.df[1] + 1)
    assert wald_test.f == pytest.approx(
        differences @ np.linalg.solve(covariance, differences) / 2 * hotelling_factor
    )


def test_fully_shared_balanced_clusters_use_hotelling_df():
    frame = make_panel(period_count=5)
    noise = np.random.default_rng(2).normal(size=(3, len(frame)))
    frame = pd.concat(
        [
            frame.assign(region=region, y=frame.y + errors)
            for region, errors in zip(REGIONS, noise, strict=True)
        ]
    )
    result = po.fit("y ~ x", frame, cluster="unit", vcov="CR1").by("region")
    assert result._equality_test.wald_test.df == pytest.approx((2, 22))


def test_equality_test_has_nominal_size_and_power_with_shared_clusters():
    def simulate_p_value(seed, slope_difference):
        frame = make_panel(seed=seed)
        frame["y"] += slope_difference * frame.x * (frame.region == "east")
        return po.fit("y ~ x + z", frame, cluster="unit", vcov="CR1").by("region").p

    assert np.mean([simulate_p_value(seed, 0) < 0.05 for seed in range(100)]) <= 0.1
    assert np.mean([simulate_p_value(seed, 1) < 0.05 for seed in range(10)]) >= 0.8


@pytest.mark.parametrize("formula", ["y ~ x + z | unit", "y ~ z | x ~ instrument", "y ~ x + z"])
def test_weight_is_derivative_of_pooled_slope_with_respect_to_group_slope(formula):
    frame = make_panel()
    fit = po.fit(formula, frame, weights="w", vcov="HC1")
    result, is_east = fit.by("region"), frame.region == "east"
    # Increase east's slope by 1 without changing the component that its controls explain.
    control_terms = "z | unit" if "unit" in formula else "z"
    east_x_residuals = po.fit(f"y ~ x + {control_terms}", frame[is_east], weights="w").residuals().x
    perturbed_fit = po.fit(
        formula,
        frame.assign(y=frame.y + east_x_residuals.reindex(frame.index).fillna(0)),
        weights="w",
    )
    assert perturbed_fit.slope - fit.slope == pytest.approx(result.table.weight[0])


def test_weighted_slopes_equal_pooled_slope_with_group_specific_controls():
    fit = po.fit("y ~ x | region[z]", make_panel())
    table = fit.by("region").table
    assert table.weight.sum() == pytest.approx(1)
    assert table.weight @ table.slope == pytest.approx(fit.slope)
    assert "remaining" not in str(fit.by("region"))


def test_weights_are_nan_when_each_group_is_scaled_separately():
    result = po.fit("y ~ scale(x) + z", make_panel()).by("region")
    assert result.table.weight.isna().all() and "no weighted average" in str(result)


def test_simpsons_paradox_sets_warning_flag():
    frame = make_panel()
    region_offset = 10 * pd.factorize(frame.region, sort=True)[0]
    result = po.fit(
        "y ~ x", frame.assign(x=frame.x + region_offset, y=frame.instrument - region_offset)
    ).by("region")
    assert result.worry and "outside the groups’ intervals" in result.sentence


@pytest.mark.parametrize("seed", range(8))
def test_exact_fit_does_not_set_warning_flag(seed):
    frame = make_panel(seed=seed).assign(y=lambda data: 2 * data.x + data.z)
    assert not po.fit("y ~ x + z", frame).by("region").worry


def test_failed_group_reports_reason_and_other_groups_are_fitted():
    frame = make_panel()
    frame.loc[frame.region == "west", "x"] = 2.0
    frame.loc[frame.index[frame.region == "east"][:4], "region"] = None
    result = po.fit("y ~ x + z", frame).by("region")
    west_row = result.table.iloc[2]
    assert (
        np.isnan(west_row.slope)
        and west_row.n == (frame.region == "west").sum()
        and "x" in west_row.note
    )
    assert result._equality_test.wald_test.df[0] == 1 and "missing in 4 rows" in str(result)
    assert result.build_chart().panels and result.to_dict()["table"][2]["slope"] is None
    with raises_error("group_not_fitted", "west"):
        result["west"]
    with raises_error("unknown_level", "'south'"):
        result["south"]


def test_group_with_weak_instrument_is_excluded_from_equality_test():
    frame = make_panel(unit_count=80)
    frame["instrument"] = frame.instrument.where(frame.region != "west", np.cos(np.arange(1200.0)))
    result = po.fit("y ~ z | x ~ instrument", frame).by("region")
    assert "weak" in result.table.note[2] and result._equality_test.wald_test.df[0] == 1
    assert result.build_chart().panels


def test_equality_test_is_undefined_with_more_groups_than_shared_clusters():
    result = po.fit("y ~ x", make_panel(unit_count=6), cluster="unit", vcov="CR1").by("year")
    assert np.isnan(result.p) and "too little independent information" in result.sentence


def test_invalid_grouping_column_raises():
    fit = po.fit("y ~ arm + z", make_panel(unit_count=40))
    for column, expected_code, expected_fragment in [
        ("C(z)", "too_many_groups", "500"),
        ("arm", "group_not_fitted", "arm"),
        ("regoin", "unknown_column", "region"),
    ]:
        with raises_error(expected_code, expected_fragment):
            fit.by(column)


def test_multi_column_numeric_and_nested_grouping():
    frame = make_panel()
    fit = po.fit("y ~ x + z", frame, cluster="unit")
    separate_fit = po.fit(
        "y ~ x + z", frame.query("region == 'east' and arm == 'b'"), cluster="unit"
    )
    assert fit.by(["region", "arm"])["east", "b"].se == pytest.approx(separate_fit.se)
    assert fit.by("region")["east"].by("arm")["b"].se == pytest.approx(separate_fit.se)
    assert fit.by("year")[3].n == 24


def test_result_is_invariant_to_streaming_units_and_row_order(tmp_path):
    frame, formula = make_panel(), "y ~ x + z | year"
    expected_result = po.fit(formula, frame, cluster="unit").by("region")
    pl.from_pandas(frame).write_parquet(tmp_path / "rows.parquet")
    shuffled_frame = frame.sample(frac=1, random_state=0).assign(
        x=lambda data_frame: 1e6 * data_frame.x + 3e6
    )
    for data in (pl.scan_parquet(tmp_path / "rows.parquet"), shuffled_frame):
        result = po.fit(formula, data, cluster="unit").by("region")
        assert result.p == pytest.approx(expected_result.p)
        assert result.weights == pytest.approx(expected_result.weights)


def test_sentence_and_chart_use_display_units():
    frame = make_panel().assign(
        pay=lambda data: np.exp(data.y / 10),
        sex=lambda data: np.where(data.x > 0, "Female", "Male"),
    )
    result = po.fit('log(pay) ~ C(sex, ref="Male") + z', frame).by("region")
    percent_changes = 100 * np.expm1(result.table.slope)
    assert result.sentence.startswith(
        f"Where region is east, pay is {percent_changes[0]:.3g}% higher for Female than for Male; "
        "where"
    )
    slope_points = next(
        mark
        for mark in result.build_chart().panels[0].marks
        if getattr(mark, "gid", "") == "adjusted"
    )
    assert slope_points.x[:3] == pytest.approx(percent_changes)


def test_grouping_of_a_numeric_column_does_not_depend_on_its_name():
    rng = np.random.default_rng(0)
    values = np.arange(600) % 30
    data = pd.DataFrame(rng.normal(size=(600, 2)), columns=["y", "x"])
    fit = po.fit("y ~ x", data.assign(age=values, store_id=values))
    by_code = fit.by("store_id")
    assert list(by_code.table["slope"]) == list(fit.by("age").table["slope"])
    assert "C(store_id)" in str(by_code) and len(fit.by("C(store_id)").table) == 30
