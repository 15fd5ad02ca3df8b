"""Find the values of the weights that a replay needs: in the dump, or else in a checkpoint, proved by their digests."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from paritycheck.dump.checkpoint import Checkpoint, Saved, as_loaded, files_in, saved_in
from paritycheck.dump.fingerprints import digest_array
from paritycheck.dump.opened import Stored
from paritycheck.errors import InputError
from paritycheck.foreign.pt import read_pt
from paritycheck.replay.doubts import NotReplayable

_PICKLED = (".bin", ".pt", ".pth")
# A pipeline may hold a weight of one name in several precisions, and for several DiTs.
_NAMESAKES = 4


class Weights:
    def __init__(self, given: Path | None, recorded: Sequence[str]) -> None:
        """`given` is the user's path, which stands in for those that the run loaded."""
        self._given = given
        self._paths = [given] if given else [Path(path) for path in dict.fromkeys(recorded) if path]
        # By the dtype and digest of what a run may have made of it: a saved tensor, and which of those it is.
        self._made: dict[tuple[str, int], tuple[Saved, int]] = {}
        self._tried: set[tuple[Saved, str]] = set()

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(one for path in self._paths for one in [*saved_in(path)] or _pickled_in(path))

    def find(self, weight: Stored, name: str) -> np.ndarray | None:
        """Only namesakes are tried, since this is asked of weights that a checkpoint is unlikely to hold."""
        values = weight.load() if weight.kept else self._search(weight, name, most=_NAMESAKES)
        return None if values is None else values.reshape(weight.shape)

    def load(self, weight: Stored, name: str) -> np.ndarray:
        values = weight.load() if weight.kept else self._search(weight, name)
        if values is None:
            raise self._missing(name)
        return values.reshape(weight.shape)

    def _search(self, weight: Stored, name: str, most: int | None = None) -> np.ndarray | None:
        size, wanted = int(np.prod(weight.shape)), (weight.dtype, weight.digest)
        if wanted in self._made:
            saved, way = self._made[wanted]
            made = (one for index, one in enumerate(as_loaded(saved.read(size), weight.dtype)) if index == way)
            # The file may have been replaced since.
            return next((one for one in made if digest_array(one) == weight.digest), None)
        for saved in self._checkpoint.candidates(name, size)[:most]:
            if (saved, weight.dtype) not in self._tried:
                for way, values in enumerate(as_loaded(saved.read(size), weight.dtype)):
                    key = weight.dtype, digest_array(values)
                    self._made[key] = saved, way
                    if key == wanted:
                        return values
                self._tried.add((saved, weight.dtype))
        return None

    def _missing(self, name: str) -> NotReplayable:
        places = " or ".join(map(str, self._paths))
        advice = "Give the checkpoint with --weights PATH, or capture with --values sample, which stores the weights"
        if self._paths and not self._checkpoint:
            cause = f"a default dump holds no base weights, and there is no checkpoint at {places}"
            return NotReplayable(f"{cause}. {advice}", compare={"--weights": "PATH"})
        if self._paths:
            cause = f"no tensor at {places} has the digest that the run recorded for the weight {name}"
        else:
            cause = "a default dump holds no base weights, and this run left no checkpoint of its model"
        return NotReplayable(f"{cause}. {advice}", dump={"--values": ["sample"]})


def _pickled_in(path: Path) -> Iterator[Saved]:
    for file in files_in(path, *_PICKLED):
        try:
            tensors = read_pt(str(file)).tensors
        except InputError:
            # Folders of checkpoints also hold pickles of other things.
            if file == path:
                raise
            continue
        for name, values in tensors.items():
            yield Saved(name, values.dtype.name, values.size, lambda count, all_=values: all_.reshape(-1)[:count])  # type: ignore[misc]
