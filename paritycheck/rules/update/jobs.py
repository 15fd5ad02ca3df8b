"""What the rules on gradients and updates share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from paritycheck.measure.case import Case
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, fault, warning
from paritycheck.rules.rule import Check, Rule
from paritycheck.run.jobs import Job

LOSS_SITE, GRADIENT_SITE, UPDATE_SITE = "loss", "gradient", "update"
SCALE_THE_LOSS = "If the backward pass runs in fp16, scale the loss, as GradScaler does."


def proven(rule: Rule, site: str, kind: str, summary: str, fix: str, *evidence: str) -> Entry:
    return fault(
        Finding(
            cause=rule.id, site=site, kind=kind, confidence="confirmed", summary=summary, fix=fix, evidence=evidence
        )
    )


def suspected(rule: Rule, site: str, kind: str, summary: str, healthy_if: str, fix: str) -> Entry:
    """A warning, which names the healthy reading too."""
    summary = f"{summary} That is healthy only if {healthy_if}."
    return warning(Finding(cause=rule.id, site=site, kind=kind, confidence="likely", summary=summary, fix=fix))


def for_each_job(check: Callable[[Case, Job], Iterable[Entry]]) -> Check:
    """Between two runs, each entry then says which run it is about."""

    def checked(case: Case) -> Iterator[Entry]:
        for job in case.training.jobs:
            where = "" if case.is_training else f" (the {job.side} run)"
            for entry in check(case, job):
                finding = entry.finding and replace(entry.finding, summary=entry.finding.summary + where)
                yield replace(entry, finding=finding, text=entry.text and entry.text + where)

    return checked
