"""The page's JSON responses for a table and for an answer, computed by the public API."""

from dataclasses import asdict, replace
from math import isnan
from pathlib import PurePath
from typing import Any

import partialout as po
from partialout import PartialOutError, Preview
from partialout.app import analysis, code_generation, columns
from partialout.app.checks import CheckRun
from partialout.app.errors import JsonResponse, serialize_error
from partialout.app.form_state import FormState
from partialout.app.transfer import transfer_choices
from partialout.app.uploads import GENERATED_HEADER_SUFFIX, FileStore
from partialout.toolkit.columns import count_summary_rows, list_levels, normalize_label
from partialout.toolkit.pages import render_chart_svg, render_result_html, serialize_headline
from partialout.toolkit.text import format_list

_MAX_PREVIEW_COLUMNS = 100
_MAX_CELL_LENGTH = 200
_ENCODING_NAMES = frozendict(
    {
        "utf-8": "Unicode", "cp1252": "Western European", "cp850": "Western European, DOS",
        "mac_roman": "Western European, Mac", "cp1250": "Central European",
        "iso8859-2": "Central European, ISO", "cp1257": "Baltic", "cp1251": "Cyrillic",
        "koi8-r": "Cyrillic, KOI8", "cp1253": "Greek", "cp1254": "Turkish", "cp1255": "Hebrew",
        "cp1256": "Arabic", "cp874": "Thai", "cp1258": "Vietnamese", "cp932": "Japanese",
        "cp949": "Korean", "gb18030": "Chinese, simplified", "big5": "Chinese, traditional",
    }
)  # fmt: skip


def build_open_response(
    file_store: FileStore, form_state: FormState, source_state: FormState | None = None
) -> JsonResponse:
    """Return the table of `form_state`, after it takes the choices of `source_state` that apply.

    With `source_state`, the response also has the new "form", and a "notice" of what it lacks.
    """
    if source_state is None:
        return {"table": build_table_response(file_store, form_state)}
    preview = file_store.read_preview(form_state)
    form_state, dropped_names = transfer_choices(source_state, form_state, preview)
    notice = dropped_names and (
        "Not carried over, since this table has no such column: "
        f"{format_list(dropped_names, max_items=8)}."
    )
    return {
        "table": build_table_response(file_store, form_state),
        "form": asdict(replace(form_state, width=None)),
        "notice": notice or None,
    }


def build_table_response(file_store: FileStore, form_state: FormState) -> JsonResponse:
    """Return the preview of the selected file: its columns, first rows, notes and read options."""
    preview = file_store.read_preview(form_state)
    zero_padded_columns = columns.find_zero_padded_columns(preview)
    serialized_columns = [
        _serialize_column(preview, form_state, column)
        | {
            "cells": [
                cell[:_MAX_CELL_LENGTH] for cell in column.cells if index < _MAX_PREVIEW_COLUMNS
            ],
            "problem": serialize_error(column.problem, form_state.na)
            if column.problem and column.name not in zero_padded_columns else None,
        }
        for index, column in enumerate(preview.columns)
    ]  # fmt: skip
    other_header_key = file_store.get_other_header_key(form_state.file)
    has_non_ascii_text = not all(
        text.isascii()
        for column in preview.columns
        for text in (column.name, *column.cells, *column.levels)
    )
    has_encoding = not (
        preview.sheets or other_header_key or form_state.file.startswith("example:")
    )
    offers_encodings = has_encoding and (has_non_ascii_text or form_state.encoding)
    return {
        "name": PurePath(file_store.get_path(form_state.file).name).name.removeprefix("example:"),
        "n": preview.n, "columns": serialized_columns, "rowNumbers": preview.row_numbers,
        "notes": list(preview.notes), "sheet": preview.sheet, "sheets": preview.sheets,
        "encodings": list(_ENCODING_NAMES.items()) if offers_encodings else [],
        "hasSummaryRows": bool(form_state.summary_rows or count_summary_rows(preview)),
        "otherHeaderKey": other_header_key,
        "hasGeneratedHeader": form_state.file.endswith(GENERATED_HEADER_SUFFIX),
    }  # fmt: skip


def _serialize_column(preview: Preview, form_state: FormState, column: Any) -> JsonResponse:
    """Return the fields of the `column` of `preview`, with merged spellings and a date's parts."""
    fields: JsonResponse = vars(column) | {"parts": []}
    if column.levels and (term := form_state.format_column_term(column.name)) != column.name:
        levels = list_levels(preview, term)
        level_by_key = {normalize_label(level): level for level in levels}
        merged_levels = {
            spelling: level_by_key.get(normalize_label(spelling), spelling)
            for spelling in set(column.levels) - set(levels)
        }
        fields |= {"levels": levels, "distinct": len(levels), "mergedLevels": merged_levels}
    if column.kind == "date" and not column.problem:
        levels_by_part = columns.list_date_part_levels(preview, column.name)
        fields["defaultTerms"] = columns.select_default_date_terms(
            levels_by_part, column.distinct, preview.n
        )
        fields["parts"] = [
            {
                "name": f"{part}({column.name})", "label": f"{column.name}: {part}",
                "kind": "groups", "distinct": len(levels), "levels": levels,
            }
            for part, levels in levels_by_part.items()
        ]  # fmt: skip
    return fields


def build_fit_response(file_store: FileStore, form_state: FormState) -> JsonResponse:
    """Fit the model in `form_state`; return its headline, plot, and code that reproduces it.

    A `PartialOutError` from the fit propagates if it names a column. Otherwise the response has
    only "error", which identifies the responsible form field if one is found. If only the split by
    group or by moderator fails, the response has that error together with the pooled result.
    """
    try:
        fit, keywords = analysis.fit_model(file_store, form_state)
    except PartialOutError as error:
        if error.column is not None:
            raise
        role, error.column = analysis.find_failing_field(file_store, form_state)
        return {"error": serialize_error(error, form_state.na) | {"role": role}}
    breakdown, partial_error = None, None
    try:
        breakdown = analysis.compute_breakdown(fit, form_state, keywords)
    except PartialOutError as error:
        role = "moderator" if form_state.split is None else "split"
        error.column = getattr(form_state, role)
        partial_error = serialize_error(error, form_state.na) | {"role": role}
    chart: Any = (breakdown.result if breakdown else fit).build_chart()
    data_name = file_store.get_path(form_state.file).name
    subcommand, options, method_call = ["fit"], {}, ""
    if breakdown:
        subcommand, options = ["ask", breakdown.subcommand], {breakdown.option: breakdown.column}
        method_call = f".{breakdown.method}({breakdown.column!r})"
    response: JsonResponse = {
        "headline": serialize_headline(fit),
        "correlation": _format_correlation(fit, "controls" in keywords or "moderators" in keywords),
        "plot": render_chart_svg(chart, form_state.width),
        "caption": chart.caption,
        "breakdown": breakdown and render_result_html(breakdown.result),
        "checks": CheckRun(fit).serialize(),
        "command": code_generation.format_shell_command(subcommand, data_name, options | keywords),
        "python": code_generation.format_python_script(data_name, keywords, method_call),
        "error": partial_error,
    }
    if len(form_state.outcomes) > 1:
        _add_overview(response, file_store, form_state, keywords)
    return response


def _add_overview(
    response: JsonResponse, file_store: FileStore, form_state: FormState, keywords: dict[str, Any]
) -> None:
    """Add the comparison of all outcomes, and its code, to the first outcome's `response`.

    `keywords` are those of the first outcome's fit. If the comparison fails, add its error instead.
    """
    try:
        slopes, keywords = analysis.compare_outcomes(file_store, form_state, keywords)
        chart = slopes.build_chart()
    except PartialOutError as error:
        role = "moderator" if form_state.moderator else None
        response["error"] = serialize_error(error, form_state.na) | {"role": role}
        return
    data_name = file_store.get_path(form_state.file).name
    command = code_generation.format_shell_command(["slopes"], data_name, keywords)
    response["command"] += f"\n\n{command}"
    response["python"] += f"\n\n{code_generation.format_slopes_statement(data_name, keywords)}"
    response["overview"] = {
        "html": render_result_html(slopes),
        "plot": render_chart_svg(chart, form_state.width),
        "caption": chart.caption,
        "nextHeading": f"{form_state.y}, in detail",
    }


def _format_correlation(fit: po.Fit, has_controls: bool) -> tuple[str, str] | None:
    """Return the heading and text of the partial correlation of `fit`, or None if it is NaN."""
    if isnan(correlation := fit.partial_correlation):
        return None
    heading = "Partial correlation" if has_controls else "Correlation"
    return heading, f"{correlation:z.3f}".replace("-", "\N{MINUS SIGN}")
