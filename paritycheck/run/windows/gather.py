"""Put one window's folders together as a dump, and mark the training whose rollout the engine did not capture."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from paritycheck.dump.fingerprints import key_fraction, row_keys
from paritycheck.dump.opened import Dump, Event, Folder
from paritycheck.dump.windows import Part
from paritycheck.run.objective import objective_of
from paritycheck.run.run import Run
from paritycheck.run.sides import Sides, split_sides
from paritycheck.run.windows.stretches import Load, Stretch, Stretches, calls_of, sampled_keys


@dataclass(frozen=True)
class Gathered:
    parts: list[Part]
    dumps: list[Dump]
    split: Sequence[Sides]
    # The engine's stretches that hold its latents, and all that are in its dumps.
    used: list[Stretch]
    stretches: list[Stretch]
    # Rows with grad that both sides would keep and that the engine's folders lack, and those of them that are excused.
    lacking: int
    missed: int

    @property
    def run(self) -> Run:
        return Run(self.split, is_window=True, is_missed=bool(self.missed))

    def events(self, side: str) -> list[Event]:
        return [event for sides in self.split for name, own in sides.events.items() if name == side for event in own]


def gather(
    parts: list[Part], stretches: Stretches, load: Load, idle: Sequence[Part], gaps: dict[Path, list[str]]
) -> Gathered:
    """`idle` are the folders of ranks that run no DiT. `gaps` has what each dump lacks as a whole, for each dump."""
    folders = {part: load(part) for part in parts}
    stretches.clocks.align(folders.values())
    calls = calls_of(folders.values())
    used, chosen = [], []
    regresses = objective_of(folders.values()) == "regresses"
    if calls and parts[0].window.unit != "rollouts":
        until = max(call.record.time for call in calls)
        used = stretches.holding({key for call in calls for key in row_keys(call.sketches)}, until)
        since = min(part.window.opened + folder.shift for part, folder in folders.items() if folder.events)
        if regresses:
            used = list(dict.fromkeys((*used, *stretches.sampled_for(since, until))))
        chosen = list(dict.fromkeys((*used, *stretches.running_at(since, until))))
    folders |= {part: load(part) for stretch in chosen for part in stretch.parts}
    stretches.clocks.align(folders.values())
    folders |= {part: Folder(part.path, part.process) for part in idle}
    dumps = []
    for root, whole in gaps.items():
        own = [folder for part, folder in folders.items() if part.root == root]
        # A rank may have kept no row in this window. It is then an idle rank, and not a lost one.
        kept = [folder if calls_of([folder]) else replace(folder, events=[]) for folder in own]
        dumps.append(Dump(root, kept, [*whole, *(gap for folder in own for gap in folder.gaps)]))
    split = split_sides(dumps)
    # With no engine, latents that were noised afresh come from the process's own sampler, in this window or before.
    lacking, missed = (0, 0) if regresses and not chosen else _mark_missed(split)
    return Gathered(parts, dumps, split, used, chosen, lacking, missed)


def _mark_missed(split: Sequence[Sides]) -> tuple[int, int]:
    """Training between two updates was missed if the engine has none of its latents.

    If it has even one, it was capturing that rollout, and a row without a partner is a fault. Weights have no say, so
    a broken sync is never excused. Nor does a process miss a rollout that it sampled itself.
    """
    rollout = [event for sides in split for event in sides.events["rollout"]]
    sampled, samplers = sampled_keys(rollout), {event.folder for event in rollout}
    rounds: dict[tuple[int, str | None], list[Event]] = defaultdict(list)
    calls = [event for sides in split for event in sides.events["train"] if event.record.kind == "call"]
    for call in calls:
        window = call.folder.process.window
        if window and window.unit != "rollouts" and not (window.first == 0 and call.folder in samplers):
            # Updates by hand leave no count, and ranks' counts agree where their weights' ids may not.
            steps = call.record.optimizer_steps
            rounds[steps, None if steps else call.record.weights].append(call)
    lacking = missed = 0
    for own in rounds.values():
        keys = [(call, key) for call in own for key in row_keys(call.sketches)]
        absent = sum(call.record.grad and key not in sampled and _is_shared(call, key) for call, key in keys)
        lacking += absent
        if not any(key in sampled for _, key in keys):
            missed += absent
            for call in own:
                call.folder.missed.add(call.record.seq)
    return lacking, missed


def _is_shared(call: Event, key: int) -> bool:
    """Whether an engine keeps this row even after its opening."""
    window = call.folder.process.window
    return window is not None and key_fraction(key) < 1 / window.every
