"""The t and χ² distribution functions, compared with scipy's."""

from math import inf, isnan, nan

import pytest
from scipy.special import chdtrc, stdtr, stdtrit

from partialout.estimation.distributions import (
    compute_chi2_p_value,
    compute_t_critical_value,
    compute_t_p_value,
)

DEGREES_OF_FREEDOM = [0.5, 1, 1.37, 2, 7.4, 30, 499.5, 2000, 2001, 1e5, 1e9, inf]


@pytest.mark.parametrize("df", DEGREES_OF_FREEDOM)
def test_p_value_matches_scipy(df):
    for t in (0, 1e-3, 0.3, 1, 1.7, 1.75, -1.96, 3, 8, 20, 1e4, inf):
        assert compute_t_p_value(t, df) == pytest.approx(
            2 * stdtr(df, -abs(t)), rel=1e-10, abs=1e-80
        )


@pytest.mark.parametrize("df", DEGREES_OF_FREEDOM)
def test_critical_value_matches_scipy(df):
    for level in (0.01, 0.5, 0.9, 0.95, 0.99, 1 - 1e-9):
        assert compute_t_critical_value(level, df) == pytest.approx(
            -stdtrit(df, (1 - level) / 2), rel=1e-10
        )


@pytest.mark.parametrize("df", [0.5, 1, 7.4, 30, 499.5, 1e5])
def test_chi2_p_value_matches_scipy(df):
    for z in (-30, -3, -0.5, 0, 1, 2.4, 6, 9, 40, 1e4, inf):
        statistic = max(df + z * (2 * df) ** 0.5, 0)
        assert compute_chi2_p_value(statistic, df) == pytest.approx(chdtrc(df, statistic), abs=1e-9)


def test_nan_or_zero_df_input_returns_nan():
    assert all(
        map(
            isnan,
            [
                compute_t_p_value(nan, 5),
                compute_t_p_value(1, nan),
                compute_t_p_value(1, 0),
                compute_t_critical_value(0.9, nan),
            ],
        )
    )
