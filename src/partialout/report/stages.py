"""Covariate toggles of the animated plot, and the submodel for each combination of them."""

from collections.abc import Sequence

from partialout.diagnostics.specifications.compute import solve_subsets
from partialout.diagnostics.specifications.subsets import find_optional_covariates
from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.solution import ModelSolution

type CovariateToggle = tuple[Covariate, ...]
"""One or more covariates that are included in or omitted from the model together."""

_MAX_TOGGLES = 8
_MAX_FIXED_EFFECT_TOGGLES = 3  # Each subset of fixed effects needs a separate solve.
_MAX_STORED_POINTS = 200_000  # Summed over all stages: about 2 MB of JSON.
_MAX_RANKED_CONTROLS = 40
_MAX_BASIS_VALUES = 30_000_000  # Summed over all stages, whose bases have columns² values each.


def compute_max_toggles(point_count: int) -> int:
    """Return the maximum number of toggles for a plot with `point_count` points in each stage.

    The page stores the points of all 2 ** toggles combinations.
    """
    return min((_MAX_STORED_POINTS // point_count).bit_length() - 1, _MAX_TOGGLES)


def build_toggles(
    fit: FittedModel, covariates: Sequence[Covariate], max_toggles: int
) -> list[CovariateToggle]:
    """Group `covariates` into at most `max_toggles` toggles, with controls before fixed effects.

    Each covariate gets its own toggle if there are enough. Otherwise the remaining controls share
    one toggle, and so do the remaining fixed effects. If there are at most `_MAX_RANKED_CONTROLS`
    controls, the shared toggle gets those whose omission changes the slope least. If there are
    more, it gets the last ones. A design with hundreds of columns has fewer toggles.
    """
    max_solution_count = max(_MAX_BASIS_VALUES // len(fit.sample.column_names) ** 2, 4)
    max_toggles = min(max_toggles, max_solution_count.bit_length() - 1)
    controls = [covariate for covariate in covariates if not covariate.fixed_effects]
    effect_toggles = _merge_excess_toggles(
        [covariate for covariate in covariates if covariate.fixed_effects],
        min(_MAX_FIXED_EFFECT_TOGGLES, max_toggles - 1),
    )
    max_control_toggles = max_toggles - len(effect_toggles)
    if max_control_toggles < len(controls) <= min(_MAX_RANKED_CONTROLS, max_solution_count):
        slope_changes = [
            abs(solve_without_covariate(fit, covariate).slope - fit.slope) for covariate in controls
        ]
        ranked_indices = sorted(range(len(controls)), key=lambda i: -slope_changes[i])
        controls = [
            controls[i]
            for i in (
                *sorted(ranked_indices[: max_control_toggles - 1]),
                *sorted(ranked_indices[max_control_toggles - 1 :]),
            )
        ]
    return _merge_excess_toggles(controls, max_control_toggles) + effect_toggles


def _merge_excess_toggles(
    covariates: Sequence[Covariate], max_toggles: int
) -> list[CovariateToggle]:
    """Return one toggle for each of `covariates`, up to a limit of `max_toggles` toggles.

    If there are more covariates than that, the last toggle contains all the remaining ones.
    """
    single_toggles = [(covariate,) for covariate in covariates[: max_toggles - 1]]
    return (
        [*single_toggles, tuple(covariates[max_toggles - 1 :])]
        if len(covariates) >= max_toggles
        else [*single_toggles]
    )


def solve_without_covariate(fit: FittedModel, covariate: Covariate) -> ModelSolution:
    """Solve the submodel of `fit` that omits `covariate`."""
    return fit.solve_submodel(
        [
            *fit.base_covariates,
            *(
                other_covariate
                for other_covariate in find_optional_covariates(fit)
                if other_covariate != covariate
            ),
        ]
    )


def solve_toggle_combinations(
    fit: FittedModel, toggles: Sequence[CovariateToggle]
) -> list[ModelSolution]:
    """Solve the submodel for each combination of `toggles`, on the sample of `fit`.

    The first solution is the baseline and the last is `fit`.
    """
    covariate_subsets = [list(fit.base_covariates)]
    for toggle in toggles:  # Bit i of a subset's index is set if toggle i is on.
        covariate_subsets += [[*subset, *toggle] for subset in covariate_subsets]
    return [*solve_subsets(fit, covariate_subsets[:-1]), fit]
