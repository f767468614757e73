"""Covariates: controls grouped by source column, so that `inc + I(inc**2)` counts as one."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from partialout.column_names import normalize_name
from partialout.exceptions import PartialOutError
from partialout.records import record
from partialout.sample import AbsorbedEffect, DesignTerm, Sample
from partialout.text_formatting import format_list


@record()
class Covariate:
    """A group of model terms that diagnostics add or remove together.

    It normally consists of all control terms derived from one data column, of one term that uses
    several columns, or of one absorbed effect.
    """

    label: str
    terms: tuple[DesignTerm, ...] = ()
    fixed_effects: tuple[AbsorbedEffect, ...] = ()

    @property
    def columns(self) -> list[int]:
        """The indices of the covariate's design columns."""
        return [column for term in self.terms for column in term.columns]

    @property
    def source_columns(self) -> set[str]:
        """The names of the data columns from which the covariate is derived."""
        term_source_columns = {name for term in self.terms for name in term.source_columns}
        return term_source_columns.union(
            *(absorbed_effect.effect.group_columns for absorbed_effect in self.fixed_effects)
        )

    def __bool__(self) -> bool:
        return bool(self.terms or self.fixed_effects)

    def exclude_terms(self, excluded_covariates: Iterable[Covariate]) -> Covariate:
        """Return this covariate without the terms and absorbed effects of `excluded_covariates`.

        If nothing is removed, return `self`. Otherwise return a new, possibly empty covariate,
        whose label joins the labels of the remaining terms and effects.
        """
        excluded_covariates = list(excluded_covariates)
        excluded_effects = {
            absorbed_effect.effect
            for covariate in excluded_covariates
            for absorbed_effect in covariate.fixed_effects
        }
        remaining_terms = tuple(
            term
            for term in self.terms
            if not any(term in covariate.terms for covariate in excluded_covariates)
        )
        remaining_effects = tuple(
            absorbed_effect
            for absorbed_effect in self.fixed_effects
            if absorbed_effect.effect not in excluded_effects
        )
        if (remaining_terms, remaining_effects) == (self.terms, self.fixed_effects):
            return self
        labels = [term.label for term in remaining_terms] + [
            absorbed_effect.label for absorbed_effect in remaining_effects
        ]
        return Covariate(" + ".join(labels), remaining_terms, remaining_effects)


def build_covariates(sample: Sample) -> list[Covariate]:
    """Return the covariates of `sample`: the controls in input order, then the absorbed effects."""
    terms_by_source: dict[object, list[DesignTerm]] = {}
    for term in sample.roles.controls:
        source_columns = term.source_columns
        terms_by_source.setdefault(
            min(source_columns) if len(source_columns) == 1 else term.columns, []
        ).append(term)
    x_source_columns = set() if sample.roles.focal is None else sample.roles.focal.source_columns
    control_covariates = [
        Covariate(
            str(source_key)
            if len(terms) > 1 and source_key not in x_source_columns
            else " + ".join(term.label for term in terms),
            tuple(terms),
        )
        for source_key, terms in terms_by_source.items()
    ]
    return control_covariates + [
        Covariate(absorbed_effect.label, fixed_effects=(absorbed_effect,))
        for absorbed_effect in sample.absorbed_effects
    ]


def find_covariates(sample: Sample, names: Iterable[object], parameter: str) -> list[Covariate]:
    """Return the distinct covariates that `names` denote.

    A column name denotes all terms derived from that column, so `g` matches `C(g)`. Any other term
    label denotes only that term.

    Raises:
        PartialOutError: If a name matches no covariate, or several. The message cites the keyword
            `parameter`.
    """
    covariates = build_covariates(sample)
    single_term_covariates = [Covariate(term.label, (term,)) for term in sample.roles.controls]
    selected_covariates: list[Covariate] = []
    for name in map(str, names):
        normalized_name = _normalize_label(name)
        matches = (
            [covariate for covariate in covariates if covariate.label == name]
            or [covariate for covariate in single_term_covariates if covariate.label == name]
            or [
                covariate
                for covariate in covariates
                if _normalize_label(covariate.label) == normalized_name
            ]
            or [
                covariate
                for covariate in single_term_covariates
                if _normalize_label(covariate.label) == normalized_name
            ]
            or [
                covariate
                for covariate in covariates
                if list(map(_normalize_label, covariate.source_columns)) == [normalized_name]
            ]
        )
        if len(matches) != 1:
            choices_text = format_list(
                (repr(covariate.label) for covariate in matches or covariates), 12, "or"
            )
            suggested_fix = f"Choose {choices_text}." if covariates else "The model has none."
            raise PartialOutError(
                f"{parameter} must name a single control or absorbed effect; got {name!r}. "
                f"{suggested_fix}",
                code="unknown_covariate",
            )
        selected_covariates += [] if matches[0] in selected_covariates else matches
    return selected_covariates


def add_marginal_terms(sample: Sample, terms: Sequence[DesignTerm]) -> tuple[DesignTerm, ...]:
    """Return the controls of `sample` that are in `terms`, or are marginal terms that `terms` need.

    In `a*b`, the term `a:b` has no dummy for b's reference level, because `a` spans it. In a
    formula without `a` it would have that dummy, so the columns of `a` must be retained.
    """
    required_factor_sets = {frozenset(term.term.factors) for term in terms}
    if interactions := [factors for factors in required_factor_sets if len(factors) > 1]:
        x_term = sample.roles.focal
        explicit_factor_sets = required_factor_sets | {
            frozenset(x_term.term.factors if x_term else ())
        }
        categorical_factors = {
            term.term.factors[0] for term in sample.terms if term.kind == "category"
        }
        for factors in interactions:
            fully_coded_factors = [
                factor
                for factor in factors & categorical_factors
                if factors - {factor} not in explicit_factor_sets
            ]
            for subset_size in range(1, len(fully_coded_factors) + 1):
                required_factor_sets.update(
                    factors - set(subset)
                    for subset in combinations(fully_coded_factors, subset_size)
                )
    return tuple(
        term
        for term in sample.roles.controls
        if frozenset(term.term.factors) in required_factor_sets
    )


def _normalize_label(label: str) -> str:
    """Return the normalized form of `label`, without backticks or whitespace, for comparison."""
    return "".join(normalize_name(label).replace("`", "").split())
