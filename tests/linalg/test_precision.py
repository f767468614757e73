"""Tests that ill-conditioned fits match least squares in exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

import partialout as po
from partialout.linalg import iterative_refinement


def solve_rational_least_squares(y, columns, weights):
    """Regress `y` on `columns` with `weights`, in exact rational arithmetic.

    Return the last column's coefficient and its classical standard error, as floats.
    """
    rational_columns = np.array(
        [[Fraction(float(value)) for value in column] for column in (*columns, y)]
    )
    cross_products = (
        rational_columns * np.array([Fraction(float(weight)) for weight in weights])
    ) @ rational_columns.T
    for _ in columns[:-1]:
        cross_products = (
            cross_products[1:, 1:]
            - np.outer(cross_products[1:, 0], cross_products[0, 1:]) / cross_products[0, 0]
        )
    (xx, xy), (_, yy) = cross_products
    return float(xy / xx), float((yy - xy**2 / xx) / xx / (len(y) - len(columns))) ** 0.5


def make_polynomial_data(degree, first_x, noise_scale):
    """Return polynomial data whose values are integers, so that floats represent them exactly.

    The errors are a high-order difference, so they are orthogonal to every power, and the slope
    stays near 1 for any `noise_scale`.
    """
    rng, x = np.random.default_rng(degree), np.arange(first_x, first_x + 36.0)
    errors = np.diff(np.pad(rng.integers(-9, 10, 35 - degree), degree + 1), degree + 1)
    y = sum(x**k for k in range(degree + 1)) + noise_scale * errors
    return {"y": y, "x": x, **{f"x{k}": x**k for k in range(2, degree + 1)}}


@pytest.mark.parametrize("noise_scale", [1, 10**4, 10**7])
@pytest.mark.parametrize(("degree", "first_x"), [(3, 1990), (5, 0), (6, 20), (8, 0)])
def test_polynomial_slope_has_thirteen_correct_digits(degree, first_x, noise_scale):
    data = make_polynomial_data(degree, first_x, noise_scale)
    y, x, *powers = data.values()
    slope, se = solve_rational_least_squares(y, [np.ones(36), *powers, x], np.ones(36))
    fit = po.fit("y ~ " + " + ".join(list(data)[1:]), data, vcov="iid")
    assert fit.slope == pytest.approx(slope, rel=1e-13, abs=0)
    assert fit.se == pytest.approx(se, rel=1e-11, abs=0)


@pytest.mark.parametrize("effect_names", ["", "a", "ab"])
def test_polynomial_slope_has_thirteen_digits_with_weights_and_effects(effect_names):
    data, row_indices = make_polynomial_data(6, 5, 10**3), np.arange(36)
    y, x, *powers = data.values()
    formula = "y ~ " + " + ".join(list(data)[1:])
    data |= {"w": 1 / (1 + row_indices % 7), "a": row_indices % 4, "b": row_indices % 5}
    dummies = [data[name] == level for name in effect_names for level in np.unique(data[name])[1:]]
    slope, se = solve_rational_least_squares(y, [np.ones(36), *dummies, *powers, x], data["w"])
    fit = po.fit(formula, data, weights="w", absorb=list(effect_names), vcov="iid")
    assert fit.slope == pytest.approx(slope, rel=1e-13, abs=0)
    assert fit.se == pytest.approx(se, rel=1e-11, abs=0)


def test_slope_with_collinear_trends_has_thirteen_correct_digits():
    rng, time = np.random.default_rng(0), np.arange(18.0)
    y, x, *controls = np.rint(1000 * time + rng.normal(size=(6, 18)) * 150)
    data = {
        "y": y + 20 * (controls[0] - controls[1]),
        "x": x,
        **dict(zip("abcd", controls, strict=True)),
    }
    slope, _ = solve_rational_least_squares(data["y"], [np.ones(18), *controls, x], np.ones(18))
    assert po.fit("y ~ x + a + b + c + d", data).slope == pytest.approx(slope, rel=1e-13, abs=0)


def test_well_conditioned_fits_skip_iterative_refinement(monkeypatch):
    monkeypatch.delattr(iterative_refinement, "_multiply_matrices_extended")
    for seed in range(20):
        y, x, z = np.random.default_rng(seed).normal(size=(3, 5000))
        data = {"y": y + 500 * z, "x": x + z, "age": 40 + 10 * z}  # The true slope is 0.
        assert abs(po.fit("y ~ x + age + I(age**2)", data, vcov="iid").t) < 4
