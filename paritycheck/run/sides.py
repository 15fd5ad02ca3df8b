"""Decide which side each call is on, where the recorder could not tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paritycheck.dump.engines import engine_of, engines_started
from paritycheck.dump.opened import Dump, Event
from paritycheck.dump.schema import Side
from paritycheck.run.clocks import Clocks
from paritycheck.run.dispositions import Disposition
from paritycheck.run.samplers import Samplers, find_samplers, trains
from paritycheck.run.timesteps import settle_timesteps


@dataclass
class Sides:
    """The calls and steps of one dump, by side and in each process's order."""

    dump: Dump
    events: dict[Side, list[Event]] = field(default_factory=lambda: {"train": [], "rollout": []})
    # The calls and steps that are on neither side.
    aside: dict[Event, Disposition] = field(default_factory=dict)
    samplers: Samplers = field(default_factory=Samplers)
    # Calls that were taken for the rollout's because they are a sampler's.
    inferred_calls: int = 0

    @property
    def present(self) -> set[Side]:
        return {side for side, events in self.events.items() if events}


def split_sides(dumps: Sequence[Dump]) -> list[Sides]:
    settle_timesteps(dumps)
    stated = [any(event.record.side == "rollout" for event in _calls(dump)) for dump in dumps]
    training = [any(map(trains, dump.folders)) or _only_scores(dump) for dump in dumps]
    for run in [dumps] if sum(training) == 1 else [[dump] for dump in dumps]:
        Clocks().align(folder for dump in run for folder in dump.folders)
    result = []
    for dump, dump_trains in zip(dumps, training, strict=True):
        default: Side | None
        if _engine_loaded(dump) or (any(stated) and (dump_trains or not _only_samples(dump))):
            default = "train"
        elif not dump_trains:
            default = "rollout"
        else:
            # The other dump is a sampler's, or this one is on its own and may hold both sides.
            default = None if all(training) else "train"
        result.append(_split(dump, default))
    if len(result) == 2 and result[0].present == result[1].present == {"rollout"}:
        # An engine takes the right, as it does beside a trainer, in whichever order the two were given.
        result.sort(key=lambda sides: engine_of(sides.events["rollout"][0].layout) or "")
    return result


def _only_samples(dump: Dump) -> bool:
    """Whether it is a pipeline's: it trains nothing, says nothing of its side, and goes down the timesteps."""
    return not any(call.record.side for call in _calls(dump)) and bool(find_samplers(dump.folders).shown)


def _only_scores(dump: Dump) -> bool:
    """Whether it is a trainer's that has not yet run with grad: every step was given its next latent."""
    records = [event.record for folder in dump.folders for event in folder.events]
    return any(one.kind == "step" for one in records) and not any(one.drew or one.side for one in records)


def _calls(dump: Dump) -> list[Event]:
    return [event for folder in dump.folders for event in folder.events if event.record.kind == "call"]


def _engine_loaded(dump: Dump) -> bool:
    """An engine that recorded nothing must not be replaced by the trainer's own passes without grad."""
    trainers = any(map(trains, dump.folders))
    return trainers and any(
        engines_started(folder) or any(name.startswith("sglang.") for name in folder.classes) for folder in dump.folders
    )


def _split(dump: Dump, default: Side | None) -> Sides:
    sides = Sides(dump)
    if default != "rollout":
        sides.samplers = find_samplers(dump.folders)
    sampled = sides.samplers.shown if default is None else set()
    sides.inferred_calls = len(sampled)
    for folder in dump.folders:
        # A step belongs where the call before it does.
        place: Side | Disposition = Disposition.NO_CALL
        for event in folder.events:
            record = event.record
            if record.kind == "update":
                continue
            if record.kind == "call":
                place = record.side or default or ("rollout" if event in sampled else "train")
                if record.warm_up or (place == "rollout" and record.label):
                    place = _set_aside(event)
            if isinstance(place, Disposition):
                sides.aside[event] = place
            else:
                sides.events[place].append(event)
    return sides


def _set_aside(call: Event) -> Disposition:
    if call.record.warm_up:
        return Disposition.WARM_UP
    return Disposition.IGNORED if call.record.label == "ignore" else Disposition.REFERENCE
