"""The check that each row of delimited text has the header's number of fields."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray
from partialout.io.record_splitting import RecordBlock
from partialout.io.table_layout import RowCells


class FieldCountValidator:
    """A validator of each data row's field count against the header's `column_count`.

    Extra fields are accepted only if they are blank, and either the row has no more fields than is
    most common in `first_rows`, or the last column is never blank in `first_rows`. Otherwise they
    may come from an unquoted separator that shifted the row's cells.
    """

    def __init__(self, file_name: str, column_count: int, first_rows: Sequence[RowCells]) -> None:
        self._file_name, self._column_count = file_name, column_count
        field_count_frequencies = Counter(map(len, first_rows))
        self.modal_field_count = max(
            field_count_frequencies,
            key=lambda field_count: (field_count_frequencies[field_count], -field_count),
            default=0,
        )
        self._first_rows = first_rows

    def validate_records(self, records: RecordBlock, is_data: BoolArray) -> None:
        """Raise if a row of `records` that the mask `is_data` selects has an invalid field count.

        Extra fields are an error unless they are blank and meet the conditions in the class
        docstring. Missing fields are an error in space-separated text. They are also an error in a
        last row that has no line break and fewer fields than the most common count, which indicates
        truncation.
        """
        field_counts = records.count_fields()
        column_count = self._column_count
        file_name = self._file_name
        if (field_counts == column_count).all() or not is_data.any():
            return
        long_rows = np.flatnonzero(is_data & (field_counts > column_count))
        is_last_column_filled = all(
            row[-1].strip() for row in self._first_rows if len(row) == column_count
        )
        allows_trailing = is_last_column_filled | (
            field_counts[long_rows] <= self.modal_field_count
        )
        is_valid = allows_trailing & records.has_trailing_separators(
            long_rows, field_counts[long_rows] - column_count
        )
        for index, is_allowed in zip(
            long_rows[~is_valid].tolist(), allows_trailing[~is_valid], strict=True
        ):
            if (
                not is_allowed
                or "".join(records.split_rows(index, index + 1)[0][column_count:]).strip()
            ):
                advice = (
                    f"Put quotes around a cell that holds {records.separator!r}, or remove the "
                )
                advice += "extra field."
                raise self._make_field_count_error(records, index, field_counts[index], advice)
        if (
            records.separator == " "
            and (short_rows := np.flatnonzero(is_data & (field_counts < column_count))).size
        ):
            advice = "Space-separated text cannot represent an empty cell, so write NA in it."
            raise self._make_field_count_error(
                records, int(short_rows[0]), field_counts[short_rows[0]], advice
            )
        is_last_row_short = field_counts[-1] < min(column_count, self.modal_field_count)
        if records.is_unterminated and is_data[-1] and is_last_row_short:
            last_row = records.first_row + len(records) - 1
            raise PartialOutError(
                f"{file_name} appears to be truncated: it ends in row {last_row:,}, after "
                f"{field_counts[-1]:,} of {column_count:,} fields. Save or download it again, or "
                "complete the row.",
                code="truncated_file",
            )

    def _make_field_count_error(
        self, records: RecordBlock, index: int, field_count: int, advice: str
    ) -> PartialOutError:
        """Build the error for row `index` of `records`, which has `field_count` fields."""
        return PartialOutError(
            f"Row {records.first_row + index:,} of {self._file_name} has {field_count:,} fields, "
            f"but the header has {self._column_count:,}: {records.decode_line(index)[:80]!r}. "
            f"{advice}",
            code="wrong_field_count",
        )
