"""The input of `fit_slopes`: two sets of columns, and the model that every pair of them shares."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.column_names import normalize_name
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import BoolArray, IntArray
from partialout.formula.arguments import parse_column_names
from partialout.formula.column_selection import select_columns
from partialout.formula.model_spec import ModelSpec, build_fit_spec
from partialout.formula.parser import make_column_node
from partialout.formula.terms import Term
from partialout.io.file_options import FileOptions
from partialout.notes import Note
from partialout.sample.column_matrix import (
    is_matrix,
    iter_missingness_patterns,
    read_column_matrix,
    split_array_argument,
    validate_matrix,
)
from partialout.sample.data_input import open_model_source
from partialout.sample.estimation_sample import Sample
from partialout.sample.preparation import prepare_sample
from partialout.sample.wide_input import keep_standard_input_open, list_data_columns
from partialout.sources.base import DataSource
from partialout.sources.columns import to_input_column
from partialout.sources.memory import MemorySource
from partialout.validation import make_parameter_error

MAX_PAIRS = 10_000_000


@dataclass(frozen=True)
class ColumnSet:
    """The columns of `y` or of `x`."""

    names: Sequence[str]
    values: Any
    """A dense or sparse matrix with NaN for missing, shape (columns, input rows)."""
    is_float32: BoolArray
    is_in_data: bool
    """Whether `names` are columns of the data, as opposed to those of a separate matrix."""
    logged_names: frozenset[str] = frozenset()
    """The columns whose `values` are their logarithms."""

    def take(self, indices: IntArray) -> NDArray[Any]:
        """Return the columns at the ascending `indices` as an array, which may be a view."""
        is_range = indices[-1] - indices[0] == len(indices) - 1
        values = self.values[slice(indices[0], indices[-1] + 1) if is_range else indices]
        return values if isinstance(values, np.ndarray) else np.asarray(values.toarray())

    def gather(self, indices: IntArray) -> NDArray[Any]:
        """Return the columns at `indices`, which may repeat and be in any order."""
        distinct_indices, offsets = np.unique(indices, return_inverse=True)
        return self.take(distinct_indices)[offsets]

    def iter_patterns(self, indices: IntArray) -> Iterator[tuple[IntArray, Any]]:
        """Group the ascending `indices` by their columns' finite rows: a mask, or True for all."""
        codes, row_masks = self._patterns
        indices = indices[np.argsort(codes[indices], kind="stable")]
        for group in np.split(indices, np.flatnonzero(np.diff(codes[indices], prepend=-1)))[1:]:
            yield group, row_masks[codes[group[0]]]

    @property
    def pattern_sizes(self) -> IntArray:
        """For each column, the number of columns that are finite on the same rows."""
        codes = self._patterns[0]
        return np.bincount(codes)[codes]

    @cached_property
    def _patterns(self) -> tuple[IntArray, list[Any]]:
        """Each column's index in a list of the distinct masks of finite rows, and that list."""
        codes, row_masks = np.zeros(len(self.names), np.intp), list[Any]([True])
        if self.values.dtype.kind == "f":
            with np.errstate(over="ignore", invalid="ignore"):
                sums = self.values @ np.ones(self.values.shape[1], self.values.dtype)
            if len(indices := np.flatnonzero(~np.isfinite(sums))):
                for offsets, row_mask in iter_missingness_patterns(self.take(indices)):
                    codes[indices[offsets]] = len(row_masks)
                    row_masks.append(row_mask)
        return codes, row_masks


@dataclass(frozen=True)
class PairInput:
    """The outcomes, the x columns, and the data and keywords of the models of their pairs."""

    source: DataSource
    keywords: Mapping[str, Any]
    """The keywords of `partialout.fit` that do not depend on the pair."""
    y: ColumnSet
    x: ColumnSet
    sample: Sample
    """The sample of the controls alone, on all rows."""
    sample_by_x: Mapping[int, Sample]
    """The sample with x as its focal term, for each index of a categorical or date x."""
    notes: Sequence[Note]

    def iter_x_samples(self) -> Iterator[tuple[Sample, IntArray]]:
        """Yield each sample of the controls, with the indices of the x that use it."""
        yield self.sample, np.setdiff1d(np.arange(len(self.x.names)), list(self.sample_by_x))
        for index, sample in self.sample_by_x.items():
            yield sample, np.array([index])

    def open_pair(self, y_index: int, x_index: int) -> tuple[DataSource, ModelSpec]:
        """Return the source and the specification of the single fit of one pair."""
        keywords = _build_pair_keywords(self.keywords, self.y.names[y_index], self.x.names[x_index])
        if x_index in self.sample_by_x and len(get_contrast(self.sample_by_x[x_index])) > 2:
            keywords["contrast"] = get_contrast(self.sample_by_x[x_index])[:2]
        spec, source = build_fit_spec(None, keywords), self.source
        for columns, index in ((self.y, y_index), (self.x, x_index)):
            if not columns.is_in_data:
                assert isinstance(source, MemorySource)
                name, [values] = columns.names[index], columns.take(np.array([index]))
                source = source.with_column(name, to_input_column(name, values.copy()))
        return source.select_columns(spec.column_uses), spec


def get_contrast(sample: Sample) -> list[str]:
    """Return the levels of the x of `sample`: the contrasted one, the reference, then the rest."""
    assert sample.roles.focal is not None
    levels = list(sample.roles.focal.levels)
    return [levels.pop(sample.roles.contrast_index + 1), *levels] if len(levels) > 1 else []


def open_pair_input(
    data: Any, y: Any, x: Any, keywords: Mapping[str, Any], options: FileOptions
) -> PairInput:
    """Open `data`, and read the columns that `y` and `x` select or hold into memory."""
    data = keep_standard_input_open(data, options)
    shared_spec = _build_spec_without_outcome(keywords, None)
    arguments = {"y": y, "x": x}
    matrices = {name: _read_matrix(name, argument) for name, argument in arguments.items()}
    _validate_row_order({"data": data, **arguments})
    names: dict[str, list[str]] = {"y": [], "x": []}
    for parameter, other in ("xy", "yx"):
        if matrices[parameter] is None:
            is_other_named = matrices[other] is None and isinstance(arguments[other], str | list)
            other_items = np.atleast_1d(
                np.array(arguments[other] if is_other_named else [], object)
            )
            names[parameter] = select_columns(
                arguments[parameter],
                parameter,
                lambda: list_data_columns(data, options),
                [
                    *shared_spec.column_uses,
                    *(str(item) for item in other_items if not isinstance(item, re.Pattern)),
                ],
            )
            if not names[parameter]:
                requirement = "a column name, a list of names, a pattern or a matrix"
                raise make_parameter_error(parameter, requirement, arguments[parameter])
    controls = parse_column_names(keywords.get("controls"), "controls")
    for keyword, roles, role_names in (
        ("categorical", "x", [*names["x"], *controls]),
        ("log", "y, x", [*names["y"], *names["x"], *controls]),
    ):
        known_keys = set(map(normalize_name, _select_named(keywords, keyword, role_names)))
        for name in parse_column_names(keywords.get(keyword), keyword):
            if normalize_name(name) not in known_keys:
                raise make_parameter_error(keyword, f"columns among {roles} and the controls", name)
    categorical_names = set(_select_named(keywords, "categorical", names["x"]))
    wide_spec = replace(
        shared_spec,
        outcomes=tuple(map(make_column_node, names["y"])),
        terms=(*shared_spec.terms, *(Term((make_column_node(name),)) for name in names["x"])),
    )
    if not wide_spec.column_uses:  # A source takes its row count from a column.
        wide_spec = replace(wide_spec, cluster_columns=(*list_data_columns(data, options)[:1],))
    source = open_model_source(wide_spec, data, options)
    sample = prepare_sample(source.select_columns(shared_spec.column_uses), shared_spec)
    sample_by_x = {
        index: prepare_sample(source.select_columns(spec.column_uses), spec)
        for index, name in enumerate(names["x"])
        if name in categorical_names or source.get_column_kind(name) not in ("number", "boolean")
        for spec in [_build_spec_without_outcome(keywords, name)]
    }
    if "contrast" in keywords and not any(map(get_contrast, sample_by_x.values())):
        raise PartialOutError(
            "contrast requires a categorical x. Omit it, or name x in categorical.",
            code="conflicting_parameters",
        )
    notes: list[Note] = []
    y_columns, x_columns = (
        _validate_row_count(parameter, matrix, source)
        if (matrix := matrices[parameter])
        else _read_columns(source, names[parameter], samples, keywords, notes)
        for parameter, samples in (("y", {}), ("x", sample_by_x))
    )
    if (pair_count := len(y_columns.names) * len(x_columns.names)) > MAX_PAIRS:
        raise PartialOutError(
            f"y and x make {pair_count:,} pairs, and the limit is {MAX_PAIRS:,}. Pass fewer "
            "columns at a time.",
            code="design_too_wide",
        )
    return PairInput(source, keywords, y_columns, x_columns, sample, sample_by_x, notes)


def _validate_row_order(arguments: Mapping[str, Any]) -> None:
    """Raise if two of the pandas `arguments` have the same index labels in different orders."""
    indexes = {name: item.index for name, item in arguments.items() if hasattr(item, "iat")}
    for (first_name, first), (name, index) in combinations(indexes.items(), 2):
        if len(index) == len(first) and not index.equals(first) and index.isin(first).all():
            raise PartialOutError(
                f"The index of {name} has the labels of {first_name} in another order, but rows "
                f"are matched by position. Pass {name}.loc[{first_name}.index] to match labels, "
                f"or {name}.to_numpy() if the order is right.",
                code="index_mismatch",
            )


def _select_named(keywords: Mapping[str, Any], keyword: str, names: Sequence[str]) -> list[str]:
    """Return those of `names` that the value of `keyword` lists."""
    keys = set(map(normalize_name, parse_column_names(keywords.get(keyword), keyword)))
    return [name for name in names if normalize_name(name) in keys] if keys else []


def _build_pair_keywords(keywords: Mapping[str, Any], y: str, x: str) -> dict[str, Any]:
    """Return `keywords` with `y` and `x`, and without other pairs' columns in the transforms."""
    names = [x, *parse_column_names(keywords.get("controls"), "controls")]
    return {
        **keywords,
        "y": y,
        "x": x,
        "categorical": _select_named(keywords, "categorical", names),
        "log": _select_named(keywords, "log", [y, *names]),
    }


def _build_spec_without_outcome(keywords: Mapping[str, Any], x_name: str | None) -> ModelSpec:
    """Return the model of `keywords` with no outcome, and with no x if `x_name` is None."""
    spec = build_fit_spec(None, _build_pair_keywords(keywords, "<y>", x_name or "<x>"))
    if x_name is None:
        spec = replace(spec, terms=spec.terms[1:], focal_index=None, contrast=None)
    return replace(spec, outcomes=())


def _read_matrix(parameter: str, argument: Any) -> ColumnSet | None:
    """Return the columns of `argument` if it is a numeric array or a frame, and otherwise None."""
    names = None
    if hasattr(type(argument), "columns"):
        columns = split_array_argument(parameter, argument, len(argument))
        names = [name[len(parameter) + 1 : -1] for name in columns]
        arrays = [to_input_column(name, values).to_floats for name, values in columns.items()]
        if not arrays or None in arrays:
            raise make_parameter_error(parameter, "a frame of numeric columns", names)
        argument = np.array([to_floats() for to_floats in filter(None, arrays)]).T
    elif type(argument).__name__ == "Series":
        name = str(argument.name or f"{parameter}[0]")
        if to_floats := to_input_column(name, argument).to_floats:
            argument, names = to_floats(), [name]
    if not is_matrix(argument) or (argument.ndim == 1 and argument.dtype.kind in "OUT"):
        return None
    matrix = validate_matrix(parameter, argument).T
    if not (column_count := matrix.shape[0]):
        raise make_parameter_error(parameter, "at least one column", argument.shape)
    return ColumnSet(
        names or [f"{parameter}[{index}]" for index in range(column_count)],
        matrix if isinstance(matrix, np.ndarray) else matrix.tocsr(),
        np.full(column_count, matrix.dtype in (np.float16, np.float32)),
        is_in_data=False,
    )


def _validate_row_count(parameter: str, columns: ColumnSet, source: DataSource) -> ColumnSet:
    """Return `columns`, a matrix, or raise unless its rows match those of `source`."""
    if not source.is_in_memory:
        raise PartialOutError(
            f"{parameter} is a matrix, so data must be in memory; got streamed data. Load the "
            f"controls into a frame, or pass column names as {parameter}.",
            code="unsupported_data_type",
        )
    if columns.values.shape[1] != source.row_count:
        raise PartialOutError(
            f"{parameter} must have one row for each of the data's {source.row_count:,} rows; got "
            f"{columns.values.shape[1]:,}. Transpose a matrix whose columns are the observations.",
            code="column_length_mismatch",
        )
    return columns


def _read_columns(
    source: DataSource,
    names: Sequence[str],
    samples: Mapping[int, Sample],
    keywords: Mapping[str, Any],
    notes: list[Note],
) -> ColumnSet:
    """Read the columns `names`, and add to `notes`. One with a sample is that sample's x column."""
    coded_columns = dict(_iter_coded_columns(source, names, samples))
    indices = [index for index in range(len(names)) if index not in coded_columns]
    matrix = read_column_matrix(source, [names[index] for index in indices])
    notes += matrix.notes
    values, is_float32 = matrix.values, np.zeros(len(names), np.bool_)
    is_float32[indices] = matrix.is_float32
    if coded_columns:
        values = np.empty((len(names), source.row_count))
        values[indices] = matrix.values
        values[list(coded_columns)] = list(coded_columns.values())
    logged_names = frozenset(_select_named(keywords, "log", names))
    for index, name in enumerate(names):
        if name in logged_names and index not in samples:
            if source.is_categorical(name):
                raise make_parameter_error("log", "numeric columns", name)
            with np.errstate(divide="ignore", invalid="ignore"):
                values[index], is_float32[index] = np.log(values[index]), False
    return ColumnSet(names, values, is_float32, True, logged_names)


def _iter_coded_columns(
    source: DataSource, names: Sequence[str], samples: Mapping[int, Sample]
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield the index and the values of each of `samples`' x, and of each constant text column."""
    for index, name in enumerate(names):
        sample = samples.get(index)
        if sample and sample.roles.focal and sample.roles.focal.columns:
            column = sample.roles.focal.columns[sample.roles.contrast_index]
            rows, row_values = sample.collect_arrays(
                lambda block, column=column: (block.row_indices, block.values[column]),  # type: ignore[misc]
                "reading columns",
            )
            values = np.zeros(source.row_count)  # The sample drops the other rows.
            values[rows] = row_values + sample.shift[column]
            yield index, values
        elif sample or (
            source.is_categorical(name)
            and np.count_nonzero(source.get_levels((name,)).row_counts) < 2
        ):
            yield index, np.zeros(source.row_count)
