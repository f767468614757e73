"""Validation of text columns: stray non-numeric cells, numbers with units, inconsistent labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral

import numpy as np
lazy import polars as pl

from partialout.column_names import format_level_indicator, quote_column_name
from partialout.exceptions import Mend, PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.execution.fork_guard import validate_polars_usable
from partialout.formula.model_spec import ModelSpec
from partialout.notes import Note
from partialout.sources.base import Chunk, ColumnRequest, DataSource, GroupKey
from partialout.sources.derived import ASCII_BY_FULLWIDTH
from partialout.text_formatting import format_list
lazy from partialout.io.column_formats import validate_text_column as validate_text_values

KEEP_DISTINCT_FIX_LABEL = "Treat them as different groups"
"""The label of the suggested fix that keeps equivalent labels as separate groups."""

_SAMPLED_LABEL_COUNT = 200
_MAX_LEVELS_WITH_UNIT = 10
_FULLWIDTH_TRANSLATION = str.maketrans(dict(ASCII_BY_FULLWIDTH))
_MAX_LEVELS_FOR_ERROR = 100
"""The maximum level count at which conflicting labels raise an error instead of a note."""
_MAX_COMPARED_LEVELS = 2_000
"""The maximum level count for comparing labels. More suggests ids, often case-sensitive."""
_COLUMN_PARAMETERS = (
    "y",
    "x",
    "controls",
    "absorb",
    "instruments",
    "cluster",
    "strata",
    "panel",
    "base",
    "categorical",
)
"""The keywords of `fit` that can name a column of labels."""
_NUMBER_WITH_UNIT_PATTERN = re.compile(r"[-+−]?\d[\d.,]*\s*((?!th$)(?:[^\W\d]|°)[^\d\s]{0,9})")
_NUMBER_LIKE_PATTERN = re.compile(r"(\W|[A-Z]{3}\s)*\d[\d\W]*([eE].?\d+|[A-Z]{3})?\s*")


def make_non_numeric_error(source: DataSource, name: str) -> PartialOutError:
    """Create the error for using the text or categorical column `name` in arithmetic.

    If `validate_text_column` finds a more specific cause, raise that error instead.
    """
    validate_text_column(source, name)
    levels = source.get_levels((name,))
    example_label = (levels.format_labels(np.flatnonzero(levels.row_counts)[:1]) or ["a"])[0]
    return PartialOutError(
        f"{name!r} is {'text' if source.get_column_kind(name) == 'text' else 'categorical'}, not "
        f"numeric (it holds {example_label!r}), and the model needs its numbers. Convert it, or "
        f"for a yes-or-no variable write {format_level_indicator(name, example_label)} in a "
        "formula.",
        column=name,
        code="non_numeric_column",
    )


def validate_text_column(source: DataSource, name: str) -> Note | None:
    """Check whether the text column `name` holds numbers that were not parsed as numbers.

    Raise `PartialOutError` if it is numeric except for a few cells, or if its values are numbers
    with a unit suffix. Return a "values_as_text" note if all its values are numbers or dates stored
    as text. Otherwise, or if the column's kind is not text, return None.
    """
    if source.get_column_kind(name) != "text":
        return None
    key = (name,)
    levels = source.get_levels(key)
    used_codes = np.flatnonzero(levels.row_counts)
    sampled_labels = levels.format_labels(
        used_codes[:: len(used_codes) // _SAMPLED_LABEL_COUNT + 1]
    )
    _reject_numbers_with_unit(name, sampled_labels)
    if not any(map(_NUMBER_LIKE_PATTERN.fullmatch, sampled_labels)):
        return None
    validate_polars_usable()

    def find_row_number(level_index: int) -> int:
        def find_first_row(chunk: Chunk) -> list[int]:
            return list(
                chunk.start_row
                + np.flatnonzero(chunk.group_codes[key] == used_codes[level_index])[:1]
            )

        row_indices = np.array(
            [
                min(
                    source.reduce_chunks(
                        find_first_row, ColumnRequest((), (key,)), "finding a cell"
                    )
                    or [0]
                )
            ]
        )
        row_numbers = source.get_file_row_numbers(row_indices)
        [label] = source.get_index_labels(row_indices) if row_numbers is None else row_numbers
        return int(label if isinstance(label, Integral) else row_indices[0])

    labels = pl.Series(levels.format_labels(used_codes))
    row_counts = pl.Series(levels.row_counts[used_codes].astype(int))
    if (value_type := validate_text_values(name, labels, row_counts, find_row_number)) is None:
        return None
    return Note("values_as_text", column=name, value_type=value_type, level_count=len(used_codes))


def _reject_numbers_with_unit(name: str, labels: list[str]) -> None:
    """Raise if most `labels` are numbers with the same unit, such as "39.1 mm".

    Up to `_MAX_LEVELS_WITH_UNIT` such labels are accepted, because they may be dose levels.
    """
    unit_counts = Counter(
        match[1] for match in map(_NUMBER_WITH_UNIT_PATTERN.fullmatch, labels) if match
    )
    for unit, label_count in unit_counts.most_common(1):
        if label_count > max(_MAX_LEVELS_WITH_UNIT, len(labels) / 2):
            example_label = next(label for label in labels if label.endswith(unit))
            raise PartialOutError(
                f"{name!r} holds numbers with a unit, such as {example_label!r}, so it is text. "
                f"Remove {unit!r} from its cells.",
                advice=f"If they name groups, write C({quote_column_name(name)}).",
                column=name,
                groups=True,
                code="numbers_with_unit",
            )


def validate_label_consistency(
    source: DataSource, spec: ModelSpec, group_counts: Mapping[GroupKey, FloatArray]
) -> Iterator[Note]:
    """Check categorical columns for distinct labels that `normalize_label` makes equal.

    The columns are the keys of `group_counts`. Raise `PartialOutError` for a conflict in a column
    with at most `_MAX_LEVELS_FOR_ERROR` non-empty levels, and yield a "similar_labels" note for one
    in a column with more. Multi-column keys, derived columns and columns with more than
    `_MAX_COMPARED_LEVELS` levels are not checked.
    """
    for (name, *other_columns), group_sizes in group_counts.items():
        if other_columns or source.parse_derived_column(name) or not source.is_categorical(name):
            continue
        used_codes = np.flatnonzero(group_sizes)
        labels = (
            source.get_levels((name,)).format_labels(used_codes)
            if len(used_codes) <= _MAX_COMPARED_LEVELS
            else []
        )
        if conflicts := find_label_conflicts(labels):
            error = make_label_conflict_error(spec, name, conflicts)
            if len(used_codes) <= _MAX_LEVELS_FOR_ERROR:
                raise error
            yield Note("similar_labels", column=name, conflicts=tuple(map(tuple, conflicts)))


def normalize_label(label: str) -> str:
    """Return `label` in lowercase, without fullwidth forms, outer whitespace or a final period.

    This is the normalization that the formula function `lower()` applies.
    """
    return label.lower().translate(_FULLWIDTH_TRANSLATION).strip().removesuffix(".")


def find_label_conflicts(labels: Iterable[str]) -> list[list[str]]:
    """Return the sorted sets of two or more `labels` that `normalize_label` would merge."""
    labels_by_normalized_form = defaultdict(list)
    for label in labels:
        labels_by_normalized_form[normalize_label(label)].append(label)
    return sorted(
        sorted(equivalent_labels)
        for equivalent_labels in labels_by_normalized_form.values()
        if len(equivalent_labels) > 1
    )


def make_label_conflict_error(
    spec: ModelSpec, name: str, conflicts: list[list[str]]
) -> PartialOutError:
    """Create the error for `conflicts` in column `name`, with `lower()` and `exact()` as fixes."""
    fix_labels = {"lower": "Treat them as one group", "exact": KEEP_DISTINCT_FIX_LABEL}
    return PartialOutError(
        format_label_conflicts(name, conflicts),
        advice=f"If they mean the same, write lower({quote_column_name(name)}) in its place; if "
        f"they are different groups, write exact({quote_column_name(name)}).",
        column=name,
        mends=[
            Mend(label, _wrap_column_in_arguments(spec, name, function))
            for function, label in fix_labels.items()
        ],
        code="inconsistent_labels",
    )


def format_label_conflicts(name: str, conflicts: Sequence[Sequence[str]]) -> str:
    """Return the sentence that lists the sets of equivalent labels in the column `name`."""
    examples = format_list((" / ".join(map(repr, labels)) for labels in conflicts), max_items=3)
    return (
        f"{name!r} has labels that differ only in letter case or width, outer spaces or a final "
        f"full stop: {examples}."
    )


def _wrap_column_in_arguments(spec: ModelSpec, name: str, function_name: str) -> dict[str, object]:
    """Rewrite the `fit` arguments of `spec` to use `function_name(name)` instead of column `name`.

    Return only the arguments that change, as a mapping from keyword to new value.
    """
    name_pattern = rf"(?<![\w.]){re.escape(name)}(?![\w.(])"
    token_pattern = re.compile(rf"""`[^`]*`|"[^"]*"|'[^']*'|{name_pattern}""")

    def wrap_token(match: re.Match[str]) -> str:
        return f"{function_name}({match[0]})" if match[0] in (name, f"`{name}`") else match[0]

    def wrap_names(argument: object) -> object:
        if isinstance(argument, list):
            return list(map(wrap_names, argument))
        return f"{function_name}({name})" if argument == name else argument

    changed_arguments: dict[str, object] = {}
    for keyword, argument in {"formula": spec.formula, **spec.fit_arguments}.items():
        if keyword in ("formula", "where") and isinstance(argument, str):
            changed_arguments[keyword] = token_pattern.sub(wrap_token, argument)
        elif keyword in _COLUMN_PARAMETERS:
            changed_arguments[keyword] = wrap_names(argument)
        if changed_arguments.get(keyword) == argument:
            changed_arguments.pop(keyword, None)
    return changed_arguments
