"""Parse the regressor names of statsmodels and pyfixest, and select the regressor for x."""

import re
from math import inf

from partialout.column_names import find_column_index
from partialout.exceptions import PartialOutError
from partialout.interop.external_model import ExternalModel
from partialout.text_formatting import format_list


def parse_regressor_term(regressor: str) -> str:
    """Return the term of `regressor`: `g` for the dummy `g[T.b]`, or for pyfixest's `g::b`."""
    return re.sub(r"\[[^\[\]]*\](?=:|$)|::[^:]*", "", regressor)


def parse_regressor_level(regressor: str) -> str | None:
    """Return the level of a treatment-coded dummy, or None for any other regressor."""
    match = re.fullmatch(
        r"\[T\.(.*)\]|::([^:]*)", regressor.removeprefix(parse_regressor_term(regressor))
    )
    return match and re.sub(r"^(-?\d+)\.0$", r"\1", match[1] or match[2] or "")


def match_period_interaction(model: ExternalModel, regressor: str) -> tuple[str, str, str] | None:
    """Return (call, period, reference) if `regressor` is from `i(year, treated, ref=2005)`."""
    if not (name_match := re.fullmatch(r"([^:]+)::(-?[\d.]+?)(?:\.0)?:([^:]+)", regressor)):
        return None
    period_column, period, treated_column = name_match.groups()
    call_match = re.search(
        rf"\bi\({re.escape(period_column)},\s*{re.escape(treated_column)},"
        r"\s*ref\s*=\s*(-?[\d.]+?)(?:\.0)?\)",
        model.formula or "",
    )
    return (call_match[0], period, call_match[1]) if call_match else None


def select_regressor(model: ExternalModel, x: str | None) -> str:
    """Return the name of the regressor that `x` denotes.

    For a categorical term, that is its first dummy or, in an event study, the dummy of period 0
    or of the first period after the reference of `i(year, treated, ref=2005)`.

    Args:
        model: The external model.
        x: A regressor or a term. None selects the endogenous regressor if there is one, and
            otherwise the first term of the formula.

    Raises:
        PartialOutError: If `x` is not in the model, does not denote a single slope, or is not the
            endogenous regressor of an instrumented model.
    """
    if model.endogenous is not None:
        if x not in (None, model.endogenous):
            raise PartialOutError(
                f"x must be the instrumented regressor {model.endogenous!r}; got {x!r}. Omit x; "
                "summary() has the other coefficients.",
                code="x_not_instrumented",
            )
        return model.endogenous
    if x is not None and x in model.coefficients:
        return x
    terms = list(dict.fromkeys(map(parse_regressor_term, model.coefficients)))
    if x is None:
        term = min(terms, key=lambda term: _find_term_offset(term, model.formula or ""))
    else:
        term = terms[find_column_index(str(x), terms)]
    term_regressors = [name for name in model.coefficients if parse_regressor_term(name) == term]
    for name in term_regressors:
        interaction = match_period_interaction(model, name)
        if interaction and float(interaction[1]) > float(interaction[2]):
            return name
    levels = [parse_regressor_level(name) or "" for name in term_regressors]
    if len(term_regressors) > 1 and not all(levels):
        raise PartialOutError(
            f"{term} has {len(term_regressors)} coefficients, so it has no single slope. "
            f"Set x to {format_list(map(repr, term_regressors), conjunction='or')}, "
            "or to another regressor.",
            code="x_has_multiple_columns",
        )
    # In an event study, select period 0: the first level is the earliest lead.
    is_event_study = "0" in levels and levels[0].startswith("-")
    return term_regressors[levels.index("0") if is_event_study else 0]


def _find_term_offset(term: str, formula: str) -> float:
    """Return the character offset of `term` in the right-hand side of `formula`.

    Whitespace is removed from both before the search. Return infinity if `term` does not occur.
    """
    right_hand_side = "".join(formula.partition("~")[2].split())
    # pyfixest names the columns of i(g, z) g:z.
    pattern = re.escape("".join(term.split())).replace(":", "[:,]")
    match = re.search(rf"(?<![\w.]){pattern}(?![\w.])", right_hand_side)
    return match.start() if match else inf
