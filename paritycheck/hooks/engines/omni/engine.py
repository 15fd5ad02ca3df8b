"""vLLM-Omni behind the Engine protocol."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from paritycheck.dump.engines import ENGINE_FLAG, VLLM_OMNI
from paritycheck.dump.schema import Scalar
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.engines.omni.context import DIFFUSION, Context, engine_config, moved, parallel
from paritycheck.hooks.engines.omni.lora import LoraHooks, OmniLora
from paritycheck.hooks.engines.omni.names import diffusers_names
from paritycheck.hooks.engines.omni.requests import RequestHooks
from paritycheck.hooks.engines.protocol import LoraLayer, Names, Parallel, Shortcut
from paritycheck.hooks.tensors.nested import ancestry

# Its DiTs have no base class in common, but keep diffusers' names. SDXL's is a part of a UNet.
_DIT = re.compile(r"(?!SDXL)\w+(Transformer[23]DModel|DiTModel)")
_OFFLOADS = ("enable_layerwise_offload", "enable_distributed_layerwise_offload")


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith(f"{DIFFUSION}.")]


class Omni:
    def __init__(self, patches: Patches) -> None:
        self._patches, self._context, self._lora = patches, Context(), LoraHooks(patches)

    def install(self) -> None:
        RequestHooks(self._patches, self._context).install()
        self._lora.install()

    def owns(self, cls: type) -> bool:
        return bool(_own_bases(cls))

    def is_dit(self, cls: type) -> bool:
        # Those under other names list the blocks that are to be compiled.
        return any(
            _DIT.fullmatch(base.__name__)
            or (base.__name__.endswith("Transformer") and "_repeated_blocks" in vars(base))
            for base in _own_bases(cls)
        )

    def watch_class(self, cls: type) -> None:
        """Its DiTs take everything through their forward."""

    def arguments(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def circumstances(self, own: bool) -> dict[str, Any]:
        # Without its request, a warm-up call would pass for a sample.
        if own and not self._context.serving and engine_config() is not None:
            moved("DiffusionModelRunner.execute_model")
        return self._context.circumstances()

    def flags(self, model: Any) -> dict[str, Scalar]:
        found: dict[str, Scalar] = {ENGINE_FLAG: VLLM_OMNI}
        if (config := engine_config()) is not None:
            found["cache_backend"] = str(config.cache_backend or "none")
            found["enforce_eager"] = bool(config.enforce_eager)
        return found

    def parallel(self) -> Parallel:
        return parallel()

    def names(self, model: Any, modules: Mapping[str, Any]) -> Names | None:
        return diffusers_names(model, modules) if self.owns(type(model)) else None

    def shortcuts(self, modules: Mapping[str, Any]) -> dict[str, Shortcut]:
        return {}

    def placeholders(self, model: Any) -> Callable[[Tensor], bool] | None:
        if not (self.owns(type(model)) and any(getattr(engine_config(), name, False) for name in _OFFLOADS)):
            return None
        return lambda tensor: tensor.shape == (0,) and tensor.is_floating_point()

    def returns_bias(self, cls: type) -> bool:
        return "LinearBase" in ancestry(cls)

    def lora_layer(self, module: Any) -> LoraLayer | None:
        is_wrapper = "DiffusionBaseLinearLayerWithLoRA" in ancestry(type(module))
        return OmniLora(module, self._lora.bound) if is_wrapper else None
