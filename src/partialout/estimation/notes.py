"""The notes on a fit's rows, terms and standard error."""

from collections.abc import Iterator

from partialout.covariance import CovarianceEstimator, CovarianceResult
from partialout.estimation.covariance_selection import CovarianceSelector
from partialout.notes import Note
from partialout.sample import Sample
from partialout.sample.messages import iter_dropped_row_notes

_MIN_EFFECTIVE_CLUSTERS = 10
_MIN_EFFECTIVE_SHARE = 0.7
"""The ratio of effective to actual clusters below which a note gives the effective count."""


def iter_sample_notes(sample: Sample) -> Iterator[Note]:
    """Yield the notes on dropped rows, and on terms that were recoded, absorbed or dropped."""
    yield from iter_dropped_row_notes(sample.sample_counts.drop_counts)
    yield from sample.notes
    if (design := sample.structure.survey_design) and design.single_unit_stratum_count:
        yield Note(
            "single_unit_strata",
            column=design.strata_column,
            stratum_count=design.single_unit_stratum_count,
        )
    for absorbed_effect in sample.absorbed_effects:
        if absorbed_effect.effect.is_absorbed_control:
            yield Note(
                "control_absorbed",
                term=absorbed_effect.label,
                level_count=absorbed_effect.group_count,
            )
    for term in sample.roles.outcomes:
        if levels := term.levels:
            yield Note("binary_outcome", term=term.label, level=levels[1], reference=levels[0])
    for term in (*sample.roles.controls, *filter(None, [sample.roles.focal])):
        if not term.columns:
            yield Note("constant_control", term=term.label)
        elif term.kind == "date":
            yield Note("date_as_trend", term=term.label)


def iter_few_cluster_warnings(
    estimator: CovarianceEstimator,
    covariance: CovarianceResult,
    selector: CovarianceSelector | None,
) -> Iterator[Note]:
    """Yield a warning for each cluster dimension of `estimator` with few effective clusters.

    Yield nothing if the standard error in `covariance` is 0 or undefined. With a `selector`,
    `estimator` was compared with CR2, and if it has no clusters, those of `cluster` are checked.
    """
    if not covariance.se[0] > 0:
        return
    variable_concentrations = zip(
        selector.get_cluster_variables(estimator)
        if selector
        else estimator.structure.cluster_variables,
        covariance.concentrations,
        strict=False,
    )
    for cluster_variable, concentration in variable_concentrations:
        effective_count = concentration.effective_count
        is_unequal = effective_count < _MIN_EFFECTIVE_SHARE * cluster_variable.cluster_count
        if effective_count < _MIN_EFFECTIVE_CLUSTERS and (
            is_unequal or cluster_variable.cluster_count < _MIN_EFFECTIVE_CLUSTERS
        ):
            yield Note(
                "few_clusters",
                column=cluster_variable.name,
                cluster_count=cluster_variable.cluster_count,
                effective_count=effective_count if is_unequal else None,
                estimator=estimator.name,
                is_corrected=estimator.needs_hat_matrix or selector is not None,
            )


def iter_instrument_notes(sample: Sample, kept_count: int) -> Iterator[Note]:
    """Yield a note if some instrument columns of `sample` were dropped as redundant.

    `kept_count` is the number of instrument columns that the fit uses.
    """
    terms = sample.roles.instruments
    if dropped_count := sum(len(term.columns) for term in terms) - kept_count:
        yield Note(
            "redundant_instruments",
            terms=tuple(term.label for term in terms),
            dropped_count=dropped_count,
            kept_count=kept_count,
        )
