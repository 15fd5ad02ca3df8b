"""What is recorded of one step of an optimizer: each gradient whole, and a sample of each weight before and after.

A copy of the weights would not fit beside a real model, and a sample settles the share that changed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.fingerprints import digest
from paritycheck.dump.loss import Drift, Optimizer, Trained
from paritycheck.hooks.loss.elements import Gathered, flat, sample, spread
from paritycheck.hooks.loss.optimizers import describe, has_state, is_torchs, number, pending_scale, rounding_of
from paritycheck.hooks.loss.parts import Names, Part, parts_of
from paritycheck.hooks.tensors.device import Queues, hashes_on_device
from paritycheck.hooks.tensors.memory import dense, memory, on_host
from paritycheck.hooks.tensors.nested import dtype_name

# The pairs of weights in which an optimizer's rounding is looked at.
_PAIRS = 16


@dataclass(frozen=True)
class _Weight:
    tensor: Tensor
    part: Part
    rate: float | None
    full_rate: float | None

    def elements(self, tensor: Tensor | None) -> Tensor | None:
        """The part's elements, of the weight or of its gradient."""
        return self.within(flat(tensor))

    def within(self, whole: Tensor | None) -> Tensor | None:
        return whole if whole is None or self.part.span is None else whole[self.part.span]


def _weights(optimizer: Any, names: Names, rank: int) -> Iterator[tuple[_Weight, Tensor]]:
    for group in optimizer.param_groups:
        rates = number(group.get("lr")), number(group.get("max_lr", group.get("initial_lr")))
        for tensor in group["params"]:
            local = flat(tensor) if tensor.requires_grad or tensor.grad is not None else None
            if local is not None and local.is_floating_point() and local.numel():
                yield from ((_Weight(tensor, part, *rates), local) for part in parts_of(tensor, local, names, rank))


def _gathered(tensors: Sequence[Tensor]) -> Tensor:
    return Gathered(tensors).host()


def _digest(gradient: Tensor, queues: Queues) -> Callable[[], Sequence[int]]:
    if hashes_on_device(gradient):
        return queues.of(gradient).digests(gradient, 1)
    host = on_host(gradient)
    found = [digest(memory(host))]
    return lambda: found


def _sizes(gradient: Tensor, dtype: torch.dtype) -> list[Tensor]:
    dtype = torch.promote_types(gradient.dtype, dtype)
    return [torch.linalg.vector_norm(gradient, 2, 0, True, dtype=dtype), gradient.sum(0, True, dtype=dtype)]


@dataclass(frozen=True)
class Taken:
    """The sampled elements around a step."""

    before: Tensor
    after: Tensor


class Step:
    """Made before the optimizer's step."""

    def __init__(self, optimizer: Any, names: Names, rank: int) -> None:
        self.optimizer = optimizer
        every = [(weight, weight.within(local)) for weight, local in _weights(optimizer, names, rank)]
        held = [(weight, elements) for weight, elements in every if elements is not None and elements.numel()]
        self.weights = [weight for weight, _ in held]
        self._sizes = [elements.numel() for _, elements in held]
        samples = [sample(elements) for _, elements in held]
        self._lengths = [each.numel() for each in samples]
        self._before = self._after = _gathered(samples)
        self._had_state = has_state(optimizer)
        # It is the same for two steps on the same weights, also where the optimizer was made anew.
        self.key = hash((*((id(weight.tensor), weight.part.name) for weight in self.weights), *self._sizes))
        self._gradients: list[tuple[str, float | None, float] | None] = []

    def read_gradients(self) -> None:
        gradients = [weight.elements(weight.tensor.grad) for weight in self.weights]
        present = {index: dense(each) for index, each in enumerate(gradients) if each is not None and each.numel()}
        self._gradients, self._slopes = [None] * len(gradients), torch.zeros_like(self._before)
        if not present:
            return
        queues, digests, both, samples = Queues(), [], [], []
        # One gradient at a time, so that it is still in the cache.
        for gradient in present.values():
            both += _sizes(gradient, torch.float32)
            digests.append(_digest(gradient, queues))
            samples.append(sample(gradient).contiguous())
        sizes = _gathered(both)
        queues.collect()
        divisor = pending_scale(self.optimizer)
        for (index, gradient), found, (norm, total) in zip(
            present.items(), digests, sizes.view(-1, 2).tolist(), strict=True
        ):
            if not math.isfinite(norm + total):
                # The squares of finite numbers can overflow in fp32.
                norm, total = map(float, _sizes(gradient, torch.float64))
            finite = math.isfinite(norm + total)
            self._gradients[index] = (
                f"{found()[0]:016x}",
                norm / divisor if finite else None,
                total / divisor if finite else 0.0,
            )
        has_one = np.repeat([each is not None for each in self._gradients], self._lengths)
        self._slopes.numpy()[has_one] = _gathered(samples).numpy()

    def read_weights(self) -> bool:
        """After the step. False if it has freed or offloaded them."""
        now = [weight.elements(weight.tensor) for weight in self.weights]
        samples = [sample(elements) for elements in now if elements is not None]
        if is_whole := [each.numel() for each in samples] == self._lengths:
            self._after = _gathered(samples)
        return is_whole

    def record(self, unnamed: Iterator[int]) -> tuple[Trained, ...]:
        """`unnamed` numbers the tensors that are no DiT's weights."""
        # numpy compares several times as fast as torch.
        before, after, is_pulled = self._before, self._after, self._slopes.numpy() != 0
        old, new = before.numpy(), after.numpy()
        starts = [0, *accumulate(self._lengths)]

        def per_weight(array: np.ndarray) -> list[Any]:
            dtype = np.int16 if array.dtype == bool else np.float64
            return list(np.add.reduceat(array, starts[:-1], dtype=dtype).tolist())

        def differ(half: torch.dtype) -> np.ndarray:
            return np.asarray(before.to(half).float().numpy() != after.to(half).float().numpy())

        masks = old != new, differ(torch.bfloat16), differ(torch.float16)
        changed = list(zip(*(per_weight(mask & is_pulled) for mask in masks), strict=True))
        pulled, filled = per_weight(is_pulled), per_weight(old != 0)
        squares = per_weight((after - before).double().square().numpy())
        records, plain_optimizer = [], is_torchs(self.optimizer)
        for index, weight in enumerate(self.weights):
            part, span = weight.part, slice(starts[index], starts[index + 1])
            gradient, norm, total = self._gradients[index] or (None, 0.0, 0.0)
            change = math.sqrt(squares[index] / self._lengths[index])
            records.append(
                Trained(
                    name=part.name or f"(tensor {next(unnamed)} of the optimizer)",
                    named=part.name is not None,
                    shard=part.shard,
                    size=self._sizes[index],
                    dtype=dtype_name(weight.tensor.dtype),
                    matrix=part.matrix,
                    gradient=gradient,
                    norm=norm,
                    total=total,
                    rate=weight.rate,
                    full_rate=weight.full_rate,
                    plain_optimizer=plain_optimizer,
                    before=f"{digest(old[span].data.cast('B')):016x}",
                    after=f"{digest(new[span].data.cast('B')):016x}",
                    was_zero=not filled[index],
                    change=change if math.isfinite(change) else None,
                    pulled=pulled[index],
                    changed=changed[index],
                )
            )
        return tuple(records)

    @property
    def taken(self) -> Taken:
        return Taken(self._before, self._after)

    def slope(self) -> float | None:
        """The cosine between the sampled elements' change and their gradient."""
        change, slopes = (self._after - self._before).double(), self._slopes.double()
        return number(change @ slopes / (change.norm() * slopes.norm()))

    def shrunk(self) -> tuple[int, int]:
        before, after, slopes = (each.numpy() for each in (self._before, self._after, self._slopes))
        counted = (slopes != 0) & (before != 0) & (after != before)
        return int(np.count_nonzero(counted & ((after < before) == (before > 0)))), int(np.count_nonzero(counted))

    def drift_since(self, last: Taken) -> Drift | None:
        if np.array_equal(last.after.numpy(), self._before.numpy()):
            return Drift(size=0.0, undone=0.0)
        step, drift = (last.after - last.before).double(), (self._before - last.after).double()
        size, along = number(drift.norm() / step.norm()), number(drift @ step / (step @ step))
        return None if size is None or along is None else Drift(size=size, undone=-along)

    def describe(self) -> Optimizer:
        ends = accumulate(self._lengths)
        halves = [
            (weight.tensor, weight.rate, self._before[end - length : end], self._after[end - length : end])
            for weight, gradient, length, end in zip(self.weights, self._gradients, self._lengths, ends, strict=True)
            if weight.tensor.itemsize == 2 and weight.rate and gradient and gradient[1] and weight.part.span is None
        ]
        some = [(weight, rate, a.double().numpy(), b.double().numpy()) for weight, rate, a, b in spread(halves, _PAIRS)]
        return describe(self.optimizer, self._had_state, rounding_of(self.optimizer, some))
