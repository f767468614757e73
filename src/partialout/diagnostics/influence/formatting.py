"""The text that the table and the plot of the influence diagnostic share."""

import numpy as np

from partialout.diagnostics.influence.compute import LeaveOneOutEstimates
from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import FloatArray, IntArray
from partialout.interpretation.labels import format_display_name
from partialout.rendering.numbers import MISSING_VALUE_TEXT, format_number


def format_unit_noun(fit: FittedModel, by: str | None) -> str:
    """Return the noun for the omitted unit: "row", or a group of the column `by`."""
    return "row" if by is None else f"{format_display_name(fit, by)} group"


def format_variation_name(fit: FittedModel) -> str:
    """Return a phrase for the residual variation of x, such as "variation left in price"."""
    source_phrase = "that the instruments give" if fit.instruments else "left in"
    return f"variation {source_phrase} {format_display_name(fit, fit.x_term)}"


def format_precise_slope(value: float, slope: float, slopes_without: FloatArray) -> str:
    """Return `value` with enough digits (4 to 12) to distinguish `slopes_without` from `slope`."""
    max_change = np.nanmax(np.abs(slopes_without - slope), initial=0.0)
    digit_count = np.log10(abs(slope) / max_change) + 3 if slope and max_change else 0
    return format_number(value, int(np.clip(digit_count, 4, 12)), trim_zeros=False)


def format_slopes_without(
    fit: FittedModel, leave_one_out: LeaveOneOutEstimates, unit_indices: IntArray
) -> list[str]:
    """Return the slopes of `leave_one_out` at `unit_indices` as text.

    "≈" marks an approximation, and an unidentified slope is "no slope".
    """
    slopes_without = leave_one_out.slopes_without[unit_indices]
    return [
        "≈ " * (not is_exact)
        + format_precise_slope(slope, fit.slope, slopes_without).replace(
            MISSING_VALUE_TEXT, "no slope"
        )
        for slope, is_exact in zip(
            slopes_without, leave_one_out.is_exact[unit_indices], strict=True
        )
    ]
