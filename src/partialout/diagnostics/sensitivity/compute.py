"""The algebra of omitted variable bias, from Cinelli and Hazlett (2020).

An omitted variable is described by two partial R²: `r2_x`, the share that it explains of x's
residual on the controls, and `r2_y`, the share that it explains of the full model's residual.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import copysign, inf, nan, sqrt
from typing import NamedTuple

import numpy as np

from partialout.estimation.covariates import Covariate
from partialout.estimation.distributions import compute_t_critical_value
from partialout.estimation.fitted_model import FittedModel
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray

_MAX_BENCHMARK_CANDIDATES = 8
_GRID_SIZE = 60
_WEAK_BENCHMARK_R2 = 0.01
_R2_TOLERANCE = 1e-13
_RELATIVE_STEP = 1e-6
# A balanced design can put an integer multiple exactly at the limit.
_MAX_MULTIPLE_FRACTION = 1 - 1e-9


class PartialR2(NamedTuple):
    """The shares of residual variation that a variable explains, of x and of y.

    `r2_x` is conditional on the other covariates, and `r2_y` on those covariates and x.
    """

    r2_x: float
    r2_y: float

    @classmethod
    def from_covariates(cls, fit: FittedModel, benchmark: Sequence[Covariate]) -> PartialR2:
        """Compute the joint partial R² of the `benchmark` covariates of `fit`."""
        other_covariates = [covariate.exclude_terms(benchmark) for covariate in fit.covariates]
        full_regression = fit.regression
        short_regression = fit.solve_submodel(other_covariates).regression
        r2_values = (
            1 - full_regression.x_residual_ss / short_regression.x_residual_ss,
            1 - full_regression.residual_ss / short_regression.residual_ss,
        )
        return cls(*(r2 if r2 > _R2_TOLERANCE else 0.0 for r2 in r2_values))

    @property
    def max_multiple(self) -> float:
        """The multiple of this benchmark at which a variable would explain all of x's residual.

        It is inf if `r2_x` is 0.
        """
        return (1 - self.r2_x) / self.r2_x if self.r2_x else inf

    @property
    def is_weak(self) -> bool:
        """Whether both partial R² are too small for this to be an informative benchmark."""
        return max(self.r2_x, self.r2_y) < _WEAK_BENCHMARK_R2

    def scale_by(self, multiple: float) -> PartialR2 | None:
        """Return the bounds on the partial R² of a variable `multiple` times as strong.

        The result's `r2_y` is capped at 1. Return None if no such variable can exist, because it
        would explain all of x's residual.
        """
        if multiple >= _MAX_MULTIPLE_FRACTION * self.max_multiple:
            return None
        r2_x = multiple / self.max_multiple
        # Conditioning on x correlates the omitted variable with the benchmark, although they are
        # otherwise orthogonal. `benchmark_r2` is their partial R².
        benchmark_r2 = r2_x * self.r2_x / (1 - multiple * self.r2_x)
        numerator = (sqrt(multiple) + sqrt(benchmark_r2)) ** 2 * self.r2_y
        denominator = (1 - benchmark_r2) * (1 - self.r2_y)
        return PartialR2(r2_x, numerator / denominator if numerator < denominator else 1.0)


@dataclass(frozen=True)
class SensitivityStatistics:
    """The statistics of a fit that determine the omitted variable bias."""

    slope: float
    residual_norm_ratio: float
    """The norm of the full model's residual divided by the norm of x's residual."""
    df: int
    """The residual degrees of freedom: observations minus the rank of the full design."""
    critical_value: float
    """The half-width of the fit's interval, with one df less, in classical standard errors."""
    is_classical: bool
    t_critical_value: float
    """The same half-width in the fit's own standard errors."""

    @classmethod
    def from_fit(cls, fit: FittedModel) -> SensitivityStatistics:
        """Compute the sensitivity statistics of `fit`.

        Raise `PartialOutError` if the fit is exact or has fewer than 2 residual degrees of freedom.
        """
        regression, df = fit.regression, fit.residual_df
        if df < 2 or regression.residual_ss == 0:
            reason = "has fewer than 2 residual degrees of freedom" if df < 2 else "fits y exactly"
            raise PartialOutError(
                f"The model {reason}, so its sensitivity to an omitted variable is undefined. "
                "Use more rows or fewer controls.",
                code="no_residual_variation",
            )
        norm_ratio = sqrt(regression.residual_ss / regression.x_residual_ss)
        augmented_slope = replace(fit.adjusted_slope, df=min(fit.adjusted_slope.df, df - 1))
        margin_of_error = augmented_slope.critical_value * augmented_slope.se
        return cls(
            fit.slope,
            norm_ratio,
            df,
            margin_of_error * sqrt(df) / norm_ratio,
            fit.covariance_estimator.is_classical,
            augmented_slope.critical_value,
        )

    def with_classical_errors(self, level: float) -> SensitivityStatistics:
        """Return a copy with the classical critical value at `level`, as in Cinelli and Hazlett."""
        t_value = compute_t_critical_value(level, self.df - 1)
        return replace(self, critical_value=t_value, is_classical=True, t_critical_value=t_value)

    def compute_robustness_value(self, critical_value: float = 0.0) -> float:
        """Return the strength that an omitted variable needs to lower |t| to `critical_value`.

        The strength is the minimum bound on its partial R² with both x and y, and t is the slope's
        classical t statistic. The default `critical_value` corresponds to a slope of zero. Return 0
        if |t| is already at or below `critical_value`.
        """
        cohens_f = abs(self.slope) / self.residual_norm_ratio
        threshold = critical_value / sqrt(self.df - 1)
        if cohens_f <= threshold:
            return 0.0
        if threshold > 0 and not self.is_classical:
            # With u = √(1 − R²), `compute_margin` gives f·u² − (1 − u²)·u = threshold. It has one
            # positive root, and the other two have negative real parts.
            return 1 - float(np.roots([1, cohens_f, -1, -threshold]).real.max()) ** 2
        if cohens_f * threshold > 1:  # Explaining more of y would only shrink the standard error.
            return (cohens_f**2 - threshold**2) / (1 + cohens_f**2)
        return 2 / (1 + sqrt(1 + 4 / (cohens_f - threshold) ** 2))

    def compute_adjusted_slopes(
        self, r2_x: FloatArray | float, r2_y: FloatArray | float
    ) -> FloatArray:
        """Return the slope adjusted toward zero for an omitted variable with `r2_x` and `r2_y`."""
        bias = self.residual_norm_ratio * np.sqrt(r2_y * r2_x / (1 - r2_x))
        return np.asarray(self.slope - copysign(1, self.slope) * bias)

    def compute_margin(self, r2_x: float, r2_y: float) -> float:
        """Return the interval's half-width after adding a variable with `r2_x` and `r2_y`.

        It is exact for classical errors. Otherwise the rows or clusters that determine the variance
        need not be those that the variable explains. So the sandwich keeps its meat, and only the
        bread changes.
        """
        variance_ratio = (1 - r2_y) / (1 - r2_x) if self.is_classical else (1 - r2_x) ** -2
        return self.critical_value * self.residual_norm_ratio * sqrt(variance_ratio / (self.df - 1))

    def _compute_bound_se(
        self, benchmark: PartialR2, multiple: float, input_covariance: FloatArray
    ) -> float:
        """Return the delta-method standard error of the worst-case slope, which must exist."""

        def compute_change(r2_x: float, r2_y: float) -> float:
            partial_r2 = PartialR2(r2_x, r2_y).scale_by(multiple)
            assert partial_r2 is not None
            return float(self.compute_adjusted_slopes(*partial_r2)) - self.slope

        change, r2_values = compute_change(*benchmark), np.array(benchmark)
        r2_derivatives = [
            (change - compute_change(*r2_values - step)) / step.sum() if step.any() else 0.0
            for step in np.diag(_RELATIVE_STEP * r2_values)
        ]
        gradient = np.array([1.0, change, *r2_derivatives * (1 - r2_values)])
        return sqrt(max(gradient @ input_covariance @ gradient, 0.0))

    def compute_bound(
        self, benchmark: PartialR2, multiple: float, input_covariance: FloatArray | None = None
    ) -> BiasBound:
        """Return the worst-case slope for a variable `multiple` times as strong as `benchmark`.

        With `input_covariance`, from `compute_bound_input_covariance`, the interval also allows for
        the sampling error of `benchmark`.

        If no such variable can exist, the bound is "impossible" and its values are NaN. If the
        variable would explain all of y's residual, the bound is "capped" and its interval is NaN.
        """
        if (partial_r2 := benchmark.scale_by(multiple)) is None:
            return BiasBound(multiple, nan, nan, nan, nan, nan, "impossible")
        r2_x, r2_y = partial_r2
        slope = float(self.compute_adjusted_slopes(r2_x, r2_y))
        if r2_y == 1:  # No residual variation remains, so the interval is undefined.
            return BiasBound(multiple, r2_x, r2_y, slope, nan, nan, "capped")
        margin_of_error = self.compute_margin(r2_x, r2_y)
        if input_covariance is not None:
            bound_se = self._compute_bound_se(benchmark, multiple, input_covariance)
            margin_of_error = max(margin_of_error, self.t_critical_value * bound_se)
        return BiasBound(
            multiple,
            r2_x,
            r2_y,
            slope,
            slope - margin_of_error,
            slope + margin_of_error,
            "possible",
        )

    def find_zero_slope_multiple(self, benchmark: PartialR2) -> float:
        """Return the multiple of `benchmark` at which the slope can reach zero, by bisection.

        Return 0 if the slope is already zero, and inf if either partial R² of `benchmark` is zero.
        """
        if not self.slope:
            return 0.0
        if not (benchmark.r2_x and benchmark.r2_y):
            return inf
        low, high = 0.0, _MAX_MULTIPLE_FRACTION * benchmark.max_multiple
        while high - low > 1e-12 * high:
            midpoint = (low + high) / 2
            partial_r2 = benchmark.scale_by(midpoint)
            assert partial_r2 is not None
            bias_squared = (
                self.residual_norm_ratio**2
                * partial_r2.r2_y
                * partial_r2.r2_x
                / (1 - partial_r2.r2_x)
            )
            low, high = (midpoint, high) if bias_squared < self.slope**2 else (low, midpoint)
        return low


@dataclass(frozen=True)
class BiasBound:
    """The worst-case slope for one multiple of the benchmark, with its confidence interval."""

    multiple: float
    r2_x: float
    r2_y: float
    slope: float
    low: float
    high: float
    status: str
    """The bound's status: "possible", "capped" (`r2_y` is 1) or "impossible" (`r2_x` >= 1)."""


@dataclass(frozen=True)
class SlopeSurface:
    """The bias-adjusted slope on a grid of an omitted variable's two partial R²."""

    r2_x: FloatArray
    """The partial R² with x, ascending from 0, shape (grid,)."""
    r2_y: FloatArray
    """The partial R² with y, ascending from 0, shape (grid,)."""
    slopes: FloatArray
    """The adjusted slopes, shape (grid, grid), indexed by `r2_x` and then `r2_y`."""
    slope_range: tuple[float, float]
    """The range of `slopes` without the grid's far corner, where the bias diverges."""
    bounds: list[BiasBound]
    """The bounds that the grid was sized to contain."""


def compute_slope_surface(
    statistics: SensitivityStatistics, benchmark: PartialR2 | None, bounds: list[BiasBound]
) -> SlopeSurface:
    """Return the bias-adjusted slope on a grid of an omitted variable's partial R² with x and y.

    The grid is sized to show the robustness value and those `bounds` that are not "impossible". If
    there are none, it shows instead the multiple of `benchmark` that brings the slope to zero,
    provided that this multiple exists and is positive and finite.
    """
    bounds = [bound for bound in bounds if bound.status != "impossible"]
    if (
        not bounds
        and benchmark
        and 0 < (multiple := statistics.find_zero_slope_multiple(benchmark)) < inf
    ):
        bounds = [statistics.compute_bound(benchmark, multiple)]
    bound_r2_x, bound_r2_y = [bound.r2_x for bound in bounds], [bound.r2_y for bound in bounds]
    min_extent = 2 * statistics.compute_robustness_value() or 0.1
    max_r2_x = max([min(max([min_extent, *(1.25 * r2 for r2 in bound_r2_x)]), 0.95), *bound_r2_x])
    max_r2_y = min(max([min_extent, *(1.25 * r2 for r2 in bound_r2_y)]), 1.0)
    grid_fractions = (
        np.linspace(0, 1, _GRID_SIZE) ** 2
    )  # The contours' curvature is largest near the axes.
    r2_x, r2_y = max_r2_x * grid_fractions, max_r2_y * grid_fractions
    min_slope, max_slope = sorted(
        [
            float(statistics.compute_adjusted_slopes(0.8 * max_r2_x, 0.8 * max_r2_y)),
            statistics.slope,
        ]
    )
    return SlopeSurface(
        r2_x,
        r2_y,
        statistics.compute_adjusted_slopes(r2_x[:, None], r2_y[None]),
        (min_slope, max_slope),
        bounds,
    )


def find_strongest_control(
    fit: FittedModel, statistics: SensitivityStatistics
) -> tuple[Covariate, PartialR2] | None:
    """Return the strongest control of `fit` and its partial R², or None if none qualifies.

    The strongest control is the benchmark that needs the smallest multiple to bring the slope to
    zero. Terms derived from x, and controls whose partial R² are both zero, do not qualify. Fixed
    effects qualify only if they are absorbed controls. Of the unabsorbed controls, at most
    `_MAX_BENCHMARK_CANDIDATES` are compared, preselected by `_score_benchmark_candidate`.
    """
    x_columns = fit.x_term.source_columns
    candidate_controls = [
        covariate
        for covariate in fit.covariates
        if fit.has_kept_column(covariate.columns) and not x_columns <= covariate.source_columns
    ]
    # Preselect by a cheap score, to avoid one regression for each of hundreds of controls.
    if len(candidate_controls) > _MAX_BENCHMARK_CANDIDATES:
        candidate_controls.sort(
            key=lambda covariate: (
                -_score_benchmark_candidate(
                    fit, [column for column in covariate.columns if fit.has_kept_column([column])]
                )
            )
        )
    absorbed_controls = [
        covariate
        for covariate in fit.covariates
        if any(
            absorbed_effect.effect.is_absorbed_control
            for absorbed_effect in covariate.fixed_effects
        )
    ]
    candidate_r2_pairs = [
        (covariate, PartialR2.from_covariates(fit, [covariate]))
        for covariate in candidate_controls[:_MAX_BENCHMARK_CANDIDATES] + absorbed_controls
    ]
    nonzero_r2_pairs = [
        (covariate, partial_r2)
        for covariate, partial_r2 in candidate_r2_pairs
        if partial_r2.r2_x or partial_r2.r2_y
    ]
    return min(
        nonzero_r2_pairs,
        key=lambda pair: statistics.find_zero_slope_multiple(pair[1]),
        default=None,
    )


def _score_benchmark_candidate(fit: FittedModel, columns: list[int]) -> float:
    """Return a score for the strength of the design's `columns` as a benchmark, without a refit.

    Dropping `columns` from `fit` increases the residual sums of squares of x and of y. The score is
    the product of the two increases.
    """

    def compute_ss_increase(basis: FloatArray, residual: FloatArray) -> float:
        basis_columns, coefficients = basis[:, columns], residual[columns]
        return float(
            coefficients @ np.linalg.lstsq(basis_columns.T @ basis_columns, coefficients)[0]
        )

    regression, basis = fit.regression, fit.regression.basis.combinations
    return compute_ss_increase(basis[:-1], regression.x_residual) * compute_ss_increase(
        basis, regression.residual
    )
