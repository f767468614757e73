"""A model like that of aircraft, destinations and days, in which one small effect is clustered."""

import numpy as np
import pandas as pd
import pytest

import partialout as po


@pytest.mark.parametrize("weights", [None, "w"])
def test_block_preconditioner_matches_explicit_dummies(weights):
    rng, row_count = np.random.default_rng(0), 12_000
    aircraft, day = rng.integers(200, size=row_count), rng.integers(30, size=row_count)
    airline = np.where(
        rng.random(row_count) < 0.002, rng.integers(20, size=row_count), aircraft % 20
    )
    destination = 3 * airline + rng.integers(3, size=row_count)
    x, noise, w = rng.random((3, row_count))
    x += np.sin(destination)
    frame = pd.DataFrame(
        {"y": x + airline + noise, "x": x, "w": w, "a": aircraft, "b": destination, "c": day}
    )
    fit = po.fit("y ~ x | a + b + c", frame, vcov="iid", weights=weights)
    assert fit._fitted_model.fixed_effects.schur_solver._remaining_methods[0] == "block_jacobi"
    design = np.column_stack([x, np.eye(200)[aircraft], np.eye(60)[destination], np.eye(30)[day]])
    weighted_design = design.T * (w if weights else 1)
    expected = np.linalg.lstsq(weighted_design @ design, weighted_design @ frame.y, rcond=1e-10)[0]
    assert fit.slope == pytest.approx(expected[0], rel=1e-9)
