"""A cache of the projected design, from which a sample's submodels are solved."""

from dataclasses import replace

import numpy as np

from partialout.estimation import precision
from partialout.execution.blocks import BlockSource
from partialout.linalg.fixed_effects.layout import INTERCEPT_LAYOUT
from partialout.linalg.fixed_effects.solver import FixedEffectSolver
from partialout.linalg.projection import Projection, compute_moments, project_out_effects
from partialout.sample import Sample


class ProjectionCache:
    """A cache of a sample's design with different subsets of its absorbed effects projected out.

    The constructor reads the rows, and computes `full_projection`, which removes all effects, and
    `rounding_tolerance`. `get_projection` computes the projection for a subset of the effects on
    first use.
    """

    def __init__(self, sample: Sample, first_pass_rows: BlockSource | None = None) -> None:
        """Project `sample`, whose first pass reads `first_pass_rows` if that is given."""
        solver = (
            FixedEffectSolver.from_cells(sample.effect_cells) if sample.absorbed_effects else None
        )
        moments = compute_moments(
            first_pass_rows or sample, INTERCEPT_LAYOUT if solver is None else solver.layout
        )
        projection = project_out_effects(
            sample, solver or FixedEffectSolver.from_total_weight(moments.total_weight), moments
        )
        self.rounding_tolerance = precision.compute_rounding_tolerance(sample, projection)
        self.set_full_projection(sample, projection)

    def set_full_projection(self, sample: Sample, projection: Projection) -> None:
        """Replace the cache's contents by `projection`, which removes all effects of `sample`."""
        self.sample, self.full_projection = sample, projection
        self._projections_by_terms = {
            tuple(
                absorbed_effect.term_indices for absorbed_effect in sample.absorbed_effects
            ): self.full_projection
        }

    def get_projection(self, sample: Sample) -> Projection:
        """Return the projection for `sample`, which has the same rows and a subset of the effects.

        The first request for a subset computes it from the group sums of `full_projection`, and
        caches it.
        """
        effect_term_indices = tuple(
            absorbed_effect.term_indices for absorbed_effect in sample.absorbed_effects
        )
        moments = self.full_projection.moments
        if effect_term_indices not in self._projections_by_terms:
            solver = FixedEffectSolver.from_total_weight(moments.total_weight)
            group_sums = moments.column_sums[None]
            if effect_term_indices:
                solver = FixedEffectSolver.from_cells(sample.effect_cells)
                group_sums = np.empty((solver.layout.dummy_count, len(sample.column_names)))
                for term_index, term_slice in solver.layout.term_slices.items():
                    group_sums[term_slice] = moments.group_sums[
                        self.full_projection.effect_solver.layout.term_slices[term_index]
                    ]
            self._projections_by_terms[effect_term_indices] = project_out_effects(
                sample, solver, replace(moments, group_sums=group_sums)
            )
        return self._projections_by_terms[effect_term_indices]
