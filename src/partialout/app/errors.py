"""The JSON form of an error, with the fixes that the page offers as buttons."""

from collections.abc import Mapping, Sequence
from typing import Any

from partialout import PartialOutError
from partialout.app.form_state import CASE_MODES
from partialout.toolkit.text import escape_control_characters

type JsonResponse = dict[str, Any]
"""The JSON body of a response to the page."""


def serialize_error(
    error: PartialOutError, applied_na: Mapping[str, Sequence[str]] = frozendict()
) -> JsonResponse:
    """Return a JSON-serializable dict of the code, cause, advice, column and fixes of `error`.

    Each fix has the `text` of its button, and either the fields of an `AppliedFix` as `fix` or an
    encoding for the column as `form`. A fix does not repeat the markers in `applied_na`, so that it
    can be undone alone.
    """

    def escape_lines(text: str) -> str:
        return "\n".join(map(escape_control_characters, text.split("\n")))

    cause, advice, column = escape_lines(error.cause), escape_lines(error.advice), error.column
    fixes: list[JsonResponse] = []
    for index, suggestion in enumerate(error.mends):
        fix: JsonResponse = {"label": f"{column}: {suggestion.label}", "column": column}
        if "decimal" in suggestion.changes:
            fix = {
                "label": f"Every column: {suggestion.label}",
                "decimal": suggestion.changes["decimal"],
            }
        elif (na := suggestion.changes.get("na")) is not None:
            markers = na[column] if isinstance(na, Mapping) else na
            fix["na"] = [text for text in markers if text not in applied_na.get(column or "", ())]
        else:
            fix["case_mode"] = CASE_MODES[index]
        fixes.append({"text": suggestion.label, "fix": fix})
    if error.code == "text_in_numeric_column" and not fixes:
        cause += " Do that in your file and open it again; your choices are kept."
    if error.groups and not fixes:
        cause, advice = f"{cause} If its values name groups, treat them as groups.", ""
        fixes = [{"text": "Treat them as groups", "form": "groups"}]
    return {"code": error.code, "cause": cause, "advice": advice, "column": column, "fixes": fixes}
