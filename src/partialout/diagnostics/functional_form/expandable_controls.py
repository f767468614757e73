"""Detection of the controls that a basis can expand, and of their distinct values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import FloatArray
from partialout.execution.quantiles import SampleValues
from partialout.execution.reducers import BoundedDistinctValues
from partialout.formula.expressions import evaluate_expression
from partialout.formula.model_spec import get_factor_variable
from partialout.formula.parser import FormulaNode
from partialout.sample import DesignTerm, Sample
from partialout.sample.fitted_transforms import make_expression_values
from partialout.sources.base import Chunk

MAX_ADDED_COLUMNS = 450
_MAX_CACHED_VALUES = 10_000_000

type ColumnFunction = Callable[[Chunk], FloatArray]


@dataclass(frozen=True, eq=False)
class ExpandableControl:
    """A numeric or binary control from which spline, dummy or interaction terms can be built."""

    node: FormulaNode
    term: DesignTerm
    column_count: int
    """The number of design columns that the control already has."""
    compute_values: ColumnFunction
    """A function that maps a chunk to the control's values, with shape (rows,)."""
    distinct_values: FloatArray | None = None
    """The sorted distinct values, or None if there are more than `MAX_ADDED_COLUMNS`."""
    sample_values: SampleValues | None = None
    """The control's values in the sample, for fitting a spline. None for a two-level factor."""

    @property
    def max_df(self) -> int:
        """The maximum degrees of freedom of an expansion: the distinct value count minus 1.

        If `distinct_values` is None, the maximum is `MAX_ADDED_COLUMNS`.
        """
        return MAX_ADDED_COLUMNS if self.distinct_values is None else len(self.distinct_values) - 1


def find_expandable_controls(fit: FittedModel) -> list[ExpandableControl]:
    """Return the numeric and binary controls of `fit`, the strongest predictors of x first.

    Only controls with a main effect in the model are returned. A control derived from a source
    column of x is excluded, because expanding it would change the estimand. The distinct values of
    the numeric controls are collected in one pass over the rows.
    """
    sample, x_source_columns = fit.sample, fit.x_term.source_columns
    design = sample.block_builder.design
    fitted_transforms = sample.block_builder.row_filter.fitted_transforms
    x_loadings = np.abs(fit.regression.x_residual) * fit.column_sds
    controls = []
    for covariate in sorted(
        fit.covariates, key=lambda covariate: -x_loadings[covariate.columns].sum()
    ):
        main_effect_terms = [
            covariate_term
            for covariate_term in covariate.terms
            if len(covariate_term.term.factors) == 1 and fit.has_kept_column(covariate_term.columns)
        ]
        if (
            not main_effect_terms
            or covariate.source_columns & x_source_columns
            or any(len(term.levels) > 2 for term in main_effect_terms)
        ):
            continue
        term = min(
            main_effect_terms,
            key=lambda term: get_factor_variable(term.term.factors[0]).kind != "name",
        )
        if term.levels:
            node, encoding = term.term.factors[0], design.get_encodings(term)[0]
            compute_values = partial(_compute_dummy_values, encoding.compute_columns)
            controls.append(ExpandableControl(node, term, 1, compute_values, np.array([0.0, 1.0])))
        else:
            node = get_factor_variable(term.term.factors[0])
            compute_values = partial(evaluate_expression, node, fitted_transforms=fitted_transforms)
            controls.append(ExpandableControl(node, term, len(term.columns), compute_values))
    return _collect_distinct_values(sample, controls)


def _compute_dummy_values(compute_columns: ColumnFunction, chunk: Chunk) -> FloatArray:
    """Return the first column of `compute_columns(chunk)` as floats, with shape (rows,)."""
    return np.asarray(compute_columns(chunk)[0], np.float64)


def _collect_distinct_values(
    sample: Sample, controls: Sequence[ExpandableControl]
) -> list[ExpandableControl]:
    """Return `controls` in order, with `distinct_values` and `sample_values` set on numeric ones.

    The numeric controls are copied, and the others are returned unchanged. The rows are read in one
    pass. If the numeric controls have at most `_MAX_CACHED_VALUES` values in total, these are
    cached, so that computing spline knots needs no further pass.
    """
    numeric_controls = [control for control in controls if control.distinct_values is None]
    row_filter = sample.block_builder.row_filter
    value_functions = [control.compute_values for control in numeric_controls]
    should_cache = sample.row_count * len(numeric_controls) <= _MAX_CACHED_VALUES

    def scan_chunk(
        chunk: Chunk,
    ) -> tuple[tuple[BoundedDistinctValues, ...], list[FloatArray]] | None:
        """Return the controls' distinct values in `chunk` and the arrays to cache.

        Return None if the row filter keeps no row of `chunk`.
        """
        if (kept_rows := row_filter.find_kept_rows(chunk)) is not None:
            chunk = chunk.take_rows(kept_rows)
        if not chunk.row_count:
            return None
        control_values = [compute_values(chunk) for compute_values in value_functions]
        frequency_weights = row_filter.compute_counts(chunk)
        cached_values = (
            [
                np.array(
                    control_values
                    if frequency_weights is None
                    else [*control_values, frequency_weights]
                )
            ]
            if should_cache
            else []
        )
        return tuple(
            BoundedDistinctValues(column_values, MAX_ADDED_COLUMNS)
            for column_values in control_values
        ), cached_values

    if not numeric_controls:
        return list(controls)
    scan_result = sample.source.reduce_chunks(scan_chunk, sample.request, "surveying the controls")
    distinct_values, cached_chunks = scan_result or ((), [])
    cached_values = np.hstack(cached_chunks) if should_cache else None
    updated_controls = {}
    for index, control in enumerate(numeric_controls):
        sample_values = make_expression_values(
            sample.source, sample.request, row_filter, control.node
        )
        if cached_values is not None:
            frequency_weights = cached_values[-1] if sample_values.has_frequency_weights else None
            sample_values = SampleValues(
                partial(_reduce_cached_values, cached_values[index], frequency_weights),
                sample_values.has_frequency_weights,
                True,
            )
        updated_controls[control] = replace(
            control, distinct_values=distinct_values[index].values, sample_values=sample_values
        )
    return [updated_controls.get(control, control) for control in controls]


def _reduce_cached_values(
    values: FloatArray, frequency_weights: FloatArray | None, reducer: Callable[..., object]
) -> object:
    """Apply `reducer` to the cached `values` and `frequency_weights`, as a single chunk."""
    return reducer(values, frequency_weights)
