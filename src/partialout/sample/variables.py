"""The first preparation stage: classifying the model's factors by the columns' types."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from partialout.column_names import ComputedName
from partialout.exceptions import PartialOutError
from partialout.execution.blocks import FloatArray
from partialout.formula.expressions import (
    CATEGORICAL_FUNCTIONS,
    iter_required_columns,
    match_column_equality,
    match_missing_test,
    match_text_comparison,
)
from partialout.formula.model_spec import ModelSpec, get_factor_variable
from partialout.formula.parser import FormulaNode
from partialout.formula.terms import FixedEffectSpec
from partialout.records import record
from partialout.sample.label_validation import make_non_numeric_error
from partialout.sources.base import ColumnRequest, DataSource, GroupKey

MAX_DUMMY_LEVELS = 100
"""A categorical control with more levels than this is absorbed rather than expanded."""

_IDENTIFIER_DISTINCT_SHARE = 0.9
MIN_IDENTIFIER_LEVELS = 5
_TARGET_VALUES_PER_BLOCK = 1 << 19
"""The target block size: it fits in the CPU cache, yet threads seldom wait for the GIL."""


@record()
class ModelVariables:
    """A model's factors, classified as categorical or numeric."""

    category_column_by_factor: Mapping[FormulaNode, str]
    """The column name of each categorical factor."""
    expressions: tuple[FormulaNode, ...]
    """Every numeric column or expression that the design or an effect's slope is made from."""
    request: ColumnRequest
    required_numeric_columns: tuple[str, ...]
    required_label_columns: tuple[str, ...]
    """The label columns in which a missing value drops the row. `where` and `lag()` read others."""


def get_category_column(source: DataSource, factor: FormulaNode) -> str | None:
    """Return the name of the column of a categorical `factor`, or None for any other factor."""
    variable = get_factor_variable(factor)
    if variable.kind != "name":
        return None
    if factor.is_call_to(*CATEGORICAL_FUNCTIONS) or (
        factor is variable and source.is_categorical(factor.value)
    ):
        return variable.value
    return None


def classify_variables(source: DataSource, spec: ModelSpec) -> ModelVariables:
    """Classify the factors of `spec` as categorical or numeric, and list the columns to read.

    Raise `PartialOutError` if a text or categorical column is used as a number.
    """
    category_column_by_factor, expressions = {}, []
    factors = [factor for term in (*spec.terms, *spec.instruments) for factor in term.factors]
    for factor in (*spec.outcomes, *factors):
        if (name := get_category_column(source, factor)) is not None:
            category_column_by_factor[factor] = name
        else:
            expressions.append(get_factor_variable(factor))
    expressions += [slope for effect in spec.fixed_effects for slope in effect.varying_slopes]

    cluster_keys = tuple(source.parse_group_key(name) for name in spec.cluster_columns)
    groupings = [*(effect.group_columns for effect in spec.fixed_effects), *cluster_keys]
    groupings += [
        source.parse_group_key(name)
        for name in (spec.time_column, spec.panel_column, spec.strata_column)
        if name is not None
    ]
    numeric_columns = [name for name in (spec.weight_column, spec.count_column) if name is not None]
    label_columns = [
        *category_column_by_factor.values(),
        *(name for key in groupings for name in key),
    ]
    required_columns = {*numeric_columns, *label_columns}
    for expression in (
        expressions if spec.where_condition is None else (*expressions, spec.where_condition)
    ):
        if expression is not spec.where_condition:
            required_columns.update(iter_required_columns(expression))
        for name, is_read_as_labels in _iter_column_uses(source, expression):
            (label_columns if is_read_as_labels else numeric_columns).append(name)
    for name in numeric_columns:
        if not source.has_numeric_values(name):
            raise make_non_numeric_error(source, name)
    group_keys = [
        *((name,) for name in label_columns),
        *groupings,
        *append_cluster_intersection(cluster_keys),
    ]
    return ModelVariables(
        category_column_by_factor,
        tuple(expressions),
        ColumnRequest(tuple(dict.fromkeys(numeric_columns)), tuple(dict.fromkeys(group_keys))),
        tuple(name for name in dict.fromkeys(numeric_columns) if name in required_columns),
        tuple(name for name in dict.fromkeys(label_columns) if name in required_columns),
    )


def reject_endogenous_controls(spec: ModelSpec) -> None:
    """Raise if a control such as `x:z` is computed from an instrumented x.

    Treating that control as exogenous would bias the slope.
    """
    if not spec.instruments or spec.focal_index is None:
        return
    x = spec.terms[spec.focal_index]
    for term in spec.terms:
        if term != x and _collect_column_nodes(term.factors) >= _collect_column_nodes(x.factors):
            raise PartialOutError(
                f"The control {term.label} is made from {x.label}, so it needs an instrument as "
                f"much as {x.label} does, and only one term can be instrumented. Remove it, or for "
                "several instrumented terms use pyfixest.",
                code="endogenous_control",
            )


def _collect_column_nodes(nodes: Sequence[FormulaNode]) -> set[FormulaNode]:
    """Return the column nodes within `nodes`, treating each `lag()` call as a separate column."""
    nodes = [
        node.value.expression if isinstance(node.value, ComputedName) else node for node in nodes
    ]
    column_nodes = {node for node in nodes if node.kind == "name" or node.is_call_to("lag")}
    return column_nodes.union(
        *(_collect_column_nodes(node.children) for node in nodes if node not in column_nodes)
    )


def is_label_comparison(source: DataSource, node: FormulaNode) -> bool:
    """Return whether `node` compares two non-numeric columns, as in `origin != destination`."""
    column_pair = match_column_equality(node)
    return bool(column_pair) and not any(map(source.has_numeric_values, column_pair))


def _iter_column_uses(source: DataSource, node: FormulaNode) -> Iterator[tuple[str, bool]]:
    """Yield each column name in `node`, and whether it is read as labels instead of numbers."""
    if comparison := match_text_comparison(node):
        yield comparison[0], source.get_column_kind(comparison[0]) != "date"
    elif is_label_comparison(source, node):
        yield from ((name, True) for name in match_column_equality(node))
    elif (tested_column := match_missing_test(node)) is not None:
        yield tested_column, not source.has_numeric_values(tested_column)
    elif node.kind == "name":
        yield node.value, False
    else:
        for child in node.children:
            yield from _iter_column_uses(source, child)


def append_cluster_intersection(clusters: tuple[GroupKey, ...]) -> tuple[GroupKey, ...]:
    """Return the group keys `clusters`, plus the key of their intersection if there are two."""
    if len(clusters) < 2:
        return clusters
    return (*clusters, tuple(dict.fromkeys(clusters[0] + clusters[1])))


def estimate_column_count(
    source: DataSource, spec: ModelSpec, category_column_by_factor: Mapping[FormulaNode, str]
) -> int:
    """Return the approximate number of design columns of `spec`."""
    column_count = len(spec.outcomes) + len(spec.terms) + len(spec.instruments)
    if category_column_by_factor:
        terms = (*spec.terms, *spec.instruments)
        category_columns = [
            category_column_by_factor.get(factor) for term in terms for factor in term.factors
        ]
        level_row_counts = (
            source.get_levels((name,)).row_counts for name in category_columns if name is not None
        )
        column_count += sum(map(np.count_nonzero, level_row_counts))
    return column_count


def compute_rows_per_chunk(column_count: int) -> int:
    """Return the number of rows per chunk for a design with `column_count` columns."""
    target_row_count = _TARGET_VALUES_PER_BLOCK // max(column_count, 1)
    # Avoid a multiple of the page size, which maps all columns of a block to one cache set.
    return int(min(max(target_row_count, 4096), 65_536)) // 512 * 512 - 8


def absorb_large_categories(
    spec: ModelSpec,
    category_column_by_factor: Mapping[FormulaNode, str],
    get_group_counts: Callable[[GroupKey], FloatArray],
) -> ModelSpec:
    """Return `spec` with high-cardinality categorical controls converted to fixed effects.

    A single-factor control is converted if it has more than `MAX_DUMMY_LEVELS` non-empty levels in
    `get_group_counts` and is not already absorbed. Raise `PartialOutError` if a categorical x or
    control has at least `MIN_IDENTIFIER_LEVELS` levels and nearly one level per row, since it is
    probably an identifier.
    """
    new_effects: dict[int, FixedEffectSpec] = {}
    for index, term in enumerate(spec.terms):
        name = category_column_by_factor.get(term.factors[0]) if len(term.factors) == 1 else None
        if name is None:
            continue
        group_counts = get_group_counts((name,))
        level_count, row_count = np.count_nonzero(group_counts), int(group_counts.sum())
        if (
            level_count >= MIN_IDENTIFIER_LEVELS
            and level_count > _IDENTIFIER_DISTINCT_SHARE * row_count
        ):
            role, suggested_fix = (
                ("x", "Choose another x")
                if index == spec.focal_index
                else ("The control", "Remove it")
            )
            raise PartialOutError(
                f"{role} {name!r} has {level_count:,} different values in {row_count:,} rows, so "
                "it is probably an id, and a dummy for each value would leave nothing to "
                f"estimate. {suggested_fix} or, if it holds numbers as text, convert it to "
                "numbers.",
                column=name,
                code="identifier_as_category",
            )
        is_absorbed = any(
            effect.group_columns == (name,)
            for effect in (*spec.fixed_effects, *new_effects.values())
        )
        if level_count > MAX_DUMMY_LEVELS and not is_absorbed and index != spec.focal_index:
            new_effects[index] = FixedEffectSpec((name,), term.label, is_absorbed_control=True)
    if not new_effects:
        return spec
    terms = tuple(term for index, term in enumerate(spec.terms) if index not in new_effects)
    focal_index = None if spec.focal_index is None else terms.index(spec.terms[spec.focal_index])
    return replace(
        spec,
        terms=terms,
        focal_index=focal_index,
        fixed_effects=(*spec.fixed_effects, *new_effects.values()),
    )
