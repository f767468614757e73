"""The coefficient plot of the full regression."""

from collections.abc import Sequence

from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import Slope
from partialout.interpretation.labels import format_axis_label
from partialout.interpretation.units import format_confidence_level
from partialout.rendering.charts import Chart, EstimateSeries, build_forest_panel
from partialout.rendering.numbers import format_number, typeset_minus_signs

_MAX_PLOTTED_COEFFICIENTS = 40


def build_coefficient_chart(
    fit: FittedModel, coefficient_names: Sequence[str], coefficients: Sequence[Slope]
) -> Chart:
    """Return a forest plot of `coefficients`, labeled by `coefficient_names`.

    The intercept is omitted, and only the first `_MAX_PLOTTED_COEFFICIENTS` others are plotted.
    """
    start_index = 0 if fit.sample.absorbed_effects else 1
    stop_index = start_index + _MAX_PLOTTED_COEFFICIENTS
    plotted_coefficients = coefficients[start_index:stop_index]
    value_labels = [
        typeset_minus_signs(format_number(coefficient.slope, 3))
        for coefficient in plotted_coefficients
    ]
    point_estimates, low, high = extract_slope_columns(
        plotted_coefficients, "slope", "low", "high"
    ).values()
    series = EstimateSeries(
        point_estimates, low, high, value_labels=value_labels, gid="coefficients"
    )
    caption = f"Each is in its own term's units, with its {format_confidence_level(fit)} interval."
    if len(coefficients) > stop_index:
        caption += f" The table has {len(coefficients) - stop_index:,} more."
    x_label = f"Coefficient in the regression of {format_axis_label(fit, fit.y_term)}"
    return Chart(
        [build_forest_panel(coefficient_names[start_index:stop_index], [series], x_label)],
        caption=caption,
    )
