"""Covariance estimators, and the selection of the default estimator.

- `base` has the base classes, `linear_estimates` their inputs and results, and `registry` the
  table of estimators. `selection` is the rule of `vcov="auto"`, and `screening` its one pass.
- `classical`, `white` and `leverage_adjusted` assume independent rows.
- `clustered`, `bell_mccaffrey` and `jackknife` allow correlation within clusters.
- `survey` follows a stratified sampling design.
- `newey_west`, `equal_weighted_cosine` and `autoregressive` allow serial correlation.
- `hat_matrix`, `cluster_blocks` and `cluster_rows` compute the leverages.
"""

from partialout.covariance.registry import load_covariance_estimators

# Lazy, so that `--help` can read the registry without importing numpy.
lazy from partialout.covariance.base import CovarianceEstimator
lazy from partialout.covariance.hat_matrix import HatMatrix
lazy from partialout.covariance.linear_estimates import (
    ClusterConcentration,
    CovarianceResult,
    LinearEstimates,
    UndefinedSEReason,
    WaldTest,
)

__all__ = [
    "ClusterConcentration",
    "CovarianceEstimator",
    "CovarianceResult",
    "HatMatrix",
    "LinearEstimates",
    "UndefinedSEReason",
    "WaldTest",
    "load_covariance_estimators",
]
