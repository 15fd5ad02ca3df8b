"""What the rules on gradients and updates share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from paritycheck.measure.case import Case
from paritycheck.result.entry import Entry
from paritycheck.rules.rule import Check
from paritycheck.run.jobs import Job

GRADIENT_SITE, UPDATE_SITE = "gradient", "update"
SCALE_THE_LOSS = "If the backward pass runs in fp16, scale the loss, as GradScaler does."


def for_each_job(check: Callable[[Case, Job], Iterable[Entry]]) -> Check:
    """Between two runs, each entry then says which run it is about."""

    def checked(case: Case) -> Iterator[Entry]:
        for job in case.training.jobs:
            where = "" if case.is_training else f" (the {job.side} run)"
            for entry in check(case, job):
                finding = entry.finding and replace(entry.finding, summary=entry.finding.summary + where)
                yield replace(entry, finding=finding, text=entry.text and entry.text + where)

    return checked
