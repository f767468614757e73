"""Helpers shared by the heterogeneity table and plot: the pooled row, group names and notes."""

from dataclasses import replace

from partialout.diagnostics.heterogeneity.compute import Subgroup
from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.labels import (
    format_display_name,
    format_grouping_name,
    format_level_names,
    format_vcov_name,
)
from partialout.text_formatting import format_list


def format_size_shortfall(fit: FittedModel) -> str:
    """Return why a group of `fit` has no useful interval: "too few rows" or "too few clusters"."""
    return f"too few {'clusters' if fit.sample.spec.cluster_columns else 'rows'}"


def with_pooled_group(fit: FittedModel, groups: list[Subgroup]) -> list[Subgroup]:
    """Return `groups`, followed by a group that represents the pooled `fit`."""
    return [*groups, Subgroup(None, "Pooled", fit.sample.observation_count, fit, label="Pooled")]


def label_groups(fit: FittedModel, column: str, groups: list[Subgroup]) -> list[Subgroup]:
    """Return `groups` with their display names, and with fits whose text names their rows."""
    labels = format_level_names(fit, column, [group.name for group in groups])
    labeled_groups = []
    for group, label in zip(groups, labels, strict=True):
        conditions = (*fit.settings.group_conditions, format_group_condition(fit, column, label))
        group_fit = group.fit and replace(
            group.fit, settings=replace(group.fit.settings, group_conditions=conditions)
        )
        labeled_groups.append(replace(group, label=label, fit=group_fit))
    return labeled_groups


def format_group_condition(fit: FittedModel, column: str, label: str) -> str:
    """Return the condition that selects the group `label` of `column`: "region is North"."""
    column_names, levels = format_grouping_names(fit, column), label.split(", ")
    if len(column_names) > 1 and len(levels) == len(column_names):
        return format_list(map("{} is {}".format, column_names, levels, strict=True))
    return f"{' × '.join(column_names)} is {label}"


def format_grouping_names(fit: FittedModel, column: str) -> list[str]:
    """Return the display name of `column`, or of each column of a combination such as "a^b"."""
    return [format_display_name(fit, name) for name in fit.sample.source.parse_group_key(column)]


def format_covariance_note(groups: list[Subgroup]) -> str:
    """Return a sentence that names the covariance estimators and clusters used by `groups`."""
    group_fits = [group.fit for group in groups if group.fit]
    if any(group_fit.covariance_estimator.needs_strata for group_fit in group_fits):
        return "Errors are design-based, with each group as a subpopulation of the survey."
    estimator_names = sorted({group_fit.covariance_estimator.name for group_fit in group_fits})
    estimator_clause = f"Errors are {format_list(map(format_vcov_name, estimator_names), 6, 'or')}"
    estimator_clause += ", as each group’s rows call for" * (len(estimator_names) > 1)
    cluster_column_sets = sorted(
        {group_fit.sample.spec.cluster_columns for group_fit in group_fits}
    )
    cluster_names = format_list(
        dict.fromkeys(
            format_grouping_name(group_fits[0], name)
            for cluster_columns in cluster_column_sets
            for name in cluster_columns
        )
    )
    if not cluster_names:
        return f"{estimator_clause}."
    return (
        f"{estimator_clause}, {'in some groups ' * (len(cluster_column_sets) > 1)}clustered by "
        f"{cluster_names}."
    )
