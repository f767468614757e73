"""The covariate-adjusted binscatter of Cattaneo, Crump, Farrell and Feng (2024).

`compute` has the binscatter, `spline_test` the score test of linearity against a linear spline, and
`piecewise_basis` the regression that both use. `result` has the result class, `plot` the chart, and
`formatting` the shared text.
"""
