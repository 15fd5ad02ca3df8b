"""Give every site of each side its disposition."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from paritycheck.dump.sites import DRAWN, SIGMA, SIGMA_NEXT, SIGMAS, is_step
from paritycheck.measure.ledger.counts import entries
from paritycheck.measure.ledger.steps import CONSULTED
from paritycheck.pairing.sites.assembly import Assembled
from paritycheck.pairing.sites.groups import Matching
from paritycheck.pairing.sites.plan import site_name
from paritycheck.pairing.steps import StepPair
from paritycheck.result import Coverage, LedgerEntry
from paritycheck.run.dispositions import Disposition


def coverage(matching: Matching, step_pairs: Sequence[StepPair]) -> Coverage:
    plans = {group.plan: group.pairs[0] for group in matching.groups}
    events = [row.event for pair in plans.values() for row in pair]
    sharded = dict.fromkeys(site for event in events if isinstance(event, Assembled) for site in event.unjoined)
    one_sided: tuple[list[str], list[str]] = ([], [])
    for side, sites in enumerate(one_sided):
        sites += [site for plan in plans for site in plan.one_sided[side] if site not in sharded]
    for pair in {
        (*(part.event.table for part in p.left.parts), None, p.right.event.table): p for p in step_pairs
    }.values():
        # Only an engine has the latent that it drew, and the sigmas come in several forms.
        others = (DRAWN, *((SIGMA, SIGMA_NEXT, SIGMAS) if SIGMAS in pair.compared else ()))
        for sites, own, other in zip(one_sided, (pair.left, pair.right), (pair.right, pair.left), strict=True):
            sites += [site for site in own.sites if other.site(site) is None and site not in others]
    return Coverage(
        one_sided=(tuple(dict.fromkeys(one_sided[0])), tuple(dict.fromkeys(one_sided[1]))),
        incomparable=tuple(dict.fromkeys(site for plan in plans for site in plan.incomparable)),
        sharded=tuple(sharded),
        step_observed=None if matching.pairing.partners.noised else any(pair.compared for pair in step_pairs),
    )


def site_entries(matching: Matching, compared: Collection[str], covered: Coverage) -> Iterator[LedgerEntry]:
    pairing = matching.pairing
    for place, side in enumerate(pairing.sides):
        rename = matching.groups[0].plan.renames[place] if matching.groups else str
        slots = (slot for table in {event.table for event in pairing.events[place]} for slot in table.layout.slots)
        known = dict.fromkeys(CONSULTED if covered.step_observed else (), Disposition.CONSULTED)
        known |= dict.fromkeys(covered.incomparable, Disposition.INCOMPARABLE)
        known |= dict.fromkeys(covered.sharded, Disposition.SHARDED)
        known |= dict.fromkeys(covered.one_sided[place], Disposition.ONE_SIDED)
        known |= dict.fromkeys(compared, Disposition.JUDGED)
        counts = Counter(
            known.get(site, Disposition.UNOBSERVED if is_step(site) else Disposition.ROW_NOT_JUDGED)
            for site in {site_name(slot, rename) for slot in slots if slot.role in ("input", "output", "step")}
        )
        yield from entries(side, "site", counts)
