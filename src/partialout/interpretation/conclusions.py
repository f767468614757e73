"""Sentences that report a fit's slope, its uncertainty and its scope."""

from collections.abc import Sequence
from math import isinf, isnan, sqrt

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import ModeratorOrigin, find_slope_scope
from partialout.estimation.slope import Slope
from partialout.formula.moderation import EvaluationPoint
from partialout.formula.parser import FormulaNode
from partialout.interpretation.labels import (
    format_covariate_list,
    format_display_name,
    format_grouping_name,
    format_instrument_names,
    format_level_names,
    get_contrast_names,
    list_retained_covariates,
    unwrap_expression,
)
from partialout.interpretation.notes.estimation import format_origin
from partialout.interpretation.subset import add_subset_to_sentence, format_subset
from partialout.interpretation.units import (
    build_unit_formatter,
    format_confidence_level,
)
from partialout.rendering.numbers import format_number, format_p_value
from partialout.sources.level_encoding import format_level
from partialout.text_formatting import format_list


def get_display_slopes(fit: FittedModel) -> tuple[float, float]:
    """Return the raw and adjusted slopes of `fit`, with values within rounding error set to 0."""
    tolerance = (
        1e-13 * float(fit.column_sds[fit.y_index]) * sqrt(fit.total_weight / fit.raw_x_residual_ss)
    )
    raw_estimate, adjusted_estimate = (
        0.0 if abs(slope) < tolerance else slope
        for slope in (fit.baseline.slope, fit.adjusted_slope.slope)
    )
    return raw_estimate, adjusted_estimate


def format_slope_finding(fit: FittedModel) -> str:
    """Return the adjusted slope as a clause: "pay is 19.7% lower for Female than for Male"."""
    return build_unit_formatter(fit).format_finding(get_display_slopes(fit)[1])


def format_finding(fit: FittedModel) -> str:
    """Return the adjusted slope of `fit` as a clause, with its scope and its interval."""
    return build_unit_formatter(fit).format_finding(
        get_display_slopes(fit)[1],
        format_scope_qualifier(fit),
        _format_interval(fit, fit.adjusted_slope),
    )


def format_interval_remark(fit: FittedModel, slope: Slope) -> str:
    """Return " (95% interval: 1 to 3 higher)" for `slope`, or "" if it has no interval."""
    return f" ({text})" if (text := _format_interval(fit, slope)) else ""


def _format_interval(fit: FittedModel, slope: Slope) -> str:
    """Return "95% interval: 1 to 3 higher" for `slope`, or "" if it has no interval."""
    if not ((isinf(slope.ci[0]) or slope.se > 0) and slope.intervals):
        return ""
    interval_text = build_unit_formatter(fit).format_confidence_set(slope)
    return f"{format_confidence_level(fit)} interval: {interval_text}"


def has_unfixed_sign(slope: Slope) -> bool:
    """Return whether the confidence set of `slope` is unbounded in both directions."""
    return bool(slope.intervals) and all(map(isinf, slope.ci))


def format_inference_caveat(fit: FittedModel) -> str:
    """Return a sentence if the slope of `fit` has no interval or an unbounded one, else ""."""
    if has_unfixed_sign(fit.adjusted_slope):
        return "The data fix neither its size nor its sign."
    if isnan(fit.adjusted_slope.se) and not fit.adjusted_slope.ci[0] <= fit.adjusted_slope.ci[1]:
        return "It has no interval, so it may be chance."
    return ""


def format_main_sentence(fit: FittedModel, finding: str) -> str:
    """Return the clause `finding` as a sentence that names the rows and the controls of `fit`."""
    scope = find_slope_scope(fit)
    # Terms that contain x are not held constant like controls, so `finding` describes them.
    x_factors = set(fit.x_term.term.factors)
    x_terms = [
        term
        for term in fit.controls
        if term in (*scope.x_dependent_terms, *scope.recentered_terms)
        or x_factors <= set(term.term.factors)
    ]
    controlled_covariates = [
        covariate
        for covariate in list_retained_covariates(fit)
        if not any(term in x_terms for term in covariate.terms)
    ]
    controls_text = format_covariate_list(fit, controlled_covariates)
    if fit.instruments:
        opening_clause = f"Instrumented by {format_instrument_names(fit)}"
        opening_clause += f" and adjusted for {controls_text}" if controls_text else ""
    elif controls_text:
        opening_clause = f"Adjusted for {controls_text}"
    else:
        opening_clause = "In this model" if format_covariate_list(fit) else "With no controls"
    return add_subset_to_sentence(format_subset(fit), f"{opening_clause}, {finding}.")


def format_equality_test(fit: FittedModel, f: float, df: tuple[int, float], p: float) -> str:
    """Return the result of an F test of equality: "differ (F = 9.1 on 2 and 40 df, p < 0.001)".

    `f`, `df` and `p` are the test's statistic, degrees of freedom and p value. The text starts with
    "do not clearly differ" unless `p` is significant at the confidence level of `fit`.
    """
    conclusion = "differ" if p < 1 - fit.adjusted_slope.level else "do not clearly differ"
    statistic_text = f"F = {format_number(f, 3)} on {df[0]} and {format_number(df[1], 3)} df"
    return f"{conclusion} ({statistic_text}, {format_p_value(p, with_prefix=True)})"


def format_exclusion_restriction(fit: FittedModel) -> str:
    """Return the assumption on the instruments under which the slope is a causal effect."""
    x_name, y_name = (format_display_name(fit, term) for term in (fit.x_term, fit.y_term))
    instrument_names = format_instrument_names(fit)
    verb, relative_clause = ("are", "they move") if fit.instruments[1:] else ("is", "it moves")
    condition = ", with the controls held fixed," if list_retained_covariates(fit) else ""
    return (
        f"This is an effect only if{condition} {instrument_names} {verb} related to {y_name} "
        f"through {x_name} alone, which the data cannot show. It is then the effect among the "
        f"rows whose {x_name} {relative_clause}."
    )


def format_scope_qualifier(fit: FittedModel) -> str:
    """Return the clause that states where the slope of `fit` applies, such as ", when z is 0".

    It names the moderators of x and the other controls that depend on x. Return "" if there are
    none.
    """
    qualifier, scope = "", find_slope_scope(fit)
    if scope.point is not None:
        qualifier = format_point_qualifier(fit, scope.point, scope.averaged_columns)
    elif scope.is_average:
        moderator_names = (_format_moderator_name(fit, node) for node, _ in scope.moderator_origins)
        qualifier = f", on average over {format_list(moderator_names)}"
    elif scope.moderator_origins:
        conditions = (
            f"{_format_moderator_name(fit, node)} is {_format_moderator_origin(fit, node, origin)}"
            for node, origin in scope.moderator_origins
        )
        qualifier = f", when {format_list(conditions)}"
    if scope.x_dependent_terms:
        term_names = (format_display_name(fit, term) for term in scope.x_dependent_terms)
        qualifier += f", with {format_list(term_names, 3)} held fixed"
    return qualifier


def format_point_qualifier(
    fit: FittedModel, point: EvaluationPoint, averaged_columns: Sequence[str]
) -> str:
    """Return the clause for the `at` argument `point`, such as ", on average over age"."""
    conditions = [
        f"{format_grouping_name(fit, name)} is "
        f"{format_level_names(fit, name, [format_level(value)])[0]}"
        for name, value in point.fixed_values
    ]
    qualifier = f", when {format_list(conditions)}" if conditions else ""
    if point.rows != "average":
        level_name = get_contrast_names(fit)[point.rows == "reference"]
        x_name = format_display_name(fit, fit.x_term)
        return f", on average over the rows where {x_name} is {level_name}"
    if not averaged_columns:
        return qualifier
    if fit.x_term.source_columns.issuperset(averaged_columns):
        return f"{qualifier}, on average"
    names = (format_grouping_name(fit, name) for name in averaged_columns)
    return f"{qualifier}, on average over {format_list(names, 3)}"


def _format_moderator_origin(fit: FittedModel, node: FormulaNode, origin: ModeratorOrigin) -> str:
    """Return the text that completes "z is ..." for the moderator `node` at `origin`."""
    if origin.kind == "zero" and node.kind == "name":
        [label] = format_level_names(fit, node.value, ["0"])
        return label if label == "0" else repr(label)
    if origin.kind != "level":
        return format_origin(origin)
    return repr(format_level_names(fit, unwrap_expression(node).value, [origin.level])[0])


def _format_moderator_name(fit: FittedModel, node: FormulaNode) -> str:
    """Return the display name of the moderator `node`, without an enclosing scale()."""
    return format_display_name(fit, node.children[0] if node.is_call_to("scale") else node)
