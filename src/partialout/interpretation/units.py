"""Formatting of slopes and intervals in display units, such as percent or currency."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import expm1, floor, inf, isfinite, isinf, isnan, log, log10

from partialout.estimation.fitted_model import FittedModel, cache_per_fit
from partialout.estimation.focal_term import is_binary_column, is_x_categorical
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.formula.parser import FormulaNode
from partialout.interpretation.labels import (
    CURRENCY_PATTERN,
    LOG_BASES,
    PERCENT_UNITS,
    format_condition_without_verb,
    format_display_name,
    format_level_names,
    get_contrast_names,
    get_label_and_unit,
    get_stored_label,
    get_term_condition,
    unwrap_expression,
)
from partialout.records import record
from partialout.rendering.numbers import (
    MISSING_VALUE_TEXT,
    append_unit,
    format_interval,
    format_number,
    format_percent,
)
from partialout.sample import DesignTerm

_PERCENTAGE_POINTS = "percentage points"
_LOG_NAME_PATTERN = re.compile(
    r"(?i)(log|ln)[\W_]|l(og|n)?(wage|earn|inc|pay|sal|price|gdp)|.*_(log|ln)$"
)
# Captures the argument in the name of a logged column: "log of pay", "ln(pay)", "l_pay", "lwage",
# "pay_log".
_LOG_ARGUMENT_PATTERN = re.compile(
    r"(?i)(?:log of |log[ _]|ln[ _]|l_)(.+)|(?:log|ln)\((.+)\)|(.+)_(?:log|ln)"
    r"|l(?:og|n)?((?:wage|earn|inc|pay|sal|price|gdp).*)"
)
_GENERIC_LEVEL_PATTERN = re.compile(r"(?i).{0,2}|yes|true|false|none|low|medium|high|[\W\d]+")
_THREE_DIGITS_PATTERN = re.compile(r"\d{3}")
_CURRENCY_UNIT_PATTERN = re.compile(rf"({CURRENCY_PATTERN})(k|m|bn|[ /]\D*)?")


@record()
class UnitFormatter:
    """A formatter that converts one model's slopes to display units and formats them as text.

    It produces numbers, intervals, and clauses such as "hourly pay is 19.7% lower for Female than
    for Male", which consist of `subject`, the formatted change and `comparison`.
    """

    subject: str
    """The outcome's phrase, such as "hourly pay" or "the share with union = 1"."""
    comparison: str
    """The phrase for x, such as "for Female than for Male" or "per 10% more income"."""
    multiplier: float = 1.0
    """The factor on a slope: for example 100 for a share, or ln 1.1 for 10% more of a log x."""
    unit: str | None = None
    is_relative: bool = False
    """Whether y is a logarithm, so that slope × `multiplier` is the natural log of a ratio."""
    elasticity_factor: float | None = None
    """The factor that converts the slope to an elasticity; None unless x and y are logs."""
    decimals: int | None = None
    """A fixed number of decimal places, or None for three or four significant digits."""
    contrast: str = ""
    """For a categorical x, a phrase such as "Female against Male"; otherwise ""."""

    @property
    def value_name(self) -> str:
        """The noun for a value in display units: "gap", "difference" or "slope".

        "slope" always denotes the coefficient, so it is not used if the value `is_rescaled`.
        """
        return "gap" if self.contrast else "difference" if self.is_rescaled else "slope"

    @property
    def is_rescaled(self) -> bool:
        """Whether the displayed value differs from the coefficient, as a percentage does."""
        return self.is_relative or self.multiplier != 1

    def format_axis_label(self, prefix: str) -> str:
        """Return the value axis label: "Gap in hourly pay (%)" for the `prefix` "Gap in"."""
        return append_unit(f"{prefix} {self.subject}", "%" if self.is_relative else self.unit)

    def with_slope_precision(self, slope: Slope) -> UnitFormatter:
        """Return a copy whose `decimals` show two significant digits of `slope`'s margin of error.

        The margin is half the width of the confidence interval, in display units. `decimals` is
        None if the margin is undefined or outside (1e-4, 1e9).
        """
        low, high = map(self.to_display_value, slope.ci)
        return replace(self, decimals=compute_decimal_places((high - low) / 2))

    def to_display_value(self, slope: float) -> float:
        """Return `slope` in display units: multiplied by `multiplier`, or as a percent change.

        The percent change applies if `is_relative`, and is infinite if it would overflow. The
        conversion is increasing, so it can be applied to the bounds of an interval.
        """
        if not self.is_relative:
            return slope * self.multiplier
        return inf if slope * self.multiplier > 700 else 100 * expm1(slope * self.multiplier)

    @property
    def unit_suffix(self) -> str:
        """The unit text that follows a number, such as " hours".

        It is "" if there is no unit, or if the formatted number already includes the unit.
        """
        # `_format_number` adds a currency symbol, and parenthesizes a unit such as "per 1000".
        unit = self.unit
        is_suffix = unit and not (
            self.is_relative
            or _CURRENCY_UNIT_PATTERN.fullmatch(unit)
            or _THREE_DIGITS_PATTERN.search(unit)
        )
        return f" {unit}" if is_suffix else ""

    def format_magnitude(self, slope: float) -> str:
        """Return the absolute value of `slope`, without `unit_suffix`: "19.7%", "$2.50"."""
        return self._format_number(abs(self.to_display_value(slope)))

    def format_signed(self, slope: float) -> str:
        """Return `slope` with its sign and without `unit_suffix`: "-19.7%", "+$2.50", "+3.1"."""
        return f"{'-' if slope < 0 else '+' if slope > 0 else ''}{self.format_magnitude(slope)}"

    def format_signed_with_unit(self, slope: float) -> str:
        """Return `slope` with its sign and `unit_suffix`: "+3.1 percentage points"."""
        return self.format_signed(slope) + self.unit_suffix

    def format_change(self, slope: float) -> str:
        """Return `slope` as a change in y: "19.7% lower" or, for 0, "no higher or lower"."""
        if slope == 0:
            return "no higher or lower"
        magnitude = (
            "any amount" if isinf(slope) else self.format_magnitude(slope) + self.unit_suffix
        )
        return f"{magnitude} {'higher' if slope > 0 else 'lower'}"

    def format_finding(self, slope: float, qualifier: str = "", remark: str = "") -> str:
        """Return `slope` as a clause such as "hourly pay is 19.7% lower for Female than for Male".

        If x and y are both logarithms, the elasticity follows in parentheses. Then `qualifier` is
        appended, and then `remark` in parentheses. If there is an elasticity and no `qualifier`,
        the elasticity and `remark` share one pair of parentheses.
        """
        text = f"{self.subject} is {self.format_change(slope)} {self.comparison}"
        if self.elasticity_factor is not None:
            elasticity = f"an elasticity of {format_number(slope * self.elasticity_factor, 3)}"
            if remark and not qualifier:
                return f"{text} ({elasticity}; {remark})"
            text += f" ({elasticity})"
        return f"{text}{qualifier} ({remark})" if remark else text + qualifier

    def format_interval(self, low: float, high: float) -> str:
        """Return the interval from `low` to `high` as a change in the outcome.

        Examples: "17.1% to 22.2% lower", "$1.20 lower to $3.00 higher", "at least 2% higher".
        """
        if isinf(low) and isinf(high):
            return "any value"
        if isinf(low) or isinf(high):
            finite_bound = high if isinf(low) else low
            if (finite_bound < 0) == isinf(low):
                return f"at least {self.format_change(finite_bound)}"
            return (
                f"anything {'up' if isinf(low) else 'down'} to {self.format_change(finite_bound)}"
            )
        if low > 0 or high < 0:
            inner_bound, outer_bound = sorted((low, high), key=abs)
            return f"{self.format_magnitude(inner_bound)} to {self.format_change(outer_bound)}"
        lower_bound_text = f"{self.format_magnitude(low)} lower" if low else self.format_change(low)
        return f"{lower_bound_text} to {self.format_change(high)}"

    def format_confidence_set(self, slope: Slope) -> str:
        """Return the confidence set of `slope` as changes in the outcome, joined by ", or".

        An empty set gives "no value", and an undefined one `MISSING_VALUE_TEXT`.
        """
        if not slope.intervals:
            return "no value"
        if isnan(slope.ci[0]):
            return MISSING_VALUE_TEXT
        return ", or ".join(self.format_interval(*interval) for interval in slope.intervals)

    def format_signed_interval(self, slope: Slope) -> str:
        """Return the bounded interval of `slope`, without `unit_suffix`: "-22.2% to -17.1%"."""
        return " to ".join(map(self.format_signed, slope.ci))

    def format_signed_set(self, slope: Slope) -> str:
        """Return the confidence set of `slope` as `format_signed_interval`, or else in words."""
        is_bounded = len(slope.intervals) == 1 and all(map(isfinite, slope.ci))
        return (self.format_signed_interval if is_bounded else self.format_confidence_set)(slope)

    def format_table_note(self) -> str:
        """Return the sentence that gives the unit of a table's values.

        For example: "Each gap is in pay (%), Female against Male."
        """
        return (
            f"{self.format_axis_label(f'Each {self.value_name} is in')}, "
            f"{self.contrast or self.comparison}."
        )

    def format_quantity(self, value: float) -> str:
        """Return `value`, which is already in display units, as text with its unit."""
        return self._format_number(value) + self.unit_suffix

    def _format_number(self, value: float) -> str:
        """Return the display `value` with its percent sign, currency or parenthesized unit."""
        currency_match = _CURRENCY_UNIT_PATTERN.fullmatch(self.unit or "")
        text = format_number(
            value, 3 if self.is_relative or currency_match or self.unit == _PERCENTAGE_POINTS else 4
        )
        if self.decimals is not None and isfinite(value):
            text = f"{value:,.{self.decimals}f}"
        if self.is_relative:
            return f"{text}%"
        if currency_match:
            shows_cents = 0.1 <= value < 100 and not currency_match[2]
            amount_text = f"{value:.2f}" if shows_cents else text
            return f"{currency_match[1]}{amount_text}{currency_match[2] or ''}"
        return (
            f"{text} ({self.unit})"
            if self.unit and _THREE_DIGITS_PATTERN.search(self.unit)
            else text
        )


def compute_decimal_places(margin: float) -> int | None:
    """Return the decimal places that show two digits of the margin of error `margin`.

    Return None outside (1e-4, 1e9), where scientific notation is more readable.
    """
    return max(1 - floor(log10(margin)), 0) if 1e-4 < margin < 1e9 else None


@cache_per_fit
def build_unit_formatter(fit: ModelSolution) -> UnitFormatter:
    """Return the formatter of the slopes of `fit`, from the scales and units of its x and y."""
    explicit_units = (fit.x_unit, fit.y_unit) if isinstance(fit, FittedModel) else (None, None)
    x_log_base, x_name, x_unit = _infer_term_scale(fit, fit.x_term, explicit_units[0])
    y_log_base, subject, unit = _infer_term_scale(fit, fit.y_term, explicit_units[1])
    multiplier, elasticity_factor = y_log_base or 1.0, None
    if is_binary_column(fit, fit.y_index):
        subject = _format_share_subject(fit)
        multiplier = 100.0
        unit = _PERCENTAGE_POINTS
        y_log_base = None
    if is_x_categorical(fit):
        comparison = _format_group_comparison(fit)
    elif x_log_base:
        percent_increase = 1 if y_log_base else 10
        comparison = f"per {percent_increase}% more {x_name}"
        multiplier = multiplier * log(1 + percent_increase / 100) / x_log_base
        elasticity_factor = y_log_base and y_log_base / x_log_base
    else:
        singular_unit = _format_singular_unit(x_unit or "unit")
        # Write "per day", not "per day of day".
        is_name_redundant = x_unit and x_name.lower() in (singular_unit, x_unit, "date")
        comparison = (
            f"per {singular_unit}" if is_name_redundant else f"per {singular_unit} of {x_name}"
        )
    return UnitFormatter(
        subject,
        comparison,
        multiplier,
        None if y_log_base else unit,
        bool(y_log_base),
        elasticity_factor,
        contrast=_format_contrast(fit) if is_x_categorical(fit) else "",
    )


def _format_contrast(fit: ModelSolution) -> str:
    """Return the contrast of a categorical x: "Female against Male", "dose: 2 against 1"."""
    level_names = get_contrast_names(fit)
    prefix = f"{format_display_name(fit, fit.x_term)}: " if has_generic_level(level_names) else ""
    return prefix + " against ".join(level_names)


def format_confidence_set(slope: Slope, digits: int | Callable[[float], str] = 4) -> str:
    """Return the confidence set of `slope` in interval notation, without unit conversion.

    Examples: "[0.1, 0.3]", "(-∞, -2] or [1, ∞)", "empty". An undefined interval gives
    `MISSING_VALUE_TEXT`. `digits` is the number of significant digits, or a function that formats
    each bound.
    """

    def format_bounds(low: float, high: float) -> str:
        if not low <= high:
            return MISSING_VALUE_TEXT
        bounds = (
            f"{digits(low)}, {digits(high)}"
            if callable(digits)
            else format_interval(low, high, digits)[1:-1]
        )
        return f"{'[' if isfinite(low) else '('}{bounds}{']' if isfinite(high) else ')'}"

    return " or ".join(format_bounds(*bounds) for bounds in slope.intervals) or "empty"


def format_interval_name(fit: FittedModel) -> str:
    """Return the name of the confidence interval of `fit`, such as "95% interval"."""
    return f"{format_confidence_level(fit)} interval"


def format_confidence_level(fit: FittedModel) -> str:
    """Return the confidence level of `fit` as a percentage, such as "95%"."""
    return format_percent(fit.adjusted_slope.level, 6)


def _infer_term_scale(
    fit: ModelSolution, term: DesignTerm, unit: str | None
) -> tuple[float | None, str, str | None]:
    """Return the logarithmic scale, the display name and the unit of the quantity in `term`.

    The scale is the natural log of the logarithm's base, or None if `term` is not a logarithm. For
    a logarithm, the name is that of its argument and the unit is None. `unit` is the unit that the
    user specified; if it is None, the unit is inferred from the term, and is None if unknown.
    """
    node, name = unwrap_expression(term.term.factors[0]), format_display_name(fit, term)
    if len(term.term.factors) > 1:
        return None, name, unit
    if node.is_call_to(*LOG_BASES):
        argument = node.children[0]
        if node.value == "log1p":
            argument = FormulaNode("sum", "++", (FormulaNode("number", "1", label="1"), argument))
        return log(LOG_BASES[node.value]), format_display_name(fit, argument), None
    if node.is_call_to("scale"):
        return None, format_display_name(fit, node.children[0]), "standard deviations"
    # A column that is already logged can be recognized only from its unit.
    stored_name = get_stored_label(fit, node.value) if node.kind == "name" else name
    if unit == "log" or (unit in PERCENT_UNITS and _LOG_NAME_PATTERN.match(stored_name)):
        argument_match = _LOG_ARGUMENT_PATTERN.fullmatch(name)
        return 1.0, argument_match[argument_match.lastindex or 0] if argument_match else name, None
    if unit is None and node.kind == "name":
        unit = (
            "days"
            if fit.sample.source.get_column_kind(node.value) == "date"
            else get_label_and_unit(fit, node.value)[1]
        )
    return None, name, _PERCENTAGE_POINTS if unit in PERCENT_UNITS else unit


def _format_singular_unit(unit: str) -> str:
    """Return the singular of `unit`, to follow "per": "hour", "$1", "percentage point"."""
    if currency_match := _CURRENCY_UNIT_PATTERN.fullmatch(unit):
        return f"{currency_match[1]}1{currency_match[2] or ''}"
    return re.sub(
        r"(\b(?:year|month|week|day|hour|minute|second|point|mile|dollar|euro|deviation)|000)s$",
        r"\1",
        unit,
    )


def _format_share_subject(fit: ModelSolution) -> str:
    """Return the sentence subject for a binary outcome, such as "the share with union = 1"."""
    return f"the share with {format_outcome_condition(fit)}"


def format_outcome_condition(fit: ModelSolution) -> str:
    """Return the condition under which a binary outcome is 1, such as "union = 1"."""
    term = fit.y_term
    if (condition := get_term_condition(term)) is not None:
        return format_condition_without_verb(fit, condition)
    level_name = term.levels[-1] if term.levels else "True" if term.kind == "boolean" else "1"
    return f"{format_display_name(fit, term)} = {format_level_names(fit, term, [level_name])[0]}"


def has_generic_level(levels: Sequence[str]) -> bool:
    """Return whether any of `levels`, such as "yes" or "2", is unclear without its column name."""
    return any(map(_GENERIC_LEVEL_PATTERN.fullmatch, levels))


def format_level_phrases(fit: ModelSolution, level_names: Sequence[str]) -> list[str]:
    """Return a phrase for each of x's `level_names`, such as "for Female".

    If any name is unclear without its column, all phrases have the form "where dose is 2". Only the
    first then names x, and the others use "it".
    """
    is_computed = fit.sample.source.computed_columns.keys() & fit.x_term.source_columns
    if not (is_computed or has_generic_level(level_names)):
        return [f"for {name}" for name in level_names]
    x_name = format_display_name(fit, fit.x_term)
    return [
        f"where {'it' if index else x_name} is {name}" for index, name in enumerate(level_names)
    ]


def _format_group_comparison(fit: ModelSolution) -> str:
    """Return the contrast of a categorical x as a phrase, such as "for Female than for Male"."""
    if (condition := get_term_condition(fit.x_term)) is not None:
        return f"where {format_display_name(fit, condition)} than elsewhere"
    return " than ".join(format_level_phrases(fit, get_contrast_names(fit)))
