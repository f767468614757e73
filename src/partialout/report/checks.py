"""Selection and execution of the registered diagnostics for one report."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from partialout.diagnostics.declarations import ReportSection
from partialout.diagnostics.registry import select_report_sections
from partialout.diagnostics.report_context import ReportContext
from partialout.diagnostics.verdicts import Verdict, build_verdict
from partialout.estimation.fitted_model import FittedModel
from partialout.exceptions import PartialOutError
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Document
from partialout.report.options import ReportOptions


@dataclass(frozen=True)
class ReportDiagnostic:
    """A diagnostic that was run. `result` is None if it failed, or if its verdict was replaced."""

    name: str
    title: str
    section: ReportSection
    verdict: Verdict
    result: Any

    def build_evidence(self) -> Document:
        """Return the result's sentence and details as a document without a title."""
        return Document("", self.result.build_evidence().blocks if self.result is not None else [])

    def build_chart(self) -> Chart | None:
        """Return the result's chart, or None without a result or above the chart's size limit."""
        with suppress(PartialOutError):
            return None if self.result is None else self.result.build_chart()
        return None


@dataclass(frozen=True)
class ReportDiagnostics:
    """The diagnostics that were run for one report, keyed by name and in page order.

    The page shows a status for each of `checks`, and none for `details`. `overturning_result` is
    the result of the first check that invalidates the fit's conclusion, or None.
    """

    checks: dict[str, ReportDiagnostic]
    details: dict[str, ReportDiagnostic]
    overturning_result: Any


def run_diagnostics(fit: FittedModel, options: ReportOptions) -> ReportDiagnostics:
    """Run every registered diagnostic that has a report section and applies to `fit`.

    Return them divided into checks and details. A diagnostic whose result is not informative is
    omitted.
    """
    context = ReportContext(fit, options.label, options.benchmark, options.by)
    checks: dict[str, ReportDiagnostic] = {}
    details: dict[str, ReportDiagnostic] = {}
    for name, section in select_report_sections(context).items():
        if (diagnostic := run_diagnostic(name, section, context)) is None:
            continue
        diagnostic = apply_earlier_checks(diagnostic, checks.values())
        (checks if section.is_check else details)[name] = diagnostic
    return ReportDiagnostics(checks, details, find_overturning_result(checks.values()))


def apply_earlier_checks(
    diagnostic: ReportDiagnostic, earlier_checks: Iterable[ReportDiagnostic]
) -> ReportDiagnostic:
    """Return `diagnostic`, with its `overturned_cause` if `earlier_checks` overturn the fit."""
    cause = diagnostic.section.overturned_cause
    if cause and find_overturning_result(earlier_checks) is not None:
        return replace(diagnostic, verdict=Verdict(cause), result=None)
    return diagnostic


def find_overturning_result(checks: Iterable[ReportDiagnostic]) -> Any:
    """Return the result of the first of `checks` that invalidates the fit's conclusion, or None."""
    for check in checks:
        if check.result is not None and check.section.overturns_fit(check.result):
            return check.result
    return None


def run_diagnostic(
    name: str, section: ReportSection, context: ReportContext
) -> ReportDiagnostic | None:
    """Run the diagnostic of `section`. Return None if its result is not informative.

    A `PartialOutError` becomes an inconclusive verdict that quotes the error.
    """
    result, title = run_section(section, context), section.get_title(context)
    if isinstance(result, PartialOutError):
        verdict = build_verdict("not_computed", message=str(result))
        return ReportDiagnostic(name, title, section, verdict, None)
    if not section.is_informative(result):
        return None
    return ReportDiagnostic(name, title, section, result.verdict, result)


def run_section(section: ReportSection, context: ReportContext) -> Any:
    """Return the result of the diagnostic of `section`, or the PartialOutError that it raises."""
    try:
        return section.run(context)
    except PartialOutError as error:
        return error
