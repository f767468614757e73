"""Pickling of results and tasks, whose closures the standard pickler rejects.

A task often closes over a complete fit. A large object in it, of which a worker needs only a part,
has a method `get_worker_state()` that returns the attributes to send. Ordinary pickles and copies
do not call that method, so they keep all attributes.
"""

import io
from operator import getitem
from types import LazyImportType
from typing import Any

import cloudpickle


class _LazyImportPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that also accepts the unresolved lazy imports among a closure's globals."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LazyImportType):
            return getitem, ([value.resolve()], 0)
        return super().reducer_override(value)


class _WorkerPickler(_LazyImportPickler):
    """A pickler that omits the attributes that worker processes do not need.

    An object with a `get_worker_state` method is pickled with only the attributes that the method
    returns.
    """

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "get_worker_state"):
            return object.__new__, (type(value),), value.get_worker_state()
        return super().reducer_override(value)


def serialize_object(value: object, *, for_workers: bool = False) -> bytes:
    """Return `value` pickled as bytes for `pickle.loads`, including any closures and lazy imports.

    If `for_workers` is true, an object with a `get_worker_state` method keeps only the attributes
    that the method returns.
    """
    stream = io.BytesIO()
    (_WorkerPickler if for_workers else _LazyImportPickler)(stream).dump(value)
    return stream.getvalue()
