"""Selection of a text column's format from its `TypeEvidence`, and conversion to that format."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import isnan
from typing import Literal

import polars as pl

from partialout.column_names import ColumnUse, has_column, quote_column_name
from partialout.exceptions import Mend, PartialOutError
from partialout.io.file_options import ALL_COLUMNS, FileOptions, NAArgument
from partialout.io.text_column import COMMON_NA_MARKERS, Cell, RowNumberLookup, TextColumn
from partialout.io.type_inference import TypeEvidence, collect_type_evidence
from partialout.io.value_parsers import ValueFormat
from partialout.notes import Note
from partialout.text_formatting import format_list, join_sentences

MAX_HINT_COLUMNS = 100
"""The number of leading columns searched for a file's decimal mark and date order."""
_CONTAINS_DIGIT_PATTERN = re.compile(r"[^#]*\d")  # Does not match #DIV/0!
# Does not match R$ 1,659 or 1,659 $
_DOLLAR_OR_POUND_PATTERN = re.compile(r"[-−(]?[$£]-?\d+,")


@dataclass(frozen=True)
class ColumnFormat:
    """The format in which a text column is parsed, with an optional note for the user."""

    value_format: ValueFormat | Literal["text", "integer"]
    has_time: bool = False
    note: Note | None = field(default=None, compare=False)
    currency: str | None = field(default=None, compare=False)
    """The currency symbol or code in the column's cells."""


@dataclass(frozen=True)
class FormatHints:
    """File-level information that resolves a column whose cells fit two formats."""

    get_file_formats: Callable[[], frozenset[ValueFormat]] = frozenset
    """A function that returns the formats that the file's columns determine unambiguously."""
    options: FileOptions = field(default_factory=FileOptions)
    separator: str | None = None
    """The field separator, if the file is delimited text."""


def find_unambiguous_format(evidence: TypeEvidence) -> ValueFormat | None:
    """Return the one number or date format that fits all cells in `evidence`.

    Return None if no such format fits, or if both decimal marks or both date orders fit.
    """
    format_pairs: tuple[tuple[int, ValueFormat, ValueFormat], ...] = (
        (evidence.number_count, "point", "comma"),
        (evidence.date_count, "day first", "month first"),
    )
    for parsed_count, *candidate_formats in format_pairs:
        compatible_formats = [
            value_format
            for value_format in candidate_formats
            if f"not {value_format}" not in evidence.first_cells
        ]
        if parsed_count == evidence.filled_count and len(compatible_formats) == 1:
            return compatible_formats[0]
    return None


def infer_column_format(
    name: str, use: ColumnUse, evidence: TypeEvidence, hints: FormatHints
) -> ColumnFormat:
    """Return the format that fits all cells of column `name`, given its `use` in the model.

    Raises a `PartialOutError` with `column=name` if no format fits or `hints` cannot decide between
    two.
    """
    try:
        return _select_column_format(name, use, evidence, hints)
    except PartialOutError as error:
        error.column = name
        raise


def format_na_arguments(name: str, texts: Sequence[str], na: NAArgument) -> str:
    """Format the Python and command-line arguments that make `texts` missing in column `name`.

    They name the column unless the user's `na` is a list, and keep the markers that `na` has.
    """
    quote = partial(json.dumps, ensure_ascii=False)
    markers = _add_na_markers(name, texts, {} if na is None else na)
    markers_by_key = markers if isinstance(markers, dict) else {ALL_COLUMNS: markers}
    flags = [
        f"--na {quote(text)}" if key == ALL_COLUMNS else f"--na-in {quote(key)} {quote(text)}"
        for key, key_markers in markers_by_key.items()
        for text in key_markers
    ]
    return f"na={quote(markers)}, or {' '.join(flags)}"


def make_na_fix(name: str, texts: Sequence[str], na: NAArgument) -> Mend:
    """Build the suggested fix that adds `texts`, which are cells of column `name`, to `na`."""
    markers = _add_na_markers(name, texts, COMMON_NA_MARKERS if na is None else na)
    return Mend(f"Treat {format_list(map(repr, texts))} as missing", {"na": markers})


def _add_na_markers(
    name: str, texts: Sequence[str], na: NAArgument
) -> list[str] | dict[str, list[str]]:
    """Return `na` with `texts` appended, to the entry of column `name` if `na` is a mapping."""
    if not isinstance(na, Mapping):
        return list(dict.fromkeys([*(na or ()), *texts]))
    key = next((key for key in na if has_column(key, [name])), name)
    return {column: list(markers) for column, markers in na.items()} | {
        key: [*na.get(key, ()), *texts]
    }


def _select_column_format(
    name: str, use: ColumnUse, evidence: TypeEvidence, hints: FormatHints
) -> ColumnFormat:
    """Choose a label, number, boolean or date format for column `name`, or raise if none fits."""
    if use == "label":
        return _infer_label_format(name, evidence, hints.options.na)
    if evidence.number_count == evidence.filled_count:
        return _infer_number_format(name, use, evidence, hints)
    if evidence.boolean_count == evidence.filled_count:
        return ColumnFormat("boolean")
    if not evidence.has_only_year_ranges:
        if evidence.date_count == evidence.filled_count:
            return _infer_date_format(name, evidence, hints)
        _reject_mixed_types(name, use, evidence, hints.options.na)
    if use == "number":
        cell = evidence.first_cells["not number"]
        raise PartialOutError(
            f"Column {name!r} must be numeric, but it contains text, such as {cell}. "
            "Recode it as numbers (0 and 1 for two groups), or choose another column.",
            code="non_numeric_column",
        )
    return _infer_label_format(name, evidence, hints.options.na)


def convert_text_column(cells: TextColumn, column_format: ColumnFormat) -> pl.Series:
    """Parse `cells` in `column_format`, and return the typed values with null for missing cells."""
    if column_format.value_format == "text":
        return cells.text
    if column_format.value_format == "integer":
        return (cells.text if cells.plain_numbers is None else cells.plain_numbers).cast(
            pl.Int64, strict=False
        )
    if column_format.value_format in ("point", "comma"):
        if cells.plain_numbers is not None:
            return cells.plain_numbers.cast(pl.Float64)
        return replace_nan_with_null(cells.parse_as(column_format.value_format))
    parsed_values = cells.parse_as(column_format.value_format)
    return (
        parsed_values
        if column_format.value_format == "boolean" or column_format.has_time
        else parsed_values.cast(pl.Date)
    )


def replace_nan_with_null(values: pl.Series) -> pl.Series:
    """Return the floats `values` with null in place of NaN."""
    # A sum is the cheapest test for NaN: it allocates no mask and starts no query.
    return values.fill_nan(None) if isnan(values.sum()) else values


def _infer_label_format(name: str, evidence: TypeEvidence, na: NAArgument) -> ColumnFormat:
    """Return the format of column `name`, whose values only identify groups.

    The format is "integer" if the column has labels and all are plain integers, and "text"
    otherwise. Raise if `evidence` records "NA" among two-letter codes, where it may be either a
    code or a missing value.
    """
    first_cells = evidence.first_cells
    if "NA" in first_cells and evidence.filled_count and "not code" not in first_cells:
        raise PartialOutError(
            f"Column {name!r} has {first_cells['NA']} among two-letter codes, where it may be a "
            "code (Namibia, North America) or a missing value.",
            advice='Specify na: na=[""] (--na "") keeps it as a code, and na=["NA"] (--na NA) '
            "makes it missing.",
            mends=[
                Mend("Keep 'NA' as a code", {"na": _add_na_markers(name, [""], na or [])}),
                make_na_fix(name, ["NA"], na),
            ],
            code="ambiguous_missing_marker",
        )
    return ColumnFormat(
        "integer" if evidence.filled_count and "not integer" not in first_cells else "text"
    )


def _infer_number_format(
    name: str, use: ColumnUse, evidence: TypeEvidence, hints: FormatHints
) -> ColumnFormat:
    """Return the format of the all-numeric column `name`, with a note if it has percentages.

    A column of integers with a magnitude beyond 2**53 is read as text if `use` is "auto", and is
    otherwise rounded to floats. Both cases have a note. Raise if the column mixes units, or if its
    decimal mark is mixed or ambiguous. If `use` is "auto", also raise on integers with leading
    zeros, which may be codes.
    """
    first_cells, note = evidence.first_cells, None
    if "fraction" not in first_cells:
        if use == "auto" and "padded" in first_cells:
            raise PartialOutError(
                f"Column {name!r} has leading zeros ({first_cells['padded']}), so it may hold "
                "codes and not amounts.",
                advice=f"For codes, write C({quote_column_name(name)}) or absorb it; for amounts, "
                "save it without the leading zeros.",
                groups=True,
                code="leading_zeros",
            )
        if "long" in first_cells:
            note_values = {"column": name, "cell": first_cells["long"]}
            if use == "auto":
                return ColumnFormat("text", note=Note("long_integers_as_labels", **note_values))
            note = Note("long_integers_rounded", **note_values)
    # A unitless number among percentages is ambiguous (0.5 may mean 50%), but one among currency
    # amounts is in that currency.
    unit_cells = [
        cell
        for unit, cell in evidence.first_cell_by_unit.items()
        if unit or "%" in evidence.first_cell_by_unit
    ]
    if len(unit_cells) > 1:
        raise PartialOutError(
            f"Column {name!r} mixes units: {format_list(sorted(unit_cells))}. Convert all its "
            "cells to one unit.",
            code="mixed_units",
        )
    if "%" in evidence.first_cell_by_unit:
        note = Note("percentage_points", column=name)
    currency = next((unit for unit in evidence.first_cell_by_unit if unit not in ("", "%")), None)
    return ColumnFormat(_infer_decimal_mark(name, evidence, hints), note=note, currency=currency)


def _infer_decimal_mark(name: str, evidence: TypeEvidence, hints: FormatHints) -> ValueFormat:
    """Return the decimal mark of column `name`, "point" or "comma", from `evidence` or `hints`.

    Raise if the column mixes both marks, or if a cell such as 1,129 remains ambiguous.
    """
    first_cells = evidence.first_cells
    if "not point" in first_cells and "not comma" in first_cells:
        raise PartialOutError(
            f"Column {name!r} mixes decimal commas ({first_cells['not point']}) with decimal "
            f"points ({first_cells['not comma']}). Use one decimal mark in all its cells.",
            code="mixed_decimal_marks",
        )
    if unambiguous_format := find_unambiguous_format(evidence):
        return unambiguous_format
    cell = first_cells.get("two numbers")
    if hints.options.decimal:
        return "comma" if hints.options.decimal == "," else "point"
    if cell is None:
        return "point"
    file_formats = hints.get_file_formats() & {"point", "comma"}
    if len(file_formats) == 1:
        return next(iter(file_formats))
    # Spreadsheets separate with semicolons in locales that use a decimal comma.
    if "." in cell.text and (hints.separator != ";" or file_formats):
        return "point"
    if _DOLLAR_OR_POUND_PATTERN.match(cell.text) and hints.separator != ";":
        return "point"
    # A program that separates with commas quotes only the numbers that have a thousands mark.
    if hints.separator == "," and "bare integer" in first_cells and not file_formats:
        return "point"
    mark_name, mark, other_mark = ("point", ".", ",") if "." in cell.text else ("comma", ",", ".")
    raise PartialOutError(
        f"Column {name!r} has {cell}, and nothing in the file shows whether its {mark_name} marks "
        "thousands or decimals.",
        advice=f'If thousands, give decimal="{other_mark}" (--decimal {other_mark}); if decimals, '
        f'give decimal="{mark}" (--decimal {mark}).',
        mends=[
            Mend(f"The {mark_name} marks thousands", {"decimal": other_mark}),
            Mend(f"The {mark_name} marks decimals", {"decimal": mark}),
        ],
        code="ambiguous_decimal_mark",
    )


def _infer_date_format(name: str, evidence: TypeEvidence, hints: FormatHints) -> ColumnFormat:
    """Return the format of the date column `name`: day first or month first, and `has_time`.

    The order comes from `evidence` or, if that is ambiguous, from the file's other columns in
    `hints`. Raise if the column mixes both orders, or if a cell such as 03/04/2020 remains
    ambiguous.
    """
    first_cells = evidence.first_cells
    if "not day first" in first_cells and "not month first" in first_cells:
        raise PartialOutError(
            f"Column {name!r} mixes dates with the day first ({first_cells['not month first']}) "
            f"and the month first ({first_cells['not day first']}). Write them all as "
            "year-month-day.",
            code="mixed_date_orders",
        )
    date_order = find_unambiguous_format(evidence)
    if date_order is None and "two dates" in first_cells:
        file_formats = hints.get_file_formats() & {"day first", "month first"}
        if len(file_formats) != 1:
            raise PartialOutError(
                f"Column {name!r} has {first_cells['two dates']}, and nothing in the file shows "
                "whether the day or the month comes first. Write the dates as year-month-day, "
                "such as 2020-04-03.",
                code="ambiguous_date_order",
            )
        (date_order,) = file_formats
    return ColumnFormat(date_order or "day first", has_time="time" in first_cells)


def _reject_mixed_types(name: str, use: ColumnUse, evidence: TypeEvidence, na: NAArgument) -> None:
    """Raise if column `name` is mostly numbers, dates or booleans, and so is of mixed types.

    The caller has established that no type fits all cells. The error cites the first cell of
    another type and, if that cell may mark a missing value, suggests adding it to `na`.
    """
    if evidence.is_mostly_numbers:
        majority_type, outlier_keys = "numbers", ["not number"]
    elif 2 * evidence.date_count > evidence.filled_count:
        majority_type, outlier_keys = "dates", ["not date", "number"]
    elif 2 * evidence.boolean_count > evidence.filled_count:
        majority_type, outlier_keys = "TRUE and FALSE", ["not boolean", "number"]
    else:
        return
    cell = min(evidence.first_cells[key] for key in outlier_keys if key in evidence.first_cells)
    message = f"Column {name!r} holds mostly {majority_type}, but has {cell}."
    may_be_categorical = use == "auto" and not any(evidence.first_cell_by_unit)
    advice = _format_categorical_advice(name) if may_be_categorical else ""
    fixes = []
    if majority_type == "numbers" and _CONTAINS_DIGIT_PATTERN.match(cell.text):
        # Adding the cell to `na` would discard its value.
        message += " Leave only the number in the cell."
    elif len(cell.text) > 20 or not cell.text.isprintable():
        message += " Correct the cell, or empty it if the value is missing."
    else:
        advice = join_sentences(
            "Correct the cell or, if it means no value, list it as missing "
            f"({format_na_arguments(name, [cell.text], na)}).",
            advice,
        )
        fixes = [make_na_fix(name, [cell.text], na)]
    raise PartialOutError(
        message,
        advice=advice,
        mends=fixes,
        groups=may_be_categorical,
        code="text_in_numeric_column",
    )


def _format_categorical_advice(name: str) -> str:
    return f"If the column names groups, write C({quote_column_name(name)}) or absorb it."


def validate_text_column(
    name: str,
    series: pl.Series,
    repeat_counts: pl.Series | None = None,
    get_row_number: RowNumberLookup = lambda i: i + 1,
) -> str | None:
    """Raise if the text `series`, column `name` of a frame, mixes mostly numbers with other text.

    Such a column would otherwise be encoded as dummies. Return "numbers" or "dates" if every string
    parses as that type, and None otherwise.

    `series` may contain only the distinct strings. Then `repeat_counts` has their frequencies, and
    `get_row_number` maps an index to the row of that string's first occurrence.
    """
    evidence = collect_type_evidence(TextColumn(series, na=(), repeat_counts=repeat_counts), "auto")
    if evidence.is_mostly_numbers and evidence.number_count < evidence.filled_count:
        first_non_number = evidence.first_cells["not number"]
        invalid_cell = Cell(get_row_number(first_non_number.row_number - 1), first_non_number.text)
        raise PartialOutError(
            f"Column {name!r} holds mostly numbers, but has {invalid_cell}. "
            "Correct the cell or make it missing, and convert the column to numbers.",
            advice=_format_categorical_advice(name),
            column=name,
            groups=True,
            code="text_in_numeric_column",
        )
    counts_by_type = {"numbers": evidence.number_count, "dates": evidence.date_count}
    return next(
        (
            type_name
            for type_name, parsed_count in counts_by_type.items()
            if 0 < parsed_count == evidence.filled_count and not evidence.has_only_year_ranges
        ),
        None,
    )


def convert_if_lossless(text: pl.Series, na: Sequence[str] | None, hints: FormatHints) -> pl.Series:
    """Convert the String series `text` to numbers, booleans or dates if no information is lost.

    Return `text` unchanged if it has another dtype, is entirely missing or fits no such format, or
    if conversion would lose a unit, a leading zero, a plus sign or a UTC offset, or would add a
    day to a year-month. Cells that match `na` become null in a converted series.
    """
    if text.dtype != pl.String:
        return text
    cells = TextColumn(text, na)
    evidence = collect_type_evidence(cells, "auto")
    try:
        column_format = infer_column_format(text.name, "auto", evidence, hints)
    except PartialOutError:
        return text
    if (
        column_format.value_format in ("text", "integer")
        or any(evidence.first_cell_by_unit)
        or not evidence.filled_count
    ):
        return text
    if column_format.value_format in ("point", "comma"):
        # Leading zeros ("007") and plus signs ("+44") indicate codes, and would be lost.
        if cells.text.str.contains(r"^(\+|-?0\d)").any():
            return text
        if cells.plain_numbers is not None:
            return cells.plain_numbers
    elif cells.text.str.contains(r"^\d{4}-\d\d$|:\d\d.*[+-]\d\d").any():
        return text  # A year-month would gain a day, and a UTC offset would be lost.
    return convert_text_column(cells, column_format)
