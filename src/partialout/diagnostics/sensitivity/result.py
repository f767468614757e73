"""The result of `Fit.sensitivity`: robustness values, and bounds on omitted variable bias."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf, isnan
from numbers import Real
from typing import Any

import numpy as np

from partialout.diagnostics.base import CheckResult, build_table_from_columns
from partialout.diagnostics.sensitivity.benchmark_variance import compute_bound_input_covariance
from partialout.diagnostics.sensitivity.compute import (
    BiasBound,
    PartialR2,
    SensitivityStatistics,
    compute_slope_surface,
    find_strongest_control,
)
from partialout.diagnostics.sensitivity.plot import build_sensitivity_chart
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_binary_column
from partialout.interpretation.labels import (
    format_covariance_label,
    format_covariate_list,
    get_slope_noun,
)
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock, Paragraph
from partialout.rendering.numbers import (
    format_interval,
    format_number,
    format_number_column,
    format_percent,
)
from partialout.text_formatting import join_sentences
from partialout.validation import make_parameter_error

_MAX_MULTIPLES = 50


def run_sensitivity(
    fit: FittedModel,
    benchmark: str | Iterable[str] | None = None,
    multiples: float | Iterable[float] = (1, 2, 3),
) -> SensitivityResult:
    """Compute the robustness values of `fit`, and bounds for `multiples` of `benchmark`.

    If `benchmark` is None, the strongest control is used; if no control qualifies, the result has
    no bounds. Raise `PartialOutError` for an invalid argument or a fit without residual variation.
    """
    validated_multiples = _validate_multiples(multiples)
    statistics = SensitivityStatistics.from_fit(fit)
    if benchmark is not None:
        if not (benchmark_covariates := fit.find_covariates(benchmark, "benchmark")):
            constraint = "the name of at least one control"
            raise make_parameter_error("benchmark", constraint, benchmark, "Name one, or omit it.")
        benchmark_r2 = PartialR2.from_covariates(fit, benchmark_covariates)
    elif strongest_control := find_strongest_control(fit, statistics):
        benchmark_covariates, benchmark_r2 = [strongest_control[0]], strongest_control[1]
    else:
        return SensitivityResult(fit, statistics, [], None, False, [])
    covariance = None
    if not (statistics.is_classical and fit.settings.covariance_type):  # Unless `vcov` is "iid".
        covariance = compute_bound_input_covariance(fit, benchmark_covariates)
    bounds = [
        statistics.compute_bound(benchmark_r2, multiple, covariance)
        for multiple in validated_multiples
    ]
    return SensitivityResult(
        fit, statistics, benchmark_covariates, benchmark_r2, benchmark is None, bounds
    )


def _validate_multiples(multiples: float | Iterable[float]) -> list[float]:
    """Return `multiples`, a number or an iterable, as a list of floats.

    Raise `PartialOutError` unless there are 1 to `_MAX_MULTIPLES` positive finite numbers.
    """
    multiple_list: list[Any] = list(multiples) if isinstance(multiples, Iterable) else [multiples]
    if not 0 < len(multiple_list) <= _MAX_MULTIPLES or not all(
        isinstance(multiple, Real) and 0 < float(multiple) < inf for multiple in multiple_list
    ):
        constraint = f"1 to {_MAX_MULTIPLES} finite numbers > 0, such as (1, 2, 3)"
        raise make_parameter_error("multiples", constraint, multiples)
    return [float(multiple) for multiple in multiple_list]


# A larger multiple shows only that the benchmark is weak, so the verdict does not quote it.
_MAX_QUOTED_MULTIPLE = 20


@dataclass(frozen=True, repr=False, eq=False)
class SensitivityResult(CheckResult):
    """The result of `Fit.sensitivity`: omitted-variable bounds (Cinelli and Hazlett, 2020)."""

    _json_keys = (
        "sentence",
        "robustness_value",
        "robustness_value_alpha",
        "robustness_value_vcov",
        "benchmark",
        "erasing_multiple",
    )

    _title = "How strong would an omitted variable have to be?"

    _statistics: SensitivityStatistics
    _benchmark_covariates: list[Covariate]
    _benchmark_r2: PartialR2 | None
    _is_default_benchmark: bool
    _bounds: list[BiasBound]

    @property
    def robustness_value(self) -> float:
        """The partial R² with both x and y at which an omitted variable can zero the slope."""
        return self._statistics.compute_robustness_value()

    @property
    def robustness_value_alpha(self) -> float:
        """The partial R² at which the slope can become insignificant, with classical errors."""
        return self._classical_statistics.compute_robustness_value(
            self._classical_statistics.critical_value
        )

    @property
    def robustness_value_vcov(self) -> float:
        """The partial R² at which the slope can become insignificant, with the fit's `vcov`.

        The printed result shows this value.
        """
        return self._statistics.compute_robustness_value(self._statistics.critical_value)

    @property
    def _classical_statistics(self) -> SensitivityStatistics:
        return self._statistics.with_classical_errors(self._fit.settings.level)

    @property
    def benchmark(self) -> tuple[str, ...]:
        """The labels of the benchmark covariates, of which the bounds are multiples."""
        return tuple(covariate.label for covariate in self._benchmark_covariates)

    @property
    def erasing_multiple(self) -> float | None:
        """The multiple of the benchmark at which the slope can reach zero; None if no benchmark."""
        return (
            None
            if self._benchmark_r2 is None
            else self._statistics.find_zero_slope_multiple(self._benchmark_r2)
        )

    @property
    def table(self) -> Any:
        """A frame with the worst-case slope for each `multiple` of the benchmark.

        `r2_x` and `r2_y` are the omitted variable's partial R² with x and with y. The `slope` has
        the classical interval `low` to `high`, and `low_vcov` to `high_vcov` with the fit's
        covariance estimator. `status` is "possible", "capped" if `r2_y` is held at 1, or
        "impossible" if `r2_x` would exceed 1.
        """
        benchmark_r2 = self._benchmark_r2
        classical_bounds = [
            self._classical_statistics.compute_bound(benchmark_r2, bound.multiple)
            for bound in self._bounds
            if benchmark_r2
        ]
        column_names = ("multiple", "r2_x", "r2_y", "slope", "low", "high")
        columns = {
            column_name: np.array([getattr(bound, column_name) for bound in classical_bounds])
            for column_name in column_names
        }
        vcov_columns = {
            f"{limit_name}_vcov": np.array([getattr(bound, limit_name) for bound in self._bounds])
            for limit_name in column_names[4:]
        }
        statuses = np.array([bound.status for bound in self._bounds], dtype=str)
        return self._fit.sample.make_frame({**columns, "status": statuses, **vcov_columns})

    def _compute_verdict(self) -> Verdict:
        """Return the required strength in words. No data can rule out such a variable."""
        text = (
            f"To erase the {get_slope_noun(self._fit)}, something left out would have to account "
            f"for {format_percent(self.robustness_value)} of the unexplained differences in both "
            f"{self._x_name} and {self._y_name}."
        )
        if not self._statistics.slope:
            text = self.sentence
        elif not (self._fit.adjusted_slope.is_significant or isnan(self._fit.adjusted_slope.p)):
            text = (
                f"The {get_slope_noun(self._fit)} is not clearly different from zero as it is, "
                "and something left out could move it either way."
            )
        elif (
            self._benchmark_r2 is not None
            and not self._benchmark_r2.is_weak
            and not _MAX_QUOTED_MULTIPLE < (self.erasing_multiple or 0) < inf
        ):
            text = join_sentences(text, self._format_erasing_multiple())
        return build_verdict("omitted_variable", required_strength=text)

    @cached_property
    def _benchmark_name(self) -> str:
        return format_covariate_list(self._fit, self._benchmark_covariates) + " together" * (
            len(self._benchmark_covariates) > 1
        )

    @property
    def sentence(self) -> str:
        """The robustness value and its equivalent multiple of the benchmark, as text."""
        if not self._statistics.slope:
            return "The slope is already zero, so there is nothing for an omitted variable to undo."
        text = (
            "To bring the slope to zero, an omitted variable would have to explain "
            f"{format_percent(self.robustness_value)} of what is left of both {self._x_name} and "
            f"{self._y_name}."
        )
        return join_sentences(text, self._format_erasing_multiple())

    def _format_erasing_multiple(self) -> str:
        """Return the sentence on `erasing_multiple`, or "" if there is no benchmark."""
        if (multiple := self.erasing_multiple) is None or self._benchmark_r2 is None:
            return ""
        if multiple == inf:
            return f"No multiple of {self._benchmark_name} would do it."
        max_multiple = self._benchmark_r2.max_multiple
        # Rounding must not name a multiple that no variable can have.
        if max(float(f"{multiple:.2g}"), round(multiple) * (multiple > 10)) >= max_multiple:
            return (
                "Only a variable near the strongest possible, which is "
                f"{_format_relative_strength(max_multiple, 3)} as {self._benchmark_name}, would."
            )
        return (
            f"A variable {_format_relative_strength(multiple, 2)} as {self._benchmark_name} could "
            "do that."
        )

    def _iter_details(self) -> Iterator[Element]:
        """Yield the paragraph on significance and, if there is a benchmark, its bounds."""
        yield Paragraph(self._format_significance())
        if (benchmark_r2 := self._benchmark_r2) is None:
            yield NoteBlock("The model has no control to compare an omitted variable with.")
            return
        x_name, y_name = self._x_name, self._y_name
        selection_note = ", as the strongest of the controls" * self._is_default_benchmark
        yield Paragraph(
            f"The benchmark is {self._benchmark_name}{selection_note}. It explains "
            f"{format_percent(benchmark_r2.r2_x)} of what the other terms leave of {x_name}, and "
            f"{format_percent(benchmark_r2.r2_y)} of {y_name}."
        )
        yield from self._iter_bound_elements(benchmark_r2)
        if caveats := join_sentences(*self._iter_caveats(benchmark_r2)):
            yield NoteBlock(caveats)

    def _iter_caveats(self, benchmark_r2: PartialR2) -> Iterator[str]:
        """Yield the reasons why bounds based on `benchmark_r2` may understate the bias."""
        if benchmark_r2.is_weak:
            yield "The benchmark explains so little that a large multiple is no comfort."
        numeric_terms = (term for term in self._fit.controls if term.kind == "number")
        if not all(is_binary_column(self._fit, term.columns[0]) for term in numeric_terms):
            yield (
                "The bounds assume that the controls have the right form. A curve in one, or a "
                "product of two, counts as an omitted variable, and can be far stronger than the "
                "control as it was fitted. flexible() checks for those."
            )

    def _format_significance(self) -> str:
        """Return a paragraph on the partial R² that would make the slope insignificant.

        If the slope has no standard error or is already insignificant, the paragraph says so
        instead.
        """
        slope, estimator = self._fit.adjusted_slope, self._fit.covariance_estimator
        insignificant_text = f"insignificant at {self._alpha_text}"
        if isnan(slope.se):
            return "The slope has no standard error, so nothing can be said of its significance."
        if not slope.is_significant:
            return f"The slope is already {insignificant_text}."
        text = (
            f"Explaining {format_percent(self.robustness_value_vcov)} would make it "
            f"{insignificant_text}."
        )
        if estimator.is_classical:
            return text
        return (
            f"{text} That is with errors that are "
            f"{format_covariance_label(self._fit, estimator)}; with classical ones it is "
            f"{format_percent(self.robustness_value_alpha)}."
        )

    def _iter_bound_elements(self, benchmark_r2: PartialR2) -> Iterator[Element]:
        """Yield the table of bounds, and notes on capped and impossible multiples."""
        if possible_bounds := [bound for bound in self._bounds if bound.status != "impossible"]:
            yield build_table_from_columns(
                (
                    "Strength",
                    (f"{format_number(bound.multiple)} × benchmark" for bound in possible_bounds),
                ),
                ("R² with x", (format_percent(bound.r2_x) for bound in possible_bounds)),
                ("R² with y", (format_percent(bound.r2_y) for bound in possible_bounds)),
                ("Slope", format_number_column(bound.slope for bound in possible_bounds)),
                (
                    self._interval_name,
                    (format_interval(bound.low, bound.high) for bound in possible_bounds),
                ),
            )
        if any(bound.status == "capped" for bound in possible_bounds):
            yield NoteBlock("Where R² with y is 100%, that variable could explain all of it.")
        if impossible_multiples := [
            bound.multiple for bound in self._bounds if bound.status == "impossible"
        ]:
            yield NoteBlock(
                "No omitted variable can be "
                f"{_format_relative_strength(min(impossible_multiples))} as "
                f"{self._benchmark_name}: at {format_number(benchmark_r2.max_multiple, 3)} times "
                f"it would explain all that is left of {self._x_name}."
            )

    def build_chart(self) -> Chart:
        """Return a contour plot of the slope against an omitted variable's two partial R²."""
        surface = compute_slope_surface(self._statistics, self._benchmark_r2, self._bounds)
        return build_sensitivity_chart(
            self._fit, surface, self.robustness_value, self._benchmark_name, self._title
        )


def _format_relative_strength(multiple: float, digit_count: int = 4) -> str:
    """Return `multiple` as a phrase such as "2 times as strong", or "as strong" for 1.

    `digit_count` is the number of significant digits.
    """
    multiple_text = format_number(multiple, digit_count)
    return "as strong" if multiple_text == "1" else f"{multiple_text} times as strong"
