"""Measurement and wrapping of chart text, and selection of ticks, without drawing."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, lru_cache
from itertools import pairwise

lazy from matplotlib.font_manager import FontProperties, findfont, get_font
lazy from matplotlib.ticker import MaxNLocator

from partialout.rendering.charts import palette
from partialout.rendering.charts.dates import compute_date_ticks
from partialout.rendering.charts.description import AxisRange, ColoredMark, Tick
from partialout.rendering.symbols import escape_control_characters

# Font sizes, in points.
TITLE_FONT_SIZE = 11.5
PANEL_TITLE_FONT_SIZE = 10.0
LABEL_FONT_SIZE = 9.5
TICK_FONT_SIZE = 8.5
SMALL_FONT_SIZE = 8.0

LINE_HEIGHT = 1.3  # A multiple of the font size.
# Padding in points around a number drawn on a line, which would otherwise look like a minus sign.
INLINE_LABEL_PADDING = 2.3


@dataclass(frozen=True, eq=False)
class TextMark(ColoredMark):
    """Text anchored at (`x`, `y`) and shifted right and up by `offset` points.

    When it is one of a panel's marks, the layout wraps the text, computes `offset` from
    `direction`, and widens automatic axis ranges so that the text fits.
    """

    text: str
    x: float
    y: float
    offset: tuple[float, float] = (0, 0)
    _: KW_ONLY
    # The text extends right (1) or left (-1) of its position, or is centered (0).
    direction: int = 0
    # For x and y: whether the coordinate is a fraction of the panel instead of a data value.
    is_axes_fraction: tuple[bool, bool] = (False, False)
    font_size: float = TICK_FONT_SIZE
    color: str = palette.TEXT_COLOR
    padding: float = 0  # Opaque white padding, in points. At 0 the background is translucent.
    has_border: bool = False
    has_leader_line: bool = False  # Whether a line connects the text to its anchor.

    @property
    def is_side_label(self) -> bool:
        """Whether the mark is in the column of text to the right of a panel's rows."""
        return self.is_axes_fraction == (True, False)

    @property
    def background_opacity(self) -> float:
        """The opacity of the text's white background."""
        return 1 if self.padding else 0.75

    @property
    def padded_size(self) -> tuple[float, float]:
        """The text's width and height in points, including `padding`."""
        width = measure_text_width(self.text, self.font_size)
        height = measure_text_height(self.text, self.font_size)
        return width + 2 * self.padding, height + 2 * self.padding


@cache
def _measure_glyph_advance(character: str) -> float:
    """Return the width of `character` in DejaVu Sans, as a fraction of the font size.

    A character that the font lacks gets a fixed estimate. DejaVu Sans is a wide font, so text that
    fits in it also fits in most other fonts.
    """
    font = get_font(findfont(FontProperties(family="DejaVu Sans", style="normal", weight="normal")))
    if not font.get_char_index(ord(character)):
        return 1.15 if unicodedata.east_asian_width(character) in "WF" else 0.8
    font.set_size(100, 72)
    return font.load_char(ord(character)).linearHoriAdvance / 2**16 / 100


@lru_cache(4096)  # Resizing a chart measures the same labels repeatedly.
def measure_text_width(text: str, font_size: float) -> float:
    """Return the width of the longest line of `text`, in points."""
    return (
        max(sum(map(_measure_glyph_advance, line)) for line in text.split("\n")) * font_size * 1.02
    )


def measure_text_height(text: str, font_size: float) -> float:
    """Return the height of all lines of `text` in points, or 0 if `text` is empty."""
    return (text.count("\n") + 1) * font_size * LINE_HEIGHT if text else 0.0


def wrap_chart_text(text: str, font_size: float, max_width: float, max_lines: int = 12) -> str:
    """Wrap `text` to `max_width` points, and truncate it with an ellipsis after `max_lines`.

    Line breaks are kept, and other control characters are escaped.
    """
    lines: list[str] = []
    for remainder in map(escape_control_characters, text.splitlines()):
        while (
            len(remainder) > 1
            and measure_text_width(remainder, font_size) > max_width
            and len(lines) <= max_lines
        ):
            break_index = _find_line_break(remainder, font_size, max_width)
            lines.append(remainder[:break_index].rstrip())
            remainder = remainder[break_index:].lstrip()
        lines.append(remainder)
    if len(lines) > max_lines:
        lines = [*lines[: max_lines - 1], lines[max_lines - 1][:-1] + "…"]
    return "\n".join(lines)


def wrap_category_ticks(ticks: Sequence[Tick], spacing: float) -> tuple[list[Tick], bool]:
    """Return (ticks with wrapped labels, whether to rotate the labels by 90°).

    `spacing` is the distance between adjacent ticks, in points. If there are 12 or more ticks and
    their labels do not fit, or if even rotated labels would overlap, only an evenly spaced subset
    is kept. Labels are rotated if adjacent ones would overlap unless words were broken, and the
    kept ticks are less than 70 points apart.
    """
    word_widths = [
        max(measure_text_width(word, TICK_FONT_SIZE) for word in [*label.split(), ""])
        for _, label in ticks
    ]
    line_height = TICK_FONT_SIZE * LINE_HEIGHT
    min_spacing = min(max(word_widths) + 5, 60) if len(ticks) >= 12 else line_height
    step = math.ceil(min_spacing / spacing)
    available_width = spacing * step
    # A word may exceed the available width if its neighbors are narrower.
    wrapped_ticks = [
        (position, wrap_chart_text(label, TICK_FONT_SIZE, max(available_width - 5, width), 4))
        for (position, label), width in zip(ticks[::step], word_widths[::step], strict=True)
    ]
    label_widths = (measure_text_width(label, TICK_FONT_SIZE) for _, label in wrapped_ticks)
    if all((left + right) / 2 + 4 <= available_width for left, right in pairwise(label_widths)):
        return wrapped_ticks, False
    is_rotated = available_width < 70
    max_width, max_lines = (
        (90, int(available_width / line_height) or 1) if is_rotated else (available_width - 5, 4)
    )
    return [
        (position, wrap_chart_text(label, TICK_FONT_SIZE, max_width, max_lines))
        for position, label in ticks[::step]
    ], is_rotated


def _find_line_break(line: str, font_size: float, max_width: float) -> int:
    """Return the index at which to break `line` so that the first part fits `max_width` points.

    The space before a bracket that would be split is preferred if the rest of `line` then fits,
    which keeps an interval on one line. Next come any space, then punctuation, then any character
    boundary.
    """
    fitting_length, used_width = 0, 0.0
    while (
        fitting_length < len(line)
        and (used_width := used_width + measure_text_width(line[fitting_length], font_size))
        <= max_width
    ):
        fitting_length += 1
    bracket_index = max(line.rfind(bracket, 0, fitting_length + 2) for bracket in (" (", " ["))
    if (
        bracket_index > 0
        and {")", "]"}.isdisjoint(line[bracket_index:fitting_length])
        and measure_text_width(line[bracket_index + 1 :], font_size) <= max_width
    ):
        return bracket_index
    if (space_index := line.rfind(" ", 0, fitting_length + 1)) > 0:
        return space_index
    return max(line.rfind(separator, 0, fitting_length) for separator in "_-/:,.") + 1 or max(
        fitting_length, 1
    )


@lru_cache(256)  # Layout and drawing request the same ticks repeatedly.
def compute_round_ticks(limits: AxisRange, max_ticks: int) -> Sequence[float]:
    """Return about `max_ticks` round numbers within `limits`; at least two if the limits differ."""
    low, high = sorted(limits)
    if not high > low:
        return [low]
    candidate_ticks = MaxNLocator(max_ticks, steps=[1, 2, 5, 10]).tick_values(low, high)
    tolerance = 1e-9 * (high - low)
    return [
        float(value) for value in candidate_ticks if low - tolerance <= value <= high + tolerance
    ]


def _find_last_digit_exponent(values: Sequence[float]) -> int:
    """Return the power of ten of the last digit needed to print the tick `values`.

    For example, return -2 for 0.25, 0.5 and 0.75. `values` must have at least two distinct numbers.
    The result is at most 2 below the power of ten of their smallest spacing.
    """
    spacing_exponent = math.floor(
        math.log10(
            min(
                upper_value - lower_value
                for lower_value, upper_value in pairwise(sorted(set(values)))
            )
        )
        + 0.01
    )
    for exponent in range(
        spacing_exponent, spacing_exponent - 3, -1
    ):  # User-supplied ticks need not be round.
        if all(abs(math.remainder(value / 10.0**exponent, 1)) < 0.01 for value in values):
            break
    return exponent


def select_tick_exponent(values: Sequence[float]) -> int | None:
    """Return the power of ten that all labels of the tick `values` share in scientific notation.

    Return None if the labels should use fixed notation, which is the case unless the values are
    very small, or very large and round.
    """
    max_magnitude = max(map(abs, values), default=0)
    if len(set(values)) > 1 and (
        max_magnitude < 1e-4 or (max_magnitude >= 1e7 and _find_last_digit_exponent(values) >= 5)
    ):
        return math.floor(math.log10(max_magnitude) + 1e-9)
    return None


def format_tick_labels(values: Sequence[float]) -> list[str]:
    """Format the tick `values` uniformly, with the fewest digits that distinguish them.

    matplotlib's default formatter would move an offset or an exponent to a corner of the panel.
    """
    if len(set(values)) < 2:
        labels = [f"{value:g}" for value in values]
    elif (exponent := select_tick_exponent(values)) is not None:
        decimals = max(exponent - _find_last_digit_exponent(values), 0)
        labels = [
            f"{value / 10.0**exponent:.{decimals}f}e{exponent}" if value else "0"
            for value in values
        ]
    else:
        # Years get no thousands separator.
        thousands_separator = "," if max(map(abs, values)) >= 1e4 else ""
        format_spec = f"z{thousands_separator}.{max(-_find_last_digit_exponent(values), 0)}f"
        labels = [format(value, format_spec) for value in values]
    return [label.replace("-", "−") for label in labels]


def compute_labeled_ticks(limits: AxisRange, max_ticks: int, is_date: bool) -> list[Tick]:
    """Return (position, label) for about `max_ticks` round numbers or dates within `limits`."""
    if is_date:
        return compute_date_ticks(limits, max_ticks)
    values = compute_round_ticks(limits, max_ticks)
    return list(zip(values, format_tick_labels(values), strict=True))


def select_axis_ticks(
    limits: AxisRange, axis_length: float, horizontal: bool, is_date: bool
) -> tuple[int, list[Tick]]:
    """Return (tick limit, labeled ticks) for an axis that spans `limits` in `axis_length` points.

    The limit on the tick count starts between 5 and 9, and is lowered until adjacent labels do not
    overlap. It is never lower than 3 for dates, or 2 for numbers.
    """
    initial_max_ticks = (
        8 if is_date else min(max(round(axis_length / (40 if horizontal else 28)), 5), 9)
    )
    for max_ticks in range(initial_max_ticks, 2 if is_date else 1, -1):
        ticks = compute_labeled_ticks(limits, max_ticks, is_date)
        if len(ticks) < 2:
            break
        min_spacing = 28.0 if is_date else 13.0  # On the y axis, a date label may have two lines.
        if horizontal:
            min_spacing = max(measure_text_width(label, TICK_FONT_SIZE) for _, label in ticks) + (
                10 if is_date else 8
            )
        if min_spacing <= (ticks[1][0] - ticks[0][0]) / abs(limits[1] - limits[0]) * axis_length:
            break
    return max_ticks, ticks
