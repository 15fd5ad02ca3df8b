"""Find a record in a dump by its number, and a tensor in it by its site."""

import difflib
import os
from pathlib import Path

import numpy as np

from paritycheck.dump.opened import Dump, Event, Stored
from paritycheck.dump.reader import open_dump
from paritycheck.dump.schema import Weight
from paritycheck.dump.sites import is_step
from paritycheck.errors import InputError


def timeline(dump: Dump) -> list[Event]:
    """Every record of every process, by time. A record's place here is the number that `show` prints."""
    return sorted((event for folder in dump.folders for event in folder.events), key=lambda event: event.record.time)


def weights_of(event: Event) -> dict[str, Weight]:
    weights = event.folder.weights(event.record.weights)
    return {f"{weight.module}.{weight.name}".removeprefix("."): weight for weight in weights}


def numbered(dump: Dump, events: list[Event], call: int) -> Event:
    if not 0 <= call < len(events):
        raise InputError(f"{dump.path}: it has no call {call}; it holds {len(events)}, numbered from 0.")
    return events[call]


def find(dump: Dump, site: str, call: int | None) -> tuple[int, Event]:
    """The numbered record, or else the first with rows that has the site."""
    events = timeline(dump)
    candidates = list(enumerate(events)) if call is None else [(call, numbered(dump, events, call))]
    known: set[str] = set()
    tried = set()
    for number, event in candidates:
        kind = (event.record.layout, event.record.weights)
        if kind in tried or (call is None and not len(event.digests)):
            continue
        tried.add(kind)
        known.update(event.table.index, weights_of(event))
        if site in known:
            return number, event
    if call is not None and events[call].record.kind != "call" and not is_step(site):
        raise InputError(
            f"{dump.path}: number {call} is a record of the kind {events[call].record.kind}, not a call of the DiT, "
            f"and has no site {site!r}. `paritycheck show DUMP` lists each number's kind."
        )
    nearest = difflib.get_close_matches(site, known, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "`paritycheck show DUMP --all` lists them."
    raise InputError(f"{dump.path}: {'no call has a' if call is None else f'call {call} has no'} site {site!r}. {hint}")


def parts(event: Event, site: str, row: int | None) -> list[Stored]:
    """The rows of a site, or the one tensor that all of them share."""
    if site not in event.table.index:
        return [event.folder.stored(weights_of(event)[site])]
    kept = [event.position(index) for index in range(len(event.digests))]
    if not kept or (row is not None and row not in kept):
        raise InputError(f"{event.path}: row {row or 0} is not in this call, which kept the rows {kept}.")
    slot = event.table.index[site]
    rows = range(len(kept)) if row is None else [kept.index(row)]
    return [event.tensor(index, slot) for index in (rows if event.layout.slots[slot].split else rows[:1])]


def values(event: Event, site: str, row: int | None) -> np.ndarray:
    arrays = []
    for part in parts(event, site, row):
        if (array := part.load()) is None:
            remedy = "a larger --budget" if event.folder.process.values == "all" else "--values all"
            raise InputError(f"{event.path}: only the digest of {site} was kept. Capture again with {remedy}.")
        arrays.append(array)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def load(dump: str | os.PathLike[str], site: str, *, call: int | None = None, row: int | None = None) -> np.ndarray:
    """A tensor from a dump, in the dtype that it had. bf16 and fp8 come as ml_dtypes arrays.

    `site` is a site, a module's argument or a weight, and `call` is a number, as `paritycheck show` lists them; the
    default is the first call that has the site. `row` picks one row of the batch; the default is all that were kept.
    """
    return values(find(open_dump(Path(dump)), site, call)[1], site, row)
