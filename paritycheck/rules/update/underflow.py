"""underflow: the gradient is flushed to zero in fp16."""

from collections.abc import Iterator

from paritycheck.measure.case import Case
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault
from paritycheck.rules.rule import Rule
from paritycheck.rules.update.jobs import GRADIENT_SITE, for_each_job
from paritycheck.run.jobs import Job

# Of the gradient's elements. A scaled loss flushes only the few that happen to lie near zero.
_MOST_FLUSHED = 0.1


def _check(case: Case, job: Job) -> Iterator[Entry]:
    flushed, elements = (sum(backward.underflow[at] for backward in job.backwards) for at in (0, 1))
    if flushed > _MOST_FLUSHED * elements > 0:
        summary = f"{flushed / elements:.0%} of the gradient at the DiT's output underflows to zero in fp16."
        fix = "Scale the loss, as GradScaler does, or train in bf16."
        yield fault(Finding(cause=RULE.id, site=GRADIENT_SITE, confidence="confirmed", summary=summary, fix=fix))


RULE = Rule(
    id="underflow",
    needs="training",
    title="The gradient is flushed to zero in fp16.",
    evidence="A log-prob is a mean over the latent, so its gradient is tiny. It is a fault when more than "
    f"{_MOST_FLUSHED:.0%} of the gradient at an fp16 output is zero, in rows that have any.",
    fix="Scale the loss, as GradScaler does, or train in bf16.",
    checks=(for_each_job(_check),),
    rank=20,
)
