"""Construction of a submodel's `Sample`: the same rows, with other covariates or term roles."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from partialout.estimation.covariates import Covariate, add_marginal_terms
from partialout.sample import DesignTerm, Sample, TermRoles


def build_submodel_sample(
    sample: Sample,
    covariates: Iterable[Covariate] | None,
    outcome: DesignTerm | None,
    focal: DesignTerm | None,
    contrast: int | None,
    instruments: Sequence[DesignTerm] | None,
) -> Sample:
    """Return a copy of `sample` for another regression on the same rows.

    `covariates` replaces the controls and absorbed effects; marginal terms that its interactions
    need are retained. `outcome`, `focal` and `instruments` replace the terms with those roles, and
    `contrast` is the index of the contrasted column within the focal term. An argument that is None
    keeps its current value, except that a new `focal` resets `contrast` to 0. A control that
    becomes the `outcome` or the `focal` term is removed from the controls.
    """
    roles = sample.roles
    controls, absorbed_effects = roles.controls, sample.absorbed_effects
    if covariates is not None:
        covariates = list(covariates)
        terms = [term for covariate in covariates for term in covariate.terms]
        control_set = set(controls)
        added_terms = [term for term in terms if term not in control_set]
        controls = (*add_marginal_terms(sample, terms), *added_terms)
        selected_effects = {
            absorbed_effect.effect
            for covariate in covariates
            for absorbed_effect in covariate.fixed_effects
        }
        absorbed_effects = tuple(
            absorbed_effect
            for absorbed_effect in absorbed_effects
            if absorbed_effect.effect in selected_effects
        )
    submodel_roles = TermRoles(
        roles.outcomes if outcome is None else (outcome,),
        focal or roles.focal,
        tuple(term for term in controls if term is not focal and term is not outcome),
        roles.instruments if instruments is None else tuple(instruments),
        (0 if focal else roles.contrast_index) if contrast is None else contrast,
    )
    return replace(sample, roles=submodel_roles, absorbed_effects=absorbed_effects)
