"""A separate fit within each level of a column, and each group's weight in the pooled slope.

Within a group, x's pooled residual is the residual of the group's fit plus a component that the
group's controls explain. The two are orthogonal, so the pooled slope is Σ (S_g / S) × slope_g plus
a between-group remainder, where S is the sum of squares of x's residual.
"""

from dataclasses import dataclass, field, replace
from math import isnan, nan
from typing import Any, Literal, NamedTuple

import numpy as np

from partialout.column_names import has_column, quote_column_name
from partialout.covariance.survey import SurveyEstimator
from partialout.estimation.equality_test import EqualityTest, compute_equality_test
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.fitting import build_fitted_model, solve_sample
from partialout.estimation.focal_term import find_slope_scope
from partialout.estimation.slope import InvertedTestSlope, Slope
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray
from partialout.execution.jit import record_fitted_rows
from partialout.execution.reducers import BoundedDistinctValues, count_by_group
from partialout.execution.threads import map_parallel
from partialout.formula.parser import FormulaNode
from partialout.sample import Sample
from partialout.sample.subsets import split_by_group
from partialout.sources.memory import MemorySource

MAX_GROUPS = 500
MAX_STREAMED_GROUPS = 60
"""The limit on groups for streamed data, where each group's fit reads every row."""

type ExclusionReason = Literal[
    "fit_error", "missing_contrast_level", "weak_instrument", "exact_fit", "undefined_se"
]
"""The reason why a group is excluded from the test of equality."""

UNDEFINED_SLOPE = Slope(nan, nan, nan, nan)

_MAX_NUMERIC_GROUPS = 24
_MIN_ROWS_PER_THREAD = 10_000  # A smaller fit runs mostly Python code, which holds the GIL.


@dataclass(frozen=True)
class Subgroup:
    """One level of the grouping column, with its fit or the error that prevented the fit."""

    value: Any
    name: str
    row_count: int
    """The observation count of `fit` or, if `fit` is None, of this group in the pooled fit."""
    fit: FittedModel | None
    error_message: str = ""
    """The message of the error that fitting the group raised, or "" if it succeeded."""
    lacks_contrast_level: bool = False
    """Whether the fit failed because the group lacks one of the two contrasted levels of x."""
    label: str = field(default="", kw_only=True)
    """The display name, which `label_groups` sets. `name` is the level as the data has it."""

    @property
    def is_too_small(self) -> bool:
        """Whether the fit has no standard error, or one with at most 2 degrees of freedom.

        The t distribution then has no finite variance, and the interval is uninformative.
        """
        slope = self.adjusted_slope
        return self.fit is not None and (isnan(slope.se) or (slope.se > 0 and slope.df <= 2))

    @property
    def adjusted_slope(self) -> Slope:
        """The group's slope estimate, or `UNDEFINED_SLOPE` if `fit` is None."""
        return self.fit.adjusted_slope if self.fit else UNDEFINED_SLOPE

    @property
    def exclusion_reason(self) -> ExclusionReason | None:
        """The reason for the group's exclusion from the test of equality; None if included."""
        if self.fit is None:
            return "missing_contrast_level" if self.lacks_contrast_level else "fit_error"
        if isinstance(self.adjusted_slope, InvertedTestSlope):
            return "weak_instrument"
        if self.adjusted_slope.se == 0:
            return "exact_fit"
        return None if self.fit.undefined_se_reason is None else "undefined_se"


class WeightSummary(NamedTuple):
    """A comparison of the groups' weights in the pooled slope with their shares of the rows."""

    overweighted_index: int
    """The index of the group whose weight most exceeds its share of the rows."""
    overweighted_row_share: float
    """The share of the rows that belong to the group at `overweighted_index`."""
    remaining_weight: float
    """The pooled slope's weight on between-group variation: 1 minus the groups' weight sum."""


def select_grouping(fit: FittedModel, column: str) -> str:
    """Return the grouping for `by(column)`: the quartiles of a continuous column, else `column`.

    A column is continuous if it is numeric and has more than `_MAX_NUMERIC_GROUPS` values in the
    fit's rows, unless the model uses it as a grouping.
    """
    sample, source = fit.sample, fit.sample.source
    if (
        not has_column(column, source.column_names)
        or source.get_column_kind(column) != "number"
        or source.is_categorical(column)
        or any(column in key for key in fit.projection_cache.sample.request.group_keys)
    ):
        return column
    # The groups need the column's levels anyway, unless its first rows show it to be continuous.
    if (
        isinstance(source, MemorySource)
        and np.unique(source.get_float_values(column)[:1000]).size <= _MAX_NUMERIC_GROUPS
        and np.count_nonzero(source.get_levels((column,)).row_counts) <= _MAX_NUMERIC_GROUPS
    ):
        return column

    def collect_values(block: Block) -> BoundedDistinctValues:
        values = block.extra_columns[column]
        return BoundedDistinctValues(values[~np.isnan(values)], _MAX_NUMERIC_GROUPS)

    distinct = sample.with_numeric_column(column).reduce_blocks(collect_values, "counting")
    return f"qcut({quote_column_name(column)}, 4)" if distinct.values is None else column


def fit_subgroups(fit: FittedModel, column: str) -> tuple[list[Subgroup], int]:
    """Fit the model of `fit` separately within each level of `column`.

    Return the groups in level order, and the number of observations in which `column` is missing. A
    group whose fit fails has an error message instead of a fit. Raise `PartialOutError` above
    `MAX_GROUPS` groups, or above `MAX_STREAMED_GROUPS` for streamed data.
    """
    sample = _drop_automatic_clusters(fit)
    grouped_sample, levels = sample.with_group_column(column)
    # One count for each level code, followed by the count of missing values.
    row_counts = np.append(levels.row_counts, levels.missing_count)
    if not sample.observation_count == sample.row_count == sample.source.row_count:
        code_count = len(row_counts)
        row_counts = grouped_sample.reduce_blocks(
            lambda block: count_by_group(
                block.extra_columns[column], code_count, block.frequency_weights
            ),
            "counting",
        )
    is_in_memory = sample.source.is_in_memory
    group_count = np.count_nonzero(row_counts[:-1])
    max_groups = MAX_GROUPS if is_in_memory else MAX_STREAMED_GROUPS
    if group_count > max_groups:
        raise PartialOutError(
            f"by() supports at most {max_groups} groups"
            f"{'' if is_in_memory else ' for data that is not in memory'}; {column} has "
            f"{group_count:,} distinct values. Use a column with fewer values, such as ranges of "
            "this one, or select groups with where=.",
            code="too_many_groups",
        )

    def fit_group(level_code: int) -> Subgroup:
        """Fit the group `level_code`, recording any `PartialOutError` in the result."""
        [level_value] = levels.get_values(np.array([level_code]))
        [level_label] = levels.format_labels(np.array([level_code]))
        group_sample = None
        try:
            solution = solve_sample(group_sample := sample_factories[level_code]())
            base_covariates = (
                solution.find_covariates(sample.spec.base_term_names, "base")
                if fit.base_covariates
                else ()
            )
            group_fit = build_fitted_model(solution, fit.settings, base_covariates)
            return Subgroup(level_value, level_label, group_sample.observation_count, group_fit)
        except PartialOutError as error:
            lacks_level = (
                bool(fit.contrast)
                and group_sample is None
                and error.column in fit.x_term.source_columns
            )
            return Subgroup(
                level_value, level_label, int(row_counts[level_code]), None, str(error), lacks_level
            )

    if sample.absorbed_effects:
        record_fitted_rows(sample.observation_count, is_refit=True)
    sample_factories = split_by_group(sample, column)
    if is_in_memory and sample.row_count >= _MIN_ROWS_PER_THREAD * group_count and group_count > 3:
        return map_parallel(fit_group, list(sample_factories)), int(row_counts[-1])
    return list(map(fit_group, sample_factories)), int(row_counts[-1])


def compute_pooled_weights(fit: FittedModel, groups: list[Subgroup]) -> FloatArray:
    """Return the weight of each of `groups` in the slope of the pooled `fit`, shape (groups,).

    A group without a fit has weight 0. Without instruments, the weights sum to at most 1. With one
    instrument they are shares of its covariance with x, which may be negative. They are NaN if the
    pooled slope is not a weighted sum of the groups' slopes: with several instruments, or if each
    group is scaled or centered separately.
    """
    xy_factor_nodes = (*fit.x_term.term.factors, *fit.y_term.term.factors)
    moderator_nodes = [node for node, _ in find_slope_scope(fit).moderator_origins]
    moderator_nodes += [
        node for term in find_slope_scope(fit).x_dependent_terms for node in term.term.factors
    ]
    if (
        find_slope_scope(fit).averaged_columns
        or any(_contains_call(node, "scale") for node in xy_factor_nodes)
        or any(_contains_call(node, "scale", "center") for node in moderator_nodes)
    ):
        return np.full(len(groups), nan)
    group_denominators = [
        0.0 if group.fit is None else fit.estimator.compute_slope_denominator(group.fit)
        for group in groups
    ]
    return np.asarray(np.array(group_denominators) / fit.estimator.compute_slope_denominator(fit))


def summarize_weights(
    fit: FittedModel, groups: list[Subgroup], group_weights: FloatArray
) -> WeightSummary:
    """Compare the weights of `groups` in the slope of `fit` with their shares of the rows.

    `group_weights` is the result of `compute_pooled_weights`. The summary has the index and row
    share of the most overweighted group, and the weight that belongs to no group.
    """
    row_shares = np.array([group.row_count for group in groups]) / fit.sample.observation_count
    overweighted_index = int(np.round(group_weights - row_shares * group_weights.sum(), 9).argmax())
    return WeightSummary(
        overweighted_index, float(row_shares[overweighted_index]), float(1 - group_weights.sum())
    )


def compute_average_slope(groups: list[Subgroup], group_weights: FloatArray) -> float:
    """Return the mean slope of `groups`, weighted by `group_weights`. A NaN slope counts as 0."""
    slopes = np.nan_to_num([group.adjusted_slope.slope for group in groups])
    return float(group_weights @ slopes / group_weights.sum())


def compute_subgroup_equality(fit: FittedModel, groups: list[Subgroup]) -> EqualityTest:
    """Return the Wald test of equal slopes across `groups`, omitting the excluded groups."""
    group_fits = [group.fit for group in groups if group.fit and not group.exclusion_reason]
    estimator = fit.covariance_estimator
    if not isinstance(estimator, SurveyEstimator) or len(group_fits) < 2:
        return compute_equality_test(fit, group_fits)
    slopes = np.array([group_fit.slope for group_fit in group_fits])
    subpopulations = [(group_fit.sample, group_fit.build_estimates()) for group_fit in group_fits]
    return EqualityTest(estimator.compute_equality_test(slopes, subpopulations))


def select_reported_groups(groups: list[Subgroup]) -> list[Subgroup]:
    """Return the `groups` that are large enough for an interval or, if none is, all fitted ones."""
    fitted_groups = [group for group in groups if group.fit is not None]
    # A slope without an interval is too imprecise to report beside the others.
    return [group for group in fitted_groups if not group.is_too_small] or fitted_groups


def has_simpsons_paradox(fit: FittedModel, groups: list[Subgroup]) -> bool:
    """Return whether the slope of the pooled `fit` is above, or below, every group's interval.

    The intervals are the confidence intervals of the slopes of `groups`. Return False if there is
    only one group.
    """
    low_differences, high_differences = (
        np.array([group.adjusted_slope.ci for group in groups]).T - fit.slope
    )
    # An exact fit's intervals have zero width, so rounding error can put them all on one side.
    tolerance = 1e-9 * float(fit.column_sds[fit.y_index] / fit.column_sds[fit.x_index])
    return len(groups) > 1 and bool(
        (low_differences > tolerance).all() or (high_differences < -tolerance).all()
    )


def _contains_call(node: FormulaNode, *function_names: str) -> bool:
    """Return whether `node` or any descendant is a call to one of `function_names`."""
    return node.is_call_to(*function_names) or any(
        _contains_call(child, *function_names) for child in node.children
    )


def _drop_automatic_clusters(fit: FittedModel) -> Sample:
    """Return the sample of `fit` without automatically selected clusters.

    Each group's fit then selects its covariance estimator independently. If the user specified a
    covariance type, return `fit.sample` unchanged.
    """
    if fit.settings.covariance_type is not None:
        return fit.sample
    return replace(fit.projection_cache.sample, roles=fit.sample.roles)
