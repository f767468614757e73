"""The slope with expanded controls, the test of its change, and the terms that cause the change."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isnan, nan
from typing import Literal

import numpy as np

from partialout.covariance import CovarianceEstimator
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.covariance.jackknife import CR3
from partialout.covariance.leverage_adjusted import HC2, HC3
from partialout.diagnostics.functional_form.basis_expansion import (
    AddedTerm,
    expand_sample,
    select_added_terms,
)
from partialout.diagnostics.functional_form.expandable_controls import (
    ExpandableControl,
    find_expandable_controls,
)
from partialout.estimation.compute_budget import (
    apply_compute_budget,
    compute_covariances_with_fallback,
    make_leverage_free_estimator,
)
from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.projections import ProjectionCache
from partialout.estimation.recentering import add_mean_variances
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution, solve_model
from partialout.execution.blocks import FloatArray
from partialout.linalg.least_squares import orthogonalize_columns
from partialout.sample import DesignTerm

MAX_SINGLE_TERM_FITS = 5
_MAX_RECOMMENDED_TERMS = 6
_MAX_EXPANSION_ATTEMPTS = 4
_MIN_SCORE_TEST_CLUSTERS = 30

type ConclusionChange = Literal[
    "lost_significance", "reversed_sign", "gained_significance", "halved", "doubled"
]


@dataclass(frozen=True)
class SlopeComparison:
    """The slope with flexible controls, compared with the `original` slope of the fit."""

    original: Slope
    flexible: Slope
    difference: Slope
    """The `flexible` slope minus the `original` slope, with its own standard error."""
    is_reliable: bool = True
    """False if the difference may be caused by the flexible model's prediction error."""

    @property
    def is_significant(self) -> bool:
        """Whether the difference is reliable, and significant at the fit's level."""
        return self.difference.is_significant and self.is_reliable

    @property
    def is_outside_interval(self) -> bool:
        """Whether the flexible slope is outside the original confidence interval."""
        low, high = self.original.ci
        return self.flexible.slope < low or self.flexible.slope > high

    @property
    def is_overturned(self) -> bool:
        """Whether the flexible slope invalidates the conclusion from the original slope.

        The difference must be reliable and significant, and `conclusion_change` must not be None.
        Its magnitude must also exceed the original slope's standard error, if that is defined.
        """
        is_large = not abs(self.difference.slope) <= self.original.se
        return self.is_significant and is_large and self.conclusion_change is not None

    @property
    def conclusion_change(self) -> ConclusionChange | None:
        """The change in significance, sign or magnitude, or None if the conclusion is the same."""
        original_slope, flexible_slope = self.original, self.flexible
        if (
            original_slope.is_significant
            and not flexible_slope.is_significant
            and not isnan(flexible_slope.p)
        ):
            return "lost_significance"
        if flexible_slope.is_significant and original_slope.slope * flexible_slope.slope < 0:
            return "reversed_sign"
        if flexible_slope.is_significant and not original_slope.is_significant:
            return "gained_significance"
        if (
            original_slope.is_significant
            and abs(flexible_slope.slope) < abs(original_slope.slope) / 2
        ):
            return "halved"
        if flexible_slope.is_significant and abs(flexible_slope.slope) > 2 * abs(
            original_slope.slope
        ):
            return "doubled"
        return None


@dataclass(frozen=True)
class ExpandedModel:
    """A set of terms added to the fit's model, and the slope of the resulting model."""

    added_terms: Sequence[AddedTerm]
    slope: Slope


@dataclass(frozen=True)
class BasisExpansionFit:
    """The outcome of refitting with added spline, categorical and interaction terms.

    It holds the models with all the added terms, with a recommended subset and with single terms,
    and the slope difference between the first of these and the original fit.
    """

    full_model: ExpandedModel
    recommended_model: ExpandedModel
    """The model with a few terms that cause at least two thirds of the slope change.

    If no such terms were found, the model has all the added terms.
    """
    slope_difference: Slope
    """The slope of `full_model` minus the slope of the fit."""
    covariance_estimator: CovarianceEstimator
    """The estimator used for the standard errors of the expanded models' slopes."""
    single_term_models: Sequence[ExpandedModel] = ()
    """One model for each of the terms that change the slope most when added alone."""
    terms_determining_x: Sequence[str] = ()
    """The formula text of the terms that were omitted because they make x collinear."""
    unexpanded_control_count: int = 0
    """The number of numeric controls that remain linear because the column budget ran out."""


def fit_basis_expansion(fit: FittedModel) -> BasisExpansionFit:
    """Refit `fit` with splines, dummies and interactions of its controls.

    Terms that make x collinear are excluded, and the selection is repeated without them. If no term
    can be added, the result has the slope of `fit` and no added terms.
    """
    controls, excluded_terms = find_expandable_controls(fit), list[str]()
    excluded_controls = set[ExpandableControl]()
    original_model = ExpandedModel((), fit.adjusted_slope)
    expansion = BasisExpansionFit(
        original_model,
        original_model,
        replace(fit.adjusted_slope, slope=0.0, se=nan),
        fit.covariance_estimator,
    )
    for _ in range(_MAX_EXPANSION_ATTEMPTS):
        if not (added_terms := select_added_terms(fit, controls, excluded_terms)):
            break
        sample = expand_sample(fit.sample, added_terms)
        projections = ProjectionCache(sample)
        design_term_by_added_term = dict(
            zip(added_terms, sample.roles.controls[len(fit.controls) :], strict=True)
        )
        if not (
            collinear_terms := _find_terms_determining_x(
                fit, projections, design_term_by_added_term
            )
        ):
            expansion = _fit_expanded_models(
                fit, solve_model(sample, projections), design_term_by_added_term
            )
            break
        excluded_terms += [term.formula_text for term in collinear_terms]
        excluded_controls.update(*(term.controls for term in collinear_terms))
    expanded_controls = {
        term.controls[0] for term in expansion.full_model.added_terms if term.kind != "product"
    }
    linear_controls = set(controls) - expanded_controls - excluded_controls
    unexpanded_count = sum(
        control.max_df > control.column_count == 1 for control in linear_controls
    )
    return replace(
        expansion, terms_determining_x=excluded_terms, unexpanded_control_count=unexpanded_count
    )


def _find_terms_determining_x(
    fit: FittedModel,
    projections: ProjectionCache,
    design_term_by_added_term: dict[AddedTerm, DesignTerm],
) -> list[AddedTerm]:
    """Return the added terms that make x collinear, as treated:post does in a 2 × 2 design.

    Return [] if x is not collinear with the expanded controls.
    """
    added_columns = [
        column for term in design_term_by_added_term.values() for column in term.columns
    ]
    columns = [*fit.regression.control_basis.independent_columns, *added_columns, fit.x_index]
    r_factor = projections.full_projection.r_factor
    combination = orthogonalize_columns(
        r_factor, columns, projections.rounding_tolerance
    ).redundant_combinations.get(fit.x_index)
    if combination is None:
        return []
    column_loadings = np.abs(combination) * np.linalg.norm(r_factor, axis=0)
    loading_by_term = {
        added_term: column_loadings[term.columns].max()
        for added_term, term in design_term_by_added_term.items()
    }
    return [
        added_term
        for added_term, loading in loading_by_term.items()
        if loading >= 1e-5 * max(loading_by_term.values())
    ]


def _fit_expanded_models(
    fit: FittedModel,
    full_solution: ModelSolution,
    design_term_by_added_term: dict[AddedTerm, DesignTerm],
) -> BasisExpansionFit:
    """Return a `BasisExpansionFit` with the slopes and standard errors of the expanded models.

    `full_solution` is the solved model with all the added terms. Two kinds of submodel are solved
    from it: one for each of up to `MAX_SINGLE_TERM_FITS` terms that change the slope most when
    added alone, and one with the recommended subset of terms.
    """

    def solve_with_terms(added_terms: Sequence[AddedTerm]) -> ModelSolution:
        added_covariate = Covariate(
            "", tuple(design_term_by_added_term[term] for term in added_terms)
        )
        return full_solution.solve_submodel([*fit.covariates, added_covariate])

    linear_solution = solve_with_terms([])
    compute_approximate_slope = _make_approximate_slope_function(
        full_solution, linear_solution, design_term_by_added_term
    )
    ranked_terms = sorted(
        design_term_by_added_term,
        key=lambda term: -abs(compute_approximate_slope([term]) - fit.slope),
    )
    term_subsets = [[term] for term in ranked_terms[:MAX_SINGLE_TERM_FITS]]
    term_subsets.append(
        _select_recommended_terms(
            full_solution, fit.slope, list(design_term_by_added_term), compute_approximate_slope
        )
    )
    solutions = [*map(solve_with_terms, term_subsets), full_solution]

    estimator, covariances = compute_covariances_with_fallback(
        fit.covariance_estimator,
        full_solution.sample,
        lambda candidate_estimator: [
            solution.build_linear_estimates(candidate_estimator) for solution in solutions
        ],
    )
    slopes = [
        fit.build_slopes([solution.slope], covariance)[0]
        for solution, covariance in zip(solutions, covariances, strict=True)
    ]
    slopes = add_mean_variances(slopes, solutions, estimator)
    *single_term_models, recommended_model, full_model = map(
        ExpandedModel, [*term_subsets, list(design_term_by_added_term)], slopes, strict=False
    )
    return BasisExpansionFit(
        full_model,
        recommended_model,
        _estimate_slope_difference(fit, linear_solution, full_solution),
        estimator,
        single_term_models,
    )


def _estimate_slope_difference(
    fit: FittedModel, linear_solution: ModelSolution, full_solution: ModelSolution
) -> Slope:
    """Return the slope of `full_solution` minus that of `linear_solution`, with a standard error.

    `linear_solution` is the model of `fit`, and `full_solution` also has the added terms. Those
    terms fit their extreme rows almost exactly, so the full model's residuals would understate the
    error. The robust standard error therefore uses the linear model's residuals, as a score test
    does. With fewer than `_MIN_SCORE_TEST_CLUSTERS` clusters or periods, a score test has no power,
    so the full model's residuals are used instead. A difference within rounding error is returned
    as 0.
    """
    structure, regression = fit.covariance_estimator.structure, fit.regression
    estimator = make_leverage_free_estimator(fit.covariance_estimator)
    is_grouped = estimator.needs_time or bool(structure.cluster_variables)
    has_few_groups = is_grouped and estimator.compute_df(fit.rank) + 1 < _MIN_SCORE_TEST_CLUSTERS
    residual_model = full_solution if has_few_groups else linear_solution
    with suppress(ComputeLimitError):
        if not is_grouped and not estimator.needs_strata:
            # Small absorbed groups give every row a high leverage, which HC3 would overcorrect.
            estimator_class = HC3 if 4 * fit.full_rank < structure.observation_count else HC2
            estimator = apply_compute_budget(full_solution, estimator_class(structure))
        elif len(structure.cluster_variables) == 1 and not estimator.needs_strata:
            estimator = apply_compute_budget(full_solution, CR3(structure))
    direction = (full_solution.slope_direction - linear_solution.slope_direction)[None]
    slope_change = full_solution.slope - fit.slope
    _, [covariance] = compute_covariances_with_fallback(
        estimator,
        full_solution.sample,
        lambda candidate_estimator: [
            residual_model.build_linear_estimates(candidate_estimator, direction)
        ],
    )
    rounding_tolerance = 1e-9 * (regression.y_residual_ss / regression.x_residual_ss) ** 0.5
    return fit.build_slopes(
        [slope_change if abs(slope_change) > rounding_tolerance else 0.0], covariance
    )[0]


def _make_approximate_slope_function(
    full_solution: ModelSolution,
    linear_solution: ModelSolution,
    design_term_by_added_term: dict[AddedTerm, DesignTerm],
) -> Callable[[Sequence[AddedTerm]], float]:
    """Return a function that maps a list of added terms to the slope with those terms.

    The function solves the normal equations, which is accurate enough for ranking the terms.
    """
    r_factor = full_solution.projection.r_factor
    control_basis = linear_solution.regression.control_basis.vectors
    residual_factor = r_factor - control_basis.T @ (control_basis @ r_factor)
    column_norms = np.maximum(np.linalg.norm(r_factor, axis=0), 1e-150)
    cross_products: FloatArray = (residual_factor / column_norms).T @ (
        residual_factor / column_norms
    )
    xy_indices = [full_solution.x_index, full_solution.y_index]
    scale = column_norms[full_solution.y_index] / column_norms[full_solution.x_index]

    def compute_approximate_slope(added_terms: Sequence[AddedTerm]) -> float:
        columns = [
            column for term in added_terms for column in design_term_by_added_term[term].columns
        ]
        gram_matrix = cross_products[columns][:, columns]
        xy_products = cross_products[columns][:, xy_indices]
        # The ridge only keeps a redundant column from making the system singular.
        explained_products = xy_products[:, 0] @ np.linalg.solve(
            gram_matrix + 1e-12 * np.eye(len(gram_matrix)), xy_products
        )
        xx, xy = cross_products[full_solution.x_index, xy_indices] - explained_products
        return float(scale * xy / xx)

    return compute_approximate_slope


def _select_recommended_terms(
    full_solution: ModelSolution,
    original_slope: float,
    added_terms: list[AddedTerm],
    compute_approximate_slope: Callable[[Sequence[AddedTerm]], float],
) -> list[AddedTerm]:
    """Return a subset of `added_terms` that approximately reproduces the slope of `full_solution`.

    Each greedy step adds the term that brings the slope closest to that target, up to
    `_MAX_RECOMMENDED_TERMS` terms. If the selected terms account for less than two thirds of the
    change from `original_slope`, all of `added_terms` are returned instead.
    """
    regression, selected_terms = full_solution.regression, list[AddedTerm]()
    classical_se = (
        regression.residual_ss / regression.x_residual_ss / max(full_solution.residual_df, 1)
    ) ** 0.5
    distance, remaining_terms = abs(original_slope - full_solution.slope), list(added_terms)
    max_distance = distance / 3
    while (
        remaining_terms
        and len(selected_terms) < _MAX_RECOMMENDED_TERMS
        and (distance > min(classical_se, max_distance) or not selected_terms)
    ):
        distances = [
            abs(compute_approximate_slope([*selected_terms, term]) - full_solution.slope)
            for term in remaining_terms
        ]
        if selected_terms and min(distances) > 0.9 * distance:
            break
        distance = min(distances)
        selected_terms.append(remaining_terms.pop(distances.index(distance)))
    return selected_terms if distance <= max_distance else added_terms
