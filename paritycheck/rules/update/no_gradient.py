"""no-gradient: the loss has a gradient, and none of it reaches the optimizer."""

from collections.abc import Iterator, Sequence

from paritycheck.measure.case import Case
from paritycheck.measure.loss.accumulation import followed
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import GRADIENT_SITE, SCALE_THE_LOSS, for_each_job, proven, suspected
from paritycheck.run.jobs import Job, JobUpdate


def _stand_still(updates: Sequence[JobUpdate]) -> bool:
    """The DiT's own weights, which no hook updates within the backward pass either."""
    parts = [part for update in updates for weight in update.weights.values() for part in weight.parts]
    states = {(part.name, part.shard, digest) for part in parts for digest in (part.before, part.after)}
    return all(part.named for part in parts) and len(states) == len({state[:2] for state in states})


def _check(case: Case, job: Job) -> Iterator[Entry]:
    whole = [update for update in job.updates if update.is_whole]
    if any(update.norm for update in whole):
        return
    numbers = {update.number for update in whole}
    # A zero advantage or clipping can leave a loss with no gradient to give.
    pulling = [
        b for b in job.backwards if b.update in numbers and (not b.ratios or any(any(r.pulled) for r in b.ratios))
    ]
    missing = all(part.gradient is None for u in job.updates for own in u.ranks.values() for part in own.values())
    zeroed = [each.seen for update in whole for each in followed(update) if each.fate == "zeroed"]
    if any(clip.limit == 0 for seen in zeroed for clip in seen.clips):
        summary = "The gradient is clipped to a norm of 0, so no weight had one at any update."
        fix = "To turn clipping off, leave out the call of clip_grad_norm_, or give it a limit of infinity."
        yield proven(RULE, GRADIENT_SITE, "clip", summary, fix)
    elif zeroed:
        summary = "The backward passes made a gradient and it was zeroed, so no weight had one at any update."
        fix = "Call zero_grad() after step(), and check the limit of the gradient's clip."
        yield proven(RULE, GRADIENT_SITE, "zeroed", summary, fix)
    elif missing and not job.backwards and len(whole) > 1 and _stand_still(whole):
        summary = "No backward pass reaches the model, so no weight had a gradient at any update."
        fix = "Call backward() on the loss itself. Look for a torch.tensor(), item() or requires_grad_() on its way."
        yield proven(RULE, GRADIENT_SITE, "cut", summary, fix)
    elif pulling and (missing or any(backward.ratios for backward in pulling)):
        summary = "The loss had a gradient, and no weight had one at any update."
        fix = "Check that the optimizer holds the weights that the DiT uses, and that zero_grad() comes after step()."
        yield proven(RULE, GRADIENT_SITE, "lost", summary, f"{fix} {SCALE_THE_LOSS}")
    elif pulling and len(whole) > 1:
        summary = f"Every weight's gradient is exactly zero in all {len(whole)} updates."
        fix = f"Look for a weight of zero on the loss, and for a term that has lost its graph. {SCALE_THE_LOSS}"
        yield suspected(RULE, GRADIENT_SITE, "zero", summary, "the rewards of each group were equal by chance", fix)


RULE = Rule(
    id="no-gradient",
    needs="training",
    title="The loss has a gradient, and no weight has one at any update.",
    evidence="Every gradient that the optimizer received was missing or zero.",
    healthy="A loss whose advantages are all zero, or whose samples are all clipped, has no gradient to give. "
    "Where the loss has no ratio to show that, zeros in every update get a warning.",
    fix="Check that the optimizer holds the weights that the model uses, that `zero_grad()` comes after "
    "`step()`, that the clip's limit is not 0, and that an fp16 loss is scaled.",
    checks=(for_each_job(_check),),
    rank=30,
)
