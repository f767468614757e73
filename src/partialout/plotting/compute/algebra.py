"""Statistics for plots: influence scores, bin means, group lines and residual combinations."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.reducers import MinMax
from partialout.linalg.least_squares import orthogonalize_columns
from partialout.sample import Sample

type BlockFunction = Callable[[Block], FloatArray]

# Relative to the standard deviation. Mathematically equal residuals differ by rounding error.
_RELATIVE_TIE_TOLERANCE = 1e-10


def make_influence_scorer(model: ModelSolution, direction: FloatArray) -> BlockFunction:
    """Return a function that maps a block to the influence of each of its rows on an estimate.

    A row's influence is the absolute change in the estimate if that row is left out. `direction`
    identifies the estimated coefficient of `model`. The change is a first-order approximation if
    the model has instruments, or if exact leverages are too expensive.
    """
    compute_score_factors = model.partial_out_effects(direction, model.regression.residual)
    hat_matrix = (
        model.build_hat_matrix()
        if model.fixed_effects.can_compute_leverage and model.estimator.has_leverages
        else None
    )

    def compute_influence(block: Block) -> FloatArray:
        first_order_changes = block.divide_by_frequency(
            np.abs(block.apply_weights(compute_score_factors(block).prod(axis=0)))
        )
        return (
            first_order_changes
            if hat_matrix is None
            else first_order_changes / np.maximum(1 - hat_matrix.compute_leverages(block), 1e-10)
        )

    return compute_influence


def compute_bin_means(
    sample: Sample, compute_xy: BlockFunction, x_sd: float, bin_count: int
) -> FloatArray:
    """Return each quantile bin's row count and weighted means of x and y, shape (3, bins).

    `compute_xy` maps a block to its x and y values, shape (2, rows). Values of x that differ only
    by rounding error, measured relative to the standard deviation `x_sd`, share a bin. Empty bins
    are omitted, so there may be fewer than `bin_count`.
    """
    quantiles = sample.compute_quantiles(
        lambda block: compute_xy(block)[0], np.linspace(0, 1, bin_count + 1)
    )
    tie_tolerance = _RELATIVE_TIE_TOLERANCE * x_sd
    # A value that equals several quantiles gets an edge on both sides, and so a separate bin.
    tied_quantiles = quantiles[1:][np.diff(quantiles) <= tie_tolerance]
    bin_edges = np.sort(np.r_[quantiles[1:-1] + tie_tolerance, tied_quantiles - tie_tolerance])

    def reduce_block(block: Block) -> FloatArray:
        x, y = compute_xy(block)
        bin_indices = np.searchsorted(bin_edges, x)
        weighted_values = block.apply_weights(np.array([np.ones(len(x)), x, y]))
        return np.array(
            [
                np.bincount(bin_indices, row_values, len(bin_edges) + 1)
                for row_values in (block.frequency_weights, *weighted_values)
            ]
        )

    bin_sums = sample.reduce_blocks(reduce_block, "plot: bins")
    row_counts, weight_sums, x, y = bin_sums[:, bin_sums[0] > 0]
    return np.array([row_counts, x / weight_sums, y / weight_sums])


def compute_group_lines(
    sample: Sample,
    compute_xy: BlockFunction,
    compute_group_codes: Callable[[Block], IntArray],
    group_count: int,
    x_sd: float,
) -> dict[int, tuple[FloatArray, FloatArray]]:
    """Return a dict from group code to the endpoints of that group's least-squares line.

    Each value is (two x values, two y values), at the group's smallest and largest x. `compute_xy`
    maps a block to its x and y values, shape (2, rows). A group is omitted if its range of x is at
    most 1e-6 times `x_sd`. A row whose code is `group_count` belongs to no group.
    """

    def reduce_block(block: Block) -> tuple[FloatArray, MinMax]:
        (x, y), group_codes = compute_xy(block), compute_group_codes(block)
        weighted_values = block.apply_weights(np.array([np.ones(len(x)), x, y, x * x, x * y]))
        group_sums = np.array(
            [
                np.bincount(group_codes, row_values, group_count + 1)
                for row_values in weighted_values
            ],
            float,
        )
        return group_sums, MinMax.from_groups(group_codes, group_count + 1, x)

    group_sums, x_extremes = sample.reduce_blocks(reduce_block, "plot: lines within groups")
    endpoints_by_group = {}
    for group_code in np.flatnonzero((x_extremes.maximum - x_extremes.minimum)[:-1] > 1e-6 * x_sd):
        x, y, xx_mean, xy_mean = group_sums[1:, group_code] / group_sums[0, group_code]
        x_endpoints = np.array([x_extremes.minimum[group_code], x_extremes.maximum[group_code]])
        endpoints_by_group[int(group_code)] = (
            x_endpoints,
            y + (xy_mean - x * y) / (xx_mean - x * x) * (x_endpoints - x),
        )
    return endpoints_by_group


def find_varying_columns(fit: ModelSolution) -> list[int]:
    """Return the indices of the design columns whose variation exceeds rounding error."""
    return np.flatnonzero(
        fit.moments.centered_cross_products.diagonal()
        > fit.rounding_tolerance.float64_tolerances**2
    ).tolist()


def residualize_on_other_regressors(fit: ModelSolution, columns: Sequence[int]) -> list[FloatArray]:
    """Residualize each of `columns` on the regressors that are not in `columns`.

    Return one coefficient vector per column: the combination of design columns that equals its
    residual.
    """
    r_factor = fit.projection.r_factor
    other_columns = [
        column for column in fit.regression.basis.independent_columns if column not in columns
    ]
    basis = orthogonalize_columns(r_factor, other_columns, fit.rounding_tolerance)
    return [basis.compute_residual(r_factor, column)[0] for column in columns]


def iter_added_variables(
    fit: FittedModel, columns: list[int]
) -> Iterator[tuple[Slope, FloatArray, FloatArray, FloatArray]]:
    """Yield (slope, direction, x residual, y residual) for each regressor in `columns`.

    The slope is the regressor's coefficient with its inference, and the direction is its vector
    from `fit.compute_coefficient_directions`. Each residual is a vector of coefficients on the
    design columns: the first gives the regressor, and the second y, residualized on all other
    regressors.
    """
    regression = fit.regression
    directions = fit.compute_coefficient_directions(columns)
    slopes = fit.build_slopes(
        regression.coefficients[columns], *fit.compute_covariances(fit.build_estimates(directions))
    )
    for column, direction, slope in zip(columns, directions, slopes, strict=True):
        x_residual = direction / direction[column]
        yield slope, direction, x_residual, regression.residual + slope.slope * x_residual


def compute_level_means_from_residual(
    fit: ModelSolution, residual: FloatArray, dummy_columns: list[int]
) -> FloatArray:
    """Return a column's mean in each level of a category, starting with the reference level.

    `residual` is the combination of design columns that equals the column's residual from a
    regression on `dummy_columns` alone.
    """
    return np.asarray(residual @ fit.column_means - np.r_[0, residual[dummy_columns]])
