"""The sensitivity contour plot."""

import numpy as np

from partialout.diagnostics.sensitivity.compute import SlopeSurface
from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.labels import format_display_name
from partialout.rendering.charts import Chart, Contour, Mark, Panel, PointLabels, Points, palette
from partialout.rendering.charts.text import compute_round_ticks
from partialout.rendering.numbers import format_number, typeset_minus_signs

_CONTOUR_COUNT = 7


def build_sensitivity_chart(
    fit: FittedModel,
    surface: SlopeSurface,
    robustness_value: float,
    benchmark_name: str,
    title: str,
) -> Chart:
    """Return a contour plot of the bias-adjusted slopes in `surface`.

    Points mark `robustness_value` and each of `surface.bounds`, which are multiples of the
    benchmark named `benchmark_name`.
    """
    x, y = 100 * surface.r2_x, 100 * surface.r2_y
    robustness_percent = [100 * robustness_value]
    contour_levels = compute_round_ticks(surface.slope_range, _CONTOUR_COUNT)
    marks: list[Mark] = [
        Contour(
            x,
            y,
            surface.slopes,
            contour_levels,
            highlighted_level=0.0,
            label="Slope of zero",
            gid="zero",
        ),
        Points(
            robustness_percent,
            robustness_percent,
            color=palette.VERMILION,
            size=7,
            label="Robustness value",
        ),
    ]
    if bounds := surface.bounds:
        bound_x, bound_y = 100 * np.array([(bound.r2_x, bound.r2_y) for bound in bounds]).T
        bound_labels = [
            f"{format_number(bound.multiple, 2)}×: {_format_bound(bound.slope, fit.slope)}"
            for bound in bounds
        ]
        bounds_label = f"Multiples of {benchmark_name}"
        marks.append(
            Points(bound_x, bound_y, marker="diamond", size=7, label=bounds_label, gid="bounds")
        )
        marks.append(PointLabels(bound_x, bound_y, bound_labels))
    panel = Panel(
        marks,
        f"% explained of what is left of {format_display_name(fit, fit.x_term)}",
        f"% explained of what is left of {format_display_name(fit, fit.y_term)}",
        x_range=(0, 102 * float(surface.r2_x[-1])),
        y_range=(0, 102 * float(surface.r2_y[-1])),
    )
    caption = (
        f"Each curve is the slope, now {format_number(fit.slope)}, after adjusting for an "
        "omitted variable of that strength which works against it."
    )
    return Chart([panel], title=title, caption=caption)


def _format_bound(bound_slope: float, fit_slope: float) -> str:
    """Return `bound_slope` with 3 significant digits, or 0 if negligible beside `fit_slope`."""
    return typeset_minus_signs(
        format_number(bound_slope if abs(bound_slope) > 1e-9 * abs(fit_slope) else 0.0, 3)
    )
