"""The text of each `Note`, with one table of templates for each package that creates notes."""

from collections.abc import Iterable
from typing import Any

from partialout.estimation.fitted_model import FittedModel
from partialout.interpretation.labels import format_level_names
from partialout.interpretation.notes import covariance, estimation, files, interop, sample
from partialout.interpretation.user_labels import apply_column_labels
from partialout.notes import Note

TEMPLATES = (
    files.TEMPLATES
    | sample.TEMPLATES
    | estimation.TEMPLATES
    | covariance.TEMPLATES
    | interop.TEMPLATES
)
"""The template of each code: a format string, or a function of the note's values."""

_TEMPLATES_WITHOUT_SYNTAX = (
    TEMPLATES | estimation.TEMPLATES_WITHOUT_SYNTAX | covariance.TEMPLATES_WITHOUT_SYNTAX
)


def format_note(note: Note) -> str:
    """Return `note` as one or more sentences."""
    return note.format_with(TEMPLATES)


def format_notes(notes: Iterable[Note]) -> list[str]:
    """Return the text of each of `notes`, in order."""
    return [format_note(note) for note in notes]


def format_warnings(fit: FittedModel) -> list[str]:
    """Return the text of the warnings of `fit`, with the user's labels.

    Warnings are published with the result. Other notes describe the data, and keep its names.
    """

    def label_value(name: str, value: Any) -> Any:
        if name == "level":
            return format_level_names(fit, fit.x_term, [value])[0]
        return apply_column_labels(fit.sample, value) if name in ("x", "column") else value

    return format_notes(
        Note(note.code, **{name: label_value(name, value) for name, value in note.values.items()})
        for note in fit.warning_notes
    )


def format_notes_without_syntax(notes: Iterable[Note]) -> list[str]:
    """Return the text of `notes` for a page without formula or keyword input.

    A note that has a variant without formula and keyword syntax uses that variant.
    """
    return [note.format_with(_TEMPLATES_WITHOUT_SYNTAX) for note in notes]


def format_secondary_notes(fit: FittedModel) -> list[str]:
    """Return the text of the notes of `fit`, except those that are shown elsewhere.

    These are its warnings, its selection note, and the note on `where`, which the sentence names.
    """
    prominent_notes = (*fit.warning_notes, fit.selection_note)
    return format_notes(
        note for note in fit.notes if note not in prominent_notes and note.code != "rows_filtered"
    )
