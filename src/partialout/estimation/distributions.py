"""The t and χ² distributions, for the p value, confidence interval and notes of every fit.

Importing scipy.special takes a fifth of the command's run time on a small file, and longer than a
fit of 100,000 rows. The tests compare these functions with scipy's.
"""

from functools import lru_cache
from math import erfc, exp, inf, isnan, lgamma, log, log1p, nan, pi, sqrt

_MAX_EXACT_DF = 2000


def compute_t_p_value(t: float, df: float) -> float:
    """Return the two-sided p value of `t` with `df` degrees of freedom.

    The result is NaN if `t` is NaN or `df` is not positive.
    """
    if isnan(t) or not df > 0:
        return nan
    df = min(df, 1e30)
    t_squared_over_df = t * t / df
    if t_squared_over_df in (0, inf):
        return float(t_squared_over_df == 0)
    if df > _MAX_EXACT_DF:  # Hill's transformation to a normal deviate (Algorithm 395, 1970).
        y, b = (df - 0.5) * log1p(t_squared_over_df), 48 * (df - 0.5) ** 2
        series = y + 3 - (((0.4 * y + 3.3) * y + 24) * y + 85.5) / (0.8 * y * y + 100 + b)
        return erfc((1 + series / b) * sqrt(y / 2))
    scaled_density = 2 * _compute_density_times_t(abs(t), df)
    if t_squared_over_df * (df + 2) > 3:
        return (
            scaled_density / df * _evaluate_beta_fraction(df / 2, 0.5, 1 / (1 + t_squared_over_df))
        )
    return 1 - scaled_density * _evaluate_beta_fraction(
        0.5, df / 2, t_squared_over_df / (1 + t_squared_over_df)
    )


@lru_cache(maxsize=256)
def compute_t_critical_value(level: float, df: float) -> float:
    """Return the two-sided critical value of Student's t with `df` degrees of freedom.

    The interval from minus to plus that value has probability `level`. The result is NaN if `df` is
    not positive, and infinite if the tail probability underflows.
    """
    if not df > 0:
        return nan
    t = 1.96 + 2.4 / df  # Close for a level of 95%.
    # Newton's method on log p and log t, in which the tail is nearly linear.
    for _ in range(400):
        p_value = compute_t_p_value(t, df)
        if p_value == 0:
            return inf
        newton_step = (
            log(p_value / (1 - level)) * p_value / (2 * _compute_density_times_t(t, min(df, 1e8)))
        )
        t *= exp(max(min(newton_step, 1.0), -1.0))
        if abs(newton_step) < 1e-8:  # The remaining error is about its square.
            break
    return t


def compute_chi2_p_value(statistic: float, df: float) -> float:
    """Return the upper tail probability of χ² with `df` degrees of freedom, to an absolute 1e-9.

    The result is NaN if `statistic` is NaN or `df` is not positive.
    """
    if isnan(statistic) or not df > 0:
        return nan
    shape, x = df / 2, statistic / 2
    if not 0 < x < shape + 7 * sqrt(shape) + 25:
        return float(x <= 0)
    # The power series of the regularized lower incomplete gamma function.
    term = lower_tail = exp(shape * log(x) - x - lgamma(shape + 1))
    while term > 1e-16 * lower_tail:
        shape += 1
        term *= x / shape
        lower_tail += term
    return max(1 - lower_tail, 0.0)


def _compute_density_times_t(t: float, df: float) -> float:
    """Return `t` times the density at `t`: the derivative of the CDF with respect to log t."""
    log_constant = lgamma((df + 1) / 2) - lgamma(df / 2) - log(df * pi) / 2
    return exp(log(t) + log_constant - (df + 1) / 2 * log1p(t * t / df))


def _evaluate_beta_fraction(a: float, b: float, x: float) -> float:
    """Return the continued-fraction factor of the regularized incomplete beta function I_x(a, b).

    Multiplying the result by x^a · (1 − x)^b / (a · B(a, b)) gives I_x(a, b), where B is the beta
    function. The fraction is evaluated by Lentz's method.
    """
    numerator_ratio = 1.0
    denominator_ratio = 0.0
    fraction_value = 1.0
    for step in range(1, 2000):
        m = step // 2
        factor = -(a + m) * (a + b + m) if step % 2 else m * (b - m)
        term = factor * x / ((a + step - 1) * (a + step))
        numerator_ratio, denominator_ratio = (
            1 + term / numerator_ratio,
            1 / (1 + term * denominator_ratio),
        )
        fraction_value *= numerator_ratio * denominator_ratio
        if abs(numerator_ratio * denominator_ratio - 1) < 1e-15 and step % 2:
            break
    return 1 / fraction_value
