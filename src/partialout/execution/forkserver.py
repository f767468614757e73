"""Stop multiprocessing's fork server from running the main script. Takes effect on import.

By default the fork server imports `__main__` and then forks each worker. If the script reads data
at its top level, polars starts its thread pool in the server, and the workers inherit a pool with
no threads. With no preloaded modules, each worker imports the script itself, as under `spawn`.

Importing the fork server's module would multiply the time of `import partialout`, and neither numpy
nor polars needs it. So an import hook clears the preload list when the program imports that module.
"""

import sys
lazy from collections.abc import Sequence
lazy from importlib.machinery import ModuleSpec
lazy from types import ModuleType
lazy from typing import Any

_MODULE_NAME = "multiprocessing.forkserver"


class _ForkServerLoader:
    """Wraps the fork server module's `loader`, and clears the preload list after it has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        module.set_forkserver_preload([])


class _ForkServerFinder:
    """A `sys.meta_path` finder that gives the fork server's module a `_ForkServerLoader`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the fork server module's spec with a wrapped loader; None for other modules."""
        if name == _MODULE_NAME:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = _ForkServerLoader(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


if _MODULE_NAME in sys.modules:
    sys.modules[_MODULE_NAME].set_forkserver_preload([])
else:
    sys.meta_path.insert(0, _ForkServerFinder())
