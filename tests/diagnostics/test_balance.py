"""Implied weights, compared with the rows of the pseudo-inverse of an explicit design matrix."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error

import partialout as po

NEGATIVE_WEIGHT_WARNING = "need not be an average of effects"


def simulate_study(row_count=300, seed=0):
    """Return an observational study in which `treat` and the variance of `dose` depend on `age`."""
    rng = np.random.default_rng(seed)
    age, site = rng.normal(40, 10, row_count), rng.integers(0, 12, row_count)
    treat = (age + rng.normal(0, 5, row_count) < 33) * 1
    frame = pd.DataFrame(
        {"age": age, "site": site, "treat": treat, "w": rng.uniform(0.5, 3, row_count)}
    )
    return frame.assign(
        y=treat + np.sin(age) + rng.normal(size=row_count),
        job=rng.choice(["clerk", "cook", "nurse"], row_count),
        arm=np.where(treat, "top", rng.choice(["control", "low"], row_count)),
        dose=rng.normal(size=row_count) * (1 + 4 * (age > 50)),
        copies=rng.integers(1, 4, row_count),
    )


def simulate_staggered_panel(start_periods, period_count=10, units_per_start=5):
    """Return a panel with `units_per_start` units for each of `start_periods`.

    The treatment effect equals the number of periods since the unit's start.
    """
    unit, year = np.divmod(
        np.arange(len(start_periods) * units_per_start * period_count), period_count
    )
    event_time = year + 1 - np.repeat(start_periods, units_per_start)[unit]
    frame = pd.DataFrame({"unit": unit, "year": year + 1, "on": (event_time >= 0) * 1})
    noise = np.random.default_rng(0).normal(size=(2, len(frame)))
    return frame.assign(
        effect=frame.on * event_time, y=frame.on * event_time + unit + noise[0], z=noise[1]
    )


def compute_reference_weights(x, controls, weights):
    """Return each row's coefficient on y in the weighted least-squares slope of `x`.

    They come from the pseudo-inverse of the design matrix of `x`, an intercept and `controls`.
    """
    design = np.column_stack([x, np.ones(len(x)), pd.get_dummies(controls)]).astype(float)
    return np.linalg.pinv(design * np.sqrt(weights)[:, None])[0] * np.sqrt(weights)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("effects_suffix", ["", " | site"])
def test_binary_x_weights_match_pseudo_inverse(weights, effects_suffix):
    frame = simulate_study()
    fit = po.fit(f"y ~ treat + age + job{effects_suffix}", frame, weights=weights)
    result, row_weights = fit.balance(), frame.w.to_numpy() if weights else np.ones(300)
    controls = frame[["age", "job"]].assign(
        site=frame.site.astype(str) if effects_suffix else "all"
    )
    expected_weights = compute_reference_weights(frame.treat, controls, row_weights) * (
        2 * frame.treat - 1
    )
    actual_weights, side_masks = result.weights.weight, [frame.treat == 1, frame.treat == 0]
    assert actual_weights.to_numpy() == pytest.approx(expected_weights)
    assert [actual_weights[side_mask].sum() for side_mask in side_masks] == pytest.approx([1, 1])
    assert actual_weights @ (frame.y * (2 * frame.treat - 1)) == pytest.approx(fit.slope)
    assert result.effective_n == pytest.approx(
        [1 / (expected_weights[side_mask] ** 2).sum() for side_mask in side_masks]
    )
    assert result.negative_rows == tuple(
        (expected_weights[side_mask] < 0).sum() for side_mask in side_masks
    )
    assert result.negative_weight == pytest.approx(
        [expected_weights[side_mask].clip(upper=0).sum() for side_mask in side_masks]
    )
    table = result.table.set_index("control")
    assert list(table.index) == ["age", "job: clerk", "job: cook", "job: nurse"]
    for name, control_values in {
        "age": frame.age,
        "job: clerk": (frame.job == "clerk") * 1.0,
    }.items():
        side_means = [
            np.average(control_values[side_mask], weights=row_weights[side_mask])
            for side_mask in side_masks
        ]
        pooled_sd = (
            np.mean(
                [
                    np.cov(control_values[side_mask], aweights=row_weights[side_mask], ddof=0)
                    for side_mask in side_masks
                ]
            )
            ** 0.5
        )
        assert table.loc[name].to_dict() == pytest.approx(
            {
                "sample": np.average(control_values, weights=row_weights),
                "represented": (expected_weights * control_values)[side_masks[1]].sum(),
                "level_mean": side_means[0],
                "reference_mean": side_means[1],
                "before": (side_means[0] - side_means[1]) / pooled_sd,
                "after": 0,
            }
        )
    assert result.worry and "leans on the form of the model" in result.sentence


def test_slope_equals_linear_effect_at_represented_mean():
    frame = simulate_study().assign(y=lambda frame: frame.treat * frame.age)
    fit = po.fit("y ~ treat + age", frame)
    assert fit.balance().table.represented[0] == pytest.approx(fit.slope)


def test_multilevel_contrast_weights_reproduce_slope():
    frame = simulate_study()
    fit = po.fit("y ~ arm + age", frame, contrast=("top", "low"))
    result = fit.balance()
    weight_sums = result.weights.weight.groupby(frame.arm).sum()
    assert weight_sums.to_dict() == pytest.approx({"top": 1, "low": 1, "control": 0})
    weighted_means = (result.weights.weight * frame.y).groupby(frame.arm).sum()
    assert weighted_means.top - weighted_means.low + weighted_means.control == pytest.approx(
        fit.slope
    )
    assert result._implied_weights.other_levels_contribution == pytest.approx(
        weighted_means.control
    )
    assert abs(result.table.after[0]) > 0.01 and result.build_chart().panels


def test_numeric_x_weights_match_pseudo_inverse():
    frame = simulate_study()
    fit = po.fit("y ~ dose + age", frame, weights="w")
    result = fit.balance()
    expected_weights = compute_reference_weights(frame.dose, frame[["age"]], frame.w.to_numpy())
    expected_shares = expected_weights**2 / frame.w / (expected_weights**2 / frame.w).sum()
    assert (
        pytest.approx(np.array([expected_weights, expected_shares])) == result.weights.to_numpy().T
    )
    assert result.table.represented[0] == pytest.approx(expected_shares @ frame.age)
    assert result.effective_n == pytest.approx([1 / (expected_shares @ expected_shares)])
    assert result.worry and "most in age" in result.sentence


@pytest.mark.parametrize("x", ["treat", "dose"])
def test_counts_match_expanded_rows_in_memory_and_streamed(x, tmp_path):
    frame, formula = simulate_study(), f"y ~ {x} + age + job | site"
    frame.loc[3, "age"] = np.nan
    expected_result = po.fit(formula, frame.loc[frame.index.repeat(frame.copies)]).balance()
    pl.from_pandas(frame).write_parquet(tmp_path / "rows.parquet")
    for data in (pl.scan_parquet(tmp_path / "rows.parquet"), frame):
        result = po.fit(formula, data, counts="copies").balance()
        assert str(result) == str(expected_result)
    expected_weights = expected_result.weights.weight.groupby(level=0).sum(min_count=1).to_numpy()
    assert result.weights.weight.to_numpy() == pytest.approx(expected_weights, nan_ok=True)
    assert np.isnan(expected_weights[3])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ treat",
        "y ~ dose",
        "y ~ treat | site",
        "y ~ treat * center(age)",
        "y ~ I(dose > 0) + bs(age, df=4)",
    ],
)
def test_result_prints_and_plots_for_each_model_type(formula):
    result = po.fit(formula, simulate_study()).balance()
    assert "nan" not in str(result) and result.build_chart().panels and result.to_dict()["sentence"]
    assert not any("treat" in name for name in result.table.control)


def test_negative_weight_matches_published_example():
    """Compare with de Chaisemartin and D'Haultfœuille (2020), whose weights are ½, 1 and −½."""
    frame = simulate_staggered_panel([3, 2], period_count=3, units_per_start=1)
    result = po.fit("y ~ on | unit + year", frame, time="year").balance()
    assert list(result.weights.weight[frame.on == 1]) == pytest.approx([0.5, 1, -0.5])
    assert result._panel_weights.row_labels == ["1", "0"]
    expected_cell_weights = np.array([[np.nan, 1, -0.5], [np.nan, np.nan, 0.5]])
    assert result._panel_weights.weights == pytest.approx(expected_cell_weights, nan_ok=True)


@pytest.mark.parametrize(
    "right_hand_side", ["on | unit + year", "on + C(year) | unit", "on + C(unit) + C(year)"]
)
def test_staggered_panel_warns_of_negative_weights(right_hand_side):
    # The start periods are those of fixest's base_stagg data set.
    frame = simulate_staggered_panel([*range(2, 11), *[99] * 10])
    fit = po.fit(f"effect ~ {right_hand_side}", frame)
    result = fit.balance()
    assert (
        NEGATIVE_WEIGHT_WARNING in " ".join(repr(fit).split())
        and NEGATIVE_WEIGHT_WARNING in result.sentence
        and result.worry
    )
    assert result.negative_weight[0] == pytest.approx(-1 / 42)
    treated_weights = result.weights.weight[frame.on == 1]
    assert treated_weights @ frame.effect[frame.on == 1] == pytest.approx(fit.slope)
    expected_cell_weights = (
        treated_weights.groupby([frame.year - frame.effect, frame.year]).sum().unstack().to_numpy()
    )
    assert result._panel_weights.pooling_rule == "start" and result.build_chart().panels
    assert result._panel_weights.weights[:, 1:] == pytest.approx(expected_cell_weights, nan_ok=True)


@pytest.mark.parametrize(
    ("start_periods", "period_count"), [([2, 99], 2), ([6, 99], 10), ([3, 3, 3, 99], 10)]
)
@pytest.mark.parametrize("x", ["on", "I(1 - on)"])
def test_single_treatment_start_has_no_warning(start_periods, period_count, x):
    frame = simulate_staggered_panel(start_periods, period_count, units_per_start=20).sample(
        frac=0.95, random_state=0
    )
    fit = po.fit(f"y ~ {x} + z | unit + year", frame)
    assert (
        not any(NEGATIVE_WEIGHT_WARNING in note for note in fit.notes) and not fit.balance().worry
    )


@pytest.mark.parametrize(
    "right_hand_side",
    ["on + post | unit", "on + ever + post", "ever:post + ever + post", "on + ever + late"],
)
def test_difference_in_differences_without_period_effects_has_no_warning(right_hand_side):
    frame = simulate_staggered_panel([6, 99]).assign(
        ever=lambda frame: (frame.unit < 5) * 1, post=lambda frame: frame.year > 5
    )
    result = po.fit(f"y ~ {right_hand_side}", frame.assign(late=frame.post)).balance()
    assert result.negative_weight == pytest.approx((0, -1)) and not result.worry


def test_repeated_cross_section_has_no_panel_weights():
    frame = simulate_study().assign(year=np.arange(300) % 3)
    result = po.fit("y ~ treat + age | site + year", frame).balance()
    assert result._panel_weights is None and "difference in differences" not in " ".join(
        str(result).split()
    )


def test_always_treated_units_trigger_warning():
    fit = po.fit("y ~ on | unit + year", simulate_staggered_panel([1, 6]))
    assert any(NEGATIVE_WEIGHT_WARNING in note for note in fit.notes)


def test_switching_units_are_pooled_by_treated_share():
    frame = simulate_staggered_panel([99] * 12).assign(on=lambda frame: (frame.z > 0) * 1)
    result = po.fit("y ~ on | unit + year", frame).balance()
    treated_shares = frame.groupby("unit").on.transform("mean")
    expected_cell_weights = (
        result.weights.weight[frame.on == 1].groupby([treated_shares, frame.year]).sum().unstack()
    )
    assert result._panel_weights.weights == pytest.approx(
        expected_cell_weights.to_numpy(), nan_ok=True
    )


def test_instrumented_fit_raises():
    with raises_error("unsupported_with_instruments"):
        po.fit("y ~ 1 | treat ~ age", simulate_study()).balance()
