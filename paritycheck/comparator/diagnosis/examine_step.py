"""Find the causes of what differs in the step."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from paritycheck.comparator.causes import cfg, latent_rounding, schedule
from paritycheck.comparator.diagnosis.leads import AFTER_THE_DIT, MAX_EXAMINED, Lead
from paritycheck.comparator.evidence.case import Case
from paritycheck.comparator.judging.steps import GUIDED, MEAN, NEXT, SAMPLE, SIGMAS, STD, StepPair
from paritycheck.comparator.pairing.rows import Row
from paritycheck.result import Finding


def examine_steps(
    case: Case, step_pairs: Sequence[StepPair], tainted: Collection[Row], branch_missing: bool
) -> Iterator[Lead]:
    kinds: dict[tuple, list[StepPair]] = defaultdict(list)
    for step in step_pairs:
        if step.unequal:
            outputs_equal = not branch_missing and not any(pair.left in tainted for pair in step.pairs)
            kinds[outputs_equal, tuple(step.unequal), step.step].append(step)
    for (outputs_equal, unequal, _), steps in list(kinds.items())[:MAX_EXAMINED]:
        findings = [finding for finding in _explain_step(case, steps[0], outputs_equal) if finding is not None]
        for number, finding in enumerate(findings):
            downstream = (len(unequal) - len(findings)) * len(steps) if outputs_equal and not number else 0
            yield Lead(replace(finding, downstream=downstream), AFTER_THE_DIT + unequal.index(finding.site))


def _explain_step(case: Case, step: StepPair, outputs_equal: bool) -> Iterator[Finding | None]:
    unequal = step.unequal
    drew = step.left.event.record.drew
    if SAMPLE in unequal and (outputs_equal or not drew):
        yield latent_rounding.explain(case, step, SAMPLE)
    if GUIDED in unequal:
        yield cfg.explain(case, step, outputs_equal)
    if SIGMAS in unequal:
        yield schedule.explain_sigmas(case, step)
    elif STD in unequal:
        yield schedule.explain_std(case, step)
    if outputs_equal and unequal[0] == MEAN:
        yield schedule.explain_mean(case, step)
    if NEXT in unequal and (not drew or (outputs_equal and unequal[0] == NEXT)):
        yield latent_rounding.explain(case, step, NEXT)
    if outputs_equal and unequal[0] not in (SAMPLE, GUIDED, SIGMAS, STD, MEAN, NEXT):
        summary = "This tapped tensor differs, and all that was recorded before it is equal."
        yield Finding(
            cause="unknown",
            site=unequal[0],
            confidence="likely",
            summary=summary,
            fix="Tap the tensors that it is made from.",
        )
