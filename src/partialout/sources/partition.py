"""An in-memory source sorted by a grouping, which provides a separate source for each group."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.column_names import ColumnUse
from partialout.execution.blocks import IntArray
from partialout.execution.reducers import count_by_group
from partialout.execution.threads import map_parallel
from partialout.sources.base import ColumnRequest, GroupKey, InputColumn
from partialout.sources.level_encoding import EncodedColumn
from partialout.sources.memory import MAX_SHORT_COLUMN_ROWS, MemorySource

_MAX_CODES_WITHOUT_RECODING = 100


class GroupedSource:
    """The columns of an in-memory source, sorted by the grouping `key` and cached.

    Each group is then a contiguous slice, so `select_group` creates a source for one group without
    scanning the whole data again.
    """

    def __init__(
        self,
        source: MemorySource,
        key: GroupKey,
        request: ColumnRequest,
        compared_columns: Collection[str],
    ) -> None:
        self.source = source
        self.compared_columns = compared_columns
        """The columns that must not be recoded, because a fitted text comparison reads them."""
        codes, levels = source.get_encoding(key)
        # numpy sorts 8-bit and 16-bit integers in linear time.
        self.sort_order = np.argsort(
            codes.astype(np.min_scalar_type(levels.level_count)), kind="stable"
        )
        self._inverse_sort_order = np.empty_like(self.sort_order)
        self._inverse_sort_order[self.sort_order] = np.arange(source.row_count)
        self._group_offsets = np.append(0, levels.row_counts.cumsum()).astype(np.intp)
        self._sorted_columns: dict[str | GroupKey, NDArray[Any]] = {}
        if source.row_count > MAX_SHORT_COLUMN_ROWS:
            columns: list[str | GroupKey] = [*request.numeric_columns, *request.group_keys]
            map_parallel(self.get_sorted_column, columns)

    def get_sorted_column(
        self, column: str | GroupKey, row_slice: slice = slice(None)
    ) -> NDArray[Any]:
        """Return `row_slice` of a column's values or a group key's codes, sorted by group."""
        if column not in self._sorted_columns:
            source = self.source
            values = (
                source.get_float_values(column)
                if isinstance(column, str)
                else source.get_encoding(column)[0]
            )
            sorted_values = np.empty_like(values)
            sorted_values[self._inverse_sort_order] = values
            self._sorted_columns[column] = sorted_values
        return self._sorted_columns[column][row_slice]

    def select_group(self, code: int) -> SingleGroupSource:
        """Return a source with only the rows of the group `code`."""
        return SingleGroupSource(
            self, slice(self._group_offsets[code], self._group_offsets[code + 1])
        )


class SingleGroupSource(MemorySource):
    """A source with one group's rows, which keep their row labels from the parent source.

    If a grouping has many levels and most are absent from these rows, its codes are renumbered
    consecutively in the same order, so that per-level arrays stay small. Columns in
    `GroupedSource.compared_columns` are exempt. `get_parent_codes` maps the new codes back to the
    parent's.
    """

    def __init__(self, grouped_source: GroupedSource, row_slice: slice) -> None:
        self._grouped_source, self._row_slice = grouped_source, row_slice
        self._parent_source = grouped_source.source
        self.parent_row_indices = grouped_source.sort_order[row_slice]
        """The index of each row in the parent source."""
        self._parent_codes: dict[GroupKey, IntArray] = {}
        parent_source = self._parent_source
        super().__init__(parent_source.column_names, parent_source.column_uses)
        self.frame_library = parent_source.frame_library
        self.currencies = parent_source.currencies
        self.computed_columns = parent_source.computed_columns
        self.input_path, self.notes = parent_source.input_path, parent_source.notes
        self.variable_labels = parent_source.variable_labels

    @property
    def has_private_rows(self) -> bool:
        return True

    def get_column(self, name: str, use: ColumnUse = "auto") -> InputColumn:
        if name in self._parent_source.computed_columns:
            return self._read_columns({name: use})[name]
        return super().get_column(name, use)

    def _read_columns(self, requested_uses: Mapping[str, ColumnUse]) -> dict[str, InputColumn]:
        return {
            name: replace(
                self._parent_source.get_column(name, use),
                row_count=len(self.parent_row_indices),
                to_floats=partial(self._grouped_source.get_sorted_column, name, self._row_slice),
            )
            for name, use in requested_uses.items()
        }

    def _encode_group_key(self, key: GroupKey) -> EncodedColumn:
        if (self.computed_columns.keys() & key) - self._parent_source.computed_columns.keys():
            return super()._encode_group_key(key)  # It was defined on this group's rows.
        codes = self._grouped_source.get_sorted_column(key, self._row_slice)
        levels = self._parent_source.get_levels(key)
        row_counts = count_by_group(codes, levels.level_count + 1)
        row_counts, missing_count = row_counts[:-1], int(row_counts[-1])
        used_codes = np.flatnonzero(row_counts > 0)
        is_sparse = levels.level_count > max(2 * len(used_codes), _MAX_CODES_WITHOUT_RECODING)
        if not is_sparse or key[0] in self._grouped_source.compared_columns:
            return codes, replace(levels, row_counts=row_counts, missing_count=missing_count)
        compact_codes = np.full(levels.level_count + 1, len(used_codes), np.uint32)
        compact_codes[used_codes], self._parent_codes[key] = np.arange(len(used_codes)), used_codes
        return compact_codes.take(codes), replace(
            levels,
            row_counts=row_counts[used_codes],
            missing_count=missing_count,
            get_values=lambda level_codes: levels.get_values(used_codes[level_codes]),
        )

    def get_parent_codes(self, key: GroupKey) -> IntArray:
        """Return the parent source's code for each code of the grouping `key`, shape (levels,)."""
        level_count = self.get_levels(key).level_count
        return self._parent_codes.get(key, np.arange(level_count))

    @cached_property
    def pandas_index(self) -> Any:
        index = self._parent_source.pandas_index
        return None if index is None else index.take(self.parent_row_indices)

    def get_index_labels(self, rows: IntArray) -> Sequence[Any] | NDArray[Any]:
        return self._parent_source.get_index_labels(self.parent_row_indices[rows])

    def get_file_row_numbers(self, rows: IntArray) -> IntArray | None:
        return self._parent_source.get_file_row_numbers(self.parent_row_indices[rows])

    def get_common_spellings(self, name: str) -> Mapping[str, str]:
        return self._parent_source.get_common_spellings(name)

    def validate_unchanged(self) -> None:
        self._parent_source.validate_unchanged()
