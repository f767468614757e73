"""The descriptive statistics by group, as a printed table and as a data frame."""

from itertools import groupby, islice
from typing import Any

import numpy as np

from partialout.diagnostics.balance.descriptives import GroupDescriptives, VariableSummary
from partialout.diagnostics.balance.formatting import format_side_names
from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.labels import (
    format_display_name,
    format_level_names,
    format_x_levels,
    get_label_and_unit,
    get_level_names,
)
from partialout.rendering.documents import Table
from partialout.rendering.numbers import append_unit, format_number
from partialout.text_formatting import join_sentences

_MAX_PRINTED_LEVELS = 6
_MAX_PRINTED_VARIABLES = 40


def build_descriptive_frame(fit: FittedModel, descriptives: GroupDescriptives) -> Any:
    """Return the frame of `BalanceResult.descriptives`."""
    levels, summaries = get_level_names(fit), descriptives.summaries

    def stack_field(name: str) -> Any:
        return np.ravel([getattr(summary, name)[:-1] for summary in summaries])

    return fit.sample.make_frame(
        {
            "variable": [summary.column for summary in summaries for _ in levels],
            "category": [summary.category for summary in summaries for _ in levels],
            "level": levels * len(summaries),
            "n": np.tile(descriptives.row_counts[:-1], len(summaries)).astype(np.intp),
            "mean": stack_field("means"),
            "sd": stack_field("sds"),
            "missing": stack_field("missing_counts").astype(np.intp),
        }
    )


def build_descriptive_table(fit: FittedModel, descriptives: GroupDescriptives) -> Table:
    """Return the table with a column for each level of x and for all rows.

    Above `_MAX_PRINTED_LEVELS` levels, it has only the two contrasted ones.
    """
    level_names = format_x_levels(fit)
    if 2 < len(level_names) <= _MAX_PRINTED_LEVELS:
        indices = [*range(len(level_names)), -1]
    else:
        level_names = format_side_names(fit)[::-1]
        indices = [0, fit.sample.roles.contrast_index + 1, -1]
    rows = [["rows", *(f"{count:,.0f}" for count in descriptives.row_counts[indices])]]
    variables = groupby(descriptives.summaries, lambda summary: summary.column)
    for column, summaries in islice(variables, _MAX_PRINTED_VARIABLES):
        name = format_display_name(fit, column)
        for summary in summaries:
            label = append_unit(name, get_label_and_unit(fit, column)[1])
            if summary.category is not None:
                label = f"{name}: {format_level_names(fit, column, [summary.category])[0]}"
            rows.append([label, *(_format_cell(summary, index) for index in indices)])
        if summary.missing_counts[-1]:
            counts = summary.missing_counts[indices]
            rows.append([f"{name}: missing", *(f"{count:,.0f}" for count in counts)])
    is_abridged = next(variables, None) or len(indices) < len(descriptives.row_counts)
    note = join_sentences(
        "Cells are mean (standard deviation) or count (share), in the rows used.",
        "All but the counts are weighted." * (fit.sample.spec.weight_column is not None),
        "Rows with a missing value are not among them."
        * any(summary.missing_counts[-1] for summary in descriptives.summaries),
        ".descriptives has every level and variable." * bool(is_abridged),
    )
    return Table(["", *level_names, "all"], rows, note=note, is_primary=True)


def _format_cell(summary: VariableSummary, index: int) -> str:
    """Return the cell of `summary` for the level at `index`, with the same decimals in each."""
    mean, sd, overall_sd = summary.means[index], summary.sds[index], summary.sds[-1]
    if summary.kind == "share":
        return f"{summary.counts[index]:,.0f} ({mean:z.1%})"
    if summary.kind == "date" and np.isfinite(mean):
        return f"{np.datetime64(round(mean), 'D')} ({format_number(sd, 3)} days)"
    if not (1e-4 < overall_sd < 1e9 and np.isfinite(sd)):
        return f"{format_number(mean)} ({format_number(sd, 3)})"
    decimal_places = max(2 - int(np.floor(np.log10(overall_sd) + 1e-9)), 0)
    return f"{mean:z,.{decimal_places}f} ({sd:,.{decimal_places}f})"
