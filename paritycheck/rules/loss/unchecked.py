"""unchecked: the tests of the loss and the updates that do not apply to a run."""

from collections import Counter
from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry, note
from paritycheck.rules.rule import Rule
from paritycheck.words import counted


def _check(case: Case) -> Iterator[Entry]:
    return (note(RULE.id, remark, "loss") for remark in _remarks(case))


def _remarks(case: Case) -> Iterator[str]:
    training = case.training
    if training.figures is None:
        return
    if not training.jobs:
        yield "The loss and the updates were not recorded: the capture had --no-loss, or the trainer took no step."
        return
    losses = sum(len(job.backwards) for job in training.jobs)
    if not case.is_training and len({job.side for job in training.jobs}) == 1:
        yield "Only one of the runs has its gradients, so they were not compared."
    elif case.is_training and case.judgement.matching.pairs and not losses:
        yield "The trainer's ratio was not found: no backward pass reached a recorded call."
    for why, count in training.missed.items():
        yield f"The trainer's ratio was not found in {count} of {losses} losses: {why}."
    yield from _skipped_tests(case)
    if not any(job.updates for job in training.jobs):
        yield "Gradients and updates were not checked: no step of a torch optimizer was recorded."


def _skipped_tests(case: Case) -> Iterator[str]:
    has_steps = bool(case.judgement.matching.pairing.steps[1])
    skipped = Counter[tuple[str, str]]()
    for sample in case.training.samples:
        if sample.tolerance is None:
            scaled = "the loss scales or shifts the difference of the log-probs"
            skipped["ratio", scaled if not sample.ratio.plain else "the dumps cannot predict it closely enough"] += 1
        if sample.sine is None and sample.new is None:
            if not has_steps:
                why = "the rollout's step was not observed; give it to --tap"
            elif not sample.residuals:
                why = "no Gaussian log-prob was found below the ratio"
            else:
                why = "the rollout's noise is not known in the same shape, or is no larger than rounding"
            skipped["step's direction", why] += 1
    for (test, why), count in skipped.items():
        yield (f"The test of the {test} does not apply to {counted(count, 'sample')}: {why}.")


RULE = Rule(
    id="unchecked",
    effect="note",
    title="A test of the loss or the updates does not apply to this run.",
    evidence="The ratio and the step's direction are not found in a loss with no exp(new - old), or in one that "
    "runs under `torch.compile`, checkpointing or saved-tensor hooks. A compiled or checkpointed model is "
    "no obstacle. A loss that scales the difference, as GRPO-Guard does, skips the ratio's test. The "
    "direction needs the rollout's step with its mean. Gradients and updates are not seen with a compiled "
    "optimizer or an update written by hand.",
    checks=(_check,),
    rank=100,
)
