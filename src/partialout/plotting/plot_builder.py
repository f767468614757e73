"""Construction of the marks, panels and captions that all 2-D plots of a fit share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import InvertedTestSlope
from partialout.plotting import captions
from partialout.plotting.color_mapping import label_color_encoding
from partialout.plotting.compute.color_encoding import CategoricalEncoding, ContinuousEncoding
from partialout.plotting.compute.plot_data import (
    PlotData,
    compute_confidence_band,
    compute_line_heights,
)
from partialout.plotting.compute.views import RegressionStage, RegressionView
from partialout.plotting.options import PlotOptions
from partialout.plotting.scatter_layers import build_scatter_layer
from partialout.rendering.charts import (
    Annotation,
    Band,
    Chart,
    Density,
    Line,
    Mark,
    Panel,
    PointLabels,
    Points,
    ReferenceLine,
    build_segments,
    palette,
)
from partialout.text_formatting import format_count, join_sentences

_COLOR_BY_STAGE: frozendict[RegressionStage, str] = frozendict(
    {
        "raw": palette.RAW_COLOR,
        "adjusted": palette.ADJUSTED_COLOR,
        "first-stage": palette.GREEN,
        "reduced-form": palette.PINK,
    }
)


class PlotBuilder:
    """A builder of a plot's marks, panels and caption from precomputed `PlotData`.

    It reads no rows. It records the scatter marks and bands that it creates, so that `build_panel`
    can order them and `build_chart` can explain the bands in the caption.
    """

    def __init__(self, fit: FittedModel, options: PlotOptions, plot_data: PlotData) -> None:
        self.fit = fit
        self.options = options
        self._plot_data = plot_data
        self._color_encoding = label_color_encoding(fit, plot_data.color_encoding)
        self._scatter_layers = {
            view: build_scatter_layer(scatter, self._color_encoding)
            for view, scatter in plot_data.scatters.items()
        }
        self._views_with_bands: set[RegressionView] = set()
        self._background_marks: list[Mark] = []

    def build_scatter_marks(
        self,
        view: RegressionView,
        *,
        faint: bool = False,
        color: str | None = None,
        label: str | None = None,
    ) -> list[Mark]:
        """Return the marks that show the rows of `view`, or [] if the `points` option is False.

        The main mark is recorded, so that `build_panel` draws it behind lines and bands. It is
        faint if `faint` is True or the `bins` option is set. `color` defaults to the color of the
        view's stage, and `label` is the legend text.
        """
        faint = faint or self.options.bins is not None
        color, gid = color or _COLOR_BY_STAGE[view.stage], f"{view.stage}-points"
        marks = self._scatter_layers[view].build_marks(color, faint=faint, gid=gid, label=label)
        self._background_marks += marks[:1]
        return marks

    def get_line_color(self, view: RegressionView) -> str:
        """Return the color of the fitted line and the slope annotation of `view`.

        It is a darkened color of the view's stage, or a neutral gray if the `color` option is set.
        """
        if self._color_encoding:
            return palette.MUTED_TEXT_COLOR if view.stage == "raw" else palette.TEXT_COLOR
        return palette.darken_color(_COLOR_BY_STAGE[view.stage])

    def build_line(
        self,
        view: RegressionView,
        label: str | None = None,
        range_view: RegressionView | None = None,
    ) -> Line:
        """Return the fitted line of `view`, with the legend text `label`. A raw line is dashed.

        The line spans the x range of `range_view` if that is given, and otherwise that of `view`.
        """
        x = np.array(self._scatter_layers[range_view or view].x_range)
        line = Line(
            x,
            compute_line_heights(view, x),
            color=self.get_line_color(view),
            label=label,
            gid=view.stage,
        )
        return replace(line, dash="dashed") if view.stage == "raw" else line

    def build_band(
        self, view: RegressionView, range_view: RegressionView | None = None
    ) -> list[Mark]:
        """Return the confidence band of `view` in a list, which is empty if the band is unbounded.

        The band spans the x range of `range_view`, or else of `view`. It is recorded, so that the
        caption explains it.
        """
        x_range = self._scatter_layers[range_view or view].x_range
        band_coordinates = compute_confidence_band(
            view, x_range, self._plot_data.height_se_functions.get(view)
        )
        if band_coordinates is None:
            return []
        self._views_with_bands.add(view)
        color = palette.MUTED_TEXT_COLOR if self._color_encoding else _COLOR_BY_STAGE[view.stage]
        return [Band(*band_coordinates, color=color, gid=f"{view.stage}-band")]

    def build_line_with_band(self, view: RegressionView, label: str | None = None) -> list[Mark]:
        """Return the confidence band of `view`, if it is bounded, and the fitted line."""
        return [*self.build_band(view), self.build_line(view, label)]

    def build_within_lines(self, view: RegressionView) -> list[Mark]:
        """Return the fitted line of each color category; empty without the `within` option."""
        return [
            Line(
                x,
                y,
                color=palette.darken_color(palette.get_category_color(group_code)),
                width=2,
                gid="within",
            )
            for group_code, (x, y) in self._plot_data.within_lines.get(view, {}).items()
        ]

    def build_residual_segments(self, view: RegressionView) -> list[Mark]:
        """Return a list with one mark: vertical segments from each point to its fitted value.

        The mark is recorded, so that `build_panel` draws it in the background. The list is empty if
        the rows of `view` are not drawn as points.
        """
        points = self._scatter_layers[view].main_mark
        if not isinstance(points, Points):
            return []
        x, line_width = np.asarray(points.x), float(np.clip(4 / len(points.x) ** 0.4, 0.15, 1.2))
        segments = build_segments(
            x,
            compute_line_heights(view, x),
            x,
            points.y,
            color=palette.GRAY,
            width=line_width,
            label="Residual",
            gid="residuals",
        )
        self._background_marks.append(segments)
        return [segments]

    def build_bin_marks(self, view: RegressionView) -> list[Mark]:
        """Return markers at the bin means of `view`, and an annotation of the number of bins.

        The list is empty if the `bins` option is not set.
        """
        if (requested_bin_count := self.options.bins) is None:
            return []
        row_counts, x, y = self._plot_data.bin_estimates[view]
        is_residual = view.y.transform == "residual"
        statistic_name = "Means" if self.fit.sample.spec.weight_column is None else "Weighted means"
        bin_markers = Points(
            x,
            y,
            color=self.get_line_color(view) if view.stage == "raw" else palette.TEXT_COLOR,
            marker="diamond",
            size=float(np.clip(24 / len(x) ** 0.5, 2, 5.5)),
            hover=[format_count(int(row_count), "row") for row_count in row_counts],
            label=(
                f"{statistic_name} of the {'residuals' if is_residual else 'rows'} in quantile bins"
            ),
            gid=f"{view.stage}-bins",
        )
        annotation_lines = [format_count(len(x), "bin")]
        if len(x) < requested_bin_count:
            reason = "too few rows" if len(x) == self.fit.sample.row_count else "ties share a bin"
            annotation_lines = [f"{annotation_lines[0]}, not {requested_bin_count:,}: {reason}"]
        return [bin_markers, Annotation(annotation_lines)]

    def _build_influential_row_marks(self, view: RegressionView) -> list[Mark]:
        """Return ring markers and labels for the influential rows of `view`, if requested."""
        if (influential_rows := self._plot_data.influential_rows.get(view)) is None:
            return []
        x = influential_rows.x
        y = influential_rows.y
        layer = self._scatter_layers[view]
        if layer.trimmed_row_count:
            x, y = np.clip(x, *layer.x_range), np.clip(y, *layer.y_range)
        label = "Rows that move the slope most"
        ring_markers = Points(
            x, y, color=palette.TEXT_COLOR, marker="ring", size=9, label=label, gid="named"
        )
        return [ring_markers, PointLabels(x, y, influential_rows.row_names)]

    def build_slope_annotation(self, view: RegressionView, name: str = "Slope") -> Annotation:
        """Return an annotation with `name`, the slope of `view` and its standard error."""
        assert view.slope is not None
        return Annotation(
            [f"{name} {captions.format_slope_with_error(view.slope)}"], [self.get_line_color(view)]
        )

    def build_sample_size_annotation(self) -> Annotation:
        return Annotation([f"n = {self.fit.sample.observation_count:,}"])

    def build_panel(
        self,
        views: Sequence[RegressionView],
        marks: Sequence[Mark],
        title: str = "",
        *,
        is_overlay: bool = False,
    ) -> Panel:
        """Return a panel of `marks`, with the axis labels and influential rows of `views[-1]`.

        Scatter marks are drawn first, then bands, then the other marks. If `is_overlay` is True,
        the labels omit the "residual" suffix and the x ticks come from `views[0]`. If any of
        `views` has trimmed rows, the axis ranges are fixed to the padded union of the views'
        ranges.
        """
        fit = self.fit
        options = self.options
        view = views[-1]
        x_label, y_label = (
            captions.format_plot_axis_label(fit, axis, omit_transform=is_overlay)
            for axis in (view.x, view.y)
        )
        if (
            options.x_label is not None
            and view.x.column == fit.x_index
            and view.x.transform != "predicted"
        ):
            x_label = options.x_label
        if options.y_label is not None and view.y.column == fit.y_index:
            y_label = options.y_label
        zero_lines = [] if view.x.includes_mean else [ReferenceLine("x", 0), ReferenceLine("y", 0)]
        # Draw scatter layers first and bands next, so that no band covers a line.
        marks = sorted(
            marks, key=lambda mark: (mark not in self._background_marks, not isinstance(mark, Band))
        )
        tick_view = views[0] if is_overlay else view
        # Automatic ticks would extend to 1.5 in the space reserved for markers and annotations.
        is_binary_outcome = options.points and all(
            captions.build_level_ticks(fit, view.y) for view in views
        )
        panel = Panel(
            [*zero_lines, *marks, *self._build_influential_row_marks(view)],
            x_label,
            y_label,
            title=title,
            x_ticks=captions.build_level_ticks(fit, tick_view.x),
            y_ticks=[(0, "0"), (0.5, "0.5"), (1, "1")]
            if is_binary_outcome and not is_overlay
            else None,
            is_date_axis=(captions.is_date_axis(fit, view.x), captions.is_date_axis(fit, view.y)),
        )
        layers = [self._scatter_layers[view] for view in views]
        if not any(layer.trimmed_row_count for layer in layers):
            return panel
        # Outliers may move the line or a bin mean outside the trimmed ranges, which stay fixed.
        x_range = _compute_padded_union([layer.x_range for layer in layers])
        return replace(
            panel,
            x_range=x_range,
            y_range=_compute_padded_union([layer.y_range for layer in layers]),
        )

    def build_chart(
        self, panels: Sequence[Panel], caption: str, *, equal_scales: bool = False
    ) -> Chart:
        """Return a chart of `panels` whose caption is `caption`, then an explanation of the marks.

        The user's options supply the title and, if set, override `caption` and `equal_scales`.
        Trimmed rows are reported in the caption even if the `caption` option is False.
        """
        options, title = self.options, self.options.title or ""
        if len(panels) == 1 and title:
            panels, title = [replace(panels[0], title=title)], ""
        trimmed_row_counts = {layer.trimmed_row_count for layer in self._scatter_layers.values()}
        warning = (
            captions.format_trimmed_row_count(max(trimmed_row_counts), len(trimmed_row_counts) > 1)
            if max(trimmed_row_counts)
            else ""
        )
        default_caption = (
            join_sentences(caption, *self._format_mark_captions()) if options.caption else ""
        )
        main_caption = options.caption if isinstance(options.caption, str) else default_caption
        trimming_caption = warning and f"{warning}: marked × at its edge, and counted in the slope."
        return Chart(
            panels,
            title=title,
            caption=join_sentences(main_caption, trimming_caption),
            warning=warning and f"{warning} (×)",
            equal_scales=equal_scales if options.equal_scales is None else options.equal_scales,
        )

    def _format_mark_captions(self) -> list[str]:
        """Return the caption sentences that explain the bands, markers and colors of this plot."""
        fit = self.fit
        layers = list(self._scatter_layers.values())
        sentences = []
        if self._views_with_bands:
            height_error_flags = {
                view in self._plot_data.height_se_functions for view in self._views_with_bands
            }
            sentences.append(
                captions.format_band_caption(
                    fit,
                    [view.slope for view in self._views_with_bands if view.slope],
                    height_error_flags=height_error_flags,
                )
            )
        if any(isinstance(view.slope, InvertedTestSlope) for view in self._scatter_layers):
            sentences.append("The instrumented slope’s interval allows for weak instruments.")
        if self.options.within:
            sentences.append("Each coloured line is fitted within its group.")
        main_mark, weight_column = layers[0].main_mark, fit.sample.spec.weight_column
        if isinstance(main_mark, Density):
            weight_clause = "" if weight_column is None else f", weighted by {weight_column}"
            sentences.append(
                f"Shading is the density of all the rows{weight_clause}, on a log scale."
            )
            if isinstance(self._color_encoding, CategoricalEncoding):
                sentences.append("Cells take each colour in proportion to its rows.")
            elif self._color_encoding:
                sentences.append("Each cell has the colour of its mean.")
            sentences += (
                ["The rows of the smaller group are drawn as dots."]
                if layers[0].rare_level_markers
                else []
            )
        elif any(layer.is_aggregated for layer in layers):
            sentences += [
                "Rows that coincide share a marker.",
                captions.format_marker_area_caption(fit),
            ]
            sentences += ["Its rings show their mix."] * isinstance(
                self._color_encoding, CategoricalEncoding
            )
        elif main_mark is not None and main_mark.weights is not None:
            sentences.append(captions.format_marker_area_caption(fit))
        if isinstance(self._color_encoding, ContinuousEncoding) and self._color_encoding.is_clipped:
            sentences.append("Values past the colour scale take the colour at its end.")
        return sentences


def _compute_padded_union(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return the smallest range that covers all `ranges`, with padding at each end.

    The padding is 6% of that range's length, or 1 if the length is 0.
    """
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    padding = 0.06 * (high - low) or 1.0
    return low - padding, high + padding
