"""Tests of tick selection on date axes."""

import numpy as np
import pytest

from partialout.rendering.charts.dates import compute_date_ticks


def parse_epoch_days(text):
    return np.datetime64(text.replace("\n", "T"), "s").astype(int) / 86_400


@pytest.mark.parametrize(
    ("start_date", "end_date", "expected"),
    [
        ("1952-06-01", "2007-06-01", ["1960", "1980", "2000"]),
        ("2020-11-15", "2021-08-01", ["2021-01", "2021-04", "2021-07"]),
        ("2021-04-09", "2021-04-11", ["2021-04-09", "2021-04-10", "2021-04-11"]),
        ("2021-04-09T08:30", "2021-04-09T10:10", ["2021-04-09\n09:00", "2021-04-09\n10:00"]),
    ],
)
def test_ticks_fall_on_round_dates(start_date, end_date, expected):
    assert [
        text
        for _, text in compute_date_ticks(
            (parse_epoch_days(start_date), parse_epoch_days(end_date)), 3
        )
    ] == expected


def test_random_ranges_have_bounded_tick_count_and_exact_labels():
    rng = np.random.default_rng(0)
    for low, span in zip(rng.uniform(-9e4, 3e4, 300), 10 ** rng.uniform(-4, 5.5, 300), strict=True):
        ticks = compute_date_ticks((low, low + span), 5)
        assert 2 <= len(ticks) <= 8
        assert all(
            low <= position <= low + span and position == parse_epoch_days(label)
            for position, label in ticks
        )
