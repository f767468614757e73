"""Leave-one-out influence on the slope (DFBETA) and partial leverage, by row or by group.

`compute` has the leave-one-out slopes, and `flip_search` the search for the approximate most
influential set of Broderick, Giordano and Meager. `result` has the result class, `plot` the chart,
and `formatting` the shared text.
"""
