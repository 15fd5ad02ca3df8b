"""Take a few elements of weights, gradients and activations, and bring them to the host together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.loss import weight_stride
from paritycheck.hooks.tensors.memory import has_memory
from paritycheck.hooks.tensors.nested import plain

T = TypeVar("T")


def flat(tensor: Tensor | None) -> Tensor | None:
    """The elements that this process holds, or None where it cannot read them."""
    local = None if tensor is None else plain(tensor)
    if local is None or not has_memory(local):
        return None
    return (local.detach() if local.requires_grad else local).flatten()


def sample(elements: Tensor) -> Tensor:
    return elements if (stride := weight_stride(elements.numel())) == 1 else elements[::stride]


def spread(items: Sequence[T], pairs: int) -> list[T]:
    """Pairs of neighbours from all over the list. Single items could all be LoRA's A, which starts with no gradient."""
    stride = max(2, -(-len(items) // pairs))
    return [item for index, item in enumerate(items) if index % stride < 2]


class Gathered:
    """Copies of small flat tensors. They stay on their devices, which are not waited for, until `host` is called."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._groups: dict[object, list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            self._groups[tensor.device, tensor.dtype].append(index)
        self._lengths = [tensor.numel() for tensor in tensors]
        self._joined = [torch.cat([tensors[index] for index in group]) for group in self._groups.values()]

    def host(self) -> Tensor:
        """End to end, in fp32 at least."""
        dtype = torch.float64 if any(whole.dtype == torch.float64 for whole in self._joined) else torch.float32
        joined = [whole.cpu().to(dtype) for whole in self._joined] or [torch.empty(0, device="cpu")]
        if len(joined) == 1:
            return joined[0]
        pieces: dict[int, Tensor] = {}
        for group, whole in zip(self._groups.values(), joined, strict=True):
            pieces |= zip(group, whole.split([self._lengths[index] for index in group]), strict=True)
        return torch.cat([pieces[index] for index in range(len(self._lengths))])

    def arrays(self) -> list[np.ndarray]:
        """One for each tensor, in fp64."""
        return np.split(self.host().double().numpy(), np.cumsum(self._lengths))[:-1]


def spacing(values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """The distance from each value to the next one that the dtype holds."""
    info = torch.finfo(dtype)
    return np.asarray(info.eps * 2.0 ** np.floor(np.log2(np.maximum(np.abs(values), info.smallest_normal))))
