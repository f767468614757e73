"""The groups of covariates among which the change in the slope is divided."""

from collections.abc import Iterable, Mapping, Sequence

from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.exceptions import PartialOutError
from partialout.records import record
from partialout.text_formatting import format_list
from partialout.validation import make_parameter_error

type GroupsArgument = Mapping[str, str | Iterable[str]] | Iterable[Iterable[str]]


@record(eq=False)
class CovariateGroup:
    """A set of covariates whose contributions are reported as one sum."""

    members: list[Covariate]
    name: str | None = None
    """The user's name for the group."""
    merged_groups: Sequence[CovariateGroup] = ()
    """The groups that this group replaces, because only their summed contribution is identified."""


def resolve_groups(fit: FittedModel, groups: GroupsArgument | None) -> list[CovariateGroup]:
    """Return the user's `groups`, then one group for each other covariate outside the base.

    Raise PartialOutError if `groups` is malformed, or if a group is empty, names an unknown term,
    or overlaps the base or another group.
    """
    if isinstance(groups, str) or not isinstance(groups, Iterable | None):
        raise make_parameter_error(
            "groups",
            "a mapping or a list of sets of terms",
            groups,
            'For example: {"background": ["age", "sex"]}.',
        )
    named_term_sets = (
        groups.items() if isinstance(groups, Mapping) else [(None, terms) for terms in groups or ()]
    )
    resolved_groups, assigned_covariates = [], list(fit.base_covariates)
    for name, terms in named_term_sets:
        members = fit.find_covariates(terms, "groups")
        if base_labels := [
            member.label
            for member in members
            if member.exclude_terms(fit.base_covariates) != member
        ]:
            raise PartialOutError(
                f"groups must not contain a term of base, which both slopes control for; got "
                f"{format_list(base_labels)}. Omit it from groups.",
                code="term_in_base",
            )
        if repeated_labels := [
            member.label
            for member in members
            if member.exclude_terms(assigned_covariates) != member
        ]:
            raise PartialOutError(
                f"groups must be disjoint; {format_list(repeated_labels)} is in two groups. "
                "Assign each term to only one.",
                code="term_in_two_groups",
            )
        if not members:
            raise make_parameter_error(
                "groups",
                "non-empty sets of terms",
                groups,
                "Add a term to the empty group, or remove it.",
            )
        assigned_covariates += members
        resolved_groups.append(CovariateGroup(members, None if name is None else str(name)))
    unassigned_covariates = (
        covariate.exclude_terms(assigned_covariates) for covariate in fit.covariates
    )
    return resolved_groups + [
        CovariateGroup([covariate]) for covariate in unassigned_covariates if covariate
    ]
