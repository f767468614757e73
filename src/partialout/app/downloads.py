"""The files that the page downloads: reports, a slide, workbooks and the residuals."""

import tempfile
from pathlib import Path, PurePath
from typing import Any

from partialout.app import analysis, code_generation
from partialout.app.form_state import FormState
from partialout.app.uploads import FileStore
from partialout.toolkit.files import write_residuals
from partialout.toolkit.slides import render_result_slide

DOWNLOAD_SUFFIXES = frozendict(
    {
        "report": ".html", "confidential-report": ".html", "slide": ".png", "table": ".xlsx",
        "coefficients": ".xlsx", "residuals": None,
    }
)  # fmt: skip
"""The file suffix of each download. None means that it depends on the input's format."""

_OUTPUT_SUFFIX_BY_INPUT = frozendict(
    dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), ".xlsx")
    | {".dta": ".dta", ".parquet": ".parquet"}
)


def build_download(file_store: FileStore, form_state: FormState, kind: str) -> tuple[str, bytes]:
    """Return the file name and content of the download `kind`.

    `kind` is a key of `DOWNLOAD_SUFFIXES`, or "cells" for the pasted text.
    """
    # A report is shared, so it must not reveal a local directory.
    data_name = PurePath(file_store.get_path(form_state.file).name).name
    input_path = PurePath(data_name.removeprefix("example:"))
    if kind == "cells":
        return input_path.name, file_store.read_upload_bytes(form_state.file)
    suffix = DOWNLOAD_SUFFIXES[kind] or _OUTPUT_SUFFIX_BY_INPUT.get(
        input_path.suffix.lower(), ".csv"
    )
    file_name = f"{input_path.stem}-{kind}{suffix}"
    fit, keywords = analysis.fit_model(file_store, form_state)
    with tempfile.TemporaryDirectory(dir=file_store.directory) as directory:
        output_path = Path(directory, f"{kind}{suffix}")
        if kind in ("report", "confidential-report"):
            options = {"title": form_state.title, "aggregates_only": kind != "report"}
            options = {name: value for name, value in options.items() if value}
            command = code_generation.format_shell_command(
                ["report"], data_name, keywords | options | {"output": file_name}
            )
            fit.report(output_path, command=command, **options)  # type: ignore[arg-type]
        elif kind == "residuals":
            write_residuals(fit, output_path)
        elif kind == "coefficients":
            fit.summary().to_excel(output_path)
        else:
            result: Any = fit
            if len(form_state.outcomes) > 1:
                result = analysis.compare_outcomes(file_store, form_state, keywords)[0]
            elif breakdown := analysis.compute_breakdown(fit, form_state, keywords):
                result = breakdown.result
            if kind == "slide":
                return file_name, render_result_slide(fit, result, form_state.title or "")
            result.to_excel(output_path)
        return file_name, output_path.read_bytes()
