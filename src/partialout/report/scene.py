"""The animated plot from the raw to the adjusted slope, serialized for the page's scripts.

A stage is one combination of the covariate toggles. Coordinates are relative to the means, in units
of the first stage's x and y ranges.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_binary_column
from partialout.estimation.solution import ModelSolution
from partialout.execution.blocks import FloatArray
from partialout.interpretation.conclusions import get_display_slopes
from partialout.interpretation.labels import (
    format_axis_label,
    format_covariate_list,
    format_display_name,
    format_level_names,
    get_contrast_names,
    get_slope_noun,
)
from partialout.interpretation.subset import format_subset, format_subset_note
from partialout.interpretation.units import build_unit_formatter
from partialout.rendering.charts import (
    CategoricalColorScale,
    Chart,
    Line,
    Mark,
    Panel,
    Points,
    palette,
    styling,
    text,
)
from partialout.rendering.documents import escape_control_characters
from partialout.rendering.numbers import format_number, format_percent, typeset_minus_signs
from partialout.report import stages
from partialout.report.contents import (
    AnimatedPlot,
    RenderedChart,
    format_adjusted_slope_name,
    format_baseline_slope_name,
)
from partialout.report.row_sampling import SampledRows
from partialout.sample import DesignTerm
from partialout.text_formatting import format_list, join_sentences

# Points are stored as integers, with this many steps across a stage's axis range.
_QUANTIZATION_STEP_COUNT = 2_000
_AXIS_MARGIN_FRACTION = 0.05
# An axis keeps the first stage's limits unless the points exceed them or span less than this
# fraction of them.
_MIN_FIXED_AXIS_FRACTION = 0.6
_ELLIPSE_VERTEX_COUNT = 90
_ELLIPSE_STANDARD_DEVIATIONS = 2.0
_MAX_LABEL_LENGTH = 120
# Rounded because an aggregate page must not store more digits than it displays.
_COORDINATE_DECIMALS = 4


@dataclass(frozen=True)
class _Stage:
    """The plot for one on/off combination of the covariate toggles.

    `solution` is the submodel with those covariates. `points`, shape (2, points), holds the
    centered x and y coordinates of the sampled rows, or of the vertices of a covariance ellipse.
    """

    solution: ModelSolution
    points: FloatArray
    title: str
    slope_label: str

    @property
    def is_residualized(self) -> bool:
        """Whether `points` are residuals or instrument predictions, not the observed values."""
        solution = self.solution
        return bool(solution.covariates or solution.instruments or solution.x_term.levels[2:])

    @property
    def line_endpoints(self) -> FloatArray:
        """The x and y coordinates of the fitted line's two endpoints, shape (2, 2)."""
        x_endpoints = np.array([self.points[0].min(), self.points[0].max()])
        return np.array([x_endpoints, self.solution.slope * x_endpoints])


def build_animated_plot(
    fit: FittedModel, toggles: Sequence[stages.CovariateToggle], sampled_rows: SampledRows | None
) -> AnimatedPlot:
    """Return the animated plot of `fit`, with one stage for each combination of `toggles`.

    If `sampled_rows` is None, a covariance ellipse replaces the points.
    """
    solutions = stages.solve_toggle_combinations(fit, toggles)
    plot_stages = [
        _build_stage(fit, stage_index, solution, sampled_rows)
        for stage_index, solution in enumerate(solutions)
    ]
    axis_units = np.ptp(plot_stages[0].points, axis=1)
    axis_units[axis_units == 0] = 1.0
    initial_limits = _compute_axis_limits(plot_stages[0].points / axis_units[:, None])
    script_data = {
        "steps": _QUANTIZATION_STEP_COUNT,
        "stages": [
            _serialize_stage(fit, stage, axis_units, initial_limits) for stage in plot_stages
        ],
        "rows": None if sampled_rows is None else _serialize_rows(fit, sampled_rows),
        "legend": _serialize_legend(sampled_rows.color_categories)
        if sampled_rows and sampled_rows.color_categories
        else None,
    }
    chart = replace(
        _build_static_chart(fit, plot_stages, sampled_rows),
        caption=_format_caption(fit, sampled_rows, plot_stages[-1]),
    )
    toggle_labels = [
        format_list((format_covariate_list(fit, [covariate]) for covariate in toggle), 40)
        for toggle in toggles
    ]
    return AnimatedPlot(
        plot_stages[-1].title,
        toggle_labels,
        RenderedChart.from_chart(chart, has_slide=False),
        script_data,
    )


def _build_stage(
    fit: FittedModel, stage_index: int, solution: ModelSolution, sampled_rows: SampledRows | None
) -> _Stage:
    """Return the stage that plots the submodel `solution` of `fit`, with its title and slope label.

    Its points are the residuals of `sampled_rows` or, if that is None, the vertices of a covariance
    ellipse. A `stage_index` of 0 labels the slope as the baseline, unless `solution` is `fit`
    itself.
    """
    points = (
        _compute_covariance_ellipse(solution)
        if sampled_rows is None
        else solution.build_residual_function()(sampled_rows.block)
    )
    raw_slope, adjusted_slope = get_display_slopes(fit)
    # The line's label is the coefficient, so it must not share its name with a rescaled value.
    slope_noun = "slope" if build_unit_formatter(fit).is_rescaled else get_slope_noun(fit)
    if solution is fit:
        slope_name, slope = format_adjusted_slope_name(fit, slope_noun), adjusted_slope
    elif stage_index:
        slope_name, slope = slope_noun.title(), solution.slope
    else:
        slope_name, slope = format_baseline_slope_name(fit, slope_noun), raw_slope
    covariate_list = format_covariate_list(fit, solution.covariates)
    title = f"Adjusted for {covariate_list}" if covariate_list else "Raw, with nothing held fixed"
    return _Stage(
        solution,
        points,
        escape_control_characters(title),
        escape_control_characters(f"{slope_name} {typeset_minus_signs(format_number(slope))}"),
    )


def _compute_covariance_ellipse(solution: ModelSolution) -> FloatArray:
    """Return the vertices of the covariance ellipse of the x and y residuals of `solution`.

    The result has shape (2, vertices). The ellipse is centered on the origin, at a radius of
    `_ELLIPSE_STANDARD_DEVIATIONS` standard deviations.
    """
    regression = solution.regression
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    error_ss = max(regression.y_residual_ss - regression.slope**2 * regression.x_residual_ss, 0.0)
    standard_deviations = np.sqrt(
        np.array([regression.x_residual_ss, error_ss]) / solution.total_weight
    )
    x, y_offsets = (
        _ELLIPSE_STANDARD_DEVIATIONS
        * standard_deviations[:, None]
        * np.array([np.cos(angles), np.sin(angles)])
    )
    return np.array([x, regression.slope * x + y_offsets])


def _compute_axis_limits(points: FloatArray) -> FloatArray:
    """Return [[x min, x max], [y min, y max]] for `points`, shape (2, points), with a margin."""
    low, high = points.min(axis=1), points.max(axis=1)
    margin = _AXIS_MARGIN_FRACTION * np.where(high > low, high - low, 1.0)
    return np.column_stack([low - margin, high + margin])


def _serialize_stage(
    fit: FittedModel, stage: _Stage, axis_units: FloatArray, initial_limits: FloatArray
) -> dict[str, Any]:
    """Return the limits, points, fitted line, axes and labels of `stage` as JSON-compatible data.

    The limits and the line are divided by `axis_units`, and the points are quantized to integer
    steps between the limits. `initial_limits`, shape (2, 2), are the first stage's limits. An axis
    keeps them if they contain all its points and its own limits would span more than
    `_MIN_FIXED_AXIS_FRACTION` of them.
    """
    points = stage.points / axis_units[:, None]
    axis_limits = _compute_axis_limits(points)
    is_inside = (points.min(axis=1) >= initial_limits[:, 0]) & (
        points.max(axis=1) <= initial_limits[:, 1]
    )
    is_fixed = is_inside & (
        np.ptp(axis_limits, axis=1) > _MIN_FIXED_AXIS_FRACTION * np.ptp(initial_limits, axis=1)
    )
    axis_limits[is_fixed] = initial_limits[is_fixed]
    decimal_places = _COORDINATE_DECIMALS - min(int(np.log10(np.ptp(axis_limits, axis=1).min())), 0)
    quantized_points = (
        (points - axis_limits[:, :1])
        / np.ptp(axis_limits, axis=1)[:, None]
        * _QUANTIZATION_STEP_COUNT
    )
    residual_share = format_percent(
        min(stage.solution.regression.x_residual_ss / fit.raw_x_residual_ss, 1.0)
    )
    variation_text = (
        f"{residual_share} of the variation in {format_display_name(fit, fit.x_term)} is left"
    )
    return {
        "frame": axis_limits.ravel().round(decimal_places).tolist(),
        "points": np.rint(quantized_points).astype(int).tolist(),
        "line": (stage.line_endpoints.T / axis_units).ravel().round(decimal_places).tolist(),
        "axes": [
            _serialize_axis(
                fit,
                stage,
                axis_index,
                axis_limits[axis_index],
                axis_units[axis_index],
                decimal_places,
            )
            for axis_index in (0, 1)
        ],
        "slope": stage.slope_label,
        "title": stage.title,
        "moved": stage.is_residualized,
        "left": "" if fit.instruments else escape_control_characters(variation_text),
    }


def _get_axis_terms(fit: FittedModel) -> list[tuple[DesignTerm, int]]:
    """Return the (term, column index) of the x axis, then that of the y axis."""
    return [(fit.x_term, fit.x_index), (fit.y_term, fit.y_index)]


def _get_binary_level_names(fit: FittedModel, term: DesignTerm) -> Sequence[str]:
    """Return the labels for the values 0 and 1 on the axis of `term`.

    They are the two contrasted levels of x, the levels of another categorical term, or the two
    values of a boolean term, or of a 0/1 term that has level labels. Return () for any other term.
    """
    if term is fit.x_term and fit.contrast:
        return get_contrast_names(fit)[::-1]
    if term.levels:
        return format_level_names(fit, term, term.levels)
    if term.kind == "boolean":
        return format_level_names(fit, term, ("False", "True"))
    level_names = format_level_names(fit, term, ("0", "1"))
    is_labeled = level_names != ["0", "1"] and is_binary_column(fit, term.columns[0])
    return level_names if is_labeled else ()


def _format_axis_label(fit: FittedModel, stage: _Stage, axis_index: int) -> str:
    """Return the label of the x axis (`axis_index` 0) or the y axis (1) in `stage`."""
    term, _ = _get_axis_terms(fit)[axis_index]
    axis_label = format_axis_label(fit, term)
    if len(term.levels) > 2:
        axis_label += " ({} on the left, {} on the right)".format(
            *_get_binary_level_names(fit, term)
        )
    elif stage.is_residualized and (level_names := _get_binary_level_names(fit, term)):
        axis_label += f" (0 is {level_names[0]}, 1 is {level_names[1]})"
    if fit.instruments and axis_index == 0:
        return escape_control_characters(f"{axis_label}, as the instruments predict it")
    return escape_control_characters(axis_label + ", adjusted" * bool(stage.solution.covariates))


def _serialize_axis(
    fit: FittedModel,
    stage: _Stage,
    axis_index: int,
    axis_limits: FloatArray,
    axis_unit: float,
    decimal_places: int,
) -> dict[str, Any]:
    """Return the label and the ticks of one axis, with positions rounded to `decimal_places`.

    `axis_limits` and the positions are relative to the column's mean, in multiples of `axis_unit`.
    """
    term, column = _get_axis_terms(fit)[axis_index]
    column_mean, is_date = float(fit.column_means[column]), term.kind == "date"
    labeled_ticks = text.compute_labeled_ticks(
        tuple(column_mean + axis_limits * axis_unit), 4 if is_date else 7, is_date
    )
    if not stage.is_residualized and (level_names := _get_binary_level_names(fit, term)):
        labeled_ticks = list(zip((0.0, 1.0), level_names, strict=True))
    ticks = [
        [
            round((tick_value - column_mean) / axis_unit, decimal_places),
            escape_control_characters(tick_label),
        ]
        for tick_value, tick_label in labeled_ticks
    ]
    return {"label": _format_axis_label(fit, stage, axis_index), "ticks": ticks}


def _build_static_chart(
    fit: FittedModel, plot_stages: Sequence[_Stage], sampled_rows: SampledRows | None
) -> Chart:
    """Return a static chart of the last of `plot_stages`.

    If there are several stages, the baseline's line is added, dashed. If `sampled_rows` is None,
    the covariance ellipse replaces the points.
    """
    last_stage, xy_means = plot_stages[-1], fit.column_means[[fit.x_index, fit.y_index], None]
    x, y = last_stage.points + xy_means
    marks: list[Mark] = [
        Line(np.r_[x, x[0]], np.r_[y, y[0]], color=palette.ADJUSTED_COLOR, width=0.8)
        if sampled_rows is None
        else Points(
            x, y, weights=sampled_rows.block.weights, color_scale=sampled_rows.color_categories
        )
    ]
    if len(plot_stages) > 1:
        x, y = plot_stages[0].line_endpoints + xy_means
        marks.append(
            Line(x, y, color=palette.RAW_COLOR, dash="dashed", label=plot_stages[0].slope_label)
        )
    x, y = last_stage.line_endpoints + xy_means
    marks.append(Line(x, y, label=last_stage.slope_label))
    axis_labels = (_format_axis_label(fit, last_stage, axis_index) for axis_index in (0, 1))
    is_date_axis = (fit.x_term.kind == "date", fit.y_term.kind == "date")
    return Chart([Panel(marks, *axis_labels, is_date_axis=is_date_axis)])


def _serialize_legend(color_scale: CategoricalColorScale) -> dict[str, Any]:
    """Return the title, labels and colors of the legend for `color_scale` as JSON-compatible data.

    Points with a negative category code, if there are any, belong to the last entry.
    """
    legend_entries = styling.build_category_entries(color_scale)
    names = [escape_control_characters(str(entry.label)) for entry in legend_entries]
    colors = [entry.color for entry in legend_entries]
    return {
        "title": escape_control_characters(color_scale.title),
        "names": names,
        "colours": colors,
    }


def _serialize_rows(fit: FittedModel, sampled_rows: SampledRows) -> dict[str, Any]:
    """Return the tooltip and style data of `sampled_rows` as a JSON-compatible dict.

    It holds the x and y axis labels and, for each row, its label, formatted observed values, color
    code and relative radius. "codes" is None without color categories, and "sizes" is None without
    weights.
    """
    row_weights, color_scale = sampled_rows.block.weights, sampled_rows.color_categories
    return {
        "names": [
            escape_control_characters(name[:_MAX_LABEL_LENGTH]) for name in sampled_rows.row_labels
        ],
        "columns": [
            escape_control_characters(format_axis_label(fit, term))
            for term, _ in _get_axis_terms(fit)
        ],
        "values": [
            _format_row_values(fit, sampled_rows, *axis_term) for axis_term in _get_axis_terms(fit)
        ],
        "codes": None if color_scale is None else np.maximum(color_scale.codes, -1).tolist(),
        "sizes": None
        if row_weights is None
        else _compute_point_radii(row_weights).round(2).tolist(),
    }


def _compute_point_radii(weights: FloatArray) -> FloatArray:
    """Return each point's relative radius, which is proportional to the square root of its weight.

    The radii are scaled so that none exceeds 5, and those below 0.5 are raised to 0.5.
    """
    areas: FloatArray = weights / max(weights.mean(), weights.max() / 25)
    return np.maximum(np.sqrt(areas), 0.5)


def _format_row_values(
    fit: FittedModel, sampled_rows: SampledRows, term: DesignTerm, column: int
) -> list[str]:
    """Format the observed values of `term`, whose column index is `column`, for the tooltips."""
    observed_values = sampled_rows.block.values[column] + fit.sample.shift[column]
    if level_names := format_level_names(fit, term, term.levels) or _get_binary_level_names(
        fit, term
    ):
        level_codes = fit.sample.make_level_decoder(term.columns)(sampled_rows.block)
        return [
            escape_control_characters(level_names[code][:_MAX_LABEL_LENGTH])
            for code in level_codes.tolist()
        ]
    if term.kind == "date":
        return [str(day) for day in np.floor(observed_values).astype("datetime64[D]")]
    # Values below 10,000 get no thousands separator, because they may be years.
    return [
        format_number(value, 6) if abs(value) >= 1e4 else f"{value:.6g}"
        for value in observed_values.tolist()
    ]


def _format_caption(fit: FittedModel, sampled_rows: SampledRows | None, last_stage: _Stage) -> str:
    """Return the caption, which explains the points, their sizes and the adjusted values."""
    row_count, spec = fit.sample.row_count, fit.sample.spec
    if sampled_rows is None:
        sentences = [
            "The outline stands in for the rows, at two standard deviations from the means."
        ]
    elif len(sampled_rows.block) < row_count:
        sentences = [
            f"The points are a random {len(sampled_rows.block):,} rows; the lines use all "
            f"{row_count:,}."
        ]
        sentences += [
            "Small groups have more than their share of the points."
        ] * sampled_rows.is_oversampled
    else:
        sentences = [f"Each point is one of the {len(sampled_rows.block):,} rows."]
    if sampled_rows is not None and (
        weight_columns := list(filter(None, [spec.count_column, spec.weight_column]))
    ):
        weight_names = (format_display_name(fit, name) for name in weight_columns)
        sentences.append(f"A point's size shows {' times '.join(weight_names)}.")
    if len(fit.x_term.levels) > 2:
        other_names = [
            name
            for name in format_level_names(fit, fit.x_term, fit.x_term.levels)
            if name not in get_contrast_names(fit)
        ]
        # An aggregate page must not name a level, which may be rare.
        other_text = "the other levels" if sampled_rows is None else format_list(other_names)
        sentences.append(f"The rows of {other_text} lie in the middle, moved to the overall mean.")
    if last_stage.solution.covariates:
        sentences.append(
            "An adjusted value is the value less what the controls predict, plus the mean."
        )
    return join_sentences(format_subset_note(format_subset(fit)), *sentences)
