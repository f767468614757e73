"""Axis variables, and views that pair two axes with a fitted line. No rows are read here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import Literal

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_column_term
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray
from partialout.plotting.compute.algebra import (
    BlockFunction,
    compute_level_means_from_residual,
    find_varying_columns,
    iter_added_variables,
)
from partialout.text_formatting import format_list
from partialout.validation import make_parameter_error

_MAX_PANELS = 64
JITTER_WIDTH = 0.7
"""The width, in axis units, over which the rows of one category level are jittered."""
_MAX_AXIS_LEVELS = 12
_INVERSE_GOLDEN_RATIO = 0.618033988749895  # Its multiples modulo 1 are a low-discrepancy sequence.

type AxisTransform = Literal["data", "residual", "instrumented", "predicted", "level"]
"""The transformation of a column on an axis.

"data" is the column unchanged, "residual" its residual, "instrumented" the part of that residual
that the instruments predict, "predicted" its fitted value from the controls, and "level" the
jittered index of a category's level.
"""

type RegressionStage = Literal["raw", "adjusted", "first-stage", "reduced-form"]
"""The regression that a view shows. It determines the view's color and its line's gid."""


@dataclass(frozen=True, eq=False)
class AxisVariable:
    """A variable that is plotted on one axis: a design column and its transformation."""

    column: int
    """The index of the design column from which the variable is derived."""
    transform: AxisTransform
    includes_mean: bool
    """Whether the variable has the column's mean instead of a mean of 0."""
    center: float
    solution: ModelSolution | None = None
    """The model whose fixed effects are removed from `combination`; None for unchanged data."""
    combination: FloatArray | None = None


@dataclass(frozen=True, eq=False)
class RegressionView:
    """The contents of one regression plot: its x and y variables, and its fitted line.

    The line has the given `slope` and passes through the centers of both variables. `slope` is None
    if the view has no line.
    """

    x: AxisVariable
    y: AxisVariable
    stage: RegressionStage
    slope: Slope | None = None
    regression: tuple[ModelSolution, FloatArray] | None = None
    """The model that has this slope as a coefficient, and that coefficient's direction."""
    level_means: FloatArray | None = None
    """The fitted value at each level if `x` shows category levels, drawn instead of a line."""


def make_coordinate_function(fit: FittedModel, axes: Sequence[AxisVariable]) -> BlockFunction:
    """Return a function from a block to its coordinates on `axes`, shape (axes, rows)."""
    components: list[tuple[list[int], BlockFunction]] = []
    if raw_axis_indices := [
        i for i, axis in enumerate(axes) if axis.transform in ("data", "predicted")
    ]:
        components.append(
            (
                raw_axis_indices,
                fit.center_combinations(
                    *(fit.make_unit_vector(axes[i].column) for i in raw_axis_indices)
                ),
            )
        )
    for model in dict.fromkeys(axis.solution for axis in axes if axis.solution is not None):
        combination_by_axis = {
            i: -axis.combination if axis.transform == "predicted" else axis.combination
            for i, axis in enumerate(axes)
            if axis.solution is model and axis.combination is not None
        }
        components.append(
            (list(combination_by_axis), model.partial_out_effects(*combination_by_axis.values()))
        )
    level_axis_indices = [i for i, axis in enumerate(axes) if axis.transform == "level"]
    centers = np.array([[axis.center] for axis in axes])

    def compute_coordinates(block: Block) -> FloatArray:
        coordinates = np.repeat(centers, len(block), axis=1)
        for axis_indices, compute_component in components:
            for axis_index, component_values in zip(
                axis_indices, compute_component(block), strict=True
            ):
                coordinates[axis_index] += component_values
        for axis_index in level_axis_indices:
            coordinates[axis_index] += JITTER_WIDTH * (
                (block.row_indices * _INVERSE_GOLDEN_RATIO + 0.5) % 1 - 0.5
            )
        return coordinates

    return compute_coordinates


def make_data_axis(fit: ModelSolution, column: int, add_mean: bool = True) -> AxisVariable:
    """Return an axis that shows the design `column` unchanged, or centered if not `add_mean`."""
    return AxisVariable(
        column, "data", add_mean, float(fit.column_means[column]) if add_mean else 0.0
    )


def make_residual_axis(
    model: ModelSolution, column: int, combination: FloatArray, add_mean: bool
) -> AxisVariable:
    """Return an axis that shows the residual of `column`, given as a `combination` of columns.

    Return a data axis if nothing is partialled out of `column`. `add_mean` adds the column's mean.
    """
    data_axis = make_data_axis(model, column, add_mean)
    if not model.sample.absorbed_effects and np.array_equal(
        combination, model.make_unit_vector(column)
    ):
        return data_axis
    return replace(data_axis, transform="residual", solution=model, combination=combination)


def has_other_regressors(model: ModelSolution) -> bool:
    """Return whether `model` has any regressor or absorbed effect besides the column of x."""
    return bool(model.regression.basis.independent_columns[:-1] or model.sample.absorbed_effects)


def make_slope_view(
    model: ModelSolution, slope: Slope, stage: RegressionStage, add_mean: bool
) -> RegressionView:
    """Return a view of y against x, both residualized on the controls of `model`.

    Its fitted line has `slope`. If `model` has instruments, the x axis shows only the part of x's
    residual that they predict. If `add_mean` is True, both axes include their column's mean.
    """
    regression = model.regression
    x, y = (make_data_axis(model, column, add_mean) for column in (model.x_index, model.y_index))
    if has_other_regressors(model):
        y = replace(y, transform="residual", solution=model, combination=regression.y_residual)
    if has_other_regressors(model) or model.estimator.has_first_stage:
        x_transform: AxisTransform = (
            "instrumented" if model.estimator.has_first_stage else "residual"
        )
        x = replace(x, transform=x_transform, solution=model, combination=regression.x_residual)
    return RegressionView(x, y, stage, slope, (model, model.slope_direction))


def make_raw_view(fit: FittedModel, add_mean: bool = True) -> RegressionView:
    """Return the baseline model's view: the raw data, or residuals on the `base` covariates."""
    return make_slope_view(fit.baseline, fit.raw_slope, "raw", add_mean)


def make_adjusted_view(fit: FittedModel, add_mean: bool) -> RegressionView:
    """Return the full model's view: x and y residualized on all controls."""
    return make_slope_view(fit, fit.adjusted_slope, "adjusted", add_mean)


def make_removal_views(fit: FittedModel) -> list[RegressionView]:
    """Return two views that plot x and y, respectively, against the controls.

    The horizontal axis shows the control if it is the only one (as jittered levels for a category
    with at most `_MAX_AXIS_LEVELS`), and otherwise the values that the controls predict.
    """
    regression, views = fit.regression, []
    *control_columns, _ = regression.basis.independent_columns
    control_term = (
        find_column_term(fit, control_columns[0])
        if control_columns and not fit.sample.absorbed_effects
        else None
    )
    for column, residual in (
        (fit.x_index, regression.x_residual),
        (fit.y_index, regression.y_residual),
    ):
        y_axis = make_data_axis(fit, column)
        if (
            control_term
            and 0 < len(control_term.levels) <= _MAX_AXIS_LEVELS
            and list(control_term.columns) == control_columns
        ):
            level_combination = np.zeros(len(residual))
            level_combination[control_columns] = 1 + np.arange(len(control_columns))
            x_axis = AxisVariable(
                control_columns[0],
                "level",
                True,
                float(level_combination @ fit.column_means),
                fit,
                level_combination,
            )
            views.append(
                RegressionView(
                    x_axis,
                    y_axis,
                    "raw",
                    level_means=compute_level_means_from_residual(fit, residual, control_columns),
                )
            )
            continue
        x_axis = replace(y_axis, transform="predicted", solution=fit, combination=residual)
        slope = 1.0
        if len(control_columns) == 1 and not fit.sample.absorbed_effects:
            x_axis = make_data_axis(fit, control_columns[0])
            slope = -float(residual[control_columns[0]])
        views.append(
            RegressionView(x_axis, y_axis, "raw", replace(fit.raw_slope, slope=slope, se=nan))
        )
    return views


def make_marginal_views(
    fit: FittedModel, terms: str | Sequence[str] | None
) -> list[RegressionView]:
    """Return one view per column of `terms`, with the simple regression of y on that column.

    If `terms` is None, all terms are used. Constant columns other than x are omitted.
    """
    columns = select_term_columns(fit, [*find_varying_columns(fit), fit.x_index], terms)
    focal_terms = [
        replace(find_column_term(fit, column), columns=range(column, column + 1))
        for column in columns
    ]
    models = [fit.solve_submodel([], focal=term, instruments=()) for term in focal_terms]
    y_axis = make_data_axis(fit, fit.y_index)
    return [
        replace(make_slope_view(model, slope, "raw", True), y=y_axis)
        for model, slope in zip(models, fit.infer_submodel_slopes(models), strict=True)
    ]


def make_added_variable_views(
    fit: FittedModel, terms: str | Sequence[str] | None, add_mean: bool
) -> list[RegressionView]:
    """Return the added-variable view of each column of `terms` (None selects all terms).

    If x is the only regressor, the result is the adjusted view alone.
    """
    columns, views = select_term_columns(fit, fit.regression.basis.independent_columns, terms), []
    if not has_other_regressors(fit):
        return [make_adjusted_view(fit, add_mean)]
    for column, added_variable in zip(columns, iter_added_variables(fit, columns), strict=True):
        slope, direction, x_residual, y_residual = added_variable
        x_axis = make_residual_axis(fit, column, x_residual, add_mean)
        y_axis = make_residual_axis(fit, fit.y_index, y_residual, add_mean)
        views.append(RegressionView(x_axis, y_axis, "adjusted", slope, (fit, direction)))
    return views


def select_term_columns(
    fit: FittedModel, usable_columns: Sequence[int], terms: str | Sequence[str] | None
) -> list[int]:
    """Return the `usable_columns` that belong to `terms`, in the order of `terms`.

    If `terms` is None, return those of all terms, in input order. Raise `PartialOutError` if a term
    is unknown, or if the column count is 0 or exceeds `_MAX_PANELS`.
    """
    columns = [
        column
        for term in fit.terms_in_input_order
        for column in term.columns
        if column in usable_columns
    ]
    if terms is not None:
        term_names = [terms] if isinstance(terms, str) else list(terms)
        columns = list(
            dict.fromkeys(
                column
                for term_name in term_names
                for column in find_term_columns(fit, columns, term_name)
            )
        )
    if not columns:
        raise make_parameter_error(
            "terms", "one or more term names", terms, "Omit it to plot all terms."
        )
    if len(columns) > _MAX_PANELS:
        raise PartialOutError(
            f"The plot would have {len(columns):,} panels, and the limit is {_MAX_PANELS}. "
            f"Select fewer with terms=, such as terms=[{fit.x_term.label!r}].",
            code="too_many_panels",
        )
    return columns


def find_term_columns(fit: FittedModel, columns: Sequence[int], name: str) -> list[int]:
    """Return the `columns` whose term label or column name is `name`.

    Raise `PartialOutError`, listing the valid terms, if no column matches.
    """
    column_names = fit.sample.column_names
    if matching_columns := [
        column
        for column in columns
        if str(name) in (column_names[column], find_column_term(fit, column).label)
    ]:
        return matching_columns
    choices_text = format_list(
        map(repr, dict.fromkeys(find_column_term(fit, column).label for column in columns)),
        12,
        "or",
    )
    raise PartialOutError(
        f"{name!r} is not a term that this plot can show. Choose {choices_text}.",
        code="unknown_term",
    )
