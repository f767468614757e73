"""The candidate covariance estimators of a model, from which each estimate selects its own."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace
from functools import cached_property
from math import nan
from typing import Any

import numpy as np

from partialout.covariance import (
    CovarianceEstimator,
    CovarianceResult,
    LinearEstimates,
    selection,
)
from partialout.covariance.screening import (
    GroupCodes,
    GroupingScreen,
    screen_groupings,
)
from partialout.estimation import cluster_candidates
from partialout.estimation.candidate_comparison import Selection
from partialout.estimation.cluster_candidates import Grouping
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import (
    Block,
    BoolArray,
    ClusterVariable,
    CodeArray,
    FloatArray,
    IntArray,
)
from partialout.records import record
from partialout.sample import Sample

_MAX_SCREEN_CELLS = 10_000_000  # The limit on estimates × groups in one pass.


@record(eq=False)
class CovarianceSelector:
    """The candidates of a model, which depend on its design and apply to all its submodels."""

    solution: ModelSolution
    """The full model, with the clusters that the user named."""
    level: float
    _cache: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def groupings(self) -> list[Grouping]:
        """The candidate cluster variables, beginning with those of `cluster`."""
        return cluster_candidates.find_groupings(self.solution.sample)

    @cached_property
    def coded_sample(self) -> tuple[Sample, GroupCodes]:
        """The sample that reads the codes of `groupings`, then those of any intersection."""
        sample = self.solution.sample
        effects = {"^".join(item.effect.group_columns): item for item in sample.absorbed_effects}
        getters: list[Callable[[Block], Any]] = []
        code_counts, cluster_columns = [], sample.spec.cluster_columns
        for i, name in enumerate(grouping.name for grouping in self.groupings):
            if name in cluster_columns:
                getters.append(lambda block, i=i: block.cluster_codes[i])  # type: ignore[misc]
            elif name in effects:
                term = effects[name].term_indices[0]
                getters.append(lambda block, i=term: block.fixed_effects[i][0])  # type: ignore[misc]
            else:
                sample = sample.with_group_column(name)[0]
                getters.append(lambda block, i=name: block.extra_columns[i])  # type: ignore[misc]
            code_counts.append(
                sample.source.get_levels(sample.source.parse_group_key(name)).level_count + 1
            )
        if len(cluster_columns) == 2:
            getters.append(lambda block: block.cluster_codes[2])
            code_counts.append(sample.structure.cluster_code_counts[2])
        return sample, GroupCodes(getters, code_counts)

    @cached_property
    def timed_sample(self) -> Sample | None:
        """The unclustered sample with its periods, or None if the model has no time."""
        sample = cluster_candidates.find_timed_sample(self.solution)
        return sample and sample.with_clusters(())

    @cached_property
    def has_sandwich_default(self) -> bool:
        """Whether the conventional estimator is a sandwich, as with clusters or weights."""
        spec = self.solution.sample.spec
        return bool(spec.cluster_columns or spec.weight_column is not None)

    @property
    def is_screen_sufficient(self) -> bool:
        """Whether an estimate is classical unless `selection.find_screened_suspects` selects it.

        `Selection` offers no candidate to the other estimates, so a caller may skip it for them.
        """
        return not self.has_sandwich_default and self.timed_sample is None

    def find_suspects(
        self, screens: Sequence[GroupingScreen], classical_se: FloatArray, ranks: IntArray | int
    ) -> BoolArray:
        """Return a mask of the single estimates that may select another estimator than iid."""
        if not self.is_screen_sufficient:
            return np.ones(len(classical_se), np.bool_)
        rules, n = [item.rule for item in self.groupings], self.solution.sample.observation_count
        return selection.find_screened_suspects(rules, screens, classical_se, n, ranks)

    def plan_subset_screens(
        self,
    ) -> tuple[int, list[tuple[selection.CandidateRule, CodeArray]]] | None:
        """Return what screens a subset of the rows of a model without effects, or None if nothing.

        That is the row count from which `is_screen_sufficient` holds in any subset, and the rule
        and the codes of each grouping that a subset can have.
        """
        sample = self.solution.sample
        if self.has_sandwich_default or sample.spec.panel_column or sample.time_column:
            return None
        return (
            cluster_candidates.compute_max_series_length(sample) + 1,
            list(cluster_candidates.iter_subset_groupings(sample)),
        )

    @cached_property
    def is_outcome_skewed(self) -> bool:
        """Whether y is binary or heavily skewed, so that a sandwich is unreliable."""
        solution = self.solution
        y_index = solution.y_index
        mean, sd = solution.moments.means[y_index], solution.column_sds[y_index]
        sums = solution.sample.reduce_blocks(
            lambda block: selection.sum_higher_powers(
                block, (block.get_column(y_index) - mean) / sd
            ),
            "checking the errors",
        )
        return selection.is_skewed(*sums / solution.total_weight)

    def get_clustered_sample(self, *names: str) -> Sample:
        """Return the sample clustered by `names`, from a cache."""
        if names not in self._cache:
            self._cache[names] = self.solution.sample.with_clusters(names)
        return self._cache[names]  # type: ignore[no-any-return]

    def get_cluster_variables(self, estimator: CovarianceEstimator) -> tuple[ClusterVariable, ...]:
        """Return the cluster variables of `estimator`, or those of `cluster` if it has none."""
        named_variables = self.solution.sample.structure.cluster_variables
        return estimator.structure.cluster_variables or named_variables

    def get_sample(self, estimator: CovarianceEstimator) -> Sample:
        """Return the sample with the clusters or periods that `estimator`, a candidate, reads."""
        names = (variable.name for variable in estimator.structure.cluster_variables)
        return (estimator.needs_time and self.timed_sample) or self.get_clustered_sample(*names)

    def is_unit_grouping(self, grouping: Grouping) -> bool:
        """Return whether `grouping` may identify units, because nothing marks it as periods."""
        if grouping.name not in self._cache:
            self._cache[grouping.name] = grouping.is_named or not (
                cluster_candidates.is_period_grouping(self.solution.sample, grouping.name)
            )
        return bool(self._cache[grouping.name])

    def screen_estimates(self, sets: Sequence[LinearEstimates]) -> list[GroupingScreen]:
        """Return the screens of the rows and of `groupings` for the concatenated `sets`."""
        sample, codes = self.coded_sample
        batch_size = max(_MAX_SCREEN_CELLS // max(sum(codes.code_counts), 1), 2)
        if sets[0].is_joint or sum(len(estimates.bread) for estimates in sets) <= batch_size:
            return screen_groupings(sample, codes, sets)
        batch_screens = [
            screen_groupings(sample, codes, [estimates.take(indices[start : start + batch_size])])
            for estimates in sets
            for indices in [range(len(estimates.bread))]
            for start in indices[::batch_size]
        ]
        return [
            GroupingScreen(*map(np.concatenate, zip(*screens, strict=True)))
            for screens in zip(*batch_screens, strict=True)
        ]

    def select_covariances(self, sets: Sequence[LinearEstimates]) -> list[CovarianceResult]:
        """Return a result for each of `sets`, in which each estimate has its own estimator.

        The result of a joint set also has the covariance matrix and the test of one estimator.
        """
        marginal_sets = [estimates.without_covariances() for estimates in sets]
        choices = iter(Selection(self, marginal_sets).run())
        results = []
        for estimates in sets:
            set_choices = [next(choices) for _ in estimates.bread]
            result = CovarianceResult(
                np.array([choice.se for choice in set_choices]),
                [choice.result.undefined_se_reasons[0] for choice in set_choices],
                [choice.result.df[0] for choice in set_choices],
                estimators=tuple(choice.estimator for choice in set_choices),
            )
            if estimates.is_joint:
                joint_result = self.select_joint_covariance(estimates)
                result = replace(result, covariance=joint_result.covariance, joint=joint_result)
            results.append(result)
        return results

    def select_joint_covariance(self, estimates: LinearEstimates) -> CovarianceResult:
        """Return the covariance matrix of the joint `estimates` under one selected estimator.

        The selection sees an orthonormal basis of the directions, and uses only quantities that do
        not depend on that basis. No reference level can therefore change the result.
        """
        scales = np.sqrt(np.maximum(estimates.bread.diagonal(), 1e-300))
        eigenvalues, vectors = np.linalg.eigh(estimates.bread / scales / scales[:, None])
        is_kept = eigenvalues >= min(1e-13 * eigenvalues[-1], eigenvalues[-1])
        vectors, roots = vectors[:, is_kept], np.sqrt(np.maximum(eigenvalues[is_kept], 1e-300))
        orthonormal_estimates = estimates.transform((vectors / roots).T / scales)
        [choice] = Selection(self, [replace(orthonormal_estimates, has_pooled_df=True)]).run()
        result, loadings, count = choice.result, vectors * roots * scales[:, None], len(scales)
        assert result.covariance is not None
        covariance = loadings @ result.covariance @ loadings.T
        reason = next(filter(None, result.undefined_se_reasons), None)
        return CovarianceResult(
            np.full(count, nan) if reason else np.sqrt(np.abs(covariance.diagonal())),
            [reason] * count,
            [min(result.df)] * count,
            covariance,
            result.uses_hotelling_test,
            estimators=(choice.estimator,) * count,
        )
