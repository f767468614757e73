"""The slope's confidence interval under each applicable covariance estimator.

`compute` has the comparison, and `wild_bootstrap` the wild cluster bootstrap that it includes.
`result` has the result class, `plot` the forest plot, and `formatting` the shared labels.
"""
