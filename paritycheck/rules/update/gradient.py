"""gradient: the optimizer is given a gradient that is not finite, or not the one that it should be."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import GRADIENT_SITE, for_each_job
from paritycheck.rules.update.repeats import check_repeats
from paritycheck.rules.update.replicas import check_replicas
from paritycheck.run.jobs import Job
from paritycheck.words import counted, listed


def _not_finite(case: Case, job: Job) -> Iterator[Entry]:
    for update in job.updates:
        parts = [(rank, part) for rank, own in sorted(update.ranks.items()) for part in own.values()]
        # Some optimizers look for themselves, and leave the weights as they are.
        moved = {rank for rank, part in parts if part.before != part.after}
        if names := list(dict.fromkeys(part.name for rank, part in parts if part.norm is None and rank in moved)):
            finding = Finding(
                cause="gradient",
                site=GRADIENT_SITE,
                confidence="confirmed",
                summary=f"The gradient of {counted(len(names), 'weight')} holds NaN or infinity at update "
                f"{update.number}, and the optimizer applied it: {listed(names)}.",
                fix="Look for a std of zero in the advantages or in the step, and for an overflow in fp16. "
                "Skip a step whose gradient is not finite, as GradScaler does.",
            )
            yield fault(finding, f"A gradient that is not finite reached update {update.number}")
            return


RULE = Rule(
    id="gradient",
    needs="training",
    title="A gradient is not finite, is not shared between replicas, or differs between two runs.",
    evidence="Every trained weight's gradient gets a digest, a norm and a sum as the optimizer receives it, after "
    "any clipping. Replicas are ranks of one job with the same base weights and the same shard, and their "
    "gradients must have equal bits; replicas of flat shards (hybrid FSDP1, ZeRO) are not compared. Two "
    "runs with other shards may differ by 1% in fp32 and by 10% in half precision. Runs with one layout "
    "and one order of samples get a thousandth of that, and any difference counts once it has changed a "
    "later forward pass.",
    healthy="A step that GradScaler skips, or that leaves the weights as they were, passes. So do an optimizer "
    "that shares gradients within its step, and ranks that agree again later, as in local SGD.",
    fix="Follow the finding. Look for a std of zero, for a call that bypasses DistributedDataParallel, and "
    "for a loss that is averaged twice.",
    checks=(check_repeats, for_each_job(_not_finite), for_each_job(check_replicas)),
    rank=10,
)
