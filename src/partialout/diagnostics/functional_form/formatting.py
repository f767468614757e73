"""The labels and formatted values that the functional form results and their plots share."""

from partialout.diagnostics.functional_form.compute import SlopeComparison
from partialout.diagnostics.specifications.journal_table import TableStyle

ORIGINAL_FIT_LABEL = "As fitted"


def format_slope_value(comparison: SlopeComparison, value: float) -> str:
    """Format a slope or a standard error with the decimals that suit both compared slopes."""
    return TableStyle().make_number_formatter([comparison.original, comparison.flexible])(value)
