"""Find DiTs as they are built, copied or unpickled."""

import functools
import weakref
from typing import Any

import torch

from paritycheck.dump.schema import CLASSES_FILE
from paritycheck.hooks.capture.state import capture, current, guarded
from paritycheck.hooks.engines.sglang.steps import hook_prepared_cond
from paritycheck.hooks.frameworks.taps import tap_scripts
from paritycheck.hooks.model.instances import Instance, register
from paritycheck.hooks.recorder.forward import watch_class
from paritycheck.hooks.tensors.nested import ancestry, qualified

# diffusers keeps these blocks of its UNets beside its DiTs.
_UNET_PARTS = {"Transformer2DModel", "TransformerTemporalModel", "TransformerSpatioTemporalModel"}
_wanted: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()


def is_dit(cls: type, models: tuple[str, ...]) -> bool:
    if models:
        names = {name for base in cls.__mro__ for name in (base.__name__, qualified(base))}
        return any(model.replace(":", ".") in names for model in models)
    if any(base.__name__ == "BaseDiT" and base.__module__.startswith("sglang.") for base in cls.__mro__):
        return True
    if "ModelMixin" not in ancestry(cls) or cls.__name__ in _UNET_PARTS:
        return False
    return any(
        base.__module__.startswith("diffusers.models.transformers.")
        or (not base.__module__.startswith("diffusers.") and ("Transformer" in base.__name__ or "DiT" in base.__name__))
        for base in cls.__mro__
    )


def watch(model: Any) -> Instance:
    watch_class(type(model))
    hook_prepared_cond(type(model))
    tap_scripts()
    return register(model)


@guarded
def _meet(model: Any) -> None:
    cls = type(model)
    if cls not in _wanted:
        asked = capture()
        _wanted[cls] = asked is not None and is_dit(cls, asked.models)
        if not cls.__module__.startswith("torch.") and (state := current()):
            state.add_line(CLASSES_FILE, qualified(cls))
    if _wanted[cls]:
        watch(model)


def _meeting(original: Any) -> Any:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _meet(self)

    return method


def install() -> None:
    for name in ("__init__", "__setstate__"):
        setattr(torch.nn.Module, name, _meeting(getattr(torch.nn.Module, name)))
