"""Read vLLM-Omni's LoRA layers.

The engine multiplies B by the adapter's scale as it loads it, and that product cannot be divided exactly. So B is
remembered as it arrived, and reported with its scale wherever the two still give the bits that the layer holds.
"""

import functools
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paritycheck.dump.schema import Lora
from paritycheck.hooks.capture.current import guarded, note
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.engines.omni.context import DIFFUSION
from paritycheck.hooks.tensors.signature import Signature

# Its layers do not know their adapter's name.
_ADAPTER = "lora"


@dataclass(frozen=True)
class Sent:
    """One slice's adapter as the trainer sent it. A fused projection has a slice for each of its parts."""

    up: Tensor
    # alpha / rank, and the request's lora_scale. B is rounded after each.
    scale: float
    strength: float


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class OmniLora:
    layer: Any
    bound: MutableMapping[Any, list[Sent | None]]

    def _slices(self) -> list[Sent | None]:
        return self.bound.get(self.layer) or [None] * len(self.layer.lora_b_stacked)

    def _rank(self) -> int:
        """The buffers are padded to a rank that vLLM allows."""
        ranks = [sent.up.shape[1] for sent in self._slices() if sent]
        return max(ranks, default=self.layer.lora_b_stacked[0].shape[-1])

    def adapters(self) -> list[str]:
        return [_ADAPTER] if any(self.layer._diffusion_lora_active_slices) else []

    def state(self) -> Lora | tuple[Lora, ...]:
        states = tuple(
            Lora(state="active", scale=sent.scale * sent.strength if sent else 1.0, rank=self._rank())
            if active
            else Lora(state="off")
            for active, sent in zip(self.layer._diffusion_lora_active_slices, self._slices(), strict=True)
        )
        return states[0] if len(set(states)) == 1 else states

    def factors(self) -> dict[str, Tensor]:
        if not self.adapters():
            return {}
        layer, rank, slices = self.layer, self._rank(), self._slices()
        if not any(slices):
            note("vLLM-Omni's adapter was not seen as it was loaded, so its B is recorded with the scale folded in.")
        whole: Any = [sent and sent.up for sent in slices]
        own = _listed(layer.slice_lora_b(whole if len(whole) > 1 else whole[0])) if any(slices) else whole
        ups = [
            _unfolded(held[0, 0, :, :rank], up, sent)
            for held, up, sent in zip(layer.lora_b_stacked, own, slices, strict=True)
        ]
        downs = [held[0, 0, :rank] for held in layer.lora_a_stacked]
        return {"lora_A": torch.stack(downs) if len(downs) > 1 else downs[0], "lora_B": torch.cat(ups)}


def _unfolded(held: Tensor, up: Tensor | None, sent: Sent | None) -> Tensor:
    if sent is None or up is None:
        return held
    up = torch.nn.functional.pad(up, (0, held.shape[1] - up.shape[1]))
    folded = (up * sent.scale * sent.strength).to(held)
    return torch.where(folded == held, up.to(held), held / (sent.scale * sent.strength))


class LoraHooks:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self.bound: MutableMapping[Any, list[Sent | None]] = weakref.WeakKeyDictionary()
        # B and its scale before they were multiplied, by their A: that one tensor reaches the layer as it is.
        self._arrived = WeakIdKeyDictionary()
        self._strength = 1.0

    def install(self) -> None:
        self._patches.imports.when_imported(f"{DIFFUSION}.lora.manager", self._hook)

    @guarded
    def _hook(self, manager: ModuleType) -> None:
        from vllm_omni.diffusion.lora.layers import DiffusionBaseLinearLayerWithLoRA

        self._before(manager.LoRALayerWeights, "optimize", self._folding)
        self._before(manager.PackedLoRALayerWeights, "optimize", self._folding)
        self._before(manager.DiffusionLoRAManager, "_activate_adapter", self._activating)
        self._before(DiffusionBaseLinearLayerWithLoRA, "set_lora", self._binding)

    def _before(self, cls: type, name: str, listen: Callable[[Any, dict[str, Any]], None]) -> None:
        signature = Signature.of(getattr(cls, name), skip=1)

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
                listen(owner, signature.bind(args, kwargs))
                return original(owner, *args, **kwargs)

            return method

        self._patches.hook(cls, name, wrap)

    @guarded
    def _folding(self, weights: Any, given: dict[str, Any]) -> None:
        for down, up, scale in zip(*map(_listed, (weights.lora_a, weights.lora_b, weights.scaling)), strict=True):
            if down is not None and up is not None and down not in self._arrived:
                self._arrived[down] = up.detach().clone(), float(scale)

    @guarded
    def _activating(self, manager: Any, given: dict[str, Any]) -> None:
        self._strength = float(given["scale"])

    @guarded
    def _binding(self, layer: Any, given: dict[str, Any]) -> None:
        downs, ups = _listed(given["lora_a"]), _listed(given["lora_b"])
        slices: list[Sent | None] = [None] * len(layer.lora_b_stacked)
        start = 0
        for index, (down, up) in enumerate(zip(downs[: len(slices)], ups, strict=False)):
            if down is None or up is None or down not in self._arrived:
                continue
            arrived, scale = self._arrived[down]
            # An adapter that was trained on the fused layer has one A, and a B that the engine cuts up.
            if len(arrived) != len(up):
                arrived, start = arrived[start : start + len(up)], start + len(up)
            slices[index] = Sent(arrived, scale, self._strength) if scale * self._strength else None
        self.bound[layer] = slices
