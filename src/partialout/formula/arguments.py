"""Validation and normalization of the keyword arguments that name columns, levels or rows."""

from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

from partialout.exceptions import PartialOutError
from partialout.formula import parser
from partialout.formula.computed_columns import bind_computed_columns, parse_grouping_expression
from partialout.formula.expressions import has_row_number, iter_column_uses
from partialout.formula.parser import FormulaNode
from partialout.formula.terms import MAX_TERMS
from partialout.sources.level_encoding import format_level
from partialout.validation import make_parameter_error


def parse_column_name(name: object, parameter: str) -> str:
    """Return the column `name` as a string, which is a `ComputedName` for `cut()` or `qcut()`.

    Raise `PartialOutError` if `name` is None, or a collection other than a string or a tuple. The
    message names the keyword argument `parameter`.
    """
    if not isinstance(name, str | tuple) and (hasattr(name, "__len__") or name is None):
        raise make_parameter_error(
            parameter, "a column name", name, "Add the values to the data as a column, and name it."
        )
    text = str(name)
    if text.startswith(("cut(", "qcut(")):
        with suppress(PartialOutError):  # A stored column may be named cut(mm).
            return parse_grouping_expression(text)
    return text


def parse_column_names(names: object, parameter: str) -> list[str]:
    """Return `names`, which is None, one column name or several, as a list of strings.

    Raise an error that names `parameter` for an invalid name, or for more than `MAX_TERMS` names.
    """
    if names is None:
        return []
    is_series_or_scalar = type(names).__name__ == "Series" or getattr(names, "ndim", 1) == 0
    is_collection = (
        isinstance(names, Iterable) and not isinstance(names, str) and not is_series_or_scalar
    )
    name_list: Any = names if is_collection else [names]
    column_names = [parse_column_name(name, parameter) for name in name_list]
    if len(column_names) > MAX_TERMS:
        raise make_parameter_error(
            parameter,
            f"a list of at most {MAX_TERMS:,} column names",
            column_names,
            f"It has {len(column_names):,} items. Pass the names of columns, not their values.",
        )
    return column_names


def parse_cluster_names(cluster: object, parameter: str) -> list[str]:
    """Return the distinct column names in `cluster`, or raise if there are more than two.

    pyfixest's form `{"CRV1": name}` raises an error that shows the equivalent arguments.
    """
    if isinstance(cluster, Mapping):
        names = [name.strip() for value in cluster.values() for name in str(value).split("+")]
        vcov_hint = ' and vcov="CR3"' if "CRV3" in cluster else ""
        raise PartialOutError(
            "cluster must be column names, not a mapping. Write "
            f"cluster={names[0] if len(names) == 1 else names!r}{vcov_hint}.",
            code="foreign_parameter_syntax",
        )
    cluster_names = list(dict.fromkeys(parse_column_names(cluster, parameter)))
    if len(cluster_names) > 2:
        raise make_parameter_error(parameter, "one or two column names", cluster_names)
    return cluster_names


def parse_where_condition(where: object) -> FormulaNode | None:
    """Return the syntax tree of the row condition `where`, or None if `where` is None.

    Raise `PartialOutError` unless `where` is a string with a valid condition on at least one
    column.
    """
    if where is None:
        return None
    if not isinstance(where, str):
        raise make_parameter_error("where", "a condition as a string, such as 'year > 2003'", where)
    condition = bind_computed_columns(parser.parse_condition(where))
    if not (any(iter_column_uses(condition)) or has_row_number(condition)):
        raise PartialOutError(
            f"where must refer to a column; got {where!r}. For example: 'z > 0'.",
            code="condition_without_column",
        )
    return condition


def parse_labels(labels: object) -> dict[str, str] | None:
    """Return the `labels` argument as a flat dict of strings, or None if it is None or empty.

    A nested entry such as `{"sex": {1: "Women"}}` becomes `{"sex[1]": "Women"}`. Raise
    `PartialOutError` unless `labels` is a mapping whose labels are all non-blank strings.
    """
    if labels is None:
        return None
    flat_labels: dict[str, Any] = {}
    for name, label in labels.items() if isinstance(labels, Mapping) else [("", None)]:
        flat_labels |= (
            {f"{name}[{format_level(level)}]": text for level, text in label.items()}
            if isinstance(label, Mapping)
            else {format_level(name): label}
        )
    if not all(isinstance(label, str) and label.strip() for label in flat_labels.values()):
        raise make_parameter_error(
            "labels",
            "a mapping from columns and levels to non-empty strings",
            labels,
            'For example: {"educ": "Schooling", "sex[F]": "Women"}.',
        )
    return flat_labels or None


def parse_contrast_levels(contrast: object, parameter: str) -> tuple[str, str]:
    """Return the focal level and the reference level in `contrast`, as strings.

    Raise an error that names `parameter` unless `contrast` is a sequence of two different levels.
    """
    is_sequence = isinstance(contrast, Iterable) and not isinstance(contrast, str | Set | Mapping)
    levels = list(map(format_level, contrast)) if is_sequence else []  # type: ignore[call-overload]
    if len(levels) != 2 or levels[0] == levels[1]:
        raise make_parameter_error(
            parameter,
            "two different levels of x, with the reference last",
            contrast,
            'For example, contrast=("treated", "control").',
        )
    return levels[0], levels[1]
