"""The result of `Fit.compute_simple_slopes`: the slope at each value of a moderator."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from math import isnan
from typing import Any

from partialout.diagnostics.base import CheckResult, build_table_from_columns
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.diagnostics.simple_slopes.compute import SimpleSlopes, compute_simple_slopes
from partialout.diagnostics.simple_slopes.plot import build_simple_slopes_chart
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.formula.moderation import parse_fixed_value
from partialout.interpretation.conclusions import format_equality_test, format_point_qualifier
from partialout.interpretation.labels import (
    format_grouping_name,
    format_level_names,
    get_slope_noun,
)
from partialout.interpretation.units import format_confidence_set
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock
from partialout.rendering.numbers import (
    format_number,
    format_number_column,
    format_p_value,
    format_percent,
)
from partialout.sources.level_encoding import format_level
from partialout.text_formatting import format_list, join_sentences
from partialout.validation import make_parameter_error

_MAX_VALUES = 1000


@dataclass(frozen=True, repr=False, eq=False)
class SimpleSlopesResult(CheckResult):
    """The result of `Fit.compute_simple_slopes`: the slope at each value of a moderator."""

    _json_keys = ("sentence", "column", "p", "significant_ranges")
    _is_slope_check = False

    _estimates: SimpleSlopes

    @property
    def column(self) -> str:
        """The name of the moderator."""
        return self._estimates.column

    @property
    def p(self) -> float:
        """The p value of the interaction test, whose null is that the slope does not vary."""
        return self._estimates.test.p

    @property
    def significant_ranges(self) -> list[tuple[Any, Any]]:
        """The ranges of a numeric moderator, within the data, in which the interval excludes 0."""
        curve = self._estimates.curve
        return [
            (self._convert_value(start), self._convert_value(end))
            for start, end, _ in (curve.significant_ranges if curve else ())
        ]

    @property
    def table(self) -> Any:
        """A data frame of the moderator's `value`, and `slope`, `se`, `low`, `high` and `p`."""
        estimates = self._estimates
        columns = extract_slope_columns(estimates.slopes, "slope", "se", "low", "high", "p")
        values = list(map(self._convert_value, estimates.values))
        return self._fit.sample.make_frame({"value": values, **columns})

    def _compute_verdict(self) -> Verdict:
        """Warn if the test is significant, since one slope then describes only the average."""
        if isnan(self.p):
            return build_verdict("not_computed", message="The interaction has no test.")
        is_significant = self.p < 1 - self._fit.adjusted_slope.level
        return build_verdict("slope_varies" if is_significant else "no_clear_moderation", p=self.p)

    def _convert_value(self, value: Any) -> Any:
        """Return `value`, as a datetime if it is a date's number of days."""
        if isinstance(value, str) or self._fit.sample.source.get_column_kind(self.column) != "date":
            return value
        return self._fit.sample.source.get_column(self.column).to_local_time(value)

    def _format_value(self, value: Any) -> str:
        value = self._convert_value(value)
        if isinstance(value, datetime):
            return str(value.date())
        if self._fit.sample.source.get_column_kind(self.column) == "boolean" and value in (0, 1):
            value = bool(value)
        if isinstance(value, float) and not value.is_integer():
            return format_number(value)
        return format_level_names(self._fit, self.column, [format_level(value)])[0]

    @cached_property
    def _moderator_name(self) -> str:
        return format_grouping_name(self._fit, self.column)

    @property
    def _title(self) -> str:
        return f"How does the {get_slope_noun(self._fit)} vary with {self._moderator_name}?"

    @property
    def sentence(self) -> str:
        """The slope at the outermost values, the interaction test and the significant ranges."""
        estimates, noun = self._estimates, get_slope_noun(self._fit)
        test = estimates.test
        test_text = f"The data cannot test whether the {noun}s differ."
        if not isnan(test.p):
            test_text = f"The {noun}s {format_equality_test(self._fit, test.f, test.df, test.p)}."
        return join_sentences(self._format_extremes(), test_text, self._format_ranges())

    def _format_extremes(self) -> str:
        """Return a sentence with the slopes at the outer values or, for levels, the extremes."""
        estimates, units = self._estimates, self._unit_formatter
        pairs = [
            (value, slope.slope)
            for value, slope in zip(estimates.values, estimates.slopes, strict=True)
            if not isnan(slope.slope)
        ]
        if not pairs:
            return ""
        pairs.sort(key=lambda pair: pair[estimates.curve is None])
        (first_value, first_slope), (last_value, last_slope) = pairs[0], pairs[-1]
        qualifier = format_point_qualifier(self._fit, estimates.point, estimates.averaged_columns)
        text = (
            f"Where {self._moderator_name} is {self._format_value(first_value)}, {units.subject} "
            f"is {units.format_change(first_slope)} {units.comparison}{qualifier}"
        )
        if len(pairs) > 1:
            text += (
                f"; where it is {self._format_value(last_value)}, {units.format_change(last_slope)}"
            )
        return f"{text}."

    def _format_ranges(self) -> str:
        """Return a sentence on the ranges of the moderator in which the interval excludes 0."""
        curve, noun = self._estimates.curve, get_slope_noun(self._fit)
        if curve is None or all(isnan(slope.se) for slope in curve.slopes):
            return ""
        if not curve.significant_ranges:
            return f"The {noun} is not clearly different from zero anywhere in the data."
        clauses = [
            f"{'positive' if sign > 0 else 'negative'} where {self._moderator_name} is from "
            f"{self._format_value(start)} to {self._format_value(end)} "
            f"({format_percent(share)} of the rows)"
            for (start, end, sign), share in zip(
                curve.significant_ranges, curve.significant_shares, strict=True
            )
        ]
        return f"The {noun} is clearly {format_list(clauses)}."

    def _iter_details(self) -> Iterator[Element]:
        estimates, slopes = self._estimates, self._estimates.slopes
        counts, units = estimates.row_counts, self._unit_formatter
        coefficient_texts = format_number_column(slope.slope for slope in slopes)
        se_column = ("s.e.", format_number_column(slope.se for slope in slopes))
        value_columns = [
            (units.value_name, coefficient_texts),
            se_column,
            (self._interval_name, [format_confidence_set(slope, 3) for slope in slopes]),
        ]
        if units.is_rescaled:
            value_columns = [
                (units.value_name, [units.format_signed(slope.slope) for slope in slopes]),
                (self._interval_name, list(map(units.format_signed_set, slopes))),
                ("coefficient", coefficient_texts),
                se_column,
            ]
        yield build_table_from_columns(
            (self._moderator_name, map(self._format_value, estimates.values)),
            *([] if counts is None else [("rows", (f"{count:,.0f}" for count in counts))]),
            *value_columns,
            ("p", (format_p_value(slope.p) for slope in slopes)),
            is_primary=True,
            note=units.format_table_note() * bool(units.is_rescaled or units.unit),
        )
        if any(isnan(slope.slope) for slope in slopes):
            yield NoteBlock("A slope is missing where the data or the model do not determine it.")
        if (curve := estimates.curve) and (
            outside_values := [
                v for v in estimates.values if not curve.grid[0] <= v <= curve.grid[-1]
            ]
        ):
            yield NoteBlock(
                f"The data do not reach {format_list(map(self._format_value, outside_values))}, "
                "so the model is extrapolated there."
            )

    def build_chart(self) -> Chart:
        """Return the slope across the moderator with its band, or a forest plot for levels."""
        value_names = list(map(self._format_value, self._estimates.values))
        return build_simple_slopes_chart(self._fit, self._estimates, value_names, self._title)


def run_simple_slopes(
    fit: FittedModel, column: Hashable, values: object = None
) -> SimpleSlopesResult:
    """Return the slopes of `fit` at `values` of `column`; see `Fit.compute_simple_slopes`."""
    value_list = None
    if values is not None:
        is_collection = isinstance(values, Iterable) and not isinstance(values, str)
        items: Any = values if is_collection and getattr(values, "ndim", 1) != 0 else [values]
        value_list = [parse_fixed_value(value, "values") for value in items]
        if not 0 < len(value_list) <= _MAX_VALUES:
            raise make_parameter_error("values", f"1 to {_MAX_VALUES:,} values", values)
    return SimpleSlopesResult(fit, compute_simple_slopes(fit, str(column), value_list))
