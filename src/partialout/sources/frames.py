"""A source for an in-memory frame or dict, protected against later edits by the user.

The adapters here and in `columns` call each library directly. Through narwhals, a 100-row fit
takes 1.6 to 2.2 times as long on pandas and 14% longer on polars, and a process's first fit 30 to
40 ms longer. narwhals also cannot factorize, and lacks pandas' period and sparse dtypes.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.column_names import ColumnUse, find_column_index, read_arrow_variable_labels
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.execution.fork_guard import validate_polars_usable
from partialout.execution.threads import limit_blas_threads, map_parallel
from partialout.sources.base import InputColumn
from partialout.sources.columns import is_pandas_instance, to_input_column
from partialout.sources.memory import MAX_SHORT_COLUMN_ROWS, MemorySource
from partialout.text_formatting import format_list

_FINGERPRINT_BLOCK_LENGTH = 4096
_SQUARED_INDICES = np.arange(1, _FINGERPRINT_BLOCK_LENGTH + 1, dtype=np.uint64) ** 2
_FINGERPRINT_WEIGHTS = (_SQUARED_INDICES * np.uint64(0x9E3779B97F4A7C15)) | np.uint64(1 << 63 | 1)


class FrameSource(MemorySource):
    """An in-memory source for a frame or dict, guarded against edits made after the fit.

    Numeric columns of up to `MAX_SHORT_COLUMN_ROWS` rows are copied. Copying longer ones would cost
    as much as the fit, so they are fingerprinted, and `validate_unchanged` raises if a fingerprint
    has changed.
    """

    def __init__(
        self,
        column_names: Sequence[str],
        get_column_at: Callable[[int], Any],
        column_uses: Mapping[str, ColumnUse],
    ) -> None:
        self._get_column_at = get_column_at
        self._fingerprints: dict[str, NDArray[Any]] = {}
        super().__init__(column_names, column_uses)

    def _read_columns(self, requested_uses: Mapping[str, ColumnUse]) -> dict[str, InputColumn]:
        return {
            name: to_input_column(
                name, self._get_column_at(find_column_index(name, self.column_names))
            )
            for name in requested_uses
        }

    def _guard_against_mutation(self, name: str, values: FloatArray) -> tuple[FloatArray, bool]:
        if len(values) <= MAX_SHORT_COLUMN_ROWS:
            return super()._guard_against_mutation(name, values.copy())
        is_finite, self._fingerprints[name] = _compute_fingerprint(values)
        return values, is_finite

    def validate_unchanged(self) -> None:
        if self.frame_library != "pandas":
            validate_polars_usable()

        def has_changed(name: str) -> bool:
            return not np.array_equal(
                _compute_fingerprint(self._float_cache[name])[1], self._fingerprints[name]
            )

        if column_names := list(self._fingerprints):
            with limit_blas_threads():
                changed_flags = map_parallel(has_changed, column_names)
            if changed_names := [
                repr(name)
                for name, is_changed in zip(column_names, changed_flags, strict=True)
                if is_changed
            ]:
                raise PartialOutError(
                    f"The data was changed after the fit, in {format_list(changed_names)}. "
                    "Fit it again, or fit a copy if you need to go on editing it.",
                    code="data_changed",
                )


def create_frame_source(data: Any, column_uses: Mapping[str, ColumnUse]) -> FrameSource | None:
    """Create a source for a pandas or polars `DataFrame`, a pyarrow table or a dict of columns.

    Return None if `data` has any other type, such as a lazy frame.
    """
    if is_pandas_instance(data, "DataFrame"):
        return _create_pandas_source(data, column_uses)
    if isinstance(data, Mapping):
        return _create_dict_source(data, column_uses)
    library = type(data).__module__.partition(".")[0]
    if library == "polars" and hasattr(data, "to_series"):
        return FrameSource(data.columns, data.clone().to_series, column_uses)
    if library == "pyarrow" and hasattr(data, "column_names"):
        source = FrameSource(data.column_names, data.column, column_uses)
        source.frame_library = "pyarrow"
        source.variable_labels = read_arrow_variable_labels(data.schema)
        return source
    return None


def _copy_unless_fingerprinted(
    name: object, values: Any, column_uses: Mapping[str, ColumnUse]
) -> Any:
    """Return a copy of the column `values`, or `values` itself if a fingerprint will detect edits.

    An object with no length is not a column and is returned unchanged.
    """
    if not hasattr(values, "__len__"):
        return values
    is_float64 = getattr(values, "dtype", None) == np.float64
    if (
        is_float64
        and values.size > MAX_SHORT_COLUMN_ROWS
        and column_uses.get(str(name), "label") != "label"
    ):
        return values if np.asarray(values).flags.c_contiguous else values.copy()
    return copy(values)


def _create_dict_source(
    data: Mapping[Any, Any], column_uses: Mapping[str, ColumnUse]
) -> FrameSource:
    """Create a source for a dict of columns, whose pandas series must share an index."""
    column_names = list(map(str, data))
    columns = [
        _copy_unless_fingerprinted(*named_column, column_uses) for named_column in data.items()
    ]
    series_indices: list[int] = []

    def get_column_at(column_index: int) -> Any:
        if is_pandas_instance(columns[column_index], "Series"):
            series_indices.append(column_index)
            if not columns[column_index].index.equals(columns[series_indices[0]].index):
                raise PartialOutError(
                    f"{column_names[series_indices[0]]!r} and {column_names[column_index]!r} have "
                    "different indexes, so their rows may not match. Pass pandas.DataFrame(data) "
                    "to match them by index, or each one's .to_numpy() to match them by position.",
                    code="index_mismatch",
                )
        return columns[column_index]

    return FrameSource(column_names, get_column_at, column_uses)


def _create_pandas_source(data: Any, column_uses: Mapping[str, ColumnUse]) -> FrameSource:
    """Create a source for a pandas frame, whose named index levels also serve as columns."""
    # Copy-on-write keeps later edits of `data` out of the shallow copy.
    frame = data.copy(deep=False)
    column_labels = data.columns.tolist()
    index = data.index
    column_names, has_unique_labels = (
        [str(label) for label in column_labels],
        frame.columns.is_unique,
    )
    # A panel's ids are often index levels.
    index_levels = [
        name for name in index.names if name is not None and str(name) not in column_names
    ]

    def get_column_at(column_index: int) -> Any:
        if column_index >= len(column_labels):
            return index.get_level_values(
                index.names.index(index_levels[column_index - len(column_labels)])
            )
        # The private accessor skips building a Series, which adds 20% to 40% to a 100-row fit.
        # The result is the same without it.
        array = (
            frame._get_column_array(column_index) if hasattr(frame, "_get_column_array") else None
        )
        if type(array) is np.ndarray and array.dtype.kind in "fiub":
            return array
        return (
            frame[column_labels[column_index]] if has_unique_labels else frame.iloc[:, column_index]
        )

    source = FrameSource([*column_names, *map(str, index_levels)], get_column_at, column_uses)
    source.frame_library, source.pandas_index = "pandas", index
    source.variable_labels = _read_pandas_variable_labels(data.attrs)
    return source


def _read_pandas_variable_labels(attrs: Mapping[Any, Any]) -> Mapping[str, str]:
    """Return the variable labels in a pandas frame's `attrs`, where `read_spss` stores them."""
    for attribute_name in ("variable_labels", "column_names_to_labels"):
        if isinstance(labels := attrs.get(attribute_name), Mapping):
            return {
                str(column): label
                for column, label in labels.items()
                if label and isinstance(label, str)
            }
    return {}


def _compute_fingerprint(values: FloatArray) -> tuple[bool, NDArray[Any]]:
    """Return whether `values` are known to be finite, and a fingerprint for detecting edits.

    The fingerprint holds a weighted sum of each full block of `_FINGERPRINT_BLOCK_LENGTH` values,
    followed by the remaining values. The weights are fixed and pseudorandom. If any element of it
    is not finite, it is recomputed from the values' bit patterns and the flag is False.
    """
    aligned_length = len(values) - len(values) % _FINGERPRINT_BLOCK_LENGTH

    def sum_blocks(array: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
        return np.append(
            np.dot(array[:aligned_length].reshape(-1, _FINGERPRINT_BLOCK_LENGTH), weights),
            array[aligned_length:],
        )

    with np.errstate(all="ignore"):
        fingerprint = sum_blocks(values, _FINGERPRINT_WEIGHTS / 2.0**64)
    if np.isfinite(fingerprint).all():
        return True, fingerprint
    # Sum the bit patterns, because a NaN would mask edits elsewhere in its block.
    return False, sum_blocks(values.view(np.uint64), _FINGERPRINT_WEIGHTS)
