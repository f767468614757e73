"""Validation of output paths, and writers for text, tables and residuals."""

import os
from typing import Literal

from partialout.exceptions import PartialOutError
from partialout.io.atomic_write import reject_input_overwrite, write_atomically
from partialout.io.file_content import NamedPath
from partialout.io.table import deduplicate_names
from partialout.io.writers import validate_output_path, write_table
from partialout.sample.data_input import read_column_names
from partialout.sources.file import FileSource
lazy from partialout import report
lazy from partialout.interpretation.labels import format_display_name
lazy from partialout.rendering import charts
lazy from partialout.results import Fit

__all__ = [
    "NamedPath",
    "read_column_names",
    "validate_output_file",
    "write_residuals",
    "write_table",
    "write_text",
]


def validate_output_file(
    path: str,
    content_kind: Literal["plot", "report", "table", "text"],
    data_path: str | None = None,
) -> None:
    """Raise if the output `path` would overwrite the input `data_path`, or has a wrong extension.

    `content_kind` determines the valid extensions. For "text", any extension is accepted.
    """
    reject_input_overwrite(path, data_path)
    if content_kind == "table":
        validate_output_path(path, None)
    elif content_kind == "plot":
        charts.validate_chart_path(path)
    elif content_kind == "report":
        report.validate_report_path(path)


def write_text(text: str, path: str | os.PathLike[str]) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def write_residuals(fit: Fit, path: str | os.PathLike[str]) -> None:
    """Write a copy of the input file of `fit` to `path`, with x's and y's residuals appended.

    Raise if the data of `fit` is not a file that was loaded into memory.
    """
    fitted_model = fit._fitted_model
    source = fitted_model.sample.source
    if not isinstance(source, FileSource):
        raise PartialOutError(
            "The data of fit must be a file that was loaded into memory. Use fit.residuals().",
            code="file_source_required",
        )
    table, residuals = source.file.read_original_frame(), fit.residuals()
    terms = (fitted_model.x_term, fitted_model.y_term)
    requested_names = [f"{format_display_name(fitted_model, term)} residual" for term in terms]
    residual_names = deduplicate_names([*table.columns, *requested_names])[-2:]
    residual_columns = (
        column.alias(name) for column, name in zip(residuals, residual_names, strict=True)
    )
    write_table(
        table.with_columns(*residual_columns), path, source=source.file, new_columns=residual_names
    )
