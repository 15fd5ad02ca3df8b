"""Build the trainer's model from what a dump says of it, without its weights.

A dump is data. It can name a module class of an allowed library and give it plain settings, and no more.
"""

import importlib
import inspect
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from paritycheck import private
from paritycheck.dump import sites
from paritycheck.dump.schema import Module
from paritycheck.errors import InputError
from paritycheck.numerics.dtypes import is_float
from paritycheck.replay.doubts import needs_model
from paritycheck.replay.script import Script, setting_value

ALLOWED = ("diffusers.models.", "transformers.models.", "transformers.activations.", "torch.nn.modules.")
MAX_PARAMETERS = 50_000
# Entries of a config that choose code to load, and not the model's shape.
_CODE_KEYS = (
    "_",
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "quantization",
    "backbone",
    "use_pretrained",
    "use_timm",
)
# What capture writes among a module's settings, besides its attributes.
_NOT_ATTRIBUTES = ("training", "processor", "attention_backend", "forward")

Builder = Callable[..., nn.Module]


@dataclass(frozen=True)
class Rebuilt:
    model: nn.Module
    # By the id of the tensor that stands in for a weight: its module's path, its name, and whether it is a parameter.
    placeholders: dict[int, tuple[str, str, bool]]


def named_builder(text: str) -> Builder:
    """What --model names. As with `python -m`, the module may lie in the current folder."""
    module, _, name = text.partition(":")
    sys.path.insert(0, folder := os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"--model {text}: {error}. Check the name, and that PYTHONPATH reaches it.") from None
    finally:
        sys.path.remove(folder)


def rebuild(script: Script, builder: Builder | None, dtype: torch.dtype, device: torch.device) -> Rebuilt:
    layout = script.layout
    allowed = (*ALLOWED, *([f"{builder.__module__.partition('.')[0]}."] if builder else []))
    builder = builder or _class_named(layout.model, allowed)
    if builder is None:
        raise needs_model(f"{layout.model} is not a class of an installed diffusers or transformers")
    modules = {module.path: module for module in layout.modules}
    try:
        config = json.loads(layout.config or "{}", object_hook=_without_code)
        with _without_weights():
            model = _construct(builder, private.recalled(config, builder), modules)
            _conform(model, modules, allowed)
    except Exception as error:
        raise needs_model(f"{layout.model} could not be rebuilt ({describe(error)})") from error
    return Rebuilt(model.eval(), _place_weights(model, script, dtype, device))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _class_named(name: str, allowed: tuple[str, ...]) -> Any:
    module, _, short = name.rpartition(".")
    if not name.startswith(allowed) or any(part.startswith(("_", "convert")) for part in module.split(".")[1:]):
        return None
    try:
        found = getattr(importlib.import_module(module), short, None)
    except ImportError:
        return None
    is_module = isinstance(found, type) and issubclass(found, nn.Module)
    return found if is_module and f"{found.__module__}.".startswith(allowed) else None


@contextmanager
def _without_weights() -> Iterator[None]:
    """Parameters take no memory. Tables that a constructor works out are kept, since a dump lacks some of them."""
    count = 0

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        nonlocal count
        if (count := count + 1) > MAX_PARAMETERS:
            raise ValueError(f"it has more than {MAX_PARAMETERS} parameters")
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(emptied), torch.random.fork_rng(devices=[]):  # type: ignore[arg-type]
        yield


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith(_CODE_KEYS)}


def _construct(builder: Any, config: dict[str, Any], modules: Mapping[str, Module]) -> nn.Module:
    if (config_class := getattr(builder, "config_class", None)) is not None:
        if not config:
            raise ValueError("the dump has no config for it")
        return builder(config_class.from_dict(config))
    if not config and isinstance(builder, type):
        # An older dump has no config, but modules keep most of it as attributes, and `_conform` mends the rest.
        config = {
            name: value
            for module in reversed([*modules.values()])
            for name, value in _sizes(module).items()
            if _agreed(name, modules)
        }
    return _called(builder, config)


def _agreed(name: str, modules: Mapping[str, Module]) -> bool:
    """Whether the DiT has this setting itself, or all the modules that have it agree."""
    return name in modules[""].settings or len({m.settings[name] for m in modules.values() if name in m.settings}) == 1


def _sizes(module: Module) -> dict[str, Any]:
    """Settings without text, which could name a file or a repository."""
    values = {name: setting_value(value) for name, value in module.settings.items()}
    return {name: value for name, value in values.items() if not any(quote in repr(value) for quote in "'\"")}


def _called(builder: Any, values: Mapping[str, Any]) -> nn.Module:
    """A size that was not recorded may be any, since the weights bring their own shapes."""
    named = [
        p for p in inspect.signature(builder).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return builder(**{p.name: values.get(p.name, 1) for p in named if p.name in values or p.default is p.empty})


def _children(modules: Mapping[str, Module]) -> dict[str, dict[str, None]]:
    """The names within each path. Lists of modules are not recorded, and are known from their members."""
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for path in modules:
        while path:
            parent = sites.parent_of(path)
            children[parent][path.removeprefix(parent).removeprefix(".")] = None
            path = parent
    return children


def _conform(model: nn.Module, modules: Mapping[str, Module], allowed: tuple[str, ...]) -> None:
    """Make the model what the call found: a trainer may have changed, added or removed modules since it built them."""
    children, seen = _children(modules), set()

    def visit(module: nn.Module, path: str) -> None:
        seen.add(module)
        if path in modules:
            _set_attributes(module, modules[path])
        for name in children[path]:
            inner, child = f"{path}.{name}".removeprefix("."), module._modules.get(name)
            if inner not in modules:
                child = nn.ModuleList() if child is None else child
            elif type(child).__name__ != modules[inner].cls.rpartition(".")[2]:
                cls = _class_named(modules[inner].cls, allowed)
                child = child if cls is None else _called(cls, _sizes(modules[inner]))
            if child is not None:
                vars(module).pop(name, None)
                module._modules[name] = child
                visit(child, inner)
        # A module with two places in the model is recorded at the first alone, and an empty list is not recorded.
        for name, child in list(module._modules.items()):
            if child is not None and child not in seen:
                if isinstance(child, nn.ModuleList):
                    visit(child, f"{path}.{name}".removeprefix("."))
                elif isinstance(module, nn.ModuleList | nn.Sequential):
                    del module._modules[name]
                else:
                    module._modules[name] = None

    visit(model, "")


def _set_attributes(module: nn.Module, recorded: Module) -> None:
    own = vars(module)
    for name, text in recorded.settings.items():
        value, present = private.recalled(setting_value(text), type(module)), own.get(name)
        plain = present is None or (
            isinstance(present, bool | int | float | str | tuple | list)
            and isinstance(present, str) == isinstance(value, str)
        )
        is_own = name not in _NOT_ATTRIBUTES and not name.startswith("_") and not hasattr(type(module), name)
        if plain and is_own and not private.is_withheld(value):
            own[name] = tuple(value) if isinstance(value, list) and not isinstance(present, list) else value
    wanted = str(recorded.settings.get("processor", ""))
    if wanted.partition("Processor")[1] and type(own.get("processor")).__name__ != wanted:
        processor = vars(sys.modules[type(module).__module__]).get(wanted)
        if isinstance(processor, type) and not any(
            p.default is p.empty for p in inspect.signature(processor).parameters.values()
        ):
            own["processor"] = processor()


def _place_weights(
    model: nn.Module, script: Script, dtype: torch.dtype, device: torch.device
) -> dict[int, tuple[str, str, bool]]:
    placeholders = {}
    for path, module in model.named_modules():
        module._parameters.update(dict.fromkeys(module._parameters))
        module._buffers.update({name: one.to(device) for name, one in module._buffers.items() if one is not None})
        for name, held in script.view.units[path].left.weights.items() if path in script.parts[0] else ():
            if not name.startswith("lora_"):
                kind = dtype if is_float(held.facts.dtype) else getattr(torch, held.facts.dtype)
                empty = torch.zeros((), dtype=kind, device=device).expand(held.facts.shape)
                vars(module).pop(name, None)
                (module._buffers if held.facts.buffer else module._parameters)[name] = empty
                placeholders[id(empty)] = (path, name, not held.facts.buffer)
    return placeholders
