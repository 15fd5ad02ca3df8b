"""The rollout's finished samples. No call is given one, so each is worked out from its last step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from paritycheck.dump.sites import OUTPUT
from paritycheck.numerics.dtypes import widen
from paritycheck.numerics.guidance import fit
from paritycheck.run.rows import DumpRow, timestep_of

# An Euler step explains the next latent to this share of its size, with the latents held in bf16.
_EULER = 0.02
_SAMPLES_FITTED = 64

# Some elements of a row's latent, the same ones for every row.
Elements = Callable[[DumpRow], np.ndarray]


@dataclass(frozen=True, eq=False)
class Sample:
    # Its last step's rows, one for each CFG branch, and those of the step before where the dump has them.
    rows: list[DumpRow]
    before: list[DumpRow]

    @property
    def last(self) -> DumpRow:
        return self.rows[0]


@dataclass(frozen=True)
class Schedule:
    """How one side's timesteps give the share of noise in a latent."""

    unit: float
    falls: bool

    @staticmethod
    def of(timesteps: Sequence[float], falls: bool) -> "Schedule":
        """The unit is the power of 1000 that holds them all."""
        top = max((abs(one) for one in timesteps if math.isfinite(one)), default=1.0)
        return Schedule(1000.0 ** math.ceil(math.log(max(top, 1e-9) / 1.01, 1000)), falls)

    def level(self, timestep: float) -> float:
        return timestep / self.unit if self.falls else 1 - timestep / self.unit


class Timesteps(dict[tuple[int, ...], float]):
    """Each distinct timestep is read once. It is NaN where the dump has no value."""

    def of(self, row: DumpRow) -> float:
        if (key := row.timestep()) not in self:
            self[key] = math.nan if (value := timestep_of(row)) is None else value
        return self[key]


def _visits(rows: Sequence[DumpRow], times: Timesteps) -> Iterator[list[list[DumpRow]]]:
    """For each request, or else each process: its rows, cut wherever the timestep changes."""
    series: dict[tuple, list[DumpRow]] = defaultdict(list)
    for row in rows:
        series[row.event.folder, row.record.request].append(row)
    for own in series.values():
        yield [list(visit) for _, visit in groupby(own, times.of)]


def schedule_of(rows: Sequence[DumpRow], times: Timesteps) -> Schedule:
    starts = [visits[:2] for visits in _visits(rows, times) if len(visits) > 1]
    rising = sum(times.of(first[0]) < times.of(second[0]) for first, second in starts)
    return Schedule.of([*{times.of(row) for row in rows}], falls=2 * rising <= len(starts))


def finished_samples(
    rows: Sequence[DumpRow],
    branches: Mapping[DumpRow, list[DumpRow]],
    level: Callable[[DumpRow], float],
    times: Timesteps,
) -> list[Sample]:
    before: dict[DumpRow, DumpRow | None] = {}
    for visits in _visits(rows, times):
        falls = [level(later[0]) < level(earlier[0]) for earlier, later in pairwise(visits)]
        for place, visit in enumerate(visits):
            # A row filter hides which step was the last, so every row stands for its sample.
            if visit[0].event.folder.process.row_fraction < 1:
                before |= dict.fromkeys(visit)
            elif place == len(falls) or not falls[place]:
                earlier = visits[place - 1] if place and falls[place - 1] else []
                before |= dict(zip(visit, earlier, strict=True)) if len(earlier) == len(visit) else dict.fromkeys(visit)
    samples = []
    for group in {tuple(branches.get(row, [row])): None for row in before}:
        own = list({row.cond(): row for row in group}.values())
        earlier = [found for row in own if (found := before.get(row))]
        samples.append(Sample(own, earlier if len(earlier) == len(own) else []))
    return samples


@dataclass(frozen=True)
class Finished:
    """The samples of one size, as arrays with a line for each."""

    latents: np.ndarray
    # What the last step adds. It is zero where the step is not known.
    steps: np.ndarray
    # The elements that the sampler changes. The others are a condition, such as the source of an edit.
    generated: np.ndarray
    # The sampler is seen to take plain Euler steps, so `latents + steps` is the sample itself, but for rounding.
    is_exact: bool
    # The branch of the prompt itself, where guidance has several.
    positive: int | None = None


def finish(
    samples: Sequence[Sample], elements: Elements, positions: np.ndarray, level: Callable[[DumpRow], float]
) -> Finished:
    """The step before the last shows how the sampler combines its branches, and which way its outputs point."""
    latents = np.array([elements(sample.last) for sample in samples])
    known = [place for place, sample in enumerate(samples) if sample.before]
    known = known[:: len(known) // _SAMPLES_FITTED + 1]
    earlier = np.array([elements(samples[place].before[0]) for place in known]).reshape(len(known), len(positions))
    generated = (earlier != latents[known]).any(0)
    generated = generated if generated.any() else ~generated

    def outputs(rows: Sequence[DumpRow]) -> np.ndarray | None:
        found = [row.values(OUTPUT) for row in rows]
        fitting = [one for one in found if one is not None and one.size == math.prod(rows[0].latent.shape)]
        return np.array([widen(one.reshape(-1)[positions]) for one in fitting]) if len(fitting) == len(rows) else None

    moves = []
    for start, place in zip(earlier, known, strict=True):
        sample = samples[place]
        if len(sample.rows) == len(samples[known[-1]].rows) and (own := outputs(sample.before)) is not None:
            moves.append((latents[place], start, *(own * (level(sample.before[0]) - level(sample.last)))))
    steps = np.zeros_like(latents)
    if not moves:
        return Finished(latents, steps, generated, is_exact=False)
    end, start, *branches = np.array(moves)[..., generated].swapaxes(0, 1)
    weights = fit(end, branches, [start]).weights
    # Another kind of output, such as DDPM's noise, is not followed.
    if not 0.5 < abs(weights.sum()) < 2:
        return Finished(latents, steps, generated, is_exact=False)
    weights = weights / abs(weights.sum())
    is_exact = np.linalg.norm(start + np.tensordot(weights, branches, 1) - end) <= _EULER * np.linalg.norm(end)
    for place, sample in enumerate(samples):
        own = outputs(sample.rows) if len(sample.rows) == len(weights) else None
        if own is not None:
            steps[place] = level(sample.last) * (weights @ own) * generated
        is_exact &= own is not None
    positive = int(np.argmax(weights * weights.sum())) if len(weights) > 1 else None
    return Finished(latents, steps, generated, bool(is_exact), positive)
