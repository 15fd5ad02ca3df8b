"""The few rows that keep whole tokens at every site, for the replay.

A sampler cannot know which steps will be trained, so each side keeps the rows with the lowest keys at every timestep.
A row that the sampler keeps is then among the trainer's lowest too, in whatever order and batches it is trained.
A lower key may come at any time, so each latent's tokens go to files of their own, to be deleted if it is displaced.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from paritycheck.dump.writer import Shelf, Writer

_LATENTS_A_TIMESTEP, _MOST_LATENTS = 2, 96
# With LoRA, the first weights leave the adapter's arithmetic untried. A trainer may take several updates to a sync.
_SAMPLER_VERSIONS, _TRAINER_VERSIONS = 2, 5
# The model, its version and the timestep; then the latent's key.
_Entry = tuple[tuple[object, int, float], int]


@dataclass
class Sample:
    writer: Writer
    _versions: dict[object, list[object]] = field(default_factory=dict)
    _shelves: dict[_Entry, Shelf] = field(default_factory=dict)
    _largest: int = 0

    def version(self, model: object, fingerprint: object, adapted: bool, trains: bool) -> int | None:
        """The number of a version of a model's weights, or None for one that is not sampled."""
        seen = self._versions.setdefault((model, adapted), [])
        most = 1 if not adapted else _TRAINER_VERSIONS if trains else _SAMPLER_VERSIONS
        if fingerprint not in seen and len(seen) < most:
            seen.append(fingerprint)
        return seen.index(fingerprint) + adapted if fingerprint in seen else None

    def choose(self, model: object, version: int, rows: Sequence[tuple[float, int]], spare: int) -> list[Shelf | None]:
        """For each row's timestep and key, where its tokens go if it is chosen. The sample may grow by `spare`."""
        entries = [((model, version, timestep), key) for timestep, key in rows]
        self._largest = max([self._largest, *(shelf.size for shelf in self._shelves.values())])
        room = min(_MOST_LATENTS, max(1, len(self._shelves) + spare // max(1, self._largest)))
        counts: Counter[object] = Counter()
        ranks = {}
        for entry in sorted({*self._shelves, *entries}, key=lambda entry: entry[1]):
            ranks[entry] = counts[entry[0]]
            counts[entry[0]] += 1
        # Every timestep gets its first latent before any gets a second.
        chosen = sorted((entry for entry in ranks if ranks[entry] < _LATENTS_A_TIMESTEP), key=ranks.__getitem__)[:room]
        for entry in self._shelves.keys() - chosen:
            self.writer.clear(self._shelves.pop(entry))
        for entry in chosen:
            if entry not in self._shelves:
                self._shelves[entry] = Shelf(entry[1])
        return [self._shelves.get(entry) for entry in entries]
