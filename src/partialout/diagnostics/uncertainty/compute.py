"""Inference on the slope under each applicable covariance estimator and clustering."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, isfinite, isnan, nan

from partialout.covariance import CovarianceEstimator, UndefinedSEReason, load_covariance_estimators
from partialout.covariance.bell_mccaffrey import CR2
from partialout.covariance.hat_matrix import ComputeLimitError
from partialout.covariance.white import HC1
from partialout.diagnostics.uncertainty.assignment_design import find_assignment_design
from partialout.diagnostics.uncertainty.randomization import (
    RandomizationTest,
    run_randomization_test,
    supports_randomization,
)
from partialout.diagnostics.uncertainty.wild_bootstrap import run_wild_bootstrap
from partialout.estimation.cluster_candidates import find_groupings
from partialout.estimation.compute_budget import apply_compute_budget
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.inference import bind_covariance_estimator, infer_slope
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution

WILD_BOOTSTRAP = "wild"
RANDOMIZATION = "randomization"
RESAMPLING_METHOD_NAMES = frozendict(
    {WILD_BOOTSTRAP: "wild bootstrap", RANDOMIZATION: "randomization test"}
)

_MAX_CLUSTER_COLUMNS = 3


@dataclass(frozen=True)
class InferenceVariant:
    """The slope's interval and p value under one inference method and one clustering."""

    method: str
    """A `vcov` name, "wild" or "randomization"."""
    cluster_columns: tuple[str, ...]
    """The names of the cluster columns; empty if the errors are not clustered."""
    slope: Slope | None
    """The slope estimate, or None if the method exceeds its compute limits."""
    is_reported: bool = False
    """Whether the fit itself reports this variant."""
    undefined_se_reason: UndefinedSEReason | None = None
    randomization_test: RandomizationTest | None = None

    @property
    def error_assumption(self) -> str:
        """The `assumption_label` of the covariance estimator that `method` names."""
        return load_covariance_estimators()[self.method].assumption_label

    @property
    def needs_time(self) -> bool:
        """Whether the method allows for errors that are correlated over time."""
        return (
            self.method not in RESAMPLING_METHOD_NAMES
            and load_covariance_estimators()[self.method].needs_time
        )


def compute_inference_variants(
    fit: FittedModel, draw_count: int, seed: int
) -> list[InferenceVariant]:
    """Return the slope's inference under each method that applies to `fit`.

    The order is independent errors, each clustering, serially correlated errors and random
    assignment. At most `_MAX_CLUSTER_COLUMNS` cluster columns are tried. `draw_count` and `seed`
    configure the resampling methods.

    A survey has only its design-based variant, after HC1 as a comparison.
    """
    if (estimator := fit.covariance_estimator).needs_strata:
        inference = infer_slope(fit.with_clusters(()), HC1, fit.settings.level)
        slope = inference.select_reported_slope(fit.settings.is_weak_iv_robust)
        return [
            InferenceVariant(HC1.name, (), slope, False, inference.undefined_se_reason),
            InferenceVariant(estimator.name, (), fit.adjusted_slope, True, fit.undefined_se_reason),
        ]
    fit_cluster_columns = tuple(
        variable.name for variable in fit.covariance_estimator.structure.cluster_variables
    )
    # One cluster would determine the slope of a categorical x, if its own levels were the clusters.
    x_grouping = fit.x_term.levels and fit.sample.resolve_grouping(fit.x_term.label)
    groupings = [
        grouping
        for grouping in find_groupings(fit.projection_cache.sample)
        if grouping.is_named or grouping.name != x_grouping
    ]
    cluster_names = dict.fromkeys([*fit_cluster_columns, *(item.name for item in groupings)])
    clusterings = [(), *((name,) for name in list(cluster_names)[:_MAX_CLUSTER_COLUMNS])]
    clusterings += [fit_cluster_columns] if len(fit_cluster_columns) == 2 else []
    variants = [
        variant
        for clustering in clusterings
        for variant in _iter_variants_for_clustering(
            fit, fit.with_clusters(clustering), draw_count, seed
        )
    ]
    # If one cluster determines the slope, CR1 returns a finite but invalid standard error.
    degenerate_clusterings = {
        variant.cluster_columns
        for variant in variants
        if variant.undefined_se_reason == "lone_cluster"
    }
    slope_without_se = Slope(fit.slope, nan, nan, fit.settings.level)
    variants = [
        replace(variant, slope=slope_without_se, undefined_se_reason="lone_cluster")
        if variant.cluster_columns in degenerate_clusterings and not variant.is_reported
        else variant
        for variant in variants
    ]
    variants.sort(key=lambda variant: variant.needs_time)
    return [*variants, *_iter_randomization_variants(fit, draw_count, seed)]


def _iter_randomization_variants(
    fit: FittedModel, draw_count: int, seed: int
) -> Iterator[InferenceVariant]:
    """Yield the variant of the randomization test, if x has two levels and can be reassigned."""
    try:
        design = find_assignment_design(fit) if supports_randomization(fit) else None
        if design and (test := run_randomization_test(fit, design, draw_count, seed)):
            cluster_columns = tuple(design.columns[:1])
            yield InferenceVariant(
                RANDOMIZATION, cluster_columns, test.slope, randomization_test=test
            )
    except ComputeLimitError:
        yield InferenceVariant(RANDOMIZATION, (), None)


def select_computed_variants(
    variants: Sequence[InferenceVariant],
) -> list[tuple[InferenceVariant, Slope]]:
    """Return each of `variants` that was within the compute limits, with its slope estimate."""
    return [(variant, variant.slope) for variant in variants if variant.slope is not None]


def select_testable_variants(
    variants: Sequence[InferenceVariant],
) -> list[tuple[InferenceVariant, Slope]]:
    """Return (variant, slope) for each of `variants` whose test is able to reject a zero slope.

    Variants without a p value are omitted. So is a resampling method whose interval is unbounded,
    as the wild bootstrap's is at the 5% level with fewer than six clusters.
    """
    return [
        (variant, slope)
        for variant, slope in select_computed_variants(variants)
        if not isnan(slope.p)
        and (variant.method not in RESAMPLING_METHOD_NAMES or isfinite(slope.ci[0]))
    ]


def compute_width_ratio(slopes: Sequence[Slope]) -> float | None:
    """Return the ratio of the widest interval of `slopes` to the narrowest.

    Return None unless there are at least two, and every width is positive and finite.
    """
    interval_widths = [slope.ci[1] - slope.ci[0] for slope in slopes]
    if len(interval_widths) < 2 or not all(0 < width < inf for width in interval_widths):
        return None
    return max(interval_widths) / min(interval_widths)


def _iter_variants_for_clustering(
    fit: FittedModel, model: ModelSolution, draw_count: int, seed: int
) -> Iterator[InferenceVariant]:
    """Yield a variant for each method that supports the clustering of `model`.

    `model` is the solution of `fit` with one choice of cluster columns, possibly none. A method
    that exceeds its compute limits yields a variant whose slope is None.
    """
    cluster_columns, confidence_level = model.sample.spec.cluster_columns, fit.settings.level
    is_fit_clustering = cluster_columns == fit.sample.spec.cluster_columns
    is_requested = is_fit_clustering and bool(cluster_columns)
    for estimator_name, estimator_class in load_covariance_estimators().items():
        max_lag = fit.covariance_estimator.lags if estimator_class.accepts_lags else None
        if is_fit_clustering and estimator_name == fit.covariance_estimator.name:
            yield InferenceVariant(
                estimator_name, cluster_columns, fit.adjusted_slope, True, fit.undefined_se_reason
            )
        elif len(
            cluster_columns
        ) in estimator_class.cluster_dimensions and _is_estimator_applicable(fit, estimator_class):
            model, estimator = bind_covariance_estimator(model, estimator_class, max_lag)
            try:
                if estimator.is_listed:
                    inference = infer_slope(
                        model, estimator_class, confidence_level, max_lag, is_requested=is_requested
                    )
                    slope = inference.select_reported_slope(fit.settings.is_weak_iv_robust)
                    yield InferenceVariant(
                        estimator_name,
                        cluster_columns,
                        slope,
                        undefined_se_reason=inference.undefined_se_reason,
                    )
            except ComputeLimitError:
                yield InferenceVariant(estimator_name, cluster_columns, None)
    if len(cluster_columns) == 1 and fit.estimator.has_leverages and fit.regression.residual_ss:
        cr2 = CR2(model.sample.structure)
        undefined_se_reason: UndefinedSEReason = (
            "lone_cluster" if cr2.independent_unit_count > 1 else "one_cluster"
        )
        try:
            budgeted_cr2 = cr2 if is_requested else apply_compute_budget(model, cr2)
            slope = run_wild_bootstrap(model, budgeted_cr2, confidence_level, draw_count, seed)
            yield InferenceVariant(
                WILD_BOOTSTRAP,
                cluster_columns,
                slope,
                undefined_se_reason=undefined_se_reason if isnan(slope.p) else None,
            )
        except ComputeLimitError:
            yield InferenceVariant(WILD_BOOTSTRAP, cluster_columns, None)


def _is_estimator_applicable(fit: FittedModel, estimator_class: type[CovarianceEstimator]) -> bool:
    """Return whether `fit` supports `estimator_class` and has any time column that it needs."""
    if estimator_class.needs_strata or not fit.estimator.supports_covariance(estimator_class):
        return False
    return not estimator_class.needs_time or fit.sample.time_column is not None
