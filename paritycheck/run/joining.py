"""Put one tensor back together from the parts that several ranks hold."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from paritycheck.dump.fingerprints import as_bytes, digest_array
from paritycheck.dump.opened import Stored
from paritycheck.numerics.casts import relative_distance
from paritycheck.numerics.dtypes import cast, widen

Builder = Callable[[list[np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class Joined:
    tensor: Stored
    # The ranks should each hold the whole tensor, and hold different ones.
    disagree: bool = False
    # The ranks whose part differs from the reference, where some other rank's does not.
    suspects: tuple[int, ...] = ()


def join(grid: Sequence[Sequence[Stored]], reference: Stored, segments: Collection[int] = ()) -> Joined | None:
    """Join parts, given by sequence rank and then tensor rank, to the reference's shape. None if values are missing.

    `segments` are lengths of earlier shards, which a rank may have concatenated with this one.
    """
    first = grid[0][0]
    if len(first.shape) != len(reference.shape):
        return _join_flattened(grid, reference, segments)
    dims = [dim for dim, (have, want) in enumerate(zip(first.shape, reference.shape, strict=True)) if have != want]
    if len(grid) == 1 or len(grid[0]) == 1:
        return _along([part for parts in grid for part in parts], dims[0] if dims else None, reference, segments)
    # Tensor parallelism cuts features, which come after the tokens that sequence parallelism cuts.
    features = dims[-1] if len(dims) > 1 or dims == [len(first.shape) - 1] else None
    by_features = [features if len({part.digest for part in parts}) > 1 else None for parts in grid]
    inner = [_along(parts, dim, reference, ()) for parts, dim in zip(grid, by_features, strict=True)]
    tensors = [one.tensor for one in inner if one is not None]
    outer = join([[tensor] for tensor in tensors], reference, segments) if len(tensors) == len(inner) else None
    return outer and Joined(outer.tensor, outer.disagree or any(one and one.disagree for one in inner))


def _join_flattened(grid: Sequence[Sequence[Stored]], reference: Stored, segments: Collection[int]) -> Joined | None:
    """Parts with dimensions flattened do not say where they were cut, so try each dimension of the reference."""
    first = grid[0][0]
    size, want = math.prod(first.shape), math.prod(reference.shape)
    if not size or want % size or not all(part.shape == first.shape for parts in grid for part in parts):
        return Joined(first)
    count = want // size
    cuts = [dim for dim, length in enumerate(reference.shape) if length % count == 0]
    shapes = dict.fromkeys((*reference.shape[:d], reference.shape[d] // count, *reference.shape[d + 1 :]) for d in cuts)
    tries = [
        join([[replace(part, shape=shape) for part in parts] for parts in grid], reference, segments)
        for shape in shapes
    ]
    if len(tries) <= 1:
        return next(iter(tries), Joined(first))
    expected = reference.load()
    loaded = [(one, values) for one in tries if one is not None and (values := one.tensor.load()) is not None]
    fitting = [(one, values) for one, values in loaded if expected is not None and values.shape == expected.shape]
    return min(fitting, key=lambda both: relative_distance(both[1], np.asarray(expected)))[0] if fitting else None


def concatenate(parts: Sequence[Stored], dim: int) -> Stored | None:
    values = _load(parts)
    if values is None or len({(v.dtype, v.shape[:dim], v.shape[dim + 1 :]) for v in values}) > 1:
        return None
    return _remember(parts, values, lambda arrays: np.concatenate(arrays, dim))


def _along(parts: Sequence[Stored], dim: int | None, reference: Stored, segments: Collection[int]) -> Joined | None:
    if dim is None:
        return _replicas(parts, reference)
    sizes = [part.shape[dim] for part in parts]
    want = reference.shape[dim]
    alike = len({(part.dtype, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) == 1
    if not alike or max(sizes) >= want or sum(sizes) < want:
        return Joined(parts[0])
    if (values := _load(parts)) is None:
        return None
    ways = _arrangements(sizes, dim, want, segments)
    expected = reference.load() if len(ways) > 1 else None
    if expected is not None and ways[0][0](values).shape == expected.shape:
        ways.sort(key=lambda way: relative_distance(way[0](values), expected))
    build, repeated = ways[0]
    copies = {value[(slice(None),) * dim + (repeated,)].tobytes() for value in values}
    tensor = _remember(parts, values, build)
    return Joined(tensor, len(copies) > 1, () if tensor.equals(reference) else _suspects(values, build, reference))


def _arrangements(sizes: list[int], dim: int, want: int, segments: Collection[int]) -> list[tuple[Builder, slice]]:
    """The ways in which engines lay out shards: end to end, padded, or beside another stream's tokens.

    Each comes with the part that every rank holds a copy of.
    """

    def cut(array: np.ndarray, start: int | None, stop: int | None) -> np.ndarray:
        return array[(slice(None),) * dim + (slice(start, stop),)]

    def end_to_end(arrays: list[np.ndarray]) -> np.ndarray:
        return cut(np.concatenate(arrays, dim), None, want)

    def two_streams(split: int, keep: int) -> Builder:
        def build(arrays: list[np.ndarray]) -> np.ndarray:
            head = np.concatenate([cut(a, None, split) for a in arrays], dim)
            return np.concatenate([cut(head, None, keep), *(cut(a, split, None) for a in arrays)], dim)

        return build

    def shared_tail(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([*(cut(a, None, -shared) for a in arrays[:-1]), arrays[-1]], dim)

    count, excess, nothing = len(sizes), sum(sizes) - want, slice(0)
    shared, rest = divmod(excess, count - 1)
    ways: list[tuple[Builder, slice]] = [(end_to_end, nothing)]
    if excess and not rest and shared < min(sizes):
        ways.insert(int(excess < count), (two_streams(shared, shared), slice(shared)))
        ways.append((shared_tail, slice(-shared, None)))
    splits = [split for split in sorted(segments) if 0 < split < min(sizes) and split * count >= excess]
    return ways + [(two_streams(split, split * count - excess), nothing) for split in splits]


def _suspects(values: list[np.ndarray], build: Builder, reference: Stored) -> tuple[int, ...]:
    whole, expected = build(values), reference.load()
    if expected is None or expected.shape != whole.shape:
        return ()
    owners = build([np.full(part.shape, rank) for rank, part in enumerate(values)])
    ranks = np.unique(owners[widen(whole) != widen(cast(expected, whole.dtype.name))]).tolist()
    return tuple(ranks) if len(ranks) < len(values) else ()


def _replicas(parts: Sequence[Stored], reference: Stored) -> Joined:
    if all(part.equals(parts[0]) for part in parts):
        return Joined(parts[0])
    values, expected = _load(parts), reference.load()
    odd = [rank for rank, part in enumerate(parts) if not part.equals(reference)]
    if values is not None and expected is not None and all(value.shape == expected.shape for value in values):
        distances = [relative_distance(value, expected) for value in values]
        if relative_distance(_total(values), expected) < min(distances):
            return Joined(_remember(parts, values, _total))
        if len(odd) == len(parts):
            odd = [int(np.argmax(distances))]
    # The odd one stands for all, so that the site is unequal whichever rank is at fault.
    return Joined(parts[odd[0]], disagree=True, suspects=tuple(odd) if len(odd) < len(parts) else ())


def _total(values: list[np.ndarray]) -> np.ndarray:
    """Partial sums, added in rank order and rounded each time, as an all-reduce does."""
    total = values[0]
    for value in values[1:]:
        total = cast(widen(total) + widen(value), value.dtype.name)
    return total


def _load(parts: Sequence[Stored]) -> list[np.ndarray] | None:
    values = [value for part in parts if (value := part.load()) is not None]
    return values if len(values) == len(parts) else None


def _remember(parts: Sequence[Stored], values: list[np.ndarray], build: Builder) -> Stored:
    """Keep the recipe and not the values, so that memory does not grow with the dump."""
    whole, folder = build(values), parts[0].folder
    digest = digest_array(whole)
    if all(digest != part.digest for part in parts):
        folder.assembled[digest] = lambda: as_bytes(build(_load(parts) or []))
    return Stored(parts[0].dtype, whole.shape, digest, folder)
