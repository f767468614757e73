"""Tests of the line breaks in chart text."""

from partialout.rendering.charts.text import measure_text_width, wrap_chart_text

FONT_SIZE = 10


def wrap_at(text, fitting_text):
    """Return the lines of `text`, wrapped to the width of `fitting_text`."""
    width = measure_text_width(fitting_text, FONT_SIZE) + 1
    return wrap_chart_text(text, FONT_SIZE, width).splitlines()


def test_interval_is_not_split():
    lines = wrap_at("Gentoo +836 g (+669 to +1,004)", "Gentoo +836 g (+669 to")
    assert lines == ["Gentoo +836 g", "(+669 to +1,004)"]


def test_closed_bracket_does_not_end_a_line_early():
    first_line = "Each gap is in mass (g), male against female."
    assert wrap_at(f"{first_line} Bars are wide.", first_line) == [first_line, "Bars are wide."]
