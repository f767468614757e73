"""Effect heterogeneity (subgroup analysis): a fit for each group, and a Wald test of equality.

The pooled slope is decomposed into the groups' slopes with their regression weights. `compute` has
the statistics, `result` the result class, `plot` the forest plot, and `formatting` the shared text.
"""
