"""Basis expansion of the controls: splines, dummies and interactions, within a column budget."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import comb, isqrt
from typing import Literal

import numpy as np

from partialout.column_names import quote_column_name
from partialout.diagnostics.functional_form.expandable_controls import (
    MAX_ADDED_COLUMNS,
    ColumnFunction,
    ExpandableControl,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.formula.basis_functions import fit_basis_function
from partialout.formula.parser import FormulaNode
from partialout.formula.terms import Term
from partialout.sample import AbsorbedEffect, DesignTerm, Sample
from partialout.sample.design_matrix import FactorEncoding
from partialout.sample.variables import compute_rows_per_chunk

_MAX_MULTIPLICATIONS = 2.5e10  # Rows × columns²: about one second of computation.
_MAX_GROUP_SUMS = 1e7  # Absorbed groups times columns.
_MIN_COLUMN_BUDGET = 20
_MAX_SPLINE_DF = 10
_SUFFICIENT_SPLINE_DF = 6  # A higher df does not justify omitting an interaction.
_MIN_ROWS_PER_LEVEL = 5


@dataclass(frozen=True, eq=False)
class AddedTerm:
    """A spline, categorical or interaction term that the expansion adds to the model."""

    kind: Literal["curve", "categories", "product"]
    controls: tuple[ExpandableControl, ...]
    formula_text: str
    """The term in formula notation, such as `bs(age, df=5)`."""
    column_count: int
    compute_columns: ColumnFunction
    """A function that maps a chunk to an array of shape (`column_count`, rows).

    These columns and the model's existing columns together span the term.
    """


def compute_column_budget(fit: FittedModel) -> int:
    """Return the maximum number of columns that may be added to `fit`.

    This is a tenth of the residual degrees of freedom (up to a fifth in a small sample), capped by
    the computation cost and by `MAX_ADDED_COLUMNS`.
    """
    residual_df, dummy_count = fit.residual_df, fit.fixed_effects.layout.dummy_count
    max_total_columns = min(
        isqrt(int(_MAX_MULTIPLICATIONS / fit.sample.row_count)), _MAX_GROUP_SUMS // dummy_count
    )
    cost_limit = max(int(max_total_columns) - len(fit.sample.column_names), _MIN_COLUMN_BUDGET)
    return min(max(residual_df // 10, min(residual_df // 5, 40)), cost_limit, MAX_ADDED_COLUMNS)


def select_added_terms(
    fit: FittedModel, controls: Sequence[ExpandableControl], excluded_terms: Collection[str]
) -> list[AddedTerm]:
    """Return the spline, categorical and interaction terms to add for `controls`.

    The terms share the column budget of `fit`, which is allocated to splines (or low-degree
    polynomials) first. Dummies then replace the splines of integer-valued controls, where the
    budget allows. The remaining columns go to pairwise interactions among as many of the leading
    `controls` as fit. A term whose formula text is in `excluded_terms` is omitted.

    The selection depends only on x and the controls, never on y, so the test of the slope
    difference needs no correction for it.
    """
    column_budget, pair_count = compute_column_budget(fit), comb(len(controls), 2)
    effective_row_count = min(
        fit.sample.observation_count, 10 * fit.covariance_estimator.independent_unit_count
    )
    df = min(max(round(effective_row_count**0.2) + 1, 4), _MAX_SPLINE_DF)

    def count_added_columns(control: ExpandableControl, df: int) -> int:
        term_df = min(df, control.max_df)
        return term_df - 1 if term_df > control.column_count else 0

    def exceeds_budget(df: int) -> bool:
        reserved_column_count = 0 if df > _SUFFICIENT_SPLINE_DF else column_budget // 2
        return sum(count_added_columns(control, df) for control in controls) > max(
            column_budget - pair_count, reserved_column_count
        )

    while df > 2 and exceeds_budget(df):
        df -= 1
    df_by_control, remaining_column_count = {}, column_budget
    for control in controls:
        if 0 < count_added_columns(control, df) <= remaining_column_count:
            df_by_control[control] = min(df, control.max_df)
            remaining_column_count -= count_added_columns(control, df)
    for control in sorted(df_by_control, key=lambda control: control.max_df):
        extra_column_count = control.max_df - df_by_control[control]
        if _can_be_categorical(
            fit, control, excluded_terms
        ) and extra_column_count <= remaining_column_count - min(pair_count, column_budget // 4):
            df_by_control[control] = control.max_df
            remaining_column_count -= extra_column_count
    nonlinear_terms = [
        _build_categorical_term(control)
        if term_df == control.max_df and _can_be_categorical(fit, control, excluded_terms)
        else _build_nonlinear_term(control, term_df, fit.sample.observation_count)
        for control, term_df in df_by_control.items()
    ]
    paired_controls = controls[: (1 + isqrt(1 + 8 * remaining_column_count)) // 2]
    ordered_controls = sorted(paired_controls, key=lambda control: control.term.columns.start)
    existing_factor_sets = {frozenset(term.term.factors) for term in fit.controls}
    interactions = [
        _build_interaction_term(fit, first_control, second_control)
        for first_control, second_control in combinations(ordered_controls, 2)
        if frozenset([first_control.node, second_control.node]) not in existing_factor_sets
    ]
    nonlinear_terms.sort(key=lambda term: term.controls[0].term.columns.start)
    return [
        term
        for term in (*nonlinear_terms, *interactions)
        if term.formula_text not in excluded_terms
    ]


def _can_be_categorical(
    fit: FittedModel, control: ExpandableControl, excluded_terms: Collection[str]
) -> bool:
    """Return whether `control` may be expanded into one dummy per distinct value.

    It must be an untransformed, non-date column whose distinct values are known and all integers,
    with at least `_MIN_ROWS_PER_LEVEL` observations per value on average. Its `C()` term must not
    be in `excluded_terms`.
    """
    return (
        control.distinct_values is not None
        and control.node.kind == "name"
        and control.term.kind != "date"
        and not (control.distinct_values % 1).any()
        and len(control.distinct_values) * _MIN_ROWS_PER_LEVEL <= fit.sample.observation_count
        and f"C({format_factor(control.node)})" not in excluded_terms
    )


def _build_categorical_term(control: ExpandableControl) -> AddedTerm:
    """Return a term with a dummy for each value of `control` except the lowest and the highest.

    Those two dummies are redundant, given the intercept and the linear term of `control`.
    """
    assert control.distinct_values is not None
    levels, compute_values = control.distinct_values[1:-1, None], control.compute_values
    return AddedTerm(
        "categories",
        (control,),
        f"C({format_factor(control.node)})",
        len(levels),
        lambda chunk: compute_values(chunk) == levels,
    )


def _build_nonlinear_term(control: ExpandableControl, df: int, observation_count: int) -> AddedTerm:
    """Return a cubic spline of `control` with `df` degrees of freedom, or a polynomial if `df` < 4.

    One basis column is omitted, because the linear term of `control` makes it redundant.
    """
    assert control.sample_values is not None
    df_node = FormulaNode("number", str(df), label=str(df))
    factor_text = format_factor(control.node)
    if df < 4:
        call_node = FormulaNode(
            "call", "poly", (control.node, df_node), label=f"poly({factor_text}, {df})"
        )
        redundant_index = 0
    else:
        call_node = FormulaNode(
            "call", "bs", (control.node,), (("df", df_node),), f"bs({factor_text}, df={df})"
        )
        redundant_index = df // 2
    column_count, compute_basis = fit_basis_function(
        call_node, control.sample_values, observation_count
    )
    compute_values = control.compute_values
    kept_indices = np.delete(np.arange(column_count), redundant_index)
    return AddedTerm(
        "curve",
        (control,),
        call_node.label,
        len(kept_indices),
        lambda chunk: compute_basis(compute_values(chunk))[kept_indices],
    )


def _build_interaction_term(
    fit: FittedModel, first_control: ExpandableControl, second_control: ExpandableControl
) -> AddedTerm:
    """Return the product of `first_control` and `second_control`, each approximately centered.

    Centering does not change the model's column space, but it reduces rounding error.
    """
    probe_chunk = fit.sample.sample_counts.probe_chunk
    compute_first_values = first_control.compute_values
    compute_second_values = second_control.compute_values
    first_center = compute_first_values(probe_chunk).mean()
    second_center = compute_second_values(probe_chunk).mean()
    return AddedTerm(
        "product",
        (first_control, second_control),
        f"{format_factor(first_control.node)}:{format_factor(second_control.node)}",
        1,
        lambda chunk: (
            (compute_first_values(chunk) - first_center)
            * (compute_second_values(chunk) - second_center)
        )[None],
    )


def expand_sample(sample: Sample, added_terms: Sequence[AddedTerm]) -> Sample:
    """Return `sample` with the same rows, and with each of `added_terms` appended as a control."""
    design = sample.block_builder.design
    column_names = list(design.column_names)
    design_terms = []
    encoded_columns = list(design.encoded_columns)
    for added_term in added_terms:
        column_indices = range(len(column_names), len(column_names) + added_term.column_count)
        column_names += [
            f"{added_term.formula_text}[{index + 1}]" for index in range(added_term.column_count)
        ]
        factor = FormulaNode(
            "call",
            "I",
            tuple(control.node for control in added_term.controls),
            label=added_term.formula_text,
        )
        design_terms.append(
            DesignTerm(added_term.formula_text, "basis", column_indices, Term((factor,)))
        )
        encoded_columns.append(
            (
                column_indices,
                [
                    FactorEncoding(
                        "basis", column_names[column_indices.start :], added_term.compute_columns
                    )
                ],
            )
        )
    design = replace(
        design,
        column_names=column_names,
        terms=[*design.terms, *design_terms],
        encoded_columns=encoded_columns,
    )
    padding = (0, len(column_names) - len(sample.column_names))
    # The cached row masks belong to chunks that would now be too large for the CPU cache.
    block_builder = replace(
        sample.block_builder,
        design=design,
        shift=np.pad(sample.shift, padding),
        kept_rows_by_chunk=None,
    )
    return replace(
        sample,
        block_builder=block_builder,
        roles=replace(sample.roles, controls=(*sample.roles.controls, *design_terms)),
        request=replace(sample.request, rows_per_chunk=compute_rows_per_chunk(len(column_names))),
        single_precision_mask=np.pad(sample.single_precision_mask, padding),
    )


def format_factor(node: FormulaNode) -> str:
    """Return the factor `node` in formula notation, quoted or wrapped in `I()` where necessary."""
    if node.kind == "name":
        return quote_column_name(node.value)
    return node.label if node.kind == "call" else f"I({node.label})"


def format_expanded_formula(fit: FittedModel, added_terms: Sequence[AddedTerm]) -> str:
    """Return the formula of `fit` with `added_terms`. A nonlinear term replaces its linear term."""

    def format_term(term: DesignTerm) -> str:
        return ":".join(map(format_factor, term.term.factors))

    def format_effect(absorbed_effect: AbsorbedEffect) -> str:
        slopes_text = ", ".join(map(format_factor, absorbed_effect.effect.varying_slopes))
        return "^".join(map(quote_column_name, absorbed_effect.effect.group_columns)) + (
            f"[{slopes_text}]" if slopes_text else ""
        )

    nonlinear_text_by_factor = {
        format_factor(term.controls[0].node): term.formula_text
        for term in added_terms
        if term.kind != "product"
    }
    term_texts = [
        format_term(fit.x_term),
        *(nonlinear_text_by_factor.pop(text, text) for text in map(format_term, fit.controls)),
    ]
    term_texts += [
        f"C({format_effect(absorbed_effect)})"
        for absorbed_effect in fit.sample.absorbed_effects
        if absorbed_effect.effect.is_absorbed_control
    ]
    term_texts += nonlinear_text_by_factor.values()
    interactions = [term for term in added_terms if term.kind == "product"]
    paired_factors = list(
        dict.fromkeys(
            format_factor(control.node) for term in interactions for control in term.controls
        )
    )
    if len(paired_factors) > 3 and len(interactions) == comb(len(paired_factors), 2):
        # The power reintroduces the linear terms, which the nonlinear terms make redundant.
        term_texts = [text for text in term_texts if text not in paired_factors] + [
            f"({' + '.join(paired_factors)})^2"
        ]
    else:
        term_texts += [term.formula_text for term in interactions]
    effects_text = " + ".join(
        format_effect(absorbed_effect)
        for absorbed_effect in fit.sample.absorbed_effects
        if not absorbed_effect.effect.is_absorbed_control
    )
    return (
        f"{format_term(fit.y_term)} ~ "
        f"{' + '.join(term_texts)}{' | ' * bool(effects_text)}{effects_text}"
    )
