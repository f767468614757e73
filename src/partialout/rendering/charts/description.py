"""The data model of charts: marks, panels and 3-D scenes. Colors are "#rrggbb" strings."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from partialout.rendering.charts import palette

type NumericArrayLike = NDArray[Any] | Sequence[float]
type AxisRange = tuple[float, float]
type DashStyle = Literal["solid", "dashed", "dotted"]
type Tick = tuple[float, str]  # A position on an axis, and its label.


@dataclass(frozen=True, eq=False)
class CategoricalColorScale:
    """A mapping of categories to colors.

    `codes` are indices into `names`. A negative code is drawn gray and labeled `other_label`.
    """

    title: str
    codes: NDArray[Any]
    names: Sequence[str]
    other_label: str | None = None


@dataclass(frozen=True, eq=False)
class GradientColorScale:
    """A mapping of numeric `values` to a color gradient that spans `limits`. NaN is gray."""

    title: str
    values: NDArray[Any]
    limits: AxisRange
    is_date: bool = False  # Whether `values` are days since 1970, to be labeled as dates.
    is_diverging: bool = False  # Vermilion to gray to blue, for limits centered on 0.

    @property
    def colors(self) -> Sequence[str]:
        return palette.DIVERGING_COLORS if self.is_diverging else palette.SEQUENTIAL_COLORS


type ColorScale = CategoricalColorScale | GradientColorScale


@dataclass(frozen=True, eq=False, kw_only=True)
class ColoredMark:
    """The base class of marks that have a color.

    A mark with a `label` has a legend entry. `gid` is the id of its matplotlib artist.
    """

    color: str = palette.ADJUSTED_COLOR
    label: str | None = None
    gid: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class StrokedMark(ColoredMark):
    """The base class of marks drawn with a stroke. `width` is in points."""

    dash: DashStyle = "solid"
    width: float = 0.8


@dataclass(frozen=True, eq=False)
class Points(ColoredMark):
    """A scatter layer with one marker at each (`x`, `y`).

    If `weights` is given, marker area is proportional to it. `color_scale` gives each marker its
    own color in place of `color`, and `hover` has each marker's tooltip text.
    """

    x: NumericArrayLike
    y: NumericArrayLike
    _: KW_ONLY
    weights: NumericArrayLike | None = None
    color_scale: ColorScale | None = None
    faint: bool = False
    marker: Literal["circle", "diamond", "cross", "ring"] = "circle"
    # The typical diameter in points. None decreases it with the number of markers.
    size: float | None = None
    hover: Sequence[str] | None = None

    @property
    def is_hollow(self) -> bool:
        return self.marker in ("ring", "cross")


@dataclass(frozen=True, eq=False)
class Density(ColoredMark):
    """A 2-D histogram on a regular grid: `counts[i, j]` is cell i along x and cell j along y.

    Opacity increases with the logarithm of the count, and every nonzero cell is visible.
    `color_scale` has one value per cell.
    """

    counts: NDArray[Any]
    x_range: AxisRange
    y_range: AxisRange
    _: KW_ONLY
    color_scale: ColorScale | None = None
    faint: bool = False


@dataclass(frozen=True, eq=False)
class Line(StrokedMark):
    """A polyline through the points (`x`, `y`). A NaN coordinate starts a new subpath."""

    x: NumericArrayLike
    y: NumericArrayLike
    _: KW_ONLY
    color: str = palette.TEXT_COLOR
    width: float = 1.8
    # For `build_segments`: each segment has an arrowhead, and stops outside bordered text marks.
    arrows: bool = False


def build_segments(
    x0: NumericArrayLike,
    y0: NumericArrayLike,
    x1: NumericArrayLike,
    y1: NumericArrayLike,
    **style: Any,
) -> Line:
    """Return a `Line` of separate segments, each from (`x0`, `y0`) to (`x1`, `y1`).

    `style` sets fields of the `Line`, which is thin and gray by default.
    """
    style = {"color": palette.MUTED_TEXT_COLOR, "width": 0.8, **style}
    separators = np.full(len(x0), np.nan)
    return Line(np.c_[x0, x1, separators].ravel(), np.c_[y0, y1, separators].ravel(), **style)


@dataclass(frozen=True, eq=False)
class Band(ColoredMark):
    """The filled area between the curves `low` and `high`, both evaluated at `x`."""

    x: NumericArrayLike
    low: NumericArrayLike
    high: NumericArrayLike
    _: KW_ONLY
    is_opaque: bool = False  # If False, the fill is translucent.

    @property
    def outline(self) -> tuple[NumericArrayLike, NumericArrayLike]:
        """The x and y of the polygon's vertices: forward along `low`, then back along `high`."""
        return np.r_[self.x, np.flip(self.x)], np.r_[self.low, np.flip(self.high)]


@dataclass(frozen=True, eq=False)
class Intervals(StrokedMark):
    """Error bars from `low` to `high`, one at each of `positions`.

    An interval with a NaN bound is omitted. A bound that is infinite, or outside the panel's
    explicit range, is drawn as an arrowhead at the panel's edge.
    """

    positions: NumericArrayLike
    low: NumericArrayLike
    high: NumericArrayLike
    _: KW_ONLY
    horizontal: bool = False
    width: float = 1.2


@dataclass(frozen=True, eq=False)
class PointLabels:
    """Text labels beside the points (`x`, `y`), positioned so that they do not overlap.

    Earlier labels are positioned first, and a label with no free position is omitted.
    """

    x: NumericArrayLike
    y: NumericArrayLike
    texts: Sequence[str]


@dataclass(frozen=True, eq=False)
class Annotation:
    """Lines of text in a panel corner that is kept free of marks.

    Several annotations in one panel are concatenated. `colors` has the color of each line.
    """

    lines: Sequence[str]
    colors: Sequence[str] | None = None


@dataclass(frozen=True, eq=False)
class Contour(StrokedMark):
    """Contour lines of `z[i, j]`, the value at (`x[i]`, `y[j]`).

    `color`, `dash` and `width` apply only to the line at `highlighted_level`.
    """

    x: NumericArrayLike
    y: NumericArrayLike
    z: NDArray[Any]
    levels: NumericArrayLike
    _: KW_ONLY
    highlighted_level: float
    color: str = palette.VERMILION
    dash: DashStyle = "dashed"
    width: float = 1.8


@dataclass(frozen=True, eq=False)
class ReferenceLine(StrokedMark):
    """A line across the panel where `axis` equals `value`. It is vertical if `axis` is "x"."""

    axis: Literal["x", "y"]
    value: float
    _: KW_ONLY
    color: str = palette.GRAY


type Mark = ColoredMark | PointLabels | Annotation


@dataclass(frozen=True, eq=False)
class Panel:
    """One pair of axes and its marks, which are drawn in order.

    If `x_range` or `y_range` is None, that range is computed from the marks. `row_labels` makes the
    y axis categorical: row i is at y = i, counted from the top, and an empty label has no tick.
    `height` is in points; if None, it is derived from the row labels or the panel width.
    """

    marks: Sequence[Mark]
    x_label: str = ""
    y_label: str = ""
    _: KW_ONLY
    title: str = ""
    x_range: AxisRange | None = None
    y_range: AxisRange | None = None
    x_ticks: Sequence[Tick] | None = None
    y_ticks: Sequence[Tick] | None = None  # Overrides the automatic ticks.
    row_labels: Sequence[str] = ()
    # For x and y: whether values are days since 1970.
    is_date_axis: tuple[bool, bool] = (False, False)
    height: float | None = None
    hides_axes: bool = False

    @property
    def visible_rows(self) -> range:
        """The indices of the `row_labels` that lie within `y_range`."""
        low, high = sorted(self.y_range or (0, len(self.row_labels) - 1))
        return range(math.ceil(low), math.floor(high) + 1) if self.row_labels else range(0)

    def get_marks[MarkType](self, mark_type: type[MarkType]) -> list[MarkType]:
        """Return the marks that are instances of `mark_type`."""
        return [mark for mark in self.marks if isinstance(mark, mark_type)]


@dataclass(frozen=True, eq=False)
class Chart:
    """A grid of panels in row-major order, with one legend and a caption below.

    With `equal_scales`, a unit has the same length in every panel, so that slopes are comparable.
    `warning` is a short text without which the plot would mislead; it replaces the caption on
    user-supplied axes, which have no space for one. With `is_stacked`, the panels form one column
    and share the last panel's x axis. `panel_width` is in points; None derives it from the column
    count. `row_label_width` is the line width of row labels in points; None derives it from the
    panel width.
    """

    panels: Sequence[Panel]
    _: KW_ONLY
    title: str = ""
    caption: str = ""
    warning: str = ""
    column_count: int | None = None
    equal_scales: bool = False
    is_stacked: bool = False
    panel_width: float | None = None
    row_label_width: float | None = None

    def with_text_overrides(
        self,
        title: str | None = None,
        x_label: str | None = None,
        y_label: str | None = None,
        caption: bool | str = True,
    ) -> Chart:
        """Return a copy of the chart with its title, axis labels or caption replaced.

        An argument of None keeps the current title or label. `caption` is True to keep the caption,
        False to remove it, or the new text. `x_label` is applied to every panel whose x label
        equals the chart's first nonempty x label, or to all panels if none has one. `y_label` works
        likewise.
        """
        panels = list(self.panels)
        for field_name, new_label in (("x_label", x_label), ("y_label", y_label)):
            if new_label is not None:
                default_label = next(
                    filter(None, (getattr(panel, field_name) for panel in panels)), ""
                )
                field_updates: dict[str, Any] = {field_name: str(new_label)}
                panels = [
                    replace(panel, **field_updates)
                    if getattr(panel, field_name) == default_label
                    else panel
                    for panel in panels
                ]
        if not isinstance(caption, str):
            caption = self.caption if caption else ""
        title = self.title if title is None else str(title)
        return replace(self, panels=panels, title=title, caption=caption)


@dataclass(frozen=True, eq=False)
class Plane:
    """A rectangular section of the plane through `center` with `slopes` along x and y."""

    center: Sequence[float]
    slopes: tuple[float, float]
    x_range: AxisRange
    y_range: AxisRange

    def compute_height(self, x: NumericArrayLike, y: NumericArrayLike) -> Any:
        """Return the plane's z coordinate at each point (`x`, `y`)."""
        x_offset, y_offset = np.subtract(x, self.center[0]), np.subtract(y, self.center[1])
        return self.center[2] + self.slopes[0] * x_offset + self.slopes[1] * y_offset


@dataclass(frozen=True, eq=False)
class Scene:
    """A 3-D scatter plot with a fitted plane, rendered by plotly. `z` is the vertical axis."""

    points: Points
    z: NumericArrayLike
    plane: Plane
    axis_labels: Sequence[str]
    _: KW_ONLY
    # For x, y and z: whether values are days since 1970.
    is_date_axis: Sequence[bool] = (False, False, False)
    title: str = ""
    caption: str = ""
