"""Watch the half-precision copies of the trained weights, such as an old policy, for an average that rounds away."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.loss import Average
from paritycheck.hooks.loss.elements import Gathered, flat, sample, spacing, spread
from paritycheck.hooks.loss.parts import named_weights
from paritycheck.hooks.tensors.nested import dtype_name

_ADAPTER = re.compile(r"(?<=\.lora_[AB])\.([^.]+)(?=\.)")
_HALVES = (torch.bfloat16, torch.float16)
_PAIRS = 4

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


class Averages:
    def __init__(self) -> None:
        # Each copy's elements at the last update.
        self._last: dict[_Copy, np.ndarray] = {}

    def record(self, models: Sequence[tuple[int, Any]], trained: set[int]) -> Iterator[Average]:
        """Before a step: how each copy has moved since the step before."""
        last, self._last = self._last, {}
        for copy, pairs in _copies(models, trained).items():
            both = [(flat(weight), flat(source)) for weight, source in spread(pairs, _PAIRS)]
            held = [(sample(a), sample(b)) for a, b in both if a is not None and b is not None and len(a) == len(b) > 0]
            if not held:
                continue
            dtype = held[0][0].dtype
            now, policy = (Gathered(column).host() for column in zip(*held, strict=True))
            self._last[copy] = now.numpy()
            if copy in last and len(last[copy]) == len(now) and (moved := last[copy] != now.numpy()).any():
                # How many of its own last bits an element lay from the policy. An average closes a share of that.
                gaps = np.abs(policy.numpy() - last[copy]) / spacing(last[copy], dtype)
                apart = (policy.to(dtype) != now).numpy()
                yield Average(
                    model=copy[0],
                    adapter=copy[1],
                    dtype=dtype_name(dtype),
                    apart=int(apart.sum()),
                    moved=int((moved & apart).sum()),
                    overdue=int((~moved & (gaps > 2 * np.quantile(gaps[moved], 0.05))).sum()),
                )
