"""Tests of the descriptive statistics by group in balance(), against pandas."""

import numpy as np
import pandas as pd
import pytest

import partialout as po


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=200), "age": rng.uniform(20, 60, 200)})
    frame["arm"] = rng.choice(["a", "b", "c", None], 200)
    frame["job"] = rng.choice(["clerk", "cook", None], 200, p=[0.5, 0.4, 0.1])
    frame["w"] = rng.integers(1, 4, 200)
    frame.loc[::9, "age"] = frame.loc[::13, "y"] = np.nan
    return frame


def test_statistics_match_pandas(frame):
    result = po.fit("y ~ arm * log(age) + job", frame, where="w < 3").balance()
    selected = frame[frame.w < 3]
    used = selected.dropna()
    for row in result.descriptives.itertuples():
        values = used.loc[used.arm == row.level, row.variable]
        values = values if pd.isna(row.category) else values == row.category
        missing_count = selected.loc[selected.arm == row.level, row.variable].isna().sum()
        expected = len(values), values.mean(), values.std(), missing_count
        assert (row.n, row.mean, row.sd, row.missing) == pytest.approx(expected)
    assert list(result.descriptives.variable.unique()) == ["age", "job", "y"]
    assert f"{used.age.mean():.1f} ({used.age.std():.1f})" in result.to_latex(table_only=True)


def test_counts_repeat_rows_and_weights_change_only_the_moments(frame):
    formula = "y ~ arm + age + job"
    expected = po.fit(formula, frame.loc[frame.index.repeat(frame.w)]).balance().descriptives
    pd.testing.assert_frame_equal(
        po.fit(formula, frame, counts="w").balance().descriptives, expected
    )
    weighted = po.fit(formula, frame, weights="w").balance().descriptives
    np.testing.assert_allclose(weighted["mean"], expected["mean"])
    assert list(weighted.n) == list(po.fit(formula, frame).balance().descriptives.n)


def test_a_numeric_x_has_no_descriptives(frame):
    assert po.fit("y ~ age + job", frame).balance().descriptives is None
