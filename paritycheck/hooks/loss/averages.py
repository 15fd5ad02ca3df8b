"""Watch the half-precision copies of the trained weights, such as an old policy, for an average that rounds away."""

import gc
import re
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
_REMEMBERED = 8

# A model's number, and an adapter's name or nothing.
_Copy = tuple[int, str]


def _copies(models: Sequence[tuple[int, Any]], trained: set[int]) -> dict[_Copy, list[tuple[Tensor, Tensor]]]:
    """Each copy's weights, with the trained weights of the same name."""
    named = [(number, name, weight) for number, model in models for name, weight in named_weights(model)]
    sources = {_ADAPTER.sub("", name): weight for _, name, weight in named if id(weight) in trained}
    found: dict[_Copy, list[tuple[Tensor, Tensor]]] = defaultdict(list)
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

    def record(self, models: Sequence[tuple[int, Any]], trained: set[int]) -> Iterator[Average]:
        """Before a step: how each copy has moved since the step before."""
        last, self._last = self._last, {}
        for copy, pairs in _copies(models, trained).items():
            both = [(weight, flat(weight), flat(source)) for weight, source in spread(pairs, _PAIRS)]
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
