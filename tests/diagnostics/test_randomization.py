"""Tests of the randomization test in uncertainty(), against refits of every assignment."""

from itertools import combinations, permutations, product

import numpy as np
import pandas as pd
import pytest

import partialout as po
from partialout.diagnostics.uncertainty.permutations import iter_random_permutations


def make_panel(starts, seed=0, period_count=8, effect=1.0):
    """Return a panel with serially correlated errors, whose state i is treated from starts[i]."""
    rng = np.random.default_rng(seed)
    shape = len(starts), period_count
    state, year = np.indices(shape).reshape(2, -1)
    frame = pd.DataFrame({"state": state, "year": year, "z": rng.normal(size=len(state))})
    frame["x"] = 1 * (year >= np.array(starts)[state])
    frame["treated"], frame["post"] = frame.groupby("state").x.transform("max"), 1 * (year >= 4)
    errors = rng.normal(size=shape).cumsum(axis=1) + 3 * rng.normal(size=(len(starts), 1))
    return frame.assign(y=effect * frame.x + frame.z + year + errors.ravel())


def compute_refit_p(frame, assignments, controls, y=None):
    """Return the share of `assignments` whose classical t is as extreme as that of frame.x."""
    root_weights = np.sqrt(np.asarray(frame.get("w", np.ones(len(frame)))))[:, None]
    design = pd.get_dummies(frame[controls], columns=list({"state", "year"} & set(controls)))
    design = np.c_[design.to_numpy(float), np.ones(len(frame))] * root_weights
    values = np.column_stack([frame.y if y is None else y, frame.x, *assignments]) * root_weights
    y_residual, *x_residuals = (values - design @ np.linalg.lstsq(design, values)[0]).T
    correlations = np.abs(x_residuals @ y_residual) / np.linalg.norm(x_residuals, axis=1)
    return np.mean(correlations[1:] >= correlations[0] * (1 - 1e-9))


@pytest.mark.parametrize("options", [{}, {"cluster": "state"}, {"panel": "state", "time": "year"}])
@pytest.mark.parametrize("formula", ["y ~ x + z | state + year", "y ~ x + z + C(state) + C(year)"])
def test_one_treated_state_is_compared_with_each_placebo(formula, options):
    frame = make_panel([4] + [99] * 29, effect=3)
    result = po.fit(formula, frame, **options).uncertainty()
    placebos = [frame.post * (frame.state == state) for state in range(30)]
    controls = ["z", "state", "year"]
    assert result.randomization_p == compute_refit_p(frame, placebos, controls)
    assert "randomization test by state" in result.sentence
    row = result.table.iloc[-1]
    for bound, outward in ((row.low, -1e-6), (row.high, 1e-6)):
        outer_p, inner_p = (
            compute_refit_p(frame, placebos, controls, frame.y - effect * frame.x)
            for effect in (bound + outward, bound - outward)
        )
        assert outer_p < 0.05 <= inner_p


def test_staggered_start_dates_are_permuted_among_states():
    starts = [2, 4, 4, 6, 99, 99]
    frame = make_panel(starts)
    assignments = [frame.year >= np.array(s)[frame.state] for s in set(permutations(starts))]
    result = po.fit("y ~ x + z | state + year", frame, cluster="state").uncertainty()
    assert result.randomization_p == compute_refit_p(frame, assignments, ["z", "state", "year"])
    assert "all 180 possible ways" in result.notes[-1]


@pytest.mark.parametrize("formula", ["y ~ x + treated + post", "y ~ treated:post + treated + post"])
def test_the_treated_group_dummy_moves_with_the_assignment(formula):
    frame = make_panel([4] * 3 + [99] * 6)
    assignments = [frame.post * frame.state.isin(states) for states in combinations(range(9), 3)]
    result = po.fit(formula, frame, cluster="state").uncertainty()
    assert result.randomization_p == compute_refit_p(frame, assignments, ["state", "post"])


def test_weighted_clusters_are_permuted_whole():
    frame = make_panel([0] * 4 + [99] * 5).sample(frac=0.8, random_state=0)
    frame["w"] = 1 + frame.year
    assignments = [frame.state.isin(states) for states in combinations(range(9), 4)]
    result = po.fit("y ~ x + z", frame, cluster="state", weights="w").uncertainty()
    assert result.randomization_p == compute_refit_p(frame, assignments, ["z"])


def test_rows_are_permuted_within_absorbed_blocks():
    frame = make_panel([2] * 5, period_count=3).drop(columns="year")
    assignments = [np.eye(3)[list(rows)].ravel() for rows in product(range(3), repeat=5)]
    fit = po.fit("y ~ x + z | state", frame)
    expected = compute_refit_p(frame, assignments, ["z", "state"])
    assert fit.uncertainty().randomization_p == expected
    assert fit.uncertainty(draws=199).randomization_p == pytest.approx(expected, abs=0.1)
    result = po.fit("y ~ x + z | state", frame, cluster="state").uncertainty()
    assert np.isnan(result.randomization_p) and "no randomization test" in result.notes[-1]


def test_random_draws_ignore_row_order_units_and_counts():
    frame = make_panel([3] * 12, effect=0).assign(n=lambda data: 1 + data.year % 2)
    expanded = frame.loc[frame.index.repeat(frame.n)].sample(frac=1, random_state=1)
    fits = [
        po.fit("y ~ x + z | state", frame, counts="n"),
        po.fit("y ~ x + z | state", expanded.assign(y=expanded.y * 1e6, state=-expanded.state)),
    ]
    first, second = (fit.uncertainty(draws=999).table.iloc[-1] for fit in fits)
    assert (first.p, first.low * 1e6) == pytest.approx((second.p, second.low))


def test_level_is_exact_over_all_assignments_of_an_unbalanced_panel():
    frame = make_panel([99] * 7, effect=0).drop(index=[3, 9, 20, 21, 47])
    p_values = []
    for states in combinations(range(7), 2):
        frame["x"] = frame.post * frame.state.isin(states)
        fit = po.fit("y ~ x + z | state + year", frame, cluster="state")
        p_values.append(fit.uncertainty(draws=99).randomization_p)
    np.testing.assert_allclose(sorted(p_values), np.arange(1, 22) / 21)


def test_long_binary_assignments_are_uniform_and_keep_their_count():
    labels = np.repeat([1, 2], [401, 200])
    batches = iter_random_permutations(labels, np.zeros(601, np.intp), 500, 2_000, seed=0)
    is_treated = np.vstack(list(batches)) - 1
    assert (is_treated.sum(axis=1) == 200).all()
    assert np.isin(is_treated, (0, 1)).all()
    share = 200 / 601
    scores = (is_treated.mean(axis=0) - share) / (share * (1 - share) / 2_000) ** 0.5
    assert 0.9 < scores.std() < 1.1
