"""Least squares of many columns on one orthonormal basis, in time linear in their number.

The rows arrive in tiles: a basis block, and the columns' values on its rows. The `values` of a
basis block hold the basis, shape (vectors, rows), whose first vector is the intercept. Its vectors
are orthonormal under the weights, and all but the first are orthogonal to the fixed effects.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray
from partialout.linalg.fixed_effects.layout import FixedEffectLayout, get_group_sum_table
from partialout.linalg.fixed_effects.solver import FixedEffectSolver
from partialout.linalg.least_squares import RoundingTolerance
from partialout.sample.messages import MAX_MAGNITUDE, MIN_MAGNITUDE

type TileReducer = Callable[[Callable[[Block, FloatArray], Any]], Any]
"""A pass that merges a function's results over all tiles. With effects, it copies the values."""

_MIN_ONE_PASS_RESIDUAL_SHARE = 1e-4
"""The share of a column's sum of squares below which its fit is refined in a second pass."""


class NonFiniteColumnError(PartialOutError):
    """A column's sum of squares is not finite: a value is missing, infinite or too large."""


@dataclass(frozen=True)
class ColumnFit:
    """The regressions of several columns, each minus its `shift`, on a basis and fixed effects."""

    layout: FixedEffectLayout
    loadings: FloatArray
    """The coefficients on the basis vectors, shape (columns, vectors)."""
    effect_table: FloatArray | None
    """The fitted effects, shape (dummies, columns), or None without fixed effects."""
    shift: FloatArray
    means: FloatArray
    """The weighted means, with `shift` included. This and the fields below are (columns,)."""
    centered_ss: FloatArray
    """The weighted sums of squares about the means."""
    residual_ss: FloatArray
    """The weighted residual sums of squares; exactly 0 where they are only rounding error."""

    def subtract_fitted(self, block: Block, values: FloatArray, out: Any = None) -> FloatArray:
        """Return the residuals of the tile (`block`, `values`), shape (columns, rows).

        With fixed effects, `values` is overwritten. The residuals are stored in `out`, if given.
        """
        if self.effect_table is not None:
            self.layout.subtract_effects(block, self.effect_table, values)
        is_reusable = (
            out is not None and out.dtype == np.float64 and not np.may_share_memory(out, values)
        )
        fitted = np.matmul(
            self.loadings, block.values, out=out if is_reusable else np.empty_like(values)
        )
        residuals: FloatArray = np.subtract(values, fitted, out=fitted if out is None else out)
        residuals[self.residual_ss == 0] = 0.0
        return residuals

    def take(self, indices: IntArray) -> ColumnFit:
        """Return the regressions of the columns at `indices`."""
        return ColumnFit(
            self.layout,
            self.loadings[indices],
            None if self.effect_table is None else self.effect_table.take(indices, axis=1),
            *(
                item[indices]
                for item in (self.shift, self.means, self.centered_ss, self.residual_ss)
            ),
        )


@dataclass(frozen=True)
class BasisSolver:
    """The quantities of a basis that do not depend on the columns that are regressed on it."""

    effect_solver: FixedEffectSolver
    total_weight: float
    combinations: FloatArray
    """Each basis vector's weights on the design columns, shape (vectors, design columns)."""
    tolerance: RoundingTolerance
    """The rounding error of the design columns."""

    def fit_columns(
        self, reduce_tiles: TileReducer, shift: FloatArray, is_float32: BoolArray, sums: Any = None
    ) -> ColumnFit:
        """Regress the columns of `reduce_tiles`, from which `shift` was subtracted, on the basis.

        This takes one pass, or two if a column is fitted almost exactly. `is_float32` marks the
        columns stored in single precision. Raise `NonFiniteColumnError` for a non-finite value.
        `sums`, the result of `_sum_tile` over all rows, saves the first pass.
        """
        layout = self.effect_solver.layout
        with np.errstate(over="ignore", invalid="ignore"):
            sums = sums or reduce_tiles(lambda block, values: _sum_tile(layout, block, values))
        shifted_ss, intercept_loadings = sums[0], sums[1][:, 0].copy()
        self._validate_magnitudes(shifted_ss, shift)
        loadings, effect_table, residual_ss = self._solve_sums(*sums)
        first_fit = fit = ColumnFit(
            layout,
            loadings,
            effect_table,
            shift,
            shift + intercept_loadings / sqrt(self.total_weight),
            np.maximum(shifted_ss - intercept_loadings**2, 0.0),
            np.ones(len(shift)),
        )
        is_inexact = np.zeros(len(shift), np.bool_)
        if (residual_ss < _MIN_ONE_PASS_RESIDUAL_SHARE * shifted_ss).any():

            def sum_residuals(block: Block, values: FloatArray) -> tuple[Any, ...]:
                fraction_counts = np.count_nonzero(values[is_float32] % 1, axis=1)
                residuals = first_fit.subtract_fitted(block, values)
                return fraction_counts, *_sum_tile(layout, block, residuals)

            fraction_counts, *sums = reduce_tiles(sum_residuals)
            is_inexact[is_float32] = fraction_counts > 0  # float32 stores integers exactly.
            loading_correction, effect_correction, residual_ss = self._solve_sums(*sums)
            fit = replace(
                fit,
                loadings=loadings + loading_correction,
                effect_table=None if effect_table is None else effect_table + effect_correction,
            )
        tolerances = RoundingTolerance.from_norms(
            np.sqrt(shifted_ss), self.total_weight, shift, is_inexact
        ).float32_tolerances
        tolerances += np.abs(fit.loadings @ self.combinations) @ self.tolerance.float64_tolerances
        return replace(fit, residual_ss=np.where(residual_ss > tolerances**2, residual_ss, 0.0))

    def _solve_sums(
        self, sum_of_squares: FloatArray, loadings: FloatArray, group_sums: Any
    ) -> tuple[FloatArray, Any, FloatArray]:
        """Return the loadings, effect table and residual sums of squares for `_sum_tile`'s sums."""
        effect_table = None
        if group_sums is not None:
            loadings[:, 0] = 0.0  # The effects include the intercept.
            group_sums = get_group_sum_table(group_sums)
            effect_table = self.effect_solver.solve_effects(
                group_sums, np.sqrt(np.maximum(sum_of_squares, 1e-300))
            )
            sum_of_squares = sum_of_squares - np.einsum("gc,gc->c", group_sums, effect_table)
        return loadings, effect_table, sum_of_squares - np.vecdot(loadings, loadings)

    def _validate_magnitudes(self, shifted_ss: FloatArray, shift: FloatArray) -> None:
        """Raise if the columns' sums of squares `shifted_ss` are not finite, or underflow."""
        message = (
            "Some values are too {} to square: magnitudes must be between about "
            f"{MIN_MAGNITUDE:g} and {MAX_MAGNITUDE:g}. Rescale those columns."
        )
        if not np.isfinite(shifted_ss).all():
            raise NonFiniteColumnError(message.format("large"), code="values_out_of_range")
        is_small = (np.abs(shift) < MIN_MAGNITUDE) & (
            shifted_ss < self.total_weight * MIN_MAGNITUDE**2
        )
        if shift[is_small].any():
            raise PartialOutError(message.format("small"), code="values_out_of_range")


def _sum_tile(layout: FixedEffectLayout, block: Block, values: FloatArray) -> tuple[Any, ...]:
    """Return a tile's weighted sums of squares, products with the basis, and group sums or None."""
    weighted_values = block.apply_weights(values)
    return (
        np.einsum("cr,cr->c", weighted_values, values),
        (block.values @ weighted_values.T).T,
        layout.compute_group_sums(block, values) if layout.term_slices else None,
    )
