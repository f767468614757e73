"""Columns derived from a stored column, such as `month(date)` and `lower(dept)`.

A derived column is an ordinary grouping, so it can be a control, fixed effect, cluster or color.
"""

from collections.abc import Mapping

lazy import polars as pl

from partialout.column_names import DATE_PART_FUNCTIONS
from partialout.exceptions import PartialOutError

_MONTH_NAMES = (
    "January February March April May June July August September October November December"
)
_WEEKDAY_NAMES = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"

ASCII_BY_FULLWIDTH = frozendict({chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)})
"""The ASCII character for each fullwidth form, which East Asian input methods type."""

DATE_PART_LABELS: Mapping[str, Mapping[float, str]] = frozendict(
    {
        "month": dict(enumerate(_MONTH_NAMES.split(), 1)),
        "weekday": dict(enumerate(_WEEKDAY_NAMES.split(), 1)),
        "quarter": {quarter: f"Q{quarter}" for quarter in range(1, 5)},
    }
)


def compute_derived_column(function_name: str, values: pl.Series) -> pl.Series:
    """Apply the formula function `function_name` to `values`.

    Return integers for a date part, and text for `lower` and `exact`.
    """
    if function_name in DATE_PART_FUNCTIONS:
        return getattr(values.dt, function_name)().cast(int)  # type: ignore[no-any-return]
    text = values.cast(str)
    if function_name == "exact":
        return text
    text = text.str.to_lowercase().str.replace_many(dict(ASCII_BY_FULLWIDTH))
    return text.str.strip_chars().str.strip_suffix(".")


def validate_derivable(function_name: str, name: str, kind: str) -> None:
    """Raise if `function_name` is a date part and column `name`, of type `kind`, is not a date."""
    if function_name in DATE_PART_FUNCTIONS and kind != "date":
        raise PartialOutError(
            f"{function_name}() takes a column of dates, and {name!r} holds none. Convert it to "
            f"dates, or, if it is the {function_name} already, write it within C().",
            column=name,
            code="non_date_column",
        )
