"""Identification of the terms that a redundant column is collinear with, for errors and notes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.linalg.least_squares import RoundingTolerance
from partialout.linalg.projection import Projection
from partialout.notes import Note
from partialout.sample import DesignTerm, Sample
from partialout.text_formatting import format_count, format_list

_RELATIVE_TOLERANCE_RANGE = 1e-6, 1e-3
"""The bounds on a negligible contribution, relative to the redundant column's centered norm."""


class CollinearTerm(NamedTuple):
    """A term that takes part in reproducing a redundant column.

    `role` is "same_term" for the other columns of the redundant column's own term.
    """

    label: str
    role: Literal["term", "fixed_effect", "same_term"]


def format_collinear_terms(terms: Iterable[CollinearTerm], same_term_prefix: str = "") -> list[str]:
    """Return a display name for each of `terms`.

    A fixed effect is prefixed with "the absorbed effect". A term whose role is "same_term" is
    prefixed with `same_term_prefix` and "of", as in "the rest of g".
    """
    prefix_by_role = {
        "term": "",
        "fixed_effect": "the absorbed effect ",
        "same_term": f"{same_term_prefix} of ",
    }
    return [prefix_by_role[term.role] + term.label for term in terms]


def _find_collinear_terms(
    sample: Sample,
    projection: Projection,
    redundant_combinations: Mapping[int, FloatArray],
    parent_term: DesignTerm | None = None,
) -> tuple[CollinearTerm, ...]:
    """Return the terms that reproduce the redundant columns, or () if those columns are constant.

    `redundant_combinations` maps each column index to its residual combination; only the first 20
    are examined. `parent_term` is the term that contains those columns, and gets the role
    "same_term".
    """
    terms = dict.fromkeys(
        term
        for column, combination in [*redundant_combinations.items()][:20]
        for term in _find_terms_for_column(sample, projection, column, combination)
    )
    parent_entry = parent_term and CollinearTerm(_get_input_label(sample, parent_term), "term")
    return tuple(
        term._replace(role="same_term") if term == parent_entry else term for term in terms
    )


def _get_input_label(sample: Sample, term: DesignTerm) -> str:
    """Return the label of `term` as the user specified it.

    For a categorical term in a model without a formula, that is the column name. Otherwise it is
    `term.label`.
    """
    return min(term.source_columns) if term.levels and sample.spec.formula is None else term.label


def _find_terms_for_column(
    sample: Sample, projection: Projection, column: int, combination: FloatArray
) -> list[CollinearTerm]:
    """Return the terms and absorbed effects that the design column `column` is collinear with.

    `combination` holds the weights on the design columns that give the residual of `column`. A term
    or effect is included if its contribution to that residual exceeds the rounding tolerance. The
    list is empty if `column` is constant.
    """
    moments = projection.moments
    centered_norms = np.sqrt(np.maximum(moments.centered_cross_products.diagonal(), 0.0))
    if centered_norms[column] <= 1e-14 * abs(sample.shift[column]) * moments.total_weight**0.5:
        return []
    # A term that only fits rounding error is not reported as collinear.
    rounding_error = (
        np.abs(combination)
        @ RoundingTolerance.from_moments(
            moments, sample.shift, sample.single_precision_mask
        ).float32_tolerances
    )
    tolerance = (
        np.clip(10 * rounding_error / centered_norms[column], *_RELATIVE_TOLERANCE_RANGE)
        * centered_norms[column]
    )
    is_contributing = np.abs(combination) * centered_norms > tolerance
    is_contributing[column] = False
    terms = [
        CollinearTerm(_get_input_label(sample, term), "term")
        for term in sample.terms
        if is_contributing[term.columns].any()
    ]
    effect_coefficients = projection.effect_table @ combination
    term_slices = projection.effect_solver.layout.term_slices
    effect_tolerance = tolerance / moments.total_weight**0.5
    for absorbed_effect, effect_cells in zip(
        sample.absorbed_effects, sample.effect_cells, strict=True
    ):
        intercepts, *slopes = (
            effect_coefficients[term_slices[term]][effect_cells.group_row_counts > 0]
            for term in effect_cells.term_indices
        )
        if np.ptp(intercepts) > effect_tolerance or any(
            np.abs(slope).max() > effect_tolerance for slope in slopes
        ):
            terms.append(CollinearTerm(absorbed_effect.label, "fixed_effect"))
    return terms


def make_collinear_x_error(
    sample: Sample, projection: Projection, combination: FloatArray
) -> PartialOutError:
    """Return the error for an x that is constant, or collinear with the controls and effects.

    `combination` holds the weights on the design columns that give x's residual. It determines
    which collinear terms the message names. If there are none, the error reports a constant x.
    """
    term = sample.roles.focal
    assert term is not None
    column = term.columns[sample.roles.contrast_index]
    x_label = term.label if len(term.columns) == 1 else sample.column_names[column]
    collinear_terms = _find_collinear_terms(sample, projection, {column: combination}, term)
    collinear_names = format_collinear_terms(collinear_terms, "the other levels")
    if not collinear_names:
        return PartialOutError(
            f"{x_label} has no variation: it is constant in the "
            f"{format_count(sample.observation_count, 'row')} used, so it has no slope. Choose an "
            "x that varies.",
            column=min(term.source_columns, default=None),
            code="constant_x",
        )
    missing_text = "".join(
        f" {name} is missing in {format_count(count, 'dropped row')}: if that marks a comparison "
        "group, give it a value instead."
        for name in sorted(term.source_columns)
        if term.levels and (count := sample.sample_counts.drop_counts["missing", name])
    )
    return PartialOutError(
        f"{x_label} has no variation left: it is explained entirely by "
        f"{format_list(collinear_names, 8)}, so it has no slope of its own. Remove "
        f"{'that' if len(collinear_names) == 1 else 'one of those'} from the model, or choose "
        f"another x.{missing_text}",
        code="collinear_x",
    )


def make_collinear_instrument_error(
    sample: Sample, projection: Projection, redundant_combinations: Mapping[int, FloatArray]
) -> PartialOutError:
    """Return the error for instruments that have no partial correlation with x.

    `redundant_combinations` maps each redundant column to its residual combination, and may include
    instruments.
    """
    instrument_terms, x_term = sample.roles.instruments, sample.roles.focal
    assert x_term is not None
    instrument_columns = [column for term in instrument_terms for column in term.columns]
    subject = f"The instrument {format_list(term.label for term in instrument_terms)}"
    if len(instrument_terms) > 1:
        subject = f"Each of the instruments {format_list(term.label for term in instrument_terms)}"
    if any(column not in redundant_combinations for column in instrument_columns):
        reason = f"has no correlation at all with {x_term.label}, given the controls"
    else:
        combinations = {column: redundant_combinations[column] for column in instrument_columns}
        collinear_names = format_collinear_terms(
            _find_collinear_terms(sample, projection, combinations)
        )
        reason = (
            f"is explained entirely by {format_list(collinear_names)}"
            if collinear_names
            else "is constant"
        )
    return PartialOutError(
        f"{subject} {reason}, so it cannot predict {x_term.label}. Choose an instrument that is "
        "not collinear with the controls and effects, or remove those from the model.",
        code="collinear_instrument",
    )


def iter_redundancy_notes(
    sample: Sample, projection: Projection, redundant_combinations: Mapping[int, FloatArray]
) -> Iterator[Note]:
    """Yield a note for each term of `sample` that has a column dropped as redundant.

    `redundant_combinations` maps the index of each dropped design column to its residual
    combination. A note names the term, or its dropped columns if some remain, and the terms that
    they are collinear with.
    """
    for term in sample.terms if redundant_combinations else ():
        if not (
            dropped_combinations := {
                column: redundant_combinations[column]
                for column in term.columns
                if column in redundant_combinations
            }
        ):
            continue
        collinear_terms = _find_collinear_terms(sample, projection, dropped_combinations, term)
        if len(dropped_combinations) == len(term.columns):
            yield Note("redundant_control", term=term.label, collinear_terms=collinear_terms)
        else:
            dropped_column_names = tuple(
                sample.column_names[column] for column in dropped_combinations
            )
            yield Note(
                "redundant_columns", columns=dropped_column_names, collinear_terms=collinear_terms
            )
