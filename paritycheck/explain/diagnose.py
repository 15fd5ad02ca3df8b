"""Turn unequal tensors into findings: one for each independent cause, the most important first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from paritycheck.dump.sites import (
    DRAWN,
    NEXT,
    is_output,
)
from paritycheck.explain.causes import explain
from paritycheck.explain.leads import AFTER_THE_DIT, BEFORE_THE_DIT, MAX_EXAMINED, Lead, importance, merge
from paritycheck.explain.rows import examine_row
from paritycheck.explain.steps import examine_steps
from paritycheck.measure.case import Case, load_both
from paritycheck.measure.judgement import Judgement
from paritycheck.measure.ledger.steps import other_settings
from paritycheck.measure.modules.symptoms import (
    AmbiguousRows,
    LogProbGaps,
    MissingBranches,
    NothingPaired,
    OtherStepSettings,
    ReplicasDisagree,
    Symptom,
    UnpairedRows,
)
from paritycheck.measure.modules.views import View
from paritycheck.pairing.sites.groups import Group
from paritycheck.pairing.steps import StepPair
from paritycheck.result import Finding
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import Pair

# A step has fewer sites than this.
_AFTER_ITS_TENSORS = 1000


def diagnose(case: Case) -> tuple[Finding, ...]:
    groups, step_pairs = case.judgement.matching.groups, case.judgement.judged_steps
    unequal = [group for group in groups if not group.equal.all()]
    found = _findings(case, unequal, step_pairs)
    horizon = math.inf if case.is_training else _first_update_after(case, unequal, step_pairs)
    if all(_time(group) < horizon for group in unequal):
        return found
    # Between two runs, an update takes a difference into the weights, so what came before it is told first.
    early = [step for step in step_pairs if step.left.event.record.time < horizon]
    first = _findings(case, [group for group in unequal if _time(group) < horizon], early)
    told = {(finding.cause, finding.site) for finding in first}
    return (*first, *(finding for finding in found if (finding.cause, finding.site) not in told))


def _findings(case: Case, unequal: Sequence[Group], step_pairs: Sequence[StepPair]) -> tuple[Finding, ...]:
    partners = case.judgement.matching.pairing.partners
    tainted = {pair.left: pair.step for group in unequal if _output_unequal(group) for pair in group.pairs}
    # Once two samplers have parted ways they never meet again, so their later latents are a symptom.
    partings = [*tainted.values(), *(step.step for step in step_pairs if step.unequal)]
    parted = math.inf if case.is_training else min(partings, default=math.inf)
    if parted < math.inf:
        step_pairs = [step for step in step_pairs if step.step <= parted and not _only_scores(step)]
    leads = _row_leads(case, unequal, parted)
    leads += examine_steps(case, step_pairs, tainted, bool(partners.missing_branches))
    for symptom, position, reaches in _faults(case.judgement, parted < math.inf):
        leads += [Lead.of(finding, position, reaches)] if (finding := explain(case, symptom)) else []
    return merge(leads)


def _time(group: Group) -> int:
    return min(pair.left.record.time for pair in group.pairs)


def _first_update_after(case: Case, unequal: Sequence[Group], step_pairs: Sequence[StepPair]) -> float:
    """On the left run's clock, the first update after the first difference."""
    first = min([*map(_time, unequal), *(s.left.event.record.time for s in step_pairs if s.unequal)], default=math.inf)
    records = (event.record for folder in {row.event.folder for row in case.rows[0]} for event in folder.events)
    return min((record.time for record in records if record.kind == "update" and record.time > first), default=math.inf)


def _faults(judgement: Judgement, parted: bool) -> Iterator[tuple[Symptom, float, bool | None]]:
    """The ledger's faults, each with its place among the findings and whether it reaches the DiT's output."""
    partners, rows = judgement.matching.pairing.partners, judgement.rows
    if missing := [
        (pair, row) for pair, row in partners.missing_branches if rows[pair.left] is Disposition.MISSING_BRANCH
    ]:
        yield MissingBranches(missing), BEFORE_THE_DIT, True
    unpaired = [(row, match) for row, match in partners.unpaired if rows[row] is Disposition.UNPAIRED]
    if ambiguous := [(row, match) for row, match in unpaired if match.candidates]:
        yield AmbiguousRows(ambiguous), BEFORE_THE_DIT, True
    left = [row for row, match in unpaired if not match.candidates]
    for side, lone in enumerate((left, [row for row in partners.unpaired_right if rows[row] is Disposition.UNPAIRED])):
        if lone and not parted:
            yield UnpairedRows(side, lone), math.inf, None
    if partners.unpaired and not judgement.matching.pairs:
        yield NothingPaired([row for row, _ in partners.unpaired]), BEFORE_THE_DIT, None
    if partners.disagreeing:
        yield ReplicasDisagree(partners.disagreeing), AFTER_THE_DIT - 1, True
    if step := next(filter(other_settings, judgement.judged_steps), None):
        yield OtherStepSettings(step), AFTER_THE_DIT + _AFTER_ITS_TENSORS, None
    if judgement.unexplained:
        yield LogProbGaps(judgement.unexplained), AFTER_THE_DIT + _AFTER_ITS_TENSORS + 1, None


def _output_unequal(group: Group) -> bool:
    unequal = np.flatnonzero(group.plan.at_boundary & ~group.equal)
    return any(is_output(group.plan.sites[index]) for index in unequal)


def _only_scores(step: StepPair) -> bool:
    """A trainer's step, which inherits its next latent from a sampler."""
    return NEXT in step.unequal and not step.left.event.record.drew and step.left.site(DRAWN) is None


def _row_leads(case: Case, groups: Sequence[Group], parted: float) -> list[Lead]:
    by_first_site: dict[str, list[Lead]] = {}
    leads: list[Lead] = []
    for number, group in enumerate(sorted(groups, key=lambda group: min(pair.step for pair in group.pairs))):
        first_site = group.plan.sites[int(np.argmin(group.equal))]
        if not group.equal[0] and min(pair.step for pair in group.pairs) > parted:
            own = []
        elif number < MAX_EXAMINED or first_site not in by_first_site:
            own = sorted(examine_row(case, View(group, _representative(group))), key=importance)
            by_first_site.setdefault(first_site, own)
            leads += own
        else:
            own = by_first_site[first_site]
        if blamed := (own or leads)[:1]:
            symptoms = max(int((~group.equal).sum()) - len(own), 0) * len(group.pairs)
            blamed[0].finding = replace(blamed[0].finding, downstream=blamed[0].finding.downstream + symptoms)
    return leads


def _representative(group: Group) -> Pair:
    """The earliest pair whose values a budget has not dropped."""
    pairs = sorted(group.pairs, key=lambda pair: pair.step)
    return next((pair for pair in pairs[:64] if load_both((pair.left.latent, pair.right.latent))), pairs[0])
