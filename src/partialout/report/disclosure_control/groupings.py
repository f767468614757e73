"""Partitions of the rows: by a named unit, a categorical term or an absorbed effect."""

from collections.abc import Callable
from dataclasses import dataclass

from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import Block, CodeArray
from partialout.formula.arguments import parse_cluster_names
from partialout.formula.model_spec import nest_clusters
from partialout.report.disclosure_control.rules import MIN_CONTRIBUTORS
from partialout.sample import AbsorbedEffect, DesignTerm, Sample


@dataclass(frozen=True)
class Grouping:
    """A partition of the rows. `get_codes` returns each row's code, in [0, `code_count`)."""

    name: str
    get_codes: Callable[[Block], CodeArray]
    code_count: int


def get_named_units(fit: FittedModel) -> tuple[Sample, list[Grouping]]:
    """Return a sample that reads the `cluster` and `panel` columns, and a grouping for each.

    Only columns that the user passed to `fit` as `cluster` or `panel` count as units. They can
    differ from the clusters of the covariance estimator, whose automatic selection may add or drop
    a dimension. The list is empty if the user named none.
    """
    cluster_columns = parse_cluster_names(fit.sample.spec.fit_arguments.get("cluster"), "cluster")
    sample = fit.sample.with_clusters(nest_clusters(cluster_columns, fit.sample.spec.strata_column))
    structure = sample.structure

    def group_by_cluster(dimension: int, name: str) -> Grouping:
        code_count = structure.cluster_code_counts[dimension]
        return Grouping(name, lambda block: block.cluster_codes[dimension], code_count)

    cluster_names = [clustering.name for clustering in structure.cluster_variables]
    unit_groupings = [
        group_by_cluster(dimension, name) for dimension, name in enumerate(cluster_names)
    ]
    if (panel_column := sample.spec.panel_column) is not None and panel_column not in cluster_names:
        sample, levels = sample.with_group_column(panel_column)
        unit_groupings.append(
            Grouping(
                panel_column,
                lambda block: block.extra_columns[panel_column],
                levels.level_count + 1,
            )
        )
    return sample, unit_groupings


def group_by_level(sample: Sample, term: DesignTerm) -> Grouping:
    """Return the grouping by the levels of the categorical `term`, the reference first."""
    return Grouping(term.label, sample.make_level_decoder(term.columns), len(term.levels))


def group_by_effect(fit: FittedModel, effect: AbsorbedEffect) -> Grouping:
    """Return the grouping of the absorbed `effect`. Some of its codes may have no rows."""
    term_index = effect.term_indices[0]
    code_slice = fit.fixed_effects.layout.term_slices[term_index]
    return Grouping(
        effect.label,
        lambda block: block.fixed_effects[term_index][0],
        code_slice.stop - code_slice.start,
    )


def get_control_groupings(fit: FittedModel) -> list[Grouping]:
    """Return the groupings of `fit` that have at least `MIN_CONTRIBUTORS` levels.

    The candidates are its absorbed effects and its categorical controls. The model's `time` and an
    event study's periods are left out, because their groups cannot be persons.
    """
    spec = fit.sample.spec
    period_columns = {spec.time_column, spec.event_timing and spec.event_timing.period_column}
    return [
        *(
            group_by_effect(fit, effect)
            for effect in fit.sample.absorbed_effects
            if effect.group_count >= MIN_CONTRIBUTORS and effect.label not in period_columns
        ),
        *(
            group_by_level(fit.sample, term)
            for term in fit.controls
            if len(term.levels) >= MIN_CONTRIBUTORS and not period_columns >= term.source_columns
        ),
    ]
