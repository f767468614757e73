"""A model solved by any estimator: its slope and residuals, without inference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from math import nan

import numpy as np

from partialout.covariance import CovarianceEstimator, HatMatrix, LinearEstimates
from partialout.covariance.base import compute_sums_of_squares
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.estimation.covariates import Covariate, build_covariates, find_covariates
from partialout.estimation.estimator import SlopeEstimator, select_estimator
from partialout.estimation.projections import ProjectionCache
from partialout.estimation.submodels import build_submodel_sample
from partialout.execution.blocks import Block, FloatArray
from partialout.linalg.fixed_effects.solver import FixedEffectSolver
from partialout.linalg.least_squares import Regression, RoundingTolerance
from partialout.linalg.projection import LinearCombination, Moments, Projection
from partialout.records import record
from partialout.sample import DesignTerm, Sample

_MAX_WEIGHT_RATIO = 1e10


@record(eq=False)
class ModelSolution:
    """One regression among the design columns, with the roles that `sample` assigns to them.

    This class holds only the algebra that all estimators share; `estimator` provides the rest.

    No attribute has one entry per row. A residual is a *combination*: a vector with one weight per
    design column. `partial_out_effects` and `center_combinations` convert such vectors to a
    function of a block, to be called inside `sample.reduce_blocks`.
    """

    sample: Sample
    projection_cache: ProjectionCache
    projection: Projection
    regression: Regression
    estimator: SlopeEstimator

    @property
    def x_term(self) -> DesignTerm:
        assert self.sample.roles.focal is not None
        return self.sample.roles.focal

    @property
    def y_term(self) -> DesignTerm:
        return self.sample.roles.outcomes[0]

    @property
    def x_index(self) -> int:
        """The index of x's design column: for a category, the contrasted level's dummy."""
        return self.x_term.columns[self.sample.roles.contrast_index]

    @property
    def y_index(self) -> int:
        return self.y_term.columns[0]

    @property
    def contrast(self) -> tuple[str, str] | None:
        """The contrasted and reference levels of a categorical x, or None for any other x."""
        levels = self.x_term.levels
        return (levels[self.sample.roles.contrast_index + 1], levels[0]) if levels else None

    @property
    def controls(self) -> Sequence[DesignTerm]:
        """The control terms that have design columns, as opposed to `sample.absorbed_effects`."""
        return self.sample.roles.controls

    def has_kept_column(self, columns: Iterable[int]) -> bool:
        """Return whether any of the design columns `columns` was not dropped as redundant."""
        return any(column not in self.regression.basis.redundant_combinations for column in columns)

    @property
    def instruments(self) -> Sequence[DesignTerm]:
        """The excluded instruments; empty for OLS."""
        return self.sample.roles.instruments

    @property
    def terms_in_input_order(self) -> list[DesignTerm]:
        """The x term and the controls, in the order of the model specification."""
        index_by_term = {term: index for index, term in enumerate(self.sample.spec.terms)}
        return sorted(
            [self.x_term, *self.controls], key=lambda term: index_by_term.get(term.term, -1)
        )

    @cached_property
    def covariates(self) -> list[Covariate]:
        """The controls, grouped by source column, followed by the absorbed effects."""
        return build_covariates(self.sample)

    def find_covariates(self, names: object, parameter: str) -> list[Covariate]:
        """Return the covariates denoted by one or several `names`.

        Raises:
            PartialOutError: If a name matches no single covariate. The message cites `parameter`.
        """
        name_list = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        return find_covariates(self.sample, name_list, parameter)

    def solve_submodel(
        self,
        covariates: Iterable[Covariate] | None = None,
        *,
        outcome: DesignTerm | None = None,
        focal: DesignTerm | None = None,
        contrast: int | None = None,
        instruments: Sequence[DesignTerm] | None = None,
    ) -> ModelSolution:
        """Solve another regression on the same rows, and return its solution.

        `covariates` replaces the controls and absorbed effects, `outcome` the y term, `focal` the x
        term, `contrast` the index of x's contrasted column, and `instruments` the instruments. An
        argument that is None keeps its current value, except that a new `focal` resets `contrast`
        to 0. The solution comes from cached projections; near-collinear columns may need further
        passes over the rows for iterative refinement.
        """
        roles = outcome, focal, contrast, instruments
        return solve_model(
            build_submodel_sample(self.sample, covariates, *roles), self.projection_cache
        )

    def with_sample(self, sample: Sample) -> ModelSolution:
        """Return a `ModelSolution` with the same regression, attached to `sample`.

        `sample` must have the same rows and design, and may differ in its clusters or periods.
        """
        return ModelSolution(
            sample, self.projection_cache, self.projection, self.regression, self.estimator
        )

    def with_clusters(self, cluster_columns: Sequence[str]) -> ModelSolution:
        """Return this solution with its sample clustered by `cluster_columns`."""
        return self.with_sample(self.sample.with_clusters(cluster_columns))

    def with_nesting(self, sample: Sample) -> ModelSolution:
        """Return this solution with its effects nested as in `sample`, which determines `rank`.

        `sample` has the same rows and at least the same absorbed effects, under some clustering.
        """
        effect_by_spec = {absorbed.effect: absorbed for absorbed in sample.absorbed_effects}
        current_effects = self.sample.absorbed_effects
        effects = tuple(effect_by_spec[absorbed.effect] for absorbed in current_effects)
        if effects == current_effects:
            return self
        return self.with_sample(replace(self.sample, absorbed_effects=effects))

    @property
    def slope(self) -> float:
        return self.regression.slope

    @property
    def slope_direction(self) -> FloatArray:
        """The weights on the design columns that give x's residual divided by its sum of squares.

        The slope is the weighted inner product of that scaled residual with y.
        """
        return self.regression.x_residual / self.regression.x_residual_ss

    @property
    def rounding_tolerance(self) -> RoundingTolerance:
        return self.projection_cache.rounding_tolerance

    @property
    def moments(self) -> Moments:
        return self.projection.moments

    @property
    def fixed_effects(self) -> FixedEffectSolver:
        return self.projection.effect_solver

    @property
    def total_weight(self) -> float:
        """The sum of the weights, which is the observation count in an unweighted model."""
        return self.moments.total_weight

    @property
    def column_means(self) -> FloatArray:
        """The weighted mean of each design column, shape (columns,)."""
        return self.moments.means + self.sample.shift

    @cached_property
    def column_sds(self) -> FloatArray:
        """The weighted population standard deviation of each design column, shape (columns,)."""
        return np.sqrt(
            np.maximum(self.moments.centered_cross_products.diagonal(), 0.0) / self.total_weight
        )

    @property
    def partial_r2(self) -> float:
        """The share of y's residual variance that x explains, or NaN if that variance is 0."""
        regression = self.regression
        return (
            min(regression.slope**2 * regression.x_residual_ss / regression.y_residual_ss, 1.0)
            if regression.y_residual_ss
            else nan
        )

    @property
    def full_rank(self) -> int:
        """The rank of the design and all fixed effects, including those nested in clusters."""
        return len(self.regression.basis.independent_columns) + self.fixed_effects.rank[0]

    @property
    def residual_df(self) -> int:
        """The observation count minus `full_rank`, with a minimum of 0."""
        return max(self.sample.observation_count - self.full_rank, 0)

    @property
    def rank(self) -> int:
        """The number of parameters that the small-sample corrections count.

        It excludes the intercepts of fixed effects that are nested in clusters. If the model is
        saturated, with as many parameters as observations, it equals `full_rank` instead.
        """
        return self.rank_and_exactness[0]

    @cached_property
    def rank_and_exactness(self) -> tuple[int, bool]:
        """The value of `rank`, and whether it is exact rather than an upper bound."""
        sample = self.sample
        solver = self.fixed_effects
        column_count = len(self.regression.basis.independent_columns)
        # The rank of the fixed effects can cost a second solve, so compute it only if needed.
        is_saturated = (
            self.regression.residual_ss == 0 and self.full_rank >= sample.observation_count
        )
        if is_saturated or not any(
            absorbed_effect.is_nested for absorbed_effect in sample.absorbed_effects
        ):
            return self.full_rank, solver.rank[1]
        explicit_effects = [
            absorbed_effect
            for absorbed_effect in sample.absorbed_effects
            if not absorbed_effect.effect.is_absorbed_control
        ]
        rank = column_count + 1
        for absorbed_effect in explicit_effects:
            rank += (
                0 if absorbed_effect.is_nested else absorbed_effect.group_count - 1
            ) + absorbed_effect.group_count * (len(absorbed_effect.term_indices) - 1)
        if len(explicit_effects) == len(sample.absorbed_effects):
            return rank, True
        # An absorbed categorical control counts as many parameters as its non-redundant dummies.
        explicit_solver = FixedEffectSolver.from_cells(
            sample.with_absorbed_effects(explicit_effects).effect_cells
        )
        is_exact = solver.rank[1] and explicit_solver.rank[1]
        return rank + solver.rank[0] - explicit_solver.rank[0], is_exact

    def make_unit_vector(self, column: int) -> FloatArray:
        """Return the combination that selects the design column `column`, shape (columns,)."""
        combination = np.zeros(len(self.sample.column_names))
        combination[column] = 1.0
        return combination

    def partial_out_effects(self, *combinations: FloatArray) -> LinearCombination:
        """Return a function that evaluates `combinations` on a block, net of the absorbed effects.

        Without absorbed effects, it subtracts the means.
        """
        return self.projection.build_combination(np.array(combinations))

    def center_combinations(self, *combinations: FloatArray) -> LinearCombination:
        """Return a function that evaluates `combinations` on a block, net of their means."""
        return self.moments.build_centered_combination(np.array(combinations))

    def build_residual_function(self) -> LinearCombination:
        """Return a function that maps a block to the residuals of x and y, shape (2, rows).

        Both are residuals on the covariates. With instruments, x is replaced by its fitted values.
        """
        return self.partial_out_effects(self.regression.x_residual, self.regression.y_residual)

    def build_share_score_function(self) -> Callable[[Block], FloatArray]:
        """Return a function that maps a block to each row's share of x's variation and its score.

        The result has shape (2, rows). The score is the weighted product of x's residual and the
        model's residual, each scaled to unit norm.
        """
        regression = self.regression
        evaluate_residuals = self.partial_out_effects(
            regression.x_residual / regression.x_residual_ss**0.5,
            regression.residual / regression.residual_ss**0.5,
        )

        def compute_shares_and_scores(block: Block) -> FloatArray:
            shares_and_scores = evaluate_residuals(block)
            shares_and_scores *= block.apply_weights(shares_and_scores[0]).copy()
            return shares_and_scores

        return compute_shares_and_scores

    def build_hat_matrix(
        self, basis: FloatArray | None = None, *, with_effects: bool = True
    ) -> HatMatrix:
        """Return the hat matrix of the orthonormal combinations `basis`, by default the regressors.

        It includes the absorbed effects unless `with_effects` is false.

        Raises:
            ComputeLimitError: If the leverages of the absorbed effects are too costly to compute.
        """
        basis = self.regression.orthonormal_regressors if basis is None else basis
        evaluate_basis = self.projection.build_combination(basis)
        if with_effects or not self.sample.absorbed_effects:
            return HatMatrix.from_effects(self.fixed_effects, evaluate_basis, len(basis))
        return HatMatrix(evaluate_basis, len(basis), None, None, self.fixed_effects.layout)

    def build_required_hat_matrix(
        self, estimator: CovarianceEstimator, basis: FloatArray | None = None
    ) -> HatMatrix | None:
        """Return the hat matrix of `basis` for `estimator`, or None if `estimator` needs none.

        It includes the absorbed effects only if `estimator` uses their leverages.

        Raises:
            ComputeLimitError: If those leverages are too costly, or if the model has varying slopes
                and the ratio of its cell weights exceeds `_MAX_WEIGHT_RATIO`.
        """
        if not estimator.needs_hat_matrix:
            return None
        # The leverage computation ignores cells below 1e-12 of a group's weight, but the group's
        # varying slope can depend on them.
        cell_weights = (
            self.sample.sample_counts.cell_weights
            if self.fixed_effects.layout.standardizers
            else None
        )
        has_extreme_weights = (
            cell_weights is not None and cell_weights.max() > _MAX_WEIGHT_RATIO * cell_weights.min()
        )
        if has_extreme_weights and estimator.uses_effect_leverages:
            raise ComputeLimitError(
                f"{estimator.name} needs exact leverages, which cannot be computed with varying "
                "slopes and weights that span over ten orders of magnitude. Use HC1, or "
                "cluster with CR1.",
                code="weight_ratio_limit",
            )
        return self.build_hat_matrix(basis, with_effects=estimator.uses_effect_leverages)

    def compute_coefficient_directions(self, columns: Sequence[int]) -> FloatArray:
        """Return the direction of the coefficient of each of the non-redundant `columns`.

        The result has shape (len(columns), design columns). A direction is the column's residual on
        all other regressors, divided by that residual's sum of squares.
        """
        return (
            self.regression.basis.combinations[:, columns].T
            @ self.regression.orthonormal_regressors
        )

    def build_linear_estimates(
        self,
        estimator: CovarianceEstimator | None,
        directions: FloatArray | None = None,
        *,
        joint: bool = False,
        is_primary: bool = False,
    ) -> LinearEstimates:
        """Return estimates from this model as input for `estimator.compute_covariances`.

        Args:
            estimator: The covariance estimator, which determines whether a hat matrix is included.
                None leaves that to the automatic selection.
            directions: The combinations, shape (estimates, columns). By default, the slope's
                direction.
            joint: Whether to compute the full covariance matrix, instead of only the variances.
            is_primary: The value of `LinearEstimates.is_primary`.
        """
        regression = self.regression
        if directions is None:
            combinations = np.array([self.slope_direction, regression.residual])
            bread = np.array([1 / regression.x_residual_ss])
        else:
            combinations = np.concatenate([directions, regression.residual[None]])
            bread = compute_sums_of_squares(directions @ self.projection.r_factor.T, joint)
        evaluate_rows = self.projection.build_combination(combinations)
        if estimator is None:
            return LinearEstimates(
                evaluate_rows, bread, regression.residual_ss, self.rank,
                model=self, is_slope=directions is None,
            )  # fmt: skip
        return LinearEstimates(
            evaluate_rows,
            bread,
            regression.residual_ss,
            self.rank,
            self.build_required_hat_matrix(estimator),
            is_primary=is_primary,
        )


def solve_model(sample: Sample, projections: ProjectionCache) -> ModelSolution:
    """Return the solution of `sample`'s model, or raise if its slope is not identified."""
    estimator, projection = select_estimator(sample.roles), projections.get_projection(sample)
    regression = estimator.solve(sample, projection, projections.rounding_tolerance)
    return ModelSolution(sample, projections, projection, regression, estimator)
