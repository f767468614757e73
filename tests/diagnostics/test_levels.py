"""Tests of the means and contrasts of `Fit.levels`, against regressions on explicit dummies."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from error_assertions import raises_error
from scipy import stats

import partialout as po
from partialout.rendering import charts

ARMS = ["control", "low", "top"]


def make_trial_data(row_count=300, seed=0):
    """Return a three-arm trial in 30 schools, with a confounder `z` and weights `w`."""
    rng = np.random.default_rng(seed)
    arm = rng.integers(0, 3, row_count)
    school = np.arange(row_count) % 30
    z = rng.normal(size=row_count)
    z += 0.5 * arm
    y = 10 + arm + 2 * z + 2 * rng.normal(size=30)[school] + rng.normal(size=row_count)
    frame = pd.DataFrame({"y": y, "arm": np.array(ARMS)[arm], "z": z, "school": school})
    return frame.assign(w=rng.uniform(0.5, 3, row_count), treated=(arm > 0) * 1)


def fit_levels(formula, data, **options):
    return po.fit(formula, data, **options).levels()


def build_marks_by_gid(fit, kind=None, **options):
    panel = fit.build_chart(kind, **options).panels[0]
    return {getattr(mark, "gid", None): mark for mark in panel.marks}


@pytest.mark.parametrize(
    ("formula_rhs", "options"),
    [
        ("arm + z", {"vcov": "iid"}),
        ("arm + z | school", {"vcov": "iid", "weights": "w"}),
        ("arm + z | school", {"vcov": "HC1"}),
        ("arm + z", {"vcov": "HC3", "weights": "w"}),
        ("arm + z", {"vcov": "CR1", "cluster": "school"}),
    ],
)
def test_means_and_intervals_match_average_predictions(formula_rhs, options):
    frame = make_trial_data()
    result = fit_levels(f"y ~ {formula_rhs}", frame, **options)
    weights = frame.w.to_numpy() if "weights" in options else np.ones(300)
    arm_dummies = pd.get_dummies(frame.arm)
    school_dummies = pd.get_dummies(frame.school).iloc[:, 1:]
    design = np.c_[
        arm_dummies, frame.z, school_dummies if "|" in formula_rhs else np.empty((300, 0))
    ].astype(float)
    pseudoinverse = np.linalg.solve(design.T * weights @ design, design.T * weights)
    beta, df = pseudoinverse @ frame.y, 300 - design.shape[1]
    residuals = frame.y.to_numpy() - design @ beta
    school_scores = (pseudoinverse * residuals) @ pd.get_dummies(frame.school).to_numpy(float)
    scores = {
        "iid": pseudoinverse / np.sqrt(weights) * np.sqrt(weights @ residuals**2 / df),
        "HC1": pseudoinverse * residuals * np.sqrt(300 / df),
        "HC3": pseudoinverse * residuals / (1 - np.diag(design @ pseudoinverse)),
        "CR1": school_scores * np.sqrt(30 / 29 * 299 / df),
    }[options["vcov"]]
    df = 29 if "cluster" in options else df
    design_points = np.tile(np.average(design, axis=0, weights=weights), (3, 1))
    design_points[:, :3] = np.eye(3)
    table, contrasts = result.table, design_points[1:] - design_points[0]
    assert list(table.level) == ARMS and list(table.n) == list(arm_dummies.sum())
    assert list(table.raw_mean) == pytest.approx(
        [np.average(frame.y, weights=weights * arm_dummies[arm]) for arm in ARMS]
    )
    assert list(table["mean"]) == pytest.approx(design_points @ beta)
    margins_of_error = stats.t.ppf(0.975, df) * np.linalg.norm(design_points @ scores, axis=1)
    assert list(table.high - table["mean"]) == pytest.approx(margins_of_error)
    assert list(table.slope) == pytest.approx([0, *(contrasts @ beta)])
    assert list(table.raw_slope) == pytest.approx(list(table.raw_mean - table.raw_mean[0]))
    assert list(table.se[1:]) == pytest.approx(np.linalg.norm(contrasts @ scores, axis=1))
    f_statistic = (
        contrasts
        @ beta
        @ np.linalg.solve(contrasts @ scores @ scores.T @ contrasts.T, contrasts @ beta)
        / 2
    )
    assert result.p == pytest.approx(stats.f.sf(f_statistic, 2, df), rel=1e-6, abs=0)


@pytest.mark.parametrize("formula_rhs", ["arm + z | school", "arm + z + C(school)"])
def test_mean_intervals_have_nominal_coverage_with_cluster_fixed_effects(formula_rhs):
    coverage_flags = []
    for seed in range(60):
        frame = make_trial_data(seed=seed)
        table = fit_levels(f"y ~ {formula_rhs}", frame, cluster="school", vcov="CR1").table
        true_means = 10 + np.arange(3) + 2 * frame.z.mean()
        coverage_flags += list((table.low < true_means) & (true_means < table.high))
    assert np.mean(coverage_flags) >= 0.88


def test_result_is_invariant_to_streaming_counts_and_row_order(tmp_path):
    frame = make_trial_data().assign(k=np.arange(300) % 3 + 1)
    options = {"cluster": "school", "vcov": "CR1", "weights": "w"}
    expanded_frame = frame.loc[frame.index.repeat(frame.k)].sample(frac=1, random_state=0)
    expected = fit_levels("y ~ arm + z | school", expanded_frame, **options).table.drop(
        columns=["level", "vcov"]
    )
    expanded_frame.to_parquet(tmp_path / "rows.parquet")
    streamed_result = fit_levels(
        "y ~ arm + z | school", pl.scan_parquet(tmp_path / "rows.parquet"), **options
    )
    frequency_weighted_result = fit_levels("y ~ arm + z | school", frame, counts="k", **options)
    np.testing.assert_allclose(
        streamed_result.table.drop("level", "vcov").to_numpy(), expected, rtol=1e-7
    )
    np.testing.assert_allclose(
        frequency_weighted_result.table.drop(columns=["level", "vcov"]), expected, rtol=1e-7
    )


def test_means_with_interaction_match_average_predictions():
    frame = make_trial_data()
    table = fit_levels("y ~ treated * center(z)", frame).table
    line_coefficients_by_arm = [
        np.polyfit(subset.z, subset.y, 1) for _, subset in frame.groupby("treated")
    ]
    assert list(table["mean"]) == pytest.approx(
        [
            np.polyval(line_coefficients, frame.z.mean())
            for line_coefficients in line_coefficients_by_arm
        ]
    )


def test_raw_means_are_adjusted_for_base_covariates():
    frame = make_trial_data()
    table = fit_levels("y ~ arm + z | school", frame, base="school").table
    assert list(table.raw_mean) == pytest.approx(
        list(fit_levels("y ~ arm | school", frame).table["mean"])
    )


def test_dominant_weight_reduces_effective_row_count_to_one():
    frame = make_trial_data().assign(w=1.0)
    assert fit_levels("y ~ arm", frame).support == pytest.approx(list(frame.groupby("arm").size()))
    frame.loc[frame.index[frame.arm == "top"][0], "w"] = 1e4
    assert fit_levels("y ~ arm", frame, weights="w").support[2] < 1.1


def test_printed_fit_lists_every_level_and_joint_test():
    fit = po.fit("y ~ arm + z", make_trial_data(), contrast=("top", "low"))
    text, table = " ".join(str(fit).split()), fit.levels().table
    assert "top against low" in text and "Taken together, the levels differ" in text
    assert f"control {table.raw_slope[1]:.4g} {table.slope[1]:.4g}" in text


@pytest.mark.parametrize("x", ["arm", "treated", "I(z > 0)"])
def test_default_plot_for_categorical_x_shows_means(x):
    fit = po.fit(f"y ~ {x} | school", make_trial_data())
    marks_by_gid, table = build_marks_by_gid(fit), fit.levels().table
    assert marks_by_gid["adjusted"].y == pytest.approx(list(table["mean"]))
    assert marks_by_gid["raw"].y == pytest.approx(list(table.raw_mean))
    assert marks_by_gid["adjusted-intervals"].low == pytest.approx(list(table.low))
    assert float(marks_by_gid["gap-text"].text.splitlines()[1]) == pytest.approx(
        fit.slope, abs=0.05
    )
    assert "adjusted-points" in build_marks_by_gid(fit, color="school")


def test_plot_shows_geometric_means_for_log_and_percent_for_binary_outcome():
    frame = make_trial_data()
    arm_groups = frame.assign(log=np.log(frame.w), high=frame.y > 11).groupby("arm")
    assert build_marks_by_gid(po.fit("log(w) ~ arm", frame))["adjusted"].y == pytest.approx(
        list(np.exp(arm_groups.log.mean()))
    )
    assert build_marks_by_gid(po.fit("I(y > 11) ~ arm", frame))["adjusted"].y == pytest.approx(
        list(100 * arm_groups.high.mean())
    )


@pytest.mark.parametrize("pre_trend", [0, 1])
def test_event_study_recovers_effects_and_flags_pre_trend(pre_trend):
    unit, year = np.divmod(np.arange(480), 8)
    event_time = np.where(unit % 3, year - 3 - unit % 3, -1000)
    noise = np.random.default_rng(0).normal(0, 0.2, 480)
    y = unit + year**2 + 2 * (event_time >= 0) + pre_trend * event_time * (event_time > -99) + noise
    frame = pd.DataFrame({"y": y, "since": event_time, "unit": unit, "year": year})
    fit = po.fit("y ~ C(since) | unit + year", frame, cluster="unit", contrast=(0, -1))
    result, marks_by_gid = fit.levels(), build_marks_by_gid(fit)
    assert list(result.table.level) == [str(time) for time in (-1000, *range(-5, 4))]
    assert np.isnan(result.table.slope[0]) and "for -1000" in " ".join(str(result).split())
    expected_times = np.array([-5, -4, -3, -2, 0, 1, 2, 3])
    assert list(marks_by_gid["adjusted"].x) == list(expected_times) and list(
        marks_by_gid["reference"].x
    ) == [-1]
    assert marks_by_gid["adjusted"].y == pytest.approx(
        2 * (expected_times >= 0) + pre_trend * (expected_times + 1), abs=0.3
    )
    assert result.worry == bool(pre_trend) == ("already a clear gap" in result.sentence)


def test_rating_scale_centered_on_zero_is_not_an_event_study():
    frame = make_trial_data().assign(mood=lambda frame: frame.z.round().clip(-2, 2).astype(int))
    result = fit_levels("y ~ C(mood) | school", frame)
    assert not result.worry and "event" not in result.sentence


def test_many_string_levels_are_plotted_as_rows():
    frame = make_trial_data().assign(site=lambda frame: "site " + frame.school.astype(str))
    chart = fit_levels("y ~ site + z", frame).build_chart()
    assert len(chart.panels[0].row_labels) == 30
    charts.to_matplotlib(chart)


def test_numeric_x_raises():
    with raises_error("categorical_x_required", "C(school)"):
        fit_levels("y ~ school + z", make_trial_data())


@pytest.mark.parametrize("outcome", ["log(w)", "log2(w)", "I(log10(w))"])
def test_geometric_means_are_invariant_to_log_base(outcome):
    frame = make_trial_data()
    expected = np.exp(np.log(frame.w).groupby(frame.arm).mean())
    assert build_marks_by_gid(po.fit(f"{outcome} ~ arm", frame))["adjusted"].y == pytest.approx(
        list(expected)
    )


def test_centered_log_outcome_has_no_geometric_means():
    assert "eometric" not in str(fit_levels("center(log(w)) ~ arm", make_trial_data()))


def test_printed_geometric_means_match_plotted_means():
    frame = make_trial_data().assign(y=lambda data: np.exp(data.y / 5))
    result = fit_levels("log(y) ~ arm + z", frame)
    log_means = np.log(frame.y).groupby(frame.arm).mean()
    printed_means, printed_contrasts = (
        np.array([row[1:-1] for row in table.cell_rows])[:, :column_count].astype(float)
        for table, column_count in zip(result.build_document().tables[:2], (3, 2), strict=True)
    )
    assert printed_means[:, 1] == pytest.approx(np.exp(log_means), rel=1e-3)
    assert printed_means[:, 2] == pytest.approx(
        result.build_chart().panels[0].get_marks(charts.Points)[1].y, rel=1e-3
    )
    assert printed_contrasts[:, 0] == pytest.approx(
        100 * np.expm1(log_means[1:] - log_means.iloc[0]), rel=1e-3
    )
    assert list(result.table.raw_mean) == pytest.approx(list(log_means))


def test_mean_value_labels_have_opaque_background():
    (ax,) = po.fit("y ~ treated + z", make_trial_data()).plot().axes
    value_labels = [text for text in ax.texts if text.get_text()[:1].isdigit()]
    assert [text.get_bbox_patch().get_alpha() for text in value_labels] == [1] * 4
