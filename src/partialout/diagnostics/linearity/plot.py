"""The binscatter plot, with the fitted straight line."""

from partialout.diagnostics.linearity.compute import Binscatter, predict_straight_line
from partialout.diagnostics.linearity.formatting import format_replaced_terms, format_x_values
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical
from partialout.interpretation.labels import format_axis_label
from partialout.interpretation.units import format_confidence_level
from partialout.rendering.charts import Chart, Intervals, Line, Mark, Panel, Points, palette
from partialout.rendering.numbers import format_number, typeset_minus_signs


def build_linearity_chart(fit: FittedModel, binscatter: Binscatter, title: str) -> Chart:
    """Return a chart of the bin estimates of `binscatter`, their intervals, and the linear fit."""
    x, is_categorical = binscatter.bin_estimates.x, is_x_categorical(fit)
    y, low, high = extract_slope_columns(
        binscatter.bin_estimates.y_estimates, "slope", "low", "high"
    ).values()
    line_x = x[[0, -1]]
    line_y = y if is_categorical else predict_straight_line(fit, binscatter, line_x)
    line_label = (
        f"Straight line, slope {typeset_minus_signs(format_number(binscatter.linear_model.slope))}"
    )
    marks: list[Mark] = [
        Intervals(x, low, high, color=palette.TEXT_COLOR, gid="intervals"),
        Points(x, y, color=palette.TEXT_COLOR, size=6, label="Bins", gid="dots"),
        Line(line_x, line_y, color=palette.ADJUSTED_COLOR, label=line_label, gid="adjusted"),
    ]
    y_suffix = ", controls at their means" if binscatter.linear_model.covariates else ""
    ticks = list(zip(x.tolist(), format_x_values(fit, x), strict=True)) if is_categorical else None
    panel = Panel(
        marks,
        format_axis_label(fit, fit.x_term),
        format_axis_label(fit, fit.y_term) + y_suffix,
        x_ticks=ticks,
        is_date_axis=(fit.x_term.kind == "date", fit.y_term.kind == "date"),
        x_range=(-0.5, 1.5) if is_categorical else None,
    )
    caption = f"Bars are {format_confidence_level(fit)} intervals for each bin."
    replaced_terms = format_replaced_terms(fit, binscatter)
    warning = f"Without {replaced_terms}" if replaced_terms else ""
    return Chart([panel], title=title, caption=caption, warning=warning)
