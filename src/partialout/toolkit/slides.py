"""A fit, or a result derived from it, as a slide whose heading is the finding."""

from typing import Any

from partialout.diagnostics.headline import format_finding_sentence
from partialout.diagnostics.heterogeneity.result import HeterogeneityResult
from partialout.diagnostics.simple_slopes.result import SimpleSlopesResult
from partialout.interpretation.notes import format_warnings
from partialout.rendering.charts import Chart, render_slide_png
from partialout.report.checks import find_overturning_result
from partialout.report.slide_text import format_slide_heading, format_split_heading
from partialout.results import Fit
from partialout.text_formatting import join_sentences
from partialout.toolkit.checks import Check, list_checks, run_check, tally_checks

__all__ = ["build_slide_chart", "render_result_slide"]


def render_result_slide(fit: Fit, result: Any = None, title: str = "") -> bytes:
    """Return `build_slide_chart(fit, result, title)` as a PNG of 1920 by 1080 pixels."""
    return render_slide_png(build_slide_chart(fit, result, title))


def build_slide_chart(fit: Fit, result: Any = None, title: str = "") -> Chart:
    """Return the chart of `result`, or of `fit` if that is None, with a slide's text.

    The heading is the finding in one sentence. A `title` replaces it, and the finding then starts
    the caption. A slide of `fit`, its groups or its simple slopes also has the fit's warnings, the
    tally of its checks and their first warning.
    """
    result = fit if result is None else result
    chart: Chart = result.build_chart()
    notes = []
    if isinstance(result, Fit | HeterogeneityResult | SimpleSlopesResult):
        checks: list[Check] = []
        for name in list_checks(fit):
            checks += filter(None, [run_check(fit, name, earlier_checks=checks)])
        reasons = [check.verdict.reason for check in checks if check.verdict.status == "warning"]
        notes = [*format_warnings(fit._fitted_model), f"{tally_checks(checks)[1]}.", *reasons[:1]]
        finding = format_slide_heading(
            format_split_heading(result)
            if isinstance(result, HeterogeneityResult)
            else format_finding_sentence(fit._fitted_model),
            is_overturned=find_overturning_result(checks) is not None,
        )
    else:
        finding = result.sentence
    caption = join_sentences(finding if title else "", *notes, chart.caption)
    return chart.with_text_overrides(title=title or finding, caption=caption)
