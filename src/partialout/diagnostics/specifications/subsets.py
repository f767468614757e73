"""Selection of the covariate subsets to estimate, as boolean masks."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress, product
from typing import Literal

import numpy as np

from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.execution.blocks import BoolArray

type SelectionMethod = Literal["nested", "all", "sampled", "named", "compared"]
"""How specifications were chosen. "sampled" is a random sample of all subsets."""


def select_subsets(
    covariates: list[Covariate], max_count: int, seed: int
) -> tuple[list[list[Covariate]], SelectionMethod]:
    """Return subsets of `covariates`, and the method that selected them.

    The method is "all" if there are at most `max_count` subsets. Otherwise it is "sampled", and
    `max_count` subsets are drawn with `seed`.
    """
    masks = generate_subset_masks(len(covariates), max_count, seed).tolist()
    subsets = [list(compress(covariates, mask)) for mask in masks]
    return subsets, "sampled" if len(subsets) < 2 ** len(covariates) else "all"


def find_optional_covariates(fit: FittedModel) -> list[Covariate]:
    """Return the covariates that a specification may omit: those not in `fit.base_covariates`."""
    return [
        covariate for covariate in fit.covariates if covariate.exclude_terms(fit.base_covariates)
    ]


def generate_subset_masks(item_count: int, max_count: int, seed: int) -> BoolArray:
    """Return all subsets of `item_count` items, or a random sample of `max_count` subsets.

    The result is a boolean array of shape (subsets, `item_count`), sorted by subset size. It always
    includes the empty set and the full set.
    """
    if 2**item_count <= max_count:
        masks = set(product([False, True], repeat=item_count))
    else:
        rng, masks = np.random.default_rng(seed), {(False,) * item_count, (True,) * item_count}
        while len(masks) < max_count:
            masks.add(tuple((rng.random(item_count) < 0.5).tolist()))
    return np.array(sorted(masks, key=lambda mask: (-sum(mask), mask), reverse=True), np.bool_)


def resolve_named_subsets(
    fit: FittedModel, named_sets: Mapping[object, object]
) -> list[list[Covariate]]:
    """Return the covariates of `fit` for each value of `named_sets`.

    A column name denotes all the terms derived from that column. If one of those terms is also
    named separately, as with the sets `["age"]` and `["age", "I(age**2)"]`, the column name denotes
    only the plain term.
    """
    subsets = [
        fit.find_covariates(() if terms is None else terms, f"The set {name!r}")
        for name, terms in named_sets.items()
    ]
    single_term_labels = {
        covariate.terms[0].label
        for subset in subsets
        for covariate in subset
        if len(covariate.terms) == 1
    }

    def narrow_covariate(covariate: Covariate) -> Covariate:
        plain_terms = tuple(term for term in covariate.terms if term.label == covariate.label)
        is_split = plain_terms and any(term.label in single_term_labels for term in covariate.terms)
        return replace(covariate, terms=plain_terms) if is_split else covariate

    return [list(map(narrow_covariate, subset)) for subset in subsets]
