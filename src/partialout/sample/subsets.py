"""Derived samples: with rows excluded, with a submodel's additional rows, or one per group."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from partialout.execution.blocks import BoolArray, IntArray
from partialout.formula.expressions import match_text_comparison
from partialout.sample.counting import count_filtered_rows, count_rows_without_singletons
from partialout.sample.design_matrix import DesignTerm, TermRoles
from partialout.sample.estimation_sample import Sample
from partialout.sample.fitted_transforms import build_row_filter
from partialout.sample.messages import make_empty_sample_error
from partialout.sample.preparation import prepare_sample
from partialout.sample.row_filter import RowFilter
from partialout.sample.slope_gradient import find_term_gradients
from partialout.sample.variables import classify_variables
from partialout.sources.base import Chunk, GroupKey
from partialout.sources.memory import MemorySource
from partialout.sources.partition import GroupedSource
lazy from partialout.sample.periods import LagTransform


def exclude_rows(sample: Sample, excluded_indices: IntArray, column: str | None = None) -> Sample:
    """Return a copy of `sample` without the rows or groups in `excluded_indices`.

    `excluded_indices` holds input row indices, or group codes of `column` if `column` is given.
    With frequency weights, each occurrence of a row index reduces that row's weight by one. New
    singletons are dropped too, but the fitted transforms, design columns, roles and absorbed
    effects are unchanged. Raise `PartialOutError` if no row remains.
    """
    source = sample.source
    spec = sample.spec
    request = sample.request
    row_filter = sample.block_builder.row_filter
    if column is not None:
        request = request.with_group_keys(
            [key := source.parse_group_key(sample.resolve_grouping(column))]
        )
        row_filter = replace(
            row_filter,
            exclusions=(*row_filter.exclusions, partial(_is_in_groups, key, excluded_indices)),
        )
    else:
        source.validate_row_order()
        previously_removed_rows = () if row_filter.removed_rows is None else row_filter.removed_rows
        row_filter = replace(
            row_filter,
            removed_rows=np.sort(np.append(excluded_indices, previously_removed_rows)).astype(
                np.intp
            ),
        )
    sample_counts = count_rows_without_singletons(source, request, row_filter, spec)
    if sample_counts.observation_count == 0:
        raise make_empty_sample_error(spec, sample_counts.drop_counts)
    reduced_sample = Sample.from_counts(
        source,
        spec,
        request,
        sample_counts,
        sample.block_builder.design,
        sample.roles,
        sample.notes,
    )
    return _match_effects_and_periods(sample, reduced_sample)


def _is_in_groups(key: GroupKey, codes: Any, chunk: Chunk) -> BoolArray:
    return np.isin(chunk.group_codes[key], codes)


def build_unrestricted_sample(sample: Sample) -> Sample | None:
    """Return a submodel's `sample` with the rows restored that only the full model had to drop.

    Missing values and singletons are determined again from the submodel's own terms and effects.
    The term encodings, `where` condition and weights are unchanged; clusters, strata and time are
    omitted. Return None if no observation is restored or if `sample` has no x.
    """
    source = sample.source
    roles = sample.roles
    block_builder = sample.block_builder
    if not sample.sample_counts.drop_counts.total() or roles.focal is None:
        return None
    terms = [*roles.controls, *roles.instruments, roles.focal, *roles.outcomes]
    submodel_spec = replace(
        sample.spec,
        outcomes=tuple(outcome.term.factors[0] for outcome in roles.outcomes),
        terms=tuple(term.term for term in (roles.focal, *roles.controls)),
        instruments=tuple(instrument.term for instrument in roles.instruments),
        fixed_effects=tuple(absorbed_effect.effect for absorbed_effect in sample.absorbed_effects),
        focal_index=0,
        cluster_columns=(),
        strata_column=None,
        time_column=None,
        panel_column=None,
        base_term_names=(),
        at=sample.spec.at if find_term_gradients(sample) else None,
    )
    original_filter, variables = block_builder.row_filter, classify_variables(source, submodel_spec)
    # A level absent from the original fit has no dummy column, so its rows stay excluded.
    encodings = (
        encoding for term in terms for encoding in block_builder.design.get_encodings(term)
    )
    level_selections = tuple(
        partial(_is_in_groups, *encoding.level_codes)
        for encoding in encodings
        if encoding.level_codes is not None
    )
    submodel_filter = build_row_filter(
        source,
        replace(submodel_spec, where_condition=None),
        variables,
        sample.request,
        original_filter.fitted_transforms,
    )
    row_filter = replace(
        original_filter,
        numeric_expressions=submodel_filter.numeric_expressions,
        missing_codes=submodel_filter.missing_codes,
        selections=original_filter.selections + level_selections,
        singleton_masks={},
    )
    sample_counts = count_rows_without_singletons(source, sample.request, row_filter, submodel_spec)
    if sample_counts.observation_count <= sample.observation_count:
        return None
    design = block_builder.design.select_terms(terms)
    roles = _transfer_roles(roles, terms, design.terms, roles.contrast_index)
    return Sample.from_counts(source, submodel_spec, sample.request, sample_counts, design, roles)


def split_by_group(sample: Sample, column: str) -> dict[int, Callable[[], Sample]]:
    """Return a mapping from each group code of `column` to a function that prepares its sample.

    Groups with no selected row are omitted, as are rows in which `column` is missing. If x is
    categorical, every group's sample compares the same two levels as `sample`. A `lag()` value may
    come from a row of another group.
    """
    source = sample.source
    spec = sample.spec
    roles = sample.roles
    row_filter = sample.block_builder.row_filter
    if (x := roles.focal) and x.kind == "category" and x.term == spec.terms[spec.focal_index or 0]:
        spec = replace(spec, contrast=(x.levels[roles.contrast_index + 1], x.levels[0]))
    levels = source.get_levels(key := source.parse_group_key(sample.resolve_grouping(column)))
    group_counts, group_request = levels.row_counts, sample.request.with_group_keys([key])
    if row_filter.selections:
        selection_filter = RowFilter(
            (), row_filter.fitted_transforms, {}, selections=row_filter.selections
        )
        group_counts = count_filtered_rows(
            source, group_request, selection_filter, (), ()
        ).group_counts[key]
    # Text comparisons and lags do not depend on the group and are reused; scale() is refitted.
    text_comparisons = {
        node: transform
        for node, transform in row_filter.fitted_transforms.items()
        if match_text_comparison(node)
    }
    lag_transforms = {
        node: lag
        for node, lag in row_filter.fitted_transforms.items()
        if isinstance(lag, LagTransform)
    }
    grouped_source = None
    # A survey's groups are subpopulations, whose design is read from all the rows.
    if isinstance(source, MemorySource) and spec.strata_column is None:
        grouped_source = GroupedSource(
            source, key, sample.request, {node.children[0].value for node in text_comparisons}
        )

    def prepare_group(code: int) -> Sample:
        if grouped_source is None:
            # Keep the selections of an earlier split. The last one, from `where`, is rebuilt.
            previous_selections = row_filter.selections[
                : None if spec.where_condition is None else -1
            ]
            group_sample = prepare_sample(
                source,
                spec,
                text_comparisons,
                (
                    group_request.group_keys,
                    (*previous_selections, partial(_is_in_groups, key, code)),
                ),
            )
        else:
            group_source = grouped_source.select_group(code)
            group_lags = {
                node: replace(lag, values=lag.values[group_source.parent_row_indices])
                for node, lag in lag_transforms.items()
            }
            group_sample = prepare_sample(group_source, spec, {**text_comparisons, **group_lags})
        contrast_index = (roles if spec.contrast is None else group_sample.roles).contrast_index
        group_sample = replace(
            group_sample,
            roles=_transfer_roles(roles, sample.terms, group_sample.terms, contrast_index),
        )
        return _match_effects_and_periods(sample, group_sample)

    group_codes = levels.sort_codes(np.flatnonzero(group_counts)).tolist()
    return {code: partial(prepare_group, code) for code in group_codes}


def _match_effects_and_periods(original_sample: Sample, derived_sample: Sample) -> Sample:
    """Return `derived_sample` with its absorbed effects and periods matched to `original_sample`.

    If `original_sample` absorbs only some of its model's fixed effects, the others are removed. If
    it has period codes, the result has them too.
    """
    if len(original_sample.absorbed_effects) < len(original_sample.spec.fixed_effects):
        original_effects = [
            absorbed_effect.effect for absorbed_effect in original_sample.absorbed_effects
        ]
        derived_sample = derived_sample.with_absorbed_effects(
            [
                absorbed_effect
                for absorbed_effect in derived_sample.absorbed_effects
                if absorbed_effect.effect in original_effects
            ]
        )
    return (
        derived_sample
        if original_sample.structure.time_column is None
        else derived_sample.with_periods()
    )


def _transfer_roles(
    roles: TermRoles,
    terms: Sequence[DesignTerm],
    new_terms: Sequence[DesignTerm],
    contrast_index: int,
) -> TermRoles:
    """Return `roles` with each of `terms` replaced by its counterpart in `new_terms`."""
    new_term_by_old_term = dict(zip(terms, new_terms, strict=True))
    return TermRoles(
        tuple(new_term_by_old_term[term] for term in roles.outcomes),
        None if roles.focal is None else new_term_by_old_term[roles.focal],
        tuple(new_term_by_old_term[term] for term in roles.controls),
        tuple(new_term_by_old_term[term] for term in roles.instruments),
        contrast_index,
    )
