"""Tell whether autograd saved a node's tensor through hooks, as checkpointing and offloading do.

Unpacking such a tensor would start a recompute or a copy, and may be allowed only once.
"""

import math
from collections import deque
from typing import Any

import torch

from paritycheck.hooks.capture.patches import Patches

_AUTOGRAD: Any = torch._C._autograd
# Many times the checkpointed blocks of any one loss.
_MOST_SPANS = 1 << 14


class SavedHooks:
    def __init__(self) -> None:
        # The numbers of the first and the last node that were made under hooks.
        self._spans: deque[list[float]] = deque(maxlen=_MOST_SPANS)
        self._open: list[list[float]] = []

    def install(self, patches: Patches) -> None:
        """Newer versions of torch say it of each tensor. For torch 2.6, watch the hooks come and go."""
        if hasattr(_AUTOGRAD.SavedTensor, "unpack_hook"):
            return
        push, pop = _AUTOGRAD._push_saved_tensors_default_hooks, _AUTOGRAD._pop_saved_tensors_default_hooks

        def pushed(*hooks: Any) -> None:
            push(*hooks)
            self._open.append([_AUTOGRAD._get_sequence_nr(), math.inf])
            self._spans.append(self._open[-1])

        def popped() -> None:
            pop()
            if self._open:
                self._open.pop()[1] = _AUTOGRAD._get_sequence_nr() - 1

        patches.patch(_AUTOGRAD, "_push_saved_tensors_default_hooks", pushed)
        patches.patch(_AUTOGRAD, "_pop_saved_tensors_default_hooks", popped)

    def cover(self, node: Any, name: str) -> bool:
        number = node._sequence_nr()
        hook = getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None)
        return hook is not None or any(first <= number <= last for first, last in list(self._spans))
