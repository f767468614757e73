"""The printed tables of the levels' gaps and ratios, and of the gaps between all pairs."""

from collections.abc import Sequence
from math import isfinite

from partialout.diagnostics.base import build_table_from_columns
from partialout.diagnostics.levels.compute import (
    LevelContrasts,
)
from partialout.diagnostics.levels.formatting import (
    compute_display_order,
    format_few_clusters_note,
)
from partialout.diagnostics.levels.pairs import LevelPairs
from partialout.diagnostics.plot_helpers import convert_slopes_to_units
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import (
    is_binary_column,
)
from partialout.execution.blocks import FloatArray
from partialout.interpretation.estimator_labels import format_estimator_exceptions
from partialout.interpretation.labels import format_x_levels, get_level_names
from partialout.interpretation.units import (
    UnitFormatter,
    build_unit_formatter,
    format_interval_name,
)
from partialout.rendering.documents import Table
from partialout.rendering.numbers import format_interval, format_number, format_p_value
from partialout.text_formatting import join_sentences


def build_ratio_table(fit: FittedModel, ratios: FloatArray, display_order: Sequence[int]) -> Table:
    """Return `ratios`, shape (3, levels), as risk ratios for a binary y and otherwise as lifts."""
    names, is_risk = format_x_levels(fit), is_binary_column(fit, fit.y_index)
    levels = [index for index in display_order if index and isfinite(ratios[0, index])]
    values, low, high = (ratios if is_risk else 100 * (ratios - 1))[:, levels].tolist()
    return build_table_from_columns(
        (f"against {names[0]}", (names[index] for index in levels)),
        ("risk ratio" if is_risk else "lift (%)", (format_number(value, 3) for value in values)),
        (
            format_interval_name(fit),
            (format_interval(*bounds, 3) for bounds in zip(low, high, strict=True)),
        ),
        note="A risk ratio is an adjusted share divided by the reference’s."
        if is_risk
        else "A lift is the gap as a percentage of the reference’s adjusted mean.",
    )


def build_pair_table(fit: FittedModel, pairs: LevelPairs) -> Table:
    """Return the gaps of `pairs` in the sentence's units, with plain and corrected p values."""
    names, units = format_x_levels(fit), build_unit_formatter(fit)
    pair_names = [f"{names[level]} against {names[ref]}" for ref, level in pairs.indices]
    gaps, low, high = convert_slopes_to_units(units, pairs.gaps).tolist()
    return build_table_from_columns(
        ("every pair", pair_names),
        ("adjusted", map(format_number, gaps)),
        (format_interval_name(fit), map(format_interval, low, high, strict=True)),
        ("p", (format_p_value(gap.p) for gap in pairs.gaps)),
        ("Holm’s p", map(format_p_value, pairs.adjusted_p_values.tolist())),
        note=join_sentences(
            _format_unit_note(units),
            "Holm’s p allows for testing every pair; the intervals do not.",
            format_estimator_exceptions(
                fit, list(zip(pair_names, (gap.estimator for gap in pairs.gaps), strict=True))
            ),
        ),
    )


def build_contrast_table(
    fit: FittedModel,
    contrasts: LevelContrasts,
    max_levels: int | None = None,
) -> Table:
    """Return the table of `contrasts` with the reference, truncated to `max_levels` rows.

    The contrasts are in the sentence's units. If those differ from the model's, the coefficient
    replaces the standard error.
    """
    level_names, units = format_x_levels(fit), build_unit_formatter(fit)
    to_display_value = units.to_display_value
    display_order = [i for i in compute_display_order(get_level_names(fit)) if i][:max_levels]
    slopes = [contrasts.adjusted[i] for i in display_order]
    interval_texts = (
        format_interval(to_display_value(slope.ci[0]), to_display_value(slope.ci[1]))
        for slope in slopes
    )
    truncation_note = (
        f"levels() lists all {len(level_names):,} levels."
        if len(display_order) < len(level_names) - 1
        else ""
    )
    return build_table_from_columns(
        (f"against {level_names[0]}", (level_names[i] for i in display_order)),
        (
            "base" if fit.base_covariates else "raw",
            (format_number(to_display_value(contrasts.raw[i])) for i in display_order),
        ),
        ("adjusted", (format_number(to_display_value(slope.slope)) for slope in slopes)),
        *(
            []
            if units.is_rescaled
            else [("std. error", (format_number(slope.se) for slope in slopes))]
        ),
        (format_interval_name(fit), interval_texts),
        *([("coefficient", (format_number(slope.slope) for slope in slopes))] * units.is_rescaled),
        ("p", (format_p_value(slope.p) for slope in slopes)),
        note=join_sentences(
            _format_unit_note(units),
            truncation_note,
            format_few_clusters_note(fit, contrasts),
            format_estimator_exceptions(
                fit,
                [
                    *((level_names[i], contrasts.adjusted[i].estimator) for i in display_order),
                    ("the joint test", contrasts.joint_test.estimator),
                ],
            ),
        ),
    )


def _format_unit_note(units: UnitFormatter) -> str:
    """Return the sentence that gives the gaps' unit, or "" if they have none."""
    return f"Gaps are in {units.unit or 'percent'}." if units.is_rescaled or units.unit else ""
