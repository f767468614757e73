"""Tick selection for axes whose values are days since 1970.

matplotlib's AutoDateLocator crowds ticks at month boundaries (the 29th, then the 1st) and does not
support years after 9999, so this module defines the tick steps.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from partialout.rendering.charts.description import AxisRange

# The round multiples of each datetime64 unit, from the finest step to the coarsest.
_TICK_STEPS_BY_UNIT = frozendict(
    {
        "s": (1, 5, 15, 30),
        "m": (1, 2, 5, 15, 30),
        "h": (1, 2, 3, 6, 12),
        "D": (1, 2, 4, 7, 14),
        "M": (1, 2, 3, 6),
        "Y": (1, 2, 5, 10, 20, 50, 100, 200, 500, 1_000, 10_000, 100_000),
    }
)
_SECONDS_PER_DAY = 86_400


def compute_date_ticks(limits: AxisRange, max_ticks: int) -> list[tuple[float, str]]:
    """Return (days since 1970, label) for at most `max_ticks` round times within `limits`.

    `max_ticks` is exceeded only if the next coarser step would give fewer than two ticks. Labels
    look like "1985", "2021-04" or "2021-04-09", with the time of day on a second line if needed.
    """
    low, high = sorted(limits)
    time_bounds = np.array(
        [math.ceil(low * _SECONDS_PER_DAY), math.floor(high * _SECONDS_PER_DAY)], "datetime64[s]"
    )
    candidates = _iter_tick_candidates(time_bounds)
    unit, tick_offsets = next(candidates)
    for coarser_candidate in candidates:
        if len(tick_offsets) <= max_ticks or len(coarser_candidate[1]) < 2:
            break
        unit, tick_offsets = coarser_candidate
    tick_times = np.array(tick_offsets, int).astype(f"datetime64[{unit}]")
    tick_days = tick_times.astype("datetime64[s]").astype(int) / _SECONDS_PER_DAY
    labels = (
        (tick_times.astype("datetime64[m]") if unit == "h" else tick_times).astype(str).tolist()
    )
    return [
        (day, label.replace("T", "\n"))
        for day, label in zip(tick_days.tolist(), labels, strict=True)
    ]


def _iter_tick_candidates(bounds: NDArray[np.datetime64]) -> Iterator[tuple[str, range]]:
    """Yield (unit, tick offsets) for each tick step, from the finest to the coarsest.

    The offsets count that datetime64 unit since 1970, and lie within `bounds`.
    """
    for unit, tick_steps in _TICK_STEPS_BY_UNIT.items():
        start_time, stop_time = bounds.astype(f"datetime64[{unit}]")
        first_offset = int(start_time.astype(int) + (start_time < bounds[0]))
        last_offset = int(stop_time.astype(int))
        epoch_offset = 1970 if unit == "Y" else 0
        for step in tick_steps:
            yield (
                unit,
                range(first_offset + -(first_offset + epoch_offset) % step, last_offset + 1, step),
            )
