"""The text that the table and the plot of the linearity diagnostic share."""

import numpy as np

from partialout.diagnostics.linearity.compute import Binscatter
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical
from partialout.execution.blocks import FloatArray
from partialout.interpretation.labels import format_display_name, get_contrast_names
from partialout.rendering.numbers import format_number_column
from partialout.text_formatting import format_list


def format_replaced_terms(fit: FittedModel, binscatter: Binscatter) -> str:
    """Return the names of the x-derived controls that the bins replace, as text; "" if none."""
    replaced_terms = (term for term in fit.controls if term not in binscatter.linear_model.controls)
    return format_list(format_display_name(fit, term) for term in replaced_terms)


def format_x_values(fit: FittedModel, x: FloatArray) -> list[str]:
    """Return each value of `x` as text: a date if the x of `fit` is a date, otherwise a number.

    For a categorical x, ignore `x` and return the names of the reference and the contrasted level.
    """
    if fit.x_term.kind == "date":
        return [str(day) for day in np.rint(x).astype("datetime64[D]")]
    if not is_x_categorical(fit):
        return format_distinguishable_numbers(x)
    return list(get_contrast_names(fit)[::-1])


def format_distinguishable_numbers(values: FloatArray) -> list[str]:
    """Return `values` as text, with enough significant digits to show their differences.

    The precision is 4 digits plus the number of leading digits that the values share, at most 12.
    """
    finite_values = values[np.isfinite(values)]
    value_range = float(np.ptp(finite_values)) if len(finite_values) else 0.0
    shared_digit_count = (
        int(np.log10(np.abs(finite_values).max() / value_range)) if value_range else 0
    )
    return format_number_column(values, 4 + min(max(shared_digit_count, 0), 8))
