"""Read PEFT's and sglang's LoRA wrappers in the same terms."""

from typing import Any, Literal

from torch import Tensor

from paritycheck.dump.schema import Lora
from paritycheck.hooks.tensors.nested import ancestry, plain

Kind = Literal["peft", "sglang"]
# sglang's layers do not know their adapter's name.
ENGINE_ADAPTER = "lora"


def kind_of(module: object) -> Kind | None:
    names = ancestry(type(module))
    return "peft" if "BaseTunerLayer" in names else "sglang" if "BaseLayerWithLoRA" in names else None


def adapters(kind: Kind, layer: Any) -> list[str]:
    """The adapters that the layer's output includes."""
    if kind == "sglang":
        return [] if layer.disable_lora else [ENGINE_ADAPTER]
    if layer.disable_adapters:
        return []
    return list(layer.merged_adapters or layer.active_adapters)


def _factors(layer: Any) -> list[str]:
    """A layer may lack an adapter that is active, and PEFT has tuners other than LoRA."""
    known = layer._modules.get("lora_A", ())
    return [name for name in adapters("peft", layer) if name in known]


def state(kind: Kind, layer: Any) -> Lora:
    if kind == "sglang":
        if layer.disable_lora or layer.lora_A is None:
            return Lora(state="merged" if layer.merged else "off")
        scale = layer.strength
        if layer.lora_alpha and layer.lora_rank:
            scale *= layer.lora_alpha / layer.lora_rank
        if not layer.merged and hasattr(layer, "_runtime_lora_scale"):
            scale *= layer._runtime_lora_scale()
        return Lora(state="merged" if layer.merged else "active", scale=float(scale), rank=layer.lora_A.shape[-2])
    names = _factors(layer)
    if not names:
        return Lora(state="off")
    dropout = layer._modules["lora_dropout"]._modules[names[0]]
    return Lora(
        state="merged" if layer.merged_adapters else "active",
        scale=float(layer.scaling[names[0]]),
        rank=layer.r[names[0]],
        dropout=float(vars(dropout).get("p", 0.0)) if dropout.training else 0.0,
    )


def factors(kind: Kind, layer: Any) -> dict[str, Tensor]:
    """lora_A and lora_B as this process multiplies them. A further adapter's carry its name."""
    if kind == "sglang":
        if layer.disable_lora or layer.lora_A is None:
            return {}
        down, up = plain(layer.lora_A), plain(layer.lora_B)
        if down is None or up is None:
            return {}
        if "QKVParallelLinearWithLoRA" in ancestry(type(layer)):
            return {"lora_A": down, "lora_B": up}
        return {"lora_A": layer.slice_lora_a_weights(down.detach()), "lora_B": layer.slice_lora_b_weights(up.detach())}
    found = {}
    for index, name in enumerate(_factors(layer)):
        suffix = f".{name}" if index else ""
        found[f"lora_A{suffix}"] = layer.lora_A[name].weight
        found[f"lora_B{suffix}"] = layer.lora_B[name].weight
    return found
