"""Transfer of the user's choices to another sheet or file."""

from collections.abc import Mapping
from dataclasses import replace

from partialout import Preview
from partialout.app.form_state import ColumnFilter, FormState
from partialout.toolkit.columns import DATE_PART_FUNCTIONS


def transfer_choices(
    source: FormState, target: FormState, preview: Preview
) -> tuple[FormState, list[str]]:
    """Return `target` with the choices of `source` that apply to its table `preview`.

    Also return the names of the columns whose choices do not apply. Another sheet keeps the title
    and the fixes, except excluded rows, whose numbers belong to one sheet. Another file keeps
    neither, and takes no choice unless the outcome and x both apply.
    """
    kinds: dict[str, str] = {column.name: column.kind for column in preview.columns}
    numeric_names = {column.name for column in preview.columns if column.numeric}
    outcome_names = numeric_names | {col.name for col in preview.columns if col.distinct == 2}
    date_names = {name for name, kind in kinds.items() if kind == "date"}
    group_names = {f"{part}({name})" for name in date_names for part in DATE_PART_FUNCTIONS}
    group_names |= {name for name, kind in kinds.items() if kind in ("groups", "text")}
    all_names = kinds.keys() | group_names
    dropped_names: dict[str, None] = {}

    def keep_name(name: str | None, eligible_names: set[str] = all_names) -> str | None:
        if name is None or name in eligible_names:
            return name
        dropped_names[name] = None
        return None

    def can_keep_filter(row_filter: ColumnFilter) -> bool:
        text_names = group_names if row_filter.sign in ("==", "!=") else date_names
        eligible_names = text_names if isinstance(row_filter.value, str) else numeric_names
        return keep_name(row_filter.column, eligible_names) is not None

    def select_entries[Value](entries: Mapping[str, Value], names: set[str]) -> dict[str, Value]:
        return {name: value for name, value in entries.items() if name in names}

    is_same_file = source.file == target.file
    is_same_sheet = is_same_file and source.sheet == target.sheet
    y, x = keep_name(source.y, outcome_names), keep_name(source.x)
    if not is_same_file and None in (y, x):
        return target, []
    form_state = replace(
        target,
        y=y,
        other_outcomes=[name for name in source.other_outcomes if keep_name(name, outcome_names)],
        x=x,
        controls=list(filter(keep_name, source.used_controls)),
        forms={
            name: form
            for name, form in source.forms.items()
            if name in (numeric_names if form in ("log", "bands") else all_names)
        },
        breaks=select_entries(source.breaks, numeric_names),
        date_terms=select_entries(source.date_terms, date_names),
        contrast=source.contrast if x else None,
        filters=list(filter(can_keep_filter, source.filters)),
        weights=keep_name(source.weights, numeric_names),
        cluster=keep_name(source.cluster),
        split=keep_name(source.split),
        moderator=keep_name(source.moderator),
        labels=select_entries(source.labels, all_names),
        title=source.title if is_same_file else None,
        fixes=[
            fix
            for fix in source.fixes
            if is_same_file
            and (fix.column is None or fix.column in all_names)
            and (is_same_sheet or fix.excluded is None)
        ],
    )
    return form_state, list(dropped_names)
