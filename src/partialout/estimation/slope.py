"""A point estimate with its standard error, p value and confidence set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import copysign, inf, isnan, nan

from partialout.covariance import CovarianceEstimator
from partialout.estimation.distributions import compute_t_critical_value, compute_t_p_value

type ConfidenceSet = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Slope:
    """An estimate with its standard error and interval, such as `Fit.raw`.

    If `se` is NaN, so are `t`, `p` and `ci`.
    """

    slope: float
    """The point estimate."""
    se: float
    """The standard error, or NaN if it is undefined."""
    df: float
    """The degrees of freedom of the t distribution for `t`."""
    level: float
    """The confidence level of `ci`, such as 0.95."""
    estimator: CovarianceEstimator | None = field(
        default=None, kw_only=True, compare=False, repr=False
    )
    """The covariance estimator that gave `se`, if one did."""

    @property
    def t(self) -> float:
        """The estimate divided by `se`: ±infinity if only `se` is 0, and NaN if both are."""
        if self.se == 0:
            return copysign(inf, self.slope) if self.slope else nan
        return self.slope / self.se

    @cached_property
    def p(self) -> float:
        """The two-sided p value for a true slope of zero."""
        return compute_t_p_value(self.t, self.df)

    @property
    def is_significant(self) -> bool:
        """Whether `p` is below 1 − `level`. It is False if `p` is NaN."""
        return self.p < 1 - self.level

    @property
    def critical_value(self) -> float:
        """The half-width of the interval in standard errors, or NaN if `se` is NaN."""
        return nan if isnan(self.se) else compute_t_critical_value(self.level, self.df)

    @property
    def ci(self) -> tuple[float, float]:
        """The lower and upper bounds of the confidence interval."""
        margin = self.critical_value * self.se
        return self.slope - margin, self.slope + margin

    @property
    def intervals(self) -> ConfidenceSet:
        """The confidence set as a tuple of intervals; for t-based inference, only `ci`."""
        return (self.ci,)


@dataclass(frozen=True)
class InvertedTestSlope(Slope):
    """An estimate whose p value comes from a test, and whose confidence set inverts that test.

    The set may be unbounded, disconnected or empty. `ci` is the smallest interval that contains it,
    or (NaN, NaN) if it is empty.
    """

    test_p_value: float
    confidence_set: ConfidenceSet | Callable[[], ConfidenceSet] = field(repr=False)
    """The set, or a function that computes it on demand."""
    test_name: str = ""
    """The name of a test that allows for weak instruments, such as "Anderson-Rubin"."""

    @property
    def p(self) -> float:
        return self.test_p_value

    @property
    def ci(self) -> tuple[float, float]:
        intervals = self.intervals
        return (intervals[0][0], intervals[-1][1]) if intervals else (nan, nan)

    @property
    def intervals(self) -> ConfidenceSet:
        return self.confidence_set() if callable(self.confidence_set) else self.confidence_set
