"""The last preparation stage: encoding each factor as columns and assigning term roles."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from partialout.column_names import quote_column_name
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import IntArray
from partialout.formula.expressions import BASIS_FUNCTIONS, evaluate_expression
from partialout.formula.model_spec import ModelSpec, get_factor_variable
from partialout.formula.parser import FormulaNode
from partialout.formula.terms import Term
from partialout.sample.counting import SampleCounts
from partialout.sample.design_matrix import (
    DesignMatrix,
    DesignTerm,
    FactorEncoding,
    TermKind,
    TermRoles,
    build_design_matrix,
)
from partialout.sample.fitted_transforms import find_level_code, make_expression_values
from partialout.sample.label_validation import make_non_numeric_error
from partialout.sources.base import ColumnRequest, DataSource
from partialout.sources.level_encoding import Levels
lazy from partialout.formula.basis_functions import BasisExpansion, fit_basis_function

_TRUE_LABELS = frozenset(
    {"yes", "y", "true", "t", "ja", "oui", "si", "sí", "sì", "sim", "tak", "da", "да", "1"}
)
_FALSE_LABELS = frozenset(
    {"no", "n", "false", "f", "nein", "nee", "nej", "non", "não", "nie", "нет", "none", "0"}
)
_NEGATION_PATTERN = re.compile(r"(no|not|non|never|did not|didn't)[\s_-]")


def encode_design(
    source: DataSource,
    spec: ModelSpec,
    request: ColumnRequest,
    sample_counts: SampleCounts,
    category_column_by_factor: Mapping[FormulaNode, str],
) -> tuple[DesignMatrix, TermRoles]:
    """Encode the terms of `spec`, and return the design matrix and the role of each term.

    The columns are ordered as controls, instruments, x, outcomes. A categorical factor is encoded
    with the levels that occur in `sample_counts`; spline and polynomial bases are fitted to the
    same rows.
    """
    fitted_transforms = sample_counts.row_filter.fitted_transforms
    controls = [term for index, term in enumerate(spec.terms) if index != spec.focal_index]
    focal_terms = [] if spec.focal_index is None else [spec.terms[spec.focal_index]]
    contrast_factor = _find_contrast_factor(spec, category_column_by_factor)
    encoding_cache: dict[tuple[FormulaNode, bool], FactorEncoding] = {}
    basis_cache: dict[FormulaNode, tuple[int, BasisExpansion]] = {}
    contrast_index = 0

    def encode_numeric_factor(factor: FormulaNode) -> FactorEncoding:
        return FactorEncoding(
            "number",
            [factor.label],
            lambda chunk: evaluate_expression(factor, chunk, fitted_transforms)[None],
        )

    def fit_basis(factor: FormulaNode) -> tuple[int, BasisExpansion]:
        variable = get_factor_variable(factor)
        variable_values = make_expression_values(
            source, request, sample_counts.row_filter, variable
        )
        return fit_basis_function(factor, variable_values, sample_counts.observation_count)

    def encode_basis_factor(factor: FormulaNode, omit_linear: bool = False) -> FactorEncoding:
        basis_cache[factor] = basis_cache.get(factor) or fit_basis(factor)
        variable, (column_count, basis) = get_factor_variable(factor), basis_cache[factor]
        indices = [j for j in range(column_count) if not (omit_linear and j == basis.linear_index)]
        kept_columns = indices if omit_linear else slice(None)
        return FactorEncoding(
            "basis",
            [f"{factor.label}[{j + 1}]" for j in indices],
            lambda chunk: basis(evaluate_expression(variable, chunk, fitted_transforms))[
                kept_columns
            ],
            compute_derivatives=lambda chunk: basis.differentiate(
                evaluate_expression(variable, chunk, fitted_transforms)
            )[kept_columns],
        )

    def encode_categorical_factor(factor: FormulaNode, omit_reference: bool) -> FactorEncoding:
        nonlocal contrast_index
        name = category_column_by_factor[factor]
        levels = source.get_levels((name,))
        level_codes = levels.sort_codes(np.flatnonzero(sample_counts.group_counts[name,]))
        if factor in spec.outcomes:
            level_codes = _order_binary_levels(source, name, level_codes)
        contrast_labels = spec.contrast if factor == contrast_factor else None
        if contrast_labels is not None:
            contrast_code, reference_code = (
                find_level_code(name, label, levels, level_codes) for label in contrast_labels
            )
            level_codes = np.concatenate(
                [[reference_code], level_codes[level_codes != reference_code]]
            )
            contrast_index = level_codes.tolist().index(contrast_code) - 1
        elif (reference_label := _parse_reference_level(factor)) is not None:
            reference_code = find_level_code(name, reference_label, levels, level_codes)
            level_codes = np.concatenate(
                [[reference_code], level_codes[level_codes != reference_code]]
            )
        return _build_dummy_encoding(factor, levels, level_codes, omit_reference)

    def encode_factor(factor: FormulaNode, omit_reference: bool) -> FactorEncoding:
        cache_key = factor, omit_reference or factor not in category_column_by_factor
        if cache_key not in encoding_cache:
            if factor in category_column_by_factor:
                encoding_cache[cache_key] = encode_categorical_factor(factor, omit_reference)
            elif factor.is_call_to(*BASIS_FUNCTIONS):
                encoding_cache[cache_key] = encode_basis_factor(factor)
            else:
                encoding_cache[cache_key] = encode_numeric_factor(factor)
        return encoding_cache[cache_key]

    terms = [*controls, *spec.instruments, *focal_terms, *(Term((node,)) for node in spec.outcomes)]
    margins = (*spec.terms, *spec.instruments)
    # A basis in x spans x itself, which has its own column.
    nonlinear_encodings = {
        term: encode_basis_factor(term.factors[0], omit_linear=True)
        for term in (controls if spec.at is not None else ())
        if term.factors[0].is_call_to(*BASIS_FUNCTIONS)
        and (get_factor_variable(term.factors[0]), *term.factors[1:]) == focal_terms[0].factors
    }
    design = build_design_matrix(
        terms,
        encode_factor,
        dict(_iter_passthrough_kinds(source, terms)),
        margins,
        nonlinear_encodings,
    )
    design_terms: Iterator[DesignTerm] = iter(design.terms)
    return design, TermRoles(
        controls=tuple(next(design_terms) for _ in controls),
        instruments=tuple(next(design_terms) for _ in spec.instruments),
        focal=next(design_terms) if focal_terms else None,
        outcomes=tuple(design_terms),
        contrast_index=contrast_index,
    )


def _iter_passthrough_kinds(
    source: DataSource, terms: Sequence[Term]
) -> Iterator[tuple[FormulaNode, TermKind]]:
    """Yield (factor, column kind) for each term's first factor that needs no encoding.

    Such a factor is a plain column name whose kind in `source` is number, boolean or date.
    """
    for term in terms:
        factor = term.factors[0]
        kind = source.get_column_kind(factor.value) if factor.kind == "name" else "text"
        if kind not in ("text", "category"):
            yield factor, kind


def _find_contrast_factor(
    spec: ModelSpec, category_column_by_factor: Mapping[FormulaNode, str]
) -> FormulaNode | None:
    """Return the factor of x, whose levels `spec.contrast` compares.

    Return None if `spec` has no contrast or no x. Raise `PartialOutError` if it has both and x is
    not a single categorical factor.
    """
    if spec.contrast is None or spec.focal_index is None:
        return None
    x = spec.terms[spec.focal_index]
    first_factor, *other_factors = x.factors
    if other_factors or first_factor not in category_column_by_factor:
        suggested_fix = "Omit contrast."
        if first_factor.kind == "name" and not other_factors:
            name = quote_column_name(first_factor.value)
            suggested_fix = f"If its values are groups, write C({name}); otherwise omit contrast."
        raise PartialOutError(
            f"contrast compares two levels of a categorical x, and {x.label} is not one. "
            f"{suggested_fix}",
            code="contrast_not_applicable",
        )
    return first_factor


def _order_binary_levels(source: DataSource, name: str, codes: IntArray) -> IntArray:
    """Return the two level codes of the binary outcome `name`: the level for 0, then that for 1.

    If `codes` has fewer than two elements, the levels of the whole column are used. Their order is
    reversed if the second label starts with a negation ("not sold"), or if the first label is in
    `_TRUE_LABELS` and the second in `_FALSE_LABELS`. Raise `PartialOutError` unless there are
    exactly two levels.
    """
    levels = source.get_levels((name,))
    if len(codes) < 2:
        codes = levels.sort_codes(np.flatnonzero(levels.row_counts))
    if len(codes) != 2:
        raise make_non_numeric_error(source, name)
    first_label, second_label = (label.strip().lower() for label in levels.format_labels(codes))
    is_reversed = _NEGATION_PATTERN.match(second_label) or (
        first_label in _TRUE_LABELS and second_label in _FALSE_LABELS
    )
    return codes[::-1] if is_reversed else codes


def _build_dummy_encoding(
    factor: FormulaNode, levels: Levels, codes: IntArray, omit_reference: bool
) -> FactorEncoding:
    """Encode `factor` with one dummy for each of `codes`, except the first if `omit_reference`."""
    group_key = (get_factor_variable(factor).value,)
    level_labels = tuple(levels.format_labels(codes))
    dummy_codes = codes[int(omit_reference) :, None].astype(np.uint32)
    column_names = [f"{factor.label}[{label}]" for label in level_labels[int(omit_reference) :]]
    return FactorEncoding(
        "category",
        column_names,
        lambda chunk: chunk.group_codes[group_key] == dummy_codes,
        level_labels,
        (group_key, codes),
    )


def _parse_reference_level(factor: FormulaNode) -> str | None:
    """Return the reference level that `factor` specifies, or None if it specifies none.

    Both `C(g, ref="b")` and patsy's `C(g, Treatment("b"))` give "b". Raise `PartialOutError` if
    `factor` has any other option.
    """
    options = [*factor.children[1:], *(value for _, value in factor.keyword_arguments)]
    if not options:
        return None
    has_valid_keywords = all(
        keyword in ("ref", "reference", "base") for keyword, _ in factor.keyword_arguments
    )
    if has_valid_keywords and len(options) == 1:
        if options[0].is_call_to("Treatment", "contr.treatment"):
            treatment_call = options[0]
            return _parse_reference_level(
                replace(treatment_call, children=(factor, *treatment_call.children))
            )
        if options[0].kind == "text":
            return options[0].value
        if options[0].kind == "number" or re.fullmatch(r"-[0-9.]+", options[0].label):
            literal = options[0].label
            return literal.title() if literal.isalpha() else re.sub(r"\.0*$", "", literal)
    raise PartialOutError(
        f'Cannot read {factor.label}. Its one option is the reference level: C(group, ref="b"). '
        "For an interaction, write C(group):z.",
        code="invalid_function_option",
    )
