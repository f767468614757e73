"""The data of the 3-D plot: x, one control and y, each residualized on the other controls."""

from collections.abc import Sequence
from dataclasses import dataclass

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_column_term
from partialout.exceptions import PartialOutError
from partialout.plotting.compute import density_grid
from partialout.plotting.compute.algebra import residualize_on_other_regressors
from partialout.plotting.compute.color_encoding import ColorEncoding
from partialout.plotting.compute.point_aggregation import collect_row_points
from partialout.plotting.compute.row_coordinates import RowCoordinates
from partialout.plotting.compute.scatter_data import RowPoints
from partialout.plotting.compute.views import AxisVariable, find_term_columns, make_residual_axis
from partialout.plotting.options import PlotOptions

_MAX_SCENE_POINTS = 20_000
_CELL_COUNT_PER_AXIS = 26


@dataclass(frozen=True)
class SceneData:
    """The computed data of a 3-D plot.

    Attributes:
        axes: x, the control and y.
        slopes: The plane's slopes along x and along the control.
        content: A point for each row, or for a large sample the counts in a grid.
        color_encoding: The encoding of the `color` option's column, or None.
    """

    axes: Sequence[AxisVariable]
    slopes: tuple[float, float]
    content: RowPoints | density_grid.CellCounts
    color_encoding: ColorEncoding | None


def compute_scene_data(fit: FittedModel, options: PlotOptions) -> SceneData:
    """Return the axes, plane slopes, and points or cell counts of the 3-D plot of `fit`.

    Above `_MAX_SCENE_POINTS` rows, the rows are counted in a grid instead of collected as points.
    Raise `PartialOutError` if the model has no control, or none named `options.control`.
    """
    control_column = _select_control_column(fit, options.control)
    columns, add_mean = (fit.x_index, control_column, fit.y_index), options.add_mean is not False
    axes = [
        make_residual_axis(fit, column, combination, add_mean)
        for column, combination in zip(
            columns, residualize_on_other_regressors(fit, columns), strict=True
        )
    ]
    coordinates, spec = RowCoordinates.from_fit(fit, axes, options), fit.sample.spec
    content: RowPoints | density_grid.CellCounts
    if fit.sample.row_count <= _MAX_SCENE_POINTS:
        content = RowPoints(
            *collect_row_points(coordinates),
            is_weighted=bool(spec.weight_column or spec.count_column),
        )
    else:
        (content,) = density_grid.compute_cell_counts(
            coordinates, [(0, 1, 2)], [_CELL_COUNT_PER_AXIS] * 3
        )
    x_slope, control_slope = fit.regression.coefficients[[fit.x_index, control_column]]
    return SceneData(axes, (x_slope, control_slope), content, coordinates.color_encoding)


def _select_control_column(fit: FittedModel, control_name: str | None) -> int:
    """Return the index of the design column of `control_name`, for the plot's third axis.

    If `control_name` is None, select the first numeric control, or else the first control. Raise
    `PartialOutError` if the model has no control, or none with that name.
    """
    control_columns = fit.regression.basis.independent_columns[:-1]
    if not control_columns:
        raise PartialOutError(
            "The 3-D plot requires a control for its third axis, and this model has none "
            "(an absorbed effect cannot be an axis). Add a control, or use a 2-D plot.",
            code="no_controls",
        )
    if control_name is not None:
        return find_term_columns(fit, control_columns, control_name)[0]
    numeric_columns = (
        column for column in control_columns if find_column_term(fit, column).kind == "number"
    )
    return next(numeric_columns, control_columns[0])
