"""Digests of tensors on a GPU. Work is queued behind the model's, and the host waits once, when it collects."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paritycheck.dump.fingerprints import CHUNK, digest, join_chunks
from paritycheck.hooks.boot.interrupts import raise_if_from_handler
from paritycheck.hooks.capture.current import note
from paritycheck.hooks.tensors.memory import unobserved
from paritycheck.private import error_line

# XXH3 takes other paths for data up to this length, and such data is smaller than a kernel is worth.
_SHORT = 240
_SLAB_WORDS = 1 << 17
# A call pins blocks of one size, which torch's allocator hands out again to the next call, and never more than these.
PINNED_BLOCK, PINNED_BLOCKS = 32 << 20, 8
# Arrays of places with their copies on a device, since each copy would wait for it. An entry keeps its id from reuse.
_PLACES: dict[tuple[int, torch.device], tuple[np.ndarray, Tensor]] = {}
_MOST_PLACES = 1024


def hashes_on_device(tensor: Tensor) -> bool:
    return tensor.is_cuda and _kernel_works(tensor.device)


@functools.cache
def _kernel_works(device: torch.device) -> bool:
    """Check the kernel against the host's digest before a verdict rests on it."""
    samples = [np.random.default_rng(size).integers(0, 256, size, np.uint8) for size in (2 * CHUNK + 4096, 1001)]
    try:
        queue = Queue(device)
        found = [queue.digests(torch.from_numpy(sample).to(device), 1) for sample in samples]
        queue.collect()
        if [digests() for digests in found] == [[digest(sample.data)] for sample in samples]:
            return True
        cause = "the kernel gave another digest"
    except Exception as error:
        raise_if_from_handler(error)
        cause = error_line(error)
    note(f"Digests were computed on the host, which is slow: Triton did not work on {device} ({cause}).")
    return False


def _flat_bytes(tensor: Tensor) -> Tensor:
    # A dimension of size 1 may have any stride, which a view as bytes refuses.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class Queue:
    """Results for one stream of one device. Each request returns a function to call after `collect`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._slabs: list[Tensor] = []
        self._used: list[int] = []
        self._total = 0
        self._words = np.empty(0, np.uint64)
        self._pinned: list[Tensor] = []
        self._pinned_used = 0

    def _reserve(self, words: int) -> tuple[Tensor, int, int]:
        """A slab, the place in it, and the place among all that is collected."""
        if not self._slabs or self._used[-1] + words > len(self._slabs[-1]):
            self._slabs.append(torch.empty(max(words, _SLAB_WORDS), dtype=torch.int64, device=self._device))
            self._used.append(0)
        self._used[-1] += words
        self._total += words
        return self._slabs[-1], self._used[-1] - words, self._total - words

    def small(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """The bytes of a small dense tensor, sent along with the digests."""
        size = tensor.nbytes
        with unobserved():
            slab, first, start = self._reserve(-(-size // 8))
            slab.view(torch.uint8)[8 * first : 8 * first + size].copy_(_flat_bytes(tensor))
        return lambda: self._words.view(np.uint8)[8 * start : 8 * start + size]

    def picked(self, tensor: Tensor, places: np.ndarray) -> Callable[[], np.ndarray]:
        """A dense tensor's bytes at these places, an array that the caller keeps unchanged."""
        with unobserved():
            if (id(places), self._device) not in _PLACES:
                if len(_PLACES) >= _MOST_PLACES:
                    _PLACES.clear()
                _PLACES[id(places), self._device] = places, torch.from_numpy(places.reshape(-1)).to(self._device)
            slab, first, start = self._reserve(places.size // 8)
            into = slab[first : first + places.size // 8].view(torch.uint8)
            torch.index_select(_flat_bytes(tensor), 0, _PLACES[id(places), self._device][1], out=into)
        return lambda: self._words[start : start + places.size // 8].view(np.uint8)

    def digests(self, tensor: Tensor, rows: int) -> Callable[[], list[int]]:
        """The digest of each of a dense tensor's rows."""
        from paritycheck.hooks.tensors.kernel import hash_chunks

        size = tensor.nbytes // rows
        if size <= _SHORT:
            data = self.small(tensor)
            return lambda: [digest(row.data) for row in data().reshape(rows, size)]
        chunks = max(1, size // CHUNK)
        with unobserved(), torch.cuda.device(self._device) if self._stream else contextlib.nullcontext():
            slab, first, start = self._reserve(rows * chunks)
            hash_chunks(_flat_bytes(tensor), rows, chunks, slab, first)

        def result() -> list[int]:
            parts = self._words[start : start + rows * chunks].reshape(rows, chunks)
            return parts[:, 0].tolist() if chunks == 1 else [*map(join_chunks, parts.tolist())]

        return result

    def values(self, tensor: Tensor, start: int, size: int) -> Callable[[], np.ndarray]:
        """Some of a dense tensor's bytes, off the compute stream while pinned memory lasts, and then with a wait."""
        with unobserved():
            part = _flat_bytes(tensor)[start : start + size]
            if self._stream is None or (host := self._pin(size)) is None:
                return part.to("cpu", copy=True).numpy
            # The model may overwrite the tensor before the slower copy has read it.
            snapshot = part.clone()
            side = _side_stream(self._device)
            side.wait_stream(self._stream)
            with torch.cuda.stream(side):
                host.copy_(snapshot, non_blocking=True)
            snapshot.record_stream(side)
        # A copy, so that the block is free again when the call ends.
        return lambda: host.numpy().copy()

    def _pin(self, size: int) -> Tensor | None:
        if not self._pinned or self._pinned_used + size > PINNED_BLOCK:
            if size > PINNED_BLOCK or len(self._pinned) == PINNED_BLOCKS:
                return None
            self._pinned.append(torch.empty(PINNED_BLOCK, dtype=torch.uint8, device="cpu", pin_memory=True))
            self._pinned_used = 0
        self._pinned_used += size
        return self._pinned[-1][self._pinned_used - size : self._pinned_used]

    def collect(self) -> None:
        """The host's one wait. Every value is asked for with a digest, so there is a slab to wait on."""
        if self._pinned and self._stream:
            self._stream.wait_stream(_side_stream(self._device))
        if self._slabs:
            with unobserved(), torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                filled = [slab[:used] for slab, used in zip(self._slabs, self._used, strict=True)]
                self._words = torch.cat(filled).cpu().numpy().view(np.uint64)


class Queues:
    """A model may span devices and streams. Work for a tensor goes behind the work that made it."""

    def __init__(self) -> None:
        self._queues: dict[object, Queue] = {}

    def of(self, tensor: Tensor) -> Queue:
        key = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else tensor.device
        if key not in self._queues:
            self._queues[key] = Queue(tensor.device)
        return self._queues[key]

    def collect(self) -> None:
        for queue in self._queues.values():
            queue.collect()
