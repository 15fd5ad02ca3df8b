"""Turn unequal tensors into findings: one for each independent cause, the most important first."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paritycheck.dump.sites import (
    DRAWN,
    NEXT,
)
from paritycheck.explain.leads import MAX_EXAMINED, Lead, importance, merge
from paritycheck.explain.rows import examine_row
from paritycheck.explain.steps import examine_steps
from paritycheck.measure.case import Case, load_both
from paritycheck.measure.modules.views import View
from paritycheck.pairing.sites.groups import Group
from paritycheck.pairing.steps import StepPair
from paritycheck.result.entry import BEFORE_THE_DIT, Entry
from paritycheck.run.rows import Pair
from paritycheck.run.updates import update_times


def diagnose(case: Case, stated: Sequence[Entry]) -> list[Entry]:
    """The checks' entries with the causes of the unequal tensors, in the order in which they are reported."""
    if root := next((entry for entry in stated if entry.explains_rest and entry.finding), None):
        unequal = sum(site.compared - site.bit_exact for site in case.judgement.sites)
        rest = (replace(e, finding=None) if e.scope == "rows" else e for e in stated if e is not root)
        return [replace(root, finding=root.finding and replace(root.finding, downstream=unequal)), *rest]
    of_rows = [Lead(e.finding, e.position, e) for e in stated if e.scope == "rows" and e.finding]
    others = [entry for entry in stated if not (entry.scope == "rows" and entry.finding)]
    early = [entry for entry in others if entry.position == BEFORE_THE_DIT]
    return [*early, *_in_order(case, of_rows), *(entry for entry in others if entry.position != BEFORE_THE_DIT)]


def _in_order(case: Case, of_rows: Sequence[Lead]) -> list[Entry]:
    groups, step_pairs = case.judgement.matching.groups, case.judgement.judged_steps
    unequal = [group for group in groups if not group.equal.all()]
    horizon = math.inf if case.is_training else _first_update_after(case, unequal, step_pairs)
    found = [*merge([*_leads(case, unequal, step_pairs), *of_rows])]
    if all(_time(group) < horizon for group in unequal):
        return found
    # Between two runs, an update takes a difference into the weights, so what came before it is told first.
    early = [step for step in step_pairs if step.left.event.record.time < horizon]
    first = [*merge([*_leads(case, [group for group in unequal if _time(group) < horizon], early), *of_rows])]
    told = {(entry.rule, entry.finding.site) for entry in first if entry.finding}
    return [*first, *(e for e in found if e.scope == "tensors" and e.finding and (e.rule, e.finding.site) not in told)]


def _leads(case: Case, unequal: Sequence[Group], step_pairs: Sequence[StepPair]) -> list[Lead]:
    partners, other_outputs = case.judgement.matching.pairing.partners, set(case.other_outputs)
    tainted = {pair.left: pair.step for group in unequal if group in other_outputs for pair in group.pairs}
    partings = [*tainted.values(), *(step.step for step in step_pairs if step.unequal)]
    parted = math.inf if case.is_training else min(partings, default=math.inf)
    if parted < math.inf:
        step_pairs = [step for step in step_pairs if step.step <= parted and not _only_scores(step)]
    leads = _row_leads(case, unequal, parted)
    return [*leads, *examine_steps(case, step_pairs, tainted, bool(partners.missing_branches))]


def _time(group: Group) -> int:
    return min(pair.left.record.time for pair in group.pairs)


def _first_update_after(case: Case, unequal: Sequence[Group], step_pairs: Sequence[StepPair]) -> float:
    """On the left run's clock, the first update after the first difference."""
    first = min([*map(_time, unequal), *(s.left.event.record.time for s in step_pairs if s.unequal)], default=math.inf)
    models = {(row.event.folder, row.record.instance) for row in case.rows[0]}
    return min((time for model in models for time in update_times(*model) if time > first), default=math.inf)


def _only_scores(step: StepPair) -> bool:
    """A trainer's step, which inherits its next latent from a sampler."""
    return NEXT in step.unequal and not step.left.event.record.drew and step.left.site(DRAWN) is None


def _row_leads(case: Case, groups: Sequence[Group], parted: float) -> list[Lead]:
    by_first_site: dict[str, list[Lead]] = {}
    leads: list[Lead] = []
    for number, group in enumerate(sorted(groups, key=lambda group: min(pair.step for pair in group.pairs))):
        first_site = group.plan.sites[int(np.argmin(group.equal))]
        if not group.equal[0] and min(pair.step for pair in group.pairs) > parted:
            # Once two samplers have parted, their latents differ anyway. Their timesteps do not.
            has_other_time = any(map(group.pairs[0].left.view.is_timestep, np.array(group.plan.sites)[~group.equal]))
            found = examine_row(case, View(group, group.pairs[0])) if has_other_time and number < MAX_EXAMINED else []
            own = [lead for lead in found if group.pairs[0].left.view.is_timestep(lead.finding.site)]
            leads += own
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
