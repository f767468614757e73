"""First-stage F statistics, the tests that are valid with weak instruments, and the J test."""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from math import inf, isnan, nan

import numpy as np
lazy from scipy.special import chdtrc, fdtri

from partialout.covariance import CovarianceResult, WaldTest
from partialout.estimation.slope import InvertedTestSlope, Slope
from partialout.execution.blocks import FloatArray
from partialout.records import record
lazy from partialout.estimation.likelihood_ratio import LikelihoodRatioTest

WEAK_F_THRESHOLD = 23.1
"""Montiel Olea and Pflueger's (2013) critical F for one instrument and a relative bias of 10%."""
STRONG_F_THRESHOLD = 104.7
"""The minimum F for a valid 95% Wald interval (Lee, McCrary, Moreira and Porter, 2022)."""


@record()
class InstrumentStrength:
    """The statistics of an IV fit that measure, or are robust to, weak instruments.

    It stores the coefficients of the structural residual and of x on the instruments, with their
    joint covariance. From those it computes the first-stage F statistic, and the Anderson-Rubin and
    conditional likelihood ratio tests with their confidence sets.
    """

    slope: float
    coefficients: FloatArray
    """The coefficients of the structural residual, then of x, on the orthonormal instruments."""
    covariance_result: CovarianceResult
    """The joint covariance of the 2 × instruments `coefficients`."""
    level: float
    is_classical: bool
    moment_covariance: CovarianceResult | None
    """The covariance for the overidentification test, or None with one instrument.

    It is that of the structural residual's coefficients, given that their true values are zero.
    """

    @property
    def instrument_count(self) -> int:
        """The number of instrument columns that are not redundant."""
        return len(self.coefficients) // 2

    @property
    def first_stage_f(self) -> float:
        """The first-stage F statistic, which is infinite if the first stage has no error variance.

        With several instruments, it is Montiel Olea and Pflueger's effective F.
        """
        coefficients = self.coefficients[self.instrument_count :]
        se = self.covariance_result.se[self.instrument_count :]
        return float(coefficients @ coefficients / (se @ se)) if se.any() else inf

    @property
    def is_weak(self) -> bool:
        return self.first_stage_f < WEAK_F_THRESHOLD

    @property
    def is_strong(self) -> bool:
        """Whether F is large enough for the Wald interval to have its nominal coverage."""
        return self.first_stage_f >= STRONG_F_THRESHOLD

    def compute_max_se_ratio(self, other: InstrumentStrength) -> float:
        """Return the largest ratio of the Anderson-Rubin standard error to that of `other`.

        The maximum is over all hypothesized slopes because, with weak instruments, the estimate and
        its residual may be far from the true values. If `other` is classical, it is also over all
        combinations of the instruments, since the tests can rest on any of them.
        """
        covariance, other_covariance = self._covariance_matrix, other._covariance_matrix
        if not other.is_classical:  # Its smallest eigenvalues are noise, so average over them.
            covariance, other_covariance = (
                self._split_by_stage(matrix).trace(0, 2, 3)
                for matrix in (covariance, other_covariance)
            )
        scales = np.sqrt(np.outer(other_covariance.diagonal(), other_covariance.diagonal()))
        eigenvalues, vectors = np.linalg.eigh(other_covariance / scales)
        is_kept = eigenvalues > 1e-10 * eigenvalues[-1]
        whitening = vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])
        ratios = np.linalg.eigvalsh(whitening.T @ (covariance / scales) @ whitening)
        return float(np.sqrt(ratios.max(initial=0)))

    def compute_anderson_rubin_test(self, slope: float) -> WaldTest:
        """Return the Anderson-Rubin test that the true slope is `slope`.

        Under that hypothesis, y − slope·x is uncorrelated with the instruments.
        """
        stage_weights = np.array([1.0, self.slope - slope])
        covariance = np.einsum(
            "a,b,abij->ij",
            stage_weights,
            stage_weights,
            self._split_by_stage(self._covariance_matrix),
        )
        se = np.sqrt(np.where(covariance.diagonal() < 0, nan, covariance.diagonal()))
        estimates = stage_weights @ self.coefficients.reshape(2, -1)
        return replace(self.covariance_result, se=se, covariance=covariance).compute_wald_test(
            estimates
        )

    @property
    def _covariance_matrix(self) -> FloatArray:
        assert self.covariance_result.covariance is not None
        return self.covariance_result.covariance

    def _split_by_stage(self, matrix: FloatArray) -> FloatArray:
        """Split the square `matrix` into blocks, shape (2, 2, instruments, instruments)."""
        return matrix.reshape((2, self.instrument_count) * 2).swapaxes(1, 2)

    @cached_property
    def anderson_rubin_set(self) -> tuple[tuple[float, float], ...]:
        """The intervals of slopes that the Anderson-Rubin test does not reject.

        They may be unbounded, or there may be none. An undefined test gives one interval with NaN
        bounds.
        """
        instrument_count = self.instrument_count
        f_scale, df = self.covariance_result.compute_f_scale_and_df(instrument_count)
        if any(self.covariance_result.undefined_se_reasons) or isnan(f_scale):
            return ((nan, nan),)
        if not self.covariance_result.se[:instrument_count].any():
            return ((self.slope, self.slope),)
        if isnan(self.compute_anderson_rubin_test(self.slope).f):
            return ((nan, nan),)
        # F equals its critical value where this matrix, a quadratic polynomial in the distance from
        # the slope, is singular.
        critical_value = instrument_count * float(fdtri(instrument_count, df, self.level)) / f_scale
        boundary_matrix = critical_value * self._covariance_matrix - np.outer(
            self.coefficients, self.coefficients
        )
        (constant_coefficient, cross_coefficient), (_, quadratic_coefficient) = (
            self._split_by_stage(boundary_matrix)
        )
        companion_rows = -np.linalg.solve(
            quadratic_coefficient,
            np.hstack([constant_coefficient, cross_coefficient + cross_coefficient.T]),
        )
        roots = np.linalg.eigvals(
            np.vstack(
                [np.eye(instrument_count, 2 * instrument_count, instrument_count), companion_rows]
            )
        )
        endpoints = np.sort(
            self.slope - roots.real[np.abs(roots.imag) <= 1e-9 * np.abs(roots)]
        ).tolist()
        max_root = float(np.abs(roots).max())
        intervals: list[tuple[float, float]] = []
        for low, high in pairwise([-inf, *endpoints, inf]):
            midpoint = (
                max(low, self.slope - 3 * max_root) + min(high, self.slope + 3 * max_root)
            ) / 2
            if self.compute_anderson_rubin_test(midpoint).p >= 1 - self.level:
                intervals.append(
                    (intervals.pop()[0] if intervals and intervals[-1][1] == low else low, high)
                )
        return tuple(intervals)

    @cached_property
    def _likelihood_ratio_test(self) -> LikelihoodRatioTest | None:
        """The conditional likelihood ratio test; None where the Anderson-Rubin test replaces it.

        With one instrument, or an exact first stage or fit, no disagreement can be discounted. If
        the Anderson-Rubin test is undefined, so is this one.
        """
        result = self.covariance_result
        if (
            self.instrument_count == 1
            or not result.se.reshape(2, -1).any(axis=1).all()
            or isnan(self.compute_anderson_rubin_test(self.slope).f)
        ):
            return None
        return LikelihoodRatioTest.from_stages(
            self.slope,
            self.coefficients.reshape(2, -1),
            self._split_by_stage(self._covariance_matrix),
            min(result.df),
            self.is_classical,
        )

    @cached_property
    def likelihood_ratio_set(self) -> tuple[tuple[float, float], ...]:
        """The intervals of slopes that the conditional likelihood ratio test does not reject."""
        test = self._likelihood_ratio_test
        return self.anderson_rubin_set if test is None else test.compute_confidence_set(self.level)

    def apply_robust_test(self, slope: Slope) -> Slope:
        """Return `slope` with a p value and confidence set that allow for weak instruments.

        Return `slope` unchanged if the instruments are strong or the test is undefined.
        """
        if self.is_strong or isnan(p := self.compute_anderson_rubin_test(0.0).p):
            return slope
        test_name = "Anderson-Rubin"
        if (test := self._likelihood_ratio_test) is not None:
            p, test_name = test.compute_p_value(0.0), "conditional likelihood ratio"
        return InvertedTestSlope(
            slope.slope, slope.se, slope.df, slope.level, p, self._get_reported_set, test_name
        )

    def _get_reported_set(self) -> tuple[tuple[float, float], ...]:
        return self.likelihood_ratio_set

    @property
    def overidentification_p(self) -> float:
        """The p value of Sargan's test under classical errors, and otherwise of Hansen's J test.

        It is NaN with one instrument, for an exact fit, or if the covariance is singular.
        """
        result, (moments, first_stage) = self.moment_covariance, self.coefficients.reshape(2, -1)
        if result is None or not result.se.all() or isnan(result.compute_wald_test(moments).f):
            return nan
        assert result.covariance is not None
        weighted_first_stage = np.linalg.solve(result.covariance, first_stage)
        # The moments at the two-step GMM estimate.
        moments = moments - first_stage * (
            weighted_first_stage @ moments / (weighted_first_stage @ first_stage)
        )
        statistic = float(moments @ np.linalg.solve(result.covariance, moments))
        restriction_count = self.instrument_count - 1
        if not result.uses_hotelling_test:
            return float(chdtrc(restriction_count, statistic))
        f_scale, df = result.compute_f_scale_and_df(restriction_count)
        return WaldTest(f_scale * statistic / restriction_count, (restriction_count, df)).p
