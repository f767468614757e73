"""`record`, a dataclass decorator for the internal classes that every fit imports.

`dataclass(frozen=True)` compiles six methods for each class, which was over half of the package's
import time. A record compiles only `__init__`, and is also faster to construct.
"""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from operator import attrgetter
from typing import Any, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field, Field))
def record[Class: type](*, eq: bool = True) -> Callable[[Class], Class]:
    """Return a decorator like `dataclass(frozen=True, eq=eq)`; only mypy enforces `frozen`.

    A dataclass that derives from a record must be a record too.
    """

    def decorate_class(cls: Any) -> Any:
        dataclass(cls, repr=False, eq=False)
        methods: dict[str, Callable[..., object]] = {"__repr__": _format_record}
        if eq:
            get_values = attrgetter(*(item.name for item in fields(cls) if item.compare))
            methods["__hash__"] = lambda self: hash(get_values(self))
            methods["__eq__"] = lambda self, other: (
                self is other or get_values(self) == get_values(other)
                if type(other) is type(self)
                else NotImplemented
            )
        for name, method in methods.items():
            if vars(cls).get(name) is None:
                setattr(cls, name, method)
        return cls

    return decorate_class


def _format_record(self: Any) -> str:
    values = (f"{item.name}={getattr(self, item.name)!r}" for item in fields(self) if item.repr)
    return f"{type(self).__qualname__}({', '.join(values)})"
