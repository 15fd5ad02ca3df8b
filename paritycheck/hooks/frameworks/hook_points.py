"""Say which frameworks a trainer has imported, whether their steps were found, and what else looks like a step."""

import fnmatch
import sys
from collections.abc import Collection, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import msgspec

from paritycheck.dump.hook_points import HOOK_POINTS_FILE, HookPoints, Imported
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.frameworks.entries import ARGUMENTS, Framework

_MOST_LOOKALIKES = 8


def loaded_modules() -> dict[str, dict[str, Any]]:
    """Each module's names, taken without waking a module that loads lazily."""
    modules = list(sys.modules.items())
    return {name: object.__getattribute__(m, "__dict__") for name, m in modules if issubclass(type(m), ModuleType)}


def describe_hook_points(
    sink: Sink, frameworks: Sequence[Framework], asked: Collection[str], wrapped: Collection[str]
) -> None:
    names = list(sys.modules)
    running = [entry for entry in frameworks if any(fnmatch.filter(names, glob) for glob in entry.modules)]
    replaced = {entry.replaces for entry in running}
    running = [entry for entry in running if entry.steps and entry.name not in replaced]
    imported = tuple(
        Imported(
            framework=entry.name,
            steps=tuple(step.function for step in entry.steps),
            found=tuple(step.function for step in entry.steps if step.function in wrapped),
        )
        for entry in running
    )
    homes = [*(glob for entry in running for glob in entry.modules), *(tap.partition(":")[0] for tap in asked)]
    lookalikes = sorted(_lookalikes({"__main__", *(home.partition(".")[0] for home in homes)}))
    if not (running or asked or lookalikes):
        return
    points = HookPoints(imported=imported, lookalikes=tuple(name for _, name in lookalikes[:_MOST_LOOKALIKES]))
    sink.add_line(HOOK_POINTS_FILE, msgspec.json.encode(points).decode())


def _lookalikes(packages: Collection[str]) -> Iterator[tuple[bool, str]]:
    """Untapped functions that take a latent and a DiT's output. Those that also take the next latent sort first."""
    for module, names in loaded_modules().items():
        if module.partition(".")[0] not in packages:
            continue
        for name, function in _functions(names):
            code = function.__code__
            parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            lacks = {ours: parameters.isdisjoint(theirs) for ours, theirs in ARGUMENTS.items()}
            if function.__module__ == names.get("__name__") and not (lacks["sample"] or lacks["model_output"]):
                yield lacks["prev_sample"], f"{module}:{name}"


def _functions(names: dict[str, Any]) -> Iterator[tuple[str, FunctionType]]:
    members = list(names.items())
    for name, value in list(members):
        if issubclass(type(value), type):
            members += [(f"{name}.{method}", member) for method, member in list(vars(value).items())]
    for name, value in members:
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if type(function) is FunctionType and "_paritycheck_tap" not in vars(function):
            while type(vars(function).get("__wrapped__")) is FunctionType:
                function = vars(function)["__wrapped__"]
            yield name, function
