"""All the data of one 2-D plot, computed before any mark is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.predictions import build_line_se_functions
from partialout.estimation.slope import InvertedTestSlope
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray
from partialout.execution.reducers import TopK
from partialout.plotting.compute.algebra import (
    BlockFunction,
    compute_bin_means,
    compute_group_lines,
    make_influence_scorer,
)
from partialout.plotting.compute.color_encoding import CategoricalEncoding, ColorEncoding
from partialout.plotting.compute.row_coordinates import Bounds, RowCoordinates
from partialout.plotting.compute.scatter_data import ScatterData, compute_scatters
from partialout.plotting.compute.views import RegressionView, make_coordinate_function
from partialout.plotting.options import PlotOptions

_BAND_POINT_COUNT = 41


@dataclass(frozen=True)
class InfluentialRows:
    """The coordinates and names of the rows that change a slope most, in decreasing order."""

    x: FloatArray
    y: FloatArray
    row_names: list[str]


@dataclass(frozen=True)
class PlotData:
    """The computed data of a plot. Each mapping has only the views that show that element.

    Attributes:
        color_encoding: The encoding of the `color` option's column, or None.
        scatters: The rows of every view.
        height_se_functions: Functions from the distance to the center of x to the standard error
            of the line's height.
        influential_rows: The rows that the `top` and `label` options request.
        bin_estimates: Arrays (3, bins) of each bin's row count, mean of x and mean of y.
        within_lines: For each color category, the x and y of its fitted line's endpoints.
    """

    color_encoding: ColorEncoding | None
    scatters: Mapping[RegressionView, ScatterData]
    height_se_functions: Mapping[RegressionView, Callable[[FloatArray], FloatArray]]
    influential_rows: Mapping[RegressionView, InfluentialRows]
    bin_estimates: Mapping[RegressionView, FloatArray]
    within_lines: Mapping[RegressionView, Mapping[int, tuple[FloatArray, FloatArray]]]


def compute_plot_data(
    fit: FittedModel,
    options: PlotOptions,
    views: Sequence[RegressionView],
    *,
    is_progression: bool = False,
    per_view_influence: bool = False,
) -> PlotData:
    """Return the scatters, bins, lines and influential rows that a plot of `views` needs.

    Args:
        fit: The fitted model.
        options: The options of the plot.
        views: The views, whose scatters are computed in shared passes over the rows.
        is_progression: Whether the views lead from the raw to the adjusted data on shared scales.
            Then only the first has within-group lines and, unless the plot shows bins alone,
            only the last has bins.
        per_view_influence: Whether each view ranks the rows by their influence on its own slope,
            instead of on the slope of `fit`.
    """
    axes = list(dict.fromkeys(axis for view in views for axis in (view.x, view.y)))
    coordinates = RowCoordinates.from_fit(fit, axes, options)
    axis_pairs = {view: [axes.index(view.x), axes.index(view.y)] for view in views}
    scatter_list = compute_scatters(coordinates, list(axis_pairs.values()), fit, is_progression)
    scatters = dict(zip(views, scatter_list, strict=True))
    height_se_functions = _build_se_functions_by_view(fit, views)

    influential_rows = {}
    bin_estimates = {}
    within_lines = {}
    if options.labeled_row_count:
        influential_rows = _find_influential_rows(fit, coordinates, axis_pairs, per_view_influence)
    if options.bins:
        has_only_bins = not options.points and not options.labeled_row_count
        for view in views[-1:] if is_progression and not has_only_bins else views:
            bin_estimates[view] = _compute_bin_estimates(fit, view, options.bins)
            if has_only_bins and len(x := bin_estimates[view][1]) > 1:
                # The lines then end at the outer bins.
                scatters[view] = replace(scatters[view], x_range=(x[0], x[-1]))
    if options.within:
        for view in views[:1] if is_progression else views:
            within_lines[view] = _compute_within_lines(fit, coordinates, view)
    return PlotData(
        coordinates.color_encoding,
        scatters,
        height_se_functions,
        influential_rows,
        bin_estimates,
        within_lines,
    )


def compute_line_heights(view: RegressionView, x: FloatArray) -> FloatArray:
    """Return the fitted value of `view` at each `x`: its line's height, or its level's mean."""
    if view.level_means is not None:
        return np.asarray(view.level_means[np.rint(x).astype(np.intp)])
    assert view.slope is not None
    return view.y.center + view.slope.slope * (x - view.x.center)


def compute_confidence_band(
    view: RegressionView,
    x_range: Bounds,
    compute_height_se: Callable[[FloatArray], FloatArray] | None,
) -> tuple[FloatArray, FloatArray, FloatArray] | None:
    """Return the x values, lower bounds and upper bounds of the band of `view` over `x_range`.

    Return None if the slope's confidence interval is not finite. If `compute_height_se` is None
    (through the origin, or with a weak instrument), the band shows only the slope's uncertainty:
    its edges are lines through the center whose slopes are the interval's bounds.
    """
    assert view.slope is not None
    if not np.isfinite(view.slope.ci).all():
        return None
    low, high = x_range
    if compute_height_se:
        x = np.linspace(low, high, _BAND_POINT_COUNT)
        margins = view.slope.critical_value * compute_height_se(x - view.x.center)
        lower_bounds, upper_bounds = compute_line_heights(view, x) + np.outer([-1, 1], margins)
    else:
        x = np.array([low, np.clip(view.x.center, low, high), high])
        lower_bounds, upper_bounds = np.sort(
            view.y.center + np.outer(view.slope.ci, x - view.x.center), axis=0
        )
    return x, lower_bounds, upper_bounds


def _build_se_functions_by_view(
    fit: FittedModel, views: Sequence[RegressionView]
) -> dict[RegressionView, Callable[[FloatArray], FloatArray]]:
    """Return, by view, a function that computes the standard error of the line's height.

    A view is omitted if its y axis is centered, its slope has no positive standard error or comes
    from an inverted test, or the height's standard error is unavailable.
    """
    regression_by_view = {
        view: (*view.regression, view.slope.estimator or fit.covariance_estimator)
        for view in views
        if view.y.includes_mean and view.slope and view.slope.se > 0
        if view.regression and not isinstance(view.slope, InvertedTestSlope)
    }
    se_functions = build_line_se_functions(fit, list(regression_by_view.values()))
    return {
        view: se_function
        for view, se_function in zip(regression_by_view, se_functions, strict=True)
        if se_function
    }


def _make_centered_xy_function(fit: FittedModel, view: RegressionView) -> BlockFunction:
    """Return a function that maps a block to the centered x and y of `view`, shape (2, rows)."""
    return make_coordinate_function(fit, [replace(axis, center=0.0) for axis in (view.x, view.y)])


def _compute_bin_estimates(fit: FittedModel, view: RegressionView, bin_count: int) -> FloatArray:
    """Return an array (3, bins) of each quantile bin's row count, mean of x and mean of y."""
    compute_xy, x_sd = _make_centered_xy_function(fit, view), fit.column_sds[view.x.column]
    centers = np.array([[0], [view.x.center], [view.y.center]])
    return np.asarray(compute_bin_means(fit.sample, compute_xy, x_sd, bin_count) + centers)


def _compute_within_lines(
    fit: FittedModel, coordinates: RowCoordinates, view: RegressionView
) -> dict[int, tuple[FloatArray, FloatArray]]:
    """Return, by color category, the endpoints (x, y) of the line fitted within that category.

    Categories with a constant x are omitted. Raise `PartialOutError` if that omits all of them.
    """
    encoding = coordinates.color_encoding
    assert isinstance(encoding, CategoricalEncoding)
    compute_xy, x_sd = _make_centered_xy_function(fit, view), fit.column_sds[view.x.column]
    endpoints_by_group = compute_group_lines(
        coordinates.sample, compute_xy, encoding.encode_block, len(encoding.category_names), x_sd
    )
    if not endpoints_by_group:
        raise PartialOutError(
            f"{encoding.column_name} has no level within which x varies, so there is no line "
            "to draw. Set color to another column, or omit within.",
            code="no_within_variation",
        )
    return {
        group_code: (x + view.x.center, y + view.y.center)
        for group_code, (x, y) in endpoints_by_group.items()
    }


def _find_influential_rows(
    fit: FittedModel,
    coordinates: RowCoordinates,
    axis_pairs: Mapping[RegressionView, list[int]],
    per_view_influence: bool,
) -> dict[RegressionView, InfluentialRows]:
    """Return, for each view, the rows whose removal changes a slope most.

    That slope is the view's if `per_view_influence`, and otherwise the slope of `fit`.
    """
    regressions = [view.regression for view in axis_pairs if per_view_influence and view.regression]
    influence_scorers = [
        make_influence_scorer(*regression)
        for regression in regressions or [(fit, fit.slope_direction)]
    ]
    row_count = coordinates.options.labeled_row_count
    compute_coordinates = coordinates.compute_coordinates

    def reduce_block(block: Block) -> tuple[TopK, ...]:
        point_coordinates = compute_coordinates(block)
        return tuple(
            TopK(row_count, compute_influence(block), block.row_indices, point_coordinates)
            for compute_influence in influence_scorers
        )

    rankings = fit.sample.reduce_blocks(reduce_block, "plot: influential rows")
    top_rows_by_ranking = [
        (ranking.payloads[1], coordinates.read_row_names(ranking.payloads[0]))
        for ranking in rankings
    ]
    return {
        view: InfluentialRows(
            point_coordinates[x_axis_index], point_coordinates[y_axis_index], row_names
        )
        for (view, (x_axis_index, y_axis_index)), (point_coordinates, row_names) in zip(
            axis_pairs.items(), cycle(top_rows_by_ranking)
        )
    }
