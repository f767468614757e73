"""One run of the rule in `covariance.selection`: which candidates replace the conventional."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from math import inf, isnan
from typing import Any

import numpy as np

from partialout.covariance import (
    ClusterConcentration,
    LinearEstimates,
    selection,
)
from partialout.covariance.classical import ClassicalEstimator
from partialout.covariance.equal_weighted_cosine import EqualWeightedCosine
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.covariance.screening import (
    GroupCodes,
    GroupingScreen,
    compute_between_shares,
    find_group_effect_estimates,
)
from partialout.covariance.selection import MIN_SE_RATIO, CandidateRule
from partialout.estimation import cluster_candidates
from partialout.estimation.candidate_evaluation import CandidateEvaluator, Choice
from partialout.estimation.cluster_candidates import Grouping
from partialout.execution.blocks import FloatArray
from partialout.sample import Sample
lazy from partialout.covariance.autoregressive import AR1

# Lazy, because that module imports this one.
lazy from partialout.estimation.covariance_selection import CovarianceSelector

_MIN_CELL_SHARE = 0.9  # The between-cell share of a direction that is constant within the cells.
_MAX_CELLS = 100_000
_MAX_AR1_PERIODS = 5_000  # On a longer series, EWC is precise enough.
_MIN_SERIES_PERIODS, _MIN_PANEL_PERIODS = 20, 60  # For EWC.


class Selection(CandidateEvaluator):
    """One run of the rule, on the estimates of several marginal sets or on one joint set."""

    compute_se_ratio: Callable[[Choice], float] | None = None
    """A replacement for the ratio to the conventional error, where the residuals are unreliable.

    If it is set, as with weak instruments, every candidate is computed exactly.
    """

    def __init__(
        self,
        selector: CovarianceSelector,
        sets: Sequence[LinearEstimates],
        screens: Sequence[GroupingScreen] = (),
    ) -> None:
        super().__init__(selector, sets, screens)
        self.autocorrelation_scores: dict[int, float] = {}
        """The score of `CovarianceResult`, by the index of each estimate for which AR1 ran."""
        self._choices = list(self.conventional_choices)
        self._conventional_se = np.array([choice.se for choice in self._choices])
        self._row_se = self._conventional_se  # The errors selected before any grouping is offered.
        # The rule has nothing to check in an exact fit, or in one without degrees of freedom.
        self._is_checked = np.array(
            [
                choice.se != 0
                and choice.result.undefined_se_reasons[0] not in ("no_df", "one_cluster")
                for choice in self._choices
            ]
        )

    def run(self) -> list[Choice]:
        """Return the choice for each estimate, which is the conventional one unless replaced."""
        selector = self._selector
        if selector.is_screen_sufficient and not (self._is_joint or self.compute_se_ratio):
            self._is_checked &= selector.find_suspects(
                self._screens, self._conventional_se, self._ranks
            )
        if not self._is_checked.any():
            return self._choices
        spec = selector.solution.sample.spec
        if spec.cluster_columns or spec.weight_column is None:
            self._check_grouping(None, self._screens[0])
        self._row_se = np.array([choice.se for choice in self._choices])
        for grouping, screen in zip(selector.groupings, self._screens[1:], strict=False):
            if grouping.name in spec.cluster_columns:
                self._check_cluster_variable(grouping, screen)
            else:
                self._check_grouping(grouping, screen)
        if selector.timed_sample is not None:
            self._check_serial_correlation(selector.timed_sample)
        if selector.has_sandwich_default:
            self._apply_classical_minimum()
        return self._choices

    def get_concentrations(self, index: int) -> tuple[ClusterConcentration, ...]:
        """Return the concentration of estimate `index` in each cluster variable of its choice."""
        return tuple(
            ClusterConcentration(float(screen.effective_counts[index]), variable.cluster_count)
            for variable in self._selector.get_cluster_variables(self._choices[index].estimator)
            for screen in [self.get_screen(variable.name)]
        )

    def _check_grouping(self, grouping: Grouping | None, screen: GroupingScreen) -> None:
        """Offer the variance by `grouping`, or by row if it is None, to each estimate."""
        n = self._selector.solution.sample.observation_count
        rule = grouping.rule if grouping else selection.make_row_rule(n)
        thresholds = self._scale_thresholds(rule.compute_ratio_threshold(screen.effective_counts))
        is_noisy = screen.effective_counts < rule.min_effective_count
        variances, dispersion = screen.meat, 1.0
        if self._is_joint:
            df = self._compute_pooled_df(screen)
            dispersion = selection.compute_dispersion_factor(screen.meat, df)
            variances = np.array([screen.meat.trace() / self._dimension * dispersion])
        rough_ratios = selection.compute_rough_ratios(
            variances, self._conventional_se, n, self._ranks, bool(grouping) or self._is_joint
        )
        is_suspect = selection.find_suspect_estimates(rough_ratios, thresholds, screen.max_shares)
        is_suspect |= is_noisy | (self.compute_se_ratio is not None)
        if not (indices := (is_suspect & self._is_checked).nonzero()[0].tolist()):
            return
        is_unit = np.zeros(len(is_noisy), np.bool_)
        if grouping is not None:
            indices = self._drop_group_effects(grouping, indices)
            is_concentrated = (is_noisy | (screen.max_shares > 0.3))[indices].any()
            if is_concentrated and self._selector.is_unit_grouping(grouping):
                is_unit[:] = [
                    not grouping.is_interacted or self._sets[set_index].is_slope
                    for set_index, _ in self._positions
                ]
            is_noisy &= is_unit
            if grouping.is_category:
                strict_thresholds = self._scale_thresholds(
                    selection.compute_strict_threshold(screen.effective_counts)
                )
                for index in self._drop_cell_estimates(grouping, indices):
                    # Unequal variances raise the clustered error, but do not show dependence.
                    row_ratio = np.fmax(self._row_se[index] / self._conventional_se[index], 1)
                    thresholds[index] = strict_thresholds[index] * row_ratio
        candidates = self._compute_robust_choices(grouping, screen, indices)
        self._select_candidates(
            indices, candidates, thresholds / dispersion**0.5, is_noisy, is_unit
        )

    def _check_cluster_variable(self, grouping: Grouping, screen: GroupingScreen) -> None:
        """Offer CR2 by `grouping`, a variable of `cluster`, wherever CR1 may be biased."""
        is_undefined = np.isnan(self._conventional_se)
        is_suspect = self._needs_leverages(grouping, screen) | is_undefined
        indices = (is_suspect & self._is_checked).nonzero()[0].tolist()
        level, [threshold] = self._selector.level, self._scale_thresholds(np.array([MIN_SE_RATIO]))
        candidates = self._compute_robust_choices(grouping, screen, indices)
        is_wider = np.zeros(len(is_suspect), np.bool_)
        is_wider[indices] = [
            not candidate.compute_half_width(level)
            <= threshold * self.conventional_choices[index].compute_half_width(level)
            for index, candidate in zip(indices, candidates, strict=True)
        ]
        self._select_candidates(
            indices, candidates, np.full(len(is_wider), inf), is_wider, is_suspect
        )

    def _check_serial_correlation(self, sample: Sample) -> None:
        """Offer AR1 and EWC, on the periods of `sample`, to the estimates that they can affect.

        Residuals without autocorrelation rule out AR1, and EWC's error must then be significantly
        larger, as it can be with seasonal errors.
        """
        selector, period_count = self._selector, sample.structure.period_count
        time_column = sample.structure.time_column
        indices = self._is_checked.nonzero()[0].tolist()
        no_estimates = np.zeros(len(self._positions), np.bool_)
        is_uncorrelated = no_estimates.copy()
        if (
            cluster_candidates.MIN_PERIODS <= period_count <= _MAX_AR1_PERIODS
            and selector.solution.estimator.supports_covariance(AR1)
        ):
            # An effect for each period removes everything that AR1 models.
            ar1_indices = [
                index
                for index in indices
                if not any(
                    effect.effect.group_columns == (time_column,)
                    for effect in self._get_model(index).sample.absorbed_effects
                )
            ]
            with suppress(ComputeLimitError):
                candidates = self._compute_choices(sample, AR1, ar1_indices)
                for index, candidate in zip(ar1_indices, candidates, strict=True):
                    score = candidate.result.autocorrelation_scores[0]
                    self.autocorrelation_scores[index] = score
                    is_uncorrelated[index] = score < selection.MIN_AUTOCORRELATION_SCORE
                thresholds = self._scale_thresholds(np.where(is_uncorrelated, inf, MIN_SE_RATIO))
                self._select_candidates(
                    ar1_indices, candidates, thresholds, no_estimates, no_estimates
                )
        # Where there are units to cluster by, EWC on a short series would only add false positives.
        has_units = any(
            grouping.name != time_column
            and grouping.group_count >= cluster_candidates.FEW_NAMED_CLUSTERS
            for grouping in selector.groupings
        )
        is_panel = has_units and sample.observation_count > period_count
        if period_count >= (_MIN_PANEL_PERIODS if is_panel else _MIN_SERIES_PERIODS):
            candidates = self._compute_choices(sample, EqualWeightedCosine, indices)
            cosine_counts = np.full(
                len(no_estimates), EqualWeightedCosine(sample.structure).compute_df(0)
            )
            thresholds = np.where(
                is_uncorrelated,
                selection.compute_strict_threshold(cosine_counts),
                CandidateRule().compute_ratio_threshold(cosine_counts),
            )
            self._select_candidates(
                indices, candidates, self._scale_thresholds(thresholds), no_estimates, no_estimates
            )

    def _apply_classical_minimum(self) -> None:
        """Offer the classical variance where few clusters or a skewed y make a sandwich noisy."""
        selector = self._selector
        indices = self._is_checked.nonzero()[0].tolist()
        candidates = self._compute_choices(
            selector.get_clustered_sample(), ClassicalEstimator, indices
        )
        is_noisy = np.zeros(len(self._positions), np.bool_)
        for screen in self._screens[1 : 1 + len(selector.solution.sample.spec.cluster_columns)]:
            is_noisy |= screen.effective_counts < cluster_candidates.FEW_NAMED_CLUSTERS
        for index, candidate in zip(indices, candidates, strict=True):
            # The test of y takes a pass, so it runs only if it can change the result.
            is_noisy[index] = is_noisy[index] or (
                candidate.compute_half_width(selector.level)
                > self._choices[index].compute_half_width(selector.level)
                and self._is_outcome_skewed(index)
            )
        self._select_candidates(
            indices, candidates, np.full(len(is_noisy), inf), is_noisy, np.zeros_like(is_noisy)
        )

    def _is_outcome_skewed(self, index: int) -> bool:
        """Return whether the outcome of estimate `index` is binary or heavily skewed."""
        return self._selector.is_outcome_skewed

    def _select_candidates(
        self,
        indices: Sequence[int],
        candidates: Sequence[Choice],
        thresholds: FloatArray,
        is_noisy: Any,
        is_unit: Any,
    ) -> None:
        """Select each of `candidates`, for the estimates at `indices`, where the rule prefers it.

        The arrays have an entry for every estimate. Where `is_unit`, a candidate that is undefined
        because one cluster determines the estimate is selected, which withholds the interval.
        """
        level = self._selector.level
        for index, candidate in zip(indices, candidates, strict=True):
            selected, conventional = self._choices[index], self.conventional_choices[index]
            if "lone_cluster" in selected.result.undefined_se_reasons:
                continue
            if "lone_cluster" in candidate.result.undefined_se_reasons:
                is_selected = is_unit[index]
            elif isnan(selected.se):
                is_selected = is_noisy[index] and candidate.se > 0
            else:
                se_ratio = (
                    self.compute_se_ratio(candidate)
                    if self.compute_se_ratio and candidate.se > 0
                    else candidate.se / conventional.se
                )
                half_widths = [choice.compute_half_width(level) for choice in (candidate, selected)]
                if self.compute_se_ratio and selected is conventional:
                    # The Wald interval is not the reported set, so the ratio alone decides.
                    half_widths = [se_ratio, 1.0]
                is_selected = selection.find_replacements(
                    se_ratio, thresholds[index], is_noisy[index], *half_widths
                )
            if is_selected:
                self._choices[index] = candidate._replace(is_forced=bool(is_noisy[index]))

    def _drop_group_effects(self, grouping: Grouping, indices: list[int]) -> list[int]:
        """Return `indices` without the estimates that include fitted effects of `grouping`."""
        sample, codes = self._selector.coded_sample
        position = self._selector.groupings.index(grouping)
        codes = GroupCodes([codes.getters[position]], [codes.code_counts[position]])
        kept_indices = []
        for set_indices, estimates in self._iter_subsets(indices):
            if estimates.is_slope:  # A slope's direction is orthogonal to all but x's own levels.
                x = estimates.model.sample.roles.focal
                is_x_grouping = bool(x and x.levels and grouping.name in x.source_columns)
                is_effect = [is_x_grouping] * len(set_indices)
            else:
                is_effect = find_group_effect_estimates(sample, codes, estimates).tolist()
                is_effect = [any(is_effect)] if self._is_joint else is_effect
            kept_indices += [i for i, flag in zip(set_indices, is_effect, strict=True) if not flag]
        return kept_indices

    def _drop_cell_estimates(self, grouping: Grouping, indices: list[int]) -> list[int]:
        """Return `indices` without the estimates that compare cells of `grouping` and another one.

        An example is a policy by region and year, for which the regions are the units.
        """
        sample, codes = self._selector.coded_sample
        position = self._selector.groupings.index(grouping)
        for other_position in set(range(len(self._selector.groupings))) - {position}:
            cell_codes, cell_indices = codes.intersect(position, other_position), set[int]()
            if cell_codes.code_counts[0] > _MAX_CELLS:
                continue
            for set_indices, estimates in self._iter_subsets(indices):
                shares = compute_between_shares(sample, cell_codes, estimates)[0]
                shares = shares.mean(keepdims=True) if self._is_joint else shares
                cell_indices.update(compress(set_indices, shares > _MIN_CELL_SHARE))
            indices = [index for index in indices if index not in cell_indices]
        return indices

    def _scale_thresholds(self, thresholds: FloatArray) -> FloatArray:
        """Return `thresholds` for a joint test, whose mean variance is less noisy than any one."""
        return 1 + (thresholds - 1) / self._dimension**0.5 if self._is_joint else thresholds
