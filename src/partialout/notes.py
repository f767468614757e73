"""`Note`, a structured message about a fit. `interpretation.notes` formats it as text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, init=False)
class Note:
    """A code and its values, such as `Note("date_as_trend", term="hired")`.

    Attributes:
        code: The key of the note's template in `interpretation.notes`.
        values: The template's arguments. They are hashable, so that equal notes can be merged.
    """

    code: str
    values: frozendict[str, Any]

    def __init__(self, code: str, /, **values: Any) -> None:
        object.__setattr__(self, "code", code)
        object.__setattr__(self, "values", frozendict(values))

    def format_with(self, templates: Mapping[str, str | Callable[..., str]]) -> str:
        """Apply this code's entry in `templates`, a format string or a function, to the values."""
        template = templates[self.code]
        if isinstance(template, str):
            return template.format_map(self.values)
        return template(**self.values)
