"""Layout of a chart's panels, axes, legend and caption, in points from the top left.

Every back end uses this layout, which takes 0.3 ms to compute. matplotlib's constrained layout
takes 13 ms, supports only matplotlib figures, and does not wrap text.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np

from partialout.rendering.charts import collisions, palette, placement, primitives, styling, text
from partialout.rendering.charts.description import (
    Annotation,
    AxisRange,
    Chart,
    Contour,
    Panel,
    Tick,
)
from partialout.rendering.charts.legend_layout import (
    COLOR_KEY_GAP,
    measure_color_key,
    measure_legend,
    wrap_legend_entries,
)
from partialout.rendering.charts.placement import Corner, Size, Viewport
from partialout.rendering.charts.primitives import Primitive
from partialout.rendering.charts.styling import LegendEntry
from partialout.rendering.charts.text import TextMark

PAGE_MARGIN = 9.0
TICK_PAD = 6.0  # From an axis to its tick labels.
TICK_LENGTH = 3.0
LABEL_PAD = 6.0  # From the tick labels to the axis label.
TITLE_PAD = 8.0
PANEL_CORNERS = tuple(Corner(right, top) for top in (True, False) for right in (False, True))


@dataclass(frozen=True)
class AxisLayout:
    """The limits, ticks and wrapped label of one axis of a panel."""

    limits: AxisRange
    label: str
    ticks: Sequence[Tick]
    max_auto_ticks: int = 0  # The limit on ticks that are recomputed on zoom; 0 for fixed ticks.
    is_categorical: bool = False  # Whether the ticks are the names of categories.
    has_gridlines: bool = True
    has_spine: bool = True  # Whether the axis line and its tick marks are drawn.
    has_rotated_labels: bool = False  # Whether tick labels are rotated by 90° to fit.
    has_tick_labels: bool = True  # False for all stacked panels but the last.

    @property
    def tick_label_color(self) -> str:
        return palette.TEXT_COLOR if self.is_categorical else palette.MUTED_TEXT_COLOR

    def measure_tick_labels(self, horizontal: bool) -> float:
        """Return the maximum tick label width (if `horizontal`) or height, in points.

        Labels are measured after rotation. The result is 0 if the axis has no tick labels.
        """
        measure_text = (
            text.measure_text_width
            if horizontal != self.has_rotated_labels
            else text.measure_text_height
        )
        return max(
            (
                measure_text(label, text.TICK_FONT_SIZE)
                for _, label in self.ticks
                if self.has_tick_labels
            ),
            default=0,
        )


@dataclass(frozen=True)
class PanelLayout:
    """The computed layout of one panel: its viewport, title, axes and drawing primitives."""

    viewport: Viewport
    title: str
    x: AxisLayout
    y: AxisLayout
    hides_axes: bool
    panel: Panel
    annotation_lines: Sequence[tuple[str, str]]
    corner_boxes: Sequence[tuple[Corner, Size]]

    @cached_property
    def primitives(self) -> list[Primitive]:
        """The drawing primitives, which a layout that is only measured never computes."""
        panel, viewport = self.panel, self.viewport
        label_marks = placement.position_point_labels(panel, viewport, self.corner_boxes)
        panel_primitives = [
            *primitives.iter_mark_primitives(panel, viewport, label_marks),
            *label_marks,
            *primitives.iter_annotation_primitives(self.annotation_lines, self.corner_boxes[-1][0]),
        ]
        return collisions.separate_text_marks(panel, panel_primitives, viewport)


@dataclass(frozen=True)
class ChartLayout:
    """The computed layout of a chart, with wrapped text and positions in points."""

    size: Size
    panels: list[PanelLayout]
    panel_origins: list[Size]  # Each panel's top left corner.
    column_count: int
    title: str
    legend_entries: list[LegendEntry]
    legend_column_count: int
    legend_top: float
    caption: str
    caption_top: float
    color_key_left: float
    color_bar_length: float  # Used only for a gradient color scale.

    def to_figure_fraction(self, x: float, y: float) -> tuple[float, float]:
        """Convert points from the top left to figure fractions from the bottom left."""
        return x / self.size[0], 1 - y / self.size[1]


def _wrap_annotation_lines(panel: Panel, max_width: float) -> list[tuple[str, str]]:
    """Return (text, color) for each line of the panel's annotations, wrapped to `max_width`."""
    return [
        (wrapped_line, color)
        for annotation in panel.get_marks(Annotation)
        for line, color in zip_longest(
            annotation.lines, annotation.colors or (), fillvalue=palette.TEXT_COLOR
        )
        for wrapped_line in text.wrap_chart_text(line, text.TICK_FONT_SIZE, max_width).split("\n")
    ]


def _measure_annotation(lines: Sequence[tuple[str, str]]) -> Size:
    """Return the width and height of the (text, color) `lines`, in points."""
    joined_text = "\n".join(line for line, _ in lines)
    return text.measure_text_width(joined_text, text.TICK_FONT_SIZE), text.measure_text_height(
        joined_text, text.TICK_FONT_SIZE
    )


def _wrap_row_labels(chart: Chart, panel: Panel, panel_width: float) -> list[Tick]:
    """Return a tick for each visible, nonempty row label of `panel`.

    Each line of a label is wrapped to at most four lines. Unless `chart.row_label_width` is set,
    their width is half of `panel_width`, limited to between 80 and 150 points.
    """
    max_width = chart.row_label_width or min(max(panel_width / 2, 80), 150)
    return [
        (
            row_index,
            "\n".join(
                text.wrap_chart_text(line, text.TICK_FONT_SIZE, max_width, max_lines=4)
                for line in label.splitlines()[:6]
            ),
        )
        for row_index, label in enumerate(panel.row_labels)
        if label and row_index in panel.visible_rows
    ]


def _compute_axis_layout(
    chart: Chart, panel: Panel, viewport: Viewport, horizontal: bool
) -> AxisLayout:
    """Return the layout of the x axis of `panel` if `horizontal`, otherwise of its y axis."""
    limits, axis_length = (
        (viewport.x_range, viewport.size[0]) if horizontal else (viewport.y_range, viewport.size[1])
    )
    label = text.wrap_chart_text(
        panel.x_label if horizontal else panel.y_label,
        text.LABEL_FONT_SIZE,
        axis_length,
        max_lines=5,
    )
    axis = AxisLayout(limits, label, (), has_gridlines=not panel.get_marks(Contour))
    if horizontal and panel.x_ticks:
        tick_spacings = np.diff(sorted({position for position, _ in panel.x_ticks})) / (
            limits[1] - limits[0]
        )
        category_ticks, is_rotated = text.wrap_category_ticks(
            panel.x_ticks, tick_spacings.min(initial=0.5) * axis_length
        )
        axis = replace(
            axis,
            ticks=category_ticks,
            is_categorical=True,
            has_gridlines=False,
            has_rotated_labels=is_rotated,
        )
    elif not horizontal and panel.row_labels:
        category_ticks = _wrap_row_labels(chart, panel, viewport.size[0])
        axis = replace(
            axis, ticks=category_ticks, is_categorical=True, has_gridlines=False, has_spine=False
        )
    if panel.y_ticks and not horizontal:
        return replace(axis, ticks=panel.y_ticks)
    is_date = panel.is_date_axis[not horizontal]
    if axis.is_categorical and not is_date:
        return axis
    max_ticks, ticks = text.select_axis_ticks(limits, axis_length, horizontal, is_date)
    return replace(axis, ticks=ticks, max_auto_ticks=0 if is_date else max_ticks)


def compute_panel_layouts(
    chart: Chart, panel_sizes: Sequence[Size], legend_size: Size | None = None
) -> tuple[list[PanelLayout], Corner]:
    """Return (panel layouts, legend corner) for `chart`, with panels of the given `panel_sizes`.

    If `legend_size` is given, space for a legend of that size is reserved in a bottom corner of the
    last panel, and that corner is returned. Otherwise the returned corner should be ignored.
    """
    panels = [
        primitives.wrap_text_marks(panel, panel_size[0])
        for panel, panel_size in zip(chart.panels, panel_sizes, strict=True)
    ]
    viewports = list(map(placement.compute_viewport, panels, panel_sizes, strict=False))
    if chart.is_stacked:
        shared_x_range = (
            min(viewport.x_range[0] for viewport in viewports),
            max(viewport.x_range[1] for viewport in viewports),
        )
        viewports = [replace(viewport, x_range=shared_x_range) for viewport in viewports]
        panels[:-1] = [
            replace(panel, x_label="", x_ticks=panels[-1].x_ticks) for panel in panels[:-1]
        ]
    if chart.equal_scales:
        viewports = placement.equalize_viewports(viewports)
    annotation_lines_by_panel = [
        _wrap_annotation_lines(panel, panel_sizes[0][0] - 2 * placement.ANNOTATION_INSET)
        for panel in panels
    ]
    allowed_corners = (
        PANEL_CORNERS if len(viewports) == 1 and not legend_size else PANEL_CORNERS[:2]
    )
    box_requests = [
        [(_measure_annotation(annotation_lines), allowed_corners)]
        for annotation_lines in annotation_lines_by_panel
    ]
    if legend_size:  # The legend uses a bottom corner, and the annotation a top corner.
        box_requests[-1].insert(0, (legend_size, PANEL_CORNERS[2:]))
    viewports, boxes_by_panel = map(
        list,
        zip(
            *map(placement.reserve_corner_space, panels, viewports, box_requests, strict=False),
            strict=True,
        ),
    )
    if chart.equal_scales:
        # Extend only upward, to preserve the space reserved for annotations.
        y_span = max(viewport.y_range[1] - viewport.y_range[0] for viewport in viewports)
        viewports = [
            replace(viewport, y_range=(viewport.y_range[0], viewport.y_range[0] + y_span))
            for viewport in viewports
        ]
    panel_layouts = []
    for panel, viewport, annotation_lines, corner_boxes in zip(
        panels, viewports, annotation_lines_by_panel, boxes_by_panel, strict=True
    ):
        title = text.wrap_chart_text(
            panel.title, text.PANEL_TITLE_FONT_SIZE, viewport.size[0], max_lines=5
        )
        x_axis = replace(
            _compute_axis_layout(chart, panel, viewport, True),
            has_tick_labels=not chart.is_stacked or panel is panels[-1],
        )
        panel_layouts.append(
            PanelLayout(
                viewport,
                title,
                x_axis,
                _compute_axis_layout(chart, panel, viewport, False),
                panel.hides_axes,
                panel,
                annotation_lines,
                corner_boxes,
            )
        )
    return panel_layouts, boxes_by_panel[-1][0][0]


def select_column_count(chart: Chart) -> int:
    """Return the number of panel columns, which is 1 for a stacked chart.

    Unless `chart.column_count` is set, up to 3 panels form one row, and more form a square grid.
    """
    panel_count = 1 if chart.is_stacked else len(chart.panels)
    return min(
        chart.column_count
        or (panel_count if panel_count <= 3 else math.ceil(math.sqrt(panel_count))),
        panel_count,
    )


def _compute_panel_sizes(chart: Chart, column_count: int) -> list[Size]:
    """Return each panel's (width, height) in points. With several columns, all are equal."""
    default_width, default_height = {1: (400, 270), 2: (235, 205), 3: (185, 160)}.get(
        column_count, (160, 130)
    )
    if all(panel.row_labels for panel in chart.panels):
        default_width = 330 if column_count == 1 else 220
    width = chart.panel_width or default_width
    default_height = round(
        default_height * min(width / default_width, 1) ** 0.5 * (0.7 if chart.is_stacked else 1)
    )

    def compute_panel_height(panel: Panel) -> float:
        if not (row_ticks := _wrap_row_labels(chart, panel, width)):
            return panel.height or default_height
        text_marks = primitives.wrap_text_marks(panel, width).get_marks(TextMark)
        label_height = max(
            text.measure_text_height(label, text.TICK_FONT_SIZE)
            for label in [*(tick[1] for tick in row_ticks), *(mark.text for mark in text_marks)]
        )
        preferred_height = panel.height or max(
            max(label_height + 8, 24.0) * len(panel.visible_rows), 90.0
        )
        row_step = min(np.diff([tick[0] for tick in row_ticks]).tolist(), default=1)
        return max(
            preferred_height, (label_height + 2) * (len(panel.visible_rows) + 0.2) / row_step
        )

    panel_heights = list(map(compute_panel_height, chart.panels))
    if column_count > 1:
        panel_heights = [max(panel_heights)] * len(panel_heights)
    return [(width, panel_height) for panel_height in panel_heights]


def _measure_panel_margins(panel_layout: PanelLayout) -> tuple[float, float, float, float]:
    """Return the left, right, top and bottom margins that a panel's text needs, in points."""
    top_margin = (
        text.measure_text_height(panel_layout.title, text.PANEL_TITLE_FONT_SIZE) + TITLE_PAD
        if panel_layout.title
        else 4
    )
    if panel_layout.hides_axes:
        return 0, 0, top_margin, 0
    x_axis = panel_layout.x
    y_axis = panel_layout.y
    tick_label_overhang = panel_layout.x.measure_tick_labels(horizontal=True) / 2
    if x_axis.is_categorical:
        tick_label_overhang = max(
            tick_label_overhang - 0.1 * panel_layout.viewport.size[0] / len(x_axis.ticks), 0
        )
    left_margin = (
        TICK_PAD
        + y_axis.measure_tick_labels(horizontal=True)
        + LABEL_PAD
        + text.measure_text_height(y_axis.label, text.LABEL_FONT_SIZE)
    )
    bottom_margin = (
        TICK_PAD
        + x_axis.measure_tick_labels(horizontal=False)
        + LABEL_PAD
        + text.measure_text_height(x_axis.label, text.LABEL_FONT_SIZE)
    )
    side_label_widths = [
        mark.padded_size[0] + mark.offset[0]
        for mark in panel_layout.panel.get_marks(TextMark)
        if mark.is_side_label and primitives.is_text_visible(mark, panel_layout.panel)
    ]
    return (
        max(left_margin, tick_label_overhang),
        max([tick_label_overhang, *side_label_widths]),
        top_margin,
        bottom_margin if x_axis.has_tick_labels else 0,
    )


def compute_chart_layout(chart: Chart) -> ChartLayout:
    """Return the positions of the panels, title, legend, color key and caption of `chart`.

    The panel sizes are chosen first, and the figure is then made large enough for the text around
    them.
    """
    column_count = select_column_count(chart)
    panel_sizes = _compute_panel_sizes(chart, column_count)
    panel_layouts, _ = compute_panel_layouts(chart, panel_sizes)
    panel_margins = [_measure_panel_margins(panel_layout) for panel_layout in panel_layouts]

    column_lefts, right_edge = [], PAGE_MARGIN
    for column_index in range(column_count):
        column_lefts.append(
            right_edge
            + max(margins[0] for margins in panel_margins[column_index::column_count])
            + 4 * bool(column_index)
        )
        right_edge = (
            column_lefts[-1]
            + panel_sizes[0][0]
            + max(margins[1] for margins in panel_margins[column_index::column_count])
        )
    color_key_size = measure_color_key(styling.find_chart_color_scale(chart))
    color_key_left = (
        right_edge - min(right_edge - column_lefts[-1] - panel_sizes[0][0], 6) + COLOR_KEY_GAP
    )
    width = right_edge + color_key_size[0] + PAGE_MARGIN
    # The title, the legend and the caption all start at the first panel's left edge.
    max_text_width = width - PAGE_MARGIN - column_lefts[0]

    title = text.wrap_chart_text(chart.title, text.TITLE_FONT_SIZE, max_text_width)
    row_tops = []
    bottom_edge = PAGE_MARGIN + (
        text.measure_text_height(title, text.TITLE_FONT_SIZE) + 5 if title else 0
    )
    for first_panel_index in range(0, len(panel_layouts), column_count):
        row_margins = panel_margins[first_panel_index : first_panel_index + column_count]
        row_gap = (8 if chart.is_stacked else 10) * bool(first_panel_index)
        row_tops.append(bottom_edge + row_gap + max(margins[2] for margins in row_margins))
        bottom_edge = (
            row_tops[-1]
            + panel_sizes[first_panel_index][1]
            + max(margins[3] for margins in row_margins)
        )
    bottom_edge = max(bottom_edge, row_tops[0] + color_key_size[1])

    legend_entries = wrap_legend_entries(styling.collect_legend_entries(chart), max_text_width)
    feasible_column_counts = (
        candidate_count
        for candidate_count in range(len(legend_entries), 0, -1)
        if measure_legend(legend_entries, candidate_count)[0] <= max_text_width
    )
    legend_column_count = next(feasible_column_counts, 1)
    legend_column_count = (
        math.ceil(len(legend_entries) / math.ceil(len(legend_entries) / legend_column_count or 1))
        or 1
    )
    caption_top = (
        bottom_edge
        + 6
        + measure_legend(legend_entries, legend_column_count)[1]
        + 3 * bool(legend_entries)
    )
    caption = text.wrap_chart_text(
        chart.caption, text.SMALL_FONT_SIZE, max_text_width, max_lines=30
    )
    return ChartLayout(
        size=(
            width,
            caption_top + text.measure_text_height(caption, text.SMALL_FONT_SIZE) + PAGE_MARGIN - 3,
        ),
        panels=panel_layouts,
        panel_origins=[
            (column_lefts[i % column_count], row_tops[i // column_count])
            for i in range(len(panel_layouts))
        ],
        column_count=column_count,
        title=title,
        legend_entries=legend_entries,
        legend_column_count=legend_column_count,
        legend_top=bottom_edge + 6,
        caption=caption,
        caption_top=caption_top,
        color_key_left=color_key_left,
        color_bar_length=min(130, panel_sizes[0][1] - 45),
    )
