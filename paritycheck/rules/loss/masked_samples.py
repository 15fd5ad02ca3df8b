"""masked-samples: samples whose step or ratio is wrong, and to which the loss gave no gradient."""

from collections.abc import Iterator

from paritycheck.dump.sites import MEAN
from paritycheck.measure.case import Case
from paritycheck.result import Finding
from paritycheck.result.entry import Entry, warning
from paritycheck.rules.rule import Rule
from paritycheck.words import counted


def may_be_padding(site: str, what: str) -> Entry:
    summary = f"{what} The loss gave none of those a gradient, so they may be padding, or faulty samples that it clips."
    fix = "If they are real samples, check their latents and their old log-probs."
    return warning(Finding(cause=RULE.id, site=site, confidence="likely", summary=summary, fix=fix))


def _check(case: Case) -> Iterator[Entry]:
    askew = [sample for sample in case.training.samples if sample.is_askew]
    if askew and not case.training.askew:
        yield may_be_padding(MEAN, f"The trainer's step is not the rollout's in {counted(len(askew), 'sample')}.")


RULE = Rule(
    id="masked-samples",
    effect="warning",
    needs="rollout",
    title="Some samples have a wrong step or ratio, and the loss gave them no gradient.",
    evidence="Other samples of the run did get a gradient. The dumps cannot tell a mask from clipping.",
    healthy="Padding may hold anything, and is masked out of the loss.",
    fix="If they are real samples, check their latents and their old log-probs.",
    checks=(_check,),
)
