"""Find LoRA wrappers, and read PEFT's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paritycheck.dump.schema import Lora
from paritycheck.hooks.engines.protocol import Engine, LoraLayer
from paritycheck.hooks.model.sharding import below_fsdp1, parameters_of
from paritycheck.hooks.tensors.nested import ancestry


def lora_layer(module: Any, engines: Sequence[Engine]) -> LoraLayer | None:
    if "BaseTunerLayer" in ancestry(type(module)):
        return PeftLora(module)
    return next(filter(None, (engine.lora_layer(module) for engine in engines)), None)


@dataclass(frozen=True)
class PeftLora:
    layer: Any

    def adapters(self) -> list[str]:
        layer = self.layer
        return [] if layer.disable_adapters else list(layer.merged_adapters or layer.active_adapters)

    def _held(self) -> list[str]:
        """A layer may lack an adapter that is active, and PEFT has tuners other than LoRA."""
        known = self.layer._modules.get("lora_A", ())
        return [name for name in self.adapters() if name in known]

    def state(self) -> Lora:
        layer, names = self.layer, self._held()
        if not names:
            return Lora(state="off")
        dropout = layer._modules["lora_dropout"]._modules[names[0]]
        return Lora(
            state="merged" if layer.merged_adapters else "active",
            scale=float(layer.scaling[names[0]]),
            rank=layer.r[names[0]],
            dropout=float(vars(dropout).get("p", 0.0)) if dropout.training else 0.0,
        )

    def factors(self) -> dict[str, Tensor]:
        """Every parameter of the active adapters: LoRA's factors, DoRA's magnitude, and those of other tuners."""
        found, held = {}, self._held()
        names = held + [name for name in self.adapters() if name not in held]
        for kind in self.layer.adapter_layer_names:
            table = self.layer._modules.get(kind)
            if table is None:
                continue
            own = parameters_of(table)
            for index, name in enumerate(names):
                site = f"{kind}.{name}" if index else kind
                if name in own:
                    found[site] = own[name]
                elif name in table._modules:
                    for part, tensor in parameters_of(below_fsdp1(table._modules[name])).items():
                        found[site if part == "weight" else f"{site}.{part}"] = tensor
        return found
