"""The charts of several specifications: a coefficient plot, or a specification curve."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from partialout.diagnostics.plot_helpers import build_confidence_set_marks
from partialout.diagnostics.specifications.compute import SpecificationSet
from partialout.diagnostics.specifications.formatting import (
    format_covariance_note,
    format_estimand,
    format_interval_name,
)
from partialout.diagnostics.specifications.journal_table import TableStyle
from partialout.estimation.slope import Slope
from partialout.interpretation.units import format_confidence_set
from partialout.rendering import charts
from partialout.rendering.charts import Chart, EstimateSeries, Panel, Points, ReferenceLine, palette
from partialout.rendering.numbers import typeset_minus_signs

_MAX_GRID_COVARIATES = 16
_INTERVAL_COLOR = "#c9d3dc"


def build_coefficient_chart(
    specifications: SpecificationSet, style: TableStyle, inclusions: Mapping[str, list[bool]]
) -> Chart:
    """Return a coefficient plot with one labeled row for each model in `specifications`.

    `inclusions` maps each covariate's label to its inclusion mask over the models.
    """
    if specifications.selection_method == "compared":
        return _build_comparison_chart(specifications, style)
    row_labels = [model.name for model in specifications.models]
    if specifications.selection_method == "nested" and len(inclusions) == len(row_labels) - 1:
        names_in_entry_order = sorted(inclusions, key=lambda name: -sum(inclusions[name]))
        row_labels[1:] = [f"+ {name}" for name in names_in_entry_order]
    x_label = _format_axis_label(specifications, style)
    panel = build_coefficient_panel(row_labels, specifications.estimates, x_label, style)
    return Chart([panel], caption=_format_caption(specifications))


def _build_comparison_chart(specifications: SpecificationSet, style: TableStyle) -> Chart:
    """Return the coefficient plot of `compare`, with a panel for each set of units.

    If the fits' filters or contrasts differ, each row's label has its own.
    """
    has_different_filters = len(set(map(style.format_filter, specifications.fits))) > 1
    panels = []
    for models in specifications.unit_groups:
        fit, has_different_contrasts = (
            models[0].fit,
            len({model.fit.contrast for model in models}) > 1,
        )
        row_labels = [
            "\n".join(
                filter(
                    None,
                    [
                        model.name,
                        style.format_x_label(model.fit) * has_different_contrasts,
                        style.format_filter(model.fit) * has_different_filters,
                    ],
                )
            )
            for model in models
        ]
        x_label = (
            f"Gap in {style.format_y_label(fit)}"
            if has_different_contrasts
            else _format_axis_label(SpecificationSet(models, "compared"), style)
        )
        slopes = [model.slope for model in models]
        panels.append(build_coefficient_panel(row_labels, slopes, x_label, style))
    caption = _format_caption(specifications)
    caption += " Each panel has its own units and scale." * (len(panels) > 1)
    return Chart(panels, caption=caption, column_count=1)


def build_coefficient_panel(
    names: Sequence[str],
    estimates: Sequence[Slope],
    x_label: str,
    style: TableStyle,
    *reference_lines: ReferenceLine,
) -> Panel:
    """Return a forest plot of `estimates` and their confidence sets, with a row for each name.

    `reference_lines` are drawn behind the other marks.
    """
    format_value = style.make_number_formatter(estimates)
    value_labels = [
        typeset_minus_signs(
            f"{format_value(estimate.slope)} {format_confidence_set(estimate, format_value)}"
        )
        for estimate in estimates
    ]
    series = EstimateSeries(
        [estimate.slope for estimate in estimates], value_labels=value_labels, gid="slopes"
    )
    panel = charts.build_forest_panel(names, [series], x_label)
    interval_marks = build_confidence_set_marks(
        enumerate(estimates), horizontal=True, gid="slopes-intervals"
    )
    return replace(panel, marks=[*reference_lines, interval_marks, *panel.marks])


def build_specification_curve(
    specifications: SpecificationSet,
    style: TableStyle,
    inclusions: Mapping[str, list[bool]],
    ranked_covariates: Sequence[str],
) -> Chart:
    """Return a chart of the sorted slopes, above a grid of the covariates that each model has.

    The grid shows the first `_MAX_GRID_COVARIATES` of `ranked_covariates` or, if that is empty, of
    `inclusions`. Without covariates, the grid is omitted.
    """
    curve_panel = _build_curve_panel(specifications, _format_axis_label(specifications, style))
    caption = _format_caption(specifications)
    covariate_names = list(ranked_covariates or inclusions)[:_MAX_GRID_COVARIATES]
    x_label = "Specifications, from the lowest slope to the highest"
    if not covariate_names:
        return Chart([replace(curve_panel, x_label=x_label)], caption=caption)
    model_order = np.argsort(specifications.slopes, kind="stable")
    inclusion_grid = np.array([inclusions[name] for name in covariate_names])[:, model_order]
    caption += " Ticks mark what each specification holds fixed"
    caption += (
        "."
        if len(covariate_names) == len(inclusions)
        else f" ({len(covariate_names)} of the covariates)."
    )
    return Chart(
        [curve_panel, charts.build_indicator_panel(covariate_names, inclusion_grid, x_label)],
        caption=caption,
        is_stacked=True,
    )


def _build_curve_panel(specifications: SpecificationSet, y_label: str) -> Panel:
    """Return a panel of each slope and its confidence set, against the slope's rank."""
    models, slopes = specifications.models, specifications.slopes
    is_significant = specifications.significant_signs != 0
    ranks = np.argsort(np.argsort(slopes, kind="stable")) + 1
    marker_size = float(np.clip(300 / len(slopes), 2.2, 6))
    ranked_estimates = zip(ranks.tolist(), specifications.estimates, strict=True)
    interval_marks = build_confidence_set_marks(
        ranked_estimates, color=_INTERVAL_COLOR, gid="slopes-intervals"
    )
    marks: list[charts.Mark] = [interval_marks, ReferenceLine("y", 0)]

    def add_points(selection: Any, **style: Any) -> None:
        marks.append(Points(ranks[selection], slopes[selection], **style))

    for mask, color, label, gid in (
        (is_significant, palette.ADJUSTED_COLOR, "Significant", "sure"),
        (~is_significant, palette.GRAY, "Could have either sign", "unsure"),
    ):
        if tooltips := [model.name for model in compress(models, mask)]:
            add_points(mask, color=color, size=marker_size, hover=tooltips, label=label, gid=gid)
    if not specifications.is_user_named:
        add_points([0], color=palette.RAW_COLOR, marker="diamond", size=8, label=models[0].name)
        add_points([-1], color=palette.TEXT_COLOR, marker="diamond", size=8, label="Full model")
    return Panel(marks, y_label=y_label)


def _format_axis_label(specifications: SpecificationSet, style: TableStyle) -> str:
    """Return the estimand of `specifications`, capitalized as an axis label."""
    estimand = format_estimand(specifications, style)
    return estimand[0].upper() + estimand[1:]


def _format_caption(specifications: SpecificationSet) -> str:
    interval_name = format_interval_name(specifications)
    return f"Each line spans a {interval_name}. {format_covariance_note(specifications)}"
