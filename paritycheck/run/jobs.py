"""Put the updates of a job's ranks together."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from paritycheck.dump.loss import Backward, LossFiles, Trained, Update
from paritycheck.dump.opened import Folder


@dataclass(frozen=True)
class Whole:
    """A weight at one update: its shards, with each set of replicas counted once."""

    parts: list[Trained]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def is_finite(self) -> bool:
        return all(part.norm is not None for part in self.parts)

    @property
    def norm(self) -> float:
        return math.hypot(*(math.inf if part.norm is None else part.norm for part in self.parts))

    @property
    def total(self) -> float:
        return sum(part.total for part in self.parts)

    @property
    def change(self) -> float:
        """The norm of the update, from the sampled elements."""
        return math.hypot(*(math.inf if p.change is None else p.change * math.sqrt(p.size) for p in self.parts))

    @property
    def was_reached(self) -> bool:
        """The backward pass gave it a gradient, if only one of zero."""
        return any(part.gradient is not None for part in self.parts)

    @property
    def was_zero(self) -> bool:
        return all(part.was_zero for part in self.parts)

    def counts(self, cast: int = 0) -> tuple[float, float]:
        """Of the elements with a gradient, about how many changed and how many there are. See Trained.changed."""
        moving = [(part, part.size / part.sampled) for part in self.parts if part.rate != 0]
        return sum(p.changed[cast] * each for p, each in moving), sum(p.pulled * each for p, each in moving)


@dataclass(eq=False)
class JobUpdate:
    number: int
    world_size: int
    # Each rank's weights by name, and its folder with the number of the first record after the gradient's calls.
    ranks: dict[int, dict[str, Trained]] = field(default_factory=dict)
    places: dict[int, tuple[Folder, int]] = field(default_factory=dict)
    # Each rank's steps, one for each of its optimizers.
    steps: dict[int, list[Update]] = field(default_factory=dict)

    @property
    def every_step(self) -> list[Update]:
        return [step for _, own in sorted(self.steps.items()) for step in own]

    @cached_property
    def weights(self) -> dict[str, Whole]:
        found: dict[str, dict[str, Trained]] = defaultdict(dict)
        for _, own in sorted(self.ranks.items()):
            for name, part in own.items():
                # Flat shards do not say which ranks replicate them, but their equal bits do.
                if not any(part.norm and _bits(part) == _bits(other) for other in found[name].values()):
                    found[name].setdefault(part.shard, part)
        return {name: Whole(list(parts.values())) for name, parts in found.items()}

    @property
    def is_whole(self) -> bool:
        """A rank may have been stopped before it wrote this update."""
        return len(self.ranks) >= self.world_size

    @property
    def norm(self) -> float:
        return math.hypot(*(weight.norm for weight in self.weights.values()))


def _bits(part: Trained) -> tuple[str | None, str]:
    return part.gradient, part.before


@dataclass(frozen=True, eq=False)
class Job:
    files: dict[Folder, LossFiles]
    updates: list[JobUpdate]
    # "train", or between two runs "left" or "right".
    side: str

    @property
    def backwards(self) -> list[Backward]:
        return [backward for files in self.files.values() for backward in files.backwards]


def jobs_of(files: Mapping[Folder, LossFiles], side: str = "train") -> list[Job]:
    """Those that trained, in the order in which they started."""
    members: dict[str, dict[Folder, LossFiles]] = defaultdict(dict)
    for folder in sorted(files, key=lambda folder: folder.process.started):
        if files[folder].updates or files[folder].backwards:
            members[folder.process.job][folder] = files[folder]
    jobs = []
    for own in members.values():
        updates: dict[int, JobUpdate] = {}
        size = len({folder.process.rank for folder in own})
        for folder, found in own.items():
            for update in found.updates:
                joined = updates.setdefault(update.number, JobUpdate(update.number, size))
                joined.places.setdefault(folder.process.rank, (folder, update.seq))
                joined.steps.setdefault(folder.process.rank, []).append(update)
                weights = joined.ranks.setdefault(folder.process.rank, {})
                weights |= {part.name: part for part in update.weights if part.name not in weights}
        jobs.append(Job(own, [updates[number] for number in sorted(updates)], side))
    return jobs
