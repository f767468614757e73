"""The full report, which contains row-level data and each diagnostic's document and chart."""

from dataclasses import replace

from partialout.diagnostics.headline import (
    format_finding_sentence,
    format_headline,
    format_levels_sentence,
)
from partialout.diagnostics.heterogeneity.result import HeterogeneityResult
from partialout.diagnostics.levels.result import build_means_chart
from partialout.diagnostics.specifications.subsets import find_optional_covariates
from partialout.diagnostics.summary.result import run_summary
from partialout.estimation.average_fit import find_average_fit
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_binary_column
from partialout.interpretation.conclusions import (
    format_slope_finding,
)
from partialout.interpretation.notes import (
    format_note,
    format_secondary_notes,
    format_warnings,
)
from partialout.interpretation.subset import (
    add_subset_to_chart,
    add_subset_to_sentence,
    format_subset,
)
from partialout.plotting import kinds
from partialout.plotting.options import PlotOptions
from partialout.rendering.documents import Paragraph
from partialout.report import contents, stages
from partialout.report.checks import ReportDiagnostic, run_diagnostics
from partialout.report.contents import PageSection, RenderedChart, ReportContents
from partialout.report.options import ReportOptions
from partialout.report.row_sampling import sample_rows
from partialout.report.scene import build_animated_plot
from partialout.report.slide_text import format_slide_heading, format_split_heading
from partialout.teaching.worked_example import build_worked_example

_WORKED_EXAMPLE_ROW_COUNT = 8


def build_full_page(fit: FittedModel, options: ReportOptions) -> ReportContents:
    """Run the diagnostics of `fit` and return the contents of the full report."""
    sampled_rows = sample_rows(fit, options.label)
    optional_covariates = find_optional_covariates(fit)
    toggles = stages.build_toggles(
        fit, optional_covariates, stages.compute_max_toggles(len(sampled_rows.block))
    )
    diagnostics = run_diagnostics(fit, options)
    check_sections = list(map(_build_check_section, diagnostics.checks.values()))
    detail_section_by_name = {
        name: _build_detail_section(detail) for name, detail in diagnostics.details.items()
    }
    headline, main_chart = format_headline(fit), None
    if (overturning_result := diagnostics.overturning_result) is not None:
        finding_text = add_subset_to_sentence(
            format_subset(fit), f"As fitted, {format_slope_finding(fit)}."
        )
        if len(fit.x_term.levels) > 2:
            finding_text = f"As fitted: {format_levels_sentence(fit)}"
        headline = f"{contents.OVERTURNED_FIT_MESSAGE} {overturning_result.sentence} {finding_text}"
    if levels_section := detail_section_by_name.get("levels"):
        # The levels chart moves to the page header, and the headline has the section's sentence.
        main_chart = levels_section.chart
        if main_chart and find_average_fit(fit):  # The section is averaged, unlike the headline.
            main_chart = RenderedChart.from_chart(build_means_chart(fit))
        else:
            detail_section_by_name["levels"] = replace(levels_section, chart=None, sentence="")
    elif "levels" in diagnostics.checks:  # The first check of an event study.
        main_chart, check_sections[0] = (
            check_sections[0].chart,
            replace(check_sections[0], chart=None),
        )
    elif is_binary_column(fit, fit.y_index) and not fit.instruments:
        main_chart = RenderedChart.from_chart(
            add_subset_to_chart(format_subset(fit), kinds.build_shares_chart(fit, PlotOptions()))
        )
    return ReportContents(
        headline=headline,
        warnings=format_warnings(fit),
        cards=contents.build_slope_cards(
            fit, include_raw=bool(optional_covariates), include_related=True
        ),
        checked_contrast=contents.format_checked_contrast(fit),
        facts=contents.build_sample_facts(fit),
        main_chart=main_chart,
        scene=build_animated_plot(fit, toggles, sampled_rows),
        checks=check_sections,
        details=[*detail_section_by_name.values(), *_build_appendix_sections(fit, options)],
        slide_heading=format_slide_heading(
            format_finding_sentence(fit), is_overturned=overturning_result is not None
        ),
        privacy_statement="This page holds values and labels of single rows. "
        "Share it only with those who may see the data.",
    )


def _build_check_section(check: ReportDiagnostic) -> PageSection:
    """Return the section of `check`. Its line is the verdict, and it opens to the evidence."""
    chart = check.build_chart()
    return PageSection(
        check.name,
        check.title,
        check.verdict.reason,
        check.build_evidence().blocks,
        RenderedChart.from_chart(chart) if chart else None,
        check.verdict.status,
        check.section.is_tallied,
        format_split_heading(check.result) if isinstance(check.result, HeterogeneityResult) else "",
    )


def _build_detail_section(detail: ReportDiagnostic) -> PageSection:
    """Return the section of `detail`, without a status. Its line is the result's sentence."""
    section = replace(_build_check_section(detail), status="")
    if detail.result is None:
        return section
    return replace(section, sentence=detail.result.sentence, blocks=section.blocks[1:])


def _build_appendix_sections(fit: FittedModel, options: ReportOptions) -> list[PageSection]:
    """Return the sections with the worked example, the regression table and the row counts."""
    worked_example = build_worked_example(
        fit, rows=_WORKED_EXAMPLE_ROW_COUNT, label=options.label, questions=False
    )
    summary = run_summary(fit, with_fit_notes=False)
    selection_blocks = [Paragraph(format_note(fit.selection_note))] if fit.selection_note else []
    notes = format_secondary_notes(fit)
    example_blocks = replace(worked_example, meaning=False).build_document().blocks
    return [
        PageSection("steps", "The calculation, step by step", blocks=example_blocks),
        PageSection(
            "regression",
            "The full regression",
            blocks=[*summary.build_document().blocks, *selection_blocks],
        ),
        contents.build_row_count_section(fit, notes),
    ]
