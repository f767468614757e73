"""Conversions from slope estimates to the arrays and marks that plots and tables share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from partialout.estimation.slope import Slope
from partialout.execution.blocks import FloatArray
from partialout.interpretation.units import UnitFormatter
from partialout.rendering.charts import Intervals


def extract_slope_columns(slopes: Sequence[Slope], *names: str) -> dict[str, FloatArray]:
    """Return a dictionary from each attribute name in `names` to its values across `slopes`.

    Each value is a float array of shape (slopes,). The names "low" and "high" select the lower and
    the upper bound of `ci`.
    """

    def get_value(slope: Slope, name: str) -> Any:
        return slope.ci[name == "high"] if name in ("low", "high") else getattr(slope, name)

    return {
        name: np.array([get_value(slope, name) for slope in slopes], np.float64) for name in names
    }


def build_confidence_set_marks(
    positioned_slopes: Iterable[tuple[int, Slope]],
    convert: Callable[[float], float] = float,
    **style: Any,
) -> Intervals:
    """Return an `Intervals` mark with a line for each interval of each slope's confidence set.

    `positioned_slopes` holds (axis position, slope) pairs. `convert` maps each bound to the units
    of the value axis, and the `style` keywords are passed to `Intervals`.
    """
    lines = [
        (position, convert(low), convert(high))
        for position, slope in positioned_slopes
        for low, high in slope.intervals
    ]
    return Intervals(*np.reshape(lines, (-1, 3)).T, **style)


def convert_slopes_to_units(units: UnitFormatter, slopes: Sequence[Slope]) -> FloatArray:
    """Return `slopes` converted to the display units of `units`, with shape (3, slopes).

    The rows are the estimates, the converted lower bounds and the converted upper bounds.
    """
    return np.array(
        [[units.to_display_value(value) for value in (slope.slope, *slope.ci)] for slope in slopes]
    ).T
