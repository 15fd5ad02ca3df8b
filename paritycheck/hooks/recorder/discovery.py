"""Meet models as they are built, copied or unpickled. Those of a class that is not known are put on trial."""

import functools
import weakref
from typing import Any

import torch

from paritycheck.dump.schema import CLASSES_FILE
from paritycheck.hooks.capture.current import active, current, guarded
from paritycheck.hooks.recorder.calls import Calls
from paritycheck.hooks.recorder.trials import may_denoise
from paritycheck.hooks.tensors.nested import ancestry, qualified

# diffusers keeps these blocks of its UNets beside its DiTs.
_UNET_PARTS = {"Transformer2DModel", "TransformerTemporalModel", "TransformerSpatioTemporalModel"}


def is_dit(calls: Calls, cls: type) -> bool:
    """Whether the class is known as a denoiser's, whatever its calls look like."""
    if models := calls.sink.settings.models:
        names = {name for base in cls.__mro__ for name in (base.__name__, qualified(base))}
        return any(model.replace(":", ".") in names for model in models)
    if calls.taps.is_dit(cls) or any(engine.is_dit(cls) for engine in calls.models.engines):
        return True
    if "ModelMixin" not in ancestry(cls) or cls.__name__ in _UNET_PARTS:
        return False
    return any(
        base.__module__.startswith("diffusers.models.transformers.")
        or (not base.__module__.startswith("diffusers.") and ("Transformer" in base.__name__ or "DiT" in base.__name__))
        for base in cls.__mro__
    )


def install(calls: Calls) -> None:
    wanted: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()

    @guarded
    def meet(model: Any) -> None:
        if active() is not calls.sink:
            return
        cls = type(model)
        if cls not in wanted:
            wanted[cls] = is_dit(calls, cls)
            if not cls.__module__.startswith("torch.") and current():
                calls.sink.add_line(CLASSES_FILE, qualified(cls))
            is_engines = any(engine.owns(cls) for engine in calls.models.engines)
            if not (wanted[cls] or is_engines or calls.sink.settings.models) and may_denoise(cls):
                calls.trials.watch(cls)
        if wanted[cls]:
            calls.watch(model)
            calls.patches.follow()

    def meeting(original: Any) -> Any:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if not torch.compiler.is_compiling():
                meet(self)

        return method

    for name in ("__init__", "__setstate__"):
        calls.patches.patch(torch.nn.Module, name, meeting(getattr(torch.nn.Module, name)))
