"""Tests of multi-panel charts drawn on a single user-supplied Axes."""

import pytest
from matplotlib.figure import Figure

import partialout as po


@pytest.mark.parametrize("is_subplot", [True, False])
def test_panels_subdivide_user_axes(is_subplot):
    figure = Figure((12, 8))
    ax = figure.add_subplot(2, 1, 2) if is_subplot else figure.add_axes((0.1, 0.1, 0.8, 0.4))
    original_bounds = ax.get_position()
    assert po.fit("y ~ x + z", po.example("students")).influence().plot(ax=ax) is figure
    left_bounds, right_bounds = (panel_axes.get_position() for panel_axes in figure.axes)
    assert figure.axes[0] is ax and left_bounds.x1 < right_bounds.x0
    assert [*left_bounds.p0, *right_bounds.p1] == pytest.approx(original_bounds.extents)
