"""The description of a fit's row filter, for its sentences, tables and charts."""

from dataclasses import replace

from partialout.estimation.fitted_model import FittedModel
from partialout.formula.parser import FormulaNode
from partialout.interpretation.labels import format_display_name, unwrap_expression
from partialout.rendering.documents import Document, NoteBlock
from partialout.text_formatting import format_row_numbers, join_sentences, lowercase_first_letter
lazy from partialout.rendering.charts import Chart, Scene

_CONFIDENTIAL_SUBSET = "a subset of the rows"


def format_subset(fit: FittedModel) -> str:
    """Return the rows of `fit` as a phrase, such as "the rows where Department is Sales".

    The phrase covers `where` and the group of a `by` fit, and is "" if there is neither. If the
    filter is confidential, the phrase names neither its columns nor its values.
    """
    where_condition = fit.sample.spec.where_condition
    if where_condition is None and not fit.settings.group_conditions:
        return ""
    if fit.settings.is_filter_confidential:
        return _CONFIDENTIAL_SUBSET
    conditions = list(fit.settings.group_conditions)
    where_condition, excluded_rows = _split_excluded_rows(where_condition)
    if where_condition is not None:
        text = _format_condition(fit, unwrap_expression(where_condition))
        conditions.insert(0, f"({text})" if conditions and where_condition.kind == "|" else text)
    exclusion = f" other than {format_row_numbers(excluded_rows, '')}" if excluded_rows else ""
    return f"the rows{exclusion}{' where ' * bool(conditions)}{' and '.join(conditions)}"


def _split_excluded_rows(condition: FormulaNode | None) -> tuple[FormulaNode | None, list[int]]:
    """Return `condition` without its conjuncts such as `row_number() != 20`, and their numbers."""
    match condition:
        case FormulaNode(kind="&", children=children):
            splits = [_split_excluded_rows(child) for child in children]
            if rows := [row for _, child_rows in splits for row in child_rows]:
                operands = tuple(operand for operand, _ in splits if operand is not None)
                if len(operands) > 1:
                    return FormulaNode("&", children=operands), rows
                return next(iter(operands), None), rows
        case FormulaNode(kind="!=", children=(call, FormulaNode(kind="number", value=number))):
            if call.is_call_to("row_number") and number.isdecimal():
                return None, [int(number)]
    return condition, []


def _format_condition(fit: FittedModel, condition: FormulaNode) -> str:
    """Return `condition` in words. Alternative values of one column give "site is A or B"."""
    alternatives = _list_alternatives(condition)
    texts = [format_display_name(fit, alternative) for alternative in alternatives]
    if all(node.kind == "==" for node in alternatives):
        prefix = f"{format_display_name(fit, alternatives[0].children[0])} is "
        if all(text.startswith(prefix) for text in texts):
            return prefix + " or ".join(text.removeprefix(prefix) for text in texts)
    return format_display_name(fit, condition)


def _list_alternatives(condition: FormulaNode) -> list[FormulaNode]:
    """Return the operands of the chain of `|` in `condition`, or else `[condition]`."""
    if condition.kind != "|":
        return [condition]
    return [node for child in condition.children for node in _list_alternatives(child)]


def add_subset_to_sentence(subset: str, sentence: str) -> str:
    """Return `sentence` opened by "Among `subset`", or unchanged if `subset` is empty.

    The first letter of `sentence` is lowercased, so its first word must not be a user's name.
    """
    return f"Among {subset}, {lowercase_first_letter(sentence)}" if subset else sentence


def format_subset_note(subset: str) -> str:
    """Return the sentence that only `subset` is used, or "" if `subset` is empty."""
    return subset and f"Based only on {subset}."


def add_subset_to_document(subset: str, document: Document) -> Document:
    """Return `document` with `subset` in the note of its primary table, which is exported alone.

    A document without a table ends with that note instead.
    """
    if not (note := format_subset_note(subset)):
        return document
    if not document.tables:
        return replace(document, blocks=[*document.blocks, NoteBlock(note)])
    table = document.tables[0]
    noted_table = replace(table, note=join_sentences(note, table.note))
    return replace(
        document, blocks=[noted_table if block is table else block for block in document.blocks]
    )


def add_subset_to_chart[Plot: Chart | Scene](subset: str, chart: Plot) -> Plot:
    """Return `chart` with `subset` in its title, and at the start of its caption.

    A page shows only the caption, and a figure may have either one overridden. A chart that
    already names `subset` is returned unchanged.
    """
    note = format_subset_note(subset)
    if not note or chart.caption.startswith(note):
        return chart
    return replace(
        chart,
        title=f"{chart.title} (among {subset})" if chart.title else f"Among {subset}",
        caption=chart.caption and join_sentences(note, chart.caption),
    )
