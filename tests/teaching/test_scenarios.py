"""Tests of each scenario's true effect and conclusion, against large samples and interventions."""

import re
from dataclasses import replace

import numpy as np
import pytest
from error_assertions import raises_error
from teaching.claims import list_covering_slopes, parse_covering_slopes, parse_slope_kinds

import partialout as po
from partialout.teaching.causal_models import CAUSAL_MODELS

LARGE_ROW_COUNT = 200_000
parametrize_scenarios = pytest.mark.parametrize("name", list(CAUSAL_MODELS))


def compute_slope(data, *controls):
    """Return the least squares slope of y on x in `data`, given `controls` and an intercept."""
    design = np.column_stack([data["x"], *controls, np.ones(len(data["x"]))])
    return np.linalg.lstsq(design, data["y"])[0][0]


@parametrize_scenarios
@pytest.mark.parametrize("strength", [0.5, 2])
def test_effect_matches_randomized_experiment(name, strength):
    model = CAUSAL_MODELS[name]
    randomized_variables = [
        replace(variable, causes=(), noise_scale=5) if variable.name == "x" else variable
        for variable in model.variables
    ]
    experiment_data = replace(model, variables=randomized_variables).draw_sample(
        strength, LARGE_ROW_COUNT, seed=3
    )
    assert po.scenario(name, strength=strength).effect == pytest.approx(
        compute_slope(experiment_data), abs=0.01
    )


@parametrize_scenarios
@pytest.mark.parametrize("strength", [0, 0.5, 1, 2])
def test_conclusion_names_the_unbiased_slopes(name, strength):
    scenario = po.scenario(name, n=LARGE_ROW_COUNT, strength=strength)
    data = scenario.data
    slope_by_kind = {"raw": compute_slope(data), "adjusted": compute_slope(data, data["z"])}
    unbiased_kinds = [
        kind for kind, slope in slope_by_kind.items() if abs(slope - scenario.effect) < 0.02
    ]
    expected_phrase = [
        "both slopes are biased",
        f"only the {''.join(unbiased_kinds)} slope is right",
        "both slopes are right",
    ][len(unbiased_kinds)]
    assert f"Over many samples, {expected_phrase}" in scenario.verdict


@parametrize_scenarios
def test_verdict_is_true_of_each_sample(name):
    large_data = po.scenario(name, n=LARGE_ROW_COUNT)
    large_slopes = {
        "raw": compute_slope(large_data.data),
        "adjusted": compute_slope(large_data.data, large_data.data["z"]),
    }
    biased_kinds = {
        kind for kind, slope in large_slopes.items() if abs(slope - large_data.effect) > 0.1
    }
    observed_outcomes = set()
    for seed in range(60):
        strength, n = [0, 0.1, 0.3, 1, 2][seed % 5], [10, 40, 200][seed % 3]
        scenario = po.scenario(name, n=n, seed=seed, strength=strength)
        covering_kinds = list_covering_slopes(scenario.data, scenario.effect)
        assert parse_covering_slopes(scenario.verdict) == covering_kinds
        sample_biased_kinds = biased_kinds if strength else set()
        for pattern, expected_kinds in {
            r"[^.]*by chance": {*large_slopes} - sample_biased_kinds - {*covering_kinds},
            r"too small to show.*": sample_biased_kinds & {*covering_kinds},
        }.items():
            assert {
                *parse_slope_kinds("".join(re.findall(pattern, scenario.verdict)))
            } == expected_kinds
        observed_outcomes.add(tuple(covering_kinds))
    assert len(observed_outcomes) > 1


def test_bias_matches_each_conclusion():
    mediator_data, collider_data, noisy_control_data, curved_data, simpson_data = (
        po.scenario(name, n=LARGE_ROW_COUNT).data for name in list(CAUSAL_MODELS)[1:]
    )
    # Controlling for the mediator leaves the direct effect, which is 1.
    assert compute_slope(mediator_data, mediator_data["z"]) == pytest.approx(1, abs=0.02)
    assert compute_slope(collider_data, collider_data["z"]) == pytest.approx(0, abs=0.02)
    assert (
        1.2
        < compute_slope(noisy_control_data, noisy_control_data["z"])
        < compute_slope(noisy_control_data) - 0.2
    )
    assert po.fit("y ~ x + z + I(z**2)", curved_data).slope == pytest.approx(1, abs=0.02)
    assert compute_slope(simpson_data) < -0.5
    assert [compute_slope(rows) for rows in simpson_data.partition_by("z")] == pytest.approx(
        [1, 1], abs=0.02
    )


@parametrize_scenarios
def test_sample_depends_on_seed_and_larger_n_extends_it(name):
    data = po.scenario(name).data
    assert data.columns == ["y", "x", "z"] and data.height == 200
    assert po.scenario(name, n=300).data.head(200).equals(data)
    assert not po.scenario(name, seed=2).data.equals(data)


def test_plot_shows_slopes_and_document_shows_equations():
    scenario = po.scenario("simpson", n=10)
    figure, data = scenario.plot(title="Doses"), scenario.data
    expected_slopes_by_gid = {
        "raw": [compute_slope(data)],
        "adjusted": [compute_slope(data, data["z"])],
        "effect": [1, 1],
        "within": [compute_slope(rows) for rows in data.partition_by("z")],
    }
    for gid, expected_slopes in expected_slopes_by_gid.items():
        lines = figure.findobj(lambda artist, gid=gid: artist.get_gid() == gid)
        assert [np.polyfit(*line.get_data(), 1)[0] for line in lines] == pytest.approx(
            expected_slopes
        )
    assert (
        "y = x − 7s·(z − 0.5) + noise" in str(scenario)
        and scenario.verdict in scenario.to_markdown()
    )


@pytest.mark.parametrize(
    ("parameter", "value", "fragments"),
    [
        ("name", "colider", ["confounder", "mediator", "collider"]),
        ("strength", -1, ["[0, 10]"]),
        ("strength", "high", ["'high'"]),
        ("n", 9, ["[10, "]),
        ("n", 10**12, ["100000000]"]),
        ("seed", 0.5, ["0.5"]),
    ],
)
def test_invalid_parameters_are_rejected(parameter, value, fragments):
    with raises_error("invalid_parameter", *fragments, parameter=parameter):
        po.scenario(**{"name": "collider", parameter: value})
