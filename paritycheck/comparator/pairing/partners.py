"""Sort rows into judged pairs, rows without a partner and rows that do not count."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from paritycheck.comparator.pairing.index import Index, Match, latest_before
from paritycheck.comparator.pairing.policy import Timeline, policy_calls
from paritycheck.comparator.pairing.rows import DumpRow, Pair, rows_of
from paritycheck.comparator.pairing.samples import RowsByCall, branch_groups, step_indices
from paritycheck.dump.fingerprints import key_fraction
from paritycheck.dump.reader import Event
from paritycheck.progress import Progress


class SideRows:
    """One side's calls and steps."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.events = events
        self.rows_by_call: RowsByCall = {event: rows_of([event]) for event in events if event.record.kind == "call"}
        self.rows = [row for rows in self.rows_by_call.values() for row in rows]
        self.folders = list(dict.fromkeys(event.folder for event in events))
        self._fraction = min((folder.process.row_fraction for folder in self.folders), default=1.0)
        self.capped = any(folder.capped for folder in self.folders)

    def may_have_left_out(self, row: DumpRow) -> bool:
        """Whether a filter or the budget could be why this run lacks the other run's row."""
        return key_fraction(row.key) >= self._fraction or self.capped


@dataclass
class Partners:
    pairs: list[Pair] = field(default_factory=list)
    in_doubt: list[Pair] = field(default_factory=list)
    # Left rows without a partner, and between two runs of one side, right rows too.
    unpaired: list[tuple[DumpRow, Match]] = field(default_factory=list)
    unpaired_right: list[DumpRow] = field(default_factory=list)
    # Judged pairs, each with a branch that the engine ran for its sample and the trainer did not.
    missing_branches: list[tuple[Pair, DumpRow]] = field(default_factory=list)
    # Each sampled row's CFG branches.
    branches: dict[DumpRow, list[DumpRow]] = field(default_factory=dict)
    reference: int = 0
    off_policy: int = 0
    left_out: int = 0

    def extend(self, other: "Partners") -> None:
        for name, value in vars(other).items():
            own = getattr(self, name)
            setattr(self, name, own | value if isinstance(own, dict) else own + value)


def pair_training(train: SideRows, rollout: SideRows, progress: Progress) -> Partners:
    result = Partners(branches=branch_groups(rollout.events, rollout.rows_by_call))
    policy = policy_calls(train.rows_by_call)
    index, steps = Index(rollout.rows), step_indices(rollout.rows)
    pairs = []
    for done, row in enumerate(train.rows, 1):
        progress("pairing", done, len(train.rows))
        if row.event not in policy:
            result.reference += 1
            continue
        match = index.match(row)
        # Where the true partner may be missing, a row that only resembles it is no evidence of a fault.
        if rollout.may_have_left_out(row) and not (match.members and index.same_inputs(row, match.members[0])):
            result.left_out += 1
        elif match.members is None:
            result.unpaired.append((row, match))
        else:
            partner = latest_before(match.members, row)
            pairs.append(Pair(row, partner, match.members, steps[partner]))
    timeline = Timeline(pairs)
    for pair in pairs:
        order = timeline.order(pair)
        if order == "off-policy":
            result.off_policy += 1
        else:
            (result.pairs if order == "on-policy" else result.in_doubt).append(pair)
    result.missing_branches = _missing_branches(result, pairs)
    return result


def _missing_branches(result: Partners, pairs: list[Pair]) -> list[tuple[Pair, DumpRow]]:
    # A branch that ran for one sample does not stand in for another's, unless their inputs are the same.
    covered: dict[int, set[DumpRow]] = defaultdict(set)
    for pair in pairs:
        if pair.right not in (rows := covered[pair.left.record.optimizer_steps]):
            rows.update(pair.members)
    # A row that could not be paired is reported as such, and not a second time as a missing branch.
    contested = {row.latent.digest for _, match in result.unpaired for row in match.candidates}
    missing = []
    for pair in result.pairs:
        rows = covered[pair.left.record.optimizer_steps]
        if not any(rows.issuperset(result.branches[member]) for member in (pair.right, *pair.members)):
            absent = next(row for row in result.branches[pair.right] if row not in rows)
            if absent.latent.digest not in contested:
                missing.append((pair, absent))
    # A process that was killed, or whose budget ran out, may have stopped between two branches.
    cut_short = len(missing) < len(result.pairs) and all(_is_last(pair.left.event) for pair, _ in missing)
    return [] if cut_short else missing


def _is_last(call: Event) -> bool:
    return call.folder.events[-1].record.seq == call.record.seq


def pair_repeat(left: SideRows, right: SideRows, progress: Progress) -> Partners:
    """Between two runs of one side every row is judged, and each is used once."""
    result = Partners()
    index, steps = Index(right.rows), step_indices(right.rows)
    taken: set[DumpRow] = set()
    for done, row in enumerate(sorted(left.rows, key=lambda row: row.record.time), 1):
        progress("pairing", done, len(left.rows))
        match = index.match(row)
        free = [member for member in match.members or () if member not in taken]
        if free:
            partner = min(free, key=lambda member: _unlikeness(row, member))
            taken.add(partner)
            result.pairs.append(Pair(row, partner, [partner], steps[partner]))
        elif right.may_have_left_out(row):
            result.left_out += 1
        else:
            result.unpaired.append((row, match))
    for row in right.rows:
        if row not in taken:
            if left.may_have_left_out(row):
                result.left_out += 1
            else:
                result.unpaired_right.append(row)
    return result


def _unlikeness(left: DumpRow, right: DumpRow) -> tuple[bool, ...]:
    """Among rows with the same inputs, a reference pass goes with a reference pass, and a rank with its rank."""
    a, b = left.record, right.record
    ranks = left.event.folder.process.rank, right.event.folder.process.rank
    return (
        (a.adapters == ()) != (b.adapters == ()),
        a.grad != b.grad,
        a.optimizer_steps != b.optimizer_steps,
        a.instance != b.instance,
        ranks[0] != ranks[1],
        a.request != b.request,
    )
