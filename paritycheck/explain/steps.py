"""Find the causes of what differs in the step."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from paritycheck.dump.sites import GUIDED, MEAN, NEXT, SAMPLE, SIGMAS, STD
from paritycheck.explain.causes import explain
from paritycheck.explain.leads import MAX_EXAMINED, Lead
from paritycheck.measure.case import Case
from paritycheck.measure.modules.symptoms import (
    UnequalStep,
)
from paritycheck.pairing.steps import StepPair
from paritycheck.result.entry import AFTER_THE_DIT
from paritycheck.run.rows import DumpRow


def examine_steps(
    case: Case, step_pairs: Sequence[StepPair], tainted: Collection[DumpRow], branch_missing: bool
) -> Iterator[Lead]:
    kinds: dict[tuple, list[StepPair]] = defaultdict(list)
    for step in step_pairs:
        if step.unequal:
            outputs_equal = not branch_missing and not any(pair.left in tainted for pair in step.pairs)
            kinds[outputs_equal, tuple(step.unequal), step.step].append(step)
    for (outputs_equal, unequal, _), steps in list(kinds.items())[:MAX_EXAMINED]:
        symptoms = (UnequalStep(steps[0], site, outputs_equal) for site in _roots(steps[0], outputs_equal))
        findings = [finding for symptom in symptoms if (finding := explain(case, symptom))]
        for number, finding in enumerate(findings):
            downstream = (len(unequal) - len(findings)) * len(steps) if outputs_equal and not number else 0
            yield Lead(replace(finding, downstream=downstream), AFTER_THE_DIT + unequal.index(finding.site))


def _roots(step: StepPair, outputs_equal: bool) -> Iterator[str]:
    """The unequal sites that do not merely follow from an earlier one."""
    unequal, drew = step.unequal, step.left.event.record.drew
    if SAMPLE in unequal and (outputs_equal or not drew):
        yield SAMPLE
    if GUIDED in unequal:
        yield GUIDED
    if SIGMAS in unequal or STD in unequal:
        yield SIGMAS if SIGMAS in unequal else STD
    if outputs_equal and unequal[0] == MEAN:
        yield MEAN
    if NEXT in unequal and (not drew or (outputs_equal and unequal[0] == NEXT)):
        yield NEXT
    if outputs_equal and unequal[0] not in (SAMPLE, GUIDED, SIGMAS, STD, MEAN, NEXT):
        yield unequal[0]
