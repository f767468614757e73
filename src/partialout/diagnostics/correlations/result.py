"""The result of `compute_partial_correlations`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from partialout.diagnostics.base import build_table_from_columns
from partialout.diagnostics.correlations.compute import PairStatistics
from partialout.diagnostics.correlations.plot import build_correlation_chart
from partialout.estimation.multiple_testing import CORRECTION_NAMES, Correction, adjust_p_values
from partialout.execution.blocks import FloatArray
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Document, NoteBlock, Paragraph, Table
from partialout.rendering.numbers import format_number, format_p_value, format_percent
from partialout.rendering.plottable import Plottable
from partialout.sources.base import FrameLibrary, make_frame
from partialout.text_formatting import format_count, format_list, lowercase_first_letter

_MAX_PRINTED_PAIRS = 30


@dataclass(frozen=True, repr=False, eq=False)
class CorrelationsResult(Plottable):
    """The result of `compute_partial_correlations`: the correlations of all pairs of columns."""

    _json_keys = ("sentence", "columns", "method", "correction", "level", "notes")

    columns: Sequence[str]
    """The names of the correlated columns, in the order given."""
    method: str
    """The kind of correlation: "pearson" or "spearman"."""
    correction: Correction | None
    """The multiple-testing correction in `p_adjusted`."""
    level: float
    """The confidence level of each interval."""
    _pairs: PairStatistics
    _control_names: Sequence[str]
    """The controls and absorbed effects, as items of a sentence's list."""
    _cluster_name: str | None
    _data_notes: Sequence[str]
    _frame_library: FrameLibrary

    @property
    def table(self) -> Any:
        """A frame with a row for each pair of columns.

        The columns are `x`, `y`, `n`, the raw correlation `raw_r`, the partial correlation `r` with
        its interval `low` to `high`, `p`, and the corrected `p_adjusted`.
        """
        x_names, y_names = self._pair_names
        columns = {"x": x_names, "y": y_names, **vars(self._pairs), "p_adjusted": self._adjusted_p}
        return make_frame(self._frame_library, columns)

    @property
    def matrix(self) -> Any:
        """The partial correlations as a square frame, whose rows follow the order of `columns`."""
        matrix = self._build_matrix(self._pairs.r)
        columns = dict(zip(self.columns, matrix, strict=True))
        return make_frame(self._frame_library, columns, self.columns)

    @property
    def sentence(self) -> str:
        """The strongest partial correlation, and how many are clearly different from zero."""
        pairs, (x_names, y_names) = self._pairs, self._pair_names
        if np.isnan(pairs.r).all():
            return f"{self._adjustment_text}, no pair has a correlation."
        index = int(np.nanargmax(np.abs(pairs.r)))
        pair_text = f"{x_names[index]} and {y_names[index]}"
        values_text = f"{_format_r(pairs.r[index])} (raw: {_format_r(pairs.raw_r[index])})"
        if len(pairs.r) == 1:
            return f"{self._adjustment_text}, the correlation of {pair_text} is {values_text}."
        text = (
            f"{self._adjustment_text}, the strongest correlation is that of {pair_text}: "
            f"{values_text}."
        )
        if test_count := int(np.count_nonzero(~np.isnan(pairs.p))):
            clear_count = np.count_nonzero(self._adjusted_p < 1 - self.level)
            correction_text = (
                f"after {CORRECTION_NAMES[self.correction]}"
                if self.correction
                else "with no correction for multiple tests"
            )
            text += (
                f" Of {format_count(test_count, 'pair')}, {clear_count:,} "
                f"{'differs' if clear_count == 1 else 'differ'} from zero at the "
                f"{format_percent(1 - self.level)} level {correction_text}."
            )
        return text

    @property
    def notes(self) -> list[str]:
        """The messages on dropped rows, undefined correlations and the tests' assumptions."""
        pairs, notes = self._pairs, list(self._data_notes)
        if pairs.n.min() < pairs.n.max():
            notes.append(
                f"Each pair uses its own complete rows, "
                f"from {pairs.n.min():,} to {pairs.n.max():,}."
            )
        if (is_undefined := np.isnan(pairs.r)).any():
            x_name, y_name = (names[int(is_undefined.argmax())] for names in self._pair_names)
            notes.append(
                f"There is no partial correlation for "
                f"{format_count(int(is_undefined.sum()), 'pair')}"
                f", starting with {x_name} and {y_name}: a column is constant or determined by the "
                "controls, or the rows are too few."
            )
        notes.append(
            "The intervals and p values assume independent rows with constant variance."
            if self._cluster_name is None
            else f"The intervals and p values are from a jackknife over {self._cluster_name}, "
            "which needs at least 3 clusters."
        )
        return notes

    def build_document(self) -> Document:
        """Return the sentence, the pairs (the strongest, if they are many) and the notes."""
        title = f"Partial {'rank ' * (self.method == 'spearman')}correlations"
        return Document(
            title, [Paragraph(self.sentence), self._build_table(), *map(NoteBlock, self.notes)]
        )

    def build_chart(self) -> Chart:
        """Return heat maps of the raw and the adjusted correlations."""
        return build_correlation_chart(
            self.columns,
            self._build_matrix(self._pairs.raw_r),
            self._build_matrix(self._pairs.r),
            "Spearman's correlation" if self.method == "spearman" else "Correlation",
            f"Second panel: {lowercase_first_letter(self._adjustment_text)}. "
            "Each pair has the same rows in both panels.",
        )

    def _build_table(self) -> Table:
        pairs, (x_names, y_names) = self._pairs, self._pair_names
        rows, note = np.arange(len(pairs.r)), ""
        if len(rows) > _MAX_PRINTED_PAIRS:
            note = (
                f"These are the {_MAX_PRINTED_PAIRS} strongest of {len(rows):,} pairs. "
                "The JSON and Excel exports and .table have them all."
            )
            rows = np.argsort(-np.abs(pairs.r), kind="stable")[:_MAX_PRINTED_PAIRS]
        intervals = (
            "n/a" if np.isnan(low) else f"[{_format_r(low)}, {_format_r(high)}]"
            for low, high in zip(pairs.low[rows], pairs.high[rows], strict=True)
        )
        return build_table_from_columns(
            ("x", (x_names[row] for row in rows)),
            ("y", (y_names[row] for row in rows)),
            ("n", (f"{n:,}" for n in pairs.n[rows])),
            ("raw r", map(_format_r, pairs.raw_r[rows])),
            ("partial r", map(_format_r, pairs.r[rows])),
            (f"{format_percent(self.level)} interval", intervals),
            ("p", map(format_p_value, pairs.p[rows])),
            ("corrected p", map(format_p_value, self._adjusted_p[rows])),
            align="llrrrrrr",
            note=note,
        )

    @property
    def _adjustment_text(self) -> str:
        names = self._control_names
        return f"Adjusted for {format_list(names)}" if names else "With no controls"

    @cached_property
    def _adjusted_p(self) -> FloatArray:
        return adjust_p_values(self._pairs.p, self.correction)

    @cached_property
    def _pair_names(self) -> list[list[str]]:
        """The first and the second column name of every pair."""
        names = np.array(self.columns, object)
        return [names[indices].tolist() for indices in np.triu_indices(len(names), 1)]

    def _build_matrix(self, pair_values: FloatArray) -> FloatArray:
        """Return the symmetric matrix of `pair_values`, with 1 on the diagonal."""
        matrix = np.eye(len(self.columns))
        rows, columns = np.triu_indices(len(matrix), 1)
        matrix[rows, columns] = matrix[columns, rows] = pair_values
        return matrix


def _format_r(r: float) -> str:
    return format_number(r) if np.isnan(r) else f"{r:z.3f}"
