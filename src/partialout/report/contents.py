"""The data classes that the report template reads, and builders shared by both report types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isnan
from typing import Any, Literal

from partialout.diagnostics import overview
from partialout.diagnostics.levels.compute import compute_level_contrasts
from partialout.diagnostics.levels.formatting import MAX_QUOTED_LEVELS
from partialout.diagnostics.verdicts import CheckStatus, summarize_statuses
from partialout.estimation.average_fit import find_average_fit
from partialout.estimation.event_timing import get_event_timing
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope
from partialout.estimation.slope import Slope
from partialout.interpretation.conclusions import (
    format_exclusion_restriction,
    format_scope_qualifier,
    get_display_slopes,
)
from partialout.interpretation.labels import format_covariate_list, format_x_levels, get_slope_noun
from partialout.interpretation.units import (
    build_unit_formatter,
    format_confidence_level,
    format_confidence_set,
)
from partialout.rendering import charts
from partialout.rendering.documents import (
    Document,
    Element,
    ItemList,
    Table,
    escape_control_characters,
    html,
    latex,
    markdown,
)
from partialout.rendering.documents.text import render_tsv
from partialout.rendering.numbers import format_number, format_p_value, typeset_minus_signs
from partialout.text_formatting import format_count, join_sentences

STATUS_LABELS = frozendict(
    {
        "pass": "✓ No cause for worry",
        "warning": "▲ Cause for worry",
        "inconclusive": "? Inconclusive",
    }
)
OVERTURNED_FIT_MESSAGE = "This model’s answer does not hold once its controls may curve or combine."
_WIDE_CHART_WIDTH = 470.0  # In points. On a laptop, it makes chart text about 12 pixels high.


@dataclass(frozen=True)
class RenderedChart:
    """A chart as inline SVG, in one layout each for desktops, phones and slides."""

    wide_svg: str
    narrow_svg: str
    slide_svg: str
    caption: str

    @classmethod
    def from_chart(cls, chart: charts.Chart, *, has_slide: bool = True) -> RenderedChart:
        """Render `chart` in each layout. `slide_svg` is empty unless `has_slide` is true."""
        return cls(
            charts.render_inline_svg(chart, _WIDE_CHART_WIDTH),
            charts.render_inline_svg(chart, charts.PHONE_CHART_WIDTH),
            charts.render_inline_svg(chart, as_slide=True) if has_slide else "",
            escape_control_characters(chart.caption),
        )


@dataclass(frozen=True)
class PageSection:
    """A collapsible section of the report. `status` is empty unless the section is a check."""

    id: str
    title: str
    sentence: str = ""
    blocks: Sequence[Element] = ()
    chart: RenderedChart | None = None
    status: CheckStatus | Literal[""] = ""
    is_tallied: bool = True
    slide_heading: str = ""  # If empty, the slide's heading is `title`.

    @property
    def slide_note(self) -> str:
        """The verdict that a slide of this section's chart states, or "" if it has none."""
        return f"{self.status.capitalize()}: {self.sentence}" if self.status else ""

    @property
    def rendered_blocks(self) -> Iterator[tuple[str, dict[str, str]]]:
        """An iterator of (HTML, clipboard texts) pairs, one for each element of `blocks`.

        For a table with a header, the clipboard texts map each copy button's label to the table as
        TSV, Markdown or LaTeX. For any other block, they are an empty dict.
        """
        for block in self.blocks:
            document, clipboard_texts = Document("", [block]), {}
            if isinstance(block, Table) and any(block.header):
                clipboard_texts["Copy for a spreadsheet"] = render_tsv(block)
                clipboard_texts |= {
                    "Copy Markdown": markdown.render_markdown(document),
                    "Copy LaTeX": latex.render_latex(document),
                }
            yield html.render_html(document, heading_level=3), clipboard_texts


@dataclass(frozen=True)
class SlopeCard:
    """A formatted slope and its lines of detail, for the page header."""

    kind: Literal["raw", "adjusted"]
    name: str
    slope: str
    lines: Sequence[str]


@dataclass(frozen=True)
class AnimatedPlot:
    """The contents of the plot that animates from the raw to the adjusted slope.

    `data` is the JSON-compatible input of the page's scripts, and `toggle_labels` name the
    covariate toggles. A browser without JavaScript shows `static_chart` instead.
    """

    title: str
    toggle_labels: Sequence[str]
    static_chart: RenderedChart
    data: dict[str, Any]


@dataclass(frozen=True)
class ReportContents:
    """The text, charts and sections that the report template renders.

    The page header shows `main_chart` if it is not None, and otherwise the animated plot `scene`.
    """

    headline: str
    warnings: Sequence[str]
    cards: Sequence[SlopeCard]
    facts: Sequence[tuple[str, str]]
    main_chart: RenderedChart | None
    scene: AnimatedPlot | None
    checks: Sequence[PageSection]
    details: Sequence[PageSection]
    privacy_statement: str
    slide_heading: str = ""  # If empty, the slide's heading is the page's title.
    checked_contrast: str = ""  # The pair that the checks are about, if x has more than two levels.

    @property
    def status_summary(self) -> tuple[CheckStatus, str]:
        """The overall status of the checks and its one-line summary, for the page header."""
        status, tally = summarize_statuses(
            check.status for check in self.checks if check.status and check.is_tallied
        )
        suffix = self.checked_contrast and f" ({self.checked_contrast})"
        return status, f"{STATUS_LABELS[status][0]} {tally}{suffix}"

    @property
    def slide_note(self) -> str:
        """The tally and the first warning, which a slide of the fit states."""
        warnings = [check.sentence for check in self.checks if check.status == "warning"]
        return join_sentences(f"{self.status_summary[1]}.", *warnings[:1])


def build_slope_cards(
    fit: FittedModel,
    *,
    include_raw: bool,
    include_inference: bool = True,
    include_related: bool = False,
) -> list[SlopeCard]:
    """Return the card of the adjusted slope of `fit`, optionally preceded by the raw slope's.

    The raw card requires `include_raw` and at least one covariate. `include_inference` adds the
    interval, standard error and p-value. A card shows the slope in the units of the headline; if
    that differs from the coefficient, its last line gives the coefficient. `include_related` names
    the point at which a varying slope holds, and appends a card for each other value that the
    headline quotes: the average slope, or the other gaps. These are for full reports only.
    """
    unit_formatter = build_unit_formatter(fit)

    def build_card(
        kind: Literal["raw", "adjusted"],
        name: str,
        display_slope: float,
        slope: Slope,
        contrast: str = "",
    ) -> SlopeCard:
        interval_text = _make_spaces_nonbreaking(typeset_minus_signs(format_confidence_set(slope)))
        slope_text = format_number(display_slope)
        detail_texts = []
        lines = []
        if unit_formatter.is_rescaled:
            interval_text = typeset_minus_signs(unit_formatter.format_signed_set(slope))
            slope_text = unit_formatter.format_signed(display_slope)
            detail_texts.append(f"coefficient {format_number(display_slope)}")
        unit = unit_formatter.unit_suffix if unit_formatter.is_rescaled else unit_formatter.unit
        if contrast := typeset_minus_signs(contrast or unit_formatter.contrast):
            lines.append(f"{unit.strip()}, {contrast}" if unit else contrast)
        elif unit or unit_formatter.is_rescaled:
            lines.append(f"{unit or ''} {unit_formatter.comparison}".strip())
        if include_inference and isnan(slope.se) and isnan(slope.ci[0]):
            lines.append("no interval")
        elif include_inference:
            lines.append(f"{format_confidence_level(fit)} interval {interval_text}")
            detail_texts += [
                f"std. error {format_number(slope.se)}",
                format_p_value(slope.p, with_prefix=True),
            ]
        detail_lines = (
            [
                ", ".join(
                    _make_spaces_nonbreaking(typeset_minus_signs(detail_text))
                    for detail_text in detail_texts
                )
            ]
            if detail_texts
            else []
        )
        return SlopeCard(kind, name, typeset_minus_signs(slope_text), [*lines, *detail_lines])

    raw_value, adjusted_value = get_display_slopes(fit)
    name = format_adjusted_slope_name(fit, unit_formatter.value_name)
    is_conditional = include_related and not find_slope_scope(fit).is_overall_slope
    scoped_name = name + format_scope_qualifier(fit) * is_conditional
    cards = [build_card("adjusted", scoped_name, adjusted_value, fit.adjusted_slope)]
    if include_related and 2 < len(fit.x_term.levels) <= MAX_QUOTED_LEVELS + 1:
        gaps = [] if get_event_timing(fit) else compute_level_contrasts(fit).adjusted
        level_names, focal_index = format_x_levels(fit), fit.sample.roles.contrast_index + 1
        cards += [
            build_card(
                "adjusted",
                scoped_name,
                gap.slope,
                gap,
                f"{level_names[index]} against {level_names[0]}",
            )
            for index, gap in enumerate(gaps)
            if index not in (0, focal_index) and not isnan(gap.slope)
        ]
    elif include_related and (average_fit := find_average_fit(fit)):
        average_value = get_display_slopes(average_fit)[1]
        cards.append(
            build_card("adjusted", f"{name}, on average", average_value, average_fit.adjusted_slope)
        )
    # An event study's raw gap compares different units, so it is no baseline for the reader.
    if not (include_raw and fit.covariates) or get_event_timing(fit):
        return cards
    return [
        build_card(
            "raw",
            format_baseline_slope_name(fit, unit_formatter.value_name),
            raw_value,
            fit.raw_slope,
        ),
        *cards,
    ]


def format_checked_contrast(fit: FittedModel) -> str:
    """Return "b against a" if the x of `fit` has other levels too, and otherwise ""."""
    has_other_gaps = len(fit.x_term.levels) > 2 and not get_event_timing(fit)
    return build_unit_formatter(fit).contrast * has_other_gaps


def build_sample_facts(fit: FittedModel) -> list[tuple[str, str]]:
    """Return (heading, text) pairs that describe the sample and the standard errors of `fit`.

    They cover the rows, any fixed effects and weights, and the covariance estimator. For classical
    standard errors, the last text also states their assumptions.
    """
    *other_facts, (covariance_heading, covariance_text) = overview.format_sample_details(fit)
    if fit.covariance_estimator.is_classical:
        covariance_text += ", which take the rows to be independent and equally noisy"
    return [*other_facts, (covariance_heading, covariance_text)]


def _make_spaces_nonbreaking(text: str) -> str:
    """Return `text` with no-break spaces, so that a line can break only after the word "or"."""
    nonbreaking_space = "\N{NO-BREAK SPACE}"
    return text.replace(" ", nonbreaking_space).replace(
        f"{nonbreaking_space}or{nonbreaking_space}", f"{nonbreaking_space}or "
    )


def format_baseline_slope_name(fit: FittedModel, slope_noun: str) -> str:
    """Return the name of the baseline's value: "Raw slope" for the `slope_noun` "slope"."""
    if fit.base_covariates:
        return f"{slope_noun.title()} given only {format_covariate_list(fit, fit.base_covariates)}"
    return f"Raw {slope_noun}"


def format_adjusted_slope_name(fit: FittedModel, slope_noun: str) -> str:
    """Return the name of the value of `fit`: "Adjusted gap" for the `slope_noun` "gap"."""
    return f"Adjusted {slope_noun}" if fit.covariates else slope_noun.title()


def format_causality_caveat(fit: FittedModel) -> str:
    """Return the caveat that the slope of `fit` is an association and need not be causal.

    For an instrumented fit, the caveat states the exclusion restriction.
    """
    slope_noun = get_slope_noun(fit)
    if fit.instruments:
        condition = format_exclusion_restriction(fit)
        return f"An instrumented {slope_noun} is an association. {condition}"
    return (
        f"{'An adjusted' if fit.covariates else 'A'} {slope_noun} is an association. It does not "
        "show that one thing causes the other: something left out may lie behind both."
    )


def build_row_count_section(fit: FittedModel, notes: Sequence[str]) -> PageSection:
    """Return the section with the counts of used and dropped rows, and the list of `notes`."""
    used_count = fit.sample.observation_count
    dropped_count = sum(fit.sample.dropped_by_reason.values())
    sentence = (
        f"{used_count:,} rows are used, and {dropped_count:,} dropped."
        if dropped_count
        else f"All {used_count:,} are used."
    )
    sentence += f" See {format_count(len(notes), 'note')} on the fit." if notes else ""
    return PageSection("rows", "Rows and notes", sentence, [ItemList(notes)] if notes else [])
