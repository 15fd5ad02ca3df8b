"""The counts and figures that a result reports."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from paritycheck.dump.sites import is_input
from paritycheck.measure.case import Case
from paritycheck.measure.endings import where_it_stopped
from paritycheck.measure.judgement import Judgement
from paritycheck.measure.nft.run import nft_of
from paritycheck.measure.origins import origins
from paritycheck.measure.tally import totals
from paritycheck.numerics.distances import heat_map
from paritycheck.pairing.sites.groups import Group
from paritycheck.pairing.steps import StepPair
from paritycheck.result import EntryDtype, Facts, HeatMap, Rows, Site
from paritycheck.run.dispositions import Disposition


def facts_of(case: Case) -> Facts:
    judgement = case.judgement
    matching, sites = judgement.matching, judgement.sites
    pairing = matching.pairing
    facts = Facts(
        sides=pairing.sides,
        paths=tuple(str(dump.path) for dump in pairing.run.dumps),
        origins=origins(pairing),
        rows=_rows(judgement),
        loss=case.training.figures,
        nft=nft.figures if (nft := nft_of(case)) else None,
        ledger=judgement.ledger.entries,
        stopped=where_it_stopped(pairing),
    )
    if not matching.groups:
        return facts
    return replace(
        facts,
        tensors=totals(sites),
        first_divergence=_first_divergence(sites, pairing.training),
        entry_dtypes=_entry_dtypes(matching.groups),
        sites=sites,
        log_prob=case.log_prob,
        heat_map=_heat_map(sites, matching.groups, judgement.step_pairs),
        coverage=judgement.coverage,
    )


def _rows(judgement: Judgement) -> Rows:
    pairing, count = judgement.matching.pairing, partial(judgement.ledger.count, "row")
    train = pairing.sides[0] if pairing.training else None
    not_judged = {
        "reference": count(Disposition.REFERENCE, Disposition.SWAPPED, side=train),
        "off_policy": count(Disposition.OFF_POLICY),
        "in_doubt": count(Disposition.ORDER_IN_DOUBT, Disposition.BUDGET_IN_DOUBT, Disposition.SAMPLE_IN_DOUBT),
        "left_out": count(Disposition.LEFT_OUT, Disposition.NO_ROLLOUT),
        "stray": count(Disposition.STRAY, Disposition.STRAY_IN_DOUBT),
        "ignored": count(Disposition.IGNORED, side=train),
    }
    return Rows(
        paired=len(judgement.matching.pairs) + count(Disposition.NOISED, Disposition.OLD_POLICY),
        unpaired_train=count(Disposition.UNPAIRED, Disposition.PARTNER_IN_DOUBT),
        not_judged=sum(not_judged.values()),
        ambiguous=sum(bool(match.candidates) for _, match in pairing.partners.unpaired),
        rollout=len(pairing.rows[1]),
        warm_up=count(Disposition.WARM_UP),
        **not_judged,
    )


def _first_divergence(sites: Sequence[Site], training: bool) -> str | None:
    """A trainer replays each step afresh. Two samplers carry a difference forward, so the earliest step counts."""
    unequal = [site for site in sites if site.bit_exact < site.compared]
    if not training:
        unequal.sort(key=lambda site: min(step for step, compared, exact in site.steps if exact < compared))
    return unequal[0].site if unequal else None


def _entry_dtypes(groups: Sequence[Group]) -> tuple[EntryDtype, ...]:
    entries: dict[EntryDtype, tuple[bool, bool]] = {}
    for plan, pair in {group.plan: group.pairs[0] for group in groups}.items():
        for index, site in enumerate(plan.sites):
            if is_input(site):
                left, right = plan.given(pair, index)
                place = site not in pair.left.view.latents[:1], site not in pair.left.view.timesteps[:1]
                entries[EntryDtype(site=site, dtypes=(left.dtype, right.dtype))] = place
    # The latent, the timestep and then the cond, whatever order the DiT takes them in.
    return tuple(sorted(entries, key=entries.__getitem__))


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
