"""The explorer's sliders, and the presets that set them to illustrative values."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Slider:
    """A slider for one simulation parameter, with its range, step and initial value `start`.

    `name` is also the parameter's key in the URL hash. `lesson` selects which of the explorer's two
    lessons show the slider.
    """

    name: str
    label: str
    low: float
    high: float
    step: float
    start: float
    lesson: Literal["first", "second", "both"] = "first"


@dataclass(frozen=True)
class Preset:
    """A named combination of the true slopes of x and z and their correlation.

    `sentence` describes what adjusting for z does with these values, when the noise and row count
    sliders are at their defaults.
    """

    name: str
    slope_x: float
    slope_z: float
    correlation: float
    sentence: str


STRENGTH_SLIDER = Slider("strength", "Strength, s", 0, 2, 0.1, 1, "second")
ROW_COUNT_SLIDER = Slider("n", "Number of points", 10, 1000, 10, 200, "both")
SLIDERS = (
    Slider("slope_x", "True slope of x", -4, 4, 0.1, 2),
    Slider("slope_z", "True slope of z", -4, 4, 0.1, -2),
    Slider("correlation", "Correlation of x, z", -0.95, 0.95, 0.01, 0.8),
    Slider("noise", "Noise in y", 0, 4, 0.1, 1),
    STRENGTH_SLIDER,
    ROW_COUNT_SLIDER,
)

CUSTOM_SETTINGS_TEXT = "Your own settings. The slopes differ when z is related to both x and y."
PRESETS = (
    Preset(
        "Strengthens",
        2,
        -2,
        0.8,
        "z rises with x but pulls y down, hiding most of x’s slope. Adjusting strengthens it.",
    ),
    Preset(
        "Weakens",
        2,
        2,
        0.8,
        "z rises with x and pushes y up, so x gets credit for both. Adjusting weakens the slope.",
    ),
    Preset(
        "Reverses",
        1.5,
        -3.5,
        0.8,
        "z pulls y down so hard that the raw slope points the wrong way. Adjusting reverses it.",
    ),
    Preset(
        "Unrelated z, up",
        2,
        2,
        0,
        "z pushes y up but is uncorrelated with x. Adjusting leaves the slope alone.",
    ),
    Preset(
        "Unrelated z, down",
        2,
        -2,
        0,
        "z pulls y down but is uncorrelated with x. Adjusting leaves the slope alone.",
    ),
    Preset(
        "Nothing related",
        0,
        0,
        0,
        "x, y and z have nothing to do with one another, so adjusting changes nothing.",
    ),
    Preset(
        "Only narrows x",
        0,
        0,
        0.8,
        "Neither x nor z moves y: both slopes are 0 but for chance. "
        "Adjusting only narrows x’s spread.",
    ),
)
