"""Notes and errors about dropped rows, empty samples and out-of-range values."""

from collections.abc import Iterator, Mapping

from partialout.exceptions import PartialOutError
from partialout.formula.model_spec import ModelSpec
from partialout.notes import Note
from partialout.sample.row_filter import DROP_REASONS, DropCounts, DropReason
from partialout.text_formatting import format_count, format_list

MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-140, 1e150
"""The range of magnitudes whose sums of squares neither underflow nor overflow."""

_DROP_REASON_TEMPLATES: frozendict[DropReason, str] = frozendict(
    {
        "missing": "for a missing value in {}",
        "infinite": "for an infinite value in {}",
        "zero_weight": "for a zero weight in {}",
        "excluded": "on request",
        "singleton": "as the only one left in a group of {} (singletons)",
    }
)


def iter_dropped_row_notes(drop_counts: DropCounts) -> Iterator[Note]:
    """Yield a "rows_dropped" note for each reason with a nonzero count in `drop_counts`."""
    for reason in DROP_REASONS:
        if row_count := drop_counts[reason, None]:
            dropped_counts_by_column = frozendict(
                (column, dropped_count)
                for (column_reason, column), dropped_count in drop_counts.items()
                if column_reason == reason and column and dropped_count
            )
            yield Note(
                "rows_dropped",
                reason=reason,
                row_count=row_count,
                column_counts=dropped_counts_by_column,
            )


def format_dropped_rows(
    reason: DropReason, row_count: int, column_counts: Mapping[str, int]
) -> str:
    """Return a phrase such as "3 rows for a missing value in y (2) or z (1)"."""
    column_labels = sorted(column_counts)
    if len(column_labels) > 1:
        column_labels = [f"{column} ({column_counts[column]:,})" for column in column_labels]
    cause = _DROP_REASON_TEMPLATES[reason].format(format_list(column_labels, conjunction="or"))
    return f"{format_count(row_count, 'row')} {cause}"


def make_empty_sample_error(spec: ModelSpec, drop_counts: DropCounts) -> PartialOutError:
    """Create the error for a sample with no rows, naming the causes in `drop_counts`."""
    if not any(drop_counts.values()):
        if spec.where_condition is not None:
            return PartialOutError(
                f"No row has {spec.where_condition.label}. Widen that condition.",
                code="no_matching_rows",
            )
        return PartialOutError(
            f"No rows are left: the counts {spec.count_column!r} are all zero.",
            code="no_rows_left",
        )
    suggested_fix = "Fill in those values, or omit the column from the model."
    if drop_counts["singleton", None]:
        suggested_fix = (
            "A group with one row says nothing about the slope: absorb a coarser grouping."
        )
    phrases = (format_dropped_rows(**note.values) for note in iter_dropped_row_notes(drop_counts))
    return PartialOutError(
        f"No rows are left: dropped {format_list(phrases)}. {suggested_fix}", code="no_rows_left"
    )


def make_magnitude_error(name: str) -> PartialOutError:
    """Create the error for a variable `name` whose squares underflow or overflow."""
    return PartialOutError(
        f"The values of {name} are too large or too small to square: keep within about "
        f"{MIN_MAGNITUDE:g} to {MAX_MAGNITUDE:g}. Rescale them.",
        code="values_out_of_range",
    )
