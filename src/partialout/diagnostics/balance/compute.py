"""Implied regression weights, and the covariate means and effective sample sizes under them.

The slope is Σ a·y over the rows. A row's implied weight is a = w·x̃ / Σ w·x̃², where w is the
user's weight and x̃ is x's residual on the controls. For a binary x, a sums to 1 in one level and
to −1 in the other, so the slope is a difference of weighted means (Chattopadhyay and Zubizarreta,
2023). For a numeric x, a row's individual slope has the weight a·x̃ (Aronow and Samii, 2016).

A "side" is one of the two contrasted levels of a categorical x: 0 is the focal level, and 1 the
reference level.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from partialout.estimation.focal_term import find_column_term, is_binary_column, is_x_categorical
from partialout.estimation.panel_weights import (
    POOR_OVERLAP_THRESHOLD,
    PanelWeights,
    build_x_residual_function,
)
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, FloatArray
from partialout.plotting.compute import find_varying_columns
from partialout.sample import DesignTerm
from partialout.sample.fitted_transforms import Standardizer


@dataclass(frozen=True)
class WeightedLevel:
    """The weight statistics of one level of a categorical x. Each array has shape (controls,)."""

    row_count: int
    effective_size: float
    """Kish's effective sample size of the level: 1 / Σ weight²."""
    negative_row_count: int
    negative_weight_sum: float
    """The sum of the level's negative implied weights."""
    means: FloatArray
    """The controls' means in the level, under the user's weights."""
    variances: FloatArray
    """The controls' variances in the level, under the user's weights."""
    weighted_means: FloatArray
    """The controls' means under the implied weights."""


@dataclass(frozen=True)
class ImpliedWeights:
    """The controls' moments and the effective sample sizes under the implied regression weights."""

    columns: list[int | DesignTerm]
    """The controls: design column indices, and a categorical term for its reference level."""
    means: FloatArray
    """The controls' means in the whole sample, with shape (controls,), before any `center()`."""
    standard_deviations: FloatArray
    """The controls' standard deviations in the whole sample, with shape (controls,)."""
    represented_means: FloatArray
    """The controls' means in the sample that the slope represents, with shape (controls,).

    For a numeric x, a row is weighted by its share of x's residual sum of squares. For a
    categorical x, these are the focal level's `weighted_means`.
    """
    effective_size: float
    """1 / Σ share², where a row's share is its fraction of x's residual sum of squares."""
    contrast_sides: tuple[WeightedLevel, ...]
    """The focal level and the reference level of a categorical x. Empty for a numeric x."""
    other_levels_contribution: float
    """The part of the slope that comes from the outcomes at x's other levels."""
    is_dummy_interaction: bool
    """Whether x is 1 only where two control dummies are both 1, as in treated × post."""

    @property
    def standardized_shifts(self) -> FloatArray:
        """Represented minus sample means, in standard deviations, with shape (controls,)."""
        return self.standardize_means(self.represented_means)

    @property
    def standardized_differences(self) -> FloatArray:
        """The controls' mean differences between the sides, in pooled standard deviations.

        The shape is (2, controls): before weighting, then after weighting. A control that is
        constant within both sides is scaled by its sample standard deviation. x must be
        categorical.
        """
        focal_side, reference_side = self.contrast_sides
        sample_sds = self.standard_deviations
        pooled_sds = np.sqrt((focal_side.variances + reference_side.variances) / 2)
        differences = np.array(
            [
                focal_side.means - reference_side.means,
                focal_side.weighted_means - reference_side.weighted_means,
            ]
        )
        differences = differences / np.where(pooled_sds > 1e-6 * sample_sds, pooled_sds, sample_sds)
        return np.where(np.abs(differences) < 1e-6, 0.0, differences)

    @property
    def effective_sizes(self) -> tuple[float, ...]:
        """The effective sample sizes of the focal and the reference level of a categorical x.

        For a numeric x, the tuple has one element: the effective size of the whole sample.
        """
        return tuple(side.effective_size for side in self.contrast_sides) or (self.effective_size,)

    @property
    def max_shift(self) -> float:
        """The largest absolute value in `standardized_shifts`, or 0 without controls."""
        return float(np.abs(self.standardized_shifts).max(initial=0))

    def standardize_means(self, means: FloatArray) -> FloatArray:
        """Return `means`, shape (controls,), minus the sample means, in standard deviations."""
        return np.asarray((means - self.means) / self.standard_deviations)

    def find_shifted_controls(self, min_shift: float) -> list[int]:
        """Return the indices of the controls whose absolute standardized shift is >= `min_shift`.

        The indices are sorted by decreasing absolute shift. See `standardized_shifts`.
        """
        shifts = np.abs(self.standardized_shifts)
        descending_indices = np.argsort(-shifts.round(9), kind="stable")
        return [int(index) for index in descending_indices if shifts[index] >= min_shift]

    def select_imbalanced_controls(self, max_count: int) -> list[int]:
        """Return the sorted indices of up to `max_count` controls with the largest imbalance.

        A control's imbalance is its largest absolute standardized shift or difference.
        """
        imbalances = np.abs(self.standardized_shifts)
        if self.contrast_sides:
            imbalances = np.maximum(
                imbalances, np.abs(self.standardized_differences).max(axis=0, initial=0)
            )
        return sorted(np.argsort(-imbalances, kind="stable")[:max_count].tolist())

    def find_extrapolated_sides(self) -> list[int]:
        """Return the indices in `contrast_sides` of the levels with poor covariate overlap.

        Overlap is poor if the sum of a level's negative weights has a magnitude of at least
        `POOR_OVERLAP_THRESHOLD`.
        """
        return [
            index
            for index, side in enumerate(self.contrast_sides)
            if -side.negative_weight_sum >= POOR_OVERLAP_THRESHOLD
        ]


def is_difference_in_differences(
    fit: ModelSolution, implied_weights: ImpliedWeights, panel_weights: PanelWeights | None
) -> bool:
    """Return whether `fit` is treated as a difference-in-differences design.

    This holds if `panel_weights` is not None, if x is 1 only where two control dummies are both 1,
    or if x is an interaction term. In such a design, negative weights in the reference level are
    expected.
    """
    return (
        panel_weights is not None
        or implied_weights.is_dummy_interaction
        or len(fit.x_term.term.factors) > 1
    )


def compute_weight_frame(fit: ModelSolution) -> Any:
    """Return a frame with the columns `weight` and `share`, aligned with the input rows.

    `weight` is the row's implied regression weight, and `share` is its fraction of x's residual sum
    of squares. The data is read in one pass.
    """
    with fit.sample.verify_and_open_job():
        return fit.sample.map_to_input_rows(make_row_weight_function(fit), ["weight", "share"])


def make_row_weight_function(fit: ModelSolution) -> Callable[[Block], FloatArray]:
    """Return a function that maps a block to its rows' weights and shares, shape (2, rows).

    Index 0 holds each row's implied regression weight, and index 1 its share of x's residual sum of
    squares. The weights in the reference level of a categorical x are negated, so that they sum to
    1, as those of the focal level do.
    """
    compute_x_residuals = build_x_residual_function(fit)
    x_residual_ss = fit.regression.x_residual_ss
    compute_side_indicators = _make_side_indicator_function(fit) if is_x_categorical(fit) else None

    def compute_row_weights(block: Block) -> FloatArray:
        x_residuals = compute_x_residuals(block)
        row_weights = block.apply_weights(x_residuals)
        row_shares = row_weights * x_residuals * x_residual_ss
        signed_weights = (
            row_weights
            if compute_side_indicators is None
            else row_weights * (1 - 2 * compute_side_indicators(block)[1])
        )
        return np.array([signed_weights + 0.0, row_shares])  # Adding 0 turns −0 into 0.

    return compute_row_weights


def compute_implied_weights(fit: ModelSolution) -> ImpliedWeights:
    """Return the implied weight statistics of `fit`, computed in one pass over the rows."""
    columns, combinations = _select_control_columns(fit)
    sample_means = combinations @ fit.column_means + [
        (get_removed_center(fit, column) or 0.0) if isinstance(column, int) else 1.0
        for column in columns
    ]
    compute_centered_values = fit.center_combinations(
        *combinations, fit.make_unit_vector(fit.y_index)
    )
    compute_row_weights = make_row_weight_function(fit)
    compute_side_indicators = _make_side_indicator_function(fit) if is_x_categorical(fit) else None

    def compute_block_sums(block: Block) -> tuple[Any, ...]:
        """Return the sums over `block` that the balance table needs.

        The first three are the weighted squares of the centered columns and their share-weighted
        sums, each of shape (columns,), and the sum of squared shares. For a categorical x, five
        more follow: the two contrasted levels' weight statistics, shape (2, 5), three moment sums,
        each of shape (2, columns), and the other levels' weighted sum of y.
        """
        centered_values = compute_centered_values(block)
        row_weights, row_shares = compute_row_weights(block)
        frequencies = block.frequencies
        squared_values = centered_values**2
        user_weights = block.apply_weights(np.ones(len(block)))
        sample_sums = (
            squared_values @ user_weights,
            centered_values @ row_shares,
            row_shares @ (row_shares / frequencies),
        )
        if compute_side_indicators is None:
            return sample_sums
        side_indicators, is_negative = compute_side_indicators(block), row_weights < 0
        row_statistics = np.array(
            [
                frequencies,
                row_weights**2 / frequencies,
                frequencies * is_negative,
                row_weights * is_negative,
                user_weights,
            ]
        )
        side_moment_sums = (
            (side_indicators * user_weights) @ centered_values.T,
            (side_indicators * user_weights) @ squared_values.T,
            (side_indicators * row_weights) @ centered_values.T,
        )
        other_levels_sum = (1 - side_indicators.sum(axis=0)) * row_weights @ centered_values[-1]
        return *sample_sums, side_indicators @ row_statistics.T, *side_moment_sums, other_levels_sum

    sample_square_sums, share_weighted_sums, squared_share_sum, *side_sums = (
        fit.sample.reduce_blocks(compute_block_sums, "weighing the rows")
    )
    sides = []
    for weight_sums, *moment_sums in zip(*side_sums[:4], strict=True):
        row_count, squared_weight_sum, negative_row_count, negative_weight_sum, total_weight = (
            weight_sums
        )
        value_sums, square_sums, weighted_sums = (column_sums[:-1] for column_sums in moment_sums)
        variances = np.maximum(square_sums / total_weight - (value_sums / total_weight) ** 2, 0.0)
        level_moments = (
            sample_means + value_sums / total_weight,
            variances,
            sample_means + weighted_sums,
        )
        sides.append(
            WeightedLevel(
                round(row_count),
                1 / squared_weight_sum,
                round(negative_row_count),
                float(negative_weight_sum),
                *level_moments,
            )
        )
    return ImpliedWeights(
        columns,
        sample_means,
        np.sqrt(sample_square_sums[:-1] / fit.total_weight),
        sides[0].weighted_means if sides else sample_means + share_weighted_sums[:-1],
        1 / squared_share_sum,
        tuple(sides),
        float(side_sums[4]) if sides else 0.0,
        bool(sides) and _is_dummy_interaction(fit),
    )


def get_removed_center(fit: ModelSolution, column: int) -> float | None:
    """Return the mean subtracted from the design `column` if its term is `center(...)`."""
    factor, *other_factors = find_column_term(fit, column).term.factors
    transform = fit.sample.block_builder.row_filter.fitted_transforms.get(factor)
    is_centered = factor.is_call_to("center") and not other_factors
    return transform.center if is_centered and isinstance(transform, Standardizer) else None


def _is_dummy_interaction(fit: ModelSolution) -> bool:
    """Return whether at least two binary controls are 1 in every row where x is 1."""
    column_means, x_index = fit.column_means, fit.x_index
    # For two dummies, the share of the rows in which both are 1.
    joint_shares = (
        fit.moments.centered_cross_products[x_index] / fit.total_weight
        + column_means * column_means[x_index]
    )
    control_columns = (column for term in fit.controls for column in term.columns)
    return (
        sum(
            is_binary_column(fit, column)
            and abs(joint_shares[column] / column_means[x_index] - 1) < 1e-9
            for column in control_columns
        )
        > 1
    )


def _make_side_indicator_function(fit: ModelSolution) -> Callable[[Block], FloatArray]:
    """Return a function that maps a block to two 0/1 indicators of x's level, shape (2, rows).

    Index 0 marks the rows in the focal level, and index 1 those in the reference level.
    """
    decode_levels = fit.sample.make_level_decoder(fit.x_term.columns)
    side_codes = [[fit.sample.roles.contrast_index + 1], [0]]
    return lambda block: 1.0 * (decode_levels(block) == side_codes)


def _select_control_columns(fit: ModelSolution) -> tuple[list[int | DesignTerm], FloatArray]:
    """Select the control columns whose balance is reported: those that vary and do not involve x.

    Returns:
        The selected controls, and the coefficients that compute each one from the design columns,
        shape (controls, design columns). A control is a design column index, or a term with more
        than two levels, which stands for the indicator of its reference level. That indicator is 1
        minus the term's dummies; the caller adds the constant 1.
    """
    varying_columns, x_factors = set(find_varying_columns(fit)), set(fit.x_term.term.factors)
    x_source_columns = fit.x_term.source_columns if len(x_factors) == 1 else set()
    columns: list[int | DesignTerm] = []
    combinations = []
    for term in fit.controls:
        if term.source_columns & x_source_columns or x_factors <= set(term.term.factors):
            continue
        if len(term.levels) > 2 and 1e-12 < 1 - fit.column_means[term.columns].sum() < 1 - 1e-12:
            columns.append(term)
            combinations.append(
                -np.sum([fit.make_unit_vector(column) for column in term.columns], axis=0)
            )
        columns += (
            term_columns := [column for column in term.columns if column in varying_columns]
        )
        combinations += map(fit.make_unit_vector, term_columns)
    return columns, np.reshape(combinations, (len(columns), len(fit.sample.column_names)))
