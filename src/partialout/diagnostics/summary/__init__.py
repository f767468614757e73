"""The regression summary: the coefficient table, residual quantiles, R² and the F test.

`compute` has the statistics, `result` the result class, and `plot` the coefficient plot.
"""
