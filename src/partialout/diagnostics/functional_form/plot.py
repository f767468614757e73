"""The functional form charts: slopes with added terms, or a learner's residuals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from partialout.diagnostics.functional_form.compute import SlopeComparison
from partialout.diagnostics.functional_form.formatting import ORIGINAL_FIT_LABEL, format_slope_value
from partialout.diagnostics.specifications.journal_table import TableStyle
from partialout.diagnostics.specifications.plot import build_coefficient_panel
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.interpretation.labels import format_axis_label, format_slope_title
from partialout.interpretation.units import format_confidence_level
from partialout.plotting.captions import format_trimmed_row_count
from partialout.plotting.compute.scatter_data import ScatterData
from partialout.plotting.scatter_layers import build_scatter_layer
from partialout.rendering.charts import Annotation, Band, Chart, Line, Panel, ReferenceLine, palette
from partialout.rendering.numbers import typeset_minus_signs


def build_added_terms_chart(fit: FittedModel, named_slopes: Sequence[tuple[str, Slope]]) -> Chart:
    """Return a coefficient plot of `named_slopes`, with a reference line at the slope of `fit`."""
    names, slopes = zip(*named_slopes, strict=True)
    reference_line = ReferenceLine("x", fit.slope, color=palette.RAW_COLOR, dash="dashed")
    x_label = format_slope_title(fit)
    panel = build_coefficient_panel(names, slopes, x_label, TableStyle(), reference_line)
    caption = (
        f"Each line spans a {format_confidence_level(fit)} interval. The dashes mark the fit's "
        "slope."
    )
    return Chart([panel], caption=caption)


def build_learner_residual_chart(
    fit: FittedModel, comparison: SlopeComparison, learner_name: str, scatter: ScatterData
) -> Chart:
    """Return a chart of `scatter`, the out-of-fold residuals, with both slopes as lines."""
    scatter_layer = build_scatter_layer(scatter)
    estimate, format_value = comparison.flexible, partial(format_slope_value, comparison)
    x_values = np.array([scatter_layer.x_range[0], 0.0, scatter_layer.x_range[1]])
    band_lows, band_highs = np.sort(np.outer(estimate.ci, x_values), axis=0)
    color = palette.darken_color(palette.ADJUSTED_COLOR)
    flexible_line = Line(x_values, estimate.slope * x_values, color=color, gid="line")
    original_line = replace(
        flexible_line, y=fit.slope * x_values, color=palette.RAW_COLOR, dash="dashed", gid="fitted"
    )
    legend_texts = [
        typeset_minus_signs(
            f"Slope {format_value(estimate.slope)} (SE {format_value(estimate.se)})"
        ),
        typeset_minus_signs(f"{ORIGINAL_FIT_LABEL} {format_value(fit.slope)}"),
    ]
    legend = Annotation(legend_texts, [color, palette.darken_color(palette.RAW_COLOR)])
    marks = scatter_layer.build_marks(palette.ADJUSTED_COLOR, faint=False, gid="rows", label=None)
    marks += [Band(x_values, band_lows, band_highs), original_line, flexible_line, legend]
    axis_labels = (f"{format_axis_label(fit, term)}, residual" for term in (fit.x_term, fit.y_term))
    caption = (
        f"Both variables are less what {learner_name} predicts from the controls, out of fold. "
        f"The band spans the slope's {format_confidence_level(fit)} interval."
    )
    if scatter_layer.trimmed_row_count:
        caption += f" {format_trimmed_row_count(scatter_layer.trimmed_row_count)}."
    return Chart([Panel(marks, *axis_labels)], caption=caption)
