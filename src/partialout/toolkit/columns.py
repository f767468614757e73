"""Queries on the columns of a previewed file, for menus."""

from weakref import WeakKeyDictionary

import numpy as np

from partialout.column_names import DATE_PART_FUNCTIONS
from partialout.file_preview import Preview
from partialout.sample.data_input import open_source
from partialout.sample.label_validation import normalize_label

__all__ = ["DATE_PART_FUNCTIONS", "count_summary_rows", "list_levels", "normalize_label"]

_levels_by_file: WeakKeyDictionary[object, dict[str, list[str]]] = WeakKeyDictionary()


def list_levels(preview: Preview, term: str) -> list[str]:
    """Return the levels of `term`, such as `month(day)`, in display order.

    A level of a term such as `lower(team)` has its most frequent spelling. The result is cached.
    """
    levels_by_term = _levels_by_file.setdefault(preview._file, {})
    if term not in levels_by_term:
        levels_by_term[term] = _read_levels(preview, term)
    return list(levels_by_term[term])


def _read_levels(preview: Preview, term: str) -> list[str]:
    source = open_source(preview, {term: "label"}, preview._options)
    levels, spellings = source.get_levels((term,)), source.get_common_spellings(term)
    labels = levels.format_labels(levels.sort_codes(np.flatnonzero(levels.row_counts)))
    return [spellings.get(label, label) for label in labels]


def count_summary_rows(preview: Preview) -> int:
    """Return the number of totals and other summary rows that were left out of `preview`."""
    readable_names = [column.name for column in preview.columns if not column.problem]
    uses = dict.fromkeys(readable_names[:1], "auto")
    return open_source(preview, uses, preview._options).summary_row_count  # type: ignore[arg-type]
