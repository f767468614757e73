"""The source and the model of a job on many columns, which patterns may select."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from partialout.formula.arguments import (
    parse_cluster_names,
    parse_column_names,
    parse_where_condition,
)
from partialout.formula.column_selection import ColumnSelection, select_columns
from partialout.formula.model_spec import ColumnNames, ModelSpec, build_residualization_spec
from partialout.io.file_options import FileOptions
from partialout.sample.data_input import (
    OpenedFile,
    is_directory_or_glob,
    open_model_source,
    open_source,
)
from partialout.sources.base import DataSource
from partialout.validation import make_parameter_error
lazy from partialout.io.readers import open_table


def open_wide_source(
    data: Any,
    columns: ColumnSelection,
    options: FileOptions,
    *,
    controls: ColumnNames,
    absorb: ColumnNames,
    weights: Hashable | None,
    preserve: ColumnNames = None,
    cluster: ColumnNames = None,
    where: str | None = None,
) -> tuple[DataSource, ModelSpec]:
    """Open `data`, and return it with a model whose outcomes are the selected `columns`.

    The model's terms are `controls` and then `preserve`. A pattern selects none of the columns that
    the other arguments name.
    """
    control_names = parse_column_names(controls, "controls")
    absorbed_names = parse_column_names(absorb, "absorb")
    preserved_names = parse_column_names(preserve, "preserve")
    cluster_names = parse_cluster_names(cluster, "cluster")
    if set(preserved_names) & {*control_names, *absorbed_names}:
        raise make_parameter_error("preserve", "columns outside controls and absorb", preserve)
    data = keep_standard_input_open(data, options)
    names = select_columns(
        columns,
        "columns",
        lambda: list_data_columns(data, options),
        [*control_names, *absorbed_names, *preserved_names, *cluster_names, str(weights or "")],
    )
    if not names:
        raise make_parameter_error("columns", "at least one column name", columns)
    spec = build_residualization_spec(
        names, controls=[*control_names, *preserved_names], absorb=absorbed_names, weights=weights
    )
    spec = replace(
        spec, cluster_columns=tuple(cluster_names), where_condition=parse_where_condition(where)
    )
    return open_model_source(spec, data, options), spec


def keep_standard_input_open(data: Any, options: FileOptions) -> Any:
    """Return `data`, or an `OpenedFile` if it is standard input, which can be read only once."""
    if isinstance(data, str) and data == "-":
        return OpenedFile(path=data, _options=options, _file=open_table(data, {}, options))
    return data


def list_data_columns(data: Any, options: FileOptions) -> Sequence[str]:
    """Return the names of all columns of `data`, in any form that `open_source` accepts."""
    if isinstance(data, OpenedFile):
        return data._file.column_names
    if isinstance(data, str | os.PathLike) and not is_directory_or_glob(os.fspath(data)):
        return open_table(os.fspath(data), {}, options).column_names
    if isinstance(data, Mapping):
        return list(map(str, data))
    if hasattr(type(data), "collect_schema"):
        return list(data.collect_schema())
    for attribute in ("column_names", "columns"):
        if hasattr(type(data), attribute):
            return list(map(str, getattr(data, attribute)))
    return open_source(data, {}, options).column_names
