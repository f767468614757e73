"""Preparation of the estimation sample, in stages that each run once.

`variables` classifies the factors, `fitted_transforms` builds the row filter, `counting` counts the
rows that pass it, and `encoding` builds the design matrix.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.formula.expressions import FittedTransforms
from partialout.formula.model_spec import ModelSpec
from partialout.formula.parser import FormulaNode, make_column_node
from partialout.notes import Note
from partialout.sample.computed_columns import define_model_columns
from partialout.sample.counting import (
    SampleCounts,
    count_filtered_rows,
    count_rows_without_singletons,
)
from partialout.sample.encoding import encode_design
from partialout.sample.estimation_sample import Sample
from partialout.sample.fitted_transforms import build_row_filter
from partialout.sample.label_validation import validate_label_consistency, validate_text_column
from partialout.sample.messages import make_empty_sample_error
from partialout.sample.row_filter import InvalidRowError, RowFilter, RowPredicate
from partialout.sample.variables import (
    MIN_IDENTIFIER_LEVELS,
    absorb_large_categories,
    classify_variables,
    compute_rows_per_chunk,
    estimate_column_count,
    reject_endogenous_controls,
)
from partialout.sources.base import Chunk, ColumnRequest, DataSource, GroupKey
lazy from partialout.sample.periods import LagTransform
lazy from partialout.sample.row_labels import format_row_names

type RowSelection = tuple[tuple[GroupKey, ...], tuple[RowPredicate, ...]]
"""The group keys to read, and the predicates on them that select rows."""


def prepare_sample(
    source: DataSource,
    spec: ModelSpec,
    fitted_transforms: FittedTransforms = frozendict(),
    selection: RowSelection = ((), ()),
    *,
    assume_finite: bool = False,
) -> Sample:
    """Return the estimation sample: the rows and design columns of `spec` in `source`.

    Args:
        source: The data.
        spec: The model specification.
        fitted_transforms: Transforms to reuse instead of fitting them again.
        selection: A row selection that applies in addition to the model's `where`.
        assume_finite: Whether to skip the pass that checks streamed columns for missing and
            infinite values.

    Raises:
        NonFiniteValueError: If `assume_finite` is wrong. The sample's first pass can raise it too.
    """
    try:
        with source.explain_errors():
            return _build_sample(source, spec, fitted_transforms, selection, assume_finite)
    except InvalidRowError as error:
        row_index, prefix, suffix = error.args
        [row_name] = format_row_names(source, spec, np.array([row_index]), ())
        raise PartialOutError(prefix + row_name + suffix, code="invalid_row_value") from None


def _build_sample(
    source: DataSource,
    spec: ModelSpec,
    fitted_transforms: FittedTransforms,
    selection: RowSelection,
    assume_finite: bool,
) -> Sample:
    """Run the preparation stages and return the sample; see `prepare_sample` for the arguments.

    Raise `PartialOutError` if the data or the filtered sample has no rows. An `InvalidRowError`
    propagates to `prepare_sample`, which adds the row's name to the message.
    """
    if not source.is_in_memory:
        for name in source.column_uses:
            source.get_column_kind(name)  # Raises for an unsupported type before any pass.
    reject_endogenous_controls(spec)
    define_model_columns(source, spec)
    variables = classify_variables(source, spec)
    request, category_column_by_factor = variables.request, variables.category_column_by_factor
    if selection[0]:
        request = request.with_group_keys(selection[0])
    source.prefetch_columns(request)
    if source.row_count == 0:
        raise PartialOutError("The data has no rows.", code="no_data_rows")
    if assume_finite and not source.is_in_memory:
        unchecked_columns = (
            name
            for name in variables.required_numeric_columns
            if source.is_column_finite(name) is None
        )
        request = replace(request, assumed_finite_columns=frozenset(unchecked_columns))
    implicit_category_columns = [
        name for factor, name in category_column_by_factor.items() if factor.kind == "name"
    ]
    notes = [
        note for name in implicit_category_columns if (note := validate_text_column(source, name))
    ]

    row_filter = build_row_filter(source, spec, variables, request, fitted_transforms, selection[1])
    if category_column_by_factor:
        spec = _absorb_large_selected_categories(
            source, spec, request, row_filter, category_column_by_factor
        )
    request = replace(
        request,
        rows_per_chunk=compute_rows_per_chunk(
            estimate_column_count(source, spec, category_column_by_factor)
        ),
    )

    sample_counts = count_rows_without_singletons(source, request, row_filter, spec)
    if sample_counts.observation_count == 0:
        raise make_empty_sample_error(spec, sample_counts.drop_counts)
    label_counts = {
        (name,): sample_counts.group_counts[name,] for name in variables.required_label_columns
    }
    notes += validate_label_consistency(source, spec, label_counts)  # type: ignore[arg-type]

    design, roles = encode_design(source, spec, request, sample_counts, category_column_by_factor)
    notes += _iter_preparation_notes(source, spec, request, sample_counts)
    return Sample.from_counts(
        source, spec, request, sample_counts, design, roles, (*source.notes, *notes)
    )


def _absorb_large_selected_categories(
    source: DataSource,
    spec: ModelSpec,
    request: ColumnRequest,
    row_filter: RowFilter,
    category_column_by_factor: Mapping[FormulaNode, str],
) -> ModelSpec:
    """Return `spec` with its high-cardinality categorical controls converted to fixed effects.

    `absorb_large_categories` decides from level counts that reflect the selections and frequency
    weights of `row_filter`, but not the rows dropped for missing values in other columns.
    """
    if not row_filter.selections and row_filter.count_column is None:
        return absorb_large_categories(
            spec, category_column_by_factor, lambda key: source.get_levels(key).row_counts
        )
    count_expressions = tuple(
        node
        for node in row_filter.numeric_expressions
        if node == make_column_node(row_filter.count_column or "")
    )
    selection_filter = replace(
        row_filter, numeric_expressions=count_expressions, missing_codes={}, weight_column=None
    )
    count_selected_rows = cache(
        lambda: count_filtered_rows(source, request, selection_filter, (), ())
    )

    def get_group_counts(key: GroupKey) -> FloatArray:
        row_counts = source.get_levels(key).row_counts
        has_few_levels = np.count_nonzero(row_counts) < MIN_IDENTIFIER_LEVELS
        return (
            row_counts
            if has_few_levels
            else count_selected_rows().group_counts.get(key, row_counts)
        )

    return absorb_large_categories(spec, category_column_by_factor, get_group_counts)


def _iter_preparation_notes(
    source: DataSource, spec: ModelSpec, request: ColumnRequest, sample_counts: SampleCounts
) -> Iterator[Note]:
    """Yield the notes about the `where` condition, the lag period and integer weights."""
    if spec.where_condition is not None:
        yield Note("rows_filtered", condition=spec.where_condition.label)
    for period_label in {
        transform.period_label
        for transform in sample_counts.row_filter.fitted_transforms.values()
        if isinstance(transform, LagTransform)
    }:
        if period_label is not None:
            yield Note("lag_period", time=spec.time_column, period=period_label)
    if (
        spec.focal_index is not None
        and spec.count_column is None
        and spec.strata_column is None
        and _has_integer_weights(source, sample_counts)
    ):
        yield Note("integer_weights", column=spec.weight_column)


def _has_integer_weights(source: DataSource, sample_counts: SampleCounts) -> bool:
    """Return whether the model has a weight column that holds only integers, some above 1."""
    weight_column = sample_counts.row_filter.weight_column
    if (
        weight_column is None
        or (sample_counts.probe_chunk.numeric_columns[weight_column] % 1).any()
    ):
        return False

    def check_weights(chunk: Chunk) -> tuple[int, int]:
        weights = chunk.numeric_columns[weight_column]
        return int((weights > np.floor(weights)).any()), int((weights > 1).any())

    fractional_chunk_count, above_one_chunk_count = source.reduce_chunks(
        check_weights, ColumnRequest((weight_column,), ()), "checking the weights"
    ) or (0, 0)
    return not fractional_chunk_count and above_one_chunk_count > 0
