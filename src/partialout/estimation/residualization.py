"""Residualization of any number of columns on the same controls, for `partialout.residualize`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.estimation.control_basis import ControlBasis
from partialout.estimation.factored_controls import FactoredControls, build_output_function
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray
from partialout.formula.model_spec import ModelSpec
from partialout.formula.parser import FormulaNode
from partialout.notes import Note
from partialout.sample import Sample, prepare_sample
from partialout.sample.column_matrix import read_column_matrix
from partialout.sources.base import (
    Chunk,
    ColumnRequest,
    DataSource,
    NonFiniteValueError,
    make_frame,
)
from partialout.sources.memory import MemorySource
from partialout.validation import validate_choice

_COLUMNWISE_ADVICE = 'To fit each column on its own complete rows, pass missing="columnwise".'
_MAX_NARROW_COLUMNS = 32
"""Up to this many outcomes, it is fastest to factor them with the controls in one pass."""


def build_control_basis(
    source: DataSource, spec: ModelSpec, preserved_names: Sequence[str] = ()
) -> ControlBasis:
    """Factor the controls of `spec` in memory. Its outcomes, if any, only select complete rows."""
    sample = prepare_sample(source, spec)
    return ControlBasis.from_controls(FactoredControls.from_sample(sample, preserved_names))


def residualize_matrix(
    basis: ControlBasis, matrix: Any, add_mean: bool, missing: str | None
) -> NDArray[Any]:
    """Return the residuals of `matrix`, dense or sparse, as an array of its shape (rows, columns).

    `missing` is as in `partialout.residualize`. float32 stays float32.
    """
    dtype = np.float32 if matrix.dtype in (np.float16, np.float32) else np.float64
    if isinstance(matrix, np.ndarray):
        output = np.empty_like(matrix, dtype)
    else:
        matrix = output = matrix.astype(dtype, copy=False).toarray()
    if _is_listwise(missing or "columnwise"):
        complete_basis = basis.select_rows(np.isfinite(matrix).all(axis=1))
        if complete_basis is None:
            raise PartialOutError(
                "Too few rows are complete in every column.",
                advice=_COLUMNWISE_ADVICE,
                code="no_rows_left",
            )
        basis = complete_basis
    basis.write_residuals(matrix.T, output.T, add_mean)
    return output


def residualize_source(
    source: DataSource,
    spec: ModelSpec,
    output_names: Sequence[str],
    preserved_names: Sequence[str],
    add_mean: bool,
    missing: str | None,
) -> tuple[Any, list[Note]]:
    """Return a frame of the outcomes' residuals, aligned with the input rows, and the notes.

    `missing` is as in `partialout.residualize`.
    """
    is_listwise = _is_listwise(missing or "listwise")
    arguments = spec, output_names, preserved_names, add_mean, is_listwise
    try:
        if isinstance(source, MemorySource) and (
            not is_listwise
            or len(spec.outcomes) > _MAX_NARROW_COLUMNS
            or any(source.get_column(outcome.value).is_float32 for outcome in spec.outcomes)
        ):
            return _residualize_in_memory(source, *arguments)
        return _residualize_by_row_passes(source, *arguments)
    except PartialOutError as error:
        if error.code != "no_rows_left" or not is_listwise:
            raise
        prepare_sample(source, replace(spec, outcomes=()))  # Raises if the controls are the cause.
        raise PartialOutError(str(error), advice=_COLUMNWISE_ADVICE, code=error.code) from None


def _is_listwise(missing: str) -> bool:
    return validate_choice("missing", missing, ("listwise", "columnwise")) == "listwise"


def _residualize_in_memory(
    source: MemorySource,
    spec: ModelSpec,
    output_names: Sequence[str],
    preserved_names: Sequence[str],
    add_mean: bool,
    is_listwise: bool,
) -> tuple[Any, list[Note]]:
    """Do the work of `residualize_source` on a matrix of the outcomes."""
    columns = read_column_matrix(source, [outcome.value for outcome in spec.outcomes])
    matrix = columns.values
    incomplete_indices = np.flatnonzero(~np.isfinite(matrix).all(axis=1)) if is_listwise else ()
    incomplete_outcomes = tuple(spec.outcomes[index] for index in incomplete_indices)
    basis = build_control_basis(
        source, replace(spec, outcomes=incomplete_outcomes), preserved_names
    )
    basis.write_residuals(matrix, matrix, add_mean, columns.is_float32)
    keeps_precision = columns.is_float32 & (source.input_path is None)
    residuals = {
        name: values.astype(np.float32) if is_float32 else values
        for name, values, is_float32 in zip(output_names, matrix, keeps_precision, strict=True)
    }
    notes = list(dict.fromkeys([*basis.controls.iter_notes(), *columns.notes]))
    return make_frame(source.frame_library, residuals, source.pandas_index), notes


def _residualize_by_row_passes(
    source: DataSource,
    spec: ModelSpec,
    output_names: Sequence[str],
    preserved_names: Sequence[str],
    add_mean: bool,
    is_listwise: bool,
) -> tuple[Any, list[Note]]:
    """Do the work of `residualize_source` without storing any rows, as a stream requires."""
    outcome_groups = [spec.outcomes] if is_listwise else _group_streamed_outcomes(source, spec)
    index_by_outcome = {outcome: index for index, outcome in enumerate(spec.outcomes)}
    notes: list[Note] = []
    group_outputs, requests = [], []
    for outcomes in outcome_groups:
        group_spec = replace(spec, outcomes=outcomes)
        is_narrow = len(outcomes) <= _MAX_NARROW_COLUMNS
        try:
            try:  # As in a fit, the first pass checks the streamed values as it reads them.
                sample = prepare_sample(source, group_spec, assume_finite=True)
                controls = FactoredControls.from_sample(sample, preserved_names, is_narrow)
            except NonFiniteValueError:
                sample = prepare_sample(source, group_spec)
                controls = FactoredControls.from_sample(sample, preserved_names, is_narrow)
        except PartialOutError:
            if is_listwise:
                raise
            # The column stays null, unless the fault is in the controls themselves.
            controls_sample = prepare_sample(source, replace(spec, outcomes=()))
            FactoredControls.from_sample(controls_sample, preserved_names)
            requests.append(controls_sample.request)
            continue
        indices = np.array([index_by_outcome[outcome] for outcome in outcomes])
        compute_output = (
            controls.build_outcome_function(add_mean)
            if is_narrow
            else _fit_sample_outcomes(sample, controls, add_mean)
        )
        group_outputs.append((indices, sample.block_builder, compute_output))
        requests.append(sample.request)
        notes += controls.iter_notes()

    def compute_chunk_output(chunk: Chunk) -> FloatArray:
        output = np.empty((0, 0))
        for indices, build_block, compute_output in group_outputs:
            if (block := build_block(chunk)) is None:
                continue
            values = compute_output(block)
            if values.shape == (len(output_names), chunk.row_count):
                return values
            if not output.size:
                output = np.full((len(output_names), chunk.row_count), np.nan)
            output[indices[:, None], block.row_indices - chunk.start_row] = values
        return output if output.size else np.full((len(output_names), chunk.row_count), np.nan)

    request = replace(
        requests[0],
        numeric_columns=tuple(
            dict.fromkeys(name for request in requests for name in request.numeric_columns)
        ),
    ).with_group_keys([key for request in requests for key in request.group_keys])
    frame = source.map_to_input_rows(compute_chunk_output, request, output_names)
    return frame, list(dict.fromkeys(notes))


def _fit_sample_outcomes(
    sample: Sample, controls: FactoredControls, add_mean: bool
) -> Callable[[Block], FloatArray]:
    """Fit the outcomes of `sample`; return a function that computes their output on a block."""
    convert_block = controls.build_basis_function()
    outcomes = slice(sample.roles.outcomes[0].columns.start, None)
    fit = controls.solver.fit_columns(
        lambda summarize_tile: sample.reduce_blocks(
            lambda block: summarize_tile(convert_block(block), block.values[outcomes]),
            "fitting the columns",
        ),
        sample.shift[outcomes],
        sample.single_precision_mask[outcomes],
    )
    compute_output = build_output_function(
        fit, controls.solver.combinations[:, controls.preserved_columns], add_mean
    )
    return lambda block: compute_output(convert_block(block), block.values[outcomes])


def _group_streamed_outcomes(source: DataSource, spec: ModelSpec) -> list[tuple[FormulaNode, ...]]:
    """Return the complete numeric outcomes of `spec` as one group, and each other as its own."""
    numeric_outcomes = [node for node in spec.outcomes if source.has_numeric_values(node.value)]
    names = tuple(node.value for node in numeric_outcomes)
    request = ColumnRequest(names, ())
    source.prefetch_columns(request)
    is_incomplete = source.reduce_chunks(
        lambda chunk: np.array([not np.isfinite(chunk.numeric_columns[n]).all() for n in names]),
        request,
        "finding missing values",
    )
    complete_outcomes = dict.fromkeys(
        node
        for index, node in enumerate(numeric_outcomes)
        if is_incomplete is None or not is_incomplete[index]
    )
    groups: list[tuple[FormulaNode, ...]]
    groups = [(node,) for node in spec.outcomes if node not in complete_outcomes]
    return [tuple(complete_outcomes), *groups] if complete_outcomes else groups
