"""The model specification, built from a formula or from column names before any data is read."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import field
from functools import cached_property
from typing import Any

from partialout.column_names import ColumnUse, normalize_name, quote_column_name
from partialout.exceptions import PartialOutError
from partialout.formula import parser
from partialout.formula.arguments import (
    parse_cluster_names,
    parse_column_name,
    parse_column_names,
    parse_contrast_levels,
    parse_where_condition,
)
from partialout.formula.expressions import BASIS_FUNCTIONS, CATEGORICAL_FUNCTIONS, iter_column_uses
from partialout.formula.formula_parts import parse_formula_parts
from partialout.formula.moderation import (
    EvaluationPoint,
    add_moderator_terms,
    build_evaluation_point,
    insert_basis_variable,
    parse_at_argument,
)
from partialout.formula.parser import FormulaNode, make_column_node
from partialout.formula.terms import MAX_FIXED_EFFECTS, MAX_TERMS, FixedEffectSpec, Term
from partialout.records import record
from partialout.validation import make_parameter_error

type ColumnNames = str | int | Iterable[Hashable] | None
"""One column name or several. A name that is not a string is converted with `str`."""

_LIST_ARGUMENT_PARSERS: frozendict[str, Callable[[object, str], Any]] = frozendict(
    {
        **dict.fromkeys(
            ("controls", "absorb", "log", "categorical", "instruments", "base", "moderators"),
            parse_column_names,
        ),
        "cluster": parse_cluster_names,
        "contrast": parse_contrast_levels,
        "at": parse_at_argument,
    }
)
"""The parser of each keyword argument that takes several column names or levels."""
_COLUMN_USE_PRIORITY: frozendict[ColumnUse, int] = frozendict(
    {"label": 0, "auto": 1, "outcome": 2, "number": 3}
)


@record()
class EventTiming:
    """The times of an event study. A level that only untreated units have is in neither tuple."""

    term: Term
    pre_levels: tuple[str, ...]
    """The levels of `term` before the event, in ascending order like `post_levels`."""
    post_levels: tuple[str, ...]
    is_staggered: bool
    """Whether the treated units have their events in different periods."""
    period_column: str | None
    """The grouping that holds the periods, or None if the rows do not show which it is."""


@record()
class ModelSpec:
    """The outcomes, terms, fixed effects and row options of a model.

    The specification of a fit has exactly one outcome and a focal term.
    """

    outcomes: tuple[FormulaNode, ...]
    terms: tuple[Term, ...]
    """The terms in formula order, including the focal term."""
    focal_index: int | None
    """The index of x in `terms`, or None for a residualization, which has no x."""
    fixed_effects: tuple[FixedEffectSpec, ...]
    weight_column: str | None
    cluster_columns: tuple[str, ...] = ()
    formula: str | None = None
    """The original formula text, or None if the model was specified by column names."""
    fit_arguments: Mapping[str, object] = field(default_factory=dict)
    """The keyword arguments passed to `partialout.fit`, with which the call can be repeated."""
    instruments: tuple[Term, ...] = ()
    """The excluded instruments of the focal term. They are not among `terms`."""
    where_condition: FormulaNode | None = None
    """The condition that a row must meet."""
    count_column: str | None = None
    time_column: str | None = None
    panel_column: str | None = None
    contrast: tuple[str, str] | None = None
    """The focal and the reference level of a categorical x. None selects its second and first."""
    base_term_names: tuple[str, ...] = ()
    """The user's names for the terms and fixed effects of the baseline model."""
    strata_column: str | None = None
    """A survey's strata. A cluster is then a combination of stratum and sampling unit."""
    at: EvaluationPoint | None = None
    """Where a slope that varies is evaluated, or None for x's coefficient."""
    event_timing: EventTiming | None = None
    """The timing that was found in the data if x is an event time. It implies a `contrast`."""

    @cached_property
    def column_uses(self) -> dict[str, ColumnUse]:
        """A mapping from each column that the model reads to its `ColumnUse`, such as "number".

        A column with several uses gets the one that ranks highest in `_COLUMN_USE_PRIORITY`.
        """
        use_by_column: dict[str, ColumnUse] = {}
        for name, use in self._iter_column_uses():
            if (
                name not in use_by_column
                or _COLUMN_USE_PRIORITY[use] > _COLUMN_USE_PRIORITY[use_by_column[name]]
            ):
                use_by_column[name] = use
        return use_by_column

    def _iter_column_uses(self) -> Iterator[tuple[str, ColumnUse]]:
        """Yield (column name, use) for each occurrence of a column in the model."""
        for outcome in self.outcomes:
            if outcome.kind == "name":
                yield outcome.value, "outcome"
            else:
                yield from iter_column_uses(outcome)
        for term in (*self.terms, *self.instruments):
            for factor in term.factors:
                yield from iter_factor_columns(factor)
        for effect in self.fixed_effects:
            for name in effect.group_columns:
                yield name, "label"
            for slope in effect.varying_slopes:
                yield from iter_column_uses(slope)
        if self.where_condition is not None:
            yield from iter_column_uses(self.where_condition)
        yield from (
            (name, "number") for name in (self.weight_column, self.count_column) if name is not None
        )
        yield from (
            (name, "label")
            for name in (*self.cluster_columns, self.panel_column, self.strata_column)
            if name is not None
        )
        if self.time_column is not None:
            yield self.time_column, "auto"


def get_factor_variable(factor: FormulaNode) -> FormulaNode:
    """Return the argument of a basis or categorical `factor`, or else `factor` itself.

    For example, the variable of both `bs(age, 5)` and `C(age)` is `age`. Raise `PartialOutError` if
    such a call has no positional argument.
    """
    if factor.kind != "call" or factor.value not in (*CATEGORICAL_FUNCTIONS, *BASIS_FUNCTIONS):
        return factor
    if not factor.children:
        raise PartialOutError(
            f"{factor.label} requires a column as its first argument.",
            code="invalid_function_argument",
        )
    return factor.children[0]


def iter_factor_columns(factor: FormulaNode) -> Iterator[tuple[str, ColumnUse]]:
    """Yield the name and the required use of each column in `factor`, or raise if it is invalid."""
    if factor.kind == "name":
        yield factor.value, "auto"
    elif not factor.is_call_to(*CATEGORICAL_FUNCTIONS):
        yield from iter_column_uses(get_factor_variable(factor))
    elif (variable := get_factor_variable(factor)).kind == "name":
        yield variable.value, "label"
    elif variable.kind in parser.COMPARISON_OPERATORS:
        if len(factor.children) > 1 or factor.keyword_arguments:
            raise PartialOutError(
                f"{factor.label} takes no options: a comparison is 1 where it is true. "
                "For the other reference level, negate the comparison.",
                code="invalid_function_option",
            )
        yield from iter_column_uses(variable)
    else:
        raise PartialOutError(
            f"{factor.label} is invalid: {factor.value}() takes a column name. "
            f"Add {variable.label} to the data as a column first.",
            code="invalid_function_argument",
        )


def build_fit_spec(formula: str | None, keywords: Mapping[str, Any]) -> ModelSpec:
    """Return the model of a fit, from `formula` and the `keywords` passed to `partialout.fit`.

    Only `formula` and `where` are parsed as expressions. All other names are literal column names.
    Raise `PartialOutError` if the arguments are invalid, conflict, or specify no model.
    """
    parsed_keywords = {
        keyword: _LIST_ARGUMENT_PARSERS[keyword](value, keyword)
        if keyword in _LIST_ARGUMENT_PARSERS
        else value
        for keyword, value in keywords.items()
    }
    y, x, weight_column, count_column, time_column, panel_column, strata_column = (
        parse_column_name(parsed_keywords[keyword], keyword) if keyword in parsed_keywords else None
        for keyword in ("y", "x", "weights", "counts", "time", "panel", "strata")
    )
    controls, log_columns, categorical_columns = (
        parsed_keywords.get(key, []) for key in ("controls", "log", "categorical")
    )
    if formula is not None:
        if y is not None:
            raise PartialOutError(
                "y cannot be combined with formula, which already names the outcome. Omit y.",
                code="conflicting_parameters",
            )
        outcome, initial_terms, focal_index, fixed_effects, instruments = parse_formula_parts(
            formula, x
        )
    elif y is None or x is None:
        raise PartialOutError(
            "No model is specified. Pass a formula such as 'y ~ x + z', or both y and x.",
            code="model_not_specified",
        )
    else:
        outcome, initial_terms = make_column_node(y), _build_column_terms([x])
        focal_index = 0
        fixed_effects = []
        instruments = []
    terms = [*initial_terms, *_build_column_terms(controls)]
    terms = list(dict.fromkeys(terms)) if formula is not None and controls else terms
    if moderator_names := parsed_keywords.get("moderators"):
        terms = add_moderator_terms(terms, terms[focal_index], moderator_names)
    point = None
    if "at" in parsed_keywords:
        point = build_evaluation_point(parsed_keywords["at"], parsed_keywords.get("vcov", "auto"))
        terms, focal_index = insert_basis_variable(terms, focal_index)
    fixed_effects = [*fixed_effects, *_build_column_effects(parsed_keywords.get("absorb", []))]
    instruments = list(
        dict.fromkeys([*instruments, *_build_column_terms(parsed_keywords.get("instruments", []))])
    )
    for instrument in instruments:
        _validate_instrument(instrument, outcome, terms, focal_index, fixed_effects)
    if len(terms) > MAX_TERMS:
        raise PartialOutError(
            f"The model has {len(terms):,} terms, and the limit is {MAX_TERMS:,}. "
            "Use fewer controls.",
            code="too_many_terms",
        )
    if any(term.factors == (outcome,) for term in terms):
        raise PartialOutError(
            f"{outcome.label} is the outcome, so it cannot also be x or a control. "
            "Remove it from the terms.",
            code="term_in_two_roles",
        )
    if panel_column is not None and panel_column == time_column:
        raise PartialOutError(
            f"time and panel must be different columns; both are {time_column!r}. panel "
            "identifies the units, such as firms.",
            code="conflicting_parameters",
        )
    if log_columns or categorical_columns:
        transform_calls = _build_transform_calls(
            log_columns, categorical_columns, outcome, [*terms, *instruments]
        )
        outcome = transform_calls.get(outcome, outcome)
        terms, instruments = (
            [
                Term(tuple(transform_calls.get(factor, factor) for factor in term.factors))
                for term in term_list
            ]
            for term_list in (terms, instruments)
        )
    fit_arguments = {
        key: value
        for key, value in parsed_keywords.items()
        if key not in _LIST_ARGUMENT_PARSERS or value
    }
    return ModelSpec(
        outcomes=(outcome,),
        terms=tuple(terms),
        focal_index=focal_index,
        fixed_effects=_merge_duplicate_effects(fixed_effects),
        weight_column=weight_column,
        cluster_columns=nest_clusters(parsed_keywords.get("cluster", []), strata_column),
        strata_column=strata_column,
        formula=formula,
        fit_arguments=fit_arguments,
        instruments=tuple(instruments),
        where_condition=parse_where_condition(parsed_keywords.get("where")),
        count_column=count_column,
        time_column=time_column,
        panel_column=panel_column,
        contrast=parsed_keywords.get("contrast"),
        base_term_names=tuple(parsed_keywords.get("base", ())),
        at=point,
    )


def nest_clusters(cluster_columns: list[str], strata_column: str | None) -> tuple[str, ...]:
    """Return `cluster_columns`, combined with `strata_column` unless that is None.

    Surveys often number their sampling units from 1 in each stratum. Raise `PartialOutError` if
    there are strata and two cluster columns.
    """
    if strata_column is None:
        return tuple(cluster_columns)
    if len(cluster_columns) > 1:
        raise make_parameter_error(
            "cluster",
            "one column when strata is set",
            cluster_columns,
            "Pass only the primary sampling unit, which accounts for the later stages too.",
        )
    return tuple(f"{strata_column}^{name}" for name in cluster_columns)


def _build_transform_calls(
    log_columns: list[str], categorical_columns: list[str], outcome: FormulaNode, terms: list[Term]
) -> dict[FormulaNode, FormulaNode]:
    """Return a mapping from column nodes to the `log()` or `C()` calls that replace them.

    For example, "pay" in `log_columns` maps `pay` to `log(pay)`, and "store" in
    `categorical_columns` maps `store` to `C(store)`. Raise `PartialOutError` if a name is in both
    lists, or matches no untransformed column of `terms`. A name in `log_columns` may also match
    `outcome`.
    """
    column_nodes = [factor for term in terms for factor in term.factors if factor.kind == "name"]
    call_by_node: dict[FormulaNode, FormulaNode] = {}
    for keyword, function_name, names in (
        ("log", "log", log_columns),
        ("categorical", "C", categorical_columns),
    ):
        includes_outcome = keyword == "log" and outcome.kind == "name"
        candidate_nodes = [outcome, *column_nodes] if includes_outcome else column_nodes
        for name in names:
            matching_nodes = [node for node in candidate_nodes if node.value == name]
            matching_nodes = matching_nodes or [
                node
                for node in candidate_nodes
                if normalize_name(node.value) == normalize_name(name)
            ]
            if not matching_nodes:
                allowed_roles = (
                    "the outcome, x or a control" if keyword == "log" else "x or a control"
                )
                raise PartialOutError(
                    f"{keyword} must name {allowed_roles}; got {name!r}. Add it to the model, or "
                    f"remove it from {keyword}.",
                    column=name,
                    code="unknown_term",
                )
            for node in matching_nodes:
                call = FormulaNode(
                    "call",
                    function_name,
                    (node,),
                    label=f"{function_name}({quote_column_name(node.value)})",
                )
                if call_by_node.setdefault(node, call) != call:
                    raise PartialOutError(
                        f"{name!r} is in both log and categorical. Remove it from one.",
                        column=name,
                        code="conflicting_parameters",
                    )
    return call_by_node


def _validate_instrument(
    instrument: Term,
    outcome: FormulaNode,
    terms: list[Term],
    focal_index: int,
    fixed_effects: list[FixedEffectSpec],
) -> None:
    """Raise if `instrument` is also the `outcome`, one of `terms` or one of `fixed_effects`."""
    factors, name = set(instrument.factors), instrument.label
    matching_indices = [i for i, term in enumerate(terms) if set(term.factors) == factors]
    if factors == {outcome} or focal_index in matching_indices:
        raise PartialOutError(
            f"The instrument {name} is {'x' if matching_indices else 'the outcome'} itself. An "
            "instrument is another variable, which shifts x and affects the outcome only through "
            "x.",
            code="term_in_two_roles",
        )
    if matching_indices or any(
        factors == set(map(make_column_node, effect.group_columns)) for effect in fixed_effects
    ):
        raise PartialOutError(
            f"The instrument {name} is also "
            f"{'a control' if matching_indices else 'an absorbed effect'}, so it has no residual "
            "variation with which to predict x. Remove it from one of the two roles.",
            code="term_in_two_roles",
        )


def build_residualization_spec(
    names: Iterable[str], *, controls: ColumnNames, absorb: ColumnNames, weights: Hashable | None
) -> ModelSpec:
    """Return the model that residualizes the distinct columns `names` on `controls` and `absorb`.

    `weights` names the weight column, if any.
    """
    outcomes = tuple(map(make_column_node, names))
    fixed_effects = _merge_duplicate_effects(
        _build_column_effects(parse_column_names(absorb, "absorb"))
    )
    terms = tuple(_build_column_terms(parse_column_names(controls, "controls")))
    weights = None if weights is None else parse_column_name(weights, "weights")
    return ModelSpec(outcomes, terms, None, fixed_effects, weights)


def _build_column_terms(names: list[str]) -> list[Term]:
    """Return a single-column term for each distinct column name in `names`."""
    return [Term((make_column_node(name),)) for name in dict.fromkeys(names)]


def _build_column_effects(names: list[str]) -> list[FixedEffectSpec]:
    return [FixedEffectSpec((name,), name) for name in names]


def _merge_duplicate_effects(fixed_effects: list[FixedEffectSpec]) -> tuple[FixedEffectSpec, ...]:
    """Return `fixed_effects`, with those that have the same group columns merged.

    For example, `state + state[year]` becomes `state[year]`. Raise `PartialOutError` if there are
    more than `MAX_FIXED_EFFECTS` effects and slopes before merging.
    """
    if (
        term_count := sum(1 + len(effect.varying_slopes) for effect in fixed_effects)
    ) > MAX_FIXED_EFFECTS:
        raise PartialOutError(
            f"There are {term_count:,} absorbed effects and group-specific slopes, and the limit "
            f"is {MAX_FIXED_EFFECTS:,}. Absorb a column of labels, not its dummies.",
            code="too_many_fixed_effects",
        )
    effects_by_columns: dict[frozenset[str], FixedEffectSpec] = {}
    for effect in fixed_effects:
        existing_effect = effects_by_columns.setdefault(
            key := frozenset(effect.group_columns), effect
        )
        if slopes := tuple(dict.fromkeys(existing_effect.varying_slopes + effect.varying_slopes)):
            label = (
                f"{'^'.join(effect.group_columns)}[{', '.join(slope.label for slope in slopes)}]"
            )
            effects_by_columns[key] = FixedEffectSpec(effect.group_columns, label, slopes)
    return tuple(effects_by_columns.values())
