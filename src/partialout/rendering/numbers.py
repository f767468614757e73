"""Formatting of numbers for display, with a few significant digits at any scale.

Negative numbers use the ASCII hyphen, so that they can be pasted into other programs. Typeset
output converts it to the Unicode minus sign with `typeset_minus_signs`.
"""

import math
import re
from collections.abc import Iterable

MISSING_VALUE_TEXT = "n/a"
SIGNIFICANCE_STARS_NOTE = "* p < 0.1, ** p < 0.05, *** p < 0.01."

# Outside this range a number would be mostly zeros, so it is written with an exponent.
_MIN_FIXED_POINT_MAGNITUDE = 1e-4
_MAX_FIXED_POINT_MAGNITUDE = 1e12
_LEADING_MINUS_PATTERN = re.compile(r"(?<![\w.])-(?=[\d.∞])|(?<=\de)-(?=\d)")


def format_number(
    value: float, digits: int = 4, *, trim_zeros: bool = True, signed: bool = False
) -> str:
    """Format `value` to `digits` significant digits: "0.1999", "2", "12,346", "1.5e-8".

    In fixed notation, digits before the decimal point are never rounded away. Zero is "0", NaN is
    "n/a" and infinity is "∞". `trim_zeros=False` keeps trailing zeros ("0.1500"), and `signed`
    prefixes a positive number with "+".
    """
    value = float(value)
    if math.isnan(value):
        return MISSING_VALUE_TEXT
    if value == 0:
        return "0"
    sign = "-" if value < 0 else "+" if signed else ""
    if math.isinf(value):
        return f"{sign}∞"
    scientific_text = f"{abs(value):.{digits - 1}e}"
    mantissa, _, exponent = scientific_text.partition("e")
    if _MIN_FIXED_POINT_MAGNITUDE <= float(scientific_text) < _MAX_FIXED_POINT_MAGNITUDE:
        mantissa, suffix = f"{abs(value):,.{max(digits - 1 - int(exponent), 0)}f}", ""
    else:
        suffix = f"e{int(exponent)}"
    if trim_zeros and "." in mantissa:
        mantissa = mantissa.rstrip("0").rstrip(".")
    return f"{sign}{mantissa}{suffix}"


def format_number_column(values: Iterable[float], digits: int = 4) -> list[str]:
    """Format `values` with a common number of decimals.

    The largest magnitude gets `digits` significant digits, and trailing zeros that all values share
    are removed. Outside the range of fixed notation, each value is formatted separately.
    """
    float_values = [float(value) for value in values]
    max_magnitude = max((abs(value) for value in float_values if math.isfinite(value)), default=0.0)
    if not _MIN_FIXED_POINT_MAGNITUDE <= max_magnitude < _MAX_FIXED_POINT_MAGNITUDE:
        return [format_number(value, digits) for value in float_values]
    max_decimals = max(digits - 1 - math.floor(math.log10(max_magnitude)), 0)
    number_texts = [
        f"{value:z,.{max_decimals}f}" if math.isfinite(value) else format_number(value)
        for value in float_values
    ]
    required_decimal_count = max(len(text.partition(".")[2].rstrip("0")) for text in number_texts)
    return [
        text.removesuffix("0" * (max_decimals - required_decimal_count)).removesuffix(".")
        for text in number_texts
    ]


def format_p_value(p: float, *, with_prefix: bool = False) -> str:
    """Format `p` as "0.032" or "<0.001"; if `with_prefix`, as "p = 0.032" or "p < 0.001".

    NaN is "n/a". A value below 0.05 that would round up to 0.050 is shown with four decimals, so
    that it still reads as below 0.05.
    """
    if p < 0.001:
        return "p < 0.001" if with_prefix else "<0.001"
    text = MISSING_VALUE_TEXT if math.isnan(p) else f"{p:.3f}"
    if text == "0.050" and p < 0.05:  # Rounding must not cross the 0.05 threshold.
        text = f"{min(p, 0.0499):.4f}"
    return f"p = {text}" if with_prefix else text


def format_significance_stars(p: float) -> str:
    """Return zero to three stars for the p-value `p`, as `SIGNIFICANCE_STARS_NOTE` defines."""
    return "*" * sum(p < level for level in (0.1, 0.05, 0.01))


def format_percent(share: float, digits: int = 3) -> str:
    """Format the fraction `share` as a percentage, such as "29.4%", or "n/a" for NaN.

    The percentage has `digits` significant digits. A tiny positive share is "<0.01%", and a share
    that would round up to 100% is written like ">99.9%". A share within 1e-12 of 0 or 1 is treated
    as exactly 0 or 1.
    """
    if math.isnan(share):
        return MISSING_VALUE_TEXT
    if 1e-12 < share < 1e-4:
        return "<0.01%"
    text = format_number(100 * share if abs(share) > 1e-12 else 0, digits)
    if text == "100" and share < 1 - 1e-12:
        return f">{format_number(100 - 10 ** (2 - digits), digits)}%"
    return f"{text}%"


def format_interval(low: float, high: float, digits: int = 4) -> str:
    """Format an interval as "[0.1655, 0.2343]", or "n/a" if a bound is NaN.

    More than `digits` digits are used if needed to distinguish `low` from `high`.
    """
    if math.isnan(low) or math.isnan(high):
        return MISSING_VALUE_TEXT
    low_text, high_text = format_number(low, digits), format_number(high, digits)
    if digits < 15 and low != high and low_text == high_text:
        return format_interval(low, high, digits + 1)
    return f"[{low_text}, {high_text}]"


def append_unit(name: str, unit: str | None) -> str:
    """Return "name (unit)", or `name` alone if `unit` is None or empty.

    If `name` already ends in a parenthesized phrase, return "name, unit".
    """
    if not unit:
        return name
    return f"{name}, {unit}" if " (" in name and name.endswith(")") else f"{name} ({unit})"


def typeset_minus_signs(text: str) -> str:
    """Replace the hyphen of each negative number or exponent in `text` with a minus sign."""
    return _LEADING_MINUS_PATTERN.sub("−", text)
