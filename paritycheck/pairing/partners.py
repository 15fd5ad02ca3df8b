"""Give each row its partner, or the reason why it has none."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice

from paritycheck.dump.opened import Event, Folder
from paritycheck.pairing.branches import branch_groups, missing_branches
from paritycheck.pairing.index import Index, Match, latest_before
from paritycheck.pairing.left_out import LeftOut, cut_after
from paritycheck.pairing.nft.alone import trainer_alone
from paritycheck.pairing.nft.noised import Noised, pair_noised
from paritycheck.pairing.passes import other_passes
from paritycheck.pairing.replicas import disagreeing_replicas, other_replicas
from paritycheck.pairing.samples import RowsByCall, step_indices
from paritycheck.pairing.timeline import Timeline
from paritycheck.progress import Progress
from paritycheck.run.dispositions import Disposition
from paritycheck.run.rows import Class, DumpRow, Pair, rows_of, same_latent, time_of

# Among rows with the same inputs in two runs, this many are searched for the most alike.
_MOST_SEARCHED = 64


class SideRows:
    """One side's calls and steps."""

    def __init__(self, events: Sequence[Event], unused: Sequence[Folder]) -> None:
        self.events = events
        self.rows_by_call: RowsByCall = {event: rows_of([event]) for event in events if event.record.kind == "call"}
        self.rows = [row for rows in self.rows_by_call.values() for row in rows]
        self.folders = {event.folder for event in events}
        self.left_out = LeftOut(self.folders, unused)

    @cached_property
    def index(self) -> Index:
        return Index(self.rows)

    @cached_property
    def steps(self) -> dict[DumpRow, int]:
        return step_indices(self.rows)


@dataclass
class Partners:
    pairs: list[Pair] = field(default_factory=list)
    # Pairs with an update between their rows. Only what no update explains is judged.
    off_policy: list[Pair] = field(default_factory=list)
    # Pairs that may be off-policy.
    in_doubt: list[Pair] = field(default_factory=list)
    # Judged rows once more, each with a replica's row that has its partner's inputs and other tensors.
    replicas: list[Pair] = field(default_factory=list)
    # Left rows without a partner, and between two runs of one side, right rows too.
    unpaired: list[tuple[DumpRow, Match]] = field(default_factory=list)
    unpaired_right: list[DumpRow] = field(default_factory=list)
    # The other left rows, and right rows that are not simply untrained.
    set_aside: dict[DumpRow, Disposition] = field(default_factory=dict)
    # Judged pairs, each with a branch that the engine ran for its sample and the trainer did not.
    missing_branches: list[tuple[Pair, DumpRow]] = field(default_factory=list)
    # Two replicas' rows that nothing trained, with equal inputs and unequal outputs.
    disagreeing: list[tuple[DumpRow, DumpRow]] = field(default_factory=list)
    # Each sampled row's CFG branches.
    branches: dict[DumpRow, list[DumpRow]] = field(default_factory=dict)
    # In an NFT run, this stands in place of the pairs.
    noised: Noised | None = None

    def extend(self, other: "Partners") -> None:
        for name, value in vars(other).items():
            own = getattr(self, name)
            setattr(
                self, name, own | value if isinstance(own, dict) else own + value if isinstance(own, list) else value
            )


def pair_training(train: SideRows, rollout: SideRows, sampled: Collection[Event], progress: Progress) -> Partners:
    result = Partners(branches=branch_groups(rollout.events, rollout.rows_by_call))
    if result.branches:
        result.noised = pair_noised(
            train.rows, rollout.rows, rollout.index, rollout.steps, result.branches, rollout.left_out
        )
    else:
        result.noised = trainer_alone(train.rows)
    if result.noised:
        result.set_aside = result.noised.dispositions(train.rows)
        return result
    passes = other_passes(train.rows_by_call, sampled)
    pairs, contested = [], set()

    @cache
    def outside(members: Class) -> Class:
        """Beside a rollout elsewhere, a sampler in the trainer's own process is an evaluation."""
        return Class(member for member in members if member.event.folder not in train.folders) or members

    for done, row in enumerate(train.rows, 1):
        progress("pairing", done, len(train.rows))
        if row.event in passes:
            result.set_aside[row] = passes[row.event]
            continue
        match = rollout.index.match(row)
        if row.record.grad and not (match.members or match.candidates) and _why_not_paired(row, match, rollout) is None:
            match = rollout.index.match_in_part(row)
        if (reason := _why_not_paired(row, match, rollout)) or match.members is None:
            if reason is None:
                result.unpaired.append((row, match))
            else:
                result.set_aside[row] = reason
            # Such a row is reported once, and not a second time as its sample's missing branch.
            if reason is not Disposition.STRAY:
                contested |= {other.latent_digest for other in match.candidates or (match.members or [])[:1]}
            continue
        members = outside(match.members) if len(match.members) > 1 else match.members
        partner = latest_before(members, row)
        pairs.append(Pair(row, partner, members, rollout.steps[partner]))
    _settle_first_steps(result.set_aside)
    timeline = Timeline(pairs)
    for pair in pairs:
        order = timeline.order(pair)
        if order == "off-policy":
            result.set_aside[pair.left] = Disposition.OFF_POLICY
            result.off_policy.append(pair)
        else:
            (result.pairs if order == "on-policy" else result.in_doubt).append(pair)
    certain = [*result.pairs, *result.off_policy]
    result.missing_branches = missing_branches(certain, pairs, result.branches, rollout.index.classes, contested)
    result.replicas = other_replicas(result.pairs, timeline)
    result.disagreeing = disagreeing_replicas(rollout.index.classes, result.pairs, train.rows_by_call, timeline)
    return result


def _why_not_paired(row: DumpRow, match: Match, rollout: SideRows) -> Disposition | None:
    """None for a row that is judged, whether or not it has a partner."""
    filtered, capped = rollout.left_out.filtered(row), rollout.left_out.capped_before(row)
    if row.record.grad and not (filtered or capped):
        return None
    nearest = match.members[0] if match.members else next(iter(match.candidates), None)
    if match.members and nearest and rollout.index.same_inputs(row, nearest):
        return None
    if nearest is None or not same_latent(row, nearest):
        if filtered or capped:
            return Disposition.LEFT_OUT
        return Disposition.STRAY if nearest is None or rollout.steps[nearest] == 0 else None
    # The rollout kept this very latent, so it has the partner, unless another sample began with the same noise.
    if capped and cut_after((match.members or match.candidates)[-1].event):
        return Disposition.LEFT_OUT
    if rollout.steps[nearest] > 0:
        return None
    if row.record.seq in row.event.folder.missed:
        return Disposition.LEFT_OUT
    if not row.record.grad:
        return Disposition.STRAY
    return Disposition.BUDGET_IN_DOUBT if capped else None


def _settle_first_steps(set_aside: dict[DumpRow, Disposition]) -> None:
    """A first step was left out with its sample, if the sample's other steps were."""
    if doubtful := [row for row, reason in set_aside.items() if reason is Disposition.BUDGET_IN_DOUBT]:
        left_out = {row.cond() for row, reason in set_aside.items() if reason is Disposition.LEFT_OUT}
        set_aside |= dict.fromkeys((row for row in doubtful if row.cond() in left_out), Disposition.LEFT_OUT)


def pair_repeat(left: SideRows, right: SideRows, progress: Progress) -> Partners:
    """Between two runs of one side every row is judged, and each is used once."""
    result = Partners()
    # For each class, its rows that are still free, by their traits.
    free: dict[Class | None, dict[tuple, list[DumpRow]]] = {}
    taken: set[DumpRow] = set()
    for done, row in enumerate(sorted(left.rows, key=time_of), 1):
        progress("pairing", done, len(left.rows))
        match = right.index.match(row)
        # Two samplers drift apart, and their timesteps may be in other units. Each knows its own step, though.
        if len(at_step := [one for one in match.candidates if right.steps[one] == left.steps[row]]) == 1:
            match = right.index.match(at_step[0])
        if match.members and match.members not in free:
            free[match.members] = defaultdict(list)
            for member in match.members:
                free[match.members][_traits(member)].append(member)
        partner = _take(free.get(match.members, {}), _traits(row), taken)
        if partner is not None:
            result.pairs.append(Pair(row, partner, Class([partner]), right.steps[partner]))
        elif right.left_out.filtered(row) or right.left_out.capped:
            result.set_aside[row] = Disposition.LEFT_OUT
        else:
            result.unpaired.append((row, match))
    for row in (row for row in right.rows if row not in taken):
        if left.left_out.filtered(row) or left.left_out.capped:
            result.set_aside[row] = Disposition.LEFT_OUT
        else:
            result.unpaired_right.append(row)
    return result


def _traits(row: DumpRow) -> tuple:
    """Among rows with the same inputs, a reference pass goes with a reference pass, and a rank with its rank."""
    record, rank = row.record, row.event.folder.process.rank
    return record.adapters == (), record.grad, record.optimizer_steps, record.instance, rank, record.request


def _take(free: dict[tuple, list[DumpRow]], wanted: tuple, taken: set[DumpRow]) -> DumpRow | None:
    while free:
        candidates = [wanted] if wanted in free else islice(free, _MOST_SEARCHED)
        traits = min(candidates, key=lambda traits: [a != b for a, b in zip(traits, wanted, strict=True)])
        row = free[traits].pop(0)
        if not free[traits]:
            del free[traits]
        if row not in taken:
            taken.add(row)
            return row
    return None
