"""Estimates under the conventional estimator and under each candidate, within a compute budget."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import isnan, nan, sqrt
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import fdtri

from partialout.covariance import (
    CovarianceEstimator,
    CovarianceResult,
    LinearEstimates,
    selection,
)
from partialout.covariance.bell_mccaffrey import CR2, ApproximateCR2
from partialout.covariance.classical import ClassicalEstimator
from partialout.covariance.clustered import CR1
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.covariance.leverage_adjusted import HC3
from partialout.covariance.screening import (
    GroupingScreen,
)
from partialout.covariance.white import HC1
from partialout.estimation.cluster_candidates import Grouping
from partialout.estimation.compute_budget import apply_compute_budget
from partialout.estimation.distributions import compute_t_critical_value
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import FloatArray
from partialout.sample import Sample

# Lazy, because that module depends on this one.
lazy from partialout.estimation.covariance_selection import CovarianceSelector

_MAX_CR2_COLUMNS = 100  # CR2's df cost rows × columns² for each estimate, which limits both.
_MAX_CR2_OPERATIONS = 1e8


class Choice(NamedTuple):
    """One estimate's, or one joint test's, result under one covariance estimator."""

    sample: Sample
    """The model's rows, with the clusters or periods that `estimator` reads."""
    estimator: CovarianceEstimator
    result: CovarianceResult
    is_approximate: bool = False
    """Whether `estimator` stands in for CR2, with fewer df than it has if it is requested."""
    is_forced: bool = False
    """Whether the design alone selected it, with no threshold on its standard error."""

    @property
    def se(self) -> float:
        """The standard error; for a joint test, the root mean square of the standard errors."""
        se = self.result.se
        return float(se[0] if len(se) == 1 else np.sqrt(np.mean(se**2)))

    def compute_half_width(self, level: float) -> float:
        """Return the half-width of the confidence interval, or the radius of a joint region."""
        if (count := len(self.result.se)) == 1:
            return self.se * compute_t_critical_value(level, self.result.df[0])
        scale, df = self.result.compute_f_scale_and_df(count)
        return self.se * sqrt(fdtri(count, df, level) / scale)


class CandidateEvaluator:
    """The estimates of several marginal sets, or one joint set, under any candidate estimator.

    Methods identify an estimate by its index in the concatenated sets. A joint set has index 0.
    """

    def __init__(
        self,
        selector: CovarianceSelector,
        sets: Sequence[LinearEstimates],
        screens: Sequence[GroupingScreen] = (),
    ) -> None:
        """Compute the conventional choices of `sets`, and in one pass any missing `screens`."""
        self._selector, self._sets = selector, sets
        self._is_joint = sets[0].is_joint
        self._dimension = len(sets[0].bread) if self._is_joint else 1
        self._positions = [
            (set_index, index)
            for set_index, estimates in enumerate(sets)
            for index in range(1 if self._is_joint else len(estimates.bread))
        ]
        self._screens = screens or selector.screen_estimates(sets)
        self.conventional_choices = self._compute_conventional_choices()

    def get_screen(self, cluster_column: str | None) -> GroupingScreen:
        """Return the screen by the grouping `cluster_column`, or by row if it is None."""
        names = [None, *(grouping.name for grouping in self._selector.groupings)]
        return self._screens[names.index(cluster_column)]

    def _compute_conventional_choices(self) -> list[Choice]:
        """Return each estimate under CR1 with clusters, a sandwich with weights, or else iid."""
        sample, screens = self._selector.solution.sample, self._screens
        indices = range(len(self._positions))
        if dimension_count := len(sample.spec.cluster_columns):
            meat = screens[1].meat
            if dimension_count == 2:
                meat = meat + screens[2].meat - screens[-1].meat
            return self._compute_choices(sample, CR1, indices, meat)
        if not self._selector.has_sandwich_default:
            return self._compute_choices(sample, ClassicalEstimator, indices)
        choices = self._compute_robust_choices(None, screens[0], indices)
        # A row with leverage 1 leaves CR2 undefined, but does not withhold the interval.
        undefined_indices = [index for index in indices if isnan(choices[index].se)]
        fallbacks = self._compute_choices(sample, HC1, undefined_indices, screens[0].meat)
        for index, choice in zip(undefined_indices, fallbacks, strict=True):
            choices[index] = choice
        return choices

    def _needs_leverages(self, grouping: Grouping | None, screen: GroupingScreen) -> Any:
        """Return a mask of the estimates that need CR2 by `grouping`, or by row if it is None."""
        counts = screen.effective_counts / self._dimension**2
        if grouping is not None:
            return selection.needs_cluster_leverages(
                counts, grouping.group_count, self._column_counts
            )
        has_leverages = self._selector.solution.estimator.has_leverages
        return selection.needs_row_leverages(counts, self._ranks) & has_leverages

    def _compute_robust_choices(
        self, grouping: Grouping | None, screen: GroupingScreen, indices: Sequence[int]
    ) -> list[Choice]:
        """Return the estimates at `indices` clustered by `grouping`, or by row if it is None.

        Where leverage matters, the estimator is the first that is within the compute budget: CR2,
        and then `ApproximateCR2` for clusters or HC3 for rows. Elsewhere it is CR1 or HC1.
        """
        if not indices:
            return []
        sample = self._selector.get_clustered_sample(*([grouping.name] if grouping else []))
        needs_leverages = self._needs_leverages(grouping, screen)
        choices: dict[int, Choice] = {}
        for set_indices, _ in self._iter_subsets([i for i in indices if needs_leverages[i]]):
            covariance_types = [CR2, ApproximateCR2 if grouping else HC3]
            column_count = self._column_counts[set_indices[0]]
            if (
                not self._is_joint
                and column_count > _MAX_CR2_COLUMNS
                and sample.observation_count * column_count**2 > _MAX_CR2_OPERATIONS
            ):
                covariance_types = [] if grouping else [HC3]
            for covariance_type in covariance_types:
                with suppress(ComputeLimitError):
                    set_choices = self._compute_choices(sample, covariance_type, set_indices)
                    choices.update(zip(set_indices, set_choices, strict=True))
                    break
        other_indices = [index for index in indices if index not in choices]
        other_choices = self._compute_choices(
            sample, CR1 if grouping else HC1, other_indices, screen.meat
        )
        choices.update(zip(other_indices, other_choices, strict=True))
        return [
            self._limit_df(choices[index], screen, index)
            if needs_leverages[index] and not isinstance(choices[index].estimator, CR2)
            else choices[index]
            for index in indices
        ]

    def _limit_df(self, choice: Choice, screen: GroupingScreen, index: int) -> Choice:
        """Return `choice`, which stands in for CR2, with the df of its effective cluster count.

        CR1 is also corrected for that count, and is undefined if one cluster has half the shares.
        """
        result, count = choice.result, float(screen.effective_counts[index])
        if self._is_joint:
            count = self._compute_pooled_df(screen)
        elif isinstance(choice.estimator, CR1) and screen.max_shares[index] > 0.499:
            result = CovarianceResult(np.array([nan]), ["lone_cluster"], result.df)
        elif isinstance(choice.estimator, CR1):
            factor = (1 - 1 / choice.estimator.independent_unit_count) / (1 - 1 / count)
            result = replace(result, se=result.se * factor**0.5)
        dfs = [min(max(count - 1, 1.0), *result.df)] * self._dimension
        result = replace(result, df=dfs, uses_hotelling_test=True)
        return self._ensure_testable(choice._replace(result=result, is_approximate=True))

    def _ensure_testable(self, choice: Choice) -> Choice:
        """Return `choice`, with Box's test if a joint test has too few df for Hotelling's.

        Box's test keeps the classical statistic, and takes its scale and df from the sandwich.
        """
        result, count = choice.result, self._dimension
        df = min(result.df)
        if count == 1 or not result.uses_hotelling_test or df >= 2 * count or not choice.se > 0:
            return choice
        assert result.covariance is not None
        level = self._selector.level
        dispersion_df = selection.compute_dispersion_df(result.covariance, df)
        variance = choice.se**2 * fdtri(dispersion_df, df, level) / fdtri(count, df, level)
        return choice._replace(
            result=CovarianceResult(
                np.full(count, variance**0.5), [None] * count, result.df, variance * np.eye(count)
            )
        )

    def _compute_choices(
        self,
        sample: Sample,
        covariance_type: type[CovarianceEstimator],
        indices: Sequence[int],
        meat: FloatArray | None = None,
    ) -> list[Choice]:
        """Return the estimates at `indices` under `covariance_type`, on the groups of `sample`.

        `meat` has every estimate's uncorrected variance, which saves a pass. Raise
        `ComputeLimitError` if the leverages exceed the compute budget.
        """
        estimator = covariance_type(sample.structure)
        subsets = list(self._iter_subsets(indices))
        if not subsets:
            return []
        budgeted_estimator = estimator
        if estimator.needs_hat_matrix:
            for _, estimates in subsets:
                budgeted_estimator = apply_compute_budget(estimates.model, estimator)
        sets = [bind_estimates(estimates, sample, estimator) for _, estimates in subsets]
        if meat is None or any(estimates.extra_component for estimates in sets):
            results = budgeted_estimator.compute_covariances(sample, sets)
        else:
            results = [
                estimator.build_result(estimates, meat if self._is_joint else meat[set_indices])
                for (set_indices, _), estimates in zip(subsets, sets, strict=True)
            ]
        if self._is_joint:
            return [self._ensure_testable(Choice(sample, estimator, results[0]))]
        return [
            Choice(sample, estimator, part)
            for result in results
            for part in result.iter_estimates()
        ]

    def _iter_subsets(self, indices: Sequence[int]) -> Iterator[tuple[list[int], LinearEstimates]]:
        """Yield those of the ascending `indices` that belong to each set, with their estimates."""
        indices_by_set: dict[int, list[int]] = {}
        for index in indices:
            indices_by_set.setdefault(self._positions[index][0], []).append(index)
        for set_index, set_indices in indices_by_set.items():
            estimates = self._sets[set_index]
            if not self._is_joint and len(set_indices) < len(estimates.bread):
                estimates = estimates.take([self._positions[index][1] for index in set_indices])
            yield set_indices, estimates

    def _get_model(self, index: int) -> ModelSolution:
        return self._sets[self._positions[index][0]].model  # type: ignore[no-any-return]

    @cached_property
    def _ranks(self) -> Any:
        """The number of parameters of each estimate's model, with the fixed effects."""
        return self._repeat_by_set([estimates.model.full_rank for estimates in self._sets])

    @cached_property
    def _column_counts(self) -> Any:
        """The number of regressors of each estimate's model, without the fixed effects."""
        bases = (estimates.model.regression.basis for estimates in self._sets)
        return self._repeat_by_set([len(basis.independent_columns) for basis in bases])

    def _repeat_by_set(self, values: Sequence[int]) -> Any:
        """Return each set's entry of `values` once for each of its estimates."""
        return np.repeat(values, [1 if self._is_joint else len(item.bread) for item in self._sets])

    def _compute_pooled_df(self, screen: GroupingScreen) -> float:
        """Return a lower bound on the df of a joint test's covariance matrix, from `screen`."""
        return float(screen.effective_counts[0]) * (self._dimension + 1) / (2 * self._dimension)


def bind_estimates(
    estimates: LinearEstimates, sample: Sample, estimator: CovarianceEstimator
) -> LinearEstimates:
    """Return `estimates` with the rank and hat matrix that `estimator` needs on `sample`."""
    model: ModelSolution = estimates.model
    rank = model.full_rank
    if sample.structure.cluster_variables and model.sample.absorbed_effects:
        rank = model.with_nesting(sample).rank
    extra_component = estimates.extra_component
    if rank == estimates.rank and not (estimator.needs_hat_matrix or extra_component):
        return estimates
    return replace(
        estimates,
        rank=rank,
        hat_matrix=model.build_required_hat_matrix(estimator),
        extra_component=extra_component and bind_estimates(extra_component, sample, estimator),
    )
