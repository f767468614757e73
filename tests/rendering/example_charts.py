"""Example charts for the tests: one for each panel builder of `charts.panels`, and a diagram."""

from dataclasses import replace

import numpy as np

from partialout.rendering import charts
from partialout.rendering.charts import (
    Chart,
    EstimateSeries,
    Panel,
    Points,
    TextMark,
    build_segments,
    palette,
)

INF = np.inf


def make_forest_chart(name="Classical"):
    raw_series = EstimateSeries(
        [1, 2, 1.5], [0.5, 1, 1], [1.5, 3, 2], color=palette.RAW_COLOR, label="Raw"
    )
    adjusted_series = EstimateSeries(
        [0.4, 1, np.nan],
        [-0.2, 0.3, -INF],
        [0.9, INF, INF],
        value_labels=["0.4 [−0.2, 0.9]", "1 [0.3, ∞]", name],
        label="Adjusted",
        gid="adjusted",
    )
    return Chart(
        [
            charts.build_forest_panel(
                [name, "CR2 by state", "Wild"], [raw_series, adjusted_series], "Slope"
            )
        ]
    )


def make_means_chart(name="Female"):
    raw_series = EstimateSeries(
        [22, 17],
        [21, 16],
        [23, 18],
        color=palette.RAW_COLOR,
        label="Raw",
        value_labels=["22", "17"],
    )
    adjusted_series = EstimateSeries(
        [21, 18], [20.2, 17], [22, 19], label="Adjusted", value_labels=["21", "18"]
    )
    contrast = (0, 1, "Adjusted gap\n−3.0 [−4.1, −1.9]")
    return Chart(
        [
            charts.build_means_panel(
                ["Male", name], [raw_series, adjusted_series], "Gender", "Pay", contrast=contrast
            )
        ]
    )


def make_six_level_means_chart():
    names = ["management", "office", "sales", "services", "technical", "worker"]
    contrast = (0, 1, "office against management\n−4.0")
    return Chart(
        [
            charts.build_means_panel(
                names, [EstimateSeries([12, 7, 8, 7, 10, 9])], "Job", "Pay", contrast=contrast
            )
        ]
    )


def make_specification_curve_chart(name="age"):
    rng = np.random.default_rng(0)
    x, slopes = np.arange(1, 65), np.sort(rng.normal(size=64))
    marks = [charts.Intervals(x, slopes - 0.5, slopes + 0.5), Points(x, slopes, size=3)]
    indicator_panel = charts.build_indicator_panel(
        [name, *"bcdef"], rng.random((6, 64)) < 0.5, "Specification"
    )
    return Chart([Panel(marks, y_label="Slope"), indicator_panel], is_stacked=True)


def make_heat_map_chart(name="Unit"):
    cell_values = np.random.default_rng(0).normal(size=(60, 30))
    cell_values[:9, :5] = np.nan
    unit_labels = [f"{name[:20]} {i}" for i in range(60)]
    year_labels = list(map(str, range(1980, 2010)))
    return Chart(
        [charts.build_heat_map_panel(cell_values, unit_labels, year_labels, "Year", name, "Weight")]
    )


def make_diagram_chart(name="Hours of study"):
    arrows = build_segments([0, 1, 1], [0, 1, 1], [2, 0, 2], [0, 0, 0], arrows=True, width=1.4)
    node_labels = [
        TextMark(label, x, x % 2, font_size=9.5, padding=5, has_border=True)
        for x, label in enumerate([name, "z", "y"])
    ]
    return Chart(
        [replace(Panel([arrows, *node_labels]), hides_axes=True, height=130)], panel_width=260
    )


CHART_FACTORIES = (
    make_forest_chart,
    make_means_chart,
    make_specification_curve_chart,
    make_heat_map_chart,
    make_diagram_chart,
)
