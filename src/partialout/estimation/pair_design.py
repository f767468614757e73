"""The slopes of many outcomes on many x, one pair at a time, from controls that are factored once.

Pairs that are complete on the same rows share a `PairDesign`. Their columns pass through it in
blocks, each of which gives the slopes of all its pairs by one matrix product.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.estimation.column_fit import ColumnFit
from partialout.estimation.control_basis import ControlBasis
from partialout.estimation.factored_controls import FactoredControls
from partialout.estimation.submodels import build_submodel_sample
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray
from partialout.execution.threads import raise_if_cancelled
from partialout.linalg.least_squares import RoundingTolerance
from partialout.sample import Sample, prepare_sample
from partialout.sample.pair_input import ColumnSet, PairInput, get_contrast
from partialout.sample.survey_design import read_survey_design

VALUES_PER_BLOCK = 2_000_000
_MIN_BLOCK_COLUMNS = 256  # Fewer columns of a row-major matrix are slow to read.
MIN_RESIDUAL_SHARE = 1e-4
"""The share of a sum of squares below which a residual is evaluated, to avoid cancellation."""
_MIN_SCORE_SHARE = 1e-5  # The same for `PairBlock.score_squares`, which then has 10 digits.


@dataclass(frozen=True)
class PairDesign:
    """The controls on the rows where the outcomes `y_indices` and the `x_indices` are complete."""

    y_indices: IntArray
    x_indices: IntArray
    basis: ControlBasis

    @cached_property
    def raw_basis(self) -> ControlBasis:
        """The basis of the raw slope: the intercept, and the other levels of a categorical x."""
        sample = build_submodel_sample(self.basis.controls.sample, (), None, None, None, None)
        return ControlBasis.from_controls(FactoredControls.from_sample(sample))

    def split_columns(self, value_count: int) -> list[tuple[IntArray, IntArray]]:
        """Return blocks of y and x indices, with up to 4 × `value_count` values on each side."""
        size = max(value_count // len(self.basis.block), 1)
        size = max(size, min(4 * size, _MIN_BLOCK_COLUMNS))
        y_size = min(size, len(self.y_indices))
        x_size = min(size, max(VALUES_PER_BLOCK // 8 // y_size, 1))
        return [
            (self.y_indices[y_start : y_start + y_size], self.x_indices[x_start : x_start + x_size])
            for y_start in range(0, len(self.y_indices), y_size)
            for x_start in range(0, len(self.x_indices), x_size)
        ]


def build_pair_design(sample: Sample, y_indices: IntArray, x_indices: IntArray) -> PairDesign:
    """Factor the controls of `sample` for the columns at `y_indices` and `x_indices`."""
    basis = ControlBasis.from_controls(FactoredControls.from_sample(sample))
    return PairDesign(y_indices, x_indices, basis)


def iter_pair_designs(
    pairs: PairInput, is_pending: BoolArray | None = None
) -> Iterator[PairDesign]:
    """Yield a design for each combination of missing rows that leaves enough rows for a model.

    A column is omitted if none of its pairs in a design `is_pending`, shape (outcomes, x).
    """
    if is_pending is None:
        is_pending = np.ones((len(pairs.y.names), len(pairs.x.names)), np.bool_)
    for sample, sample_indices in pairs.iter_x_samples():
        for x_indices, x_rows in pairs.x.iter_patterns(sample_indices):
            pending_indices = np.flatnonzero(is_pending[:, x_indices].any(axis=1))
            for y_indices, y_rows in pairs.y.iter_patterns(pending_indices):
                raise_if_cancelled()
                if subsample := _select_rows(sample, x_rows & y_rows):
                    is_x_pending = is_pending[y_indices[:, None], x_indices].any(axis=0)
                    yield build_pair_design(subsample, y_indices, x_indices[is_x_pending])


def _select_rows(sample: Sample, row_mask: Any) -> Sample | None:
    """Return `sample` on the rows in `row_mask`; None if they lack the model's rows or contrast."""
    if row_mask is True:
        return sample
    spec = sample.spec
    if sample.roles.focal and (levels := get_contrast(sample)):
        spec = replace(spec, contrast=(levels[0], levels[1]))
    try:
        subsample = prepare_sample(
            sample.source,
            spec,
            sample.sample_counts.row_filter.fitted_transforms,
            ((), (lambda chunk: row_mask[chunk.row_indices],)),
        )
    except PartialOutError:
        return None
    if spec.strata_column is None:
        return subsample
    # A missing value, unlike a selection, leaves its sampling unit in the survey's subpopulation.
    design = read_survey_design(
        sample.source, spec, sample.request, subsample.sample_counts, sample.sample_counts
    )
    return replace(subsample, structure=replace(subsample.structure, survey_design=design))


@dataclass(frozen=True)
class FittedColumns:
    """Columns with their regression on the controls."""

    basis: ControlBasis
    values: NDArray[Any]
    """The columns, shape (columns, input rows)."""
    fit: ColumnFit

    @classmethod
    def from_columns(
        cls, basis: ControlBasis, columns: ColumnSet, indices: IntArray
    ) -> FittedColumns:
        """Regress the `columns` at `indices` on `basis`."""
        values = columns.take(indices)
        return cls(basis, values, basis.fit_columns(values, columns.is_float32[indices]))

    @cached_property
    def residuals(self) -> FloatArray:
        """The residuals, shape (columns, sample rows), in the memory order of `values`."""
        return self.basis.compute_residuals(self.values, self.fit)

    @property
    def tolerances(self) -> FloatArray:
        """The norm of each column's rounding error."""
        fit, total_weight = self.fit, self.basis.solver.total_weight
        return RoundingTolerance.from_norms(
            np.sqrt(fit.centered_ss), total_weight, fit.means, np.zeros(0, np.bool_)
        ).float64_tolerances

    def center_values(self) -> FloatArray:
        """Return the columns minus their means, shape (columns, sample rows)."""
        block = self.basis.block
        centered = self.values[:, self.basis.get_input_rows(slice(None))] - self.fit.means[:, None]
        centered -= (
            block.apply_weights(centered).sum(1, keepdims=True) / self.basis.solver.total_weight
        )
        return np.asarray(centered)


@dataclass(frozen=True)
class PairBlock:
    """The regressions of some outcomes on some x. Each array has shape (x, outcomes).

    A pair that is not `is_defined` has a slope of 0.
    """

    y: FittedColumns
    x: FittedColumns
    is_defined: BoolArray
    """Whether the controls leave variation in both columns."""
    slopes: FloatArray
    raw_slopes: FloatArray
    residual_ss: FloatArray
    """The weighted residual sum of squares; exactly 0 where it is only rounding error."""
    score_squares: FloatArray | None
    """The uncorrected sandwich variance by row, if the pass that fitted the outcomes gave it."""

    @classmethod
    def from_columns(
        cls,
        values: NDArray[Any],
        is_float32: BoolArray,
        x: FittedColumns,
        raw_x_residuals: FloatArray,
        needs_score_squares: bool,
    ) -> PairBlock:
        """Solve every pair of the outcomes `values`, shape (outcomes, input rows), and `x`.

        `raw_x_residuals` are those of x in the model of the raw slope.
        """
        basis, block, x_ss = x.basis, x.basis.block, x.fit.residual_ss[:, None]
        directions = block.apply_weights(np.vstack([x.residuals, raw_x_residuals]))
        regressors = factors = np.empty((0, len(block)))
        if needs_score_squares and x_ss.size == 1 and x_ss.all() and not block.fixed_effects:
            regressors = np.vstack([block.values, x.residuals / x_ss**0.5])
            factors = block.apply_weights(regressors[-1:])
            factors = factors * block.divide_by_frequency(factors)
        fit, all_products, y_squares = basis.fit_and_multiply(
            values, is_float32, np.vstack([directions, factors * regressors]), factors
        )
        products, raw_products, score_products = np.split(all_products, [len(x_ss), 2 * len(x_ss)])
        y, y_ss = FittedColumns(basis, values, fit), fit.residual_ss
        is_defined, score_squares = (x_ss > 0) & (y_ss > 0), None
        if block.fixed_effects or (y_ss < MIN_RESIDUAL_SHARE * y.fit.centered_ss).any():
            products = directions[: len(x_ss)] @ y.residuals.T
        raw_x_ss = np.vecdot(directions[len(x_ss) :], raw_x_residuals)[:, None]
        slopes, raw_slopes = (
            np.divide(numerator, denominator, out=np.zeros(is_defined.shape), where=is_defined)
            for numerator, denominator in ((products, x_ss), (raw_products, raw_x_ss))
        )
        residual_ss = y_ss - slopes * products
        for i, j in np.argwhere(residual_ss < MIN_RESIDUAL_SHARE * y_ss):
            residual = y.residuals[j] - slopes[i, j] * x.residuals[i]
            correction = directions[i] @ residual / x_ss[i, 0]
            slopes[i, j] += correction
            residual -= correction * x.residuals[i]
            sum_of_squares = block.apply_weights(residual) @ residual
            tolerance = y.tolerances[j] + abs(slopes[i, j]) * x.tolerances[i]
            residual_ss[i, j] = sum_of_squares * (sum_of_squares > tolerance**2)
        if len(factors):  # Σ factor·(y − loadings·regressors)² expands to three terms.
            loadings = np.vstack([fit.loadings.T, slopes * x_ss**0.5])
            terms = (factors * regressors) @ regressors.T @ loadings - 2 * score_products
            sums = y_squares + np.einsum("ky,ky->y", loadings, terms)
            if (sums > _MIN_SCORE_SHARE * y_squares)[is_defined].all():
                score_squares = sums / x_ss
        return cls(y, x, is_defined, slopes, raw_slopes, residual_ss, score_squares)

    def take_outcomes(self, indices: IntArray) -> PairBlock:
        """Return the pairs of the outcomes at `indices`, without `score_squares`."""
        y = FittedColumns(self.y.basis, self.y.values[indices], self.y.fit.take(indices))
        arrays = self.slopes, self.raw_slopes, self.residual_ss
        slopes, raw_slopes, residual_ss = (array[:, indices] for array in arrays)
        is_defined = self.is_defined[:, indices]
        return PairBlock(y, self.x, is_defined, slopes, raw_slopes, residual_ss, None)

    @property
    def rows(self) -> Block:
        """The basis block, which has the weights and the codes of all rows."""
        return self.y.basis.block

    @cached_property
    def directions(self) -> FloatArray:
        """Each x's residual divided by its sum of squares, shape (x, sample rows)."""
        x_ss = self.x.fit.residual_ss
        return self.x.residuals / np.where(x_ss > 0, x_ss, 1.0)[:, None]

    @property
    def is_nearly_exact(self) -> BoolArray:
        """Whether x explains so much of y's residual that sums over that residual cancel."""
        return self.is_defined & (self.residual_ss < MIN_RESIDUAL_SHARE * self.y.fit.residual_ss)

    def compute_residuals(self, x_index: int, y_indices: IntArray, rows: slice) -> FloatArray:
        """Return the residuals of the pairs of one x on the sample's `rows`."""
        residuals = self.y.residuals[y_indices, rows]
        residuals -= self.slopes[x_index, y_indices, None] * self.x.residuals[x_index, rows]
        residuals[self.residual_ss[x_index, y_indices] == 0] = 0.0
        return residuals


def solve_pair_block(
    pairs: PairInput,
    design: PairDesign,
    y_indices: IntArray,
    x_indices: IntArray,
    is_raw: bool,
    needs_score_squares: bool,
) -> PairBlock:
    """Return the regressions of the columns at the indices; if `is_raw`, without the controls."""
    basis = design.raw_basis if is_raw else design.basis
    x = FittedColumns.from_columns(basis, pairs.x, x_indices)
    x_term = basis.controls.sample.roles.focal
    if x_term and len(x_term.columns) > 1:
        raw_x = FittedColumns.from_columns(design.raw_basis, pairs.x, x_indices).residuals
    else:
        raw_x = x.center_values()
    return PairBlock.from_columns(
        pairs.y.take(y_indices), pairs.y.is_float32[y_indices], x, raw_x, needs_score_squares
    )
