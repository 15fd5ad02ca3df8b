"""Decide which side each call is on, where the recorder could not tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from paritycheck.comparator._rows import rows_of, timestep_of
from paritycheck.dump._fingerprints import row_keys
from paritycheck.dump._reader import Dump, Event, Folder
from paritycheck.dump._schema import Side


@dataclass
class Sides:
    """The calls and steps of one dump, by side and in each process's order."""

    events: dict[Side, list[Event]] = field(default_factory=lambda: {"train": [], "rollout": []})
    warm_up_rows: int = 0
    # Calls in a trainer's process that were taken for its sampler's.
    inferred_calls: int = 0

    @property
    def present(self) -> set[Side]:
        return {side for side, events in self.events.items() if events}


def split_sides(dumps: Sequence[Dump]) -> list[Sides]:
    stated = [{event.record.side for event in _calls(dump)} for dump in dumps]
    trains = [any(event.record.grad or event.record.held for event in _calls(dump)) for dump in dumps]
    has_rollout = any("rollout" in sides for sides in stated)
    result = []
    for dump, sides, training in zip(dumps, stated, trains, strict=True):
        default: Side | None
        if "rollout" in sides or (has_rollout and training):
            default = "train"
        elif not training:
            default = "train" if has_rollout else "rollout"
        else:
            # The other dump is a sampler's, or this one is on its own and may hold both sides.
            default = "train" if not all(trains) or _engine_loaded(dump) else None
        result.append(_split(dump, default))
    return result


def sided_calls(dumps: Sequence[Dump]) -> dict[Side, list[Event]]:
    """Every call but the warm-up, by side."""
    split = split_sides(dumps)
    sides: tuple[Side, Side] = ("train", "rollout")
    return {side: [e for one in split for e in one.events[side] if e.record.kind == "call"] for side in sides}


def _calls(dump: Dump) -> list[Event]:
    return [event for folder in dump.folders for event in folder.events if event.record.kind == "call"]


def _engine_loaded(dump: Dump) -> bool:
    """An engine that recorded nothing must not be replaced by the trainer's own passes without grad."""
    return any(name.startswith("sglang.") for folder in dump.folders for name in folder.classes)


def _split(dump: Dump, default: Side | None) -> Sides:
    sides = Sides()
    for folder in dump.folders:
        sampled = _sampling_calls(folder) if default is None else set()
        sides.inferred_calls += len(sampled)
        side: Side | None = None
        for event in folder.events:
            record = event.record
            if record.kind == "call":
                side = (
                    None if record.warm_up else record.side or default or ("rollout" if event in sampled else "train")
                )
                sides.warm_up_rows += len(event.digests) * record.warm_up
            # A step belongs to the side of the call before it.
            if side is not None and record.kind != "update" and not record.warm_up:
                sides.events[side].append(event)
    return sides


def _sampling_calls(folder: Folder) -> set[Event]:
    """The calls of a sampler that lives in the trainer's process, as in flow_grpo.

    A sampler runs without grad, and reaches latents that nobody has seen as the timestep falls. A recompute of old
    log-probs or a reference pass only revisits latents. Where the step is tapped, it settles the matter.
    """
    sampled: set[Event] = set()
    seen: set[int] = set()
    for stretch in _stretches(folder):
        fresh = []
        for visit in stretch:
            fresh.append(not visit.keys <= seen)
            seen |= visit.keys
        sampled.update(call for visit in stretch if visit.drew for call in visit.calls)
        for (before, after), is_fresh in zip(pairwise(stretch), fresh[1:], strict=True):
            if is_fresh and not (before.scored or after.scored) and _falls(before.calls[0], after.calls[0]):
                sampled.update(before.calls + after.calls)
    return {call for call in sampled if call.record.side is None}


@dataclass
class _Visit:
    """Consecutive calls on the same latents: the CFG branches of one step."""

    keys: set[int]
    calls: list[Event]
    drew: bool = False
    scored: bool = False


def _stretches(folder: Folder) -> list[list[_Visit]]:
    """Runs of calls without grad, cut wherever training happens."""
    stretches: list[list[_Visit]] = [[]]
    for event in folder.events:
        record, visits = event.record, stretches[-1]
        if record.kind == "update" or (record.kind == "call" and record.grad):
            if visits:
                stretches.append([])
        elif record.kind == "step" and visits and not (visits[-1].drew or visits[-1].scored):
            visits[-1].drew, visits[-1].scored = record.drew, not record.drew
        elif record.kind == "call" and len(event.digests):
            keys = set(row_keys(event.sketches))
            if visits and visits[-1].keys == keys and _continues(visits[-1], event):
                visits[-1].calls.append(event)
            else:
                visits.append(_Visit(keys, [event]))
    return stretches


def _continues(visit: _Visit, event: Event) -> bool:
    """Another branch of the same step, and not a second pass over it."""
    first = visit.calls[0]
    same_model = (first.record.instance, first.record.adapters) == (event.record.instance, event.record.adapters)
    return same_model and not (visit.drew or visit.scored) and _timestep(first) == _timestep(event)


def _timestep(event: Event) -> float | None:
    return timestep_of(rows_of([event])[0])


def _falls(before: Event, after: Event) -> bool:
    first, second = _timestep(before), _timestep(after)
    return first is None or second is None or second < first
