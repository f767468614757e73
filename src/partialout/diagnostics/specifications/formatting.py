"""The labels that the specifications result and its plot share."""

from partialout.diagnostics.specifications.compute import SpecificationSet
from partialout.diagnostics.specifications.journal_table import TableStyle, build_inclusion_rows
from partialout.interpretation.estimator_labels import (
    format_estimator_alternatives,
    format_estimator_note,
)
from partialout.interpretation.labels import format_covariance_label
from partialout.interpretation.units import format_confidence_level

_MAX_NAMED_MODELS = 12  # With more models, the note does not say which has which estimator.


def format_estimand(specifications: SpecificationSet, style: TableStyle) -> str:
    """Return a phrase such as "slope of wage on educ", or "gap in wage (…)" for a contrast.

    Return "slope" if the models differ in x or y.
    """
    fit = specifications.fits[0]
    if not specifications.is_comparable:
        return "slope"
    if fit.contrast:
        return f"gap in {style.format_y_label(fit)} ({style.format_x_label(fit)})"
    return f"slope of {style.format_y_label(fit)} on {style.format_x_label(fit)}"


def format_interval_name(specifications: SpecificationSet) -> str:
    """Return a name such as "95% interval", without the level if the models' levels differ."""
    if specifications.has_common_level:
        return f"{format_confidence_level(specifications.fits[0])} interval"
    return "confidence interval"


def format_covariance_note(specifications: SpecificationSet) -> str:
    """Return the sentence that names the models' covariance estimators, or says that they vary."""
    if len(specifications.fits) == 1:
        if len(specifications.models) > _MAX_NAMED_MODELS:
            labels_text = format_estimator_alternatives(
                specifications.fits[0], specifications.estimates
            )
            return f"Standard errors are {labels_text}."
        names = [model.name for model in specifications.models]
        return format_estimator_note(specifications.fits[0], names, specifications.estimates)
    labels = {format_covariance_label(fit) for fit in specifications.fits}
    return f"Standard errors are {min(labels) if len(labels) == 1 else 'as in each fit'}."


def label_varying_covariates(
    specifications: SpecificationSet, style: TableStyle
) -> dict[str, list[bool]]:
    """Return a dictionary from covariate label to its inclusion mask over the models.

    Covariates that every model includes are omitted. A fixed effect's label ends in "effects", and
    a duplicate label gets a numeric suffix.
    """
    control_rows, effect_rows = build_inclusion_rows(specifications.models, style)
    inclusions: dict[str, list[bool]] = {}
    for name, mask in (*control_rows, *((f"{name} effects", mask) for name, mask in effect_rows)):
        if not all(mask):
            inclusions[f"{name} ({len(inclusions) + 1})" if name in inclusions else name] = mask
    return inclusions
