"""Collection of `TypeEvidence`, the counts and example cells that determine a text column's type.

Evidence is collected for each block of rows, and merged across blocks.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from partialout.column_names import ColumnUse
from partialout.io.text_column import (
    MAX_SHORT_COLUMN_ROWS,
    Cell,
    TextColumn,
    find_first_decimal,
    includes_default_markers,
)
from partialout.io.value_parsers import (
    CURRENCY_PATTERN,
)
from partialout.text_formatting import parse_year_range

MAX_EXACT_INTEGER = 2**53
_MAX_EXAMPLE_VALUES = 10
_TWO_LETTER_CODE_PATTERN = "^[A-Z]{2}$"


@dataclass(frozen=True)
class TypeEvidence:
    """A column's cell counts by type, and the first cells that determine its format.

    Evidence from consecutive blocks merges with `+`.
    """

    filled_count: int = 0
    number_count: int = 0
    date_count: int = 0
    boolean_count: int = 0
    first_cells: Mapping[str, Cell] = field(default_factory=dict)
    """The first cell with each property, such as "padded" or "not comma" (fails that format)."""
    # The key is "" for a number without a unit.
    first_cell_by_unit: Mapping[str, Cell] = field(default_factory=dict)
    example_numbers: frozenset[float] = frozenset()
    example_words: frozenset[str] = frozenset()
    year_range_count: int = 0
    """The number of cells that span two consecutive years, such as 2004-05."""

    def __add__(self, other: TypeEvidence) -> TypeEvidence:
        """Merge with `other`, the evidence of later rows, keeping the earliest cells."""
        return TypeEvidence(
            self.filled_count + other.filled_count,
            self.number_count + other.number_count,
            self.date_count + other.date_count,
            self.boolean_count + other.boolean_count,
            {**other.first_cells, **self.first_cells},
            {**other.first_cell_by_unit, **self.first_cell_by_unit},
            frozenset(sorted(self.example_numbers | other.example_numbers)[:_MAX_EXAMPLE_VALUES]),
            frozenset(sorted(self.example_words | other.example_words)[:_MAX_EXAMPLE_VALUES]),
            self.year_range_count + other.year_range_count,
        )

    @property
    def has_only_year_ranges(self) -> bool:
        """Whether the column is of school or fiscal years, although some may parse as months."""
        return 0 < self.year_range_count == self.filled_count

    @property
    def is_mostly_numbers(self) -> bool:
        """Whether numbers are over half of the non-missing cells, or most distinct values.

        The second test requires at least 10 distinct numbers and at most 3 distinct other strings.
        It covers a numeric column in which a marker such as "n.a." fills most cells.
        """
        has_mostly_numeric_values = (
            len(self.example_numbers) >= _MAX_EXAMPLE_VALUES and len(self.example_words) <= 3
        )
        return 2 * self.number_count > self.filled_count or has_mostly_numeric_values


def collect_type_evidence(cells: TextColumn, use: ColumnUse) -> TypeEvidence:
    """Return the `TypeEvidence` of `cells`: counts by type, and the first cell with each property.

    If `use` is "label", formatted numbers, dates and booleans are not parsed, because only the
    distinction between integer and text labels is needed.
    """
    cells = cells.distinct_texts or cells
    text, filled_count = cells.text, cells.count_parsed_rows(cells.text)
    first_filled_cell = (
        cells.get_cell(0) if filled_count and text[0] else cells.find_first_cell(text.is_not_null())
    )
    if first_filled_cell and cells.plain_numbers is not None:
        return _collect_plain_number_evidence(cells, cells.plain_numbers, first_filled_cell, use)
    first_cells = {"not integer": first_filled_cell}
    if includes_default_markers(cells.na) and "NA" not in (cells.na or ()):
        is_code = first_filled_cell and re.fullmatch(
            _TWO_LETTER_CODE_PATTERN, first_filled_cell.text
        )
        first_cells["not code"] = (
            cells.find_first_cell(~text.str.contains(_TWO_LETTER_CODE_PATTERN))
            if is_code
            else first_filled_cell
        )
        if not first_cells["not code"]:
            first_cells["NA"] = cells.find_first_cell(cells.raw_text.str.strip_chars() == "NA")
    if cells.has_only_words:
        first_cells |= {
            f"not {type_name}": first_filled_cell
            for type_name in ("point", "comma", "number", "boolean", "date")
        }
        return TypeEvidence(
            filled_count,
            first_cells=_drop_absent_cells(first_cells),
            example_words=_collect_example_values(text),
        )
    evidence = TypeEvidence(filled_count, first_cells=_drop_absent_cells(first_cells))
    return (
        evidence
        if use == "label" or not filled_count
        else evidence + _collect_number_evidence(cells)
    )


def make_decimal_evidence(cell: Cell) -> TypeEvidence:
    """Return the evidence of one `cell` that is a nonzero number with an unambiguous point."""
    properties = ("not code", "number", "bare integer", "not integer", "not comma", "fraction")
    return TypeEvidence(1, 1, 0, 0, dict.fromkeys(properties, cell), {"": cell})


def _collect_plain_number_evidence(
    cells: TextColumn, values: pl.Series, first_filled_cell: Cell, use: ColumnUse
) -> TypeEvidence:
    """Return the evidence of `cells` that all cast directly to the numeric `values`."""
    text, filled_count = cells.text, cells.count_parsed_rows(values)
    first_cells: dict[str, Cell | None] = {
        "not code": first_filled_cell,
        "number": first_filled_cell,
        "bare integer": first_filled_cell,
    }
    if values.dtype == pl.Float64:
        decimal_cell = cells.get_cell(find_first_decimal(text) or 0)
        first_cells |= dict.fromkeys(("not integer", "not comma", "fraction"), decimal_cell)
    elif use == "label":
        # Signs and leading zeros sort before "1". Without them, casting to integers keeps distinct
        # labels distinct.
        first_cells["not integer"] = cells.find_first_cell((text < "1") & (text != "0"))
    else:
        first_cells["padded"] = cells.find_first_cell((text > "0") & (text < "1"))
        if max(-values[values.arg_min() or 0], values[values.arg_max() or 0]) > MAX_EXACT_INTEGER:
            is_exact = values.is_between(-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER)
            first_cells["long"] = cells.find_first_cell(~is_exact)
    nonzero_cell = first_filled_cell if values[0] else cells.find_first_cell(values != 0)
    unit_cells = _drop_absent_cells({"": nonzero_cell})
    return TypeEvidence(
        filled_count,
        filled_count,
        0,
        0,
        _drop_absent_cells(first_cells),
        unit_cells,
        _collect_example_values(values),
    )


def _collect_number_evidence(cells: TextColumn) -> TypeEvidence:
    """Return the evidence of parsing `cells` as numbers and, if any fail, as dates and booleans."""
    text, point_values = cells.text, cells.parse_as("point")
    non_point_cell = cells.find_unparsable_cell("point")
    # One failing cell excludes the decimal comma, and the first rows usually have one.
    early_non_comma_cell = (
        cells.take_first_rows(50).find_unparsable_cell("comma")
        if not non_point_cell and len(text) > MAX_SHORT_COLUMN_ROWS
        else None
    )
    comma_values = point_values if early_non_comma_cell else cells.parse_as("comma")
    parsed_numbers = point_values.fill_null(comma_values)
    is_number = parsed_numbers.is_not_null()
    first_cells = {
        "not point": non_point_cell,
        "not comma": early_non_comma_cell or cells.find_unparsable_cell("comma"),
        "two numbers": cells.find_first_cell(point_values != comma_values),
        "number": cells.find_first_cell(is_number),
        "fraction": cells.find_first_cell(is_number & ~text.str.contains("^[+-]?[0-9]+$")),
    }
    if first_cells["two numbers"]:
        first_cells["bare integer"] = cells.find_first_cell(text.str.contains("^-?[0-9]{1,3}$"))
    if not first_cells["fraction"]:
        first_cells["padded"] = cells.find_first_cell(text.str.contains("^0[0-9]+$"))
        first_cells["long"] = cells.find_first_cell(parsed_numbers.abs() >= MAX_EXACT_INTEGER)
    evidence = TypeEvidence(
        number_count=cells.count_parsed_rows(parsed_numbers),
        first_cells=_drop_absent_cells(first_cells),
        first_cell_by_unit=_find_unit_cells(cells, parsed_numbers),
        example_numbers=_collect_example_values(parsed_numbers.drop_nulls().head(2000).unique()),
    )
    if parsed_numbers.count() == text.count():
        return evidence
    return evidence + _collect_non_numeric_evidence(cells, text.is_not_null() & ~is_number)


def _find_unit_cells(cells: TextColumn, values: pl.Series) -> dict[str, Cell]:
    """Map each unit in `cells` to its first cell with a finite, nonzero number in `values`.

    A unit is a currency symbol or code, "%", or "" for a number without a unit.
    """
    is_nonzero = (values != 0) & values.is_finite()  # Zero is equal in every unit.
    text = cells.text
    if not is_nonzero.any() or text.cast(pl.Float64, strict=False).count() == values.count():
        return _drop_absent_cells({"": cells.find_first_cell(is_nonzero)})
    units = text.str.extract(f"({CURRENCY_PATTERN}|%)").fill_null("")
    distinct_units = units.filter(is_nonzero).unique(maintain_order=True)
    return _drop_absent_cells(
        {unit: cells.find_first_cell(is_nonzero & (units == unit)) for unit in distinct_units}
    )


def _collect_non_numeric_evidence(cells: TextColumn, is_non_numeric: pl.Series) -> TypeEvidence:
    """Return the evidence from parsing `cells` as dates and as booleans.

    `is_non_numeric` is true at each non-missing cell that is not a number. Those cells supply the
    "not number" entry and the example words.
    """
    day_first_dates, month_first_dates = cells.parse_as("day first"), cells.parse_as("month first")
    dates = day_first_dates.fill_null(month_first_dates)
    first_cells = {
        "not number": cells.find_first_cell(is_non_numeric),
        "not boolean": cells.find_unparsable_cell("boolean"),
        "not date": cells.find_first_cell(dates.is_null() & cells.text.is_not_null()),
    }
    # 2004-05 reads as a month, so the cells that are ranges of years are counted too.
    has_year_ranges = any(map(parse_year_range, cells.text.drop_nulls().head(1)))
    distinct_texts = cells.text.drop_nulls().unique() if has_year_ranges else ()
    year_ranges = list(filter(parse_year_range, distinct_texts))
    if dates.count():
        first_cells |= {
            "not day first": cells.find_unparsable_cell("day first"),
            "not month first": cells.find_unparsable_cell("month first"),
            "two dates": cells.find_first_cell(day_first_dates != month_first_dates),
            "time": cells.find_first_cell(dates != dates.dt.truncate("1d")),
        }
    return TypeEvidence(
        date_count=cells.count_parsed_rows(dates),
        year_range_count=cells.count_parsed_rows(
            cells.text.set(~cells.text.is_in(year_ranges), None)
        )
        if year_ranges
        else 0,
        boolean_count=cells.count_parsed_rows(cells.parse_as("boolean")),
        first_cells=_drop_absent_cells(first_cells),
        example_words=_collect_example_values(cells.text.filter(is_non_numeric).unique()),
    )


def _collect_example_values(values: pl.Series) -> frozenset[Any]:
    """Return the distinct values among the first 500 non-null `values`."""
    return frozenset((values.drop_nulls() if values.has_nulls() else values).head(500).to_list())


def _drop_absent_cells(first_cells: Mapping[str, Cell | None]) -> dict[str, Cell]:
    """Return `first_cells` without the entries that are None."""
    return {key: cell for key, cell in first_cells.items() if cell}
