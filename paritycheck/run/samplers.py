"""Find the passes without grad that are shown to have made their own latents.

A sampler and a recompute of old log-probs make the same calls. They differ in what happens between the calls: a sampler
draws noise there. A tapped step shows that outright, and so does a change in torch's default generators.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import numpy as np

from paritycheck.dump.fingerprints import row_keys
from paritycheck.dump.opened import Event, Folder
from paritycheck.run.neighbours import direction_of
from paritycheck.run.objective import Objective, idle_steps, objective_of
from paritycheck.run.rows import DumpRow, rows_of, same_latent
from paritycheck.run.timesteps import CORRELATED, level_of

# The trainer may have rounded its timesteps up.
_ROUNDED_UP = 0.02
_MOST_ALIKE = 8
# A reference may run between the old policy and the policy, with two CFG branches.
_PASSES_BETWEEN = 2


@dataclass
class Samplers:
    shown: set[Event] = field(default_factory=set)
    # These go down the timesteps through new latents, and nothing shows that they made them.
    unshown: set[Event] = field(default_factory=set)


@dataclass
class _Visit:
    """The consecutive calls of one step: its CFG branches, and its micro-batches."""

    rows: list[DumpRow]
    calls: list[Event]
    timestep: float | None
    # Noise was drawn since the visit before.
    after_draw: bool
    # What its tapped step did with the next latent.
    drew: bool = False
    scored: bool = False

    @property
    def time(self) -> int:
        return self.calls[0].record.time

    @property
    def keys(self) -> set[int]:
        return {row.key for row in self.rows}


# For each row of a pass without grad, the first visit that had its latent.
_FirstSeen = dict[DumpRow, _Visit]


def trains(folder: Folder) -> bool:
    return any(event.record.kind == "call" and (event.record.grad or event.record.held) for event in folder.events)


def find_samplers(folders: Sequence[Folder]) -> Samplers:
    stretches = {folder: _stretches(folder) for folder in folders}
    visits = [visit for own in stretches.values() for stretch in own for visit in stretch]
    first_seen = _first_seen(visits)
    found = Samplers({call for visit in visits if visit.drew for call in visit.calls})
    below_top: list[list[_Visit]] = []
    chains: list[list[_Visit]] = []
    objective, training = cache(lambda: objective_of(folders)), cache(trains)
    candidates = [
        (folder, *each)
        for folder, own in stretches.items()
        for each in _trajectories(folder, own, first_seen, objective)
    ]
    highest = max((chain[0].timestep or 0.0 for _, chain, _ in candidates), default=None)
    for folder, chain, from_top in candidates:
        # NFT's old policy may run on a whole round beforehand, down the trained timesteps.
        if not _is_top(chain[0].timestep, highest) and objective() == "regresses" and _is_trained(folder, chain):
            continue
        while chain and _is_old_pass(folder, chain[-1]) and objective() == "regresses":
            chain.pop()
        if not chain:
            continue
        (chains if from_top else below_top).append(chain)
        # A process that trains nothing has no log-probs to recompute.
        shown = not training(folder) or any(visit.drew for visit in chain) or _draws(folder, chain)
        if from_top:
            (found.shown if shown else found.unshown).update(call for visit in chain for call in visit.calls)
    # Where no trajectory begins at the trainer's highest timestep, the two may count in other units.
    if (
        (found.unshown or not chains)
        and _are_untrained(folders, chains := chains or below_top)
        and objective() != "scores"
    ):
        return Samplers(found.shown | {call for chain in chains for visit in chain for call in visit.calls})
    return found


def _is_old_pass(folder: Folder, visit: _Visit) -> bool:
    """NFT's old policy runs on noised samples, and can look like one more step of the sampler before it.

    The policy follows it on the same latents, or its rows are at several timesteps.
    """
    after = visit.calls[-1].record.seq + 1
    trained = next((event for event in folder.events[after : after + _PASSES_BETWEEN + 1] if event.record.grad), None)
    is_trained = trained is not None and {row.key for row in rows_of([trained])} == visit.keys
    return is_trained or (len({row.timestep() for row in visit.rows}) > 1 and trains(folder))


def _is_trained(folder: Folder, chain: list[_Visit]) -> bool:
    """Whether every latent of a whole pass comes again with grad."""
    later = (event for event in folder.events[chain[-1].calls[-1].record.seq :] if event.record.kind == "call")
    wanted = {key for visit in chain for key in visit.keys}
    for call in (call for call in later if call.record.grad and folder.process.row_fraction == 1):
        if not (wanted := wanted.difference(row_keys(call.sketches))):
            return True
    return False


def _are_untrained(folders: Sequence[Folder], chains: list[list[_Visit]]) -> bool:
    """An NFT trainer has no log-probs to recompute either, and never trains on the latents of a trajectory."""
    sampled = {row.key: row for chain in chains for visit in chain for row in visit.rows}
    calls = [
        event for folder in folders for event in folder.events if event.record.kind == "call" and event.record.grad
    ]
    trained = (row for call in calls for row in rows_of([call]) if row.key in sampled)
    return bool(sampled and calls) and not any(same_latent(row, sampled[row.key]) for row in trained)


def _first_seen(visits: list[_Visit]) -> _FirstSeen:
    found: _FirstSeen = {}
    known: dict[int, list[tuple[DumpRow, _Visit]]] = defaultdict(list)
    of_twins: dict[tuple[Folder, DumpRow], _Visit] = {}
    for visit in sorted(visits, key=lambda visit: visit.time):
        for row in visit.rows:
            # Two prompts that share their noise can keep the same signs for several steps.
            alike = (each for each in known[row.key][-_MOST_ALIKE:] if same_latent(row, each[0]))
            other, first = next(alike, (row, visit))
            known[row.key] += [(row, visit)] * (other is row)
            if first is not visit and visit.after_draw and _are_twins(row, other):
                first = of_twins.setdefault((row.event.folder, other), visit)
            found[row] = first
    return found


def _are_twins(row: DumpRow, other: DumpRow) -> bool:
    """Ranks with one seed make the same latents, each at its own pace."""
    ours, theirs = row.event.folder.process, other.event.folder.process
    return ours.job == theirs.job and ours.rank != theirs.rank and row.input_digests() == other.input_digests()


def _stretches(folder: Folder) -> list[list[_Visit]]:
    """Runs of calls without grad, cut wherever training happens."""
    stretches: list[list[_Visit]] = [[]]
    after_draw = False
    last: _Visit | None = None
    idle = idle_steps(folder)
    for event in folder.events:
        record, visits = event.record, stretches[-1]
        if record.kind == "update" or (record.kind == "call" and (record.grad or record.side or record.label)):
            stretches += [[]] if visits else []
            last = None
        elif record.kind == "step" and last and not (last.drew or last.scored):
            last.drew = record.drew and event not in idle
            last.scored = not last.drew
        elif record.kind == "call":
            after_draw = after_draw or record.drew_before
            if not (rows := rows_of([event])):
                last = None
                continue
            visit, after_draw = _Visit(rows, [event], level_of(rows[0]), after_draw), False
            if last and _continues(last, visit, visits[-2] if visits[1:] else None):
                last.calls.append(event)
                last.rows += [] if visit.keys <= last.keys else rows
            else:
                visits.append(last := visit)
    return stretches


def _continues(visit: _Visit, later: _Visit, before: _Visit | None) -> bool:
    """Another branch or micro-batch of the same step, and not a second pass over it."""
    marks = [(v.timestep, v.calls[0].record.instance, v.calls[0].record.adapters) for v in (visit, later)]
    if marks[0] != marks[1] or visit.drew or visit.scored:
        return False
    if visit.timestep is None or visit.keys == later.keys:
        return visit.keys == later.keys
    # A step has no more calls than the step before it.
    is_first = before is None or before.timestep is None or before.timestep <= visit.timestep
    return is_first or (before is not None and len(visit.calls) < len(before.calls))


def _trajectories(
    folder: Folder, stretches: list[list[_Visit]], first_seen: _FirstSeen, objective: Callable[[], Objective]
) -> Iterator[tuple[list[_Visit], bool]]:
    """Runs that reach latents that nobody had before, each with whether it starts at the top of the schedule."""
    # A row filter keeps a trajectory's rows at some steps, and not at others.
    whole, linked = folder.process.row_fraction == 1, trains(folder)
    timesteps = {visit.timestep for stretch in stretches for visit in stretch}
    shortest = min(3, max(2, len(timesteps) - 1)) if whole else 1
    with_grad = [event for event in folder.events if event.record.kind == "call" and event.record.grad]
    top = max((level_of(rows[0]) or 0.0 for event in with_grad if (rows := rows_of([event]))), default=None)
    for stretch in stretches:
        for chain in _chains([visit for visit in stretch if not visit.scored], linked, objective):
            start = chain[0].timestep
            made = _made(chain, first_seen, whole)
            if len(made) >= shortest:
                yield made, not whole or _is_top(start, top)


def _is_top(start: float | None, top: float | None) -> bool:
    return start is None or top is None or start + _ROUNDED_UP * abs(start) >= top


def _chains(visits: list[_Visit], linked: bool, objective: Callable[[], Objective]) -> list[list[_Visit]]:
    chains = [visits[:1]] if visits else []
    for before, visit in pairwise(visits):
        if _goes_on(before, visit) and (not linked or _follows(before, visit)):
            # On a short schedule, the first step draws so much noise that nothing of its start is left.
            if len(chains[-1]) == 1 and chains[1:] and _may_start(chains[-2], before) and objective() == "scores":
                chains[-2:] = [[*chains[-2], before]]
            chains[-1].append(visit)
        else:
            chains.append([visit])
    return chains


def _may_start(chain: list[_Visit], visit: _Visit) -> bool:
    start = chain[0]
    same_prompts = all(a.cond() == b.cond() for a, b in zip(start.rows, visit.rows, strict=False))
    return len(chain) == 1 and visit.after_draw and same_prompts and _goes_on(start, visit)


def _goes_on(before: _Visit, visit: _Visit) -> bool:
    falls = before.timestep is None or visit.timestep is None or visit.timestep < before.timestep
    return falls and before.calls[0].record.adapters == visit.calls[0].record.adapters


def _follows(before: _Visit, visit: _Visit) -> bool:
    """False where a latent has nothing of the one before it, as when each is noised afresh."""
    # The first micro-batch speaks for the others. A warm-up at the same timestep may stand before the one it follows.
    later = {row.position: row for row in visit.rows if row.event is visit.calls[0] and np.isfinite(row.sketch).all()}
    cosines: dict[Event, list[float]] = defaultdict(list)
    for row in (row for row in before.rows if row.position in later):
        cosines[row.event].append(direction_of(row.sketch) @ direction_of(later[row.position].sketch))
    return not cosines or any(float(np.mean(of_call)) > CORRELATED for of_call in cosines.values())


def _made(chain: list[_Visit], first_seen: _FirstSeen, whole: bool) -> list[_Visit]:
    """The chain up to its last new latent. Samples that share their noise begin with latents that others had."""
    new = [any(first_seen[row].time >= chain[0].time for row in visit.rows) for visit in chain]
    start = next((place for place in range(int(whole), len(chain)) if new[place]), None)
    if start is None:
        return []
    for visit, is_new in zip(chain[:start], new, strict=False):
        if not is_new and any(first_seen[row].timestep != visit.timestep for row in visit.rows):
            return []
    return chain[: next((place for place in range(start, len(chain)) if not new[place]), len(chain))]


def _draws(folder: Folder, chain: list[_Visit]) -> bool:
    if folder.process.row_fraction == 1:
        return any(visit.after_draw for visit in chain[1:])
    # The visits that the filter dropped lie on either side.
    after = chain[-1].calls[-1].record.seq + 1
    following = (event.record for event in folder.events[after : after + 2])
    is_followed_by_a_draw = any(one.drew_before for one in following if one.kind == "call" and not one.grad)
    return is_followed_by_a_draw or any(visit.after_draw for visit in chain)
