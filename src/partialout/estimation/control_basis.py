"""The factored controls in memory, through which a matrix passes in batches of columns.

A matrix has shape (columns, input rows), in any memory layout and any real dtype.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.estimation.column_fit import BasisSolver, ColumnFit, NonFiniteColumnError
from partialout.estimation.factored_controls import FactoredControls, build_output_function
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray
from partialout.execution.reducers import reduce_partial_results
from partialout.execution.thread_limit import get_thread_count
from partialout.execution.threads import map_parallel, raise_if_cancelled
from partialout.sample import Sample, prepare_sample
from partialout.sample.column_matrix import iter_missingness_patterns
from partialout.sample.messages import MIN_MAGNITUDE

_VALUES_PER_TILE = 1 << 16
"""A tile and its fitted values fit in the L2 cache."""
_PROBE_ROW_COUNT = 16
_MAX_OFFSET = 30
_BATCH_COLUMNS = 4000
_MIN_TILE_ROWS = 32  # With fewer, the sums of a tile are nearly as large as the tile.
_BATCH_COLUMNS_WITH_EFFECTS = 16  # A batch's effect table has a row for each group.
MAX_SUBSET_VIF = 1e3


@dataclass(frozen=True)
class ColumnBatch:
    """Columns of a matrix that are finite on the same rows, with their fit on those rows."""

    columns: slice | IntArray
    """The indices of the columns in the matrix."""
    values: NDArray[Any]
    """The columns, shape (columns, input rows)."""
    basis: ControlBasis
    fit: ColumnFit

    def iter_tiles(self) -> Iterator[tuple[slice, Block, FloatArray]]:
        """Yield the tiles of `ControlBasis.iter_tiles`, for `fit.subtract_fitted`."""
        return self.basis.iter_tiles(self.values, self.fit.shift)

    def compute_residuals(self) -> FloatArray:
        """Return the residuals on the rows of `basis`, shape (columns, sample rows)."""
        return self.basis.compute_residuals(self.values, self.fit)


@dataclass(frozen=True)
class ControlBasis:
    """The basis of the controls on the rows of a sample, or on a subset of them."""

    controls: FactoredControls
    """The factorization that this basis derives from. It can have more rows than `block`."""
    solver: BasisSolver
    block: Block
    """One basis block of all the rows, with their weights, group codes and cluster codes."""
    _tile_blocks: dict[tuple[int, int], Block] = field(default_factory=dict, init=False)
    """The views of `block` that tiles have used, by first row and row count."""

    @classmethod
    def from_controls(cls, controls: FactoredControls) -> ControlBasis:
        """Evaluate the basis of `controls` on every row of its sample, in one pass."""
        convert_block, sample = controls.build_basis_function(), controls.projections.sample
        blocks = sample.reduce_blocks(lambda block: [convert_block(block)], "the controls")
        block = _map_block_arrays(lambda *arrays: np.concatenate(arrays, axis=-1), *blocks)
        if len(block) < sample.source.row_count:
            block.retained_offsets = np.concatenate([block.row_indices for block in blocks])
        return cls(controls, controls.solver, block)

    @cached_property
    def row_mask(self) -> BoolArray:
        """Whether each input row is in the basis, shape (input rows,)."""
        row_mask = np.zeros(self.controls.sample.source.row_count, np.bool_)
        row_mask[self.block.row_indices] = True
        return row_mask

    def select_rows(self, row_mask: BoolArray) -> ControlBasis | None:
        """Return the basis on the rows in `row_mask`, shape (input rows,); None if there is none.

        Singletons and redundant controls are dropped as in a fit of those rows alone.
        """
        offsets = np.flatnonzero(row_mask[self.block.row_indices])
        if len(offsets) == len(self.block):
            return self
        if not self.block.fixed_effects and (basis := self._orthonormalize_subset(offsets)):
            return basis
        return self.refactor_controls(row_mask)

    def refactor_controls(
        self, row_mask: BoolArray, transform: Callable[[Sample], Sample] = lambda sample: sample
    ) -> ControlBasis | None:
        """Do the work of `select_rows` from the data, applying `transform` to the new sample."""
        sample, row_mask = self.controls.sample, row_mask & self.row_mask
        try:
            subsample = prepare_sample(
                sample.source,
                sample.spec,
                sample.sample_counts.row_filter.fitted_transforms,
                ((), (lambda chunk: row_mask[chunk.row_indices],)),
            )
            controls = FactoredControls.from_sample(
                transform(subsample), self.controls.preserved_names
            )
        except PartialOutError:  # The rows are too few for the model, or confound it.
            return None
        return ControlBasis.from_controls(controls)

    def _orthonormalize_subset(self, offsets: IntArray) -> ControlBasis | None:
        """Return the basis on the rows `offsets` of `block`; None if it is nearly singular."""
        block = _map_block_arrays(lambda array: array.take(offsets, axis=-1), self.block)
        block.retained_offsets = self.block.row_indices[offsets]
        gram_matrix = block.apply_weights(block.values) @ block.values.T
        try:
            inverse_factor = np.linalg.inv(np.linalg.cholesky(gram_matrix))
        except np.linalg.LinAlgError:
            return None
        if not np.vecdot(inverse_factor, inverse_factor).max() < MAX_SUBSET_VIF:
            return None
        block.values = inverse_factor @ block.values
        total_weight = self.solver.total_weight * gram_matrix[0, 0]
        for values in block.extra_columns.values():  # Center the preserved columns again.
            values -= block.apply_weights(values).sum(axis=1, keepdims=True) / total_weight
        combinations = inverse_factor @ self.solver.combinations
        return ControlBasis(
            self.controls,
            replace(self.solver, total_weight=total_weight, combinations=combinations),
            block,
        )

    @property
    def rank(self) -> int:
        """The number of parameters: the independent controls, and the effects or the intercept."""
        return len(self.block.values) - 1 + self.solver.effect_solver.rank[0]

    def get_input_rows(self, rows: slice) -> slice | IntArray:
        """Return the input indices of the `rows` of `block`."""
        return rows if self.block.retained_offsets is None else self.block.retained_offsets[rows]

    def locate_rows(self, block: Block) -> slice:
        """Return the slice of these rows that `block`, from a pass over the same sample, holds."""
        offsets, start = self.block.retained_offsets, block.start_row
        start = start if offsets is None else int(offsets.searchsorted(start))
        return slice(start, start + len(block))

    def compute_residuals(self, matrix: NDArray[Any], fit: ColumnFit) -> FloatArray:
        """Return the residuals of `matrix` under `fit`, shape (columns, sample rows)."""
        residuals = np.empty_like(matrix, np.float64, shape=(len(matrix), len(self.block)))
        for rows, block, values in self.iter_tiles(matrix, fit.shift):
            fit.subtract_fitted(block, values, residuals[:, rows])
        return residuals

    def iter_tiles(
        self, matrix: NDArray[Any], shift: FloatArray
    ) -> Iterator[tuple[slice, Block, FloatArray]]:
        """Yield slices of the rows of `block`, each with its basis block and `matrix` − `shift`."""
        row_count = max(_VALUES_PER_TILE // len(matrix), _MIN_TILE_ROWS)
        has_effects = bool(self.block.fixed_effects)
        needs_copy = has_effects or matrix.dtype != np.float64 or shift.any()
        for start in range(0, len(self.block), row_count):
            rows = slice(start, start + row_count)
            values = matrix[:, self.get_input_rows(rows)]
            if needs_copy:
                values = np.subtract(values, shift[:, None], order="C" if has_effects else "K")
            if (key := (start, row_count)) not in self._tile_blocks:
                self._tile_blocks[key] = _map_block_arrays(itemgetter((..., rows)), self.block)
            yield rows, self._tile_blocks[key], values

    def fit_columns(self, matrix: NDArray[Any], is_float32: BoolArray) -> ColumnFit:
        """Regress the columns of `matrix`, which must be finite on these rows, on the controls."""
        shift = self._select_shift(matrix)
        return self.solver.fit_columns(
            partial(self._reduce_tiles, matrix, shift), shift, is_float32
        )

    def fit_and_multiply(
        self, matrix: NDArray[Any], is_float32: BoolArray, vectors: FloatArray, factors: FloatArray
    ) -> tuple[ColumnFit, FloatArray, FloatArray]:
        """Return the fit of `fit_columns`, and two products from the same pass over `matrix`.

        For the columns V of `matrix` minus the fit's `shift`, they are `vectors` @ V' and `factors`
        @ (V²)'. Both arguments have a column for each of these rows.
        """
        block, layout = self.block, self.solver.effect_solver.layout
        shift, size = self._select_shift(matrix), len(block.values)
        vectors = np.vstack([block.apply_weights(block.values), vectors])
        factors = np.vstack([block.apply_weights(np.ones(len(block))), factors])
        with np.errstate(over="ignore", invalid="ignore"):
            squares, products, group_sums = reduce_partial_results(  # type: ignore[misc]
                (
                    np.matmul(factors[:, None, rows], np.square(values).T)[:, 0],
                    vectors[:, rows] @ values.T,
                    layout.compute_group_sums(tile, values) if layout.term_slices else None,
                )
                for rows, tile, values in self.iter_tiles(matrix, shift)
            )
        sums = squares[0], products[:size].T, group_sums
        reduce_tiles = partial(self._reduce_tiles, matrix, shift)
        fit = self.solver.fit_columns(reduce_tiles, shift, is_float32, sums)
        return fit, products[size:], squares[1:]

    def _select_shift(self, matrix: NDArray[Any]) -> FloatArray:
        """Return the constant to subtract from each column of `matrix`, which is usually 0."""
        first_values = matrix[:, self.get_input_rows(slice(_PROBE_ROW_COUNT))].astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            # Only an offset far beyond a column's spread costs precision, and is worth subtracting.
            has_offset = np.abs(first_values[:, 0]) > _MAX_OFFSET * np.ptp(first_values, axis=1)
        is_tiny = np.abs(first_values[:, 0]) < MIN_MAGNITUDE  # `shift` reveals their underflow.
        return np.where(has_offset | is_tiny, first_values[:, 0], 0.0)

    def _reduce_tiles(
        self, matrix: NDArray[Any], shift: FloatArray, summarize: Callable[[Block, FloatArray], Any]
    ) -> Any:
        return reduce_partial_results(
            summarize(block, values) for _, block, values in self.iter_tiles(matrix, shift)
        )

    def map_batches[Result](
        self,
        matrix: NDArray[Any],
        process_batch: Callable[[ColumnBatch], Result],
        title: str,
        is_float32: BoolArray | None = None,
    ) -> list[Result]:
        """Fit the columns of `matrix` in batches, on threads; return `process_batch` of each.

        A column is fitted on the rows where it is finite. It is in no batch if `select_rows` gives
        None for those. `title` labels the progress. `is_float32` defaults to `matrix`'s precision.
        """
        column_count, row_count = matrix.shape
        if is_float32 is None:
            is_float32 = np.full(column_count, matrix.dtype in (np.float16, np.float32))
        target_size = _BATCH_COLUMNS_WITH_EFFECTS if self.block.fixed_effects else _BATCH_COLUMNS
        batch_size = max(
            min(target_size, -(-column_count // get_thread_count())),
            1,
            _VALUES_PER_TILE // row_count,
        )

        def process_columns(start: int) -> list[Result]:
            columns = slice(start, min(start + batch_size, column_count))
            results = list(map(process_batch, self._iter_batches(matrix, columns, is_float32)))
            progress.add_completed_rows(columns.stop - start)
            return results

        progress.begin_pass(title, column_count, unit="columns")
        result_lists = map_parallel(process_columns, range(0, column_count, batch_size))
        return [result for results in result_lists for result in results]

    def _iter_batches(
        self, matrix: NDArray[Any], columns: slice, is_float32: BoolArray
    ) -> Iterator[ColumnBatch]:
        """Yield the `columns` of `matrix` as one batch, or one for each pattern of missingness."""
        values = matrix[columns]
        try:
            fit = self.fit_columns(values, is_float32[columns])
        except NonFiniteColumnError:
            for offsets, row_mask in iter_missingness_patterns(values):
                raise_if_cancelled()
                if basis := self.select_rows(row_mask):
                    indices, pattern_values = columns.start + offsets, values[offsets]
                    fit = basis.fit_columns(pattern_values, is_float32[indices])
                    yield ColumnBatch(indices, pattern_values, basis, fit)
        else:
            yield ColumnBatch(columns, values, self, fit)

    def write_residuals(
        self,
        matrix: NDArray[Any],
        output: NDArray[Any],
        add_mean: bool,
        is_float32: BoolArray | None = None,
    ) -> None:
        """Store the residuals of `matrix` in `output`, which may be `matrix`; NaN if undefined."""
        is_written = np.zeros(len(matrix), np.bool_)

        def write_batch(batch: ColumnBatch) -> None:
            basis, columns = batch.basis, batch.columns
            compute_output = build_output_function(
                batch.fit, basis.solver.combinations[:, basis.controls.preserved_columns], add_mean
            )
            is_written[columns] = True
            # Indexing by an array copies, so such a batch's output is stored again at the end.
            batch_output = output[columns]
            for rows, block, values in batch.iter_tiles():
                if basis.block.retained_offsets is None:
                    compute_output(block, values, batch_output[:, rows])
                else:
                    batch_output[:, basis.get_input_rows(rows)] = compute_output(block, values)
            if basis.block.retained_offsets is not None:
                batch_output[:, ~basis.row_mask] = np.nan
            if not isinstance(columns, slice):
                output[columns] = batch_output

        self.map_batches(matrix, write_batch, "residuals", is_float32)
        output[~is_written] = np.nan


def _map_block_arrays(combine: Callable[..., NDArray[Any]], *blocks: Block) -> Block:
    """Return the block whose every array is `combine` of the corresponding arrays of `blocks`.

    The result has no `retained_offsets`.
    """

    def combine_fields(*fields: Any) -> Any:
        if isinstance(fields[0], dict):
            return {key: combine_fields(*(item[key] for item in fields)) for key in fields[0]}
        if isinstance(fields[0], tuple):
            return tuple(map(combine_fields, *fields, strict=True))
        return combine(*fields) if isinstance(fields[0], np.ndarray) else fields[0]

    arrays = {
        name: combine_fields(*(getattr(block, name) for block in blocks))
        for name in Block.__slots__
        if name not in ("start_row", "retained_offsets")
    }
    return Block(start_row=0, retained_offsets=None, **arrays)
