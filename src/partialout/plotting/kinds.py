"""The 2-D plots of a fit: one function for each kind, which arranges its marks and text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_binary_column
from partialout.estimation.iv_stages import fit_first_stage, fit_reduced_form
from partialout.exceptions import PartialOutError
from partialout.interpretation.conclusions import get_display_slopes
from partialout.interpretation.labels import (
    format_baseline_label,
    format_covariate_list,
    format_display_name,
    list_retained_covariates,
)
from partialout.interpretation.outcome_means import format_mean_axis_label
from partialout.interpretation.units import build_unit_formatter
from partialout.plotting.compute import views
from partialout.plotting.compute.plot_data import compute_plot_data
from partialout.plotting.compute.views import RegressionView
from partialout.plotting.options import PlotOptions
from partialout.plotting.plot_builder import PlotBuilder
from partialout.rendering.charts import (
    Annotation,
    Chart,
    Line,
    Mark,
    Points,
    build_segments,
    palette,
)
from partialout.rendering.charts.text import compute_labeled_ticks
from partialout.rendering.numbers import format_number, format_percent, typeset_minus_signs

_NO_CONTROLS_CAPTION = "There are no controls, so adjusting changes nothing."
_MAX_TITLE_CONTROLS_LENGTH = 30
_MIN_ROWS_FOR_AUTOMATIC_BINS = 400
_MIN_ROWS_PER_SHARE_BIN = 25


def _format_raw_label(fit: FittedModel) -> str:
    """Return the legend label of the baseline model's line."""
    return format_baseline_label(fit) if fit.base_covariates else "Raw (unadjusted)"


def _format_adjusted_label(fit: FittedModel) -> str:
    """Return the legend label of the full model's line, which lists the controls."""
    controls_text = format_covariate_list(fit)
    return f"Adjusted for {controls_text}" if controls_text else "Adjusted (no controls)"


def _format_baseline_description(fit: FittedModel) -> str:
    """Return a phrase that describes the points of the baseline scatter layer."""
    base_names = format_covariate_list(fit, fit.base_covariates)
    if base_names:
        return f"what is left after removing {base_names} alone"
    return "the rows before adjusting" if fit.instruments else "the data as given"


def _format_residual_caption(fit: FittedModel, subject: str, add_mean: bool) -> str:
    """Return caption sentences that name the controls that were partialled out.

    The first sentence starts with `subject`, unless there are no controls. Further sentences
    describe an instrumented x, or an x with more than two levels.
    """
    residual_text = _NO_CONTROLS_CAPTION
    if controls_text := format_covariate_list(fit):
        mean_clause = ", with the means added back" if add_mean else ""
        residual_text = (
            f"{subject} what is left of both variables after removing {controls_text}{mean_clause}."
        )
    if fit.instruments:
        residual_text += " Across is only the part of x that the instrument predicts."
    return residual_text + (" The other levels are held apart." if fit.x_term.levels[2:] else "")


def _build_view_marks(
    builder: PlotBuilder, view: RegressionView, *, show_sample_size: bool = True
) -> list[Mark]:
    """Return the scatter marks, fitted lines, band, slope annotation and bin means of `view`.

    If `show_sample_size` is True, an annotation of the sample size is included.
    """
    size_annotations = [builder.build_sample_size_annotation()] if show_sample_size else []
    line_marks = [*builder.build_line_with_band(view), *builder.build_within_lines(view)]
    return [
        *builder.build_scatter_marks(view),
        *line_marks,
        builder.build_slope_annotation(view),
        *size_annotations,
        *builder.build_bin_marks(view),
    ]


def build_overlay_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return a one-panel chart of the residualized points drawn over the faint raw points.

    Each set of points has its fitted line and band. Without controls the two sets coincide, so only
    one is drawn.
    """
    add_mean = options.add_mean is not False
    raw_view = views.make_raw_view(fit, add_mean)
    adjusted_view = views.make_adjusted_view(fit, add_mean)
    builder = PlotBuilder(
        fit,
        options,
        compute_plot_data(fit, options, [raw_view, adjusted_view], is_progression=True),
    )
    # If color encodes a column, the legend must distinguish the two scatter layers.
    baseline_name = "Base" if fit.base_covariates else "Raw"
    scatter_labels = (
        (None, None) if options.color is None else (f"{baseline_name} rows", "Adjusted rows")
    )
    if format_covariate_list(fit):
        marks = [
            *builder.build_scatter_marks(raw_view, faint=True, label=scatter_labels[0]),
            *builder.build_scatter_marks(adjusted_view, label=scatter_labels[1]),
            *builder.build_line_with_band(raw_view, _format_raw_label(fit)),
            *builder.build_line_with_band(adjusted_view, _format_adjusted_label(fit)),
            builder.build_slope_annotation(raw_view, f"{baseline_name} slope"),
            builder.build_slope_annotation(adjusted_view, "Adjusted slope"),
        ]
    else:  # The adjusted line covers the raw line, which is kept for its gid.
        hidden_raw_line = builder.build_line(raw_view)
        marks = [
            *builder.build_scatter_marks(adjusted_view),
            hidden_raw_line,
            *builder.build_line_with_band(adjusted_view),
            builder.build_slope_annotation(adjusted_view),
        ]
    marks += [
        *builder.build_within_lines(raw_view),
        builder.build_sample_size_annotation(),
        *builder.build_bin_marks(adjusted_view),
    ]
    caption = (
        _format_residual_caption(
            fit, f"Faint: {_format_baseline_description(fit)}. Strong:", add_mean
        )
        if options.points
        else ""
    )
    return builder.build_chart(
        [builder.build_panel([raw_view, adjusted_view], marks, is_overlay=True)], caption
    )


def build_residual_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return the added-variable plot: the residuals of y against the residuals of x."""
    add_mean = bool(options.add_mean)
    caption = _format_residual_caption(fit, "The axes show", add_mean)
    return _build_chart_per_view(fit, options, [views.make_adjusted_view(fit, add_mean)], caption)


def build_compare_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return the raw and the adjusted scatter plots in adjacent panels."""
    add_mean = bool(options.add_mean)
    panel_views = [
        views.make_raw_view(fit, add_mean or not fit.base_covariates),
        views.make_adjusted_view(fit, add_mean),
    ]
    builder = PlotBuilder(fit, options, compute_plot_data(fit, options, panel_views))
    titled_views = zip(
        panel_views, (_format_raw_label(fit), _format_adjusted_label(fit)), strict=True
    )
    panels = [
        builder.build_panel([view], _build_view_marks(builder, view), title)
        for view, title in titled_views
    ]
    scale_text = "share their scales" if options.equal_scales else "have their own scales"
    caption = _format_residual_caption(fit, "The second panel shows", add_mean)
    return builder.build_chart(panels, f"{caption} The panels {scale_text}.")


def build_stages_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return a chart whose five panels show the steps from the raw data to the residuals.

    The panels show the raw data with its line, the full model's line over that data, x
    residualized, y residualized as well, and the line through the residuals.
    """
    add_mean = options.add_mean is not False
    raw_view = views.make_raw_view(fit, add_mean)
    adjusted_view = views.make_adjusted_view(fit, add_mean)
    intermediate_view = RegressionView(adjusted_view.x, raw_view.y, "adjusted")
    builder = PlotBuilder(
        fit,
        options,
        compute_plot_data(
            fit, options, [raw_view, intermediate_view, adjusted_view], is_progression=True
        ),
    )
    x_name, y_name = (format_display_name(fit, term) for term in (fit.x_term, fit.y_term))
    added_covariates = [
        covariate
        for covariate in list_retained_covariates(fit)
        if covariate not in fit.base_covariates
    ]
    controls_text = format_covariate_list(fit, added_covariates) or "nothing"
    if len(controls_text) > _MAX_TITLE_CONTROLS_LENGTH:
        controls_text = "the other controls" if fit.base_covariates else "the controls"

    def build_previous_step_marks(view: RegressionView) -> list[Mark]:
        return (
            []
            if options.color is not None
            else builder.build_scatter_marks(view, faint=True, color=palette.GRAY)
        )

    model_line = builder.build_line(
        adjusted_view, "Full model, controls at their means", range_view=raw_view
    )
    model_line = replace(model_line, color=palette.SKY, width=2.4)
    # The last panel draws the model's line wide and pale, so that both lines are visible.
    wide_model_line = replace(model_line, width=4.5, gid="model")
    residual_line = replace(
        builder.build_line(adjusted_view, "Line through the residuals"),
        color=palette.TEXT_COLOR,
        width=1.4,
    )
    raw_line_marks = [
        *builder.build_line_with_band(raw_view, _format_raw_label(fit)),
        *builder.build_within_lines(raw_view),
        builder.build_slope_annotation(raw_view),
        builder.build_sample_size_annotation(),
    ]
    comparison_marks = [
        builder.build_line(raw_view),
        *builder.build_band(adjusted_view, raw_view),
        model_line,
        builder.build_slope_annotation(adjusted_view),
    ]
    final_marks = [
        *builder.build_band(adjusted_view),
        wide_model_line,
        residual_line,
        builder.build_slope_annotation(adjusted_view),
        *builder.build_bin_marks(adjusted_view),
    ]
    raw_points = builder.build_scatter_marks(raw_view)
    residual_points = builder.build_scatter_marks(adjusted_view)
    intermediate_points = builder.build_scatter_marks(intermediate_view, color=palette.GREEN)
    # Each step is (title, views that determine the axes, marks).
    steps: list[tuple[str, list[RegressionView], list[Mark]]] = [
        (
            f"The {'base' if fit.base_covariates else 'raw data'}, and its line",
            [raw_view],
            [*raw_points, *raw_line_marks],
        ),
        ("The full model’s line, laid over it", [raw_view], [*raw_points, *comparison_marks]),
        (
            f"Remove {controls_text} from {x_name}",
            [raw_view, intermediate_view],
            [*build_previous_step_marks(raw_view), *intermediate_points],
        ),
        (
            f"Remove {controls_text} from {y_name}",
            [intermediate_view, adjusted_view],
            [*build_previous_step_marks(intermediate_view), *residual_points],
        ),
        ("The two lines coincide", [raw_view, adjusted_view], [*residual_points, *final_marks]),
    ]
    panels = [
        builder.build_panel(step_views, marks, f"{step_number}. {title}")
        for step_number, (title, step_views, marks) in enumerate(steps, 1)
    ]
    shows_previous_step = options.points and options.color is None
    caption = _format_residual_caption(fit, "The last two panels show", add_mean)
    caption += " Grey shows where the rows were a step before." if shows_previous_step else ""
    return builder.build_chart(panels, caption, equal_scales=True)


def build_removal_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return panels of the two auxiliary regressions, of x and of y on the controls.

    Raise `PartialOutError` if the model has no controls.
    """
    if not views.has_other_regressors(fit):
        raise PartialOutError(
            "kind='removal' requires controls, and this model has none. Add a control, or omit "
            "kind.",
            code="no_controls",
        )
    removal_views, regression = views.make_removal_views(fit), fit.regression
    builder, panels = PlotBuilder(fit, options, compute_plot_data(fit, options, removal_views)), []
    controls_text = format_covariate_list(fit) or "the other levels"
    short_controls_text = (
        controls_text if len(controls_text) <= _MAX_TITLE_CONTROLS_LENGTH else "the controls"
    )
    for view, residual_ss in zip(
        removal_views, (regression.x_residual_ss, regression.y_residual_ss), strict=True
    ):
        variable_name = format_display_name(fit, view.y.column)
        total_ss = fit.column_sds[view.y.column] ** 2 * fit.total_weight
        annotation_lines = (
            [f"{format_percent(min(residual_ss / total_ss, 1))} of the variance is left"]
            if total_ss
            else []
        )
        if view.slope is not None and view.x.transform == "data":
            annotation_lines.insert(
                0, f"Slope {typeset_minus_signs(format_number(view.slope.slope, 3))}"
            )
        marks = [
            *builder.build_residual_segments(view),
            *builder.build_scatter_marks(view),
            _build_control_fit_mark(builder, view, short_controls_text),
        ]
        panels.append(
            builder.build_panel(
                [view],
                [*marks, Annotation(annotation_lines)],
                f"Remove {short_controls_text} from {variable_name}",
            )
        )
    caption = (
        "A row’s residual is its height above or below the line: what is left after removing "
        f"{controls_text}. The slope of the second panel’s residuals on the first’s is the "
        f"adjusted slope, {typeset_minus_signs(format_number(fit.slope, 3))}."
    )
    return builder.build_chart(panels, caption)


def _build_control_fit_mark(builder: PlotBuilder, view: RegressionView, controls_text: str) -> Mark:
    """Return a mark that shows the values that the controls predict in `view`.

    It is a straight line or, if the x axis shows category levels, a horizontal segment at each
    level's mean. `controls_text` names the controls in the legend.
    """
    if view.level_means is None:
        line = builder.build_line(view, f"Fit on {controls_text}")
        return replace(line, color=palette.TEXT_COLOR, dash="solid", gid="removed")
    left_ends, right_ends = (
        np.arange(len(view.level_means)) + np.array([[-0.55], [0.55]]) * views.JITTER_WIDTH
    )
    endpoints = (left_ends, view.level_means, right_ends, view.level_means)
    label = f"Mean for each {controls_text}"
    return build_segments(
        *endpoints, color=palette.TEXT_COLOR, width=1.8, label=label, gid="removed"
    )


def build_instrument_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return a chart of the first stage, the reduced form, and y against the instrumented x.

    If the sample has at least `_MIN_ROWS_FOR_AUTOMATIC_BINS` rows, bin means are drawn instead of
    points, unless `options` requests colors, row labels or a bin count.
    """
    assert fit.instrument_strength is not None
    add_mean = bool(options.add_mean)
    first_stage = fit_first_stage(fit)
    reduced_form = fit_reduced_form(fit)
    panel_views = [
        views.make_slope_view(first_stage, first_stage.adjusted_slope, "first-stage", add_mean),
        views.make_slope_view(reduced_form, reduced_form.adjusted_slope, "reduced-form", add_mean),
        views.make_adjusted_view(fit, add_mean),
    ]
    has_row_options = options.color is not None or options.labeled_row_count or options.bins
    if fit.sample.row_count >= _MIN_ROWS_FOR_AUTOMATIC_BINS and not has_row_options:
        # An instrument explains little of x, so on the scale of all rows its slope would look flat.
        options = replace(options, bins=10 if fit.sample.row_count < 20_000 else 20, points=False)
    builder = PlotBuilder(fit, options, compute_plot_data(fit, options, panel_views))
    titles = ("1. First stage", "2. Reduced form", "3. Instrumented slope")
    marks_by_panel = [
        _build_view_marks(builder, view, show_sample_size=view is panel_views[2])
        for view in panel_views
    ]
    has_multiple_instruments = fit.instrument_strength.instrument_count > 1
    strength_text = (
        f"{'Effective F' if has_multiple_instruments else 'F'} = "
        f"{format_number(fit.instrument_strength.first_stage_f, 3)}"
    )
    marks_by_panel[0].append(Annotation([strength_text]))
    panels = list(
        map(
            builder.build_panel,
            ([view] for view in panel_views),
            marks_by_panel,
            titles,
            strict=False,
        )
    )
    if has_multiple_instruments:
        instrument_name = format_display_name(fit, first_stage.x_index)
        caption = (
            f"The first two panels show {instrument_name}, with the other instruments held fixed. "
            "The third pools them all."
        )
    else:
        numerator, denominator, ratio = (
            typeset_minus_signs(format_number(model.slope, 3))
            for model in (reduced_form, first_stage, fit)
        )
        caption = (
            f"The third slope is the second over the first: {numerator} / {denominator} = {ratio}."
        )
    if controls_text := format_covariate_list(fit):
        caption += f" Every axis is adjusted for {controls_text}."
    return builder.build_chart(panels, caption)


def build_shares_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return a chart of the raw and adjusted means of a binary outcome in quantile bins of x.

    Each mean estimates the share of rows whose outcome is 1. Without controls, only one series is
    drawn. Raise `PartialOutError` if the outcome is not binary.
    """
    if not is_binary_column(fit, fit.y_index):
        raise PartialOutError(
            "kind='shares' requires a binary outcome. Omit kind.",
            code="binary_outcome_required",
        )
    raw_view, adjusted_view = views.make_raw_view(fit), views.make_adjusted_view(fit, True)
    bin_count = options.bins or min(
        max(fit.sample.observation_count // _MIN_ROWS_PER_SHARE_BIN, 3), 10
    )
    options = replace(options, bins=bin_count, points=False)
    builder = PlotBuilder(fit, options, compute_plot_data(fit, options, [raw_view, adjusted_view]))
    unit_formatter, (raw_slope, adjusted_slope) = build_unit_formatter(fit), get_display_slopes(fit)
    line_series = [
        (
            adjusted_view,
            _format_adjusted_label(fit),
            "Adjusted" if fit.has_adjustment else "Slope",
            adjusted_slope,
        )
    ]
    # Without controls, the adjusted line covers the raw line, which is kept for its gid.
    marks: list[Mark] = [builder.build_line(raw_view)]
    if fit.has_adjustment:
        line_series = [
            (raw_view, _format_raw_label(fit), "Base" if fit.base_covariates else "Raw", raw_slope),
            *line_series,
        ]
        marks = []
    for view, label, slope_name, slope in line_series:
        bin_markers, color = builder.build_bin_marks(view)[0], builder.get_line_color(view)
        assert isinstance(bin_markers, Points)
        bin_markers = replace(
            bin_markers, color=color, label=None, marker="ring" if view is raw_view else "circle"
        )
        slope_annotation = Annotation(
            [f"{slope_name}: {typeset_minus_signs(unit_formatter.format_signed_with_unit(slope))}"],
            [color],
        )
        marks += [*builder.build_line_with_band(view, label), bin_markers, slope_annotation]
    marks += [Annotation([unit_formatter.comparison]), builder.build_sample_size_annotation()]
    percentages = 100 * np.concatenate(
        [mark.y for mark in marks if isinstance(mark, Points | Line)]
    )
    ticks = compute_labeled_ticks(
        (max(percentages.min(), 0), min(percentages.max(), 100)), 7, is_date=False
    )
    panel = replace(
        builder.build_panel([raw_view, adjusted_view], marks, is_overlay=True),
        y_label=format_mean_axis_label(fit) if options.y_label is None else options.y_label,
        y_ticks=[(percentage / 100, tick_label) for percentage, tick_label in ticks],
    )
    caption = f"Each dot is the share among rows of similar {format_display_name(fit, fit.x_term)}."
    if fit.has_adjustment:
        caption += (
            f" Rings: {_format_baseline_description(fit)}. "
            f"{_format_residual_caption(fit, 'Solid dots:', True)}"
        )
    return builder.build_chart([panel], caption)


def _build_chart_per_view(
    fit: FittedModel, options: PlotOptions, panel_views: Sequence[RegressionView], caption: str
) -> Chart:
    """Return a chart with one panel for each of `panel_views`, and `caption` below."""
    builder = PlotBuilder(
        fit, options, compute_plot_data(fit, options, panel_views, per_view_influence=True)
    )
    panels = [
        builder.build_panel(
            [view], _build_view_marks(builder, view, show_sample_size=view is panel_views[0])
        )
        for view in panel_views
    ]
    return builder.build_chart(panels, caption)


def build_marginal_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return one panel per predictor, with the simple regression of y on that predictor."""
    caption = "Each line is a simple regression, with nothing held fixed."
    return _build_chart_per_view(
        fit, options, views.make_marginal_views(fit, options.terms), caption
    )


def build_grid_chart(fit: FittedModel, options: PlotOptions) -> Chart:
    """Return one added-variable plot per regressor, in a grid of panels."""
    panel_views = views.make_added_variable_views(fit, options.terms, bool(options.add_mean))
    others_text = "all the other regressors" + (
        " and the effects" if fit.sample.absorbed_effects else ""
    )
    caption = (
        f"Each panel shows what is left of both variables after removing {others_text}, "
        "so its slope is the full model’s coefficient."
    )
    return _build_chart_per_view(
        fit,
        options,
        panel_views,
        caption if views.has_other_regressors(fit) else _NO_CONTROLS_CAPTION,
    )
