"""The hat matrix H of a model, which maps y to its fitted values, in implicit form."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, BlockSource, FloatArray, IntArray
from partialout.linalg.fixed_effects.layout import FixedEffectLayout
from partialout.linalg.fixed_effects.leverage import MAX_LEVERAGE_GROUPS
from partialout.linalg.fixed_effects.solver import FixedEffectLeverage, FixedEffectSolver
from partialout.records import record

HIGH_LEVERAGE_TOLERANCE = 1e-6
"""The value of 1 − h below which cancellation requires `recompute_one_minus_leverage`."""
MAX_RECOMPUTED_LEVERAGES = 64
"""The maximum number of rows or clusters for which 1 − h is recomputed."""
EXACT_FIT_TOLERANCE = 1e-20
"""The recomputed 1 − h below which the model is taken to fit a row exactly, for any y."""


class ComputeLimitError(PartialOutError):
    """Raised when an exact covariance would exceed the documented time or memory limits."""


@record()
class HatMatrix:
    """A model's hat matrix H in implicit form, from which leverages are computed block by block.

    H is the sum of two projections: one on the absorbed effects, and one on an orthonormal basis of
    the remaining regressors.
    """

    evaluate_basis: Callable[[Block], FloatArray]
    """Returns the basis on a block, shape (columns, rows).

    The basis is orthonormal under the weights, and orthogonal to the absorbed effects.
    """
    column_count: int
    """The approximate number of basis columns, for cost estimates."""
    fixed_effects: FixedEffectSolver | None
    """The solver of the absorbed effects, or None to approximate H without their projection."""
    effects_leverage: FixedEffectLeverage | None
    """The absorbed effects' contribution to the diagonal of H, or None if it is omitted."""
    layout: FixedEffectLayout | None = None
    """The dummies of the absorbed effects, which are known even if their projection is omitted."""

    @classmethod
    def from_effects(
        cls,
        effects: FixedEffectSolver,
        evaluate_basis: Callable[[Block], FloatArray],
        column_count: int,
    ) -> HatMatrix:
        """Build the exact H; raise `ComputeLimitError` if `effects` has too many groups."""
        if not effects.can_compute_leverage:
            raise ComputeLimitError(
                "Estimators such as HC3 and CR2 need exact leverages, which are not supported with "
                f"more than {MAX_LEVERAGE_GROUPS:,} groups outside the largest absorbed effect. "
                "Use HC1, or cluster with CR1.",
                code="leverage_limit",
            )
        return cls(evaluate_basis, column_count, effects, effects.leverage, effects.layout)

    def compute_leverages(self, block: Block) -> FloatArray:
        """Return the leverage (the diagonal entry of H) of each row of `block`, shape (rows,).

        With frequency weights, the result is the leverage of one of the row's observations.
        """
        columns = self.evaluate_basis(block)
        quadratic_forms = np.einsum("ij,ij->j", columns, columns)
        if self.effects_leverage is not None:
            quadratic_forms += self.effects_leverage(block)
        return block.divide_by_frequency(block.apply_weights(quadratic_forms))

    def recompute_one_minus_leverage(
        self,
        rows: BlockSource,
        effect_sums: FloatArray,
        column_sums: FloatArray,
        get_support_mask: Callable[[Block], NDArray[Any]],
    ) -> FloatArray:
        """Return 1 − λ for unit vectors u with u'Hu = λ near 1, shape (vectors,).

        Each u is nonzero within only one row or cluster. H is idempotent, so λ(1 − λ) is the sum of
        squares of Hu over all other rows. Unlike the subtraction 1 − λ, that sum has no
        cancellation.

        Args:
            rows: The sample.
            effect_sums: D'u, shape (dummies, vectors).
            column_sums: The products of the basis columns with u, shape (columns, vectors).
            get_support_mask: Returns a block's mask of each u's rows, shape (vectors, rows).
        """
        assert self.fixed_effects is not None
        evaluate_basis, layout = self.evaluate_basis, self.fixed_effects.layout
        effect_table = -self.fixed_effects.solve_effects(effect_sums, np.ones(effect_sums.shape[1]))

        def compute_outside_ss(block: Block) -> FloatArray:
            fitted_values = column_sums.T @ evaluate_basis(block)
            layout.subtract_effects(block, effect_table, fitted_values)
            fitted_values[get_support_mask(block)] = 0.0
            return np.asarray(np.vecdot(block.apply_weights(fitted_values), fitted_values))

        outside_ss = rows.reduce_blocks(compute_outside_ss, "high leverages")
        return np.asarray(2 * outside_ss / (1 + np.sqrt(np.maximum(1 - 4 * outside_ss, 0.0))))


def build_dummy_entries(
    layout: FixedEffectLayout, block: Block, rows: IntArray | slice
) -> tuple[IntArray, FloatArray]:
    """Return the column indices and values of the dummies D in `rows` of `block`.

    Both have shape (terms, rows). Without absorbed effects, the only term is the intercept.
    """
    entries = layout.build_dummy_entries(block) or [(np.zeros(len(block), np.uint32), 0, None)]
    dummy_indices = np.array([codes[rows] + offset for codes, offset, _ in entries], np.intp)
    ones = np.ones(dummy_indices.shape[1])
    return dummy_indices, np.array(
        [ones if values is None else values[rows] for *_, values in entries]
    )
