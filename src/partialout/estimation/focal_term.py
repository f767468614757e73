"""Properties of the x term: whether it is categorical, and which other terms depend on it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from math import isclose
from typing import Literal, NamedTuple

import numpy as np

from partialout.estimation.recentering import get_recentering
from partialout.estimation.solution import ModelSolution
from partialout.formula.model_spec import iter_factor_columns
from partialout.formula.moderation import EvaluationPoint
from partialout.formula.parser import FormulaNode
from partialout.notes import Note
from partialout.records import record
from partialout.sample import DesignTerm
from partialout.sample.slope_gradient import find_term_gradients
from partialout.sample.variables import get_category_column

_SAMPLE_ROW_COUNT = 256
_CODE_NAME_PATTERN = re.compile(
    r"(^|_)(id|code|fips|zip|postcode|naics|sic|store|shop|branch|site|plant|firm|company|state"
    r"|county|country|region|district|province|city|village|school|hospital|clinic|ward|team|dept"
    r"|department|division|industry|sector|occupation|race|ethnicity|religion|group|block|batch"
    r"|stratum|category|type|brand|product|subject|season|weekday)_?(id|no|nr|num|number)?$"
)


def find_column_term(fit: ModelSolution, column: int) -> DesignTerm:
    """Return the term that has the design column `column`."""
    return next(term for term in fit.sample.terms if column in term.columns)


def is_binary_column(fit: ModelSolution, column: int) -> bool:
    """Return whether the design column `column` appears to contain only 0 and 1.

    No rows are read. The test is that the column's mean m is strictly between 0 and 1, and that its
    variance equals m · (1 − m).
    """
    mean = float(fit.column_means[column])
    return 0 < mean < 1 and isclose(fit.column_sds[column] ** 2, mean * (1 - mean))


def is_x_categorical(fit: ModelSolution) -> bool:
    """Return whether x is a category or a 0/1 column, so that its slope is a group difference."""
    return fit.x_term.kind == "category" or is_binary_column(fit, fit.x_index)


class ModeratorOrigin(NamedTuple):
    """The value of a moderator at which its design columns are 0.

    `level` is the level's name if `kind` is "level", and is otherwise empty.
    """

    kind: Literal[
        "mean",
        "unweighted_mean",
        "level",
        "reference_level",
        "zero_basis",
        "zero",
        "false",
        "epoch",
    ]
    level: str = ""


@record()
class SlopeScope:
    """The conditions under which x's coefficient is its slope, given the other terms that use x."""

    moderator_origins: tuple[tuple[FormulaNode, ModeratorOrigin], ...] = ()
    """Each variable that x is interacted with, and its value where x's coefficient is the slope."""
    is_average: bool = False
    """Whether all moderators are centered, so that the coefficient is the average slope."""
    x_dependent_terms: tuple[DesignTerm, ...] = ()
    """The other controls that cannot stay constant when x changes, such as its square."""
    point: EvaluationPoint | None = None
    """Where `at` evaluates the slope, or None if no term is recentered."""
    recentered_terms: tuple[DesignTerm, ...] = ()
    """The controls that change with x. They add nothing to the other fields."""
    averaged_columns: tuple[str, ...] = ()
    """The input columns over whose values `point` averages the slope."""

    @property
    def is_overall_slope(self) -> bool:
        """Whether the slope applies to the whole sample, as the raw slope does."""
        if self.point is not None and self.point.fixed_values:
            return False
        return not self.x_dependent_terms and (self.is_average or not self.moderator_origins)


def find_slope_scope(fit: ModelSolution) -> SlopeScope:
    """Return the moderators of x and the controls that depend on x in `fit`."""
    origins: dict[FormulaNode, ModeratorOrigin] = {}
    x_factors = fit.x_term.term.factors
    dependent_terms = []
    is_average = True
    x_source_columns = fit.x_term.source_columns
    recentering = get_recentering(fit)
    gradient_terms = (
        [gradient.term for gradient in recentering.gradient.terms] if recentering else []
    )
    for term in fit.controls:
        if term in gradient_terms:
            continue
        if not (term.source_columns & x_source_columns and fit.has_kept_column(term.columns)):
            continue
        other_factors = [factor for factor in term.term.factors if factor not in x_factors]
        is_interaction = other_factors and len(other_factors) == len(term.term.factors) - len(
            x_factors
        )
        if is_interaction and not any(
            _collect_source_columns(factor) & x_source_columns for factor in other_factors
        ):
            origins |= {factor: _find_moderator_origin(fit, factor) for factor in other_factors}
            # The product of two centered variables does not have mean 0.
            is_average &= len(other_factors) == 1 and origins[other_factors[0]].kind == "mean"
        elif not any(map(_is_lagged, (*term.term.factors, *x_factors))):
            dependent_terms.append(term)
    return SlopeScope(
        tuple(origins.items()),
        is_average and bool(origins),
        tuple(dependent_terms),
        recentering.point if recentering else None,
        tuple(term for term in gradient_terms if term in fit.controls),
        recentering.averaged_columns if recentering else (),
    )


def iter_x_term_notes(fit: ModelSolution) -> Iterator[Note]:
    """Yield the notes on how to interpret the slope of `fit`.

    They cover a binary or interacted x, other terms that use x, and controls that may be group
    codes.
    """
    x_term, scope = fit.x_term, find_slope_scope(fit)
    if len(x_term.levels) == 2 or x_term.kind == "boolean":
        level, reference_level = fit.contrast or (True, False)
        name = (
            get_category_column(fit.sample.source, x_term.term.factors[0])
            if x_term.levels
            else None
        )
        yield Note("binary_x", x=name or x_term.label, level=level, reference=reference_level)
    if len(x_term.term.factors) > 1:
        factor_labels = tuple(factor.label for factor in x_term.term.factors)
        # The column's name, unlike the term's, says which level of a category is 1.
        yield Note(
            "x_is_product", column=fit.sample.column_names[fit.x_index], factors=factor_labels
        )
    elif scope.moderator_origins:
        yield _make_interaction_note(fit, scope)
    if scope.point is not None:
        yield _make_recentering_note(fit, scope)
    if len(x_term.term.factors) == 1:
        gradients = find_term_gradients(fit.sample) if scope.x_dependent_terms else ()
        for term in scope.x_dependent_terms:
            has_gradient = any(gradient.term == term for gradient in gradients)
            yield _make_shared_column_note(x_term, term.label, has_gradient)
        for absorbed_effect in fit.sample.absorbed_effects:
            if any(
                x_term.source_columns & _collect_source_columns(slope)
                for slope in absorbed_effect.effect.varying_slopes
            ):
                yield _make_shared_column_note(x_term, absorbed_effect.label)
    if code_columns := find_possible_code_columns(fit):
        has_formula = fit.sample.spec.formula is not None
        yield Note("possible_codes", columns=tuple(code_columns), has_formula=has_formula)


def find_possible_code_columns(fit: ModelSolution) -> list[str]:
    """Return the names of the numeric controls that may hold group codes, such as store numbers.

    A candidate has a name such as "store_id", or the mean and variance of a uniform distribution on
    consecutive integers from 1. It must also have a standard deviation above 0.5, be its
    covariate's only term, and have only integers in its first `_SAMPLE_ROW_COUNT` rows. Those rows
    are read only if there is a candidate.
    """
    means, sds = fit.column_means.tolist(), fit.column_sds.tolist()
    candidate_names = []
    for term in fit.controls:
        name, column = term.column_name, term.columns.start
        if name is None or term.kind != "number" or not fit.has_kept_column([column]):
            continue
        implied_maximum = 2 * means[column] - 1
        is_uniform = (
            2.9 < implied_maximum < fit.sample.observation_count / 2
            and abs(12 * sds[column] ** 2 / (implied_maximum**2 - 1) - 1) < 0.02
        )
        # Two consecutive codes, such as 1 and 2, span the same space as their dummy.
        if (is_uniform or has_code_name(name)) and sds[column] > 0.5 + 1e-9:
            candidate_names.append(name)
    if not candidate_names:
        return []
    first_values_by_column = fit.sample.source.read_first_rows(
        fit.sample.request, _SAMPLE_ROW_COUNT
    ).numeric_columns
    single_term_sources = [
        covariate.source_columns for covariate in fit.covariates if len(covariate.terms) == 1
    ]
    return [
        name
        for name in candidate_names
        if {name} in single_term_sources
        and not np.any(np.nan_to_num(first_values_by_column[name]) % 1)
    ]


@lru_cache(maxsize=4096)
def has_code_name(name: str) -> bool:
    """Return whether the column name `name` suggests group codes, as "store_id" does."""
    return bool(_CODE_NAME_PATTERN.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()))


def _make_interaction_note(fit: ModelSolution, slope_scope: SlopeScope) -> Note:
    """Return the note on the moderators' values at which the slope holds."""
    origins = tuple(
        (_strip_centering(factor).label, origin) for factor, origin in slope_scope.moderator_origins
    )
    return Note(
        "x_interacted",
        x=fit.x_term.label,
        origins=origins,
        is_average=slope_scope.is_average,
    )


def _make_recentering_note(fit: ModelSolution, slope_scope: SlopeScope) -> Note:
    """Return the note on the recentered terms, and on what the standard error covers."""
    point = slope_scope.point
    assert point is not None
    return Note(
        "x_recentered",
        x=fit.x_term.label,
        terms=tuple(term.label for term in slope_scope.recentered_terms),
        is_average=bool(slope_scope.averaged_columns),
        includes_mean_variance=point.includes_mean_variance,
    )


def _make_shared_column_note(
    x_term: DesignTerm, term_label: str, has_gradient: bool = False
) -> Note:
    """Return the note that the term `term_label` uses a source column of `x_term`."""
    return Note(
        "x_in_other_term",
        x=x_term.label,
        columns=tuple(sorted(x_term.source_columns)),
        term=term_label,
        has_average=has_gradient,
    )


def _collect_source_columns(factor: FormulaNode) -> set[str]:
    return {name for name, _ in iter_factor_columns(factor)}


def _is_lagged(factor: FormulaNode) -> bool:
    """Return whether `factor` is a call to `lag()`, possibly inside single-argument expressions.

    Such a factor reads another period, so it can stay constant when x changes.
    """
    return factor.is_call_to("lag") or (
        len(factor.children) == 1 and _is_lagged(factor.children[0])
    )


def _strip_centering(factor: FormulaNode) -> FormulaNode:
    """Return the argument of `factor` if it calls center() or scale(), and otherwise `factor`."""
    return factor.children[0] if factor.is_call_to("center", "scale") else factor


def _find_moderator_origin(fit: ModelSolution, factor: FormulaNode) -> ModeratorOrigin:
    """Return the value of the moderator `factor` at which its design columns are 0."""
    source = fit.sample.source
    is_centered = factor.is_call_to("center", "scale")
    for term in fit.sample.terms:
        if term.term.factors == (factor,):
            if term.levels:
                return ModeratorOrigin("level", term.levels[0])
            if len(term.columns) > 1:
                return ModeratorOrigin("zero_basis")
            if abs(fit.column_means[term.columns[0]]) < 1e-7 * fit.column_sds[term.columns[0]]:
                return ModeratorOrigin("mean")
    if is_centered:
        is_weighted = fit.sample.spec.weight_column is not None
        return ModeratorOrigin("unweighted_mean" if is_weighted else "mean")
    if get_category_column(source, factor) is not None:
        return ModeratorOrigin("reference_level")
    column_kind = source.get_column_kind(factor.value) if factor.kind == "name" else "number"
    if column_kind == "boolean":
        return ModeratorOrigin("false")
    return ModeratorOrigin("epoch" if column_kind == "date" else "zero")
