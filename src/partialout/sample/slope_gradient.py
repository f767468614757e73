"""How the other terms that contain x change with x, which determines the slope in each row.

The slope in a row is x's coefficient, plus each such column's coefficient times its *gradient*: its
derivative with respect to a numeric x, or its difference between two levels of a categorical x.
Each gradient is a multiple of one *feature*, so the levels of x share the features of a product.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce

import numpy as np

from partialout.column_names import normalize_name, resolve_stored_columns
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.formula.model_spec import get_factor_variable
from partialout.formula.moderation import EvaluationPoint
from partialout.formula.parser import FormulaNode
from partialout.records import record
from partialout.sample.column_overrides import (
    ColumnOverrides,
)
from partialout.sample.design_matrix import DesignTerm, FactorEncoding, multiply_row_pairs
from partialout.sample.estimation_sample import Sample
from partialout.sources.base import Chunk
from partialout.text_formatting import format_list
lazy from partialout.formula.derivatives import build_derivative

type _ColumnFunction = Callable[[Chunk], FloatArray]


@record()
class TermGradient:
    """The gradients of one term's columns, for each column of x."""

    term: DesignTerm
    moderators: tuple[FormulaNode, ...]
    """The factors on which the gradients depend."""
    compute_features: _ColumnFunction
    """The function that maps a chunk to the features, shape (features, rows)."""
    feature_indices: IntArray
    """The feature of each gradient, shape (x columns, term columns)."""
    multipliers: FloatArray
    """The multiple of its feature that each gradient is, shaped like `feature_indices`."""

    @cached_property
    def feature_count(self) -> int:
        return int(self.feature_indices.max()) + 1

    @cached_property
    def moderator_columns(self) -> list[str]:
        """The names of the input columns on which the gradients depend."""
        return [name for factor in self.moderators for name in iter_current_columns(factor)]


@record()
class SlopeGradient:
    """The gradients of all the terms that change with x, with their features concatenated."""

    terms: tuple[TermGradient, ...]
    overrides: ColumnOverrides = ColumnOverrides()

    @cached_property
    def columns(self) -> list[int]:
        """The design columns that have a gradient."""
        return [column for gradient in self.terms for column in gradient.term.columns]

    @cached_property
    def feature_slices(self) -> list[slice]:
        """The position of each term's features among all features."""
        slices = [slice(0)]
        for gradient in self.terms:
            slices.append(slice(slices[-1].stop, slices[-1].stop + gradient.feature_count))
        return slices[1:]

    @cached_property
    def feature_indices(self) -> IntArray:
        """The feature of each gradient, shape (x columns, len(`columns`))."""
        pairs = zip(self.terms, self.feature_slices, strict=True)
        return np.concatenate([term.feature_indices + span.start for term, span in pairs], axis=1)

    @cached_property
    def multipliers(self) -> FloatArray:
        """The multiple of its feature that each gradient is, shaped like `feature_indices`."""
        return np.concatenate([gradient.multipliers for gradient in self.terms], axis=1)

    def compute_features(self, chunk: Chunk) -> FloatArray:
        """Return a new array of all features on `chunk`, shape (features, rows)."""
        chunk = self.overrides(chunk)
        features = np.empty((self.feature_slices[-1].stop, chunk.row_count))
        with np.errstate(all="ignore"):
            for gradient, span in zip(self.terms, self.feature_slices, strict=True):
                features[span] = gradient.compute_features(chunk)
        return features

    def compute_feature_weights(self, coefficients: FloatArray, contrast_index: int) -> FloatArray:
        """Return each feature's weight in the slope of x's column `contrast_index`.

        `coefficients` has one item for each design column. The result has shape (features,).
        """
        return np.bincount(
            self.feature_indices[contrast_index],
            self.multipliers[contrast_index] * coefficients[self.columns],
            self.feature_slices[-1].stop,
        )


@record()
class RowSelector:
    """A function that marks the rows over which a slope is averaged, with 1 or 0."""

    x_columns: Sequence[int]
    x_shift: FloatArray
    """The shift of `x_columns`, shape (len(x_columns), 1)."""
    rows: str

    @classmethod
    def from_sample(cls, sample: Sample, rows: str) -> RowSelector:
        assert sample.roles.focal is not None
        columns = list(sample.roles.focal.columns)
        columns = [columns[sample.roles.contrast_index]] if rows == "treated" else columns
        return cls(columns, sample.shift[columns, None], rows)

    def __call__(self, block: Block) -> FloatArray | None:
        """Return the marks, shape (rows,), or None for all rows. They are NaN unless x is 0/1."""
        if self.rows == "average":
            return None
        x = (block.values[self.x_columns] + self.x_shift).sum(axis=0)
        return np.where(x == x * x, x if self.rows == "treated" else 1 - x, np.nan)

    def compute_weights(self, block: Block) -> FloatArray | None:
        """Return each row's weight in the average, shape (rows,), or None if all are 1."""
        marks = self(block)
        return block.weights if marks is None else block.apply_weights(marks)


@record()
class Recentering:
    """The gradients of the recentered terms, and their means over the rows that `point` selects."""

    point: EvaluationPoint
    x_columns: slice
    gradient: SlopeGradient
    select_rows: RowSelector
    total_weight: float
    """The sum of the weights of the selected rows."""
    feature_means: FloatArray
    """The weighted mean of each feature, shape (features,)."""
    mean_covariance: FloatArray
    """The covariance matrix of `feature_means` for independent rows."""

    @property
    def averaged_columns(self) -> tuple[str, ...]:
        """The input columns on which the slope depends, except those with a fixed value."""
        names = (name for term in self.gradient.terms for name in term.moderator_columns)
        fixed_names = dict(self.point.fixed_values)
        return tuple(name for name in dict.fromkeys(names) if name not in fixed_names)

    @cached_property
    def column_span(self) -> slice:
        """The design columns from the first recentered one to the last."""
        return slice(self.gradient.columns[0], self.gradient.columns[-1] + 1)

    @cached_property
    def x_multiples(self) -> FloatArray:
        """The gradients' means, shape (x columns, columns of `column_span`); 0 without one."""
        gradient, span = self.gradient, self.column_span
        multiples = np.zeros((len(gradient.multipliers), span.stop - span.start))
        multiples[:, [column - span.start for column in gradient.columns]] = (
            gradient.multipliers * self.feature_means[gradient.feature_indices]
        )
        return multiples

    def subtract_x_multiples(self, values: FloatArray, shift: FloatArray) -> None:
        """Recenter `values`, the design columns minus `shift`, shape (columns, rows), in place."""
        x = values[self.x_columns] + shift[self.x_columns, None]
        multiples = self.x_multiples.T
        values[self.column_span] -= multiples * x if len(x) == 1 else multiples @ x


def iter_current_columns(node: FormulaNode) -> Iterator[str]:
    """Yield the names of the columns that `node` reads in the current row, so outside `lag()`."""
    if node.kind == "name":
        yield node.value
    elif not node.is_call_to("lag"):
        for child in node.children[: 1 if get_factor_variable(node) is not node else None]:
            yield from iter_current_columns(child)


def find_term_gradients(sample: Sample) -> tuple[TermGradient, ...]:
    """Return a gradient for each control of `sample` that changes with x.

    A term that contains x only in a step function or a lag has none, and is held fixed.
    """
    x_term = sample.roles.focal
    assert x_term is not None
    x_source_columns = x_term.source_columns
    gradients = (
        _build_term_gradient(sample, x_term, term)
        for term in sample.roles.controls
        if term.columns and term.source_columns & x_source_columns
    )
    return tuple(filter(None, gradients))


def _build_term_gradient(
    sample: Sample, x_term: DesignTerm, term: DesignTerm
) -> TermGradient | None:
    """Return the gradient of `term` with respect to `x_term`, or None if it is 0."""
    design, x_factors = sample.block_builder.design, x_term.term.factors
    encodings = dict(zip(term.term.factors, design.get_encodings(term), strict=False))
    other_factors = tuple(factor for factor in term.term.factors if factor not in x_factors)
    is_product = len(other_factors) == len(term.term.factors) - len(x_factors)
    compute_columns = partial(design.compute_term_values, term)
    if x_term.levels:
        level_codes = design.get_encodings(x_term)[0].level_codes
        assert level_codes is not None
        ((name,), codes) = level_codes
        if any(name in iter_current_columns(factor) for factor in other_factors):
            levels = sample.source.get_levels((name,))
            is_numeric = name in sample.request.numeric_columns
            reference, *other_levels = (
                ColumnOverrides({name: float(value)} if is_numeric else {}, {name: int(code)})
                for code, value in zip(codes, levels.get_values(codes), strict=True)
            )

            def compute_differences(chunk: Chunk) -> FloatArray:
                level_values = np.array([compute_columns(level(chunk)) for level in other_levels])
                differences = level_values - compute_columns(reference(chunk))
                return differences.reshape(-1, chunk.row_count)

            moderators = tuple(f for f in other_factors if set(iter_current_columns(f)) != {name})
            return _build_dense_gradient(term, moderators, compute_differences, len(other_levels))
    elif len(x_factors) == 1:
        derivatives = {
            factor: derivative
            for factor in term.term.factors
            if (derivative := _build_factor_derivative(sample, factor, encodings.get(factor)))
        }
        if derivatives.keys() - set(x_factors):

            def apply_product_rule(chunk: Chunk) -> FloatArray:
                products = (
                    reduce(
                        multiply_row_pairs,
                        (
                            derivative(chunk)
                            if factor == varied_factor
                            else encodings[factor].compute_columns(chunk)
                            for factor in term.term.factors
                        ),
                    )
                    for varied_factor, derivative in derivatives.items()
                )
                return reduce(np.add, products)

            return _build_dense_gradient(term, other_factors, apply_product_rule, 1)
    return _build_product_gradient(sample, x_term, term, encodings) if is_product else None


def _build_dense_gradient(
    term: DesignTerm,
    moderators: tuple[FormulaNode, ...],
    compute_features: _ColumnFunction,
    x_column_count: int,
) -> TermGradient:
    """Return a gradient with a separate feature for each column of x and each column of `term`."""
    indices = np.arange(x_column_count * len(term.columns)).reshape(x_column_count, -1)
    return TermGradient(term, moderators, compute_features, indices, np.ones(indices.shape))


def _build_factor_derivative(
    sample: Sample, factor: FormulaNode, encoding: FactorEncoding | None
) -> _ColumnFunction | None:
    """Return the derivative of the columns of `factor` with respect to a numeric x, or None."""
    assert sample.roles.focal is not None
    if encoding is not None and encoding.kind == "category":
        return None
    derivative = build_derivative(
        get_factor_variable(factor),
        sample.roles.focal.term.factors[0],
        sample.block_builder.row_filter.fitted_transforms,
    )
    if derivative is None:
        return None
    if encoding is not None and (differentiate_basis := encoding.compute_derivatives):
        return lambda chunk: differentiate_basis(chunk) * derivative(chunk)
    return lambda chunk: np.broadcast_to(derivative(chunk), (1, chunk.row_count))


def _build_product_gradient(
    sample: Sample,
    x_term: DesignTerm,
    term: DesignTerm,
    encodings: Mapping[FormulaNode, FactorEncoding],
) -> TermGradient:
    """Return the gradient of `term`, which is x times other factors that do not change with x.

    The features are the columns of those other factors' product.
    """
    x_encodings = sample.block_builder.design.get_encodings(x_term)
    x_encoding_by_factor = dict(zip(x_term.term.factors, x_encodings, strict=False))
    moderators = tuple(factor for factor in encodings if factor not in x_term.term.factors)
    # For each column of `term`, its column index within each factor.
    factor_indices = np.indices([len(encoding.column_names) for encoding in encodings.values()])
    feature_indices = np.zeros(len(term.columns), np.intp)
    multipliers = np.ones((len(x_term.columns), len(term.columns)))
    for (factor, encoding), indices in zip(encodings.items(), factor_indices, strict=True):
        if factor in moderators:
            feature_indices = feature_indices * len(encoding.column_names) + indices.ravel()
        elif encoding.levels:
            x_column_names = np.array(x_encoding_by_factor[factor].column_names)[:, None]
            changes = 1.0 * (x_column_names == np.array(encoding.column_names))
            if x_term.levels and len(encoding.column_names) == len(encoding.levels):
                changes[:, 0] = -1.0  # The term has a dummy for the reference level.
            multipliers *= changes[:, indices.ravel()]
    column_functions = [encodings[factor].compute_columns for factor in moderators]
    return TermGradient(
        term,
        moderators,
        lambda chunk: reduce(multiply_row_pairs, (compute(chunk) for compute in column_functions)),
        feature_indices[None].repeat(len(multipliers), 0),
        multipliers,
    )


def find_moderator_column(sample: Sample, name: str, parameter: str) -> str:
    """Return the stored name of the column `name`, with which the slope of x must vary.

    Raise `PartialOutError`, citing `parameter`, for any other column.
    """
    x_term = sample.roles.focal
    assert x_term is not None
    # In a subgroup a moderator can have one level, so that its product has no design column.
    empty_products = (
        term.term.factors
        for term in sample.roles.controls
        if not term.columns and set(x_term.term.factors) < set(term.term.factors)
    )
    columns = dict.fromkeys(
        [column for term in find_term_gradients(sample) for column in term.moderator_columns]
        + [
            column
            for factors in empty_products
            for factor in factors
            if factor not in x_term.term.factors
            for column in iter_current_columns(factor)
        ]
    )
    matches = [name] * (name in columns) or [
        column for column in columns if normalize_name(column) == normalize_name(name)
    ]
    if matches:
        # A column such as `cut(age, 4)` is computed before any override, so it would not follow.
        for column in columns.keys() - {matches[0]}:
            inputs = resolve_stored_columns({column: "auto"}, sample.source.column_names)
            if matches[0] in inputs:
                raise PartialOutError(
                    f"{parameter} cannot set {name}, because the moderator {column} is a grouping "
                    "of it. Keep only one of the two as a moderator.",
                    code="not_a_moderator",
                )
        return matches[0]
    choices = f"Choose {format_list(map(repr, columns), 12, 'or')}, or add" if columns else "Add"
    raise PartialOutError(
        f"{parameter} must name a column with which the slope of {x_term.label} varies in the "
        f"model; got {name!r}. {choices} it to moderators.",
        code="not_a_moderator",
    )
