"""The report's checks, which a program can list and then run one at a time."""

from collections.abc import Iterable

import numpy as np

from partialout.diagnostics.registry import select_report_sections
from partialout.diagnostics.report_context import ReportContext
from partialout.diagnostics.verdicts import CheckStatus, Verdict, summarize_statuses
from partialout.execution.threads import run_cancellable
from partialout.rendering.documents import html
from partialout.report.checks import ReportDiagnostic as Check
from partialout.report.checks import apply_earlier_checks, run_diagnostic
from partialout.report.contents import STATUS_LABELS
from partialout.results import Fit
from partialout.sample.row_labels import read_row_labels
from partialout.validation import validate_choice

__all__ = [
    "STATUS_LABELS",
    "Check",
    "Verdict",
    "identify_named_unit",
    "list_checks",
    "render_check_html",
    "run_cancellable",
    "run_check",
    "tally_checks",
]


def list_checks(fit: Fit, *, by: str | None = None) -> dict[str, str]:
    """Return the title of each check that applies to `fit`, by name and in the report's order."""
    context = ReportContext(fit._lead_model, None, None, by)
    return {
        name: section.get_title(context)
        for name, section in select_report_sections(context).items()
        if section.is_check
    }


def run_check(
    fit: Fit,
    name: str,
    *,
    label: str | None = None,
    by: str | None = None,
    earlier_checks: Iterable[Check] = (),
) -> Check | None:
    """Run the check `name` of `list_checks`, with `label` and `by` as in `Fit.report`.

    The check has `verdict`, `build_evidence()` and `build_chart()`. `verdict.rows` are the input
    indices of the rows that its reason names. Return None if the model gives the check nothing to
    test, as when no control can be curved. `earlier_checks` can replace the verdict, as in the
    report, if one of them overturns the fit.
    """
    context = ReportContext(fit._lead_model, label, None, by)
    section_by_name = select_report_sections(context)
    validate_choice("name", name, list(section_by_name))
    with context.fit.sample.verify_and_open_job():
        check = run_diagnostic(name, section_by_name[name], context)
    return check and apply_earlier_checks(check, earlier_checks)


def identify_named_unit(fit: Fit, check: Check) -> tuple[str | None, str | int] | None:
    """Return the row or group that the reason of `check` names, as a column and its value.

    A row of a file is (None, 20), where 20 is its `row_number()`, and a group is ("country",
    "Kuwait"). Return None if the reason names neither, or names a row of a frame. `check` must have
    run without `label`.
    """
    if not check.verdict.rows:
        return None
    source, first_row = fit._fitted_model.sample.source, np.array(check.verdict.rows[:1])
    if (column := check.result._group_column) is not None:
        return column, read_row_labels(source, first_row, [column])[0][0]
    row_numbers = source.get_file_row_numbers(first_row)
    return None if row_numbers is None else (None, int(row_numbers[0]))


def render_check_html(check: Check) -> str:
    """Return the sentence and tables of `check` as an HTML fragment."""
    return html.render_html(check.build_evidence(), heading_level=3)


def tally_checks(checks: Iterable[Check]) -> tuple[CheckStatus, str]:
    """Return the overall status of `checks` and their tally, as the report's header states it."""
    return summarize_statuses(check.verdict.status for check in checks if check.section.is_tallied)
