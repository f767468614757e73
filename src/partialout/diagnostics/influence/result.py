"""The result of `Fit.influence`: leave-one-out slopes, and shares of x's residual variation."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import Any

import numpy as np

from partialout.diagnostics.base import CheckResult, build_table_from_columns
from partialout.diagnostics.influence.compute import (
    TOP_UNIT_COUNT,
    LeaveOneOutEstimates,
    compute_group_influence,
    compute_row_influence,
    read_unit_labels,
    read_unit_names,
)
from partialout.diagnostics.influence.flip_search import (
    InfluentialSet,
    compute_max_set_size,
    find_influential_sets,
)
from partialout.diagnostics.influence.formatting import (
    format_precise_slope,
    format_slopes_without,
    format_unit_noun,
    format_variation_name,
)
from partialout.diagnostics.influence.fragility import (
    UnitRefit,
    find_leave_out_clusters,
    has_significance_changed,
    refit_candidate_units,
)
from partialout.diagnostics.influence.plot import build_influence_chart
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope
from partialout.execution.blocks import IntArray
from partialout.interpretation.labels import format_grouping_name, format_level_names
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock, Paragraph
from partialout.rendering.numbers import (
    format_interval,
    format_number,
    format_p_value,
    format_percent,
)
from partialout.sources.level_encoding import Levels
from partialout.text_formatting import format_count, format_list
from partialout.validation import make_parameter_error

_MAX_LISTED_UNITS = 5


def run_influence_check(fit: FittedModel, by: str | None, label: str | None) -> InfluenceResult:
    """Return the result with the most severe verdict, among `by` and the clusters of `fit`.

    With neither, or with `label` and no `by`, return the influence of the rows. Its verdict covers
    the clusters too.
    """
    if by is None and (label is not None or not find_leave_out_clusters(fit)):
        return run_influence(fit, None, label)
    columns = dict.fromkeys([*([] if by is None else [by]), *find_leave_out_clusters(fit)])
    results = [run_influence(fit, column, refits_top_only=True) for column in columns]
    return max(results, key=lambda result: result.verdict.severity)


def run_influence(
    fit: FittedModel,
    by: Hashable | None = None,
    label: Hashable | Sequence[Hashable] | None = None,
    *,
    refits_top_only: bool = False,
) -> InfluenceResult:
    """Compute the influence of each row of `fit`, or of each group of the column `by`.

    `label` is the column, or columns, whose values name the rows. Raise `PartialOutError` if a
    column is unknown, or if `by` is a list or set. `refits_top_only` limits the groups' intervals
    to those that are printed.
    """
    if isinstance(by, list | set):
        raise make_parameter_error("by", 'one column, or a combination such as "firm^year"', by)
    label_keys = label if isinstance(label, list | tuple) else [] if label is None else [label]
    label_columns = [str(name) for name in label_keys]
    for name in label_columns:  # Raise for an unknown column before the computation.
        fit.sample.with_group_column(name)
    if by is None:
        return InfluenceResult(fit, compute_row_influence(fit), None, None, label_columns)
    _, levels = fit.sample.with_group_column(str(by))
    return InfluenceResult(
        fit,
        compute_group_influence(fit, str(by), refits_top_only=refits_top_only),
        str(by),
        levels,
        label_columns,
    )


@dataclass(frozen=True, repr=False, eq=False)
class InfluenceResult(CheckResult):
    """The result of `Fit.influence`: how much each row or group determines the slope.

    `table` has the slope without each row or group, and its share of x's residual variation.
    `sign_flip` and `significance_flip` are small sets whose removal changes the conclusion.
    """

    _json_keys = ("sentence", "effective")

    _title = "Whose variation is this?"

    _leave_one_out: LeaveOneOutEstimates
    _group_column: str | None
    _group_levels: Levels | None
    _label_columns: list[str]

    @property
    def effective(self) -> float:
        """The effective number of rows or groups that determine the slope.

        It is the reciprocal of the sum of their squared shares of x's residual variation.
        """
        return float(self._leave_one_out.effective_count)

    @property
    def sign_flip(self) -> InfluentialSet | None:
        """A small set of rows or groups whose removal reverses the slope's sign; None if not found.

        The set's `rows` are the row indices, and its `refit` is the slope estimate without them.
        """
        return self._influential_sets[0]

    @property
    def significance_flip(self) -> InfluentialSet | None:
        """A small set of rows or groups whose removal changes whether the slope is significant.

        The set's `rows` are the row indices, and its `refit` is the slope estimate without them.
        The value is None if the search finds no such set, or if the slope has no p value.
        """
        return self._influential_sets[1]

    @cached_property
    def _influential_sets(self) -> tuple[InfluentialSet | None, InfluentialSet | None]:
        """`sign_flip` and `significance_flip`, computed lazily since they need many refits."""
        sign_flip, significance_flip = find_influential_sets(
            self._fit,
            self._leave_one_out,
            self._group_column,
            compute_max_set_size(self._unit_count),
        )
        # The search ranks by slope alone, so it misses a unit that acts through the standard error.
        if self._flipping_refit is not None:
            significance_flip = self._build_unit_set(self._flipping_refit)
        return sign_flip, significance_flip

    def _compute_verdict(self) -> Verdict:
        """Return the verdict on these units or, for rows, the worse of it and the clusters'."""
        cluster_verdicts = [self._cluster_result.verdict] if self._cluster_result else []
        return max([*cluster_verdicts, self._unit_verdict], key=lambda verdict: verdict.severity)

    @cached_property
    def _cluster_result(self) -> InfluenceResult | None:
        """The influence of whole clusters, if this result is by row and the fit is clustered."""
        if self._group_column is not None or not find_leave_out_clusters(self._fit):
            return None
        with self._fit.sample.verify_and_open_job():
            return run_influence_check(self._fit, None, None)

    @cached_property
    def _unit_refits(self) -> list[UnitRefit]:
        return refit_candidate_units(self._fit, self._leave_one_out, self._group_column)

    @cached_property
    def _decisive_refit(self) -> UnitRefit:
        """The first of `_unit_refits` with the most severe status; one that flips is preferred."""
        return max(
            self._unit_refits,
            key=lambda refit: (
                Verdict(refit.cause).severity,
                isnan(refit.slope.slope),
                has_significance_changed(self._fit.adjusted_slope, refit.slope),
            ),
        )

    @property
    def _flipping_refit(self) -> UnitRefit | None:
        """A refit that changes the significance, which is `_decisive_refit` if that one does."""
        slope, refits = self._fit.adjusted_slope, [self._decisive_refit, *self._unit_refits]
        return next(
            (refit for refit in refits if has_significance_changed(slope, refit.slope)), None
        )

    @cached_property
    def _unit_verdict(self) -> Verdict:
        """The verdict on omitting one row or group of this result."""
        if self._is_exact_fit:
            return build_verdict("exact_fit")
        refit, slope = self._decisive_refit, self._fit.adjusted_slope
        unit = self._build_unit_set(refit)
        values = frozendict(
            name=self._format_unit_names(unit.unit_ids)[0],
            unit=self._unit_noun,
            slope=slope.slope,
            slope_without=refit.slope.slope,
            p=slope.p,
            p_without=refit.slope.p,
        )
        if refit.cause == "unit_moves_slope":
            change = abs(refit.slope.slope - slope.slope)
            values |= {"se_ratio": change / slope.se if slope.se else float("inf")}
        return Verdict(refit.cause, values, tuple(unit.rows.tolist()))

    def _build_unit_set(self, refit: UnitRefit) -> InfluentialSet:
        """Return the set that holds only the row or group that `refit` omits."""
        unit_ids = self._leave_one_out.unit_ids[[refit.index]]
        return InfluentialSet(unit_ids, refit.slope, self._fit, self._group_column)

    @property
    def _is_exact_fit(self) -> bool:
        """Whether the model fits exactly, and its slope is identified without any one unit."""
        top_slope = self._leave_one_out.slopes_without[self._top_indices[0]]
        return not self._fit.regression.residual_ss and not isnan(top_slope)

    @property
    def table(self) -> Any:
        """A frame with a row for each row of the sample, or for each group with `by`.

        The columns are `label`, its `share` of x's residual variation, the `slope_without` it, and
        whether that slope is `exact`. Rows are in the data's order, and groups in level order.
        Groups also have the interval of `slope_without`, `low` to `high`. With `counts`, rows also
        have their `count`.
        """
        leave_one_out, sample = self._leave_one_out, self._fit.sample
        columns = {
            "share": leave_one_out.variation_shares,
            "slope_without": leave_one_out.slopes_without,
            "exact": leave_one_out.is_exact,
        }
        if leave_one_out.frequency_weights is not None:
            columns["count"] = leave_one_out.frequency_weights
        if leave_one_out.intervals is not None:
            columns["low"], columns["high"] = leave_one_out.intervals
        labels, order = read_unit_labels(
            self._fit, leave_one_out.unit_ids, self._group_levels, self._label_columns
        )
        return sample.make_frame(
            {
                "label": labels,
                **{name: column_values[order] for name, column_values in columns.items()},
            }
        )

    @property
    def _unit_count(self) -> int:
        return (
            self._fit.sample.observation_count
            if self._group_column is None
            else len(self._leave_one_out.unit_ids)
        )

    @property
    def _unit_noun(self) -> str:
        return format_unit_noun(self._fit, self._group_column)

    @cached_property
    def _top_indices(self) -> IntArray:
        """The indices in `_leave_one_out` of the most influential units, in descending order."""
        return self._leave_one_out.rank_by_influence(self._fit.slope, TOP_UNIT_COUNT)

    def _format_slope(self, slope: float) -> str:
        return format_precise_slope(
            slope, self._fit.slope, self._leave_one_out.slopes_without[self._top_indices]
        )

    def _format_unit_names(self, unit_ids: IntArray) -> list[str]:
        """Return the display names of the rows or groups in `unit_ids`.

        If a single column names the units, a numeric name is prefixed with it, as in "year 1990".
        """
        unit_names = read_unit_names(self._fit, unit_ids, self._group_levels, self._label_columns)
        naming_columns = self._label_columns if self._group_column is None else [self._group_column]
        if len(naming_columns) != 1:
            return unit_names
        prefix = f"{format_grouping_name(self._fit, naming_columns[0])} "
        unit_names = format_level_names(self._fit, naming_columns[0], unit_names)
        return [prefix + name if name.lstrip("-")[:1].isdigit() else name for name in unit_names]

    @property
    def sentence(self) -> str:
        """The effective number of units and the effect of the most influential one, as text."""
        fit = self._fit
        leave_one_out = self._leave_one_out
        top_index = self._top_indices[0]
        effective_count_text = (
            f"The slope rests on the equivalent of {format_number(self.effective, 3)} of the "
            f"{format_count(self._unit_count, self._unit_noun)}."
        )
        if self._is_exact_fit:
            return (
                f"{effective_count_text} The model fits exactly, so leaving out any one changes "
                "nothing."
            )
        max_share_index = int(leave_one_out.variation_shares.argmax())
        slope_without = float(leave_one_out.slopes_without[top_index])
        top_name, max_share_name = self._format_unit_names(
            leave_one_out.unit_ids[[top_index, max_share_index]]
        )
        outcome_text = "there would be no slope"
        if not isnan(slope_without):
            new_slope_text = self._format_slope(slope_without)
            old_slope_text = self._format_slope(fit.slope)
            outcome_text = f"the slope would be {new_slope_text} instead of {old_slope_text}"
            unit_formatter = self._unit_formatter
            old_change = unit_formatter.format_change(fit.slope)
            new_change = unit_formatter.format_change(slope_without)
            if (
                unit_formatter.is_rescaled
                and find_slope_scope(fit).is_overall_slope
                and old_change != new_change
            ):
                outcome_text += f" ({new_change} {unit_formatter.comparison}, not {old_change})"
        text = (
            f"{effective_count_text} The one that moves it most is {top_name}, with "
            f"{format_percent(leave_one_out.variation_shares[top_index])} of the "
            f"{format_variation_name(fit)}. Without it {outcome_text}."
        )
        if leave_one_out.variation_shares[max_share_index] > max(
            1.5 * leave_one_out.variation_shares[top_index], 0.25
        ):
            text += (
                " The largest share, "
                f"{format_percent(leave_one_out.variation_shares[max_share_index])}, is that of "
                f"{max_share_name}."
            )
        if (refit := self._flipping_refit) is not None and refit.index != top_index:
            [name] = self._format_unit_names(leave_one_out.unit_ids[[refit.index]])
            negation = "no longer " * (not refit.slope.is_significant)
            text += f" Without {name}, it is {negation}significant."
        return text

    def _iter_influential_set_sentences(self) -> Iterator[str]:
        """Yield a sentence for each influential set found, and one for any failed search."""
        slope = self._fit.adjusted_slope
        sets_by_effect = {"reverses the sign": self.sign_flip}
        if not isnan(slope.p):
            new_status = "no longer significant" if slope.is_significant else "significant"
            sets_by_effect[f"makes the slope {new_status} at {self._alpha_text}"] = (
                self.significance_flip
            )
        for effect, influential_set in sets_by_effect.items():
            if influential_set is not None:
                distinct_ids = np.array(list(dict.fromkeys(influential_set.unit_ids.tolist())))
                unit_names = self._format_unit_names(distinct_ids[:_MAX_LISTED_UNITS])
                unit_names += [f"{len(distinct_ids) - len(unit_names):,} more"] * (
                    len(distinct_ids) > len(unit_names)
                )
                copies_prefix = "copies of " * (self._leave_one_out.frequency_weights is not None)
                p_text = (
                    ""
                    if isnan(influential_set.refit.p)
                    else f" ({format_p_value(influential_set.refit.p, with_prefix=True)})"
                )
                yield (
                    f"Removing {format_count(len(influential_set.unit_ids), self._unit_noun)} "
                    f"({copies_prefix}{format_list(unit_names)}) {effect}: a refit gives "
                    f"{format_number(influential_set.refit.slope)}{p_text}."
                )
        if unmatched_effects := [
            effect for effect, influential_set in sets_by_effect.items() if influential_set is None
        ]:
            max_size_text = format_count(compute_max_set_size(self._unit_count), self._unit_noun)
            yield (
                f"The search found no set of up to {max_size_text} whose removal "
                f"{format_list(unmatched_effects, conjunction='or')}. That does not prove that "
                "there is none."
            )

    def _iter_details(self) -> Iterator[Element]:
        """Yield the table of the most influential units, the influential sets, and the notes."""
        leave_one_out, top_indices = self._leave_one_out, self._top_indices
        unit_names = self._format_unit_names(leave_one_out.unit_ids[top_indices])
        columns = [
            ("Most influential", unit_names),
            (
                "share of variation",
                list(map(format_percent, leave_one_out.variation_shares[top_indices])),
            ),
            ("slope without it", format_slopes_without(self._fit, leave_one_out, top_indices)),
        ]
        if leave_one_out.intervals is not None:
            columns.append(
                (
                    self._interval_name,
                    list(
                        map(format_interval, *leave_one_out.intervals[:, top_indices], strict=False)
                    ),
                )
            )
        yield build_table_from_columns(*columns)
        yield from map(Paragraph, self._iter_influential_set_sentences())
        if self._cluster_result is not None:
            yield Paragraph(
                "The errors are clustered, so whole clusters are left out too. "
                + self._cluster_result.sentence
            )
        if leave_one_out.frequency_weights is not None:
            yield NoteBlock("A row's share and slope are for one of the rows that it stands for.")
        if not leave_one_out.is_exact.all():
            yield NoteBlock(
                f"The model is too large for an exact value for every {self._unit_noun}. "
                f"{leave_one_out.is_exact.sum():,} are exact; the others are first-order values, "
                "marked ≈ where shown."
            )
        is_named_by_index = (
            self._group_column is None
            and unit_names[0] == f"row {leave_one_out.unit_ids[top_indices[0]]}"
        )
        if is_named_by_index and self._fit.sample.source.frame_library != "pandas":
            yield NoteBlock("Rows are counted from 0. Give a label column to name them.")

    def build_chart(self) -> Chart:
        """Return a chart of the most influential rows or groups.

        One panel shows the slope without each, and the other its share of x's residual variation.
        """
        unit_names = self._format_unit_names(self._leave_one_out.unit_ids[self._top_indices])
        return build_influence_chart(
            self._fit,
            self._leave_one_out,
            self._top_indices,
            unit_names,
            self._group_column,
            self._title,
        )
