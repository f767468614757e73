"""Adjusted means (predictive margins) and contrasts for each level of a categorical x.

Where the levels are times relative to an event, `event_study` summarizes and plots them.
`compute`, `pairs` and `ratios` have the statistics, `result` the result class, `plot` the charts,
`tables` the printed tables, and `formatting` the shared order, scale and text.
"""
