"""The fereg implementations of the benchmark jobs.

`timing.Peer` calls these functions in the separate interpreter that `PEER_PYTHON` names.
"""

from pathlib import PurePath

import fereg
import polars as pl


def compute_se(formula, frame, term="x", **options):
    return float(fereg.feols(formula, frame, **options).se()[term])


def compute_slope(formula, frame, term):
    return float(fereg.feols(formula, frame).coef()[term])


def sum_multiple_estimation_se(formula, frame, **options):
    """Sum the standard errors of x over the models of one stepwise or split estimation."""
    return float(sum(fit.se()["x"] for fit in fereg.feols(formula, frame, **options).to_list()))


def sum_separate_se(formulas, frame, **options):
    return sum(compute_se(formula, frame, **options) for formula in formulas)


def load_and_fit(formulas, data, method):
    """Convert `data` to pandas, fit each formula with iid errors, and call each fit's `method`.

    `data` is a pandas or polars frame, or the path of a CSV or Parquet file. Return the first
    formula's standard error of x if `method` is "se", and None otherwise.
    """
    if isinstance(data, PurePath):
        data = pl.read_csv(data) if data.suffix == ".csv" else pl.read_parquet(data)
    frame = data.to_pandas() if isinstance(data, pl.DataFrame) else data
    method_results = [
        getattr(fereg.feols(formula, frame, vcov="iid"), method)() for formula in formulas
    ]
    return float(method_results[0]["x"]) if method == "se" else None
