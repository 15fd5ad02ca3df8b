"""Read sglang's LoRA wrappers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paritycheck.dump.schema import Lora
from paritycheck.hooks.tensors.nested import ancestry, plain

# sglang's layers do not know their adapter's name.
_ADAPTER = "lora"


@dataclass(frozen=True)
class SglangLora:
    layer: Any

    def adapters(self) -> list[str]:
        return [] if self.layer.disable_lora else [_ADAPTER]

    def state(self) -> Lora:
        layer = self.layer
        if layer.disable_lora or layer.lora_A is None:
            return Lora(state="merged" if layer.merged else "off")
        scale = layer.strength
        if layer.lora_alpha and layer.lora_rank:
            scale *= layer.lora_alpha / layer.lora_rank
        if not layer.merged and hasattr(layer, "_runtime_lora_scale"):
            scale *= layer._runtime_lora_scale()
        return Lora(state="merged" if layer.merged else "active", scale=float(scale), rank=layer.lora_A.shape[-2])

    def factors(self) -> dict[str, Tensor]:
        layer = self.layer
        if layer.disable_lora or layer.lora_A is None:
            return {}
        down, up = plain(layer.lora_A), plain(layer.lora_B)
        if down is None or up is None:
            return {}
        if "QKVParallelLinearWithLoRA" in ancestry(type(layer)):
            return {"lora_A": down, "lora_B": up}
        return {"lora_A": layer.slice_lora_a_weights(down.detach()), "lora_B": layer.slice_lora_b_weights(up.detach())}
