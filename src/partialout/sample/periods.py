"""Time columns: ordering of periods, detection of their spacing, and lagged variables."""

import re
from datetime import UTC, date, datetime, tzinfo

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import CodeArray, FloatArray, IntArray
from partialout.formula.expressions import evaluate_expression, parse_lag_periods
from partialout.formula.model_spec import ModelSpec
from partialout.formula.parser import FormulaNode
from partialout.records import record
from partialout.sample.row_filter import InvalidRowError, RowFilter
from partialout.sources import objects
from partialout.sources.base import Chunk, ColumnRequest, DataSource
from partialout.text_formatting import format_count, parse_year_range

_QUARTER_PATTERN = re.compile(r"(\d{4})[-_: ]?q([1-4])|q([1-4])[-_: /]?(\d{4})", re.IGNORECASE)
_MONTH_PATTERN = re.compile(r"(\d{4})(?:[-/]|[-_: ]?m)(0?[1-9]|1[0-2])", re.IGNORECASE)
_MIN_DAYS_PER_MONTH = 25
"""The minimum gap between monthly dates, allowing for a month's last working day."""
_SPACING_TOLERANCE = 0.05
_UNIT_BY_PERIODS_PER_YEAR = frozendict({2: "half-year", 3: "term", 4: "quarter"})


@record()
class LagTransform:
    """A lagged variable, precomputed for every input row."""

    values: FloatArray
    period_label: str | None
    """The period length as text, such as "3 months". None if it is 1 without a unit."""

    def __call__(self, chunk: Chunk) -> FloatArray:
        return self.values.take(chunk.row_indices)


def rank_periods(source: DataSource, name: str, group_counts: FloatArray) -> CodeArray:
    """Return the zero-based time rank of each code of column `name`.

    Only codes with nonzero `group_counts` are ranked; the others get 0.
    """
    used_codes = np.flatnonzero(group_counts)
    times, _ = decode_times(source, name, used_codes)
    rank_by_code = np.zeros(len(group_counts), np.uint32)
    rank_by_code[used_codes] = np.unique(times, return_inverse=True)[1]
    return rank_by_code


def decode_times(source: DataSource, name: str, codes: IntArray) -> tuple[FloatArray, bool]:
    """Return the numeric time of each of `codes` of column `name`, and whether the times are dates.

    Dates are returned as days since 1970, and text labels are parsed with `_parse_time`. If the
    labels are neither numbers nor dates, an ordered category uses its codes as times, and any other
    column raises `PartialOutError`.
    """
    levels, kind = source.get_levels((name,)), source.get_column_kind(name)
    if source.has_numeric_values(name) and (
        full_chunk := source.get_full_chunk(ColumnRequest((name,), ((name,),)))
    ):
        time_by_code = np.empty(levels.level_count + 1)
        time_by_code[full_chunk.group_codes[name,]] = full_chunk.numeric_columns[name]
        return time_by_code[codes], kind == "date"
    level_values = objects.convert_to_builtin_types(levels.get_values(codes))
    start_years = [isinstance(value, str) and parse_year_range(value) for value in level_values]
    if all(start_years):
        return np.array(start_years, np.float64), False
    level_values = [
        _parse_time(value) if isinstance(value, str) else value for value in level_values
    ]
    if (value_kind := objects.infer_column_kind(level_values)) in ("number", "date"):
        return objects.convert_to_floats(level_values), value_kind == "date"
    if kind == "category" and levels.is_ordered:
        return codes.astype(np.float64), False
    example_value = (
        next(value for value in level_values if isinstance(value, str))
        if value_kind
        else level_values[0]
    )
    raise PartialOutError(
        f"The time {name!r} holds text such as {example_value!r}, whose order is not known. Give "
        "numbers, dates, periods written like 2020Q1 or 2020-01, or an ordered category.",
        column=name,
        code="unordered_time",
    )


def _parse_time(text: str) -> object:
    """Parse `text` as a quarter, month, integer or ISO date. Return it unchanged on failure."""
    if match := _QUARTER_PATTERN.fullmatch(text):
        return date(int(match[1] or match[4]) or 1, 3 * int(match[2] or match[3]) - 2, 1)
    if match := _MONTH_PATTERN.fullmatch(text):
        return date(int(match[1]) or 1, int(match[2]), 1)
    try:
        return int(text) if text.isdecimal() else datetime.fromisoformat(text)
    except ValueError:
        return text


def compute_period_offsets(
    source: DataSource, name: str, times: FloatArray, is_date: bool
) -> tuple[IntArray | None, str | None]:
    """Infer the period length of the sorted, distinct `times`, and return (offsets, period label).

    Each offset is the number of periods since the first time. For integers and whole days, the
    period is the greatest common divisor of the gaps, in the unit from `_to_calendar_units` or
    `_count_coded_periods`. Otherwise it is the smallest gap. The result is (None, None) if a gap is
    not close to a multiple of it, or if the times are period codes of an unknown calendar.

    The label is the period length as text, such as "3 months". It is None for a period of 1 without
    a unit, or for fewer than two times.
    """
    if len(times) < 2:
        return np.zeros(len(times), np.intp), None
    unit = "day" if is_date else None
    if is_date:
        times = _to_local_days(times, source.get_column(name).time_zone)
    period_codes = None if is_date else _split_period_codes(times)
    if period_codes or (np.array_equal(times, np.rint(times)) and np.abs(times).max() < 2**53):
        unit_counts, unit = (
            _count_coded_periods(*period_codes)
            if period_codes
            else _to_calendar_units(times.astype(np.int64), is_date)
        )
        if unit_counts is None:
            return None, None
        step = int(np.gcd.reduce(np.diff(unit_counts)))
        period_label = format_count(step, unit) if unit else None if step == 1 else f"{step:,}"
        return (unit_counts - unit_counts[0]) // step, period_label
    gaps = np.diff(times)
    gap_ratios = gaps / gaps.min() if gaps.min() > 0 else gaps + 0.5
    if (
        np.abs(gap_ratios - np.rint(gap_ratios)).max() > _SPACING_TOLERANCE
        or gap_ratios.sum() > 2**31
    ):
        return None, None
    period_label = f"{gaps.min() * 24:.4g} h" if unit else f"{gaps.min():.4g}"
    return np.append(0, np.rint(gap_ratios).cumsum()).astype(np.intp), period_label


def _to_local_days(times: FloatArray, zone: tzinfo | None) -> FloatArray:
    """Convert `times` (days since 1970) to integer day numbers in the time zone `zone`.

    Return `times` unchanged unless they fall on distinct days at the same time of day, up to
    daylight saving.
    """
    day_offsets = np.rint(times - times[0])
    if (
        np.abs(times - times[0] - day_offsets).max() > _SPACING_TOLERANCE
        or not np.diff(day_offsets).all()
    ):
        return times
    utc_offset = (
        zone and datetime.fromtimestamp(times[0] * 86_400, UTC).astimezone(zone).utcoffset()
    )
    first_local_day = times[0] + (utc_offset.total_seconds() / 86_400 if utc_offset else 0)
    return np.asarray(day_offsets + np.floor(first_local_day + 1e-6))


def _split_period_codes(times: FloatArray) -> tuple[IntArray, IntArray, int] | None:
    """Split sorted codes such as 20181, 2018.12 or 202053 into a year and a period within it.

    Return (years, periods, number of digits of the period), or None unless the times are such
    codes. They are if the years are from 1800 to 2200, and the numbers jump at each new year by
    more than within any year, or else fit the months 01 to 12 or all the quarters 1 to 4.
    """
    for digit_count, scale in ((1, 1), (2, 1), (3, 1), (1, 10), (2, 100)):
        base, scaled_times = 10**digit_count, times * scale
        is_in_range = 1800 * base < scaled_times[0] and scaled_times[-1] < 2201 * base
        # The tolerance covers the rounding of 2018.12 in single precision.
        if not is_in_range or np.abs(scaled_times - np.rint(scaled_times)).max() > 1e-4 * scale:
            continue
        codes = np.rint(scaled_times).astype(np.int64)
        years, periods = np.divmod(codes, base)
        gaps, is_new_year = np.diff(codes), np.diff(years) > 0
        has_jumps = (
            0 < is_new_year.sum() < len(gaps)
            and gaps[is_new_year].min() > gaps[~is_new_year].max()
            and (np.diff(periods)[is_new_year] < 0).any()
        )
        is_calendar = periods.max() <= 12 if base == 100 else set(periods.tolist()) == {1, 2, 3, 4}
        if periods.min() > 0 and (has_jumps or is_calendar):
            return years, periods, digit_count
    return None


def _count_coded_periods(
    years: IntArray, periods: IntArray, digit_count: int
) -> tuple[IntArray | None, str | None]:
    """Return the `periods` of `years` as consecutive counts of a unit, and the unit's name.

    A year of weeks has 53 only if that week occurs. Return (None, None) if the periods do not show
    how many a year has, as with 201801 to 201804, which may be months or quarters.
    """
    last_period = int(periods.max())
    is_complete = len(np.unique(periods)) == last_period
    if digit_count == 1 and (last_period == 4 or (last_period in (2, 3) and is_complete)):
        return last_period * years + periods, _UNIT_BY_PERIODS_PER_YEAR[last_period]
    may_be_other_unit = is_complete and 1 < last_period < 12 and years[0] < years[-1]
    if digit_count == 2 and last_period <= 12 and not may_be_other_unit:
        return 12 * years + periods, "month"
    if digit_count == 2 and last_period in (52, 53):
        return 52 * years + years[periods == 53].searchsorted(years) + periods, "week"
    return None, None


def _to_calendar_units(times: IntArray, is_date: bool) -> tuple[IntArray, str | None]:
    """Return the sorted `times` as counts of an inferred calendar unit, and the unit's name.

    The unit is "month", "working day" or "day". If `is_date` is true, `times` are days since 1970.
    Otherwise they are matched against the format YYYYMMDD. Other integers are returned unchanged,
    with the unit None.
    """
    if not is_date:
        if not 1800_01_01 <= times[0] <= times[-1] <= 2200_12_31:
            return times, None
        try:
            dates = [
                date(number // 10_000, number // 100 % 100, number % 100)
                for number in times.tolist()
            ]
        except ValueError:
            return times, None
        times = np.array(dates, "datetime64[D]").astype(np.int64)
    days = times.astype("datetime64[D]")
    gaps, months = np.diff(times), days.astype("datetime64[M]").astype(np.int64)
    if gaps.min() >= _MIN_DAYS_PER_MONTH and np.diff(months).min() > 0 and (gaps != 28).any():
        return months, "month"
    weekday_mask = (
        np.bincount((times + 3) % 7, minlength=7) > 0
    )  # From Monday: 1970 began on a Thursday.
    if times[-1] - times[0] < _MIN_DAYS_PER_MONTH or weekday_mask.sum() < 5:
        # There are too few dates to infer a working week other than Monday to Friday.
        weekday_mask = np.arange(7) < 5
    if gaps.min() == 1 and not weekday_mask.all() and np.is_busday(days, weekday_mask).all():
        return np.busday_count(days[0], days, weekday_mask), "working day"
    return times, "day"


def fit_lag_transform(
    source: DataSource,
    spec: ModelSpec,
    request: ColumnRequest,
    row_filter: RowFilter,
    call: FormulaNode,
) -> LagTransform:
    """Return a `LagTransform` with the value of the `lag()` expression `call` for every input row.

    A row's value comes from the row of the same panel unit that is the requested number of periods
    earlier, or is NaN if there is no such row. That row need not be in the sample. If a (unit,
    time) pair is duplicated, `row_filter.selections` are applied in turn until the pairs are
    unique.

    Raises:
        PartialOutError: If `spec` has no time column, `source` is streamed, the times are not
            evenly spaced, or no row has a lagged value.
        InvalidRowError: If a pair is still duplicated among the selected rows.
    """
    if spec.time_column is None:
        raise PartialOutError(
            f"{call.label} needs the order of the rows. Name the time with time= (--time) and, in "
            "a panel, the units with panel= (--panel).",
            code="time_required",
        )
    if (full_chunk := source.get_full_chunk(request)) is None:
        raise PartialOutError(
            f"{call.label} cannot be computed on streamed data. Load the data into memory, or add "
            "the lag to it as a column.",
            code="streaming_not_supported",
        )
    levels = source.get_levels((spec.time_column,))
    used_codes = np.flatnonzero(levels.row_counts)
    times, is_date = decode_times(source, spec.time_column, used_codes)
    times, time_indices = np.unique(times, return_inverse=True)
    period_offsets, period_label = compute_period_offsets(source, spec.time_column, times, is_date)
    if period_offsets is None:
        raise PartialOutError(
            f"The times in {spec.time_column!r} are not evenly spaced, so {call.label} has no "
            "period to go back by. Give dates, or a column that numbers the periods consecutively.",
            code="irregular_time",
        )
    offset_by_code = np.full(levels.level_count + 1, -1)
    offset_by_code[used_codes] = period_offsets[time_indices]
    sort_keys = offset_by_code.take(full_chunk.group_codes[spec.time_column,])
    is_usable, lag_periods = sort_keys >= 0, parse_lag_periods(call)
    if spec.panel_column is not None:
        unit_codes = full_chunk.group_codes[key := source.parse_group_key(spec.panel_column)]
        is_usable &= unit_codes < source.get_levels(key).level_count
        sort_keys += unit_codes.astype(np.int64) * (
            int(offset_by_code.max()) + abs(lag_periods) + 1
        )
    for selection in (None, *row_filter.selections):
        is_usable = is_usable if selection is None else is_usable & selection(full_chunk)
        row_indices = np.flatnonzero(is_usable)
        row_indices = row_indices[np.argsort(sort_keys[row_indices], kind="stable")]
        sorted_keys = sort_keys[row_indices]
        if not (is_duplicate := np.diff(sorted_keys) == 0).any():
            break
    else:
        raise _make_duplicate_time_error(spec, call, int(row_indices[is_duplicate.argmax() + 1]))
    lagged_indices = np.minimum(
        sorted_keys.searchsorted(sorted_keys - lag_periods), len(row_indices) - 1
    )
    has_lag = sorted_keys[lagged_indices] == sorted_keys - lag_periods
    lagged_values = np.full(full_chunk.row_count, np.nan)
    if len(row_indices) and not has_lag.any():
        raise PartialOutError(
            f"{call.label} has no value in any row: one period of {spec.time_column} is "
            f"{period_label or 1}, and no two "
            f"rows{' of one ' + spec.panel_column if spec.panel_column else ''} are "
            f"{format_count(abs(lag_periods), 'period')} apart. Give as time a column that "
            "numbers the periods.",
            code="empty_lag",
        )
    lagged_values[row_indices[has_lag]] = evaluate_expression(
        call.children[0], full_chunk, row_filter.fitted_transforms
    )[row_indices[lagged_indices[has_lag]]]
    return LagTransform(lagged_values, period_label)


def _make_duplicate_time_error(
    spec: ModelSpec, call: FormulaNode, row_index: int
) -> InvalidRowError:
    """Create the error for the row at `row_index`, which repeats an earlier unit and time."""
    if spec.panel_column is None:
        key_label = spec.time_column
        suggested_fix = "If the data is a panel, name its units with panel= (--panel)."
    else:
        key_label = f"{spec.panel_column} and {spec.time_column}"
        suggested_fix = "Keep one row for each unit and time."
    prefix = f"{call.label} needs one row for each {key_label}, but an earlier row has the same as "
    return InvalidRowError(row_index, prefix, f". {suggested_fix}")
