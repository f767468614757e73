"""Parsers for numbers, booleans and dates in their common text formats.

Each parses a series of stripped strings in one format, and returns null where a cell does not
match.
"""

from typing import Literal

import polars as pl

type ValueFormat = Literal["point", "comma", "boolean", "day first", "month first"]

CURRENCY_PATTERN = r"(?:US|[ACR])?\p{Sc}|USD|EUR|GBP|CHF|JPY|CAD|AUD|kr\.?|zł|Kč"
BOOLEAN_LITERALS = frozendict(
    {
        **dict.fromkeys(["true", "wahr", "vrai", "verdadero"], True),
        **dict.fromkeys(["false", "falsch", "faux", "falso"], False),
    }
)

_MONTH_PATTERN = (
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(?:uary|ruary|ch|il|ust|tember|ober|ember|e|y|t)?"
)
_DATE_HINT_PATTERN = r"(?i)\d[-/.]\d+[-/.]\d|^\d{4}-\d\d$|" + rf"{_MONTH_PATTERN}\W*\d"
_TIME_PATTERN = (
    r"[t\s,]+(?<hour>\d\d?):(?<minute>[0-5]\d)(?::(?<second>[0-5]\d(?:\.\d+)?))?\s*(?<meridiem>[ap]m)?"
    r"\s*(?:z|utc|gmt|(?<sign>[+-])(?<offset_hour>\d\d):?(?<offset_minute>\d\d)?)?$"
)


def parse_values(text: pl.Series, value_format: ValueFormat) -> pl.Series:
    """Parse `text` in `value_format` as Float64, Boolean or Datetime, with null where it fails."""
    if value_format == "boolean":
        return text.str.to_lowercase().replace_strict(
            BOOLEAN_LITERALS, default=None, return_dtype=pl.Boolean
        )
    if value_format in ("point", "comma"):
        return _parse_numbers(text, value_format == "comma")
    return _parse_datetimes(text, value_format == "day first")


def _parse_numbers(text: pl.Series, decimal_comma: bool) -> pl.Series:
    """Parse `text` as Float64, using the slower formatted parser only where a plain cast fails."""
    normalized_text = text.str.replace_many([",", "."], [".", ","]) if decimal_comma else text
    values = normalized_text.cast(pl.Float64, strict=False)
    if values.null_count() == text.null_count():
        return values
    formatted_indices = (values.is_null() & text.str.contains("[0-9０-９]")).arg_true()
    if formatted_indices.is_empty():
        return values
    return values.scatter(
        formatted_indices, _parse_formatted_numbers(normalized_text.gather(formatted_indices))
    )


def _parse_formatted_numbers(text: pl.Series) -> pl.Series:
    """Parse decimal-point numbers that have currency symbols, percent signs or digit grouping."""
    # The sign may precede or follow the currency. Parentheses mean a negative amount, and so does
    # a trailing minus, except after a bare integer, which may be an age band such as 25-.
    unit_pattern = rf"\s*(?:{CURRENCY_PATTERN}|%|٪)\s*"
    grouped_digits_pattern = (
        r"[1-9][0-9]{0,2}(?:[,\s'’][0-9]{3})+|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"
    )
    number_pattern = rf"^[+-]?(?:{grouped_digits_pattern}|[0-9]*)(?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?$"
    unitless_text = (
        text.str.replace_many(list("−–－０１２３４５６７８９．％"), list("---0123456789.%"))
        .str.replace(rf"^([-+(]?){unit_pattern}", "${1}")
        .str.replace(rf"{unit_pattern}(\)?)$", "${1}")
        .str.replace(r"^\((.*)\)$|^(.*[.,][0-9]+)-$", "-${1}${2}")
        .str.replace(r"^([+-])\s+", "${1}")
    )
    plain_text = unitless_text.str.replace_all(r"[,\s'’]", "").set(
        ~unitless_text.str.contains(number_pattern), None
    )
    return plain_text.cast(pl.Float64, strict=False)


def _parse_datetimes(text: pl.Series, day_first: bool) -> pl.Series:
    """Parse `text` as dates with an optional time of day, and return Datetime values or null.

    If `day_first` is true, 03/04/2020 is 3 April; otherwise it is March 4. A time with a UTC offset
    is converted to UTC.
    """
    if not text.str.contains(_DATE_HINT_PATTERN).any():
        return pl.Series(text.name, [], pl.Datetime("us")).extend_constant(None, len(text))
    distinct_texts = text.drop_nulls().unique()
    lowercase_texts = distinct_texts.str.to_lowercase()
    dates = _parse_dates(lowercase_texts.str.replace(_TIME_PATTERN, ""), day_first)
    datetimes = dates.cast(pl.Datetime("us")) + _parse_time_of_day(lowercase_texts)
    return text.replace_strict(
        distinct_texts, datetimes, default=None, return_dtype=pl.Datetime("us")
    )


def _parse_dates(text: pl.Series, day_first: bool) -> pl.Series:
    """Parse lowercase `text` without a time of day as Date, trying each supported date format."""
    # Dates with dots or a month name have one conventional order, so `day_first` is unused there.
    day_month_format = "%d-%m" if day_first else "%m-%d"
    formats_by_pattern = {
        r"\d{4}-\d\d?-\d\d?": "%Y-%m-%d",
        r"\d{4}\.\d\d?\.\d\d?": "%Y.%m.%d",
        r"\d\d?\.\d\d?\.\d{4}": "%d.%m.%Y",
        r"\d\d\.\d\d\.\d\d": "%d.%m.%y",
        r"\d\d?-\d\d?-\d{4}": f"{day_month_format}-%Y",
        r"\d\d?-\d\d?-\d\d": f"{day_month_format}-%y",
        r"\d\d?-[a-z]{3}-\d{4}": "%d-%b-%Y",
        r"\d\d?-[a-z]{3}-\d\d": "%d-%b-%y",
        r"\d{4}-[a-z]{3}-\d\d?": "%Y-%b-%d",
    }
    normalized_text = (
        text.str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]*\s+", "")
        .str.replace(r"(\d)(st|nd|rd|th)\b", "${1}")
        .str.replace(rf"\.?\s*{_MONTH_PATTERN}\.?", "-${1}-")
        .str.replace_all(r"[-/,\s]+", "-")
        .str.strip_prefix("-")
        .str.replace(r"^([a-z]{3})-(\d\d?)-", "${2}-${1}-")
        .str.replace(r"^[a-z]{3}-\d{4}$", "01-${0}")
        .str.replace(r"^\d{4}-\d\d$", "${0}-01")
    )
    date_text = pl.col("day")
    parse_attempts = (
        pl.when(date_text.str.contains(f"^{pattern}$"))
        .then(date_text)
        .str.to_date(date_format, strict=False)
        for pattern, date_format in formats_by_pattern.items()
    )
    return normalized_text.to_frame("day").select(pl.coalesce(parse_attempts)).to_series()


def _parse_time_of_day(text: pl.Series) -> pl.Series:
    """Return the time since midnight as a Duration, in UTC if the cell has an offset.

    The result is 0 for a cell without a time, and null if the hour exceeds 24.
    """

    def parse_group(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64, strict=False).fill_null(0)

    is_pm = (pl.col("meridiem") == "pm").cast(pl.Float64)
    hour = (parse_group("hour") % 12 + 12 * is_pm).fill_null(parse_group("hour"))
    offset_sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    minutes = (
        60 * hour
        + parse_group("minute")
        - offset_sign * (60 * parse_group("offset_hour") + parse_group("offset_minute"))
    )
    microseconds = ((60 * minutes + parse_group("second")) * 1e6).round().cast(pl.Int64)
    duration = pl.when(parse_group("hour") <= 24).then(microseconds.cast(pl.Duration("us")))
    return text.str.extract_groups(_TIME_PATTERN).struct.unnest().select(duration).to_series()
