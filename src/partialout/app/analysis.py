"""The fit that a form state describes, and the result that the page displays for it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import partialout as po
from partialout import PartialOutError
from partialout.app.fit_keywords import (
    build_model_keywords,
    build_outcome_keywords,
    format_split_term,
)
from partialout.app.form_state import FormState
from partialout.app.uploads import FileStore

_MAX_TRIAL_FITS = 12


@dataclass(frozen=True)
class Breakdown:
    """The slopes by group or by a moderator's values, and how code obtains them from the fit."""

    result: Any
    method: str
    """The name of the method of `Fit`, which takes `column`."""
    column: str
    subcommand: str
    option: str
    """The name of the option of `partialout ask` that takes `column`."""


def fit_model(file_store: FileStore, form_state: FormState) -> tuple[po.Fit, dict[str, Any]]:
    """Fit the model in `form_state`, and return the fit with the keywords that reproduce it."""
    preview = file_store.read_preview(form_state)
    model_keywords = build_model_keywords(form_state, preview)
    file_keywords = form_state.file_keywords
    if len(preview.sheets) > 1:
        file_keywords["sheet"] = preview.sheet
    else:
        file_keywords.pop("sheet", None)
    return file_store.fit_preview(preview, model_keywords), model_keywords | file_keywords


def compare_outcomes(
    file_store: FileStore, form_state: FormState, fit_keywords: dict[str, Any]
) -> tuple[po.SlopesResult, dict[str, Any]]:
    """Return the slopes of all outcomes, and the keywords of `fit_slopes` that reproduce them.

    `fit_keywords` are those of the first outcome's fit. Raise if there is a moderator.
    """
    if form_state.moderator is not None:
        raise PartialOutError(
            "Several outcomes are compared by one slope each. Choose None here, or remove the "
            "other outcomes.",
            column=form_state.moderator,
            code="conflicting_parameters",
        )
    keywords = build_outcome_keywords(form_state, fit_keywords)
    # The preview has already applied the file keywords.
    file_keyword_names = {*form_state.file_keywords, "sheet"}
    model_keywords = {name: keywords[name] for name in keywords.keys() - file_keyword_names}
    return po.fit_slopes(file_store.read_preview(form_state), **model_keywords), keywords


def compute_breakdown(
    fit: po.Fit, form_state: FormState, keywords: dict[str, Any]
) -> Breakdown | None:
    """Return the slopes by the split column, or else by the moderator, or None without either."""
    if form_state.split is not None:
        column = format_split_term(form_state, form_state.split)
        return Breakdown(fit.by(column), "by", column, "by", "by")
    if form_state.moderator is not None:
        [column] = keywords["moderators"]
        result = fit.compute_simple_slopes(column)
        return Breakdown(result, "compute_simple_slopes", column, "simple-slopes", "across")
    return None


def find_failing_field(file_store: FileStore, form_state: FormState) -> tuple[str | None, Any]:
    """Return the role and column of the form field whose removal makes the fit succeed.

    This locates errors that name no column. Return (None, None) if no trial fit succeeds.
    """
    filters, controls = form_state.filters, form_state.used_controls
    trial_fits = [
        *(
            (
                "filter",
                removed.column,
                replace(form_state, filters=[item for item in filters if item is not removed]),
            )
            for removed in reversed(filters)
        ),
        ("weights", form_state.weights, replace(form_state, weights=None)),
        ("cluster", form_state.cluster, replace(form_state, cluster=None)),
        ("moderator", form_state.moderator, replace(form_state, moderator=None)),
        ("x", form_state.contrast and form_state.x, replace(form_state, contrast=None)),
        *(
            (
                "control",
                removed,
                replace(form_state, controls=[name for name in controls if name != removed]),
            )
            for removed in reversed(controls)
        ),
    ]
    applicable_trials = [trial for trial in trial_fits if trial[1]]
    for role, column, reduced_state in applicable_trials[:_MAX_TRIAL_FITS]:
        with suppress(PartialOutError):
            fit_model(file_store, reduced_state)
            return role, column
    return None, None
