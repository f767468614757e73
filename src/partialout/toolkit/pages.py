"""Rendering of results as HTML, SVG and JSON for a web page, in the report's style."""

from dataclasses import asdict
from typing import Any

from partialout.execution.jit import reset_jit_counters
from partialout.interpretation.notes import (
    format_notes_without_syntax,
    format_warnings,
)
from partialout.rendering import charts
from partialout.rendering.charts import Chart
from partialout.rendering.documents import Document, Printable, html
from partialout.rendering.pages import build_page
from partialout.report import contents
from partialout.results import Fit
from partialout.teaching.explorer import build_explorer_page
from partialout.teaching.simulation import format_simulation_title

__all__ = [
    "Chart",
    "build_explorer_page",
    "build_page",
    "format_simulation_title",
    "render_chart_svg",
    "render_result_html",
    "reset_jit_counters",
    "serialize_headline",
]


def serialize_headline(fit: Fit) -> dict[str, Any]:
    """Return the text and numbers of the report's headline for `fit`, as JSON-compatible values."""
    fitted_model = fit._lead_model
    notes = [note for note in fitted_model.notes if note not in fitted_model.warning_notes]
    code_columns = next(
        (note.values["columns"] for note in notes if note.code == "possible_codes"), ()
    )
    cards = contents.build_slope_cards(fitted_model, include_raw=True, include_related=True)
    return {
        "sentence": fit.sentence,
        "cautions": format_warnings(fitted_model),
        "meaning": contents.format_causality_caveat(fitted_model),
        "cards": list(map(asdict, cards)),
        "facts": contents.build_sample_facts(fitted_model),
        "notes": format_notes_without_syntax(notes),
        "codes": list(code_columns),  # Numeric controls whose values may be category codes.
        "levels": fitted_model.x_term.levels,
        "contrast": fitted_model.contrast,
    }


def render_chart_svg(chart: Chart, width: float | None = None) -> str:
    """Return `chart` as an <svg> element without title or caption.

    The chart is laid out for an element that is `width` CSS pixels wide, in which its text is 10 to
    12 pixels high. Without `width`, it has a slide's aspect ratio.
    """
    if width is None:
        return charts.render_inline_svg(chart, as_slide=True)
    pixels_per_point = min(max(width / 260, 1.2), 1.45)
    return charts.render_inline_svg(chart, width / pixels_per_point)


def render_result_html(result: Printable) -> str:
    """Return the text and tables of `result` as an HTML fragment, without its title."""
    return html.render_html(Document("", result.build_document().blocks), heading_level=3)
