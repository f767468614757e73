"""Many columns as one matrix: read from a source, or given by the user with arrays beside it."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray, FloatArray, IntArray
from partialout.formula.model_spec import ModelSpec, build_residualization_spec
from partialout.formula.parser import make_column_node
from partialout.io.file_options import FileOptions
from partialout.notes import Note
from partialout.sample.data_input import open_source
from partialout.sample.preparation import prepare_sample
from partialout.sources.base import ColumnRequest, DataSource
from partialout.validation import make_parameter_error

MAX_MATRIX_COLUMNS = 1_000_000


@dataclass(frozen=True)
class ColumnMatrix:
    """Columns of a source, copied into one matrix."""

    values: FloatArray
    """The values, with NaN for missing, shape (columns, input rows)."""
    is_float32: BoolArray
    """Whether the source stores each column in single precision."""
    notes: list[Note]
    """A note for each text column, on which of its two levels is coded as 1."""


def read_column_matrix(source: DataSource, names: Sequence[str]) -> ColumnMatrix:
    """Read the columns `names` of `source` into memory, typed and coded like a fit's outcome."""
    columns = [source.get_column(name) for name in names]
    numeric_names = {
        index: name for index, name in enumerate(names) if columns[index].to_floats is not None
    }
    request = ColumnRequest(tuple(numeric_names.values()), ())
    if not source.is_in_memory:
        source.prefetch_columns(request)
    values, notes = np.empty((len(names), source.row_count)), []
    if source.is_in_memory:
        for index, column in enumerate(columns):
            if column.to_floats is not None:
                values[index] = column.to_floats()
    elif numeric_names:
        for chunk in source.reduce_chunks(lambda chunk: [chunk], request, "reading columns") or ():
            for index, name in numeric_names.items():
                values[index, chunk.row_indices] = chunk.numeric_columns[name]
    for index, name in enumerate(names):
        if index not in numeric_names:
            sample = prepare_sample(
                source, ModelSpec((make_column_node(name),), (), None, (), None)
            )
            rows, indicator = sample.collect_arrays(
                lambda block: (block.row_indices, block.values[0]), "reading columns"
            )
            values[index] = np.nan
            values[index, rows] = indicator + sample.shift[0]
            reference, level = sample.roles.outcomes[0].levels
            notes.append(Note("binary_outcome", term=name, level=level, reference=reference))
    return ColumnMatrix(values, np.array([column.is_float32 for column in columns]), notes)


def iter_missingness_patterns(matrix: NDArray[Any]) -> Iterator[tuple[IntArray, BoolArray]]:
    """Yield the indices of each set of columns that are finite on the same rows, and those rows."""
    is_finite = np.isfinite(matrix, order="C")
    columns_by_pattern: dict[bytes, list[int]] = {}
    for column, pattern in enumerate(np.packbits(is_finite, axis=1)):
        columns_by_pattern.setdefault(pattern.tobytes(), []).append(column)
    for columns in columns_by_pattern.values():
        yield np.array(columns), is_finite[columns[0]]


def is_matrix(data: object) -> bool:
    """Return whether `data` is a numpy array or a scipy.sparse matrix."""
    sparse = sys.modules.get("scipy.sparse")
    return isinstance(data, np.ndarray) or (sparse is not None and sparse.issparse(data))


def validate_matrix(parameter: str, matrix: Any) -> Any:
    """Return the dense or sparse `matrix` with shape (rows, columns), and masked values as NaN."""
    if matrix.ndim not in (1, 2) or matrix.dtype.kind not in "fiub":
        raise PartialOutError(
            f"{parameter} must be a matrix of real numbers, with a row for each observation; got "
            f"dtype {matrix.dtype} and shape {matrix.shape}.",
            code="unsupported_data_type",
        )
    if not matrix.shape[0]:
        raise PartialOutError("The data has no rows.", code="no_data_rows")
    if isinstance(matrix, np.ma.MaskedArray):
        matrix = np.where(np.ma.getmaskarray(matrix), np.nan, matrix.data)
    if isinstance(matrix, np.ndarray):
        matrix = np.asarray(matrix, np.float64 if matrix.itemsize > 8 else None)
    matrix = matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix
    if matrix.shape[1] > MAX_MATRIX_COLUMNS:
        raise PartialOutError(
            f"{parameter} has {matrix.shape[1]:,} columns, and the limit is "
            f"{MAX_MATRIX_COLUMNS:,}. Pass fewer columns at a time.",
            code="design_too_wide",
        )
    return matrix


def open_array_source(
    row_count: int, controls: Any, absorb: Any, weights: Any, preserve: Any = None
) -> tuple[DataSource, ModelSpec, list[str]]:
    """Return a source of the arrays beside a matrix, their model, and the preserved names."""
    arguments = {"controls": controls, "preserve": preserve, "absorb": absorb, "weights": weights}
    columns = {
        parameter: split_array_argument(parameter, argument, row_count)
        for parameter, argument in arguments.items()
    }
    if len(columns["weights"]) > 1:
        raise make_parameter_error("weights", "one column", weights)
    spec = build_residualization_spec(
        (),
        controls=[*columns["controls"], *columns["preserve"]],
        absorb=list(columns["absorb"]),
        weights=next(iter(columns["weights"]), None),
    )
    # The column "row" sets the row count if there is no other.
    data = reduce(or_, columns.values(), {"row": np.zeros(row_count, np.bool_)})
    source = open_source(data, {**spec.column_uses, "row": "auto"}, FileOptions())
    return source, spec, list(columns["preserve"])


def split_array_argument(parameter: str, argument: Any, row_count: int) -> dict[str, Any]:
    """Return the columns of `argument`, an array, a frame, a dict or None, by unique name.

    A name begins with `parameter`, as in `controls[age]` or `controls[0]`. Raise unless each column
    has `row_count` values.
    """
    columns: Mapping[Any, Any]
    if argument is None:
        return {}
    if isinstance(argument, Mapping):
        columns = argument
    elif hasattr(argument, "iloc") and argument.ndim == 2:
        labels = argument.columns if argument.columns.is_unique else range(argument.shape[1])
        columns = {label: argument.iloc[:, index] for index, label in enumerate(labels)}
    elif hasattr(type(argument), "columns"):
        names = getattr(argument, "column_names", None) or argument.columns
        columns = {name: argument[name] for name in names}
    elif isinstance(argument, list | tuple) and all(
        hasattr(item, "shape") and item.shape for item in argument
    ):
        columns = dict(enumerate(argument))
    elif hasattr(argument, "toarray"):
        columns = dict(enumerate(argument.toarray().reshape(argument.shape[0], -1).T))
    elif np.ndim(argument) == 2:
        columns = dict(enumerate(np.asarray(argument, None if is_matrix(argument) else object).T))
    else:
        columns = {None: argument}
    for column in columns.values():
        if isinstance(column, str) or not hasattr(column, "__len__"):
            raise make_parameter_error(
                parameter, "an array or a frame when data is a matrix", argument,
                "Pass the values, not the names of columns.",
            )  # fmt: skip
        if len(column) != row_count:
            raise PartialOutError(
                f"{parameter} must have one row for each of the matrix's {row_count:,} rows; got "
                f"{len(column):,}. Pass values, not column names, and transpose a matrix whose "
                "columns are the observations.",
                code="column_length_mismatch",
            )
    return {
        parameter if key is None else f"{parameter}[{key}]": column
        for key, column in columns.items()
    }
