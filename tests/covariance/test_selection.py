"""Tests of the interval coverage under vcov="auto", and of the notes on its selection."""

import re

import calibration
import coverage_designs
import numpy as np
import pandas as pd
import pytest
from references import REFERENCE_DIRECTORY

import partialout as po
from partialout.covariance.autoregressive import AutoregressiveModel


def iter_simulated_fits(draw_sample, draw_count):
    """Yield (fit, data, formula, options) for `draw_count` seeded calls of `draw_sample`."""
    rng = np.random.default_rng(2)
    for _ in range(draw_count):
        data, formula, options = draw_sample(rng)
        yield po.fit(formula, data, **options), data, formula, options


@pytest.mark.parametrize("design_name", calibration.ROBUST_DESIGNS)
def test_default_interval_has_nominal_coverage_on_robust_designs(design_name):
    # Three standard errors of 150 draws below 94%. The conventional errors cover 40% to 90%.
    draws = iter_simulated_fits(calibration.ROBUST_DESIGNS[design_name], 150)
    assert np.mean([fit.p > 0.05 for fit, *_ in draws]) >= 0.88


@pytest.mark.parametrize("design_name", calibration.CONVENTIONAL_DESIGNS)
def test_conventional_designs_keep_the_conventional_estimator(design_name):
    draws = iter_simulated_fits(calibration.CONVENTIONAL_DESIGNS[design_name], 80)
    assert np.mean([fit.vcov in ("iid", "CR1") for fit, *_ in draws]) > 0.7


def find_note(fit, code):
    return next((note for note in fit._fitted_model.notes if note.code == code), None)


@pytest.mark.parametrize("design_name", sorted({*calibration.ROBUST_DESIGNS} - {"survey weights"}))
def test_options_in_the_selection_note_reproduce_its_standard_errors(design_name):
    fit, data, formula, options = next(
        draw
        for draw in iter_simulated_fits(calibration.ROBUST_DESIGNS[design_name], 30)
        if (note := find_note(draw[0], "default_replaced")) and note.values["is_wider"]
    )
    (note_text,) = (text for text in fit.notes if 'vcov="' in text)
    conventional_fit, selected_fit = (
        po.fit(formula, data, **{**options, **dict(re.findall(r'(\w+)="(\w+)"', clause))})
        for clause in note_text.split("; ")
    )
    assert (selected_fit.se, selected_fit.df) == pytest.approx((fit.se, fit.df))
    assert float(re.search(r"error, (\S+),", note_text)[1]) == pytest.approx(
        conventional_fit.se, rel=1e-3
    )
    assert conventional_fit.ci[1] < fit.ci[1]


@pytest.mark.parametrize(
    ("formula", "data"),
    [
        ("y ~ x + z", REFERENCE_DIRECTORY / "simulation.csv"),
        ("y ~ x + z", "example:students"),
        ("bill_depth_mm ~ bill_length_mm + species", "example:penguins"),
    ],
)
def test_teaching_examples_use_classical_errors(formula, data):
    assert po.fit(formula, data).vcov == "iid"


@pytest.mark.parametrize("cluster", ["unit", None])
def test_one_treated_cluster_has_an_undefined_interval(cluster):
    data, formula, _ = calibration.draw_panel(np.random.default_rng(1), 50, 8, 0.8, treated_count=1)
    fit = po.fit(formula, data, cluster=cluster)
    assert np.isnan(fit.ci).all() and np.isnan(fit.p)
    assert find_note(fit, "undefined_se").values["reason"] == "lone_cluster"
    assert all(text in " ".join(str(fit).split()) for text in fit.notes)
    cr1_fit = po.fit(formula, data, cluster="unit", vcov="CR1")
    assert cr1_fit.se > 0
    note_values = find_note(cr1_fit, "few_clusters").values
    assert (round(note_values["effective_count"], 1), note_values["cluster_count"]) == (1, 50)
    assert all(text in " ".join(str(cr1_fit).split()) for text in cr1_fit.notes)


@pytest.mark.parametrize(
    ("formula", "unit_count", "period_count", "options"),
    [
        ("y ~ x | unit + period", 12, 30, {}),
        ("y ~ x + C(unit) + C(period)", 20, 10, {}),
        ("y ~ 1 | unit + period | dose ~ x", 20, 10, {"cluster": "unit"}),
        ("y ~ 1 | unit + period | dose ~ x", 20, 10, {}),
    ],
)
def test_one_treated_unit_is_detected_for_any_formula(formula, unit_count, period_count, options):
    rng = np.random.default_rng(1)
    data = calibration.draw_panel(rng, unit_count, period_count, 0.8, treated_count=1)[0]
    fit = po.fit(
        formula, {**data, "dose": data["x"] + 0.3 * rng.normal(size=len(data["x"]))}, **options
    )
    assert np.isnan(fit.ci).all()
    clustered_rows = fit.uncertainty().table.filter(cluster="unit").drop_nulls("p")
    assert set(clustered_rows["method"]) <= {"randomization"}


def draw_common_shocks(rng):
    unit, period = np.divmod(np.arange(600), 30)
    x, shock = rng.normal(size=(2, 30))[:, period]
    data = {"y": shock + rng.normal(size=600), "x": x, "unit": unit, "period": period}
    return data, "y ~ x | unit", {"time": "period"}


def make_long_panel_design(unit_count):
    def draw_long_panel(rng):
        data = calibration.draw_panel(rng, unit_count, 120, 0.7)[0]
        return data, "y ~ x | unit", {"time": "period"}

    return draw_long_panel


@pytest.mark.parametrize(
    "draw_sample", [draw_common_shocks, make_long_panel_design(1), make_long_panel_design(3)]
)
def test_time_column_gives_coverage_for_any_number_of_rows_per_period(draw_sample):
    coverage = np.mean([fit.p > 0.05 for fit, *_ in iter_simulated_fits(draw_sample, 150)])
    assert coverage >= 0.86  # Classical intervals cover 35% to 75%.


def test_categorical_in_an_interaction_is_a_candidate_cluster_variable():
    rng = np.random.default_rng(1)
    data = {**calibration.draw_panel(rng, 20, 20, 0.9)[0], "z": rng.normal(size=400)}
    fit = po.fit("y ~ x + C(unit):z", data)
    assert fit.se == pytest.approx(po.fit("y ~ x + C(unit):z", data, cluster="unit", vcov="CR2").se)


def test_one_treated_period_has_a_standard_error_if_it_is_marked_as_a_period():
    data = pd.DataFrame(calibration.draw_panel(np.random.default_rng(1), 40, 12, 0.0)[0])
    formula, data = "y ~ x | unit + period", data.assign(x=(data.unit < 20) & (data.period == 11))
    unmarked_fit = po.fit(formula, data)
    assert np.isnan(unmarked_fit.se) and 'set time="period"' in " ".join(unmarked_fit.notes)
    for options in ({"time": "period"}, {"cluster": "unit"}, {"panel": "unit"}):
        assert po.fit(formula, data, **options).se > 0


def test_large_fits_select_estimators_without_leverages():
    rng = np.random.default_rng(1)
    data, formula, _ = calibration.draw_rows(rng, 20_000, is_heteroskedastic=True)
    assert po.fit(formula, data).vcov == "HC1"
    data, formula, _ = calibration.draw_panel(rng, 500, 8, 0.9)
    fit = po.fit(formula, data)
    assert (fit.vcov, fit.se) == ("CR1", po.fit(formula, data, cluster="unit").se)


COVERAGE_DESIGNS = coverage_designs.DESIGNS | coverage_designs.VALIDATION_DESIGNS


@pytest.mark.parametrize("design_name", COVERAGE_DESIGNS)
def test_default_test_of_a_true_null_rarely_rejects(design_name):
    draw_sample, compute_p = COVERAGE_DESIGNS[design_name]
    p_values = np.array([compute_p(fit) for fit, *_ in iter_simulated_fits(draw_sample, 30)])
    # At a rate of 8%, more than 6 rejections in 30 draws have a probability below 1%.
    assert not np.isnan(p_values).any() and (p_values < 0.05).sum() <= 6


def test_joint_test_of_an_event_study_detects_an_effect():
    draws = iter_simulated_fits(lambda rng: coverage_designs.simulate_event_study(rng, 1), 15)
    assert sum(coverage_designs.compute_joint_p(fit) < 0.05 for fit, *_ in draws) >= 10


@pytest.mark.parametrize("treated_count", [1, 2, 15])
def test_names_ids_row_order_and_coding_change_no_interval(treated_count):
    rng = np.random.default_rng(treated_count)
    data = pd.DataFrame(coverage_designs.simulate_few_treated(rng, treated_count)[0])
    relabeled_data = data.sample(frac=1, random_state=0).assign(
        post_office=lambda frame: 2030 - frame.unit, shop=lambda frame: frame.period * 7 % 16
    )
    expected, *fits = (
        po.fit("y ~ x | unit + period", data),
        po.fit("y ~ x | shop + post_office", relabeled_data),
        po.fit("y ~ x + C(unit) + C(period)", data),
    )
    assert np.isnan(expected.se) == (treated_count == 1)
    # Dummies count as parameters in CR1's correction, and so lead to CR2 sooner.
    for fit, tolerance in zip(fits, (1e-7, 1e-2 if treated_count == 15 else 1e-7), strict=True):
        assert (*fit.ci, *fit.raw.ci) == pytest.approx(
            (*expected.ci, *expected.raw.ci), rel=tolerance, nan_ok=True
        )


@pytest.mark.parametrize(
    "draw_sample", [coverage_designs.simulate_noisy_level, coverage_designs.simulate_clustered_arms]
)
def test_reference_and_contrast_change_no_gap_and_no_joint_test(draw_sample):
    data, formula, options = draw_sample(np.random.default_rng(1))
    fit = po.fit(formula, data, **options)
    levels, summary = fit.levels(), fit.summary()
    assert list(summary.table["se"][1:]) == pytest.approx(list(levels.table["se"][1:]))
    assert summary.f_p == pytest.approx(levels.p)
    for level in (1, 2, 3):
        reversed_fit = po.fit(formula, data, contrast=(0, level), **options)
        assert reversed_fit.p == pytest.approx(levels.table["p"][level])
        assert reversed_fit.levels().p == pytest.approx(levels.p)


def test_control_has_the_interval_that_it_has_as_x():
    data, formula, _ = coverage_designs.simulate_skewed_control(np.random.default_rng(1))
    fit, control_fit = po.fit(formula, data), po.fit("y ~ z + x", data)
    summary = fit.summary()
    assert summary.coefficients[-1].ci == pytest.approx(control_fit.ci)
    assert list(summary.table["vcov"][1:]) == ["iid", "CR2"]
    assert any("robust to unequal variances (CR2)" in note for note in summary.notes)


def test_raw_slope_is_clustered_by_an_effect_that_it_omits():
    data, formula, _ = coverage_designs.simulate_grouped_rows(np.random.default_rng(1))
    fit = po.fit(formula, data)
    assert fit.vcov == "iid" and not fit.notes and "stands" not in str(fit)
    assert fit.raw.se == pytest.approx(po.fit("y ~ x", data, cluster="g", vcov="CR1").se)
    assert list(fit.specifications().table["se"]) == pytest.approx([fit.raw.se, fit.se])
    assert "For the raw slope, errors are clustered by g" in " ".join(str(fit).split())
    explicit_fit = po.fit(formula, data, vcov="iid")
    assert explicit_fit.raw.se == pytest.approx(po.fit("y ~ x", data, vcov="iid").se)


def test_binary_outcome_is_never_narrower_than_classical():
    for fit, data, formula, _ in iter_simulated_fits(coverage_designs.simulate_rare_outcome, 10):
        assert fit.ci[1] >= po.fit(formula, data, vcov="iid").ci[1] - 1e-12


def test_weights_always_give_a_sandwich():
    data, formula, _ = calibration.draw_rows(np.random.default_rng(1), 1000)
    data["w"] = 1 + np.arange(1000) % 2 / 10
    fit = po.fit(formula, data, weights="w")
    assert fit.se == pytest.approx(po.fit(formula, data, weights="w", vcov="HC1").se)


def test_only_an_equally_spaced_control_is_time():
    data, formula, _ = coverage_designs.simulate_trend_control(np.random.default_rng(1))
    frame = pd.DataFrame(data).sample(frac=1, random_state=0)
    expected = po.fit(formula, frame, time="step")
    assert expected.vcov in ("AR1", "EWC")
    for steps in (frame.step, frame.step / 12):
        assert po.fit(formula, frame.assign(step=steps)).se == pytest.approx(expected.se)
    assert po.fit(formula, frame.assign(step=frame.step**2)).vcov not in ("AR1", "EWC")


def test_ar1_matches_dense_restricted_likelihood():
    data, formula, _ = coverage_designs.simulate_trend_control(np.random.default_rng(1))
    design, y = np.column_stack([data["x"], np.ones(50), np.arange(50)]), data["y"]
    direction, distances = np.linalg.pinv(design)[0], np.abs(np.subtract.outer(*[range(50)] * 2))
    log_likelihoods, log_variances = [], []
    for rho in AutoregressiveModel.from_regressors(design.T).rho:
        precision = np.linalg.inv(correlation := rho**distances)
        information = design.T @ precision @ design
        residual = y - design @ np.linalg.solve(information, design.T @ precision @ y)
        variance = residual @ precision @ residual / 47
        log_determinant = np.linalg.slogdet(correlation)[1] + np.linalg.slogdet(information)[1]
        log_likelihoods.append(-(log_determinant + 47 * np.log(variance)) / 2)
        log_variances.append(np.log(variance * direction @ correlation @ direction))
    weights = np.exp(log_likelihoods - np.max(log_likelihoods))
    mean = np.average(log_variances, weights=weights)
    spread = np.average((log_variances - mean) ** 2, weights=weights)
    fit = po.fit(formula, data, time="step", vcov="AR1")
    assert (fit.se, fit.df) == pytest.approx((np.exp(mean / 2), 2 / (spread / 4 + 2 / 47)))


@pytest.mark.parametrize(
    "draw_sample",
    [
        coverage_designs.simulate_trend_control,
        coverage_designs.simulate_persistent_shocks,
        coverage_designs.simulate_rare_outcome,
        coverage_designs.simulate_weighted_binary,
    ],
)
def test_diagnostics_run_under_every_selected_estimator(draw_sample):
    data, formula, options = draw_sample(np.random.default_rng(2))
    fit = po.fit(formula, {**data, "half": np.arange(len(data["y"])) % 2}, **options)
    assert 0 < fit.by("half").p <= 1 and 0 < fit.summary().f_p <= 1
    assert fit.vcov in list(fit.uncertainty(draws=99).table["method"])
    assert fit.influence().sentence and fit.specifications().sentence and fit.build_chart().panels


def test_selected_cr1_equals_the_explicit_one_exactly():
    formula = "lifeExp ~ log(gdpPercap) | country + year"
    fit = po.fit(formula, "example:gapminder")
    assert fit.se == po.fit(formula, "example:gapminder", vcov=fit.vcov, cluster="country").se
