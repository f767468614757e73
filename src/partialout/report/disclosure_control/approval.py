"""Selection of the statistics of one fit that may be published together."""

from collections.abc import Hashable, Iterable, Sequence

from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import is_x_categorical
from partialout.estimation.recentering import get_recentering
from partialout.estimation.solution import ModelSolution
from partialout.report import stages
from partialout.report.disclosure_control import errors
from partialout.report.disclosure_control.cells import (
    check_compared_cells,
    check_terms,
    count_unsafe_groups,
)
from partialout.report.disclosure_control.determined_groups import find_disclosive_terms
from partialout.report.disclosure_control.loadings import Loadings
from partialout.report.disclosure_control.rules import Rule, Violation
from partialout.report.disclosure_control.statistics import check_candidates, has_dominant_outliers
from partialout.sample import DesignTerm

_MAX_LISTED_CONTROLS = 100  # Every pair of statistics is checked, so the cost is quadratic.


class ApprovedStatistics:
    """A mutable record of the statistics of one fit that are approved for publication.

    `submit_candidates` checks new statistics against those approved so far, and records each
    accepted set under its key. `key in approved_statistics` tests whether that set was accepted.
    """

    def __init__(self, fit: FittedModel) -> None:
        self._fit = fit
        self._keys: set[Hashable] = set()
        self._loadings: list[Loadings] = []

    def submit_candidates(
        self, candidates: Iterable[tuple[Hashable, Sequence[Loadings]]]
    ) -> dict[Hashable, Violation]:
        """Approve each of `candidates` that is safe together with all previously approved ones.

        A candidate is a key and the loadings of its statistics. This takes at most one pass over
        the rows. Return the violation of each rejected key.
        """
        loadings_by_key = dict(candidates)
        candidate_violations = check_candidates(
            self._fit, list(loadings_by_key.values()), self._loadings
        )
        violations_by_key = {}
        for (key, loadings), violation in zip(
            loadings_by_key.items(), candidate_violations, strict=True
        ):
            if violation:
                violations_by_key[key] = violation
            else:
                self._keys.add(key)
                self._loadings = list(dict.fromkeys([*self._loadings, *loadings]))
        return violations_by_key

    def __contains__(self, key: Hashable) -> bool:
        return key in self._keys


def approve_fit(fit: FittedModel) -> tuple[ApprovedStatistics, list[DesignTerm], bool]:
    """Apply disclosure control to the slope of `fit`, its standard error and its coefficients.

    Returns:
        A tuple of three values. The first is the approved statistics, in which the slope has the
        key "adjusted", the residual variances have the key "errors", and a term's coefficients have
        its `columns` as their key. The second lists the terms with no rejected cell or coefficient.
        The third is True if the cells of x that the slope compares violate no rule, which the raw
        slope requires.

    Raises:
        PartialOutError: If the sample is too small, or the slope fails disclosure control.
    """
    errors.require_sample_size(fit)
    errors.require_listed_breaks(fit)
    terms = [fit.x_term, *fit.controls]
    outcome_violations, *violations_by_term = check_terms(fit, [fit.y_term, *terms])
    x_violations = violations_by_term[0]
    if fit.contrast:
        x_violations = [x_violations[fit.x_term.levels.index(level)] for level in fit.contrast]
    _require_safe_cells(fit, outcome_violations, x_violations, violations_by_term[0].count(None))
    listable_terms = [term for term in terms if term is fit.x_term or not has_levels(fit, term)]
    # The search for cells reads the columns' values, which recentering mixes with those of x. So
    # a recentered fit publishes no coefficient except the slope.
    disclosive_terms = terms if get_recentering(fit) else find_disclosive_terms(fit, listable_terms)
    safe_terms = [
        term
        for term, cell_violations in zip(terms, violations_by_term, strict=True)
        if not any(cell_violations) and term not in disclosive_terms
    ]
    listed_terms = [term for term in listable_terms if term in safe_terms]
    approved_statistics = ApprovedStatistics(fit)
    violations_by_key = approved_statistics.submit_candidates(
        [
            ("adjusted", [Loadings.from_slope(fit)]),
            ("errors", [Loadings.from_variances(fit)]),
            *(
                (term.columns, [Loadings.from_coefficients(fit, term.columns)])
                for term in listed_terms[: _MAX_LISTED_CONTROLS + 1]
            ),
        ]
    )
    if "adjusted" in violations_by_key:
        raise errors.make_slope_error(fit, violations_by_key["adjusted"])
    if is_x_categorical(fit):
        for violation in filter(None, check_compared_cells(fit, Loadings.from_slope(fit))):
            raise errors.make_compared_cell_error(fit, violation)
    return (
        approved_statistics,
        [term for term in safe_terms if term.columns not in violations_by_key],
        not any(x_violations),
    )


def _require_safe_cells(
    fit: FittedModel,
    outcome_violations: Sequence[Violation | None],
    x_violations: Sequence[Violation | None],
    safe_cell_count: int,
) -> None:
    """Raise PartialOutError if the outcome or a cell of x prevents publishing the slope of `fit`.

    That is the case if a few outliers dominate the residuals, if `outcome_violations` includes the
    threshold rule, or if `x_violations` includes the threshold or homogeneity rule.
    `safe_cell_count` is the number of cells of x without a violation; it only selects the fix that
    the error suggests.
    """
    if has_dominant_outliers(fit):
        raise errors.make_outlier_error(fit)
    # A binary outcome is constant in its own cells, so only their sizes count.
    for violation in outcome_violations:
        if violation and violation.rule is Rule.THRESHOLD:
            raise errors.make_outcome_error(fit, violation)
    for cell_index, violation in enumerate(x_violations):
        # The controls may absorb a dominant row, so dominance is tested on the slope's loadings.
        if violation and violation.rule is not Rule.DOMINANCE:
            raise errors.make_x_cell_error(fit, cell_index, violation, safe_cell_count)


def count_coefficients(covariate: Covariate) -> int:
    """Return the number of coefficients that `covariate` adds to a model with an intercept."""
    effect_coefficient_counts = (
        effect.group_count * len(effect.term_indices) - 1 for effect in covariate.fixed_effects
    )
    return len(covariate.columns) + sum(effect_coefficient_counts)


def is_separable(fit: FittedModel, covariate: Covariate, safe_terms: Sequence[DesignTerm]) -> bool:
    """Return whether it is safe to publish two slopes whose models differ only by `covariate`.

    All terms of `covariate` must be in `safe_terms`. An absorbed effect with exactly two groups is
    equivalent to a dummy variable, so both groups must pass the cell rules. An effect with more
    groups is not checked, because the difference of the slopes determines none of their means.
    """
    return all(term in safe_terms for term in covariate.terms) and not any(
        effect.group_count == 2 and count_unsafe_groups(fit, effect)
        for effect in covariate.fixed_effects
    )


def has_levels(fit: FittedModel, term: DesignTerm) -> bool:
    """Return whether `term` is categorical, or an interaction with a categorical factor."""
    return any(
        encoding.kind == "category"
        for encoding in fit.sample.block_builder.design.get_encodings(term)
    )


def get_submodel_loadings(submodel: ModelSolution) -> list[Loadings]:
    """Return the loadings of the slope of `submodel`, and those of its residual variances.

    The variances are included to detect an outlier that the full model absorbs but `submodel` does
    not. Such a row would dominate the difference between the two models' slopes.
    """
    return [Loadings.from_slope(submodel), Loadings.from_variances(submodel)]


def approve_omissions(
    fit: FittedModel, approved_statistics: ApprovedStatistics, covariates: Sequence[Covariate]
) -> dict[str, float]:
    """Submit the slope of `fit` without each of `covariates` to `approved_statistics`.

    Return the slopes that were approved, by the omitted covariate's label.
    """
    submodel_by_label = {
        covariate.label: stages.solve_without_covariate(fit, covariate) for covariate in covariates
    }
    approved_statistics.submit_candidates(
        (("without", label), get_submodel_loadings(submodel))
        for label, submodel in submodel_by_label.items()
    )
    return {
        label: submodel.slope
        for label, submodel in submodel_by_label.items()
        if ("without", label) in approved_statistics
    }
