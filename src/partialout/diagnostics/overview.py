"""The document that `print(fit)` shows: the raw and adjusted slopes, and the sample's details."""

from partialout.diagnostics.headline import format_lead_sentence
from partialout.estimation.average_fit import find_average_fit, select_lead_fit
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.iv_stages import fit_without_instruments
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.interpretation.conclusions import (
    format_exclusion_restriction,
    get_display_slopes,
)
from partialout.interpretation.estimator_labels import format_estimator_exceptions
from partialout.interpretation.instruments import (
    format_disagreement_warning,
    format_overidentification_test,
    format_weak_instrument_warning,
)
from partialout.interpretation.labels import (
    format_baseline_label,
    format_covariance_label,
    format_display_name,
    format_slope_title,
    get_contrast_names,
)
from partialout.interpretation.notes import (
    format_note,
    format_secondary_notes,
    format_warnings,
)
from partialout.interpretation.subset import add_subset_to_document, format_subset
from partialout.interpretation.units import (
    build_unit_formatter,
    format_confidence_set,
    format_interval_name,
)
from partialout.rendering.documents import Document, Element, NoteBlock, Paragraph, Table
from partialout.rendering.numbers import format_number, format_p_value, format_percent
from partialout.text_formatting import format_count, format_list, join_sentences
lazy from partialout.diagnostics.levels.compute import compute_level_contrasts
lazy from partialout.diagnostics.levels.tables import build_contrast_table

_MAX_PRINTED_LEVELS = 24
_MAX_ROW_LABEL_LENGTH = 24


def build_overview(fit: FittedModel) -> Document:
    """Return the printed form of `fit`: its slopes, conclusion, sample details and notes.

    Four parts read the data again: the average of a slope that varies, the test of the change from
    the raw slope, the contrasts of an x with more than two levels, and the least squares slope of
    an instrumented fit. They are omitted if the data source has changed since the fit.
    """
    is_multilevel, lead_fit = len(fit.x_term.levels) > 2, select_lead_fit(fit)
    # A fit must still print after its source has changed, using only the stored results.
    can_read_rows = (is_multilevel or bool(fit.instruments)) and _is_source_unchanged(fit)
    elements: list[Element] = [
        _build_slope_table(fit, can_read_rows),
        Paragraph(format_lead_sentence(fit)),
    ]
    elements += map(Paragraph, format_warnings(fit))
    if fit.instruments:
        instrument_text = join_sentences(
            format_weak_instrument_warning(fit),
            format_disagreement_warning(fit),
            format_exclusion_restriction(fit),
        )
        elements.append(Paragraph(instrument_text))
    elif can_read_rows:
        contrasts = compute_level_contrasts(lead_fit)
        elements.append(build_contrast_table(lead_fit, contrasts, _MAX_PRINTED_LEVELS))
    elements.append(_build_fit_details_table(fit))
    elements += [Paragraph(format_note(fit.selection_note))] if fit.selection_note else []
    elements += map(NoteBlock, format_secondary_notes(fit))
    contrast_suffix = ": {} against {}".format(*get_contrast_names(fit)) if is_multilevel else ""
    document = Document(format_slope_title(fit) + contrast_suffix, elements)
    return add_subset_to_document(format_subset(fit), document)


def format_sample_details(fit: FittedModel) -> list[tuple[str, str]]:
    """Return (name, value) pairs for the rows, fixed effects, weights and covariance of `fit`."""
    sample = fit.sample
    used_text = f"{sample.observation_count:,} used" + (
        f" (counted in {sample.row_count:,})" if sample.spec.count_column else ""
    )
    detail_rows = [("Rows", f"{used_text}, {sum(sample.dropped_by_reason.values()):,} dropped")]
    if sample.absorbed_effects:
        effect_labels = (
            f"{format_display_name(fit, effect)} ({format_count(effect.group_count, 'group')})"
            for effect in sample.absorbed_effects
        )
        detail_rows.append(("Absorbed", format_list(effect_labels)))
    if sample.spec.weight_column is not None:
        detail_rows.append(("Weights", format_display_name(fit, sample.spec.weight_column)))
    return [*detail_rows, ("Standard errors", format_covariance_label(fit))]


def _is_source_unchanged(fit: FittedModel) -> bool:
    """Return whether the data source of `fit` is unchanged since the model was fitted."""
    try:
        fit.sample.source.validate_unchanged()
    except PartialOutError:
        return False
    return True


def _build_fit_details_table(fit: FittedModel) -> Table:
    """Return the table of the sample details of `fit`.

    It includes the first-stage F if there are instruments, and the residual share of x's variance
    if the slope is adjusted.
    """
    detail_rows = format_sample_details(fit)
    if fit.instrument_strength is not None:
        statistic_name = "effective F" if fit.instrument_strength.instrument_count > 1 else "F"
        detail_rows.append(
            (
                "First stage",
                f"{statistic_name} = {format_number(fit.instrument_strength.first_stage_f, 3)}",
            )
        )
    if test_text := format_overidentification_test(fit):
        detail_rows.append(("Overidentification", test_text))
    if fit.has_adjustment:
        variance_phrase = "that the base leaves in" if fit.base_covariates else "of"
        x_name = format_display_name(fit, fit.x_index if len(fit.x_term.levels) > 2 else fit.x_term)
        detail_rows.append(
            (
                "Variation left",
                f"{format_percent(fit.x_residual_share)} of the variance {variance_phrase} "
                f"{x_name}",
            )
        )
    return Table(["", ""], detail_rows, "ll")


def _build_slope_table(fit: FittedModel, can_read_rows: bool) -> Table:
    """Return the table of the raw and the adjusted slope of `fit`.

    An instrumented fit also gets the least squares slope, if `can_read_rows`. If the sentence's
    units differ from the model's, the values are in the former, and the coefficient follows them.
    """
    units = build_unit_formatter(fit)

    def format_row(name: str, display_value: float, slope: Slope) -> list[str]:
        """Return the cells of the table row `name`, in the order of `header`."""
        cells = [format_number(display_value), format_number(slope.se)]
        if units.is_rescaled:
            cells[:0] = units.format_signed(display_value), units.format_signed_set(slope)
        else:
            cells.append(format_confidence_set(slope))
        return [name, *cells, format_p_value(slope.p)]

    raw_display_slope, adjusted_display_slope = get_display_slopes(fit)
    raw_label = format_baseline_label(fit)
    raw_label = "Base" if len(raw_label) > _MAX_ROW_LABEL_LENGTH else raw_label
    adjusted_label = "Adjusted"
    if fit.instruments:
        raw_label = f"{'Base' if fit.base_covariates else 'Raw'}, instrumented"
        adjusted_label = "Adjusted, instrumented"
    table_rows = [
        format_row(raw_label, raw_display_slope, fit.raw_slope),
        format_row(adjusted_label, adjusted_display_slope, fit.adjusted_slope),
    ]
    if (average_fit := find_average_fit(fit)) is not None:
        table_rows[-1][0] = "Coefficient"
        average_display_slope = get_display_slopes(average_fit)[1]
        table_rows.append(format_row("Average", average_display_slope, average_fit.adjusted_slope))
    if fit.instruments and can_read_rows:
        ols_fit = fit_without_instruments(fit)
        table_rows.append(
            format_row(
                "Adjusted, least squares", get_display_slopes(ols_fit)[1], ols_fit.adjusted_slope
            )
        )
    interval_name = format_interval_name(fit)
    header = (
        [units.value_name, interval_name, "coefficient", "std. error"]
        if units.is_rescaled
        else [units.value_name if units.unit else "slope", "std. error", interval_name]
    )
    note = units.format_table_note() if units.is_rescaled or units.unit else ""
    raw_name = f"the {'base' if fit.base_covariates else 'raw'} slope"
    raw_note = format_estimator_exceptions(fit, [(raw_name, fit.raw_slope.estimator)])
    note = join_sentences(note, raw_note)
    return Table(["", *header, "p"], table_rows, note=note, is_primary=True)
