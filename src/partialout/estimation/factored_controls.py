"""The controls of a model, encoded and factored once for any number of outcome columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from partialout.estimation.collinearity import iter_redundancy_notes
from partialout.estimation.column_fit import BasisSolver, ColumnFit
from partialout.estimation.notes import iter_sample_notes
from partialout.estimation.projections import ProjectionCache
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray
from partialout.linalg.least_squares import OrthonormalBasis, orthogonalize_columns
from partialout.notes import Note
from partialout.sample import Sample
from partialout.sample.design_matrix import DesignMatrix, FactorEncoding
from partialout.sample.variables import MAX_DUMMY_LEVELS

_PRESERVED_KEY = "preserved"
"""The key in a basis block's `extra_columns` of the preserved design columns."""


@dataclass(frozen=True)
class FactoredControls:
    """An orthonormal basis of a sample's controls, net of its absorbed effects."""

    sample: Sample
    """The sample, whose blocks begin with the controls' columns. Any outcomes follow them."""
    projections: ProjectionCache
    """The projections of the controls' columns, and of the outcomes only on request."""
    basis: OrthonormalBasis
    solver: BasisSolver
    preserved_names: Sequence[str]
    """The names of the last controls, which are fitted but whose part is not removed."""
    preserved_columns: list[int]

    @classmethod
    def from_sample(
        cls, sample: Sample, preserved_names: Sequence[str] = (), projects_outcomes: bool = False
    ) -> FactoredControls:
        """Factor the controls of `sample`, and drop the redundant ones.

        If `sample` has a categorical x, its uncontrasted levels are controls too. Raise
        `PartialOutError` if the other controls or the effects determine a preserved one. If
        `projects_outcomes`, the same pass also serves `build_outcome_function`, at a cost that is
        quadratic in the number of outcomes.
        """
        x_columns = list(sample.roles.focal.columns) if sample.roles.focal else []
        has_all_columns = x_columns or projects_outcomes
        projections = ProjectionCache(
            sample if has_all_columns else _select_control_columns(sample)
        )
        projection, tolerance = projections.full_projection, projections.rounding_tolerance
        controls = sample.roles.controls
        columns = [column for term in controls for column in term.columns]
        columns += [c for i, c in enumerate(x_columns) if i != sample.roles.contrast_index]
        basis = orthogonalize_columns(projection.r_factor, columns, tolerance)
        combinations = np.vstack([np.zeros(len(projection.r_factor)), basis.combinations])
        solver = BasisSolver(
            projection.effect_solver, projection.moments.total_weight, combinations, tolerance
        )
        preserved_columns = [
            column
            for term in controls
            if term.column_name in preserved_names
            for column in term.columns
        ]
        factored = cls(sample, projections, basis, solver, preserved_names, preserved_columns)
        if preserved_names:
            factored._validate_preserved_columns()
        return factored

    def iter_notes(self) -> Iterator[Note]:
        """Yield the notes on dropped rows, and on recoded and redundant terms."""
        yield from iter_sample_notes(self.sample)
        yield from iter_redundancy_notes(
            self.projections.sample,
            self.projections.full_projection,
            self.basis.redundant_combinations,
        )

    def build_basis_function(self) -> Callable[[Block], Block]:
        """Return a function that converts a block of `sample` to a basis block."""
        projection, preserved_columns = self.projections.full_projection, self.preserved_columns
        evaluate_basis = projection.build_combination(self.solver.combinations)
        column_count = len(projection.r_factor)
        intercept = self.solver.total_weight**-0.5
        preserved_means = projection.moments.means[preserved_columns, None]
        has_controls = bool(self.basis.independent_columns)

        def convert_block(block: Block) -> Block:
            values = (
                evaluate_basis(replace(block, values=block.values[:column_count]))
                if has_controls
                else np.empty((1, len(block)))
            )
            values[0] = intercept
            preserved_values = block.values[preserved_columns] - preserved_means
            extra_columns = {_PRESERVED_KEY: preserved_values}
            return replace(block, values=values, extra_columns=extra_columns, source_chunk=None)

        return convert_block

    def build_outcome_function(self, add_mean: bool) -> Callable[[Block], FloatArray]:
        """Return a function of a block of `sample` that gives its outcomes' residuals.

        The outcomes must have been projected. The options are those of `build_output_function`.
        """
        projection, preserved = self.projections.full_projection, self.preserved_columns
        columns = [term.columns[0] for term in self.sample.roles.outcomes]
        combinations = np.zeros((len(columns), len(projection.r_factor)))
        coefficients = np.zeros((len(columns), len(preserved)))
        for index, column in enumerate(columns):
            combination, vector = self.basis.compute_residual(projection.r_factor, column)
            coefficients[index], norm = -combination[preserved], float(np.linalg.norm(vector))
            if not self.solver.tolerance.is_rounding_error(column, combination, norm):
                combinations[index] = combination
        compute_residuals, means = (
            projection.build_combination(combinations),
            projection.moments.means,
        )

        def compute_output(block: Block) -> FloatArray:
            output = compute_residuals(block)
            if preserved:
                output += coefficients @ (block.values[preserved] - means[preserved, None])
            if add_mean:
                output += (means + self.sample.shift)[columns, None]
            return output

        return compute_output

    def _validate_preserved_columns(self) -> None:
        """Raise unless each preserved control is dummy-coded and separable from the others."""
        for absorbed_effect in self.sample.absorbed_effects:
            if (name := absorbed_effect.effect.group_columns[0]) in self.preserved_names:
                raise PartialOutError(
                    f"preserve takes categories of up to {MAX_DUMMY_LEVELS} levels, and {name!r} "
                    f"has {absorbed_effect.group_count:,}. Merge some of its levels.",
                    column=name,
                    code="design_too_wide",
                )
        projections = self.projections
        r_factor = projections.get_projection(projections.sample.with_absorbed_effects(())).r_factor
        for column in orthogonalize_columns(
            r_factor, self.preserved_columns, projections.rounding_tolerance
        ).independent_columns:
            if column in self.basis.redundant_combinations:
                raise PartialOutError(
                    f"The preserved column {self.sample.column_names[column]!r} is collinear with "
                    "the controls and absorbed effects, so its part cannot be separated from "
                    "theirs. Remove it from preserve, or remove the control that determines it.",
                    code="preserved_column_collinear",
                )


def build_output_function(
    fit: ColumnFit, preserved_combinations: FloatArray, add_mean: bool
) -> Callable[..., FloatArray]:
    """Return `fit.subtract_fitted`, extended to add back the preserved part and optionally means.

    `preserved_combinations` is the preserved design columns of `BasisSolver.combinations`.
    """
    coefficients = fit.loadings @ preserved_combinations

    def compute_output(
        block: Block, values: FloatArray, out: FloatArray | None = None
    ) -> FloatArray:
        output = fit.subtract_fitted(block, values, out)
        if coefficients.size:
            output += coefficients @ block.extra_columns[_PRESERVED_KEY]
        if add_mean:
            output += fit.means[:, None]
        return output

    return compute_output


def replace_design(sample: Sample, compute_columns: FactorEncoding) -> Sample:
    """Return `sample` with the unshifted columns of `compute_columns` as its design."""
    names = compute_columns.column_names
    design = DesignMatrix(
        names, sample.roles.controls, (), [(range(len(names)), [compute_columns])]
    )
    return replace(
        sample,
        block_builder=replace(sample.block_builder, design=design, shift=np.zeros(len(names))),
        single_precision_mask=np.zeros(len(names), np.bool_),
    )


def _select_control_columns(sample: Sample) -> Sample:
    """Return `sample` with the same rows, and only the controls' columns in its blocks."""
    builder = sample.block_builder
    design = builder.design.select_terms(sample.roles.controls)
    if not (column_count := len(design.column_names)):
        # A projection needs a column. This one varies, so it takes no second pass, and is unused.
        return replace_design(
            sample,
            FactorEncoding(
                "number", ["row"], lambda chunk: (chunk.row_indices[None] & 1023).astype(float)
            ),
        )
    return replace(
        sample,
        block_builder=replace(builder, design=design, shift=builder.shift[:column_count]),
        single_precision_mask=sample.single_precision_mask[:column_count],
    )
