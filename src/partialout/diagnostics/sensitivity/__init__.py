"""Sensitivity to omitted variable bias, after Cinelli and Hazlett (2020).

`compute` has the robustness values and the bounds on the slope for multiples of a benchmark
covariate, `result` the result class, and `plot` the contour plot.
"""
