"""The rank of a Schur complement that is too large to factor, by probing its null space."""

import numpy as np

from partialout.execution.blocks import FloatArray, IntArray
from partialout.execution.simd import LANE_COUNT
from partialout.linalg.fixed_effects.conjugate_gradients import (
    LinearOperator,
    solve_conjugate_gradients,
)
from partialout.linalg.fixed_effects.graph import (
    find_bipartite_components,
    find_connected_components,
)
from partialout.linalg.fixed_effects.schur_complement import SchurComplement

_MAX_PROBE_VECTORS = 30
_MAX_PROBE_ITERATIONS = 2500
_PROBE_TOLERANCE = 1e-12


def probe_rank(
    schur: SchurComplement,
    intercept_terms: list[int],
    apply_system: LinearOperator,
    apply_preconditioner: LinearOperator,
) -> tuple[int, bool]:
    """Return the rank of the Schur complement S, and whether that rank is exact.

    Connected components account for most redundant columns. To count the others, solve S u = S v
    for a random v: then v - u is a random null vector. Once a further such vector adds no
    dimension, the null space is spanned.

    The result is an upper bound and False if a solve does not converge, if a singular value is
    neither clearly zero nor clearly nonzero, or if `_MAX_PROBE_VECTORS` vectors do not suffice.
    """
    term_components = [
        (schur.get_term_slice(term), _find_finest_components(schur, term, intercept_terms))
        for term in intercept_terms
    ]
    rank_bound = int(np.count_nonzero(schur.gram_diagonal)) - sum(
        _count_components(labels) for _, labels in term_components
    )
    rng, null_vectors = np.random.default_rng(0), np.empty((schur.column_count, 0))
    while null_vectors.shape[1] < _MAX_PROBE_VECTORS:
        v = (
            rng.standard_normal((schur.column_count, LANE_COUNT))
            * (schur.gram_diagonal > 0)[:, None]
        )
        tolerances = _PROBE_TOLERANCE * np.sqrt(schur.gram_diagonal @ v**2)
        if (
            u := solve_conjugate_gradients(
                apply_system,
                apply_preconditioner,
                apply_system(v),
                tolerances,
                _MAX_PROBE_ITERATIONS,
            )
        ) is None:
            break
        new_vectors = v - u
        for term_slice, labels in reversed(term_components):
            for new_vector in new_vectors.T:
                _subtract_component_null_vectors(new_vector, term_slice, labels)
        null_vectors = np.hstack([null_vectors, new_vectors])
        singular_values = np.linalg.svd(null_vectors, compute_uv=False)
        if np.any((singular_values > 1e-6) & (singular_values < 1e-3)):
            break
        if (extra_nullity := int(np.count_nonzero(singular_values > 1e-6))) < null_vectors.shape[1]:
            return rank_bound - extra_nullity, True
    return rank_bound, False


def _find_finest_components(
    schur: SchurComplement, term: int, intercept_terms: list[int]
) -> IntArray:
    """Return the labeling of `term` that has the most connected components, shape (columns,).

    One candidate labeling connects the term's columns through the main effect. Each other candidate
    connects them through one of the `intercept_terms` that precede `term`, and labels that term's
    columns too.
    """
    bipartite_labels = [
        find_bipartite_components(schur, term, other_term)
        for other_term in intercept_terms
        if other_term < term
    ]
    return max([find_connected_components(schur, [term]), *bipartite_labels], key=_count_components)


def _count_components(labels: IntArray) -> int:
    return int(np.count_nonzero(labels == np.arange(len(labels))))


def _subtract_component_null_vectors(
    vector: FloatArray, term_slice: slice, labels: IntArray
) -> None:
    """Center the `term_slice` entries of `vector` within each component, in place.

    This subtracts a multiple of the null vector of each component in `labels`. That null vector is
    1 on the component's columns in `term_slice`, and -1 on any columns that it has in another term.
    """
    term_columns = term_slice.start + np.flatnonzero(labels[term_slice] >= 0)
    component_sizes = np.bincount(labels[term_columns], minlength=len(labels))
    component_means = np.bincount(
        labels[term_columns], vector[term_columns], len(labels)
    ) / np.maximum(component_sizes, 1)
    shifts = np.where(labels >= 0, component_means[labels], 0.0)
    shifts[term_slice] *= -1
    vector += shifts
