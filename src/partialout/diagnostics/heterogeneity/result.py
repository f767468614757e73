"""The result of `Fit.by`: a separate fit within each group, and a test of equal slopes."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan, nan
from typing import Any

import numpy as np

from partialout.column_names import quote_column_name
from partialout.diagnostics.base import CheckResult
from partialout.diagnostics.heterogeneity.compute import (
    Subgroup,
    compute_average_slope,
    compute_pooled_weights,
    compute_subgroup_equality,
    fit_subgroups,
    has_simpsons_paradox,
    select_grouping,
    select_reported_groups,
    summarize_weights,
)
from partialout.diagnostics.heterogeneity.formatting import (
    format_covariance_note,
    format_group_condition,
    format_grouping_names,
    label_groups,
)
from partialout.diagnostics.heterogeneity.plot import build_heterogeneity_chart
from partialout.diagnostics.heterogeneity.table import build_group_table
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.diagnostics.workbook_rows import build_workbook_rows
from partialout.estimation.equality_test import EqualityTest
from partialout.estimation.fitted_model import FittedModel
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.interpretation.conclusions import (
    format_equality_test,
    format_scope_qualifier,
    get_display_slopes,
)
from partialout.interpretation.labels import get_slope_noun
from partialout.interpretation.notes import format_warnings
from partialout.interpretation.notes.covariance import UNDEFINED_SE_TEXT
from partialout.interpretation.subset import add_subset_to_sentence
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock, Paragraph
from partialout.rendering.numbers import format_number, format_percent
from partialout.sources.level_encoding import format_level
from partialout.text_formatting import format_count, format_list

_MAX_QUOTED_GROUPS = 3  # With more groups, the sentence gives only the two extreme slopes.


@dataclass(frozen=True, repr=False, eq=False)
class HeterogeneityResult[Wrapped](CheckResult):
    """The result of `Fit.by`: the slope within each level of `column`, and a test of equality.

    `result[group]` returns the separate fit of one group. Iterating over the result yields the
    values of the groups that could be fitted.
    """

    _json_keys = ("sentence", "column", "p")

    column: str
    """The name of the grouping column."""
    _groups: list[Subgroup]
    weights: FloatArray
    """Each group's weight in the pooled slope, shape (groups,); NaN if undefined."""
    _equality_test: EqualityTest
    _missing_row_count: int
    _wrap_fit: Callable[[FittedModel], Wrapped]
    _has_quantile_groups: bool = False

    def __getitem__(self, group: object) -> Wrapped:
        """Return the separate fit of `group`, which is a value of the grouping column or its label.

        If the groups combine several columns, `group` may be a tuple with one value for each. Raise
        `PartialOutError` if `group` does not exist or could not be fitted.
        """
        group_label = (
            ", ".join(map(format_level, group)) if isinstance(group, tuple) else format_level(group)
        )
        matching_groups = [
            subgroup
            for subgroup in self._groups
            if group_label in (subgroup.name, format_level(subgroup.value))
        ] or [subgroup for subgroup in self._groups if subgroup.label == group_label]
        if not matching_groups:
            group_names = format_list((repr(subgroup.name) for subgroup in self._groups), 8)
            raise PartialOutError(
                f"{self.column} has no group {group!r}. Its groups are {group_names}.",
                code="unknown_level",
            )
        if matching_groups[0].fit is None:
            reason = _format_exclusion_reason(self._fit, matching_groups[0])
            raise PartialOutError(
                f"Group {matching_groups[0].name} could not be fitted. {reason}",
                code="group_not_fitted",
            )
        return self._wrap_fit(matching_groups[0].fit)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the values of the groups that were fitted."""
        return (group.value for group in self._groups if group.fit is not None)

    @property
    def table(self) -> Any:
        """A data frame with one row for each group.

        The columns are `group`, `n`, `raw_slope`, `slope`, `se`, `low`, `high`, `p`, the group's
        `weight` in the pooled slope, its `vcov`, and a `note` that explains any missing value.
        """
        groups = self._groups
        has_value_labels = any(format_level(group.value) != group.name for group in groups)
        columns = {
            "group": [group.name if has_value_labels else group.value for group in groups],
            "n": [group.row_count for group in groups],
            "raw_slope": [group.fit.baseline.slope if group.fit else nan for group in groups],
            **extract_slope_columns(
                [group.adjusted_slope for group in groups], "slope", "se", "low", "high"
            ),
            "p": [
                nan if isnan(group.adjusted_slope.se) else group.adjusted_slope.p
                for group in groups
            ],
            "weight": self.weights,
            "vcov": [group.fit.covariance_estimator.name if group.fit else "" for group in groups],
            "note": [_format_exclusion_reason(self._fit, group) for group in groups],
        }
        return self._fit.sample.make_frame(columns)

    @property
    def p(self) -> float:
        """The p value of the test that the slopes are equal, or NaN if the test is undefined."""
        return self._equality_test.wald_test.p

    def _compute_verdict(self) -> Verdict:
        """Warn if the slopes differ significantly, or if they show Simpson's paradox."""
        if has_simpsons_paradox(self._fit, self._reported_groups):
            return build_verdict("pooled_slope_outside")
        if isnan(self.p):
            return build_verdict("groups_not_testable")
        is_significant = self.p < 1 - self._fit.adjusted_slope.level
        return build_verdict("groups_differ" if is_significant else "groups_agree", p=self.p)

    @cached_property
    def _reported_groups(self) -> list[Subgroup]:
        """The groups that have an interval or, if none has one, the groups that have a slope."""
        return select_reported_groups(self._groups)

    @property
    def _slope_noun(self) -> str:
        return get_slope_noun(self._fit)

    @property
    def _grouping_names(self) -> list[str]:
        return format_grouping_names(self._fit, self.column)

    @property
    def _title(self) -> str:
        return f"Does the {self._slope_noun} differ by {format_list(self._grouping_names)}?"

    @property
    def sentence(self) -> str:
        """The groups' slopes and the conclusion of the test of equality, as text."""
        sentences = [
            add_subset_to_sentence(self._subset, self._format_group_slopes()),
            self._format_equality_conclusion(),
        ]
        if has_simpsons_paradox(self._fit, self._reported_groups):
            pooled_change = self._unit_formatter.format_change(self._fit.slope)
            sentences.append(
                f"With all rows pooled it is {pooled_change}, outside the groups’ intervals."
            )
        return " ".join(sentences)

    def _format_group_conditions(self, groups: list[Subgroup]) -> list[str]:
        """Return a phrase such as "where region is North" for each of `groups`."""
        return [
            f"where {format_group_condition(self._fit, self.column, group.label)}"
            for group in groups
        ]

    def _format_group_slopes(self) -> str:
        """Return a sentence with each group's slope or, for many groups, the two extremes."""
        unit_formatter, quoted_groups = self._unit_formatter, self._reported_groups
        if is_abridged := len(quoted_groups) > _MAX_QUOTED_GROUPS:
            quoted_groups = [
                extremum(quoted_groups, key=lambda group: group.adjusted_slope.slope)
                for extremum in (min, max)
            ]
        change_texts = [
            unit_formatter.format_change(get_display_slopes(group.fit)[1])
            for group in quoted_groups
            if group.fit
        ]
        first_condition, *other_conditions = self._format_group_conditions(quoted_groups)
        first_clause = (
            f"{first_condition}, {unit_formatter.subject} is {change_texts[0]} "
            f"{unit_formatter.comparison}"
        )
        other_clauses = [
            f"{condition}, {change_text}"
            for condition, change_text in zip(other_conditions, change_texts[1:], strict=True)
        ]
        text = "; ".join([first_clause + format_scope_qualifier(self._fit), *other_clauses])
        extremes_note = (
            f" These are the extremes of {len(self._reported_groups)} groups." * is_abridged
        )
        return f"W{text[1:]}.{extremes_note}"

    def _format_equality_conclusion(self) -> str:
        """Return a sentence with the result of the test of equality, or why it is undefined."""
        wald_test, slope_noun = self._equality_test.wald_test, self._slope_noun
        tested_group_count = wald_test.df[0] + 1
        if tested_group_count < 2:
            return (
                f"A test of equality needs two groups with a usual interval for the {slope_noun}."
            )
        if isnan(wald_test.p):
            return (
                f"There is too little independent information to test {tested_group_count} "
                f"{slope_noun}s for equality. Try fewer groups."
            )
        subject = f"The {slope_noun}s"
        if tested_group_count < len(self._groups):
            subject = f"The {tested_group_count} {slope_noun}s that can be tested"
        return (
            f"{subject} {format_equality_test(self._fit, wald_test.f, wald_test.df, wald_test.p)}."
        )

    def _format_pooled_weights(self) -> str:
        """Return a paragraph on the groups' weights in the pooled slope, or why they are NaN."""
        group_weights = self.weights
        units = self._unit_formatter
        slope_noun = units.value_name
        format_value = units.format_signed_with_unit if units.is_rescaled else format_number
        x_name = self._x_name
        if np.isnan(group_weights).any():
            reason = "it has several instruments"
            if not self._fit.instruments:
                reason = "each group is scaled or centred on its own rows"
            return f"The pooled {slope_noun} is no weighted average of these, since {reason}."
        weight_basis = f"the variation in {x_name} that the controls leave"
        if self._fit.instruments:
            weight_basis = f"how much the instrument moves {x_name}"
        elif not self._covariates_phrase:
            weight_basis = f"the variation in {x_name}"
        overweighted_index, row_share, remaining_weight = summarize_weights(
            self._fit, self._groups, group_weights
        )
        text = (
            f"The pooled {slope_noun} weighs each group by {weight_basis}. For example, "
            f"{format_percent(row_share)} of the rows and "
            f"{format_percent(group_weights[overweighted_index])} of the weight are "
            f"{self._format_group_conditions([self._groups[overweighted_index]])[0]}."
        )
        if abs(remaining_weight) < 5e-4:
            return text
        average_slope_text = format_value(compute_average_slope(self._groups, group_weights))
        return (
            f"{text} With these weights the groups average {average_slope_text}. The remaining "
            f"{format_percent(remaining_weight)} of the weight is on comparisons that no group’s "
            f"own fit makes, as between groups, and brings the pooled {slope_noun} to "
            f"{format_value(self._fit.slope)}."
        )

    def _iter_notes(self) -> Iterator[str]:
        """Yield notes on excluded groups, warnings, missing values and covariance estimators.

        Groups with the same exclusion reason or warning share one note. Only the first 8 of these
        per-group notes are yielded; one further note gives the number omitted.
        """
        group_names_by_note: dict[str, list[str]] = {}
        for group in self._groups:
            note_texts = [f": {text}" for text in (format_warnings(group.fit) if group.fit else ())]
            if reason := _format_exclusion_reason(self._fit, group):
                note_texts = [f" ({'not in the test' if group.fit else 'not fitted'}): {reason}"]
            for note_text in note_texts:
                group_names_by_note.setdefault(note_text, []).append(group.label)
        notes = [
            f"{format_list(group_names)}{note_text}"
            for note_text, group_names in group_names_by_note.items()
        ]
        yield from notes[:8]
        if notes[8:]:
            yield f"There are {len(notes) - 8} more such notes, in .table and each group’s fit."
        if self._has_quantile_groups:
            name = quote_column_name(self.column)
            yield (
                f"{self.column} has many values, so the groups are its quartiles. For other groups "
                f"use cut({name}, [...]), or C({name}) for one at each value."
            )
        if self._missing_row_count:
            yield (
                f"{format_list(self._grouping_names, conjunction='or')} is missing in "
                f"{format_count(self._missing_row_count, 'row')} of "
                "the pooled fit, which no group has."
            )
        covariance_note = format_covariance_note(self._groups)
        yield f"Each group is a separate fit, with its own coefficients. {covariance_note}"
        if self._equality_test.has_recomputed_errors:
            yield "Some of these fits need robust errors, so the test uses them wherever it can."
        if self._equality_test.shared_variables:
            shared_names = format_list(
                map(self._format_name, self._equality_test.shared_variables), conjunction="or"
            )
            yield (
                "The test allows for related errors in groups that share a value of "
                f"{shared_names}."
            )

    def _iter_details(self) -> Iterator[Element]:
        """Yield the table of group slopes, the paragraph on their weights, and the notes."""
        yield build_group_table(self._fit, self.column, self._groups, self.weights)
        yield Paragraph(self._format_pooled_weights())
        yield from map(NoteBlock, self._iter_notes())

    def _build_workbook_rows(self) -> list[dict[str, Any]]:
        group_labels = (group.label for group in self._groups)
        name_heading = format_list(self._grouping_names)
        return build_workbook_rows(self, self._unit_formatter, name_heading, group_labels)

    def build_chart(self) -> Chart:
        """Return a forest plot of the groups' slopes, with the pooled slope as a line."""
        return build_heterogeneity_chart(self._fit, self.column, self._groups, self.p)


def run_heterogeneity[Wrapped](
    fit: FittedModel, column: Hashable, wrap_fit: Callable[[FittedModel], Wrapped]
) -> HeterogeneityResult[Wrapped]:
    """Fit each group of `column` and test the slopes for equality; see `Fit.by`.

    A list or tuple `column` groups by the combination of its columns. `wrap_fit` converts a group's
    fitted model to the object that `result[group]` returns. Raise `PartialOutError` if there are no
    groups or too many, or if no group can be fitted.
    """
    if isinstance(column, list | tuple):
        column = "^".join(map(str, column))
    column_name = str(column)
    grouping = select_grouping(fit, column_name)
    groups, missing_row_count = fit_subgroups(fit, grouping)
    if grouping != column_name:  # A quartile's number could be mistaken for a value of the column.
        groups = [replace(group, value=group.name) for group in groups]
    if not groups:
        raise PartialOutError(
            f"{column_name} is missing in every row of the fit, so it has no groups.",
            code="missing_group_values",
        )
    if not any(group.fit for group in groups):
        reason = _format_exclusion_reason(fit, groups[0])
        raise PartialOutError(
            f"No group of {column_name} can be fitted separately. In {groups[0].name}: {reason}",
            code="group_not_fitted",
        )
    weights = compute_pooled_weights(fit, groups)
    equality_test = compute_subgroup_equality(fit, groups)
    groups = label_groups(fit, grouping, groups)
    return HeterogeneityResult(
        fit,
        column_name,
        groups,
        weights,
        equality_test,
        missing_row_count,
        wrap_fit,
        grouping != column_name,
    )


def _format_exclusion_reason(fit: FittedModel, group: Subgroup) -> str:
    """Return why `group` is excluded from the test of equality, or "" if it is included."""
    match group.exclusion_reason:
        case None:
            return ""
        case "fit_error":
            return group.error_message
        case "missing_contrast_level":
            assert fit.contrast
            return f"It lacks one of the two levels that are compared, {format_list(fit.contrast)}."
        case "weak_instrument":
            return "The instrument is weak here, and the interval allows for that."
        case "exact_fit":
            return "The model fits these rows exactly, so the standard error is 0."
        case "undefined_se":
            assert group.fit and group.fit.undefined_se_reason
            return (
                f"There is no standard error: {UNDEFINED_SE_TEXT[group.fit.undefined_se_reason]}."
            )
