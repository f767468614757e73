"""A source for a file that is small enough to read into memory."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from partialout.column_names import ColumnUse, find_column_index
from partialout.execution.blocks import IntArray
from partialout.io.table import TableFile, TypedColumns
from partialout.sources.base import InputColumn
from partialout.sources.columns import to_input_column
from partialout.sources.memory import MemorySource


class FileSource(MemorySource):
    """An in-memory source that reads and types only the requested columns of a file."""

    def __init__(
        self, file: TableFile, column_uses: Mapping[str, ColumnUse], input_path: str
    ) -> None:
        self.file = file
        self.input_path = input_path
        self.variable_labels, self.currencies = file.variable_labels, file.currencies
        with self.explain_errors():
            super().__init__(file.column_names, column_uses)

    def _read_columns(self, requested_uses: Mapping[str, ColumnUse]) -> dict[str, InputColumn]:
        typed_tables = self._read_typed_columns(requested_uses)
        if requested_uses is self.column_uses:  # Notes concern only the model's columns.
            self.notes = tuple(
                dict.fromkeys(note for table in typed_tables for note in table.notes)
            )
        columns = {
            series.name: to_input_column(series.name, series)
            for table in typed_tables
            for series in table.frame
        }
        for name, column in columns.items():
            stored_name = self.column_names[find_column_index(name, self.column_names)]
            column.value_labels = self.file.value_labels.get(stored_name)
        return columns

    def _read_typed_columns(self, requested_uses: Mapping[str, ColumnUse]) -> list[TypedColumns]:
        """Read the requested columns, through the file's column cache if it has one."""
        if (cache := self.file.column_cache) is None:
            return [self.file.read_columns(requested_uses)]
        for name, use in requested_uses.items():
            if (name, use) not in cache:
                cache[name, use] = self.file.read_columns({name: use})
        return [cache[key] for key in requested_uses.items()]

    def explain_errors(self) -> AbstractContextManager[None]:
        return self.file.content.suggest_encoding()

    def get_file_row_numbers(self, rows: IntArray) -> IntArray:
        return self.file.get_row_numbers(rows)
