"""Find where each pair of rows is equal, and group the pairs that are alike."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from paritycheck.pairing.sites.assembly import Assembled, unshard
from paritycheck.pairing.sites.meeting import Meeting, Met
from paritycheck.pairing.sites.plan import Plan, make_plan
from paritycheck.pairing.stage import Pairing
from paritycheck.progress import Progress, no_progress
from paritycheck.run.rows import Pair


@dataclass(eq=False)
class Group:
    """Pairs with one plan, the same weights and the same sites unequal: one of them speaks for all."""

    plan: Plan
    equal: np.ndarray
    pairs: list[Pair] = field(default_factory=list)


def group_pairs(
    pairs: Sequence[Pair],
    progress: Progress,
    inputs_only: bool = False,
    skipped: Collection[str] = (),
    met: Met | None = None,
) -> list[Group]:
    """`met` gains the inputs that differ and do no harm, and speaks for the pairs of which only inputs are compared."""
    by_layouts: dict[tuple, list[Pair]] = defaultdict(list)
    for pair in pairs:
        by_layouts[pair.left.event.table, pair.right.event.table].append(pair)
    groups: dict[tuple, Group] = {}
    done = 0
    for alike in by_layouts.values():
        plan = make_plan(alike, inputs_only, skipped)
        meeting = Meeting(plan, alike, {} if met is None else met)
        for pair in alike:
            if b"\0" in (equal := plan.equal(pair)).tobytes():
                equal = meeting.settle(pair, equal)
            for row in pair:
                if isinstance(row.event, Assembled) and row.event.disagreeing:
                    equal &= ~np.isin(plan.sites, row.event.disagreeing)
            key = plan, equal.tobytes(), pair.left.record.weights, pair.right.record.weights
            if key not in groups:
                groups[key] = Group(plan, equal)
            groups[key].pairs.append(pair)
            done += 1
            progress("comparing", done, len(pairs))
    return list(groups.values())


@dataclass(frozen=True)
class Matching:
    pairing: Pairing
    # The pairs that count, with their shards put together.
    pairs: list[Pair]
    # Of those pairs, of the replicas that differ from their partners, and of off-policy pairs whose inputs differ.
    groups: list[Group]
    # Pairs that differ, and that may be off-policy.
    unsettled: list[Pair]
    # The inputs that differ, while the modules that take them are bit-exact.
    met: tuple[str, ...] = ()


def match_sites(pairing: Pairing, progress: Progress) -> Matching:
    pairs = [*map(unshard, pairing.partners.pairs)]
    unsettled: list[Pair] = []
    # A row whose order is in doubt cannot change the verdict if it is bit-exact, so it is judged after all.
    for group in group_pairs([*map(unshard, pairing.partners.in_doubt)], no_progress):
        (pairs if group.equal.all() else unsettled).extend(group.pairs)
    met: Met = {}
    groups = group_pairs([*pairs, *map(unshard, pairing.partners.replicas)], progress, met=met)
    off_policy = group_pairs([*map(unshard, pairing.partners.off_policy)], no_progress, inputs_only=True, met=met)
    groups += [group for group in off_policy if not group.equal.all()]
    if noised := pairing.partners.noised:
        groups += group_pairs([*map(unshard, noised.pairs)], progress, inputs_only=True, skipped=noised.moving, met=met)
    return Matching(pairing, pairs, groups, unsettled, tuple(met))
