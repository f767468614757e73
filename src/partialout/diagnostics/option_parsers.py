"""Conversion of command-line options to the keyword arguments of the methods of `Fit`."""

import re
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from partialout.exceptions import PartialOutError
lazy from partialout.validation import make_parameter_error

_LABEL_PAIR_PATTERN = re.compile(r"([^=(\[]*(?:[(\[].*?[)\]])?)=(?!=)(.*)", re.DOTALL)


def parse_decompose_options(group: Sequence[str] = ()) -> dict[str, Any]:
    """Convert the NAME=TERM values of --group to the `groups` keyword of `Fit.decompose`.

    `groups` maps each name to its terms, or is None if `group` is empty.
    """
    return {"groups": _parse_term_sets(group, "--group") or None}


def parse_specifications_options(
    all_subsets: bool = False, sets: Sequence[str] = (), rename: Sequence[str] = (), **options: Any
) -> dict[str, Any]:
    """Return the keyword arguments of `Fit.specifications`, with `options` passed through.

    `all_subsets` (--all) or `sets` (--set) determines `which`, which is "nested" by default.
    `rename` (--rename) becomes `labels`. Raise `PartialOutError` if both --all and --set are given,
    or if a value is not a pair separated by "=".
    """
    if all_subsets and sets:
        raise PartialOutError(
            "--all and --set are mutually exclusive: --all fits every subset, and --set only the "
            "named sets. Omit one.",
            code="conflicting_parameters",
        )
    selection = _parse_term_sets(sets, "--set") or ("all" if all_subsets else "nested")
    return {"which": selection, "labels": parse_label_pairs(rename, "--rename"), **options}


def parse_label_pairs(values: Sequence[str], flag: str) -> dict[str, str]:
    """Convert the NAME=TEXT `values` of `flag` to a mapping from names to display names."""
    # A name may contain an equals sign inside brackets, as in I(g == 1), and TEXT anywhere.
    matches = (_LABEL_PAIR_PATTERN.fullmatch(text) for text in values)
    return dict(
        _validate_pair(
            (match[1], "=", match[2]) if match else text.rpartition("="), flag, "educ=Schooling"
        )
        for text, match in zip(values, matches, strict=True)
    )


def parse_flexible_options(
    folds: str, learner: str | None = None, **options: Any
) -> dict[str, Any]:
    """Return the keyword arguments of `Fit.flexible`, with `options` passed through.

    `learner`, if given, is the qualified name of a class, which is imported and instantiated.
    `folds` becomes an integer if it consists of digits, and is otherwise kept as a column name.
    """
    return {
        "learner": None if learner is None else _create_learner(learner),
        "folds": int(folds) if folds.isdecimal() else folds,
        **options,
    }


def parse_shape_options(bins: int | None = None, cut: Sequence[float] = ()) -> dict[str, Any]:
    """Return the `bins` keyword of `Fit.shape`: the cut points `cut`, or else the count `bins`.

    Raise `PartialOutError` if both are given.
    """
    if bins is not None and cut:
        raise PartialOutError(
            "--bins and --cut are mutually exclusive, since both define the bins. Omit one.",
            code="conflicting_parameters",
        )
    return {"bins": cut or bins}


def _parse_term_sets(values: Sequence[str], flag: str) -> dict[str, list[str]]:
    """Group the NAME=TERM `values` of `flag` by name. `NAME=` alone declares an empty set."""
    term_sets: dict[str, list[str]] = {}
    for text in values:
        name, term = _validate_pair(text.partition("="), flag, "background=age")
        term_sets.setdefault(name, []).extend([term] if term else [])
    return term_sets


def _validate_pair(parts: tuple[str, str, str], flag: str, example: str) -> tuple[str, str]:
    """Return the key and the value of `parts`, a (key, separator, value) triple.

    Raises:
        ParameterError: If the key or the separator is empty. The message shows `flag` with
            `example`.
    """
    key, separator, value = parts
    if not (key and separator):
        fix = f"For example: {flag} {example}."
        raise make_parameter_error(flag, "two values separated by =", "".join(parts), fix)
    return key, value


def _create_learner(qualified_name: str) -> object:
    """Import the class `qualified_name`, and return an instance with its default parameters.

    Raise `PartialOutError` if the class cannot be imported or instantiated without arguments.
    """
    module_name, _, class_name = qualified_name.rpartition(".")
    try:
        return getattr(import_module(module_name), class_name)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise PartialOutError(
            f"Cannot instantiate --learner {qualified_name}: {error}. Pass the qualified name of "
            "an installed class, such as sklearn.ensemble.HistGradientBoostingRegressor.",
            code="learner_import_failed",
        ) from error
