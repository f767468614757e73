"""The result of `Fit.levels`: each level's means, and its contrast with the reference level."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import Any

import numpy as np

from partialout.column_names import quote_column_name
from partialout.diagnostics.base import CheckResult, build_table_from_columns
from partialout.diagnostics.event_study.compute import compute_event_study
from partialout.diagnostics.headline import format_levels_sentence, format_slope_sentence
from partialout.diagnostics.levels.compute import (
    LevelContrasts,
    LevelMeans,
    compute_level_contrasts,
    compute_level_means,
)
from partialout.diagnostics.levels.formatting import (
    GEOMETRIC_MEAN_NOTE,
    compute_display_order,
    format_adjustment_note,
    format_unidentified_note,
    to_display_scale,
)
from partialout.diagnostics.levels.pairs import LevelPairs, compute_level_pairs
from partialout.diagnostics.levels.plot import build_levels_chart, validate_level_count
from partialout.diagnostics.levels.ratios import compute_level_ratios
from partialout.diagnostics.levels.tables import (
    build_contrast_table,
    build_pair_table,
    build_ratio_table,
)
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.diagnostics.registry import validate_support
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.diagnostics.workbook_rows import build_workbook_rows
from partialout.estimation.event_timing import get_event_timing
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import (
    is_binary_column,
    is_x_categorical,
)
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.interpretation.estimator_labels import list_vcov_names
from partialout.interpretation.labels import format_x_levels, get_level_names
from partialout.interpretation.notes import format_warnings
from partialout.interpretation.outcome_means import has_geometric_means
from partialout.interpretation.subset import (
    add_subset_to_chart,
    format_subset,
)
from partialout.interpretation.units import (
    build_unit_formatter,
)
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Element, NoteBlock
from partialout.rendering.documents.serialization import serialize_frame_rows, to_json_value
from partialout.rendering.numbers import (
    format_interval,
    format_number_column,
)

_MAX_PRINTED_PAIR_LEVELS = 6


@dataclass(frozen=True, repr=False, eq=False)
class LevelsResult(CheckResult):
    """The result of `Fit.levels`: the raw and adjusted mean of y for each level of a categorical x.

    It also has each level's contrast with the reference level, and a joint test of the contrasts.
    """

    _json_keys = ("sentence", "p", "support")

    _is_slope_check = False

    _contrasts: LevelContrasts
    _means: LevelMeans
    _ratios: FloatArray
    """The ratios to the reference level and their bounds, shape (3, levels)."""
    _printed_pairs: LevelPairs | None
    _sentence: str

    @property
    def table(self) -> Any:
        """A data frame with one row for each level, on the model's scale.

        The columns are `level`, `n`, `raw_mean`, `mean` with its interval `low` to `high`, and the
        contrast with the reference: `raw_slope`, `slope`, `se`, `p` and `vcov`. `ratio` is `mean`
        over the reference's, with its interval `ratio_low` to `ratio_high`. For a logged y, it is
        the ratio of the geometric means.
        """
        means, low, high = extract_slope_columns(
            self._means.adjusted, "slope", "low", "high"
        ).values()
        columns = {
            "n": self._means.row_counts,
            "raw_mean": extract_slope_columns(self._means.raw, "slope")["slope"],
            "mean": means,
            "low": low,
            "high": high,
            "raw_slope": self._contrasts.raw,
            **extract_slope_columns(self._contrasts.adjusted, "slope", "se", "p"),
            "vcov": np.array(list_vcov_names(self._contrasts.adjusted), dtype=str),
            **dict(zip(("ratio", "ratio_low", "ratio_high"), self._ratios, strict=True)),
        }
        ordered_columns = {
            name: column_values[self._display_order] for name, column_values in columns.items()
        }
        return self._fit.sample.make_frame(
            {"level": [self._level_names[i] for i in self._display_order], **ordered_columns}
        )

    @property
    def pairs(self) -> Any:
        """A data frame with the adjusted gap of every pair of levels, computed on first access.

        The columns are `level`, `reference`, `slope`, `se`, the interval `low` to `high`, `p`,
        `p_adjusted` (Holm's correction for all the pairs) and `vcov`.
        """
        pairs, names = self._pairs, self._level_names
        return self._fit.sample.make_frame(
            {
                "level": [names[level] for _, level in pairs.indices],
                "reference": [names[reference] for reference, _ in pairs.indices],
                **extract_slope_columns(pairs.gaps, "slope", "se", "low", "high", "p"),
                "p_adjusted": pairs.adjusted_p_values,
                "vcov": np.array(list_vcov_names(pairs.gaps), dtype=str),
            }
        )

    @cached_property
    def _pairs(self) -> LevelPairs:
        if self._printed_pairs is not None:
            return self._printed_pairs
        with self._fit.sample.verify_and_open_job():
            return compute_level_pairs(self._fit, self._display_order)

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict, the attributes, the table, any printed pairs and event summary."""
        values = super().to_dict()
        if self._printed_pairs:
            values["pairs"] = serialize_frame_rows(self.pairs)
        if gap := self.average_post_gap:
            values["pre_event_p"] = to_json_value(self.pre_event_p)
            values["average_post_gap"] = {
                name: to_json_value(getattr(gap, name)) for name in ("slope", "se", "p", "ci")
            }
        return values

    @property
    def p(self) -> float:
        """The p value of the test that all adjusted means are equal, or NaN if undefined."""
        return self._contrasts.joint_test.p

    @property
    def support(self) -> list[float]:
        """The effective number of observations behind the means in each row of `table`."""
        return [float(self._means.effective_row_counts[i]) for i in self._display_order]

    @property
    def pre_event_p(self) -> float | None:
        """The p value of the test that an event study's pre-event gaps are all zero.

        It is NaN if no such gap can be tested, and None if the fit is not an event study.
        """
        return study.pre_event_p if (study := compute_event_study(self._fit)) else None

    @property
    def average_post_gap(self) -> Slope | None:
        """An event study's mean gap after the event, weighted by rows; None for another fit."""
        return study.average_gap if (study := compute_event_study(self._fit)) else None

    def _compute_verdict(self) -> Verdict:
        """Warn if the pre-event gaps of an event study are jointly significant."""
        study = compute_event_study(self._fit)
        if study is None or isnan(study.pre_event_p):
            return build_verdict("no_event_to_test")
        if study.has_pre_event_gap:
            return build_verdict("gap_before_event", p=study.pre_event_p)
        cause = "staggered_adoption" if study.is_staggered else "no_gap_before_event"
        return build_verdict(cause, p=study.pre_event_p)

    @cached_property
    def _level_names(self) -> list[str]:
        return get_level_names(self._fit)

    @cached_property
    def _level_labels(self) -> list[str]:
        return format_x_levels(self._fit)

    @cached_property
    def _display_order(self) -> list[int]:
        return compute_display_order(self._level_names)

    @property
    def _title(self) -> str:
        y_name = self._unit_formatter.subject if has_geometric_means(self._fit) else self._y_name
        return f"How does {y_name} differ by {self._x_name}?"

    @property
    def sentence(self) -> str:
        """The gaps and their joint test, as text. With two levels, the fit's own sentence."""
        return self._sentence

    def _iter_details(self) -> Iterator[Element]:
        """Yield the tables of means, contrasts, ratios and pairs, and the notes."""
        fit = self._fit
        display_order = self._display_order
        means = self._means
        mean_texts = format_number_column(
            to_display_scale(fit, [estimate.slope for estimate in (*means.raw, *means.adjusted)])
        )
        yield build_table_from_columns(
            (self._x_name, (self._level_labels[i] for i in display_order)),
            ("rows", (f"{means.row_counts[i]:,}" for i in display_order)),
            (
                "base mean" if fit.base_covariates else "raw mean",
                (mean_texts[i] for i in display_order),
            ),
            ("adjusted mean", (mean_texts[len(display_order) + i] for i in display_order)),
            (
                self._interval_name,
                (
                    format_interval(*to_display_scale(fit, means.adjusted[i].ci))
                    for i in display_order
                ),
            ),
            is_primary=True,
            note=GEOMETRIC_MEAN_NOTE
            if has_geometric_means(fit)
            else "Means are in percent." * is_binary_column(fit, fit.y_index),
        )
        yield build_contrast_table(fit, self._contrasts)
        # The gaps of a logged y are already relative, and a ratio needs positive means.
        is_positive = means.adjusted[0].ci[0] > 0 and not any(m.slope < 0 for m in means.adjusted)
        has_ratios = is_positive and not (self._unit_formatter.is_relative or get_event_timing(fit))
        if has_ratios and np.isfinite(self._ratios[1:]).any():
            yield build_ratio_table(fit, self._ratios, display_order)
        if self._printed_pairs:
            yield build_pair_table(fit, self._pairs)
        notes = [format_adjustment_note(fit), format_unidentified_note(fit, self._contrasts)]
        yield from map(NoteBlock, filter(None, [*format_warnings(fit), *notes]))

    def _build_workbook_rows(self) -> list[dict[str, Any]]:
        level_labels = (self._level_labels[i] for i in self._display_order)
        return build_workbook_rows(self, self._unit_formatter, self._x_name, level_labels)

    def build_chart(self) -> Chart:
        """Return a chart of each level's means or, for an event study, of the contrasts by time.

        Raise `PartialOutError` if x has too many levels to plot.
        """
        return build_levels_chart(self._fit, self._contrasts, self._means)


def run_levels(fit: FittedModel, all_pairs: bool = False) -> LevelsResult:
    """Compute the means and contrasts of each level of the x of `fit`; see `Fit.levels`.

    Raise `PartialOutError` if x is numeric, or if `fit` does not support this diagnostic.
    """
    _validate_categorical_x(fit)
    contrasts, level_order = (
        compute_level_contrasts(fit),
        compute_display_order(get_level_names(fit)),
    )
    if has_geometric_means(fit):
        ratios = to_display_scale(fit, [(gap.slope, *gap.ci) for gap in contrasts.adjusted]).T
    elif build_unit_formatter(fit).is_relative or fit.y_term.kind == "date":
        ratios = np.full((3, len(level_order)), np.nan)  # The zero of y is arbitrary.
    else:
        ratios = compute_level_ratios(fit)
    is_short = 2 < len(level_order) <= _MAX_PRINTED_PAIR_LEVELS and not get_event_timing(fit)
    pairs = compute_level_pairs(fit, level_order) if all_pairs or is_short else None
    sentence = (format_levels_sentence if level_order[2:] else format_slope_sentence)(fit)
    return LevelsResult(fit, contrasts, compute_level_means(fit), ratios, pairs, sentence)


def build_means_chart(fit: FittedModel) -> Chart:
    """Return the chart of `run_levels(fit)`, without computing the ratios and the pairs."""
    _validate_categorical_x(fit)
    validate_level_count(fit)
    chart = build_levels_chart(fit, compute_level_contrasts(fit), compute_level_means(fit))
    return add_subset_to_chart(format_subset(fit), chart)


def _validate_categorical_x(fit: FittedModel) -> None:
    validate_support("levels", fit)
    if not is_x_categorical(fit):
        x_term = fit.x_term
        suggested_fix = (
            f" If its values are categories, use C({quote_column_name(x_term.label)})."
            if x_term.column_name
            else ""
        )
        raise PartialOutError(
            f"Means by level require a categorical x; {x_term.label} is numeric. "
            f"For means in bins of x, use shape().{suggested_fix}",
            code="categorical_x_required",
        )
