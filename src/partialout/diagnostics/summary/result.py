"""The result of `Fit.summary`: every coefficient, and the goodness of fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import floor, isfinite, isnan, log10
from typing import Any

from partialout.diagnostics.base import build_table_from_columns
from partialout.diagnostics.overview import format_sample_details
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.diagnostics.summary.compute import (
    CoefficientEstimates,
    compute_goodness_of_fit,
    compute_residual_quantiles,
    estimate_coefficients,
)
from partialout.diagnostics.summary.plot import build_coefficient_chart
from partialout.estimation import effect_sizes
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import InvertedTestSlope, Slope
from partialout.interpretation.estimator_labels import format_estimator_exceptions, list_vcov_names
from partialout.interpretation.labels import format_display_name
from partialout.interpretation.notes import format_notes
from partialout.interpretation.notes.covariance import UNDEFINED_SE_TEXT
from partialout.interpretation.subset import (
    add_subset_to_chart,
    add_subset_to_document,
    format_subset,
)
from partialout.interpretation.units import (
    format_confidence_level,
    format_confidence_set,
    format_interval_name,
)
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Document, Element, NoteBlock, Table
from partialout.rendering.numbers import (
    format_interval,
    format_number,
    format_number_column,
    format_p_value,
)
from partialout.rendering.plottable import Plottable
from partialout.text_formatting import format_list

INTERCEPT_LABEL = "Intercept"


@dataclass(frozen=True, repr=False, eq=False)
class SummaryResult(Plottable):
    """The result of `Fit.summary`: the full regression's coefficients and goodness of fit.

    Unless `vcov` was given, each coefficient and the F test have their own covariance estimator.
    """

    _json_keys = (
        "residual_quantiles",
        "residual_se",
        "residual_df",
        "r2",
        "adjusted_r2",
        "within_r2",
        "f",
        "f_df",
        "f_p",
        "standardized_slope",
        "partial_correlation",
        "partial_correlation_ci",
        "semipartial_correlation",
    )

    _fit: FittedModel
    terms: Sequence[str]
    """The coefficients' labels in formula syntax, such as "species[Gentoo]"."""
    names: Sequence[str]
    """The coefficients' display names, such as "species: Gentoo"."""
    coefficients: Sequence[Slope]
    """Each coefficient with its inference, in the order of `terms`."""
    residual_quantiles: tuple[float, ...]
    """The minimum, quartiles and maximum of the residuals, each multiplied by √weight."""
    residual_se: float
    """The residual standard error."""
    residual_df: int
    """The residual degrees of freedom."""
    r2: float
    """The share of y's variance that the model explains, fixed effects included."""
    adjusted_r2: float
    """`r2`, adjusted for the number of parameters."""
    within_r2: float
    """The R² after removing the fixed effects; equal to `r2` if there are none."""
    f: float
    """The F statistic for the hypothesis that every coefficient but the intercept is zero."""
    f_df: tuple[int, float]
    """The numerator and denominator degrees of freedom of `f`."""
    f_p: float
    """The p value of `f`."""
    standardized_slope: float
    """The slope in standard deviations of y for one standard deviation of x."""
    partial_correlation: float
    """The correlation of the residuals of x and y."""
    partial_correlation_ci: tuple[float, float]
    """The confidence interval of `partial_correlation`."""
    semipartial_correlation: float
    """The correlation of x's residual with y itself."""
    notes: Sequence[str]
    """The messages that are printed below the tables."""

    @property
    def table(self) -> Any:
        """A frame of `term`, `estimate`, `se`, `t`, `p` and `vcov`, any intercept first."""
        columns = extract_slope_columns(self.coefficients, "slope", "se", "t", "p")
        estimates = columns.pop("slope")
        return self._fit.sample.make_frame(
            {"term": list(self.terms), "estimate": estimates, **columns}
            | {"vcov": list_vcov_names(self.coefficients)}
        )

    def build_document(self) -> Document:
        """Return the tables of coefficients, residual quantiles and fit statistics, with notes."""
        fit, slopes = self._fit, self.coefficients
        number_texts = _format_aligned_numbers(
            [value for slope in slopes for value in (slope.slope, slope.se)]
        )
        coefficient_table = build_table_from_columns(
            ("term", self.names),
            ("estimate", number_texts[::2]),
            ("std. error", number_texts[1::2]),
            (
                "t",
                (
                    f"{slope.t:z.2f}" if abs(slope.t) < 1e4 else format_number(slope.t)
                    for slope in slopes
                ),
            ),
            ("p", (format_p_value(slope.p) for slope in slopes)),
            (format_interval_name(fit), map(format_confidence_set, slopes)),
        )
        residual_label = (
            "Residuals" if fit.sample.spec.weight_column is None else "Weighted residuals"
        )
        quantile_row = [residual_label, *format_number_column(self.residual_quantiles, 6)]
        residual_table = Table(["", "min", "25%", "median", "75%", "max"], [quantile_row])
        statistics_table = Table(
            ["", ""],
            [
                *format_sample_details(fit),
                *self._format_goodness_of_fit(),
                *self._format_effect_sizes(),
            ],
            "ll",
        )
        elements: list[Element] = [
            coefficient_table,
            residual_table,
            statistics_table,
            *map(NoteBlock, self.notes),
        ]
        document = Document(f"Regression of {format_display_name(fit, fit.y_term)}", elements)
        return add_subset_to_document(format_subset(fit), document)

    def build_chart(self) -> Chart:
        """Return a forest plot of the coefficients and their intervals, without the intercept."""
        chart = build_coefficient_chart(self._fit, self.names, self.coefficients)
        return add_subset_to_chart(format_subset(self._fit), chart)

    def _format_effect_sizes(self) -> list[tuple[str, str]]:
        """Return (label, text) rows for x's standardized slope and correlations, where defined."""
        interval_text = (
            ""
            if isnan(self.partial_correlation_ci[0])
            else f", {format_confidence_level(self._fit)} interval "
            f"{format_interval(*self.partial_correlation_ci)}"
        )
        x_name = format_display_name(self._fit, self._fit.x_index)
        rows = [
            ("Standardized slope", self.standardized_slope, f", for {x_name}"),
            ("Partial correlation", self.partial_correlation, interval_text),
            ("Semi-partial correlation", self.semipartial_correlation, ""),
        ]
        return [
            (label, format_number(value) + suffix)
            for label, value, suffix in rows
            if not isnan(value)
        ]

    def _format_goodness_of_fit(self) -> list[tuple[str, str]]:
        """Return (label, text) rows for the residual standard error, R² and the F test."""
        absorbed_effects = self._fit.sample.absorbed_effects
        within_text = f", within groups {format_number(self.within_r2)}" if absorbed_effects else ""
        f_text = format_number(self.f)
        if not isnan(self.f):
            df_text = f"{self.f_df[0]:,} and {round(self.f_df[1], 1):,} df"
            f_text += f" on {df_text}, {format_p_value(self.f_p, with_prefix=True)}"
        return [
            (
                "Residual std. error",
                f"{format_number(self.residual_se)} on {self.residual_df:,} df",
            ),
            (
                "R²",
                f"{format_number(self.r2)}, adjusted "
                f"{format_number(self.adjusted_r2)}{within_text}",
            ),
            ("F, of the terms shown" if absorbed_effects else "F", f_text),
        ]


def _format_aligned_numbers(values: Sequence[float]) -> list[str]:
    """Return `values` as text with a common number of decimal places.

    If a nonzero magnitude is at most 1e-4, or the magnitudes span a factor of 1e4 or more, each
    value gets 5 significant digits instead.
    """
    magnitudes = [abs(value) for value in values if value and isfinite(value)]
    if magnitudes and max(magnitudes) < 1e4 * min(magnitudes) and min(magnitudes) > 1e-4:
        return format_number_column(
            values, digits=4 + floor(log10(max(magnitudes))) - floor(log10(min(magnitudes)))
        )
    return [format_number(value, 5) for value in values]


def run_summary(fit: FittedModel, *, with_fit_notes: bool = True) -> SummaryResult:
    """Return the summary of the full regression of `fit`; see `Fit.summary`.

    If `with_fit_notes` is true, the summary's notes begin with `fit.model_notes`.
    """
    coefficients, fit_statistics = estimate_coefficients(fit), compute_goodness_of_fit(fit)
    term_labels = [
        INTERCEPT_LABEL if column is None else fit.sample.column_names[column]
        for column in coefficients.columns
    ]
    display_names = [
        INTERCEPT_LABEL if column is None else format_display_name(fit, column)
        for column in coefficients.columns
    ]
    return SummaryResult(
        _fit=fit,
        terms=term_labels,
        names=display_names,
        coefficients=coefficients.estimates,
        residual_quantiles=compute_residual_quantiles(fit),
        residual_df=fit.residual_df,
        residual_se=fit_statistics.residual_se,
        r2=fit_statistics.r2,
        adjusted_r2=fit_statistics.adjusted_r2,
        within_r2=fit_statistics.within_r2,
        f=coefficients.joint_test.f,
        f_df=coefficients.joint_test.df,
        f_p=coefficients.joint_test.p,
        standardized_slope=effect_sizes.compute_standardized_slope(fit),
        partial_correlation=effect_sizes.compute_partial_correlation(fit),
        partial_correlation_ci=effect_sizes.compute_partial_correlation_interval(fit),
        semipartial_correlation=effect_sizes.compute_semipartial_correlation(fit),
        notes=[
            *format_notes(fit.model_notes if with_fit_notes else ()),
            *_iter_summary_notes(fit, display_names, coefficients),
        ],
    )


def _iter_summary_notes(
    fit: FittedModel, term_names: Sequence[str], coefficients: CoefficientEstimates
) -> Iterator[str]:
    """Yield notes on estimators, an absorbed intercept, undefined values and weak instruments."""
    estimators = [slope.estimator for slope in coefficients.estimates]
    named_estimators = zip(
        [*term_names, "the F test"], [*estimators, coefficients.joint_test.estimator], strict=True
    )
    yield from filter(None, [format_estimator_exceptions(fit, named_estimators)])
    if fit.sample.absorbed_effects:
        yield "The absorbed effects include the intercept, so none is shown."
    for reason_code, reason_text in UNDEFINED_SE_TEXT.items():
        affected_terms = [
            term_name
            for term_name, term_reason in zip(
                term_names, coefficients.undefined_se_reasons, strict=True
            )
            if term_reason == reason_code
        ]
        # `fit.notes` already reports the slope's reason.
        if affected_terms and reason_code != fit.undefined_se_reason:
            yield f"There is no standard error for {format_list(affected_terms)}: {reason_text}."
    if (
        isnan(coefficients.joint_test.f)
        and fit.regression.y_residual_ss
        and not all(coefficients.undefined_se_reasons)
    ):
        yield (
            "There is no F test: too few rows or clusters determine the coefficients to estimate "
            "their joint variance."
        )
    if isinstance(fit.adjusted_slope, InvertedTestSlope):
        yield (
            f"p and the interval of {format_display_name(fit, fit.x_term)} come from the "
            f"{fit.adjusted_slope.test_name} test, which allows for weak instruments. The other "
            "intervals, and F, do not."
        )
