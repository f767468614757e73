"""The note on why vcov="auto" replaced the conventional estimator of a slope."""

from math import isnan

from partialout.covariance.clustered import CR1
from partialout.covariance.selection import MIN_SE_RATIO
from partialout.estimation.candidate_comparison import Selection
from partialout.estimation.candidate_evaluation import Choice
from partialout.estimation.covariance_selection import CovarianceSelector
from partialout.estimation.distributions import compute_chi2_p_value
from partialout.notes import Note

_MAX_P = 0.01  # The p value below which the note names a property of the errors.


def make_selection_note(
    selector: CovarianceSelector, selection: Selection, selected: Choice
) -> Note | None:
    """Return the note on why `selected` is the choice for the first estimate of `selection`.

    Return None if it is the conventional choice, or if the conventional error is undefined.
    """
    conventional = selection.conventional_choices[0]
    if selected is conventional or not conventional.se > 0:
        return None
    spec, estimator = selector.solution.sample.spec, selected.estimator
    default, cluster_columns = conventional.estimator, selected.sample.spec.cluster_columns
    cluster = cluster_columns[0] if cluster_columns else None
    is_named = cluster in (*spec.cluster_columns, spec.panel_column)
    values = {"default": default.name, "is_classical": default.is_classical, "se": conventional.se}
    if isnan(selected.se):
        can_be_time = cluster and not (is_named or spec.time_column or "^" in cluster)
        return Note(
            "default_unverifiable", **values, possible_time=cluster if can_be_time else None
        )
    arguments = f'vcov="{estimator.name}"'
    if cluster_columns != spec.cluster_columns:
        arguments += f', cluster="{cluster}"' if cluster else " without cluster"
    if estimator.needs_time and selector.solution.sample.time_column is None:
        arguments += f', time="{estimator.structure.time_column}"'
    is_selectable = (
        not selected.is_approximate
        and (estimator.uses_effect_leverages or estimator.needs_time)
        and selector.solution.estimator.supports_covariance(type(estimator))
    )
    return Note(
        "default_replaced",
        **values,
        selected="the classical error" if estimator.is_classical else estimator.name,
        cause=_find_cause(selector, selection, selected, cluster),
        cluster=cluster,
        is_wider=selected.compute_half_width(selector.level)
        > conventional.compute_half_width(selector.level),
        default_arguments=f'vcov="{default.name}"',
        selected_arguments=arguments if is_selectable else None,
    )


def _find_cause(
    selector: CovarianceSelector, selection: Selection, selected: Choice, cluster: str | None
) -> str:
    """Return the code of the reason for `selected`, which is clustered by `cluster` if not None.

    The rule selects on weak evidence, to keep its level. The code names dependent errors or unequal
    variances only if the evidence is significant, and holds without a small-sample correction.
    """
    estimator, solution = selected.estimator, selector.solution
    if estimator.is_classical:
        return "noisy_sandwich"
    if selected.is_forced:
        return "few_clusters" if cluster else "few_rows"
    conventional_se, screen = selection.conventional_choices[0].se, selection.get_screen(cluster)
    se = selected.se
    if selection.compute_se_ratio:
        se = selection.compute_se_ratio(selected) * conventional_se
    df = min(selected.result.df[0], float(screen.effective_counts[0]))
    if not (cluster or estimator.needs_time):
        is_unequal = _is_significant(se / conventional_se, df)
        return "heteroskedasticity" if is_unequal else "larger_robust_error"
    # Unequal variances raise a clustered error too, so the variance by row is the baseline.
    n = solution.sample.observation_count
    row_variance = selection.get_screen(None).meat[0] * n / max(n - solution.full_rank, 1)
    baseline_se = max(conventional_se, row_variance**0.5)
    if estimator.needs_time:
        score = selection.autocorrelation_scores.get(0, 0)
        is_persistent = compute_chi2_p_value(score**2, 1) < _MAX_P or (
            not estimator.needs_hat_matrix and _is_significant(se / baseline_se, df)
        )
        return "serial_correlation" if is_persistent else "larger_serial_error"
    if isinstance(estimator, CR1):
        count = estimator.independent_unit_count
        se *= (screen.meat[0] * count / (count - 1)) ** 0.5 / selected.se
        if se < MIN_SE_RATIO * conventional_se:
            return "cluster_correction"
    if not _is_significant(se / baseline_se, df):
        return "larger_clustered_error"
    # With an intercept for each group, a group's score is its own slope's deviation from the fit's.
    is_category = any(item.is_category for item in selector.groupings if item.name == cluster)
    return "unequal_slopes" if is_category else "clustered_errors"


def _is_significant(se_ratio: float, df: float) -> bool:
    """Return whether `se_ratio`, whose square is χ²(`df`) / `df` by chance, is clearly above 1."""
    return bool(se_ratio > MIN_SE_RATIO and compute_chi2_p_value(df * se_ratio**2, df) < _MAX_P)
