"""What the differences cost in training: the log-prob gap, and where it comes from."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from paritycheck.dump.sites import DRAWN, NEXT
from paritycheck.measure.transitions import Transition
from paritycheck.numerics.guidance import fit
from paritycheck.pairing.samples import Step
from paritycheck.pairing.steps import StepPair, steps_by_row
from paritycheck.result.log_probs import Gap, LogProb, StepGap
from paritycheck.run.rows import DumpRow, Pair


@dataclass(frozen=True, slots=True)
class Score:
    """One sample's log-prob gap."""

    step: int
    gap: float
    output_mean: float | None = None
    output_max: float | None = None
    output_scale: float | None = None
    mean_over_std: float | None = None
    model: float | None = None
    latent: float | None = None
    formula: float | None = None


@np.errstate(all="ignore")
def observed_score(pair: StepPair, ours: Transition, engine: Transition, faulty: bool) -> Score | None:
    new, old = ours.log_prob, engine.log_prob
    # A step without noise has no log-prob on either side.
    if new is None or old is None or not (math.isfinite(new) or math.isfinite(old)):
        return None
    scored = engine.stored if ours.following is None else ours.following
    score = _score(pair.step, engine, ours.guided, ours.mean, scored, new) if ours.size == engine.size else None
    if score is None:
        return Score(pair.step, new - old, latent=new - old if _only_rounded(pair) and not faulty else None)
    # Another next latent is a finding, and no rounding.
    return replace(score, latent=None) if NEXT in pair.unequal else score


def _only_rounded(pair: StepPair) -> bool:
    """Whether the two steps differ in nothing but the rounding of the next latent."""
    scored, drawn = pair.left.site(NEXT), pair.right.site(DRAWN) or pair.right.site(NEXT)
    return NEXT in pair.compared and not pair.unequal and bool(scored and drawn and scored.digest != drawn.digest)


def derived_scores(
    pairs: Sequence[Pair], branches: dict[DumpRow, list[DumpRow]], steps: Sequence[Step]
) -> Iterator[Score]:
    """Those that a trainer with the engine's own formulas would have, given the trainer's DiT outputs."""
    by_row = steps_by_row(steps)
    pair_of: dict[DumpRow, Pair] = {}
    for pair in pairs:
        if pair.recorded[1] not in pair_of:
            pair_of |= dict.fromkeys(pair.members, pair)
    pair_of |= {pair.recorded[1]: pair for pair in pairs}
    for rows in {id(branches[pair.recorded[1]]): branches[pair.recorded[1]] for pair in pairs}.values():
        step = next((step for row in rows for step in by_row.get(row, ())), None)
        if step is not None and all(row in pair_of for row in rows):
            yield from filter(None, [_derived(Transition(step), [pair_of[row] for row in rows])])


def _derived(engine: Transition, pairs: Sequence[Pair]) -> Score | None:
    density, guided, stored, latent = engine.density, engine.guided, engine.stored, engine.latent
    if density is None or guided is None or stored is None or latent is None or engine.mean is None:
        return None
    ours, theirs = ([found for p in pairs if (found := engine.output_of(p[side])) is not None] for side in (0, 1))
    if not len(ours) == len(theirs) == len(pairs):
        return None
    # The mean of a flow, a DDIM and an ancestral step alike is linear in the latent and the guided output.
    slope = fit(engine.mean, [guided], [latent]).weights[0]
    # Only the change is carried through the formulas, so equal outputs give exactly the engine's mean.
    change = fit(guided, theirs).weights @ (np.stack(ours) - np.stack(theirs))
    mean = engine.mean + slope * change
    return _score(pairs[0].step, engine, guided + change, mean, stored, density(stored, mean))


def _score(
    step: int,
    engine: Transition,
    guided: np.ndarray | None,
    mean: np.ndarray | None,
    scored: np.ndarray | None,
    new: float,
) -> Score | None:
    """The gap, split by where it comes from. None where a tensor that this takes is missing."""
    if guided is None or mean is None or scored is None or engine.density is None or engine.guided is None:
        return None
    assert engine.mean is not None and engine.drawn is not None and engine.log_prob is not None
    at_scored = engine.density(scored, engine.mean)
    model = engine.density(scored, mean) - at_scored
    latent = at_scored - engine.density(engine.drawn, engine.mean)
    error = np.abs(guided - engine.guided)
    gap = new - engine.log_prob
    return Score(
        step,
        gap,
        output_mean=float(error.mean()),
        output_max=float(error.max()),
        output_scale=float(np.abs(engine.guided).max()),
        mean_over_std=float(np.sqrt(np.mean(np.square(mean - engine.mean))) / engine.density.std),
        model=model,
        latent=latent,
        formula=gap - model - latent,
    )


@np.errstate(all="ignore")
def summary(samples: list[Score], clip_range: float, derived: bool) -> LogProb | None:
    if not samples:
        return None
    by_step: dict[int, list[Score]] = defaultdict(list)
    for sample in samples:
        by_step[sample.step].append(sample)
    steps = tuple(StepGap(step=step, **asdict(_gap(own, clip_range))) for step, own in sorted(by_step.items()))
    return LogProb(derived=derived, clip_range=clip_range, steps=steps, **asdict(_gap(samples, clip_range)))


def _gap(samples: list[Score], clip_range: float) -> Gap:
    def over(name: str, reduce: Callable[[np.ndarray], float] = np.mean) -> float | None:
        known = [value for sample in samples if (value := getattr(sample, name)) is not None]
        return float(reduce(np.abs(known))) if known else None

    gaps = np.array([sample.gap for sample in samples])
    rounding = [sample.latent for sample in samples if sample.latent is not None]
    ratios = np.abs(np.expm1(gaps))
    largest, scale = over("output_max", np.max), over("output_scale", np.max)
    return Gap(
        samples=len(samples),
        log_prob_mean_abs_diff=float(np.abs(gaps).mean()),
        approx_kl=float(np.square(gaps).mean() / 2),
        ratio_abs_minus_1=float(ratios.mean()),
        clipfrac=float(np.mean(~(ratios <= clip_range))),
        model_output_mean_abs_diff=over("output_mean"),
        model_output_max_abs_diff=largest,
        model_output_rel_max=largest / scale if largest is not None and scale else None,
        prev_mean_diff_over_noise_std=over("mean_over_std"),
        model_error=over("model"),
        latent_rounding=over("latent"),
        formula_rounding=over("formula"),
        latent_clipfrac=float(np.mean(~(np.abs(np.expm1(rounding)) <= clip_range))) if rounding else None,
    )
