"""Display names of terms, columns and axes, with variable labels and no formula syntax."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from math import e

import numpy as np

from partialout.column_names import DATE_PART_FUNCTIONS
from partialout.covariance import CovarianceEstimator
from partialout.estimation.covariates import Covariate
from partialout.estimation.fitted_model import FittedModel
from partialout.estimation.focal_term import find_column_term, is_x_categorical
from partialout.estimation.panel_weights import PanelWeights
from partialout.estimation.recentering import get_recentering
from partialout.estimation.solution import ModelSolution
from partialout.formula.computed_columns import get_period_interaction
from partialout.formula.expressions import BASIS_FUNCTIONS, CATEGORICAL_FUNCTIONS, is_condition
from partialout.formula.parser import COMPARISON_OPERATORS, FormulaNode, make_column_node
from partialout.interpretation.user_labels import (
    apply_column_labels,
    apply_level_labels,
    find_column_label,
    get_user_labels,
    strip_label_function,
)
from partialout.rendering.numbers import append_unit, format_percent
from partialout.sample import AbsorbedEffect, DesignTerm
from partialout.text_formatting import format_list

type ModelComponent = DesignTerm | Covariate | AbsorbedEffect | FormulaNode | str | int
"""Any part of a model. A str names a data column, and an int is a design column's index."""

CURRENCY_PATTERN = r"(?:[A-Z]{1,2})?[$£€¥₹₩₪₦₱฿₺₽]"
PERCENT_UNITS = ("%", "percent", "per cent")
LOG_BASES = frozendict(log=e, log2=2, log10=10, log1p=e)
"""The base of each logarithm function of the formula language."""

_MAX_LABEL_LENGTH = 60
_MAX_COMPARED_NAMES = 30
_SENTENCE_CASE_PATTERN = re.compile(r"[A-Z][a-z]+( [a-z]|, )")
_CAPITALIZED_WORD_PATTERN = re.compile(r"[A-Z][a-z]{2,}$")
# Only known units are extracted from brackets, because "pay (net)" has no unit.
_UNIT_SUFFIX_PATTERN = re.compile(
    rf"(.*\S)\s*[(\[](?:in )?({CURRENCY_PATTERN}[^()]{{0,12}}"
    r"|%|USD|EUR|GBP|CHF|JPY|[mck]?m|[mk]?g|°[CF]"
    r"|kWh|mmHg|lbs?|min|(?:year|month|week|day|hour|minute|second|point|mile|dollar|euro)s)[)\]]"
)
_SUPERSCRIPTS = frozendict({"2": "²", "3": "³", "4": "⁴"})
_COMPARISON_TEXT = ("is", "is not", "is below", "is at most", "is above", "is at least")
_COMPARISON_TEXT_WITHOUT_VERB = ("=", "other than", "below", "at most", "above", "at least")
_OPERATOR_TEXT = frozendict(
    {"*": "×", "%": "modulo", "&": "and", "|": "or", "^": "to the power"}
    | dict(zip(COMPARISON_OPERATORS, _COMPARISON_TEXT, strict=True))
)
_OPERATOR_TEXT_WITHOUT_VERB = _OPERATOR_TEXT | dict(
    zip(COMPARISON_OPERATORS, _COMPARISON_TEXT_WITHOUT_VERB, strict=True)
)
_FUNCTION_TEMPLATES = frozendict(
    {
        "log": "log {}",
        "log2": "log₂ {}",
        "log10": "log₁₀ {}",
        "log1p": "log (1 + {})",
        "sqrt": "square root of {}",
        "square": "{}²",
        "abs": "absolute {}",
        "scale": "standardized {}",
    }
)


def format_display_name(fit: ModelSolution, component: ModelComponent) -> str:
    """Return the mid-sentence name of `component`, without its unit: "log pay", "age²"."""
    name = _format_component(fit, component)
    recentering = fit.sample.block_builder.design.recentering
    is_recentered = recentering and any(
        term.term == component for term in recentering.gradient.terms
    )
    return f"{name} (recentred)" if is_recentered else name


def _format_component(fit: ModelSolution, component: ModelComponent) -> str:
    """Return the result of `format_display_name`, without the mark of a recentered term."""
    match component:
        case str():
            return _format_column_name(fit, component)
        case DesignTerm(column_name=str(column)):  # Fast path for a plain column.
            return _format_column_name(fit, column)
        case DesignTerm(label=label) if label in get_user_labels(fit.sample):
            return get_user_labels(fit.sample)[label]
        case FormulaNode():
            return _format_expression(fit, component)
        case DesignTerm():
            return " × ".join(
                _format_operand(fit, factor, len(component.term.factors) > 1)
                for factor in component.term.factors
            )
        case AbsorbedEffect(effect=effect):
            groups_text = " × ".join(
                _format_column_name(fit, name) for name in effect.group_columns
            )
            slopes_text = format_list(
                _format_expression(fit, slope) for slope in effect.varying_slopes
            )
            return f"{groups_text} (with slopes on {slopes_text})" if slopes_text else groups_text
        case Covariate():
            if len(component.terms) > 1 and component.label in component.source_columns:
                return _format_column_name(fit, component.label)
            subcomponents: list[ModelComponent] = [*component.terms, *component.fixed_effects]
            return format_list(
                format_display_name(fit, subcomponent) for subcomponent in subcomponents
            )
    term = find_column_term(fit, component)
    name = format_display_name(fit, term)
    if term.levels:
        [level_name] = format_level_names(fit, term, [term.levels[component - term.columns.stop]])
        return f"{name}: {level_name}"
    if term.kind == "basis":
        return f"{name}, term {component - term.columns.start + 1}"
    encodings = fit.sample.block_builder.design.get_encodings(term)
    positions = np.unravel_index(
        component - term.columns.start, [len(encoding.column_names) for encoding in encodings] or 1
    )
    interaction_levels = [
        format_level_names(
            fit, encoding.level_codes[0][0], [encoding.levels[index - len(encoding.column_names)]]
        )[0]
        if encoding.level_codes
        else str(index + 1)
        for encoding, index in zip(encodings, map(int, positions), strict=False)
        if encoding.kind in ("category", "basis")
    ]
    return f"{name}: {', '.join(interaction_levels)}" if interaction_levels else name


def format_level_names(
    fit: ModelSolution, column: str | DesignTerm, levels: Sequence[str]
) -> list[str]:
    """Return the display name of each of `levels`, which are as the data of `column` has them.

    `column` may be a term, or a combination such as "a^b" with levels such as "Ohio, 1999".
    """
    if isinstance(column, DesignTerm):
        if not (column.levels or column.column_name):  # A condition or another expression.
            return apply_level_labels(fit.sample, column.label, levels)
        column = min(column.source_columns)
    columns = fit.sample.source.parse_group_key(column)
    if len(columns) == 1:
        return apply_level_labels(fit.sample, columns[0], levels)
    return [
        ", ".join(
            apply_level_labels(fit.sample, name, [part])[0]
            for name, part in zip(columns, parts, strict=True)
        )
        if len(parts := level.split(", ")) == len(columns)
        else level
        for level in levels
    ]


def format_grouping_name(fit: ModelSolution, column: str) -> str:
    """Return the display name of `column`, or of a combination: "firm × year" for "firm^year"."""
    return " × ".join(
        _format_column_name(fit, name) for name in fit.sample.source.parse_group_key(column)
    )


def without_labels(fit: FittedModel) -> FittedModel:
    """Return `fit` without its `labels`, for the names in a machine-readable table."""
    spec = fit.sample.spec
    arguments = {name: value for name, value in spec.fit_arguments.items() if name != "labels"}
    return replace(fit, sample=replace(fit.sample, spec=replace(spec, fit_arguments=arguments)))


def format_covariance_label(fit: FittedModel, estimator: CovarianceEstimator | None = None) -> str:
    """Return the `label` of `estimator`, by default that of `fit`, with its columns' labels."""
    estimator = estimator or fit.covariance_estimator
    structure, design = estimator.structure, estimator.structure.survey_design

    rename = partial(apply_column_labels, fit.sample)
    renamed_structure = replace(
        structure,
        cluster_variables=tuple(
            replace(variable, name=rename(variable.name))
            for variable in structure.cluster_variables
        ),
        time_column=structure.time_column and rename(structure.time_column),
        panel_column=structure.panel_column and rename(structure.panel_column),
        survey_design=design and replace(design, strata_column=rename(design.strata_column)),
    )
    return replace(estimator, structure=renamed_structure).label


def format_condition_without_verb(fit: ModelSolution, condition: FormulaNode) -> str:
    """Return `condition` as text that can follow "with": "age above 50", "firm = b"."""
    return _format_expression(fit, condition, _OPERATOR_TEXT_WITHOUT_VERB)


def _format_column_name(fit: ModelSolution, column: str) -> str:
    """Return the mid-sentence name of the data column `column`, without its unit."""
    label = get_label_and_unit(fit, column)[0]
    return label if find_column_label(fit.sample, column) else _to_sentence_case(fit, label)


def format_axis_label(fit: ModelSolution, component: ModelComponent) -> str:
    """Return the axis label of `component`, with its unit if known: "Hourly pay ($)", "log pay"."""
    if isinstance(component, int) and len((term := find_column_term(fit, component)).columns) == 1:
        component = component if term.levels and term is not fit.y_term else term
    user_labels = get_user_labels(fit.sample)
    if (
        isinstance(component, DesignTerm)
        and not component.column_name
        and component.label in user_labels
    ):
        return user_labels[component.label]
    if component is fit.y_term and fit.y_term.levels:
        return format_display_name(fit, fit.y_index)
    node = component if isinstance(component, FormulaNode) else None
    if isinstance(component, DesignTerm) and len(component.term.factors) == 1:
        node = component.term.factors[0]
    column = (
        unwrap_expression(node).value
        if node and unwrap_expression(node).kind == "name"
        else component
    )
    label, unit = (
        get_label_and_unit(fit, column)
        if isinstance(column, str)
        else (format_display_name(fit, component), None)
    )
    # The unit given for a log term applies to the logarithm's argument.
    if isinstance(fit, FittedModel) and not (
        node and unwrap_expression(node).is_call_to(*LOG_BASES)
    ):
        for term, explicit_unit in ((fit.x_term, fit.x_unit), (fit.y_term, fit.y_unit)):
            first_factor = unwrap_expression(term.term.factors[0])
            if component is term or (
                first_factor.is_call_to(*LOG_BASES)
                and node == first_factor.children[0]
                and explicit_unit not in PERCENT_UNITS
            ):
                unit = explicit_unit or unit
    return append_unit(label, unit)


def format_slope_title(fit: ModelSolution) -> str:
    """Return a title for the slope of `fit`, such as "Slope of hourly pay on age"."""
    recentering = get_recentering(fit)
    noun = "Average slope" if recentering and not recentering.point.fixed_values else "Slope"
    y_name, x_name = (format_display_name(fit, term) for term in (fit.y_term, fit.x_term))
    return f"{noun} of {y_name} on {x_name}"


def get_slope_noun(fit: ModelSolution) -> str:
    """Return "gap" if the x of `fit` is categorical, and otherwise "slope"."""
    return "gap" if is_x_categorical(fit) else "slope"


def format_vcov_name(name: str) -> str:
    """Return the display name of the covariance estimator `name`: "classical" for "iid"."""
    return "classical" if name == "iid" else name


def format_instrument_names(fit: ModelSolution) -> str:
    """Return the display names of the instruments of `fit` as a phrase, such as "a, b and c".

    More than three instruments are abbreviated, as in "a, b and 4 more".
    """
    return format_list((format_display_name(fit, term) for term in fit.instruments), 3)


def capitalize_label(text: str) -> str:
    """Return `text` with its first letter capitalized, if its first word is a lowercase word.

    `text` is unchanged if that word is a single letter, or contains an uppercase letter or a
    non-letter, as `pH` and `log_pay` do.
    """
    first_word = text.split(" ", 1)[0]
    return (
        text[:1].upper() + text[1:]
        if first_word.isalpha() and first_word.islower() and first_word[1:]
        else text
    )


def get_level_names(fit: ModelSolution) -> list[str]:
    """Return the data's level names of the categorical or 0/1 x of `fit`, the reference first."""
    if fit.x_term.levels:
        return list(fit.x_term.levels)
    if get_term_condition(fit.x_term) is not None:
        return ["no", "yes"]
    return ["False", "True"] if fit.x_term.kind == "boolean" else ["0", "1"]


def format_x_levels(fit: ModelSolution) -> list[str]:
    """Return the display name of each level in `get_level_names`."""
    return format_level_names(fit, fit.x_term, get_level_names(fit))


def get_contrast_names(fit: ModelSolution) -> tuple[str, str]:
    """Return the display names of the contrasted and the reference level of a categorical x."""
    level, reference = format_level_names(
        fit, fit.x_term, fit.contrast or get_level_names(fit)[::-1]
    )
    return level, reference


def list_retained_covariates(fit: ModelSolution) -> list[Covariate]:
    """Return the absorbed effects of `fit`, and its controls that have a non-redundant column."""
    return [
        covariate
        for covariate in fit.covariates
        if covariate.fixed_effects or fit.has_kept_column(covariate.columns)
    ]


def format_covariate_list(fit: ModelSolution, covariates: Iterable[Covariate] | None = None) -> str:
    """Return `covariates` as a phrase such as "age and firm effects", or "" if there are none.

    The default is every covariate of `fit` that is not redundant.
    """
    control_names: list[str] = []
    effect_names: list[str] = []
    for covariate in list_retained_covariates(fit) if covariates is None else covariates:
        is_fixed_effect = (
            covariate.fixed_effects and not covariate.fixed_effects[0].effect.is_absorbed_control
        )
        (effect_names if is_fixed_effect else control_names).append(
            format_display_name(fit, covariate)
        )
    if not effect_names:
        return format_list(control_names, max_items=4)
    effects_phrase = f"{format_list(effect_names, max_items=3)} effects"
    if control_names and len(control_names) + len(effect_names) > 2:
        return f"{format_list(control_names, max_items=3)}, plus {effects_phrase}"
    return format_list([*control_names, effects_phrase])


def format_baseline_label(fit: FittedModel) -> str:
    """Return the label of the raw slope: "Raw" or, with `base`, "Given exper and tenure"."""
    return (
        f"Given {format_covariate_list(fit, fit.base_covariates)}" if fit.base_covariates else "Raw"
    )


def get_label_and_unit(fit: ModelSolution, column: str) -> tuple[str, str | None]:
    """Return the label of `column` and its unit or None: ("Pay", "$") for "Pay ($)".

    The label is the entry in the fit's `labels`, if there is one, and else `get_stored_label`. The
    unit of the stored label, or else the currency of the file's cells, applies unless the entry
    has its own.
    """
    source = fit.sample.source
    label, unit = _split_unit(get_stored_label(fit, column))
    unit = unit or source.get_currency(column)
    if user_label := find_column_label(fit.sample, column):
        label, user_unit = _split_unit(user_label)
        return label, user_unit or unit
    if (computed_column := source.computed_columns.get(column)) and computed_column.banded_variable:
        return f"{_format_operand(fit, computed_column.banded_variable, True)} band", None
    if interaction := get_period_interaction(make_column_node(column)):
        factors = interaction.period, interaction.treated
        return " × ".join(_format_operand(fit, factor, True) for factor in factors), None
    derivation = source.parse_derived_column(column)
    if derivation and (user_label := find_column_label(fit.sample, derivation[1])):
        return f"{derivation[0]} of {user_label}", None
    if derivation and derivation[0] in DATE_PART_FUNCTIONS:
        return f"{derivation[0]} of {_format_column_name(fit, derivation[1])}", None
    return label, unit


def get_stored_label(fit: ModelSolution, column: str) -> str:
    """Return the name that the data gives `column`, ignoring `lower()`, `exact()` and `labels`.

    It is the file's variable label, without a prefix "=1 if", if that label is short and unique.
    Otherwise it is the column name.
    """
    source, column = fit.sample.source, strip_label_function(fit.sample, column)
    label, other_columns = source.get_variable_label(column), source.column_uses.keys() - {column}
    if not 0 < len(label) <= _MAX_LABEL_LENGTH or label in map(
        source.get_variable_label, other_columns
    ):
        label = column
    elif indicator_match := re.fullmatch(r"=? ?1 if (.+)", label):
        label = indicator_match[1]
    return label


def _split_unit(label: str) -> tuple[str, str | None]:
    """Split a `label` such as "Pay ($)" into the name and the unit, which may be None."""
    unit_match = _UNIT_SUFFIX_PATTERN.fullmatch(label)
    return (unit_match[1], unit_match[2]) if unit_match else (label, None)


def unwrap_expression(node: FormulaNode) -> FormulaNode:
    """Return `node` without the outer calls that display names omit: I(), C() and center()."""
    return (
        unwrap_expression(node.children[0])
        if node.is_call_to("I", "center", *CATEGORICAL_FUNCTIONS)
        else node
    )


def get_term_condition(term: DesignTerm) -> FormulaNode | None:
    """Return the Boolean expression of a `term` such as `I(age > 65)`, or None for other terms."""
    node = unwrap_expression(term.term.factors[0])
    return node if len(term.term.factors) == 1 and is_condition(node) else None


def _to_sentence_case(fit: ModelSolution, label: str) -> str:
    """Return `label` as it is written mid-sentence: "Hourly pay" becomes "hourly pay".

    The first letter is lowercased only if some label of the model is a phrase in sentence case,
    like "Hourly pay", none is in title case, like "Job Title", and the result is not another
    column's label.
    """
    if not (_SENTENCE_CASE_PATTERN.match(label) or _CAPITALIZED_WORD_PATTERN.match(label)):
        return label
    column_labels = [
        _split_unit(get_stored_label(fit, name))[0]
        for name in islice(fit.sample.spec.column_uses, _MAX_COMPARED_NAMES)
    ]
    multiword_labels = [name for name in column_labels if re.match("[A-Z][a-z]+,? [A-Za-z]", name)]
    uses_sentence_case = multiword_labels and all(
        map(_SENTENCE_CASE_PATTERN.match, multiword_labels)
    )
    lowercase_label = label[0].lower() + label[1:]
    return lowercase_label if uses_sentence_case and lowercase_label not in column_labels else label


def _format_expression(
    fit: ModelSolution,
    node: FormulaNode,
    text_by_operator: Mapping[str, str] = _OPERATOR_TEXT,
) -> str:
    """Return the expression `node` as text, with the words of `text_by_operator`."""
    if node.children and (label := get_user_labels(fit.sample).get(node.label)):
        return label
    node = unwrap_expression(node)
    if node.kind == "name":
        return _format_column_name(fit, node.value)
    if node.kind in ("number", "text"):
        return node.value if node.kind == "text" else node.label
    if node.is_call_to("row_number"):
        return "row number"
    if node.is_call_to(*BASIS_FUNCTIONS):
        return _format_expression(fit, node.children[0], text_by_operator)
    is_negated = (
        node.kind == "==" and is_condition(node.children[0]) and node.children[1].label == "0"
    )
    tested_node = node.children[0] if is_negated else node
    if tested_node.is_call_to("is_missing"):
        verb = "is " if text_by_operator is _OPERATOR_TEXT else ""
        name = _format_operand(fit, tested_node.children[0], True, text_by_operator)
        return f"{name} {verb}{'not ' * is_negated}missing"
    if is_negated:
        return f"not {_format_operand(fit, tested_node, True, text_by_operator)}"
    has_low_precedence = node.kind in (*COMPARISON_OPERATORS, "&", "|", "sum")
    operand_texts = [
        _format_operand(
            fit,
            part,
            not has_low_precedence
            or part.kind == node.kind == "sum"
            or (part.kind in ("&", "|") and part.kind != node.kind)
            or (part.kind in COMPARISON_OPERATORS and node.kind not in ("&", "|")),
            text_by_operator,
        )
        for part in node.children
    ]
    if node.kind in ("==", "!="):
        column, literal = sorted(node.children, key=lambda child: child.kind != "name")
        if column.kind == "name" and literal.kind in ("text", "number"):
            index = node.children.index(literal)
            [operand_texts[index]] = format_level_names(fit, column.value, [operand_texts[index]])
    if node.kind == "sum":
        signed_text = " ".join(
            f"{sign} {part}" for sign, part in zip(node.value, operand_texts, strict=True)
        )
        return signed_text.removeprefix("+ ") if node.value[0] == "+" else f"-{signed_text[2:]}"
    if node.kind == "^" and operand_texts[1] in _SUPERSCRIPTS:
        return operand_texts[0] + _SUPERSCRIPTS[operand_texts[1]]
    if node.kind != "call":
        return f" {text_by_operator.get(node.kind, node.kind)} ".join(operand_texts)
    if node.is_call_to("lag"):
        lag_period_count = float(operand_texts[1]) if operand_texts[1:] else 1.0
        period_text = f"{abs(lag_period_count):g} period{'' if abs(lag_period_count) == 1 else 's'}"
        return f"{operand_texts[0]} {period_text} {'earlier' if lag_period_count > 0 else 'later'}"
    return _FUNCTION_TEMPLATES.get(node.value, f"{node.value} of {{}}").format(
        format_list(operand_texts)
    )


def _format_operand(
    fit: ModelSolution,
    node: FormulaNode,
    parenthesize: bool,
    text_by_operator: Mapping[str, str] = _OPERATOR_TEXT,
) -> str:
    """Return the operand `node` as text, with the words of `text_by_operator`.

    If `parenthesize` is true, the text is enclosed in parentheses when `node` is an operator with
    several operands, other than a power.
    """
    text = _format_expression(fit, node, text_by_operator)
    unwrapped_node = unwrap_expression(node)
    is_compound = (
        unwrapped_node.kind not in ("name", "number", "text", "call", "^")
        and len(unwrapped_node.children) > 1
    )
    return f"({text})" if parenthesize and is_compound else text


def format_panel_rows(fit: ModelSolution, panel: PanelWeights) -> list[str]:
    """Return a label for each row of `panel.weights`.

    A label is a unit's name, a treatment start period, or the share of observations that are
    treated, such as "25%" or "20–30%".
    """
    column = panel.period_column if panel.pooling_rule else panel.unit_column
    return [
        format_level_names(fit, column, [row_label])[0]
        if isinstance(row_label, str)
        else _format_share_range(*row_label)
        for row_label in panel.row_labels
    ]


def _format_share_range(low: float, high: float) -> str:
    """Return the shares from `low` to `high` as "20–30%", or as "25%" if they are equal."""
    return format_percent(low, 2) if low == high else f"{100 * low:.0f}–{100 * high:.0f}%"
