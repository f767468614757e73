"""The estimates, intervals and corrected p values of every pair of an outcome and an x."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtr, stdtrit

from partialout.diagnostics.slopes.permutation import Resampling, adjust_by_max_t
from partialout.estimation.incomplete_pairs import iter_settled_pairs
from partialout.estimation.multiple_testing import adjust_p_values
from partialout.estimation.pair_design import (
    VALUES_PER_BLOCK,
    PairDesign,
    iter_pair_designs,
    solve_pair_block,
)
from partialout.estimation.pair_inference import PairInference
from partialout.estimation.settings import InferenceSettings
from partialout.execution import progress
from partialout.execution.blocks import FloatArray, IntArray
from partialout.execution.threads import map_parallel
from partialout.sample.pair_input import PairInput

type SlopeCorrection = Literal["holm", "fdr"] | Resampling | None


@dataclass(frozen=True)
class PairSlopes:
    """The statistics of each pair, shape (outcomes, x). They are NaN where undefined."""

    n: IntArray
    raw_slope: FloatArray
    slope: FloatArray
    se: FloatArray
    low: FloatArray
    high: FloatArray
    p: FloatArray
    p_adjusted: FloatArray
    tail_p: FloatArray
    """The p value that the correction starts from, which is at least `p`."""
    variance_ratio: FloatArray
    """The robust over the classical variance, where the default begins with the classical one."""
    partial_correlation: FloatArray
    df: FloatArray
    y_mean: FloatArray
    sd_ratio: FloatArray
    """sd(x) / sd(y), the factor that standardizes a slope."""
    estimator: NDArray[Any]
    """The `CovarianceEstimator` of each pair, or None."""
    reason: NDArray[Any]
    """The code of the reason why a pair has no slope or no standard error, or None."""


def compute_pair_slopes(
    pairs: PairInput,
    settings: InferenceSettings,
    correction: SlopeCorrection,
    adjusted: PairSlopes | None = None,
) -> PairSlopes:
    """Return the statistics of all `pairs`.

    Given those as `adjusted`, return the statistics of the raw slopes on the same rows instead.
    Only the pairs that have a p value in `adjusted` are then tested.
    """
    is_raw = adjusted is not None
    shape = len(pairs.y.names), len(pairs.x.names)
    arrays: dict[str, Any] = {field.name: np.full(shape, np.nan) for field in fields(PairSlopes)}
    arrays["n"], arrays["estimator"] = np.zeros(shape, np.intp), np.full(shape, None)
    arrays["reason"] = np.full(shape, "too_few_rows", object)
    slopes = PairSlopes(**arrays)
    with progress.track_items(
        "raw slopes" if is_raw else "slopes", slopes.n.size, "pairs"
    ) as advance:
        for y_indices, x_indices, statistics in iter_settled_pairs(pairs, settings, is_raw):
            for name, values in statistics.items():
                arrays[name][y_indices, x_indices] = values
            advance(len(y_indices))
        for design in iter_pair_designs(pairs, np.isnan(slopes.slope)):
            basis = design.raw_basis if is_raw else design.basis
            inference = PairInference(design.basis, basis, settings)
            store_block = partial(_store_block, slopes, pairs, design, inference, is_raw, advance)
            map_parallel(store_block, design.split_columns(VALUES_PER_BLOCK))
    if pairs.y.is_in_data and pairs.x.is_in_data:
        x_index_by_name = {name: index for index, name in enumerate(pairs.x.names)}
        for y_index, name in enumerate(pairs.y.names):
            if name in x_index_by_name:
                slopes.reason[y_index, x_index_by_name[name]] = "same_column"
                for values in (
                    slopes.slope,
                    slopes.raw_slope,
                    slopes.se,
                    slopes.partial_correlation,
                ):
                    values[y_index, x_index_by_name[name]] = np.nan
    distinct_dfs, df_indices = np.unique(slopes.df, return_inverse=True)
    margins = stdtrit(distinct_dfs, (1 + settings.level) / 2)[df_indices] * slopes.se
    slopes.low[:], slopes.high[:] = slopes.slope - margins, slopes.slope + margins
    with np.errstate(divide="ignore", invalid="ignore"):
        slopes.p[:] = 2 * stdtr(slopes.df, -np.abs(slopes.slope / slopes.se))
    if adjusted is not None:
        slopes.p[np.isnan(adjusted.p)] = np.nan
    # Sign flips resample the sandwich itself, and a single test has no far tail to guard.
    flips_signs = isinstance(correction, Resampling) and correction.flips_signs
    if not correction or flips_signs or np.isfinite(slopes.p).sum() < 2:
        slopes.tail_p[:] = slopes.p
    else:
        slopes.tail_p[:] = _compute_tail_p_values(slopes)
    slopes.p_adjusted[:] = (
        adjust_by_max_t(pairs, slopes.tail_p, correction, is_raw)
        if isinstance(correction, Resampling)
        else adjust_p_values(slopes.tail_p.ravel(), correction).reshape(shape)
    )
    return slopes


def _compute_tail_p_values(slopes: PairSlopes) -> FloatArray:
    """Return p values that hold their level in the far tail, where a correction compares them.

    The default keeps a classical error that is up to a fifth below the robust one, and by chance
    some that are further below. Such a pair's variance is multiplied by the larger of its own
    `variance_ratio` and the mean of its x over all outcomes, which has less sampling error.
    """
    is_tested = ~np.isnan(slopes.p)
    has_ratio = is_tested & ~np.isnan(slopes.variance_ratio)
    mean_ratios = slopes.variance_ratio.sum(0, where=has_ratio) / np.maximum(has_ratio.sum(0), 1)
    ratios = np.maximum(slopes.variance_ratio, mean_ratios)
    is_raised = has_ratio & (ratios > 1)
    is_raised[is_raised] = [item.is_classical for item in slopes.estimator[is_raised]]
    p_values = np.where(is_tested, np.fmax(slopes.p, slopes.tail_p), np.nan)
    t = slopes.slope[is_raised] / (slopes.se[is_raised] * np.sqrt(ratios[is_raised]))
    p_values[is_raised] = 2 * stdtr(slopes.df[is_raised], -np.abs(t))
    return p_values


def _store_block(
    slopes: PairSlopes,
    pairs: PairInput,
    design: PairDesign,
    inference: PairInference,
    is_raw: bool,
    advance: Callable[[int], None],
    indices: tuple[IntArray, IntArray],
) -> None:
    """Estimate the pairs of the y and x `indices`, and store their statistics in `slopes`."""
    y_indices, x_indices = indices
    block = solve_pair_block(
        pairs, design, y_indices, x_indices, is_raw, inference.needs_row_screen
    )
    y, x, cells = block.y.fit, block.x.fit, (y_indices, x_indices[:, None])
    observation_count = design.basis.controls.sample.observation_count
    slopes.n[cells], slopes.y_mean[cells] = observation_count, y.means
    reasons = np.full(block.slopes.shape, None)
    reasons[:, y.residual_ss == 0], reasons[x.residual_ss == 0] = "collinear_y", "collinear_x"
    reasons[:, y.centered_ss == 0], reasons[x.centered_ss == 0] = "constant_y", "constant_x"
    if not block.is_defined.all() and observation_count <= block.y.basis.rank:
        reasons[:] = "too_few_rows"
    slopes.reason[cells] = reasons
    defined_ones = np.where(block.is_defined, 1.0, np.nan)
    slopes.slope[cells] = block.slopes * defined_ones
    slopes.raw_slope[cells] = block.raw_slopes * defined_ones
    slopes.sd_ratio[cells] = np.sqrt(x.centered_ss)[:, None] / np.sqrt(y.centered_ss * defined_ones)
    norm_ratios = np.sqrt(x.residual_ss)[:, None] / np.sqrt(y.residual_ss * defined_ones)
    slopes.partial_correlation[cells] = np.clip(block.slopes * norm_ratios, -1, 1)
    for errors in inference.compute_errors(block):
        defined_cells = y_indices[errors.y_indices], x_indices[errors.x_indices]
        slopes.se[defined_cells], slopes.df[defined_cells] = errors.se, errors.df
        slopes.tail_p[defined_cells] = errors.tail_p
        slopes.variance_ratio[defined_cells] = np.fmax(
            errors.variance_ratios, slopes.variance_ratio[defined_cells]
        )
        slopes.estimator[defined_cells], reason_codes = (
            errors.estimators,
            errors.undefined_se_reasons,
        )
        slopes.reason[defined_cells] = reason_codes if any(reason_codes) else None
    advance(block.slopes.size)
