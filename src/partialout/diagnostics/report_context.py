"""The inputs from which the report selects and configures its diagnostics."""

from dataclasses import dataclass
from functools import cached_property

from partialout.diagnostics.heterogeneity.compute import select_grouping
from partialout.diagnostics.influence.fragility import MIN_LEAVE_OUT_GROUPS, find_leave_out_clusters
from partialout.diagnostics.specifications.subsets import find_optional_covariates
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical

_MAX_COMPARED_GROUPS = 24
_MAX_COVARIATES_FOR_ALL_SUBSETS = 6
_MAX_FIXED_EFFECTS_FOR_ALL_SUBSETS = 3


@dataclass(frozen=True)
class ReportContext:
    """The input of each `ReportSection` callback: a fit and the validated options of `Fit.report`.

    Its properties determine which diagnostics apply to the fit, and with which arguments they run.
    """

    fit: FittedModel
    label: str | None
    benchmark: str | list[str] | None
    by: str | None

    @property
    def has_categorical_x(self) -> bool:
        """Whether x is categorical."""
        return is_x_categorical(self.fit)

    @cached_property
    def optional_covariate_count(self) -> int:
        """The number of covariates that a submodel may omit."""
        return len(find_optional_covariates(self.fit))

    @property
    def can_fit_all_subsets(self) -> bool:
        """Whether there are few enough covariates and fixed effects to fit every subset."""
        return (
            self.optional_covariate_count <= _MAX_COVARIATES_FOR_ALL_SUBSETS
            and len(self.fit.sample.absorbed_effects) <= _MAX_FIXED_EFFECTS_FOR_ALL_SUBSETS
        )

    @cached_property
    def group_count(self) -> int:
        """The number of levels of the column `by`, or 0 if `by` is None."""
        return 0 if self.by is None else self.fit.sample.with_group_column(self.by)[1].level_count

    @property
    def can_compare_groups(self) -> bool:
        """Whether `by` has quantile groups, or between 2 and `_MAX_COMPARED_GROUPS` levels."""
        if self.by is not None and select_grouping(self.fit, self.by) != self.by:
            return True
        return 1 < self.group_count <= _MAX_COMPARED_GROUPS

    @property
    def leave_out_column(self) -> str | None:
        """The column whose groups the influence diagnostic omits one at a time.

        It is `by` if that column has at least `MIN_LEAVE_OUT_GROUPS` levels. Otherwise it is None,
        and the fit's clusters or its rows are omitted.
        """
        return self.by if self.group_count >= MIN_LEAVE_OUT_GROUPS else None

    @property
    def leaves_out_groups(self) -> bool:
        """Whether the influence diagnostic omits groups or clusters, as opposed to single rows."""
        is_by_cluster = self.label is None and bool(find_leave_out_clusters(self.fit))
        return self.leave_out_column is not None or is_by_cluster
