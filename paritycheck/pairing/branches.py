"""Which rollout rows are one sample's CFG branches, and whether each of the trainer's passes ran them all."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache

from paritycheck.dump.opened import Event
from paritycheck.pairing.samples import RowsByCall
from paritycheck.run.rows import Class, DumpRow, Pair

# Calls on the same latents, with the step that ended them.
_Visit = tuple[list[Event], Event | None]


def branch_groups(events: Sequence[Event], rows: RowsByCall) -> dict[DumpRow, list[DumpRow]]:
    """For each row of a sampler, every row that it ran for that sample at that step."""
    groups: dict[tuple, list[DumpRow]] = defaultdict(list)
    visits = [visit for visit in _visits(events, rows) if rows[visit[0][0]]]
    unguided = _shared_noise(visits, rows)
    for calls, step in visits:
        first = calls[0]
        record = first.record
        scope: tuple = (first,)
        if "cfg" in first.layout.parallel:
            scope = (first.folder.path.parent, first.folder.process.job, record.request, record.step)
        samples = step.record.batch if step is not None else _sample_count(calls, rows)
        for call in calls:
            for row in rows[call]:
                groups[(row,) if first in unguided else (scope, row.key, row.position % max(samples, 1))].append(row)
    return {row: group for group in groups.values() for row in group}


def _visits(events: Sequence[Event], rows: RowsByCall) -> Iterator[_Visit]:
    """Runs of calls on the same latents, each with the step that ended it."""
    calls: list[Event] = []
    identity = None
    for event in events:
        record = event.record
        if record.kind == "call":
            this = event.folder, record.request, record.step, {row.latent_digest for row in rows[event]}
            if calls and this != identity:
                yield calls, None
                calls = []
            calls.append(event)
            identity = this
        elif record.kind == "step" and calls:
            yield calls, event
            calls = []
    if calls:
        yield calls, None


def _shared_noise(visits: list[_Visit], rows: RowsByCall) -> set[Event]:
    """The first calls of the visits whose equal latents are samples that share their noise, and not CFG branches.

    Without a step, only what follows tells the two apart: such samples part ways at the next timestep.
    """

    def has_branches(calls: list[Event]) -> bool:
        inputs = {tuple(row.input_digests().values()) for call in calls for row in rows[call]}
        return len({digests[0] for digests in inputs}) < len(inputs)

    found: set[Event] = set()
    waiting: list[Event] = []
    starts: dict[object, tuple[int, ...]] = {}
    for calls, step in visits:
        first = calls[0]
        if step is not None or first.record.request is not None:
            continue
        if starts.setdefault(first.folder, timestep := rows[first][0].timestep()) == timestep:
            waiting.append(first)
        elif waiting:
            found.update(() if has_branches(calls) else waiting)
            waiting = []
    return found


def _sample_count(calls: list[Event], rows: RowsByCall) -> int:
    batch = calls[0].record.batch
    return batch // 2 if len(calls) == 1 and is_joint(batch, rows[calls[0]]) else batch


def is_joint(batch: int, rows: Sequence[DumpRow]) -> bool:
    """A call whose halves have the same latents holds both CFG branches."""
    keys = {row.position: row.key for row in rows}
    return batch % 2 == 0 and all(keys.get((place + batch // 2) % batch) == key for place, key in keys.items())


def missing_branches(
    judged: Sequence[Pair],
    paired: Sequence[Pair],
    branches: dict[DumpRow, list[DumpRow]],
    classes: Sequence[Class],
    contested: Collection[int],
) -> list[tuple[Pair, DumpRow]]:
    """Judged pairs whose pass lacks a branch, each with that branch. `contested` are latents to leave alone.

    Between two updates, the calls with grad are one pass, and those without are another.
    """
    if all(len(group) == 1 for group in branches.values()):
        return []
    number = {row: place for place, members in enumerate(classes) for row in members}
    siblings: dict[int, set[int]] = defaultdict(set)
    for row, group in branches.items():
        siblings[number[row]].update(number[other] for other in group if number[other] != number[row])
    numbers = {members: {number[row] for row in members} for members in {pair.members for pair in paired}}
    runs: dict[tuple[int, bool], Counter[int]] = defaultdict(Counter)
    for pair in paired:
        runs[pair.left.record.optimizer_steps, pair.left.record.grad].update(numbers[pair.members])

    @cache
    def covers(updates: int, grad: bool, branch: int) -> bool:
        # Some trainers run one branch without grad. It then has no sibling among the calls of its own kind.
        other = runs[updates, not grad]
        return branch in runs[updates, grad] or other[branch] > sum(other[sibling] for sibling in siblings[branch])

    @cache
    def is_whole(updates: int, grad: bool, members: Class) -> bool:
        """A row stands for any sample that has its inputs."""
        return any(all(covers(updates, grad, number[row]) for row in branches[one]) for one in members)

    missing = []
    for pair in judged:
        kind = pair.left.record.optimizer_steps, pair.left.record.grad
        if not is_whole(*kind, pair.members):
            absent = next(row for row in branches[pair.right] if not covers(*kind, number[row]))
            if absent.latent_digest not in contested:
                missing.append((pair, absent))
    return missing
