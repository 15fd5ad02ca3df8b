"""Name vLLM-Omni's modules as diffusers does. Its loaders keep no table of their renames, but follow a few rules."""

import re
from collections.abc import Mapping
from typing import Any

from paritycheck.dump.sites import parent_of
from paritycheck.hooks.engines.protocol import Names
from paritycheck.hooks.tensors.nested import ancestry

# Marks a module whose own name means something else in diffusers.
NATIVE = "vllm-omni:"
_FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "add_kv_proj": ("add_q_proj", "add_k_proj", "add_v_proj")}
_HEAD_NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")


def _fused_parts(model: Any) -> dict[str, tuple[str, ...]]:
    """A model lists its fused layers on its class, or once its weights have been loaded."""
    stacked: dict[str, dict[str, None]] = {}
    for whole, part, *_ in getattr(model, "stacked_params_mapping", ()):
        stacked.setdefault(_last(whole), {})[_last(part)] = None
    listed = {**getattr(model, "packed_modules_mapping", {}), **stacked}
    return _FUSED | {name: tuple(parts) for name, parts in listed.items()}


def _last(path: str) -> str:
    return path.strip(".").rpartition(".")[2]


def diffusers_names(model: Any, layers: Mapping[str, Any]) -> Names:
    parts = _fused_parts(model)
    names = Names(modules={"": ""})
    for path in filter(None, layers):
        parent, last, layer = parent_of(path), _last(path), layers[path]
        prefix = names.modules[parent].removeprefix(NATIVE)
        own = re.sub(r"^net_(\d+)$", r"net.\1", last)
        if last == "to_out" and "LinearBase" in ancestry(type(layer)):
            own = "to_out.0"
        elif last == "dropout" and names.modules.get(f"{parent}.to_out", "").endswith(".0"):
            own = "to_out.1"
        name = names.modules[path] = f"{prefix}.{own}".removeprefix(".")
        if _modulates(layer):
            names.modules[path] = NATIVE + name
        elif last == "layernorm" and _modulates(layers[parent]):
            names.modules[path] = prefix
        elif len(parts.get(last, ())) == len(getattr(layer, "output_partition_sizes", ())) > 1:
            names.fused[path] = tuple(f"{prefix}.{part}".removeprefix(".") for part in parts[last])
        elif last in _HEAD_NORMS and "SD3CrossAttention" in ancestry(type(layers[parent])):
            names.transposed.add(path)
        elif "OutputScaleShiftPrepare" in ancestry(type(layer)):
            names.owners[path] = prefix
    return names


def _modulates(layer: Any) -> bool:
    """This norm includes the scale and shift that follow it. Its child is what diffusers has under its name."""
    return any(
        base.__name__ == "AdaLayerNorm" and base.__module__.startswith("vllm_omni.") for base in type(layer).__mro__
    )
