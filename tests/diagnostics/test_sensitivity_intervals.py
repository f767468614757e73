"""Tests that the intervals of `sensitivity()` hold their level."""

import numpy as np
import pytest

import partialout as po


def make_data(seed, errors, row_count=400):
    """Return data with a true slope of 2, where the omitted `u` is as strong as the control z."""
    rng = np.random.default_rng(seed)
    cluster, draws = np.arange(row_count) % 40, rng.normal(size=(4, row_count))
    if errors == "clustered":
        draws = (draws + rng.normal(size=(4, 40))[:, cluster]) / 2**0.5
    z, u, x_noise, noise = draws
    x = 0.4 * (z + u) + x_noise
    y = 2 * x + 0.5 * (z + u) + noise * (np.abs(x_noise) if errors == "unequal" else 1)
    return {"y": y, "x": x, "z": z, "cluster": cluster}


@pytest.mark.parametrize(
    ("errors", "options"), [("equal", {}), ("unequal", {}), ("clustered", {"cluster": "cluster"})]
)
def test_interval_covers_the_slope_at_the_true_multiple(errors, options):
    is_covered = []
    for seed in range(200):
        table = po.fit("y ~ x + z", make_data(seed, errors), **options).sensitivity("z", 1).table
        is_covered.append(table["low_vcov"][0] < 2 < table["high_vcov"][0])
    assert 0.91 <= np.mean(is_covered) <= 0.995


def test_margin_matches_the_cluster_jackknife_of_the_bound():
    data = make_data(0, "equal", row_count=4000) | {"cluster": np.arange(4000) % 100}

    def compute_table(**options):
        return po.fit("y ~ x + z", data, **options).sensitivity("z", 2).table

    slopes = [compute_table(vcov="iid", where=f"cluster != {i}")["slope"][0] for i in range(100)]
    table = compute_table(vcov="CR1", cluster="cluster")
    margin = table["high_vcov"][0] - table["slope"][0]
    assert margin == pytest.approx(1.984 * np.std(slopes) * 99**0.5, rel=0.02)


def test_robust_robustness_value_brings_the_interval_to_zero():
    data = make_data(0, "unequal")
    fit = po.fit("y ~ x + z", data | {"y": data["y"] - 1.8 * data["x"]}, vcov="HC1")
    result = fit.sensitivity()
    r2, zero_slope_r2 = result.robustness_value_vcov, result.robustness_value
    bias = fit.slope * (r2 / (1 - r2) ** 0.5) / (zero_slope_r2 / (1 - zero_slope_r2) ** 0.5)
    assert 0 < r2 < zero_slope_r2
    assert fit.slope - bias == pytest.approx((fit.ci[1] - fit.slope) / (1 - r2), rel=5e-3)
