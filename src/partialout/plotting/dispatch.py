"""Entry points that select a fit's plot kind, validate its options, and build the plot."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

lazy from matplotlib.figure import Figure

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_slope_scope, is_binary_column, is_x_categorical
from partialout.exceptions import PartialOutError
from partialout.interpretation.conclusions import format_scope_qualifier
from partialout.interpretation.labels import format_slope_title, get_slope_noun
from partialout.interpretation.subset import add_subset_to_chart, format_subset
from partialout.plotting import kinds
from partialout.plotting.options import (
    KINDS_BY_OPTION,
    PLOT_KINDS,
    PlotOptions,
    find_inapplicable_options,
)
from partialout.plotting.plot3d import build_3d_scene
from partialout.rendering import charts
from partialout.text_formatting import format_list, join_sentences
from partialout.validation import validate_choice

type MeansChartBuilder = Callable[[], charts.Chart]
"""The builder of the "means" plot, which the caller supplies because a diagnostic owns it."""

_BUILDERS_BY_KIND: frozendict[
    str, Callable[[FittedModel, PlotOptions], charts.Chart | charts.Scene]
] = frozendict(
    {
        "overlay": kinds.build_overlay_chart,
        "residual": kinds.build_residual_chart,
        "compare": kinds.build_compare_chart,
        "marginal": kinds.build_marginal_chart,
        "stages": kinds.build_stages_chart,
        "grid": kinds.build_grid_chart,
        "instrument": kinds.build_instrument_chart,
        "removal": kinds.build_removal_chart,
        "shares": kinds.build_shares_chart,
        "3d": build_3d_scene,
    }
)
_OLS_ONLY_KINDS = ("stages", "grid", "removal", "means", "shares", "3d")


def build_fit_plot(
    fit: FittedModel, kind: str | None, build_means_chart: MeansChartBuilder, /, **raw_options: Any
) -> charts.Chart | charts.Scene:
    """Return the plot of `fit` for `charts` to draw or save: a `Scene` for "3d", else a `Chart`.

    If `kind` is None, it is selected from the fit and the options. `raw_options` are the options of
    `Fit.plot` and `Fit.plot3d`. Raise `PartialOutError` if `kind` is unknown, or does not support
    the fit or an option.
    """
    if kind is None and fit.instruments:
        kind = "instrument"
    elif kind is None and raw_options.get("within"):
        kind = "compare"
    elif kind is None:
        # Options such as color and label need individual rows, so they select "overlay".
        kind = (
            "means"
            if is_x_categorical(fit)
            else "shares"
            if is_binary_column(fit, fit.y_index)
            else "overlay"
        )
        kind = "overlay" if find_inapplicable_options(kind, raw_options) else kind
    kind = validate_choice("kind", kind, PLOT_KINDS)
    for option_name in find_inapplicable_options(kind, raw_options):
        raise PartialOutError(
            f"{option_name} is not supported for kind={kind!r}. Omit it, or set kind to "
            f"{format_list(KINDS_BY_OPTION[option_name], len(PLOT_KINDS), 'or')}.",
            code="option_not_applicable",
        )
    options = PlotOptions(**raw_options)
    if fit.instruments and kind in _OLS_ONLY_KINDS:
        raise PartialOutError(
            f"kind={kind!r} requires a least squares fit, and this fit has instruments. "
            "Plot fit.first_stage, fit.reduced_form or fit.least_squares, or omit kind.",
            code="unsupported_with_instruments",
        )
    if kind == "instrument" and not fit.instruments:
        raise PartialOutError(
            "kind='instrument' requires instruments, and this fit has none. Omit kind.",
            code="instruments_required",
        )
    if kind == "means":
        chart = build_means_chart()
        return chart.with_text_overrides(
            options.title, options.x_label, options.y_label, options.caption
        )
    plot = add_subset_to_chart(format_subset(fit), _BUILDERS_BY_KIND[kind](fit, options))
    if find_slope_scope(fit).point is not None:
        note = (
            f"The {get_slope_noun(fit)} varies. This is its value{format_scope_qualifier(fit)[1:]}."
        )
        plot = replace(
            plot,
            title=plot.title or format_slope_title(fit),
            caption=join_sentences(note, plot.caption) if options.caption is True else plot.caption,
        )
    return plot if options.title is None else replace(plot, title=str(options.title))


def draw_fit_plot(
    fit: FittedModel,
    kind: str | None,
    build_means_chart: MeansChartBuilder,
    ax: Any,
    /,
    **raw_options: Any,
) -> Figure:
    """Draw a 2-D plot of `fit` on a new pyplot figure, or on `ax`, and return the Figure.

    Raise `PartialOutError` if `kind` is "3d". The other arguments are passed to `build_fit_plot`.
    """
    if kind == "3d":
        raise PartialOutError(
            "kind='3d' is interactive, so plot() cannot draw it. Call plot3d().",
            code="interactive_plot_kind",
        )
    chart = build_fit_plot(fit, kind, build_means_chart, **raw_options)
    return charts.plot_chart(cast(charts.Chart, chart), ax)
