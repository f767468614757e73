"""Tests of the categorical terms that are stored as codes, against dense dummies and fractions."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest

import partialout as po
from partialout.diagnostics.specifications import compute as specifications
from partialout.estimation import ols
from partialout.execution.sparse_block import SparseBlock
from partialout.sample import design_matrix


def make_data(row_count=1500, level_count=24, majority_share=0.0, seed=0):
    """Return rows with large categories g and h; the level g07 has at least `majority_share`."""
    rng = np.random.default_rng(seed)
    g = np.where(
        rng.random(row_count) < majority_share, 7, rng.integers(level_count, size=row_count)
    )
    z = rng.normal(size=row_count) + g / level_count
    return pd.DataFrame({
        "y": np.sin(g) + z + rng.normal(size=row_count),
        "z": z,
        "v": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        "g": [f"g{level:02}" for level in g],
        "nest": [f"n{level // 4}" for level in g],
        "h": [f"h{level:02}" for level in rng.integers(20, size=row_count)],
        "firm": rng.integers(60, size=row_count),
        "year": rng.integers(5, size=row_count),
        "w": rng.lognormal(size=row_count),
        "count": rng.integers(1, 4, row_count),
    })  # fmt: skip


def count_sparse_blocks(fit):
    return fit._fitted_model.sample.reduce_blocks(
        lambda block: int(isinstance(block, SparseBlock)), "counting"
    )


@pytest.mark.parametrize("majority_share", [0.0, 0.7])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ g + z", {}),
        ("y ~ g + h + v", {"weights": "w", "vcov": "HC3"}),
        ("y ~ g + h | firm + year[z]", {"weights": "w", "cluster": "firm"}),
        ("y ~ g + z + z:nest", {"counts": "count", "contrast": ("g07", "g11")}),
        ("y ~ g + z", {"where": 'g != "g23" & g != "g00"', "vcov": "CR2", "cluster": "firm"}),
        ("y ~ z + g + nest + h", {}),
        ("y ~ g + h | z ~ v", {"x": "z"}),
    ],
)
def test_sparse_dummies_match_dense_dummies(formula, options, majority_share, monkeypatch):
    data = make_data(majority_share=majority_share)

    def compute_results():
        fit = po.fit(formula, data, **options)
        results = [fit.slope, fit.se, fit.df, fit.raw.slope, fit.raw.se]
        tables = [fit.residuals()] + ([fit.levels().table] if fit._fitted_model.contrast else [])
        for table in tables:
            results += table.select_dtypes("number").to_numpy(float).ravel().tolist()
        return count_sparse_blocks(fit), results

    sparse_block_count, results = compute_results()
    monkeypatch.setattr(design_matrix, "MIN_SPARSE_DUMMIES", 10**6)
    dense_reference_count, expected = compute_results()
    assert sparse_block_count > dense_reference_count == 0
    np.testing.assert_allclose(results, expected, rtol=1e-8, atol=1e-10)


def test_blocks_merge_in_memory_in_a_stream_and_after_pickling():
    data = make_data(30_000, majority_share=0.6)
    design = pd.get_dummies(
        data[["g", "h", "z"]].assign(year=data.year.astype(str)), drop_first=True
    )
    design = design.astype(float).assign(intercept=1.0)
    root_weights = np.sqrt(data.w.to_numpy())
    coefficients = np.linalg.lstsq(design.mul(root_weights, axis=0), data.y * root_weights)[0]
    expected = coefficients[design.columns.get_loc("g_g01")]
    for source in (data, pl.from_pandas(data).lazy()):
        fit = po.fit("y ~ g + h + z | year", source, weights="w")
        assert count_sparse_blocks(fit) > 1
        assert fit.slope == pytest.approx(expected, rel=1e-10)
    restored_model = pickle.loads(pickle.dumps(fit))._fitted_model
    assert restored_model.sample.block_builder.sparse_design is not None


def compute_exact_slope(data):
    """Return the contrast of g01 with g00 in `y ~ g + z`, from exact within-level moments."""
    means, covariance, variance = {}, 0, 0
    for level, rows in data.groupby("g"):
        y, z = ([Fraction(value) for value in rows[name]] for name in "yz")
        means[level] = y_mean, z_mean = sum(y) / len(y), sum(z) / len(z)
        covariance += sum((a - y_mean) * (b - z_mean) for a, b in zip(y, z, strict=True))
        variance += sum((b - z_mean) ** 2 for b in z)
    y_difference, z_difference = np.subtract(means["g01"], means["g00"])
    return float(y_difference - z_difference * covariance / variance)


def test_many_balanced_levels_are_accurate_without_refinement(monkeypatch):
    monkeypatch.delattr(ols, "refine_regression")
    data = make_data(4000, level_count=100)
    assert po.fit("y ~ g + z", data).slope == pytest.approx(compute_exact_slope(data), rel=1e-12)


@pytest.mark.parametrize("cause", ["rare reference", "collinear control", "slope near zero"])
def test_refinement_without_the_dummies_vectors_gives_the_exact_slope(cause):
    data = make_data(4000, level_count=100)
    if cause == "rare reference":
        data = data[(data.g != "g00") | (data.groupby("g").cumcount() < 2)]
    elif cause == "collinear control":
        data["z"] = 1e4 * data.g.str[1:].astype(int) ** 2 + data.z
    else:
        data["y"] -= (data.g == "g01") * (compute_exact_slope(data) - 1e-6)
    data[["y", "z"]] = (data[["y", "z"]] * 2**24).round() / 2**24  # Their shift is then exact.
    expected = compute_exact_slope(data)
    assert po.fit("y ~ g + z", data).slope == pytest.approx(expected, rel=1e-14, abs=0)


def test_uncertainty_does_not_cluster_by_the_levels_of_x():
    result = po.fit("y ~ g + h + z", make_data()).uncertainty(draws=99)
    assert "Clustered by h" in str(result)
    assert "Clustered by g" not in str(result)


def test_nested_specifications_of_a_wide_design_match_least_squares(monkeypatch):
    monkeypatch.setattr(specifications, "_MAX_STORED_VALUES", 70_000)  # Several batches.
    data = make_data(level_count=150)
    slopes = po.fit("y ~ g + z + h + w", data).specifications().table["slope"]
    for count, slope in enumerate(slopes):
        design = pd.get_dummies(data[["g", "z", "h", "w"][: count + 1]], drop_first=True)
        coefficients = np.linalg.lstsq(design.assign(intercept=1).astype(float), data.y)[0]
        assert slope == pytest.approx(coefficients[design.columns.get_loc("g_g01")], rel=1e-9)
    assert len(slopes) == 4
