"""Templates of the notes on the rows and terms of the estimation sample."""

from collections.abc import Callable, Sequence
from typing import Any

from partialout.column_names import quote_column_name
from partialout.sample.label_validation import format_label_conflicts
from partialout.sample.messages import format_dropped_rows


def _format_rows_dropped(**values: Any) -> str:
    return f"Dropped {format_dropped_rows(**values)}."


def _format_similar_labels(column: str, conflicts: Sequence[Sequence[str]]) -> str:
    return (
        f"{format_label_conflicts(column, conflicts)} They count as different groups; if they are "
        f"one, write lower({quote_column_name(column)})."
    )


def _format_values_as_text(column: str, value_type: str, level_count: int) -> str:
    return (
        f"{column} holds {value_type} as text, so it counts as {level_count:,} categories. "
        f"For {'a trend' if value_type == 'dates' else 'a quantity'}, convert it to {value_type}."
    )


def _format_single_unit_strata(column: str, stratum_count: int) -> str:
    subject = "1 stratum" if stratum_count == 1 else f"{stratum_count:,} strata"
    return (
        f"In {subject} of {column} there is only one sampling unit. It is compared with the mean "
        "of all units, which tends to overstate the standard error. To avoid that, merge such a "
        "stratum with a similar one."
    )


TEMPLATES: frozendict[str, str | Callable[..., str]] = frozendict(
    rows_dropped=_format_rows_dropped,
    rows_filtered="Only the rows where {condition} are used.",
    single_unit_strata=_format_single_unit_strata,
    similar_labels=_format_similar_labels,
    values_as_text=_format_values_as_text,
    lag_period="For lag(), one period of {time} is {period}.",
    integer_weights=(
        "The weights {column!r} are whole numbers. If each says how many observations its row "
        "stands for, give them as counts instead, or the standard error will be wrong."
    ),
    control_absorbed=(
        "{term} has {level_count:,} levels, so it was absorbed rather than expanded into dummies. "
        "The answer is the same."
    ),
    binary_outcome="{term} is 1 for {level!r} and 0 for {reference!r}.",
    constant_control="The control {term} was dropped: it is constant in the rows used.",
    date_as_trend="{term} is a date, so it enters as a linear trend, in days.",
)
