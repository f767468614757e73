"""Tables of several slopes: a regression table in journal layout, and a data frame."""

from collections.abc import Callable, Mapping, Sequence
from math import floor, isfinite, log10
from typing import Any

import numpy as np

from partialout.diagnostics.base import build_table_from_columns
from partialout.diagnostics.plot_helpers import extract_slope_columns
from partialout.diagnostics.specifications.compute import (
    Specification,
    group_by_units,
    list_term_labels,
)
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.slope import InvertedTestSlope, Slope
from partialout.interpretation.instruments import format_robust_test_names
from partialout.interpretation.labels import (
    capitalize_label,
    format_axis_label,
    format_vcov_name,
    get_contrast_names,
)
from partialout.interpretation.subset import format_subset
from partialout.interpretation.units import format_confidence_set
from partialout.rendering import numbers
from partialout.rendering.documents import Table, TableSection
from partialout.text_formatting import format_list, join_sentences
from partialout.validation import make_parameter_error, validate_integer

_MAX_DIGITS = 12


class TableStyle:
    """The formatting options of a regression table: significance stars, labels and decimals.

    `labels` also applies to the names in charts and sentences.
    """

    def __init__(self, stars: bool = False, labels: object = None, digits: object = None) -> None:
        if not isinstance(labels, Mapping | None):
            raise make_parameter_error(
                "labels",
                "a mapping from names to labels",
                labels,
                'For example: {"educ": "Schooling"}.',
            )
        self.has_stars = bool(stars)
        self.digits = None if digits is None else validate_integer("digits", digits, 0, _MAX_DIGITS)
        self.labels = {str(name): str(text) for name, text in (labels or {}).items()}

    def format_label(self, fit: FittedModel, name: str) -> str:
        """Return the table label of the term, fixed effect or column `name` in `fit`.

        The user's entry in `labels` takes precedence over the display label. A transformed term
        whose display label equals that of its source column, such as a spline, keeps `name`.
        """
        if name in self.labels:
            return self.labels[name]
        for term in fit.sample.terms:
            if term.label == name:
                display_label = format_axis_label(fit, term)
                # The display label of a basis or a centered column equals that of the source
                # column, so use the term's text.
                column_label = format_axis_label(fit, min(term.source_columns, default=""))
                return (
                    name
                    if display_label == column_label and not (term.column_name or term.levels)
                    else display_label
                )
        matching_effects = (
            effect for effect in fit.sample.absorbed_effects if effect.label == name
        )
        return format_axis_label(fit, next(matching_effects, name))

    def format_y_label(self, fit: FittedModel) -> str:
        """Return the label of the outcome of `fit`."""
        return self.format_label(fit, fit.y_term.label)

    def format_x_label(self, fit: FittedModel) -> str:
        """Return the label of the x of `fit`, followed by the contrasted levels if it has any."""
        term_label, levels = self.format_label(fit, fit.x_term.label), fit.contrast or ()
        contrast_text = " vs ".join(
            map(self.labels.get, levels, get_contrast_names(fit), strict=False)
        )
        return f"{term_label}: {contrast_text}" if levels else term_label

    def format_filter(self, fit: FittedModel) -> str:
        """Return the label of the row filter of `fit`, such as "site is A", or "" for none."""
        condition = fit.sample.spec.where_condition
        user_label = condition and self.labels.get(condition.label)
        return user_label or format_subset(fit).removeprefix("the rows where ")

    def make_number_formatter(self, slopes: Sequence[Slope]) -> Callable[[float], str]:
        """Return a function that formats a number with a decimal count that suits all of `slopes`.

        The count is `digits`, if that is set. Otherwise it shows three significant digits of the
        largest slope, and grows by up to four to show two significant digits of the smallest
        standard error. If this automatic count is extreme, each value gets three significant digits
        instead.
        """
        decimals = self.digits
        if decimals is None:
            standard_errors = [estimate.se for estimate in slopes if estimate.se > 0]
            max_magnitude = max(abs(estimate.slope) for estimate in slopes) or max(
                standard_errors, default=1.0
            )
            decimals = 2 - floor(log10(max_magnitude))
            if standard_errors:
                decimals = min(max(decimals, 1 - floor(log10(min(standard_errors)))), decimals + 4)
            if not -9 < decimals <= 9:  # Use an exponent rather than many zeros.
                return lambda value: numbers.format_number(value, 3, trim_zeros=False)
        return lambda value: (
            f"{value:z,.{max(decimals, 0)}f}" if isfinite(value) else numbers.format_number(value)
        )

    def make_model_formatters(
        self, models: Sequence[Specification]
    ) -> list[Callable[[float], str]]:
        """Return a number formatter for each of `models`. Slopes in the same units share one."""
        formatter_by_fit: dict[FittedModel, Callable[[float], str]] = {}
        for group in group_by_units(models):
            format_value = self.make_number_formatter([model.slope for model in group])
            formatter_by_fit |= {model.fit: format_value for model in group}
        return [formatter_by_fit[model.fit] for model in models]

    def append_stars(self, text: str, slope: Slope) -> str:
        """Return `text`, followed by the significance stars of `slope` if stars are enabled."""
        return text + numbers.format_significance_stars(slope.p) if self.has_stars else text

    def build_slope_table(
        self,
        name_header: str,
        named_slopes: Sequence[tuple[str, Slope]],
        interval_header: str,
        *extra_columns: Any,
        note: str,
        formatters: Sequence[Callable[[float], str]] = (),
    ) -> Table:
        """Return a table with a row for each of `named_slopes`: name, slope, SE and interval.

        Each of `extra_columns` is a (header, cells) pair. `formatters` has a number formatter for
        each row; by default, all rows share one.
        """
        names, slopes = zip(*named_slopes, strict=True)
        formatters = formatters or [self.make_number_formatter(slopes)] * len(slopes)
        rows = list(zip(slopes, formatters, strict=True))
        return build_table_from_columns(
            (name_header, names),
            (
                "Slope",
                (
                    self.append_stars(format_value(estimate.slope), estimate)
                    for estimate, format_value in rows
                ),
            ),
            ("SE", (format_value(estimate.se) for estimate, format_value in rows)),
            (
                interval_header,
                (format_confidence_set(estimate, format_value) for estimate, format_value in rows),
            ),
            *extra_columns,
            note=join_sentences(note, numbers.SIGNIFICANCE_STARS_NOTE * self.has_stars),
        )


type InclusionRows = list[tuple[str, list[bool]]]


def build_inclusion_rows(
    models: Sequence[Specification], style: TableStyle
) -> tuple[InclusionRows, InclusionRows]:
    """Return two lists of (label, inclusion mask over `models`): controls, then fixed effects.

    The terms of one covariate share a row if all their masks are equal. That row has the user's
    label for the first term, if there is one, or else all the terms' labels joined by commas.
    """
    labels_by_model = [set(list_term_labels(model.covariates)) for model in models]
    fits = list(dict.fromkeys(model.fit for model in models))
    fit_covariates = [(fit, covariate) for fit in fits for covariate in fit.covariates]
    term_labels = list_term_labels(covariate for _, covariate in fit_covariates)
    pending_masks = {
        term_label: [term_label in model_labels for model_labels in labels_by_model]
        for term_label in term_labels
    }
    control_rows: InclusionRows = []
    effect_rows: InclusionRows = []
    for fit, covariate in fit_covariates:
        term_labels = [
            term_label
            for term_label in list_term_labels([covariate])
            if any(pending_masks.get(term_label, ()))
        ]
        covariate_rows = [
            (style.format_label(fit, term_label[0]), pending_masks.pop(term_label))
            for term_label in term_labels
        ]
        if len(covariate_rows) > 1 and all(
            mask == covariate_rows[0][1] for _, mask in covariate_rows
        ):
            joined_label = style.labels.get(term_labels[0][0]) or ", ".join(
                label for label, _ in covariate_rows
            )
            covariate_rows = [(joined_label, covariate_rows[0][1])]
        (effect_rows if term_labels and term_labels[0][1] else control_rows).extend(covariate_rows)
    return control_rows, effect_rows


def build_journal_table(
    models: Sequence[Specification], headers: Sequence[str], style: TableStyle
) -> Table:
    """Return a regression table with a column for each of `models`, titled by `headers`.

    The rows are the slopes above their standard errors, the included controls and fixed effects,
    and a footer with the sample size and the covariance estimator.
    """
    rows: list[Sequence[str] | TableSection] = []
    outcome_labels = [style.format_y_label(model.fit) for model in models]
    if has_multiple_outcomes := len(set(outcome_labels)) > 1:
        rows += [["Outcome", *outcome_labels], TableSection()]
    for x_label in dict.fromkeys(style.format_x_label(model.fit) for model in models):
        slopes = [
            model.slope if style.format_x_label(model.fit) == x_label else None for model in models
        ]
        rows += _format_slope_rows(x_label, slopes, style.make_model_formatters(models), style)
    for title, inclusion_rows in zip(
        ("Controls", "Fixed effects"), build_inclusion_rows(models, style), strict=True
    ):
        rows += [TableSection(title)] * bool(inclusion_rows)
        rows += [
            [name, *("Yes" if is_included else "" for is_included in mask)]
            for name, mask in inclusion_rows
        ]
    footer_columns = [_format_footer_cells(model, style) for model in models]
    if len({cells["Rows"] for cells in footer_columns}) == 1:
        del footer_columns[0]["Rows"]  # The result adds a common filter to the table's note.
    footer = [
        [name, *(cells[name] for cells in footer_columns)]
        for name in footer_columns[0]
        if any(cells[name] for cells in footer_columns)
    ]
    test_names = format_robust_test_names(model.slope for model in models)
    note = join_sentences(
        "Standard errors are in parentheses.",
        f"Unless the instruments are strong, the set and p value come from the {test_names} test."
        * bool(test_names),
        numbers.SIGNIFICANCE_STARS_NOTE * style.has_stars,
    )
    header = ["" if has_multiple_outcomes else f"Outcome: {outcome_labels[0]}", *headers]
    return Table(header, rows, "l" + "c" * len(models), footer, note=note, is_primary=True)


def build_slope_frame(
    fit: FittedModel,
    names: Sequence[str],
    slopes: Sequence[Slope],
    row_counts: Sequence[int],
    **extra_columns: Any,
) -> Any:
    """Return a frame of `name`, `slope`, `se`, `low`, `high`, `n` and `p`, with a row per slope.

    `n` holds `row_counts`, and `extra_columns` come last. The sample of `fit` determines the
    frame's type.
    """
    columns = {"name": list(names), **extract_slope_columns(slopes, "slope", "se", "low", "high")}
    return fit.sample.make_frame(
        {**columns, "n": np.array(row_counts), **extract_slope_columns(slopes, "p")} | extra_columns
    )


def _format_slope_rows(
    x_label: str,
    slopes: Sequence[Slope | None],
    formatters: Sequence[Callable[[float], str]],
    style: TableStyle,
) -> list[list[str]]:
    """Return the table rows of `slopes`: estimates, errors and any weak-instrument sets.

    `formatters` has each slope's number formatter. A slope of None gives empty cells.
    """
    columns = list(zip(slopes, formatters, strict=True))
    rows = [
        [
            x_label,
            *(
                style.append_stars(format_value(estimate.slope), estimate) if estimate else ""
                for estimate, format_value in columns
            ),
        ],
        [
            "",
            *(
                f"({format_value(estimate.se)})" if estimate else ""
                for estimate, format_value in columns
            ),
        ],
    ]
    confidence_sets = [
        format_confidence_set(estimate, format_value)
        if isinstance(estimate, InvertedTestSlope)
        else ""
        for estimate, format_value in columns
    ]
    is_anderson_rubin = format_robust_test_names(slopes) == "Anderson-Rubin"
    heading = "Anderson-Rubin set" if is_anderson_rubin else "Confidence set"
    return [*rows, [heading, *confidence_sets]] if any(confidence_sets) else rows


def _format_footer_cells(model: Specification, style: TableStyle) -> dict[str, str]:
    """Return the footer cells of the column for `model`, by row label. Unused cells are empty."""
    fit = model.fit
    spec, estimator = fit.sample.spec, model.slope.estimator or fit.covariance_estimator
    cluster_variables = estimator.structure.cluster_variables
    lags_suffix = "" if estimator.lags is None else f"({estimator.lags})"
    return {
        "Instruments": format_list(style.format_label(fit, term.label) for term in fit.instruments),
        "Weights": style.format_label(fit, spec.weight_column) if spec.weight_column else "",
        "Rows": style.format_filter(fit),
        "N": f"{fit.sample.observation_count:,}",
        "Standard errors": capitalize_label(format_vcov_name(estimator.name)) + lags_suffix,
        "Clustered by": format_list(
            style.format_label(fit, variable.name) for variable in cluster_variables
        ),
        "Clusters": format_list(f"{variable.cluster_count:,}" for variable in cluster_variables),
    }
