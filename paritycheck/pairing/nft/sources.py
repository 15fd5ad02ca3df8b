"""Find the sample that each trained latent was made from: latent = signal * sample + noise * (unseen normal noise)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from paritycheck.dump.fingerprints import SKETCH_SIZE
from paritycheck.dump.loss import sampled_positions
from paritycheck.numerics.dtypes import widen
from paritycheck.pairing.nft.samples import Elements, Finished, Sample, finish
from paritycheck.run.rows import DumpRow

# Chance favours a wrong sample by this log-likelihood less than once in 60 million times, for each sample tried.
_DECISIVE = 18.0
# Up to this many latents are read from their files. More are known by their sketches.
_MOST_READ = 4096
_CHUNK = 512
# Samples that are more alike than this are copies of each other.
_COPY = 0.95


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    row: DumpRow
    # The share of noise that its timestep states.
    level: float
    # The sample of its prompt that fits best, or another prompt's that fits decisively better.
    sample: Sample
    # The fit is beyond chance. Under much noise it is not, and `sample` is a guess.
    is_traced: bool
    # It is this sample that shows, and not only what the samples have in common.
    stands_out: bool
    # If traced, the samples that fit about as well, the best included.
    plausible: tuple[Sample, ...]
    # How many samples the best was chosen from.
    choices: int
    signal: float
    noise: float
    # The elements that were looked at, and the sample's line among them.
    latent: np.ndarray
    finished: Finished
    place: int

    @property
    def clean(self) -> np.ndarray:
        finished = self.finished
        return (finished.latents[self.place] + finished.steps[self.place])[finished.generated]

    @property
    def noised(self) -> np.ndarray:
        return self.latent[self.finished.generated]


def find_sources(
    levels: Mapping[DumpRow, float],
    samples: Sequence[Sample],
    of_prompt: Callable[[DumpRow], Sequence[Sample]],
    sampled_level: Callable[[DumpRow], float],
) -> dict[DumpRow, Source]:
    """A row has no source if no sample has its size."""
    by_size: dict[int, tuple[list[DumpRow], list[Sample]]] = defaultdict(lambda: ([], []))
    for row in levels:
        by_size[math.prod(row.latent.shape)][0].append(row)
    for sample in samples:
        by_size[math.prod(sample.last.latent.shape)][1].append(sample)
    found: dict[DumpRow, Source] = {}
    for size, (rows, own) in by_size.items():
        if rows and own and size:
            elements, positions = _elements([*rows, *(row for one in own for row in (one.last, *one.before[:1]))], size)
            finished = finish(own, elements, positions, sampled_level)
            found |= {source.row: source for source in _match(rows, levels, own, finished, elements, of_prompt)}
    return found


def _elements(rows: Sequence[DumpRow], size: int) -> tuple[Elements, np.ndarray]:
    """A sketch has the first of the sampled positions."""
    positions = sampled_positions(size)
    if size > SKETCH_SIZE and len(rows) <= _MOST_READ:
        loaded = ((row, row.latent.load()) for row in rows)
        read = {row: widen(values.reshape(-1)[positions]) for row, values in loaded if values is not None}
        if len(read) == len(set(rows)):
            return read.__getitem__, positions
    return lambda row: row.sketch[:size], positions[:SKETCH_SIZE]


def _match(
    rows: Sequence[DumpRow],
    levels: Mapping[DumpRow, float],
    samples: Sequence[Sample],
    finished: Finished,
    elements: Elements,
    of_prompt: Callable[[DumpRow], Sequence[Sample]],
) -> Iterator[Source]:
    clean = np.nan_to_num((finished.latents + finished.steps)[:, finished.generated], posinf=0, neginf=0)
    norms, count = np.maximum(np.linalg.norm(clean, axis=1), 1e-30), clean.shape[1]
    directions = (clean / norms[:, None]).T
    margin = _DECISIVE + math.log(len(samples))
    places = {sample: place for place, sample in enumerate(samples)}
    alike = lru_cache(_CHUNK)(lambda place: directions[:, place] @ directions)
    everything = np.arange(len(samples))
    known: dict[tuple[int, ...], np.ndarray] = {}
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        latents = np.array([elements(row) for row in chunk])
        lengths = np.linalg.norm(latents[:, finished.generated], axis=1)
        cosines = np.nan_to_num(latents[:, finished.generated] @ directions / lengths[:, None])
        # The log-likelihood of each sample against none, with the signal and the noise fitted.
        scores = -count / 2 * np.log1p(-np.square(cosines.clip(0, 1 - 1e-6)))
        for row, latent, length, cosine, score in zip(chunk, latents, lengths, cosines, scores, strict=True):
            if (cond := row.cond()) not in known:
                known[cond] = np.array([places[one] for one in of_prompt(row) if one in places], np.intp)
            among = known[cond] if len(known[cond]) else everything
            best, other = int(among[np.argmax(cosine[among])]), int(np.argmax(cosine))
            if score[other] > score[best] + margin and _stands_out(cosine, other, alike(other)):
                best, among = other, everything
            traced = bool(score[best] > margin)
            close = among[score[among] >= score[best] - margin] if traced else ()
            yield Source(
                row,
                levels[row],
                samples[best],
                traced,
                traced and _stands_out(cosine, best, alike(best)),
                tuple(samples[place] for place in close),
                len(among),
                *_shares(length, cosine[best], norms[best], count),
                latent,
                finished,
                best,
            )


def _shares(length: float, cosine: float, norm: float, count: int) -> tuple[float, float]:
    return float(length * cosine / norm), float(length * math.sqrt(max(0.0, 1 - cosine**2) / count))


def _stands_out(cosines: np.ndarray, best: int, alike: np.ndarray) -> bool:
    """Real samples resemble each other. A latent with one of them is like the others only as far as that one is."""
    return not (cosines > cosines[best] * (1 + alike) / 2)[alike < _COPY].any()
