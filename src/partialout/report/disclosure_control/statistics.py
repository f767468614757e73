"""The disclosure rules for regression statistics, applied to their loadings on the rows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import Block, BoolArray
from partialout.execution.reducers import TopK
from partialout.report.disclosure_control.loadings import Loadings, summarize_statistics
from partialout.report.disclosure_control.rules import (
    MIN_CONTRIBUTORS,
    MIN_EFFECTIVE_UNITS,
    ROUNDING_FACTOR,
    Rule,
    Violation,
)

_MAX_OUTLIER_SHARE = 0.8  # Such a row moves a slope by twice the other rows' standard error.


def check_candidates(
    fit: FittedModel,
    candidates: Sequence[Sequence[Loadings]],
    approved_loadings: Sequence[Loadings] = (),
) -> list[Violation | None]:
    """Decide, in one pass, which of `candidates` can be published with `approved_loadings`.

    A candidate is a set of statistics that is published whole or not at all. Each must pass the
    threshold and dominance rules. Its sum with, and its difference from, every statistic that is
    approved, or in the same or an earlier accepted candidate, must pass the threshold rule.
    Statistics and pairs within `approved_loadings` are not checked again.

    Returns:
        For each candidate, its first violation, or None if it is accepted.
    """
    submitted_loadings = dict.fromkeys(
        loading_set for candidate in candidates for loading_set in candidate
    )
    unchecked_loadings = [
        loading_set
        for loading_set in submitted_loadings
        if loading_set.statistic_count and loading_set not in approved_loadings
    ]
    if not unchecked_loadings:
        return [None] * len(candidates)
    mask_by_violation = _check_statistics(fit, unchecked_loadings, approved_loadings)
    index_offsets = list(
        accumulate((loading_set.statistic_count for loading_set in unchecked_loadings), initial=0)
    )
    index_ranges = dict(
        zip(unchecked_loadings, starmap(range, pairwise(index_offsets)), strict=True)
    )
    accepted_indices = list(
        range(index_offsets[-1], mask_by_violation[Violation(Rule.THRESHOLD)].shape[1])
    )
    candidate_violations: list[Violation | None] = []
    for candidate in candidates:
        statistic_indices = [
            index for loading_set in candidate for index in index_ranges.get(loading_set, ())
        ]
        pair_indices = np.ix_(statistic_indices, accepted_indices + statistic_indices)
        candidate_violations.append(
            next(
                (
                    violation
                    for violation, mask in mask_by_violation.items()
                    if mask[pair_indices].any()
                ),
                None,
            )
        )
        if candidate_violations[-1] is None:
            accepted_indices += statistic_indices
    return candidate_violations


def _check_statistics(
    fit: FittedModel, loadings: Sequence[Loadings], approved_loadings: Sequence[Loadings]
) -> dict[Violation, BoolArray]:
    """Test the statistics in `loadings`, and return a boolean mask for each possible violation.

    Each mask has shape (k, k + m), for the k statistics in `loadings` and the m linear statistics
    in `approved_loadings`. Entry [i, i] is True if statistic i has the violation. Entry [i, j] is
    True if the sum or the difference of statistics i and j has it.
    """
    summary = summarize_statistics(fit, loadings, approved_loadings)
    is_diagonal = np.eye(*summary.row_counts.shape, dtype=np.bool_)
    min_count = ROUNDING_FACTOR * MIN_CONTRIBUTORS
    mask_by_violation = {Violation(Rule.THRESHOLD): summary.row_counts < min_count}
    for unit_name, effective_counts in summary.unit_counts.items():
        has_few_units = is_diagonal & (
            summary.plain_unit_counts[unit_name][:, None] < MIN_CONTRIBUTORS
        )
        is_concentrated = effective_counts < ROUNDING_FACTOR * MIN_EFFECTIVE_UNITS
        mask_by_violation[Violation(Rule.THRESHOLD, unit_name)] = has_few_units | is_concentrated
    for contributor, is_dominated in summary.is_dominated.items():
        mask_by_violation[Violation(Rule.DOMINANCE, contributor)] = (
            is_diagonal & is_dominated[:, None]
        )
    return mask_by_violation


def has_dominant_outliers(fit: FittedModel) -> bool:
    """Return whether a few rows of `fit` account for most of its residual sum of squares.

    The n largest squared residuals are tested, where n is a twentieth of the observations, clipped
    to [1, `MIN_CONTRIBUTORS` - 1]. The result is True if their total excess over the next largest
    is more than `_MAX_OUTLIER_SHARE` of the sum. Using the excess means that the tied residuals of
    a rare binary outcome contribute nothing.
    """
    variance_loadings = Loadings.from_variances(fit)
    top_count = int(np.clip(fit.sample.observation_count // 20, 1, MIN_CONTRIBUTORS - 1)) + 1

    def reduce_block(block: Block) -> tuple[float, TopK]:
        squared_residuals, frequencies = variance_loadings(block)[1] ** 2, block.frequencies
        repeated_squares = np.repeat(
            squared_residuals, np.minimum(frequencies, top_count).astype(np.intp)
        )
        return float(squared_residuals @ frequencies), TopK(top_count, repeated_squares)

    residual_ss, top_squares = fit.sample.reduce_blocks(reduce_block, "outliers")
    return bool((top_squares.keys - top_squares.keys[-1]).sum() > _MAX_OUTLIER_SHARE * residual_ss)
