"""The slopes of a model and its submodels under vcov="auto", and the note on the selection."""

from collections.abc import Sequence
from dataclasses import replace

from partialout.covariance import CovarianceEstimator
from partialout.estimation.candidate_comparison import Selection
from partialout.estimation.candidate_evaluation import Choice
from partialout.estimation.covariance_selection import CovarianceSelector
from partialout.estimation.inference import SlopeInference, infer_slopes
from partialout.estimation.recentering import add_mean_variances
from partialout.estimation.selection_note import make_selection_note
from partialout.estimation.slope import Slope
from partialout.estimation.solution import ModelSolution
from partialout.notes import Note
from partialout.sample import Sample


def infer_selected_slopes(
    selector: CovarianceSelector, solutions: Sequence[ModelSolution]
) -> tuple[list[SlopeInference], Note | None]:
    """Return each slope of `solutions` under its own estimator, and the note on the first one.

    `solutions` are the model of `selector` or its submodels. The note is None if the first slope
    keeps the conventional estimator.
    """
    if not solutions[0].estimator.has_wald_interval:
        inferences, notes = zip(
            *(_infer_instrumented_slope(selector, solution) for solution in solutions), strict=True
        )
        return list(inferences), notes[0]
    selection = Selection(selector, [item.build_linear_estimates(None) for item in solutions])
    choices = selection.run()
    note = make_selection_note(selector, selection, choices[0])
    if concentrations := selection.get_concentrations(0):
        result = replace(choices[0].result, concentrations=concentrations)
        choices = [choices[0]._replace(result=result), *choices[1:]]
    return [
        build_selected_inference(solution, choice, selector.level)
        for solution, choice in zip(solutions, choices, strict=True)
    ], note


def build_selected_inference(
    solution: ModelSolution, choice: Choice, level: float
) -> SlopeInference:
    """Return the inference for the least-squares slope of `solution` under `choice`."""
    solution, estimator = _attach_sample(solution, choice.sample), choice.estimator
    slope = Slope(solution.slope, choice.se, choice.result.df[0], level, estimator=estimator)
    [slope] = add_mean_variances([slope], [solution], estimator)
    return SlopeInference(solution, estimator, slope, choice.result)


def _infer_instrumented_slope(
    selector: CovarianceSelector, solution: ModelSolution
) -> tuple[SlopeInference, Note | None]:
    """Return the slope of `solution` with the strength of its instruments, and the note on it.

    Weak instruments make the residual unreliable, so the errors are then compared at every slope.
    """
    inferences: dict[CovarianceEstimator, SlopeInference] = {}

    def infer_slope(choice: Choice) -> SlopeInference:
        if choice.estimator not in inferences:
            [inferences[choice.estimator]] = infer_slopes(
                [_attach_sample(solution, choice.sample)], choice.estimator, selector.level
            )
        return inferences[choice.estimator]

    selection = Selection(selector, [solution.build_linear_estimates(None)])
    [conventional] = selection.conventional_choices
    if not infer_slope(conventional).has_reliable_residual:
        selection.compute_se_ratio = lambda choice: infer_slope(choice).compute_se_ratio(
            infer_slope(conventional)
        )
    [choice] = selection.run()
    return infer_slope(choice), make_selection_note(selector, selection, choice)


def _attach_sample(solution: ModelSolution, sample: Sample) -> ModelSolution:
    """Return `solution` with the clusters and periods of `sample`, that of the full model."""
    model_sample = solution.sample
    if model_sample.structure is sample.structure:
        return solution
    effects = solution.with_nesting(sample).sample.absorbed_effects
    return solution.with_sample(replace(sample, roles=model_sample.roles, absorbed_effects=effects))
