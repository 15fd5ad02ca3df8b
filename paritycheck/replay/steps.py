"""Judge the step behind DiT outputs that differ: each side must do the same to its own."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

import numpy as np

from paritycheck.dump.site_sketches import site_sketches
from paritycheck.dump.sites import GUIDED, MEAN, NEXT, OUTPUT, SAMPLE, SIGMAS, STD
from paritycheck.dump.tokens import SKETCH_ELEMENTS
from paritycheck.explain.causes import explain
from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import UnequalStep
from paritycheck.numerics.casts import least_squares, relative_distance
from paritycheck.numerics.dtypes import epsilon, same_bits, widen
from paritycheck.numerics.guidance import fit, formulas
from paritycheck.pairing.steps import StepPair
from paritycheck.replay.doubts import Doubt, thinned
from paritycheck.replay.readings import BIAS_FLOOR, STANDARD_ERRORS
from paritycheck.replay.sketches import Apart, Yardstick, distances
from paritycheck.result import Finding
from paritycheck.rules.step.cfg import GUIDANCE_FIX

# What a fit may leave of a tensor's norm, for the tensor to count as a combination of the others.
_COMBINATION = 0.05
# How many times the other side's residue one side's may be.
_RESIDUE_RATIO = 4.0
# Fewer elements than this do not determine a token's weights.
_TOKEN = 32


def step_outcomes(case: Case, steps: Sequence[StepPair], waived: Collection[str]) -> Iterator[Finding | Doubt]:
    checked: dict[str, list[StepPair]] = {GUIDED: [], MEAN: []}
    thin: dict[str, list[StepPair]] = {GUIDED: [], MEAN: []}
    for step in steps:
        for site in (site for site in step.unequal if site not in waived):
            if site in thin and _lacks_values(step, site):
                thin[site].append(step)
                continue
            checked.get(site, []).append(step)
            if site == GUIDED:
                outcome = _guided(case, step)
            elif site == MEAN:
                outcome = None if {SIGMAS, STD} & {*step.unequal} else _mean(case, step)
            elif site in (SAMPLE, SIGMAS, STD, NEXT):
                follows = site == STD and SIGMAS in step.unequal
                outcome = None if follows else explain(case, UnequalStep(step, site, True)) or _unknown(site)
            else:
                outcome = Doubt(f"The tapped tensor {site} differs and cannot be replayed. Waive it, or remove the tap")
            if outcome is not None:
                yield outcome
    for site in (site for site in thin if thin[site]):
        if not _are_alike(site, checked[site], thin[site]):
            text = f"The budget left out the values of {site} in steps that are not shown to be like the others"
            yield thinned(text, tuple(case.run.dumps))


def _lacks_values(step: StepPair, site: str) -> bool:
    tensors = [one.site(name) for one in (step.left, step.right) for name in (GUIDED, site, *[SAMPLE] * (site == MEAN))]
    tensors += [row.event.site(row.index, OUTPUT) for pair in step.pairs for row in pair if site == GUIDED]
    return not all(tensor is None or tensor.kept for tensor in tensors)


def _are_alike(site: str, checked: Sequence[StepPair], thin: Sequence[StepPair]) -> bool:
    """Whether the steps without values differ by no more than those whose formulas were checked."""
    yardstick = Yardstick()
    for known in filter(None, (_apart(step, site) for step in checked)):
        yardstick.add(known)
    found = (_apart(step, site) for step in thin)
    return bool(checked) and all(one and not yardstick.standout(one, epsilon("float32")) for one in found)


def _apart(step: StepPair, site: str) -> Apart | None:
    found: list[np.ndarray] = []
    for one in (step.left, step.right):
        tensor, sketched = one.site(site), (site_sketches(part.event, part.index) for part in one.parts)
        own = (line for digests, lines in sketched if tensor for line in lines[digests == np.uint64(tensor.digest)])
        found += islice(own, 1)
    if len(found) < 2:
        return None
    return Apart((site,), distances(found[0][None], found[1][None], np.array([SKETCH_ELEMENTS])))


def _unknown(site: str) -> Finding:
    summary = "It differs, and does not follow from the DiT's output."
    title, fix = "another value in the step", "Give both steps the same value."
    return Finding(cause="unknown", title=title, site=site, confidence="likely", summary=summary, fix=fix)


def _guided(case: Case, step: StepPair) -> Finding | Doubt | None:
    guided = step.values(GUIDED)
    pairs = {tuple(pair.right.input_digests().values()): pair for pair in step.pairs}.values()
    outputs = [[row.values(OUTPUT) for row in rows] for rows in zip(*((p.left, p.right) for p in pairs), strict=True)]
    branches = [[one for one in side if one is not None] for side in outputs]
    doubt = Doubt(
        f"{GUIDED} differs, and on neither side is it a combination of the DiT's outputs, so its formula could not "
        "be checked. Tap a step function that takes the guided output as it is, or waive that site"
    )
    if guided is None or any(one is None for side in outputs for one in side):
        return doubt
    if {one.size for one in (*guided, *branches[0], *branches[1])} != {guided[0].size}:
        return doubt
    if all(map(same_bits, *branches)):
        return _cfg("The DiT's outputs are equal, and the step is given another guided output.", True)
    exact = [
        _exact_formulas([one.reshape(-1) for one in side], values)
        for side, values in zip(branches, guided, strict=True)
    ]
    if exact[0] or exact[1]:
        # Where the DiTs' own dtypes differ, that of the arithmetic follows from it.
        told = 3 if branches[0][0].dtype == branches[1][0].dtype else 2
        if {one[:told] for one in exact[0]} & {one[:told] for one in exact[1]}:
            return None
        shown = (f"{found[0][0]} in {found[0][2]} with g = {found[0][1]:g}" if found else "another" for found in exact)
        return _cfg(
            f"The formula that gives each side's guided output from its own branches: {case.both(*shown)}.", all(exact)
        )
    width = next(size for size in np.cumprod([*branches[0][0].shape[::-1], 1]) if size >= min(_TOKEN, guided[0].size))
    unit = max(epsilon(side[0].dtype.name) for side in branches) / 2
    fits = [_token_fit(side, values, int(width)) for side, values in zip(branches, guided, strict=True)]
    residues = [residue for _, _, residue in fits]
    if min(residues) > _COMBINATION:
        return doubt
    if not max(residues) <= _RESIDUE_RATIO * max(min(residues), unit):
        return _cfg(
            f"What a fit of the branches leaves of it: {case.both(*(f'{r:.2g}' for r in residues))}.",
            False,
        )
    # Each weight's change, by what it does to its token. A rescale by norms passes on a little of the outputs' noise.
    changes = (fits[0][0] - fits[1][0]) * fits[1][1]
    noise = relative_distance(*guided) + unit
    shared = BIAS_FLOOR * unit + STANDARD_ERRORS * (
        changes.std(0) / math.sqrt(len(changes)) + noise / math.sqrt(guided[0].size)
    )
    if (np.abs(changes.mean(0)) > shared).any() or np.sqrt(np.square(changes).mean()) > 2 * noise:
        weights = (", ".join(f"{weight:.4g}" for weight in np.median(one[0], axis=0)) for one in fits)
        return _cfg(
            f"The fitted weights of the first branch and of the others' difference from it: {case.both(*weights)}.",
            False,
        )
    return None


def _exact_formulas(branches: list[np.ndarray], guided: np.ndarray) -> list[tuple[str, float, str]]:
    if len(branches) == 1:
        return [("the output", 1.0, "any dtype")] * np.array_equal(widen(branches[0]), widen(guided))
    if len(branches) != 2:
        return []
    fitted = fit(guided, branches)
    positive = fitted.positive
    found = formulas(branches[positive], branches[1 - positive], float(fitted.weights[positive]), guided)
    return [(f"{name} (pos is branch {positive + 1})", scale, dtype) for name, scale, dtype in found]


def _token_fit(branches: list[np.ndarray], guided: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Each token's weights, what a unit of each weight is as a share of the token, and what the fit leaves."""
    first, *others = (widen(one).reshape(-1, width) for one in branches)
    basis, target = np.stack([first, *(other - first for other in others)], axis=2), widen(guided).reshape(-1, width, 1)
    if not (np.isfinite(basis).all() and np.isfinite(target).all()):
        return np.zeros(0), np.zeros(0), math.inf
    weights = np.linalg.pinv(basis) @ target
    shares = np.linalg.norm(basis, axis=1) / np.maximum(np.linalg.norm(target, axis=1), 1e-300)
    return weights[..., 0], shares, relative_distance(basis @ weights, target)


def _cfg(summary: str, confirmed: bool) -> Finding:
    return Finding(
        cause="cfg", site=GUIDED, confidence="confirmed" if confirmed else "likely", summary=summary, fix=GUIDANCE_FIX
    )


def _mean(case: Case, step: StepPair) -> Finding | Doubt | None:
    """A step's mean is a weighted sum of the latent and the guided output. One side's weights must give the other's."""
    if not {SAMPLE, GUIDED} & {*step.unequal}:
        return explain(case, UnequalStep(step, MEAN, True)) or _unknown(MEAN)
    sample, guided, mean = (step.values(site) for site in (SAMPLE, GUIDED, MEAN))
    doubt = Doubt(
        f"{MEAN} differs, and could not be worked out from {SAMPLE} and {GUIDED} on either side. "
        "Tap those two as well, or waive that site"
    )
    if sample is None or guided is None or mean is None or len({one.size for one in (*sample, *guided, *mean)}) > 1:
        return doubt
    bases = [np.stack([widen(sample[side]), widen(guided[side])], axis=1) for side in (0, 1)]
    weights = [least_squares(basis, widen(values)) for basis, values in zip(bases, mean, strict=True)]
    own = [relative_distance(bases[side] @ weights[side], widen(mean[side])) for side in (0, 1)]
    if not min(own) <= _COMBINATION:
        return doubt
    best = int(own[1] <= own[0])
    crossed = relative_distance(bases[1 - best] @ weights[best], widen(mean[1 - best]))
    if crossed <= _RESIDUE_RATIO * max(own[best], epsilon("float32")):
        return None
    shown = (
        f"{a:.7g} * sample {b:+.7g} * output, to {left:.1g} of its norm"
        for (a, b), left in zip(weights, own, strict=True)
    )
    return Finding(
        cause="schedule",
        site=MEAN,
        confidence="likely",
        summary=f"Each side's mean, from its own latent and guided output: {case.both(*shown)}.",
        fix="Compute the mean with the rollout's formula, in its dtype.",
    )
