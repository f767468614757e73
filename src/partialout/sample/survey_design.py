"""The pass that counts the sampling units in each stratum of a survey."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from partialout.execution.blocks import FloatArray, SurveyDesign
from partialout.execution.reducers import GroupSums
from partialout.formula.model_spec import ModelSpec
from partialout.formula.parser import make_column_node
from partialout.sample.counting import SampleCounts, count_filtered_rows
from partialout.sources.base import Chunk, ColumnRequest, DataSource, GroupKey


def read_survey_design(
    source: DataSource,
    spec: ModelSpec,
    request: ColumnRequest,
    sample_counts: SampleCounts,
    selected_counts: SampleCounts | None = None,
) -> SurveyDesign | None:
    """Return the survey design of `spec`, or None if it has no strata.

    The design consists of every row of `source` that has a stratum and a sampling unit. The rows
    counted in `sample_counts` are a subpopulation of it, which determines only the df. If their
    filter also selects the rows that are complete, `selected_counts` are the counts without that.
    """
    if spec.strata_column is None:
        return None
    stratum_key = source.parse_group_key(spec.strata_column)
    cluster_key = source.parse_group_key(spec.cluster_columns[0]) if spec.cluster_columns else None
    key, count_column = cluster_key or stratum_key, spec.count_column
    code_count = source.get_levels(key).level_count

    def sum_counts_and_strata(chunk: Chunk) -> GroupSums:
        counts = np.ones(chunk.row_count)
        if count_column is not None:
            counts = chunk.numeric_columns[count_column]
            counts = np.where(np.isfinite(counts) & (counts > 0), counts, 0.0)
        summands = np.array([counts, counts * chunk.group_codes[stratum_key]])
        return GroupSums.from_codes(chunk.group_codes[key], code_count + 1, summands)

    design_request = ColumnRequest(() if count_column is None else (count_column,), (stratum_key,))
    sums = source.reduce_chunks(
        sum_counts_and_strata, design_request.with_group_keys([key]), "the survey design"
    )
    assert sums is not None
    unit_counts, stratum_code_sums = sums.table[:-1].T
    sampled_unit_count, stratum_by_cluster = sample_counts.observation_count, None
    is_sampled_stratum = sample_counts.group_counts[stratum_key] > 0
    if cluster_key is not None:
        # A cluster's rows share one stratum, whose code is therefore their mean code.
        stratum_by_cluster = np.rint(stratum_code_sums / np.maximum(unit_counts, 1)).astype(
            np.uint32
        )
        unit_counts = np.bincount(stratum_by_cluster, unit_counts > 0, len(is_sampled_stratum))
        is_selected = (
            _count_subpopulation(source, request, selected_counts or sample_counts)[cluster_key] > 0
        )
        sampled_unit_count = int(is_sampled_stratum[stratum_by_cluster[is_selected]].sum())
    return SurveyDesign(
        spec.strata_column,
        unit_counts,
        stratum_by_cluster,
        sampled_unit_count,
        int(np.count_nonzero(is_sampled_stratum)),
        int(np.count_nonzero(unit_counts[is_sampled_stratum] == 1)),
    )


def _count_subpopulation(
    source: DataSource, request: ColumnRequest, sample_counts: SampleCounts
) -> Mapping[GroupKey, FloatArray]:
    """Return the `group_counts` of `sample_counts`, as if no value of the model were missing."""
    if not sample_counts.drop_counts:
        return sample_counts.group_counts
    count_column = sample_counts.row_filter.count_column
    row_filter = replace(
        sample_counts.row_filter,
        numeric_expressions=() if count_column is None else (make_column_node(count_column),),
        missing_codes={},
        singleton_masks={},
    )
    return count_filtered_rows(source, request, row_filter, (), ()).group_counts
