"""What the recorder asks of a rollout engine. Nothing outside this folder names one."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from paritycheck.dump.schema import Lora, Scalar

# Which part of a sharded engine a process is: (index, size) under tp, sp and cfg, where the size is above 1.
Parallel = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Names:
    """All keys are the engine's names. What is not listed keeps its name."""

    modules: dict[str, str] = field(default_factory=dict)
    # A fused projection's parts, in the order of their outputs.
    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # A weight's name within its module.
    weights: dict[str, str] = field(default_factory=dict)
    # For a module whose weights diffusers keeps in another: that one's path in diffusers.
    owners: dict[str, str] = field(default_factory=dict)
    # Modules that take and give (batch, tokens, heads, width), where diffusers has the heads before the tokens.
    transposed: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Implied:
    """A call that an engine's fast path stands for, as the plain path would have made it."""

    # The engine's name for the module.
    module: str
    # None where the module was entered, and only its result is handed over later.
    arguments: tuple[Any, ...] | None
    result: Any


# From a module's arguments and result, and the names of the modules that the DiT's call has entered: the calls to
# record in place of the module's output. None records the output as it is.
Shortcut = Callable[[Mapping[str, Any], Any, Container[str]], Iterable[Implied] | None]


class LoraLayer(Protocol):
    """Reads one layer that a LoRA adapter wraps. The wrapper keeps the plain layer as its `base_layer`."""

    @property
    def layer(self) -> Any: ...

    def adapters(self) -> list[str]:
        """The adapters that the layer's output includes."""

    def state(self) -> Lora | tuple[Lora, ...]:
        """One for each part of a fused projection, where they differ."""

    def factors(self) -> dict[str, Tensor]:
        """lora_A and lora_B as this process multiplies them. A further adapter's carry its name."""


class Engine(Protocol):
    """One object for each engine and capture. It is asked in every process, whether or not the engine is loaded."""

    def install(self) -> None:
        """Arrange for the engine's own hooks, such as those on its step, to be set when it is imported."""

    def owns(self, cls: type) -> bool:
        """Whether a model of this class is the engine's, and so on the rollout side."""

    def is_dit(self, cls: type) -> bool: ...

    def watch_class(self, cls: type) -> None:
        """Set the hooks that a watched class needs beside the one on its forward."""

    def arguments(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments, with those that the engine gave the DiT beforehand."""

    def circumstances(self, own: bool) -> dict[str, Any]:
        """The fields of a call's record that the engine knows. `own` says that the model is the engine's."""

    def flags(self, model: Any) -> dict[str, Scalar]:
        """For a model that it owns: the engine's name, and its settings that can change a result's bits."""

    def parallel(self) -> Parallel: ...

    def names(self, model: Any, modules: Mapping[str, Any]) -> Names | None:
        """What diffusers calls the model's modules. They are given by path, parents first, below any wrapper."""

    def shortcuts(self, modules: Mapping[str, Any]) -> dict[str, Shortcut]:
        """For the modules, by path, in which a cache or a fused kernel may stand for other modules."""

    def placeholders(self, model: Any) -> Callable[[Tensor], bool] | None:
        """For a model whose layers are offloaded, a test for the tensors that are left in their weights' place."""

    def returns_bias(self, cls: type) -> bool:
        """Whether a layer of this class returns its bias beside its output."""

    def lora_layer(self, module: Any) -> LoraLayer | None: ...


def row_fraction(asked: float, parallel: Parallel) -> float:
    """A shard of a latent has another key than the whole, so a sequence-sharded process keeps every row."""
    return 1.0 if "sp" in parallel else asked
