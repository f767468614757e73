"""The regression table of many slopes, with an outcome in each column."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from math import isnan

from partialout.diagnostics.slopes.compute import PairSlopes
from partialout.diagnostics.slopes.formatting import PairNames
from partialout.diagnostics.specifications.journal_table import TableStyle
from partialout.estimation.slope import Slope
from partialout.interpretation.labels import (
    capitalize_label,
    format_display_name,
    list_retained_covariates,
)
from partialout.interpretation.subset import format_subset, format_subset_note
from partialout.rendering import numbers
from partialout.rendering.documents import Document, Printable, Table, TableSection
from partialout.text_formatting import join_sentences

MAX_TABLE_OUTCOMES = 6
"""The number of outcomes that fit across a page."""


@dataclass(frozen=True, repr=False, eq=False)
class JournalTable(Printable):
    """Regression tables in journal layout, which print and export like any result."""

    _tables: Sequence[Table]

    def build_document(self) -> Document:
        return Document("", self._tables)


def build_journal_tables(
    slopes: PairSlopes,
    names: PairNames,
    y_indices: Iterable[int],
    style: TableStyle,
    correction_name: str | None,
) -> list[Table]:
    """Return a table for every `MAX_TABLE_OUTCOMES` of `y_indices`. Stars follow `p_adjusted`."""
    model, x_count = names.model, slopes.n.shape[1]
    note = join_sentences(
        format_subset_note(format_subset(model)),
        "Each slope is from its own regression. Standard errors are in parentheses.",
        correction_name and f"Corrected p values are after {correction_name}.",
        numbers.SIGNIFICANCE_STARS_NOTE * style.has_stars,
        "Stars use the corrected p values." if style.has_stars and correction_name else "",
    )
    row_labels = ["", "", "Corrected p" if correction_name else "p"]
    footer_labels = ["Outcome mean", "N", "Standard errors"]
    shared_rows = [
        (format_display_name(model, covariate) + " effects" * bool(covariate.fixed_effects), "Yes")
        for covariate in list_retained_covariates(model)
    ]
    if weight_column := model.sample.spec.weight_column:
        shared_rows.append(("Weights", format_display_name(model, weight_column)))

    def format_cells(y: int, x: int) -> list[str]:
        slope = Slope(slopes.slope[y, x], slopes.se[y, x], slopes.df[y, x], names.settings.level)
        if isnan(slope.slope):
            return [numbers.MISSING_VALUE_TEXT, *[""] * 5]
        format_value, p = style.make_number_formatter([slope]), slopes.p_adjusted[y, x]
        return [
            format_value(slope.slope) + numbers.format_significance_stars(p) * style.has_stars,
            f"({format_value(slope.se)})",
            numbers.format_p_value(p),
            numbers.format_number(slopes.y_mean[y, x], 3, trim_zeros=False)
            if style.digits is None
            else format_value(slopes.y_mean[y, x]),
            f"{slopes.n[y, x]:,}",
            capitalize_label(names.format_estimator(slopes.estimator[y, x])),
        ]

    def build_table(batch: Sequence[int]) -> Table:
        rows_by_x = [
            list(zip([names.format_x(x), *row_labels[1:], *footer_labels],
                     *(format_cells(y, x) for y in batch), strict=True))
            for x in range(x_count)
        ]  # fmt: skip
        # A footer row that differs between the x goes under each of them instead.
        footer = [row for row in rows_by_x[0][3:] if all(row in rows for rows in rows_by_x)]
        body: list[Sequence[str] | TableSection] = []
        for rows in rows_by_x:
            body += [TableSection()] * bool(body) + [row for row in rows if row not in footer]
        body += [TableSection("Controls")] * bool(shared_rows)
        body += [[label, *[cell] * len(batch)] for label, cell in shared_rows]
        return Table(
            ["", *map(names.format_y, batch)], body, "l" + "c" * len(batch), footer, note=note
        )

    return list(map(build_table, batched(y_indices, MAX_TABLE_OUTCOMES, strict=False)))
