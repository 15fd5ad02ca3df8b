"""Put the right side's calls into the left's conventions: its arguments' names, its axes of size one, and its sign.

No value is changed but by a sign, and the dumps' own events stay as they were recorded.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import islice

import numpy as np
from msgspec.structs import replace

from paritycheck.dump.fingerprints import as_bytes, digest_array, row_keys
from paritycheck.dump.opened import Event, Stored, Table
from paritycheck.dump.schema import Slot
from paritycheck.dump.sites import is_output
from paritycheck.model.parts import squeezed
from paritycheck.numerics.dtypes import is_float, widen
from paritycheck.pairing.implementations import differ, families_on

_CALLS_LOOKED_AT, _ROWS_COMPARED = 4096, 8
# Two implementations' outputs agree far better than this, whatever else is wrong with them.
_OPPOSED = -0.5


def translate(left: Sequence[Event], right: Sequence[Event]) -> list[Event]:
    ours = [event for event in left if event.record.kind == "call"]
    theirs = [event for event in right if event.record.kind == "call"]
    if not (ours and theirs):
        return list(right)
    models = {table.layout.model: table for table in reversed(dict.fromkeys(call.table for call in ours))}
    tables: dict[Table, tuple[Table, dict[str, str]]] = {}
    negated = _negated_outputs(ours, theirs) if _is_undescribed(ours[0].table, theirs[0].table) else ()
    for table in {call.table for call in theirs}:
        like = models.get(table.layout.model, ours[0].table)
        if (found := _translated(like, table, negated)) is not None:
            tables[table] = found
    return [_event(event, *tables[event.table]) if event.table in tables else event for event in right]


def _is_undescribed(left: Table, right: Table) -> bool:
    return differ(left.layout, right.layout) and families_on(left.layout, right.layout) is None


def _boundary(table: Table) -> dict[str, Slot]:
    return {slot.site: slot for slot in table.layout.slots if not slot.module}


def _translated(left: Table, right: Table, negated: tuple[str, ...]) -> tuple[Table, dict[str, str]] | None:
    names = _namesakes(left, right) if _is_undescribed(left, right) else {}
    ours = _boundary(left)

    def translated(slot: Slot) -> Slot:
        site = names.get(slot.site, slot.site)
        return slot if slot.module or site not in ours else replace(slot, site=site, shape=_like(slot, ours[site]))

    slots = tuple(map(translated, right.layout.slots))
    if slots == right.layout.slots and not negated:
        return None
    view = replace(right.view.renamed(names), negated=negated)
    return Table.of(replace(right.layout, slots=slots, view=view)), names


def _like(slot: Slot, other: Slot) -> tuple[int, ...]:
    """Its shape with the other's axes of size one, as between a list's item and a batch of one."""
    if squeezed(slot.shape) == squeezed(other.shape) and all(slot.shape):
        return other.shape
    if (1, len(slot.shape) + 1) == (*other.shape[:1], len(other.shape)) and not slot.split:
        return (1, *slot.shape)
    if (1, len(other.shape) + 1) == (*slot.shape[:1], len(slot.shape)) and not other.split and all(slot.shape):
        return slot.shape[1:]
    return slot.shape


def _namesakes(left: Table, right: Table) -> dict[str, str]:
    """The right's inputs that the left has under another name: each is the only one with its role and its width."""
    ours, theirs = _boundary(left), _boundary(right)

    def kinds(table: Table, own: dict[str, Slot], other: dict[str, Slot]) -> dict[Hashable, list[str]]:
        found: dict[Hashable, list[str]] = defaultdict(list)
        for site, slot in own.items():
            role, shape = table.view.role(site), squeezed(slot.shape)
            if slot.role != "input" or site in other:
                continue
            if role == "latent":
                found[role, table.view.latents.index(site)].append(site)
            elif role == "timestep":
                found[role, table.view.timesteps.index(site)].append(site)
            elif role == "condition" and shape and is_float(slot.dtype):
                found[role, len(shape) > 1, shape[-1]].append(site)
        return found

    lefts, rights = kinds(left, ours, theirs), kinds(right, theirs, ours)
    return {sites[0]: lefts[kind][0] for kind, sites in rights.items() if len(sites) == len(lefts[kind]) == 1}


def _negated_outputs(ours: Sequence[Event], theirs: Sequence[Event]) -> tuple[str, ...]:
    """Some models return the velocity towards the noise, and their pipelines turn it round."""
    rows = {key: (call, row) for call in theirs[:_CALLS_LOOKED_AT] for row, key in enumerate(row_keys(call.sketches))}
    pairs = (
        ((call, row), rows[key])
        for call in ours[:_CALLS_LOOKED_AT]
        for row, key in enumerate(row_keys(call.sketches))
        if key in rows
    )
    cosines: dict[str, list[float]] = defaultdict(list)
    for (call, row), (other, other_row) in islice(pairs, _ROWS_COMPARED):
        for site in filter(is_output, _boundary(other.table)):
            cosines[site] += _cosine(call.site(row, site), other.site(other_row, site))
    return tuple(site for site, found in cosines.items() if found and np.median(found) < _OPPOSED)


def _cosine(ours: Stored | None, theirs: Stored | None) -> list[float]:
    if ours is None or theirs is None or not (is_float(ours.dtype) and is_float(theirs.dtype)):
        return []
    if (left := ours.load()) is None or (right := theirs.load()) is None or left.size != right.size:
        return []
    a, b = widen(left).reshape(-1), widen(right).reshape(-1)
    with np.errstate(all="ignore"):
        return [float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))]


def _event(event: Event, table: Table, names: dict[str, str]) -> Event:
    record, digests = event.record, event.digests
    if record.shapes:
        record = replace(record, shapes={names.get(site, site): shapes for site, shapes in record.shapes.items()})
    for index, slot in enumerate(table.layout.slots if table.view.negated else ()):
        if slot.site in table.view.negated and not slot.module:
            digests = digests.copy()
            for row in range(len(digests)):
                if (tensor := event.tensor(row, index)).kept:
                    digests[row, table.columns[index]] = key = digest_array(_negative(tensor))
                    event.folder.assembled[key] = partial(_negative, tensor)
    return dataclasses.replace(event, record=record, table=table, digests=digests)


def _negative(tensor: Stored) -> np.ndarray:
    values = tensor.load()
    assert values is not None
    return as_bytes(-values)
