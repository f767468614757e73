"""The compute budget for leverages that the user did not request, and the fallback beyond it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np

from partialout.covariance import CovarianceEstimator, CovarianceResult, LinearEstimates
from partialout.covariance.cluster_blocks import validate_block_shapes
from partialout.covariance.clustered import CR1
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.covariance.white import HC1
from partialout.estimation.solution import ModelSolution
from partialout.sample import Sample

_DEFAULT_BUDGET_FRACTION = 0.1
"""The `CovarianceEstimator.budget_fraction` of an estimator that the user did not request."""
_MAX_SECONDARY_GROUPS = 1_000
"""The maximum number of fixed-effect columns outside the largest absorbed effect."""
_MAX_GRID_ENTRIES_PER_CELL = 16  # A sparser grid of clusters and groups is not worth filling.


def apply_compute_budget[Estimator: CovarianceEstimator](
    solution: ModelSolution, estimator: Estimator
) -> Estimator:
    """Return a copy of `estimator` that is limited to the budget for unrequested computations.

    Raises:
        ComputeLimitError: If `estimator` needs the leverages of the fixed effects, and `solution`
            has more than `_MAX_SECONDARY_GROUPS` dummies outside its largest effect, or clusters
            that share too many groups of that effect.
    """
    needs_effect_leverages = estimator.needs_hat_matrix and estimator.uses_effect_leverages
    if needs_effect_leverages and solution.fixed_effects.schur_column_count > _MAX_SECONDARY_GROUPS:
        raise ComputeLimitError(
            f"{estimator.name} exceeds the compute budget for this model's absorbed effects.",
            code="compute_budget_exceeded",
        )
    if needs_effect_leverages and solution.sample.absorbed_effects:
        for variable in estimator.structure.cluster_variables:
            _validate_shared_groups(solution, variable.name)
    return replace(estimator, budget_fraction=_DEFAULT_BUDGET_FRACTION)


def _validate_shared_groups(solution: ModelSolution, cluster_name: str) -> None:
    """Raise `ComputeLimitError`, without a pass, if the cells show that CR2 exceeds the budget.

    A cluster's block has a row and a column for each group of the largest effect that the cluster
    shares with another, as a year shares every unit of a panel.
    """
    sample, counts = solution.sample, solution.sample.sample_counts
    [effect_key] = (
        absorbed_effect.effect.group_columns
        for absorbed_effect in sample.absorbed_effects
        if absorbed_effect.term_indices[0] == solution.fixed_effects.main_term_index
    )
    if (cluster_key := sample.source.parse_group_key(cluster_name)) not in counts.cell_codes:
        return
    shape = len(counts.group_counts[cluster_key]), len(counts.group_counts[effect_key])
    if prod(shape) <= _MAX_GRID_ENTRIES_PER_CELL * len(counts.cell_codes[cluster_key]):
        is_present = np.zeros(shape, np.bool_)
        is_present[counts.cell_codes[cluster_key], counts.cell_codes[effect_key]] = True
        shared_counts = (is_present & (is_present.sum(axis=0) > 1)).sum(axis=1)
        validate_block_shapes(_DEFAULT_BUDGET_FRACTION, shared_counts, shared_counts)


def make_leverage_free_estimator(estimator: CovarianceEstimator) -> CovarianceEstimator:
    """Return a robust covariance estimator that needs no leverages, to use instead of `estimator`.

    A classical or leverage-adjusted `estimator` is replaced by CR1 if it has clusters, and by HC1
    otherwise. Any other estimator is returned unchanged.
    """
    if estimator.is_classical or estimator.needs_hat_matrix:
        return (CR1 if estimator.structure.cluster_variables else HC1)(estimator.structure)
    return estimator


def compute_covariances_with_fallback(
    estimator: CovarianceEstimator,
    sample: Sample,
    build_estimates: Callable[[CovarianceEstimator], list[LinearEstimates]],
) -> tuple[CovarianceEstimator, list[CovarianceResult]]:
    """Return the estimator that was used and the covariances of `build_estimates(estimator)`.

    If the leverages exceed the compute limit, fall back to `make_leverage_free_estimator`.
    """
    with suppress(ComputeLimitError):
        return estimator, estimator.compute_covariances(sample, build_estimates(estimator))
    estimator = make_leverage_free_estimator(estimator)
    return estimator, estimator.compute_covariances(sample, build_estimates(estimator))
