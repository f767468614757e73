"""Estimation of the slope and its standard error under each subset of the covariates."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, combinations
from math import isnan
from typing import NamedTuple

import numpy as np

from partialout.covariance import LinearEstimates
from partialout.diagnostics.specifications.subsets import SelectionMethod
from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.execution import progress
from partialout.execution.blocks import Block, BoolArray, FloatArray, IntArray

type CovariateSubset = Sequence[Covariate]

_MAX_MODELS_PER_PASS = 64  # Each model stores its own cluster sums and fitted effects.
_MAX_PAIRWISE_PRODUCTS = 600
_MAX_STORED_VALUES = 20_000_000  # Each solution stores a basis of up to columns² values.
# Above this ratio, a variance computed from pairwise products has fewer than ten accurate digits.
_MAX_CANCELLATION_RATIO = 1e5
_MIN_MODELS_PER_COVARIATE = 4  # For average changes that are estimated from a sample of subsets.


@dataclass(frozen=True)
class Specification:
    """One named set of `covariates`, and the `slope` that is estimated with them.

    The model uses the rows, x, y and covariance estimator of `fit`.
    """

    name: str
    slope: Slope
    covariates: Sequence[Covariate]
    fit: FittedModel


class RowMismatch(NamedTuple):
    """The names of two specifications whose samples differ in the values of `column`."""

    first_name: str
    second_name: str
    column: str


@dataclass(frozen=True, eq=False)
class SpecificationSet:
    """Estimated specifications, and statistics across them."""

    models: Sequence[Specification]
    selection_method: SelectionMethod

    @cached_property
    def estimates(self) -> list[Slope]:
        """Each model's slope, with its standard error."""
        return [model.slope for model in self.models]

    @cached_property
    def slopes(self) -> FloatArray:
        """The point estimates, with shape (models,)."""
        return np.array([estimate.slope for estimate in self.estimates])

    @cached_property
    def significant_signs(self) -> IntArray:
        """The sign of each significant slope and 0 for the others, with shape (models,)."""
        return np.array(list(map(_get_significant_sign, self.estimates)))

    @cached_property
    def fits(self) -> list[FittedModel]:
        """The distinct fits that the models derive from."""
        return list(dict.fromkeys(model.fit for model in self.models))

    @property
    def is_user_named(self) -> bool:
        """Whether the user chose and named each model."""
        return self.selection_method in ("named", "compared")

    @property
    def is_comparable(self) -> bool:
        """Whether all slopes are of the same y on the same x, in the same units."""
        return len(self.unit_groups) == len({fit.contrast for fit in self.fits}) == 1

    @cached_property
    def unit_groups(self) -> list[list[Specification]]:
        """The models, grouped so that the slopes in a group have the same units."""
        return group_by_units(self.models)

    @property
    def has_common_level(self) -> bool:
        """Whether all fits have the same confidence level."""
        return len({fit.adjusted_slope.level for fit in self.fits}) == 1

    @property
    def disagreement_mask(self) -> BoolArray:
        """Whether each model disagrees with the first fit's adjusted slope, shape (models,).

        A model agrees if both slopes are significant with the same sign, or if neither is
        significant.
        """
        reference_sign = _get_significant_sign(self.fits[0].adjusted_slope)
        return np.asarray(self.significant_signs != reference_sign)

    @property
    def undefined_p_count(self) -> int:
        """The number of models without a p value."""
        return sum(isnan(estimate.p) for estimate in self.estimates)

    @property
    def row_count_range(self) -> tuple[int, int]:
        """The minimum and maximum number of observations in a model."""
        row_counts = [fit.sample.observation_count for fit in self.fits]
        return min(row_counts), max(row_counts)

    def count_slopes_with_sign(self, sign: int) -> tuple[int, int]:
        """Return the number of slopes with `sign`, and the number significant with that sign."""
        sign_count = int((np.sign(self.slopes) == sign).sum())
        significant_count = int((self.significant_signs == sign).sum())
        return sign_count, significant_count

    def compute_slope_range(self, is_selected: BoolArray) -> tuple[float, float]:
        """Return the minimum and maximum slope of the selected models."""
        return float(self.slopes[is_selected].min()), float(self.slopes[is_selected].max())

    def rank_slope_changes(self, inclusions: Mapping[str, list[bool]]) -> list[tuple[str, float]]:
        """Return (covariate name, mean slope change from adding it) pairs, by decreasing magnitude.

        `inclusions` maps each covariate's name to its inclusion mask over the models. Return [] if
        `inclusions` is empty, if the user chose the models, or if a random sample has fewer than
        `_MIN_MODELS_PER_COVARIATE` models per covariate.
        """
        has_few_models = len(self.models) < _MIN_MODELS_PER_COVARIATE * len(inclusions)
        if (
            not inclusions
            or self.is_user_named
            or (self.selection_method == "sampled" and has_few_models)
        ):
            return []
        mean_changes = compute_mean_slope_changes(
            np.array(list(inclusions.values())).T, self.slopes
        ).tolist()
        return sorted(
            zip(inclusions, mean_changes, strict=True),
            key=lambda named_change: -abs(named_change[1]),
        )

    def select_dominant_changes(
        self, ranked_changes: list[tuple[str, float]]
    ) -> list[tuple[str, float]]:
        """Return the dominant entries of `ranked_changes`, which is sorted by decreasing magnitude.

        These are the nonzero entries among the first three, with at least a quarter of the largest
        magnitude.
        """
        tolerance = 1e-9 * np.abs(self.slopes).max()
        return [
            (name, change)
            for name, change in ranked_changes[:3]
            if abs(change) > tolerance and abs(change) >= abs(ranked_changes[0][1]) / 4
        ]


def group_by_units(models: Sequence[Specification]) -> list[list[Specification]]:
    """Group `models` by their y, their x and the units of both, in order of first appearance.

    A term without a stated unit is assumed to have the first one that is stated for it.
    """
    units_by_fit = {
        model.fit: (
            (model.fit.y_term.label, model.fit.y_unit),
            (model.fit.x_term.label, model.fit.x_unit),
        )
        for model in models
    }
    stated_units = {
        name: unit for pairs in reversed(units_by_fit.values()) for name, unit in pairs if unit
    }
    groups: dict[object, list[Specification]] = {}
    for model in models:
        key = tuple(
            (name, unit or stated_units.get(name)) for name, unit in units_by_fit[model.fit]
        )
        groups.setdefault(key, []).append(model)
    return list(groups.values())


def _get_significant_sign(slope: Slope) -> int:
    """Return 1 or -1 if the whole confidence set is on that side of zero, and otherwise 0.

    A weak instrument's set may exclude zero and still contain both signs.
    """
    low, high = slope.ci
    return (low > 0) - (high < 0)


def estimate_specifications(
    fit: FittedModel,
    names: Sequence[str],
    subsets: Sequence[CovariateSubset],
    method: SelectionMethod,
) -> SpecificationSet:
    """Return a `SpecificationSet` with one model for each of `subsets`, named by `names`.

    Each model controls for `fit.base_covariates` and its subset, and uses the rows of `fit`.
    `method` records how the subsets were selected.
    """
    subsets = [[*fit.base_covariates, *subset] for subset in subsets]
    batch_size = _MAX_STORED_VALUES // len(fit.sample.column_names) ** 2
    slopes = [
        slope
        for solutions in batched(solve_subsets(fit, subsets), max(batch_size, 1), strict=False)
        for slope in estimate_slopes_in_batches(fit, solutions)
    ]
    models = [
        Specification(*model_fields, fit)
        for model_fields in zip(names, slopes, subsets, strict=True)
    ]
    return SpecificationSet(models, method)


def find_row_mismatch(models: Sequence[Specification]) -> RowMismatch | None:
    """Return the first pair of `models` whose checksums of a shared x or y column differ.

    Return None if all shared checksums agree. The rows of each model are read in one pass.
    """
    named_checksums = [(model.name, compute_column_checksums(model.fit)) for model in models]
    for (first_name, first_checksums), (second_name, second_checksums) in combinations(
        named_checksums, 2
    ):
        for column, checksum in first_checksums.items():
            if column in second_checksums and not np.allclose(
                checksum, second_checksums[column], rtol=1e-10, atol=0
            ):
                return RowMismatch(first_name, second_name, column)
    return None


def list_term_labels(covariates: Iterable[Covariate]) -> list[tuple[str, bool]]:
    """Return (label, is_fixed_effect) for each term and absorbed effect of `covariates`.

    `is_fixed_effect` is False for a term, and for a categorical control that is absorbed only for
    speed.
    """
    return [
        label_entry
        for covariate in covariates
        for label_entry in [(term.label, False) for term in covariate.terms]
        + [
            (absorbed_effect.label, not absorbed_effect.effect.is_absorbed_control)
            for absorbed_effect in covariate.fixed_effects
        ]
    ]


def solve_subsets(
    fit: ModelSolution, subsets: Sequence[CovariateSubset]
) -> Iterator[ModelSolution]:
    """Yield the solution of the submodel with each of `subsets`, on the rows of `fit`."""
    for index, subset in enumerate(subsets):
        progress.show_status(f"Solving specification {index + 1:,} of {len(subsets):,}")
        yield fit.solve_submodel(subset)


def estimate_slopes_in_batches(fit: FittedModel, solutions: Sequence[ModelSolution]) -> list[Slope]:
    """Return the slope and standard error of each of `solutions`, which are submodels of `fit`.

    The result equals that of `fit.infer_submodel_slopes`, but models with the same fixed effects
    share one covariance computation where possible.
    """
    estimator, slopes_by_index = fit.covariance_estimator, dict[int, Slope]()
    if not (fit.covariance_selector or estimator.is_classical or estimator.needs_hat_matrix):
        indices_by_projection: dict[int, list[int]] = {}
        for index, solution in enumerate(solutions):
            indices_by_projection.setdefault(id(solution.projection), []).append(index)
        for batch_indices in indices_by_projection.values():
            slopes = _estimate_slopes_from_products(
                fit, [solutions[index] for index in batch_indices]
            )
            slopes_by_index |= {
                index: slope for index, slope in zip(batch_indices, slopes, strict=True) if slope
            }
    remaining_indices = [index for index in range(len(solutions)) if index not in slopes_by_index]
    for start in range(0, len(remaining_indices), _MAX_MODELS_PER_PASS):
        batch_indices = remaining_indices[start : start + _MAX_MODELS_PER_PASS]
        slopes_by_index |= zip(
            batch_indices,
            fit.infer_submodel_slopes([solutions[index] for index in batch_indices]),
            strict=True,
        )
    return [slopes_by_index[index] for index in range(len(solutions))]


def _estimate_slopes_from_products(
    fit: FittedModel, solutions: Sequence[ModelSolution]
) -> list[Slope | None]:
    """Return the slope and standard error of each of `solutions`, from one covariance matrix.

    The solutions must have the same fixed effects. In each model, a row's score is proportional to
    x's residual times the regression residual, and both are linear combinations of one shared
    basis. Each slope's variance is therefore a quadratic form in the covariance of the basis
    columns' pairwise products.

    An element is None if that model must be estimated separately, because this method is
    unsupported, slower or inaccurate for it.
    """
    estimator, first_solution = fit.covariance_estimator, solutions[0]
    full_solution = fit.solve_submodel(
        [Covariate("", tuple(fit.controls), first_solution.sample.absorbed_effects)]
    )
    basis, full_regression = full_solution.regression.basis, full_solution.regression
    first_indices, second_indices = np.triu_indices(len(basis.independent_columns) + 1)
    is_supported = full_regression.residual_ss and fit.estimator.is_least_squares
    if not is_supported or len(first_indices) > min(2 * len(solutions), _MAX_PAIRWISE_PRODUCTS):
        return [None] * len(solutions)

    basis_combinations = np.vstack(
        [basis.combinations, full_regression.residual / full_regression.residual_ss**0.5]
    )
    evaluate_basis = full_solution.projection.build_combination(basis_combinations)

    def evaluate_factor_pairs(block: Block) -> FloatArray:
        return evaluate_basis(block).take(np.concatenate([first_indices, second_indices]), axis=0)

    template_estimates = full_solution.build_linear_estimates(estimator)
    (product_covariance,) = fit.compute_covariances(
        replace(
            template_estimates,
            evaluate_rows=evaluate_factor_pairs,
            bread=np.eye(len(first_indices)),
        )
    )
    assert product_covariance.covariance is not None
    if any(
        reason in ("no_df", "one_cluster") for reason in product_covariance.undefined_se_reasons
    ):
        return [None] * len(solutions)
    covariance = product_covariance.covariance / estimator.compute_correction(full_solution.rank)

    r_factor = full_solution.projection.r_factor
    coordinate_matrix = r_factor.T @ (r_factor @ basis_combinations.T)
    directions = np.array([solution.slope_direction for solution in solutions]) @ coordinate_matrix
    residuals = (
        np.array([solution.regression.residual for solution in solutions]) @ coordinate_matrix
    )
    loadings = (
        directions[:, first_indices] * residuals[:, second_indices]
        + (first_indices != second_indices)
        * directions[:, second_indices]
        * residuals[:, first_indices]
    )
    variances = np.vecdot(loadings @ covariance, loadings)
    variance_scales = np.vecdot(loadings, loadings) * np.abs(covariance).max()

    def build_slope(
        solution: ModelSolution, variance: float, variance_scale: float
    ) -> Slope | None:
        """Return the slope of `solution`, or None if cancellation made `variance` inaccurate."""
        if not variance * _MAX_CANCELLATION_RATIO > variance_scale:
            return None
        regression = solution.regression
        estimates = LinearEstimates(
            evaluate_factor_pairs,
            np.array([1 / regression.x_residual_ss]),
            regression.residual_ss,
            solution.rank,
        )
        return fit.build_slopes(
            [solution.slope], estimator.build_result(estimates, np.array([variance]))
        )[0]

    return list(map(build_slope, solutions, variances, variance_scales, strict=False))


def compute_mean_slope_changes(inclusion_matrix: BoolArray, slopes: FloatArray) -> FloatArray:
    """Return the mean change in `slopes` from adding each covariate, with shape (covariates,).

    `inclusion_matrix` has shape (specifications, covariates). Over all subsets, the result is the
    mean slope with the covariate minus the mean slope without it. Over a sample of subsets, least
    squares adjusts for the inclusion of the other covariates.
    """
    design = np.column_stack([np.ones(len(inclusion_matrix)), inclusion_matrix])
    return np.asarray(np.linalg.lstsq(design, slopes)[0][1:])


def compute_column_checksums(fit: ModelSolution) -> dict[str, FloatArray]:
    """Return, by name, the checksums of x and y in `fit`: the sums of |value| and of value².

    The sums apply frequency weights, but no other weights.
    """
    column_indices, shift = [fit.x_index, fit.y_index], fit.sample.shift

    def compute_block_sums(block: Block) -> FloatArray:
        unshifted_values = block.values[column_indices] + shift[column_indices, None]
        absolute_powers = np.stack([np.abs(unshifted_values), unshifted_values**2], axis=1)
        return np.asarray(
            absolute_powers.sum(axis=2)
            if block.frequency_weights is None
            else absolute_powers @ block.frequency_weights
        )

    checksums = fit.sample.reduce_blocks(compute_block_sums, "comparing rows")
    return {
        fit.sample.column_names[column_index]: checksum
        for column_index, checksum in zip(column_indices, checksums, strict=True)
    }
