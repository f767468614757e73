"""The state of the page's form, as the page sends it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from partialout.toolkit.columns import DATE_PART_FUNCTIONS

type ColumnEncoding = Literal["number", "log", "groups", "codes", "bands"]
"""How a column enters the model. "codes" means groups that the page inferred, unconfirmed."""
CASE_MODES = ("lower", "exact")
"""The treatments of labels such as "North" and "north", in the order of the error's `mends`."""
DATE_TERMS = (*DATE_PART_FUNCTIONS, "trend", "each")
"""The ways to control for a date: by its parts, by a linear trend, or by a group for each date."""


@dataclass(frozen=True)
class ColumnFilter:
    """A row filter that compares `column` with `value` by the operator `sign`."""

    column: str
    sign: str
    value: str | float


@dataclass(frozen=True)
class AppliedFix:
    """A fix that the user applied, and can undo alone. `label` describes it on the page.

    It sets one of `na`, `case_mode` and `excluded` for `column`, or `decimal` for the whole file.
    """

    label: str
    column: str | None = None
    na: Sequence[str] = ()
    case_mode: str | None = None
    decimal: str | None = None
    excluded: str | int | None = None
    """The level of `column` whose rows are left out, or else the number of one row of the file."""


@dataclass(frozen=True)
class FormState:
    """The values of the page's form fields, which the page sends with each computation request.

    `file` is a key of the server's `FileStore`, not a path. Fields that select columns hold plain
    column names, not formula syntax. `split` and a filter may also name a date part, `month(day)`.
    """

    file: str
    sheet: str | None = None
    encoding: str | None = None
    summary_rows: str | None = None
    fixes: Sequence[AppliedFix] = ()
    y: str | None = None
    other_outcomes: Sequence[str] = ()
    x: str | None = None
    controls: Sequence[str] = ()
    """The ticked columns. One that is also an outcome or x is not used."""
    forms: Mapping[str, ColumnEncoding] = field(default_factory=dict)
    """The encoding of each column for which the user overrode the preview's inference."""
    breaks: Mapping[str, str] = field(default_factory=dict)
    """The typed breaks of each column that is cut into bands. Blank means its quartiles."""
    date_terms: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The `DATE_TERMS` of each date control for which the user overrode the default."""
    contrast: Sequence[str] | None = None
    filters: Sequence[ColumnFilter] = ()
    weights: str | None = None
    cluster: str | None = None
    split: str | None = None
    moderator: str | None = None
    title: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """The display name of each column. Only those of the outcomes and `x` apply, unless blank."""
    width: float | None = None
    """The width of the element that shows the plot, in CSS pixels."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> FormState:
        """Create a form state from the JSON `fields`, raising TypeError if they are invalid."""
        filters = [ColumnFilter(**column_filter) for column_filter in fields.get("filters", ())]
        fixes = [AppliedFix(**fix) for fix in fields.get("fixes", ())]
        form = cls(**{**fields, "filters": filters, "fixes": fixes})
        text_values = [
            form.file, form.sheet, form.encoding, form.summary_rows, form.y, form.x, form.weights,
            form.cluster, form.split, form.moderator, form.title, *(form.contrast or ()),
            *dict(form.forms).values(), *dict(form.labels).values(), *dict(form.breaks).values(),
            *(text for fix in fixes for text in (fix.label, fix.column, fix.decimal, *fix.na)),
        ]  # fmt: skip
        column_names = [*form.controls, *form.other_outcomes, *(item.column for item in filters)]
        if not (
            all(isinstance(text, str | None) for text in text_values)
            and all(isinstance(name, str) for name in column_names)
            and all(isinstance(column_filter.value, str | int | float) for column_filter in filters)
            and all(fix.case_mode in (None, *CASE_MODES) for fix in fixes)
            and all(isinstance(fix.excluded, str | int | None) for fix in fixes)
            and all({*terms} <= {*DATE_TERMS} for terms in dict(form.date_terms).values())
            and (form.width is None or 100 <= form.width <= 4000)
        ):
            raise TypeError("A form field has an invalid type or value.")
        return form

    @property
    def outcomes(self) -> list[str]:
        """The distinct outcome columns, `y` first. One of `other_outcomes` that is x is omitted."""
        other_names = (name for name in self.other_outcomes if name != self.x)
        return [name for name in dict.fromkeys([self.y, *other_names]) if name is not None]

    @property
    def used_controls(self) -> list[str]:
        """The `controls` that are neither an outcome nor x."""
        return [name for name in self.controls if name not in (*self.outcomes, self.x)]

    @property
    def na(self) -> dict[str, list[str]]:
        """The missing-value markers that the fixes add, by column."""
        markers_by_column: dict[str, list[str]] = {}
        for fix in self.fixes:
            if fix.na and fix.column is not None:
                markers_by_column.setdefault(fix.column, []).extend(fix.na)
        return markers_by_column

    @property
    def file_keywords(self) -> dict[str, Any]:
        """The non-empty file keywords of `preview` and `fit`."""
        keywords = {
            "na": self.na,
            "decimal": next((fix.decimal for fix in self.fixes if fix.decimal), None),
            "encoding": self.encoding,
            "summary_rows": self.summary_rows,
            "sheet": self.sheet,
        }
        return {name: value for name, value in keywords.items() if value}

    def format_column_term(self, column: str) -> str:
        """Return `column`, wrapped in `lower()` or `exact()` if a fix gives it a case mode."""
        for fix in self.fixes:
            if fix.case_mode and fix.column == column:
                return f"{fix.case_mode}({column})"
        return column
