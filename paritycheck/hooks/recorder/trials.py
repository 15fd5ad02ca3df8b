"""Tell a denoiser of any class by its first call: it is given a latent and a timestep, and predicts for that latent.

A class whose forward could take both is watched until one of its objects is called. It is then either recorded, or
left alone for good, so the other modules of a program run no wrapper after their first call.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.compiler import is_compiling

from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.recorder.boundary import Boundary
from paritycheck.hooks.tensors.nested import ancestry
from paritycheck.hooks.tensors.signature import forward_signature
from paritycheck.model.roles import denoises, names_time, possible_timesteps

Record = Callable[[Any, Callable[..., Any], Any, Any], Any]

# These hold layers, encoders and wrappers, and no denoiser of their own.
_LIBRARIES = ("torch", "torchvision", "transformers", "peft", "accelerate", "deepspeed", "timm", "open_clip")
# An argument that may hold the latent and the timestep together.
_BUNDLES = {"batch", "inputs", "data", "args", "kwargs"}
# A module is only a wrapper of one that has this share of its layers.
_NEARLY_ALL = 0.9


def may_denoise(cls: type) -> bool:
    library = cls.__module__.partition(".")[0]
    if library in _LIBRARIES or (library == "diffusers" and "ModelMixin" not in ancestry(cls)):
        return False
    forward = inspect.getattr_static(cls, "forward", None)
    if type(forward) is not FunctionType or forward.__module__.partition(".")[0] in _LIBRARIES:
        return False
    names = forward_signature(forward).order
    return not hasattr(forward, "_torchdynamo_orig_callable") and (len(names) > 1 or not _BUNDLES.isdisjoint(names))


def _watching(original: Any, record: Record) -> Any:
    """The wrapper has the original's globals, where TorchScript looks names up, and code of its own, by which the
    compiler keeps its caches. So it takes all that it needs from its closure."""
    _original, _record, _is_compiling, _partial = original, record, is_compiling, functools.partial

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return _original(self, *args, **kwargs)
        return _record(self, _partial(_original, self), args, kwargs)

    code = forward.__code__.replace(co_name=original.__name__)
    wrapper = functools.wraps(original)(
        FunctionType(code, inspect.unwrap(original).__globals__, closure=forward.__closure__)
    )
    wrapper._paritycheck_trial = wrapper  # type: ignore[attr-defined]
    return wrapper


def without_trial(forward: Any) -> Any:
    is_ours = getattr(forward, "_paritycheck_trial", None) is forward
    return forward.__wrapped__ if is_ours else forward


def _leaves(model: Any) -> int:
    return sum(not module._modules for module in model.modules())


class Trials:
    def __init__(self, patches: Patches, record: Record) -> None:
        self._patches, self._record = patches, record
        # Each watched class, with what takes its wrapper away.
        self._watched: dict[type, Callable[[], None]] = {}
        self._proven: set[type] = set()
        self._refused: weakref.WeakSet[Any] = weakref.WeakSet()

    def watch(self, cls: Any) -> None:
        if getattr(cls.forward, "_paritycheck", None) is not cls.forward:
            self._watched[cls] = self._patches.patch(
                cls, "forward", _watching(without_trial(cls.forward), self._record)
            )

    def is_open(self, model: Any) -> bool:
        return any(cls in self._watched for cls in type(model).__mro__) and model not in self._refused

    def looks_like_one(self, model: Any, boundary: Boundary | None, known: Any) -> bool:
        """By its arguments. `known` has the models that are recorded already."""
        if boundary is not None and boundary.latent.dim() > 1 and model._modules:
            inputs = boundary.described(boundary.inputs)
            if possible_timesteps(inputs[1:], boundary.stated) and not self._wraps_one(model, known):
                return True
        self._refuse(model)
        return False

    def settle(self, model: Any, boundary: Boundary, result: Any) -> bool:
        """By its result."""
        outputs = boundary.described(boundary.outputs(result))
        if proven := denoises(boundary.described(boundary.inputs), outputs):
            self._proven.update(type(model).__mro__)
        else:
            self._refuse(model)
        return proven

    def leave_parts(self, model: Any) -> None:
        for part in model.modules():
            if part is not model:
                self._refuse(part, keep=type(model).__mro__)

    def _wraps_one(self, model: Any, known: Any) -> bool:
        """Guidance and preconditioning are often modules around the denoiser, which only one side may have."""
        own, least = forward_signature(type(model).forward).order, _NEARLY_ALL * _leaves(model)
        for part in (part for part in model.modules() if part is not model):
            names = forward_signature(type(part).forward).order if self.is_open(part) else {}
            if part in known or ((any(map(names_time, names)) or names == own) and _leaves(part) >= least):
                return True
        return False

    def _refuse(self, model: Any, keep: tuple[type, ...] = ()) -> None:
        for cls in type(model).__mro__:
            if cls in self._watched and (cls in self._proven or cls in keep):
                self._refused.add(model)
            elif cls in self._watched:
                self._watched.pop(cls)()
