"""Tests that the code paths used only by large samples match dense reference computations."""

import numpy as np
import pandas as pd
import pytest
from references import build_dummies, fit_explicit_design

import partialout as po
from partialout.execution.reducers import GroupSums


def make_data(n, **group_counts):
    rng = np.random.default_rng(n)
    x, z, noise = rng.normal(size=(3, n))
    id_columns = {
        name: rng.integers(group_count, size=n) for name, group_count in group_counts.items()
    }
    return pd.DataFrame(
        {"y": x + noise, "x": x + z, "z": z, "w": rng.lognormal(size=n), **id_columns}
    )


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("has_missing", [False, True])
def test_rows_merged_into_a_few_cells_match_dummies(weights, has_missing):
    data = make_data(40_000, a=12, b=5)
    if has_missing:
        data.loc[::7, "z"] = np.nan
        data.loc[1, "a"] = 12  # A singleton.
    fit = po.fit("y ~ x + z | a + b", data, weights=weights, vcov="HC1")
    assert len(fit._fitted_model.sample.effect_cells[0].weights) == 60
    data = data[data.a < 12].dropna()
    controls = [data.z, build_dummies(data.a, data.b)]
    weight_values = data.w.to_numpy() if weights else None
    slope, se, *_ = fit_explicit_design(
        data.y.to_numpy(), data.x.to_numpy(), controls, weight_values, "HC1"
    )
    assert (fit.slope, fit.se) == pytest.approx((slope, se), rel=1e-10)


def test_group_sums_over_long_runs_match_bincount():
    data = make_data(10_000, a=100)
    codes = data.a.to_numpy(np.uint32)[np.arange(len(data)) // 37]
    group_sums = GroupSums.from_codes(codes, 100, data[["x", "z"]].to_numpy().T, data.w.to_numpy())
    expected_sums = [np.bincount(codes, data[name] * data.w, 100) for name in "xz"]
    assert group_sums.table == pytest.approx(np.transpose(expected_sums))
