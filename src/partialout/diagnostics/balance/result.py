"""The result of `Fit.balance`: its values, sentence and tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from partialout.diagnostics.balance.compute import (
    ImpliedWeights,
    compute_implied_weights,
    compute_weight_frame,
    is_difference_in_differences,
)
from partialout.diagnostics.balance.descriptive_table import (
    build_descriptive_frame,
    build_descriptive_table,
)
from partialout.diagnostics.balance.descriptives import (
    GroupDescriptives,
    compute_group_descriptives,
)
from partialout.diagnostics.balance.formatting import (
    format_control_mean,
    format_control_names,
    format_effective_size,
    format_side_condition,
    format_side_names,
)
from partialout.diagnostics.balance.plot import build_balance_chart
from partialout.diagnostics.base import CheckResult, build_table_from_columns
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.event_timing import get_event_timing
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical
from partialout.estimation.panel_weights import (
    NEGATIVE_WEIGHT_THRESHOLD,
    PanelWeights,
    compute_panel_weights,
)
from partialout.interpretation.labels import get_contrast_names, without_labels
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock, Table
from partialout.rendering.documents.serialization import serialize_frame_rows
from partialout.rendering.numbers import format_number
from partialout.text_formatting import format_count, format_list, join_sentences

# Thresholds on a control's shift, in standard deviations.
_MIN_REPORTED_SHIFT = 0.1
_WARNING_SHIFT = 0.5
_MAX_TABULATED_CONTROLS = 40
# A linear model of a logistic assignment with good overlap has negative weights of up to about 0.1.
_WARNING_NEGATIVE_WEIGHT = 0.15


@dataclass(frozen=True, repr=False, eq=False)
class BalanceResult(CheckResult):
    """The result of `Fit.balance`: the slope expressed as a weighted comparison of rows."""

    _json_keys = ("sentence", "effective_n", "negative_rows", "negative_weight")

    _implied_weights: ImpliedWeights
    _panel_weights: PanelWeights | None
    _descriptives: GroupDescriptives | None

    @cached_property
    def weights(self) -> Any:
        """A frame of `weight` and `share`, aligned with the input rows and null for dropped rows.

        For a categorical x, `weight` sums to 1 in the focal level, 1 in the reference level and 0
        in each other level. For a numeric x, Σ weight × y is the slope. `share` is the row's
        fraction of x's residual sum of squares, and sums to 1.
        """
        return compute_weight_frame(self._fit)

    @property
    def table(self) -> Any:
        """A frame with a row per control, in the columns `control`, `sample` and `represented`.

        `sample` is the control's mean in the whole sample, and `represented` its mean with the rows
        weighted as they are in the slope. A categorical x adds the means in its two contrasted
        levels (`level_mean`, `reference_mean`), and their standardized difference `before` and
        `after` weighting.
        """
        implied_weights = self._implied_weights
        columns = {
            "control": format_control_names(without_labels(self._fit), implied_weights),
            "sample": implied_weights.means,
            "represented": implied_weights.represented_means,
        }
        if implied_weights.contrast_sides:
            columns["level_mean"], columns["reference_mean"] = (
                side.means for side in implied_weights.contrast_sides
            )
            columns["before"], columns["after"] = implied_weights.standardized_differences
        return self._fit.sample.make_frame(columns)

    @property
    def descriptives(self) -> Any:
        """A frame with a row for each variable or category and each level of x; None if numeric.

        The columns are `variable`, `category`, `level`, and the level's `n`, `mean` and `sd` in the
        rows used. A category's mean is its share. `missing` counts the level's omitted rows in
        which the variable is missing.
        """
        return self._descriptives and build_descriptive_frame(self._fit, self._descriptives)

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict, the exported attributes, and the rows of both frames."""
        return super().to_dict() | {"descriptives": serialize_frame_rows(self.descriptives)}

    @property
    def effective_n(self) -> tuple[float, ...]:
        """The effective sample sizes under the implied weights.

        A categorical x gives two values, for its focal and its reference level. A numeric x gives
        one value, for all rows.
        """
        return self._implied_weights.effective_sizes

    @property
    def negative_rows(self) -> tuple[int, ...]:
        """The number of rows with negative weight in the focal and the reference level of x.

        The tuple is empty for a numeric x.
        """
        return tuple(side.negative_row_count for side in self._implied_weights.contrast_sides)

    @property
    def negative_weight(self) -> tuple[float, ...]:
        """The sum of the negative weights in the focal and the reference level of x.

        The tuple is empty for a numeric x.
        """
        return tuple(side.negative_weight_sum for side in self._implied_weights.contrast_sides)

    def _compute_verdict(self) -> Verdict:
        """Judge the negative weights of a categorical x, or the largest shift for a numeric x."""
        implied_weights = self._implied_weights
        if not (sides := implied_weights.contrast_sides):
            if not (shifted_indices := implied_weights.find_shifted_controls(_WARNING_SHIFT)):
                return build_verdict("representative_rows")
            return build_verdict(
                "unrepresentative_rows",
                control=self._control_names[shifted_indices[0]],
                shift=implied_weights.max_shift,
            )
        if (timing := get_event_timing(self._fit)) and timing.is_staggered:
            return build_verdict("staggered_comparison")
        if not self._fit.is_average_of_effects:
            cause, side_index = "not_an_average", 0
        elif self._extrapolated_sides:
            side_index = min(self._extrapolated_sides, key=self.negative_weight.__getitem__)
            is_poor = -sides[side_index].negative_weight_sum >= _WARNING_NEGATIVE_WEIGHT
            cause = "poor_overlap" if is_poor else "partial_overlap"
        else:
            is_subtracting = self._is_difference_in_differences
            return build_verdict(
                "differences_subtract" if is_subtracting else "little_extrapolation"
            )
        return build_verdict(
            cause,
            weight=sides[side_index].negative_weight_sum,
            side=format_side_condition(self._fit, side_index),
        )

    @property
    def _is_difference_in_differences(self) -> bool:
        """Whether the design is a difference in differences, which implies negative weights."""
        return bool(get_event_timing(self._fit)) or is_difference_in_differences(
            self._fit, self._implied_weights, self._panel_weights
        )

    @property
    def _extrapolated_sides(self) -> list[int]:
        """The indices of x's levels (0 focal, 1 reference) that have large negative weights.

        The list is empty for a difference-in-differences design, where such weights are expected.
        """
        return (
            []
            if self._is_difference_in_differences
            else self._implied_weights.find_extrapolated_sides()
        )

    @cached_property
    def _control_names(self) -> list[str]:
        return format_control_names(self._fit, self._implied_weights)

    @property
    def sentence(self) -> str:
        weight_sentences = (
            self._describe_categorical_x()
            if self._implied_weights.contrast_sides
            else self._describe_numeric_x()
        )
        return join_sentences(*weight_sentences, self._describe_represented_sample())

    def _describe_numeric_x(self) -> Iterator[str]:
        """Yield the sentence on the effective sample size, for a numeric x."""
        center_phrase = "what the controls predict" if self._covariates_phrase else "its mean"
        effective_size_text = format_effective_size(self._implied_weights.effective_size)
        yield (
            f"A row counts for more the further its {self._x_name} is from {center_phrase}, so "
            f"the slope rests on the equivalent of {effective_size_text} of the "
            f"{self._fit.sample.observation_count:,} rows."
        )

    def _describe_categorical_x(self) -> Iterator[str]:
        """Yield the sentences on each side's effective sample size and negative weights."""
        sides = self._implied_weights.contrast_sides
        condition_phrases = [format_side_condition(self._fit, index) for index in range(len(sides))]
        row_count_texts = [
            f"{format_count(side.row_count, 'row')} {condition_phrases[side_index]}"
            for side_index, side in enumerate(sides)
        ]
        effective_size_texts = [format_effective_size(side.effective_size) for side in sides]
        weighting_phrase = (
            f"so that they count as {effective_size_texts[0]} and {effective_size_texts[1]}"
        )
        if effective_size_texts == [f"{side.row_count:,}" for side in sides]:
            weighting_phrase = "about equally"
        yield (
            f"The gap compares {row_count_texts[0]} with {row_count_texts[1]}, weighted "
            f"{weighting_phrase}."
        )

        def format_negative_rows(index: int) -> str:
            count_text = format_count(sides[index].negative_row_count, "row")
            sum_text = format_number(sides[index].negative_weight_sum, 3)
            return f"{count_text} {condition_phrases[index]} ({sum_text} in all)"

        if not self._fit.is_average_of_effects:
            yield (
                f"Weights are negative for {format_negative_rows(0)}, so the gap need not be an "
                "average of effects."
            )
        elif extrapolated_sides := self._extrapolated_sides:
            yield (
                "Weights are negative for "
                f"{format_list(map(format_negative_rows, extrapolated_sides))}, so the gap leans "
                "on the form of the model, and not only on rows that are alike."
            )
        elif self._is_difference_in_differences and not sides[0].negative_row_count:
            yield f"No row {condition_phrases[0]} has negative weight."
        elif self._is_difference_in_differences:
            size_remark = ", which is little" * (
                -sides[0].negative_weight_sum < NEGATIVE_WEIGHT_THRESHOLD
            )
            yield f"Weights are negative for {format_negative_rows(0)}{size_remark}."
        elif negative_weight_sum := sum(side.negative_weight_sum for side in sides):
            yield f"Little weight is negative ({format_number(negative_weight_sum, 2)} in all)."
        else:
            yield "No weight is negative."

    def _describe_represented_sample(self) -> str:
        """Return the sentence that compares the represented sample with the whole sample.

        Return "" if the fit has no controls to compare.
        """
        implied_weights = self._implied_weights
        if not implied_weights.columns:
            return ""
        if not (shifted_indices := implied_weights.find_shifted_controls(_MIN_REPORTED_SHIFT)):
            return "On the controls, the rows that it represents are much like the whole sample."
        format_mean = partial(format_control_mean, self._fit, implied_weights)
        comparisons_text = format_list(
            f"{self._control_names[index]} "
            f"({format_mean(index, implied_weights.represented_means[index])} against "
            f"{format_mean(index, implied_weights.means[index])})"
            for index in shifted_indices[:2]
        )
        return (
            f"The rows that it represents differ from the whole sample most in {comparisons_text}."
        )

    @property
    def _title(self) -> str:
        return (
            "Who is compared with whom?"
            if self._implied_weights.contrast_sides
            else "Whose slope is it?"
        )

    def _iter_details(self) -> Iterator[Element]:
        if self._descriptives:
            yield build_descriptive_table(self._fit, self._descriptives)
        if sides := self._implied_weights.contrast_sides:
            yield build_table_from_columns(
                (self._x_name, get_contrast_names(self._fit)),
                ("rows", (f"{side.row_count:,}" for side in sides)),
                ("effective rows", (format_effective_size(side.effective_size) for side in sides)),
                ("rows below 0", (f"{side.negative_row_count:,}" for side in sides)),
                ("their weight", (format_number(side.negative_weight_sum, 3) for side in sides)),
            )
        if self._implied_weights.columns:
            yield self._build_controls_table()
        yield from map(NoteBlock, self._iter_notes())

    def _build_controls_table(self) -> Table:
        """Return the table of means and differences of the most imbalanced controls."""
        implied_weights = self._implied_weights
        control_indices = implied_weights.select_imbalanced_controls(_MAX_TABULATED_CONTROLS)
        format_mean = partial(format_control_mean, self._fit, self._implied_weights)
        named_means = [
            ("sample", implied_weights.means),
            ("represented", implied_weights.represented_means),
        ]
        differences_by_header = {"shift": implied_weights.standardized_shifts}
        note = "The shift is in standard deviations."
        if implied_weights.contrast_sides:
            named_means[:0] = zip(
                format_side_names(self._fit),
                (side.means for side in implied_weights.contrast_sides),
                strict=True,
            )
            differences_by_header = dict(
                zip(("before", "after"), implied_weights.standardized_differences, strict=True)
            )
            note = (
                "Before and after weighting: the difference between the first two means, in "
                "standard deviations."
            )
        if len(control_indices) < len(implied_weights.columns):
            note += f" .table has all {len(implied_weights.columns):,} controls."
        return build_table_from_columns(
            ("control", (self._control_names[index] for index in control_indices)),
            *(
                (
                    header,
                    map(
                        format_mean, control_indices, control_values[control_indices], strict=False
                    ),
                )
                for header, control_values in named_means
            ),
            *(
                (header, [f"{difference:z.2f}" for difference in control_values[control_indices]])
                for header, control_values in differences_by_header.items()
            ),
            note=note,
            is_primary=not self._descriptives,
        )

    def _iter_notes(self) -> Iterator[str]:
        """Yield the notes on how to interpret the implied weights."""
        fit, implied_weights = self._fit, self._implied_weights
        if len(fit.x_term.columns) > 1:
            yield (
                "Rows at the other levels help to fit the controls. Their weights add up to 0 in "
                "each level, and their outcomes add "
                f"{format_number(implied_weights.other_levels_contribution)} to the gap of "
                f"{format_number(fit.slope)}. They also make up any difference left after "
                "weighting."
            )
        elif implied_weights.contrast_sides and (
            implied_weights.columns or fit.sample.absorbed_effects
        ):
            effects_phrase = " and each absorbed group’s share" * bool(fit.sample.absorbed_effects)
            yield (
                f"The weights always make each control’s mean{effects_phrase} the same on both "
                "sides. That says nothing of its spread, or of what the model leaves out."
            )
        if (
            self._is_difference_in_differences
            and implied_weights.contrast_sides
            and implied_weights.contrast_sides[1].negative_row_count
        ):
            yield (
                f"Negative weights {format_side_condition(self._fit, 1)} are how a difference in "
                "differences subtracts, and are no fault."
            )
        if (
            self._panel_weights is not None
            and implied_weights.contrast_sides[0].effective_size
            < 0.9 * implied_weights.contrast_sides[0].row_count
        ):
            yield (
                f"The rows {format_side_condition(self._fit, 0)} are weighted unequally, so where "
                "their effects differ the gap is not their plain average, even with no negative "
                "weight. plot() shows which count most."
            )

    def build_chart(self) -> Chart:
        """Return a heat map of a panel's weights, or else a chart of the control means.

        Without a panel or controls, the chart shows the effective sample sizes.
        """
        return build_balance_chart(self._fit, self._implied_weights, self._panel_weights)


def run_balance(fit: FittedModel) -> BalanceResult:
    """Return the `BalanceResult` of `fit`, with its implied regression weights' statistics.

    For a panel treatment, the result also has the weights by unit and period. See `Fit.balance`.
    """
    descriptives = compute_group_descriptives(fit) if is_x_categorical(fit) else None
    return BalanceResult(
        fit, compute_implied_weights(fit), compute_panel_weights(fit), descriptives
    )
