"""recompute: a checkpoint computes something else in the backward pass than it did in the forward."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.measure.limits import rounding_level
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import GRADIENT_SITE, for_each_job, proven
from paritycheck.run.jobs import Job
from paritycheck.words import counted

# Kernels that add in no fixed order differ from run to run, and a block has many of them in a row.
_ROUNDINGS = 4


def _check(case: Case, job: Job) -> Iterator[Entry]:
    seen = [backward.recomputed for backward in job.backwards if backward.recomputed]
    wrong = [each for each in seen if each.distance > _ROUNDINGS * rounding_level(each.dtype, *case.training.dtypes)]
    if wrong:
        summary = (
            f"Checkpointed blocks recompute other activations than their forward had, in {len(wrong)} of "
            f"{counted(len(seen), 'backward pass', 'backward passes')}. The gradient is not that of the loss."
        )
        fix = (
            "Leave the model as the forward had it until backward() returns: its adapter, its weights, its scale and "
            "train() or eval(). With dropout, keep preserve_rng_state on."
        )
        evidence = f"An activation differs by up to {max(each.distance for each in wrong):.2g} of its size."
        yield proven(RULE, GRADIENT_SITE, "activations", summary, fix, evidence)


RULE = Rule(
    id="recompute",
    needs="training",
    title="A checkpoint recomputes other activations than its forward had.",
    evidence="torch compares only their shapes and dtypes. Capture compares 64 elements of some activations, or of "
    "the outputs of a reentrant checkpoint, in the first four checkpoints of an update, and then in one in thirteen. "
    "Only those of `torch.utils.checkpoint` are seen, and none under `torch.compile` or with `determinism_check` off.",
    healthy="Differences that rounding explains pass. So does switching adapters, if it is undone before `backward()`.",
    fix="Restore the adapter, the weights and the mode before `backward()`, or run the other pass first.",
    checks=(for_each_job(_check),),
    rank=40,
)
