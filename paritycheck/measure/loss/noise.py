"""The noise that the rollout drew at each trained step, and which steps drew the same."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from paritycheck.dump.fingerprints import SKETCH_SIZE
from paritycheck.measure.judgement import Judgement
from paritycheck.measure.loss.samples import Sample
from paritycheck.measure.transitions import draw_of, rms
from paritycheck.run.rows import DumpRow, Pair
from paritycheck.run.updates import update_times

T = TypeVar("T")

# Independent noise has a cosine of 0 ± 0.18 in this many elements, and the same noise has one of 1.
_FEWEST_ELEMENTS, _SAME = 32, 0.98
# Less than this share of the latent may be rounding, or the bias of a step that draws nothing.
_FAINTEST = 0.02
_MOST_COMPARED, _MOST_READ = 4096, 512


@dataclass(frozen=True, eq=False)
class Noise:
    # Of length 1, at the positions of a latent's sketch.
    direction: np.ndarray
    pair: Pair
    round: int

    @property
    def step(self) -> int:
        return self.pair.step

    @property
    def latent(self) -> int:
        return self.pair.right.key

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.pair.right.cond()

    @property
    def rank(self) -> int:
        return self.pair.left.event.folder.process.rank

    @property
    def copies(self) -> int:
        """How often one process of the rollout ran these inputs."""
        return sum(row.event.folder is self.pair.right.event.folder for row in self.pair.members)

    @property
    def is_the_latent(self) -> bool:
        latent = self.pair.right.sketch[: len(self.direction)]
        return bool(self.direction @ latent > _SAME * np.linalg.norm(latent) > 0)

    def equals(self, other: "Noise") -> bool:
        return bool(abs(self.direction @ other.direction) > _SAME)


def rounds_of(trained: Sequence[DumpRow]) -> Callable[[DumpRow], int]:
    """What gives a row the number of updates before it, on the lowest rank."""
    models = {(row.event.folder, row.record.instance) for row in trained if row.record.grad}
    rank = min((folder.process.rank for folder, _ in models), default=0)
    times = sorted({time for model in models if model[0].process.rank == rank for time in update_times(*model)})
    return lambda row: bisect_right(times, row.record.time)


def _scored(samples: Sequence[Sample]) -> Iterator[tuple[Pair, np.ndarray]]:
    # Padding has no gradient. Nor has any sample of a group whose rewards are all equal.
    for sample in [sample for sample in samples if sample.pulled] or samples:
        if sample.residuals and not (sample.noiseless or sample.is_askew or sample.is_off):
            residual, pair = sample.residuals[0], sample.pairs[-1]
            if not residual.residual.unscaled or rms(residual.values) > _FAINTEST * rms(pair.right.sketch):
                yield pair, residual.values


def _recorded(judgement: Judgement) -> Iterator[tuple[Pair, np.ndarray]]:
    """For a loss that has no ratio."""
    pairing = judgement.matching.pairing
    trained = {pair.recorded[1]: pair for pair in judgement.matching.pairs if pair.left.record.grad}
    steps = [step for step in pairing.steps[1] if step.rows and step.rows[-1] in trained]
    for step in _ends(steps, _MOST_READ):
        if (drawn := draw_of(step)) is not None and rms(drawn.noise) > _FAINTEST * rms(drawn.following):
            yield trained[step.rows[-1]], drawn.noise


def _ends(items: Sequence[T], most: int) -> Sequence[T]:
    """The first and the last: neighbours show samples and steps that repeat, and the two ends show rounds that do."""
    return items if len(items) <= most else [*items[: most // 2], *items[-most // 2 :]]


def noises_of(judgement: Judgement, samples: Sequence[Sample]) -> list[Noise]:
    in_time = sorted(samples, key=lambda sample: sample.update)
    found = list(_scored(_ends(in_time, _MOST_COMPARED))) if samples else list(_recorded(judgement))
    round_of, noises = rounds_of(judgement.matching.pairing.rows[0]), []
    for pair, values in found:
        direction = values[:SKETCH_SIZE].astype(np.float32)
        # A shift of all elements alike is no noise.
        is_noise = np.count_nonzero(direction) >= _FEWEST_ELEMENTS and direction.std() > abs(direction.mean())
        if is_noise and np.isfinite(norm := np.linalg.norm(direction)):
            noises.append(Noise(direction / norm, pair, round_of(pair.left)))
    return [noise for noise in noises if len(noise.direction) == len(noises[0].direction)]


def repeats(noises: Sequence[Noise]) -> Iterator[tuple[Noise, Noise]]:
    """Each noise that was drawn before, with the first that had it."""
    if not noises:
        return
    directions = np.stack([noise.direction for noise in noises])
    for start in range(0, len(noises), 512):
        firsts = (directions[start : start + 512] @ directions.T > _SAME).argmax(1)
        yield from ((noises[first], noises[at]) for at, first in enumerate(firsts, start) if first < at)
