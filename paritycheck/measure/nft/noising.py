"""Test each trained latent against (1 - level) * sample + level * noise, at the level that its timestep states."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from paritycheck.pairing.nft.noised import Noised
from paritycheck.pairing.nft.sources import Source

# Standard errors. Chance goes this far once in a thousand million tries.
_ERRORS = 6.0
# What latents in bf16 and a timestep cut to a whole number may add to either share.
_ROUNDING = 0.02
# Rows are also judged together, by level. Their noises are compared with each other, so their number is bounded.
_MOST_POOLED, _LEVELS = 2048, 20
# Two draws of noise that are this alike are one. It is known only under this much of it.
_SAME_NOISE, _NOISY = 0.9, 0.5
# What a rule over many rows needs: so many of them, at levels that lie this far apart.
_FEWEST, _APART = 8, 0.1


@dataclass(frozen=True)
class Misfit:
    """Rows of one level, with the mean shares that were found in them."""

    sources: Sequence[Source]

    @property
    def level(self) -> float:
        return fmean(source.level for source in self.sources)

    @property
    def signal(self) -> float:
        return fmean(source.signal for source in self.sources)

    @property
    def noise(self) -> float:
        return fmean(source.noise for source in self.sources)

    @property
    def is_traced(self) -> bool:
        return 2 * sum(source.stands_out for source in self.sources) > len(self.sources)


@dataclass(frozen=True)
class _Errors:
    """For one row: the standard errors of its two shares, and what is allowed on each beside chance."""

    of_signal: float
    of_noise: float
    on_signal: float
    on_noise: float


class Noising:
    def __init__(self, noised: Noised) -> None:
        self._noised = noised
        # CFG branches have one latent.
        self.sources = list(
            {(s.row.latent_digest, s.row.record.optimizer_steps): s for s in noised.sources.values()}.values()
        )
        self._pooled = self.sources[:: len(self.sources) // _MOST_POOLED + 1]

    def last_level(self, source: Source) -> float:
        assert self._noised.schedules is not None
        return self._noised.schedules[1].level(self._noised.times.of(source.sample.last))

    @cached_property
    def is_flow(self) -> bool:
        """Whether a timestep states the share of noise. DDPM's and EDM's do not."""
        schedules, times = self._noised.schedules, self._noised.times
        if not self.sources or schedules is None or any(math.isnan(source.level) for source in self.sources):
            return False
        if any(source.finished.is_exact for source in self._pooled):
            return True
        traced = [source for source in self._pooled if source.is_traced]
        by_squares = sum(abs(math.hypot(s.signal, s.noise) - 1) < abs(s.signal + s.noise - 1) / 2 for s in traced)
        return max(map(schedules[1].level, times.values())) > 0.5 and 2 * by_squares <= len(traced)

    @property
    def holds_no_sample(self) -> bool:
        """With no stated share to go by: whether the latents show only what the samples have in common."""
        traced = [source for source in self._pooled if source.is_traced]
        return len(traced) >= _FEWEST and 3 * sum(source.stands_out for source in traced) < len(traced)

    @property
    def runs_backwards(self) -> bool:
        """Whatever a timestep means, a latent has more noise where the sampler's had more."""
        shown = [(s.level, s.noise / (s.signal + s.noise)) for s in self._pooled if s.stands_out]
        return (
            len(shown) >= _FEWEST
            and np.ptp(shown, axis=0).min() > _APART
            and np.corrcoef(*np.array(shown).T)[0, 1] < -0.5
        )

    def _errors(self, source: Source) -> _Errors:
        clean = source.clean
        count, size = len(clean), float(np.sqrt(np.mean(np.square(clean)))) or 1.0
        # Unless the sampler's last step is known, the sample is known only to about the noise that it had before it.
        unknown = max(1 - source.level, 0.0) * (0.0 if source.finished.is_exact else self.last_level(source))
        spread = max(source.level, source.noise) / math.sqrt(count)
        # The best of several samples fits better than the true one does, by chance.
        chosen = 0.0 if source.is_traced else math.sqrt(2 * math.log(source.choices)) * spread / size
        on_noise = math.hypot(source.level, 2 * unknown) - source.level
        return _Errors(spread / size, spread / math.sqrt(2), _ROUNDING + chosen + unknown / size, _ROUNDING + on_noise)

    def _is_off(self, sources: Sequence[Source], draws: int) -> bool:
        errors, found, chance = [*map(self._errors, sources)], Misfit(sources), _ERRORS / math.sqrt(draws)
        return not (
            abs(found.signal - (1 - found.level)) <= fmean(chance * e.of_signal + e.on_signal for e in errors)
            and abs(found.noise - found.level) <= fmean(chance * e.of_noise + e.on_noise for e in errors)
        )

    @cached_property
    def misfits(self) -> list[Misfit]:
        """The least noisy first. Levels that are off as a whole, or else single rows."""
        if not self.is_flow:
            return []
        levels: dict[int, list[Source]] = defaultdict(list)
        for source in self._pooled:
            levels[round(source.level * _LEVELS)].append(source)
        alone = [source for source in self.sources if self._is_off([source], 1)]
        whole = [own for own in levels.values() if self._is_off(own, len({self.draws.get(s, s) for s in own}))]
        # The mean of a level says little if only some of its rows are wrong.
        groups = (
            whole if sum(map(len, whole)) > len(self._pooled) / 5 > len(alone) or not alone else [[s] for s in alone]
        )
        return sorted(map(Misfit, groups), key=lambda misfit: misfit.level)

    @cached_property
    def draws(self) -> dict[Source, Source]:
        """For each of some rows, the first that has the same noise."""
        by_size: dict[object, list[Source]] = defaultdict(list)
        for source in self._pooled:
            by_size[source.finished.generated.tobytes()].append(source)
        found: dict[Source, Source] = {}
        for own in by_size.values():
            # The fit of a row that was not traced may have taken away another sample than its own.
            noises = np.nan_to_num(np.array([source.noised - source.signal * source.clean for source in own]))
            noises /= np.maximum(np.linalg.norm(noises, axis=1, keepdims=True), 1e-30)
            same = (noises @ noises.T > _SAME_NOISE) | np.eye(len(own), dtype=bool)
            found |= {source: own[first] for source, first in zip(own, same.argmax(1).tolist(), strict=True)}
        return found

    def repeated(self) -> Iterator[tuple[Source, Source]]:
        """Rows whose noise an earlier one had, each with that one."""
        return ((one, first) for one, first in self.draws.items() if one is not first and one.noise >= _NOISY)

    @property
    def is_paired(self) -> bool:
        """Whether samples share their noise two by two, as DPO's chosen and rejected ones do."""
        firsts = [first for _, first in self.repeated()]
        return len(set(firsts)) == len(firsts) > self.noisy_rows / 5

    @property
    def noisy_rows(self) -> int:
        return sum(source.noise >= _NOISY for source in self._pooled)

    def last_step_taken(self) -> float | None:
        """The share of the sampler's last step that the trained samples have, where it is shown to be far from all."""
        sources = [s for s in self._pooled if s.is_traced and s.finished.is_exact and self.last_level(s) > _ROUNDING]
        if not sources:
            return None
        parts = [
            np.array([s.noised, *((1 - s.level) * each[s.place, s.finished.generated] for each in both)])
            / max(s.level, _ROUNDING)
            for s in sources
            for both in [(s.finished.latents, s.finished.steps)]
        ]
        target, *columns = np.nan_to_num(np.concatenate(parts, axis=1))
        inverse = np.linalg.pinv(np.inner(columns, columns))
        of_latent, of_step = inverse @ np.inner(columns, target)
        error = math.sqrt(abs(inverse[1, 1]) * len(sources) / len({self.draws[source] for source in sources}))
        is_short = of_step < of_latent / 2 and of_latent - of_step > _ERRORS * error
        return float(of_step / of_latent) if is_short and of_latent > 0 else None
