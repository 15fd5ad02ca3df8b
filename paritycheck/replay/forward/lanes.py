"""One forward of the rebuilt model that stops at every module, so that several can advance side by side.

A forward cannot be paused from outside, so each runs in a thread. Only one thread runs at a time.
"""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn

from paritycheck.dump import sites
from paritycheck.dump.opened import Stored
from paritycheck.hooks.tensors.nested import named_tensors
from paritycheck.hooks.tensors.signature import forward_signature
from paritycheck.numerics.devices import Product
from paritycheck.replay.forward.arithmetic import Arithmetic, as_activation
from paritycheck.replay.forward.rebuild import Rebuilt
from paritycheck.replay.script import Part

# A weight's values in the replay's dtype, given its name, the weight, and the dtype that the run saw it in.
Loader = Callable[[str, Stored, str], Tensor]
# The tensors to put in place of others, by the id of each.
Swaps = dict[int, Tensor]


@dataclass(frozen=True)
class Stop:
    """A module is entered or has returned. The DiT's own return is the last stop."""

    path: str
    entering: bool
    # Its arguments or its outputs, by site.
    tensors: dict[str, Tensor]


class _Cancelled(BaseException):
    pass


class _Current(threading.local):
    lane: "Lane"


_current = _Current()


class Lane:
    def __init__(
        self,
        rebuilt: Rebuilt,
        parts: Mapping[str, Part],
        load: Loader,
        dtype: torch.dtype,
        rounds_to: str | None = None,
        reduced: Mapping[Product, str] | None = None,
    ) -> None:
        self.dtype = dtype
        self._model, self._parts, self._load = rebuilt.model, parts, load
        weights = {key: self._reader(*place) for key, place in rebuilt.placeholders.items()}
        self._arithmetic = Arithmetic(dtype, weights, rounds_to, reduced or {})
        self._calls: Counter[str] = Counter()
        self._replies: SimpleQueue[Swaps | None] = SimpleQueue()
        self._stops: SimpleQueue[Stop | BaseException] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, arguments: dict[str, Any]) -> Stop:
        self._thread = threading.Thread(target=self._run, args=(arguments,), daemon=True)
        self._thread.start()
        return self._next()

    def resume(self, swaps: Swaps) -> Stop:
        self._replies.put(swaps)
        return self._next()

    def close(self) -> None:
        self._replies.put(None)
        if self._thread is not None:
            self._thread.join()

    def _next(self) -> Stop:
        if isinstance(stop := self._stops.get(), BaseException):
            raise stop
        return stop

    def weight(self, path: str, name: str) -> Tensor:
        return self._load(f"{path}.{name}".removeprefix("."), *self._parts[path].weights[name])

    def _reader(self, path: str, name: str, is_parameter: bool = True) -> Callable[[], Tensor]:
        def read() -> Tensor:
            with torch._C.DisableTorchFunction():
                tensor = self.weight(path, name)
            return as_activation(tensor) if is_parameter else tensor

        return read

    def _run(self, arguments: dict[str, Any]) -> None:
        _current.lane = self
        try:
            with torch.no_grad(), self._arithmetic:
                outputs = named_tensors(sites.OUTPUT, self._model(**arguments))
            self._stops.put(Stop("", False, {sites.output_site(i): tensor for i, (_, tensor) in enumerate(outputs)}))
        except BaseException as error:
            self._stops.put(error)

    def _pause(self, stop: Stop) -> Swaps:
        self._stops.put(stop)
        if (swaps := self._replies.get()) is None:
            raise _Cancelled
        return swaps

    def call(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls[path] += 1
        call = sites.repeated_site(path, self._calls[path])
        named = forward_signature(type(module).forward).bind(args, kwargs)
        tensors = {
            sites.argument_site(call, site): tensor
            for name, value in named.items()
            for site, tensor in named_tensors(name, value)
        }
        args, kwargs = _swapped((args, kwargs), self._pause(Stop(path, True, tensors)))
        part = self._parts.get(path)
        if part is not None and part.module is not None:
            # The sides share the model, and may be known to differ in these.
            vars(module).update(
                {
                    name: value
                    for name, value in part.module.settings.items()
                    if name in ("eps", "approximate") and name in vars(module)
                }
            )
        result = type(module).forward(module, *args, **kwargs)
        if part is not None and part.module is not None and (lora := part.module.lora) and lora.state == "active":
            for name in (name for name in part.weights if name.startswith("lora_A")):
                down, up = self._reader(path, name)(), self._reader(path, name.replace("lora_A", "lora_B"))()
                result = result + _adapter(module, (*args, *kwargs.values())[0], down, up) * lora.scale
        return _swapped(result, self._pause(Stop(path, False, dict(named_tensors(call, result)))))


def watch(model: nn.Module) -> None:
    """Send each module's calls through the lane of the thread that makes them."""
    for path, module in model.named_modules():
        if path:
            vars(module)["forward"] = partial(_forward, path, module)


def _forward(path: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _current.lane.call(path, module, args, kwargs)


def _adapter(layer: Any, given: Tensor, down: Tensor, up: Tensor) -> Tensor:
    if down.dim() == 2:
        return nn.functional.linear(nn.functional.linear(given, down), up)
    convolve = getattr(nn.functional, f"conv{down.dim() - 2}d")
    return convolve(convolve(given, down, None, layer.stride, layer.padding), up)


def _swapped(value: Any, swaps: Swaps) -> Any:
    if not swaps or isinstance(value, Tensor):
        return swaps.get(id(value), value)
    if isinstance(value, tuple | list):
        items = [_swapped(item, swaps) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        changed = {name: swaps[id(item)] for name, item in fields.items() if id(item) in swaps}
        return dataclasses.replace(value, **changed) if changed else value
    return {key: _swapped(item, swaps) for key, item in value.items()} if type(value) is dict else value
