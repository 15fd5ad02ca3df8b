"""What the differences cost in training: the log-prob gap, and where it comes from."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from paritycheck.comparator.pairing.rows import DumpRow, Pair
from paritycheck.comparator.pairing.samples import Step
from paritycheck.comparator.pairing.steps import StepPair, steps_by_row, used_sigmas, values_of
from paritycheck.dump.sites import DRAWN, GUIDED, LOG_PROB, MEAN, NEXT, OUTPUT, STD
from paritycheck.numerics.dtypes import widen
from paritycheck.result import Gap, LogProb, StepGap

# The log-prob of a next latent, given the mean.
Density = Callable[[np.ndarray, np.ndarray], float]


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


def observed(step_pairs: Sequence[StepPair], clip_range: float) -> LogProb | None:
    samples = []
    with np.errstate(all="ignore"):
        for pair in step_pairs:
            new, old = _number(pair.left, LOG_PROB), _number(pair.right, LOG_PROB)
            if new is None or old is None:
                continue
            engine = _transition(pair.right)
            guided, mean, scored = (_wide(pair.left, site) for site in (GUIDED, MEAN, NEXT))
            if engine is None or guided is None or mean is None or not guided.size == mean.size == engine.mean.size:
                samples.append(_Sample(pair.step, new - old))
            else:
                scored = scored if scored is not None and scored.size == mean.size else engine.stored
                samples.append(_sample(pair.step, engine, guided, mean, scored, new))
        return _summary(samples, clip_range, derived=False)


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
        slope = _mean_slope(step, engine.std)
        if ours is None or theirs is None or slope is None:
            continue
        # Only the change is carried through the formulas, so equal outputs give exactly the engine's mean.
        change = (ours - theirs) @ guidance_weights(theirs, engine.guided)
        mean = engine.mean + slope * change
        new = engine.density(engine.stored, mean)
        yield _sample(pair_of[rows[0]].step, engine, engine.guided + change, mean, engine.stored, new)


def _outputs(rows: Sequence[DumpRow], size: int) -> np.ndarray | None:
    outputs = [row.values(OUTPUT) for row in rows]
    columns = [widen(output).reshape(-1) for output in outputs if output is not None and output.size == size]
    return np.stack(columns, axis=1) if len(columns) == len(rows) else None


def guidance_weights(branches: np.ndarray, guided: np.ndarray) -> np.ndarray:
    """The weight of each branch (a column) in the guided output."""
    if not (np.isfinite(branches).all() and np.isfinite(guided).all()):
        return np.full(branches.shape[1], np.nan)
    return np.linalg.lstsq(branches, guided, rcond=None)[0]


def _mean_slope(step: Step, std: float) -> float | None:
    """How the step's mean moves with the guided output."""
    if (sigmas := used_sigmas(step)) is None:
        return None
    sigma, following = widen(sigmas)
    if step.event.layout.arguments.get("sde_type") == "cps":
        return float(-sigma * (1 - following) + (1 - sigma) * np.sqrt(max(following**2 - std**2, 0.0)))
    dt = following - sigma
    return float((1 + std**2 / -dt * (1 - sigma) / (2 * sigma)) * dt)


def _number(step: Step, site: str) -> float | None:
    values = values_of(step, site)
    return None if values is None or values.size != 1 else float(values[0])


def _wide(step: Step, site: str) -> np.ndarray | None:
    values = values_of(step, site)
    return None if values is None else widen(values)


def _transition(step: Step) -> _Transition | None:
    log_prob, std = _number(step, LOG_PROB), _number(step, STD)
    if log_prob is None or not std or (stored := _wide(step, NEXT)) is None:
        return None
    guided, mean, drawn = (_wide(step, site) for site in (GUIDED, MEAN, DRAWN))
    drawn = stored if drawn is None else drawn
    if guided is None or mean is None or not guided.size == mean.size == stored.size == drawn.size:
        return None
    # Take the convention that gives the recorded log-prob: with or without sqrt(-dt), and the Gaussian's constants.
    stds = [std] if (sigmas := used_sigmas(step)) is None else [std, std * float(np.sqrt(sigmas[0] - sigmas[1]))]
    options = [(one, _gaussian(one)) for one in stds] + [(std, _unnormalised)]
    std, density = min(options, key=lambda option: np.nan_to_num(abs(option[1](drawn, mean) - log_prob), nan=np.inf))
    return _Transition(log_prob, guided, mean, stored, drawn, std, density)


def _unnormalised(latent: np.ndarray, mean: np.ndarray) -> float:
    return -float(np.mean(np.square(latent - mean)))


def _gaussian(std: float) -> Density:
    def density(latent: np.ndarray, mean: np.ndarray) -> float:
        return float(_unnormalised(latent, mean) / (2 * np.float64(std) ** 2) - np.log(std * math.sqrt(2 * math.pi)))

    return density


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
    )
