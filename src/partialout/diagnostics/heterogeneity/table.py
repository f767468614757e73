"""The printed table of the groups' slopes."""

from dataclasses import replace
from math import nan

import numpy as np

from partialout.diagnostics.base import build_table_from_columns
from partialout.diagnostics.heterogeneity.compute import Subgroup, select_reported_groups
from partialout.diagnostics.heterogeneity.formatting import (
    format_grouping_names,
    format_size_shortfall,
    with_pooled_group,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import FloatArray
from partialout.interpretation.conclusions import get_display_slopes
from partialout.interpretation.units import (
    build_unit_formatter,
    format_confidence_set,
    format_interval_name,
)
from partialout.rendering.documents import Table, TableSection
from partialout.rendering.numbers import MISSING_VALUE_TEXT, format_number_column
from partialout.text_formatting import format_list


def build_group_table(
    fit: FittedModel, column: str, groups: list[Subgroup], weights: FloatArray
) -> Table:
    """Return a row for each of the `groups` of `column`, then one for the pooled `fit`.

    The values are in the sentence's units and, if those differ from the model's, the coefficient
    follows. A group that `select_reported_groups` omits has only its coefficient.
    """
    displayed_groups, units = with_pooled_group(fit, groups), build_unit_formatter(fit)
    slopes = [group.adjusted_slope for group in displayed_groups]
    raw_values, adjusted_values = zip(
        *(get_display_slopes(group.fit) if group.fit else (nan, nan) for group in displayed_groups),
        strict=True,
    )
    raw_texts, adjusted_texts = map(format_number_column, (raw_values, adjusted_values))
    interval_texts = [format_confidence_set(slope, 3) for slope in slopes]
    coefficient_columns = [("s.e.", format_number_column(slope.se for slope in slopes))]
    reported_fits = {fit, *(group.fit for group in select_reported_groups(groups))}
    if units.is_rescaled:
        units = units.with_slope_precision(fit.adjusted_slope)
        coefficient_columns.insert(0, ("coefficient", adjusted_texts))
        raw_texts, adjusted_texts = (
            [
                units.format_signed(value) if group.fit in reported_fits else MISSING_VALUE_TEXT
                for group, value in zip(displayed_groups, values, strict=True)
            ]
            for values in (raw_values, adjusted_values)
        )
        interval_texts = list(map(units.format_signed_set, slopes))
    for index, group in enumerate(groups):
        if group.is_too_small and (group.fit not in reported_fits or np.isnan(slopes[index].se)):
            interval_texts[index] = format_size_shortfall(fit)
    weight_texts = [*(f"{weight:z.1%}" for weight in weights), ""]
    table = build_table_from_columns(
        (
            format_list(format_grouping_names(fit, column)),
            (group.label for group in displayed_groups),
        ),
        ("rows", (f"{group.row_count:,}" for group in displayed_groups)),
        ("base" if fit.base_covariates else "raw", raw_texts),
        ("adjusted", adjusted_texts),
        (format_interval_name(fit), interval_texts),
        *coefficient_columns,
        *([] if np.isnan(weights).any() else [("weight", weight_texts)]),
        note=units.format_table_note(),
        is_primary=True,
    )
    return replace(table, rows=[*table.rows[:-1], TableSection(), table.rows[-1]])
