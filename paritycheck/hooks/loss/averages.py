"""Watch the half-precision copies of the trained weights, such as an old policy, for an average that rounds away."""

import gc
import re
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from paritycheck.dump.loss import Average
from paritycheck.hooks.loss.elements import Gathered, flat, sample, spacing, spread
from paritycheck.hooks.loss.parts import named_weights
from paritycheck.hooks.tensors.nested import dtype_name

_ADAPTER = re.compile(r"(?<=\.lora_[AB])\.([^.]+)(?=\.)")
_HALVES = (torch.bfloat16, torch.float16)
_PAIRS = 4
# An element lags if it is this many of its own last bits from the policy. Less than that does no harm.
_LAG = 4
_REMEMBERED, _WALK_EVERY = 8, 16

# A model's number, and an adapter's name or nothing.
_Copy = tuple[int, str]
# A weight of a copy, and the trained weight of the same name.
_Both = tuple[Tensor, Tensor]


def _copies(models: Sequence[tuple[int, Any]], trained: set[int]) -> dict[_Copy, list[_Both]]:
    named = [(number, name, weight) for number, model in models for name, weight in named_weights(model)]
    sources = {_ADAPTER.sub("", name): weight for _, name, weight in named if id(weight) in trained}
    found: dict[_Copy, list[_Both]] = defaultdict(list)
    for number, name, weight in named:
        if weight.dtype in _HALVES and id(weight) not in trained:
            source, adapter = sources.get(_ADAPTER.sub("", name)), _ADAPTER.search(name)
            if source is not None and source.shape == weight.shape:
                found[number, adapter[1] if adapter else ""].append((weight, source))
    return found


def _are_casts(weights: Sequence[Tensor]) -> bool:
    """Whether tensors in fp32 round to these weights. Programs keep their averages in any kind of container."""
    sizes = {weight.numel() for weight in weights}
    instances = gc.get_referrers(Tensor, torch.nn.Parameter, type(weights[0]))
    tensors = (each for each in instances if issubclass(type(each), Tensor) and each.dtype == torch.float32)
    finer = [sample(own) for each in tensors if each.numel() in sizes and (own := flat(each)) is not None]
    rounded = {own.to("cpu", weights[0].dtype).float().numpy().tobytes() for own in finer}
    samples = (sample(own) for weight in weights if (own := flat(weight)) is not None)
    return all(own.cpu().float().numpy().tobytes() in rounded for own in samples)


class Averages:
    def __init__(self) -> None:
        # Each copy's elements at the last update, and the policy's at the last few.
        self._last: dict[_Copy, np.ndarray] = {}
        self._policies: dict[_Copy, deque[Tensor]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._is_cast: dict[_Copy, bool] = {}
        self._found: dict[_Copy, list[tuple[weakref.ref[Tensor], weakref.ref[Tensor]]]] = {}
        self._found_for: object = None
        self._updates = 0

    def _watched(self, models: Sequence[tuple[int, Any]], trained: set[int]) -> Iterator[tuple[_Copy, list[_Both]]]:
        """A walk of the models takes long, so it is made again only now and then, for an adapter that was added."""
        key = [number for number, _ in models], trained, self._updates // _WALK_EVERY
        if key != self._found_for:
            every = {copy: spread(pairs, _PAIRS) for copy, pairs in _copies(models, trained).items()}
            self._found = {copy: [(weakref.ref(a), weakref.ref(b)) for a, b in pairs] for copy, pairs in every.items()}
        self._found_for, self._updates = key, self._updates + 1
        for copy, references in self._found.items():
            pairs = ((a(), b()) for a, b in references)
            yield copy, [(a, b) for a, b in pairs if a is not None and b is not None and a.dtype in _HALVES]

    def record(self, models: Sequence[tuple[int, Any]], trained: set[int]) -> Iterator[Average]:
        """Before a step: how each copy has moved since the step before."""
        last, self._last = self._last, {}
        for copy, pairs in self._watched(models, trained):
            both = [(weight, flat(weight), flat(source)) for weight, source in pairs]
            held = [(w, a, b) for w, a, b in both if a is not None and b is not None and len(a) == len(b) > 0]
            if not held:
                continue
            dtype, ends = held[0][0].dtype, np.cumsum([len(sample(own)) for _, own, _ in held])[:-1]
            now, policy = (Gathered([sample(each[at]) for each in held]).host() for at in (1, 2))
            self._last[copy] = now.numpy()
            self._policies[copy].append(policy.to(dtype))
            if copy not in last or len(last[copy]) != len(now) or not (moved := last[copy] != now.numpy()).any():
                continue
            behind = np.abs(policy.numpy() - last[copy]) > _LAG * spacing(last[copy], dtype)
            counts = ([int(part.sum()) for part in np.split(mask, ends)] for mask in (behind, behind & moved))
            found = Average(
                model=copy[0], adapter=copy[1], dtype=dtype_name(dtype), lagging=tuple(zip(*counts, strict=True))
            )
            is_cast = any(torch.equal(earlier, now.to(dtype)) for earlier in self._policies[copy])
            if found.stuck and not is_cast:
                # The search takes a while, so it is made once.
                if copy not in self._is_cast:
                    self._is_cast[copy] = _are_casts([weight for weight, _, _ in held])
                is_cast = self._is_cast[copy]
            yield replace(found, is_cast=is_cast)
