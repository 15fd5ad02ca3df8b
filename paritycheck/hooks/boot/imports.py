"""Call back when a module has been imported. Every process of a captured run executes this, so it imports nothing."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Loader:
    """Runs a module with its own loader, then the callbacks."""

    def __init__(self, spec: "ModuleSpec", watcher: "ImportWatcher") -> None:
        self._spec, self._watcher = spec, watcher
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in self._watcher.callbacks.get(self._spec.name, ()):
            callback(module)


class ImportWatcher:
    """A finder on `sys.meta_path`. `expected` picks modules whose callbacks may be added while they are running."""

    def __init__(self, expected: "Callable[[str], bool] | None" = None) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._expected = expected
        self._searching: set[str] = set()

    def when_imported(self, name: str, callback: "Callable[[ModuleType], None]") -> None:
        """Call back when the module has run, and at once if it already has."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self.callbacks.setdefault(name, []).append(callback)
        module = sys.modules.get(name)
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            callback(module)

    def close(self) -> None:
        self.callbacks.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        watched = name in self.callbacks or (self._expected is not None and self._expected(name))
        if not watched or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec
