"""Recentering of the terms that contain x, which makes x's coefficient the slope that `at` selects.

Each such column T becomes T − m·x, where m is the mean of its gradient. The fitted values do not
change. This is a linear map of the design columns, so it applies to the first pass's results
without a further pass.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from math import hypot
from typing import Any

import numpy as np

from partialout.covariance import CovarianceEstimator, LinearEstimates
from partialout.covariance.clustered import CR1
from partialout.covariance.white import HC1
from partialout.estimation.projections import ProjectionCache
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution, solve_model
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray
from partialout.formula.moderation import EvaluationPoint
from partialout.linalg.projection import Moments, Projection, compute_positive_qr
from partialout.sample import Sample
from partialout.sample.column_overrides import (
    build_column_overrides,
)
from partialout.sample.slope_gradient import (
    Recentering,
    RowSelector,
    SlopeGradient,
    find_moderator_column,
    find_term_gradients,
)
from partialout.text_formatting import format_list

_MAX_CANCELLATION = 1e6
"""The largest ratio of a column's sums of squares before and after recentering, for one pass."""


class _FeatureSummingRows:
    """A `BlockSource` that also sums the gradient's features during a pass over `sample`."""

    def __init__(self, sample: Sample, point: EvaluationPoint, gradient: SlopeGradient) -> None:
        self.sample, self.point, self.gradient = sample, point, gradient
        self.select_rows = RowSelector.from_sample(sample, point.rows)
        self.recentering: Recentering | None = None

    def reduce_blocks[Mergeable](
        self, summarize_block: Callable[[Block], Mergeable], title: str
    ) -> Mergeable:
        """Return the merged results of `summarize_block`, and set `recentering`."""
        gradient, select_rows = self.gradient, self.select_rows
        needs_covariance = self.point.includes_mean_variance

        def summarize_both(block: Block) -> tuple[Any, ...]:
            features = gradient.compute_features(block.source_chunk)
            weights = select_rows.compute_weights(block)
            return summarize_block(block), _FeatureMoments.from_features(
                features, weights, block, needs_covariance
            )

        result, moments = self.sample.reduce_blocks(summarize_both, title)
        _validate_moments(self.sample, self.point, gradient, moments)
        assert self.sample.roles.focal is not None
        x_range = self.sample.roles.focal.columns
        self.recentering = Recentering(
            self.point,
            slice(x_range.start, x_range.stop),
            gradient,
            select_rows,
            moments.total_weight,
            moments.means,
            moments.scatter / moments.total_weight**2,
        )
        return result  # type: ignore[no-any-return]


@dataclass(slots=True)
class _FeatureMoments:
    """A reducer of the features' means under weights w, and of their deviations d from the means.

    With frequency weights f, the sums over the deviations are weighted by q = w² / f.
    """

    total_weight: float
    means: FloatArray
    squared_weight: float = 0.0
    """Σ q."""
    deviation_sums: Any = 0.0
    """Σ q·d, shape (features,)."""
    scatter: Any = 0.0
    """Σ q·d·d', shape (features, features)."""

    @classmethod
    def from_features(
        cls, features: FloatArray, weights: FloatArray | None, block: Block, with_scatter: bool
    ) -> _FeatureMoments:
        """Summarize `features`, shape (features, rows), which are overwritten."""
        total_weight = float(len(block) if weights is None else weights.sum())
        with np.errstate(all="ignore"):
            sums = features.sum(axis=1) if weights is None else features @ weights
            means = sums / (total_weight or 1.0)
            if not with_scatter:
                return cls(total_weight, means)
            features -= means[:, None]
            if weights is None:
                return cls(total_weight, means, total_weight, 0 * means, features.dot(features.T))
            if block.frequency_weights is not None:
                weights = weights / np.sqrt(block.frequency_weights)
            features *= weights
            scatter = features.dot(features.T)
            return cls(total_weight, means, float(weights @ weights), features @ weights, scatter)

    def __add__(self, other: _FeatureMoments) -> _FeatureMoments:
        total_weight = self.total_weight + other.total_weight
        share = other.total_weight / (total_weight or 1.0)
        merged = _FeatureMoments(total_weight, self.means + share * (other.means - self.means))
        for part in (self, other):
            if part.squared_weight:
                offset = part.means - merged.means
                sums = part.deviation_sums + part.squared_weight * offset
                merged.squared_weight += part.squared_weight
                merged.deviation_sums += sums
                merged.scatter += (
                    part.scatter + np.outer(sums, offset) + np.outer(offset, part.deviation_sums)
                )
        return merged


def _validate_moments(
    sample: Sample, point: EvaluationPoint, gradient: SlopeGradient, moments: _FeatureMoments
) -> None:
    """Raise `PartialOutError` if `point` selects no group of x, or if a mean is not finite."""
    assert sample.roles.focal is not None
    x_label = sample.roles.focal.label
    if not moments.total_weight > 0:
        raise PartialOutError(
            f"at={point.rows!r} requires an x that is categorical or has the values 0 and 1, and "
            f"{x_label} is neither. Use at='average', or give values, as in at={{'age': 40}}.",
            code="at_requires_groups",
        )
    if np.isfinite(moments.means).all():
        return
    term = next(
        term.term
        for term, span in zip(gradient.terms, gradient.feature_slices, strict=True)
        if not np.isfinite(moments.means[span]).all()
    )
    location = "at these values" if point.fixed_values else "in some rows"
    raise PartialOutError(
        f"The slope of {x_label} is undefined {location}, because {term.label} has no finite "
        "derivative there. Give at other values, or change that term.",
        code="undefined_derivative",
    )


def project_recentered_sample(
    sample: Sample, point: EvaluationPoint, projections: ProjectionCache | None = None
) -> ProjectionCache:
    """Return the projections of `sample`, with the terms that contain x recentered at `point`.

    If the `projections` of `sample` are given, the pass computes only the gradients' means.
    """
    fixed_values = tuple(
        (find_moderator_column(sample, name, "at"), value) for name, value in point.fixed_values
    )
    point = replace(point, fixed_values=fixed_values) if fixed_values else point
    gradient = SlopeGradient(
        find_term_gradients(sample), build_column_overrides(sample, fixed_values)
    )
    if not gradient.terms:
        return projections or ProjectionCache(sample)
    rows = _FeatureSummingRows(sample, point, gradient)
    if projections is None:
        projections = ProjectionCache(sample, rows)
    else:
        rows.reduce_blocks(len, "averaging")
    assert rows.recentering is not None
    return _apply_recentering(sample, projections, rows.recentering)


def _apply_recentering(
    sample: Sample, projections: ProjectionCache, recentering: Recentering
) -> ProjectionCache:
    """Return `projections` for a copy of `sample` whose design has `recentering`."""
    assert sample.roles.focal is not None
    design, x_columns = sample.block_builder.design, recentering.x_columns
    changes = np.zeros((len(sample.roles.focal.columns), len(sample.column_names)))
    changes[:, recentering.column_span] = recentering.x_multiples
    if design.recentering is not None:  # It was for other rows, or for another point.
        changes[:, design.recentering.column_span] -= design.recentering.x_multiples

    def transform(values: FloatArray) -> FloatArray:
        """Return `values`, whose last axis is the design's columns, for the new columns."""
        return values - values[..., x_columns] @ changes

    block_builder = replace(
        sample.block_builder,
        design=replace(design, recentering=recentering),
        shift=transform(sample.shift),
    )
    sample = replace(sample, block_builder=block_builder)
    projection, moments = projections.full_projection, projections.full_projection.moments
    cross_products = transform(transform(moments.cross_products).T)
    tolerance = projections.rounding_tolerance
    if (moments.cross_products.diagonal() > _MAX_CANCELLATION * cross_products.diagonal()).any():
        projections = ProjectionCache(sample)
    else:
        new_moments = Moments(
            moments.total_weight,
            transform(moments.column_sums),
            cross_products,
            transform(moments.group_sums),
        )
        projections = copy(projections)
        projections.set_full_projection(
            sample,
            Projection(
                projection.effect_solver,
                new_moments,
                transform(projection.effect_table),
                compute_positive_qr(transform(projection.r_factor))[1],
            ),
        )
    # A recentered column keeps the rounding errors of both columns that it is computed from.
    x_error = tolerance.float64_tolerances[x_columns] @ np.abs(changes)
    projections.rounding_tolerance = replace(
        tolerance,
        float64_tolerances=tolerance.float64_tolerances + x_error,
        float32_tolerances=tolerance.float32_tolerances + x_error,
    )
    return projections


def solve_recentered_model(projections: ProjectionCache) -> ModelSolution:
    """Solve the model of `projections.sample`, which may be recentered.

    Raise `PartialOutError` if the slope is not identified, with the cause.
    """
    sample = projections.sample
    recentering = sample.block_builder.design.recentering
    try:
        return solve_model(sample, projections)
    except PartialOutError as error:
        if recentering is None or sample.roles.focal is None:
            raise
        varying_terms = [gradient.term for gradient in recentering.gradient.terms]
        controls = tuple(term for term in sample.roles.controls if term not in varying_terms)
        # This raises the usual error if even a constant slope is not identified.
        solve_model(replace(sample, roles=replace(sample.roles, controls=controls)), projections)
        x_label = sample.roles.focal.label
        raise PartialOutError(
            f"The slope of {x_label} cannot be estimated for all the rows or values that at "
            f"selects, given {format_list(term.label for term in varying_terms)}: {x_label} does "
            "not vary enough at some of the moderators' values. Combine rare levels, leave them "
            "out with where, or use fewer moderators.",
            code="unidentified_average",
        ) from error


def get_recentering(solution: ModelSolution) -> Recentering | None:
    """Return the recentering of `solution`, or None if it has no recentered term or another x."""
    recentering = solution.sample.block_builder.design.recentering
    if recentering is None or recentering.x_columns.start != solution.x_term.columns.start:
        return None
    has_recentered_term = any(term.term in solution.controls for term in recentering.gradient.terms)
    return recentering if has_recentered_term else None


def compute_reference_point(solution: ModelSolution) -> FloatArray:
    """Return the design's mean with a group x at its reference level, shape (columns,).

    The mean is over the rows and at the values that `at` selects. A recentered column has that
    mean at every level of x. Without recentering, return the columns' means.
    """
    if (recentering := get_recentering(solution)) is None:
        return solution.column_means
    design, gradient = solution.sample.block_builder.design, recentering.gradient
    no_shift = np.zeros(len(design.column_names))

    def sum_columns(block: Block) -> FloatArray:
        values = design.compute_values(gradient.overrides(block.source_chunk), no_shift)
        weights = recentering.select_rows.compute_weights(block)
        weights = np.ones(len(block)) if weights is None else weights
        features = gradient.compute_features(block.source_chunk)
        deviations = features - recentering.feature_means[:, None]
        level_sums = (values[recentering.x_columns] * weights) @ deviations.T
        sums: FloatArray = values @ weights
        sums[gradient.columns] -= (
            gradient.multipliers * np.take_along_axis(level_sums, gradient.feature_indices, 1)
        ).sum(axis=0)
        return sums

    point = solution.sample.reduce_blocks(sum_columns, "averaging") / recentering.total_weight
    point[solution.y_index] = solution.column_means[solution.y_index]
    return point


def compute_mean_variances(
    sample: Sample,
    estimator: CovarianceEstimator,
    select_rows: RowSelector,
    total_weight: float,
    compute_deviations: Callable[[Block], FloatArray],
    estimate_count: int,
) -> FloatArray:
    """Return the sampling variances of means over the rows of `select_rows`, of `total_weight`.

    `compute_deviations` returns the rows' deviations from those means, shape (estimate_count,
    rows). The variances allow for the clusters or periods of `estimator`.
    """
    if estimator.needs_hat_matrix or estimator.is_classical:
        estimator = (CR1 if estimator.structure.cluster_variables else HC1)(estimator.structure)

    def evaluate_rows(block: Block) -> FloatArray:
        values = np.empty((2 * estimate_count, len(block)))
        marks = select_rows(block)
        values[:estimate_count] = (1.0 if marks is None else marks) / total_weight
        values[estimate_count:] = compute_deviations(block)
        return values

    estimates = LinearEstimates(evaluate_rows, np.full(estimate_count, 1 / total_weight), 0.0, 1)
    return np.nan_to_num(estimator.compute_covariances(sample, [estimates])[0].se) ** 2


def compute_level_feature_weights(solution: ModelSolution, levels: Sequence[int]) -> FloatArray:
    """Return each feature's weight in the gap of each of `levels`, shape (levels, features).

    `solution` must be recentered. Level 0 is the reference, and level 1 is x's first column.
    """
    recentering = solution.sample.block_builder.design.recentering
    assert recentering is not None
    weights = np.zeros((len(levels), len(recentering.feature_means)))
    for index, level in enumerate(levels):
        if level:
            weights[index] = recentering.gradient.compute_feature_weights(
                solution.regression.coefficients, level - 1
            )
    return weights


def add_mean_variances(
    slopes: Sequence[Slope],
    solutions: Sequence[ModelSolution],
    estimator: CovarianceEstimator,
    level_pairs: Sequence[tuple[int, int]] | None = None,
) -> list[Slope]:
    """Return `slopes`, with standard errors that allow for the moderators' estimated means.

    Each slope is that of the corresponding item of `solutions`, which share their rows, for the
    level indices (reference, level) in `level_pairs` or else the reported contrast. A slope that is
    no average, or whose point does not have `includes_mean_variance`, is unchanged.
    """
    sample = solutions[0].sample
    recentering = sample.block_builder.design.recentering
    if recentering is None or not recentering.point.includes_mean_variance:
        return list(slopes)
    gradient, feature_means = recentering.gradient, recentering.feature_means
    feature_weights = np.zeros((len(slopes), len(feature_means)))
    for index, solution in enumerate(solutions):
        if get_recentering(solution) is not None:
            reported_pair = 0, solution.sample.roles.contrast_index + 1
            reference_weights, level_weights = compute_level_feature_weights(
                solution, level_pairs[index] if level_pairs else reported_pair
            )
            feature_weights[index] = level_weights - reference_weights
    variances = np.vecdot(feature_weights @ recentering.mean_covariance, feature_weights)
    structure = estimator.structure
    if not (structure.cluster_variables or structure.survey_design or estimator.needs_time):
        variances *= sample.observation_count / max(sample.observation_count - 1, 1)
    elif variances.any():
        variances = compute_mean_variances(
            sample,
            estimator,
            recentering.select_rows,
            recentering.total_weight,
            lambda block: (
                feature_weights @ gradient.compute_features(block.source_chunk)
                - (feature_weights @ feature_means)[:, None]
            ),
            len(slopes),
        )
    return [
        replace(slope, se=hypot(slope.se, variance**0.5)) if variance > 0 else slope
        for slope, variance in zip(slopes, variances.tolist(), strict=True)
    ]
