"""`FileOptions`, the keywords that say how a data file is read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from partialout.records import record
from partialout.validation import make_parameter_error, validate_choice

type NAArgument = Sequence[str] | Mapping[str, Sequence[str]] | None
"""The markers that replace the default list, or the markers to add to it, by column name."""
ALL_COLUMNS = "*"
"""The key of `na` whose markers replace the default list."""


class AdditionalMarkers(tuple[str, ...]):
    """The missing-value markers of one column, which extend the default list."""

    __slots__ = ()


@record()
class FileOptions:
    """The file keywords of the public functions. Each field has its keyword's name and default."""

    na: NAArgument = None
    sheet: str | int | None = None
    encoding: str | None = None
    decimal: str | None = None
    summary_rows: str = "auto"
    selected_cells: tuple[tuple[str, str | float], ...] | None = None
    """Not a keyword: the pairs of a column and a value that `where` asks for, even in a total."""

    def __post_init__(self) -> None:
        """Validate the fields, and convert the markers in `na` to lists of strings."""
        if isinstance(self.na, Mapping):
            markers_by_name = {str(name): _list_markers(texts) for name, texts in self.na.items()}
            object.__setattr__(self, "na", markers_by_name)
        elif self.na is not None:
            object.__setattr__(self, "na", _list_markers(self.na))
        validate_choice("summary_rows", self.summary_rows, ("auto", "keep"))
        if self.decimal is not None:
            validate_choice("decimal", self.decimal, (".", ","))
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError, TypeError, ValueError:
                constraint = "the name of a text encoding, such as 'utf-8' or 'cp1250'"
                raise make_parameter_error("encoding", constraint, self.encoding) from None

    def with_arguments(self, arguments: Mapping[str, Any]) -> FileOptions:
        """Return a copy with the non-default file keywords in `arguments`, such as `locals()`."""
        return replace(self, **_select_file_keywords(arguments))

    def to_keywords(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, by name."""
        return _select_file_keywords(vars(self))


def _select_file_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that are fields of `FileOptions`, except None and default values."""
    return {
        field.name: value
        for field in fields(FileOptions)
        if (value := arguments.get(field.name)) is not None
        and not (isinstance(value, str) and value == field.default)
    }


def _list_markers(markers: object) -> list[str]:
    """Return `markers`, which is one marker or an iterable of them, as a list of strings."""
    is_collection = isinstance(markers, Iterable) and not isinstance(markers, str)
    return [str(marker) for marker in (markers if is_collection else [markers])]  # type: ignore[attr-defined]
