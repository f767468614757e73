"""The unrounded rows of a workbook, for a result whose `table` compares groups or levels."""

from collections.abc import Iterable
from typing import Any

from partialout.interpretation.labels import format_vcov_name
from partialout.interpretation.units import UnitFormatter
from partialout.rendering.documents.serialization import serialize_table_rows, to_json_value
from partialout.rendering.numbers import append_unit

_HEADING_BY_COLUMN = frozendict(
    n="rows",
    raw_slope="raw coefficient",
    slope="coefficient",
    se="std. error",
    vcov="standard errors",
)


def build_workbook_rows(
    result: object, units: UnitFormatter, name_heading: str, names: Iterable[str]
) -> list[dict[str, Any]]:
    """Return the rows of `result.table` with readers' headings, and its slopes in `units` too.

    The first column is replaced by `names`, under `name_heading`. The columns `low` and `high`
    bound the column `mean` if there is one, and otherwise `slope`.
    """
    rows = []
    for name, record in zip(names, serialize_table_rows(result), strict=True):
        _, *columns = record
        bounded_name = "mean" if "mean" in record else "coefficient"
        headings = _HEADING_BY_COLUMN | {
            bound: f"{bounded_name}, {bound}" for bound in ("low", "high")
        }
        converted_headings = {"raw_slope": "raw {}", "slope": "adjusted {}"}
        if "mean" not in record:
            converted_headings |= {"low": "{}, low", "high": "{}, high"}
        unit = "%" if units.is_relative else units.unit
        row: dict[str, Any] = {
            append_unit(heading.format(units.value_name), unit): None
            if record[column] is None
            else to_json_value(units.to_display_value(float(record[column])))
            for column, heading in converted_headings.items()
        }
        for column in columns:
            if units.is_rescaled or column not in converted_headings:
                value = format_vcov_name(record[column]) if column == "vcov" else record[column]
                row[headings.get(column, column.replace("_", " "))] = value
        rows.append({f"{name_heading} " if name_heading in row else name_heading: name, **row})
    return rows
