"""The 3-D plot of y against x and one control, with the fitted plane."""

from collections.abc import Sequence

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import FloatArray
from partialout.interpretation.labels import format_display_name
from partialout.plotting import captions
from partialout.plotting.color_mapping import build_cell_color_scale, label_color_encoding
from partialout.plotting.compute.scatter_data import RowPoints
from partialout.plotting.compute.scene_data import SceneData, compute_scene_data
from partialout.plotting.options import PlotOptions
from partialout.plotting.scatter_layers import build_markers
from partialout.rendering.charts import Plane, Points, Scene
from partialout.rendering.charts.description import AxisRange
from partialout.rendering.numbers import format_number, typeset_minus_signs
from partialout.text_formatting import format_count


def build_3d_scene(fit: FittedModel, options: PlotOptions) -> Scene:
    """Return the 3-D plot of `fit`: its rows, the fitted plane, the axis labels and a caption."""
    scene_data = compute_scene_data(fit, options)
    axes, (x_slope, control_slope) = scene_data.axes, scene_data.slopes
    points, heights, axis_ranges, marker_sentences = _build_scene_markers(fit, scene_data)
    x_name, control_name, y_name = (format_display_name(fit, axis.column) for axis in axes)
    sentences = [
        f"The plane’s slope is {captions.format_slope_with_error(fit.adjusted_slope)} along "
        f"{x_name} and {typeset_minus_signs(format_number(control_slope, 3, trim_zeros=False))} "
        f"along {control_name}; n = {fit.sample.observation_count:,}."
    ]
    if any(axis.transform == "residual" for axis in axes):
        sentences.append("The other controls were first removed from all three variables.")
    label_overrides = (options.x_label, options.z_label, options.y_label)
    axis_labels = [
        captions.format_plot_axis_label(fit, axis) if override is None else override
        for axis, override in zip(axes, label_overrides, strict=True)
    ]
    title = (
        f"{y_name} against {x_name} and {control_name}" if options.title is None else options.title
    )
    sentences = (
        [options.caption] if isinstance(options.caption, str) else sentences * options.caption
    )
    caption = " ".join([*sentences, *marker_sentences])
    date_flags = [captions.is_date_axis(fit, axis) for axis in axes]
    plane = Plane([axis.center for axis in axes], (x_slope, control_slope), *axis_ranges[:2])
    return Scene(
        points, heights, plane, axis_labels, is_date_axis=date_flags, title=title, caption=caption
    )


def _build_scene_markers(
    fit: FittedModel, scene_data: SceneData
) -> tuple[Points, FloatArray, Sequence[AxisRange], list[str]]:
    """Return (markers, vertical coordinates, axis ranges, caption sentences) for `scene_data`.

    A marker represents one row or, for a large sample, one nonempty grid cell. The sentences
    explain the marker areas and report any trimmed rows.
    """
    color_encoding = label_color_encoding(fit, scene_data.color_encoding)
    if isinstance(content := scene_data.content, RowPoints):
        points = build_markers(
            content.points, color_encoding, content.is_weighted, hover=content.row_names
        )
        sentences = [captions.format_marker_area_caption(fit)] * content.is_weighted
        return points, content.points.coordinates[2], content.points.axis_ranges, sentences

    cell_counts = content
    nonempty_cells = np.nonzero(cell_counts.row_counts)
    x, z, y = (
        grid_axis.cell_centers[cell_indices]
        for grid_axis, cell_indices in zip(cell_counts.grid_axes, nonempty_cells, strict=True)
    )
    points = Points(
        x,
        z,
        weights=cell_counts.weight_sums[nonempty_cells],
        color_scale=build_cell_color_scale(color_encoding, cell_counts.color_sums[nonempty_cells])
        if color_encoding
        else None,
        hover=[
            format_count(int(row_count), "row")
            for row_count in cell_counts.row_counts[nonempty_cells]
        ],
    )
    quantity_name = "number" if fit.sample.spec.weight_column is None else "total weight"
    sentences = [
        "Each marker stands for the rows in one cell of a grid; its area shows their "
        f"{quantity_name}."
    ]
    if cell_counts.trimmed_row_count:
        sentences.append(
            f"{captions.format_trimmed_row_count(cell_counts.trimmed_row_count)}, and the markers "
            "at its edge stand for that."
        )
    return points, y, [grid_axis.center_range for grid_axis in cell_counts.grid_axes], sentences
