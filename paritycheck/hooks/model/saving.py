"""Which weights a dump stores. The replay reads the others from the checkpoint that the model was loaded from."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from paritycheck.dump.checkpoint import Checkpoint, Saved, as_loaded, saved_in
from paritycheck.errors import InputError
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.tensors import device
from paritycheck.hooks.tensors.kept import Kept
from paritycheck.hooks.tensors.memory import copy_of, unobserved
from paritycheck.hooks.tensors.nested import dtype_name

# These first elements tell whether a checkpoint holds a weight. The replay proves it by the digest.
_HEAD = 64
# By default, weights other than adapters take at most this share of the budget, so a whole model is never stored.
_STRAYS = 1 / 32


def checkpoint_of(model: Any) -> str:
    """The local folder or file that `from_pretrained` was given, or the cache's folder for a name on the hub."""
    config = vars(model).get("_internal_dict", vars(model).get("config"))
    name = config.get("_name_or_path") if isinstance(config, dict) else getattr(config, "_name_or_path", None)
    if not isinstance(name, str | os.PathLike) or not (name := os.fspath(name)):
        return ""
    places = (name, os.path.join(_hub_cache(), "--".join(["models", *name.split("/")]), "snapshots"))
    return next((os.path.realpath(place) for place in places if os.path.exists(place)), "")


def _hub_cache() -> str:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return os.path.expanduser(os.environ.get("HF_HUB_CACHE") or os.path.join(home, "hub"))


class Saving:
    """Stores the weights of one reading that no checkpoint holds, or under `--values sample` all of them.

    The first process to meet a weight stores it for the whole run. On a device that takes a wait for each weight, in
    the few calls that meet a sampled version first, and in return no copy of the model is ever held on the host.
    """

    def __init__(self, sink: Sink, checkpoint: str, own: Kept) -> None:
        self._sink, self._path, self._own = sink, checkpoint, own
        self._room = int(sink.settings.budget * _STRAYS)
        self._heads: dict[Saved, np.ndarray] = {}

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(saved_in(Path(self._path)) if self._path else ())

    def offer(self, name: str, tensor: Tensor, key: int | None, trained: bool, unsaved: bool) -> bool:
        """False if it was wanted and the budget has no room.

        `key` is its digest where that takes no wait. An `unsaved` weight is of a kind that no checkpoint holds.
        """
        sink = self._sink
        if sink.settings.values == "boundary" and not unsaved:
            changed = trained and sink.optimizer_steps > 0
            if tensor.nbytes > self._room or not (changed or (self._checkpoint and not self._is_held(name, tensor))):
                return True
            self._room -= tensor.nbytes
        wanted = _digest_now(tensor) if key is None else key
        with sink.lock:
            # A window that is dropped must take with it the weights that only it had.
            if sink.windows and (trained or unsaved):
                fits = tensor.nbytes <= sink.budget.room_for_values
                if fits and self._own.lacks(wanted):
                    self._own.add(wanted, copy_of(tensor))
                return fits
            if sink.writer.has_shared(wanted):
                return True
            if fits := tensor.nbytes <= sink.budget.room_for_weights:
                sink.budget.spend(sink.writer.share(wanted, lambda: copy_of(tensor)), "weights")
        return fits

    def _is_held(self, name: str, tensor: Tensor) -> bool:
        count = min(_HEAD, tensor.numel())
        with unobserved():
            head = copy_of(tensor.view(-1)[:count]).tobytes()
        for saved in self._checkpoint.candidates(name, tensor.numel()):
            try:
                if saved not in self._heads:
                    self._heads[saved] = saved.read(count)
                if any(one.tobytes() == head for one in as_loaded(self._heads[saved], dtype_name(tensor.dtype))):
                    return True
            # The run may be rewriting its checkpoint, or hold a dtype that numpy lacks.
            except (InputError, KeyError):
                continue
        return False


def _digest_now(tensor: Tensor) -> int:
    queue = device.Queue(tensor.device)
    found = queue.digests(tensor, 1)
    queue.collect()
    return found()[0]
