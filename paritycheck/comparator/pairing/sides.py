"""Decide which side each call is on, where the recorder could not tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paritycheck.comparator.pairing.rows import rows_of, timestep_of
from paritycheck.dump.reader import Dump, Event, Folder
from paritycheck.dump.schema import Side


@dataclass
class Sides:
    """The calls and steps of one dump, by side and in each process's order."""

    dump: Dump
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


def _calls(dump: Dump) -> list[Event]:
    return [event for folder in dump.folders for event in folder.events if event.record.kind == "call"]


def _engine_loaded(dump: Dump) -> bool:
    """An engine that recorded nothing must not be replaced by the trainer's own passes without grad."""
    return any(name.startswith("sglang.") for folder in dump.folders for name in folder.classes)


def _split(dump: Dump, default: Side | None) -> Sides:
    sides = Sides(dump)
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

    A sampler runs without grad, and goes from the highest timestep down through latents that nobody has seen. A
    recompute of old log-probs or a reference pass only revisits latents. A tapped step settles the matter.
    """
    stretches = _stretches(folder)
    timesteps = {visit.timestep for stretch in stretches for visit in stretch}
    top = max((timestep for timestep in timesteps if timestep is not None), default=None)
    sampled = [visit for stretch in stretches for visit in stretch if visit.drew]
    seen: set[int] = set()
    for stretch in stretches:
        for visit in stretch:
            visit.fresh = not visit.keys <= seen
            seen |= visit.keys
        chains = [c for c in _chains(stretch) if c[0].timestep == top and len(c) >= min(3, max(2, len(timesteps)))]
        own = [visit for chain in chains for visit in chain]
        # Shuffled rows fall in order now and then, by chance.
        if sum(visit.fresh for visit in own) >= 0.75 * sum(visit.fresh for visit in stretch):
            sampled += own
    return {call for visit in sampled for call in visit.calls if call.record.side is None}


@dataclass
class _Visit:
    """Consecutive calls on the same latents: the CFG branches of one step."""

    keys: set[int]
    calls: list[Event]
    timestep: float | None
    fresh: bool = False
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
            rows = rows_of([event])
            visit = _Visit({row.key for row in rows}, [event], timestep_of(rows[0]))
            if visits and _continues(visits[-1], visit):
                visits[-1].calls.append(event)
            else:
                visits.append(visit)
    return stretches


def _continues(visit: _Visit, later: _Visit) -> bool:
    """Another branch of the same step, and not a second pass over it."""
    marks = [(v.keys, v.timestep, v.calls[0].record.instance, v.calls[0].record.adapters) for v in (visit, later)]
    return marks[0] == marks[1] and not (visit.drew or visit.scored)


def _chains(stretch: list[_Visit]) -> list[list[_Visit]]:
    """Runs of falling timesteps that reach some new latent."""
    chains: list[list[_Visit]] = []
    for visit in (visit for visit in stretch if not visit.scored):
        before = chains[-1][-1].timestep if chains else None
        if chains and (before is None or visit.timestep is None or visit.timestep < before):
            chains[-1].append(visit)
        else:
            chains.append([visit])
    return [chain for chain in chains if any(visit.fresh for visit in chain)]
