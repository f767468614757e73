"""The forest plot of the slope's interval under each covariance estimator."""

from dataclasses import replace
from math import isnan

import numpy as np

from partialout.diagnostics.plot_helpers import build_confidence_set_marks
from partialout.diagnostics.uncertainty.compute import InferenceVariant
from partialout.diagnostics.uncertainty.formatting import format_variant_name
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.interpretation.labels import capitalize_label, format_slope_title
from partialout.interpretation.units import format_confidence_level
from partialout.rendering.charts import Chart, EstimateSeries, build_forest_panel, palette
from partialout.rendering.numbers import format_p_value, typeset_minus_signs


def build_uncertainty_chart(
    fit: FittedModel, estimates: list[tuple[InferenceVariant, Slope]], title: str
) -> Chart:
    """Return a forest plot of `estimates`, with the variant that `fit` reports highlighted."""
    p_labels = [
        typeset_minus_signs(format_p_value(slope.p, with_prefix=True)) for _, slope in estimates
    ]
    series = EstimateSeries(
        np.full(len(p_labels), fit.slope), color=palette.GRAY, value_labels=p_labels, gid="slope"
    )
    variant_names = [
        capitalize_label(format_variant_name(fit, variant)) for variant, _ in estimates
    ]
    panel = build_forest_panel(variant_names, [series], format_slope_title(fit))
    reported_rows: list[tuple[int, Slope]] = []
    alternative_rows: list[tuple[int, Slope]] = []
    for index, (variant, slope) in enumerate(estimates):
        (reported_rows if variant.is_reported else alternative_rows).append((index, slope))
    reported_label = None if isnan(fit.adjusted_slope.ci[0]) else "Reported"
    marks = [
        build_confidence_set_marks(alternative_rows, horizontal=True, color=palette.GRAY),
        build_confidence_set_marks(reported_rows, horizontal=True, label=reported_label),
        *panel.marks,
    ]
    caption = f"One slope, with its {format_confidence_level(fit)} interval under each assumption."
    return Chart([replace(panel, marks=marks)], title=title, caption=caption)
