"""The exceptions that partialout raises for invalid input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mend:
    """A suggested fix for an error that needs no change to the data. The app shows it as a button.

    Attributes:
        label: A short description of the fix.
        changes: The keyword arguments of `fit` that replace the original ones.
    """

    label: str
    changes: Mapping[str, Any]


class PartialOutError(ValueError):
    """An error that the caller can fix. The message names the cause and the fix.

    Attributes:
        code: A stable identifier of the cause, such as `"unknown_column"`. Programs and tests
            branch on it, never on the message.
        cause: The message without `advice`.
        advice: The end of the message, if it says what to type. The app collapses it.
        column: The name of the column concerned, or None.
        mends: The suggested fixes that other keywords of `fit` can apply.
        groups: Whether treating `column` as categorical would fix the error.
    """

    def __init__(
        self,
        cause: str,
        *,
        code: str = "",
        advice: str = "",
        column: str | None = None,
        mends: Sequence[Mend] = (),
        groups: bool = False,
    ) -> None:
        super().__init__(f"{cause} {advice}" if advice else cause)
        self.code, self.cause, self.advice = code, cause, advice
        self.column, self.mends, self.groups = column, tuple(mends), groups

    def _render_traceback_(self) -> list[str]:
        """Return the message alone for a notebook, where the library's frames would not help."""
        return [f"PartialOutError: {self}"]


class ParameterError(PartialOutError):
    """An error for an argument that violates its constraint, created by `validation`.

    Attributes:
        parameter: The name of the parameter.
    """

    parameter = ""
