"""Each on-policy sample that a loss scored, with its real ratio and with what the dumps allow it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from paritycheck.dump.loss import Ratio
from paritycheck.dump.opened import Event, Folder
from paritycheck.dump.sites import OUTPUT
from paritycheck.measure.judgement import Judgement
from paritycheck.measure.limits import roundoff
from paritycheck.measure.loss import errors
from paritycheck.measure.loss.placing import Place, Placing, placings
from paritycheck.measure.loss.residuals import ResidualRow, Trajectories
from paritycheck.measure.transitions import Draw, Transition, draw_of, rms, squeezed
from paritycheck.numerics.dtypes import widen
from paritycheck.pairing.samples import Step
from paritycheck.pairing.steps import StepPair, steps_by_row
from paritycheck.run.rows import Class, DumpRow, Pair

# What fp32 arithmetic in another order does to a log-prob, and to a sine.
_LOG_PROB_FLOOR, _SINE_FLOOR = 3e-5, 1e-4
# Where rounding is above this share of the noise, nothing can be told from it.
_DROWNED = 0.2
# With no noise in sight, it is taken to be this share of the latent, which few steps go below.
_FAINTEST_NOISE = 0.02
_CANDIDATES = 3
# The most by which guidance is taken to magnify a branch's error, where a branch may be out of sight.
_GUIDANCE = 16


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    ratio: Ratio
    element: int
    update: int
    # Of its CFG branches, those that the loss's graph reaches.
    pairs: list[Pair]
    residuals: list[ResidualRow]
    # The rollout's step, where it was recorded, and the two sides' log-probs, where they were.
    step: Step | None = None
    old: float | None = None
    new: float | None = None
    # Within this of new - old, or of 0 where `new` is not known, lies the log of an honest ratio. None: not judged.
    tolerance: float | None = None
    # Of the angle between its residual and the rollout's noise, and the most that rounding explains.
    sine: float | None = None
    allowed_sine: float = math.inf
    # The rollout drew no noise at this step.
    noiseless: bool = False

    @property
    def value(self) -> float:
        return float(np.frombuffer(self.ratio.values, "<f8")[self.element])

    @property
    def log_ratio(self) -> float:
        return math.log(self.value) if self.value > 0 else -math.inf if self.value == 0 else math.nan

    @property
    def pulled(self) -> bool:
        return bool(self.ratio.pulled[self.element])

    @property
    def predicted(self) -> float:
        return 0.0 if self.new is None or self.old is None else self.new - self.old

    @property
    def allowed(self) -> float | None:
        """A ratio nearer to 1 than predicted is no fault: trainers may recompute their old log-probs."""
        return None if self.tolerance is None else abs(self.predicted) + self.tolerance

    @property
    def is_off(self) -> bool:
        return self.allowed is not None and not abs(self.log_ratio) <= self.allowed

    @property
    def is_askew(self) -> bool:
        return self.sine is not None and not self.sine <= self.allowed_sine

    @property
    def draw(self) -> Draw:
        """For a sample that has a sine."""
        drawn = draw_of(self.step) if self.step else None
        assert drawn is not None
        return drawn

    @property
    def step_index(self) -> int:
        return self.pairs[0].step


def sine_between(residual: np.ndarray, noise: np.ndarray) -> float | None:
    # A mask, such as that of the frames which a video is conditioned on, leaves exact zeros.
    noise = noise * (residual != 0)
    if not (noise.any() and np.isfinite(residual).all()):
        return None
    return rms(residual - noise * (residual @ noise / (noise @ noise))) / rms(residual)


class Reader:
    """Makes the samples of a run's ratios."""

    def __init__(self, judgement: Judgement) -> None:
        matching = judgement.matching
        pairing, partners = matching.pairing, matching.pairing.partners
        self._pairs: dict[tuple[Folder, int, int], Pair] = {}
        self._classes: dict[DumpRow, Class] = {}
        self._of_class: dict[Class, Pair] = {}
        for pair in matching.pairs:
            row = pair.recorded[0]
            self._pairs[row.event.folder, row.record.seq, row.position] = pair
            if self._of_class.setdefault(pair.members, pair) is pair:
                self._classes |= dict.fromkeys(pair.members, pair.members)
        self._tapped: dict[DumpRow, list[StepPair]] = defaultdict(list)
        for step_pair in judgement.step_pairs:
            for row in step_pair.left.rows:
                self._tapped[row].append(step_pair)
        self._steps = steps_by_row(pairing.steps[1])
        self._latent_unit = errors.latent_roundoff(pairing.rows[1])
        self._transitions = lru_cache(maxsize=256)(self._transitions_of)
        self._trajectories = Trajectories(pairing.rows[1])
        # At each timestep, what some samples have shown of the step's gain.
        self._gains: dict[tuple, list[float]] = defaultdict(list)
        self._events: dict[Folder, dict[int, Event]] = {}
        self._outputs_are_equal = all(map(errors.outputs_are_equal, matching.pairs))
        self._is_replayed_whole = not (partners.missing_branches or partners.unpaired)

    def samples(self, folder: Folder, ratio: Ratio, update: int) -> list[Sample] | None:
        """The on-policy ones. None if the ratio's elements are not one for each sample of its calls."""
        if not any((folder, seq, at) in self._pairs for seq, at in self._places(folder, ratio.calls)):
            return []
        residuals: dict[tuple[Place, ...], list[ResidualRow]] = defaultdict(list)
        for residual in ratio.residuals:
            for placing in placings(self._calls(folder, residual.calls), residual.shape[0]):
                for row, places in enumerate(placing):
                    residuals[places].append(ResidualRow(residual, row))
        readings = [
            _in_any_order(list(self._placed(folder, ratio, update, placing, residuals)))
            for placing in placings(self._calls(folder, ratio.calls), len(ratio.pulled))
        ]
        return min(readings, key=_misfit, default=None)

    def _calls(self, folder: Folder, seqs: Sequence[int]) -> list[Event]:
        if folder not in self._events:
            self._events[folder] = {event.record.seq: event for event in folder.events if event.record.kind == "call"}
        calls = [self._events[folder][seq] for seq in seqs if seq in self._events[folder]]
        return calls if len(calls) == len(seqs) else []

    def _places(self, folder: Folder, seqs: Sequence[int]) -> Iterator[Place]:
        return ((c.record.seq, c.position(row)) for c in self._calls(folder, seqs) for row in range(len(c.digests)))

    def _placed(
        self,
        folder: Folder,
        ratio: Ratio,
        update: int,
        placing: Placing,
        residuals: dict[tuple[Place, ...], list[ResidualRow]],
    ) -> Iterator[Sample]:
        for element, places in enumerate(placing):
            pairs = [pair for place in places if (pair := self._pairs.get((folder, *place))) is not None]
            if pairs and len(pairs) == len(places):
                sample = self._predict(Sample(ratio, element, update, pairs, residuals.get(places, [])))
                yield sample if ratio.plain else replace(sample, tolerance=None)

    def _predict(self, sample: Sample) -> Sample:
        unit = roundoff(sample.ratio.dtype)
        tapped = [pair for pair in self._tapped.get(sample.pairs[0].recorded[0], ()) if pair.left.event.record.grad]
        for pair in tapped:
            new, old = Transition(pair.left).sample_log_prob, Transition(pair.right).sample_log_prob
            if new is not None and old is not None:
                tolerance = 8 * unit * (1 + abs(new) + abs(old))
                return replace(sample, step=pair.right, old=old, new=new, tolerance=_finite(tolerance))
        # A tapped step that differs has a finding of its own.
        if any(pair.unequal for pair in tapped) or not self._is_replayed_whole:
            return sample
        drawn = _likeliest(sample, *self._transitions(min((p.members for p in sample.pairs), key=len)))
        found = [judged for one in drawn if (judged := self._against(sample, one)) is not None]
        if found:
            # Samples with shared noise have equal inputs at the first step, and only the noise drawn tells them apart.
            sample = min(found, key=lambda one: (math.inf if one.sine is None else one.sine, -(one.tolerance or 0)))
        elif not drawn:
            sample = replace(sample, tolerance=self._without_steps(sample))
        if sample.tolerance is None:
            return sample
        scale = 1 if sample.ratio.averaged else math.prod(sample.pairs[0].left.latent.shape)
        return replace(sample, tolerance=scale * (sample.tolerance + _LOG_PROB_FLOOR + 32 * unit))

    def _transitions_of(self, members: Class) -> tuple[list[Draw], np.ndarray]:
        """The steps that followed a class of rows, and the direction of each one's noise."""
        steps = dict.fromkeys(step for row in members for step in self._steps.get(row, ()))
        drawn = [found for step in steps if (found := draw_of(step)) is not None]
        drawn = [one for one in drawn if one.transition.shape == drawn[0].transition.shape]
        return drawn, np.nan_to_num([one.noise / np.linalg.norm(one.noise) for one in drawn])

    def _against(self, sample: Sample, drawn: Draw) -> Sample | None:
        own = {pair.members: pair for pair in sample.pairs}
        # A branch that the trainer ran without grad is in no graph, and is judged all the same.
        classes = [self._classes[row] for row in drawn.transition.step.rows if row in self._classes]
        if len(classes) < len(drawn.transition.step.rows):
            return None
        error = errors.mean_error(drawn, [own.get(c) or self._of_class[c] for c in classes], self._latent_unit)
        if error is None:
            return None
        noise = rms(drawn.noise)
        noiseless = noise <= self._latent_unit * rms(drawn.following)
        sample = replace(sample, step=drawn.transition.step, old=drawn.transition.sample_log_prob, noiseless=noiseless)
        if noiseless or drawn.transition.is_unnormalised or error < _DROWNED * noise:
            tolerance = errors.log_prob_error(
                error, noise, drawn.transition.size, noiseless or drawn.transition.is_unnormalised
            )
            sample = replace(sample, tolerance=tolerance)
        if error >= _DROWNED * noise:
            return sample
        alike = [row for row in sample.residuals if squeezed(row.residual.shape[1:]) == drawn.transition.shape]
        sines = [(sine, row) for row in alike if (sine := sine_between(row.values, drawn.noise)) is not None]
        if not sines:
            return sample
        sine, row = min(sines, key=lambda both: both[0])
        return replace(sample, residuals=[row], sine=sine, allowed_sine=2.5 * error / noise + _SINE_FLOOR)

    def _without_steps(self, sample: Sample) -> float | None:
        """Only rounding in the two steps, and what the outputs differ by, can move the ratio."""
        apart = max(errors.output_distance(pair.left, pair.right) for pair in sample.pairs)
        # What differs may be a branch that is in no graph.
        if not (apart or self._outputs_are_equal):
            return None
        row = sample.pairs[0].left
        latent, size, output = rms(widen(row.sketch)), math.prod(row.latent.shape), row.site(OUTPUT)
        noises = [math.sqrt(each.mean_square) for each in sample.residuals if each.residual.unscaled]
        noise = min(noises, default=_FAINTEST_NOISE * latent)
        size = min([size, *(each.residual.row_size for each in sample.residuals)])
        values = errors.sampled_output(row)
        error = self._latent_unit * (latent + noise) + (apart and apart * self._gain(sample))
        error += 2 * roundoff(output.dtype if output else "") * (latent if values is None else rms(values))
        return errors.log_prob_error(error, noise, size, None) if error < _DROWNED * noise else None

    def _gain(self, sample: Sample) -> float:
        """By how much the trainer's step magnifies an error of the output."""
        gains = self._gains[sample.pairs[0].step, sample.pairs[0].left.timestep()]
        if sample.residuals and len(gains) < _CANDIDATES:
            found = self._trajectories.step_of(sample.residuals[0], sample.pairs)
            weights = found[0].weights[:-2] / found[0].weights[-1] if found and found[0].weights[-1] else None
            gains.append(0.0 if weights is None else max(np.abs(weights).sum(), _GUIDANCE * abs(weights.sum())))
        return float(max(gains, default=0.0)) or errors.STEEPEST


def _likeliest(sample: Sample, drawn: list[Draw], directions: np.ndarray) -> list[Draw]:
    """Of many steps from one latent, the few whose noise is nearest to the sample's residual."""
    rows = [
        row.values
        for row in sample.residuals
        if len(drawn) > _CANDIDATES and row.residual.row_size == drawn[0].transition.size
    ]
    if not rows:
        return drawn[:_CANDIDATES]
    nearness = np.abs(directions @ np.stack(rows, axis=1)).max(axis=1)
    return [drawn[index] for index in np.argsort(-nearness)[:_CANDIDATES]]


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _misfit(samples: list[Sample]) -> tuple[int, int]:
    return sum(sample.is_off or sample.is_askew for sample in samples), -len(samples)


def _in_any_order(samples: list[Sample]) -> list[Sample]:
    """A trainer may reorder its batch between the DiT and the loss. Then its samples fit in another order."""
    if not any(sample.is_off or sample.is_askew for sample in samples):
        return samples
    if all(sample.new is not None and sample.tolerance is not None for sample in samples):
        by_prediction = sorted(samples, key=lambda sample: sample.predicted)
        real = sorted(samples, key=lambda sample: sample.log_ratio)
        moved = [replace(one, element=other.element) for one, other in zip(by_prediction, real, strict=True)]
        return moved if all(abs(one.log_ratio - one.predicted) <= (one.tolerance or 0) for one in moved) else samples
    rows = [sample.residuals[0] for sample in samples if sample.sine is not None]
    moved = []
    for sample in samples:
        drawn = sample.draw if sample.is_askew else None
        sines = [(sine_between(row.values, drawn.noise), row) for row in rows] if drawn else []
        fitting = next(((sine, row) for sine, row in sines if sine is not None and sine <= sample.allowed_sine), None)
        if sample.is_askew and fitting is None:
            return samples
        moved.append(replace(sample, sine=fitting[0], residuals=[fitting[1]]) if fitting else sample)
    return moved


def is_trained_on(suspects: Sequence[Sample], samples: Sequence[Sample]) -> bool:
    """Padding holds anything, and is masked out of the loss. It is never all there is."""
    return any(one.pulled for one in suspects) or len(suspects) == len(samples) or not any(s.pulled for s in samples)
