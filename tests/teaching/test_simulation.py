"""Tests of the simulator's exact moments and validation, and of the explorer presets' claims."""

import numpy as np
import pytest
from error_assertions import raises_error
from teaching.claims import PRESET_CLAIMS

from partialout.api import fit
from partialout.teaching.explorer.settings import PRESETS
from partialout.teaching.simulation import simulate, visualize


@pytest.mark.parametrize("n", [4, 100, 5000])
@pytest.mark.parametrize("correlation", [-0.999999, 0, 0.8])
def test_sample_moments_are_exact(n, correlation):
    data = simulate(2, -2, correlation, n=n, seed=n)
    assert data.columns == ["y", "x", "z"] and data.height == n
    np.testing.assert_allclose([data["x"].mean(), data["z"].mean()], 0, atol=1e-14)
    expected_covariance = [[1, correlation], [correlation, 1]]
    np.testing.assert_allclose(np.cov(data["x"], data["z"]), expected_covariance, atol=1e-13)


def test_y_follows_its_equation_with_requested_noise():
    data = simulate(1.5, -3, 0.5, n=20_000, noise=2)
    assert (data["y"] - 1.5 * data["x"] + 3 * data["z"]).std() == pytest.approx(2, rel=0.02)


def test_data_is_determined_by_seed():
    assert simulate(2, 2, 0.3).equals(simulate(2, 2, 0.3))
    assert not simulate(2, 2, 0.3).equals(simulate(2, 2, 0.3, seed=2))


@pytest.mark.parametrize(
    ("parameter", "value", "fragments"),
    [
        ("correlation", 1, ["(-1, 1)"]),
        ("correlation", -80, ["(-1, 1)", "-80"]),
        ("correlation", float("nan"), ["nan"]),
        ("slope_x", "2", ["'2'"]),
        ("n", 3, ["[4, ", "3"]),
        ("n", 10.5, ["10.5"]),
        ("n", 10**12, ["100000000]"]),
        ("noise", -1, [">= 0"]),
        ("seed", -1, [">= 0"]),
    ],
)
def test_invalid_parameters_are_rejected(parameter, value, fragments):
    with raises_error("invalid_parameter", *fragments, parameter=parameter):
        simulate(**{"slope_x": 2, "slope_z": 2, "correlation": 0.5, parameter: value})


def test_n_and_seed_accept_floats_with_integer_values():
    assert simulate(2, 2, 0.3, n=1e3, seed=2.0).equals(simulate(2, 2, 0.3, n=1000, seed=2))


@pytest.mark.parametrize("preset", PRESETS, ids=lambda preset: preset.name)
def test_preset_claim_holds_across_seeds(preset):
    for seed in range(1, 11):
        data = simulate(preset.slope_x, preset.slope_z, preset.correlation, n=200, seed=seed)
        assert PRESET_CLAIMS[preset.name](fit("y ~ x + z", data, vcov="iid"))


def test_visualize_plots_raw_and_adjusted_slopes():
    figure = visualize(2, -2, 0.8, n=60, seed=4)
    expected_fit = fit("y ~ x + z", simulate(2, -2, 0.8, n=60, seed=4))
    for gid, slope in {"raw": expected_fit.raw.slope, "adjusted": expected_fit.slope}.items():
        (line,) = figure.findobj(lambda artist, gid=gid: artist.get_gid() == gid)
        assert np.polyfit(*line.get_data(), 1)[0] == pytest.approx(slope)
    figure_text = " ".join(
        artist.get_text() for artist in figure.findobj(lambda artist: hasattr(artist, "get_text"))
    )
    assert "y = 2x − 2z + noise, with corr(x, z) = 0.8" in figure_text
    assert "unadjusted" in figure_text.lower() and "Adjusted for z" in figure_text


def test_visualize_3d_plots_points_and_plane():
    figure = visualize(-1, 2, -0.5, "3d")
    assert {"scatter3d", "surface"} <= {trace.type for trace in figure.data}
    assert any("corr(x, z) = −0.5" in annotation.text for annotation in figure.layout.annotations)
    with raises_error("invalid_parameter", "'2d'", "'3d'", parameter="output"):
        visualize(1, 1, 0, "4d")
