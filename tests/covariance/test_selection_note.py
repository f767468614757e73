"""Tests that the note on a replaced standard error names a cause that is true of the data."""

from collections import Counter
from functools import partial

import calibration
import coverage_designs
import numpy as np
import pytest

import partialout as po


def get_cause(fit):
    notes = [note for note in fit._fitted_model.notes if note.code == "default_replaced"]
    return notes[0].values["cause"] if notes else None


def count_causes(draw_sample, draw_count):
    rng = np.random.default_rng(1)
    draws = (draw_sample(rng) for _ in range(draw_count))
    return Counter(get_cause(po.fit(formula, data, **options)) for data, formula, options in draws)


@pytest.mark.parametrize(
    ("draw_sample", "expected_cause"),
    [
        (calibration.ROBUST_DESIGNS["skewed x, unequal variances"], "heteroskedasticity"),
        (calibration.ROBUST_DESIGNS["a monthly series"], "serial_correlation"),
        (calibration.ROBUST_DESIGNS["3 of 10 sites treated"], "few_clusters"),
        (
            partial(calibration.draw_panel, unit_count=60, period_count=20, rho=0.9),
            "clustered_errors",
        ),
        (coverage_designs.simulate_few_treated, "few_clusters"),
    ],
)
def test_note_names_the_simulated_cause(draw_sample, expected_cause):
    assert count_causes(draw_sample, 10)[expected_cause] >= 9


def test_chance_is_not_reported_as_related_errors():
    causes = count_causes(partial(calibration.draw_panel, unit_count=8, period_count=12, rho=0), 60)
    assert causes["larger_clustered_error"] >= 10 and causes["clustered_errors"] <= 2


def test_small_sample_correction_is_not_reported_as_related_errors():
    # Each worker links two firms, whose effects raise CR1's (N − 1) / (N − K) to 4 / 3.
    worker = np.repeat(np.arange(3000), 4)
    y, x = np.random.default_rng(1).normal(size=(2, worker.size))
    data = {"y": y, "x": x, "worker": worker, "firm": worker + np.tile([0, 0, 1, 1], 3000)}
    fit = po.fit("y ~ x | worker + firm", data)
    assert get_cause(fit) == "cluster_correction"
    assert "larger after its small-sample correction" in " ".join(fit.notes)


def test_unequal_variances_do_not_cluster_by_a_categorical_control():
    def draw_sample(rng):
        data, formula, options = calibration.draw_cross_section(rng, (6,))
        data["y"] = rng.normal(size=400) * (0.3 + np.abs(data["x"] - data["x"].mean()))
        return data, formula, options

    assert count_causes(draw_sample, 20)["heteroskedasticity"] >= 18


def test_categories_with_different_slopes_are_named():
    data, formula, _ = calibration.draw_cross_section(np.random.default_rng(1), (8,))
    fit = po.fit(formula, {**data, "y": data["y"] + data["x"] * (data["g8"] % 2) * 2})
    assert "the groups of g8 seem to disagree on the slope" in " ".join(fit.notes)


def test_policy_by_region_and_year_is_clustered_on_weaker_evidence_than_a_category():
    rng, se_ratios = np.random.default_rng(1), []
    for _ in range(30):
        data, formula, _ = coverage_designs.simulate_regional_policy(rng, 0.1)
        data["x"] = rng.normal(size=(10, 8))[data["region"], data["year"]]
        fit = po.fit(formula, data)
        if get_cause(fit) == "larger_clustered_error":
            se_ratios.append(fit.se / po.fit(formula, data, vcov="iid").se)
    # The threshold for a category of at most 10 groups is above 1.1 + 1 / √10.
    assert min(se_ratios) < 1.1 + 1 / 10**0.5
