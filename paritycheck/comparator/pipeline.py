"""Compare our own dumps: plan what is judged, judge it, and say what the outcome covers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from paritycheck.comparator import remarks
from paritycheck.comparator.diagnosis.diagnose import diagnose
from paritycheck.comparator.evidence import log_probs
from paritycheck.comparator.evidence.case import Case
from paritycheck.comparator.judging.steps import StepPair, judge_steps, pair_steps
from paritycheck.comparator.judging.tally import Group, group_pairs, tally_groups, totals
from paritycheck.comparator.matching.assembly import unshard
from paritycheck.comparator.pairing.partners import Judgement, Run, judge_repeat, judge_training
from paritycheck.comparator.pairing.rows import Pair
from paritycheck.comparator.pairing.samples import tie_steps
from paritycheck.comparator.pairing.sides import Sides
from paritycheck.comparator.sharding.ranks import merge_engine_ranks, merge_trainer_ranks, missing_ranks
from paritycheck.dump.reader import Dump, Event
from paritycheck.errors import InputError
from paritycheck.numerics.distances import heat_map
from paritycheck.progress import Progress, no_progress
from paritycheck.result import EntryDtype, HeatMap, Result, Rows, Site


@dataclass(frozen=True)
class _Task:
    sides: tuple[str, str]
    # Events to compare, left with right. Two paired runs give two such pairs: the rollouts, and the trainers.
    events: list[tuple[list[Event], list[Event]]]


def compare_dumps(split: Sequence[Sides], clip_range: float, progress: Progress) -> Result:
    dumps = [sides.dump for sides in split]
    paths = [dump.path for dump in dumps]
    if len(paths) == 2 and paths[0].resolve() == paths[1].resolve():
        raise InputError(f"{paths[0]} was given twice, and a dump always equals itself. Give it once, or give another.")
    task = _plan(dumps, split)
    training = task.sides[0] == "train"
    doubts = [gap for dump in dumps for gap in (*dump.gaps, *missing_ranks(dump))]
    judgement, runs = Judgement(), []
    for events in task.events:
        (left, lost_left), (right, lost_right) = map(merge_engine_ranks, events)
        doubts += lost_left + lost_right
        runs.append((Run(merge_trainer_ranks(left, right) if training else left), Run(right)))
        judgement.extend((judge_training if training else judge_repeat)(*runs[-1], progress))
    doubts += _settle_doubts(judgement)
    result = Result(sides=task.sides, paths=tuple(map(str, paths)), notes=remarks.capture_notes(dumps, split))
    if judgement.pairs:
        result = _judge(result, judgement, runs, remarks.capture_command(dumps), clip_range, progress)
    else:
        doubts.append(remarks.why_nothing_was_judged(judgement, training))
    rows = Rows(
        paired=len(judgement.pairs),
        unpaired_train=len(judgement.unpaired) + len(judgement.unpaired_right),
        not_judged=judgement.reference + judgement.off_policy + len(judgement.in_doubt) + judgement.left_out,
        reference=judgement.reference,
        off_policy=judgement.off_policy,
        in_doubt=len(judgement.in_doubt),
        left_out=judgement.left_out,
        ambiguous=sum(bool(match.candidates) for _, match in judgement.unpaired),
        rollout=sum(len(right.rows) for _, right in runs),
        warm_up=sum(sides.warm_up_rows for sides in split),
    )
    if doubts and not any(site.bit_exact < site.compared for site in result.sites):
        # A partner or a branch may be in the part of the run that the dump lacks.
        result = replace(result, failures=(), findings=())
    return replace(result, rows=rows, doubts=(*doubts, *result.doubts))


def _plan(dumps: Sequence[Dump], split: Sequence[Sides]) -> _Task:
    for dump, sides in zip(dumps, split, strict=True):
        if not sides.present:
            raise InputError(remarks.why_empty(dump, sides))
    first, last = split[0], split[-1]
    if len(split) == 2 and first.present == last.present:
        return _Task(("left", "right"), [(first.events[side], last.events[side]) for side in sorted(first.present)])
    if len(split) == 1 and len(first.present) == 1:
        (side,) = first.present
        other = "train" if side == "rollout" else "rollout"
        gaps = "".join(f" {gap}." for gap in dumps[0].gaps)
        raise InputError(
            f"{dumps[0].path}: holds the {side} side alone. Give the {other} side's dump as a second path.{gaps}"
        )
    # A dump of one side is compared with the other side of the dump beside it.
    train = next((sides for sides in split if sides.present == {"train"}), None)
    rollout = next((sides for sides in split if sides.present == {"rollout"}), None)
    train = train or next(sides for sides in split if "train" in sides.present)
    rollout = rollout or next(sides for sides in split if "rollout" in sides.present)
    return _Task(("train", "rollout"), [(train.events["train"], rollout.events["rollout"])])


def _settle_doubts(judgement: Judgement) -> list[str]:
    """A row whose order is in doubt cannot change the verdict if it is bit-exact, so it is judged after all."""
    unsettled: list[Pair] = []
    for group in group_pairs([unshard(pair) for pair in judgement.in_doubt], no_progress):
        (judgement.pairs if group.equal.all() else unsettled).extend(group.pairs)
    judgement.in_doubt = unsettled
    doubt = (
        f"{len(unsettled)} train rows differ, and the clocks leave in doubt whether an optimizer step came between "
        "them and their rollout. Synchronise the hosts' clocks, and dump the rollout before its trainer"
    )
    return [doubt] * bool(unsettled)


def _judge(
    result: Result,
    judgement: Judgement,
    runs: list[tuple[Run, Run]],
    capture: str,
    clip_range: float,
    progress: Progress,
) -> Result:
    pairs = judgement.pairs = [unshard(pair) for pair in judgement.pairs]
    groups = group_pairs(pairs, progress)
    tally = tally_groups(groups, progress)
    ours, theirs = ([step for both in runs for step in tie_steps(both[i].events, both[i].rows_by_call)] for i in (0, 1))
    step_pairs = pair_steps(ours, theirs, pairs)
    judge_steps(step_pairs, tally)
    log_prob = log_probs.observed(step_pairs, clip_range)
    if log_prob is None and result.sides[0] == "train":
        log_prob = log_probs.derived(pairs, judgement.branches, theirs, clip_range)
    sites = tally.sites()
    left_rows, right_rows = ([row for both in runs for row in both[i].rows] for i in (0, 1))
    findings = diagnose(Case(result.sides, (left_rows, right_rows), capture), judgement, groups, step_pairs)
    first = _first_divergence(sites, training=result.sides[0] == "train")
    return replace(
        result,
        tensors=totals(sites),
        first_divergence=first or next((finding.site for finding in findings), None),
        entry_dtypes=_entry_dtypes(groups),
        sites=sites,
        findings=findings,
        log_prob=log_prob,
        heat_map=_heat_map(sites, groups, step_pairs),
        coverage=remarks.coverage(groups, step_pairs),
        failures=remarks.failures(result.sides, judgement, runs),
        doubts=remarks.output_doubts(groups),
        notes=(*result.notes, *remarks.judging_notes(result.sides, groups, theirs)),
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
            if site.startswith("input."):
                left, right = plan.tensors(pair, index)
                entries[EntryDtype(site=site, dtypes=(left.dtype, right.dtype))] = None
    # The latent, the timestep and then the cond, whatever order the DiT takes them in.
    return tuple(
        sorted(entries, key=lambda entry: (entry.site != "input.hidden_states", entry.site != "input.timestep"))
    )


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
