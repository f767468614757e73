"""A source for Dask frames. Passes run on the user's scheduler and return only partial results."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any
from urllib.parse import unquote
from uuid import uuid4

import numpy as np
import polars as pl
from dask import delayed
from dask.base import get_scheduler
from dask.dataframe import from_delayed
from dask.dataframe.utils import make_meta
lazy import dask.dataframe.dask_expr.io.parquet as dask_parquet
lazy from distributed import as_completed

from partialout.column_names import find_column_index, quote_column_name
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import FloatArray
from partialout.execution.reducers import reduce_partial_results
from partialout.execution.thread_limit import get_thread_count
from partialout.execution.threads import limit_blas_threads
from partialout.sources.level_encoding import format_level
from partialout.sources.parquet import cast_hive_key
from partialout.sources.streaming import ColumnUses, PartitionTask, StreamSource
lazy from partialout.execution.serialization import serialize_object

_MERGE_FAN_IN = 8
_TYPE_SAMPLE_ROW_COUNT = 5

type HiveValues = tuple[pl.Series, pl.Series]
"""The distinct values of a hive partition key: as text, and as numbers or dates."""


class DaskSource(StreamSource):
    """A streamed source that reads the partitions of a Dask frame.

    Dask's declared metadata can differ from the data, and even its "known" categories can be
    incomplete. Categories are therefore read from the partitions, and each partition's dtypes are
    validated against the schema.
    """

    display_name = "The Dask frame"

    def __init__(self, frame: Any, column_uses: ColumnUses) -> None:
        self._frame, self.frame_library = frame.copy(), "pandas"
        self._hive_values: dict[str, HiveValues] = {}
        super().__init__([str(label) for label in frame.columns], column_uses)

    def _select_columns(self, requested_uses: ColumnUses) -> tuple[Any, dict[str, Any]]:
        """Return the frame with only the requested columns, and the Dask label of each name."""
        labels = list(self._frame.columns)
        column_labels = {
            name: labels[find_column_index(name, self.column_names)] for name in requested_uses
        }
        return self._frame[list(dict.fromkeys(column_labels.values()))], column_labels

    def _read_schema(self, requested_uses: ColumnUses) -> Mapping[str, pl.DataType]:
        frame, column_labels = self._select_columns(requested_uses)
        empty_frame = _make_empty_frame(frame)
        categorical_labels = [
            label for label, dtype in empty_frame.dtypes.items() if dtype == "category"
        ]
        categories_by_label = (
            _read_categories(frame[categorical_labels]) if categorical_labels else {}
        )
        hive_keys = _find_hive_keys(self._frame) if categorical_labels else set()
        schema: dict[str, pl.DataType] = {}
        for name, label in column_labels.items():
            type_sample = empty_frame[[label]]
            # An object column's type must be inferred from its values.
            if type_sample[label].dtype == object:
                partition_heads = (
                    partition.head(_TYPE_SAMPLE_ROW_COUNT)
                    for partition in frame[[label]].dropna().partitions
                )
                type_sample = next(
                    (partition for partition in partition_heads if len(partition)),
                    type_sample.astype("string"),
                )
            schema |= _convert_partition_to_polars(type_sample, {name: label}).schema
            if label not in categories_by_label:
                continue
            levels, is_sorted = _merge_categories(
                empty_frame[label].dtype, categories_by_label[label]
            )
            level_labels = pl.Series(levels, dtype=pl.String)
            if (
                label in hive_keys
                and (typed_levels := cast_hive_key(level_labels)).dtype != pl.String
            ):
                self._hive_values[name], schema[name] = (
                    (level_labels, typed_levels),
                    typed_levels.dtype,
                )
            elif (
                requested_uses[name] == "auto"
                and empty_frame[label].cat.categories.dtype == np.int32
            ):
                raise _make_ambiguous_key_error(name)
            else:
                schema[name] = pl.Enum(level_labels) if is_sorted else pl.Categorical()
        return schema

    def _build_partition_tasks(
        self,
        partition_function: Callable[..., Any],
        task: PartitionTask[Any],
        requested_uses: ColumnUses,
        *extra_args: object,
    ) -> list[Any]:
        """Return a delayed call of `partition_function` for each partition, in order.

        Its arguments are the wrapped `task`, the partition's index, the partition and `extra_args`.
        """
        frame, column_labels = self._select_columns(requested_uses)
        # One key for the task, so that its tables go to each worker once.
        wrapped_task = _PartitionTask(
            task, column_labels, dict(self._schema), dict(self._hive_values)
        )
        shared_task = delayed(wrapped_task, name=f"partialout-task-{uuid4().hex}", traverse=False)
        # Dask's full optimizer fuses files depending on the selected columns, so the partitions
        # would differ between passes.
        partitions = frame.simplify().to_delayed(optimize_graph=False)
        return [
            delayed(partition_function)(shared_task, *indexed_partition, *extra_args)
            for indexed_partition in enumerate(partitions)
        ]

    def _reduce_partitions(
        self,
        task: PartitionTask[Any],
        requested_uses: ColumnUses,
        partition_index: int | None = None,
    ) -> Any:
        partition_tasks = self._build_partition_tasks(_reduce_partition, task, requested_uses)
        tree_level = leaf_tasks = (
            partition_tasks if partition_index is None else [partition_tasks[partition_index]]
        )
        while len(tree_level) > 1:
            batches = (
                tree_level[start : start + _MERGE_FAN_IN]
                for start in range(0, len(tree_level), _MERGE_FAN_IN)
            )
            tree_level = [delayed(_merge_partition_results)(*batch) for batch in batches]
        with _translate_read_errors():
            return _compute_with_progress(
                tree_level[0], [leaf_task[0] for leaf_task in leaf_tasks]
            )[1]

    def _build_lazy_frame(
        self,
        task: PartitionTask[FloatArray],
        requested_uses: ColumnUses,
        output_names: Sequence[str],
    ) -> Any:
        frame, _ = self._select_columns(requested_uses)
        meta = _make_empty_frame(frame).iloc[:, :0].assign(**dict.fromkeys(output_names, 0.0))
        # Not map_partitions, through which a later selection could renumber the partitions.
        partition_tasks = self._build_partition_tasks(
            _compute_partition_columns, task, requested_uses, list(output_names)
        )
        divisions = frame.divisions if frame.known_divisions else None
        return from_delayed(partition_tasks, meta, divisions=divisions)


def _make_empty_frame(frame: Any) -> Any:
    """Return a pandas frame with the columns and index type of the Dask `frame`, and no rows."""
    return make_meta(frame)


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except PartialOutError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PartialOutError(
            f"A partition could not be read. {error}", code="partition_unreadable"
        ) from error


def _read_categories(frame: Any) -> dict[Any, list[Any]]:
    """Return a mapping from each column label of `frame` to a list of each partition's categories.

    This computes every partition of the Dask `frame` once.
    """
    column_labels = list(frame.columns)
    category_tasks = delayed(
        [delayed(_get_categories)(partition, column_labels) for partition in frame.to_delayed()]
    )
    with _translate_read_errors():
        categories_by_partition = _compute_with_progress(category_tasks, [])
    return dict(
        zip(column_labels, map(list, zip(*categories_by_partition, strict=True)), strict=True)
    )


def _get_categories(partition: Any, labels: Sequence[Any]) -> list[Any]:
    return [partition[label].astype("category").cat.categories for label in labels]


def _merge_categories(
    declared_dtype: Any, categories_by_partition: Sequence[Any]
) -> tuple[list[str], bool]:
    """Return the union of the partitions' categories as labels, and whether it is ordered.

    If `declared_dtype` contains every level, its order is used and the flag is True. Otherwise the
    levels of the partition with the most categories come first, and the flag is True only if that
    partition has every level or `declared_dtype` is ordered.
    """
    level_orders = [
        list(map(format_level, categories))
        for categories in sorted(categories_by_partition, key=len, reverse=True)
    ]
    levels = dict.fromkeys(level for level_order in level_orders for level in level_order)
    declared_levels = dict.fromkeys(map(format_level, declared_dtype.categories))
    if levels.keys() <= declared_levels.keys():
        return [level for level in declared_levels if level in levels], True
    return list(levels), declared_dtype.ordered or len(levels) == len(level_orders[0])


def _find_hive_keys(frame: Any) -> set[Any]:
    """Return the labels of the columns that `read_parquet` made from `key=value` directories.

    Dask reads such a partition key as a category, whereas `ParquetSource` infers numbers or dates.
    The keys are read from Dask's private expression graph; raise `PartialOutError` if the installed
    version of Dask lacks the expected attributes.
    """
    hive_labels = set()
    try:
        for reader in frame.expr.find_operations(dask_parquet.ReadParquet):
            dataset_info = reader._dataset_info
            if "all_files" in dataset_info:  # filesystem="arrow"
                directories = dataset_info["all_files"][0].path.split("/")[:-1]
                partition_keys = [
                    unquote(name.partition("=")[0]) for name in directories if "=" in name
                ]
            else:
                partition_keys = dataset_info["partition_names"]
            dtypes = reader.dtypes if reader.ndim == 2 else {reader.name: reader.dtypes}
            hive_labels |= {
                key
                for key in partition_keys
                if key in frame and frame[key].dtype == dtypes.get(key)
            }
    except (ImportError, AttributeError, KeyError) as error:
        raise PartialOutError(
            "Cannot identify the partition keys of the Dask frame with this version of Dask "
            f"({error!r}). Convert its categorical columns with .astype(str) or .astype(int).",
            code="unsupported_library_version",
        ) from error
    return hive_labels


def _make_ambiguous_key_error(name: str) -> PartialOutError:
    return PartialOutError(
        f"{name!r} is a category of integers, which is how Dask reads the key of a partitioned "
        f"directory. For a dummy for each value write C({quote_column_name(name)}); for the "
        "number, convert it with .astype(int).",
        column=name,
        code="ambiguous_partition_key",
    )


class _PartitionTask:
    """A partition task with the column labels, schema and hive values needed to run it.

    Wrapping them in an object prevents Dask from interpreting them as part of its task graph.
    """

    def __init__(
        self,
        task: PartitionTask[Any],
        column_labels: Mapping[str, Any],
        schema: Mapping[str, pl.DataType],
        hive_values: Mapping[str, HiveValues],
    ) -> None:
        self.task = task
        self.column_labels = column_labels
        self.schema = schema
        self.hive_values = hive_values

    def __getstate__(self) -> bytes:
        return serialize_object(vars(self), for_workers=True)

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def process_partition(self, partition_index: int, partition: Any) -> Iterator[Any]:
        """Convert `partition` to polars, validate its dtypes, and run the task on it."""
        columns = _convert_partition_to_polars(partition, self.column_labels).to_dict()
        for name, column in columns.items():
            if name in self.hive_values:
                columns[name] = column.replace_strict(*self.hive_values[name])
            else:
                _validate_dtype(column, self.schema[name], partition_index)
        return self.task(partition_index, iter([pl.DataFrame(columns)]))


def _validate_dtype(column: pl.Series, declared_dtype: pl.DataType, partition_index: int) -> None:
    """Raise `PartialOutError` if `column` and `declared_dtype` hold different kinds of value.

    The kinds are text, dates and numbers, so two dtypes of one kind, such as Int32 and Float64, are
    compatible. An all-null column is always accepted.
    """
    expected_kind, actual_kind = _classify_dtype(declared_dtype), _classify_dtype(column.dtype)
    if actual_kind != expected_kind and column.count():
        raise PartialOutError(
            f"The Dask frame declares that {column.name!r} holds {expected_kind}, but partition "
            f"{partition_index} holds {actual_kind}. Correct its meta=, or convert the column to "
            "one type in every partition.",
            column=column.name,
            code="schema_mismatch",
        )


def _classify_dtype(dtype: pl.DataType) -> str:
    if isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
        return "text or categories"
    return "dates" if isinstance(dtype, pl.Date | pl.Datetime) else "numbers"


def _convert_partition_to_polars(partition: Any, column_labels: Mapping[str, Any]) -> pl.DataFrame:
    """Convert selected columns of the pandas frame `partition` to a polars frame.

    `column_labels` maps each output name to its label in `partition`. Categories become strings.
    Raise `PartialOutError` if a column cannot be converted.
    """
    columns = {}
    for name, label in column_labels.items():
        column = partition[label]
        try:
            match type(column.dtype).__name__:
                case "CategoricalDtype":  # Each partition may have categories of its own.
                    column = column.cat.rename_categories(format_level).astype("string")
                case "SparseDtype":
                    column = column.sparse.to_dense()
                case "PeriodDtype":
                    column = column.dt.to_timestamp()
            columns[name] = pl.from_pandas(column)
        except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError) as error:
            raise PartialOutError(
                f"{name!r} holds values that cannot be streamed ({error}). "
                "Convert it to one type: numbers, dates or text.",
                code="unsupported_column_type",
            ) from error
    return pl.DataFrame(columns)


def _reduce_partition(shared_task: _PartitionTask, partition_index: int, partition: Any) -> Any:
    """Return the row count of `partition` and the merged results of `shared_task` on it."""
    with limit_blas_threads():
        # Copying finalizes each reducer, which releases its reference to the partition.
        return len(partition), deepcopy(
            reduce_partial_results(shared_task.process_partition(partition_index, partition))
        )


def _merge_partition_results(*partition_results: Any) -> Any:
    """Return the merge of `partition_results`, leaving them unmodified.

    They are deep-copied first, because merging mutates its operands and Dask may reuse them after a
    worker fails.
    """
    return reduce_partial_results(map(deepcopy, partition_results))


def _compute_partition_columns(
    shared_task: _PartitionTask, partition_index: int, partition: Any, output_names: list[str]
) -> Any:
    """Return the output of `shared_task` as a pandas frame with the index of `partition`."""
    output_values = np.hstack(
        [
            np.empty((len(output_names), 0)),
            *shared_task.process_partition(partition_index, partition),
        ]
    )
    return type(partition)(output_values.T, index=partition.index, columns=output_names)


def _compute_with_progress(root_task: Any, row_count_tasks: Sequence[Any]) -> Any:
    """Compute `root_task` on the user's scheduler and return its result.

    On a distributed cluster, each of `row_count_tasks` advances the progress display when it
    completes.
    """
    client = getattr(get_scheduler(), "__self__", None)
    if not hasattr(client, "scheduler_info"):
        has_thread_limit = "PARTIALOUT_THREADS" in os.environ
        return root_task.compute(**{"num_workers": get_thread_count()} if has_thread_limit else {})
    result_future, *count_futures = client.compute([root_task, *row_count_tasks])  # type: ignore[union-attr]
    for future in as_completed(count_futures):
        progress.add_completed_rows(future.result())
    return result_future.result()
