"""Recognise an NFT run, and give each of its trainer's rows a role and a sample."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from paritycheck.pairing.index import Index
from paritycheck.pairing.left_out import LeftOut
from paritycheck.pairing.nft.prompts import Prompts
from paritycheck.pairing.nft.samples import Sample, Schedule, Timesteps, finished_samples, schedule_of
from paritycheck.pairing.nft.sources import Source, find_sources
from paritycheck.pairing.roles import Passes, Role, old_rows, passes_of
from paritycheck.run.dispositions import Disposition
from paritycheck.run.neighbours import direction_of
from paritycheck.run.objective import objective_of
from paritycheck.run.rows import Class, DumpRow, Pair, same_latent

_ROWS_TRIED = 64
# Between the cosines of two sketches, chance makes a difference of this size in a few rows of a hundred.
_NEARER = 0.1


@dataclass(frozen=True, eq=False)
class Noised:
    passes: list[Passes]
    # For each policy row, the old policy's row on its latent.
    old: dict[DumpRow, DumpRow]
    roles: dict[DumpRow, Role]
    times: Timesteps = field(default_factory=Timesteps)
    # The rest is empty for a trainer alone.
    samples: list[Sample] = field(default_factory=list)
    # The trainer's, then the rollout's.
    schedules: tuple[Schedule, Schedule] | None = None
    # Of the policy rows whose samples the capture did not leave out.
    sources: dict[DumpRow, Source] = field(default_factory=dict)
    # Policy rows, each with a rollout row that should have its prompt, and the inputs that are not the prompt.
    pairs: list[Pair] = field(default_factory=list)
    moving: frozenset[str] = frozenset()
    left_out: frozenset[DumpRow] = frozenset()

    def role(self, row: DumpRow) -> Role | None:
        return self.roles.get(row)

    def dispositions(self, rows: Collection[DumpRow]) -> dict[DumpRow, Disposition]:
        """For the trainer's rows, and for the rollout's that were used."""
        by_role: dict[Role | None, Disposition] = {
            "policy": Disposition.SAMPLE_IN_DOUBT if self.samples else Disposition.NO_ROLLOUT,
            "old": Disposition.OLD_POLICY,
            "reference": Disposition.REFERENCE,
            None: Disposition.STRAY,
        }
        found = {row: Disposition.IGNORED if row.record.label == "ignore" else by_role[self.role(row)] for row in rows}
        found |= dict.fromkeys(self.left_out, Disposition.LEFT_OUT)
        for pair in self.pairs:
            found[pair.left], found[pair.right] = Disposition.NOISED, Disposition.JUDGED
        return found


def with_roles(passes: list[Passes], rollout: Sequence[DumpRow]) -> Noised:
    old = old_rows(passes, {row.event for row in rollout})
    roles: dict[DumpRow, Role] = {row: "reference" for one in passes for row in one.others}
    calls = {row.event for row in old.values()}
    roles |= {row: "old" for row in roles if row.event in calls}
    return Noised(passes, old, roles | {one.policy: "policy" for one in passes})


def _replays(tried: Sequence[DumpRow], rollout: Index, steps: Mapping[DumpRow, int]) -> bool:
    """Whether most rows have a rollout row's latent. With little noise, a sample is near its last latent by chance."""
    last, replayed = cache(lambda: max(steps.values())), 0
    for row in tried:
        match = rollout.match(row)
        near = (match.members or match.candidates)[:1]
        replayed += any(same_latent(row, other) or steps[other] < last() for other in near)
    return 2 * replayed >= len(tried)


def _has_old_noise(tried: Sequence[DumpRow], rollout: Sequence[DumpRow], steps: Mapping[DumpRow, int]) -> bool:
    """Whether the rows are the rollout's own latents, however changed.

    A sample with new noise is more like the end of its trajectory than like the latent at its own timestep.
    """
    times, last = Timesteps(), max(steps.values())
    directions = np.array([direction_of(row.sketch) for row in rollout])
    at, is_last = np.array([*map(times.of, rollout)]), np.array([steps[row] == last for row in rollout])
    margins = []
    for row in tried:
        cosines, own = directions @ direction_of(row.sketch), np.isclose(at, times.of(row), rtol=0.01) & ~is_last
        margins += [cosines[own].max() - cosines[is_last].max()] if own.any() else []
    return 2 * sum(margin > _NEARER for margin in margins) > len(margins)


def _between_windows(trained: Sequence[DumpRow], rollout: Sequence[DumpRow]) -> set[DumpRow]:
    """Under `--every`, the rows of a process that sampled for them in an earlier window, which may not be here."""
    first = {row.event.folder: row.record.seq for row in reversed(rollout) if row.event.folder.process.window}
    samplers = {(folder.process.host, folder.process.pid) for folder in first}
    own = (row for row in trained if (row.event.folder.process.host, row.event.folder.process.pid) in samplers)
    return {row for row in own if row.record.seq < first.get(row.event.folder, math.inf)}


@np.errstate(all="ignore")
def pair_noised(
    rows: Sequence[DumpRow],
    rollout: Sequence[DumpRow],
    index: Index,
    steps: Mapping[DumpRow, int],
    branches: Mapping[DumpRow, list[DumpRow]],
    left_out: LeftOut,
) -> Noised | None:
    """None unless the trainer scores no step, and has something of this rollout."""
    trained = [row for row in rows if row.record.grad and not row.record.label]
    tried = trained[:: len(trained) // _ROWS_TRIED + 1]
    if not (trained and rollout) or _replays(tried, index, steps):
        return None
    if (objective := objective_of({row.event.folder for row in trained})) == "scores" or _has_old_noise(
        tried, rollout, steps
    ):
        return None
    found = with_roles(passes_of(rows), rollout)
    times = found.times
    theirs = schedule_of(rollout, times)
    ours = Schedule.of([*{times.of(row) for row in trained}], theirs.falls)

    def level(row: DumpRow) -> float:
        return theirs.level(times.of(row))

    samples = finished_samples(rollout, branches, level, times)
    prompts = Prompts(trained, samples)
    sources = find_sources({row: ours.level(times.of(row)) for row in trained}, samples, prompts.samples_of, level)
    has_prompts = any(prompts.samples_of(row) for row in trained)
    traced = {row: source for row, source in sources.items() if source.is_traced}
    # Either the loss shows that it has no ratio, or the passes are NFT's and the latents come from the samples.
    if not ((traced or (has_prompts and found.old)) if objective == "regresses" else traced and found.old):
        return None
    unsure = {row for row in trained if left_out.thinned or left_out.capped_before(row)}
    unsure |= _between_windows(trained, rollout)
    # A prompt that was cast or cut is known by the samples that it is trained with.
    shown = {row.cond(): source.sample for row, source in traced.items() if row not in unsure}
    pairs = []
    for row in trained:
        own = prompts.samples_of(row)
        if row not in unsure and row in sources and (own or row in traced):
            sample: Sample | None = sources[row].sample if row in traced else shown.get(row.cond(), sources[row].sample)
        else:
            sample = own[-1] if own else shown.get(row.cond())
        if sample is not None:
            partner = prompts.branch_of(row, sample)
            pairs.append(Pair(row, partner, Class([partner]), steps[partner]))
    kept = {row: source for row, source in sources.items() if row not in unsure}
    return Noised(
        found.passes,
        found.old,
        found.roles,
        times,
        samples,
        (ours, theirs),
        kept,
        pairs,
        frozenset(prompts.moving),
        frozenset(unsure),
    )
