"""The steps of a fit, from a data source to a `FittedModel`."""

from collections.abc import Iterator, Sequence

from partialout.column_names import quote_column_name
from partialout.estimation import focal_term, notes
from partialout.estimation.collinearity import iter_redundancy_notes
from partialout.estimation.covariance_selection import CovarianceSelector
from partialout.estimation.covariates import Covariate
from partialout.estimation.estimator import select_estimator
from partialout.estimation.event_timing import add_event_timing
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.inference import (
    SlopeInference,
    bind_covariance_estimator,
    infer_slope,
    infer_slopes,
)
from partialout.estimation.panel_weights import iter_negative_weight_warnings
from partialout.estimation.projections import ProjectionCache
from partialout.estimation.raw_slope import RawSlopeInference
from partialout.estimation.recentering import project_recentered_sample, solve_recentered_model
from partialout.estimation.settings import InferenceSettings
from partialout.estimation.slope import Slope
from partialout.estimation.slope_selection import infer_selected_slopes
from partialout.estimation.solution import ModelSolution
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import IntArray
from partialout.execution.jit import record_fitted_rows
from partialout.formula.model_spec import ModelSpec, get_factor_variable
from partialout.notes import Note
from partialout.sample import Sample, prepare_sample
from partialout.sources.base import DataSource, NonFiniteValueError
from partialout.sources.memory import MemorySource
lazy from partialout.sample.subsets import exclude_rows


def project_source(source: DataSource, spec: ModelSpec) -> ProjectionCache:
    """Prepare the sample of `spec` from `source`, and return the projections from its first pass.

    Checking streamed columns for missing values would cost a separate pass, and most have none. So
    the first pass assumes finite values and checks them as it reads. At the first non-finite value
    it stops, and is retried on a sample that filters those rows.
    """
    try:
        return project_sample(_prepare_timed_sample(source, spec, assume_finite=True))
    except NonFiniteValueError:
        return project_sample(_prepare_timed_sample(source, spec, assume_finite=False))


def _prepare_timed_sample(source: DataSource, spec: ModelSpec, *, assume_finite: bool) -> Sample:
    """Return the sample of `spec`, with the timing and default contrast of any event study."""
    sample = prepare_sample(source, spec, assume_finite=assume_finite)
    timed_spec = add_event_timing(spec, sample)
    if timed_spec is spec:
        return sample
    return prepare_sample(source, timed_spec, assume_finite=assume_finite)


def project_sample(sample: Sample) -> ProjectionCache:
    """Validate the x term of `sample`, if any, and return the projections from its first pass.

    With an x term and absorbed effects, the observations also count toward enabling JIT
    compilation.
    """
    if sample.roles.focal is not None:
        _validate_x_term(sample)
        if sample.absorbed_effects:
            record_fitted_rows(sample.observation_count)
    return _project_at_point(sample)


def _project_at_point(sample: Sample) -> ProjectionCache:
    """Return the projections of `sample`, recentered if its model has `at`."""
    point = sample.spec.at
    return ProjectionCache(sample) if point is None else project_recentered_sample(sample, point)


def fit_model(projections: ProjectionCache, settings: InferenceSettings) -> FittedModel:
    """Solve the model of `projections.sample`, and return it with inference under `settings`.

    Raises:
        PartialOutError: If the slope is not identified, if `base` names an unknown covariate, or if
            the requested covariance estimator cannot be computed for the sample.
    """
    sample = projections.sample
    solution = solve_recentered_model(projections)
    base_covariates = (
        solution.find_covariates(sample.spec.base_term_names, "base")
        if sample.spec.base_term_names
        else ()
    )
    return build_fitted_model(solution, settings, base_covariates)


def solve_sample(sample: Sample) -> ModelSolution:
    """Solve the model of `sample` without inference, or raise if its slope is not identified."""
    _validate_x_term(sample)
    return solve_recentered_model(_project_at_point(sample))


def _validate_x_term(sample: Sample) -> None:
    """Raise `PartialOutError` if the x term of `sample` does not define a slope.

    The term must have exactly one design column, or be categorical with at least two levels. With
    instruments, a categorical x must have exactly two levels.
    """
    term = sample.roles.focal
    assert term is not None
    select_estimator(sample.roles).validate_x_term(term)
    if len(term.columns) == 1 or (term.columns and term.kind == "category"):
        return
    variable = get_factor_variable(term.term.factors[0])
    name = quote_column_name(variable.value) if variable.kind == "name" else variable.label
    if not term.columns:
        raise PartialOutError(
            f"{term.label} has no variation: it has one level in all the rows used. "
            "Choose an x that varies.",
            column=min(term.source_columns, default=None),
            code="constant_x",
        )
    average_advice = " For the curve's average slope, pass at='average'." * (term.kind == "basis")
    raise PartialOutError(
        f"{term.label} makes {len(term.columns)} columns, so it has no single slope. Put a term "
        f"with one column first, such as {name}; shape() then shows whether a line is adequate."
        f"{average_advice}",
        code="x_has_multiple_columns",
    )


def build_fitted_model(
    solution: ModelSolution, settings: InferenceSettings, base: Sequence[Covariate]
) -> FittedModel:
    """Return `solution`, a model or submodel, with its inference, its notes and its baseline.

    `base` lists the covariates of the baseline model, which gives the raw slope.
    """
    baseline, selector, selection_note = solution.solve_submodel(base), None, None
    if settings.covariance_type is None:
        selector = CovarianceSelector(solution, settings.level)
        # Rows that can change must be read now, and both slopes then share each pass.
        source = solution.sample.source
        is_deferred = isinstance(source, MemorySource) and source.has_private_rows
        inferences, selection_note = infer_selected_slopes(
            selector, [solution] if is_deferred else [solution, baseline]
        )
    else:
        solution, estimator = bind_covariance_estimator(
            solution, settings.covariance_type, settings.lags
        )
        inferences = infer_slopes([solution, baseline], estimator, settings.level)
    adjusted_inference = inferences[0]
    solution = adjusted_inference.solution
    weight_warnings = tuple(iter_negative_weight_warnings(solution))
    warning_notes = (
        *notes.iter_few_cluster_warnings(
            adjusted_inference.covariance_estimator,
            adjusted_inference.covariance_result,
            selector,
        ),
        *weight_warnings,
    )
    fit_notes = list(_iter_model_notes(adjusted_inference))
    if reason := adjusted_inference.undefined_se_reason:
        fit_notes.append(Note("undefined_se", reason=reason, is_raw=False))
    fit_notes += warning_notes
    if selection_note:
        fit_notes.append(selection_note)
    return FittedModel(
        solution.sample, solution.projection_cache, solution.projection, solution.regression,
        solution.estimator,
        settings=settings,
        covariance_estimator=adjusted_inference.covariance_estimator,
        adjusted_slope=adjusted_inference.select_reported_slope(settings.is_weak_iv_robust),
        raw_inference=RawSlopeInference(
            baseline, selector, settings.is_weak_iv_robust, *inferences[1:]
        ),
        base_covariates=tuple(base),
        baseline=baseline,
        model_notes=tuple(fit_notes),
        undefined_se_reason=adjusted_inference.undefined_se_reason,
        instrument_strength=adjusted_inference.instrument_strength,
        selection_note=selection_note,
        warning_notes=warning_notes,
        is_average_of_effects=not weight_warnings,
        covariance_selector=selector,
    )  # fmt: skip


def _iter_model_notes(inference: SlopeInference) -> Iterator[Note]:
    """Yield the notes on the sample, terms, rank and standard error of `inference`."""
    solution = inference.solution
    sample, regression = solution.sample, solution.regression
    yield from notes.iter_sample_notes(sample)
    yield from iter_redundancy_notes(
        sample, solution.projection, regression.basis.redundant_combinations
    )
    yield from notes.iter_instrument_notes(sample, inference.instrument_count)
    yield from focal_term.iter_x_term_notes(solution)
    if not solution.rank_and_exactness[1]:
        yield Note("inexact_rank")
    if inference.slope.se == 0:
        yield Note("zero_se", y=solution.y_term.label, needs_x=bool(regression.y_residual_ss))


def refit_without_rows(
    fit: FittedModel, excluded_indices: IntArray, column: str | None = None
) -> Slope:
    """Return the slope of `fit`, refitted without `excluded_indices` under the same estimator.

    `excluded_indices` identifies rows, or groups of `column`, as in `subsets.exclude_rows`.
    """
    solution = solve_sample(exclude_rows(fit.sample, excluded_indices, column))
    inference = infer_slope(
        solution, type(fit.covariance_estimator), fit.settings.level, fit.covariance_estimator.lags
    )
    return inference.select_reported_slope(fit.settings.is_weak_iv_robust)
