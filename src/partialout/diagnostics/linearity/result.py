"""The result of `Fit.shape`: a covariate-adjusted binscatter, and a test of linearity."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import isfinite, isnan, nan
from numbers import Integral, Real
from typing import Any

import numpy as np

from partialout.diagnostics.base import CheckResult, build_table_from_columns
from partialout.diagnostics.linearity.compute import BinCountReason, Binscatter, compute_binscatter
from partialout.diagnostics.linearity.formatting import (
    format_distinguishable_numbers,
    format_replaced_terms,
    format_x_values,
)
from partialout.diagnostics.linearity.plot import build_linearity_chart
from partialout.diagnostics.linearity.spline_test import SplineTest
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical
from partialout.execution.blocks import FloatArray
from partialout.interpretation.labels import (
    format_axis_label,
    format_covariance_label,
    format_covariate_list,
)
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock, Paragraph
from partialout.rendering.numbers import MISSING_VALUE_TEXT, format_p_value
from partialout.text_formatting import format_count
from partialout.validation import make_parameter_error

_MAX_BINS = 100
# A report makes about five checks, so a warning uses a fifth of the significance level.
_WARNING_ALPHA_FRACTION = 0.2
_BIN_COUNT_REASONS: frozendict[BinCountReason, str] = frozendict(
    {
        "requested": "as asked",
        "values": "one for each value",
        "balanced": "the number that best balances detail against noise",
        "maximum": "the most allowed by default for these rows",
        "minimum": "few because more would show mostly noise",
    }
)


def run_linearity(fit: FittedModel, bins: int | Iterable[float] | None = None) -> LinearityResult:
    """Compute the binscatter of `fit` and test its linearity; see `Fit.shape`.

    `bins` is a bin count, cut points in x's units, or None to select the bins from the data. Raise
    `PartialOutError` if `bins` is invalid or the bins cannot be estimated.
    """
    return LinearityResult(fit, compute_binscatter(fit, _validate_bins(bins)))


def _validate_bins(bins: int | Iterable[float] | None) -> int | FloatArray | None:
    """Return `bins` as an integer count or a sorted array of distinct cut points; None stays None.

    Raise `PartialOutError` unless `bins` specifies 2 to `_MAX_BINS` bins, with finite cut points.
    """
    if bins is None:
        return None
    if isinstance(bins, Integral) and 2 <= int(bins) <= _MAX_BINS:
        return int(bins)
    cut_points: list[Any] = list(bins) if isinstance(bins, Iterable) else []
    if 0 < len(cut_points) < _MAX_BINS and all(
        isinstance(cut_point, Real) and isfinite(cut_point) for cut_point in cut_points
    ):
        return np.unique(np.array(cut_points, dtype=np.float64))
    constraint = (
        f"an integer in [2, {_MAX_BINS}], or a list of 1 to {_MAX_BINS - 1} finite values to "
        "cut x at"
    )
    raise make_parameter_error(
        "bins", constraint, bins, "Omit it to select the bins from the data."
    )


@dataclass(frozen=True, repr=False, eq=False)
class LinearityResult(CheckResult):
    """The result of `Fit.shape`: a binscatter of y against x, and a test of linearity.

    Each bin's estimate is its mean of y with the controls and fixed effects held at their means.
    """

    _json_keys = ("sentence", "bins", "p", "slope")

    _title = "Is a straight line adequate?"

    _binscatter: Binscatter

    @property
    def bins(self) -> int:
        """The number of bins."""
        return len(self._binscatter.bin_estimates.x)

    @property
    def p(self) -> float:
        """The p value of the test of linearity, or NaN if the test is undefined."""
        return nan if self._binscatter.spline_test is None else self._binscatter.spline_test.p

    @property
    def slope(self) -> float:
        """The slope of the straight line that the bins are compared with.

        It equals the fit's slope unless the fit has controls derived from x, such as x², which the
        line omits.
        """
        return self._binscatter.linear_model.slope

    def _compute_verdict(self) -> Verdict:
        """Warn if the test clearly rejects linearity, unless the fit has another term in x."""
        if self._binscatter.spline_test is None:
            return build_verdict("two_x_values")
        if not self._binscatter.linear_model.regression.residual_ss:
            return build_verdict("exact_fit")
        if isnan(self.p):
            return build_verdict("line_not_testable")
        if not self._is_linearity_rejected:
            return build_verdict("line_not_rejected", p=self.p)
        if self._replaced_terms:
            return build_verdict("curve_not_tested", terms=self._replaced_terms)
        is_clear = self.p < _WARNING_ALPHA_FRACTION * (1 - self._fit.adjusted_slope.level)
        return build_verdict("line_rejected" if is_clear else "line_borderline", p=self.p)

    @property
    def table(self) -> Any:
        """A data frame with each bin's mean `x`, its `y`, the interval `low` to `high`, and `n`."""
        return self._fit.sample.make_frame(self._build_table_columns())

    def _build_table_columns(self) -> dict[str, Any]:
        bin_estimates = self._binscatter.bin_estimates
        y, low, high = extract_slope_columns(
            bin_estimates.y_estimates, "slope", "low", "high"
        ).values()
        return {
            "x": bin_estimates.x,
            "y": y,
            "low": low,
            "high": high,
            "n": bin_estimates.row_counts,
        }

    @property
    def _is_linearity_rejected(self) -> bool:
        return self.p < 1 - self._fit.adjusted_slope.level

    @property
    def _replaced_terms(self) -> str:
        """The names of the terms derived from x that the bins replace, or "" if there are none."""
        return format_replaced_terms(self._fit, self._binscatter)

    @property
    def sentence(self) -> str:
        """The conclusion of the test of linearity, as text."""
        x_name, spline_test = self._x_name, self._binscatter.spline_test
        if spline_test is None:
            return (
                f"Yes: the slope compares two values of {x_name}, and a line joins any two points."
            )
        if not self._binscatter.linear_model.regression.residual_ss:
            return "Yes: the straight line fits every row exactly."
        if not spline_test.tested_knot_count:
            return "The line cannot be tested: the controls hide any bend."
        if isnan(spline_test.p):
            return "The line cannot be tested: there are too few rows or clusters."
        p_text = format_p_value(spline_test.p, with_prefix=True)
        if not self._is_linearity_rejected:
            return f"The data show no clear departure from a straight line ({p_text})."
        return (
            f"The data depart from a straight line ({p_text}). "
            f"{self._format_segment_slopes(spline_test)}"
        )

    def _format_segment_slopes(self, spline_test: SplineTest) -> str:
        """Return a sentence that compares the two most different segments of `spline_test`.

        If no two segments differ significantly, the sentence says so instead.
        """
        if not (differing_segments := spline_test.find_differing_segments()):
            return "No two stretches are determined well enough to say where."
        x_name, unit_formatter = self._x_name, self._unit_formatter
        knot_texts = format_x_values(self._fit, spline_test.knots)
        range_texts = [
            f"below {knot_texts[0]}",
            *(f"from {low} to {high}" for low, high in pairwise(knot_texts)),
            f"above {knot_texts[-1]}",
        ]
        (left_index, left_slope), (right_index, right_slope) = differing_segments
        return (
            f"Allowed to bend, {unit_formatter.subject} is "
            f"{unit_formatter.format_change(left_slope.slope)} {unit_formatter.comparison} where "
            f"{x_name} is {range_texts[left_index]}, and "
            f"{unit_formatter.format_change(right_slope.slope)} where it is "
            f"{range_texts[right_index]}; by the straight line it is "
            f"{unit_formatter.format_change(self.slope)} throughout."
        )

    def _iter_details(self) -> Iterator[Element]:
        """Yield the paragraph on the binning method, the table of bins, and the notes."""
        fit = self._fit
        columns = self._build_table_columns()
        spline_test = self._binscatter.spline_test
        value_texts = format_distinguishable_numbers(
            np.concatenate([columns["y"], columns["low"], columns["high"]])
        )
        y_texts, low_texts, high_texts = np.reshape(value_texts, (3, -1)).tolist()
        limit_text_pairs = zip(low_texts, high_texts, strict=True)
        yield Paragraph(self._format_binning_method())
        yield build_table_from_columns(
            (format_axis_label(fit, fit.x_term), format_x_values(fit, columns["x"])),
            (format_axis_label(fit, fit.y_term), y_texts),
            (
                self._interval_name,
                (
                    MISSING_VALUE_TEXT
                    if low_text == MISSING_VALUE_TEXT
                    else f"[{low_text}, {high_text}]"
                    for low_text, high_text in limit_text_pairs
                ),
            ),
            ("Rows", (f"{row_count:,}" for row_count in columns["n"])),
            align="lrrr" if is_x_categorical(fit) else "rrrr",
        )
        if self._replaced_terms:
            yield NoteBlock(
                f"The bins and the line leave out {self._replaced_terms}, which cannot be held "
                f"fixed while {self._x_name} moves. So this line is not the fit's."
            )
        covariance_note = f"Standard errors are {format_covariance_label(fit)}."
        if spline_test is not None and not isnan(self.p):
            covariance_note += (
                " The test lets the line bend at "
                f"{format_count(spline_test.tested_knot_count, 'point')}."
            )
        yield NoteBlock(covariance_note)
        if any(isnan(estimate.se) for estimate in self._binscatter.bin_estimates.y_estimates):
            yield NoteBlock("A bin with too few rows or clusters has no interval.")

    def _format_binning_method(self) -> str:
        """Return a paragraph that explains the choice of bins and what each estimate means.

        The choice of bins is omitted if x is categorical or has only two values.
        """
        x_name, y_name = self._x_name, self._format_name(self._fit.y_index)
        covariates_text = format_covariate_list(self._binscatter.linear_model)
        estimate_text = f"Each dot is the mean of {y_name}" + (
            f", with {covariates_text} held fixed." if covariates_text else "."
        )
        if self._binscatter.spline_test is None:
            return estimate_text
        bins_text = (
            f"The values of {x_name} are cut into {self.bins} bins, "
            f"{_BIN_COUNT_REASONS[self._binscatter.bin_count_reason]}."
        )
        if not covariates_text:
            return f"{bins_text} {estimate_text}"
        return (
            f"{bins_text} {estimate_text} Binning the residuals instead would mix rows from all "
            f"along {x_name}, which can hide a curve or invent one."
        )

    def build_chart(self) -> Chart:
        """Return a chart of the bin estimates, their intervals, and the fitted straight line."""
        return build_linearity_chart(self._fit, self._binscatter, self._title)
