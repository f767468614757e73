"""White's heteroskedasticity-consistent sandwich estimators, HC0 and HC1."""

from partialout.covariance.base import CovarianceEstimator


class HC0(CovarianceEstimator):
    """White's sandwich without a small-sample correction."""

    name = "HC0"
    is_listed = False  # It differs from HC1 only by a constant factor.


class HC1(CovarianceEstimator):
    """White's sandwich with the small-sample correction n / (n − K)."""

    name = "HC1"
    aliases = ("robust", "hetero")

    def compute_correction(self, rank: int) -> float:
        return self.structure.observation_count / (self.structure.observation_count - rank)
