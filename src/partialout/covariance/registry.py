"""The table of covariance estimators. A new estimator needs its own module and one entry here.

The imports are lazy and each entry is a function, so reading the names loads no estimator and
`--help` does not import numpy.
"""

from collections.abc import Callable

lazy from partialout.covariance.autoregressive import AR1
lazy from partialout.covariance.base import CovarianceEstimator
lazy from partialout.covariance.bell_mccaffrey import CR2
lazy from partialout.covariance.classical import ClassicalEstimator
lazy from partialout.covariance.clustered import CR1
lazy from partialout.covariance.equal_weighted_cosine import EqualWeightedCosine
lazy from partialout.covariance.jackknife import CR3
lazy from partialout.covariance.leverage_adjusted import HC2, HC3
lazy from partialout.covariance.newey_west import DriscollKraay, NeweyWest
lazy from partialout.covariance.survey import SurveyEstimator
lazy from partialout.covariance.white import HC0, HC1

_LOADERS: frozendict[str, Callable[[], type[CovarianceEstimator]]] = frozendict(
    iid=lambda: ClassicalEstimator,
    HC0=lambda: HC0,
    HC1=lambda: HC1,
    HC2=lambda: HC2,
    HC3=lambda: HC3,
    CR1=lambda: CR1,
    CR2=lambda: CR2,
    CR3=lambda: CR3,
    survey=lambda: SurveyEstimator,
    AR1=lambda: AR1,
    DK=lambda: DriscollKraay,
    EWC=lambda: EqualWeightedCosine,
    NW=lambda: NeweyWest,
)
"""Keyed by each class's `name`, in the order that `--help` and `uncertainty()` show them."""


def list_vcov_choices() -> list[str]:
    """Return the values of `vcov`, without aliases: "auto", then each estimator's name."""
    return ["auto", *_LOADERS]


def load_covariance_estimators() -> dict[str, type[CovarianceEstimator]]:
    """Import every covariance estimator, and return the classes by name."""
    return {name: load_estimator() for name, load_estimator in _LOADERS.items()}
