"""Tests that `lag()` steps across the new year in period codes and school years."""

import numpy as np
import pytest
from error_assertions import raises_error

import partialout as po


def fit_lag(times):
    rng = np.random.default_rng(0)
    data = {"t": times, "x": rng.normal(size=len(times)), "y": rng.normal(size=len(times))}
    return po.fit("y ~ lag(x)", data, time="t", vcov="iid")


def make_codes(base, periods, years=range(2015, 2020)):
    return [year * base + period for year in years for period in periods]


CONSECUTIVE_TIMES = {
    "half-years": make_codes(10, [1, 2]),
    "terms": make_codes(10, [1, 2, 3]),
    "quarters from the third": make_codes(10, [1, 2, 3, 4])[2:],
    "months": make_codes(100, range(1, 13)),
    "decimal months": [code / 100 for code in make_codes(100, range(1, 13))],
    "single-precision months": np.float32(make_codes(100, range(1, 13))) / 100,
    "weeks": [*range(201950, 201953), *range(202001, 202054), *range(202101, 202105)],
    "school years": [f"{year}-{(year + 1) % 100:02}" for year in range(1997, 2016)],
    "fractional years": list(2018 + np.arange(12) / 4),
    "tenths of years": list(2018 + np.arange(25) / 10),
    "day numbers": list(range(20175, 20215)),
}


@pytest.mark.parametrize("kind", CONSECUTIVE_TIMES)
def test_only_the_first_period_has_no_lag(kind):
    times = CONSECUTIVE_TIMES[kind]
    fit, expected = fit_lag(times), fit_lag(list(range(len(times))))
    assert (fit.slope, fit.n) == (pytest.approx(expected.slope), len(times) - 1)


def test_months_that_are_absent_each_year_are_a_gap():
    assert fit_lag(make_codes(100, [6, 7, 8])).n == 10


@pytest.mark.parametrize(
    "times",
    [
        make_codes(100, [1, 2, 3, 4]),
        make_codes(100, [10, 20, 30]),
        make_codes(100, range(1, 27)),
        make_codes(10, [1, 3]),
        make_codes(1000, range(1, 366)),
    ],
)
def test_codes_of_an_unknown_calendar_are_rejected(times):
    with raises_error("irregular_time"):
        fit_lag(times)
