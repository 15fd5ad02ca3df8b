"""The tensors of a checkpoint, by their size. Nothing here is trusted: the caller proves each one by its values."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from paritycheck.dump.tensor_file import DTYPE_NAMES, open_file, read_span
from paritycheck.errors import InputError
from paritycheck.numerics.dtypes import DTYPES, cast, is_float

# A pipeline has its DiT one folder down, and the hub's cache has a pipeline two further down.
_DEPTH = 3
_MOST_FOLDERS = 1000


@dataclass(frozen=True, eq=False)
class Saved:
    name: str
    dtype: str
    size: int
    # Given a number, that many of its first elements.
    read: Callable[[int], np.ndarray]


def files_in(path: Path, *suffixes: str) -> list[Path]:
    if not path.is_dir():
        return [path] * (path.is_file() and path.suffix in suffixes)
    found = []
    walk = os.walk(path, followlinks=True)
    for _, (folder, children, names) in zip(range(_MOST_FOLDERS), walk, strict=False):
        deep = len(Path(folder).relative_to(path).parts) >= _DEPTH
        children[:] = [] if deep else sorted(name for name in children if not name.startswith("."))
        found += [Path(folder, name) for name in sorted(names) if name.endswith(suffixes) and name[0] != "."]
    return [file for file in found if file.is_file()]


def saved_in(path: Path) -> Iterator[Saved]:
    """Those of the safetensors files at or below a path. A file that is not whole may be another model's."""
    for found in files_in(path, ".safetensors"):
        try:
            file = open_file(found)
        except InputError:
            continue
        for name, item in file.items.items():
            if dtype := DTYPE_NAMES.get(item.dtype):
                yield Saved(name, dtype, math.prod(item.shape), partial(_read, found, file.span(name)[0], dtype))


def _read(path: Path, offset: int, dtype: str, count: int) -> np.ndarray:
    return read_span(path, offset, count * DTYPES[dtype].itemsize).view(DTYPES[dtype])


class Checkpoint:
    def __init__(self, tensors: Iterable[Saved]) -> None:
        self._by_size: dict[int, list[Saved]] = defaultdict(list)
        for tensor in tensors:
            self._by_size[tensor.size].append(tensor)

    def __bool__(self) -> bool:
        return bool(self._by_size)

    def candidates(self, name: str, size: int) -> list[Saved]:
        """The tensors that may be this weight, its namesakes first. A checkpoint may name it otherwise."""
        return sorted(self._by_size.get(size, ()), key=lambda one: not f".{one.name}".endswith(f".{name}"))


def as_loaded(values: np.ndarray, dtype: str) -> Iterator[np.ndarray]:
    """What a run may have made of saved values that it holds in `dtype`: a cast, or one through half precision."""
    saved = values.dtype.name
    yield values if saved == dtype else cast(values, dtype)
    for half in ("bfloat16", "float16") if is_float(saved) and is_float(dtype) else ():
        if half not in (saved, dtype):
            yield cast(cast(values, half), dtype)
