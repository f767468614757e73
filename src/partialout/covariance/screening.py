"""One pass that sums the scores and shares of many estimates by row and by several groupings."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched, groupby
from typing import Any, NamedTuple

import numpy as np

from partialout.covariance.base import compute_sums_of_squares
from partialout.covariance.linear_estimates import LinearEstimates
from partialout.execution.blocks import Block, BlockSource, BoolArray, CodeArray, FloatArray
from partialout.execution.reducers import GroupSums
from partialout.records import record

_MERGED_SLOPE_COUNT = 8


@record()
class GroupCodes:
    """The functions that give a block's codes in several groupings, and their code counts."""

    getters: Sequence[Callable[[Block], CodeArray]]
    code_counts: Sequence[int]

    def sum_values(self, block: Block, values: FloatArray) -> GroupSums | None:
        """Return the sums of `values`, shape (variables, rows), in one table for all groupings."""
        scatters, offset = [], 0
        for get_codes, code_count in zip(self.getters, self.code_counts, strict=True):
            scatters.append((get_codes(block), offset, None))
            offset += code_count
        return GroupSums(offset, values, scatters) if scatters else None

    def intersect(self, first_index: int, second_index: int) -> GroupCodes:
        """Return the codes of the cells in which the groupings at the two indices cross."""
        get_first, get_second = self.getters[first_index], self.getters[second_index]
        second_count = self.code_counts[second_index]
        return GroupCodes(
            [lambda block: get_first(block).astype(np.uint32) * second_count + get_second(block)],
            [self.code_counts[first_index] * second_count],
        )

    def split_table(self, sums: GroupSums | None) -> list[FloatArray]:
        """Return each grouping's part of `sums`, shape (variables, groups)."""
        if sums is None:
            return []
        table, stop = np.ascontiguousarray(sums.table.T), 0
        return [table[:, stop : (stop := stop + code_count)] for code_count in self.code_counts]


class GroupingScreen(NamedTuple):
    """The sums of one grouping. A share is a group's fraction of a direction's sum of squares.

    Each array has shape (estimates,). For a joint test, `meat` is a matrix, and the other arrays
    have one entry, for the mean of the estimates' shares.
    """

    meat: FloatArray
    """The sum of squares of the groups' scores: the sandwich variance without any correction."""
    effective_counts: FloatArray
    """1 / Σ share², the number of equal groups with the same concentration."""
    max_shares: FloatArray

    @classmethod
    def from_group_sums(
        cls, shares: FloatArray, scores: FloatArray, joint: bool = False
    ) -> GroupingScreen:
        """Summarize the groups' `shares` and `scores`, each of shape (estimates, groups)."""
        return cls(
            compute_sums_of_squares(scores, joint), invert_share_squares(np.vecdot(shares, shares)),
            shares.max(axis=1),
        )  # fmt: skip


def invert_share_squares(share_squares: FloatArray) -> FloatArray:
    """Return the effective counts 1 / `share_squares`, which are huge for a direction of 0."""
    return 1 / np.maximum(share_squares, 1e-100)


def screen_groupings(
    rows: BlockSource, codes: GroupCodes, estimate_sets: Sequence[LinearEstimates]
) -> list[GroupingScreen]:
    """Return a screen of the ungrouped `rows`, and then one for each grouping of `codes`.

    The estimates of all `estimate_sets` are concatenated. A joint set must be the only one.
    """
    joint = estimate_sets[0].is_joint
    if len(estimate_sets) > 2:
        estimate_sets = [
            merged_estimates
            for layout_id, sets in groupby(estimate_sets, _get_shared_layout_id)
            for merged_estimates in (_merge_slopes(list(sets)) if layout_id else sets)
        ]
    share_scales = [1 / np.maximum(item.bread_diagonal, 1e-300)[:, None] for item in estimate_sets]
    estimate_count = sum(map(len, share_scales))
    share_count = 1 if joint else estimate_count

    def summarize_block(block: Block) -> tuple[Any, ...]:
        # Each set is reduced while it is in the CPU cache, and stored only for the group sums.
        stacked_values = np.empty((share_count + estimate_count, len(block) * bool(codes.getters)))
        summaries, start = [], 0
        for estimates, scales in zip(estimate_sets, share_scales, strict=True):
            stop = start + len(scales)
            outputs = (
                stacked_values[:share_count][start:stop],
                stacked_values[share_count:][start:stop],
            )
            shares, scores = _compute_shares_and_scores(
                block, estimates, scales, *(outputs if codes.getters else ())
            )
            start = stop
            observation_shares = block.divide_by_frequency(shares)
            if block.frequency_weights is not None:
                scores = scores / np.sqrt(block.frequency_weights)
            meat = compute_sums_of_squares(scores, joint)
            summaries.append(
                (meat, np.vecdot(shares, observation_shares), observation_shares.max(axis=1))
            )
        meat, share_squares, max_shares = map(np.concatenate, zip(*summaries, strict=True))
        return meat, share_squares, [max_shares], codes.sum_values(block, stacked_values)

    meat, share_squares, max_shares, group_sums = rows.reduce_blocks(
        summarize_block, "checking the errors"
    )
    return [
        GroupingScreen(meat, invert_share_squares(share_squares), np.maximum.reduce(max_shares)),
        *(
            GroupingScreen.from_group_sums(table[:-estimate_count], table[-estimate_count:], joint)
            for table in codes.split_table(group_sums)
        ),
    ]


def _compute_shares_and_scores(
    block: Block,
    estimates: LinearEstimates,
    share_scales: FloatArray,
    shares: FloatArray | None = None,
    scores: FloatArray | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Return each row's shares and scores, shape (estimates, rows). A joint set has one share.

    They are written to `shares` and `scores`, if those are given.
    """
    directions, residuals = estimates.evaluate_block(block)
    weighted_directions = block.apply_weights(directions)
    scores = np.multiply(weighted_directions, residuals, out=scores)
    for component in estimates.components[1:]:
        scores += block.apply_weights(np.multiply(*component.evaluate_block(block)))
    directions *= weighted_directions
    if estimates.is_joint:
        return np.dot(share_scales.T / len(directions), directions, out=shares), scores
    shares = directions if shares is None else shares
    return np.multiply(directions, share_scales, out=shares), scores


def _get_shared_layout_id(estimates: LinearEstimates) -> int | None:
    """Return a key that slopes with the same absorbed effects share, or None for other sets."""
    return id(estimates.model.fixed_effects.layout) if estimates.is_slope else None


def _merge_slopes(sets: Sequence[LinearEstimates]) -> Iterator[LinearEstimates]:
    """Yield the slopes in `sets` in batches, each of which takes one matrix product per block."""
    for batch in batched(sets, _MERGED_SLOPE_COUNT, strict=False):
        models = [estimates.model for estimates in batch]
        evaluate_rows = models[0].partial_out_effects(
            *(model.slope_direction for model in models),
            *(model.regression.residual for model in models),
        )
        bread = np.concatenate([estimates.bread for estimates in batch])
        residual_squares = np.array([estimates.residual_squares for estimates in batch])
        yield LinearEstimates(evaluate_rows, bread, residual_squares, batch[0].rank)


def compute_between_shares(
    rows: BlockSource, codes: GroupCodes, estimates: LinearEstimates
) -> tuple[FloatArray, FloatArray]:
    """Return the shares of the sums of squares that lie between the groups of `codes`.

    `codes` has one grouping. The first array is for the directions of `estimates`, and the second
    for the residuals.
    """

    def summarize_block(block: Block) -> GroupSums | None:
        values = np.vstack([estimates.evaluate_rows(block), np.ones(len(block))])
        return codes.sum_values(block, block.apply_weights(values))

    [sums] = codes.split_table(rows.reduce_blocks(summarize_block, "checking the errors"))
    between_squares = np.square(sums[:-1]) @ (1 / np.where(sums[-1] > 0, sums[-1], np.inf))
    bread = estimates.bread_diagonal
    return (
        between_squares[: len(bread)] / np.maximum(bread, 1e-300),
        between_squares[len(bread) :] / np.maximum(estimates.residual_squares, 1e-300),
    )


def find_group_effect_estimates(
    rows: BlockSource, codes: GroupCodes, estimates: LinearEstimates
) -> BoolArray:
    """Return a mask of the `estimates` that include fitted effects of the one grouping in `codes`.

    The direction of such an estimate, for example a group's dummy, has nonzero group sums where the
    residual has none. Clustering by that grouping cannot measure its error.
    """
    direction_shares, residual_shares = compute_between_shares(rows, codes, estimates)
    return (direction_shares > 1e-8) & (residual_shares <= 1e-10)
