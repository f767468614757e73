"""The second preparation stage: fitting data-dependent expressions and building the row filter."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any
from unicodedata import normalize
lazy from difflib import get_close_matches

import numpy as np

from partialout.column_names import quote_column_name
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray, FloatArray, IntArray
from partialout.formula.expressions import (
    SAMPLE_FUNCTIONS,
    FittedTransforms,
    evaluate_comparison,
    evaluate_constant,
    evaluate_expression,
    iter_column_uses,
    iter_nodes,
    make_overflow_error,
    match_column_equality,
    match_missing_test,
    match_text_comparison,
)
from partialout.formula.model_spec import ModelSpec
from partialout.formula.parser import COMPARISON_OPERATORS, FormulaNode, make_column_node
from partialout.records import record
from partialout.sample.label_validation import (
    find_label_conflicts,
    make_label_conflict_error,
    normalize_label,
)
from partialout.sample.row_filter import InvalidRowError, RowFilter, RowPredicate
from partialout.sample.variables import ModelVariables, is_label_comparison
from partialout.sources.base import Chunk, ColumnRequest, DataSource
from partialout.sources.level_encoding import Levels, format_level
from partialout.text_formatting import format_list
lazy from partialout.execution.quantiles import SampleValues
lazy from partialout.sample.periods import fit_lag_transform

_MAX_SUGGESTION_CANDIDATES = 10_000

type _ChunkTransform = Callable[[Chunk], FloatArray]


def build_row_filter(
    source: DataSource,
    spec: ModelSpec,
    variables: ModelVariables,
    request: ColumnRequest,
    reused_transforms: FittedTransforms,
    selections: tuple[RowPredicate, ...] = (),
) -> RowFilter:
    """Fit the data-dependent expressions of `spec`, and return the `RowFilter` that stores them.

    These expressions are `center()`, `scale()`, `rank()`, `lag()` and tests that depend on a
    column's levels or type. Those in `reused_transforms` are not fitted again. The filter keeps the
    rows that satisfy both `selections` and the model's `where` condition and have valid values for
    all `variables`.
    """
    fitted_transforms = dict(reused_transforms)

    def fit_expressions(
        expressions: Iterable[FormulaNode],
        row_filter: RowFilter,
        fitted_transforms: dict[FormulaNode, _ChunkTransform],
    ) -> None:
        for node in dict.fromkeys(
            node for expression in expressions for node in iter_nodes(expression)
        ):
            if node in fitted_transforms:
                continue
            if match_text_comparison(node):
                fitted_transforms[node] = _fit_text_comparison(source, spec, node)
            elif is_label_comparison(source, node):
                fitted_transforms[node] = _fit_label_comparison(source, node)
            elif node.is_call_to(*SAMPLE_FUNCTIONS):
                argument_values = make_expression_values(
                    source, request, row_filter, node.children[0]
                )
                fit_transform = _fit_ranks if node.value == "rank" else _fit_standardizer
                fitted_transforms[node] = fit_transform(node, argument_values, fitted_transforms)
            elif (name := match_missing_test(node)) and not source.has_numeric_values(name):
                missing_code = source.get_levels((name,)).level_count
                fitted_transforms[node] = partial(_test_code, name, missing_code)
            elif node.is_call_to("row_number"):
                fitted_transforms[node] = _fit_row_numbers(source)
            elif node.is_call_to("lag"):
                fitted_transforms[node] = fit_lag_transform(source, spec, request, row_filter, node)
            elif node.kind in COMPARISON_OPERATORS and (
                comparison_transform := _fit_number_comparison(source, node)
            ):
                fitted_transforms[node] = comparison_transform

    if spec.where_condition is not None:
        # scale() is fitted on all rows in `where`, but on the selected rows in a term.
        where_transforms = dict(reused_transforms)
        fit_expressions(
            [spec.where_condition], RowFilter((), where_transforms, {}), where_transforms
        )
        fitted_transforms |= {
            node: transform
            for node, transform in where_transforms.items()
            if not node.is_call_to(*SAMPLE_FUNCTIONS)
        }
        selections = (
            *selections,
            partial(_evaluate_condition, spec.where_condition, where_transforms),
        )
    unverified_columns = tuple(
        make_column_node(name)
        for name in variables.required_numeric_columns
        if name not in request.assumed_finite_columns and not source.is_column_finite(name)
    )
    missing_codes: dict[tuple[str, ...], int] = {
        (name,): levels.level_count
        for name in variables.required_label_columns
        if (levels := source.get_levels((name,))).missing_count
    }
    row_filter = RowFilter(
        unverified_columns,
        fitted_transforms,
        missing_codes,
        spec.weight_column,
        spec.count_column,
        selections,
    )
    computed_expressions = tuple(
        dict.fromkeys(node for node in variables.expressions if node.kind != "name")
    )
    if not computed_expressions:
        return row_filter
    fit_expressions(computed_expressions, row_filter, fitted_transforms)
    return replace(row_filter, numeric_expressions=unverified_columns + computed_expressions)


def _evaluate_condition(
    condition: FormulaNode, fitted_transforms: FittedTransforms, chunk: Chunk
) -> BoolArray:
    """Return the mask of the rows of `chunk` where `condition` is true; missing counts as false.

    Raise `InvalidRowError` if `condition` has a value other than 0, 1 or NaN.
    """
    condition_values = evaluate_expression(condition, chunk, fitted_transforms)
    is_true: BoolArray = condition_values == 1
    if (is_invalid := ~(is_true | (condition_values == 0) | np.isnan(condition_values))).any():
        row_offset = int(is_invalid.argmax())
        raise InvalidRowError(
            chunk.start_row + row_offset,
            f"where must be true or false, but {condition.label} is "
            f"{condition_values[row_offset]:g} in ",
            f". Make it a comparison, such as {condition.label} > 0.",
        )
    return is_true


def make_expression_values(
    source: DataSource, request: ColumnRequest, row_filter: RowFilter, node: FormulaNode
) -> SampleValues:
    """Return a `SampleValues` that evaluates the expression `node` on `source` in each pass.

    It includes only the finite values in the rows that pass `row_filter`, with their frequency
    weights.
    """

    def reduce_values(summarize_values: Callable[[FloatArray, FloatArray | None], Any]) -> Any:
        def summarize_chunk(chunk: Chunk) -> Any:
            values = evaluate_expression(node, chunk, row_filter.fitted_transforms)
            frequency_weights = row_filter.compute_counts(chunk)
            kept_rows = row_filter.find_kept_rows(chunk)
            if not (is_finite := np.isfinite(values)).all():
                kept_rows = (
                    np.flatnonzero(is_finite)
                    if kept_rows is None
                    else kept_rows[is_finite[kept_rows]]
                )
            if kept_rows is not None:
                values, frequency_weights = (
                    values[kept_rows],
                    None if frequency_weights is None else frequency_weights[kept_rows],
                )
            return summarize_values(values, frequency_weights) if len(values) else None

        return source.reduce_chunks(summarize_chunk, request, f"preparing {node.label}")

    return SampleValues(reduce_values, row_filter.count_column is not None, source.is_in_memory)


def find_level_code(name: str, label: str, levels: Levels, codes: IntArray) -> int:
    """Return the element of `codes` whose label, or else whose underlying value, is `label`.

    If there is none, raise an error that suggests levels of column `name`.
    """
    level_labels, label = levels.format_labels(codes), normalize("NFC", label)
    for candidate_labels in (
        level_labels,
        list(map(format_level, levels.get_values(codes))) if levels.value_labels else [],
    ):
        if label in candidate_labels:
            return int(codes[candidate_labels.index(label)])
    level_labels = levels.format_labels(levels.sort_codes(codes)[:_MAX_SUGGESTION_CANDIDATES])
    close_matches = get_close_matches(label, level_labels) if len(level_labels) > 8 else []
    suggestions = format_list(map(repr, close_matches or level_labels), 8, "or")
    raise PartialOutError(
        f"{name!r} has no level {label!r}. Choose {suggestions or 'another column'}.",
        column=name,
        code="unknown_level",
    )


def _fit_row_numbers(source: DataSource) -> _ChunkTransform:
    """Create the transform for `row_number()`, or raise if `source` has no file row numbers."""
    if source.get_file_row_numbers(np.empty(0, np.intp)) is None:
        raise PartialOutError(
            "row_number() is the number of a row in a file, and this data is a frame or a Parquet "
            "stream. Select the rows by a column, or remove them from the data.",
            code="file_source_required",
        )
    return lambda chunk: np.asarray(source.get_file_row_numbers(chunk.row_indices), np.float64)


def _fit_text_comparison(source: DataSource, spec: ModelSpec, node: FormulaNode) -> _ChunkTransform:
    """Create the transform for a test such as `species == "Gentoo"` or `day >= "2020-03-01"`.

    Raise for an unknown or ambiguous label, an invalid date, or an ordering comparison of text.
    """
    name, text = match_text_comparison(node) or ("", "")
    if source.get_column_kind(name) != "date" and node.kind in ("==", "!="):
        levels = source.get_levels((name,))
        used_codes = np.flatnonzero(levels.row_counts)
        if source.parse_derived_column(name) is None:
            conflicts = [
                equivalent_labels
                for equivalent_labels in find_label_conflicts(levels.format_labels(used_codes))
                if text in equivalent_labels
            ]
            if conflicts:
                raise make_label_conflict_error(spec, name, conflicts)
        elif name.startswith("lower("):
            text = normalize_label(text)
        code = find_level_code(name, text, levels, used_codes)
        result_by_code = evaluate_comparison(
            node, np.append(np.arange(levels.level_count), np.nan), code
        )
        return lambda chunk: result_by_code.take(chunk.group_codes[name,])
    if source.get_column_kind(name) == "date" and re.fullmatch(
        r"\d{4}-\d\d-\d\d([ T][\d:]+)?", text
    ):
        try:
            epoch_day = source.get_column(name).parse_date(text)
        except ValueError as error:
            raise PartialOutError(
                f"In {node.label}, {text} is not a date.", code="invalid_date"
            ) from error
        return lambda chunk: evaluate_comparison(node, chunk.numeric_columns[name], epoch_day)
    raise PartialOutError(
        f"Cannot compute {node.label}. Compare text with == or !=, a date with one written as "
        '"2020-12-31", and a number with a number that has no quotes.',
        code="invalid_comparison",
    )


def _fit_label_comparison(source: DataSource, node: FormulaNode) -> _ChunkTransform:
    """Return a transform that compares two categorical columns, as in `origin != destination`.

    It compares labels, because each column has its own codes. Raise `PartialOutError` if two
    distinct labels are equal after `normalize_label`, unless both columns are derived columns such
    as `lower(origin)` or `exact(origin)`.
    """
    left_column, right_column = column_pair = match_column_equality(node)
    shared_codes: dict[str, int] = {}
    lookup_tables = []
    for name in column_pair:
        levels = source.get_levels((name,))
        used_codes = np.flatnonzero(levels.row_counts)
        lookup_table = np.full(levels.level_count + 1, np.nan)
        lookup_table[used_codes] = [
            shared_codes.setdefault(label, len(shared_codes))
            for label in levels.format_labels(used_codes)
        ]
        lookup_tables.append(lookup_table)
    stored_columns = [name for name in column_pair if source.parse_derived_column(name) is None]
    if stored_columns and (conflicts := find_label_conflicts(shared_codes)):
        raise PartialOutError(
            f"In {node.label}, some labels differ only in letter case or width, outer spaces or "
            f"a final full stop, such as {' / '.join(map(repr, conflicts[0]))}. If they mean the "
            "same, put both columns within lower(); if they are different, within exact().",
            code="inconsistent_labels",
        )
    return lambda chunk: evaluate_comparison(
        node,
        lookup_tables[0].take(chunk.group_codes[left_column,])
        - lookup_tables[1].take(chunk.group_codes[right_column,]),
        0,
    )


def _fit_number_comparison(source: DataSource, comparison: FormulaNode) -> _ChunkTransform | None:
    """Return a transform that compares a float32 column with a constant, as in `share > 0.1`.

    The constant is rounded to float32, like the stored values. Return None for any other
    comparison. Raise `PartialOutError` if a date column is compared with a number, or if a column
    is tested for equality with an integer of at least 2**53, which float64 may not represent
    exactly.
    """
    sign = 1 if comparison.children[0].kind == "name" else -1
    column_node, constant_node = comparison.children[::sign]
    if column_node.kind != "name" or any(iter_column_uses(constant_node)):
        return None
    if source.get_column_kind(column_node.value) == "date":
        raise PartialOutError(
            f"{comparison.label} compares a date with a number. Write the date in quotes, as in "
            f'I({quote_column_name(column_node.value)} >= "2020-12-31").',
            code="invalid_comparison",
        )
    if (
        comparison.kind in ("==", "!=")
        and constant_node.label.isdecimal()
        and float(constant_node.label) >= 2**53
    ):
        raise PartialOutError(
            f"In {comparison.label}, the number has too many digits to be compared exactly. "
            f"Write it in quotes: {quote_column_name(column_node.value)} {comparison.kind} "
            f'"{constant_node.label}".',
            code="imprecise_ids",
        )
    if not source.get_column(column_node.value).is_float32:
        return None
    with np.errstate(over="ignore"):
        threshold = sign * float(np.float32(evaluate_constant(constant_node, comparison)))
    return lambda chunk: evaluate_comparison(
        comparison, sign * chunk.numeric_columns[column_node.value], threshold
    )


@record()
class Standardizer:
    """The transform that subtracts `center` from `argument` and divides by `scale`."""

    argument: FormulaNode
    fitted_transforms: FittedTransforms
    center: float
    scale: float

    def __call__(self, chunk: Chunk) -> FloatArray:
        values = evaluate_expression(self.argument, chunk, self.fitted_transforms)
        return (values - self.center) / self.scale


def _test_code(name: str, code: int, chunk: Chunk) -> FloatArray:
    """Return 1 in the rows of `chunk` where column `name` has the group `code`, and 0 elsewhere."""
    return np.asarray(chunk.group_codes[name,] == code, np.float64)


def _fit_ranks(
    node: FormulaNode, values: SampleValues, fitted_transforms: FittedTransforms
) -> _ChunkTransform:
    """Create the transform for `rank(x)`: the 1-based rank among `values`, averaged over ties."""
    distinct_values, counts = values.count_distinct_values()
    ranks = counts.cumsum() - (counts - 1) / 2
    inner_transforms = dict(fitted_transforms)

    def compute_ranks(chunk: Chunk) -> FloatArray:
        arguments = evaluate_expression(node.children[0], chunk, inner_transforms)
        if not len(ranks):
            return arguments
        return np.where(
            np.isfinite(arguments), np.interp(arguments, distinct_values, ranks), arguments
        )

    return compute_ranks


def _fit_standardizer(
    node: FormulaNode, values: SampleValues, fitted_transforms: FittedTransforms
) -> _ChunkTransform:
    """Create the transform for `center(x)` or `scale(x)` from the mean and SD of `values`.

    A zero SD is replaced by 1. Raise if the mean or SD overflows.
    """

    def compute_moment_terms(values: FloatArray, center: float) -> list[FloatArray]:
        return [np.ones(len(values)), deviations := values - center, deviations**2]

    center, scale = 0.0, 1.0
    for _ in range(1 if node.value == "center" else 2):
        observation_count, deviation_sum, squared_deviation_sum = values.compute_sums(
            partial(compute_moment_terms, center=center)
        )
        center += float(deviation_sum) / max(int(observation_count), 1)
        if node.value == "scale":
            scale = (squared_deviation_sum / max(observation_count - 1, 1)) ** 0.5 or 1.0
    if not np.isfinite([center, scale]).all():
        raise make_overflow_error(node)
    return Standardizer(node.children[0], dict(fitted_transforms), center, scale)
