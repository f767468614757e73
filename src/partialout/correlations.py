"""`compute_partial_correlations`, for all pairs of many columns."""

from collections.abc import Hashable
from typing import Any

from partialout.diagnostics.correlations.compute import MAX_CORRELATED_COLUMNS, correlate_columns
from partialout.diagnostics.correlations.result import CorrelationsResult
from partialout.estimation.multiple_testing import Correction
from partialout.execution.threads import enter_job
from partialout.formula.arguments import parse_column_name
from partialout.formula.column_selection import ColumnSelection
from partialout.formula.model_spec import ColumnNames
from partialout.interpretation.notes import format_notes
from partialout.io.file_options import NAArgument
from partialout.sample.data_input import resolve_file_options
from partialout.sample.wide_input import open_wide_source
from partialout.validation import make_parameter_error, validate_choice, validate_number

_CORRECTIONS: tuple[Correction, ...] = ("holm", "fdr")


def compute_partial_correlations(
    data: Any,
    columns: ColumnSelection,
    controls: ColumnNames = None,
    method: str = "pearson",
    *,
    absorb: ColumnNames = None,
    weights: Hashable | None = None,
    cluster: Hashable | None = None,
    where: str | None = None,
    correction: str | None = "holm",
    level: float = 0.95,
    na: NAArgument = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    summary_rows: str = "auto",
) -> CorrelationsResult:
    """Compute the raw and the partial correlation of every pair of `columns`.

    Each pair uses the rows on which it and its controls are complete. The file keywords
    `na`, `sheet`, `encoding`, `decimal` and `summary_rows` are those of `fit`.

    Args:
        data: The input, in any form that `fit` accepts. `columns` are read into memory.
        columns: The columns to correlate: names, or patterns such as `re.compile("^item")`.
        controls: The columns to control for. Text and categorical columns are dummy-coded. By
            default each pair is adjusted for the other `columns`; `[]` adjusts for none.
        method: `"pearson"`, or `"spearman"` to rank the columns and the numeric controls first.
        absorb: The columns whose groups each get an intercept (fixed effects).
        weights: The column of analytic weights.
        cluster: The column whose groups are the independent units, for intervals and p values.
        where: A condition that selects rows, such as `'year > 2003'`.
        correction: The correction in `p_adjusted`: `"holm"`, `"fdr"` (Benjamini-Hochberg) or None.
        level: The confidence level of the intervals, between 0 and 1.
    """
    options = resolve_file_options(data, locals())
    method = validate_choice("method", method, ("pearson", "spearman"))
    level = validate_number("level", level, 0, 1, inclusive=False)
    valid_correction = (
        None if correction is None else validate_choice("correction", correction, _CORRECTIONS)
    )
    cluster_name = None if cluster is None else parse_column_name(cluster, "cluster")
    with enter_job():
        source, spec = open_wide_source(
            data, columns, options,
            controls=controls, absorb=absorb, weights=weights, cluster=cluster_name, where=where,
        )  # fmt: skip
        names = [outcome.value for outcome in spec.outcomes]
        if not 2 <= len(names) <= MAX_CORRELATED_COLUMNS:
            raise make_parameter_error("columns", f"2 to {MAX_CORRELATED_COLUMNS:,} columns", names)
        pairs, notes = correlate_columns(
            source,
            spec,
            uses_ranks=method == "spearman",
            adjusts_for_others=controls is None,
            level=level,
        )
    control_names = [term.label for term in spec.terms]
    control_names += [effect.label for effect in spec.fixed_effects]
    if controls is None and len(names) > 2:
        control_names.append("the other column" + "s" * (len(names) > 3))
    return CorrelationsResult(
        names, method, valid_correction, level, pairs, control_names, cluster_name,
        format_notes(notes), source.frame_library,
    )  # fmt: skip
