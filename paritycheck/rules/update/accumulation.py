"""accumulation: the optimizer is not given the sum of the backward passes, times one positive factor."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from paritycheck.dump.loss import Clip
from paritycheck.measure.case import Case
from paritycheck.measure.loss.accumulation import Fate, Followed, followed
from paritycheck.measure.loss.passes import Turn
from paritycheck.result.entry import Entry, note
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import GRADIENT_SITE, for_each_job, proven, suspected
from paritycheck.run.jobs import Job
from paritycheck.words import counted

# A gradient that shrinks so much after a clip that bit was still multiplied by a loss's scale when it was clipped.
_UNSCALED = 1 / 256
# A larger limit has been multiplied by the scale, which is as good as unscaling first.
_LARGEST_LIMIT = 10
_AFTER_THE_LAST = "Clip and scale once, after the last backward pass of an update."
# For each fate: what happened, its healthy reading, and the fix.
_FATES: dict[Fate, tuple[str, str | None, str]] = {
    "cleared": (
        "Gradients are cleared between the backward passes of an update, so only the last passes count",
        "those batches were meant to be dropped",
        "Call zero_grad() once for each update, after step().",
    ),
    "carried": (
        "The gradient of the update before is never cleared, and is applied again",
        None,
        "Call zero_grad() after every step().",
    ),
    "rescaled": (
        "The gradient is clipped or scaled between the backward passes of an update, so earlier ones count for less",
        None,
        _AFTER_THE_LAST,
    ),
    "turned": (
        "The optimizer is given the negative of the gradient",
        None,
        "Look for a negative limit in the clip, or a negative factor on the gradients.",
    ),
    "zeroed": (
        "The gradient is zeroed between the last backward pass and the step",
        "the program drops such gradients on purpose, as after a spike",
        "Call zero_grad() after step(), and leave out the whole step for a gradient that is dropped.",
    ),
    "changed": (
        "The gradient is changed between the backward passes of an update, and is not their sum in the end",
        "the program means to weight its passes so",
        "Share, clip and scale the gradients once, after the last backward pass of an update.",
    ),
    "uneven": (
        "The weights' gradients are multiplied by different factors before the step, which turns the update",
        "they are meant to be clipped or scaled apart",
        "Clip all trained weights in one call.",
    ),
    "other": (
        "The optimizer is given something else than the backward passes made",
        "the program projects, masks or perturbs its gradients on purpose",
        "Look at what writes to .grad between backward() and step().",
    ),
}


def _is_habit(fate: Fate, own: Sequence[Followed], every: Sequence[Followed]) -> bool:
    """A program may throw away a batch now and then, as after a loss that is not finite."""
    accumulating = [each for each in every if each.seen.passes > 1]
    if fate != "cleared" or len(own) < len(accumulating):
        return False
    return len({each.update for each in own}) > 1 or all(each.seen.cleared == each.seen.passes - 1 > 1 for each in own)


def _before_unscaling(clips: Sequence[Clip]) -> Iterator[Clip]:
    for index, clip in enumerate(clips):
        by_clips = math.prod(other.factor for other in clips[index + 1 :])
        if 0 < clip.factor < 0.5 and 0 < clip.later <= _UNSCALED * by_clips and clip.limit <= _LARGEST_LIMIT:
            yield clip


def _only_probed(turns: Sequence[Turn]) -> set[int]:
    """The updates that train again all that they cleared, as SAM does, or a pass that measures one term's gradient."""
    cleared: dict[tuple, set[tuple]] = defaultdict(set)
    kept: dict[tuple, set[tuple]] = defaultdict(set)
    for turn in turns:
        key = turn.backward.update, turn.trained[0].folder
        if turn.backward.afresh:
            cleared[key] |= kept.pop(key, set())
        terms = (False, True) if turn.backward.ratios else (False,)
        kept[key] |= {(row.key, row.cond(), row.timestep(), of_ratio) for row in turn.rows for of_ratio in terms}
    lossy = {key[0] for key, own in cleared.items() if not own <= kept[key]}
    return {key[0] for key, own in cleared.items() if own} - lossy


def _check(case: Case, job: Job) -> Iterator[Entry]:
    every = [each for update in job.updates if update.is_whole for each in followed(update)]
    if any(each.fate == "cleared" for each in every):
        probed = _only_probed(case.training.turns[job])
        every = [replace(e, fate="summed") if e.fate == "cleared" and e.update in probed else e for e in every]
    updates = len({each.update for each in every})
    for fate, (what, healthy_if, fix) in _FATES.items():
        own = [each for each in every if each.fate == fate]
        # `no-gradient` tells of a gradient that is always zeroed, and ranks may share theirs in groups of their own.
        if (
            not own
            or (fate == "zeroed" and len(own) == len(every))
            or (fate == "other" and job.updates[0].world_size > 1)
        ):
            continue
        summary = f"{what}: in {len({each.update for each in own})} of {counted(updates, 'update')}."
        if healthy_if is None or _is_habit(fate, own, every):
            evidence = f"The first is update {own[0].update}, of {counted(own[0].seen.passes, 'pass', 'passes')}."
            yield proven(RULE, GRADIENT_SITE, fate, summary, fix, evidence)
            return
        if fate == "cleared" and len({each.update for each in own}) == 1 < updates:
            yield note(RULE.id, f"The first backward passes of update {own[0].update} were thrown away.", "loss")
        else:
            yield suspected(RULE, GRADIENT_SITE, fate, summary, healthy_if, fix)
    if early := next((clip for each in every for clip in _before_unscaling(each.seen.clips)), None):
        summary = (
            f"The gradient is clipped with the loss's scale in it, and is then divided by {1 / early.later:.0f}. "
            f"So its norm is held at {early.limit * early.later:.2g}, and not at {early.limit:g}."
        )
        yield proven(RULE, GRADIENT_SITE, "scaled", summary, "Call the scaler's unscale_() before the clip.")


RULE = Rule(
    id="accumulation",
    needs="training",
    title="The optimizer is not given the sum of the backward passes, times one positive factor.",
    evidence="64 elements of up to 12 weights' gradients are read around each backward pass and at the step. It is a "
    "fault when the gradient is cleared between the passes of every update, is clipped between them, is never cleared, "
    "has its sign turned, or is clipped before it is unscaled. Any other change gets a warning. The factor itself has "
    "no yardstick in one run: reports give the norm before clipping, and `gradient` names the factor between two runs. "
    "Gradients that an engine takes away within the backward pass, as ZeRO does, are not followed.",
    healthy="Clipping by norm or by value, unscaling, averaging, adding up over ranks by hand, and accumulating in "
    "another buffer pass, each also by parameter group. So do a step that is skipped, and clearing a gradient whose "
    "samples are then trained again.",
    fix="For each update: run all backward passes, unscale, clip, `step()`, and then `zero_grad()`.",
    checks=(for_each_job(_check),),
    rank=25,
)
