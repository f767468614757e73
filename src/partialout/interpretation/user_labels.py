"""Lookup and validation of the `labels` argument of `fit`. `labels.py` applies the results."""

from collections.abc import Mapping, Sequence
from typing import cast
lazy from difflib import get_close_matches

from partialout.column_names import DATE_PART_FUNCTIONS, LABEL_FUNCTIONS, has_column, normalize_name
from partialout.exceptions import PartialOutError
from partialout.sample import Sample
from partialout.sample.label_validation import normalize_label

_MIN_MISSPELLING_SIMILARITY = 0.8


def get_user_labels(sample: Sample) -> Mapping[str, str]:
    """Return the `labels` of the fit of `sample`, keyed by column, term, level or column[level]."""
    return cast("Mapping[str, str]", sample.spec.fit_arguments.get("labels", {}))


def strip_label_function(sample: Sample, column: str) -> str:
    """Return `column` without an enclosing `lower()` or `exact()`."""
    derivation = sample.source.parse_derived_column(column)
    return derivation[1] if derivation and derivation[0] in LABEL_FUNCTIONS else column


def find_column_label(sample: Sample, column: str) -> str | None:
    """Return the user's label for `column`, or None. Keys match as column names do."""
    if not (labels := get_user_labels(sample)):
        return None
    stored_column = strip_label_function(sample, column)
    if label := labels.get(column) or labels.get(stored_column):
        return label
    other_columns = set(sample.source.column_names)
    return next(
        (
            label
            for key, label in labels.items()
            if key not in other_columns
            and normalize_name(key) == normalize_name(stored_column)
            and key not in _list_x_levels(sample)[1]
        ),
        None,
    )


def apply_column_labels(sample: Sample, name: str) -> str:
    """Return the column or combination `name`, with the user's label for each labeled column.

    A date part such as `month(day)` becomes "month of day". Names of several words are joined by ×.
    """

    def format_column(column: str) -> str:
        if label := find_column_label(sample, column):
            return label
        derivation = sample.source.parse_derived_column(column)
        if derivation and derivation[0] in DATE_PART_FUNCTIONS:
            return f"{derivation[0]} of {format_column(derivation[1])}"
        return strip_label_function(sample, column)

    names = list(map(format_column, sample.source.parse_group_key(name)))
    return (" × " if any(" " in name for name in names) else "^").join(names)


def apply_level_labels(sample: Sample, column: str, levels: Sequence[str]) -> list[str]:
    """Return the display name of each of the `levels` of `column`.

    A level of `lower(column)` is first restored to its most frequent spelling. The key
    "column[level]" has priority over the key "level". The latter applies only to x if x has that
    level, and never if it is the name of one of the model's columns.
    """
    spellings = sample.source.get_common_spellings(column)
    spelled_levels = [
        spellings.get(normalize_label(level), level) if spellings else level for level in levels
    ]
    if not (labels := get_user_labels(sample)):
        return spelled_levels
    stored_column = strip_label_function(sample, column)
    x_column, x_levels = _list_x_levels(sample)
    reserved_keys = {*sample.source.column_uses, *(() if stored_column == x_column else x_levels)}

    def find_label(level: str, spelled_level: str) -> str:
        keys = [
            f"{name}[{text}]" for name in (column, stored_column) for text in (spelled_level, level)
        ]
        keys += [text for text in (spelled_level, level) if text not in reserved_keys]
        return next((labels[key] for key in keys if key in labels), spelled_level)

    return list(map(find_label, levels, spelled_levels, strict=True))


def _list_x_levels(sample: Sample) -> tuple[str, Sequence[str]]:
    """Return the stored column of the model's x, and the levels that x can have."""
    if not sample.spec.terms:
        return "", ()
    x = sample.spec.terms[sample.spec.focal_index or 0]
    term = next((term for term in sample.terms if term.term == x), None)
    if term is None or len(term.source_columns) != 1:
        return "", ()
    [column] = term.source_columns
    return strip_label_function(sample, column), term.levels or ("0", "1", "False", "True")


def validate_labels(sample: Sample) -> None:
    """Raise `PartialOutError` if `labels` misspells a column or gives two levels of x one name.

    Other unmatched keys are allowed: they may be levels of a column that a diagnostic groups by,
    or belong to another model. The spellings of `lower()` columns are read and cached here, so
    that the fit can be printed without another pass.
    """
    source, model_columns = sample.source, sample.spec.column_uses
    for column in model_columns:
        source.get_common_spellings(column)
    if not (labels := get_user_labels(sample)):
        return
    term_names = {name for term in sample.terms for name in (term.label, *term.levels)}
    for key in labels.keys() - term_names:
        is_known = has_column(key, source.column_names) or key.endswith(("]", ")"))
        if not is_known and (
            matches := get_close_matches(key, source.column_uses, 1, _MIN_MISSPELLING_SIMILARITY)
        ):
            raise PartialOutError(
                f"labels has the key {key!r}, which is not a column. Did you mean {matches[0]!r}? "
                f"If it is a level, write 'column[{key}]'.",
                code="unknown_column",
            )
    x_term = sample.roles.focal
    if x_term and x_term.levels:
        level_names = apply_level_labels(sample, min(x_term.source_columns), x_term.levels)
        if len(set(level_names)) < len(level_names):
            raise PartialOutError(
                f"labels gives several levels of {x_term.label} the name "
                f"{max(level_names, key=level_names.count)!r}. Give each its own name or, to "
                "merge them, recode the column.",
                code="duplicate_level_label",
            )
