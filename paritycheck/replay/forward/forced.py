"""Force every module to captured values, so that each one's own error shows alone.

Three forwards advance side by side: an exact one for each side, and a plain one that rounds after every operator.
Where a side kept only some tokens, the others are the replay's own, in the plain forward as in the exact ones. So
whatever attention or a convolution takes from them is in the yardstick too.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump import sites
from paritycheck.dump.sites import lies_in
from paritycheck.dump.tokens import WHOLE
from paritycheck.measure.limits import unit_of
from paritycheck.numerics.dtypes import epsilon, is_float
from paritycheck.replay.forward.arithmetic import as_activation, coarsened_to, is_activation
from paritycheck.replay.forward.kept import Kept, kept_of
from paritycheck.replay.forward.lanes import Lane, Stop, Swaps
from paritycheck.replay.forward.measure import measure
from paritycheck.replay.forward.norms import with_gain, with_norms
from paritycheck.replay.forward.quantization import Quantizing
from paritycheck.replay.readings import Drift, Excess, Reading, Sizes
from paritycheck.replay.script import Point, Script, ValuesMissing

# An argument this small, such as a timestep, is not forced: what its rounding leads to is judged.
SCALAR_ELEMENTS = 8
# An argument that is this far from the replay's, as a share of its values, has another meaning.
ANOTHER_MEANING = 0.25
# The side whose captured values each lane is given.
SIDES = (0, 1, 1)
# A fault in the tokens that were not kept may come back through attention up to this many times as large.
_KNOCK_ON = 2.0
_FORCED = "_paritycheck_forced"
_MIXING = ("Conv", "Group", "Instance", "Batch", "Attention", "Attn", "Pool")


@dataclass
class _Segment:
    """What has run since the last point."""

    # The innermost module around all of it.
    scope: str = ""
    unseen: list[str] = field(default_factory=list)
    # A point that was left unforced because it may have another meaning.
    suspect: Reading | None = None
    rounded_scalar: tuple[str, float, float] | None = None


@dataclass(frozen=True)
class _Open:
    """A module that has been entered."""

    path: str
    # The points among its arguments.
    points: list[Point]
    # Each lane's first argument.
    given: list[Tensor]


class Forcing:
    def __init__(
        self,
        script: Script,
        lanes: Sequence[Lane],
        device: torch.device,
        found: Callable[[Reading], None],
        advance: Callable[[int, int], None],
    ) -> None:
        self.script, self.device, self.found, self.advance = script, device, found, advance
        self.quantizing = Quantizing(script, lanes)
        self.open = [_Open("", [], [])]
        self.segment = _Segment()
        self.entered_last = False
        self.count = itertools.count(1)
        # Whether some tokens have gone unforced, and the largest fault that may be in them.
        self.drifting, self.loose_fault = False, 0.0

    def __call__(self, stops: Sequence[Stop]) -> list[Swaps]:
        stop = stops[0]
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
        self.entered_last = stop.entering
        if stop.entering:
            firsts = (next(iter(one.tensors.values()), None) for one in stops)
            given = [own.get(id(one), one) for own, one in zip(swaps, firsts, strict=True) if one is not None]
            self.open.append(_Open(stop.path, met, given))
        else:
            self.open.pop()
        here = self.open[-1].path if self.open else ""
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
            for one, side in zip(computed, SIDES, strict=True)
        ):
            return computed
        if (kept := kept_of(point.tensors, computed[0].shape, self.device)) is None:
            if not stop.path:
                raise ValuesMissing
            return None
        # A mask may be of truth values for one kernel, and of numbers to add for another.
        if stop.path and len({_kind(one) for one in (*kept.values, computed[0])}) > 1:
            return None
        if stop.entering and computed[0].numel() <= SCALAR_ELEMENTS and not self.script.rounds_scalars:
            self._note_scalar(site, kept.values)
            return None
        unit = self._unit(point, computed[2])
        reading = self._reading(stop, site, self._measure(kept, computed, unit))
        # Behind a fault, the tokens that were not kept have moved by more than drift.
        is_norm = self.entered_last and not stop.entering and reading.kind.endswith("Norm")
        if is_norm and not self.loose_fault and kept.norms is not None and kept.grid is not None:
            reading = replace(reading, sizes=with_gain(reading.sizes, kept.norms, computed, kept.grid, unit))
        given = [] if stop.entering else self.open[-1].given
        if (quantized := self.quantizing.explain(stop.path, given, kept, computed, reading.sizes)) is not None:
            computed = quantized.computed
            sizes = quantized.allowed_for(self._measure(kept, computed, unit))
            reading = replace(reading, sizes=sizes, quantized=quantized.found)
        if (excess := reading.sizes.excess) or reading.sizes.unlike_the_model:
            # Masks and positions are in whatever form a kernel wants them, and count by what they lead to.
            if not point.certain or (stop.entering and not is_activation(computed[0])):
                if excess and excess.size < ANOTHER_MEANING:
                    self.segment.suspect = self.segment.suspect or reading
                return None
            reading = replace(
                self.segment.suspect or reading,
                skipped=self._skipped(stop, point, excess.side) if excess else None,
                rounded_scalar=self.segment.rounded_scalar,
                knock_on=self._may_be_knock_on(stop, kept, reading, excess),
            )
            if excess and kept.places is not None:
                self.loose_fault = max(self.loose_fault, excess.size or np.inf)
        self.found(reading)
        self.drifting |= kept.places is not None
        forced = [kept.forced(one, side) for one, side in zip(computed, SIDES, strict=True)]
        for one, side in zip(forced, SIDES, strict=True):
            vars(one)[_FORCED] = (point.tensors[side], one._version)
            if is_activation(computed[0]):
                as_activation(one)
        return forced

    def _measure(self, kept: Kept, computed: list[Tensor], unit: float) -> Sizes:
        left, right = (one.to(computed[0].dtype) for one in kept.values)
        tiny = max(torch.finfo(one.dtype).tiny if one.is_floating_point() else 0.0 for one in kept.values)
        ours, theirs, plain = map(kept.cut, computed)
        drift: Drift = "own" if _has_unforced_tokens(kept) else "mixed"
        sizes = measure((left, right), (ours, theirs), plain, unit, tiny, drift if self.drifting else "none")
        if excess := sizes.excess:
            sizes = replace(sizes, excess=replace(excess, index=kept.index_of(excess.test, excess.index)))
        if kept.norms is None or kept.grid is None:
            return sizes
        return with_norms(sizes, kept.norms, computed, kept.grid, unit)

    def _may_be_knock_on(self, stop: Stop, kept: Kept, reading: Reading, excess: Excess | None) -> bool:
        """Whether an earlier fault, in tokens that were not forced, can be all that shows here."""
        if not self.loose_fault or excess is None or excess.test in ("norm", "finite"):
            return bool(self.loose_fault)
        is_leaf = self.entered_last and not stop.entering and bool(self.open[-1].points)
        by_token = is_leaf and not (_has_unforced_tokens(kept) or any(word in reading.kind for word in _MIXING))
        return not by_token and excess.size <= _KNOCK_ON * self.loose_fault

    def _unit(self, point: Point, plain: Tensor) -> float:
        """A tensor's precision is the coarsest of the model's, its dtype's, and that of the products that made it."""
        finer = min((one.dtype for one in point.tensors if is_float(one.dtype)), key=epsilon, default="float64")
        return unit_of(max(self.script.dtype, finer, coarsened_to(plain) or "float64", key=epsilon))

    def _reading(self, stop: Stop, site: str, sizes: Sizes) -> Reading:
        """An argument is the work of the innermost open module in which all since the last point has run."""
        owner = stop.path
        if stop.entering:
            owner = next(one.path for one in reversed(self.open) if _around(one.path, self.segment.scope) == one.path)
        unit = self.script.view.units.get(owner)
        kind = unit.left.class_name if unit else ""
        return Reading(site=site, owner=owner, kind=kind, sizes=sizes, unseen=tuple(self.segment.unseen))

    def _note_scalar(self, site: str, captured: Sequence[Tensor]) -> None:
        left, right = (one.reshape(-1).double() for one in captured)
        if not torch.equal(left, right) and torch.allclose(left, right, rtol=2 * epsilon("bfloat16"), atol=0):
            at = int((left - right).abs().argmax())
            self.segment.rounded_scalar = self.segment.rounded_scalar or (site, float(left[at]), float(right[at]))

    def _skipped(self, stop: Stop, point: Point, side: int) -> str | None:
        """The module that the faulty side left out: what it was to be given came through unchanged."""
        for given in () if stop.entering else self.open[-1].points:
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


def _has_unforced_tokens(kept: Kept) -> bool:
    """A large tensor that was kept whole, such as the DiT's output, is mostly of tokens that others did not keep."""
    return kept.places is None and kept.values[0].numel() > WHOLE


def _kind(tensor: Tensor) -> tuple[bool, bool, bool]:
    return tensor.is_floating_point(), tensor.is_complex(), tensor.dtype is torch.bool


def _around(one: str, other: str) -> str:
    """The innermost path that holds both."""
    while one and not lies_in(other, one):
        one = sites.parent_of(one)
    return one
