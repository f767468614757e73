"""The design matrix: how each term is encoded, and how its values are computed from a chunk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from math import prod
from typing import Literal

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray, IntArray
from partialout.formula.model_spec import iter_factor_columns
from partialout.formula.parser import FormulaNode
from partialout.formula.terms import Term
from partialout.records import record
from partialout.sources.base import Chunk, GroupKey
lazy from partialout.sample.slope_gradient import Recentering

MAX_DESIGN_COLUMNS = 2_000
MIN_SPARSE_DUMMIES = 16
"""The number of dummies from which a categorical term is stored as codes, not as columns."""

type TermKind = Literal["number", "boolean", "date", "category", "basis", "interaction"]
type _Recentering = Recentering


@record()
class FactorEncoding:
    """The encoding of one formula factor: its columns' names and a function that computes them."""

    kind: TermKind
    column_names: Sequence[str]
    compute_columns: Callable[[Chunk], FloatArray]
    """The function that maps a chunk to the columns' values, shape (columns, rows)."""
    levels: tuple[str, ...] = ()
    """The level labels of a categorical factor, starting with the reference level."""
    level_codes: tuple[GroupKey, IntArray] | None = None
    """The group key of a categorical factor, and the code of each of `levels`."""
    compute_derivatives: Callable[[Chunk], FloatArray] | None = None
    """For a basis, the columns' derivatives with respect to its variable, shape (columns, rows)."""


@record()
class DesignTerm:
    """A formula term or an outcome, with the range of its columns in a block."""

    label: str
    kind: TermKind
    columns: range
    term: Term
    levels: tuple[str, ...] = ()
    """The level labels of a categorical term, starting with the reference level."""

    @property
    def column_name(self) -> str | None:
        """The name of the input column if the term is an untransformed column, else None."""
        factors = self.term.factors
        return factors[0].value if len(factors) == 1 and factors[0].kind == "name" else None

    @property
    def source_columns(self) -> set[str]:
        """The names of the input columns from which the term is computed."""
        if (column := self.column_name) is not None:
            return {column}
        return {name for factor in self.term.factors for name, _ in iter_factor_columns(factor)}


@record()
class TermRoles:
    """The role of each design term. A submodel assigns different roles to the same columns."""

    outcomes: tuple[DesignTerm, ...]
    focal: DesignTerm | None
    """The term x. A categorical x has one column for each non-reference level."""
    controls: tuple[DesignTerm, ...]
    instruments: tuple[DesignTerm, ...] = ()
    contrast_index: int = 0
    """The index, among the focal term's columns, of the column whose slope is reported."""


@record()
class DesignMatrix:
    """The names and encodings of the design columns, from which a block's values are computed.

    It stores no values. A column's position does not determine its role; `TermRoles` does.
    """

    column_names: Sequence[str]
    terms: Sequence[DesignTerm]
    """The design terms, in column order."""
    passthrough_columns: Sequence[tuple[int, str]]
    """The design index and input name of each column that needs no encoding."""
    encoded_columns: Sequence[tuple[range, Sequence[FactorEncoding]]]
    recentering: _Recentering | None = None
    """The multiples of x that are subtracted from the other terms that contain x, for `at`."""

    def compute_values(self, chunk: Chunk, shift: FloatArray) -> FloatArray:
        """Return the design values of `chunk` minus `shift`, with shape (columns, rows)."""
        design_values, numeric_columns = (
            np.empty((len(self.column_names), chunk.row_count)),
            chunk.numeric_columns,
        )
        for index, name in self.passthrough_columns:
            np.subtract(numeric_columns[name], shift[index], out=design_values[index])
        for columns, encodings in self.encoded_columns:
            column_slice = slice(columns.start, columns.stop)
            encoded_values = reduce(
                multiply_row_pairs, (encoding.compute_columns(chunk) for encoding in encodings)
            )
            np.subtract(encoded_values, shift[column_slice, None], out=design_values[column_slice])
        if self.recentering is not None:
            self.recentering.subtract_x_multiples(design_values, shift)
        return design_values

    def compute_term_values(self, term: DesignTerm, chunk: Chunk) -> FloatArray:
        """Return the values of the encoded `term`, not recentered, shape (term columns, rows)."""
        columns = (encoding.compute_columns(chunk) for encoding in self.get_encodings(term))
        return np.asarray(reduce(multiply_row_pairs, columns), np.float64)

    def get_encodings(self, term: DesignTerm) -> Sequence[FactorEncoding]:
        """Return the encoding of each factor of `term`; empty for a passthrough column."""
        return next(
            (encodings for columns, encodings in self.encoded_columns if columns == term.columns),
            (),
        )

    def find_large_categories(self) -> list[range]:
        """Return the columns of each categorical term with at least `MIN_SPARSE_DUMMIES`."""
        return [
            columns
            for columns, encodings in self.encoded_columns
            if len(columns) >= MIN_SPARSE_DUMMIES
            and len(encodings) == 1
            and encodings[0].level_codes is not None
        ]

    def select_terms(self, terms: Sequence[DesignTerm]) -> DesignMatrix:
        """Return a design matrix with only `terms`, with their encodings and no recentering."""
        new_indices = {
            old_index: new_index
            for new_index, old_index in enumerate(
                column_index for term in terms for column_index in term.columns
            )
        }

        def remap_range(columns: range) -> range:
            start = new_indices[columns.start] if columns else 0
            return range(start, start + len(columns))

        return DesignMatrix(
            [self.column_names[index] for index in new_indices],
            [replace(term, columns=remap_range(term.columns)) for term in terms],
            [
                (new_indices[index], name)
                for index, name in self.passthrough_columns
                if index in new_indices
            ],
            [
                (remap_range(old_columns), encodings)
                for old_columns, encodings in self.encoded_columns
                if old_columns.start in new_indices
            ],
        )


def multiply_row_pairs(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the elementwise product of each row of `left` with each row of `right`."""
    return (left[:, None] * right).reshape(-1, left.shape[1])


def build_design_matrix(
    terms: Sequence[Term],
    encode_factor: Callable[[FormulaNode, bool], FactorEncoding],
    passthrough_kinds: Mapping[FormulaNode, TermKind],
    margins: Sequence[Term],
    term_encodings: Mapping[Term, FactorEncoding] = frozendict(),
) -> DesignMatrix:
    """Return a design matrix that assigns consecutive columns to each of `terms`, in order.

    `encode_factor(factor, omit_reference)` encodes one factor that is not in `passthrough_kinds`.
    As in R, a categorical factor in an interaction omits its reference level only if the
    interaction's other factors form a term of `margins`, which then represents that level.
    `term_encodings` overrides the encoding of some single-factor terms. Raise if an encoded term
    takes the design beyond `MAX_DESIGN_COLUMNS`, not counting x and y.
    """
    column_names: list[str] = []
    design_terms, passthrough_columns, encoded_columns = [], [], []
    margin_factors: set[frozenset[FormulaNode]] = set()
    for term in terms:
        start_column, factors = len(column_names), term.factors
        if len(factors) == 1 and (kind := passthrough_kinds.get(factors[0])):
            column_names.append(factors[0].label)
            passthrough_columns.append((start_column, factors[0].value))
            design_terms.append(
                DesignTerm(column_names[-1], kind, range(start_column, start_column + 1), term)
            )
            continue
        margin_factors = margin_factors or {
            frozenset(),
            *(frozenset(margin.factors) for margin in margins),
        }
        encodings = [
            term_encodings.get(term)
            or encode_factor(factor, frozenset(factors) - {factor} in margin_factors)
            for factor in factors
        ]
        column_count = prod(len(encoding.column_names) for encoding in encodings)
        if start_column + column_count > MAX_DESIGN_COLUMNS + 2:
            raise PartialOutError(
                f"With {term.label} the model has {start_column + column_count:,} columns, and "
                f"the limit is {MAX_DESIGN_COLUMNS:,}. Absorb categories after a | instead: as "
                "a^b for their combinations, or as group[z] for a slope in each group.",
                code="design_too_wide",
            )
        column_names += map(":".join, product(*(encoding.column_names for encoding in encodings)))
        columns, has_one_factor = range(start_column, len(column_names)), len(encodings) == 1
        if column_count:
            encoded_columns.append((columns, encodings))
        kind, levels = (
            (encodings[0].kind, encodings[0].levels) if has_one_factor else ("interaction", ())
        )
        design_terms.append(DesignTerm(term.label, kind, columns, term, levels))
    return DesignMatrix(column_names, design_terms, passthrough_columns, encoded_columns)
