"""Row names for messages and tables."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.execution.blocks import IntArray
from partialout.formula.model_spec import ModelSpec
from partialout.sources.base import Chunk, ColumnRequest, DataSource, GroupKey
from partialout.sources.level_encoding import format_level

_MAX_STREAMED_ROWS_FOR_KEY = 2_000_000


def format_row_names(
    source: DataSource, spec: ModelSpec, rows: IntArray, columns: Sequence[str]
) -> list[str]:
    """Return a name for each of the input row indices `rows`: its labels in `columns`, joined.

    If `columns` is empty, use the two columns from `_find_unique_key`, as in "Oman 1952". If there
    is no such key, use the row number in the file, or for a frame the index label or position.
    """
    if columns:
        return [" ".join(row_labels) for row_labels in read_row_labels(source, rows, columns)]
    if columns := _find_unique_key(source, spec):
        row_names = []
        for unit, time in read_row_labels(source, rows, columns):
            is_numeric_unit = unit.lstrip("-").replace(".", "").isdecimal()
            row_names.append(
                f"{columns[0]} {unit}, {columns[1]} {time}" if is_numeric_unit else f"{unit} {time}"
            )
        return row_names
    row_numbers = source.get_file_row_numbers(rows)
    labels = source.get_index_labels(rows) if row_numbers is None else row_numbers
    return [_format_index_label(label) for label in labels]


def _format_index_label(label: Any) -> str:
    """Format an index `label`: "row 3" for an integer, space-separated levels for a tuple."""
    if isinstance(label, np.datetime64):
        label = label.astype("datetime64[us]").item()
    if isinstance(label, tuple):
        return " ".join(map(format_level, label))
    return f"row {label}" if isinstance(label, Integral) else format_level(label)


def _find_unique_key(source: DataSource, spec: ModelSpec) -> GroupKey:
    """Return the names of two columns whose values together identify each input row.

    The candidates are the panel and time columns if `spec` has both, and otherwise the first two
    fixed-effect columns. Return an empty tuple if there are not exactly two candidates, if a pair
    of values repeats, or if a streamed source is too large to check.
    """
    if spec.panel_column is not None and spec.time_column is not None:
        key: GroupKey = (*source.parse_group_key(spec.panel_column), spec.time_column)
    else:
        key = tuple(
            dict.fromkeys(name for effect in spec.fixed_effects for name in effect.group_columns)
        )[:2]
    if len(key) != 2 or not (source.is_in_memory or source.row_count <= _MAX_STREAMED_ROWS_FOR_KEY):
        return ()
    first_levels, second_levels = (source.get_levels((name,)) for name in key)
    if (
        first_levels.level_count * second_levels.level_count
        < source.row_count - first_levels.missing_count - second_levels.missing_count
    ):
        return ()
    return key if source.get_levels(key).row_counts.max(initial=0) == 1 else ()


def read_row_labels(
    source: DataSource, rows: IntArray, columns: Sequence[str]
) -> list[tuple[str, ...]]:
    """Return, for each of the input `rows`, a tuple of its labels in `columns`.

    A missing value has the label "(missing)". Raise if the row order has changed between passes.
    """
    keys = [source.parse_group_key(name) for name in columns]
    sort_order = np.argsort(rows)
    sorted_rows = rows[sort_order]

    def select_codes(chunk: Chunk) -> list[NDArray[Any]]:
        start, stop = np.searchsorted(
            sorted_rows, [chunk.start_row, chunk.start_row + chunk.row_count]
        )
        return [
            np.array(
                [chunk.group_codes[key][sorted_rows[start:stop] - chunk.start_row] for key in keys]
            )
        ]

    codes = np.empty((len(keys), len(rows)), np.intp)
    codes[:, sort_order] = np.hstack(
        source.reduce_chunks(select_codes, ColumnRequest((), tuple(keys)), "labels") or []
    )
    source.validate_row_order()
    label_columns = []
    for key, key_codes in zip(keys, codes, strict=True):
        levels = source.get_levels(key)
        used_codes, label_indices = np.unique(key_codes, return_inverse=True)
        level_labels = [
            *levels.format_labels(used_codes[used_codes < levels.level_count]),
            "(missing)",
        ]
        label_columns.append([level_labels[index] for index in label_indices.tolist()])
    return list(zip(*label_columns, strict=True))
