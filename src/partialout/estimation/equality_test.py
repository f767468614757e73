"""The Wald test of equal slopes in disjoint groups, which may share clusters or periods.

Each slope has its own standard error, and their correlations are those of their scores. The Wald
statistic is referred to Hotelling's T², with the degrees of freedom that match the variance of the
estimated covariance (Zhang, 2012; Tipton and Pustejovsky, 2015). For two independent slopes that
is Welch's test, and for slopes that share G equal clusters it has G − 1 degrees of freedom.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import nan
from typing import Any

import numpy as np

from partialout.covariance import CovarianceEstimator, CovarianceResult, WaldTest
from partialout.covariance.bell_mccaffrey import CR2
from partialout.covariance.clustered import CR1
from partialout.covariance.equal_weighted_cosine import EqualWeightedCosine
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.covariance.leverage_adjusted import HC3
from partialout.covariance.white import HC1
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.inference import infer_slope
from partialout.estimation.slope import Slope
from partialout.execution.blocks import Block, FloatArray, IntArray
from partialout.execution.reducers import GroupSums
from partialout.execution.threads import map_parallel
from partialout.linalg.fixed_effects.sparse import build_dense_or_sparse
from partialout.sample import Sample
from partialout.sources.base import GroupKey
from partialout.sources.partition import SingleGroupSource

_MAX_CR2_ROWS = 10_000
"""The group size from which the cost of CR2 outweighs its improvement of the test."""


@dataclass(frozen=True)
class EqualityTest:
    """A test of equal slopes, and the dependence between groups that it allows for."""

    wald_test: WaldTest
    shared_variables: tuple[str, ...] = ()
    """The cluster columns, or the time column, whose values occur in more than one group."""
    has_recomputed_errors: bool = False
    """Whether some group's standard error was recomputed with a more robust estimator."""


def compute_equality_test(pooled_fit: FittedModel, fits: Sequence[FittedModel]) -> EqualityTest:
    """Return the Wald test that the slopes of `fits` are equal.

    Each of `fits` is fitted on a subset of the rows of `pooled_fit`, and has a standard error. The
    F statistic is NaN for fewer than two fits, or if a difference has no positive variance.
    """
    group_count = len(fits)
    if group_count < 2:
        return EqualityTest(WaldTest(nan, (0, 0)))
    # With automatic selection, the most robust estimator that any fit selected applies to all.
    reference_fit = max((pooled_fit, *fits), key=_get_robustness_level)
    selector = pooled_fit.covariance_selector
    is_auto_selected = selector is not None
    if selector and selector.solution.sample.spec.cluster_columns:
        # The groups share the user's clusters, even if no fit selected a clustered estimator.
        named_sample = selector.solution.sample
        if _get_robustness_level(reference_fit) < 2:
            estimator = CR1(named_sample.structure)
            reference_fit = replace(pooled_fit, sample=named_sample, covariance_estimator=estimator)
    estimates = [
        _compute_robust_slope(fit, reference_fit) if is_auto_selected else fit.adjusted_slope
        for fit in fits
    ]
    slopes, se, df = np.array(
        [(estimate.slope, estimate.se, estimate.df) for estimate in estimates]
    ).T
    score_products = share_products = np.eye(group_count)
    shared_variables = reference_fit.sample.spec.cluster_columns
    if shared_variables:
        score_products, share_products = _compute_cluster_products(
            fits, pooled_fit.sample.with_clusters(shared_variables)
        )
    elif (time_column := reference_fit.covariance_estimator.structure.time_column) is not None:
        shared_variables = (time_column,)
        score_products, share_products = _compute_period_products(
            fits, _add_periods(pooled_fit.sample, time_column), reference_fit
        )
    correlation = compute_cosine_similarities(score_products)
    overlap = compute_cosine_similarities(share_products)
    shared_variables = shared_variables if np.count_nonzero(overlap) > group_count else ()

    # Differences from the most precise slope are the best conditioned.
    min_se_index = int(se.argmin())
    contrasts = np.delete(
        np.eye(group_count) - np.eye(group_count)[min_se_index], min_se_index, axis=0
    )
    covariance = (contrasts * se) @ correlation @ (contrasts * se).T
    contrast_se = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), nan))
    if np.isnan(contrast_se).any():
        return EqualityTest(WaldTest(nan, (group_count - 1, 0)))
    has_recomputed_errors = any(
        slope is not fit.adjusted_slope for slope, fit in zip(estimates, fits, strict=True)
    )
    contrast_dfs = [compute_hotelling_df(se, df, overlap)] * (group_count - 1)
    contrast_covariance_result = CovarianceResult(
        contrast_se, [None] * (group_count - 1), contrast_dfs, covariance, uses_hotelling_test=True
    )
    return EqualityTest(
        contrast_covariance_result.compute_wald_test(contrasts @ slopes),
        shared_variables,
        has_recomputed_errors,
    )


def _add_periods(sample: Sample, time_column: str) -> Sample:
    """Return `sample` with the periods of `time_column`, which may be a numeric control."""
    return replace(sample, spec=replace(sample.spec, time_column=time_column)).with_periods()


def _get_robustness_level(fit: FittedModel) -> int:
    """Return 0 for classical errors, 1 for heteroskedasticity-robust, 2 for clustered or HAC."""
    structure = fit.covariance_estimator.structure
    return (
        2
        if structure.cluster_variables or structure.time_column
        else int(not fit.covariance_estimator.is_classical)
    )


def _compute_robust_slope(fit: FittedModel, reference_fit: FittedModel) -> Slope:
    """Return the slope of `fit` under an estimator at least as robust as that of `reference_fit`.

    A small group often lacks the power to select a robust estimator, and the test would
    over-reject. It would also over-reject with CR2 on unclustered rows, whose small downward biases
    accumulate over the groups, so that case uses the standard error of HC3. Return
    `fit.adjusted_slope` itself if it needs no change, or if the new standard error is not positive.
    """
    cluster_columns = reference_fit.sample.spec.cluster_columns
    required_level = _get_robustness_level(reference_fit)

    def infer_with_estimator(covariance_type: type[CovarianceEstimator]) -> Slope:
        return infer_slope(
            fit.with_clusters(cluster_columns),
            covariance_type,
            fit.adjusted_slope.level,
            is_requested=False,
        ).slope

    can_use_leverages = fit.estimator.has_leverages and fit.sample.row_count < _MAX_CR2_ROWS
    if _get_robustness_level(fit) >= required_level and not (
        can_use_leverages and required_level == 1
    ):
        return fit.adjusted_slope
    slope = None
    if time_column := reference_fit.covariance_estimator.structure.time_column:
        fit = replace(fit, sample=_add_periods(fit.sample, time_column))
        slope = infer_with_estimator(type(reference_fit.covariance_estimator))
    elif can_use_leverages:
        with suppress(ComputeLimitError):
            slope = (
                infer_with_estimator(CR2)
                if cluster_columns
                else replace(infer_with_estimator(CR2), se=infer_with_estimator(HC3).se)
            )
    slope = slope or infer_with_estimator(CR1 if cluster_columns else HC1)
    # With `cluster`, a fit leaves CR1 only for a wider interval, which the test must keep.
    is_minimum = bool(fit.projection_cache.sample.spec.cluster_columns)
    return slope if slope.se > is_minimum * fit.adjusted_slope.se else fit.adjusted_slope


def compute_hotelling_df(se: FloatArray, df: FloatArray, overlap: FloatArray) -> float:
    """Return the degrees of freedom of Hotelling's T² for the differences between the slopes.

    `se` and `df` have shape (groups,). `overlap`, shape (groups, groups), is the cosine similarity
    of the slopes' weights on the clusters. After standardization, the estimated covariance of the
    differences has the identity as its mean. The result is the df of the Wishart matrix whose
    entries have the same total variance as that estimate.
    """
    common_direction = (se.min() / se) / np.linalg.norm(se.min() / se)
    projection = np.eye(len(se)) - np.outer(common_direction, common_direction)
    pair_weights = np.outer(projection.diagonal(), projection.diagonal()) + projection**2
    return (
        len(se) * (len(se) - 1) / float((pair_weights * overlap / np.sqrt(np.outer(df, df))).sum())
    )


def compute_cosine_similarities(cross_products: FloatArray) -> FloatArray:
    """Return the cosine similarities of the vectors whose Gram matrix is `cross_products`.

    The result has the same square shape and a unit diagonal. If a diagonal entry of
    `cross_products` is not positive, the other entries in its row and column are 0.
    """
    norms = np.sqrt(np.where(cross_products.diagonal() > 0, cross_products.diagonal(), np.inf))
    cosines = cross_products / norms / norms[:, None]
    np.fill_diagonal(cosines, 1.0)
    return np.asarray(cosines)


def _compute_cluster_products(
    fits: Sequence[FittedModel], pooled_sample: Sample
) -> tuple[FloatArray, FloatArray]:
    """Return the cross-products of the cluster scores of `fits`, and their cluster overlap.

    The overlap is the cosine similarity of the clusters' shares of x's variation, maximized over
    the cluster dimensions. Both have shape (groups, groups). `pooled_sample` defines the clusters.
    """
    cluster_columns = pooled_sample.spec.cluster_columns
    if not any(_is_shared(fits, name) for name in cluster_columns):
        return np.eye(len(fits)), np.eye(len(fits))

    def compute_cluster_sums(fit: FittedModel) -> list[tuple[IntArray, FloatArray]]:
        sample = fit.sample.with_clusters(cluster_columns)
        compute_shares_and_scores = fit.build_share_score_function()
        compute_meat = CR1(sample.structure).compute_meat
        sums_by_dimension = sample.reduce_blocks(
            lambda block: compute_meat(block, compute_shares_and_scores(block), True), "comparing"
        )
        keyed_sums = zip(sample.block_builder.cluster_keys, sums_by_dimension, strict=True)
        return [
            (_get_pooled_codes(sample, cluster_key), group_sums.table.T)
            for cluster_key, group_sums in keyed_sums
        ]

    sums_by_fit = (
        map_parallel(compute_cluster_sums, fits)
        if pooled_sample.source.is_in_memory
        else [compute_cluster_sums(fit) for fit in fits]
    )
    products_by_dimension = list(
        map(
            _compute_cross_products,
            zip(*sums_by_fit, strict=True),
            pooled_sample.structure.cluster_code_counts,
            strict=False,
        )
    )
    # Two-way clustering adds both dimensions and subtracts their intersection. The dimension with
    # fewer clusters limits the df.
    score_products = (
        products_by_dimension[0][1]
        if len(products_by_dimension) == 1
        else products_by_dimension[0][1] + products_by_dimension[1][1] - products_by_dimension[2][1]
    )
    return score_products, np.maximum.reduce(
        [compute_cosine_similarities(share_products) for share_products, _ in products_by_dimension]
    )


def _is_shared(fits: Sequence[FittedModel], cluster_column: str) -> bool:
    """Return whether some cluster of `cluster_column` has rows in more than one of `fits`."""
    key = fits[0].sample.source.parse_group_key(cluster_column)
    codes = [_get_pooled_codes(fit.sample, key)[fit.sample.count_groups(key) > 0] for fit in fits]
    return bool(np.bincount(np.concatenate(codes)).max() > 1)


def _get_pooled_codes(group_sample: Sample, key: GroupKey) -> IntArray:
    """Return an array that maps each level code of `key` in `group_sample` to its pooled code.

    The pooled sample is the one from which the group was selected. The mapping is the identity
    unless the group's source is a `SingleGroupSource`, which has its own codes.
    """
    if isinstance(group_sample.source, SingleGroupSource):
        return group_sample.source.get_parent_codes(key)
    return np.arange(group_sample.source.get_levels(key).level_count)


def _compute_cross_products(
    sums_by_group: Sequence[tuple[IntArray, FloatArray]], cluster_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the Gram matrices of the groups' per-cluster shares and per-cluster scores.

    Each entry of `sums_by_group` is a pair for one group. It holds the group's pooled cluster
    codes, which are below `cluster_count`, and an array of shape (2, clusters) with each cluster's
    share of x's variation and its score sum. Both results have shape (groups, groups).
    """
    codes = np.concatenate([cluster_codes for cluster_codes, _ in sums_by_group])
    stacked_sums = np.hstack([cluster_sums for _, cluster_sums in sums_by_group])
    cluster_counts_by_group = [len(cluster_codes) for cluster_codes, _ in sums_by_group]
    group_indices = np.arange(len(sums_by_group)).repeat(cluster_counts_by_group)
    matrix_shape = (len(sums_by_group), cluster_count)
    matrices = (
        build_dense_or_sparse(group_indices, codes, sum_row, matrix_shape)
        for sum_row in stacked_sums
    )
    products = (matrix @ matrix.T for matrix in matrices)
    share_products, score_products = (
        product if isinstance(product, np.ndarray) else product.toarray() for product in products
    )
    return share_products, score_products


def _compute_period_products(
    fits: Sequence[FittedModel], pooled_sample: Sample, reference_fit: FittedModel
) -> tuple[FloatArray, FloatArray]:
    """Return the cross-products between `fits` of their per-period scores and per-period shares.

    A share is a period's fraction of x's residual variation. Both matrices have shape (len(fits),
    len(fits)), and use the periods of `pooled_sample`. The score products include the serial
    correlation that the HAC estimator of `reference_fit` allows for. If that estimator uses
    Hotelling's test, the shares are first summed within time segments, and the score products are
    multiplied by the cosine similarities of those sums.
    """
    assert pooled_sample.block_builder.period_lookup is not None
    (time_key, period_by_code) = pooled_sample.block_builder.period_lookup
    unit_key = pooled_sample.block_builder.unit_key
    estimator = replace(reference_fit.covariance_estimator, structure=pooled_sample.structure)
    if estimator.needs_hat_matrix:  # AR1 is not a sandwich, so it has no covariance between fits.
        estimator = EqualWeightedCosine(pooled_sample.structure)

    def compute_period_sums(fit: FittedModel) -> FloatArray:
        sample = _add_periods(fit.sample, time_key[0])
        compute_shares_and_scores = fit.build_share_score_function()
        pooled_lookup = time_key, period_by_code[_get_pooled_codes(sample, time_key)]
        sample = replace(
            sample, block_builder=replace(sample.block_builder, period_lookup=pooled_lookup)
        )
        pooled_unit_codes = (
            None if unit_key is None else _get_pooled_codes(sample, unit_key).astype(np.uint32)
        )

        def reduce_block(block: Block) -> Any:
            pooled_block = (
                block
                if pooled_unit_codes is None
                else replace(block, unit_codes=pooled_unit_codes[block.unit_codes])
            )
            return estimator.compute_meat(pooled_block, compute_shares_and_scores(block), True)

        return np.asarray(sample.reduce_blocks(reduce_block, "comparing").table.T)

    shares, scores = (
        np.array(period_sums) for period_sums in zip(*map(compute_period_sums, fits), strict=True)
    )
    period_codes = np.arange(scores.shape[1], dtype=np.uint32)
    score_products = estimator.finalize_meat(
        GroupSums.from_codes(period_codes, len(period_codes), scores), True
    )
    if not estimator.uses_hotelling_test:
        return score_products, shares @ shares.T
    # A few low-frequency cosines resolve only a few time segments. Groups in the same segments
    # share their df, and the estimated correlation of groups in different segments is noise.
    segment_starts = np.linspace(
        0,
        pooled_sample.structure.period_count,
        estimator.independent_unit_count,
        False,
        dtype=np.intp,
    )
    shares = np.add.reduceat(shares, segment_starts, axis=1)
    return score_products * compute_cosine_similarities(shares @ shares.T), shares @ shares.T
