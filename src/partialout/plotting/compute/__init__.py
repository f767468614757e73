"""The data of a fit's plots: all passes over the rows, and all algebra.

`views` defines the axes and regressions that a plot can show. `plot_data` computes the data of a
2-D plot, and `scene_data` that of the 3-D plot. Both return records of arrays, which the rest of
`plotting` converts to marks and text. `row_coordinates` and `color_encoding` map rows to
coordinates and colors. `scatter_data` reduces those with `point_aggregation` or `density_grid`, and
`algebra` computes bin means, group lines and influence.
"""

from partialout.plotting.compute.algebra import find_varying_columns

__all__ = ["find_varying_columns"]
