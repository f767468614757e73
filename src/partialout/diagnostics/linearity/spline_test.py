"""The test of linearity against a linear spline with knots at a few quantiles of x.

The spline nests the linear model, so there is no approximation error under the null hypothesis. The
knots do not depend on y.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import hypot, isnan, nan

import numpy as np
lazy from scipy.special import betaincc

from partialout.covariance import HatMatrix
from partialout.covariance.hat_matrix import HIGH_LEVERAGE_TOLERANCE
from partialout.diagnostics.linearity.piecewise_basis import (
    PiecewiseLinearFit,
    SegmentCrossProducts,
    Segments,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, FloatArray

_MIN_DF_BY_KNOT = (0, 15, 60, 300, 300)
"""The minimum degrees of freedom for using the first, second, ... knot."""
_MIN_TAIL_SHARE = 0.05  # The share of the rows that must lie beyond the outer knots.


@dataclass(frozen=True)
class SplineTest:
    """A linear spline fit, with the p value `p` of the test of linearity against it."""

    fit: FittedModel
    spline_fit: PiecewiseLinearFit
    p: float

    @property
    def knots(self) -> FloatArray:
        """The spline's knots, in x's units."""
        return np.asarray(self.spline_fit.segments.cuts + self.fit.sample.shift[self.fit.x_index])

    @property
    def tested_knot_count(self) -> int:
        """The number of knots whose terms are not collinear with the controls and fixed effects."""
        return len(self.spline_fit.basis_functions)

    @property
    def _slope_contrasts(self) -> FloatArray:
        """The matrix that maps `spline_fit.coefficients` to each segment's slope deviation.

        A deviation is the segment's slope minus the linear model's. The shape is (segments,
        coefficients).
        """
        spline_fit = self.spline_fit
        return np.asarray(
            spline_fit.basis_functions[:, len(spline_fit.segments) :].T
            - spline_fit.design_coefficients[:, self.fit.x_index]
        )

    @property
    def segment_slopes(self) -> FloatArray:
        """The spline's slope in each segment, in ascending order of x, shape (knots + 1,)."""
        return (
            self.spline_fit.linear_model.slope
            + self._slope_contrasts @ self.spline_fit.coefficients
        )

    @cached_property
    def segment_estimates(self) -> list[Slope]:
        """`segment_slopes` with standard errors; empty if any knot's term is unidentified."""
        if self.tested_knot_count < len(self.knots):
            return []
        estimates = self.spline_fit.build_linear_estimates(
            self._slope_contrasts, self.spline_fit.linear_model.slope_direction
        )
        return self.fit.build_slopes(
            self.segment_slopes, self.fit.compute_covariances(estimates)[0]
        )

    def find_differing_segments(self) -> list[tuple[int, Slope]]:
        """Return (index, slope) for the two segments whose slopes differ most, ordered by x.

        One has the lowest upper confidence limit, and the other the highest lower limit. Return an
        empty list if their difference is not significant, or if no slope has a standard error.
        """
        slope_by_segment = {
            i: slope for i, slope in enumerate(self.segment_estimates) if not isnan(slope.se)
        }
        if not slope_by_segment:
            return []
        low_index = min(slope_by_segment, key=lambda i: slope_by_segment[i].ci[1])
        high_index = max(slope_by_segment, key=lambda i: slope_by_segment[i].ci[0])
        margin_of_error = hypot(
            *(
                slope_by_segment[i].critical_value * slope_by_segment[i].se
                for i in (low_index, high_index)
            )
        )
        is_significant = (
            slope_by_segment[high_index].slope - slope_by_segment[low_index].slope > margin_of_error
        )
        return [(i, slope_by_segment[i]) for i in sorted((low_index, high_index)) if is_significant]


def compute_spline_test(
    fit: FittedModel, linear_model: ModelSolution, quantile_edges: FloatArray
) -> SplineTest:
    """Test `linear_model` against a linear spline in x, with the covariance estimator of `fit`.

    `quantile_edges` are the edges of equal-frequency bins of x, whose count must be a multiple of
    60. The spline has 1 to 5 knots, depending on the degrees of freedom. The result's `p` is NaN if
    the test is undefined.
    """
    df = min(
        fit.adjusted_slope.df + 1, fit.covariance_estimator.independent_unit_count, fit.residual_df
    )
    knot_count = sum(df >= min_df for min_df in _MIN_DF_BY_KNOT)
    x_index, x_mean = fit.x_index, fit.moments.means[fit.x_index]
    while True:
        quantile_count, tail_quantile_count = (
            len(quantile_edges) - 1,
            round(_MIN_TAIL_SHARE * (len(quantile_edges) - 1)),
        )
        knots = np.unique(quantile_edges[:: quantile_count // (knot_count + 1)])
        knots = knots[
            (knots > quantile_edges[tail_quantile_count])
            & (knots < quantile_edges[quantile_count - tail_quantile_count])
        ]
        segments = Segments(
            lambda block: block.get_column(x_index), knots if len(knots) else np.array([x_mean])
        )
        cross_products = SegmentCrossProducts.from_model(linear_model, segments)
        hinge_functions = _build_hinge_functions(segments, x_mean)
        spline_fit = PiecewiseLinearFit.from_cross_products(
            linear_model,
            fit.covariance_estimator,
            linear_model.regression.basis,
            cross_products,
            hinge_functions,
        )
        # If too few clusters inform the knots, p is NaN, and the loop retries with one knot fewer.
        if (
            not isnan(p := _compute_score_test_p(fit, spline_fit))
            or len(knots) < 2
            or not spline_fit.residual_sum_of_squares
        ):
            return SplineTest(fit, spline_fit, p)
        knot_count = len(knots) - 1


def _build_hinge_functions(segments: Segments, x_mean: float) -> FloatArray:
    """Return the hinge function of each cut of `segments`, shape (cuts, 2 × segments).

    A row has the function's value at each segment's origin, followed by its slope in each segment.
    A hinge equals x minus the cut on the side away from `x_mean`, and 0 on the other side.
    """
    is_above_knot = np.arange(len(segments)) > np.arange(len(segments.cuts))[:, None]
    slopes = np.where(segments.cuts[:, None] < x_mean, ~is_above_knot, is_above_knot) * 1.0
    return np.hstack([slopes * (segments.origins - segments.cuts[:, None]), slopes])


def _compute_score_test_p(fit: FittedModel, spline_fit: PiecewiseLinearFit) -> float:
    """Return the p value of the score test of linearity against `spline_fit`; NaN if undefined.

    With classical errors it equals the F test. The covariance uses the linear model's residuals.
    The Wald test, which uses the spline's, over-rejects with few clusters or a skewed x.
    """
    estimator, linear_model = fit.covariance_estimator, spline_fit.linear_model
    knot_count, regression = len(spline_fit.basis_functions), linear_model.regression
    residual_df = fit.sample.observation_count - linear_model.rank
    unit_count = min(estimator.independent_unit_count, residual_df)
    if not knot_count or unit_count <= knot_count or not regression.residual_ss:
        return nan
    evaluate_null_model = (
        replace(spline_fit, coefficients=np.zeros(knot_count))
        .build_linear_estimates(np.eye(knot_count))
        .evaluate_rows
    )
    x_hat_matrix = HatMatrix(
        linear_model.partial_out_effects(regression.x_residual / regression.x_residual_ss**0.5),
        1,
        None,
        None,
    )

    def evaluate_rows(block: Block) -> FloatArray:
        row_values = evaluate_null_model(block)
        # High leverage in x shrinks a row's residual, so divide it by 1 − h.
        row_values[-1] /= np.maximum(
            1 - x_hat_matrix.compute_leverages(block), HIGH_LEVERAGE_TOLERANCE
        )
        return row_values

    estimates = replace(
        linear_model.build_linear_estimates(estimator),
        evaluate_rows=evaluate_rows,
        bread=np.eye(knot_count),
    )
    covariance = fit.compute_covariances(estimates)[0]
    if estimator.needs_time or estimator.needs_strata:
        return covariance.compute_wald_test(spline_fit.coefficients).p
    statistic = (
        knot_count
        * replace(covariance, uses_hotelling_test=False)
        .compute_wald_test(spline_fit.coefficients)
        .f
    )
    # The statistic divided by its maximum, `unit_count`, has a beta distribution.
    return float(
        betaincc(
            knot_count / 2, (unit_count - knot_count) / 2, np.minimum(statistic / unit_count, 1)
        )
    )
