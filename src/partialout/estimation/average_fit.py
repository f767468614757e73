"""The refit of a model with `at="average"`, and whether it should replace x's coefficient."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.fitting import build_fitted_model
from partialout.estimation.focal_term import find_slope_scope
from partialout.estimation.recentering import project_recentered_sample, solve_recentered_model
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import Block, FloatArray
from partialout.execution.reducers import MinMax
from partialout.formula.expressions import BASIS_FUNCTIONS, evaluate_expression
from partialout.formula.model_spec import get_factor_variable
from partialout.formula.moderation import EvaluationPoint
from partialout.formula.parser import FormulaNode
from partialout.notes import Note
from partialout.sample.slope_gradient import SlopeGradient, TermGradient, find_term_gradients
from partialout.sample.variables import get_category_column
from partialout.sources.base import Chunk

_average_fits = WeakKeyDictionary[FittedModel, FittedModel]()
_lead_fits = WeakKeyDictionary[FittedModel, FittedModel | None]()


def fit_average_slope(fit: FittedModel) -> FittedModel:
    """Return `fit` refitted with `at="average"`, or `fit` itself if that would change nothing.

    Raise `PartialOutError` if the average is not identified, or if the data has changed.
    """
    point = EvaluationPoint(includes_mean_variance=fit.settings.covariance_type is None)
    if fit.sample.spec.at == point or not find_term_gradients(fit.sample):
        return fit
    if fit not in _average_fits:
        # The cache's sample has no automatically selected clusters, so the selection is repeated.
        sample, spec = fit.projection_cache.sample, fit.projection_cache.sample.spec
        spec = replace(spec, at=point, fit_arguments={**spec.fit_arguments, "at": "average"})
        sample = replace(sample, spec=spec, roles=fit.sample.roles)
        with sample.verify_and_open_job():
            projections = project_recentered_sample(sample, point, fit.projection_cache)
            solution = solve_recentered_model(projections)
            _average_fits[fit] = build_fitted_model(solution, fit.settings, fit.base_covariates)
    return _average_fits[fit]


def find_average_fit(fit: FittedModel) -> FittedModel | None:
    """Return the average fit to show beside a `fit` without `at` whose slope varies, else None.

    The result is also None if `fit_average_slope` fails.
    """
    if fit.sample.spec.at is not None or find_slope_scope(fit).is_overall_slope:
        return None
    try:
        average_fit = fit_average_slope(fit)
    except PartialOutError:
        return None
    return None if average_fit is fit else average_fit


def has_only_group_moderators(fit: FittedModel) -> bool:
    """Return whether the slope of `fit` varies only with categories and 0/1 columns.

    Its average then needs no extrapolation, unlike that of a discontinuity design.
    """
    scope, sample = find_slope_scope(fit), fit.sample
    factors = [
        factor
        for factor, _ in scope.moderator_origins
        if get_category_column(sample.source, factor) is None
    ]
    if scope.x_dependent_terms or any(factor.kind != "name" for factor in factors):
        return False
    if not factors:
        return True

    def count_other_values(block: Block) -> int:
        columns = (block.source_chunk.numeric_columns[factor.value] for factor in factors)
        return sum(int(np.count_nonzero((values != 0) & (values != 1))) for values in columns)

    with sample.verify_and_open_job():
        return sample.reduce_blocks(count_other_values, "checking the range") == 0


def select_lead_fit(fit: FittedModel) -> FittedModel:
    """Return the fit that the sentence, the plots and the report of `fit` show.

    That is the average fit, with a note, if x's coefficient is its slope at a point outside the
    data. Otherwise it is `fit`.
    """
    if fit not in _lead_fits:
        if (average_fit := find_average_fit(fit)) is None:
            return fit
        try:
            with fit.sample.verify_and_open_job():
                is_outside = _is_origin_outside_data(fit)
        except PartialOutError:  # A fit must still print after its data has changed.
            return fit
        note = Note("average_leads", x=fit.x_term.label)
        notes = (*average_fit.model_notes, note)
        _lead_fits[fit] = replace(average_fit, model_notes=notes) if is_outside else None
    return _lead_fits[fit] or fit


def _is_origin_outside_data(fit: FittedModel) -> bool:
    """Return whether a variable that is 0 where x's coefficient is the slope never reaches 0."""
    gradients = [
        gradient
        for gradient in find_term_gradients(fit.sample)
        if fit.has_kept_column(gradient.term.columns)
    ]
    factors = [factor for gradient in gradients for factor in gradient.moderators]
    # The columns of an orthogonal polynomial are never all 0.
    if any(factor.is_call_to("poly") and not _is_raw_polynomial(factor) for factor in factors):
        return True
    functions = [function for term in gradients for function in _iter_origin_variables(fit, term)]
    if not functions:
        return False

    def find_ranges(block: Block) -> MinMax:
        return MinMax.from_values(np.vstack([compute(block.source_chunk) for compute in functions]))

    ranges = fit.sample.reduce_blocks(find_ranges, "checking the range")
    return bool(((ranges.minimum > 0) | (ranges.maximum < 0)).any())


def _is_raw_polynomial(factor: FormulaNode) -> bool:
    options = [*factor.children[2:], dict(factor.keyword_arguments).get("raw")]
    return any(option and option.kind == "number" and float(option.value) for option in options)


def _iter_origin_variables(
    fit: FittedModel, gradient: TermGradient
) -> Iterator[Callable[[Chunk], FloatArray]]:
    """Yield a function for each numeric variable that is 0 where `gradient` is."""
    sample = fit.sample
    for factor in gradient.moderators:
        # A spline's columns are 0 at its variable's minimum, and a category's at its reference.
        is_spline = factor.is_call_to(*BASIS_FUNCTIONS) and factor.value != "poly"
        if is_spline or get_category_column(sample.source, factor) is not None:
            continue
        variable, is_power = get_factor_variable(factor), factor.is_call_to("poly")
        while variable.is_call_to("I", "square") or variable.kind == "^":
            is_power |= not variable.is_call_to("I")
            variable = variable.children[0]
        if is_power or gradient.term.term.factors != (factor,):
            transforms = sample.block_builder.row_filter.fitted_transforms
            yield partial(evaluate_expression, variable, fitted_transforms=transforms)
        else:
            yield SlopeGradient((gradient,)).compute_features
