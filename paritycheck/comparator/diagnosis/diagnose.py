"""Turn unequal tensors into findings: one for each independent cause, the most important first."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paritycheck.comparator.causes import cfg, input_value
from paritycheck.comparator.diagnosis.examine_row import examine_row
from paritycheck.comparator.diagnosis.examine_step import examine_steps
from paritycheck.comparator.diagnosis.leads import BEFORE_THE_DIT, MAX_EXAMINED, Lead, importance, merge
from paritycheck.comparator.evidence.case import Case, load_both
from paritycheck.comparator.evidence.views import View
from paritycheck.comparator.judging.steps import DRAWN, NEXT, StepPair
from paritycheck.comparator.judging.tally import Group
from paritycheck.comparator.pairing.partners import Judgement
from paritycheck.comparator.pairing.rows import Pair
from paritycheck.dump.sites import OUTPUT
from paritycheck.result import Finding


def diagnose(
    case: Case, judgement: Judgement, groups: Sequence[Group], step_pairs: Sequence[StepPair]
) -> tuple[Finding, ...]:
    unequal = [group for group in groups if not group.equal.all()]
    tainted = {pair.left: pair.step for group in unequal if _output_unequal(group) for pair in group.pairs}
    # Once two samplers have parted ways they never meet again, so their later latents are a symptom.
    partings = [*tainted.values(), *(step.step for step in step_pairs if step.unequal)]
    parted = math.inf if case.is_training else min(partings, default=math.inf)
    if parted < math.inf:
        step_pairs = [step for step in step_pairs if step.step <= parted and not _only_scores(step)]
    leads = _row_leads(case, unequal, parted)
    leads += examine_steps(case, step_pairs, tainted, bool(judgement.missing_branches))
    if judgement.missing_branches:
        leads.append(Lead.of(cfg.explain_missing(case, judgement.missing_branches), BEFORE_THE_DIT, True))
    if ambiguous := [(row, match) for row, match in judgement.unpaired if match.candidates]:
        leads.append(Lead.of(input_value.explain_ambiguous(case, ambiguous), BEFORE_THE_DIT, True))
    lone = [row for row, match in judgement.unpaired if not match.candidates], judgement.unpaired_right
    for side, rows in enumerate(lone):
        if rows and parted == math.inf:
            leads.append(Lead(input_value.explain_unpaired(case, side, rows), math.inf))
    return merge(leads)


def _output_unequal(group: Group) -> bool:
    unequal = np.flatnonzero(group.plan.at_boundary & ~group.equal)
    return any(group.plan.sites[index].startswith(OUTPUT) for index in unequal)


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
