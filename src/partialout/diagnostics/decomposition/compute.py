"""Gelbach's (2016) decomposition of raw minus adjusted slope, and its standard errors.

The "base" is the set of covariates that the baseline model, which gives the raw slope, also
controls for. The full model is y = βx + base + ΣH + e, where β is the adjusted slope, e the
residual, and H the fitted component of one group of the other covariates. Regressing both sides on
x and the base gives raw slope = β + Σδ. A group's contribution δ is x's coefficient in the
regression of its H. The result does not depend on the order of the groups.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partialout.covariance import CovarianceEstimator, LinearEstimates
from partialout.diagnostics.decomposition.groups import CovariateGroup
from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.fitting import solve_sample
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.linalg.fixed_effects.layout import get_group_sum_table
from partialout.linalg.fixed_effects.schur_solver import SOLVER_TOLERANCE
from partialout.linalg.fixed_effects.solver import FixedEffectSolver
from partialout.linalg.projection import LinearCombination
from partialout.sample import AbsorbedEffect, subsets

# The tolerance of the fixed-effects solves for the standard errors. An estimator that must
# distinguish a leverage of 1 from one close to 1 uses SOLVER_TOLERANCE instead.
_STANDARD_ERROR_SOLVER_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class GelbachDecomposition:
    """Raw minus adjusted slope, as a sum of one contribution for each of `groups`."""

    fit: FittedModel
    groups: list[CovariateGroup]
    contributions: list[Slope]
    total_contribution: Slope
    unrestricted_baseline: ModelSolution | None
    """The baseline model on all rows that are complete for it, or None if the fit uses them all."""

    @property
    def sample_change(self) -> float:
        """The raw slope minus the slope of `unrestricted_baseline`, or 0 if that is None."""
        baseline = self.unrestricted_baseline
        return 0.0 if baseline is None else self.fit.raw_slope.slope - baseline.slope

    @property
    def has_large_sample_change(self) -> bool:
        """Whether |`sample_change`| exceeds both a tenth of |raw slope| and the raw slope's SE."""
        raw_slope = self.fit.raw_slope
        return abs(self.sample_change) > max(0.1 * abs(raw_slope.slope), raw_slope.se)

    @property
    def lost_row_count(self) -> int:
        """The number of rows that the baseline model can use and the full model cannot."""
        return (
            self.unrestricted_baseline or self.fit
        ).sample.observation_count - self.fit.sample.observation_count

    def rank_groups(self) -> list[int]:
        """Return the indices of the groups, by decreasing absolute contribution."""
        magnitudes = [abs(contribution.slope) for contribution in self.contributions]
        return sorted(range(len(magnitudes)), key=lambda index: -magnitudes[index])

    def find_opposing_group(self) -> int | None:
        """Return the index of the largest group that offsets the overall largest contribution.

        The group's contribution must have the opposite sign and more than a tenth of that
        contribution's magnitude. Return None if there is no such group.
        """
        contribution_values = [contribution.slope for contribution in self.contributions]
        largest_index, *other_indices = self.rank_groups()
        threshold = -0.1 * contribution_values[largest_index] ** 2
        return next(
            (
                index
                for index in other_indices
                if contribution_values[index] * contribution_values[largest_index] < threshold
            ),
            None,
        )

    def compute_slope_change(self, contribution: Slope) -> Slope:
        """Return the change in slope from adjusting for a group: its `contribution`, negated.

        The change is set to 0 if it is only rounding error relative to the raw and adjusted slopes.
        The standard error is unchanged.
        """
        tolerance = 1e-12 * max(abs(self.fit.raw_slope.slope), abs(self.fit.slope))
        change = -contribution.slope if abs(contribution.slope) > tolerance else 0.0
        return replace(contribution, slope=change)

    def compute_remainder(self, selected_indices: Iterable[int]) -> Slope:
        """Return the summed contribution of the groups not in `selected_indices`, with a NaN SE."""
        selected_sum = sum(self.contributions[index].slope for index in selected_indices)
        return replace(
            self.total_contribution, slope=self.total_contribution.slope - selected_sum, se=np.nan
        )


def compute_decomposition(fit: FittedModel, groups: list[CovariateGroup]) -> GelbachDecomposition:
    """Return the Gelbach decomposition of `fit`, with one contribution for each of `groups`.

    Groups whose contributions are only jointly identified are merged into one.
    """
    groups = _merge_unidentified_groups(fit, groups)
    *group_contributions, total_contribution = compute_contributions(
        fit, [group.members for group in groups]
    )
    unrestricted_sample = subsets.build_unrestricted_sample(fit.baseline.sample)
    unrestricted_baseline = solve_sample(unrestricted_sample) if unrestricted_sample else None
    return GelbachDecomposition(
        fit, groups, group_contributions, total_contribution, unrestricted_baseline
    )


def _merge_unidentified_groups(
    fit: FittedModel, groups: list[CovariateGroup]
) -> list[CovariateGroup]:
    """Return `groups`, with those whose fixed effects are only jointly identified merged into one.

    The merged group has the index of the first group that it replaces.
    """
    unidentified_effects = find_unidentified_effects(fit)
    unidentified_groups = [
        group
        for group in groups
        if any(
            effect in unidentified_effects
            for member in group.members
            for effect in member.fixed_effects
        )
    ]
    if len(unidentified_groups) < 2:
        return groups
    first_group, *other_groups = unidentified_groups
    members = [member for group in unidentified_groups for member in group.members]
    merged_group = CovariateGroup(members, merged_groups=unidentified_groups)
    return [
        merged_group if group is first_group else group
        for group in groups
        if group not in other_groups
    ]


def find_unidentified_effects(fit: FittedModel) -> list[AbsorbedEffect]:
    """Return the fixed effects whose separate contributions to the slope are not identified.

    Only the effects that the full model adds to the baseline model are considered. An effect is
    returned if its dummies are collinear with those of the other added effects, beyond the
    baseline's effects. Return [] if fewer than two effects are added, and all added effects if
    their joint rank is not known exactly.
    """
    base_effects = {
        absorbed_effect.effect for absorbed_effect in fit.baseline.sample.absorbed_effects
    }
    added_effects = [
        absorbed_effect
        for absorbed_effect in fit.sample.absorbed_effects
        if absorbed_effect.effect not in base_effects
    ]
    if len(added_effects) < 2:
        return []
    base_rank = fit.baseline.fixed_effects.rank[0]

    def compute_rank_gain(effects: Sequence[AbsorbedEffect]) -> int:
        """Return the rank that `effects` add to the fixed effects of the base."""
        effects = [
            absorbed_effect
            for absorbed_effect in fit.sample.absorbed_effects
            if absorbed_effect in effects or absorbed_effect.effect in base_effects
        ]
        if len(effects) == 1 and len(effects[0].term_indices) == 1:
            return effects[0].group_count - base_rank
        cells = fit.sample.with_absorbed_effects(effects).effect_cells
        return FixedEffectSolver.from_cells(cells).rank[0] - base_rank

    joint_rank_gain = fit.fixed_effects.rank[0] - base_rank
    is_rank_exact = fit.fixed_effects.rank[1]
    rank_gains = [compute_rank_gain([absorbed_effect]) for absorbed_effect in added_effects]
    if is_rank_exact and joint_rank_gain == sum(rank_gains):
        return []
    if not is_rank_exact or len(added_effects) == 2:
        return added_effects
    return [
        absorbed_effect
        for absorbed_effect, rank_gain in zip(added_effects, rank_gains, strict=True)
        if joint_rank_gain
        < rank_gain
        + compute_rank_gain(
            [other_effect for other_effect in added_effects if other_effect is not absorbed_effect]
        )
    ]


def compute_contributions(
    fit: FittedModel,
    groups: Sequence[Sequence[Covariate]],
    raw_multiple: float = 0.0,
    estimator: CovarianceEstimator | None = None,
) -> list[Slope]:
    """Return each group's contribution to raw minus adjusted slope, followed by their total.

    Each element is a `Slope` with a standard error. The standard errors are NaN if that of the
    adjusted slope is NaN. `raw_multiple` times the raw slope is subtracted from each element, and
    `estimator` replaces the selected covariance estimators.
    """
    groups = [*groups, [covariate for group in groups for covariate in group]]
    effect_solver = fit.fixed_effects
    layout = effect_solver.layout
    baseline = fit.baseline
    # Masks of the design columns and of the fixed-effect dummies that belong to each group.
    column_mask = np.zeros((len(groups), len(fit.sample.column_names)))
    dummy_mask = np.zeros((layout.dummy_count, len(groups)), np.bool_)
    for group_index, group in enumerate(groups):
        for covariate in group:
            column_mask[group_index, covariate.columns] = 1.0
            for term_index in (
                term_index
                for absorbed_effect in covariate.fixed_effects
                for term_index in absorbed_effect.term_indices
            ):
                dummy_mask[layout.term_slices[term_index], group_index] = True

    # Each H is a row of `column_weights` applied to the design, plus a column of `effect_table`.
    coefficients = fit.regression.coefficients
    column_weights = column_mask * coefficients
    column_weights[:, fit.y_index] -= raw_multiple
    full_effects = fit.projection.effect_table @ (fit.make_unit_vector(fit.y_index) - coefficients)
    effect_table = dummy_mask * full_effects[:, None]
    raw_direction = baseline.slope_direction
    absorbing_indices = np.flatnonzero(dummy_mask.any(axis=0))
    dummy_slopes, baseline_group_sums, effect_square_sums = _sum_fixed_effect_components(
        fit, raw_direction, effect_table, absorbing_indices
    )

    r_factor, basis = baseline.projection.r_factor, baseline.regression.basis
    cross_products = (
        effect_table.T @ fit.moments.group_sums
        - baseline_group_sums.T @ baseline.projection.effect_table
    )
    basis_coordinates = (
        column_weights @ r_factor.T @ basis.vectors.T + cross_products @ basis.combinations.T
    )
    baseline_coefficients = basis_coordinates @ basis.combinations
    contributions = baseline_coefficients[:, fit.x_index]
    if np.isnan(fit.adjusted_slope.se):
        return [
            replace(fit.adjusted_slope, slope=float(contribution)) for contribution in contributions
        ]

    # The residual of each H after regression on x and the base.
    column_weights -= baseline_coefficients
    tolerance = (
        SOLVER_TOLERANCE
        if fit.covariance_estimator.needs_hat_matrix
        else _STANDARD_ERROR_SOLVER_TOLERANCE
    )
    fitted_effects = baseline.fixed_effects.solve_effects(
        baseline_group_sums, np.sqrt(effect_square_sums) + 1e-150, tolerance
    )
    residual_square_sums = np.square(column_weights @ r_factor.T).sum(axis=1) + 2 * np.vecdot(
        column_weights, cross_products
    )
    residual_square_sums = np.maximum(
        residual_square_sums
        + effect_square_sums
        - np.vecdot(baseline_group_sums.T, fitted_effects.T),
        0.0,
    )
    effect_table = (
        _expand_baseline_effects(
            fit, fitted_effects + baseline.projection.effect_table @ column_weights.T
        )
        - effect_table
    )
    component_residuals = LinearCombination(column_weights, 0, layout, effect_table)

    # δ is also linear in the full model's coefficients, so it has a direction in that model.
    right_hand_sides = dummy_mask * dummy_slopes[:, None]
    full_basis = fit.regression.basis.combinations
    basis_coordinates = (
        column_mask * (r_factor @ raw_direction @ r_factor)
        - right_hand_sides.T @ fit.projection.effect_table
    ) @ full_basis.T
    effect_solutions = np.zeros_like(right_hand_sides)
    solver_scales = np.full(len(absorbing_indices), fit.raw_x_residual_ss**-0.5)
    effect_solutions[:, absorbing_indices] = effect_solver.solve_effects(
        right_hand_sides[:, absorbing_indices], solver_scales, tolerance
    )
    column_weights = basis_coordinates @ full_basis
    directions = LinearCombination(
        column_weights, 0, layout, fit.projection.effect_table @ column_weights.T - effect_solutions
    )
    bread = np.vecdot(basis_coordinates, basis_coordinates) + np.vecdot(
        right_hand_sides.T, effect_solutions.T
    )
    contribution_estimates = _build_contribution_estimates(
        fit, component_residuals, residual_square_sums, directions, bread
    )
    if estimator is None:
        return fit.build_slopes(contributions, fit.compute_covariances(contribution_estimates)[0])
    [covariance] = fit.apply_estimator(estimator, [contribution_estimates])
    return fit.build_slopes(contributions, covariance)


def _sum_fixed_effect_components(
    fit: FittedModel, direction: FloatArray, effect_table: FloatArray, absorbing_indices: IntArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute the weighted sums over rows that the fixed effects' contributions require.

    `direction` holds design column coefficients, which are evaluated per row after partialling out
    the baseline's fixed effects. Each column of `effect_table`, shape (dummies, components), holds
    the fitted fixed effects of one covariate group. `absorbing_indices` lists its nonzero columns;
    if it is empty, no rows are read and all sums are 0.

    Returns:
        The sums of the `direction` values by dummy, shape (dummies,); the sums of each component by
        the baseline's dummies, shape (baseline dummies, components); and each component's sum of
        squares, shape (components,).
    """
    baseline = fit.baseline
    layout, baseline_layout = fit.fixed_effects.layout, baseline.fixed_effects.layout
    baseline_group_sums = np.zeros((baseline_layout.dummy_count, effect_table.shape[1]))
    square_sums = np.zeros(effect_table.shape[1])
    if not len(absorbing_indices):
        return np.zeros(layout.dummy_count), baseline_group_sums, square_sums
    evaluate_direction = baseline.partial_out_effects(direction)
    negated_effects = np.ascontiguousarray(-effect_table[:, absorbing_indices])

    def compute_block_sums(block: Block) -> tuple[Any, ...]:
        components = np.zeros((len(absorbing_indices), len(block)))
        layout.subtract_effects(block, negated_effects, components)
        block_square_sums = np.vecdot(block.apply_weights(components), components)
        return (
            layout.compute_group_sums(block, evaluate_direction(block)),
            baseline_layout.compute_group_sums(block, components),
            block_square_sums,
        )

    direction_sums, component_sums, square_sums[absorbing_indices] = fit.sample.reduce_blocks(
        compute_block_sums, "decomposition"
    )
    baseline_group_sums[:, absorbing_indices] = get_group_sum_table(component_sums)
    return get_group_sum_table(direction_sums)[:, 0], baseline_group_sums, square_sums


def _expand_baseline_effects(fit: FittedModel, baseline_table: FloatArray) -> FloatArray:
    """Copy the baseline model's fixed effects, `baseline_table`, into the full model's layout.

    The returned array has a row for each dummy of the full model, with zeros for the effects that
    the baseline lacks. If the baseline has no fixed effects, its intercept is assigned to every
    group of the full model's largest effect.
    """
    baseline, full_slices = fit.baseline, fit.fixed_effects.layout.term_slices
    full_table = np.zeros((fit.fixed_effects.layout.dummy_count, baseline_table.shape[1]))
    # The intercept is added to every group of the largest effect, since these partition the rows.
    if not baseline.sample.absorbed_effects:
        full_table[: len(fit.fixed_effects.inverse_group_weights)] = baseline_table
    for term_index, baseline_slice in baseline.fixed_effects.layout.term_slices.items():
        full_table[full_slices[term_index]] = baseline_table[baseline_slice]
    return full_table


def _build_contribution_estimates(
    fit: FittedModel,
    component_residuals: LinearCombination,
    residual_square_sums: FloatArray,
    directions: LinearCombination,
    bread: FloatArray,
) -> LinearEstimates:
    """Return the groups' contributions as `LinearEstimates`, for the covariance estimator.

    A contribution has two sources of sampling error, each with its own small-sample correction. The
    first is the baseline regression of the group's fitted component on x, whose residuals are
    `component_residuals`, with sums of squares `residual_square_sums`. The second is the estimation
    of that component in the full model: `directions` gives each row's influence on it, and `bread`
    holds the sums of squares of `directions`. The coefficient of a dummy for a cluster is treated
    as known, as an absorbed cluster effect would be.
    """
    raw_estimates = fit.build_estimates(model=fit.baseline)
    full_estimates = fit.build_estimates()
    evaluate_raw_rows = raw_estimates.evaluate_rows
    evaluate_residual = fit.partial_out_effects(fit.regression.residual)

    def evaluate_baseline_rows(block: Block) -> FloatArray:
        residuals = component_residuals(block)
        return np.vstack([np.broadcast_to(evaluate_raw_rows(block)[0], residuals.shape), residuals])

    def evaluate_full_model_rows(block: Block) -> FloatArray:
        return np.vstack([directions(block), evaluate_residual(block)])

    extra_component = replace(full_estimates, evaluate_rows=evaluate_full_model_rows, bread=bread)
    return replace(
        raw_estimates,
        evaluate_rows=evaluate_baseline_rows,
        bread=np.repeat(raw_estimates.bread, len(residual_square_sums)),
        residual_squares=residual_square_sums,
        extra_component=extra_component,
        allows_exact_fit=True,
        is_slope=False,
    )
