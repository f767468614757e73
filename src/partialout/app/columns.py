"""The columns that the form offers: those of the preview, and the parts of its dates."""

from collections.abc import Mapping, Sequence

from partialout import Preview
from partialout.toolkit.columns import DATE_PART_FUNCTIONS, list_levels

_MIN_ROWS_PER_LEVEL = 10


def find_zero_padded_columns(preview: Preview) -> set[str]:
    """Return the names of the columns in `preview` that hold zero-padded codes, such as 01234.

    Such a column can be read only if it is declared categorical.
    """
    return {
        column.name
        for column in preview.columns
        if column.kind in ("groups", "text") and column.problem and not column.problem.mends
    }


def list_date_part_levels(preview: Preview, name: str) -> dict[str, list[str]]:
    """Return the levels of each part of the date column `name`, by the part's function."""
    return {part: list_levels(preview, f"{part}({name})") for part in DATE_PART_FUNCTIONS}


def select_default_date_terms(
    levels_by_part: Mapping[str, Sequence[str]], date_count: int, row_count: int
) -> list[str]:
    """Return the terms that control for a column of `date_count` distinct dates by default.

    They are those of the year, month and weekday that vary, since a trend alone leaves in seasons
    and weekends. The weekday requires several dates in a month. The result is the trend if
    `row_count` is below `_MIN_ROWS_PER_LEVEL` for each level of those parts.
    """
    counts = {part: len(levels_by_part[part]) for part in ("year", "month", "weekday")}
    if date_count <= counts["year"] * counts["month"]:
        del counts["weekday"]
    parts = [part for part, level_count in counts.items() if level_count > 1]
    has_enough_rows = row_count >= _MIN_ROWS_PER_LEVEL * sum(counts[part] for part in parts)
    return parts if parts and has_enough_rows else ["trend"]
