"""The regression on the absorbed terms' dummies D: its coefficients, rank and leverages.

This is the package's entry point. `layout` maps rows to an effect table, `schur_complement`
eliminates the main effect exactly, and `schur_solver` solves for the other terms.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from partialout.execution.blocks import Block, CodeArray, FixedEffectCells, FloatArray
from partialout.execution.jit import record_expected_steps
from partialout.execution.reducers import count_by_group
from partialout.execution.simd import LANE_COUNT
from partialout.execution.threads import map_parallel
from partialout.linalg.fixed_effects.layout import (
    INTERCEPT_LAYOUT,
    FixedEffectLayout,
    SlopeStandardizer,
)
from partialout.linalg.fixed_effects.schur_complement import (
    SchurComplement,
    compute_safe_reciprocal,
)
from partialout.linalg.fixed_effects.schur_solver import SOLVER_TOLERANCE, SchurSolver
lazy from partialout.linalg.fixed_effects.leverage import (
    MAX_LEVERAGE_GROUPS,
    SchurInverse,
    invert_schur_complement,
)

# Kernel steps of a typical fit per entry of D outside the main effect.
_STEPS_PER_ENTRY = 50
_STD_DEV_TOLERANCE = 1e-14  # A relative standard deviation below this is rounding error.


class FixedEffectSolver:
    """A solver for weighted least-squares regressions on the absorbed terms' dummies.

    It computes the coefficients as an effect table with `layout`, whose first rows belong to the
    main effect. It also provides the dummies' rank and leverages.
    """

    def __init__(
        self,
        layout: FixedEffectLayout,
        main_term_index: int,
        inverse_group_weights: FloatArray,
        schur_solver: SchurSolver | None,
    ):
        self.layout = layout
        self.main_term_index = main_term_index
        """The key of the main effect: the intercept term with the most non-empty groups."""
        self.inverse_group_weights = inverse_group_weights
        """The reciprocal of the weight of each group of the main effect, shape (groups,)."""
        self.schur_solver = schur_solver
        """The solver for all the other terms, or None if there are none."""

    @classmethod
    def from_total_weight(cls, total_weight: float) -> FixedEffectSolver:
        """Build the solver for the intercept alone: one group with `total_weight`."""
        return cls(INTERCEPT_LAYOUT, 0, np.array([1.0 / total_weight]), None)

    @classmethod
    def from_cells(cls, cells: Sequence[FixedEffectCells]) -> FixedEffectSolver:
        """Build the solver from `cells`, which has one item for each absorbed effect."""
        codes_by_term = {
            term: effect.group_codes for effect in cells for term in effect.term_indices
        }
        cell_weights = cells[0].weights
        record_expected_steps(
            _STEPS_PER_ENTRY * len(cells[0].group_codes) * (len(codes_by_term) - 1)
        )
        term_statistics = (
            map(_standardize_effect_terms, cells)
            if cell_weights is None
            else map_parallel(_standardize_effect_terms, cells)
        )
        diagonals_by_term, standardizers, slope_values = (
            {
                term: statistic
                for term, statistic in zip(codes_by_term, statistic_values, strict=True)
                if statistic is not None
            }
            for statistic_values in zip(*chain(*term_statistics), strict=True)
        )
        main_term = max(
            (effect.term_indices[0] for effect in cells),
            key=lambda term: np.count_nonzero(diagonals_by_term[term]),
        )
        # Sort by decreasing size, so that the terms with few columns form the border of S.
        other_terms = sorted(
            (term for term in codes_by_term if term != main_term),
            key=lambda term: -len(diagonals_by_term[term]),
        )
        term_slices, dummy_count = {}, 0
        for term in (main_term, *other_terms):
            term_slices[term] = slice(dummy_count, dummy_count + len(diagonals_by_term[term]))
            dummy_count += len(diagonals_by_term[term])
        layout = FixedEffectLayout(
            {term: term_slices[term] for term in codes_by_term}, standardizers, dummy_count
        )
        if not other_terms:
            return cls(
                layout, main_term, compute_safe_reciprocal(diagonals_by_term[main_term]), None
            )
        schur_terms = [
            (codes_by_term[term], slope_values.get(term), diagonals_by_term[term])
            for term in other_terms
        ]
        schur = SchurComplement.from_cells(
            codes_by_term[main_term], diagonals_by_term[main_term], schur_terms, cell_weights
        )
        schur_solver = SchurSolver(
            schur, [j for j, term in enumerate(other_terms) if term not in slope_values]
        )
        return cls(layout, main_term, schur.inverse_group_weights, schur_solver)

    def solve_effects(
        self, group_sums: FloatArray, column_norms: FloatArray, tolerance: float = SOLVER_TOLERANCE
    ) -> FloatArray:
        """Return the effects fitted to each variable of `group_sums`, shape (dummies, variables).

        `group_sums` is D'W times the variables, with the same shape. `tolerance` is relative to
        `column_norms`, the variables' weighted norms, shape (variables,). Raise `PartialOutError`
        if the solver does not converge.
        """
        if self.schur_solver is None:
            return group_sums * self.inverse_group_weights[:, None]
        schur, group_count = self.schur_solver.schur, len(self.inverse_group_weights)
        group_sums, last_column = np.ascontiguousarray(group_sums), group_sums.shape[1] - 1
        effect_table = np.empty_like(group_sums)
        for first_column in range(0, last_column + 1, LANE_COUNT):
            lane_columns = tuple(
                min(first_column + lane_index, last_column) for lane_index in range(LANE_COUNT)
            )
            rhs = np.ascontiguousarray(
                group_sums[group_count:, lane_columns]
                - schur.compute_rhs_correction(group_sums, lane_columns)
            )
            u = self.schur_solver.solve_system(rhs, column_norms[list(lane_columns)], tolerance)
            effect_table[group_count:, lane_columns] = u
            schur.back_substitute(u, group_sums, lane_columns, effect_table)
        return effect_table

    @cached_property
    def dummy_sums(self) -> FloatArray:
        """The weighted sum of each column of D, shape (dummies,); 0 for a (centered) slope."""
        schur_column_sums = (
            () if self.schur_solver is None else self.schur_solver.schur.gram_diagonal
        )
        dummy_sums = np.concatenate(
            [compute_safe_reciprocal(self.inverse_group_weights), schur_column_sums]
        )
        for term in self.layout.standardizers:
            dummy_sums[self.layout.term_slices[term]] = 0.0
        return dummy_sums

    @cached_property
    def rank(self) -> tuple[int, bool]:
        """The rank of D and True if it is exact; otherwise an upper bound on the rank and False."""
        rank, is_exact = (0, True) if self.schur_solver is None else self.schur_solver.rank
        return rank + int(np.count_nonzero(self.inverse_group_weights)), is_exact

    @property
    def schur_column_count(self) -> int:
        """The number of columns of D outside the main effect."""
        return 0 if self.schur_solver is None else self.schur_solver.schur.column_count

    @property
    def can_compute_leverage(self) -> bool:
        """Whether S is small enough for the dense inverse that `leverage` needs."""
        return self.schur_column_count <= MAX_LEVERAGE_GROUPS

    @property
    def main_effect_leverage(self) -> FixedEffectLeverage:
        """The main effect's contribution to `leverage`, which has no size limit."""
        return FixedEffectLeverage(
            self.layout, self.main_term_index, self.inverse_group_weights, None
        )

    @cached_property
    def leverage(self) -> FixedEffectLeverage:
        """The leverage function of all the absorbed terms. Check `can_compute_leverage` first."""
        schur_inverse = (
            None
            if self.schur_solver is None
            else invert_schur_complement(self.schur_solver.assembled_schur)
        )
        return FixedEffectLeverage(
            self.layout, self.main_term_index, self.inverse_group_weights, schur_inverse
        )

    def get_worker_state(self) -> dict[str, object]:
        """Return the attributes for workers, which only apply effect tables and need no cells."""
        return {"layout": self.layout, "main_term_index": self.main_term_index}


class FixedEffectLeverage:
    """A callable that returns each row's fixed-effect leverage per unit of weight, for a block.

    For the dummies D and weights W, that is d' (D'WD)⁻ d for each row d of D. If `schur_inverse` is
    None, only the main effect contributes.
    """

    def __init__(
        self,
        layout: FixedEffectLayout,
        main_term_index: int,
        inverse_group_weights: FloatArray,
        schur_inverse: SchurInverse | None,
    ):
        self.layout, self.main_term_index = layout, main_term_index
        self.inverse_group_weights, self.schur_inverse = inverse_group_weights, schur_inverse

    def __call__(self, block: Block) -> FloatArray:
        if not self.layout.term_slices:
            return np.full(len(block), self.inverse_group_weights[0])
        groups = block.fixed_effects[self.main_term_index][0]
        quadratic_forms = self.inverse_group_weights[groups]
        if self.schur_inverse is not None:
            quadratic_forms += self.schur_inverse.compute_quadratic_forms(
                groups, *self.build_schur_entries(block)
            )
        return quadratic_forms

    def build_schur_entries(self, block: Block) -> tuple[CodeArray, FloatArray]:
        """Return the column indices and values of `block`'s dummies outside the main effect.

        Both arrays have shape (rows, terms). The indices refer to the columns of the Schur
        complement.
        """
        group_count = len(self.inverse_group_weights)
        entries = [
            entry for entry in self.layout.build_dummy_entries(block) if entry[1] >= group_count
        ]
        columns = [codes + np.uint32(offset - group_count) for codes, offset, _ in entries]
        term_values = [
            np.ones(len(block)) if values is None else values for _, _, values in entries
        ]
        return np.column_stack(columns), np.column_stack(term_values)


def _standardize_effect_terms(
    cells: FixedEffectCells,
) -> list[tuple[FloatArray, SlopeStandardizer | None, FloatArray | None]]:
    """Return (diagonal, standardizer, standardized values) for each term of the effect `cells`.

    The diagonal has the weighted sum of squares of each of the term's dummies, shape (groups,). The
    intercept term comes first, with None for the last two items. Each group-specific slope follows,
    with its variable standardized within each group, shape (cells,).
    """
    codes = cells.group_codes
    group_weights = cells.group_row_counts
    weights = cells.weights
    if weights is not None:
        group_weights = count_by_group(codes, len(group_weights), weights)

    def compute_group_means(variable: FloatArray) -> FloatArray:
        weighted_variable = variable if weights is None else variable * weights
        return count_by_group(
            codes, len(group_weights), weighted_variable
        ) * compute_safe_reciprocal(group_weights)

    term_statistics: list[tuple[FloatArray, SlopeStandardizer | None, FloatArray | None]] = [
        (group_weights, None, None)
    ]
    slopes: list[FloatArray] = []
    # The rounding error bound of each of `slopes`, by group.
    slope_errors: list[FloatArray] = []
    for values in cells.slope_variables:
        group_means = np.zeros(len(group_weights))
        coefficients = np.zeros((len(slopes), len(group_weights)))
        residuals = values
        # The second Gram-Schmidt pass removes the first's rounding error.
        for _ in range(2):
            group_means += compute_group_means(residuals)
            residuals = values - group_means[codes]
            for coefficient, slope in zip(coefficients, slopes, strict=True):
                residuals -= coefficient[codes] * slope
            for coefficient, slope in zip(coefficients, slopes, strict=True):
                coefficient += (correction := compute_group_means(residuals * slope))
                residuals -= correction[codes] * slope
        std_devs = np.sqrt(compute_group_means(residuals**2))
        rounding_error = _STD_DEV_TOLERANCE * np.abs(group_means)
        for coefficient, slope_error in zip(coefficients, slope_errors, strict=True):
            rounding_error += np.abs(coefficient) * slope_error
        std_devs[std_devs <= rounding_error] = 0.0
        standardizer = SlopeStandardizer(
            group_means, compute_safe_reciprocal(std_devs), tuple(coefficients)
        )
        slopes.append(standardizer(codes, values, slopes))
        slope_errors.append(_STD_DEV_TOLERANCE + rounding_error * standardizer.inverse_std_devs)
        # The mean square is 1 only up to rounding error; assuming 1 would change the rank of S.
        term_statistics.append(
            (group_weights * compute_group_means(slopes[-1] ** 2), standardizer, slopes[-1])
        )
    return term_statistics
