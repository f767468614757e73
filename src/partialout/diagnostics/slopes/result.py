"""The result of `fit_slopes`."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from partialout.column_names import find_column_index
from partialout.diagnostics.base import build_table_from_columns
from partialout.diagnostics.slopes import plot
from partialout.diagnostics.slopes.compute import PairSlopes, SlopeCorrection, compute_pair_slopes
from partialout.diagnostics.slopes.formatting import NO_SLOPE_TEXT, REASON_TEXT, PairNames
from partialout.diagnostics.slopes.journal_table import (
    MAX_TABLE_OUTCOMES,
    JournalTable,
    build_journal_tables,
)
from partialout.diagnostics.slopes.permutation import Resampling
from partialout.diagnostics.specifications.journal_table import TableStyle
from partialout.estimation.multiple_testing import CORRECTION_NAMES
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray, IntArray
from partialout.execution.threads import enter_job
from partialout.formula.column_selection import ColumnSelection, select_columns
from partialout.interpretation import subset
from partialout.interpretation.labels import format_covariate_list
from partialout.interpretation.notes import format_notes
from partialout.rendering import charts
from partialout.rendering.documents import Document, NoteBlock, Paragraph, Table
from partialout.rendering.numbers import (
    format_interval,
    format_number,
    format_p_value,
    format_percent,
)
from partialout.rendering.plottable import Plottable
from partialout.sample.pair_input import ColumnSet
from partialout.sources.base import make_frame
from partialout.text_formatting import format_count, format_list, join_sentences
from partialout.validation import make_parameter_error, validate_choice

_MAX_LISTED_PAIRS = 40
_MAX_JOURNAL_SLOPES = 1_000
_TABLE_STATISTICS = (
    "n", "raw_slope", "slope", "se", "low", "high", "p", "p_adjusted", "partial_correlation",
)  # fmt: skip


@dataclass(frozen=True, repr=False, eq=False)
class SlopesResult(Plottable):
    """The result of `fit_slopes`: the raw and adjusted slope of each outcome on each x.

    `result[y, x]` returns that pair's `Fit`. For a matrix, the key is the column's index.
    """

    _json_keys = ("sentence", "correction", "level", "clear_count", "raw_clear_count", "notes")

    _names: PairNames
    _slopes: PairSlopes
    _correction: SlopeCorrection
    _fit_pair: Callable[[int, int], Any]

    def __getitem__(self, key: tuple[Hashable, Hashable]) -> Any:
        """Return the `Fit` of the pair `key`: two names, or for a matrix the column's index."""
        if not (isinstance(key, tuple) and len(key) == 2):
            raise make_parameter_error("The key", "a pair, as in result[y, x]", key)
        pairs = self._names.pairs
        return self._fit_pair(_find_column(pairs.y, key[0]), _find_column(pairs.x, key[1]))

    @property
    def correction(self) -> str | None:
        """The correction in `p_adjusted`."""
        return "permutation" if isinstance(self._correction, Resampling) else self._correction

    @property
    def level(self) -> float:
        """The confidence level of each interval."""
        return self._names.settings.level

    @property
    def table(self) -> Any:
        """A frame with a row for each pair, in the order of `y` and then of `x`.

        The columns are `y`, `x`, `n`, `raw_slope`, `slope`, `se`, the interval `low` to `high`,
        `p`, the corrected `p_adjusted`, `partial_correlation`, `standardized_slope`, `vcov`, and
        the `reason` for any missing value.
        """
        pairs, slopes = self._names.pairs, self._slopes
        columns = {
            "y": [name for name in pairs.y.names for _ in pairs.x.names],
            "x": list(pairs.x.names) * len(pairs.y.names),
            **{name: getattr(slopes, name).flatten() for name in _TABLE_STATISTICS},
            "standardized_slope": (slopes.slope * slopes.sd_ratio).ravel(),
            "vcov": [item.name if item else "" for item in slopes.estimator.flat],
            "reason": [REASON_TEXT[code] if code else "" for code in slopes.reason.flat],
        }
        return make_frame(pairs.source.frame_library, columns)

    @property
    def clear_count(self) -> int:
        """The number of adjusted slopes whose `p_adjusted` is below 1 − `level`."""
        return int(self._is_clear.sum())

    @property
    def raw_clear_count(self) -> int:
        """The same number for the raw slopes of those pairs. The first use tests them."""
        return int(self._is_raw_clear.sum())

    @property
    def sentence(self) -> str:
        """How many slopes are clearly different from zero, before and after adjusting."""
        names, pairs = self._names, self._names.pairs
        y_text = (
            names.format_y(0) if len(pairs.y.names) == 1 else f"{len(pairs.y.names):,} outcomes"
        )
        x_text = names.format_x(0) if len(pairs.x.names) == 1 else f"{len(pairs.x.names):,} columns"
        total_count, count = self._slopes.p.size, self.clear_count
        test_count = int(np.count_nonzero(~np.isnan(self._slopes.p)))
        if not test_count:
            return f"No slope of {y_text} on {x_text} can be tested."
        scope = f"Of the {format_count(total_count, 'slope')} of {y_text} on {x_text}, "
        scope += f"{test_count:,} can be tested. Of those, " * (test_count < total_count)
        controls = format_covariate_list(names.model)
        text = f"{scope}{count:,} {'is' if count == 1 else 'are'} clearly different from zero"
        if controls:
            raw_count, shared_count = (
                self.raw_clear_count,
                int(self._is_raw_clear[self._is_clear].sum()),
            )
            is_same = 0 < shared_count == count == raw_count
            text += (
                f" after adjusting for {controls}, and {'the same ' * is_same}{raw_count:,} before"
            )
            text += f" ({shared_count:,} in common)" * bool(count and raw_count and not is_same)
        return join_sentences(
            subset.add_subset_to_sentence(self._subset, f"{text}."), self._test_text
        )

    @property
    def notes(self) -> list[str]:
        """The messages on dropped rows, undefined slopes and the standard errors."""
        return list(self._iter_notes())

    def build_journal_table(
        self, y: ColumnSelection = None, *, stars: bool = False, digits: int | None = None
    ) -> JournalTable:
        """Return a regression table with a column for each outcome, or for those that `y` selects.

        `stars` marks the corrected p values, and `digits` is the number of decimal places. Every
        six outcomes make one table.
        """
        columns = self._names.pairs.y
        names = columns.names if y is None else select_columns(y, "y", lambda: columns.names, ())
        if not 0 < len(names) * self._slopes.n.shape[1] <= _MAX_JOURNAL_SLOPES:
            raise PartialOutError(
                f"A journal table holds 1 to {_MAX_JOURNAL_SLOPES:,} slopes; got "
                f"{len(names) * self._slopes.n.shape[1]:,}. Select fewer outcomes or x.",
                code="design_too_wide",
            )
        indices = [_find_column(columns, name) for name in names]
        style = TableStyle(stars, digits=digits)
        return JournalTable(
            build_journal_tables(self._slopes, self._names, indices, style, self._correction_name)
        )

    def build_document(self) -> Document:
        """Return the sentence, the pairs (those with the smallest p, if many) and the notes."""
        document = Document(
            "Slopes", [Paragraph(self.sentence), self._build_table(), *map(NoteBlock, self.notes)]
        )
        return subset.add_subset_to_document(self._subset, document)

    def build_chart(self, kind: str | None = None) -> charts.Chart:
        """Return the plot `kind`: by default a forest of few pairs, or else both scatter plots."""
        slopes, is_clear, format_names = self._slopes, self._is_clear, self._names.format_pairs
        if kind is not None:
            validate_choice("kind", kind, ("forest", "compare", "volcano"))
        if np.isnan(slopes.slope).all():
            raise PartialOutError(
                "No pair has a slope to plot. The column reason of .table gives the causes.",
                code="no_rows_left",
            )
        controls = format_covariate_list(self._names.model)
        caption = join_sentences(
            "Slopes are in standard deviations of y for one of x"
            + (controls and f", adjusted for {controls}")
            + ".",
            self._test_text,
        )
        if kind == "forest" or (kind is None and is_clear.size <= _MAX_LISTED_PAIRS):
            indices, selection_text = self._select_listed_pairs()
            panels = [plot.build_slope_forest(slopes, is_clear, indices, format_names)]
            interval_text = f"Bars are {format_percent(self.level)} intervals, each for one slope."
            caption = join_sentences(caption, interval_text, selection_text)
        else:
            builders = {"compare": plot.build_comparison_panel, "volcano": plot.build_volcano_panel}
            kinds = [kind] if kind else list(builders)[not controls :]
            panels = [builders[name](slopes, is_clear, format_names) for name in kinds]
            caption += " On the dashed line, adjusting changes nothing." * ("compare" in kinds)
        x_names = self._names.pairs.x.names
        title = f"Slopes on {self._names.format_x(0)}" if len(x_names) == 1 else "Slopes"
        if len(self._names.pairs.y.names) == 1 < len(x_names):
            title = f"Slopes of {self._names.format_y(0)}"
        chart = charts.Chart(panels, title=title, caption=caption)
        return subset.add_subset_to_chart(self._subset, chart)

    def plot(self, ax: Any = None, *, kind: str | None = None, **text_overrides: Any) -> Figure:
        """Draw the slopes on a new pyplot figure, or on `ax`, and return the Figure.

        `kind` is "forest", "compare" or "volcano". The default is a forest plot for few pairs, and
        otherwise both of the others. `text_overrides` are `title`, `x_label`, `y_label` and
        `caption`.
        """
        if ax is not None and kind is None and self._slopes.p.size > _MAX_LISTED_PAIRS:
            kind = "volcano"
        return charts.plot_chart(self.build_chart(kind).with_text_overrides(**text_overrides), ax)

    def save_plot(
        self, path: str | os.PathLike[str], *, kind: str | None = None, **text_overrides: Any
    ) -> None:
        """Write the chart of `plot` to `path` as .png, .svg, .pdf, or .html with tooltips.

        `kind` and `text_overrides` are those of `plot`.
        """
        charts.validate_chart_path(path)
        charts.save_chart(self.build_chart(kind).with_text_overrides(**text_overrides), path)

    def _get_export_tables(self, document: Document) -> list[Table]:
        """Return the tables of `document`, after the journal table if that fits on one page."""
        fits_page = max(self._slopes.n.shape) <= MAX_TABLE_OUTCOMES
        journal_tables = self.build_journal_table().build_document().tables if fits_page else []
        return [*journal_tables, *document.tables]

    def _select_listed_pairs(self) -> tuple[IntArray, str]:
        """Return the flat indices of the pairs to list, and a sentence if those are not all."""
        p = self._slopes.p.ravel()
        if len(p) <= _MAX_LISTED_PAIRS:
            return np.arange(len(p)), ""
        return (
            np.argsort(p, kind="stable")[:_MAX_LISTED_PAIRS],
            f"These are the {_MAX_LISTED_PAIRS} of {len(p):,} slopes with the smallest p values.",
        )

    def _build_table(self) -> Table:
        (indices, note), slopes = self._select_listed_pairs(), self._slopes
        y_count, x_count = slopes.n.shape

        def format_values(format_value: Callable[..., str], *columns: Any) -> Iterator[str]:
            return map(format_value, *(column.ravel()[indices] for column in columns), strict=True)

        name_header = "y" if x_count == 1 else "x" if y_count == 1 else "y on x"
        columns = [
            (name_header, self._names.format_pairs(indices)),
            ("n", format_values("{:,}".format, slopes.n)),
            ("raw slope", format_values(format_number, slopes.raw_slope)),
            ("slope", format_values(format_number, slopes.slope)),
            (
                f"{format_percent(self.level)} interval",
                format_values(format_interval, slopes.low, slopes.high),
            ),
            ("p", format_values(format_p_value, slopes.p)),
            ("corrected p", format_values(format_p_value, slopes.p_adjusted)),
        ]
        return build_table_from_columns(
            *columns[: None if self._correction else -1],
            note=note and f"{note} The JSON and Excel exports and .table have them all.",
        )

    def _iter_notes(self) -> Iterator[str]:
        names, slopes, correction = self._names, self._slopes, self._correction
        yield from format_notes(names.iter_data_notes())
        row_counts = slopes.n[~np.isnan(slopes.slope)]
        if len(row_counts) and row_counts.min() < row_counts.max():
            yield (
                f"Each pair uses its own complete rows, from {row_counts.min():,} to "
                f"{row_counts.max():,}."
            )
        for code in filter(None, dict.fromkeys(slopes.reason.flat)):
            indices = np.flatnonzero(slopes.reason == code)
            pair_names = names.format_pairs(indices[:3])
            pair_names += [f"{len(indices) - 3:,} more"] * (len(indices) > 3)
            missing = "slope" if code in NO_SLOPE_TEXT else "standard error"
            yield f"There is no {missing} for {format_list(pair_names)}: {REASON_TEXT[code]}."
        counts = names.count_estimators(slopes.estimator[~np.isnan(slopes.se)]).most_common()
        if len(counts) == 1:
            yield f"Standard errors are {counts[0][0]}."
        elif counts:
            counts_text = format_list(f"{name} for {count:,}" for name, count in counts)
            yield f"Each slope has the standard error of its single fit: {counts_text}."
        if (slopes.tail_p > slopes.p).any():
            yield (
                "A correction depends on very small p values, so it starts from standard errors "
                "with a stricter allowance for unequal variances and influential clusters. To "
                "correct the column p as it is, name the standard error with vcov."
            )
        if isinstance(correction, Resampling):
            unit = "whole clusters" if names.pairs.sample.spec.cluster_columns else "the rows"
            method = f"random sign flips of {unit}" if correction.flips_signs else "permutations"
            min_p_text = format_number(1 / (correction.count + 1), 2)
            yield (
                f"The correction uses {correction.count:,} {method}, on the residuals from the "
                f"controls, so no corrected p is below {min_p_text}."
            )

    @property
    def _correction_name(self) -> str | None:
        if isinstance(self._correction, Resampling):
            return "the max-t permutation correction"
        return self._correction and CORRECTION_NAMES[self._correction]

    @property
    def _test_text(self) -> str:
        name = self._correction_name
        correction = f"after {name}" if name else "with no correction for multiple tests"
        return f"Clear means p < {format_number(1 - self.level)} {correction}."

    @cached_property
    def _subset(self) -> str:
        return subset.format_subset(self._names.model)

    @property
    def _is_clear(self) -> BoolArray:
        return self._slopes.p_adjusted < round(1 - self.level, 12)

    @cached_property
    def _is_raw_clear(self) -> BoolArray:
        """Whether each raw slope is clear, among the pairs whose adjusted slope is tested."""
        names, slopes = self._names, self._slopes
        with enter_job():
            raw = compute_pair_slopes(names.pairs, names.settings, self._correction, slopes)
        # A matrix is not copied, so the user may have edited it since.
        if (np.abs(raw.slope - slopes.raw_slope) * slopes.sd_ratio > 1e-6).any():
            raise PartialOutError(
                "The matrix was changed after fit_slopes. Fit it again, or fit a copy if you need "
                "to go on editing it.",
                code="data_changed",
            )
        return raw.p_adjusted < round(1 - self.level, 12)


def _find_column(columns: ColumnSet, key: Hashable) -> int:
    """Return the index in `columns` of `key`: a name or, in a matrix, an index."""
    names: Sequence[str] = columns.names
    if not columns.is_in_data and str(key).isdigit() and str(key) not in names:
        key = int(str(key))
    if not columns.is_in_data and isinstance(key, Integral) and 0 <= int(key) < len(names):
        return int(key)
    return find_column_index(str(key), names)
