"""Tests that the first pass over streamed data also checks that its values are finite."""

import numpy as np
import polars as pl
import pytest

import partialout as po
from partialout.execution import progress
from partialout.sources import local_streams


@pytest.fixture
def pass_titles(monkeypatch):
    titles = []
    monkeypatch.setattr(local_streams, "MAX_CACHED_VALUES", 0)
    monkeypatch.setattr(progress, "begin_pass", lambda title, row_count: titles.append(title))
    return titles


def make_frame(last_z):
    y, x, z = np.random.default_rng(0).normal(size=(3, 500))
    return pl.DataFrame({"y": y, "x": x, "z": [*z[:-1].tolist(), last_z]})


def test_complete_parquet_data_takes_one_pass(pass_titles, tmp_path):
    make_frame(0.5).write_parquet(tmp_path / "part.parquet")
    po.fit("y ~ x + z", tmp_path, vcov="iid")
    assert len(pass_titles) == 1


@pytest.mark.parametrize("last_z", [None, np.nan, np.inf])
def test_non_finite_value_drops_its_row(pass_titles, last_z):
    frame = make_frame(last_z)
    fit, expected_fit = (po.fit("y ~ x + z", data) for data in (frame.lazy(), frame[:-1]))
    assert pass_titles
    assert (fit.n, fit.slope, fit.se) == pytest.approx((499, expected_fit.slope, expected_fit.se))
    residuals = po.residualize(frame.lazy(), ["y"], controls=["z"]).lazy().collect()["y"]
    expected_residuals = po.residualize(frame[:-1], ["y"], controls=["z"])["y"]
    assert residuals.to_list() == pytest.approx([*expected_residuals, None])
