"""Addition of computed groupings, such as `cut(age, [30, 50])` or `age > 40`, to a data source."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from partialout.column_names import ComputedName, has_column, parse_derived_name
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.formula.computed_columns import (
    BandOptions,
    PeriodInteraction,
    get_period_interaction,
    parse_band_options,
    parse_grouping_expression,
)
from partialout.formula.expressions import (
    BAND_FUNCTIONS,
    evaluate_expression,
    is_condition,
    iter_column_uses,
)
from partialout.formula.model_spec import ModelSpec
from partialout.formula.parser import FormulaNode
from partialout.sample.fitted_transforms import build_row_filter, make_expression_values
from partialout.sample.row_filter import RowFilter
from partialout.sample.variables import classify_variables
from partialout.sources.base import Chunk, ColumnRequest, ComputedColumn, DataSource
lazy from partialout.execution.quantiles import SampleValues

type SampleRows = tuple[ColumnRequest, RowFilter]
"""The columns to read and the filter that select the rows from which breaks are computed."""

_BREAK_DIGIT_COUNTS = range(3, 18)
_CONDITION_LABELS: Mapping[float, str] = frozendict({0: "False", 1: "True"})


def define_model_columns(source: DataSource, spec: ModelSpec) -> None:
    """Add the computed columns of `spec` to `source`.

    Breaks are computed from the rows that satisfy `where`, or from all rows in `where` itself.
    """
    if spec.where_condition is not None:
        where_names = [name for name, _ in iter_column_uses(spec.where_condition)]
        _define_columns(source, replace(spec, where_condition=None), where_names, None)
    _define_columns(source, spec, spec.column_uses, None)


def define_grouping(source: DataSource, spec: ModelSpec, text: str, rows: SampleRows) -> str:
    """Add the expressions in the grouping `text` to `source`, and return the grouping's name.

    `text` is a column, an expression, or several of these joined by "^". It is returned unchanged
    if it has no expression.
    """

    def is_known(name: str) -> bool:
        return (
            name in source.computed_columns
            or has_column(name, source.column_names)
            or parse_derived_name(name, source.column_names) is not None
        )

    if is_known(text):
        return text
    for parts in (text.split("^"), [text]):  # In x^2 > 1, the caret is a power.
        names = [part if is_known(part) else parse_grouping_expression(part) for part in parts]
        if all(isinstance(name, ComputedName) or is_known(name) for name in names):
            _define_columns(source, spec, names, rows)
            return "^".join(names)
    return text


def _define_columns(
    source: DataSource, spec: ModelSpec, names: Iterable[str], rows: SampleRows | None
) -> None:
    """Add each `ComputedName` in `names` to `source`, unless it has a column of that name."""
    for name in names:
        if isinstance(name, ComputedName) and not (
            name in source.computed_columns or has_column(name, source.column_names)
        ):
            _define_columns(source, spec, name.input_uses, rows)
            column = _fit_column(source, spec, name.expression, rows)
            source.computed_columns = {**source.computed_columns, name: column}


def _fit_column(
    source: DataSource, spec: ModelSpec, expression: FormulaNode, rows: SampleRows | None
) -> ComputedColumn:
    """Return the column that evaluates `expression`, with its transforms and breaks fitted."""
    is_banded = expression.is_call_to(*BAND_FUNCTIONS)
    interaction = get_period_interaction(expression)
    variable = expression.children[0] if is_banded or interaction else expression
    if interaction and interaction.period.kind == "name":
        _validate_period(source, interaction)
    # A model with `variable` as its only term supplies the request and the fitted transforms.
    variable_spec = ModelSpec(
        outcomes=(FormulaNode("call", "I", (variable,), label=variable.label),),
        terms=(),
        focal_index=None,
        fixed_effects=(),
        weight_column=None,
        where_condition=spec.where_condition,
        count_column=spec.count_column,
        time_column=spec.time_column,
        panel_column=spec.panel_column,
    )
    variables = classify_variables(source, variable_spec)
    request = variables.request
    source.prefetch_columns(request)
    row_filter = build_row_filter(source, variable_spec, variables, request, {})
    transforms = row_filter.fitted_transforms

    def evaluate_variable(chunk: Chunk) -> FloatArray:
        if interaction:
            _validate_indicator(
                interaction, evaluate_expression(interaction.treated, chunk, transforms)
            )
        return evaluate_expression(variable, chunk, transforms)

    if not is_banded:
        labels = _CONDITION_LABELS if is_condition(variable) else {}
        return ComputedColumn(request, evaluate_variable, labels)
    if variable.kind == "name" and source.get_column_kind(variable.value) == "date":
        raise PartialOutError(
            f"{expression.value}() takes numbers, and {variable.label} holds dates. Use a part of "
            f"the date, such as year({variable.label}).",
            code="invalid_function_argument",
        )
    options = parse_band_options(expression)
    breaks = np.array(options.breaks)
    if options.band_count:
        sample_request, sample_filter = rows or (request, row_filter)
        sample_request = replace(
            sample_request.with_group_keys(request.group_keys),
            numeric_columns=(*sample_request.numeric_columns, *request.numeric_columns),
        )
        sample_filter = replace(
            sample_filter, fitted_transforms={**transforms, **sample_filter.fitted_transforms}
        )
        values = make_expression_values(source, sample_request, sample_filter, variable)
        breaks = _compute_breaks(values, options, is_quantile=expression.value == "qcut")
    labels = _format_band_labels(breaks, options.is_right_closed)
    if options.breaks and variable.kind == "name" and source.get_column(variable.value).is_float32:
        breaks = breaks.astype(np.float32).astype(np.float64)  # Rounded like the stored values.

    def compute_band_numbers(chunk: Chunk) -> FloatArray:
        values = evaluate_variable(chunk)
        band_indices = breaks.searchsorted(values, "left" if options.is_right_closed else "right")
        return np.where(np.isnan(values), np.nan, band_indices + 1.0)

    return ComputedColumn(request, compute_band_numbers, labels, variable, not options.breaks)


def _validate_period(source: DataSource, interaction: PeriodInteraction) -> None:
    """Raise `PartialOutError` unless the period column is numeric and has the reference value."""
    name, reference = interaction.period.value, interaction.reference.label
    levels = source.get_levels((name,))
    if not source.has_numeric_values(name) or float(reference) not in map(
        float, levels.get_values(np.flatnonzero(levels.row_counts))
    ):
        raise PartialOutError(
            f"The first argument of i() must be a numeric column that has the value of ref; got "
            f"{name} and ref={reference}. Number the periods in order, and set ref to the last one "
            "before the event.",
            column=name,
            code="invalid_function_argument",
        )


def _validate_indicator(interaction: PeriodInteraction, values: FloatArray) -> None:
    """Raise `PartialOutError` unless each of `values`, those of `treated`, is 0, 1 or missing."""
    if ((values != 0) & (values != 1) & ~np.isnan(values)).any():
        treated, period = interaction.treated.label, interaction.period.label
        raise PartialOutError(
            f"The second argument of i() must be 0 or 1; {treated} has other values. Write a "
            f"condition such as {treated} > 0 or, for a slope in each period, "
            f"{treated} * C({period}).",
            code="invalid_function_argument",
        )


def _compute_breaks(values: SampleValues, options: BandOptions, is_quantile: bool) -> FloatArray:
    """Return the distinct inner breaks of bands with equal counts or equal widths.

    Each is rounded to the fewest significant digits, at least 3, that move no value to another
    band, so that the labels are short and true.
    """
    observation_count = int(values.compute_sums(lambda chunk: [np.ones(len(chunk))])[0])
    if not observation_count:
        return np.zeros(1)
    shares = np.linspace(0, 1, (options.band_count or 0) + 1)[1:-1]
    if is_quantile:
        breaks = values.compute_quantiles(observation_count, shares)
    else:
        minimum, maximum = values.compute_quantiles(observation_count, [0, 1])
        breaks = minimum + shares * (maximum - minimum)
    candidates = np.array(
        [[float(f"{value:.{digits}g}") for digits in _BREAK_DIGIT_COUNTS] for value in breaks]
    )
    counts_below = values.reduce_values(
        lambda chunk: np.sort(chunk).searchsorted(
            candidates, "right" if options.is_right_closed else "left"
        )
    )
    shortest_indices = (counts_below == counts_below[:, -1:]).argmax(axis=1)
    return np.unique(candidates[np.arange(len(breaks)), shortest_indices])


def _format_band_labels(breaks: FloatArray, is_right_closed: bool) -> Mapping[float, str]:
    """Return the label of each band by its 1-based number. The outer bands are unbounded."""
    grouping = "," if np.abs(breaks).max() >= 10_000 else ""  # A year has no separator.
    texts = [f"{value + 0.0:{grouping}}".removesuffix(".0") for value in breaks.tolist()]
    first, inner, last = (
        ("{} or less", "over {} to {}", "over {}")
        if is_right_closed
        else ("under {}", "{} to under {}", "{} or more")
    )
    inner_labels = [inner.format(*bounds) for bounds in pairwise(texts)]
    return dict(enumerate([first.format(texts[0]), *inner_labels, last.format(texts[-1])], 1))
