"""Reach a module's tensors under FSDP and DeepSpeed without starting a collective.

Under ZeRO-3, `module.weight` and `module._parameters[name]` gather the weight from all ranks. Ranks record different
rows, so one would gather alone and abort the training. Everything that wants a module's tensors comes through here.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from paritycheck.hooks.tensors.memory import has_memory
from paritycheck.hooks.tensors.nested import ancestry, plain

_FSDP1_INNER = "_fsdp_wrapped_module"


def _is_flat(tensor: Tensor | None) -> bool:
    return tensor is not None and "_is_flat_param" in vars(tensor)


def in_flat_parameter(tensor: Tensor) -> bool:
    """FSDP1 joins the weights of a unit in one flat parameter, and gives each module views of it."""
    return _is_flat(tensor) or _is_flat(tensor._base) or "_fsdp_flattened" in vars(tensor)


def below_fsdp1(module: Any) -> Any:
    return module._modules.get(_FSDP1_INNER, module)


def parameters_of(module: Any) -> dict[str, Tensor]:
    """A module's own parameters by name, in whatever state their sharding has left them."""
    found = {name: each for name, each in dict.items(module._parameters) if each is not None and not _is_flat(each)}
    return found | {name: each for name, each in vars(module).items() if type(each) is Tensor and _is_flat(each._base)}


def flat_parameters(module: Any) -> list[Tensor]:
    """Those that a module wraps, or has views of. The unit of a DiT's own weights may lie outside the DiT."""
    found: list[Any] = (
        [getattr(vars(module).get("_handle"), "flat_param", None)] if _FSDP1_INNER in module._modules else []
    )
    found += [view._base for view in parameters_of(module).values()]
    return [*filter(_is_flat, found)]


def gathers_alone(module: Any) -> bool:
    """Whether a module's weights may be whole only within its own forward."""
    return "FSDPModule" in ancestry(type(module)) or any(
        "ds_status" in vars(each) or in_flat_parameter(each) for each in parameters_of(module).values()
    )


def as_seen(given: Tensor, running: bool) -> Tensor | None:
    """The tensor that a forward computes with, or None if this process does not hold it now."""
    own = vars(given)
    if "ds_status" in own and own["ds_status"].name != "AVAILABLE":
        return None
    if "_fsdp_flattened" in own and type(given) is Parameter:
        return None
    # Outside its own forward a DTensor is a shard of the master weight.
    if not running and "DTensor" in ancestry(type(given)):
        return None
    tensor = plain(given)
    return tensor if tensor is not None and has_memory(tensor) else None


def local_shard(given: Tensor) -> Tensor | None:
    """The part of a weight that stays in this process between calls, which is what an update writes."""
    own = vars(given)
    return plain(next((own[name] for name in ("ds_tensor", "_local_shard") if own.get(name) is not None), given))
