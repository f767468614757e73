"""Plots of a fit: scatter layers, fitted lines and their confidence bands, in 2-D and 3-D.

`dispatch` selects the plot kind and `options` validates the options. `compute` makes every pass
over the rows and returns arrays. `kinds` and `plot3d` define each plot, and `plot_builder`,
`scatter_layers`, `color_mapping` and `captions` convert the computed data to marks and text.
"""

from partialout.plotting.dispatch import build_fit_plot, draw_fit_plot

__all__ = ["build_fit_plot", "draw_fit_plot"]
