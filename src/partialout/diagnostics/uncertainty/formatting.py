"""The labels that the table and the plot of the uncertainty diagnostic share."""

from math import isinf

from partialout.diagnostics.uncertainty.compute import RESAMPLING_METHOD_NAMES, InferenceVariant
from partialout.diagnostics.uncertainty.randomization import RandomizationTest
from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.labels import (
    format_display_name,
    format_grouping_name,
    format_vcov_name,
    get_term_condition,
)
from partialout.text_formatting import format_list


def format_method_name(variant: InferenceVariant) -> str:
    """Return the display name of the inference method of `variant`."""
    return RESAMPLING_METHOD_NAMES.get(variant.method) or format_vcov_name(variant.method)


def format_randomization_note(fit: FittedModel, test: RandomizationTest) -> str:
    """Return the sentences that state how `test` reassigned x, and what it assumes."""
    names = [format_grouping_name(fit, name) for name in test.design.columns]
    units = f"values of {names[0]}" if names else "rows"
    x_name = "whether " * bool(get_term_condition(fit.x_term)) + format_display_name(
        fit, fit.x_term
    )
    text = f"The randomization test reassigns {x_name} among the {test.unit_count:,} {units}"
    if test.block_columns:
        text += f" within each {format_grouping_name(fit, '^'.join(test.block_columns))}"
    if test.design.period_column:
        text += f", moving whole histories over {names[1]}"
    text += (
        f", in all {test.assignment_count:,} possible ways. "
        if test.is_exhaustive
        else f", in {test.assignment_count - 1:,} random ways. "
    )
    text += "It assumes that all were equally likely, and that every row has the same effect."
    if isinf(test.slope.ci[0]):
        text += " With so few distinct assignments it can rule out no slope at all."
    return text


def format_cluster_names(fit: FittedModel, variant: InferenceVariant) -> str:
    """Return the display names of the cluster columns of `variant`, joined as a list."""
    return format_list(format_display_name(fit, name) for name in variant.cluster_columns)


def format_variant_name(fit: FittedModel, variant: InferenceVariant) -> str:
    """Return the method of `variant` and its clusters, such as "CR2 by firm"."""
    method_name = format_method_name(variant)
    return (
        f"{method_name} by {format_cluster_names(fit, variant)}"
        if variant.cluster_columns
        else method_name
    )
