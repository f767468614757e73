"""The conditional likelihood ratio test of an instrumented slope, and its confidence set.

The Anderson-Rubin statistic is the sum of K, which tests the slope, and J, which tests whether the
instruments agree. Moreira's (2003) statistic discounts J as far as the instruments are strong, so
its set does not shrink when they disagree. Kleibergen (2005) computes K and J from any covariance
estimate. The test holds its level for any measure of strength that is independent of both.
"""

from functools import cache
from math import inf, pi, sqrt, tan

import numpy as np
lazy from scipy.special import chdtrc

from partialout.execution.blocks import FloatArray
from partialout.execution.threads import map_parallel
from partialout.records import record

_GRID_SIZE = 129
_REFINEMENT_GRID_SIZE = 9
_REFINEMENT_COUNT = 4
_QUADRATURE_NODE_COUNT = 48
_MAX_BATCH_VALUES = 1 << 21
_RIDGE = 1e-12
"""Keeps a covariance invertible, as where an instrument determines x exactly in some rows."""


@record()
class LikelihoodRatioTest:
    """The test for two or more instruments.

    A hypothesis is an angle θ in [−π/2, π/2], so that infinite slopes are ordinary points. It says
    that cos θ × the first row of `coefficients` − sin θ × the second has mean zero.
    """

    slope: float
    slope_scale: float
    """The slope that θ stands for is `slope` + `slope_scale` × tan θ."""
    coefficients: FloatArray
    """The scaled coefficients of the structural residual and of x, shape (2, instruments)."""
    covariance: FloatArray
    """Their covariance, shape (2, 2, instruments, instruments)."""
    df: float
    is_classical: bool
    instrument_count: int
    """The number of instruments. If `is_classical`, the arrays above have only two."""

    @classmethod
    def from_stages(
        cls,
        slope: float,
        coefficients: FloatArray,
        covariance: FloatArray,
        df: float,
        is_classical: bool,
    ) -> LikelihoodRatioTest:
        """Create the test, with each row of `coefficients` scaled to a mean variance of 1."""
        scales = np.sqrt(covariance.trace(0, 2, 3).diagonal() / coefficients.shape[1])
        scaled_covariance = covariance / np.outer(scales, scales)[:, :, None, None]
        slope_scale = float(scales[0] / scales[1])
        instrument_count, coefficients = coefficients.shape[1], coefficients / scales[:, None]
        if is_classical:
            # Each block is a multiple of the identity, so the instruments can be rotated until only
            # two have nonzero coefficients.
            coefficients = np.linalg.qr(coefficients.T, mode="r").T
            scaled_covariance = scaled_covariance[:, :, :2, :2]
        return cls(
            slope, slope_scale, coefficients, scaled_covariance, df, is_classical, instrument_count
        )

    def compute_p_value(self, slope: float) -> float:
        """Return the p value of the hypothesis that the true slope is `slope`."""
        return float(
            self._compute_p_values(np.arctan([(slope - self.slope) / self.slope_scale]))[0]
        )

    def compute_confidence_set(self, level: float) -> tuple[tuple[float, float], ...]:
        """Return the intervals of slopes that are not rejected at the confidence `level`."""
        angles, alpha = self._build_angle_grid(), 1 - level
        is_accepted = self._compute_p_values(angles) >= alpha
        endpoints = [
            self.slope
            + self.slope_scale * tan(self._find_boundary(angles[i], angles[i + 1], alpha))
            for i in np.flatnonzero(np.diff(is_accepted))
        ]
        endpoints = [-inf] * bool(is_accepted[0]) + endpoints + [inf] * bool(is_accepted[-1])
        return tuple(zip(endpoints[::2], endpoints[1::2], strict=True))

    def _build_angle_grid(self) -> FloatArray:
        """Return ascending angles that span all slopes, and are dense near the LIML estimate."""
        products = self.coefficients @ self.coefficients.T
        ratios, vectors = np.linalg.eig(np.linalg.pinv(self.covariance.trace(0, 2, 3)) @ products)
        cosine, negated_sine = vectors[:, ratios.real.argmin()].real
        offsets = np.linspace(-12, 12, 49) / sqrt(1 + products.trace())
        central_angles = (np.arctan2(-negated_sine, cosine) + offsets + pi / 2) % pi - pi / 2
        return np.union1d(np.linspace(-pi / 2, pi / 2, _GRID_SIZE), central_angles)

    def _find_boundary(self, low: float, high: float, alpha: float) -> float:
        """Return the angle between `low` and `high` at which the p value crosses `alpha`."""
        for _ in range(_REFINEMENT_COUNT):
            angles = np.linspace(low, high, _REFINEMENT_GRID_SIZE)
            excess = self._compute_p_values(angles) - alpha
            index = int(np.diff(excess >= 0).argmax())
            low, high = angles[index : index + 2]
        return float(low + (high - low) * excess[index] / (excess[index] - excess[index + 1]))

    def _compute_p_values(self, angles: FloatArray) -> FloatArray:
        """Return the p value of each of `angles`, in parallel batches of bounded size."""
        batch_count = 1 + len(angles) * self.covariance.size // _MAX_BATCH_VALUES
        batches = np.array_split(angles, min(batch_count, len(angles)))
        return np.concatenate(map_parallel(self._compute_batch_p_values, batches))

    def _compute_batch_p_values(self, angles: FloatArray) -> FloatArray:
        instrument_count, dimension, df = self.instrument_count, self.coefficients.shape[1], self.df
        cosines, sines = np.cos(angles), np.sin(angles)
        null_weights, other_weights = np.array([cosines, -sines]).T, np.array([sines, cosines]).T

        def combine_covariance(left: FloatArray, right: FloatArray) -> FloatArray:
            return np.tensordot(left[:, :, None] * right[:, None], self.covariance)

        moments = null_weights @ self.coefficients
        ridge = _RIDGE * np.eye(dimension)
        precision = np.linalg.inv(combine_covariance(null_weights, null_weights) + ridge)
        cross_covariance = combine_covariance(other_weights, null_weights)
        weighted_moments = np.matvec(precision, moments)
        # The part of the first stage that is independent of `moments`.
        first_stage = other_weights @ self.coefficients - np.matvec(
            cross_covariance, weighted_moments
        )
        first_stage_variance = combine_covariance(other_weights, other_weights).trace(0, 1, 2) - (
            cross_covariance @ precision * cross_covariance
        ).sum(axis=(1, 2))
        strength = np.vecdot(first_stage, first_stage) / np.maximum(
            first_stage_variance / dimension, _RIDGE
        )
        k_statistic = np.vecdot(first_stage, weighted_moments) ** 2 / np.maximum(
            np.vecdot(first_stage, np.matvec(precision, first_stage)), 1e-300
        )
        j_statistic = np.maximum(np.vecdot(moments, weighted_moments) - k_statistic, 0)

        # K and J have F distributions, which Bartlett's transformation turns into chi-squared. A
        # robust covariance is treated as a Wishart matrix, whose inverse inflates both.
        lost_df = 0 if self.is_classical else instrument_count - 1
        k_denominator = df if self.is_classical else df + j_statistic
        k_statistic = (df - lost_df - 0.5) * np.log1p(k_statistic / k_denominator)
        j_statistic = (df - max(lost_df - 1, 0) + (instrument_count - 3) / 2) * np.log1p(
            j_statistic / df
        )
        strength *= (1 - lost_df / df) ** 2
        excess = k_statistic + j_statistic - strength
        statistic = (excess + np.sqrt(excess**2 + 4 * k_statistic * strength)) / 2
        return compute_conditional_p_values(statistic, strength, instrument_count)


def compute_conditional_p_values(
    statistic: FloatArray, strength: FloatArray, instrument_count: int
) -> FloatArray:
    """Return the probability that the likelihood ratio exceeds `statistic`, given `strength`.

    Under the null hypothesis K + J is chi-squared with `instrument_count` degrees of freedom, and
    K's share of it is independent of that sum. The result integrates over the share.
    """
    shares, weights = _build_share_quadrature(instrument_count)
    statistic, strength = np.maximum(statistic, 1e-300)[:, None], strength[:, None]
    thresholds = statistic * (statistic + strength) / (statistic + strength * shares)
    return np.asarray(chdtrc(instrument_count, thresholds) @ weights)


@cache
def _build_share_quadrature(instrument_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the nodes and weights for a mean over Beta(1/2, (`instrument_count` − 1)/2)."""
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODE_COUNT)
    angles = (nodes + 1) * pi / 4
    weights = weights * np.cos(angles) ** (instrument_count - 2)
    return np.sin(angles) ** 2, weights / weights.sum()
