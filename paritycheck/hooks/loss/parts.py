"""Tell which of a DiT's weights, and which shard of it, each tensor of an optimizer is. Nothing is gathered."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

from paritycheck.hooks.tensors.nested import ancestry

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\.")


@dataclass(frozen=True)
class Part:
    """A range of the elements that this process has of one of the optimizer's tensors."""

    # None where it is no DiT's weight.
    name: str | None
    shard: str
    matrix: bool
    span: slice | None = None


@lru_cache(maxsize=1 << 15)
def _prefix(path: str) -> str:
    return _WRAPPERS.sub("", f"{path}.") if path else ""


def named_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        # Under ZeRO-3, looking a weight up by its name would gather it.
        if weights := [(name, weight) for name, weight in dict.items(module._parameters) if weight is not None]:
            prefix = _prefix(path)
            yield from ((prefix + name, weight) for name, weight in weights)


class Names:
    """The DiTs' weights and modules by identity. Of several trained DiTs, all but the first have a prefix."""

    def __init__(self, models: Sequence[Any]) -> None:
        self.weights: dict[int, str] = {}
        self.modules: dict[int, str] = {}
        self.with_gradient: dict[int, str] = {}
        # For each of ZeRO's flat partitions, by its address, the weights that lie in it.
        self.partitions: dict[int, list[tuple[str, bool, slice]]] = {}
        for number, model in enumerate(models, 1):
            for path, module in model.named_modules():
                prefix = (f"(DiT {number})." if number > 1 else "") + _prefix(path)
                self.modules[id(module)] = prefix
                # Under ZeRO-3, looking a weight up by its name would gather it.
                for name, weight in dict.items(module._parameters):
                    if weight is not None and weight.requires_grad and id(weight) not in self.weights:
                        self.weights[id(weight)] = prefix + name
                        self._add_partition(prefix + name, weight)
                        if weight.is_leaf and weight.grad is not None:
                            self.with_gradient[id(weight)] = prefix + name

    def _add_partition(self, name: str, weight: Any) -> None:
        own = vars(weight)
        if (mapping := own.get("_hp_mapping")) is not None:
            flat, start, size = mapping.hp_fragment, mapping.hp_fragment_address.start, mapping.hp_fragment.numel()
        elif (zero := own.get("_z3_optimizer")) is not None:
            group, start, size = zero.grad_position[zero.get_param_id(weight)]
            flat = zero.fp32_partitioned_groups_flat[group]
        else:
            return
        entry = name, len(own.get("ds_shape", weight.shape)) > 1, slice(start, start + size)
        self.partitions.setdefault(flat.untyped_storage().data_ptr(), []).append(entry)


def parts_of(tensor: Any, local: Tensor, names: Names, rank: int) -> Iterator[Part]:
    own, own_shard = vars(tensor), f"rank {rank}"
    if "_shard_param_infos" in own:
        yield from _flat_parts(own, names.modules, own_shard)
    elif (name := names.weights.get(id(tensor))) is not None:
        # FSDP1 with use_orig_params leaves each weight a flat view of whatever this rank has of it.
        flattened = own.get("_fsdp_flattened", False)
        yield Part(name, own_shard if flattened else _shard(tensor, own_shard), tensor.dim() > 1)
    elif partition := names.partitions.get(local.untyped_storage().data_ptr()):
        yield from (Part(name, own_shard, matrix, span) for name, matrix, span in partition)
    else:
        yield Part(None, own_shard, tensor.dim() > 1)


def _flat_parts(flat: Mapping[str, Any], modules: Mapping[int, str], shard: str) -> Iterator[Part]:
    """FSDP1's flat parameter."""
    for weight, shape, place in zip(flat["_param_infos"], flat["_shapes"], flat["_shard_param_infos"], strict=True):
        if place.in_shard:
            prefix = modules.get(id(weight.module))
            span = slice(place.offset_in_shard, place.offset_in_shard + place.numel_in_shard)
            yield Part(None if prefix is None else prefix + weight.param_name, shard, len(shape) > 1, span)


def _shard(tensor: Any, own_shard: str) -> str:
    if "DTensor" not in ancestry(type(tensor)):
        return ""
    # A gradient that is still a partial sum is this rank's own.
    if any(placement.is_partial() for placement in getattr(tensor.grad, "placements", ())):
        return own_shard
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    return ",".join(f"{at}/{size}" for placement, at, size in axes if size > 1 and not placement.is_replicate())
