"""Put a tensor of sglang's dumper together from its ranks' parts, as its `dims` say.

`b s[cp:zigzag,sp] h[tp:partial] # ep:replicated` names each dimension, with the axes that cut it in the order in which
they did. `partial` parts are summed.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from paritycheck.errors import InputError
from paritycheck.numerics.dtypes import is_float, same_bits

_DIMENSION = re.compile(r"(1|[A-Za-z_]\w*|\([\w*]+\))(?:\[([^\]]+)\])?")
_QUALIFIERS = {"", "sharded", "natural", "zigzag", "partial"}
_ANNOTATE = "Dump it with dims that say how it is cut, such as 'b s h[tp]', or from one rank."


@dataclass(frozen=True)
class Shard:
    rank: int
    values: np.ndarray
    meta: Mapping[Any, Any]
    recompute: bool

    def place(self, axis: str) -> tuple[int, int]:
        """Its index along an axis, and the axis's size."""
        for info in (self.meta.get("sglang_parallel_info"), self.meta.get("megatron_parallel_info"), self.meta):
            if isinstance(info, Mapping):
                index, size = info.get(f"{axis}_rank"), info.get(f"{axis}_size")
                if isinstance(index, int) and isinstance(size, int):
                    return index, size
        return 0, 1


@dataclass(frozen=True)
class Whole:
    values: np.ndarray
    failures: list[str]
    notes: list[str]


@dataclass(frozen=True)
class _Cut:
    axis: str
    size: int
    dimension: int
    qualifiers: frozenset[str]


def _refuse(what: str, cause: str, advice: str = _ANNOTATE) -> NoReturn:
    raise InputError(f"{what} cannot be un-sharded: {cause}. {advice}")


def unshard(shards: Sequence[Shard], what: str) -> Whole:
    dims = shards[0].meta.get("dims")
    if not all(isinstance(own := shard.meta.get("dims"), str | None) and own == dims for shard in shards):
        _refuse(what, "its ranks do not all have the same text as dims")
    spec, _, declarations = (dims or "").partition("#")
    cuts = _cuts(spec, shards[0], what)
    replicated = re.findall(r"(\w+):replicated", declarations)
    parts: dict[tuple[int, ...], Shard] = {}
    failures, notes = [], []
    for shard in shards:
        if any(shard.place(cut.axis)[1] != cut.size for cut in cuts):
            _refuse(what, "its ranks disagree on the number of parts", "Dump each run into a folder of its own.")
        first = parts.setdefault(tuple(shard.place(cut.axis)[0] for cut in cuts), shard)
        if first is shard or same_bits(first.values, shard.values):
            continue
        if first.rank == shard.rank:
            failures.append(f"{what}: on rank {shard.rank}, the recomputed value differs from the first")
        elif any(first.place(axis) != shard.place(axis) for axis in replicated):
            failures.append(f"{what}: declared replicated, but ranks {first.rank} and {shard.rank} differ")
        else:
            _refuse(what, f"ranks {first.rank} and {shard.rank} differ, and no axis in its dims tells them apart")
    needed = math.prod(cut.size for cut in cuts)
    if len(parts) != needed or any(not 0 <= i < cut.size for key in parts for i, cut in zip(key, cuts, strict=True)):
        axes = " and ".join(cut.axis for cut in cuts)
        _refuse(what, f"{len(parts)} of its {needed} parts along {axes} are there", "Copy every rank's files.")
    for axis in replicated:
        if len({shard.place(axis) for shard in shards}) < shards[0].place(axis)[1]:
            notes.append(f"{what}: some of its replicas along {axis} were not dumped, and so not checked.")
    values = {key: shard.values for key, shard in parts.items()}
    for cut in reversed(cuts):
        joined: dict[tuple[int, ...], list[np.ndarray]] = {}
        for key in sorted(values):
            joined.setdefault(key[:-1], []).append(values[key])
        values = {key: _join(pieces, cut, what) for key, pieces in joined.items()}
    return Whole(values[()], failures, notes)


def _cuts(spec: str, shard: Shard, what: str) -> list[_Cut]:
    cuts = []
    for dimension, token in enumerate(spec.split()):
        if (match := _DIMENSION.fullmatch(token)) is None:
            _refuse(what, f"{token!r} in its dims is not a dimension")
        for modifier in match[2].split(",") if match[2] else ():
            axis, _, rest = modifier.partition(":")
            qualifiers = frozenset(rest.split("+"))
            if not qualifiers <= _QUALIFIERS:
                _refuse(what, f"{modifier!r} in its dims is not known")
            if (size := shard.place(axis)[1]) <= 1:
                continue
            if "zigzag" in qualifiers and match[1] == "t":
                _refuse(what, "packed tokens in zigzag order need each sequence's length", "Dump it as 'b s'.")
            cuts.append(_Cut(axis, size, dimension, qualifiers))
    if cuts and len(spec.split()) != shard.values.ndim:
        _refuse(what, f"its dims name {len(spec.split())} dimensions, and it has {shard.values.ndim}")
    return cuts


def _join(parts: Sequence[np.ndarray], cut: _Cut, what: str) -> np.ndarray:
    dtype, summed = parts[0].dtype, "partial" in cut.qualifiers
    others = {part.shape if summed else tuple(np.delete(part.shape, cut.dimension)) for part in parts}
    if len(others) > 1 or any(part.dtype != dtype for part in parts):
        _refuse(what, f"its parts along {cut.axis} differ in shape or dtype")
    if summed:
        wide = np.float32 if is_float(dtype.name) and dtype.itemsize < 4 else dtype
        with np.errstate(all="ignore"):
            return reduce(np.add, (part.astype(wide) for part in parts)).astype(dtype)
    if "zigzag" in cut.qualifiers:
        if any(part.shape[cut.dimension] % 2 for part in parts):
            _refuse(what, f"a part along {cut.axis} has an odd length, so it is not in zigzag order")
        # Of 2n chunks, part i holds the i-th from the start and the i-th from the end.
        halves = [np.split(part, 2, cut.dimension) for part in parts]
        parts = [half[0] for half in halves] + [half[1] for half in reversed(halves)]
    return np.concatenate(parts, cut.dimension)
