"""The labels that the decomposition result and its plot share."""

from partialout.diagnostics.decomposition.groups import CovariateGroup
from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.labels import format_covariate_list
from partialout.text_formatting import format_list

DECOMPOSITION_TITLE = "Why did the slope move?"


def format_group_name(fit: FittedModel, group: CovariateGroup) -> str:
    """Return the name of `group` for sentences, printed tables and plots."""
    if group.merged_groups:
        return format_list(
            format_group_name(fit, merged_group) for merged_group in group.merged_groups
        )
    return format_covariate_list(fit, group.members) if group.name is None else group.name


def format_group_terms(group: CovariateGroup) -> str:
    """Return the user's name for `group`, or else its terms in formula notation.

    For a merged group, the texts of the groups that it replaces are joined with " + ".
    """
    if group.merged_groups:
        return " + ".join(map(format_group_terms, group.merged_groups))
    if group.name is not None:
        return group.name
    return " + ".join(member.label for member in group.members)
