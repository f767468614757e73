"""Charts, described as plain data and rendered in any format.

    chart = Chart([Panel([Points(x, y), Line(x, fitted, label="Fit")], "hours", "points")])
    plot_chart(chart)               # a pyplot figure; or draw into `ax=`
    to_matplotlib(chart)            # a Figure, without pyplot
    to_plotly(scene)                # a 3-D plotly Figure
    render_inline_svg(chart)        # an element of a web page
    save_chart(chart, "chart.pdf")  # PNG, SVG, PDF or HTML, written atomically

All text is plain text, never markup. `description` defines the marks, `panels` builds common
panels from them, and `export` has the entry points. `layout` computes all positions, using
`legend_layout`, `placement`, `text` and `dates`, and reduces the marks to `primitives`.
`matplotlib_backend` and `svg_backend` only draw those, with the sizes and colors of `styling` and
`palette`. `plotly_backend` and `camera` render 3-D scenes. `images` encodes figures, `tooltips`
serves HTML files, and `notebook` integrates with Jupyter.
"""

from partialout.rendering.charts import palette
from partialout.rendering.charts.description import (
    Annotation,
    Band,
    CategoricalColorScale,
    Chart,
    Contour,
    Density,
    GradientColorScale,
    Intervals,
    Line,
    Mark,
    Panel,
    Plane,
    PointLabels,
    Points,
    ReferenceLine,
    Scene,
    build_segments,
)
from partialout.rendering.charts.export import (
    PHONE_CHART_WIDTH,
    plot_chart,
    render_inline_svg,
    render_slide_png,
    save_chart,
    to_matplotlib,
    to_plotly,
    validate_chart_path,
)
from partialout.rendering.charts.panels import (
    EstimateSeries,
    build_bar_panel,
    build_forest_panel,
    build_heat_map_panel,
    build_indicator_panel,
    build_means_panel,
)
from partialout.rendering.charts.text import TextMark

__all__ = [
    "PHONE_CHART_WIDTH",
    "Annotation",
    "Band",
    "CategoricalColorScale",
    "Chart",
    "Contour",
    "Density",
    "EstimateSeries",
    "GradientColorScale",
    "Intervals",
    "Line",
    "Mark",
    "Panel",
    "Plane",
    "PointLabels",
    "Points",
    "ReferenceLine",
    "Scene",
    "TextMark",
    "build_bar_panel",
    "build_forest_panel",
    "build_heat_map_panel",
    "build_indicator_panel",
    "build_means_panel",
    "build_segments",
    "palette",
    "plot_chart",
    "render_inline_svg",
    "render_slide_png",
    "save_chart",
    "to_matplotlib",
    "to_plotly",
    "validate_chart_path",
]
