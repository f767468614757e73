"""Regression on a model's design augmented with piecewise linear functions of x.

With J segments, a function is a vector of 2J coefficients: J intercepts followed by J slopes. Each
row belongs to one segment, so every cross-product is a grouped sum, and the 2J columns are never
materialized. Values of x have the sample's shift subtracted, as in a block.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from partialout.covariance import CovarianceEstimator, LinearEstimates
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, CodeArray, FloatArray
from partialout.execution.reducers import GroupSums
from partialout.linalg.fixed_effects.layout import FixedEffectLayout, get_group_sum_table
from partialout.linalg.fixed_effects.schur_solver import SOLVER_TOLERANCE
from partialout.linalg.least_squares import OrthonormalBasis

# The fixed effects enter through cross-products, whose error is far below the solver's tolerance.
# Only a hat matrix needs Q itself to be orthogonal to the fixed effects, to distinguish a leverage
# of 1 from a leverage near 1.
_FIXED_EFFECTS_TOLERANCE = 1e-7
# A function is collinear if its residual is below this share of its sum of squares.
_MIN_RESIDUAL_SHARE = 1e-8


@dataclass(frozen=True)
class Segments:
    """The intervals of x between `cuts`. A value equal to a cut belongs to the lower segment."""

    get_x: Callable[[Block], FloatArray]
    cuts: FloatArray

    def __len__(self) -> int:
        return len(self.cuts) + 1

    @cached_property
    def origins(self) -> FloatArray:
        """The origin of each segment's slope term: an endpoint, which limits rounding error."""
        return np.append(self.cuts, self.cuts[-1])

    def locate_rows(self, block: Block) -> tuple[CodeArray, FloatArray]:
        """Return the segment index of each row of `block`, and its x minus the segment's origin."""
        x = self.get_x(block)
        # One comparison per cut is faster than a binary search, whose branches are mispredicted.
        segment_codes = (
            (x > self.cuts[:, None]).view(np.uint8).sum(0, np.min_scalar_type(len(self)))
        )
        return np.asarray(segment_codes, dtype=np.uint32), x - self.origins.take(
            segment_codes, mode="clip"
        )


@dataclass(frozen=True)
class SegmentCrossProducts:
    """The weighted cross-products needed to regress on piecewise linear functions of x.

    Each of the J `segments` has an intercept column and a slope column. The fields hold the
    products of these 2J columns with each other, with the design and with the fixed effects.
    """

    segments: Segments
    gram_matrix: FloatArray
    """The cross-products among the piecewise columns, shape (2J, 2J)."""
    design_products: FloatArray
    """The cross-products with the design's columns, shape (2J, columns)."""
    fixed_effect_products: FloatArray
    """The cross-products with the fixed-effect dummies, shape (dummies, 2J)."""
    row_counts: FloatArray
    """The number of observations in each segment, shape (J,)."""

    @classmethod
    def from_model(cls, model: ModelSolution, segments: Segments) -> SegmentCrossProducts:
        """Accumulate the cross-products for `segments` in one pass over the rows of `model`."""
        layout = model.fixed_effects.layout
        segment_count = len(segments)
        column_count = np.uint32(2 * len(segments))

        def summarize_block(block: Block) -> tuple[Any, ...]:
            segment_codes, x_offsets = segments.locate_rows(block)
            ones, weighted_offsets = np.ones((1, len(block))), block.apply_weights(x_offsets)
            segment_entries = [
                (segment_codes, 0, block.weights),
                (segment_codes, segment_count, weighted_offsets),
            ]
            effect_entries = []
            for group_codes, first_dummy_index, multipliers in layout.build_dummy_entries(block):
                cell_codes, first_cell_index = (
                    group_codes * column_count + segment_codes,
                    first_dummy_index * 2 * segment_count,
                )
                effect_entries += [
                    (
                        cell_codes,
                        first_cell_index,
                        block.weights if multipliers is None else block.apply_weights(multipliers),
                    ),
                    (
                        cell_codes,
                        first_cell_index + segment_count,
                        weighted_offsets if multipliers is None else weighted_offsets * multipliers,
                    ),
                ]
            return (
                GroupSums(
                    2 * segment_count,
                    np.concatenate([ones, x_offsets[None], block.values]),
                    segment_entries,
                ),
                GroupSums(layout.dummy_count * 2 * segment_count, ones, effect_entries)
                if effect_entries
                else None,
                None
                if block.weights is None
                else GroupSums.from_codes(
                    segment_codes, segment_count, ones, block.frequency_weights
                ),
            )

        segment_sums, effect_sums, frequency_sums = model.sample.reduce_blocks(
            summarize_block, "sums along x"
        )
        segment_weight_sums, first_moments = segment_sums.table[:, 0].reshape(2, -1)
        second_moments = segment_sums.table[segment_count:, 1]
        gram_matrix = (
            np.diag(np.append(segment_weight_sums, second_moments))
            + np.diag(first_moments, segment_count)
            + np.diag(first_moments, -segment_count)
        )
        effect_products = (
            segment_sums.table[:, 0] if effect_sums is None else get_group_sum_table(effect_sums)
        )
        row_counts = segment_weight_sums if frequency_sums is None else frequency_sums.table[:, 0]
        fixed_effect_products = effect_products.reshape(-1, 2 * segment_count)
        return cls(
            segments, gram_matrix, segment_sums.table[:, 2:], fixed_effect_products, row_counts
        )


@dataclass(frozen=True)
class PiecewiseLinearFit:
    """The regression of y on fixed effects, `design_basis`, and piecewise linear functions of x.

    The functions are residualized on the fixed effects and `design_basis`, and then
    orthonormalized. Q denotes the resulting matrix, R its number of columns, and J the number of
    `segments`.
    """

    linear_model: ModelSolution
    covariance_estimator: CovarianceEstimator
    design_basis: OrthonormalBasis
    segments: Segments
    basis_functions: FloatArray
    """The piecewise functions whose residuals are the columns of Q, shape (R, 2J)."""
    design_coefficients: FloatArray
    """The coefficients of `basis_functions` regressed on `design_basis`, shape (R, columns)."""
    fixed_effect_coefficients: FloatArray
    """The fixed effects fitted to `basis_functions`, shape (dummies, R)."""
    y_residual: FloatArray
    """The residual of y on `design_basis`, as a combination of the design's columns."""
    coefficients: FloatArray
    """The coefficients of y on Q, shape (R,)."""
    residual_sum_of_squares: float
    can_identify: Callable[[FloatArray], bool]
    """A test of whether contrasts of the fitted function, shape (contrasts, 2J), are identified."""

    @classmethod
    def from_cross_products(
        cls,
        model: ModelSolution,
        estimator: CovarianceEstimator,
        basis: OrthonormalBasis,
        cross_products: SegmentCrossProducts,
        functions: FloatArray,
    ) -> PiecewiseLinearFit:
        """Regress the y of `model` on its fixed effects, `basis` and the piecewise `functions`.

        Each row of `functions` has an intercept for each segment of `cross_products`, followed by a
        slope for each. No function may be zero on the whole sample; collinear ones are allowed.
        `estimator` is the covariance estimator for the fit's standard errors.
        """
        projection = model.projection
        functions = (
            functions
            / np.sqrt(np.vecdot(functions @ cross_products.gram_matrix, functions))[:, None]
        )
        effect_products = cross_products.fixed_effect_products @ functions.T
        tolerance = SOLVER_TOLERANCE if estimator.needs_hat_matrix else _FIXED_EFFECTS_TOLERANCE
        effect_table = model.fixed_effects.solve_effects(
            effect_products, np.ones(len(functions)), tolerance
        )
        design_products = (
            functions @ cross_products.design_products - effect_products.T @ projection.effect_table
        )
        basis_products = design_products @ basis.combinations.T
        residual_gram = (
            functions @ cross_products.gram_matrix @ functions.T
            - effect_products.T @ effect_table
            - basis_products @ basis_products.T
        )
        eigenvalues, eigenvectors = np.linalg.eigh((residual_gram + residual_gram.T) / 2)
        is_nonzero = eigenvalues > _MIN_RESIDUAL_SHARE
        whitening = (eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).T

        def can_identify(contrasts: FloatArray) -> bool:
            squared_projections = (contrasts @ functions.T @ eigenvectors) ** 2
            return bool(
                np.all(
                    squared_projections[:, ~is_nonzero].sum(axis=1)
                    <= 1e-6 * squared_projections.sum(axis=1)
                )
            )

        y_residual, residual_vector = basis.compute_residual(projection.r_factor, model.y_index)
        coefficients = whitening @ design_products @ y_residual
        residual_ss = residual_vector @ residual_vector - coefficients @ coefficients
        return cls(
            linear_model=model,
            covariance_estimator=estimator,
            design_basis=basis,
            segments=cross_products.segments,
            basis_functions=whitening @ functions,
            design_coefficients=whitening @ basis_products @ basis.combinations,
            fixed_effect_coefficients=effect_table @ whitening.T,
            y_residual=y_residual,
            coefficients=coefficients,
            residual_sum_of_squares=max(float(residual_ss), 0),
            can_identify=can_identify,
        )

    def _build_block_evaluator(
        self, q_weights: FloatArray, design_weights: FloatArray, constants: Any
    ) -> Callable[[Block], FloatArray]:
        """Return a function that maps a block to linear combinations of its columns.

        The function returns shape (outputs, rows). `q_weights`, shape (outputs, R), multiplies the
        R orthonormalized piecewise functions. `design_weights`, shape (outputs, columns),
        multiplies the design's columns net of fixed effects. `constants` is added to the outputs.
        """
        projection, segments = self.linear_model.projection, self.segments
        net_design_weights = design_weights - q_weights @ self.design_coefficients
        effect_table = (
            np.hstack([self.fixed_effect_coefficients, projection.effect_table])
            @ np.hstack([q_weights, net_design_weights]).T
        )
        # A piecewise function is subtracted as a final fixed effect with a varying slope,
        # `segment[x]`.
        effect_layout, segment_count = projection.effect_solver.layout, len(segments)
        effect_table = np.vstack([effect_table, -self.basis_functions.T @ q_weights.T])
        intercept_slice, slope_slice = (
            slice(start, start + segment_count)
            for start in (effect_layout.dummy_count, effect_layout.dummy_count + segment_count)
        )
        effect_table[intercept_slice] += (
            0.0 if effect_layout.term_slices else effect_table[0]
        ) - constants
        extended_layout = FixedEffectLayout(
            {**effect_layout.term_slices, -2: intercept_slice, -1: slope_slice},
            effect_layout.standardizers,
            len(effect_table),
        )

        def evaluate_block(block: Block) -> FloatArray:
            output_values = net_design_weights @ block.values
            segment_codes, x_offsets = segments.locate_rows(block)
            effect_terms = {
                **block.fixed_effects,
                -2: (segment_codes, None),
                -1: (segment_codes, x_offsets),
            }
            extended_layout.subtract_effects(
                replace(block, fixed_effects=effect_terms), effect_table, output_values
            )
            return output_values

        return evaluate_block

    def build_linear_estimates(
        self,
        q_weights: FloatArray,
        design_weights: FloatArray | float = 0.0,
        mean_weight: float = 0.0,
    ) -> LinearEstimates:
        """Return the `LinearEstimates` from which a covariance estimator computes standard errors.

        Each estimate is the weighted inner product of y with a direction, which is a sum of three
        terms. A row of `q_weights` combines the orthonormalized piecewise functions, and
        `design_weights` combines the design's columns. The third term is a constant that adds
        `mean_weight` times the weighted mean of y.
        """
        model, q_rank = self.linear_model, len(self.basis_functions)
        design_rank = len(self.design_basis.independent_columns)
        combinations = np.zeros((len(q_weights) + 1, len(self.y_residual)))
        combinations[:-1], combinations[-1] = design_weights, self.y_residual
        constants = np.append(np.full(len(q_weights), mean_weight / model.total_weight), 0.0)
        evaluate_rows = self._build_block_evaluator(
            np.vstack([q_weights, -self.coefficients]), combinations, constants
        )
        coordinates = np.hstack([q_weights, combinations[:-1] @ model.projection.r_factor.T])
        bread = np.vecdot(coordinates, coordinates) + mean_weight**2 / model.total_weight
        if hat_matrix := model.build_required_hat_matrix(self.covariance_estimator):
            combinations = np.vstack(
                [np.zeros_like(self.design_coefficients), self.design_basis.combinations]
            )
            evaluate_basis = self._build_block_evaluator(
                np.eye(q_rank + design_rank, q_rank), combinations, 0.0
            )
            hat_matrix = replace(
                hat_matrix, evaluate_basis=evaluate_basis, column_count=q_rank + design_rank
            )
        rank = model.rank - len(model.regression.basis.independent_columns) + design_rank + q_rank
        return LinearEstimates(evaluate_rows, bread, self.residual_sum_of_squares, rank, hat_matrix)
