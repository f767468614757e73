"""The report for `aggregates_only=True`, built from statistics that pass disclosure control.

Estimates are submitted to `disclosure_control` before they are formatted. The page never includes a
diagnostic's own document. It shows each check's status, with a description of its method or a value
that follows from approved statistics.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from partialout.diagnostics.decomposition.formatting import DECOMPOSITION_TITLE
from partialout.diagnostics.event_study.formatting import STAGGERED_ADOPTION_WARNING
from partialout.diagnostics.headline import format_finding_sentence, format_headline
from partialout.diagnostics.levels.result import LevelsResult
from partialout.diagnostics.linearity.compute import compute_binscatter
from partialout.diagnostics.linearity.result import LinearityResult
from partialout.diagnostics.specifications.subsets import find_optional_covariates
from partialout.diagnostics.summary.result import run_summary
from partialout.estimation.average_fit import select_lead_fit
from partialout.estimation.covariates import Covariate
from partialout.estimation.event_timing import get_event_timing
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope
from partialout.estimation.slope import Slope
from partialout.exceptions import PartialOutError
from partialout.interpretation.conclusions import (
    format_main_sentence,
    format_scope_qualifier,
    format_slope_finding,
)
from partialout.interpretation.labels import format_covariate_list, format_display_name
from partialout.interpretation.units import format_interval_name
from partialout.interpretation.user_labels import get_user_labels
from partialout.rendering.documents import Element, ItemList, NoteBlock, Table
from partialout.rendering.numbers import format_interval, format_number, format_percent
from partialout.report import contents, stages
from partialout.report.checks import ReportDiagnostic, run_diagnostics
from partialout.report.contents import AnimatedPlot, PageSection, RenderedChart, ReportContents
from partialout.report.disclosure_control.approval import (
    ApprovedStatistics,
    approve_fit,
    approve_omissions,
    count_coefficients,
    get_submodel_loadings,
    has_levels,
    is_separable,
)
from partialout.report.disclosure_control.cells import check_bins
from partialout.report.disclosure_control.groupings import get_named_units
from partialout.report.disclosure_control.loadings import Loadings
from partialout.report.disclosure_control.rules import MIN_CONTRIBUTORS
from partialout.report.options import ReportOptions
from partialout.report.scene import build_animated_plot
from partialout.report.slide_text import format_slide_heading
from partialout.text_formatting import format_count, format_list

# Every pair of statistics is checked, so these limits bound a quadratic cost.
_MAX_TOGGLES = 4
_MAX_OMITTED_COVARIATES = 20
_FALLBACK_BIN_COUNT = 5
_WARNING_PLACEHOLDER = "This fit comes with a caution, which only the full report may quote."


def build_aggregate_page(fit: FittedModel, options: ReportOptions) -> ReportContents:
    """Return the page's contents, omitting every statistic that fails disclosure control.

    Raises:
        PartialOutError: If the slope itself fails disclosure control.
    """
    approved_statistics, safe_terms, has_safe_contrast = approve_fit(fit)
    optional_covariates = find_optional_covariates(fit)
    # A covariate with an unsafe cell is never toggled alone: the change would reveal that cell.
    separable_covariates = [
        covariate for covariate in optional_covariates if is_separable(fit, covariate, safe_terms)
    ]
    # Two slopes that differ only by an unsafe covariate with one coefficient determine it.
    has_unsafe_coefficient = any(
        count_coefficients(covariate) == 1
        for covariate in optional_covariates
        if covariate not in separable_covariates
    )
    if (
        optional_covariates
        and has_safe_contrast
        and (len(optional_covariates) > 1 or not has_unsafe_coefficient)
    ):
        approved_statistics.submit_candidates([("raw", get_submodel_loadings(fit.baseline))])
    slope_by_omitted_effect = approve_omissions(
        fit,
        approved_statistics,
        [covariate for covariate in separable_covariates if covariate.fixed_effects],
    )
    separable_covariates = [
        covariate
        for covariate in separable_covariates
        if not covariate.fixed_effects or covariate.label in slope_by_omitted_effect
    ]
    # The scene gives the overall mean, from which a suppressed level of x follows by subtraction.
    has_safe_levels = fit.x_term in safe_terms
    animated_plot = (
        _build_scene(fit, approved_statistics, separable_covariates) if has_safe_levels else None
    )
    can_omit = len(optional_covariates) > 1 and not has_unsafe_coefficient
    omitted_covariates = separable_covariates[:_MAX_OMITTED_COVARIATES] if can_omit else []
    slope_by_omitted_label = approve_omissions(fit, approved_statistics, omitted_covariates)
    diagnostics = run_diagnostics(fit, options)
    check_sections = [
        PageSection(
            name,
            check.title,
            _describe_check(check, approved_statistics),
            status=check.verdict.status,
            is_tallied=check.section.is_tallied,
        )
        for name, check in diagnostics.checks.items()
    ]
    check_sections = [
        replace(check, chart=_plot_bins(fit, approved_statistics)) if check.id == "shape" else check
        for check in check_sections
    ]
    headline = _format_headline(fit, approved_statistics)
    if diagnostics.overturning_result is not None:
        headline = f"{contents.OVERTURNED_FIT_MESSAGE} As fitted: {headline}"
    unit_names = [unit.name for unit in get_named_units(fit)[1]]
    row_count_text = _format_row_counts(fit, has_units=bool(unit_names))
    levels_diagnostic = (diagnostics.checks | diagnostics.details).get("levels")
    return ReportContents(
        headline=headline,
        slide_heading=format_slide_heading(
            format_finding_sentence(fit)
            if _can_state_full_headline(fit, approved_statistics) and select_lead_fit(fit) is fit
            else _format_headline(fit, approved_statistics),
            is_overturned=diagnostics.overturning_result is not None,
        ),
        warnings=[_WARNING_PLACEHOLDER] * bool(fit.warning_notes),
        cards=contents.build_slope_cards(
            fit,
            include_raw="raw" in approved_statistics,
            include_inference="errors" in approved_statistics,
        ),
        facts=list((dict(contents.build_sample_facts(fit)) | {"Rows": row_count_text}).items()),
        main_chart=_plot_means(fit, levels_diagnostic, approved_statistics)
        if has_safe_levels
        else None,
        scene=animated_plot,
        checks=check_sections,
        checked_contrast=contents.format_checked_contrast(fit),
        details=[
            *(
                [_build_omissions_section(fit, slope_by_omitted_label)]
                if slope_by_omitted_label
                else []
            ),
            _build_regression_section(fit, approved_statistics),
            _build_rows_section(fit, row_count_text),
        ],
        privacy_statement=_format_privacy_statement(unit_names),
    )


def _can_compare_slopes(fit: FittedModel, approved_statistics: ApprovedStatistics) -> bool:
    """Return whether the page may compare the raw and the adjusted slope of `fit`.

    The slope must be an overall slope without moderators. `approved_statistics` must contain the
    standard errors and, if `fit` has optional covariates, the raw slope.
    """
    slope_scope = find_slope_scope(fit)
    required_keys = ["errors", *["raw"] * bool(find_optional_covariates(fit))]
    return (
        slope_scope.is_overall_slope
        and not (slope_scope.moderator_origins or slope_scope.recentered_terms)
        and all(key in approved_statistics for key in required_keys)
    )


def _describe_check(check: ReportDiagnostic, approved_statistics: ApprovedStatistics) -> str:
    """Return the line of `check`: the verdict's summary and a description of the method.

    The summary may imply the slope's significance, so it requires approved standard errors. With
    those, the sensitivity check gives its robustness value, which follows from the slope and its
    standard error.
    """
    if "errors" not in approved_statistics:
        return check.section.method_text
    if check.name != "sensitivity" or check.result is None:
        return f"{check.verdict.summary} {check.section.method_text}"
    return (
        f"{check.verdict.summary} To bring the slope to zero, it would have to explain "
        f"{format_percent(check.result.robustness_value)} of what is left of both."
    )


def _plot_bins(fit: FittedModel, approved_statistics: ApprovedStatistics) -> RenderedChart | None:
    """Return the binscatter chart of `fit`, and add its statistics to `approved_statistics`.

    The default bin count is tried first, then `_FALLBACK_BIN_COUNT`. Return None if the standard
    errors are not approved, or if neither bin count gives a chart that passes disclosure control. A
    single unsafe bin rejects the whole chart, because the overall mean and the other bins would
    determine its value.
    """
    for bin_count in (None, _FALLBACK_BIN_COUNT) if "errors" in approved_statistics else ():
        with suppress(PartialOutError):
            binscatter = compute_binscatter(fit, bin_count)
            if check_bins(fit, binscatter.bin_estimates):
                continue
            loadings = [
                Loadings.from_bins(binscatter.bin_estimates),
                Loadings.from_slope(binscatter.linear_model),
                Loadings.from_variances(fit.solve_submodel([])),
            ]
            if not approved_statistics.submit_candidates([("bins", loadings)]):
                return RenderedChart.from_chart(LinearityResult(fit, binscatter).build_chart())
    return None


def _plot_means(
    fit: FittedModel,
    levels_diagnostic: ReportDiagnostic | None,
    approved_statistics: ApprovedStatistics,
) -> RenderedChart | None:
    """Return the chart of the outcome's mean at each level of a categorical x.

    On success, add the chart's statistics to `approved_statistics`. Return None if
    `levels_diagnostic` is None or failed, if `_can_compare_slopes` is false, if there are too many
    levels to plot, or if any mean fails disclosure control.
    """
    if (
        levels_diagnostic is None
        or levels_diagnostic.result is None
        or not _can_compare_slopes(fit, approved_statistics)
    ):
        return None
    result: LevelsResult = levels_diagnostic.result
    if min(result.support) < MIN_CONTRIBUTORS:
        return None
    with suppress(PartialOutError):  # The chart has a maximum number of levels.
        chart = result.build_chart()
        loadings = [
            Loadings.from_coefficients(fit, fit.x_term.columns),
            Loadings.from_coefficients(fit.baseline, fit.x_term.columns),
            Loadings.from_variances(fit.solve_submodel([])),
        ]
        if not approved_statistics.submit_candidates([("means", loadings)]):
            return RenderedChart.from_chart(chart)
    return None


def _can_state_full_headline(fit: FittedModel, approved_statistics: ApprovedStatistics) -> bool:
    """Return whether `_can_compare_slopes` is true and every gap of x is approved."""
    withholds_levels = len(fit.x_term.levels) > 2 and fit.x_term.columns not in approved_statistics
    return _can_compare_slopes(fit, approved_statistics) and not withholds_levels


def _format_headline(fit: FittedModel, approved_statistics: ApprovedStatistics) -> str:
    """Return the page's headline, using only the statistics in `approved_statistics`.

    If `_can_state_full_headline` is true, this is the usual headline of `fit`. Otherwise it states
    only the adjusted slope, followed by the caveats that apply, such as that its sign is uncertain
    or its interval is suppressed.
    """
    if _can_state_full_headline(fit, approved_statistics):
        return format_headline(fit)
    sentences = [format_main_sentence(fit, format_slope_finding(fit))]
    if (scope := find_slope_scope(fit)).point is not None and not scope.point.fixed_values:
        sentences.append(f"That is its value{format_scope_qualifier(fit)[1:]}.")
    if not scope.is_overall_slope:
        sentences.append("That is not an overall slope, as other terms hold the same variable.")
    if fit.adjusted_slope.p >= 1 - fit.adjusted_slope.level:
        sentences.append("Its sign is uncertain.")
    if "errors" not in approved_statistics:
        sentences.append("Its interval is withheld, because a few extreme values dominate it.")
    if len(fit.x_term.levels) > 2:
        sentences.append("This says nothing of the other levels’ gaps.")
    if (timing := get_event_timing(fit)) and timing.is_staggered:
        sentences.append(STAGGERED_ADOPTION_WARNING)
    return " ".join(sentences)


def _build_scene(
    fit: FittedModel,
    approved_statistics: ApprovedStatistics,
    separable_covariates: Sequence[Covariate],
) -> AnimatedPlot | None:
    """Return the animated plot of `fit` with covariance ellipses in place of the points.

    Candidate sets of toggles are tried from the finest to the empty set, which is the only
    candidate if the raw slope is not approved. The first set that passes disclosure control is
    used, and its statistics are added to `approved_statistics`. Return None if no set passes. An
    optional covariate that is not in `separable_covariates` is toggled only together with others.
    """
    inseparable_covariates = tuple(
        covariate
        for covariate in find_optional_covariates(fit)
        if covariate not in separable_covariates
    )
    toggle_sets: list[list[stages.CovariateToggle]] = [[]]
    if "raw" in approved_statistics:
        toggles = stages.build_toggles(fit, separable_covariates, _MAX_TOGGLES)
        merged_sets = [
            [
                (*toggle, *inseparable_covariates) if toggle is merge_target else toggle
                for toggle in toggles
            ]
            for merge_target in (toggles if inseparable_covariates else toggles[:1])
        ]
        toggle_sets[:0] = [*merged_sets, [(*separable_covariates, *inseparable_covariates)]]
    for toggle_set in toggle_sets:
        submodels = stages.solve_toggle_combinations(fit, toggle_set)
        loadings = [
            *map(Loadings.from_variances, [fit.solve_submodel([]), fit.baseline, *submodels]),
            *map(Loadings.from_slope, submodels),
        ]
        if not approved_statistics.submit_candidates([("scene", loadings)]):
            return build_animated_plot(fit, toggle_set, None)
    return None


def _build_omissions_section(
    fit: FittedModel, slope_by_omitted_label: dict[str, float]
) -> PageSection:
    """Return the section that lists the slope of `fit` with each covariate omitted in turn."""
    name_by_label = {
        covariate.label: format_covariate_list(fit, [covariate]) for covariate in fit.covariates
    }
    table_rows = [
        [name_by_label.get(label, label), format_number(slope)]
        for label, slope in slope_by_omitted_label.items()
    ]
    table = Table(["Left out", "Slope"], table_rows, footer=[["Nothing", format_number(fit.slope)]])
    description = "The slope with each control left out in turn."
    return PageSection("decompose", DECOMPOSITION_TITLE, description, [table])


def _build_regression_section(
    fit: FittedModel, approved_statistics: ApprovedStatistics
) -> PageSection:
    """Return the section with the approved coefficients, and notes on the suppressed terms.

    The intercept is never listed, because it describes a reference level.
    """
    summary, has_errors = run_summary(fit), "errors" in approved_statistics
    coefficient_by_term = dict(zip(summary.terms, summary.coefficients, strict=True))
    approved_columns = [
        column
        for term in fit.terms_in_input_order
        for column in term.columns
        if term.columns in approved_statistics or column == fit.x_index
    ]

    def format_cells(coefficient: Slope) -> list[str]:
        inference_cells = (
            [format_number(coefficient.se), format_interval(*coefficient.ci)] if has_errors else []
        )
        return [format_number(coefficient.slope), *inference_cells]

    header = [
        "term",
        "estimate",
        *(["std. error", format_interval_name(fit)] * has_errors),
    ]
    table_rows = [
        [format_display_name(fit, column), *format_cells(coefficient_by_term[name])]
        for column in approved_columns
        if (name := fit.sample.column_names[column]) in coefficient_by_term
    ]
    blocks: list[Element] = [Table(header, table_rows)]
    unlisted_terms = [term for term in fit.controls if term.columns not in approved_statistics]
    categorical_labels = [
        format_display_name(fit, term) for term in unlisted_terms if has_levels(fit, term)
    ]
    suppressed_labels = [
        format_display_name(fit, term) for term in unlisted_terms if not has_levels(fit, term)
    ]
    if fit.x_term.columns not in approved_statistics and fit.x_term.columns[1:]:
        suppressed_labels.insert(0, f"the other levels of {format_display_name(fit, fit.x_term)}")
    if categorical_labels:
        reason = "The levels of a categorical control are never listed."
        blocks.append(NoteBlock(f"Not shown: {format_list(categorical_labels)}. {reason}"))
    if suppressed_labels:
        blocks.append(
            NoteBlock(
                f"Not shown: {format_list(suppressed_labels)}, to protect a few rows or units."
            )
        )
    return PageSection("regression", "The regression", blocks=blocks)


def _format_row_counts(fit: FittedModel, *, has_units: bool) -> str:
    """Return the counts of used and dropped rows as text, such as "500 used, 20 dropped".

    A nonzero dropped count is replaced by "some" if it is below `MIN_CONTRIBUTORS`. It is also
    replaced if `has_units` is true (the fit names cluster or panel units), because the dropped rows
    could all belong to a few units.
    """
    dropped_count = sum(fit.sample.dropped_by_reason.values())
    is_safe = dropped_count == 0 or (dropped_count >= MIN_CONTRIBUTORS and not has_units)
    return (
        f"{fit.sample.observation_count:,} used, {f'{dropped_count:,}' if is_safe else 'some'} "
        "dropped"
    )


def _build_rows_section(fit: FittedModel, row_count_text: str) -> PageSection:
    """Return the "Rows and notes" section, which shows `row_count_text`.

    The section also states which notes of `fit` are suppressed, and whether the call is, without
    quoting them.
    """
    notes = []
    dropped_row_note_count = sum(note.code == "rows_dropped" for note in fit.notes)
    if dropped_row_note_count:
        notes.append("Not shown: the rows dropped for each reason and column.")
    if other_note_count := len(fit.notes) - dropped_row_note_count:
        notes.append(
            f"Not shown: {format_count(other_note_count, 'note')}, as notes may quote the data."
        )
    if can_call_contain_data(fit):
        notes.append("Not shown: the call, as its where, at, na or labels may quote the data.")
    return PageSection(
        "rows", "Rows and notes", f"{row_count_text}.", [ItemList(notes)] if notes else []
    )


def _format_privacy_statement(unit_names: Sequence[str]) -> str:
    """Return the page's statement of the disclosure rules, for rows and each of `unit_names`."""
    contributor_nouns = ["rows", *(f"units of {name}" for name in unit_names)]
    return (
        "This page holds aggregates only. Each estimate rests on at least "
        f"{format_list(f'{MIN_CONTRIBUTORS} {noun}' for noun in contributor_nouns)}, and no one "
        "or two of them dominate it. No group is shown whose members all share one value. Of each "
        "check it gives little but the verdict."
    )


def can_call_contain_data(fit: FittedModel) -> bool:
    """Return whether `fit` was has `where`, `at`, `na`, or `labels` for anything but columns.

    These arguments may quote data values, as in where="name != 'Ada'".
    """
    return bool(
        {"at", "where", "na"} & fit.sample.spec.fit_arguments.keys()
        or get_user_labels(fit.sample).keys() - fit.sample.source.column_names
    )
