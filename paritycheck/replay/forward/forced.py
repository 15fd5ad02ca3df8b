"""Replay one pair of rows, with every module forced to captured values, so that each one's own error shows alone.

Three forwards advance side by side: an exact one for each side, and a plain one that rounds after every operator.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump import sites
from paritycheck.dump.reader import Stored
from paritycheck.dump.sites import lies_in
from paritycheck.errors import InputError
from paritycheck.measure.limits import unit_of
from paritycheck.numerics.dtypes import epsilon, is_float
from paritycheck.replay.forward.arithmetic import as_activation, coarsened_to, is_activation
from paritycheck.replay.forward.lanes import Lane, Stop, Swaps, watch
from paritycheck.replay.forward.measure import measure
from paritycheck.replay.forward.rebuild import Rebuilt, describe, named_builder, rebuild
from paritycheck.replay.readings import Reading, Sizes
from paritycheck.replay.script import NotReplayable, Point, Script, ValuesMissing, input_readings, plain_arguments

# An argument this small, such as a timestep, is not forced: what its rounding leads to is judged.
SCALAR_ELEMENTS = 8
# An argument that is this far from the replay's, as a share of its values, has another meaning.
ANOTHER_MEANING = 0.25
# The side whose captured values each lane is given.
_SIDES = (0, 1, 1)
_FORCED = "_paritycheck_forced"
# Enough for the lanes to share a layer's weight, bias and adapter.
_WEIGHTS_HELD = 4
# Called with the points that are done, and their number.
Advance = Callable[[int, int], None]
_KEYS = re.compile(r"\[(\d+)\]|([^.\[\]]+)")


class Replayer:
    """Keeps the rebuilt model from one row to the next."""

    def __init__(self, model: str | None) -> None:
        self._builder = named_builder(model) if model else None
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._built: tuple[object, Rebuilt] | None = None

    def replay(self, script: Script, advance: Advance) -> list[Reading]:
        dtype = torch.float64 if script.dtype == "float32" else torch.float32
        shapes = [
            (path, name, held.shape)
            for path, part in script.parts[0].items()
            for name, (held, _) in part.weights.items()
        ]
        key = (script.layout.model, script.layout.config, script.layout.modules, shapes, dtype)
        if self._built is None or self._built[0] != key:
            self._built = key, rebuild(script, self._builder, dtype, self._device)
            watch(self._built[1].model)
        failures = []
        for inputs in input_readings(script):
            try:
                with _full_precision(self._device):
                    return _Walk(script, self._built[1], dtype, self._device, advance).run(inputs)
            except (ValuesMissing, NotReplayable, InputError, MemoryError):
                raise
            # The model's code may raise anything.
            except Exception as error:
                failures.append(error)
        raise NotReplayable(
            f"the rebuilt {script.layout.model} failed on the recorded inputs ({describe(failures[0])}). "
            "Give --model MODULE:CLASS, naming a function that returns the model as the trainer builds it"
        ) from failures[0]


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Without TF32, which a caller's process may have turned on."""
    with ExitStack() as stack:
        for backend, name, exact in _precision_switches(device):
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, exact)
        yield


def _precision_switches(device: torch.device) -> list[tuple[object, str, object]]:
    """Since torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set, so the newer one is used."""
    backends = torch.backends
    on_cuda = device.type == "cuda"
    if not hasattr(backends.cudnn, "conv"):
        return [(one, "allow_tf32", False) for one in (backends.cuda.matmul, backends.cudnn) if on_cuda]
    library: Any = backends.cudnn if on_cuda else backends.mkldnn
    return [
        (one, "fp32_precision", "ieee") for one in (backends.cuda.matmul if on_cuda else library.matmul, library.conv)
    ]


def _tensor(values: np.ndarray | None, device: torch.device) -> Tensor:
    if values is None:
        raise ValuesMissing
    raw = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, values.dtype.name)).reshape(values.shape).to(device)


def _widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


@dataclass
class _Segment:
    """What has run since the last point."""

    # The innermost module around all of it.
    scope: str = ""
    unseen: list[str] = field(default_factory=list)
    # A point that was left unforced because it may have another meaning.
    suspect: Reading | None = None
    rounded_scalar: tuple[str, float, float] | None = None


class _Walk:
    def __init__(
        self, script: Script, rebuilt: Rebuilt, dtype: torch.dtype, device: torch.device, advance: Advance
    ) -> None:
        self.script, self.dtype, self.device, self.advance = script, dtype, device, advance

        @lru_cache(maxsize=_WEIGHTS_HELD)
        def load(weight: Stored, used_as: str) -> Tensor:
            return _widened(_tensor(weight.load(), device).to(getattr(torch, used_as)), dtype)

        self.lanes = [
            Lane(rebuilt, script.parts[0], load, dtype),
            Lane(rebuilt, script.parts[1], load, dtype),
            Lane(rebuilt, script.parts[1], load, torch.float32, script.dtype, script.reduced),
        ]
        # The modules that are open, each with the points among its arguments.
        self.open: list[tuple[str, list[Point]]] = [("", [])]
        self.segment = _Segment()
        self.count = itertools.count(1)
        self.readings: list[Reading] = []

    def run(self, inputs: dict[str, Stored]) -> list[Reading]:
        try:
            stops = [
                lane.start(self._arguments(inputs, side, lane)) for lane, side in zip(self.lanes, _SIDES, strict=True)
            ]
            while True:
                swaps = self._visit(stops)
                if not stops[0].path:
                    return self.readings
                stops = [lane.resume(own) for lane, own in zip(self.lanes, swaps, strict=True)]
        finally:
            for lane in self.lanes:
                lane.close()

    def _arguments(self, inputs: dict[str, Stored], side: int, lane: Lane) -> dict[str, Any]:
        view, flat = self.script.view, plain_arguments(self.script.row)
        values = {site: stored.load() for site, stored in inputs.items()}
        for index, site in enumerate(view.plan.sites if side else ()):
            if site in values and not view.equal[index]:
                both = view.plan.values(view.pair, index)
                values[site] = both and both[1]
        flat |= {
            sites.input_name(site): _widened(_tensor(one, self.device), lane.dtype) for site, one in values.items()
        }
        return _nested(flat)

    def _visit(self, stops: Sequence[Stop]) -> list[Swaps]:
        stop = stops[0]
        if any((other.path, other.tensors.keys()) != (stop.path, stop.tensors.keys()) for other in stops):
            raise NotReplayable(f"the model takes another path at {stop.path} on each side's values. Waive those sites")
        swaps: list[Swaps] = [{} for _ in stops]
        met: list[Point] = []
        for site, tensor in stop.tensors.items():
            point = self.script.points.get(site)
            if point is not None and tensor.numel() == np.prod(point.tensors[0].shape) > 0:
                self.advance(next(self.count), len(self.script.points))
                computed = [other.tensors[site] for other in stops]
                if (forced := self._force(stop, site, point, computed)) is not None:
                    met.append(point)
                    for own, before, after in zip(swaps, computed, forced, strict=True):
                        own[id(before)] = after
        if not stop.path and not 0 < len(met) == sum(map(sites.is_output, self.script.points)):
            raise ValueError("its output has another form than the recorded one")
        if stop.entering:
            self.open.append((stop.path, met))
        else:
            self.open.pop()
        here = self.open[-1][0] if self.open else ""
        if met:
            self.segment = _Segment(here)
        elif not stop.entering:
            self.segment.unseen.append(stop.path)
            self.segment.scope = _around(self.segment.scope, here)
        return swaps

    def _force(self, stop: Stop, site: str, point: Point, computed: list[Tensor]) -> list[Tensor] | None:
        """Measure a point, and return what each lane goes on with; None to leave it to the next point."""
        if all(
            vars(one).get(_FORCED) == (point.tensors[side], one._version)
            for one, side in zip(computed, _SIDES, strict=True)
        ):
            return computed
        captured = [_tensor(stored.load(), self.device).reshape(computed[0].shape) for stored in point.tensors]
        # A mask may be of truth values for one kernel, and of numbers to add for another.
        if stop.path and len({_kind(one) for one in (*captured, computed[0])}) > 1:
            return None
        if stop.entering and computed[0].numel() <= SCALAR_ELEMENTS and not self.script.rounds_scalars:
            self._note_scalar(site, captured)
            return None
        wide = [one.to(computed[0].dtype) for one in captured]
        tiny = max(torch.finfo(one.dtype).tiny if one.is_floating_point() else 0.0 for one in captured)
        sizes = measure(
            (wide[0], wide[1]), (computed[0], computed[1]), computed[2], self._unit(point, computed[2]), tiny
        )
        reading = self._reading(stop, site, sizes)
        if sizes.excess or sizes.unlike_the_model:
            # Masks and positions are in whatever form a kernel wants them, and count by what they lead to.
            if not point.certain or (stop.entering and not is_activation(computed[0])):
                if sizes.excess and sizes.excess.size < ANOTHER_MEANING:
                    self.segment.suspect = self.segment.suspect or reading
                return None
            reading = replace(
                self.segment.suspect or reading,
                skipped=self._skipped(stop, point, sizes.excess.side) if sizes.excess else None,
                rounded_scalar=self.segment.rounded_scalar,
            )
        self.readings.append(reading)
        forced = [wide[0], wide[1], wide[1].to(computed[2].dtype, copy=True)]
        for one, before, side in zip(forced, computed, _SIDES, strict=True):
            vars(one)[_FORCED] = (point.tensors[side], one._version)
            if is_activation(before):
                as_activation(one)
        return forced

    def _unit(self, point: Point, plain: Tensor) -> float:
        """A tensor's precision is the coarsest of the model's, its dtype's, and that of the products that made it."""
        finer = min((one.dtype for one in point.tensors if is_float(one.dtype)), key=epsilon, default="float64")
        return unit_of(max(self.script.dtype, finer, coarsened_to(plain) or "float64", key=epsilon))

    def _reading(self, stop: Stop, site: str, sizes: Sizes) -> Reading:
        """An argument is the work of the innermost open module in which all since the last point has run."""
        owner = stop.path
        if stop.entering:
            owner = next(path for path, _ in reversed(self.open) if _around(path, self.segment.scope) == path)
        unit = self.script.view.units.get(owner)
        kind = unit.left.class_name if unit else ""
        return Reading(site=site, owner=owner, kind=kind, sizes=sizes, unseen=tuple(self.segment.unseen))

    def _note_scalar(self, site: str, captured: list[Tensor]) -> None:
        left, right = (one.reshape(-1).double() for one in captured)
        if not torch.equal(left, right) and torch.allclose(left, right, rtol=2 * epsilon("bfloat16"), atol=0):
            at = int((left - right).abs().argmax())
            self.segment.rounded_scalar = self.segment.rounded_scalar or (site, float(left[at]), float(right[at]))

    def _skipped(self, stop: Stop, point: Point, side: int) -> str | None:
        """The module that the faulty side left out: what it was to be given came through unchanged."""
        for given in () if stop.entering else self.open[-1][1]:
            if given.tensors[side].digest == point.tensors[side].digest:
                return stop.path
        # The trainer gave a tensor to a module that the right side never called, and there that tensor arrives here.
        before = {
            ours.digest
            for ours, theirs in (p.tensors for p in self.script.points.values())
            if theirs.digest == point.tensors[1].digest
        }
        for path in sorted(self.segment.unseen, key=lambda path: path.count(".")):
            unit = self.script.view.units.get(path)
            if unit and any(taken.digest in before for _, taken in unit.left.arguments.values()):
                return path
        return None


def _kind(tensor: Tensor) -> tuple[bool, bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex(), tensor.dtype is torch.bool


def _around(one: str, other: str) -> str:
    """The innermost path that holds both."""
    while one and not lies_in(other, one):
        one = sites.parent_of(one)
    return one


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
