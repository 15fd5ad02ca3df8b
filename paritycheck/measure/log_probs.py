"""What the differences cost in training: the log-prob gap, and where it comes from."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from paritycheck.dump.sites import DRAWN, GUIDED, MEAN, NEXT, OUTPUT
from paritycheck.measure.gaps import densities_of, log_prob_of, stored_next, wide
from paritycheck.numerics.casts import least_squares
from paritycheck.numerics.dtypes import widen
from paritycheck.numerics.sde import Density, mean_slope
from paritycheck.pairing.samples import Step
from paritycheck.pairing.steps import StepPair, steps_by_row, used_sigmas
from paritycheck.result.log_probs import Gap, LogProb, StepGap
from paritycheck.run.rows import DumpRow, Pair


@dataclass
class _Sample:
    step: int
    gap: float
    output_mean: float | None = None
    output_max: float | None = None
    output_scale: float | None = None
    mean_over_std: float | None = None
    model: float | None = None
    latent: float | None = None
    formula: float | None = None


@dataclass(frozen=True)
class _Transition:
    """The rollout's step, in fp64."""

    log_prob: float
    guided: np.ndarray
    mean: np.ndarray
    stored: np.ndarray
    drawn: np.ndarray
    std: float
    density: Density


def observed(step_pairs: Sequence[StepPair], faulty: Collection[StepPair], clip_range: float) -> LogProb | None:
    samples = []
    with np.errstate(all="ignore"):
        for pair in step_pairs:
            new, old = log_prob_of(pair.left), log_prob_of(pair.right)
            # A step without noise has no log-prob on either side.
            if new is None or old is None or not (math.isfinite(new) or math.isfinite(old)):
                continue
            engine = _transition(pair.right)
            guided, mean, scored = (wide(pair.left, site) for site in (GUIDED, MEAN, NEXT))
            if engine is None or guided is None or mean is None or not guided.size == mean.size == engine.mean.size:
                rounded = _only_rounded(pair) and pair not in faulty
                samples.append(_Sample(pair.step, new - old, latent=new - old if rounded else None))
            else:
                scored = scored if scored is not None and scored.size == mean.size else engine.stored
                samples.append(_sample(pair.step, engine, guided, mean, scored, new))
                # Another next latent is a finding, and no rounding.
                if NEXT in pair.unequal:
                    samples[-1].latent = None
        return _summary(samples, clip_range, derived=False)


def _only_rounded(pair: StepPair) -> bool:
    """Whether the two steps differ in nothing but the rounding of the next latent."""
    scored, drawn = pair.left.site(NEXT), pair.right.site(DRAWN) or pair.right.site(NEXT)
    return NEXT in pair.compared and not pair.unequal and bool(scored and drawn and scored.digest != drawn.digest)


def derived(
    pairs: Sequence[Pair], branches: dict[DumpRow, list[DumpRow]], steps: Sequence[Step], clip_range: float
) -> LogProb | None:
    """The gap that a trainer with the engine's own formulas would see, given the trainer's DiT outputs."""
    if not steps:
        return None
    with np.errstate(all="ignore"):
        return _summary(list(_derive(pairs, branches, steps)), clip_range, derived=True)


def _derive(pairs: Sequence[Pair], branches: dict[DumpRow, list[DumpRow]], steps: Sequence[Step]) -> Iterator[_Sample]:
    by_row = steps_by_row(steps)
    pair_of: dict[DumpRow, Pair] = {}
    for pair in pairs:
        if pair.recorded[1] not in pair_of:
            pair_of |= dict.fromkeys(pair.members, pair)
    pair_of |= {pair.recorded[1]: pair for pair in pairs}
    for rows in {id(branches[pair.recorded[1]]): branches[pair.recorded[1]] for pair in pairs}.values():
        step = next((step for row in rows for step in by_row.get(row, ())), None)
        if step is None or not all(row in pair_of for row in rows) or (engine := _transition(step)) is None:
            continue
        theirs = _outputs([pair_of[row].right for row in rows], engine.guided.size)
        ours = _outputs([pair_of[row].left for row in rows], engine.guided.size)
        if ours is None or theirs is None or (sigmas := used_sigmas(step)) is None:
            continue
        sigma, following = widen(sigmas)
        slope = mean_slope(step.event.layout.arguments.get("sde_type"), sigma, following, engine.std)
        # Only the change is carried through the formulas, so equal outputs give exactly the engine's mean.
        change = (ours - theirs) @ least_squares(theirs, engine.guided)
        mean = engine.mean + slope * change
        new = engine.density(engine.stored, mean)
        yield _sample(pair_of[rows[0]].step, engine, engine.guided + change, mean, engine.stored, new)


def _outputs(rows: Sequence[DumpRow], size: int) -> np.ndarray | None:
    outputs = [row.values(OUTPUT) for row in rows]
    columns = [widen(output).reshape(-1) for output in outputs if output is not None and output.size == size]
    return np.stack(columns, axis=1) if len(columns) == len(rows) else None


def _transition(step: Step) -> _Transition | None:
    log_prob, candidates = log_prob_of(step), densities_of(step)
    if log_prob is None or not candidates or (stored := stored_next(step)) is None:
        return None
    guided, mean, drawn = (wide(step, site) for site in (GUIDED, MEAN, NEXT if step.site(DRAWN) is None else DRAWN))
    if guided is None or mean is None or drawn is None or not guided.size == mean.size == stored.size == drawn.size:
        return None
    # Take the convention that gives the recorded log-prob: with or without sqrt(-dt), and the Gaussian's constants.
    density = min(candidates, key=lambda density: np.nan_to_num(abs(density(drawn, mean) - log_prob), nan=np.inf))
    return _Transition(log_prob, guided, mean, stored, drawn, density.std, density)


def _sample(
    step: int, engine: _Transition, guided: np.ndarray, mean: np.ndarray, scored: np.ndarray, new: float
) -> _Sample:
    at_scored = engine.density(scored, engine.mean)
    model = engine.density(scored, mean) - at_scored
    latent = at_scored - engine.density(engine.drawn, engine.mean)
    error = np.abs(guided - engine.guided)
    gap = new - engine.log_prob
    return _Sample(
        step,
        gap,
        output_mean=float(error.mean()),
        output_max=float(error.max()),
        output_scale=float(np.abs(engine.guided).max()),
        mean_over_std=float(np.sqrt(np.mean(np.square(mean - engine.mean))) / engine.std),
        model=model,
        latent=latent,
        formula=gap - model - latent,
    )


def _summary(samples: list[_Sample], clip_range: float, derived: bool) -> LogProb | None:
    if not samples:
        return None
    by_step: dict[int, list[_Sample]] = defaultdict(list)
    for sample in samples:
        by_step[sample.step].append(sample)
    steps = tuple(StepGap(step=step, **asdict(_gap(own, clip_range))) for step, own in sorted(by_step.items()))
    return LogProb(derived=derived, clip_range=clip_range, steps=steps, **asdict(_gap(samples, clip_range)))


def _gap(samples: list[_Sample], clip_range: float) -> Gap:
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
