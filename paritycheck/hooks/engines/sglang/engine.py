"""sglang behind the Engine protocol."""

import functools
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from paritycheck.dump.engines import ENGINE_FLAG, SGLANG
from paritycheck.dump.schema import Scalar
from paritycheck.hooks.capture.current import guarded
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.engines.protocol import LoraLayer, Names, Parallel, Shortcut
from paritycheck.hooks.engines.sglang.context import RUNTIME, Context, moved, parallel, switches
from paritycheck.hooks.engines.sglang.lora import SglangLora
from paritycheck.hooks.engines.sglang.minimax import Minimax
from paritycheck.hooks.engines.sglang.names import diffusers_names
from paritycheck.hooks.engines.sglang.shortcuts import wan_shortcuts
from paritycheck.hooks.engines.sglang.steps import StepHooks
from paritycheck.hooks.engines.workers import watch_worker
from paritycheck.hooks.tensors.nested import ancestry
from paritycheck.hooks.tensors.signature import Signature


def _own_bases(cls: type) -> set[str]:
    return {base.__name__ for base in cls.__mro__ if base.__module__.startswith("sglang.")}


class Sglang:
    def __init__(self, patches: Patches) -> None:
        self._patches, self._context = patches, Context()
        self._minimax = Minimax(patches, self._context)
        # For each model, the cond that it was given before a call, by the key that the call passes in its place.
        self._prepared: MutableMapping[Any, dict[object, dict[str, Any]]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        StepHooks(self._patches, self._context).install()
        self._minimax.install()
        watch_worker(self._patches, SGLANG, f"{RUNTIME}.managers.gpu_worker", "GPUWorker", moved)

    def owns(self, cls: type) -> bool:
        return bool(_own_bases(cls))

    def is_dit(self, cls: type) -> bool:
        return "BaseDiT" in _own_bases(cls)

    def watch_class(self, cls: type) -> None:
        """LTX-2 projects its text once for all steps, and its calls carry only a key to the result."""
        if self.owns(cls) and hasattr(cls, "refine_prompt_embeds"):
            self._minimax.watch_class(cls)
        original = getattr(cls, "prepare_prompt_kv", None)
        if original is None or hasattr(original, "_paritycheck"):
            return
        self._patches.hook(cls, "prepare_prompt_kv", functools.partial(self._preparing, Signature.of(original, skip=1)))

    def _preparing(self, signature: Signature, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def prepare_prompt_kv(model: Any, *args: Any, **kwargs: Any) -> Any:
            key = original(model, *args, **kwargs)
            self._remember(model, key, signature.bind(args, kwargs))
            return key

        prepare_prompt_kv._paritycheck = True  # type: ignore[attr-defined]
        return prepare_prompt_kv

    @guarded
    def _remember(self, model: Any, key: object, cond: dict[str, Any]) -> None:
        self._prepared.setdefault(model, {})[key] = {name: tensor.detach().clone() for name, tensor in cond.items()}

    def arguments(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        if prepared := self._prepared.get(model):
            given |= prepared.get(given.pop("cached_prompt_kv", None), {})
        return self._minimax.arguments(given)

    def circumstances(self, own: bool) -> dict[str, Any]:
        return self._context.circumstances(own)

    def flags(self, model: Any) -> dict[str, Scalar]:
        return {ENGINE_FLAG: SGLANG, **switches(model)}

    def parallel(self) -> Parallel:
        return parallel()

    def names(self, model: Any, modules: Mapping[str, Any]) -> Names | None:
        loaded = vars(model).get("reverse_param_names_mapping")
        return diffusers_names(modules, loaded, model.param_names_mapping) if loaded else None

    def shortcuts(self, modules: Mapping[str, Any]) -> dict[str, Shortcut]:
        return wan_shortcuts(modules)

    def placeholders(self, model: Any) -> Callable[[Tensor], bool] | None:
        managers = vars(model).get("layerwise_offload_managers")
        if not managers:
            return None

        def is_placeholder(tensor: Tensor) -> bool:
            shared = (each for manager in managers for each in manager._offload_placeholders.values())
            return tensor.numel() == 1 and any(each.data_ptr() == tensor.data_ptr() for each in shared)

        return is_placeholder

    def returns_bias(self, cls: type) -> bool:
        return bool(ancestry(cls) & {"LinearBase", "WeightOnlyFP8Linear"})

    def lora_layer(self, module: Any) -> LoraLayer | None:
        return SglangLora(module) if "BaseLayerWithLoRA" in _own_bases(type(module)) else None
