"""The rule for vcov="auto": each estimate keeps the conventional error unless a candidate is wider.

Every function maps arrays to arrays by broadcasting, so one call decides for any number of
estimates and outcomes. Effective counts and a `CandidateRule` depend only on the design, and the
standard errors on the residuals too. `estimation.candidate_comparison` applies the rule to a
model. docs/default-standard-error.md states the rule and its measured coverage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from partialout.covariance.screening import GroupingScreen
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray

MAX_SE_RATIO = 1.2
"""The cap on `compute_ratio_threshold` for rows, and for groupings that are probably units."""
MIN_SE_RATIO = 1.1
"""The threshold for a precisely estimated candidate, and for CR2's interval width over CR1's."""
MAX_SKEWNESS = 2.0
"""The skewness of y above which the classical interval is the minimum."""
MIN_AUTOCORRELATION_SCORE = 1.2
"""The residuals' autocorrelation, in standard errors, from which a series counts as dependent."""

CLUSTER_SCREEN_FACTOR = 1.18
"""An allowance for the controls' leverage in the rough variance by a grouping."""

_MAX_FEW_ROWS = 4  # The effective row count below which the variance by row is too noisy.
_MIN_HC1_ROWS = 100  # The effective row count, net of parameters, from which HC1 replaces CR2.
_MAX_CR2_ROWS = 10_000
_MIN_CR1_CLUSTERS = 30  # The effective cluster count, net of regressors, for CR1 to replace CR2.
_MIN_BALANCED_SHARE = 0.98  # The effective cluster count divided by the actual count.
_MAX_SCREENED_SHARE = 0.3  # The residuals understate the error of a cluster with a larger share.


@dataclass(frozen=True)
class CandidateRule:
    """The thresholds of one candidate, which follow from the structure of the data."""

    min_effective_count: FloatArray | float = 0.0
    """The effective cluster count below which the candidate is too noisy to compare.

    The wider of its interval and the conventional one is then always selected.
    """
    max_threshold: float = inf
    """The cap on `compute_ratio_threshold`."""

    def compute_ratio_threshold(self, effective_counts: FloatArray) -> FloatArray:
        """Return the ratio of standard errors above which the candidate is selected.

        The threshold falls to `MIN_SE_RATIO` as the candidate's sampling error does.
        """
        return np.minimum(MIN_SE_RATIO + 0.5 / np.sqrt(effective_counts), self.max_threshold)

    def find_suspects(
        self, rough_ratios: FloatArray, effective_counts: FloatArray, max_shares: FloatArray
    ) -> BoolArray:
        """Return a mask of the single estimates for which the candidate must be computed."""
        thresholds = self.compute_ratio_threshold(effective_counts)
        is_noisy = effective_counts < self.min_effective_count
        return find_suspect_estimates(rough_ratios, thresholds, max_shares) | is_noisy


def compute_strict_threshold(effective_counts: FloatArray) -> FloatArray:
    """Return the ratio of standard errors that independent errors exceed in under 5% of samples.

    It applies where nothing else suggests dependence, and is above any `compute_ratio_threshold`.
    """
    return MIN_SE_RATIO + 1 / np.sqrt(effective_counts)


def make_row_rule(row_counts: IntArray | int) -> CandidateRule:
    """Return the rule of the variance by row, for samples of `row_counts` observations."""
    return CandidateRule(np.minimum(_MAX_FEW_ROWS, row_counts / 10), MAX_SE_RATIO)


def compute_rough_ratios(
    meat: FloatArray,
    conventional_se: FloatArray,
    row_counts: IntArray | int,
    ranks: IntArray | int,
    is_grouped: bool,
) -> FloatArray:
    """Return each sandwich error from `meat` over the conventional one, without exact leverages."""
    correction = row_counts / np.maximum(row_counts - ranks, 1)
    # The controls' leverage may be above its mean on the rows that determine the estimate.
    correction *= CLUSTER_SCREEN_FACTOR if is_grouped else correction
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.sqrt(meat * correction) / conventional_se)


def find_suspect_estimates(
    rough_ratios: FloatArray, thresholds: FloatArray, max_shares: FloatArray
) -> BoolArray:
    """Return a mask of the estimates whose exact ratio of standard errors may exceed `thresholds`.

    `rough_ratios` allow for the controls' leverage, but not for that of the estimate itself.
    `max_shares` bounds that: it is the largest share of a cluster in the estimate's variation.
    """
    return np.asarray(
        (rough_ratios**2 > thresholds**2 * (1 - max_shares)) | (max_shares > _MAX_SCREENED_SHARE)
    )


def find_screened_suspects(
    rules: Sequence[CandidateRule],
    screens: Sequence[GroupingScreen],
    classical_se: FloatArray,
    row_counts: IntArray | int,
    ranks: IntArray | int,
) -> BoolArray:
    """Return a mask of the single estimates for which some candidate must be computed.

    `screens` has the screen by row, and then one for each grouping's entry of `rules`.
    """
    is_suspect = ~(classical_se > 0)
    for rule, screen in zip([make_row_rule(row_counts), *rules], screens, strict=True):
        is_grouped = screen is not screens[0]
        ratios = compute_rough_ratios(screen.meat, classical_se, row_counts, ranks, is_grouped)
        is_suspect |= rule.find_suspects(ratios, screen.effective_counts, screen.max_shares)
    return is_suspect


def needs_row_leverages(effective_counts: FloatArray, parameter_counts: IntArray) -> BoolArray:
    """Return a mask of the estimates that need CR2 by row, because HC1 would be biased."""
    return effective_counts < np.minimum(parameter_counts + _MIN_HC1_ROWS, _MAX_CR2_ROWS)


def needs_cluster_leverages(
    effective_counts: FloatArray, cluster_count: int, column_counts: IntArray
) -> BoolArray:
    """Return a mask of the estimates that need CR2, because CR1 would be biased.

    CR1 suffices if `effective_counts` exceed the regressor counts by 30. It also suffices
    for nearly balanced clusters, for which its correction is exact, if there are at least 15 and 5
    for each regressor.
    """
    is_balanced = (effective_counts >= _MIN_BALANCED_SHARE * cluster_count) & (
        cluster_count >= np.maximum(5 * column_counts, 15)
    )
    return np.asarray(~is_balanced & (effective_counts < _MIN_CR1_CLUSTERS + column_counts))


def sum_higher_powers(block: Block, scores: FloatArray) -> FloatArray:
    """Return the weighted sums of the third and fourth powers of `scores` on `block`."""
    squares = block.apply_weights(scores * scores)
    return np.array([squares @ scores, (squares * scores) @ scores])


def is_skewed(skewness: float, kurtosis: float) -> bool:
    """Return whether a variable is binary or heavily skewed, so that a sandwich is unreliable."""
    # Only a variable with two values attains Pearson's bound on the kurtosis.
    return bool(abs(skewness) > MAX_SKEWNESS or kurtosis < skewness**2 + 1 + 1e-6)


def find_replacements(
    se_ratios: FloatArray | float,
    thresholds: FloatArray,
    is_noisy: BoolArray,
    half_widths: FloatArray | float,
    selected_half_widths: FloatArray | float,
) -> BoolArray:
    """Return a mask of the estimates for which a candidate replaces the estimator selected so far.

    The candidate must have the wider interval. Unless it `is_noisy`, the ratio of its standard
    error to the conventional one, `se_ratios`, must also exceed `thresholds`.
    """
    is_wider = half_widths > selected_half_widths * (1 + 1e-9)
    return np.asarray((is_noisy | (se_ratios > thresholds)) & is_wider)


def compute_dispersion_df(covariance: FloatArray, df: float) -> float:
    """Return Huynh and Feldt's estimate of how many equal eigenvalues `covariance` amounts to.

    `covariance`, shape (estimates, estimates), is estimated with `df` degrees of freedom. The
    result is between 1 and the number of estimates.
    """
    if not (trace := float(covariance.trace())) > 0:
        return len(covariance)
    biased_df = 1 / float(np.square(covariance / trace).sum())
    unbiased_df = ((df + 1) * biased_df - 2) / (df - biased_df) if df > biased_df else inf
    return min(max(unbiased_df, 1.0), len(covariance))


def compute_dispersion_factor(covariance: FloatArray, df: float) -> float:
    """Return the factor by which unequal eigenvalues raise the classical F test's critical value.

    `covariance` is that of orthonormal estimates, and has `df` degrees of freedom. The 95% quantile
    of χ²(ν) / ν is approximated by 1 + √(8 / ν).
    """
    dispersion_df = compute_dispersion_df(covariance, df)
    return float((1 + (8 / dispersion_df) ** 0.5) / (1 + (8 / len(covariance)) ** 0.5))
