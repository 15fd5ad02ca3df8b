"""The few rows that keep whole tokens at every site, for the replay.

A sampler cannot know which steps will be trained, so each side keeps the rows with the lowest keys at every timestep.
A row that the sampler keeps is then among the trainer's lowest too, in whatever order and batches it is trained.
A lower key may come at any time, so each latent's tokens go to files of their own, to be deleted if it is displaced.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from paritycheck.dump.budget import Budget
from paritycheck.dump.schema import Values
from paritycheck.dump.writer import Shelf, Writer

# With several updates to a round, most of the samples are trained off-policy, and cannot be replayed.
_LATENTS_A_TIMESTEP = 4
# The replay takes four rows. The others are for steps that turn out not to be trained, and each costs time.
MOST_LATENTS: dict[Values, int] = {"boundary": 12, "sample": 96, "all": 0}
# What a latent is taken to need until one has been kept: about as much as in the largest DiTs.
_BYTES_A_MODULE = 128 << 10
# With LoRA, the first weights leave the adapter's arithmetic untried. A trainer may take several updates to a sync.
_SAMPLER_VERSIONS, _TRAINER_VERSIONS = 2, 5


class _Entry(NamedTuple):
    """A latent. All the models of a process that are given it share its place, as a sampler and a trainer may."""

    version: int
    timestep: float
    key: int


@dataclass
class Sample:
    writer: Writer
    most: int
    _versions: dict[object, list[object]] = field(default_factory=dict)
    _shelves: dict[_Entry, Shelf] = field(default_factory=dict)
    _largest: int = 0
    _room: int = 0
    # The last call's rows, and the kept ones whose step drew no noise.
    _last: list[_Entry] = field(default_factory=list)
    _quiet: set[_Entry] = field(default_factory=set)
    _has_steps: bool = False

    def version(self, model: object, fingerprint: object, adapted: bool, trains: bool) -> int | None:
        """The number of a version of a model's weights, or None for one that is not sampled."""
        seen = self._versions.setdefault((model, adapted), [])
        most = 1 if not adapted else _TRAINER_VERSIONS if trains else _SAMPLER_VERSIONS
        if fingerprint not in seen and len(seen) < most:
            seen.append(fingerprint)
        return seen.index(fingerprint) + adapted if fingerprint in seen else None

    def choose(
        self, version: int, rows: Sequence[tuple[float, int]], budget: Budget, ranks: int, modules: int
    ) -> list[Shelf | None]:
        """For each row's timestep and key, where its tokens go if it is chosen."""
        self._trim()
        self._largest = max([self._largest, *(shelf.size for shelf in self._shelves.values())])
        # The ranks of a job all choose at once, before any has charged the budget.
        more = budget.room_for_tokens // ranks // (self._largest or modules * _BYTES_A_MODULE)
        self._room = min(self.most, max(1, len(self._shelves) + more))
        self._last = [_Entry(version, timestep, key) for timestep, key in rows]
        # A latent that cannot be kept whole must not displace one that was.
        for entry in self._best({*self._shelves, *self._last}) if self._largest < budget.room_for_values else ():
            if entry not in self._shelves:
                self._shelves[entry] = Shelf(entry.key)
        # Where steps are seen, the displaced latents wait to hear whether this one is any better.
        if not self._has_steps:
            self._trim()
        return [self._shelves.get(entry) for entry in self._last]

    def stepped(self, noisy: bool) -> None:
        """The step after the last call is over. One that draws no noise has no log-probability to train on."""
        self._has_steps = True
        if not noisy:
            self._quiet.update(entry for entry in self._last if entry in self._shelves)
        self._last = []
        self._trim()

    def _best(self, entries: Iterable[_Entry]) -> list[_Entry]:
        """Every timestep gets its first latent before any gets a second, and the first weights go before later ones."""
        counts: Counter[object] = Counter()
        ranked = []
        for entry in sorted(entries, key=lambda entry: (entry in self._quiet, entry.key)):
            if (rank := counts[entry[:2]]) < _LATENTS_A_TIMESTEP:
                ranked.append(((entry in self._quiet, rank, entry.version), entry))
            counts[entry[:2]] += 1
        return [entry for _, entry in sorted(ranked, key=itemgetter(0))[: self._room]]

    def _trim(self) -> None:
        for entry in self._shelves.keys() - self._best(self._shelves):
            self.writer.clear(self._shelves.pop(entry))
            self._quiet.discard(entry)
