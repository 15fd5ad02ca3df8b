"""Rebuild the trainer's model on a device that is free, and run a row through it in three lanes."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritycheck import private
from paritycheck.dump import sites
from paritycheck.dump.opened import Stored
from paritycheck.dump.tokens import sketched_elements
from paritycheck.errors import InputError
from paritycheck.model.roles import are_offsets
from paritycheck.model.view import ModelView
from paritycheck.replay.doubts import NotReplayable, needs_model
from paritycheck.replay.forward.devices import chosen_device, full_precision, is_out_of_memory
from paritycheck.replay.forward.forced import SIDES, Forcing
from paritycheck.replay.forward.kept import as_tensor
from paritycheck.replay.forward.lanes import Lane, Stop, Swaps, watch
from paritycheck.replay.forward.rebuild import Rebuilt, describe, named_builder, rebuild
from paritycheck.replay.readings import Reading
from paritycheck.replay.script import Script, ValuesMissing, input_readings, plain_arguments
from paritycheck.replay.weights import Weights

# Enough for the lanes to share a layer's weight, bias and adapter.
_WEIGHTS_HELD = 4
_KEYS = re.compile(r"\[(\d+)\]|([^.\[\]]+)")
_CPU = torch.device("cpu")
# Called with the points that are done, and their number.
Advance = Callable[[int, int], None]
# Given the lanes, it makes what is called at each of their stops.
Visitor = Callable[[Sequence[Lane]], Callable[[Sequence[Stop]], list[Swaps]]]


class Replayer:
    """Keeps the rebuilt model from one row to the next."""

    def __init__(self, model: str | None, weights: Weights, device: str | None) -> None:
        self._builder = named_builder(model) if model else None
        self._weights = weights
        self.device = chosen_device(device)
        self._built: tuple[object, Rebuilt] | None = None

    def replay(self, script: Script, advance: Advance) -> list[Reading]:
        """Force each module to the captured values, and measure it."""
        found: list[Reading] = []

        def visitor(lanes: Sequence[Lane]) -> Forcing:
            found.clear()
            return Forcing(script, lanes, self.device, found.append, advance)

        self._run(script, visitor)
        return found

    def sketch(self, script: Script) -> dict[str, np.ndarray]:
        """With nothing forced: by site, the sketch of each side's exact forward and of the plain one.

        The DiT's outputs are given whole.
        """
        found: dict[str, np.ndarray] = {}

        def visit(stops: Sequence[Stop]) -> list[Swaps]:
            for site, tensor in stops[0].tensors.items():
                point = script.points.get(site)
                if point and tensor.is_floating_point() and tensor.numel() == np.prod(point.tensors[0].shape) > 0:
                    places = torch.from_numpy(sketched_elements(tensor.numel())).to(tensor.device)
                    own = (
                        stop.tensors[site].take(places) if stop.path else stop.tensors[site].flatten() for stop in stops
                    )
                    found[site] = np.stack([one.cpu().double().numpy() for one in own])
            return [{} for _ in stops]

        self._run(script, lambda lanes: visit)
        return found

    def _run(self, script: Script, visitor: Visitor) -> None:
        while True:
            try:
                return self._try_inputs(script, visitor)
            except (NotReplayable, MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.device == _CPU:
                    raise NotReplayable(
                        "this machine ran out of memory. A row needs about three forwards' worth without grad, "
                        "in fp32. Compare where there is more"
                    ) from None
            # The failed attempt's tensors are free only once its error is gone.
            self.device, self._built = _CPU, None
            torch.cuda.empty_cache()

    def _try_inputs(self, script: Script, visitor: Visitor) -> None:
        dtype = torch.float64 if script.dtype == "float32" else torch.float32
        rebuilt, failures = self._rebuilt(script, dtype), []
        for inputs in input_readings(script):
            try:
                with full_precision(self.device):
                    return self._walk(script, rebuilt, dtype, inputs, visitor)
            except (ValuesMissing, NotReplayable, InputError):
                raise
            # The model's code may raise anything.
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                failures.append(error)
        raise needs_model(
            f"the rebuilt {script.layout.model} failed on the recorded inputs ({describe(failures[0])})"
        ) from failures[0]

    def _rebuilt(self, script: Script, dtype: torch.dtype) -> Rebuilt:
        parts = script.parts[0].items()
        shapes = [(path, name, held.shape) for path, part in parts for name, (held, _) in part.weights.items()]
        key = (script.layout.model, script.layout.config, script.layout.modules, shapes, dtype)
        if self._built is None or self._built[0] != key:
            self._built = key, rebuild(script, self._builder, dtype, self.device)
            watch(self._built[1].model)
        return self._built[1]

    def _walk(
        self, script: Script, rebuilt: Rebuilt, dtype: torch.dtype, inputs: dict[str, Stored], visitor: Visitor
    ) -> None:
        @lru_cache(maxsize=_WEIGHTS_HELD)
        def load(name: str, weight: Stored, used_as: str) -> Tensor:
            values = as_tensor(self._weights.load(weight, name), self.device)
            return _widened(values.to(getattr(torch, used_as)), dtype)

        lanes = [
            Lane(rebuilt, script.parts[0], load, dtype),
            Lane(rebuilt, script.parts[1], load, dtype),
            Lane(rebuilt, script.parts[1], load, torch.float32, script.dtype, script.reduced),
        ]
        visit, plain = visitor(lanes), private.recalled(plain_arguments(script.row), type(rebuilt.model))
        try:
            stops = [
                lane.start(_nested(plain | self._tensors(script, inputs, side, lane.dtype)))
                for lane, side in zip(lanes, SIDES, strict=True)
            ]
            while True:
                stop = stops[0]
                if any((other.path, other.tensors.keys()) != (stop.path, stop.tensors.keys()) for other in stops):
                    raise NotReplayable(
                        f"the model takes another path at {stop.path} on each side's values. Waive those sites"
                    )
                swaps = visit(stops)
                if not stop.path:
                    return
                stops = [lane.resume(own) for lane, own in zip(lanes, swaps, strict=True)]
        finally:
            for lane in lanes:
                lane.close()

    def _tensors(self, script: Script, inputs: dict[str, Stored], side: int, dtype: torch.dtype) -> dict[str, Any]:
        view = script.view
        values = {site: stored.load() for site, stored in inputs.items()}
        for index, site in enumerate(view.plan.sites if side else ()):
            # A timestep that is compared where a module takes it is not in the unit of the model's input.
            if site in values and not view.equal[index] and index not in view.plan.taken:
                both = view.plan.values(view.pair, index)
                values[site] = both and both[1]
        tensors = {site: _widened(as_tensor(one, self.device), dtype) for site, one in values.items()}
        return {sites.input_name(site): _as_given(script.row.view, site, one) for site, one in tensors.items()}


def _as_given(view: ModelView, site: str, row: Tensor) -> Tensor | list[Tensor]:
    """Capture records a row as a stack of one, in whatever form the model takes its batch."""
    if view.batch == "packed" and are_offsets(site) and row.shape == (1,):
        return torch.cat([torch.zeros_like(row), row])
    if site not in view.cut:
        return row
    if view.batch == "second":
        return row.transpose(0, 1)
    return row[0] if view.batch == "packed" else [row[0]]


def _widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Arguments from their sites' names: `a[0]` is an item of a list, and `a.b` of a dictionary."""
    tree: dict[Any, Any] = {}
    for name, value in flat.items():
        *keys, last = (int(index) if index else key for index, key in _KEYS.findall(name))
        node = tree
        for key in keys:
            node = node.setdefault(key, {})
        node[last] = value

    def listed(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node and all(isinstance(key, int) for key in node):
            return [listed(node.get(index)) for index in range(max(node) + 1)]
        return {key: listed(value) for key, value in node.items()}

    return listed(tree)
