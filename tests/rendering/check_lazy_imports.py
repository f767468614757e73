"""Check that saving a chart imports no unneeded library and leaves rcParams unchanged.

The script must run in a new process, in which those libraries are not yet imported.
"""

import sys

lazy import matplotlib

from partialout.rendering import charts

chart = charts.Chart([charts.Panel([charts.Points([0, 1], [0, 1])])])
assert "matplotlib" not in sys.modules
charts.save_chart(chart, "a.html")
assert "plotly" not in sys.modules
original_rc_params = dict(dict.items(matplotlib.rcParams))
charts.save_chart(chart, "a.pdf")
assert original_rc_params == dict(dict.items(matplotlib.rcParams))
assert "matplotlib.pyplot" not in sys.modules
