"""Validation of a report's path, and rendering of its HTML file."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from partialout.estimation.fitted_model import FittedModel
from partialout.exceptions import PartialOutError
from partialout.interpretation.labels import format_slope_title
from partialout.interpretation.subset import format_subset
from partialout.io.atomic_write import reject_input_overwrite, write_atomically
from partialout.rendering.pages import build_page
from partialout.report import contents
from partialout.report.aggregate_page import build_aggregate_page, can_call_contain_data
from partialout.report.code_generation import format_report_script
from partialout.report.full_page import build_full_page
from partialout.report.options import ReportOptions
from partialout.validation import make_parameter_error


def write_report(
    fit: FittedModel, path: str | os.PathLike[str], *, command: str | None, **report_options: Any
) -> Path:
    """Write the report of `fit` to `path`, and return the expanded path.

    `report_options` are the options of `Fit.report`. The page shows `command` as the way to
    reproduce it or, if that is None, generated Python code. An aggregate page omits both if the
    call may contain data values.
    """
    validate_report_path(path, fit.sample.source.input_path)
    options = ReportOptions(fit, **report_options)
    if options.aggregates_only:
        fit = replace(fit, settings=replace(fit.settings, is_filter_confidential=True))
    report_contents = (build_aggregate_page if options.aggregates_only else build_full_page)(
        fit, options
    )
    subset = format_subset(fit)
    call_text = command or format_report_script(fit, options, Path(path).name)
    page_html = build_page(
        "partialout.report",
        "report.html",
        title=options.title or format_slope_title(fit) + (subset and f", among {subset}"),
        styles=["report.css"],
        scripts=["text.js", "plot.js", "scene.js", "export.js"],
        data=report_contents.scene and report_contents.scene.data,
        page=report_contents,
        has_custom_title=bool(options.title),
        causality_caveat=contents.format_causality_caveat(fit),
        status_labels=contents.STATUS_LABELS,
        PageSection=contents.PageSection,
        call="" if options.aggregates_only and can_call_contain_data(fit) else call_text,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(page_html.encode(errors="replace"))
    return Path(path).expanduser()


def validate_report_path(path: str | os.PathLike[str], input_path: str | None = None) -> None:
    """Raise PartialOutError unless `path` ends in .html or .htm and is not the file `input_path`.

    A `path` that is neither a string nor path-like is also rejected. Call this before any long
    computation, so that a bad path fails early.
    """
    if not isinstance(path, str | os.PathLike):
        raise make_parameter_error("path", "a file name, such as 'report.html'", path)
    reject_input_overwrite(path, input_path)
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise PartialOutError(
            f"path must end in .html or .htm, because a report is an HTML page; got {path}.",
            code="wrong_output_extension",
        )
