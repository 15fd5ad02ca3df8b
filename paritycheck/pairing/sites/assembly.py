"""Make a sharded row whole, site by site, in the shapes of its partner."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from msgspec.structs import replace

from paritycheck.dump.engines import engine_of
from paritycheck.dump.opened import Event, Stored
from paritycheck.dump.schema import Slot
from paritycheck.dump.sites import (
    argument_site,
)
from paritycheck.pairing.sites.plan import JUDGED_ROLES, Rename, family_renames, site_name
from paritycheck.pairing.sites.unknown_family import discover_renames
from paritycheck.run.joining import Joined, join
from paritycheck.run.ranks import Sharded, borrow, flat_table
from paritycheck.run.rows import DumpRow, Pair


@dataclass(eq=False, slots=True)
class Assembled(Event):
    """One row of a sharded call, put together."""

    grid: list[list[Event]]
    # Judged sites, by their names in reports: without values to join, with replicas that differ, and who differs.
    unjoined: list[str] = field(default_factory=list)
    disagreeing: list[str] = field(default_factory=list)
    suspects: dict[str, tuple[int, ...]] = field(default_factory=dict)

    # The lengths of the shards that were joined, which a rank may have concatenated with others.
    segments: set[int] = field(default_factory=set)

    def keep_outcome(self, site: str, joined: Joined | None) -> None:
        if joined is None:
            self.unjoined.append(site)
        elif joined.disagree:
            self.disagreeing.append(site)
        if joined is not None and joined.suspects:
            self.suspects[site] = joined.suspects

    def ranks(self, places: tuple[int, ...]) -> str:
        events = [event for line in self.grid for event in line]
        return " and ".join(f"rank {events[place].folder.process.rank}" for place in places)


def unshard(pair: Pair) -> Pair:
    left, right = pair.left, pair.right
    if not (isinstance(left.event, Sharded) or isinstance(right.event, Sharded)):
        return pair
    renames = family_renames(left.event.layout, right.event.layout)
    if not (engine_of(left.event.layout) or engine_of(right.event.layout)):
        found = discover_renames([pair])
        renames = str, lambda path: found.get(path, path)
    ours, theirs = _telling_parts(pair, renames)
    if isinstance(left.event, Sharded):
        both_sharded = isinstance(right.event, Sharded)
        left = _assemble(left, left.event, renames[0], _references(right, renames[1]), ours, both_sharded)
    if isinstance(right.event, Sharded):
        right = _assemble(right, right.event, renames[1], _references(left, renames[0]), theirs, False)
    return Pair(left, right, pair.members, pair.step, (pair.left, pair.right))


def _telling_parts(pair: Pair, renames: tuple[Rename, Rename]) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """Sides that are sharded alike are compared rank by rank, which needs no values.

    Where there are none to join, the first rank's part that differs stands for the tensor.
    """
    found: tuple[dict[str, Stored], dict[str, Stored]] = {}, {}
    grids = [row.event.grid for row in pair if isinstance(row.event, Sharded)]
    if len(grids) < 2 or [*map(len, grids[0])] != [*map(len, grids[1])]:
        return found
    ours, theirs = (
        [_references(DumpRow(rank, row.index, row.key), rename) for line in grid for rank in line]
        for row, grid, rename in zip(pair, grids, renames, strict=True)
    )
    for key in set(ours[0]).intersection(*ours, *theirs):
        parts = [(a[key], b[key]) for a, b in zip(ours, theirs, strict=True)]
        is_cut = any(not part.equals(first) for both in parts for part, first in zip(both, parts[0], strict=True))
        alike = is_cut and all(a.shape == b.shape for a, b in parts)
        if alike and not all(part.kept for both in parts for part in both):
            found[0][key], found[1][key] = next(((a, b) for a, b in parts if not a.equals(b)), parts[0])
    return found


def _key(slot: Slot, rename: Rename, seen: dict[str, int]) -> str:
    """A site's name; for a module's first argument, whose name differs between implementations, its place."""
    if slot.role != "argument":
        return site_name(slot, rename)
    seen[slot.module] += 1
    return argument_site(rename(slot.module), "0") if seen[slot.module] == 1 else site_name(slot, rename)


def _references(row: DumpRow, rename: Rename) -> dict[str, Stored]:
    seen: dict[str, int] = defaultdict(int)
    tensors: dict[str, Stored] = {}
    for index, slot in enumerate(row.event.layout.slots):
        tensors.setdefault(_key(slot, rename, seen), row.event.tensor(row.index, index))
    return tensors


def _assemble(
    row: DumpRow,
    event: Sharded,
    rename: Rename,
    references: dict[str, Stored],
    telling: dict[str, Stored],
    both_sharded: bool,
) -> DumpRow:
    slots: list[Slot] = []
    digests: list[int] = []
    record = replace(event.record, rows=(row.position,))
    whole = Assembled(event.folder, record, event.table, event.digests, row.sketch[None], event.grid)

    seen: dict[str, int] = defaultdict(int)
    done: set[str] = set()
    for index, slot in enumerate(event.layout.slots):
        key = _key(slot, rename, seen)
        if slot.site in done:
            continue
        done.add(slot.site)
        tensor: Stored | None = event.tensor(row.index, index)
        grid = [[part for rank in line if (part := rank.site(row.index, slot.site))] for line in event.grid]
        if key in telling:
            tensor = telling[key]
        elif key in references and all(len(parts) == len(event.grid[0]) for parts in grid):
            joined = _join_alone(grid, references[key]) if both_sharded else join(grid, references[key], whole.segments)
            tensor = joined.tensor if joined else None
            if tensor is not None and len(tensor.shape) == len(grid[0][0].shape):
                whole.segments |= {a for a, b in zip(grid[0][0].shape, tensor.shape, strict=True) if a != b}
            if slot.role in JUDGED_ROLES:
                whole.keep_outcome(key, joined)
        if tensor is not None:
            borrow(event.folder, tensor)
            slots.append(replace(slot, shape=tensor.shape, dtype=tensor.dtype))
            digests.append(tensor.digest)
    whole.table = flat_table(event.table, tuple(slots))
    whole.digests = np.array([digests], dtype=np.uint64)
    return DumpRow(whole, 0, row.key)


def _join_alone(grid: list[list[Stored]], other: Stored) -> Joined | None:
    """With no whole tensor on either side, the cut is where the parts' shapes differ, or else the usual one."""
    first = grid[0][0]
    parts = [part for line in grid for part in line]
    if all(part.equals(first) for part in parts):
        return Joined(first)
    if len(first.shape) != len(other.shape) or len(first.shape) < 2 or (len(grid) > 1 and len(grid[0]) > 1):
        return None
    by_tokens = len(grid) > 1
    dims = range(1, len(first.shape) - 1) if by_tokens else range(len(first.shape) - 1, 0, -1)
    usual = min(1, len(first.shape) - 2) if by_tokens else len(first.shape) - 1
    dim = next((dim for dim in dims if first.shape[dim] < other.shape[dim]), usual)
    values = [value for part in parts if (value := part.load()) is not None]
    if len(values) < len(parts):
        return None
    # Leading tokens that every rank has are another stream, which was not cut.
    tokens = zip(*(np.moveaxis(value, dim, 0) for value in values), strict=False)
    shared = sum(1 for _ in takewhile(lambda same: len({token.tobytes() for token in same}) == 1, tokens)) * by_tokens
    length = sum(part.shape[dim] for part in parts) - shared * (len(parts) - 1)
    return join(grid, Stored(first.dtype, (*first.shape[:dim], length, *first.shape[dim + 1 :]), 0, first.folder))
