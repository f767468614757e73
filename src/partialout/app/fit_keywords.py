"""Translation of a form state to keyword arguments of `fit`."""

import re
from typing import Any

from partialout import PartialOutError, Preview
from partialout.app import columns
from partialout.app.form_state import DATE_TERMS, FormState
from partialout.toolkit.text import format_comparison, quote_column_name

_BREAK_PATTERN = re.compile(r"-?(\d+\.?\d*|\.\d+)", re.ASCII)


def build_model_keywords(form_state: FormState, preview: Preview) -> dict[str, Any]:
    """Return the non-empty keywords of `fit` for `form_state`, except the data and file keywords.

    `preview` supplies the columns' inferred kinds. Raise `PartialOutError` if `y` or `x` is None.
    """
    if form_state.y is None or form_state.x is None:
        raise PartialOutError(
            "Choose an outcome, and what it may depend on.", code="model_not_specified"
        )
    x, controls = form_state.x, form_state.used_controls
    moderators = [] if form_state.moderator is None else [form_state.moderator]
    terms_by_column = {name: [format_model_term(form_state, name)] for name in (x, *moderators)}
    terms_by_column |= {name: [format_model_term(form_state, name)] for name in controls}
    categorical_terms = []
    for column in preview.columns:
        name = column.name
        if name not in terms_by_column:
            continue
        if column.kind == "date" and name not in (x, *moderators) and not column.problem:
            date_terms = form_state.date_terms.get(name) or columns.select_default_date_terms(
                columns.list_date_part_levels(preview, name), column.distinct, preview.n
            )
            terms_by_column[name] = [
                name if term in ("trend", "each") else f"{term}({name})"
                for term in DATE_TERMS
                if term in date_terms
            ]
            categorical_terms += [name] * ("each" in date_terms)
        # Text columns are categorical by default.
        elif form_state.forms.get(name, column.kind) in ("groups", "codes", "text") and (
            column.numeric or column.problem or name in form_state.forms
        ):
            categorical_terms += terms_by_column[name]
    control_terms = (
        term for name in controls if name not in moderators for term in terms_by_column[name]
    )
    keywords = {
        "y": form_state.format_column_term(form_state.y),
        "x": terms_by_column[x][0],
        "controls": list(dict.fromkeys(control_terms)),
        "moderators": [terms_by_column[name][0] for name in moderators],
        "at": "average" if moderators else None,
        "log": [
            name for name in (form_state.y, *terms_by_column) if form_state.forms.get(name) == "log"
        ],
        "categorical": categorical_terms,
        "contrast": tuple(form_state.contrast or ()),
        "where": _build_where_condition(form_state, columns.find_zero_padded_columns(preview)),
        "weights": form_state.weights,
        "cluster": form_state.cluster and form_state.format_column_term(form_state.cluster),
        "labels": _select_labels(form_state, [form_state.y, x]),
    }
    return {name: value for name, value in keywords.items() if value}


def build_outcome_keywords(form_state: FormState, fit_keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `fit_keywords`, which are for the first outcome, extended to all outcomes."""
    outcomes = form_state.outcomes
    logged_names = [name for name in outcomes[1:] if form_state.forms.get(name) == "log"]
    keywords = fit_keywords | {
        "y": list(map(form_state.format_column_term, outcomes)),
        "log": [*fit_keywords.get("log", ()), *logged_names],
        "labels": fit_keywords.get("labels", {}) | _select_labels(form_state, outcomes),
    }
    return {name: value for name, value in keywords.items() if value}


def _select_labels(form_state: FormState, columns: list[str]) -> dict[str, str]:
    """Return the display name of each of `columns` that has a non-blank one."""
    labels = dict(form_state.labels)
    return {name: label for name in columns if (label := (labels.get(name) or "").strip())}


def format_model_term(form_state: FormState, column: str) -> str:
    """Return `column` as a term of the model: its bands, or else with its case mode."""
    if form_state.forms.get(column) != "bands":
        return form_state.format_column_term(column)
    return _format_typed_bands(form_state, column) or f"qcut({quote_column_name(column)}, 4)"


def format_split_term(form_state: FormState, column: str) -> str:
    """Return the argument of `Fit.by` for `column`, which has its typed breaks if there are any."""
    return _format_typed_bands(form_state, column) or format_model_term(form_state, column)


def _format_typed_bands(form_state: FormState, column: str) -> str | None:
    """Return `cut()` of `column` at its typed breaks, or None if there are none.

    Raise for a comma inside a number, which may separate breaks, thousands or decimals.
    """
    typed_text = dict(form_state.breaks).get(column) or ""
    breaks = [text.strip(",") for text in re.findall(r"[^\s;]*[^\s;,]", typed_text)]
    if not all(map(_BREAK_PATTERN.fullmatch, breaks)):
        raise PartialOutError(
            "The breaks must be numbers with a space between them and no comma inside, such as "
            f"2.5 30 45000; got {typed_text!r}.",
            column=column,
            code="invalid_breaks",
        )
    return f"cut({quote_column_name(column)}, [{', '.join(breaks)}])" if breaks else None


def _build_where_condition(form_state: FormState, zero_padded_columns: set[str]) -> str:
    """Return the filters and exclusions as a `where` condition, or "" if there are none.

    Equality tests on the same column are joined with `|`, and everything else with `&`.
    """

    def format_test(column: str, sign: str, value: str | float) -> str:
        is_padded = column in zero_padded_columns
        term = f"exact({column})" if is_padded else form_state.format_column_term(column)
        return format_comparison(term, sign, value)

    tests_by_key: dict[object, list[str]] = {}
    for index, row_filter in enumerate(form_state.filters):
        tests_by_key.setdefault(row_filter.column if row_filter.sign == "==" else index, []).append(
            format_test(row_filter.column, row_filter.sign, row_filter.value)
        )
    test_groups = list(tests_by_key.values())
    for fix in form_state.fixes:
        if isinstance(fix.excluded, int):
            test_groups.append([f"row_number() != {fix.excluded}"])
        elif fix.excluded is not None and fix.column is not None:
            test_groups.append([format_test(fix.column, "!=", fix.excluded)])
    return " & ".join(
        f"({' | '.join(tests)})" if tests[1:] and test_groups[1:] else " | ".join(tests)
        for tests in test_groups
    )
