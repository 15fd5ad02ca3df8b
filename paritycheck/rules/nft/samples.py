"""nft-samples: an NFT trainer's latents are not the rollout's finished samples with noise."""

import math
from collections import Counter
from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.measure.limits import rounding_level
from paritycheck.measure.nft.run import Nft, nft_of
from paritycheck.numerics.casts import relative_distance
from paritycheck.result import Confidence, Finding
from paritycheck.result.entry import Entry, doubt, fault, note
from paritycheck.rules.nft.timestep import is_other_level
from paritycheck.rules.rule import Rule
from paritycheck.words import counted

_PASS_ON = "Train on the last latent of each of this rollout's trajectories, as the sampler left it."


def _check(case: Case) -> Iterator[Entry]:
    if (nft := nft_of(case)) is None or not nft.noised.samples:
        return
    noised, site = nft.noised, nft.noised.passes[0].policy.event.layout.slots[0].site
    if len(noised.left_out) == len(noised.passes):
        yield note(RULE.id, "A row filter or the budget left out the rollout's last steps, so no sample was traced.")
        return
    found = _shape(case, nft) or _last_step(nft) or _misfit(nft) or _kept_part(nft) or _copies(nft) or _negative(nft)
    is_traced = any(source.is_traced for source in noised.sources.values())
    # Without a stated share of noise, only a sample that stands out from the others shows where a latent is from.
    is_shown = is_traced and (nft.noising.is_flow or any(source.stands_out for source in noised.sources.values()))
    if found and (is_traced or len(case.run.split) == 1) and not case.run.gaps:
        kind, summary, fix = found
        confidence: Confidence = "confirmed" if is_traced else "likely"
        yield fault(
            Finding(cause=RULE.id, site=site, kind=kind, confidence=confidence, summary=summary, fix=fix), scope="run"
        )
    elif found:
        yield doubt(RULE.id, f"{found[1]} The dumps may be of two runs, or lack a part of the rollout")
    elif is_shown and not nft.noising.is_flow:
        yield note(RULE.id, "The model's timestep states no share of noise, so the latents' scale was not judged.")
    elif not (is_shown or case.run.is_window):
        yield doubt(
            RULE.id, "Every trained latent is too noisy to show its sample. Capture a run with a lower timestep"
        )


def _shape(case: Case, nft: Nft) -> tuple[str, str, str] | None:
    shapes = {sample.last.latent.shape for sample in nft.noised.samples}
    rows = (one.policy for one in nft.noised.passes if one.policy not in nft.noised.left_out)
    if (odd := next((row.latent.shape for row in rows if row.latent.shape not in shapes), None)) is None:
        return None
    nearest = min(shapes, key=lambda shape: abs(math.prod(shape) - math.prod(odd)))
    summary = f"The trainer's latent has the shape of no sample: {case.both(list(odd), list(nearest))}."
    return "shape", summary, "Pack the latent as the rollout does, with any source or reference tokens that it adds."


def _last_step(nft: Nft) -> tuple[str, str, str] | None:
    if (share := nft.noising.last_step_taken()) is None:
        return None
    which = "the input of the sampler's last step" if share > -0.5 else "a latent from before the sampler's last step"
    return "unfinished", f"The trainer noises {which}, and not the finished sample.", _PASS_ON


def _misfit(nft: Nft) -> tuple[str, str, str] | None:
    if not nft.noising.is_flow and nft.noising.holds_no_sample:
        return "foreign", "The trained latents resemble the rollout's samples, and hold none of them.", _PASS_ON
    if not (misfits := nft.noising.misfits) or is_other_level(misfits):
        return None
    rows = f"{sum(len(misfit.sources) for misfit in misfits)} of {counted(len(nft.noising.sources), 'trained latent')}"
    if sum(misfit.is_traced for misfit in misfits) <= len(misfits) / 5:
        return "foreign", f"{rows} hold none of the rollout's samples, though their noise would let one show.", _PASS_ON
    first = next(misfit for misfit in misfits if misfit.is_traced)
    summary = (
        f"{rows} are not a sample with the noise that their timesteps state. One is {first.signal:.2f} x sample + "
        f"{first.noise:.2f} x noise, where its timestep says {1 - first.level:.2f} and {first.level:.2f}."
    )
    return "scaled", summary, f"{_PASS_ON} Apply no VAE scale or shift to it, and draw standard normal noise."


def _kept_part(nft: Nft) -> tuple[str, str, str] | None:
    for source in nft.noising.sources:
        if source.is_traced and (kept := ~source.finished.generated).any():
            apart = relative_distance(source.latent[kept], source.finished.latents[source.place, kept])
            if apart > rounding_level("bfloat16") and len(source.plausible) == 1:
                summary = (
                    "The part of the latent that the sampler leaves alone, such as the source of an edit, differs."
                )
                return "source", summary, "Noise only the generated part, and keep each sample's own source beside it."
    return None


def _copies(nft: Nft) -> tuple[str, str, str] | None:
    """One sample is trained many times at one timestep, in every prompt that has others which never are."""
    traced = [source for source in nft.noising.sources if source.is_traced]
    certain = [source for source in traced if len(source.plausible) == 1]
    used = {source.sample for source in certain}
    # Under more noise several samples fit. That speaks for another only if none of them is known to be trained.
    used |= {sample for source in traced if used.isdisjoint(source.plausible) for sample in source.plausible}
    uses = Counter((source.row.record.optimizer_steps, source.sample, source.row.timestep()) for source in certain)
    groups: dict[tuple, list[bool]] = {}
    for sample in nft.noised.samples:
        groups.setdefault((sample.last.record.weights, *(row.cond() for row in sample.rows)), []).append(sample in used)
    trained = [group for group in groups.values() if any(group)]
    most = max(uses.values(), default=0)
    if not (trained and all(sum(group) == 1 and 1 < len(group) <= most for group in trained)):
        return None
    summary = f"Of each prompt's samples only one is trained, up to {most} times at one timestep before an update."
    return "copies", summary, "Check that each output of a request comes back with its own latent."


def _negative(nft: Nft) -> tuple[str, str, str] | None:
    known = [(nft.noised.sources.get(pair.left), pair.right) for pair in nft.noised.pairs]
    is_positive = [
        source.sample.rows.index(row) == source.finished.positive
        for source, row in known
        if source and source.finished.positive is not None and row in source.sample.rows
    ]
    if not is_positive or any(is_positive):
        return None
    summary = "Every sample is trained with the rollout's negative prompt, and none with its own."
    return "negative", summary, "Give the trainer's DiT the prompt's own embeddings."


RULE = Rule(
    id="nft-samples",
    title="An NFT trainer's latents are not the rollout's finished samples with noise.",
    evidence="Each sample is worked out from the sampler's last step, and each trained latent is traced to the sample "
    "that shows through its noise. The finding says whether the latents hold no sample, an unfinished or scaled one, "
    "another source image, or copies of one. A sample with another's prompt is `input-value`. Under much noise a "
    "single row shows nothing, so rows are also judged together, level by level.",
    healthy="Training only some samples, or each several times, passes. Unless the sampler takes plain Euler steps, "
    "a sample is known only to within the noise of its last step, and that much is allowed.",
    fix="Train on the last latent of each trajectory, with its own prompt and no other change.",
    checks=(_check,),
    rank=20,
)
