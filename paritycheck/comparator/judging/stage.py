"""Judge the rows and steps, and give the reasons for a mismatch or a doubt."""

from collections.abc import Sequence
from dataclasses import dataclass

from paritycheck.comparator.judging.steps import judge_steps
from paritycheck.comparator.judging.tally import tally_groups
from paritycheck.comparator.matching.assembly import Assembled
from paritycheck.comparator.matching.groups import Group, Matching
from paritycheck.comparator.pairing.partners import Partners
from paritycheck.comparator.pairing.steps import StepPair, pair_steps
from paritycheck.comparator.sharding.ranks import Sharded
from paritycheck.dump.sites import OUTPUT
from paritycheck.progress import Progress
from paritycheck.result import Site


@dataclass(frozen=True)
class Judgement:
    matching: Matching
    step_pairs: list[StepPair]
    sites: tuple[Site, ...]
    failures: tuple[str, ...]
    doubts: tuple[str, ...]


def judge(matching: Matching, progress: Progress) -> Judgement:
    pairing = matching.pairing
    doubts = [*pairing.gaps]
    if matching.unsettled:
        doubts.append(
            f"{len(matching.unsettled)} train rows differ, and the clocks leave in doubt whether an optimizer step "
            "came between them and their rollout. Synchronise the hosts' clocks, "
            "and dump the rollout before its trainer"
        )
    if not matching.pairs:
        return Judgement(matching, [], (), (), (*doubts, _why_nothing_was_judged(pairing.partners, pairing.training)))
    tally = tally_groups(matching.groups, progress)
    step_pairs = pair_steps(*pairing.steps, matching.pairs)
    judge_steps(step_pairs, tally)
    sites = tally.sites()
    # A partner or a branch may be in the part of the run that the dump lacks.
    excused = doubts and not any(site.bit_exact < site.compared for site in sites)
    failures = () if excused else _failures(matching)
    return Judgement(matching, step_pairs, sites, failures, (*doubts, *_output_doubts(matching.groups)))


def _why_nothing_was_judged(partners: Partners, training: bool) -> str:
    if not training:
        return "No row of one run has a partner in the other. They are unrelated, or start from other seeds"
    if partners.off_policy or partners.in_doubt:
        return "No paired train row is known to be on-policy: an optimizer step lies between each and its rollout"
    if any(match.candidates for _, match in partners.unpaired):
        return (
            "No row paired: the train rows have the rollout's latents, "
            "but the cond of none of its rows. Replay its cond"
        )
    if partners.unpaired:
        return (
            f"None of the {len(partners.unpaired)} train rows has a rollout row's latent. "
            "Either the dumps are unrelated, or the "
            "trainer noises its latents afresh, as NFT does. "
            "Then no row can have a partner: compare two runs of the trainer"
        )
    if partners.left_out:
        return "A row filter or the byte budget left out every train row's partner. Raise them, equally on both sides"
    return "No train row is the policy's: no model was called with grad, or held by an optimizer, with its adapter on"


def _failures(matching: Matching) -> tuple[str, ...]:
    sides, partners = matching.pairing.sides, matching.pairing.partners
    counts = len(partners.unpaired), len(partners.unpaired_right)
    reasons = [f"{count} {side} rows have no partner" for side, count in zip(sides, counts, strict=True) if count]
    if partners.missing_branches:
        reasons.append(f"{len(partners.missing_branches)} judged rows lack a CFG branch that the rollout ran")
    events = [row.event for pair in matching.pairs for row in (pair.left, pair.right)]
    events += matching.pairing.events
    if sites := [site for event in events if isinstance(event, Assembled | Sharded) for site in event.disagreeing]:
        reasons.append(f"Ranks that should hold the same tensor disagree, first at {sites[0]}")
    return tuple(reasons)


def _output_doubts(groups: Sequence[Group]) -> tuple[str, ...]:
    unseen = sum(len(group.pairs) for group in groups if OUTPUT not in group.plan.sites)
    return (f"The DiT's output could not be compared in {unseen} rows",) if unseen else ()
