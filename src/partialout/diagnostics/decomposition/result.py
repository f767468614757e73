"""The result of `Fit.decompose`: its values, sentence and tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan, nan
from typing import Any

import numpy as np

from partialout.diagnostics.base import CheckResult
from partialout.diagnostics.decomposition.compute import GelbachDecomposition, compute_decomposition
from partialout.diagnostics.decomposition.formatting import (
    DECOMPOSITION_TITLE,
    format_group_name,
    format_group_terms,
)
from partialout.diagnostics.decomposition.groups import GroupsArgument, resolve_groups
from partialout.diagnostics.decomposition.plot import build_waterfall_chart
from partialout.diagnostics.decomposition.shares import compute_share_intervals
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope, is_x_categorical
from partialout.estimation.slope import Slope
from partialout.execution.blocks import FloatArray
from partialout.interpretation.adjustment import compute_explained_share, format_explained_share
from partialout.interpretation.conclusions import get_display_slopes
from partialout.interpretation.estimator_labels import format_estimator_note, list_vcov_names
from partialout.interpretation.labels import format_covariate_list
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock, Paragraph, Table
from partialout.rendering.numbers import MISSING_VALUE_TEXT, format_interval, format_number
from partialout.text_formatting import format_count


def run_decomposition(
    fit: FittedModel, groups: GroupsArgument | None = None
) -> DecompositionResult:
    """Decompose the raw minus the adjusted slope of `fit` into the covariates' contributions.

    Each set of terms in `groups` gets one joint contribution, and every other covariate outside the
    baseline model gets its own. See `Fit.decompose`.
    """
    decomposition = compute_decomposition(fit, resolve_groups(fit, groups))
    share_intervals = np.full((len(decomposition.groups) + 1, 2), nan)
    if decomposition.groups and not isnan(_get_raw_gap(fit)):
        share_intervals = compute_share_intervals(decomposition)
    return DecompositionResult(fit, decomposition, share_intervals)


def _get_raw_gap(fit: FittedModel) -> float:
    """Return the denominator of the shares, or NaN if they are undefined."""
    is_nonzero = abs(fit.raw_slope.slope) > 1e-12 * fit.column_sds[fit.y_index]
    has_shares = is_nonzero and is_x_categorical(fit) and find_slope_scope(fit).is_overall_slope
    return fit.raw_slope.slope if has_shares else nan


@dataclass(frozen=True, repr=False, eq=False)
class DecompositionResult(CheckResult):
    """The result of `Fit.decompose`: Gelbach's (2016) order-invariant decomposition."""

    _json_keys = (
        "sentence",
        "notes",
        "sample_change",
        "explained_share",
        "explained_share_ci",
        "unexplained_share",
    )

    _title = DECOMPOSITION_TITLE
    _is_slope_check = False

    _decomposition: GelbachDecomposition
    _share_intervals: FloatArray
    """The bounds of each group's share and of the explained share, shape (groups + 1, 2)."""

    @property
    def table(self) -> Any:
        """A frame of `term`, `contribution`, `se` and `vcov`, by term or group of terms.

        The contributions sum to the raw slope minus the adjusted slope. If x is categorical, the
        column `share` has each contribution as a fraction of the raw gap, with its interval
        `share_low` to `share_high`.
        """
        terms = np.array(list(map(format_group_terms, self._decomposition.groups)), dtype=str)
        contributions, standard_errors = extract_slope_columns(
            self._decomposition.contributions, "slope", "se"
        ).values()
        vcov = np.array(list_vcov_names(self._decomposition.contributions), dtype=str)
        columns = {
            "term": terms,
            "contribution": contributions,
            "se": standard_errors,
            "vcov": vcov,
        }
        if is_x_categorical(self._fit):
            columns["share"] = contributions / _get_raw_gap(self._fit)
            columns["share_low"], columns["share_high"] = self._share_intervals[:-1].T
        return self._fit.sample.make_frame(columns)

    @property
    def explained_share(self) -> float:
        """The fraction of a group x's raw gap that the controls account for, on the model's scale.

        It is negative if adjusting widens the gap, and above 1 if it reverses it. It is NaN if x is
        not a group, the raw gap is 0, or the adjusted gap applies only at some moderator values.
        """
        return nan if isnan(_get_raw_gap(self._fit)) else compute_explained_share(self._fit)

    @property
    def unexplained_share(self) -> float:
        """The adjusted gap as a fraction of the raw gap, which is 1 − `explained_share`."""
        return 1 - self.explained_share

    @property
    def explained_share_ci(self) -> tuple[float, float]:
        """Fieller's interval for `explained_share`, which is unbounded if the raw gap may be 0."""
        low, high = self._share_intervals[-1].tolist()
        return low, high

    def _iter_share_elements(self, group_names: list[str]) -> Iterator[Element]:
        """Yield the table of the raw gap's shares, or the reason why they would mislead."""
        fit, raw_gap = self._fit, _get_raw_gap(self._fit)
        if isnan(raw_gap):
            return
        gap_name = "base gap" if fit.base_covariates else "raw gap"
        if fit.raw_slope.p >= 1 - fit.raw_slope.level:
            yield Paragraph(f"The {gap_name} may be zero, so any share of it is very uncertain.")
            return

        def format_share_row(name: str, part: float, bounds: FloatArray) -> list[str]:
            interval_text = "{:z.1%} to {:z.1%}".format(*bounds)
            is_bounded = np.isfinite(bounds).all()
            return [
                name,
                format_number(part),
                f"{part / raw_gap:z.1%}",
                interval_text if is_bounded else MISSING_VALUE_TEXT,
            ]

        parts = [
            -self._decomposition.compute_slope_change(contribution).slope
            for contribution in self._decomposition.contributions
        ]
        yield Table(
            [f"Part of the {gap_name}", "amount", "share", self._interval_name],
            list(
                map(format_share_row, group_names, parts, self._share_intervals[:-1], strict=True)
            ),
            footer=[
                format_share_row("Explained", raw_gap - fit.slope, self._share_intervals[-1]),
                format_share_row("Unexplained", fit.slope, 1 - self._share_intervals[-1, ::-1]),
            ],
            note="A negative share works against the gap."
            * any(part * raw_gap < 0 for part in (fit.slope, *parts)),
        )

    @property
    def sample_change(self) -> float:
        """The change in the raw slope from dropping the rows that the full model cannot use."""
        return self._decomposition.sample_change

    def _compute_verdict(self) -> Verdict:
        """Warn if |`sample_change`| exceeds both a tenth of |raw slope| and the raw slope's SE."""
        if self._decomposition.has_large_sample_change:
            return build_verdict("dropped_rows_move_slope", change=self.sample_change)
        return build_verdict("dropped_rows_irrelevant")

    @property
    def notes(self) -> list[str]:
        """Caveats on merged groups and on redundant controls."""
        notes = [
            f"The {format_group_name(self._fit, group)} are reported together: their groups are "
            "nested or fall into unconnected sets, so the data cannot tell how to split their "
            "contribution."
            for group in self._decomposition.groups
            if group.merged_groups
        ]
        if self._fit.regression.basis.redundant_combinations:
            notes.append(
                "A control that was dropped as redundant contributes nothing here: its part goes "
                "to the terms that explain it."
            )
        return notes

    @property
    def sentence(self) -> str:
        fit, decomposition = self._fit, self._decomposition
        base_text = format_covariate_list(fit, fit.base_covariates)
        if not decomposition.groups:
            base_suffix = f" beyond {base_text}" if base_text else ""
            return f"With no controls{base_suffix}, the raw and the adjusted slope are the same."
        raw_slope, adjusted_slope = get_display_slopes(fit)
        text = (
            f"With {base_text} already held fixed, adjusting further" if base_text else "Adjusting"
        )
        if len(decomposition.groups) == 1:
            text += f" for {format_group_name(fit, decomposition.groups[0])}"
        total = decomposition.total_contribution
        text += (
            f" moved the slope from {format_number(raw_slope)} to {format_number(adjusted_slope)}"
        )
        if (unit_formatter := self._unit_formatter).is_rescaled and find_slope_scope(
            fit
        ).is_overall_slope:
            text += (
                f" (from {unit_formatter.format_change(raw_slope)} to "
                f"{unit_formatter.format_change(adjusted_slope)} {unit_formatter.comparison})"
            )
        if share_text := format_explained_share(fit):
            text += f". {share_text.removesuffix('.')}"
        if total.se > 0 and not total.is_significant:
            text += ", but a change of that size may be chance"
        if len(decomposition.groups) > 1:
            largest_index = decomposition.rank_groups()[0]
            text += f". The largest part is that of {self._format_group_change(largest_index)}"
            if (opposing_index := decomposition.find_opposing_group()) is not None:
                text += f"; against it works that of {self._format_group_change(opposing_index)}"
        if self.worry:
            text += (
                f". Before any of this, losing {format_count(decomposition.lost_row_count, 'row')} "
                f"moved the raw slope by {format_number(self.sample_change, signed=True)}"
            )
        return f"{text}."

    def _format_group_change(self, index: int) -> str:
        """Return a phrase such as "age, which raises the slope by 0.2" for the group at `index`."""
        decomposition = self._decomposition
        change = decomposition.compute_slope_change(decomposition.contributions[index]).slope
        name = format_group_name(self._fit, decomposition.groups[index])
        verb = "raises" if change > 0 else "lowers"
        return f"{name}, which {verb} the slope by {format_number(abs(change))}"

    def _iter_details(self) -> Iterator[Element]:
        decomposition = self._decomposition

        def format_contribution_row(name: str, contribution: Slope) -> list[str]:
            change = decomposition.compute_slope_change(contribution)
            return [
                name,
                format_number(change.slope, signed=True),
                format_number(change.se),
                format_interval(*change.ci),
            ]

        if decomposition.groups:
            header = ["Adjusting for", "change in slope", "std. error", self._interval_name]
            group_names = [format_group_name(self._fit, group) for group in decomposition.groups]
            rows = list(
                map(format_contribution_row, group_names, decomposition.contributions, strict=True)
            )
            yield Table(
                header,
                rows,
                footer=[
                    format_contribution_row("Adjusted minus raw", decomposition.total_contribution)
                ],
            )
            slopes = [*decomposition.contributions, decomposition.total_contribution]
            yield Paragraph(
                "The changes add up, and do not depend on the order of the terms. "
                + format_estimator_note(self._fit, [*group_names, "the total"], slopes)
            )
            yield from self._iter_share_elements(group_names)
        if (baseline := decomposition.unrestricted_baseline) is not None:
            lost_rows_text = format_count(decomposition.lost_row_count, "row")
            yield Paragraph(
                "Apart from this, the sample changed: the full model cannot use "
                f"{lost_rows_text}. On all {baseline.sample.observation_count:,} the raw slope is "
                f"{format_number(baseline.slope)}, so that loss alone moved it by "
                f"{format_number(self.sample_change, signed=True)}."
            )
        yield from map(NoteBlock, self.notes)

    def build_chart(self) -> Chart:
        """Return a waterfall chart from the raw slope to the adjusted slope."""
        return build_waterfall_chart(self._decomposition)
