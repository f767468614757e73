"""Independent reference implementations, test data and the stored reference cases."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

REFERENCE_DIRECTORY = Path(__file__).with_name("reference")
REFERENCE_CASES = json.loads((REFERENCE_DIRECTORY / "cases.json").read_text())


def build_case_arguments(case):
    """Return the keyword arguments of `po.fit` for `case`, an item of `REFERENCE_CASES`."""
    data = REFERENCE_DIRECTORY / "cases" / f"{case['name']}.csv"
    if "load" in case:
        read_options = dict(case["load"])
        levels_by_column = read_options.pop("categories", {})
        data = pd.read_csv(data, **read_options)
        for name, levels in levels_by_column.items():
            data[name] = pd.Categorical(data[name], levels)
    argument_names = ("y", "x", "controls", "absorb", "weights", "cluster", "vcov", "na")
    return {
        "data": data,
        **{
            argument_name: case[argument_name]
            for argument_name in argument_names
            if argument_name in case
        },
    }


def build_dummies(*ids):
    """Return one dummy column for each level of each array in `ids`, shape (rows, levels)."""
    return np.hstack(
        [np.eye(len(set(codes)))[np.unique(codes, return_inverse=True)[1]] for codes in ids]
    )


def fit_explicit_design(y, x, control_columns, weights=None, vcov="iid", clusters=(), rank=None):
    """Return (slope, standard error, rank) from an SVD of the explicit design matrix.

    `control_columns` excludes the intercept. Non-empty `clusters` select CR1, whatever `vcov` is.
    `rank` overrides the parameter count in the small-sample corrections. The standard error is NaN
    if the variance is negative.
    """
    assert vcov in ("iid", "HC0", "HC1", "HC2", "HC3", "CR1"), f"Unsupported vcov: {vcov}."
    n = len(y)
    root_weights = np.ones(n) if weights is None else np.sqrt(np.asarray(weights, float))
    controls = np.column_stack([np.ones(n), *control_columns]) * root_weights[:, None]
    controls = controls[:, controls.any(axis=0)]
    basis, singular_values, _ = np.linalg.svd(controls / np.linalg.norm(controls, axis=0), False)
    basis = basis[:, singular_values > 1e-10 * singular_values[0]]
    x_residual, y_residual = (
        variable * root_weights - basis @ (basis.T @ (variable * root_weights))
        for variable in map(np.asarray, (x, y))
    )
    slope = x_residual @ y_residual / (x_residual @ x_residual)
    residual, parameter_count = y_residual - slope * x_residual, rank or basis.shape[1] + 1
    scores = x_residual * residual
    one_minus_leverage = 1 - (basis**2).sum(axis=1) - x_residual**2 / (x_residual @ x_residual)
    if clusters:
        cluster_codes = [pd.factorize(np.asarray(codes))[0] for codes in clusters]
        meat = sum((np.bincount(codes, scores) ** 2).sum() for codes in cluster_codes)
        if len(cluster_codes) == 2:
            meat -= (
                np.bincount(
                    cluster_codes[0] * (cluster_codes[1].max() + 1) + cluster_codes[1], scores
                )
                ** 2
            ).sum()
        cluster_count = min(codes.max() + 1 for codes in cluster_codes)
        meat *= cluster_count / (cluster_count - 1) * (n - 1) / (n - parameter_count)
    elif vcov == "iid":
        meat = residual @ residual / (n - parameter_count) * (x_residual @ x_residual)
    else:
        is_included = one_minus_leverage > 1e-9
        meat = (
            scores[is_included] ** 2
            / one_minus_leverage[is_included] ** {"HC2": 1, "HC3": 2}.get(vcov, 0)
        ).sum()
        meat *= n / (n - parameter_count) if vcov == "HC1" else 1
    return (
        slope,
        np.sqrt(meat) / (x_residual @ x_residual) if meat >= 0 else np.nan,
        basis.shape[1] + 1,
    )


def drop_singletons(frame, effects):
    """Return `frame` after repeatedly dropping rows that are singletons in any of `effects`."""
    while True:
        is_singleton = np.any(
            [frame.groupby(effect)[frame.columns[0]].transform("size") == 1 for effect in effects],
            0,
        )
        if not is_singleton.any():
            return frame
        frame = frame[~is_singleton]


def make_panel(seed, n=300, group_counts=(40, 15, 4), component_count=1):
    """Return `n` random rows with fixed effects a, b and c, and a true slope of 2.

    There is one effect for each of `group_counts`, with up to that many groups in each of
    `component_count` disconnected components. z is a control, s a slope variable near 2000, w a
    weight, and k and m are cluster variables.
    """
    rng = np.random.default_rng(seed)
    component_codes = rng.integers(0, component_count, n)
    id_columns = {
        name: (rng.integers(0, group_count, n) * rng.random(n) ** 0.3).astype(int)
        + group_count * component_codes
        for name, group_count in zip("abc", group_counts, strict=False)
    }
    effect_values = sum(rng.normal(size=codes.max() + 1)[codes] for codes in id_columns.values())
    z, s = rng.normal(size=(2, n))
    x = rng.normal(size=n) + effect_values + z
    y = 2 * x - z + effect_values + rng.normal(size=n) * (1 + abs(z))
    extra_columns = {
        "w": rng.lognormal(size=n),
        "k": rng.integers(0, 12, n),
        "m": rng.integers(0, 9, n),
    }
    return pd.DataFrame({"y": y, "x": x, "z": z, "s": s + 2000, **id_columns, **extra_columns})
