"""The observer of steps: it finds the step functions of the table and those that the user names, and wraps them."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from paritycheck.hooks.capture.current import guards_steps, note
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.engines.protocol import Engine
from paritycheck.hooks.frameworks.entries import Step, frameworks
from paritycheck.hooks.frameworks.hook_points import describe_hook_points, loaded_modules
from paritycheck.hooks.frameworks.tap import Tap, tap_of, tapped
from paritycheck.hooks.tensors.nested import qualified


class Taps:
    def __init__(self, sink: Sink, patches: Patches, engines: tuple[Engine, ...]) -> None:
        self._sink, self._patches, self._engines = sink, patches, engines
        self._frameworks = frameworks(sink.settings.frameworks)
        self._steps = {step.function: step for entry in reversed(self._frameworks) for step in entry.steps}
        self._models = {model for entry in self._frameworks for model in entry.models}
        # In order, since the first name that reaches a function is the one that its records have.
        self._waiting: dict[str, None] = {}
        self._asked: list[str] = []
        # For each function that is tapped, its module and what was last found under its name.
        self._set: dict[str, tuple[ModuleType, Any]] = {}
        patches.on_follow(self._follow)
        self._modules_seen = 0
        self.add(sink.settings.taps)
        self._watch(self._steps)

    def add(self, names: Iterable[str]) -> None:
        """Tap functions that the user asked for."""
        self._asked += (names := tuple(names))
        self._watch(names)

    def _watch(self, names: Iterable[str]) -> None:
        for name in names:
            self._waiting[name] = None
            if not name.startswith("__main__:"):
                self._patches.imports.when_imported(name.partition(":")[0], functools.partial(self._wrap, name))

    def is_dit(self, cls: type) -> bool:
        return any(qualified(base) in self._models for base in cls.__mro__)

    def wrap_scripts(self) -> None:
        """Wrap functions that no import announces: those of the main script, or of a file loaded by its path."""
        main = sys.modules["__main__"]
        spec = getattr(main, "__spec__", None)
        script = "__main__", Path(getattr(main, "__file__", None) or "").stem, getattr(spec, "name", None)
        for name in list(self._waiting):
            wanted = name.partition(":")[0]
            module = main if wanted in script else sys.modules.get(wanted)
            if module is main or (module is not None and not getattr(module.__spec__, "_initializing", False)):
                self._wrap(name, module)

    @guards_steps
    def trainer_runs(self) -> None:
        """Leave in the dump what is needed to explain a step that never fires. Only an import can change it."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            describe_hook_points(self._sink, self._frameworks, self._asked, self._set)

    @guards_steps
    def _follow(self) -> None:
        for name, (module, known) in list(self._set.items()):
            if (found := inspect.getattr_static(*_place(name, module), None)) is not known:
                self._set[name] = module, found
                if inspect.isfunction(getattr(found, "__func__", found)):
                    self._wrap(name, module, replaces=True)

    @guards_steps
    def _wrap(self, name: str, module: ModuleType, replaces: bool = False) -> None:
        owner, attribute = _place(name, module)
        function, asked = getattr(owner, attribute, None), name in self._asked
        if not callable(function):
            if asked and module is not sys.modules["__main__"]:
                note(f"The tap {name} was not set: {module.__name__} has no such function.")
            return
        self._waiting.pop(name, None)
        step = self._entry(name, function)
        if step is None and not asked:
            return
        if (tap := tap_of(function)) is None:
            replaces |= hasattr(function, "_paritycheck_tap")
            self._put(
                Tap(name, step or Step(function=name), asked, self._engines, replaces), owner, attribute, function
            )
        else:
            # The wrapper may be an earlier capture's.
            tap.engines = self._engines
            if asked and not tap.asked:
                tap.name, tap.asked = name, True
        self._set[name] = module, inspect.getattr_static(owner, attribute, None)

    def _put(self, tap: Tap, owner: Any, attribute: str, function: Callable[..., Any]) -> None:
        stored = inspect.getattr_static(owner, attribute, None)
        if isinstance(stored, staticmethod | classmethod):
            self._patches.patch(owner, attribute, type(stored)(tapped(tap, stored.__func__)))
            return
        wrapper = tapped(tap, function)
        self._patches.patch(owner, attribute, wrapper)
        _rebind(function, wrapper)
        self._patches.undo.callback(_rebind, wrapper, function)

    def _entry(self, name: str, function: Callable[..., Any]) -> Step | None:
        """The table says how to read a function, under whatever name the user has tapped it."""
        home = str(getattr(function, "__module__", "")).replace("__mp_main__", "__main__")
        step = self._steps.get(name) or self._steps.get(f"{home}:{getattr(function, '__qualname__', '')}")
        if (
            step is not None
            and step.parameters
            and not inspect.signature(function).parameters.keys() >= {*step.parameters}
        ):
            return None
        return step


def _place(name: str, module: ModuleType) -> tuple[Any, str]:
    """The module or class that holds the function of this name, and its attribute."""
    *owners, attribute = name.partition(":")[2].split(".")
    owner: Any = module
    for part in owners:
        owner = getattr(owner, part, None)
    return owner, attribute


def _rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Reach the modules that have imported a function, or that define what the tapped one only passes on."""
    # In a spawned child, the main script's functions see another dictionary than its module has.
    for names in (*loaded_modules().values(), getattr(inspect.unwrap(old), "__globals__", {})):
        names.update({alias: new for alias, value in list(names.items()) if value is old})
