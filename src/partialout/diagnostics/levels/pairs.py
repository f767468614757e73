"""The adjusted gap between any two levels of a categorical x, with its own standard error."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, combinations
from math import nan

import numpy as np

from partialout.covariance import CovarianceEstimator
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.multiple_testing import adjust_p_values
from partialout.estimation.recentering import add_mean_variances
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray, IntArray
from partialout.sample import Sample

_MAX_PAIRED_LEVELS = 1_000
_PAIR_BATCH_SIZE = 512


@dataclass(frozen=True)
class LevelPairs:
    """The gap of each pair of levels. A gap that the model does not identify is NaN."""

    indices: list[tuple[int, int]]
    """The level index of each gap's reference, and then that of its level."""
    gaps: list[Slope]
    adjusted_p_values: FloatArray
    """The p values after Holm's correction for all the pairs, shape (pairs,)."""


def compute_level_pairs(fit: FittedModel, level_order: Sequence[int]) -> LevelPairs:
    """Return the gap of each level index in `level_order` from each earlier one.

    The reference level, whose index is 0, counts as the first.

    Raise `PartialOutError` above `_MAX_PAIRED_LEVELS` levels.
    """
    if len(level_order) > _MAX_PAIRED_LEVELS:
        raise PartialOutError(
            f"pairs supports at most {_MAX_PAIRED_LEVELS:,} levels; {fit.x_term.label} has "
            f"{len(level_order):,}. Use levels().table, or select levels with where=.",
            code="too_many_levels",
        )
    x_columns, basis = list(fit.x_term.columns), fit.regression.basis
    directions = np.zeros((len(level_order), len(fit.sample.column_names)))
    is_kept = np.isin(x_columns, basis.independent_columns)
    directions[1:][is_kept] = fit.compute_coefficient_directions(
        np.compress(is_kept, x_columns).tolist()
    )
    coefficients = np.r_[0.0, fit.regression.coefficients[x_columns]]
    dependencies = compute_level_dependencies(fit)
    pairs = list(combinations([0, *filter(None, level_order)], 2))
    identified_pairs = (
        (i, j) for i, j in pairs if is_gap_identified(dependencies[j] - dependencies[i])
    )
    gap_by_pair: dict[tuple[int, int], Slope] = {}
    for batch in batched(identified_pairs, _PAIR_BATCH_SIZE, strict=False):
        references, levels = np.array(batch).T
        estimates = fit.build_estimates(directions[levels] - directions[references])
        [covariance] = fit.compute_covariances(replace(estimates, is_slope=True))
        gaps = fit.build_slopes(coefficients[levels] - coefficients[references], covariance)
        gap_by_pair.update(zip(batch, add_gap_mean_variances(fit, gaps, batch), strict=True))
    undefined_gap = Slope(nan, nan, nan, fit.settings.level)
    gaps = [gap_by_pair.get(pair, undefined_gap) for pair in pairs]
    return LevelPairs(pairs, gaps, adjust_p_values(np.array([gap.p for gap in gaps]), "holm"))


def compute_level_dependencies(model: ModelSolution) -> FloatArray:
    """Return each level's weight in each linear dependency, shape (levels, dependencies).

    The weights are relative to the dependency's largest term. The reference level's are 0.
    """
    x_columns, sds = list(model.x_term.columns), model.column_sds
    null_vectors = model.regression.basis.redundant_combinations.values()
    dependencies = np.zeros((len(x_columns) + 1, len(null_vectors)))
    for index, combination in enumerate(null_vectors):
        scale = sds[x_columns].max() / ((np.abs(combination) * sds).max() or 1)
        dependencies[1:, index] = combination[x_columns] * scale
    return dependencies


def is_gap_identified(dependency_differences: FloatArray) -> bool:
    """Return whether a gap's two levels have the same row of `compute_level_dependencies`."""
    return bool((np.abs(dependency_differences) <= 1e-6).all())


def add_gap_mean_variances(
    fit: FittedModel, gaps: Sequence[Slope], pairs: Sequence[tuple[int, int]]
) -> list[Slope]:
    """Apply `add_mean_variances` to the `gaps` of `pairs`, each under its own estimator."""
    gap_by_index: dict[int, Slope] = {}
    for estimator, sample, indices in group_by_estimator(fit, gaps):
        estimator_gaps = add_mean_variances(
            [gaps[index] for index in indices],
            [fit.with_sample(sample)] * len(indices),
            estimator,
            [pairs[index] for index in indices],
        )
        gap_by_index.update(zip(indices.tolist(), estimator_gaps, strict=True))
    return [gap_by_index[index] for index in range(len(gaps))]


def group_by_estimator(
    fit: FittedModel, slopes: Sequence[Slope]
) -> Iterator[tuple[CovarianceEstimator, Sample, IntArray]]:
    """Yield each estimator of `slopes`, the sample that it reads, and the indices of its slopes."""
    indices_by_estimator: dict[CovarianceEstimator, list[int]] = {}
    for index, slope in enumerate(slopes):
        estimator = slope.estimator or fit.covariance_estimator
        indices_by_estimator.setdefault(estimator, []).append(index)
    selector = fit.covariance_selector
    for estimator, indices in indices_by_estimator.items():
        sample = selector.get_sample(estimator) if selector else fit.sample
        yield estimator, sample, np.array(indices)
