"""The data of the benchmarks on many columns, and the jobs that `timing.Peer` runs."""

from functools import cache

import numpy as np
import pandas as pd


@cache
def make_matrix_data(row_count, column_count):
    """Return a random matrix, five numeric controls, and a categorical batch with ten levels."""
    rng = np.random.default_rng(0)
    batch = pd.Categorical(rng.choice(list("abcdefghij"), row_count))
    return rng.random((row_count, column_count)), rng.normal(size=(row_count, 5)), batch


def regress_out_batch(row_count, column_count):
    import scanpy

    matrix, _, batch = make_matrix_data(row_count, column_count)
    cells = scanpy.AnnData(matrix, obs={"batch": batch})
    scanpy.pp.regress_out(cells, "batch")
    return cells.X.shape


def sum_correlations(frame, columns, controls):
    import pingouin

    return float(pingouin.pairwise_corr(frame, columns, covar=controls)["r"].sum())


def make_outcome_frame(row_count=20_000):
    """Return 200 outcomes, x, four controls and two groupings."""
    matrix, columns, _ = make_matrix_data(row_count, 200)
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(columns, columns=["x", "z1", "z2", "z3", "z4"])
    frame = frame.assign(
        firm=rng.integers(500, size=row_count), period=rng.integers(20, size=row_count)
    )
    return frame.join(pd.DataFrame(matrix).add_prefix("y"))


def find_max_t(row_count, column_count, permutation_count):
    from nilearn.mass_univariate import permuted_ols

    matrix, columns, _ = make_matrix_data(row_count, column_count)
    result = permuted_ols(
        columns[:, :1], matrix, columns[:, 1:], n_perm=permutation_count, random_state=0
    )
    return round(float(np.abs(result["t"]).max()), 4)
