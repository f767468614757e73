"""The order, scale and text that the levels diagnostic and the fit's sentence share."""

from collections.abc import Sequence
from math import isnan

import numpy as np
from numpy.typing import ArrayLike

from partialout.diagnostics.levels.compute import LevelContrasts, compute_level_contrasts
from partialout.estimation.event_timing import parse_level_number
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope, is_binary_column
from partialout.execution.blocks import FloatArray
from partialout.interpretation.conclusions import (
    format_equality_test,
    format_interval_remark,
    format_scope_qualifier,
    get_display_slopes,
)
from partialout.interpretation.labels import format_covariate_list, format_x_levels, get_level_names
from partialout.interpretation.outcome_means import has_geometric_means
from partialout.interpretation.units import build_unit_formatter, format_level_phrases
from partialout.text_formatting import format_list

MAX_QUOTED_LEVELS = 4
"""The maximum number of levels whose values a sentence or a plot gives individually."""
GEOMETRIC_MEAN_NOTE = "Geometric means are shown, since the model is of a log."


def compute_display_order(level_names: Sequence[str]) -> list[int]:
    """Return the indices of `level_names`: numeric levels ascending, then the rest as given."""
    return sorted(range(len(level_names)), key=lambda i: parse_level_number(level_names[i]))


def to_display_scale(fit: FittedModel, means: ArrayLike) -> FloatArray:
    """Return `means` of y on the display scale.

    Means of a logged y become geometric means, means of a binary y become percentages, and other
    means are unchanged.
    """
    if has_geometric_means(fit):
        return np.asarray(np.exp(np.multiply(means, build_unit_formatter(fit).multiplier)))
    return np.asarray(np.multiply(means, 100 if is_binary_column(fit, fit.y_index) else 1))


def format_adjustment_note(fit: FittedModel) -> str:
    """Return a sentence that defines the adjusted means, or "" if `fit` has no covariates."""
    if not format_covariate_list(fit):
        return ""
    scope = find_slope_scope(fit)
    if not scope.is_overall_slope or (scope.point and scope.point.rows != "average"):
        return f"Adjusted means are the model’s predictions{format_scope_qualifier(fit)}."
    return "Adjusted means give every level the whole sample’s mix of the controls."


def format_unidentified_note(fit: FittedModel, contrasts: LevelContrasts) -> str:
    """Return a sentence that lists the levels with an unidentified contrast, or "" if none."""
    name_contrast_pairs = zip(format_x_levels(fit), contrasts.adjusted, strict=True)
    if not (
        unidentified_names := [
            name for name, contrast in name_contrast_pairs if isnan(contrast.slope)
        ]
    ):
        return ""
    return (
        "No gap can be told apart from the controls and effects for "
        f"{format_list(unidentified_names)}."
    )


def format_few_clusters_note(fit: FittedModel, contrasts: LevelContrasts) -> str:
    """Return the sentence that names the levels that one cluster determines, or "" if none."""
    level_names, display_order = format_x_levels(fit), compute_display_order(get_level_names(fit))
    names = format_list(
        level_names[i] for i in display_order if i in contrasts.single_cluster_level_indices
    )
    return (
        names and f"There is no interval for {names}, where one cluster alone determines the gap."
    )


def format_gaps_finding(fit: FittedModel, *, include_focal: bool = True) -> str:
    """Return a clause that compares y at each identified level of x with y at the reference.

    Above `MAX_QUOTED_LEVELS` gaps, it gives only the lowest and the highest. `include_focal`
    includes the level of the fit's own contrast. Return "" if there is no gap to give.
    """
    gaps, units = compute_level_contrasts(fit).adjusted, build_unit_formatter(fit)
    focal_index, level_names = fit.sample.roles.contrast_index + 1, format_x_levels(fit)
    estimates = [gap.slope for gap in gaps]
    estimates[focal_index] = get_display_slopes(fit)[1]
    indices = [
        i
        for i in compute_display_order(get_level_names(fit))
        if i and not isnan(estimates[i]) and (include_focal or i != focal_index)
    ]
    if not indices:
        return ""
    if is_abridged := len(indices) > MAX_QUOTED_LEVELS:
        indices.sort(key=estimates.__getitem__)
        indices = [indices[0], indices[-1]]
    reference_phrase, *phrases = format_level_phrases(fit, [level_names[i] for i in (0, *indices)])
    gap_texts = [
        f"{units.format_change(estimates[i])} {phrase}{format_interval_remark(fit, gaps[i])}"
        for i, phrase in zip(indices, phrases, strict=True)
    ]
    is_named = reference_phrase == f"for {level_names[0]}"
    reference_phrase = level_names[0] if is_named else f"rows {reference_phrase}"
    return (
        f"compared with {reference_phrase}{format_scope_qualifier(fit)}, {units.subject} is "
        f"{'between ' * is_abridged}{format_list(gap_texts)}"
    )


def format_joint_test(fit: FittedModel) -> str:
    """Return a sentence on the test that all gaps are zero: its result, or that it is undefined."""
    joint_test = compute_level_contrasts(fit).joint_test
    if isnan(joint_test.p):
        return "These standard errors allow no test of all the levels together."
    conclusion = format_equality_test(fit, joint_test.f, joint_test.df, joint_test.p)
    return f"Taken together, the levels {conclusion}."
