"""Put all that was found into the result tree."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paritycheck.comparator.evidence.case import Case
from paritycheck.comparator.judging.tally import totals
from paritycheck.comparator.matching.groups import Group
from paritycheck.comparator.pairing.steps import StepPair
from paritycheck.comparator.remarks import capture_notes, coverage, judging_notes
from paritycheck.dump.sites import LATENT, TIMESTEP, is_input
from paritycheck.numerics.distances import heat_map
from paritycheck.result import EntryDtype, Finding, HeatMap, Result, Rows, Site


def summarise(case: Case, findings: tuple[Finding, ...]) -> Result:
    judgement = case.judgement
    matching, sites = judgement.matching, judgement.sites
    pairing, partners = matching.pairing, matching.pairing.partners
    dumps = [sides.dump for sides in pairing.split]
    rows = Rows(
        paired=len(matching.pairs),
        unpaired_train=len(partners.unpaired) + len(partners.unpaired_right),
        not_judged=partners.reference + partners.off_policy + len(matching.unsettled) + partners.left_out,
        reference=partners.reference,
        off_policy=partners.off_policy,
        in_doubt=len(matching.unsettled),
        left_out=partners.left_out,
        ambiguous=sum(bool(match.candidates) for _, match in partners.unpaired),
        rollout=len(pairing.rows[1]),
        warm_up=sum(sides.warm_up_rows for sides in pairing.split),
    )
    paths, notes = tuple(str(dump.path) for dump in dumps), capture_notes(dumps, pairing.split)
    result = Result(sides=pairing.sides, paths=paths, rows=rows, notes=notes, doubts=judgement.doubts)
    if not matching.pairs:
        return result
    first = _first_divergence(sites, pairing.training)
    return replace(
        result,
        tensors=totals(sites),
        first_divergence=first or next((finding.site for finding in findings), None),
        entry_dtypes=_entry_dtypes(matching.groups),
        sites=sites,
        findings=findings if first or judgement.failures else (),
        log_prob=case.log_prob,
        heat_map=_heat_map(sites, matching.groups, judgement.step_pairs),
        coverage=coverage(matching.groups, judgement.step_pairs),
        failures=judgement.failures,
        notes=(*notes, *judging_notes(pairing.sides, matching.groups, pairing.steps[1])),
    )


def _first_divergence(sites: Sequence[Site], training: bool) -> str | None:
    """A trainer replays each step afresh. Two samplers carry a difference forward, so the earliest step counts."""
    unequal = [site for site in sites if site.bit_exact < site.compared]
    if not training:
        unequal.sort(key=lambda site: min(step for step, compared, exact in site.steps if exact < compared))
    return unequal[0].site if unequal else None


def _entry_dtypes(groups: Sequence[Group]) -> tuple[EntryDtype, ...]:
    entries: dict[EntryDtype, None] = {}
    for plan, pair in {group.plan: group.pairs[0] for group in groups}.items():
        for index, site in enumerate(plan.sites):
            if is_input(site):
                left, right = plan.tensors(pair, index)
                entries[EntryDtype(site=site, dtypes=(left.dtype, right.dtype))] = None
    # The latent, the timestep and then the cond, whatever order the DiT takes them in.
    return tuple(sorted(entries, key=lambda entry: (entry.site != LATENT, entry.site != TIMESTEP)))


def _heat_map(sites: Sequence[Site], groups: Sequence[Group], step_pairs: Sequence[StepPair]) -> HeatMap | None:
    """Of the first tensor that differs in value and is large enough to have a pattern."""
    for site in (s.site for s in sites if s.difference and s.difference.count and np.prod(s.shapes[0]) >= 64):
        for group in groups:
            if site in group.plan.sites and not group.equal[index := group.plan.sites.index(site)]:
                values = group.plan.values(group.pairs[0], index)
                if values is not None and values[0].shape == values[1].shape:
                    return heat_map(site, *values)
        for step in step_pairs:
            ours, theirs = step.left.site(site), step.right.site(site)
            if (
                site in step.unequal
                and ours
                and theirs
                and ours.shape == theirs.shape
                and (values := step.values(site))
            ):
                return heat_map(site, values[0].reshape(ours.shape), values[1].reshape(ours.shape))
    return None
