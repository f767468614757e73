"""The max-t correction, from Freedman and Lane's resampling of the residuals on the controls.

A resample gives a t statistic for every pair, and so a smallest p value. A pair's corrected p value
is the share of resamples whose smallest p value is at most its own. Exchangeable rows are permuted.
Otherwise each cluster or row has its sign flipped at random, and the t statistic is a robust one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtr

from partialout.estimation.control_basis import ControlBasis
from partialout.estimation.pair_design import FittedColumns, iter_pair_designs
from partialout.exceptions import PartialOutError
from partialout.execution import progress
from partialout.execution.blocks import BoolArray, FloatArray, IntArray
from partialout.execution.threads import map_parallel
from partialout.sample.pair_input import ColumnSet, PairInput
from partialout.validation import validate_integer

type Float32Array = NDArray[np.float32]

_VALUES_PER_SIDE = 64_000_000  # The residuals that are held at once, in single precision.
_VALUES_PER_PRODUCT = 2_000_000
_MIN_PRODUCT_ROWS = 256
_TIE_TOLERANCE = 1e-4  # The relative difference below which two t statistics are equal.


@dataclass(frozen=True)
class Resampling:
    """The number, the seed and the kind of the resamples."""

    count: int
    seed: int
    flips_signs: bool
    """Whether the rows are not exchangeable, so that signs are flipped and nothing is permuted."""

    @classmethod
    def from_arguments(cls, pairs: PairInput, count: object, seed: object) -> Resampling:
        """Validate the keywords `permutations` and `seed`, and that the model can be resampled."""
        spec = pairs.sample.spec
        has_unclustered_series = (
            spec.time_column or spec.panel_column
        ) and not spec.cluster_columns
        if (
            spec.count_column
            or spec.strata_column
            or len(spec.cluster_columns) > 1
            or has_unclustered_series
        ):
            raise PartialOutError(
                "correction='permutation' needs independent rows, or one cluster variable. It does "
                "not support counts, strata, two cluster variables, or time or panel without "
                "cluster. Use correction='holm'.",
                code="conflicting_parameters",
            )
        is_exchangeable = (
            not (spec.weight_column or spec.cluster_columns or spec.fixed_effects)
            and len(list(zip(range(2), iter_pair_designs(pairs), strict=False))) < 2
        )
        return cls(
            validate_integer("permutations", count, 1, 1_000_000),
            validate_integer("seed", seed),
            not is_exchangeable,
        )

    def draw(self, index: int, size: int) -> NDArray[Any]:
        """Return `size` signs or a permutation of `range(size)`. Resample 0 changes nothing."""
        if not index:
            return np.ones(size, np.int8) if self.flips_signs else np.arange(size)
        generator = np.random.default_rng([self.seed, index])
        if self.flips_signs:
            return np.where(generator.random(size, np.float32) < 0.5, np.int8(-1), np.int8(1))
        return generator.permutation(size)


def adjust_by_max_t(
    pairs: PairInput, p_values: FloatArray, resampling: Resampling, is_raw: bool
) -> FloatArray:
    """Return the single-step max-t correction of `p_values`, shape (outcomes, x).

    A pair's p value is first raised to that of the resampled statistic on the data, if that is
    larger. If `is_raw`, the models have no controls.
    """
    is_tested = ~np.isnan(p_values)
    min_p_values, observed_p_values = np.ones(resampling.count + 1), p_values.copy()
    test_count = int(is_tested.sum()) * len(min_p_values)
    # Each set of complete rows uses the same signs, which are worth storing if they are few.
    is_cached = (
        resampling.flips_signs and resampling.count * pairs.source.row_count <= _VALUES_PER_SIDE
    )
    draw = cache(resampling.draw) if is_cached else resampling.draw
    with progress.track_items("permutations", test_count, "tests") as advance:
        for design in iter_pair_designs(pairs):
            basis = design.raw_basis if is_raw else design.basis
            # With flips, each x has a vector for every control.
            x_width = len(basis.block.values) + 2 if resampling.flips_signs else 1
            y_size = max(_VALUES_PER_SIDE // len(basis.block), 1)
            pair_limit = _VALUES_PER_PRODUCT // min(y_size, len(design.y_indices))
            x_size = max(min(y_size // 4, pair_limit) // x_width, 1)
            for y_indices in np.split(
                design.y_indices, range(y_size, len(design.y_indices), y_size)
            ):
                y = _normalize_residuals(basis, pairs.y, y_indices)
                for start in range(0, len(design.x_indices), x_size):
                    x_indices = design.x_indices[start : start + x_size]
                    if not (mask := is_tested[cells := (y_indices, x_indices[:, None])]).any():
                        continue
                    x = _normalize_residuals(basis, pairs.x, x_indices)
                    statistic = _Statistic(basis, resampling, draw, x, y, mask)
                    squares = statistic.compute_squares(range(1))[0] * (1 - _TIE_TOLERANCE) ** 2
                    observed_p_values[cells] = np.maximum(
                        statistic.compute_p_values(squares), observed_p_values[cells]
                    )
                    maxima = map_parallel(
                        partial(statistic.compute_maxima, advance), statistic.split_resamples()
                    )
                    block_p_values = statistic.compute_p_values(np.concatenate(maxima))
                    np.minimum(min_p_values, block_p_values, out=min_p_values)
    counts = np.searchsorted(np.sort(min_p_values[1:]), observed_p_values, side="right")
    return np.maximum((1 + counts) / len(min_p_values), p_values)


def _normalize_residuals(
    basis: ControlBasis, columns: ColumnSet, indices: IntArray
) -> Float32Array:
    """Return the residuals of the `columns` at `indices`, times √weights and with norm 1 or 0."""
    block = basis.block
    residuals = np.empty((len(block), len(indices)), np.float32).T
    size = max(_VALUES_PER_PRODUCT // len(block), 1)

    def store_residuals(start: int) -> None:
        fitted = FittedColumns.from_columns(basis, columns, indices[start : start + size])
        values, sums_of_squares = fitted.residuals, fitted.fit.residual_ss
        values /= np.sqrt(np.where(sums_of_squares > 0, sums_of_squares, 1.0))[:, None]
        residuals[start : start + size] = (
            values if block.weights is None else values * np.sqrt(block.weights)
        )

    map_parallel(store_residuals, range(0, len(indices), size))
    return residuals


class _Statistic:
    """The squared t statistics of the pairs of `x` and `y`, which are normalized residuals."""

    def __init__(
        self,
        basis: ControlBasis,
        resampling: Resampling,
        draw: Callable[[int, int], NDArray[Any]],
        x: Float32Array,
        y: Float32Array,
        is_tested: BoolArray,
    ) -> None:
        block = basis.block
        self._resampling, self._y, self._is_tested = resampling, y, is_tested
        self._draw = draw
        self._df = max(len(block) - basis.rank - 1, 1)
        controls = block.values * np.sqrt(block.apply_weights(np.ones(len(block))))
        if not resampling.flips_signs:  # A permutation keeps the residuals' mean at 0.
            self._vectors = np.vstack([x, controls[1:]], dtype=np.float32)
            return
        sample = basis.controls.sample
        self._units, self._unit_count = block.row_indices, sample.source.row_count
        # A resample is not projected on the absorbed effects again, so they cost it no df.
        residual_df = max(len(block) - len(controls) - 1, 1)
        self._correction = len(block) / residual_df
        self._vectors = np.vstack([x, controls], dtype=np.float32)
        if block.cluster_codes:
            self._units = block.cluster_codes[0].astype(np.intp)
            self._unit_count = sample.structure.cluster_code_counts[0]
            self._df = max(sample.structure.cluster_variables[0].cluster_count - 1, 1)
            self._correction = (self._df + 1) / self._df * (len(block) - 1) / residual_df
        # A unit's score is ±(its sum of x·y) − Σ loading × (its sum of x·regressor), over the
        # orthonormal regressors: x and the controls. Its square expands to three terms.
        order = np.argsort(self._units, kind="stable")
        is_start = np.diff(self._units[order], prepend=-1) > 0
        starts, unit_indices = np.flatnonzero(is_start), np.empty(len(block), np.intp)
        unit_indices[order] = is_start.cumsum() - 1
        regressors = np.concatenate(
            [x[:, None], np.broadcast_to(controls, (len(x), *controls.shape))], axis=1
        )
        sums = np.add.reduceat((regressors * x[:, None])[..., order], starts, axis=-1)
        self._gram_matrices = (sums @ sums.mT).astype(np.float32)
        cross_vectors = (sums[..., unit_indices] * x[:, None]).reshape(-1, len(block))
        self._vectors = np.vstack([self._vectors, cross_vectors], dtype=np.float32)
        self._score_squares = (
            np.array(
                [
                    np.square(np.add.reduceat(y.T[order] * row[order, None], starts)).sum(axis=0)
                    for row in x
                ]
            )
            if block.cluster_codes
            else np.square(x) @ np.square(y).T
        )

    def split_resamples(self) -> list[range]:
        """Return batches of the resamples' indices, each of which is one matrix product."""
        narrow_count, wide_count = sorted((len(self._vectors), len(self._y)))
        row_count = max(_VALUES_PER_PRODUCT // max(wide_count, self._y.shape[1]), 1)
        if wide_count >= _MIN_PRODUCT_ROWS:
            row_count = max(row_count, _MIN_PRODUCT_ROWS)
        indices, size = range(self._resampling.count + 1), max(row_count // narrow_count, 1)
        return [indices[start : start + size] for start in indices[::size]]

    def compute_maxima(self, advance: Callable[[int], None], indices: range) -> Float32Array:
        """Return the largest squared t statistic of each resample in `indices`."""
        squares = self.compute_squares(indices)
        advance(len(indices) * int(self._is_tested.sum()))
        squares *= self._is_tested
        return np.asarray(squares.max(axis=(1, 2)))

    def compute_p_values(self, squares: Float32Array) -> FloatArray:
        """Return the two-sided p values of the squared t statistics `squares`."""
        return np.asarray(2 * stdtr(self._df, -np.sqrt(squares, dtype=np.float64)))

    def compute_squares(self, indices: range) -> Float32Array:
        """Return the squared t statistics, shape (resamples, x, outcomes)."""
        products, x_count = self._multiply_resamples(indices), len(self._is_tested)
        slope_squares = np.square(products[:, :x_count])
        if not self._resampling.flips_signs:
            loadings = products[:, x_count:]
            variances = 1 - np.einsum("bky,bky->by", loadings, loadings)[:, None] - slope_squares
            return np.asarray(self._df * slope_squares / np.maximum(variances, 1e-12))
        width = self._gram_matrices.shape[-1]
        loadings = np.empty((len(indices), x_count, width, len(self._y)), np.float32)
        loadings[:, :, 0] = products[:, :x_count]
        loadings[:, :, 1:] = products[:, None, x_count : x_count + width - 1]
        terms = self._gram_matrices @ loadings
        terms -= 2 * products[:, x_count + width - 1 :].reshape(loadings.shape)
        variances = self._score_squares + np.einsum("bxky,bxky->bxy", loadings, terms)
        return np.asarray(slope_squares / np.maximum(self._correction * variances, 1e-20))

    def _multiply_resamples(self, indices: range) -> Float32Array:
        """Return the vectors times the resampled residuals, shape (resamples, vectors, outcomes).

        The side with fewer rows is resampled, which gives the same products.
        """
        resampling, resamples_y = self._resampling, len(self._y) < len(self._vectors)
        narrow, wide = (self._y, self._vectors) if resamples_y else (self._vectors, self._y)
        row_count = narrow.shape[1]
        resampled = np.empty((len(indices), *narrow.shape), np.float32)
        for index, values in zip(indices, resampled, strict=True):
            if resampling.flips_signs:
                np.multiply(narrow, self._draw(index, self._unit_count)[self._units], values)
            elif resamples_y:
                values[:, self._draw(index, row_count)] = narrow
            else:
                narrow.take(self._draw(index, row_count), axis=1, out=values, mode="wrap")
        products = (resampled.reshape(-1, row_count) @ wide.T).reshape(
            len(indices), len(narrow), -1
        )
        return products.mT if resamples_y else products
